"""The grid of half-overlapping windows on which filter learning defines its robust weights.

A crop is partitioned into blocks of half the filter shape. Along each axis with several taps, window i
consists of the blocks i − 1 and i, and window 0 counts block 0 twice.
"""

import numpy as np

from ..jit import jit_kernel
from .atoms import Triple, split_key


@jit_kernel
def sum_window_energies(crop: np.ndarray, filter_span: Triple, energies: np.ndarray) -> None:
    """Write the squared norm of each window of the (n_channels, z, y, x) `crop` to the zeroed `energies`."""
    block_shape = ((filter_span[0] + 1) // 2, (filter_span[1] + 1) // 2, (filter_span[2] + 1) // 2)
    for channel_index, z, y in np.ndindex(crop.shape[:3]):
        sample_row, energy_row = crop[channel_index, z, y], energies[z // block_shape[0], y // block_shape[1]]
        for block_index in range(len(energy_row)):
            block_start, block_energy = block_index * block_shape[2], 0.0
            for x in range(block_start, min(block_start + block_shape[2], len(sample_row))):
                block_energy += np.float64(sample_row[np.uintp(x)]) ** 2
            energy_row[block_index] += block_energy
    for axis in range(3):
        if filter_span[axis] > 1:
            # Descending indices read each preceding block before it is overwritten.
            for z in range(energies.shape[0] - 1, -1, -1):
                for y in range(energies.shape[1] - 1, -1, -1):
                    source_row = energies[max(z - (axis == 0), 0), max(y - (axis == 1), 0)]
                    target_row = energies[z, y]
                    for x in range(len(target_row) - 1, -1, -1):
                        target_row[x] += source_row[max(x - (axis == 2), 0)]


@jit_kernel
def find_window_indices(
    keys: np.ndarray, key_shift: Triple, filter_span: Triple, grid_shape: Triple, window_indices: np.ndarray
) -> None:
    """Write the flat index in `grid_shape` of the window nearest to each atom of `keys`."""
    for i in range(len(keys)):
        position, window_index = split_key(keys[i], key_shift), 0
        for axis in range(3):
            if grid_shape[axis] > 1:
                block_length = (filter_span[axis] + 1) // 2
                axis_index = (position[axis] + filter_span[axis] // 2 + block_length // 2) // block_length
                window_index = window_index * grid_shape[axis] + min(axis_index, grid_shape[axis] - 1)
        window_indices[i] = window_index
