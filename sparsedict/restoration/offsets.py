"""Exact removal of a channel's offset, for the dtypes that float64 cannot represent.

Restoration centers each channel in float64 before it computes in float32. For 64-bit integers and long
doubles the conversion to float64 loses precision, so an offset is first subtracted in the input dtype.
"""

import numpy as np

from ..patches.casting import cast_to_dtype

_WORD_BITS = 32
"""The bit width of the two words into which a 64-bit integer is split. Each word is exact in float64."""


def select_offset(intensities: np.ndarray) -> np.generic:
    """Return the median of the distinct `intensities`, or zero if their dtype is exact in float64."""
    if _is_exact_in_float64(intensities.dtype) or len(intensities) == 0:
        return intensities.dtype.type(0)
    distinct_values = np.unique(intensities)
    return distinct_values[len(distinct_values) // 2]


def subtract_offset(intensities: np.ndarray, offset: np.generic) -> np.ndarray:
    """Return `intensities` − `offset`, rounded only after subtracting. A zero `offset` makes no copy."""
    if not offset:
        return intensities
    if intensities.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.subtract(intensities, offset).astype(np.float64)
    # The difference of two 64-bit integers can overflow their dtype.
    offset_high_word, offset_low_word = divmod(int(offset.item()), 1 << _WORD_BITS)
    high_word_difference = (intensities >> _WORD_BITS) - float(offset_high_word)
    low_word_difference = (intensities & ((1 << _WORD_BITS) - 1)) - float(offset_low_word)
    return np.ldexp(high_word_difference, _WORD_BITS) + low_word_difference


def add_offset(centered_values: np.ndarray, offset: np.generic) -> np.ndarray:
    """Return `centered_values` + `offset`, saturated to the dtype of `offset`.

    `centered_values` is a float array, and is overwritten.
    """
    if not offset:
        return cast_to_dtype(centered_values, offset.dtype)
    if offset.dtype.kind == "f":
        return np.add(centered_values, offset)
    integer_limits, integer_offset = np.iinfo(offset.dtype.name), int(offset.item())
    increments = np.minimum(
        cast_to_dtype(centered_values.copy(), np.uint64), integer_limits.max - integer_offset
    )
    decrements = np.minimum(cast_to_dtype(-centered_values, np.uint64), integer_offset - integer_limits.min)
    # The sum is in range, so arithmetic modulo 2⁶⁴ yields its two's complement representation.
    return (increments - decrements + offset.astype(np.uint64)).astype(offset.dtype)


def _is_exact_in_float64(dtype: np.dtype) -> bool:
    return dtype.itemsize <= (8 if dtype.kind == "f" else 4)
