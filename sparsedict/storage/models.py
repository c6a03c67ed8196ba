"""Dictionaries, hierarchies and filters in HDF5.

The string keys in this module are part of the file format, and are independent of the models' field names.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np
import xxhash

from .._files import StrPath
from ..exceptions import FileFormatError
from ..io.errors import translate_read_errors
from ..models.dictionary import Dictionary
from ..models.preprocessing import Preprocessing
from ..models.protocol import Model, ModelKind
from .container import (
    CODES_CONTENTS,
    INDEX_NAME,
    MODEL_CONTENTS,
    check_hdf5_extension,
    create_file,
    open_file,
)
from .datasets import append_rows, read_attributes, read_dataset, write_attributes
from .exports import (
    EXPORT_SUFFIXES,
    export_model,
    get_group_arrays,
    has_export_suffix,
    is_export_format,
    load_exported_model,
)
from .preprocessing import (
    format_preprocessing,
    get_projection_datasets,
    read_preprocessing,
    write_preprocessing,
)

if TYPE_CHECKING:
    from ..models.filters import Filters
    from ..models.hierarchy import Hierarchy

type _DigestInput = Iterator[str | np.ndarray]


def save(path: StrPath, model: Model) -> None:
    """Write a `Dictionary`, a `Hierarchy` or `Filters` to HDF5, or export a dictionary's arrays.

    Parameters
    ----------
    path : path
        The extension selects the format. HDF5 (.h5, .hdf5, .hdf, .he5 or no extension) stores any model.
        .npz and .safetensors store a `Dictionary` with no projection, as the arrays "atoms" and, if the
        model has one, "intercept", and its groups. .npy stores only the atoms, so it is rejected for a model
        with an intercept, groups or preprocessing. safetensors is rejected for complex atoms. An existing
        file is replaced, unless it contains codes. A failed write leaves the existing file unchanged.
    model : Dictionary, Hierarchy or Filters
        Except in .npy, it is saved with its preprocessing and coding options. Only HDF5 stores its
        learning history.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.save("atoms.h5", sd.Dictionary(np.eye(3), alpha=0.1))
    >>> sd.load("atoms.h5").alpha
    0.1
    >>> sd.save("atoms.npz", sd.Dictionary(np.eye(2), intercept=[5.0, 7.0]))
    >>> with np.load("atoms.npz") as archive:
    ...     archive["intercept"]
    array([5., 7.])
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a Dictionary, a Hierarchy or Filters, not {type(model).__name__}; wrap an "
            "array of atoms in Dictionary() or Filters(). To write codes, use encode_file"
        )
    check_hdf5_extension(path, EXPORT_SUFFIXES)
    if h5py.is_hdf5(path):
        with contextlib.suppress(FileFormatError), open_file(path, *CODES_CONTENTS):
            raise FileExistsError(f"{path} contains codes, which saving would destroy; specify another path")
    if has_export_suffix(path):
        export_model(path, model)
    else:
        write_model_file(path, model)


def write_model_file(path: StrPath, model: Model) -> None:
    """Write `model` to `path` without the checks of `save`, for files inside a job directory."""
    with create_file(path, model.kind, overwrite=True) as file:
        write_model(file, model)


def write_model(file: h5py.File, model: Model) -> None:
    """Write `model` to the group "dictionary" of `file`."""
    _SERIALIZERS[model.kind].write_group(file.create_group("dictionary"), model)


