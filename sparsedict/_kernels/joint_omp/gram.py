"""Joint Batch-OMP: the products of each new basis vector are derived from the Gram matrix."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import INT64_ZERO, jit_inline, jit_kernel
from ..orthogonalization import (
    MAX_DISCREPANCY_ULPS,
    MAX_RELATIVE_DISCREPANCY,
    MIN_SQ_ERROR_ULPS,
    ROUNDING_ERROR_ULPS,
)
from ..problem import (
    INTERRUPTED,
    MAX_MULTIPLICATIONS_PER_CALL,
    OUTPUT_FULL,
    PAUSED,
    SUPPORT_FULL,
    AtomArrays,
    OmpStoppingCriteria,
    OutputBuffers,
    ReportArrays,
    SignalArrays,
)
from ..products import combine_rows, correlate_rows
from .state import (
    JointOmpState,
    LoadedGroup,
    SignalGroups,
    append_atom,
    find_block_stop,
    is_group_finished,
    load_group,
    locate_group,
    solve_group_coefficients,
    update_and_select_shared_atom,
    write_signal_code,
)


class JointGramWorkspace(NamedTuple):
    """The buffers of joint Batch-OMP, which encodes one group at a time in slot 0."""

    state: JointOmpState
    products: np.ndarray  # the products of each basis vector with all atoms
    product_offsets: np.ndarray  # the flat offset of each row of `products`
    row_multipliers: np.ndarray  # the multipliers of the rows of `products`


@jit_inline
def _add_atom(group: LoadedGroup, workspace: JointGramWorkspace, support_size: int, atom: int) -> None:
    """Add `atom` to the support of `group`, and update the tracked squared errors."""
    state = workspace.state
    pivot = math.sqrt(np.float64(state.orthogonal_sq_norm[0, atom]))
    inverse_pivot = 1.0 / pivot
    for i in range(support_size):
        state.cholesky_factor[0, support_size, i] = workspace.products[i, atom]
    for row in range(group.row_start, group.row_stop):
        state.coordinates[support_size, row] = state.correlation[row, atom] * inverse_pivot
    if group.n_parts == 2:
        # For the new basis vector q: ⟨x, i·q⟩ = −⟨i·x, q⟩ and ⟨i·x, i·q⟩ = ⟨x, q⟩.
        for row in range(group.row_start, group.row_stop, 2):
            state.coordinates[support_size + 1, row] = -state.coordinates[support_size, row + 1]
            state.coordinates[support_size + 1, row + 1] = state.coordinates[support_size, row]
    for i in range(support_size, support_size + group.n_parts):
        for row in range(group.row_start, group.row_stop):
            state.sq_errors[row] -= state.coordinates[i, row] ** 2
    append_atom(group, state, support_size, atom, pivot)


@jit_inline
def _compute_basis_products(
    workspace: JointGramWorkspace, gram: np.ndarray, basis_start: int, basis_stop: int
) -> None:
    """Compute the products of one atom's basis vectors, `basis_start` to `basis_stop`, with all atoms."""
    cholesky_factor = workspace.state.cholesky_factor[0]
    for basis_index in range(basis_start, basis_stop):
        for i in range(basis_start):
            workspace.row_multipliers[i] = -cholesky_factor[basis_index, i]
        combine_rows(
            gram,
            np.int64(workspace.state.support[0, basis_index]) * gram.shape[1],
            workspace.products,
            workspace.product_offsets,
            workspace.row_multipliers,
            basis_start,
            1.0 / cholesky_factor[basis_index, basis_index],
            workspace.products[basis_index],
        )


