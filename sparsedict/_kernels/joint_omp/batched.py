"""Joint OMP without a Gram matrix, on a block of groups with one matrix product per step.

Each group has a slot in the workspace, with its residuals and an orthonormal basis of its support in float64.
The newest basis vectors of all unfinished groups are the rows of the next matrix product. A group of one
signal may have missing values.
"""

import math
from typing import NamedTuple

import numpy as np

from ..jit import INT64_ZERO, jit_function, jit_inline, jit_kernel
from ..orthogonalization import (
    MIN_COORDINATE_ULPS,
    MIN_ERROR_ULPS,
    MIN_PIVOT_THRESHOLD_RATIO,
    orthogonalize_atom,
)
from ..problem import (
    INTERRUPTED,
    OUTPUT_FULL,
    PAUSED,
    SUPPORT_FULL,
    AtomArrays,
    OmpStoppingCriteria,
    OutputBuffers,
    ReportArrays,
    SignalArrays,
)
from ..products import add_scaled_row, correlate_rows, dot_row
from ..residual import copy_padded_vector
from .state import (
    JointOmpState,
    LoadedGroup,
    SignalGroups,
    append_atom,
    find_block_stop,
    is_group_finished,
    load_group,
    locate_group,
    multiply_by_imaginary_unit,
    solve_group_coefficients,
    update_and_select_shared_atom,
    write_signal_code,
)


class JointBatchedWorkspace(NamedTuple):
    """The buffers of batched joint OMP."""

    state: JointOmpState
    residual: np.ndarray  # one row per embedded row
    products: np.ndarray  # the products of `state.operand_rows` with all atoms
    basis: np.ndarray  # one matrix per slot
    support_sizes: np.ndarray  # one entry per slot
    active_slots: np.ndarray  # the indices of the unfinished slots


@jit_function
def _add_atom(
    group: LoadedGroup,
    workspace: JointBatchedWorkspace,
    atom: int,
    atoms: AtomArrays,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
) -> bool:
    """Extend the basis by Gram–Schmidt and update the residuals. Return False if `atom` has no gain."""
    state, support_size = workspace.state, workspace.support_sizes[group.slot]
    basis, factor_row = workspace.basis[group.slot], state.cholesky_factor[group.slot, support_size]
    basis_vector = basis[support_size]
    sq_pivot = orthogonalize_atom(
        atoms,
        atom * group.n_parts,
        signals.observed,
        group.signal_start,
        basis,
        support_size,
        factor_row,
        basis_vector,
    )
    if not sq_pivot > MIN_PIVOT_THRESHOLD_RATIO * criteria.dependence_threshold:
        return False
    pivot = math.sqrt(sq_pivot)
    inverse_pivot = 1.0 / pivot
    for i in range(len(basis_vector)):
        basis_vector[i] *= inverse_pivot
    if group.n_parts == 2:
        multiply_by_imaginary_unit(basis_vector, basis[support_size + 1])
    exact_gain = 0.0
    for row in range(group.row_start, group.row_stop):
        residual = workspace.residual[row]
        for i in range(support_size, support_size + group.n_parts):
            coordinate = dot_row(basis, i, residual)
            state.coordinates[i, row] = coordinate
            exact_gain += coordinate * coordinate
            add_scaled_row(residual, -coordinate, basis, i)
        state.sq_errors[row] = dot_row(workspace.residual, row, residual)
    if not exact_gain > (MIN_COORDINATE_ULPS * criteria.epsilon) ** 2 * group.n_parts:
        return False
    append_atom(group, state, support_size, atom, pivot)
    workspace.support_sizes[group.slot] += group.n_parts
    return True


@jit_inline
def _load_block(
    start: int,
    n_slots: int,
    atoms: AtomArrays,
    squared_panels: np.ndarray,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    groups: SignalGroups,
    workspace: JointBatchedWorkspace,
) -> int:
    """Load the `n_slots` groups from `start` with empty supports, and return the number of active slots."""
    state, n_active = workspace.state, 0
    for slot in range(n_slots):
        group = locate_group(groups, start, start + slot, slot)
        load_group(group, signals, (MIN_ERROR_ULPS * criteria.epsilon) ** 2, state, workspace.residual)
        workspace.support_sizes[slot] = 0
        workspace.active_slots[n_active] = slot
        n_active += not is_group_finished(group, state, 0, criteria)
        if len(signals.observed):
            for i in range(signals.observed.shape[1]):
                state.operand_rows[slot, i] = signals.observed[group.signal_start, i]
    if len(signals.observed):
        correlate_rows(state.operand_rows[:n_slots], squared_panels, state.orthogonal_sq_norm)
    else:
        state.orthogonal_sq_norm[:n_slots] = 1
    n_rows = (groups.offsets[start + n_slots] - groups.offsets[start]) * groups.n_parts
    for row in range(n_rows):
        copy_padded_vector(workspace.residual[row], state.operand_rows[row])
    correlate_rows(state.operand_rows[:n_rows], atoms.panels, state.correlation)
    return n_active


@jit_kernel
def solve_joint_omp_batched(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: AtomArrays,
    squared_panels: np.ndarray,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    groups: SignalGroups,
    report: ReportArrays,
    workspace: JointBatchedWorkspace,
) -> tuple[int, int, int]:
    """Encode one block of groups from `start`. Return the next group index, the entry count and the status.

    `out.indptr` receives each group's support size. `squared_panels` is used only with missing values.
    """
    state, active_slots, n_parts = workspace.state, workspace.active_slots, groups.n_parts
    stop, capacity = find_block_stop(groups, start, min(stop, start + len(active_slots))), len(state.code)
    if n_entries + (groups.offsets[stop] - groups.offsets[start]) * capacity > len(out.data):
        return start, n_entries, OUTPUT_FULL
    n_active = _load_block(start, stop - start, atoms, squared_panels, criteria, signals, groups, workspace)
    n_new_vectors = INT64_ZERO
    while n_active:
        n_selections, n_active = n_active, 0
        for index in range(n_selections):
            slot = active_slots[index]
            group, support_size = (
                locate_group(groups, start, start + slot, slot),
                workspace.support_sizes[slot],
            )
            selected_atom = update_and_select_shared_atom(
                group, state, workspace.products[index * n_parts :], n_new_vectors, criteria
            )
            if selected_atom < 0:
                continue
            if support_size == capacity or out.flags[INTERRUPTED]:
                return start, n_entries, SUPPORT_FULL
            if not _add_atom(group, workspace, selected_atom, atoms, criteria, signals):
                continue
            if not is_group_finished(group, state, support_size + n_parts, criteria):
                for part in range(n_parts):
                    copy_padded_vector(
                        workspace.basis[slot, support_size + part],
                        state.operand_rows[n_active * n_parts + part],
                    )
                active_slots[n_active] = slot
                n_active += 1
        n_new_vectors = n_parts
        correlate_rows(state.operand_rows[: n_active * n_parts], atoms.panels, workspace.products)
    for slot in range(stop - start):
        group, support_size = locate_group(groups, start, start + slot, slot), workspace.support_sizes[slot]
        solve_group_coefficients(group, state, support_size)
        for signal_index in range(group.signal_start, group.signal_stop):
            sq_error, _ = write_signal_code(
                group, state, support_size, signal_index, atoms, signals, out, n_entries
            )
            report.residual_norm[signal_index] = math.sqrt(sq_error) * signals.norm[signal_index]
            report.converged[signal_index] = True
            n_entries += support_size
        out.indptr[start + slot + 1] = support_size
    return stop, n_entries, PAUSED
