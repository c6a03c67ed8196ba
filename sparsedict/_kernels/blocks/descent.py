"""Block coordinate descent with Anderson extrapolation (Bertrand and Massias, 2021) on a working set."""

import math

import numpy as np

from ..jit import INT64_ZERO, jit_function, jit_inline, jit_single_caller
from ..problem import INTERRUPTED
from ..simd import (
    SimdVector,
    broadcast_as,
    compute_maximum,
    count_lanes,
    fma,
    load8,
    load_as,
    load_scalar,
    reduce_sum,
    store_vector,
)
from .arrays import (
    ANDERSON_DEPTH,
    EPOCHS,
    MULTIPLY_ADDS,
    BlockWorkingSet,
    DescentBuffers,
    Subproblem,
)
from .certificate import Violations, certify_coefficients, soft_threshold
from .linear_algebra import (
    UPDATE_RANK,
    clear_entries,
    copy_entries,
    factor_cholesky,
    get_stride,
    solve_cholesky,
    store_scalar,
    subtract_gram_product,
)

_SECULAR_TOLERANCE = 0.01
"""The relative step size at which the Newton iteration for a block's norm stops.

The remaining relative error is the square of this step size.
"""
_MAX_SECULAR_STEPS = 40
"""The limit on Newton steps for a block's norm. One or two steps are typical."""
_ANDERSON_REGULARIZATION = 1e-10
"""The relative increase of the diagonal of the Anderson matrix, which is often nearly singular."""


@jit_function
def run_descent(
    working_set: BlockWorkingSet,
    subproblem: Subproblem,
    buffers: DescentBuffers,
    tol: float,
    max_epochs: int,
    flags: np.ndarray,
    work_counts: np.ndarray,
    template: SimdVector,
) -> bool:
    """Run up to `max_epochs` on `working_set`, and return whether its duality gap reaches `tol`."""
    n_entries, no_violations = subproblem.n_atoms * subproblem.stride, Violations(0.0, 0.0, 0.0)
    coefficients, correlations = working_set.coefficients, working_set.correlations
    extrapolated_coefficients, extrapolated_correlations = (
        buffers.step_history[0],
        buffers.correlation_history[0],
    )
    has_single_atom_blocks = subproblem.is_isotropic and subproblem.n_atoms == subproblem.n_blocks
    for _ in range(0, max_epochs, ANDERSON_DEPTH):
        for epoch in range(ANDERSON_DEPTH):
            steps = buffers.step_history[epoch]
            clear_entries(steps, n_entries, n_entries + 1)  # the padding that the extrapolation reads
            copy_entries(correlations, buffers.correlation_history[epoch], n_entries)
            if has_single_atom_blocks and subproblem.stride == count_lanes(template):
                _run_row_epoch(working_set, subproblem, steps, template)
            elif has_single_atom_blocks and subproblem.stride == 8 and count_lanes(template) > 1:
                _run_row_epoch(working_set, subproblem, steps, load8(steps, 0))
            else:
                _run_epoch(working_set, subproblem, steps, buffers.sq_row_norms, template)
        work_counts[EPOCHS] += ANDERSON_DEPTH
        work_counts[MULTIPLY_ADDS] += ANDERSON_DEPTH * subproblem.n_atoms * n_entries
        certificate = certify_coefficients(
            working_set, subproblem, coefficients, correlations, no_violations, template
        )
        if certificate.gap <= tol or flags[INTERRUPTED]:
            return certificate.gap <= tol
        _extrapolate_history(coefficients, correlations, buffers, n_entries)
        extrapolated_certificate = certify_coefficients(
            working_set,
            subproblem,
            extrapolated_coefficients,
            extrapolated_correlations,
            no_violations,
            template,
        )
        # Near the optimum, rounding error exceeds the difference in objective, but not in duality gap.
        if (
            extrapolated_certificate.objective < certificate.objective
            or extrapolated_certificate.gap < 0.5 * certificate.gap
        ):
            copy_entries(extrapolated_coefficients, coefficients, n_entries)
            copy_entries(extrapolated_correlations, correlations, n_entries)
            if extrapolated_certificate.gap <= tol:
                return True
    return False


