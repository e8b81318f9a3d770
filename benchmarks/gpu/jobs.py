"""The jobs of gpu_report.py: python jobs.py FUNCTION ARGUMENT ANSWER SETTINGS.

Each function returns the rows of a table, which are written to the file ANSWER.
"""

import json
import platform
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments import cifar10_fast, cifar10_quick
from imgcls_jax.benchmark.entries import OURS, Entry, own_entries, peer_entries
from imgcls_jax.benchmark.race import race
from imgcls_jax.cli.output import plain_errors
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.tta import tta_logits
from imgcls_jax.inference.batches import compute_logits
from imgcls_jax.inference.graph import load_graph
from imgcls_jax.runtime import devices, files, gpu_advice
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.trainer import make_trainer
from imgcls_jax.training.validation import Validator

ROOT = Path(__file__).resolve().parents[2]
WARM_SEEDS = 3

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    data: str
    small: bool
    peer_python: str
    scratch: Path

    def splits(self) -> Splits:
        """All the training images and the test images."""
        return replace(cifar10_fast.experiment, data=self.cifar10()).load_splits()

    def cifar10(self) -> str:
        """In the small mode, a few images of its shape."""
        if not self.small:
            return self.data
        sample = replace(cifar10_fast.experiment, data="fashion_mnist_sample", image_size=32)
        return self.save(sample.load_splits(), "small", 200, lambda x: x.repeat(3, axis=3))

    def save(
        self, splits: Splits, name: str, count: int | None, change: Callable = np.asarray
    ) -> str:
        """Write an .npz of the first `count` images of each split."""
        arrays, path = {}, self.scratch / f"{name}.npz"
        for side, part in (("train", splits.train), ("test", splits.test)):
            arrays[f"x_{side}"] = change(part.images(slice(count)))
            arrays[f"y_{side}"] = part.labels[:count]
        np.savez(path, **arrays)
        return str(path)


