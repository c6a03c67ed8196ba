"""Signals, with their masks, bounds and parent codes."""

import dataclasses
from typing import Self

import numpy as np
from scipy.sparse import csr_array


@dataclasses.dataclass(frozen=True, eq=False)
class Signals:
    """The input of a coder. Every field has one entry per signal, so that all are sliced together.

    Attributes
    ----------
    rows : ndarray of shape (n_signals, n_features)
    observed : bool ndarray shaped like `rows`, optional
        False where a value is missing. `rows` may contain arbitrary values at missing entries.
    bound : ndarray of shape (n_signals,), optional
        Each signal's error or ℓ1 bound, which overrides the coder's bound.
    parents : csr_array, optional
        In a hierarchy, the signals' codes on the previous level. Only the children of the active atoms in
        `parents` are candidates.
    group_labels : int ndarray of shape (n_signals,), optional
        Each run of equal labels is one signal group. Learners derive a joint coder's `group_size` from it.
    """

    rows: np.ndarray
    observed: np.ndarray | None = None
    bound: np.ndarray | None = None
    parents: csr_array | None = None
    group_labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | np.ndarray) -> Self:
        return type(self)(
            self.rows[indices],
            None if self.observed is None else self.observed[indices],
            None if self.bound is None else self.bound[indices],
            None if self.parents is None else self.parents[indices],
            None if self.group_labels is None else self.group_labels[indices],
        )
