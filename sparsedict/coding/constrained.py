"""The lasso with a bound on its error or its ℓ1 norm."""

import dataclasses

from numpy.typing import ArrayLike

from .. import _checks
from ..problems.constraints import ErrorBound, L1Bound
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.signals import Signals
from ..solvers.constrained import solve_constrained_lasso
from ..solvers.names import LASSO_SOLVERS
from ._validation import check_bounds, check_penalty, make_batch


def lasso_constrained(
    X: ArrayLike,
    D: ArrayLike,
    *,
    max_error: ArrayLike | None = None,
    max_l1: ArrayLike | None = None,
    positive: bool = False,
    weights: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    solver: str = "exact",
    tol: float | None = None,
    n_threads: int | None = None,
) -> Encoding:
    """Solve the lasso with a bound instead of a penalty. Specify exactly one of the two bounds.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
    D : array of shape (n_atoms, n_features), or Dictionary
    max_error : float or array of shape (n_signals,)
        Minimize ``‖w‖₁`` subject to ``‖x − wD‖₂ ≤ max_error``. A signal for which that
        is infeasible, or beyond the codes' precision, has ``converged`` False. 0 means an exact fit up to
        rounding.
    max_l1 : float or array of shape (n_signals,)
        Minimize ``‖x − wD‖₂`` subject to ``‖w‖₁ ≤ max_l1``.
    positive, weights, observed, solver, tol, n_threads
        As in `lasso`, but weights must be above zero.

    Returns
    -------
    Encoding
        Its `alpha` is the penalty that meets each signal's bound, and its `gap` is at that alpha.
        It is inf for an empty code, and 0 for a least-squares code.

    References
    ----------
    Tibshirani (1996), "Regression shrinkage and selection via the lasso". Chen, Donoho and Saunders
    (1998), "Atomic decomposition by basis pursuit".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> result = sd.lasso_constrained([3.0, 2.0], np.eye(2), max_l1=2)
    >>> result.codes.toarray().round(6), result.alpha.round(6)
    (array([[1.5, 0.5]]), array([1.5]))
    """
    encoding = ConstrainedCoder(max_error, max_l1, positive, tol, solver, weights)(X, D, n_threads, observed)
    warn_unconverged(encoding.converged)
    return encoding


@dataclasses.dataclass(slots=True, eq=False)
class ConstrainedCoder:
    """The constrained lasso as a `Coder`. `Signals.bound` overrides `max_error` or `max_l1`."""

    max_error: ArrayLike | None = None
    max_l1: ArrayLike | None = None
    positive: bool = False
    tol: float | None = None
    solver: str = "exact"
    weights: ArrayLike | None = None

    def __call__(
        self,
        X: Signals | ArrayLike,
        D: ArrayLike,
        n_threads: int | None,
        /,
        observed: ArrayLike | None = None,
    ) -> Encoding:
        _checks.check_choice(self.solver, "solver", ("exact", *LASSO_SOLVERS))
        batch = make_batch(X, D, n_threads, observed)
        constraint: ErrorBound | L1Bound
        if self.max_error is not None and self.max_l1 is None:
            constraint = ErrorBound(check_bounds(X, self.max_error, "max_error", len(batch)))
        elif self.max_l1 is not None and self.max_error is None:
            constraint = L1Bound(check_bounds(X, self.max_l1, "max_l1", len(batch)))
        else:
            raise ValueError("specify exactly one of max_error and max_l1")
        penalty = check_penalty(1.0, 0.0, self.positive, self.weights, batch.atoms.n_atoms)
        tol = _checks.check_tol(self.tol, batch.atoms.dtype)
        return solve_constrained_lasso(batch, penalty, constraint, tol, self.solver)
