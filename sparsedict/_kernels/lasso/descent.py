"""The active-set loop at a fixed lam: scan the candidates, add the largest violators, and repeat."""

import math
from typing import NamedTuple

import numpy as np

from ..duality import compute_correlation_magnitude
from ..jit import jit_function, jit_inline, jit_single_caller
from ..problem import (
    INTERRUPTED,
    LASSO,
    NNLS,
    SUM_TO_ONE,
    AtomArrays,
    PenaltyArrays,
    compute_index_mask,
    get_data_epsilon,
)
from ..products import dot_row
from ..quantization import QuantizedRows
from ..residual import FeatureBuffers
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    compute_maximum,
    load16,
    pack_keys,
    reduce_max,
    select_if_greater,
    unpack_score,
)
from .active_set import (
    REJECTED,
    ActiveSet,
    add_atom,
    extend_factor,
    remove_entry,
    set_entry,
    solve_direction,
    take_newton_step,
)
from .candidates import pad_candidates, remove_screened_candidates
from .gradient import (
    MAX_ENTERING_ATOMS,
    Candidates,
    compute_gram_block,
    compute_gram_column,
    compute_violations,
    recompute_borderline_correlations,
    scan_candidates,
)
from .objectives import bound_scan_error, compute_code_scale, evaluate_active_atoms
from .screening import apply_gap_safe_screening

CAPACITY_EXCEEDED = -1
"""The sentinel size of an active set that has exceeded the workspace's capacity, or was interrupted."""

_FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
_RANK_TOLERANCE_ULPS = 2
"""The numerical rank tolerance on the singular values of the unit atoms, in machine epsilons.

A smaller singular value needs coefficients whose rounding error cancels the decrease of the objective.
"""
_MIN_RANK_TOLERANCE = 3 * math.sqrt(_FLOAT64_EPSILON)
"""The smallest singular value of the unit atoms that a float64 Gram matrix resolves."""
_MAX_CHEAP_SCAN_ATOMS = 384
"""The number of atoms up to which a scan of the Gram matrix costs less than adding a suboptimal atom."""
_MIN_VIOLATION_RATIO = 0.2
"""The minimum violation of an atom added between two scans, relative to the first added atom's violation."""
_VIOLATION_TOLERANCE_FRACTION = 0.01
"""The relative violation that is ignored, as a fraction of `tol`. The gap grows by about the same amount."""
_BASE_SCAN_LIMIT = 100
"""The maximum number of scans for an empty active set, which terminates cycling due to rounding errors."""
_SCAN_LIMIT_PER_ATOM = 20
"""The increase of the scan limit per active atom."""
_MAX_CHEAP_SCAN_ELEMENTS = 3072
"""The dictionary size, in elements, up to which `_is_scan_cheap` returns True without a Gram matrix."""


class LassoWorkspace(NamedTuple):
    """One thread's buffers for the active-set solver."""

    active_set: ActiveSet
    feature_buffers: FeatureBuffers
    candidates: Candidates
    block_correlations: np.ndarray  # the correlations of a block of signals with all atoms
    quantized_signals: QuantizedRows  # the signals of `block_correlations` in int8
    is_listed: np.ndarray  # one flag per atom, all False between uses


class LassoState(NamedTuple):
    """The solver's progress on one signal."""

    n_active: int
    n_candidates: int  # the length of the candidate list
    n_unscreened: int  # the number of candidates that are not screened out
    is_factored: bool  # False for a warm start, until its factor is needed
    n_multiplications: float  # the estimated number of multiplications so far


class SolveMode(NamedTuple):
    """The precision and the stopping rule of one solver attempt."""

    use_float64: bool  # compute products from the atoms in float64
    is_least_squares: bool  # lam is nearly zero, and the certificate is the Frank–Wolfe gap
    negligible_violation: float  # if `is_least_squares`, violations below this value are ignored


