"""Work on many images with every core, in order, and only a little ahead of the consumer."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from imgcls_jax.data.source import Example, Problem

SECONDS_WORTH_A_THREAD = 0.0005  # for one image
PROOF_SECONDS = 0.05  # spent beyond that, before threads start
SECONDS_BEFORE_PROCESSES = 0.3  # about what they take to start
MOST_WORKERS = 16

Item = Example | Problem


def map_in_order[Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """It starts alone, and sees what would help.

    Large images are mostly Pillow's work, which threads share. Small files are mostly Python's, for
    which threads only compete, so many of them go to other processes. Arrays need neither.
    """
    items, excess, on_files = iter(items), 0.0, 0.0
    workers = min(getattr(os, "process_cpu_count", os.cpu_count)() or 1, MOST_WORKERS)
    for item in items:
        started = time.perf_counter()
        result = function(item)
        seconds = min(time.perf_counter() - started, PROOF_SECONDS / 3)  # one pause proves nothing
        excess = max(0, excess + seconds - SECONDS_WORTH_A_THREAD)
        on_files += seconds * isinstance(getattr(item, "image", None), Path | bytes)
        yield result
        if excess > PROOF_SECONDS:
            with ThreadPoolExecutor(workers) as pool:
                yield from _in_chunks(pool, workers, function, _chunks(items, 2**14))
        elif on_files > SECONDS_BEFORE_PROCESSES and workers > 1:
            yield from _in_processes(workers, function, items)


def _in_processes[Result](
    workers: int, function: Callable[[Item], Result], items: Iterator[Item]
) -> Iterator[Result]:
    # The standard library would either fork JAX's threads, or run the user's script again.
    import loky

    pool = loky.ProcessPoolExecutor(workers, initializer=_serve, initargs=(os.getpid(),))
    try:
        warm = pool.submit(_each, function, [])
        while not warm.done() and (item := next(items, None)):
            yield function(item)
        yield from _in_chunks(pool, workers, function, _chunks(items, 0))
    finally:
        pool.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and ends if that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _in_chunks[Result](
    pool: Executor, workers: int, function: Callable[[Item], Result], chunks: Iterable[list[Item]]
) -> Iterator[Result]:
    pending: deque[Future] = deque()
    for chunk in chunks:
        pending.append(pool.submit(_each, function, chunk))
        if len(pending) > 2 * workers:
            yield from pending.popleft().result()
    for future in pending:
        yield from future.result()


def _each[Result](function: Callable[[Item], Result], chunk: list[Item]) -> list[Result]:
    return list(map(function, chunk))


def _chunks(items: Iterable[Item], bytes_of_a_file: int) -> Iterator[list[Item]]:
    """Enough work to be worth handing over, in little memory."""
    chunk, weight = [], 0
    for item in items:
        chunk.append(item)
        content = item.image if isinstance(item, Example) else b""
        size = bytes_of_a_file if isinstance(content, Path) else memoryview(content).nbytes
        if (weight := weight + 2**10 + size) >= 2**18:
            yield chunk
            chunk, weight = [], 0
    if chunk:
        yield chunk
