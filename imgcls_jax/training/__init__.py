"""Training. Read step.py, which takes the gradient, and fit.py, which loops over the epochs.

The other files serve those two. The names below are for people who write their own loop.
"""

from imgcls_jax.data.batch import Batch, make_batch
from imgcls_jax.training.forward import Forward
from imgcls_jax.training.state import TrainState, create_state
from imgcls_jax.training.step import Context, make_train_step

__all__ = [
    "Batch",
    "Context",
    "Forward",
    "TrainState",
    "create_state",
    "make_batch",
    "make_train_step",
]
