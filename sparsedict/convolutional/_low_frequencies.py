"""The low-frequency component of a signal, represented as a uniform cubic B-spline.

Filters have a small support, so coding a constant or a ramp would need a non-zero at every position.
Throughout the package, "knots" are the spline's coefficients, one per knot.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import scipy  # scipy.linalg is slow to import, and is loaded on first use.
from scipy.sparse import csr_array

from .._checks import FLOAT64
from .._parallel import make_slices
from .validation import fill_missing_samples

_SPLINE_DEGREE = 3
_BASIS_MATRIX = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
"""The four uniform cubic B-splines on one knot interval, as columns of coefficients of 1, t, t² and t³.

`scipy.interpolate.BSpline.design_matrix` gives the same values, but its import takes 25% of the run time
of a short job.
"""
_VALUES_PER_BLOCK = 1 << 19
"""The target number of array elements per block, which bounds the size of temporary arrays."""
_MAX_BLOCK_LENGTH = 1 << 14
"""The block length limit along the spline's axis, which bounds the size of a cached design matrix."""
_MIN_KNOT_WEIGHT = 0.02
"""The fraction of the maximum knot weight below which a knot is blended with a coarser spline.

A knot below this threshold is poorly determined by its samples, and is sensitive to outliers.
"""
_PYRAMID_RATIO = 5
"""The subsampling factor between levels of pull-push interpolation.

A factor above 4 guarantees that the recursion reaches a level with one knot interval.
"""
_LEAST_SQUARES_RIDGE = 1e-4
"""The relative ridge penalty toward the weighted means. It regularizes underdetermined boundary knots."""
_IMPUTATION_REFINEMENT = 4
"""The divisor of the knot spacing for the spline that imputes missing samples in a least-squares fit.

Dividing the spacing by 4 reduces the bias by a factor of 16.
"""


def _count_knots(n_samples: int, knot_interval: int) -> int:
    return (n_samples - 1) // knot_interval + _SPLINE_DEGREE + 1


@functools.lru_cache(maxsize=16)
def _build_design_matrix(n_samples: int, knot_interval: int, dtype: np.dtype) -> csr_array:
    """Return the (n_samples, n_knots) B-spline values at the sample centers, for spacing `knot_interval`."""
    interval_indices, interval_offsets = np.divmod(np.arange(n_samples), knot_interval)
    basis_values = (
        np.vander(
            (np.arange(min(knot_interval, n_samples)) + 0.5) / knot_interval,
            _SPLINE_DEGREE + 1,
            increasing=True,
        )
        @ _BASIS_MATRIX
    )
    knot_indices = interval_indices[:, None] + np.arange(_SPLINE_DEGREE + 1)
    return csr_array(
        (
            basis_values.astype(dtype)[interval_offsets].ravel(),
            knot_indices.ravel(),
            np.arange(n_samples + 1) * (_SPLINE_DEGREE + 1),
        ),
        shape=(n_samples, _count_knots(n_samples, knot_interval)),
    )


@functools.lru_cache(maxsize=16)
def _build_averaging_matrix(
    n_samples: int, knot_interval: int, dtype: np.dtype
) -> tuple[csr_array, np.ndarray]:
    """Return the transposed design matrix and its row sums, scaled so that no weighted sum can overflow."""
    averaging_matrix = _build_design_matrix(n_samples, knot_interval, dtype).T * dtype.type(
        0.5 ** knot_interval.bit_length()
    )
    return averaging_matrix, averaging_matrix.sum(axis=1)


