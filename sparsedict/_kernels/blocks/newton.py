"""The semismooth Newton augmented Lagrangian method (Li, Sun and Toh, 2018) on a working set.

This method solves the subproblems on which coordinate descent converges slowly: subproblems with coherent or
dependent atoms, near-zero penalties or unpenalized blocks. It is the proximal point method with the step size
tau. The dual objective of each proximal step is a smooth, convex function of the residual of `iterate`, and
is minimal where `iterate` equals ``prox_point = prox(center + tau·correlations)``. The proximal term keeps
each Newton system positive definite.
"""

import math

import numpy as np

from ..jit import INT64_ZERO, jit_function, jit_inline, jit_single_caller
from ..problem import INTERRUPTED
from ..simd import load_register, load_scalar
from .arrays import MULTIPLY_ADDS, NEWTON_STEPS, BlockWorkingSet, NewtonBuffers, Subproblem
from .certificate import Violations, certify_coefficients, soft_threshold
from .linear_algebra import (
    clear_entries,
    copy_entries,
    factor_cholesky,
    make_single_lane,
    solve_cholesky,
    store_scalar,
    subtract_gram_product,
)

_MAX_NEWTON_STEPS = 150
"""The limit on Newton steps per subproblem. Ill-conditioned subproblems typically need 10 to 40."""
_INITIAL_TAU_FACTOR = 10.0
"""The initial tau, as a multiple of the ratio of the coefficients to their thresholds."""
_TAU_GROWTH = 6.0
"""The factor by which tau increases per proximal step. Larger factors need more Newton steps."""
_MAX_TAU = 1e12
"""The upper limit of tau, which multiplies the rounding errors of the correlations in `prox_point`."""
_PROXIMAL_STEP_TOLERANCE = 0.1
"""A proximal step ends when the Newton decrement is this fraction of ‖prox_point − center‖²/tau."""
_SLOPE_TOLERANCE = 0.1
"""The line search ends when the magnitude of the slope is this fraction of the initial slope."""
_MAX_LINE_SEARCH_STEPS = 60
"""The maximum number of bisection steps, which exceeds the number of significand bits of float64."""


@jit_function
def run_newton(
    working_set: BlockWorkingSet,
    subproblem: Subproblem,
    buffers: NewtonBuffers,
    tol: float,
    flags: np.ndarray,
    work_counts: np.ndarray,
) -> bool:
    """Update the coefficients of `working_set`, and return whether their duality gap reaches `tol`."""
    n_entries = subproblem.n_atoms * subproblem.stride
    copy_entries(working_set.coefficients, buffers.iterate, n_entries)
    copy_entries(working_set.coefficients, buffers.center, n_entries)
    copy_entries(working_set.correlations, buffers.correlations, n_entries)
    tau = _choose_initial_tau(working_set, subproblem)
    for _ in range(_MAX_NEWTON_STEPS):
        _evaluate_prox(working_set, subproblem, buffers, tau, 0.0)
        _compute_direction(working_set, subproblem, buffers, tau)
        work_counts[NEWTON_STEPS] += 1
        work_counts[MULTIPLY_ADDS] += subproblem.n_atoms**2 * (
            subproblem.n_atoms // 4 + 4 * subproblem.stride
        )
        decrement = _search_line(working_set, subproblem, buffers, tau)
        sq_distance = 0.0
        for i in range(n_entries):
            sq_distance += (buffers.prox_point[i] - buffers.center[i]) ** 2
        if _extract_coefficients(working_set, subproblem, buffers) <= tol:
            return True
        if flags[INTERRUPTED]:
            break
        if decrement * tau <= _PROXIMAL_STEP_TOLERANCE * sq_distance:
            copy_entries(buffers.prox_point, buffers.center, n_entries)
            tau = min(tau * _TAU_GROWTH, _MAX_TAU)
    return False


