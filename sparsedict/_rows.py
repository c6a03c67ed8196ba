"""Row-wise operations on dense and sparse matrices."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from . import _checks
from ._arrays import as_readonly
from ._kernels import products
from ._parallel import count_tasks, map_even_slices


def map_row_blocks[Result](
    function: Callable[[slice], Result], matrix: np.ndarray, n_threads: int
) -> list[Result]:
    """Apply `function` in parallel to row slices of `matrix`, sized for a single pass over the data."""
    return map_even_slices(function, len(matrix), matrix.shape[1], n_threads)


def compute_row_norms(matrix: np.ndarray, n_threads: int = 1, name: str | None = None) -> np.ndarray:
    """Return the float64 row norms of the contiguous `matrix`.

    If `name` is specified, raise ValueError for a non-finite norm.
    """
    row_norms = np.empty(len(matrix))
    if matrix.flags.writeable:
        matrix = as_readonly(matrix)
    if len(matrix) == 1 or count_tasks(matrix.size, n_threads) == 1:
        is_finite = products.compute_row_norms(matrix, row_norms)
    else:
        is_finite = all(
            map_row_blocks(
                lambda row_slice: products.compute_row_norms(matrix[row_slice], row_norms[row_slice]),
                matrix,
                n_threads,
            )
        )
    if name and not is_finite:
        _checks.check_finite_rows(row_norms, name)
    return row_norms


def get_csr_arrays(codes: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return indptr, indices and data, in the dtypes that the kernels are compiled for."""
    return (
        as_readonly(codes.indptr.astype(np.int64)),
        as_readonly(codes.indices.astype(np.int32, copy=False)),
        as_readonly(codes.data),
    )
