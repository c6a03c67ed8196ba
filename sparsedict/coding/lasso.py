"""The lasso: at one penalty, or along a regularization path."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from .. import _checks
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.group_penalty import GroupPenalty
from ..problems.signals import Signals
from ..solvers.lasso import solve_lasso_path
from ..solvers.names import BLOCK_SOLVERS, LASSO_SOLVERS, SCREENINGS
from ._structured import encode_structured
from ._validation import check_alpha, make_batch, make_penalty
from .options import SOLVERS

_REAL_SOLVER_CHOICES = (*SOLVERS, *LASSO_SOLVERS)
_SOLVER_CHOICES = (*_REAL_SOLVER_CHOICES, *BLOCK_SOLVERS)


def lasso(
    X: ArrayLike,
    D: ArrayLike,
    alpha: float,
    *,
    l2: float = 0,
    positive: bool = False,
    weights: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    screening: str = "auto",
    solver: str = "exact",
    tol: float | None = None,
    n_threads: int | None = None,
) -> Encoding:
    """Minimize ``½‖x − wD‖² + alpha·‖w‖₁ + ½·l2·‖w‖²`` for each row x of X.

    X is coded without preprocessing. To apply a learned dictionary's preprocessing too, call
    `Dictionary.encode`.

    If X or D is complex, so are the codes, and ``‖w‖₁`` is the sum of their moduli. `positive` and `observed`
    are then not supported, and `screening` and `solver` have the choices of `group_lasso`.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
        The signals, real or complex. A vector is one signal.
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms, real or complex and of any norm. A `Dictionary` caches its prepared atoms between calls.
    alpha : float
        The ℓ1 penalty, above zero.
    l2 : float
        The ridge penalty of the elastic net.
    positive : bool
        Allow non-negative codes only.
    weights : array of shape (n_atoms,), optional
        Multiplies each atom's ℓ1 penalty. Zero leaves an atom unpenalized.
    observed : bool array shaped like X or like one signal, optional
        False where a value is missing. X may contain any value there, including NaN.
    screening : {"auto", "none", "gap_safe", "st1", "st2", "st3", "dome", "edpp"}
        The safe screening rule. It affects the time, not the optimum.
    solver : str
        "exact" selects the fastest solver, and "saddle" prefers one that starts from a sketch. One of
        "across_signals", "gram", "gram_int8", "direct", "working_sets" and "sketch" forces that solver.
        Signals that fail its optimality check still fall back to another solver.
    tol : float, optional
        The relative duality gap to reach: 1e-4 in float32 and 1e-8 in float64 by default.
    n_threads : int, optional
        All available cores by default. It does not change the result.

    Returns
    -------
    Encoding
        The sparse codes, each with its duality gap over all atoms.

    References
    ----------
    Osborne, Presnell and Turlach (2000), "A new approach to variable selection in least squares
    problems": the active-set method. Massias, Gramfort and Salmon (2018), "Celer: a fast solver for the
    lasso with dual extrapolation": working sets.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> result = sd.lasso([[1.0, 1.0], [0.05, -2.0]], np.eye(2), alpha=0.1)
    >>> result.codes.toarray()
    array([[ 0.9,  0.9],
           [ 0. , -1.9]])
    >>> bool(result.gap.max() < 1e-8)
    True
    """
    encoding = LassoCoder(alpha, positive, l2, tol, screening, solver, weights)(X, D, n_threads, observed)
    warn_unconverged(encoding.converged)
    return encoding


def lasso_path(
    X: ArrayLike,
    D: ArrayLike,
    alphas: ArrayLike,
    *,
    l2: float = 0,
    positive: bool = False,
    weights: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    screening: str = "auto",
    solver: str = "exact",
    tol: float | None = None,
    n_threads: int | None = None,
) -> list[Encoding]:
    """Solve the lasso for several alphas, from the largest down, warm-starting each from the previous one.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
    D : array of shape (n_atoms, n_features), or Dictionary
    alphas : sequence of float
        The ℓ1 penalties, above zero and in any order.
    l2, positive, weights, observed, screening, solver, tol, n_threads
        As in `lasso`.

    Returns
    -------
    list of Encoding
        In the order of `alphas`.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> path = sd.lasso_path([3.0, 2.0, 1.0], np.eye(3), alphas=[2.5, 1.5, 0.5])
    >>> [result.codes.nnz for result in path]
    [1, 2, 3]
    """
    alpha_array = _checks.check_real_array(alphas, "alphas").astype(np.float64)
    if alpha_array.ndim != 1 or not (np.isfinite(alpha_array) & (alpha_array > 0)).all():
        raise ValueError(f"alphas must be a sequence of finite, positive numbers, but is {alphas!r}")
    descending_order = np.argsort(-alpha_array, kind="stable")
    coder = LassoCoder(alpha_array.max(initial=1.0), positive, l2, tol, screening, solver, weights)
    encodings = coder.encode_path(X, D, n_threads, observed, alpha_array[descending_order].tolist())
    warn_unconverged(np.array([encoding.converged for encoding in encodings]))
    return [encodings[rank] for rank in np.argsort(descending_order)]


@dataclasses.dataclass(slots=True, eq=False)
class LassoCoder:
    """The lasso as a `Coder`. Its fields are the options of `lasso`."""

    alpha: float
    positive: bool = False
    l2: float = 0.0
    tol: float | None = None
    screening: str = "auto"
    solver: str = "exact"
    weights: ArrayLike | None = None

    def __post_init__(self) -> None:
        self.alpha = check_alpha(self.alpha)
        _checks.check_choice(self.screening, "screening", SCREENINGS)
        _checks.check_choice(self.solver, "solver", _SOLVER_CHOICES)

    def __call__(
        self,
        X: Signals | ArrayLike,
        D: ArrayLike,
        n_threads: int | None,
        /,
        observed: ArrayLike | None = None,
    ) -> Encoding:
        return self.encode_path(X, D, n_threads, observed, [self.alpha])[0]

    def compute_penalties(self, codes: csr_array) -> np.ndarray:
        """Return the penalty of each row of `codes`."""
        penalty = make_penalty(self.alpha, self.l2, self.positive, self.weights, codes.shape[1])
        return penalty.evaluate_sparse(codes)

    def encode_path(
        self,
        X: Signals | ArrayLike,
        D: ArrayLike,
        n_threads: int | None,
        observed: ArrayLike | None,
        alphas: list[float],
    ) -> list[Encoding]:
        """Return the codes for each of the decreasing `alphas`, which replace `alpha`."""
        batch = make_batch(X, D, n_threads, observed, allow_complex=True)
        penalty = make_penalty(self.alpha, self.l2, self.positive, self.weights, batch.atoms.n_atoms)
        tol = _checks.check_tol(self.tol, batch.atoms.dtype)
        penalties = [penalty if alpha == self.alpha else penalty._replace(alpha=alpha) for alpha in alphas]
        if batch.rows.dtype.kind == "c":
            return [
                encode_structured(
                    batch,
                    GroupPenalty.from_elastic_net(penalty, batch.atoms.n_atoms),
                    None,
                    tol,
                    self.screening,
                    self.solver,
                    "complex X or D",
                )
                for penalty in penalties
            ]
        if self.solver in BLOCK_SOLVERS:
            _checks.check_choice(self.solver, "for real X and D, solver", _REAL_SOLVER_CHOICES)
        return solve_lasso_path(batch, penalties, tol, self.screening, self.solver) if alphas else []
