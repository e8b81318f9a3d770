"""Runs side by side, ranked by validation accuracy. Test figures are shown, and decide nothing."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict

from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.significance import p_value, summarise
from imgcls_jax.reports import notebook
from imgcls_jax.reports.series_figures import comparison
from imgcls_jax.run_folder.checkpoints import Progress
from imgcls_jax.run_folder.config import BOOKKEEPING, all_settings
from imgcls_jax.run_folder.reading import (
    CONFIG,
    METRICS,
    RESULT,
    read_config,
    read_result,
    read_split,
    read_trained,
    runs_inside,
)
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime import files, outputs

NO_TRAITS = ("seed", "fold", *BOOKKEEPING)


class Comparison(TypedDict):
    groups: list[dict[str, Any]]
    cautions: list[str]


class Shown(dict[str, Any]):
    """A comparison, which a notebook shows as a table and a figure."""

    histories: list  # of each run of each group

    def _repr_html_(self) -> str:
        return notebook.of_comparison(self, self.histories)


@dataclass(frozen=True)
class Entry:
    folder: Path
    config: dict[str, Any]
    progress: Progress
    result: dict[str, Any]  # empty until the run has finished
    images: dict[str, int]  # a hash of each split's

    @property
    def repeat(self) -> str:
        return str([self.config["settings"].get(name) for name in ("seed", "fold")])


def compare(*folders: Run | str | Path, out: str | Path | None = None) -> dict[str, Any]:
    """Rank runs by validation accuracy. Those that differ only in seed or fold form a group.

    Args:
        folders: Each is a run, a run's folder, or a folder of runs.
        out: A folder for comparison.png and comparison.json.

    Returns:
        "groups", each with its settings, means, intervals and p-value, and a list of "cautions".
    """
    paths = (x.folder if isinstance(x, Run) else Path(x).expanduser() for x in folders)
    found = [run for path in paths for run in _runs_in(path)]
    if not found:
        raise UserError("Name the runs to compare.")
    found = list({run.resolve(): run for run in found}.values())
    trained = [run for run in found if (run / METRICS).exists()] or found
    entries = [_read(run) for run in trained]
    groups: dict[str, list[Entry]] = {}
    tests = {x: n for n, x in enumerate(dict.fromkeys(x.images["test"] for x in entries), start=1)}
    for entry, traits in zip(entries, _differing_traits(entries), strict=True):
        groups.setdefault(json.dumps([tests[entry.images["test"]], traits]), []).append(entry)

    def rank(key: str) -> tuple[int, float]:
        summary = summarise(_validation(groups[key]).values())
        return json.loads(key)[0], -summary["mean"] if summary else 1

    groups = {key: groups[key] for key in sorted(groups, key=rank)}
    rows = []
    for test_set, keys in groupby(groups, lambda key: json.loads(key)[0]):
        rivals = {key: groups[key] for key in keys}
        best = next(iter(rivals.values()))
        rows += [
            {
                "test_set": test_set,
                "rank": place + 1,
                "settings": json.loads(key)[1],
                "runs": [str(entry.folder) for entry in group],
                "validation_accuracy": summarise(_validation(group).values()),
                "test_accuracy": summarise(_results(group, "test_accuracy")),
                "score": summarise(_results(group, "score"), most=100),
                "p_value": _p_value(best, group, len(rivals)) if place else None,
            }
            for place, (key, group) in enumerate(rivals.items())
        ]
    cautions = [f"{run} has no finished epoch." for run in found if run not in trained]
    result = Shown(groups=rows, cautions=cautions + _cautions(list(groups.values())))
    result.histories = [[entry.progress.history for entry in group] for group in groups.values()]
    if out:
        out = Path(out).expanduser()
        _check_replaceable(out)
        comparison(out / "comparison.png", rows, result.histories)
        files.write_json(out / "comparison.json", result)
    return result


def _check_replaceable(out: Path) -> None:
    """Refuse to overwrite comparison files that this package did not write."""
    if not out.exists() or not any(out.iterdir()):
        outputs.own_folder(out)
    elif not outputs.is_output(out) and any(
        (out / f"comparison.{x}").exists() for x in ("png", "json")
    ):
        try:
            files.read_json(out / "comparison.json", Comparison)
        except (UserError, OSError):
            raise UserError(f"{out} has a comparison of your own. Name another folder.") from None


def _runs_in(folder: Path) -> list[Path]:
    inside = runs_inside(folder)
    if inside and not (folder / CONFIG).exists():
        return inside
    read_config(folder)  # raises if it is not a run folder
    return [folder]


def _read(folder: Path) -> Entry:
    config, progress = read_config(folder), read_trained(folder)
    result = read_result(folder, progress) if (folder / RESULT).exists() else {}
    record = read_split(folder, progress)
    parts = {"validation": record["validation"], "test": record["test"]}
    images = {part: hash(tuple(sorted(digests))) for part, digests in parts.items()}
    return Entry(folder, config, progress, result, images)


def _differing_traits(entries: list[Entry]) -> list[dict[str, Any]]:
    """Settings, and digests of the code or data wherever it was edited under the same settings."""
    traits = [
        {name: x for name, x in all_settings(entry.config).items() if name not in NO_TRAITS}
        | {"data": entry.config["source"], "finished": bool(entry.result)}
        for entry in entries
    ]
    keys = [json.dumps(values, sort_keys=True) for values in traits]
    for key in set(keys):
        alike = [i for i, other in enumerate(keys) if other == key]
        for name, digests in _digests([entries[i] for i in alike]).items():
            if len(set(digests) - {""}) > 1:
                for i, digest in zip(alike, digests, strict=True):
                    traits[i][name] = digest[:6]
    names = dict.fromkeys(name for values in traits for name in values)
    differing = [x for x in names if any(values.get(x) != traits[0].get(x) for values in traits)]
    return [{name: values.get(name) for name in differing} for values in traits]


def _digests(entries: list[Entry]) -> dict[str, list[str]]:
    """Those that can be compared among these runs. One that a run did not record is empty."""
    digests = {"images": [entry.config.get("data_digest", "") for entry in entries]}
    codes = [entry.progress.code or {} for entry in entries]
    settings = entries[0].config["settings"]
    counts = [entry.config["images"].get("train", 0) for entry in entries]
    # Folds differ by an image or so, which changes class weights, and a batch of all the images.
    batch_sizes = {min(count, settings["batch_size"]) for count in counts}
    follows_counts = "class_weights=balanced" in str(settings["loss"])
    methods = {(code.get("libraries"), code.get("method")) for code in codes}
    if len(methods) == len(batch_sizes) == 1:
        parts = ["model", "augmentation"] + ["loss"] * (not follows_counts)
        # A split can give one seed a step more than another, which changes the schedule's digest.
        if len({entry.progress.history[0]["step"] for entry in entries}) == 1:
            parts.append("optimizer")
        digests |= {f"{part} code": [code.get(part, "") for code in codes] for part in parts}
        # The whole step differs if any part does, and its shapes can follow the number of images.
        sizes = {(n, x.progress.history[0]["step"]) for n, x in zip(counts, entries, strict=True)}
        is_comparable = len(sizes) == len({code.get("step version") for code in codes}) == 1
        parts_agree = all(len(set(values)) == 1 for values in digests.values())
        if is_comparable and parts_agree and not follows_counts:
            digests["step code"] = [code.get("training step", "") for code in codes]
    return digests


def _by_seed(group: list[Entry], figures: Callable[[Entry], Any], name: str) -> dict[int, float]:
    """A seed's folds share their images, so their mean is one result. Of repeats, the last."""
    values: dict[int, list[float]] = {}
    for entry in {entry.repeat: entry for entry in group}.values():
        if name in figures(entry):
            values.setdefault(entry.config["settings"]["seed"], []).append(figures(entry)[name])
    return {seed: statistics.mean(some) for seed, some in values.items()}


