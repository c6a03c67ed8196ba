"""The Gram–Schmidt step of the OMP kernels, and the rounding tolerances of their factorizations."""

import numpy as np

from .jit import jit_inline
from .problem import AtomArrays
from .products import add_scaled_row, dot_row

MIN_PIVOT_THRESHOLD_RATIO = 0.01
"""The minimum ratio of an exact squared pivot to `dependence_threshold` for adding an atom.

The atom's tracked `orthogonal_sq_norm` has already exceeded `dependence_threshold` during selection.
"""
MIN_COORDINATE_ULPS = 0.25
"""The norm of an atom's exact coordinates, in machine epsilons, below which it fits only rounding errors."""
MIN_ERROR_ULPS = 2
"""A relative residual norm of at most this many machine epsilons is an exact fit."""
ROUNDING_ERROR_ULPS = 4
"""With a Gram matrix, a correlation or residual norm up to this many machine epsilons is rounding error."""
MIN_SQ_ERROR_ULPS = 32
"""The resolution, in machine epsilons, of a squared error that is tracked by subtraction from ‖x‖²."""
MAX_DISCREPANCY_ULPS = 8
"""The expected rounding error of a tracked squared error, in machine epsilons per unit of 1 + ‖w‖₁."""
MAX_RELATIVE_DISCREPANCY = 1e-3
"""The relative error of a tracked squared error up to which the coefficients count as accurate."""

_MIN_SQ_NORM_WITHOUT_REORTHOGONALIZATION = 0.01
"""The squared norm above which one Gram–Schmidt sweep loses at most one decimal digit."""


@jit_inline
def orthogonalize_atom(
    atoms: AtomArrays,
    atom: int,
    observed: np.ndarray,
    signal_index: int,
    basis: np.ndarray,
    n_basis_vectors: int,
    factor_row: np.ndarray,
    out: np.ndarray,
) -> float:
    """Set `out` to the component of the unit `atom` orthogonal to `basis`, and return its squared norm.

    The atom is masked by `observed[signal_index]` unless `observed` is empty. Its coordinates in the first
    `n_basis_vectors` rows of `basis` are written to `factor_row`.
    """
    out[:] = 0
    add_scaled_row(out, atoms.inverse_norms[atom], atoms.rows, atom)
    if len(observed):
        for i in range(observed.shape[1]):
            out[i] *= observed[signal_index, i]
    factor_row[:n_basis_vectors] = 0
    # Reorthogonalize once if `sq_norm` is at most `_MIN_SQ_NORM_WITHOUT_REORTHOGONALIZATION`.
    for _ in range(2):
        for i in range(n_basis_vectors):
            projection = dot_row(basis, i, out)
            factor_row[i] += projection
            add_scaled_row(out, -projection, basis, i)
        sq_norm = dot_row(out, 0, out)
        if sq_norm > _MIN_SQ_NORM_WITHOUT_REORTHOGONALIZATION:
            break
    return sq_norm
