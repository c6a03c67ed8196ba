"""A lock-free queue of blocks of signals, from which the tasks of a coder claim blocks without the GIL.

Of n tasks, task t owns the blocks t, t + n, t + 2n, and so on. A task that has completed its own blocks
steals blocks from the other running tasks. It skips the blocks of a task that has not started, because the
first idle thread runs that task.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from ..jit import jit_inline, jit_kernel
from ..simd import define_primitive

NO_BLOCK = -1
"""The entry of `BlockQueue.current_blocks` for a task that is not running."""


class BlockQueue(NamedTuple):
    """The blocks of one coder call, and the location of each block's codes in the tasks' output buffers."""

    code_sizes: np.ndarray  # the kernels' `OutputBuffers.indptr`, whose entry i + 1 is the size of code i
    boundaries: np.ndarray  # block b has the signals boundaries[b] to boundaries[b + 1]
    next_blocks: np.ndarray  # per task, the next unclaimed block; at least n_blocks until the task starts
    current_blocks: np.ndarray  # per task, the index of the block being encoded, or NO_BLOCK
    task_indices: np.ndarray  # per block, the task that encoded it
    entry_starts: np.ndarray  # per block, the offset of its first entry in that task's buffers
    entry_stops: np.ndarray  # per block, the offset after its last entry in that task's buffers
    total_sizes: np.ndarray  # per block, the sum of its `code_sizes`


def _define_atomic_operation(operation: str) -> Any:
    """Return the primitive ``(array, index, operand)`` that applies `operation` and returns the old value."""

    @define_primitive(lambda array, index, operand: types.int64)
    def emit_operation(
        context: Any, builder: Any, signature: Any, array: Any, index: Any, operand: Any
    ) -> Any:
        data_pointer = context.make_array(signature.args[0])(context, builder, array).data
        return builder.atomic_rmw(operation, builder.gep(data_pointer, [index]), operand, "monotonic")

    return emit_operation


_fetch_and_add = _define_atomic_operation("add")
_exchange = _define_atomic_operation("xchg")


@jit_inline
def _claim_block(queue: BlockQueue, task_index: int, n_entries: int) -> tuple[int, int]:
    """Return the signal range of the next block for `task_index`, or an empty range if none remains."""
    n_tasks = len(queue.next_blocks)
    for task_offset in range(n_tasks):
        block_index = _fetch_and_add(queue.next_blocks, (task_index + task_offset) % n_tasks, n_tasks)
        if block_index < len(queue.task_indices):
            queue.current_blocks[task_index] = block_index
            queue.task_indices[block_index], queue.entry_starts[block_index] = task_index, n_entries
            return queue.boundaries[block_index], queue.boundaries[block_index + 1]
    queue.current_blocks[task_index] = NO_BLOCK
    return 0, 0


@jit_kernel
def start_task(queue: BlockQueue, task_index: int) -> tuple[int, int]:
    """Make the blocks of `task_index` claimable, and return the signal range of the first claimed block."""
    _exchange(queue.next_blocks, task_index, task_index)
    return _claim_block(queue, task_index, 0)


@jit_kernel
def advance_task(queue: BlockQueue, task_index: int, signal_index: int, n_entries: int) -> tuple[int, int]:
    """Return the signal range that `task_index` encodes next, or an empty range if it has finished.

    The task has encoded its current block up to `signal_index`, and its buffers contain `n_entries` entries.
    """
    block_index = queue.current_blocks[task_index]
    if block_index == NO_BLOCK:
        return 0, 0
    start, stop = queue.boundaries[block_index], queue.boundaries[block_index + 1]
    if signal_index < stop:
        return signal_index, stop
    total_size = 0
    for i in range(start + 1, stop + 1):
        total_size += queue.code_sizes[np.uint64(i)]
    queue.entry_stops[block_index], queue.total_sizes[block_index] = n_entries, total_size
    return _claim_block(queue, task_index, n_entries)


@jit_kernel
def copy_task_codes(
    queue: BlockQueue,
    task_index: int,
    task_atom_indices: np.ndarray,
    task_coefficients: np.ndarray,
    indptr: np.ndarray,
    atom_indices: np.ndarray,
    coefficients: np.ndarray,
) -> None:
    """Copy the blocks that `task_index` encoded to their offsets in `atom_indices` and `coefficients`.

    The entries of `indptr` for these blocks are set to the cumulative sum of `queue.code_sizes`.
    """
    target_offset = preceding_size = 0
    for block_index in range(len(queue.task_indices)):
        source_offset = queue.entry_starts[block_index]
        n_entries = queue.entry_stops[block_index] - source_offset
        if queue.task_indices[block_index] == task_index:
            for i in range(n_entries):
                atom_indices[np.uint64(target_offset + i)] = task_atom_indices[np.uint64(source_offset + i)]
            for i in range(n_entries):
                coefficients[np.uint64(target_offset + i)] = task_coefficients[np.uint64(source_offset + i)]
            cumulative_size = preceding_size
            for i in range(queue.boundaries[block_index] + 1, queue.boundaries[block_index + 1] + 1):
                cumulative_size += queue.code_sizes[np.uint64(i)]
                indptr[np.uint64(i)] = cumulative_size
        target_offset += n_entries
        preceding_size += queue.total_sizes[block_index]
