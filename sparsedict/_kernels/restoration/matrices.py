"""Products and inverses of small float32 matrices, with rows padded to a multiple of `BLOCK_COLUMNS`."""

import numpy as np

from ..jit import jit_function, jit_inline
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    fma,
    keep_first_lanes,
    load16,
    load_scalar,
    store_vector,
)

BLOCK_ROWS = 4
"""The number of rows in the block of a matrix product that is accumulated in registers."""
BLOCK_COLUMNS = 2 * FEATURE_ALIGNMENT
"""The number of columns in the block of a matrix product that is accumulated in registers."""


@jit_function
def multiply_matrices(
    left_matrix: np.ndarray, row_stride: int, inner_stride: int, right_matrix: np.ndarray, out: np.ndarray
) -> None:
    """Set out[i] = Σⱼ left_matrix.flat[i·row_stride + j·inner_stride]·right_matrix[j].

    The number of rows of `out` must be a multiple of `BLOCK_ROWS`.
    """
    row_length = out.shape[1]
    for column in range(0, row_length, BLOCK_COLUMNS):
        for row in range(0, len(out), BLOCK_ROWS):
            lower_sums0 = upper_sums0 = lower_sums1 = upper_sums1 = lower_sums2 = upper_sums2 = (
                lower_sums3
            ) = upper_sums3 = broadcast_as(0, load16(right_matrix, 0))
            for j in range(len(right_matrix)):
                lower_lanes, upper_lanes = (
                    load16(right_matrix, j * row_length + column),
                    load16(right_matrix, j * row_length + column + FEATURE_ALIGNMENT),
                )
                left_offset = row * row_stride + j * inner_stride
                multiplier0, multiplier1 = (
                    load_scalar(left_matrix, left_offset),
                    load_scalar(left_matrix, left_offset + row_stride),
                )
                multiplier2, multiplier3 = (
                    load_scalar(left_matrix, left_offset + 2 * row_stride),
                    load_scalar(left_matrix, left_offset + 3 * row_stride),
                )
                lower_sums0, upper_sums0 = (
                    fma(lower_lanes, multiplier0, lower_sums0),
                    fma(upper_lanes, multiplier0, upper_sums0),
                )
                lower_sums1, upper_sums1 = (
                    fma(lower_lanes, multiplier1, lower_sums1),
                    fma(upper_lanes, multiplier1, upper_sums1),
                )
                lower_sums2, upper_sums2 = (
                    fma(lower_lanes, multiplier2, lower_sums2),
                    fma(upper_lanes, multiplier2, upper_sums2),
                )
                lower_sums3, upper_sums3 = (
                    fma(lower_lanes, multiplier3, lower_sums3),
                    fma(upper_lanes, multiplier3, upper_sums3),
                )
            out_offset = row * row_length + column
            _store_vector_pair(out, out_offset, lower_sums0, upper_sums0)
            _store_vector_pair(out, out_offset + row_length, lower_sums1, upper_sums1)
            _store_vector_pair(out, out_offset + 2 * row_length, lower_sums2, upper_sums2)
            _store_vector_pair(out, out_offset + 3 * row_length, lower_sums3, upper_sums3)


@jit_inline
def _store_vector_pair(
    out: np.ndarray, offset: int, lower_lanes: SimdVector, upper_lanes: SimdVector
) -> None:
    store_vector(out, offset, lower_lanes)
    store_vector(out, offset + FEATURE_ALIGNMENT, upper_lanes)


@jit_function
def invert_gram(matrix: np.ndarray, ridge: float, trace: float, pivot_row: np.ndarray) -> None:
    """Replace the Gram `matrix` G by (G + ridge·I)⁻¹, by Gauss–Jordan sweeps. `pivot_row` is a buffer."""
    n = len(matrix)
    for j in range(n):
        matrix[j, j] += ridge
    # Scaling keeps the pivots at most 1, so that `pivot − 1` below has a negligible rounding error.
    scale = np.float32(1 / (trace + ridge))
    for i in range(0, n * n, FEATURE_ALIGNMENT):
        store_vector(matrix, i, load16(matrix, i) * scale)
    for j in range(n):
        inverse_pivot = np.float32(1) / load_scalar(matrix, j * n + j)
        for column in range(0, n, FEATURE_ALIGNMENT):
            store_vector(pivot_row, column, load16(matrix, j * n + column))
        for column in range(0, n, BLOCK_COLUMNS):
            # With 1 subtracted from the pivot, the same row update also divides column j by the pivot.
            lower_lanes = (_make_one_hot(j - column, pivot_row) - load16(pivot_row, column)) * inverse_pivot
            upper_lanes = (
                _make_one_hot(j - column - FEATURE_ALIGNMENT, pivot_row)
                - load16(pivot_row, column + FEATURE_ALIGNMENT)
            ) * inverse_pivot
            for i in range(n):
                factor, offset = load_scalar(pivot_row, i), i * n + column
                store_vector(matrix, offset, fma(lower_lanes, factor, load16(matrix, offset)))
                store_vector(
                    matrix,
                    offset + FEATURE_ALIGNMENT,
                    fma(upper_lanes, factor, load16(matrix, offset + FEATURE_ALIGNMENT)),
                )
            _store_vector_pair(matrix, j * n + column, lower_lanes * -1, upper_lanes * -1)
        matrix[j, j] = -inverse_pivot
    for i in range(0, n * n, FEATURE_ALIGNMENT):
        store_vector(matrix, i, load16(matrix, i) * -scale)


@jit_inline
def _make_one_hot(lane: int, template: np.ndarray) -> SimdVector:
    """Return a vector of the dtype of `template` with 1 at `lane`, if `lane` is in range, and 0 elsewhere."""
    ones = broadcast_as(1, load16(template, 0))
    return keep_first_lanes(ones, lane + 1, 0) - keep_first_lanes(ones, lane, 0)
