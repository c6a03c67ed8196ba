"""Learning a model from files, as a resumable job."""

import inspect
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks
from .._files import ProgressCallback, StrPath, check_input_paths
from ..convolutional.validation import check_filter_limits
from ..io.arrays import array_cache_scope
from ..io.matrices import Matrix
from ..learning.dictionary import learn_dictionary
from ..learning.filters.learning import learn_filters
from ..learning.hierarchy import learn_hierarchy
from ..learning.limits import check_level_atom_counts, check_step_count
from ..learning.row_readers import RowReader
from ..models.dictionary import Dictionary
from ..models.preprocessing import Preprocessing
from ..models.protocol import Model, ModelKind
from ..patches.grid import Extent
from ..projections import Projection
from ..storage.container import check_hdf5_extension
from ..storage.models import write_model_file
from .checkpointed_learning import (
    Checkpointer,
    learn_dictionary_with_checkpoints,
    learn_hierarchy_with_checkpoints,
)
from .convolutional_learning import learn_filters_from_inputs
from .input_signals import InputSignals
from .inputs import Inputs, find_inputs
from .matrix_reader import MatrixReader
from .model_matching import open_model
from .resumable import ResumableJob, get_shard_path
from .staging import StagedFile
from .training_sample import (
    resolve_array_inputs,
    sample_matrix_rows,
    sample_series_patches,
    stream_series_patches,
)

_DEFAULT_ATOM_COUNT = 256
_CHECKPOINT_SHARD_NAME = "learner"
_LEARNERS_BY_MODEL_KIND: dict[ModelKind, Any] = {
    "dictionary": learn_dictionary,
    "hierarchy": learn_hierarchy,
    "filters": learn_filters,
}
_OPTION_ALIASES: dict[ModelKind, dict[str, str]] = {
    "dictionary": {"projection": "project"},
    "hierarchy": {"n_dims": "project", "alphas": "alpha"},
    "filters": {"positive_codes": "positive"},
}
"""Maps each keyword alias to its canonical option name, per model kind."""
_EXECUTION_OPTIONS = ("callback", "executor", "n_threads")
"""The options that do not affect the result, and may therefore differ when a job resumes."""


