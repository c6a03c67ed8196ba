"""Dictionary updates: the simultaneous online step, and block coordinate descent over the atoms."""

import numpy as np
from scipy.sparse import csr_array

from .._arrays import as_readonly, compute_safe_reciprocal, make_aligned_empty, make_aligned_zeros
from .._kernels.learning import updates as kernels
from .._kernels.products import add_reconstructions
from .._parallel import map_even_slices
from .._rows import get_csr_arrays
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .batch_coding import BatchCoder, CodeMetrics
from .statistics import (
    MIN_FEATURES_FOR_DENSE_PRODUCTS,
    BatchStatistics,
    LinearModel,
    compute_negative_gradient,
    iterate_interruptible_blocks,
)
from .structure import view_as_complex, view_as_real

_MIN_BATCH_USAGE = 1e-30
"""An atom with a lower Σw² is not updated, since the reciprocal could overflow in float32."""
_CHOLESKY_JITTER = 1e-6
"""The relative increase of the diagonal that keeps WᵀW positive definite when atoms are duplicates."""
_NORMALIZATION_PASS_COUNT = 3
"""The number of memory passes per atom for the update and the normalization."""
_SWEEP_PRODUCTS_PER_NONZERO = 3
"""Coordinate descent reads each non-zero's residual once, and modifies it twice."""


