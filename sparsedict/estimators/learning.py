"""`DictionaryLearning`: the transformer that learns its dictionary."""

import collections
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from .. import _checks
from ..coding.options import SOLVERS
from ..learning.batch_schedule import BatchSchedule
from ..learning.dictionary import check_batch_size, learn_dictionary
from ..learning.limits import check_atom_count
from ..learning.progress import Progress
from ..learning.resampling import count_weighted_signals
from ..learning.settings import DEFAULT_TOL, LearningSettings, check_code_structure
from ..learning.streaming import StreamingLearner
from ..learning.training_set import TrainingSet
from ..models.dictionary import Dictionary
from ._transformer import DictionaryTransformer
from ._validation import check_max_iter, resolve_thread_count, validate_inference_signals


class DictionaryLearning(DictionaryTransformer):
    """Learn a dictionary with `learn_dictionary`, and encode on it, by default with the same coder.

    `fit` refuses a complex X, as scikit-learn requires. For complex signals, call `learn_dictionary`, and
    pass its result to `SparseCoder`.

    Parameters
    ----------
    n_components : int, optional
        The number of atoms, at most 524,288. By default the number of features.
    alpha, n_nonzero, method, solver, projection, projection_kind, batch_size, max_steps, tol, random_state
        As in `learn_dictionary`.
    fit_intercept, fixed_atoms, robust, groups, group_weights, l1
        As in `learn_dictionary`.
    group_size : int, optional
        As in `learn_dictionary`, but one size for all groups, which `transform` also uses.
    max_iter : int, optional
        The maximum number of passes over X, as in scikit-learn, whereas `max_steps` counts batches. It is
        at most 1,000,000. Learning also stops at that many steps.
    dict_init, positive_code, positive_dict
        The `init`, `positive_codes` and `positive_atoms` of `learn_dictionary`.
    transform_alpha, transform_n_nonzero_coefs
        As in `SparseCoder`.
    allow_nan : bool
        Treat NaN in a dense X as a missing value, instead of raising an error.
    sparse_output : bool
        Return codes as a csr_array.
    n_threads : int, optional
        By default all available cores.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`; -1 is all cores.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The atoms. The array is read-only; assign a new one to change them.
    intercept_ : ndarray of shape (n_features,), or None
        The vector that `transform` subtracts, if `fit_intercept` is True.
    dictionary_ : Dictionary
        The model that `transform` uses.
    n_steps_ : int
        The number of batches processed.
    n_iter_ : int
        The number of passes over X that `fit` began, or of calls to `partial_fit`.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((300, 10))
    >>> model = sd.DictionaryLearning(20, n_nonzero=3, max_iter=5, random_state=0).fit(X)
    >>> int(np.count_nonzero(model.transform(X[:1]))), model.n_iter_
    (3, 5)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float | None = None,
        n_nonzero: int | None = None,
        method: str = "online",
        solver: str = "exact",
        projection: Any = None,
        dict_init: ArrayLike | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float = DEFAULT_TOL,
        positive_code: bool = False,
        positive_dict: bool = False,
        transform_alpha: float | None = None,
        transform_n_nonzero_coefs: int | None = None,
        sparse_output: bool = False,
        random_state: _checks.RandomState = None,
        n_threads: int | None = None,
        projection_kind: str = "orthogonal",
        max_iter: int | None = None,
        allow_nan: bool = False,
        n_jobs: int | None = None,
        fit_intercept: bool = False,
        fixed_atoms: ArrayLike | None = None,
        robust: bool = True,
        groups: ArrayLike | None = None,
        group_weights: ArrayLike | None = None,
        l1: float = 0.0,
        group_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.n_nonzero = n_nonzero
        self.method = method
        self.solver = solver
        self.projection = projection
        self.dict_init = dict_init
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.tol = tol
        self.positive_code = positive_code
        self.positive_dict = positive_dict
        self.transform_alpha = transform_alpha
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.sparse_output = sparse_output
        self.random_state = random_state
        self.n_threads = n_threads
        self.projection_kind = projection_kind
        self.max_iter = max_iter
        self.allow_nan = allow_nan
        self.n_jobs = n_jobs
        self.fit_intercept = fit_intercept
        self.fixed_atoms = fixed_atoms
        self.robust = robust
        self.groups = groups
        self.group_weights = group_weights
        self.l1 = l1
        self.group_size = group_size

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the dictionary from X.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_signals, n_features)
            The training signals.
        y : ignored
            Present for compatibility with scikit-learn's API.
        sample_weight : array of shape (n_signals,), optional
            Non-negative weights, as in `learn_dictionary`.

        Returns
        -------
        self
        """
        signals, observed = self._validate_training_signals(X)
        n_signals = count_weighted_signals(signals.shape[0], sample_weight)
        settings = self._get_learner_settings(signals.shape[1])
        batch_size = check_batch_size(self.batch_size, self.method, n_signals)
        schedule = BatchSchedule(settings["n_atoms"], n_signals, batch_size)
        max_steps = self.max_steps
        if self.max_iter is not None:
            max_steps = schedule.count_steps(check_max_iter(self.max_iter, max_steps))
        latest_progress: collections.deque[Progress] = collections.deque(maxlen=1)
        self.dictionary_ = learn_dictionary(
            signals,
            solver=self.solver,
            projection=self.projection,
            projection_kind=self.projection_kind,
            observed=observed,
            init=self.dict_init,
            sample_weight=sample_weight,
            fixed_atoms=self.fixed_atoms,
            batch_size=self.batch_size,
            max_steps=max_steps,
            tol=self.tol,
            random_state=self.random_state,
            n_threads=resolve_thread_count(self.n_threads, self.n_jobs),
            # partial_fit cannot resume from a state in a sketch's coordinates.
            callback=latest_progress.append if self.solver == "exact" else None,
            **settings,
            **self._get_structure_options(),
        )
        self._reset_stream(latest_progress[0] if latest_progress else None)
        self.n_steps_ = len(self.dictionary_.history["objective"])
        self.n_iter_ = schedule.count_passes(self.n_steps_)
        return self

    def _check_supports_partial_fit(self) -> bool:
        if self.projection is not None or self.method != "online":
            raise AttributeError(
                f"partial_fit requires method='online' and projection=None, but method={self.method!r} and "
                f"projection={self.projection!r}"
            )
        return True

    @available_if(_check_supports_partial_fit)
    def partial_fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Run one online step on X. Batches are weighted by their sizes.

        The method exists only for ``method="online"`` without a projection.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_signals, n_features)
            The training signals.
        y : ignored
            Present for compatibility with scikit-learn's API.
        sample_weight : array of shape (n_signals,), optional
            Non-negative weights, as in `learn_dictionary`.

        Returns
        -------
        self
        """
        _checks.check_choice(self.solver, "solver", SOLVERS)
        if hasattr(self, "n_features_in_"):  # scikit-learn's validation can dominate the step time.
            signals = validate_inference_signals(self, X)
            observed = self._find_observed_mask(signals) if isinstance(signals, np.ndarray) else None
        else:
            signals, observed = self._validate_training_signals(X)
        batch = TrainingSet.from_arrays(signals, observed, resolve_thread_count(self.n_threads, self.n_jobs))
        streaming_learner = getattr(self, "_stream", None) or StreamingLearner(
            self.random_state, self.dict_init
        )
        options = self._get_learner_settings(batch.n_features)
        structure = check_code_structure(options["n_atoms"], **self._get_structure_options())
        settings = LearningSettings(**options, structure=structure)
        self.dictionary_ = streaming_learner.learn_batch(batch, settings, self.fixed_atoms, sample_weight)
        self._stream = streaming_learner
        self.n_steps_ = getattr(self, "n_steps_", 0) + 1
        self.n_iter_ = getattr(self, "n_iter_", 0) + 1
        return self

    def _get_learner_settings(self, n_features: int) -> dict[str, Any]:
        n_atoms = (
            n_features if self.n_components is None else check_atom_count(self.n_components, "n_components")
        )
        return {
            "n_atoms": n_atoms,
            "alpha": self.alpha,
            "n_nonzero": self.n_nonzero,
            "method": self.method,
            "positive_codes": self.positive_code,
            "positive_atoms": self.positive_dict,
            "fit_intercept": self.fit_intercept,
            "robust": self.robust,
        }

    def _get_structure_options(self) -> dict[str, Any]:
        # `transform` needs one size for all groups, since its input differs from the training signals.
        group_size = None if self.group_size is None else _checks.check_int(self.group_size, "group_size")
        return {
            "groups": self.groups,
            "group_weights": self.group_weights,
            "l1": self.l1,
            "group_size": group_size,
        }

    def _reset_stream(self, progress: Progress | None = None) -> None:
        """Make `partial_fit` start from the current atoms and alpha, and from `progress` if specified."""
        self._stream = StreamingLearner(self.random_state)
        self._stream.resume_from(self.dictionary_, progress)

    def _set_atoms(self, atoms: np.ndarray) -> None:
        super()._set_atoms(atoms)
        self._reset_stream()

    def _make_unfitted_dictionary(self, atoms: np.ndarray) -> Dictionary:
        return Dictionary(atoms, alpha=self.alpha, n_nonzero=self.n_nonzero, **self._get_structure_options())
