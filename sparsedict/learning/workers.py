"""Distributed execution of batch encoding and of the nearest-neighbor search.

Workers return codes. The codes are far smaller than the sums Σ w·residual, which have the size of the atoms
for each worker, and let every method update the atoms exactly as in a local run.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future
from typing import Any

import numpy as np

from .._parallel import limit_blas_threads, make_pickled_task
from .._resources import get_default_thread_count
from ..models.dictionary import Dictionary
from ..problems.encoding import Encoding
from ..problems.signals import Signals
from .batch_coding import BatchCoder
from .block_order import make_group_slices

_MIN_SIGNALS_PER_TASK = 128
"""The task size below which scheduling overhead exceeds the encoding time."""
_MAX_ATTEMPTS = 4
"""Maximum attempts per step after worker failures. Further failures indicate a persistent error."""


class WorkerPool:
    """Runs tasks on any executor. A generic executor cannot store data, so each task carries its signals.

    `read_signals` maps indices to signals, and `order` lists the indices from which batches are taken.
    Signals are assigned round-robin in that order to `n_shards` shards, so every batch divides evenly.
    """

    def __init__(
        self,
        executor: Executor,
        n_threads: int,
        read_signals: Callable[[np.ndarray], Signals],
        order: np.ndarray,
        min_batch_size: int,
    ) -> None:
        self.executor = executor
        self.n_threads = n_threads
        self.read_signals = read_signals
        self.order = order
        self.inverse_order = np.zeros(order.max() + 1, np.intp)
        self.inverse_order[order] = np.arange(len(order))
        self.max_shards = max(1, min_batch_size // _MIN_SIGNALS_PER_TASK)
        self.n_shards = min(self.max_shards, get_default_thread_count())

    def make_remote_coder(self, coder: BatchCoder, indices: np.ndarray | None) -> BatchCoder:
        """Return a coder that runs `coder` on the workers.

        The coder is valid only for the signals at `indices`. If `indices` is None, the tasks contain the
        signals that are passed to the coder.
        """
        if indices is None:
            return lambda signals, D, _: self._run_operation(lambda: self._send_and_encode(coder, signals, D))
        return lambda _, D, __: self._run_operation(functools.partial(self._encode_batch, coder, indices, D))

    def map_items[Result](
        self, function: Callable[[Dictionary, Any], Result], D: Dictionary, items: Sequence[Any]
    ) -> list[Result]:
        """Return ``function(D, item)`` for each of `items`."""

        def map_shards() -> list[Result]:
            shard_boundaries = [
                len(items) * shard_index // self.n_shards for shard_index in range(self.n_shards + 1)
            ]
            futures = [
                self._submit_task(
                    shard_index, make_pickled_task(_apply_to_items, function, items[start:stop]), D
                )
                for shard_index, (start, stop) in enumerate(itertools.pairwise(shard_boundaries))
                if start < stop
            ]
            return [result for shard_results in _gather_results(futures) for result in shard_results]

        return self._run_operation(map_shards)

    def close(self) -> None:
        """Release any data stored on the workers."""

    def _send_and_encode(self, coder: BatchCoder, signals: Signals, D: Dictionary) -> Encoding:
        task = make_pickled_task(_encode_shard, coder, slice(None), self.n_threads)
        shard_slices = make_group_slices(
            len(signals), -(-len(signals) // self.n_shards), signals.group_labels
        )
        futures = [
            self._submit_task(shard_index, task, D, signals[block])
            for shard_index, block in enumerate(shard_slices)
        ]
        return Encoding.concatenate(_gather_results(futures))

    def _encode_batch(self, coder: BatchCoder, indices: np.ndarray, D: Dictionary) -> Encoding:
        shard_indices = self.inverse_order[indices] % self.n_shards
        futures = [
            self._submit_encoding(shard_index, coder, indices[shard_indices == shard_index], D)
            for shard_index in np.unique(shard_indices).tolist()
        ]
        encoding = Encoding.concatenate(_gather_results(futures))
        inverse_permutation = np.argsort(np.argsort(shard_indices, kind="stable"))
        return Encoding(
            encoding.codes[inverse_permutation],
            encoding.residual_norm[inverse_permutation],
            encoding.converged[inverse_permutation],
        )

    def _run_operation[Result](self, operation: Callable[[], Result]) -> Result:
        return operation()

    def _submit_task[Result](
        self, shard_index: int, task: Callable[..., Result], D: Dictionary, *arguments: Any
    ) -> Future[Result]:
        return self.executor.submit(task, D, *arguments)

    def _submit_encoding(
        self, shard_index: int, coder: BatchCoder, indices: np.ndarray, D: Dictionary
    ) -> Future[Encoding]:
        task = make_pickled_task(_encode_shard, coder, slice(None), self.n_threads)
        return self._submit_task(shard_index, task, D, self.read_signals(indices))


class DaskWorkerPool(WorkerPool):
    """Stores one shard of the signals per Dask worker thread, and sends the atoms once per step.

    A shard is scattered on its first use, and again when workers have joined or left.
    """

    def __init__(self, client: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.client = client
        self.close()

    def close(self) -> None:
        self._shard_addresses: list[str] = []
        self._shard_futures: dict[int, Any] = {}
        self._scattered_dictionary: tuple[Dictionary, Any] | None = None

    def get_shard_addresses(self) -> list[str]:
        """Return the address of the worker for each shard, after waiting for at least one worker."""
        return self._run_operation(lambda: self._shard_addresses)

    def run_shard_tasks[Result](
        self, tasks: Sequence[tuple[int, Callable[..., Result], Any]], D: Dictionary
    ) -> list[Result]:
        """Return ``task(D, argument)`` for each ``(shard, task, argument)``, run on that shard's worker."""
        return self._run_operation(
            lambda: _gather_results(
                [
                    self._submit_task(shard_index % self.n_shards, task, D, argument)
                    for shard_index, task, argument in tasks
                ]
            )
        )

    def _run_operation[Result](self, operation: Callable[[], Result]) -> Result:
        """Run `operation`, and retry it if a worker is lost together with its shards."""
        for _ in range(_MAX_ATTEMPTS):
            try:
                self._assign_shards()
                return operation()
            except (CancelledError, OSError) as error:
                self.close()
                last_error = error
        raise OSError(
            f"a learning step failed {_MAX_ATTEMPTS} times on the cluster; check the workers' logs"
        ) from last_error

    def _assign_shards(self) -> None:
        while not (thread_counts := self.client.nthreads()):
            self.client.wait_for_workers(1)
        # Sorting by thread index assigns every worker one shard before any worker gets a second.
        worker_threads = sorted(
            (thread_index, address)
            for address, n_threads in thread_counts.items()
            for thread_index in range(n_threads)
        )
        addresses = [address for _, address in worker_threads[: self.max_shards]]
        if addresses != self._shard_addresses:
            self.close()
            self.n_shards = len(addresses)
            self._shard_addresses = addresses

    def _scatter_value(self, payload: Any, address: str) -> Any:
        try:
            return self.client.scatter([payload], workers=[address], hash=False)[0]
        except KeyError as error:  # Dask's scheduler raises KeyError for an address that it has removed.
            raise OSError(f"the worker {address} was lost") from error

    def _submit_task[Result](
        self, shard_index: int, task: Callable[..., Result], D: Dictionary, *arguments: Any
    ) -> Future[Result]:
        if self._scattered_dictionary is None or self._scattered_dictionary[0] is not D:
            # Scatter `D` to one worker. The other workers fetch `D` peer to peer.
            self._scattered_dictionary = D, self._scatter_value(D, self._shard_addresses[0])
        placement_options = {"workers": [self._shard_addresses[shard_index]], "allow_other_workers": True}
        return self.executor.submit(task, self._scattered_dictionary[1], *arguments, **placement_options)

    def _submit_encoding(
        self, shard_index: int, coder: BatchCoder, indices: np.ndarray, D: Dictionary
    ) -> Future[Encoding]:
        if shard_index not in self._shard_futures:
            signals = self.read_signals(self.order[shard_index :: self.n_shards])
            self._shard_futures[shard_index] = self._scatter_value(
                signals, self._shard_addresses[shard_index]
            )
        indices_in_shard = self.inverse_order[indices] // self.n_shards
        task = make_pickled_task(_encode_shard, coder, indices_in_shard, self.n_threads)
        return self._submit_task(shard_index, task, D, self._shard_futures[shard_index])


