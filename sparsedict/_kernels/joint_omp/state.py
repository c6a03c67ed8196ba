"""The state, atom selection and output that the Gram and batched joint OMP solvers share."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import INT64_ZERO, jit_function, jit_inline
from ..problem import (
    AtomArrays,
    OmpStoppingCriteria,
    OutputBuffers,
    SignalArrays,
    round_to_float32,
    write_code,
)
from ..products import compute_norm
from ..residual import FeatureBuffers, compute_residual, load_signal
from ..simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    compare_greater,
    compute_maximum,
    fma,
    load8,
    load16,
    load_scalar,
    pop_lowest_bit,
    reduce_max,
    select_if_greater,
    store_vector,
)
from ..ties import compute_tie_cutoff

ROWS_PER_PASS = 8
"""The number of embedded rows that one pass updates: the lane count of `load8`, within the prefetch limit."""


class SignalGroups(NamedTuple):
    """The partition of a batch into groups of consecutive signals."""

    offsets: np.ndarray  # group g consists of the signals offsets[g]..offsets[g + 1]
    n_parts: int
    max_block_rows: int  # the limit on the embedded rows of a block that contains several groups


class LoadedGroup(NamedTuple):
    """The location of one group in the batch and in a `JointOmpState`."""

    signal_start: int
    signal_stop: int
    row_start: int  # the index of the group's first embedded row in the block
    row_stop: int
    n_parts: int
    slot: int  # the group's index in the per-slot arrays


class JointOmpState(NamedTuple):
    """The state of a block of groups. Support indices and sizes count embedded atoms."""

    vectors: FeatureBuffers
    gains: np.ndarray  # one entry per atom, for the current group
    code: np.ndarray  # the coefficients of the current signal
    # One row or entry per embedded row:
    operand_rows: np.ndarray  # the left operand of the next matrix product with the atoms
    correlation: np.ndarray
    group_norms: np.ndarray  # the Frobenius norm of the row's group
    sq_errors: np.ndarray
    max_sq_errors: np.ndarray
    # One column per embedded row, padded by `ROWS_PER_PASS`:
    coordinates: np.ndarray  # the rows' coordinates in the orthonormal basis
    coefficients: np.ndarray
    update_multipliers: np.ndarray  # the last `n_parts` coordinates, negated and in the working precision
    # One row per slot:
    orthogonal_sq_norm: np.ndarray
    support: np.ndarray
    cholesky_factor: np.ndarray  # support atoms = cholesky_factor·(orthonormal basis)


@jit_inline
def locate_group(groups: SignalGroups, block_start: int, group_index: int, slot: int) -> LoadedGroup:
    """Return the location of the group `group_index` in the block whose first group is `block_start`."""
    signal_start, signal_stop = groups.offsets[group_index], groups.offsets[group_index + 1]
    row_start = (signal_start - groups.offsets[block_start]) * groups.n_parts
    row_stop = row_start + (signal_stop - signal_start) * groups.n_parts
    return LoadedGroup(signal_start, signal_stop, row_start, row_stop, groups.n_parts, slot + INT64_ZERO)


@jit_inline
def find_block_stop(groups: SignalGroups, start: int, stop: int) -> int:
    """Return the stop index of the block of groups that begins at `start`, in the range (`start`, `stop`]."""
    max_offset = groups.offsets[start] + groups.max_block_rows // groups.n_parts
    block_stop = start + 1
    while block_stop < stop and groups.offsets[block_stop + 1] <= max_offset:
        block_stop += 1
    return block_stop


@jit_inline
def multiply_by_imaginary_unit(source: np.ndarray, target: np.ndarray) -> None:
    """Set `target` to i·`source`. Both vectors have interleaved real and imaginary parts."""
    for i in range(len(source) // 2):
        target[2 * i] = -source[2 * i + 1]
        target[2 * i + 1] = source[2 * i]


@jit_function
def load_group(
    group: LoadedGroup,
    signals: SignalArrays,
    min_relative_sq_error: float,
    state: JointOmpState,
    embedded_rows: np.ndarray,
) -> None:
    """Write the normalized signals of `group` to `embedded_rows`, and initialize their errors and bounds.

    `signals.bound` has the units of the input. No squared bound is below `min_relative_sq_error` times the
    squared norm of its signal.
    """
    group_norm = compute_norm(signals.norm[group.signal_start : group.signal_stop])
    inverse_norm = 1.0 / group_norm if group_norm > 0 else 0.0
    for signal_index in range(group.signal_start, group.signal_stop):
        row = group.row_start + (signal_index - group.signal_start) * group.n_parts
        signal, embedded_row = signals.rows[signal_index], embedded_rows[row]
        for i in range(len(signal)):
            embedded_row[i] = signal[i] * inverse_norm
        if group.n_parts == 2:
            multiply_by_imaginary_unit(embedded_row, embedded_rows[row + 1])
        sq_norm = (signals.norm[signal_index] * inverse_norm) ** 2
        sq_bound = (
            (signals.bound[signal_index] * inverse_norm) ** 2 if len(signals.bound) and sq_norm else 0.0
        )
        for part in range(group.n_parts):
            state.group_norms[row + part] = group_norm
            state.sq_errors[row + part] = sq_norm
            state.max_sq_errors[row + part] = max(sq_bound, min_relative_sq_error * sq_norm)


@jit_inline
def is_group_finished(
    group: LoadedGroup, state: JointOmpState, support_size: int, criteria: OmpStoppingCriteria
) -> bool:
    """Return whether `group` has `criteria.n_nonzero` atoms, or all its signals meet their error bounds."""
    if support_size == criteria.n_nonzero * group.n_parts:
        return True
    for row in range(group.row_start, group.row_stop):
        if state.sq_errors[row] > state.max_sq_errors[row]:
            return False
    return True


@jit_inline
def _update_correlations(
    group: LoadedGroup, state: JointOmpState, products: np.ndarray, n_new_vectors: int
) -> None:
    """Subtract the new basis vectors from the correlations, and store the sums of squares in `gains`."""
    correlation, multipliers, n_atoms = state.correlation, state.update_multipliers, len(state.gains)
    zeros = broadcast_as(0, load16(state.gains, 0))
    for pass_start in range(group.row_start, group.row_stop, ROWS_PER_PASS):
        pass_stop = min(pass_start + ROWS_PER_PASS, group.row_stop)
        for j in range(0, n_atoms, FEATURE_ALIGNMENT):
            sq_sums = load16(state.gains, j) if pass_start > group.row_start else zeros
            if n_new_vectors == 0:
                for row in range(pass_start, pass_stop):
                    correlations = load16(correlation, row * n_atoms + j)
                    sq_sums = fma(correlations, correlations, sq_sums)
            elif n_new_vectors == 1:
                projections = load16(products, j)
                for row in range(pass_start, pass_stop):
                    offset = row * n_atoms + j
                    correlations = fma(
                        projections, load_scalar(multipliers, row), load16(correlation, offset)
                    )
                    store_vector(correlation, offset, correlations)
                    sq_sums = fma(correlations, correlations, sq_sums)
            else:
                projections, rotated_projections = load16(products, j), load16(products, n_atoms + j)
                for row in range(pass_start, pass_stop):
                    offset = row * n_atoms + j
                    correlations = fma(
                        projections, load_scalar(multipliers, row), load16(correlation, offset)
                    )
                    correlations = fma(
                        rotated_projections,
                        load_scalar(multipliers, multipliers.shape[1] + row),
                        correlations,
                    )
                    store_vector(correlation, offset, correlations)
                    sq_sums = fma(correlations, correlations, sq_sums)
            store_vector(state.gains, j, sq_sums)


@jit_inline
def _find_first_gain_above(gains: np.ndarray, cutoff: float, stop: int) -> int:
    """Return the lowest index below `stop` at which `gains` exceeds `cutoff`, or `stop` if there is none."""
    for j in range(0, stop, FEATURE_ALIGNMENT):
        lane_mask = compare_greater(load16(gains, j), cutoff)
        if lane_mask:
            return min(j + pop_lowest_bit(lane_mask)[0], stop)
    return stop


@jit_function
def update_and_select_shared_atom(
    group: LoadedGroup,
    state: JointOmpState,
    products: np.ndarray,
    n_new_vectors: int,
    criteria: OmpStoppingCriteria,
) -> int:
    """Project basis vectors out of the residuals and the atoms. Return the next atom to add, or −1.

    The first `n_new_vectors` rows of `products` are the products of the new basis vectors with all atoms.
    """
    _update_correlations(group, state, products, n_new_vectors)
    gains, orthogonal_sq_norm = state.gains, state.orthogonal_sq_norm[group.slot]
    max_gains = broadcast_as(0, load16(gains, 0))
    for j in range(0, len(gains), FEATURE_ALIGNMENT):
        sq_norms = load16(orthogonal_sq_norm, j)
        for i in range(n_new_vectors):
            projections = load16(products, i * len(gains) + j)
            sq_norms = sq_norms - projections * projections
        store_vector(orthogonal_sq_norm, j, sq_norms)
        atom_gains = select_if_greater(
            sq_norms, criteria.dependence_threshold, load16(gains, j) / sq_norms, 0
        )
        store_vector(gains, j, atom_gains)
        max_gains = compute_maximum(atom_gains, max_gains)
    max_gain = np.float64(reduce_max(max_gains))
    best_atom = _find_first_gain_above(gains, max_gain * (1 - criteria.epsilon), len(gains))
    if best_atom == len(gains):
        return -1
    correlation_norm = math.sqrt(max_gain * orthogonal_sq_norm[best_atom])
    tie_cutoff = compute_tie_cutoff(max_gain, correlation_norm, 1.0, criteria.epsilon)
    return _find_first_gain_above(gains, tie_cutoff, best_atom)


@jit_inline
def append_atom(group: LoadedGroup, state: JointOmpState, support_size: int, atom: int, pivot: float) -> None:
    """Append the embedded rows of `atom` to the support of `group`, with the Cholesky diagonal `pivot`.

    The caller has stored the new `state.coordinates`, and row `support_size` of the Cholesky factor up to its
    diagonal.
    """
    cholesky_factor = state.cholesky_factor[group.slot]
    if group.n_parts == 2:
        # For each earlier basis vector q: ⟨i·d, q⟩ = −⟨d, i·q⟩ and ⟨i·d, i·q⟩ = ⟨d, q⟩.
        for i in range(0, support_size, 2):
            cholesky_factor[support_size + 1, i] = -cholesky_factor[support_size, i + 1]
            cholesky_factor[support_size + 1, i + 1] = cholesky_factor[support_size, i]
        cholesky_factor[support_size + 1, support_size] = 0
    for part in range(group.n_parts):
        cholesky_factor[support_size + part, support_size + part] = pivot
        state.support[group.slot, support_size + part] = atom * group.n_parts + part
        for row in range(group.row_start, group.row_stop):
            state.update_multipliers[part, row] = -state.coordinates[support_size + part, row]
    state.orthogonal_sq_norm[group.slot, atom] = 0


@jit_function
def solve_group_coefficients(group: LoadedGroup, state: JointOmpState, support_size: int) -> None:
    """Compute the least-squares `state.coefficients` of all rows of `group` by back-substitution."""
    cholesky_factor, stride = state.cholesky_factor[group.slot], state.coefficients.shape[1]
    for row in range(group.row_start, group.row_stop, ROWS_PER_PASS):
        for i in range(support_size - 1, -1, -1):
            partial_sums = load8(state.coordinates, i * stride + row)
            for j in range(support_size - 1, i, -1):
                partial_sums = fma(
                    load8(state.coefficients, j * stride + row), -cholesky_factor[j, i], partial_sums
                )
            store_vector(state.coefficients, i * stride + row, partial_sums * (1.0 / cholesky_factor[i, i]))


@jit_inline
def write_signal_code(
    group: LoadedGroup,
    state: JointOmpState,
    support_size: int,
    signal_index: int,
    atoms: AtomArrays,
    signals: SignalArrays,
    out: OutputBuffers,
    n_entries: int,
) -> tuple[float, float]:
    """Write one signal's code to `out`. Return the stored code's squared error and 1 + ‖w‖₁, at unit norm."""
    row = group.row_start + (signal_index - group.signal_start) * group.n_parts
    support, signal_norm = state.support[group.slot], signals.norm[signal_index]
    group_to_signal_scale = state.group_norms[row] * load_signal(state.vectors, signals, signal_index)
    code_scale = 1.0
    for i in range(support_size):
        coefficient = state.coefficients[i, row] * group_to_signal_scale
        if out.data.itemsize == 4 and coefficient != 0:
            coefficient = round_to_float32(coefficient, atoms.inverse_norms[support[i]] * signal_norm)
        state.code[i] = coefficient
        code_scale += abs(coefficient)
    sq_error = compute_residual(
        state.vectors, atoms.rows, atoms.inverse_norms, support, state.code, support_size
    )[0]
    write_code(out, n_entries, support, state.code, support_size, atoms.inverse_norms, signal_norm)
    return sq_error, code_scale
