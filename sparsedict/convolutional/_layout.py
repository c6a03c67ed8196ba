"""The convolution axes of a signal, and the canonical axis order of the kernels: channels, z, y, x."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from .._kernels.convolution.atoms import Triple, split_key
from .validation import check_shapes

BOUNDARIES = ("valid", "wrap")
MAX_CONVOLUTION_AXES = 3
TILE_LENGTHS = {0: 1, 1: 8192, 2: 64, 3: 24}
"""Positions per tile axis, by number of convolution axes. A tile's residual fits in the L1 or L2 cache."""
_MIN_FILTER_LENGTHS_PER_TILE = 4
"""The minimum nominal tile length in filter lengths. An even split can halve the nominal length."""


def as_triple(axis_values: Iterable[Any]) -> Triple:
    z, y, x = map(int, axis_values)
    return z, y, x


def get_region(array: np.ndarray, origin: Iterable[Any], shape: Iterable[Any]) -> np.ndarray:
    """Return a view of the region of `shape` at `origin` in the last three axes of `array`."""
    (z, y, x), (depth, height, width) = origin, shape
    return array[..., z : z + depth, y : y + height, x : x + width]


class Activations(NamedTuple):
    """Unordered non-zero code entries. A key packs a position and a filter index; see `key_shift`."""

    keys: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def make_empty(cls, dtype: Any = np.float64) -> Activations:
        return cls(np.empty(0, np.int64), np.empty(0, dtype))

    def as_kernel_arguments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.keys, self.coefficients.astype(np.float64, copy=False)


def concatenate_activations(activation_blocks: Sequence[Activations]) -> Activations:
    return (
        Activations(*map(np.concatenate, zip(*activation_blocks, strict=True)))
        if len(activation_blocks) > 1
        else activation_blocks[0]
    )


