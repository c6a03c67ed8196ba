"""Encoding files of any size into one HDF5 file, or into a directory of shards."""

import contextlib
import functools
from collections.abc import Generator, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from .. import _checks
from .._files import InvalidInputsError, ProgressCallback, StrPath
from .._parallel import stream_ordered_results
from ..coding.options import get_specified_options
from ..io.arrays import array_cache_scope
from ..io.matrices import Matrix
from ..models.protocol import Model, is_row_model
from ..patches.grid import Extent
from ..problems.encoding import warn_unconverged_count
from ..storage.codes_file import CodesWriter, create_codes_file
from ..storage.container import check_hdf5_extension
from ..storage.models import write_model_file
from ..storage.shards import Shard, ShardIndex, open_shard
from .encode_context import MODEL_FILE_NAME, EncodeContext
from .encode_settings import get_default_alpha, make_stored_settings
from .inputs import find_inputs
from .model_matching import match_model_to_inputs, open_model
from .resumable import ResumableJob, compute_fingerprint
from .signal_groups import check_matrix_group_size, split_group_sizes
from .staging import StagedFile, StagedShardDirectory
from .summary import Summary, make_summary
from .task_planning import choose_worker_count, plan_tasks
from .tasks import RowsTask, Task, clear_header_cache_on_exit, run_task

_MAX_REPORTED_ERRORS = 20
"""The maximum number of invalid inputs listed, so that the error message fits on one screen."""


