"""`SparseCoder`: the transformer that encodes on a fixed dictionary."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_contiguous, view_as_real
from ..learning.conditioning import apply_robust_weights
from ..learning.penalty import estimate_min_alpha, find_alpha_for_sparsity, get_nonzero_limit
from ..learning.training_set import TrainingSet
from ..models.dictionary import Dictionary, as_dictionary
from ..models.intercept import subtract_intercept
from ..problems.signals import Signals
from ._transformer import DictionaryTransformer
from ._validation import densify_atoms, is_complex_input, resolve_thread_count, validate_complex_signals

_MAX_SAMPLE_ELEMENTS = 1 << 21
"""The maximum element count of the sample preprocessed to estimate alpha, which bounds the cost of `fit`."""
_MIN_SAMPLE_ROWS = 64
"""The minimum row count of the sample for estimating alpha. It overrides `_MAX_SAMPLE_ELEMENTS`."""


class SparseCoder(DictionaryTransformer):
    """Encode signals on a fixed dictionary. `fit` is needed only to take alpha or the atoms from data.

    Parameters
    ----------
    dictionary : array of shape (n_atoms, n_features), or Dictionary
        By default the rows passed to `fit`, with missing values set to zero. A `Dictionary` also
        supplies its preprocessing and its coder options. If it is specified, it and X may be complex.
    transform_alpha : float, optional
        Encode by the lasso with this penalty. By default the dictionary's own, or else `fit` estimates it.
    transform_n_nonzero_coefs : int, optional
        Encode by OMP with this many non-zeros per signal instead.
    positive_code : bool
        Constrain the codes to be non-negative.
    nnls : bool
        Encode by non-negative least squares instead, with no penalty.
    sum_to_one : bool
        With `nnls`, constrain each code's coefficients to sum to one, as abundances do.
    allow_nan : bool
        Treat NaN in a dense X as a missing value, instead of raising an error.
    sparse_output : bool
        Return codes as a csr_array.
    n_threads : int, optional
        By default all available cores.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`; -1 is all cores.
    groups : array of int of shape (n_atoms,), optional
        Encode by `group_lasso`, with one label per atom. By default the dictionary's own groups, if any.
    group_weights : array of shape (n_groups,), optional
        The penalty weight of each group of atoms.
    l1 : float, optional
        With groups of atoms, the additional ℓ1 penalty of the sparse group lasso.
    group_size : int or sequence of int, optional
        Encode groups of this many consecutive rows by `joint_lasso`, or with `transform_n_nonzero_coefs` by
        `joint_omp`. By default the dictionary's own `group_size`, if any.

    Attributes
    ----------
    components_ : ndarray of shape (n_atoms, n_features)
        The atoms. The array is read-only; assign a new one to change them.
    dictionary_ : Dictionary
        The model that `transform` uses.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> sd.SparseCoder(np.eye(3), transform_alpha=0.5).transform([[2.0, 0.2, -1.0]]).round(3).tolist()
    [[1.5, 0.0, -0.5]]
    """

    def __init__(
        self,
        dictionary: ArrayLike | Dictionary | None = None,
        *,
        transform_alpha: float | None = None,
        transform_n_nonzero_coefs: int | None = None,
        positive_code: bool = False,
        sparse_output: bool = False,
        n_threads: int | None = None,
        nnls: bool = False,
        sum_to_one: bool = False,
        allow_nan: bool = False,
        n_jobs: int | None = None,
        groups: ArrayLike | None = None,
        group_weights: ArrayLike | None = None,
        l1: float | None = None,
        group_size: ArrayLike | None = None,
    ) -> None:
        self.dictionary = dictionary
        self.transform_alpha = transform_alpha
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.positive_code = positive_code
        self.sparse_output = sparse_output
        self.n_threads = n_threads
        self.nnls = nnls
        self.sum_to_one = sum_to_one
        self.allow_nan = allow_nan
        self.n_jobs = n_jobs
        self.groups = groups
        self.group_weights = group_weights
        self.l1 = l1
        self.group_size = group_size

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Validate the dictionary against X, and estimate alpha if the dictionary has no coder options.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_signals, n_features)
            The training signals.
        y : ignored
            Present for compatibility with scikit-learn's API.

        Returns
        -------
        self
        """
        if self.dictionary is not None and is_complex_input(X):
            signals, observed = validate_complex_signals(self, X, reset=True), None
            if scipy.sparse.issparse(signals):
                signals = densify_atoms(signals)
            real_signals = view_as_real(as_contiguous(signals, _checks.get_working_dtype(signals.dtype)))
        else:
            signals, observed = self._validate_training_signals(X)
            real_signals = signals
        n_threads = resolve_thread_count(self.n_threads, self.n_jobs)
        training_set = TrainingSet.from_arrays(real_signals, observed, n_threads)
        if self.dictionary is None:
            D = Dictionary(densify_atoms(signals) if observed is None else training_set[:].rows)
        else:
            D = as_dictionary(self.dictionary)
        _checks.check_feature_count(signals, D.pixel_atoms.shape, "dictionary")
        if D.alpha is None and D.n_nonzero is None and D.atoms.any():
            D = D.replace(alpha=_estimate_alpha(D, training_set, signals.dtype.kind == "c", n_threads))
        self.dictionary_ = D
        return self

    def _get_model(self) -> Dictionary:
        if self.dictionary is None or "dictionary_" in vars(self):
            return super()._get_model()
        return as_dictionary(self.dictionary)

    def _make_unfitted_dictionary(self, atoms: np.ndarray) -> Dictionary:
        return self.dictionary if isinstance(self.dictionary, Dictionary) else Dictionary(atoms)

    def _get_coder_options(self, model: Dictionary) -> dict[str, Any]:
        structure_options = {
            "groups": self.groups,
            "weights": self.group_weights,
            "l1": self.l1,
            "group_size": self.group_size,
        }
        if self.group_weights is not None and self.groups is None and model.groups is None:
            raise ValueError("group_weights applies to groups of atoms; specify groups")
        specified_options = {name: value for name, value in structure_options.items() if value is not None}
        if _checks.check_bool(self.nnls, "nnls"):
            if self.transform_alpha is not None or self.transform_n_nonzero_coefs is not None:
                raise ValueError(
                    f"nnls=True cannot be combined with transform_alpha={self.transform_alpha} or "
                    f"transform_n_nonzero_coefs={self.transform_n_nonzero_coefs}; leave both at None"
                )
            return {"nnls": True, "sum_to_one": self.sum_to_one} | specified_options
        if self.sum_to_one:
            raise ValueError("sum_to_one=True requires nnls=True")
        return super()._get_coder_options(model) | specified_options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self.dictionary is None
        return tags


def _estimate_alpha(
    D: Dictionary, training_set: TrainingSet, is_complex: bool, n_threads: int
) -> float | None:
    """Return a lasso penalty for `D` from a sample of `training_set`, or None if the sample is all zeros.

    If `is_complex`, the rows of `training_set` have interleaved real and imaginary parts.
    """
    sample_size = max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // training_set.n_features)
    sample = training_set.sample_signals(sample_size, np.random.default_rng(0))
    sample_rows = sample.rows
    if is_complex:
        sample_rows = sample_rows.view(_checks.get_working_dtype(sample_rows.dtype, _checks.COMPLEX64))
    observed = None if D.projection else sample.observed
    signals = D.preprocessing.apply(
        subtract_intercept(sample_rows, D.intercept), n_threads, sample.observed
    ).signals
    if not signals.any():
        return None
    atoms = D.atoms
    if (dtype := np.result_type(signals, atoms)).kind == "c":
        # The real lasso on the atoms d and i·d has about the sparsity of the complex lasso on d.
        atoms = view_as_real(as_contiguous(np.vstack([atoms, 1j * atoms]), dtype))
        signals, observed = view_as_real(as_contiguous(signals, dtype)), None
    weighted_set = apply_robust_weights(TrainingSet(Signals(signals, observed), 1), len(atoms))
    min_alpha = estimate_min_alpha(weighted_set, len(atoms)) * float(np.linalg.norm(atoms, axis=1).mean())
    max_nonzero = get_nonzero_limit(atoms.shape[1])
    return find_alpha_for_sparsity(weighted_set, atoms, max_nonzero, min_alpha, positive=False)