def load(path: StrPath) -> Model:
    """Read a `Dictionary`, a `Hierarchy` or `Filters` from a model file or a codes file.

    Parameters
    ----------
    path : path
        An output of `save`, `learn_file` or `encode_file`, from this release or an earlier release. The
        rows of a .npy matrix are read as atoms, as is the array "atoms" of any .npz or safetensors file.

    Returns
    -------
    Dictionary, Hierarchy or Filters

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.save("atoms.h5", sd.Dictionary(np.eye(3)))
    >>> sd.load("atoms.h5")
    Dictionary(3 atoms of 3 features, float64)
    """
    if is_export_format(path):
        return load_exported_model(Path(path))
    with open_file(path, *MODEL_CONTENTS, *CODES_CONTENTS) as file, translate_read_errors(path):
        if "dictionary" not in file and "shard" in file["settings"].attrs:
            raise FileFormatError(
                f"{path} is a shard whose dictionary is in {INDEX_NAME}; specify its directory"
            )
        group = file["dictionary"]
        # A codes file does not store the model's kind, so `kind` is inferred from the members of `group`.
        kind: ModelKind = (
            "filters" if "filters" in group else "hierarchy" if "levels" in group else "dictionary"
        )
        return _SERIALIZERS[kind].read_group(group)


def compute_model_digest(model: Model) -> str:
    """Return a hash of the arrays and settings that determine the codes of `model`.

    The digest is stored in files, so the hashed text and the order of the arrays are part of the format.
    """
    hasher = xxhash.xxh3_128()
    for digest_input in _SERIALIZERS[model.kind].iter_digest_input(model):
        hasher.update(
            digest_input.encode()
            if isinstance(digest_input, str)
            else np.ascontiguousarray(digest_input).data
        )
    return hasher.hexdigest()


def _iter_level_digest_input(
    preprocessing: Preprocessing, atoms: np.ndarray, alpha: float | None, positive: bool | None
) -> _DigestInput:
    yield f"({format_preprocessing(preprocessing)}, {alpha!r}, {positive!r})"
    yield atoms
    if preprocessing.projection:
        yield from get_projection_datasets(preprocessing.projection).values()


def _write_history(group: h5py.Group, history: dict[str, np.ndarray]) -> None:
    history_group = group.create_group("history")
    for name, step_values in history.items():
        append_rows(history_group, name, step_values)


def _read_history(group: h5py.Group) -> dict[str, np.ndarray]:
    return {name: read_dataset(group["history"], name) for name in group["history"]}


def _write_intercept(group: h5py.Group, intercept: np.ndarray | None) -> None:
    if intercept is not None:
        append_rows(group, "intercept", intercept)


def _read_intercept(group: h5py.Group) -> np.ndarray | None:
    return read_dataset(group, "intercept") if "intercept" in group else None


def _iter_intercept_digest_input(intercept: np.ndarray | None) -> _DigestInput:
    """Yield nothing if `intercept` is None, so that the digest is the same as in format version 2."""
    if intercept is not None:
        yield "intercept"
        yield intercept


def _write_dictionary(group: h5py.Group, dictionary: Dictionary) -> None:
    append_rows(group, "atoms", dictionary.atoms)
    if dictionary.pixel_atoms is not dictionary.atoms:
        append_rows(group, "pixel_atoms", dictionary.pixel_atoms)
    _write_intercept(group, dictionary.intercept)
    write_attributes(
        group,
        {
            "alpha": dictionary.alpha,
            "n_nonzero": dictionary.n_nonzero,
            "positive": dictionary.positive,
            "l1": dictionary.l1 or None,
            "group_size": dictionary.group_size,
        },
    )
    for name, array in get_group_arrays(dictionary).items():
        append_rows(group, name, array)
    write_preprocessing(group, dictionary.preprocessing)
    _write_history(group, dictionary.history)


def _read_dictionary(group: h5py.Group) -> Dictionary:
    attributes = read_attributes(group)
    return Dictionary(
        read_dataset(group, "atoms"),
        preprocessing=read_preprocessing(group),
        pixel_atoms=read_dataset(group, "pixel_atoms") if "pixel_atoms" in group else None,
        intercept=_read_intercept(group),
        alpha=attributes.get("alpha"),
        n_nonzero=attributes.get("n_nonzero"),
        positive=bool(attributes["positive"]),
        groups=read_dataset(group, "groups") if "groups" in group else None,
        group_weights=read_dataset(group, "group_weights") if "group_weights" in group else None,
        l1=attributes.get("l1", 0.0),
        group_size=attributes.get("group_size"),
        history=_read_history(group),
    )


