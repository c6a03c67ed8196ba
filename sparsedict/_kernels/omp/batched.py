"""OMP without a Gram matrix, on a block of signals with one matrix product per step.

Each signal has a slot in the workspace, with an orthonormal basis of its support in float64. Each signal
contributes one row to each matrix product: its next basis vector that is not yet projected out of the atoms,
or otherwise its residual, to recompute the correlations. The product may be in int8; see `int8_selection`.
"""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel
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
from ..products import add_scaled_row, correlate_rows, dot_row, dot_rows
from ..quantization import Int8Panels, QuantizedRows, correlate_int8, quantize_row
from ..residual import FeatureBuffers, copy_padded_vector, load_signal
from ..simd import FEATURE_ALIGNMENT, broadcast_as, load16, store_vector
from .int8_selection import EXCLUDED_SQ_NORM, Int8ErrorBounds, compute_gain_bounds, select_atom_exactly
from .state import OmpState, solve_coefficients, update_and_select_atom, write_omp_result

# The column indices of `BatchedOmpWorkspace.counters`.
_SUPPORT_SIZE, _N_PROJECTED, _NEEDS_CORRELATIONS, _N_SELECTIONS, _N_PRODUCTS = range(5)
_MAX_RELATIVE_RESIDUAL_ERROR = 0.04
"""int8 correlations are recomputed once their error bound exceeds this fraction of the residual norm."""
_MAX_SELECTIONS_PER_NONZERO = 10
"""The iteration limit per non-zero of non-negative OMP, which can cycle because of rounding errors."""
_SEPARATE_PRODUCT_COST = 10
"""The cost of a separate inner product, relative to an inner product within a float matrix product."""


class BatchedOmpWorkspace(NamedTuple):
    """The buffers of batched OMP. All but `feature_buffers` and `atom_indices` have one row per slot."""

    state: OmpState
    feature_buffers: FeatureBuffers
    basis: np.ndarray
    residual: np.ndarray
    feasible_coefficients: np.ndarray  # for non-negative codes, the last feasible coefficients
    counters: np.ndarray
    active_slots: np.ndarray  # the indices of the unfinished slots
    directions: np.ndarray  # one row of the next matrix product per active slot
    quantized_directions: QuantizedRows  # `directions` in int8
    products: np.ndarray  # the products of `directions` with all atoms
    residual_error: np.ndarray  # the residual minus the quantized residual whose correlations are tracked
    span_error: np.ndarray  # Σ ‖quantization error of a basis vector‖²
    atom_indices: np.ndarray  # arange(n_atoms)


@jit_function
def _reset_slots(
    slot: int,
    row: int,
    n_slots: int,
    atoms: AtomArrays,
    squared_panels: np.ndarray,
    signals: SignalArrays,
    workspace: BatchedOmpWorkspace,
) -> None:
    """Clear the supports of the `n_slots` slots from `slot`, and load the signals that start at `row`."""
    buffers, orthogonal_sq_norm = (
        workspace.feature_buffers,
        workspace.state.orthogonal_sq_norm[slot : slot + n_slots],
    )
    for i in range(n_slots):
        load_signal(buffers, signals, row + i)
        copy_padded_vector(buffers.signal, workspace.residual[slot + i])
        if len(signals.observed):
            copy_padded_vector(buffers.mask, workspace.directions[i])
        workspace.counters[slot + i, _SUPPORT_SIZE] = workspace.counters[slot + i, _N_PROJECTED] = 0
        workspace.counters[slot + i, _NEEDS_CORRELATIONS] = True
        workspace.span_error[slot + i] = 0
    if len(signals.observed):
        correlate_rows(workspace.directions[:n_slots], squared_panels, orthogonal_sq_norm)
    else:
        orthogonal_sq_norm[:] = 1
    orthogonal_sq_norm[:, len(atoms.rows) :] = EXCLUDED_SQ_NORM


@jit_inline
def _add_atom(
    slot: int,
    row: int,
    atom: int,
    atoms: AtomArrays,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    workspace: BatchedOmpWorkspace,
) -> bool:
    """Extend the basis by Gram–Schmidt and update the residual. Return False if `atom` has no gain."""
    state, support_size = workspace.state, workspace.counters[slot, _SUPPORT_SIZE]
    vector, basis, factor = workspace.feature_buffers.atom, workspace.basis[slot], state.cholesky_factor[slot]
    pivot = math.sqrt(
        orthogonalize_atom(
            atoms, atom, signals.observed, row, basis, support_size, factor[support_size], vector
        )
    )
    coordinate = dot_row(workspace.residual, slot, vector) / pivot
    if not (
        pivot * pivot > MIN_PIVOT_THRESHOLD_RATIO * criteria.dependence_threshold
        and abs(coordinate) > MIN_COORDINATE_ULPS * criteria.epsilon
    ):
        return False
    for i in range(0, len(vector), FEATURE_ALIGNMENT):
        store_vector(basis, support_size * len(vector) + i, load16(vector, i) * (1.0 / pivot))
    add_scaled_row(workspace.residual[slot], -coordinate, basis, support_size)
    factor[support_size, support_size] = pivot
    state.support[slot, support_size] = atom
    state.coordinates[slot, support_size] = coordinate
    state.orthogonal_sq_norm[slot, atom] = EXCLUDED_SQ_NORM
    workspace.counters[slot, _SUPPORT_SIZE] += 1
    return True


