"""The search for the lam at which a lasso code has a specified error or ℓ1 norm.

For a fixed active set, the ℓ1 norm is linear in lam and the squared error is linear in lam², both with the
slope sᵀ·Gram⁻¹·s for s = sign·penalty_weight. Each step solves for lam exactly on the active set, safeguarded
by a bracket.
"""

import math
from typing import NamedTuple

from ..duality import BOUND_TOLERANCE_FRACTION, MIN_RESOLVED_OBJECTIVE
from ..jit import jit_inline
from ..problem import MAX_ERROR, MAX_LAM, MIN_CERTIFIED_LAM, SUM_TO_ONE, AtomArrays, PenaltyArrays
from ..residual import FeatureBuffers, compute_residual
from .active_set import ActiveSet, solve_direction, take_newton_step
from .gradient import Candidates
from .objectives import compute_weighted_l1

MIN_LAM_FROM_FIRST_STEP = -1.0
"""A sentinel value of `min_lam`, which `update_lam` replaces by the initial lam times `_MIN_LAM_RATIO`²."""
_MIN_LAM_RATIO = 0.4
"""The minimum ratio of consecutive values of lam. Bounding the step limits changes to the active set."""
_STALL_STEPS = 30
"""The number of steps after which the search is considered stalled by rounding errors."""
_MAX_STEPS = 60
"""The maximum number of steps of the search."""
_MIN_DAMPED_SUPPORT_SIZE = 16
"""The support size from which steps are damped, because removing atoms after an overshoot is slow."""
_MIN_RESOLVED_L1 = 1e-12
"""The minimum ℓ1 bound for the search. A smaller bound needs a lam that float64 cannot separate from λmax.

The objective is linear at that scale, so the search solves for `_MIN_RESOLVED_L1` and scales the code down.
"""
_MAX_UNRESOLVED_ERROR = 1e-10
"""The maximum constraint error that is accepted when float64 cannot resolve a further step of lam."""
_GRAM_ESTIMATE_MARGIN = 1e-3
"""The margin that is required to estimate the squared error from the Gram matrix.

lam must exceed 0 by this margin, and the estimated squared error must exceed its bound by this margin.
"""
_MIN_UNCERTIFIED_LAM_RATIO = 0.03
"""The minimum ratio of consecutive values of lam below `MIN_CERTIFIED_LAM`."""
_MIN_RESOLVED_LAM = 1e-14
"""The lam below which a threshold is within the float64 rounding error of a correlation."""
_MAX_LAM_RATIO = 100.0
"""The maximum ratio of consecutive lams, which limits extrapolation from a nearly singular active set."""


class LamSearch(NamedTuple):
    """The state of the search for lam."""

    lower_lam: float  # the lower end of the bracket
    upper_lam: float  # the upper end of the bracket
    min_lam: float  # the lower limit of the search
    n_steps: int
    is_bound_met: bool


@jit_inline
def start_lam_search(min_lam: float, is_bound_met: bool) -> LamSearch:
    return LamSearch(0.0, math.inf, min_lam, 0, is_bound_met)


@jit_inline
def _compute_sq_error(
    active_set: ActiveSet,
    n_active: int,
    lam: float,
    bound: float,
    atoms: AtomArrays,
    buffers: FeatureBuffers,
    candidates: Candidates,
) -> float:
    if len(atoms.gram):
        # At the optimum, ‖r‖² = 1 − Σ w·(signal correlation + sign·threshold). This estimate is less accurate
        # than the residual's norm, but needs no pass over the features.
        estimated_sq_error = 1.0
        for i in range(n_active):
            threshold = active_set.sign[i] * lam * active_set.penalty_weight[i]
            estimated_sq_error -= active_set.coefficients[i] * (
                candidates.signal_correlation[active_set.atom_indices[i]] + threshold
            )
        if lam > _GRAM_ESTIMATE_MARGIN and estimated_sq_error > bound * bound + _GRAM_ESTIMATE_MARGIN:
            return estimated_sq_error
    return compute_residual(
        buffers, atoms.rows, atoms.inverse_norms, active_set.atom_indices, active_set.coefficients, n_active
    )[0]


@jit_inline
def _predict_lam(
    active_set: ActiveSet, n_active: int, lam: float, problem_type: int, bound: float, sq_error: float
) -> tuple[float, float]:
    """Return the lam that satisfies `bound` on `active_set` (0 if there is none), and the constraint error.

    The constraint error is positive if `lam` must decrease to satisfy `bound`.
    """
    for i in range(n_active):
        active_set.right_hand_side[i] = active_set.sign[i] * active_set.penalty_weight[i]
    slope = solve_direction(active_set, n_active)
    if problem_type == MAX_ERROR:
        constraint_error = math.sqrt(sq_error) - bound
        target_lam = math.sqrt(max(lam * lam + (bound * bound - sq_error) / slope, 0.0))
    else:
        constraint_error = bound - compute_weighted_l1(active_set, n_active)
        target_lam = max(lam - constraint_error / slope, 0.0)
    return (target_lam if n_active else 0.0), constraint_error


@jit_inline
def _is_bound_met(
    constraint_error: float, bound: float, lam: float, target_lam: float, penalty: PenaltyArrays
) -> bool:
    """Return whether `constraint_error` is within the tolerance, or below the float64 resolution of lam."""
    tolerance = 2 * penalty.epsilon * (1.0 if penalty.problem_type == MAX_ERROR else bound)
    if penalty.problem_type != SUM_TO_ONE:
        tolerance += BOUND_TOLERANCE_FRACTION * penalty.tol * bound
    return abs(constraint_error) <= tolerance or (
        abs(constraint_error) <= _MAX_UNRESOLVED_ERROR and abs(target_lam - lam) <= 1e-15 * lam
    )


