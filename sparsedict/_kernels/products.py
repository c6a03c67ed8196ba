"""Norms and inner products of rows.

Each product is summed in a fixed order, so a row's result does not depend on the other rows.
"""

import math
from typing import Any

import numpy as np

from .jit import jit_function, jit_inline, jit_kernel
from .simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    count_lanes,
    disable_unrolling,
    fma,
    load16,
    load_256_bytes,
    load_panel,
    load_register,
    load_scalar,
    prefetch_element,
    reduce_sum,
    store_vector,
    transpose_8x8,
)

TILE_ROWS = 6
"""The number of rows in the register tile of a matrix product."""
_L2_CACHE_ELEMENTS = 1 << 17
"""A lower bound on the capacity of the L2 cache, in elements."""
_MAX_READ_STREAMS = 12
"""The maximum number of rows that are read concurrently, which is the hardware prefetcher's limit."""
FEATURE_BLOCK_SIZE = 1024
"""The number of features per block of a matrix product, so that a panel stays in the L2 cache."""
_MAX_SQ_NORM = 1e280
"""The maximum sum of squares that is safe from overflow. Below its reciprocal, terms may underflow."""


@jit_function
def compute_norm(row: np.ndarray) -> float:
    """Return the Euclidean norm of `row` in float64, without overflow or underflow. NaN and inf propagate."""
    sq_norm = 0.0
    for i in range(len(row)):
        sq_norm += np.float64(row[i]) * np.float64(row[i])
    if 1 / _MAX_SQ_NORM < sq_norm < _MAX_SQ_NORM or math.isnan(sq_norm):
        return math.sqrt(sq_norm)
    scaled_norm = 0.0
    for i in range(len(row)):
        if row[i] != 0:
            scaled_norm = math.hypot(scaled_norm, np.float64(row[i]))
    return scaled_norm


@jit_kernel
def compute_row_norms(rows: np.ndarray, norms: np.ndarray) -> bool:
    """Write the norms of `rows` to `norms`, and return whether all are finite."""
    all_finite = True
    for i in range(len(rows)):
        norms[i] = compute_norm(rows[i])
        all_finite &= math.isfinite(norms[i])
    return all_finite


@jit_kernel
def compute_atom_scales(
    rows: np.ndarray, norms: np.ndarray, inverse_norms: np.ndarray, penalty_weights: np.ndarray
) -> float:
    """Fill `norms`, `inverse_norms` and the `penalty_weights` of the unit atoms.

    Return the result of `normalize_penalty_weights`, or NaN if a norm is not finite.
    """
    if not compute_row_norms(rows, norms):
        return math.nan
    for i in range(len(rows)):
        inverse_norms[i] = 1.0 / norms[i] if norms[i] > 0 else 0.0
        penalty_weights[i] = inverse_norms[i]
    return normalize_penalty_weights(penalty_weights, inverse_norms)


@jit_kernel
def normalize_penalty_weights(penalty_weights: np.ndarray, inverse_norms: np.ndarray) -> float:
    """Divide `penalty_weights` by a common scale, and return that scale. Zero atoms get the weight 1.

    The scale is the maximum weight if the positive weights are within a factor of 2, and otherwise their
    geometric mean.
    """
    min_weight, max_weight, n_positive = math.inf, 0.0, 0
    for i in range(len(penalty_weights)):
        if penalty_weights[i] > 0:
            min_weight = min(min_weight, penalty_weights[i])
            max_weight = max(max_weight, penalty_weights[i])
            n_positive += 1
    weight_scale = max_weight if n_positive else 1.0
    if max_weight > 2 * min_weight:
        log_sum = 0.0
        for i in range(len(penalty_weights)):
            log_sum += math.log(penalty_weights[i]) if penalty_weights[i] > 0 else 0.0
        weight_scale = math.exp(log_sum / n_positive)
    for i in range(len(penalty_weights)):
        penalty_weights[i] = penalty_weights[i] / weight_scale if inverse_norms[i] > 0 else 1.0
    return weight_scale


@jit_inline
def dot_row(rows: np.ndarray, row: int, vector: np.ndarray) -> float:
    """Return the inner product of `rows[row]` and `vector`, both padded, in the precision of `vector`."""
    n_features = len(vector)
    even_sum = odd_sum = broadcast_as(0, load16(vector, 0))
    for i in range(0, n_features, FEATURE_ALIGNMENT):
        even_sum, odd_sum = odd_sum, fma(load16(rows, row * n_features + i), load16(vector, i), even_sum)
    return reduce_sum(even_sum + odd_sum)