def output_of(*command: Any, **options: Any) -> str:
    """Its standard error goes to the job's log, and its last words to the report if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    print(done.stdout, done.stderr, sep="\n", flush=True)
    if done.returncode:
        raise UserError((done.stderr.strip() or done.stdout.strip() or "it died").splitlines()[-1])
    return done.stdout


def machine(settings: Settings, _: str) -> Rows:
    if devices.target().is_cpu and not settings.small:
        advice = gpu_advice.mismatched_plugin() or gpu_advice.unused_gpu()
        raise UserError(advice or "JAX sees no GPU. To try the report on a CPU, add --small.")
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    return [
        {"device": devices.describe(), "precision": devices.resolve_precision("auto"), **versions}
    ]


def tests(settings: Settings, _: str) -> Rows:
    chosen = (
        ["-n0", "tests/test_gpu.py"] if settings.small else ["--maxprocesses", 8, "--dist", "load"]
    )
    command = sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"
    return [{"result": output_of(*command, *chosen, cwd=ROOT).splitlines()[-1]}]


def stop_and_resume(settings: Settings, _: str) -> Rows:
    out, script = settings.scratch / "run", "mnist_mlp" if settings.small else "cifar10_vgg"
    train = [sys.executable, "-m", f"experiments.{script}", "--data", settings.cifar10()]
    train += ["--epochs", "1", "--out", str(out), "--json"]
    started = time.perf_counter()
    with subprocess.Popen([*train, "--checkpoint-minutes", "0"]) as first:
        while first.poll() is None and not any(out.glob("checkpoints/*[0-9]")):
            time.sleep(0.005)
        first.send_signal(signal.SIGTERM)
    if first.returncode not in (0, 128 + signal.SIGTERM, -signal.SIGTERM):
        raise UserError(f"Training ended with status {first.returncode}. See this job's log.")
    stopped_at = max(int(x.name) for x in out.glob("checkpoints/*[0-9]") if x.name.isdecimal())
    result = json.loads(output_of(*train, "--resume"))
    again = json.loads(output_of(sys.executable, "-m", "imgcls_jax", "evaluate", out, "--json"))
    if abs(again["test_loss"] - result["test_loss"]) > 1e-4:
        raise UserError(f"The test loss was {result['test_loss']}, then {again['test_loss']}.")
    return [
        {
            "stopped_at_step": stopped_at,
            "test_accuracy": result["test_accuracy"],
            "evaluated_again": again["test_accuracy"],
            "seconds_for_three_processes": time.perf_counter() - started,
        }
    ]


def step(settings: Settings, network: str) -> Rows:
    try:
        peers = {} if settings.small else peer_entries(settings.peer_python, only_tuned=True)
    except UserError as error:
        print(error)
        peers = {}
    return _race(settings, network, own_entries() | peers)


def command_buffers(settings: Settings, captured: str) -> Rows:
    option = f"--xla_gpu_enable_command_buffer={captured}"
    entries = {OURS: Entry("ours", {}, {}), captured: Entry("ours", {}, {"XLA_FLAGS": option})}
    return _race(settings, "mnist_mlp" if settings.small else "cifar10_vgg", entries)


def _race(settings: Settings, network: str, entries: dict[str, Entry]) -> Rows:
    """A step's time depends only on the images' shape, so two sets serve all the networks."""
    data = "fashion_mnist_sample"
    if network in ("cifar10_vgg", "landmark_cnn"):
        data = settings.save(settings.splits(), "some", 1000)
    script = ROOT / "experiments" / f"{network}.py"
    rows = race(script, {"data": data}, 1 if settings.small else 3, entries)
    kept = (
        "contender",
        "step_ms",
        "compile_seconds",
        "peak_device_mib",
        "inference_images_per_second",
    )
    return [
        {"network": network}
        | {name: row[name] for name in kept}
        | {"our_lead": row["step_ms"] / rows[0]["step_ms"]}
        for row in rows
    ]


def our_recipe(settings: Settings, _: str) -> Rows:
    """The real loop and scoring, without a run's files or the compilation cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    experiment, splits = cifar10_fast.experiment, settings.splits()
    if settings.small:
        experiment = replace(cifar10_quick.experiment, epochs=8, batch_size=50, learning_rate=0.04)
    images, test_images, trials = splits.train.images(), splits.test.images(), []
    for seed in range(2 if settings.small else 1 + WARM_SEEDS):
        trainer = make_trainer(replace(experiment, seed=seed), images, splits.train.labels, 10)
        started = time.perf_counter()
        state = jax.block_until_ready(trainer.initial_state())
        if not seed:
            loop = EpochRunner(trainer, state)
            validator = Validator(trainer, state, splits, loop.room)
            forward = load_graph(validator.graph)
        else:  # `initial_state` compiles each time, so a warm trial counts only the whitening
            started = time.perf_counter()
            jax.block_until_ready(trainer.initialised(state.variables))
        loop.trainer = trainer  # the same compiled step, with this seed's order
        for _epoch in range(experiment.epochs):
            state, _sums = loop.run_epoch(state)
        weights = jax.block_until_ready(validator.weights(state, precise_bn=True))
        trained, classify = time.perf_counter(), partial(forward, weights)
        logits = compute_logits(partial(tta_logits, classify, experiment.tta), test_images)
        accuracy = float(np.mean(logits.argmax(1) == splits.test.labels))
        trials.append((accuracy, trained - started, time.perf_counter() - started))
    name = "cifar10_quick" if settings.small else "cifar10_fast"
    return [_summary(name, devices.target().devices[0].device_kind, trials)]


def airbench(settings: Settings, mode: str) -> Rows:
    data = settings.save(settings.splits(), "all", None)
    options: dict[str, Any] = {"compiled": mode == "compiled", "seeds": 1 + WARM_SEEDS}
    if settings.small:
        options |= {"seeds": 2, "widths": (24, 24, 24), "epochs": 2, "batch_size": 50}
    script = Path(__file__).with_name("airbench.py")
    result = json.loads(output_of(settings.peer_python, script, data, json.dumps(options)))
    if result["device"] != (ours := devices.target().devices[0].device_kind):
        raise UserError(f"PyTorch computes on {result['device']}, but JAX on {ours}.")
    return [_summary(f"airbench94_muon, {mode}", result["device"], result["trials"])]


def _summary(recipe: str, device: str, trials: list) -> dict[str, Any]:
    """Each trial has its accuracy, and its seconds without and with scoring. The first compiles."""
    accuracies, training, total = zip(*trials, strict=True)
    return {
        "recipe": recipe,
        "device": device,
        "mean_accuracy_with_tta": statistics.mean(accuracies),
        "seeds": len(trials),
        "seconds_with_compilation": total[0],
        "seconds_without": statistics.median(total[1:]),
        "of_which_training": statistics.median(training[1:]),
    }


if __name__ == "__main__":
    function, argument, answer, given = sys.argv[1:]
    jobs = machine, tests, stop_and_resume, step, command_buffers, our_recipe, airbench
    with plain_errors():
        chosen = Settings(**json.loads(given), scratch=Path(answer).parent)
        files.write_json(Path(answer), {x.__name__: x for x in jobs}[function](chosen, argument))
