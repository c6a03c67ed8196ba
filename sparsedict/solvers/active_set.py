"""The exact active-set lasso solver: through a Gram matrix, directly from the atoms, or on working sets."""

import functools
import math

import numpy as np

from .._arrays import make_aligned_zeros, make_empty_placeholder, round_up
from .._kernels.lasso.active_set import TRANSPOSED_BLOCK_SIZE, ActiveSet
from .._kernels.lasso.descent import LassoWorkspace
from .._kernels.lasso.gradient import MAX_ENTERING_ATOMS, Candidates
from .._kernels.lasso.solver import LassoTasks, solve_lasso_block
from .._kernels.problem import (
    PAUSED,
    SUPPORT_FULL,
    AtomArrays,
    OutputBuffers,
    PenaltyArrays,
    ReportArrays,
    SurvivorBitmap,
)
from .._kernels.quantization import Int8Panels
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT
from . import planner, thresholds
from .batch import Batch
from .codes import CsrCodes, make_cold_start
from .correlation_pass import CorrelationPass
from .driver import (
    SIGNALS_PER_TILE,
    allocate_feature_buffers,
    cache_per_thread,
    dispatch_coding_kernel,
    run_blocks,
)
from .names import STATIC_RULES
from .normalization import NormalizedLasso
from .plan import Deferral, Solution, Step
from .prepared import NO_INT8_PANELS, allocate_quantized_rows
from .static_screening import RULE_CODES, apply_static_rule

_call_lasso_kernel = dispatch_coding_kernel(solve_lasso_block)

_MIN_BLOCK_PRODUCTS = 1 << 21
"""The target number of multiplications per task and dictionary scan, if there is no Gram matrix."""
_MIN_BLOCK_SIZE_UPPER_BOUND = 96
"""The upper bound on `min_block_size`, so that small batches are distributed over all threads."""


