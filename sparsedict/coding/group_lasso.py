"""The group lasso and the sparse group lasso."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from ..problems.encoding import Encoding, warn_unconverged
from ..problems.group_penalty import GroupPenalty
from ..problems.signals import Signals
from ._structured import check_group_penalty, encode_structured
from ._validation import check_alpha, make_batch


def group_lasso(
    X: ArrayLike,
    D: ArrayLike,
    alpha: float,
    groups: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    positive: bool = False,
    screening: str = "auto",
    solver: str = "exact",
    tol: float | None = None,
    n_threads: int | None = None,
) -> Encoding:
    """Minimize ``½‖x − wD‖² + alpha·Σ_g weights[g]·‖w_g‖₂ + l1·‖w‖₁ + ½·l2·‖w‖²`` for each row x of X.

    ``w_g`` contains the coefficients of the atoms with the label g, so a code uses few groups of atoms.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
        The signals, real or complex. A vector is one signal.
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms, real or complex and of any norm.
    alpha : float
        The group penalty, above zero.
    groups : int array of shape (n_atoms,)
        Each atom's group label. The labels need not be sorted or consecutive.
    weights : array of shape (n_groups,), optional
        Multiplies each group's penalty, in increasing order of the labels; 1 by default. Zero leaves a group
        unpenalized. An array of length ``max(groups) + 1`` is indexed by label.
    l1 : float
        The ℓ1 penalty of the sparse group lasso, which also sets coefficients within a group to zero. It
        requires real X and D.
    l2 : float
        The ridge penalty.
    positive : bool
        Allow non-negative codes only. It requires real X and D.
    screening : {"auto", "none", "gap_safe"}
        The safe screening rule. It affects the time, not the optimum.
    solver : {"exact", "block_gram", "block_direct"}
        "exact" selects the faster solver. "block_gram" uses the Gram matrix of all atoms, and "block_direct"
        only that of a working set.
    tol, n_threads
        As in `lasso`.

    Returns
    -------
    Encoding
        The sparse codes, each with its duality gap over all atoms.

    References
    ----------
    Yuan and Lin (2006), "Model selection and estimation in regression with grouped variables". Simon,
    Friedman, Hastie and Tibshirani (2013), "A sparse-group lasso". Ndiaye, Fercoq, Gramfort and Salmon
    (2017), "Gap Safe screening rules for sparsity enforcing penalties".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> result = sd.group_lasso([3.0, 4.0, 0.6, 0.6], np.eye(4), alpha=1.0, groups=[0, 0, 1, 1])
    >>> result.codes.toarray().round(6)
    array([[2.4, 3.2, 0. , 0. ]])
    """
    coder = GroupLassoCoder(alpha, groups, weights, l1, l2, positive, tol, screening, solver)
    encoding = coder(X, D, n_threads)
    warn_unconverged(encoding.converged)
    return encoding


@dataclasses.dataclass(slots=True, eq=False)
class GroupLassoCoder:
    """The group lasso as a `Coder`. Its fields are the options of `group_lasso`."""

    alpha: float
    groups: ArrayLike
    weights: ArrayLike | None = None
    l1: float = 0.0
    l2: float = 0.0
    positive: bool = False
    tol: float | None = None
    screening: str = "auto"
    solver: str = "exact"

    def __post_init__(self) -> None:
        self.alpha = check_alpha(self.alpha)

    def __call__(self, X: Signals | ArrayLike, D: ArrayLike, n_threads: int | None, /) -> Encoding:
        batch = make_batch(X, D, n_threads, allow_complex=True)
        penalty = self._make_penalty(batch.atoms.n_atoms)
        return encode_structured(batch, penalty, None, self.tol, self.screening, self.solver, "a group lasso")

    def compute_penalties(self, codes: csr_array) -> np.ndarray:
        """Return the penalty of each row of `codes`."""
        return self._make_penalty(codes.shape[1]).evaluate_sparse(codes)

    def _make_penalty(self, n_atoms: int) -> GroupPenalty:
        return check_group_penalty(
            self.alpha, self.groups, self.weights, self.l1, self.l2, self.positive, n_atoms
        )
