"""Conversion of the data matrix to the column format that the classifier's kernels read."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from ..._arrays import as_contiguous, as_readonly
from ..._kernels.classifier.columns import FeatureColumns, compress_rows, correlate_columns
from ..operators import DatasetOperator, LowRankOperator, MatrixOperator

_MAX_FEATURES_TO_COPY = 500
"""The maximum `n_features` for which a C-ordered matrix is copied to Fortran order.

Up to this limit, `gather_columns` would otherwise copy most columns for each working set.
"""
_MIN_ELEMENTS_PER_NONZERO = 10
"""The minimum ratio of elements to non-zeros at which a dense matrix is converted to CSC form."""


class ColumnMajorOperator(MatrixOperator):
    """A float64 matrix in CSC form or Fortran order, which the kernels read without a copy."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix)
        self.columns = as_feature_columns(self.transposed_matrix)
        self._all_indices = np.arange(self.shape[1])

    def rmatvec(self, operand: np.ndarray) -> np.ndarray:
        product = np.empty(self.shape[1])
        correlate_columns(self.columns, self._all_indices, as_contiguous(operand, np.float64), product)
        return product


def make_data_operator(X: Any) -> MatrixOperator:
    """Return an operator for the dense or CSC float64 matrix `X`.

    The operator is column-major unless `X` is dense, is not in Fortran order, and has more than
    `_MAX_FEATURES_TO_COPY` columns.
    """
    if scipy.sparse.issparse(X):
        # The conversion sums duplicate entries without modifying `X`.
        return ColumnMajorOperator(X if X.has_canonical_format else X.tocoo().tocsc())
    if X.flags.f_contiguous or X.shape[1] <= _MAX_FEATURES_TO_COPY:
        return ColumnMajorOperator(np.asfortranarray(X))
    return MatrixOperator(X)


def gather_columns(X: LinearOperator, feature_indices: np.ndarray) -> tuple[FeatureColumns, np.ndarray]:
    """Return `(columns, column_indices)`. Column `column_indices[i]` is feature `feature_indices[i]`."""
    if isinstance(X, ColumnMajorOperator):
        return X.columns, feature_indices
    if isinstance(X, MatrixOperator):
        feature_matrix = X.transposed_matrix[feature_indices]
    elif isinstance(X, LowRankOperator):
        feature_matrix = X.right_factor[feature_indices] @ X.left_factor.T
    else:
        assert isinstance(X, DatasetOperator)
        feature_matrix = np.empty((len(feature_indices), X.shape[0]))
        for sample_slice, sample_block in X.iter_row_blocks():
            feature_matrix[:, sample_slice] = sample_block.T[feature_indices]
    return as_feature_columns(feature_matrix), np.arange(len(feature_indices))


def as_feature_columns(feature_matrix: Any) -> FeatureColumns:
    """Return the dense or CSR `feature_matrix`, of shape (n_features, n_samples), as `FeatureColumns`."""
    if scipy.sparse.issparse(feature_matrix) and feature_matrix.nnz:
        sample_indices = as_contiguous(feature_matrix.indices, np.int32).view(np.uint32)
        column_arrays = (
            feature_matrix.indptr.astype(np.int64),
            sample_indices,
            as_contiguous(feature_matrix.data, np.float64),
        )
    else:
        row_length = 0 if scipy.sparse.issparse(feature_matrix) else feature_matrix.shape[1]
        column_arrays = (
            np.arange(feature_matrix.shape[0] + 1) * row_length,
            np.empty(0, np.uint32),
            as_contiguous(feature_matrix, np.float64).ravel() if row_length else np.empty(0),
        )
    return FeatureColumns._make(map(as_readonly, column_arrays))


def compress_if_sparse(matrix: np.ndarray) -> Any:
    """Return the float64 `matrix` as CSC if its density is at most about 1/`_MIN_ELEMENTS_PER_NONZERO`.

    Otherwise return `matrix` unchanged.
    """
    contiguous_matrix = matrix.T if matrix.flags.f_contiguous else as_contiguous(matrix, np.float64)
    max_nnz = matrix.size // _MIN_ELEMENTS_PER_NONZERO + contiguous_matrix.shape[1]
    indptr = np.zeros(len(contiguous_matrix) + 1, np.int64)
    column_indices, nonzero_values = np.empty(max_nnz, np.int32), np.empty(max_nnz)
    if not compress_rows(as_readonly(contiguous_matrix), indptr, column_indices, nonzero_values):
        return matrix
    nnz, index_dtype = indptr[-1], scipy.sparse.get_index_dtype(maxval=max_nnz)
    compressed_matrix = scipy.sparse.csr_array(
        (nonzero_values[:nnz], column_indices[:nnz], indptr.astype(index_dtype)), contiguous_matrix.shape
    )
    return compressed_matrix.T if matrix.flags.f_contiguous else compressed_matrix.tocsc()
