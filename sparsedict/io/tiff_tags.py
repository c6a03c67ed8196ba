"""Selecting the TIFF tags to copy to outputs, and converting them to and from series metadata."""

import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, TiffImagePlugin

from .errors import ignore_warnings
from .orientation import TRANSPOSING_ORIENTATIONS
from .previews import IMAGEJ_BYTE_COUNTS_TAG, IMAGEJ_DATA_TAG, IPTC_TAG, XMP_TAG
from .sentinels import parse_sentinel
from .spacing import make_step

IMAGEJ_TAGS = (IMAGEJ_BYTE_COUNTS_TAG, IMAGEJ_DATA_TAG)
_GEO_TAGS = (33550, 33920, 33922, 34264, 34735, 34736, 34737, 50844)
_TEXT_TAGS = (269, 271, 272, 285, 306, 315, 316, 33432)  # Names, camera, date, artist and copyright.
_COLOR_TAGS = (280, 281, 301, 318, 319)  # Range, transfer function and primaries.
_POSITION_TAGS = (286, 287)
_DOCUMENT_NAME_TAG = 269
_PIXEL_SCALE_TAG = 33550
_GEO_KEY_DIRECTORY_TAG = 34735
_GDAL_METADATA_TAG = 42112
_GDAL_NODATA_TAG = 42113
_COPIED_TAGS = {*_GEO_TAGS, *_TEXT_TAGS, *_COLOR_TAGS, *IMAGEJ_TAGS, *_POSITION_TAGS}
_COPIED_TAGS |= {XMP_TAG, IPTC_TAG, _GDAL_METADATA_TAG, _GDAL_NODATA_TAG}
_MIN_PRIVATE_TAG = 32768
_VENDOR_LAYOUT_TAGS = {51123, *range(65420, 65460)}
"""Micro-Manager's and NDPI's tags, which signal a vendor-specific file layout to readers."""
_MAX_PRIVATE_TAG_LENGTH = 64
"""The maximum value count of a copied numeric private tag. A longer array may be a thumbnail."""
_EXIF_DIRECTORIES = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo)
_UNITS_PER_INCH = {tifffile.RESUNIT.INCH: 1, tifffile.RESUNIT.CENTIMETER: 2.54}
_RESOLUTION_UNITS = {3: "cm", 4: "mm", 5: "um"}
"""The resolution units that imply a calibration if the resolution is outside `_PRINT_DPI_RANGE`.

A resolution in inches is treated as a print resolution.
"""
_PRINT_DPI_RANGE = (50, 2400)
"""The dpi range of screens and printers, which programs such as ImageMagick store per centimeter."""
_NUMBER_FORMATS = {tifffile.DATATYPE.SHORT: "u2", tifffile.DATATYPE.DOUBLE: "f8"}
_MODEL_TYPE_KEY = 1024
_LINEAR_UNITS_KEY = 3076
_METER_UNIT_CODE = 9001
_GEO_LINEAR_UNITS = {_METER_UNIT_CODE: "m", 9002: "ft"}
_GEOGRAPHIC_MODEL_TYPE = 2


def read_tags(page: Any) -> dict[str, Any]:
    """Return the metadata of a series that starts with `page`. TIFF-specific entries are under "tiff"."""
    file, tags = page.parent, page.tags
    # ImageJ's tags are in the file's byte order, regardless of their data type.
    byteorder = file.byteorder if file.is_imagej else "<"
    raw_tags = [_serialize_tag(tag, byteorder) for tag in tags if _is_copied_tag(tag)]
    tiff_metadata: dict[str, Any] = {"byteorder": byteorder, "tags": raw_tags}
    metadata: dict[str, Any] = {"tiff": tiff_metadata}
    if page.software and not file.is_scanimage:  # Readers detect ScanImage's layout by this tag.
        tiff_metadata["software"] = page.software
    resolution = [tags.valueof("XResolution"), tags.valueof("YResolution")]
    if all(isinstance(rational, tuple) and len(rational) == 2 and all(rational) for rational in resolution):
        is_transposed = tags.valueof("Orientation", 1) in TRANSPOSING_ORIENTATIONS
        tiff_metadata["resolution"] = resolution = resolution[::-1] if is_transposed else resolution
        tiff_metadata["unit"] = int(page.resolutionunit)
        if units_per_inch := _UNITS_PER_INCH.get(tiff_metadata["unit"]):
            metadata["dpi"] = [units_per_inch * n_pixels / length for n_pixels, length in resolution]
    if page.iccprofile and page.photometric != tifffile.PHOTOMETRIC.SEPARATED:
        metadata["icc_profile"] = bytes(page.iccprofile)
    if _GDAL_NODATA_TAG in tags:
        nodata = parse_sentinel(str(tags.valueof(_GDAL_NODATA_TAG)), page.dtype)
        metadata |= {} if nodata is None else {"nodata": nodata}
    if any(tag_code in tags for tag_code in _EXIF_DIRECTORIES):
        metadata["exif"] = _read_exif(page)
    if xmp := next((tag_value for tag_code, _, _, tag_value in raw_tags if tag_code == XMP_TAG), None):
        metadata["xmp"] = xmp
    return metadata


