"""The per-signal state, atom selection and output that the Gram and batched OMP solvers share."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline
from ..problem import (
    AtomArrays,
    OmpStoppingCriteria,
    OutputBuffers,
    ReportArrays,
    SignalArrays,
    round_to_float32,
    write_code,
)
from ..residual import FeatureBuffers, compute_residual
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    compare_greater,
    compute_maximum,
    count_bits,
    disable_unrolling,
    fma,
    load16,
    make_lane_indices,
    pop_lowest_bit,
    reduce_max,
    select_if_greater,
    store_vector,
)
from ..ties import compute_tie_cutoff


class OmpState(NamedTuple):
    """The OMP state of several signals, one per row. A signal's row index is its slot."""

    correlation: np.ndarray
    orthogonal_sq_norm: np.ndarray
    support: np.ndarray
    cholesky_factor: np.ndarray  # support atoms = cholesky_factor·(orthonormal basis)
    coordinates: np.ndarray  # the signal's coordinates in the orthonormal basis
    coefficients: np.ndarray


@jit_inline
def compute_gains(
    correlations: SimdVector, orthogonal_sq_norm: SimdVector, criteria: OmpStoppingCriteria
) -> SimdVector:
    """Return each atom's gain: the decrease of the squared error if the atom is added to the support."""
    gain = correlations * compute_maximum(correlations, criteria.min_correlation) / orthogonal_sq_norm
    return select_if_greater(orthogonal_sq_norm, criteria.dependence_threshold, gain, 0)


@jit_inline
def find_first_argmax(max_gains: SimdVector, block_starts: SimdVector) -> int:
    """Return the lowest index with the maximum gain, or −1 if no gain is positive.

    `max_gains` contains each lane's maximum, and `block_starts` the offset of the block of 16 atoms in which
    that maximum occurs.
    """
    max_gain = reduce_max(max_gains)
    if not max_gain > 0:
        return -1
    return -int(
        reduce_max(
            select_if_greater(
                broadcast_as(max_gain, max_gains),
                max_gains,
                -math.inf,
                (block_starts + make_lane_indices(max_gains)) * -1,
            )
        )
    )


@jit_function
def _find_first_gain_above(
    tie_cutoff: float,
    max_gain_atom: int,
    correlation: np.ndarray,
    orthogonal_sq_norm: np.ndarray,
    criteria: OmpStoppingCriteria,
) -> int:
    """Return the lowest index of an atom whose gain exceeds `tie_cutoff`, up to the index `max_gain_atom`."""
    for j in range(0, max_gain_atom, FEATURE_ALIGNMENT):
        tied_lanes = compare_greater(
            compute_gains(load16(correlation, j), load16(orthogonal_sq_norm, j), criteria), tie_cutoff
        )
        if tied_lanes:
            return min(j + pop_lowest_bit(tied_lanes)[0], max_gain_atom)
    return max_gain_atom


@jit_inline
def update_and_select_atom(
    correlation: np.ndarray,
    orthogonal_sq_norm: np.ndarray,
    basis_products: np.ndarray,
    coordinate: float,
    criteria: OmpStoppingCriteria,
) -> int:
    """Project a basis vector out of the residual and the atoms. Return the next atom to add, or −1.

    `basis_products` contains the products of the basis vector with all atoms, and `coordinate` is the product
    of the basis vector with the signal.
    """
    max_gains = previous_max_gains = broadcast_as(0, load16(basis_products, 0))
    block_starts, block_start = broadcast_as(-FEATURE_ALIGNMENT, max_gains), broadcast_as(0, max_gains)
    for j in range(0, len(basis_products), FEATURE_ALIGNMENT):
        projections = load16(basis_products, j)
        correlations = fma(projections, -coordinate, load16(correlation, j))
        sq_norms = load16(orthogonal_sq_norm, j) - projections * projections
        store_vector(correlation, j, correlations)
        store_vector(orthogonal_sq_norm, j, sq_norms)
        gain = compute_gains(correlations, sq_norms, criteria)
        block_starts = select_if_greater(gain, max_gains, block_start, block_starts)
        previous_max_gains = select_if_greater(gain, max_gains, max_gains, previous_max_gains)
        max_gains = compute_maximum(gain, max_gains)
        block_start = block_start + FEATURE_ALIGNMENT
    atom = find_first_argmax(max_gains, block_starts)
    if atom < 0:
        return atom
    # A tied atom of lower index is either the maximum of another lane or the previous maximum of the same
    # lane.
    tie_cutoff = compute_tie_cutoff(
        np.float64(reduce_max(max_gains)), np.float64(abs(correlation[atom])), 1.0, criteria.epsilon
    )
    if count_bits(compare_greater(max_gains, tie_cutoff)) > 1 or compare_greater(
        previous_max_gains, tie_cutoff
    ):
        return _find_first_gain_above(tie_cutoff, atom, correlation, orthogonal_sq_norm, criteria)
    return atom


@jit_inline
def solve_coefficients(state: OmpState, slot: int, support_size: int) -> float:
    """Compute the least-squares coefficients by back-substitution, and return their minimum."""
    coefficients, cholesky_factor = state.coefficients[slot], state.cholesky_factor[slot]
    min_coefficient = math.inf
    for i in range(support_size):
        coefficients[i] = state.coordinates[slot, i]
    for i in range(support_size - 1, -1, -1):
        coefficients[i] /= cholesky_factor[i, i]
        min_coefficient = min(min_coefficient, coefficients[i])
        for j in range(i):
            disable_unrolling()
            coefficients[j] -= cholesky_factor[i, j] * coefficients[i]
    return min_coefficient


@jit_inline
def write_omp_result(
    state: OmpState,
    slot: int,
    support_size: int,
    signal_index: int,
    atoms: AtomArrays,
    signals: SignalArrays,
    feature_buffers: FeatureBuffers,
    report: ReportArrays,
    out: OutputBuffers,
    n_entries: int,
) -> tuple[float, float]:
    """Write the code of the loaded signal to `out`. Return the stored code's squared error, and 1 + ‖w‖₁."""
    solve_coefficients(state, slot, support_size)
    coefficients, support, signal_norm = (
        state.coefficients[slot],
        state.support[slot],
        signals.norm[signal_index],
    )
    code_scale = 1.0
    for i in range(support_size):
        if out.data.itemsize == 4:
            coefficients[i] = round_to_float32(coefficients[i], atoms.inverse_norms[support[i]] * signal_norm)
        code_scale += abs(coefficients[i])
    residual_sq_norm = compute_residual(
        feature_buffers, atoms.rows, atoms.inverse_norms, support, coefficients, support_size
    )[0]
    write_code(out, n_entries, support, coefficients, support_size, atoms.inverse_norms, signal_norm)
    out.indptr[signal_index + 1] = support_size
    report.residual_norm[signal_index] = math.sqrt(residual_sq_norm) * signal_norm
    return residual_sq_norm, code_scale
