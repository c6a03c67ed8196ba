"""All patches of a job's input files, read as one matrix of signals."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._arrays import compute_safe_reciprocal, is_wide_integer, view_as_real
from .._checks import FLOAT32
from ..exceptions import FileFormatError
from ..io.sampling import MAX_MISSING_FRACTION, TARGET_SLAB_VALUES, choose_channel_count, map_usable_files
from ..io.series import Series
from ..learning.row_readers import RowReader
from ..models.intercept import subtract_intercept
from ..models.preprocessing import Preprocessing
from ..patches.casting import check_exact_in_float64
from ..patches.grid import Grid, extract_patches_at
from ..problems.signals import Signals
from ..projections import Projection
from .inputs import Source

_MAX_VALUES_PER_READ = 1 << 26
"""The number of stored values whose decoding takes about as long as learning from one shuffle buffer."""
_MIN_BLOCKS_PER_READ = 16
"""The minimum number of regions of the input that a shuffle buffer contains, regardless of file size."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
"""The multiples of `1 / _GOLDEN_RATIO` modulo 1 have the lowest discrepancy of any arithmetic progression."""


class _SeriesLayout(NamedTuple):
    """The patches of one series, in the order of frame, plane and slab. A slab is a range of frame rows."""

    source: Source
    series_index: int
    series_shape: tuple[int, ...]
    dtype: np.dtype
    frame_count: int
    frame_shape: tuple[int, ...]  # The last axis is the channels.
    position_counts: tuple[int, ...]  # The number of patch positions on each axis of a frame.
    supports_partial_reads: bool

    @property
    def slab_height(self) -> int:
        """The number of patch positions on the first axis of a slab."""
        return max(1, TARGET_SLAB_VALUES // math.prod(self.frame_shape[1:]))

    @property
    def values_per_block(self) -> int:
        """The number of stored values that are decoded in order to read any patch."""
        value_count = math.prod(self.series_shape)
        return min(value_count, TARGET_SLAB_VALUES) if self.supports_partial_reads else value_count

    def count_planes(self, channel_count: int) -> int:
        """Return the number of planes per frame, for patches with `channel_count` channels."""
        return self.frame_shape[-1] if channel_count == 1 else 1


class _SlabLocation(NamedTuple):
    """The slab whose patches are the rows `row_range` of the reader."""

    layout_index: int
    frame_index: int
    plane_index: int
    position_range: range  # The patch positions on the first axis of the frame.
    row_range: range


@dataclasses.dataclass(eq=False)
class PatchReader(RowReader):
    """A reader of the centered patches at every position of `layouts`, constructed by `open_patch_reader`.

    The patches of a slab are in a low-discrepancy order, so a block of rows covers the whole slab.

    Attributes
    ----------
    centering : Preprocessing
        The patch shape, the channel count, and whether patches are centered.
    observed : bool array of shape (1, n_features), or None
        False for the features that are missing in every patch.
    allow_missing : bool
        Whether a patch with missing values is usable, if at most `MAX_MISSING_FRACTION` are no-data values.
    is_normalized : bool
        Whether `normalize_patches` is applied, with `intercept` and `projection`.
    """

    layouts: list[_SeriesLayout]
    centering: Preprocessing
    observed: np.ndarray | None
    allow_missing: bool
    is_normalized: bool = False
    intercept: np.ndarray | None = None
    projection: Projection | None = None

    def __post_init__(self) -> None:
        assert self.centering.patch_shape
        self._patch_shape, channel_count = self.centering.patch_shape, self.centering.channels
        patch_counts = [
            layout.frame_count * layout.count_planes(channel_count) * math.prod(layout.position_counts)
            for layout in self.layouts
        ]
        self._row_offsets = [0, *itertools.accumulate(patch_counts)]
        self._raw_dtype = np.result_type(np.float32, *{layout.dtype for layout in self.layouts})
        # Single precision is sufficient for centered real patches of unit norm.
        is_single = self.is_normalized and self.centering.center and self._raw_dtype.kind == "f"
        n_features = math.prod(self._patch_shape) * channel_count
        self._set_shape_and_dtype(
            self._row_offsets[-1], n_features, FLOAT32 if is_single else self._raw_dtype
        )
        self.is_picklable = True
        if sum(math.prod(layout.series_shape) for layout in self.layouts) > _MAX_VALUES_PER_READ:
            block_values = np.average(
                [layout.values_per_block for layout in self.layouts], weights=patch_counts
            )
            self.max_blocks_per_read = max(int(_MAX_VALUES_PER_READ / block_values), _MIN_BLOCKS_PER_READ)

    def __getstate__(self) -> dict[str, object]:
        """Return the attributes with absolute paths, since a worker may have another working directory."""
        layouts = [layout._replace(source=layout.source.to_absolute()) for layout in self.layouts]
        return vars(self) | {"layouts": layouts}

    def read_signals(
        self, indices: np.ndarray, observed: np.ndarray | None = None, n_threads: int = 1
    ) -> Signals:
        """Return the patches at `indices`, in which copies of usable patches replace the unusable patches."""
        patches = view_as_real(self.read_rows(indices, None, n_threads))
        if not np.isnan(patches.max(initial=0)):
            return Signals(patches)
        is_unusable = np.isnan(patches).all(axis=1)
        if is_unusable.all():
            return Signals(np.zeros_like(patches))
        usable_indices = np.flatnonzero(~is_unusable)
        replacement_ranks = np.linspace(0, len(usable_indices), is_unusable.sum(), endpoint=False, dtype=int)
        patches[is_unusable] = patches[usable_indices[replacement_ranks]]
        is_missing = np.isnan(patches)
        patches[is_missing] = 0
        return Signals(patches, ~is_missing if is_missing.any() else None)

    def iter_blocks(self, row_slices: list[slice], observed: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield the patches of `row_slices`, with NaN for missing values and for unusable patches."""
        read_file = functools.lru_cache(maxsize=1)(lambda index: self._read_series(self.layouts[index]))
        read_slab = functools.lru_cache(maxsize=1)(
            lambda location: self._read_slab(read_file(location.layout_index), location)
        )
        for row_slice in row_slices:
            start = row_slice.start
            while start < row_slice.stop:
                location = self._locate_slab(start)
                stop = min(row_slice.stop, location.row_range.stop)
                corners = self._compute_corners(location, start, stop)
                yield self._extract_patches(*read_slab(location), corners)
                start = stop

    def _locate_slab(self, row_index: int) -> _SlabLocation:
        layout_index = bisect.bisect_right(self._row_offsets, row_index) - 1
        layout = self.layouts[layout_index]
        flat_plane_index, patch_index = divmod(
            row_index - self._row_offsets[layout_index], math.prod(layout.position_counts)
        )
        frame_index, plane_index = divmod(flat_plane_index, layout.count_planes(self.centering.channels))
        patches_per_position = math.prod(layout.position_counts[1:])
        slab_index, index_in_slab = divmod(patch_index, layout.slab_height * patches_per_position)
        position_range = range(layout.position_counts[0])[slab_index * layout.slab_height :][
            : layout.slab_height
        ]
        start_row = row_index - index_in_slab
        row_range = range(start_row, start_row + len(position_range) * patches_per_position)
        return _SlabLocation(layout_index, frame_index, plane_index, position_range, row_range)

    def _compute_corners(self, location: _SlabLocation, start: int, stop: int) -> np.ndarray:
        """Return the coordinates in the slab at `location` of the patches in the rows `start` to `stop`."""
        patch_count = len(location.row_range)
        # A multiplier that is coprime to `patch_count` makes the modular multiplication a permutation.
        multiplier = next(
            candidate
            for candidate in itertools.count(round(patch_count / _GOLDEN_RATIO))
            if math.gcd(candidate, patch_count) == 1
        )
        patch_indices = (np.arange(start, stop) - location.row_range.start) * multiplier % patch_count
        grid_shape = len(location.position_range), *self.layouts[location.layout_index].position_counts[1:]
        return np.column_stack(np.unravel_index(patch_indices, grid_shape))

    def _read_series(self, layout: _SeriesLayout) -> Series:
        """Return the series of `layout`. Raise FileFormatError if its shape has changed."""
        all_series = layout.source.read_all_series()[layout.series_index :]
        if not all_series or all_series[0].shape != layout.series_shape:
            raise FileFormatError(
                f"{layout.source.path} no longer contains the array of shape {layout.series_shape} that it "
                "had when the job started; restore the file and rerun to resume"
            )
        return all_series[0] if layout.supports_partial_reads else all_series[0].load_if_small()

    def _read_slab(self, series: Series, location: _SlabLocation) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values of the slab at `location`, and their no-data mask if any value is missing."""
        series_name = str(self.layouts[location.layout_index].source.path)
        frame = series.get_frame(location.frame_index, len(self._patch_shape))
        plane = frame.split_planes(self.centering.channels, series_name)[location.plane_index]
        frame_rows = slice(location.position_range.start, location.position_range[-1] + self._patch_shape[0])
        slab_values = plane[(frame_rows,)]
        missing_mask = series.find_missing(slab_values, series_name)
        if is_wide_integer(slab_values.dtype) and not self.centering.center:
            check_exact_in_float64(
                slab_values if missing_mask is None else slab_values[~missing_mask], series_name
            )
        return slab_values, missing_mask

    def _extract_patches(
        self, slab_values: np.ndarray, missing_mask: np.ndarray | None, corners: np.ndarray
    ) -> np.ndarray:
        patches = extract_patches_at(slab_values, self._patch_shape, corners)
        if not is_wide_integer(
            patches.dtype
        ):  # Centering subtracts the offset of an integer before rounding.
            patches = patches.astype(self._raw_dtype, copy=False)
        observed = None
        if missing_mask is not None:
            observed = ~extract_patches_at(missing_mask, self._patch_shape, corners)
            observed[1 - observed.mean(axis=1) > MAX_MISSING_FRACTION] = False
        if self.observed is not None:
            observed = np.broadcast_to(self.observed, patches.shape) & (
                True if observed is None else observed
            )
        if observed is not None and not self.allow_missing:
            observed[~observed.all(axis=1)] = False
        patches = self.centering.apply(patches, observed=observed).signals
        if self.is_normalized:
            patches = normalize_patches(patches, observed, self.intercept, self.projection, 1)
        missing_value = complex(np.nan, np.nan) if self.is_complex else np.nan
        return patches if observed is None else np.where(observed, patches, missing_value)


def normalize_patches(
    patches: np.ndarray,
    observed: np.ndarray | None,
    intercept: np.ndarray | None,
    projection: Projection | None,
    n_threads: int,
) -> np.ndarray:
    """Return `patches` minus `intercept`, scaled so that their `projection` has unit norm, as in encoding.

    `patches` may be overwritten.
    """
    if intercept is not None:
        patches = subtract_intercept(patches, intercept)
        patches = patches if observed is None else np.where(observed, patches, 0)
    patch_norms = Preprocessing(projection=projection, normalize=True).apply(patches, n_threads).norm
    assert patch_norms is not None
    patches *= compute_safe_reciprocal(patch_norms)[:, None]
    return patches


def open_patch_reader(
    sources: Sequence[Source],
    required_paths: Sequence[Path],
    patch_shape: tuple[int, ...],
    channels: int | None,
    *,
    center: bool,
    allow_missing: bool,
    n_threads: int,
) -> PatchReader:
    """Return a reader of all patches of `sources`. Skip unusable files that are not `required_paths`."""

    def read_layouts(source_index: int) -> list[_SeriesLayout]:
        source, layouts = sources[source_index], []
        for series_index, series in enumerate(source.read_all_series()):
            frame_count = series.count_frames(len(patch_shape), str(source.path))
            frame = series.get_frame(0, len(patch_shape))
            position_counts = Grid(frame.shape, patch_shape, name=str(source.path)).counts
            frame.split_planes(channels or 1, str(source.path))  # Raises ValueError for other channel counts.
            layouts.append(
                _SeriesLayout(
                    source,
                    series_index,
                    series.shape,
                    series.dtype,
                    frame_count,
                    frame.shape,
                    position_counts,
                    series.supports_partial_reads,
                )
            )
        return layouts

    paths = [source.path for source in sources]
    layouts = map_usable_files(read_layouts, paths, required_paths, patch_shape, n_threads)
    channel_count = channels or choose_channel_count(
        {layout.frame_shape[-1] for layout in layouts}, math.prod(patch_shape)
    )
    return PatchReader(layouts, Preprocessing(patch_shape, channel_count, center), None, allow_missing)
