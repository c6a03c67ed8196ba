"""Copying between a flattened array and its patches, in any number of dimensions.

Patch (a, b) starts at element ``outer_offsets[a] + inner_offsets[b]``; b varies fastest. A patch consists of
contiguous runs of equal length, which start at `run_offsets` from the start of the patch.
"""

import numpy as np

from ..jit import jit_kernel
from ..simd import load8, load_scalar, store_vector

_WRITE_STRIDE = 8
"""The index stride between consecutively written patches. Overlapping stores stall store forwarding."""


@jit_kernel
def gather_patches(
    array: np.ndarray,
    outer_offsets: np.ndarray,
    inner_offsets: np.ndarray,
    run_offsets: np.ndarray,
    patches: np.ndarray,
) -> None:
    """Copy each patch of `array` to a row of `patches`."""
    run_length = patches.shape[1] // len(run_offsets)
    target_offset = 0
    for outer_offset in outer_offsets:
        for inner_offset in inner_offsets:
            for run_offset in run_offsets:
                source_offset = outer_offset + inner_offset + run_offset
                for x in range(0, run_length - 7, 8):
                    store_vector(patches, target_offset + x, load8(array, source_offset + x))
                for x in range(run_length // 8 * 8, run_length):
                    patches.flat[target_offset + x] = load_scalar(array, source_offset + x)
                target_offset += run_length


@jit_kernel
def scatter_patches(
    patches: np.ndarray,
    outer_offsets: np.ndarray,
    inner_offsets: np.ndarray,
    run_offsets: np.ndarray,
    array: np.ndarray,
    beta: float,
) -> None:
    """Set ``array = beta * array + patch`` for each patch. A `beta` of 1 accumulates, and 0 overwrites."""
    run_length = patches.shape[1] // len(run_offsets)
    for a in range(len(outer_offsets)):
        for phase in range(min(_WRITE_STRIDE, len(inner_offsets))):
            for b in range(phase, len(inner_offsets), _WRITE_STRIDE):
                source_offset = (a * len(inner_offsets) + b) * patches.shape[1]
                patch_offset = load_scalar(outer_offsets, a) + load_scalar(inner_offsets, b)
                for run_offset in run_offsets:
                    target_offset = patch_offset + run_offset
                    for x in range(0, run_length - 7, 8):
                        store_vector(
                            array,
                            target_offset + x,
                            load8(array, target_offset + x) * beta + load8(patches, source_offset + x),
                        )
                    for x in range(run_length // 8 * 8, run_length):
                        array.flat[target_offset + x] = load_scalar(
                            array, target_offset + x
                        ) * beta + load_scalar(patches, source_offset + x)
                    source_offset += run_length
