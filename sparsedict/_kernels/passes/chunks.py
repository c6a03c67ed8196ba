"""The steps shared by all correlation passes.

A pass assigns one residual to each SIMD lane, and iterates over the atoms in chunks. It computes a chunk's
correlations, marks the candidate (atom, lane) pairs in bitmasks, and then processes only the marked pairs.
"""

from typing import Any, NamedTuple

import numpy as np

from ..integer_products import (
    dot_int8_quads,
    dot_int16_pairs,
    multiply_atoms_by_signed_panel,
    multiply_int16_tile,
)
from ..jit import jit_function, jit_inline
from ..products import TILE_ROWS, get_tile_offsets
from ..quantization import QuantizedRows
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    compare_nonzero,
    count_lanes,
    fma,
    load16,
    load_256_bytes,
    load_panel,
    load_scalar,
    pop_lowest_bit,
    prefetch_element,
    reduce_sum,
    store_vector,
    to_float32,
)

ATOMS_PER_CHUNK = 8 * TILE_ROWS
"""The chunk size, at which a chunk's correlations fit in the L1 cache and its atom bitmask in a uint64."""
RESIDUALS_PER_PANEL = 64
"""The number of residuals that share each read of the atoms. Their lanes may span several SIMD panels."""
EMPTY_BITMASK = np.uint64(0)

_MIN_LANES_PER_SEPARATE_RESIDUAL = 8
"""A SIMD panel with at least this many lanes per residual is slower than separate inner products."""


class QuantizedOperands(NamedTuple):
    """Unit atoms and unit residuals with the same quantization, in all coordinates or in a sketch.

    The exact product is within atom.error + max_atom_norm·residual.error + atom.tail_norm·residual.tail_norm
    of the quantized product. The last term is the Cauchy–Schwarz bound on the components outside the sketch.
    """

    atoms: QuantizedRows
    residuals: QuantizedRows
    is_int8: bool
    max_atom_norm: float  # the maximum norm of a quantized atom


class ResidualPanel(NamedTuple):
    """Quantized residuals, one per lane, and their correlations with the current chunk."""

    words: np.ndarray  # (SIMD panel, word, lane)
    bias_correction: np.ndarray  # (1 + n_blocks, RESIDUALS_PER_PANEL)
    step: np.ndarray
    error: np.ndarray  # each residual's quantization error multiplied by `max_atom_norm`
    tail_norm: np.ndarray
    correlations: np.ndarray  # (ATOMS_PER_CHUNK, RESIDUALS_PER_PANEL)


class PairBuffers(NamedTuple):
    """Buffers to convert bitmasks to a list of pairs, each encoded as 64·(atom index in the chunk) + lane."""

    lane_bits: np.ndarray  # the bitmask of marked lanes for each atom of the chunk
    pair_indices: np.ndarray
    scores: np.ndarray  # the score of each listed pair
    exact_products: np.ndarray  # the float64 product of each listed pair


