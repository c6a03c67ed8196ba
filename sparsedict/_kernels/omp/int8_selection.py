"""OMP atom selection from int8 products: bound all gains, and evaluate only candidates for the maximum."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline
from ..problem import AtomArrays, OmpStoppingCriteria
from ..products import dot_row
from ..quantization import Int8Panels
from ..simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    compare_greater,
    compute_maximum,
    fma,
    load16,
    pop_lowest_bit,
    select_if_greater,
    store_vector,
)
from ..ties import compute_tie_cutoff
from .state import find_first_argmax

EXCLUDED_SQ_NORM = -1e6
"""The `orthogonal_sq_norm` that marks an atom as linearly dependent on the support."""


class Int8ErrorBounds(NamedTuple):
    """The error bounds of one signal's tracked values, excluding each atom's own quantization error."""

    residual_norm: float
    correlation_error: float  # ‖residual − the quantized residual whose correlations are tracked‖
    span_error: float  # the Frobenius norm of the basis's quantization errors


@jit_inline
def _bound_orthogonal_sq_norm(tracked_sq_norm: float, error_norm: float) -> float:
    """Return a lower bound on the exact orthogonal_sq_norm, from `tracked_sq_norm` and `error_norm`.

    The bound uses (√s + error_norm)² ≤ 1.25·s + 5·error_norm² for s = 1 − tracked_sq_norm.
    """
    return tracked_sq_norm * 1.25 - 0.25 - error_norm * error_norm * 5


@jit_inline
def compute_gain_bounds(
    correlation: np.ndarray,
    orthogonal_sq_norm: np.ndarray,
    products: np.ndarray,
    coordinate: float,
    panels: Int8Panels,
    error_bounds: Int8ErrorBounds,
    criteria: OmpStoppingCriteria,
) -> int:
    """Update the state as `update_and_select_atom` does, and overwrite `products` with bounds on the gains.

    Return the index of the atom with the maximum upper bound, or −1 if no bound is positive.
    """
    max_gains = broadcast_as(0, load16(products, 0))
    block_starts, block_start = broadcast_as(-FEATURE_ALIGNMENT, max_gains), broadcast_as(0, max_gains)
    for j in range(0, len(products), FEATURE_ALIGNMENT):
        projections, quantization_errors = load16(products, j), load16(panels.error, j)
        correlations = fma(projections, -coordinate, load16(correlation, j))
        sq_norms = load16(orthogonal_sq_norm, j) - projections * projections
        store_vector(correlation, j, correlations)
        store_vector(orthogonal_sq_norm, j, sq_norms)
        correlation_magnitudes = (
            compute_maximum(correlations, correlations * -1) if criteria.min_correlation < 0 else correlations
        )
        max_correlation = compute_maximum(
            fma(
                quantization_errors,
                error_bounds.residual_norm,
                correlation_magnitudes + error_bounds.correlation_error,
            ),
            0,
        )
        min_sq_norm = compute_maximum(
            _bound_orthogonal_sq_norm(sq_norms, quantization_errors + error_bounds.span_error),
            criteria.dependence_threshold,
        )
        gain = select_if_greater(
            sq_norms, 0.5 * EXCLUDED_SQ_NORM, max_correlation * max_correlation / min_sq_norm, 0
        )
        store_vector(products, j, gain)
        block_starts = select_if_greater(gain, max_gains, block_start, block_starts)
        max_gains = compute_maximum(gain, max_gains)
        block_start = block_start + FEATURE_ALIGNMENT
    return find_first_argmax(max_gains, block_starts)


@jit_inline
def _compute_sq_correlation(
    atoms: AtomArrays, atom: int, residual: np.ndarray, criteria: OmpStoppingCriteria
) -> float:
    correlation = dot_row(atoms.rows, atom, residual) * atoms.inverse_norms[atom]
    return correlation * max(correlation, criteria.min_correlation)


@jit_function
def _compute_exact_gain(
    sq_correlation: float,
    atoms: AtomArrays,
    atom: int,
    basis: np.ndarray,
    support_size: int,
    orthogonal_sq_norm: np.ndarray,
    criteria: OmpStoppingCriteria,
) -> float:
    """Return the gain of `atom` from float64 products. A dependent atom is excluded, and has the gain 0."""
    sq_norm = 1.0
    for i in range(support_size):
        sq_norm -= (dot_row(atoms.rows, atom, basis[i]) * atoms.inverse_norms[atom]) ** 2
    if sq_norm > criteria.dependence_threshold:
        return sq_correlation / sq_norm
    orthogonal_sq_norm[atom] = EXCLUDED_SQ_NORM
    return 0.0


@jit_function
def select_atom_exactly(
    max_bound_atom: int,
    gain_bounds: np.ndarray,
    orthogonal_sq_norm: np.ndarray,
    residual: np.ndarray,
    basis: np.ndarray,
    support_size: int,
    atoms: AtomArrays,
    panels: Int8Panels,
    span_error: float,
    criteria: OmpStoppingCriteria,
) -> tuple[int, int]:
    """Return the selected atom's index, or −1, and the number of float products that were computed.

    The selected atom is the lowest-indexed atom that ties for the maximum gain. `max_bound_atom` is the
    argmax of `gain_bounds`, which is overwritten.
    """
    # Since orthogonal_sq_norm ≤ 1, the squared correlation is a lower bound on the gain. The exact gain is
    # computed only if that bound does not exclude all other atoms.
    best_atom, best_sq_correlation = (
        max_bound_atom,
        _compute_sq_correlation(atoms, max_bound_atom, residual, criteria),
    )
    best_gain, is_best_gain_exact, n_products = best_sq_correlation, False, 1
    if (
        not _bound_orthogonal_sq_norm(
            orthogonal_sq_norm[max_bound_atom], panels.error[max_bound_atom] + span_error
        )
        > criteria.dependence_threshold
    ):
        best_gain = _compute_exact_gain(
            best_gain, atoms, max_bound_atom, basis, support_size, orthogonal_sq_norm, criteria
        )
        is_best_gain_exact, n_products = True, 1 + support_size
    tie_cutoff = compute_tie_cutoff(best_gain, math.sqrt(best_sq_correlation), 1.0, criteria.epsilon)
    gain_bounds[max_bound_atom] = 0
    for j in range(0, len(gain_bounds), FEATURE_ALIGNMENT):
        candidate_mask = compare_greater(load16(gain_bounds, j), tie_cutoff)
        while candidate_mask:
            lane, candidate_mask = pop_lowest_bit(candidate_mask)
            atom = j + lane
            sq_correlation = _compute_sq_correlation(atoms, atom, residual, criteria)
            n_products += 1
            if sq_correlation < tie_cutoff * _bound_orthogonal_sq_norm(
                orthogonal_sq_norm[atom], panels.error[atom] + span_error
            ):
                gain_bounds[atom] = 0
                continue
            if not is_best_gain_exact:
                best_gain = _compute_exact_gain(
                    best_gain, atoms, best_atom, basis, support_size, orthogonal_sq_norm, criteria
                )
                is_best_gain_exact = True
            gain = _compute_exact_gain(
                sq_correlation, atoms, atom, basis, support_size, orthogonal_sq_norm, criteria
            )
            n_products += support_size
            gain_bounds[atom] = gain
            if gain > best_gain:
                gain_bounds[best_atom] = best_gain
                best_atom, best_gain, best_sq_correlation = atom, gain, sq_correlation
            tie_cutoff = compute_tie_cutoff(best_gain, math.sqrt(best_sq_correlation), 1.0, criteria.epsilon)
    if not (best_gain > 0 and math.isfinite(best_gain)):
        return -1, n_products
    # `is_best_gain_exact` is False only if no other atom's gain bound exceeds `tie_cutoff`.
    for j in range(0, best_atom if is_best_gain_exact else 0, FEATURE_ALIGNMENT):
        candidate_mask = compare_greater(load16(gain_bounds, j), tie_cutoff)
        while candidate_mask:
            lane, candidate_mask = pop_lowest_bit(candidate_mask)
            atom = j + lane
            sq_correlation = _compute_sq_correlation(atoms, atom, residual, criteria)
            if (
                atom < best_atom
                and _compute_exact_gain(
                    sq_correlation, atoms, atom, basis, support_size, orthogonal_sq_norm, criteria
                )
                > tie_cutoff
            ):
                return atom, n_products
    return best_atom, n_products
