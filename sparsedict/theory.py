"""The bounds of Xiang, Xu and Ramadge on sparse codes of randomly projected data."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _checks
from ._parallel import limit_blas_threads, make_slices, parallel_map
from .models.dictionary import Dictionary, as_dictionary
from .problems.encoding import Encoding
from .projections import Projection

_ATOMS_PER_BLOCK = 1024
"""The number of atoms per side of a block of the cosine matrix."""
_NULL_SPACE_TOL = 100
"""The relative norm after projection, in machine epsilons, below which an atom is in the null space."""
_UNIT_NORM_TOL = 1e-4
"""The tolerance on an atom's unit norm, which accepts atoms that were normalized in float32."""


def mutual_coherence(D: ArrayLike | Dictionary, *, n_threads: int | None = None) -> float:
    """Return the largest absolute cosine between two atoms of `D`.

    Parameters
    ----------
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms, real or complex. Zero atoms are ignored. Cosines are computed in blocks, so the Gram
        matrix is never stored.
    n_threads : int, optional
        The number of threads. The default is all available cores.

    Returns
    -------
    float
        The coherence, in [0, 1]. It is 0 for orthogonal atoms.

    Examples
    --------
    >>> import sparsedict as sd
    >>> round(sd.mutual_coherence([[1, 0], [3, 4]]), 3)
    0.6
    """
    dictionary = as_dictionary(D)
    unit_atoms = dictionary.atom_cache.get_prepared(dictionary.atoms.dtype).get_unit_atoms()
    atom_slices = make_slices(len(unit_atoms), _ATOMS_PER_BLOCK)

    def compute_max_cosine(slice_pair: tuple[slice, slice]) -> float:
        row_slice, column_slice = slice_pair
        cosines = unit_atoms[row_slice] @ unit_atoms[column_slice].conj().T
        if row_slice == column_slice:
            np.fill_diagonal(cosines, 0)
        return float(abs(cosines).max() if np.iscomplexobj(cosines) else max(cosines.max(), -cosines.min()))

    slice_pairs = list(itertools.combinations_with_replacement(atom_slices, 2))
    with limit_blas_threads():
        return min(
            max(parallel_map(compute_max_cosine, slice_pairs, _checks.check_n_threads(n_threads))), 1.0
        )


def keeps_scale_indifference(D: ArrayLike | Dictionary, projection: Projection, sparsity: int) -> bool:
    """Return whether Theorem 2's condition holds: ``(2·sparsity − 1)·coherence(projected atoms) < 1``.

    Under this condition, two signals of at most `sparsity` atoms that are not collinear are also not
    collinear after projection, so they remain distinct after normalization.

    Parameters
    ----------
    D : array of shape (n_atoms, n_features), or Dictionary
        The atoms before projection.
    projection : Projection
        The linear map T that is applied to the atoms.
    sparsity : int
        The maximum number of atoms in a signal.

    Returns
    -------
    bool
        Whether the condition holds. It is sufficient, not necessary.

    References
    ----------
    Z. J. Xiang, H. Xu and P. J. Ramadge, "Learning Sparse Representations of High Dimensional Data on
    Large Scale Dictionaries", NIPS 2011.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> T = sd.random_projection(500, 400, random_state=0)
    >>> sd.keeps_scale_indifference(np.eye(500)[:10], T, 2)
    True
    """
    atoms = _checks.check_real_array(as_dictionary(D).atoms, "D")
    sparsity = _checks.check_int(sparsity, "sparsity")
    projected_atoms = projection.apply(atoms)
    min_norms = _NULL_SPACE_TOL * np.finfo(atoms.dtype).eps * np.linalg.norm(atoms, axis=1)
    if (np.linalg.norm(projected_atoms, axis=1) <= min_norms).any():
        return False
    return (2 * sparsity - 1) * mutual_coherence(projected_atoms) < 1


