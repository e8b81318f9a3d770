import numpy as np
import pytest
from helpers import tiny_experiment, write, write_photos
from hypothesis import given
from hypothesis import strategies as st

from imgcls_jax import UserError
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.sampling import in_proportion
from imgcls_jax.data.splitting import split


@given(st.lists(st.integers(10, 200), min_size=2, max_size=6), st.floats(0.05, 0.5), st.integers(0))
def test_a_stratified_choice_keeps_the_proportions(sizes, fraction, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    count = round(fraction * len(labels))
    chosen = in_proportion(labels, np.random.default_rng(seed).permutation(len(labels)))[:count]
    assert len(set(chosen)) == count
    expected = np.array(sizes) * count / len(labels)
    found = np.bincount(labels[chosen], minlength=len(sizes))
    assert np.abs(found - expected).max() <= len(sizes) / 2


def test_rare_classes_stay_in_training(tmp_path):
    write_photos(tmp_path, each=50)
    write_photos(tmp_path, each=1, colours={"rare": (99, 99, 99)})
    for options in ({"validation": 0.9}, {"train_size": 4}):
        assert split(load_dataset(tmp_path), **options).train.class_counts()["rare"] == 1


def test_the_seed_moves_validation_but_never_the_test_set(photos):
    a, again, b = (split(load_dataset(photos), seed=seed) for seed in (0, 0, 1))
    assert a.record() == again.record()
    assert set(a.validation.ids) != set(b.validation.ids)
    assert a.test.ids.tolist() == b.test.ids.tolist()
    assert np.bincount(a.test.labels).tolist() == [4, 4, 4]
    assert sorted([*a.train.ids, *a.validation.ids, *a.test.ids]) == sorted(
        load_dataset(photos).ids
    )


def test_train_size_and_no_validation(photos):
    assert np.bincount(split(load_dataset(photos), train_size=9).train.labels).tolist() == [3] * 3
    everything = split(load_dataset(photos), validation=0)
    assert (len(everything.train), len(everything.validation)) == (48, 0)
    with pytest.raises(UserError, match=r"from 3, .* to 43"):
        split(load_dataset(photos), train_size=44)


def test_copies_of_an_image_are_never_on_both_sides(tmp_path):
    for path in list(write_photos(tmp_path, each=10).rglob("*.png")):
        write(path.with_stem(f"{path.stem} copy"), path.read_bytes())
    parts = [set(part.digests) for part in split(load_dataset(tmp_path)).parts.values()]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 30


def test_no_validation_also_trains_on_the_datas_own_validation_images(tmp_path):
    for seed, name in enumerate(("train", "val", "test")):
        write_photos(tmp_path / name, each=2, seed=seed)
    splits = split(load_dataset(tmp_path), validation=0)
    assert [len(part) for part in splits.parts.values()] == [12, 0, 6]


def test_an_experiment_splits_by_its_own_seed_and_skips_nothing_unasked(tmp_path):
    write_photos(tmp_path)
    splits = tiny_experiment(tmp_path, seed=7).load_splits()
    assert splits.record() == split(load_dataset(tmp_path), seed=7).record()
    assert splits.origin == split(load_dataset(tmp_path), seed=8).origin
    write(tmp_path / "red/bad.png", b"")
    with pytest.raises(UserError, match="--skip-bad"):
        tiny_experiment(tmp_path).load_splits()
