"""Operations on the columns of a dense or sparse data matrix."""

from typing import NamedTuple

import numpy as np

from ..jit import jit_inline, jit_kernel
from ..simd import FEATURE_ALIGNMENT, compare_nonzero, load16, load_scalar, pop_lowest_bit

_DENSITY_TOLERANCE_ROWS = 16
"""The tolerance of the early exit of `compress_rows`, in rows.

`compress_rows` returns False if `nnz` exceeds (row + this value) times the capacity of `data` per row.
"""


class FeatureColumns(NamedTuple):
    """The data matrix in CSC form, one column per feature. For a dense matrix, `indices` is empty."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


@jit_inline
def dot_column(columns: FeatureColumns, j: int, vector: np.ndarray) -> float:
    """Return the dot product of column `j` and `vector`."""
    indptr, indices, data = columns
    start, stop, product = load_scalar(indptr, j), load_scalar(indptr, j + 1), 0.0
    if len(indices):
        for i in range(start, stop):
            product += load_scalar(data, i) * load_scalar(vector, load_scalar(indices, i))
        return product
    for i in range(stop - start):
        product += load_scalar(data, start + i) * vector[i]
    return product


@jit_inline
def add_column(vector: np.ndarray, factor: float, columns: FeatureColumns, j: int) -> None:
    """Add `factor` times column `j` to `vector`."""
    indptr, indices, data = columns
    start, stop = load_scalar(indptr, j), load_scalar(indptr, j + 1)
    if len(indices):
        for i in range(start, stop):
            vector[load_scalar(indices, i)] += factor * load_scalar(data, i)
    else:
        for i in range(stop - start):
            vector[i] += factor * load_scalar(data, start + i)


@jit_kernel
def compress_rows(matrix: np.ndarray, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> bool:
    """Write the dense `matrix` in CSR form. Return False if its projected nnz exceeds `len(data)`."""
    nnz, n_columns = 0, matrix.shape[1]
    for row in range(len(matrix)):
        if nnz > (row + _DENSITY_TOLERANCE_ROWS) * len(data) / len(matrix) or nnz + n_columns > len(data):
            return False
        for start in range(0, n_columns, FEATURE_ALIGNMENT):
            lane_mask = np.uint64((1 << min(FEATURE_ALIGNMENT, n_columns - start)) - 1)
            if start + FEATURE_ALIGNMENT <= n_columns:
                lane_mask = compare_nonzero(load16(matrix, row * n_columns + start))
            while lane_mask:
                lane, lane_mask = pop_lowest_bit(lane_mask)
                indices[nnz], data[nnz] = start + lane, load_scalar(matrix, row * n_columns + start + lane)
                nnz += data[nnz] != 0
        indptr[row + 1] = nnz
    return True


@jit_inline
def _center_and_scale_column(
    column_values: np.ndarray, mean: float, sample_indices: np.ndarray, scales: np.ndarray, out: np.ndarray
) -> None:
    if len(out) == len(column_values):
        for j in range(len(out)):
            out[j] = (column_values[j] - mean) * scales[j]
    else:
        for j in range(len(out)):
            out[j] = (load_scalar(column_values, sample_indices[j]) - mean) * scales[j]


@jit_kernel
def scale_columns_dense(
    columns: FeatureColumns,
    column_indices: np.ndarray,
    means: np.ndarray,
    sample_indices: np.ndarray,
    scales: np.ndarray,
    column_buffer: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set out[i] = scales·(column column_indices[i] − means[i]).

    If the rows of `out` are shorter than a column, only the samples at `sample_indices` are included.
    """
    for i in range(len(column_indices)):
        j = column_indices[i]
        column_values, row, mean = columns.data[columns.indptr[j] : columns.indptr[j + 1]], out[i], means[i]
        if len(columns.indices) or len(column_values) == 0:
            column_buffer[:] = 0
            add_column(column_buffer, 1.0, columns, j)
            _center_and_scale_column(column_buffer, mean, sample_indices, scales, row)
        else:
            _center_and_scale_column(column_values, mean, sample_indices, scales, row)


@jit_kernel
def scale_columns_sparse(
    columns: FeatureColumns,
    column_indices: np.ndarray,
    scales: np.ndarray,
    out: FeatureColumns,
    squared_norms: np.ndarray,
) -> None:
    """Write sparse columns times `scales` to `out`, without zeros, and compute their `squared_norms`."""
    nnz = out.indptr[0] = 0
    for i in range(len(column_indices)):
        squared_norm = 0.0
        for entry in range(columns.indptr[column_indices[i]], columns.indptr[column_indices[i] + 1]):
            sample_index = load_scalar(columns.indices, entry)
            scaled_entry = load_scalar(columns.data, entry) * scales[sample_index]
            out.indices[np.uint64(nnz)], out.data[np.uint64(nnz)] = sample_index, scaled_entry
            nnz, squared_norm = nnz + (scaled_entry != 0), squared_norm + scaled_entry * scaled_entry
        out.indptr[i + 1], squared_norms[i] = nnz, squared_norm


@jit_kernel
def correlate_columns(
    columns: FeatureColumns, column_indices: np.ndarray, vector: np.ndarray, out: np.ndarray
) -> None:
    """Set out[i] to the dot product of column column_indices[i] and `vector`."""
    for i in range(len(column_indices)):
        out[i] = dot_column(columns, column_indices[i], vector)


@jit_kernel
def combine_columns(
    columns: FeatureColumns, column_indices: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    """Add coefficients[i] times column column_indices[i] to `out`, for each i."""
    for i in range(len(column_indices)):
        if coefficients[i] != 0:
            add_column(out, coefficients[i], columns, column_indices[i])