def _make_blocks(samples_shape: Sequence[int], knot_interval: int) -> list[tuple[slice, slice]]:
    """Return (sample_slice, knot_slice) pairs that split axis 0 at multiples of `knot_interval`."""
    block_length = knot_interval * math.ceil(
        min(_VALUES_PER_BLOCK / math.prod(samples_shape[1:]), _MAX_BLOCK_LENGTH) / knot_interval
    )
    sample_slices = make_slices(samples_shape[0], block_length)
    return [
        (
            sample_slice,
            slice(sample_slice.start // knot_interval, _count_knots(sample_slice.stop, knot_interval)),
        )
        for sample_slice in sample_slices
    ]


def _multiply_first_axis(matrix: csr_array, array: np.ndarray) -> np.ndarray:
    return (matrix @ array.reshape(len(array), -1)).reshape(-1, *array.shape[1:])


def fit_knots(signal: np.ndarray, knot_spacing: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Return, for each knot, the mean of `signal` weighted by that knot's B-spline.

    `knot_spacing` is 0 along channel axes, and positive along at least one axis.
    """
    for axis, knot_interval in enumerate(knot_spacing):
        if knot_interval:
            samples = np.moveaxis(signal, axis, 0)
            weighted_sums = np.zeros((_count_knots(len(samples), knot_interval), *samples.shape[1:]), dtype)
            weight_sums = np.zeros(len(weighted_sums), dtype)
            for sample_slice, knot_slice in _make_blocks(samples.shape, knot_interval):
                averaging_matrix, row_sums = _build_averaging_matrix(
                    sample_slice.stop - sample_slice.start, knot_interval, dtype
                )
                sample_block = samples[sample_slice].astype(dtype, copy=False)
                weighted_sums[knot_slice] += _multiply_first_axis(averaging_matrix, sample_block)
                weight_sums[knot_slice] += row_sums
            signal = np.moveaxis((weighted_sums.T / weight_sums).T, 0, axis)
    return signal


def fit_weighted_knots(
    signal: np.ndarray, sample_weights: np.ndarray | None, knot_spacing: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    """Return `fit_knots` by normalized convolution with `sample_weights` in [0, 1]; None means all 1.

    `signal` must be finite. Knots whose relative weight is below `_MIN_KNOT_WEIGHT` are blended with a
    coarser spline (pull-push interpolation). The knots of a channel whose weights are all 0 are 0.
    """
    if sample_weights is None:
        return fit_knots(signal, knot_spacing, dtype)
    spline_axes, min_divisor = tuple(np.flatnonzero(knot_spacing).tolist()), np.finfo(dtype).tiny
    knot_weights = fit_knots(sample_weights, knot_spacing, dtype)
    knots = fit_knots(signal * sample_weights, knot_spacing, dtype) / np.maximum(knot_weights, min_divisor)
    knot_weights /= np.maximum(knot_weights.max(spline_axes, keepdims=True), min_divisor)
    if knot_weights.min() >= _MIN_KNOT_WEIGHT:
        return knots
    if any(knots.shape[axis] > _SPLINE_DEGREE + 1 for axis in spline_axes):
        coarse_spacing = [_PYRAMID_RATIO if knot_interval else 0 for knot_interval in knot_spacing]
        coarse_knots = fit_weighted_knots(knots, knot_weights, coarse_spacing, dtype)
        coarse_values = evaluate_spline(coarse_knots, coarse_spacing, knots.shape)
    else:
        weight_sums = np.maximum(knot_weights.sum(spline_axes, keepdims=True), min_divisor)
        coarse_values = (knots * (knot_weights / weight_sums)).sum(spline_axes, keepdims=True)
    confidences = np.minimum(knot_weights / _MIN_KNOT_WEIGHT, 1)
    return confidences * knots + (1 - confidences) * coarse_values


def impute_samples(
    signal: np.ndarray, sample_weights: np.ndarray | None, knot_spacing: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    """Return the convex combination, by `sample_weights`, of `signal` and its spline of weighted means."""
    if sample_weights is None:
        return signal
    knots = fit_weighted_knots(signal, sample_weights, knot_spacing, dtype)
    spline_values = evaluate_spline(knots, knot_spacing, signal.shape)
    return signal * sample_weights + (spline_values - spline_values * sample_weights)


@functools.lru_cache(maxsize=16)
def _factorize_normal_matrix(n_samples: int, knot_interval: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the banded Cholesky factor of the regularized Gram matrix of the B-splines, and its row sums."""
    lower_bands = np.zeros((_SPLINE_DEGREE + 1, _count_knots(n_samples, knot_interval)))
    for sample_slice, knot_slice in _make_blocks((n_samples,), knot_interval):
        block_length = sample_slice.stop - sample_slice.start
        design_matrix = _build_design_matrix(block_length, knot_interval, FLOAT64)
        basis_values = design_matrix.data.reshape(block_length, -1).T
        interval_starts = np.arange(0, block_length, knot_interval)
        for i, j in itertools.combinations_with_replacement(range(_SPLINE_DEGREE + 1), 2):
            products = np.add.reduceat(basis_values[i] * basis_values[j], interval_starts)
            lower_bands[j - i, knot_slice.start + i :][: len(products)] += products
    row_sums = lower_bands.sum(axis=0)
    for band_index in range(1, _SPLINE_DEGREE + 1):
        row_sums[band_index:] += lower_bands[band_index, :-band_index]
    lower_bands[0] += _LEAST_SQUARES_RIDGE * row_sums
    return scipy.linalg.cholesky_banded(lower_bands, lower=True), (1 + _LEAST_SQUARES_RIDGE) * row_sums


def fit_baseline_knots(
    signal: np.ndarray,
    sample_weights: np.ndarray | None,
    knot_spacing: Sequence[int],
    filter_shape: Sequence[int],
    dtype: np.dtype,
) -> np.ndarray:
    """Return the knots of the spline that is subtracted from `signal` before coding.

    Weighted means reproduce a slow drift with an error of second order in `knot_spacing`, and least squares
    with an error of fourth order. Least squares is used only if the knots are more than a filter length
    apart along every axis of the spline, since it would otherwise also reproduce the waveforms.
    """
    if any(0 < interval <= length for interval, length in zip(knot_spacing, filter_shape, strict=True)):
        return fit_weighted_knots(signal, sample_weights, knot_spacing, dtype)
    imputation_spacing = [math.ceil(interval / _IMPUTATION_REFINEMENT) for interval in knot_spacing]
    knots = fit_knots(impute_samples(signal, sample_weights, imputation_spacing, dtype), knot_spacing, dtype)
    for axis, knot_interval in enumerate(knot_spacing):
        if knot_interval:
            cholesky_factor, row_sums = _factorize_normal_matrix(signal.shape[axis], knot_interval)
            weighted_means = knots.swapaxes(0, axis)
            right_sides = row_sums[:, None] * weighted_means.reshape(len(row_sums), -1)
            solution = scipy.linalg.cho_solve_banded((cholesky_factor, True), right_sides, check_finite=False)
            weighted_means[...] = solution.reshape(weighted_means.shape)
    return knots


def evaluate_spline(
    knots: np.ndarray, knot_spacing: Sequence[int], signal_shape: Sequence[int]
) -> np.ndarray:
    """Evaluate the spline at every sample. Return a new array of `signal_shape` and `knots.dtype`."""
    for axis, knot_interval in reversed(list(enumerate(knot_spacing))):
        if knot_interval:
            coefficients = np.moveaxis(knots, axis, 0)
            samples = np.empty((signal_shape[axis], *coefficients.shape[1:]), knots.dtype)
            for sample_slice, knot_slice in _make_blocks(samples.shape, knot_interval):
                design_matrix = _build_design_matrix(
                    sample_slice.stop - sample_slice.start, knot_interval, knots.dtype
                )
                samples[sample_slice] = _multiply_first_axis(design_matrix, coefficients[knot_slice])
            knots = np.moveaxis(samples, 0, axis)
    return knots


def subtract_integer_offset(
    signal: np.ndarray, axes: Sequence[int] | np.ndarray
) -> tuple[np.ndarray, np.ndarray | int]:
    """Return `(signal - offset, offset)`, where `offset` reduces the range for conversion to float64.

    Only 64-bit integers exceed the float64 significand. For these, `offset` is the minimum over `axes`, and
    the subtraction is exact. For every other dtype the offset is 0.
    """
    if signal.dtype.kind not in "iu" or signal.dtype.itemsize < 8:
        return signal, 0
    offset = signal.min(axis=tuple(axes), keepdims=True)
    return np.subtract(signal, offset, dtype=np.uint64, casting="unsafe"), offset


def split_frequencies(
    signal: np.ndarray,
    observed_mask: np.ndarray | None,
    knot_spacing: Sequence[int],
    filter_shape: Sequence[int],
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(knots, detail)` in `dtype`, where `detail` is `signal` minus the spline of `knots`.

    The knots depend only on the samples of `observed_mask`.
    """
    signal = fill_missing_samples(signal, observed_mask)
    signal, offset = subtract_integer_offset(signal, np.flatnonzero(knot_spacing))
    knots = fit_baseline_knots(signal, observed_mask, knot_spacing, filter_shape, dtype)
    spline_values = evaluate_spline(knots, knot_spacing, signal.shape)
    knots += offset
    return knots, np.subtract(signal, spline_values, out=spline_values, dtype=dtype)
