"""Score a saved run. Copy this and edit it to ask other questions of one.

python -m experiments.evaluate runs/quickstart/TIME
"""

from imgcls_jax import evaluate, open_run
from imgcls_jax.cli.commands import Evaluate
from imgcls_jax.cli.output import parse, plain_errors, report
from imgcls_jax.reports.tables import result_text

if __name__ == "__main__":
    with plain_errors():
        flags = parse(Evaluate)
        evaluation = evaluate(open_run(flags.run), flags.data, flags.reading, flags.tta)
        # It also has .logits, .losses, .predictions and .dataset.
        report(evaluation.summary(), result_text, flags.json)
