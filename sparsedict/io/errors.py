"""Size limits, and the translation of decoder exceptions into messages that name the file."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator

from .. import _checks
from .._files import StrPath
from ..exceptions import FileFormatError

MAX_PIXELS = 170_000_000
"""The maximum pixel count per decode: one compressed page, or all frames of an animation."""
MAX_COMPRESSION_RATIO = 2000
"""Deflate compresses by at most 1032:1, so a higher declared ratio indicates a truncated file."""
_warning_filter_lock = threading.RLock()


@contextlib.contextmanager
def ignore_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore a decoder's warnings of `category`.

    The warning filters are global, so without the lock, concurrent readers could leave the filter installed.
    """
    with _warning_filter_lock, warnings.catch_warnings(action="ignore", category=category):
        yield


class InvalidContentError(ValueError):
    """An error that this package detected in a file. `translate_read_errors` adds the path to its message."""


class PixelLimitError(ValueError):
    """An image has more than `MAX_PIXELS` pixels."""


def check_pixel_count(n_pixels: int) -> None:
    """Raise PixelLimitError if `n_pixels` exceeds `MAX_PIXELS`."""
    if n_pixels > MAX_PIXELS:
        raise PixelLimitError


def check_read_memory(n_bytes: int, description: str) -> None:
    """Raise FileFormatError if the `n_bytes` that a file declares exceed the available memory."""
    try:
        _checks.check_available_memory(n_bytes, description)
    except ValueError as error:
        raise FileFormatError(str(error)) from None


@contextlib.contextmanager
def translate_read_errors(path: StrPath, format_name: str | None = None) -> Iterator[None]:
    """Convert exceptions raised while parsing `path` to FileFormatError.

    Only the text of an `InvalidContentError` is shown; a library's exception remains as `__cause__`.
    `format_name` identifies a third-party format, in which a valid file may use an unsupported feature.
    """
    name = os.fspath(path)
    prefix = f"{name} cannot be read as {format_name}" if format_name else f"{name} is damaged"
    try:
        yield
    except FileFormatError, FileNotFoundError, PermissionError:
        raise
    except InvalidContentError as error:
        raise FileFormatError(f"{prefix}: {error}") from error
    except PixelLimitError:
        raise FileFormatError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError as error:
        raise FileFormatError(f"{name} declares more data than fits in the available memory") from error
    except Exception as error:
        if "filter returned failure" in str(error):  # h5py has no exception type for a checksum error.
            reason = "a checksum does not match"
        elif format_name:
            reason = "it is truncated or corrupt, or uses an unsupported feature of the format"
        else:
            reason = "a dataset or attribute is missing or invalid"
        raise FileFormatError(f"{prefix}: {reason}") from error
