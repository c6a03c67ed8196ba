"""Validated training signals, and the batches read from them."""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_contiguous, compute_safe_reciprocal
from .._parallel import make_slices, parallel_map
from .._rows import compute_row_norms
from ..models.intercept import subtract_intercept
from ..problems.signals import Signals
from ..projections import Projection
from .robust import RobustWeighting

type Transform = Callable[[TrainingSet], TrainingSet]

MIN_DIVISOR = 1e-300
"""A floor on float64 denominators, which only prevents division by zero."""
_ELEMENTS_PER_BLOCK = 1 << 19
"""Bounds each thread's dense copy of the signals, so that it fits in the CPU cache."""
_NO_WEIGHTING = RobustWeighting()


class TrainingSet:
    """Validated signals, with their masks, parent codes and norms. The rows may be a CSR matrix.

    Indexing returns `Signals` with dense rows, in which missing values are zero. The rows are float32 only
    if the input is float32 or float16, so wider input is never rounded to single precision.

    Selection, centering and scaling return views, which apply in that order whenever rows are read.

    Attributes
    ----------
    norms : ndarray
        The norm of each signal, as it is read.
    center : ndarray or None
        The vector that is subtracted from each signal.
    scales : ndarray or None
        The factor by which each centered signal is multiplied.
    weighting : RobustWeighting
        The robust weights from which `scales` were computed.
    group_labels : ndarray or None
        For a joint coder, one label per signal. Signals with equal labels are encoded together.
    transforms : tuple of callable
        The centering, weighting and projection so far, as picklable functions that apply to other signals.
    """

    def __init__(self, signals: Signals, n_threads: int) -> None:
        self.signals = signals
        self.n_features: int = signals.rows.shape[1]
        self.dtype = _checks.get_working_dtype(signals.rows.dtype)
        self.n_threads = n_threads
        self.center: np.ndarray | None = None
        self.scales: np.ndarray | None = None
        self.weighting = _NO_WEIGHTING
        self.group_labels = signals.group_labels
        self.transforms: tuple[Transform, ...] = ()
        self._source_indices: np.ndarray | None = None
        self._typical_indices: np.ndarray | None = None
        self.norms = self._compute_norms()
        _checks.check_finite_rows(self.norms, "X")

    @classmethod
    def from_arrays(cls, X: Any, observed: ArrayLike | None, n_threads: int) -> Self:
        """Validate the user's signals `X` and mask `observed`, and return them as a training set."""
        if scipy.sparse.issparse(X):
            if X.ndim != 2 or X.shape[1] == 0:
                raise ValueError(f"X must be 2-D with one signal per row, but has shape {X.shape}")
            rows = scipy.sparse.csr_array(X)
            _checks.check_real_array(rows.data, "X")
        else:
            rows = _checks.check_signal_matrix(X, "X")
        observed_mask = None if observed is None else _checks.check_mask(observed, "observed", rows.shape)
        return cls(Signals(rows, observed_mask), n_threads)

    def check_has_nonzero_signals(self) -> None:
        """Raise ValueError if there are no signals, or all are zero."""
        if self.center is not None and not self.norms.any():
            raise ValueError(
                f"X has nothing to learn from: it has {len(self):,} sample(s), all equal to the intercept; "
                "specify fit_intercept=False"
            )
        if not self.norms.any():
            raise ValueError(
                f"X has nothing to learn from: it has {len(self):,} signals, and none of them is non-zero"
            )

    def __len__(self) -> int:
        return int(self.signals.rows.shape[0]) if self._source_indices is None else len(self._source_indices)

    def __getitem__(self, indices: slice | np.ndarray) -> Signals:
        source_indices = self._get_source_indices(indices)
        observed, parents = (
            None if signal_metadata is None else signal_metadata[source_indices]
            for signal_metadata in (self.signals.observed, self.signals.parents)
        )
        rows = self.read_rows(indices)
        return Signals(
            rows if observed is None else np.where(observed, rows, 0),
            observed,
            parents=parents,
            group_labels=None if self.group_labels is None else self.group_labels[indices],
        )

    def read_rows(self, indices: slice | np.ndarray, feature_slice: slice | None = None) -> np.ndarray:
        """Return `feature_slice` (default: all) of the rows at `indices`. Missing values are arbitrary."""
        all_rows: Any = self.signals.rows
        source_indices = self._get_source_indices(indices)
        if feature_slice is not None:
            rows = all_rows[source_indices, feature_slice]
        elif isinstance(source_indices, np.ndarray) and _is_contiguous_array(all_rows):
            # take is faster than fancy indexing, but copies the whole array unless it is C-contiguous.
            rows = all_rows.take(source_indices, axis=0)
        else:
            rows = all_rows[source_indices]
        rows = rows if isinstance(rows, np.ndarray) else rows.toarray()
        if self.center is not None:
            rows = subtract_intercept(rows, self.center[feature_slice or slice(None)])
        rows = as_contiguous(rows, self.dtype)
        return rows if self.scales is None else rows * self.scales[indices, None].astype(self.dtype)

    def select_signals(self, indices: np.ndarray) -> Self:
        """Return a view of the signals at `indices`, which may repeat."""
        view = copy.copy(self)
        view._source_indices = np.asarray(self._get_source_indices(indices))
        view._typical_indices = None
        view.norms = self.norms[indices]
        view.scales = None if self.scales is None else self.scales[indices]
        view.group_labels = None if self.group_labels is None else self.group_labels[indices]
        return view

    def assign_groups(self, group_size: ArrayLike | None) -> Self:
        """Return a view whose consecutive signals form groups of `group_size`, or this set for None."""
        if group_size is None:
            return self
        group_sizes = np.diff(_checks.check_group_size(group_size, len(self)))
        view = copy.copy(self)
        view.group_labels = np.repeat(np.arange(len(group_sizes)), group_sizes)
        return view

    def select_typical_signals(self) -> Self:
        """Return a view of the signals from which `sample_indices` draws."""
        return self.select_signals(self.sample_indices(len(self), np.random.default_rng(0)))

    def subtract_center(self, center: np.ndarray | None) -> Self:
        """Return an unscaled view of the signals minus `center`, or this set if `center` is None."""
        if center is None:
            return self
        view = copy.copy(self)
        view.center = center if self.center is None else self.center + center
        view.scales, view.weighting, view._typical_indices = None, _NO_WEIGHTING, None
        view.norms = view._compute_norms()
        view.transforms = self._append_transform("subtract_center", center)
        return view

    def apply_weighting(self, weighting: RobustWeighting, typical_indices: np.ndarray | None = None) -> Self:
        """Return a view with the robust weights of `weighting`, whose samples use `typical_indices`."""
        view = self._scale_signals(weighting.compute_scales(self.norms))
        view.weighting, view._typical_indices = weighting, typical_indices
        view.transforms = self._append_transform("apply_weighting", weighting)
        return view

    def compute_mean(self, weights: np.ndarray) -> np.ndarray:
        """Return the mean of each feature over its observed values, with one of `weights` per signal."""

        def sum_block(row_slice: slice) -> np.ndarray:
            signals, block_weights = self[row_slice], weights[row_slice]
            weighted_sum = np.einsum("i,ij->j", block_weights, signals.rows)
            if signals.observed is None:
                return np.array([weighted_sum, np.full(self.n_features, block_weights.sum())])
            return np.array([weighted_sum, np.einsum("i,ij->j", block_weights, signals.observed)])

        block_sums = parallel_map(sum_block, self._make_blocks(len(self)), self.n_threads)
        weighted_sum, total_weights = np.sum(block_sums, axis=0)
        return np.asarray(weighted_sum / np.where(total_weights > 0, total_weights, 1))

    def project_signals(self, projection: Projection, indices: np.ndarray | None = None) -> Self:
        """Return a training set of the projections of the signals at `indices`, by default of all."""
        n_signals = len(self) if indices is None else len(indices)
        projected_rows = np.empty((n_signals, projection.n_dims), self.dtype)

        def project_block(row_slice: slice) -> None:
            rows = self[row_slice if indices is None else indices[row_slice]].rows
            projected_rows[row_slice] = projection.apply(rows, n_threads=1)

        parallel_map(project_block, self._make_blocks(n_signals), self.n_threads)
        projected_set = type(self)(Signals(projected_rows), self.n_threads)
        if self.group_labels is not None:
            projected_set.group_labels = self.group_labels[slice(None) if indices is None else indices]
        projected_set.transforms = self._append_transform("project_signals", projection)
        return projected_set

    def normalize_signals(self) -> Self:
        """Return a view of the signals scaled to unit norm."""
        return self._scale_signals(compute_safe_reciprocal(self.norms))

    def sample_indices(self, max_signals: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted indices of up to `max_signals` random signals that are non-zero and typical."""
        indices = np.flatnonzero(self.norms) if self._typical_indices is None else self._typical_indices
        if len(indices) <= max_signals:
            return indices
        return np.sort(rng.choice(indices, max_signals, replace=False))

    def sample_signals(self, max_signals: int, rng: np.random.Generator) -> Signals:
        """Return up to `max_signals` random signals that are non-zero and typical."""
        return self[self.sample_indices(max_signals, rng)]

    def _append_transform(self, method_name: str, argument: object) -> tuple[Transform, ...]:
        return (*self.transforms, operator.methodcaller(method_name, argument))

    def _scale_signals(self, scales: np.ndarray | None) -> Self:
        view = copy.copy(self)
        if scales is not None:
            view.scales = scales if self.scales is None else self.scales * scales
            view.norms = self.norms * scales
        return view

    def _get_source_indices(self, indices: slice | np.ndarray) -> slice | np.ndarray:
        return indices if self._source_indices is None else self._source_indices[indices]

    def _compute_norms(self) -> np.ndarray:
        block_norms = parallel_map(
            lambda row_slice: compute_row_norms(self[row_slice].rows),
            self._make_blocks(len(self)),
            self.n_threads,
        )
        return np.concatenate([np.empty(0), *block_norms])

    def _make_blocks(self, n_signals: int) -> list[slice]:
        return make_slices(n_signals, max(1, _ELEMENTS_PER_BLOCK // self.n_features))


def divide_signals(signals: Signals, divisor: float, min_dtype: np.dtype) -> Signals:
    """Return `signals` divided by `divisor`, in the wider of their dtype and `min_dtype`."""
    rows = signals.rows.astype(np.result_type(signals.rows, min_dtype), copy=False)
    return dataclasses.replace(signals, rows=rows if divisor == 1 else rows / divisor)


def scale_to_unit_peak(rows: np.ndarray) -> np.ndarray:
    """Return a float64 copy of `rows` with a maximum magnitude of 1, whose squares cannot overflow."""
    return rows.astype(np.float64) / max(float(np.abs(rows).max()), MIN_DIVISOR)


def _is_contiguous_array(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) and rows.flags.c_contiguous
