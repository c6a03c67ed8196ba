"""The multipass OMP kernel.

Each pass processes a block of signals. A signal's slot is its row index in the block.
"""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel
from ..problem import (
    INTERRUPTED,
    OUTPUT_FULL,
    PAUSED,
    AtomArrays,
    OmpStoppingCriteria,
    OutputBuffers,
    ReportArrays,
    SignalArrays,
    round_to_float32,
    write_code,
)
from ..products import dot_rows
from ..quantization import INT8_BIAS, QuantizedRows, quantize_row
from ..residual import FeatureBuffers, compute_residual, load_signal
from .byte_products import MAX_RESIDUAL_MAGNITUDE, quantize_to_bytes
from .candidates import MultipassAtoms, PassBuffers, scan_atoms, select_candidates
from .support import (
    SelectionBuffers,
    Support,
    correct_coefficients,
    extend_support,
    get_negligible_norm,
    orthogonalize_candidates,
    prune_support,
)

_MAX_EXTRA_PASSES = 4
"""The maximum number of passes after the scheduled passes, to exchange atoms or replace eliminated atoms."""
_MAX_REFINEMENT_STEPS = 10
"""The maximum number of iterative refinement steps.

A step typically gains three decimal digits, so exceeding this limit indicates a singular support.
"""
_EXACT_FIT_EPSILONS = 64
"""A unit signal whose residual norm is at most this multiple of epsilon needs no more atoms."""


class PassSchedule(NamedTuple):
    """The settings of each pass. The last entry of an array also applies to all later passes."""

    support_sizes: np.ndarray  # the target size after each pass; the final support is pruned to n_nonzero
    error_ratios: np.ndarray  # another pass runs if new/previous squared error is below this ratio


class MultipassWorkspace(NamedTuple):
    """The state of a block of signals. `support_atoms` and all later fields have one row per slot."""

    features: FeatureBuffers
    pass_buffers: PassBuffers
    selection: SelectionBuffers
    int16_residuals: QuantizedRows  # one row per slot, at unit norm
    support_atoms: np.ndarray
    coefficients: np.ndarray
    inverse_grams: np.ndarray
    support_sizes: np.ndarray
    residual_norms: np.ndarray
    active_slots: np.ndarray  # the slot of each row of `pass_buffers`


@jit_inline
def _get_support(slot: int, workspace: MultipassWorkspace) -> Support:
    """Return a view of the support of `slot`."""
    return Support(workspace.support_atoms[slot], workspace.coefficients[slot], workspace.inverse_grams[slot])


@jit_function
def _update_residual(slot: int, atoms: AtomArrays, workspace: MultipassWorkspace) -> float:
    """Compute the residual of the loaded signal under the code of `slot`, and return its norm."""
    sq_norm = compute_residual(
        workspace.features,
        atoms.rows,
        atoms.inverse_norms,
        workspace.support_atoms[slot],
        workspace.coefficients[slot],
        workspace.support_sizes[slot],
    )[0]
    workspace.residual_norms[slot] = math.sqrt(sq_norm)
    return math.sqrt(sq_norm)


@jit_function
def _enqueue_residual(slot: int, pass_row: int, workspace: MultipassWorkspace) -> None:
    """Quantize the current residual, which belongs to `slot`, as row `pass_row` of the next pass."""
    int16_residuals, buffers = workspace.int16_residuals, workspace.pass_buffers
    quantize_row(
        workspace.features.residual, 1 / workspace.residual_norms[slot], False, 0, int16_residuals, slot
    )
    int16_row, byte_row = (
        int16_residuals.words[slot].view(np.int16),
        buffers.residual_words[pass_row].view(np.int8),
    )
    entry_sum = quantize_to_bytes(int16_row, MAX_RESIDUAL_MAGNITUDE, 0, byte_row)[1]
    buffers.bias_corrections[pass_row] = -INT8_BIAS * entry_sum
    workspace.active_slots[pass_row] = slot


@jit_function
def _refine_coefficients(
    slot: int,
    atoms: AtomArrays,
    int16_error: float,
    criteria: OmpStoppingCriteria,
    workspace: MultipassWorkspace,
) -> bool:
    """Fit the coefficients of `slot` in the working precision, and return whether the fit converged.

    The residual must be current. The inverse Gram matrix of the int16 atoms preconditions each step.
    """
    support, buffers = _get_support(slot, workspace), workspace.selection
    for _ in range(_MAX_REFINEMENT_STEPS):
        support_size, trace = workspace.support_sizes[slot], 0.0
        buffers.support_products[:] = 0
        residual = workspace.features.residual
        dot_rows(
            atoms.rows, support.atoms, support_size, residual, atoms.inverse_norms, buffers.support_products
        )
        sq_correction = correct_coefficients(support, support_size, buffers)
        for i in range(support_size):
            trace += support.inverse_gram[i, i]
        workspace.support_sizes[slot] = prune_support(
            support, support_size, criteria.n_nonzero, workspace.residual_norms[slot], criteria, buffers
        )
        # A step multiplies the error by about `int16_error` times the norm of the support's pseudoinverse.
        sq_error = sq_correction * int16_error**2 * trace
        if workspace.support_sizes[slot] == support_size and sq_error <= get_negligible_norm(criteria) ** 2:
            return True
        _update_residual(slot, atoms, workspace)
    return False


