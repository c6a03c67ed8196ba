"""The training signals as crops, which are read lazily and in random order."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import _checks
from ...convolutional._layout import ConvolutionLayout
from ...convolutional._low_frequencies import subtract_integer_offset
from ...convolutional._tile_solver import round_to_power_of_two
from ...convolutional.validation import check_observed_mask, check_signal, fill_missing_samples

_CROP_LENGTHS = {0: 1, 1: 16384, 2: 128, 3: 32}
"""The crop length per axis, keyed by the number of convolution axes.

Crops are large because fewer atoms overlap the samples near a crop's border.
"""
_MIN_FILTER_LENGTHS_PER_CROP = 8
"""The minimum crop length in filter lengths, which limits the fraction of samples near a border."""
_MEDIAN_SAMPLE_SIZE = 512
"""The approximate number of samples per channel from which a crop's offset is estimated."""


class RawCrop(NamedTuple):
    """A copy of a region of a signal, in the signal's dtype and axis order."""

    values: np.ndarray
    observed_mask: np.ndarray | None

    @property
    def observed_values(self) -> np.ndarray:
        return self.values if self.observed_mask is None else self.values[self.observed_mask]


class CenteredCrop(NamedTuple):
    """A crop in float64 with shape (n_channels, z, y, x), divided by `CropSampler.signal_scale`."""

    samples: np.ndarray
    """The crop minus `offsets`. Missing samples are 0."""
    offsets: np.ndarray
    """The median of each channel, with shape (n_channels, 1, 1, 1)."""
    observed_mask: np.ndarray | None
    """None if no sample is missing."""


