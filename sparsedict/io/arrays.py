"""Locating and reading an array in an HDF5, netCDF, MATLAB, .npy, .npz or safetensors file."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import h5py
import numpy as np
import scipy.sparse

from .._files import StrPath, get_file_signature
from . import hdf5_arrays, matlab, netcdf3, numpy_files, safetensors_files
from .errors import check_read_memory, translate_read_errors
from .hdf5 import HDF5_SUFFIXES, open_hdf5
from .hdf5_sources import find_source_files
from .lazy import Region, normalize_region, view_as_standard_dtype
from .safetensors_files import SAFETENSORS_SUFFIX
from .series import Series

type ArrayFormat = Literal["npy", "npz", "mat", "netcdf3", "hdf5", "safetensors"]

WRITABLE_ARRAY_SUFFIXES = (*HDF5_SUFFIXES, ".nc", ".npy", ".npz", ".mat")
ARRAY_SUFFIXES = (*WRITABLE_ARRAY_SUFFIXES, ".h5ad", ".nc4", ".cdf", SAFETENSORS_SUFFIX)
DATASET_OPTION = "--dataset NAME (dataset=)"
_MAX_ITEM_BYTES = 8
"""The size in bytes of float64 and int64, for estimating memory before the dtype is known."""
_load_lock = threading.Lock()


def is_array_file(path: Path) -> bool:
    """Return whether `path` has the extension of an array format, or is an HDF5 file."""
    return path.is_file() and (path.suffix.lower() in ARRAY_SUFFIXES or h5py.is_hdf5(path))


def _detect_format(path: Path) -> ArrayFormat:
    match path.suffix.lower():
        case ".npy":
            return "npy"
        case ".npz":
            return "npz"
        case ".safetensors":
            return "safetensors"
        case ".mat" if not h5py.is_hdf5(path):
            return "mat"
        case ".nc" | ".cdf" if not h5py.is_hdf5(path):
            return "netcdf3"
    return "hdf5"


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """A picklable reference to an array in a file. It keeps no file open, so any process can read it.

    Attributes
    ----------
    files : tuple of Path
        Every file that a read opens, including the targets of external links and virtual datasets.
    has_missing : bool
        Whether values that the file marks as missing are read as NaN.
    """

    path: Path
    format: ArrayFormat
    dataset: str | None = None
    shape: tuple[int, ...] = ()
    dtype: np.dtype = dataclasses.field(default_factory=lambda: np.dtype(np.float64))
    files: tuple[Path, ...] = ()
    has_missing: bool = False

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        dataset: str | None = None,
        option_name: str = DATASET_OPTION,
        *,
        allow_complex: bool = False,
    ) -> Self:
        """Return the array `dataset` of `path`, or the file's only candidate array if `dataset` is None.

        Error messages name `option_name` as the option that selects an array.
        Raise ValueError for a complex array unless `allow_complex` is True.
        """
        path = Path(path)
        file_format = _detect_format(path)
        source_paths, has_missing = [path], file_format == "netcdf3"
        if file_format == "hdf5":
            dataset, source_paths, has_missing = _find_hdf5_array(path, dataset, option_name)
        elif file_format == "netcdf3":
            dataset = _select_array(path, dataset, option_name, *netcdf3.list_arrays(path))
        elif file_format == "mat":
            dataset = _select_array(path, dataset, option_name, matlab.list_arrays(path))
        elif file_format == "safetensors":
            dataset = _select_array(path, dataset, option_name, safetensors_files.list_tensors(path))
        elif file_format == "npz" and (array_shapes := numpy_files.list_npz_arrays(path)) is not None:
            dataset = _select_array(path, dataset, option_name, array_shapes)
            check_read_memory(_MAX_ITEM_BYTES * math.prod(array_shapes[dataset]), f"{path}:{dataset}")
        elif dataset is not None:
            raise ValueError(f"dataset is {dataset!r}, but {path} contains a single array without a name")
        stored_array = cls(path, file_format, dataset, files=tuple(source_paths), has_missing=has_missing)
        with stored_array.open_values() as stored_values:
            shape, dtype = tuple(map(int, stored_values.shape or ())), np.dtype(stored_values.dtype)
        if dtype.kind not in ("biufc" if allow_complex else "biuf") or not shape or 0 in shape:
            number_kind = "real or complex" if allow_complex else "real"
            raise ValueError(
                f"{stored_array} is not an array of {number_kind} numbers: it is {dtype} of shape {shape}"
            )
        return dataclasses.replace(stored_array, shape=shape, dtype=dtype.newbyteorder("="))

    def __str__(self) -> str:
        return f"{self.path}:{self.dataset}" if self.dataset else str(self.path)

    @property
    def axes(self) -> str:
        """The axis letters that the file declares, for example by its dimension names, or ""."""
        return str(self._read_metadata().get("declared_axes", ""))

    def to_absolute(self) -> Self:
        """Return a copy with an absolute path. Symlinks are preserved, for relative HDF5 source paths."""
        return dataclasses.replace(self, path=self.path.absolute())

    @contextlib.contextmanager
    def open_values(self) -> Iterator[Any]:
        """Yield the values as a NumPy or lazy array, valid within the context. bfloat16 becomes float32."""
        with self._open_stored_values() as stored_values:
            yield view_as_standard_dtype(stored_values)

    @contextlib.contextmanager
    def _open_stored_values(self) -> Iterator[Any]:
        if self.format == "npy":
            yield numpy_files.open_npy(self.path)
        elif self.format == "safetensors":
            yield safetensors_files.open_tensor(self.path, self.dataset or "")
        elif self.format == "netcdf3":
            yield netcdf3.open_array(self.path, self.dataset or "")
        elif self.format != "hdf5":
            yield self._get_cached_array()
        else:
            with open_hdf5(self.path) as file:
                with translate_read_errors(self.path):
                    stored_values = hdf5_arrays.open_array(file[self.dataset])
                is_csc = isinstance(stored_values, hdf5_arrays.SparseGroup) and not stored_values.is_csr
                yield self._get_cached_array() if is_csc else stored_values

    def __getitem__(self, region: Region) -> np.ndarray:
        with self.open_values() as stored_values, translate_read_errors(self.path):
            return np.asarray(stored_values[normalize_region(region, self.shape)], self.dtype)

    def as_series(self, axes: str) -> Series:
        """Return the array as a series with the axis letters `axes`."""
        metadata = self._read_metadata() | {"array": self.format}
        if self.has_missing:
            metadata["nodata"] = math.nan
        if self.dataset:
            metadata["variable"] = self.dataset.lstrip("/")
        return Series(self, "N" * len(self.shape), metadata).relabel_axes(axes, str(self))

    def _read_metadata(self) -> dict[str, Any]:
        if self.dataset is None or self.format == "safetensors":
            return {}
        if self.format == "npz":
            return numpy_files.read_npz_metadata(self.path, self.dataset, len(self.shape))
        if self.format == "mat":
            return matlab.read_array_metadata(self.path, self.dataset, len(self.shape))
        if self.format == "netcdf3":
            return netcdf3.read_array_metadata(self.path, self.dataset)
        with open_hdf5(self.path) as file, translate_read_errors(self.path, "HDF5"):
            return hdf5_arrays.read_array_metadata(file, self.dataset)

    def _get_cached_array(self) -> Any:
        file_signature = tuple(get_file_signature(self.path))
        with _load_lock:
            return _load_array(self.path.absolute(), self.format, self.dataset, file_signature)


@dataclasses.dataclass(frozen=True)
class _DenseView:
    """A sparse matrix whose slices are dense."""

    matrix: scipy.sparse.csr_array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.matrix.dtype)

    def __getitem__(self, region: Region) -> np.ndarray:
        return np.asarray(self.matrix[region].toarray())


@functools.lru_cache(maxsize=2)
def _load_array(
    path: Path, file_format: ArrayFormat, name: str | None, file_signature: tuple[int, ...]
) -> Any:
    """Load an array that cannot be read by rows. `file_signature` is only a cache key."""
    if file_format == "hdf5":
        with open_hdf5(path) as file, translate_read_errors(path):
            loaded_array = hdf5_arrays.open_array(file[name]).load_matrix()
    elif file_format == "mat":
        loaded_array = matlab.load_variable(path, name or "")
    else:
        loaded_array = numpy_files.load_npz_array(path, name)
    if not scipy.sparse.issparse(loaded_array):
        return loaded_array
    check_read_memory(_MAX_ITEM_BYTES * loaded_array.shape[0], f"the row index of {path}")
    with translate_read_errors(path):
        if loaded_array.format in ("csr", "csc"):
            loaded_array.check_format()
        return _DenseView(scipy.sparse.csr_array(loaded_array))


@contextlib.contextmanager
def array_cache_scope() -> Iterator[None]:
    """Clear the cache of fully loaded arrays on exit."""
    try:
        yield
    finally:
        _load_array.cache_clear()


def _find_hdf5_array(path: Path, name: str | None, option_name: str) -> tuple[str, list[Path], bool]:
    """Return the name of the selected array, the files that it reads, and whether it is packed."""
    with open_hdf5(path) as file:
        with translate_read_errors(path):
            array_shapes, coordinate_names = hdf5_arrays.list_arrays(file)
        if name is None and hdf5_arrays.is_anndata(file):
            name = "X"
        if name is None or file.get(name, getlink=True) is None:
            name = _select_array(path, name, option_name, array_shapes, coordinate_names)
        source_paths = list(dict.fromkeys(find_source_files(path, name)))
        with translate_read_errors(path):
            is_array = hdf5_arrays.open_array(file[name]) is not None
        if not is_array:
            _select_array(
                path, name, option_name, array_shapes
            )  # Raises a ValueError that lists the array names.
        return name, source_paths, hdf5_arrays.is_packed(file[name])


def _select_array(
    path: Path,
    name: str | None,
    option_name: str,
    array_shapes: dict[str, tuple[int, ...]],
    coordinate_names: Collection[str] = (),
) -> str:
    """Return `name` if it is in `array_shapes`. If `name` is None, select the only matrix or vector."""
    auxiliary_names = {*coordinate_names, *(f"{array_name}_spacing" for array_name in array_shapes)}

    def rank_candidate(array_name: str) -> tuple[bool, int]:
        # MATLAB stores scalars and vectors as matrices. An empty shape denotes a broken link.
        ndim = sum(length > 1 for length in array_shapes[array_name]) if array_shapes[array_name] else 2
        return array_name not in auxiliary_names, min(2, ndim)

    if not array_shapes:
        raise ValueError(f"{path} has no array of numbers")
    best_rank = max(map(rank_candidate, array_shapes))
    candidate_names = [array_name for array_name in array_shapes if rank_candidate(array_name) == best_rank]
    if name is None and len(candidate_names) == 1:
        return candidate_names[0]
    if name is not None and name in array_shapes:
        return name
    array_listing = ", ".join(
        f"{array_name} {array_shapes[array_name]}"
        for array_name in (candidate_names if name is None else array_shapes)
    )
    if name is None:
        raise ValueError(
            f"{path} has {len(candidate_names)} arrays; choose with {option_name}: {array_listing}"
        )
    raise ValueError(f"{path} has no dataset {name!r}; choose with {option_name}: {array_listing}")
