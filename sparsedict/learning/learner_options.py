"""The immutable options of a learning run, and the coder of each of its stages."""

import dataclasses
import functools
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from ..models.dictionary import Dictionary
from ..solvers.prepared import AtomCache
from .approximate_coding import encode_approximately
from .batch_coding import BatchCoder, CodeMetrics, make_batch_coder
from .progress import Progress
from .signal_source import SignalSource
from .structure import UNSTRUCTURED_CODES, CodeStructure


@dataclasses.dataclass(frozen=True)
class LearnerOptions:
    """Validated, immutable settings for learning. All mutable state is in a `Progress`.

    Attributes
    ----------
    warm_up_alpha : float
        If positive, a first stage uses the lasso at this alpha. From a random initialization, OMP stalls in
        poor local minima, which the lasso at a high alpha avoids. Before the group lasso, this stage ignores
        the atoms' groups, and its atoms are then sorted into groups.
    warm_up_nonzero : int
        If positive, the first stage instead uses single-pass OMP with this many non-zeros.
    approximate_codes : bool
        Whether OMP codes come from `encode_approximately`, and new atoms have a minimum age for replacement.
    min_norm : float
        Signals with at most this norm, or at most alpha, are skipped, so background signals use no steps.
    n_fixed : int
        The number of leading atoms that never change.
    source : SignalSource, optional
        If specified, batches are streamed from it, and the training set is its sample.
    n_epochs : int
        The minimum number of passes over the signals.
    structure : CodeStructure
        Selects the complex, group or joint variant of the coder in `coder_options`.
    """

    n_atoms: int
    coder_options: Mapping[str, Any]  # arguments of make_coder, in the signals' original units
    method: str = "online"
    positive_atoms: bool = False
    warm_up_alpha: float = 0.0
    warm_up_nonzero: int = 0
    approximate_codes: bool = False
    min_norm: float = 0.0
    n_fixed: int = 0
    n_threads: int = 1
    executor: Executor | None = None
    n_task_threads: int = 1
    source: SignalSource | None = None
    n_epochs: int = 0
    structure: CodeStructure = UNSTRUCTURED_CODES

    @property
    def alpha(self) -> float | None:
        return self.coder_options.get("alpha")

    @property
    def positive_codes(self) -> bool:
        return bool(self.coder_options.get("positive"))

    @property
    def max_skipped_norm(self) -> float:
        """The norm up to which a signal, or a group of jointly encoded signals, is skipped."""
        return max(self.min_norm, self.structure.compute_max_empty_code_norm(self.alpha))

    def get_stage_structure(self, progress: Progress) -> CodeStructure:
        """Return the structure of the current stage's codes, which has no atom groups in a warm-up."""
        if progress.is_warming_up and self.structure.atom_groups is not None:
            return dataclasses.replace(self.structure, atom_groups=None, group_weights=None, l1=0.0)
        return self.structure

    def make_stage_coder(self, progress: Progress) -> BatchCoder:
        """Return the coder of the current stage, for signals divided by `progress.unit`."""
        stage_options = self._get_stage_options(progress)
        if progress.warm_up_nonzero or (self.approximate_codes and "n_nonzero" in stage_options):
            return functools.partial(encode_approximately, **stage_options)
        structure = self.get_stage_structure(progress)
        if "alpha" in stage_options:
            stage_options = {
                **stage_options,
                "alpha": self.get_scaled_alpha(progress),
                "l1": structure.l1 / progress.unit,
            }
        return make_batch_coder(stage_options, structure)

    def prepare_dictionary(self, atoms: np.ndarray, progress: Progress) -> Dictionary:
        """Return a dictionary for encoding one batch, which shares the memory of `atoms` if possible.

        Its penalty options are those for alpha = 1, from which `CodeMetrics` computes the total penalty.
        """
        atom_cache = AtomCache(atoms, n_threads=self.n_threads, borrow=True)
        structure = self.get_stage_structure(progress)
        relative_l1 = structure.l1 / self.alpha if self.alpha else 0.0
        return Dictionary(
            atom_cache, groups=structure.atom_groups, group_weights=structure.group_weights, l1=relative_l1
        )

    def get_scaled_alpha(self, progress: Progress) -> float:
        """Return the current stage's alpha for signals divided by `progress.unit`; 0 for OMP."""
        return float(self._get_stage_options(progress).get("alpha", 0) / progress.unit)

    def compute_objective(self, metrics: CodeMetrics, progress: Progress) -> float:
        """Return the current stage's mean objective, in the signals' original units."""
        return metrics.compute_objective(self.get_scaled_alpha(progress)) * progress.unit * progress.unit

    def _get_stage_options(self, progress: Progress) -> Mapping[str, Any]:
        if progress.warm_up_nonzero:
            return {**self.coder_options, "n_nonzero": progress.warm_up_nonzero, "n_passes": 1}
        if progress.warm_up_alpha:
            return {"alpha": progress.warm_up_alpha, "positive": self.positive_codes}
        return self.coder_options
