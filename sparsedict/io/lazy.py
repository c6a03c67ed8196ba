"""File-backed arrays. Each has `shape` and `dtype`, and is indexed with a tuple of unit-step slices."""

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks
from .._parallel import make_slices
from ..exceptions import FileFormatError
from ..patches.tiling import Region as Region
from ..patches.tiling import fit_tile_shape, get_region_shape, iter_regions, make_relative_region

IN_MEMORY_BYTES = 1 << 26
"""An array of at most this size is loaded at once, which is faster than repeated partial reads."""
_WINDOW_BYTES = 1 << 24
"""The maximum number of bytes that are mapped or copied at once, which bounds resident memory."""
_COMPLEX_FIELD_NAMES = (("real", "imag"), ("r", "i"), ("re", "im"), ("real", "imaginary"))
"""The field names of complex compound dtypes. MATLAB 7.3 uses real and imag; h5py uses r and i."""


def normalize_region(region: Sequence[slice], shape: Sequence[int]) -> Region:
    """Return `region` with an explicit start and stop for every axis of `shape`."""
    padded_region = [*region, *[slice(None)] * (len(shape) - len(region))]
    return tuple(slice(*span.indices(length)[:2]) for span, length in zip(padded_region, shape, strict=True))


def count_bytes(array: Any) -> int:
    """Return the size in bytes of a NumPy or lazy `array`."""
    return int(math.prod(array.shape) * array.dtype.itemsize)


def load_array(array: Any) -> np.ndarray:
    """Return all values of a NumPy or lazy `array`."""
    return np.asarray(array[normalize_region((), array.shape)])


