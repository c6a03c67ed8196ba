"""The memory layout of the restoration kernels: flat float32 arrays, padded for SIMD loads and stores."""

import math

import numpy as np

from .._arrays import make_aligned_zeros, round_up
from .._kernels.restoration.block_matching import SEGMENTS_PER_ITERATION
from .._kernels.restoration.patch_coding import center_patches
from .._kernels.restoration.runs import MAX_RUN_LENGTH, sum_shifted_copies
from .._kernels.simd import FEATURE_ALIGNMENT
from .._parallel import make_slices, map_even_slices
from ..patches.grid import Grid, compute_flat_offsets

_MAX_TASKS = 32
"""The maximum number of tasks from `make_task_slices`. Each task allocates its own accumulators."""


def make_task_slices(n_items: int, min_task_size: int) -> list[slice]:
    """Split `n_items` into tasks regardless of the thread count, so that sums over tasks are reproducible."""
    return make_slices(n_items, max(min_task_size, -(-n_items // _MAX_TASKS)))


class FlatPatchLayout:
    """The positions of patches in flattened arrays of `shape`. `patch_shape` is clipped to `shape`.

    A patch is identified by the flat offset of its corner. `sample_offsets` lists the offsets of its samples
    from that corner, except for the samples at `excluded_indices`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        patch_shape: tuple[int, ...],
        n_threads: int,
        excluded_indices: tuple[int, ...] = (),
    ) -> None:
        self.n_threads = n_threads
        self.shape = shape
        self.patch_shape = tuple(map(min, patch_shape, shape, strict=True))
        self.grid_shape = Grid(shape, self.patch_shape).counts
        all_offsets = compute_flat_offsets(
            shape, [np.arange(side_length) for side_length in self.patch_shape]
        )
        self.sample_offsets = np.delete(all_offsets, list(excluded_indices))
        self.n_features = len(self.sample_offsets)
        contiguous_spans = np.split(
            self.sample_offsets, np.flatnonzero(np.diff(self.sample_offsets) != 1) + 1
        )
        self.runs = np.array(
            [
                (span_offsets[run_slice.start], run_slice.stop - run_slice.start)
                for span_offsets in contiguous_spans
                for run_slice in make_slices(len(span_offsets), MAX_RUN_LENGTH)
            ]
        )
        self.padded_size = round_up(math.prod(shape) + FEATURE_ALIGNMENT, FEATURE_ALIGNMENT)
        self._patch_extent = int(self.sample_offsets[-1]) + MAX_RUN_LENGTH

    def flatten_planes(self, planes: np.ndarray) -> np.ndarray:
        """Return `planes`, of shape (n_planes, *shape), as aligned and padded rows."""
        flat_planes = make_aligned_zeros((len(planes), self.padded_size), np.float32)
        self.unflatten_planes(flat_planes)[:] = planes
        return flat_planes

    def unflatten_planes(self, flat_planes: np.ndarray) -> np.ndarray:
        """Return a view of `flat_planes` without padding, with the last axis reshaped to `shape`."""
        return flat_planes[..., : math.prod(self.shape)].reshape(*flat_planes.shape[:-1], *self.shape)

    def sum_over_patches(self, flat_plane: np.ndarray) -> np.ndarray:
        """Return the sum of `flat_plane` over the patch at each corner offset."""
        n_corners = math.prod(self.shape) - int(self.sample_offsets[-1])
        return self._sum_shifted_copies(
            flat_plane, self.sample_offsets, round_up(n_corners, FEATURE_ALIGNMENT)
        )

    def overlap_add(self, corner_values: np.ndarray) -> np.ndarray:
        """Return, at each sample, the sum of `corner_values` over the patches that contain it."""
        padded_values = np.empty(self._patch_extent + len(corner_values), np.float32)
        padded_values[: self._patch_extent] = 0
        padded_values[self._patch_extent :] = corner_values
        return self._sum_shifted_copies(
            padded_values, self._patch_extent - self.sample_offsets, self.padded_size
        )

    def _sum_shifted_copies(self, flat_plane: np.ndarray, shifts: np.ndarray, n_sums: int) -> np.ndarray:
        """Sum `flat_plane[i + shifts]` for each i below `n_sums`, a multiple of the SIMD width."""
        shifted_sums = np.empty(n_sums, np.float32)

        def sum_vectors(vector_slice: slice) -> None:
            start, stop = vector_slice.start * FEATURE_ALIGNMENT, vector_slice.stop * FEATURE_ALIGNMENT
            sum_shifted_copies(flat_plane[start:], shifts, shifted_sums[start:stop])

        map_even_slices(
            sum_vectors, n_sums // FEATURE_ALIGNMENT, FEATURE_ALIGNMENT * len(shifts), self.n_threads
        )
        return shifted_sums

    def extract_centered_patches(
        self, flat_plane: np.ndarray, corner_offsets: np.ndarray, min_norm: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the centered patches with norms above `min_norm`, their indices, and all patch means."""
        patches = np.empty(
            (len(corner_offsets) + 1, round_up(self.n_features, FEATURE_ALIGNMENT)), np.float32
        )
        patch_means = np.empty(len(corner_offsets), np.float32)
        retained_indices = np.empty(len(corner_offsets), np.int64)
        n_retained = center_patches(
            flat_plane, corner_offsets, self.runs, min_norm, patches, patch_means, retained_indices
        )
        return patches[:n_retained, : self.n_features], retained_indices[:n_retained], patch_means

    def make_accumulators(self, corner_offsets: np.ndarray, n_accumulators: int) -> tuple[int, np.ndarray]:
        """Return the minimum of `corner_offsets`, and `n_accumulators` zeroed rows that span the patches."""
        start_offset = int(corner_offsets.min())
        return start_offset, np.zeros(
            (n_accumulators, int(corner_offsets.max()) + self._patch_extent - start_offset), np.float32
        )

    def merge_accumulators(
        self, accumulators: list[tuple[int, np.ndarray]], n_accumulators: int
    ) -> np.ndarray:
        """Return the sum of `accumulators` from `make_accumulators`, as flattened planes."""
        merged_sums = np.empty((n_accumulators, self.padded_size), np.float32)

        def merge_slice(sample_slice: slice) -> None:
            merged_sums[:, sample_slice] = 0
            for start_offset, partial_sums in accumulators:
                start = max(sample_slice.start, start_offset)
                stop = min(sample_slice.stop, start_offset + partial_sums.shape[1])
                if start < stop:
                    merged_sums[:, start:stop] += partial_sums[:, start - start_offset : stop - start_offset]

        n_summands = sum(partial_sums.size for _, partial_sums in accumulators)
        map_even_slices(merge_slice, self.padded_size, n_summands // self.padded_size + 1, self.n_threads)
        return merged_sums

    def make_window_segments(
        self, window_shape: tuple[int, ...], spatial_weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Split a search window into segments of one SIMD vector of consecutive corners.

        Return `(segment_offsets, candidate_coordinates)`. The coordinates are multiplied by `spatial_weight`,
        and are inf for padding.
        """
        *leading_shape, window_width = window_shape
        segment_offsets = compute_flat_offsets(
            self.shape, [*map(np.arange, leading_shape), np.arange(0, window_width, FEATURE_ALIGNMENT)]
        )
        window_indices = np.indices((*leading_shape, round_up(window_width, FEATURE_ALIGNMENT))).reshape(
            len(window_shape), -1
        )
        n_segments = round_up(len(segment_offsets), SEGMENTS_PER_ITERATION)
        candidate_coordinates = np.full(
            (len(window_indices), n_segments * FEATURE_ALIGNMENT), np.inf, np.float32
        )
        candidate_coordinates[:, : window_indices.shape[1]] = np.where(
            window_indices[-1] < window_width, spatial_weight * window_indices, np.inf
        )
        return np.pad(segment_offsets, (0, n_segments - len(segment_offsets))), candidate_coordinates
