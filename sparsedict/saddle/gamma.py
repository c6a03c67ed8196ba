"""Data-driven selection of γ_w, the ℓ1 weight that compensates for a sketch's error."""

from collections.abc import Callable

import numpy as np

SIDES = ("samples", "features")
"""The sides of a sketch: R combines the columns of A for "samples", and the rows of A for "features"."""
SEARCH_TOL = 1e-3
"""The relative duality gap tolerance in `find_gamma`, which needs only the norm of the dual solution."""

_UNIVERSAL_THRESHOLD_FACTOR = 0.5
"""The ratio of γ_w to the universal threshold √(2 ln d)·σ of the sketch's error."""
_GAMMA_DECAY_FACTOR = 0.6
"""The minimum ratio of consecutive values of γ_w, which keeps each warm start near the next solution."""
_STOPPING_ERROR_RATIO = 0.95
"""`find_gamma` stops when the ratio of the estimated sketch error to γ_w is at least this value."""
_MAX_CONTINUATION_STEPS = 60
"""The maximum number of continuation steps in `find_gamma`."""


def find_gamma(
    solve_duals: Callable[[np.ndarray], np.ndarray],
    duals: np.ndarray,
    feature_factor: np.ndarray,
    sample_factor: np.ndarray,
    side: str,
) -> np.ndarray:
    """Return γ_w for a batch of problems, by continuation from w = 0 down to the sketch's error level.

    The sketched A is feature_factor·sample_factorᴴ. Each column of `duals` is one problem's dual solution at
    w = 0. `solve_duals(gamma)` returns the dual solutions at `gamma`; its last call uses the returned γ_w.
    """
    n_features, sketch_size = feature_factor.shape
    threshold_factor = _UNIVERSAL_THRESHOLD_FACTOR * np.sqrt(2 * np.log(max(n_features, 2)) / sketch_size)
    rms_feature_norm = np.linalg.norm(feature_factor) / np.sqrt(n_features)

    def estimate_error_level(duals: np.ndarray) -> np.ndarray:
        if side == "features":
            return threshold_factor * np.linalg.norm(sample_factor.T @ duals.conj(), axis=0)
        return threshold_factor * rms_feature_norm * np.linalg.norm(duals, axis=0)

    gamma = abs(feature_factor @ (sample_factor.T @ duals.conj()).conj()).max(axis=0)
    for _ in range(_MAX_CONTINUATION_STEPS):
        gamma = np.maximum(estimate_error_level(duals), _GAMMA_DECAY_FACTOR * gamma)
        duals = solve_duals(gamma)
        if (estimate_error_level(duals) >= _STOPPING_ERROR_RATIO * gamma).all():
            break
    return gamma
