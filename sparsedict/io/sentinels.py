"""Interpreting the numbers in a header that define stored values: no-data sentinels and linear scaling."""

import math

import numpy as np

_FLOAT32_EXACT_STEPS = 1 << 18
"""float32 has 24 significant bits, so it resolves 1/64 of a quantization step up to this step count."""


def cast_sentinel(value: float, dtype: np.dtype) -> float | None:
    """Return `value` as a value of `dtype`, or None if the cast would change it by more than rounding."""
    if dtype.kind == "f":
        with np.errstate(over="ignore", under="ignore"):
            rounded_value = float(dtype.type(value))
        is_close = math.isnan(value) or math.isclose(rounded_value, value, rel_tol=float(np.finfo(dtype).eps))
        return rounded_value if is_close else None
    if dtype.kind in "iu" and value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return int(value)
    return None


def parse_sentinel(text: str, dtype: np.dtype) -> float | None:
    """Return `cast_sentinel` of the number in `text`, or None if `text` is not a number."""
    try:
        # Parsing an integer as a float would round it above 2**53.
        value = int(text) if text.strip().lstrip("+-").isdecimal() else float(text.replace(",", "."))
        return cast_sentinel(value, dtype)
    except ValueError, OverflowError:
        return None


def get_scaled_dtype(stored_dtype: np.dtype, scale: float, offset: float) -> np.dtype:
    """Return the narrowest float dtype in which ``stored * scale + offset`` loses no precision."""
    max_offset = 0 if stored_dtype.kind == "f" else _FLOAT32_EXACT_STEPS * abs(scale)
    return np.result_type(stored_dtype, np.float64 if abs(offset) > max_offset else np.float32)
