"""The partition of a signal's positions into tiles, and their deterministic parallel traversal."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._kernels.convolution.atoms import Triple, find_tile_indices
from .._parallel import parallel_map, raise_if_cancelled
from ._layout import Activations, ConvolutionLayout, as_triple, concatenate_activations

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
"""The multiples of this constant modulo 1 form a low-discrepancy sequence of boundary shifts."""
_CANCELLATION_POLL_SECONDS = 0.1


class PositionTile(NamedTuple):
    """A rectangular block of filter positions."""

    origin: Triple
    """The start position, which can be negative along a periodic axis."""
    shape: Triple


class PositionTiling:
    """The tiles of one solver round, and the activations that start in each tile.

    Correlated atoms on opposite sides of a tile boundary converge slowly, so the boundaries shift with
    `round_index`.
    """

    def __init__(self, layout: ConvolutionLayout, activations: Activations, round_index: int = 0) -> None:
        self.layout = layout
        shift_fraction = round_index * _INVERSE_GOLDEN_RATIO % 1
        axis_counts = zip(layout.n_positions, layout.n_intervals, strict=True)
        self.shift = as_triple(
            shift_fraction * (n_positions // n_tiles) * (n_tiles > 1) for n_positions, n_tiles in axis_counts
        )
        self.boundaries = [self._compute_boundaries(axis) for axis in range(3)]
        self.grid_shape = as_triple(len(boundaries) - 1 for boundaries in self.boundaries)
        self.activations = self._group_by_tile(activations)

    def __len__(self) -> int:
        return math.prod(self.grid_shape)

    def _compute_boundaries(self, axis: int) -> list[int]:
        n_positions, n_intervals, shift = (
            self.layout.n_positions[axis],
            self.layout.n_intervals[axis],
            self.shift[axis],
        )
        boundaries = [-(-i * n_positions // n_intervals) - shift for i in range(n_intervals + 1)]
        return boundaries if self.layout.period[axis] or not shift else [0, *boundaries[1:], n_positions]

    def _group_by_tile(self, activations: Activations) -> list[Activations]:
        if len(self) == 1:
            return [activations]
        layout, (keys, coefficients) = self.layout, activations
        # NumPy's stable sort is a linear-time radix sort for 16-bit integers.
        tile_indices = np.empty(len(keys), np.uint16 if len(self) <= 1 << 16 else np.int64)
        find_tile_indices(
            keys,
            layout.key_shift,
            layout.n_positions,
            layout.n_intervals,
            self.shift,
            self.grid_shape,
            tile_indices,
        )
        group_stops = (
            np.bincount(tile_indices.astype(np.intp, copy=False), minlength=len(self)).cumsum().tolist()
        )
        tile_permutation = np.argsort(tile_indices, kind="stable")
        index_groups = (tile_permutation[start:stop] for start, stop in itertools.pairwise([0, *group_stops]))
        return [
            Activations(keys[activation_indices], coefficients[activation_indices])
            for activation_indices in index_groups
        ]

    def _unravel_index(self, tile_index: int) -> Triple:
        row_index, x = divmod(tile_index, self.grid_shape[2])
        return *divmod(row_index, self.grid_shape[1]), x

    def get_tile(self, tile_index: int) -> PositionTile:
        (z, y, x), (z_bounds, y_bounds, x_bounds) = self._unravel_index(tile_index), self.boundaries
        tile_shape = (
            z_bounds[z + 1] - z_bounds[z],
            y_bounds[y + 1] - y_bounds[y],
            x_bounds[x + 1] - x_bounds[x],
        )
        return PositionTile((z_bounds[z], y_bounds[y], x_bounds[x]), tile_shape)

    def find_neighbors(self, tile: PositionTile) -> list[int]:
        """Return the indices of tiles whose atoms can overlap atoms of `tile` (from any tiling)."""
        z_indices, y_indices, x_indices = map(
            self._find_axis_neighbors, range(3), tile.origin, tile.shape, strict=True
        )
        _, height, width = self.grid_shape
        return [(z * height + y) * width + x for z in z_indices for y in y_indices for x in x_indices]

    def _find_axis_neighbors(self, axis: int, origin: int, length: int) -> Sequence[int]:
        if (n_tiles := self.grid_shape[axis]) == 1:
            return (0,)
        layout = self.layout
        n_positions, halo, n_intervals = layout.n_positions[axis], layout.halo[axis], layout.n_intervals[axis]
        start_interval = (origin + self.shift[axis] - halo) * n_intervals // n_positions
        stop_interval = (origin + self.shift[axis] + length - 1 + halo) * n_intervals // n_positions + 1
        if layout.period[axis]:
            return sorted(
                {interval_index % n_tiles for interval_index in range(start_interval, stop_interval)}
            )
        return range(max(start_interval, 0), min(stop_interval, n_tiles))

    def pop_activations(self) -> Activations:
        """Remove and return the activations of all tiles, so that only one copy remains in memory."""
        activations, self.activations = concatenate_activations(self.activations), []
        return activations

    def gather_activations(self, tile_indices: Iterable[int]) -> Activations:
        return concatenate_activations([self.activations[tile_index] for tile_index in tile_indices])

    def map_tiles[Result](
        self,
        function: Callable[[int, PositionTile, Activations], Result],
        tile_indices: Sequence[int],
        n_threads: int,
    ) -> list[Result]:
        """Call `function(tile_index, tile, activations)` in parallel for each of `tile_indices`.

        `activations` lists the entries of `tile`, then the entries of adjacent tiles. `function` may assign
        `self.activations[tile_index]`. Each call blocks until the adjacent tiles of lower rank complete, so
        the result equals the serial result. Tiles are ranked by coordinate parity (multicolor ordering),
        which reduces blocking.
        """
        ordered_indices = sorted(
            tile_indices, key=lambda tile_index: [i % 2 for i in self._unravel_index(tile_index)]
        )
        tile_ranks = {tile_index: rank for rank, tile_index in enumerate(ordered_indices)}
        completion_events = {tile_index: threading.Event() for tile_index in ordered_indices}

        def process_tile(tile_index: int) -> Result:
            try:
                tile = self.get_tile(tile_index)
                neighbor_indices = [
                    neighbor_index
                    for neighbor_index in self.find_neighbors(tile)
                    if neighbor_index != tile_index
                ]
                for neighbor_index in neighbor_indices:
                    if tile_ranks.get(neighbor_index, len(ordered_indices)) < tile_ranks[tile_index]:
                        while not completion_events[neighbor_index].wait(_CANCELLATION_POLL_SECONDS):
                            raise_if_cancelled()
                return function(tile_index, tile, self.gather_activations([tile_index, *neighbor_indices]))
            finally:
                completion_events[tile_index].set()

        return parallel_map(process_tile, ordered_indices, n_threads)
