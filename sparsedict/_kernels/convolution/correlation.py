"""The correlation of a tile's residual with all filters, reduced to the maximum at each position."""

from typing import Any, NamedTuple

import numpy as np

from ..duality import compute_correlation_magnitude
from ..jit import jit_inline, jit_kernel, jit_single_caller
from ..products import TILE_ROWS, get_tile_offsets
from ..simd import (
    broadcast_as,
    compute_maximum,
    count_lanes,
    fma,
    load_panel,
    load_scalar,
    select_if_greater,
    store_vector,
)
from .atoms import TileGeometry, correlate_atom


class CorrelationMaxima(NamedTuple):
    """The maximum and argmax over filters at each position, with the strides of the tile's residual."""

    correlation: np.ndarray
    filter_index: np.ndarray
    """The argmax as a float, so that one vector comparison selects both `correlation` and `filter_index`."""


@jit_inline
def _correlate_six_filters(
    taps: np.ndarray, start_filter: int, tap_offsets: np.ndarray, residual: np.ndarray, offset: int
) -> Any:
    """Return the correlations of six filters, from `start_filter`, at consecutive positions from `offset`."""
    row_starts = get_tile_offsets(start_filter, len(taps) - 1, taps.shape[1])
    s0 = s1 = s2 = s3 = s4 = s5 = broadcast_as(0, load_panel(residual, 0))
    for i in range(len(tap_offsets)):
        samples = load_panel(residual, offset + load_scalar(tap_offsets, i))
        s0 = fma(samples, load_scalar(taps, row_starts[0] + i), s0)
        s1 = fma(samples, load_scalar(taps, row_starts[1] + i), s1)
        s2 = fma(samples, load_scalar(taps, row_starts[2] + i), s2)
        s3 = fma(samples, load_scalar(taps, row_starts[3] + i), s3)
        s4 = fma(samples, load_scalar(taps, row_starts[4] + i), s4)
        s5 = fma(samples, load_scalar(taps, row_starts[5] + i), s5)
    return s0, s1, s2, s3, s4, s5


@jit_inline
def _update_maximum(correlations: Any, filter_index: int, negation_factor: float, running_max: Any) -> Any:
    """Return the `(maximum, argmax)` pair `running_max`, updated with one filter's `correlations`."""
    correlation = compute_correlation_magnitude(correlations, negation_factor)
    return (
        compute_maximum(correlation, running_max[0]),
        select_if_greater(correlation, running_max[0], filter_index, running_max[1]),
    )


@jit_single_caller
def correlate_tile(
    taps: np.ndarray,
    tap_offsets: np.ndarray,
    negation_factor: float,
    residual: np.ndarray,
    geometry: TileGeometry,
    maxima: CorrelationMaxima,
) -> float:
    """Write each position's maximum correlation to `maxima`, and return the maximum over the tile.

    Each plane is processed as one contiguous range. Results for the padding between rows are ignored.
    """
    shape, stride = geometry.shape, geometry.stride
    zero = broadcast_as(0, load_panel(residual, 0))
    max_correlation = 0.0
    for z in range(shape[0]):
        plane_start = z * stride[0]
        for offset in range(
            plane_start, plane_start + (shape[1] - 1) * stride[1] + shape[2], count_lanes(zero)
        ):
            running_max = (zero, zero)
            for filter_start in range(0, len(taps), TILE_ROWS):
                # An incomplete last group repeats the last filter, which cannot change the strict maximum.
                correlations = _correlate_six_filters(taps, filter_start, tap_offsets, residual, offset)
                running_max = _update_maximum(correlations[0], filter_start, negation_factor, running_max)
                running_max = _update_maximum(correlations[1], filter_start + 1, negation_factor, running_max)
                running_max = _update_maximum(correlations[2], filter_start + 2, negation_factor, running_max)
                running_max = _update_maximum(correlations[3], filter_start + 3, negation_factor, running_max)
                running_max = _update_maximum(correlations[4], filter_start + 4, negation_factor, running_max)
                running_max = _update_maximum(correlations[5], filter_start + 5, negation_factor, running_max)
            store_vector(maxima.correlation, offset, running_max[0])
            store_vector(maxima.filter_index, offset, running_max[1])
        for y in range(shape[1]):
            for x in range(shape[2]):
                correlation = load_scalar(maxima.correlation, plane_start + y * stride[1] + x)
                max_correlation = compute_maximum(max_correlation, correlation)
    return max_correlation


@jit_kernel
def recompute_max_correlation(
    maxima: CorrelationMaxima,
    min_correlation: float,
    geometry: TileGeometry,
    segments: np.ndarray,
    segment_offsets: np.ndarray,
    negation_factor: float,
    residual: np.ndarray,
    residual_stride: Any,
) -> float:
    """Return the maximum float64 correlation over the positions where `maxima` reaches `min_correlation`.

    `maxima` is indexed with `geometry.stride`, and `residual` with `residual_stride`.
    """
    shape, stride = geometry.shape, geometry.stride
    max_correlation = 0.0
    for z in range(shape[0]):
        for y in range(shape[1]):
            for x in range(shape[2]):
                if maxima.correlation[z * stride[0] + y * stride[1] + x] >= min_correlation:
                    offset = z * residual_stride[0] + y * residual_stride[1] + x
                    for filter_index in range(len(segments)):
                        correlation = correlate_atom(
                            segments, filter_index, segment_offsets, residual, offset
                        )
                        max_correlation = max(
                            max_correlation, compute_correlation_magnitude(correlation, negation_factor)
                        )
    return max_correlation
