"""Slabs: the ranges of a frame that an encode job reads at once."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..io.series import Series
from ..models.protocol import is_row_model
from ..patches.grid import Grid
from ..patches.tiling import make_tiles
from .encode_context import EncodeContext

_BLOCKS_PER_SLAB = 2
"""The approximate size of a slab's patches, in blocks; it bounds the memory of the loaded samples."""
_MIN_LAYERS_PER_HALO_LAYER = 4
"""The minimum ratio of slab layers to halo layers. It limits re-encoded halo layers to 25% of the work."""
_CONVOLUTIONAL_FRAME_COPIES = 6
"""The approximate number of frame-sized arrays that convolutional coding allocates."""


class Slab(NamedTuple):
    """The layers `start` to `stop` of the patch grid, along the first axis of one plane of a frame.

    With filters, a slab is a whole frame. The values of the fields, in this order, are hashed into shard
    names, so changing how they are computed discards the finished work of interrupted jobs.
    """

    series_index: int
    page: int
    frame_index: int
    plane_index: int
    start: int
    stop: int
    n_values: int  # The total number of values in the slab's patches.
    n_bytes: int  # The memory needed to encode the slab, excluding one block of patches.


_make_cached_grid = functools.lru_cache(1024)(Grid)


def get_patch_grid(context: EncodeContext, shape: tuple[int, ...], file_name: str) -> Grid:
    """Return the job's patch grid over an array of `shape`."""
    patch_shape = context.model.preprocessing.patch_shape
    assert patch_shape
    stride = context.settings["stride"]
    try:
        return _make_cached_grid(shape, patch_shape, stride if isinstance(stride, int) else tuple(stride))
    except ValueError:
        return Grid(shape, patch_shape, stride, file_name)  # Raises the error again, with `file_name`.


def plan_slabs(context: EncodeContext, all_series: list[Series], file_name: str) -> Iterator[Slab]:
    """Yield the slabs of a file with `all_series`, in the order of its codes."""
    preprocessing = context.model.preprocessing
    ndim, page_indices = len(preprocessing.patch_shape or ()), range(0)
    for series_index, series in enumerate(all_series):
        page_indices = range(page_indices.stop, page_indices.stop + series.count_frames(ndim, file_name))
        planes = series.get_frame(0, ndim).split_planes(preprocessing.channels, file_name)
        grid = get_patch_grid(context, planes[0].shape, file_name)
        if not is_row_model(context.model):
            n_values = len(planes) * len(grid) * grid.n_features
            n_bytes = _CONVOLUTIONAL_FRAME_COPIES * math.prod(grid.shape) * context.solver_dtype.itemsize
            for frame_index, page_index in enumerate(page_indices):
                yield Slab(series_index, page_index, frame_index, 0, 0, 0, n_values, n_bytes)
            continue
        values_per_layer = math.prod(grid.counts[1:]) * grid.n_features
        layer_count, n_bytes = _compute_slab_size(context, series, grid, values_per_layer)
        layer_ranges = [tile.core[0] for tile in make_tiles(grid.counts[:1], (layer_count,))]
        for frame_index, plane_index in np.ndindex(len(page_indices), len(planes)):
            plane_location = (series_index, page_indices[frame_index], frame_index, plane_index)
            for layer_slice in layer_ranges:
                n_values = (layer_slice.stop - layer_slice.start) * values_per_layer
                yield Slab(*plane_location, layer_slice.start, layer_slice.stop, n_values, n_bytes)


def _compute_slab_size(
    context: EncodeContext, series: Series, grid: Grid, values_per_layer: int
) -> tuple[int, int]:
    """Return the layer count of a slab of `grid`, and the memory in bytes needed to encode the slab."""
    halo_layer_count = (grid.size[0] - 1) // grid.stride[0]
    layer_count = grid.counts[0]
    if series.supports_partial_reads:
        preferred_layer_count = _BLOCKS_PER_SLAB * context.block_size // values_per_layer
        layer_count = max(1, preferred_layer_count, _MIN_LAYERS_PER_HALO_LAYER * halo_layer_count)
    # Samples use their stored dtype. Each row of one layer needs one accumulator, or two if
    # `halo_layer_count` > 0.
    accumulator_bytes = min(2, 1 + halo_layer_count) * grid.size[0] * context.solver_dtype.itemsize
    row_count = min((layer_count + halo_layer_count - 1) * grid.stride[0] + grid.size[0], grid.shape[0])
    return layer_count, math.prod(grid.shape[1:]) * (row_count * series.dtype.itemsize + accumulator_bytes)
