"""Sparse codes from a sketch.

With orthonormal R and no extra ℓ1 terms, the randomized problem (4) for the lasso is itself a
lasso, on Rᵀx and the projected atoms. The exact lasso solvers therefore apply to the sketched problem.
"""

import dataclasses

from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import make_slices
from ..coding._validation import check_penalty, make_batch
from ..coding.options import REFINEMENTS
from ..coding.uncertified import SIGNALS_PER_SKETCHED_BLOCK, solve_uncertified
from ..problems.encoding import Encoding, warn_unconverged
from ..problems.penalties import ElasticNetPenalty
from ..solvers.batch import Batch
from ..solvers.lasso import solve_lasso_path, solve_on_sketch
from ..solvers.sketch import AtomSketch
from .sketch import Sketch


def sketched_lasso(
    X: ArrayLike,
    sketch: Sketch,
    alpha: float,
    *,
    refine: str = "certify",
    l2: float = 0,
    positive: bool = False,
    tol: float | None = None,
    n_threads: int | None = None,
) -> Encoding:
    """Solve the lasso for `X` on `sketch`, and refine the codes on the unprojected atoms.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
    sketch : Sketch
        From `sketch_dictionary`.
    alpha : float
        The ℓ1 penalty, which must be positive.
    refine : {"certify", "refit", "none"}
        "certify" continues until the gap over all atoms is within `tol`, with the result of `lasso`.
        "refit" solves exactly on the sketch's support and the atoms with the largest sketched correlations.
        "none" keeps the sketch's codes. With "refit" and "none", `gap` is NaN and
        ``converged`` is False.
    l2, positive, tol, n_threads
        As in `lasso`.

    Returns
    -------
    Encoding

    References
    ----------
    Zhang, Yang, Jin and Zhou (2016), "Sparse learning for large-scale and high-dimensional data: a
    randomized convex-concave optimization approach".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> D = np.random.default_rng(0).standard_normal((200, 64)).cumsum(axis=1)
    >>> sketch = sd.sketch_dictionary(D, 16, random_state=0)
    >>> sd.sketched_lasso(D[:3] + 1, sketch, alpha=10).converged
    array([ True,  True,  True])
    """
    if not isinstance(sketch, Sketch):
        raise TypeError(f"sketch must come from sketch_dictionary, but is {type(sketch).__name__}")
    refine = _checks.check_choice(refine, "refine", REFINEMENTS)
    batch = make_batch(X, sketch.dictionary, n_threads)
    atoms, dtype = batch.atoms, batch.atoms.dtype
    penalty, tol = check_penalty(alpha, l2, positive, None, atoms.n_atoms), _checks.check_tol(tol, dtype)
    atom_sketch = AtomSketch(
        sketch.projection, sketch.sketched.atom_cache.get_prepared(dtype), atoms.inverse_norms
    )
    row_slices = make_slices(len(batch), SIGNALS_PER_SKETCHED_BLOCK) or [slice(0)]
    encoding = Encoding.concatenate(
        [_solve_block(batch[row_slice], atom_sketch, penalty, tol, refine) for row_slice in row_slices]
    )
    if refine == "certify":
        warn_unconverged(encoding.converged)
    return dataclasses.replace(encoding, sketch_size=sketch.size)


def _solve_block(
    batch: Batch, sketch: AtomSketch, penalty: ElasticNetPenalty, tol: float, refine: str
) -> Encoding:
    if refine != "certify":
        return solve_uncertified(batch, sketch, penalty, tol, refine)
    sketched_codes = solve_on_sketch(batch, sketch, penalty, tol, should_refit=len(batch) > 0).codes
    return solve_lasso_path(batch, [penalty], tol, warm_start=sketched_codes)[0]
