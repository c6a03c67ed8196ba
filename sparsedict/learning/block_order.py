"""The order in which blocks of an out-of-core input are read: stratified block shuffling.

The rows are divided into strata of consecutive rows. Each shuffle buffer receives one block from every
stratum, so every buffer represents the whole input even if the input is sorted. The order is computed from a
seed, in memory that is independent of the number of rows.
"""

import dataclasses
import itertools
import math

import numpy as np

from .. import _checks
from .row_readers import RowReader
from .structure import find_group_boundary

_BUFFER_BYTES = 1 << 27
"""The default size of a shuffle buffer. The resulting 128 KiB blocks amortize the seek time."""
_MAX_BUFFER_SIGNALS = 1 << 19
"""Bounds the memory of the per-signal indices and norms when there are few features."""
_MIN_BUFFER_SIGNALS = 2048
"""The minimum buffer size that permits a held-out set. This bound applies for large `n_features`."""
_MIN_BUFFER_SIGNALS_PER_ATOM = 4
"""The minimum buffer size per atom.

The initial atoms are drawn from one buffer, and a batch has at least one signal per atom.
"""
_MAX_STRATUM_COUNT = 1024
"""The upper bound of `stratum_count`.

At this count, every buffer of a sorted input includes each class that spans two strata (0.2% of the rows).
"""
_MIN_STRATUM_COUNT = 128
"""The lower bound of `stratum_count`, which is reduced for large chunks or small buffers to save reads."""
_MIN_BLOCK_SIZE = 16
"""The preferred minimum number of rows per block, which amortizes the overhead of a read."""


def get_default_buffer_size(reader: RowReader, n_atoms: int) -> int:
    """Return the default number of signals in a shuffle buffer, for learning `n_atoms` from `reader`."""
    row_bytes = reader.shape[1] * _checks.get_working_dtype(reader.dtype).itemsize
    min_buffer_size = max(_MIN_BUFFER_SIGNALS_PER_ATOM * n_atoms, _MIN_BUFFER_SIGNALS)
    return max(min(_BUFFER_BYTES // row_bytes, _MAX_BUFFER_SIGNALS), min_buffer_size)


def make_group_slices(row_count: int, block_size: int, group_labels: np.ndarray | None) -> list[slice]:
    """Return consecutive slices of about `block_size` rows, which split no run of equal `group_labels`."""
    starts = (find_group_boundary(group_labels, index) for index in range(0, row_count, block_size))
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, row_count]) if start < stop]


@dataclasses.dataclass(frozen=True, eq=False)
class BlockOrder:
    """Divides the rows of `reader` into buffers of about `buffer_size` rows.

    An item is a row or, with the `group_boundaries` of `check_group_size`, a group of rows, which is never
    split between buffers.
    """

    reader: RowReader
    buffer_size: int
    group_boundaries: np.ndarray | None = None

    @property
    def buffers_per_epoch(self) -> int:
        return math.ceil(self._item_count / self._count_items(self.buffer_size))

    def select_buffer_rows(self, index_in_epoch: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted row indices of a buffer. For equal `rng` states, buffers partition the rows."""
        start, stop = (self._item_count * (index_in_epoch + i) // self.buffers_per_epoch for i in (0, 1))
        return self._select_rows(start, stop, rng)

    def sample_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted row indices of a stratified sample of the size of a buffer."""
        return self._select_rows(0, min(self._count_items(self.buffer_size), self._item_count), rng)

    @property
    def _item_count(self) -> int:
        return self.reader.shape[0] if self.group_boundaries is None else len(self.group_boundaries) - 1

    def _count_items(self, row_count: int) -> int:
        """Return the mean number of items in `row_count` rows, rounded down but at least 1."""
        return max(1, row_count * self._item_count // self.reader.shape[0])

    def _select_rows(self, start: int, stop: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted row indices of the items from `start` to `stop` in a permutation of all items.

        The permutation visits the strata round-robin, and each stratum cyclically from a random item.
        """
        item_count, block_size = self._item_count, max(self.reader.chunk_row_count, _MIN_BLOCK_SIZE)
        stratum_count = int(np.clip(self.buffer_size // block_size, _MIN_STRATUM_COUNT, _MAX_STRATUM_COUNT))
        stratum_count = min(
            stratum_count, self.reader.max_blocks_per_read, self._count_items(self.buffer_size), item_count
        )
        stratum_lengths = item_count // stratum_count + (
            np.arange(stratum_count) < item_count % stratum_count
        )
        stratum_starts = np.cumsum(stratum_lengths) - stratum_lengths
        cyclic_offsets = rng.integers(stratum_lengths)
        visit_counts, stratum_indices = np.divmod(np.arange(start, stop), stratum_count)
        item_indices = np.sort(
            stratum_starts[stratum_indices]
            + (visit_counts + cyclic_offsets[stratum_indices]) % stratum_lengths[stratum_indices]
        )
        if self.group_boundaries is None:
            return item_indices
        group_stops = self.group_boundaries[item_indices + 1]
        group_sizes = group_stops - self.group_boundaries[item_indices]
        return np.repeat(group_stops - np.cumsum(group_sizes), group_sizes) + np.arange(group_sizes.sum())
