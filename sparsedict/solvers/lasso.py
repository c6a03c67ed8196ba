"""The entry points for all lasso variants: planning, blockwise solving and result assembly."""

from collections.abc import Sequence

from .._arrays import as_readonly
from .._parallel import make_slices
from ..problems.encoding import Encoding
from ..problems.penalties import ElasticNetPenalty
from .across_signals import solve_lasso_across_signals
from .active_set import get_default_tasks, run_active_set, solve_on_all_atoms
from .batch import Batch
from .codes import CsrCodes
from .correlation_pass import CorrelationPass
from .fallback import Solver, run_plan
from .names import STATIC_RULES
from .newton import solve_by_newton
from .normalization import NormalizedLasso, normalize_lasso
from .plan import Plan, Solution
from .planner import plan_lasso
from .sketch import AtomSketch
from .working_sets import solve_on_working_sets

_SOLVERS: dict[str, Solver[NormalizedLasso]] = {
    "across_signals": solve_lasso_across_signals,
    "gram": solve_on_all_atoms,
    "gram_int8": solve_on_all_atoms,
    "direct": solve_on_all_atoms,
    "working_sets": solve_on_working_sets,
    "newton": solve_by_newton,
}

_MAX_BLOCK_ELEMENTS = 1 << 23
"""The maximum element count of each temporary array with one row per signal."""
_MIN_BLOCK_SIZE = 64
"""The minimum number of signals per block, which amortizes a pass over the atoms."""
_WORKING_SET_ELEMENTS_PER_SIGNAL = 1024
"""An estimate of the memory of one signal's working set, in array elements."""
_MIN_REFIT_CAPACITY = 160
"""The minimum working-set size when a sketched code is refitted on the unprojected atoms."""
_REFIT_CAPACITY_PER_NONZERO = 4
"""The working-set size for refitting, as a multiple of the mean nnz of the sketched codes."""


def solve_lasso_path(
    batch: Batch,
    penalties: Sequence[ElasticNetPenalty],
    tol: float,
    screening: str = "auto",
    solver: str = "exact",
    warm_start: CsrCodes | None = None,
) -> list[Encoding]:
    """Solve the lasso for each of `penalties`, starting from `warm_start`, then from the previous codes."""
    problems = [normalize_lasso(batch.atoms, penalty, tol) for penalty in penalties]
    plan = plan_lasso(batch, problems[0], screening, solver, len(problems), warm_start is not None)
    if plan.warm_start_sketch is None:
        solve = _solve_block if len(batch.rows) <= _MIN_BLOCK_SIZE else _solve_in_blocks
        return solve(plan, batch, problems, warm_start)
    sketch = plan.warm_start_sketch
    encodings = []
    for row_slice in make_slices(len(batch), _compute_block_size(plan, batch)):
        block_batch = batch[row_slice]
        block_batch.reuses_atoms |= len(block_batch) < len(batch)
        codes = solve_on_sketch(block_batch, sketch, penalties[0], tol, should_refit=True).codes
        encodings.append(_solve_block(plan, block_batch, problems, codes, sketch.size))
    return [Encoding.concatenate(block_encodings) for block_encodings in zip(*encodings, strict=True)]


def solve_normalized_lasso(batch: Batch, problem: NormalizedLasso, solver: str) -> Encoding:
    """Solve `problem`. With `batch.initial_lams`, the result's `alpha` contains the final lams."""
    return _solve_in_blocks(plan_lasso(batch, problem, "auto", solver, 1, False), batch, [problem], None)[0]


