"""Immutable penalties on codes."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays import compute_safe_reciprocal


class ElasticNetPenalty(NamedTuple):
    """The penalty ``Σ alpha·weights·|w| + ½·Σ l2·w²``, plus the indicator of ``w ≥ 0`` if `positive`.

    The methods take codes or correlations with atoms on the last axis. `alpha` may be a column with one
    value per signal, and `l2` may have one value per atom.
    """

    alpha: float | np.ndarray
    l2: float | np.ndarray = 0.0
    positive: bool = False
    weights: np.ndarray | None = None

    @property
    def thresholds(self) -> np.ndarray:
        """The coefficient of each atom's ℓ1 term."""
        return np.asarray(self.alpha if self.weights is None else self.alpha * self.weights)

    def value(self, codes: np.ndarray) -> np.ndarray:
        """Return the penalty of each code. It is infinite for a negative coefficient if `positive`."""
        penalties = (self.thresholds * abs(codes) + 0.5 * self.l2 * codes**2).sum(axis=-1)
        return np.where(self.positive & (codes < 0).any(axis=-1), np.inf, penalties)

    def evaluate_sparse(self, codes: csr_array) -> np.ndarray:
        """Return the penalty of each row of the feasible `codes`, for a scalar `alpha` and `l2`."""
        moduli = abs(codes).astype(np.float64)
        penalties = moduli @ np.broadcast_to(self.thresholds, codes.shape[1])
        return np.asarray(penalties + 0.5 * self.l2 * moduli.power(2).sum(axis=1) if self.l2 else penalties)

    def prox(self, points: np.ndarray) -> np.ndarray:
        """Return the proximal operator at `points`: soft thresholding, then the ridge term's shrinkage."""
        thresholds = self.thresholds
        return (points - np.clip(points, -np.inf if self.positive else -thresholds, thresholds)) / (
            1 + self.l2
        )

    def dual_norm(self, correlations: np.ndarray) -> np.ndarray:
        """Return the dual norm of the ℓ1 term at `correlations`, over the penalized atoms."""
        return (
            self.compute_correlation_magnitudes(correlations) * compute_safe_reciprocal(self.thresholds)
        ).max(axis=-1)

    def compute_correlation_magnitudes(self, correlations: np.ndarray) -> np.ndarray:
        """Return the values to compare with `thresholds`: `correlations` if `positive`, else their moduli."""
        return correlations if self.positive else abs(correlations)
