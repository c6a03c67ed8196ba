"""The penalized and constrained lasso by the homotopy (LARS-lasso) method, from λmax downward.

Signals are not normalized in this module, so lam is in the units of the signals.
"""

import math

from ..duality import (
    BOUND_TOLERANCE_FRACTION,
    compute_correlation_magnitude,
    compute_dual_objective,
    compute_frank_wolfe_gap,
    compute_relative_gap,
)
from ..jit import jit_inline, jit_kernel
from ..problem import (
    LASSO,
    MAX_ERROR,
    MAX_LAM,
    MIN_CERTIFIED_LAM,
    NNLS,
    OUTPUT_FULL,
    PAUSED,
    SUM_TO_ONE,
    OutputBuffers,
    PenaltyArrays,
    ReportArrays,
    SignalArrays,
    get_data_epsilon,
)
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
from ..ties import get_tie_tolerance
from .pivoting import (
    NO_ATOM,
    PivotingWorkspace,
    UnitAtomArrays,
    compute_abs,
    compute_minimum,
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

_MIN_PIVOT = 1e-9
"""The pivot below which an entering atom counts as dependent, and the signal is deferred to a fallback."""
_CORRELATION_ROUNDING_ERROR = 1e-15
"""The rounding error of a correlation, relative to the signal's ℓ1 norm."""
_SUM_TOLERANCE = 1e-13
"""The permitted error of the sum of the coefficients under SUM_TO_ONE."""


@jit_inline
def _get_path_penalty_weight(penalty: PenaltyArrays, j: int) -> float:
    """Return atom j's penalty weight, or 1 for NNLS, which is solved as the non-negative lasso at lam = 0."""
    return 1.0 if penalty.problem_type == NNLS else load_scalar(penalty.penalty_weights, j)


@jit_inline
def _find_next_breakpoint(
    min_lam: SimdVector, rounding_error: SimdVector, penalty: PenaltyArrays, workspace: PivotingWorkspace
) -> SimdVector:
    """Return the atom that next enters or leaves as lam decreases to `min_lam`, or NO_ATOM."""
    selected_atom, max_lam = broadcast_as(NO_ATOM, min_lam), min_lam
    for j in range(len(workspace.intercept)):
        intercept, slope, sign = (
            load_lanes(workspace.intercept, j),
            load_lanes(workspace.slope, j),
            load_lanes(workspace.sign, j),
        )
        # An active coefficient reaches 0 at lam = −intercept/slope. An inactive atom's correlation reaches
        # its threshold at lam = |intercept|/(penalty_weight ∓ slope).
        signed_slope = select_if_greater(intercept, 0, slope, slope * -1)
        numerator = select_if_equal(
            sign, 0, compute_correlation_magnitude(intercept, penalty.negation_factor), sign * intercept * -1
        )
        denominator = select_if_equal(sign, 0, _get_path_penalty_weight(penalty, j), 0) - signed_slope
        lam = select_if_greater(numerator, rounding_error, numerator / denominator, 0)
        selected_atom = select_if_greater(lam, max_lam, j, selected_atom)
        max_lam = compute_maximum(lam, max_lam)
    return selected_atom


@jit_inline
def _apply_pivot(
    step: int,
    selected_atom: SimdVector,
    atoms: UnitAtomArrays,
    penalty: PenaltyArrays,
    workspace: PivotingWorkspace,
) -> None:
    """Add each lane's `selected_atom` to its active set, or remove it if it is active."""
    intercept = slope = old_sign = penalty_weight = broadcast_as(0, selected_atom)
    for j in range(len(workspace.intercept)):
        intercept = select_if_equal(selected_atom, j, load_lanes(workspace.intercept, j), intercept)
        slope = select_if_equal(selected_atom, j, load_lanes(workspace.slope, j), slope)
        old_sign = select_if_equal(selected_atom, j, load_lanes(workspace.sign, j), old_sign)
        penalty_weight = select_if_equal(
            selected_atom, j, _get_path_penalty_weight(penalty, j), penalty_weight
        )
    new_sign = select_if_equal(old_sign, 0, select_if_greater(intercept, 0, 1, -1), 0)
    compute_pivot_column(step, selected_atom, old_sign, penalty.ridge, atoms, workspace)
    negative_inverse_pivot = load_lanes(workspace.inverse_pivot, step) * -1
    intercept_change = intercept * negative_inverse_pivot
    slope_change = (slope - new_sign * penalty_weight) * negative_inverse_pivot
    # An active atom's correlation, lam·sign·penalty_weight, becomes a constant term of the linear system.
    shift = (old_sign - new_sign) * penalty_weight
    for j in range(len(workspace.intercept)):
        eta = finalize_eta_entry(step, selected_atom, j, workspace)
        store_lanes(workspace.intercept, j, fma(eta, intercept_change, load_lanes(workspace.intercept, j)))
        store_lanes(
            workspace.slope,
            j,
            fma(eta, slope_change, load_lanes(workspace.slope, j))
            + select_if_equal(selected_atom, j, shift, 0),
        )
        store_lanes(
            workspace.sign, j, select_if_equal(selected_atom, j, new_sign, load_lanes(workspace.sign, j))
        )


@jit_inline
def _detect_dependence(n_steps: int, workspace: PivotingWorkspace) -> SimdVector:
    """Return a positive value where an atom entered with a pivot below `_MIN_PIVOT`, and otherwise 0."""
    max_inverse_pivot = broadcast_as(1 / _MIN_PIVOT, load_lanes(workspace.inverse_pivot, 0))
    # Without a mask, the first pivot is 1.
    for step in range(0 if len(workspace.mask) else 1, n_steps):
        max_inverse_pivot = compute_maximum(
            compute_abs(load_lanes(workspace.inverse_pivot, step)), max_inverse_pivot
        )
    return max_inverse_pivot - 1 / _MIN_PIVOT


@jit_inline
def _solve_lam_for_bound(
    bound: SimdVector, signal_norm: SimdVector, penalty: PenaltyArrays, workspace: PivotingWorkspace
) -> SimdVector:
    """Return the lam at which the current linear segment of the path meets `bound`."""
    l1_norm, slope, sq_error = broadcast_as(0, bound), broadcast_as(1e-300, bound), signal_norm * signal_norm
    for j in range(len(workspace.intercept)):
        sign, intercept = load_lanes(workspace.sign, j), load_lanes(workspace.intercept, j)
        l1_norm = fma(sign * intercept, load_scalar(penalty.penalty_weights, j), l1_norm)
        slope = fma(sign * load_lanes(workspace.slope, j), -load_scalar(penalty.penalty_weights, j), slope)
        sq_error = sq_error - sign * sign * intercept * load_lanes(workspace.signal_correlation, j)
    # On this segment the ℓ1 norm is l1_norm − lam·slope, and the squared error is sq_error + lam²·slope.
    lam = (l1_norm - bound) / slope
    if penalty.problem_type == MAX_ERROR:
        lam = compute_sqrt(compute_maximum(bound * bound - sq_error, 0) / slope)
    return compute_minimum(compute_maximum(lam, signal_norm * MIN_CERTIFIED_LAM), signal_norm * MAX_LAM)


@jit_inline
def _certify_codes(
    lam: SimdVector,
    signal_sq_norm: SimdVector,
    atoms: UnitAtomArrays,
    penalty: PenaltyArrays,
    workspace: PivotingWorkspace,
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Store the codes at `lam`, and return their gaps, squared errors and weighted ℓ1 norms."""
    n_atoms, l1_norm = len(atoms.rows), broadcast_as(0, lam)
    for j in range(n_atoms):
        sign = load_lanes(workspace.sign, j)
        coefficient = fma(load_lanes(workspace.slope, j), lam, load_lanes(workspace.intercept, j))
        coefficient = store_coefficient(
            j, select_if_greater(coefficient * sign, 0, coefficient, 0), atoms, workspace
        )
        l1_norm = fma(coefficient * sign, load_scalar(penalty.penalty_weights, j), l1_norm)
    sq_norm, signal_product = compute_residual_correlations(
        signal_sq_norm, len(workspace.signal) - (penalty.problem_type == SUM_TO_ONE), atoms, workspace
    )
    if penalty.problem_type in (NNLS, SUM_TO_ONE):
        violation = slackness = broadcast_as(0, lam)
        code_scale = compute_sqrt(signal_sq_norm) + 1e-140
        for j in range(n_atoms):
            threshold_excess = load_lanes(workspace.intercept, j) - lam * load_scalar(
                penalty.penalty_weights, j
            )
            violation = compute_maximum(threshold_excess, violation)
            slackness = fma(threshold_excess, load_lanes(workspace.coefficients, j), slackness)
            code_scale = code_scale + load_lanes(workspace.coefficients, j)
        return compute_frank_wolfe_gap(sq_norm * 0.5, violation, slackness, code_scale), sq_norm, l1_norm
    max_ratio, ridge_term = lam, broadcast_as(0, lam)
    for j in range(n_atoms):
        shrinkage = load_lanes(workspace.coefficients, j) * load_scalar(penalty.ridge, j)
        correlation = load_lanes(workspace.intercept, j) - shrinkage
        max_ratio = compute_maximum(
            compute_correlation_magnitude(correlation, penalty.negation_factor)
            * (1 / load_scalar(penalty.penalty_weights, j)),
            max_ratio,
        )
        ridge_term = fma(shrinkage, load_lanes(workspace.coefficients, j), ridge_term)
    primal_objective = fma(lam, l1_norm, (sq_norm + ridge_term) * 0.5)
    return (
        compute_relative_gap(
            primal_objective,
            compute_dual_objective(sq_norm + ridge_term, signal_product, max_ratio / lam),
            1e-300,
        ),
        sq_norm,
        l1_norm,
    )


@jit_inline
def _compute_path_tie_tolerance(atoms: UnitAtomArrays, penalty: PenaltyArrays, is_masked: bool) -> float:
    """Return the tolerance for `_detect_ties`, or 0 if the solution is unique for these `atoms`.

    Parallel atoms tie up to the rounding of the input. Other atoms of an overcomplete dictionary need a
    fallback only for an exact tie.
    """
    n_atoms, n_features = atoms.rows.shape
    n_parallel_pairs = 0
    for i in range(n_atoms):
        for j in range(i):
            n_parallel_pairs += abs(load_scalar(atoms.gram, i * n_atoms + j)) > 1 - _MIN_PIVOT
    if is_masked or n_parallel_pairs:
        return get_tie_tolerance(get_data_epsilon(penalty))
    return get_tie_tolerance(0.0) if n_atoms > n_features else 0.0


@jit_inline
def _detect_ties(
    lam: SimdVector,
    signal_sq_norm: SimdVector,
    tolerance: float,
    atoms: UnitAtomArrays,
    penalty: PenaltyArrays,
    workspace: PivotingWorkspace,
) -> SimdVector:
    """Return a positive value where an inactive atom's correlation is at its threshold, and otherwise 0.

    In these lanes the solution may not be unique, so the active-set solver re-solves them and breaks the tie.
    """
    code_l1, max_excess = broadcast_as(0, lam), broadcast_as(-math.inf, lam)
    for j in range(len(atoms.rows)):
        # The path value is an active atom's coefficient, or an inactive atom's correlation.
        path_value = fma(load_lanes(workspace.slope, j), lam, load_lanes(workspace.intercept, j))
        sign = load_lanes(workspace.sign, j)
        code_l1 = fma(sign, path_value, code_l1)
        if load_scalar(atoms.norm, j) > 0 and load_scalar(penalty.ridge, j) == 0:
            threshold = lam * load_scalar(penalty.penalty_weights, j)
            threshold_excess = compute_correlation_magnitude(path_value, penalty.negation_factor) - threshold
            max_excess = compute_maximum(
                select_if_equal(sign, 0, threshold_excess, sign * path_value * -1), max_excess
            )
    tied_excess = fma(compute_sqrt(signal_sq_norm) + code_l1, tolerance, max_excess)
    return select_if_equal(code_l1, 0, 0, compute_maximum(tied_excess, 0))


@jit_kernel
def solve_homotopy_across_signals(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: UnitAtomArrays,
    penalty: PenaltyArrays,
    signals: SignalArrays,
    report: ReportArrays,
    workspace: PivotingWorkspace,
) -> tuple[int, int, int]:
    """Encode the signals start..stop. Return the next signal index, the number of entries, and the status."""
    n_lanes, is_constrained = count_lanes(load_lanes(workspace.signal, 0)), len(report.lam) > 0
    tie_tolerance = _compute_path_tie_tolerance(atoms, penalty, len(workspace.mask) > 0)
    for row in range(start, stop, n_lanes):
        n_signals = min(n_lanes, stop - row)
        if n_entries + n_signals * len(atoms.rows) > len(out.data):
            return row, n_entries, OUTPUT_FULL
        signal_sq_norm, signal_l1 = load_signals(signals, row, n_signals, atoms, workspace)
        lam = bound = signal_norm = broadcast_as(
            penalty.alpha if penalty.problem_type == LASSO else 0.0, signal_l1
        )
        # `failure_indicator` is positive or NaN in the lanes that are deferred to a fallback solver.
        failure_indicator = signal_l1 * 0
        if is_constrained:
            signal_norm = load_signal_values(signals.norm, row, n_signals, workspace)
            bound = load_signal_values(signals.bound, row, n_signals, workspace) * signal_norm
        for step in range(len(workspace.eta) + 1):
            if is_constrained:
                lam = _solve_lam_for_bound(bound, signal_norm, penalty, workspace)
            selected_atom = _find_next_breakpoint(
                lam, signal_l1 * _CORRELATION_ROUNDING_ERROR, penalty, workspace
            )
            if step == len(workspace.eta) or not compare_greater(selected_atom, NO_ATOM):
                break
            _apply_pivot(step, selected_atom, atoms, penalty, workspace)

        failure_indicator = failure_indicator + _detect_dependence(step, workspace)
        if tie_tolerance:
            failure_indicator = failure_indicator + _detect_ties(
                lam, signal_sq_norm, tie_tolerance, atoms, penalty, workspace
            )
        gap, sq_norm, l1_norm = _certify_codes(lam, signal_sq_norm, atoms, penalty, workspace)
        residual_norm = compute_sqrt(sq_norm)
        failure_indicator = failure_indicator + compute_maximum(gap - penalty.tol, 0) + gap * 0
        if is_constrained:
            constraint_tolerance = bound * (
                _SUM_TOLERANCE
                if penalty.problem_type == SUM_TO_ONE
                else BOUND_TOLERANCE_FRACTION * penalty.tol + 2 * penalty.epsilon
            )
            constraint_error = compute_abs(l1_norm - bound)
            if penalty.problem_type == MAX_ERROR:
                constraint_error = select_if_equal(
                    l1_norm, 0, residual_norm - bound, compute_abs(residual_norm - bound)
                )
            failure_indicator = failure_indicator + compute_maximum(
                constraint_error - constraint_tolerance, 0
            )
            store_signal_values(
                select_if_equal(l1_norm, 0, MAX_LAM, lam / signal_norm), row, n_signals, report.lam, workspace
            )
        store_signal_values(
            select_if_equal(failure_indicator, 0, 1, 0), row, n_signals, report.converged, workspace
        )
        store_signal_values(gap, row, n_signals, report.gap, workspace)
        store_signal_values(residual_norm, row, n_signals, report.residual_norm, workspace)
        n_entries = write_codes(row, n_signals, n_entries, out, workspace)
    return stop, n_entries, PAUSED
