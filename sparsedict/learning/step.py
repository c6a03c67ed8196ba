"""One learning step: encode a batch, update the atoms, reseed unused or redundant atoms, and average."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .batch_coding import CodeMetrics
from .epoch_batch import EpochBatch
from .learner_options import LearnerOptions
from .progress import Progress
from .reseeding import Batch, Reseeder
from .statistics import compute_batch_statistics
from .updates import add_and_normalize, update_atoms_online, update_atoms_sequentially
from .workers import WorkerPool

_FORGETTING_EXPONENT = 12
"""After n signals, a step multiplies earlier statistics by (n / (n + batch size)) to this power."""
_AVERAGING_EXPONENT = 6
"""The forgetting exponent of the running average of the atoms, which is the result."""
_OVER_RELAXATION = 0.5
"""Full-batch updates are over-relaxed by `1 + _OVER_RELAXATION`, since the codes adapt to the atoms."""


class SkippedSignals(NamedTuple):
    """The signals with a norm of at most `max_skipped_norm`, which the history counts as empty codes."""

    fraction: float = 0.0
    objective: float = 0.0  # the contribution of the skipped signals to the mean objective over all signals


NO_SKIPPED_SIGNALS = SkippedSignals()


def run_step(
    options: LearnerOptions,
    progress: Progress,
    batch: Batch,
    *,
    is_full_batch: bool = False,
    replace_redundant: bool = False,
    replace_unused: bool = True,
    workers: WorkerPool | None = None,
    indices: np.ndarray | None = None,
    skipped_signals: SkippedSignals = NO_SKIPPED_SIGNALS,
) -> Progress:
    """Return the state after one step on `batch`. `indices` identify its signals to `workers`.

    The signals of `batch` are already divided by `progress.unit`, and have the precision of the atoms.
    """
    D = options.prepare_dictionary(progress.latest, progress)
    n_seen, n_fixed = progress.n_seen + len(batch), options.n_fixed
    forgetting_factor = 0 if is_full_batch else (progress.n_seen / n_seen) ** _FORGETTING_EXPONENT
    past_usage = progress.usage * forgetting_factor
    atoms, usage, metrics = _update_atoms(
        options, progress, batch, D, past_usage, is_full_batch, workers, indices
    )
    atoms[:n_fixed] = progress.latest[:n_fixed]

    coded_fraction = 1 - skipped_signals.fraction
    idle_counts = np.where(usage > past_usage, 0, progress.idle + len(batch))
    reseeder = Reseeder(options, progress, batch, metrics)
    should_replace = np.zeros(options.n_atoms, bool)
    if replace_unused and idle_counts.any():
        should_replace |= idle_counts >= (1 if is_full_batch else reseeder.get_idle_limit(coded_fraction))
    # In the OMP warm-up, `usage` does not distinguish unconverged atoms from redundant atoms.
    if replace_redundant and not progress.warm_up_nonzero:
        should_replace |= reseeder.find_redundant_atoms(D, usage, workers)
    n_seen_at_init, n_reseeded = progress.born, 0
    if should_replace.any():
        replaced_indices = reseeder.replace_atoms(atoms, should_replace)
        n_seen_at_init, n_reseeded = n_seen_at_init.copy(), len(replaced_indices)
        usage[replaced_indices], idle_counts[replaced_indices] = 0, 0
        n_seen_at_init[replaced_indices] = n_seen

    averaged_atoms = atoms
    if not is_full_batch:
        averaged_atoms = _average_atoms(progress, atoms, n_seen_at_init, n_seen, options.n_threads)
        averaged_atoms[:n_fixed] = atoms[:n_fixed]
    objective = coded_fraction * options.compute_objective(metrics, progress) + skipped_signals.objective
    history_record = [objective, coded_fraction * metrics.mean_nonzero, n_reseeded]
    return dataclasses.replace(
        progress,
        atoms=averaged_atoms,
        latest=atoms,
        usage=usage,
        idle=idle_counts,
        born=n_seen_at_init,
        n_seen=n_seen,
        records=np.concatenate([progress.records, [history_record]]),
        batch_sizes=np.concatenate([progress.batch_sizes, [len(batch)]]),
    )


def _update_atoms(
    options: LearnerOptions,
    progress: Progress,
    batch: Batch,
    D: Dictionary,
    past_usage: np.ndarray,
    is_full_batch: bool,
    workers: WorkerPool | None,
    indices: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, CodeMetrics]:
    """Encode `batch` on `D`, and return the updated atoms, their usage, and the metrics of the codes."""
    coder, positive, n_threads = options.make_stage_coder(progress), options.positive_atoms, options.n_threads
    if isinstance(batch, EpochBatch):
        return batch.update_atoms(
            coder, D, positive=positive, over_relaxation=_OVER_RELAXATION, n_fixed=options.n_fixed
        )
    if isinstance(batch, Signals):
        coder = coder if workers is None else workers.make_remote_coder(coder, indices)
        if is_full_batch or batch.parents is not None or options.method == "ksvd":
            return update_atoms_sequentially(
                coder,
                batch,
                D,
                past_usage,
                n_threads=n_threads,
                positive=positive,
                update_coefficients=options.method == "ksvd",
                alpha=options.get_scaled_alpha(progress),
                over_relaxation=_OVER_RELAXATION if is_full_batch else 0.0,
                n_fixed=options.n_fixed,
            )
        statistics, metrics = compute_batch_statistics(coder, batch, D, n_threads)
    else:
        statistics, metrics = batch.compute_statistics(coder, D)
    atoms, usage = update_atoms_online(
        statistics, progress.latest, past_usage, positive=positive, n_threads=n_threads
    )
    return atoms, usage, metrics


def _average_atoms(
    progress: Progress, atoms: np.ndarray, n_seen_at_init: np.ndarray, n_seen: int, n_threads: int
) -> np.ndarray:
    """Return each atom's Polyak average since its initialization, weighted toward recent steps."""
    previous_age = np.maximum(progress.n_seen - n_seen_at_init, 0)
    past_fraction = (previous_age / (n_seen - progress.born)) ** _AVERAGING_EXPONENT
    past_weights = past_fraction / (1 - past_fraction)
    return add_and_normalize(atoms, progress.atoms, past_weights, False, n_threads)
