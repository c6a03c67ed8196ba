"""Decoding a file of codes into signals, images and volumes."""

import bisect
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np

from .._files import OutputPlan, ProgressCallback, StrPath, check_output
from .._parallel import make_slices
from ..io.derived import make_derived_series
from ..io.errors import InvalidContentError, translate_read_errors
from ..io.lazy import allocate_scratch_array, iter_windows
from ..io.listing import assign_output_paths
from ..io.reading import get_suffix
from ..io.series import Series
from ..io.writing import WRITABLE_SUFFIXES, check_writable, write_series
from ..models.filters import Filters
from ..models.protocol import Model, is_row_model
from ..patches.grid import DEFAULT_BLOCK_VALUES, Grid
from ..patches.tiling import get_region_shape
from ..problems.encoding import Encoding
from ..storage.codes import CodesReader, open_codes
from ..storage.models import load
from ..storage.shards import ShardedCodesReader
from ..storage.signals import check_signals_extension, write_signals
from .frame_coding import reconstruct_plane
from .outputs import check_output_directory, list_output_files, select_lossless_suffix
from .precision import decode_rows, get_sample_dtype
from .reconstruction_error import convert_to_output_samples


def decode_file(
    source: StrPath,
    target: StrPath,
    *,
    maps: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> list[Path]:
    """Reconstruct the inputs encoded in `source` and write them to `target`, in bounded memory.

    Parameters
    ----------
    source : path
        A file or a directory of shards from `encode_file`.
    target : path
        For patches, a directory. Each file keeps its name, axes, dtype, alpha channel, no-data values and
        metadata, in its own format or, if its format is lossy, as PNG or TIFF. If one file was encoded, a
        file name may be specified instead. For matrices, a .npy file, or an HDF5 or .mat file with the array
        "signals". The inputs are concatenated; (batch, token, feature) arrays keep their three axes if their
        token counts are equal.
    maps : bool, default False
        For a cube that was encoded pixel by pixel, write its abundance maps instead: an array of shape
        (height, width, n_atoms) that is NaN where the cube has no data.
    overwrite : bool, default False
        Replace existing files.
    progress : callable, optional
        Called with the number of decoded signals and their total.

    Returns
    -------
    list of Path
        The files written.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("cube.npy", np.random.default_rng(0).random((10, 12, 5)))
    >>> _ = sd.encode_file("cube.npy", "codes.h5", np.eye(5)[:3], alpha=0.1)
    >>> np.load(sd.decode_file("codes.h5", "rebuilt")[0]).shape
    (10, 12, 5)
    >>> np.load(sd.decode_file("codes.h5", "maps.npy", maps=True)[0]).shape
    (10, 12, 3)
    """
    with open_codes(source) as reader:
        if isinstance(reader, ShardedCodesReader):
            reader.check_shards_exist()
        decoder = CodesFileDecoder(reader, progress)
        if maps and not decoder.is_per_pixel:
            raise ValueError(
                f"maps=True requires a cube that was encoded pixel by pixel, but {source} is not"
            )
        if decoder.is_patches:
            return _write_series_files(decoder, Path(target), maps=maps, overwrite=overwrite)
        check_signals_extension(target)
        check_output(Path(target), reader.files, overwrite=overwrite)
        output_shape = decoder.get_matrix_shape()
        write_signals(
            target, decoder.iter_matrix_blocks(output_shape[1:]), output_shape[0], overwrite=overwrite
        )
        return [Path(target)]


class CodesFileDecoder:
    """Reconstructs the inputs of `reader`. `next_row` is the index of the next code to decode."""

    def __init__(self, reader: CodesReader, progress: ProgressCallback | None = None) -> None:
        self.reader = reader
        self.progress = progress
        self.model: Model = load(reader.path)
        self.is_patches = "stride" in reader.settings
        self.entries = reader.read_inputs()
        if self.is_patches and (self.entries[0].first_row or self.entries[0].page):
            raise ValueError(
                f"{reader.path} has only part of {self.entries[0].name}; specify the shard directory"
            )
        self.row_offsets = [0, *itertools.accumulate(input_entry.n_signals for input_entry in self.entries)]
        self.patch_shape = self.model.preprocessing.patch_shape or ()
        self.is_per_pixel = self.is_patches and max(self.patch_shape) == 1 and is_row_model(self.model)
        self.next_row = 0

    def group_entries_by_file(self) -> list[list[int]]:
        """Return, for each encoded file, the index of the first entry of each of its series."""
        entry_indices_by_file: list[list[int]] = []
        for entry_index, input_entry in enumerate(self.entries):
            if input_entry.page == 0 or not entry_indices_by_file:
                entry_indices_by_file.append([])
            if input_entry.frame == 0:
                entry_indices_by_file[-1].append(entry_index)
        return entry_indices_by_file

    def read_header(self, entry_index: int) -> Series:
        """Return the series that starts at `entry_index`, with a zero-filled placeholder as its data."""
        input_entry = self.entries[entry_index]
        with translate_read_errors(self.reader.path):
            placeholder_data = np.broadcast_to(np.zeros((), input_entry.dtype), input_entry.shape)
            series = Series(
                placeholder_data, input_entry.axes, self.reader.read_metadata(entry_index, input_entry)
            )
            planes = series.get_frame(0, len(self.patch_shape)).split_planes(
                self.model.preprocessing.channels, input_entry.name
            )
            frame_count = series.count_frames(len(self.patch_shape))
            row_counts = [frame.n_signals for frame in self.entries[entry_index : entry_index + frame_count]]
            patch_count = len(planes) * len(self._make_grid(planes[0].shape))
            # Filters store a row only for the positions that have a non-zero coefficient.
            min_row_count = patch_count if is_row_model(self.model) else 0
            is_consistent = all(min_row_count <= row_count <= patch_count for row_count in row_counts)
            if len(row_counts) != frame_count or not is_consistent:
                raise InvalidContentError(
                    f"the codes of {input_entry.name} do not match its shape {input_entry.shape}"
                )
        return series

    def decode_next_signals(self, signal_count: int) -> np.ndarray:
        """Reconstruct the next `signal_count` signals, which for patches must belong to one entry."""
        entry_index = bisect.bisect_right(self.row_offsets, self.next_row) - 1
        row_slice = self._advance_cursor(signal_count)
        codes = self.reader.read_codes(row_slice)
        if not is_row_model(self.model):
            return codes @ self.model.pixel_atoms
        mean, norm = self.reader.read_column("mean", row_slice), self.reader.read_column("norm", row_slice)
        encoding = Encoding(codes, residual_norm=np.empty(0), converged=np.empty(0), mean=mean, norm=norm)
        dtype = self.get_entry_sample_dtype(entry_index) if self.is_patches else codes.dtype
        return decode_rows(self.model, encoding, dtype)

    def get_entry_sample_dtype(self, entry_index: int) -> np.dtype:
        """Return the float dtype in which the entry at `entry_index` is reconstructed."""
        with translate_read_errors(self.reader.path):
            return get_sample_dtype(self.entries[entry_index].dtype, self.reader.settings["dtype"])

    def get_matrix_shape(self) -> tuple[int, ...]:
        """Return the shape of the concatenated matrices. A token axis is kept if all inputs share it."""
        signal_shape = tuple(self.reader.settings["signal_shape"])
        item_shape = self.entries[0].shape[1:]
        value_count = self.reader.n_signals * math.prod(signal_shape)
        # A single shard may contain only some of the tokens of its input.
        is_complete = value_count == sum(math.prod(input_entry.shape) for input_entry in self.entries)
        has_uniform_items = all(input_entry.shape[1:] == item_shape for input_entry in self.entries)
        if is_complete and has_uniform_items and item_shape[-1:] == signal_shape:
            return (value_count // math.prod(item_shape), *item_shape)
        return (self.reader.n_signals, *signal_shape)

    def iter_matrix_blocks(self, item_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yield the reconstructed signals of the matrices, in blocks of shape ``(-1, *item_shape)``."""
        rows_per_item = math.prod(item_shape) // self.model.pixel_atoms.shape[1]
        items_per_block = max(1, DEFAULT_BLOCK_VALUES // math.prod(item_shape))
        for row_slice in make_slices(self.reader.n_signals, items_per_block * rows_per_item):
            yield self.decode_next_signals(row_slice.stop - row_slice.start).reshape(-1, *item_shape)

    def iter_plane_slabs(
        self, entry_index: int, series: Series, plane_index: int
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield `(rows, samples)` for one plane of the frame at `entry_index`, in the dtype of `series`."""
        plane = series.get_frame(0, len(self.patch_shape)).split_planes(
            self.model.preprocessing.channels, ""
        )[plane_index]
        channel_count = len(set(plane.bands))
        channel_slice = slice(plane_index * channel_count, (plane_index + 1) * channel_count)
        has_nodata = "nodata" in series.metadata
        for slab_rows, reconstruction in self._reconstruct_plane(entry_index, plane_index, plane.shape):
            for block_slice in make_slices(
                len(reconstruction), max(1, DEFAULT_BLOCK_VALUES // reconstruction[0].size)
            ):
                row_slice = slice(slab_rows.start + block_slice.start, slab_rows.start + block_slice.stop)
                stored_mask = (
                    self.reader.read_layer("missing", entry_index, row_slice) if has_nodata else None
                )
                missing_mask = None if stored_mask is None else stored_mask[..., channel_slice] > 0
                yield (
                    row_slice,
                    convert_to_output_samples(
                        series, reconstruction[block_slice], channel_count, missing_mask
                    ),
                )

    def fill_series(self, entry_index: int, series: Series) -> None:
        """Write the reconstruction of the series that starts at `entry_index` into `series`."""
        for frame_index in range(series.count_frames(len(self.patch_shape))):
            frame = series.get_frame(frame_index, len(self.patch_shape))
            for plane_index, plane in enumerate(frame.split_planes(self.model.preprocessing.channels, "")):
                output_plane = dataclasses.replace(plane, bands=tuple(dict.fromkeys(plane.bands)))
                for row_slice, samples in self.iter_plane_slabs(
                    entry_index + frame_index, series, plane_index
                ):
                    output_plane[(row_slice,)] = samples
            if alpha_channel := series.get_alpha(frame):
                for row_slice, samples in self.reader.iter_layer_blocks("alpha", entry_index + frame_index):
                    alpha_channel[(row_slice,)] = samples[..., None]

    def make_maps_header(self, entry_index: int) -> Series:
        """Return the header of the abundance maps of the cube at `entry_index`: one channel per atom."""
        cube, channel_count = self.read_header(entry_index), self.model.preprocessing.channels
        if len(cube.bands) != channel_count:
            raise ValueError(
                f"maps=True requires atoms of all {len(cube.bands)} bands, but they have {channel_count}"
            )
        return make_derived_series(cube, self.reader.n_atoms, self.get_entry_sample_dtype(entry_index))

    def fill_maps(self, entry_index: int, maps: Series) -> None:
        """Write the coefficients of the cube that starts at `entry_index` into `maps`."""
        self.next_row = self.row_offsets[entry_index]
        for frame_index in range(maps.count_frames(len(self.patch_shape))):
            frame = maps.get_frame(frame_index, len(self.patch_shape))
            for window in iter_windows(frame.shape[:-1], maps.dtype.itemsize * self.reader.n_atoms):
                window_shape = get_region_shape(window)
                codes = self.reader.read_codes(self._advance_cursor(math.prod(window_shape)))
                coefficients = codes.toarray().reshape(*window_shape, -1)
                stored_mask = self.reader.read_layer("missing", entry_index + frame_index, window[0])
                if stored_mask is not None:
                    coefficients[stored_mask[(slice(None), *window[1:])].all(axis=-1)] = np.nan
                frame[window] = coefficients

    def _reconstruct_plane(
        self, entry_index: int, plane_index: int, plane_shape: tuple[int, ...]
    ) -> Iterable[tuple[slice, np.ndarray]]:
        row_offset, dtype = self.row_offsets[entry_index], self.get_entry_sample_dtype(entry_index)
        if is_row_model(self.model):
            grid = self._make_grid(plane_shape)
            self.next_row = row_offset + plane_index * len(grid)
            return grid.assemble_slabs(self.decode_next_signals, dtype)
        filters = cast(Filters, self.model)
        with translate_read_errors(self.reader.path):
            positions = self.reader.read_columns(slice(row_offset, self.row_offsets[entry_index + 1]))[
                "position"
            ]
            start, stop = np.searchsorted(positions[:, 0], [plane_index, plane_index + 1]).tolist()
            knots = None
            if filters.knot_spacing:
                knot_slabs = self.reader.iter_layer_blocks("low_frequencies", entry_index)
                knots = np.concatenate([knot_values for _, knot_values in knot_slabs])
                knots = knots[..., plane_index * plane_shape[-1] : (plane_index + 1) * plane_shape[-1]]
            self.next_row = row_offset + start
            codes = self.reader.read_codes(self._advance_cursor(stop - start)).astype(dtype, copy=False)
            reconstruction = reconstruct_plane(filters, plane_shape, codes, positions[start:stop, 1:], knots)
        return [(slice(0, len(reconstruction)), reconstruction)]

    def _make_grid(self, plane_shape: tuple[int, ...]) -> Grid:
        return Grid(plane_shape, self.patch_shape, self.reader.settings["stride"])

    def _advance_cursor(self, row_count: int) -> slice:
        """Advance `next_row` by `row_count`, call `progress`, and return the slice of the consumed rows."""
        self.next_row += row_count
        if self.progress:
            self.progress(self.next_row, self.reader.n_signals)
        return slice(self.next_row - row_count, self.next_row)


def _write_series_files(
    decoder: CodesFileDecoder, target: Path, *, maps: bool, overwrite: bool
) -> list[Path]:
    entry_indices_by_file = decoder.group_entries_by_file()
    input_names = [decoder.entries[entry_indices[0]].name for entry_indices in entry_indices_by_file]

    def read_headers(entry_indices: list[int]) -> list[Series]:
        return list(map(decoder.make_maps_header if maps else decoder.read_header, entry_indices))

    if target.is_dir() or not (target.exists() or get_suffix(target) in WRITABLE_SUFFIXES):
        check_output_directory(target)
        output_suffixes = list(
            map(select_lossless_suffix, input_names, map(read_headers, entry_indices_by_file), strict=True)
        )
        output_paths = assign_output_paths(input_names, output_suffixes, target)
    elif len(entry_indices_by_file) == 1:
        check_writable(target, read_headers(entry_indices_by_file[0]))
        output_paths = [target]
    else:
        raise NotADirectoryError(
            f"the codes are of {len(entry_indices_by_file):,} files, so target must be a directory, but "
            f"{target} names a file"
        )
    output_plan = OutputPlan(decoder.reader.files)
    for path in itertools.chain.from_iterable(map(list_output_files, output_paths)):
        output_plan.reserve_path(path, overwrite=overwrite)
    for path, entry_indices in zip(output_paths, entry_indices_by_file, strict=True):
        with allocate_series(read_headers(entry_indices), path.parent) as all_series:
            for entry_index, series in zip(entry_indices, all_series, strict=True):
                (decoder.fill_maps if maps else decoder.fill_series)(entry_index, series)
            write_series(path, all_series, overwrite=overwrite)
    return output_paths


@contextlib.contextmanager
def allocate_series(headers: list[Series], directory: Path) -> Iterator[list[Series]]:
    """Yield a writable series for each of `headers`.

    An array larger than `IN_MEMORY_BYTES` is backed by a temporary file in `directory`.
    """
    with contextlib.ExitStack() as exit_stack:
        yield [
            dataclasses.replace(
                header,
                data=exit_stack.enter_context(allocate_scratch_array(header.shape, header.dtype, directory)),
            )
            for header in headers
        ]
