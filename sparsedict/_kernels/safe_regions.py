"""The safe regions of the static screening rules, for atoms and signals of any norm.

For a unit signal x, the optimal residual is the projection of x onto the dual feasible set, where no
correlation exceeds its threshold. It is within max_distance = 1 − lam/λmax of x, because (1 − max_distance)·x
is feasible. It also lies in the half-space at least `depth` from x along −n, where n is the unit atom that
attains λmax. Each rule is a safe region implied by these two conditions, and an atom whose correlation is
below its threshold throughout the region has a zero coefficient. With a ridge term, atom j is augmented by
its own coordinate √ridge[j].
"""

import math

import numpy as np

from .duality import compute_correlation_magnitude
from .jit import jit_inline
from .problem import AtomArrays, PenaltyArrays
from .products import dot_row
from .simd import SimdVector, compute_maximum, compute_sqrt, select_if_greater

ST1, ST2, ST3, DOME, EDPP = range(5)
_SQ_RADIUS_MARGIN = 1e-14
"""The margin added under square roots, to cover the float64 cancellation error of a squared radius."""


@jit_inline
def compute_exact_score(atoms: AtomArrays, penalty: PenaltyArrays, atom: int, signal: np.ndarray) -> float:
    """Return |correlation| / penalty weight of `atom` for the float64 `signal`."""
    correlation = dot_row(atoms.rows, atom, signal) * atoms.inverse_norms[atom]
    return compute_correlation_magnitude(correlation, penalty.negation_factor) / penalty.penalty_weights[atom]


@jit_inline
def compute_ball(rule: int, max_distance: float, depth: float, cosine: float) -> tuple[float, float, float]:
    """Return the ball of `rule` as (a, b, radius), with its center at a·x − b·n. `cosine` is x·n."""
    rounding_margin = _SQ_RADIUS_MARGIN * max_distance
    base_radius = math.sqrt(max(max_distance * max_distance - depth * depth, 0.0) + rounding_margin)
    if rule == ST2:
        sq_center_distance = max_distance * max_distance + depth * depth - 2 * max_distance * depth * cosine
        return (
            1.0 - max_distance,
            0.0,
            base_radius + math.sqrt(max(sq_center_distance, 0.0) + rounding_margin),
        )
    if rule == ST3:
        return 1.0, depth, base_radius
    if rule == EDPP:
        sq_radius = (max_distance * max_distance + 2 * max_distance * depth * cosine - 3 * depth * depth) / 4
        return 1.0 - max_distance / 2, depth / 2, math.sqrt(max(sq_radius, 0.0) + rounding_margin)
    return 1.0, 0.0, max_distance


@jit_inline
def _compute_dome_support(
    normal_product: SimdVector, atom_norm: float, radius: SimdVector, depth: SimdVector
) -> SimdVector:
    """Return the maximum of b·(r − center) over the dome, for b·n = normal_product and ‖b‖ = atom_norm.

    The result is non-increasing in `normal_product`.
    """
    base_radius = compute_sqrt(
        compute_maximum((radius - depth) * (radius + depth), 0) + radius * _SQ_RADIUS_MARGIN
    )
    tangential_norm = compute_sqrt(
        compute_maximum((normal_product * -1 + atom_norm) * (normal_product + atom_norm), 0)
    )
    base_support = base_radius * tangential_norm - depth * normal_product
    return select_if_greater(normal_product * radius, depth * -atom_norm, base_support, radius * atom_norm)


@jit_inline
def maximize_over_ball(
    center_product: SimdVector, radius: SimdVector, atom_norm: float, negation_factor: float
) -> SimdVector:
    """Return the maximum of |b·r| over a ball, for b·center = center_product, on vectors or floats."""
    return compute_correlation_magnitude(center_product, negation_factor) + radius * atom_norm


@jit_inline
def maximize_over_dome(
    center_product: SimdVector,
    normal_product: SimdVector,
    normal_error: SimdVector,
    radius: SimdVector,
    depth: SimdVector,
    atom_norm: float,
    negation_factor: float,
) -> SimdVector:
    """Return the maximum of |b·r| over a dome, with `normal_error` subtracted from b·n = normal_product."""
    positive_side_maximum = center_product + _compute_dome_support(
        normal_product - normal_error, atom_norm, radius, depth
    )
    negative_side_maximum = center_product * negation_factor + _compute_dome_support(
        normal_product * negation_factor - normal_error, atom_norm, radius, depth
    )
    return compute_maximum(positive_side_maximum, negative_side_maximum)


@jit_inline
def bound_float_error(atoms: AtomArrays, penalty: PenaltyArrays) -> float:
    """Return a bound on the rounding error of a float product of unit vectors."""
    return (atoms.rows.shape[1] + 8) * 0.5 * penalty.epsilon


@jit_inline
def is_atom_screened(
    center_product: float,
    normal_product: float,
    product_error: float,
    radius: float,
    depth: float,
    is_dome: bool,
    ridge: float,
    threshold: float,
    negation_factor: float,
) -> bool:
    """Return whether an atom's correlation is below `threshold` throughout a ball or a dome.

    `center_product` and `normal_product` are the atom's products with the region's center and with n, each
    within `product_error`.
    """
    if is_dome:
        max_correlation = maximize_over_dome(
            center_product,
            normal_product,
            product_error,
            radius,
            depth,
            math.sqrt(1.0 + ridge),
            negation_factor,
        )
        return bool(max_correlation + product_error < threshold)
    slack = threshold - product_error - compute_correlation_magnitude(center_product, negation_factor)
    return bool((slack > 0) & (slack * slack > radius * radius * (1.0 + ridge)))
