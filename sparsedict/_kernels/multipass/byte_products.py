"""Inner products of 8-bit rows whose results fit in int16.

The rows' norms bound the whole product, so the wrapping sums of `integer_products` are never widened. The
quantization does not depend on the CPU, and every instruction set computes the same integers.
"""

import math

import numpy as np

from ..integer_products import USES_INT16_SUMS, accumulate_int8_quads, dot_int16_pairs
from ..jit import jit_function, jit_inline
from ..products import make_tile_multiplier
from ..simd import SimdVector, broadcast_as

MAX_ATOM_MAGNITUDE = 127
"""The maximum magnitude of an atom's entry, which is stored as uint8 after adding `INT8_BIAS`."""
MAX_RESIDUAL_MAGNITUDE = 63
"""The maximum magnitude of a residual's entry. `pmaddubsw` saturates unless 2·255·magnitude fits in int16."""
_MAX_SQ_NORM = 32767
"""The maximum squared norm of an 8-bit row, so that the inner product of two rows fits in int16."""
_SCALE_REDUCTION = 0.98
"""The factor applied to a row's scale until the rounded row meets `_MAX_SQ_NORM`."""

_ONES_WORD = 0x00010001
"""The word whose product with another word sums the two int16 halves of that word."""

multiply_byte_tile = make_tile_multiplier(accumulate_int8_quads)


@jit_inline
def finalize_sums(sums: SimdVector, bias_correction: int) -> SimdVector:
    """Return the int32 inner products from the `sums` of `multiply_byte_tile` and the `bias_correction`."""
    if not USES_INT16_SUMS:
        return sums + bias_correction
    wrapped_products = dot_int16_pairs(sums, _ONES_WORD, broadcast_as(bias_correction, sums))
    # The product with the word 1 sign-extends the low 16 bits.
    return dot_int16_pairs(wrapped_products, 1, broadcast_as(0, sums))


@jit_function
def quantize_to_bytes(
    int16_row: np.ndarray, max_magnitude: int, bias: int, out: np.ndarray
) -> tuple[float, int]:
    """Set `out` to round(scale·int16_row) + bias, for a scale that meets `max_magnitude` and `_MAX_SQ_NORM`.

    `int16_row` has a norm of about 32767, or is zero. Returns the scale and the sum of the unbiased entries.
    """
    n_features, peak_magnitude = min(len(int16_row), len(out)), np.int32(1)
    for i in range(n_features):
        peak_magnitude = max(peak_magnitude, np.int32(abs(np.int32(int16_row[i]))))
    scale = min(_SCALE_REDUCTION * math.sqrt(_MAX_SQ_NORM) / 32767, max_magnitude / peak_magnitude)
    while True:
        sq_norm = quantized_sum = np.float32(0)  # sums of small integers, which are exact in any order
        for i in range(n_features):
            quantized_value = np.rint(np.float32(int16_row[i]) * np.float32(scale))
            out[i] = np.int32(quantized_value) + bias
            sq_norm += quantized_value * quantized_value
            quantized_sum += quantized_value
        if sq_norm <= _MAX_SQ_NORM:
            return scale, int(quantized_sum)
        scale *= _SCALE_REDUCTION
