"""The normal equations of the regression of signals X on their sparse codes W."""

import numpy as np

from ..jit import jit_kernel
from ..products import add_scaled_row
from ..simd import load_scalar


@jit_kernel
def add_transposed_product(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, signals: np.ndarray, out: np.ndarray
) -> None:
    """Add Wᵀ·signals to `out`. The rows of `signals` and `out` are padded."""
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            add_scaled_row(out[indices[entry]], data[entry], signals, row)


@jit_kernel
def add_code_gram(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
    """Add the upper triangle of WᵀW to `out`. The `indices` of each code must be sorted."""
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            gram_row = out[indices[entry]]
            coefficient = np.float64(data[entry])
            for other_entry in range(entry, indptr[row + 1]):
                gram_row[np.uint64(load_scalar(indices, other_entry))] += coefficient * load_scalar(
                    data, other_entry
                )
