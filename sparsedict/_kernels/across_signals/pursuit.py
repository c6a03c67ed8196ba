"""OMP by principal pivoting: each step adds the atom with the maximum correlation²/orthogonal_sq_norm.

An atom's orthogonal_sq_norm is the squared norm of its component orthogonal to the support. It is stored in
the workspace's `slope`.
"""

import numpy as np

from ..jit import jit_inline, jit_kernel
from ..problem import OUTPUT_FULL, PAUSED, OmpStoppingCriteria, OutputBuffers, ReportArrays, SignalArrays
from ..simd import (
    SimdVector,
    broadcast_as,
    compare_greater,
    compute_maximum,
    compute_sqrt,
    count_lanes,
    fma,
    load_scalar,
    select_if_equal,
    select_if_greater,
)
from ..ties import compute_tie_cutoff
from .pivoting import (
    NO_ATOM,
    PivotingWorkspace,
    UnitAtomArrays,
    compute_abs,
    compute_pivot_column,
    compute_residual_correlations,
    finalize_eta_entry,
    load_lanes,
    load_signal_values,
    load_signals,
    store_coefficient,
    store_lanes,
    store_signal_values,
    write_codes,
)

_MIN_PIVOT = 1e-5
"""The pivot below which the signal is deferred to a fallback, due to catastrophic cancellation."""


@jit_inline
def _initialize_orthogonal_sq_norms(atoms: UnitAtomArrays, workspace: PivotingWorkspace) -> None:
    n_features = atoms.rows.shape[1]
    for j in range(len(atoms.rows)):
        orthogonal_sq_norm = broadcast_as(0 if len(workspace.mask) else 1, load_lanes(workspace.slope, 0))
        for i in range(len(workspace.mask)):
            orthogonal_sq_norm = fma(
                load_lanes(workspace.mask, i),
                load_scalar(atoms.rows, j * n_features + i) ** 2,
                orthogonal_sq_norm,
            )
        store_lanes(workspace.slope, j, orthogonal_sq_norm)


@jit_inline
def _compute_gain(j: int, criteria: OmpStoppingCriteria, workspace: PivotingWorkspace) -> SimdVector:
    """Return the decrease of the squared error if atom `j` is added to the support."""
    correlation, orthogonal_sq_norm = load_lanes(workspace.intercept, j), load_lanes(workspace.slope, j)
    gain = correlation * compute_maximum(correlation, criteria.min_correlation) / orthogonal_sq_norm
    return select_if_greater(orthogonal_sq_norm, criteria.dependence_threshold, gain, 0)


@jit_inline
def _select_atom(
    min_gain: SimdVector, signal_norm: SimdVector, criteria: OmpStoppingCriteria, workspace: PivotingWorkspace
) -> tuple[SimdVector, SimdVector]:
    """Return the lowest-indexed atom that ties for the maximum gain above `min_gain`, and its correlation."""
    selected_atom, max_gain, selected_correlation = (
        broadcast_as(NO_ATOM, min_gain),
        min_gain,
        broadcast_as(0, min_gain),
    )
    previous_max_gain = broadcast_as(0, min_gain)
    for j in range(len(workspace.intercept)):
        gain = _compute_gain(j, criteria, workspace)
        selected_atom = select_if_greater(gain, max_gain, j, selected_atom)
        selected_correlation = select_if_greater(
            gain, max_gain, load_lanes(workspace.intercept, j), selected_correlation
        )
        previous_max_gain = select_if_greater(gain, max_gain, max_gain, previous_max_gain)
        max_gain = compute_maximum(gain, max_gain)
    tie_cutoff = compute_maximum(
        compute_tie_cutoff(max_gain, compute_abs(selected_correlation), signal_norm, criteria.epsilon),
        min_gain,
    )
    if compare_greater(previous_max_gain, tie_cutoff):
        for j in range(len(workspace.intercept) - 1, -1, -1):
            gain = _compute_gain(j, criteria, workspace)
            selected_atom = select_if_greater(gain, tie_cutoff, j, selected_atom)
            selected_correlation = select_if_greater(
                gain, tie_cutoff, load_lanes(workspace.intercept, j), selected_correlation
            )
    return selected_atom, selected_correlation


