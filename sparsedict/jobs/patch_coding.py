"""Encoding the patches of a series slab by slab, and measuring the error of their reconstruction."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._arrays import is_wide_integer
from ..io.series import Series
from ..patches.grid import Grid, PatchBlock
from ..problems.encoding import Encoding
from ..storage.codes_file import CodesWriter, get_stored_columns
from ..storage.input_table import InputEntry, InputTotals
from .encode_context import EncodeContext, TaskInputError, compute_solver_totals
from .inputs import Source
from .precision import get_sample_dtype
from .reconstruction_error import compute_error_totals
from .signal_groups import check_signal_count, compute_layer_alignment
from .slabs import Slab, get_patch_grid

_SLAB_BATCHES_PER_BLOCK = 8
"""The ratio of `block_size` to the capacity of a batch of slabs, chosen so that a batch fits in cache."""


def get_position_dtype(shape: tuple[int, ...]) -> type[np.signedinteger]:
    """Return the dtype in which positions in an array of `shape` are stored."""
    return np.int32 if max(shape) <= np.iinfo(np.int32).max else np.int64


class PatchRows(NamedTuple):
    """Consecutive patches of a slab. `observed` is None if no value is missing."""

    patches: np.ndarray
    observed: np.ndarray | None
    positions: np.ndarray

    def select_rows(self, row_slice: slice) -> PatchRows:
        """Return the patches in `row_slice`."""
        observed = None if self.observed is None else self.observed[row_slice]
        return PatchRows(self.patches[row_slice], observed, self.positions[row_slice])

    def concatenate_with(self, other: PatchRows) -> PatchRows:
        """Return the patches of `self`, followed by the patches of `other`."""
        patches, observed = np.concatenate([self.patches, other.patches]), None
        if self.observed is not None or other.observed is not None:
            observed = np.ones(patches.shape, bool)
            observed[: len(self.patches)] = True if self.observed is None else self.observed
            observed[len(self.patches) :] = True if other.observed is None else other.observed
        return PatchRows(patches, observed, np.concatenate([self.positions, other.positions]))


class LoadedSlab:
    """The samples of a slab and of its halo.

    The core of a slab is the rows from its first layer to the next slab's first layer. The halo is the
    preceding layers that overlap the core. The halo is encoded again but not stored, so that the
    measured error equals the error of the decoded file.
    """

    def __init__(self, context: EncodeContext, source: Source, series: Series, slab: Slab) -> None:
        file_name, preprocessing = str(source.path), context.model.preprocessing
        self.source = source
        self.series = series
        self.slab = slab
        self.frame = series.get_frame(slab.frame_index, len(preprocessing.patch_shape or ()))
        self.plane = self.frame.split_planes(preprocessing.channels, file_name)[slab.plane_index]
        self.plane_grid = plane_grid = get_patch_grid(context, self.plane.shape, file_name)
        check_signal_count(len(plane_grid), context.group_size, "the number of patches in a plane")
        self.patches_per_layer = math.prod(plane_grid.counts[1:])

        def get_layer_rows(layer_index: int) -> slice:
            return plane_grid.get_row_span((slice(layer_index, layer_index + 1), *plane_grid.full_block[1:]))

        is_last_slab = slab.stop == plane_grid.counts[0]
        core_stop_row = plane_grid.shape[0] if is_last_slab else get_layer_rows(slab.stop).start
        self.core_rows = slice(get_layer_rows(slab.start).start, core_stop_row)
        halo_start_layer = slab.start
        while halo_start_layer > 0 and get_layer_rows(halo_start_layer - 1).stop > self.core_rows.start:
            halo_start_layer -= 1
        halo_start_layer -= halo_start_layer % compute_layer_alignment(
            self.patches_per_layer, context.group_size
        )
        self.row_offset = get_layer_rows(halo_start_layer).start
        self.local_core_rows = slice(self.core_rows.start - self.row_offset, core_stop_row - self.row_offset)
        loaded_rows = slice(self.row_offset, get_layer_rows(slab.stop - 1).stop)
        self.samples = np.ascontiguousarray(self.plane[(loaded_rows,)])
        self.sample_dtype = get_sample_dtype(series.dtype, context.solver_dtype)
        self.missing_mask = series.find_missing(self.samples, file_name)
        self.grid = get_patch_grid(context, self.samples.shape, file_name)
        self.halo_patch_count = (slab.start - halo_start_layer) * self.patches_per_layer

    def iter_patch_rows(self, max_values: int, group_size: int) -> Iterator[PatchRows]:
        """Yield all patches, including the halo, in blocks of about `max_values` values and whole groups."""
        pending_rows = None
        for patch_block, _ in self.grid.iter_blocks(max_values):
            patch_rows = PatchRows(
                self.extract_patches(patch_block),
                self.extract_observed_mask(patch_block),
                self.compute_positions(patch_block),
            )
            if pending_rows is not None:
                patch_rows = pending_rows.concatenate_with(patch_rows)
            n_pending = len(patch_rows.patches) % group_size
            if n_grouped := len(patch_rows.patches) - n_pending:
                yield patch_rows.select_rows(slice(n_grouped))
            pending_rows = patch_rows.select_rows(slice(n_grouped, None)) if n_pending else None

    def extract_patches(self, patch_block: PatchBlock) -> np.ndarray:
        """Return the patches of `patch_block` as rows, in a dtype that represents every sample exactly."""
        if not is_wide_integer(self.samples.dtype):
            return self.grid.extract_patches(self.samples, patch_block, self.sample_dtype)
        # The extraction kernel does no arithmetic, so 64-bit integers can be passed as a float64 view.
        samples = self.samples.astype(self.samples.dtype.name, copy=False)  # Converts to native byte order.
        return self.grid.extract_patches(samples.view(np.float64), patch_block, np.float64).view(
            samples.dtype
        )

    def extract_observed_mask(self, patch_block: PatchBlock) -> np.ndarray | None:
        """Return the observed mask of the patches of `patch_block`, or None if no value is missing."""
        if self.missing_mask is None:
            return None
        is_missing = self.grid.extract_patches(self.missing_mask, patch_block, np.float32) > 0
        return ~is_missing if is_missing.any() else None

    def compute_positions(self, patch_block: PatchBlock) -> np.ndarray:
        """Return the plane index and the corner, in the frame, of each patch of `patch_block`."""
        patch_corners = self.grid.get_corners(patch_block)
        patch_corners[:, 0] += self.row_offset
        positions = np.insert(patch_corners, 0, self.slab.plane_index, axis=1)
        return positions.astype(get_position_dtype(self.plane_grid.shape))

    def write_entry(self, writer: CodesWriter, input_totals: InputTotals) -> None:
        """Add the slab's entry, alpha channel and no-data mask to the input table of `writer`."""
        series, slab, frame = self.series, self.slab, self.frame
        row_offset = slab.plane_index * len(self.plane_grid) + slab.start * self.patches_per_layer
        signal_count = len(self.grid) - self.halo_patch_count
        add_frame_entry(writer, self.source, series, slab, signal_count, input_totals, row_offset)
        if slab.plane_index > 0:
            return
        if alpha_channel := series.get_alpha(frame):
            writer.add_layer("alpha", alpha_channel[(self.core_rows,)][..., 0])
        if "nodata" in series.metadata:
            has_all_bands = self.plane.bands == frame.bands
            samples = self.samples[self.local_core_rows] if has_all_bands else frame[(self.core_rows,)]
            missing_mask = series.find_missing(samples, str(self.source.path))
            writer.add_layer(
                "missing",
                np.zeros(samples.shape, np.uint8) if missing_mask is None else missing_mask.view(np.uint8),
            )

    def compute_core_error(self, row_slice: slice, reconstruction: np.ndarray) -> InputTotals:
        """Return the error of `reconstruction` where `row_slice` and `local_core_rows` intersect."""
        start, stop = (
            max(row_slice.start, self.local_core_rows.start),
            min(row_slice.stop, self.local_core_rows.stop),
        )
        if start >= stop:
            return InputTotals()
        # A grayscale channel that was replicated for color atoms contributes once to the error.
        channel_slice = slice(len(set(self.plane.bands)))
        return compute_error_totals(
            self.series,
            self.samples[start:stop, ..., channel_slice],
            reconstruction[start - row_slice.start : stop - row_slice.start],
            None if self.missing_mask is None else self.missing_mask[start:stop, ..., channel_slice],
        )


