"""The stopping rule that all learners share: the size of the held-out sample, and the convergence test."""

import numpy as np

_SIGNALS_PER_HELD_OUT_SIGNAL = 16
"""Ratio of all signals to held-out signals. The effect on the learned atoms is negligible."""
_MIN_HELD_OUT_SIGNALS = 128
"""The minimum held-out sample size. A smaller sample's objective is too noisy to test convergence."""
_MAX_HELD_OUT_SIGNALS = 2048
"""The maximum held-out sample size: about one batch, so that an evaluation costs at most one step."""


def count_held_out_signals(n_signals: int) -> int:
    """Return the held-out sample size for `n_signals`, or 0 if it is below `_MIN_HELD_OUT_SIGNALS`."""
    n_held_out = min(n_signals // _SIGNALS_PER_HELD_OUT_SIGNAL, _MAX_HELD_OUT_SIGNALS)
    return n_held_out if n_held_out >= _MIN_HELD_OUT_SIGNALS else 0


def has_converged(n_seen: np.ndarray, objectives: np.ndarray, zero_code_objective: float, tol: float) -> bool:
    """Return whether the relative decrease of `objectives` since ``n_seen[-1] / 2`` is at most `tol`.

    ``objectives[i]`` was evaluated after ``n_seen[i]`` signals or steps, always on the same sample, whose
    objective for all-zero codes is `zero_code_objective`. With ``tol=0`` the result is False.
    """
    if tol == 0 or len(n_seen) == 0 or not (is_in_first_half := n_seen <= n_seen[-1] / 2).any():
        return False
    first_half_objective = objectives[is_in_first_half].min()
    improvement = first_half_objective - objectives[~is_in_first_half].min()
    # Noise adds a constant to the objective. If that constant dominates, the improvement is relative to
    # the reduction from `zero_code_objective` instead.
    return bool(
        improvement <= tol * min(first_half_objective, max(zero_code_objective - first_half_objective, 0))
    )