class DistanceBounds(NamedTuple):
    """Bounds on squared distances between signals.

    Attributes
    ----------
    lower, upper : ndarray of shape (n_pairs,)
        The bounds of each pair. They are 0 and inf if the pair's codes differ in support or signs.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.array([[2.0, 0.0], [5.0, 0.0]])
    >>> bounds = sd.distance_bounds(sd.lasso(X, np.eye(2), 0.5), np.eye(2), [[0, 1]])
    >>> bounds.lower.round(3).tolist(), bounds.upper.round(3).tolist()
    ([9.0], [10.0])
    """

    lower: np.ndarray
    upper: np.ndarray


def distance_bounds(
    encoding: Encoding,
    D: ArrayLike | Dictionary,
    pairs: ArrayLike,
    *,
    gain: float = 1.0,
    distortion: float = 0.0,
) -> DistanceBounds:
    """Return Theorem 3's bounds on the squared distance between two signals, from their lasso codes.

    The bounds apply to codes with the same support and signs. For other pairs they are 0 and inf.

    Parameters
    ----------
    encoding : Encoding
        Lasso codes of the projected signals, at one alpha, on the unit atoms D.
    D : array of shape (n_atoms, n_dims), or Dictionary
        Atoms of unit norm.
    pairs : int array of shape (n_pairs, 2)
        Row indices of `encoding`.
    gain : float
        The projection's `gain`. The defaults bound distances between the projected signals.
    distortion : float
        ε₁: the maximum relative difference between a squared distance and its projection divided by `gain`.

    Returns
    -------
    DistanceBounds
        `lower` and `upper`, with one entry for each pair.

    References
    ----------
    Z. J. Xiang, H. Xu and P. J. Ramadge, "Learning Sparse Representations of High Dimensional Data on
    Large Scale Dictionaries", NIPS 2011.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.array([[2.0, 0.0], [5.0, 0.0]])
    >>> bounds = sd.distance_bounds(sd.lasso(X, np.eye(2), 0.5), np.eye(2), [[0, 1]])
    >>> bounds.lower.round(3).tolist(), bounds.upper.round(3).tolist()
    ([9.0], [10.0])
    """
    atoms, pairs = _checks.check_real_array(as_dictionary(D).atoms, "D"), np.asarray(pairs)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu":
        raise ValueError(
            f"pairs must be integers of shape (n_pairs, 2), but is {pairs.dtype} of shape {pairs.shape}"
        )
    atom_norms = np.linalg.norm(atoms, axis=1)
    if not np.allclose(atom_norms, 1, atol=_UNIT_NORM_TOL):
        raise ValueError(
            f"D must have atoms of unit norm, but their norms range from {atom_norms.min():g} "
            f"to {atom_norms.max():g}"
        )
    _checks.check_real_array(encoding.codes.data, "encoding.codes")
    gain = _checks.check_nonnegative_float(gain, "gain", positive=True)
    distortion = _checks.check_nonnegative_float(distortion, "distortion")
    left_codes, right_codes = (
        encoding.codes[signal_indices].astype(np.float64) for signal_indices in pairs.T
    )
    has_equal_signs = abs(left_codes.sign() - right_codes.sign()).sum(axis=1) == 0
    squared_distances = (left_codes - right_codes).power(2).sum(axis=1)
    # Gershgorin's theorem bounds |eigenvalue − 1| for the Gram matrix of the support.
    gershgorin_radii = np.maximum(np.diff(left_codes.indptr) - 1, 0) * mutual_coherence(atoms)
    residual_bounds = 2 * (encoding.residual_norm[pairs].astype(np.float64) ** 2).sum(axis=1)
    lower_bounds = max(1 - distortion, 0) * np.maximum(1 - gershgorin_radii, 0) * squared_distances / gain
    upper_bounds = (1 + distortion) * (1 + gershgorin_radii) * (squared_distances + residual_bounds) / gain
    return DistanceBounds(
        np.where(has_equal_signs, lower_bounds, 0), np.where(has_equal_signs, upper_bounds, np.inf)
    )
