"""Readers of selected rows from signals that need not fit in memory."""

import abc
import functools
import itertools
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _checks
from .._arrays import view_as_real
from .._parallel import make_slices, parallel_map, raise_if_cancelled
from ..problems.signals import Signals

_MAX_ELEMENTS_PER_READ = 1 << 20
"""Bounds the temporary memory of one read, including the pages that it maps."""
_MAX_READER_THREADS = 4
"""Each thread stores one block or one decoded file, so the thread count bounds the temporary memory."""
_SINGLE_FILE_DRIVERS = ("sec2", "windows")
"""The default HDF5 drivers, with which a path is sufficient to open a file again."""


class RowReader(abc.ABC):
    """A matrix with one signal per row, from which blocks of consecutive rows are read.

    Attributes
    ----------
    shape : tuple of int
        The number of signals, and the number of real values per signal.
    dtype : dtype
        The real dtype of the rows that `read_signals` returns.
    is_complex : bool
        Whether each feature is complex, and occupies two columns: its real and its imaginary part.
    max_blocks_per_read : int
        The preferred maximum number of separate row ranges per read, if each range has a high fixed cost.
    chunk_row_count : int
        The number of rows per storage chunk. A partial chunk has the read cost of a full chunk.
    is_picklable : bool
        Whether another process that shares the file system can unpickle the reader and read from it.
    """

    shape: tuple[int, int]
    dtype: np.dtype
    is_complex: bool = False
    max_blocks_per_read: int = sys.maxsize
    chunk_row_count: int = 1
    is_picklable: bool = False

    @property
    def signal_matrix_shape(self) -> tuple[int, int]:
        """The number of signals, and the number of real or complex features."""
        return self.shape[0], self.shape[1] // (2 if self.is_complex else 1)

    def read_rows(
        self, indices: np.ndarray, observed: np.ndarray | None = None, n_threads: int = 1
    ) -> np.ndarray:
        """Return the real or complex rows at the increasing `indices`.

        `observed` is a boolean mask that broadcasts to `signal_matrix_shape`. Raise ValueError if an
        observed value is not finite.
        """
        dtype = np.result_type(self.dtype, np.complex64) if self.is_complex else self.dtype
        rows = np.empty((len(indices), self.signal_matrix_shape[1]), dtype)
        max_slice_length = max(1, _MAX_ELEMENTS_PER_READ // self.shape[1])
        observed_mask = None if observed is None else np.broadcast_to(observed, self.signal_matrix_shape)

        def read_shard(shard: slice) -> None:
            row_slices, start = _find_consecutive_slices(indices[shard], max_slice_length), shard.start
            for block in self.iter_blocks(row_slices, observed_mask):
                raise_if_cancelled()
                rows[start : start + len(block)] = block
                start += len(block)

        shard_size = max(max_slice_length, -(-len(indices) // min(n_threads, _MAX_READER_THREADS)))
        parallel_map(read_shard, make_slices(len(indices), shard_size), n_threads)
        return rows

    def read_signals(
        self, indices: np.ndarray, observed: np.ndarray | None = None, n_threads: int = 1
    ) -> Signals:
        """Return the real view of the result of `read_rows`, with one mask entry per real value."""
        rows = view_as_real(self.read_rows(indices, observed, n_threads))
        if observed is None:
            return Signals(rows)
        observed_mask = np.ascontiguousarray(np.broadcast_to(observed, self.signal_matrix_shape)[indices])
        return Signals(rows, observed_mask.repeat(2, axis=1) if self.is_complex else observed_mask)

    def _set_shape_and_dtype(self, row_count: int, n_features: int, dtype: np.dtype) -> None:
        """Set `shape`, `dtype` and `is_complex` for signals of `n_features` values of `dtype`."""
        self.is_complex = dtype.kind == "c"
        self.shape = row_count, n_features * (2 if self.is_complex else 1)
        self.dtype = _checks.get_real_dtype(dtype) if self.is_complex else dtype.newbyteorder("=")

    @abc.abstractmethod
    def iter_blocks(self, row_slices: list[slice], observed: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield validated blocks whose concatenation is the rows of the increasing `row_slices`."""


class ArrayReader(RowReader):
    """Reads a sliceable `array` of shape (signal, feature) or (batch, token, feature).

    A memory map or an `h5py.Dataset` that is open read-only is pickled as a reference to its file.
    """

    def __init__(self, array: Any) -> None:
        if len(array.shape) not in (2, 3) or 0 in array.shape:
            raise ValueError(
                f"X must be 2-D with one signal per row, and non-empty, but has shape {tuple(array.shape)}"
            )
        self.array = array
        dtype = _checks.check_numeric_array(array[:0], "X").dtype
        self._set_shape_and_dtype(math.prod(array.shape[:-1]), array.shape[-1], dtype)
        self.chunk_row_count = count_chunk_rows(array, math.prod(array.shape[1:-1]))
        self._shared_mapping = _find_shared_mapping(array)
        self._reopen_array = _make_array_opener(array)
        self.is_picklable = self._reopen_array is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_reader, (self._reopen_array,)

    def iter_blocks(self, row_slices: list[slice], observed: np.ndarray | None) -> Iterator[np.ndarray]:
        for row_slice in row_slices:
            row_index = row_slice.start
            for region in self._iter_regions(row_slice):
                block = _checks.check_numeric_array(self.array[region], "X").reshape(-1, self.array.shape[-1])
                if observed is not None:
                    block = np.where(observed[row_index : row_index + len(block)], block, 0)
                _checks.check_finite_rows(block, "X", row_index)
                yield block
                row_index += len(block)
            if self._shared_mapping is not None:
                # Mapped pages count as resident memory. Their contents remain in the page cache.
                self._shared_mapping.madvise(mmap.MADV_DONTNEED)

    def _iter_regions(self, row_slice: slice) -> Iterator[Any]:
        """Yield the indices of `array` that cover the signals in `row_slice`, in order."""
        if len(self.array.shape) == 2:
            yield row_slice
            return
        token_count, start = self.array.shape[1], row_slice.start
        while start < row_slice.stop:
            sequence_index, token_index = divmod(start, token_count)
            if token_index == 0 and (sequence_count := (row_slice.stop - start) // token_count):
                yield slice(sequence_index, sequence_index + sequence_count)
                start += sequence_count * token_count
            else:
                token_stop = min(token_count, token_index + row_slice.stop - start)
                yield sequence_index, slice(token_index, token_stop)
                start += token_stop - token_index


def is_out_of_core(X: Any) -> bool:
    """Return whether `X` is a `RowReader`, a memory map, or a chunked array such as an `h5py.Dataset`."""
    if isinstance(X, RowReader):
        return True
    is_stored = _find_memory_map(X) is not None or hasattr(X, "chunks")
    return is_stored and len(X.shape or ()) > 1


def count_chunk_rows(array: Any, rows_per_item: int = 1) -> int:
    """Return the signals per storage chunk of `array`, whose first axis has `rows_per_item` per index."""
    chunk_shape = getattr(array, "chunks", None)
    return int(np.max(chunk_shape[0])) * rows_per_item if chunk_shape else 1


def _find_consecutive_slices(indices: np.ndarray, max_length: int) -> list[slice]:
    """Return the increasing `indices` as slices of consecutive indices, each of at most `max_length`."""
    run_boundaries = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [
        slice(int(indices[start]) + block.start, int(indices[start]) + block.stop)
        for start, stop in itertools.pairwise(run_boundaries)
        for block in make_slices(stop - start, max_length)
    ]


def _find_memory_map(array: Any) -> np.memmap | None:
    """Return the `np.memmap` that owns the data of `array`, or None if the data are not mapped."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _find_shared_mapping(array: Any) -> Any:
    """Return the `mmap.mmap` backing `array` if its pages can be released, and otherwise None.

    Releasing the pages of a copy-on-write mapping would discard its modifications. Windows has no `madvise`.
    """
    memory_map = _find_memory_map(array)
    if memory_map is None or memory_map.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    return memory_map.base


def _make_array_opener(array: Any) -> Callable[[], Any] | None:
    """Return a picklable function that opens `array` again, or None unless it is in a read-only file."""
    if (memory_map := _find_memory_map(array)) is not None:
        if memory_map.mode != "r" or memory_map.filename is None or not os.path.isfile(memory_map.filename):
            return None
        view_offset = array.ctypes.data - memory_map.ctypes.data
        view_layout = {"shape": array.shape, "dtype": array.dtype, "strides": array.strides}
        return functools.partial(
            _open_memory_map, memory_map.filename, memory_map.offset + view_offset, view_layout
        )
    file: Any = getattr(array, "file", None)
    if getattr(file, "mode", None) != "r" or file.driver not in _SINGLE_FILE_DRIVERS or array.name is None:
        return None
    return functools.partial(_open_dataset, type(file), os.path.abspath(file.filename), array.name)


def _open_memory_map(path: str, offset: int, view_layout: dict[str, Any]) -> np.ndarray:
    return np.ndarray(buffer=np.memmap(path, np.uint8, "r"), offset=offset, **view_layout)


def _open_dataset(file_class: Any, path: str, dataset_name: str) -> Any:
    return file_class(path, "r")[dataset_name]


def _reopen_reader(reopen_array: Callable[[], Any]) -> ArrayReader:
    return ArrayReader(reopen_array())