@jit_function
def _run_row_epoch(
    working_set: BlockWorkingSet, subproblem: Subproblem, steps: np.ndarray, template: SimdVector
) -> None:
    """Run `_run_epoch` for blocks of one atom whose coefficients fit in one vector like `template`.

    An epoch is limited by the latency from one step to the next, so the pending steps stay in registers.
    """
    gram, gram_stride, n_atoms = working_set.gram, subproblem.gram_stride, subproblem.n_atoms
    correlations, n_lanes = working_set.correlations, count_lanes(template)
    for start in range(0, n_atoms, UPDATE_RANK):
        stop = min(start + UPDATE_RANK, n_atoms)
        step0 = step1 = step2 = broadcast_as(0, template)
        for atom in range(start, stop):
            # step0 is the most recent step. Steps that are not yet pending are zero.
            gram_row = atom * gram_stride
            coefficient = load_as(working_set.coefficients, atom * n_lanes, template)
            target = coefficient + load_as(correlations, atom * n_lanes, template)
            target = fma(step2, -load_scalar(gram, gram_row + max(atom - 3, 0)), target)
            target = fma(step1, -load_scalar(gram, gram_row + max(atom - 2, 0)), target)
            target = fma(step0, -load_scalar(gram, gram_row + max(atom - 1, 0)), target)
            if subproblem.has_entry_terms:
                target = soft_threshold(
                    target, load_scalar(working_set.l1_thresholds, atom), subproblem.positive
                )
            target_norm = math.sqrt(reduce_sum(target * target))
            shrinkage = compute_maximum(1 - load_scalar(working_set.thresholds, atom) / target_norm, 0.0)
            step2, step1, step0 = step1, step0, target * shrinkage - coefficient
            store_vector(working_set.coefficients, atom * n_lanes, target * shrinkage)
            store_vector(steps, atom * n_lanes, step0)
        subtract_gram_product(gram, subproblem, steps, start, stop, correlations, template)


@jit_single_caller
def _run_epoch(
    working_set: BlockWorkingSet,
    subproblem: Subproblem,
    steps: np.ndarray,
    sq_row_norms: np.ndarray,
    template: SimdVector,
) -> None:
    """Update each block once, applying `steps` to the correlations in batches of ≥ `UPDATE_RANK` atoms."""
    pending_start = INT64_ZERO
    for block in range(subproblem.n_blocks):
        start, stop = working_set.block_starts[block], working_set.block_starts[block + 1]
        has_changed = _update_block(
            working_set, subproblem, steps, sq_row_norms, block, pending_start, template
        )
        if not has_changed and pending_start == start:
            pending_start = stop
        elif stop - pending_start >= UPDATE_RANK or stop == subproblem.n_atoms:
            subtract_gram_product(
                working_set.gram,
                subproblem,
                steps,
                pending_start,
                stop,
                working_set.correlations,
                template,
            )
            pending_start = stop


@jit_single_caller
def _update_block(
    working_set: BlockWorkingSet,
    subproblem: Subproblem,
    steps: np.ndarray,
    sq_row_norms: np.ndarray,
    block: int,
    pending_start: int,
    template: SimdVector,
) -> bool:
    """Minimize the diagonal majorizer of the objective over `block`, and write the change to `steps`.

    The correlations do not yet include the steps of the atoms from `pending_start` to the start of `block`.
    Return False if the block is zero both before and after the update.
    """
    stride, n_lanes, zeros = (
        get_stride(subproblem, template),
        count_lanes(template),
        broadcast_as(0, template),
    )
    coefficients, curvatures = working_set.coefficients, working_set.curvatures
    start, stop = (
        load_scalar(working_set.block_starts, block),
        load_scalar(working_set.block_starts, block + 1),
    )
    threshold, l1_threshold = working_set.thresholds[block], working_set.l1_thresholds[block]
    sq_target_norm, sq_coefficients = 0.0, zeros
    for atom in range(start, stop):
        sq_targets = zeros
        for column in range(0, stride, n_lanes):
            offset = atom * stride + column
            coefficient = load_as(coefficients, offset, template)
            target = fma(
                coefficient,
                load_scalar(curvatures, atom),
                load_as(working_set.correlations, offset, template),
            )
            for pending_atom in range(pending_start, start):
                gram_entry = load_scalar(working_set.gram, atom * subproblem.gram_stride + pending_atom)
                target = fma(load_as(steps, pending_atom * stride + column, template), -gram_entry, target)
            if subproblem.has_entry_terms:
                target = soft_threshold(target, l1_threshold, subproblem.positive)
            store_vector(steps, offset, target)
            sq_targets = fma(target, target, sq_targets)
            sq_coefficients = fma(coefficient, coefficient, sq_coefficients)
        sq_row_norm = reduce_sum(sq_targets)
        store_scalar(sq_row_norms, atom, sq_row_norm)
        sq_target_norm += sq_row_norm
    shrinkage = block_norm = 0.0
    is_nonzero = sq_target_norm > threshold * threshold
    if is_nonzero:
        target_norm = math.sqrt(sq_target_norm)
        shrinkage, block_norm = 1 - threshold / target_norm, target_norm - threshold
        if not subproblem.is_isotropic:
            previous_norm = math.sqrt(reduce_sum(sq_coefficients))
            block_norm = _solve_secular_equation(
                sq_row_norms, curvatures, start, stop, threshold, block_norm, previous_norm
            )
    for atom in range(start, stop):
        if is_nonzero and not subproblem.is_isotropic:
            shrinkage = block_norm / (load_scalar(curvatures, atom) * block_norm + threshold)
        for offset in range(atom * stride, (atom + 1) * stride, n_lanes):
            new_coefficient = load_as(steps, offset, template) * shrinkage
            store_vector(steps, offset, new_coefficient - load_as(coefficients, offset, template))
            store_vector(coefficients, offset, new_coefficient)
    return is_nonzero or reduce_sum(sq_coefficients) > 0


