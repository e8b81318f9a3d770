"""Augmentations that move pixels."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

from imgcls_jax.data.batch import Batch

Fill = Literal["nearest", "constant", "reflect", "wrap"]  # "constant" is black
Image = Float[Array, "h w c"]


def flip(key: PRNGKeyArray, batch: Batch, *, alternate: bool = False) -> Batch:
    """Random horizontal flip: mirror half of the images.

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        alternate: Mirror each image in every second epoch, and not at random (Jordan, 2024,
            arXiv:2404.00498).

    Returns:
        The batch with new images.
    """
    if alternate:
        mirrored = (batch.indices + batch.epoch) % 2 == 1
    else:
        mirrored = jax.random.bernoulli(key, shape=batch.indices.shape)
    images = jnp.where(mirrored[:, None, None, None], batch.images[:, :, ::-1], batch.images)
    return batch.replace(images=images)


def padded_crop(
    key: PRNGKeyArray, batch: Batch, *, padding: int = 4, fill: Fill = "constant"
) -> Batch:
    """Random crop with padding: shift each image by whole pixels.

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        padding: The largest shift each way, in pixels.
        fill: What fills the border. "constant" is black.

    Returns:
        The batch with new images.
    """
    mode = {"nearest": "edge", "reflect": "symmetric"}.get(fill, fill)
    padded = jnp.pad(batch.images, ((0, 0), (padding,) * 2, (padding,) * 2, (0, 0)), mode)
    corners = jax.random.randint(key, (len(padded), 2), 0, 2 * padding + 1)

    def crop(image: Image, corner: Array) -> Image:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), batch.images.shape[1:])

    return batch.replace(images=jax.vmap(crop)(padded, corners))


def affine(
    key: PRNGKeyArray,
    batch: Batch,
    *,
    rotation: float = 0,
    shift: float = 0,
    shear: float = 0,
    zoom: float = 0,
    flip: bool = False,
    fill: Fill = "nearest",
) -> Batch:
    """Rotate, shift, shear and zoom in one resampling, as Keras's ImageDataGenerator does.

    Each amount is drawn uniformly, up to its limit in either direction.

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        rotation, shear: In degrees.
        shift: A fraction of each side.
        zoom: A fraction of the size. It is drawn for each axis.
        flip: Also mirror half of the images.
        fill: What fills the border. "constant" is black.

    Returns:
        The batch with new images.
    """
    sides = jnp.array(batch.images.shape[1:3])

    def transform(image: Image, draw: Float[Array, "7"]) -> Image:
        mirror = jnp.array([1, jnp.where(flip & (draw[6] < 0), -1, 1)])
        return affine_transform(
            image,
            rotation=rotation * draw[0],
            shear=shear * draw[1],
            shift=shift * draw[2:4] * sides,
            zoom=(1 + zoom * draw[4:6]) * mirror,
            fill=fill,
        )

    draws = jax.random.uniform(key, (len(batch.images), 7), minval=-1, maxval=1)
    return batch.replace(images=jax.vmap(transform)(batch.images, draws))


def random_resized_crop(
    key: PRNGKeyArray,
    batch: Batch,
    *,
    area: tuple[float, float] = (0.08, 1),
    aspect: float = 4 / 3,
) -> Batch:
    """Cut out a random box and enlarge it to the image's size (Szegedy et al., arXiv:1409.4842).

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        area: The smallest and largest fraction of the image that the box covers.
        aspect: The largest factor by which the box's aspect ratio differs from the image's.

    Returns:
        The batch with new images.
    """
    sides = jnp.array(batch.images.shape[1:3])

    def crop(image: Image, draw: Float[Array, "4"]) -> Image:
        size, offset = random_box(draw, area, aspect)
        shift = offset * sides
        return _resample(image, jnp.diag(size), shift, "nearest")

    draws = jax.random.uniform(key, (len(batch.images), 4))
    return batch.replace(images=jax.vmap(crop)(batch.images, draws))


def random_box(
    draw: Float[Array, "4"], area: tuple[float, float], aspect: float
) -> tuple[Float[Array, "2"], Float[Array, "2"]]:
    """The size of a box inside the image, and its offset from the centre, as fractions."""
    fraction = area[0] + (area[1] - area[0]) * draw[0]
    # A large box has less room to be out of shape and still fit.
    ratio = jnp.minimum(aspect, 1 / fraction) ** (2 * draw[1] - 1)
    size = jnp.sqrt(fraction * jnp.array([ratio, 1 / ratio]))
    return size, (draw[2:] - 0.5) * (1 - size)


def affine_transform(
    image: Image,
    *,
    rotation: Float[Array, ""],
    shear: Float[Array, ""],
    shift: Float[Array, "2"],
    zoom: Float[Array, "2"],
    fill: Fill,
) -> Image:
    """One image by given amounts: degrees, and pixels and factors for (rows, columns).

    The amounts move the sampling grid, so a zoom above 1 shrinks the picture and -1 mirrors it.
    """
    angle, slant = jnp.deg2rad(rotation), jnp.deg2rad(shear)
    rotate = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
    skew = jnp.array([[1, -jnp.sin(slant)], [0, jnp.cos(slant)]])
    dot = partial(jnp.dot, precision="highest")
    return _resample(image, dot(rotate, skew) * zoom[None], dot(rotate, shift), fill)


def _resample(image: Image, matrix: Array, shift: Array, fill: Fill) -> Image:
    """Bilinearly, from `matrix @ position + shift`, with positions measured from the centre."""
    height, width, _ = image.shape
    centre = (height - 1) / 2, (width - 1) / 2
    rows, columns = jnp.indices((height, width))
    source = [
        matrix[axis, 0] * (rows - centre[0])
        + matrix[axis, 1] * (columns - centre[1])
        + (shift[axis] + centre[axis])
        for axis in range(2)
    ]
    sample = partial(map_coordinates, coordinates=source, order=1, mode=fill)
    return jax.vmap(sample, in_axes=2, out_axes=2)(image)