def encode_file(
    source: StrPath | Iterable[StrPath],
    target: StrPath,
    D: Model | StrPath | ArrayLike,
    alpha: float | None = None,
    *,
    screening: str = "auto",
    sharded: bool = False,
    stride: Extent | None = None,
    patch_size: Extent | None = None,
    axes: str | None = None,
    dataset: str | None = None,
    layout: str | None = None,
    dictionary_dataset: str | None = None,
    overwrite: bool = False,
    restart: bool = False,
    n_threads: int | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Summary:
    """Encode the files in `source` into `target`, in bounded memory. Repeating an interrupted call resumes.

    Parameters
    ----------
    source : path or paths
        Image, NIfTI or WAV files and directories of them; or arrays in HDF5, MATLAB, .npy, .npz or
        safetensors files, or a directory of .npy or safetensors shards. An array whose rows match D is a
        matrix of signals. Any other array is split into D's patches or, if its last axis matches D, encoded
        pixel by pixel or token by token. Arrays may be complex, except in safetensors files.
    target : path
        The HDF5 file, or with `sharded` the directory, to write. Until it is complete, finished work is in
        ``target + ".partial"``.
    D : Dictionary, Hierarchy, Filters, array or path
        Its intercept and preprocessing are applied first, so penalties and bounds refer to the preprocessed
        signals. Filters encode entire signals, images or volumes, and accept only `alpha`, `positive` and
        `tol`.
    alpha : float, optional
        The lasso penalty. If no option selects a coder, the default coder of D is used.
    screening : str, default "auto"
        The lasso's screening rule, as in `lasso`.
    sharded : bool, default False
        Write a directory of shards with an index, which every reader accepts in place of a file. Nothing
        is merged, so the job scales to any number of workers. `merge_codes` converts it to one file.
    stride : int or tuple of int, optional
        The step between patches, for all axes or per axis. By default patches do not overlap.
    patch_size : int or tuple of int, optional
        Needed only if D is a plain matrix of atoms whose patch shape is ambiguous.
    axes : str, optional
        The input's axes, if its file does not name them: Z, Y, X for space, T for time, C for channels
        and N for independent items, as in "ZYX", "YXC" or "TC".
    dataset, dictionary_dataset : str, optional
        The array to read from `source` or D, if the file has several.
    layout : {"rows", "columns", "tokens"}, optional
        Whether the signals of an array are its rows, its columns, or the vectors along its last axis, as in
        a (batch, token, feature) array. By default the first layout that matches D.
    overwrite : bool, default False
        Replace an existing target. If False, a target that is created during the job is not replaced either.
    restart : bool, default False
        Discard the finished shards of an interrupted job.
    n_threads : int, optional
        Threads per task. By default all cores, or 1 if `executor` is specified.
    executor : concurrent.futures.Executor, optional
        Runs the tasks. Its workers must have access to the same files at the same paths.
    progress : callable, optional
        Called with the completed and the total count: of matrix rows, or else of files and their chunks.
    **options
        Options that select or configure the coder. `l2`, `positive`, `tol` and `solver` are as in `lasso`,
        and `n_nonzero`, `max_error` and `method` as in `omp`. `max_l1`, or `max_error` with
        ``constrained=True``, selects `lasso_constrained`. ``nnls=True``, with or without ``sum_to_one=True``,
        selects `nnls`. ``refine="none"`` or ``"refit"`` writes the faster, uncertified lasso codes of
        `sketched_lasso`, with `gap` NaN and `converged` False. `groups`, with any `weights` and `l1`, selects
        `group_lasso`. `group_size` selects `joint_lasso` or `joint_omp`, for consecutive signals of one
        matrix or consecutive patches of one plane; only matrices accept one size per group.

    Returns
    -------
    Summary
        Counts, the solvers that ran, the largest duality gap, the fraction of atoms screened and the
        reconstruction error.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("cube.npy", np.random.default_rng(0).random((10, 12, 5)))
    >>> sd.encode_file("cube.npy", "codes.h5", np.eye(5), alpha=0.1).n_signals
    120
    """
    n_threads = _checks.check_n_threads(1 if executor and n_threads is None else n_threads)
    group_sizes = options["group_size"] if _checks.is_sequence(options.get("group_size")) else None
    if group_sizes is not None:
        options["group_size"] = 1  # Selects the joint coder. Each task specifies the sizes of its groups.
    options = get_specified_options(options | {"alpha": alpha, "screening": screening})
    sharded = _checks.check_bool(sharded, "sharded")
    if not sharded:
        check_hdf5_extension(target)
    job = ResumableJob(Path(target), overwrite=overwrite)
    with array_cache_scope(), clear_header_cache_on_exit():
        model_or_matrix, model_paths = open_model(D, dictionary_dataset)
        as_patches, input_stride = stride is not None or patch_size is not None, stride
        if not isinstance(model_or_matrix, Matrix) and not is_row_model(model_or_matrix):
            if stride is not None or layout is not None:
                raise ValueError(
                    f"stride and layout cannot be combined with filters, which apply at every position; got "
                    f"{stride=}, {layout=}"
                )
            as_patches, stride = True, 1
        with job.allow_input_changes_on_error():
            inputs = find_inputs(
                source, dataset, layout, axes, stride=input_stride, patch_size=patch_size, allow_complex=True
            )
            model, inputs = match_model_to_inputs(
                model_or_matrix, inputs, layout, patch_size, as_patches=as_patches
            )
        # The model's default groups are arrays, which `get_specified_options` converts to lists for JSON.
        options = get_specified_options(model.resolve_options(options, get_default_alpha(model)))
        settings = make_stored_settings(model, inputs, options, stride)
        matrix_group_sizes = [] if group_sizes is None else split_group_sizes(group_sizes, inputs)
        if matrix_group_sizes:
            settings["group_size"] = f"per group, with digest {compute_fingerprint(matrix_group_sizes)}"
        context = EncodeContext(model, options, settings, job.directory, n_threads, sharded)
        context.check_options()
        check_matrix_group_size(inputs.matrices, context.group_size)
        dataset_selections = [(matrix.array.dataset, matrix.by_column) for matrix in inputs.matrices]
        dataset_selections += [(source.array.dataset, False) for source in inputs.sources if source.array]
        job_settings = settings | {"dataset": dataset_selections, "axes": axes, "sharded": sharded or None}
        staged_output = (StagedShardDirectory if sharded else StagedFile)(job.target, job.directory)
        # The shard name of a matrix includes its dataset, so no shard of another dataset can be reused.
        input_setting_names = ["dataset"] if inputs.matrices else []
        with job.stage_output(
            staged_output,
            job_settings,
            inputs.files,
            restart=restart,
            protected_paths=model_paths,
            input_setting_names=input_setting_names,
        ):
            if executor:
                write_model_file(job.directory / MODEL_FILE_NAME, model)
            tasks = plan_tasks(context, inputs, matrix_group_sizes)
            with contextlib.closing(_run_tasks(context, tasks, job, executor, progress)) as shards:
                if isinstance(staged_output, StagedShardDirectory):
                    summary = _index_shards(context, shards, staged_output)
                else:
                    summary = _merge_shards(context, shards, staged_output.staging_path)
            job.publish_output(staged_output)
    warn_unconverged_count(summary.n_unconverged - summary.n_uncertified, summary.n_signals)
    return summary


def _run_tasks(
    context: EncodeContext,
    tasks: list[Task],
    job: ResumableJob,
    executor: Executor | None,
    progress: ProgressCallback | None,
) -> Generator[Shard]:
    """Yield the shards of `tasks` in order. Raise InvalidInputsError after all tasks if any failed."""
    error_messages: list[str] = []
    completed_count, total_count = 0, sum(map(len, tasks))
    task_function = functools.partial(run_task, context, job.inputs_may_have_changed)
    with stream_ordered_results(
        task_function, tasks, executor, choose_worker_count(context, tasks)
    ) as task_results:
        for task, task_result in zip(tasks, task_results, strict=True):
            if not isinstance(task_result, Shard):
                error_messages += [message for message in task_result if message not in error_messages[-1:]]
            elif not error_messages:
                yield task_result
            if isinstance(task, RowsTask) and len(error_messages) > _MAX_REPORTED_ERRORS:
                break
            completed_count += len(task)
            if progress:
                progress(completed_count, total_count)
    if error_messages:
        job.allow_input_changes()
        message_lines = error_messages[:_MAX_REPORTED_ERRORS]
        if len(error_messages) > len(message_lines):
            message_lines.append("and more")
        if job.has_shards():
            message_lines.append("Finished work is kept: fix or remove the listed inputs, and rerun the job.")
        raise InvalidInputsError(*message_lines)


def _index_shards(
    context: EncodeContext, shards: Iterable[Shard], staged_output: StagedShardDirectory
) -> Summary:
    """Move `shards` into `staged_output`, write the shard index, and return the summary."""
    shard_index = ShardIndex(shards)
    staged_output.collect_shards(shard_index.paths)
    shard_index.write_file(staged_output.staging_path, context.model, context.settings)
    return make_summary(shard_index.counts, shard_index.inputs, context.model.n_atoms, context.settings)


def _merge_shards(context: EncodeContext, shards: Iterable[Shard], path: Path) -> Summary:
    """Concatenate `shards` into one file of codes at `path`."""
    with (
        create_codes_file(path, context.model, context.settings) as writer,
        # KeyboardInterrupt is raised in the main thread, where h5py's callbacks could suppress it.
        ThreadPoolExecutor(1) as merge_executor,
    ):
        for shard in shards:
            merge_executor.submit(_append_shard, shard, writer).result()
    return make_summary(writer.counts, writer.inputs, context.model.n_atoms, context.settings)


def _append_shard(shard: Shard, writer: CodesWriter) -> None:
    with open_shard(shard.path) as reader:
        writer.add_shard(reader, shard.inputs)
