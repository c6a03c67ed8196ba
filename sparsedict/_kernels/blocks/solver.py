"""The working-set loop of the block solver.

A tile of problems advances in rounds. Each round correlates all unfinished residuals with all atoms in one
float32 matrix product. Each problem then computes its duality gap in float64 and, unless it has converged,
solves the subproblem on its active blocks and the inactive blocks with the largest violations.
"""

import math

import numpy as np

from ..duality import ORTHOGONALITY_TOLERANCE
from ..jit import INT64_ZERO, jit_inline, jit_kernel, jit_single_caller
from ..problem import (
    INTERRUPTED,
    MAX_MULTIPLICATIONS_PER_CALL,
    MIN_CERTIFIED_LAM,
    OUTPUT_FULL,
    PAUSED,
    SUPPORT_FULL,
    OutputBuffers,
)
from ..products import correlate_rows
from ..simd import load_register, load_scalar
from .arrays import (
    MULTIPLY_ADDS,
    ROUNDS,
    BlockAtomArrays,
    BlockBasis,
    BlockPenaltyArrays,
    BlockProblems,
    BlockWorkspace,
    ProblemTile,
)
from .certificate import certify_coefficients
from .descent import run_descent
from .linear_algebra import (
    compute_residuals,
    copy_entries,
    make_single_lane,
    store_scalar,
)
from .newton import run_newton
from .output import write_codes
from .selection import (
    count_screened_atoms,
    find_candidates,
    make_residual_scale,
    scale_threshold,
    select_candidates,
)
from .working_set import append_blocks, begin_subproblem, load_coefficients, load_gram, store_coefficients

_MIN_NEW_BLOCKS = 8
"""The lower limit on the number of blocks that a round may add to the working set."""
_MIN_NEW_ATOMS = 32
"""The lower bound of `max_new_atoms` in a round. A smaller subproblem costs less than a scan of all atoms."""
_GROWTH_RATIO = 0.5
"""The number of new blocks per active block in a round. On image patches, a ratio of 1 has a higher cost."""
_SUBPROBLEM_TOL_RATIO = 0.1
"""While violating blocks remain outside the working set, a round reduces the gap by this factor."""
_FINAL_TOL_RATIO = 0.7
"""The tolerance of the last subproblem as a fraction of `tol`, which leaves a margin for rounding."""
_ACCEPTED_TOL_RATIO = 0.95
"""The duality gap at convergence as a fraction of `tol`, with a margin for rounding the codes to float32."""
_MIN_DESCENT_EPOCHS = 100
"""The number of descent epochs before the Newton method starts, at about half the cost of a Newton solve."""
_DESCENT_EPOCHS_PER_ATOM = 2
"""The additional epochs per atom, because the cost ratio of a Newton step to an epoch grows linearly."""
_MIN_RESOLVED_THRESHOLD = 1e-8
"""The normalized threshold below which the Frank–Wolfe gap replaces a larger duality gap.

After a subproblem has failed to converge to its tolerance, `MIN_CERTIFIED_LAM` replaces this value.
"""
_MAX_ROUNDS = 300
"""The maximum number of rounds per problem. Three to six are typical; near-zero penalties need dozens."""
_MAX_STALLED_ROUNDS = 4
"""The number of unconverged subproblems after which the tolerance is assumed to be unattainable."""


