"""The primal and dual objectives of one signal's code, computed in float64 from the input atoms.

The dual point is the residual r divided by its dual norm, max(1, max |correlation|/threshold).
"""

import math

import numpy as np

from ..duality import ORTHOGONALITY_TOLERANCE, compute_correlation_magnitude, compute_dual_objective
from ..jit import jit_inline
from ..problem import AtomArrays, PenaltyArrays, round_to_float32
from ..products import dot_row, dot_rows
from ..residual import FeatureBuffers, compute_residual
from ..simd import FEATURE_ALIGNMENT, pop_lowest_bit
from .active_set import ActiveSet
from .gradient import Candidates, find_borderline_lanes


@jit_inline
def compute_code_scale(active_set: ActiveSet, n_active: int) -> float:
    """Return 1 + ‖w‖₁, the magnitude of the terms of a correlation, which determines its rounding error."""
    code_scale = 1.0
    for i in range(n_active):
        code_scale += abs(active_set.coefficients[i])
    return code_scale


@jit_inline
def compute_weighted_l1(active_set: ActiveSet, n_active: int) -> float:
    """Return Σ penalty_weight·|coefficient| over the active atoms."""
    l1_norm = 0.0
    for i in range(n_active):
        l1_norm += active_set.penalty_weight[i] * abs(active_set.coefficients[i])
    return l1_norm


@jit_inline
def bound_scan_error(
    penalty: PenaltyArrays, feature_buffers: FeatureBuffers, active_set: ActiveSet, n_active: int
) -> float:
    """Return a worst-case bound on the error of a scanned correlation in the working precision."""
    return (
        (len(feature_buffers.signal) + n_active + 8)
        * 0.5
        * penalty.epsilon
        * compute_code_scale(active_set, n_active)
    )


@jit_inline
def _compute_dual_norm(correlation: float, threshold: float, orthogonality_tolerance: float) -> float:
    """Return the divisor that makes the residual satisfy one atom's dual constraint."""
    if threshold > 0:
        return correlation / threshold
    return math.inf if correlation > orthogonality_tolerance else 0.0


@jit_inline
def evaluate_active_atoms(
    active_set: ActiveSet,
    n_active: int,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    feature_buffers: FeatureBuffers,
) -> tuple[float, float, float, float]:
    """Compute the residual r, and store each active atom's correlation − sign·threshold in `right_hand_side`.

    Return the primal objective, r·r including the ridge term, r·signal, and the active atoms' dual norm.
    """
    residual_sq_norm, signal_product = compute_residual(
        feature_buffers,
        atoms.rows,
        atoms.inverse_norms,
        active_set.atom_indices,
        active_set.coefficients,
        n_active,
    )
    dot_rows(
        atoms.rows,
        active_set.atom_indices,
        n_active,
        feature_buffers.residual,
        atoms.inverse_norms,
        active_set.right_hand_side,
    )
    orthogonality_tolerance = ORTHOGONALITY_TOLERANCE * compute_code_scale(active_set, n_active)
    l1_term, dual_norm = 0.0, 1.0
    for i in range(n_active):
        coefficient = active_set.coefficients[i]
        threshold = lam * active_set.penalty_weight[i]
        shrinkage = penalty.ridge[active_set.atom_indices[i]] * coefficient
        correlation = active_set.right_hand_side[i] - shrinkage
        active_set.right_hand_side[i] = correlation - active_set.sign[i] * threshold
        dual_norm = max(
            dual_norm,
            _compute_dual_norm(
                compute_correlation_magnitude(correlation, penalty.negation_factor),
                threshold,
                orthogonality_tolerance,
            ),
        )
        residual_sq_norm += shrinkage * coefficient
        l1_term += threshold * abs(coefficient)
    return 0.5 * residual_sq_norm + l1_term, residual_sq_norm, signal_product, dual_norm


@jit_inline
def evaluate_objectives(
    active_set: ActiveSet,
    n_active: int,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    feature_buffers: FeatureBuffers,
    candidates: Candidates,
    n_candidates: int,
) -> tuple[float, float, float]:
    """Return the primal and dual objectives, and the maximum violation by an inactive atom.

    The candidates' correlations must match the current coefficients. Correlations that are above their
    thresholds, or within `bound_scan_error` of them, are recomputed in float64.
    """
    primal_objective, residual_sq_norm, signal_product, dual_norm = evaluate_active_atoms(
        active_set, n_active, lam, atoms, penalty, feature_buffers
    )
    error_bound = bound_scan_error(penalty, feature_buffers, active_set, n_active)
    orthogonality_tolerance = ORTHOGONALITY_TOLERANCE * compute_code_scale(active_set, n_active)
    max_violation = 0.0
    for start in range(0, n_candidates, FEATURE_ALIGNMENT):
        borderline_mask = find_borderline_lanes(
            candidates, active_set, start, lam, penalty.negation_factor, error_bound
        )
        while borderline_mask:
            lane, borderline_mask = pop_lowest_bit(borderline_mask)
            atom = candidates.atom_indices[start + lane]
            correlation = compute_correlation_magnitude(
                dot_row(atoms.rows, atom, feature_buffers.residual) * atoms.inverse_norms[atom],
                penalty.negation_factor,
            )
            threshold = lam * penalty.penalty_weights[atom]
            dual_norm = max(dual_norm, _compute_dual_norm(correlation, threshold, orthogonality_tolerance))
            max_violation = max(max_violation, correlation - threshold)
    return (
        primal_objective,
        compute_dual_objective(residual_sq_norm, signal_product, dual_norm),
        max_violation,
    )


@jit_inline
def round_coefficients(
    active_set: ActiveSet, n_active: int, inverse_norms: np.ndarray, signal_norm: float, is_float32: bool
) -> None:
    """Apply the output's rounding to the coefficients, and save the unrounded values in `direction`."""
    for i in range(n_active):
        active_set.direction[i] = active_set.coefficients[i]
        if is_float32:
            active_set.coefficients[i] = round_to_float32(
                active_set.coefficients[i], inverse_norms[active_set.atom_indices[i]] * signal_norm
            )


@jit_inline
def restore_coefficients(active_set: ActiveSet, n_active: int) -> None:
    """Undo `round_coefficients`."""
    for i in range(n_active):
        active_set.coefficients[i] = active_set.direction[i]
