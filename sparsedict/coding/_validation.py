"""Validation of a coder's signals and atoms."""

from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_contiguous, as_readonly, view_as_real
from .._rows import compute_row_norms
from ..problems.penalties import ElasticNetPenalty
from ..problems.signals import Signals
from ..solvers.batch import Batch
from ..solvers.prepared import AtomCache, PreparedAtoms
from ..solvers.thresholds import MAX_ATOM_SIGNAL_RATIO_FOR_COPY


def check_inputs(
    X: ArrayLike | Signals, D: ArrayLike, observed: ArrayLike | None, allow_complex: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return `(signals, atoms, observed_mask)` as plain arrays.

    `signals` has the working precision, and is 0 where not observed. The solvers check for NaN and infinity
    while they compute the norms, which saves a pass over the data.
    """
    if isinstance(X, Signals):
        observed, X = X.observed, X.rows
    signals = _checks.check_matrix(X, "X", allow_complex=allow_complex)
    atom_cache: AtomCache | None = getattr(D, "atom_cache", None)
    atoms = _checks.check_matrix(
        D if atom_cache is None else atom_cache.atoms, "D", allow_complex=allow_complex
    )
    if signals.shape[1] != atoms.shape[1]:
        if atom_cache is not None and signals.shape[1] == atom_cache.n_unprojected_features:
            raise ValueError(
                "D was learned on projected signals: call D.encode(X), which applies its preprocessing "
                "and projection"
            )
        _checks.check_feature_count(signals, atoms.shape)
    dtype = _checks.get_working_dtype(signals.dtype, atoms.dtype)
    if observed is None:
        return as_readonly(as_contiguous(signals, dtype)), atoms, None
    observed_mask = as_readonly(_checks.check_mask(observed, "observed", signals.shape))
    return as_readonly(as_contiguous(np.where(observed_mask, signals, 0), dtype)), atoms, observed_mask


def make_batch(
    X: ArrayLike | Signals,
    D: ArrayLike,
    n_threads: int | None,
    observed: ArrayLike | None = None,
    *,
    allow_complex: bool = False,
) -> Batch:
    """Validate the inputs, and return a `Batch` with D's cached atoms, or else with newly prepared atoms.

    If `allow_complex` is True and X or D is complex, the batch's signals and atoms are both complex.
    """
    n_threads = _checks.check_n_threads(n_threads)
    signals, atoms, observed_mask = check_inputs(X, D, observed, allow_complex)
    atom_cache: AtomCache | None = getattr(D, "atom_cache", None)
    if atom_cache is None:
        prepared_atoms = PreparedAtoms(
            atoms, signals.dtype, "D", n_threads, MAX_ATOM_SIGNAL_RATIO_FOR_COPY * len(signals) < len(atoms)
        )
    else:
        prepared_atoms = atom_cache.get_prepared(signals.dtype)
    return Batch(
        prepared_atoms,
        signals,
        n_threads,
        atom_cache is not None,
        observed_mask,
        X.parents if isinstance(X, Signals) else None,
        _norms=as_readonly(compute_row_norms(view_as_real(signals), n_threads, "X"))
        if signals.dtype.kind == "c"
        else None,
    )


@overload
def check_bounds(X: ArrayLike | Signals, bound: ArrayLike, name: str, n_signals: int) -> np.ndarray: ...
@overload
def check_bounds(X: ArrayLike | Signals, bound: None, name: str, n_signals: int) -> np.ndarray | None: ...
def check_bounds(
    X: ArrayLike | Signals, bound: ArrayLike | None, name: str, n_signals: int
) -> np.ndarray | None:
    """Return one bound per signal: `X.bound` if X is a `Signals` with bounds, and otherwise `bound`."""
    if isinstance(X, Signals) and X.bound is not None:
        bound = X.bound
    return None if bound is None else _checks.check_per_signal(bound, name, n_signals)


def check_alpha(alpha: float) -> float:
    if (alpha := _checks.check_nonnegative_float(alpha, "alpha")) == 0:
        raise ValueError(
            "alpha must be positive; for least squares, use sparsedict.nnls if codes are non-negative, and "
            "otherwise sparsedict.omp"
        )
    return alpha


def check_penalty(
    alpha: float, l2: float, positive: bool, weights: ArrayLike | None, n_atoms: int
) -> ElasticNetPenalty:
    """Validate all of the lasso's penalty options, and return the penalty."""
    return make_penalty(check_alpha(alpha), l2, positive, weights, n_atoms)


def make_penalty(
    alpha: float, l2: float, positive: bool, weights: ArrayLike | None, n_atoms: int
) -> ElasticNetPenalty:
    """Validate the lasso's options other than `alpha`, which must be a result of `check_alpha`."""
    return ElasticNetPenalty(
        alpha,
        _checks.check_nonnegative_float(l2, "l2"),
        _checks.check_bool(positive, "positive"),
        None if weights is None else _checks.check_nonnegative_vector(weights, "weights", n_atoms, "atom"),
    )
