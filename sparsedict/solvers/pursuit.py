"""The OMP solvers "gram", "batched" and "batched_int8"."""

import numpy as np

from .._arrays import as_readonly, make_aligned_zeros, make_empty_placeholder, round_up
from .._kernels.omp import batched, gram
from .._kernels.omp.state import OmpState
from .._kernels.problem import OmpStoppingCriteria, OutputBuffers
from .._kernels.products import TILE_ROWS
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT
from . import planner
from .batch import Batch
from .codes import CsrCodes
from .driver import (
    MIN_CAPACITY_FOR_INTERRUPTIBLE_CALL,
    SIGNALS_PER_TILE,
    allocate_feature_buffers,
    cache_per_thread,
    dispatch_coding_kernel,
    run_blocks,
)
from .plan import Solution, Step, defer_unconverged
from .prepared import NO_INT8_PANELS, allocate_quantized_rows

_call_gram_kernel = dispatch_coding_kernel(gram.solve_omp_gram)
_call_batched_kernel = dispatch_coding_kernel(batched.solve_omp_batched)

MAX_EXPECTED_NNZ = 40
"""The maximum nnz per signal that is preallocated in the output buffer, which grows on demand."""
_CACHED_STATE_ELEMENTS = 1 << 18
"""The preferred state size of the signals that share a matrix product, which fits in the CPU cache."""
MAX_STATE_ELEMENTS = 1 << 24
"""The maximum state size of the signals that share a matrix product, which bounds the memory use."""
_CACHED_ATOM_ELEMENTS = 1 << 21
"""The dictionary size from which atoms exceed the CPU cache, so `min_slots` grows to amortize the reads."""
SLOW_CALL_PRODUCTS = 2e10
"""The number of multiplications per kernel call above which `call_interruptibly` is used."""


