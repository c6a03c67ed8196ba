"""Joint and complex OMP: embed the problem in the reals, run "gram" or "batched", and assemble the result."""

from typing import NamedTuple

import numpy as np

from .._arrays import as_readonly, make_aligned_zeros, make_empty_placeholder, round_up, view_as_real
from .._kernels.joint_omp import batched, gram
from .._kernels.joint_omp.state import ROWS_PER_PASS, JointOmpState, SignalGroups
from .._kernels.problem import AtomArrays, OmpStoppingCriteria, OutputBuffers, ReportArrays
from .._kernels.products import TILE_ROWS
from .._kernels.simd import FEATURE_ALIGNMENT
from .._rows import map_row_blocks
from ..problems.constraints import ErrorBound
from ..problems.encoding import Encoding, join_solver_names
from . import thresholds
from .batch import Batch
from .codes import MAX_INT32_ENTRIES, CsrCodes
from .driver import (
    MIN_CAPACITY_FOR_INTERRUPTIBLE_CALL,
    SIGNALS_PER_TILE,
    allocate_feature_buffers,
    cache_per_thread,
    dispatch_coding_kernel,
    run_blocks,
)
from .normalization import EPSILON
from .omp import DEPENDENCE_THRESHOLDS, EXACT_FIT_EPSILONS
from .prepared import PreparedAtoms
from .pursuit import MAX_EXPECTED_NNZ, MAX_STATE_ELEMENTS, SLOW_CALL_PRODUCTS

_call_gram_kernel = dispatch_coding_kernel(gram.solve_joint_omp_gram)
_call_batched_kernel = dispatch_coding_kernel(batched.solve_joint_omp_batched)

_MIN_ROWS_PER_TASK = 4 * SIGNALS_PER_TILE
"""The minimum number of embedded rows in a task of the Gram solver, which amortizes the scheduling cost."""


class _EmbeddedProblem(NamedTuple):
    """A joint OMP problem in real arithmetic. `batch.bounds` has the units of the signals."""

    batch: Batch  # complex signals and atoms have interleaved real and imaginary parts
    row_boundaries: np.ndarray
    n_parts: int  # 2 for a complex problem, and otherwise 1
    criteria: OmpStoppingCriteria


class _WorkspaceShape(NamedTuple):
    """The dimensions of a workspace. Rows and support entries are those of the real embedding."""

    n_features: int
    n_padded_atoms: int
    dtype: np.dtype
    n_parts: int
    n_rows: int
    n_slots: int
    support_capacity: int


