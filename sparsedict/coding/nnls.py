"""Non-negative least squares, also on the simplex."""

import dataclasses

from numpy.typing import ArrayLike

from .. import _checks
from ..problems.constraints import NonnegativeOrthant, Simplex
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.signals import Signals
from ..solvers.names import LASSO_SOLVERS
from ..solvers.nnls import solve_nnls
from ._validation import make_batch


def nnls(
    X: ArrayLike,
    D: ArrayLike,
    *,
    sum_to_one: bool = False,
    observed: ArrayLike | None = None,
    solver: str = "exact",
    tol: float | None = None,
    n_threads: int | None = None,
) -> Encoding:
    """Minimize ``‖x − wD‖₂`` over non-negative w, for each row x of X: linear unmixing.

    It is solved in float64 whatever the precision of the input and the result.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
    D : array of shape (n_atoms, n_features), or Dictionary
        The endmembers. They may be dependent, or outnumber the features.
    sum_to_one : bool
        Also require each code's coefficients to sum to 1, as abundances do.
    observed, solver, n_threads
        As in `lasso`.
    tol : float, optional
        The `gap` to reach: 1e-4 in float32 and 1e-8 in float64 by default.

    Returns
    -------
    Encoding
        Its `gap` is the Frank–Wolfe gap over all atoms: a bound on the relative excess of the objective
        over that of any other code. Without `sum_to_one`, it covers the codes whose ``Σ w·‖atom‖`` is at most
        this code's plus ``‖x‖``. For a nearly exact fit, it is relative to 1e-6 times the square of that sum.

    References
    ----------
    Lawson and Hanson (1974), "Solving Least Squares Problems". Heinz and Chang (2001), "Fully constrained
    least squares linear spectral mixture analysis method for material quantification in hyperspectral
    imagery".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.nnls([0.9, 0.5, -1.0], np.eye(3)).codes.toarray()
    array([[0.9, 0.5, 0. ]])
    >>> sd.nnls([0.9, 0.5, -1.0], np.eye(3), sum_to_one=True).codes.toarray()
    array([[0.7, 0.3, 0. ]])
    """
    encoding = NnlsCoder(sum_to_one, tol, solver=solver)(X, D, n_threads, observed)
    warn_unconverged(encoding.converged)
    return encoding


@dataclasses.dataclass(slots=True, eq=False)
class NnlsCoder:
    """Non-negative least squares as a `Coder`. It accepts `positive`, which a model may set by default."""

    sum_to_one: bool = False
    tol: float | None = None
    positive: bool = True
    solver: str = "exact"

    def __post_init__(self) -> None:
        if not self.positive:
            raise ValueError("signed codes (positive=False) cannot be combined with NNLS")
        _checks.check_choice(self.solver, "solver", ("exact", *LASSO_SOLVERS))

    def __call__(
        self,
        X: Signals | ArrayLike,
        D: ArrayLike,
        n_threads: int | None,
        /,
        observed: ArrayLike | None = None,
    ) -> Encoding:
        batch = make_batch(X, D, n_threads, observed)
        constraint = Simplex() if _checks.check_bool(self.sum_to_one, "sum_to_one") else NonnegativeOrthant()
        return solve_nnls(batch, constraint, _checks.check_tol(self.tol, batch.atoms.dtype), self.solver)
