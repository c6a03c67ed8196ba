"""Keys of convolutional atoms, and products of atoms with a buffer. An atom is a filter at one position.

A buffer has shape (n_channels, z, y, x). Each row of a filter is split into zero-padded segments of
`FEATURE_ALIGNMENT` values, so that one table of segment offsets addresses a filter of any shape.
"""

from typing import Any, NamedTuple

import numpy as np

from ..jit import jit_inline, jit_kernel
from ..simd import FEATURE_ALIGNMENT, broadcast_as, fma, load16, load_scalar, reduce_sum, store_vector

Triple = tuple[int, int, int]


class TileGeometry(NamedTuple):
    """The mapping between signal positions and offsets in a tile's buffer."""

    origin: Triple
    """The signal position at offset 0."""
    shape: Triple
    period: Triple
    """The length of each periodic axis, and 0 for non-periodic axes."""
    stride: Triple
    key_shift: Triple
    """A key is z << key_shift[0] | y << key_shift[1] | x << key_shift[2] | filter_index."""


@jit_inline
def split_key(key: int, key_shift: Triple) -> Any:
    """Return the bit fields `(z, y, x, filter_index)` of `key`."""
    return (
        key >> key_shift[0],
        (key & ((1 << key_shift[0]) - 1)) >> key_shift[1],
        (key & ((1 << key_shift[1]) - 1)) >> key_shift[2],
        key & ((1 << key_shift[2]) - 1),
    )


@jit_inline
def _get_local_indices(position: int, geometry: TileGeometry, axis: int) -> Any:
    """Return the range of tile indices along `axis` that correspond to the signal index `position`.

    The range has several elements if the period is shorter than the tile, and none outside the tile.
    """
    start, period = position - geometry.origin[axis], geometry.period[axis]
    if period:
        return range(start % period, geometry.shape[axis], period)
    return range(max(start, 0), min(start + 1, geometry.shape[axis]), 1)


@jit_inline
def locate_atom(key: int, geometry: TileGeometry) -> Any:
    """Return `(buffer_offset, filter_index)` for the atom `key`, which must start inside the tile."""
    z, y, x, filter_index = split_key(key, geometry.key_shift)
    z = _get_local_indices(z, geometry, 0).start
    y = _get_local_indices(y, geometry, 1).start
    x = _get_local_indices(x, geometry, 2).start
    return z * geometry.stride[0] + y * geometry.stride[1] + x, filter_index


