"""The data model that netCDF and HDF5 share: variables with named dimensions and attributes.

`read_metadata` converts a variable to series metadata, and `make_output_variables` is the inverse.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .packing import PACKING_ATTRIBUTES, Packing, decode_text
from .previews import has_embedded_image
from .series import Series, is_valid_axes
from .spacing import get_spacing, make_step

DEFAULT_VARIABLE_NAME = "signals"
_DIMENSION_NAMES = {
    "T": ("time", "t", "valid_time"),
    "Z": ("z", "depth", "lev", "level", "plev", "altitude"),
    "Y": ("y", "lat", "latitude"),
    "X": ("x", "lon", "longitude"),
    "C": ("channel", "channels", "c", "band", "bands", "wavelength"),
    "N": ("item", "n", "member"),
}
"""The conventional dimension names of each axis letter. Outputs use the first name of each tuple."""
_AXIS_LETTERS = {
    name: letter for letter, coordinate_names in _DIMENSION_NAMES.items() for name in coordinate_names
}
_MAX_COORDINATE_VALUES = 1 << 22
"""The maximum size of a coordinate variable that is copied to the in-memory metadata of a codes file."""
_MAX_MATRIX_ATTRIBUTE_SIZE = 64
"""The maximum size of a multidimensional attribute: an affine transform is copied, a thumbnail is not."""
_SPACING_TOLERANCE = 1e-2
"""The relative tolerance for treating coordinate steps as equal, which covers float32 rounding error."""
AXIS_FIELDS = ("axes", "spacing", "spacing_units")
"""The field names that store axes and spacing in formats without native axis metadata."""


class Variable(NamedTuple):
    """An array with a name (or "") for each dimension. `default_fill` applies if it has no _FillValue."""

    data: Any
    dimensions: tuple[str, ...]
    attributes: dict[str, Any]
    default_fill: float | None = None


def _encode_array(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": array.tobytes()}


def _decode_array(encoded_array: Mapping[str, Any]) -> np.ndarray:
    return np.frombuffer(encoded_array["data"], encoded_array["dtype"]).reshape(encoded_array["shape"])


def encode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text and numeric `attributes` as metadata, omitting possible embedded images."""
    encoded_attributes: dict[str, Any] = {}
    for name, attribute_value in attributes.items():
        array = np.asarray(attribute_value)
        if array.dtype.kind in "UO" and all(isinstance(element, str) for element in array.flat):
            if not has_embedded_image(" ".join(array.flat)):
                encoded_attributes[name] = array.tolist()
        elif array.dtype.kind in "biufcS":
            is_image = array.ndim > 1 and array.size > _MAX_MATRIX_ATTRIBUTE_SIZE
            is_byte_string = array.dtype.kind == "S" or array.itemsize == 1
            if not is_image and not (is_byte_string and has_embedded_image(array.tobytes())):
                encoded_attributes[name] = _encode_array(array)
    return encoded_attributes


