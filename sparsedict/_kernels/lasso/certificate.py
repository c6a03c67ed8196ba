"""Certification of a solved code, including the effect of rounding it to the output dtype."""

from ..duality import compute_correlation_magnitude, compute_frank_wolfe_gap, compute_relative_gap
from ..jit import jit_function, jit_single_caller
from ..problem import NNLS, SUM_TO_ONE, AtomArrays, PenaltyArrays
from ..products import dot_row
from ..residual import compute_residual
from .descent import LassoState, LassoWorkspace
from .objectives import compute_code_scale, evaluate_objectives, restore_coefficients, round_coefficients

_MAX_EPSILON_OF_FLOAT64 = 1e-10
"""A threshold between the machine epsilons of float64 and float32."""
_MAX_UNROUNDED_CODE_SCALE = 16
"""The maximum `compute_code_scale` at which the residual of an NNLS code is not recomputed after rounding.

Up to this scale, float32 rounding of the code and of the atoms causes comparable reconstruction errors.
"""


@jit_single_caller
def certify_lasso(
    state: LassoState,
    lam: float,
    signal_norm: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    workspace: LassoWorkspace,
    use_float64: bool,
    is_borderline: bool,
) -> tuple[float, float, float]:
    """Return the duality gap, squared error and objective of the code rounded to the output dtype.

    Unless `is_borderline`, the last scan has already shown that no candidate violates its threshold.
    """
    active_set, feature_buffers, candidates = (
        workspace.active_set,
        workspace.feature_buffers,
        workspace.candidates,
    )
    # Unpenalized atoms can fit a signal exactly, and then the objective is only rounding error.
    min_objective = penalty.epsilon if len(penalty.unpenalized_indices) else 1e-300
    round_coefficients(
        active_set,
        state.n_active,
        atoms.inverse_norms,
        signal_norm,
        penalty.epsilon > _MAX_EPSILON_OF_FLOAT64,
    )
    primal_objective, dual_objective, _ = evaluate_objectives(
        active_set,
        state.n_active,
        lam,
        atoms,
        penalty,
        feature_buffers,
        candidates,
        state.n_candidates * is_borderline,
    )
    sq_error = dot_row(feature_buffers.residual, 0, feature_buffers.residual)
    if not compute_relative_gap(primal_objective, dual_objective, min_objective) <= penalty.tol:
        restore_coefficients(active_set, state.n_active)
        if use_float64:
            # Use the dual point of the unrounded code: for lam near 0, the rounded code is accurate, but
            # the dual point from its residual overestimates the duality gap.
            dual_objective = evaluate_objectives(
                active_set,
                state.n_active,
                lam,
                atoms,
                penalty,
                feature_buffers,
                candidates,
                state.n_candidates,
            )[1]
    return compute_relative_gap(primal_objective, dual_objective, min_objective), sq_error, primal_objective


@jit_function
def certify_least_squares(
    state: LassoState,
    lam: float,
    signal_norm: float,
    n_features: int,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    workspace: LassoWorkspace,
) -> tuple[float, float, float]:
    """Return the Frank–Wolfe gap including output rounding, the squared error and the objective."""
    active_set, feature_buffers, candidates = (
        workspace.active_set,
        workspace.feature_buffers,
        workspace.candidates,
    )
    n_active = state.n_active
    primal_objective, _, max_violation = evaluate_objectives(
        active_set, n_active, lam, atoms, penalty, feature_buffers, candidates, state.n_candidates
    )
    slackness = 0.0
    for i in range(n_active):
        threshold = lam * active_set.penalty_weight[i]
        # `evaluate_objectives` has stored correlation − sign·threshold in `right_hand_side`.
        correlation = active_set.right_hand_side[i] + active_set.sign[i] * threshold
        max_violation = max(
            max_violation, compute_correlation_magnitude(correlation, penalty.negation_factor) - threshold
        )
        slackness += active_set.coefficients[i] * active_set.right_hand_side[i]
    if penalty.problem_type == SUM_TO_ONE:
        # The last feature only enforces the sum-to-one constraint, so it is excluded from the error.
        feature_buffers.residual[n_features - 1] = 0
        primal_objective = 0.5 * dot_row(feature_buffers.residual, 0, feature_buffers.residual)
    sq_error = dot_row(feature_buffers.residual, 0, feature_buffers.residual)
    output_epsilon = penalty.epsilon
    if penalty.problem_type == NNLS and compute_code_scale(active_set, n_active) > _MAX_UNROUNDED_CODE_SCALE:
        output_epsilon = penalty.input_epsilon
    if output_epsilon > _MAX_EPSILON_OF_FLOAT64:
        round_coefficients(active_set, n_active, atoms.inverse_norms, signal_norm, True)
        rounded_sq_error = compute_residual(
            feature_buffers,
            atoms.rows,
            atoms.inverse_norms,
            active_set.atom_indices,
            active_set.coefficients,
            n_active,
        )[0]
        restore_coefficients(active_set, n_active)
        slackness -= 0.5 * max(rounded_sq_error - sq_error, 0.0)
        sq_error = rounded_sq_error
    return (
        compute_frank_wolfe_gap(
            primal_objective, max_violation, slackness, compute_code_scale(active_set, n_active)
        ),
        sq_error,
        primal_objective,
    )
