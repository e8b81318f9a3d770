"""How training images reach the devices: all at once, or streamed a few steps ahead.

The epoch's order alone decides which images a step sees, so both ways train alike.
"""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Int, UInt8

from imgcls_jax import cluster
from imgcls_jax.data.dataset import Read

MOST_RESIDENT_BYTES = 2**30
BYTES_A_STRETCH = 2**25  # for each device
STRETCHES_AHEAD = 3

Order = Int[np.ndarray, "steps batch"]
Stretches = Generator[tuple[Array, int], None, None]  # images, and the step that they last until


@dataclass(frozen=True)
class Resident:
    """Each device holds the whole training set."""

    images: UInt8[Array, "n h w c"]

    def stretches(self, order: Order, start: int) -> Stretches:
        yield self.images, len(order)

    @staticmethod
    def pick(images: Array, position: Array, indices: Array) -> Array:
        return images[indices]


@dataclass(frozen=True)
class Streamed:
    """Grain's threads read a stretch of steps at a time, while the devices work on the last."""

    read: Read
    steps: int  # in a stretch

    def stretches(self, order: Order, start: int) -> Stretches:
        import grain  # slow to import, and most runs never stream

        def load(first: int) -> tuple[Array, int]:
            # The last stretch is filled up, so that all have one shape and compile once.
            batches = np.resize(order[first : first + self.steps], (self.steps, order.shape[1]))
            return read_sharded(self.read, batches), min(first + self.steps, len(order))

        firsts = grain.MapDataset.range(start - start % self.steps, len(order), self.steps)
        ahead = grain.ReadOptions(num_threads=STRETCHES_AHEAD, prefetch_buffer_size=STRETCHES_AHEAD)
        with closing(iter(firsts.map(load).to_iter_dataset(ahead))) as loaded:
            yield from loaded

    @staticmethod
    def pick(images: Array, position: Array, indices: Array) -> Array:
        return images[position % len(images), : len(indices)]


def choose_feed(read: Read, count: int, order: Order) -> Resident | Streamed:
    image_bytes = read(slice(1)).nbytes
    if count * image_bytes <= MOST_RESIDENT_BYTES and jax.process_count() == 1:
        return Resident(cluster.replicate(read(slice(None))))
    fitting = BYTES_A_STRETCH * jax.device_count() // (order.shape[1] * image_bytes)
    return Streamed(read, steps=min(max(1, fitting), len(order)))


def read_sharded(read: Read, batches: Order) -> UInt8[Array, "steps padded_batch h w c"]:
    """Each device gets its share of every batch, and a process reads only its own devices'."""
    sharding = cluster.sharding(None, "batch")
    padded = np.pad(batches, ((0, 0), (0, -batches.shape[1] % sharding.num_devices)), "edge")
    image_shape = read(slice(0)).shape[1:]

    def read_share(where: tuple[slice, ...] | None) -> np.ndarray:
        share = padded[(where or ())[:2]]
        return read(share.ravel()).reshape(*share.shape, *image_shape)

    return jax.make_array_from_callback((*padded.shape, *image_shape), sharding, read_share)
