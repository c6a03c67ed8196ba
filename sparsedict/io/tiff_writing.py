"""Writing series as TIFF, one page at a time."""

import dataclasses
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tifffile

from .._files import write_atomically
from . import ome
from .lazy import count_bytes, normalize_region
from .previews import remove_previews
from .series import AXES_OPTION, Series
from .spacing import format_spacing, get_spacing
from .tiff_tags import IMAGEJ_TAGS, append_exif, make_extra_tags, unpack_mask

type _Dialect = Literal["generic", "imagej", "ome"]
"""The description to generate. "generic" copies the input's description, or writes tifffile's JSON."""

_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26
"""The maximum pixel data size of a TIFF with 32-bit offsets; 64 MiB is reserved for IFDs."""
_HYPERSTACK_AXES = "TZCYXS"
_IMAGEJ_DTYPES = ("uint8", "uint16", "float32")
_IMAGEJ_UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_IMAGEJ_UNIT_NAMES = {"": "pixel", "s": "sec"}
_RATIONAL_RANGE = (1e-6, 1e9)
"""Resolutions that the two 32-bit integers of a TIFF rational represent accurately."""


class _DescriptorlessFile(io.BufferedWriter):
    """A file without `fileno`. This disables `ndarray.tofile`, which does not detect a short final write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


def _get_description(series: Series) -> str:
    return str(series.metadata.get("tiff", {}).get("description", ""))


def _get_page_axes(series: Series) -> str | None:
    """Return the trailing axes that form a page (YX, YXS or SYX), or None if `series` must be reordered."""
    if "page_axes" in series.metadata.get("tiff", {}):
        return str(series.metadata["tiff"]["page_axes"])
    if series.axes.endswith(("YXS", "YXC")) and series.shape[-1] > 1:
        return "YXS"
    return "YX" if series.axes.endswith("YX") else None


def _describe_ome_data_loss(series: Series) -> str | None:
    if series.ndim == 1 or series.find_extra_axes(_HYPERSTACK_AXES):
        return f"axes {series.axes}: OME has only X, Y, Z, T and C, which {AXES_OPTION} can assign"
    if not ome.is_supported_dtype(series.dtype):
        return f"{series.dtype} pixels"
    if "mask" in series.metadata.get("tiff", {}):
        return "a transparency mask"
    return f"the spacing {format_spacing(series)}" if ome.make_spacing_attributes(series) is None else None


def _select_dialect(all_series: Sequence[Series], suffix: str) -> _Dialect:
    """Return the dialect that `suffix` requires, or else the most portable dialect for the spacing."""
    series = all_series[0]
    if suffix.startswith(".ome"):
        description = _get_description(series)
        return "generic" if ome.is_ome_xml(description) and "<UUID" not in description else "ome"
    if len(all_series) > 1 or "page_axes" in series.metadata.get("tiff", {}) or not get_spacing(series):
        return "generic"
    axis_steps = get_spacing(series).items()
    has_valid_resolution = all(
        _fits_tiff_rational(1 / step.value) for letter, step in axis_steps if letter in "XY"
    )
    is_hyperstack = not series.find_extra_axes("TZCYX") and "alpha_band" not in series.metadata
    if is_hyperstack and series.dtype.name in _IMAGEJ_DTYPES and has_valid_resolution:
        return "imagej"
    return "generic" if _describe_ome_data_loss(series) else "ome"


def _fits_tiff_rational(resolution: float) -> bool:
    return _RATIONAL_RANGE[0] < resolution < _RATIONAL_RANGE[1]


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series` that a TIFF with `suffix` cannot store, or return None."""
    for series in all_series:
        if series.ndim == 1 and not _get_page_axes(series):
            return f"axes {series.axes}"
    if _select_dialect(all_series, suffix) == "ome":
        return next(filter(None, map(_describe_ome_data_loss, all_series)), None)
    return None


