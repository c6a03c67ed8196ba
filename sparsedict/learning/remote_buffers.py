"""Shuffle buffers that Dask workers read directly from files, and batches of those buffers.

The client receives each signal's norm and the sums of the online update, but no batch.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .._parallel import limit_blas_threads, make_pickled_task
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .batch_coding import BatchCoder, CodeMetrics
from .statistics import BatchStatistics, compute_batch_statistics
from .training_set import TrainingSet, divide_signals
from .workers import DaskWorkerPool

type SignalScaler = Callable[[Signals], Signals]
type SumFunction = Callable[[BatchCoder, Signals, Dictionary, int], tuple[Sequence[Any], CodeMetrics]]
"""Encodes signals with the specified thread count, and returns sums over the signals, with the metrics."""


class BatchShard(NamedTuple):
    """The signals of a batch that one worker stores."""

    shard_index: int
    buffer_future: Any
    buffer_indices: np.ndarray
    batch_indices: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class RemoteBatch:
    """A batch whose signals are on the workers of `pool`. `norms` include the effect of `scale_signals`."""

    pool: DaskWorkerPool
    scale_signals: SignalScaler
    shards: list[BatchShard]
    norms: np.ndarray
    parents: None = None

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, indices: np.ndarray) -> Signals:
        """Fetch the rows at `indices` from the workers, for reseeding atoms."""
        futures, fetched_indices = [], []
        for shard in self.shards:
            if (is_requested := np.isin(shard.batch_indices, indices)).any():
                task = make_pickled_task(_read_rows, self.scale_signals, shard.buffer_indices[is_requested])
                futures.append(self.pool.client.submit(task, shard.buffer_future, pure=False))
                fetched_indices.append(shard.batch_indices[is_requested])
        row_indices = np.zeros(len(self), np.intp)
        row_indices[np.concatenate(fetched_indices)] = np.arange(sum(map(len, fetched_indices)))
        return Signals(np.vstack(self.pool.client.gather(futures))[row_indices[indices]])

    @classmethod
    def concatenate_batches(cls, batches: Sequence[Self]) -> Self:
        """Return the signals of `batches` in order, as one batch."""
        batch_offsets = np.cumsum([0, *map(len, batches[:-1])])
        shards = [
            shard._replace(batch_indices=shard.batch_indices + offset)
            for batch, offset in zip(batches, batch_offsets, strict=True)
            for shard in batch.shards
        ]
        norms = np.concatenate([batch.norms for batch in batches])
        return dataclasses.replace(batches[0], shards=shards, norms=norms)

    def compute_statistics(self, coder: BatchCoder, D: Dictionary) -> tuple[BatchStatistics, CodeMetrics]:
        """Return the result of `compute_batch_statistics`, summed over the workers."""
        sums, metrics = self.sum_shard_results(compute_batch_statistics, coder, D)
        return BatchStatistics(*sums), metrics

    def sum_shard_results(
        self, compute_sums: SumFunction, coder: BatchCoder, D: Dictionary
    ) -> tuple[list[Any], CodeMetrics]:
        """Run `compute_sums` on each shard's worker. Return the totals, and the metrics in batch order."""
        task_arguments = _compute_shard_sums, compute_sums, coder, self.scale_signals, self.pool.n_threads
        tasks = [
            (shard.shard_index, make_pickled_task(*task_arguments, shard.buffer_indices), shard.buffer_future)
            for shard in self.shards
        ]
        shard_sums, shard_metrics = zip(*self.pool.run_shard_tasks(tasks, D), strict=True)
        totals = [functools.reduce(operator.add, terms) for terms in zip(*shard_sums, strict=True)]
        inverse_permutation = np.argsort(np.concatenate([shard.batch_indices for shard in self.shards]))
        return totals, CodeMetrics(
            np.concatenate([metrics.residual_norms for metrics in shard_metrics])[inverse_permutation],
            sum(metrics.total_penalty for metrics in shard_metrics),
            np.concatenate([metrics.n_nonzero for metrics in shard_metrics])[inverse_permutation],
        )


class RemoteBuffer:
    """The rows at `row_indices`, in one contiguous shard per worker thread, each read by `load_buffer`.

    The signals of a batch are divided by `divisor`, in at least the precision of `dtype`. If a worker is
    lost, Dask reads its shard again on another worker.
    """

    def __init__(
        self,
        pool: DaskWorkerPool,
        load_buffer: Callable[[np.ndarray], TrainingSet],
        divisor: float,
        dtype: np.dtype,
        row_indices: np.ndarray,
    ) -> None:
        self._pool = pool
        self._divisor = divisor
        self._scale_signals = functools.partial(divide_signals, divisor=divisor, min_dtype=dtype)
        worker_addresses = pool.get_shard_addresses()[: len(row_indices)]
        shard_row_indices = np.array_split(row_indices, len(worker_addresses))
        self._shard_offsets = np.cumsum([0, *map(len, shard_row_indices)])
        self._futures = [
            pool.client.submit(
                make_pickled_task(load_buffer, rows), workers=[address], allow_other_workers=True, pure=False
            )
            for rows, address in zip(shard_row_indices, worker_addresses, strict=True)
        ]
        norm_futures = [pool.client.submit(getattr, future, "norms", pure=False) for future in self._futures]
        self.norms = np.concatenate(pool.client.gather(norm_futures))

    def __getitem__(self, indices: np.ndarray) -> RemoteBatch:
        shard_indices = np.searchsorted(self._shard_offsets, indices, "right") - 1
        shards = []
        for shard_index in np.unique(shard_indices).tolist():
            batch_indices = np.flatnonzero(shard_indices == shard_index)
            buffer_indices = indices[batch_indices] - self._shard_offsets[shard_index]
            shards.append(BatchShard(shard_index, self._futures[shard_index], buffer_indices, batch_indices))
        return RemoteBatch(self._pool, self._scale_signals, shards, self.norms[indices] / self._divisor)


def _read_rows(scale_signals: SignalScaler, indices: np.ndarray, buffer: TrainingSet) -> np.ndarray:
    return scale_signals(buffer[indices]).rows


def _compute_shard_sums(
    compute_sums: SumFunction,
    coder: BatchCoder,
    scale_signals: SignalScaler,
    n_threads: int,
    indices: np.ndarray,
    D: Dictionary,
    buffer: TrainingSet,
) -> tuple[Sequence[Any], CodeMetrics]:
    with limit_blas_threads():
        return compute_sums(coder, scale_signals(buffer[indices]), D, n_threads)
