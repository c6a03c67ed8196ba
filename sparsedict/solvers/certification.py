"""The reference certificate, applied to a batch in blocks."""

import numpy as np
from scipy.sparse import csr_array

from .._kernels.duality import ORTHOGONALITY_TOLERANCE
from .._parallel import limit_blas_threads, make_slices, parallel_map
from ..problems.certificate import compute_relative_gaps
from .batch import Batch
from .normalization import EPSILON, NormalizedLasso

_MAX_BLOCK_ELEMENTS = 1 << 20
"""The maximum element count of each dense float64 array in a block of signals."""
_MAX_FLOAT32_TOL = 1e-4
"""The duality gap above which a float32 code is certified again with a dual point from the unrounded code."""


def certify_codes(batch: Batch, problem: NormalizedLasso, codes: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the relative duality gap and the residual norm of each of `codes`, computed in float64."""
    prepared_atoms = batch.atoms
    unit_atoms = prepared_atoms.atoms * prepared_atoms.inverse_norms[:, None]
    # A zero atom has the normalized weight 1, so a norm of 1 / weight_scale yields the unnormalized penalty.
    atom_norms = np.where(prepared_atoms.norms > 0, prepared_atoms.norms, 1 / problem.weight_scale)
    lams = problem.compute_lams(batch.norms)
    gaps, residual_norms = np.empty((2, len(batch)))

    def certify_block(row_slice: slice) -> None:
        signal_norms = np.where(batch.norms[row_slice] > 0, batch.norms[row_slice], 1)[:, None]
        unit_signals = batch.rows[row_slice] / signal_norms
        gaps[row_slice], relative_errors = compute_relative_gaps(
            unit_signals,
            np.ones(unit_signals.shape, bool) if batch.observed is None else batch.observed[row_slice],
            unit_atoms,
            codes[row_slice].toarray() * atom_norms / signal_norms,
            problem.penalty._replace(alpha=lams[row_slice, None]),
            # Unpenalized atoms can fit a signal exactly, and the objective is then only rounding error.
            min_objective=EPSILON[prepared_atoms.dtype] if problem.has_unpenalized_atoms else 1e-300,
            orthogonality_tol=ORTHOGONALITY_TOLERANCE,
            float32_tol=min(problem.tol, _MAX_FLOAT32_TOL) if codes.dtype == np.float32 else None,
        )
        residual_norms[row_slice] = relative_errors * signal_norms[:, 0]

    block_size = max(1, _MAX_BLOCK_ELEMENTS // max(unit_atoms.shape))
    with limit_blas_threads():
        parallel_map(certify_block, make_slices(len(batch), block_size), batch.n_threads)
    return gaps, residual_norms
