"""Row operations with a real or complex coefficient. Complex rows are interleaved real and imaginary parts.

Numba evaluates the `isinstance` tests at compile time.
"""

import numpy as np

from ..jit import jit_inline
from ..products import add_scaled_row, dot_row
from ..simd import load_scalar


@jit_inline
def add_row_multiple(vector: np.ndarray, factor: complex, rows: np.ndarray, row_index: int) -> None:
    """Add ``factor * rows[row_index]`` to `vector`. Both are padded."""
    if isinstance(factor, (np.complex64, np.complex128)):
        row_offset = row_index * len(vector)
        for i in range(len(vector) // 2):
            real_part = load_scalar(rows, row_offset + 2 * i)
            imaginary_part = load_scalar(rows, row_offset + 2 * i + 1)
            vector[np.uint64(2 * i)] += factor.real * real_part - factor.imag * imaginary_part
            vector[np.uint64(2 * i + 1)] += factor.real * imaginary_part + factor.imag * real_part
    else:
        add_scaled_row(vector, factor.real, rows, row_index)


@jit_inline
def compute_shrunk_correlation(
    residual: np.ndarray, atom: np.ndarray, alpha: float, old_coefficient: complex
) -> complex:
    """Return ``residual · conj(atom)``, soft-thresholded by `alpha`. It is real if `old_coefficient` is."""
    real_part = dot_row(residual, 0, atom)
    if isinstance(old_coefficient, (np.complex64, np.complex128)):
        imaginary_part = 0.0
        for i in range(0, len(atom), 2):
            imaginary_part += residual[i + 1] * atom[i] - residual[i] * atom[i + 1]
        correlation = complex(real_part, imaginary_part)
        return correlation * (1 - alpha / abs(correlation) if abs(correlation) > alpha else 0.0)
    else:
        return real_part - min(max(real_part, -alpha), alpha)
