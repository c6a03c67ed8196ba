"""A model's intercept: the vector that is subtracted from each raw signal before any other preprocessing."""

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_readonly, is_wide_integer, subtract_before_rounding


def check_intercept(
    intercept: ArrayLike | None, n_features: int, *, allow_complex: bool = False
) -> np.ndarray | None:
    """Return a read-only copy of `intercept`. Raise ValueError unless it has `n_features` finite values."""
    if intercept is None:
        return None
    intercept_vector = _checks.check_numeric_array(intercept, "intercept", allow_complex=allow_complex)
    if intercept_vector.shape != (n_features,):
        raise ValueError(
            f"intercept must have shape ({n_features},), one value per feature of the raw signals, but has "
            f"shape {intercept_vector.shape}"
        )
    _checks.check_finite_values(intercept_vector, "intercept")
    return as_readonly(intercept_vector.astype(_checks.get_working_dtype(intercept_vector.dtype)))


def subtract_intercept(rows: np.ndarray, intercept: np.ndarray | None) -> np.ndarray:
    """Return ``rows - intercept`` as `subtract_unrounded` does, or `rows` itself if `intercept` is None."""
    return rows if intercept is None else subtract_unrounded(rows, intercept)


def subtract_unrounded(rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return ``rows - offsets`` in the working dtype of `rows`. `offsets` are floats.

    The result is complex if either operand is complex. The operands are not rounded before the subtraction,
    so large `offsets` cause no loss of precision.
    """
    if np.iscomplexobj(offsets) and not np.iscomplexobj(rows):
        rows = rows.astype(_checks.get_working_dtype(rows.dtype, _checks.COMPLEX64))
    if not is_wide_integer(rows.dtype):
        differences = np.empty(rows.shape, _checks.get_working_dtype(rows.dtype))
        return np.subtract(rows, offsets, out=differences, dtype=np.result_type(differences, offsets))
    integer_range = np.iinfo(rows.dtype)
    max_convertible_float = np.nextafter(float(integer_range.max), 0)
    integer_parts = np.clip(
        np.trunc(offsets, dtype=np.float64), float(integer_range.min), max_convertible_float
    )
    return subtract_before_rounding(rows, integer_parts.astype(rows.dtype)) - (offsets - integer_parts)