def _is_copied_tag(tag: Any) -> bool:
    """Return whether `tag` stays valid in an output: it contains no layout, file offset or opaque data."""
    if tag.code in _COPIED_TAGS:
        return True
    if tag.code < _MIN_PRIVATE_TAG or tag.code in _VENDOR_LAYOUT_TAGS | tifffile.TIFF.TAG_FILTERED:
        return False
    tag_types = tifffile.DATATYPE
    is_number = tag.dtype not in (tag_types.BYTE, tag_types.UNDEFINED, tag_types.IFD, tag_types.IFD8)
    # A registered numeric tag may be a file offset that readers dereference. Readers ignore unregistered
    # tags.
    is_unregistered = tag.code not in tifffile.TIFF.TAGS or tag.code >= 65000
    return bool(
        tag.dtype == tag_types.ASCII
        or (is_number and is_unregistered and tag.count <= _MAX_PRIVATE_TAG_LENGTH)
    )


def _serialize_tag(tag: Any, byteorder: str) -> list[Any]:
    """Return `tag` as [code, data type, count, value], with the value as bytes in `byteorder`."""
    tag_code, data_type, value_count, tag_value, _ = tag.astuple()
    if (
        byteorder != tag.parent.byteorder and tag_code != IPTC_TAG
    ):  # IPTC is a byte stream, even if typed LONG.
        item_size = struct.calcsize("<" + tifffile.TIFF.DATA_FORMATS[data_type][-1])
        tag_value = np.frombuffer(tag_value, f"u{item_size}").byteswap().tobytes()
    return [int(tag_code), int(data_type), int(value_count), bytes(tag_value)]


def _decode_tag_numbers(tiff_metadata: dict[str, Any], code: int) -> list[Any]:
    """Return the numbers of the serialized SHORT or DOUBLE tag `code`, or [] if there is none."""
    for tag_code, data_type, _, tag_bytes in tiff_metadata.get("tags", ()):
        if tag_code == code and data_type in _NUMBER_FORMATS:
            return list(
                np.frombuffer(tag_bytes, tiff_metadata["byteorder"] + _NUMBER_FORMATS[data_type]).tolist()
            )
    return []


