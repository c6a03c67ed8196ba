"""The driver that runs a coding kernel over blocks of signals on threads, and collects its codes."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .._arrays import make_aligned_zeros, round_up
from .._kernels.jit import dispatch_by_dtype
from .._kernels.problem import INTERRUPTED, OUT_OF_RANGE, OUTPUT_FULL, SUPPORT_FULL, OutputBuffers
from .._kernels.residual import FeatureBuffers
from .._kernels.scheduling.block_loop import make_block_loop
from .._kernels.scheduling.block_queue import NO_BLOCK, BlockQueue, advance_task, copy_task_codes, start_task
from .._kernels.simd import FEATURE_ALIGNMENT
from .._parallel import call_interruptibly, count_tasks, parallel_map, raise_if_cancelled
from .codes import MAX_INT32_ENTRIES, CsrCodes

type KernelCall = Callable[[int, int, int, OutputBuffers, int], tuple[int, int, int]]
"""``call(start, stop, nnz, out, capacity)`` codes signals `start` to `stop`, with a workspace for supports of
`capacity` atoms. It returns `(next_signal_index, nnz, status)`, where `nnz` counts the entries of `out`."""

SIGNALS_PER_TILE = 48
"""The number of signals in one matrix product with the atoms."""
MIN_CAPACITY_FOR_INTERRUPTIBLE_CALL = 180
"""The minimum support capacity for `call_interruptibly`, at which one signal can take seconds."""

_INITIAL_SUPPORT_CAPACITY = 40
"""The initial support capacity of a workspace, sufficient for typical codes."""
_MAX_INITIAL_OUTPUT_NNZ = 1 << 22
"""The maximum initial length of a task's output buffers, which grow on demand."""
_MAX_BLOCK_SIZE = 4096
"""The maximum number of signals per block, unless `_MAX_BLOCK_SIZE_RATIO` permits more."""
_MAX_BLOCK_SIZE_RATIO = 32
"""The lower bound on max_block_size / min_block_size, which enlarges blocks if the per-signal cost is low."""
_MAX_TASKS_PER_MIN_BLOCK = 3
"""Tasks may be smaller than `min_block_size` by this factor, since otherwise threads would be idle."""
_COPY_ELEMENTS_PER_ENTRY = 4
"""The cost of copying one entry of the codes: an index and a coefficient, to unmapped pages."""


class _RunningTask(threading.local):
    """The task of `run_blocks` that the calling thread runs, if the task may claim more than one block."""

    queue: BlockQueue | None = None
    index = 0


_running_task = _RunningTask()


def dispatch_coding_kernel(kernel: Any) -> Callable[..., Any]:
    """Return ``call(dtype, start, stop, nnz, out, *arguments)``, for use in a `KernelCall`.

    This is `dispatch_by_dtype`, except that on several threads the call continues with further blocks in
    compiled code. `arguments` must therefore be valid for all signals, and the returned signal index may lie
    outside `start` to `stop`.
    """
    call_kernel, run_block_loop = dispatch_by_dtype(kernel), make_block_loop(kernel)

    def call_for_running_task(*arguments: Any) -> Any:
        if _running_task.queue is None:
            return call_kernel(*arguments)
        return run_block_loop(arguments[0], _running_task.queue, _running_task.index, *arguments[1:])

    return call_for_running_task


