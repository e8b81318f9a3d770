"""Drop-ins for linen's layers, with the same arguments, parameter names and results.

On a CPU they take faster routes, chosen by shape. On an accelerator only the gradient of pooling
differs from linen's. Inside `with layers.plain():` they are linen's own.
"""

from imgcls_jax.layers.conv import Conv
from imgcls_jax.layers.dense import Dense
from imgcls_jax.layers.mode import plain
from imgcls_jax.layers.norm import BatchNorm
from imgcls_jax.layers.pooling import max_pool

__all__ = ["BatchNorm", "Conv", "Dense", "max_pool", "plain"]
