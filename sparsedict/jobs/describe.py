"""Human-readable descriptions of files, for the `info` command."""

import math
from pathlib import Path

from ..io.arrays import StoredArray, array_cache_scope, is_array_file
from ..io.listing import find_array_shards
from ..io.reading import read_series
from ..io.series import Series
from ..io.spacing import format_spacing
from ..models.filters import Filters
from ..models.protocol import Model, SingleLevelModel
from ..storage.codes import open_codes
from ..storage.container import CODES_CONTENTS, identify_file, is_model_or_codes_file
from ..storage.exports import is_exported_model
from ..storage.models import load
from .summary import summarize_codes_file

_MAX_LISTED_ITEMS = 4
"""The maximum number of series, inputs or shards listed, so that a description fits on one screen."""
_DIGEST_SETTINGS = ("dictionary", "input_digest")


def describe_file(path: Path, dataset: str | None = None) -> dict[str, str]:
    """Return labeled lines that describe `path`. The checksums of a model or codes are verified."""
    if dataset is None and is_exported_model(path):
        return {"content": "exported dictionary"} | _describe_model(load(path))
    if is_array_file(path) and not is_model_or_codes_file(path):
        with array_cache_scope():
            stored_array = StoredArray.from_file(path, dataset, allow_complex=True)
            axes_text = f", axes {stored_array.axes}" if stored_array.axes else ""
        return {
            "content": "an array, not a dictionary or codes from sparsedict",
            "array": f"{stored_array}, {stored_array.dtype} of shape {stored_array.shape}{axes_text}",
        }
    if path.is_dir() and not is_model_or_codes_file(path) and (shard_paths := find_array_shards(path)):
        return _describe_array_shards(shard_paths, dataset)
    if dataset is not None:
        raise ValueError(
            f"dataset={dataset!r} selects an array in an HDF5, MATLAB or NumPy file, but {path} is not an "
            "array file; omit dataset"
        )
    if not (is_array_file(path) or path.is_dir()):
        all_series = read_series(path)
        return {"content": f"{len(all_series):,} series, not a dictionary or codes from sparsedict"} | {
            f"series {index}": _describe_series(series)
            for index, series in enumerate(all_series[:_MAX_LISTED_ITEMS])
        }
    model = load(path)
    content_type, format_version = identify_file(path)
    descriptions_by_label = {"content": f"{content_type}, format version {format_version}"} | _describe_model(
        model
    )
    return (
        descriptions_by_label | _describe_codes(path)
        if content_type in CODES_CONTENTS
        else descriptions_by_label
    )


def _describe_array_shards(shard_paths: list[Path], dataset: str | None) -> dict[str, str]:
    """Describe the arrays at `shard_paths`. Raise ValueError for a shard whose feature count differs."""
    with array_cache_scope():
        stored_arrays = [StoredArray.from_file(path, dataset, allow_complex=True) for path in shard_paths]
    n_features = stored_arrays[0].shape[-1]
    if mismatched_array := next((array for array in stored_arrays if array.shape[-1] != n_features), None):
        raise ValueError(
            f"{mismatched_array} has shape {mismatched_array.shape}, but {stored_arrays[0]} has "
            f"{n_features:,} features; fix or remove the mismatched shard"
        )
    n_signals = sum(math.prod(array.shape[:-1]) for array in stored_arrays)
    return {
        "content": f"{len(stored_arrays):,} shards, with {n_signals:,} signals of {n_features:,} features"
    } | {
        f"shard {index}": f"{array}, {array.dtype} of shape {array.shape}"
        for index, array in enumerate(stored_arrays[:_MAX_LISTED_ITEMS])
    }


def _describe_model(model: Model) -> dict[str, str]:
    level_descriptions = {
        "dictionary" if level is model else f"level {level_index}": _describe_level(level)
        for level_index, level in enumerate(model.level_models)
    }
    return level_descriptions | {"preprocessing": _describe_preprocessing(model)}


def _describe_codes(path: Path) -> dict[str, str]:
    with open_codes(path) as reader:
        file_entries = [input_entry for input_entry in reader.read_inputs() if input_entry.page == 0]
        settings = {name: value for name, value in reader.settings.items() if name not in _DIGEST_SETTINGS}
        n_shards = len(reader.files) - 1
    input_descriptions = [
        " ".join(filter(None, (input_entry.name, input_entry.axes, str(input_entry.shape))))
        for input_entry in file_entries[:_MAX_LISTED_ITEMS]
    ]
    if len(file_entries) > _MAX_LISTED_ITEMS:
        input_descriptions.append(f"and {len(file_entries) - _MAX_LISTED_ITEMS:,} more")
    return ({"shards": f"{n_shards:,}"} if n_shards else {}) | {
        "inputs": ", ".join(input_descriptions),
        "settings": ", ".join(f"{name} {_format_setting(value)}" for name, value in settings.items()),
        "codes": str(summarize_codes_file(path)),
    }


def _format_setting(setting_value: object) -> str:
    """Return `setting_value` as text. A list with more than `_MAX_LISTED_ITEMS` items is abbreviated."""
    if isinstance(setting_value, list) and len(setting_value) > _MAX_LISTED_ITEMS:
        listed_items = ", ".join(map(str, setting_value[:_MAX_LISTED_ITEMS]))
        return f"[{listed_items} and {len(setting_value) - _MAX_LISTED_ITEMS:,} more]"
    return str(setting_value)


def _describe_level(level: SingleLevelModel) -> str:
    if "objective" not in level.history:
        return level.describe_atoms()
    return f"{level.describe_atoms()}, learned in {len(level.history['objective'])} steps"


def _describe_series(series: Series) -> str:
    series_type = {1: "signal", 2: "image", 3: "volume"}[series.ndim]
    phrases = [series_type, f"axes {series.axes}", f"{series.dtype} of shape {series.shape}"]
    if spacing := format_spacing(series):
        phrases.append(f"spacing {spacing}")
    if "alpha_band" in series.metadata:
        phrases.append("premultiplied alpha" if series.metadata.get("premultiplied") else "alpha")
    labels_by_key = {"maximum": "maximum value", "nodata": "no-data value", "sample_rate": "sample rate"}
    phrases += [
        f"{label} {series.metadata[key]}" for key, label in labels_by_key.items() if key in series.metadata
    ]
    return ", ".join(phrases)


def _describe_preprocessing(model: Model) -> str:
    if isinstance(model, Filters):
        return "low frequencies stored separately" if model.knot_spacing else "none"
    preprocessing, phrases = model.preprocessing, []
    if preprocessing.patch_shape:
        patch_text = "x".join(map(str, preprocessing.patch_shape))
        phrases.append(f"{patch_text} patches of {preprocessing.channels} channel(s)")
    if model.intercept is not None:
        phrases.append("intercept subtracted")
    if preprocessing.center:
        phrases.append("centered")
    if preprocessing.projection:
        phrases.append(f"{preprocessing.projection.kind} projection to {preprocessing.projection.n_dims}")
    if preprocessing.normalize:
        phrases.append("unit norm")
    return ", ".join(phrases) or "none"
