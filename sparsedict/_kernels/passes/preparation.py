"""Quantization of sketched rows, estimates of a sketch's selectivity, and transfer of score bounds."""

import math
from typing import NamedTuple

import numpy as np

from ..duality import compute_correlation_magnitude
from ..jit import jit_kernel
from ..quantization import QuantizedRows, quantize_row
from ..simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    compare_greater,
    compute_maximum,
    count_bits,
    fma,
    load16,
    reduce_max,
    select_if_equal,
)

_MIN_ROTATION_ANGLE = 1e-3
"""The minimum rotation of a residual, in radians, that can change the selected working set."""


class AtomSample(NamedTuple):
    """A sample of the atoms, which predicts the result of a pass over the sketched dictionary."""

    inverse_penalty_weights: np.ndarray  # 1/penalty weight
    tail_norm: np.ndarray
    negation_factor: float


@jit_kernel
def quantize_sketch(
    sketched_rows: np.ndarray,
    start: int,
    inverse_norms: np.ndarray,
    is_int8: bool,
    bias: int,
    projection_error: float,
    out: QuantizedRows,
) -> None:
    """Quantize the sketches of unit rows into `out` from row `start`, adding their `projection_error`."""
    for i in range(len(sketched_rows)):
        row_index = start + i
        quantize_row(sketched_rows[i], inverse_norms[row_index], is_int8, bias, out, row_index)
        sketch_sq_norm = 0.0
        for coordinate in sketched_rows[i]:
            sketch_sq_norm += (coordinate * inverse_norms[row_index]) ** 2
        out.tail_norm[row_index] = (
            math.sqrt(max(1 - sketch_sq_norm, 0.0) + 3 * projection_error)
            if inverse_norms[row_index] > 0
            else 0.0
        )
        out.error[row_index] += projection_error


@jit_kernel
def estimate_sketch_selectivity(
    correlations: np.ndarray,
    inverse_norms: np.ndarray,
    tail_norm: np.ndarray,
    threshold: np.ndarray,
    is_threshold_adaptive: bool,
    sample: AtomSample,
    top_score: np.ndarray,
    unscreened_fraction: np.ndarray,
) -> None:
    """Estimate each row's `top_score` and `unscreened_fraction` from its sketched `correlations`.

    `top_score` is approximately the sample's second highest score, which about 1% of all atoms exceed. If
    `is_threshold_adaptive`, as for a working set, the threshold is assumed to increase to `top_score`.
    """
    sample_size = len(sample.inverse_penalty_weights)
    for row_index in range(len(top_score)):
        row_correlations = correlations[row_index]
        max_scores = broadcast_as(0, load16(sample.inverse_penalty_weights, 0))
        for j in range(0, sample_size, FEATURE_ALIGNMENT):
            unit_correlations = broadcast_as(
                load16(row_correlations, j) * inverse_norms[row_index], max_scores
            )
            max_scores = compute_maximum(
                compute_correlation_magnitude(unit_correlations, sample.negation_factor)
                * load16(sample.inverse_penalty_weights, j),
                max_scores,
            )
        top_score[row_index] = reduce_max(select_if_equal(max_scores, reduce_max(max_scores), 0, max_scores))
        final_threshold = (
            max(threshold[row_index], top_score[row_index]) if is_threshold_adaptive else threshold[row_index]
        )
        n_unscreened = 0
        for j in range(0, sample_size, FEATURE_ALIGNMENT):
            unit_correlations = broadcast_as(
                load16(row_correlations, j) * inverse_norms[row_index], max_scores
            )
            upper_bound = fma(
                load16(sample.tail_norm, j),
                tail_norm[row_index],
                compute_correlation_magnitude(unit_correlations, sample.negation_factor),
            )
            n_unscreened += count_bits(
                compare_greater(upper_bound * load16(sample.inverse_penalty_weights, j), final_threshold)
            )
        unscreened_fraction[row_index] = n_unscreened / sample_size


@jit_kernel
def transfer_score_bound(
    residuals: np.ndarray,
    previous_residuals: np.ndarray,
    inverse_norms: np.ndarray,
    bound: np.ndarray,
    max_inverse_weight: float,
    epsilon: float,
    new_bound: np.ndarray,
    has_rotated: np.ndarray,
) -> None:
    """Convert `bound`, on the scores with the unit previous residual u, into `new_bound` for the residual r.

    Let r = parallel_component·u + perpendicular_component·v for a unit vector v ⟂ u, and L =
    `max_inverse_weight`. An atom b, divided by its penalty weight, has b·u ≤ bound and ‖b‖ ≤ L. Therefore b·r
    ≤ parallel_component·t + perpendicular_component·√(L² − t²), where t is the minimum of `bound` and the b·u
    of an atom parallel to r.
    """
    for row_index in range(len(new_bound)):
        residual, previous_residual = residuals[row_index], previous_residuals[row_index]
        parallel_component = perpendicular_sq_norm = 0.0
        for i in range(len(residual)):
            parallel_component += np.float64(residual[i]) * previous_residual[i]
        parallel_component *= inverse_norms[row_index]
        for i in range(len(residual)):
            perpendicular_sq_norm += (
                residual[i] - parallel_component * inverse_norms[row_index] * previous_residual[i]
            ) ** 2
        perpendicular_component = math.sqrt(perpendicular_sq_norm)
        residual_norm = math.hypot(parallel_component, perpendicular_component)
        new_bound[row_index] = max_inverse_weight * residual_norm
        if parallel_component > 0:
            t = min(bound[row_index], max_inverse_weight * parallel_component / residual_norm)
            new_bound[row_index] = parallel_component * t + perpendicular_component * math.sqrt(
                max(max_inverse_weight**2 - t * t, 0.0)
            )
        new_bound[row_index] += 8 * epsilon * max_inverse_weight * residual_norm
        has_rotated[row_index] = perpendicular_component > _MIN_ROTATION_ANGLE * residual_norm
