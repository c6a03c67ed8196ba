"""Validation of the learners' arguments, and construction of a `DictionaryLearner` from them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..models.dictionary import Dictionary
from ..models.structure import check_structure
from ..projections import Projection
from .approximate_coding import compute_warm_up_nonzero, should_approximate_codes
from .conditioning import apply_robust_weights, estimate_intercept
from .joint_intercept import is_offset_atom_beneficial, refine_intercept
from .learner import DictionaryLearner
from .offset import (
    Offset,
    add_offset_atom,
    clip_offset,
    estimate_offset,
    make_offset_atom,
    relocate_displaced_atom,
)
from .penalty import estimate_min_alpha, find_alpha_for_sparsity, get_nonzero_limit
from .structure import UNSTRUCTURED_CODES, CodeStructure, view_as_real
from .training_set import TrainingSet

METHODS = ("online", "batch", "ksvd")
DEFAULT_TOL = 5e-3

_ATOMS_ALLOWED_FOR_ANY_DATA = 8192
"""`check_atoms_per_signal` accepts `n_atoms` up to this value for any `n_signals`."""
_MAX_ATOMS_PER_SIGNAL = 10
"""Maximum of `n_atoms / n_signals`. A higher ratio leaves most atoms unused, and indicates a user error."""
_COPIES_OF_ATOMS = 8
"""The number of arrays of the size of the atoms at the peak memory of a step."""
_COPIES_OF_BATCH = 3
"""The number of arrays of the size of the batch at the peak memory of a step."""
_OVERHEAD_ELEMENTS_PER_ROW = 16
"""Accounts for row padding and per-row statistics."""
_KSVD_FEATURES_PER_NONZERO = 10
"""K-SVD's default `n_nonzero` is a tenth of the features, as in scikit-learn."""
_KSVD_ATOMS_PER_NONZERO = 4
"""Bounds K-SVD's default `n_nonzero`, so that codes on a small dictionary are sparse."""
_WARM_UP_NONZERO_RATIO = 2
"""Codes on the initial atoms have about twice as many non-zeros as codes on the learned atoms."""


