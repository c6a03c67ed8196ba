"""Reading and writing checksummed datasets, and attributes."""

import math
from typing import Any

import h5py
import numpy as np

from ..io.errors import InvalidContentError, check_read_memory
from ..io.hdf5 import check_declared_size

_CHUNK_BYTES = 1 << 18
"""The maximum chunk size. Checksums are per chunk, so reading one row reads a whole chunk."""
_GROWING_CHUNK_DIVISOR = 16
"""The ratio of `_CHUNK_BYTES` to the minimum chunk size of a dataset to which rows may be appended."""


def get_checked_dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """Return the dataset `name` of `group`, after checking that it is neither virtual nor external."""
    dataset = group[name]
    if (
        not isinstance(dataset, h5py.Dataset)
        or dataset.is_virtual
        or dataset.external
        or dataset.dtype.kind not in "iufcS"
    ):
        raise InvalidContentError(
            f"{dataset.name} is not a dataset of numbers or strings stored in this file"
        )
    check_declared_size(dataset)
    return dataset


def read_dataset(group: h5py.Group, name: str, row_slice: slice = slice(None)) -> np.ndarray:
    """Return `row_slice` of the dataset `name`, after validating the dataset and the available memory."""
    dataset = get_checked_dataset(group, name)
    row_fraction = len(range(*row_slice.indices(len(dataset)))) / max(len(dataset), 1)
    check_read_memory(int(dataset.nbytes * row_fraction), f"{group.file.filename}: {dataset.name}")
    stored_rows: np.ndarray = dataset[row_slice]
    return stored_rows


def _get_rows_per_chunk(rows: np.ndarray) -> int:
    return max(1, _CHUNK_BYTES // (rows.itemsize * math.prod(rows.shape[1:])))


def append_rows(
    group: h5py.Group, name: str, new_rows: np.ndarray, *, final: bool = False, **dataset_options: Any
) -> None:
    """Append `new_rows` to the checksummed dataset `name`, creating it with `dataset_options` on first use.

    With `final`, a new dataset's chunks reserve no space for further rows.
    """
    if name not in group:
        row_shape, max_rows = new_rows.shape[1:], _get_rows_per_chunk(new_rows)
        min_rows = 1 if final else max(max_rows // _GROWING_CHUNK_DIVISOR, 1)
        chunk_shape = (min(max(len(new_rows), min_rows), max_rows), *row_shape)
        group.create_dataset(
            name,
            data=new_rows,
            maxshape=(None, *row_shape),
            chunks=chunk_shape,
            fletcher32=True,
            **dataset_options,
        )
    elif len(new_rows):
        dataset = group[name]
        dataset.resize(len(dataset) + len(new_rows), axis=0)
        dataset[-len(new_rows) :] = new_rows


class BufferedAppender:
    """Appends to a dataset in whole chunks, because HDF5 reads and rewrites a partially filled chunk.

    The dataset has the widest dtype that was appended.
    """

    def __init__(self, group: h5py.Group, name: str) -> None:
        self._group = group
        self._name = name
        self._buffer: list[np.ndarray] = []
        self._n_buffered = 0
        self._dtype: np.dtype | None = None

    def add_rows(self, new_rows: np.ndarray) -> None:
        """Append `new_rows`, which the caller must not modify afterwards."""
        self._buffer.append(new_rows)
        self._n_buffered += len(new_rows)
        if self._n_buffered >= (rows_per_chunk := _get_rows_per_chunk(new_rows)):
            self._write_rows(self._n_buffered - self._n_buffered % rows_per_chunk)

    def flush_rows(self) -> None:
        """Write the rows that remain in the buffer."""
        if self._buffer:
            self._write_rows(self._n_buffered)

    def _write_rows(self, n_rows: int) -> None:
        buffered_rows = self._buffer[0] if len(self._buffer) == 1 else np.concatenate(self._buffer)
        if self._dtype is None:
            self._dtype = buffered_rows.dtype
        elif not np.can_cast(buffered_rows.dtype, self._dtype):
            self._dtype = np.result_type(buffered_rows.dtype, self._dtype)
            self._convert_dataset(self._dtype)
        append_rows(self._group, self._name, buffered_rows[:n_rows], final=True)
        self._n_buffered -= n_rows
        self._buffer = [buffered_rows[n_rows:].copy()] if self._n_buffered else []

    def _convert_dataset(self, dtype: np.dtype) -> None:
        """Replace the dataset by a copy in `dtype`, one chunk at a time."""
        dataset = self._group[self._name]
        del self._group[self._name]  # The unlinked data remains readable while `dataset` is open.
        for start in range(0, len(dataset), dataset.chunks[0]):
            chunk = dataset[start : start + dataset.chunks[0]]
            append_rows(self._group, self._name, chunk.astype(dtype), final=True)


def read_attributes(group: h5py.Group) -> dict[str, Any]:
    """Return the attributes of `group` as Python values."""
    return {
        name: attribute_value.tolist()
        if isinstance(attribute_value, np.generic | np.ndarray)
        else attribute_value
        for name, attribute_value in group.attrs.items()
    }


def write_attributes(group: h5py.Group, attributes: dict[str, Any]) -> None:
    """Set `attributes` on `group`, omitting None.

    Booleans are stored as 0 or 1, because not every language reads HDF5 enumerations.
    """
    max_int64 = np.iinfo(np.int64).max
    for name, attribute_value in attributes.items():
        if attribute_value is not None:
            # Only limits such as `n_nonzero` can exceed 64 bits, and clamping them has no effect.
            group.attrs[name] = (
                min(int(attribute_value), max_int64) if isinstance(attribute_value, int) else attribute_value
            )
