"""Orthogonal matching pursuit."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..problems.constraints import ErrorBound
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.signals import Signals
from ..solvers.names import JOINT_OMP_SOLVERS, OMP_METHODS, OMP_SOLVERS
from ..solvers.omp import solve_omp
from ._validation import check_bounds, make_batch

_SOLVER_CHOICES = ("exact", *OMP_SOLVERS)
_MULTIPASS_SOLVER_CHOICES = ("exact", "multipass")
_COMPLEX_SOLVER_CHOICES = ("exact", *JOINT_OMP_SOLVERS)


def omp(
    X: ArrayLike,
    D: ArrayLike,
    *,
    n_nonzero: int | None = None,
    max_error: ArrayLike | None = None,
    positive: bool = False,
    observed: ArrayLike | None = None,
    method: str = "exact",
    solver: str = "exact",
    n_threads: int | None = None,
) -> Encoding:
    """Code each row of X greedily, each time adding the atom that lowers the residual most.

    The coefficients are the least-squares fit on the selected atoms. Atoms' norms do not affect the
    selection. Coding stops at the first limit reached, or when no atom can lower the residual.

    If X or D is complex, so are the codes. `positive` and ``method="multipass"`` are then not supported, and
    `solver` has the choices of `joint_omp`.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
        The signals, real or complex.
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms, real or complex.
    n_nonzero : int, optional
        The maximum number of atoms per code.
    max_error : float or array of shape (n_signals,), optional
        The ``‖x − wD‖₂`` at which to stop; 0 means an exact fit up to rounding. If it is the only limit,
        ``converged`` is False where the atoms or the precision cannot reach it.
    positive : bool
        Allow non-negative codes only. An atom then enters only with a positive coefficient, and
        is removed if later steps reduce that to zero.
    method : {"exact", "multipass"}
        "multipass" is a faster approximation for thousands of atoms. It selects several atoms per pass over
        D, and removes a surplus by backward elimination. On embeddings, its mean squared error is typically
        within 1% of exact OMP's. It supports neither `max_error` nor `observed`, and runs exact OMP on
        small dictionaries.
    solver : {"exact", "across_signals", "gram", "batched", "batched_int8", "multipass"}
        "exact" selects the fastest solver of `method`, and another name forces that solver. The solvers of
        ``method="exact"`` all select the same atoms. ``method="multipass"`` has only the solver "multipass".
    observed, n_threads
        As in `lasso`.

    Returns
    -------
    Encoding
        With no `gap`.

    References
    ----------
    This choice of atom is that of order-recursive matching pursuit, or orthogonal least squares: Chen,
    Billings and Luo (1989), "Orthogonal least squares methods and their application to non-linear
    system identification".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.omp([3.0, -4.0, 1.0], np.eye(3), n_nonzero=2).codes.toarray()
    array([[ 3., -4.,  0.]])
    >>> sd.omp([3.0, -4.0, 1.0], np.eye(3), n_nonzero=2, positive=True).codes.toarray()
    array([[3., 0., 1.]])
    """
    encoding = OmpCoder(n_nonzero, max_error, positive, solver, method)(X, D, n_threads, observed)
    warn_unconverged(encoding.converged)
    return encoding


@dataclasses.dataclass(slots=True, eq=False)
class OmpCoder:
    """OMP as a `Coder`. The bounds of `Signals` override `max_error`.

    `n_passes` fixes the number of passes of ``method="multipass"``. Fewer passes give cheaper codes with a
    higher error, which suffice for learning.
    """

    n_nonzero: int | None = None
    max_error: ArrayLike | None = None
    positive: bool = False
    solver: str = "exact"
    method: str = "exact"
    n_passes: int | None = None

    def __post_init__(self) -> None:
        self.n_nonzero = check_omp_limits(self.n_nonzero, self.max_error)
        _checks.check_bool(self.positive, "positive")
        if self.method == "exact":
            _checks.check_choice(self.solver, "solver", _SOLVER_CHOICES)
            return
        _checks.check_choice(self.method, "method", OMP_METHODS)
        _checks.check_choice(self.solver, "solver", _MULTIPASS_SOLVER_CHOICES)
        if self.max_error is not None:
            raise _make_multipass_error("max_error")
        if self.n_passes is not None:
            self.n_passes = _checks.check_int(self.n_passes, "n_passes")

    def __call__(
        self,
        X: Signals | ArrayLike,
        D: ArrayLike,
        n_threads: int | None,
        /,
        observed: ArrayLike | None = None,
    ) -> Encoding:
        batch = make_batch(X, D, n_threads, observed, allow_complex=True)
        max_errors = check_bounds(X, self.max_error, "max_error", len(batch))
        constraint = None if max_errors is None else ErrorBound(max_errors)
        if batch.rows.dtype.kind == "c":
            from ..solvers.joint_omp import (
                solve_joint_omp,  # Imported on first use, to reduce the start-up time.
            )

            self._check_complex_options()
            return solve_joint_omp(batch, np.arange(len(batch) + 1), self.n_nonzero, constraint, self.solver)
        if self.method != "exact" and (constraint is not None or batch.observed is not None):
            raise _make_multipass_error("missing values (observed)" if constraint is None else "max_error")
        return solve_omp(
            batch, self.n_nonzero, constraint, self.positive, self.solver, self.method, self.n_passes
        )

    def _check_complex_options(self) -> None:
        """Raise ValueError if an option applies only to real signals and atoms."""
        if self.positive:
            raise ValueError("positive=True cannot be combined with complex X or D")
        if self.method != "exact":
            raise _make_multipass_error("complex X or D")
        _checks.check_choice(self.solver, "for complex X or D, solver", _COMPLEX_SOLVER_CHOICES)


def check_omp_limits(n_nonzero: int | None, max_error: ArrayLike | None) -> int | None:
    """Return the validated `n_nonzero`. Raise ValueError if both `n_nonzero` and `max_error` are None."""
    if n_nonzero is None and max_error is None:
        raise ValueError("specify n_nonzero, max_error or both")
    return None if n_nonzero is None else _checks.check_int(n_nonzero, "n_nonzero")


def _make_multipass_error(option: str) -> ValueError:
    """Return the error for combining ``method="multipass"`` with the unsupported `option`."""
    return ValueError(f"method='multipass' does not support {option}; specify method='exact'")
