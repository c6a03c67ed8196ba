"""The sparse group lasso's penalty, of which the joint and the complex lasso's are special cases."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from .penalties import ElasticNetPenalty


class GroupPenalty(NamedTuple):
    """The penalty ``Σ_g alpha·weights[g]·‖w_g‖₂ + l1·‖w‖₁ + ½·l2·‖w‖²``, with ``w ≥ 0`` if `positive`.

    Codes may be complex. For signals that are coded jointly, ``w_g`` contains the coefficients of the atoms
    of group g in all of their rows.
    """

    alpha: float
    group_indices: np.ndarray  # each atom's index into `weights`
    weights: np.ndarray
    l1: float = 0.0
    l2: float = 0.0
    positive: bool = False

    @classmethod
    def from_elastic_net(cls, penalty: ElasticNetPenalty, n_atoms: int) -> Self:
        """Return `penalty` as a penalty on `n_atoms` groups of one atom."""
        weights = np.ones(n_atoms) if penalty.weights is None else penalty.weights
        return cls(
            float(penalty.alpha), np.arange(n_atoms), weights, 0.0, float(penalty.l2), penalty.positive
        )

    def evaluate_sparse(self, codes: csr_array, row_boundaries: np.ndarray | None = None) -> np.ndarray:
        """Return the penalty of each row of the feasible `codes`.

        The rows between consecutive `row_boundaries` are coded jointly, and divide their penalty equally.
        """
        boundaries = np.arange(codes.shape[0] + 1) if row_boundaries is None else row_boundaries
        moduli, row_counts = abs(codes).astype(np.float64), np.diff(boundaries)
        sq_group_norms = self._sum_groups(moduli.power(2), boundaries)
        penalties = (
            self.alpha * (sq_group_norms.sqrt() @ self.weights)
            + self.l1 * np.add.reduceat(moduli.sum(axis=1), boundaries[:-1])
            + 0.5 * self.l2 * sq_group_norms.sum(axis=1)
        )
        return np.repeat(penalties / row_counts, row_counts)

    def compute_excesses(self, correlations: np.ndarray, row_boundaries: np.ndarray) -> np.ndarray:
        """Return each group's norm of the soft-thresholded `correlations` minus its threshold.

        The result has one row per signal group. A dual point is feasible if no excess is positive.
        """
        magnitudes = np.maximum((correlations if self.positive else abs(correlations)) - self.l1, 0)
        return np.asarray(
            np.sqrt(self._sum_groups(magnitudes**2, row_boundaries)) - self.alpha * self.weights
        )

    def _sum_groups(self, entries: Any, row_boundaries: np.ndarray) -> Any:
        """Return the sums of the dense or sparse `entries` over each signal group and each group of atoms."""
        n_signals, n_atoms = entries.shape
        row_membership = csr_array(
            (np.ones(n_signals), np.arange(n_signals), row_boundaries),
            shape=(len(row_boundaries) - 1, n_signals),
        )
        atom_membership = csr_array(
            (np.ones(n_atoms), self.group_indices, np.arange(n_atoms + 1)), shape=(n_atoms, len(self.weights))
        )
        return row_membership @ entries @ atom_membership
