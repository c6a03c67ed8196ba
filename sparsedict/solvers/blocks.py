"""The block solver of the group, joint and complex lasso: planning and assembly."""

import numpy as np

from .. import _checks
from .._arrays import as_readonly, round_up, view_as_real
from .._kernels.blocks import arrays as layouts
from .._kernels.blocks.solver import solve_block_problems
from .._kernels.jit import dispatch_by_dtype
from .._kernels.problem import SUPPORT_FULL, OutputBuffers
from .._kernels.simd import ATOM_ALIGNMENT
from ..problems.encoding import Encoding
from ..problems.group_penalty import GroupPenalty
from .batch import Batch
from .block_atoms import BlockAtoms, get_block_atoms
from .block_workspace import get_block_workspace
from .codes import MAX_INT32_ENTRIES, CsrCodes
from .driver import SIGNALS_PER_TILE, run_blocks

_MAX_GRAM_ATOMS = 2048
"""The maximum number of real atoms for a Gram matrix, which then has 32 MB."""
_GRAM_ENTRIES_PER_PROBLEM = 4096
"""The typical number of Gram entries that one problem computes if there is no Gram matrix."""
_ATOMS_PER_CAPACITY = 8
"""The ratio of a working set's capacity to the `capacity` argument from `run_blocks`.

The ratio is large because each capacity increase recomputes a whole tile.
"""
_MAX_TILE_CORRELATIONS = 1 << 22
"""The maximum number of correlations in a tile of several problems, which limits memory per thread."""
_MAX_CHUNK_ELEMENTS = 1 << 16
"""The number of signal elements that are converted to float64 per kernel call, so that they stay cached."""
_MAX_UNINTERRUPTIBLE_CODE_ELEMENTS = 1 << 13
"""The maximum n_signals·n_atoms that runs on the calling thread.

A larger problem can take seconds if `alpha` is near 0.
"""
_EXPECTED_NNZ = 64
"""The number of output entries per column for which the initial buffers are sized."""
_MIN_OBJECTIVE = 1e-300
"""The lower limit of the relative gap's denominator, which gives a zero signal the gap 0."""

_call_solver = dispatch_by_dtype(solve_block_problems)


