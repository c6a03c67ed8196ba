"""The duality gap of a saddle-point problem, and the feasible points at which it is attained."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .functions import TINY, ConvexFunction, compute_max_norm

_RESCALING_FACTORS = (1.0, *(1 - np.logspace(-12, -1, 12)), 0.5, 0.0)
"""The candidate scale factors of an iterate, in decreasing order. The first feasible factor is used."""
_DOMAIN_RTOL = 1e-12
"""The tolerance on the rounding error of a domain projection, relative to each coordinate."""
_DOMAIN_ATOL = 1e-20
"""The tolerance on the rounding error of a domain projection, relative to the iterate's ℓ∞ norm."""
_UNDERFLOW_NORM = math.sqrt(TINY)
"""The smallest norm whose square does not underflow."""


class Certificate(NamedTuple):
    """A primal and a dual point with their relative duality gap. Both are feasible if `gap` is finite."""

    primal: np.ndarray
    dual: np.ndarray
    gap: float
    objective: float


def compute_certificate(
    g: ConvexFunction,
    h: ConvexFunction,
    A: LinearOperator,
    w: np.ndarray,
    dual: np.ndarray,
    primal_step: float,
    dual_step: float,
) -> Certificate:
    """Scale the iterates `w` and `dual` until they are feasible, and return them with their duality gap.

    `primal_step` and `dual_step` are the solver's step sizes, which set the scale of numerical conjugates.
    """
    feasible_w, objective = _find_feasible_point(g, h, w, -A.rmatvec(w), dual, dual_step)
    feasible_dual, negated_dual_objective = _find_feasible_point(h, g, dual, A.matvec(dual), w, primal_step)
    # A negative gap violates weak duality and indicates a numerical error, so use its magnitude instead of 0.
    absolute_gap = abs(objective + negated_dual_objective)
    iterate_norms = compute_max_norm(w), compute_max_norm(dual)
    if math.isnan(absolute_gap) or not all(map(math.isfinite, iterate_norms)):
        raise ValueError("the iterates or their objectives are not finite; check g, h and A, or rescale them")
    has_underflow = abs(objective) < TINY and any(0 < norm < _UNDERFLOW_NORM for norm in iterate_norms)
    gap = math.inf if math.isinf(absolute_gap) or has_underflow else absolute_gap / max(abs(objective), TINY)
    return Certificate(feasible_w, feasible_dual, gap, objective)


def _find_feasible_point(
    function: ConvexFunction,
    coupled_function: ConvexFunction,
    x: np.ndarray,
    operator_product: np.ndarray,
    coupled_x: np.ndarray,
    coupled_step: float,
) -> tuple[np.ndarray, float]:
    """Return t·x and ``function(t·x) + coupled_function*(t·operator_product)`` for the largest feasible t.

    `operator_product` is the product of `x` and the operator. If no factor is feasible, return `x` and inf.
    """
    for scale_factor in _RESCALING_FACTORS:
        conjugate_value = coupled_function.evaluate_conjugate(
            scale_factor * operator_product, coupled_x, coupled_step
        )
        if not math.isfinite(conjugate_value):
            continue
        if scale_factor == 1:
            return x, function.value(x) + conjugate_value
        projected_x = function.project_onto_domain(scale_factor * x)
        if np.allclose(
            projected_x, scale_factor * x, rtol=_DOMAIN_RTOL, atol=_DOMAIN_ATOL * compute_max_norm(x)
        ):
            return projected_x, function.value(projected_x) + conjugate_value
        break
    return x, math.inf