@jit_function
def _restore_nonnegativity(
    slot: int,
    row: int,
    atoms: AtomArrays,
    squared_panels: np.ndarray,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    workspace: BatchedOmpWorkspace,
) -> None:
    """Run Lawson and Hanson's inner loop: step toward least squares, removing atoms that reach zero."""
    state, feasible_coefficients = workspace.state, workspace.feasible_coefficients[slot]
    support, coefficients = state.support[slot], state.coefficients[slot]
    feasible_coefficients[workspace.counters[slot, _SUPPORT_SIZE] - 1] = 0
    while True:
        support_size = workspace.counters[slot, _SUPPORT_SIZE]
        step, leaving_index = 1.0, -1
        solve_coefficients(state, slot, support_size)
        for i in range(support_size):
            if coefficients[i] <= 0 and feasible_coefficients[i] <= step * (
                feasible_coefficients[i] - coefficients[i]
            ):
                step, leaving_index = (
                    feasible_coefficients[i] / max(feasible_coefficients[i] - coefficients[i], 1e-300),
                    i,
                )
        for i in range(support_size):
            feasible_coefficients[i] = max(
                feasible_coefficients[i] + step * (coefficients[i] - feasible_coefficients[i]), 0.0
            )
        if leaving_index < 0:
            return
        _reset_slots(slot, row, 1, atoms, squared_panels, signals, workspace)
        for i in range(support_size):
            if i != leaving_index and _add_atom(slot, row, support[i], atoms, criteria, signals, workspace):
                feasible_coefficients[workspace.counters[slot, _SUPPORT_SIZE] - 1] = feasible_coefficients[i]


@jit_inline
def _is_finished(
    slot: int, row: int, criteria: OmpStoppingCriteria, signals: SignalArrays, workspace: BatchedOmpWorkspace
) -> bool:
    max_error = signals.bound[row] if len(signals.bound) else 0.0
    meets_error_bound = (
        dot_row(workspace.residual, slot, workspace.residual[slot])
        <= max(max_error, MIN_ERROR_ULPS * criteria.epsilon) ** 2
    )
    # Only non-negative OMP, which can remove and reselect an atom, can exceed the selection limit.
    exceeds_selection_limit = (
        workspace.counters[slot, _N_SELECTIONS] >= _MAX_SELECTIONS_PER_NONZERO * criteria.n_nonzero
    )
    return (
        meets_error_bound
        or exceeds_selection_limit
        or workspace.counters[slot, _SUPPORT_SIZE] == criteria.n_nonzero
    )


@jit_inline
def _load_product_row(slot: int, index: int, is_int8: bool, workspace: BatchedOmpWorkspace) -> None:
    """Store the next basis vector or the residual of `slot` as row `index` of the matrix product."""
    n_projected = workspace.counters[slot, _N_PROJECTED]
    is_basis_vector = n_projected < workspace.counters[slot, _SUPPORT_SIZE]
    vector = workspace.basis[slot, n_projected] if is_basis_vector else workspace.residual[slot]
    if not is_int8:
        copy_padded_vector(vector, workspace.directions[index])
        return
    quantized_directions, residual_error = workspace.quantized_directions, workspace.residual_error[slot]
    quantize_row(vector, 1.0, True, 0, quantized_directions, index)
    retained_fraction, multiplier = 0.0, 1.0
    if is_basis_vector:
        retained_fraction, multiplier = 1.0, -workspace.state.coordinates[slot, n_projected]
        workspace.span_error[slot] += quantized_directions.error[index] ** 2
    quantized_row, step = quantized_directions.integers[index], np.float64(quantized_directions.step[index])
    for i in range(len(vector)):
        residual_error[i] = retained_fraction * residual_error[i] + multiplier * (
            vector[i] - step * quantized_row[i]
        )


