"""Opening and creating HDF5 files, in the sparsedict format and in third-party formats."""

import contextlib
import errno
import math
import os
import re
from collections.abc import Iterator

import h5py

from .._files import StrPath, write_atomically
from ..exceptions import FileFormatError
from .errors import MAX_COMPRESSION_RATIO

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_LOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, 524)  # 524 is ENOTSUPP.
_MAX_UNALLOCATED_BYTES = 1 << 20
"""A dataset up to this size is read even if it has no allocated storage, because the cost is negligible."""


@contextlib.contextmanager
def create_hdf5(path: StrPath, *, overwrite: bool) -> Iterator[h5py.File]:
    """Yield an empty HDF5 file that is published atomically as `path` on success."""
    with write_atomically(path, overwrite=overwrite) as temporary_path, _translate_write_errors(path):
        # The 1.10 format has metadata checksums. With a chunk cache, HDF5 would crash on a full disk.
        file = h5py.File(temporary_path, "x", libver=("v110", "v110"), rdcc_nbytes=0, locking=False)
        try:
            yield file
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()
            raise
        file.close()


@contextlib.contextmanager
def _translate_write_errors(path: StrPath) -> Iterator[None]:
    """Raise OSError for a system error, whose errno HDF5 reports only in the text of an exception."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        if not (errno_match := re.search(r"errno = (\d+)", str(error))):
            raise
        raise OSError(int(errno_match[1]), os.strerror(int(errno_match[1])), os.fspath(path)) from error


@contextlib.contextmanager
def open_hdf5(path: StrPath) -> Iterator[h5py.File]:
    """Open the HDF5 file `path` for reading."""
    open(path, "rb").close()  # Raises a precise OSError for a missing or unreadable file.
    if not h5py.is_hdf5(path):
        raise FileFormatError(f"{os.fspath(path)} is not an HDF5 file")
    try:
        file = _open_with_optional_lock(path)
    except OSError as error:
        if error.errno == errno.EAGAIN or "already open for write" in str(error):
            raise OSError(
                f"{os.fspath(path)} is open for writing in another program, or that program did not close it"
            ) from error
        raise FileFormatError(f"{os.fspath(path)} is truncated or damaged") from error
    with file:
        yield file


def _open_with_optional_lock(path: StrPath) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        # HDF5 also fails to lock a file that this process has open without a lock.
        if error.errno not in _LOCK_UNSUPPORTED_ERRNOS and "flag values don't match" not in str(error):
            raise
        return h5py.File(path, "r", locking=False)


def check_declared_size(dataset: h5py.Dataset, max_unallocated_bytes: int = _MAX_UNALLOCATED_BYTES) -> None:
    """Raise FileFormatError if `dataset` exceeds `MAX_COMPRESSION_RATIO` times its storage size.

    An excess of up to `max_unallocated_bytes` is allowed.
    """
    if dataset.nbytes > MAX_COMPRESSION_RATIO * dataset.id.get_storage_size() + max_unallocated_bytes:
        raise FileFormatError(
            f"{dataset.file.filename}: {dataset.name} declares {dataset.nbytes:,} bytes, far more than the "
            "file stores"
        )


def has_all_chunks(dataset: h5py.Dataset) -> bool:
    """Return whether `dataset` is chunked and each of its chunks has been written."""
    if dataset.chunks is None:
        return False
    chunk_counts = (
        -(-length // chunk_length) for length, chunk_length in zip(dataset.shape, dataset.chunks, strict=True)
    )
    return bool(dataset.id.get_num_chunks() >= math.prod(chunk_counts))
