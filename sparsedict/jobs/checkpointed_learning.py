"""Learning a dictionary or a hierarchy from a sample or a reader of rows, with periodic checkpoints."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks
from .._files import ProgressCallback
from ..learning.batch_schedule import BatchSchedule
from ..learning.conditioning import estimate_mean
from ..learning.dictionary import check_batch_size, learn_dictionary, resolve_max_steps
from ..learning.hierarchy import DEFAULT_MAX_STEPS, count_level_steps, get_default_levels, learn_hierarchy
from ..learning.penalty import get_relative_alpha
from ..learning.progress import Progress
from ..learning.projections import make_projections
from ..learning.remote_sample import call_with_signals
from ..learning.settings import DEFAULT_TOL
from ..learning.structure import view_as_complex
from ..learning.training_set import TrainingSet
from ..models.dictionary import Dictionary
from ..models.hierarchy import Hierarchy
from ..projections import Projection, random_projection
from ..storage.checkpoints import load_checkpoint, save_checkpoint
from .input_signals import InputSignals

_MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.05
"""The maximum fraction of the run time spent saving. A slow save increases the checkpoint interval."""
_logger = logging.getLogger("sparsedict")


class PeriodicSaver:
    """Calls a save function at intervals that bound the fraction of the time spent saving."""

    def __init__(self) -> None:
        self._next_save_time = 0.0

    def save_if_due(self, save: Callable[[], None]) -> None:
        """Call `save` if the interval since the previous save has elapsed."""
        if (start_time := time.monotonic()) >= self._next_save_time:
            save()
            interval_seconds = (time.monotonic() - start_time) / _MAX_CHECKPOINT_TIME_FRACTION
            self._next_save_time = start_time + max(_MIN_CHECKPOINT_INTERVAL_SECONDS, interval_seconds)


class Checkpointer:
    """Saves the learner's state to `path` periodically, and reports each step to `progress`.

    Attributes
    ----------
    saved_level_states : list of Progress
        The state that an interrupted run saved for each level; empty if there was none.
    """

    def __init__(self, path: Path, progress: ProgressCallback | None) -> None:
        self.saved_level_states = load_checkpoint(path) if path.exists() else []
        self._path = path
        self._progress = progress
        self._saver = PeriodicSaver()
        self._latest_level_states: Sequence[Progress] = ()

    def save_latest_step(self) -> None:
        """Save the last recorded step, if there is one, whether or not a checkpoint is due."""
        if self._latest_level_states:
            save_checkpoint(self._path, self._latest_level_states)

    def record_step(self, level_states: Sequence[Progress], max_steps: int) -> None:
        """Save `level_states` if a checkpoint is due, and report the step count out of `max_steps`."""
        self._latest_level_states = level_states
        self._saver.save_if_due(lambda: save_checkpoint(self._path, level_states))
        if self._progress:
            step_count = sum(level_progress.step for level_progress in level_states)
            self._progress(step_count, max(max_steps, step_count))


def learn_dictionary_with_checkpoints(
    input_signals: InputSignals,
    n_atoms: int,
    alpha: float | None,
    projection: Projection | int | None,
    rng: np.random.Generator,
    checkpointer: Checkpointer,
    *,
    projection_kind: str = "orthogonal",
    callback: Callable[[Progress], object] | None = None,
    resume: Progress | None = None,
    **options: Any,
) -> Dictionary:
    """Call `learn_dictionary` with `options`, normalizing `input_signals` if `preprocessing.normalize`.

    A saved checkpoint takes precedence over `resume`.
    """
    preprocessing, (row_count, n_features) = input_signals.preprocessing, input_signals.shape
    n_threads, method = _checks.check_n_threads(options.get("n_threads")), options.get("method", "online")

    def load_sample(seed: int) -> TrainingSet:
        return input_signals.load_sample(n_atoms, seed, n_threads, options.get("executor"))

    if projection is not None and input_signals.is_complex:
        raise ValueError("project cannot be used for complex signals; omit project")
    projection = _make_projection(n_features, load_sample, projection, projection_kind, rng)
    intercept = None
    if preprocessing.normalize:
        if _checks.check_bool(options.pop("fit_intercept", False), "fit_intercept"):
            # A model subtracts its intercept before it normalizes the signals.
            robust = _checks.check_bool(options.get("robust", True), "robust")
            intercept = call_with_signals(estimate_mean, load_sample(0), n_atoms, robust=robust)
            intercept = view_as_complex(intercept) if input_signals.is_complex else intercept
        input_signals = input_signals.normalize_signals(intercept, projection, n_threads)
        # Without centering, `alpha` stays None: the learner's default accounts for the dominant mean.
        uses_l1_penalty = not {"n_nonzero", "groups"} & options.keys() and method != "ksvd"
        if alpha is None and preprocessing.center and uses_l1_penalty and not input_signals.is_complex:
            alpha = get_relative_alpha(projection.n_dims if projection else n_features)
    max_steps = resolve_max_steps(
        BatchSchedule(n_atoms, row_count, check_batch_size(options.get("batch_size"), method, row_count)),
        method,
        max_steps=options.get("max_steps"),
        n_epochs=options.get("n_epochs"),
        tol=options.get("tol", DEFAULT_TOL),
    )

    def report_step(learner_state: Progress) -> object:
        checkpointer.record_step([learner_state], max_steps)
        return callback(learner_state) if callback else None

    dictionary = learn_dictionary(
        input_signals.signals,
        n_atoms,
        alpha=alpha,
        projection=projection,
        random_state=rng,
        callback=report_step,
        resume=next(iter(checkpointer.saved_level_states), resume),
        **input_signals.row_options,
        **options,
    )
    _log_signal_counts([dictionary], input_signals)
    return dictionary.replace(
        preprocessing=dataclasses.replace(preprocessing, projection=projection),
        intercept=input_signals.restore_scale(dictionary.intercept if intercept is None else intercept),
    )


def learn_hierarchy_with_checkpoints(
    input_signals: InputSignals,
    atom_counts: Sequence[int],
    alphas: Sequence[float],
    n_dims: Sequence[int],
    rng: np.random.Generator,
    checkpointer: Checkpointer,
    *,
    callback: Callable[[Sequence[Progress]], object] | None = None,
    resume: Sequence[Progress] = (),
    **options: Any,
) -> Hierarchy:
    """Call `learn_hierarchy` with `options`. A saved checkpoint takes precedence over `resume`."""
    if options.get("projection_kind") == "range":
        options.setdefault("cumulative", True)  # Each level includes the high-variance directions.
    row_count, n_features = input_signals.shape
    default_dims, default_alphas = get_default_levels(n_features, len(atom_counts))
    max_steps = sum(
        count_level_steps(
            n_atoms, row_count, options.get("max_steps", DEFAULT_MAX_STEPS), options.get("n_epochs")
        )
        for n_atoms in atom_counts
    )

    def report_step(level_states: Sequence[Progress]) -> object:
        checkpointer.record_step(level_states, max_steps)
        return callback(level_states) if callback else None

    hierarchy = learn_hierarchy(
        input_signals.signals,
        atom_counts,
        n_dims or default_dims,
        alphas or default_alphas,
        rng,
        callback=report_step,
        resume=checkpointer.saved_level_states or resume,
        **input_signals.row_options,
        **options,
    )
    _log_signal_counts(hierarchy.levels, input_signals)
    hierarchy = dataclasses.replace(hierarchy, intercept=input_signals.restore_scale(hierarchy.intercept))
    return hierarchy.with_preprocessing(dataclasses.replace(input_signals.preprocessing, normalize=True))


def _make_projection(
    n_features: int,
    load_sample: Callable[[int], TrainingSet],
    projection: Projection | int | None,
    projection_kind: str,
    rng: np.random.Generator,
) -> Projection | None:
    """Return `projection` as an object. `load_sample` maps a seed to the range finder's signals."""
    if projection is None or isinstance(projection, Projection):
        return projection
    if projection_kind != "range":
        return random_projection(n_features, projection, kind=projection_kind, random_state=rng)
    seed = int(rng.integers(2**62))
    return call_with_signals(make_projections, load_sample(seed), [projection], projection_kind, seed)[0]


def _log_signal_counts(level_models: Sequence[Dictionary], input_signals: InputSignals) -> None:
    """Log the number of signals that each of `level_models` encoded, and the size of `input_signals`."""
    _logger.info(
        "learned from %s signals, drawn from %s %s",
        " and ".join(f"{model.history['n_signals'].sum():,}" for model in level_models),
        f"{input_signals.shape[0]:,}",
        "rows" if input_signals.preprocessing.patch_size is None else "patches",
    )
