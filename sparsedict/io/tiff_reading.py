"""Reading TIFF files as series whose pixels are decoded on demand."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from . import ome
from .errors import InvalidContentError, check_pixel_count, translate_read_errors
from .lazy import MappedArray, PlaneStack
from .previews import remove_previews
from .series import Series
from .spacing import make_spacing_metadata, make_step
from .tiff_colors import convert_samples, get_converted_layout, is_indexed_color, needs_conversion
from .tiff_tags import pack_mask, read_steps, read_tags

_ALPHA_TYPES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_SUPPORTED_PHOTOMETRICS = ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "SEPARATED")


class _PageLocation(NamedTuple):
    page_index: int
    ifd_offset: int  # 0 if the page must be looked up by its index.


def read_tiff(path: Path) -> list[Series]:
    """Return the series in `path`. No other file is opened, even for a multi-file OME set."""
    with open(path, "rb") as stream:
        with tifffile.TiffFile(stream) as file:
            # tifffile silently stops at an IFD offset that lies outside the file.
            stream.seek(file.pages.next_page_offset or 0)
            if not file.pages or stream.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
                raise InvalidContentError("it is truncated")
            if not file.is_ome:
                return _read_all_series(path, file, None)
            xml = ome.make_self_contained_xml(file.ome_metadata or "", path.name, len(file.pages))
        stream.seek(0)
        ome_options: dict[str, Any] = {"omexml": xml} if xml else {"is_ome": False}
        # Micro-Manager's index maps would take precedence over the XML, and span several files.
        with tifffile.TiffFile(stream, is_mmstack=False, **ome_options) as file:
            return _read_all_series(path, file, xml)


def _read_all_series(path: Path, file: tifffile.TiffFile, ome_xml: str | None) -> list[Series]:
    _check_imagej_is_complete(file)
    tiff_series = [
        source_series
        for source_series in file.series
        if not (source_series.keyframe.is_reduced or source_series.keyframe.is_mask)
    ]
    if not _has_usable_description(tiff_series):
        all_series = _group_pages_by_layout(path, file)
    else:
        all_series = [_read_described_series(path, source_series) for source_series in tiff_series]
        if tiff_series[0].kind == "ome" and ome_xml:
            page_counts = [len(source_series) for source_series in tiff_series]
            all_series[0].metadata["tiff"]["description"] = ome_xml = ome.renumber_pages(ome_xml, page_counts)
            for series, axis_steps in zip(all_series, ome.read_steps(ome_xml), strict=False):
                series.metadata.update(make_spacing_metadata(series.axes, axis_steps))
        elif tiff_series[0].kind == "shaped":
            for series, description in zip(all_series, file.shaped_metadata or (), strict=False):
                _add_shaped_spacing(series, description)
    return [Series(series.data, series.axes, remove_previews(series.metadata)) for series in all_series]


def derive_spacing(series: Series) -> dict[str, Any]:
    """Return the spacing metadata that the stored TIFF tags and description of `series` define."""
    description = series.metadata["tiff"].get("description", "")
    if ome.is_ome_xml(description):
        with contextlib.suppress(ElementTree.ParseError, IndexError):
            return make_spacing_metadata(series.axes, ome.read_steps(description)[0])
    is_imagej = description.startswith("ImageJ=")
    imagej_fields = tifffile.tifffile.imagej_description_metadata(description) if is_imagej else {}
    return make_spacing_metadata(series.axes, read_steps(series.metadata, imagej_fields))


def _add_shaped_spacing(series: Series, description: dict[str, Any]) -> None:
    """Add the spacing that `tiff_writing` stores in a JSON `description` to the metadata of `series`."""
    if isinstance(axis_steps := description.get("axis_spacing"), dict):
        spacing_entries = {letter: make_step(*step) for letter, step in axis_steps.items()}
        series.metadata.update(make_spacing_metadata(series.axes, spacing_entries))


def _check_imagej_is_complete(file: tifffile.TiffFile) -> None:
    """Reject a truncated ImageJ stack with a single IFD, which tifffile would read as one image."""
    n_images = (file.imagej_metadata or {}).get("images", 1)
    page = file.pages.first
    if len(file.pages) == 1 and n_images > page.samplesperpixel and not file.series[0].is_truncated:
        raise InvalidContentError(f"it is truncated: its description declares {n_images} images")


def _has_usable_description(tiff_series: list[Any]) -> bool:
    """Return whether `tiff_series` have axes from a description, and all their pages are in this file."""
    is_written_by_page = len(tiff_series) > 1 and all(
        source_series.kind == "shaped" and source_series.shape == source_series.keyframe.shape
        for source_series in tiff_series
    )
    return (
        bool(tiff_series)
        and not is_written_by_page
        and all(
            source_series.kind not in ("generic", "uniform")
            and not source_series.is_multifile
            and (source_series.dataoffset is not None or None not in source_series.pages)
            for source_series in tiff_series
        )
    )


def _read_described_series(path: Path, tiff_series: Any) -> Series:
    page = tiff_series.keyframe
    # Axes of length 1 are omitted, except the axes of the page.
    nonsingleton_axes = [
        letter_and_length
        for letter_and_length in zip(tiff_series.axes, tiff_series.shape, strict=True)
        if letter_and_length[1] > 1
    ]
    n_leading_axes = len(nonsingleton_axes) - sum(length > 1 for length in page.shape)
    axis_lengths = tuple(length for _, length in nonsingleton_axes)
    if n_leading_axes >= 0 and axis_lengths[n_leading_axes:] == page.shape:
        leading_shape, axes = (
            axis_lengths[:n_leading_axes],
            "".join(letter for letter, _ in nonsingleton_axes),
        )
    else:
        n_pages = tiff_series.size // page.size
        leading_shape, axes = ((n_pages,), "I" + page.axes) if n_pages > 1 else ((), page.axes)
    data_offset = tiff_series.dataoffset
    is_mappable = data_offset is not None and not needs_conversion(page)
    pages = [] if is_mappable or tiff_series.is_truncated else tiff_series.pages
    # tifffile corrects the pages of some vendors' files, so such pages are looked up by index.
    has_standard_ifds = tiff_series.kind in ("ome", "imagej", "shaped")
    page_locations = [
        _PageLocation(series_page.index, series_page.offset if has_standard_ifds else 0)
        for series_page in pages
    ]
    series = _make_series(path, page, leading_shape, axes, data_offset, page_locations)
    has_stored_shape = series.shape[len(leading_shape) :] == page.shape
    if tiff_series.kind == "imagej" or (tiff_series.kind == "shaped" and has_stored_shape):
        series.metadata["tiff"]["description"] = page.description
    elif tiff_series.kind != "ome":
        series.metadata["tiff"]["write_axes"] = True
    return series


def _group_pages_by_layout(path: Path, file: tifffile.TiffFile) -> list[Series]:
    """Return one series per run of pages with the same layout, excluding masks and overviews."""
    all_pages = [page.aspage() for page in file.pages]
    data_pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)] or all_pages
    all_series = []
    for _, page_group in itertools.groupby(data_pages, _make_layout_key):
        pages: list[Any] = list(page_group)
        page, page_locations = (
            pages[0],
            [_PageLocation(grouped_page.index, grouped_page.offset) for grouped_page in pages],
        )
        if len(pages) > 1:
            series = _make_series(path, page, (len(pages),), "I" + page.axes, None, page_locations)
        else:
            data_offset = page.dataoffsets[0] if page.is_final else None
            series = _make_series(path, page, (), page.axes, data_offset, page_locations)
        # A description of the file's structure would not match the retained pages.
        if not (page.is_shaped or page.is_imagej or page.is_ome):
            series.metadata["tiff"]["description"] = page.description
        all_series.append(series)
    mask_pages = [page for page in all_pages if page.is_mask and not page.is_reduced]
    image_shape = (all_series[0].get_axis_length("Y"), all_series[0].get_axis_length("X"))
    if len(data_pages) == len(mask_pages) == 1 and mask_pages[0].shape == image_shape:
        all_series[0].metadata["tiff"]["mask"] = pack_mask(mask_pages[0])
    return all_series


def _make_layout_key(page: Any) -> tuple[Any, ...]:
    colormap = None if page.colormap is None else page.colormap.tobytes()
    layout = (page.shape, page.axes, page.dtype, page.bitspersample, page.photometric, page.extrasamples)
    return (*layout, colormap, page.tags.valueof("Orientation", 1), page.resolution, page.iccprofile)


def _make_series(
    path: Path,
    page: Any,
    leading_shape: tuple[int, ...],
    axes: str,
    data_offset: int | None,
    page_locations: list[_PageLocation],
) -> Series:
    """Return a lazy series with the layout of `page`. `data_offset` is set for contiguous data."""
    photometric = page.photometric.name
    is_decoded_as_rgb = photometric == "YCBCR" and "JPEG" in page.compression.name
    if photometric not in _SUPPORTED_PHOTOMETRICS and not is_decoded_as_rgb:
        raise InvalidContentError(f"its color space is {photometric}; save it as RGB or gray")
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise InvalidContentError(f"its samples are {page.dtype}, not real numbers")
    if page.nbytes > page.parent.filehandle.size and len(page.dataoffsets) < math.prod(page.chunked):
        raise InvalidContentError(f"it declares the shape {page.shape}, but has too few strips or tiles")
    shape, dtype, page_axes = page.shape, page.dtype, page.axes
    if needs_conversion(page):
        shape, dtype = get_converted_layout(page)
        page_axes = "YXS"[: len(shape)]
        axes = axes[: len(leading_shape)] + page_axes
    lazy_samples: Any
    if data_offset is not None and not needs_conversion(page):
        lazy_samples = MappedArray(
            path, data_offset, leading_shape + shape, dtype.newbyteorder(page.parent.byteorder)
        )
    else:
        # The pixel count that is compared with `MAX_PIXELS` is at least `page.size // 4`.
        check_pixel_count(max(page.imagewidth * page.imagelength * page.imagedepth, page.size // 4))
        if data_offset is not None:  # Raises FileFormatError if the file is shorter than the declared stack.
            MappedArray(path, data_offset, leading_shape + page.shape, page.dtype)
        lazy_samples = PlaneStack(
            leading_shape, shape, dtype, functools.partial(_decode_pages, path, page_locations, data_offset)
        )
    series = Series(lazy_samples, axes, read_tags(page))
    axis_steps = read_steps(series.metadata, page.parent.imagej_metadata or {})
    series.metadata.update(make_spacing_metadata(axes, axis_steps))
    _add_sample_metadata(series, page, page_axes)
    return series


def _add_sample_metadata(series: Series, page: Any, page_axes: str) -> None:
    """Add the layout and the interpretation of the samples of `page` to the metadata of `series`."""
    metadata, tiff_metadata = series.metadata, series.metadata["tiff"]
    photometric = page.photometric.name
    tiff_metadata["page_axes"] = page_axes.replace("Z", "")
    tiff_metadata["compressed"] = page.compression != tifffile.COMPRESSION.NONE
    tiff_metadata["rgb"] = photometric in ("RGB", "YCBCR", "SEPARATED") or is_indexed_color(page)
    if page.colormap is not None and not needs_conversion(page):
        tiff_metadata["colormap"] = page.colormap.astype("<u2").tobytes()
    if photometric == "MINISWHITE":
        metadata["inverted"] = True
    n_bits = page.bitspersample
    if series.dtype.kind == "u" and isinstance(n_bits, int) and 8 < n_bits < 8 * series.dtype.itemsize:
        metadata["maximum"] = 2**n_bits - 1
    alpha_indices = [
        index for index, sample_type in enumerate(page.extrasamples) if sample_type in _ALPHA_TYPES
    ]
    if alpha_indices and "S" in page_axes:
        sample_axis = len(series.shape) - len(page_axes) + page_axes.index("S")
        if sample_axis == series.channel_axis:
            metadata["alpha_band"] = series.shape[sample_axis] - len(page.extrasamples) + alpha_indices[0]
            metadata["premultiplied"] = page.extrasamples[alpha_indices[0]] == tifffile.EXTRASAMPLE.ASSOCALPHA


def _load_page(file: tifffile.TiffFile, location: _PageLocation) -> Any:
    """Return the page at `location`. With an IFD offset, the preceding pages are not parsed."""
    if not location.ifd_offset:
        return file.pages[location.page_index]
    file.filehandle.seek(location.ifd_offset)
    return tifffile.TiffPage(file, location.page_index)


def _decode_pages(
    path: Path, page_locations: list[_PageLocation], data_offset: int | None, plane_indices: list[int]
) -> Iterator[np.ndarray]:
    """Yield planes from `page_locations` or, for a stack with a single IFD, from `data_offset`."""
    with translate_read_errors(path, "an image"), tifffile.TiffFile(path) as file:
        for plane_index in plane_indices:
            if page_locations:
                page = _load_page(file, page_locations[plane_index])
                samples, page = page.asarray(maxworkers=1), page.keyframe
            else:
                page = file.pages.first
                assert data_offset is not None
                assert page.dtype is not None
                file.filehandle.seek(data_offset + plane_index * page.nbytes)
                stored_dtype = page.dtype.newbyteorder(file.byteorder)
                samples = file.filehandle.read_array(stored_dtype, math.prod(page.shape)).reshape(page.shape)
            yield convert_samples(samples, page) if needs_conversion(page) else samples
