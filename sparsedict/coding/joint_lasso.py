"""The joint lasso, also called the multi-task lasso."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from .. import _checks
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.group_penalty import GroupPenalty
from ..problems.signals import Signals
from ._structured import encode_structured
from ._validation import check_alpha, make_batch, make_penalty


def joint_lasso(
    X: ArrayLike,
    D: ArrayLike,
    alpha: float,
    group_size: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    l2: float = 0.0,
    positive: bool = False,
    screening: str = "auto",
    solver: str = "exact",
    tol: float | None = None,
    n_threads: int | None = None,
) -> Encoding:
    """Minimize ``½‖Y − WD‖² + alpha·Σ_j weights[j]·‖W[:, j]‖₂ + ½·l2·‖W‖²`` for each group Y of rows of X.

    The signals of a group use the same few atoms, each with its own coefficients.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
        The signals, real or complex.
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms, real or complex and of any norm.
    alpha : float
        The penalty, above zero. For similar signals, ``alpha·√group_size`` gives the sparsity of `lasso`.
    group_size : int, or int array of shape (n_groups,)
        The number of consecutive rows in every group, or in each group. The groups must cover X exactly.
    weights, l2, tol, n_threads
        As in `lasso`.
    positive, screening, solver
        As in `group_lasso`.

    Returns
    -------
    Encoding
        With one row of `codes` and one `residual_norm` per row of X. `gap`, `converged` and `n_screened`
        repeat the value of each row's group.

    References
    ----------
    Obozinski, Taskar and Jordan (2010), "Joint covariate selection and joint subspace selection for multiple
    classification problems".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> result = sd.joint_lasso([[3.0, 0.6], [4.0, 0.6]], np.eye(2), alpha=1.0, group_size=2)
    >>> result.codes.toarray().round(6)
    array([[2.4, 0. ],
           [3.2, 0. ]])
    """
    encoding = JointLassoCoder(alpha, group_size, weights, l2, positive, tol, screening, solver)(
        X, D, n_threads
    )
    warn_unconverged(encoding.converged)
    return encoding


@dataclasses.dataclass(slots=True, eq=False)
class JointLassoCoder:
    """The joint lasso as a `Coder`. Its fields are the options of `joint_lasso`."""

    alpha: float
    group_size: ArrayLike
    weights: ArrayLike | None = None
    l2: float = 0.0
    positive: bool = False
    tol: float | None = None
    screening: str = "auto"
    solver: str = "exact"

    def __post_init__(self) -> None:
        self.alpha = check_alpha(self.alpha)

    def __call__(self, X: Signals | ArrayLike, D: ArrayLike, n_threads: int | None, /) -> Encoding:
        batch = make_batch(X, D, n_threads, allow_complex=True)
        row_boundaries = _checks.check_group_size(self.group_size, len(batch))
        penalty = self._make_penalty(batch.atoms.n_atoms)
        return encode_structured(
            batch, penalty, row_boundaries, self.tol, self.screening, self.solver, "a joint lasso"
        )

    def compute_penalties(self, codes: csr_array) -> np.ndarray:
        """Return the penalty of each signal group of `codes`, divided equally among the group's rows."""
        row_boundaries = _checks.check_group_size(self.group_size, codes.shape[0])
        return self._make_penalty(codes.shape[1]).evaluate_sparse(codes, row_boundaries)

    def _make_penalty(self, n_atoms: int) -> GroupPenalty:
        penalty = make_penalty(self.alpha, self.l2, self.positive, self.weights, n_atoms)
        return GroupPenalty.from_elastic_net(penalty, n_atoms)
