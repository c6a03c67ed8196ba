"""`SparseLinearClassifier`: an ℓ1-penalized linear classifier, solved exactly or from a sketch."""

import warnings
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.special
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted, column_or_1d, validate_data

from .. import _checks
from .._parallel import limit_blas_threads
from ..coding.options import REFINEMENTS
from ..exceptions import ConvergenceWarning
from ..learning.limits import check_step_count
from ..learning.projections import ORTHOGONAL_KINDS
from ..projections import KINDS
from ..saddle.classifier.columns import compress_if_sparse, make_data_operator
from ..saddle.classifier.newton import LOSSES, BinaryProblem
from ..saddle.classifier.working_sets import fit_from_sketch, fit_problems
from ..saddle.gamma import SIDES
from ..saddle.operators import DatasetOperator, MatrixOperator, is_on_disk, make_sketch_matrix
from ._validation import resolve_thread_count

_MAX_SMALL_PROBLEM_ELEMENTS = 2048
"""Problems up to this size are deduplicated and sorted, so that the result depends neither on the order of
the samples nor on whether a weight replaces repetition, even with a sketch."""
_SMALL_PROBLEM_TOL = 1e-11
"""The tolerance for problems within `_MAX_SMALL_PROBLEM_ELEMENTS`, which are cheap to solve precisely."""