def update_atoms_online(
    statistics: BatchStatistics, atoms: np.ndarray, usage: np.ndarray, *, positive: bool, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Update all `atoms` simultaneously, each by ``Σ w·residual / Σ w²``. Return the atoms and their usage.

    This is the update of Mairal et al. (2010) with only the diagonal of WᵀW. `usage` is the Σw² of earlier
    batches.
    """
    usage = usage + statistics.usage
    # A gradient step lowers the objective as long as its size is below 2/curvature.
    step_sizes = compute_safe_reciprocal(np.maximum(usage, 0.5 * statistics.curvature))
    step_sizes *= statistics.usage > _MIN_BATCH_USAGE
    return add_and_normalize(atoms, statistics.negative_gradient, step_sizes, positive, n_threads), usage


def update_atoms_sequentially(
    coder: BatchCoder,
    signals: Signals,
    D: Dictionary,
    usage: np.ndarray,
    *,
    n_threads: int,
    positive: bool = False,
    update_coefficients: bool = False,
    alpha: float = 0.0,
    over_relaxation: float = 0.0,
    n_fixed: int = 0,
) -> tuple[np.ndarray, np.ndarray, CodeMetrics]:
    """Run one sweep of block coordinate descent over the atoms. Return atoms, usage and metrics.

    `usage` is the Σw² of earlier batches. With `update_coefficients` this is approximate K-SVD: each atom's
    coefficients are updated together with it, under the coder's ℓ1 penalty `alpha`. The first `n_fixed` atoms
    are not updated.
    """
    encoding = coder(signals, D, n_threads)
    codes, model = encoding.codes, LinearModel.from_codes(encoding.codes, signals, D)
    is_complex, n_features = codes.dtype.kind == "c", model.atoms.n_features
    if (
        not (update_coefficients or is_complex)
        and n_features >= MIN_FEATURES_FOR_DENSE_PRODUCTS
        and D.n_atoms**2 <= codes.nnz
    ):
        codes, residuals = _compress_least_squares(model, n_threads)
    else:
        residuals = _compute_residuals(model, n_threads)
    atoms, usage = model.atoms.rows[:: 2 if is_complex else 1].copy(), usage.copy()
    csc_arrays = get_csr_arrays(codes.tocsc())
    workspace = make_aligned_zeros((3, atoms.shape[1]), atoms.dtype)
    n_multiplications = _SWEEP_PRODUCTS_PER_NONZERO * model.codes.nnz * n_features
    for block in iterate_interruptible_blocks(slice(n_fixed, D.n_atoms), n_multiplications):
        kernels.update_atoms(
            atoms,
            block.start,
            block.stop,
            *csc_arrays,
            residuals,
            usage,
            update_coefficients,
            float(alpha),
            positive,
            over_relaxation,
            workspace,
        )
    atoms = np.ascontiguousarray(atoms[:, :n_features])
    metrics = CodeMetrics.from_encoding(encoding, signals, D)
    return view_as_complex(atoms) if is_complex else atoms, usage, metrics


def add_and_normalize(
    atoms: np.ndarray, increments: np.ndarray, step_sizes: np.ndarray, positive: bool, n_threads: int
) -> np.ndarray:
    """Return the rows of ``atoms + step_sizes·increments`` at unit norm. `increments` may be padded."""
    new_atoms = make_aligned_empty(atoms.shape, atoms.dtype)
    out = view_as_real(new_atoms)
    atoms, increments = (
        as_readonly(view_as_real(np.ascontiguousarray(rows))) for rows in (atoms, increments)
    )
    map_even_slices(
        lambda block: kernels.add_and_normalize(
            atoms[block], increments[block], step_sizes[block], positive, out[block]
        ),
        len(out),
        _NORMALIZATION_PASS_COUNT * out.shape[1],
        n_threads,
    )
    return new_atoms


def normalize_rows(rows: np.ndarray, positive: bool, n_threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` at unit norm, clipped at zero if `positive`, and a mask of the rows that are zero."""
    rows = as_readonly(np.ascontiguousarray(rows))
    unit_rows, is_zero = make_aligned_empty(rows.shape, rows.dtype), np.empty(len(rows), bool)
    map_even_slices(
        lambda block: kernels.normalize_rows(rows[block], positive, unit_rows[block], is_zero[block]),
        len(rows),
        _NORMALIZATION_PASS_COUNT * rows.shape[1],
        n_threads,
    )
    return unit_rows, is_zero


def _compute_residuals(model: LinearModel, n_threads: int) -> np.ndarray:
    """Return ``rows − codes @ atoms`` for `model`, padded like its atoms."""
    (n_signals, n_features), atoms = model.rows.shape, model.atoms
    indptr, indices, coefficients = get_csr_arrays(model.codes)
    out = make_aligned_empty((n_signals, atoms.rows.shape[1]), atoms.dtype)
    products_per_signal = (1 + len(coefficients) // n_signals) * n_features

    def compute_slice(row_slice: slice) -> None:
        n_multiplications = (row_slice.stop - row_slice.start) * products_per_signal
        for block in iterate_interruptible_blocks(row_slice, n_multiplications):
            out[block, :n_features], out[block, n_features:] = model.rows[block], 0
            block_indptr = indptr[block.start : block.stop + 1]
            add_reconstructions(block_indptr, indices, coefficients, atoms.rows, -1.0, out[block])

    map_even_slices(compute_slice, n_signals, products_per_signal, n_threads)
    return out


def _compress_least_squares(model: LinearModel, n_threads: int) -> tuple[csr_array, np.ndarray]:
    """Return codes W and residuals R with at most one row per atom, and the WᵀW and WᵀR of `model`.

    W is the transposed Cholesky factor of the Gram matrix of ``model.codes``.
    """
    float64_codes, dtype = model.codes.astype(np.float64), model.atoms.dtype
    code_gram = (float64_codes.T @ float64_codes).toarray()
    active_indices = np.flatnonzero(code_gram.diagonal())
    code_gram.flat[:: len(code_gram) + 1] *= 1 + _CHOLESKY_JITTER
    cholesky_factor = np.linalg.cholesky(code_gram[np.ix_(active_indices, active_indices)])
    W = np.zeros((len(active_indices), model.atoms.n_atoms), dtype)
    W[:, active_indices] = cholesky_factor.T
    negative_gradient = compute_negative_gradient(model, n_threads)[active_indices]
    return csr_array(W), np.linalg.inv(cholesky_factor).astype(dtype) @ negative_gradient
