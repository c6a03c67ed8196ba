"""Working-set selection: for each residual, the atoms with the highest scores.

A score is an upper bound on |correlation|/penalty weight for the unit residual. The score of every atom
outside a working set is at most that set's threshold.
"""

from typing import Any, NamedTuple

import numpy as np

from ..duality import compute_correlation_magnitude
from ..jit import jit_function, jit_inline, jit_kernel
from ..quantization import QuantizedRows
from ..simd import compare_greater, count_lanes, load_panel, load_scalar, pop_lowest_bit
from .chunks import (
    ATOMS_PER_CHUNK,
    EMPTY_BITMASK,
    RESIDUALS_PER_PANEL,
    PairBuffers,
    QuantizedOperands,
    ResidualPanel,
    bound_correlation_errors,
    bound_pair_error,
    compare_scores_above,
    compute_quantized_product,
    find_marked_atoms,
    list_pairs,
    load_panel_rows,
    make_lane_mask,
    mark_lanes,
    multiply_chunk,
    prefetch_marked_rows,
)


class ScoreParameters(NamedTuple):
    """The parameters that convert a correlation to a score."""

    inverse_penalty_weights: np.ndarray  # 1/penalty weight, or 0 for a zero or unpenalized atom
    negation_factor: float


class WorkingSetArrays(NamedTuple):
    """The working sets, with one row per residual."""

    atom_indices: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    threshold: np.ndarray  # an upper bound on the scores of all atoms outside the working set


@jit_function
def _retain_atoms_above_mean(atom_indices: np.ndarray, scores: np.ndarray) -> tuple[int, Any]:
    """Retain the `atom_indices` whose `scores` exceed the mean. Return `(n_retained, score_cutoff)`."""
    score_sum, max_score, min_score = 0.0, scores[0], scores[0]
    for i in range(len(scores)):
        score_sum += scores[i]
        max_score = max(max_score, scores[i])
        min_score = min(min_score, scores[i])
    score_cutoff = max(np.float32(score_sum / len(scores)), min_score)
    if score_cutoff >= max_score:
        # All scores are equal within rounding, so retain any half that includes the maximum.
        max_index = np.argmax(scores)
        atom_indices[0] = atom_indices[max_index]
        scores[0] = scores[max_index]
        return len(scores) // 2, max_score
    n_retained = 0
    for start in range(0, len(scores), 64):
        above_threshold_mask = compare_scores_above(scores, start, min(start + 64, len(scores)), score_cutoff)
        while above_threshold_mask:
            i, above_threshold_mask = pop_lowest_bit(above_threshold_mask)
            atom_indices[np.uint64(n_retained)] = load_scalar(atom_indices, start + i)
            scores[np.uint64(n_retained)] = load_scalar(scores, start + i)
            n_retained += 1
    return n_retained, score_cutoff


@jit_inline
def _append_atom(working_sets: WorkingSetArrays, residual_index: Any, atom: int, score: Any) -> bool:
    """Append `atom` to working set `residual_index`. Return whether the set was full and has been pruned.

    Pruning removes the atoms with the lowest scores, and increases the set's threshold.
    """
    set_size = np.uint64(working_sets.sizes[residual_index])
    working_sets.atom_indices[residual_index, set_size] = atom
    working_sets.scores[residual_index, set_size] = score
    working_sets.sizes[residual_index] = set_size + np.uint64(1)
    if set_size + np.uint64(1) < working_sets.atom_indices.shape[1]:
        return False
    working_sets.sizes[residual_index], score_cutoff = _retain_atoms_above_mean(
        working_sets.atom_indices[residual_index], working_sets.scores[residual_index]
    )
    working_sets.threshold[residual_index] = max(working_sets.threshold[residual_index], score_cutoff)
    return True


@jit_inline
def _compute_score(
    correlation: Any,
    operands: QuantizedOperands,
    score_parameters: ScoreParameters,
    atom: int,
    residual_index: int,
) -> Any:
    negation_factor: Any = np.float32(score_parameters.negation_factor)
    upper_bound = compute_correlation_magnitude(correlation, negation_factor) + bound_pair_error(
        operands, atom, residual_index
    )
    return upper_bound * load_scalar(score_parameters.inverse_penalty_weights, atom)


