"""Batches from a sequence of shuffle buffers, of which one is in memory at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .batch_coding import BatchCoder, CodeMetrics
from .batch_reading import read_scaled_signals
from .block_order import make_group_slices
from .epoch_batch import EpochBatch
from .progress import Progress
from .remote_buffers import RemoteBatch, RemoteBuffer, SignalScaler
from .remote_sample import call_with_signals
from .signal_source import SignalSource
from .stopping import StoppingRule
from .structure import compute_group_norms, find_group_boundary
from .training_set import TrainingSet, divide_signals
from .workers import DaskWorkerPool, WorkerPool

_EPOCH_BLOCKS_PER_BUFFER = 4
"""The number of blocks per buffer in a full-batch step, which bounds the size of the coder's copies."""


class ShuffleBuffer(Protocol):
    """Loaded signals, in this process or on workers. Indexing returns a batch."""

    norms: np.ndarray

    def __getitem__(self, buffer_indices: np.ndarray, /) -> Any: ...


class _LocalBuffer:
    """The rows at `row_indices`, in this process. The arguments are as for `RemoteBuffer`."""

    def __init__(
        self,
        load_buffer: Callable[[np.ndarray], TrainingSet],
        divisor: float,
        dtype: np.dtype,
        row_indices: np.ndarray,
    ) -> None:
        self._training_set, self._divisor, self._dtype = load_buffer(row_indices), divisor, dtype
        self.norms = self._training_set.norms

    def __getitem__(self, buffer_indices: np.ndarray) -> Signals:
        return read_scaled_signals(self._training_set, buffer_indices, self._divisor, self._dtype)


