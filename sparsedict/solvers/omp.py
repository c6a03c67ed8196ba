"""Orthogonal matching pursuit: plan, solve, and assemble the result."""

import numpy as np

from .._arrays import as_readonly, compute_safe_reciprocal
from .._kernels.problem import OmpStoppingCriteria
from ..problems.constraints import ErrorBound
from ..problems.encoding import Encoding
from .across_signals import solve_across_signals_omp
from .batch import Batch
from .codes import CsrCodes
from .constrained import TRIVIAL_ERROR_BOUND
from .fallback import Solver, run_plan
from .normalization import EPSILON
from .plan import Solution, Step
from .planner import plan_multipass_omp, plan_omp
from .pursuit import solve_batched_omp, solve_gram_omp


def _solve_multipass_omp(
    batch: Batch, criteria: OmpStoppingCriteria, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Call `solve_multipass_omp`, which is imported on first use to reduce the start-up time."""
    from .multipass import solve_multipass_omp

    return solve_multipass_omp(batch, criteria, step, warm_start)


_SOLVERS: dict[str, Solver[OmpStoppingCriteria]] = {
    "across_signals": solve_across_signals_omp,
    "gram": solve_gram_omp,
    "batched": solve_batched_omp,
    "batched_int8": solve_batched_omp,
    "multipass": _solve_multipass_omp,
}
DEPENDENCE_THRESHOLDS = {dtype: max(100 * epsilon, 1e-11) for dtype, epsilon in EPSILON.items()}
"""The squared distance from the support's span below which a unit atom is linearly dependent, by dtype."""
EXACT_FIT_EPSILONS = 64
"""A residual norm of at most this multiple of epsilon·‖x‖ is rounding error, and meets any `max_error`."""


def solve_omp(
    batch: Batch,
    n_nonzero: int | None,
    constraint: ErrorBound | None,
    positive: bool,
    solver: str,
    method: str,
    n_passes: int | None,
) -> Encoding:
    """Run OMP until the support has `n_nonzero` atoms or `constraint` holds."""
    atoms, epsilon = batch.atoms, EPSILON[batch.atoms.dtype]
    max_steps = min(atoms.n_atoms, atoms.n_features, n_nonzero or atoms.n_atoms)
    criteria = OmpStoppingCriteria(
        max_steps, epsilon, DEPENDENCE_THRESHOLDS[atoms.dtype], 0.0 if positive else -np.inf
    )
    if constraint is not None:
        max_errors, signal_norms = constraint.max_error, batch.norms
        batch.bounds = as_readonly(
            np.where(
                max_errors >= signal_norms,
                TRIVIAL_ERROR_BOUND,
                max_errors * compute_safe_reciprocal(signal_norms),
            )
        )
    if method == "exact":
        plan = plan_omp(batch, criteria, solver)
    else:
        plan = plan_multipass_omp(batch, criteria, solver, n_passes)
    (codes, report, _), solver = run_plan(plan, _SOLVERS, batch, criteria)
    if n_nonzero is None and constraint is not None:
        exact_fit_errors = EXACT_FIT_EPSILONS * epsilon * batch.norms
        report.converged[:] = constraint.is_satisfied(report.residual_norm, exact_fit_errors)
    return Encoding(codes.to_scipy(atoms.n_atoms), report.residual_norm, report.converged, solver=solver)
