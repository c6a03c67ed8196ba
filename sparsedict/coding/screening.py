"""Static safe screening: rules that prove, before solving, that atoms have a zero coefficient."""

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..solvers.names import STATIC_RULES
from ..solvers.normalization import normalize_lasso
from ..solvers.static_screening import compute_survivor_mask
from ._validation import check_penalty, make_batch


def screen(
    X: ArrayLike,
    D: ArrayLike,
    alpha: float,
    rule: str,
    *,
    l2: float = 0,
    positive: bool = False,
    weights: ArrayLike | None = None,
    n_threads: int | None = None,
) -> np.ndarray:
    """Return the mask of atoms that survive a safe screening rule, for each signal.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
    D : array of shape (n_atoms, n_features), or Dictionary
    alpha : float
        The ℓ1 penalty. The nearer it is to ``max |x·atom|``, the more a rule discards.
    rule : {"st1", "st2", "st3", "dome", "edpp"}
        The region that provably contains the dual optimum.
    l2, positive, weights, n_threads
        As in `lasso`.

    Returns
    -------
    ndarray of bool, shape (n_signals, n_atoms)
        False where the atom is proved to have a zero coefficient.

    References
    ----------
    ST1 to ST3: Xiang, Xu and Ramadge (2011), "Learning sparse representations of high dimensional data on
    large scale dictionaries". The dome: Xiang and Ramadge (2012), "Fast lasso screening tests based on
    correlations". EDPP: Wang, Wonka and Ye (2015), "Lasso screening rules via dual polytope projection".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.screen([3.0, 2.9, 0.1], np.eye(3), alpha=2.5, rule="st3")
    array([[ True,  True, False]])
    """
    rule = _checks.check_choice(rule, "rule", STATIC_RULES)
    batch = make_batch(X, D, n_threads)
    penalty = check_penalty(alpha, l2, positive, weights, batch.atoms.n_atoms)
    _checks.check_available_memory(
        len(batch) * batch.atoms.n_atoms, "a boolean mask of shape (n_signals, n_atoms)"
    )
    problem = normalize_lasso(batch.atoms, penalty, _checks.check_tol(None, batch.atoms.dtype))
    return compute_survivor_mask(rule, batch, problem)
