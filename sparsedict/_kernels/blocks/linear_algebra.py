"""Small dense products and factorizations in float64.

Functions with a `template` argument are compiled twice. A template of one lane selects the code for problems
with one column, and a template of one register selects the code that is vectorized across columns.
"""

import math
from typing import Any

import numpy as np
from numba import types

from ..jit import INT64_ZERO, jit_function, jit_inline, jit_kernel
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    Vector,
    broadcast_as,
    count_lanes,
    define_primitive,
    fma,
    load8,
    load16,
    load_as,
    load_register,
    load_scalar,
    reduce_sum,
    store_vector,
)
from .arrays import Subproblem

UPDATE_RANK = 4
"""The number of atoms whose steps `subtract_gram_product` applies in one pass over the correlations."""
_MIN_PIVOT_RATIO = 1e-15
"""The lower limit of a Cholesky pivot relative to its diagonal entry. A smaller pivot is rounding error."""


@define_primitive(lambda: Vector(types.float64, 1))
def make_single_lane(context: Any, builder: Any, signature: Any) -> Any:
    """Return a float64 zero vector with one lane."""
    return context.get_value_type(signature.return_type)(None)


@jit_inline
def store_scalar(array: np.ndarray, offset: int, value: float) -> None:
    """Store `value` in the 1-D `array`, without Numba's wraparound check for negative indices."""
    array[np.uint64(offset)] = value


@jit_inline
def copy_entries(source: np.ndarray, target: np.ndarray, n_entries: int) -> None:
    """Copy the first `n_entries` entries of `source`, rounded up to a multiple of 8, to `target`."""
    for i in range(0, n_entries, 8):
        store_vector(target, i, load8(source, i))


@jit_inline
def clear_entries(array: np.ndarray, start: int, stop: int) -> None:
    """Set `array[start:stop]` to zero, and up to 7 further entries."""
    for i in range(start, stop, 8):
        store_vector(array, i, broadcast_as(0, load8(array, i)))


@jit_inline
def get_stride(subproblem: Subproblem, template: SimdVector) -> int:
    """Return `subproblem.stride`, as a compile-time constant if `template` has one lane."""
    return 1 if count_lanes(template) == 1 else subproblem.stride


@jit_inline
def subtract_gram_product(
    gram: np.ndarray,
    subproblem: Subproblem,
    steps: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
    template: SimdVector,
) -> None:
    """Subtract ``gram[:, start:stop] @ steps[start:stop]`` from `out`."""
    stride, gram_stride = get_stride(subproblem, template), subproblem.gram_stride
    for atom0 in range(start, stop, UPDATE_RANK):
        # If fewer than four atoms remain, the last atom is repeated with a step of zero.
        atom1, atom2, atom3 = min(atom0 + 1, stop - 1), min(atom0 + 2, stop - 1), min(atom0 + 3, stop - 1)
        row0, row1, row2, row3 = (
            atom0 * gram_stride,
            atom1 * gram_stride,
            atom2 * gram_stride,
            atom3 * gram_stride,
        )
        for column in range(0, stride, count_lanes(template)):
            step0 = load_as(steps, atom0 * stride + column, template) * -1.0
            step1 = load_as(steps, atom1 * stride + column, template) * np.float64(atom0 - atom1)
            step2 = load_as(steps, atom2 * stride + column, template) * np.float64(atom1 - atom2)
            step3 = load_as(steps, atom3 * stride + column, template) * np.float64(atom2 - atom3)
            if count_lanes(template) == 1:
                for i in range(0, gram_stride, 8):
                    sums = fma(load8(gram, row0 + i), reduce_sum(step0), load8(out, i))
                    sums = fma(load8(gram, row1 + i), reduce_sum(step1), sums)
                    sums = fma(load8(gram, row2 + i), reduce_sum(step2), sums)
                    store_vector(out, i, fma(load8(gram, row3 + i), reduce_sum(step3), sums))
                continue
            for i in range(subproblem.n_atoms):
                offset = i * stride + column
                row_sums = fma(step0, load_scalar(gram, row0 + i), load_as(out, offset, template))
                row_sums = fma(step1, load_scalar(gram, row1 + i), row_sums)
                row_sums = fma(step2, load_scalar(gram, row2 + i), row_sums)
                store_vector(out, offset, fma(step3, load_scalar(gram, row3 + i), row_sums))