def get_dask_client(executor: Executor) -> Any | None:
    """Return the `distributed.Client` of `executor`, or None if it is not a Dask executor.

    This is the only use of Dask's private API. Its executor can neither scatter data nor name its client,
    and `distributed.get_client` may return another cluster's client. Without the client, every step would
    send its signals again.
    """
    client = getattr(executor, "_client", None)
    return client if hasattr(client, "scatter") else None


def make_worker_pool(executor: Executor, *arguments: Any) -> WorkerPool:
    """Return a worker pool for `executor`. `arguments` are forwarded to the `WorkerPool` constructor."""
    client = get_dask_client(executor)
    return (
        WorkerPool(executor, *arguments) if client is None else DaskWorkerPool(client, executor, *arguments)
    )


def _gather_results[Result](futures: list[Future[Result]]) -> list[Result]:
    """Return the results of `futures`. If a future fails, cancel the remaining futures."""
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _encode_shard(
    coder: BatchCoder, indices: slice | np.ndarray, n_threads: int, D: Dictionary, signals: Signals
) -> Encoding:
    with limit_blas_threads():
        return coder(signals[indices], D, n_threads)


def _apply_to_items[Result](
    function: Callable[[Dictionary, Any], Result], items: Sequence[Any], D: Dictionary
) -> list[Result]:
    with limit_blas_threads():
        return [function(D, item) for item in items]