class SparseLinearClassifier(ClassifierMixin, BaseEstimator):
    """Minimize ``Σᵢ cᵢ·loss(yᵢ·(xᵢ·w + b)) + alpha·‖w‖₁ + ½·l2·‖w‖²``, one-vs-rest.

    X may be dense, sparse, or an h5py dataset, which is read in blocks. cᵢ is the product of the sample's
    weight and its class's.

    Parameters
    ----------
    loss : {"squared_hinge", "logistic"}
        The loss of a margin. Only "logistic" has `predict_proba`.
    alpha, l2 : float
        `alpha` is 1/C of liblinear. One of them must be positive.
    fit_intercept : bool
        Whether to fit b, which is not penalized.
    sketch_size : int, optional
        Start from a sketch of this rank. By default there is none, and `sketch`, `side` and `refine` do
        not apply. An orthogonal sketch is capped at the length of the axis that it compresses.
    sketch : str
        A kind of `random_projection`.
    side : {"features", "samples"}
        The axis that the sketch compresses: the paper's problem (5) or (4).
    refine : {"certify", "refit", "none"}
        As in `sketched_lasso`.
    tol : float
        The relative duality gap to reach.
    random_state : int, optional
        The seed of the sketch.
    n_threads : int, optional
        Classes are solved in parallel, by default on all available cores.
    class_weight : dict or "balanced", optional
        A weight for each class. "balanced" gives all classes the same total weight.
    max_iter : int
        The maximum number of working set iterations, at most 1,000,000.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`; -1 is all cores.

    Attributes
    ----------
    coef_ : ndarray of shape (n_classes, n_features)
        The coefficients w. Two classes share one row, which is positive for the second.
    intercept_ : ndarray
        b, for each row of `coef_`.
    classes_ : ndarray
        The labels, sorted.
    n_iter_ : int
        The number of working set iterations.
    gap_ : ndarray
        The relative duality gap of each row of `coef_`, over all features; NaN for an uncertified sketch.
    gamma_ : ndarray
        The ℓ1 penalty that was added in the sketched problem.

    References
    ----------
    L. Zhang, T. Yang, R. Jin and Z.-H. Zhou, "Sparse Learning for Large-scale and High-dimensional Data:
    A Randomized Convex-concave Optimization Approach", ALT 2016.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((200, 30))
    >>> model = sd.SparseLinearClassifier(alpha=80).fit(X, X[:, 3] > 0)
    >>> np.flatnonzero(model.coef_).tolist()
    [3]
    """

    def __init__(
        self,
        loss: str = "squared_hinge",
        alpha: float = 1.0,
        l2: float = 0.0,
        fit_intercept: bool = True,
        sketch_size: int | None = None,
        sketch: str = "gaussian",
        side: str = "features",
        refine: str = "certify",
        random_state: _checks.RandomState = None,
        tol: float = 1e-6,
        n_threads: int | None = None,
        *,
        class_weight: dict[Any, float] | str | None = None,
        max_iter: int = 100,
        n_jobs: int | None = None,
    ) -> None:
        self.loss = loss
        self.alpha = alpha
        self.l2 = l2
        self.fit_intercept = fit_intercept
        self.sketch_size = sketch_size
        self.sketch = sketch
        self.side = side
        self.refine = refine
        self.random_state = random_state
        self.tol = tol
        self.n_threads = n_threads
        self.class_weight = class_weight
        self.max_iter = max_iter
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the classifier to the samples X and labels y.

        Parameters
        ----------
        X : array, sparse matrix or h5py dataset of shape (n_samples, n_features)
            The training samples.
        y : array of shape (n_samples,)
            The class label of each sample.
        sample_weight : array of shape (n_samples,), optional
            Multiplies each sample's loss, so that a weight of 2 is equivalent to repeating the sample.

        Returns
        -------
        self
        """
        for name, valid_choices in (
            ("loss", LOSSES),
            ("sketch", KINDS),
            ("side", SIDES),
            ("refine", REFINEMENTS),
        ):
            _checks.check_choice(getattr(self, name), name, valid_choices)
        alpha = _checks.check_nonnegative_float(self.alpha, "alpha")
        l2 = _checks.check_nonnegative_float(self.l2, "l2")
        if alpha == l2 == 0:
            raise ValueError(
                "alpha=0 and l2=0 leave the problem unregularized; specify a positive value for one"
            )
        tol = _checks.check_nonnegative_float(self.tol, "tol", positive=True)
        max_iter = check_step_count(self.max_iter, "max_iter")
        fit_intercept = _checks.check_bool(self.fit_intercept, "fit_intercept")
        n_threads = resolve_thread_count(self.n_threads, self.n_jobs)
        samples, labels = self._validate_training_data(X, y)
        sample_weights = _check_sample_weight(sample_weight, len(labels))
        solver_tol = tol
        if not is_on_disk(X) and samples.shape[0] * samples.shape[1] <= _MAX_SMALL_PROBLEM_ELEMENTS:
            samples, labels, sample_weights = _merge_duplicate_samples(samples, labels, sample_weights)
            solver_tol = min(tol, _SMALL_PROBLEM_TOL)
        operator = _make_operator(samples)
        sample_weights = self._apply_class_weight(labels, sample_weights)
        self.classes_ = np.unique(labels[sample_weights > 0])
        if len(self.classes_) < 2:
            raise ValueError(
                f"y has only one class with a positive weight, {self.classes_}; at least two are required"
            )
        positive_classes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        with limit_blas_threads():
            problems = [
                BinaryProblem(
                    np.where(labels == label, 1.0, -1.0),
                    sample_weights,
                    self.loss,
                    alpha,
                    l2,
                    fit_intercept,
                    np.zeros(operator.shape[1]),
                )
                for label in positive_classes
            ]
            if self.sketch_size is None:
                self.gap_, self.n_iter_ = fit_problems(problems, operator, solver_tol, max_iter, n_threads)
                self.gamma_ = np.zeros(len(problems))
            else:
                R = self._make_sketch(operator.shape[1] if self.side == "features" else operator.shape[0])
                self.gap_, self.n_iter_, self.gamma_ = fit_from_sketch(
                    problems, operator, R, self.side, self.refine, solver_tol, max_iter, n_threads
                )
        self.coef_ = np.array([problem.coefficients for problem in problems])
        self.intercept_ = np.array([problem.intercept for problem in problems])
        if (self.gap_ > tol).any():
            warnings.warn(
                f"the duality gap is {self.gap_.max():.1e}, above {tol=}; increase {max_iter=} or tol",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _validate_training_data(self, X: Any, y: ArrayLike) -> tuple[Any, np.ndarray]:
        """Return `X` as a float64 array, CSC matrix or dataset, and `y` as a vector of labels."""
        if is_on_disk(X):
            X = self._validate_dataset(X, reset=True)
            labels = column_or_1d(np.asarray(y), warn=True)
            if len(labels) != X.shape[0]:
                raise ValueError(f"X has {X.shape[0]} rows, but y has {len(labels)} labels")
        else:
            X, labels = validate_data(
                self, X, y, accept_sparse="csc", dtype=np.float64, ensure_all_finite=False
            )
        check_classification_targets(labels)
        return X, labels

    def _apply_class_weight(self, labels: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
        """Multiply `sample_weights` in place by the class weight of each sample, and return them."""
        if self.class_weight is not None:
            has_weight = sample_weights > 0
            classes, class_indices = np.unique(labels[has_weight], return_inverse=True)
            class_weights = compute_class_weight(
                self.class_weight,
                classes=classes,
                y=labels[has_weight],
                sample_weight=sample_weights[has_weight],
            )
            class_weights = _checks.check_nonnegative_vector(
                class_weights, "class_weight", len(classes), "class"
            )
            sample_weights[has_weight] *= class_weights[class_indices]
        return sample_weights

    def _make_sketch(self, axis_length: int) -> np.ndarray:
        """Return the random matrix that compresses an axis of `axis_length` entries."""
        sketch_size = _checks.check_int(self.sketch_size, "sketch_size")
        if self.sketch in ORTHOGONAL_KINDS:
            sketch_size = min(sketch_size, axis_length)
        return make_sketch_matrix(axis_length, sketch_size, self.sketch, self.random_state)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the score of each sample of X for each class.

        Parameters
        ----------
        X : array, sparse matrix or h5py dataset of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
            ``X @ coef_.T + intercept_``.
        """

        check_is_fitted(self)
        operator = (
            DatasetOperator(self._validate_dataset(X, reset=False), "X")
            if is_on_disk(X)
            else MatrixOperator(validate_data(self, X, accept_sparse=("csr", "csc"), reset=False))
        )
        scores = operator.matmat(self.coef_.T) + self.intercept_
        return scores[:, 0] if len(self.coef_) == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted class of each sample of X.

        Parameters
        ----------
        X : array, sparse matrix or h5py dataset of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class with the highest score.
        """

        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability of each class for each sample of X.

        Parameters
        ----------
        X : array, sparse matrix or h5py dataset of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Each class's one-vs-rest logistic probability, normalized to sum to one.
        """

        scores = self.decision_function(X)
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        probabilities: np.ndarray = scipy.special.softmax(scipy.special.log_expit(scores), axis=1)
        return probabilities

    def _validate_dataset(self, X: Any, reset: bool) -> Any:
        if len(X.shape) != 2:
            raise ValueError(f"X must be 2-D, but has shape {X.shape}")
        validate_data(self, np.empty((1, X.shape[1])), reset=reset, skip_check_array=True)
        return X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        # scikit-learn's reference accuracy is unattainable for a hyperplane through the origin on uncentered
        # data, and for the unrefined solution of a low-rank sketch.
        is_unrefined = self.sketch_size is not None and self.refine == "none"
        tags.classifier_tags.poor_score = is_unrefined or not self.fit_intercept
        return tags