def run_blocks(
    call_kernel: KernelCall,
    n_signals: int,
    dtype: np.dtype,
    n_threads: int,
    *,
    min_block_size: int,
    expected_nnz: int = 32,
    is_slow: bool = False,
) -> CsrCodes:
    """Code all signals through `call_kernel`, growing its workspace and output buffers on request.

    `min_block_size` is the number of signals that amortizes the overhead of threading or of an additional
    block. `expected_nnz` per signal sizes the initial buffers. `is_slow` means that one call may take
    seconds.
    """
    indptr = np.zeros(n_signals + 1, np.int32)
    if n_threads == 1 or n_signals <= min_block_size:
        out = _allocate_output(indptr, n_signals * expected_nnz, dtype)
        (_, atom_indices, coefficients, flags), nnz = _encode_signals(call_kernel, 0, n_signals, out, is_slow)
        atom_indices.resize(nnz, refcheck=False)
        coefficients.resize(nnz, refcheck=False)
        if nnz > MAX_INT32_ENTRIES:
            indptr = indptr.astype(np.int64)
        if n_signals > 1:
            np.add.accumulate(indptr, out=indptr, dtype=indptr.dtype)
        return CsrCodes(indptr, atom_indices, coefficients, not flags[OUT_OF_RANGE])

    n_tasks = min(n_threads, n_signals, _MAX_TASKS_PER_MIN_BLOCK * n_signals // min_block_size)
    queue = _make_block_queue(indptr, n_tasks, min_block_size)

    def run_task(task_index: int) -> tuple[OutputBuffers, int]:
        out = _allocate_output(indptr, n_signals // n_tasks * expected_nnz, dtype)
        start, stop = start_task(queue, task_index)
        _running_task.queue = queue if len(queue.task_indices) > n_tasks else None
        _running_task.index = task_index
        try:
            claim_signals = functools.partial(advance_task, queue, task_index)
            return _encode_signals(call_kernel, start, stop, out, is_slow, claim_signals)
        finally:
            _running_task.queue = None

    return _assemble_codes(queue, parallel_map(run_task, range(n_tasks), n_tasks))


def _make_block_queue(code_sizes: np.ndarray, n_tasks: int, min_block_size: int) -> BlockQueue:
    """Return a queue in which every task owns the same number of signals, in blocks of decreasing size.

    As in guided self-scheduling, large blocks amortize passes over the atoms, and small blocks balance the
    load at the end.
    """
    max_block_size = max(_MAX_BLOCK_SIZE, _MAX_BLOCK_SIZE_RATIO * min_block_size)
    n_signals, boundaries = len(code_sizes) - 1, [0]
    while (remaining_per_task := (n_signals - boundaries[-1]) // n_tasks) >= 2 * min_block_size:
        block_size = min(3 * remaining_per_task // 4, remaining_per_task - min_block_size, max_block_size)
        boundaries += range(
            boundaries[-1] + block_size, boundaries[-1] + block_size * n_tasks + 1, block_size
        )
    start = boundaries[-1]
    boundaries += [start + (n_signals - start) * (task_index + 1) // n_tasks for task_index in range(n_tasks)]
    n_blocks = len(boundaries) - 1
    return BlockQueue(
        code_sizes,
        np.array(boundaries, np.int64),
        np.full(n_tasks, n_blocks, np.int64),
        np.full(n_tasks, NO_BLOCK, np.int64),
        *np.empty((4, n_blocks), np.int64),
    )


def _allocate_output(indptr: np.ndarray, expected_entry_count: int, dtype: np.dtype) -> OutputBuffers:
    buffer_size = min(expected_entry_count, _MAX_INITIAL_OUTPUT_NNZ) + _INITIAL_SUPPORT_CAPACITY
    return OutputBuffers(
        indptr, np.empty(buffer_size, np.int32), np.empty(buffer_size, dtype), np.zeros(2, np.uint8)
    )


def _encode_signals(
    call_kernel: KernelCall,
    start: int,
    stop: int,
    out: OutputBuffers,
    is_slow: bool,
    claim_signals: Callable[[int, int], tuple[int, int]] | None = None,
) -> tuple[OutputBuffers, int]:
    """Encode signals `start` to `stop`, and return the output buffers with the number of their entries.

    After each kernel call, ``claim_signals(signal_index, nnz)`` returns the signal range to continue with.
    """
    signal_index, nnz, capacity = start, 0, _INITIAL_SUPPORT_CAPACITY
    while signal_index < stop:
        if is_slow or capacity >= MIN_CAPACITY_FOR_INTERRUPTIBLE_CALL:
            bound_kernel_call = functools.partial(call_kernel, signal_index, stop, nnz, out, capacity)
            signal_index, nnz, status = call_interruptibly(
                bound_kernel_call, functools.partial(out.flags.put, INTERRUPTED, 1)
            )
        else:
            signal_index, nnz, status = call_kernel(signal_index, stop, nnz, out, capacity)
        if claim_signals is not None:
            signal_index, stop = claim_signals(signal_index, nnz)
        if signal_index == stop:
            break
        raise_if_cancelled()
        if status == SUPPORT_FULL:
            # With an odd number of cache lines per row, the Cholesky factor's rows map to different cache
            # sets.
            capacity = 2 * capacity + 8
        elif status == OUTPUT_FULL:
            # Grow to the extrapolated total plus 10%, by a factor of 1.5 to 16. The signal count of a task
            # that claims blocks is unknown, so its buffers double.
            growth_factor = 2 if claim_signals else 1.1 * (stop - start) / max(signal_index - start, 1)
            buffer_size = max(min(int(growth_factor * nnz), 16 * len(out.data)), 3 * len(out.data) // 2)
            out = _grow_output(out, nnz, buffer_size + capacity)
    return out, nnz


def _grow_output(out: OutputBuffers, nnz: int, buffer_size: int) -> OutputBuffers:
    """Return buffers for `buffer_size` entries that begin with the first `nnz` entries of `out`."""
    atom_indices, coefficients = np.empty(buffer_size, np.int32), np.empty(buffer_size, out.data.dtype)
    atom_indices[:nnz], coefficients[:nnz] = out.indices[:nnz], out.data[:nnz]
    return out._replace(indices=atom_indices, data=coefficients)


def _assemble_codes(queue: BlockQueue, task_outputs: list[tuple[OutputBuffers, int]]) -> CsrCodes:
    """Return the codes of `task_outputs` in the order of the signals."""
    task_buffers, task_entry_counts = zip(*task_outputs, strict=True)
    nnz = sum(task_entry_counts)
    indptr = queue.code_sizes if nnz <= MAX_INT32_ENTRIES else np.zeros(len(queue.code_sizes), np.int64)
    atom_indices, coefficients = np.empty(nnz, np.int32), np.empty(nnz, task_buffers[0].data.dtype)

    def copy_codes(task_index: int) -> None:
        out = task_buffers[task_index]
        copy_task_codes(queue, task_index, out.indices, out.data, indptr, atom_indices, coefficients)

    n_tasks = len(task_buffers)
    parallel_map(copy_codes, range(n_tasks), count_tasks(_COPY_ELEMENTS_PER_ENTRY * nnz, n_tasks))
    is_in_range = not any(out.flags[OUT_OF_RANGE] for out in task_buffers)
    return CsrCodes(indptr, atom_indices, coefficients, is_in_range)


def cache_per_thread[Workspace](allocate: Callable[..., Workspace]) -> Callable[..., Workspace]:
    """Decorate `allocate` so that each thread reuses its last workspace while the arguments are equal."""
    thread_state = threading.local()

    def get_workspace(*arguments: Hashable) -> Workspace:
        if getattr(thread_state, "arguments", None) != arguments:
            thread_state.workspace, thread_state.arguments = allocate(*arguments), arguments
        workspace: Workspace = thread_state.workspace
        return workspace

    return get_workspace


def allocate_feature_buffers(n_features: int, dtype: np.dtype) -> FeatureBuffers:
    signal, mask, residual, atom = make_aligned_zeros((4, round_up(n_features, FEATURE_ALIGNMENT)))
    mask[:] = 1
    return FeatureBuffers(signal, mask, residual, atom, make_aligned_zeros(len(signal), dtype))
