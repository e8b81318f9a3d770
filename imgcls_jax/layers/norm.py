"""Batch normalisation with a hand-derived gradient, which reads the activations fewer times."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax.layers.mode import is_tuned_for_cpu, materialise

Rows = Float[Array, "rows channels"]
Channels = Float[Array, " channels"]


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, with the same arguments, variables and results, and faster."""

    @nn.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        if frozen or self.is_initializing() or mask is not None or not self._has_fast_route(x):
            return super().__call__(x, use_running_average, mask=mask)

        def parameter(name: str, absent: float) -> Channels:
            found: Array | None = self.get_variable("params", name)
            return jnp.full(x.shape[-1], absent) if found is None else nn.meta.unbox(found)

        rows = x.reshape(-1, x.shape[-1])
        y, mean, var = _normalize(rows, parameter("scale", 1), parameter("bias", 0), self.epsilon)
        for name, value in (("mean", mean), ("var", var)):
            old: Array = self.get_variable("batch_stats", name)
            new = self.momentum * old + (1 - self.momentum) * jax.lax.stop_gradient(value)
            self.put_variable("batch_stats", name, new)
        return y.reshape(x.shape)

    @nn.nowrap
    def _has_fast_route(self, x: Array) -> bool:
        usual = self.axis == -1 and self.axis_name is None and self.use_fast_variance
        return is_tuned_for_cpu() and usual and self.dtype is None and x.dtype == jnp.float32


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalize(
    x: Rows, scale: Channels, bias: Channels, epsilon: float
) -> tuple[Rows, Channels, Channels]:
    return _forward(x, scale, bias, epsilon)[0]


def _forward(x: Rows, scale: Channels, bias: Channels, epsilon: float) -> tuple[tuple, tuple]:
    x = materialise(x)
    mean = x.mean(0)
    var = jnp.maximum(0, jnp.square(x).mean(0) - jnp.square(mean))
    inverse_std = jax.lax.rsqrt(var + epsilon)
    y = (x - mean) * (inverse_std * scale) + bias
    return (y, mean, var), (x, mean, inverse_std, scale)


def _backward(epsilon: float, saved: tuple, gradients: tuple) -> tuple[Rows, Channels, Channels]:
    x, mean, inverse_std, scale = saved
    dy = materialise(gradients[0])  # the statistics only feed running averages
    dbias = dy.sum(0)
    dscale = ((dy * x).sum(0) - mean * dbias) * inverse_std
    dx = (dy - dbias / len(x) - (x - mean) * (inverse_std * dscale / len(x))) * (
        scale * inverse_std
    )
    return dx, dscale, dbias


_normalize.defvjp(_forward, _backward)
