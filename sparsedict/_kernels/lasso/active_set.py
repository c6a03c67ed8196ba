"""A signed active set, and the inverse Cholesky factor of its Gram matrix.

With Gram = L·Lᵀ, `inverse_factor` stores L⁻¹ in float64, so that Gram⁻¹ = L⁻ᵀ·L⁻¹. Unlike Gram⁻¹, L⁻¹ stays
accurate for nearly dependent atoms, and unlike L, it is applied by matrix-vector products.

The invariant between calls is the LARS invariant: each active atom's correlation with the residual equals
sign·lam·penalty_weight, and its coefficient has the same sign. This module reads neither atoms nor signals.
The caller finds a violator of the KKT conditions, stores the violator's Gram entries with the active atoms in
`right_hand_side`, and calls `add_atom`. Every step lowers the objective, so ties cannot cause cycling.
"""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline
from ..simd import (
    broadcast_as,
    compare_greater,
    disable_unrolling,
    fma,
    keep_first_lanes,
    load8,
    load_scalar,
    pop_lowest_bit,
    reduce_sum,
    store_vector,
)

TRANSPOSED_BLOCK_SIZE = 32
"""The number of leading rows of the factor that are also stored transposed, to avoid horizontal sums."""
REJECTED = -1
"""The index that `add_atom` returns if it rejects the atom."""


class ActiveSet(NamedTuple):
    """The buffers of an active set. Entries from index `n_active` are stale, and must be masked."""

    inverse_factor: np.ndarray  # lower triangular; each row is zero-padded to a multiple of 8
    transposed_block: np.ndarray  # the transpose of the factor's first TRANSPOSED_BLOCK_SIZE rows
    atom_indices: np.ndarray
    candidate_positions: np.ndarray  # each active atom's index in the candidate list
    sign: np.ndarray
    penalty_weight: np.ndarray
    coefficients: np.ndarray
    right_hand_side: np.ndarray  # a Gram column, or the active atoms' KKT residuals
    coordinates: np.ndarray  # inverse_factor·right_hand_side
    direction: np.ndarray  # Gram⁻¹·right_hand_side
    # Indexed by candidate position. Candidate i is a violator if its correlation exceeds
    # lam·entry_penalty_weights[i]. The value is the candidate's penalty weight, or inf if the candidate is
    # active or screened out, so that scans skip the candidate.
    entry_penalty_weights: np.ndarray


@jit_inline
def _solve_leading_block(active_set: ActiveSet, n_active: int) -> float:
    """Compute `solve_direction` for the factor's first `n_active` rows, using `transposed_block`."""
    stride, sq_norm = len(active_set.inverse_factor), broadcast_as(0, load8(active_set.right_hand_side, 0))
    for start in range(0, n_active, 8):
        block = broadcast_as(0, sq_norm)
        for i in range(min(start + 8, n_active)):
            disable_unrolling()
            block = fma(
                load8(active_set.transposed_block, i * TRANSPOSED_BLOCK_SIZE + start),
                load_scalar(active_set.right_hand_side, i),
                block,
            )
        block = keep_first_lanes(block, n_active - start, 0)
        store_vector(active_set.coordinates, start, block)
        sq_norm = fma(block, block, sq_norm)
    for start in range(0, n_active, 8):
        block = broadcast_as(0, sq_norm)
        for i in range(start, n_active):
            disable_unrolling()
            block = fma(
                load8(active_set.inverse_factor, i * stride + start),
                load_scalar(active_set.coordinates, i),
                block,
            )
        store_vector(active_set.direction, start, block)
    return reduce_sum(sq_norm)


