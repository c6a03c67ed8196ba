"""Tie-breaking in the lasso: move each coefficient to the lowest-indexed duplicate of its atom.

Two atoms are duplicates if they are parallel on the observed features and have the same penalty per unit
norm. Moving a coefficient between duplicates changes neither the residual nor the objective. The correlation
of an active atom's duplicate equals the threshold, so only candidates at the threshold are compared.
"""

import math

import numpy as np

from ..jit import jit_function, jit_inline
from ..problem import AtomArrays, PenaltyArrays, get_data_epsilon
from ..residual import FeatureBuffers
from ..simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    fma,
    load16,
    load_scalar,
    pop_lowest_bit,
    reduce_sum,
)
from ..ties import get_tie_tolerance
from .active_set import ActiveSet, remove_entry, set_entry
from .gradient import Candidates, find_borderline_lanes
from .objectives import bound_scan_error

_MAX_DUPLICATE_PIVOT = 1e-4
"""An upper bound on the Cholesky pivot of a duplicate of an active atom, including float32 Gram errors."""
_MIN_OBSERVED_SQ_NORM = 1e-10
"""The squared norm on the observed features below which an atom is indistinguishable from rounding error."""
_DETERMINANT_TOLERANCE = 1e-10
"""The Gram determinant above which two unit atoms are not parallel.

The value exceeds both the squared tie tolerance and the determinant's float64 rounding error.
"""


@jit_function
def _compute_parallel_ratio(
    atoms: AtomArrays, mask: np.ndarray, atom: int, other_atom: int, tolerance: float
) -> float:
    """Return r such that unit `atom` = r·(unit `other_atom`) on the observed features, or else 0."""
    n_features = len(mask)
    sq_norms = inner_products = other_sq_norms = sq_difference = broadcast_as(0, load16(mask, 0))
    for i in range(0, n_features, FEATURE_ALIGNMENT):
        atom_block = load16(mask, i) * atoms.inverse_norms[atom] * load16(atoms.rows, atom * n_features + i)
        other_atom_block = (
            load16(mask, i)
            * atoms.inverse_norms[other_atom]
            * load16(atoms.rows, other_atom * n_features + i)
        )
        sq_norms, inner_products, other_sq_norms = (
            fma(atom_block, atom_block, sq_norms),
            fma(atom_block, other_atom_block, inner_products),
            fma(other_atom_block, other_atom_block, other_sq_norms),
        )
        # Exit early, because most pairs already differ in the first block of features.
        if (
            i == 0
            and reduce_sum(sq_norms) * reduce_sum(other_sq_norms) - reduce_sum(inner_products) ** 2
            > _DETERMINANT_TOLERANCE
        ):
            return 0.0
    if not min(reduce_sum(sq_norms), reduce_sum(other_sq_norms)) > _MIN_OBSERVED_SQ_NORM:
        return 0.0
    parallel_ratio = reduce_sum(inner_products) / reduce_sum(other_sq_norms)
    for i in range(0, n_features, FEATURE_ALIGNMENT):
        atom_block = load16(mask, i) * atoms.inverse_norms[atom] * load16(atoms.rows, atom * n_features + i)
        other_atom_block = (
            load16(mask, i)
            * atoms.inverse_norms[other_atom]
            * load16(atoms.rows, other_atom * n_features + i)
        )
        difference = fma(other_atom_block, -parallel_ratio, atom_block)
        sq_difference = fma(difference, difference, sq_difference)
    return (
        parallel_ratio if reduce_sum(sq_difference) <= tolerance * tolerance * reduce_sum(sq_norms) else 0.0
    )


@jit_inline
def _compute_duplicate_ratio(
    atoms: AtomArrays, penalty: PenaltyArrays, mask: np.ndarray, atom: int, other_atom: int, tolerance: float
) -> float:
    """Return `_compute_parallel_ratio` if `atom` and `other_atom` are duplicates, and otherwise 0."""
    if (
        len(atoms.gram)
        and abs(load_scalar(atoms.gram, other_atom * len(atoms.gram) + atom)) < 1 - _MAX_DUPLICATE_PIVOT
    ):
        return 0.0
    parallel_ratio = _compute_parallel_ratio(atoms, mask, atom, other_atom, tolerance)
    has_same_penalty = (
        abs(penalty.penalty_weights[atom] - abs(parallel_ratio) * penalty.penalty_weights[other_atom])
        <= tolerance * penalty.penalty_weights[atom]
    )
    return parallel_ratio if has_same_penalty and (parallel_ratio > 0 or penalty.negation_factor < 0) else 0.0


