"""Preparation of the signals for learning: sample weights, robust weights and the intercept."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .resampling import check_sample_weight, resample_by_weight
from .robust import compute_robust_scales, estimate_weighting
from .structure import find_group_starts
from .training_set import TrainingSet

_MAX_SORTED_SIGNALS = 2048
"""Inputs up to this size (one batch) are sorted by norm, for invariance to the row order."""
_MAX_MEAN_SAMPLE_ELEMENTS = 1 << 22
"""Bounds the sample from which the mean is estimated."""
_MIN_MEAN_SAMPLE_SIGNALS = 4096
"""The standard error of the mean of this many signals is below 2% of their standard deviation."""
_BASELINE_QUANTILE = 0.05
"""The per-feature quantile that estimates the baseline under non-negative mixtures."""


def apply_sample_weight(training_set: TrainingSet, sample_weight: ArrayLike | None) -> TrainingSet:
    """Return a view in which each signal is repeated in proportion to its `sample_weight`."""
    if sample_weight is not None:
        weights = check_sample_weight(sample_weight, len(training_set))
        training_set = repeat_signals(training_set, weights, resample_by_weight)
    training_set.check_has_nonzero_signals()
    if len(training_set) > _MAX_SORTED_SIGNALS:
        return training_set
    return training_set.select_signals(np.argsort(training_set.norms, kind="stable"))


def repeat_signals(
    training_set: TrainingSet, weights: np.ndarray, resample: Callable[[np.ndarray], np.ndarray]
) -> TrainingSet:
    """Return the signals at ``resample(weights)``. Groups of jointly encoded signals are resampled whole."""
    if training_set.group_labels is None:
        return training_set.select_signals(resample(weights))
    group_starts = find_group_starts(training_set.group_labels)
    group_weights, group_sizes = weights[group_starts[:-1]], np.diff(group_starts)
    if (is_different := weights != np.repeat(group_weights, group_sizes)).any():
        raise ValueError(
            f"sample_weight must be constant within each group of group_size signals, but changes at signal "
            f"{is_different.argmax()}; specify one weight for all signals of a group"
        )
    group_indices = resample(group_weights)
    selected_sizes = group_sizes[group_indices]
    index_shifts = group_starts[group_indices + 1] - np.cumsum(selected_sizes)
    signal_indices = np.arange(selected_sizes.sum()) + np.repeat(index_shifts, selected_sizes)
    return training_set.select_signals(signal_indices).assign_groups(selected_sizes)


def apply_robust_weights(training_set: TrainingSet, n_atoms: int, min_norm: float = 0.0) -> TrainingSet:
    """Return a view of `training_set` with outliers scaled down, which samples only `relevant_indices`.

    Signals with a norm of at most `min_norm` have empty codes, and do not affect the norm limit.
    """
    weighting, relevant_indices = estimate_weighting(
        training_set.norms, lambda sample_indices: training_set[sample_indices].rows, n_atoms, min_norm
    )
    return training_set.apply_weighting(weighting, relevant_indices)


def estimate_mean(training_set: TrainingSet, n_atoms: int, *, robust: bool) -> np.ndarray:
    """Return the mean signal. With `robust`, it is an M-estimate with the robust weights."""
    sample = _sample_uniformly(training_set)
    if not robust:
        return sample.compute_mean(np.ones(len(sample)))
    mean = np.zeros(sample.n_features)
    # The second iteration centers the sample, to detect the outliers that a large offset masks in the first
    # iteration.
    for iteration in range(2):
        centered_sample = sample.subtract_center(mean) if iteration else sample
        norm_limit = apply_robust_weights(centered_sample, n_atoms).weighting.norm_limit
        mean = sample.compute_mean(compute_robust_scales(centered_sample.norms, norm_limit) ** 2)
    return mean


def estimate_intercept(
    training_set: TrainingSet, n_atoms: int, *, robust: bool, is_nonnegative: bool = False
) -> np.ndarray:
    """Return the mean signal or, if both codes and atoms are non-negative, the baseline of each feature."""
    if not is_nonnegative:
        return estimate_mean(training_set, n_atoms, robust=robust)
    sample = _sample_uniformly(training_set)[:]
    if sample.observed is None:
        return np.quantile(sample.rows, _BASELINE_QUANTILE, axis=0).astype(np.float64)
    is_included = sample.observed | ~sample.observed.any(axis=0)
    rows = np.where(is_included, sample.rows, np.nan)
    return np.nanquantile(rows, _BASELINE_QUANTILE, axis=0).astype(np.float64)


def _sample_uniformly(training_set: TrainingSet) -> TrainingSet:
    sample_size = max(_MIN_MEAN_SAMPLE_SIGNALS, _MAX_MEAN_SAMPLE_ELEMENTS // training_set.n_features)
    if len(training_set) <= sample_size:
        return training_set
    sample_indices = np.random.default_rng(0).choice(len(training_set), sample_size, replace=False)
    return training_set.select_signals(np.sort(sample_indices))