def solve_joint_omp(
    batch: Batch,
    row_boundaries: np.ndarray,
    n_nonzero: int | None,
    constraint: ErrorBound | None,
    solver: str,
) -> Encoding:
    """Run OMP with one support for each group of rows between consecutive `row_boundaries`.

    A group stops at `n_nonzero` atoms, or when all its signals satisfy `constraint`. `batch` may be complex,
    and may have missing values if each group is one signal.
    """
    atoms, is_complex = batch.atoms, batch.atoms.dtype.kind == "c"
    real_batch = _embed_complex_batch(batch) if is_complex else batch
    real_batch.bounds = None if constraint is None else as_readonly(constraint.max_error)
    real_dtype = real_batch.atoms.dtype
    max_steps = min(atoms.n_atoms, atoms.n_features, n_nonzero or atoms.n_atoms)
    criteria = OmpStoppingCriteria(max_steps, EPSILON[real_dtype], DEPENDENCE_THRESHOLDS[real_dtype], -np.inf)
    problem = _EmbeddedProblem(real_batch, row_boundaries, 2 if is_complex else 1, criteria)
    if solver == "exact":
        solver = "gram" if _should_use_gram(problem) else "batched"
    elif solver == "gram" and batch.observed is not None:
        raise ValueError("solver='gram' does not support missing values (observed); specify solver='batched'")

    codes, report = _run_solver(solver, problem)
    if not report.converged.all():
        deferred_rows, group_sizes = np.flatnonzero(~report.converged), np.diff(row_boundaries)
        deferred_sizes = group_sizes[~report.converged[row_boundaries[:-1]]]
        fallback_problem = problem._replace(
            batch=real_batch[deferred_rows],
            row_boundaries=np.cumulative_sum(deferred_sizes, include_initial=True),
        )
        fallback_codes, fallback_report = _run_solver("batched", fallback_problem)
        codes = codes.replace_rows(deferred_rows, fallback_codes)
        report.residual_norm[deferred_rows] = fallback_report.residual_norm
        report.converged[deferred_rows] = True
        solver = join_solver_names([solver if len(deferred_rows) < len(batch) else None, "batched"])
    if n_nonzero is None and constraint is not None:
        group_norms = np.repeat(np.hypot.reduceat(batch.norms, row_boundaries[:-1]), np.diff(row_boundaries))
        exact_fit_errors = EXACT_FIT_EPSILONS * criteria.epsilon * group_norms
        report.converged[:] = constraint.is_satisfied(report.residual_norm, exact_fit_errors)
    if is_complex:
        codes = CsrCodes(
            codes.indptr // 2, codes.indices[::2] // 2, codes.data.view(atoms.dtype), codes.is_in_range
        )
    return Encoding(codes.to_scipy(atoms.n_atoms), report.residual_norm, report.converged, solver=solver)


def _embed_complex_batch(batch: Batch) -> Batch:
    """Return the real batch whose features are the interleaved real and imaginary parts of `batch`."""
    real_rows = view_as_real(batch.rows)
    real_atoms = batch.atoms.get_or_build(
        "interleaved", lambda: PreparedAtoms(view_as_real(batch.atoms.atoms), real_rows.dtype, borrow=True)
    )
    observed_mask = None if batch.observed is None else as_readonly(np.repeat(batch.observed, 2, axis=1))
    return Batch(
        real_atoms, real_rows, batch.n_threads, batch.reuses_atoms, observed_mask, _norms=batch.norms
    )


def _should_use_gram(problem: _EmbeddedProblem) -> bool:
    """Return whether the Gram solver applies to `problem`, and has the lower estimated cost per group."""
    batch, n_parts, n_steps = problem.batch, problem.n_parts, problem.criteria.n_nonzero
    (n_atoms, n_features), n_groups = batch.atoms.atoms.shape, max(len(problem.row_boundaries) - 1, 1)
    n_gram_entries = n_parts * n_atoms**2
    if batch.observed is not None or n_gram_entries > thresholds.MAX_ATOMS_GRAM**2:
        return False
    if batch.reuses_atoms:
        return True
    # A real Gram matrix is symmetric, so only half of its entries need a product.
    build_cost = n_gram_entries * (n_features * n_parts / 2 + thresholds.GRAM_BUILD_COST_PER_ENTRY)
    is_cached = n_gram_entries <= thresholds.MAX_ATOMS_CACHED_GRAM**2
    row_cost = thresholds.GRAM_ROW_COST_PER_ATOM if is_cached else thresholds.UNCACHED_GRAM_ROW_COST_PER_ATOM
    gram_cost = n_atoms * (row_cost + thresholds.GRAM_UPDATE_COST_PER_ATOM_AND_STEP * n_parts * n_steps)
    # A matrix product costs the same for any number of rows up to a register tile.
    batched_cost = n_features * (
        n_atoms * max(1.0, TILE_ROWS / (n_parts * n_groups))
        + thresholds.BATCHED_ORTHOGONALIZATION_COST_PER_FEATURE_AND_STEP * (n_steps + len(batch) / n_groups)
    )
    # The last step of each group needs no products with the atoms.
    return build_cost < n_groups * n_parts * (n_steps - 1) * (batched_cost - gram_cost)


