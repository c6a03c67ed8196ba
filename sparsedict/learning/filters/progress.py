"""The state of `learn_filters` between steps, which is sufficient to resume it exactly."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...convolutional._layout import Activations
from ...models.filters import Filters


class FilterIterate(NamedTuple):
    """The variables of the alternating minimization, in canonical axis order and the units of the crops."""

    filters: np.ndarray
    extrapolated_filters: np.ndarray
    intercept: np.ndarray
    training_objective: float
    steps_since_restart: int
    activations: tuple[Activations, ...]
    """The codes of each crop."""


class FilterSchedule(NamedTuple):
    """The position in the schedule of stages. A stage is a sequence of steps on the same training sample."""

    growth_sizes: tuple[int, ...] = ()
    """The number of samples per channel that each stage after the first requested."""
    held_out_objectives: tuple[float, ...] = ()
    """The held-out objective of each step of the current stage."""
    last_reseeding_step: int = 0
    final_stage_start: int = 0
    """The first step that also trains on the held-out windows, or 0 before that step."""


class FilterRunState(NamedTuple):
    """The complete state of a run, apart from its history. The crops are read again on resumption."""

    seed: int
    fingerprint: str
    """A hash of the initial crops and of the arguments that determine the objective."""
    iterate: FilterIterate
    schedule: FilterSchedule


@dataclasses.dataclass(frozen=True, eq=False)
class FilterProgress:
    """The state of `learn_filters` after a step, as passed to `callback` and accepted by `resume`.

    Attributes
    ----------
    model : Filters
        The current model.
    step : int
        The number of completed steps.
    filters : ndarray
        The filters of `model`.
    objective : float
        The objective per sample, before this step's filter update.
    history : dict of str to ndarray
        The history up to this step; see `Filters`.
    run_state : FilterRunState
        The internal state that `resume` restores.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> signal, states = np.random.default_rng(0).laplace(size=500), []
    >>> _ = sd.learn_filters([signal], 2, (8,), max_steps=2, random_state=0, callback=states.append)
    >>> [(state.step, state.filters.shape) for state in states]
    [(1, (2, 8)), (2, (2, 8))]
    """

    model: Filters
    run_state: FilterRunState = dataclasses.field(repr=False)

    @property
    def step(self) -> int:
        return len(self.history["objective"])

    @property
    def filters(self) -> np.ndarray:
        return self.model.filters

    @property
    def objective(self) -> float:
        return float(self.history["objective"][-1])

    @property
    def history(self) -> dict[str, np.ndarray]:
        return self.model.history