@jit_inline
def _select_atom(
    slot: int,
    index: int,
    atoms: AtomArrays,
    int8_panels: Int8Panels,
    criteria: OmpStoppingCriteria,
    workspace: BatchedOmpWorkspace,
) -> int:
    """Update `slot` from row `index` of the matrix product, and return its next atom, or −1 if none."""
    state, slot_counters, products = workspace.state, workspace.counters[slot], workspace.products[index]
    correlation, orthogonal_sq_norm = state.correlation[slot], state.orthogonal_sq_norm[slot]
    coordinate = 0.0
    if slot_counters[_N_PROJECTED] < slot_counters[_SUPPORT_SIZE]:
        coordinate = state.coordinates[slot, slot_counters[_N_PROJECTED]]
        slot_counters[_N_PROJECTED] += 1
    else:
        slot_counters[_NEEDS_CORRELATIONS] = False
        for j in range(0, len(products), FEATURE_ALIGNMENT):
            store_vector(correlation, j, load16(products, j))
            store_vector(products, j, broadcast_as(0, load16(products, j)))
    if len(int8_panels.panels) == 0:
        selected_atom = update_and_select_atom(
            correlation, orthogonal_sq_norm, products, coordinate, criteria
        )
        return -1 if slot_counters[_NEEDS_CORRELATIONS] else selected_atom

    residual = workspace.residual[slot]
    residual_norm = math.sqrt(dot_row(residual, 0, residual))
    residual_error = math.sqrt(dot_row(workspace.residual_error, slot, workspace.residual_error[slot]))
    span_error = int8_panels.max_norm * math.sqrt(workspace.span_error[slot])
    # The last term bounds the float32 rounding error of the tracked correlations.
    error_bounds = Int8ErrorBounds(
        residual_norm,
        int8_panels.max_norm * residual_error + 1e-6 * (slot_counters[_SUPPORT_SIZE] + 1),
        span_error,
    )
    selected_atom = compute_gain_bounds(
        correlation, orthogonal_sq_norm, products, coordinate, int8_panels, error_bounds, criteria
    )
    slot_counters[_NEEDS_CORRELATIONS] |= (
        coordinate != 0 and residual_error > _MAX_RELATIVE_RESIDUAL_ERROR * residual_norm
    )
    if slot_counters[_NEEDS_CORRELATIONS] or selected_atom < 0:
        return -1
    selected_atom, n_products = select_atom_exactly(
        selected_atom,
        products,
        orthogonal_sq_norm,
        residual,
        workspace.basis[slot],
        slot_counters[_SUPPORT_SIZE],
        atoms,
        int8_panels,
        span_error,
        criteria,
    )
    slot_counters[_N_PRODUCTS] += n_products
    return selected_atom


@jit_kernel
def solve_omp_batched(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: AtomArrays,
    squared_panels: np.ndarray,
    int8_panels: Int8Panels,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    report: ReportArrays,
    workspace: BatchedOmpWorkspace,
) -> tuple[int, int, int]:
    """Encode one block from `start`. Return the next signal index, the number of entries, and the status.

    `report.converged` is False for signals that were abandoned because their int8 error bounds required too
    many float products.
    """
    counters, active_slots, is_int8 = workspace.counters, workspace.active_slots, len(int8_panels.panels) > 0
    n_slots, capacity = min(len(counters), stop - start), workspace.basis.shape[1]
    if n_entries + n_slots * capacity > len(out.data):
        return start, n_entries, OUTPUT_FULL
    n_active = 0
    _reset_slots(0, start, n_slots, atoms, squared_panels, signals, workspace)
    for slot in range(n_slots):
        counters[slot, _N_SELECTIONS] = counters[slot, _N_PRODUCTS] = 0
        report.converged[start + slot] = True
        active_slots[n_active] = slot
        n_active += not _is_finished(slot, start + slot, criteria, signals, workspace)
    while n_active:
        for index in range(n_active):
            _load_product_row(active_slots[index], index, is_int8, workspace)
        if is_int8:
            correlate_int8(workspace.quantized_directions, n_active, int8_panels, workspace.products)
        elif len(atoms.panels):
            correlate_rows(workspace.directions[:n_active], atoms.panels, workspace.products)
        else:
            for index in range(n_active):
                direction, products = workspace.directions[index], workspace.products[index]
                dot_rows(
                    atoms.rows,
                    workspace.atom_indices,
                    len(atoms.rows),
                    direction,
                    atoms.inverse_norms,
                    products,
                )
        n_rows, n_active = n_active, 0
        for index in range(n_rows):
            slot = active_slots[index]
            row = start + slot
            selected_atom = _select_atom(slot, index, atoms, int8_panels, criteria, workspace)
            is_active = counters[slot, _NEEDS_CORRELATIONS] != 0
            if selected_atom >= 0:
                if counters[slot, _SUPPORT_SIZE] == capacity or out.flags[INTERRUPTED]:
                    return start, n_entries, SUPPORT_FULL
                is_active = _add_atom(slot, row, selected_atom, atoms, criteria, signals, workspace)
                if is_active and criteria.min_correlation == 0:
                    _restore_nonnegativity(slot, row, atoms, squared_panels, criteria, signals, workspace)
                counters[slot, _N_SELECTIONS] += 1
                is_active = is_active and not _is_finished(slot, row, criteria, signals, workspace)
            # Abandon the signal once its separate float products cost more than a float matrix product would.
            if is_active and _SEPARATE_PRODUCT_COST * counters[slot, _N_PRODUCTS] > len(atoms.rows) * (
                counters[slot, _N_SELECTIONS] + 2
            ):
                report.converged[row] = is_active = False
            active_slots[n_active] = slot
            n_active += is_active
    for slot in range(n_slots):
        load_signal(workspace.feature_buffers, signals, start + slot)
        support_size = counters[slot, _SUPPORT_SIZE]
        write_omp_result(
            workspace.state,
            slot,
            support_size,
            start + slot,
            atoms,
            signals,
            workspace.feature_buffers,
            report,
            out,
            n_entries,
        )
        n_entries += support_size
    return start + n_slots, n_entries, PAUSED
