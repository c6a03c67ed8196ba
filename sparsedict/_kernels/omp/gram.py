"""Batch-OMP: the products of each new basis vector are derived from the Gram matrix and earlier products."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel
from ..orthogonalization import (
    MAX_DISCREPANCY_ULPS,
    MAX_RELATIVE_DISCREPANCY,
    MIN_SQ_ERROR_ULPS,
    ROUNDING_ERROR_ULPS,
)
from ..problem import (
    INTERRUPTED,
    MAX_MULTIPLICATIONS_PER_CALL,
    OUTPUT_FULL,
    PAUSED,
    SUPPORT_FULL,
    AtomArrays,
    OmpStoppingCriteria,
    OutputBuffers,
    ReportArrays,
    SignalArrays,
    compute_index_mask,
    is_safe_in_float32,
)
from ..products import TILE_ROWS, combine_rows, get_tile_offsets, multiply_float_tile
from ..residual import FeatureBuffers, load_correlations, load_signal
from ..simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    compute_maximum,
    count_lanes,
    disable_unrolling,
    load16,
    load_panel,
    pack_keys,
    reduce_max,
    select_if_greater,
    store_vector,
)
from .state import OmpState, compute_gains, solve_coefficients, update_and_select_atom, write_omp_result

_MIN_LOOKAHEAD_ELEMENTS = 1 << 14
"""The minimum size of `products` for lookahead, at which its memory reads cost more than a tile product."""


class GramOmpWorkspace(NamedTuple):
    """The buffers of Batch-OMP, which encodes one signal at a time."""

    state: OmpState  # the state of the current signal, in slot 0
    feature_buffers: FeatureBuffers
    block_correlations: np.ndarray  # the correlations of a block of signals with all atoms
    products: np.ndarray  # the products of each basis vector with all atoms
    product_offsets: np.ndarray  # the flat offset of each row of `products`
    row_multipliers: np.ndarray  # the multipliers of the rows of `products`
    lookahead_atoms: np.ndarray  # the atoms with the highest gains at the last lookahead
    lookahead_rows: np.ndarray  # the Gram rows of `lookahead_atoms`, orthogonalized at the last lookahead


@jit_function
def _precompute_lookahead_rows(
    workspace: GramOmpWorkspace, gram: np.ndarray, support_size: int, criteria: OmpStoppingCriteria
) -> None:
    """Orthogonalize the Gram rows of the `TILE_ROWS` highest-gain atoms in one pass over `products`."""
    state, n_atoms, index_mask = workspace.state, len(gram), compute_index_mask(len(gram))
    gain_keys = broadcast_as(index_mask, pack_keys(load16(gram, 0), 0, 0))
    for j in range(0, n_atoms, FEATURE_ALIGNMENT):
        gain = compute_gains(load16(state.correlation, j), load16(state.orthogonal_sq_norm, j), criteria)
        gain_keys = compute_maximum(gain_keys, pack_keys(gain, j, index_mask))
    workspace.lookahead_atoms[0] = state.support[0, support_size]
    for rank in range(1, TILE_ROWS):
        max_gain_key = reduce_max(gain_keys)
        workspace.lookahead_atoms[rank] = ~max_gain_key & index_mask
        gain_keys = select_if_greater(gain_keys, max_gain_key - 1, index_mask, gain_keys)
    for rank in range(TILE_ROWS):
        for i in range(support_size):
            workspace.row_multipliers[rank, i] = -workspace.products[i, workspace.lookahead_atoms[rank]]
    row_offsets = get_tile_offsets(0, TILE_ROWS - 1, workspace.row_multipliers.shape[1])
    n_lanes = count_lanes(load_panel(gram, 0))
    for j in range(0, n_atoms, n_lanes):
        lookahead_products = multiply_float_tile(
            workspace.row_multipliers, row_offsets, workspace.products, j, n_atoms, 0, support_size, n_lanes
        )
        for rank in range(TILE_ROWS):
            store_vector(
                workspace.lookahead_rows,
                rank * n_atoms + j,
                lookahead_products[rank] + load_panel(gram, workspace.lookahead_atoms[rank] * n_atoms + j),
            )


@jit_inline
def _compute_basis_products(
    workspace: GramOmpWorkspace,
    gram: np.ndarray,
    support_size: int,
    n_precomputed: int,
    criteria: OmpStoppingCriteria,
) -> int:
    """Compute the products of the newest basis vector with all atoms.

    `n_precomputed` is the number of basis vectors that are projected out of `lookahead_rows`. Return the
    updated `n_precomputed`.
    """
    selected_atom = workspace.state.support[0, support_size]
    if support_size * len(gram) < _MIN_LOOKAHEAD_ELEMENTS or support_size < 2 * TILE_ROWS:
        base_rows, base_offset, n_precomputed = gram, selected_atom * len(gram), 0
    else:
        rank = 0
        while rank < TILE_ROWS and workspace.lookahead_atoms[rank] != selected_atom:
            rank += 1
        if rank == TILE_ROWS or n_precomputed == 0:
            _precompute_lookahead_rows(workspace, gram, support_size, criteria)
            rank, n_precomputed = 0, support_size
        base_rows, base_offset = workspace.lookahead_rows, rank * len(gram)
    for i in range(n_precomputed, support_size):
        disable_unrolling()
        workspace.row_multipliers[0, i] = -workspace.products[i, selected_atom]
    product_offsets, multipliers = (
        workspace.product_offsets[n_precomputed:],
        workspace.row_multipliers[0, n_precomputed:],
    )
    inverse_pivot = 1.0 / workspace.state.cholesky_factor[0, support_size, support_size]
    combine_rows(
        base_rows,
        base_offset,
        workspace.products,
        product_offsets,
        multipliers,
        support_size - n_precomputed,
        inverse_pivot,
        workspace.products[support_size],
    )
    return n_precomputed


@jit_inline
def _is_tracked_error_accurate(
    tracked_sq_error: float,
    sq_error: float,
    code_scale: float,
    max_sq_error: float,
    has_reached_n_nonzero: bool,
    epsilon: float,
) -> bool:
    """Return whether `tracked_sq_error` is close enough to `sq_error` to validate the stopping decision."""
    if sq_error <= (ROUNDING_ERROR_ULPS * epsilon) ** 2 * code_scale:
        return True
    discrepancy = abs(sq_error - tracked_sq_error)
    is_within_rounding = has_reached_n_nonzero and discrepancy <= MAX_DISCREPANCY_ULPS * epsilon * code_scale
    is_precise = (
        discrepancy <= MAX_RELATIVE_DISCREPANCY * sq_error and tracked_sq_error > MIN_SQ_ERROR_ULPS * epsilon
    )
    agrees_on_bound = max_sq_error == 0 or (sq_error <= max_sq_error) == (tracked_sq_error <= max_sq_error)
    return (is_within_rounding or is_precise) and agrees_on_bound


@jit_kernel
def solve_omp_gram(
    start: int,
    stop: int,
    n_entries: int,
    out: OutputBuffers,
    atoms: AtomArrays,
    criteria: OmpStoppingCriteria,
    signals: SignalArrays,
    report: ReportArrays,
    workspace: GramOmpWorkspace,
) -> tuple[int, int, int]:
    """Encode the signals start..stop. Return the next signal index, the number of entries, and the status.

    `report.converged` is False where rounding errors may have changed a selection, or a coefficient is
    infeasible.
    """
    state, feature_buffers, products = workspace.state, workspace.feature_buffers, workspace.products
    correlation, orthogonal_sq_norm, cholesky_factor = (
        state.correlation[0],
        state.orthogonal_sq_norm[0],
        state.cholesky_factor[0],
    )
    n_atoms, n_multiplications = len(atoms.gram), 0.0
    for signal_index in range(start, stop):
        if n_multiplications > MAX_MULTIPLICATIONS_PER_CALL:
            return signal_index, n_entries, PAUSED
        if n_entries + len(cholesky_factor) > len(out.data):
            return signal_index, n_entries, OUTPUT_FULL
        inverse_norm = load_signal(feature_buffers, signals, signal_index)
        load_correlations(
            signals.rows,
            signal_index,
            start,
            stop,
            inverse_norm,
            atoms.panels,
            workspace.block_correlations,
            correlation,
        )
        for j in range(0, n_atoms, FEATURE_ALIGNMENT):
            store_vector(orthogonal_sq_norm, j, broadcast_as(1, load16(orthogonal_sq_norm, 0)))
            store_vector(products, j, broadcast_as(0, load16(orthogonal_sq_norm, 0)))
        max_sq_error = signals.bound[signal_index] ** 2 if len(signals.bound) else 0.0
        tracked_sq_error = 1.0 if inverse_norm else 0.0
        support_size, n_precomputed, coordinate, min_sq_pivot = 0, 0, 0.0, 1.0
        is_feasible = True
        while (
            is_feasible
            and support_size < criteria.n_nonzero
            and tracked_sq_error > max(max_sq_error, MIN_SQ_ERROR_ULPS * criteria.epsilon)
        ):
            selected_atom = update_and_select_atom(
                correlation, orthogonal_sq_norm, products[max(support_size - 1, 0)], coordinate, criteria
            )
            if selected_atom < 0 or abs(correlation[selected_atom]) <= ROUNDING_ERROR_ULPS * criteria.epsilon:
                break
            if support_size == len(cholesky_factor) or out.flags[INTERRUPTED]:
                return signal_index, n_entries, SUPPORT_FULL
            min_sq_pivot = min(min_sq_pivot, orthogonal_sq_norm[selected_atom])
            cholesky_factor[support_size, support_size] = math.sqrt(orthogonal_sq_norm[selected_atom])
            for i in range(support_size):
                disable_unrolling()
                cholesky_factor[support_size, i] = products[i, selected_atom]
            coordinate = correlation[selected_atom] / cholesky_factor[support_size, support_size]
            state.support[0, support_size] = selected_atom
            state.coordinates[0, support_size] = coordinate
            tracked_sq_error -= coordinate * coordinate
            if support_size + 1 < criteria.n_nonzero and tracked_sq_error > max_sq_error:
                orthogonal_sq_norm[selected_atom] = 0
                n_precomputed = _compute_basis_products(
                    workspace, atoms.gram, support_size, n_precomputed, criteria
                )
            support_size += 1
            is_feasible = criteria.min_correlation < 0 or solve_coefficients(state, 0, support_size) > 0
        sq_error, code_scale = write_omp_result(
            state, 0, support_size, signal_index, atoms, signals, feature_buffers, report, out, n_entries
        )
        is_in_range = is_safe_in_float32(signals.norm[signal_index])
        is_well_conditioned = min_sq_pivot**2 > criteria.epsilon
        is_accurate = _is_tracked_error_accurate(
            tracked_sq_error,
            sq_error,
            code_scale,
            max_sq_error,
            support_size == criteria.n_nonzero,
            criteria.epsilon,
        )
        report.converged[signal_index] = is_feasible and is_in_range and is_well_conditioned and is_accurate
        n_entries += support_size
        n_multiplications += n_atoms * (support_size * support_size + len(feature_buffers.signal))
    return stop, n_entries, PAUSED
