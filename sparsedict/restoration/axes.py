"""Validation of an array's spatial and channel axes, and of masks over it."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks

ChannelAxis = int | Literal["auto"] | None

_MIN_AXIS_LENGTH = 8
"""The minimum length of the longest spatial axis, which must be at least one patch length."""


def as_channels_last(array: np.ndarray, channel_axis: ChannelAxis) -> np.ndarray:
    """Return a view of `array` with 1 to 3 spatial axes, none of length 1, followed by a channel axis."""
    axis = _checks.check_channel_axis(channel_axis, array.shape)
    channels_last_view = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    if not 2 <= channels_last_view.ndim <= 4 or channels_last_view.size == 0:
        raise ValueError(
            f"array must have 1 to 3 axes besides channels, none of them empty, but its shape is "
            f"{array.shape} and channel_axis is {channel_axis!r}"
        )
    spatial_shape = channels_last_view.shape[:-1]
    if max(spatial_shape) < _MIN_AXIS_LENGTH:
        raise ValueError(
            f"array is {'×'.join(map(str, spatial_shape))}, smaller than a patch: one spatial axis must have "
            f"at least {_MIN_AXIS_LENGTH} samples"
        )
    return channels_last_view.squeeze(tuple(axis for axis, length in enumerate(spatial_shape) if length == 1))


def broadcast_mask(
    mask: ArrayLike, parameter_name: str, array: np.ndarray, channel_axis: ChannelAxis
) -> np.ndarray:
    """Return `mask` as booleans shaped like `as_channels_last(array)`. `mask` may omit the channel axis."""
    return broadcast_to_channels(
        _checks.check_real_array(mask, parameter_name) != 0, parameter_name, array, channel_axis
    )


def broadcast_to_channels(
    sample_map: np.ndarray, parameter_name: str, array: np.ndarray, channel_axis: ChannelAxis
) -> np.ndarray:
    """Return `sample_map`, which may omit the channel axis, in the shape of `as_channels_last(array)`."""
    axis = _checks.check_channel_axis(channel_axis, array.shape)
    spatial_shape = array.shape if axis is None else array.shape[:axis] + array.shape[axis + 1 :]
    if sample_map.shape not in (array.shape, spatial_shape):
        raise ValueError(
            f"{parameter_name} must have the array's shape, with or without channels, {spatial_shape}, "
            f"but has {sample_map.shape}"
        )
    if axis is not None and sample_map.ndim < array.ndim:
        sample_map = np.broadcast_to(np.expand_dims(sample_map, axis), array.shape)
    return as_channels_last(sample_map, channel_axis)


def check_missing_mask(
    array: np.ndarray, missing: ArrayLike | None, channel_axis: ChannelAxis
) -> np.ndarray | None:
    """Return `missing` with channels last, or None. Raise ValueError if an unmasked value is not finite."""
    missing_mask = None if missing is None else broadcast_mask(missing, "missing", array, channel_axis)
    if array.dtype.kind == "f":
        is_finite = np.isfinite(as_channels_last(array, channel_axis))
        if not (is_finite if missing_mask is None else is_finite | missing_mask).all():
            raise ValueError("array contains NaN or infinity; mark such values with missing=")
    return missing_mask
