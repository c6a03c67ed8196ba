"""The lasso for a block of signals: solve and certify each, and retry in higher precision on failure.

A signal is first solved with products in the working precision. If its certificate fails, the coefficients
are refined against float64 correlations. If it fails again, all products are computed in float64.
"""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel, jit_single_caller
from ..problem import (
    LASSO,
    MAX_ERROR,
    MAX_L1,
    MAX_LAM,
    MAX_MULTIPLICATIONS_PER_CALL,
    MIN_CERTIFIED_LAM,
    NNLS,
    OUTPUT_FULL,
    PAUSED,
    SUM_TO_ONE,
    SUPPORT_FULL,
    AtomArrays,
    CodeArrays,
    OutputBuffers,
    PenaltyArrays,
    ReportArrays,
    SignalArrays,
    SurvivorBitmap,
    compute_lam,
    is_safe_in_float32,
    write_code,
)
from ..quantization import Int8Panels, correlate_int8, quantize_row
from ..residual import compute_residual, copy_padded_vector, load_correlations, load_signal
from ..simd import FEATURE_ALIGNMENT, load16, store_vector
from .active_set import remove_entry
from .candidates import (
    apply_survivor_bitmap,
    compute_entry_lam,
    list_all_atoms,
    list_working_set,
    load_code,
    pad_candidates,
    remove_screened_candidates,
)
from .certificate import certify_lasso, certify_least_squares
from .constraint import MIN_LAM_FROM_FIRST_STEP, LamSearch, start_lam_search, update_lam
from .descent import (
    CAPACITY_EXCEEDED,
    LassoState,
    LassoWorkspace,
    SolveMode,
    refine_coefficients,
    solve_fixed_lam_lasso,
)
from .duplicates import may_have_duplicates, move_to_lowest_duplicates
from .objectives import compute_weighted_l1
from .screening import apply_gram_rule

_FIRST_FLOAT64_ATTEMPT = 2
"""The first attempt with float64 products. Attempt 0 uses the working precision, and attempt 1 refines it."""
_LAST_TIE_BREAKING_ATTEMPT = 3
"""The last attempt that breaks ties.

If this attempt fails its certificate, `tol` is strict enough to distinguish nearly equal atoms.
"""
_LAST_ATTEMPT = 7
"""The index of the last attempt. Further float64 attempts would differ only by rounding errors."""


class LassoTasks(NamedTuple):
    """The signals to encode, with their warm starts and candidate sets. Every field is optional."""

    rows: np.ndarray  # row indices in the batch; all rows by default
    warm_starts: CodeArrays
    working_sets: np.ndarray  # one row of atoms per task, terminated by −1 unless full; all atoms by default
    survivors: SurvivorBitmap  # indexed by the signal's row in the batch
    residuals: np.ndarray  # output: each task's normalized residual, which is its dual point


@jit_inline
def _update_state(state: LassoState, n_active: int, is_factored: bool) -> LassoState:
    """Return `state` with `n_active` and `is_factored` replaced. Numba does not compile `_replace`."""
    return LassoState(n_active, state.n_candidates, state.n_unscreened, is_factored, state.n_multiplications)