def iter_windows(shape: Sequence[int], itemsize: int, region: Region = ()) -> Iterator[Region]:
    """Yield a C-order partition of `region` into windows that span at most `_WINDOW_BYTES` of `shape`."""
    region = normalize_region(region, shape)
    if math.prod(shape) * itemsize <= _WINDOW_BYTES and min(get_region_shape(region), default=1) > 0:
        yield region
        return
    for window in iter_regions(get_region_shape(region), fit_tile_shape(shape, _WINDOW_BYTES // itemsize)):
        yield tuple(
            slice(outer_span.start + span.start, outer_span.start + span.stop)
            for span, outer_span in zip(window, region, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class MappedArray:
    """An array that a file stores as raw values in C order.

    Each window is mapped separately, so that its pages do not stay resident.
    """

    file: Any  # A path or an open file.
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype

    def __post_init__(self) -> None:
        expected_size = self.offset + count_bytes(self)
        if isinstance(self.file, Path) and (file_size := self.file.stat().st_size) < expected_size:
            raise FileFormatError(
                f"{self.file} is truncated: it has {file_size:,} bytes, but its header declares "
                f"{expected_size:,}"
            )

    @property
    def dtype(self) -> np.dtype:
        return self.stored_dtype.newbyteorder("=")

    def __getitem__(self, region: Region) -> np.ndarray:
        region = normalize_region(region, self.shape)
        region_values = np.empty(get_region_shape(region), self.dtype)
        for window in iter_windows(self.shape, self.dtype.itemsize, region):
            memory_map = np.memmap(self.file, self.stored_dtype, "r", self.offset, self.shape)
            region_values[make_relative_region(window, region)] = memory_map[window]
        return region_values

    def __setitem__(self, region: Region, region_values: np.ndarray) -> None:
        region = normalize_region(region, self.shape)
        for window in iter_windows(self.shape, self.dtype.itemsize, region):
            memory_map = np.memmap(self.file, self.stored_dtype, "r+", self.offset, self.shape)
            memory_map[window] = region_values[make_relative_region(window, region)]


@dataclasses.dataclass(frozen=True)
class PlaneStack:
    """A stack of planes, each decoded in full. `read_planes` yields the planes at flat C-order indices."""

    leading_shape: tuple[int, ...]
    plane_shape: tuple[int, ...]
    dtype: np.dtype
    read_planes: Callable[[list[int]], Iterator[np.ndarray]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leading_shape + self.plane_shape

    def __getitem__(self, region: Region) -> np.ndarray:
        region, n_leading_axes = normalize_region(region, self.shape), len(self.leading_shape)
        plane_index_grid = np.arange(math.prod(self.leading_shape)).reshape(self.leading_shape)
        plane_indices, plane_region = (
            plane_index_grid[region[:n_leading_axes]].ravel().tolist(),
            region[n_leading_axes:],
        )
        region_values = np.empty((len(plane_indices), *get_region_shape(plane_region)), self.dtype)
        for index, plane in enumerate(self.read_planes(plane_indices)):
            region_values[index] = plane[plane_region]
        return region_values.reshape(get_region_shape(region))


@dataclasses.dataclass(frozen=True)
class PermutedArray:
    """A view whose axis i is axis `order[i]` of `base`, or has length 1 if `order[i]` is None.

    Axes of `base` that `order` omits must have length 1.
    """

    base: Any
    order: tuple[int | None, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.base.shape[axis] for axis in self.order)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.base.dtype)

    def __getitem__(self, region: Region) -> np.ndarray:
        region = normalize_region(region, self.shape)
        slices_by_axis = {
            axis: span for axis, span in zip(self.order, region, strict=True) if axis is not None
        }
        base_values = self.base[
            tuple(slices_by_axis.get(axis, slice(0, 1)) for axis in range(len(self.base.shape)))
        ]
        return np.moveaxis(base_values, list(slices_by_axis), range(len(slices_by_axis))).reshape(
            get_region_shape(region)
        )


def reverse_axes(array: Any) -> PermutedArray:
    """Return a view of `array` with its axes reversed, which converts between C and Fortran order."""
    return PermutedArray(array, tuple(reversed(range(len(array.shape)))))


@dataclasses.dataclass(frozen=True)
class ConvertedArray:
    """A view that applies the elementwise function `convert_values` to the values read from `base`."""

    base: Any
    dtype: np.dtype
    convert_values: Callable[[np.ndarray], np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape)

    def __getitem__(self, region: Region) -> np.ndarray:
        return self.convert_values(self.base[region]).astype(self.dtype, copy=False)


def view_as_standard_dtype(array: Any) -> Any:
    """Return a view of a NumPy or lazy `array` in a dtype that the coders accept.

    bfloat16 becomes float32, long double is rounded to double precision, and a compound dtype with a real and
    an imaginary field becomes complex.
    """
    if array.dtype.char == "G":
        return ConvertedArray(array, _checks.COMPLEX128, np.asarray)
    if component_names := _find_complex_fields(array.dtype):
        real_name, imaginary_name = component_names
        dtype = _checks.get_working_dtype(
            np.result_type(array.dtype[real_name], array.dtype[imaginary_name], np.complex64)
        )

        def combine_components(records: np.ndarray) -> np.ndarray:
            complex_values = np.empty(records.shape, dtype)
            complex_values.real, complex_values.imag = records[real_name], records[imaginary_name]
            return complex_values

        return ConvertedArray(array, dtype, combine_components)
    if array.dtype.char == "g":
        return ConvertedArray(array, _checks.FLOAT64, np.asarray)
    if _checks.is_bfloat16(array.dtype):
        return ConvertedArray(array, _checks.FLOAT32, _checks.convert_bfloat16)
    return array


def _find_complex_fields(dtype: np.dtype) -> tuple[str, str] | None:
    """Return the names of the real and the imaginary field of the compound `dtype`, or None."""
    if (
        dtype.names is None
        or len(dtype.names) != 2
        or any(dtype[name].kind not in "iuf" for name in dtype.names)
    ):
        return None
    field_names = {name.lower(): name for name in dtype.names}
    for real_name, imaginary_name in _COMPLEX_FIELD_NAMES:
        if field_names.keys() == {real_name, imaginary_name}:
            return field_names[real_name], field_names[imaginary_name]
    return None


def iter_flat_regions(shape: Sequence[int], start: int, stop: int) -> Iterator[Region]:
    """Yield, in order, the regions of `shape` that cover the flat C-order indices from `start` to `stop`."""
    inner_size = math.prod(shape[1:])
    while start < stop:
        outer_index, inner_start = divmod(start, inner_size)
        if inner_start == 0 and (outer_count := (stop - start) // inner_size):
            yield normalize_region([slice(outer_index, outer_index + outer_count)], shape)
            start += outer_count * inner_size
        else:
            inner_stop = min(inner_size, inner_start + stop - start)
            for inner_region in iter_flat_regions(shape[1:], inner_start, inner_stop):
                yield slice(outer_index, outer_index + 1), *inner_region
            start += inner_stop - inner_start


def write_raw_values(stream: Any, array: Any, dtype: np.dtype) -> None:
    """Write `array` to the binary `stream` as `dtype` in C order, one window at a time."""
    for window in iter_windows(array.shape, array.dtype.itemsize):
        stream.write(array[window].astype(dtype, copy=False).tobytes())


@contextlib.contextmanager
def allocate_scratch_array(shape: tuple[int, ...], dtype: np.dtype, directory: Path) -> Iterator[Any]:
    """Yield an uninitialized array, backed by an unlinked file in `directory` above `IN_MEMORY_BYTES`."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes <= IN_MEMORY_BYTES:
        yield np.empty(shape, dtype)
        return
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        # Allocate the disk blocks first: on a full disk, a write to the memory map would raise SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, n_bytes)
        else:
            file.writelines(bytes(span.stop - span.start) for span in make_slices(n_bytes, _WINDOW_BYTES))
            file.flush()
        yield MappedArray(file, 0, shape, dtype)
