"""Smooth per-batch losses for reports and plots."""

import statistics
from collections.abc import Sequence

import numpy as np

_MAX_WINDOW_SIZE = 20


def compute_trailing_mean(losses: Sequence[float] | np.ndarray) -> float:
    """Average the last losses. The window grows from one value, so early means do not lag."""
    return statistics.fmean(losses[-min(_MAX_WINDOW_SIZE, 1 + len(losses) // 10) :])


def smooth_losses(losses: np.ndarray) -> np.ndarray:
    return np.array([compute_trailing_mean(losses[: end + 1]) for end in range(len(losses))])
