"""NumPy's .npy and .npz files, and SciPy's sparse .npz."""

import io
import logging
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .. import _checks
from .._files import write_atomically
from .errors import InvalidContentError, translate_read_errors
from .lazy import MappedArray, reverse_axes, write_raw_values
from .series import Series
from .spacing import format_spacing, get_spacing
from .variables import AXIS_FIELDS, DEFAULT_VARIABLE_NAME, make_axis_fields, read_axis_fields

_logger = logging.getLogger("sparsedict")


def _read_header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the Fortran-order flag and the dtype of the .npy content in `stream`."""
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(stream)
    if min(shape, default=0) < 0:
        raise InvalidContentError(f"its header declares the shape {shape}")
    return shape, is_fortran_order, dtype


def open_npy(path: Path) -> Any:
    """Return the array in the .npy file `path` as a lazy array."""
    with open(path, "rb") as stream, translate_read_errors(path, "a .npy file"):
        shape, is_fortran_order, dtype = _read_header(stream)
        if dtype.hasobject:
            raise InvalidContentError("it contains pickled objects, not numbers")
        if is_fortran_order:
            return reverse_axes(MappedArray(path, stream.tell(), shape[::-1], dtype))
        return MappedArray(path, stream.tell(), shape, dtype)


def list_npz_arrays(path: Path) -> dict[str, tuple[int, ...]] | None:
    """Return the shapes of the numeric arrays in `path` by name, or None for a SciPy sparse matrix."""
    array_shapes = {}
    with translate_read_errors(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        if {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            return None
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            with archive.open(member) as stream:
                shape, _, dtype = _read_header(stream)
            if shape and (dtype.kind in "biufc" or _checks.is_bfloat16(dtype)):
                if math.prod(shape) * dtype.itemsize > member.file_size:
                    raise InvalidContentError(
                        f"{member.filename} is truncated: it declares the shape {shape}"
                    )
                array_shapes[member.filename.removesuffix(".npy")] = shape
    return array_shapes


def load_npz_array(path: Path, name: str | None) -> Any:
    """Return the array `name` of `path`, or its sparse matrix if `name` is None."""
    with translate_read_errors(path, "a .npz file"), np.load(path) as archive:
        return scipy.sparse.load_npz(path) if name is None else archive[name]


def read_npz_metadata(path: Path, name: str, ndim: int) -> dict[str, Any]:
    """Return the axes and spacing that are stored with the array `name`."""
    with translate_read_errors(path, "a .npz file"), np.load(path) as archive:
        array_names_by_field = {field: f"{name}_{field}" for field in AXIS_FIELDS}
        return read_axis_fields(
            {field: archive[key] for field, key in array_names_by_field.items() if key in archive}, ndim
        )


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the voxel spacing of a volume, which a .npy file cannot store, or return None."""
    (series,) = all_series
    if suffix == ".npy" and series.ndim == 3 and not get_spacing(series).keys().isdisjoint("XYZ"):
        return f"the spacing {format_spacing(series)}"
    return None


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as .npy or .npz, with its axes in their existing order."""
    (series,) = all_series
    with write_atomically(path, overwrite=overwrite) as temporary_path, open(temporary_path, "wb") as stream:
        if suffix == ".npy":
            if spacing := format_spacing(series):
                _logger.warning(
                    "%s stores only values; its axes are %s, with spacing %s", path, series.axes, spacing
                )
            _write_npy(stream, series)
            return
        name = series.metadata.get("variable", DEFAULT_VARIABLE_NAME)
        with zipfile.ZipFile(stream, "w") as archive:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, series)
            for field, field_value in make_axis_fields(series).items():
                np.save(buffer := io.BytesIO(), field_value)
                archive.writestr(zipfile.ZipInfo(f"{name}_{field}.npy"), buffer.getvalue())


def _write_npy(stream: Any, series: Series) -> None:
    header = {"descr": series.dtype.str, "fortran_order": False, "shape": series.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    write_raw_values(stream, series.data, series.dtype)
