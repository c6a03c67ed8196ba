"""The shared thread pool, cooperative cancellation, and the limit on BLAS threads."""

import collections
import contextlib
import functools
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from typing import Any

import threadpoolctl

_MAX_PENDING_TASKS = 1024
"""The limit on tasks that are submitted to an executor and not yet consumed."""
_MIN_ELEMENTS_PER_TASK = 1 << 17
"""The minimum element count per task. A pass over that count takes about as long as a thread wake-up."""


class _ThreadState(threading.local):
    """The state of the calling thread."""

    stop_requests: tuple[list[Any], ...] = ()  # one list per enclosing task; a non-empty list cancels it
    is_blas_limited = False


_thread_state = _ThreadState()


class _ProcessState:
    """The process-wide thread pool, lock and BLAS limit, which are reset in the child after a fork."""

    def __init__(self) -> None:
        # The pool starts threads on demand, so `max_workers` is only an upper bound.
        self.pool = ThreadPoolExecutor(1024, thread_name_prefix="sparsedict")
        self.lock = threading.Lock()
        self.n_blas_users = 0
        self.blas_limit: Any = None


_process_state = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _ProcessState.__init__(_process_state))


def make_slices(n_items: int, block_size: int) -> list[slice]:
    """Return consecutive slices of length `block_size` that cover range(n_items)."""
    return [slice(start, min(start + block_size, n_items)) for start in range(0, n_items, block_size)]


def make_guided_slices(n_items: int, n_threads: int, min_size: int, max_size: int) -> list[slice]:
    """Return slices by guided self-scheduling, for work whose results do not depend on the block size."""
    slices: list[slice] = []
    start = block_size = 0
    while start < n_items:
        if len(slices) % n_threads == 0:
            # Large initial blocks minimize the Python overhead, and small final blocks balance the load.
            target_block_size = n_items if n_threads == 1 else 3 * (n_items - start) // (4 * n_threads)
            block_size = max(1, min(max(target_block_size, min_size), max_size))
        slices.append(slice(start, min(start + block_size, n_items)))
        start += block_size
    return slices


def raise_if_cancelled() -> None:
    """Raise CancelledError if a sibling task has failed or a KeyboardInterrupt occurred."""
    if any(_thread_state.stop_requests):
        raise CancelledError