@jit_inline
def _find_largest_violators(
    correlation: np.ndarray,
    entry_penalty_weights: np.ndarray,
    n_candidates: int,
    lam: float,
    negation_factor: float,
    position_mask: int,
) -> SimdVector:
    """Return the key of the largest violator in each of 16 interleaved groups of candidates.

    The keys sort by violation, and ``~key & position_mask`` is the violator's candidate position.
    """
    keys = broadcast_as(-1, pack_keys(load16(correlation, 0), 0, 0))
    start_positions = broadcast_as(0, keys)
    for start in range(0, n_candidates, FEATURE_ALIGNMENT):
        violations = compute_violations(correlation, entry_penalty_weights, start, lam, negation_factor)
        keys = compute_maximum(keys, pack_keys(violations, start_positions, position_mask))
        start_positions = start_positions + FEATURE_ALIGNMENT
    return keys


@jit_inline
def _remove_key(keys: SimdVector, max_key: int) -> SimdVector:
    return select_if_greater(keys, max_key - 1, -1, keys)


@jit_function
def refine_coefficients(
    n_active: int,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    workspace: LassoWorkspace,
    refactor: bool,
    use_float64: bool,
    flags: np.ndarray,
) -> int:
    """Refine the coefficients so that each active atom's float64 correlation equals sign·threshold.

    If `refactor`, the Cholesky factor is recomputed first, and atoms that are linearly dependent on preceding
    atoms are removed. Return the active set's new size.
    """
    active_set, buffers, candidates = workspace.active_set, workspace.feature_buffers, workspace.candidates
    epsilon = _FLOAT64_EPSILON if use_float64 else penalty.epsilon
    uses_gram_block = candidates.gram_block.size > 0 and not use_float64
    i = 0 if refactor else n_active
    block_row = group_size = 0
    while i < n_active:
        if flags[INTERRUPTED]:
            return 0
        if uses_gram_block and block_row == group_size:
            block_row, group_size = 0, min(MAX_ENTERING_ATOMS, n_active - i)
            for member_index in range(group_size):
                candidates.group_atoms[member_index] = active_set.atom_indices[i + member_index]
                candidates.group_positions[member_index] = active_set.candidate_positions[i + member_index]
            compute_gram_block(candidates, group_size, active_set, i, atoms)
        atom = active_set.atom_indices[i]
        row = block_row if uses_gram_block else -1
        diagonal = (
            compute_gram_column(active_set, i, atom, row, atoms, buffers, candidates, use_float64)[1]
            + penalty.ridge[atom]
        )
        block_row += 1
        pivot = diagonal - solve_direction(active_set, i)
        if pivot > 16 * epsilon * diagonal and math.isfinite(active_set.coefficients[i]):
            extend_factor(active_set, i, pivot)
            i += 1
        else:
            n_active = remove_entry(active_set, n_active, i)
    evaluate_active_atoms(active_set, n_active, lam, atoms, penalty, buffers)
    return take_newton_step(active_set, n_active)


@jit_function
def _compute_violator_gram_block(
    keys: SimdVector, position_mask: int, n_active: int, atoms: AtomArrays, workspace: LassoWorkspace
) -> int:
    """Compute the Gram entries of the largest violators in `keys`, and return the number of violators."""
    candidates, group_size = workspace.candidates, 0
    min_violation = _MIN_VIOLATION_RATIO * unpack_score(reduce_max(keys))
    while group_size < MAX_ENTERING_ATOMS:
        key = reduce_max(keys)
        if key < 0 or not unpack_score(key) > min_violation:
            break
        keys = _remove_key(keys, key)
        candidates.group_atoms[group_size] = candidates.atom_indices[~key & position_mask]
        candidates.group_positions[group_size] = ~key & position_mask
        group_size += 1
    compute_gram_block(candidates, group_size, workspace.active_set, n_active, atoms)
    return group_size


