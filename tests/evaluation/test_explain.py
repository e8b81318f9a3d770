"""Explanations and embeddings, from the run's folder alone."""

import csv
import io
import json
from functools import partial
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from helpers import COLOURS, encode, noise, tiny_experiment, write

from imgcls_jax import UserError, embed, explain, models, open_run, run
from imgcls_jax.cli import imgcls

VIT = partial(models.ViT, patch=4, width=32, depth=2, heads=2, class_token=False)


class Pooled(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        maps = nn.relu(nn.Conv(8, (3, 3))(images))
        self.sow("intermediates", "embedding", maps.max((1, 2)))
        return nn.jit(nn.Dense)(self.num_classes)(maps.max((1, 2)))


def write_spots(folder, count, seed, colours=COLOURS):
    """Grey noise with one coloured square, which gives the class. Returns the squares' corners."""
    random, corners = np.random.default_rng(seed), {}
    for number in range(count):
        name, (top, left) = list(colours)[number % len(colours)], random.integers(0, (20, 28))
        pixels = random.integers(90, 130, (24, 32, 1), np.uint8).repeat(3, axis=2)
        pixels[top : top + 4, left : left + 4] = colours[name]
        corners[write(folder / name / f"{number}.png", encode(pixels)).as_posix()] = top, left
    return corners


@pytest.mark.parametrize(("model", "rate"), [(Pooled, 0.05), (VIT, 0.003)])
@pytest.mark.slow
def test_the_evidence_lies_where_the_class_is(model, rate, tmp_path, no_report):
    # Without a plain class, a model may know one colour by the absence of the others.
    write_spots(tmp_path / "train", 320, seed=0, colours=COLOURS | {"plain": 110})
    experiment = tiny_experiment(tmp_path / "train", model=model, learning_rate=rate, epochs=25)
    stored = open_run(run(experiment, tmp_path / "run").folder)
    corners = write_spots(tmp_path / "new", 12, seed=1)
    found = list(explain(stored, tmp_path / "new"))
    assert len(found) == 12
    for each in found:
        assert each.label == Path(each.id).parent.name
        peak = np.argwhere(each.evidence == each.evidence.max()).mean(0)
        assert (
            np.abs(peak - 1.5 - corners[each.id]).max() <= 6
        )  # so the box there touches the square
    red = next(x for x in found if x.label == "red")
    (against,) = explain(stored, red.id, label="blue")
    assert against.evidence.flat[red.evidence.argmax()] < 0


@pytest.mark.slow
def test_an_embedding_is_the_last_layers_input(photos, tmp_path, no_report):
    stored, images = (
        run(tiny_experiment(photos, model=Pooled, epochs=1), tmp_path),
        noise(5, 8, 8, 3),
    )
    _, sown = Pooled(3).apply(stored.variables, images / 255, train=False, mutable="intermediates")
    np.testing.assert_allclose(
        stored.embeddings(images), sown["intermediates"]["embedding"][0], atol=1e-5
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_gives_embeddings_that_its_head_turns_into_its_logits(version):
    stored = open_run(Path(__file__).parents[1] / "run_folder" / f"format_{version}")
    images = noise(3, *stored.image_shape)
    (head,) = [
        layer
        for layer in stored.variables["params"].values()
        if np.shape(layer.get("kernel"))[1:] == (len(stored.class_names),)
    ]
    logits = stored.embeddings(images) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(logits, stored.logits(images), atol=1e-4)


def test_the_commands(finished, photos, tmp_path, capsys):
    paths = [str(x) for x in sorted(photos.glob("red/*"))[:2]]
    imgcls(["explain", str(finished.folder), *paths, "--out", str(tmp_path / "out")])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["id"], row["label"]) for row in rows] == [(path, "red") for path in paths]
    assert {Path(row["picture"]) for row in rows} == set((tmp_path / "out").glob("*.png"))

    expected = dict(embed(finished, *paths))
    imgcls(["embed", str(finished.folder), *paths])
    _, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    imgcls(["embed", str(finished.folder), *paths, "--json"])
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    for (id, *values), line in zip(rows, lines, strict=True):
        assert line == {"id": id, "embedding": list(map(float, values))}
        np.testing.assert_allclose(line["embedding"], expected[id], rtol=1e-6)
    with pytest.raises(UserError, match="no class 'pink'"):
        explain(finished, *paths, label="pink")
