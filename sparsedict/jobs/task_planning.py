"""Splitting the input of an encode job into tasks.

The tasks, and therefore the results, are independent of the number of threads or workers. Shard names depend
on the tasks, so changing a constant in this module makes interrupted jobs encode their finished shards again.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from .._files import get_file_signature
from ..io.image_suffixes import PILLOW_SUFFIXES
from ..io.matrices import Matrix
from .encode_context import EncodeContext
from .inputs import Inputs, Source
from .signal_groups import plan_aligned_slabs, split_rows
from .slabs import Slab
from .tasks import FileSignatures, RowsTask, SeriesTask, Task, get_rows_per_block

_FILE_BYTES_PER_BLOCK = 1 << 20
"""The input size in bytes whose encoding time approximately equals that of one block."""
_FILES_PER_BLOCK = 16
"""The number of small files whose per-file overhead is about the cost of one block."""
_MAX_FILE_COUNT_SCALE = 4
"""The maximum multiplier of `_FILES_PER_BLOCK` in a large job, which amortizes the overhead of a task."""
_MAX_BLOCKS_PER_TASK = 16
"""The maximum block count per task, which bounds the work lost on a crash to a few seconds."""
_MAX_INSPECTED_SMALL_FILES = 64
"""The maximum `len(sources)` at which files below `_FILE_BYTES_PER_BLOCK` are opened to plan slabs."""
_MAX_CONCURRENT_SLAB_BYTES = 5 << 26
"""The maximum total memory of the slabs that concurrent local tasks have loaded."""
_MIN_LOCAL_WORKERS = 3
"""The worker count at which reading, solving and writing run concurrently."""
_SOLVER_THREADS_PER_IO_WORKER = 4
"""The number of solver threads whose throughput requires one additional worker for I/O."""


def plan_tasks(
    context: EncodeContext, inputs: Inputs, matrix_group_sizes: Sequence[np.ndarray] = ()
) -> list[Task]:
    """Return the tasks for `inputs`, in the order of their codes.

    `matrix_group_sizes` has the sizes of the signal groups of each matrix, if the job has one size per group.
    """
    matrix_tasks = _plan_matrix_tasks(context, inputs.matrices, matrix_group_sizes)
    return [*matrix_tasks, *_plan_series_tasks(context, inputs.sources)]


def choose_worker_count(context: EncodeContext, tasks: list[Task]) -> int:
    """Return the number of `tasks` to run concurrently on this host, so that I/O overlaps solving."""
    slab_bytes = [slab.n_bytes for task in tasks if isinstance(task, SeriesTask) for slab in task.slabs or ()]
    preferred_worker_count = _MIN_LOCAL_WORKERS + context.n_threads // _SOLVER_THREADS_PER_IO_WORKER
    return max(1, min(preferred_worker_count, _MAX_CONCURRENT_SLAB_BYTES // max(slab_bytes, default=1)))


def _choose_blocks_per_task(block_count: float) -> int:
    """Return about half the square root of `block_count`, so that task size and task count both grow.

    Larger tasks reduce the driver's overhead. The result is rounded to a power of two, so that it is stable
    under small changes of `block_count`, such as the removal of an invalid file.
    """
    return int(np.clip(2.0 ** round(math.log2(max(block_count, 1)) / 2 - 1), 1, _MAX_BLOCKS_PER_TASK))


def _plan_matrix_tasks(
    context: EncodeContext, matrices: list[Matrix], matrix_group_sizes: Sequence[np.ndarray]
) -> Iterator[RowsTask]:
    block_count = sum(len(matrix) / get_rows_per_block(context, matrix) for matrix in matrices)
    # Unless `context.sharded`, use one block per task, because the merge must wait for the last task.
    blocks_per_task = _choose_blocks_per_task(block_count) if context.sharded else 1
    for matrix, group_sizes in itertools.zip_longest(matrices, matrix_group_sizes):
        absolute_matrix = dataclasses.replace(matrix, array=matrix.array.to_absolute())
        rows_per_task = blocks_per_task * get_rows_per_block(context, matrix)
        for row_slice, task_group_sizes in split_rows(len(matrix), rows_per_task, group_sizes):
            yield RowsTask(absolute_matrix, row_slice, task_group_sizes)


def _plan_series_tasks(context: EncodeContext, sources: list[Source]) -> list[SeriesTask]:
    all_signatures = [tuple(tuple(get_file_signature(path)) for path in source.files) for source in sources]
    file_byte_counts = [sum(signature[0] for signature in signatures) for signatures in all_signatures]
    block_count = sum(file_byte_counts) / _FILE_BYTES_PER_BLOCK + len(sources) / _FILES_PER_BLOCK
    blocks_per_task = _choose_blocks_per_task(block_count)
    target_group_bytes = blocks_per_task * _FILE_BYTES_PER_BLOCK
    files_per_group = _FILES_PER_BLOCK * blocks_per_task * min(blocks_per_task, _MAX_FILE_COUNT_SCALE)
    min_file_bytes = target_group_bytes // files_per_group
    tasks: list[SeriesTask] = []
    file_group_task = SeriesTask([], [])
    absolute_sources = map(Source.to_absolute, sources)
    for source, signatures, byte_count in zip(
        absolute_sources, all_signatures, file_byte_counts, strict=True
    ):
        slab_tasks = []
        if byte_count >= _FILE_BYTES_PER_BLOCK or len(sources) <= _MAX_INSPECTED_SMALL_FILES:
            slab_tasks = list(_plan_slab_tasks(context, source, signatures, blocks_per_task))
        if len(slab_tasks) < 2:
            slab_tasks = []
            file_group_task.sources.append(source)
            file_group_task.signatures.append(signatures)
        # Content-defined chunking: a file's own name and size determine whether it ends a group, so
        # removing an invalid file changes no other group.
        name_hash = xxhash.xxh3_64_intdigest(os.fsencode(source.name))
        if slab_tasks or name_hash % target_group_bytes < max(byte_count, min_file_bytes):
            tasks += [file_group_task, *slab_tasks]
            file_group_task = SeriesTask([], [])
    return [task for task in [*tasks, file_group_task] if len(task)]


def _plan_slab_tasks(
    context: EncodeContext, source: Source, signatures: FileSignatures, blocks_per_task: int
) -> Iterator[SeriesTask]:
    """Yield tasks of about `blocks_per_task` blocks for `source`, if it supports partial reads."""
    if source.path.suffix.lower() in PILLOW_SUFFIXES:
        return
    try:
        all_series = source.read_all_series()
        all_slabs = list(plan_aligned_slabs(context, all_series, str(source.path)))
    except ValueError, OSError:
        return  # The task that reads the whole file reports the error.
    if len(all_series) == 1 and not all_series[0].supports_partial_reads:
        return
    task_slabs: list[Slab] = []
    value_count = 0
    for slab in all_slabs:
        task_slabs.append(slab)
        value_count += slab.n_values
        if value_count >= blocks_per_task * context.block_size or slab == all_slabs[-1]:
            yield SeriesTask([source], [signatures], task_slabs)
            task_slabs, value_count = [], 0
