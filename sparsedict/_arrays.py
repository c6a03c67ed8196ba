"""Array allocation and layout for the kernels."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE_BYTES = 64


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def make_aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros aligned to a cache line. A load that spans two cache lines has twice the latency."""
    return _allocate_aligned(np.zeros, shape, dtype)


def make_aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return an uninitialized array that is aligned to a cache line."""
    return _allocate_aligned(np.empty, shape, dtype)


def _allocate_aligned(
    allocate: Callable[..., np.ndarray], shape: int | tuple[int, ...], dtype: DTypeLike
) -> np.ndarray:
    shape = shape if isinstance(shape, tuple) else (shape,)
    byte_buffer = allocate(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, byte_buffer, -byte_buffer.ctypes.data % _CACHE_LINE_BYTES)


def as_contiguous(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return an aligned, C-contiguous ndarray, copying only if necessary."""
    array = np.asarray(array, dtype, "C")
    return array if array.flags.aligned else array.copy()


def as_readonly(array: np.ndarray) -> np.ndarray:
    """Return a read-only view of `array`. Numba compiles separately for writable and read-only arguments."""
    readonly_view = array.view()
    readonly_view.setflags(write=False)
    return readonly_view


def view_as_real(array: np.ndarray) -> np.ndarray:
    """Return a view of a complex `array` with real and imaginary parts interleaved along the last axis.

    The last axis must be contiguous. A real `array` is returned unchanged.
    """
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


@functools.cache
def make_empty_placeholder(ndim: int, dtype: DTypeLike) -> np.ndarray:
    """Return the empty array that represents an omitted optional kernel argument."""
    return as_readonly(np.empty((0,) * ndim, dtype))


def compute_safe_reciprocal(denominators: np.ndarray) -> np.ndarray:
    """Return 1/`denominators`, with 0 where `denominators` is 0."""
    return 1.0 / np.where(denominators > 0, denominators, np.inf)


def is_wide_integer(dtype: np.dtype) -> bool:
    """Return whether `dtype` is an integer type whose values float64 cannot all represent."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def subtract_before_rounding(array: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return ``array - offsets`` as floats. The operands are floats, or share a 64-bit integer dtype."""
    if not is_wide_integer(array.dtype):
        return array - offsets
    # The subtraction may wrap around, but uint64 can represent every absolute difference.
    absolute_differences = (
        (np.maximum(array, offsets) - np.minimum(array, offsets)).astype(np.uint64).astype(np.float64)
    )
    return np.negative(absolute_differences, out=absolute_differences, where=array < offsets)
