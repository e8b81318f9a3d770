"""The operations of RandAugment and TrivialAugment, and the changes of colour."""

from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest
from helpers import noise
from PIL import Image, ImageEnhance, ImageOps

from imgcls_jax import UserError, augment
from imgcls_jax.augment import policies
from imgcls_jax.augment.operations import apply_operation
from imgcls_jax.training import make_batch

KEY = jax.random.key(0)
compiled = jax.jit(apply_operation)


def moved(image, *matrix):
    return image.transform(image.size, Image.AFFINE, matrix, fillcolor="grey")


PILLOW = {
    "shear_x": (lambda x, a: moved(x, 1, a, 0, 0, 1, 0), (-0.987, 0.093)),
    "shear_y": (lambda x, a: moved(x, 1, 0, 0, a, 1, 0), (-0.293, 0.987)),
    "translate_x": (lambda x, a: moved(x, 1, 0, a, 0, 1, 0), (-4, 32)),
    "translate_y": (lambda x, a: moved(x, 1, 0, 0, 0, 1, a), (-32, 5)),
    "rotate": (lambda x, a: x.rotate(a, fillcolor="grey"), (-131, 9)),
    "brightness": (lambda x, a: ImageEnhance.Brightness(x).enhance(1 + a), (-0.99, 0.9)),
    "colour": (lambda x, a: ImageEnhance.Color(x).enhance(1 + a), (-0.99, 0.9)),
    "contrast": (lambda x, a: ImageEnhance.Contrast(x).enhance(1 + a), (-0.99, 0.9)),
    "sharpness": (lambda x, a: ImageEnhance.Sharpness(x).enhance(1 + a), (-0.99, 0.9)),
    "posterize": (lambda x, a: ImageOps.posterize(x, 8 - a), (1, 6)),
    "solarize": (lambda x, a: ImageOps.solarize(x, 256 * (1 - a)), (0.3, 1)),
    "autocontrast": (lambda x, _: ImageOps.autocontrast(x), (1,)),
    "equalize": (lambda x, _: ImageOps.equalize(x), (1,)),
}
LEVELS_OFF = dict.fromkeys(("brightness", "colour", "contrast", "sharpness"), 1.5) | {
    "autocontrast": 1.01  # Pillow rounds down, and rounds the image that it blends with
}


@pytest.mark.parametrize("shape", [(24, 37, 3), (28, 28, 1), (2, 5, 3)])
@pytest.mark.parametrize("name", PILLOW)
def test_an_operation_is_pillows(name, shape):
    pillow, amounts = PILLOW[name]
    skewed = (noise(*shape).astype(int) ** 2 // 300 + 20).astype(np.uint8)
    for pixels in (noise(*shape), skewed, np.full(shape, 77, np.uint8)):
        for amount in amounts:
            expected = np.asarray(pillow(Image.fromarray(pixels.squeeze()), amount)).reshape(shape)
            found = compiled(pixels / 255, **dict.fromkeys(PILLOW, 0.0) | {name: float(amount)})
            is_off = np.abs(255 * found - expected) > LEVELS_OFF.get(name, 1e-3)
            # Pillow places pixels in fixed point, so one that is just on an edge can differ.
            assert is_off.mean() <= (0.005 if name == "rotate" else 0)


def drawn(policy, monkeypatch, count=2800):
    """The amounts that the policy gives each image, written into its pixels."""

    def reveal(image, **amounts):
        row = jax.numpy.array([amounts[name] for name in PILLOW])
        return image + jax.numpy.pad(row, (0, 33 - len(row)))[None, :, None]

    monkeypatch.setattr(policies, "apply_operation", reveal)
    batch = make_batch(np.zeros((count, 20, 33, 1), np.uint8), np.zeros(count, int), 2)
    return np.asarray(policy(KEY, batch).images[:, 0, : len(PILLOW), 0])


def test_rand_augment_draws_operations_evenly_at_its_magnitude(monkeypatch):
    amounts = drawn(partial(augment.rand_augment, operations=1, magnitude=15), monkeypatch)
    counts = Counter(tuple(np.flatnonzero(row)) for row in amounts)
    assert len(counts) == 14 and 150 < min(counts.values()) < max(counts.values()) < 250
    signed = [0.15, 0.15, 7, 4, 15, 0.45, 0.45, 0.45, 0.45]
    np.testing.assert_allclose(amounts.max(0), [*signed, 2, 0.5, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(-amounts.min(0), [*signed, 0, 0, 0, 0], rtol=1e-6)
    assert np.count_nonzero(drawn(augment.rand_augment, monkeypatch), axis=1).max() == 2
    with pytest.raises(UserError, match="from 0 to 30"):
        drawn(partial(augment.rand_augment, magnitude=31), monkeypatch)


def test_trivial_augment_draws_one_operation_at_any_strength(monkeypatch):
    amounts = drawn(augment.trivial_augment, monkeypatch, count=8000)
    assert np.count_nonzero(amounts, axis=1).max() == 1
    limits = [0.99, 0.99, 32, 32, 135, 0.99, 0.99, 0.99, 0.99, 6, 1, 1, 1]
    np.testing.assert_allclose(np.abs(amounts).max(0), limits, rtol=1e-6)
    assert len(np.unique(np.abs(amounts[:, 4]))) == 31


def batch_of(pixels, count):
    return make_batch(np.repeat(pixels[None], count, 0), np.zeros(count, int), 2)


@pytest.mark.parametrize(
    ("place", "name", "theirs"),
    [(0, "brightness", "brightness"), (1, "contrast", "contrast"), (2, "saturation", "colour")],
)
def test_colour_jitter_is_pillows(place, name, theirs):
    pixels, limits = noise(6, 7, 3), {"brightness": 0, "contrast": 0, "saturation": 0, name: 0.8}
    found = augment.colour_jitter(KEY, batch_of(pixels, 4), **limits).images
    draws = jax.random.uniform(KEY, (4, 4), minval=-1, maxval=1)[place]
    expected = [PILLOW[theirs][0](Image.fromarray(pixels), 0.8 * float(x)) for x in draws]
    np.testing.assert_allclose(255 * found, np.array(expected), atol=1.5)


def test_greyscale_is_pillows():
    pixels = noise(3, 4, 3)
    found = 255 * np.asarray(augment.greyscale(KEY, batch_of(pixels, 500)).images)
    is_changed = np.abs(found - pixels).max((1, 2, 3)) > 1
    grey = np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))
    assert np.abs(found[is_changed] - grey).max() < 0.51 and 0.15 < is_changed.mean() < 0.25


def test_random_erasing_fills_one_whole_box_with_noise():
    batch = batch_of(np.zeros((60, 80, 1), np.uint8), 400)
    found = np.asarray(augment.random_erasing(KEY, batch.replace(images=batch.images - 1)).images)
    erased = found[..., 0] >= 0
    heights, widths = erased.any(2).sum(1) / 60, erased.any(1).sum(1) / 80
    np.testing.assert_allclose(erased.mean((1, 2)), heights * widths)
    areas, ratios = (heights * widths)[heights > 0], heights[heights > 0] / widths[heights > 0]
    assert 170 < len(areas) < 230
    assert (areas.min(), areas.max()) == pytest.approx((0.02, 0.4), abs=0.012)
    assert 2.5 < np.maximum(ratios, 1 / ratios).max() < 3.7
    assert found[found >= 0].std() == pytest.approx(12**-0.5, abs=0.01)
