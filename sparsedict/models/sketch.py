"""The public sketch of a dictionary: its projection on a low-dimensional orthonormal basis."""

import dataclasses
import warnings

from numpy.typing import ArrayLike

from .. import _checks
from ..projections import Projection, random_projection
from ..projections.range_finder import compute_default_sketch_size, find_sketch_directions
from .dictionary import Dictionary, as_dictionary

KINDS = ("range", "orthogonal", "fast")
_MIN_USEFUL_ENERGY = 0.5
"""The captured energy fraction below which a warning about inaccurate codes is issued."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sketch:
    """A projected dictionary from `sketch_dictionary`, reusable across calls to `sketched_lasso`.

    Attributes
    ----------
    dictionary : Dictionary
        The unprojected atoms.
    projection : Projection
        Rᵀ, with orthonormal rows.
    sketched : Dictionary
        The projected atoms.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sketch = sd.sketch_dictionary(np.eye(8)[:3], 3, random_state=0)
    >>> sketch.size, round(sketch.energy, 6)
    (3, 1.0)
    """

    dictionary: Dictionary
    projection: Projection
    sketched: Dictionary

    @property
    def size(self) -> int:
        """The number of directions."""
        return self.projection.n_dims

    @property
    def energy(self) -> float:
        """The mean fraction of an atom's squared norm that the sketch captures."""
        atom_norms, sketched_norms = (
            D.atom_cache.get_prepared(D.atoms.dtype).norms for D in (self.dictionary, self.sketched)
        )
        return (
            float(((sketched_norms[atom_norms > 0] / atom_norms[atom_norms > 0]) ** 2).mean())
            if atom_norms.any()
            else 1.0
        )


def sketch_dictionary(
    D: ArrayLike | Dictionary,
    size: int | None = None,
    kind: str = "range",
    random_state: _checks.RandomState = None,
    *,
    signals: ArrayLike | None = None,
    n_threads: int | None = None,
) -> Sketch:
    """Project the atoms of `D` on `size` orthonormal directions.

    Parameters
    ----------
    D : array of shape (n_atoms, n_features), or Dictionary
    size : int, optional
        By default an eighth of the features, but at least 256 and at most half. For "range", it is
        then doubled until the sketch captures 80% of the energy. Atoms with a flat spectrum, such
        as a DCT's, therefore end with all features, and exact codes.
    kind : {"range", "orthogonal", "fast"}
        "range" finds the atoms' principal directions. "orthogonal" and "fast" are data-independent,
        and yield inaccurate codes unless ``refine="certify"``.
    random_state : int or Generator, optional
    signals : array of shape (n_signals, n_features), optional
        Typical signals, whose principal directions "range" then uses. Specify `signals` to sketch a DCT.
    n_threads : int, optional
        All available cores by default.

    Returns
    -------
    Sketch

    References
    ----------
    Halko, Martinsson and Tropp (2011), "Finding structure with randomness".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> D = np.random.default_rng(0).standard_normal((200, 64)).cumsum(axis=1)
    >>> sd.sketch_dictionary(D, 16, random_state=0).energy > 0.9
    True
    """
    dictionary, kind = as_dictionary(D), _checks.check_choice(kind, "kind", KINDS)
    rng, n_threads = _checks.check_random_state(random_state), _checks.check_n_threads(n_threads)
    n_features = dictionary.n_features
    if size is not None and _checks.check_int(size, "size") > n_features:
        raise ValueError(f"size must be at most the number of features, {n_features}, but is {size}")
    training_vectors = _checks.check_real_array(dictionary.atoms, "D")
    if signals is not None:
        if kind != "range":
            raise ValueError(f"signals requires kind='range', not {kind!r}")
        training_vectors = _checks.check_matrix(signals, "signals")
        _checks.check_feature_count(training_vectors, dictionary.atoms.shape)
        _checks.check_finite_rows(training_vectors, "signals")
    if kind != "range":
        projection = random_projection(n_features, size or compute_default_sketch_size(n_features), kind, rng)
    else:
        projection, energy = find_sketch_directions(training_vectors, size, rng, n_threads)
        if energy < _MIN_USEFUL_ENERGY:
            warnings.warn(
                f"this sketch captures {energy:.0%} of the energy, so uncertified codes will be poor; "
                "specify signals= or a larger size",
                stacklevel=2,
            )
    return Sketch(dictionary, projection, Dictionary(projection.apply(dictionary.atoms, n_threads=n_threads)))
