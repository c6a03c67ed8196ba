"""The scan of all blocks for violations, Gap Safe screening, and the selection of a working set."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import INT64_ZERO, jit_function, jit_inline, jit_single_caller
from ..problem import MAX_LAM
from ..products import dot_row
from ..simd import broadcast_as, fma, load8, load_as, load_scalar, store_vector
from .arrays import BlockAtomArrays, BlockPenaltyArrays, CandidateBuffers
from .certificate import BlockCertificate, Violations, add_violation, soft_threshold
from .linear_algebra import store_scalar

_CANDIDATE_RATIO = 0.9
"""The minimum correlation norm/threshold of a candidate. Near-violators often become active next."""
_RECOMPUTED_ERROR_MULTIPLE = 8
"""An excess within this multiple of the float32 error bound from zero is recomputed in float64."""
_FLOAT32_UNIT_ROUNDOFF = 2.0**-24
_EXTRA_ROUNDINGS = 8
"""The number of roundings in a float32 correlation in addition to one per feature, with a safety margin."""
_MAX_CUTOFF_BISECTIONS = 30
"""The maximum number of bisection steps in `_retain_largest`, which is reached only if excesses are tied."""


class ResidualScale(NamedTuple):
    """The scale factors of one problem in the current round."""

    inverse_signal_norm: float  # multiplies the thresholds of `BlockPenaltyArrays`
    residual_norm: float  # multiplies the correlations of the unit residuals
    error_bound: float  # a bound on the error of the float32 correlation norm of a block


@jit_inline
def make_residual_scale(atoms: BlockAtomArrays, signal_norm: float, residual_norm: float) -> ResidualScale:
    """Return the scale factors for a problem with the Frobenius norms `signal_norm` and `residual_norm`."""
    relative_error = (atoms.panels.shape[1] + _EXTRA_ROUNDINGS) * _FLOAT32_UNIT_ROUNDOFF
    error_bound = relative_error * math.sqrt(atoms.max_block_size) * residual_norm
    return ResidualScale(1 / max(signal_norm, np.finfo(np.float64).tiny), residual_norm, error_bound)


@jit_inline
def scale_threshold(threshold: float, scale: ResidualScale) -> float:
    """Return a `threshold` of `BlockPenaltyArrays` in the units of the normalized problem."""
    return min(threshold * scale.inverse_signal_norm, MAX_LAM)


@jit_function
def find_candidates(
    atoms: BlockAtomArrays,
    penalty: BlockPenaltyArrays,
    scale: ResidualScale,
    residuals: np.ndarray,
    correlations: np.ndarray,
    active_blocks: np.ndarray,
    buffers: CandidateBuffers,
) -> tuple[int, Violations]:
    """List the inactive blocks whose correlation norm may exceed `_CANDIDATE_RATIO` times their threshold.

    Return `(n_candidates, violations)`.
    """
    _compute_atom_scores(penalty, scale, correlations, buffers.atom_scores)
    block_starts, n_candidates = atoms.block_starts, INT64_ZERO
    for block in active_blocks:
        buffers.atom_scores[block_starts[block]] = -math.inf
    for block in range(len(block_starts) - 1):
        atom, stop = block_starts[block], load_scalar(block_starts, block + 1)
        score = load_scalar(buffers.atom_scores, atom)
        while atom + 1 < stop:
            atom += 1
            score += load_scalar(buffers.atom_scores, atom)
        buffers.block_scores[block] = score
        cutoff = _CANDIDATE_RATIO * scale_threshold(penalty.thresholds[block], scale) - scale.error_bound
        store_scalar(buffers.block_indices, n_candidates, block)
        n_candidates += score > cutoff * abs(cutoff)
    violations = Violations(0.0, 0.0, 0.0)
    for i in range(n_candidates):
        block = buffers.block_indices[i]
        threshold = scale_threshold(load_scalar(penalty.thresholds, block), scale)
        l1_threshold = scale_threshold(load_scalar(penalty.l1_thresholds, block_starts[block]), scale)
        excess = math.sqrt(load_scalar(buffers.block_scores, block)) + scale.error_bound - threshold
        if abs(excess) <= _RECOMPUTED_ERROR_MULTIPLE * scale.error_bound:
            sq_norm = 0.0
            for atom in range(block_starts[block], block_starts[block + 1]):
                for residual in residuals:
                    correlation = dot_row(atoms.rows, atom, residual)
                    sq_norm += soft_threshold(correlation, l1_threshold, penalty.positive) ** 2
            excess = math.sqrt(sq_norm) - threshold
        buffers.excesses[i] = excess
        violations = add_violation(violations, excess, threshold + l1_threshold)
    return n_candidates, violations


@jit_single_caller
def _compute_atom_scores(
    penalty: BlockPenaltyArrays, scale: ResidualScale, correlations: np.ndarray, atom_scores: np.ndarray
) -> None:
    """Write the sum of each atom's squared, soft-thresholded `correlations` to `atom_scores`."""
    n_padded_atoms = len(atom_scores)
    for start in range(0, n_padded_atoms, 8):
        l1_thresholds = load8(penalty.l1_thresholds, start) * scale.inverse_signal_norm
        scores = broadcast_as(0, l1_thresholds)
        for column in range(len(correlations)):
            correlation = load_as(correlations, column * n_padded_atoms + start, scores) * scale.residual_norm
            if penalty.has_l1 or penalty.positive:
                correlation = soft_threshold(correlation, l1_thresholds, penalty.positive)
            scores = fma(correlation, correlation, scores)
        store_vector(atom_scores, start, scores)


