"""The flat dictionary model."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..coding.options import complete_options
from ..coding.refinement import make_refining_coder, warn_missed_tolerance
from ..problems.encoding import Encoding
from ..projections import Projection
from ..solvers.prepared import AtomCache
from .codec import Decoder, preprocess_signals
from .intercept import check_intercept
from .preprocessing import Preprocessing
from .protocol import ModelKind
from .structure import SparsityStructure, check_structure


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Dictionary:
    """A dictionary of atoms, with the preprocessing and coding options that it was learned for.

    It stores a read-only copy of the atoms, and caches their norms and Gram matrix, which makes repeated
    small calls faster. Each parameter is also an attribute.

    Parameters
    ----------
    atoms : array of shape (n_atoms, n_features)
        Stored as float32 if passed as float32 or float16, and otherwise as float64. Complex atoms are stored
        as complex64 or complex128.
    preprocessing : Preprocessing, optional
        The steps that `encode`, `encode_file` and the commands apply to signals before coding.
    pixel_atoms : array, optional
        The atoms in the space of the raw signals, such that ``X ≈ codes @ pixel_atoms``. They differ
        from `atoms` only after a projection.
    intercept : array of shape (n_features,), optional
        In the units of the raw signals. `encode` subtracts it before `preprocessing`, and `decode` adds it
        last. Stored as float32 if passed as float32 or float16, and otherwise as float64. It may be complex
        if `atoms` are complex.
    alpha : float, optional
        Makes the lasso with this penalty the default coder.
    n_nonzero : int, optional
        Without `alpha`, makes OMP with this many atoms the default.
    positive : bool
        Makes codes non-negative by default.
    groups : array of int of shape (n_atoms,), optional
        One group label per atom, which makes `group_lasso` the default wherever `alpha` selects the coder.
    group_weights : array of shape (n_groups,), optional
        With `groups`, the default `weights` of `group_lasso`.
    l1 : float
        With `groups`, the default `l1` of `group_lasso`.
    group_size : int, optional
        Makes `joint_lasso` or `joint_omp` on groups of this many consecutive signals the default.
    history : dict of str to ndarray, optional
        Learning statistics, with one entry per step: "objective", "n_nonzero", "n_reseeded" and "n_signals".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> D = sd.Dictionary(np.eye(3), n_nonzero=1)
    >>> D
    Dictionary(3 atoms of 3 features, float64)
    >>> D.decode(D.encode([[1.0, 5.0, 2.0]]))
    array([[0., 5., 0.]])
    """

    kind: ClassVar[ModelKind] = "dictionary"

    atoms: np.ndarray
    preprocessing: Preprocessing
    pixel_atoms: np.ndarray
    intercept: np.ndarray | None
    alpha: float | None
    n_nonzero: int | None
    positive: bool
    groups: np.ndarray | None
    group_weights: np.ndarray | None
    l1: float
    group_size: int | None
    history: dict[str, np.ndarray]

    def __init__(
        self,
        atoms: ArrayLike | AtomCache,
        *,
        preprocessing: Preprocessing | None = None,
        pixel_atoms: ArrayLike | None = None,
        intercept: ArrayLike | None = None,
        alpha: float | None = None,
        n_nonzero: int | None = None,
        positive: bool = False,
        groups: ArrayLike | None = None,
        group_weights: ArrayLike | None = None,
        l1: float = 0.0,
        group_size: int | None = None,
        history: dict[str, np.ndarray] | None = None,
    ) -> None:
        preprocessing = preprocessing or Preprocessing()
        projection = preprocessing.projection
        if isinstance(atoms, AtomCache):  # Reuse the `AtomCache` that a learner built.
            atom_cache = atoms
        else:
            atom_array = _checks.check_matrix(
                atoms.atoms if isinstance(atoms, Dictionary) else atoms, "atoms", allow_complex=True
            )
            atom_cache = AtomCache(atom_array, projection.n_features if projection else None)
        structure = check_structure(groups, group_weights, l1, group_size, len(atom_cache.atoms))
        self.atom_cache: AtomCache
        self._structure: SparsityStructure
        vars(self).update(
            atoms=atom_cache.atoms,
            preprocessing=preprocessing,
            pixel_atoms=_check_pixel_atoms(atom_cache.atoms, pixel_atoms, preprocessing),
            intercept=check_intercept(
                intercept,
                projection.n_features if projection else atom_cache.atoms.shape[1],
                allow_complex=np.iscomplexobj(atom_cache.atoms),
            ),
            alpha=None if alpha is None else _checks.check_nonnegative_float(alpha, "alpha", positive=True),
            n_nonzero=None if n_nonzero is None else _checks.check_int(n_nonzero, "n_nonzero"),
            positive=_checks.check_bool(positive, "positive"),
            history=history or {},
            atom_cache=atom_cache,
            _structure=structure,
            **structure._asdict(),
        )

    @property
    def n_atoms(self) -> int:
        """The number of atoms."""
        return len(self.atoms)

    @property
    def n_features(self) -> int:
        """The length of an atom, after any projection."""
        return self.atoms.shape[1]

    @property
    def projection(self) -> Projection | None:
        """The preprocessing's projection, or None."""
        return self.preprocessing.projection

    @property
    def level_models(self) -> tuple[Self]:
        """A tuple that contains only this dictionary."""
        return (self,)

    @property
    def supports_missing_values(self) -> bool:
        """Whether `encode` accepts `observed`. A projection does not support missing values."""
        return self.projection is None

    def describe_atoms(self) -> str:
        """Return the shape and dtype of the atoms, and their default sparsity, as text."""
        description = f"{self.n_atoms} atoms of {self.n_features} features, {self.atoms.dtype}"
        if self.groups is not None:
            description += f", in {len(np.unique(self.groups))} groups"
        if self.group_size is not None:
            description += f", shared by groups of {self.group_size} signals"
        if self.alpha:
            return f"{description}, for alpha {self.alpha:.4g}"
        return f"{description}, for {self.n_nonzero} non-zeros" if self.n_nonzero else description

    def resolve_options(
        self, options: Mapping[str, Any], default_alpha: float | None = None
    ) -> dict[str, Any]:
        """Return `options`, completed with the dictionary's default coder and its groups."""
        return self._structure.complete_options(complete_options(options, self, default_alpha))

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a copy with `preprocessing`. `alpha` is dropped if the scale of the signals changes."""
        is_same_scale = preprocessing.normalize == self.preprocessing.normalize
        return self.replace(preprocessing=preprocessing, alpha=self.alpha if is_same_scale else None)

    def encode(
        self, X: ArrayLike, n_threads: int | None = None, *, observed: ArrayLike | None = None, **options: Any
    ) -> Encoding:
        """Encode the raw signals `X` with the model's intercept, preprocessing and default coder.

        Parameters
        ----------
        X : array of shape (n_signals, n_features) or (batch, token, n_features)
            Raw signals, real or complex. Each token becomes one row of the codes. Patches are rows, as
            `extract_patches` returns them.
        n_threads : int, optional
            All available cores by default.
        observed : bool array shaped like X or like one signal, optional
            False where a value is missing. X may contain any value, including NaN, at these positions.
        **options
            The coding options of `encode_file`, such as ``alpha=``, ``n_nonzero=`` or ``groups=``. Bounds may
            have one value per signal. Penalties and bounds refer to the signals after preprocessing. With
            ``refine="none"`` or ``"refit"``, the codes are uncertified, as in `sketched_lasso`: `gap` is NaN
            and `converged` is False.

        Returns
        -------
        Encoding
            With the `mean` and `norm` that preprocessing removed, which `decode` restores.

        Examples
        --------
        >>> import numpy as np, sparsedict as sd
        >>> D = sd.Dictionary(np.eye(2), alpha=0.1, preprocessing=sd.Preprocessing(normalize=True))
        >>> D.encode([[30.0, 40.0]]).codes.toarray().round(2)
        array([[0.5, 0.7]])
        """
        encoding = self.encode_without_warning(X, n_threads, observed=observed, **options)
        warn_missed_tolerance(encoding)
        return encoding

    def encode_without_warning(
        self,
        X: ArrayLike,
        n_threads: int | None = None,
        /,
        *,
        observed: ArrayLike | None = None,
        solver_dtype: np.dtype | None = None,
        **options: Any,
    ) -> Encoding:
        """Encode `X` without a convergence warning, rounding the preprocessed signals to `solver_dtype`."""
        coder = make_refining_coder(**self.resolve_options(options))
        signals, mean, norm = preprocess_signals(self, X, observed, n_threads, solver_dtype)
        encoding = coder(signals, self, _checks.check_n_threads(n_threads))
        if mean is None and norm is None:
            return encoding
        return dataclasses.replace(encoding, mean=mean, norm=norm)

    def decode(self, encoding: Encoding) -> np.ndarray:
        """Reconstruct the signals of `encoding`, in their original units.

        Parameters
        ----------
        encoding : Encoding
            From `encode`.

        Returns
        -------
        ndarray of shape (n_signals, n_features)

        Examples
        --------
        >>> import numpy as np, sparsedict as sd
        >>> D = sd.Dictionary(np.eye(2), alpha=0.1, preprocessing=sd.Preprocessing(normalize=True))
        >>> D.decode(D.encode([[30.0, 40.0]])).round(1)
        array([[25., 35.]])
        """
        return self._decoder.decode(encoding)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the attributes in `changes` replaced.

        Parameters
        ----------
        **changes
            Arguments of `Dictionary`.

        Returns
        -------
        Dictionary

        Examples
        --------
        >>> import numpy as np, sparsedict as sd
        >>> sd.Dictionary(np.eye(2), alpha=0.1).replace(alpha=0.5).alpha
        0.5
        """
        return type(self)(**(self.__getstate__() | changes))

    def __repr__(self) -> str:
        return f"Dictionary({self.n_atoms} atoms of {self.n_features} features, {self.atoms.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.atoms, dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        field_values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return field_values if self.pixel_atoms is not self.atoms else field_values | {"pixel_atoms": None}

    def __setstate__(self, field_values: dict[str, Any]) -> None:
        Dictionary.__init__(self, **field_values)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self)


