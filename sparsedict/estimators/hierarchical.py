"""`HierarchicalDictionaryLearning`: the transformer that learns a tree of dictionaries."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_readonly
from ..learning.batch_schedule import BatchSchedule, get_typical_batch_size
from ..learning.hierarchy import DEFAULT_MAX_STEPS, get_default_levels, learn_hierarchy
from ..learning.limits import check_level_atom_counts
from ..learning.resampling import count_weighted_signals
from ..models.hierarchy import Hierarchy
from ._transformer import CodingTransformer
from ._validation import check_max_iter, resolve_thread_count, validate_signals


class HierarchicalDictionaryLearning(CodingTransformer):
    """Learn a hierarchy with `learn_hierarchy`, and encode on it.

    Codes describe a signal's direction, not its norm.

    Parameters
    ----------
    n_components : int or sequence of int
        The number of atoms per level, at most 524,288 in total. An int applies to every level of `n_dims`
        or `alphas`, and specifies a single level if both are None.
    n_dims, alphas : sequence, optional
        By default each level gets twice the coordinates of the previous one, and a lower alpha.
    cumulative, projection_kind, max_steps, random_state, fit_intercept, robust
        As in `learn_hierarchy`.
    max_iter : int, optional
        The maximum number of passes over X per level, as in scikit-learn. It replaces `max_steps`, and
        is at most 1,000,000. Learning also stops at that many steps.
    positive_code : bool
        Constrain the codes to be non-negative.
    sparse_output : bool
        Return codes as a csr_array.
    n_threads : int, optional
        By default all available cores.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`; -1 is all cores.

    Attributes
    ----------
    components_ : ndarray of shape (n_atoms, n_features)
        The pixel atoms of all levels. It is read-only, since each level encodes on its own atoms.
    intercept_ : ndarray of shape (n_features,), or None
        The vector that `transform` subtracts, if `fit_intercept` is True.
    hierarchy_ : Hierarchy
        The model that `transform` uses.
    n_iter_ : int
        The largest number of passes over X that any level began.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((200, 12))
    >>> sd.HierarchicalDictionaryLearning((2, 8), max_steps=3, random_state=0).fit_transform(X).shape
    (200, 10)
    """

    def __init__(
        self,
        n_components: Sequence[int] | int = (64, 2048),
        *,
        n_dims: Sequence[int] | None = None,
        alphas: Sequence[float] | None = None,
        cumulative: bool = False,
        max_steps: int = DEFAULT_MAX_STEPS,
        positive_code: bool = False,
        sparse_output: bool = False,
        random_state: _checks.RandomState = None,
        n_threads: int | None = None,
        projection_kind: str = "orthogonal",
        max_iter: int | None = None,
        n_jobs: int | None = None,
        fit_intercept: bool = False,
        robust: bool = True,
    ) -> None:
        self.n_components = n_components
        self.n_dims = n_dims
        self.alphas = alphas
        self.cumulative = cumulative
        self.max_steps = max_steps
        self.positive_code = positive_code
        self.sparse_output = sparse_output
        self.random_state = random_state
        self.n_threads = n_threads
        self.projection_kind = projection_kind
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.fit_intercept = fit_intercept
        self.robust = robust

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the hierarchy from X, one level at a time.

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
        atom_counts = self._get_level_atom_counts()
        signals = validate_signals(self, X, ensure_min_features=len(atom_counts))
        n_signals, n_features = count_weighted_signals(signals.shape[0], sample_weight), signals.shape[1]
        n_dims, alphas = get_default_levels(n_features, len(atom_counts))
        schedules = [
            BatchSchedule(n_atoms, n_signals, get_typical_batch_size(n_atoms)) for n_atoms in atom_counts
        ]
        max_steps = self.max_steps
        if self.max_iter is not None:
            n_passes = check_max_iter(self.max_iter, None if max_steps == DEFAULT_MAX_STEPS else max_steps)
            # The last level has the most atoms, and therefore the largest batches.
            max_steps = schedules[-1].count_steps(n_passes)
        self.hierarchy_ = learn_hierarchy(
            signals,
            atom_counts,
            n_dims if self.n_dims is None else self.n_dims,
            alphas if self.alphas is None else self.alphas,
            self.random_state,
            cumulative=self.cumulative,
            projection_kind=self.projection_kind,
            positive_codes=self.positive_code,
            fit_intercept=self.fit_intercept,
            sample_weight=sample_weight,
            robust=self.robust,
            max_steps=max_steps,
            n_threads=resolve_thread_count(self.n_threads, self.n_jobs),
        )
        self.n_iter_ = max(
            schedule.count_passes(len(level.history["objective"]))
            for schedule, level in zip(schedules, self.hierarchy_.levels, strict=True)
        )
        return self

    def _get_level_atom_counts(self) -> list[int]:
        """Return `n_components` with one entry per level, broadcasting an int to `n_dims` and `alphas`."""
        n_levels = max(np.size(self.n_dims), np.size(self.alphas))  # type: ignore[arg-type]
        is_scalar = np.ndim(self.n_components) == 0
        atom_counts = np.repeat(self.n_components, n_levels).tolist() if is_scalar else self.n_components
        return check_level_atom_counts(atom_counts, "n_components")

    @property
    def components_(self) -> np.ndarray:
        return as_readonly(self._get_model().pixel_atoms)

    def _get_model(self) -> Hierarchy:
        model: Hierarchy = self._get_fitted_attribute("hierarchy_")
        return model
