"""The floating-point precision in which jobs process samples.

The offset of the samples is subtracted, and added back on decoding, in the full precision of the samples.
Only the centered signals are rounded to the precision of the atoms.
"""

import dataclasses

import numpy as np
from numpy.typing import DTypeLike

from .. import _checks
from .._arrays import is_wide_integer
from ..models.protocol import RowModel
from ..problems.encoding import Encoding


def get_sample_dtype(stored_dtype: DTypeLike, solver_dtype: DTypeLike = np.float32) -> np.dtype:
    """Return `solver_dtype` if it represents every value of `stored_dtype` exactly, else float64.

    complex128 replaces float64 if either dtype is complex.
    """
    if np.can_cast(stored_dtype, solver_dtype):
        return np.dtype(solver_dtype)
    return _checks.get_working_dtype(np.dtype(stored_dtype), np.dtype(solver_dtype), _checks.FLOAT64)


def encode_rows(
    model: RowModel,
    signals: np.ndarray,
    solver_dtype: np.dtype,
    n_threads: int,
    observed: np.ndarray | None,
    **options: object,
) -> Encoding:
    """Encode `signals`, solving in `solver_dtype` unless the cast would round uncentered values.

    If `model` centers, the rows are rounded after preprocessing, and their means and norms keep the precision
    of `signals`. Otherwise rows that `solver_dtype` cannot represent are solved in float64.
    """
    if not is_wide_integer(signals.dtype) or solver_dtype.kind == "c":
        signals = signals.astype(get_sample_dtype(signals.dtype, solver_dtype), copy=False)
    rounding_dtype = solver_dtype if model.preprocessing.center else None
    return model.encode_without_warning(
        signals, n_threads, observed=observed, solver_dtype=rounding_dtype, **options
    )


def decode_rows(model: RowModel, encoding: Encoding, sample_dtype: DTypeLike) -> np.ndarray:
    """Reconstruct the rows of `encoding`, adding their means in `sample_dtype`."""
    codes = encoding.codes.astype(sample_dtype, copy=False)
    return model.decode(dataclasses.replace(encoding, codes=codes))
