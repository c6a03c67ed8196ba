"""The lasso under an error or ℓ1 bound, as a search for the alpha that meets the bound."""

import numpy as np

from .._arrays import as_readonly, compute_safe_reciprocal
from .._kernels.problem import MAX_LAM
from ..problems.constraints import ErrorBound, L1Bound
from ..problems.encoding import Encoding
from ..problems.penalties import ElasticNetPenalty
from .batch import Batch
from .lasso import solve_normalized_lasso
from .normalization import EPSILON, normalize_lasso

TRIVIAL_ERROR_BOUND = 2.0
"""A normalized error bound that the all-zero code satisfies regardless of rounding error."""
_MARGIN_PER_TOL = 0.04
"""The search tightens the bound by this multiple of `tol`, so that rounding does not violate the bound."""
_MAX_MARGIN = 1e-3
"""The maximum relative tightening of the bound, which applies if `tol` is large."""
_EXACT_FIT_ERROR_PER_TOL = 0.1
"""The resolution of the search, as a multiple of `tol`. A smaller relative error is an exact fit."""


def solve_constrained_lasso(
    batch: Batch, penalty: ElasticNetPenalty, constraint: ErrorBound | L1Bound, tol: float, solver: str
) -> Encoding:
    """Solve under `constraint`, with the weights and sign constraint of `penalty`."""
    problem = normalize_lasso(batch.atoms, penalty, tol, constraint)
    if problem.has_unpenalized_atoms:
        raise ValueError("weights must be positive in lasso_constrained, but some are 0")
    inverse_signal_norms, rounding_error = (
        compute_safe_reciprocal(batch.norms),
        4 * EPSILON[batch.atoms.dtype],
    )
    tightening_factor = 1 - min(_MARGIN_PER_TOL * tol, _MAX_MARGIN) - rounding_error
    if isinstance(constraint, L1Bound):
        normalized_bounds = (
            constraint.max_l1 * inverse_signal_norms * tightening_factor / problem.weight_scale
        )
    else:
        normalized_bounds = constraint.max_error * inverse_signal_norms
        normalized_bounds = np.where(
            normalized_bounds >= 1,
            TRIVIAL_ERROR_BOUND,
            np.maximum(normalized_bounds * tightening_factor - rounding_error, 0),
        )
    batch.bounds, batch.initial_lams = as_readonly(normalized_bounds), np.full(len(batch), MAX_LAM)
    encoding = solve_normalized_lasso(batch, problem, solver)
    if isinstance(constraint, ErrorBound):
        # Rounding very large coefficients to float32 can violate the bound.
        encoding.converged[
            ~constraint.is_satisfied(encoding.residual_norm, _EXACT_FIT_ERROR_PER_TOL * tol * batch.norms)
        ] = False
    alphas = encoding.alpha
    assert alphas is not None
    is_empty, is_least_squares = alphas >= MAX_LAM, alphas <= 1 / MAX_LAM
    alphas[is_empty | is_least_squares] = 0
    alphas *= batch.norms / problem.weight_scale
    alphas[is_empty] = np.inf
    return encoding
