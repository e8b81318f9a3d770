"""A network for a small budget of parameters, which shares its largest weights between blocks."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.errors import UserError

EPSILON = 1e-5


class TinyNet(nn.Module):
    """Residual blocks at a half, a quarter and an eighth of the image's size.

    Each block has a depthwise convolution, a BatchNorm and a gain of its own, which are cheap. Its
    two-layer channel mixer is not, so all blocks of one width share theirs. The wide mixer takes
    all the parameters that are left. Give the experiment `finalize=models.fold_norms`.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        numbers: The largest number of parameters, once BatchNorm is folded.
        width: The channels of the first stage. The others have twice as many.
        hidden: The hidden channels of the first stage's mixer.
        depths: The number of blocks in each stage.
        folded: Leave out BatchNorm. `fold_norms` sets this.
    """

    num_classes: int
    numbers: int = 32_768
    width: int = 32
    hidden: int = 80
    depths: tuple[int, ...] = (3, 4, 2)
    folded: bool = False

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        def conv(name: str, x: Array, width: int, groups: int = 1) -> Array:
            options: Any = {"feature_group_count": groups, "use_bias": self.folded}
            return layers.Conv(width, (3, 3), name=name, **options)(x)

        def norm(name: str, x: Array, **options: Any) -> Array:
            if self.folded:
                return x
            return layers.BatchNorm(not train, epsilon=EPSILON, name=f"{name}_norm", **options)(x)

        def mixer(name: str, hidden: int, width: int) -> nn.Sequential:
            up = layers.Conv(hidden, (1, 1), name=f"{name}_up")
            down = layers.Conv(width, (1, 1), use_bias=False, name=f"{name}_down")
            return nn.Sequential([up, nn.gelu, down])

        wide_hidden, features = self._sizes(images.shape[-1])
        narrow = mixer("narrow", self.hidden, self.width)
        wide = mixer("wide", wide_hidden, 2 * self.width)
        # The norm comes after the pooling, where it is a quarter of the work. It has no scale,
        # since a negative one could not be folded through a maximum.
        x = norm("stem", _max_pool(conv("stem", images, self.width)), use_scale=False)
        for stage, depth in enumerate(self.depths):
            if stage == 1:  # twice the width, for no parameters
                x = jnp.concatenate([_max_pool(x), _mean_pool(x)], axis=-1)
            elif stage:
                x = _max_pool(x)
            for block in range(depth):
                name, width = f"depthwise{stage}_{block}", x.shape[-1]
                mixed = (wide if stage else narrow)(norm(name, conv(name, x, width, groups=width)))
                gain = self.param(f"gain{stage}_{block}", nn.initializers.constant(0.3), (width,))
                x = x + gain * mixed
        x = norm("head", x[..., :features].mean((1, 2)), use_scale=False, use_bias=False)
        return layers.Dense(self.num_classes, name="head")(x)

    @nn.nowrap
    def _sizes(self, channels: int) -> tuple[int, int]:
        """The wide mixer's hidden width, and how many channels the head can afford to read."""
        width, first, *others = self.width, *self.depths
        features = min(2 * width, self.numbers // 4 // self.num_classes - 1)
        stem, head = (9 * channels + 1) * width, (features + 1) * self.num_classes
        blocks = (9 + 1 + 1) * width * (first + 2 * sum(others))
        left = self.numbers - stem - blocks - (2 * width + 1) * self.hidden - head
        hidden = left // (4 * width + 1) // 8 * 8  # matrix products are faster in whole vectors
        if min(features, hidden) < 2:
            raise UserError(
                f"{self.numbers:,} parameters are too few for this TinyNet and "
                f"{self.num_classes:,} classes. Give it more."
            )
        return hidden, features


def fold_norms(model: nn.Module, variables: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """A `finalize` for TinyNet: fold each BatchNorm into the layer that it is named after.

    Args:
        model, variables: The network as it is trained.

    Returns:
        A model and variables that give the same logits with fewer parameters.
    """
    params = dict(variables["params"])
    for norm_name, statistics in variables["batch_stats"].items():
        name, affine = norm_name.removesuffix("_norm"), params.pop(norm_name, {})
        scale = affine.get("scale", 1) / jnp.sqrt(statistics["var"] + EPSILON)
        shift = affine.get("bias", 0) - statistics["mean"] * scale
        kernel = params[name]["kernel"]
        if name == "head":  # the one norm that comes before its layer
            bias = params[name]["bias"] + jnp.sum(shift[:, None] * kernel, axis=0)
            params[name] = {"kernel": scale[:, None] * kernel, "bias": bias}
        else:
            params[name] = {"kernel": kernel * scale, "bias": shift}
    return model.clone(folded=True), {"params": params}


def _max_pool(x: Array) -> Array:
    return layers.max_pool(x, (2, 2), strides=(2, 2))


def _mean_pool(x: Array) -> Array:
    """As `nn.avg_pool`, whose gradient is slow on a CPU."""
    count, height, width, channels = x.shape
    whole = x[:, : height - height % 2, : width - width % 2]
    return whole.reshape(count, height // 2, 2, width // 2, 2, channels).mean((2, 4))