def _validation(group: list[Entry]) -> dict[int, float]:
    return _by_seed(group, lambda entry: entry.progress.best, "validation_accuracy")


def _results(group: list[Entry], name: str) -> list[float]:
    return list(_by_seed(group, lambda entry: entry.result, name).values())


def _p_value(best: list[Entry], group: list[Entry], groups: int) -> float | None:
    """Any pair could have come out furthest apart, so Bonferroni's correction counts them all."""
    chance = p_value(_validation(best), _validation(group))
    if chance is None or not _validate_alike(best + group):
        return None
    return min(1, chance * groups * (groups - 1) / 2)


def _validate_alike(entries: list[Entry]) -> bool:
    splits = {(entry.repeat, entry.images["validation"]) for entry in entries}
    return len(splits) == len({repeat for repeat, _ in splits})


def _cautions(groups: list[list[Entry]]) -> list[str]:
    entries = [entry for group in groups for entry in group]
    tests = {entry.images["test"] for entry in entries}
    alike = [[entry for entry in entries if entry.images["test"] == test] for test in tests]
    conditions = {
        "The runs have different test images. Each test set has its own ranking.": len(alike) > 1,
        "Runs of one seed have different validation images.": not all(map(_validate_alike, alike)),
        "Runs without validation images are not ranked.": not all(map(_validation, groups)),
        "Runs that repeat a seed count once.": any(
            len({entry.repeat for entry in group}) < len(group) for group in groups
        ),
    }
    return [caution for caution, holds in conditions.items() if holds]