def _arrange_pages(series: Series, dialect: _Dialect) -> Series:
    """Return `series` with its axes in an order that `dialect` supports."""
    if dialect == "generic" and _get_page_axes(series):
        return series
    if (
        dialect != "generic" and "tiff" in series.metadata
    ):  # The input's description and page layout are obsolete.
        tiff_metadata = dict(series.metadata["tiff"], description="", byteorder="<")
        if series.metadata["tiff"]["byteorder"] == ">":  # Only ASCII values are independent of byte order.
            tiff_metadata["tags"] = [
                tag for tag in tiff_metadata["tags"] if tag[1] == tifffile.DATATYPE.ASCII
            ]
        tiff_metadata["tags"] = [tag for tag in tiff_metadata["tags"] if tag[0] not in IMAGEJ_TAGS]
        tiff_metadata.pop("page_axes", None)
        series = dataclasses.replace(series, metadata=series.metadata | {"tiff": tiff_metadata})
    if "S" not in series.axes and (
        "alpha_band" in series.metadata or series.metadata.get("tiff", {}).get("rgb")
    ):
        series = dataclasses.replace(series, axes=series.axes.replace("C", "S"))
    standard_axes = [
        letter for letter in _HYPERSTACK_AXES if letter in "YX" or series.get_axis_length(letter) > 1
    ]
    return series.reorder_axes(series.find_extra_axes(_HYPERSTACK_AXES) + "".join(standard_axes))


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series` to one TIFF file."""
    all_series = [
        dataclasses.replace(series, metadata=remove_previews(series.metadata)) for series in all_series
    ]
    dialect = _select_dialect(all_series, suffix)
    all_series = [_arrange_pages(series, dialect) for series in all_series]
    metadata = all_series[0].metadata
    byteorder = metadata.get("tiff", {}).get("byteorder", "<")
    exceeds_classic_limit = sum(count_bytes(series.data) for series in all_series) > _MAX_CLASSIC_TIFF_BYTES
    # ImageJ cannot read BigTIFF. An ImageJ stack above 4 GiB has a single IFD, followed by all planes.
    is_imagej = dialect == "imagej" or _get_description(all_series[0]).startswith("ImageJ=")
    with_exif = "exif" in metadata and byteorder == "<" and not exceeds_classic_limit
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        with (
            _DescriptorlessFile(io.FileIO(temporary_path, "w")) as stream,
            tifffile.TiffWriter(
                stream,
                bigtiff=exceeds_classic_limit and not is_imagej,
                byteorder=byteorder,
                ome=dialect == "ome",
                imagej=dialect == "imagej",
            ) as file,
        ):
            for series_index, series in enumerate(all_series):
                page_axes = _get_page_axes(series)
                assert page_axes is not None
                file.write(
                    _iter_pages(series, len(page_axes)),
                    shape=series.shape,
                    dtype=series.dtype,
                    extratags=make_extra_tags(series.metadata, with_exif=with_exif and series_index == 0),
                    truncate=exceeds_classic_limit and is_imagej,
                    **_make_sample_options(series, page_axes, allow_compression=not is_imagej),
                    **_make_metadata_options(series, dialect),
                )
                if packed_mask := series.metadata.get("tiff", {}).get("mask"):
                    mask = unpack_mask(
                        packed_mask, (series.get_axis_length("Y"), series.get_axis_length("X"))
                    )
                    file.write(mask, photometric="mask", subfiletype=tifffile.FILETYPE.MASK, metadata=None)
        if with_exif:
            append_exif(temporary_path, metadata)


def _iter_pages(series: Series, page_ndim: int) -> Iterator[np.ndarray]:
    series = series.load_if_small()  # Reading one page of a permuted view can read the entire file.
    for page_coordinates in np.ndindex(series.shape[:-page_ndim]):
        page = series.data[normalize_region([slice(i, i + 1) for i in page_coordinates], series.shape)]
        yield np.ascontiguousarray(page).reshape(series.shape[-page_ndim:])


def _make_sample_options(series: Series, page_axes: str, *, allow_compression: bool) -> dict[str, Any]:
    """Return the tifffile options that define the layout and the interpretation of the samples."""
    metadata, tiff_metadata = series.metadata, series.metadata.get("tiff", {})
    n_samples = series.shape[page_axes.index("S") - len(page_axes)] if "S" in page_axes else 1
    is_rgb = tiff_metadata.get("rgb", n_samples >= 3 and len(series.bands) == 3)
    write_options: dict[str, Any] = {"photometric": "rgb" if is_rgb else "minisblack"}
    if metadata.get("inverted"):
        write_options["photometric"] = "miniswhite"
    if "colormap" in tiff_metadata:
        write_options["colormap"] = np.frombuffer(tiff_metadata["colormap"], "<u2").reshape(3, -1)
        if write_options["colormap"].shape[1] == 2 ** (8 * series.dtype.itemsize) and not metadata.get(
            "inverted"
        ):
            write_options["photometric"] = "palette"
    if n_samples > 1:
        alpha_type = "assocalpha" if metadata.get("premultiplied") else "unassalpha"
        write_options["extrasamples"] = [
            alpha_type if band == metadata.get("alpha_band") else "unspecified"
            for band in range(3 if is_rgb else 1, n_samples)
        ]
        write_options["planarconfig"] = "separate" if page_axes.startswith("S") else "contig"
    if "maximum" in metadata:
        write_options["bitspersample"] = int(metadata["maximum"]).bit_length()
    elif tiff_metadata.get("compressed") and allow_compression:
        write_options |= {"compression": "zlib", "compressionargs": {"level": 1}}
    return write_options


def _make_metadata_options(series: Series, dialect: _Dialect) -> dict[str, Any]:
    """Return the tifffile options for the description, the resolution and the ICC profile."""
    metadata, tiff_metadata = series.metadata, series.metadata.get("tiff", {})
    write_options: dict[str, Any] = {"iccprofile": metadata.get("icc_profile")}
    if software := tiff_metadata.get("software"):
        write_options["software"] = software.encode()
    if dialect == "imagej":
        return write_options | _make_imagej_options(series)
    axis_steps = get_spacing(series)
    pixels_per_cm = [
        1 / (axis_steps[letter].convert_to("cm") or math.inf) for letter in "XY" if letter in axis_steps
    ]
    if "resolution" in tiff_metadata and (dialect == "generic" or not axis_steps):
        write_options["resolution"] = tuple(map(tuple, tiff_metadata["resolution"]))
        write_options["resolutionunit"] = tiff_metadata["unit"]
    elif len(pixels_per_cm) == 2 and all(map(_fits_tiff_rational, pixels_per_cm)):
        write_options |= {"resolution": tuple(pixels_per_cm), "resolutionunit": "centimeter"}
    elif all(dpi > 0 for dpi in metadata.get("dpi", [0])):
        write_options |= {"resolution": tuple(metadata["dpi"]), "resolutionunit": "inch"}
    if dialect == "ome":
        name_field = {"Name": metadata["variable"]} if "variable" in metadata else {}
        return write_options | {
            "metadata": {"axes": series.axes, **name_field, **(ome.make_spacing_attributes(series) or {})}
        }
    has_frames = math.prod(series.shape) > series.get_axis_length("Y") * series.get_axis_length(
        "X"
    ) * series.get_axis_length("S")
    write_axes = tiff_metadata.get("write_axes", not tiff_metadata and (has_frames or bool(axis_steps)))
    json_fields = {"axes": series.axes.replace("N", "I")} | (
        {"axis_spacing": axis_steps} if axis_steps else {}
    )
    write_options["metadata"] = json_fields if write_axes else None
    return write_options | {"description": _get_description(series).encode() or None}


def _make_imagej_options(series: Series) -> dict[str, Any]:
    axis_steps = get_spacing(series)
    units = {letter: _IMAGEJ_UNIT_NAMES.get(step.unit, step.unit) for letter, step in axis_steps.items()}
    imagej_fields: dict[str, Any] = {"axes": series.axes}
    if space_unit := next((units[letter] for letter in "XYZ" if letter in units), None):
        imagej_fields["unit"] = space_unit
    imagej_fields |= {
        _IMAGEJ_UNIT_KEYS[letter]: unit for letter, unit in units.items() if unit not in (space_unit, "sec")
    }
    imagej_fields |= {
        key: axis_steps[letter].value
        for letter, key in (("Z", "spacing"), ("T", "finterval"))
        if letter in axis_steps
    }
    resolution = tuple(1 / axis_steps[letter].value if letter in axis_steps else 1.0 for letter in "XY")
    return {"metadata": imagej_fields, "resolution": resolution}