def _iter_dictionary_digest_input(dictionary: Dictionary) -> _DigestInput:
    yield from _iter_level_digest_input(
        dictionary.preprocessing, dictionary.atoms, dictionary.alpha, dictionary.positive
    )
    yield from _iter_intercept_digest_input(dictionary.intercept)
    if dictionary.groups is not None or dictionary.group_size is not None:
        yield f"groups({dictionary.l1!r}, {dictionary.group_size!r})"
        yield from get_group_arrays(dictionary).values()


def _write_hierarchy(group: h5py.Group, hierarchy: Hierarchy) -> None:
    append_rows(group, "atoms", hierarchy.pixel_atoms)
    _write_intercept(group, hierarchy.intercept)
    write_preprocessing(group, hierarchy.preprocessing)
    for level_index, level in enumerate(hierarchy.levels):
        _write_dictionary(group.create_group(f"levels/{level_index}"), level)


def _read_hierarchy(group: h5py.Group) -> Hierarchy:
    from ..models.hierarchy import Hierarchy  # Imported on first use, to reduce the start-up time.

    levels = tuple(
        _read_dictionary(group[f"levels/{level_index}"]) for level_index in range(len(group["levels"]))
    )
    return Hierarchy(
        levels, read_dataset(group, "atoms"), read_preprocessing(group), intercept=_read_intercept(group)
    )


def _iter_hierarchy_digest_input(hierarchy: Hierarchy) -> _DigestInput:
    yield from _iter_level_digest_input(hierarchy.preprocessing, hierarchy.pixel_atoms, None, None)
    for level in hierarchy.levels:
        yield from _iter_dictionary_digest_input(level)
    yield from _iter_intercept_digest_input(hierarchy.intercept)


def _get_filter_attributes(model: Filters) -> dict[str, Any]:
    return {
        "alpha": model.alpha,
        "positive": model.positive,
        "knot_spacing": model.knot_spacing,
        "channel_axis": model.channel_axis,
        "spread": model.spread,
    }


def _write_filters(group: h5py.Group, model: Filters) -> None:
    append_rows(group, "filters", model.filters)
    write_attributes(group, _get_filter_attributes(model))
    _write_history(group, model.history)


def _read_filters(group: h5py.Group) -> Filters:
    from ..models.filters import Filters  # Imported on first use, to reduce the start-up time.

    attributes = read_attributes(group)
    return Filters(
        read_dataset(group, "filters"),
        alpha=attributes.get("alpha"),
        positive=bool(attributes["positive"]),
        knot_spacing=attributes.get("knot_spacing"),
        channel_axis=attributes.get("channel_axis"),
        spread=attributes.get("spread"),
        history=_read_history(group),
    )


def _iter_filters_digest_input(model: Filters) -> _DigestInput:
    yield repr(list(_get_filter_attributes(model).values()))
    yield from _iter_level_digest_input(model.preprocessing, model.pixel_atoms, model.alpha, model.positive)


class _Serializer[M: Model](NamedTuple):
    """The functions that write, read and hash one kind of model."""

    write_group: Callable[[h5py.Group, M], None]
    read_group: Callable[[h5py.Group], M]
    iter_digest_input: Callable[[M], _DigestInput]


_SERIALIZERS: dict[ModelKind, _Serializer[Any]] = {
    "dictionary": _Serializer(_write_dictionary, _read_dictionary, _iter_dictionary_digest_input),
    "hierarchy": _Serializer(_write_hierarchy, _read_hierarchy, _iter_hierarchy_digest_input),
    "filters": _Serializer(_write_filters, _read_filters, _iter_filters_digest_input),
}
