import colorsys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import noise
from scipy import ndimage

from imgcls_jax import augment
from imgcls_jax.augment.geometry import affine_transform
from imgcls_jax.augment.mixing import symmetric_beta
from imgcls_jax.training import make_batch

ALL = [
    augment.flip,
    augment.padded_crop,
    partial(augment.affine, rotation=30, shift=0.1, shear=5, zoom=0.1, flip=True),
    augment.random_resized_crop,
    augment.cutout,
    partial(augment.colour_jitter, hue=0.1),
    augment.mixup,
    augment.cutmix,
    augment.rand_augment,
    augment.trivial_augment,
    augment.random_erasing,
    augment.greyscale,
]


def apply(function, images, labels=None, seed=0, epoch=0):
    batch = make_batch(images, np.arange(len(images)) % 2 if labels is None else labels, 2)
    return jax.device_get(jax.jit(function)(jax.random.key(seed), batch.replace(epoch=epoch)))


def copies(image, count=200):
    return np.repeat(image[None], count, 0)


@pytest.mark.parametrize(
    ("fill", "mode"),
    [("nearest",) * 2, ("constant", "grid-constant"), ("reflect",) * 2, ("wrap", "grid-wrap")],
)
@pytest.mark.parametrize(
    ("rotation", "shear", "shift", "zoom"),
    [(25, 0, (0, 0), (1, 1)), (-70, 12, (1.5, -2.25), (0.8, 1.3)), (10, -3, (4, 0), (1.1, -1))],
)
def test_affine_against_scipy(fill, mode, rotation, shear, shift, zoom):
    image = noise(9, 12, 2) / 255
    a, s, centre = np.deg2rad(rotation), np.deg2rad(shear), (4, 5.5)

    def move(rows, columns):
        return np.array([[1, 0, rows], [0, 1, columns], [0, 0, 1]])

    turn = np.array([[np.cos(a), -np.sin(a), 0], [np.sin(a), np.cos(a), 0], [0, 0, 1]])
    skew = np.array([[1, -np.sin(s), 0], [0, np.cos(s), 0], [0, 0, 1]])
    matrix = move(*centre) @ turn @ move(*shift) @ skew @ np.diag([*zoom, 1]) @ move(-4, -5.5)
    planes = [ndimage.affine_transform(image[..., c], matrix, order=1, mode=mode) for c in (0, 1)]
    amounts = {
        "rotation": rotation,
        "shear": shear,
        "shift": np.array(shift),
        "zoom": np.array(zoom),
    }
    ours = jax.jit(affine_transform, static_argnames="fill")(image, **amounts, fill=fill)
    np.testing.assert_allclose(ours, np.dstack(planes), atol=1e-5)


