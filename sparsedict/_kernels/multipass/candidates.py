"""The pass over the dictionary, which selects each residual's candidate atoms from 8-bit correlations.

The candidates are the atoms with the highest positive scores, and among equal scores the lowest indices. The
pass appends the sort key of each atom whose score exceeds a threshold to a buffer. When that buffer is full,
the pass discards the smaller keys and raises the threshold.
"""

from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel
from ..products import TILE_ROWS, get_tile_offsets
from ..quantization import INT8_BIAS
from ..simd import (
    SimdVector,
    compare_greater,
    compute_maximum,
    count_lanes,
    load_panel,
    load_scalar,
    pop_lowest_bit,
    store_vector,
    to_float32,
    unpack_score,
)
from .byte_products import MAX_ATOM_MAGNITUDE, finalize_sums, multiply_byte_tile, quantize_to_bytes

_ATOM_INDEX_MASK = (1 << 32) - 1
"""The bits of a sort key that contain the complement of the atom index. The high 32 bits are the score."""


class MultipassAtoms(NamedTuple):
    """The unit atoms in the two integer formats of multipass OMP."""

    byte_panels: np.ndarray  # the 8-bit atoms as the columns of panels, with four features per int32
    byte_steps: np.ndarray  # the quantization step of each 8-bit atom, and 0 for padding
    int16_words: np.ndarray  # the int16 atoms as rows, with two features per int32
    int16_sq_norms: np.ndarray  # the exact squared norm of each int16 atom
    int16_error: float  # the maximum distance between a unit atom and its int16 approximation


class PassBuffers(NamedTuple):
    """The inputs and outputs of a pass, with one row per unfinished signal except in `panel_scores`."""

    residual_words: np.ndarray  # the 8-bit residuals, with four features per int32
    bias_corrections: np.ndarray  # the offset that cancels INT8_BIAS in each residual-atom product
    keys: np.ndarray  # sort keys; the row length exceeds n_candidates + atoms per panel
    key_counts: np.ndarray
    thresholds: np.ndarray
    panel_scores: np.ndarray
    n_candidates: int


@jit_kernel
def quantize_atoms_to_bytes(
    int16_rows: np.ndarray, byte_rows: np.ndarray, byte_steps: np.ndarray, int16_sq_norms: np.ndarray
) -> None:
    """Fill `byte_rows`, `byte_steps` and `int16_sq_norms` from the unit atoms in `int16_rows`."""
    for atom in range(len(int16_rows)):
        int16_row, sq_norm = int16_rows[atom], 0
        byte_steps[atom] = 1 / quantize_to_bytes(int16_row, MAX_ATOM_MAGNITUDE, INT8_BIAS, byte_rows[atom])[0]
        for i in range(len(int16_row)):
            sq_norm += int16_row[i] * int16_row[i]
        int16_sq_norms[atom] = sq_norm


@jit_function
def _retain_top_keys(keys: np.ndarray, n_keys: int, max_key_count: int) -> tuple[int, int]:
    """Compact `keys[:n_keys]` to its `max_key_count` largest keys, preserving their order.

    Returns the number of retained keys, and the minimum retained key.
    """
    min_cutoff, max_cutoff = (1 << 63) - 1, 0
    for i in range(n_keys):
        min_cutoff, max_cutoff = min(min_cutoff, keys[i]), max(max_cutoff, keys[i])
    if n_keys <= max_key_count:
        return n_keys, min_cutoff
    # Bisect for a cutoff that exactly `max_key_count` keys exceed. Distinct keys guarantee a solution.
    while True:
        midpoint, n_keys_above_midpoint = min_cutoff + (max_cutoff - min_cutoff) // 2, 0
        for i in range(n_keys):
            n_keys_above_midpoint += keys[i] > midpoint
        if n_keys_above_midpoint == max_key_count:
            break
        min_cutoff, max_cutoff = (
            (midpoint, max_cutoff) if n_keys_above_midpoint > max_key_count else (min_cutoff, midpoint)
        )
    n_retained, min_key = 0, (1 << 63) - 1
    for i in range(n_keys):
        key = keys[i]
        keys[np.uint64(n_retained)] = key
        n_retained += key > midpoint
    for i in range(max_key_count):
        min_key = min(min_key, keys[i])
    return max_key_count, min_key


