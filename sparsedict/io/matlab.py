"""MATLAB files up to version 7, through `scipy.io`. Version 7.3 is HDF5."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from .._files import write_atomically
from .errors import translate_read_errors
from .lazy import count_bytes, load_array, reverse_axes
from .series import Series
from .variables import AXIS_FIELDS, DEFAULT_VARIABLE_NAME, make_axis_fields, read_axis_fields

_NUMERIC_CLASS_PREFIXES = ("double", "single", "int", "uint", "logical", "sparse")
MAX_VARIABLE_BYTES = 2**31
"""The maximum size in bytes of a variable in a MATLAB version 5 file."""
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}")


def list_arrays(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the numeric variables in `path` by name."""
    from scipy.io import whosmat

    with translate_read_errors(path, "a MATLAB file"):
        variable_descriptions = whosmat(path)
    return {
        name: shape
        for name, shape, class_name in variable_descriptions
        if class_name.startswith(_NUMERIC_CLASS_PREFIXES)
    }


def _load_variables(path: Path, variable_names: list[str], **loadmat_options: Any) -> Any:
    from scipy.io import loadmat

    with translate_read_errors(path, "a MATLAB file"):
        return loadmat(path, variable_names=variable_names, spmatrix=False, **loadmat_options)


def load_variable(path: Path, name: str) -> Any:
    """Return the dense or sparse variable `name`, in the dtype of its MATLAB class."""
    variable_value = _load_variables(path, [name])[name]
    # MATLAB stores integer-valued arrays of any class in the smallest integer type.
    if isinstance(variable_value, np.ndarray) and variable_value.dtype.kind in "iu":
        variable_value = _load_variables(path, [name], mat_dtype=True)[name]
    return variable_value


def read_array_metadata(path: Path, name: str, ndim: int) -> dict[str, Any]:
    """Return the axes and spacing that are stored with the variable `name`."""
    variable_names_by_field = {field: f"{name}_{field}" for field in AXIS_FIELDS}
    variables = _load_variables(path, list(variable_names_by_field.values()))
    return read_axis_fields(
        {field: variables[key] for field, key in variable_names_by_field.items() if key in variables}, ndim
    )


def _get_variable_name(series: Series) -> str:
    return PurePosixPath(series.metadata.get("variable", DEFAULT_VARIABLE_NAME)).name


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series[0]` that a version 5 file cannot store, or return None."""
    (series,) = all_series
    if not _IDENTIFIER_PATTERN.fullmatch(name := _get_variable_name(series)):
        return f"the variable name {name!r}"
    return "a variable of 2 GiB or more" if count_bytes(series.data) >= MAX_VARIABLE_BYTES else None


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as a version 5 file."""
    (series,) = all_series
    if series.metadata.get("is_matlab_v73"):  # HDF5 reversed the axes; restore MATLAB's order.
        series = Series(reverse_axes(series.data), series.axes[::-1], series.metadata)
    elif len(series.shape) == 1:  # MATLAB has no 1-D arrays.
        series = series.reorder_axes("N" + series.axes)
    name = _get_variable_name(series)
    variables = {f"{name}_{field}": field_value for field, field_value in make_axis_fields(series).items()}
    write_variables(path, {name: load_array(series.data)} | variables, overwrite=overwrite)


def write_variables(path: Path, variables: dict[str, Any], *, overwrite: bool) -> None:
    """Write `variables`, keyed by name, as a version 5 file."""
    from scipy.io import savemat

    with write_atomically(path, overwrite=overwrite) as temporary_path, open(temporary_path, "wb") as stream:
        savemat(stream, variables)
