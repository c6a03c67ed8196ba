"""A dictionary's atoms and intercept as .npy, .npz or safetensors, for use in other programs.

The string keys in this module are part of the exported files.
"""

import json
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .._files import StrPath, write_atomically
from ..exceptions import FileFormatError
from ..io.arrays import StoredArray, array_cache_scope
from ..io.errors import InvalidContentError, translate_read_errors
from ..io.matrices import Matrix
from ..models.dictionary import Dictionary
from ..models.preprocessing import Preprocessing
from ..models.protocol import Model

EXPORT_SUFFIXES = (".npy", ".npz", ".safetensors")
_SETTINGS_KEY = "sparsedict"
"""The name of the .npz string array, or of the safetensors metadata entry, with the settings as JSON."""


def has_export_suffix(path: StrPath) -> bool:
    """Return whether the extension of `path` is one of `EXPORT_SUFFIXES`."""
    return Path(path).suffix.lower() in EXPORT_SUFFIXES


def is_export_format(path: StrPath) -> bool:
    """Return whether `path` is a file in an export format. Release 0.2.0 saved HDF5 under any extension."""
    return has_export_suffix(path) and not os.path.isdir(path) and not h5py.is_hdf5(path)


def is_exported_model(path: Path) -> bool:
    """Return whether `path` stores atoms with an intercept or settings, as opposed to a plain matrix."""
    if not is_export_format(path):
        return False
    array_names, settings_json = _read_export_header(path)
    return "atoms" in array_names and ("intercept" in array_names or settings_json is not None)


def get_group_arrays(dictionary: Dictionary) -> dict[str, np.ndarray]:
    """Return the group labels and group weights that `dictionary` has, keyed by their stored names."""
    arrays_by_name = {"groups": dictionary.groups, "group_weights": dictionary.group_weights}
    return {name: array for name, array in arrays_by_name.items() if array is not None}


def export_model(path: StrPath, model: Model) -> None:
    """Write `model` in the format that `path` specifies.

    Raise ValueError if the format cannot represent `model`.
    """
    dictionary, suffix = _check_exportable(path, model), Path(path).suffix.lower()
    exported_arrays: dict[str, Any] = {"atoms": np.ascontiguousarray(dictionary.atoms)}
    if dictionary.intercept is not None:
        exported_arrays["intercept"] = dictionary.intercept
    exported_arrays |= get_group_arrays(dictionary)
    settings_json = json.dumps(
        {
            "alpha": dictionary.alpha,
            "n_nonzero": dictionary.n_nonzero,
            "positive": dictionary.positive,
            "l1": dictionary.l1,
            "group_size": dictionary.group_size,
            "patch_shape": dictionary.preprocessing.patch_shape,
            "channels": dictionary.preprocessing.channels,
            "center": bool(dictionary.preprocessing.center),
            "normalize": bool(dictionary.preprocessing.normalize),
        }
    )
    with write_atomically(path, overwrite=True) as temporary_path, open(temporary_path, "wb") as stream:
        if suffix == ".npy":
            np.save(stream, exported_arrays["atoms"])
        elif suffix == ".npz":
            exported_arrays[_SETTINGS_KEY] = settings_json
            np.savez(stream, **exported_arrays)
        else:
            import safetensors.numpy  # Imported on first use, to shorten the start-up of the commands.

            stream.write(safetensors.numpy.save(exported_arrays, {_SETTINGS_KEY: settings_json}))


