"""How images reach the devices: all at once, or streamed a few steps ahead.

The epoch's order alone decides which images a step sees, so both ways train alike.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Int, UInt8

from imgcls_jax.data.dataset import Read
from imgcls_jax.runtime import cluster

CHUNK_BYTES = 2**25  # for each device
PREFETCHED_CHUNKS = 3
UPLOAD_BYTES = 2**28  # a device may have more memory than the host

Order = Int[np.ndarray, "steps batch"]
Chunks = Generator[tuple[Array, int], None, None]  # images, and the step that they last until


@dataclass(frozen=True)
class DeviceLoader:
    """Each device holds the whole training set."""

    images: UInt8[Array, "n h w c"]

    def chunks(self, order: Order, start: int) -> Chunks:
        yield self.images, len(order)

    @staticmethod
    def pick(images: Array, position: Array, indices: Array) -> Array:
        return images[indices]


@dataclass(frozen=True)
class StreamingLoader:
    """Grain's threads read a chunk of steps at a time, while the devices work on the last."""

    read: Read
    steps: int  # in a chunk

    def chunks(self, order: Order, start: int) -> Chunks:
        import grain  # slow to import, and most runs never stream

        sharding = cluster.sharding(None, "batch")  # other threads do not know this one's target

        def load(first: int) -> tuple[Array, int]:
            # The last chunk is filled up, so that all have one shape and compile once.
            batches = np.resize(order[first : first + self.steps], (self.steps, order.shape[1]))
            return read_sharded(self.read, batches, sharding), min(first + self.steps, len(order))

        firsts = grain.MapDataset.range(start - start % self.steps, len(order), self.steps)
        ahead = grain.ReadOptions(PREFETCHED_CHUNKS, prefetch_buffer_size=PREFETCHED_CHUNKS)
        with closing(iter(firsts.map(load).to_iter_dataset(ahead))) as loaded:
            yield from loaded

    @staticmethod
    def pick(images: Array, position: Array, indices: Array) -> Array:
        return images[position % len(images), : len(indices)]


def choose_loader(
    read: Read, count: int, order: Order, room: int, steps_per_call: int
) -> DeviceLoader | StreamingLoader:
    """Keep the `count` images on the devices if they fit in `room` bytes, or else stream them."""
    image_bytes = read(slice(1)).nbytes
    if count * image_bytes <= room and jax.process_count() == 1:
        return DeviceLoader(_upload(read, count))
    fitting = CHUNK_BYTES * cluster.sharding().num_devices // (order.shape[1] * image_bytes)
    whole_calls = max(1, fitting // steps_per_call) * steps_per_call
    return StreamingLoader(read, steps=min(whole_calls, len(order)))


def _upload(read: Read, count: int) -> UInt8[Array, "n h w c"]:
    size = max(1, UPLOAD_BYTES // read(slice(1)).nbytes)
    if count <= size:
        return cluster.replicate(read(slice(None)))
    none = read(slice(0))
    images = jnp.zeros((count, *none.shape[1:]), none.dtype, device=cluster.sharding())
    insert = jax.jit(partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)
    for start in (*range(0, count - size, size), count - size):
        images = insert(images, read(slice(start, start + size)), start).block_until_ready()
    return images


def read_sharded(
    read: Read, batches: Order, sharding: NamedSharding
) -> UInt8[Array, "steps padded_batch h w c"]:
    """Each device gets its share of every batch, and a process reads only its own devices'."""
    padded = np.pad(batches, ((0, 0), (0, -batches.shape[1] % sharding.num_devices)), "edge")
    image_shape = read(slice(0)).shape[1:]

    def read_share(where: tuple[slice, ...] | None) -> np.ndarray:
        share = padded[(where or ())[:2]]
        return read(share.ravel()).reshape(*share.shape, *image_shape)

    return jax.make_array_from_callback((*padded.shape, *image_shape), sharding, read_share)


def cache_on_device(
    batches: Callable[[], Iterable[Array]], size: int, room: Callable[[], int]
) -> Callable[[], Iterable[Array]]:
    """`batches`, read only once if their `size` in bytes fits in `room()` at the first call."""

    @cache
    def kept() -> list[Array] | None:
        return list(batches()) if size <= room() else None

    return lambda: kept() or batches()
