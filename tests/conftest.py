import os
import socket
from pathlib import Path

import jax
import pytest
from helpers import tiny_experiment, write_photos
from hypothesis import settings

import imgcls_jax
from imgcls_jax.layers.process import prepare_process

TESTS = Path(__file__).parent
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share a GPU

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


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
        patch.setenv("TFDS_DATA_DIR", str(home / "tfds"))
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("PYTHONPATH", f"{TESTS.parent}{os.pathsep}{TESTS}")
        patch.setattr(socket, "getaddrinfo", loopback_only)
        patch.chdir(home)
        prepare_process()
        yield


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def each_device(request, monkeypatch):
    """Run a test on the CPU, and again on a GPU if there is one."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    with jax.default_device(request.param), jax.default_matmul_precision("highest"):
        yield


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
