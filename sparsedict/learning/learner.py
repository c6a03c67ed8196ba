"""The learning loop, which draws batches, runs steps, and checks for convergence."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from .._checks import is_stop_request
from .._parallel import limit_blas_threads
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .approximate_coding import MAX_WARM_UP_SIGNALS_PER_ATOM
from .atom_grouping import sort_atoms_into_groups
from .batch_coding import BatchCoder, CodeMetrics
from .batch_reading import BatchReader, read_scaled_signals
from .batch_stream import TrainingStream
from .epoch_batch import EpochBatch
from .learner_options import LearnerOptions
from .progress import Progress
from .remote_sample import call_with_signals
from .reseeding import Batch
from .seeds import RandomStream, make_rng
from .step import NO_SKIPPED_SIGNALS, SkippedSignals, run_step
from .stopping import StoppingRule
from .structure import compute_group_norms, find_group_boundary, shuffle_groups
from .training_set import TrainingSet, divide_signals
from .workers import WorkerPool, make_worker_pool

type Callback = Callable[[Progress], object]

_MAX_REDUNDANCY_STEP_FRACTION = 0.75
"""Redundant atoms are replaced only in this fraction of `max_steps`, so that new atoms can adapt."""
_SCALE_SAMPLE_SIZE = 4096
"""The number of signals whose median norm sets `Progress.unit`."""
_MIN_GROUPING_SIGNALS = 4096
"""The minimum sample from whose codes the co-activation of atoms is estimated."""
_GROUPING_SIGNALS_PER_ATOM = 4
"""The size of the co-activation sample per atom of a large dictionary."""
_MAX_PASSES_PER_EPOCH = 4
"""The maximum number of passes over the non-skipped signals per epoch.

Unless this bound applies, an epoch encodes `n_signals` signals.
"""
_WARM_UP_TOL = 0.01
"""The warm-up's tolerance, which exceeds the default `tol` since the final stage refines the atoms."""
_MAX_WARM_UP_STEP_FRACTION = 0.8
"""The maximum fraction of `max_steps` for the warm-up. The remainder is reserved for the final stage."""


class DictionaryLearner(LearnerOptions):
    """The operations of a learning run with fixed options. All mutable state is in a `Progress`."""

    def initialize_progress(self, training_set: TrainingSet, atoms: np.ndarray, seed: int) -> Progress:
        """Return the state before the first step, with the real views `atoms` of the initial atoms."""
        norms = training_set.norms[
            training_set.sample_indices(_SCALE_SAMPLE_SIZE, np.random.default_rng(seed))
        ]
        atoms = self.structure.view_atoms(atoms)
        return Progress(
            atoms=atoms,
            latest=atoms,
            seed=seed,
            # Dividing by a power of two adds no rounding error.
            unit=float(2.0 ** np.round(np.log2(np.median(norms)))) if norms.any() else 1.0,
            usage=np.zeros(self.n_atoms),
            idle=np.zeros(self.n_atoms, np.int64),
            born=np.zeros(self.n_atoms, np.int64),
            warm_up_alpha=self.warm_up_alpha,
            warm_up_nonzero=self.warm_up_nonzero,
        )

    def run_steps(
        self,
        training_set: TrainingSet,
        progress: Progress,
        batch_size: int | None,
        max_steps: int,
        tol: float,
        callback: Callback | None,
    ) -> Progress:
        """Run steps on shuffled batches until convergence or `max_steps`. Batches grow by default."""
        with limit_blas_threads(), contextlib.ExitStack() as exit_stack:
            loop = _LearningLoop(self, training_set, progress, batch_size, tol, exit_stack)
            return loop.run_steps(progress, max_steps, callback)

    def run_step(self, progress: Progress, signals: Signals, *, replace_redundant: bool = False) -> Progress:
        """Return the state after one online step on `signals`, which are in their original units."""
        progress = progress.promote_dtype(signals.rows.dtype)
        signals = divide_signals(signals, progress.unit, progress.latest.real.dtype)
        return run_step(self, progress, signals, replace_redundant=replace_redundant)

    def end_warm_up(self, progress: Progress, training_set: TrainingSet) -> Progress:
        """Return `progress` at the start of the final stage, with its atoms sorted into any atom groups."""
        if self.structure.atom_groups is None:
            return progress.end_warm_up()
        sample_size = max(_MIN_GROUPING_SIGNALS, _GROUPING_SIGNALS_PER_ATOM * self.n_atoms)
        coder = self.make_stage_coder(progress)
        codes = call_with_signals(_encode_sample, training_set, coder, progress, sample_size)
        permutation = sort_atoms_into_groups(codes, self.structure.atom_groups, self.n_fixed)
        return dataclasses.replace(
            progress.end_warm_up(),
            atoms=progress.atoms[permutation],
            latest=progress.latest[permutation],
            usage=progress.usage[permutation],
            idle=progress.idle[permutation],
            born=progress.born[permutation],
        )

    def make_dictionary(self, progress: Progress) -> Dictionary:
        """Return the atoms and history of `progress` as a model with this learner's coder options."""
        group_size = self.structure.group_size
        return Dictionary(
            progress.atoms,
            alpha=self.alpha,
            n_nonzero=self.coder_options.get("n_nonzero"),
            positive=self.positive_codes,
            groups=self.structure.atom_groups,
            group_weights=self.structure.group_weights,
            l1=self.structure.l1,
            group_size=group_size if isinstance(group_size, int) else None,
            history=progress.history,
        )


