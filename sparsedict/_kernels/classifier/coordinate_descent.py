"""Coordinate descent on the quadratic subproblem of a proximal Newton step."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_kernel
from .columns import FeatureColumns, add_column, dot_column

_SHUFFLE_INTERVAL = 12
"""The number of sweeps between shuffles of the coordinate order.

Over-relaxation needs a fixed order, but any single order can converge slowly on correlated features.
"""
_RELAXATION_INCREMENT = 0.03
"""The increment per sweep of the over-relaxation factor, whose initial value is 1.

The factor increases because a high sweep count indicates ill-conditioning.
"""
_MAX_RELAXATION = 1.7
"""The upper limit of the over-relaxation factor."""
_UPDATE_OVERHEAD = 20
"""The fixed cost of a coordinate update, in multiplications."""
_PENALTY_ROUNDING_ERROR = 1e-13
"""The rounding error of a KKT violation, relative to `alpha`."""
_GRADIENT_ROUNDING_ERROR = 1e-15
"""The rounding error of a KKT violation, relative to a coefficient times its curvature."""
_LCG_SEED = 12345
"""The initial state of the linear congruential generator (LCG) that shuffles the coordinates."""
_LCG_MULTIPLIER = 1103515245
"""The multiplier of the LCG."""
_LCG_INCREMENT = 12345
"""The increment of the LCG."""
_LCG_BITS = 31
"""The number of bits in the state of the LCG."""
_DIVISION_EPSILON = 1e-300
"""The constant that is added to denominators to prevent division by zero."""


class NewtonHessian(NamedTuple):
    """The Hessian of the loss in a working set of features, with the intercept eliminated.

    The Hessian is `columns` if `is_explicit`, and otherwise ZᵀZ − offsets·offsetsᵀ with Z = `columns`.
    """

    columns: FeatureColumns
    is_explicit: bool
    offsets: np.ndarray
    diagonal: np.ndarray


@jit_kernel
def estimate_duality_gap(
    coefficients: np.ndarray, correlation: np.ndarray, alpha: float, l2: float, dual_sum: float
) -> float:
    """Estimate the absolute duality gap from `correlation`, without a pass over the samples."""
    l1_norm = squared_norm = inner_product = squared_violation = 0.0
    max_correlation = alpha + _DIVISION_EPSILON
    for i in range(len(coefficients)):
        l1_norm += abs(coefficients[i])
        squared_norm += coefficients[i] ** 2
        inner_product += coefficients[i] * correlation[i]
        max_correlation = max(max_correlation, abs(correlation[i]))
        squared_violation += max(abs(correlation[i]) - alpha, 0.0) ** 2
    penalty, dual_scale = alpha * l1_norm + 0.5 * l2 * squared_norm, alpha / max_correlation
    gap = penalty - dual_scale * inner_product + 0.5 * (1 - dual_scale) ** 2 * dual_sum
    return min(gap, penalty - inner_product + 0.5 * squared_violation / l2) if l2 else gap


@jit_kernel
def minimize_quadratic(
    hessian: NewtonHessian,
    correlation: np.ndarray,
    initial_coefficients: np.ndarray,
    alpha: float,
    l2: float,
    relative_tol: float,
    max_operations: float,
    coefficients: np.ndarray,
    column_sum: np.ndarray,
    coordinate_order: np.ndarray,
) -> bool:
    """Update `coefficients` until the largest KKT violation is `relative_tol` times its initial value.

    Return False if convergence takes more than `max_operations`. `correlation` is the negative gradient at
    `initial_coefficients`. `column_sum` must be zero on entry; it accumulates the columns of `hessian` times
    the changes of the coefficients.
    """
    columns, is_explicit, offsets, diagonal = hessian
    initial_violation, rounding_error = 0.0, _PENALTY_ROUNDING_ERROR * alpha
    for i in range(len(coefficients)):
        coordinate_order[i] = i
        coefficient = coefficients[i] = initial_coefficients[i]
        negative_gradient = correlation[i] - l2 * coefficient
        if coefficient:
            violation = abs(negative_gradient - math.copysign(alpha, coefficient))
        else:
            violation = abs(negative_gradient) - alpha
        initial_violation = max(initial_violation, violation)
        rounding_error = max(rounding_error, _GRADIENT_ROUNDING_ERROR * (diagonal[i] + l2) * abs(coefficient))
    tol = max(relative_tol * initial_violation, rounding_error)
    n_active = len(coefficients)
    rng_state = _LCG_SEED
    n_sweeps = 0
    n_operations = offset_sum = 0.0
    while n_operations < max_operations:
        max_violation, position, is_full_sweep = 0.0, 0, n_active == len(coefficients)
        for i in range(n_active - 1 if n_sweeps % _SHUFFLE_INTERVAL == 0 else 0, 0, -1):
            rng_state = (rng_state * _LCG_MULTIPLIER + _LCG_INCREMENT) & ((1 << _LCG_BITS) - 1)
            j = (rng_state * (i + 1)) >> _LCG_BITS
            coordinate_order[i], coordinate_order[j] = coordinate_order[j], coordinate_order[i]
        inverse_relaxation = 1 / min(1 + _RELAXATION_INCREMENT * n_sweeps, _MAX_RELAXATION)
        n_sweeps += 1
        while position < n_active:
            i = coordinate_order[position]
            previous_coefficient = coefficients[i]
            gradient_change = (
                column_sum[i] if is_explicit else dot_column(columns, i, column_sum) - offsets[i] * offset_sum
            )
            curvature = diagonal[i] * inverse_relaxation
            linear_term = curvature * previous_coefficient + correlation[i] - gradient_change
            thresholded_term = math.copysign(max(abs(linear_term) - alpha, 0.0), linear_term)
            coefficients[i] = thresholded_term / (curvature + l2 + _DIVISION_EPSILON)
            delta = coefficients[i] - previous_coefficient
            n_operations += _UPDATE_OVERHEAD + columns.indptr[i + 1] - columns.indptr[i]
            if delta != 0:
                add_column(column_sum, delta, columns, i)
                offset_sum += delta * offsets[i]
                max_violation = max(max_violation, abs(delta) * (curvature + l2))
            elif previous_coefficient == 0:
                # Shrinking heuristic: skip a coefficient that stays zero until the active coefficients
                # converge.
                n_active -= 1
                coordinate_order[position], coordinate_order[n_active] = coordinate_order[n_active], i
                continue
            position += 1
        if max_violation <= tol:
            if is_full_sweep:
                return True
            n_active = len(coefficients)
    return False
