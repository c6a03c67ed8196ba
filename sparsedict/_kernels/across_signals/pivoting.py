"""Principal pivoting on correlation + Gram·w = signal correlation, with one signal per lane.

For each atom one of two variables is basic: its coefficient if it is active, and otherwise its correlation
with the residual. A pivot exchanges the two variables. As in the revised simplex method, the inverse of the
basis is stored as a product of eta vectors, one per pivot. Arrays are float64, with the lanes on the last
axis.
"""

from typing import Any, NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline
from ..problem import OutputBuffers, SignalArrays
from ..products import TILE_ROWS, get_tile_offsets, multiply_float_tile
from ..simd import (
    SimdVector,
    broadcast_as,
    compare_greater,
    compute_maximum,
    count_lanes,
    fma,
    load8,
    load_as,
    load_panel,
    load_register,
    load_scalar,
    pop_lowest_bit,
    prefetch_element,
    select_if_equal,
    select_if_greater,
    store_vector,
    transpose_8x8,
)

NO_ATOM = -1.0
"""The sentinel atom index of a lane that does not pivot."""
_MANTISSA_BITS = 52
"""The number of bitmask bits that a float64 stores exactly."""
_MAX_ROWS_GATHERED_BY_SELECT = 5
"""The number of table rows up to which masked moves gather one row per lane faster than loads do."""
_MAX_L1_NORM = 1e100
"""The maximum signal ℓ1 norm whose square is safe in float64. The minimum ℓ1 norm is 1/`_MAX_L1_NORM`."""
_MIN_GRAM_SQ_ERROR = 1e-5
"""The minimum r·r, relative to the code's squared scale, that the Gram matrix determines to ten digits."""
_MAX_BRANCHLESS_ATOMS = 16
"""The number of atoms up to which writing every coefficient is faster than iterating over the support."""


class UnitAtomArrays(NamedTuple):
    """The normalized dictionary in float64."""

    rows: np.ndarray  # the atoms, scaled to unit norm
    columns: np.ndarray  # the transpose of `rows`
    gram: np.ndarray
    norm: np.ndarray
    inverse_norms: np.ndarray  # 1/norm


class PivotingWorkspace(NamedTuple):
    """One thread's buffers for principal pivoting, with the SIMD lanes on the last axis of each array."""

    signal: np.ndarray  # indexed by feature
    mask: np.ndarray  # allocated only for masked signals
    residual: np.ndarray
    signal_correlation: np.ndarray  # indexed by atom
    intercept: np.ndarray  # each basic variable is intercept + lam·slope
    slope: np.ndarray
    sign: np.ndarray  # 0 for an inactive atom
    coefficients: np.ndarray
    output_coefficients: np.ndarray  # the coefficients in the input's units and the output's dtype
    eta: np.ndarray  # the eta vectors, indexed by pivot step and atom
    pivot_atom: np.ndarray  # the selected atom of each pivot step
    inverse_pivot: np.ndarray
    lane_buffer: np.ndarray  # eight rows through which vectors are passed to scalar code


@jit_inline
def load_lanes(array: np.ndarray, index: int) -> SimdVector:
    """Return the vector at `index`, a flat index over the leading axes of `array`."""
    return load_panel(array, index * count_lanes(load_panel(array, 0)))


@jit_inline
def store_lanes(array: np.ndarray, index: int, vector: SimdVector) -> None:
    store_vector(array, index * count_lanes(vector), vector)


@jit_inline
def compute_abs(vector: SimdVector) -> SimdVector:
    return compute_maximum(vector, vector * -1)


@jit_inline
def compute_minimum(a: SimdVector, b: SimdVector) -> SimdVector:
    return compute_maximum(a * -1, b * -1) * -1


