"""The objective and the duality gap of a subproblem.

The dual point is the residual divided by `dual_norm`. A block's excess is the norm of its soft-thresholded
correlations minus its threshold. The excess decreases at least at the rate threshold + l1_threshold as
both thresholds are scaled up, so 1 + excess/(threshold + l1_threshold) bounds the block's dual norm. The
bound is exact without an ℓ1 term.
"""

import math
from typing import NamedTuple

import numpy as np

from ..duality import compute_frank_wolfe_gap
from ..jit import jit_function, jit_inline
from ..problem import MAX_LAM
from ..simd import (
    SimdVector,
    broadcast_as,
    compute_maximum,
    count_lanes,
    fma,
    load_as,
    reduce_max,
    reduce_sum,
)
from .arrays import BlockWorkingSet, Subproblem
from .linear_algebra import get_stride


class Violations(NamedTuple):
    """The largest violations of dual feasibility over a set of blocks."""

    max_ratio: float  # the maximum of excess/(threshold + l1_threshold) over the penalized blocks
    max_unpenalized_excess: float
    max_excess: float


class BlockCertificate(NamedTuple):
    """The objective of a subproblem's coefficients, and the duality gap at their dual point."""

    objective: float
    gap: float  # relative to `objective`
    absolute_gap: float
    dual_norm: float


@jit_inline
def add_violation(violations: Violations, excess: float, total_threshold: float) -> Violations:
    """Return `violations` updated with one block's `excess` and sum of thresholds, `total_threshold`."""
    max_ratio, max_unpenalized_excess, max_excess = violations
    if total_threshold > 0:
        max_ratio = compute_maximum(excess / total_threshold, max_ratio)
    else:
        max_unpenalized_excess = compute_maximum(excess, max_unpenalized_excess)
    return Violations(max_ratio, max_unpenalized_excess, compute_maximum(excess, max_excess))


@jit_inline
def soft_threshold(values: SimdVector, l1_threshold: SimdVector, positive: bool) -> SimdVector:
    """Return the proximal operator of the ℓ1 term, and of the sign constraint if `positive`, at `values`."""
    positive_part = compute_maximum(values - l1_threshold, 0.0)
    return positive_part if positive else positive_part - compute_maximum(values * -1.0 - l1_threshold, 0.0)


@jit_function
def certify_coefficients(
    working_set: BlockWorkingSet,
    subproblem: Subproblem,
    coefficients: np.ndarray,
    correlations: np.ndarray,
    violations: Violations,
    template: SimdVector,
) -> BlockCertificate:
    """Return the certificate of `coefficients`. `violations` covers the blocks outside `working_set`."""
    stride, zeros = get_stride(subproblem, template), broadcast_as(0, template)
    products = sq_norm_decreases = max_negations = zeros
    penalty = block_norm_sum = 0.0
    for block in range(subproblem.n_blocks):
        threshold, l1_threshold = working_set.thresholds[block], working_set.l1_thresholds[block]
        sq_coefficients = sq_correlations = abs_coefficients = zeros
        start, stop = working_set.block_starts[block] * stride, working_set.block_starts[block + 1] * stride
        for offset in range(start, stop, count_lanes(template)):
            coefficient = load_as(coefficients, offset, template)
            correlation = load_as(correlations, offset, template)
            products = fma(coefficient, correlation, products)
            sq_norm_decreases = fma(
                coefficient - load_as(working_set.initial_coefficients, offset, template),
                correlation + load_as(working_set.initial_correlations, offset, template),
                sq_norm_decreases,
            )
            if subproblem.has_entry_terms:
                correlation = soft_threshold(correlation, l1_threshold, subproblem.positive)
                abs_coefficients = abs_coefficients + compute_maximum(coefficient, coefficient * -1.0)
                max_negations = compute_maximum(coefficient * -1.0, max_negations)
            sq_coefficients = fma(coefficient, coefficient, sq_coefficients)
            sq_correlations = fma(correlation, correlation, sq_correlations)
        block_norm = math.sqrt(reduce_sum(sq_coefficients))
        block_norm_sum += block_norm
        penalty += threshold * block_norm + l1_threshold * reduce_sum(abs_coefficients)
        excess = math.sqrt(reduce_sum(sq_correlations)) - threshold
        violations = add_violation(violations, excess, threshold + l1_threshold)
    if subproblem.positive and reduce_max(max_negations) > 0:
        return BlockCertificate(math.inf, math.inf, math.inf, MAX_LAM)
    sq_norm = max(subproblem.initial_sq_norm - reduce_sum(sq_norm_decreases), 0.0)
    objective, product = 0.5 * sq_norm + penalty, reduce_sum(products)
    # If an unpenalized atom is correlated with the residual, the only feasible multiple of the residual is 0.
    is_orthogonal = violations.max_unpenalized_excess <= subproblem.orthogonality_tol * (1 + block_norm_sum)
    dual_norm = 1 + violations.max_ratio if is_orthogonal else MAX_LAM
    # Unlike primal − dual, this form has no cancellation between terms of the size of the squared residual.
    absolute_gap = max(0.5 * (1 - 1 / dual_norm) ** 2 * sq_norm + (penalty - product / dual_norm), 0.0)
    gap = min(absolute_gap, objective) / max(objective, subproblem.min_objective)
    if subproblem.is_penalty_tiny:
        radius = 1 + block_norm_sum
        gap = min(gap, compute_frank_wolfe_gap(objective, violations.max_excess, product - penalty, radius))
    return BlockCertificate(objective, gap, absolute_gap, dual_norm)
