"""Filter-sized windows of canonical crops: their energies, their centering, and their similarity."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # scipy.ndimage is slow to import, and is loaded on first use.

from ..._kernels.convolution.atoms import Triple
from ..._kernels.convolution.windows import sum_window_energies
from ..._parallel import limit_blas_threads, make_slices
from ...convolutional._layout import as_triple, get_region

_OFF_CENTER_PENALTY = 0.3
"""The weight of the centroid penalty. An offset of 1/4 filter length equals a 2% loss of energy."""
_MIN_SHIFT_GAIN = 0.005
"""The minimum score increase for shifting a filter, which prevents oscillation."""
_MIN_ENERGY_FRACTION = 1e-9
"""The lower bound on a window's fraction of the energy, which keeps its centroid well conditioned."""
_LENGTHS_PER_MAX_SHIFT = 4
"""The ratio of the filter length to the maximum shift at which two centered filters are compared."""
_VALUES_PER_BLOCK = 1 << 17
"""The target size of the temporary arrays of `compute_shift_cosines`, which then fit in the L2 cache."""
_MIN_DIVISOR = 1e-300
"""Prevents division by zero."""


def compute_filter_norms(filters: np.ndarray) -> np.ndarray:
    """Return the norms of canonical `filters`, in a shape that broadcasts against them."""
    return np.sqrt(np.square(filters).sum(axis=(1, 2, 3, 4), keepdims=True))


def normalize_filters(filters: np.ndarray) -> np.ndarray:
    return filters / compute_filter_norms(filters)


def _compute_window_sums(array: np.ndarray, window_shape: Triple) -> np.ndarray:
    """Return the sum of each window of shape `window_shape` that fits in the last three axes of `array`."""
    window_sums = scipy.ndimage.uniform_filter(array, window_shape, axes=(-3, -2, -1)) * math.prod(
        window_shape
    )
    return get_region(
        window_sums, np.array(window_shape) // 2, np.subtract(window_sums.shape[-3:], window_shape) + 1
    )


def get_block_shape(window_shape: Triple) -> Triple:
    """Return the stride of `compute_strided_energies`: half of `window_shape`, rounded up."""
    depth, height, width = window_shape
    return (depth + 1) // 2, (height + 1) // 2, (width + 1) // 2