def solve_on_all_atoms(
    batch: Batch, problem: NormalizedLasso, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Run the solver "gram", "gram_int8" or "direct"."""
    prepared_atoms, penalty, tasks = batch.atoms, problem.kernel_penalty, get_default_tasks(batch.atoms.dtype)
    if step.solver != "direct":
        atom_arrays = prepared_atoms.get_arrays_with_gram(batch.n_threads)
    elif planner.should_scan_panels(batch):
        atom_arrays = prepared_atoms.get_arrays_with_panels(batch.n_threads)
    else:
        atom_arrays = prepared_atoms.arrays
    if warm_start is not None:
        tasks = tasks._replace(warm_starts=warm_start.view_rows())
    if step.screening == "gap_safe":
        penalty = penalty._replace(gap_safe=True)
    elif step.screening in STATIC_RULES and step.solver == "gram":
        penalty = penalty._replace(gram_rule=RULE_CODES[step.screening])
    elif step.screening in STATIC_RULES and len(batch):
        correlation_pass = CorrelationPass(prepared_atoms, problem, step.screening_sketch, batch.n_threads)
        survivors = apply_static_rule(step.screening, batch, problem, correlation_pass).candidates.survivors
        assert survivors is not None
        tasks = tasks._replace(survivors=survivors)
    int8_panels = (
        prepared_atoms.get_int8_panels(batch.n_threads) if step.solver == "gram_int8" else NO_INT8_PANELS
    )
    report = batch.allocate_report()
    codes, dense_task_indices = run_active_set(
        batch, atom_arrays, penalty, tasks, report, step.max_support, int8_panels
    )
    if dense_task_indices:
        return Solution(codes, report, {Deferral.DENSE_SUPPORT: np.sort(dense_task_indices)})
    return Solution(codes, report)


@functools.cache
def get_default_tasks(dtype: np.dtype) -> LassoTasks:
    """Return the tasks that code every signal, from the empty code, on all atoms."""
    no_survivors = SurvivorBitmap(make_empty_placeholder(2, np.uint64), make_empty_placeholder(1, np.int64))
    return LassoTasks(
        make_empty_placeholder(1, np.int64),
        make_cold_start(dtype),
        make_empty_placeholder(2, np.int32),
        no_survivors,
        np.empty((0, 0), dtype),
    )


def run_active_set(
    batch: Batch,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    tasks: LassoTasks,
    report: ReportArrays,
    max_support: float = math.inf,
    int8_panels: Int8Panels = NO_INT8_PANELS,
) -> tuple[CsrCodes, list[int]]:
    """Solve `tasks`, and fill in their rows of `report`. With a Gram matrix, `tasks` must cover `batch`.

    Return the codes, and the indices of the tasks that were abandoned because their support exceeded
    `max_support`. Abandoned tasks have empty codes and no report.
    """
    signals, prepared_atoms, dense_task_indices = batch.to_kernel_arrays(), batch.atoms, []
    atoms_shape, gram_size, is_masked = (
        prepared_atoms.atoms.shape,
        len(atoms.gram),
        batch.observed is not None,
    )

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        n_candidates = prepared_atoms.n_atoms
        if len(tasks.working_sets):
            n_candidates = tasks.working_sets.shape[1] + len(penalty.unpenalized_indices) + capacity
        workspace = _allocate_workspace(
            atoms_shape,
            prepared_atoms.dtype,
            is_masked,
            n_candidates,
            gram_size,
            int8_panels is not NO_INT8_PANELS,
            capacity,
        )
        task_index, nnz, status = _call_lasso_kernel(
            prepared_atoms.dtype,
            start,
            stop,
            nnz,
            out,
            atoms,
            int8_panels,
            penalty,
            signals,
            tasks,
            report,
            workspace,
        )
        if status == SUPPORT_FULL and capacity >= max_support:
            dense_task_indices.append(task_index)
            return task_index + 1, nnz, PAUSED
        return task_index, nnz, status

    if gram_size:
        min_block_size = 4 * SIGNALS_PER_TILE
    else:
        min_block_size = min(_MIN_BLOCK_PRODUCTS // atoms.rows.size, _MIN_BLOCK_SIZE_UPPER_BOUND) + 1
    n_tasks = len(tasks.rows) or len(batch.rows)
    return run_blocks(
        call_kernel, n_tasks, prepared_atoms.dtype, batch.n_threads, min_block_size=min_block_size
    ), dense_task_indices


@cache_per_thread
def _allocate_workspace(
    atoms_shape: tuple[int, int],
    dtype: np.dtype,
    is_masked: bool,
    n_candidates: int,
    gram_size: int,
    uses_int8: bool,
    capacity: int,
) -> LassoWorkspace:
    """Allocate the workspace. `is_masked` is in the cache key, as a masked run overwrites the mask buffer."""
    n_atoms, n_features = atoms_shape
    n_candidates, padded_capacity = (
        round_up(n_candidates, ATOM_ALIGNMENT),
        round_up(capacity, FEATURE_ALIGNMENT),
    )
    atom_indices, candidate_positions = make_aligned_zeros((2, padded_capacity), np.uint32)
    entry_weights, correlations = make_aligned_zeros((2, n_candidates), dtype)
    cholesky_factor, transposed_block = (
        make_aligned_zeros((capacity, capacity)),
        make_aligned_zeros((TRANSPOSED_BLOCK_SIZE, TRANSPOSED_BLOCK_SIZE)),
    )
    active_set = ActiveSet._make(
        [
            cholesky_factor,
            transposed_block,
            atom_indices,
            candidate_positions,
            *make_aligned_zeros((6, padded_capacity)),
            entry_weights,
        ]
    )
    has_gram_block = n_features >= thresholds.MIN_FEATURES_GRAM_BLOCK and not (gram_size or is_masked)
    n_block_rows = MAX_ENTERING_ATOMS if has_gram_block else 0
    candidates = Candidates(
        atom_indices=np.zeros(n_candidates, np.uint32),
        correlation=correlations,
        signal_correlation=make_aligned_zeros(gram_size, dtype),
        error_bound=make_aligned_zeros(gram_size if uses_int8 else 0, dtype),
        coefficients=np.zeros(padded_capacity, dtype),
        gram_row_offsets=np.zeros(padded_capacity, np.int64),
        group_atoms=np.zeros(MAX_ENTERING_ATOMS, np.uint32),
        group_positions=np.zeros(MAX_ENTERING_ATOMS, np.uint32),
        group_products=np.zeros((n_block_rows, padded_capacity), dtype),
        gram_block=np.zeros((n_block_rows, n_candidates), dtype),
    )
    feature_buffers = allocate_feature_buffers(n_features, dtype)
    block_correlations = make_aligned_zeros((SIGNALS_PER_TILE, gram_size), dtype)
    quantized_signals = allocate_quantized_rows(
        SIGNALS_PER_TILE if uses_int8 else 0, len(feature_buffers.signal), is_int8=True
    )
    return LassoWorkspace(
        active_set,
        feature_buffers,
        candidates,
        block_correlations,
        quantized_signals,
        np.zeros(n_atoms, bool),
    )
