"""Reading and accumulating one patch of a flat float32 array.

A patch consists of contiguous runs of at most 8 elements, each a row (offset, length) of `runs`.
Arrays and rows of patches may be read and written up to 8 elements past a patch's end.
"""

import numpy as np

from ..jit import jit_inline, jit_kernel
from ..simd import FEATURE_ALIGNMENT, broadcast_as, keep_first_lanes, load8, load16, load_scalar, store_vector

MAX_RUN_LENGTH = 8
"""The maximum number of elements in a run, which is the width of `load8`."""


@jit_inline
def read_patch(
    array: np.ndarray, corner: int, runs: np.ndarray, patches: np.ndarray, patch_index: int
) -> None:
    """Copy the patch at `corner` to patches[patch_index], zero-padded.

    Each store writes `MAX_RUN_LENGTH` elements, and the next store overwrites the elements past the run's
    end.
    """
    target_offset = patch_index * patches.shape[1]
    for run_index in range(len(runs)):
        store_vector(patches, target_offset, load8(array, corner + load_scalar(runs, 2 * run_index)))
        target_offset += load_scalar(runs, 2 * run_index + 1)
    for padding_offset in range(target_offset, (patch_index + 1) * patches.shape[1], MAX_RUN_LENGTH):
        store_vector(patches, padding_offset, broadcast_as(0, load8(array, 0)))


@jit_inline
def add_patch(
    array: np.ndarray, corner: int, runs: np.ndarray, patches: np.ndarray, patch_index: int
) -> None:
    """Add patches[patch_index] to the patch of `array` at `corner`."""
    source_offset = patch_index * patches.shape[1]
    for run_index in range(len(runs)):
        target_offset, run_length = (
            corner + load_scalar(runs, 2 * run_index),
            load_scalar(runs, 2 * run_index + 1),
        )
        store_vector(
            array,
            target_offset,
            load8(array, target_offset) + keep_first_lanes(load8(patches, source_offset), run_length, 0),
        )
        source_offset += run_length


@jit_kernel
def sum_shifted_copies(array: np.ndarray, shifts: np.ndarray, out: np.ndarray) -> None:
    """Set out[i] = Σ array[i + shifts]. The length of `out` must be a multiple of 16."""
    for i in range(0, len(out), FEATURE_ALIGNMENT):
        lane_sums = broadcast_as(0, load16(array, 0))
        for shift in shifts:
            lane_sums = lane_sums + load16(array, i + shift)
        store_vector(out, i, lane_sums)
