"""Safe screening of one signal's candidates, from correlations that the solver has already computed."""

import math

import numpy as np

from ..duality import compute_dual_objective
from ..jit import jit_function, jit_inline
from ..problem import AtomArrays, PenaltyArrays
from ..products import dot_row
from ..residual import FeatureBuffers
from ..safe_regions import DOME, bound_float_error, compute_ball, compute_exact_score, is_atom_screened
from ..simd import FEATURE_ALIGNMENT, compare_greater, pop_lowest_bit
from .active_set import ActiveSet
from .candidates import compute_entry_lam
from .gradient import Candidates, compute_violations
from .objectives import bound_scan_error, evaluate_active_atoms


@jit_inline
def _find_lam_max_atom(
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    signal: np.ndarray,
    correlation: np.ndarray,
    entry_penalty_weights: np.ndarray,
) -> tuple[int, float]:
    """Return the lowest-indexed atom that attains λmax, and λmax; or −1 and `lam` if λmax ≤ lam."""
    n_atoms, margin, negation_factor = (
        len(atoms.rows),
        2 * bound_float_error(atoms, penalty),
        penalty.negation_factor,
    )
    min_lam_max = max(
        lam, compute_entry_lam(correlation, entry_penalty_weights, n_atoms, negation_factor, -margin)
    )
    lam_max_atom, lam_max = -1, lam
    for start in range(0, n_atoms, FEATURE_ALIGNMENT):
        violations = compute_violations(
            correlation, entry_penalty_weights, start, min_lam_max, negation_factor
        )
        candidate_mask = compare_greater(violations, -margin)
        while candidate_mask:
            lane, candidate_mask = pop_lowest_bit(candidate_mask)
            score = compute_exact_score(atoms, penalty, start + lane, signal)
            if score > lam_max:
                lam_max_atom, lam_max = start + lane, score
    return lam_max_atom, lam_max


@jit_function
def apply_gram_rule(
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    signal: np.ndarray,
    correlation: np.ndarray,
    entry_penalty_weights: np.ndarray,
) -> int:
    """Exclude the atoms that the static rule `penalty.gram_rule` discards, and return their number.

    The center of each rule's region is a·signal − b·n. Its products with the atoms are therefore a
    combination of the signal's `correlation` and one row of the Gram matrix. All atoms must be listed and
    inactive.
    """
    lam_max_atom, max_distance, cosine, normal_scale = -1, 1.0, 0.0, 0.0
    if len(penalty.unpenalized_indices) == 0:
        lam_max_atom, lam_max = _find_lam_max_atom(
            lam, atoms, penalty, signal, correlation, entry_penalty_weights
        )
        max_distance = 1.0 - lam / lam_max
    if lam_max_atom >= 0:
        signal_product = dot_row(atoms.rows, lam_max_atom, signal) * atoms.inverse_norms[lam_max_atom]
        normal_scale = math.copysign(1.0, signal_product) / math.sqrt(1.0 + penalty.ridge[lam_max_atom])
        cosine = signal_product * normal_scale
    depth, gram_row = max_distance * cosine, atoms.gram[max(lam_max_atom, 0)]
    signal_weight, normal_weight, radius = compute_ball(penalty.gram_rule, max_distance, depth, cosine)
    product_error, n_screened = (1.0 + normal_weight) * bound_float_error(atoms, penalty), 0
    for atom in range(len(atoms.rows)):
        normal_product = gram_row[atom] * normal_scale
        # Always retain the λmax atom: its constraint is tight, and the products omit its ridge coordinate.
        is_screened = (atom != lam_max_atom) & is_atom_screened(
            signal_weight * correlation[atom] - normal_weight * normal_product,
            normal_product,
            product_error,
            radius,
            depth,
            penalty.gram_rule == DOME,
            penalty.ridge[atom],
            lam * penalty.penalty_weights[atom],
            penalty.negation_factor,
        )
        entry_penalty_weights[atom] = math.inf if is_screened else entry_penalty_weights[atom]
        n_screened += is_screened
    return n_screened


@jit_function
def apply_gap_safe_screening(
    active_set: ActiveSet,
    n_active: int,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    feature_buffers: FeatureBuffers,
    candidates: Candidates,
    n_candidates: int,
) -> int:
    """Apply Gap Safe screening, and return the number of atoms excluded.

    An atom is excluded if |θ·atom| + √(2·gap)·‖atom‖ is below its threshold.
    """
    primal_objective, residual_sq_norm, signal_product, dual_norm = evaluate_active_atoms(
        active_set, n_active, lam, atoms, penalty, feature_buffers
    )
    error_bound = bound_scan_error(penalty, feature_buffers, active_set, n_active)
    dual_norm = max(
        dual_norm,
        compute_entry_lam(
            candidates.correlation,
            active_set.entry_penalty_weights,
            n_candidates,
            penalty.negation_factor,
            error_bound,
        )
        / lam,
    )
    radius = math.sqrt(
        2.0 * max(primal_objective - compute_dual_objective(residual_sq_norm, signal_product, dual_norm), 0.0)
        + 1e-14
    )
    n_screened = 0
    for candidate_position in range(n_candidates):
        atom = candidates.atom_indices[candidate_position]
        is_screened = is_atom_screened(
            np.float64(candidates.correlation[candidate_position]) / dual_norm,
            0.0,
            error_bound / dual_norm,
            radius,
            0.0,
            False,
            penalty.ridge[atom],
            lam * penalty.penalty_weights[atom],
            penalty.negation_factor,
        )
        if is_screened and active_set.entry_penalty_weights[candidate_position] < math.inf:
            active_set.entry_penalty_weights[candidate_position] = math.inf
            n_screened += 1
    return n_screened
