"""ENVI cubes: a text header (.hdr) and a raw data file. The `spectral` package handles the header."""

import codecs
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

import numpy as np

from .._files import write_atomically
from .errors import InvalidContentError, ignore_warnings
from .lazy import MappedArray, write_raw_values
from .previews import has_embedded_image
from .sentinels import parse_sentinel
from .series import Series
from .spacing import format_spacing, get_spacing, make_spacing_metadata, make_step

_AXES_BY_INTERLEAVE = {"bsq": "CYX", "bil": "YCX", "bip": "YXC"}
_DATA_TYPE_CODES = {
    "uint8": 1, "int16": 2, "int32": 3, "float32": 4, "float64": 5, "uint16": 12, "uint32": 13, "int64": 14,
    "uint64": 15,
}  # fmt: skip
_DTYPE_NAMES_BY_CODE = {code: name for name, code in _DATA_TYPE_CODES.items()}
_DATA_SUFFIXES = (".img", ".dat", ".raw", ".bin")
_NON_RAW_FILE_TYPES = re.compile("library|meta|tiff|jpeg|png|bmp|hdf|netcdf|nitf", re.IGNORECASE)
"""Matches the "file type" field of spectral libraries, virtual files and files in other formats."""
_UNQUOTED_CHARACTERS = bytes(range(128)).replace(b"%", b"")
_INPUT_FILE_FIELDS = ("header offset", "data file", "file compression")
"""Fields that describe the input's data file, and would be incorrect for an output file."""
_GEOMETRY_FIELDS = (
    "map info", "coordinate system string", "projection info", "geo points", "pixel size", "x start",
    "y start", "rpc info", "interleave",
)  # fmt: skip


def _read_header(path: Path) -> dict[str, Any]:
    """Return the fields of the header `path`, with non-ASCII bytes percent-encoded.

    ENVI defines no text encoding, and `spectral` uses the locale's encoding. Percent-encoding makes any
    header parsable, and preserves the original bytes.
    """
    from spectral.io import envi

    with open(path, "rb") as stream:
        if not (first_line := stream.readline().removeprefix(codecs.BOM_UTF8)).strip().startswith(b"ENVI"):
            raise InvalidContentError("its first line is not 'ENVI'")
        header_text = quote(first_line + stream.read(), _UNQUOTED_CHARACTERS)
    # spectral warns about upper-case field names.
    with tempfile.TemporaryDirectory() as directory, ignore_warnings():
        (ascii_path := Path(directory, "header")).write_bytes(header_text.encode())
        try:
            header_fields = envi.read_envi_header(os.fspath(ascii_path))
        except envi.EnviHeaderParsingError:
            raise InvalidContentError("a value that starts with '{' does not end with '}'") from None
    return {
        quote(" ".join(unquote(field_name).split()), _UNQUOTED_CHARACTERS): header_fields[field_name]
        for field_name in header_fields
    }


def _is_raw_image(header_fields: dict[str, Any]) -> bool:
    """Return False if `header_fields` describe a spectral library or a file in another format."""
    return not _NON_RAW_FILE_TYPES.search(str(header_fields.get("file type", "")))


def is_cube_header(path: Path) -> bool:
    """Return whether `path` is the ENVI header of a raw image, even if its fields or data are invalid."""
    if not path.is_file():
        return False
    try:
        return _is_raw_image(_read_header(path))
    except InvalidContentError:
        return b"ENVI" in path.read_bytes().partition(b"\n")[0]
    except OSError:
        return True  # `read_envi` reports the OSError.


def find_data_file(path: Path) -> Path | None:
    """Return the data file of the header `path`, or None if it does not exist."""
    data_suffixes = [*_DATA_SUFFIXES, ".hyspex"]
    with contextlib.suppress(InvalidContentError, OSError):  # `read_envi` reports an invalid header.
        if (interleave := str(_read_header(path).get("interleave")).lower()) in _AXES_BY_INTERLEAVE:
            data_suffixes.append(f".{interleave}")
    candidate_paths = (
        path.with_suffix(suffix) for suffix in ("", *data_suffixes, *map(str.upper, data_suffixes))
    )
    return next(filter(Path.is_file, candidate_paths), None)


def _parse_integer_field(
    header_fields: dict[str, Any], field_name: str, allowed_values: Container[int]
) -> int:
    """Parse `field_name`; raise InvalidContentError unless it exists and is in `allowed_values`."""
    if field_name not in header_fields:
        raise InvalidContentError(f"it lacks the field {field_name!r}")
    if (
        not (field_text := str(header_fields[field_name])).isdecimal()
        or int(field_text) not in allowed_values
    ):
        raise InvalidContentError(f"its field {field_name!r} has the unsupported value {field_text!r}")
    return int(field_text)


