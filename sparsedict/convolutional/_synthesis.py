"""Extraction of tile windows from a signal, and synthesis of tile windows from activations.

A tile's window is the union of the supports of the atoms whose start position is in the tile.
"""

import math
import threading
from typing import NamedTuple

import numpy as np

from .._arrays import make_aligned_zeros, round_up
from .._kernels.convolution.atoms import TileGeometry, Triple
from .._kernels.convolution.tile import TileBuffer, synthesize_tile
from .._kernels.jit import dispatch_by_dtype
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT
from ._layout import Activations, ConvolutionLayout, as_triple, get_region
from ._tiling import PositionTile

_synthesize_tile = dispatch_by_dtype(synthesize_tile)
_EMPTY_WINDOW = np.empty((0, 0, 0, 0))


class TileWindow(NamedTuple):
    """The samples that the atoms of a tile cover, as writable C-ordered (n_channels, z, y, x) arrays."""

    samples: np.ndarray
    """A float64 array that is 0 at missing samples."""
    observed_mask: np.ndarray | None
    """None if no sample is missing."""


def to_segments(filters: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return canonical `filters` as a matrix, with their last axis zero-padded to whole SIMD segments."""
    *leading_shape, filter_width = filters.shape
    segments = make_aligned_zeros((*leading_shape, round_up(filter_width, FEATURE_ALIGNMENT)), dtype)
    segments[..., :filter_width] = filters
    return segments.reshape(len(filters), -1)


def from_segments(segments: np.ndarray, filters_shape: tuple[int, ...]) -> np.ndarray:
    """Return `segments` as float64 filters of `filters_shape`. This inverts `to_segments`."""
    return segments.reshape(*filters_shape[:-1], -1)[..., : filters_shape[-1]].astype(np.float64)


class TileSynthesizer(threading.local):
    """A thread-local buffer for the window of a tile of up to `max_tile_shape` positions, plus a `halo`."""

    def __init__(
        self, layout: ConvolutionLayout, max_tile_shape: Triple, halo: Triple, dtype: np.dtype
    ) -> None:
        self.layout, self.halo = layout, halo
        buffer_lengths = np.add(max_tile_shape, layout.halo) + 2 * np.array(halo)
        buffer_shape = (layout.n_channels, *as_triple(buffer_lengths))
        # Pad `flat_buffer`: SIMD loads and stores access elements past the last sample, but preserve them.
        flat_buffer = make_aligned_zeros(math.prod(buffer_shape) + 2 * ATOM_ALIGNMENT, dtype)
        self.array = flat_buffer[: math.prod(buffer_shape)].reshape(buffer_shape)
        stride = (buffer_shape[2] * buffer_shape[3], buffer_shape[3], 1)
        tap_offsets = np.ravel_multi_index(
            tuple(np.indices((layout.n_channels, *layout.filter_span))), buffer_shape
        )
        self.buffer = TileBuffer(
            flat_buffer,
            channel_stride=math.prod(buffer_shape[1:]),
            stride=stride,
            halo=halo,
            interior_offset=int(np.dot(halo, stride)),
            segment_offsets=tap_offsets[..., ::FEATURE_ALIGNMENT].flatten(),
            tap_offsets=tap_offsets.ravel(),
        )

    def get_window(self, tile: PositionTile) -> np.ndarray:
        """Return a view of the window of `tile` in the buffer."""
        return get_region(self.array, self.halo, get_window_shape(tile, self.layout))

    def get_geometry(self, tile: PositionTile) -> TileGeometry:
        layout = self.layout
        return TileGeometry(tile.origin, tile.shape, layout.period, self.buffer.stride, layout.key_shift)

    def synthesize_window(
        self,
        tile: PositionTile,
        activations: Activations,
        coefficient_factor: float,
        segments: np.ndarray,
        initial_window: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return `initial_window` (default: zeros) plus the scaled synthesis of `activations`.

        `coefficient_factor` multiplies each coefficient. Only activations in `tile` or its halo contribute.
        The result is a view of the buffer.
        """
        _synthesize_tile(
            segments.dtype,
            _EMPTY_WINDOW if initial_window is None else initial_window,
            1.0,
            *activations.as_kernel_arguments(),
            coefficient_factor,
            self.get_geometry(tile),
            segments,
            self.buffer,
        )
        return self.get_window(tile)


def get_window_shape(tile: PositionTile, layout: ConvolutionLayout) -> Triple:
    (depth, height, width), halo = tile.shape, layout.halo
    return depth + halo[0], height + halo[1], width + halo[2]


def read_window(
    signal: np.ndarray, observed_mask: np.ndarray | None, tile: PositionTile, layout: ConvolutionLayout
) -> TileWindow:
    """Return the window of `tile` in the canonical `signal` and `observed_mask`."""
    samples = _slice_window(signal, tile, layout)
    observed_window = None if observed_mask is None else _slice_window(observed_mask, tile, layout)
    flat_channel_shape = (-1, *samples.shape[-3:])
    if observed_window is None or observed_window.all():
        return TileWindow(np.array(samples, np.float64, order="C").reshape(flat_channel_shape), None)
    masked_samples = np.zeros(samples.shape)
    np.copyto(masked_samples, samples, where=observed_window)
    return TileWindow(
        masked_samples.reshape(flat_channel_shape), observed_window.copy().reshape(flat_channel_shape)
    )


def _slice_window(signal: np.ndarray, tile: PositionTile, layout: ConvolutionLayout) -> np.ndarray:
    """Return the window of `tile` in the canonical `signal`, as a view unless it wraps around a period."""
    window, wrapped_axes = signal, []
    for axis, start, window_length, signal_length in zip(
        (-3, -2, -1), tile.origin, get_window_shape(tile, layout), layout.signal_lengths, strict=True
    ):
        if 0 <= start <= signal_length - window_length:
            window = window.swapaxes(0, axis)[start : start + window_length].swapaxes(0, axis)
        else:
            wrapped_axes.append((axis, start, window_length, signal_length))
    for axis, start, window_length, period in wrapped_axes:
        wrapped_slices = [
            window.swapaxes(0, axis)[max(start - shift, 0) : max(start + window_length - shift, 0)]
            for shift in (-period, 0, period)
        ]
        window = np.concatenate(wrapped_slices).swapaxes(0, axis)
    return window


def get_exclusive_slices(tile: PositionTile, layout: ConvolutionLayout) -> tuple[slice, ...]:
    """Return the slices of the window of `tile` that, over all tiles, partition the signal.

    The slices cover the positions of `tile`, plus the trailing samples if `tile` is last on a non-periodic
    axis.
    """
    axis_geometries = zip(*tile, layout.n_positions, layout.period, strict=True)
    slice_stops = (
        None if start + window_length == n_positions and not period else window_length
        for start, window_length, n_positions, period in axis_geometries
    )
    return (slice(None), *map(slice, slice_stops))
