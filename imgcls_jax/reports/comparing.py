"""A comparison of runs as text."""

from typing import Any

from imgcls_jax.reports.tables import percent
from imgcls_jax.runtime.text import table

SIGNIFICANCE = 0.05


def group_label(group: dict[str, Any]) -> str:
    settings = dict(group["settings"])
    parts = [settings.pop("comment", ""), *(f"{name}={x}" for name, x in settings.items())]
    return ", ".join(filter(None, parts)) or "all runs"


def rank_label(group: dict[str, Any], groups: list[dict[str, Any]]) -> str:
    """#2, or where there are several rankings, "test set 1 #2"."""
    are_several = any(other["test_set"] != group["test_set"] for other in groups)
    return f"test set {group['test_set']} " * are_several + f"#{group['rank']}"


def comparison_text(result: dict[str, Any]) -> str:
    """Format a comparison as `imgcls compare` prints it.

    Args:
        result: From `compare`.

    Returns:
        A table, and a line for each group on whether its gap is more than seed noise.
    """
    rows, notes = comparison_parts(result)
    return "\n".join([table(rows), "", *notes]).rstrip()


def comparison_parts(result: dict[str, Any]) -> tuple[list[list[Any]], list[str]]:
    """The rows of its table, and the lines below it."""
    groups = result["groups"]
    header = ["", "Runs", "Validation", "95% interval", "Test", "95% interval", "Score"]
    rows = [
        [
            rank_label(group, groups),
            len(group["runs"]),
            *_accuracy(group["validation_accuracy"]),
            *_accuracy(group["test_accuracy"]),
            f"{group['score']['mean']:.2f}" if group["score"] else "-",
        ]
        for group in groups
    ]
    lines = []
    for group in groups if len(groups) > 1 else ():
        rivals = [other for other in groups if other["test_set"] == group["test_set"]]
        verdict = _verdict(group, rivals[0]) if len(rivals) > 1 else "alone on its test set"
        lines += [f"{rank_label(group, groups)}: {group_label(group)}", f"    {verdict}"]
    return [header, *rows], [*lines, *(f"Caution: {text}" for text in result["cautions"])]


def _accuracy(summary: dict[str, Any] | None) -> tuple[str, str]:
    if not summary or not summary["interval"]:
        return percent(summary["mean"] if summary else None), "-"
    low, high = summary["interval"]
    return f"{summary['mean']:.2%} ± {100 * summary['std']:.2f}", f"{low:.1%} to {high:.1%}"


def _verdict(group: dict[str, Any], best: dict[str, Any]) -> str:
    if not group["validation_accuracy"]:
        return "not ranked"
    if group is best:
        return "the highest validation accuracy"
    gap = 100 * (best["validation_accuracy"]["mean"] - group["validation_accuracy"]["mean"])
    if (chance := group["p_value"]) is None:
        return f"{gap:.2f} points behind #1; these runs cannot tell that from seed noise"
    verdict = "more than" if chance < SIGNIFICANCE else "within"
    return f"{gap:.2f} points behind #1: {verdict} seed noise (p = {chance:.2g})"