@jit_inline
def _is_screened(
    penalty: BlockPenaltyArrays,
    scale: ResidualScale,
    dual_norm: float,
    radius: float,
    block: int,
    score: float,
) -> bool:
    """Return whether `block` is inactive, and is zero at the optimum by the Gap Safe sphere of `radius`."""
    threshold = scale_threshold(load_scalar(penalty.thresholds, block), scale)
    max_norm = (threshold - radius) * dual_norm - scale.error_bound
    return (score >= 0) & (score < max_norm * abs(max_norm))


@jit_inline
def count_screened_atoms(
    penalty: BlockPenaltyArrays,
    scale: ResidualScale,
    certificate: BlockCertificate,
    block_scores: np.ndarray,
    input_atom_counts: np.ndarray,
) -> int:
    """Return the number of input atoms that the Gap Safe rule discards."""
    radius, n_screened = math.sqrt(2 * certificate.absolute_gap), 0
    for block in range(len(input_atom_counts) if penalty.gap_safe else 0):
        is_screened = _is_screened(penalty, scale, certificate.dual_norm, radius, block, block_scores[block])
        n_screened += is_screened * input_atom_counts[block]
    return n_screened


@jit_function
def select_candidates(
    penalty: BlockPenaltyArrays,
    scale: ResidualScale,
    certificate: BlockCertificate,
    buffers: CandidateBuffers,
    n_candidates: int,
    max_selected: int,
    out: np.ndarray,
) -> tuple[int, bool]:
    """Write up to `max_selected` unscreened candidates to `out`, by decreasing excess and increasing index.

    Return the number of selected blocks, and whether the selection includes all violating blocks. If that
    number exceeds the length of `out`, nothing is written.
    """
    block_indices, excesses = buffers.block_indices, buffers.excesses
    radius, n_retained = math.sqrt(2 * certificate.absolute_gap), INT64_ZERO
    for i in range(n_candidates):
        block = block_indices[i]
        store_scalar(block_indices, n_retained, block)
        store_scalar(excesses, n_retained, excesses[i])
        score = load_scalar(buffers.block_scores, block)
        is_screened = _is_screened(penalty, scale, certificate.dual_norm, radius, block, score)
        n_retained += not (penalty.gap_safe & is_screened)
    has_all_violators = _count_greater(excesses, n_retained, 0.0) <= max_selected
    if n_retained > max_selected:
        n_retained = _retain_largest(block_indices, excesses, n_retained, max_selected)
    for i in range(n_retained if n_retained <= len(out) else 0):
        rank, excess = 0, excesses[i]
        for j in range(n_retained):
            rank += (excesses[j] > excess) | ((excesses[j] == excess) & (j < i))
        out[rank] = block_indices[i]
    return n_retained, has_all_violators


@jit_inline
def _count_greater(excesses: np.ndarray, n_candidates: int, cutoff: float) -> int:
    n_greater = 0
    for i in range(n_candidates):
        n_greater += excesses[i] > cutoff
    return n_greater


@jit_single_caller
def _retain_largest(
    block_indices: np.ndarray, excesses: np.ndarray, n_candidates: int, max_count: int
) -> int:
    """Compact the candidates to about `max_count` with the largest `excesses`, and return the new count."""
    lower_cutoff = upper_cutoff = excesses[0]
    for i in range(n_candidates):
        lower_cutoff, upper_cutoff = min(lower_cutoff, excesses[i]), max(upper_cutoff, excesses[i])
    n_greater = 0  # the number of excesses above upper_cutoff
    for _ in range(_MAX_CUTOFF_BISECTIONS):
        cutoff = 0.5 * (lower_cutoff + upper_cutoff)
        n_above_cutoff = _count_greater(excesses, n_candidates, cutoff)
        if n_above_cutoff > max_count:
            lower_cutoff = cutoff
            continue
        upper_cutoff, n_greater = cutoff, n_above_cutoff
        if n_greater >= max_count - max_count // 8:
            lower_cutoff = math.inf
            break
    # After `_MAX_CUTOFF_BISECTIONS` steps, the excesses between `lower_cutoff` and `upper_cutoff` are tied.
    n_retained, n_ties_allowed = 0, max_count - n_greater
    for i in range(n_candidates):
        excess = excesses[i]
        is_tie = (excess <= upper_cutoff) & (excess >= lower_cutoff) & (n_ties_allowed > 0)
        store_scalar(block_indices, n_retained, block_indices[i])
        store_scalar(excesses, n_retained, excess)
        n_retained += (excess > upper_cutoff) | is_tie
        n_ties_allowed -= is_tie
    return n_retained
