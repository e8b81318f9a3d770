"""Score a saved run. Copy this and edit it to ask other questions of one.

python -m experiments.evaluate runs/quickstart/TIME
"""

from pathlib import Path

import tyro

from imgcls_jax import evaluate, open_run
from imgcls_jax.cli.output import plain_errors, report
from imgcls_jax.reports.tables import result_text


def score(run: Path, /, data: str | None = None, json: bool = False) -> None:
    evaluation = evaluate(open_run(run), data)  # also has .logits, .losses, .dataset and more
    report(evaluation.summary(), result_text, json)


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(score, description=__doc__)
