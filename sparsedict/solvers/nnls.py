"""Non-negative least squares, by reduction to the non-negative lasso in float64."""

import numpy as np

from .. import _checks
from .._arrays import as_readonly
from .._parallel import make_slices
from .._rows import compute_row_norms
from ..problems.constraints import NonnegativeOrthant, Simplex
from ..problems.encoding import Encoding
from ..problems.penalties import ElasticNetPenalty
from .batch import Batch
from .codes import CsrCodes
from .lasso import solve_normalized_lasso
from .normalization import EPSILON, normalize_lasso
from .planner import is_gram_amortized
from .prepared import PreparedAtoms

_MAX_BLOCK_ELEMENTS = 1 << 21
"""The maximum element count of the float64 copy of a block of signals."""
_MIN_BLOCK_SIZE = 64
"""The minimum number of signals per block, which amortizes the overhead of a solver call."""
_SUM_FEATURE_VALUE = 3.0
"""The value of the feature that is appended to each atom on the simplex, where no atom's norm exceeds 1."""


def solve_nnls(batch: Batch, constraint: NonnegativeOrthant | Simplex, tol: float, solver: str) -> Encoding:
    """Solve least squares under `constraint`. The result has the batch's precision."""
    solve_block = _solve_on_simplex if isinstance(constraint, Simplex) else _solve_on_orthant
    dtype, (n_atoms, n_features) = batch.atoms.dtype, batch.atoms.atoms.shape
    batch.norms  # noqa: B018  (checks that all signals are finite before any block is solved)
    batch.reuses_atoms = is_gram_amortized(batch)  # all blocks share the prepared atoms
    row_slices = make_slices(len(batch), max(_MIN_BLOCK_SIZE, _MAX_BLOCK_ELEMENTS // n_features)) or [
        slice(0)
    ]
    encoding = Encoding.concatenate([solve_block(batch[row_slice], tol, solver) for row_slice in row_slices])
    codes = encoding.codes
    if dtype != codes.dtype:
        with np.errstate(over="ignore"):
            codes = CsrCodes(
                codes.indptr, codes.indices, codes.data.astype(dtype), is_in_range=False
            ).to_scipy(n_atoms)
    residual_norms = encoding.residual_norm.astype(dtype, copy=False)
    return Encoding(codes, residual_norms, encoding.converged, encoding.gap, solver=encoding.solver)


def _solve_on_orthant(batch: Batch, tol: float, solver: str) -> Encoding:
    """Solve the non-negative lasso in which no atom is penalized."""
    atoms = batch.atoms
    if atoms.dtype != _checks.FLOAT64:
        atoms = atoms.get_or_build("float64", lambda: PreparedAtoms(batch.atoms.atoms, _checks.FLOAT64))
    float64_signals = as_readonly(batch.rows.astype(np.float64, copy=False))
    penalty = ElasticNetPenalty(1.0, positive=True, weights=np.zeros(atoms.n_atoms))
    problem = normalize_lasso(atoms, penalty, tol, NonnegativeOrthant(), EPSILON[batch.atoms.dtype])
    return solve_normalized_lasso(
        Batch(atoms, float64_signals, batch.n_threads, batch.reuses_atoms, batch.observed), problem, solver
    )


def _solve_on_simplex(batch: Batch, tol: float, solver: str) -> Encoding:
    """Solve the non-negative lasso whose ℓ1 norm is exactly 1, with one appended feature.

    When the coefficients sum to 1, shifting atoms and signals equally leaves the objective unchanged, and a
    feature that is equal in all atoms adds a constant. That feature keeps the sum near 1 from the first
    iteration. Its value in the signal is large enough that the sum's Lagrange multiplier, alpha, is positive.
    """
    atoms, centroid, atom_scale = batch.atoms.get_or_build("simplex", lambda: _augment_atoms(batch.atoms))
    augmented_signals, observed = np.zeros((len(batch), atoms.n_features)), batch.observed
    np.subtract(
        batch.rows, centroid, out=augmented_signals[:, :-1], where=True if observed is None else observed
    )
    augmented_signals /= atom_scale
    # No atom's correlation with the optimal residual is below `-correlation_offsets`.
    correlation_offsets = compute_row_norms(augmented_signals) + 2
    augmented_signals[:, -1] = _SUM_FEATURE_VALUE + correlation_offsets / _SUM_FEATURE_VALUE
    if observed is not None:
        observed = as_readonly(np.pad(observed, ((0, 0), (0, 1)), constant_values=True))
    augmented_batch = Batch(
        atoms, as_readonly(augmented_signals), batch.n_threads, batch.reuses_atoms, observed
    )
    augmented_batch.bounds = as_readonly(1 / (augmented_batch.norms * atoms.weight_scale))
    augmented_batch.initial_lams = correlation_offsets * atoms.weight_scale / augmented_batch.norms
    problem = normalize_lasso(atoms, ElasticNetPenalty(1.0, positive=True), tol, Simplex())
    encoding = solve_normalized_lasso(augmented_batch, problem, solver)
    codes = encoding.codes
    codes.data /= np.repeat(codes.sum(axis=1), np.diff(codes.indptr))
    return Encoding(
        codes, encoding.residual_norm * atom_scale, encoding.converged, encoding.gap, solver=encoding.solver
    )


def _augment_atoms(atoms: PreparedAtoms) -> tuple[PreparedAtoms, np.ndarray, float]:
    """Return the centered and scaled atoms with `_SUM_FEATURE_VALUE` appended, their centroid and scale."""
    centroid = atoms.atoms.mean(axis=0, dtype=np.float64)
    centered_atoms = atoms.atoms - centroid
    atom_scale = float(compute_row_norms(centered_atoms).max()) or float(atoms.norms.max()) or 1.0
    augmented_atoms = np.pad(
        centered_atoms / atom_scale, ((0, 0), (0, 1)), constant_values=_SUM_FEATURE_VALUE
    )
    return PreparedAtoms(augmented_atoms, _checks.FLOAT64), centroid, atom_scale
