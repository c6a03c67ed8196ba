"""Robust weights, which bound the influence of signals whose norm far exceeds that of the typical signal.

The norms alone cannot distinguish outliers from a rare foreground. The signals are therefore stratified by
norm, and each stratum is tested for correlated features. Strata that resemble white noise do not affect the
typical norm, and have a redescending influence. Correlated strata have a bounded influence, as in Huber's
loss.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import compute_safe_reciprocal
from .._parallel import limit_blas_threads
from .resampling import resample_indices

type RowLoader = Callable[[np.ndarray], np.ndarray]
"""Maps increasing signal indices to a matrix with one signal per row."""

_TYPICAL_NORM_QUANTILE = 0.85
"""Tolerates 15% of outliers that resemble signals. Outliers that resemble noise have negligible effect."""
_NORM_LIMIT_RATIO = 1.4
"""Ratio of `norm_limit / typical_norm` to `typical_norm / median_norm`."""
_MAX_NORM_LIMIT_RATIO = 4
"""Upper bound of `norm_limit / typical_norm` for heavy-tailed norms, such as those of image patches."""
_STRATUM_QUARTILE_EXPONENT = 4
"""The exponent of `median_norm / lower_quartile` in `norm_ratio`.

A stratum's upper bound is `median_norm * norm_ratio`, which exceeds the norms of most noise.
"""
_MIN_STRATUM_NORM_RATIO = 2
"""The lower bound of `norm_ratio`. A narrower stratum would make independent features appear correlated."""
_MAX_STRATUM_NORM_RATIO = 5
"""The upper bound of `norm_ratio`. Gaussian noise of any dimension exceeds it with negligible probability."""
_RELEVANCE_EXPONENT = 3
"""The exponent of `correlation_ratio` and `rank_ratios` in a stratum's relevance.

The exponent lets these ratios dominate the stratum's signal count.
"""
_MAX_RANK_RATIO = 5
"""Bounds the ratio of two strata's effective ranks, so that a high rank cannot make noise relevant."""
_STANDARD_ERROR_MULTIPLE = 3
"""The squared correlation is reduced by this many standard errors, so that white noise gives zero."""
_FULL_RELEVANCE_CORRELATION = 0.25
"""The mean squared correlation that gives a relevance of 1, relative to that of `n_atoms` random atoms."""
_MIN_RELEVANCE = 1e-7
"""The relevance of white noise. If all strata are white, their signals have equal weights."""
_MIN_SIGNALS_PER_ATOM = 16
"""The divisor that bounds a scaled signal's energy, relative to the energy per atom.

The bound prevents an atom from fitting a single outlier.
"""
_PAIRS_PER_STRATUM = 256
"""The size of the Gram matrix from which the correlation and the rank of a stratum are estimated."""
_MAX_QUANTILE_SAMPLE_SIZE = 8192
"""Bounds the cost of sorting. The standard error of a quantile's rank is then below 1%."""


class _Strata(NamedTuple):
    """Ranges of norms. Stratum i is ``upper_bounds[i - 1] < norm <= upper_bounds[i]``."""

    upper_bounds: np.ndarray
    signal_counts: np.ndarray
    relevance: np.ndarray  # the weight of each signal in the estimates of the typical norm and of alpha
    energy_limits: np.ndarray  # the energy after scaling, relative to that of the unscaled signals

    def get_signal_relevance(self, norms: np.ndarray) -> np.ndarray:
        """Return the relevance of the stratum of each of `norms`."""
        return self.relevance[np.searchsorted(self.upper_bounds, norms)]


@dataclasses.dataclass(frozen=True, eq=False)
class RobustWeighting:
    """An influence function, which maps a signal's norm to the factor by which the signal is multiplied.

    Attributes
    ----------
    norm_limit : float
        Signals with a higher norm are scaled by `compute_robust_scales`.
    stratum_bounds : ndarray
        The upper bound of the norms in each stratum. Higher norms than the last bound have no floor.
    norm_floors : ndarray
        For each stratum, the norm below which its signals are not scaled, followed by 0.
    """

    norm_limit: float = np.inf
    stratum_bounds: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    norm_floors: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))

    def compute_scales(self, norms: np.ndarray) -> np.ndarray | None:
        """Return the factor in (0, 1] for each of `norms`, or None if no norm exceeds `norm_limit`."""
        outlier_indices = np.flatnonzero(norms > self.norm_limit)
        if len(outlier_indices) == 0:
            return None
        outlier_norms, scales = norms[outlier_indices], np.ones(len(norms))
        norm_floors = self.norm_floors[np.searchsorted(self.stratum_bounds, outlier_norms)]
        scales[outlier_indices] = np.clip(
            norm_floors / outlier_norms, compute_robust_scales(outlier_norms, self.norm_limit), 1
        )
        return scales


