"""Finding and validating the files from which an HDF5 dataset reads its values."""

import glob
import os
from pathlib import Path

import h5py
import numpy as np

from ..exceptions import FileFormatError
from .errors import MAX_COMPRESSION_RATIO
from .hdf5 import check_declared_size, has_all_chunks, open_hdf5

_MAX_LINK_DEPTH = 16
"""HDF5's default maximum link depth. A longer chain of links is treated as a cycle."""
_MAX_FILL_BYTES = 1 << 32
"""The maximum unallocated size of a dataset. Unwritten chunks are valid and read as the fill value, but a
larger unallocated size is treated as corruption, because processing it would take hours."""
_FILTER_NAMES = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "Zstandard"}


def find_source_files(path: Path, name: str, link_depth: int = 0) -> list[Path]:
    """Return every file that reading the dataset or group `name` opens.

    Raise FileFormatError for a missing or truncated source, which HDF5 would silently read as zeros.
    """
    if link_depth > _MAX_LINK_DEPTH:
        raise FileFormatError(f"{path}: the links or sources of {name} form a cycle")
    with open_hdf5(path) as file:
        path_components = [component for component in name.split("/") if component not in ("", ".")]
        for component_count in range(1, len(path_components) + 1):
            link = file.get("/".join(path_components[:component_count]), getlink=True)
            if link is None:
                raise FileFormatError(f"{path} has no dataset {name!r}")
            if isinstance(link, h5py.ExternalLink):
                target_path = _resolve_source_path(path, name, link.filename, "HDF5_EXT_PREFIX")
                return [
                    path,
                    *find_source_files(
                        target_path, "/".join([link.path, *path_components[component_count:]]), link_depth + 1
                    ),
                ]
            if isinstance(link, h5py.SoftLink):
                prefix = [] if link.path.startswith("/") else path_components[: component_count - 1]
                return find_source_files(
                    path, "/".join([*prefix, link.path, *path_components[component_count:]]), link_depth + 1
                )
        hdf5_object = file[name]
        if isinstance(hdf5_object, h5py.Group):
            member_sources = [
                find_source_files(path, f"{name}/{member}", link_depth + 1) for member in hdf5_object
            ]
            return [path, *(source for sources in member_sources for source in sources)]
        _check_filters(hdf5_object)
        if hdf5_object.external:
            return [path, *_find_external_storage(path, hdf5_object)]
        if hdf5_object.is_virtual:
            return [path, *_find_virtual_sources(path, hdf5_object, link_depth)]
        if not hdf5_object.id.get_storage_size():
            check_declared_size(hdf5_object)
        elif hdf5_object.nbytes > _MAX_FILL_BYTES and not has_all_chunks(hdf5_object):
            check_declared_size(hdf5_object, _MAX_FILL_BYTES)
        return [path]


def _find_virtual_sources(path: Path, dataset: h5py.Dataset, link_depth: int) -> list[Path]:
    source_paths = []
    creation_properties = dataset.id.get_create_plist()
    mapping_indices: dict[tuple[str, str], list[int]] = {}
    for mapping_index in range(creation_properties.get_virtual_count()):
        source = (
            creation_properties.get_virtual_filename(mapping_index),
            creation_properties.get_virtual_dsetname(mapping_index),
        )
        mapping_indices.setdefault(source, []).append(mapping_index)
    for (file_name, name), source_mapping_indices in mapping_indices.items():
        if "%b" in file_name + name:  # A printf-style mapping, which covers the files that exist.
            glob_pattern = glob.escape(str(path.parent / file_name)).replace("%b", "*")
            source_paths += sorted(map(Path, glob.glob(glob_pattern)))
            continue
        file_name, name = file_name.replace("%%", "%"), name.replace("%%", "%")
        source_path = (
            path
            if file_name == "."
            else _resolve_source_path(path, dataset.name, file_name, "HDF5_VDS_PREFIX")
        )
        try:
            source_paths += find_source_files(source_path, name, link_depth + 1)
            _check_source_extent(source_path, name, creation_properties, source_mapping_indices)
        except FileFormatError as error:
            if link_depth:
                raise
            raise FileFormatError(
                f"{path}: {dataset.name} reads data from other files, but {error}"
            ) from None
    stored_bytes = sum(source.stat().st_size for source in {path, *source_paths})
    if dataset.nbytes > MAX_COMPRESSION_RATIO * stored_bytes + _MAX_FILL_BYTES:
        raise FileFormatError(
            f"{path}: {dataset.name} declares {dataset.nbytes:,} bytes, far more than its sources store"
        )
    return source_paths