@jit_inline
def make_key(offset: int, filter_index: int, geometry: TileGeometry) -> int:
    """Return the key of filter `filter_index` at buffer `offset`. This inverts `locate_atom`."""
    stride, period = geometry.stride, geometry.period
    local_indices = (offset // stride[0], offset % stride[0] // stride[1], offset % stride[1])
    key = filter_index
    for axis in range(3):
        position = geometry.origin[axis] + local_indices[axis]
        key |= (position % period[axis] if period[axis] else position) << geometry.key_shift[axis]
    return key


@jit_inline
def correlate_atom(
    segments: np.ndarray, filter_index: int, segment_offsets: np.ndarray, buffer: np.ndarray, offset: int
) -> float:
    """Return the inner product of `buffer` with filter `filter_index` positioned at `offset`."""
    row_start = filter_index * segments.shape[1]
    even_sum = odd_sum = broadcast_as(0, load16(buffer, 0))
    for i in range(len(segment_offsets)):
        segment = load16(segments, row_start + i * FEATURE_ALIGNMENT)
        even_sum, odd_sum = (
            odd_sum,
            fma(segment, load16(buffer, offset + load_scalar(segment_offsets, i)), even_sum),
        )
    return reduce_sum(even_sum + odd_sum)


@jit_inline
def add_atom(
    segments: np.ndarray,
    filter_index: int,
    segment_offsets: np.ndarray,
    coefficient: float,
    buffer: np.ndarray,
    offset: int,
) -> None:
    """Add `coefficient` times filter `filter_index` to `buffer` at `offset`."""
    row_start = filter_index * segments.shape[1]
    for i in range(len(segment_offsets)):
        target_offset = offset + load_scalar(segment_offsets, i)
        segment = load16(segments, row_start + i * FEATURE_ALIGNMENT)
        store_vector(buffer, target_offset, fma(segment, coefficient, load16(buffer, target_offset)))


@jit_inline
def compute_observed_energy(
    segments: np.ndarray, filter_index: int, segment_offsets: np.ndarray, mask: np.ndarray, offset: int
) -> float:
    """Return the squared norm of filter `filter_index` at `offset`, over the samples where `mask` is 1."""
    row_start = filter_index * segments.shape[1]
    lane_energies = broadcast_as(0, load16(mask, 0))
    for i in range(len(segment_offsets)):
        segment = load16(segments, row_start + i * FEATURE_ALIGNMENT)
        masked_segment = segment * load16(mask, offset + load_scalar(segment_offsets, i))
        lane_energies = fma(masked_segment, segment, lane_energies)
    return reduce_sum(lane_energies)


@jit_inline
def add_masked_atom(
    segments: np.ndarray,
    filter_index: int,
    segment_offsets: np.ndarray,
    coefficient: float,
    buffer: np.ndarray,
    offset: int,
    mask: np.ndarray,
) -> None:
    """Apply `add_atom` to the samples of `buffer` where `mask`, which has the same layout, is 1."""
    row_start = filter_index * segments.shape[1]
    for i in range(len(segment_offsets)):
        target_offset = offset + load_scalar(segment_offsets, i)
        segment = load16(segments, row_start + i * FEATURE_ALIGNMENT) * load16(mask, target_offset)
        store_vector(buffer, target_offset, fma(segment, coefficient, load16(buffer, target_offset)))


@jit_inline
def add_atoms(
    keys: np.ndarray,
    coefficients: np.ndarray,
    factor: float,
    geometry: TileGeometry,
    segments: np.ndarray,
    segment_offsets: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Add `factor * coefficients[i]` times each atom `keys[i]` that starts inside the tile to `buffer`."""
    for i in range(len(keys)):
        position = split_key(keys[i], geometry.key_shift)
        for z in _get_local_indices(position[0], geometry, 0):
            for y in _get_local_indices(position[1], geometry, 1):
                for x in _get_local_indices(position[2], geometry, 2):
                    offset = z * geometry.stride[0] + y * geometry.stride[1] + x
                    add_atom(segments, position[3], segment_offsets, factor * coefficients[i], buffer, offset)


@jit_kernel
def sum_windows(
    keys: np.ndarray,
    coefficients: np.ndarray,
    geometry: TileGeometry,
    buffer: np.ndarray,
    segment_offsets: np.ndarray,
    window_sums: np.ndarray,
) -> None:
    """Add each atom's window of `buffer`, times its coefficient, to its filter's row of `window_sums`.

    This is the adjoint of `add_atoms` with respect to the filters.
    """
    for i in range(len(keys)):
        offset, filter_index = locate_atom(keys[i], geometry)
        for j in range(len(segment_offsets)):
            target_offset = filter_index * window_sums.shape[1] + j * FEATURE_ALIGNMENT
            samples = load16(buffer, offset + load_scalar(segment_offsets, j))
            store_vector(
                window_sums, target_offset, fma(samples, coefficients[i], load16(window_sums, target_offset))
            )


@jit_kernel
def find_tile_indices(
    keys: np.ndarray,
    key_shift: Triple,
    n_positions: Triple,
    n_intervals: Triple,
    shift: Triple,
    grid_shape: Triple,
    tile_indices: np.ndarray,
) -> None:
    """Write the index of the tile that contains each atom of `keys` to `tile_indices`.

    Each axis is split into `n_intervals` intervals, whose boundaries are decreased by `shift`.
    """
    for i in range(len(keys)):
        position = split_key(keys[i], key_shift)
        tile_index = 0
        for axis in range(3):
            if grid_shape[axis] > 1:
                interval_index = (position[axis] + shift[axis]) * n_intervals[axis] // n_positions[axis]
                tile_index = tile_index * grid_shape[axis] + (
                    interval_index if interval_index < grid_shape[axis] else 0
                )
        tile_indices[i] = tile_index
