"""Denoising and inpainting of the frames of a series."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .. import _checks
from .._files import get_file_signature
from ..io.arrays import StoredArray, is_array_file
from ..io.lazy import normalize_region
from ..io.series import Frame, Series
from ..models.dictionary import Dictionary
from ..models.protocol import is_row_model
from ..patches.tiling import Region, Tile, make_tiles
from ..restoration.axes import as_channels_last
from ..restoration.denoising import denoise
from ..restoration.inpainting import inpaint
from ..restoration.limits import check_pass_count
from ..restoration.noise import estimate_noise_model
from ..restoration.noise_model import NoiseModel
from ..storage.models import load
from .inputs import Source

_MAX_UNTILED_VALUES = 1 << 25
"""The value count above which a signal or volume is restored in tiles, to bound memory."""
_MAX_TILE_VALUES = 1 << 23
"""The maximum number of values per tile, excluding the halo."""
_HALO_WIDTHS_BY_NDIM = {1: 4096, 3: 16}
"""The halo width on each side of a tile, which prevents boundary artifacts. Images are never tiled."""
_MIN_HALOS_PER_SPLIT_SIDE = 4
"""The side length, in halo widths, at or below which a tile is not split, to bound the halo overhead."""
_MIN_TIME_WINDOW = 8
"""The number of time points that may be denoised jointly even if they exceed `_MAX_UNTILED_VALUES`."""
_MAX_TIME_WINDOW = 256
"""The maximum number of time points that are denoised jointly, which bounds the cost of their covariance."""


class Restorer(Protocol):
    """An operation on each frame of a series.

    Attributes
    ----------
    settings : dict
        Every option that affects the result. The keys are stored names, which are hashed into job records.
    input_paths : list of Path
        The files that the restorer itself reads, which no output may replace.
    """

    settings: dict[str, Any]
    input_paths: list[Path]

    def iter_frames(self, series: Series, file_name: str) -> Iterator[Frame]:
        """Yield the frames of `series`, which are restored independently."""

    def restore_region(self, series: Series, frame: Frame, region: Region, file_name: str) -> np.ndarray:
        """Return the restored `region` of `frame`, in the dtype of `series` and with channels last."""


def restore_series(series: Series, output_series: Series, restorer: Restorer, file_name: str) -> None:
    """Write the restored frames of `series` into `output_series`, and copy the alpha channel."""
    for frame in restorer.iter_frames(series, file_name):
        output_frame = dataclasses.replace(frame, data=output_series.data)
        for tile in _make_frame_tiles(frame.shape):
            restored_samples = restorer.restore_region(series, frame, tile.padded, file_name)
            output_frame[tile.core] = restored_samples[tile.core_in_padded]
            if (alpha_channel := series.get_alpha(frame)) and (
                output_alpha := output_series.get_alpha(output_frame)
            ):
                output_alpha[tile.core] = alpha_channel[tile.core]


def _iter_spatial_frames(series: Series, ndim: int, file_name: str) -> Iterator[Frame]:
    """Yield each frame of `series` with `ndim` spatial axes."""
    return (
        series.get_frame(frame_index, ndim) for frame_index in range(series.count_frames(ndim, file_name))
    )


def _iter_time_windows(series: Series, file_name: str) -> Iterator[Frame]:
    """Yield frames of the single-channel `series` whose channels are consecutive time points."""
    relabeled_axes = series.axes.translate(str.maketrans("SCT", "NNC"))
    for frame in _iter_spatial_frames(
        dataclasses.replace(series, axes=relabeled_axes), series.ndim, file_name
    ):
        window_length = max(_MAX_UNTILED_VALUES // math.prod(frame.shape[:-1]), _MIN_TIME_WINDOW)
        n_windows = math.ceil(len(frame.bands) / min(window_length, _MAX_TIME_WINDOW))
        for time_indices in np.array_split(frame.bands, n_windows):
            yield dataclasses.replace(frame, bands=tuple(time_indices.tolist()))


def _make_frame_tiles(frame_shape: tuple[int, ...]) -> Iterator[Tile]:
    """Tile a frame of `frame_shape`, halving the longest side to approach `_MAX_TILE_VALUES`."""
    *spatial_shape, channel_count = frame_shape
    tile_shape, halo_width = list(spatial_shape), _HALO_WIDTHS_BY_NDIM.get(len(spatial_shape), 0)
    if halo_width and math.prod(frame_shape) > _MAX_UNTILED_VALUES:
        while (
            math.prod(tile_shape) * channel_count > _MAX_TILE_VALUES
            and max(tile_shape) > _MIN_HALOS_PER_SPLIT_SIDE * halo_width
        ):
            tile_shape[int(np.argmax(tile_shape))] = -(-max(tile_shape) // 2)
    return make_tiles(spatial_shape, tile_shape, halo_width)


def _load_unprojected_dictionary(path: Path) -> Dictionary:
    """Return the atoms of the model at `path` in signal space, with their patch shape."""
    model = load(path)
    if not is_row_model(model):
        raise ValueError(f"--dictionary {path} contains filters; specify a dictionary of patches, or none")
    preprocessing = dataclasses.replace(model.preprocessing, projection=None)
    return Dictionary(model.pixel_atoms, preprocessing=preprocessing, intercept=model.intercept)


@dataclasses.dataclass
class NoiseReport:
    """The noise in the frames and tiles of one file, and whether denoising changed them."""

    region_count: int = 0
    changed_region_count: int = 0
    estimated_sigmas: list[float] = dataclasses.field(default_factory=list)  # 0 for a region without noise
    noise_properties: set[str] = dataclasses.field(default_factory=set)

    def add_region(self, estimated_model: NoiseModel | None, *, is_changed: bool) -> None:
        """Record one frame or tile. `estimated_model` is None if its noise was not estimated."""
        self.region_count += 1
        self.changed_region_count += is_changed
        if estimated_model is not None:
            self.estimated_sigmas.append(estimated_model.sigma)
            self.noise_properties.update(estimated_model.properties if estimated_model.channels else ())

    def format_summary(self) -> str:
        """Return one line that states the estimated noise level, and whether any region was changed."""
        clauses = []
        if positive_sigmas := [sigma for sigma in self.estimated_sigmas if sigma > 0]:
            sigma_range = dict.fromkeys(f"{select(positive_sigmas):.3g}" for select in (min, max))
            noise_description = ", ".join(sorted(self.noise_properties)) or "white"
            clauses.append(f"estimated sigma {' to '.join(sigma_range)} ({noise_description})")
        elif self.estimated_sigmas:
            clauses.append("no noise found (specify --sigma to denoise anyway)")
        if self.changed_region_count == 0:
            clauses.append("nothing changed")
        elif unchanged_count := self.region_count - self.changed_region_count:
            clauses.append(f"nothing changed in {unchanged_count:,} of {self.region_count:,} frames or tiles")
        return "; ".join(clauses) or "denoised with the specified sigma"


class Denoiser:
    """A `Restorer` that calls `denoise`. `reports` has the `NoiseReport` of each restored file, by name."""

    def __init__(
        self,
        sigma: Sequence[float] | None,
        passes: int | None,
        dictionary_path: Path | None,
        n_threads: int | None,
    ) -> None:
        check_pass_count(passes)
        self.input_paths = [dictionary_path] if dictionary_path else []
        self.settings = {
            "sigma": sigma,
            "passes": passes,
            "dictionary": dictionary_path and get_file_signature(dictionary_path),
        }
        self._dictionary = _load_unprojected_dictionary(dictionary_path) if dictionary_path else None
        self._sigma = sigma[0] if sigma and len(sigma) == 1 else sigma
        self._passes = passes
        self._n_threads = _checks.check_n_threads(n_threads)
        self.reports: dict[str, NoiseReport] = {}

    def iter_frames(self, series: Series, file_name: str) -> Iterator[Frame]:
        if self._dictionary is not None:
            patch_shape = self._dictionary.preprocessing.patch_shape
            return _iter_spatial_frames(
                series, len(patch_shape) if patch_shape else min(series.ndim, 2), file_name
            )
        has_one_channel = series.get_axis_length("S") == series.get_axis_length("C") == 1
        if series.ndim > 1 and series.get_axis_length("T") > 1 and has_one_channel:
            return _iter_time_windows(series, file_name)
        return _iter_spatial_frames(series, series.ndim, file_name)

    def restore_region(self, series: Series, frame: Frame, region: Region, file_name: str) -> np.ndarray:
        samples = frame[region]
        missing_mask = series.find_missing(samples, file_name)
        if missing_mask is not None and missing_mask.all():
            self.reports.setdefault(file_name, NoiseReport()).add_region(None, is_changed=False)
            return samples
        is_time_window = frame.channel_axis != series.channel_axis
        sigma: float | Sequence[float] | NoiseModel | None = self._sigma
        if sigma is None:
            sigma = estimate_noise_model(
                as_channels_last(samples, -1),
                None if missing_mask is None else as_channels_last(missing_mask, -1),
                self._n_threads,
                has_independent_channels=is_time_window,
            )
        elif is_time_window and isinstance(sigma, float):
            sigma = [sigma] * len(
                frame.bands
            )  # With a scalar `sigma`, `denoise` would treat the last of 2 or 4 time points as alpha.
        denoised_samples = denoise(
            samples,
            sigma=sigma,
            channel_axis=-1,
            passes=self._passes,
            missing=missing_mask,
            dictionary=self._dictionary,
            n_threads=self._n_threads,
        )
        stored_samples = series.cast_to_stored(denoised_samples, missing_mask)
        self.reports.setdefault(file_name, NoiseReport()).add_region(
            sigma if isinstance(sigma, NoiseModel) else None,
            is_changed=not np.array_equal(stored_samples, samples, equal_nan=True),
        )
        return stored_samples


class Inpainter:
    """A `Restorer` that calls `inpaint` with the mask in the file `mask_path`."""

    def __init__(self, mask_path: Path, n_threads: int | None) -> None:
        self._mask, self._mask_axes, self.input_paths = _read_mask(mask_path)
        self.settings = {"mask": [mask_path.resolve(), *map(get_file_signature, self.input_paths)]}
        self._n_threads = n_threads

    def iter_frames(self, series: Series, file_name: str) -> Iterator[Frame]:
        # A 2-D mask marks the same pixels in every slice, so neighboring slices carry no information.
        return _iter_spatial_frames(series, min(series.ndim, max(self._mask.ndim, 2)), file_name)

    def restore_region(self, series: Series, frame: Frame, region: Region, file_name: str) -> np.ndarray:
        samples = frame[region]
        mask_frame = dataclasses.replace(frame, data=self._broadcast_mask(series, frame), bands=(0,))
        mask = mask_frame[region][..., 0]
        if not mask.any():
            return samples
        # Masked samples may be NaN, even in a file that declares no no-data value.
        checked_samples = samples if "nodata" in series.metadata else np.where(mask[..., None], 0, samples)
        missing_mask = series.find_missing(checked_samples, file_name)
        if missing_mask is None:
            return series.cast_to_stored(inpaint(samples, mask, channel_axis=-1, n_threads=self._n_threads))
        is_nodata_pixel = np.asarray(missing_mask.any(axis=-1))
        if (mask | is_nodata_pixel).all():
            return samples
        finite_samples = np.where(missing_mask, 0, samples)
        inpainted_samples = inpaint(
            finite_samples, mask | is_nodata_pixel, channel_axis=-1, n_threads=self._n_threads
        )
        # Preserve no-data samples, but inpaint those in `mask` if `mask` is a subset of `is_nodata_pixel`.
        preserved_mask = missing_mask & ~mask[..., None] if is_nodata_pixel[mask].all() else missing_mask
        return series.cast_to_stored(
            np.where(mask[..., None], inpainted_samples, finite_samples), preserved_mask
        )

    def _broadcast_mask(self, series: Series, frame: Frame) -> np.ndarray:
        """Return the mask broadcast to the shape of `series`. Named axes are matched by axis letter.

        Raise ValueError if positional matching is also valid but selects other pixels, as for a square PNG
        mask (YX) of a NIfTI slice (XY).
        """
        non_channel_axes = [axis for axis in range(len(series.shape)) if axis != series.channel_axis]
        for axes in (frame.spatial_axes, non_channel_axes):
            nonsingleton_axes = [axis for axis in axes if series.shape[axis] > 1]
            axis_letters, mask = [series.axes[axis] for axis in nonsingleton_axes], self._mask
            if sorted(set(axis_letters)) == sorted(self._mask_axes) and len(axis_letters) == mask.ndim:
                mask = mask.transpose([self._mask_axes.index(letter) for letter in axis_letters])
            if mask.shape == tuple(series.shape[axis] for axis in nonsingleton_axes):
                if (
                    mask is not self._mask
                    and mask.shape == self._mask.shape
                    and not np.array_equal(mask, self._mask)
                ):
                    input_axes = "".join(axis_letters)
                    raise ValueError(
                        f"the mask has axes {self._mask_axes} and the input has {input_axes}, and both "
                        f"orders fit the shape {mask.shape}; specify a mask in the format of the input, or "
                        f"a .npy mask with axes {input_axes}"
                    )
                broadcast_shape = [length if axis in axes else 1 for axis, length in enumerate(series.shape)]
                return np.broadcast_to(mask.reshape(broadcast_shape), series.shape)
        frame_axes = "".join(series.axes[axis] for axis in frame.spatial_axes)
        raise ValueError(
            f"the mask has shape {self._mask.shape} on axes {self._mask_axes or 'without names'}, but must "
            f"have {frame.shape[:-1]} on axes {frame_axes}"
        )


def _read_mask(path: Path) -> tuple[np.ndarray, str, list[Path]]:
    """Return `(mask, axes, files)` for the mask file `path`.

    `mask` is True where the intensity, or a non-constant alpha channel, exceeds half of its maximum.
    Axes of length 1 are removed. `axes` is empty if the file does not name its axes.
    """
    if is_array_file(path):
        array = StoredArray.from_file(path)
        intensities, axes, mask_paths = array[()] != 0, array.axes, list(array.files)
    else:
        source = Source(path, path.name)
        series, mask_paths = source.read_all_series()[0].load_if_small(), list(source.files)
        axes = "".join(letter for axis, letter in enumerate(series.axes) if axis != series.channel_axis)
        samples = np.asarray(series.data[normalize_region((), series.shape)])
        if (axis := series.channel_axis) is None:
            intensities = series.normalize_polarity(samples)
        else:
            intensities = samples.take(series.metadata.get("alpha_band", 0), axis)
            if "alpha_band" not in series.metadata or intensities.min() == intensities.max():
                intensities = series.normalize_polarity(samples.take(series.bands, axis)).max(axis=axis)
    if not intensities.any():
        raise ValueError(f"the mask {path} is all black, so it marks no pixel as missing")
    nonsingleton_axes = "".join(
        letter for letter, length in zip(axes, intensities.shape, strict=False) if length > 1
    )
    # Thresholding at half the maximum tolerates JPEG artifacts.
    return np.squeeze(intensities > intensities.max() / 2), nonsingleton_axes, mask_paths
