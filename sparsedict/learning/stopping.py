"""The split of the signals into training and held-out signals, and the schedule of convergence checks."""

import numpy as np

from .batch_schedule import BatchSchedule
from .convergence import count_held_out_signals, has_converged
from .progress import Progress

_MIN_BATCHES_PER_CHECK = 4
"""The minimum batch count between checks, which limits evaluation to about 25% of the cost of the steps."""
_CHECK_GROWTH_FACTOR = 1.2
"""Later checks are spaced geometrically, since the objective changes at a decreasing rate."""
_INTERVALS_BEFORE_FIRST_CHECK = 2
"""Delay of the first check, in intervals. Earlier objectives are dominated by the initialization."""
_MAX_FINAL_STAGE_RATIO = 0.5
"""The maximum number of signals after a warm-up, as a fraction of the number in the warm-up."""


class StoppingRule:
    """Detects a relative decrease of the held-out objective below `tol` over the second half of a stage.

    `shuffled_indices` selects the signals to learn from, and `norms` are the norms of all signals. Signals
    are held out only if `needs_evaluation`. If `count_held_out_signals` returns 0, or if every step uses all
    signals, the training objective is used instead. Intervals are counted in signals. `n_streamed_signals` is
    the size of the input if batches are streamed, in which case `shuffled_indices` and `norms` describe the
    input's sample.
    """

    def __init__(
        self,
        norms: np.ndarray,
        shuffled_indices: np.ndarray,
        n_atoms: int,
        batch_size: int | None,
        needs_evaluation: bool,
        n_streamed_signals: int = 0,
    ) -> None:
        typical_batch_size = BatchSchedule(
            n_atoms, n_streamed_signals or len(shuffled_indices), batch_size
        ).typical_size
        self.is_full_batch = not n_streamed_signals and typical_batch_size >= len(shuffled_indices)
        self.check_interval = _MIN_BATCHES_PER_CHECK * typical_batch_size
        n_held_out = (
            count_held_out_signals(len(shuffled_indices))
            if needs_evaluation and not self.is_full_batch
            else 0
        )
        self.training_indices = shuffled_indices[: len(shuffled_indices) - n_held_out]
        self.evaluation_indices = shuffled_indices[-n_held_out:] if n_held_out else shuffled_indices
        self.schedule = BatchSchedule(n_atoms, n_streamed_signals or len(self.training_indices), batch_size)
        self._zero_code_objective = 0.5 * float((norms[self.evaluation_indices] ** 2).mean())

    def is_check_due(self, progress: Progress) -> bool:
        """Return whether to evaluate the objective after the last step of `progress`."""
        n_seen_at_last_check = progress.checks[-1, 1] if len(progress.checks) else 0
        return progress.n_seen_in_stage >= max(
            n_seen_at_last_check + self.check_interval,
            _CHECK_GROWTH_FACTOR * n_seen_at_last_check,
            _INTERVALS_BEFORE_FIRST_CHECK * self.check_interval,
        )

    def has_converged(self, progress: Progress, tol: float) -> bool:
        """Return whether the second half of the stage improved the objective by at most a fraction `tol`."""
        _, n_seen, objectives = progress.checks.T
        return has_converged(n_seen, objectives, self._zero_code_objective, tol)

    def is_final_stage_complete(self, progress: Progress) -> bool:
        """Return whether the stage after a warm-up has reached its maximum number of signals."""
        min_signals = 2 * _INTERVALS_BEFORE_FIRST_CHECK * self.check_interval
        max_signals = max(_MAX_FINAL_STAGE_RATIO * progress.stage_start, min_signals)
        return progress.stage_start > 0 and progress.n_seen_in_stage >= max_signals