@jit_function
def _finish_signal(
    slot: int,
    signal_norm: float,
    atoms: AtomArrays,
    int16_error: float,
    criteria: OmpStoppingCriteria,
    workspace: MultipassWorkspace,
) -> bool:
    """Compute the final coefficients and residual norm of `slot`, and return whether its code is complete."""
    has_converged = _refine_coefficients(slot, atoms, int16_error, criteria, workspace)
    support, support_size = _get_support(slot, workspace), workspace.support_sizes[slot]
    if atoms.rows.itemsize == 4:
        for i in range(support_size):
            output_scale = atoms.inverse_norms[support.atoms[i]] * signal_norm
            support.coefficients[i] = round_to_float32(support.coefficients[i], output_scale)
    is_exact_fit = _update_residual(slot, atoms, workspace) <= _EXACT_FIT_EPSILONS * criteria.epsilon
    return has_converged and (support_size == criteria.n_nonzero or is_exact_fit)


@jit_function
def _update_support(
    pass_row: int,
    pass_index: int,
    integer_atoms: MultipassAtoms,
    schedule: PassSchedule,
    criteria: OmpStoppingCriteria,
    workspace: MultipassWorkspace,
) -> None:
    """Extend and prune the support of the signal in row `pass_row` of pass `pass_index`."""
    slot, buffers = workspace.active_slots[pass_row], workspace.selection
    support, support_size = _get_support(slot, workspace), workspace.support_sizes[slot]
    residual_words, residual_norm = workspace.int16_residuals.words[slot], workspace.residual_norms[slot]
    last_pass = len(schedule.support_sizes) - 1
    target_size = schedule.support_sizes[min(pass_index, last_pass)]
    n_candidates = select_candidates(pass_row, workspace.pass_buffers, buffers.candidates)
    orthogonalize_candidates(
        residual_words, residual_norm, support, support_size, n_candidates, integer_atoms, buffers
    )
    support_size = extend_support(
        support, support_size, target_size, n_candidates, residual_norm, integer_atoms, criteria, buffers
    )
    max_size = support_size if pass_index < last_pass else criteria.n_nonzero
    workspace.support_sizes[slot] = prune_support(
        support, support_size, max_size, residual_norm, criteria, buffers
    )


@jit_kernel
def solve_omp_multipass(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: AtomArrays,
    integer_atoms: MultipassAtoms,
    schedule: PassSchedule,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    report: ReportArrays,
    workspace: MultipassWorkspace,
) -> tuple[int, int, int]:
    """Encode one block from `start`. Returns the next signal, the number of entries, and the status.

    `converged` is False where the least-squares fit failed, or an inexact code has under `n_nonzero` atoms.
    """
    n_slots, n_passes = min(len(workspace.active_slots), stop - start), len(schedule.support_sizes)
    if n_entries + n_slots * criteria.n_nonzero > len(out.data):
        return start, n_entries, OUTPUT_FULL
    n_active, pass_index = 0, 0
    for slot in range(n_slots):
        workspace.support_sizes[slot] = 0
        workspace.coefficients[slot] = 0
        workspace.inverse_grams[slot] = 0
        report.converged[start + slot] = True
        load_signal(workspace.features, signals, start + slot)
        if _update_residual(slot, atoms, workspace) > 0:
            _enqueue_residual(slot, n_active, workspace)
            n_active += 1
    while n_active:
        scan_atoms(
            n_active, integer_atoms, 1.0 if criteria.min_correlation == 0 else -1.0, workspace.pass_buffers
        )
        n_rows, n_active = n_active, 0
        error_ratio = schedule.error_ratios[min(pass_index, len(schedule.error_ratios) - 1)]
        for pass_row in range(n_rows):
            if out.flags[INTERRUPTED]:
                return start, n_entries, PAUSED
            slot = workspace.active_slots[pass_row]
            previous_norm = workspace.residual_norms[slot]
            _update_support(pass_row, pass_index, integer_atoms, schedule, criteria, workspace)
            load_signal(workspace.features, signals, start + slot)
            residual_norm, support_size = (
                _update_residual(slot, atoms, workspace),
                workspace.support_sizes[slot],
            )
            needs_pass = (
                support_size < criteria.n_nonzero or residual_norm**2 < error_ratio * previous_norm**2
            )
            is_exact_fit = residual_norm <= get_negligible_norm(criteria)
            if needs_pass and not is_exact_fit and pass_index + 1 < n_passes + _MAX_EXTRA_PASSES:
                _enqueue_residual(slot, n_active, workspace)
                n_active += 1
            else:
                report.converged[start + slot] = _finish_signal(
                    slot, signals.norm[start + slot], atoms, integer_atoms.int16_error, criteria, workspace
                )
        pass_index += 1
    for slot in range(n_slots):
        row, support, support_size = (
            start + slot,
            _get_support(slot, workspace),
            workspace.support_sizes[slot],
        )
        write_code(
            out,
            n_entries,
            support.atoms,
            support.coefficients,
            support_size,
            atoms.inverse_norms,
            signals.norm[row],
        )
        out.indptr[row + 1] = support_size
        report.residual_norm[row] = workspace.residual_norms[slot] * signals.norm[row]
        n_entries += support_size
    return start + n_slots, n_entries, PAUSED