def estimate_weighting(
    norms: np.ndarray, read_rows: RowLoader, n_atoms: int, min_norm: float = 0.0
) -> tuple[RobustWeighting, np.ndarray]:
    """Return the robust weighting for signals with `norms`, and a sample of indices weighted by relevance.

    `norm_floors` let a correlated stratum retain as much energy as the unscaled signals have. Signals with a
    norm of at most `min_norm` have relevance 0.
    """
    strata = _stratify_signals(norms, read_rows, n_atoms, min_norm)
    relevant_indices = (
        _select_relevant_indices(strata.get_signal_relevance(norms))
        if len(strata.relevance) > 2
        else np.flatnonzero(norms > min_norm)
    )
    norm_limit = _compute_norm_limit(norms[relevant_indices])
    if norms.max(initial=0) <= norm_limit:
        return RobustWeighting(norm_limit), relevant_indices
    inlier_energy = np.square(norms[norms <= norm_limit] / norm_limit).sum()
    signal_counts = np.maximum(strata.signal_counts, _MIN_SIGNALS_PER_ATOM * n_atoms)
    norm_floors = norm_limit * np.sqrt(strata.energy_limits * inlier_energy / signal_counts)
    return RobustWeighting(norm_limit, strata.upper_bounds, np.append(norm_floors, 0)), relevant_indices


def compute_robust_scales(norms: np.ndarray, norm_limit: float) -> np.ndarray:
    """Return the factor in (0, 1] by which to multiply each signal, from a redescending influence function.

    A norm up to `norm_limit` is unchanged. A norm r above it becomes ``norm_limit² / r``, so that a gross
    outlier has no influence. The signal's weight in a squared error is the square of the factor.
    """
    if norm_limit == np.inf:
        return np.ones(np.shape(norms))
    return np.asarray((norm_limit / np.maximum(norms, norm_limit)) ** 2)


def estimate_norm_limit(norms: np.ndarray, relevance: np.ndarray) -> float:
    """Return the `norm_limit` of `compute_robust_scales`, from a quantile weighted by `relevance`."""
    return _compute_norm_limit(norms[_select_relevant_indices(relevance)])


def estimate_relevance(norms: np.ndarray, read_rows: RowLoader, n_atoms: int) -> np.ndarray:
    """Return a weight per signal: nearly 0 for white noise, and at least 1 for correlated features.

    The signals are stratified by `norms`, and the signals of a stratum share one weight. Zero signals have
    weight 0.
    """
    return _stratify_signals(norms, read_rows, n_atoms, 0.0).get_signal_relevance(norms)


def _compute_norm_limit(relevant_norms: np.ndarray) -> float:
    if len(relevant_norms) == 0:
        return np.inf
    median_norm, typical_norm = _estimate_quantiles(relevant_norms, 0.5, _TYPICAL_NORM_QUANTILE)
    if median_norm == 0:
        return _MAX_NORM_LIMIT_RATIO * typical_norm or np.inf
    return min(_NORM_LIMIT_RATIO * typical_norm / median_norm, _MAX_NORM_LIMIT_RATIO) * typical_norm


def _select_relevant_indices(relevance: np.ndarray) -> np.ndarray:
    """Return a systematic sample of indices, in which each is included in proportion to its `relevance`."""
    max_relevance = relevance.max(initial=0)
    is_relevant = relevance > 0
    if (relevance[is_relevant] == max_relevance).all():
        return np.flatnonzero(is_relevant)
    return resample_indices(relevance / max_relevance)