class ConditionedInput(NamedTuple):
    """The signals and the specified atoms, after the robust weights and the removal of any offset."""

    training_set: TrainingSet
    leading_atoms: np.ndarray  # `fixed_atoms`, followed by any atom that represents the offset
    init: np.ndarray | None
    mean_fraction: float = 1.0  # the `Offset.mean_fraction` of any offset


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearningSettings:
    """The arguments of `learn_dictionary` that define the objective. Construction validates them."""

    n_atoms: int
    alpha: float | None
    n_nonzero: int | None
    method: str
    positive_codes: bool
    positive_atoms: bool
    fit_intercept: bool
    robust: bool
    structure: CodeStructure = UNSTRUCTURED_CODES

    def __post_init__(self) -> None:
        alpha, n_nonzero = self.alpha, self.n_nonzero
        _checks.check_choice(self.method, "method", METHODS)
        for field_name in ("positive_codes", "positive_atoms", "fit_intercept", "robust"):
            vars(self)[field_name] = _checks.check_bool(getattr(self, field_name), field_name)
        if alpha is not None and n_nonzero is not None:
            raise ValueError(f"specify alpha or n_nonzero, not both (got {alpha=} and {n_nonzero=})")
        if alpha is not None:
            vars(self)["alpha"] = _checks.check_nonnegative_float(alpha, "alpha", positive=True)
        if n_nonzero is not None:
            vars(self)["n_nonzero"] = _checks.check_int(n_nonzero, "n_nonzero")
        if self.method == "ksvd" and self.positive_codes:
            raise ValueError(
                "method='ksvd' updates coefficients without a sign constraint, so it cannot be combined with "
                "positive_codes=True; specify method='batch'"
            )
        if not self.structure.is_unstructured:
            self._check_structure_options()

    def _check_structure_options(self) -> None:
        """Raise ValueError for an option that the coder of `structure` does not support."""
        structure, method = self.structure, self.method
        is_omp = self._is_omp
        if structure.is_complex and (self.positive_codes or self.positive_atoms):
            raise ValueError(
                "positive_codes and positive_atoms require a real X, but X is complex; omit them"
            )
        if structure.is_complex and (structure.atom_groups is not None or structure.group_size is not None):
            raise ValueError("learning with groups or group_size requires a real X, but X is complex")
        if structure.atom_groups is not None and (is_omp or method == "ksvd"):
            conflicting_option = f"{method=}" if method == "ksvd" else f"n_nonzero={self.n_nonzero}"
            remedy = "specify method='online' or 'batch'" if method == "ksvd" else "omit n_nonzero"
            raise ValueError(
                f"groups selects the group lasso, and cannot be combined with {conflicting_option}; {remedy}"
            )
        if structure.group_size is not None and method == "ksvd" and not is_omp:
            raise ValueError(
                f"method='ksvd' cannot be combined with both group_size and alpha={self.alpha}; specify "
                "n_nonzero, or method='batch'"
            )

    def check_supports_missing_values(self) -> None:
        """Raise ValueError if the coder of `structure` does not support `observed`."""
        structure = self.structure
        if structure.atom_groups is not None or structure.group_size is not None:
            parameter_name = "group_size" if structure.atom_groups is None else "groups"
            raise ValueError(
                f"observed (missing values) cannot be combined with {parameter_name}; omit {parameter_name}, "
                "or specify complete signals"
            )
        if structure.is_complex and not self._is_omp:
            raise ValueError(
                f"observed (missing values) cannot be combined with a complex X and the lasso "
                f"(alpha={self.alpha}); specify n_nonzero instead of alpha, or complete signals"
            )

    @property
    def _is_omp(self) -> bool:
        return self.n_nonzero is not None or (self.method == "ksvd" and self.alpha is None)

    @property
    def max_empty_code_norm(self) -> float:
        """The norm up to which a signal, or a group of jointly encoded signals, has an empty code."""
        return self.structure.compute_max_empty_code_norm(self.alpha)

    def estimate_intercept(self, training_set: TrainingSet) -> np.ndarray | None:
        """Return the intercept of `training_set`, or None unless `fit_intercept` is True."""
        if not self.fit_intercept:
            return None
        is_nonnegative = self.positive_codes and self.positive_atoms
        return estimate_intercept(
            training_set, self.n_atoms, robust=self.robust, is_nonnegative=is_nonnegative
        )

    def refine_center(self, training_set: TrainingSet, center: np.ndarray) -> np.ndarray:
        """Return the intercept or offset `center` without the mean of any non-negative codes."""
        if not self.positive_codes:
            return center
        return refine_intercept(
            training_set, center, self.n_atoms, positive_atoms=self.positive_atoms, robust=self.robust
        )

    def weight_signals(self, training_set: TrainingSet) -> TrainingSet:
        """Return `training_set` with the robust weights, or unchanged unless `robust` is True."""
        if not self.robust:
            return training_set
        max_group_size = 1 if self.structure.group_size is None else np.max(self.structure.group_size)
        min_norm = self.max_empty_code_norm / math.sqrt(max_group_size)
        return apply_robust_weights(training_set, self.n_atoms, min_norm)

    def condition_signals(
        self,
        training_set: TrainingSet,
        fixed_atoms: np.ndarray,
        init: np.ndarray | None,
        *,
        refine_offset: bool = False,
    ) -> ConditionedInput:
        """Return the weighted signals without their offset, and the atoms from which learning starts.

        With `refine_offset`, the offset passes through `refine_center`, and is not a multiple of the mean.
        Without `refine_offset`, no offset is removed under `positive_atoms`.
        """
        weighted_set = self.weight_signals(training_set)
        weighted_input = ConditionedInput(weighted_set, fixed_atoms, init)
        allows_offset = self.robust and not self.fit_intercept and (refine_offset or not self.positive_atoms)
        offset = estimate_offset(training_set, weighted_set, self.n_atoms) if allows_offset else None
        if offset is not None and self.positive_atoms:
            offset = self._constrain_offset(training_set, offset)
        elif offset is not None and refine_offset:
            offset = offset._replace(vector=self.refine_center(training_set, offset.vector))
        if offset is None:
            return weighted_input
        # An offset atom occupies a group, so the offset must have more energy than an average group explains.
        min_atom_norm = offset.min_atom_norm * math.sqrt(self.structure.atom_group_sizes.mean())
        offset = offset._replace(min_atom_norm=min_atom_norm)
        offset_atom = make_offset_atom(offset.vector, positive_atoms=self.positive_atoms)
        leading_atoms = (
            add_offset_atom(fixed_atoms, offset_atom, self.n_atoms) if offset.needs_atom else fixed_atoms
        )
        centered_set = training_set.subtract_center(offset.vector)
        if leading_atoms is None or centered_set.norms.max() <= self.max_empty_code_norm:
            return weighted_input
        centered_set = self.weight_signals(centered_set)
        if init is not None and len(leading_atoms) > len(fixed_atoms):
            init = relocate_displaced_atom(init, leading_atoms, centered_set, self.structure.atom_groups)
        return ConditionedInput(centered_set, leading_atoms, init, offset.mean_fraction)

    def estimate_unshrunk_offset(self, training_set: TrainingSet) -> np.ndarray:
        """Return the mean or baseline of `training_set`, clipped to one sign with `positive_atoms`."""
        is_nonnegative = self.positive_codes and self.positive_atoms
        center = estimate_intercept(training_set, self.n_atoms, robust=True, is_nonnegative=is_nonnegative)
        return clip_offset(center, positive_codes=self.positive_codes) if self.positive_atoms else center

    def _constrain_offset(self, training_set: TrainingSet, offset: Offset) -> Offset | None:
        """Return the part of `offset` that a non-negative atom represents, or None if it needs no atom."""
        if self.positive_codes:
            offset = offset._replace(vector=self.estimate_unshrunk_offset(training_set), mean_fraction=1.0)
        else:
            offset = offset._replace(vector=clip_offset(offset.vector, positive_codes=False))
        if not offset.needs_atom or not is_offset_atom_beneficial(
            training_set, offset.vector, self.n_atoms, positive_codes=self.positive_codes
        ):
            return None
        refined_vector = self.refine_center(training_set, offset.vector)
        return offset._replace(vector=clip_offset(refined_vector, positive_codes=self.positive_codes))

    def make_learner(
        self, training_set: TrainingSet, initial_atoms: np.ndarray, n_fixed: int, *, has_init: bool
    ) -> DictionaryLearner:
        """Return a learner, with the default alpha or the warm-up's alpha estimated on `initial_atoms`."""
        structure, n_nonzero = self.structure, self.n_nonzero
        n_features = training_set.n_features // (2 if structure.is_complex else 1)
        if self.alpha is None and n_nonzero is None and self.method == "ksvd":
            n_nonzero = max(
                1, min(n_features // _KSVD_FEATURES_PER_NONZERO, self.n_atoms // _KSVD_ATOMS_PER_NONZERO)
            )
        needs_min_alpha = self.alpha is None and (n_nonzero is None or self.robust or not has_init)
        min_alpha = estimate_min_alpha(training_set, self.n_atoms) if needs_min_alpha else 0.0

        def find_alpha(max_nonzero: int) -> float:
            return find_alpha_for_sparsity(
                training_set, initial_atoms, max_nonzero, min_alpha, positive=self.positive_codes
            )

        coder_options: dict[str, float] = {"positive": True} if self.positive_codes else {}
        warm_up_alpha, warm_up_nonzero = 0.0, 0
        is_online_omp = self.method == "online" and n_nonzero is not None and structure.is_unstructured
        approximate_codes = is_online_omp and should_approximate_codes(self.n_atoms, n_features)
        if n_nonzero is None:
            coder_options["alpha"] = self.alpha or _scale_alpha(
                find_alpha(get_nonzero_limit(n_features)), structure
            )
            if structure.atom_groups is not None and not has_init:
                warm_up_alpha = coder_options["alpha"] / structure.alpha_factor + structure.l1
        else:
            coder_options["n_nonzero"] = n_nonzero
            if approximate_codes and not has_init:
                warm_up_nonzero = compute_warm_up_nonzero(n_nonzero)
            # The complex lasso does not support missing values, so it cannot be the warm-up's coder.
            elif not has_init and not (structure.is_complex and training_set.signals.observed is not None):
                sparse_alpha = find_alpha(_WARM_UP_NONZERO_RATIO * n_nonzero)
                # Joint OMP produces fewer distinct supports than OMP, and stalls without a warm-up.
                needs_warm_up = sparse_alpha > min_alpha or structure.group_size is not None
                warm_up_alpha = _scale_alpha(sparse_alpha, structure) if needs_warm_up else 0.0
        return DictionaryLearner(
            self.n_atoms,
            coder_options,
            self.method,
            self.positive_atoms,
            warm_up_alpha=warm_up_alpha,
            warm_up_nonzero=warm_up_nonzero,
            approximate_codes=approximate_codes,
            min_norm=min_alpha if self.robust else 0.0,
            n_fixed=n_fixed,
            n_threads=training_set.n_threads,
            structure=structure,
        )


def check_code_structure(
    n_atoms: int,
    *,
    groups: ArrayLike | None,
    group_weights: ArrayLike | None,
    l1: float,
    group_size: ArrayLike | None,
) -> CodeStructure:
    """Return the validated structure of the codes. `TrainingSet.assign_groups` checks the total size."""
    if groups is not None and group_size is not None:
        raise ValueError("groups cannot be combined with group_size; specify only one")
    atom_groups, validated_group_weights, l1, _ = check_structure(groups, group_weights, l1, None, n_atoms)
    validated_group_size: int | np.ndarray | None = None
    if group_size is not None:
        validated_group_size = (
            _checks.check_int(np.asarray(group_size).item(), "group_size")
            if np.ndim(group_size) == 0
            else _checks.check_integer_vector(group_size, "group_size")
        )
    if atom_groups is None and validated_group_size is None:
        return UNSTRUCTURED_CODES
    return CodeStructure(
        atom_groups=atom_groups,
        group_weights=validated_group_weights,
        l1=l1,
        group_size=validated_group_size,
    )


def check_learning_memory(n_atoms: int, n_features: int, batch_size: int, dtype: np.dtype) -> None:
    """Raise ValueError if a step on `batch_size` signals would not fit in the available memory."""
    n_rows = _COPIES_OF_ATOMS * n_atoms + _COPIES_OF_BATCH * batch_size
    _checks.check_available_memory(
        n_rows * (n_features + _OVERHEAD_ELEMENTS_PER_ROW) * dtype.itemsize,
        f"learning {n_atoms:,} atoms of {n_features:,} features, with {batch_size:,} signals per step,",
    )


def check_atoms_per_signal(n_atoms: int, training_set: TrainingSet) -> None:
    """Raise ValueError if `training_set` has too few signals for `n_atoms` atoms."""
    n_signals = len(training_set)
    max_atoms = max(_ATOMS_ALLOWED_FOR_ANY_DATA, training_set.n_features, _MAX_ATOMS_PER_SIGNAL * n_signals)
    if n_atoms > max_atoms:
        raise ValueError(
            f"n_atoms={n_atoms:,}, but the limit for {n_signals:,} signals is {max_atoms:,} atoms; specify "
            "fewer atoms or more signals"
        )


def check_init(
    init: ArrayLike | Dictionary,
    dictionary_shape: tuple[int, int],
    projection: Projection | None,
    *,
    is_complex: bool = False,
) -> np.ndarray:
    """Return the real view of `init`, which has `dictionary_shape` after any necessary `projection`."""
    atoms = _check_atoms(init, "init", is_complex)
    if projection and atoms.shape[1] == projection.n_features != dictionary_shape[1]:
        atoms = projection.apply(atoms)
    if atoms.shape != dictionary_shape:
        raise ValueError(
            f"init must have shape {dictionary_shape}, with one atom per row, but has shape {atoms.shape}"
        )
    return view_as_real(atoms)


def check_fixed_atoms(
    fixed_atoms: ArrayLike | Dictionary | None,
    dictionary_shape: tuple[int, int],
    dtype: np.dtype,
    *,
    is_complex: bool = False,
) -> np.ndarray:
    """Return the real view of `fixed_atoms` as a matrix of the real `dtype`, which is empty for None."""
    n_atoms, n_features = dictionary_shape
    if fixed_atoms is None:
        return np.empty((0, 2 * n_features if is_complex else n_features), dtype)
    atoms = _check_atoms(fixed_atoms, "fixed_atoms", is_complex)
    if atoms.shape[1] != n_features or len(atoms) > n_atoms:
        raise ValueError(
            f"fixed_atoms must have {n_features} columns and at most {n_atoms=} rows, since n_atoms includes "
            f"the fixed atoms, but has shape {atoms.shape}"
        )
    if not atoms.any(axis=1).all():
        raise ValueError(f"row {atoms.any(axis=1).argmin()} of fixed_atoms is zero; specify non-zero atoms")
    return view_as_real(atoms).astype(dtype)


def _check_atoms(atoms: ArrayLike | Dictionary, name: str, is_complex: bool) -> np.ndarray:
    """Return `atoms` as a finite matrix of a working dtype, which is complex if `is_complex`."""
    atom_matrix = _checks.check_matrix(atoms, name, allow_complex=True)
    if np.iscomplexobj(atom_matrix) and not is_complex:
        raise TypeError(f"{name} is {atom_matrix.dtype.name}, but X is real; convert X to a complex dtype")
    _checks.check_finite_rows(atom_matrix, name)
    min_dtype = np.dtype(np.complex64 if is_complex else np.float32)
    return atom_matrix.astype(_checks.get_working_dtype(atom_matrix.dtype, min_dtype), copy=False)


def _scale_alpha(lasso_alpha: float, structure: CodeStructure) -> float:
    """Return the alpha for the coder of `structure` that corresponds to `lasso_alpha` on the real signals."""
    mean_weight = 1.0 if structure.group_weights is None else float(structure.group_weights.mean())
    return lasso_alpha * structure.alpha_factor / (mean_weight or 1.0)
