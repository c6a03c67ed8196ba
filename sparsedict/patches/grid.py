"""The grid of patches over an array with any number of axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _checks
from .._arrays import as_contiguous, as_readonly, view_as_real
from .._kernels.patches.copying import gather_patches, scatter_patches
from .tiling import Region, fit_tile_shape, get_region_shape, iter_regions

type Extent = int | Sequence[int]
"""A length per axis. A scalar patch size denotes a square."""
type PatchBlock = Region
"""A block of patches, as a slice of grid indices on each axis."""

DEFAULT_BLOCK_VALUES = 1 << 21
"""The default number of values per block of patches, which amortizes a kernel call and fits the L3 cache."""


class Grid:
    """Patch positions: every `stride` samples, plus a last position aligned with the end of each axis.

    `size` has one entry per leading axis of `shape`; one additional axis is channels. Patches are ordered and
    flattened in C order. `name` identifies the array in errors.
    """

    def __init__(self, shape: Sequence[int], size: Extent, stride: Extent = 1, name: str = "array") -> None:
        self.size = check_extent(size, "size")
        self.ndim = len(self.size)
        self.stride = check_extent(stride, "stride", self.ndim)
        if len(shape) not in (self.ndim, self.ndim + 1) or 0 in shape:
            raise ValueError(
                f"{name} must have one axis for each entry of the patch size {self.size}, and may have one "
                f"more for channels, but its shape is {tuple(shape)}"
            )
        self.shape = tuple(_checks.check_int(length, "shape") for length in shape)
        spatial_shape = self.shape[: self.ndim]
        if any(patch_length > length for patch_length, length in zip(self.size, spatial_shape, strict=True)):
            raise ValueError(
                f"{name} is {_format_shape(spatial_shape)}, smaller than a patch of size "
                f"{_format_shape(self.size)}"
            )
        self.channels = math.prod(self.shape[self.ndim :])
        self.n_features = math.prod(self.size) * self.channels
        self._max_starts = tuple(
            length - patch_length for length, patch_length in zip(spatial_shape, self.size, strict=True)
        )
        self.counts = tuple(
            -(-max_start // axis_stride) + 1
            for max_start, axis_stride in zip(self._max_starts, self.stride, strict=True)
        )
        self.full_block: PatchBlock = tuple(slice(0, position_count) for position_count in self.counts)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def get_starts(self, patch_block: PatchBlock | None = None) -> list[np.ndarray]:
        """Return, for each axis, the start coordinates of the patches in `patch_block` (by default all)."""
        return [
            np.minimum(np.arange(span.start, span.stop) * min(axis_stride, max_start), max_start)
            for span, axis_stride, max_start in zip(
                patch_block or self.full_block, self.stride, self._max_starts, strict=True
            )
        ]

    def get_corners(self, patch_block: PatchBlock | None = None) -> np.ndarray:
        """Return the start coordinates of each patch in `patch_block`, with shape (n_patches, ndim)."""
        return np.stack(np.meshgrid(*self.get_starts(patch_block), indexing="ij"), axis=-1).reshape(
            -1, self.ndim
        )

    def iter_blocks(self, max_values: int = DEFAULT_BLOCK_VALUES) -> Iterator[tuple[PatchBlock, slice]]:
        """Yield blocks of consecutive patches with at most `max_values` values, and their flat indices."""
        start = 0
        for patch_block in iter_regions(
            self.counts, fit_tile_shape(self.counts, max_values // self.n_features)
        ):
            stop = start + math.prod(get_region_shape(patch_block))
            yield patch_block, slice(start, stop)
            start = stop

    def get_region(self, patch_block: PatchBlock) -> Region:
        """Return the region of the array that the patches in `patch_block` cover."""
        return tuple(
            slice(
                min(span.start * axis_stride, max_start),
                min((span.stop - 1) * axis_stride, max_start) + patch_length,
            )
            for span, axis_stride, max_start, patch_length in zip(
                patch_block, self.stride, self._max_starts, self.size, strict=True
            )
        )

    def get_row_span(self, patch_block: PatchBlock) -> slice:
        """Return the extent of `get_region` on the first axis."""
        return self.get_region(patch_block)[0]

    def extract_patches(self, array: Any, patch_block: PatchBlock, dtype: DTypeLike) -> np.ndarray:
        """Return the patches in `patch_block` as rows. Only their region is read, so `array` may be lazy."""
        region_values = as_contiguous(array[self.get_region(patch_block)], dtype)
        patch_starts = [axis_starts - axis_starts[0] for axis_starts in self.get_starts(patch_block)]
        patches = np.empty((math.prod(map(len, patch_starts)), self.n_features), dtype)
        gather_patches(
            as_readonly(view_as_real(region_values.reshape(-1))),
            *self._compute_offsets(region_values, patch_starts),
            view_as_real(patches),
        )
        return patches

    def insert_patches(
        self, patches: np.ndarray, patch_block: PatchBlock, slab: np.ndarray, *, accumulate: bool = True
    ) -> None:
        """Add or write `patches` to `slab`, a contiguous array of the row span of `patch_block`."""
        patch_starts = self.get_starts(patch_block)
        patch_starts[0] -= patch_starts[0][0]
        patches = as_readonly(as_contiguous(patches, slab.dtype))
        scatter_patches(
            view_as_real(patches),
            *self._compute_offsets(slab, patch_starts),
            view_as_real(slab.reshape(-1)),
            float(accumulate),
        )

    def average_overlaps(self, patch_sums: np.ndarray, start_row: int = 0) -> np.ndarray:
        """Divide `patch_sums`, the slab at `start_row`, in place by the patch count of each sample."""
        for axis, (patch_length, axis_stride, max_start) in enumerate(
            zip(self.size, self.stride, self._max_starts, strict=True)
        ):
            if min(axis_stride, max_start) > patch_length:
                raise ValueError(
                    f"stride {self.stride} is larger than size {self.size}, so some samples are in no patch"
                )
            coordinates = np.arange(patch_sums.shape[axis]) + (start_row if axis == 0 else 0)
            # The coverage is separable: the total is the product of `coverage_counts` over all axes.
            coverage_counts = self._count_starts_up_to(coordinates, axis) - self._count_starts_up_to(
                coordinates - patch_length, axis
            )
            patch_sums /= coverage_counts.astype(np.float32).reshape(-1, *[1] * (patch_sums.ndim - 1 - axis))
        return patch_sums

    def assemble_slabs(
        self,
        read_patches: Callable[[int], np.ndarray],
        dtype: DTypeLike,
        max_values: int = DEFAULT_BLOCK_VALUES,
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Average overlapping patches, and yield `(row_slice, slab)` as soon as those rows are complete.

        `read_patches(n)` returns the next n patches. Only the row span of one block is kept in memory.
        """
        patch_sums = np.zeros((0, *self.shape[1:]), dtype)
        start_row = 0
        for patch_block, patch_indices in self.iter_blocks(max_values):
            row_slice = self.get_row_span(patch_block)
            if row_slice.start > start_row:
                yield (
                    slice(start_row, row_slice.start),
                    self.average_overlaps(patch_sums[: row_slice.start - start_row], start_row),
                )
                partial_sums = patch_sums[row_slice.start - start_row :]
                start_row = row_slice.start
                patch_sums = np.zeros((row_slice.stop - start_row, *self.shape[1:]), dtype)
                patch_sums[: len(partial_sums)] = partial_sums
            elif len(patch_sums) == 0:
                patch_sums = np.zeros((row_slice.stop, *self.shape[1:]), dtype)
            self.insert_patches(
                read_patches(patch_indices.stop - patch_indices.start), patch_block, patch_sums
            )
        yield slice(start_row, self.shape[0]), self.average_overlaps(patch_sums, start_row)

    def _count_starts_up_to(self, coordinates: np.ndarray, axis: int) -> np.ndarray:
        """Return the number of patch positions on `axis` at or before each of `coordinates`."""
        max_start = self._max_starts[axis]
        regular_counts = np.maximum(coordinates // min(self.stride[axis], max_start + 1) + 1, 0)
        return np.where(coordinates < max_start, regular_counts, self.counts[axis])

    def _compute_offsets(
        self, array: np.ndarray, patch_starts: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the kernels' outer, inner and run offsets for `patch_starts` in the real view of `array`."""
        n_components = 2 if array.dtype.kind == "c" else 1
        shape = (*array.shape, n_components)
        run_offsets = compute_flat_offsets(
            shape, [np.arange(patch_length) for patch_length in self.size[:-1]]
        )
        inner_offsets = patch_starts[-1] * (self.channels * n_components)
        return compute_flat_offsets(shape, patch_starts[:-1]), inner_offsets, run_offsets


def compute_flat_offsets(shape: Sequence[int], indices: Sequence[np.ndarray]) -> np.ndarray:
    """Return the C-order offsets in `shape` of the Cartesian product of `indices` on its leading axes."""
    offsets = np.zeros(1, np.int64)
    for axis, axis_indices in enumerate(indices):
        offsets = np.add.outer(offsets, axis_indices * math.prod(shape[axis + 1 :])).ravel()
    return offsets


def check_extent(extent: Extent, name: str, ndim: int | None = None) -> tuple[int, ...]:
    """Return `extent` as a tuple. A scalar is repeated `ndim` times, by default twice."""
    is_sequence = isinstance(extent, Sequence) or np.ndim(extent) > 0
    axis_lengths: Any = extent if is_sequence else [extent] * (ndim or 2)
    if len(axis_lengths) == 0 or len(axis_lengths) != (ndim or len(axis_lengths)):
        raise ValueError(
            f"{name} must be a number, or have one entry for each axis of a patch, but is {extent}"
        )
    return tuple(_checks.check_int(axis_length, name) for axis_length in axis_lengths)


def extract_patches_at(array: np.ndarray, size: Extent, corners: np.ndarray) -> np.ndarray:
    """Return the patches that start at `corners`, of shape (n, ndim), without reading the rest of `array`."""
    window_shape = check_extent(size, "size")
    window_shape += array.shape[len(window_shape) :]
    windows = np.lib.stride_tricks.sliding_window_view(array, window_shape)
    return windows[tuple(corners.T)].reshape(len(corners), math.prod(window_shape))


def draw_corners(grid: Grid, n_patches: int, rng: np.random.Generator) -> np.ndarray:
    """Return the start coordinates of up to `n_patches` distinct random patches of the unit-stride `grid`."""
    patch_indices = rng.choice(len(grid), min(n_patches, len(grid)), replace=False)
    return np.column_stack(np.unravel_index(patch_indices, grid.counts))


def _format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
