"""`LinearOperator`s for matrices that are in memory, implicit, on disk or of low rank, and sketches.

`rmatvec` multiplies by the conjugate transpose. `ndarray.conj` does not copy a real array.

Each class binds `matvec` and `rmatvec` directly to its products. The solver calls both in every iteration,
and SciPy's implementations add array-namespace dispatch and shape broadcasting to each call.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from .. import _checks
from .._parallel import make_slices
from ..projections import Projection, random_projection

BLOCK_ELEMENTS = 1 << 22
"""The target number of elements per row block that is read from a dataset."""


def _get_operator_dtype(matrix: object) -> np.dtype:
    """Return complex128 if `matrix` declares a complex dtype, and otherwise float64."""
    dtype = getattr(matrix, "dtype", None)
    return _checks.COMPLEX128 if isinstance(dtype, np.dtype) and dtype.kind == "c" else _checks.FLOAT64


class MatrixOperator(LinearOperator):
    """A dense or sparse matrix in memory."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(_get_operator_dtype(matrix), matrix.shape)
        self.matrix, self.transposed_matrix = matrix, matrix.T

    def _matmat(self, operand: np.ndarray) -> np.ndarray:
        return np.asarray(self.matrix @ operand)

    def _rmatmat(self, operand: np.ndarray) -> np.ndarray:
        return np.asarray(self.transposed_matrix @ operand.conj()).conj()

    matvec, rmatvec = _matmat, _rmatmat


class ImplicitOperator(LinearOperator):
    """A user-defined operator. Each product's dtype is validated, since `operator.dtype` may be wrong."""

    def __init__(self, operator: Any, name: str) -> None:
        super().__init__(_get_operator_dtype(operator), operator.shape)
        self._is_complex = self.dtype.kind == "c"
        self._operator, self._adjoint_operator = operator, operator.H if self._is_complex else operator.T
        self._product_name = f"a product with {name}, whose dtype is {getattr(operator, 'dtype', None)},"

    def _matmat(self, operand: np.ndarray) -> np.ndarray:
        return self._check_product(self._operator @ operand)

    def _rmatmat(self, operand: np.ndarray) -> np.ndarray:
        return self._check_product(self._adjoint_operator @ operand)

    def _check_product(self, product: Any) -> np.ndarray:
        product = _checks.check_numeric_array(product, self._product_name, allow_complex=self._is_complex)
        return np.asarray(product, self.dtype)

    matvec, rmatvec = _matmat, _rmatmat


