"""The lasso on a large dictionary by working sets, with no Gram matrix.

Each round has a pass and a solve. The pass selects, for each signal, the atoms most correlated with its
residual, and bounds the correlations of the excluded atoms. The active-set solver then solves on that working
set. A signal is finished when the bound shows that no excluded atom violates the optimality conditions.
"""

import collections
import dataclasses

import numpy as np

from .._arrays import as_readonly
from .._kernels.problem import MIN_CERTIFIED_LAM, CodeArrays, SurvivorBitmap
from .._parallel import make_slices
from . import planner
from .active_set import get_default_tasks, run_active_set
from .batch import Batch
from .candidates import CandidateSet
from .codes import CsrCodes, make_cold_start, merge_codes
from .correlation_pass import CorrelationPass, WorkingSets
from .names import STATIC_RULES
from .normalization import NormalizedLasso
from .plan import Deferral, Solution, Step
from .static_screening import ScreeningResult, apply_static_rule

_INITIAL_CAPACITY = 64
"""The size of a working set in the first round."""
_MIN_CAPACITY = 96
"""The minimum size of a working set after the first round."""
_WARM_START_CAPACITY_PER_NONZERO = 3
"""The initial working-set capacity for a warm start, as a multiple of the mean support size."""
_MIN_CAPACITY_PER_NONZERO = 4
"""The capacity is doubled if capacity / mean support size is below this ratio."""
_MAX_WORKING_SET_ENTRIES = 1 << 23
"""The maximum n_signals * capacity per round."""
_MAX_ROUNDS = 100
"""The maximum number of rounds, after which the pending signals are reported as unconverged."""
_MAX_HEURISTIC_ROUNDS = 3
"""The number of initial rounds that allow a heuristic pass, which cannot certify convergence."""
_MAX_ROUNDS_WITHOUT_GROWTH = 5
"""The round count from which every round doubles the working-set capacity, which ensures progress."""


@dataclasses.dataclass
class _PendingSignals:
    """A group of unconverged signals that are processed in the same round."""

    rows: np.ndarray
    codes: CodeArrays
    residuals: np.ndarray
    capacity: int
    n_rounds: int = 0

    def __getitem__(self, row_slice: slice) -> _PendingSignals:
        row_offsets, nnz, atom_indices, coefficients = self.codes
        codes = CodeArrays(row_offsets[row_slice], nnz[row_slice], atom_indices, coefficients)
        return _PendingSignals(
            self.rows[row_slice], codes, self.residuals[row_slice], self.capacity, self.n_rounds
        )


