"""Batches of a training set in memory: the order of the signals, and reading them on threads."""

from collections.abc import Callable

import numpy as np

from .._parallel import count_tasks, make_slices, map_even_slices
from ..problems.signals import Signals
from .structure import find_group_boundary
from .training_set import TrainingSet, divide_signals

_READING_PASS_COUNT = 3
"""The number of memory passes per signal for gathering, weighting and scaling."""
_ELEMENTS_PER_BLOCK = 1 << 17
"""Keeps the temporary arrays of a block of signals in the CPU cache."""
_READ_AHEAD_ELEMENTS = 1 << 20
"""The maximum element count of one read of several batches, sized to fit in the L3 cache."""


def read_scaled_signals(
    training_set: TrainingSet, indices: np.ndarray, divisor: float, min_dtype: np.dtype
) -> Signals:
    """Return ``divide_signals(training_set[indices], divisor, min_dtype)``, reading the rows on threads."""
    n_features, n_threads = training_set.n_features, training_set.n_threads
    elements_per_signal = _READING_PASS_COUNT * n_features
    if count_tasks(len(indices) * elements_per_signal, n_threads) == 1 or _has_metadata(training_set[:1]):
        return divide_signals(training_set[indices], divisor, min_dtype)
    rows = np.empty((len(indices), n_features), np.result_type(training_set.dtype, min_dtype))

    def read_slice(row_slice: slice) -> None:
        slice_indices, slice_rows = indices[row_slice], rows[row_slice]
        for block in make_slices(len(slice_indices), max(1, _ELEMENTS_PER_BLOCK // n_features)):
            block_rows = training_set.read_rows(slice_indices[block])
            np.divide(block_rows, divisor, out=slice_rows[block], dtype=rows.dtype)

    map_even_slices(read_slice, len(indices), elements_per_signal, n_threads)
    return Signals(rows)


class BatchReader:
    """Reads consecutive batches of the cyclic sequence `shuffled_indices`, through `read_signals`.

    Several small batches are read in one call, which is large enough to run on all threads. With
    `shuffled_labels`, the group label of each entry, every batch is extended to the end of a group.
    """

    def __init__(
        self,
        read_signals: Callable[[np.ndarray], Signals],
        shuffled_indices: np.ndarray,
        shuffled_labels: np.ndarray | None,
        n_features: int,
    ) -> None:
        self._read_signals = read_signals
        self._shuffled_indices, self._shuffled_labels = shuffled_indices, shuffled_labels
        self._read_ahead_size = min(_READ_AHEAD_ELEMENTS // n_features, len(shuffled_indices))
        self._buffer_start, self._buffer_indices = 0, shuffled_indices[:0]
        self._buffer = Signals(np.empty((0, n_features)))

    def read_batch(self, n_seen: int, batch_size: int) -> tuple[Signals, np.ndarray]:
        """Return the `batch_size` signals that follow the first `n_seen` signals, and their indices."""
        stop_in_pass = (n_seen + batch_size) % len(self._shuffled_indices)
        batch_size += find_group_boundary(self._shuffled_labels, stop_in_pass) - stop_in_pass
        if not 0 <= n_seen - self._buffer_start <= len(self._buffer_indices) - batch_size:
            buffer_size = max(self._read_ahead_size // batch_size, 1) * batch_size
            positions = np.arange(n_seen, n_seen + buffer_size) % len(self._shuffled_indices)
            self._buffer_start, self._buffer_indices = n_seen, self._shuffled_indices[positions]
            self._buffer = self._read_signals(self._buffer_indices)
        batch_slice = slice(n_seen - self._buffer_start, n_seen - self._buffer_start + batch_size)
        return self._buffer[batch_slice], self._buffer_indices[batch_slice]


def _has_metadata(signals: Signals) -> bool:
    return not (signals.observed is None and signals.parents is None and signals.group_labels is None)
