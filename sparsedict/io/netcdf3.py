"""netCDF-3 files, through `scipy.io.netcdf_file`. netCDF-4 is HDF5."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._files import write_atomically
from .errors import InvalidContentError, translate_read_errors
from .lazy import Region, iter_windows
from .packing import Packing, decode_text
from .variables import Variable, decode_attributes, encode_attributes, read_metadata

MAX_VARIABLE_BYTES = 2**31 - 4
"""The maximum size in bytes of a variable. SciPy writes the size as a signed 32-bit integer."""
_DEFAULT_FILL_VALUES = {
    "int16": -32767,
    "int32": -2147483647,
    "float32": 15 * 2.0**119,
    "float64": 15 * 2.0**119,
}
"""The netCDF library's sentinels for values that were never written."""


def _open_memory_mapped_file(path: Path) -> Any:
    """Return `path` as a memory-mapped `netcdf_file`. It is unmapped when no array references it."""
    from scipy.io import netcdf_file

    with open(path, "rb") as stream, translate_read_errors(path, "netCDF"):
        if (magic_bytes := stream.read(4)) == b"CDF\x05":
            raise InvalidContentError("CDF-5 is not supported; convert it with `nccopy -k nc4 OLD NEW`")
        if not magic_bytes.startswith(b"CDF"):
            raise InvalidContentError("it has neither a netCDF-3 nor an HDF5 signature")
        stream.seek(0)
        return netcdf_file(stream, mmap=True)


def _find_variable(file: Any, name: str) -> Variable | None:
    if (variable := file.variables.get(name)) is None:
        return None
    default_fill = _DEFAULT_FILL_VALUES.get(variable.data.dtype.name)
    # SciPy has no public API to enumerate attributes.
    return Variable(variable.data, variable.dimensions, dict(variable._attributes), default_fill)


@dataclasses.dataclass(frozen=True)
class _StoredVariable:
    """The stored values of a variable. Each read maps the file again, so that no pages stay resident."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, region: Region) -> np.ndarray:
        return np.array(_open_memory_mapped_file(self.path).variables[self.name].data[region], self.dtype)


def list_arrays(path: Path) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """Return the shapes of the numeric variables by name, and the names of the coordinate variables."""
    file = _open_memory_mapped_file(path)
    variables = file.variables.items()
    array_shapes = {
        name: variable.data.shape
        for name, variable in variables
        if variable.shape and variable.data.dtype.kind in "if"
    }
    referenced_names = (
        decode_text(getattr(variable, key, ""))
        for _, variable in variables
        for key in ("bounds", "coordinates")
    )
    return array_shapes, {*file.dimensions, *" ".join(referenced_names).split()}


def open_array(path: Path, name: str) -> Any:
    """Return the variable `name` as a lazy array of unpacked floats."""
    variable = _find_variable(_open_memory_mapped_file(path), name)
    assert variable is not None
    stored_variable = _StoredVariable(path, name, variable.data.shape, variable.data.dtype.newbyteorder("="))
    return Packing(stored_variable.dtype, variable.attributes, variable.default_fill).unpack_array(
        stored_variable
    )


def read_array_metadata(path: Path, name: str) -> dict[str, Any]:
    """Return the series metadata of the variable `name`."""
    file = _open_memory_mapped_file(path)
    variable = _find_variable(file, name)
    assert variable is not None
    metadata = read_metadata(variable, lambda other_name: _find_variable(file, other_name))
    metadata |= Packing(variable.data.dtype, variable.attributes, variable.default_fill).make_metadata()
    return metadata | {
        "is_netcdf": True,
        "group_attributes": {"/": encode_attributes(file._attributes)},
        "unlimited_dimensions": [
            dimension for dimension, length in file.dimensions.items() if length is None
        ],
    }


def write_variables(
    path: Path, variables: Mapping[str, Variable], metadata: Mapping[str, Any], *, overwrite: bool
) -> None:
    """Write `variables` with the global attributes in `metadata`. SciPy buffers the whole file."""
    from scipy.io import netcdf_file

    dimension_lengths = {
        dimension: length
        for variable in variables.values()
        for dimension, length in zip(variable.dimensions, variable.data.shape, strict=True)
    }
    # SciPy would write scalar variables after the records, which corrupts the file.
    has_scalars = not all(variable.dimensions for variable in variables.values())
    unlimited_dimensions = (
        []
        if has_scalars
        else [name for name in metadata["unlimited_dimensions"] if name in dimension_lengths]
    )
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        netcdf_file(temporary_path, "w", version=2) as file,
    ):
        file._attributes.update(_convert_attributes(decode_attributes(metadata["group_attributes"]["/"])))
        for dimension in dict.fromkeys([*unlimited_dimensions, *dimension_lengths]):
            file.createDimension(
                dimension, None if dimension in unlimited_dimensions else dimension_lengths[dimension]
            )
        for name, (variable_values, dimensions, attributes, _) in variables.items():
            output_variable = file.createVariable(name, variable_values.dtype, dimensions)
            output_variable._attributes.update(_convert_attributes(attributes))
            for window in iter_windows(variable_values.shape, variable_values.dtype.itemsize):
                output_variable[window] = variable_values[window]


def _convert_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `attributes` in the types that SciPy writes: bytes for text, and 1-D arrays for numbers."""
    attribute_arrays = {name: np.ravel(attribute_value) for name, attribute_value in attributes.items()}
    attribute_arrays = {
        name: np.strings.encode(array) if array.dtype.kind == "U" else array
        for name, array in attribute_arrays.items()
    }
    return {
        name: array.item() if array.dtype.kind == "S" else array for name, array in attribute_arrays.items()
    }
