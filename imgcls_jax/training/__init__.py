"""The train step, public for people who write their own loop, and the one loop over it."""

from imgcls_jax.batch import Batch, make_batch
from imgcls_jax.training.state import TrainState, create_state
from imgcls_jax.training.step import make_train_step

__all__ = ["Batch", "TrainState", "create_state", "make_batch", "make_train_step"]
