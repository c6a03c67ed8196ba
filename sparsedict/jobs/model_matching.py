"""Matching a model to a job's inputs: matrix orientation, array axes and patch shape."""

import dataclasses
import logging
import math
import os
from pathlib import Path

from numpy.typing import ArrayLike

from .._files import StrPath, check_input_paths
from ..io.arrays import StoredArray
from ..io.matrices import Matrix
from ..io.series import AXES_OPTION, Series
from ..models.dictionary import Dictionary
from ..models.preprocessing import Preprocessing
from ..models.protocol import Model, is_row_model
from ..patches.grid import Extent
from ..patches.shapes import GRAY_AND_RGB, PatchShape, infer_patch_shape
from ..storage.codes import list_stored_files
from ..storage.container import is_model_or_codes_file
from ..storage.exports import is_exported_model
from ..storage.models import load
from .inputs import (
    DEFAULT_SPATIAL_AXES,
    Inputs,
    check_patch_size,
    infer_axes,
    infer_min_ndim,
    is_vector,
    warn_if_unlabeled_pages,
)

_logger = logging.getLogger("sparsedict")


def open_model(D: Model | StrPath | ArrayLike, dataset: str | None) -> tuple[Model | Matrix, list[Path]]:
    """Return `(model, files)` for `D`. A plain array file yields a `Matrix` of unknown orientation."""
    if isinstance(D, str | os.PathLike) and dataset is None and is_exported_model(check_input_paths(D)[0]):
        return load(D), [Path(D)]
    if isinstance(D, str | os.PathLike) and not is_model_or_codes_file(check_input_paths(D)[0]):
        array = StoredArray.from_file(
            D, dataset, "--dictionary-dataset NAME (dictionary_dataset=)", allow_complex=True
        )
        return Matrix(array), list(array.files)
    if dataset is not None:
        raise ValueError(
            f"dictionary_dataset is for a plain matrix of atoms in a file that has several arrays; omit "
            f"dictionary_dataset={dataset!r}"
        )
    if isinstance(D, str | os.PathLike):
        return load(D), list_stored_files(D)
    return D if isinstance(D, Model) else Dictionary(D), []


def match_model_to_inputs(
    model: Model | Matrix, inputs: Inputs, layout: str | None, patch_size: Extent | None, *, as_patches: bool
) -> tuple[Model, Inputs]:
    """Return `(model, inputs)`, where `inputs` has series for a model of patches, else oriented matrices."""
    if isinstance(model, Matrix):
        feature_counts, preprocessing = (
            [atoms.shape[1] for atoms in _list_orientations(model)],
            Preprocessing(),
        )
    else:
        feature_counts, preprocessing = [model.pixel_atoms.shape[1]], model.preprocessing
    if inputs.matrices and layout is None:
        stored_arrays = [matrix.array for matrix in inputs.matrices]
        # A 3-D safetensors tensor has the axes (batch, token, feature), unless patches are requested.
        # One matching shard selects this layout, so that `orient_matrices` reports a mismatched shard.
        if (
            not (as_patches or preprocessing.patch_shape)
            and all(array.format == "safetensors" and len(array.shape) == 3 for array in stored_arrays)
            and any(array.shape[-1] in feature_counts for array in stored_arrays)
        ):
            layout, inputs = "tokens", Inputs([], [matrix.as_tokens() for matrix in inputs.matrices])
        elif as_patches or _needs_patches(stored_arrays[0], feature_counts, preprocessing):
            axes = [
                _infer_array_axes(array, feature_counts, preprocessing, patch_size) for array in stored_arrays
            ]
            inputs = inputs.as_series(axes)
    if inputs.matrices:
        if isinstance(model, Matrix):
            model = _read_atoms_for_matrix(model, inputs.matrices[0], layout)
        n_features = model.pixel_atoms.shape[1]
        return model, Inputs([], orient_matrices(inputs.matrices, n_features, layout))
    if not isinstance(model, Matrix) and (model_patch_shape := preprocessing.patch_shape):
        if (
            patch_size is not None
            and check_patch_size(patch_size, len(model_patch_shape)) != model_patch_shape
        ):
            raise ValueError(
                f"patch_size is {patch_size}, but the dictionary's is {preprocessing.patch_size}"
            )
        return model, inputs
    source, series = next(inputs.iter_readable_series(), (None, None))
    if source and series and patch_size is None:
        warn_if_unlabeled_pages(source, series)
    if isinstance(model, Matrix):
        model = _read_atoms_for_series(model, series, patch_size)
    return _add_patch_preprocessing(model, series, patch_size), inputs