def solve_on_working_sets(
    batch: Batch, problem: NormalizedLasso, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Run the solver "working_sets"."""
    return _WorkingSetSolver(batch, problem, step).solve_batch(warm_start)


class _WorkingSetSolver:
    """The state of the working-set solver for one batch and one penalty."""

    def __init__(self, batch: Batch, problem: NormalizedLasso, step: Step) -> None:
        self.batch, self.problem, self.step = batch, problem, step
        self.report = batch.allocate_report()
        # If `problem.constraint` is set, the kernel updates `report.lam` in each round.
        self.lams = problem.compute_lams(batch.norms) if problem.constraint is None else self.report.lam
        self.correlation_pass = CorrelationPass(batch.atoms, problem, step.screening_sketch, batch.n_threads)
        self.candidates = CandidateSet(batch.atoms.n_atoms, batch.parents)
        self.unscreened_counts = self.candidates.count_unscreened(len(batch))
        self.screening: ScreeningResult | None = None
        if step.screening in STATIC_RULES:
            self.screening = apply_static_rule(
                step.screening, batch, problem, self.correlation_pass, _INITIAL_CAPACITY
            )
            self.candidates = self.screening.candidates
        self.code_blocks: list[tuple[np.ndarray, CodeArrays]] = []
        self.deferred: dict[Deferral, list[np.ndarray]] = collections.defaultdict(list)
        self.is_in_range = True

    def solve_batch(self, warm_start: CsrCodes | None) -> Solution:
        pending_stack = [self._make_initial_state(warm_start)]
        while pending_stack:
            pending_signals = pending_stack.pop()
            n_signals = len(pending_signals.rows)
            if n_signals > 1 and n_signals * pending_signals.capacity > _MAX_WORKING_SET_ENTRIES:
                pending_stack += [
                    pending_signals[half_slice] for half_slice in make_slices(n_signals, -(-n_signals // 2))
                ]
            elif self.screening is None and planner.should_switch_to_gram(
                self.batch, pending_signals.codes.nnz
            ):
                self.code_blocks.append((pending_signals.rows, pending_signals.codes))
                self._defer_rows(Deferral.LARGE_SUPPORT, pending_signals.rows)
            else:
                pending_stack += self._run_round(pending_signals)
        if self.screening:
            self.report.n_screened[:] = self.unscreened_counts - self.screening.survivor_counts
        deferred_indices_by_reason = {
            reason: np.sort(np.concatenate(index_blocks)) for reason, index_blocks in self.deferred.items()
        }
        return Solution(
            merge_codes(self.code_blocks, self.is_in_range), self.report, deferred_indices_by_reason
        )

    def _make_initial_state(self, warm_start: CsrCodes | None) -> _PendingSignals:
        batch, signal_indices = self.batch, np.arange(len(self.batch))
        if warm_start is not None:
            capacity = max(
                _MIN_CAPACITY, _WARM_START_CAPACITY_PER_NONZERO * len(warm_start.data) // len(batch)
            )
            residuals = batch.compute_normalized_residuals(warm_start.to_scipy(batch.atoms.n_atoms))
            return _PendingSignals(signal_indices, warm_start.view_rows(), residuals, capacity)
        if self.screening:
            residuals = self.screening.initial_working_sets.residuals
        else:
            residuals = batch.compute_normalized_residuals(None)
        # If all candidates fit in a working set of _MIN_CAPACITY, the signals finish in one round.
        capacity = _INITIAL_CAPACITY if self.unscreened_counts.mean() >= _MIN_CAPACITY else _MIN_CAPACITY
        return _PendingSignals(signal_indices, make_cold_start(batch.atoms.dtype), residuals, capacity)

    def _defer_rows(self, reason: Deferral, signal_indices: np.ndarray) -> None:
        if len(signal_indices):
            self.deferred[reason].append(signal_indices)

    def _run_round(self, pending_signals: _PendingSignals) -> list[_PendingSignals]:
        """Run one correlation pass and one solve on `pending_signals`. Return the groups still pending."""
        batch, report, signal_indices = self.batch, self.report, pending_signals.rows
        working_sets, candidate_counts = self._select_working_sets(pending_signals)
        residuals = np.empty_like(pending_signals.residuals)
        tasks = get_default_tasks(batch.atoms.dtype)._replace(
            rows=as_readonly(signal_indices),
            warm_starts=pending_signals.codes,
            working_sets=working_sets.atom_indices,
            residuals=residuals,
        )
        if self.candidates.survivors:
            tasks = tasks._replace(survivors=self.candidates.survivors)
        codes, dense_task_indices = run_active_set(
            batch, batch.atoms.arrays, self.problem.kernel_penalty, tasks, report, self.step.max_support
        )
        self.is_in_range &= codes.is_in_range
        residuals[dense_task_indices] = 0
        self._defer_rows(Deferral.DENSE_SUPPORT, signal_indices[dense_task_indices])

        lams, support_sizes, is_screening = (
            self.lams[signal_indices],
            np.diff(codes.indptr),
            self.step.screening != "none",
        )
        score_bounds, has_direction_changed = working_sets.transfer_bounds(residuals)
        excluded_counts = candidate_counts - working_sets.selection.sizes
        # Transferring a bound to a residual whose direction changed is equivalent to Gap Safe screening.
        is_finished = (excluded_counts == 0) | (
            (score_bounds <= lams) & (~has_direction_changed | is_screening)
        )
        is_finished[dense_task_indices] = True
        # Active atoms have top scores, so they are in the working set unless ties displaced them.
        report.n_screened[signal_indices] = (
            np.minimum(excluded_counts, candidate_counts - support_sizes) if is_screening else 0
        )
        if self.problem.constraint is not None:
            is_bound_unmet = ~report.converged[signal_indices] & (excluded_counts > 0)
            has_tiny_lam = is_bound_unmet & is_finished & (lams <= MIN_CERTIFIED_LAM)
            self._defer_rows(Deferral.TINY_LAM, signal_indices[has_tiny_lam])
            is_finished &= ~is_bound_unmet | has_tiny_lam
        if pending_signals.n_rounds == _MAX_ROUNDS:
            report.converged[signal_indices[~is_finished]], report.gap[signal_indices[~is_finished]] = (
                False,
                1.0,
            )
            is_finished[:] = True
        self.code_blocks.append((signal_indices[is_finished], codes.view_rows(is_finished)))
        if is_finished.all():
            return []

        # A working set must grow if tied atoms fill it, or if the support approaches its capacity.
        is_stalled = ~has_direction_changed & np.isfinite(working_sets.selection.threshold)
        should_all_grow = (
            pending_signals.n_rounds >= _MAX_ROUNDS_WITHOUT_GROWTH
            or _MIN_CAPACITY_PER_NONZERO * support_sizes[~is_finished].mean() > pending_signals.capacity
        )
        should_grow = (is_stalled | should_all_grow) & (2 * pending_signals.capacity > _MIN_CAPACITY)
        doubled_capacity = min(2 * pending_signals.capacity, batch.atoms.n_atoms + 1)
        return [
            _PendingSignals(
                signal_indices[group_mask],
                codes.view_rows(group_mask),
                residuals[group_mask],
                max(capacity, _MIN_CAPACITY),
                pending_signals.n_rounds + 1,
            )
            for group_mask, capacity in (
                (~is_finished & should_grow, doubled_capacity),
                (~is_finished & ~should_grow, pending_signals.capacity),
            )
            if group_mask.any()
        ]

    def _select_working_sets(self, pending_signals: _PendingSignals) -> tuple[WorkingSets, np.ndarray]:
        """Return the next working sets, and the number of atoms that each was selected from."""
        signal_indices, (n_atoms, parents, survivors) = pending_signals.rows, self.candidates
        candidate_counts, visited_survivors = self.unscreened_counts[signal_indices], None
        if self.screening and pending_signals.residuals is self.screening.initial_working_sets.residuals:
            return self.screening.initial_working_sets, self._count_initial_candidates(self.screening)
        if self.screening and survivors and parents is None:
            survivor_counts = self.screening.survivor_counts[signal_indices]
            has_few_survivors = planner.should_visit_survivors(
                survivor_counts, n_atoms, self.correlation_pass.sketch is not None
            )
            candidate_counts = np.where(has_few_survivors, survivor_counts, candidate_counts)
            visited_survivors = SurvivorBitmap(
                survivors.bits, np.where(has_few_survivors, survivors.bit_index[signal_indices], -1)
            )
        working_sets = self.correlation_pass.select_working_sets(
            pending_signals.residuals,
            self.lams[signal_indices],
            pending_signals.capacity,
            select_top=(candidate_counts < pending_signals.capacity) | (self.problem.constraint is not None),
            allow_heuristic=pending_signals.n_rounds < _MAX_HEURISTIC_ROUNDS,
            is_first_pass=len(pending_signals.codes.nnz) == 0,
            parents=parents
            if parents is None or len(signal_indices) == len(self.batch)
            else parents[signal_indices],
            survivors=visited_survivors,
        )
        return working_sets, candidate_counts

    def _count_initial_candidates(self, screening: ScreeningResult) -> np.ndarray:
        """Return each signal's number of candidates in the first round.

        If a working set contains all survivors of `screening`, the count is the size of that working set.
        """
        selection, survivor_counts = screening.initial_working_sets.selection, screening.survivor_counts
        signal_indices = np.flatnonzero(survivor_counts <= selection.sizes)
        is_selected = np.arange(selection.atom_indices.shape[1]) < selection.sizes[signal_indices, None]
        is_survivor = self.candidates.is_survivor(
            signal_indices, selection.atom_indices[signal_indices] * is_selected
        )
        complete_signal_indices = signal_indices[
            np.count_nonzero(is_survivor & is_selected, axis=1) == survivor_counts[signal_indices]
        ]
        candidate_counts = self.unscreened_counts.copy()
        candidate_counts[complete_signal_indices] = selection.sizes[complete_signal_indices]
        return candidate_counts