@jit_function
def _solve_trailing_rows(active_set: ActiveSet, n_active: int) -> float:
    """Add the terms of the factor's remaining rows to `direction`, four rows at a time, reading each once."""
    inverse_factor, right_hand_side, direction = (
        active_set.inverse_factor,
        active_set.right_hand_side,
        active_set.direction,
    )
    stride, sq_norm = len(inverse_factor), 0.0
    for start in range(TRANSPOSED_BLOCK_SIZE, n_active, 8):
        store_vector(direction, start, broadcast_as(0, load8(direction, 0)))
    for i in range(TRANSPOSED_BLOCK_SIZE, n_active, 4):
        # If fewer than four rows remain, the last row is repeated with a multiplier of zero.
        row_offset0, row_offset1, row_offset2, row_offset3 = (
            i * stride,
            min(i + 1, n_active - 1) * stride,
            min(i + 2, n_active - 1) * stride,
            min(i + 3, n_active - 1) * stride,
        )
        last_block_start = i // 8 * 8
        block = keep_first_lanes(load8(right_hand_side, last_block_start), n_active - last_block_start, 0)
        row_sums0, row_sums1 = (
            load8(inverse_factor, row_offset0 + last_block_start) * block,
            load8(inverse_factor, row_offset1 + last_block_start) * block,
        )
        row_sums2, row_sums3 = (
            load8(inverse_factor, row_offset2 + last_block_start) * block,
            load8(inverse_factor, row_offset3 + last_block_start) * block,
        )
        for start in range(0, last_block_start, 8):
            block = load8(right_hand_side, start)
            row_sums0, row_sums1 = (
                fma(load8(inverse_factor, row_offset0 + start), block, row_sums0),
                fma(load8(inverse_factor, row_offset1 + start), block, row_sums1),
            )
            row_sums2, row_sums3 = (
                fma(load8(inverse_factor, row_offset2 + start), block, row_sums2),
                fma(load8(inverse_factor, row_offset3 + start), block, row_sums3),
            )
        coordinate0, coordinate1, coordinate2, coordinate3 = (
            reduce_sum(row_sums0),
            reduce_sum(row_sums1) * (row_offset1 > row_offset0),
            reduce_sum(row_sums2) * (row_offset2 > row_offset1),
            reduce_sum(row_sums3) * (row_offset3 > row_offset2),
        )
        sq_norm += (
            coordinate0 * coordinate0
            + coordinate1 * coordinate1
            + coordinate2 * coordinate2
            + coordinate3 * coordinate3
        )
        for start in range(0, last_block_start + 8, 8):
            block = fma(
                load8(inverse_factor, row_offset1 + start),
                coordinate1,
                fma(load8(inverse_factor, row_offset0 + start), coordinate0, load8(direction, start)),
            )
            store_vector(
                direction,
                start,
                fma(
                    load8(inverse_factor, row_offset3 + start),
                    coordinate3,
                    fma(load8(inverse_factor, row_offset2 + start), coordinate2, block),
                ),
            )
    return sq_norm


@jit_inline
def solve_direction(active_set: ActiveSet, n_active: int) -> float:
    """Set direction = Gram⁻¹·right_hand_side, and return right_hand_side·direction.

    `direction` is zero-padded to a multiple of 8 entries.
    """
    sq_norm = _solve_leading_block(active_set, min(n_active, TRANSPOSED_BLOCK_SIZE))
    return (
        sq_norm + _solve_trailing_rows(active_set, n_active) if n_active > TRANSPOSED_BLOCK_SIZE else sq_norm
    )


@jit_inline
def _step_coefficients(
    active_set: ActiveSet, n_active: int, sign: float, max_step: float
) -> tuple[float, int]:
    """Add step·sign·direction to the coefficients, up to `max_step` or until a coefficient reaches zero.

    Return the step, and the index of the blocking coefficient or −1.
    """
    step, leaving_index = max_step, -1
    for start in range(0, n_active, 8):
        trial_coefficients = fma(
            load8(active_set.direction, start), sign * max_step, load8(active_set.coefficients, start)
        )
        signed_coefficients = keep_first_lanes(
            trial_coefficients * load8(active_set.sign, start), n_active - start, 0
        )
        flipped_lanes = compare_greater(broadcast_as(0, signed_coefficients), signed_coefficients)
        while flipped_lanes:
            lane, flipped_lanes = pop_lowest_bit(flipped_lanes)
            step_to_zero = abs(
                load_scalar(active_set.coefficients, start + lane)
                / load_scalar(active_set.direction, start + lane)
            )
            if not step_to_zero > step:
                step, leaving_index = (step_to_zero if step_to_zero >= 0 else 0.0), start + lane
    for start in range(0, n_active, 8):
        coefficients = keep_first_lanes(load8(active_set.coefficients, start), n_active - start, 0)
        store_vector(
            active_set.coefficients, start, fma(load8(active_set.direction, start), sign * step, coefficients)
        )
    return step, leaving_index