@jit_inline
def _merge_active_duplicates(
    active_set: ActiveSet,
    n_active: int,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    mask: np.ndarray,
    tolerance: float,
) -> int:
    """Merge duplicates that are both active because of rounding errors. Return the new `n_active`."""
    for i in range(n_active - 1, 0, -1):
        if active_set.inverse_factor[i, i] ** 2 * _MAX_DUPLICATE_PIVOT < 1:
            continue
        for j in range(i):
            parallel_ratio = _compute_duplicate_ratio(
                atoms,
                penalty,
                mask,
                int(active_set.atom_indices[i]),
                int(active_set.atom_indices[j]),
                tolerance,
            )
            if parallel_ratio:
                active_set.coefficients[j] += parallel_ratio * active_set.coefficients[i]
                active_set.sign[j] = math.copysign(1.0, active_set.coefficients[j])
                n_active = remove_entry(active_set, n_active, i)
                break
    return n_active


@jit_inline
def may_have_duplicates(
    active_set: ActiveSet,
    n_active: int,
    is_factored: bool,
    lam: float,
    penalty: PenaltyArrays,
    feature_buffers: FeatureBuffers,
    candidates: Candidates,
    n_candidates: int,
) -> bool:
    """Return whether a pivot is below `_MAX_DUPLICATE_PIVOT` or a candidate is at its threshold."""
    max_inverse_pivot = 0.0
    for i in range(n_active if is_factored else 0):
        max_inverse_pivot = max(max_inverse_pivot, active_set.inverse_factor[i, i] ** 2)
    violation_margin = bound_scan_error(penalty, feature_buffers, active_set, n_active) + get_tie_tolerance(
        get_data_epsilon(penalty)
    )
    # 2·`violation_margin` also bounds the rounding of the coefficients to the output dtype.
    borderline_mask = np.uint64(0)
    for start in range(0, n_candidates, FEATURE_ALIGNMENT):
        borderline_mask |= find_borderline_lanes(
            candidates, active_set, start, lam, penalty.negation_factor, 2 * violation_margin
        )
    return bool(borderline_mask != 0 or max_inverse_pivot * _MAX_DUPLICATE_PIVOT >= 1)


@jit_function
def move_to_lowest_duplicates(
    active_set: ActiveSet,
    n_active: int,
    is_factored: bool,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    feature_buffers: FeatureBuffers,
    candidates: Candidates,
    n_candidates: int,
) -> tuple[int, bool]:
    """Replace each active atom by its lowest-indexed duplicate. The correlations must match the current code.

    Return the new `n_active`, and whether the set changed, which invalidates its factor.
    """
    # With a ridge term the solution is unique, and splits a coefficient equally between duplicates.
    if n_active == 0 or penalty.ridge[active_set.atom_indices[0]] > 0:
        return n_active, False
    tolerance, initial_n_active = get_tie_tolerance(get_data_epsilon(penalty)), n_active
    if is_factored:
        n_active = _merge_active_duplicates(
            active_set, n_active, atoms, penalty, feature_buffers.mask, tolerance
        )
    has_changed = n_active < initial_n_active
    violation_margin = bound_scan_error(penalty, feature_buffers, active_set, n_active) + tolerance
    for start in range(0, n_candidates, FEATURE_ALIGNMENT):
        tied_lane_mask = find_borderline_lanes(
            candidates, active_set, start, lam, penalty.negation_factor, violation_margin
        )
        while tied_lane_mask:
            lane, tied_lane_mask = pop_lowest_bit(tied_lane_mask)
            atom = int(candidates.atom_indices[start + lane])
            for i in range(n_active):
                active_atom = int(active_set.atom_indices[i])
                if active_atom < atom:
                    continue
                parallel_ratio = _compute_duplicate_ratio(
                    atoms, penalty, feature_buffers.mask, atom, active_atom, tolerance
                )
                if parallel_ratio:
                    active_set.entry_penalty_weights[active_set.candidate_positions[i]] = (
                        active_set.penalty_weight[i]
                    )
                    coefficient = active_set.coefficients[i] / parallel_ratio
                    sign = math.copysign(1.0, coefficient)
                    set_entry(
                        active_set, i, atom, start + lane, sign, penalty.penalty_weights[atom], coefficient
                    )
                    has_changed = True
                    break
    return n_active, has_changed