@dataclasses.dataclass(frozen=True)
class ConvolutionLayout:
    """The shapes of a convolution. Each `Triple` property is in canonical (z, y, x) order."""

    signal_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    n_filters: int
    is_periodic: bool = False

    @classmethod
    def from_shapes(
        cls, signal_shape: tuple[int, ...], filters_shape: tuple[int, ...], boundary: str
    ) -> ConvolutionLayout:
        """Return a validated `ConvolutionLayout`. `filters_shape` is (n_filters, *filter_shape)."""
        is_periodic = _checks.check_choice(boundary, "boundary", BOUNDARIES) == "wrap"
        check_shapes(signal_shape, filters_shape[1:])
        layout = cls(signal_shape, filters_shape[1:], filters_shape[0], is_periodic)
        if (n_axes := len(layout.convolution_axes)) > MAX_CONVOLUTION_AXES:
            raise ValueError(
                f"filters of shape {layout.filter_shape} would be convolved along {n_axes} axes of a signal "
                f"of shape {signal_shape}, but the maximum is {MAX_CONVOLUTION_AXES}"
            )
        return layout

    @functools.cached_property
    def convolution_axes(self) -> list[int]:
        """The axes with more than one position, sorted by filter length: the last axis is vectorized."""
        axes = [axis for axis, length in enumerate(self.filter_shape) if length < self.signal_shape[axis]]
        return sorted(axes, key=lambda axis: self.filter_shape[axis])

    @functools.cached_property
    def channel_axes(self) -> list[int]:
        """The axes along which `filter_shape` equals `signal_shape`."""
        return [axis for axis in range(len(self.filter_shape)) if axis not in self.convolution_axes]

    @functools.cached_property
    def axis_order(self) -> list[int]:
        return self.channel_axes + self.convolution_axes

    def select_convolution_axes(self, shape: Sequence[int], fill_value: int = 1) -> Triple:
        padding = [fill_value] * (MAX_CONVOLUTION_AXES - len(self.convolution_axes))
        return as_triple(padding + [shape[axis] for axis in self.convolution_axes])

    @functools.cached_property
    def signal_lengths(self) -> Triple:
        return self.select_convolution_axes(self.signal_shape)

    @functools.cached_property
    def filter_span(self) -> Triple:
        """The filter length along each convolution axis."""
        return self.select_convolution_axes(self.filter_shape)

    @functools.cached_property
    def halo(self) -> Triple:
        """The maximum distance between the positions of two overlapping atoms."""
        return as_triple(filter_length - 1 for filter_length in self.filter_span)

    @functools.cached_property
    def n_channels(self) -> int:
        return math.prod(self.filter_shape) // math.prod(self.filter_span)

    @functools.cached_property
    def period(self) -> Triple:
        """The signal length along periodic axes, and 0 along non-periodic axes."""
        return self.select_convolution_axes(self.signal_shape, 0) if self.is_periodic else (0, 0, 0)

    @functools.cached_property
    def single_tile_period(self) -> Triple:
        """`period` along axes that consist of one tile, and 0 along the other axes."""
        return as_triple(
            axis_period * (n_tiles == 1)
            for axis_period, n_tiles in zip(self.period, self.n_intervals, strict=True)
        )

    @functools.cached_property
    def n_intervals(self) -> Triple:
        """The number of tiles along each axis of an unshifted tiling."""
        tile_length = TILE_LENGTHS[len(self.convolution_axes)]
        axis_lengths = zip(self.n_positions, self.filter_span, strict=True)
        return as_triple(
            math.ceil(n_positions / max(tile_length, _MIN_FILTER_LENGTHS_PER_TILE * filter_length))
            for n_positions, filter_length in axis_lengths
        )

    @functools.cached_property
    def max_tile_shape(self) -> Triple:
        axis_counts = zip(self.n_positions, self.n_intervals, strict=True)
        return as_triple(math.ceil(n_positions / n_tiles) for n_positions, n_tiles in axis_counts)

    @functools.cached_property
    def positions_shape(self) -> tuple[int, ...]:
        """The number of positions along each axis, in the signal's axis order."""
        axis_lengths = zip(self.signal_shape, self.filter_shape, strict=True)
        return tuple(
            signal_length
            if self.is_periodic and filter_length < signal_length
            else signal_length - filter_length + 1
            for signal_length, filter_length in axis_lengths
        )

    @functools.cached_property
    def n_positions(self) -> Triple:
        return self.select_convolution_axes(self.positions_shape)

    @functools.cached_property
    def key_shift(self) -> Triple:
        """The bit offsets in a key: z << key_shift[0] | y << key_shift[1] | x << key_shift[2] | filter."""
        bit_widths = [
            (value_count - 1).bit_length() for value_count in (*self.n_positions[1:], self.n_filters)
        ]
        return sum(bit_widths), sum(bit_widths[1:]), bit_widths[2]

    def to_canonical_signal(self, signal: np.ndarray) -> np.ndarray:
        """Return a view of `signal` with shape (*channel_lengths, z, y, x)."""
        n_new_axes = MAX_CONVOLUTION_AXES - len(self.convolution_axes)
        new_axis_indices = range(len(self.channel_axes), len(self.channel_axes) + n_new_axes)
        return np.expand_dims(signal.transpose(self.axis_order), tuple(new_axis_indices))

    def to_canonical_filters(self, filters: np.ndarray) -> np.ndarray:
        """Return `filters` with shape (n_filters, n_channels, z, y, x)."""
        transposed_filters = filters.transpose(0, *(axis + 1 for axis in self.axis_order))
        return transposed_filters.reshape(len(filters), self.n_channels, *self.filter_span)

    def from_canonical_filters(self, filters: np.ndarray) -> np.ndarray:
        """Return `filters` with shape (n_filters, *filter_shape). This inverts `to_canonical_filters`."""
        transposed_filters = filters.reshape(
            len(filters), *(self.filter_shape[axis] for axis in self.axis_order)
        )
        return transposed_filters.transpose(0, *np.argsort(self.axis_order) + 1)

    def split_keys(self, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the arrays `(z, y, x, filter_indices)` that `keys` encode."""
        return split_key.py_func(keys, self.key_shift)  # type: ignore[attr-defined]

    def extract_filter_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the last array of `split_keys`."""
        return keys & (1 << self.key_shift[2]) - 1

    def make_keys(self, coordinates: Iterable[np.ndarray], filter_indices: Any) -> np.ndarray:
        """Pack the (z, y, x) `coordinates` and `filter_indices` into keys."""
        bit_fields = zip(coordinates, self.key_shift, strict=True)
        return filter_indices + sum(
            np.int64(coordinate) << bit_offset for coordinate, bit_offset in bit_fields
        )

    def to_matrix_indices(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row (filter index) and column (position in C order) of `keys` in the code matrix."""
        *coordinates, filter_indices = self.split_keys(keys)
        return filter_indices, np.dot(self.select_convolution_axes(self._position_strides, 0), coordinates)

    def from_matrix_indices(self, filter_index: int, column_indices: np.ndarray) -> np.ndarray:
        """Return the keys of `column_indices` in row `filter_index`; the inverse of `to_matrix_indices`."""
        strides_and_counts = zip(
            self.select_convolution_axes(self._position_strides), self.n_positions, strict=True
        )
        return self.make_keys(
            [column_indices // stride % n_positions for stride, n_positions in strides_and_counts],
            filter_index,
        )

    @functools.cached_property
    def _position_strides(self) -> list[int]:
        return [math.prod(self.positions_shape[axis + 1 :]) for axis in range(len(self.signal_shape))]