def decode_attributes(encoded_attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attribute values in `encoded_attributes`, a result of `encode_attributes`."""
    return {
        name: _decode_array(encoded_value) if isinstance(encoded_value, dict) else encoded_value
        for name, encoded_value in encoded_attributes.items()
    }


def read_axis_fields(axis_fields: Mapping[str, Any], ndim: int) -> dict[str, Any]:
    """Return the metadata from the `AXIS_FIELDS` in `axis_fields`.

    A field whose length differs from `ndim` is ignored.
    """
    metadata: dict[str, Any] = {}
    if len(axes := decode_text(axis_fields.get("axes", "")).upper()) == ndim and is_valid_axes(axes):
        metadata["declared_axes"] = axes
    steps = np.ravel(axis_fields.get("element_size_um", axis_fields.get("spacing", ()))).tolist()
    units = decode_text(axis_fields.get("spacing_units", "," * (ndim - 1))).split(",")
    if "element_size_um" in axis_fields:  # Fiji and ilastik store the steps of the trailing axes of ZYX.
        steps, units = ([None] * ndim + steps)[-ndim:], ["um"] * ndim
    if len(steps) == len(units) == ndim and any(spacing := list(map(make_step, steps, units, strict=True))):
        metadata["spacing"] = spacing
    return metadata


def make_axis_fields(series: Series) -> dict[str, Any]:
    """Return the `AXIS_FIELDS` of `series`. Axes that were only inferred from a shape are not recorded."""
    axis_fields: dict[str, Any] = {}
    if "array" not in series.metadata or "declared_axes" in series.metadata:
        axes = series.label_samples_as_channels().axes
        axis_fields["axes"] = "".join(letter if is_valid_axes(letter) else "N" for letter in axes)
    if steps := get_spacing(series, include_dpi=True):
        axis_fields["spacing"] = np.array(
            [steps[letter].value if letter in steps else np.nan for letter in series.axes]
        )
        axis_fields["spacing_units"] = ",".join(
            steps[letter].unit if letter in steps else "" for letter in series.axes
        )
    return axis_fields


def read_metadata(variable: Variable, find_variable: Callable[[str], Variable | None]) -> dict[str, Any]:
    """Return the attributes, dimensions, coordinates, axes and spacing of `variable` as series metadata.

    `find_variable` looks up another variable of the same file by name.
    """
    referenced_names = " ".join(
        decode_text(variable.attributes.get(key, "")) for key in ("coordinates", "grid_mapping")
    )
    coordinate_names = [*filter(None, variable.dimensions), *referenced_names.split()]
    coordinates = {name: coordinate for name in coordinate_names if (coordinate := find_variable(name))}
    for coordinate in list(coordinates.values()):
        bounds_name = decode_text(coordinate.attributes.get("bounds", ""))
        if bounds_name and (bounds_variable := find_variable(bounds_name)):
            coordinates[bounds_name] = bounds_variable
    metadata: dict[str, Any] = {
        "attributes": encode_attributes(variable.attributes),
        "dimensions": list(variable.dimensions),
        "coordinates": {
            name: {
                "values": _encode_array(coordinate.data[...]),
                "dimensions": list(coordinate.dimensions),
                "attributes": encode_attributes(coordinate.attributes),
            }
            for name, coordinate in coordinates.items()
            if coordinate.data.dtype.kind in "iufS" and coordinate.data.size <= _MAX_COORDINATE_VALUES
        },
    }
    axis_letters = [_infer_axis_letter(name, coordinates.get(name)) for name in variable.dimensions]
    axes = "".join(axis_letters)
    if all(axis_letters) and is_valid_axes(axes) and ("X" in axes) == ("Y" in axes) and set(axes) & set("XT"):
        metadata["declared_axes"] = axes
    if any(spacing := [_infer_step(coordinates.get(name)) for name in variable.dimensions]):
        metadata["spacing"] = spacing
    return metadata | read_axis_fields(variable.attributes, len(variable.dimensions))


def _infer_axis_letter(name: str, coordinate: Variable | None) -> str:
    axis_letter = decode_text(coordinate.attributes.get("axis", "")).upper() if coordinate else ""
    return axis_letter if axis_letter in tuple("XYZT") else _AXIS_LETTERS.get(name.lower(), "")


def _infer_step(coordinate: Variable | None) -> list[Any] | None:
    """Return the spacing entry of an evenly spaced `coordinate` variable, or None."""
    if coordinate is None or coordinate.data.dtype.kind not in "iuf" or coordinate.data.ndim != 1:
        return None
    coordinate_differences = np.diff(coordinate.data[:_MAX_COORDINATE_VALUES].astype(np.float64))
    if not len(coordinate_differences) or not np.allclose(
        coordinate_differences, coordinate_differences.mean(), rtol=_SPACING_TOLERANCE, atol=0
    ):
        return None
    return make_step(
        f"{coordinate_differences.mean():.7g}", decode_text(coordinate.attributes.get("units", ""))
    )


def make_output_variables(series: Series, *, is_netcdf: bool) -> dict[str, Variable]:
    """Return the variable of `series`, followed by its coordinate variables.

    A packed input is packed again, unless it is a netCDF variable and the output is plain HDF5.
    """
    metadata, variable_values, default_fill = series.metadata, series.data, None
    attributes = decode_attributes(metadata.get("attributes", {}))
    if (packing := metadata.get("packing")) and (is_netcdf or not metadata.get("is_netcdf")):
        default_fill = packing["default_fill"]
        variable_values = Packing(np.dtype(packing["dtype"]), attributes, default_fill).pack_array(
            variable_values
        )
    elif packing:
        for key in (*PACKING_ATTRIBUTES, "valid_min", "valid_max"):
            attributes.pop(key, None)
        attributes["_FillValue"] = variable_values.dtype.type(math.nan)
    elif "nodata" in metadata:
        attributes["_FillValue"] = variable_values.dtype.type(metadata["nodata"])
    axis_fields = make_axis_fields(series)
    coordinates = {
        name: Variable(
            _decode_array(coordinate_fields["values"]),
            tuple(coordinate_fields["dimensions"]),
            decode_attributes(coordinate_fields["attributes"]),
        )
        for name, coordinate_fields in metadata.get("coordinates", {}).items()
    }
    name = metadata.get("variable", DEFAULT_VARIABLE_NAME)
    dimensions = list(metadata.get("dimensions", [""] * len(series.shape)))
    if "attributes" not in metadata:
        attributes |= axis_fields
    for axis, letter in enumerate(axis_fields.get("axes", "?" * len(dimensions))):
        if not dimensions[axis] and (is_netcdf or letter != "?"):
            dimension = _DIMENSION_NAMES.get(letter, ("dim",))[0]
            is_ambiguous = letter == "?" or dimension in (*dimensions, name)
            dimensions[axis] = dimension = f"{dimension}_{axis}" if is_ambiguous else dimension
            if is_netcdf and (step := get_spacing(series, include_dpi=True).get(series.axes[axis])):
                coordinate_values = step.value * np.arange(series.shape[axis])
                coordinates[dimension] = Variable(
                    coordinate_values, (dimension,), {"units": step.unit or "1"}
                )
    coordinates.pop(name, None)
    return {name: Variable(variable_values, tuple(dimensions), attributes, default_fill)} | coordinates