def add_frame_entry(
    writer: CodesWriter,
    source: Source,
    series: Series,
    slab: Slab,
    signal_count: int,
    input_totals: InputTotals,
    row_offset: int = 0,
) -> None:
    """Add an input entry to `writer` for `signal_count` rows of a frame, starting at `row_offset`."""
    input_entry = InputEntry(
        source.name,
        series.dtype.name,
        signal_count,
        series.shape,
        series.axes,
        page=slab.page,
        frame=slab.frame_index,
        channels=len(series.bands),
        first_row=row_offset,
        totals=input_totals,
    )
    writer.add_input(input_entry, {} if row_offset or slab.frame_index else series.metadata)


class PatchSlabEncoder:
    """Encodes slabs and writes them in order.

    Slabs of at most half of `batch_capacity` are batched, to amortize the fixed cost of a solver call.
    """

    def __init__(self, context: EncodeContext, writer: CodesWriter) -> None:
        self._context = context
        self._writer = writer
        self._batch: list[LoadedSlab] = []
        self._batch_value_count = 0

    def add_slab(self, source: Source, series: Series, slab: Slab) -> None:
        """Encode `slab`, or add it to the pending batch."""
        loaded_slab = LoadedSlab(self._context, source, series, slab)
        batch_capacity = self._context.block_size // _SLAB_BATCHES_PER_BLOCK
        is_whole_plane = slab.start == 0 and slab.stop == loaded_slab.plane_grid.counts[0]
        is_batchable = (
            is_whole_plane
            and loaded_slab.missing_mask is None
            and not is_wide_integer(series.dtype)
            and slab.n_values <= batch_capacity // 2
        )
        has_other_dtype = bool(self._batch) and self._batch[0].sample_dtype != loaded_slab.sample_dtype
        if not is_batchable or has_other_dtype or self._batch_value_count + slab.n_values > batch_capacity:
            self.flush_batch()
        if is_batchable:
            self._batch.append(loaded_slab)
            self._batch_value_count += slab.n_values
        else:
            self._encode_slab(loaded_slab)

    def flush_batch(self) -> None:
        """Encode the pending batch."""
        batch, self._batch, self._batch_value_count = self._batch, [], 0
        if batch:
            self._encode_batch(batch)

    def _encode_slab(self, slab: LoadedSlab) -> None:
        context, grid = self._context, slab.grid
        patch_row_blocks = slab.iter_patch_rows(context.block_size, context.group_size)
        input_totals, n_encoded_patches = InputTotals(), 0
        decoded_patches = np.empty((0, grid.n_features), slab.sample_dtype)

        def encode_next_block() -> np.ndarray:
            nonlocal input_totals, n_encoded_patches
            patches, observed, positions = next(patch_row_blocks)
            encoding = context.encode_rows(patches, observed)
            stored_rows = slice(min(len(patches), max(0, slab.halo_patch_count - n_encoded_patches)), None)
            n_encoded_patches += len(patches)
            stored_columns = get_stored_columns(encoding) | {"position": positions}
            codes = encoding.codes[stored_rows] if stored_rows.start else encoding.codes
            self._writer.add_codes(
                codes, {name: column[stored_rows] for name, column in stored_columns.items()}
            )
            input_totals = input_totals.merge_with(compute_solver_totals(encoding, stored_rows))
            return context.decode_rows(encoding, slab.sample_dtype)

        def read_decoded_patches(patch_count: int) -> np.ndarray:
            nonlocal decoded_patches
            patches = decoded_patches
            while len(patches) < patch_count:  # Groups of signals may span the blocks of `grid`.
                patches = (
                    np.concatenate([patches, encode_next_block()]) if len(patches) else encode_next_block()
                )
            decoded_patches = patches[patch_count:].copy()
            return patches[:patch_count]

        for row_slice, reconstruction in grid.assemble_slabs(
            read_decoded_patches, slab.sample_dtype, context.block_size
        ):
            input_totals = input_totals.merge_with(slab.compute_core_error(row_slice, reconstruction))
        slab.write_entry(self._writer, input_totals)

    def _encode_batch(self, slabs: list[LoadedSlab]) -> None:
        """Encode `slabs` in one solver call. Slabs of equal shape are stacked into one array."""
        dtype = slabs[0].sample_dtype
        row_offsets = np.cumsum([0, *(len(slab.grid) for slab in slabs)])
        indices_by_shape: dict[tuple[int, ...], list[int]] = {}
        for index, slab in enumerate(slabs):
            indices_by_shape.setdefault(slab.samples.shape, []).append(index)
        patches = np.empty((row_offsets[-1], slabs[0].grid.n_features), dtype)
        positions = np.empty((row_offsets[-1], 1 + slabs[0].grid.ndim), np.int32)
        slab_stacks = []
        for slab_shape, slab_indices in indices_by_shape.items():
            slab_grid = slabs[slab_indices[0]].grid
            stack_grid = Grid((len(slab_indices), *slab_shape), (1, *slab_grid.size), (1, *slab_grid.stride))
            row_indices = np.add.outer(row_offsets[slab_indices], np.arange(len(slab_grid))).ravel()
            samples = np.stack([slabs[index].samples for index in slab_indices], dtype=dtype)
            patches[row_indices] = stack_grid.extract_patches(samples, stack_grid.full_block, dtype)
            patch_corners = stack_grid.get_corners()
            patch_corners[:, 0] = np.repeat(
                [slabs[index].slab.plane_index for index in slab_indices], len(slab_grid)
            )
            positions[row_indices] = patch_corners
            slab_stacks.append((slab_indices, stack_grid, row_indices))

        encoding = self._encode_batch_patches(patches, slabs, row_offsets)
        self._writer.add_codes(encoding.codes, get_stored_columns(encoding) | {"position": positions})
        patches = self._context.decode_rows(encoding, dtype)
        reconstructions: dict[int, np.ndarray] = {}
        for slab_indices, stack_grid, row_indices in slab_stacks:
            overlap_sums = np.zeros(stack_grid.shape, dtype)
            stack_grid.insert_patches(patches[row_indices], stack_grid.full_block, overlap_sums)
            reconstructions.update(zip(slab_indices, stack_grid.average_overlaps(overlap_sums), strict=True))
        for index, slab in enumerate(slabs):
            error_totals = slab.compute_core_error(slab.core_rows, reconstructions[index])
            solver_totals = compute_solver_totals(encoding, slice(*row_offsets[index : index + 2]))
            slab.write_entry(self._writer, error_totals.merge_with(solver_totals))

    def _encode_batch_patches(
        self, patches: np.ndarray, slabs: list[LoadedSlab], row_offsets: np.ndarray
    ) -> Encoding:
        try:
            return self._context.encode_rows(patches)
        except ValueError:
            # Retry slab by slab, so that the error can name the invalid file.
            for slab, start, stop in zip(slabs, row_offsets, row_offsets[1:], strict=False):
                try:
                    self._context.encode_rows(patches[start:stop])
                except ValueError as error:
                    raise TaskInputError(slab.source.describe_error(error)) from error
            raise
