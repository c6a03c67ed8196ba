"""The atoms' correlations with the residual, and their Gram entries with the active set.

Both are read from the shared Gram matrix if it exists, and otherwise computed from the atoms. With
`use_float64`, they are always computed from the atoms, in float64.
"""

from typing import Any, NamedTuple

import numpy as np

from ..duality import compute_correlation_magnitude
from ..jit import jit_function, jit_inline
from ..problem import AtomArrays
from ..products import combine_rows, correlate_vector, dot_row, dot_row_pairs, dot_rows
from ..residual import FeatureBuffers, compute_residual, copy_padded_vector
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    compare_greater,
    disable_unrolling,
    fma,
    load16,
    load_scalar,
    pop_lowest_bit,
    store_vector,
)
from .active_set import ActiveSet

MAX_ENTERING_ATOMS = 12
"""The maximum number of atoms added between two scans. Their Gram entries are computed together."""


class Candidates(NamedTuple):
    """The atoms eligible for one signal's support. A candidate's position is its index in `atom_indices`."""

    atom_indices: np.ndarray
    correlation: np.ndarray  # the correlations with the residual, indexed by position
    signal_correlation: np.ndarray  # indexed by atom; allocated only with a Gram matrix
    error_bound: np.ndarray  # the error bounds of `signal_correlation`; allocated only for int8
    coefficients: np.ndarray  # the negated active coefficients, in the working precision
    gram_row_offsets: np.ndarray  # the flat offsets of the active atoms' Gram rows
    group_atoms: np.ndarray  # the atoms whose Gram entries `compute_gram_block` computes
    group_positions: np.ndarray
    group_products: np.ndarray  # the group's Gram entries, in the order of the active set
    gram_block: np.ndarray  # the group's Gram entries, indexed by candidate position


@jit_inline
def compute_violations(
    correlation: np.ndarray,
    entry_penalty_weights: np.ndarray,
    start: int,
    lam: float,
    negation_factor: float,
) -> SimdVector:
    """Return the excess of 16 candidates' correlations over their thresholds, from position `start`."""
    return fma(
        load16(entry_penalty_weights, start),
        -lam,
        compute_correlation_magnitude(load16(correlation, start), negation_factor),
    )


@jit_inline
def find_borderline_lanes(
    candidates: Candidates,
    active_set: ActiveSet,
    start: int,
    lam: float,
    negation_factor: float,
    margin: float,
) -> Any:
    """Return a bitmask of the 16 candidates from `start` whose correlations exceed threshold − `margin`."""
    violations = compute_violations(
        candidates.correlation, active_set.entry_penalty_weights, start, lam, negation_factor
    )
    return compare_greater(violations, -margin)


@jit_inline
def _scan_gram(
    candidates: Candidates, n_candidates: int, atoms: AtomArrays, active_set: ActiveSet, n_active: int
) -> None:
    """Set correlation = signal_correlation − coefficients·Gram[active]."""
    gram, negated_coefficients, row_offsets = atoms.gram, candidates.coefficients, candidates.gram_row_offsets
    for i in range(n_active):
        disable_unrolling()
        negated_coefficients[i] = -active_set.coefficients[i]
        row_offsets[i] = active_set.atom_indices[i] * len(gram)
    if n_candidates == len(atoms.rows):
        combine_rows(
            candidates.signal_correlation,
            0,
            gram,
            row_offsets,
            negated_coefficients,
            n_active,
            1.0,
            candidates.correlation,
        )
        return
    for position in range(n_candidates):
        atom = candidates.atom_indices[position]
        correlation = candidates.signal_correlation[atom]
        for i in range(n_active):
            correlation += negated_coefficients[i] * load_scalar(gram, row_offsets[i] + atom)
        candidates.correlation[position] = correlation


@jit_inline
def _correlate_rows(
    atoms: AtomArrays,
    atom_indices: np.ndarray,
    n_candidates: int,
    vector: np.ndarray,
    working_copy: np.ndarray,
    use_float64: bool,
    out: np.ndarray,
) -> None:
    if use_float64:
        dot_rows(atoms.rows, atom_indices, n_candidates, vector, atoms.inverse_norms, out)
    else:
        copy_padded_vector(vector, working_copy)
        dot_rows(atoms.rows, atom_indices, n_candidates, working_copy, atoms.inverse_norms, out)


@jit_inline
def scan_candidates(
    candidates: Candidates,
    n_candidates: int,
    atoms: AtomArrays,
    feature_buffers: FeatureBuffers,
    active_set: ActiveSet,
    n_active: int,
    use_float64: bool,
) -> None:
    """Correlate every candidate with the residual."""
    if len(atoms.gram) and not use_float64:
        _scan_gram(candidates, n_candidates, atoms, active_set, n_active)
        return
    compute_residual(
        feature_buffers,
        atoms.rows,
        atoms.inverse_norms,
        active_set.atom_indices,
        active_set.coefficients,
        n_active,
    )
    out = candidates.correlation
    if len(atoms.panels) and n_candidates == len(atoms.rows) and not use_float64:
        copy_padded_vector(feature_buffers.residual, feature_buffers.working_copy)
        correlate_vector(feature_buffers.working_copy, atoms.panels, out)
    else:
        _correlate_rows(
            atoms,
            candidates.atom_indices,
            n_candidates,
            feature_buffers.residual,
            feature_buffers.working_copy,
            use_float64,
            out,
        )