def _get_embedded_atoms(problem: _EmbeddedProblem, with_gram: bool) -> AtomArrays:
    """Return the kernels' atoms: `n_parts` rows, inverse norms and Gram rows, and one column, per atom."""
    atoms, n_threads = problem.batch.atoms, problem.batch.n_threads
    if problem.n_parts == 1:
        return atoms.get_arrays_with_gram(n_threads) if with_gram else atoms.get_arrays_with_panels()

    def embed_atoms() -> AtomArrays:
        embedded_rows = make_aligned_zeros((2 * atoms.n_atoms, atoms.rows.shape[1]), atoms.dtype)
        embedded_rows[::2] = atoms.rows
        embedded_rows[1::2, ::2], embedded_rows[1::2, 1::2] = -atoms.rows[:, 1::2], atoms.rows[:, ::2]
        return atoms.get_arrays_with_panels()._replace(
            rows=as_readonly(embedded_rows), inverse_norms=as_readonly(np.repeat(atoms.inverse_norms, 2))
        )

    def build_gram() -> AtomArrays:
        unit_rows = atom_arrays.rows * atom_arrays.inverse_norms[:, None].astype(atoms.dtype)
        gram_rows = make_aligned_zeros((len(unit_rows), atoms.n_padded_atoms), atoms.dtype)
        map_row_blocks(
            lambda row_slice: atoms.correlate_rows(unit_rows[row_slice], gram_rows[row_slice]),
            gram_rows,
            n_threads,
        )
        return atom_arrays._replace(gram=as_readonly(gram_rows))

    atom_arrays = atoms.get_or_build("embedded", embed_atoms)
    return atoms.get_or_build("embedded_gram", build_gram) if with_gram else atom_arrays