@jit_function
def multiply_matrix(matrix: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    """Set out = matrix·vectors, six rows at a time. If fewer rows remain, the last row is repeated."""
    n_rows, n_columns = matrix.shape
    last_row = n_rows - 1
    for start in range(0, n_rows, TILE_ROWS):
        sums = multiply_float_tile(
            matrix,
            get_tile_offsets(start, last_row, n_columns),
            vectors,
            0,
            vectors.shape[1],
            0,
            n_columns,
            0,
        )
        store_lanes(out, start, sums[0])
        store_lanes(out, min(start + 1, last_row), sums[1])
        store_lanes(out, min(start + 2, last_row), sums[2])
        store_lanes(out, min(start + 3, last_row), sums[3])
        store_lanes(out, min(start + 4, last_row), sums[4])
        store_lanes(out, min(start + 5, last_row), sums[5])


@jit_inline
def _transpose_rows(rows: np.ndarray, start: int, n_signals: int, out: np.ndarray) -> None:
    n_columns, n_lanes = rows.shape[1], count_lanes(load_lanes(out, 0))
    n_aligned_features = n_columns // 8 * 8 if n_signals == n_lanes else 0
    for lane in range(0, n_lanes if n_aligned_features else 0, 8):
        for i in range(0, n_aligned_features, 8):
            transpose_8x8(rows, (start + lane) * n_columns + i, n_columns, out, i * n_lanes + lane, n_lanes)
    for i in range(n_aligned_features, n_columns):
        for lane in range(n_signals):
            out[np.uint64(i), np.uint64(lane)] = load_scalar(rows, (start + lane) * n_columns + i)
        for lane in range(n_signals, n_lanes):
            out[np.uint64(i), np.uint64(lane)] = 0


@jit_inline
def load_signals(
    signals: SignalArrays, start: int, n_signals: int, atoms: UnitAtomArrays, workspace: PivotingWorkspace
) -> tuple[SimdVector, SimdVector]:
    """Load `n_signals` signals with empty codes, and return their squared norms and ℓ1 norms.

    The ℓ1 norm is NaN for a signal whose squares could overflow or underflow float64.
    """
    _transpose_rows(signals.rows, start, n_signals, workspace.signal)
    if len(workspace.mask):
        _transpose_rows(signals.observed.view(np.int8), start, n_signals, workspace.mask)
    zero_vector = broadcast_as(0, load_lanes(workspace.signal, 0))
    sq_norm = l1_norm = zero_vector
    n_lanes = count_lanes(zero_vector)
    for i in range(len(workspace.signal)):
        feature_values = load_lanes(workspace.signal, i)
        sq_norm = fma(feature_values, feature_values, sq_norm)
        l1_norm = l1_norm + compute_abs(feature_values)
        for cache_line_offset in range(0, n_lanes, max(count_lanes(load_register(signals.rows, 0)), 8)):
            prefetch_element(
                signals.rows, (start + n_lanes) * len(workspace.signal) + i * n_lanes + cache_line_offset
            )
    multiply_matrix(atoms.rows, workspace.signal, workspace.signal_correlation)
    for j in range(len(atoms.rows)):
        store_lanes(workspace.intercept, j, load_lanes(workspace.signal_correlation, j))
        store_lanes(workspace.slope, j, zero_vector)
        store_lanes(workspace.sign, j, zero_vector)
    clipped_l1 = compute_minimum(
        compute_maximum(l1_norm, 1 / _MAX_L1_NORM), broadcast_as(_MAX_L1_NORM, l1_norm)
    )
    return sq_norm, select_if_equal(
        l1_norm, 0, zero_vector, select_if_equal(l1_norm, clipped_l1, l1_norm, np.nan)
    )


@jit_inline
def _gather_rows(
    table: np.ndarray, selected_atom: SimdVector, indices: np.ndarray, buffer: np.ndarray, out: np.ndarray
) -> None:
    """Set out[:, lane] = table[selected_atom[lane]]. `indices` contains the lanes of `selected_atom`.

    Entries are copied 8 at a time, so `table` and `out` need 8 rows of padding after their end.
    """
    n_rows, n_columns = table.shape
    if n_rows <= _MAX_ROWS_GATHERED_BY_SELECT:
        for i in range(n_columns):
            gathered_entries = broadcast_as(0, selected_atom)
            for j in range(n_rows):
                gathered_entries = select_if_equal(
                    selected_atom, j, load_scalar(table, j * n_columns + i), gathered_entries
                )
            store_lanes(out, i, gathered_entries)
        return
    n_lanes = count_lanes(selected_atom)
    for i in range(0, n_columns, 8):
        for lane in range(n_lanes):
            store_vector(
                buffer, 8 * lane, load8(table, max(np.int64(load_scalar(indices, lane)), 0) * n_columns + i)
            )
        for lane in range(0, n_lanes, 8):
            transpose_8x8(buffer, 8 * lane, 8, out, i * n_lanes + lane, n_lanes)


@jit_inline
def compute_pivot_column(
    step: int,
    selected_atom: SimdVector,
    is_leaving: SimdVector,
    ridge: np.ndarray,
    atoms: UnitAtomArrays,
    workspace: PivotingWorkspace,
) -> SimdVector:
    """Store the pivot column in eta[step], and return the pivot, which is the entry of `selected_atom`.

    The column is the decrease of each basic variable per unit of the non-basic variable of `selected_atom`.
    `is_leaving` is non-zero in the lanes where `selected_atom` is active.
    """
    n_atoms, column = len(atoms.rows), workspace.eta[step]
    store_lanes(workspace.pivot_atom, step, selected_atom)
    if len(workspace.mask):
        _gather_rows(
            atoms.rows, selected_atom, workspace.pivot_atom[step], workspace.lane_buffer, workspace.residual
        )
        for i in range(len(workspace.mask)):
            store_lanes(
                workspace.residual, i, load_lanes(workspace.residual, i) * load_lanes(workspace.mask, i)
            )
        multiply_matrix(atoms.rows, workspace.residual, column)
    else:
        _gather_rows(atoms.gram, selected_atom, workspace.pivot_atom[step], workspace.lane_buffer, column)
    # Each loop also extracts `pivot_entry`, which multiplies the next eta vector.
    pivot_entry, pivot_atom = broadcast_as(0, selected_atom), load_lanes(workspace.pivot_atom, 0)
    for j in range(n_atoms):
        unit_entry = select_if_equal(selected_atom, j, 1, 0)
        entry = select_if_equal(
            is_leaving, 0, fma(unit_entry, load_scalar(ridge, j), load_lanes(column, j)), unit_entry
        )
        store_lanes(column, j, entry)
        pivot_entry = select_if_equal(pivot_atom, j, entry, pivot_entry)
    for earlier_step in range(step):
        factor = pivot_entry * load_lanes(workspace.inverse_pivot, earlier_step) * -1
        pivot_entry, pivot_atom = (
            broadcast_as(0, selected_atom),
            load_lanes(workspace.pivot_atom, earlier_step + 1),
        )
        for j in range(n_atoms):
            entry = fma(load_lanes(workspace.eta, earlier_step * n_atoms + j), factor, load_lanes(column, j))
            store_lanes(column, j, entry)
            pivot_entry = select_if_equal(pivot_atom, j, entry, pivot_entry)
    store_lanes(
        workspace.inverse_pivot,
        step,
        select_if_equal(selected_atom, NO_ATOM, 0, broadcast_as(1, pivot_entry) / pivot_entry),
    )
    return pivot_entry


@jit_inline
def finalize_eta_entry(
    step: int, selected_atom: SimdVector, j: int, workspace: PivotingWorkspace
) -> SimdVector:
    """Subtract the unit vector from entry `j` of the pivot column, store the result and return it."""
    index = step * workspace.eta.shape[1] + j
    entry = load_lanes(workspace.eta, index) - select_if_equal(selected_atom, j, 1, 0)
    store_lanes(workspace.eta, index, entry)
    return entry


@jit_inline
def store_coefficient(
    j: int, coefficient: SimdVector, atoms: UnitAtomArrays, workspace: PivotingWorkspace
) -> SimdVector:
    """Store atom j's `coefficient` in the output's units and dtype, and return the rounded coefficient."""
    store_lanes(workspace.output_coefficients, j, coefficient * load_scalar(atoms.inverse_norms, j))
    stored_coefficient = load_as(
        workspace.output_coefficients, j * count_lanes(coefficient), coefficient
    ) * load_scalar(atoms.norm, j)
    store_lanes(workspace.coefficients, j, stored_coefficient)
    return stored_coefficient


@jit_inline
def compute_residual_correlations(
    signal_sq_norm: SimdVector, n_error_features: int, atoms: UnitAtomArrays, workspace: PivotingWorkspace
) -> tuple[SimdVector, SimdVector]:
    """Store in `workspace.intercept` the correlations with the residual r of the stored coefficients.

    Return r·r and r·signal, over the first `n_error_features` features.
    """
    n_atoms, n_features = atoms.rows.shape
    # `resolution_margin` is positive where the Gram matrix determines r·r to ten digits, without a pass over
    # the features.
    resolution_margin = sq_norm = signal_product = broadcast_as(0, signal_sq_norm)
    if n_atoms < 2 * n_features and n_error_features == n_features and len(workspace.mask) == 0:
        multiply_matrix(atoms.gram, workspace.coefficients, workspace.intercept)
        signal_product, explained_product, sq_scale = signal_sq_norm, sq_norm, signal_sq_norm
        for j in range(n_atoms):
            coefficient, signal_correlation = (
                load_lanes(workspace.coefficients, j),
                load_lanes(workspace.signal_correlation, j),
            )
            correlation = signal_correlation - load_lanes(workspace.intercept, j)
            store_lanes(workspace.intercept, j, correlation)
            signal_product = signal_product - coefficient * signal_correlation
            explained_product = fma(coefficient, correlation, explained_product)
            sq_scale = fma(coefficient, coefficient, sq_scale)
        sq_norm = signal_product - explained_product
        resolution_margin = sq_norm - sq_scale * _MIN_GRAM_SQ_ERROR + 1e-300
        if compare_greater(resolution_margin, 0) == compare_greater(broadcast_as(1, resolution_margin), 0):
            return sq_norm, signal_product

    multiply_matrix(atoms.columns, workspace.coefficients, workspace.residual)
    exact_sq_norm = exact_signal_product = broadcast_as(0, signal_sq_norm)
    for i in range(n_features):
        signal = load_lanes(workspace.signal, i)
        residual = signal - load_lanes(workspace.residual, i)
        if len(workspace.mask):
            residual = residual * load_lanes(workspace.mask, i)
        store_lanes(workspace.residual, i, residual)
        if i < n_error_features:
            exact_sq_norm = fma(residual, residual, exact_sq_norm)
            exact_signal_product = fma(residual, signal, exact_signal_product)
    # Lanes with a positive margin retain the Gram-based values, so that no result depends on the other lanes.
    multiply_matrix(atoms.rows, workspace.residual, workspace.slope)
    for j in range(n_atoms):
        store_lanes(
            workspace.intercept,
            j,
            select_if_greater(
                resolution_margin, 0, load_lanes(workspace.intercept, j), load_lanes(workspace.slope, j)
            ),
        )
    return select_if_greater(resolution_margin, 0, sq_norm, exact_sq_norm), select_if_greater(
        resolution_margin, 0, signal_product, exact_signal_product
    )


@jit_inline
def load_signal_values(
    source: np.ndarray, start: int, n_signals: int, workspace: PivotingWorkspace
) -> SimdVector:
    """Return `source[start:start + n_signals]` as a vector, padded with zeros."""
    store_lanes(workspace.lane_buffer, 0, broadcast_as(0, load_lanes(workspace.lane_buffer, 0)))
    for lane in range(n_signals):
        workspace.lane_buffer[0, np.uint64(lane)] = load_scalar(source, start + lane)
    return load_lanes(workspace.lane_buffer, 0)


@jit_inline
def store_signal_values(
    vector: SimdVector, start: int, n_signals: int, target: np.ndarray, workspace: PivotingWorkspace
) -> None:
    """Store the first `n_signals` lanes of `vector` in `target`, from index `start`."""
    store_lanes(workspace.lane_buffer, 0, vector)
    for lane in range(n_signals):
        target[np.uint64(start + lane)] = load_scalar(workspace.lane_buffer, lane)


@jit_inline
def _write_entry(atom: int, coefficient: float, entry: int, out: OutputBuffers) -> None:
    out.indices[np.uint64(entry)] = atom
    out.data[np.uint64(entry)] = coefficient


@jit_inline
def write_codes(
    row_start: int, n_signals: int, n_entries: int, out: OutputBuffers, workspace: PivotingWorkspace
) -> int:
    """Append the non-zero output coefficients to `out`, and return the new number of entries."""
    n_atoms, n_lanes = workspace.output_coefficients.shape
    # Encode each lane's support as bitmasks, so that no store address below depends on a coefficient.
    for atom_start in range(0, n_atoms, _MANTISSA_BITS):
        support_bits = broadcast_as(0, load_lanes(workspace.coefficients, 0))
        for j in range(min(atom_start + _MANTISSA_BITS, n_atoms) - 1, atom_start - 1, -1):
            support_bits = support_bits * 2 + select_if_equal(load_lanes(workspace.coefficients, j), 0, 0, 1)
        store_lanes(workspace.lane_buffer, atom_start // _MANTISSA_BITS, support_bits)
    for lane in range(n_signals):
        code_start = n_entries
        if n_atoms <= _MAX_BRANCHLESS_ATOMS:
            # To avoid branch mispredictions, write every coefficient and advance `n_entries` only for
            # non-zero coefficients.
            support_bitmask: Any = np.int64(load_scalar(workspace.lane_buffer, lane))
            for j in range(n_atoms):
                _write_entry(
                    j, load_scalar(workspace.output_coefficients, j * n_lanes + lane), n_entries, out
                )
                n_entries += support_bitmask >> j & 1
        else:
            for atom_start in range(0, n_atoms, _MANTISSA_BITS):
                remaining_bits: Any = np.uint64(
                    load_scalar(workspace.lane_buffer, atom_start // _MANTISSA_BITS * n_lanes + lane)
                )
                while remaining_bits:
                    j, remaining_bits = pop_lowest_bit(remaining_bits)
                    _write_entry(
                        atom_start + j,
                        load_scalar(workspace.output_coefficients, (atom_start + j) * n_lanes + lane),
                        n_entries,
                        out,
                    )
                    n_entries += 1
        out.indptr[np.uint64(row_start + lane + 1)] = n_entries - code_start
    return n_entries
