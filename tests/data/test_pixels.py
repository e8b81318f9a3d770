"""Deep, many-banded, animated and flat images keep what is in them."""

import numpy as np
import pytest
from helpers import encode, noise, tiny_experiment, write, write_scans
from PIL import Image

from imgcls_jax import ReadOptions, UserError, evaluate, predict, run
from imgcls_jax.data.loading import load_dataset


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_data_set_has_one_scale_for_its_16_bit_files(tmp_path, bits, format):
    bright, dim = noise(6, 6) | 128, noise(6, 6) // 16
    for name, pixels in (("a/bright", bright), ("b/dim", dim)):
        write(tmp_path / name, encode(pixels.astype(np.uint16) << bits - 8, format))
    np.testing.assert_array_equal(load_dataset(tmp_path).images()[..., 0], [bright, dim])


@pytest.mark.slow
def test_predict_uses_the_runs_scale_even_for_one_dim_image(tmp_path, no_report):
    finished = run(tiny_experiment(write_scans(tmp_path / "scans"), epochs=1), tmp_path / "run")
    assert finished.config["preprocessing"]["bits"] == 12
    dim = noise(8, 8) // 8  # alone, it would pass for 10 bits
    paths = [
        write(tmp_path / f"{shift}.png", encode(dim.astype(kind) << shift))
        for kind, shift in ((np.uint8, 0), (np.uint16, 4), (np.uint16, 11))
    ]
    plain, deep = predict(finished, *paths[:2], top_k=2)
    assert (deep.labels, deep.confidences) == (plain.labels, plain.confidences)
    assert evaluate(finished).dataset.images().max() > 200
    with pytest.raises(UserError, match="uses 16 bits, where the training images use 12"):
        list(predict(finished, paths[2]))


@pytest.mark.parametrize("bands", [2, 4])
def test_an_arrays_last_band_is_a_channel(tmp_path, bands):
    images = noise(4, 6, 6, bands)
    images[..., -1] = 0
    np.savez(tmp_path / "a.npz", x=images, y=[0, 1, 0, 1])
    np.testing.assert_array_equal(load_dataset(tmp_path / "a.npz").images(), images)
    resized = load_dataset(tmp_path / "a.npz", size=3).images()
    expected = Image.fromarray(images[0, ..., 0]).resize((3, 3), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resized[0, ..., 0], expected)


def test_a_png_with_a_large_colour_profile_opens(tmp_path):
    write(tmp_path / "a/1.png", encode(noise(6, 6, 3), icc_profile=bytes(2_000_000)))
    np.testing.assert_array_equal(load_dataset(tmp_path).images()[0], noise(6, 6, 3))


def test_frames_that_are_not_used_are_counted_each_time(tmp_path, capsys):
    more = {"save_all": True, "append_images": [Image.fromarray(noise(6, 6, seed=1))]}
    for format in ("GIF", "TIFF", "MPO"):  # what follows a phone's JPEG is no frame
        write(tmp_path / f"a/{format}", encode(noise(6, 6), format, **more))
    for _ in range(2):
        load_dataset(tmp_path)
        assert "only the first frame of 2 files" in capsys.readouterr().err


def test_flat_rows_may_have_their_channels_first(tmp_path):
    smooth = [Image.fromarray(noise(2, 2, 3, seed=x)).resize((16, 16)) for x in range(4)]
    path, images = tmp_path / "a.npz", np.stack(smooth)
    np.savez(path, x=images.transpose(0, 3, 1, 2).reshape(4, -1), y=[0, 1, 0, 1])
    np.testing.assert_array_equal(load_dataset(path).images(), images)
    with pytest.raises(UserError, match="Give --raw-shape 3 16 16"):
        load_dataset(path, ReadOptions(raw_shape=(16, 16, 3)))
    found = load_dataset(path, ReadOptions(raw_shape=(3, 16, 16))).images()
    np.testing.assert_array_equal(found, images)
