"""The approximate OMP solver "multipass", which selects several atoms per pass over the dictionary."""

import functools
import math

import numpy as np

from .._arrays import as_readonly, make_aligned_zeros, make_empty_placeholder, round_up
from .._kernels.multipass.candidates import MultipassAtoms, PassBuffers, quantize_atoms_to_bytes
from .._kernels.multipass.solver import MultipassWorkspace, PassSchedule, solve_omp_multipass
from .._kernels.multipass.support import SelectionBuffers
from .._kernels.problem import OmpStoppingCriteria, OutputBuffers
from .._kernels.products import TILE_ROWS, pack_panels
from .._kernels.simd import FEATURE_ALIGNMENT, PANEL_BYTES
from .._rows import map_row_blocks
from .batch import Batch
from .codes import CsrCodes
from .driver import allocate_feature_buffers, cache_per_thread, dispatch_coding_kernel, run_blocks
from .plan import Solution, Step, defer_unconverged
from .prepared import PreparedAtoms, allocate_quantized_rows

_call_kernel = dispatch_coding_kernel(solve_omp_multipass)

_SURPLUS_FRACTION = 0.18
"""The support grows beyond `n_nonzero` by this fraction, and backward elimination removes the surplus."""
_SUPPORT_PER_SQUARED_PASS_COUNT = 2.5
"""The default ratio max_support / n_passes², which balances the pass cost and the candidate cost."""
_CANDIDATES_PER_STEP = 4.5
"""The number of candidates of a pass, per atom that the pass adds."""
_CANDIDATES_PER_STEP_FIXED_PASSES = 2
"""Replaces `_CANDIDATES_PER_STEP` if the caller specifies `n_passes`, which favors speed over error."""
_KEYS_PER_CANDIDATE = 2
"""The key buffer capacity per candidate. A larger value means fewer compactions but more insertions."""
_FIRST_EXCHANGE_ERROR_RATIO = 0.75
"""The squared-error ratio (new / old) of the last scheduled pass below which an exchange pass runs."""
_NEXT_EXCHANGE_ERROR_RATIO = 0.9
"""Exchange passes continue while the squared-error ratio (new / old) is below this threshold."""
_ATOMS_PER_PANEL = PANEL_BYTES // 4
"""A row of a panel contains one int32, with four features, for each atom."""
_MAX_SLOTS = 16 * TILE_ROWS
"""The maximum number of signals per pass, sufficient to amortize reading the atoms from main memory."""
_MAX_STATE_ELEMENTS = 1 << 22
"""The maximum total element count of the inverse Gram matrices in a workspace."""
_SLOW_CALL_PRODUCTS = 5e10
"""The number of 8-bit multiplications per kernel call above which `call_interruptibly` is used."""


