"""The complete state of a learning run."""

import dataclasses
from typing import Self

import numpy as np

from ..models.dictionary import Dictionary
from .history import HISTORY_KEYS, make_history


def _make_empty_checks() -> np.ndarray:
    return np.empty((0, 3))


@dataclasses.dataclass(frozen=True, eq=False)
class Progress:
    """The state of learning after a step. A callback receives it, and ``resume=`` accepts it.

    Attributes
    ----------
    step : int
        The number of completed steps.
    atoms : ndarray
        The current result. For ``method="online"`` it is an average over the recent steps.
    objective : float
        The mean objective of the last batch, before the dictionary update.
    history : dict of str to ndarray
        As in `Dictionary`, up to this step.
    dictionary : Dictionary
        `atoms` and `history` as a model.
    explained_variance : float
        The fraction of the held-out signals' variance that the atoms explained at the last convergence
        check. NaN before the first check, and if no check encodes held-out signals.
    latest : ndarray
        The atoms before averaging, which the next step updates. This and the following attributes are
        the state needed to resume.
    seed : int
        Together with `step`, it determines every random choice.
    unit : float
        The scale by which signals are divided, so that no threshold depends on their magnitude.
    usage : ndarray
        Each atom's sum of squared coefficients, with older batches discounted.
    idle : ndarray
        For each atom, the number of signals encoded since it was last used or initialized.
    born : ndarray
        For each atom, the value of `n_seen` when it was last initialized.
    n_seen : int
        The number of signals encoded so far.
    records : ndarray
        The first three entries of `history` as a table, with one row per step.
    checks : ndarray
        One row per convergence check of this stage: the step, the number of signals encoded in the
        stage, and the held-out objective.
    warm_up_alpha : float
        The lasso's alpha during the warm-up, and 0 after it.
    warm_up_nonzero : int
        The number of non-zeros per code during a warm-up that uses OMP instead, and otherwise 0.
    stage_start : int
        The value of `n_seen` when the warm-up ended.
    common_part : ndarray
        The direction of a shared offset, if an atom represents it. Otherwise empty.
    sketched_atoms : ndarray
        When learning on a sketch, `atoms` in the sketch's coordinates. Otherwise empty.
    batch_sizes : ndarray
        The number of signals encoded in each step.
    intercept : ndarray
        With ``fit_intercept=True``, the intercept in the coordinates of `atoms`. Otherwise empty.
    stream_position : ndarray
        When streaming, the index of the current shuffle buffer and the number of signals taken from it.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((100, 8))
    >>> states = []
    >>> D = sd.learn_dictionary(X, 12, max_steps=3, random_state=0, callback=states.append)
    >>> [(state.step, state.atoms.shape) for state in states]
    [(1, (12, 8)), (2, (12, 8)), (3, (12, 8))]
    """

    atoms: np.ndarray
    latest: np.ndarray
    seed: int
    unit: float
    usage: np.ndarray
    idle: np.ndarray
    born: np.ndarray
    n_seen: int = 0
    records: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, len(HISTORY_KEYS))))
    checks: np.ndarray = dataclasses.field(default_factory=_make_empty_checks)
    warm_up_alpha: float = 0.0
    stage_start: int = 0
    sketched_atoms: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    common_part: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    batch_sizes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    intercept: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    stream_position: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2, np.int64))
    explained_variance: float = np.nan
    warm_up_nonzero: int = 0

    @property
    def is_warming_up(self) -> bool:
        return bool(self.warm_up_alpha or self.warm_up_nonzero)

    @property
    def step(self) -> int:
        return len(self.records)

    @property
    def objective(self) -> float:
        return float(self.records[-1, HISTORY_KEYS.index("objective")])

    @property
    def history(self) -> dict[str, np.ndarray]:
        return make_history(self.records) | {"n_signals": self.batch_sizes.copy()}

    @property
    def dictionary(self) -> Dictionary:
        return Dictionary(
            self.atoms, intercept=self.intercept if len(self.intercept) else None, history=self.history
        )

    @property
    def n_seen_in_stage(self) -> int:
        return self.n_seen - self.stage_start

    def append_check(self, objective: float) -> Self:
        """Return a copy whose `checks` also record `objective` at the current step."""
        check_record = [self.step, self.n_seen_in_stage, objective]
        return dataclasses.replace(self, checks=np.vstack([self.checks, check_record]))

    def end_warm_up(self) -> Self:
        """Return a copy at the start of the final stage."""
        return dataclasses.replace(
            self,
            warm_up_alpha=0.0,
            warm_up_nonzero=0,
            stage_start=self.n_seen,
            checks=_make_empty_checks(),
        )

    def promote_dtype(self, dtype: np.dtype) -> Self:
        """Return a copy whose atoms have at least the precision of `dtype`."""
        dtype = np.result_type(self.latest, dtype)
        return dataclasses.replace(
            self, atoms=self.atoms.astype(dtype, copy=False), latest=self.latest.astype(dtype, copy=False)
        )