@jit_single_caller
def _choose_initial_tau(working_set: BlockWorkingSet, subproblem: Subproblem) -> float:
    """Return a tau for which one proximal step can shrink a typical block of the coefficients to zero."""
    sq_norm = penalty = 0.0
    for block in range(subproblem.n_blocks):
        start, stop = _get_entry_range(working_set, subproblem, block)
        sq_block_norm = 0.0
        for i in range(start, stop):
            sq_block_norm += working_set.coefficients[i] ** 2
        sq_norm += sq_block_norm
        penalty += (working_set.thresholds[block] + working_set.l1_thresholds[block]) * math.sqrt(
            sq_block_norm
        )
    return min(_INITIAL_TAU_FACTOR * max(sq_norm / penalty if penalty > 0 else 1.0, 1.0), _MAX_TAU)


@jit_inline
def _get_entry_range(working_set: BlockWorkingSet, subproblem: Subproblem, block: int) -> tuple[int, int]:
    """Return the start and stop offsets of `block` in a coefficient matrix."""
    block_starts = working_set.block_starts
    return block_starts[block] * subproblem.stride, block_starts[block + 1] * subproblem.stride


@jit_function
def _subtract_full_product(
    gram: np.ndarray, subproblem: Subproblem, steps: np.ndarray, out: np.ndarray
) -> None:
    """Subtract ``gram @ steps`` from `out`."""
    if subproblem.stride == 1:
        subtract_gram_product(
            gram, subproblem, steps, INT64_ZERO, subproblem.n_atoms, out, make_single_lane()
        )
    else:
        subtract_gram_product(
            gram, subproblem, steps, INT64_ZERO, subproblem.n_atoms, out, load_register(gram, 0)
        )


@jit_function
def _evaluate_prox(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers, tau: float, step_size: float
) -> float:
    """Compute `prox_point` and `tangential_curvatures` at ``iterate + step_size·direction``.

    Return the derivative of the dual objective with respect to `step_size`.
    """
    prox_point, correlation_direction, slope = buffers.prox_point, buffers.correlation_direction, 0.0
    for block in range(subproblem.n_blocks):
        start, stop = _get_entry_range(working_set, subproblem, block)
        threshold, l1_threshold = working_set.thresholds[block], working_set.l1_thresholds[block]
        sq_norm = 0.0
        for i in range(start, stop):
            correlation = buffers.correlations[i] + step_size * correlation_direction[i]
            prox_point[i] = soft_threshold(
                buffers.center[i] + tau * correlation, tau * l1_threshold, subproblem.positive
            )
            sq_norm += prox_point[i] ** 2
        block_norm = math.sqrt(sq_norm) - tau * threshold
        shrinkage = block_norm / math.sqrt(sq_norm) if block_norm > 0 else 0.0
        buffers.tangential_curvatures[block] = threshold / block_norm if block_norm > 0 else -1.0
        for i in range(start, stop):
            prox_point[i] *= shrinkage
            difference = prox_point[i] - buffers.iterate[i] - step_size * buffers.direction[i]
            slope += correlation_direction[i] * difference
    return slope


@jit_inline
def _is_free(subproblem: Subproblem, buffers: NewtonBuffers, block: int, offset: int) -> bool:
    """Return whether the proximal operator has a non-zero derivative at the entry `offset` of `block`."""
    return buffers.tangential_curvatures[block] >= 0 and (
        buffers.prox_point[offset] != 0 or not subproblem.has_entry_terms
    )