@jit_kernel
def solve_omp_across_signals(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: UnitAtomArrays,
    zero_ridge: np.ndarray,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    report: ReportArrays,
    workspace: PivotingWorkspace,
) -> tuple[int, int, int]:
    """Encode the signals start..stop. Return the next signal index, the number of entries, and the status."""
    n_lanes, n_atoms = count_lanes(load_lanes(workspace.signal, 0)), len(atoms.rows)
    for batch_start in range(start, stop, n_lanes):
        n_signals = min(n_lanes, stop - batch_start)
        if n_entries + n_signals * n_atoms > len(out.data):
            return batch_start, n_entries, OUTPUT_FULL
        signal_sq_norm, signal_l1_norm = load_signals(signals, batch_start, n_signals, atoms, workspace)
        _initialize_orthogonal_sq_norms(atoms, workspace)
        # `failure_indicator` is positive or NaN in the lanes that are deferred to a fallback solver.
        failure_indicator = signal_l1_norm * 0
        sq_error, max_sq_error = signal_sq_norm, broadcast_as(0, signal_sq_norm)
        if len(signals.bound):
            relative_error_bound = load_signal_values(signals.bound, batch_start, n_signals, workspace)
            max_sq_error = relative_error_bound * relative_error_bound * signal_sq_norm
        signal_norm = compute_sqrt(signal_sq_norm)
        min_gain = signal_sq_norm * (4 * criteria.epsilon) ** 2
        for step_index in range(criteria.n_nonzero):
            selected_atom, correlation = _select_atom(
                select_if_greater(sq_error, max_sq_error, min_gain, np.inf), signal_norm, criteria, workspace
            )
            if not compare_greater(selected_atom, NO_ATOM):
                break
            pivot = compute_pivot_column(
                step_index, selected_atom, broadcast_as(0, selected_atom), zero_ridge, atoms, workspace
            )
            inverse_pivot = load_lanes(workspace.inverse_pivot, step_index)
            coefficient = correlation * inverse_pivot
            sq_error = sq_error - coefficient * correlation
            failure_indicator = failure_indicator + select_if_equal(
                selected_atom, NO_ATOM, 0, compute_maximum(pivot * -1 + _MIN_PIVOT, 0)
            )
            for j in range(n_atoms):
                eta = finalize_eta_entry(step_index, selected_atom, j, workspace)
                basic_variable = load_lanes(workspace.intercept, j) - eta * coefficient
                is_active = select_if_equal(selected_atom, j, 1, load_lanes(workspace.sign, j))
                store_lanes(workspace.intercept, j, basic_variable)
                store_lanes(workspace.sign, j, is_active)
                store_lanes(
                    workspace.slope,
                    j,
                    select_if_equal(
                        is_active, 0, load_lanes(workspace.slope, j) - eta * eta * inverse_pivot, 0
                    ),
                )
                if criteria.min_correlation == 0:
                    failure_indicator = failure_indicator + compute_maximum(
                        is_active * basic_variable * -1, 0
                    )

        code_scale = signal_norm
        for j in range(n_atoms):
            coefficient = store_coefficient(
                j, load_lanes(workspace.intercept, j) * load_lanes(workspace.sign, j), atoms, workspace
            )
            code_scale = code_scale + compute_abs(coefficient)
        residual_sq_norm, _ = compute_residual_correlations(
            signal_sq_norm, len(workspace.signal), atoms, workspace
        )
        # Verify that the residual is orthogonal to the support, and that `residual_sq_norm` satisfies
        # `max_sq_error` in the lanes where the tracked `sq_error` satisfies `max_sq_error`.
        for j in range(n_atoms):
            active_correlation = compute_abs(
                load_lanes(workspace.intercept, j) * load_lanes(workspace.sign, j)
            )
            failure_indicator = failure_indicator + compute_maximum(
                active_correlation - code_scale * (8 * criteria.epsilon), 0
            )
        exact_fit_sq_error = code_scale * code_scale * (4 * criteria.epsilon) ** 2
        failure_indicator = (
            failure_indicator
            + select_if_greater(
                sq_error,
                max_sq_error,
                0,
                compute_maximum(residual_sq_norm - compute_maximum(max_sq_error, exact_fit_sq_error), 0),
            )
            + residual_sq_norm * 0
        )
        store_signal_values(
            select_if_equal(failure_indicator, 0, 1, 0), batch_start, n_signals, report.converged, workspace
        )
        store_signal_values(
            compute_sqrt(residual_sq_norm), batch_start, n_signals, report.residual_norm, workspace
        )
        n_entries = write_codes(batch_start, n_signals, n_entries, out, workspace)
    return stop, n_entries, PAUSED