class _LearningLoop:
    """The signal order, stopping rule, workers and stream of one call of `DictionaryLearner.run_steps`."""

    def __init__(
        self,
        options: DictionaryLearner,
        training_set: TrainingSet,
        progress: Progress,
        batch_size: int | None,
        tol: float,
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self.options, self.training_set, self.batch_size, self.tol = options, training_set, batch_size, tol
        source = options.source
        group_labels = None
        if options.structure.group_size is not None:
            group_labels = training_set.group_labels if source is None else source.sample_group_labels
        shuffled_indices, self.skipped_signals = self._shuffle_signals(group_labels, progress.seed)
        n_streamed_signals = 0 if source is None else len(source)
        needs_evaluation = bool(tol or options.warm_up_alpha or options.warm_up_nonzero or n_streamed_signals)
        self.stopping_rule = stopping_rule = StoppingRule(
            training_set.norms,
            shuffled_indices,
            options.n_atoms,
            batch_size,
            needs_evaluation,
            n_streamed_signals,
        )
        training_labels = None
        if group_labels is not None:
            _align_held_out_signals(stopping_rule, shuffled_indices, group_labels)
            training_labels = group_labels[stopping_rule.training_indices]
        self.read_signals = functools.partial(
            read_scaled_signals, training_set, divisor=progress.unit, min_dtype=progress.latest.real.dtype
        )
        self.batch_reader = BatchReader(
            self.read_signals, stopping_rule.training_indices, training_labels, training_set.n_features
        )
        epoch_fraction = min(1, _MAX_PASSES_PER_EPOCH * (1 - self.skipped_signals.fraction))
        n_signals = n_streamed_signals or len(training_set)
        self.min_signal_count = round(options.n_epochs * epoch_fraction * n_signals)
        self.full_batch: tuple[Signals, np.ndarray] | None = None
        if stopping_rule.is_full_batch:
            indices = np.sort(shuffled_indices) if group_labels is None else shuffled_indices
            self.full_batch = self.read_signals(indices), indices
        self.workers: WorkerPool | None = None
        if options.executor is not None:
            self.workers = make_worker_pool(
                options.executor,
                options.n_task_threads,
                self.read_signals,
                stopping_rule.evaluation_indices if n_streamed_signals else shuffled_indices,
                stopping_rule.schedule.get_batch_size(0),
            )
            exit_stack.callback(self.workers.close)
        self.stream: TrainingStream | None = None
        if source is not None:
            self.stream = TrainingStream(
                source, training_set, stopping_rule, progress, options.max_skipped_norm, self.workers
            )

    def run_steps(self, progress: Progress, max_steps: int, callback: Callback | None) -> Progress:
        """Return the state after convergence, `max_steps` steps, or a stop request from `callback`."""
        stopping_rule = self.stopping_rule
        progress = progress.promote_dtype(self.training_set.dtype)
        has_converged = self._has_converged(progress)
        while True:
            has_completed_epochs = progress.n_seen >= self.min_signal_count and (
                self.stream is None or self.stream.n_completed_epochs >= self.options.n_epochs
            )
            if has_completed_epochs and progress.step >= max_steps:
                break
            if progress.is_warming_up:
                if has_converged or self._is_warm_up_at_limit(progress, max_steps):
                    progress, has_converged = self.options.end_warm_up(progress, self.training_set), False
            elif has_completed_epochs and (has_converged or self._is_final_stage_at_limit(progress)):
                break
            progress, batch, indices = self._draw_batch(progress)
            is_full_batch = stopping_rule.is_full_batch or isinstance(batch, EpochBatch)
            # Reseed immediately after a convergence check, so new atoms train for a full interval.
            follows_check = len(progress.checks) > 0 and progress.checks[-1, 0] == progress.step
            allows_redundancy_check = progress.step <= _MAX_REDUNDANCY_STEP_FRACTION * max_steps
            progress = run_step(
                self.options,
                progress,
                batch,
                is_full_batch=is_full_batch,
                replace_redundant=follows_check and allows_redundancy_check,
                replace_unused=progress.step + 1 < max_steps,
                workers=self.workers,
                indices=self._get_worker_indices(indices),
                skipped_signals=self.skipped_signals,
            )
            if stopping_rule.is_check_due(progress):
                progress = self._record_check(progress)
                has_converged = self._has_converged(progress)
            if callback and is_stop_request(callback(progress)):
                break
        return progress

    def _shuffle_signals(
        self, group_labels: np.ndarray | None, seed: int
    ) -> tuple[np.ndarray, SkippedSignals]:
        """Return the shuffled indices of the signals that affect the atoms, and the `SkippedSignals`."""
        norms, rng = self.training_set.norms, make_rng(seed, RandomStream.SHUFFLE)
        shuffled_indices = (
            rng.permutation(len(norms)) if group_labels is None else shuffle_groups(group_labels, rng)
        )
        is_skipped = compute_group_norms(norms, group_labels) <= self.options.max_skipped_norm
        if is_skipped.all() or not is_skipped.any():
            return shuffled_indices, NO_SKIPPED_SIGNALS
        objective = 0.5 * float((norms[is_skipped] ** 2).sum()) / len(norms)
        skipped_signals = SkippedSignals(float(is_skipped.mean()), objective)
        return shuffled_indices[~is_skipped[shuffled_indices]], skipped_signals

    def _has_converged(self, progress: Progress) -> bool:
        """Return whether the checks of `progress` meet the tolerance of its stage."""
        return self.stopping_rule.has_converged(
            progress, _WARM_UP_TOL if progress.is_warming_up else self.tol
        )

    def _is_warm_up_at_limit(self, progress: Progress, max_steps: int) -> bool:
        max_signals = (
            MAX_WARM_UP_SIGNALS_PER_ATOM * self.options.n_atoms if progress.warm_up_nonzero else np.inf
        )
        return progress.step + 1 > _MAX_WARM_UP_STEP_FRACTION * max_steps or progress.n_seen >= max_signals

    def _is_final_stage_at_limit(self, progress: Progress) -> bool:
        # OMP after a lasso warm-up starts close to its optimum. Other final stages run until convergence.
        options = self.options
        has_length_limit = self.tol > 0 and not options.warm_up_nonzero and options.alpha is None
        return has_length_limit and self.stopping_rule.is_final_stage_complete(progress)

    def _draw_batch(self, progress: Progress) -> tuple[Progress, Batch, np.ndarray | None]:
        """Return the updated state, the next scaled batch, and its indices unless it is streamed."""
        if self.full_batch is not None:
            return progress, *self.full_batch
        batch_size = self.stopping_rule.schedule.get_batch_size(progress.n_seen)
        if self.stream is None:
            return progress, *self.batch_reader.read_batch(progress.n_seen, batch_size)
        batch_size = self.batch_size or self.stream.source.limit_batch_size(batch_size, self.options.n_atoms)
        batch = self.stream.read_batch(batch_size)
        return dataclasses.replace(progress, stream_position=self.stream.position), batch, None

    def _get_worker_indices(self, indices: np.ndarray | None) -> np.ndarray | None:
        """Return `indices`, or None for signal groups, which the shards stored on the workers would split."""
        return indices if self.options.structure.group_size is None else None

    def _record_check(self, progress: Progress) -> Progress:
        """Return `progress` with a check of the held-out objective, or else of the last batch's objective."""
        if self.stopping_rule.is_full_batch or not (self.tol or progress.is_warming_up or self.stream):
            skipped_fraction, skipped_objective = self.skipped_signals
            return progress.append_check((progress.objective - skipped_objective) / (1 - skipped_fraction))
        coder, D = (
            self.options.make_stage_coder(progress),
            self.options.prepare_dictionary(progress.atoms, progress),
        )
        if self.stream is not None:
            metrics, explained_variance = self.stream.evaluate_held_out(coder, D)
        else:
            indices = self.stopping_rule.evaluation_indices
            if self.workers is not None:
                coder = self.workers.make_remote_coder(coder, self._get_worker_indices(indices))
            signals = self.read_signals(indices)
            metrics = CodeMetrics.from_encoding(coder(signals, D, self.options.n_threads), signals, D)
            explained_variance = metrics.compute_explained_variance(signals)
        progress = dataclasses.replace(progress, explained_variance=explained_variance)
        return progress.append_check(self.options.compute_objective(metrics, progress))


def _encode_sample(
    training_set: TrainingSet, coder: BatchCoder, progress: Progress, sample_size: int
) -> csr_array:
    """Return the codes on `progress.atoms` of up to `sample_size` random signals."""
    indices = training_set.sample_indices(sample_size, np.random.default_rng(progress.seed))
    signals = read_scaled_signals(training_set, indices, progress.unit, progress.atoms.real.dtype)
    return coder(signals, Dictionary(progress.atoms), training_set.n_threads).codes


def _align_held_out_signals(
    stopping_rule: StoppingRule, shuffled_indices: np.ndarray, group_labels: np.ndarray
) -> None:
    """Move the split of `stopping_rule` between training and held-out signals to a group boundary."""
    n_training = find_group_boundary(group_labels[shuffled_indices], len(stopping_rule.training_indices))
    stopping_rule.training_indices = shuffled_indices[:n_training]
    has_held_out_signals = n_training < len(shuffled_indices)
    stopping_rule.evaluation_indices = shuffled_indices[n_training if has_held_out_signals else 0 :]