@jit_function
def _score_pairs(
    operands: QuantizedOperands,
    score_parameters: ScoreParameters,
    start: int,
    residual_indices: np.ndarray,
    pair_buffers: PairBuffers,
    n_pairs: int,
) -> None:
    """Score each listed pair with a separate inner product."""
    for i in range(n_pairs):
        atom, residual_index = (
            start + (load_scalar(pair_buffers.pair_indices, i) >> 6),
            load_scalar(residual_indices, load_scalar(pair_buffers.pair_indices, i) & 63),
        )
        correlation = compute_quantized_product(operands, atom, residual_index) * load_scalar(
            operands.residuals.step, residual_index
        )
        pair_buffers.scores[np.uint64(i)] = _compute_score(
            correlation, operands, score_parameters, atom, residual_index
        )


@jit_function
def _insert_pairs(
    start: int,
    residual_indices: np.ndarray,
    pair_buffers: PairBuffers,
    n_pairs: int,
    working_sets: WorkingSetArrays,
    thresholds: np.ndarray,
) -> None:
    """Insert the scored pairs that exceed their lane's threshold, and update `thresholds`."""
    for block_start in range(0, n_pairs, 64):
        above_threshold_mask = EMPTY_BITMASK
        for i in range(block_start, min(block_start + 64, n_pairs)):
            above_threshold_mask |= np.uint64(
                load_scalar(pair_buffers.scores, i)
                > load_scalar(thresholds, load_scalar(pair_buffers.pair_indices, i) & 63)
            ) << np.uint64(i - block_start)
        while above_threshold_mask:
            i, above_threshold_mask = pop_lowest_bit(above_threshold_mask)
            pair_index = load_scalar(pair_buffers.pair_indices, block_start + i)
            residual_index = np.uint64(load_scalar(residual_indices, pair_index & 63))
            if _append_atom(
                working_sets,
                residual_index,
                start + (pair_index >> 6),
                load_scalar(pair_buffers.scores, block_start + i),
            ):
                thresholds[np.uint64(pair_index & 63)] = working_sets.threshold[residual_index]


@jit_function
def _mark_pairs_above_threshold(
    atoms: QuantizedRows,
    score_parameters: ScoreParameters,
    start: int,
    stop: int,
    panel: ResidualPanel,
    thresholds: np.ndarray,
    n_residuals: int,
    pair_buffers: PairBuffers,
) -> Any:
    """Mark a chunk's pairs whose scores exceed their lane's threshold. Return the marked atoms' bitmask."""
    lane_mask, negation_factor = make_lane_mask(n_residuals), score_parameters.negation_factor
    pair_buffers.lane_bits[:] = 0
    for lane_start in range(0, n_residuals, count_lanes(load_panel(thresholds, 0))):
        residual_errors, tail_norms = (
            load_panel(panel.error, lane_start),
            load_panel(panel.tail_norm, lane_start),
        )
        lane_thresholds = load_panel(thresholds, lane_start)
        for atom in range(start, stop):
            correlations = load_panel(panel.correlations, (atom - start) * RESIDUALS_PER_PANEL + lane_start)
            upper_bound = compute_correlation_magnitude(
                correlations, negation_factor
            ) + bound_correlation_errors(residual_errors, tail_norms, atoms, atom)
            above_threshold_mask = compare_greater(
                upper_bound * load_scalar(score_parameters.inverse_penalty_weights, atom), lane_thresholds
            )
            pair_buffers.lane_bits[np.uint64(atom - start)] |= (
                above_threshold_mask << np.uint64(lane_start) & lane_mask
            )
    return find_marked_atoms(pair_buffers)


@jit_function
def _select_atoms_for_panel(
    operands: QuantizedOperands,
    full_operands: QuantizedOperands,
    refine: bool,
    score_parameters: ScoreParameters,
    start: int,
    group_stop: int,
    residual_indices: np.ndarray,
    working_sets: WorkingSetArrays,
    panel: ResidualPanel,
    pair_buffers: PairBuffers,
    thresholds: np.ndarray,
) -> None:
    load_panel_rows(operands, residual_indices, panel)
    for lane in range(len(residual_indices)):
        thresholds[lane] = working_sets.threshold[residual_indices[lane]]
    for chunk_start in range(start, group_stop, ATOMS_PER_CHUNK):
        stop = min(chunk_start + ATOMS_PER_CHUNK, group_stop)
        multiply_chunk(operands, chunk_start, stop, residual_indices, panel)
        marked_atoms = _mark_pairs_above_threshold(
            operands.atoms,
            score_parameters,
            chunk_start,
            stop,
            panel,
            thresholds,
            len(residual_indices),
            pair_buffers,
        )
        if not marked_atoms:
            continue
        if refine:
            prefetch_marked_rows(full_operands.atoms.words, chunk_start, marked_atoms)
        n_pairs = list_pairs(pair_buffers, marked_atoms)
        if refine:
            _score_pairs(
                full_operands, score_parameters, chunk_start, residual_indices, pair_buffers, n_pairs
            )
        else:
            for i in range(n_pairs):
                chunk_atom_index, lane = (
                    load_scalar(pair_buffers.pair_indices, i) >> 6,
                    load_scalar(pair_buffers.pair_indices, i) & 63,
                )
                correlation = load_scalar(panel.correlations, chunk_atom_index * RESIDUALS_PER_PANEL + lane)
                pair_buffers.scores[np.uint64(i)] = _compute_score(
                    correlation,
                    operands,
                    score_parameters,
                    chunk_start + chunk_atom_index,
                    load_scalar(residual_indices, lane),
                )
        _insert_pairs(chunk_start, residual_indices, pair_buffers, n_pairs, working_sets, thresholds)