@jit_function
def multiply_rows(
    left_rows: np.ndarray,
    left_indices: np.ndarray,
    right_rows: np.ndarray,
    right_indices: np.ndarray,
    out: np.ndarray,
    out_stride: int,
) -> None:
    """Set out[i·out_stride + j] = left_rows[left_indices[i]]·right_rows[right_indices[j]] for padded rows.

    Every product is summed in the same order, so a Gram entry does not depend on its position.
    """
    n_features, last_left, last_right = left_rows.shape[1], len(left_indices) - 1, len(right_indices) - 1
    for i0 in range(0, last_left + 1, 4):
        i1, i2, i3 = min(i0 + 1, last_left), min(i0 + 2, last_left), min(i0 + 3, last_left)
        left0, left1 = load_scalar(left_indices, i0) * n_features, load_scalar(left_indices, i1) * n_features
        left2, left3 = load_scalar(left_indices, i2) * n_features, load_scalar(left_indices, i3) * n_features
        for j0 in range(0, last_right + 1, 2):
            j1 = min(j0 + 1, last_right)
            right0 = load_scalar(right_indices, j0) * n_features
            right1 = load_scalar(right_indices, j1) * n_features
            zeros = broadcast_as(0, load_register(left_rows, 0))
            sums0 = sums1 = sums2 = sums3 = (zeros, zeros)
            for k in range(0, n_features, count_lanes(zeros)):
                right_pair = load_register(right_rows, right0 + k), load_register(right_rows, right1 + k)
                sums0 = _add_pair_products(right_pair, load_register(left_rows, left0 + k), sums0)
                sums1 = _add_pair_products(right_pair, load_register(left_rows, left1 + k), sums1)
                sums2 = _add_pair_products(right_pair, load_register(left_rows, left2 + k), sums2)
                sums3 = _add_pair_products(right_pair, load_register(left_rows, left3 + k), sums3)
            _store_pair_sums(out, i0 * out_stride, j0, j1, sums0)
            _store_pair_sums(out, i1 * out_stride, j0, j1, sums1)
            _store_pair_sums(out, i2 * out_stride, j0, j1, sums2)
            _store_pair_sums(out, i3 * out_stride, j0, j1, sums3)


@jit_inline
def _add_pair_products(vector_pair: Any, operand: SimdVector, sums: Any) -> Any:
    return fma(vector_pair[0], operand, sums[0]), fma(vector_pair[1], operand, sums[1])


@jit_inline
def _store_pair_sums(out: np.ndarray, row_offset: int, j0: int, j1: int, sums: Any) -> None:
    store_scalar(out, row_offset + j0, reduce_sum(sums[0]))
    store_scalar(out, row_offset + j1, reduce_sum(sums[1]))


@jit_kernel
def compute_gram_rows(
    rows: np.ndarray, indices: np.ndarray, start: int, stop: int, gram: np.ndarray, gram_stride: int
) -> None:
    """Compute the rows `start` to `stop` of the Gram matrix of `rows[indices]` up to the diagonal.

    The entries are mirrored to the upper triangle of the flat `gram`.
    """
    for tile_start in range(start, stop, 4):
        tile_stop = min(tile_start + 4, stop)
        tile_gram = gram[tile_start * gram_stride :]
        multiply_rows(rows, indices[tile_start:tile_stop], rows, indices[:tile_stop], tile_gram, gram_stride)
        for j in range(tile_start):
            for i in range(tile_start, tile_stop):
                store_scalar(gram, j * gram_stride + i, load_scalar(gram, i * gram_stride + j))


@jit_function
def compute_residuals(
    columns: np.ndarray, rows: np.ndarray, atom_indices: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    """Set ``out = columns - coefficients[:, :len(atom_indices)] @ rows[atom_indices]``."""
    n_features, capacity = rows.shape[1], coefficients.shape[1]
    for column0 in range(0, len(columns), 2):
        column1 = min(column0 + 1, len(columns) - 1)
        for k in range(0, n_features, FEATURE_ALIGNMENT):
            sums0 = sums1 = broadcast_as(0, load16(rows, 0))
            for i in range(len(atom_indices)):
                atom_features = load16(rows, atom_indices[i] * n_features + k)
                sums0 = fma(atom_features, load_scalar(coefficients, column0 * capacity + i), sums0)
                sums1 = fma(atom_features, load_scalar(coefficients, column1 * capacity + i), sums1)
            offset0, offset1 = column0 * n_features + k, column1 * n_features + k
            store_vector(out, offset0, load16(columns, offset0) - sums0)
            store_vector(out, offset1, load16(columns, offset1) - sums1)


@jit_function
def _dot_entries(
    left: np.ndarray, left_offset: int, right: np.ndarray, right_offset: int, length: int
) -> float:
    product = 0.0
    for k in range(length):
        product += load_scalar(left, left_offset + k) * load_scalar(right, right_offset + k)
    return product


@jit_function
def factor_cholesky(matrix: np.ndarray, size: int) -> None:
    """Overwrite the lower triangle of the flat `matrix` with its Cholesky factor, with the diagonal inverted.

    A row whose pivot is rounding error gets the inverse diagonal entry 0, so `solve_cholesky` omits it.
    """
    for i in range(size):
        row = i * size
        for j in range(i):
            entry = load_scalar(matrix, row + j) - _dot_entries(matrix, row, matrix, j * size, j)
            store_scalar(matrix, row + j, entry * load_scalar(matrix, j * size + j))
        diagonal_entry = load_scalar(matrix, row + i)
        pivot = diagonal_entry - _dot_entries(matrix, row, matrix, row, i)
        is_resolved = pivot > _MIN_PIVOT_RATIO * abs(diagonal_entry)
        store_scalar(matrix, row + i, 1 / math.sqrt(pivot) if is_resolved else 0.0)


@jit_function
def solve_cholesky(factor: np.ndarray, size: int, vector: np.ndarray) -> None:
    """Overwrite the right-hand side `vector` with the solution, given `factor` from `factor_cholesky`."""
    for i in range(size):
        vector[i] = (vector[i] - _dot_entries(factor, i * size, vector, INT64_ZERO, i)) * factor[i * size + i]
    for i in range(size - 1, -1, -1):
        solution_entry = vector[i] * factor[i * size + i]
        vector[i] = solution_entry
        for j in range(i):
            vector[j] -= solution_entry * load_scalar(factor, i * size + j)