def learn_file(
    source: StrPath | Iterable[StrPath],
    target: StrPath,
    n_atoms: int | Sequence[int] | None = None,
    *,
    convolutional: bool = False,
    alpha: float | Sequence[float] | None = None,
    project: int | Sequence[int] | None = None,
    patch_size: Extent | None = None,
    channels: int | None = None,
    axes: str | None = None,
    n_samples: int | None = None,
    dataset: str | None = None,
    layout: str | None = None,
    random_state: int = 0,
    overwrite: bool = False,
    restart: bool = False,
    n_threads: int | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Model:
    """Learn a model from `source`, and save it. Repeating an interrupted call resumes.

    An online dictionary streams the rows of matrices in shuffled blocks, in bounded memory, until it has
    converged. Patches, hierarchies and the methods "batch" and "ksvd" use a sample, unless `n_epochs` or
    `buffer_size` is specified, in which case they stream all rows, or the patches at all positions. The
    number of signals is logged at the INFO level.

    Patches are centered (unless atoms must be positive), optionally projected, and scaled to unit norm.
    Rows of a matrix and pixels of a cube are not preprocessed. No-data values are treated as missing.

    Parameters
    ----------
    source : path or paths
        As in `encode_file`. An array is a matrix of signals, unless it is a vector or `patch_size` or
        `axes` is specified.
    target : path
        The HDF5 file to write.
    n_atoms : int or sequence of int, optional
        One count for a dictionary: by default that of `init` or `groups`, or 256. One count per level
        selects a hierarchy.
    convolutional : bool, default False
        Learn filters of `patch_size` with `learn_filters`: by default 32, or 16 for signals.
    alpha : float or sequence of float, optional
        The ℓ1 penalty, one per level. By default it is chosen from the data.
    project : int or sequence of int, optional
        The dimension to project signals to, one per level. The projection is random, unless
        ``projection_kind="range"`` selects the signals' principal directions.
    patch_size : int or tuple of int, optional
        The side of a square, or a length per axis. By default 64 samples of a signal, 8×8 pixels of an
        image, 6×6×6 voxels of a volume, and one pixel of a cube with more than 16 bands.
    channels : int, optional
        By default those of the input. With 1, the atoms encode each channel separately.
    axes, dataset, layout : str, optional
        How to read the input, as in `encode_file`. ``layout="tokens"`` reads (batch, token, feature).
    n_samples : int, optional
        Learn from a sample of this many signals of the whole input, which `n_epochs` then refers to. A
        default sample has 200,000 signals (or 2²⁶ values, if that is less), and at least 30 per atom.
    random_state : int, default 0
        The seed of the sample and of the learner.
    overwrite, restart : bool, default False
        Replace an existing target; discard the checkpoint of an interrupted job.
    n_threads : int, optional
        By default all cores, and one per task of an executor.
    executor : concurrent.futures.Executor, optional
        Encodes each batch, as in `learn_dictionary`. Dask workers read streamed rows from the files, which
        they must find at the same paths.
    progress : callable, optional
        Called with the number of completed steps and the maximum number.
    **options
        Passed to `learn_dictionary`, `learn_hierarchy` or `learn_filters`. `observed` has the shape of one
        signal or, for matrices, of all their rows. `sample_weight` has one entry per row of the matrices.
        It and `fixed_atoms` may be paths. `group_size` groups consecutive rows of the matrices, which may
        be complex. A resumed job must repeat all options except `callback`.

    Returns
    -------
    Dictionary, Hierarchy or Filters
        The saved model, with its preprocessing.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("wave.npy", np.sin(np.arange(2000) / 5))
    >>> D = sd.learn_file("wave.npy", "atoms.h5", 4, patch_size=(32,), max_steps=3)
    >>> D.atoms.shape, D.preprocessing.patch_size
    ((4, 32), (32,))
    """
    convolutional = _checks.check_bool(convolutional, "convolutional")
    if n_atoms is None and not convolutional:
        n_atoms = _get_default_atom_count(options.get("init"), options.get("groups"))
    atom_counts = [] if n_atoms is None else check_level_atom_counts(n_atoms)
    model_kind: ModelKind = (
        "filters" if convolutional else "hierarchy" if len(atom_counts) > 1 else "dictionary"
    )
    options = _check_options(
        model_kind,
        options | {"alpha": alpha, "project": project, "executor": executor, "n_threads": n_threads},
    )
    alphas, projections = _to_tuple(options.pop("alpha", None)), _to_tuple(options.pop("project", None))
    if convolutional:
        _check_filter_arguments(atom_counts, alphas, project=project, n_samples=n_samples, layout=layout)
        check_filter_limits(max(atom_counts, default=1), ())
    else:
        _check_level_arguments(atom_counts, alphas, projections, options)
    channels = None if channels is None else _checks.check_int(channels, "channels")
    _checks.check_n_threads(n_threads)
    rng = np.random.default_rng(_checks.check_int(random_state, "random_state", 0))
    check_hdf5_extension(target)
    input_paths = check_input_paths(source)
    option_paths = _read_file_options(options)
    # These keys and the keys of `options` are stored in the job manifest.
    job_settings = {
        "convolutional": convolutional or None,
        "atoms": atom_counts,
        "alpha": alphas,
        "project": [value.get_arrays() if isinstance(value, Projection) else value for value in projections],
        "patch_size": np.asarray(patch_size).tolist(),
        "channels": channels,
        "axes": axes,
        "samples": n_samples,
        "dataset": dataset,
        "layout": layout,
        "seed": random_state,
    } | {
        option_name: value for option_name, value in options.items() if option_name not in _EXECUTION_OPTIONS
    }
    job = ResumableJob(Path(target), overwrite=overwrite)
    staged_output = StagedFile(job.target, job.directory)
    checkpoint_path = get_shard_path(job.directory, _CHECKPOINT_SHARD_NAME)
    first_alpha, first_projection = next(iter(alphas), None), next(iter(projections), None)
    model: Model
    with array_cache_scope():
        with job.allow_input_changes_on_error():
            inputs = find_inputs(
                input_paths,
                dataset,
                layout,
                axes,
                allow_complex=model_kind == "dictionary",
                patch_size=patch_size,
                channels=channels,
            )
            if not convolutional:
                inputs = resolve_array_inputs(inputs, patch_size, layout, atom_counts[-1])
            reader = MatrixReader(inputs.matrices) if inputs.matrices and not convolutional else None
        if not convolutional:
            if inputs.matrices and channels is not None:
                raise ValueError(f"{channels=} is for patches, but the input is a matrix of signals")
            for option_name in ("sample_weight", "group_size"):
                if not inputs.matrices and option_name in options:
                    raise ValueError(
                        f"{option_name} is for the rows of a matrix, but the input is read as patches; "
                        f"omit {option_name}"
                    )
        with job.stage_output(
            staged_output, job_settings, inputs.files, restart=restart, protected_paths=option_paths
        ):
            if convolutional:
                n_filters, options["alpha"] = next(iter(atom_counts), None), first_alpha
                model = learn_filters_from_inputs(
                    inputs,
                    input_paths,
                    n_filters,
                    patch_size,
                    channels,
                    rng,
                    progress,
                    checkpoint_path,
                    **options,
                )
            else:
                input_signals = _open_input_signals(
                    reader or inputs,
                    input_paths,
                    atom_counts,
                    bool(projections),
                    n_samples,
                    patch_size,
                    channels,
                    rng,
                    options,
                )
                fixed_atoms = options.get("fixed_atoms")
                has_complex_atoms = isinstance(fixed_atoms, np.ndarray) and fixed_atoms.dtype.kind == "c"
                if has_complex_atoms and not input_signals.is_complex:
                    raise ValueError(
                        "fixed_atoms is complex, but the input is real; specify real atoms or a complex input"
                    )
                checkpointer = Checkpointer(checkpoint_path, progress)
                try:
                    if model_kind == "hierarchy":
                        model = learn_hierarchy_with_checkpoints(
                            input_signals, atom_counts, alphas, projections, rng, checkpointer, **options
                        )
                    else:
                        model = learn_dictionary_with_checkpoints(
                            input_signals,
                            atom_counts[0],
                            first_alpha,
                            first_projection,
                            rng,
                            checkpointer,
                            **options,
                        )
                except ValueError, OSError:
                    if isinstance(input_signals.signals, RowReader):  # A file is validated when it is read.
                        checkpointer.save_latest_step()
                        job.allow_input_changes()
                    raise
            write_model_file(staged_output.staging_path, model)
            job.publish_output(staged_output)
    return model


def _get_default_atom_count(init: Any, groups: Any) -> int:
    if init is not None:
        return len(_checks.check_matrix(init, "init", allow_complex=True))
    return _DEFAULT_ATOM_COUNT if groups is None else len(_checks.check_integer_vector(groups, "groups"))


def _open_input_signals(
    inputs: MatrixReader | Inputs,
    input_paths: Sequence[Path],
    atom_counts: Sequence[int],
    has_projection: bool,
    n_samples: int | None,
    patch_size: Extent | None,
    channels: int | None,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> InputSignals:
    """Return a reader or a sample of `inputs`, and remove the entries of `options` that describe its rows."""
    observed, sample_weight, group_size = (
        options.pop(option_name, None) for option_name in ("observed", "sample_weight", "group_size")
    )
    is_dictionary, n_atoms = len(atom_counts) == 1, atom_counts[-1]
    requests_all_signals = n_samples is None and ("n_epochs" in options or "buffer_size" in options)
    if isinstance(inputs, MatrixReader):
        streams_by_default = (
            n_samples is None and is_dictionary and options.get("method", "online") == "online"
        )
        if requests_all_signals or streams_by_default:
            return InputSignals(inputs, Preprocessing(), observed, sample_weight, group_size)
        return sample_matrix_rows(inputs, n_samples, n_atoms, rng, observed, sample_weight, group_size)
    patch_options: dict[str, Any] = {
        "patch_size": patch_size,
        "channels": channels,
        "observed": observed,
        "allow_centering": not options.get("positive_atoms"),
        "allow_missing": is_dictionary and not has_projection,
        "n_threads": _checks.check_n_threads(options.get("n_threads")),
    }
    if requests_all_signals:
        return stream_series_patches(inputs, input_paths, **patch_options)
    return sample_series_patches(inputs, input_paths, n_samples, n_atoms, rng, **patch_options)


def _read_file_options(options: dict[str, Any]) -> list[Path]:
    """Replace the paths in `options` by the arrays that they store, and return the files that were read."""
    file_paths = []
    for option_name in ("sample_weight", "fixed_atoms"):
        if isinstance(path := options.get(option_name), str | os.PathLike):
            model_or_matrix, source_paths = open_model(path, None)
            file_paths += source_paths
            if isinstance(model_or_matrix, Matrix):
                if option_name == "sample_weight" and model_or_matrix.array.dtype.kind == "c":
                    raise ValueError(f"sample_weight={str(path)!r} is complex; specify real weights")
                options[option_name] = (
                    model_or_matrix.read_rows().ravel()
                    if option_name == "sample_weight"
                    else model_or_matrix.read_rows()
                )
            elif isinstance(model_or_matrix, Dictionary) and option_name == "fixed_atoms":
                options[option_name] = model_or_matrix.pixel_atoms
            else:
                raise ValueError(
                    f"{option_name}={str(path)!r} contains a {model_or_matrix.kind} model; "
                    "specify an array file"
                )
    return file_paths


def _to_tuple(level_values: Any) -> tuple[Any, ...]:
    """Return `level_values` as a tuple of Python objects, which is empty for None."""
    return () if level_values is None else tuple(np.atleast_1d(level_values).tolist())


def _get_keyword_options(model_kind: ModelKind) -> set[str]:
    """Return the keywords that `learn_file` accepts for a model of `model_kind`."""
    parameters = inspect.signature(_LEARNERS_BY_MODEL_KIND[model_kind]).parameters.values()
    optional_parameter_names = {
        parameter.name for parameter in parameters if parameter.default is not parameter.empty
    }
    return optional_parameter_names | _OPTION_ALIASES[model_kind].keys() | {"alpha", "project"}


def _check_options(model_kind: ModelKind, options: dict[str, Any]) -> dict[str, Any]:
    """Return the non-None `options`, with aliases resolved.

    Raise an exception for an option that `model_kind` does not support.
    """
    specified_options = {option_name: value for option_name, value in options.items() if value is not None}
    if unknown_names := sorted(
        options.keys() - set().union(*map(_get_keyword_options, _LEARNERS_BY_MODEL_KIND))
    ):
        raise TypeError(f"learn_file() got an unexpected keyword argument {unknown_names[0]!r}")
    if unsupported_names := sorted(specified_options.keys() - _get_keyword_options(model_kind)):
        model_name = model_kind if model_kind == "filters" else f"a {model_kind}"
        raise ValueError(f"{', '.join(unsupported_names)} cannot be used for {model_name}")
    for alias, option_name in _OPTION_ALIASES[model_kind].items():
        if alias in specified_options:
            if option_name in specified_options:
                raise ValueError(f"{alias} and {option_name} are the same option; specify only one")
            specified_options[option_name] = specified_options.pop(alias)
    if "max_steps" in specified_options:
        specified_options["max_steps"] = check_step_count(specified_options["max_steps"])
    if "n_epochs" in specified_options:
        specified_options["n_epochs"] = _checks.check_int(specified_options["n_epochs"], "n_epochs")
    _checks.check_callback(specified_options.get("callback"))
    return specified_options


def _check_filter_arguments(
    atom_counts: Sequence[int], alphas: Sequence[float], **unsupported_options: Any
) -> None:
    if specified_names := [
        option_name for option_name, value in unsupported_options.items() if value is not None
    ]:
        raise ValueError(f"{', '.join(specified_names)} cannot be used for filters")
    if len(atom_counts) > 1 or len(alphas) > 1:
        raise ValueError(
            f"filters have one level, so specify one n_atoms and one alpha; got {atom_counts} and {alphas}"
        )


def _check_level_arguments(
    atom_counts: Sequence[int], alphas: Sequence[float], projections: Sequence[Any], options: dict[str, Any]
) -> None:
    for option_name, level_values in {"alpha": alphas, "project": projections}.items():
        if len(level_values) not in (0, len(atom_counts)):
            raise ValueError(
                f"{option_name}={level_values} must have one value per level of n_atoms={tuple(atom_counts)}"
            )
    needs_projection = len(atom_counts) > 1 or any(not isinstance(value, Projection) for value in projections)
    if "projection_kind" in options and not needs_projection:
        raise ValueError("projection_kind needs --project (project=) with a number of dimensions")