def solve_multipass_omp(
    batch: Batch, criteria: OmpStoppingCriteria, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Encode `batch` in `step.n_passes` passes. Defer the signals whose supports int16 cannot resolve."""
    atoms, dtype, n_signals = batch.atoms, batch.atoms.dtype, len(batch.rows)
    signals, report = batch.to_kernel_arrays(), batch.allocate_report()
    quantized_atoms = atoms.get_or_build("multipass", lambda: _quantize_atoms(atoms, batch.n_threads))
    schedule, n_candidates = _make_schedule(criteria.n_nonzero, step.n_passes)
    max_support, n_passes = int(schedule.support_sizes[-1]), len(schedule.support_sizes)
    n_slots = max(min(_MAX_SLOTS, _MAX_STATE_ELEMENTS // max_support**2, n_signals), 1)

    def call_kernel(
        start: int, stop: int, nnz: int, out: OutputBuffers, capacity: int
    ) -> tuple[int, int, int]:
        workspace = _allocate_workspace(n_slots, atoms.n_features, dtype, max_support, n_candidates)
        return _call_kernel(
            dtype,
            start,
            stop,
            nnz,
            out,
            atoms.arrays,
            quantized_atoms,
            schedule,
            criteria,
            signals,
            report,
            workspace,
        )

    products_per_pass = atoms.n_features * (atoms.n_atoms + max_support * n_candidates)
    codes = run_blocks(
        call_kernel,
        n_signals,
        dtype,
        batch.n_threads,
        min_block_size=4 * TILE_ROWS,
        expected_nnz=criteria.n_nonzero,
        is_slow=n_slots * n_passes * products_per_pass > _SLOW_CALL_PRODUCTS,
    )
    return defer_unconverged(codes, report)


@functools.lru_cache(maxsize=32)
def _make_schedule(n_nonzero: int, n_passes: int | None) -> tuple[PassSchedule, int]:
    """Return the schedule and the number of candidates per pass.

    The default schedule matches the error of exact OMP. Specifying `n_passes` selects a cheaper schedule,
    with no surplus atoms, no exchange passes and fewer candidates.
    """
    if n_passes is None:
        max_support = n_nonzero + 1 + math.ceil(_SURPLUS_FRACTION * n_nonzero)
        n_passes = math.ceil(math.sqrt(max_support / _SUPPORT_PER_SQUARED_PASS_COUNT))
        exchange_ratios = [_FIRST_EXCHANGE_ERROR_RATIO, _NEXT_EXCHANGE_ERROR_RATIO]
        candidates_per_step = _CANDIDATES_PER_STEP
    else:
        max_support, exchange_ratios, candidates_per_step = (
            n_nonzero,
            [0.0],
            _CANDIDATES_PER_STEP_FIXED_PASSES,
        )
    n_passes = min(n_passes, n_nonzero)
    support_sizes = np.arange(1, n_passes + 1) * max_support // n_passes
    error_ratios = np.array([math.inf] * (n_passes - 1) + exchange_ratios)
    n_candidates = round_up(math.ceil(candidates_per_step * max_support / n_passes), FEATURE_ALIGNMENT)
    return PassSchedule(as_readonly(support_sizes), as_readonly(error_ratios)), n_candidates


def _quantize_atoms(atoms: PreparedAtoms, n_threads: int) -> MultipassAtoms:
    """Return `atoms` in the kernel's int16 and 8-bit formats."""
    int16_atoms = atoms.get_quantized_atoms(False, n_threads)[0]
    int16_rows = as_readonly(int16_atoms.words.view(np.int16))
    int8_rows = np.empty(atoms.rows.shape, np.int8)
    int8_quantization_steps, squared_norms = (
        make_aligned_zeros(atoms.n_padded_atoms, np.float32),
        np.empty(atoms.n_atoms),
    )
    map_row_blocks(
        lambda atom_slice: quantize_atoms_to_bytes(
            int16_rows[atom_slice],
            int8_rows[atom_slice],
            int8_quantization_steps[atom_slice],
            squared_norms[atom_slice],
        ),
        atoms.rows,
        n_threads,
    )
    int8_words = int8_rows.view(np.int32)
    panels = make_aligned_zeros(
        (atoms.n_padded_atoms // _ATOMS_PER_PANEL, int8_words.shape[1], _ATOMS_PER_PANEL), np.int32
    )
    pack_panels(int8_words, make_empty_placeholder(1, np.float64), panels)
    return MultipassAtoms(
        panels, int8_quantization_steps, int16_atoms.words, squared_norms, float(int16_atoms.error.max())
    )


@cache_per_thread
def _allocate_workspace(
    n_slots: int, n_features: int, dtype: np.dtype, max_support: int, n_candidates: int
) -> MultipassWorkspace:
    """Allocate the kernel's workspace for `n_slots` signals."""
    feature_buffers, padded_support_capacity = (
        allocate_feature_buffers(n_features, dtype),
        round_up(max_support, FEATURE_ALIGNMENT),
    )
    correlations, orthogonal_sq_norms, gains, candidate_row = make_aligned_zeros((4, n_candidates))
    support_products, support_weights = make_aligned_zeros((2, padded_support_capacity))
    return MultipassWorkspace(
        feature_buffers,
        PassBuffers(
            residual_words=make_aligned_zeros((n_slots, len(feature_buffers.signal) // 4), np.int32),
            bias_corrections=np.zeros(n_slots, np.int32),
            keys=make_aligned_zeros(
                (n_slots, _KEYS_PER_CANDIDATE * n_candidates + _ATOMS_PER_PANEL), np.int64
            ),
            key_counts=np.zeros(n_slots, np.int64),
            thresholds=np.zeros(n_slots, np.float32),
            panel_scores=make_aligned_zeros(_ATOMS_PER_PANEL, np.float32),
            n_candidates=n_candidates,
        ),
        SelectionBuffers(
            candidates=np.zeros(n_candidates, np.int32),
            correlations=correlations,
            orthogonal_sq_norms=orthogonal_sq_norms,
            gains=gains,
            candidate_row=candidate_row,
            cross_gram=make_aligned_zeros((padded_support_capacity, n_candidates)),
            support_products=support_products,
            support_weights=support_weights,
        ),
        int16_residuals=allocate_quantized_rows(n_slots, len(feature_buffers.signal), is_int8=False),
        support_atoms=np.zeros((n_slots, padded_support_capacity), np.int32),
        coefficients=make_aligned_zeros((n_slots, padded_support_capacity)),
        inverse_grams=make_aligned_zeros((n_slots, max_support, padded_support_capacity)),
        support_sizes=np.zeros(n_slots, np.int64),
        residual_norms=np.zeros(n_slots),
        active_slots=np.zeros(n_slots, np.int64),
    )
