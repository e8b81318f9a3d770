"""Metrics, the score, and predictions from a saved run."""

from typing import Literal

# Here, not in `views`, so that `imgcls --help` can list the choices without importing arrays.
TTA = Literal["off", "flip", "flip_and_shift"]
