"""Block matching in a signal, an image or a volume, and aggregation of the groups' estimates."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import make_aligned_zeros, round_up
from .._kernels.restoration.block_matching import find_nearest_patches
from .._kernels.restoration.matrices import BLOCK_COLUMNS, BLOCK_ROWS
from .._kernels.restoration.ridge import RidgeWorkspace
from .._parallel import make_slices, map_even_slices, parallel_map
from ..patches.grid import compute_flat_offsets
from .flat_layout import FlatPatchLayout, make_task_slices

WEIGHT_EPSILON = 1e-20
"""The constant added to `weight_sums` to prevent division by zero at samples outside all groups."""

_MIN_GROUPS_PER_TASK = 128
"""The minimum number of groups in a thread's task."""
_TRIMMED_PATCH_SHAPE = (6, 6)
"""The patch shape whose four corner samples are excluded, so that a patch fills exactly two SIMD vectors."""
_TRIMMED_SAMPLE_INDICES = (0, 5, 30, 35)
"""The flat indices of the four corner samples of `_TRIMMED_PATCH_SHAPE`."""
_MEAN_SAMPLING_STRIDE = 4
"""The stride of the patches from which a group's mean is estimated."""


class MatchingOptions(NamedTuple):
    """The parameters of block matching."""

    patch_shape: tuple[int, ...]
    stride: int  # the distance between reference patches, in samples
    window_shape: tuple[int, ...]  # the shape of the search window around a reference patch
    group_size: int
    spatial_weight: float = 0.0  # adds (spatial_weight·r)² to the squared distance of a patch r samples away


class PatchGroups(FlatPatchLayout):
    """Groups of similar patches in arrays of `shape`. The methods operate on flattened planes."""

    def __init__(self, shape: tuple[int, ...], options: MatchingOptions, n_threads: int) -> None:
        is_trimmed = options.patch_shape == _TRIMMED_PATCH_SHAPE and min(shape) >= max(_TRIMMED_PATCH_SHAPE)
        super().__init__(shape, options.patch_shape, n_threads, _TRIMMED_SAMPLE_INDICES if is_trimmed else ())
        self.stride = options.stride
        self.spatial_weight = options.spatial_weight
        self.window_shape = tuple(map(min, options.window_shape, self.grid_shape, strict=True))
        self.group_size = min(options.group_size, math.prod(self.window_shape)) // BLOCK_ROWS * BLOCK_ROWS
        self.corners = np.empty((0, self.group_size), np.int32)

    def match_patches(
        self, guide_planes: np.ndarray, matching_index: int, update_mask: np.ndarray | None = None
    ) -> None:
        """Set `corners` to the offsets of each reference patch and its nearest neighbors in `guide_planes`.

        `matching_index` shifts the grid of reference patches. If `update_mask` is specified, only the
        reference patches that overlap a non-zero entry of `update_mask` are used.
        """
        grid_shift = (
            matching_index * (self.stride // 2) + matching_index // 2 * (1 - self.stride % 2)
        ) % self.stride
        reference_starts = [
            np.unique(
                np.arange(-grid_shift, n_positions + self.stride, min(self.stride, side_length)).clip(
                    0, n_positions - 1
                )
            )
            for n_positions, side_length in zip(self.grid_shape, self.patch_shape, strict=True)
        ]
        window_starts = [
            (axis_starts - window_width // 2).clip(0, n_positions - window_width)
            for axis_starts, window_width, n_positions in zip(
                reference_starts, self.window_shape, self.grid_shape, strict=True
            )
        ]
        reference_offsets = compute_flat_offsets(self.shape, reference_starts)
        window_offsets = compute_flat_offsets(self.shape, window_starts)
        window_indices = np.meshgrid(
            *map(np.subtract, reference_starts, window_starts, strict=True), indexing="ij"
        )
        reference_coordinates = self.spatial_weight * np.stack(window_indices, axis=-1)
        reference_coordinates = reference_coordinates.reshape(len(reference_offsets), -1).astype(np.float32)
        if update_mask is not None:
            overlaps_mask = self.sum_over_patches(update_mask)[reference_offsets] > 0
            reference_offsets = reference_offsets[overlaps_mask]
            window_offsets = window_offsets[overlaps_mask]
            reference_coordinates = reference_coordinates[overlaps_mask]
        sample_offsets = np.add.outer(
            np.arange(len(guide_planes)) * self.padded_size, self.sample_offsets
        ).ravel()
        segment_offsets, candidate_coordinates = self.make_window_segments(
            self.window_shape, self.spatial_weight
        )
        self.corners = np.empty((len(reference_offsets), self.group_size), np.int32)

        def match_references(group_slice: slice) -> None:
            find_nearest_patches(
                guide_planes.reshape(-1),
                sample_offsets,
                reference_offsets[group_slice],
                window_offsets[group_slice],
                segment_offsets,
                candidate_coordinates,
                reference_coordinates[group_slice],
                make_aligned_zeros(candidate_coordinates.shape[1], np.float32),
                self.corners[group_slice],
            )

        parallel_map(match_references, make_slices(len(self.corners), _MIN_GROUPS_PER_TASK), self.n_threads)

    def average_over_groups(self, corner_values: np.ndarray) -> np.ndarray:
        """Return each group's mean of `corner_values`, subsampled by `_MEAN_SAMPLING_STRIDE`."""
        group_means = np.empty(len(self.corners), np.float32)

        def average_groups(group_slice: slice) -> None:
            sampled_corners = self.corners[group_slice, ::_MEAN_SAMPLING_STRIDE]
            group_means[group_slice] = corner_values.take(sampled_corners).mean(axis=1)

        map_even_slices(average_groups, len(self.corners), 2 * self.group_size, self.n_threads)
        return group_means

    def accumulate_updates(
        self, ridge_kernel: Callable[..., None], ridge_parameters: np.ndarray | float, *planes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run `ridge_kernel` on all groups of `planes`. Return the per-sample sums of updates and weights."""
        group_ridge_parameters = np.full(len(self.corners), ridge_parameters, np.float64)

        def accumulate_groups(group_slice: slice) -> tuple[int, np.ndarray]:
            corner_offsets = self.corners[group_slice]
            start_offset, accumulators = self.make_accumulators(corner_offsets, 2)
            workspace = self._make_workspace()
            ridge_kernel(
                *planes,
                group_ridge_parameters[group_slice],
                corner_offsets,
                self.runs,
                workspace,
                start_offset,
                *accumulators,
            )
            return start_offset, accumulators

        task_slices = make_task_slices(len(self.corners), _MIN_GROUPS_PER_TASK)
        update_sums, weight_sums = self.merge_accumulators(
            parallel_map(accumulate_groups, task_slices, self.n_threads), 2
        )
        return update_sums, self.overlap_add(weight_sums)

    def _make_workspace(self) -> RidgeWorkspace:
        n_padded_features = round_up(self.n_features, BLOCK_COLUMNS)
        # Allocate one padding row, because the SIMD store of a patch's last run may write past its row.
        X, R, P = make_aligned_zeros((3, self.group_size + 1, n_padded_features), np.float32)[:, :-1]
        inverse_gram, cross_product = make_aligned_zeros(
            (2, n_padded_features, n_padded_features), np.float32
        )
        mean_patch, patch_weights = (
            make_aligned_zeros(n_padded_features, np.float32),
            np.empty(self.group_size, np.float32),
        )
        return RidgeWorkspace(X, R, P, inverse_gram, cross_product, mean_patch, patch_weights)
