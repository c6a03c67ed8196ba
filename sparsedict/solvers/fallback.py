"""The fallback loop, which runs a plan's solvers in order and merges their results."""

from collections.abc import Callable, Mapping

import numpy as np

from ..problems.encoding import join_solver_names
from . import thresholds
from .batch import Batch
from .codes import CsrCodes
from .plan import Deferral, Plan, Solution, Step

type Solver[Problem] = Callable[[Batch, Problem, Step, CsrCodes | None], Solution]
"""``solver(batch, problem, step, warm_start)`` encodes `batch`, starting from `warm_start` if not None."""


def run_plan[Problem](
    plan: Plan,
    solvers: Mapping[str, Solver[Problem]],
    batch: Batch,
    problem: Problem,
    warm_start: CsrCodes | None = None,
) -> tuple[Solution, str]:
    """Solve `problem` by `plan`. Return the solution, and the names of the solvers that produced codes."""
    steps = plan.steps
    if plan.needs_probe and not _is_probe_successful(solvers[steps[0].solver], batch, problem, steps[0]):
        steps = steps[1:]
    solution = solvers[steps[0].solver](batch, problem, steps[0], warm_start)
    if not solution.deferred:
        return solution, steps[0].solver

    codes, report, pending_indices_by_reason = solution.codes, solution.report, dict(solution.deferred)
    step_indices = np.zeros(len(batch), np.intp)
    for step_index, step in enumerate(steps):
        if step_index == 0 or step.handles not in pending_indices_by_reason:
            continue
        signal_indices = pending_indices_by_reason.pop(step.handles)
        fallback_batch, warm_start = batch[signal_indices], None
        if step.handles.has_warm_start:
            warm_start = codes.take_rows(signal_indices)
            fallback_batch.initial_lams = None if batch.initial_lams is None else report.lam[signal_indices]
        fallback_solution = solvers[step.solver](fallback_batch, problem, step, warm_start)
        codes = codes.replace_rows(signal_indices, fallback_solution.codes)
        for fallback_field, report_field in zip(fallback_solution.report, report, strict=True):
            if len(report_field):
                report_field[signal_indices] = fallback_field
        step_indices[signal_indices] = step_index
        _add_pending_rows(pending_indices_by_reason, fallback_solution.deferred, signal_indices)
    assert pending_indices_by_reason.keys() <= {Deferral.FAILED_CHECK}, (
        "only unconverged codes may be left without a solver"
    )
    return Solution(codes, report), join_solver_names(
        steps[index].solver for index in np.unique(step_indices)
    )


def _add_pending_rows(
    pending_indices_by_reason: dict[Deferral, np.ndarray],
    deferred_indices_by_reason: Mapping[Deferral, np.ndarray],
    signal_indices: np.ndarray,
) -> None:
    """Add `deferred_indices_by_reason` to `pending_indices_by_reason`.

    `signal_indices` maps the deferred indices to batch indices.
    """
    for reason, deferred_indices in deferred_indices_by_reason.items():
        pending_indices_by_reason[reason] = np.union1d(
            pending_indices_by_reason.get(reason, signal_indices[:0]), signal_indices[deferred_indices]
        )


def _is_probe_successful[Problem](
    solver: Solver[Problem], batch: Batch, problem: Problem, step: Step
) -> bool:
    """Return whether `solver` converges on at least `MIN_INT8_SUCCESS_RATE` of a sample of the batch."""
    probe_batch = batch[np.linspace(0, len(batch) - 1, thresholds.INT8_PROBE_SIZE).astype(np.intp)]
    report = solver(probe_batch, problem, step, None).report
    return bool(report.converged.mean() >= thresholds.MIN_INT8_SUCCESS_RATE)