@jit_inline
def _write_group(
    group: LoadedGroup,
    state: JointOmpState,
    support_size: int,
    atoms: AtomArrays,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    report: ReportArrays,
    out: OutputBuffers,
    n_entries: int,
) -> bool:
    """Write the codes of `group` to `out`.

    Return whether the recomputed residuals match the tracked squared errors and satisfy a stopping criterion.
    """
    solve_group_coefficients(group, state, support_size)
    has_reached_n_nonzero, is_confirmed = support_size == criteria.n_nonzero * group.n_parts, True
    for signal_index in range(group.signal_start, group.signal_stop):
        position, signal_norm = signal_index - group.signal_start, signals.norm[signal_index]
        sq_error, code_scale = write_signal_code(
            group, state, support_size, signal_index, atoms, signals, out, n_entries + position * support_size
        )
        report.residual_norm[signal_index] = math.sqrt(sq_error) * signal_norm
        if sq_error <= (ROUNDING_ERROR_ULPS * criteria.epsilon) ** 2 * code_scale:
            continue
        row = group.row_start + position * group.n_parts
        tracked_sq_error = state.sq_errors[row] * (state.group_norms[row] / signal_norm) ** 2
        rounding_error = MAX_DISCREPANCY_ULPS * criteria.epsilon * code_scale
        discrepancy = abs(sq_error - tracked_sq_error)
        is_confirmed &= discrepancy <= max(rounding_error, MAX_RELATIVE_DISCREPANCY * sq_error)
        if len(signals.bound):
            # If `sq_error_excess` is below `rounding_error`, more accurate coefficients may meet the bound.
            sq_error_excess = sq_error - (signals.bound[signal_index] / signal_norm) ** 2
            is_confirmed &= sq_error_excess <= 0 or (
                has_reached_n_nonzero and sq_error_excess > rounding_error
            )
        else:
            is_confirmed &= has_reached_n_nonzero
    return is_confirmed


@jit_kernel
def solve_joint_omp_gram(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: AtomArrays,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    groups: SignalGroups,
    report: ReportArrays,
    workspace: JointGramWorkspace,
) -> tuple[int, int, int]:
    """Encode the groups start..stop. Return the next group index, the number of entries, and the status.

    `out.indptr` receives each group's support size. `report.converged` is False for all signals of a group
    whose result rounding errors may have changed.
    """
    state, n_parts = workspace.state, groups.n_parts
    capacity, n_multiplications = len(state.code), 0.0
    block_start = block_stop = start
    for group_index in range(start, stop):
        if group_index == block_stop:
            if n_multiplications > MAX_MULTIPLICATIONS_PER_CALL:
                return group_index, n_entries, PAUSED
            block_start, block_stop = group_index, find_block_stop(groups, group_index, stop)
            for loaded_index in range(block_start, block_stop):
                group = locate_group(groups, block_start, loaded_index, 0)
                load_group(group, signals, MIN_SQ_ERROR_ULPS * criteria.epsilon, state, state.operand_rows)
            n_rows = (groups.offsets[block_stop] - groups.offsets[block_start]) * n_parts
            correlate_rows(state.operand_rows[:n_rows], atoms.panels, state.correlation)
            n_multiplications += n_rows * atoms.panels.size
        group = locate_group(groups, block_start, group_index, 0)
        group_size = group.signal_stop - group.signal_start
        if n_entries + group_size * capacity > len(out.data):
            return group_index, n_entries, OUTPUT_FULL
        state.orthogonal_sq_norm[0, :] = 1
        support_size, min_sq_pivot = INT64_ZERO, 1.0
        while not is_group_finished(group, state, support_size, criteria):
            basis_start = max(support_size - n_parts, 0)
            _compute_basis_products(workspace, atoms.gram, basis_start, support_size)
            selected_atom = update_and_select_shared_atom(
                group, state, workspace.products[basis_start:], support_size - basis_start, criteria
            )
            if selected_atom < 0:
                break
            sq_pivot = state.orthogonal_sq_norm[0, selected_atom]
            if state.gains[selected_atom] * sq_pivot <= (ROUNDING_ERROR_ULPS * criteria.epsilon) ** 2:
                break
            if support_size == capacity or out.flags[INTERRUPTED]:
                return group_index, n_entries, SUPPORT_FULL
            min_sq_pivot = min(min_sq_pivot, sq_pivot)
            _add_atom(group, workspace, support_size, selected_atom)
            support_size += n_parts
        is_confirmed = _write_group(
            group, state, support_size, atoms, criteria, signals, report, out, n_entries
        )
        is_well_conditioned = min_sq_pivot**2 > criteria.epsilon
        report.converged[group.signal_start : group.signal_stop] = is_confirmed and is_well_conditioned
        out.indptr[group_index + 1] = support_size
        n_entries += group_size * support_size
        n_multiplications += len(state.gains) * support_size * (support_size + 2 * n_parts * group_size)
    return stop, n_entries, PAUSED
