"""Streaming and accumulation change the memory that a run takes, and not its result."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import noise, tiny_experiment

from imgcls_jax import augment, layers
from imgcls_jax.training import create_state, feed, loop, make_batch, make_train_step
from imgcls_jax.training.trainer import make_trainer

IMAGES, LABELS = noise(37, 4, 4, 1), np.arange(37, dtype=np.int32) % 3


def train(should_pause=lambda step: False, **changes):
    experiment = tiny_experiment("", **{"batch_size": 6, "augment": augment.mixup} | changes)
    trainer = make_trainer(experiment, IMAGES, LABELS, 3)
    state, sums, epochs = trainer.initial_state(), None, []
    runner = loop.Loop(trainer, state)
    while len(epochs) < 2:
        state, sums = runner.run_epoch(state, sums, should_pause)
        if state.step % trainer.steps_per_epoch == 0:
            epochs, sums = [*epochs, sums], None
    return type(runner.feed), jax.device_get(state.variables), epochs


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU repeats its bits")
def test_streamed_and_paused_it_gives_the_same_bits(monkeypatch):
    kind, *resident = train()
    assert kind is feed.Resident
    monkeypatch.setattr(feed, "MOST_RESIDENT_BYTES", IMAGES.nbytes - 1)
    monkeypatch.setattr(feed, "BYTES_A_STRETCH", IMAGES[:18].nbytes)
    monkeypatch.setattr(loop, "SECONDS_A_CALL", 0)
    kind, *streamed = train(should_pause=lambda step: step in (0, 3, 11))
    assert kind is feed.Streamed
    np.testing.assert_equal(streamed, resident)


def test_streaming_reads_only_a_little_ahead():
    read = []
    streamed = feed.Streamed(lambda which: read.append(which) or IMAGES[which], steps=2)
    order = np.arange(600).reshape(200, 3) % len(IMAGES)
    stretches = streamed.stretches(order, start=5)
    images, stop = next(stretches)
    stretches.close()
    np.testing.assert_array_equal(images, IMAGES[order[4:6]])
    assert stop == 6
    assert sum(isinstance(which, np.ndarray) for which in read) <= feed.STRETCHES_AHEAD + 2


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
def test_slices_add_up_to_the_whole_batch_in_less_memory(conv):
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

    if jax.default_backend() == "cpu":  # a GPU's convolutions take a workspace of any size
        assert scratch_bytes(4) < 0.4 * scratch_bytes(1)
