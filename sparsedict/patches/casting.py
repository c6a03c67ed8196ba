"""Conversion between the dtype of an input and floats."""

from typing import Any

import numpy as np

from .._arrays import is_wide_integer

MAX_EXACT_INTEGER = 2**53
"""The magnitude up to which float64 represents every integer."""


def check_exact_in_float64(samples: np.ndarray, name: str) -> None:
    """Raise ValueError if `samples` contains an integer whose magnitude exceeds `MAX_EXACT_INTEGER`."""
    if is_wide_integer(samples.dtype) and samples.size:
        extreme_value = max(int(samples.min()), int(samples.max()), key=abs)
        if abs(extreme_value) > MAX_EXACT_INTEGER:
            raise ValueError(
                f"{name} contains the integer {extreme_value}, and float64 rounds integers above 2**53; "
                "subtract an offset from the values, or convert them to float64 to accept the rounding"
            )


def cast_to_dtype(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Return the floats `values` as `dtype`, after clipping them to its range and rounding them in place."""
    dtype = np.dtype(dtype)
    if np.iscomplexobj(values):
        return values.astype(dtype, casting="same_kind", copy=False)
    if dtype.kind == "f":
        if dtype.itemsize < values.dtype.itemsize:
            np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max, out=values)
        return values.astype(dtype, copy=False)
    dtype_min, dtype_max = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # The largest integer may round up to a float that is out of range.
    float_maximum = values.dtype.type(dtype_max)
    float_maximum = np.nextafter(float_maximum, 0) if int(float_maximum) > dtype_max else float_maximum
    return np.rint(np.clip(values, dtype_min, float_maximum, out=values), out=values).astype(dtype)