def _stratify_signals(norms: np.ndarray, read_rows: RowLoader, n_atoms: int, min_norm: float) -> _Strata:
    """Return the strata of `norms`. The first contains the norms up to `min_norm`, and has relevance 0."""
    upper_bounds, signal_counts = [min_norm], [0]
    remaining_norms = norms[norms > min_norm]
    while n_remaining := len(remaining_norms):
        lower_quartile, median_norm = _estimate_quantiles(remaining_norms, 0.25, 0.5)
        norm_ratio = min(median_norm / lower_quartile, _MAX_STRATUM_NORM_RATIO) ** _STRATUM_QUARTILE_EXPONENT
        norm_ratio = min(max(norm_ratio, _MIN_STRATUM_NORM_RATIO), _MAX_STRATUM_NORM_RATIO)
        upper_bounds.append(median_norm * norm_ratio)
        remaining_norms = remaining_norms[remaining_norms > upper_bounds[-1]]
        signal_counts.append(n_remaining - len(remaining_norms))
    relevance = np.sign(signal_counts, dtype=np.float64)
    if len(upper_bounds) <= 2:  # A single stratum needs no test, since only relative relevance matters.
        return _Strata(np.array(upper_bounds), np.array(signal_counts), relevance, relevance)
    rng, effective_ranks = np.random.default_rng(0), np.ones(len(upper_bounds))
    for i in range(1, len(upper_bounds)):
        # Truncated noise appears correlated, so the test of stratum 1 includes stratum 0 if stratum 0 has
        # fewer signals.
        includes_stratum_zero = i == 1 and len(norms) - sum(signal_counts) < signal_counts[1]
        lower_bound = -np.inf if includes_stratum_zero else upper_bounds[i - 1]
        stratum_indices = np.flatnonzero((norms > lower_bound) & (norms <= upper_bounds[i]))
        squared_correlation, effective_rank = _estimate_correlation_and_rank(stratum_indices, read_rows, rng)
        correlation_ratio = squared_correlation * n_atoms / _FULL_RELEVANCE_CORRELATION
        relevance[i] = min(correlation_ratio, 1) ** _RELEVANCE_EXPONENT
        effective_ranks[i] = min(effective_rank, n_atoms)
    # Above the dominant stratum, a higher rank indicates a foreground, and a lower rank indicates artifacts.
    dominant_index = np.argmax(signal_counts * np.maximum(relevance, _MIN_RELEVANCE))
    rank_ratios = np.minimum(effective_ranks / effective_ranks[dominant_index], _MAX_RANK_RATIO)
    rank_ratios[:dominant_index] = 1
    rank_factors = rank_ratios**_RELEVANCE_EXPONENT
    energy_limits = relevance * np.minimum(rank_factors, 1)
    # After robust weighting, a stratum has at most the energy of the dominant stratum. Its `relevance`
    # matches that energy, since an alpha estimated from only the dominant stratum would make the codes of a
    # foreground dense.
    size_ratios = signal_counts[dominant_index] / np.maximum(signal_counts, _MIN_SIGNALS_PER_ATOM * n_atoms)
    size_ratios[:dominant_index] = 1
    relevance_factors = np.maximum(rank_factors, size_ratios * np.minimum(rank_factors, 1))
    relevance[1:] = np.maximum(relevance * np.maximum(relevance_factors, 1), _MIN_RELEVANCE)[1:]
    return _Strata(np.array(upper_bounds), np.array(signal_counts), relevance, energy_limits)


def _estimate_quantiles(norms: np.ndarray, *quantiles: float) -> list[float]:
    """Return `quantiles` of a sample of `norms`. Sorting is faster than `np.quantile`."""
    if len(norms) > _MAX_QUANTILE_SAMPLE_SIZE:
        norms = norms[np.random.default_rng(0).integers(len(norms), size=_MAX_QUANTILE_SAMPLE_SIZE)]
    sorted_norms = np.sort(norms)
    return [float(sorted_norms[int(quantile * len(norms))]) for quantile in quantiles]


def _estimate_correlation_and_rank(
    stratum_indices: np.ndarray, read_rows: RowLoader, rng: np.random.Generator
) -> tuple[float, float]:
    """Return a lower confidence bound on the mean squared correlation of features, and the effective rank.

    Both are incomplete U-statistics over the spatial signs (unit vectors) of differences of random pairs of
    the signals at `stratum_indices`, so neither a shared offset nor a few large signals affect them.
    """
    n_signals = len(stratum_indices)
    pair_indices = rng.integers(n_signals, size=(2, _PAIRS_PER_STRATUM))
    sample_indices, (minuend_indices, subtrahend_indices) = np.unique_inverse(pair_indices)
    rows = read_rows(stratum_indices[sample_indices])
    rows = (rows / (abs(rows).max() or 1)).astype(np.float32, copy=False)
    spatial_signs = rows[minuend_indices] - rows[subtrahend_indices]
    inverse_norms = compute_safe_reciprocal(np.linalg.norm(spatial_signs, axis=1))
    spatial_signs *= inverse_norms[:, None]
    # A term is unbiased if its two differences are non-zero and have no signal in common.
    is_included = np.outer(inverse_norms > 0, inverse_norms > 0)
    for row_indices, column_indices in itertools.product((minuend_indices, subtrahend_indices), repeat=2):
        is_included &= row_indices[:, None] != column_indices
    if not is_included.any():
        return 0.0, 1.0
    squared_signs = spatial_signs**2
    with limit_blas_threads():
        squared_cosines = (spatial_signs @ spatial_signs.T)[is_included] ** 2
        same_feature_terms = (squared_signs @ squared_signs.T)[is_included]
    covariance_terms = squared_cosines - same_feature_terms
    # The variance of an incomplete U-statistic has one term for the signals and one term for the pairs.
    standard_error = np.sqrt(2 * np.square(covariance_terms).mean()) * (
        1 / n_signals + 1 / _PAIRS_PER_STRATUM
    )
    lower_bound = max(covariance_terms.mean() - _STANDARD_ERROR_MULTIPLE * standard_error, 0)
    inverse_variance = compute_safe_reciprocal(1 - same_feature_terms.mean())
    return float(lower_bound * inverse_variance), 1 / max(float(squared_cosines.mean()), 1 / rows.shape[1])
