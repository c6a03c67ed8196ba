"""The complete update of a tile in one kernel call, which minimizes contention for the GIL."""

from typing import Any, NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel, jit_single_caller
from .atoms import TileGeometry, Triple, add_atoms
from .correlation import CorrelationMaxima, correlate_tile
from .descent import NormalizedFilters, TileDescentSettings, TileWorkingSet, update_coefficients


class TileBuffer(NamedTuple):
    """The samples that a tile's atoms cover, and a halo, as a flattened (n_channels, z, y, x) array."""

    flat: np.ndarray
    channel_stride: int
    stride: Triple
    halo: Triple
    interior_offset: int
    """The offset of the first sample that is not in the halo."""
    segment_offsets: np.ndarray
    """The offset of each segment of a filter, relative to the filter's position."""
    tap_offsets: np.ndarray
    """The offset of each tap of a filter, relative to the filter's position."""


class ScaledProblem(NamedTuple):
    """The data common to all tiles, scaled so that the filters and the signal have peak magnitudes near 1."""

    segments: np.ndarray
    """The filters in float64."""
    taps: np.ndarray
    """The filters in the working precision, without padding."""
    normalized_filters: NormalizedFilters
    signal_scale: float
    coefficient_scale: float


@jit_inline
def _get_row_offset(buffer: TileBuffer, channel_index: int, z: int, y: int) -> int:
    return (
        buffer.interior_offset
        + channel_index * buffer.channel_stride
        + z * buffer.stride[0]
        + y * buffer.stride[1]
    )


@jit_kernel
def synthesize_tile(
    window: np.ndarray,
    window_factor: float,
    keys: np.ndarray,
    coefficients: np.ndarray,
    atom_factor: float,
    geometry: TileGeometry,
    segments: np.ndarray,
    buffer: TileBuffer,
) -> None:
    """Set `buffer` to `window_factor * window` plus `atom_factor` times the atoms in the tile or its halo."""
    buffer.flat[:] = 0
    for channel_index, z, y in np.ndindex(window.shape[:3]):
        source_row, target_row = (
            window[channel_index, z, y],
            buffer.flat[_get_row_offset(buffer, channel_index, z, y) :],
        )
        for x in range(len(source_row)):
            target_row[x] = source_row[x] * window_factor
    origin, shape, halo = geometry.origin, geometry.shape, buffer.halo
    padded_geometry = TileGeometry(
        (origin[0] - halo[0], origin[1] - halo[1], origin[2] - halo[2]),
        (shape[0] + 2 * halo[0], shape[1] + 2 * halo[1], shape[2] + 2 * halo[2]),
        geometry.period,
        buffer.stride,
        geometry.key_shift,
    )
    add_atoms(keys, coefficients, atom_factor, padded_geometry, segments, buffer.segment_offsets, buffer.flat)


@jit_function
def _mask_residual(
    observed_window: np.ndarray, float64_buffer: TileBuffer, working_buffer: TileBuffer, mask: np.ndarray
) -> None:
    """Zero the missing samples of `float64_buffer`, and copy `observed_window` to `mask`.

    `mask` has the layout of `working_buffer`.
    """
    mask[:] = 0
    for channel_index, z, y in np.ndindex(observed_window.shape[:3]):
        observed_row = observed_window[channel_index, z, y]
        residual_row = float64_buffer.flat[_get_row_offset(float64_buffer, channel_index, z, y) :]
        mask_row = mask[_get_row_offset(working_buffer, channel_index, z, y) :]
        for x in range(len(observed_row)):
            mask_row[x] = observed_row[x]
            residual_row[x] = residual_row[x] if observed_row[x] else 0.0


@jit_single_caller
def _correlate_residual(
    window: np.ndarray,
    observed_window: np.ndarray,
    keys: np.ndarray,
    coefficients: np.ndarray,
    geometry: TileGeometry,
    problem: ScaledProblem,
    float64_buffer: TileBuffer,
    working_buffer: TileBuffer,
    mask: np.ndarray,
    maxima: CorrelationMaxima,
) -> float:
    """Write the tile's residual to both buffers, fill `maxima`, and return the maximum correlation.

    The residual is recomputed in float64 on every call, so that rounding errors do not accumulate.
    """
    window_factor, atom_factor = 1 / problem.signal_scale, -1 / problem.coefficient_scale
    synthesize_tile(
        window, window_factor, keys, coefficients, atom_factor, geometry, problem.segments, float64_buffer
    )
    if observed_window.size:
        _mask_residual(observed_window, float64_buffer, working_buffer, mask)
    working_buffer.flat[:] = 0
    for channel_index, z, y in np.ndindex(window.shape[:3]):
        source_row = float64_buffer.flat[_get_row_offset(float64_buffer, channel_index, z, y) :]
        target_row = working_buffer.flat[_get_row_offset(working_buffer, channel_index, z, y) :]
        for x in range(window.shape[3]):
            target_row[x] = source_row[x]
    residual = working_buffer.flat[working_buffer.interior_offset :]
    negation_factor = problem.normalized_filters.negation_factor
    return correlate_tile(
        problem.taps, working_buffer.tap_offsets, negation_factor, residual, geometry, maxima
    )


@jit_kernel
def update_tile(
    window: np.ndarray,
    observed_window: np.ndarray,
    keys: np.ndarray,
    coefficients: np.ndarray,
    n_interior: int,
    geometry: TileGeometry,
    problem: ScaledProblem,
    float64_buffer: TileBuffer,
    working_buffer: TileBuffer,
    mask: np.ndarray,
    maxima: CorrelationMaxima,
    settings: TileDescentSettings,
    working_set: TileWorkingSet,
    new_keys: np.ndarray,
    new_coefficients: np.ndarray,
) -> Any:
    """Decrease the objective over the atoms that start inside the tile.

    `keys[:n_interior]` are the atoms to update; `keys[n_interior:]` are fixed neighbors. `observed_window`
    is False at the missing samples of `window`, or is empty if there are none. `mask` is a work array.
    Return `(max_correlation, violation, nnz)`. `max_correlation` and `violation` are computed before the
    update. `nnz` is the number of entries written to `new_keys` and `new_coefficients`, or −1 if the tile is
    not updated.
    """
    max_correlation = _correlate_residual(
        window,
        observed_window,
        keys,
        coefficients,
        geometry,
        problem,
        float64_buffer,
        working_buffer,
        mask,
        maxima,
    )
    violation, nnz = update_coefficients(
        keys[:n_interior],
        coefficients[:n_interior],
        problem.coefficient_scale,
        geometry,
        problem.normalized_filters,
        maxima,
        max_correlation,
        settings,
        working_buffer.flat[working_buffer.interior_offset :],
        mask[working_buffer.interior_offset : len(mask) if observed_window.size else 0],
        working_set,
        new_keys,
        new_coefficients,
    )
    return max_correlation, violation, nnz
