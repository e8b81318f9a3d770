"""Pillow's operations on one image, in JAX. Inside this file, pixels run from 0 to 255."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax.augment.colour import luma
from imgcls_jax.layers.mode import materialise

GREY = 128  # fills what a shear, shift or rotation uncovers

Image = Float[Array, "h w c"]
Amount = float | Array


def apply_operation(
    image: Image,
    *,
    shear_x: Amount = 0,
    shear_y: Amount = 0,
    translate_x: Amount = 0,
    translate_y: Amount = 0,
    rotate: Amount = 0,
    brightness: Amount = 0,
    colour: Amount = 0,
    contrast: Amount = 0,
    sharpness: Amount = 0,
    posterize: Amount = 0,
    solarize: Amount = 0,
    autocontrast: Amount = 0,
    equalize: Amount = 0,
) -> Image:
    """Apply the one operation whose amount is not 0, to pixels from 0 to 1.

    Translations are in pixels and `rotate` in degrees. The four of ImageEnhance take its factor
    minus 1. `posterize` is the bits to drop, and `solarize` the share of the levels to invert.
    """
    x = materialise(jnp.round(255 * image).clip(0, 255))
    grey = luma(x)
    # Each enhancement moves away from a plainer image: black, grey, the mean, or a blurred one.
    y = x + brightness * x + colour * (x - grey) + contrast * (x - grey.mean())
    y += sharpness * (x - _smooth(x))
    y -= x.astype(jnp.int32) & ((1 << jnp.int32(posterize)) - 1)
    y = jnp.where(x >= 256 * (1 - solarize), 255 - x, y)
    y = jnp.where(autocontrast, _autocontrast(x), y)
    y = jnp.where(equalize, _equalize(x), y)
    y = materialise(y.clip(0, 255))
    return _warp(y, (shear_x, shear_y), (translate_x, translate_y), rotate) / 255


def _smooth(x: Image) -> Image:
    """ImageFilter.SMOOTH, which leaves the border as it is."""
    if min(x.shape[:2]) < 3:
        return x
    rows = x[:-2] + x[1:-1] + x[2:]
    change = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - 9 * x[1:-1, 1:-1]) / 13
    return x + jnp.pad(change, ((1, 1), (1, 1), (0, 0)))


def _autocontrast(x: Image) -> Image:
    low, high = x.min((0, 1), keepdims=True), x.max((0, 1), keepdims=True)
    return jnp.where(high > low, (x - low) * (255 / jnp.maximum(high - low, 1)), x)


def _equalize(x: Image) -> Image:
    places = 256 * jnp.arange(x.shape[2])[None, None] + x.astype(jnp.int32)
    counts = jnp.zeros(256 * x.shape[2], jnp.int32).at[places].add(1).reshape(-1, 256)
    darker = counts.cumsum(1) - counts
    step = jnp.max(darker * (counts > 0), 1, keepdims=True) // 255  # without the brightest level
    table = jnp.where(step, (darker + step // 2) // jnp.maximum(step, 1), jnp.arange(256)[None])
    return table.ravel()[places].astype(x.dtype)


def _warp(x: Image, shear: tuple, shift: tuple, degrees: Amount) -> Image:
    """By the nearest pixel. A shear keeps the top left corner in place, a rotation the centre."""
    height, width, _ = x.shape
    rows, columns = jnp.indices((height, width)) + 0.5
    down, across = rows - height / 2, columns - width / 2
    cos, sin = jnp.cos(jnp.deg2rad(degrees)), jnp.sin(jnp.deg2rad(degrees))
    column = width / 2 + cos * across - sin * down + shear[0] * rows + shift[0]
    row = height / 2 + sin * across + cos * down + shear[1] * columns + shift[1]
    is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    found = x.at[row.astype(jnp.int32), column.astype(jnp.int32)].get(mode="clip")
    return jnp.where(is_inside[..., None], found, GREY)
