"""The tutorial runs in a real kernel, and what its text says of the results is true."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

CLAIMS = """
def gap(finished):
    return finished.history[-1]["train_accuracy"] - finished.history[-1]["validation_accuracy"]

assert dense.history[-1]["validation_loss"] < dense.history[0]["validation_loss"]
assert overfitted.history[-1]["train_accuracy"] > 0.98
assert overfitted.history[-1]["validation_loss"] > 1.3 * overfitted.best["validation_loss"]
assert gap(augmented) < gap(overfitted)
assert abs(accuracy_points + size_points - best.result["score"]) < 1e-6
assert mine.result["test_accuracy"] > 0.9
"""


@pytest.mark.tutorial
def test_the_tutorial(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "docs/tutorial.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [x.data["text/html"] for x in outputs if x.output_type == "execute_result"]
    assert len(shown) == 8 and all("<img" in html for html in shown)