def _run_solver(solver: str, problem: _EmbeddedProblem) -> tuple[CsrCodes, ReportArrays]:
    """Return the real codes of `problem` from the kernel `solver`, with one row per signal."""
    batch, row_boundaries, n_parts, criteria = problem
    atoms, uses_gram, is_masked = batch.atoms, solver == "gram", batch.observed is not None
    signals, report = batch.to_kernel_arrays(), batch.allocate_report()
    atom_arrays = _get_embedded_atoms(problem, uses_gram)
    squared_panels = (
        as_readonly(atom_arrays.panels**2) if is_masked else make_empty_placeholder(3, atoms.dtype)
    )
    group_offsets, group_sizes = as_readonly(row_boundaries), np.diff(row_boundaries)
    mean_group_rows = n_parts * max(-(-len(batch) // max(len(group_sizes), 1)), 1)
    max_group_rows = n_parts * int(group_sizes.max(initial=1))
    max_slots = 1 if uses_gram else max(min(SIGNALS_PER_TILE // n_parts, len(group_sizes)), 1)

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        support_capacity = n_parts * min(capacity, criteria.n_nonzero)
        slot_elements = (mean_group_rows + support_capacity) * (atoms.n_padded_atoms + 2 * atoms.n_features)
        n_slots = max(min(max_slots, MAX_STATE_ELEMENTS // slot_elements), 1)
        block_rows = SIGNALS_PER_TILE if uses_gram else n_slots * mean_group_rows
        shape = _WorkspaceShape(
            atoms.n_features,
            atoms.n_padded_atoms,
            atoms.dtype,
            n_parts,
            max(block_rows, max_group_rows),
            n_slots,
            support_capacity,
        )
        inputs = criteria, signals, SignalGroups(group_offsets, n_parts, block_rows), report
        if uses_gram:
            return _call_gram_kernel(
                atoms.dtype, start, stop, nnz, out, atom_arrays, *inputs, _allocate_gram_workspace(shape)
            )
        workspace = _allocate_batched_workspace(shape, is_masked)
        return _call_batched_kernel(
            atoms.dtype, start, stop, nnz, out, atom_arrays, squared_panels, *inputs, workspace
        )

    n_steps = min(criteria.n_nonzero, MIN_CAPACITY_FOR_INTERRUPTIBLE_CALL)
    n_block_products = atom_arrays.panels.size * (max_group_rows + max_slots * n_parts * n_steps)
    group_codes = run_blocks(
        call_kernel,
        len(group_sizes),
        atoms.dtype,
        batch.n_threads,
        min_block_size=max(_MIN_ROWS_PER_TASK // mean_group_rows if uses_gram else 2 * TILE_ROWS, 1),
        expected_nnz=mean_group_rows * min(criteria.n_nonzero, MAX_EXPECTED_NNZ),
        is_slow=n_block_products > SLOW_CALL_PRODUCTS,
    )
    # The kernels record one support size per group, which applies to each signal of the group.
    index_dtype = np.int32 if len(group_codes.data) <= MAX_INT32_ENTRIES else np.int64
    row_nnz = np.repeat(np.diff(group_codes.indptr), group_sizes)
    indptr = np.cumulative_sum(row_nnz, dtype=index_dtype, include_initial=True)
    return group_codes._replace(indptr=indptr), report


def _allocate_state(shape: _WorkspaceShape) -> JointOmpState:
    feature_buffers, capacity = (
        allocate_feature_buffers(shape.n_features, shape.dtype),
        shape.support_capacity,
    )
    group_norms, sq_errors, max_sq_errors = np.zeros((3, shape.n_rows))
    coordinates, coefficients = np.zeros((2, capacity, shape.n_rows + ROWS_PER_PASS))
    return JointOmpState(
        feature_buffers,
        gains=make_aligned_zeros(shape.n_padded_atoms, shape.dtype),
        code=np.zeros(capacity),
        operand_rows=make_aligned_zeros((shape.n_rows, len(feature_buffers.signal)), shape.dtype),
        correlation=make_aligned_zeros((shape.n_rows, shape.n_padded_atoms), shape.dtype),
        group_norms=group_norms,
        sq_errors=sq_errors,
        max_sq_errors=max_sq_errors,
        coordinates=coordinates,
        coefficients=coefficients,
        update_multipliers=np.zeros((shape.n_parts, shape.n_rows + ROWS_PER_PASS), shape.dtype),
        orthogonal_sq_norm=make_aligned_zeros((shape.n_slots, shape.n_padded_atoms), shape.dtype),
        support=np.zeros((shape.n_slots, round_up(capacity, FEATURE_ALIGNMENT)), np.uint32),
        cholesky_factor=np.zeros((shape.n_slots, capacity, capacity)),
    )


@cache_per_thread
def _allocate_gram_workspace(shape: _WorkspaceShape) -> gram.JointGramWorkspace:
    return gram.JointGramWorkspace(
        _allocate_state(shape),
        products=make_aligned_zeros((shape.support_capacity, shape.n_padded_atoms), shape.dtype),
        product_offsets=np.arange(shape.support_capacity) * shape.n_padded_atoms,
        row_multipliers=np.zeros(shape.support_capacity, shape.dtype),
    )


@cache_per_thread
def _allocate_batched_workspace(shape: _WorkspaceShape, is_masked: bool) -> batched.JointBatchedWorkspace:
    """Allocate the workspace. `is_masked` is in the cache key, as a masked run overwrites the mask buffer."""
    state = _allocate_state(shape)
    n_padded_features = len(state.vectors.signal)
    return batched.JointBatchedWorkspace(
        state,
        residual=make_aligned_zeros((shape.n_rows, n_padded_features)),
        products=make_aligned_zeros((shape.n_slots * shape.n_parts, shape.n_padded_atoms), shape.dtype),
        basis=make_aligned_zeros((shape.n_slots, shape.support_capacity, n_padded_features)),
        support_sizes=np.zeros(shape.n_slots, np.int64),
        active_slots=np.zeros(shape.n_slots, np.int64),
    )