@jit_single_caller
def _compute_direction(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers, tau: float
) -> None:
    """Compute the Newton `direction` and `correlation_direction`.

    Entries that are not free move to zero. On the free entries, the Newton matrix is the Gram matrix plus
    I/tau plus, for each block, tangential_curvature·I − radial_vector·radial_vectorᵀ.
    """
    n_entries = subproblem.n_atoms * subproblem.stride
    direction, right_side, radial_vectors = (
        buffers.direction,
        buffers.correlation_direction,
        buffers.radial_vectors,
    )
    for block in range(subproblem.n_blocks):
        start, stop = _get_entry_range(working_set, subproblem, block)
        curvature, sq_norm, product = max(buffers.tangential_curvatures[block], 0.0), 0.0, 0.0
        for i in range(start, stop):
            sq_norm += buffers.prox_point[i] ** 2
            product += buffers.prox_point[i] * buffers.iterate[i]
        inverse_sq_norm = 1 / sq_norm if sq_norm > 0 else 0.0
        radial_scale = math.sqrt(curvature * inverse_sq_norm)
        for i in range(start, stop):
            prox_entry, iterate_entry = buffers.prox_point[i], buffers.iterate[i]
            tangential_entry = iterate_entry - prox_entry * (product * inverse_sq_norm)
            radial_vectors[i] = prox_entry * radial_scale
            right_side[i] = (prox_entry - iterate_entry) / tau - curvature * tangential_entry
            direction[i] = 0.0 if _is_free(subproblem, buffers, block, i) else -iterate_entry
    _subtract_full_product(working_set.gram, subproblem, direction, right_side)
    if subproblem.n_columns > 1:
        _apply_woodbury_correction(working_set, subproblem, buffers, tau)
    n_free = INT64_ZERO
    for column in range(subproblem.n_columns):
        if subproblem.has_entry_terms or subproblem.n_columns == 1:
            n_free = _factor_column(working_set, subproblem, buffers, tau, column)
        elif column == 0:
            n_free = _list_free_atoms(working_set, subproblem, buffers, column)
        _solve_column(subproblem, buffers, column, n_free)
        for i in range(n_free):
            direction[buffers.free_atoms[i] * subproblem.stride + column] = buffers.atom_vector[i]
    clear_entries(buffers.correlation_direction, INT64_ZERO, n_entries)
    _subtract_full_product(working_set.gram, subproblem, direction, buffers.correlation_direction)


@jit_inline
def _list_free_atoms(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers, column: int
) -> int:
    """Fill `free_atoms` and `free_atom_blocks` for `column`, and return the number of free atoms."""
    n_free = INT64_ZERO
    for block in range(subproblem.n_blocks):
        for atom in range(working_set.block_starts[block], working_set.block_starts[block + 1]):
            if _is_free(subproblem, buffers, block, atom * subproblem.stride + column):
                buffers.free_atoms[n_free], buffers.free_atom_blocks[n_free] = atom, block
                n_free += 1
    return n_free


@jit_function
def _factor_column(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers, tau: float, column: int
) -> int:
    """Factor the Newton matrix of `column`, and return its size.

    The rank-one terms couple the columns, so they are included only if the problem has one column.
    """
    n_free = _list_free_atoms(working_set, subproblem, buffers, column)
    free_atoms, factor, radial_vectors = buffers.free_atoms, buffers.factor, buffers.radial_vectors
    for i in range(n_free):
        block, gram_row = buffers.free_atom_blocks[i], free_atoms[i] * subproblem.gram_stride
        for j in range(i + 1):
            store_scalar(factor, i * n_free + j, load_scalar(working_set.gram, gram_row + free_atoms[j]))
        diagonal_term = buffers.tangential_curvatures[block]
        if subproblem.n_columns == 1:
            diagonal_term = max(diagonal_term - radial_vectors[free_atoms[i]] ** 2, 0.0)
            j = i - 1
            while j >= 0 and buffers.free_atom_blocks[j] == block:
                factor[i * n_free + j] -= radial_vectors[free_atoms[i]] * radial_vectors[free_atoms[j]]
                j -= 1
        factor[i * n_free + i] += diagonal_term + 1 / tau
    factor_cholesky(factor, n_free)
    return n_free


@jit_single_caller
def _solve_column(subproblem: Subproblem, buffers: NewtonBuffers, column: int, n_free: int) -> None:
    """Solve the factored system for `column` of the right-hand side, with the result in `atom_vector`."""
    for i in range(n_free):
        buffers.atom_vector[i] = buffers.correlation_direction[
            buffers.free_atoms[i] * subproblem.stride + column
        ]
    solve_cholesky(buffers.factor, n_free, buffers.atom_vector)