def solve_blocks(
    batch: Batch,
    penalty: GroupPenalty,
    row_boundaries: np.ndarray | None,
    tol: float,
    screening: str,
    solver: str,
    work_counts: np.ndarray | None = None,
) -> Encoding:
    """Minimize the squared error plus `penalty` for each row, or jointly between the `row_boundaries`.

    With one thread, `work_counts` receives the numbers of multiply-adds, rounds, epochs and Newton steps.
    """
    boundaries = np.arange(len(batch) + 1) if row_boundaries is None else row_boundaries
    signal_counts, n_problems = np.diff(boundaries), len(boundaries) - 1
    problem_norms = np.hypot.reduceat(batch.norms, boundaries[:-1])
    signal_scales = np.repeat(np.where(problem_norms > 0, problem_norms, 1), signal_counts)
    block_atoms = get_block_atoms(batch.atoms, penalty)
    basis, (n_atoms, n_padded_features) = block_atoms.basis, block_atoms.arrays.rows.shape
    if solver == "exact":
        is_amortized = batch.reuses_atoms or n_problems * _GRAM_ENTRIES_PER_PROBLEM >= n_atoms**2
        solver = "block_gram" if n_atoms <= _MAX_GRAM_ATOMS and is_amortized else "block_direct"
    if solver == "block_gram":
        _checks.check_available_memory(8 * n_atoms**2, "the Gram matrix of solver='block_gram'")
    atom_arrays = (
        block_atoms.get_arrays_with_gram(batch.n_threads) if solver == "block_gram" else block_atoms.arrays
    )
    penalty_arrays = _make_penalty_arrays(block_atoms, penalty, batch.rows.dtype, tol, screening != "none")

    columns_per_signal, n_parts = basis.columns_per_signal, 1 + basis.is_complex
    max_columns = columns_per_signal * int(signal_counts.max(initial=1))
    tile_columns = max(min(SIGNALS_PER_TILE, _MAX_TILE_CORRELATIONS // max(n_atoms, 1)), max_columns)
    problems_per_tile = tile_columns // max_columns
    problems_per_call = problems_per_tile * max(_MAX_CHUNK_ELEMENTS // (tile_columns * n_padded_features), 1)
    gaps, screened_counts = np.empty(n_problems), np.empty(n_problems, np.int64)
    sq_residual_norms = np.empty(columns_per_signal * len(batch))
    indptr = np.zeros(len(batch) + 1, np.int64)
    max_capacity = 0  # shared by the tasks, so that later tasks skip capacities that were insufficient

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        nonlocal max_capacity
        if capacity < max_capacity:
            return start, nnz, SUPPORT_FULL
        max_capacity, stop = capacity, min(stop, start + problems_per_call)
        row_slice = slice(boundaries[start], boundaries[stop])
        problems = layouts.BlockProblems(
            _make_columns(
                batch.rows[row_slice], signal_scales[row_slice], columns_per_signal, n_padded_features
            ),
            columns_per_signal * (boundaries[start : stop + 1] - row_slice.start),
            problem_norms[start:stop],
            gaps[start:stop],
            screened_counts[start:stop],
            sq_residual_norms[columns_per_signal * row_slice.start :],
            indptr[1:][row_slice],
        )
        workspace = get_block_workspace(
            min(_ATOMS_PER_CAPACITY * capacity, n_atoms),
            n_atoms,
            n_padded_features,
            max_columns,
            tile_columns,
            n_parts * batch.atoms.n_atoms,
        )
        if work_counts is not None:
            workspace = workspace._replace(work_counts=work_counts)
        out = out._replace(indptr=out.indptr[start:])
        n_solved, nnz, status = _call_solver(
            np.float64, nnz, out, atom_arrays, basis, penalty_arrays, problems, workspace
        )
        return start + n_solved, nnz, status

    real_codes = run_blocks(
        call_kernel,
        n_problems,
        _checks.FLOAT64,
        batch.n_threads,
        min_block_size=problems_per_tile,
        expected_nnz=n_parts * max_columns * min(_EXPECTED_NNZ, batch.atoms.n_atoms) // columns_per_signal,
        is_slow=len(batch) * n_atoms > _MAX_UNINTERRUPTIBLE_CODE_ELEMENTS,
    )
    residual_norms = np.sqrt(sq_residual_norms.reshape(-1, columns_per_signal).sum(axis=1)) * signal_scales
    if screening != "none":
        screened_counts += block_atoms.n_omitted_atoms
    return Encoding(
        _assemble_codes(real_codes, indptr, batch.rows.dtype).to_scipy(batch.atoms.n_atoms),
        residual_norms.astype(_checks.get_real_dtype(batch.rows.dtype)),
        np.repeat(gaps <= tol, signal_counts),
        np.repeat(gaps, signal_counts),
        np.repeat(screened_counts, signal_counts),
        solver=solver,
    )


def _make_penalty_arrays(
    block_atoms: BlockAtoms, penalty: GroupPenalty, dtype: np.dtype, tol: float, gap_safe: bool
) -> layouts.BlockPenaltyArrays:
    """Return `penalty` in the units of the normalized blocks."""
    with np.errstate(over="ignore"):
        thresholds = penalty.alpha * penalty.weights[block_atoms.block_groups] / block_atoms.block_scales
        block_l1_thresholds = penalty.l1 / block_atoms.block_scales
    block_starts, total_thresholds = block_atoms.arrays.block_starts, thresholds + block_l1_thresholds
    l1_thresholds = np.zeros(round_up(block_starts[-1], ATOM_ALIGNMENT))
    l1_thresholds[: block_starts[-1]] = np.repeat(block_l1_thresholds, np.diff(block_starts))
    has_unpenalized_blocks = not total_thresholds.all()
    return layouts.BlockPenaltyArrays(
        thresholds,
        l1_thresholds,
        float(total_thresholds.min(initial=np.inf, where=total_thresholds > 0)),
        penalty.positive,
        penalty.l1 > 0,
        # Unpenalized atoms can fit a signal exactly, and the objective is then only rounding error.
        float(np.finfo(dtype).eps) if has_unpenalized_blocks else _MIN_OBJECTIVE,
        tol,
        gap_safe,
    )


def _make_columns(
    signals: np.ndarray, signal_scales: np.ndarray, columns_per_signal: int, n_padded_features: int
) -> np.ndarray:
    """Return ``signals / signal_scales`` as padded float64 rows.

    The real and imaginary parts are separate rows if `columns_per_signal` is 2, and otherwise interleaved.
    """
    real_signals = view_as_real(signals).reshape(len(signals), -1, columns_per_signal).mT
    columns = np.zeros((len(signals), columns_per_signal, n_padded_features))
    np.divide(real_signals, signal_scales[:, None, None], out=columns[..., : real_signals.shape[2]])
    return as_readonly(columns.reshape(-1, n_padded_features))


def _assemble_codes(real_codes: CsrCodes, row_nnz: np.ndarray, dtype: np.dtype) -> CsrCodes:
    """Return the kernel's entries as codes of `dtype`. `row_nnz[i + 1]` is the nnz of signal i."""
    atom_indices, coefficients = real_codes.indices, real_codes.data
    if dtype.kind == "c":
        atom_indices, coefficients = atom_indices[::2].copy(), coefficients.view(np.complex128)
    with np.errstate(over="ignore"):
        coefficients = coefficients.astype(dtype, copy=False)
    indptr = np.cumsum(row_nnz, dtype=np.int32 if len(coefficients) <= MAX_INT32_ENTRIES else np.int64)
    return CsrCodes(
        indptr, atom_indices, coefficients, bool(np.isfinite(coefficients).all() and coefficients.all())
    )
