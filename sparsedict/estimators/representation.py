"""`SparseRepresentationClassifier`: classification by the smallest class-wise reconstruction residual."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import _checks
from .._parallel import make_slices
from .._rows import compute_row_norms
from ..coding.registry import make_coder
from ..models.dictionary import Dictionary
from ..models.preprocessing import Preprocessing
from ..problems.encoding import warn_unconverged
from ..projections import Projection, random_projection
from ._validation import (
    FLOAT_DTYPES,
    densify_atoms,
    iterate_dense_blocks,
    resolve_thread_count,
    validate_inference_signals,
)

_SPARSE_ALPHA = 0.1
"""The alpha for classes that are clusters, such as digits."""
_DENSE_ALPHA = 0.005
"""The alpha for classes that are subspaces, such as faces."""
_N_FOLDS = 4
"""The number of cross-validation folds, which retains three quarters of each class for training."""
_MAX_HELD_OUT_SAMPLES = 300
"""The maximum number of held-out samples, which bounds the cost of selecting alpha by cross-validation."""
_ELEMENTS_PER_BLOCK = 1 << 18
"""The element count of a block of residuals, chosen so that the block fits in the CPU cache."""


class SparseRepresentationClassifier(ClassifierMixin, BaseEstimator):
    """Encode a signal on the training samples, and predict the class with the smallest residual.

    Samples and signals are scaled to unit norm, so predictions are scale-invariant.

    Parameters
    ----------
    alpha : float, optional
        The lasso's penalty. By default `fit` chooses 0.1 or 0.005 by cross-validation.
    projection : int or Projection, optional
        Reduce the dimension first; an int creates a random orthogonal projection to that size.
    random_state : int, optional
        The seed of the projection.
    n_threads : int, optional
        By default all available cores.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`; -1 is all cores.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted.
    alpha_ : float
        The penalty in use.
    dictionary_ : Dictionary
        The training samples, sorted by class.

    References
    ----------
    J. Wright, A. Y. Yang, A. Ganesh, S. S. Sastry and Y. Ma, "Robust Face Recognition via Sparse
    Representation", IEEE Transactions on Pattern Analysis and Machine Intelligence 31(2), 2009.

    Examples
    --------
    >>> import sparsedict as sd
    >>> model = sd.SparseRepresentationClassifier().fit([[1, 0, 0], [1, 1, 0], [0, 0, 1]], ["a", "a", "b"])
    >>> model.predict([[5, 2, 1], [0, 1, 4]]).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        alpha: float | None = None,
        *,
        projection: int | Projection | None = None,
        random_state: _checks.RandomState = None,
        n_threads: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.projection = projection
        self.random_state = random_state
        self.n_threads = n_threads
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store the samples X as atoms, and select alpha by cross-validation if it is not specified.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            The samples.
        y : array of shape (n_samples,)
            The class label of each sample.

        Returns
        -------
        self
        """

        n_threads = resolve_thread_count(self.n_threads, self.n_jobs)
        projection, n_dims = self.projection, 1
        if projection is not None and not isinstance(projection, Projection):
            n_dims = _checks.check_int(projection, "projection")
        samples, labels = validate_data(
            self, X, y, dtype=FLOAT_DTYPES, order="C", accept_sparse="csr", ensure_min_features=n_dims
        )
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if projection is not None and not isinstance(projection, Projection):
            projection = random_projection(samples.shape[1], n_dims, random_state=self.random_state)
        preprocessing = Preprocessing(projection=projection, normalize=True)
        sorted_samples = samples[np.argsort(class_indices, kind="stable")]
        sample_blocks = (
            iterate_dense_blocks(sorted_samples) if projection else [densify_atoms(sorted_samples)]
        )
        atoms = np.vstack([preprocessing.apply(rows, n_threads).signals for rows in sample_blocks])
        self._atom_classes = np.sort(class_indices)
        if self.alpha is None:
            self.alpha_ = _select_alpha(atoms, self._atom_classes, n_threads)
        else:
            self.alpha_ = _checks.check_nonnegative_float(self.alpha, "alpha", positive=True)
        self.dictionary_ = Dictionary(atoms, preprocessing=preprocessing, alpha=self.alpha_)
        return self

    def class_residuals(self, X: ArrayLike) -> np.ndarray:
        """Return the reconstruction error of each sample of X for each class.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The residual norm when only that class's coefficients are retained.
        """

        check_is_fitted(self)
        D = self.dictionary_
        n_threads = resolve_thread_count(self.n_threads, self.n_jobs)
        coder = make_coder(alpha=self.alpha_ if self.alpha is None else self.alpha)
        residual_norms, convergence_masks = [], []
        for rows in iterate_dense_blocks(validate_inference_signals(self, X)):
            _checks.check_finite_rows(rows, "X")
            # The residuals need the preprocessed signals, which `D.encode` does not return.
            signals = D.preprocessing.apply(rows, n_threads).signals
            encoding = coder(signals, D, n_threads)
            residual_norms.append(
                _compute_class_residuals(signals, encoding.codes, D, self._atom_classes, len(self.classes_))
            )
            convergence_masks.append(encoding.converged)
        warn_unconverged(np.concatenate(convergence_masks))
        return np.vstack(residual_norms)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return the score of each sample of X for each class.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
            The negative class residuals; for two classes, the first residual minus the second.
        """

        scores = -self.class_residuals(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the predicted class of each sample of X.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class with the smallest residual.
        """

        class_indices = self.class_residuals(X).argmin(axis=1)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # scikit-learn's check uses 2-D Gaussian blobs, whose classes are not separable after normalization.
        tags.classifier_tags.poor_score = True
        tags.input_tags.sparse = True
        return tags


def _compute_class_residuals(
    signals: np.ndarray, codes: csr_array, D: Dictionary, atom_classes: np.ndarray, n_classes: int
) -> np.ndarray:
    """Return the residual norm of each of `signals` when `codes` are restricted to each class's atoms."""
    residual_norms = np.repeat(compute_row_norms(signals)[:, None], n_classes, axis=1)
    # Atoms are sorted by class, so the coefficients of one (signal, class) pair are contiguous.
    row_offsets = np.repeat(np.arange(len(signals)) * n_classes, np.diff(codes.indptr))
    pair_indices = row_offsets + atom_classes[codes.indices]
    pair_starts = np.flatnonzero(np.diff(pair_indices, prepend=-1))
    pair_codes = csr_array(
        (codes.data, codes.indices, np.append(pair_starts, codes.nnz)), (len(pair_starts), D.n_atoms)
    )
    atoms = D.atom_cache.get_prepared(codes.dtype)
    for block in make_slices(len(pair_starts), max(1, _ELEMENTS_PER_BLOCK // D.n_features)):
        block_pair_indices = pair_indices[pair_starts[block]]
        residual_norms.flat[block_pair_indices] = compute_row_norms(
            atoms.compute_residuals(signals[block_pair_indices // n_classes], pair_codes[block])
        )
    return residual_norms


def _select_alpha(atoms: np.ndarray, class_indices: np.ndarray, n_threads: int) -> float:
    """Return `_SPARSE_ALPHA`, unless `_DENSE_ALPHA` is more accurate on held-out samples by a standard error.

    With one sample per class, cross-validation is impossible and the result is `_DENSE_ALPHA`.
    """
    rng = np.random.default_rng(0)
    # A duplicate of a held-out sample would leak its label. Duplicates have equal random projections.
    fingerprints = np.einsum("ij,j->i", atoms, rng.standard_normal(atoms.shape[1], atoms.dtype))
    unique_indices = np.unique(fingerprints, return_index=True)[1]
    unique_indices = unique_indices[
        np.argsort(class_indices[unique_indices] + rng.random(len(unique_indices)))
    ]
    # Single precision suffices to compare two accuracies. The stored atoms retain the input's precision.
    atoms, class_indices = atoms[unique_indices].astype(np.float32), class_indices[unique_indices]
    # Stratified folds: consecutive samples of a class differ in fold, so every class remains in training.
    fold_indices = np.where(
        np.bincount(class_indices)[class_indices] > 1, np.arange(len(class_indices)) % _N_FOLDS, -1
    )
    correctness_differences: list[int] = []
    for fold_index in np.unique(fold_indices[fold_indices >= 0]):
        test_indices = rng.permutation(np.flatnonzero(fold_indices == fold_index))[
            : _MAX_HELD_OUT_SAMPLES - len(correctness_differences)
        ]
        if len(test_indices) == 0:
            break
        train_indices = np.setdiff1d(np.arange(len(atoms)), test_indices)
        signals, D = atoms[test_indices], Dictionary(atoms[train_indices])
        is_correct = []
        for alpha in (_SPARSE_ALPHA, _DENSE_ALPHA):
            codes = D.encode_without_warning(signals, n_threads, alpha=alpha).codes
            residual_norms = _compute_class_residuals(
                signals, codes, D, class_indices[train_indices], class_indices[-1] + 1
            )
            is_correct.append(residual_norms.argmin(axis=1) == class_indices[test_indices])
        correctness_differences.extend(is_correct[1].astype(int) - is_correct[0])
    is_dense_better = sum(correctness_differences) > np.sqrt(
        np.count_nonzero(correctness_differences)
    )  # McNemar's statistic
    return _DENSE_ALPHA if not correctness_differences or is_dense_better else _SPARSE_ALPHA
