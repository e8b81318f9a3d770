"""Image classification in pure JAX. Declare an `Experiment`, then `run` it or hand it to `main`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from imgcls_jax.cli.train import main, main_comparison
    from imgcls_jax.comparison import compare
    from imgcls_jax.errors import UserError
    from imgcls_jax.evaluation.evaluate import evaluate
    from imgcls_jax.evaluation.predict import predict
    from imgcls_jax.experiment import Experiment
    from imgcls_jax.options import ReadOptions
    from imgcls_jax.reports.comparing import comparison_text
    from imgcls_jax.running.runner import run
    from imgcls_jax.store.reuse import export, start_from
    from imgcls_jax.store.run import Run, open_run

__all__ = [
    "Experiment",
    "ReadOptions",
    "Run",
    "UserError",
    "compare",
    "comparison_text",
    "evaluate",
    "export",
    "main",
    "main_comparison",
    "open_run",
    "predict",
    "run",
    "start_from",
]

_HOMES = {
    "Experiment": "experiment",
    "ReadOptions": "options",
    "Run": "store.run",
    "UserError": "errors",
    "compare": "comparison",
    "comparison_text": "reports.comparing",
    "evaluate": "evaluation.evaluate",
    "export": "store.reuse",
    "main": "cli.train",
    "main_comparison": "cli.train",
    "open_run": "store.run",
    "predict": "evaluation.predict",
    "run": "running.runner",
    "start_from": "store.reuse",
}
_PARTS = ("augment", "layers", "losses", "models", "optimizers", "schedules", "training")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `imgcls --help` and the data commands never wait for JAX."""
    if name in _PARTS:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """For completion in a notebook."""
    return [*_HOMES, *_PARTS]
