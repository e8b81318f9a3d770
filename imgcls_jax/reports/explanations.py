"""Pictures of what predictions rest on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from imgcls_jax.evaluation.explain import Explanation
from imgcls_jax.reports.drawing import CAPTION_WIDTH, drawable, image_grid

FOR, AGAINST = (255, 40, 0), (0, 110, 255)
FAINT = 0.5  # of log-odds. Weaker evidence is not stretched to the full colour.


def draw_explanations(path: Path, explanations: Sequence[Explanation], inches: float) -> None:
    """Each image, and beside it a grey copy with the evidence in colour."""
    images, captions = [], []
    for explanation in explanations:
        (name,) = drawable([explanation.label], CAPTION_WIDTH - 4)
        images += [explanation.image, _painted(explanation)]
        captions += ["", f"{name} {explanation.confidence:.0%}"]
    image_grid(
        path, "Red speaks for the class, and blue against it", images, captions, inches=inches
    )


def _painted(explanation: Explanation) -> np.ndarray:
    evidence = explanation.evidence
    smooth = gaussian_filter(evidence, np.divide(evidence.shape, 24))[..., None]
    strength = 0.7 * np.abs(smooth) / max(np.abs(smooth).max(), FAINT)
    grey = explanation.image[..., :3].mean(2, keepdims=True)
    return ((1 - strength) * grey + strength * np.where(smooth > 0, FOR, AGAINST)).astype(np.uint8)
