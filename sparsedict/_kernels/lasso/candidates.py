"""The list of candidate atoms of one signal: its initialization, and its reduction by screening."""

import math

import numpy as np

from ..duality import compute_correlation_magnitude
from ..jit import jit_function, jit_inline
from ..problem import AtomArrays, CodeArrays, PenaltyArrays, SurvivorBitmap, is_survivor
from ..simd import FEATURE_ALIGNMENT, broadcast_as, compute_maximum, load16, reduce_max
from .active_set import ActiveSet, set_entry
from .gradient import Candidates

_GATHER_COST = 8
"""The cost per entry of gathering from a Gram row, relative to reading the row contiguously."""


@jit_inline
def _append_candidate(
    candidate_atoms: np.ndarray,
    entry_penalty_weights: np.ndarray,
    n_candidates: int,
    atom: int,
    penalty: PenaltyArrays,
) -> int:
    candidate_atoms[n_candidates] = atom
    entry_penalty_weights[n_candidates] = penalty.penalty_weights[atom]
    return n_candidates + 1


@jit_inline
def pad_candidates(candidates: Candidates, entry_penalty_weights: np.ndarray, n_candidates: int) -> None:
    """Fill the last SIMD vector of the candidate list with entries that can never be violators."""
    for position in range(n_candidates, -(-n_candidates // FEATURE_ALIGNMENT) * FEATURE_ALIGNMENT):
        entry_penalty_weights[position], candidates.correlation[position] = math.inf, 0


@jit_function
def list_all_atoms(
    candidate_atoms: np.ndarray, entry_penalty_weights: np.ndarray, penalty: PenaltyArrays
) -> None:
    for atom in range(len(penalty.penalty_weights)):
        _append_candidate(candidate_atoms, entry_penalty_weights, atom, atom, penalty)


@jit_function
def list_working_set(
    candidate_atoms: np.ndarray,
    entry_penalty_weights: np.ndarray,
    penalty: PenaltyArrays,
    support: np.ndarray,
    working_set: np.ndarray,
    survivors: SurvivorBitmap,
    signal_index: int,
    is_listed: np.ndarray,
) -> int:
    """List `support`, the unpenalized atoms and `working_set` without duplicates.

    Return the number of candidates.
    """
    n_candidates = 0
    for atom in support:
        n_candidates = _append_candidate(candidate_atoms, entry_penalty_weights, n_candidates, atom, penalty)
        is_listed[atom] = True
    for i in range(-len(penalty.unpenalized_indices), len(working_set)):
        atom = penalty.unpenalized_indices[i] if i < 0 else working_set[i]
        if atom < 0:
            break
        if not is_listed[atom] and (
            len(survivors.bit_index) == 0 or is_survivor(survivors, signal_index, atom)
        ):
            n_candidates = _append_candidate(
                candidate_atoms, entry_penalty_weights, n_candidates, atom, penalty
            )
            is_listed[atom] = True
    for candidate_position in range(n_candidates):
        is_listed[candidate_atoms[candidate_position]] = False
    return n_candidates


@jit_function
def load_code(
    active_set: ActiveSet,
    codes: CodeArrays,
    code_index: int,
    is_support_listed_first: bool,
    signal_norm: float,
    inverse_norms: np.ndarray,
    penalty: PenaltyArrays,
) -> int:
    """Load code `code_index` into `active_set` without factorizing, and return `n_active`."""
    for i in range(codes.nnz[code_index]):
        atom = codes.indices[codes.offsets[code_index] + i]
        coefficient = codes.data[codes.offsets[code_index] + i] / (inverse_norms[atom] * signal_norm)
        candidate_position = i if is_support_listed_first else int(atom)
        set_entry(
            active_set,
            i,
            atom,
            candidate_position,
            math.copysign(1.0, coefficient),
            penalty.penalty_weights[atom],
            coefficient,
        )
    return codes.nnz[code_index]


@jit_function
def apply_survivor_bitmap(
    entry_penalty_weights: np.ndarray, survivors: SurvivorBitmap, signal_index: int
) -> int:
    """Exclude the inactive atoms that are not in `survivors`, and return the number of excluded atoms."""
    n_screened = 0
    for atom in range(survivors.bits.shape[1]):
        if not is_survivor(survivors, signal_index, atom) and entry_penalty_weights[atom] < math.inf:
            entry_penalty_weights[atom] = math.inf
            n_screened += 1
    return n_screened


@jit_function
def remove_screened_candidates(
    active_set: ActiveSet,
    n_active: int,
    candidates: Candidates,
    n_candidates: int,
    n_unscreened: int,
    atoms: AtomArrays,
) -> int:
    """Remove screened candidates if that reduces the scan cost, and return the new `n_candidates`."""
    if len(atoms.gram) and n_candidates == len(atoms.rows) and n_unscreened * _GATHER_COST > n_candidates:
        return n_candidates
    entry_penalty_weights, n_retained = active_set.entry_penalty_weights, 0
    # Active and screened atoms both have an infinite entry weight, so mark active atom i with −1 − i.
    for i in range(n_active):
        entry_penalty_weights[active_set.candidate_positions[i]] = -1 - i
    for candidate_position in range(n_candidates):
        penalty_weight = np.float64(entry_penalty_weights[candidate_position])
        if penalty_weight < 0:
            active_set.candidate_positions[int(-1 - penalty_weight)] = n_retained
        if penalty_weight < math.inf:
            candidates.atom_indices[n_retained] = candidates.atom_indices[candidate_position]
            candidates.correlation[n_retained] = candidates.correlation[candidate_position]
            entry_penalty_weights[n_retained] = penalty_weight if penalty_weight >= 0 else math.inf
            n_retained += 1
    pad_candidates(candidates, entry_penalty_weights, n_retained)
    return n_retained


@jit_function
def compute_entry_lam(
    correlation: np.ndarray,
    entry_penalty_weights: np.ndarray,
    n_candidates: int,
    negation_factor: float,
    error_bound: float,
) -> float:
    """Return the lam at which the first inactive candidate becomes a violator: λmax for a zero code."""
    max_correlation_ratios = broadcast_as(0, load16(correlation, 0))
    for start in range(0, n_candidates, FEATURE_ALIGNMENT):
        correlation_ratios = (
            compute_correlation_magnitude(load16(correlation, start), negation_factor) + error_bound
        ) / load16(entry_penalty_weights, start)
        max_correlation_ratios = compute_maximum(correlation_ratios, max_correlation_ratios)
    return reduce_max(max_correlation_ratios)