@jit_inline
def _compute_rank_test_parameters(
    lam: float, penalty: PenaltyArrays, buffers: FeatureBuffers, mode: SolveMode
) -> tuple[float, float]:
    """Return the `rank_tolerance` and `max_residual_norm` for `add_atom`."""
    rank_tolerance = max(_RANK_TOLERANCE_ULPS * get_data_epsilon(penalty), _MIN_RANK_TOLERANCE)
    max_residual_norm = 1.0
    if mode.use_float64:  # the last scan has computed the residual
        max_residual_norm = math.sqrt(dot_row(buffers.residual, 0, buffers.residual))
    # If lam > rank_tolerance·max_residual_norm, the ℓ1 penalty exceeds the gain along a dependent direction,
    # so the rank test is unnecessary.
    needs_test = penalty.problem_type == NNLS or lam <= rank_tolerance * max_residual_norm
    return (rank_tolerance if needs_test else 0.0), max_residual_norm


@jit_inline
def _is_scan_cheap(atoms: AtomArrays, penalty: PenaltyArrays) -> bool:
    """Return whether the dictionary is within the size limit for frequent scans between atom additions."""
    n_atoms, n_padded_features = atoms.rows.shape
    # With overcomplete atoms, NNLS has many exact fits, and the result depends on the order in which atoms
    # are added. This order must be the same with and without a Gram matrix.
    is_order_fixed = (
        penalty.problem_type in (NNLS, SUM_TO_ONE) and n_atoms > n_padded_features - FEATURE_ALIGNMENT
    )
    if len(atoms.gram) or is_order_fixed:
        return n_atoms <= _MAX_CHEAP_SCAN_ATOMS
    return (atoms.panels.size or atoms.rows.size) <= _MAX_CHEAP_SCAN_ELEMENTS


@jit_single_caller
def _add_violators(
    keys: SimdVector,
    position_mask: int,
    n_active: int,
    lam: float,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    workspace: LassoWorkspace,
    mode: SolveMode,
) -> tuple[int, int]:
    """Add violators in decreasing order of violation, until a new scan is likely to find larger violations.

    Return the active set's size or CAPACITY_EXCEEDED, and the number of atoms added.
    """
    active_set, candidates = workspace.active_set, workspace.candidates
    epsilon = _FLOAT64_EPSILON if mode.use_float64 else penalty.epsilon
    # A violation must exceed relative_tolerance·threshold + absolute_tolerance.
    relative_tolerance, absolute_tolerance = _VIOLATION_TOLERANCE_FRACTION * penalty.tol, epsilon
    if mode.is_least_squares:
        relative_tolerance, absolute_tolerance = (
            0.0,
            max(8 * epsilon * compute_code_scale(active_set, n_active), mode.negligible_violation),
        )
    rank_tolerance, max_residual_norm = _compute_rank_test_parameters(
        lam, penalty, workspace.feature_buffers, mode
    )
    is_scan_cheap = _is_scan_cheap(atoms, penalty)
    max_attempts = (1 if mode.is_least_squares else 3) if is_scan_cheap else MAX_ENTERING_ATOMS
    uses_gram_block = candidates.gram_block.size > 0 and not mode.use_float64
    if uses_gram_block:
        max_attempts = _compute_violator_gram_block(keys, position_mask, n_active, atoms, workspace)
    n_added, min_violation = 0, 0.0
    for rank in range(FEATURE_ALIGNMENT):
        if rank == max_attempts:
            break
        key = reduce_max(keys)
        if key < 0 or not unpack_score(key) > min_violation:
            break
        if n_active + 1 >= len(active_set.inverse_factor):
            return CAPACITY_EXCEEDED, n_added
        keys = _remove_key(keys, key)
        position = ~key & position_mask
        atom = candidates.atom_indices[position]
        correlation, diagonal = compute_gram_column(
            active_set,
            n_active,
            atom,
            rank if uses_gram_block else -1,
            atoms,
            workspace.feature_buffers,
            candidates,
            mode.use_float64,
        )
        threshold = lam * penalty.penalty_weights[atom]
        violation = compute_correlation_magnitude(correlation, penalty.negation_factor) - threshold
        if not violation > max(min_violation, relative_tolerance * threshold + absolute_tolerance):
            if is_scan_cheap and n_added:
                break
            continue
        sign, penalty_weight = math.copysign(1.0, correlation), penalty.penalty_weights[atom]
        diagonal += penalty.ridge[atom]
        index, coefficient = add_atom(
            active_set,
            n_active,
            sign,
            penalty_weight,
            violation,
            diagonal,
            epsilon,
            rank_tolerance,
            max_residual_norm,
        )
        if index == REJECTED:
            max_attempts += not uses_gram_block
            continue
        if n_added == 0:
            min_violation = _MIN_VIOLATION_RATIO * violation
        set_entry(active_set, index, atom, position, sign, penalty_weight, coefficient)
        n_active = index + 1
        n_added += 1
    return n_active, n_added


