"""Block matching: the nearest patches in a search window, in a flattened array with any number of axes."""

import math

import numpy as np

from ..jit import jit_inline, jit_kernel
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    compare_greater,
    count_bits,
    fma,
    load16,
    load_scalar,
    pop_lowest_bit,
    store_vector,
)

SEGMENTS_PER_ITERATION = 4
"""The unrolling factor of the distance loop."""
_MIN_DISTANCE = 1e-4
"""The smallest squared distance that bisection resolves, in units of the noise variance."""
_MAX_DISTANCE = 1e20
"""The largest squared distance that bisection resolves, in units of the noise variance."""
_MAX_BISECTIONS = 16
"""The iteration limit of the bisection for the k-th smallest distance."""


@jit_kernel
def find_nearest_patches(
    guide: np.ndarray,
    sample_offsets: np.ndarray,
    reference_offsets: np.ndarray,
    window_offsets: np.ndarray,
    segment_offsets: np.ndarray,
    candidate_coordinates: np.ndarray,
    reference_coordinates: np.ndarray,
    distances: np.ndarray,
    groups: np.ndarray,
) -> None:
    """Fill each row of `groups` with the corners of a reference patch and of its nearest neighbors.

    A patch is guide[corner + sample_offsets]. The candidates of reference i are the 16 consecutive corners
    from each of window_offsets[i] + segment_offsets. Each squared distance includes the spatial cost
    ‖candidate_coordinates[:, candidate] − reference_coordinates[i]‖², which is inf for padding.
    `distances` is a buffer with one entry per candidate.
    """
    for i in range(len(reference_offsets)):
        reference_offset, window_offset = reference_offsets[i], window_offsets[i]
        for start in range(0, len(segment_offsets), SEGMENTS_PER_ITERATION):
            corner0, corner1 = (
                window_offset + segment_offsets[start],
                window_offset + segment_offsets[start + 1],
            )
            corner2, corner3 = (
                window_offset + segment_offsets[start + 2],
                window_offset + segment_offsets[start + 3],
            )
            sq_distances0 = _compute_spatial_cost(candidate_coordinates, start, reference_coordinates, i)
            sq_distances1 = _compute_spatial_cost(candidate_coordinates, start + 1, reference_coordinates, i)
            sq_distances2 = _compute_spatial_cost(candidate_coordinates, start + 2, reference_coordinates, i)
            sq_distances3 = _compute_spatial_cost(candidate_coordinates, start + 3, reference_coordinates, i)
            for offset in sample_offsets:
                reference_value = load_scalar(guide, reference_offset + offset)
                differences0, differences1 = (
                    load16(guide, corner0 + offset) - reference_value,
                    load16(guide, corner1 + offset) - reference_value,
                )
                differences2, differences3 = (
                    load16(guide, corner2 + offset) - reference_value,
                    load16(guide, corner3 + offset) - reference_value,
                )
                sq_distances0, sq_distances1, sq_distances2, sq_distances3 = (
                    fma(differences0, differences0, sq_distances0),
                    fma(differences1, differences1, sq_distances1),
                    fma(differences2, differences2, sq_distances2),
                    fma(differences3, differences3, sq_distances3),
                )
            store_vector(distances, start * FEATURE_ALIGNMENT, sq_distances0)
            store_vector(distances, (start + 1) * FEATURE_ALIGNMENT, sq_distances1)
            store_vector(distances, (start + 2) * FEATURE_ALIGNMENT, sq_distances2)
            store_vector(distances, (start + 3) * FEATURE_ALIGNMENT, sq_distances3)
        lower_bound, upper_bound = _bracket_kth_distance(distances, groups.shape[1])
        group = groups[i]
        group[:] = reference_offset
        n_matches = _append_matches(distances, 0.0, lower_bound, window_offset, segment_offsets, group, 1)
        _append_matches(distances, lower_bound, upper_bound, window_offset, segment_offsets, group, n_matches)


@jit_inline
def _compute_spatial_cost(
    candidate_coordinates: np.ndarray,
    segment_index: int,
    reference_coordinates: np.ndarray,
    reference_index: int,
) -> SimdVector:
    sq_distances = broadcast_as(0, load16(candidate_coordinates, 0))
    for axis in range(len(candidate_coordinates)):
        differences = (
            load16(
                candidate_coordinates,
                axis * candidate_coordinates.shape[1] + segment_index * FEATURE_ALIGNMENT,
            )
            - reference_coordinates[reference_index, axis]
        )
        sq_distances = fma(differences, differences, sq_distances)
    return sq_distances


@jit_inline
def _bracket_kth_distance(distances: np.ndarray, k: int) -> tuple[float, float]:
    """Return a lower and an upper bound on the `k`-th smallest of `distances`, by bisection.

    At most `k` distances are below the lower bound, and at least `k` are below the upper bound.
    """
    lower_bound, upper_bound = 0.0, _MAX_DISTANCE
    for _ in range(_MAX_BISECTIONS):
        midpoint = math.sqrt(max(lower_bound, _MIN_DISTANCE) * upper_bound)
        threshold = broadcast_as(midpoint, load16(distances, 0))
        n_below = 0
        for start in range(0, len(distances), FEATURE_ALIGNMENT):
            n_below += count_bits(compare_greater(threshold, load16(distances, start)))
        if n_below <= k:
            lower_bound = midpoint
        if n_below >= k:
            upper_bound = midpoint
        if n_below == k:
            break
    return lower_bound, upper_bound


@jit_inline
def _append_matches(
    distances: np.ndarray,
    lower_bound: float,
    upper_bound: float,
    window_offset: int,
    segment_offsets: np.ndarray,
    group: np.ndarray,
    n_matches: int,
) -> int:
    """Append the candidates in [lower_bound, upper_bound) to `group` until it is full. Return `n_matches`."""
    for segment_index in range(len(segment_offsets)):
        if n_matches == len(group):
            break
        segment_distances = load16(distances, segment_index * FEATURE_ALIGNMENT)
        lane_mask = compare_greater(
            broadcast_as(upper_bound, segment_distances), segment_distances
        ) & ~compare_greater(broadcast_as(lower_bound, segment_distances), segment_distances)
        while lane_mask and n_matches < len(group):
            lane, lane_mask = pop_lowest_bit(lane_mask)
            group[n_matches] = window_offset + load_scalar(segment_offsets, segment_index) + lane
            n_matches += group[n_matches] != group[0]
    return n_matches
