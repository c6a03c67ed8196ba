"""The default alpha: the largest of a fraction of the signals' scale, a noise floor and a sparsity bound."""

import numpy as np

from .._arrays import compute_safe_reciprocal
from .._parallel import limit_blas_threads
from ..coding.registry import make_coder
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .robust import estimate_weighting
from .span_reduction import encode_in_span
from .training_set import TrainingSet

_ALPHA_PER_RMS_VALUE = 0.8
"""The default alpha as a multiple of 1/√n_features, the RMS value of a unit-norm signal."""
_MIN_RELATIVE_ALPHA = 0.03
"""The lower bound for unit-norm signals, which avoids dense codes with many features."""
_MAX_RELATIVE_ALPHA = 0.2
"""The upper bound for unit-norm signals, which avoids empty codes with few features."""
_MAX_SAMPLE_ELEMENTS = 1 << 19
"""Bounds the sample from which the scale and the noise level are estimated."""
_MIN_SAMPLE_ROWS = 64
"""The minimum sample size for estimating alpha. Applies for large `n_features`."""
_MAX_SAMPLE_ROWS = 2048
"""The maximum sample size, which estimates the scale within a few percent. Applies for small `n_features`."""
_MIN_RELATIVE_RESIDUAL = 0.01
"""A floor on the residual norm, relative to the RMS signal norm, for data of rank one."""
_RANK_ONE_ITERATIONS = 5
"""The iteration count of the rank-one fit by alternating least squares.

The fit matters only if one direction dominates, in which case it converges quickly.
"""
_ALPHA_PER_NOISE_STD = 1.5
"""The noise floor of alpha, in estimated standard deviations of the noise."""
_NOISE_EIGENVALUE_QUANTILE = 0.1
"""The quantile of the covariance eigenvalues that estimates the noise variance.

The minimum eigenvalue is unsuitable, since centering can make it zero.
"""
_MARCHENKO_PASTUR_SLOPE = 0.7
"""The bias of the square root of the `_NOISE_EIGENVALUE_QUANTILE` eigenvalue, for white noise.

The square root is lower than σ by this multiple of σ·√(features / rows).
"""
_MAX_NOISE_FEATURES = 128
"""Bounds the size of the covariance matrix from which the noise level is estimated."""
_FEATURES_PER_NONZERO = 6
"""Ratio of `n_features` to the non-zero limit, before clipping in `get_nonzero_limit`."""
_MIN_NONZERO_LIMIT = 24
"""Lower bound of `get_nonzero_limit`, sufficient for accurate codes of small image patches."""
_MAX_NONZERO_LIMIT = 48
"""Upper bound of `get_nonzero_limit`. Denser codes are slow, and make the atoms unidentifiable."""
_PROBE_SIZE = 64
"""The number of signals that are encoded at each trial value of alpha."""
_DUPLICATE_COSINE = 0.9999
"""The cosine above which a probe signal is a duplicate of an atom, and has an unrepresentative code."""
_BISECTION_STEPS = 4
"""The bisection step count, for a relative error in alpha of about 2%."""


def get_relative_alpha(n_features: int) -> float:
    """Return the minimum default alpha for unit-norm signals with `n_features` features."""
    alpha = _ALPHA_PER_RMS_VALUE / np.sqrt(n_features)
    return float(np.clip(alpha, _MIN_RELATIVE_ALPHA, _MAX_RELATIVE_ALPHA))