@jit_single_caller
def _apply_woodbury_correction(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers, tau: float
) -> None:
    """Correct the right-hand side for the rank-one terms, so that the columns can be solved separately.

    With the matrix A of `_factor_column` and the `radial_vectors` as the columns of Q, the Woodbury identity
    adds Q·(I − QᵀA⁻¹Q)⁻¹·QᵀA⁻¹·b to the right-hand side b. If `subproblem.has_entry_terms` is False, all
    columns share one factorization.
    """
    n_blocks, stride, n_free = subproblem.n_blocks, subproblem.stride, INT64_ZERO
    capacitance, block_vector, inverse = buffers.capacitance, buffers.block_vector, buffers.inverse
    free_atoms, free_atom_blocks = buffers.free_atoms, buffers.free_atom_blocks
    clear_entries(capacitance, INT64_ZERO, n_blocks * n_blocks)
    for block in range(n_blocks):
        capacitance[block * n_blocks + block], block_vector[block] = 1, 0
    for column in range(subproblem.n_columns):
        if subproblem.has_entry_terms or column == 0:
            n_free = _factor_column(working_set, subproblem, buffers, tau, column)
            clear_entries(inverse, INT64_ZERO, n_free * n_free)
            for i in range(n_free):
                inverse[i * n_free + i] = 1
                solve_cholesky(buffers.factor, n_free, inverse[i * n_free :])
        _solve_column(subproblem, buffers, column, n_free)
        for i in range(n_free):
            radial_entry = buffers.radial_vectors[free_atoms[i] * stride + column]
            block_vector[free_atom_blocks[i]] += radial_entry * buffers.atom_vector[i]
            buffers.atom_vector[i] = radial_entry
        for i in range(n_free):
            row_offset, radial_entry = free_atom_blocks[i] * n_blocks, buffers.atom_vector[i]
            for j in range(n_free):
                capacitance[np.uint64(row_offset + free_atom_blocks[j])] -= (
                    radial_entry * load_scalar(inverse, i * n_free + j) * buffers.atom_vector[j]
                )
    factor_cholesky(capacitance, n_blocks)
    solve_cholesky(capacitance, n_blocks, block_vector)
    for block in range(n_blocks):
        start, stop = _get_entry_range(working_set, subproblem, block)
        for i in range(start, stop):
            buffers.correlation_direction[i] += block_vector[block] * buffers.radial_vectors[i]


@jit_single_caller
def _search_line(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers, tau: float
) -> float:
    """Move `iterate` along `direction`, update `prox_point`, and return the Newton decrement.

    The step size is found by bisection on the slope, which has a smaller rounding error than the objective.
    """
    decrement = -_evaluate_prox(working_set, subproblem, buffers, tau, 0.0)
    min_step, max_step, step_size = 0.0, 1.0, 1.0
    for bisection_index in range(_MAX_LINE_SEARCH_STEPS):
        step_size = 0.5 * (min_step + max_step) if bisection_index else 1.0
        slope = _evaluate_prox(working_set, subproblem, buffers, tau, step_size)
        if abs(slope) <= _SLOPE_TOLERANCE * decrement or decrement <= 0 or (slope < 0 and step_size == 1):
            break
        min_step, max_step = (step_size, max_step) if slope < 0 else (min_step, step_size)
    for i in range(subproblem.n_atoms * subproblem.stride):
        buffers.iterate[i] += step_size * buffers.direction[i]
        buffers.correlations[i] += step_size * buffers.correlation_direction[i]
    return decrement


@jit_single_caller
def _extract_coefficients(
    working_set: BlockWorkingSet, subproblem: Subproblem, buffers: NewtonBuffers
) -> float:
    """Set the coefficients to `iterate` on the support of `prox_point`, and return their duality gap.

    `iterate` and `prox_point` have the same limit, but `prox_point` has rounding errors proportional to tau.
    """
    coefficients, correlations, steps = working_set.coefficients, working_set.correlations, buffers.direction
    for i in range(subproblem.n_atoms * subproblem.stride):
        is_feasible = buffers.prox_point[i] != 0 and (buffers.iterate[i] > 0 or not subproblem.positive)
        coefficients[i] = buffers.iterate[i] if is_feasible else 0.0
        steps[i], correlations[i] = coefficients[i] - buffers.iterate[i], buffers.correlations[i]
    _subtract_full_product(working_set.gram, subproblem, steps, correlations)
    violations = Violations(0.0, 0.0, 0.0)
    if subproblem.stride == 1:
        certificate = certify_coefficients(
            working_set, subproblem, coefficients, correlations, violations, make_single_lane()
        )
    else:
        certificate = certify_coefficients(
            working_set, subproblem, coefficients, correlations, violations, load_register(steps, 0)
        )
    return certificate.gap
