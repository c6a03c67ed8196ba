"""An out-of-core input: its reader, mask and weights, and the sample that represents it in memory."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .block_order import BlockOrder, get_default_buffer_size
from .resampling import check_sample_weight, resample_by_weight, resample_indices
from .row_readers import ArrayReader, RowReader, is_out_of_core
from .seeds import RandomStream, make_rng
from .structure import shuffle_groups
from .training_set import TrainingSet, Transform

_RESIDENT_BUFFER_COUNT = 2
"""The number of buffers in memory at once: the sample and the current shuffle buffer."""
_MIN_BATCHES_PER_BUFFER = 2
"""The minimum ratio of buffer size to default batch size.

A step makes several copies of its batch, which would otherwise dominate memory use for large `n_features`.
"""


@dataclasses.dataclass(frozen=True, eq=False)
class BufferLoader:
    """Reads rows as a training set. `observed` has one row, or one row per signal of `reader`.

    `group_boundaries` is the result of `check_group_size`, if groups of signals are encoded jointly.
    """

    reader: RowReader
    observed: np.ndarray | None = None
    group_boundaries: np.ndarray | None = None

    @classmethod
    def from_reader(
        cls, reader: RowReader, observed: ArrayLike | None, group_size: ArrayLike | None = None
    ) -> Self:
        """Validate `observed` and `group_size` for `reader`, without broadcasting a mask of one signal."""
        row_count, n_features = reader.signal_matrix_shape
        group_boundaries = None if group_size is None else _checks.check_group_size(group_size, row_count)
        if observed is None:
            return cls(reader, None, group_boundaries)
        mask_shape = (1 if np.size(observed) == n_features else row_count, n_features)
        return cls(reader, _checks.check_mask(observed, "observed", mask_shape), group_boundaries)

    @property
    def is_picklable(self) -> bool:
        """Whether a worker can read the rows, given a pickle whose size is independent of their number."""
        has_constant_size = self.group_boundaries is None and (
            self.observed is None or len(self.observed) == 1
        )
        return self.reader.is_picklable and has_constant_size

    def get_group_labels(self, row_indices: np.ndarray) -> np.ndarray | None:
        """Return the group index of each of `row_indices`, or None if the signals have no groups."""
        if self.group_boundaries is None:
            return None
        return np.searchsorted(self.group_boundaries, row_indices, "right") - 1

    def load_buffer(
        self, transforms: tuple[Transform, ...], n_threads: int, row_indices: np.ndarray
    ) -> TrainingSet:
        """Return the rows at the increasing `row_indices`, after applying each of `transforms`."""
        signals = self.reader.read_signals(row_indices, self.observed, n_threads)
        signals = dataclasses.replace(signals, group_labels=self.get_group_labels(row_indices))
        training_set = TrainingSet(signals, n_threads)
        del signals  # Drop the reference, so that a transform that copies the rows frees the originals.
        for transform in transforms:
            training_set = transform(training_set)
        return training_set


@dataclasses.dataclass(frozen=True, eq=False)
class SignalSource:
    """The signals of an out-of-core run, and their division into shuffle buffers.

    All statistics for initialization are estimated from a stratified sample of `buffer_size`
    rows. `expected_counts` is the mean number of times that an epoch uses each row, or None for once.
    """

    loader: BufferLoader
    buffer_size: int
    expected_counts: np.ndarray | None
    seed: int
    method: str = "online"

    def __len__(self) -> int:
        return self.loader.reader.shape[0]

    @property
    def _block_order(self) -> BlockOrder:
        return BlockOrder(self.loader.reader, self.buffer_size, self.loader.group_boundaries)

    @property
    def buffers_per_epoch(self) -> int:
        return self._block_order.buffers_per_epoch

    @property
    def is_complex(self) -> bool:
        return self.loader.reader.is_complex

    @property
    def sample_group_labels(self) -> np.ndarray | None:
        """The group index of each signal of the sample, or None if the signals have no groups."""
        return self.loader.get_group_labels(self.draw_sample_rows())

    @property
    def is_read_by_workers(self) -> bool:
        """Whether Dask workers read the blocks. A K-SVD sweep needs all residuals in one process."""
        return self.loader.is_picklable and self.method != "ksvd"

    def resolve_batch_size(self, batch_size: int | None) -> int | None:
        """Return the signals per step for the validated `batch_size`. A K-SVD step uses half a buffer."""
        return math.ceil(self.buffer_size / _MIN_BATCHES_PER_BUFFER) if self.method == "ksvd" else batch_size

    def limit_batch_size(self, default_batch_size: int, n_atoms: int) -> int:
        """Return `default_batch_size`, reduced to a fraction of a buffer but not below `n_atoms`."""
        return min(default_batch_size, max(self.buffer_size // _MIN_BATCHES_PER_BUFFER, n_atoms))

    def draw_sample_rows(self) -> np.ndarray:
        """Return the row index of each signal of the sample. Weighted rows repeat or are omitted."""
        rng = make_rng(self.seed, RandomStream.SOURCE_SAMPLE)
        row_indices = self._block_order.sample_rows(rng)
        if self.expected_counts is None:
            return row_indices
        if not self.expected_counts[row_indices].any():
            row_indices = np.flatnonzero(self.expected_counts)[: self.buffer_size]
        return np.asarray(row_indices[resample_by_weight(self.expected_counts[row_indices])])

    def load_sample(self, n_threads: int) -> TrainingSet:
        """Return the signals at `draw_sample_rows`. Raise ValueError if all are zero."""
        row_indices, repeated_indices = np.unique(self.draw_sample_rows(), return_inverse=True)
        sample = self.loader.load_buffer((), n_threads, row_indices)
        sample.check_has_nonzero_signals()
        return sample if self.expected_counts is None else sample.select_signals(repeated_indices)

    def plan_buffer(self, buffer_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted row indices of a buffer, and the shuffled indices into them of its signals.

        `buffer_index` counts from the start of the run. The buffers of one epoch partition the rows.
        """
        epoch, index_in_epoch = divmod(buffer_index, self.buffers_per_epoch)
        block_rng = np.random.default_rng([self.seed, epoch, RandomStream.BLOCK_ORDER.value])
        row_indices = self._block_order.select_buffer_rows(index_in_epoch, block_rng)
        rng = np.random.default_rng([self.seed, buffer_index, RandomStream.BUFFER_SHUFFLE.value])
        if (group_labels := self.loader.get_group_labels(row_indices)) is not None:
            return row_indices, shuffle_groups(group_labels, rng)
        if self.expected_counts is None:
            return row_indices, rng.permutation(len(row_indices))
        return row_indices, rng.permutation(resample_indices(self.expected_counts[row_indices], rng.random()))