def read_steps(metadata: dict[str, Any], imagej_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the spacing entry of each axis letter, from the tags in `metadata` and `imagej_fields`."""
    tiff_metadata = metadata["tiff"]
    if pixel_scale := _decode_tag_numbers(tiff_metadata, _PIXEL_SCALE_TAG):
        # Each GeoTIFF key is (key ID, location, count, value).
        key_directory = _decode_tag_numbers(tiff_metadata, _GEO_KEY_DIRECTORY_TAG)
        geo_keys = dict(zip(key_directory[4::4], key_directory[7::4], strict=False))
        if geo_keys.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL_TYPE:
            unit = "degree"
        else:
            unit = _GEO_LINEAR_UNITS.get(geo_keys.get(_LINEAR_UNITS_KEY, _METER_UNIT_CODE), "")
        return {
            letter: make_step(pixel_size, unit) for letter, pixel_size in zip("XY", pixel_scale, strict=False)
        }
    is_print_resolution = _PRINT_DPI_RANGE[0] <= metadata.get("dpi", [0])[0] <= _PRINT_DPI_RANGE[1]
    resolution_unit = "" if is_print_resolution else _RESOLUTION_UNITS.get(tiff_metadata.get("unit", 0), "")
    unit = str(imagej_fields.get("unit", resolution_unit))
    pixel_sizes = [length / n_pixels for n_pixels, length in tiff_metadata.get("resolution", [(1, 1)] * 2)]
    axis_steps = {
        "Z": make_step(
            imagej_fields.get("spacing", 1 if "unit" in imagej_fields else None),
            str(imagej_fields.get("zunit", unit)),
        ),
        "T": make_step(imagej_fields.get("finterval"), str(imagej_fields.get("tunit", "s"))),
    }
    # Without a unit, the resolution of a plain TIFF defines only an aspect ratio.
    if unit or (
        tiff_metadata.get("unit") == tifffile.RESUNIT.NONE
        and (imagej_fields or pixel_sizes[0] != pixel_sizes[1])
    ):
        axis_steps |= {
            "X": make_step(pixel_sizes[0], unit),
            "Y": make_step(pixel_sizes[1], str(imagej_fields.get("yunit", unit))),
        }
    return axis_steps


def _read_exif(page: Any) -> bytes:
    """Return the text tags and the Exif and GPS directories of `page` as EXIF, or b"" if they are corrupt."""
    source_exif, filtered_exif = Image.Exif(), Image.Exif()
    with open(page.parent.filehandle.path, "rb") as stream, ignore_warnings():
        try:
            source_exif.bigtiff, source_exif.endian = page.parent.is_bigtiff, page.parent.byteorder
            source_exif.load_from_fp(stream, page.offset)
            filtered_exif.update(
                {tag_code: source_exif[tag_code] for tag_code in _TEXT_TAGS if tag_code in source_exif}
            )
            filtered_exif.update(_get_exif_directories(source_exif))
            return filtered_exif.tobytes()
        except Exception:  # Corrupt EXIF raises various exception types; the pixels remain valid.
            return b""


def _get_exif_directories(exif: Image.Exif) -> dict[int, dict[int, Any]]:
    return {
        int(tag_code): {
            tag: tag_value for tag, tag_value in exif.get_ifd(tag_code).items() if tag != ExifTags.IFD.Interop
        }
        for tag_code in _EXIF_DIRECTORIES
        if tag_code in exif
    }


def _parse_exif(metadata: dict[str, Any]) -> Image.Exif:
    exif = Image.Exif()
    exif.load(metadata.get("exif", b""))
    return exif


def make_extra_tags(metadata: dict[str, Any], *, with_exif: bool) -> list[tuple[Any, ...]]:
    """Return the `extratags` for tifffile.

    tifffile rejects EXIF pointer tags, so each is written as a placeholder with the preceding tag code.
    """
    exif = _parse_exif(metadata)
    if "tiff" in metadata:
        tags = [(*tag, True) for tag in metadata["tiff"]["tags"]]
    else:
        text_tags = {
            tag_code: exif[tag_code] for tag_code in _TEXT_TAGS if isinstance(exif.get(tag_code), str)
        }
        for tag_code, key in ((_DOCUMENT_NAME_TAG, "variable"), (_GDAL_NODATA_TAG, "nodata")):
            if key in metadata:
                text_tags[tag_code] = str(metadata[key])
        tags = [(tag_code, "s", 0, text.encode(), True) for tag_code, text in text_tags.items()]
        if xmp := metadata.get("xmp"):
            tags.append((XMP_TAG, "B", len(xmp), xmp, True))
    return tags + [
        (tag_code - 1, "I", 1, 0, True) for tag_code in (_get_exif_directories(exif) if with_exif else ())
    ]


def append_exif(path: Path, metadata: dict[str, Any]) -> None:
    """Append the EXIF directories to the little-endian TIFF `path`, and replace their placeholder tags."""
    for tag_code, directory_entries in _get_exif_directories(_parse_exif(metadata)).items():
        with tifffile.TiffFile(path) as file:
            placeholder_offset = file.pages.first.tags[tag_code - 1].offset
        directory = TiffImagePlugin.ImageFileDirectory_v2(group=tag_code)
        directory.update(directory_entries)
        with open(path, "r+b") as stream:
            file_size = stream.seek(0, 2)
            directory_offset = file_size + stream.write(bytes(file_size % 2))
            stream.write(directory.tobytes(directory_offset))
            stream.seek(placeholder_offset)
            stream.write(struct.pack("<HHII", tag_code, tifffile.DATATYPE.LONG, 1, directory_offset))


def pack_mask(page: Any) -> bytes:
    """Return the transparency mask in `page` as compressed bits."""
    return zlib.compress(np.packbits(page.asarray() != 0).tobytes())


def unpack_mask(compressed_mask: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Return the boolean mask of `shape` from the result of `pack_mask`."""
    packed_bits = np.frombuffer(zlib.decompressobj().decompress(compressed_mask, math.prod(shape)), np.uint8)
    return np.unpackbits(packed_bits, count=math.prod(shape)).view(bool).reshape(shape)


def select_geometry_tags(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the "tiff" metadata that remains valid when float bands replace the original bands."""
    tiff_metadata = metadata["tiff"]
    tags = [tag for tag in tiff_metadata["tags"] if tag[0] in _GEO_TAGS]
    if "nodata" in metadata:
        tags.append([_GDAL_NODATA_TAG, int(tifffile.DATATYPE.ASCII), 4, b"nan\0"])
    retained_fields = {
        key: tiff_metadata[key] for key in ("byteorder", "resolution", "unit") if key in tiff_metadata
    }
    return retained_fields | {"tags": tags, "rgb": False}
