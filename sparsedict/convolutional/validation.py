"""Validation of signals and filters, and the limits on the number and size of filters."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_readonly

MAX_FILTER_COUNT = 1 << 14
"""The maximum `n_filters` (typically tens to hundreds). Duplicate detection costs O(n_filters²)."""
MAX_FILTER_SIZE = 1 << 20
"""The maximum element count of a filter, including channels: e.g. 64×64×64×4, or 64×64 with 256 bands."""


class CheckedSignal(NamedTuple):
    """A real array that is finite where observed, and at least as large as a filter along each axis."""

    values: np.ndarray
    observed_mask: np.ndarray | None
    """A boolean array, possibly broadcast, with the shape of `values`. None if no sample is missing."""
    peak: float
    """The maximum absolute value of the observed samples."""
    is_constant: bool


def check_filter_limits(n_filters: int, filter_shape: tuple[int, ...]) -> None:
    """Raise ValueError if `n_filters > MAX_FILTER_COUNT` or `prod(filter_shape) > MAX_FILTER_SIZE`."""
    if n_filters > MAX_FILTER_COUNT:
        raise ValueError(f"n_filters must be at most {MAX_FILTER_COUNT:,}, but is {n_filters:,}")
    if (filter_size := math.prod(filter_shape)) > MAX_FILTER_SIZE:
        raise ValueError(
            f"a filter must have at most {MAX_FILTER_SIZE:,} values, but shape={filter_shape} has "
            f"{filter_size:,}; specify a smaller shape"
        )


def check_filters(filters: ArrayLike) -> np.ndarray:
    """Validate `filters` and return a read-only copy in its working precision."""
    filter_array = _checks.check_real_array(filters, "filters")
    if filter_array.ndim < 2 or filter_array.size == 0:
        raise ValueError(
            "filters must be a non-empty array of shape (n_filters, *shape), "
            f"but has shape {filter_array.shape}"
        )
    check_filter_limits(len(filter_array), filter_array.shape[1:])
    _checks.check_finite_values(filter_array, "filters")
    return as_readonly(filter_array.astype(_checks.get_working_dtype(filter_array.dtype)))


def check_shapes(
    signal_shape: tuple[int, ...], filter_shape: tuple[int, ...], parameter_name: str = "signal"
) -> None:
    """Raise ValueError unless the shapes have equal rank and `filter_shape <= signal_shape` on each axis."""
    if len(signal_shape) != len(filter_shape):
        raise ValueError(
            f"{parameter_name} has shape {signal_shape} but a filter has shape {filter_shape}; "
            "they must have the same number of axes, and the same length along a channel axis"
        )
    if any(
        filter_length > signal_length
        for signal_length, filter_length in zip(signal_shape, filter_shape, strict=True)
    ):
        raise ValueError(
            f"{parameter_name} has shape {signal_shape}, so a filter of shape {filter_shape} does not fit"
        )


def check_observed_mask(
    observed: ArrayLike | None,
    signal_shape: tuple[int, ...],
    filter_shape: tuple[int, ...],
    parameter_name: str = "observed",
) -> np.ndarray | None:
    """Return `observed` broadcast to `signal_shape`, or None if no sample is missing.

    `observed` may omit all channel axes, or have length 1 along any of them.
    """
    if observed is None:
        return None
    mask = _checks.check_real_array(observed, parameter_name)
    mask_shape = mask.shape
    if mask.dtype != bool:
        mask = _checks.check_mask(mask, parameter_name, mask_shape).reshape(mask_shape)
    channel_axes = tuple(np.flatnonzero(np.equal(signal_shape, filter_shape)).tolist())
    if mask.ndim + len(channel_axes) == len(signal_shape):
        mask = np.expand_dims(mask, channel_axes)
    if mask.ndim != len(signal_shape) or any(
        length != signal_shape[axis] and not (length == 1 and axis in channel_axes)
        for axis, length in enumerate(mask.shape)
    ):
        raise ValueError(
            f"{parameter_name} must have shape {signal_shape}, optionally without the channel axes, "
            f"but has shape {mask_shape}"
        )
    return None if mask.all() else np.broadcast_to(mask, signal_shape)


def get_first_observed_value(samples: np.ndarray, observed_mask: np.ndarray) -> Any:
    """Return the first observed element of `samples`, or 0 if all are missing."""
    flat_index = observed_mask.argmax()
    return samples.flat[flat_index] if observed_mask.flat[flat_index] else samples.dtype.type(0)


def check_signal(
    signal: ArrayLike,
    filter_shape: tuple[int, ...],
    observed: ArrayLike | None = None,
    parameter_name: str = "signal",
    mask_name: str = "observed",
) -> CheckedSignal:
    """Validate `signal` and `observed` for filters of `filter_shape`, without copying `signal`."""
    signal_array = _checks.check_real_array(signal, parameter_name)
    check_shapes(signal_array.shape, filter_shape, parameter_name)
    observed_mask = check_observed_mask(observed, signal_array.shape, filter_shape, mask_name)
    reduction_options: dict[str, Any] = {}
    if observed_mask is not None:
        first_value = get_first_observed_value(signal_array, observed_mask)
        reduction_options = {"where": observed_mask, "initial": first_value}
    # NaN propagates to the extrema, so the check needs no signal-sized temporary array.
    with np.errstate(invalid="ignore"):
        minimum, maximum = signal_array.min(**reduction_options), signal_array.max(**reduction_options)
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        raise ValueError(
            f"{parameter_name} contains NaN or infinity; set {mask_name} to False at missing samples"
        )
    peak = max(-float(minimum), float(maximum))
    return CheckedSignal(signal_array, observed_mask, peak, bool(minimum == maximum))


def fill_missing_samples(samples: np.ndarray, observed_mask: np.ndarray | None) -> np.ndarray:
    """Return `samples` with an observed value where `observed_mask` is False, preserving the value range."""
    if observed_mask is None:
        return samples
    return np.where(observed_mask, samples, get_first_observed_value(samples, observed_mask))
