"""Penalties and constraints in the solvers' normalized form, which has unit signals and unit atoms.

A signal's "lam" is alpha in that form. This is the only module that encodes penalties and constraints as the
kernels' integer codes and signs.
"""

import functools
from typing import NamedTuple

import numpy as np

from .. import _checks
from .._arrays import as_readonly, make_empty_placeholder
from .._kernels.problem import LASSO, MAX_ERROR, MAX_L1, MAX_LAM, NNLS, SUM_TO_ONE, PenaltyArrays
from .._kernels.products import normalize_penalty_weights
from ..problems.constraints import Constraint, ErrorBound, L1Bound, NonnegativeOrthant, Simplex
from ..problems.penalties import ElasticNetPenalty
from .prepared import PreparedAtoms

EPSILON = {dtype: float(np.finfo(dtype).eps) for dtype in (_checks.FLOAT32, _checks.FLOAT64)}
_NO_INDICES = make_empty_placeholder(1, np.int64)
_PROBLEM_TYPES = {
    type(None): LASSO,
    ErrorBound: MAX_ERROR,
    L1Bound: MAX_L1,
    NonnegativeOrthant: NNLS,
    Simplex: SUM_TO_ONE,
}


class NormalizedLasso(NamedTuple):
    """A penalized or constrained lasso on unit atoms.

    Atom j has the ℓ1 penalty ``alpha * weight_scale * penalty.weights[j]`` in terms of the user's alpha.
    `weight_scale` normalizes `penalty.weights` to a typical magnitude of 1.
    """

    kernel_penalty: PenaltyArrays
    constraint: Constraint | None
    weight_scale: float
    has_ridge: bool

    @property
    def penalty(self) -> ElasticNetPenalty:
        """The penalty on unit atoms, before its alpha is divided by a signal's norm."""
        penalty_arrays = self.kernel_penalty
        return ElasticNetPenalty(
            penalty_arrays.alpha,
            penalty_arrays.ridge,
            penalty_arrays.negation_factor > 0,
            penalty_arrays.penalty_weights,
        )

    @property
    def penalty_weights(self) -> np.ndarray:
        return self.kernel_penalty.penalty_weights

    @property
    def tol(self) -> float:
        return self.kernel_penalty.tol

    @property
    def is_least_squares(self) -> bool:
        """Whether the objective has no ℓ1 term."""
        return isinstance(self.constraint, NonnegativeOrthant | Simplex)

    @property
    def has_unpenalized_atoms(self) -> bool:
        return len(self.kernel_penalty.unpenalized_indices) > 0

    def compute_lams(self, signal_norms: np.ndarray) -> np.ndarray:
        """Return the lam for each of `signal_norms`, clipped to the range that kernels represent."""
        alpha = self.kernel_penalty.alpha
        return np.maximum(alpha / np.maximum(signal_norms, alpha / MAX_LAM), 1 / MAX_LAM)


def normalize_lasso(
    atoms: PreparedAtoms,
    penalty: ElasticNetPenalty,
    tol: float,
    constraint: Constraint | None = None,
    input_epsilon: float = 0.0,
) -> NormalizedLasso:
    """Return the problem on unit atoms. Under a constraint, `penalty.alpha` is not used.

    `input_epsilon` is the machine epsilon of the input, if `atoms` is a copy in a higher precision.
    """
    alpha, l2, positive, user_weights = penalty
    if user_weights is None:
        normalized_weights, weight_scale, unpenalized_indices = (
            atoms.penalty_weights,
            atoms.weight_scale,
            _NO_INDICES,
        )
    else:
        normalized_weights = user_weights * atoms.inverse_norms
        weight_scale = normalize_penalty_weights(normalized_weights, atoms.inverse_norms)
        normalized_weights, unpenalized_indices = (
            as_readonly(normalized_weights),
            as_readonly(np.flatnonzero(normalized_weights == 0)),
        )
    kernel_penalty = PenaltyArrays(
        normalized_weights,
        as_readonly((np.sqrt(l2) * atoms.inverse_norms) ** 2) if l2 else get_zero_ridge(atoms.n_atoms),
        unpenalized_indices,
        float(alpha) * weight_scale,
        1.0 if positive else -1.0,
        tol,
        EPSILON[atoms.dtype],
        _PROBLEM_TYPES[type(constraint)],
        False,
        input_epsilon,
    )
    return NormalizedLasso(kernel_penalty, constraint, weight_scale, bool(l2))


@functools.lru_cache(maxsize=1)
def get_zero_ridge(n_atoms: int) -> np.ndarray:
    return as_readonly(np.zeros(n_atoms))