def _check_source_extent(
    path: Path, name: str, creation_properties: h5py.h5p.PropDCID, source_mapping_indices: list[int]
) -> None:
    """Raise FileFormatError unless the dataset `name` covers the mappings `source_mapping_indices`."""
    with open_hdf5(path) as file:
        if not isinstance(source_dataset := file[name], h5py.Dataset):
            raise FileFormatError(f"{path} has no dataset {name!r}")
        for mapping_index in source_mapping_indices:
            selection = creation_properties.get_virtual_srcspace(mapping_index)
            if selection.get_select_type() == h5py.h5s.SEL_ALL:
                is_too_small = (
                    source_dataset.size
                    < creation_properties.get_virtual_vspace(mapping_index).get_select_npoints()
                )
            elif selection.is_regular_hyperslab() and h5py.h5s.UNLIMITED in sum(
                selection.get_regular_hyperslab(), ()
            ):
                is_too_small = False
            else:
                max_index = selection.get_select_bounds()[1]
                is_too_small = len(max_index) != source_dataset.ndim or bool(
                    np.greater_equal(max_index, source_dataset.shape).any()
                )
            if is_too_small:
                raise FileFormatError(
                    f"{path}:{name}, of shape {source_dataset.shape}, is smaller than the mapped region"
                )


def _get_search_prefixes(path: Path, environment_variable: str) -> list[str]:
    prefixes = os.environ.get(environment_variable, "").split(os.pathsep)
    return [prefix.replace("${ORIGIN}", str(path.parent)) for prefix in prefixes if prefix]


def _resolve_source_path(path: Path, name: str, file_name: str, environment_variable: str) -> Path:
    """Return the file that `path` refers to as `file_name`, using HDF5's documented search order."""
    stored_path = Path(file_name)
    relative_path = Path(stored_path.name) if stored_path.is_absolute() else stored_path
    search_directories: list[str | Path] = [
        *_get_search_prefixes(path, environment_variable),
        path.parent,
        Path(),
        Path(os.path.realpath(path)).parent,
    ]
    candidate_paths = [stored_path] if stored_path.is_absolute() else []
    for candidate_path in candidate_paths + [
        Path(directory, relative_path) for directory in search_directories
    ]:
        if candidate_path.is_file():
            return candidate_path.absolute()
    raise FileFormatError(f"{path}: {name} reads data from {file_name}, which is missing")


def _find_external_storage(path: Path, dataset: h5py.Dataset) -> list[Path]:
    """Return the raw files of `dataset`. HDF5 would read zeros past the end of a truncated file."""
    prefix = _get_search_prefixes(path, "HDF5_EXTFILE_PREFIX")[:1]
    raw_paths, remaining_bytes = [], dataset.nbytes
    for file_name, offset, capacity_bytes in dataset.external:
        raw_path, n_bytes = Path(*prefix, file_name), min(capacity_bytes, remaining_bytes)
        if not raw_path.is_file() or raw_path.stat().st_size < offset + n_bytes:
            reason = "truncated" if raw_path.is_file() else "missing"
            raise FileFormatError(f"{path}: {dataset.name} reads data from {raw_path}, which is {reason}")
        raw_paths.append(raw_path.absolute())
        remaining_bytes -= n_bytes
    return raw_paths


def _check_filters(dataset: h5py.Dataset) -> None:
    """Raise FileFormatError if `dataset` uses a compression filter that is not installed."""
    creation_properties = dataset.id.get_create_plist()
    for filter_index in range(creation_properties.get_nfilters()):
        filter_id, _, _, filter_label = creation_properties.get_filter(filter_index)
        if not h5py.h5z.filter_avail(filter_id):
            name = _FILTER_NAMES.get(filter_id) or filter_label.decode(errors="replace") or "unnamed"
            raise FileFormatError(
                f"{dataset.file.filename}: {dataset.name} is compressed with the plug-in filter {filter_id} "
                f"({name}), which is not installed; install hdf5plugin, and set HDF5_PLUGIN_PATH to its "
                "plugins directory"
            )
