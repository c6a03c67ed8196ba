"""Online learning from a stream of batches."""

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import limit_blas_threads
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .batch_stream import concatenate_signals
from .conditioning import repeat_signals
from .initialization import make_initial_atoms
from .learner import DictionaryLearner
from .offset import make_offset_atom
from .progress import Progress
from .resampling import check_sample_weight, get_min_unit_weight, resample_indices
from .robust import RobustWeighting
from .seeds import draw_seed
from .settings import LearningSettings, check_fixed_atoms, check_init, check_learning_memory
from .training_set import TrainingSet

_MIN_WINDOW_SIGNALS = 256
"""The minimum sample size for estimating the default alpha, the norm limit and the initial atoms."""
_SIGNALS_BETWEEN_WINDOWS = 4096
"""The number of signals between estimates of the norm limit and the offset, which amortizes their cost.

With `fit_intercept`, the estimates use every signal.
"""
_WARM_UP_SIGNALS_PER_ATOM = 200
"""The warm-up has a fixed length, since a stream has no fixed sample on which to test convergence."""
_STEPS_PER_REDUNDANCY_CHECK = 16
"""Amortizes the nearest-neighbor search, and lets replacement atoms adapt."""


class StreamingLearner:
    """The state of online learning between batches.

    The default alpha, the signal scale and the initial atoms all need a representative sample. The first
    batches are therefore buffered, and learning restarts from the buffer whenever its size has doubled.
    Afterward, the buffer collects windows of signals, from which the mean and the norm limit are updated.
    """

    def __init__(self, random_state: _checks.RandomState, init: ArrayLike | None = None) -> None:
        self.random_state = random_state
        self.init = init
        self.default_alpha: float | None = None
        self.progress: Progress | None = None
        self.is_initialized = False
        self.buffered_batches: list[Signals] = []
        self.n_seen_at_restart = 0
        self.n_seen_at_next_window = 0
        self.center: np.ndarray | None = None
        self.n_seen_for_center = 0
        self.weighting = RobustWeighting()
        self.mean_fraction = 1.0
        self.has_offset_atom = False
        self.unit_weight: float | None = None
        self._learner: DictionaryLearner | None = None
        self._learner_key: tuple[LearningSettings, int, int] | None = None

    def resume_from(self, D: Dictionary, progress: Progress | None) -> None:
        """Continue from the atoms and alpha of `D` and, if it is not None, from the state `progress`."""
        self.init, self.default_alpha = D.atoms, D.alpha
        if progress is not None:
            self.progress, self.is_initialized = progress, True
            self.center, self.has_offset_atom = D.intercept, len(progress.common_part) > 0
            self.n_seen_for_center = 0 if D.intercept is None else progress.n_seen

    def learn_batch(
        self,
        batch: TrainingSet,
        settings: LearningSettings,
        fixed_atoms: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Dictionary:
        """Run one step on `batch`, and return the model."""
        if batch.signals.observed is not None:
            settings.check_supports_missing_values()
        check_learning_memory(settings.n_atoms, batch.n_features, len(batch), batch.dtype)
        fixed_atoms = check_fixed_atoms(fixed_atoms, (settings.n_atoms, batch.n_features), batch.dtype)
        if self.progress is None and self.init is None:
            batch.check_has_nonzero_signals()
        batch = self._resample_batch(batch.assign_groups(settings.structure.group_size), sample_weight)
        n_seen = len(batch) + (self.progress.n_seen if self.progress else 0)
        needs_window = settings.fit_intercept or (settings.robust and n_seen >= self.n_seen_at_next_window)
        with limit_blas_threads():
            if not self.is_initialized:
                self._buffer_batch(batch)
                if self._count_buffered_signals() >= 2 * self.n_seen_at_restart:
                    batch = TrainingSet(concatenate_signals(self.buffered_batches), batch.n_threads)
                    self._restart_learning(batch, settings, fixed_atoms)
            elif needs_window and (window := self._collect_window(batch)) is not None:
                self._update_statistics(window, settings, len(fixed_atoms))
                # The first windows are adjacent, since the initial `center` is estimated from a small sample.
                is_early = n_seen < _SIGNALS_BETWEEN_WINDOWS and self.center is not None
                self.n_seen_at_next_window = n_seen if is_early else n_seen + _SIGNALS_BETWEEN_WINDOWS
            assert self.progress is not None
            batch = batch.subtract_center(self.center).apply_weighting(self.weighting)
            learner = self._get_or_make_learner(batch, settings, len(fixed_atoms) + self.has_offset_atom)
            progress = self.progress
            if progress.is_warming_up and progress.n_seen >= _WARM_UP_SIGNALS_PER_ATOM * learner.n_atoms:
                progress = learner.end_warm_up(progress, batch)
            if len(batch):
                replace_redundant = (progress.step + 1) % _STEPS_PER_REDUNDANCY_CHECK == 0
                self.progress = learner.run_step(progress, batch[:], replace_redundant=replace_redundant)
        D = learner.make_dictionary(self.progress)
        return D.replace(intercept=self.center) if settings.fit_intercept else D

    def _buffer_batch(self, batch: TrainingSet) -> None:
        # Fancy indexing copies, so the caller may reuse its array.
        self.buffered_batches.append(batch[np.arange(len(batch))])

    def _count_buffered_signals(self) -> int:
        return sum(map(len, self.buffered_batches))

    def _collect_window(self, batch: TrainingSet) -> TrainingSet | None:
        """Return the buffered signals and `batch` if they fill a window. Otherwise buffer `batch`."""
        if not self.buffered_batches and len(batch) >= _MIN_WINDOW_SIGNALS:
            return batch
        self._buffer_batch(batch)
        if self._count_buffered_signals() < _MIN_WINDOW_SIGNALS:
            return None
        window_signals, self.buffered_batches = concatenate_signals(self.buffered_batches), []
        return TrainingSet(window_signals, batch.n_threads)

    def _resample_batch(self, batch: TrainingSet, sample_weight: ArrayLike | None) -> TrainingSet:
        """Return `batch` resampled by `sample_weight`, with one repetition of a signal per `unit_weight`.

        `unit_weight` is the mean positive weight of the first batch.
        """
        if sample_weight is None:
            self.unit_weight = self.unit_weight or 1.0
            return batch
        weights = check_sample_weight(sample_weight, len(batch))
        self.unit_weight = self.unit_weight or float(weights[weights > 0].mean())
        phase = np.random.default_rng(self.progress.step if self.progress else 0).random()
        unit_weight = max(self.unit_weight, get_min_unit_weight(weights))
        return repeat_signals(batch, weights / unit_weight, functools.partial(resample_indices, phase=phase))

    def _restart_learning(
        self, sample: TrainingSet, settings: LearningSettings, fixed_atoms: np.ndarray
    ) -> None:
        """Estimate the center, the norm limit, the default alpha and the initial atoms from `sample`."""
        dictionary_shape, seed = (settings.n_atoms, sample.n_features), draw_seed(self.random_state)
        init = None if self.init is None else check_init(self.init, dictionary_shape, None)
        centered_sample = sample.subtract_center(settings.estimate_intercept(sample))
        if not centered_sample.norms.any() and sample.norms.any():  # All buffered signals are equal.
            centered_sample = sample.subtract_center(np.zeros(sample.n_features))
        sample, leading_atoms, init, self.mean_fraction = settings.condition_signals(
            centered_sample, fixed_atoms, init
        )
        atoms = make_initial_atoms(
            sample,
            settings.n_atoms,
            seed,
            init=init,
            fixed_atoms=leading_atoms,
            positive=settings.positive_atoms,
            structure=settings.structure,
        )
        if self.progress is None:  # Retain any alpha from `resume_from`, but not that of an earlier restart.
            settings = self._apply_default_alpha(settings)
        # A stream skips no signals, so it needs no estimate of the minimum norm.
        settings = dataclasses.replace(settings, robust=False)
        learner = settings.make_learner(sample, atoms, len(leading_atoms), has_init=init is not None)
        self.progress = learner.initialize_progress(sample, atoms, seed)
        self.default_alpha, self.center, self.weighting = learner.alpha, sample.center, sample.weighting
        self.has_offset_atom = len(leading_atoms) > len(fixed_atoms)
        self._learner = None
        self.n_seen_at_restart = self.n_seen_for_center = len(sample)
        needs_alpha = settings.alpha is None and settings.n_nonzero is None
        if len(sample) >= max(_MIN_WINDOW_SIGNALS, settings.n_atoms) or (
            init is not None and not needs_alpha
        ):
            self.is_initialized, self.buffered_batches = True, []

    def _update_statistics(self, window: TrainingSet, settings: LearningSettings, n_fixed: int) -> None:
        """Add `window` to the running mean, and estimate the robust weights from it."""
        assert self.progress is not None
        window_center = settings.estimate_intercept(window)
        if window_center is None and (self.has_offset_atom or self.center is not None):
            window_center = self.mean_fraction * settings.estimate_unshrunk_offset(window)
        if window_center is not None:
            self.n_seen_for_center += len(window)
            previous_center = window_center if self.center is None else self.center
            self.center = (
                previous_center + (window_center - previous_center) * len(window) / self.n_seen_for_center
            )
            if self.has_offset_atom and self.center.any():
                atoms = self.progress.latest.copy()
                atoms[n_fixed] = make_offset_atom(self.center, positive_atoms=settings.positive_atoms)
                self.progress = dataclasses.replace(self.progress, latest=atoms)
        window = window.subtract_center(self.center)
        self.weighting = self._apply_default_alpha(settings).weight_signals(window).weighting

    def _apply_default_alpha(self, settings: LearningSettings) -> LearningSettings:
        if settings.alpha is not None or settings.n_nonzero is not None:
            return settings
        return dataclasses.replace(settings, alpha=self.default_alpha)

    def _get_or_make_learner(
        self, batch: TrainingSet, settings: LearningSettings, n_fixed: int
    ) -> DictionaryLearner:
        """Return the learner of the previous step, or a new learner if the arguments have changed."""
        assert self.progress is not None
        learner_key = (settings, n_fixed, batch.n_threads)
        if self._learner is None or learner_key != self._learner_key:
            settings = dataclasses.replace(self._apply_default_alpha(settings), robust=False)
            self._learner = settings.make_learner(batch, self.progress.latest, n_fixed, has_init=True)
            self.default_alpha, self._learner_key = self._learner.alpha, learner_key
        return self._learner
