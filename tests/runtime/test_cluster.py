"""Several devices, and several real processes on loopback, against one device."""

import json
import os
import signal
import socket
from contextlib import ExitStack

import jax
import numpy as np
import optax
import pytest
from helpers import python, start_python, tiny_experiment, wait_for, without_times

from imgcls_jax import augment, open_run, run

pytestmark = [
    pytest.mark.usefixtures("no_report"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the other devices are CPUs"),
]

# A batch of 10 does not divide among 4 devices. SGD, because Adam would blow up the rounding in
# the gradient of a bias that BatchNorm cancels.
SETTINGS = "dict(batch_size=10, epochs=3, optimizer=optax.sgd, augment=augment.mixup)"
SCRIPT = f"""
import optax
from helpers import tiny_experiment
from imgcls_jax import augment, main
from imgcls_jax.reports import page
from imgcls_jax.training import epoch_runner

epoch_runner.SECONDS_PER_CALL, page.write_report = 0, lambda *_: None
main(tiny_experiment("", precision="float32", checkpoint_minutes=0, **{SETTINGS}))
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "script.py"
    path.write_text(SCRIPT)
    return path


@pytest.fixture(scope="module")
def assert_as_on_one_device(photos, tmp_path_factory):
    settings = eval(SETTINGS, {"optax": optax, "augment": augment})
    alone = run(
        tiny_experiment(photos, precision="float32", **settings), tmp_path_factory.mktemp("alone")
    )

    def check(folder):
        shared = open_run(folder)
        for ours, theirs in zip(*map(without_times, (shared.history, alone.history)), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
        for pair in zip(*map(jax.tree.leaves, (shared.variables, alone.variables)), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)
        assert shared.result["test_loss"] == pytest.approx(alone.result["test_loss"], abs=1e-4)
        return shared

    return check


def with_devices(count):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(count)}


@pytest.mark.slow
def test_four_devices_train_as_one(script, photos, tmp_path, assert_as_on_one_device):
    done = python(script, "--data", photos, "--out", tmp_path, env=with_devices(4))
    assert done.returncode == 0, done.stderr
    assert assert_as_on_one_device(tmp_path).config["device"].startswith("4 x CPU")


@pytest.mark.slow
def test_two_processes_train_as_one_though_one_is_killed(
    script, photos, tmp_path, assert_as_on_one_device
):
    def start(stack, *flags):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            job = ["--coordinator", f"127.0.0.1:{spare.getsockname()[1]}", "--processes", 2]
        command = [script, "--data", photos, "--out", tmp_path, "--json", *job, *flags]
        processes = [start_python(*command, "--process-id", i, env=with_devices(2)) for i in (0, 1)]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        return processes

    with ExitStack() as stack:
        processes = start(stack)
        wait_for((tmp_path / "metrics.csv").exists, *processes)
        processes[1].send_signal(signal.SIGKILL)
    assert not (tmp_path / "result.json").exists()
    with ExitStack() as stack:
        (results, errors), (silence, _) = (x.communicate() for x in start(stack, "--resume"))
    assert "Resuming after step" in errors, errors
    shared = assert_as_on_one_device(tmp_path)
    assert shared.config["device"].endswith("in 2 processes")
    assert json.loads(results) == shared.result and not silence


def test_without_a_job_to_join(script, photos):
    outside = {name: x for name, x in os.environ.items() if not name.startswith(("SLURM", "OMPI"))}
    done = python(script, "--data", photos, "--process-id", 0, env=outside)
    assert done.returncode == 2 and "--coordinator" in done.stderr


JOINING = """
import json, os, signal, sys, time
import jax
from imgcls_jax.runtime.job import Job
from imgcls_jax.runtime.process import prepare_process

Job(**json.loads(sys.argv[1])).join()
prepare_process()
names = "jax_cuda_visible_devices", "jax_enable_compilation_cache"
settings = [jax.config.values[name] for name in names]
print(json.dumps([*settings, jax.process_count(), os.environ["XLA_FLAGS"]]), flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize(
    ("launcher", "gpus"),
    [("by hand", ["0", "1"]), ("by hand, with GPUs chosen", ["all", "all"]), ("Slurm", ["0", "1"])],
)
def test_each_process_takes_its_own_gpu_compiles_alone_and_obeys_sigterm(launcher, gpus):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"

    def start(number):
        job, variables = {"coordinator": address, "processes": 2, "process_id": number}, {}
        if launcher == "Slurm":  # what srun sets for the manual's script, and a free port
            job = {"distributed": True}
            variables = {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": 2}
            variables |= {"SLURM_PROCID": number, "SLURM_LOCALID": number}
            variables |= {f"JAX_COORDINATOR_{x}": address for x in ("ADDRESS", "BIND_ADDRESS")}
        elif "chosen" in launcher:
            variables = {"CUDA_VISIBLE_DEVICES": number}
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        return start_python("-c", JOINING, json.dumps(job), env=variables)

    with ExitStack() as stack:
        processes = [stack.enter_context(start(number)) for number in (0, 1)]
        for process in processes:
            stack.callback(process.kill)
        for process, gpu in zip(processes, gpus, strict=True):
            visible, caches, count, flags = json.loads(process.stdout.readline())
            assert (visible, caches, count) == (gpu, False, 2) and "shard_autotuning=false" in flags
        processes[1].terminate()
        assert processes[1].wait(20) == -signal.SIGTERM