@jit_kernel
def select_atoms(
    operands: QuantizedOperands,
    full_operands: QuantizedOperands,
    refine: bool,
    score_parameters: ScoreParameters,
    atom_boundaries: np.ndarray,
    indptr: np.ndarray,
    residual_indices: np.ndarray,
    working_sets: WorkingSetArrays,
    panel: ResidualPanel,
    pair_buffers: PairBuffers,
    thresholds: np.ndarray,
) -> None:
    """Update the working sets of residual_indices[indptr[g]:indptr[g + 1]] with each atom group g.

    Group g is atom_boundaries[g]..atom_boundaries[g + 1]. With `refine`, a pair that `operands` cannot
    exclude is scored with `full_operands`.
    """
    n_lanes = len(thresholds)
    for group_index in range(len(atom_boundaries) - 1):
        start, group_stop = atom_boundaries[group_index], atom_boundaries[group_index + 1]
        for row_start in range(indptr[group_index], indptr[group_index + 1], n_lanes):
            panel_rows = residual_indices[row_start : min(row_start + n_lanes, indptr[group_index + 1])]
            _select_atoms_for_panel(
                operands,
                full_operands,
                refine,
                score_parameters,
                start,
                group_stop,
                panel_rows,
                working_sets,
                panel,
                pair_buffers,
                thresholds,
            )


@jit_kernel
def select_survivors(
    full_operands: QuantizedOperands,
    score_parameters: ScoreParameters,
    survivor_bits: np.ndarray,
    lane_mask: int,
    residual_indices: np.ndarray,
    working_sets: WorkingSetArrays,
    pair_buffers: PairBuffers,
    thresholds: np.ndarray,
) -> None:
    """Update the working set of each lane in `lane_mask` with the atoms that `survivor_bits` retains."""
    for lane in range(len(thresholds)):
        thresholds[lane] = working_sets.threshold[residual_indices[lane]]
    for start in range(0, len(survivor_bits), ATOMS_PER_CHUNK):
        marked_atoms = EMPTY_BITMASK
        for atom in range(start, min(start + ATOMS_PER_CHUNK, len(survivor_bits))):
            marked_atoms = mark_lanes(
                pair_buffers, marked_atoms, atom - start, load_scalar(survivor_bits, atom) & lane_mask
            )
        n_pairs = list_pairs(pair_buffers, marked_atoms)
        _score_pairs(full_operands, score_parameters, start, residual_indices, pair_buffers, n_pairs)
        _insert_pairs(start, residual_indices, pair_buffers, n_pairs, working_sets, thresholds)


@jit_kernel
def merge_working_sets(
    partial_sets: WorkingSetArrays, residual_indices: np.ndarray, working_sets: WorkingSetArrays
) -> None:
    """Merge `partial_sets` (one block of rows per atom range) into `working_sets` at `residual_indices`."""
    n_residuals = len(working_sets.sizes)
    for residual_index in residual_indices:
        for partial_set_index in range(residual_index, len(partial_sets.sizes), n_residuals):
            working_sets.threshold[residual_index] = max(
                working_sets.threshold[residual_index], partial_sets.threshold[partial_set_index]
            )
        for partial_set_index in range(residual_index, len(partial_sets.sizes), n_residuals):
            for i in range(partial_sets.sizes[partial_set_index]):
                # Retain atoms that tie with the threshold, because a set of equal scores would otherwise
                # become empty.
                if partial_sets.scores[partial_set_index, i] >= working_sets.threshold[residual_index]:
                    _append_atom(
                        working_sets,
                        np.uint64(residual_index),
                        partial_sets.atom_indices[partial_set_index, i],
                        partial_sets.scores[partial_set_index, i],
                    )