@jit_function
def dot_rows(
    rows: np.ndarray, indices: np.ndarray, n_rows: int, vector: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    """Set out[i] = scale[j]·rows[j]·vector for j = indices[i], in the precision of `vector`."""
    n_features = len(vector)
    for start in range(0, n_rows, 4):
        # If fewer than four rows remain, the last row is repeated.
        i1, i2, i3 = min(start + 1, n_rows - 1), min(start + 2, n_rows - 1), min(start + 3, n_rows - 1)
        row0, row1, row2, row3 = (
            load_scalar(indices, start),
            load_scalar(indices, i1),
            load_scalar(indices, i2),
            load_scalar(indices, i3),
        )
        sum0 = sum1 = sum2 = sum3 = broadcast_as(0, load16(vector, 0))
        for i in range(0, n_features, FEATURE_ALIGNMENT):
            block = load16(vector, i)
            sum0 = fma(load16(rows, row0 * n_features + i), block, sum0)
            sum1 = fma(load16(rows, row1 * n_features + i), block, sum1)
            sum2 = fma(load16(rows, row2 * n_features + i), block, sum2)
            sum3 = fma(load16(rows, row3 * n_features + i), block, sum3)
        out[start], out[i1] = (
            reduce_sum(sum0) * load_scalar(scale, row0),
            reduce_sum(sum1) * load_scalar(scale, row1),
        )
        out[i2], out[i3] = (
            reduce_sum(sum2) * load_scalar(scale, row2),
            reduce_sum(sum3) * load_scalar(scale, row3),
        )


@jit_inline
def _get_four_indices(indices: np.ndarray, start: int, n_rows: int) -> Any:
    """Return `indices[start:start + 4]`, repeating the last of the `n_rows` indices if necessary."""
    last_index = n_rows - 1
    return (
        np.int64(load_scalar(indices, start)),
        np.int64(load_scalar(indices, min(start + 1, last_index))),
        np.int64(load_scalar(indices, min(start + 2, last_index))),
        np.int64(load_scalar(indices, min(start + 3, last_index))),
    )


@jit_inline
def _add_products(blocks: Any, operand: Any, sums: Any) -> Any:
    return (
        fma(blocks[0], operand, sums[0]),
        fma(blocks[1], operand, sums[1]),
        fma(blocks[2], operand, sums[2]),
        fma(blocks[3], operand, sums[3]),
    )


@jit_inline
def _reduce_four_sums(sums: Any) -> Any:
    return reduce_sum(sums[0]), reduce_sum(sums[1]), reduce_sum(sums[2]), reduce_sum(sums[3])


@jit_function
def dot_row_pairs(
    rows: np.ndarray,
    left_indices: np.ndarray,
    n_left: int,
    right_indices: np.ndarray,
    n_right: int,
    out: np.ndarray,
) -> None:
    """Set out[i, j] = rows[left_indices[i]]·rows[right_indices[j]]. `out` is padded to multiples of 4."""
    n_features = rows.shape[1]
    for j in range(0, n_right, 4):
        right_row0, right_row1, right_row2, right_row3 = _get_four_indices(right_indices, j, n_right)
        for i in range(0, n_left, 4):
            left_row0, left_row1, left_row2, left_row3 = _get_four_indices(left_indices, i, n_left)
            zero_vector = broadcast_as(0, load_register(rows, 0))
            row_sums0 = row_sums1 = row_sums2 = row_sums3 = (
                zero_vector,
                zero_vector,
                zero_vector,
                zero_vector,
            )
            for k in range(0, n_features, count_lanes(zero_vector)):
                blocks = (
                    load_register(rows, right_row0 * n_features + k),
                    load_register(rows, right_row1 * n_features + k),
                    load_register(rows, right_row2 * n_features + k),
                    load_register(rows, right_row3 * n_features + k),
                )
                row_sums0 = _add_products(blocks, load_register(rows, left_row0 * n_features + k), row_sums0)
                row_sums1 = _add_products(blocks, load_register(rows, left_row1 * n_features + k), row_sums1)
                row_sums2 = _add_products(blocks, load_register(rows, left_row2 * n_features + k), row_sums2)
                row_sums3 = _add_products(blocks, load_register(rows, left_row3 * n_features + k), row_sums3)
            products = (
                _reduce_four_sums(row_sums0),
                _reduce_four_sums(row_sums1),
                _reduce_four_sums(row_sums2),
                _reduce_four_sums(row_sums3),
            )
            for row in range(4):
                for column in range(4):
                    out[i + row, j + column] = products[row][column]


@jit_inline
def add_scaled_row(vector: np.ndarray, factor: float, rows: np.ndarray, row: int) -> None:
    """Add factor·rows[row] to `vector`. Both are padded."""
    n_features = len(vector)
    for i in range(0, n_features, FEATURE_ALIGNMENT):
        store_vector(vector, i, fma(load16(rows, row * n_features + i), factor, load16(vector, i)))


@jit_inline
def combine_rows(
    base_rows: np.ndarray,
    base_offset: int,
    rows: np.ndarray,
    row_offsets: np.ndarray,
    multipliers: np.ndarray,
    n_rows: int,
    factor: float,
    out: np.ndarray,
) -> None:
    """Set out = factor·(base_rows[base_offset:] + Σ multipliers[i]·rows[row_offsets[i]:]).

    The rows are padded to a multiple of ATOM_ALIGNMENT.
    """
    for group_start in range(0, max(n_rows, 1), _MAX_READ_STREAMS):
        scale = factor if group_start + _MAX_READ_STREAMS >= n_rows else 1.0
        for start in range(0, len(out), count_lanes(load_256_bytes(out, 0))):
            block = (
                load_256_bytes(out, start) if group_start else load_256_bytes(base_rows, base_offset + start)
            )
            for i in range(group_start, min(group_start + _MAX_READ_STREAMS, n_rows)):
                disable_unrolling()
                block = fma(
                    load_256_bytes(rows, load_scalar(row_offsets, i) + start),
                    load_scalar(multipliers, i),
                    block,
                )
            store_vector(out, start, block * scale)


@jit_function
def correlate_vector(vector: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """Compute `correlate_rows` for the single row `vector`."""
    n_features, n_lanes = panels.shape[1], count_lanes(load_panel(panels, 0))
    for panel in range(len(panels)):
        base_offset = panel * n_features * n_lanes
        sum0 = sum1 = sum2 = sum3 = broadcast_as(0, load_panel(panels, 0))
        for i in range(0, n_features - 3, 4):
            sum0 = fma(load_panel(panels, base_offset + i * n_lanes), load_scalar(vector, i), sum0)
            sum1 = fma(load_panel(panels, base_offset + (i + 1) * n_lanes), load_scalar(vector, i + 1), sum1)
            sum2 = fma(load_panel(panels, base_offset + (i + 2) * n_lanes), load_scalar(vector, i + 2), sum2)
            sum3 = fma(load_panel(panels, base_offset + (i + 3) * n_lanes), load_scalar(vector, i + 3), sum3)
        for i in range(n_features // 4 * 4, n_features):
            sum0 = fma(load_panel(panels, base_offset + i * n_lanes), load_scalar(vector, i), sum0)
        store_vector(out, panel * n_lanes, (sum0 + sum1) + (sum2 + sum3))


def make_tile_multiplier(multiply_add: Any) -> Any:
    """Return the register-tile microkernel of a matrix product that accumulates with `multiply_add`."""

    @jit_inline
    def multiply_tile(
        rows: np.ndarray,
        row_offsets: Any,
        panel: np.ndarray,
        base_offset: int,
        stride: int,
        start: int,
        stop: int,
        prefetch_distance: int,
    ) -> Any:
        """Return the products of six rows with all columns of `panel`, over the features start..stop.

        Feature i is at base_offset + i·stride. A `prefetch_distance` of 0 disables prefetching.
        """
        row_sums0 = row_sums1 = row_sums2 = row_sums3 = row_sums4 = row_sums5 = broadcast_as(
            0, load_panel(panel, 0)
        )
        for i in range(start, stop):
            columns = load_panel(panel, base_offset + i * stride)
            if prefetch_distance:
                prefetch_element(panel, base_offset + i * stride + prefetch_distance)
            row_sums0 = multiply_add(columns, load_scalar(rows, row_offsets[0] + i), row_sums0)
            row_sums1 = multiply_add(columns, load_scalar(rows, row_offsets[1] + i), row_sums1)
            row_sums2 = multiply_add(columns, load_scalar(rows, row_offsets[2] + i), row_sums2)
            row_sums3 = multiply_add(columns, load_scalar(rows, row_offsets[3] + i), row_sums3)
            row_sums4 = multiply_add(columns, load_scalar(rows, row_offsets[4] + i), row_sums4)
            row_sums5 = multiply_add(columns, load_scalar(rows, row_offsets[5] + i), row_sums5)
        return row_sums0, row_sums1, row_sums2, row_sums3, row_sums4, row_sums5

    return multiply_tile


multiply_float_tile = make_tile_multiplier(fma)


@jit_inline
def get_tile_offsets(start: int, last_index: int, stride: int) -> Any:
    """Return the offsets of six rows from `start`. An incomplete tile repeats row `last_index`."""
    return (
        start * stride,
        min(start + 1, last_index) * stride,
        min(start + 2, last_index) * stride,
        min(start + 3, last_index) * stride,
        min(start + 4, last_index) * stride,
        min(start + 5, last_index) * stride,
    )


@jit_inline
def _store_or_accumulate_sums(out: np.ndarray, offset: int, sums: Any, accumulate: bool) -> None:
    store_vector(out, offset, sums + load_panel(out, offset) if accumulate else sums)


@jit_kernel
def correlate_rows(rows: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """Set out[i, j] = rows[i]·(column j of `panels`), where panels[g, :, c] is column g·n_lanes + c."""
    last_index, n_features, stride = len(rows) - 1, panels.shape[1], out.shape[1]
    n_lanes = count_lanes(load_panel(panels, 0))
    for feature_start in range(0, n_features, FEATURE_BLOCK_SIZE):
        for panel in range(len(panels)):
            for row_start in range(0, len(rows), TILE_ROWS):
                row_offsets = get_tile_offsets(row_start, last_index, rows.shape[1])
                # A tile with `line_offset < n_lanes` prefetches one cache line per feature of the next panel.
                line_offset = row_start // TILE_ROWS * (64 // panels.itemsize)
                prefetch_distance = (
                    n_features * n_lanes + line_offset
                    if line_offset < n_lanes and panels.size > _L2_CACHE_ELEMENTS
                    else 0
                )
                feature_stop = min(feature_start + FEATURE_BLOCK_SIZE, n_features)
                sums = multiply_float_tile(
                    rows,
                    row_offsets,
                    panels,
                    panel * n_features * n_lanes,
                    n_lanes,
                    feature_start,
                    feature_stop,
                    prefetch_distance,
                )
                tile_offset = row_start * stride + panel * n_lanes
                _store_or_accumulate_sums(out, tile_offset, sums[0], feature_start > 0)
                if row_start + 1 <= last_index:
                    _store_or_accumulate_sums(out, tile_offset + stride, sums[1], feature_start > 0)
                if row_start + 2 <= last_index:
                    _store_or_accumulate_sums(out, tile_offset + 2 * stride, sums[2], feature_start > 0)
                if row_start + 3 <= last_index:
                    _store_or_accumulate_sums(out, tile_offset + 3 * stride, sums[3], feature_start > 0)
                if row_start + 4 <= last_index:
                    _store_or_accumulate_sums(out, tile_offset + 4 * stride, sums[4], feature_start > 0)
                if row_start + 5 <= last_index:
                    _store_or_accumulate_sums(out, tile_offset + 5 * stride, sums[5], feature_start > 0)


@jit_kernel
def mirror_rows(matrix: np.ndarray, start: int, stop: int, buffer: np.ndarray) -> None:
    """Copy `matrix[start:stop, :start]` to its transposed position.

    Staging the entries in `buffer`, which has 16 rows, makes all reads and writes whole cache lines.
    """
    stride, buffer_stride = matrix.shape[1], buffer.shape[1]
    for column in range(0, start, FEATURE_ALIGNMENT):
        for row in range(start, stop, 8):
            for half_offset in range(0, FEATURE_ALIGNMENT, 8):
                transpose_8x8(
                    matrix,
                    row * stride + column + half_offset,
                    stride,
                    buffer,
                    half_offset * buffer_stride + row - start,
                    buffer_stride,
                )
        for i in range(FEATURE_ALIGNMENT):
            for j in range(0, stop - start, FEATURE_ALIGNMENT):
                store_vector(matrix, (column + i) * stride + start + j, load16(buffer, i * buffer_stride + j))


@jit_kernel
def pack_panels(rows: np.ndarray, scale: np.ndarray, panels: np.ndarray) -> None:
    """Store `rows[i]`·`scale[i]` as column i of `panels`. An empty `scale` means no scaling."""
    n_features, n_lanes = panels.shape[1:]
    for panel_index in range(len(panels)):
        start, panel = panel_index * n_lanes, panels[panel_index]
        n_rows = max(min(n_lanes, len(rows) - start), 0)
        n_aligned_rows, n_aligned_features = n_rows // 8 * 8, n_features // 8 * 8
        for i in range(0, n_aligned_features, 8):
            for lane in range(0, n_aligned_rows, 8):
                transpose_8x8(
                    rows,
                    (start + lane) * rows.shape[1] + i,
                    rows.shape[1],
                    panel,
                    i * n_lanes + lane,
                    n_lanes,
                )
        for lane in range(n_rows):
            for i in range(n_aligned_features if lane < n_aligned_rows else 0, n_features):
                panel[i, lane] = rows[start + lane, i]
        row_scales = scale[start : start + n_rows]
        for i in range(n_features if len(scale) else 0):
            panel_row = panel[i]
            for lane in range(n_rows):
                panel_row[lane] *= row_scales[lane]


@jit_kernel
def add_reconstructions(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    factor: float,
    out: np.ndarray,
) -> None:
    """Add factor·codes·rows to `out`, for codes in CSR format and padded `rows`."""
    for i in range(len(out)):
        for entry in range(indptr[i], indptr[i + 1]):
            add_scaled_row(out[i], factor * data[entry], rows, indices[entry])
