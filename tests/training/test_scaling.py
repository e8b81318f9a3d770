"""Streaming and accumulation change the memory that a run takes, and not its result."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import noise, tiny_experiment

from imgcls_jax import augment, layers
from imgcls_jax.runtime import devices
from imgcls_jax.training import create_state, epoch_runner, loader, make_batch, make_train_step
from imgcls_jax.training.trainer import make_trainer

IMAGES, LABELS = noise(37, 4, 4, 1), np.arange(37, dtype=np.int32) % 3


def train(should_pause=lambda step: False, **changes):
    experiment = tiny_experiment("", **{"batch_size": 6, "augment": augment.mixup} | changes)
    trainer = make_trainer(experiment, IMAGES, LABELS, 3)
    state, sums, epochs = trainer.initial_state(), None, []
    runner = epoch_runner.EpochRunner(trainer, state)
    while len(epochs) < 2:
        state, sums = runner.run_epoch(state, sums, should_pause)
        if state.step % trainer.steps_per_epoch == 0:
            epochs, sums = [*epochs, sums], None
    return type(runner.loader), jax.device_get(state.variables), epochs


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU repeats its bits")
@pytest.mark.slow
def test_streamed_and_paused_it_gives_the_same_bits(monkeypatch, each_route):
    kind, *resident = train()
    assert kind is loader.DeviceLoader
    monkeypatch.setattr(devices, "CPU_DATA_BYTES", IMAGES.nbytes - 1)
    monkeypatch.setattr(loader, "CHUNK_BYTES", IMAGES[:18].nbytes)
    monkeypatch.setattr(epoch_runner, "SECONDS_PER_CALL", 0)
    kind, *streamed = train(should_pause=lambda step: step in (0, 3, 11))
    assert kind is loader.StreamingLoader
    np.testing.assert_equal(streamed, resident)


def test_a_large_set_reaches_the_device_in_pieces(monkeypatch):
    sizes, order = [], np.zeros((1, 4), int)
    monkeypatch.setattr(loader, "UPLOAD_BYTES", IMAGES[:10].nbytes)
    read = lambda which: sizes.append(len(IMAGES[which])) or IMAGES[which]  # noqa: E731
    resident = loader.choose_loader(read, len(IMAGES), order, IMAGES.nbytes, 1)
    np.testing.assert_array_equal(resident.images, IMAGES)
    assert max(sizes) == 10


def test_streaming_reads_only_a_little_ahead():
    read = []
    streamed = loader.StreamingLoader(lambda which: read.append(which) or IMAGES[which], steps=2)
    order = np.arange(600).reshape(200, 3) % len(IMAGES)
    chunks = streamed.chunks(order, start=5)
    images, stop = next(chunks)
    chunks.close()
    np.testing.assert_array_equal(images, IMAGES[order[4:6]])
    assert stop == 6
    assert sum(isinstance(which, np.ndarray) for which in read) <= loader.PREFETCHED_CHUNKS + 2


class Convolutions(nn.Module):
    num_classes: int
    conv: type

    @nn.compact
    def __call__(self, x, *, train):
        for _ in range(2):
            x = nn.tanh(self.conv(8, (3, 3))(x))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("conv", [nn.Conv, layers.Conv])
@pytest.mark.slow
def test_micro_batches_add_up_to_the_whole_batch_in_less_memory(conv):
    model = partial(Convolutions, conv=conv)
    whole, sliced = (
        train(model=model, optimizer=optax.sgd, precision="float32", accumulate=slices)[1:]
        for slices in (1, 3)
    )
    np.testing.assert_allclose(
        *(np.hstack([np.ravel(x) for x in jax.tree.leaves(run)]) for run in (whole, sliced)),
        atol=1e-5,
    )

    def scratch_bytes(slices):
        state = jax.eval_shape(lambda: create_state(model(3), optax.sgd(1), (32, 32, 1)))
        step = make_train_step(model(3), optax.sgd(1), accumulate=slices)
        batch = make_batch(noise(64, 32, 32, 1), np.zeros(64, int), 3)
        return step.lower(state, batch).compile().memory_analysis().temp_size_in_bytes

    if not devices.target().accelerator:  # a GPU's convolutions take a workspace of any size
        assert scratch_bytes(4) < 0.4 * scratch_bytes(1)
