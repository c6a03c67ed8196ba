"""The solvers for small dictionaries, which place one signal in each SIMD lane."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import as_readonly, make_aligned_zeros
from .._kernels.across_signals.homotopy import solve_homotopy_across_signals
from .._kernels.across_signals.pivoting import PivotingWorkspace, UnitAtomArrays
from .._kernels.across_signals.pursuit import solve_omp_across_signals
from .._kernels.problem import OmpStoppingCriteria, OutputBuffers
from .._kernels.simd import PANEL_BYTES
from .batch import Batch
from .codes import CsrCodes
from .driver import cache_per_thread, run_blocks
from .normalization import NormalizedLasso, get_zero_ridge
from .plan import Solution, Step, defer_unconverged
from .prepared import PreparedAtoms

_N_LANES = PANEL_BYTES // 8
"""The number of signals per SIMD group, one per float64 lane."""
_MAX_PIVOTS = 24
"""The capacity of the product-form inverse. A signal that needs more pivots is deferred."""
_N_PADDING_ROWS = 8
"""The kernels read whole register tiles, which may extend past the last row."""
_MAX_PRODUCTS_PER_CALL = 1 << 30
"""The maximum number of multiplications per kernel call, which bounds the SIGINT latency."""
_OVERHEAD_PRODUCTS_PER_SIGNAL = 4096
"""The fixed cost of one signal, in multiplications."""
_MIN_BLOCK_PRODUCTS = 1 << 18
"""The minimum number of multiplications per task, which amortizes the scheduling overhead."""
_MAX_EXPECTED_NNZ = 16
"""The maximum nnz per signal that is preallocated in the output buffer, which grows on demand."""


def solve_lasso_across_signals(
    batch: Batch, problem: NormalizedLasso, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Solve the lasso by homotopy from the empty code. Defer the signals that fail their certificate."""
    return _run_kernel(batch, solve_homotopy_across_signals, problem.kernel_penalty)


def solve_across_signals_omp(
    batch: Batch, criteria: OmpStoppingCriteria, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Run OMP by Gauss–Jordan pivots. Defer the signals that fail the orthogonality check."""
    return _run_kernel(batch, solve_omp_across_signals, get_zero_ridge(batch.atoms.n_atoms), criteria)


def _run_kernel(
    batch: Batch, kernel: Callable[..., tuple[int, int, int]], *problem_arguments: Any
) -> Solution:
    """Run `kernel` on `batch`, passing `problem_arguments`, and defer the unconverged signals."""
    prepared_atoms, report = batch.atoms, batch.allocate_report()
    atom_arrays = prepared_atoms.get_or_build("across_signals", lambda: _prepare_unit_atoms(prepared_atoms))
    # Non-finite signals fail the optimality check, so the norms are computed only for a constrained lasso.
    signals = batch.to_kernel_arrays(with_norms=batch.initial_lams is not None)
    max_signals_per_call = (
        _MAX_PRODUCTS_PER_CALL // (atom_arrays.rows.size + _OVERHEAD_PRODUCTS_PER_SIGNAL) + 1
    )

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        workspace = _allocate_workspace(
            *prepared_atoms.atoms.shape, prepared_atoms.dtype, batch.observed is not None
        )
        stop = min(stop, start + max_signals_per_call)
        return kernel(start, stop, nnz, out, atom_arrays, *problem_arguments, signals, report, workspace)

    codes = run_blocks(
        call_kernel,
        len(batch),
        prepared_atoms.dtype,
        batch.n_threads,
        min_block_size=max(2 * _N_LANES, _MIN_BLOCK_PRODUCTS // atom_arrays.rows.size),
        expected_nnz=min(prepared_atoms.n_atoms, _MAX_EXPECTED_NNZ),
    )
    return defer_unconverged(codes, report)


def _prepare_unit_atoms(atoms: PreparedAtoms) -> UnitAtomArrays:
    unit_atoms = _allocate_padded_rows(atoms.n_atoms, atoms.n_features)
    np.multiply(atoms.atoms, atoms.inverse_norms[:, None], out=unit_atoms)
    gram = np.einsum(
        "ik,jk->ij", unit_atoms, unit_atoms, out=_allocate_padded_rows(atoms.n_atoms, atoms.n_atoms)
    )
    return UnitAtomArrays(
        as_readonly(unit_atoms),
        as_readonly(unit_atoms.T.copy()),
        as_readonly(gram),
        atoms.norms,
        atoms.inverse_norms,
    )


def _allocate_padded_rows(n_rows: int, n_columns: int) -> np.ndarray:
    """Return a zero matrix of `n_rows` rows, whose memory extends for `_N_PADDING_ROWS` further rows."""
    return np.zeros((n_rows + _N_PADDING_ROWS, n_columns))[:n_rows]


@cache_per_thread
def _allocate_workspace(n_atoms: int, n_features: int, dtype: np.dtype, is_masked: bool) -> PivotingWorkspace:
    signal, mask, residual = make_aligned_zeros((3, n_features + _N_PADDING_ROWS, _N_LANES))[:, :n_features]
    signal_correlation, homotopy_values, homotopy_slopes, coefficient_signs, coefficients = (
        make_aligned_zeros((5, n_atoms, _N_LANES))
    )
    pivot_atom, inverse_pivot = make_aligned_zeros((2, _MAX_PIVOTS, _N_LANES))
    return PivotingWorkspace(
        signal,
        mask if is_masked else mask[:0],
        residual,
        signal_correlation,
        homotopy_values,
        homotopy_slopes,
        coefficient_signs,
        coefficients,
        output_coefficients=make_aligned_zeros((n_atoms, _N_LANES), dtype),
        eta=make_aligned_zeros((_MAX_PIVOTS + _N_PADDING_ROWS, n_atoms, _N_LANES))[:_MAX_PIVOTS],
        pivot_atom=pivot_atom,
        inverse_pivot=inverse_pivot,
        lane_buffer=make_aligned_zeros((8, _N_LANES)),
    )