def get_nonzero_limit(n_features: int) -> int:
    """Return the maximum mean number of non-zeros at the default alpha, for `n_features` features."""
    return min(max(n_features // _FEATURES_PER_NONZERO, _MIN_NONZERO_LIMIT), _MAX_NONZERO_LIMIT)


def estimate_min_alpha(training_set: TrainingSet, n_atoms: int) -> float:
    """Return an alpha proportional to the RMS residual norm of a rank-one fit, or the noise floor if larger.

    The dominant direction, such as the brightness of raw pixels, needs one atom regardless of its magnitude.
    """
    training_set.check_has_nonzero_signals()
    n_features = training_set.n_features
    sample_size = min(max(_MAX_SAMPLE_ELEMENTS // n_features, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    sample_indices = training_set.sample_indices(sample_size, np.random.default_rng(0))
    sample, max_norm = training_set[sample_indices], training_set.norms[sample_indices].max()
    # Single precision suffices, since `_MIN_RELATIVE_RESIDUAL` is far above its rounding error.
    rows = (sample.rows / float(max_norm)).astype(np.float32, copy=False)
    signal_energy = residual_energy = float(((training_set.norms[sample_indices] / max_norm) ** 2).mean())
    noise_std = 0.0
    if len(rows) > 1:
        residuals = _compute_rank_one_residuals(rows, sample.observed)
        # A dominant direction can mask outliers from the robust weights of the signals.
        norms = np.sqrt(np.einsum("ij,ij->i", residuals, residuals), dtype=np.float64)
        weighting, _ = estimate_weighting(norms, residuals.__getitem__, n_atoms)
        if (robust_scales := weighting.compute_scales(norms)) is not None:
            norms *= robust_scales
            residuals *= robust_scales[:, None]
        # Bessel's correction: fitting the dominant direction removes one row's degrees of freedom.
        residual_energy = float(np.square(norms).sum()) / (len(rows) - 1)
        noise_std = _estimate_noise_std(residuals, sample.observed)
    residual_norm = np.sqrt(max(residual_energy, _MIN_RELATIVE_RESIDUAL**2 * signal_energy))
    noise_floor = min(_ALPHA_PER_NOISE_STD * noise_std, _MAX_RELATIVE_ALPHA * residual_norm)
    return float(max_norm * max(residual_norm * get_relative_alpha(n_features), noise_floor))


def find_alpha_for_sparsity(
    training_set: TrainingSet, atoms: np.ndarray, max_nonzero: int, min_alpha: float, *, positive: bool
) -> float:
    """Return the smallest alpha, from `min_alpha` up, whose codes on `atoms` average `max_nonzero` non-zeros.

    The search doubles alpha until the target is bracketed, then bisects on a logarithmic scale.
    """
    if min(atoms.shape) <= max_nonzero:
        return min_alpha
    sample_indices = training_set.sample_indices(_PROBE_SIZE, np.random.default_rng(0))
    probe_batch, norms = training_set[sample_indices], training_set.norms[sample_indices]
    signal_scale = float(norms.max())
    rows = (probe_batch.rows / signal_scale).astype(np.result_type(probe_batch.rows, atoms))
    with limit_blas_threads():
        correlations = abs(rows @ atoms.T) * compute_safe_reciprocal(np.linalg.norm(atoms, axis=1))
    is_distinct = correlations.max(axis=1) < _DUPLICATE_COSINE * norms / signal_scale
    if not is_distinct.any():
        return min_alpha
    probe_batch, D = Signals(rows, probe_batch.observed)[is_distinct], Dictionary(atoms)

    def is_too_dense(alpha: float) -> bool:
        coder = make_coder(alpha=alpha / signal_scale, positive=positive)
        codes = encode_in_span(coder, probe_batch, D, training_set.n_threads).codes
        return bool(codes.nnz > max_nonzero * len(probe_batch))

    if not is_too_dense(min_alpha):
        return min_alpha
    dense_alpha, sparse_alpha = min_alpha, 2 * min_alpha
    while is_too_dense(sparse_alpha):
        dense_alpha, sparse_alpha = sparse_alpha, 2 * sparse_alpha
    for _ in range(_BISECTION_STEPS):
        midpoint_alpha = dense_alpha * (sparse_alpha / dense_alpha) ** 0.5
        dense_alpha, sparse_alpha = (
            (midpoint_alpha, sparse_alpha) if is_too_dense(midpoint_alpha) else (dense_alpha, midpoint_alpha)
        )
    return float(dense_alpha * (sparse_alpha / dense_alpha) ** 0.5)


def _estimate_noise_std(rows: np.ndarray, observed: np.ndarray | None) -> float:
    """Return the RMS of white noise in `rows`, from the `_NOISE_EIGENVALUE_QUANTILE` of their covariance."""
    feature_slice = slice(None, None, -(-rows.shape[1] // _MAX_NOISE_FEATURES))
    rows = np.ascontiguousarray(rows[:, feature_slice])
    with limit_blas_threads():
        if observed is None:
            covariance = rows.T @ rows / len(rows)
        else:  # Pairwise deletion, since zeros in place of the missing values would resemble noise.
            observed_weights = observed[:, feature_slice].astype(rows.dtype)
            covariance = (
                rows.T
                @ rows
                * compute_safe_reciprocal(observed_weights.T @ observed_weights)
                * observed_weights.mean()
            )
        variance = max(np.quantile(np.linalg.eigvalsh(covariance), _NOISE_EIGENVALUE_QUANTILE), 0)
    aspect_ratio = min(rows.shape[1] / len(rows), 1)
    return float(np.sqrt(variance) / (1 - _MARCHENKO_PASTUR_SLOPE * np.sqrt(aspect_ratio)))


def _compute_rank_one_residuals(rows: np.ndarray, observed: np.ndarray | None) -> np.ndarray:
    """Return the residuals of a rank-one fit to the `observed` values, by alternating least squares."""
    observed_weights = None if observed is None else observed.astype(rows.dtype)
    direction = rows[abs(rows).sum(axis=1).argmax()]
    with limit_blas_threads():
        for _ in range(_RANK_ONE_ITERATIONS):
            rank_one_coefficients = rows @ direction
            rank_one_coefficients *= compute_safe_reciprocal(
                direction @ direction if observed_weights is None else observed_weights @ direction**2
            )
            direction = rank_one_coefficients @ rows
            direction *= compute_safe_reciprocal(
                rank_one_coefficients @ rank_one_coefficients
                if observed_weights is None
                else rank_one_coefficients**2 @ observed_weights
            )
    residuals = rows - np.outer(rank_one_coefficients, direction)
    return residuals if observed_weights is None else residuals * observed_weights
