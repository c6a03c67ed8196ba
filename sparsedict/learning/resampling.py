"""Sample weights, applied by systematic resampling, so that later stages process unweighted signals."""

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks

_MAX_MEAN_REPEATS = 4
"""Bounds the cost of a pass over the resampled signals, relative to a pass over the weighted signals."""
_MIN_RESAMPLED_SIGNALS = 2048
"""The lower bound (one batch) on the resampled set's maximum size, which limits weight rounding errors."""
_INTEGER_TOL = 1e-6
"""The absolute tolerance for treating a ratio of weights as an integer."""


def check_sample_weight(sample_weight: ArrayLike, n_signals: int) -> np.ndarray:
    """Return `sample_weight` as `n_signals` non-negative floats. Raise ValueError if all are zero."""
    weights = _checks.check_nonnegative_vector(sample_weight, "sample_weight", n_signals, "signal")
    if not weights.any():
        raise ValueError("sample_weight is zero for every signal; specify at least one positive weight")
    return weights.astype(np.float64)


def resample_indices(expected_counts: np.ndarray, phase: float = 0.5) -> np.ndarray:
    """Return each index i ``expected_counts[i]`` times, rounded by systematic sampling at `phase`."""
    cumulative_counts = np.floor(np.cumsum(expected_counts) + phase).astype(np.int64)
    return np.repeat(np.arange(len(expected_counts)), np.diff(cumulative_counts, prepend=0))


def get_min_unit_weight(weights: np.ndarray) -> float:
    """Return the minimum weight per repetition of a signal when resampling by `weights`.

    At this weight, the resampled set has the maximum size that `_MAX_MEAN_REPEATS` and
    `_MIN_RESAMPLED_SIGNALS` allow.
    """
    return float(weights.sum() / max(_MAX_MEAN_REPEATS * np.count_nonzero(weights), _MIN_RESAMPLED_SIGNALS))


def resample_by_weight(weights: np.ndarray) -> np.ndarray:
    """Return indices whose frequencies are proportional to `weights`.

    The proportions are exact if all weights are integer multiples of the smallest positive weight, and that
    weight is at least `get_min_unit_weight(weights)`.
    """
    weights = weights / weights.max()
    min_unit_weight = get_min_unit_weight(weights)
    repeat_counts = weights / max(weights[weights > 0].min(), min_unit_weight)
    has_integer_counts = abs(repeat_counts - repeat_counts.round()).max() < _INTEGER_TOL
    return resample_indices(repeat_counts.round() if has_integer_counts else weights / min_unit_weight)


def count_weighted_signals(n_signals: int, sample_weight: ArrayLike | None) -> int:
    """Return the number of signals in one pass over `n_signals` signals with `sample_weight`."""
    if sample_weight is None:
        return n_signals
    return len(resample_by_weight(check_sample_weight(sample_weight, n_signals)))