def _check_sample_weight(sample_weight: ArrayLike | None, n_samples: int) -> np.ndarray:
    """Return `sample_weight` as a new float64 vector, or ones if it is None."""
    if sample_weight is None:
        return np.ones(n_samples)
    sample_weights = _checks.check_nonnegative_vector(sample_weight, "sample_weight", n_samples, "sample")
    if not sample_weights.any():
        raise ValueError("every sample_weight is zero; specify at least one positive weight")
    return sample_weights


def _merge_duplicate_samples(
    X: Any, labels: np.ndarray, sample_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct (sample, label) pairs of positive weight, sorted, with summed weights."""
    has_weight = sample_weights > 0
    rows = (X.toarray() if scipy.sparse.issparse(X) else X)[has_weight]
    classes, class_indices = np.unique(labels[has_weight], return_inverse=True)
    unique_labeled_samples, pair_indices = np.unique(
        np.column_stack([rows, class_indices]), axis=0, return_inverse=True
    )
    return (
        unique_labeled_samples[:, :-1].copy(),
        classes[unique_labeled_samples[:, -1].astype(int)],
        np.bincount(pair_indices, sample_weights[has_weight]),
    )


def _make_operator(X: Any) -> LinearOperator:
    """Return the solver's operator for `X`. Raise ValueError if an in-memory `X` is not finite."""
    if is_on_disk(X):
        return DatasetOperator(X, "X")
    X = compress_if_sparse(X) if isinstance(X, np.ndarray) else X
    assert_all_finite(X, input_name="X")
    return make_data_operator(X)
