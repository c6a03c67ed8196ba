"""The size and halo of the tiles that bound restoration's working memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from .._parallel import make_slices, parallel_map
from ..patches.tiling import Tile, make_even_tiles, pad_region

_MAX_TILE_VALUES = 1 << 23
"""The maximum number of values in a tile, over all channels."""
_MAX_TILE_POSITIONS = 1 << 21
"""The maximum number of spatial positions in a tile."""
_HALO_WIDTHS = {1: 2048, 2: 32, 3: 8}
"""The halo width, keyed by the number of spatial axes. A halo covers a search window and a patch."""
_MIN_HALOS_PER_SIDE = 4
"""The minimum tile side, in halo widths. In smaller tiles, the halo would dominate the cost."""
_POSITIONS_PER_TASK = 1 << 14
"""The number of positions in a thread's task of elementwise work, whose temporaries then fit in the cache."""


def make_restoration_tiles(array_shape: tuple[int, ...]) -> Iterator[Tile]:
    """Yield tiles that cover the spatial axes of `array_shape`, whose last axis is the channel axis."""
    *spatial_shape, n_channels = array_shape
    halo_width = _HALO_WIDTHS[len(spatial_shape)]
    max_positions = max(
        min(_MAX_TILE_POSITIONS, _MAX_TILE_VALUES // n_channels),
        (_MIN_HALOS_PER_SIDE * halo_width) ** len(spatial_shape),
    )
    tile_counts = np.ones(len(spatial_shape), int)
    while math.prod(spatial_shape / tile_counts) > max_positions:
        tile_counts[np.argmax(spatial_shape / tile_counts)] += 1
    return make_even_tiles(spatial_shape, tile_counts.tolist(), halo_width)


def make_row_slices(spatial_shape: tuple[int, ...], min_rows: int = 1) -> list[slice]:
    """Split the first axis of `spatial_shape` into tasks of about `_POSITIONS_PER_TASK` positions."""
    return make_slices(
        spatial_shape[0], max(_POSITIONS_PER_TASK // math.prod(spatial_shape[1:]), min_rows, 1)
    )


def filter_rows_in_parallel(
    filter_rows: Callable[[slice], np.ndarray], spatial_shape: tuple[int, ...], radius: int, n_threads: int
) -> np.ndarray:
    """Return the float32 plane whose rows `filter_rows` computes, with a halo of `radius` rows."""
    filtered_plane = np.empty(spatial_shape, np.float32)

    def filter_task(row_slice: slice) -> None:
        tile = pad_region((row_slice,), spatial_shape[:1], radius)
        filtered_plane[row_slice] = filter_rows(tile.padded[0])[tile.core_in_padded]

    parallel_map(filter_task, make_row_slices(spatial_shape, _MIN_HALOS_PER_SIDE * radius), n_threads)
    return filtered_plane
