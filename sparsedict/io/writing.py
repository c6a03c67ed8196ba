"""Writing series in the format of a file's extension, or rejecting a format that would lose information."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .. import _checks
from .._files import StrPath
from . import envi, hdf5_writing, images, matlab, numpy_files
from .arrays import WRITABLE_ARRAY_SUFFIXES
from .hdf5 import HDF5_SUFFIXES
from .image_suffixes import PILLOW_SUFFIXES
from .page import Page, PremultipliedPage
from .reading import ENVI_SUFFIX, IMAGE_SUFFIXES, NIFTI_SUFFIXES, SERIES_SUFFIXES, TIFF_SUFFIXES, get_suffix
from .series import Series
from .spacing import make_spacing_metadata, make_step

WRITABLE_SUFFIXES = (*SERIES_SUFFIXES, *WRITABLE_ARRAY_SUFFIXES)
_COMPLEX_SUFFIXES = (*HDF5_SUFFIXES, ".npy", ".npz", ".mat")
"""The extensions of the formats in which complex values are written."""


class _Writer(Protocol):
    """The functions that the module of each writable format defines."""

    def describe_data_loss(self, all_series: Sequence[Series], suffix: str) -> str | None:
        """Describe the content of `all_series` that the format cannot store, or return None.

        The samples are not read.
        """

    def write_file(self, path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
        """Write `all_series`, for which `describe_data_loss` returned None, atomically."""


def _import_writer(suffix: str) -> _Writer:
    """Return the module for one of `WRITABLE_SUFFIXES`. Slow imports are deferred to first use."""
    if suffix in TIFF_SUFFIXES:
        from . import tiff_writing

        return tiff_writing
    if suffix in NIFTI_SUFFIXES:
        from . import nifti

        return nifti
    if suffix == ".wav":
        from . import wav

        return wav
    if suffix in PILLOW_SUFFIXES:
        return images
    writers: dict[str, _Writer] = {
        ENVI_SUFFIX: envi,
        ".npy": numpy_files,
        ".npz": numpy_files,
        ".mat": matlab,
    }
    return writers.get(suffix, hdf5_writing)


def _add_derived_spacing(series: Series) -> Series:
    """Return `series` with the spacing that its stored header defines.

    Codes files of version 0.2.0 contain the header, but no "spacing" entry.
    """
    if "spacing" in series.metadata:
        return series
    if "nifti" in series.metadata:
        from . import nifti

        spacing_metadata = nifti.derive_spacing(series)
    elif "tiff" in series.metadata:
        from . import tiff_reading

        spacing_metadata = tiff_reading.derive_spacing(series)
    elif sample_rate := series.metadata.get("sample_rate"):
        spacing_metadata = make_spacing_metadata(series.axes, {"T": make_step(1 / sample_rate, "s")})
    else:
        return series
    return dataclasses.replace(series, metadata=series.metadata | spacing_metadata)


def describe_data_loss(suffix: str, all_series: Sequence[Series]) -> str | None:
    """Describe the content of `all_series` that the format `suffix` cannot store, or return None."""
    if len(all_series) > 1 and suffix not in TIFF_SUFFIXES:
        return f"{len(all_series)} pages"
    if suffix not in _COMPLEX_SUFFIXES and any(series.dtype.kind == "c" for series in all_series):
        return "complex values"
    return _import_writer(suffix).describe_data_loss(list(map(_add_derived_spacing, all_series)), suffix)


def check_writable(path: StrPath, all_series: Sequence[Series]) -> None:
    """Raise ValueError if the format of `path` is unknown or cannot store `all_series`."""
    if get_suffix(path) not in WRITABLE_SUFFIXES:
        raise ValueError(f"{path} does not end in a known format, such as .png, .tif or .npy")
    if data_loss := describe_data_loss(get_suffix(path), all_series):
        alternative_suffix = ".h5" if describe_data_loss(".tif", all_series) else ".tif"
        if get_suffix(path) == ".npy" and len(all_series) == 1:
            alternative_suffix = ".npz"
        raise ValueError(f"{path} cannot hold {data_loss}; use {alternative_suffix}")


def write_series(path: StrPath, all_series: Sequence[Series], *, overwrite: bool) -> None:
    """Write `all_series` atomically, in the format of the extension of `path`."""
    check_writable(path, all_series)
    suffix, all_series = get_suffix(path), list(map(_add_derived_spacing, all_series))
    _import_writer(suffix).write_file(Path(path), all_series, suffix, overwrite=overwrite)


def write_pages(path: StrPath, pages: Sequence[Page]) -> None:
    """Write an image file, in the format of its extension. A failed write leaves an existing file intact.

    Parameters
    ----------
    path : path
        A format that would lose pages, depth, bands or transparency is rejected. TIFF stores all four.
    pages : sequence of Page
        The images, in order.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> gray = np.zeros((4, 6), np.uint8)
    >>> sd.write_pages("clear.png", [sd.Page(gray, alpha=gray)])
    >>> sd.read_pages("clear.png")[0].alpha.shape
    (4, 6)
    """
    if not pages:
        raise ValueError("pages is empty")
    if Path(path).suffix.lower() not in IMAGE_SUFFIXES:
        raise ValueError(f"{path} does not end in an image format, such as .png or .tif")
    write_series(path, [_convert_page(page) for page in pages], overwrite=True)


def _convert_page(page: Page) -> Series:
    samples = np.asarray(_checks.convert_tensor(page.pixels, "pixels"))
    if samples.ndim not in (2, 3):
        raise ValueError(f"pixels must be (height, width) or (height, width, bands), but are {samples.shape}")
    metadata: dict[str, Any] = {"icc_profile": page.icc_profile} if page.icc_profile else {}
    if page.alpha is not None:
        samples = np.dstack([samples, _checks.convert_tensor(page.alpha, "alpha")])
        metadata |= {"alpha_band": samples.shape[2] - 1, "premultiplied": isinstance(page, PremultipliedPage)}
    return Series(samples, "YXS"[: samples.ndim], metadata)