@jit_single_caller
def _optimize_code(
    state: LassoState,
    lam: float,
    bound: float,
    search: LamSearch,
    uses_working_set: bool,
    breaks_ties: bool,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    workspace: LassoWorkspace,
    mode: SolveMode,
    flags: np.ndarray,
) -> tuple[LassoState, float, LamSearch, bool]:
    """Solve at `lam`, or for a constrained problem at each lam of the search, and then break ties.

    Return the state, lam, the search state and `is_borderline`, which is False if every candidate is below
    its threshold by more than the scan's error.
    """
    active_set, candidates = workspace.active_set, workspace.candidates
    may_add_atoms = True
    while True:
        state = solve_fixed_lam_lasso(state, lam, may_add_atoms, atoms, penalty, workspace, mode, flags)
        if state.n_active == CAPACITY_EXCEEDED:
            return state, lam, search, True
        if penalty.problem_type not in (LASSO, NNLS):
            lam_max = lam
            if state.n_active == 0:
                lam_max = compute_entry_lam(
                    candidates.correlation,
                    active_set.entry_penalty_weights,
                    state.n_candidates,
                    penalty.negation_factor,
                    0.0,
                )
            n_steps = search.n_steps
            if (
                uses_working_set
                and n_steps
                and 2 * state.n_active > state.n_candidates > 2 * FEATURE_ALIGNMENT
            ):
                # More than half of the working set is active, so do not decrease lam until the working set is
                # reselected.
                search = LamSearch(
                    search.lower_lam, search.upper_lam, max(lam, search.min_lam), n_steps, search.is_bound_met
                )
            n_active, lam, search = update_lam(
                active_set,
                state.n_active,
                lam,
                atoms,
                penalty,
                workspace.feature_buffers,
                candidates,
                bound,
                lam_max,
                search,
            )
            state = _update_state(state, n_active, state.is_factored)
            if search.n_steps != n_steps:
                continue
        is_borderline = may_have_duplicates(
            active_set,
            state.n_active,
            state.is_factored,
            lam,
            penalty,
            workspace.feature_buffers,
            candidates,
            state.n_candidates,
        )
        if not (is_borderline and breaks_ties and may_add_atoms):
            return state, lam, search, is_borderline
        n_active, has_changed = move_to_lowest_duplicates(
            active_set,
            state.n_active,
            state.is_factored,
            lam,
            atoms,
            penalty,
            workspace.feature_buffers,
            candidates,
            state.n_candidates,
        )
        if not has_changed:
            return state, lam, search, True
        # Rescan for the certificate. Adding atoms is disabled, because rounding errors could reactivate a
        # replaced atom.
        n_active = refine_coefficients(
            n_active, lam, atoms, penalty, workspace, has_changed, mode.use_float64, flags
        )
        state, may_add_atoms = _update_state(state, n_active, True), False


