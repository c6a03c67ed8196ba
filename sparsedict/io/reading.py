"""Reading images, stacks, volumes and audio, each through the decoder for its extension."""

import math
import os
import shlex
import stat
import warnings
from pathlib import Path

import numpy as np

from .. import _checks
from .._files import StrPath
from ..exceptions import FileFormatError
from .errors import InvalidContentError, check_pixel_count, translate_read_errors
from .image_suffixes import PILLOW_SUFFIXES
from .page import Page, PremultipliedPage
from .series import Series

TIFF_SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff")
IMAGE_SUFFIXES = (*PILLOW_SUFFIXES, *TIFF_SUFFIXES)
NIFTI_SUFFIXES = (".nii", ".nii.gz")
ENVI_SUFFIX = ".hdr"
SERIES_SUFFIXES = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES, ENVI_SUFFIX, ".wav")
"""The extensions of the formats that define the meaning of their axes."""
_COMPOUND_SUFFIXES = tuple(suffix for suffix in SERIES_SUFFIXES if suffix.count(".") > 1)
_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": None}


def get_suffix(path: StrPath) -> str:
    """Return the lower-case extension of `path`, which may be compound, as in .nii.gz."""
    name = os.fspath(path).lower()
    return next(filter(name.endswith, _COMPOUND_SUFFIXES), None) or Path(name).suffix


def list_input_files(path: Path) -> list[Path]:
    """Return the files that `read_series` opens for `path`."""
    if path.suffix.lower() != ENVI_SUFFIX:
        return [path]
    from .envi import find_data_file  # Imported on first use, to reduce the start-up time.

    data_path = find_data_file(path)
    return [path, data_path] if data_path else [path]


def read_series(path: Path) -> list[Series]:
    """Return the series in `path`. Their values are read lazily if the format supports that."""
    suffix = get_suffix(path)
    if stat.S_ISDIR(path.stat().st_mode):
        os.listdir(path)  # Raises OSError for a subdirectory that could not be listed.
    if not path.is_file():
        raise FileFormatError(f"{path} is not a regular file")
    if suffix in _TABLE_DELIMITERS:
        raise FileFormatError(_format_table_error(path, _TABLE_DELIMITERS[suffix]))
    # The format modules are imported on first use, because their libraries are slow to import.
    with open(path, "rb") as stream:
        if suffix in NIFTI_SUFFIXES:
            from .nifti import read_nifti

            with translate_read_errors(path, "NIfTI"):
                return [read_nifti(path)]
        if suffix == ".wav":
            from .wav import read_wav

            with translate_read_errors(path, "WAV"):
                return [read_wav(path)]
        if suffix == ENVI_SUFFIX:
            from .envi import read_envi

            with translate_read_errors(path, "ENVI"):
                return [read_envi(path)]
        from .images import decode_frames, open_image

        with translate_read_errors(path, "an image"):
            if suffix not in TIFF_SUFFIXES and (image := open_image(stream)).format != "TIFF":
                return decode_frames(image, stream)
            from .tiff_reading import read_tiff

            return read_tiff(path)


def _format_table_error(path: Path, delimiter: str | None) -> str:
    """Return the message for a text table, with a shell command that converts it."""
    load_expression = f"np.loadtxt({str(path)!r}, delimiter={delimiter!r})"
    conversion_script = f"import numpy as np; np.save({str(path.with_suffix('.npy'))!r}, {load_expression})"
    quoted_script = (
        shlex.quote(conversion_script) if set(conversion_script) & set('"$`!') else f'"{conversion_script}"'
    )
    return (
        f"{path} is not an image and not an HDF5 file, and text tables such as CSV are not read. Convert "
        f"it, adding skiprows=1 if it has a header, with: python -c {quoted_script}"
    )


def read_pages(path: StrPath) -> list[Page]:
    """Read every page or frame of an image file, with its alpha channel.

    Parameters
    ----------
    path : path
        A TIFF, PNG, JPEG, BMP, GIF, WebP, AVIF or Netpbm file of up to 170,000,000 pixels in total.

    Returns
    -------
    list of Page
        In the file's order, upright and at their stored depth. Thumbnails and masks are omitted.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.write_pages("stack.tif", [sd.Page(np.full((4, 6), n, np.uint16)) for n in range(3)])
    >>> [int(page.pixels[0, 0]) for page in sd.read_pages("stack.tif")]
    [0, 1, 2]
    """
    all_series = read_series(Path(path))
    with translate_read_errors(path, "an image"):
        check_pixel_count(
            sum(math.prod(series.shape) // min(4, series.get_axis_length("S")) for series in all_series)
        )
        return [page for series in all_series for page in _split_into_pages(series)]


def _split_into_pages(series: Series) -> list[Page]:
    if series.ndim == 1:
        raise InvalidContentError("it contains a signal")
    # Channels that are stored as separate pages remain separate pages.
    leading_axes, page_axes = series.axes[:-2], series.axes[-2:]
    axes = series.axes if "alpha_band" in series.metadata else leading_axes.replace("C", "N") + page_axes
    series = Series(series.data, axes, series.metadata).load_if_small()
    page_type = PremultipliedPage if series.metadata.get("premultiplied") else Page
    pages = []
    for frame_index in range(series.count_frames(2)):
        frame = series.get_frame(frame_index, 2)
        pixels, alpha = series.normalize_polarity(frame[()]), series.get_alpha(frame)
        pages.append(
            page_type(
                np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels),
                np.ascontiguousarray(alpha[()][:, :, 0]) if alpha else None,
                series.metadata.get("icc_profile"),
            )
        )
    return pages


def read_image(path: StrPath, page: int | None = None) -> np.ndarray:
    """Read one image, upright and at its stored bit depth.

    A warning is issued if transparency is omitted, or further pages when `page` is not specified.
    `read_pages` returns both.

    Parameters
    ----------
    path : path
        An image file, as for `read_pages`.
    page : int, optional
        The index of the page or frame. By default 0.

    Returns
    -------
    ndarray of shape (height, width) or (height, width, bands)
        Gray, RGB, or the bands of a TIFF.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.write_pages("deep.png", [sd.Page(np.zeros((4, 6, 3), np.uint16))])
    >>> pixels = sd.read_image("deep.png")
    >>> pixels.shape, pixels.dtype
    ((4, 6, 3), dtype('uint16'))
    """
    pages = read_pages(path)
    if page is not None and _checks.check_int(page, "page", 0) >= len(pages):
        raise ValueError(f"page must be below {len(pages)} for {os.fspath(path)}, but is {page}")
    pixels, alpha, _ = pages[page or 0]
    if page is None and len(pages) > 1:
        warnings.warn(
            f"{os.fspath(path)} has {len(pages)} pages and this is the first; see page= and read_pages",
            stacklevel=2,
        )
    if alpha is not None and alpha.min() < (np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1):
        warnings.warn(
            f"{os.fspath(path)} has an alpha channel, which is omitted; read_pages returns it", stacklevel=2
        )
    return pixels