def as_dictionary(D: ArrayLike | Dictionary) -> Dictionary:
    return D if isinstance(D, Dictionary) else Dictionary(D)


def _check_pixel_atoms(
    atoms: np.ndarray, specified_atoms: ArrayLike | None, preprocessing: Preprocessing
) -> np.ndarray:
    projection = preprocessing.projection
    if projection and projection.n_dims != atoms.shape[1]:
        raise ValueError(
            f"atoms have {atoms.shape[1]} features but the projection has n_dims = {projection.n_dims}"
        )
    expected_shape = (len(atoms), projection.n_features if projection else atoms.shape[1])
    if (
        preprocessing.patch_shape
        and math.prod(preprocessing.patch_shape) * preprocessing.channels != expected_shape[1]
    ):
        raise ValueError(
            f"{expected_shape[1]} features are not a patch of size {preprocessing.patch_size} with "
            f"{preprocessing.channels} channel(s)"
        )
    if specified_atoms is None:
        return projection.adjoint(atoms) if projection else atoms
    pixel_atoms = _checks.check_matrix(
        specified_atoms, "pixel_atoms", allow_complex=np.iscomplexobj(atoms)
    ).astype(atoms.dtype)
    if pixel_atoms.shape != expected_shape:
        raise ValueError(f"pixel_atoms must have shape {expected_shape}, but has {pixel_atoms.shape}")
    _checks.check_finite_rows(pixel_atoms, "pixel_atoms")
    return pixel_atoms
