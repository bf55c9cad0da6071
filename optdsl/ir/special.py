"""The error function and its inverse, which NumPy lacks.

Their source is copied into generated modules, so `math` and `np` are their only dependencies.
"""

import math

import numpy as np


def erf(x: np.ndarray | np.floating | float) -> np.ndarray:
    """The error function of each element."""
    x = np.asarray(x)
    y = np.fromiter(map(math.erf, x.ravel().tolist()), np.result_type(x, 1.0), x.size)
    result: np.ndarray = y.reshape(x.shape)[()]
    return result


def erfinv(x: np.ndarray | np.floating | float) -> np.ndarray:
    """The inverse error function of each element: infinite at -1 and 1, NaN outside [-1, 1]."""
    x = np.asarray(x)
    a = np.abs(x, dtype=np.float64).ravel()
    with np.errstate(all="ignore"):
        # An initial estimate from a polynomial fit, accurate to four digits.
        w = -np.log1p(-a * a)
        fit = [-6.8431e-5, 8.62412e-4, -3.90767e-3, 7.108e-3, -4.525e-3, 7.139e-3, 0.01021, 0.88622]
        y = np.sqrt(w) * np.polyval(fit, np.log1p(w))
        # The residual is a - erf(y). Near 1, only erfc computes it without cancellation.
        residual, is_tail = np.empty_like(a), a > 0.5
        residual[~is_tail] = a[~is_tail] - erf(y[~is_tail])
        complements = np.fromiter(map(math.erfc, y[is_tail].tolist()), float)
        residual[is_tail] = complements - (1 - a[is_tail])
        # The Taylor series of the inverse around the estimate refines it to full precision.
        z = y * y
        d = residual * np.exp(z) * (math.sqrt(math.pi) / 2)
        y += d * (1 + d * (y + d * ((4 * z + 1) / 3 + d * y * (2 * z + 7 / 6))))
    y[a == 1] = np.inf
    y = np.copysign(y, x.ravel())
    return np.asarray(y, np.result_type(x, 1.0)).reshape(x.shape)[()]