def read_envi(path: Path) -> Series:
    """Read the cube of the header `path` lazily, with axes YXC for any interleave."""
    header_fields = _read_header(path)
    if not _is_raw_image(header_fields):
        raise InvalidContentError(f"its file type is {header_fields['file type']!r}, not a raw image")
    axis_lengths = {
        letter: _parse_integer_field(header_fields, field_name, range(1, sys.maxsize))
        for letter, field_name in (("Y", "lines"), ("X", "samples"), ("C", "bands"))
    }
    dtype = np.dtype(
        _DTYPE_NAMES_BY_CODE[_parse_integer_field(header_fields, "data type", _DTYPE_NAMES_BY_CODE)]
    )
    if dtype.itemsize > 1:
        dtype = dtype.newbyteorder(">" if _parse_integer_field(header_fields, "byte order", (0, 1)) else "<")
    header_offset = _parse_integer_field(
        {"header offset": 0} | header_fields, "header offset", range(sys.maxsize)
    )
    if (interleave := str(header_fields.get("interleave", "")).lower()) not in _AXES_BY_INTERLEAVE:
        raise InvalidContentError(f"its interleave is {interleave!r}, not bsq, bil or bip")
    if header_fields.get("file compression", "0") != "0":
        raise InvalidContentError("its data file is compressed; decompress it first")
    for field_name in ("major frame offsets", "minor frame offsets"):
        if set(header_fields.get(field_name, "0")) != {"0"}:
            raise InvalidContentError(f"its field {field_name!r} is not supported")
    if (data_path := find_data_file(path)) is None:
        raise InvalidContentError(f"its data file, such as {path.stem}.img, is missing")
    axes = _AXES_BY_INTERLEAVE[interleave]
    mapped_cube = MappedArray(data_path, header_offset, tuple(axis_lengths[letter] for letter in axes), dtype)
    retained_fields = {
        field_name: field_value
        for field_name, field_value in header_fields.items()
        if field_name not in _INPUT_FILE_FIELDS and not has_embedded_image(str(field_value))
    }
    metadata = {"envi": retained_fields} | _read_spacing(header_fields, axes)
    if (nodata := parse_sentinel(str(header_fields.get("data ignore value")), dtype)) is not None:
        metadata["nodata"] = nodata
    return Series(mapped_cube, axes, metadata).reorder_axes("YXC")


def _read_spacing(header_fields: dict[str, Any], axes: str) -> dict[str, Any]:
    field_entries = header_fields.get("map info") or header_fields.get("pixel size", [])
    pixel_sizes = field_entries[5:7] if "map info" in header_fields else field_entries[:2]
    default_unit = "degree" if field_entries and field_entries[0].startswith("Geographic") else "m"
    units = (entry.partition("=")[2] for entry in field_entries if entry.lower().startswith("units"))
    unit = unquote(next(units, default_unit))
    axis_steps = {
        letter: make_step(pixel_size, unit) for letter, pixel_size in zip("XY", pixel_sizes, strict=False)
    }
    return make_spacing_metadata(axes, axis_steps)


def select_geometry_fields(header_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `header_fields` that remain valid when the bands are replaced."""
    return {
        field_name: header_fields[field_name]
        for field_name in _GEOMETRY_FIELDS
        if field_name in header_fields
    }


def get_output_data_path(path: Path) -> Path:
    """Return the data file for the output header `path`: a.img for both a.hdr and a.img.hdr."""
    stem_path = path.with_suffix("")
    # Readers search the path without an extension first, so an existing `stem_path` is the data file.
    is_data_name = stem_path.suffix.lower() in _DATA_SUFFIXES or stem_path.is_file()
    return stem_path if is_data_name else path.with_suffix(".img")


def _format_pixel_size(series: Series) -> list[str] | None:
    """Return the "pixel size" field, [] if `series` has no spacing, or None for a non-length unit."""
    axis_steps = get_spacing(series, include_dpi=True)
    if not axis_steps.keys() & {"X", "Y"}:
        return []
    pixel_sizes = [axis_steps[letter].convert_to("m") if letter in axis_steps else None for letter in "XY"]
    return None if None in pixel_sizes else [*map(repr, pixel_sizes), "units=Meters"]


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series[0]` that an ENVI cube cannot store, or return None."""
    series = all_series[0].label_samples_as_channels()
    if series.dtype.name not in _DATA_TYPE_CODES:
        return f"{series.dtype} samples"
    if "envi" in series.metadata:
        return None
    if series.ndim == 1 or series.find_extra_axes("YXC"):
        return f"axes {series.axes}"
    if "alpha_band" in series.metadata:
        return "an alpha channel"
    return f"the spacing {format_spacing(series)}" if _format_pixel_size(series) is None else None


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as the header `path` and its data file, which is published first."""
    from spectral.io import envi

    (series,) = all_series
    if "envi" in series.metadata:
        header_fields, series = dict(series.metadata["envi"]), Series(series.data, "YXC")
        # spectral splits every braced value at its commas, and would insert spaces into the WKT string.
        if isinstance(wkt := header_fields.get("coordinate system string"), list):
            header_fields["coordinate system string"] = "{" + ",".join(wkt) + "}"
    else:
        optional_fields = {
            "pixel size": _format_pixel_size(series) or None,
            "data ignore value": series.metadata.get("nodata"),
            "description": quote(series.metadata.get("variable", ""), _UNQUOTED_CHARACTERS) or None,
        }
        header_fields = {
            field_name: field_value
            for field_name, field_value in optional_fields.items()
            if field_value is not None
        }
        series = series.label_samples_as_channels()
    interleave, byte_order = (
        header_fields.get("interleave", "bip").lower(),
        int(header_fields.get("byte order") == "1"),
    )
    header_fields |= {
        "samples": series.get_axis_length("X"),
        "lines": series.get_axis_length("Y"),
        "bands": series.get_axis_length("C"),
    }
    header_fields |= {"data type": _DATA_TYPE_CODES[series.dtype.name], "header offset": 0}
    header_fields |= {"interleave": interleave, "byte order": byte_order}
    interleaved_cube = series.reorder_axes(_AXES_BY_INTERLEAVE[interleave]).data
    with (
        write_atomically(path, overwrite=overwrite) as temporary_header_path,
        write_atomically(get_output_data_path(path), overwrite=overwrite) as temporary_data_path,
        open(temporary_data_path, "wb") as stream,
    ):
        envi.write_envi_header(os.fspath(temporary_header_path), header_fields)
        temporary_header_path.write_bytes(unquote_to_bytes(temporary_header_path.read_bytes()))
        write_raw_values(stream, interleaved_cube, series.dtype.newbyteorder(">" if byte_order else "<"))
