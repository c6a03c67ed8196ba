"""Writing a series as a variable of an HDF5 or netCDF file."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from . import netcdf3
from .hdf5 import create_hdf5
from .hdf5_arrays import DIMENSION_ONLY_NAME
from .lazy import count_bytes, iter_windows
from .series import Series
from .variables import DEFAULT_VARIABLE_NAME, Variable, decode_attributes, make_output_variables


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series[0]` that an HDF5 or netCDF file cannot store, or return None."""
    dtype = all_series[0].dtype
    return f"{dtype} values" if suffix == ".nc" and dtype.name in ("bool", "float16") else None


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as HDF5 or netCDF.

    A .nc file is netCDF-3 if the input is netCDF-3 and fits its size limit, and otherwise netCDF-4.
    """
    (series,), is_netcdf = all_series, suffix == ".nc"
    variables = make_output_variables(series, is_netcdf=is_netcdf)
    name, variable = next(iter(variables.items()))
    is_netcdf3 = is_netcdf and series.metadata.get("array") == "netcdf3"
    if is_netcdf3 and count_bytes(variable.data) <= netcdf3.MAX_VARIABLE_BYTES:
        netcdf3.write_variables(path, variables, series.metadata, overwrite=overwrite)
        return
    with create_hdf5(path, overwrite=overwrite) as file:
        group = file.require_group(str(PurePosixPath("/", name).parent))
        datasets = {
            variable_name: _write_dataset(group, PurePosixPath(variable_name).name, output_variable)
            for variable_name, output_variable in variables.items()
        }
        for variable_name, output_variable in variables.items():
            _attach_dimensions(datasets[variable_name], output_variable.dimensions, is_netcdf=is_netcdf)
        for group_name, attributes in series.metadata.get("group_attributes", {}).items():
            _write_attributes(file[group_name], decode_attributes(attributes))
        if not is_netcdf:
            file.attrs.pop("_NCProperties", None)
            if DEFAULT_VARIABLE_NAME not in file:  # The documented name of every HDF5 output.
                file[DEFAULT_VARIABLE_NAME] = h5py.SoftLink(datasets[name].name)


def _write_dataset(group: h5py.Group, name: str, variable: Variable) -> h5py.Dataset:
    variable_values = variable.data
    storage_options: dict[str, Any] = {"chunks": True, "fletcher32": True} if variable_values.shape else {}
    dataset = group.create_dataset(
        name, variable_values.shape, variable_values.dtype, fillvalue=variable.default_fill, **storage_options
    )
    for window in iter_windows(variable_values.shape, variable_values.dtype.itemsize):
        dataset[window] = variable_values[window]
    _write_attributes(dataset, variable.attributes)
    return dataset


def _write_attributes(hdf5_object: Any, attributes: Mapping[str, Any]) -> None:
    for name, attribute_value in attributes.items():
        # h5py reads bytes that are not UTF-8 as surrogates, but can write them only as bytes.
        is_binary = (
            isinstance(attribute_value, str)
            and attribute_value.encode(errors="ignore").decode() != attribute_value
        )
        hdf5_object.attrs[name] = (
            np.bytes_(attribute_value.encode(errors="surrogateescape")) if is_binary else attribute_value
        )


def _attach_dimensions(dataset: h5py.Dataset, dimensions: Sequence[str], *, is_netcdf: bool) -> None:
    """Attach the coordinate variable of each dimension as its scale. netCDF-4 requires every scale."""
    group, dataset_name = dataset.parent, PurePosixPath(dataset.name).name
    for axis, name in enumerate(dimensions):
        length = dataset.shape[axis]
        if not name or name == dataset_name:
            continue
        if is_netcdf and name not in group:
            group.create_dataset(name, (length,), "f4").make_scale(f"{DIMENSION_ONLY_NAME}{length:10}")
        if name in group and group[name].shape == (length,):
            if not group[name].is_scale:
                group[name].make_scale(name)
            dataset.dims[axis].attach_scale(group[name])
        if not is_netcdf:
            dataset.dims[axis].label = name
