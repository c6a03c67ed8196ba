"""The hierarchical model: a tree of dictionaries, each of which encodes a projection of the signal."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import make_slices
from ..coding.options import get_specified_options
from ..coding.refinement import make_refining_coder, warn_missed_tolerance
from ..problems.encoding import Encoding, join_solver_names
from ..problems.signals import Signals
from .codec import Decoder, preprocess_signals
from .dictionary import Dictionary
from .intercept import check_intercept
from .preprocessing import Preprocessing
from .protocol import ModelKind

_SIGNALS_PER_BLOCK = 16384
"""The number of signals encoded at once, which bounds the memory of the levels' projections."""
_SUPPORTED_OPTIONS = ("screening", "solver", "refine")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hierarchy:
    """A tree of dictionaries, in which a signal may use only the children of its active parent atoms.

    Attributes
    ----------
    levels : sequence of Dictionary
        Each level has a `projection` and `alpha`. Siblings are contiguous: with c children per
        parent, the children of atom j are ``j*c`` to ``j*c + c − 1`` of the next level.
    pixel_atoms : ndarray of shape (n_atoms, n_features)
        All levels concatenated, such that ``x/‖x‖ ≈ codes @ pixel_atoms``.
    preprocessing : Preprocessing
        The steps that `encode` applies before any level.
    intercept : ndarray of shape (n_features,), or None
        In the units of the raw signals. `encode` subtracts it before `preprocessing`, and `decode` adds it
        last. The levels have no intercept of their own.
    n_atoms : int
        The total number of atoms over all levels.

    References
    ----------
    Z. J. Xiang, H. Xu and P. J. Ramadge, "Learning Sparse Representations of High Dimensional Data on
    Large Scale Dictionaries", NIPS 2011.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((200, 12))
    >>> tree = sd.learn_hierarchy(X, (2, 8), (4, 8), (0.3, 0.1), random_state=0, max_steps=3)
    >>> [level.n_atoms for level in tree.levels], tree.pixel_atoms.shape
    ([2, 8], (10, 12))
    """

    kind: ClassVar[ModelKind] = "hierarchy"
    supports_missing_values: ClassVar[bool] = False

    levels: Sequence[Dictionary]
    pixel_atoms: np.ndarray
    preprocessing: Preprocessing = dataclasses.field(default_factory=lambda: Preprocessing(normalize=True))
    intercept: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_branching([level.n_atoms for level in self.levels])
        expected_shape = (self.n_atoms, self.levels[0].pixel_atoms.shape[1])
        if self.pixel_atoms.shape != expected_shape or any(level.alpha is None for level in self.levels):
            raise ValueError(
                f"each of levels must have an alpha, and pixel_atoms must have shape {expected_shape}; "
                f"pixel_atoms has shape {self.pixel_atoms.shape}"
            )
        if any(level.intercept is not None for level in self.levels):
            raise ValueError("levels must have no intercept; specify intercept for the Hierarchy instead")
        for level_index, level in enumerate(self.levels):
            if level.groups is not None or level.group_size is not None or np.iscomplexobj(level.atoms):
                raise ValueError(
                    f"levels must have real atoms, no groups and no group_size, but level {level_index} "
                    f"has {level.describe_atoms()}"
                )
        _checks.check_real_array(self.pixel_atoms, "pixel_atoms")
        object.__setattr__(self, "intercept", check_intercept(self.intercept, expected_shape[1]))

    @property
    def n_atoms(self) -> int:
        """The total number of atoms over all levels."""
        return sum(level.n_atoms for level in self.levels)

    @property
    def level_models(self) -> Sequence[Dictionary]:
        """The dictionaries in `levels`."""
        return self.levels

    def resolve_options(
        self, options: Mapping[str, Any], default_alpha: float | None = None
    ) -> dict[str, Any]:
        """Return the specified `options`. Raise ValueError for any that is not in `_SUPPORTED_OPTIONS`."""
        specified_options = get_specified_options(options)
        if unsupported_names := [
            field_name for field_name in specified_options if field_name not in _SUPPORTED_OPTIONS
        ]:
            raise ValueError(
                f"a hierarchy codes with its own alphas, so "
                f"{', '.join(unsupported_names)} cannot be specified"
            )
        return specified_options

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a copy whose preprocessing is replaced by `preprocessing`."""
        return dataclasses.replace(self, preprocessing=preprocessing)

    def __repr__(self) -> str:
        n_atoms, n_dims = zip(*(level.atoms.shape for level in self.levels), strict=True)
        return f"Hierarchy({n_atoms=}, {n_dims=})"

    def encode(
        self,
        X: ArrayLike,
        n_threads: int | None = None,
        *,
        screening: str = "auto",
        solver: str = "exact",
        refine: str = "certify",
    ) -> Encoding:
        """Subtract the intercept from the raw signals `X`, preprocess them, and encode them at each level.

        Parameters
        ----------
        X : array of shape (n_signals, n_features) or (batch, token, n_features)
            Raw signals. Each token becomes one row of the codes.
        n_threads : int, optional
            All available cores by default.
        screening, solver : str
            As in `lasso`. A screening rule applies among the children that each signal may use.
        refine : {"certify", "refit", "none"}
            As in `sketched_lasso`, on a sketch of each level. Except with "certify", the codes are
            uncertified: `gap` is NaN and `converged` is False.

        Returns
        -------
        Encoding
            The levels' codes, concatenated. `gap` is the largest of the levels' gaps, each over the atoms
            that the signal may use there. `residual_norm` is the norm of the concatenated residuals of the
            levels' projections, each scaled to unit norm.

        Examples
        --------
        >>> import numpy as np, sparsedict as sd
        >>> X = np.random.default_rng(0).standard_normal((200, 12))
        >>> tree = sd.learn_hierarchy(X, (2, 8), (4, 8), (0.3, 0.1), random_state=0, max_steps=3)
        >>> tree.encode(X).codes.shape
        (200, 10)
        """
        encoding = self.encode_without_warning(
            X, n_threads, screening=screening, solver=solver, refine=refine
        )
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
        options = self.resolve_options(options)
        if observed is not None:
            raise ValueError(
                "observed is not supported: a hierarchy codes projections, which need every value; omit it"
            )
        n_threads = _checks.check_n_threads(n_threads)
        signals, mean, norm = preprocess_signals(self, X, None, n_threads, solver_dtype)
        if np.iscomplexobj(signals.rows):
            raise ValueError(
                f"a hierarchy codes real signals only, but X is {signals.rows.dtype}; specify a Dictionary"
            )
        row_slices = make_slices(len(signals), _SIGNALS_PER_BLOCK) or [slice(0, 0)]
        encoding = Encoding.concatenate(
            [
                _concatenate_levels(list(self._encode_levels(signals.rows[row_slice], n_threads, options)))
                for row_slice in row_slices
            ]
        )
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
        >>> X = np.random.default_rng(0).standard_normal((200, 12))
        >>> tree = sd.learn_hierarchy(X, (2, 8), (4, 8), (0.3, 0.1), random_state=0, max_steps=3)
        >>> tree.decode(tree.encode(X)).shape
        (200, 12)
        """
        return self._decoder.decode(encoding)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self)

    @functools.cached_property
    def _is_nested(self) -> bool:
        """Whether each level's projection matrix is a prefix of the last level's projection matrix."""
        projection_matrices = [getattr(level.projection, "matrix", None) for level in self.levels]
        last_matrix = projection_matrices[-1]
        if last_matrix is None or any(level.preprocessing.center for level in self.levels):
            return False
        return all(
            projection_matrix is not None
            and np.array_equal(projection_matrix, last_matrix[: len(projection_matrix)])
            for projection_matrix in projection_matrices
        )

    def _preprocess_levels(self, X: np.ndarray, n_threads: int) -> Iterator[np.ndarray]:
        projection = self.levels[-1].projection
        projected_signals = (
            projection.apply(X, n_threads=n_threads) if projection and self._is_nested else None
        )
        for level in self.levels:
            if projected_signals is None:
                yield level.preprocessing.apply(X, n_threads).signals
            else:
                normalization = Preprocessing(normalize=level.preprocessing.normalize)
                yield normalization.apply(projected_signals[:, : level.n_features], n_threads).signals

    def _encode_levels(self, X: np.ndarray, n_threads: int, options: Mapping[str, Any]) -> Iterator[Encoding]:
        parent_codes = None
        for level, signals in zip(self.levels, self._preprocess_levels(X, n_threads), strict=True):
            encoding = encode_level(level, signals, parent_codes, n_threads, **options)
            parent_codes = encoding.codes
            yield encoding


