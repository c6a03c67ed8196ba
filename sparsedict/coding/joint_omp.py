"""Joint orthogonal matching pursuit, also called simultaneous OMP."""

import dataclasses

from numpy.typing import ArrayLike

from .. import _checks
from ..problems.constraints import ErrorBound
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.signals import Signals
from ..solvers.joint_omp import solve_joint_omp
from ..solvers.names import JOINT_OMP_SOLVERS
from ..solvers.omp import solve_omp
from ._validation import check_bounds, make_batch
from .omp import check_omp_limits

_SOLVER_CHOICES = ("exact", *JOINT_OMP_SOLVERS)


def joint_omp(
    X: ArrayLike,
    D: ArrayLike,
    group_size: ArrayLike,
    *,
    n_nonzero: int | None = None,
    max_error: ArrayLike | None = None,
    solver: str = "exact",
    n_threads: int | None = None,
) -> Encoding:
    """Code each group of rows of X on one support, adding the atom that lowers its squared error most.

    Each signal has its own least-squares coefficients on the atoms of its group. Atoms' norms do not affect
    the selection, but signals' norms do: normalize the rows of X to weight them equally. A group stops at the
    first limit reached, or when no atom can lower its error. Groups of one signal get the codes of `omp`.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
        The signals, real or complex.
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms, real or complex.
    group_size : int, or int array of shape (n_groups,)
        The number of consecutive rows in every group, or in each group. The groups must cover X exactly.
    n_nonzero : int, optional
        The maximum number of atoms per group.
    max_error : float or array of shape (n_signals,), optional
        A group stops when ``‖x − wD‖₂`` is at most this bound for each of its signals; 0 means an exact fit
        up to rounding. If it is the only limit, ``converged`` is False for the signals that cannot reach it.
    solver : {"exact", "gram", "batched"}
        "exact" selects the fastest solver, and another name forces that solver. All select the same atoms.
    n_threads
        As in `lasso`.

    Returns
    -------
    Encoding
        With one row of `codes` and one `residual_norm` per row of X, and no `gap`.

    References
    ----------
    This choice of atom is that of M-ORMP: Cotter, Rao, Engan and Kreutz-Delgado (2005), "Sparse solutions to
    linear inverse problems with multiple measurement vectors".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.joint_omp([[3.0, 2.0], [1.0, 4.0]], np.eye(2), group_size=2, n_nonzero=1).codes.toarray()
    array([[0., 2.],
           [0., 4.]])
    """
    encoding = JointOmpCoder(group_size, n_nonzero, max_error, solver)(X, D, n_threads)
    warn_unconverged(encoding.converged)
    return encoding


@dataclasses.dataclass(slots=True, eq=False)
class JointOmpCoder:
    """Joint OMP as a `Coder`, with the options of `joint_omp`. Bounds in `Signals` override `max_error`."""

    group_size: ArrayLike
    n_nonzero: int | None = None
    max_error: ArrayLike | None = None
    solver: str = "exact"

    def __post_init__(self) -> None:
        self.n_nonzero = check_omp_limits(self.n_nonzero, self.max_error)
        _checks.check_choice(self.solver, "solver", _SOLVER_CHOICES)

    def __call__(self, X: Signals | ArrayLike, D: ArrayLike, n_threads: int | None, /) -> Encoding:
        batch = make_batch(X, D, n_threads, allow_complex=True)
        if batch.observed is not None:
            raise ValueError("missing values (observed) cannot be combined with joint OMP")
        row_boundaries = _checks.check_group_size(self.group_size, len(batch))
        max_errors = check_bounds(X, self.max_error, "max_error", len(batch))
        constraint = None if max_errors is None else ErrorBound(max_errors)
        has_single_signal_groups = len(row_boundaries) == len(batch) + 1
        if has_single_signal_groups and batch.rows.dtype.kind == "f" and self.solver == "exact":
            return solve_omp(
                batch,
                self.n_nonzero,
                constraint,
                positive=False,
                solver="exact",
                method="exact",
                n_passes=None,
            )
        return solve_joint_omp(batch, row_boundaries, self.n_nonzero, constraint, self.solver)