def _list_orientations(matrix: Matrix, layout: str | None = None) -> list[Matrix]:
    """Return `matrix` and, unless `layout` fixes its orientation, its transpose."""
    return [matrix] if layout else [matrix, matrix.transpose()]


def _list_signal_layouts(matrix: Matrix, layout: str | None) -> list[Matrix]:
    """Return `matrix` and, unless `layout` is specified, its views by token and by column."""
    return [matrix] if layout else [matrix, matrix.as_tokens(), matrix.transpose()]


def _needs_patches(array: StoredArray, feature_counts: list[int], preprocessing: Preprocessing) -> bool:
    """Return whether `array` is a signal, image, volume or cube, rather than a matrix of signals."""
    if len(array.shape) == 1:
        return True
    matrices = _list_orientations(Matrix(array))
    signal_shapes = [matrix.signal_shape for matrix in matrices if matrix.shape[1] in feature_counts]
    patch_shape = preprocessing.patch_shape
    if patch_shape is None:
        if Matrix(array).shape[1] in feature_counts:
            return False
        if len(array.shape) == 2:
            return is_vector(array) and not signal_shapes
        return array.shape[-1] in feature_counts or (array.shape[0] in feature_counts and not signal_shapes)
    patch_shapes = (patch_shape, (*patch_shape, preprocessing.channels))
    if not any(len(shape) == 1 or shape in patch_shapes for shape in signal_shapes):
        return True
    if len(array.shape) == len(patch_shape) and preprocessing.channels == 1:
        _logger.warning(
            "reading %s as a matrix of patches; if it is an image, specify %s YX", array, AXES_OPTION
        )
    return False


