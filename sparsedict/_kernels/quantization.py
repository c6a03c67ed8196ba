"""Rows quantized to int16 or int8, whose inner products are fast and have a known error bound.

Integer products are faster than float32 products, and their sums are exact. For rows a and b of norm at most
1, quantized to ã and b̃, |a·b − ã·b̃| ≤ ‖a − ã‖ + ‖ã‖·‖b − b̃‖.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .integer_products import (
    INT8_BIAS,
    USES_INT16_SUMS,
    WORDS_PER_BLOCK,
    dot_int8_quads,
    multiply_rows_by_atom_panel,
)
from .jit import jit_function, jit_inline, jit_kernel
from .products import TILE_ROWS, get_tile_offsets
from .simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    compute_abs,
    compute_maximum,
    count_lanes,
    fma,
    load16,
    load_panel,
    reduce_max,
    reduce_sum,
    reduce_to_four_sums,
    round_to_nearest,
    store_vector,
    swap_adjacent_lanes,
    to_float32,
)

_FEATURES_PER_BLOCK = 4 * WORDS_PER_BLOCK
_MAX_INT8_MAGNITUDE = 127
"""The maximum magnitude of an int8 entry.

If `USES_INT16_SUMS`, this limit also applies to the sum of each pair of a signed row, to prevent saturation.
"""
_MAX_INT16_SUM_NORM = math.sqrt(32767) - 0.5 * math.sqrt(_FEATURES_PER_BLOCK / 2)
"""The maximum norm of the entries that share an int16 sum. The second term bounds their rounding errors."""
_LOW_PAIR_WORD = 0x00000101
"""The word whose product with another word sums the two low bytes of that word."""
_FLOAT32_MARGIN = 1e-5
"""The margin added to each error bound for the rounding errors of float32 arithmetic on the integer sums."""
_MIN_PEAK_MAGNITUDE = 1e-20
"""The lower limit of a row's maximum magnitude, which keeps the quantization step of a zero row positive."""


class QuantizedRows(NamedTuple):
    """Quantized rows of norm at most 1. Row i is within error[i] of step[i]·integers[i] in the ℓ2 norm."""

    integers: np.ndarray  # viewed as int8 and padded to whole vectors; an int16 occupies two entries
    words: np.ndarray  # the same memory viewed as int32, the operand type of the dot products
    step: np.ndarray
    error: np.ndarray
    bias_correction: (
        np.ndarray
    )  # (n_rows, 1 + n_blocks); cancels INT8_BIAS in the row's product (column 0) and in each block's sum
    tail_norm: np.ndarray  # for sketched rows, the norm of the component outside the sketch


class Int8Panels(NamedTuple):
    """Unit atoms quantized to int8, as the columns of panels."""

    panels: np.ndarray
    step: np.ndarray
    error: np.ndarray
    max_norm: float  # the maximum norm of a quantized atom


@jit_inline
def _load_scaled_block(source_row: np.ndarray, start: int, sqrt_scale: float) -> SimdVector:
    """Return 16 entries multiplied by sqrt_scale², a factor that may exceed the range of their dtype."""
    return load16(source_row, start) * sqrt_scale * sqrt_scale


@jit_inline
def _compute_int8_step(source_row: np.ndarray, scale: float, is_signed: bool) -> float:
    """Return the smallest quantization step at which the int8 products of scale·source_row are exact."""
    max_magnitudes, sqrt_scale = broadcast_as(0, load16(source_row, 0)), math.sqrt(scale)
    max_sq_norms = reduce_to_four_sums(max_magnitudes)
    for block_start in range(0, len(source_row), _FEATURES_PER_BLOCK):
        squares = broadcast_as(0, max_magnitudes)
        for j in range(
            block_start, min(block_start + _FEATURES_PER_BLOCK, len(source_row)), FEATURE_ALIGNMENT
        ):
            entries = _load_scaled_block(source_row, j, sqrt_scale)
            max_magnitudes = compute_maximum(max_magnitudes, compute_abs(entries))
            if USES_INT16_SUMS:
                squares = fma(entries, entries, squares)
                if is_signed:
                    pair_sums = entries + swap_adjacent_lanes(entries)
                    max_magnitudes = compute_maximum(max_magnitudes, compute_abs(pair_sums))
        sq_norms = reduce_to_four_sums(squares)
        max_sq_norms = compute_maximum(max_sq_norms, sq_norms + swap_adjacent_lanes(sq_norms))
    return max(
        max(reduce_max(max_magnitudes), _MIN_PEAK_MAGNITUDE) / _MAX_INT8_MAGNITUDE,
        math.sqrt(reduce_max(max_sq_norms)) / _MAX_INT16_SUM_NORM,
    )


