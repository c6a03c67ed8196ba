"""Partitioning an index space into rectangular tiles, each with an optional halo."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

type Region = tuple[slice, ...]
"""A rectangular region of an array: one slice per axis, with explicit start and stop."""


class Tile(NamedTuple):
    """A region of a partition (`core`), and `core` extended by a halo within the array (`padded`)."""

    core: Region
    padded: Region

    @property
    def core_in_padded(self) -> Region:
        """The core, in coordinates relative to `padded`."""
        return make_relative_region(self.core, self.padded)


def get_region_shape(region: Region) -> tuple[int, ...]:
    """Return the length of each slice of `region`."""
    return tuple(span.stop - span.start for span in region)


def make_relative_region(region: Region, outer_region: Region) -> Region:
    """Return `region` in coordinates whose origin is the start of `outer_region`."""
    return tuple(
        slice(span.start - outer_span.start, span.stop - outer_span.start)
        for span, outer_span in zip(region, outer_region, strict=True)
    )


def pad_region(core: Region, shape: Sequence[int], halo: int | Sequence[int]) -> Tile:
    """Return the tile that extends `core` by `halo` on both sides of each axis, clipped to `shape`."""
    halo_widths = halo if isinstance(halo, Sequence) else [halo] * len(core)
    padded_region = tuple(
        slice(max(0, span.start - halo_width), min(span.stop + halo_width, length))
        for span, halo_width, length in zip(core, halo_widths, shape, strict=True)
    )
    return Tile(core, padded_region)


def iter_regions(shape: Sequence[int], tile_shape: Sequence[int]) -> Iterator[Region]:
    """Yield regions of at most `tile_shape` that partition `shape`, lazily and in C order."""
    if not shape:
        yield ()
        return
    # itertools.product would materialize each axis, which may have billions of tiles.
    for leading_region in iter_regions(shape[:-1], tile_shape[:-1]):
        for start in range(0, shape[-1], tile_shape[-1]):
            yield (*leading_region, slice(start, min(start + tile_shape[-1], shape[-1])))


def make_tiles(
    shape: Sequence[int], tile_shape: Sequence[int], halo: int | Sequence[int] = 0
) -> Iterator[Tile]:
    """Yield the regions of `iter_regions`, each with `halo` samples of context per side."""
    return (pad_region(core, shape, halo) for core in iter_regions(shape, tile_shape))


def make_even_tiles(
    shape: Sequence[int], tile_counts: Sequence[int], halo: int | Sequence[int] = 0
) -> Iterator[Tile]:
    """Yield `tile_counts` tiles per axis in C order; their lengths on an axis differ by at most 1."""
    slices_by_axis = [
        [
            slice(index * length // tile_count, (index + 1) * length // tile_count)
            for index in range(tile_count)
        ]
        for length, tile_count in zip(shape, tile_counts, strict=True)
    ]
    return (pad_region(core, shape, halo) for core in itertools.product(*slices_by_axis))


def fit_tile_shape(shape: Sequence[int], max_size: int) -> tuple[int, ...]:
    """Return the largest tile shape that is contiguous in C order and has at most `max_size` elements."""
    return tuple(
        max(1, min(length, max_size // max(1, math.prod(shape[axis + 1 :]))))
        for axis, length in enumerate(shape)
    )
