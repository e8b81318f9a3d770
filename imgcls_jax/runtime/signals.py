"""Ctrl-C and SIGTERM as requests, which training answers once it has something whole to save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the signal received so far, or 0. A second Ctrl-C is raised."""
    received = 0

    def note(number: int, frame: object) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, note)
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield lambda: received