class BatchStream[Batch]:
    """Reads consecutive batches of `source`, for any number of epochs.

    `load_buffer` maps row indices to a buffer, and `concatenate_batches` joins batches of several buffers.
    The rows at `held_out_rows`, and signals with a norm of at most `min_norm`, are in no batch. A stream
    that starts from the `position` of another returns the same batches as that stream.
    """

    def __init__(
        self,
        source: SignalSource,
        load_buffer: Callable[[np.ndarray], ShuffleBuffer],
        concatenate_batches: Callable[[Sequence[Batch]], Batch],
        *,
        held_out_rows: np.ndarray,
        min_norm: float,
        position: np.ndarray,
    ) -> None:
        self.source = source
        self._load_buffer = load_buffer
        self._concatenate_batches = concatenate_batches
        self._held_out_rows = held_out_rows
        self._min_norm = min_norm
        self._buffer_index, self._offset = position.tolist()
        self._buffer: ShuffleBuffer | None = None
        self._order = np.empty(0, np.intp)
        self._group_labels: np.ndarray | None = None

    @property
    def position(self) -> np.ndarray:
        """The number of exhausted buffers, and the number of signals taken from the next buffer."""
        return np.array([self._buffer_index, self._offset])

    @property
    def n_completed_epochs(self) -> int:
        return int(self._buffer_index // self.source.buffers_per_epoch)

    def read_batch(self, batch_size: int) -> Batch:
        """Return the next `batch_size` signals.

        A batch is smaller, but never empty, if the buffers that span `batch_size` rows have too few signals
        above `min_norm`. This bounds the rows that one step reads. A batch is extended to the end of its last
        signal group.
        """
        batches: list[Batch] = []
        n_remaining = batch_size
        last_buffer_index = self._buffer_index + 1 + 2 * batch_size // self.source.buffer_size
        while n_remaining > 0 and (not batches or self._buffer_index <= last_buffer_index):
            if self._buffer is None:
                self._buffer, self._order, self._group_labels = self._load_and_shuffle(self._buffer_index)
            batch_stop = min(self._offset + n_remaining, len(self._order))
            buffer_indices = self._order[self._offset : find_group_boundary(self._group_labels, batch_stop)]
            if len(buffer_indices):
                batches.append(self._buffer[buffer_indices])
            n_remaining -= len(buffer_indices)
            self._offset += len(buffer_indices)
            if self._offset >= len(self._order):
                self._buffer, self._buffer_index, self._offset = None, self._buffer_index + 1, 0
        return self._concatenate_batches(batches)

    def iter_epoch_blocks(self, epoch: int) -> Iterator[Batch]:
        """Yield all signals of `epoch` in blocks, without changing `position`."""
        buffer_count = self.source.buffers_per_epoch
        block_size = -(-self.source.buffer_size // _EPOCH_BLOCKS_PER_BUFFER)
        for buffer_index in range(epoch * buffer_count, (epoch + 1) * buffer_count):
            buffer, order, group_labels = self._load_and_shuffle(buffer_index)
            for block in make_group_slices(len(order), block_size, group_labels):
                yield buffer[order[block]]
            del buffer  # Free `buffer` before the next buffer is loaded.

    def _load_and_shuffle(self, buffer_index: int) -> tuple[ShuffleBuffer, np.ndarray, np.ndarray | None]:
        """Return a buffer, the shuffled indices of its training signals, and their group labels."""
        row_indices, buffer_permutation = self.source.plan_buffer(buffer_index)
        buffer, group_labels = (
            self._load_buffer(row_indices),
            self.source.loader.get_group_labels(row_indices),
        )
        is_included = compute_group_norms(buffer.norms, group_labels) > self._min_norm
        held_out_indices = np.searchsorted(row_indices[:-1], self._held_out_rows)
        is_included[held_out_indices[row_indices[held_out_indices] == self._held_out_rows]] = False
        order = buffer_permutation[is_included[buffer_permutation]]
        return buffer, order, None if group_labels is None else group_labels[order]


class TrainingStream(BatchStream[Any]):
    """The batches of `source` that follow `progress`, with the transforms of its `sample`.

    The signals are divided by `progress.unit`. The rows that `stopping_rule` holds out of `sample` are
    excluded. Dask `workers` read the rows if `source.is_read_by_workers`.
    """

    def __init__(
        self,
        source: SignalSource,
        sample: TrainingSet,
        stopping_rule: StoppingRule,
        progress: Progress,
        min_norm: float,
        workers: WorkerPool | None,
    ) -> None:
        self._sample, self._workers = sample, workers
        self._evaluation_indices = stopping_rule.evaluation_indices
        sample_row_indices = source.draw_sample_rows()
        self._evaluation_rows = sample_row_indices[self._evaluation_indices]
        self._remote_evaluation_batch: RemoteBatch | None = None
        dtype = np.result_type(progress.latest.real.dtype, sample.dtype)
        self._scale_signals = functools.partial(divide_signals, divisor=progress.unit, min_dtype=dtype)
        read_buffer = functools.partial(source.loader.load_buffer, sample.transforms)
        load_buffer: Callable[[np.ndarray], ShuffleBuffer] = functools.partial(
            _LocalBuffer, functools.partial(read_buffer, sample.n_threads), progress.unit, dtype
        )
        self._is_remote = False
        if isinstance(workers, DaskWorkerPool) and source.is_read_by_workers:
            read_shard = functools.partial(read_buffer, workers.n_threads)
            load_buffer = functools.partial(RemoteBuffer, workers, read_shard, progress.unit, dtype)
            self._is_remote = True
        max_norm = compute_group_norms(sample.norms, source.loader.get_group_labels(sample_row_indices)).max()
        super().__init__(
            source,
            load_buffer,
            RemoteBatch.concatenate_batches if self._is_remote else concatenate_signals,
            held_out_rows=np.setdiff1d(
                self._evaluation_rows, sample_row_indices[stopping_rule.training_indices]
            ),
            min_norm=min_norm if max_norm > min_norm else -np.inf,
            position=progress.stream_position,
        )

    def read_batch(self, batch_size: int) -> Any:
        """Return the next `batch_size` signals or, for the method "batch", the next epoch."""
        if self.source.method != "batch":
            return super().read_batch(batch_size)
        iter_blocks = functools.partial(self.iter_epoch_blocks, self.n_completed_epochs)
        self._buffer_index += self.source.buffers_per_epoch
        return EpochBatch(iter_blocks, len(self.source), self._workers, self._sample.n_threads)

    def evaluate_held_out(self, coder: BatchCoder, D: Dictionary) -> tuple[CodeMetrics, float]:
        """Return the metrics and the explained variance of `D` on the scaled held-out signals."""
        if not self._is_remote:
            signals = self._scale_signals(self._sample[self._evaluation_indices])
            coder = coder if self._workers is None else self._workers.make_remote_coder(coder, None)
            _, metrics = _compute_metrics(coder, signals, D, self._sample.n_threads)
            return metrics, metrics.compute_explained_variance(signals)
        if self._remote_evaluation_batch is None:
            row_indices, repeated_indices = np.unique(self._evaluation_rows, return_inverse=True)
            self._remote_evaluation_batch = self._load_buffer(row_indices)[repeated_indices]
        _, metrics = self._remote_evaluation_batch.sum_shard_results(_compute_metrics, coder, D)
        return metrics, call_with_signals(
            _compute_explained_variance, self._sample, self._evaluation_indices, self._scale_signals, metrics
        )


def _compute_metrics(
    coder: BatchCoder, signals: Signals, D: Dictionary, n_threads: int
) -> tuple[tuple[()], CodeMetrics]:
    """Return the metrics of the codes of `signals`, as a `SumFunction` that has no sums."""
    return (), CodeMetrics.from_encoding(coder(signals, D, n_threads), signals, D)


def _compute_explained_variance(
    sample: TrainingSet, indices: np.ndarray, scale_signals: SignalScaler, metrics: CodeMetrics
) -> float:
    return metrics.compute_explained_variance(scale_signals(sample[indices]))


def concatenate_signals(batches: Sequence[Signals]) -> Signals:
    """Return the rows of `batches` in order. If any batch has a mask, missing masks default to all True."""
    if len(batches) == 1:
        return batches[0]
    observed = parents = group_labels = None
    if any(batch.observed is not None for batch in batches):
        observed = np.vstack(
            [
                np.ones(batch.rows.shape, bool) if batch.observed is None else batch.observed
                for batch in batches
            ]
        )
    if batches[0].parents is not None:
        parents = scipy.sparse.vstack([batch.parents for batch in batches], format="csr")
    if batches[0].group_labels is not None:
        # Consecutive batches get even and odd labels, since one group may end an epoch and also start the
        # next epoch.
        group_labels = np.concatenate(
            [2 * np.asarray(batch.group_labels) + index % 2 for index, batch in enumerate(batches)]
        )
    rows = np.vstack([batch.rows for batch in batches])
    return Signals(rows, observed, parents=parents, group_labels=group_labels)