def open_signal_source(
    X: Any,
    observed: ArrayLike | None,
    sample_weight: ArrayLike | None,
    n_atoms: int,
    *,
    method: str,
    buffer_size: int | None,
    seed: int,
    group_size: ArrayLike | None = None,
) -> SignalSource | None:
    """Return `X` as a source to stream, or None if it is to be learned from in memory.

    An out-of-core `X`, or any `X` with a specified `buffer_size`, is streamed if it exceeds one buffer.
    """
    if buffer_size is None:
        if not is_out_of_core(X):
            return None
    else:
        buffer_size = _checks.check_int(buffer_size, "buffer_size")
        if scipy.sparse.issparse(X):
            raise ValueError(f"{buffer_size=} requires a dense X; omit buffer_size")
        X = X if is_out_of_core(X) else _checks.check_signal_matrix(X, "X", allow_complex=True)
    reader = X if isinstance(X, RowReader) else ArrayReader(X)
    buffer_size = buffer_size or get_default_buffer_size(reader, n_atoms)
    row_count, n_features = reader.shape
    if row_count <= buffer_size:
        return None
    _checks.check_available_memory(
        _RESIDENT_BUFFER_COUNT * buffer_size * n_features * reader.dtype.itemsize,
        f"streaming with buffer_size={buffer_size:,} and {n_features:,} features",
    )
    expected_counts = None
    if sample_weight is not None:
        if group_size is not None:
            raise ValueError("sample_weight cannot be combined with group_size for a streamed X; omit one")
        expected_counts = check_sample_weight(sample_weight, row_count)
        expected_counts /= expected_counts.max()
        expected_counts *= np.count_nonzero(expected_counts) / expected_counts.sum()
    loader = BufferLoader.from_reader(reader, observed, group_size)
    return SignalSource(loader, buffer_size, expected_counts, seed, method)


def load_all_signals(X: Any, observed: ArrayLike | None, n_threads: int) -> TrainingSet:
    """Validate `X` and `observed`, and return all signals as a training set."""
    if not isinstance(X, RowReader):
        return TrainingSet.from_arrays(X, observed, n_threads)
    return BufferLoader.from_reader(X, observed).load_buffer((), n_threads, np.arange(X.shape[0]))
