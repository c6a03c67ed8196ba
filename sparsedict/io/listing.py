"""Finding the input files in directories, and naming their outputs."""

import collections
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._files import StrPath, check_input_paths, truncate_filename
from .reading import ENVI_SUFFIX, SERIES_SUFFIXES, get_suffix
from .safetensors_files import SAFETENSORS_SUFFIX

_SHARD_SUFFIXES = (".npy", SAFETENSORS_SUFFIX)
UNSUPPORTED_IMAGE_SUFFIXES = (
    ".heic",
    ".heif",
    ".jp2",
    ".jxl",
    ".exr",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".psd",
)
_logger = logging.getLogger("sparsedict")


class InputFile(NamedTuple):
    """An input file. `name` is its path relative to the specified directory."""

    path: Path
    name: str


def find_series_files(
    sources: StrPath | Iterable[StrPath], *, skip_mixed_audio: bool = True
) -> list[InputFile]:
    """Return the files in `sources`, and the images, volumes and audio below its directories, sorted by name.

    With `skip_mixed_audio`, audio is skipped in a directory that has images. A subdirectory that cannot be
    listed is returned as an entry, so that it is reported like any other unreadable file.
    """
    source_paths, input_files = check_input_paths(sources), []
    for source_path in source_paths:
        if not source_path.is_dir():
            input_files.append(InputFile(source_path, source_path.name))
            continue
        listing_errors: list[OSError] = []
        all_paths = list(_walk_visible_files(source_path, listing_errors))
        series_paths = list(filter(_is_series_file, all_paths))
        skipped_paths = [path for path in all_paths if get_suffix(path) in UNSUPPORTED_IMAGE_SUFFIXES]
        if skip_mixed_audio and (
            image_paths := [path for path in series_paths if get_suffix(path) != ".wav"]
        ):
            skipped_paths += [path for path in series_paths if get_suffix(path) == ".wav"]
            series_paths = image_paths
        if skipped_paths:
            _logger.warning(
                "skipping %d file(s) in other formats, such as %s", len(skipped_paths), min(skipped_paths)
            )
        if not series_paths:
            raise (
                listing_errors[0]
                if listing_errors
                else ValueError(
                    f"there are no images, volumes or audio files in {source_path}, nor .npy or "
                    "safetensors shards"
                )
            )
        series_paths = sorted(series_paths + [Path(error.filename) for error in listing_errors])
        name_prefix = Path(source_path.resolve().name if len(source_paths) > 1 else "")
        input_files += [
            InputFile(path, (name_prefix / path.relative_to(source_path)).as_posix()) for path in series_paths
        ]
    return input_files


def find_array_shards(directory: Path) -> list[Path]:
    """Return the .npy and safetensors files below `directory` in natural order: part2 precedes part10.

    Return an empty list if `directory` contains images, volumes or audio, which take precedence.
    """
    listing_errors: list[OSError] = []
    shard_paths = []
    for path in _walk_visible_files(directory, listing_errors):
        if _is_series_file(path):
            return []
        if get_suffix(path) in _SHARD_SUFFIXES:
            shard_paths.append(path)
    if shard_paths and listing_errors:
        raise listing_errors[0]
    return sorted(shard_paths, key=_make_natural_sort_key)


def _make_natural_sort_key(path: Path) -> tuple[list[list[str | int]], Path]:
    """Return a key that compares the digit sequences in `path` as integers."""
    tokens_by_component = [re.split(r"(\d+)", component) for component in path.parts]
    return [
        [int(token) if index % 2 else token for index, token in enumerate(tokens)]
        for tokens in tokens_by_component
    ], path


def _is_series_file(path: Path) -> bool:
    suffix = get_suffix(path)
    if suffix != ENVI_SUFFIX:
        return suffix in SERIES_SUFFIXES
    from .envi import is_cube_header  # Imported on first use, to reduce the start-up time.

    # Radiance, Analyze and several sidecar formats also use the extension .hdr.
    return is_cube_header(path)


def _walk_visible_files(root: Path, listing_errors: list[OSError]) -> Iterator[Path]:
    """Yield the non-hidden files below `root`, following symbolic links.

    Listing errors are appended to `listing_errors`. Each directory is visited once. Links are followed last,
    so that a directory is listed under its real name. A link to an ancestor of `root` is not followed.
    """
    resolved_root = Path(os.path.realpath(root))
    visited_directories = set(map(str, resolved_root.parents))
    pending_directories = collections.deque([root])
    while pending_directories:
        for parent, directory_names, file_names in os.walk(
            pending_directories.popleft(), onerror=listing_errors.append
        ):
            if (resolved_parent := os.path.realpath(parent)) in visited_directories:
                directory_names.clear()
                continue
            visited_directories.add(resolved_parent)
            directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
            pending_directories.extend(
                path for name in directory_names if (path := Path(parent, name)).is_symlink()
            )
            yield from (Path(parent, name) for name in file_names if not name.startswith("."))


def iter_candidate_paths(path: Path, suffix: str) -> Iterator[Path]:
    """Yield names for the file `path` in the format `suffix`: a.jpg.png, a.jpg-2.png, and so on."""
    for name_suffix in itertools.chain([suffix], (f"-{index}{suffix}" for index in itertools.count(2))):
        yield path.with_name(truncate_filename(path.name, name_suffix))


def assign_output_paths(
    input_names: Sequence[str], suffixes: Sequence[str], output_directory: Path
) -> list[Path]:
    """Return a distinct path in `output_directory` for each pair of `input_names` and `suffixes`."""
    # `input_names` are untrusted: remove anchors and ".." to prevent path traversal.
    relative_paths = [
        Path(
            *[component for component in Path(name).parts[bool(Path(name).anchor) :] if component != ".."]
            or ["image"]
        )
        for name in input_names
    ]
    reserved_names = {
        str(parent).casefold() for relative_path in relative_paths for parent in relative_path.parents
    }
    output_paths = list(relative_paths)
    # Assign paths with an unchanged suffix first, so that a name collision never renames those files.
    for index in sorted(
        range(len(output_paths)), key=lambda i: get_suffix(relative_paths[i]) != suffixes[i].lower()
    ):
        relative_path, suffix = relative_paths[index], suffixes[index]
        stem = relative_path.name[: len(relative_path.name) - len(get_suffix(relative_path))]
        candidate_paths = itertools.chain(
            [relative_path.with_name(truncate_filename(stem, suffix))],
            iter_candidate_paths(relative_path, suffix),
        )
        output_paths[index] = next(
            path
            for path in candidate_paths
            if str(path).casefold() not in reserved_names and not (output_directory / path).is_dir()
        )
        reserved_names.add(str(output_paths[index]).casefold())
    return [output_directory / path for path in output_paths]