@jit_function
def load_panel_rows(operands: QuantizedOperands, residual_indices: np.ndarray, panel: ResidualPanel) -> None:
    """Load the quantized residuals at `residual_indices` into the lanes of `panel`."""
    residuals, n_lanes = operands.residuals, count_lanes(load_panel(panel.words, 0))
    for lane in range(len(residual_indices)):
        residual_index = residual_indices[lane]
        for i in range(residuals.bias_correction.shape[1]):
            panel.bias_correction[i, lane] = residuals.bias_correction[residual_index, i]
        panel.step[lane] = residuals.step[residual_index]
        panel.error[lane] = residuals.error[residual_index] * operands.max_atom_norm
        panel.tail_norm[lane] = residuals.tail_norm[residual_index]
        words = residuals.words[residual_index]
        for i in range(len(words)):
            panel.words[lane // n_lanes, i, lane % n_lanes] = words[i]


@jit_inline
def compute_quantized_product(operands: QuantizedOperands, atom: int, residual_index: int) -> float:
    """Return the product of `atom` with residual `residual_index`, in residual quantization steps."""
    atoms, residuals = operands.atoms, operands.residuals
    n_words = residuals.words.shape[1]
    integer_sums = broadcast_as(0, load16(atoms.words, 0))
    for i in range(0, n_words, FEATURE_ALIGNMENT):
        atom_words, residual_words = (
            load16(atoms.words, atom * n_words + i),
            load16(residuals.words, residual_index * n_words + i),
        )
        integer_sums = (
            dot_int8_quads(atom_words, residual_words, integer_sums)
            if operands.is_int8
            else dot_int16_pairs(atom_words, residual_words, integer_sums)
        )
    integer_sum = np.int32(
        reduce_sum(integer_sums)
        + load_scalar(residuals.bias_correction, residual_index * residuals.bias_correction.shape[1])
    )
    return np.float32(integer_sum) * load_scalar(atoms.step, atom)


@jit_inline
def _store_correlations(
    integer_sums: SimdVector, atom_step: float, panel: ResidualPanel, chunk_atom_index: int, lane_start: int
) -> None:
    correlations = to_float32(integer_sums) * load_panel(panel.step, lane_start) * atom_step
    store_vector(panel.correlations, chunk_atom_index * RESIDUALS_PER_PANEL + lane_start, correlations)


@jit_inline
def _multiply_simd_panel(
    operands: QuantizedOperands, start: int, stop: int, lane_start: int, panel: ResidualPanel
) -> None:
    """Fill `panel.correlations` for the atoms start..stop and the SIMD panel that starts at `lane_start`."""
    words, steps, last_atom = operands.atoms.words, operands.atoms.step, stop - 1
    n_words, n_lanes = words.shape[1], count_lanes(load_panel(panel.words, 0))
    base_offset = lane_start * panel.words.shape[1]
    for atom in range(start, stop, TILE_ROWS):
        row_offsets, tile_atoms = (
            get_tile_offsets(atom, last_atom, n_words),
            get_tile_offsets(atom, last_atom, 1),
        )
        if operands.is_int8:
            sums = multiply_atoms_by_signed_panel(
                words,
                row_offsets,
                panel.words,
                base_offset,
                n_lanes,
                n_words,
                0,
                panel.bias_correction,
                get_tile_offsets(lane_start, lane_start, 1),
                RESIDUALS_PER_PANEL,
            )
        else:
            sums = multiply_int16_tile(words, row_offsets, panel.words, base_offset, n_lanes, 0, n_words, 0)
        _store_correlations(sums[0], load_scalar(steps, tile_atoms[0]), panel, atom - start, lane_start)
        _store_correlations(sums[1], load_scalar(steps, tile_atoms[1]), panel, atom - start + 1, lane_start)
        _store_correlations(sums[2], load_scalar(steps, tile_atoms[2]), panel, atom - start + 2, lane_start)
        _store_correlations(sums[3], load_scalar(steps, tile_atoms[3]), panel, atom - start + 3, lane_start)
        _store_correlations(sums[4], load_scalar(steps, tile_atoms[4]), panel, atom - start + 4, lane_start)
        _store_correlations(sums[5], load_scalar(steps, tile_atoms[5]), panel, atom - start + 5, lane_start)


@jit_function
def multiply_chunk(
    operands: QuantizedOperands, start: int, stop: int, residual_indices: np.ndarray, panel: ResidualPanel
) -> None:
    """Fill `panel.correlations` for the atoms start..stop."""
    n_residuals, n_lanes = len(residual_indices), count_lanes(load_panel(panel.words, 0))
    for lane_start in range(0, n_residuals, n_lanes):
        if (n_residuals - lane_start) * _MIN_LANES_PER_SEPARATE_RESIDUAL > n_lanes:
            _multiply_simd_panel(operands, start, stop, lane_start, panel)
            continue
        for atom in range(start, stop):
            for lane in range(lane_start, n_residuals):
                panel.correlations[atom - start, lane] = (
                    compute_quantized_product(operands, atom, residual_indices[lane]) * panel.step[lane]
                )


@jit_inline
def bound_correlation_errors(
    residual_errors: SimdVector, tail_norms: SimdVector, atoms: QuantizedRows, atom: int
) -> SimdVector:
    """Return the error bounds of the quantized correlations of `atom` with a panel's residuals."""
    return fma(
        tail_norms, load_scalar(atoms.tail_norm, atom), residual_errors + load_scalar(atoms.error, atom)
    )


@jit_inline
def bound_pair_error(operands: QuantizedOperands, atom: int, residual_index: int) -> float:
    """Return the error bound of the quantized correlation of `atom` with residual `residual_index`."""
    atoms, residuals = operands.atoms, operands.residuals
    quantization_error = load_scalar(atoms.error, atom) + np.float32(operands.max_atom_norm) * load_scalar(
        residuals.error, residual_index
    )
    return quantization_error + load_scalar(atoms.tail_norm, atom) * load_scalar(
        residuals.tail_norm, residual_index
    )


@jit_inline
def prefetch_marked_rows(atom_rows: np.ndarray, start: int, marked_atoms: Any) -> None:
    """Prefetch the start of each marked atom's row. The hardware prefetcher loads the remainder."""
    cache_line_length, row_length = count_lanes(load_256_bytes(atom_rows, 0)) // 4, atom_rows.shape[1]
    while marked_atoms:
        chunk_atom_index, marked_atoms = pop_lowest_bit(marked_atoms)
        for i in range(0, min(row_length, 16 * cache_line_length), cache_line_length):
            prefetch_element(atom_rows, (start + chunk_atom_index) * row_length + i)


@jit_inline
def make_lane_mask(n_lanes: int) -> Any:
    """Return a bitmask of the first `n_lanes` lanes."""
    return ~np.uint64(0) >> np.uint64(64 - n_lanes)


@jit_inline
def find_marked_atoms(pair_buffers: PairBuffers) -> Any:
    """Return a bitmask of the chunk's atoms whose `lane_bits` are non-zero."""
    marked_atoms = EMPTY_BITMASK
    for start in range(0, ATOMS_PER_CHUNK, FEATURE_ALIGNMENT):
        marked_atoms |= compare_nonzero(load16(pair_buffers.lane_bits, start)) << np.uint64(start)
    return marked_atoms


@jit_inline
def mark_lanes(pair_buffers: PairBuffers, marked_atoms: Any, chunk_atom_index: int, lane_bits: Any) -> Any:
    """Store `lane_bits`. Return `marked_atoms`, with bit `chunk_atom_index` set if `lane_bits` ≠ 0."""
    pair_buffers.lane_bits[np.uint64(chunk_atom_index)] = lane_bits
    return marked_atoms | np.uint64(lane_bits != 0) << np.uint64(chunk_atom_index)


@jit_inline
def list_pairs(pair_buffers: PairBuffers, marked_atoms: Any) -> int:
    """Write the marked pairs to `pair_buffers.pair_indices`, and return the number of pairs.

    Each outer iteration pops one lane bit per marked atom, because the CPU would mispredict the exit branch
    of a loop over one atom's lanes.
    """
    n_pairs = 0
    while marked_atoms:
        pending_atoms, marked_atoms = marked_atoms, EMPTY_BITMASK
        while pending_atoms:
            chunk_atom_index, pending_atoms = pop_lowest_bit(pending_atoms)
            lane, remaining_lanes = pop_lowest_bit(load_scalar(pair_buffers.lane_bits, chunk_atom_index))
            pair_buffers.pair_indices[np.uint64(n_pairs)] = 64 * chunk_atom_index + lane
            marked_atoms = mark_lanes(pair_buffers, marked_atoms, chunk_atom_index, remaining_lanes)
            n_pairs += 1
    return n_pairs


@jit_inline
def compare_scores_above(scores: np.ndarray, start: int, stop: int, threshold: Any) -> Any:
    """Return a bitmask of the entries of `scores[start:stop]`, at most 64, that exceed `threshold`."""
    bitmask = EMPTY_BITMASK
    for i in range(start, stop):
        bitmask |= np.uint64(load_scalar(scores, i) > threshold) << np.uint64(i - start)
    return bitmask