@jit_inline
def _recompute_correlation(
    candidates: Candidates, atom: int, atoms: AtomArrays, feature_buffers: FeatureBuffers
) -> None:
    """Replace the int8 correlation of `atom` by its float product with the signal in `working_copy`."""
    float_correlation = dot_row(atoms.rows, atom, feature_buffers.working_copy) * atoms.inverse_norms[atom]
    candidates.correlation[atom] += float_correlation - candidates.signal_correlation[atom]
    candidates.signal_correlation[atom] = float_correlation
    candidates.error_bound[atom] = 0


@jit_function
def recompute_borderline_correlations(
    candidates: Candidates,
    entry_penalty_weights: np.ndarray,
    lam: float,
    negation_factor: float,
    margin: float,
    atoms: AtomArrays,
    feature_buffers: FeatureBuffers,
) -> None:
    """Recompute in floating point each int8 correlation within error_bound + `margin` of its threshold."""
    n_candidates = len(atoms.rows)
    for start in range(0, n_candidates, FEATURE_ALIGNMENT):
        error_bound = load16(candidates.error_bound, start)
        violations = compute_violations(
            candidates.correlation, entry_penalty_weights, start, lam, negation_factor
        )
        borderline_mask = compare_greater(violations + error_bound, -margin) & compare_greater(error_bound, 0)
        while borderline_mask:
            lane, borderline_mask = pop_lowest_bit(borderline_mask)
            _recompute_correlation(candidates, start + lane, atoms, feature_buffers)


@jit_function
def compute_gram_block(
    candidates: Candidates, group_size: int, active_set: ActiveSet, n_active: int, atoms: AtomArrays
) -> None:
    """Set gram_block[i, position] to the Gram entry of group atom i with each active and group atom.

    One matrix product reads each atom once, where separate inner products would read it repeatedly.
    """
    group_atoms, products, inverse_norms = (
        candidates.group_atoms,
        candidates.group_products,
        atoms.inverse_norms,
    )
    for column_atoms, positions, n_columns in (
        (active_set.atom_indices, active_set.candidate_positions, n_active),
        (group_atoms, candidates.group_positions, group_size),
    ):
        dot_row_pairs(atoms.rows, group_atoms, group_size, column_atoms, n_columns, products)
        for i in range(group_size):
            for j in range(n_columns):
                candidates.gram_block[i, positions[j]] = products[i, j] * (
                    inverse_norms[group_atoms[i]] * inverse_norms[column_atoms[j]]
                )


@jit_inline
def compute_gram_column(
    active_set: ActiveSet,
    n_active: int,
    atom: int,
    gram_block_row_index: int,
    atoms: AtomArrays,
    feature_buffers: FeatureBuffers,
    candidates: Candidates,
    use_float64: bool,
) -> tuple[float, float]:
    """Store the Gram entries of `atom` with the active atoms in `active_set.right_hand_side`.

    `gram_block_row_index` is the row of `atom` in `gram_block`, or −1. Return the correlation of `atom` with
    the residual, and the squared norm of `atom`.
    """
    if len(atoms.gram) and not use_float64:
        if len(candidates.error_bound) and candidates.error_bound[atom] > 0:
            _recompute_correlation(candidates, atom, atoms, feature_buffers)
        correlation = np.float64(candidates.signal_correlation[atom])
        for i in range(n_active):
            disable_unrolling()
            gram_entry = np.float64(
                load_scalar(atoms.gram, active_set.atom_indices[i] * len(atoms.gram) + atom)
            )
            active_set.right_hand_side[i] = gram_entry
            correlation -= gram_entry * active_set.coefficients[i]
        return correlation, 1.0
    n_features, inverse_norm = len(feature_buffers.atom), atoms.inverse_norms[atom]
    if gram_block_row_index >= 0:
        atom_sq_norm = 1.0
        for i in range(n_active):
            active_set.right_hand_side[i] = candidates.gram_block[
                gram_block_row_index, active_set.candidate_positions[i]
            ]
    else:
        for start in range(0, n_features, FEATURE_ALIGNMENT):
            scaled_mask = load16(feature_buffers.mask, start) * inverse_norm
            store_vector(
                feature_buffers.atom, start, scaled_mask * load16(atoms.rows, atom * n_features + start)
            )
        _correlate_rows(
            atoms,
            active_set.atom_indices,
            n_active,
            feature_buffers.atom,
            feature_buffers.working_copy,
            use_float64,
            active_set.right_hand_side,
        )
        atom_sq_norm = dot_row(atoms.rows, atom, feature_buffers.atom) * inverse_norm
    correlation = dot_row(atoms.rows, atom, feature_buffers.signal) * inverse_norm
    for i in range(n_active):
        correlation -= active_set.right_hand_side[i] * active_set.coefficients[i]
    return correlation, atom_sq_norm