@pytest.mark.parametrize("function", ALL)
def test_each_draws_for_every_image_and_only_from_its_key(function):
    images = np.tile(noise(2, 8, 10, 3), (16, 1, 1, 1))
    first, again, other = (apply(function, images, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.images, again.images)
    assert not np.array_equal(first.images, other.images)
    assert len(np.unique(first.images[::2], axis=0)) > 1
    assert first.images.shape == images.shape
    assert first.images.min() >= 0 and first.images.max() <= 1 + 1e-6
    np.testing.assert_allclose(first.labels.sum(1), 1, atol=1e-6)


@pytest.mark.slow
def test_all_compose_and_take_grey_images():
    assert apply(augment.compose(*ALL), noise(4, 8, 8, 1)).images.shape == (4, 8, 8, 1)


def test_composed_parts_have_their_own_keys():
    twice = apply(augment.compose(augment.flip, augment.flip), copies(noise(2, 2, 1)))
    assert len(np.unique(twice.images, axis=0)) == 2


def test_affine_shifts_reach_but_never_pass_their_limit():
    dot = np.zeros((21, 41, 1), np.uint8)
    dot[10, 20] = 255
    moved = apply(partial(augment.affine, shift=0.2), copies(dot)).images[..., 0]
    offsets = np.array([ndimage.center_of_mass(image) for image in moved]) - (10, 20)
    for reach in (offsets.max(0), -offsets.min(0)):
        assert ((reach / (21, 41) > 0.18) & (reach / (21, 41) < 0.2001)).all()


def test_alternating_flips_show_both_sides_in_two_epochs():
    images = noise(6, 2, 3, 1)
    a, b = (apply(partial(augment.flip, alternate=True), images, epoch=e).images for e in (0, 1))
    np.testing.assert_array_equal(a, b[:, :, ::-1])


def test_padded_crops_are_all_the_windows_of_the_padded_image():
    image = noise(4, 5, 1)
    crops = apply(partial(augment.padded_crop, padding=1), copies(image)).images
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    expected = {padded[i : i + 4, j : j + 5].tobytes() for i in range(3) for j in range(3)}
    assert {np.rint(crop * 255).astype(np.uint8).tobytes() for crop in crops} == expected


def test_resized_crops_keep_to_their_area_and_shape():
    ramps = (np.indices((64, 64)).transpose(1, 2, 0) * 4).astype(np.uint8)
    crops = apply(partial(augment.random_resized_crop, area=(0.25, 0.9)), copies(ramps)).images
    zoom = (crops[:, 48, 48] - crops[:, 16, 16]) * 255 / 4 / 32
    assert 0.249 < zoom.prod(1).min() < 0.28 and 0.87 < zoom.prod(1).max() < 0.901
    assert np.abs(np.log(zoom[:, 0] / zoom[:, 1])).max() <= np.log(4 / 3) + 1e-3
    assert (np.diff(crops[:, :, 0, 0]) > 0).all()  # a box outside the image would repeat its edge


def test_cutout_paints_one_box():
    images = apply(augment.cutout, copies(np.zeros((8, 12, 1), np.uint8))).images[..., 0] == 0.5
    heights, widths = images.any(2).sum(1), images.any(1).sum(1)
    np.testing.assert_array_equal(images.sum((1, 2)), heights * widths)
    assert (heights.max(), widths.max()) == (4, 6)


@pytest.mark.parametrize("function", [augment.mixup, augment.cutmix])
def test_labels_are_mixed_as_the_pixels_are(function):
    labels = np.arange(64) % 2
    black_or_white = np.broadcast_to(labels[:, None, None, None] * 255, (64, 7, 9, 1))
    mixed = apply(function, black_or_white.astype(np.uint8), labels)
    np.testing.assert_allclose(mixed.images.mean((1, 2, 3)), mixed.labels[:, 1], atol=1e-6)
    assert (mixed.labels.max(1) < 0.9).any()


def test_colour_jitter_changes_only_what_is_asked():
    image = np.array([[[150, 100, 100], [60, 60, 60]]], np.uint8)

    def jitter(**limit):
        limits = {"brightness": 0, "contrast": 0, "saturation": 0} | limit
        return apply(partial(augment.colour_jitter, **limits), copies(image)).images[:, 0] * 255

    factors = jitter(brightness=0.5) / image
    assert np.ptp(factors, axis=(1, 2)).max() < 1e-5 and 0.5 <= factors.min() < 0.55
    luma = jnp.array([0.299, 0.587, 0.114])
    np.testing.assert_allclose(jitter(saturation=0.5) @ luma - image @ luma, 0, atol=0.1)
    np.testing.assert_allclose(
        (jitter(contrast=0.5) @ luma).mean(1), (image @ luma).mean(), atol=0.1
    )
    hues = np.array([colorsys.rgb_to_hsv(*pixel)[0] for pixel in jitter(hue=1 / 6)[:, 0]])
    assert 0.15 < np.abs((hues + 0.5) % 1 - 0.5).max() <= 1 / 6 + 1e-3


def test_rotation_spans_its_limit_in_degrees():
    image = np.zeros((41, 41, 1), np.uint8)
    image[19:22, 35:38] = 255
    images = apply(partial(augment.affine, rotation=30), copies(image)).images[..., 0]
    rows, columns = np.transpose([ndimage.center_of_mass(x) for x in images]) - 20
    angles = np.rad2deg(np.arctan2(rows, columns))
    assert (angles.min(), angles.max()) == pytest.approx((-30, 30), abs=1.5)


@pytest.mark.parametrize("alpha", [0.1, 0.2, 0.5, 1, 8])
def test_the_share_of_a_mix_has_the_beta_distribution_and_needs_no_loop(alpha):
    draws = symmetric_beta(jax.random.key(0), alpha, 1_000_000)
    points = np.array([1e-4, 0.01, *np.linspace(0.05, 0.95, 19), 0.99, 1 - 1e-4])
    below = np.mean(np.asarray(draws)[:, None] < points, axis=0)
    np.testing.assert_allclose(below, scipy.special.betainc(alpha, alpha, points), atol=0.002)
    assert draws.min() >= 0 and draws.max() <= 1
    batch = make_batch(noise(4, 4, 4, 1), np.arange(4), 4)
    for mix in (augment.mixup, augment.cutmix):
        assert "while" not in str(jax.make_jaxpr(mix)(jax.random.key(0), batch))
