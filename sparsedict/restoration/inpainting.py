"""Inpainting: normalize each channel, and fill the missing values tile by tile."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import limit_blas_threads
from ..patches.tiling import Region, get_region_shape, make_relative_region, pad_region
from .axes import ChannelAxis, as_channels_last, broadcast_mask
from .low_rank_fill import fill_planes
from .offsets import add_offset, select_offset, subtract_offset
from .tile_sizes import make_restoration_tiles

_N_CONTRAST_SAMPLES = 20_000
"""The number of observed values from which a channel's center and contrast are estimated."""
_CONTRAST_QUANTILES = (0.1, 0.5, 0.9)
"""The lower, center and upper quantiles. The contrast is the upper quantile minus the lower quantile."""
_MAX_NORMALIZED_VALUE = 1e4
"""Observed values are clipped to this multiple of the contrast, so that their squares fit in float32."""


def inpaint(
    array: ArrayLike,
    mask: ArrayLike,
    *,
    channel_axis: ChannelAxis = "auto",
    random_state: _checks.RandomState = 0,
    n_threads: int | None = None,
) -> np.ndarray:
    """Fill in the missing values of a signal, an image or a volume.

    The method is designed for scattered missing samples, scratches and overlaid text. Wide holes are filled
    by smooth interpolation.

    Parameters
    ----------
    array : array with 1 to 3 axes, and optionally one for channels
        The data, of any real dtype. Each channel's offset is removed before any rounding. Missing values are
        arbitrary and may be NaN.
    mask : bool array of the array's shape, with or without channels
        True, or non-zero, where values are missing.
    channel_axis, n_threads
        As in `denoise`.
    random_state : int, Generator or None, default 0
        The seed or generator for sampling the observed values that estimate the contrast, and the values that
        are held out for validation.

    Returns
    -------
    ndarray
        The filled data, with the shape and dtype of `array`. Observed values are unchanged, and filled values
        are within the range of their channel's observed values.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> wave = np.sin(np.arange(500) / 5)
    >>> mask = np.arange(500) % 7 == 3
    >>> bool(abs(sd.inpaint(np.where(mask, np.nan, wave), mask) - wave).max() < 0.02)
    True
    """
    array = _checks.check_real_array(array, "array")
    channels_last_array = as_channels_last(array, channel_axis)
    missing_mask = broadcast_mask(mask, "mask", array, channel_axis)
    rng = _checks.check_random_state(random_state)
    n_threads = _checks.check_n_threads(n_threads)
    channel_ranges = [
        _estimate_channel_range(
            channels_last_array[..., channel_index][~missing_mask[..., channel_index]], channel_index, rng
        )
        for channel_index in range(channels_last_array.shape[-1])
    ]
    contrast_scale = max(channel_range.contrast for channel_range in channel_ranges) or np.float64(1)
    inpainted_array = array.copy()
    with limit_blas_threads():
        for tile in make_restoration_tiles(channels_last_array.shape):
            if not missing_mask[tile.core].any():
                continue
            region = _expand_region_until_observed(tile.padded, missing_mask)
            normalized_planes = np.empty((len(channel_ranges), *get_region_shape(region)), np.float32)
            for channel_index, channel_range in enumerate(channel_ranges):
                normalized_planes[channel_index] = channel_range.normalize_values(
                    channels_last_array[region][..., channel_index], contrast_scale
                )
            normalized_planes = fill_planes(
                normalized_planes, np.moveaxis(missing_mask[region], -1, 0), rng, n_threads
            )
            output_tile = as_channels_last(inpainted_array, channel_axis)[tile.core]
            core_in_region = make_relative_region(tile.core, region)
            for channel_index, channel_range in enumerate(channel_ranges):
                filled_values = channel_range.denormalize_values(
                    normalized_planes[channel_index][core_in_region], contrast_scale
                )
                np.copyto(
                    output_tile[..., channel_index],
                    filled_values,
                    where=missing_mask[tile.core][..., channel_index],
                )
    return inpainted_array


class _ChannelRange(NamedTuple):
    """The location and extent of one channel's observed values."""

    minimum: np.generic
    maximum: np.generic
    offset: np.generic
    center: np.float64  # relative to `offset`
    contrast: np.float64  # the value range, excluding outliers

    def normalize_values(self, raw_values: np.ndarray, contrast_scale: np.float64) -> np.ndarray:
        """Return `raw_values` in float64, centered, divided by `contrast_scale` and clipped."""
        with np.errstate(over="ignore", invalid="ignore"):
            normalized_values = (subtract_offset(raw_values, self.offset) - self.center) / contrast_scale
        return np.clip(
            normalized_values, -_MAX_NORMALIZED_VALUE, _MAX_NORMALIZED_VALUE, out=normalized_values
        )

    def denormalize_values(self, normalized_values: np.ndarray, contrast_scale: np.float64) -> np.ndarray:
        """Invert `normalize_values`, and clip the result to the observed range in the channel's dtype."""
        with np.errstate(over="ignore"):
            return np.clip(
                add_offset(normalized_values * contrast_scale + self.center, self.offset),
                self.minimum,
                self.maximum,
            )


def _estimate_channel_range(
    observed_values: np.ndarray, channel_index: int, rng: np.random.Generator
) -> _ChannelRange:
    """Return the range of `observed_values`. Raise ValueError if it is empty or has a non-finite value."""
    if len(observed_values) == 0:
        raise ValueError(
            f"mask is True for all values of channel {channel_index}; "
            "it must be True only where values are missing"
        )
    _checks.check_finite_values(observed_values, "array, outside the mask,")
    sampled_values = rng.choice(
        observed_values, min(len(observed_values), _N_CONTRAST_SAMPLES), replace=False
    )
    offset = select_offset(sampled_values)
    # Quantiles of the distinct values are insensitive to a constant background or a no-data sentinel.
    distinct_values = subtract_offset(np.unique(sampled_values), offset).astype(np.float64)
    low_quantile, center, high_quantile = np.quantile(distinct_values, _CONTRAST_QUANTILES, method="nearest")
    return _ChannelRange(
        observed_values.min(), observed_values.max(), offset, center, high_quantile - low_quantile
    )


def _expand_region_until_observed(region: Region, missing_mask: np.ndarray) -> Region:
    """Triple the extent of `region` on each axis until it contains an observed value in every channel."""
    while missing_mask[region].all(axis=tuple(range(len(region)))).any():
        region = pad_region(region, missing_mask.shape[:-1], get_region_shape(region)).padded
    return region