def _infer_array_axes(
    array: StoredArray, feature_counts: list[int], preprocessing: Preprocessing, patch_size: Extent | None
) -> str:
    """Return the axes that `array` declares, or else the axes whose channel count matches the atoms."""
    if declared_axes := array.axes:
        return declared_axes
    array_shape = array.shape
    if preprocessing.patch_shape:
        patch_shape, channel_counts = preprocessing.patch_shape, [preprocessing.channels]
    elif patch_size is not None:
        patch_shape = check_patch_size(patch_size, infer_min_ndim(array, patch_size))
        channel_counts = [n_features // math.prod(patch_shape) for n_features in feature_counts]
    elif len(array_shape) > 2 and not {array_shape[0], array_shape[-1]}.isdisjoint(feature_counts):
        patch_shape, channel_counts = (
            (1,) * min(len(array_shape) - 1, max(DEFAULT_SPATIAL_AXES)),
            feature_counts,
        )
    else:
        patch_shape, channel_counts = (1,) * infer_min_ndim(array, None), []
    if len(array_shape) == len(patch_shape) + 1 and array_shape[0] in channel_counts and array_shape[0] > 1:
        if array_shape[-1] not in channel_counts:
            _logger.warning(
                "reading the first axis of %s as channels, because no other axis has length %d",
                array,
                array_shape[0],
            )
            return "C" + DEFAULT_SPATIAL_AXES[len(patch_shape)]
        _logger.warning(
            "reading the last axis of %s as channels; for channels on the first axis, specify %s",
            array,
            AXES_OPTION,
        )
    return infer_axes(array, len(patch_shape), has_channels=array_shape[-1] in channel_counts)


def orient_matrices(matrices: list[Matrix], n_features: int, layout: str | None) -> list[Matrix]:
    """Apply `orient_matrix` to `matrices`. Raise ValueError if their `by_column` values differ."""
    oriented_matrices = [orient_matrix(matrix, n_features, layout) for matrix in matrices]
    matrices_by_orientation = {matrix.by_column: matrix for matrix in oriented_matrices}
    if len(matrices_by_orientation) > 1:
        row_matrix, column_matrix = matrices_by_orientation[False], matrices_by_orientation[True]
        raise ValueError(
            f"{column_matrix} has shape {column_matrix.array.shape}, but {row_matrix} has rows of "
            f"{n_features} values; specify inputs that have the same layout"
        )
    return oriented_matrices


def orient_matrix(matrix: Matrix, n_features: int, layout: str | None) -> Matrix:
    """Return the orientation of `matrix` whose signals have `n_features` values; rows take precedence."""
    for candidate_matrix in _list_signal_layouts(matrix, layout):
        if candidate_matrix.shape[1] == n_features:
            if candidate_matrix.by_column and not matrix.by_column:
                _logger.warning(
                    "reading the columns of %s as signals, because its rows do not have %d values",
                    matrix,
                    n_features,
                )
            return candidate_matrix
    remedy = (
        f"specify arrays whose last axis has length {n_features}"
        if layout == "tokens"
        else f"to extract patches from it, specify --patch-size (patch_size=) or {AXES_OPTION}"
    )
    raise ValueError(
        f"{matrix} has shape {matrix.array.shape}, but the dictionary is for signals of {n_features} values; "
        f"{remedy}"
    )


def _read_atoms(atoms: Matrix, candidate_matrices: list[Matrix], input_name: str = "the input") -> Dictionary:
    """Read the first of `candidate_matrices`, the orientations of `atoms` that match the input.

    scikit-learn stores atoms as rows, and SPAMS as columns.
    """
    if not candidate_matrices:
        raise ValueError(
            f"neither the rows nor the columns of {atoms}, of shape {atoms.array.shape}, fit {input_name}"
        )
    if candidate_matrices[0].by_column:
        _logger.warning("reading the columns of %s as atoms", atoms)
    return Dictionary(candidate_matrices[0].read_rows())


def _read_atoms_for_matrix(atoms: Matrix, signals: Matrix, layout: str | None) -> Dictionary:
    candidate_matrices = [
        candidate_matrix
        for oriented_signals in _list_signal_layouts(signals, layout)
        for candidate_matrix in _list_orientations(atoms)
        if candidate_matrix.shape[1] == oriented_signals.shape[1]
    ]
    return _read_atoms(atoms, candidate_matrices, f"the input {signals}, of shape {signals.array.shape}")


def _read_atoms_for_series(atoms: Matrix, series: Series | None, patch_size: Extent | None) -> Dictionary:
    patch_shapes_by_orientation = {
        candidate_matrix: patch_shape
        for candidate_matrix in _list_orientations(atoms)
        if (patch_shape := _match_patch_shape(candidate_matrix.shape[1], series, patch_size))
    }
    # Orientations whose feature count equals `n_bands` take precedence.
    n_bands = len(series.bands) if series else 0
    patch_shapes_by_orientation = {
        candidate_matrix: patch_shape
        for candidate_matrix, patch_shape in patch_shapes_by_orientation.items()
        if candidate_matrix.shape[1] == n_bands
    } or patch_shapes_by_orientation
    if len(patch_shapes_by_orientation) == 2 and len(atoms) < atoms.shape[1]:
        patch_size_choices = " or ".join(
            str(patch_shape.size[0]) for patch_shape in patch_shapes_by_orientation.values()
        )
        raise ValueError(
            f"{atoms} has shape {atoms.array.shape}, so its atoms may be rows or columns; specify "
            f"--patch-size (patch_size=) {patch_size_choices}"
        )
    return _read_atoms(atoms, list(patch_shapes_by_orientation))


def _match_patch_shape(
    n_features: int, series: Series | None, patch_size: Extent | None
) -> PatchShape | None:
    """Return the shape of a patch of `series` (by default an image) with `n_features` values, or None."""
    ndim, n_bands = (series.ndim, len(series.bands)) if series else (2, 1)
    if patch_size is not None:
        return infer_patch_shape(
            n_features, ndim, (*GRAY_AND_RGB, n_bands), check_patch_size(patch_size, ndim)
        )
    if n_features == n_bands > 1:
        return PatchShape((1,) * ndim, n_bands)
    if ndim == 1:
        return infer_patch_shape(n_features, 1, (n_bands, 1))
    return infer_patch_shape(n_features, 2) or infer_patch_shape(n_features, ndim, (1,))


def _add_patch_preprocessing(model: Model, series: Series | None, patch_size: Extent | None) -> Model:
    """Return `model` with a patch shape. Patches are centered and normalized; single pixels are not."""
    n_features = model.pixel_atoms.shape[1]
    if (patch_shape := _match_patch_shape(n_features, series, patch_size)) is None:
        expected_shape_text = (
            "square patches; specify --patch-size" if patch_size is None else f"patches of size {patch_size}"
        )
        raise ValueError(
            f"the dictionary is for signals of {n_features} values, which are not {expected_shape_text}"
        )
    preprocessing = dataclasses.replace(
        model.preprocessing, patch_size=patch_shape.size, channels=patch_shape.n_channels
    )
    if max(patch_shape.size) > 1:
        preprocessing = dataclasses.replace(preprocessing, center=True, normalize=True)
    elif preprocessing.center:
        raise ValueError("the dictionary has center=True, so it cannot code single pixels")
    assert is_row_model(model)  # Filters always have a patch shape.
    return model.with_preprocessing(preprocessing)
