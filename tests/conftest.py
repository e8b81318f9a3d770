import jax
import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def each_device(request, monkeypatch):
    """Run a test on the CPU, and again on a GPU if there is one."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    with jax.default_device(request.param), jax.default_matmul_precision("highest"):
        yield
