import os
import socket
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest
from helpers import accelerator_route, tiny_experiment, write_photos
from hypothesis import settings

import imgcls_jax
from imgcls_jax.runtime.process import prepare_process

TESTS = Path(__file__).parent
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share a GPU
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_configure(config):
    if config.option.markexpr == "h100":  # load the CUDA compiler, but look for no card
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)
        config.option.dist = config.option.dist.replace("loadfile", "load")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test reads the user's data, writes in the checkout, or looks up another machine."""
    home = tmp_path_factory.mktemp("home")
    look_up = socket.getaddrinfo

    def loopback_only(host, *args, **options):
        assert host in ("127.0.0.1", "localhost"), f"a test tried to reach {host}"
        return look_up(host, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMGCLS_DATA", str(home / "data"))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("TFDS_DATA_DIR", str(home / "tfds"))
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("PYTHONPATH", f"{TESTS.parent}{os.pathsep}{TESTS}")
        patch.setattr(socket, "getaddrinfo", loopback_only)
        patch.chdir(home)
        prepare_process()
        yield


@pytest.fixture(params=["cpu", "accelerator on a cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def each_route(request):
    """Run a test on the CPU by both routes, and again on a GPU if there is one."""
    with ExitStack() as stack:
        stack.enter_context(jax.default_device(request.param.split()[-1]))
        if "accelerator" in request.param:
            stack.enter_context(accelerator_route())
        yield request.param


@pytest.fixture
def each_device(each_route):
    """`each_route`, without a GPU's TensorFloat-32, so that results can be compared closely."""
    with jax.default_matmul_precision("highest"):
        yield each_route


@pytest.fixture
def no_report(monkeypatch):
    """Figures take longer than a tiny run, and have tests of their own."""
    monkeypatch.setattr("imgcls_jax.reports.page.write_report", lambda *_: None)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def finished(photos, tmp_path_factory):
    """A run on `photos`, not to be changed."""
    return imgcls_jax.run(tiny_experiment(photos), tmp_path_factory.mktemp("runs") / "a run")