@jit_inline
def _compute_bias_corrections(signed_words: np.ndarray, corrections: np.ndarray) -> None:
    """Fill `corrections` with −INT8_BIAS times the sum of the row, and of each block's low and high pairs."""
    zeros, row_sum = broadcast_as(0, load16(signed_words, 0)), 0
    for block in range(len(signed_words) // WORDS_PER_BLOCK):
        block_words = load16(signed_words, block * WORDS_PER_BLOCK)
        low_sum = reduce_sum(dot_int8_quads(_LOW_PAIR_WORD, block_words, zeros))
        high_sum = reduce_sum(dot_int8_quads(_LOW_PAIR_WORD << 16, block_words, zeros))
        corrections[1 + block] = (-INT8_BIAS * high_sum << 16) | (-INT8_BIAS * low_sum & 0xFFFF)
        row_sum += low_sum + high_sum
    corrections[0] = -INT8_BIAS * row_sum


@jit_function
def quantize_row(
    source_row: np.ndarray,
    scale: float,
    is_int8: bool,
    bias: int,
    quantized_rows: QuantizedRows,
    row_index: int,
) -> None:
    """Quantize scale·source_row, a padded vector, into row `row_index` of `quantized_rows`.

    An int8 product needs one atom, which has the `bias` INT8_BIAS, and one signed row, which has the `bias`
    0.
    """
    # int16 rows have a norm of 32767, so that their products fit in int32.
    step = _compute_int8_step(source_row, scale, bias == 0) if is_int8 else 1 / 32767
    sqrt_factor, sq_errors = math.sqrt(scale) / math.sqrt(step), broadcast_as(0, load16(source_row, 0))
    int8_row = quantized_rows.integers[row_index]
    int16_row = int8_row.view(np.int16)
    for j in range(0, len(source_row), FEATURE_ALIGNMENT):
        entries = _load_scaled_block(source_row, j, sqrt_factor)
        quantized_entries = round_to_nearest(entries)
        sq_errors = fma(entries - quantized_entries, entries - quantized_entries, sq_errors)
        if is_int8:
            store_vector(int8_row, j, quantized_entries + bias)
        else:
            store_vector(int16_row, j, quantized_entries)
    if is_int8 and bias == 0:
        _compute_bias_corrections(quantized_rows.words[row_index], quantized_rows.bias_correction[row_index])
    quantized_rows.step[row_index] = step
    quantized_rows.error[row_index] = math.sqrt(reduce_sum(sq_errors)) * step + _FLOAT32_MARGIN


@jit_kernel
def quantize_rows(
    rows: np.ndarray, scale: np.ndarray, start: int, stop: int, is_int8: bool, bias: int, out: QuantizedRows
) -> None:
    """Quantize `rows[start:stop]`, each multiplied by its `scale`, into `out`."""
    for row_index in range(start, stop):
        quantize_row(rows[row_index], scale[row_index], is_int8, bias, out, row_index)


@jit_inline
def _store_products(
    integer_sums: Any,
    rows: QuantizedRows,
    row_index: int,
    atom_steps: Any,
    column_index: int,
    out: np.ndarray,
) -> None:
    store_vector(
        out,
        row_index * out.shape[1] + column_index,
        to_float32(integer_sums) * atom_steps * rows.step[row_index],
    )


@jit_function
def correlate_int8(rows: QuantizedRows, n_rows: int, atoms: Int8Panels, out: np.ndarray) -> None:
    """Set out[i, j] ≈ rows[i]·atom j, within atoms.error[j] + atoms.max_norm·rows.error[i]."""
    panels, last_row_index = atoms.panels, n_rows - 1
    n_words, n_lanes = panels.shape[1], count_lanes(load_panel(panels, 0))
    for panel_index in range(len(panels)):
        column_index = panel_index * n_lanes
        atom_steps = load_panel(atoms.step, column_index)
        for start in range(0, n_rows, TILE_ROWS):
            row_offsets = get_tile_offsets(start, last_row_index, rows.words.shape[1])
            # A tile with `line_offset < n_lanes` prefetches one cache line per feature of the next panel.
            line_offset = start // TILE_ROWS * FEATURE_ALIGNMENT
            prefetch_distance = n_words * n_lanes + line_offset if line_offset < n_lanes else 0
            integer_sums = multiply_rows_by_atom_panel(
                rows.words,
                row_offsets,
                panels,
                panel_index * n_words * n_lanes,
                n_lanes,
                n_words,
                prefetch_distance,
                rows.bias_correction,
                get_tile_offsets(start, last_row_index, rows.bias_correction.shape[1]),
                1,
            )
            _store_products(integer_sums[0], rows, start, atom_steps, column_index, out)
            _store_products(
                integer_sums[1], rows, min(start + 1, last_row_index), atom_steps, column_index, out
            )
            _store_products(
                integer_sums[2], rows, min(start + 2, last_row_index), atom_steps, column_index, out
            )
            _store_products(
                integer_sums[3], rows, min(start + 3, last_row_index), atom_steps, column_index, out
            )
            _store_products(
                integer_sums[4], rows, min(start + 4, last_row_index), atom_steps, column_index, out
            )
            _store_products(
                integer_sums[5], rows, min(start + 5, last_row_index), atom_steps, column_index, out
            )