@jit_inline
def _is_slack_negligible(
    constraint_error: float, bound: float, lam: float, sq_error: float, penalty: PenaltyArrays
) -> bool:
    """Return whether the code is feasible, and its slack changes the objective by less than the tolerance.

    On nearly dependent atoms, rounding errors can prevent the search from reducing the slack further.
    """
    objective_loss = (
        -constraint_error * bound if penalty.problem_type == MAX_ERROR else constraint_error * lam
    )
    return 0 <= objective_loss <= 0.5 * penalty.tol * max(0.5 * sq_error, MIN_RESOLVED_OBJECTIVE)


@jit_inline
def _safeguard_lam(
    lam: float, target_lam: float, lower_lam: float, upper_lam: float, min_lam: float
) -> float:
    """Return `target_lam`, or a bisection if it is outside the bracket, clipped to one step from `lam`."""
    if not lower_lam <= target_lam <= upper_lam or target_lam == lower_lam > 0:
        target_lam = 0.5 * (lower_lam + min(upper_lam, 4.0 * lam))
    # The code is nearly constant below MIN_CERTIFIED_LAM, and a lam below _MIN_RESOLVED_LAM has no effect.
    min_ratio = (
        _MIN_LAM_RATIO
        if lam > MIN_CERTIFIED_LAM
        else _MIN_UNCERTIFIED_LAM_RATIO
        if lam > _MIN_RESOLVED_LAM
        else 0.0
    )
    return max(
        min(target_lam, max(_MAX_LAM_RATIO * lam, _MIN_RESOLVED_LAM)),
        min_ratio * lam,
        min_lam,
        1 / MAX_LAM,
    )


@jit_inline
def _scale_to_l1_bound(active_set: ActiveSet, n_active: int, bound: float) -> bool:
    """Rescale the code to the ℓ1 `bound` if lam cannot resolve the difference.

    Return False for a zero code.
    """
    l1_norm = compute_weighted_l1(active_set, n_active)
    if l1_norm > 0 and abs(l1_norm - bound) <= 2 * _MAX_UNRESOLVED_ERROR:
        for i in range(n_active):
            active_set.coefficients[i] *= bound / l1_norm
    return l1_norm > 0


@jit_inline
def update_lam(
    active_set: ActiveSet,
    n_active: int,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    buffers: FeatureBuffers,
    candidates: Candidates,
    bound: float,
    lam_max: float,
    search: LamSearch,
) -> tuple[int, float, LamSearch]:
    """Take one step toward `bound` from a code that is optimal at `lam`, unless the search has ended.

    `lam_max` is used only for an empty code. Return the active set's size, lam and the search state.
    """
    lower_lam, upper_lam, min_lam, n_steps, _ = search
    sq_error, requested_bound = 0.0, bound
    has_l1_bound = penalty.problem_type != MAX_ERROR and bound > 0
    if has_l1_bound:
        bound = max(bound, _MIN_RESOLVED_L1)
    is_stalled = n_steps >= _STALL_STEPS and penalty.problem_type != SUM_TO_ONE
    if penalty.problem_type == MAX_ERROR or is_stalled:
        sq_error = _compute_sq_error(active_set, n_active, lam, bound, atoms, buffers, candidates)
    target_lam, constraint_error = _predict_lam(
        active_set, n_active, lam, penalty.problem_type, bound, sq_error
    )
    is_bound_met = (n_active == 0 and constraint_error <= 0) or _is_bound_met(
        constraint_error, bound, lam, target_lam, penalty
    )
    is_bound_met = is_bound_met or (
        is_stalled and _is_slack_negligible(constraint_error, bound, lam, sq_error, penalty)
    )
    if is_bound_met and has_l1_bound and n_active:
        is_bound_met = _scale_to_l1_bound(active_set, n_active, requested_bound)
    if n_active == 0 and not is_bound_met:
        lam = max(lam_max, min_lam if min_lam > 0 else MIN_CERTIFIED_LAM)
    if min_lam == MIN_LAM_FROM_FIRST_STEP:
        min_lam = max(MIN_CERTIFIED_LAM, lam * _MIN_LAM_RATIO**2)
    is_at_min_lam = lam <= min_lam and not constraint_error < 0
    if is_bound_met or is_at_min_lam or n_steps == _MAX_STEPS:
        return n_active, lam, LamSearch(lower_lam, upper_lam, min_lam, n_steps, is_bound_met)
    if constraint_error > 0:
        upper_lam = lam
    else:
        lower_lam = lam
    if n_active >= _MIN_DAMPED_SUPPORT_SIZE and 0 < target_lam < 0.9 * lam:
        # Damp the step, because atoms that enter during the step also reduce the constraint error.
        target_lam = 0.6 * target_lam + 0.4 * 0.9 * lam
    target_lam = _safeguard_lam(lam, target_lam, lower_lam, upper_lam, min_lam)
    for i in range(n_active):
        active_set.right_hand_side[i] = (lam - target_lam) * active_set.sign[i] * active_set.penalty_weight[i]
    return (
        take_newton_step(active_set, n_active),
        target_lam,
        LamSearch(lower_lam, upper_lam, min_lam, n_steps + 1, False),
    )
