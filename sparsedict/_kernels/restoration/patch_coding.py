"""Extraction of the patches that need a sparse code, and aggregation of the decoded patches."""

import numpy as np

from ..jit import jit_kernel
from ..products import add_scaled_row
from ..simd import FEATURE_ALIGNMENT, broadcast_as, fma, keep_first_lanes, load16, reduce_sum, store_vector
from .runs import add_patch, read_patch

_READ_BATCH_SIZE = 8
"""The number of patches that are read before any is summed, to avoid store-forwarding stalls."""
_WRITE_STRIDE = 8
"""The index stride between consecutively added patches. Overlapping stores would stall store forwarding."""


@jit_kernel
def center_patches(
    array: np.ndarray,
    corners: np.ndarray,
    runs: np.ndarray,
    min_norm: float,
    patches: np.ndarray,
    patch_means: np.ndarray,
    retained_indices: np.ndarray,
) -> int:
    """Center the patches at `corners`, and return the number whose centered norm exceeds `min_norm`.

    The retained patches are written to the first rows of `patches`, and their indices in `corners` to
    `retained_indices`. `patch_means` receives the means of all patches.
    """
    n_features, row_length = runs[:, 1].sum(), patches.shape[1]
    n_retained = 0
    for start in range(0, len(corners), _READ_BATCH_SIZE):
        row_shift = n_retained - start
        for i in range(start, min(start + _READ_BATCH_SIZE, len(corners))):
            read_patch(array, corners[i], runs, patches, i + row_shift)
        for i in range(start, min(start + _READ_BATCH_SIZE, len(corners))):
            lane_sums = lane_sq_sums = broadcast_as(0, load16(patches, 0))
            for feature_offset in range(0, row_length, FEATURE_ALIGNMENT):
                lane_sums = lane_sums + load16(patches, (i + row_shift) * row_length + feature_offset)
            patch_means[i] = reduce_sum(lane_sums) / n_features
            for feature_offset in range(0, row_length, FEATURE_ALIGNMENT):
                centered_values = keep_first_lanes(
                    load16(patches, (i + row_shift) * row_length + feature_offset) - patch_means[i],
                    n_features - feature_offset,
                    0,
                )
                lane_sq_sums = fma(centered_values, centered_values, lane_sq_sums)
                store_vector(patches, n_retained * row_length + feature_offset, centered_values)
            retained_indices[n_retained] = i
            n_retained += reduce_sum(lane_sq_sums) > min_norm * min_norm
    return n_retained


@jit_kernel
def add_decoded_patches(
    indptr: np.ndarray,
    atom_indices: np.ndarray,
    coefficients: np.ndarray,
    atoms: np.ndarray,
    corners: np.ndarray,
    patch_weights: np.ndarray,
    runs: np.ndarray,
    patch_buffer: np.ndarray,
    weighted_sums: np.ndarray,
) -> None:
    """Add patch_weights[i]·(code i)·atoms to `weighted_sums` at corners[i].

    `patch_buffer` has the width of `atoms`.
    """
    for phase in range(_WRITE_STRIDE):
        for i in range(phase, len(corners), _WRITE_STRIDE):
            for feature_offset in range(0, atoms.shape[1], FEATURE_ALIGNMENT):
                store_vector(patch_buffer, feature_offset, broadcast_as(0, load16(atoms, 0)))
            for nonzero_index in range(indptr[i], indptr[i + 1]):
                add_scaled_row(
                    patch_buffer[0],
                    patch_weights[i] * coefficients[nonzero_index],
                    atoms,
                    atom_indices[nonzero_index],
                )
            add_patch(weighted_sums, corners[i], runs, patch_buffer, 0)