class DatasetOperator(LinearOperator):
    """A matrix on disk, such as an HDF5 dataset. Each product is one pass over its rows."""

    def __init__(self, dataset: Any, name: str, *, allow_complex: bool = False) -> None:
        if not allow_complex:
            check_real_dtype(dataset, name)
        super().__init__(_get_operator_dtype(dataset), dataset.shape)
        self.dataset, self.name = dataset, name

    def iter_row_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield consecutive `(row_slice, row_block)` pairs. `row_block` has `dtype` and must be finite."""
        for row_slice in make_slices(self.shape[0], max(1, BLOCK_ELEMENTS // self.shape[1])):
            row_block = _checks.check_numeric_array(self.dataset[row_slice], self.name)
            _checks.check_finite_rows(row_block, self.name, row_slice.start)
            yield row_slice, row_block.astype(self.dtype, copy=False)

    def _matmat(self, operand: np.ndarray) -> np.ndarray:
        product = np.empty((self.shape[0], *operand.shape[1:]), self.dtype)
        for row_slice, row_block in self.iter_row_blocks():
            product[row_slice] = row_block @ operand
        return product

    def _rmatmat(self, operand: np.ndarray) -> np.ndarray:
        product = np.zeros((self.shape[1], *operand.shape[1:]), self.dtype)
        for row_slice, row_block in self.iter_row_blocks():
            product += row_block.T @ operand[row_slice].conj()
        return product.conj()

    matvec, rmatvec = _matmat, _rmatmat


class LowRankOperator(LinearOperator):
    """The matrix left_factor·right_factorᴴ, which is never materialized."""

    def __init__(self, left_factor: np.ndarray, right_factor: np.ndarray) -> None:
        dtype = np.result_type(left_factor, right_factor)
        super().__init__(dtype, (len(left_factor), len(right_factor)))
        self.left_factor, self.right_factor = np.asarray(left_factor, dtype), np.asarray(right_factor, dtype)

    def _matmat(self, operand: np.ndarray) -> np.ndarray:
        return self.left_factor @ (self.right_factor.T @ operand.conj()).conj()

    def _rmatmat(self, operand: np.ndarray) -> np.ndarray:
        return self.right_factor @ (self.left_factor.T @ operand.conj()).conj()

    matvec, rmatvec = _matmat, _rmatmat


class ComplexifiedOperator(LinearOperator):
    """A real operator that multiplies the real and imaginary parts of complex vectors separately."""

    def __init__(self, real_operator: LinearOperator) -> None:
        super().__init__(np.complex128, real_operator.shape)
        self._real_operator = real_operator

    def _matvec(self, operand: np.ndarray) -> np.ndarray:
        return self._real_operator.matvec(operand.real) + 1j * self._real_operator.matvec(operand.imag)

    def _rmatvec(self, operand: np.ndarray) -> np.ndarray:
        return self._real_operator.rmatvec(operand.real) + 1j * self._real_operator.rmatvec(operand.imag)

    matvec, rmatvec = _matvec, _rmatvec


def is_on_disk(matrix: object) -> bool:
    """Return whether `matrix` has the interface of an h5py dataset."""
    return hasattr(matrix, "chunks") and hasattr(matrix, "shape") and hasattr(matrix, "__getitem__")


def check_real_dtype(matrix: Any, parameter_name: str) -> None:
    """Raise TypeError if `matrix` declares a complex dtype, without reading its values."""
    if _get_operator_dtype(matrix).kind == "c":
        raise TypeError(
            f"{parameter_name} must be real, but has the complex dtype {matrix.dtype.name}; "
            "specify an equivalent real problem by stacking the real and imaginary parts"
        )


def check_operator(matrix: Any, parameter_name: str) -> LinearOperator:
    """Return a non-empty array, sparse matrix, linear operator or dataset as a `LinearOperator`."""
    is_implicit = hasattr(matrix, "matvec")
    if not (is_on_disk(matrix) or is_implicit or scipy.sparse.issparse(matrix)):
        matrix = _checks.check_numeric_array(matrix, parameter_name)
        matrix = matrix.astype(_get_operator_dtype(matrix), copy=False)
        _checks.check_finite_rows(np.atleast_1d(matrix), parameter_name)
    if len(matrix.shape) != 2 or 0 in matrix.shape:
        raise ValueError(f"{parameter_name} must be a non-empty matrix, but has shape {matrix.shape}")
    if is_on_disk(matrix):
        return DatasetOperator(matrix, parameter_name, allow_complex=True)
    if is_implicit:
        return ImplicitOperator(matrix, parameter_name)
    if scipy.sparse.issparse(matrix):
        matrix = scipy.sparse.csc_array(matrix)
        _checks.check_finite_values(matrix.data, parameter_name)
    return MatrixOperator(matrix)


def make_sketch_matrix(
    n_rows: int, sketch_size: int | None, sketch: str | Projection, random_state: _checks.RandomState
) -> np.ndarray:
    """Return R, of shape (n_rows, sketch_size). If `sketch` names a kind of projection, E[RRᵀ] = I."""
    if isinstance(sketch, Projection):
        if sketch.n_features != n_rows or sketch_size not in (None, sketch.n_dims):
            raise ValueError(
                f"sketch must have n_features={n_rows} for this side, and n_dims equal to "
                f"sketch_size={sketch_size} unless that is None, but is {sketch}"
            )
        return sketch.adjoint(np.eye(sketch.n_dims)).T
    sketch_size = _checks.check_int(sketch_size, "sketch_size")
    _checks.check_available_memory(8 * n_rows * sketch_size, f"sketch_size={sketch_size}")
    projection = random_projection(n_rows, sketch_size, sketch, random_state)
    projection_matrix = projection.get_arrays().get("matrix")
    if projection_matrix is None:
        projection_matrix = projection.adjoint(np.eye(projection.n_dims))
    return (projection_matrix / np.sqrt(projection.gain)).T


def sketch_operator(A: LinearOperator, R: np.ndarray, *, on_right: bool) -> LowRankOperator:
    """Return ARRᵀ if `on_right`, and otherwise RRᵀA, in one pass over `A`."""
    return LowRankOperator(A.matmat(R), R) if on_right else LowRankOperator(R, A.rmatmat(R))
