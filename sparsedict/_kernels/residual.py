"""Loading one signal, and computing its residual in float64."""

from typing import NamedTuple

import numpy as np

from .jit import jit_function, jit_inline
from .problem import SignalArrays
from .products import correlate_rows
from .simd import FEATURE_ALIGNMENT, broadcast_as, fma, load16, load_scalar, reduce_sum, store_vector


class FeatureBuffers(NamedTuple):
    """Zero-padded buffers with one entry per feature."""

    signal: np.ndarray
    mask: np.ndarray
    residual: np.ndarray
    atom: np.ndarray  # a unit atom multiplied by `mask`
    working_copy: np.ndarray  # a copy of one of the float64 buffers, in the working precision


@jit_inline
def load_signal(buffers: FeatureBuffers, signals: SignalArrays, row_index: int) -> float:
    """Load signal `row_index` into `buffers` at unit norm, and return its inverse norm."""
    inverse_norm = 1.0 / signals.norm[row_index] if signals.norm[row_index] > 0 else 0.0
    signal_row = signals.rows[row_index]
    for i in range(len(signal_row)):
        buffers.signal[i] = signal_row[i] * inverse_norm
    if len(signals.observed):
        for i in range(len(signal_row)):
            buffers.mask[i] = signals.observed[row_index, i]
    return inverse_norm


@jit_inline
def load_correlations(
    signal_rows: np.ndarray,
    row_index: int,
    start: int,
    stop: int,
    factor: float,
    panels: np.ndarray,
    block_correlations: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out` to factor·(the products of `signal_rows[row_index]` with all atoms).

    `row_index` must increase from `start` to `stop` over consecutive calls, because the products are computed
    in blocks of `len(block_correlations)` rows.
    """
    block_row_index = (row_index - start) % len(block_correlations)
    if block_row_index == 0:
        correlate_rows(
            signal_rows[row_index : min(row_index + len(block_correlations), stop)],
            panels,
            block_correlations,
        )
    for j in range(0, len(out), FEATURE_ALIGNMENT):
        store_vector(out, j, load16(block_correlations, block_row_index * len(out) + j) * factor)


@jit_inline
def _get_residual_term(
    support: np.ndarray, coefficients: np.ndarray, inverse_norms: np.ndarray, nnz: int, i: int
) -> tuple[int, float]:
    """Return the row index and multiplier of the residual's i-th term, or a zero term if i ≥ `nnz`."""
    row_index = int(load_scalar(support, i)) if i < nnz else 0
    return row_index, -load_scalar(coefficients, i) * load_scalar(
        inverse_norms, row_index
    ) if i < nnz else 0.0


@jit_function
def compute_residual(
    buffers: FeatureBuffers,
    atom_rows: np.ndarray,
    inverse_norms: np.ndarray,
    support: np.ndarray,
    coefficients: np.ndarray,
    nnz: int,
) -> tuple[float, float]:
    """Compute the residual r in float64, and return r·r and r·signal."""
    n_features = len(buffers.signal)
    sq_norm = signal_product = broadcast_as(0, load16(buffers.signal, 0))
    for i in range(0, max(nnz, 1), 4):
        atom0, multiplier0 = _get_residual_term(support, coefficients, inverse_norms, nnz, i)
        atom1, multiplier1 = _get_residual_term(support, coefficients, inverse_norms, nnz, i + 1)
        atom2, multiplier2 = _get_residual_term(support, coefficients, inverse_norms, nnz, i + 2)
        atom3, multiplier3 = _get_residual_term(support, coefficients, inverse_norms, nnz, i + 3)
        source = buffers.residual if i else buffers.signal
        for start in range(0, n_features, FEATURE_ALIGNMENT):
            residual_vector = fma(
                load16(atom_rows, atom0 * n_features + start), multiplier0, load16(source, start)
            )
            residual_vector = fma(load16(atom_rows, atom1 * n_features + start), multiplier1, residual_vector)
            residual_vector = fma(load16(atom_rows, atom2 * n_features + start), multiplier2, residual_vector)
            residual_vector = fma(load16(atom_rows, atom3 * n_features + start), multiplier3, residual_vector)
            if i + 4 >= nnz:
                residual_vector = residual_vector * load16(buffers.mask, start)
                sq_norm = fma(residual_vector, residual_vector, sq_norm)
                signal_product = fma(residual_vector, load16(buffers.signal, start), signal_product)
            store_vector(buffers.residual, start, residual_vector)
    return reduce_sum(sq_norm), reduce_sum(signal_product)


@jit_inline
def copy_padded_vector(source: np.ndarray, target: np.ndarray) -> None:
    """Copy the padded vector `source` to `target`, converting its dtype."""
    for start in range(0, len(source), FEATURE_ALIGNMENT):
        store_vector(target, start, load16(source, start))