@contextlib.contextmanager
def _cancel_when_requested(stop_request: list[Any]) -> Iterator[None]:
    """Make `raise_if_cancelled` raise on this thread once `stop_request` is not empty."""
    outer_requests = _thread_state.stop_requests
    _thread_state.stop_requests = (*outer_requests, stop_request)
    try:
        yield
    finally:
        _thread_state.stop_requests = outer_requests


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Apply `function` to each of `items`, on the calling thread and up to n_threads − 1 pool threads."""
    if min(n_threads, len(items)) <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    index_counter = itertools.count()
    errors: list[BaseException] = []
    # The caller's process-wide BLAS limit already applies to the pool threads.
    needs_blas_limit = _thread_state.is_blas_limited and len(_get_blas_libraries()[1]) > 0
    limit_context = limit_blas_threads if needs_blas_limit else contextlib.nullcontext

    def process_items() -> None:
        try:
            with _cancel_when_requested(errors), limit_context():
                while not errors and (index := next(index_counter)) < len(items):
                    results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    futures = [_process_state.pool.submit(process_items) for _ in range(min(n_threads, len(items)) - 1)]
    try:
        process_items()
        for future in futures:
            if not future.cancel():
                future.result()
    except BaseException as error:
        errors.append(error)
    if errors:
        raise errors[0]
    return results


def map_even_slices[Result](
    function: Callable[[slice], Result], n_items: int, elements_per_item: int, n_threads: int
) -> list[Result]:
    """Apply `function` in parallel to equal slices of range(n_items), at most one slice per thread.

    `elements_per_item` is the cost of an item, in array elements processed. The slices depend on `n_threads`,
    so the result for each item must not depend on its slice.
    """
    n_tasks = count_tasks(n_items * elements_per_item, n_threads)
    if n_tasks == 1:
        return [function(slice(0, n_items))]
    return parallel_map(function, make_slices(n_items, -(-n_items // n_tasks)), n_tasks)


def count_tasks(n_elements: int, n_threads: int) -> int:
    """Return the number of threads, up to `n_threads`, that speed up a pass over `n_elements` elements."""
    return max(1, min(n_threads, n_elements // _MIN_ELEMENTS_PER_TASK))


def make_pickled_task[Result](function: Callable[..., Result], *arguments: Any) -> Callable[..., Result]:
    """Return the equivalent of `functools.partial`, whose contents are unpickled only when it is called.

    Dask's scheduler unpickles every task, which would otherwise import Numba and open the job's files.
    """
    return functools.partial(_call_pickled_task, pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL))


def _call_pickled_task(pickled_task: bytes, *extra_arguments: Any) -> Any:
    function, arguments = pickle.loads(pickled_task)
    return function(*arguments, *extra_arguments)


@contextlib.contextmanager
def stream_ordered_results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], executor: Executor | None, n_workers: int
) -> Iterator[Iterator[Result]]:
    """Yield an iterator over the ordered results of `function`, run on `executor` or `n_workers` threads.

    Exiting the context cancels the remaining tasks, and joins the local threads.
    """
    stop_request: list[bool] = []
    futures: collections.deque[Future[Result]] = collections.deque()

    def run_local_task(item: Item) -> Result:
        with _cancel_when_requested(stop_request):
            return function(item)

    def iterate_results(submit: Callable[[Item], Future[Result]]) -> Iterator[Result]:
        for item in items:
            futures.append(submit(item))
            if len(futures) > _MAX_PENDING_TASKS:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()

    with ThreadPoolExecutor(n_workers, thread_name_prefix="sparsedict") as thread_pool:
        try:
            yield iterate_results(
                lambda item: (
                    executor.submit(make_pickled_task(function, item))
                    if executor
                    else thread_pool.submit(run_local_task, item)
                )
            )
        finally:
            stop_request.append(True)
            for future in futures:
                future.cancel()


def call_interruptibly[Result](kernel_call: Callable[[], Result], interrupt: Callable[[], None]) -> Result:
    """Run the long-running `kernel_call` on a pool thread, so that the calling thread can handle SIGINT.

    `interrupt` is called on cancellation, and must make `kernel_call` return promptly.
    """
    future = _process_state.pool.submit(kernel_call)
    try:
        while not wait([future], timeout=0.05).done:
            raise_if_cancelled()
    except BaseException:
        interrupt()
        raise
    return future.result()


@functools.cache
def _get_blas_libraries() -> tuple[Any, Any]:
    """Return the BLAS libraries with a process-wide thread limit, and those with a per-thread limit."""
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, which the limit must cover too)

    controller = threadpoolctl.ThreadpoolController().select(user_api="blas")
    library_paths: tuple[list[str], list[str]] = ([], [])
    for library in controller.info():
        is_per_thread = library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp"
        library_paths[is_per_thread].append(library["filepath"])
    return controller.select(filepath=library_paths[False]), controller.select(filepath=library_paths[True])


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that `n_threads` bounds all threads and rounding is reproducible.

    The first of several concurrent callers sets the process-wide limit, and the last caller removes it.
    """
    process_state, (process_wide_libraries, per_thread_libraries) = _process_state, _get_blas_libraries()
    with process_state.lock:
        if process_state.n_blas_users == 0:
            process_state.blas_limit = process_wide_libraries.limit(limits=1)
            # threadpoolctl reserves OpenBLAS for the thread that set a limit until that thread exits a `with`
            # block. Exit an empty block here, because another thread may remove the limit.
            with process_wide_libraries.limit(limits=1):
                pass
        process_state.n_blas_users += 1
    was_limited, _thread_state.is_blas_limited = _thread_state.is_blas_limited, True
    try:
        with per_thread_libraries.limit(limits=1) if len(per_thread_libraries) else contextlib.nullcontext():
            yield
    finally:
        _thread_state.is_blas_limited = was_limited
        with process_state.lock:
            process_state.n_blas_users -= 1
            if process_state.n_blas_users == 0:
                with process_state.blas_limit:  # exiting restores the previous limits
                    pass
