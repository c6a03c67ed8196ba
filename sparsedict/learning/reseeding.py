"""Replacement of unused and redundant atoms by signals that the dictionary represents poorly."""

from typing import NamedTuple

import numpy as np

from .._rows import compute_row_norms
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .approximate_coding import MIN_AGE_PER_ATOM
from .batch_coding import CodeMetrics
from .batch_schedule import MAX_BATCH_SIZE, MIN_BATCH_SIZE
from .epoch_batch import EpochBatch
from .history import HISTORY_KEYS
from .initialization import (
    MIN_GROUP_CANDIDATES,
    TYPICAL_COMPONENT_COUNT,
    fit_group_subspaces,
    make_unit_atoms,
    sample_signals_for_atoms,
)
from .learner_options import LearnerOptions
from .progress import Progress
from .redundancy import find_redundant_atoms, find_redundant_groups
from .remote_buffers import RemoteBatch
from .seeds import make_reseeding_rng
from .structure import view_as_real
from .training_set import MIN_DIVISOR
from .workers import WorkerPool

type Batch = Signals | RemoteBatch | EpochBatch

_MAX_IDLE_INTERVALS = 20
"""Idle count at which an atom is reseeded, as a multiple of the mean interval between activations."""
_SPARSITY_WINDOW_STEPS = 32
"""Steps over which the mean interval between uses is estimated. One batch may have only empty codes."""


class Reseeder(NamedTuple):
    """Selects and replaces atoms in the step after `progress`, in which `batch` had codes with `metrics`."""

    options: LearnerOptions
    progress: Progress
    batch: Batch
    metrics: CodeMetrics

    @property
    def _atom_groups(self) -> np.ndarray | None:
        return self.options.get_stage_structure(self.progress).atom_groups

    @property
    def _component_ratio(self) -> float:
        """A factor in (0, 1] that inhibits reseeding of rare components. It decreases with `n_atoms`."""
        return min(TYPICAL_COMPONENT_COUNT / self.options.n_atoms, 1) ** 2

    def get_idle_limit(self, coded_fraction: float) -> float:
        """Return the number of signals after which an unused atom is replaced."""
        recent_nonzero = self.progress.records[-_SPARSITY_WINDOW_STEPS:, HISTORY_KEYS.index("n_nonzero")]
        total_nonzero = recent_nonzero.sum() / coded_fraction + self.metrics.mean_nonzero
        mean_nonzero = total_nonzero / (len(recent_nonzero) + 1)
        # Jointly encoded signals activate the same atoms, which multiplies the interval between activations.
        signal_group_size = self.options.structure.mean_signal_group_size
        mean_interval = signal_group_size * self.options.n_atoms / (mean_nonzero or 1 / MIN_BATCH_SIZE)
        return float(max(_MAX_IDLE_INTERVALS * mean_interval, MAX_BATCH_SIZE * self._component_ratio))

    def find_redundant_atoms(
        self, D: Dictionary, usage: np.ndarray, workers: WorkerPool | None
    ) -> np.ndarray:
        """Return a mask of the atoms of `D` that a new atom is expected to outperform."""
        options, parents = self.options, self.batch.parents
        max_loss_fraction = self._estimate_new_atom_gain() / self._component_ratio
        if (atom_groups := self._atom_groups) is not None:
            return find_redundant_groups(
                D.atoms,
                usage,
                atom_groups,
                positive=options.positive_codes,
                n_threads=options.n_threads,
                max_loss_fraction=max_loss_fraction,
                n_fixed=options.n_fixed,
            )
        return find_redundant_atoms(
            D,
            usage,
            D.n_atoms if parents is None else D.n_atoms // parents.shape[1],
            positive=options.positive_codes,
            n_threads=options.n_threads,
            workers=workers,
            max_loss_fraction=max_loss_fraction,
            n_fixed=options.n_fixed,
        )

    def replace_atoms(self, atoms: np.ndarray, should_replace: np.ndarray) -> np.ndarray:
        """Overwrite ``atoms[should_replace]`` with signals drawn in proportion to their squared errors.

        Fixed and recently initialized atoms are retained, and an atom group is replaced only as a whole.
        Return the indices of the replaced atoms, which exclude those for which no signal was available.
        """
        options, progress, atom_groups = self.options, self.progress, self._atom_groups
        should_replace = should_replace & (np.arange(options.n_atoms) >= options.n_fixed)
        if options.approximate_codes:
            atom_ages = progress.n_seen + len(self.batch) - progress.born
            should_replace &= atom_ages >= MIN_AGE_PER_ATOM * options.n_atoms * (progress.born > 0)
        if atom_groups is not None:
            should_replace &= ~np.isin(atom_groups, atom_groups[~should_replace])
        atom_indices = np.flatnonzero(should_replace)
        if len(atom_indices) == 0:
            return atom_indices
        rng = make_reseeding_rng(progress.seed, progress.step)
        n_draws = len(atom_indices) if atom_groups is None else max(len(atom_indices), MIN_GROUP_CANDIDATES)
        signal_indices = sample_signals_for_atoms(
            np.square(self.metrics.residual_norms, dtype=np.float64),
            atom_indices if atom_groups is None else np.arange(n_draws),
            options.n_atoms,
            self.batch.parents,
            rng,
        )
        has_signal = signal_indices >= 0
        if not has_signal.any():
            return atom_indices[:0]
        rows = self.batch[signal_indices[has_signal]].rows
        if atom_groups is None:
            atom_indices = atom_indices[has_signal]
        else:
            rows = fit_group_subspaces(rows, atom_groups[atom_indices])
        new_atoms = make_unit_atoms(rows, options.positive_atoms, rng, options.n_threads)
        view_as_real(atoms)[atom_indices] = new_atoms
        return atom_indices

    def _estimate_new_atom_gain(self) -> float:
        """Return the unexplained fraction of the energy of `batch`, divided by the number of atoms."""
        batch, n_threads = self.batch, self.options.n_threads
        norms = compute_row_norms(batch.rows, n_threads) if isinstance(batch, Signals) else batch.norms
        batch_energy = float(np.square(norms, dtype=np.float64).sum())
        return self.metrics.compute_squared_error() / max(batch_energy, MIN_DIVISOR) / self.options.n_atoms