def _compute_block_size(plan: Plan, batch: Batch) -> int:
    """Return the number of signals whose temporary arrays fit in `_MAX_BLOCK_ELEMENTS`."""
    step = plan.steps[0]
    has_bitmap = step.screening in STATIC_RULES
    if not has_bitmap and step.solver != "working_sets":
        return len(batch.rows)
    elements_per_signal = max(
        has_bitmap * batch.atoms.n_atoms // 8, batch.atoms.n_features, _WORKING_SET_ELEMENTS_PER_SIGNAL
    )
    return max(_MIN_BLOCK_SIZE, _MAX_BLOCK_ELEMENTS // elements_per_signal)


def _solve_in_blocks(
    plan: Plan, batch: Batch, problems: list[NormalizedLasso], warm_start: CsrCodes | None
) -> list[Encoding]:
    block_size = _compute_block_size(plan, batch)
    if len(batch.rows) <= block_size:
        return _solve_block(plan, batch, problems, warm_start)
    batch.norms  # noqa: B018  (checks that all signals are finite before any block is solved)
    warm_start_codes = None if warm_start is None else warm_start.to_scipy(batch.atoms.n_atoms)
    encodings = [
        _solve_block(
            plan,
            batch[row_slice],
            problems,
            None if warm_start_codes is None else CsrCodes.from_scipy(warm_start_codes[row_slice]),
        )
        for row_slice in make_slices(len(batch), block_size)
    ]
    return [Encoding.concatenate(block_encodings) for block_encodings in zip(*encodings, strict=True)]


def _solve_block(
    plan: Plan,
    batch: Batch,
    problems: list[NormalizedLasso],
    warm_start: CsrCodes | None,
    sketch_size: int | None = None,
) -> list[Encoding]:
    encodings = []
    for problem in problems:
        (warm_start, report, _), solver = run_plan(plan, _SOLVERS, batch, problem, warm_start)
        codes = warm_start.to_scipy(batch.atoms.n_atoms)
        if not warm_start.is_in_range:
            warm_start = CsrCodes.from_scipy(codes)  # drops the coefficients that underflowed
        encodings.append(
            Encoding(
                codes,
                report.residual_norm,
                report.converged,
                report.gap,
                report.n_screened,
                None if batch.initial_lams is None else report.lam,
                sketch_size=sketch_size,
                solver=solver.replace("working_sets", "sketch") if sketch_size else solver,
            )
        )
    return encodings


def solve_on_sketch(
    batch: Batch,
    sketch: AtomSketch,
    penalty: ElasticNetPenalty,
    tol: float,
    should_refit: bool,
    screening: str = "auto",
) -> Solution:
    """Return uncertified codes from the lasso on the projected signals and atoms.

    With `should_refit`, the lasso is then solved on the atoms themselves, restricted to each support and the
    atoms with the largest sketched correlations, and the report has the residual norms. Otherwise the
    report is uninitialized.
    """
    n_atoms, report = batch.atoms.n_atoms, batch.allocate_report()
    projected_signals = as_readonly(sketch.projection.apply(batch.rows, n_threads=batch.n_threads))
    sketched_batch = Batch(
        sketch.atoms, projected_signals, batch.n_threads, batch.reuses_atoms, parents=batch.parents
    )
    sketched_codes = solve_lasso_path(sketched_batch, [penalty], tol, screening)[0].codes
    codes = CsrCodes.from_scipy(sketched_codes)
    if not should_refit:
        return Solution(codes, report)

    # The support has the largest correlations, so it occupies part of the working set.
    working_set_capacity = max(
        _MIN_REFIT_CAPACITY, _REFIT_CAPACITY_PER_NONZERO * sketched_codes.nnz // len(batch)
    )
    sketched_problem = normalize_lasso(sketch.atoms, penalty, tol)
    working_sets = CorrelationPass(sketch.atoms, sketched_problem, None, batch.n_threads).select_working_sets(
        sketched_batch.compute_normalized_residuals(sketched_codes),
        sketched_problem.compute_lams(sketched_batch.norms),
        working_set_capacity,
        select_top=True,
        parents=batch.parents,
    )
    tasks = get_default_tasks(batch.atoms.dtype)._replace(
        warm_starts=codes.view_rows(), working_sets=working_sets.atom_indices
    )
    kernel_penalty = normalize_lasso(batch.atoms, penalty, tol).kernel_penalty
    codes, _ = run_active_set(batch, batch.atoms.arrays, kernel_penalty, tasks, report)
    return Solution(codes if codes.is_in_range else CsrCodes.from_scipy(codes.to_scipy(n_atoms)), report)