@jit_inline
def _solve_secular_equation(
    sq_row_norms: np.ndarray,
    curvatures: np.ndarray,
    start: int,
    stop: int,
    threshold: float,
    min_norm: float,
    initial_norm: float,
) -> float:
    """Return the block norm η at which S = Σ sq_row_norms/(curvatures·η + threshold)² equals 1.

    1/√S is concave and increasing in η, so Newton's method on 1/√S converges from any `initial_norm`.
    """
    block_norm = max(initial_norm, min_norm)
    for _ in range(_MAX_SECULAR_STEPS):
        sq_sum = slope = 0.0
        for atom in range(start, stop):
            curvature = load_scalar(curvatures, atom)
            inverse_denominator = 1 / (curvature * block_norm + threshold)
            term = load_scalar(sq_row_norms, atom) * inverse_denominator * inverse_denominator
            sq_sum += term
            slope += term * curvature * inverse_denominator
        step = (math.sqrt(sq_sum) - 1) * (sq_sum / slope)
        block_norm = max(block_norm + step, min_norm)
        if not abs(step) > _SECULAR_TOLERANCE * block_norm:
            break
    return block_norm


@jit_function
def _extrapolate_history(
    coefficients: np.ndarray, correlations: np.ndarray, buffers: DescentBuffers, n_entries: int
) -> None:
    """Write the extrapolated `coefficients` and `correlations` to row 0 of the two histories in `buffers`.

    The extrapolation is the affine combination of the epochs' results whose combined steps have minimum norm.
    """
    steps, matrix, weights = buffers.step_history, buffers.anderson_matrix, buffers.anderson_weights
    row_length, zeros = steps.shape[1], broadcast_as(0, load8(steps, 0))
    for i in range(ANDERSON_DEPTH):
        for j in range(i + 1):
            products = zeros
            for k in range(0, n_entries, 8):
                products = fma(load8(steps, i * row_length + k), load8(steps, j * row_length + k), products)
            matrix[i * ANDERSON_DEPTH + j] = reduce_sum(products)
        matrix[i * ANDERSON_DEPTH + i] *= 1 + _ANDERSON_REGULARIZATION
        weights[i] = 1
    factor_cholesky(matrix, len(weights))
    solve_cholesky(matrix, len(weights), weights)
    weight_sum = 0.0
    for i in range(ANDERSON_DEPTH):
        weight_sum += weights[i]
    inverse_sum = 1 / weight_sum if weight_sum > 0 else 0.0
    for k in range(0, n_entries, 8):
        last_correlations = load8(correlations, k)
        new_coefficients, new_correlations, cumulative_weight = load8(coefficients, k), last_correlations, 0.0
        for epoch in range(1, ANDERSON_DEPTH):
            weight, offset = weights[epoch - 1] * inverse_sum, epoch * row_length + k
            cumulative_weight += weight
            new_coefficients = fma(load8(steps, offset), -cumulative_weight, new_coefficients)
            correlation_change = load8(buffers.correlation_history, offset) - last_correlations
            new_correlations = fma(correlation_change, weight, new_correlations)
        store_vector(steps, k, new_coefficients)
        store_vector(buffers.correlation_history, k, new_correlations)
