"""`stability`: how fast a rule converges near the minimum of a quadratic."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optdsl.api.optimizer import Optimizer
from optdsl.diagnostics.errors import Error
from optdsl.inspection.stability.radius import compute_spectral_radii


def stability(optimizer: Optimizer, curvature: ArrayLike, *, step: int | None = None) -> Any:
    """Return the spectral radius of a step, linearized at the minimum of `curvature * param^2 / 2`.

    The rule converges where it is below 1. An array of curvatures gives an array. `step` is the
    number of earlier updates, and defaults to the limit of a long run.
    """
    if not isinstance(optimizer, Optimizer):
        raise Error(
            f"`stability` takes an optimizer, as in std.sgd(), not {type(optimizer).__name__}"
        )
    curvatures = np.asarray(curvature)
    if curvatures.dtype.kind not in "iuf" or not np.isfinite(curvatures).all():
        raise Error(
            f"`curvature` must be a finite number or an array of them, not {curvature!r:.100}"
        )
    if step is not None and not (isinstance(step, int | np.integer) and step >= 0):
        raise Error(f"`step` must be a non-negative integer, not {step!r:.100}")
    radii = compute_spectral_radii(optimizer.hyperparameters, curvatures, {}, step)
    return radii if radii.ndim else float(radii)
