"""The model's forward pass in training: its precision, randomness, buffers and sown values."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from imgcls_jax.data.batch import rescale
from imgcls_jax.layers import mode
from imgcls_jax.options import Precision
from imgcls_jax.runtime import devices
from imgcls_jax.training.routes import activation_dtype
from imgcls_jax.training.state import SOWN


class Forward:
    """The model, as an objective calls it: `logits, intermediates = forward(batch.images)`.

    Attributes:
        buffers: The model's collections other than its parameters, after the calls so far.
        sown_losses: The name and value of each `self.sow("losses", name, value)` so far.
        spare_key: A random key that no call uses.
    """

    def __init__(
        self,
        model: nn.Module,
        variables: dict[str, Any],
        key: PRNGKeyArray,
        pixel_range: tuple[float, float],
        precision: Precision,
    ) -> None:
        self._model, self._pixel_range, self._precision = model, pixel_range, precision
        self._params, self._key = variables["params"], key
        self.spare_key = jax.random.fold_in(key, 0)
        self.buffers = {name: x for name, x in variables.items() if name != "params"}
        self.sown_losses: list[tuple[str, Array]] = []

    def __call__(
        self, images: Float[Array, "n h w c"], *, params: Any = None
    ) -> tuple[Float[Array, "n classes"], dict[str, Any]]:
        """Run the model in training mode. Each call draws new dropout masks.

        Args:
            images: Pixels from 0 to 1, as in a batch.
            params: Other parameters than those in training, such as a mean teacher's. Such a call
                changes no buffer and adds no loss.

        Returns:
            The logits, and what the model gave to `self.sow("intermediates", name, value)`. A
            submodule's values have its path, as in "Block_0/features". All are float32.
        """
        variables = {"params": self._params if params is None else params, **self.buffers}
        pixels = rescale(images, self._pixel_range)
        logits, changed = apply_model(self._model, variables, pixels, self._key, self._precision)
        self._key = jax.random.fold_in(self._key, 1)
        losses, intermediates = (flatten_dict(_widened(changed.get(name, {}))) for name in SOWN)
        if params is None:
            self.buffers = {name: changed[name] for name in self.buffers}
            for path, values in losses.items():
                self.sown_losses += [(path[-1], value) for value in jax.tree.leaves(values)]
        last = {path: x[-1] if isinstance(x, tuple) else x for path, x in intermediates.items()}
        return _widened(logits), {"/".join(path): value for path, value in last.items()}


def apply_model(
    model: nn.Module, variables: dict[str, Any], pixels: Array, key: Array, precision: Precision
) -> tuple[Array, dict[str, Any]]:
    """The one call of a model with `train=True`. Returns the logits and the changed collections.

    An accelerator computes everything in bfloat16. A CPU gains only in matrix products, so there
    activations stay float32, and layers from plain linen do not change at all.
    """
    if activation_dtype(precision) == jnp.bfloat16:
        params, pixels = jax.tree.map(
            lambda x: x.astype(jnp.bfloat16), (variables["params"], pixels)
        )
        variables = variables | {"params": params}
    mutable = [name for name in (*variables, *SOWN) if name != "params"]
    with mode.bfloat16_products(devices.resolve_precision(precision) == "bfloat16"):
        # linen draws every random stream, "dropout" included, from this one.
        return model.apply(variables, pixels, train=True, rngs={"params": key}, mutable=mutable)  # type: ignore[return-value]


def _widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        is_narrow = getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return x.astype(jnp.float32) if is_narrow else x

    return jax.tree.map(widen, tree)
