"""Creating, opening and identifying sparsedict HDF5 files by their root attributes and extension."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import h5py

from .._files import StrPath
from ..exceptions import FileFormatError
from ..io.errors import InvalidContentError, translate_read_errors
from ..io.hdf5 import HDF5_SUFFIXES, create_hdf5, open_hdf5

FORMAT_VERSION = 3
MODEL_CONTENTS = ("dictionary", "hierarchy", "filters")
"""The values of the `content` attribute in a model file."""
CODES_CONTENTS = ("codes", "sharded codes")
"""The values of the `content` attribute in a codes file and in the index of a shard directory."""
INDEX_NAME = "index.h5"


def check_hdf5_extension(path: StrPath, alternative_suffixes: tuple[str, ...] = ()) -> None:
    """Raise ValueError unless `path` has no extension, an HDF5 one, or one of `alternative_suffixes`."""
    suffixes = (*HDF5_SUFFIXES, *alternative_suffixes)
    if (extension := Path(path).suffix).lower() not in ("", *suffixes):
        format_names = " or ".join(("HDF5", *alternative_suffixes))
        raise ValueError(
            f"{os.fspath(path)} has the extension {extension}, but the output is written as {format_names}; "
            f"specify a name that ends in one of {', '.join(suffixes)}"
        )


@contextlib.contextmanager
def create_file(path: StrPath, content: str, *, overwrite: bool) -> Iterator[h5py.File]:
    """Yield a new file of the type `content`, which is published atomically as `path` on success."""
    with create_hdf5(path, overwrite=overwrite) as file:
        file.attrs.update(format="sparsedict", format_version=FORMAT_VERSION, content=content)
        yield file


@contextlib.contextmanager
def open_file(path: StrPath, *expected_contents: str) -> Iterator[h5py.File]:
    """Open `path`, or the index if `path` is a shard directory, for reading.

    Raise FileFormatError unless the file is in this format and its content is one of `expected_contents`.
    """
    if os.path.isdir(path):
        if not Path(path, INDEX_NAME).exists():
            raise FileFormatError(f"{os.fspath(path)} has no {INDEX_NAME}, so it is not a directory of codes")
        path = Path(path, INDEX_NAME)
    with open_hdf5(path) as file:
        if not _has_format_attribute(file):
            raise FileFormatError(f"{os.fspath(path)} is an HDF5 file, but not one that sparsedict wrote")
        with translate_read_errors(path):
            if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
                raise FileFormatError(
                    f"{os.fspath(path)} has format version {version}, newer than this release's "
                    f"{FORMAT_VERSION}; upgrade sparsedict"
                )
            if (content := str(file.attrs["content"])) not in expected_contents:
                raise FileFormatError(
                    f"{os.fspath(path)} contains {content}, not {' or '.join(expected_contents)}"
                )
            if link_name := file.visititems_links(
                lambda name, link: None if isinstance(link, h5py.HardLink) else name
            ):
                raise InvalidContentError(f"{link_name} is a link, which this format does not allow")
        yield file


def identify_file(path: StrPath) -> tuple[str, int]:
    """Return the content type and the format version of the model or codes at `path`."""
    with open_file(path, *MODEL_CONTENTS, *CODES_CONTENTS) as file:
        return str(file.attrs["content"]), int(file.attrs["format_version"])


def is_model_or_codes_file(path: Path) -> bool:
    """Return whether `path` is a file or a shard directory in this format, excluding decoded signals."""
    if path.is_dir():
        path = path / INDEX_NAME
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        return _has_format_attribute(file) and str(file.attrs.get("content")) != "signals"


def _has_format_attribute(file: h5py.File) -> bool:
    with translate_read_errors(file.filename):
        return str(file.attrs.get("format")) == "sparsedict"
