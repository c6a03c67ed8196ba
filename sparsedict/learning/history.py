"""The per-step history that the dictionary and filter learners record."""

import numpy as np
from numpy.typing import ArrayLike

HISTORY_KEYS = ("objective", "n_nonzero", "n_reseeded")


def make_history(records: ArrayLike) -> dict[str, np.ndarray]:
    """Return the columns of `records`, which has one row per step, keyed by `HISTORY_KEYS`."""
    return dict(zip(HISTORY_KEYS, np.transpose(records).copy(), strict=True))
