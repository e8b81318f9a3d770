"""What XLA makes of the experiments for an H100. Nothing is run."""

import importlib
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import optax
import pytest
from h100 import Programs, instructions

from imgcls_jax import augment, models, optimizers

pytestmark = pytest.mark.h100

SCRIPTS = sorted(
    script.stem
    for script in (Path(__file__).parents[2] / "experiments").glob("*.py")
    if "= Experiment(" in script.read_text()
)
HOST = {"conditional", "infeed", "outfeed", "send", "recv"}
SCATTERS = {"scatter", "select-and-scatter"}


def experiment_of(script):
    return importlib.import_module(f"experiments.{script}").experiment


def assert_never_waits_for_the_host(program):
    """The host reads a branch's choice, and a loop's condition unless its length is known."""
    assert len(program) > 10
    for instruction in program:
        assert instruction.operation not in HOST, instruction.text
        assert not re.search(r'custom_call_target="[^"]*callback', instruction.text)
        assert instruction.operation != "while" or "known_trip_count" in instruction.text


def assert_sums_are_float32(compiled):
    text = compiled.as_text()
    for reducer in re.findall(r"= bf16\S+ reduce\(.*to_apply=(%[\w.-]+)", text):
        body = re.search(rf"^{re.escape(reducer)} .*?^}}", text, re.M | re.S)[0]
        assert " add(" not in body, body


def count_cudnn_calls(dump):
    """With no card to try kernels on, jax 0.12 ends with stand-ins. So look just before that."""
    stages = [*dump.glob("*before_config_assignment.txt"), *dump.glob("*after_optimizations.txt")]
    return len(re.findall(r'"__cudnn\$(?:conv|fusion)', stages[0].read_text()))


def count_kernels(params):
    return sum(leaf.ndim == 4 for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_gpu(script, tmp_path):
    programs = Programs(experiment_of(script))
    training = programs.training(xla_dump_to=str(tmp_path))
    program, kernels = instructions(training), count_kernels(programs.state.variables["params"])
    assert_never_waits_for_the_host(program)
    assert_sums_are_float32(training)
    scattered = [x.dtype for x in program if x.operation in SCATTERS]
    assert scattered == ["s32"] * (script == "cifar10_vit")  # RandAugment counts a histogram
    # Any other loop, such as Muon's, would split the step's CUDA graph.
    assert sum(x.operation == "while" for x in program) == (programs.calls.length > 1)
    convolutions = [x for x in program if x.is_convolution]
    assert count_cudnn_calls(tmp_path) == len(convolutions) >= kernels
    assert all(x.operands[:2] == ["bf16", "bf16"] for x in convolutions)
    assert training.memory_analysis().temp_size_in_bytes <= programs.reserved_bytes + 2**20

    if "batch_stats" in programs.state.variables:
        program = instructions(programs.averaging())
        assert_never_waits_for_the_host(program)
        assert all(x.operands[0] == "bf16" for x in program if x.is_convolution)

    program = instructions(programs.graph())  # scoring is float32 everywhere
    assert_never_waits_for_the_host(program)
    assert "bf16" not in {x.dtype for x in program}
    assert any(x.is_convolution for x in program) == bool(kernels)


@pytest.mark.parametrize(("script", "streamed"), [("cifar10_vgg", False), ("cifar10_fast", True)])
def test_four_gpus_exchange_gradients_but_no_images(script, streamed):
    programs = Programs(experiment_of(script), gpus=4)
    program = instructions(programs.training(streamed=streamed))
    assert_never_waits_for_the_host(program)
    for instruction in program + instructions(programs.averaging()):
        if re.match("all-|collective-|reduce-scatter", instruction.operation):
            assert instruction.operation.startswith("all-reduce"), instruction.text
            assert "u8" not in instruction.operands
    share = programs.trainer.batch_size // 4
    assert any(x.shape[0] == share for x in program if x.is_convolution)

    sums = [x for x in program if x.operation in ("all-reduce", "all-reduce-start")]
    exchanged = sum(math.prod(x.shape) for x in sums)
    assert exchanged == pytest.approx(optax.tree.size(programs.state.params), rel=0.02)


def test_other_parts_add_no_wait():
    experiment = replace(
        experiment_of("quickstart"),
        model=partial(models.SimpleCNN, widths=(16,), hidden=32, dropout=0.1),
        augment=augment.compose(augment.affine, augment.cutout, augment.mixup, augment.cutmix),
        optimizer=optimizers.averaged(optax.adamw),
        accumulate=2,
    )
    training = Programs(experiment).training()
    assert_never_waits_for_the_host(program := instructions(training))
    assert_sums_are_float32(training)
    assert not SCATTERS & {x.operation for x in program}


def test_the_gradient_norm_is_taken_once_a_call():
    """Plain gradient descent has no other square root."""
    programs = Programs(replace(experiment_of("mnist_mlp"), optimizer=optax.sgd))
    (root,) = [x for x in instructions(programs.training()) if x.operation == "sqrt"]
    assert programs.calls.length > 10 and "op_name" in root.text and "/while/" not in root.text


def test_a_transformer_and_the_strong_augmentations_add_no_wait():
    policies = augment.rand_augment, augment.trivial_augment, augment.random_erasing
    experiment = replace(
        experiment_of("cifar10_vgg"),
        model=partial(models.ViT, patch=4, width=64, depth=2, heads=2, stochastic_depth=0.1),
        augment=augment.compose(*policies, augment.colour_jitter, augment.greyscale),
    )
    programs = Programs(experiment)
    assert_never_waits_for_the_host(program := instructions(training := programs.training()))
    assert_sums_are_float32(training)
    assert sum(x.operation == "while" for x in program) == (programs.calls.length > 1)
    assert_never_waits_for_the_host(instructions(programs.graph()))
