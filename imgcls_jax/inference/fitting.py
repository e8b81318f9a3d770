"""Resizing on the device, as `data/decode.py` does with Pillow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from imgcls_jax.options import Fit


def fitted(
    pixels: Float[Array, "n h w c"], shape: tuple[int, int, int], fit: Fit
) -> UInt8[Array, "n height width c"]:
    """`pixels` run from 0 to 255. Their sides may be symbolic, as they are in an export."""
    whole = pixels.shape[0], *shape
    if fit == "stretch":
        resized = jax.image.resize(pixels, whole, "bilinear")
    else:
        given, wanted = jnp.array(pixels.shape[1:3], jnp.float32), jnp.array(shape[:2], jnp.float32)
        if fit == "crop":
            sides = given * (wanted / given).max()
            corner = (wanted - sides) / 2
        else:  # onto whole pixels
            sides = jnp.maximum(jnp.round(given * (wanted / given).min()), 1)
            corner = (wanted - sides) // 2
        resized = jax.image.scale_and_translate(
            pixels, whole, (1, 2), sides / given, corner, "bilinear"
        )
    return jnp.round(resized).clip(0, 255).astype(jnp.uint8)
