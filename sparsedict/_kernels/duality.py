"""The formulas of the optimality certificates, for floats or for SIMD vectors with one lane per signal."""

from .jit import jit_inline
from .simd import SimdVector, compute_abs_if, compute_maximum

ORTHOGONALITY_TOLERANCE = 1e-12
"""The maximum correlation of an unpenalized atom with the residual, for a code of unit scale."""
MIN_RESOLVED_OBJECTIVE = 1e-6
"""The minimum objective, relative to a code's squared scale, for which float64 can certify a gap of 1e-8."""
BOUND_TOLERANCE_FRACTION = 0.02
"""The relative tolerance on a code's error or ℓ1 bound, as a fraction of `tol`."""


@jit_inline
def compute_correlation_magnitude(correlations: SimdVector, negation_factor: float) -> SimdVector:
    """Return |correlations| if `negation_factor` is −1 (signed codes), or `correlations` if it is 1."""
    return compute_abs_if(correlations, negation_factor < 0)


@jit_inline
def compute_dual_objective(
    sq_norm: SimdVector, signal_product: SimdVector, dual_norm: SimdVector
) -> SimdVector:
    """Return x·θ − ½‖θ‖² at θ = r/dual_norm, given sq_norm = r·r and signal_product = r·x."""
    return (signal_product - sq_norm * 0.5 / dual_norm) / dual_norm


@jit_inline
def compute_relative_gap(
    primal_objective: SimdVector, dual_objective: SimdVector, min_objective: float
) -> SimdVector:
    """Return (primal_objective − dual_objective)/max(primal_objective, min_objective). NaN propagates."""
    gap = (primal_objective - compute_maximum(dual_objective, 0.0)) / compute_maximum(
        primal_objective, min_objective
    )
    return compute_maximum(gap, 0.0) + gap * 0.0


@jit_inline
def compute_frank_wolfe_gap(
    primal_objective: SimdVector, violation: SimdVector, slackness: SimdVector, l1_radius: SimdVector
) -> SimdVector:
    """Return the relative Frank–Wolfe gap, for problems whose penalty is too small to define a dual point.

    By convexity, no code of ℓ1 norm at most `l1_radius` lowers the objective by more than l1_radius·violation
    − slackness. `violation` is the maximum excess of a correlation over its threshold, and `slackness` is Σ
    w·(correlation − threshold).
    """
    # The objective is non-negative, so the possible decrease is at most `primal_objective`.
    max_decrease = compute_maximum(primal_objective * -1, slackness - l1_radius * violation) * -1
    gap = max_decrease / compute_maximum(l1_radius * l1_radius * MIN_RESOLVED_OBJECTIVE, primal_objective)
    return compute_maximum(gap, 0.0) + gap * 0.0