@jit_kernel
def solve_block_problems(
    n_entries: int,
    out: OutputBuffers,
    atoms: BlockAtomArrays,
    basis: BlockBasis,
    penalty: BlockPenaltyArrays,
    problems: BlockProblems,
    workspace: BlockWorkspace,
) -> tuple[int, int, int]:
    """Solve `problems` in order. Return the number solved, the number of entries in `out`, and a status."""
    tile, column_starts, n_problems = workspace.tile, problems.column_starts, len(problems.norms)
    start, max_work = INT64_ZERO, workspace.work_counts[MULTIPLY_ADDS] + MAX_MULTIPLICATIONS_PER_CALL
    while start < n_problems and workspace.work_counts[MULTIPLY_ADDS] < max_work:
        stop = start + 1
        while stop < n_problems and column_starts[stop + 1] - column_starts[start] <= len(tile.residuals):
            stop += 1
        if not _solve_tile(atoms, basis, penalty, problems, workspace, start, stop, out.flags):
            return start, n_entries, PAUSED if out.flags[INTERRUPTED] else SUPPORT_FULL
        for problem in range(start, stop):
            active_blocks = tile.active_blocks[problem - start, : tile.active_counts[problem - start]]
            first_row = column_starts[problem] - column_starts[start]
            coefficients = tile.coefficients[first_row : column_starts[problem + 1] - column_starts[start]]
            max_entries = 0
            for block in active_blocks:
                max_entries += basis.input_atom_counts[block] * len(coefficients) * (1 + basis.is_complex)
            if n_entries + max_entries // basis.columns_per_signal > len(out.data):
                return problem, n_entries, OUTPUT_FULL
            n_atoms = _list_atoms(atoms, active_blocks, workspace.working_set.atom_indices)
            entry_stop = write_codes(
                basis,
                workspace.working_set.atom_indices[:n_atoms],
                coefficients,
                problems.norms[problem],
                workspace.dense_code,
                out,
                n_entries,
                problems.signal_nnz[column_starts[problem] // basis.columns_per_signal :],
            )
            out.indptr[problem + 1], n_entries = entry_stop - n_entries, entry_stop
        start = stop
    return start, n_entries, PAUSED


@jit_inline
def _list_atoms(atoms: BlockAtomArrays, block_indices: np.ndarray, out: np.ndarray) -> int:
    """Write the indices of the atoms of `block_indices` to `out`, and return their number."""
    n_atoms = 0
    for block in block_indices:
        atom, stop = load_scalar(atoms.block_starts, block), load_scalar(atoms.block_starts, block + 1)
        while atom < stop:
            store_scalar(out, n_atoms, atom)
            atom, n_atoms = atom + 1, n_atoms + 1
    return n_atoms


@jit_single_caller
def _solve_tile(
    atoms: BlockAtomArrays,
    basis: BlockBasis,
    penalty: BlockPenaltyArrays,
    problems: BlockProblems,
    workspace: BlockWorkspace,
    start: int,
    stop: int,
    flags: np.ndarray,
) -> bool:
    """Solve the problems `start` to `stop`. Return False if interrupted or out of `workspace` capacity."""
    tile, column_starts = workspace.tile, problems.column_starts
    for slot in range(stop - start):
        tile.active_counts[slot], tile.stall_counts[slot], tile.is_finished[slot] = 0, 0, False
        tile.subproblem_tols[slot] = 1.0
    for round_index in range(_MAX_ROUNDS + 1):
        n_rows = INT64_ZERO
        for problem in range(start, stop):
            if not tile.is_finished[problem - start]:
                _update_residuals(
                    atoms, problems, tile, workspace.working_set.atom_indices, start, problem, n_rows
                )
                n_rows += column_starts[problem + 1] - column_starts[problem]
        if n_rows == 0:
            break
        correlate_rows(tile.unit_residuals[:n_rows], atoms.panels, tile.correlations)
        workspace.work_counts[MULTIPLY_ADDS] += n_rows * atoms.panels.size
        n_rows = INT64_ZERO
        for problem in range(start, stop):
            if not tile.is_finished[problem - start]:
                is_last_round = (
                    round_index == _MAX_ROUNDS or tile.stall_counts[problem - start] == _MAX_STALLED_ROUNDS
                )
                if flags[INTERRUPTED] or not _run_round(
                    atoms, basis, penalty, problems, workspace, start, problem, n_rows, is_last_round, flags
                ):
                    return False
                n_rows += column_starts[problem + 1] - column_starts[problem]
    return True


@jit_single_caller
def _update_residuals(
    atoms: BlockAtomArrays,
    problems: BlockProblems,
    tile: ProblemTile,
    index_buffer: np.ndarray,
    tile_start: int,
    problem: int,
    product_row: int,
) -> None:
    """Compute the residuals of `problem`, and write a normalized copy to `unit_residuals[product_row:]`."""
    slot, start, stop = (
        problem - tile_start,
        problems.column_starts[problem],
        problems.column_starts[problem + 1],
    )
    first_row = start - problems.column_starts[tile_start]
    residuals = tile.residuals[first_row : first_row + stop - start]
    n_atoms = _list_atoms(atoms, tile.active_blocks[slot, : tile.active_counts[slot]], index_buffer)
    atom_indices = index_buffer[:n_atoms]
    compute_residuals(
        problems.columns[start:stop], atoms.rows, atom_indices, tile.coefficients[first_row:], residuals
    )
    sq_norm = 0.0
    for column in range(stop - start):
        sq_column_norm = 0.0
        for k in range(residuals.shape[1]):
            sq_column_norm += residuals[column, k] ** 2
        problems.sq_residual_norms[start + column] = sq_column_norm
        sq_norm += sq_column_norm
    tile.sq_norms[slot] = sq_norm
    inverse_norm = 1 / math.sqrt(sq_norm) if sq_norm > 0 else 0.0
    for column in range(stop - start):
        unit_residual = tile.unit_residuals[product_row + column]
        for k in range(residuals.shape[1]):
            unit_residual[k] = residuals[column, k] * inverse_norm


@jit_single_caller
def _run_round(
    atoms: BlockAtomArrays,
    basis: BlockBasis,
    penalty: BlockPenaltyArrays,
    problems: BlockProblems,
    workspace: BlockWorkspace,
    tile_start: int,
    problem: int,
    product_row: int,
    is_last_round: bool,
    flags: np.ndarray,
) -> bool:
    """Compute the duality gap of `problem`, and solve the subproblem on an extended working set.

    If the gap is at most `_ACCEPTED_TOL_RATIO * penalty.tol`, or if `is_last_round`, mark `problem` as
    finished instead of solving. Return False if the capacity of `workspace` is exceeded.
    """
    tile, working_set, slot = workspace.tile, workspace.working_set, problem - tile_start
    n_columns = problems.column_starts[problem + 1] - problems.column_starts[problem]
    first_row = problems.column_starts[problem] - problems.column_starts[tile_start]
    residuals = tile.residuals[first_row : first_row + n_columns]
    stored_coefficients = tile.coefficients[first_row : first_row + n_columns]
    scale = make_residual_scale(atoms, problems.norms[problem], math.sqrt(tile.sq_norms[slot]))
    n_active = tile.active_counts[slot]
    active_blocks, column_indices = tile.active_blocks[slot, :n_active], workspace.index_range[:n_columns]
    correlations = tile.correlations[product_row : product_row + n_columns]
    n_candidates, violations = find_candidates(
        atoms, penalty, scale, residuals, correlations, active_blocks, workspace.candidates
    )

    copy_entries(active_blocks, working_set.block_indices, n_active)
    append_blocks(atoms, penalty, scale, working_set, INT64_ZERO, n_active, residuals, column_indices)
    min_threshold = scale_threshold(penalty.min_threshold, scale)
    is_penalty_tiny = min_threshold < (
        MIN_CERTIFIED_LAM if tile.stall_counts[slot] else _MIN_RESOLVED_THRESHOLD
    )
    sq_norm = tile.sq_norms[slot] + load_coefficients(atoms, working_set, n_active, stored_coefficients)
    subproblem = begin_subproblem(
        atoms, penalty, working_set, n_active, n_columns, sq_norm, is_penalty_tiny, ORTHOGONALITY_TOLERANCE
    )
    coefficients, correlation_matrix = working_set.coefficients, working_set.correlations
    single_lane, register = make_single_lane(), load_register(coefficients, 0)
    if n_columns == 1:
        certificate = certify_coefficients(
            working_set, subproblem, coefficients, correlation_matrix, violations, single_lane
        )
    else:
        certificate = certify_coefficients(
            working_set, subproblem, coefficients, correlation_matrix, violations, register
        )
    workspace.work_counts[ROUNDS] += 1
    if certificate.gap <= _ACCEPTED_TOL_RATIO * penalty.tol or is_last_round:
        tile.is_finished[slot], problems.gaps[problem] = True, certificate.gap
        problems.screened_counts[problem] = count_screened_atoms(
            penalty, scale, certificate, workspace.candidates.block_scores, basis.input_atom_counts
        )
        return True

    # The Gram matrix of sqrt(n_atoms) new atoms costs about as much as the scan of all atoms.
    max_new_atoms = max(_MIN_NEW_ATOMS, int(math.sqrt(len(atoms.rows))))
    max_new_blocks = max(
        int(_GROWTH_RATIO * n_active), _MIN_NEW_BLOCKS, max_new_atoms // atoms.max_block_size
    )
    n_new, has_all_violators = select_candidates(
        penalty,
        scale,
        certificate,
        workspace.candidates,
        n_candidates,
        max_new_blocks,
        working_set.block_indices[n_active:],
    )
    n_blocks = n_active + n_new
    if n_blocks > len(working_set.block_indices) or not append_blocks(
        atoms, penalty, scale, working_set, n_active, n_blocks, residuals, column_indices
    ):
        return False
    # The tolerances decrease strictly, so that inexact subproblems cannot make the working sets cycle.
    loose_tol = min(_SUBPROBLEM_TOL_RATIO * certificate.gap, 0.5 * tile.subproblem_tols[slot])
    final_tol = _FINAL_TOL_RATIO * min(penalty.tol, certificate.gap)
    tol = tile.subproblem_tols[slot] = final_tol if has_all_violators else max(loose_tol, final_tol)
    # Only the last round needs a residual that is orthogonal to the unpenalized atoms within rounding.
    orthogonality_tol = tol * min(min_threshold, 1.0) if tol > final_tol else 0.0
    subproblem = begin_subproblem(
        atoms,
        penalty,
        working_set,
        n_blocks,
        n_columns,
        sq_norm,
        is_penalty_tiny,
        max(orthogonality_tol, ORTHOGONALITY_TOLERANCE),
    )
    load_gram(atoms, working_set, subproblem)
    gram_cost = 0 if len(atoms.gram) else subproblem.n_atoms // 2
    workspace.work_counts[MULTIPLY_ADDS] += (
        subproblem.n_atoms * atoms.rows.shape[1] * (3 * n_columns + gram_cost)
    )

    max_epochs = _MIN_DESCENT_EPOCHS + _DESCENT_EPOCHS_PER_ATOM * subproblem.n_atoms
    work_counts = workspace.work_counts
    if n_columns == 1:
        is_solved = run_descent(
            working_set, subproblem, workspace.descent, tol, max_epochs, flags, work_counts, single_lane
        )
    else:
        is_solved = run_descent(
            working_set, subproblem, workspace.descent, tol, max_epochs, flags, work_counts, register
        )
    if not (is_solved or run_newton(working_set, subproblem, workspace.newton, tol, flags, work_counts)):
        tile.stall_counts[slot] += 1
    tile.active_counts[slot] = store_coefficients(
        working_set, subproblem, tile.active_blocks[slot], stored_coefficients
    )
    return True