@jit_inline
def _transpose_row(active_set: ActiveSet, row: int) -> None:
    """Copy `row` of the factor into `transposed_block`, if the row is in the leading block."""
    if row < TRANSPOSED_BLOCK_SIZE:
        store_vector(
            active_set.transposed_block,
            row * TRANSPOSED_BLOCK_SIZE + row // 8 * 8,
            broadcast_as(0, load8(active_set.transposed_block, 0)),
        )
        for i in range(row + 1):
            disable_unrolling()
            active_set.transposed_block[i, np.uint64(row)] = load_scalar(
                active_set.inverse_factor, row * len(active_set.inverse_factor) + i
            )


@jit_inline
def extend_factor(active_set: ActiveSet, n_active: int, pivot: float) -> None:
    """Append the entering atom's row to the factor, from `direction` and the Schur complement `pivot`."""
    inverse_sqrt_pivot = 1.0 / math.sqrt(pivot)
    for start in range(0, n_active + 1, 8):
        row_block = keep_first_lanes(
            keep_first_lanes(load8(active_set.direction, start), n_active - start, -1.0),
            n_active + 1 - start,
            0,
        )
        store_vector(
            active_set.inverse_factor,
            n_active * len(active_set.inverse_factor) + start,
            row_block * -inverse_sqrt_pivot,
        )
    _transpose_row(active_set, n_active)


@jit_inline
def set_entry(
    active_set: ActiveSet,
    i: int,
    atom: int,
    position: int,
    sign: float,
    penalty_weight: float,
    coefficient: float,
) -> None:
    """Record a candidate as the i-th active atom, without updating the factor."""
    active_set.atom_indices[i] = atom
    active_set.candidate_positions[i] = position
    active_set.sign[i] = sign
    active_set.penalty_weight[i] = penalty_weight
    active_set.coefficients[i] = coefficient
    active_set.entry_penalty_weights[position] = math.inf


@jit_function
def remove_entry(active_set: ActiveSet, n_active: int, leaving_index: int) -> int:
    """Remove entry `leaving_index` from `active_set` without updating the factor. Return the new size."""
    active_set.entry_penalty_weights[active_set.candidate_positions[leaving_index]] = (
        active_set.penalty_weight[leaving_index]
    )
    for i in range(np.uint64(leaving_index), np.uint64(n_active - 1)):
        next_index = i + np.uint64(1)
        active_set.atom_indices[i] = active_set.atom_indices[next_index]
        active_set.candidate_positions[i] = active_set.candidate_positions[next_index]
        active_set.sign[i] = active_set.sign[next_index]
        active_set.penalty_weight[i] = active_set.penalty_weight[next_index]
        active_set.coefficients[i] = active_set.coefficients[next_index]
        active_set.right_hand_side[i] = active_set.right_hand_side[next_index]
    return n_active - 1


@jit_function
def _remove_atom(active_set: ActiveSet, n_active: int, leaving_index: int) -> int:
    """Remove the atom at `leaving_index`, whose coefficient is zero, and return the active set's new size.

    Givens rotations zero the atom's column in the later rows of the factor, and then its row is deleted.
    """
    inverse_factor, rotated_row, stride = (
        active_set.inverse_factor,
        active_set.coordinates,
        len(active_set.inverse_factor),
    )
    for start in range(0, n_active, 8):
        store_vector(
            rotated_row,
            start,
            keep_first_lanes(load8(inverse_factor, leaving_index * stride + start), leaving_index - start, 0),
        )
    pivot_norm = load_scalar(inverse_factor, leaving_index * stride + leaving_index)
    sq_norm = pivot_norm * pivot_norm
    for row in range(leaving_index + 1, n_active):
        entry = load_scalar(inverse_factor, row * stride + leaving_index)
        sq_norm += entry * entry
        next_pivot_norm = math.sqrt(sq_norm)
        cosine, sine = pivot_norm / next_pivot_norm, entry / next_pivot_norm
        pivot_norm = next_pivot_norm
        for start in range(0, row, 8):
            source_offset = row * stride + start
            block = keep_first_lanes(
                keep_first_lanes(
                    load8(inverse_factor, source_offset),
                    leaving_index - start,
                    load8(inverse_factor, source_offset + 1),
                ),
                row - start,
                0,
            )
            store_vector(
                inverse_factor, source_offset - stride, fma(load8(rotated_row, start), -sine, block * cosine)
            )
            store_vector(rotated_row, start, fma(load8(rotated_row, start), cosine, block * sine))
        _transpose_row(active_set, row - 1)
    return remove_entry(active_set, n_active, leaving_index)