def load_exported_model(path: Path) -> Dictionary:
    """Return the dictionary at `path`: the matrix of a .npy file, or the arrays "atoms" and "intercept"."""
    array_names, settings_json = _read_export_header(path)
    is_npy = path.suffix.lower() == ".npy"
    if not is_npy and "atoms" not in array_names:
        raise FileFormatError(f'{path} has no array named "atoms", so it is not an exported dictionary')
    atoms = _read_exported_array(path, None if is_npy else "atoms", ndim=2)
    intercept = _read_exported_array(path, "intercept", ndim=1) if "intercept" in array_names else None
    with translate_read_errors(path):
        if intercept is not None and len(intercept) != atoms.shape[1]:
            raise InvalidContentError(
                f"its intercept has {len(intercept):,} values, but its atoms have {atoms.shape[1]:,} features"
            )
        if settings_json is None:
            return Dictionary(atoms, intercept=intercept)
        settings = json.loads(settings_json)
        group_arrays = {
            name: _read_exported_array(path, name, ndim=1, preserve_integers=True)
            for name in ("groups", "group_weights")
            if name in array_names
        }
        preprocessing = Preprocessing(
            patch_size=settings["patch_shape"],
            channels=settings["channels"],
            center=settings["center"],
            normalize=settings["normalize"],
        )
        return Dictionary(
            atoms,
            intercept=intercept,
            preprocessing=preprocessing,
            alpha=settings["alpha"],
            n_nonzero=settings["n_nonzero"],
            positive=settings["positive"],
            groups=group_arrays.get("groups"),
            group_weights=group_arrays.get("group_weights"),
            l1=settings.get("l1", 0.0),
            group_size=settings.get("group_size"),
        )


def _check_exportable(path: StrPath, model: Model) -> Dictionary:
    """Return `model`. Raise ValueError if its atoms would be unusable in the format that `path` specifies."""

    def make_export_error(omitted_content: str, supported_suffixes: str) -> ValueError:
        return ValueError(
            f"{os.fspath(path)} cannot store {omitted_content}; specify a path that ends in "
            f"{supported_suffixes}, or write model.pixel_atoms alone with numpy.save"
        )

    if not isinstance(model, Dictionary):
        raise make_export_error(f"a model of type {type(model).__name__}", ".h5")
    if model.projection or not np.array_equal(model.atoms, model.pixel_atoms):
        raise make_export_error("the model's projection or separate pixel_atoms", ".h5")
    if Path(path).suffix.lower() == ".safetensors" and np.iscomplexobj(model.atoms):
        raise make_export_error(f"{model.atoms.dtype} atoms", ".npz or .h5")
    if Path(path).suffix.lower() == ".npy":
        if model.groups is not None or model.group_size is not None:
            raise make_export_error("the model's groups or group_size", ".npz, .safetensors or .h5")
        if model.intercept is not None:
            raise make_export_error("the model's intercept", ".npz, .safetensors or .h5")
        if model.preprocessing != Preprocessing():
            raise make_export_error("the model's preprocessing", ".npz, .safetensors or .h5")
    return model


def _read_export_header(path: Path) -> tuple[list[str], str | None]:
    """Return the names of the arrays in `path`, and its settings as JSON if `export_model` wrote them."""
    path.stat()  # Raises FileNotFoundError with the file name, which the safetensors library omits.
    match path.suffix.lower():
        case ".npz":
            with (
                translate_read_errors(path, "a .npz file"),
                open(path, "rb") as stream,
                np.load(stream) as archive,
            ):
                return archive.files, str(archive[_SETTINGS_KEY]) if _SETTINGS_KEY in archive else None
        case ".safetensors":
            import safetensors

            with translate_read_errors(path, "safetensors"), safetensors.safe_open(path, "numpy") as file:
                return file.keys(), (file.metadata() or {}).get(_SETTINGS_KEY)
    return [], None


def _read_exported_array(
    path: Path, name: str | None, ndim: int, *, preserve_integers: bool = False
) -> np.ndarray:
    """Return the array `name` of `path`, as `Matrix.read_rows` does. It must have `ndim` axes."""
    with array_cache_scope():
        stored_array = StoredArray.from_file(path, name, allow_complex=True)
        if len(stored_array.shape) != ndim:
            raise FileFormatError(
                f"{stored_array} must be {ndim}-D in a dictionary, but has shape {stored_array.shape}"
            )
        return Matrix(stored_array).read_rows(preserve_integers=preserve_integers).reshape(stored_array.shape)
