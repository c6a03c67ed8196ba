"""The schedule of filter learning: reseeding, the growth of the sample, and stopping."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..convergence import has_converged
from ..seeds import make_reseeding_rng
from ._crops import CropSampler
from ._learner import FilterLearner
from ._training_crops import CropPreprocessor, TrainingCrop
from .progress import FilterRunState, FilterSchedule

DEFAULT_TOL = 2e-3
_MAX_CROPS = 4096
"""The maximum crop count of the sample, which bounds the per-crop overhead for small signals."""
_SAMPLE_GROWTH_FACTOR = 4
"""The ratio between the sample sizes of successive stages."""
_RECOVERY_STEPS = 5
"""The number of steps that the objective needs to recover from reseeding."""
_MIN_STEPS_PER_STAGE = 8
"""The minimum step count of a stage, since the held-out windows may not contain a rare waveform."""
_FINAL_STAGE_STEPS = 3
"""The number of steps that also train on the held-out windows."""
_MIN_ENERGY_DEFICIT = 0.1
"""Replacement is tried if the median code energy exceeds the minimum by this fraction of the total energy.
A smaller possible gain does not justify the steps of a trial."""
_TRIAL_STEPS = 8
"""The number of steps after which the objective of a trial replacement is evaluated."""
_RESEEDING_STEPS = (3, 6, 10, 15, 20, 30, 40, 60, 80, 120, 160, 240, 320)
"""Filters are recentered and reseeded before these steps. The intervals increase as updates decay."""


class StageScheduler:
    """Runs the steps of `learner` on a sample that grows up to `max_samples` per channel.

    Every decision depends only on `schedule` and the step number, so a restored run is identical.
    """

    def __init__(
        self,
        learner: FilterLearner,
        sampler: CropSampler,
        preprocessor: CropPreprocessor,
        seed: int,
        max_samples: int,
        max_steps: int,
        tol: float,
    ) -> None:
        self.learner, self.sampler, self.preprocessor, self.seed = learner, sampler, preprocessor, seed
        self.max_samples, self.max_steps, self.tol = max_samples, max_steps, tol
        self.schedule = FilterSchedule()

    def restore_state(self, run_state: FilterRunState) -> None:
        """Append the crops that `run_state.schedule` lists, and restore the iterate and the schedule."""
        for n_samples in run_state.schedule.growth_sizes:
            self.learner.append_crops(self._read_crops(n_samples))
        self.learner.set_iterate(run_state.iterate)
        self.schedule = run_state.schedule

    def run_steps(self, start_step: int) -> Iterator[tuple[float, int]]:
        """Run the steps from `start_step`, and yield the objective and the number of reseeded filters."""
        learner = self.learner
        for step in range(start_step, self.max_steps + 1):
            n_reseeded = 0
            if not self.schedule.final_stage_start:
                n_reseeded = self._select_stage(step)
            schedule = self.schedule
            learner.trains_on_all = schedule.final_stage_start > 0
            is_finishing = learner.trains_on_all and self.tol > 0
            if is_finishing and step >= schedule.final_stage_start + _FINAL_STAGE_STEPS:
                return
            objectives = schedule.held_out_objectives
            if is_finishing:  # A last reseeding replaces the filters that have converged to duplicates.
                is_reseeding_due = step == schedule.final_stage_start + _FINAL_STAGE_STEPS - 1
            else:
                is_reseeding_due = step in _RESEEDING_STEPS or bool(schedule.growth_sizes and not objectives)
            if is_reseeding_due and step <= self.max_steps - _RECOVERY_STEPS:
                learner.recenter_filters()
                n_reseeded += learner.reseed_filters(make_reseeding_rng(self.seed, step))
            objective, held_out_objective = self._run_step()
            if not learner.trains_on_all:
                objectives += (held_out_objective,)
            self.schedule = schedule._replace(
                held_out_objectives=objectives,
                last_reseeding_step=step if n_reseeded else schedule.last_reseeding_step,
            )
            yield objective, n_reseeded

    def _run_step(self) -> tuple[float, float]:
        """Run a step. Return the total and the held-out objective, which are equal without held-out slabs."""
        objective, held_out_objective = self.learner.run_step()
        return objective, held_out_objective if self._get_held_out_targets() else objective

    def _try_replacements(self, step: int) -> int:
        """Replace filters if the held-out objective is lower after `_TRIAL_STEPS`; return their count.

        At a local minimum, one filter fits noise or the residual of other filters, and has a low code energy.
        The first trial replaces that filter. The second trial also replaces the filter with the most
        activations, which may represent a mixture of two waveforms, so that neither waveform appears in the
        residual.
        """
        learner, rng = self.learner, make_reseeding_rng(self.seed, step)
        code_energies = learner.compute_code_energies()
        if np.median(code_energies) - code_energies.min() <= _MIN_ENERGY_DEFICIT * code_energies.sum():
            return 0
        iterate, previous_objective = learner.get_iterate(), min(self.schedule.held_out_objectives)
        weakest_index, max_usage_index = code_energies.argmin(), learner.count_activations().argmax()
        for filter_indices in ([weakest_index], [weakest_index, max_usage_index]):
            reseed_mask = np.isin(np.arange(len(code_energies)), filter_indices)
            # Zero the codes in `reseed_mask`, so that the residual contains their events.
            learner.scale_codes(~reseed_mask)
            learner.replace_filters(reseed_mask, rng)
            for trial_step in range(1, _TRIAL_STEPS + 1):
                if trial_step in _RESEEDING_STEPS:
                    learner.recenter_filters()
                _, trial_objective = self._run_step()
            if trial_objective < previous_objective and not self._has_converged(
                np.array([1, 2]), [previous_objective, trial_objective]
            ):
                return int(reseed_mask.sum())
            learner.set_iterate(iterate)
        return 0

    def _select_stage(self, step: int) -> int:
        """Replace filters, grow the sample or start the final stage before `step`, if a stage has converged.

        Return the number of replaced filters.
        """
        learner, schedule = self.learner, self.schedule
        objectives = schedule.held_out_objectives
        can_grow = not (
            self.sampler.is_exhausted
            or learner.n_samples >= self.max_samples
            or len(learner.crops) >= _MAX_CROPS
        )
        if step > self.max_steps - _FINAL_STAGE_STEPS or not (self.tol or can_grow):
            self._start_final_stage(step)
            return 0
        if step < schedule.last_reseeding_step + _RECOVERY_STEPS or len(objectives) < _MIN_STEPS_PER_STAGE:
            return 0
        # With Nesterov momentum, n steps make the progress of about n² steps without it.
        if not self._has_converged(np.arange(1, len(objectives) + 1) ** 2, objectives):
            return 0
        # Trials are cheapest on the initial sample.
        if not schedule.growth_sizes and (n_replaced := self._try_replacements(step)):
            return n_replaced
        # Stop growing the sample if the objective decreased by at most `tol` over the whole stage.
        if not can_grow or (
            schedule.growth_sizes and self._has_converged(np.array([1, 2]), [objectives[1], objectives[-1]])
        ):
            self._start_final_stage(step)
            return 0
        n_samples = min(_SAMPLE_GROWTH_FACTOR * learner.n_samples, self.max_samples) - learner.n_samples
        learner.add_crops(self._read_crops(n_samples))
        self.schedule = schedule._replace(
            growth_sizes=(*schedule.growth_sizes, n_samples), held_out_objectives=()
        )
        return 0

    def _get_held_out_targets(self) -> list[np.ndarray]:
        """Return the held-out slabs. The list is empty if the sample is too small to contain a slab."""
        slabs = (crop.target[..., crop.held_out_columns] for crop in self.learner.crops)
        return [slab for slab in slabs if slab.size]

    def _has_converged(self, steps: np.ndarray, objectives: Sequence[float]) -> bool:
        targets = self._get_held_out_targets() or [crop.target for crop in self.learner.crops]
        zero_code_objective = sum(float(np.square(target).sum()) for target in targets) / 2
        return has_converged(steps, np.array(objectives), zero_code_objective, self.tol or DEFAULT_TOL)

    def _start_final_stage(self, step: int) -> None:
        self.learner.training_objective = np.inf
        self.schedule = self.schedule._replace(final_stage_start=step)

    def _read_crops(self, n_samples: int) -> list[TrainingCrop]:
        return [self.preprocessor.preprocess_crop(crop) for crop in self.sampler.read_crops(n_samples)]