def encode_level(
    level: Dictionary,
    signals: np.ndarray,
    parents: scipy.sparse.csr_array | None,
    n_threads: int,
    **options: Any,
) -> Encoding:
    """Encode `signals` on the children of the atoms active in `parents`, or on all atoms if it is None."""
    coder = make_refining_coder(alpha=level.alpha, positive=level.positive, **options)
    return coder(Signals(signals, parents=parents), level, n_threads)


def check_branching(n_atoms: Sequence[int]) -> None:
    if len(n_atoms) == 0:
        raise ValueError("n_atoms must have at least one level")
    if any(n_children % n_parents for n_parents, n_children in itertools.pairwise(n_atoms)):
        raise ValueError(
            f"each level's n_atoms must be a multiple of the previous level's, but n_atoms is "
            f"{tuple(n_atoms)}"
        )


def _concatenate_levels(level_encodings: list[Encoding]) -> Encoding:
    def stack_field(field_name: str) -> np.ndarray:
        return np.array([getattr(level, field_name) for level in level_encodings])

    return Encoding(
        scipy.sparse.hstack([level.codes for level in level_encodings], format="csr"),
        np.linalg.norm(stack_field("residual_norm"), axis=0),
        stack_field("converged").min(axis=0),
        stack_field("gap").max(axis=0),
        stack_field("n_screened").sum(axis=0),
        sketch_size=max(level.sketch_size or 0 for level in level_encodings) or None,
        solver=join_solver_names(level.solver for level in level_encodings),
    )