@jit_single_caller
def solve_fixed_lam_lasso(
    state: LassoState,
    lam: float,
    may_add_atoms: bool,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    workspace: LassoWorkspace,
    mode: SolveMode,
    flags: np.ndarray,
) -> LassoState:
    """Optimize the code at `lam` over the candidates. On return, the correlations match the coefficients."""
    active_set, buffers, candidates = workspace.active_set, workspace.feature_buffers, workspace.candidates
    n_active, n_candidates, n_unscreened, is_factored, n_multiplications = state
    position_mask = compute_index_mask(n_candidates)
    is_int8 = len(candidates.error_bound) > 0 and not mode.use_float64
    n_scans, needs_scan = 0, True
    if mode.use_float64:
        # An overflow in the working precision leaves NaN in the padding, which float64 scans do not write.
        pad_candidates(candidates, active_set.entry_penalty_weights, n_candidates)
    while True:
        if flags[INTERRUPTED]:
            return LassoState(CAPACITY_EXCEEDED, n_candidates, n_unscreened, is_factored, n_multiplications)
        if needs_scan:
            if mode.use_float64 and is_factored:
                n_active = refine_coefficients(n_active, lam, atoms, penalty, workspace, False, True, flags)
            scan_candidates(candidates, n_candidates, atoms, buffers, active_set, n_active, mode.use_float64)
            n_scans += 1
            n_multiplications += (n_candidates + 8 * n_active) * (n_active + len(buffers.signal))
            if penalty.gap_safe:
                n_screened = apply_gap_safe_screening(
                    active_set, n_active, lam, atoms, penalty, buffers, candidates, n_candidates
                )
                if n_screened:
                    n_unscreened -= n_screened
                    n_candidates = remove_screened_candidates(
                        active_set, n_active, candidates, n_candidates, n_unscreened, atoms
                    )
        else:
            margin = bound_scan_error(penalty, buffers, active_set, n_active)
            recompute_borderline_correlations(
                candidates,
                active_set.entry_penalty_weights,
                lam,
                penalty.negation_factor,
                margin,
                atoms,
                buffers,
            )
        # After a scan of int8 correlations, borderline correlations must be recomputed in floating point
        # before stopping.
        may_stop = not (is_int8 and needs_scan)
        keys = _find_largest_violators(
            candidates.correlation,
            active_set.entry_penalty_weights,
            n_candidates,
            lam,
            penalty.negation_factor,
            position_mask,
        )
        # A warm start that is already optimal is certified without its factor.
        needs_scan = not is_factored and (reduce_max(keys) >= 0 or penalty.problem_type != LASSO)
        if needs_scan:
            n_active = refine_coefficients(
                n_active, lam, atoms, penalty, workspace, True, mode.use_float64, flags
            )
            is_factored = True
        if (
            may_add_atoms
            and reduce_max(keys) >= 0
            and n_scans < _BASE_SCAN_LIMIT + _SCAN_LIMIT_PER_ATOM * n_active
        ):
            n_active, n_added = _add_violators(
                keys, position_mask, n_active, lam, atoms, penalty, workspace, mode
            )
            needs_scan |= n_added > 0
        if n_active == CAPACITY_EXCEEDED or (may_stop and not needs_scan):
            return LassoState(n_active, n_candidates, n_unscreened, is_factored, n_multiplications)