@jit_single_caller
def _solve_signal(
    row: int,
    state: LassoState,
    uses_working_set: bool,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    signals: SignalArrays,
    report: ReportArrays,
    workspace: LassoWorkspace,
    flags: np.ndarray,
) -> LassoState:
    """Solve and certify signal `row` from its initial `state`, and fill its entries of `report`."""
    signal_norm, is_constrained = signals.norm[row], len(report.lam) > 0
    lam = report.lam[row] if is_constrained else compute_lam(penalty.alpha, signal_norm)
    bound = signals.bound[row] if is_constrained else 0.0
    is_least_squares = penalty.problem_type in (NNLS, SUM_TO_ONE)
    min_lam = 1 / MAX_LAM if is_least_squares else MIN_CERTIFIED_LAM
    if uses_working_set:
        # A working set does not predict the atoms that enter far below the lam at which it was selected.
        min_lam = MIN_LAM_FROM_FIRST_STEP
    search, negligible_violation = start_lam_search(min_lam, not is_constrained), 0.0
    attempt = 0 if is_safe_in_float32(signal_norm) else _FIRST_FLOAT64_ATTEMPT
    if penalty.problem_type == LASSO and lam < penalty.epsilon:
        # For lam below `penalty.epsilon`, the working precision cannot resolve the thresholds.
        attempt = _FIRST_FLOAT64_ATTEMPT
    while True:
        mode = SolveMode(attempt >= _FIRST_FLOAT64_ATTEMPT, is_least_squares, negligible_violation)
        state, lam, search, is_borderline = _optimize_code(
            state,
            lam,
            bound,
            search,
            uses_working_set,
            attempt <= _LAST_TIE_BREAKING_ATTEMPT,
            atoms,
            penalty,
            workspace,
            mode,
            flags,
        )
        if state.n_active == CAPACITY_EXCEEDED:
            return state
        if is_least_squares:
            n_features = signals.rows.shape[1]
            gap, sq_error, primal_objective = certify_least_squares(
                state, lam, signal_norm, n_features, atoms, penalty, workspace
            )
        else:
            gap, sq_error, primal_objective = certify_lasso(
                state, lam, signal_norm, atoms, penalty, workspace, mode.use_float64, is_borderline
            )
        is_at_min_lam = not search.is_bound_met and lam <= search.min_lam
        min_lam = search.min_lam
        if is_at_min_lam and not (uses_working_set or is_least_squares):
            # The bound needs a lam below MIN_CERTIFIED_LAM, so continue the path toward least squares.
            is_least_squares, min_lam = True, 1 / MAX_LAM
            attempt = _FIRST_FLOAT64_ATTEMPT
            if penalty.problem_type == MAX_L1:
                # Inside the ℓ1 ball, a violation lowers the objective by at most bound·violation.
                negligible_violation = 0.05 * penalty.tol * sq_error / (1 + bound)
        elif (gap <= penalty.tol and (search.is_bound_met or is_at_min_lam)) or attempt == _LAST_ATTEMPT:
            break
        elif state.is_factored:
            attempt += 1
        search = start_lam_search(min_lam, not is_constrained)
        use_float64 = attempt >= _FIRST_FLOAT64_ATTEMPT
        n_active = refine_coefficients(
            state.n_active,
            lam,
            atoms,
            penalty,
            workspace,
            use_float64 or not state.is_factored,
            use_float64,
            flags,
        )
        state = _update_state(state, n_active, True)

    is_bound_met = search.is_bound_met
    if is_at_min_lam and is_least_squares:
        # At the least-squares solution an ℓ1 bound is slack, and an error bound may be satisfied up to
        # rounding.
        if penalty.problem_type == MAX_L1:
            is_bound_met = compute_weighted_l1(workspace.active_set, state.n_active) <= bound
        elif penalty.problem_type == MAX_ERROR:
            is_bound_met = math.sqrt(sq_error) <= bound + 0.1 * penalty.tol
    if not primal_objective <= 0.5 * (1 + penalty.tol + 1e-12) and penalty.problem_type != SUM_TO_ONE:
        # Rounding errors have made the objective exceed that of the zero code, so return the zero code.
        for n_active in range(state.n_active, 0, -1):
            remove_entry(workspace.active_set, n_active, n_active - 1)
        active_set = workspace.active_set
        sq_error = compute_residual(
            workspace.feature_buffers,
            atoms.rows,
            atoms.inverse_norms,
            active_set.atom_indices,
            active_set.coefficients,
            0,
        )[0]
        state, gap = _update_state(state, 0, True), 1.0
    if is_constrained:
        report.lam[row] = lam
    report.gap[row] = gap
    report.residual_norm[row] = math.sqrt(sq_error) * signal_norm
    report.converged[row] = gap <= penalty.tol and is_bound_met
    return state


@jit_function
def _load_int8_correlations(
    signals: SignalArrays, row: int, start: int, stop: int, atoms: Int8Panels, workspace: LassoWorkspace
) -> None:
    """Load the correlations of signal `row` from int8 products, together with their error bounds."""
    index, candidates = (row - start) % len(workspace.block_correlations), workspace.candidates
    if index == 0:
        n_rows = min(len(workspace.block_correlations), stop - row)
        for i in range(n_rows):
            load_signal(workspace.feature_buffers, signals, row + i)
            quantize_row(workspace.feature_buffers.signal, 1.0, True, 0, workspace.quantized_signals, i)
        correlate_int8(workspace.quantized_signals, n_rows, atoms, workspace.block_correlations)
    copy_padded_vector(workspace.block_correlations[index], candidates.signal_correlation)
    signal_error = atoms.max_norm * workspace.quantized_signals.error[index]
    for j in range(0, len(candidates.error_bound), FEATURE_ALIGNMENT):
        store_vector(candidates.error_bound, j, load16(atoms.error, j) + signal_error)


