"""The batch size of each step, and conversion between steps and passes over the signals."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from .limits import MAX_STEPS

MIN_BATCH_SIZE = 256
"""The minimum size of the first batch. Small batches update the atoms sooner."""
_TYPICAL_BATCH_SIZE = 2048
"""The nominal batch size used in cost estimates and check intervals."""
MAX_BATCH_SIZE = 4096
"""The upper bound of the default batch size. Large batches cost less per signal, and parallelize better."""
_INITIAL_SIGNALS_PER_ATOM = 4
"""Ratio of the initial batch size to `n_atoms`, large enough to activate most atoms."""
_BATCH_GROWTH_DIVISOR = 24
"""The default batch size is `n_seen // _BATCH_GROWTH_DIVISOR`, clipped to the size bounds."""


def get_typical_batch_size(n_atoms: int) -> int:
    """Return the nominal batch size of the default schedule for `n_atoms` atoms."""
    return max(_TYPICAL_BATCH_SIZE, n_atoms)


def get_max_batch_size(n_atoms: int) -> int:
    """Return the maximum default batch size for `n_atoms` atoms."""
    return max(MAX_BATCH_SIZE, n_atoms)


@dataclasses.dataclass(frozen=True)
class BatchSchedule:
    """The batch sizes of a run: `fixed_size` if it is specified, and otherwise growing sizes."""

    n_atoms: int
    n_signals: int
    fixed_size: int | None

    @property
    def typical_size(self) -> int:
        return min(self.fixed_size or get_typical_batch_size(self.n_atoms), self.n_signals)

    def get_batch_size(self, n_seen: int) -> int:
        """Return the size of the batch that follows `n_seen` signals."""
        if self.fixed_size or self.typical_size == self.n_signals:
            return self.typical_size
        initial_size = min(max(_INITIAL_SIGNALS_PER_ATOM * self.n_atoms, MIN_BATCH_SIZE), self.typical_size)
        return min(max(initial_size, min(n_seen // _BATCH_GROWTH_DIVISOR, MAX_BATCH_SIZE)), self.n_signals)

    def count_steps(self, n_passes: int) -> int:
        """Return the number of steps that fit in `n_passes` passes, at most `MAX_STEPS`."""
        cumulative_signal_counts = itertools.islice(self._iterate_signal_totals(), MAX_STEPS)
        return sum(
            1
            for _ in itertools.takewhile(
                lambda n_seen: n_seen <= n_passes * self.n_signals, cumulative_signal_counts
            )
        )

    def count_steps_for_epochs(self, n_epochs: int) -> int:
        """Return the number of steps that complete `n_epochs` passes. Raise ValueError above `MAX_STEPS`."""
        for step_count, n_seen in zip(range(1, MAX_STEPS + 1), self._iterate_signal_totals(), strict=False):
            if n_seen >= n_epochs * self.n_signals:
                return step_count
        raise ValueError(
            f"{n_epochs=:,} over {self.n_signals:,} signals exceeds the limit of {MAX_STEPS:,} steps; "
            "specify fewer epochs or a larger batch_size"
        )

    def count_passes(self, n_steps: int) -> int:
        """Return the number of passes in `n_steps` steps, rounded up."""
        n_seen = next(itertools.islice(self._iterate_signal_totals(), n_steps - 1, None))
        return math.ceil(n_seen / self.n_signals)

    def _iterate_signal_totals(self) -> Iterator[int]:
        """Yield the cumulative number of signals after each step."""
        n_seen = 0
        while True:
            n_seen += self.get_batch_size(n_seen)
            yield n_seen