def compute_strided_energies(crop: np.ndarray, window_shape: Triple) -> np.ndarray:
    """Return the squared norms of half-overlapping windows of about the shape `window_shape` in `crop`.

    Along each axis, window i consists of the blocks i − 1 and i of `get_block_shape`. Unlike a running sum,
    these sums are exact next to an outlier of any magnitude.
    """
    axis_lengths = zip(crop.shape[1:], get_block_shape(window_shape), strict=True)
    energies = np.zeros([-(-length // block_length) for length, block_length in axis_lengths])
    sum_window_energies(crop, window_shape, energies)
    return energies


def expand_window_weights(
    window_weights: np.ndarray, window_shape: Triple, crop_shape: Sequence[int]
) -> np.ndarray:
    """Return, per sample of a (z, y, x) `crop_shape`, the minimum weight of the enclosing windows."""
    weights = window_weights
    for axis, (length, block_length) in enumerate(
        zip(window_shape, get_block_shape(window_shape), strict=True)
    ):
        if length > 1:
            next_weights = weights.take(np.arange(1, weights.shape[axis] + 1), axis, mode="clip")
            weights = np.minimum(weights, next_weights).take(
                np.arange(crop_shape[axis]) // block_length, axis
            )
    return weights


def select_centered_windows(waveforms: np.ndarray, window_shape: Triple) -> tuple[np.ndarray, np.ndarray]:
    """Return `(windows, shifts)`: the highest-scoring window of shape `window_shape` in each of `waveforms`.

    The score is the window's relative energy minus a penalty for an off-center centroid. Shifts are relative
    to the window at `window_shape // 2`, which is retained unless another scores `_MIN_SHIFT_GAIN` higher.
    """
    energy, spatial_axes = np.square(waveforms).sum(axis=1), (1, 2, 3)
    min_energy = _MIN_ENERGY_FRACTION * energy.sum(spatial_axes, keepdims=True) + _MIN_DIVISOR
    window_energy = np.maximum(_compute_window_sums(energy, window_shape), min_energy)
    window_scores = window_energy / window_energy.max(spatial_axes, keepdims=True)
    for length, coordinate, window_start in zip(
        window_shape, np.indices(energy.shape[1:]), np.indices(window_energy.shape[1:]), strict=True
    ):
        if length > 1:
            centroid = _compute_window_sums(energy * coordinate, window_shape) / window_energy
            window_scores -= (
                _OFF_CENTER_PENALTY * ((centroid - window_start - (length - 1) / 2) / length) ** 2
            )
    unshifted_origin = np.array(window_shape) // 2
    get_region(window_scores, unshifted_origin, (1, 1, 1))[...] += _MIN_SHIFT_GAIN
    best_indices = window_scores.reshape(len(window_scores), -1).argmax(axis=1)
    window_origins = np.column_stack(np.unravel_index(best_indices, window_scores.shape[1:]))
    window_views = np.lib.stride_tricks.sliding_window_view(waveforms, window_shape, (2, 3, 4))
    z, y, x = window_origins.T
    return window_views[np.arange(len(waveforms)), :, z, y, x], window_origins - unshifted_origin


def read_strided_windows(
    crops: Sequence[np.ndarray],
    crop_energies: Sequence[np.ndarray],
    window_indices: np.ndarray,
    window_shape: Triple,
    margins: Triple = (0, 0, 0),
) -> np.ndarray:
    """Return the windows at `window_indices`, extended by `margins` per side, and zero outside their crops.

    `window_indices` refer to the concatenated `crop_energies`, which are from `compute_strided_energies`.
    Origins are not clipped to the crop: two windows would then be equal, and noise would appear correlated.
    """
    crop_offsets = np.cumsum([0, *(energies.size for energies in crop_energies)])
    crop_indices = np.searchsorted(crop_offsets, window_indices, side="right") - 1
    read_shape = np.add(window_shape, np.multiply(margins, 2))
    block_shape = np.array(get_block_shape(window_shape))
    leading_padding = block_shape * np.greater(window_shape, 1) + margins
    windows = np.empty((len(window_indices), len(crops[0]), *read_shape))
    for crop_index in np.unique(crop_indices):
        crop, is_in_crop = crops[crop_index], crop_indices == crop_index
        local_indices = window_indices[is_in_crop] - crop_offsets[crop_index]
        block_indices = np.column_stack(np.unravel_index(local_indices, crop_energies[crop_index].shape))
        origins = block_indices * block_shape
        padded_crop = np.zeros((len(crop), *(crop.shape[1:] + read_shape - 1)))
        get_region(padded_crop, leading_padding, crop.shape[1:])[...] = crop
        window_views = np.lib.stride_tricks.sliding_window_view(padded_crop, windows.shape[1:])
        windows[is_in_crop] = window_views[0, *origins.T]
    return windows


def count_compared_shifts(filter_span: Triple) -> int:
    """Return the number of shifts that `compute_shift_cosines` evaluates."""
    return math.prod(length // _LENGTHS_PER_MAX_SHIFT * 2 + 1 for length in filter_span)


def compute_shift_cosines(filters: np.ndarray, other_filters: np.ndarray) -> np.ndarray:
    """Return the absolute cosines between unit-norm `filters` and `other_filters`, maximized over shifts."""
    span, filter_size = as_triple(filters.shape[2:]), math.prod(filters.shape[1:])
    margins, n_shifts = np.array(span) // _LENGTHS_PER_MAX_SHIFT, count_compared_shifts(span)
    padded_filters = np.zeros((*filters.shape[:2], *(span + 2 * margins)), np.float32)
    get_region(padded_filters, margins, span)[...] = filters
    shifted_filters = np.lib.stride_tricks.sliding_window_view(
        padded_filters, filters.shape[1:], (1, 2, 3, 4)
    )
    other_columns = other_filters.reshape(-1, filter_size).astype(np.float32).T
    cosines = np.empty((len(filters), len(other_filters)))
    filters_per_block = max(_VALUES_PER_BLOCK // (n_shifts * (filter_size + len(other_filters))), 1)
    with limit_blas_threads():
        for filter_slice in make_slices(len(filters), filters_per_block):
            products = shifted_filters[filter_slice].reshape(-1, filter_size) @ other_columns
            cosines[filter_slice] = (
                np.abs(products, out=products).reshape(-1, n_shifts, len(other_filters)).max(axis=1)
            )
    return cosines