@jit_kernel
def solve_lasso_block(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: AtomArrays,
    int8_panels: Int8Panels,
    penalty: PenaltyArrays,
    signals: SignalArrays,
    tasks: LassoTasks,
    report: ReportArrays,
    workspace: LassoWorkspace,
) -> tuple[int, int, int]:
    """Solve the tasks start..stop, until the multiplication limit is reached or a buffer is full.

    Return the next task index, the number of entries in `out`, and the status.
    """
    active_set, buffers, candidates = workspace.active_set, workspace.feature_buffers, workspace.candidates
    n_atoms, capacity, warm_starts = len(atoms.rows), len(active_set.inverse_factor), tasks.warm_starts
    has_working_sets = len(tasks.working_sets) > 0
    is_int8 = len(candidates.error_bound) > 0
    n_multiplications, are_all_atoms_listed = 0.0, False
    for task in range(start, stop):
        if n_multiplications > MAX_MULTIPLICATIONS_PER_CALL:
            return task, n_entries, PAUSED
        if n_entries + capacity > len(out.data):
            return task, n_entries, OUTPUT_FULL
        n_active = warm_starts.nnz[task] if len(warm_starts.nnz) else 0
        if n_active >= capacity:
            return task, n_entries, SUPPORT_FULL
        row = tasks.rows[task] if len(tasks.rows) else task
        if is_int8:
            _load_int8_correlations(signals, row, start, stop, int8_panels, workspace)
        inverse_norm = load_signal(buffers, signals, row)
        if is_int8:
            copy_padded_vector(buffers.signal, buffers.working_copy)
        elif len(atoms.gram):
            load_correlations(
                signals.rows,
                row,
                start,
                stop,
                inverse_norm,
                atoms.panels,
                workspace.block_correlations,
                candidates.signal_correlation,
            )

        n_candidates = n_atoms
        if has_working_sets:
            offset = warm_starts.offsets[task] if n_active else 0
            support, working_set = warm_starts.indices[offset : offset + n_active], tasks.working_sets[task]
            n_candidates = list_working_set(
                candidates.atom_indices,
                active_set.entry_penalty_weights,
                penalty,
                support,
                working_set,
                tasks.survivors,
                row,
                workspace.is_listed,
            )
        elif not are_all_atoms_listed:
            list_all_atoms(candidates.atom_indices, active_set.entry_penalty_weights, penalty)
        pad_candidates(candidates, active_set.entry_penalty_weights, n_candidates)
        n_listed = n_unscreened = n_candidates
        if penalty.gram_rule >= 0 and is_safe_in_float32(signals.norm[row]):
            lam = compute_lam(penalty.alpha, signals.norm[row])
            n_unscreened -= apply_gram_rule(
                lam,
                atoms,
                penalty,
                buffers.signal,
                candidates.signal_correlation,
                active_set.entry_penalty_weights,
            )
        if n_active:
            load_code(
                active_set,
                warm_starts,
                task,
                has_working_sets,
                signals.norm[row],
                atoms.inverse_norms,
                penalty,
            )
        if len(tasks.survivors.bit_index) and not has_working_sets:
            n_unscreened -= apply_survivor_bitmap(active_set.entry_penalty_weights, tasks.survivors, row)
            n_candidates = remove_screened_candidates(
                active_set, n_active, candidates, n_candidates, n_unscreened, atoms
            )

        state = LassoState(n_active, n_candidates, n_unscreened, n_active == 0, 0.0)
        state = _solve_signal(
            row, state, n_listed < n_atoms, atoms, penalty, signals, report, workspace, out.flags
        )
        if state.n_active == CAPACITY_EXCEEDED:
            return task, n_entries, SUPPORT_FULL
        write_code(
            out,
            n_entries,
            active_set.atom_indices,
            active_set.coefficients,
            state.n_active,
            atoms.inverse_norms,
            signals.norm[row],
        )
        out.indptr[task + 1] = state.n_active
        n_screened = n_listed - state.n_unscreened
        if is_int8:
            # Count the atoms that the int8 bounds alone have excluded.
            for atom in range(n_atoms):
                n_screened += (
                    candidates.error_bound[atom] > 0 and active_set.entry_penalty_weights[atom] < math.inf
                )
        report.n_screened[row] = n_screened
        if len(tasks.residuals):
            copy_padded_vector(buffers.residual, tasks.residuals[task])
        for i in range(state.n_active):
            active_set.entry_penalty_weights[active_set.candidate_positions[i]] = active_set.penalty_weight[i]
        are_all_atoms_listed = state.n_unscreened == n_listed
        n_entries += state.n_active
        n_multiplications += state.n_multiplications
    return stop, n_entries, PAUSED