@jit_function
def _is_numerically_null_direction(
    active_set: ActiveSet,
    n_active: int,
    sign: float,
    penalty_weight: float,
    violation: float,
    pivot: float,
    rank_tolerance: float,
    max_residual_norm: float,
) -> bool:
    """Return whether an entering atom would lower the objective only through rounding errors in the atoms.

    The result is True if the ℓ1 norm grows while the fit changes by less than `rank_tolerance` per unit of
    change in the coefficients: the atom is numerically dependent on the active atoms, and the step would be
    of the order of 1/rank_tolerance. An exchange that does not increase the ℓ1 norm is bounded, and is
    permitted.
    """
    # Without an ℓ1 penalty, as in NNLS, `l1_growth` measures the unweighted ℓ1 norm.
    is_weighted = penalty_weight > 0
    direction_sq_norm, l1_growth = 1.0, penalty_weight if is_weighted else 1.0
    for i in range(n_active):
        component = load_scalar(active_set.direction, i)
        direction_sq_norm += component * component
        l1_growth -= (
            sign
            * component
            * load_scalar(active_set.sign, i)
            * (load_scalar(active_set.penalty_weight, i) if is_weighted else 1.0)
        )
    is_dependent = pivot <= rank_tolerance * rank_tolerance * direction_sq_norm
    return is_dependent and violation <= rank_tolerance * max_residual_norm * l1_growth


@jit_inline
def add_atom(
    active_set: ActiveSet,
    n_active: int,
    sign: float,
    penalty_weight: float,
    violation: float,
    diagonal: float,
    epsilon: float,
    rank_tolerance: float,
    max_residual_norm: float,
) -> tuple[int, float]:
    """Increase a violator's coefficient from zero until its correlation equals its threshold.

    Atoms whose coefficients reach zero during the step are removed. For a violator in the span of the support
    this is an exchange along the null direction, so the support stays independent. `epsilon` is the relative
    error of the Gram entries. A `rank_tolerance` of 0 disables `_is_numerically_null_direction`.

    Return the index to pass to `set_entry` for the violator, or REJECTED, and the violator's coefficient.
    """
    coefficient = 0.0
    while True:
        pivot = max(diagonal - solve_direction(active_set, n_active), epsilon * diagonal)
        if rank_tolerance and _is_numerically_null_direction(
            active_set, n_active, sign, penalty_weight, violation, pivot, rank_tolerance, max_residual_norm
        ):
            return REJECTED, 0.0
        rank_tolerance = 0.0  # removing an atom only increases the pivot
        step, leaving_index = _step_coefficients(active_set, n_active, -sign, violation / pivot)
        coefficient += sign * step
        if leaving_index < 0:
            extend_factor(active_set, n_active, pivot)
            return n_active, coefficient
        violation = max(violation - step * pivot, 0.0)
        n_active = _remove_atom(active_set, n_active, leaving_index)


@jit_function
def take_newton_step(active_set: ActiveSet, n_active: int) -> int:
    """Restore the LARS invariant, given correlation − sign·lam·penalty_weight in `right_hand_side`.

    Atoms whose coefficients reach zero during the step are removed. Return the active set's new size.
    """
    while n_active:
        solve_direction(active_set, n_active)
        step, leaving_index = _step_coefficients(active_set, n_active, 1.0, 1.0)
        if leaving_index < 0:
            break
        for i in range(n_active):
            active_set.right_hand_side[i] *= 1.0 - step
        n_active = _remove_atom(active_set, n_active, leaving_index)
    return n_active
