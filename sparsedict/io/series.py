"""An array with named axes and metadata, and its partition into frames for encoding."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

from .. import _checks
from ..patches.casting import cast_to_dtype
from .lazy import (
    IN_MEMORY_BYTES,
    PermutedArray,
    PlaneStack,
    Region,
    count_bytes,
    load_array,
    normalize_region,
)

AXIS_LETTERS = "XYZTCN"
"""The letters for space, time, channels and independent items. Files may also use S for the samples of a
pixel, and other letters for axes of unspecified meaning."""
AXES_OPTION = "--axes (axes=)"


def is_valid_axes(axis_letters: str) -> bool:
    """Return whether `axis_letters` consists of known axis letters, of which only N is repeated."""
    unique_letters = axis_letters.replace("N", "")
    has_duplicates = len(set(unique_letters)) < len(unique_letters)
    return bool(axis_letters) and set(axis_letters) <= set(AXIS_LETTERS + "S") and not has_duplicates


def check_axes(axes: str) -> str:
    """Return `axes` in upper case; raise ValueError if it is invalid."""
    if not (isinstance(axes, str) and is_valid_axes(axes.upper())):
        raise ValueError(
            "axes must have a letter for each axis: Z, Y, X for space, T for time, C for channels and N "
            f"for separate items, as in ZYX, YXC or TC; but it is {axes!r}"
        )
    return axes.upper()


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """A view of one signal, image or volume of a series, indexed as (*spatial axes, channels)."""

    data: Any
    index: Region  # Selects this frame on the axes that are neither spatial nor the channel axis.
    spatial_axes: tuple[int, ...]
    channel_axis: int | None
    bands: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(self.data.shape[axis] for axis in self.spatial_axes), len(self.bands))

    def split_planes(self, n_channels: int, name: str) -> list[Self]:
        """Return views with `n_channels` channels each: split for gray atoms, or repeated for RGB atoms."""
        if n_channels == 1:
            return [dataclasses.replace(self, bands=(band,)) for band in self.bands]
        if len(self.bands) == n_channels:
            return [self]
        if len(self.bands) == 1 and n_channels == 3:
            return [dataclasses.replace(self, bands=self.bands * n_channels)]
        raise ValueError(
            f"{name} has {len(self.bands)} channel(s), but the atoms have {n_channels}; if its channels "
            f"are on another axis, name that C with {AXES_OPTION}"
        )

    def __getitem__(self, region: Region) -> np.ndarray:
        band_start, band_stop = min(self.bands), max(self.bands) + 1
        frame_values = self.data[self._get_stored_region(region, slice(band_start, band_stop))].transpose(
            self._axis_order
        )
        frame_values = frame_values.reshape(
            *frame_values.shape[: len(self.spatial_axes)], band_stop - band_start
        )
        return (
            frame_values
            if self._has_contiguous_bands
            else frame_values[..., np.subtract(self.bands, band_start)]
        )

    def __setitem__(self, region: Region, region_values: np.ndarray) -> None:
        if not self._has_contiguous_bands:
            for channel, band in enumerate(self.bands):
                dataclasses.replace(self, bands=(band,))[region] = region_values[..., channel : channel + 1]
            return
        frame_values = region_values[..., 0] if self.channel_axis is None else region_values
        frame_values = frame_values.reshape(frame_values.shape + (1,) * (len(self.index) - frame_values.ndim))
        stored_region = self._get_stored_region(region, slice(self.bands[0], self.bands[-1] + 1))
        self.data[stored_region] = frame_values.transpose(np.argsort(self._axis_order))

    @property
    def _has_contiguous_bands(self) -> bool:
        return self.bands == tuple(range(self.bands[0], self.bands[0] + len(self.bands)))

    @property
    def _axis_order(self) -> list[int]:
        frame_axes = (
            [*self.spatial_axes] if self.channel_axis is None else [*self.spatial_axes, self.channel_axis]
        )
        return frame_axes + [axis for axis in range(len(self.index)) if axis not in frame_axes]

    def _get_stored_region(self, region: Region, band_slice: slice) -> Region:
        stored_region = list(self.index)
        for axis, span in zip(self.spatial_axes, normalize_region(region, self.shape[:-1]), strict=True):
            stored_region[axis] = span
        if self.channel_axis is not None:
            stored_region[self.channel_axis] = band_slice
        return tuple(stored_region)


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One array of a file, with a letter for each axis.

    Attributes
    ----------
    data : ndarray, or an array of the `lazy` module
    axes : str
        See `AXIS_LETTERS`.
    metadata : dict
        Numbers, strings, bytes, lists and dicts. Codes files store `metadata`, so its keys never change.
        These keys affect the interpretation of values: "alpha_band" and "premultiplied"; "nodata", the
        sentinel for missing values; "maximum", if it is below the maximum of the dtype; "inverted", if zero
        is white; and "quantization", [scale, offset, min, max] of floats that the file stores as integers.
        "spacing" is described in the `spacing` module. Other keys are only copied to outputs.
    """

    data: Any
    axes: str
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data.dtype)

    def get_axis_length(self, letter: str) -> int:
        """Return the length of the axis `letter`, or 1 if there is no such axis."""
        return self.shape[self.axes.index(letter)] if letter in self.axes else 1

    @functools.cached_property
    def channel_axis(self) -> int | None:
        return next((self.axes.index(letter) for letter in "SC" if letter in self.axes), None)

    @functools.cached_property
    def bands(self) -> tuple[int, ...]:
        """Indices of the channels other than alpha."""
        n_channels = 1 if self.channel_axis is None else self.shape[self.channel_axis]
        return tuple(band for band in range(n_channels) if band != self.metadata.get("alpha_band"))

    @property
    def ndim(self) -> int:
        """1 for a signal, 2 for an image and 3 for a volume, according to `axes`."""
        if "X" not in self.axes or "Y" not in self.axes:
            return 1
        return 3 if self.get_axis_length("Z") > 1 else 2

    @property
    def supports_partial_reads(self) -> bool:
        """Whether a region can be read without loading or decoding the whole array."""
        is_single_plane = isinstance(self.data, PlaneStack) and not self.data.leading_shape
        return not (isinstance(self.data, np.ndarray) or is_single_plane)

    def load_if_small(self) -> Self:
        """Return the series in memory, unless it exceeds `IN_MEMORY_BYTES` and supports partial reads."""
        if self.supports_partial_reads and count_bytes(self.data) > IN_MEMORY_BYTES:
            return self
        return dataclasses.replace(self, data=load_array(self.data))

    def relabel_axes(self, axes: str, name: str) -> Self:
        """Return the series with its axes relabeled as `axes`. `name` identifies the series in errors."""
        if len(axes) != len(self.shape):
            raise ValueError(f"axes is {axes}, but {name} has {len(self.shape)} axes: {self.shape}")
        relabeled_series = dataclasses.replace(self, axes=axes)
        if "tiff" in self.metadata and not self.metadata["tiff"].get("description") and axes != self.axes:
            # The ImageDescription tag is unused, so an output can record the axes there.
            tiff_metadata = self.metadata["tiff"] | {"write_axes": True}
            relabeled_series = dataclasses.replace(
                relabeled_series, metadata=self.metadata | {"tiff": tiff_metadata}
            )
        if "alpha_band" in self.metadata and relabeled_series.channel_axis != self.channel_axis:
            raise ValueError(f"axes is {axes}, but {name} has channels with alpha: its axes are {self.axes}")
        return relabeled_series

    def find_extra_axes(self, axis_letters: str) -> str:
        """Return the letters of the axes longer than 1 that are not in `axis_letters`."""
        axis_lengths = zip(self.axes, self.shape, strict=True)
        return "".join(
            letter for letter, axis_length in axis_lengths if axis_length > 1 and letter not in axis_letters
        )

    def reorder_axes(self, axis_letters: str) -> Self:
        """Return a read-only view with the axes `axis_letters`; added or omitted axes have length 1."""
        if axis_letters == self.axes:
            return self
        unmatched_axes = dict(enumerate(self.axes))
        axis_order = []
        for letter in axis_letters:
            axis_order.append(
                axis := next((index for index in unmatched_axes if unmatched_axes[index] == letter), None)
            )
            unmatched_axes.pop(-1 if axis is None else axis, None)
        metadata = dict(self.metadata)
        if spacing := metadata.get("spacing"):
            metadata["spacing"] = [None if axis is None else spacing[axis] for axis in axis_order]
        return type(self)(PermutedArray(self.data, tuple(axis_order)), axis_letters, metadata)

    def label_samples_as_channels(self) -> Self:
        """Return the series with axis S relabeled C, unless it already has an axis C."""
        return self if "C" in self.axes else dataclasses.replace(self, axes=self.axes.replace("S", "C"))

    def get_spatial_axes(self, ndim: int, name: str = "the input") -> tuple[int, ...]:
        """Return the indices of the axes that a patch with `ndim` axes spans."""
        non_channel_axes = [axis for axis in range(len(self.axes)) if axis != self.channel_axis]
        spatial_axes = [axis for axis in non_channel_axes if self.axes[axis] in "XY"]
        remaining_axes = [axis for axis in non_channel_axes if self.axes[axis] not in "XYN"]
        depth_axes = [axis for axis in remaining_axes if self.axes[axis] == "Z"]
        if ndim == 3:
            spatial_axes += depth_axes or [axis for axis in remaining_axes if self.shape[axis] > 1]
        elif ndim == 1:
            spatial_axes += remaining_axes
        if len(spatial_axes) != ndim:
            raise ValueError(
                f"{name} has axes {self.axes} of shape {self.shape}, which do not fit patches of {ndim} "
                f"axes; specify another --patch-size, or the axes with {AXES_OPTION}"
            )
        return tuple(sorted(spatial_axes))

    def count_frames(self, ndim: int, name: str = "the input") -> int:
        """Return the number of frames with `ndim` spatial axes."""
        return math.prod(self._compute_frame_counts(self.get_spatial_axes(ndim, name)))

    def get_frame(self, frame_index: int, ndim: int) -> Frame:
        """Return the frame with `ndim` spatial axes at the flat C-order index `frame_index`."""
        spatial_axes = self.get_spatial_axes(ndim)
        coordinates = np.unravel_index(frame_index, self._compute_frame_counts(spatial_axes))
        frame_region = tuple(slice(int(i), int(i) + 1) for i in coordinates)
        return Frame(self.data, frame_region, spatial_axes, self.channel_axis, self.bands)

    def get_alpha(self, color_frame: Frame) -> Frame | None:
        """Return the alpha channel of `color_frame`, or None."""
        band = self.metadata.get("alpha_band")
        return None if band is None else dataclasses.replace(color_frame, bands=(band,))

    def find_missing(self, samples: np.ndarray, name: str) -> np.ndarray | None:
        """Return the no-data mask of `samples`, or None if no sample is missing.

        Raise ValueError if a sample outside the mask is not finite.
        """
        if (nodata := self.metadata.get("nodata")) is None:
            _checks.check_finite_values(samples, name)
            return None
        missing_mask = np.isnan(samples) if math.isnan(nodata) else samples == nodata
        if samples.dtype.kind in "fc":
            _checks.check_finite_values(samples[~missing_mask], name)
        return missing_mask if missing_mask.any() else None

    def cast_to_stored(self, samples: np.ndarray, missing_mask: np.ndarray | None = None) -> np.ndarray:
        """Cast `samples` to the dtype and range of the series, with the sentinel only at `missing_mask`."""
        if "quantization" in self.metadata:
            scale, offset, min_level, max_level = self.metadata["quantization"]
            quantization_levels = np.rint(
                np.clip((samples.astype(np.float64) - offset) / scale, min_level, max_level)
            )
            samples = quantization_levels.astype(self.dtype) * scale + offset
        if "maximum" in self.metadata:
            samples = np.minimum(samples, self.metadata["maximum"])
        stored_values = samples if samples.dtype == self.dtype else cast_to_dtype(samples, self.dtype)
        if (nodata := self.metadata.get("nodata")) is not None:
            if self.dtype.kind in "iu":
                stored_values[stored_values == nodata] = nodata - 1 if nodata > 0 else nodata + 1
            if missing_mask is not None:
                stored_values[missing_mask] = nodata
        return stored_values

    @functools.cached_property
    def full_scale(self) -> int | None:
        """The maximum value of unsigned samples; None for other dtypes."""
        if self.dtype.kind not in "ub":
            return None
        return int(self.metadata.get("maximum", 1 if self.dtype.kind == "b" else np.iinfo(self.dtype).max))

    def normalize_polarity(self, pixels: np.ndarray) -> np.ndarray:
        """Return `pixels`, which exclude alpha, inverted if necessary so that zero is black."""
        if not self.metadata.get("inverted"):
            return pixels
        return np.invert(pixels) if self.dtype.kind == "i" else (self.full_scale or 1) - pixels

    def _compute_frame_counts(self, spatial_axes: tuple[int, ...]) -> list[int]:
        frame_axes = (*spatial_axes, self.channel_axis)
        return [1 if axis in frame_axes else axis_length for axis, axis_length in enumerate(self.shape)]
