"""The error of a reconstruction, measured on the values that `decode_file` writes."""

import numpy as np

from .._arrays import is_wide_integer, subtract_before_rounding, view_as_real
from .._rows import compute_row_norms
from ..io.lazy import iter_windows
from ..io.series import Series
from ..storage.input_table import InputTotals

_MAX_FLATTENED_ROW_LENGTH = 8
"""Rows of at most this length are summed as one vector, since `compute_row_norms` has a cost per row."""


def convert_to_output_samples(
    series: Series, reconstruction: np.ndarray, channel_count: int, missing_mask: np.ndarray | None
) -> np.ndarray:
    """Convert `reconstruction` to the dtype of `series`. Replicated gray channels are averaged."""
    if reconstruction.shape[-1] != channel_count:
        reconstruction = reconstruction.mean(axis=-1, keepdims=True)
    return series.cast_to_stored(reconstruction, missing_mask)


def compute_error_totals(
    series: Series, samples: np.ndarray, reconstruction: np.ndarray, missing_mask: np.ndarray | None
) -> InputTotals:
    """Return the error of `reconstruction` in the output dtype against `samples`, outside `missing_mask`."""
    error_totals = (
        InputTotals(range_min=0.0, range_max=float(series.full_scale)) if series.full_scale else InputTotals()
    )
    for window in iter_windows(samples.shape[:-1], reconstruction.itemsize * reconstruction.shape[-1]):
        input_samples = samples[window]
        decoded_samples = convert_to_output_samples(series, reconstruction[window], samples.shape[-1], None)
        if missing_mask is not None:
            input_samples, decoded_samples = (
                input_samples[~missing_mask[window]],
                decoded_samples[~missing_mask[window]],
            )
        if not input_samples.size:
            continue
        float_samples = input_samples.astype(reconstruction.dtype)
        if is_wide_integer(input_samples.dtype):
            sample_errors = subtract_before_rounding(input_samples, decoded_samples)
        else:
            sample_errors = float_samples - decoded_samples
        if np.iscomplexobj(input_samples):
            range_min, range_max = 0.0, float(abs(input_samples).max())
        else:
            range_min, range_max = (0, 0) if series.full_scale else (input_samples.min(), input_samples.max())
        error_totals = error_totals.merge_with(
            InputTotals(
                input_samples.size,
                sum_squares(sample_errors),
                sum_squares(float_samples),
                float(range_min),
                float(range_max),
            )
        )
    return error_totals


def sum_squares(values: np.ndarray) -> float:
    """Return the sum of the squared moduli of `values`, accumulated over rows in float64."""
    has_long_rows = values.ndim > 1 and values[0].size > _MAX_FLATTENED_ROW_LENGTH
    rows = values.reshape(len(values) if has_long_rows else 1, -1)
    with np.errstate(over="ignore"):  # `make_summary` omits the errors if a sum is infinite.
        return float(
            np.square(compute_row_norms(view_as_real(np.ascontiguousarray(rows))), dtype=np.float64).sum()
        )