def solve_gram_omp(
    batch: Batch, criteria: OmpStoppingCriteria, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Encode each signal through the Gram matrix. Defer the signals that rounding may have affected."""
    atom_arrays, dtype = batch.atoms.get_arrays_with_gram(batch.n_threads), batch.atoms.dtype
    signals, report = batch.to_kernel_arrays(), batch.allocate_report()

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        capacity = min(capacity, criteria.n_nonzero)
        workspace = _allocate_gram_workspace(batch.atoms.n_features, len(atom_arrays.gram), dtype, capacity)
        return _call_gram_kernel(
            dtype, start, stop, nnz, out, atom_arrays, criteria, signals, report, workspace
        )

    codes = run_blocks(
        call_kernel,
        len(batch.rows),
        dtype,
        batch.n_threads,
        min_block_size=4 * SIGNALS_PER_TILE,
        expected_nnz=min(criteria.n_nonzero, MAX_EXPECTED_NNZ),
    )
    return defer_unconverged(codes, report)


def solve_batched_omp(
    batch: Batch, criteria: OmpStoppingCriteria, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Encode blocks of signals, with one matrix product per OMP step for each block.

    In int8, a signal is deferred if too many atoms score within the quantization error of the top score.
    """
    prepared_atoms, dtype, n_signals = batch.atoms, batch.atoms.dtype, len(batch.rows)
    signals, report = batch.to_kernel_arrays(), batch.allocate_report()
    uses_int8, is_masked = step.solver == "batched_int8", batch.observed is not None
    uses_panels = not uses_int8 and planner.should_pack_omp_panels(batch)
    atom_arrays = (
        prepared_atoms.get_arrays_with_panels(batch.n_threads) if uses_panels else prepared_atoms.arrays
    )
    int8_panels = prepared_atoms.get_int8_panels(batch.n_threads) if uses_int8 else NO_INT8_PANELS
    squared_panels = (
        as_readonly(atom_arrays.panels * atom_arrays.panels)
        if is_masked
        else make_empty_placeholder(3, dtype)
    )
    min_slots = 4 * TILE_ROWS if atom_arrays.rows.size < _CACHED_ATOM_ELEMENTS else 16 * TILE_ROWS

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        capacity = min(capacity, criteria.n_nonzero)
        state_elements_per_signal = 3 * prepared_atoms.n_padded_atoms + 2 * atom_arrays.rows.shape[1] * (
            capacity + 2
        )
        n_slots = max(
            _CACHED_STATE_ELEMENTS // state_elements_per_signal,
            min(min_slots, MAX_STATE_ELEMENTS // state_elements_per_signal),
            1,
        )
        workspace = _allocate_batched_workspace(
            min(n_slots, n_signals), prepared_atoms.atoms.shape, dtype, capacity, is_masked, uses_int8
        )
        return _call_batched_kernel(
            dtype,
            start,
            stop,
            nnz,
            out,
            atom_arrays,
            squared_panels,
            int8_panels,
            criteria,
            signals,
            report,
            workspace,
        )

    n_products = (
        min(n_signals, 16 * TILE_ROWS)
        * min(criteria.n_nonzero, MIN_CAPACITY_FOR_INTERRUPTIBLE_CALL)
        * atom_arrays.rows.size
    )
    codes = run_blocks(
        call_kernel,
        n_signals,
        dtype,
        batch.n_threads,
        min_block_size=4 * TILE_ROWS,
        expected_nnz=min(criteria.n_nonzero, MAX_EXPECTED_NNZ),
        is_slow=n_products > SLOW_CALL_PRODUCTS,
    )
    return defer_unconverged(codes, report)


def _allocate_state(n_slots: int, n_atoms: int, dtype: np.dtype, capacity: int) -> OmpState:
    correlations, orthogonal_sq_norms = make_aligned_zeros((2, n_slots, n_atoms), dtype)
    coordinates, coefficients = np.zeros((2, n_slots, capacity))
    atom_indices = np.zeros((n_slots, round_up(capacity, FEATURE_ALIGNMENT)), np.uint32)
    cholesky_factor = np.zeros((n_slots, capacity, capacity))
    return OmpState(
        correlations, orthogonal_sq_norms, atom_indices, cholesky_factor, coordinates, coefficients
    )


@cache_per_thread
def _allocate_gram_workspace(
    n_features: int, n_atoms: int, dtype: np.dtype, capacity: int
) -> gram.GramOmpWorkspace:
    correlation_buffer = make_aligned_zeros((SIGNALS_PER_TILE + capacity + TILE_ROWS, n_atoms), dtype)
    return gram.GramOmpWorkspace(
        _allocate_state(1, n_atoms, dtype, capacity),
        allocate_feature_buffers(n_features, dtype),
        block_correlations=correlation_buffer[:SIGNALS_PER_TILE],
        products=correlation_buffer[SIGNALS_PER_TILE:-TILE_ROWS],
        product_offsets=np.arange(capacity) * n_atoms,
        row_multipliers=np.empty((TILE_ROWS, capacity), dtype),
        lookahead_atoms=np.zeros(TILE_ROWS, np.int64),
        lookahead_rows=correlation_buffer[-TILE_ROWS:],
    )


@cache_per_thread
def _allocate_batched_workspace(
    n_slots: int,
    atoms_shape: tuple[int, int],
    dtype: np.dtype,
    capacity: int,
    is_masked: bool,
    uses_int8: bool,
) -> batched.BatchedOmpWorkspace:
    """Allocate the workspace. `is_masked` is in the cache key, as a masked run overwrites the mask buffer."""
    feature_buffers, n_padded_atoms = (
        allocate_feature_buffers(atoms_shape[1], dtype),
        round_up(atoms_shape[0], ATOM_ALIGNMENT),
    )
    n_padded_features, n_quantized_rows = len(feature_buffers.signal), n_slots if uses_int8 else 0
    return batched.BatchedOmpWorkspace(
        _allocate_state(n_slots, n_padded_atoms, dtype, capacity),
        feature_buffers,
        basis=make_aligned_zeros((n_slots, capacity, n_padded_features)),
        residual=make_aligned_zeros((n_slots, n_padded_features)),
        feasible_coefficients=np.zeros((n_slots, capacity)),
        counters=np.zeros((n_slots, 5), np.int64),
        active_slots=np.zeros(n_slots, np.int64),
        directions=make_aligned_zeros((n_slots, n_padded_features), dtype),
        quantized_directions=allocate_quantized_rows(n_quantized_rows, n_padded_features, is_int8=True),
        products=make_aligned_zeros((n_slots, n_padded_atoms), dtype),
        residual_error=make_aligned_zeros((n_quantized_rows, n_padded_features)),
        span_error=np.zeros(n_slots),
        atom_indices=np.arange(atoms_shape[0], dtype=np.uint32),
    )
