"""OME-XML: making a description self-contained, and reading and writing its spacing."""

import itertools
import math
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from .errors import InvalidContentError
from .previews import has_embedded_image
from .series import Series
from .spacing import METERS_PER_UNIT, SECONDS_PER_UNIT, get_spacing, make_step

_SPACING_ATTRIBUTES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
_UNIT_SYMBOLS = {"um": "µm", "us": "µs", "inch": "in", "angstrom": "Å", "": "reference frame"}
_SUPPORTED_DTYPES = ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")
_MAX_MISSING_PLANES = 1 << 24
"""The maximum number of planes that are declared but not stored, as after an aborted acquisition.

A higher count indicates corruption.
"""
_REMOVED_ELEMENTS = ("Thumbnail", "FileAnnotation", "Mask")
"""Elements that embed a bitmap or refer to another file."""


def is_ome_xml(description: str) -> bool:
    """Return whether the TIFF `description` is OME-XML."""
    return description.rstrip().endswith("OME>")


def make_self_contained_xml(xml: str, file_name: str, n_pages: int) -> str | None:
    """Return OME-XML that describes only the planes stored in the file `file_name`, and names no file.

    A file of a multi-file set thus becomes a standalone image. Return None if the planes in the file
    do not form a complete Z × C × T grid, or if the XML is corrupt or stored in another file.
    """
    try:
        root = _parse_xml(xml)
    except ElementTree.ParseError:
        return None
    uuid = root.attrib.pop("UUID", None)
    referenced_file_names = {uuid_element.get("FileName") for uuid_element in root.iter("UUID")}

    def is_local(tiff_data: Element) -> bool:
        if (uuid_element := tiff_data.find("UUID")) is None:
            return True
        if uuid is not None:
            return (uuid_element.text or "").strip() == uuid
        return (
            uuid_element.get("FileName") == file_name or len(referenced_file_names) == 1
        )  # A single-file dataset may have been renamed.

    for image in root.findall("Image"):
        pixels_element = image.find("Pixels")
        tiff_data_elements = [] if pixels_element is None else pixels_element.findall("TiffData")
        if pixels_element is None or not (local_tiff_data := list(filter(is_local, tiff_data_elements))):
            root.remove(image)
            continue
        n_planes = math.prod(_read_plane_counts(pixels_element).values())
        if len(local_tiff_data) == len(tiff_data_elements) and n_planes > n_pages + _MAX_MISSING_PLANES:
            raise InvalidContentError(
                f"its OME-XML declares {n_planes:,} planes, but it has {n_pages:,} pages"
            )
        if len(local_tiff_data) == len(tiff_data_elements) and n_planes <= n_pages:
            for tiff_data_element in tiff_data_elements:
                del tiff_data_element[:]  # The only child is the UUID.
        elif not _restrict_to_planes(
            pixels_element, _map_planes_to_pages(pixels_element, local_tiff_data, n_pages)
        ):
            return None
    _remove_embedded_files(root)
    return _serialize_xml(root) if root.find("Image") is not None else None


def _parse_xml(xml: str) -> Element:
    """Parse `xml`, and make its namespace the default: readers expect a root element without a prefix."""
    root = ElementTree.fromstring(xml)
    namespace = root.tag.removesuffix("OME")
    for element in root.iter():
        element.tag = element.tag.removeprefix(namespace)
    root.set("xmlns", namespace.strip("{}"))
    return root


def _serialize_xml(root: Element) -> str:
    return '<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root, encoding="unicode")