def compute_channel_medians(samples: np.ndarray, observed_mask: np.ndarray | None) -> np.ndarray:
    """Return the approximate median of each channel's observed `samples`, as (n_channels, 1, 1, 1)."""
    channel_samples = samples.reshape(len(samples), -1)
    if observed_mask is None:
        channel_medians = np.median(
            channel_samples[:, :: channel_samples.shape[1] // _MEDIAN_SAMPLE_SIZE | 1], axis=1
        )
    else:
        channel_medians = np.ma.median(
            np.ma.array(channel_samples, mask=~observed_mask.reshape(channel_samples.shape)), axis=1
        ).filled(0)
    return channel_medians.reshape(-1, 1, 1, 1)


class CropSampler:
    """A sampler of crops without replacement. Construction reads each signal once, to validate it."""

    def __init__(
        self,
        signals: Sequence[Any],
        observed: Sequence[Any] | None,
        n_filters: int,
        filter_shape: tuple[int, ...],
        rng: np.random.Generator,
    ) -> None:
        self.signals, self.observed, self.filter_shape = signals, observed, filter_shape
        signal_shapes, signal_dtypes, peak_magnitude = {}, set(), 0.0
        for signal_index in range(len(signals)):
            signal = check_signal(
                signals[signal_index],
                filter_shape,
                None if observed is None else observed[signal_index],
                f"signals[{signal_index}]",
                f"observed[{signal_index}]",
            )
            signal_dtypes.add(signal.values.dtype)
            if not signal.is_constant:
                signal_shapes[signal_index], peak_magnitude = (
                    signal.values.shape,
                    max(peak_magnitude, signal.peak),
                )
        if not signal_shapes:
            raise ValueError(f"signals must contain a non-constant signal, but has none among {len(signals)}")
        self.dtype, self.signal_scale = (
            _checks.get_working_dtype(*signal_dtypes),
            round_to_power_of_two(peak_magnitude),
        )
        max_shape = tuple(map(max, zip(*signal_shapes.values(), strict=True)))
        signal_layout = ConvolutionLayout.from_shapes(max_shape, (n_filters, *filter_shape), "valid")
        crop_length = _CROP_LENGTHS[len(signal_layout.convolution_axes)]
        self.max_lengths = [max(crop_length, _MIN_FILTER_LENGTHS_PER_CROP * span) for span in filter_shape]
        max_crop_shape = tuple(map(min, max_shape, self.max_lengths, strict=True))
        self.layout = ConvolutionLayout(max_crop_shape, filter_shape, n_filters)
        self.locations = [
            (signal_index, crop_slices)
            for signal_index, shape in signal_shapes.items()
            for crop_slices in itertools.product(*self._split_axes(shape))
        ]
        self.crop_order = rng.permutation(len(self.locations)).tolist()
        self.n_drawn = 0

    def _read_signal(self, signal_index: int) -> RawCrop:
        """Return `signals[signal_index]` and its mask."""
        values = _checks.check_real_array(self.signals[signal_index], f"signals[{signal_index}]")
        observed = None if self.observed is None else self.observed[signal_index]
        observed_mask = check_observed_mask(
            observed, values.shape, self.filter_shape, f"observed[{signal_index}]"
        )
        return RawCrop(values, observed_mask)

    def _split_axes(self, shape: tuple[int, ...]) -> list[list[slice]]:
        """Return, for each axis of `shape`, slices of nearly equal length that partition that axis."""
        axis_boundaries = (
            np.linspace(0, length, math.ceil(length / max_length) + 1, dtype=int)
            for length, max_length in zip(shape, self.max_lengths, strict=True)
        )
        return [list(itertools.starmap(slice, itertools.pairwise(bounds))) for bounds in axis_boundaries]

    @property
    def is_exhausted(self) -> bool:
        return self.n_drawn == len(self.crop_order)

    def read_crops(self, n_samples: int) -> list[RawCrop]:
        """Return the next non-constant crops, with a total of about `n_samples` per channel."""
        crops: list[RawCrop] = []
        while not self.is_exhausted:
            n_remaining = n_samples - sum(crop.values.size for crop in crops) // self.layout.n_channels
            if n_remaining <= 0:
                break
            locations = [self.locations[index] for index in sorted(self._draw_indices(n_remaining))]
            for signal_index, signal_locations in itertools.groupby(locations, lambda location: location[0]):
                values, mask = self._read_signal(signal_index)  # Once per signal: may do file I/O.
                for _, crop_slices in signal_locations:
                    crop_mask = None if mask is None or mask[crop_slices].all() else mask[crop_slices].copy()
                    crop = RawCrop(
                        fill_missing_samples(values[crop_slices], crop_mask).copy(order="K"), crop_mask
                    )
                    if crop.values.min() < crop.values.max():
                        crops.append(crop)
        return crops

    def _draw_indices(self, n_samples: int) -> list[int]:
        start, n_values = self.n_drawn, n_samples * self.layout.n_channels
        while n_values > 0 and not self.is_exhausted:
            _, crop_slices = self.locations[self.crop_order[self.n_drawn]]
            n_values -= math.prod(axis_slice.stop - axis_slice.start for axis_slice in crop_slices)
            self.n_drawn += 1
        return self.crop_order[start : self.n_drawn]

    def center_crop(self, crop: RawCrop) -> CenteredCrop:
        """Return `crop` in canonical axis order, scaled, and with the median of each channel subtracted."""
        values, integer_offsets = subtract_integer_offset(self._to_canonical_crop(crop.values), (1, 2, 3))
        samples = np.multiply(values, 1 / self.signal_scale, dtype=np.float64, order="C")
        observed_mask = None if crop.observed_mask is None else self._to_canonical_crop(crop.observed_mask)
        channel_medians = compute_channel_medians(samples, observed_mask)
        samples -= channel_medians
        if observed_mask is not None:
            samples *= observed_mask
        return CenteredCrop(samples, channel_medians + integer_offsets / self.signal_scale, observed_mask)

    def _to_canonical_crop(self, array: np.ndarray) -> np.ndarray:
        canonical_array = self.layout.to_canonical_signal(array)
        return canonical_array.reshape(-1, *canonical_array.shape[-3:])
