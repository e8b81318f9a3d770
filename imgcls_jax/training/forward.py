"""The model's forward pass in training: its precision, randomness, buffers and sown values."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float, PRNGKeyArray

from imgcls_jax.data.batch import rescale
from imgcls_jax.layers import mode
from imgcls_jax.options import Precision
from imgcls_jax.runtime import devices
from imgcls_jax.training.routes import activation_dtype
from imgcls_jax.training.sown import SOWN, sown_losses


class Forward:
    """The model, as an objective calls it: `logits, intermediates = forward(batch.images)`.

    Attributes:
        buffers: The model's collections other than its parameters, after the calls so far.
        sown_losses: The name and value of each `self.sow("losses", name, value)` so far.
        logged: Likewise, of each call of `log`.
    """

    def __init__(
        self,
        model: nn.Module,
        variables: dict[str, Any],
        key: PRNGKeyArray,
        pixel_range: tuple[float, float],
        precision: Precision,
    ) -> None:
        self._apply = partial(apply_model, model, precision=precision)
        self._params, self._pixel_range = variables["params"], pixel_range
        self._key, self._calls, self._trace = key, 0, get_opaque_trace_state()
        self.buffers = {name: x for name, x in variables.items() if name != "params"}
        self.sown_losses: list[tuple[str, Array]] = []
        self.logged: list[tuple[str, Array]] = []

    def __call__(
        self, images: Float[Array, "n h w c"], *, params: Any = None, train: bool = True
    ) -> tuple[Float[Array, "n classes"], dict[str, Any]]:
        """Run the model. Each call draws new dropout masks.

        A plain call also updates the buffers and adds the model's sown losses. One with either
        option does not, nor does one inside `jax.grad` or a `jax.lax` loop, as in an attack.

        Args:
            images: Pixels from 0 to 1, as in a batch.
            params: Other parameters than those in training, such as a mean teacher's.
            train: False turns dropout off, and uses BatchNorm's running averages.

        Returns:
            The logits, and what the model gave to `self.sow("intermediates", name, value)`. A
            submodule's values have its path, as in "Block_0/features". All are float32.
        """
        variables = {"params": self._params if params is None else params, **self.buffers}
        pixels = rescale(images, self._pixel_range)
        key = jax.random.fold_in(self._key, self._calls) if self._calls else self._key
        self._calls += 1
        logits, changed = self._apply(variables, pixels, key, train=train)
        losses, intermediates = (_widened(changed.get(name, {})) for name in SOWN)

        def with_more_images() -> Any:
            doubled = jnp.concatenate([pixels, pixels])
            return jax.eval_shape(self._apply, variables, doubled, key)[1]["losses"]

        if train and params is None and get_opaque_trace_state() == self._trace:
            self.buffers = {name: changed[name] for name in self.buffers}
            self.sown_losses += sown_losses(losses, with_more_images)
        named = flatten_dict(intermediates, sep="/").items()
        return _widened(logits), {name: x[-1] if isinstance(x, tuple) else x for name, x in named}

    def log(self, name: str, value: Array) -> None:
        """Give a value its own column in metrics.csv, without adding it to the loss.

        Args:
            name: The column is train_NAME.
            value: A scalar, or a value for each image.
        """
        self.logged.append((name, value))


def apply_model(
    model: nn.Module,
    variables: dict[str, Any],
    pixels: Array,
    key: Array,
    precision: Precision,
    train: bool = True,
) -> tuple[Array, dict[str, Any]]:
    """The one call of a model in training. Returns the logits and the changed collections.

    An accelerator computes everything in bfloat16. A CPU gains only in matrix products, so there
    activations stay float32, and layers from plain linen do not change at all.
    """
    if activation_dtype(precision) == jnp.bfloat16:
        params, pixels = jax.tree.map(
            lambda x: x.astype(jnp.bfloat16), (variables["params"], pixels)
        )
        variables = variables | {"params": params}
    mutable = [name for name in (*variables, *SOWN) if name != "params"]
    is_int8 = devices.resolve_precision(precision) == "int8"
    others = devices.resolve_precision("auto" if is_int8 else precision)
    with mode.int8_convolutions(is_int8), mode.bfloat16_products(others == "bfloat16"):
        # linen draws every random stream, "dropout" included, from this one.
        return model.apply(variables, pixels, train=train, rngs={"params": key}, mutable=mutable)  # type: ignore[return-value]


def _widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        is_narrow = getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return x.astype(jnp.float32) if is_narrow else x

    return jax.tree.map(widen, tree)