def _read_plane_counts(pixels_element: Element) -> dict[str, int]:
    """Return the number of planes along Z, C and T, slowest axis first. RGB samples share a plane."""
    plane_counts = {
        letter: int(pixels_element.attrib[f"Size{letter}"])
        for letter in pixels_element.attrib["DimensionOrder"][:1:-1]
    }
    plane_counts["C"] = max(1, plane_counts["C"] // _count_samples(pixels_element))
    return plane_counts


def _count_samples(pixels_element: Element) -> int:
    channel = pixels_element.find("Channel")
    return 1 if channel is None else int(channel.get("SamplesPerPixel", 1))


def _map_planes_to_pages(
    pixels_element: Element, tiff_data_elements: list[Element], n_pages: int
) -> dict[tuple[int, ...], int]:
    """Return the page index of each plane in `tiff_data_elements`, keyed by plane coordinates."""
    plane_counts = _read_plane_counts(pixels_element)
    plane_grid_shape, page_indices = tuple(plane_counts.values()), {}
    for tiff_data in tiff_data_elements:
        start_plane_index = int(
            np.ravel_multi_index(
                [int(tiff_data.get(f"First{letter}", 0)) for letter in plane_counts], plane_grid_shape
            )
        )
        start_page_index = int(tiff_data.get("IFD", 0))
        n_planes = (
            int(tiff_data.get("PlaneCount", tiff_data.get("NumPlanes", "IFD" in tiff_data.attrib))) or n_pages
        )
        for offset in range(
            min(n_planes, n_pages - start_page_index, math.prod(plane_grid_shape) - start_plane_index)
        ):
            page_indices[tuple(map(int, np.unravel_index(start_plane_index + offset, plane_grid_shape)))] = (
                start_page_index + offset
            )
    return page_indices


def _restrict_to_planes(pixels_element: Element, page_indices: dict[tuple[int, ...], int]) -> bool:
    """Restrict `pixels_element` to the planes in `page_indices`. Return False unless they form a grid."""
    axis_letters = list(_read_plane_counts(pixels_element))
    retained_indices = {
        letter: sorted({plane[axis] for plane in page_indices}) for axis, letter in enumerate(axis_letters)
    }
    if not page_indices or math.prod(map(len, retained_indices.values())) != len(page_indices):
        return False
    new_indices = {
        letter: {old_index: new_index for new_index, old_index in enumerate(retained_indices[letter])}
        for letter in axis_letters
    }
    for letter in axis_letters:
        pixels_element.set(
            f"Size{letter}",
            str(len(retained_indices[letter]) * (_count_samples(pixels_element) if letter == "C" else 1)),
        )
    for index, channel in enumerate(pixels_element.findall("Channel")):
        if index not in retained_indices["C"]:
            pixels_element.remove(channel)
    for plane in pixels_element.findall("Plane"):
        coordinates = {
            letter: new_indices[letter].get(int(plane.get(f"The{letter}", 0))) for letter in axis_letters
        }
        plane.attrib |= {f"The{letter}": str(index) for letter, index in coordinates.items()}
        if None in coordinates.values():
            pixels_element.remove(plane)
    tiff_data_elements = []
    for coordinate in itertools.product(*retained_indices.values()):
        attributes = {
            f"First{k}": str(new_indices[k][i]) for k, i in zip(axis_letters, coordinate, strict=True)
        }
        tiff_data_elements.append(
            Element("TiffData", attributes, IFD=str(page_indices[coordinate]), PlaneCount="1")
        )
    _replace_tiff_data(pixels_element, tiff_data_elements)
    return True


def _replace_tiff_data(pixels_element: Element, tiff_data_elements: list[Element]) -> None:
    insertion_index = [child.tag for child in pixels_element].index("TiffData")
    retained_children = [child for child in pixels_element if child.tag != "TiffData"]
    pixels_element[:] = [
        *retained_children[:insertion_index],
        *tiff_data_elements,
        *retained_children[insertion_index:],
    ]


def _remove_embedded_files(root: Element) -> None:
    """Remove thumbnails, attachments and annotations with binary payloads, and the references to them."""
    removed_ids = set()
    for parent in list(root.iter()):
        for child in list(parent):
            name = child.tag.rpartition("}")[2]
            has_payload = name.endswith(("Annotation", "Description")) and any(
                map(has_embedded_image, child.itertext())
            )
            if name in _REMOVED_ELEMENTS or has_payload:
                removed_ids.add(child.get("ID"))
                parent.remove(child)
    for parent in list(root.iter()):
        parent[:] = [
            child for child in parent if not (child.tag.endswith("Ref") and child.get("ID") in removed_ids)
        ]


def renumber_pages(xml: str, page_counts: list[int]) -> str:
    """Return the self-contained `xml` for a little-endian output whose planes are stored sequentially."""
    root, start_page_index = _parse_xml(xml), 0
    for pixels_element, n_pages in zip(root.iter("Pixels"), page_counts, strict=False):
        _replace_tiff_data(
            pixels_element, [Element("TiffData", IFD=str(start_page_index), PlaneCount=str(n_pages))]
        )
        if "BigEndian" in pixels_element.attrib:
            pixels_element.set("BigEndian", "false")
        start_page_index += n_pages
    return _serialize_xml(root)


def read_steps(xml: str) -> list[dict[str, Any]]:
    """Return, for each image in `xml`, the spacing entry of each axis letter."""
    return [
        {
            letter: make_step(
                pixels_element.get(name), pixels_element.get(f"{name}Unit", "s" if letter == "T" else "um")
            )
            for letter, name in _SPACING_ATTRIBUTES.items()
        }
        for pixels_element in _parse_xml(xml).iter("Pixels")
    ]


def is_supported_dtype(dtype: np.dtype) -> bool:
    """Return whether OME has a pixel type for `dtype`."""
    return dtype.name in _SUPPORTED_DTYPES


def make_spacing_attributes(series: Series) -> dict[str, Any] | None:
    """Return the Pixels attributes for the spacing of `series`, or None if OME lacks one of its units."""
    attributes: dict[str, Any] = {}
    for letter, step in get_spacing(series, include_dpi=True).items():
        if step.unit not in (SECONDS_PER_UNIT if letter == "T" else {"", *METERS_PER_UNIT}):
            return None
        name = _SPACING_ATTRIBUTES[letter]
        attributes |= {name: step.value, f"{name}Unit": _UNIT_SYMBOLS.get(step.unit, step.unit)}
    return attributes