@jit_inline
def _collect_keys(
    integer_products: SimdVector,
    residual_index: int,
    start_atom_index: int,
    quantization_steps: SimdVector,
    negation_factor: float,
    buffers: PassBuffers,
) -> None:
    """Append the keys of the panel's atoms with scores above `buffers.thresholds[residual_index]`."""
    correlations = (
        to_float32(finalize_sums(integer_products, load_scalar(buffers.bias_corrections, residual_index)))
        * quantization_steps
    )
    scores = compute_maximum(correlations, correlations * negation_factor)
    lane_mask = compare_greater(scores, load_scalar(buffers.thresholds, residual_index))
    if not lane_mask:
        return
    store_vector(buffers.panel_scores, 0, scores)
    keys, n_keys, score_bits = (
        buffers.keys[residual_index],
        buffers.key_counts[residual_index],
        buffers.panel_scores.view(np.int32),
    )
    while lane_mask:
        lane, lane_mask = pop_lowest_bit(lane_mask)
        keys[n_keys] = np.int64(load_scalar(score_bits, lane)) << 32 | (
            _ATOM_INDEX_MASK - start_atom_index - lane
        )
        n_keys += 1
    if n_keys + count_lanes(scores) > len(keys):
        n_keys, min_key = _retain_top_keys(keys, n_keys, buffers.n_candidates)
        buffers.thresholds[residual_index] = unpack_score(np.int32(min_key >> 32))
    buffers.key_counts[residual_index] = n_keys


@jit_function
def scan_atoms(n_residuals: int, atoms: MultipassAtoms, negation_factor: float, buffers: PassBuffers) -> None:
    """Collect a superset of the candidates of each of the first `n_residuals` residuals in `buffers.keys`.

    An atom with the correlation c has the score max(c, negation_factor·c).
    """
    panels, residual_words = atoms.byte_panels, buffers.residual_words
    n_words, n_lanes = panels.shape[1], count_lanes(load_panel(panels, 0))
    buffers.thresholds[:n_residuals] = 0
    buffers.key_counts[:n_residuals] = 0
    for panel in range(len(panels)):
        start_atom_index = panel * n_lanes
        quantization_steps = load_panel(atoms.byte_steps, start_atom_index)
        for start in range(0, n_residuals, TILE_ROWS):
            row_offsets = get_tile_offsets(start, n_residuals - 1, n_words)
            integer_products = multiply_byte_tile(
                residual_words, row_offsets, panels, start_atom_index * n_words, n_lanes, 0, n_words, 0
            )
            _collect_keys(
                integer_products[0], start, start_atom_index, quantization_steps, negation_factor, buffers
            )
            if start + 1 < n_residuals:
                _collect_keys(
                    integer_products[1],
                    start + 1,
                    start_atom_index,
                    quantization_steps,
                    negation_factor,
                    buffers,
                )
            if start + 2 < n_residuals:
                _collect_keys(
                    integer_products[2],
                    start + 2,
                    start_atom_index,
                    quantization_steps,
                    negation_factor,
                    buffers,
                )
            if start + 3 < n_residuals:
                _collect_keys(
                    integer_products[3],
                    start + 3,
                    start_atom_index,
                    quantization_steps,
                    negation_factor,
                    buffers,
                )
            if start + 4 < n_residuals:
                _collect_keys(
                    integer_products[4],
                    start + 4,
                    start_atom_index,
                    quantization_steps,
                    negation_factor,
                    buffers,
                )
            if start + 5 < n_residuals:
                _collect_keys(
                    integer_products[5],
                    start + 5,
                    start_atom_index,
                    quantization_steps,
                    negation_factor,
                    buffers,
                )


@jit_function
def select_candidates(residual_index: int, buffers: PassBuffers, candidates: np.ndarray) -> int:
    """Write the candidates of residual `residual_index` in ascending order, and return `n_candidates`."""
    keys = buffers.keys[residual_index]
    n_candidates = _retain_top_keys(keys, buffers.key_counts[residual_index], buffers.n_candidates)[0]
    for i in range(n_candidates):
        candidates[i] = ~keys[i] & _ATOM_INDEX_MASK
    return n_candidates
