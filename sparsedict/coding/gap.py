"""The duality gap of lasso codes from any source."""

import itertools

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import limit_blas_threads, parallel_map
from ..problems.group_certificate import compute_group_gaps
from ..problems.group_penalty import GroupPenalty
from ..solvers.batch import Batch
from ..solvers.certification import certify_codes
from ..solvers.normalization import normalize_lasso
from ._structured import check_group_penalty, check_structured_inputs
from ._validation import check_alpha, check_penalty, make_batch

_MAX_BLOCK_ELEMENTS = 1 << 20
"""The approximate element count of each dense array in a block of signal groups."""


def duality_gap(
    X: ArrayLike,
    D: ArrayLike,
    codes: ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix,
    alpha: float,
    *,
    l2: float = 0,
    positive: bool = False,
    weights: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    l1: float = 0.0,
    group_size: ArrayLike | None = None,
    n_threads: int | None = None,
) -> np.ndarray:
    """Compute the relative duality gap (primal − dual)/primal of each lasso code, in float64.

    It bounds the relative excess of a code's objective over the optimum. The dual point is the
    residual, rescaled to be feasible for all atoms. If the gap is large only because of
    float32 rounding, the dual point comes from the unrounded code.

    Parameters
    ----------
    X : array of shape (n_signals, n_features)
    D : array of shape (n_atoms, n_features), or Dictionary
    codes : dense or sparse array of shape (n_signals, n_atoms)
        From this library or any other.
    alpha, l2, positive, weights, observed, n_threads
        As in `lasso`, which also accepts complex X, D and codes.
    groups, l1
        Certify codes of `group_lasso`. `weights` then has one entry per group.
    group_size
        Certify codes of `joint_lasso`. Each row gets the gap of its group.

    Returns
    -------
    ndarray of shape (n_signals,)
        It is inf for a code with a negative coefficient under ``positive=True``.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.duality_gap(np.ones((2, 2)), np.eye(2), [[0.9, 0.9], [0.0, 0.0]], alpha=0.1).round(2)
    array([0.  , 0.81])
    """
    batch = make_batch(X, D, n_threads, observed, allow_complex=True)
    n_atoms, is_complex = batch.atoms.n_atoms, batch.rows.dtype.kind == "c"
    if groups is not None:
        if group_size is not None:
            raise ValueError("group_size cannot be combined with groups")
        group_penalty = check_group_penalty(check_alpha(alpha), groups, weights, l1, l2, positive, n_atoms)
    else:
        if _checks.check_nonnegative_float(l1, "l1"):
            raise ValueError(f"l1={l1} requires groups; without groups, alpha is the l1 penalty")
        penalty = check_penalty(alpha, l2, positive, weights, n_atoms)
        if group_size is None and not is_complex:
            problem = normalize_lasso(batch.atoms, penalty, _checks.check_tol(None, _checks.FLOAT32))
            return certify_codes(batch, problem, _check_codes(codes, (len(batch), n_atoms), False))[0]
        group_penalty = GroupPenalty.from_elastic_net(penalty, n_atoms)
    check_structured_inputs(batch, group_penalty, "groups, group_size or complex X or D")
    row_boundaries = _checks.check_group_size(1 if group_size is None else group_size, len(batch))
    sparse_codes = _check_codes(codes, (len(batch), n_atoms), is_complex)
    return _certify_structured_codes(batch, sparse_codes, group_penalty, row_boundaries)


def _certify_structured_codes(
    batch: Batch, codes: scipy.sparse.csr_array, penalty: GroupPenalty, row_boundaries: np.ndarray
) -> np.ndarray:
    """Return each row's gap from the reference certificate, which is applied to blocks of signal groups."""
    atoms = batch.atoms.atoms.astype(np.promote_types(batch.rows.dtype, np.float64), copy=False)
    gaps = np.empty(len(batch.norms))
    # Unpenalized atoms can fit a signal exactly, and the objective is then only rounding error.
    min_relative_objective = (
        0.0 if penalty.l1 or penalty.weights.all() else float(np.finfo(batch.rows.dtype).eps)
    )

    def certify_block(group_range: tuple[int, int]) -> None:
        block_boundaries = row_boundaries[group_range[0] : group_range[1] + 1]
        row_slice = slice(block_boundaries[0], block_boundaries[-1])
        group_gaps = compute_group_gaps(
            batch.rows[row_slice].astype(atoms.dtype),
            atoms,
            codes[row_slice].astype(atoms.dtype),
            penalty,
            block_boundaries - row_slice.start,
            min_relative_objective,
        )
        gaps[row_slice] = np.repeat(group_gaps, np.diff(block_boundaries))

    first_rows = np.arange(0, len(batch), max(1, _MAX_BLOCK_ELEMENTS // max(atoms.shape)))
    split_indices = np.unique(np.searchsorted(row_boundaries, np.append(first_rows, len(batch))))
    with limit_blas_threads():
        parallel_map(certify_block, list(itertools.pairwise(split_indices.tolist())), batch.n_threads)
    return gaps


def _check_codes(
    codes: ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix,
    expected_shape: tuple[int, int],
    allow_complex: bool,
) -> scipy.sparse.csr_array:
    if not scipy.sparse.issparse(codes):
        dense_codes = _checks.check_matrix(codes, "codes", allow_complex=allow_complex)
        codes = dense_codes.astype(_checks.get_working_dtype(dense_codes.dtype), copy=False)
    sparse_codes = scipy.sparse.csr_array(codes)
    if sparse_codes.shape != expected_shape:
        raise ValueError(
            f"codes must have shape {expected_shape}, one row per signal, but has {sparse_codes.shape}"
        )
    _checks.check_finite_values(
        _checks.check_numeric_array(sparse_codes.data, "codes", allow_complex=allow_complex), "codes"
    )
    return sparse_codes
