"""Evaluating a dictionary on arrays or files of any size, without storing the codes."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .._files import ProgressCallback, StrPath
from ..coding.options import get_specified_options
from ..io.arrays import array_cache_scope
from ..io.matrices import Matrix
from ..learning.row_readers import ArrayReader
from ..models.dictionary import Dictionary
from ..models.protocol import Model, is_row_model
from ..patches.grid import Extent
from ..problems.encoding import warn_unconverged_count
from .encode_context import EncodeContext
from .encode_settings import get_default_alpha, make_stored_settings
from .evaluation_statistics import Evaluation, EvaluationAccumulator
from .inputs import Inputs, find_inputs
from .model_matching import match_model_to_inputs, open_model
from .patch_coding import LoadedSlab
from .signal_groups import (
    check_matrix_group_size,
    check_signal_count,
    plan_aligned_slabs,
    split_group_sizes,
    split_rows,
)
from .tasks import get_rows_per_block


class _SignalBlock(NamedTuple):
    """Raw signals as rows, their observed mask if any value is missing, and any per-group sizes."""

    rows: np.ndarray
    observed: np.ndarray | None = None
    group_sizes: np.ndarray | None = None


def evaluate_dictionary(
    model: Model | StrPath | ArrayLike,
    X: ArrayLike | StrPath | Iterable[StrPath],
    *,
    patch_size: Extent | None = None,
    axes: str | None = None,
    dataset: str | None = None,
    layout: str | None = None,
    dictionary_dataset: str | None = None,
    n_threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Evaluation:
    """Encode `X` one block at a time, and return the explained variance, sparsity and atom usage.

    Parameters
    ----------
    model : Dictionary, Hierarchy, array or path
        Its intercept, preprocessing and default coder apply, as in `encode_file`.
    X : array, h5py.Dataset, memory map, path or paths
        An array has shape (n_signals, n_features) or (batch, token, n_features). Paths are as in
        `encode_file`: the signals of an image are its patches at the default stride, and no-data values
        are excluded. Arrays may be complex.
    patch_size, axes, dataset, layout : optional
        As in `encode_file`, if `X` is a path or paths.
    dictionary_dataset : str, optional
        The matrix of atoms to read, if `model` is the path of a file with several arrays.
    n_threads : int, optional
        All available cores by default.
    progress : callable, optional
        Called with the completed and the total count: of matrix rows, or else of files.
    **options
        The coding options of `encode_file`, such as ``alpha=``, ``n_nonzero=``, ``groups=`` or
        ``group_size=``.

    Returns
    -------
    Evaluation
        With `explained_variance`, `mean_nonzero`, `atom_frequencies` and `n_dead_atoms`.
        `plots.plot_evaluation` plots it.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> model = sd.Dictionary(np.eye(3), intercept=[0.0, 0.0, 7.0], n_nonzero=1)
    >>> evaluation = sd.evaluate_dictionary(model, [[2.0, 1.0, 7.0], [-2.0, -1.0, 7.0]])
    >>> round(evaluation.explained_variance, 6), evaluation.atom_frequencies, evaluation.n_dead_atoms
    (0.8, array([1., 0., 0.]), 2)
    """
    group_sizes = options["group_size"] if _checks.is_sequence(options.get("group_size")) else None
    if group_sizes is not None:
        options["group_size"] = 1  # Selects the joint coder. Each block specifies the sizes of its groups.
    n_threads, options = _checks.check_n_threads(n_threads), get_specified_options(options)
    with array_cache_scope():
        model_or_matrix, _ = open_model(model, dictionary_dataset)
        if not isinstance(model_or_matrix, Matrix) and not is_row_model(model_or_matrix):
            raise ValueError(
                "model must be a Dictionary or a Hierarchy, but is Filters; use the summary of encode instead"
            )
        if (input_paths := _get_input_paths(X)) is not None:
            inputs = find_inputs(
                input_paths, dataset, layout, axes, patch_size=patch_size, allow_complex=True
            )
            model, inputs = match_model_to_inputs(
                model_or_matrix, inputs, layout, patch_size, as_patches=patch_size is not None
            )
            context = _make_context(model, options, make_stored_settings(model, inputs, {}, None), n_threads)
            matrix_group_sizes = [] if group_sizes is None else split_group_sizes(group_sizes, inputs)
            signal_blocks = (
                _iter_matrix_blocks(context, inputs, matrix_group_sizes, progress)
                if inputs.matrices
                else _iter_patch_blocks(context, inputs, progress)
            )
        else:
            file_options = {"patch_size": patch_size, "axes": axes, "dataset": dataset, "layout": layout}
            for option_name, option_value in file_options.items():
                if option_value is not None:
                    raise ValueError(
                        f"{option_name}={option_value!r} applies to files, but X is an array; "
                        f"omit {option_name}"
                    )
            model = (
                Dictionary(model_or_matrix.read_rows())
                if isinstance(model_or_matrix, Matrix)
                else model_or_matrix
            )
            signal_array, dtype = _check_signal_array(X, model.pixel_atoms.shape[1])
            solver_dtype = _checks.get_working_dtype(dtype, model.pixel_atoms.dtype)
            context = _make_context(model, options, {"dtype": solver_dtype.name}, n_threads)
            signal_blocks = _iter_array_blocks(context, ArrayReader(signal_array), group_sizes, progress)
        n_atoms, n_features = context.model.pixel_atoms.shape
        accumulator = EvaluationAccumulator(n_atoms, n_features, context.solver_dtype.kind == "c")
        for signals, observed, block_group_sizes in signal_blocks:
            encoding = context.encode_rows(signals, observed, block_group_sizes)
            accumulator.add_block(signals, observed, encoding, context.decode_rows(encoding, signals.dtype))
    evaluation = accumulator.make_evaluation()
    warn_unconverged_count(evaluation.n_unconverged, evaluation.n_signals)
    return evaluation


def _get_input_paths(X: Any) -> list[StrPath] | None:
    """Return `X` as a list if it is a path or an iterable of paths, and None if it is an array."""
    if isinstance(X, str | os.PathLike):
        return [X]
    is_path_collection = isinstance(X, list | tuple | set) and any(
        isinstance(element, str | os.PathLike) for element in X
    )
    return list(X) if is_path_collection or isinstance(X, Iterator) else None


def _check_signal_array(X: Any, n_features: int) -> tuple[Any, np.dtype]:
    """Return `X` as a sliceable array of two or three axes, and the dtype of its blocks. No row is read."""
    if len(getattr(X, "shape", ())) < 2 or scipy.sparse.issparse(X):
        X = _checks.check_signal_matrix(X, "X", allow_complex=True)
    if len(X.shape) > 3 or X.shape[-1] != n_features or 0 in X.shape:
        raise ValueError(
            f"X must be non-empty, with shape (n_signals, {n_features}) or (batch, token, {n_features}) to "
            f"match the model's features, but has shape {tuple(X.shape)}"
        )
    return X, _checks.check_numeric_array(X[:0], "X").dtype


def _make_context(
    model: Model, options: dict[str, Any], settings: dict[str, Any], n_threads: int
) -> EncodeContext:
    """Return a context that encodes as `encode_file` does. Its job directory is unused."""
    options = model.resolve_options(options, get_default_alpha(model))
    context = EncodeContext(model, options, settings, Path(), n_threads)
    context.check_options()
    return context


def _iter_matrix_blocks(
    context: EncodeContext,
    inputs: Inputs,
    matrix_group_sizes: list[np.ndarray],
    progress: ProgressCallback | None,
) -> Iterator[_SignalBlock]:
    """Yield the rows of `inputs`. `matrix_group_sizes` is empty, or the result of `split_group_sizes`."""
    check_matrix_group_size(inputs.matrices, context.group_size)
    completed_count, total_count = 0, sum(map(len, inputs.matrices))
    for matrix, group_sizes in itertools.zip_longest(inputs.matrices, matrix_group_sizes):
        row_slices, all_block_group_sizes = zip(
            *split_rows(len(matrix), get_rows_per_block(context, matrix), group_sizes), strict=True
        )
        signal_blocks = matrix.iter_blocks(row_slices, preserve_integers=True)
        for signals, block_group_sizes in zip(signal_blocks, all_block_group_sizes, strict=True):
            yield _SignalBlock(signals, None, block_group_sizes)
            completed_count += len(signals)
            if progress:
                progress(completed_count, total_count)


def _iter_patch_blocks(
    context: EncodeContext, inputs: Inputs, progress: ProgressCallback | None
) -> Iterator[_SignalBlock]:
    """Yield the patches that `encode_file` would store, omitting patch groups with no observed value."""
    group_size = context.group_size
    for completed_count, source in enumerate(inputs.sources, start=1):
        all_series = [series.load_if_small() for series in source.read_all_series()]
        for slab in plan_aligned_slabs(context, all_series, str(source.path)):
            loaded_slab = LoadedSlab(context, source, all_series[slab.series_index], slab)
            patch_offset = 0
            for patches, observed, _ in loaded_slab.iter_patch_rows(context.block_size, group_size):
                is_included = patch_offset + np.arange(len(patches)) >= loaded_slab.halo_patch_count
                patch_offset += len(patches)
                if observed is not None:
                    is_included &= (
                        observed.reshape(len(patches) // group_size, -1).any(axis=1).repeat(group_size)
                    )
                _checks.check_finite_values(
                    patches if observed is None else patches[observed], str(source.path)
                )
                if is_included.any():
                    yield _SignalBlock(
                        patches[is_included], None if observed is None else observed[is_included]
                    )
        if progress:
            progress(completed_count, len(inputs.sources))


def _iter_array_blocks(
    context: EncodeContext,
    reader: ArrayReader,
    group_sizes: ArrayLike | None,
    progress: ProgressCallback | None,
) -> Iterator[_SignalBlock]:
    """Yield the rows of `reader` in blocks of whole groups, of `group_sizes` or of `context.group_size`."""
    row_count, n_features = reader.signal_matrix_shape
    check_signal_count(row_count, context.group_size, "the number of signals in X")
    if group_sizes is not None:
        group_sizes = np.diff(_checks.check_group_size(group_sizes, row_count))
    rows_per_block = max(1, context.block_size // n_features // context.group_size) * context.group_size
    for row_slice, block_group_sizes in split_rows(row_count, rows_per_block, group_sizes):
        yield _SignalBlock(
            reader.read_rows(np.arange(row_slice.start, row_slice.stop)), None, block_group_sizes
        )
        if progress:
            progress(row_slice.stop, row_count)
