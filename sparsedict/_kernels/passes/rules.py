"""The static screening rules of `safe_regions`, evaluated in a correlation pass.

A rule is evaluated on the upper and lower bounds from quantized products. An atom is within the error bound,
and is marked in `undecided_bits`, if the rule retains it at the upper bound and discards it at the lower
bound. Such an atom is retained if `retains_undecided`, and is otherwise screened with a float product.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel
from ..problem import AtomArrays, PenaltyArrays, SignalArrays
from ..products import dot_row
from ..quantization import QuantizedRows
from ..safe_regions import (
    DOME,
    bound_float_error,
    compute_ball,
    compute_exact_score,
    is_atom_screened,
    maximize_over_ball,
    maximize_over_dome,
)
from ..simd import (
    FEATURE_ALIGNMENT,
    broadcast_as,
    compare_greater,
    count_lanes,
    fma,
    load16,
    load_panel,
    load_scalar,
    reduce_sum,
    select_if_greater,
    store_vector,
)
from .chunks import (
    ATOMS_PER_CHUNK,
    RESIDUALS_PER_PANEL,
    PairBuffers,
    QuantizedOperands,
    ResidualPanel,
    bound_correlation_errors,
    find_marked_atoms,
    list_pairs,
    load_panel_rows,
    make_lane_mask,
    multiply_chunk,
    prefetch_marked_rows,
)
from .selection import WorkingSetArrays

_BALL_MARGIN = 1e-5
"""The bound on the float32 rounding error of evaluating a ball rule."""
_DOME_MARGIN = 1e-3
"""The bound on the float32 rounding error of evaluating the dome rule, which its square roots amplify."""


class SafeRegions(NamedTuple):
    """One ball per signal. The dome rule intersects the ball with a half-space at `depth` from `center`."""

    center: np.ndarray
    radius: np.ndarray
    normal: np.ndarray  # the unit normal n of the half-space; for the dome rule only
    depth: np.ndarray
    lam_max_atom: np.ndarray  # the atom that attains λmax, or −1 if λmax ≤ lam


@jit_function
def _find_lam_max_atom(
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    signal: np.ndarray,
    lam: float,
    working_sets: WorkingSetArrays,
    row: int,
) -> tuple[int, float]:
    """Return the lowest-indexed atom that attains λmax, and λmax; or −1 and `lam` if λmax ≤ lam."""
    lam_max_atom, lam_max, set_size = -1, lam, np.int64(working_sets.sizes[row])
    # Evaluate the atom with the maximum upper bound first, so that most other atoms need no product.
    max_bound_index = np.argmax(working_sets.scores[row, :set_size]) if set_size else 0
    for i in range(-1 if set_size else 0, set_size):
        entry = max_bound_index if i < 0 else i
        if working_sets.scores[row, entry] >= lam_max:
            atom = working_sets.atom_indices[row, entry]
            score = compute_exact_score(atoms, penalty, atom, signal)
            if score > lam_max or (score == lam_max and atom < lam_max_atom):
                lam_max_atom, lam_max = atom, score
    if working_sets.threshold[row] >= lam_max:
        # The nearly tied atoms exceed the capacity of the working set, so evaluate all atoms.
        for atom in range(len(atoms.rows)):
            score = compute_exact_score(atoms, penalty, atom, signal)
            if score > lam_max or (score == lam_max and atom < lam_max_atom):
                lam_max_atom, lam_max = atom, score
    return lam_max_atom, lam_max


@jit_kernel
def compute_safe_regions(
    rule: int,
    start: int,
    stop: int,
    signals: SignalArrays,
    lams: np.ndarray,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    working_sets: WorkingSetArrays,
    regions: SafeRegions,
    workspace: np.ndarray,
) -> None:
    """Compute the safe regions of the signals start..stop, given `working_sets` selected on the signals."""
    signal, normal = workspace[0], workspace[1]
    norms, observed, n_features = signals.norm, signals.observed, signals.rows.shape[1]
    for row in range(start, stop):
        for i in range(n_features):
            signal[i] = signals.rows[row, i] / norms[row] if norms[row] > 0 else 0.0
        lam_max_atom, max_distance, depth, cosine = -1, 1.0, 0.0, 0.0
        normal[:] = 0
        # With an unpenalized atom λmax is infinite, and the only bound is ‖residual − x‖ ≤ 1.
        if len(penalty.unpenalized_indices) == 0:
            lam_max_atom, lam_max = _find_lam_max_atom(atoms, penalty, signal, lams[row], working_sets, row)
            max_distance = 1.0 - lams[row] / lam_max
        if lam_max_atom >= 0:
            for i in range(n_features):
                is_observed = observed[row, i] if len(observed) else True
                normal[i] = atoms.rows[lam_max_atom, i] * atoms.inverse_norms[lam_max_atom] * is_observed
            correlation = dot_row(normal, 0, signal)
            atom_norm = math.sqrt(dot_row(normal, 0, normal) + penalty.ridge[lam_max_atom])
            cosine = abs(correlation) / atom_norm
            depth = max_distance * cosine
            for i in range(n_features):
                normal[i] *= math.copysign(1.0, correlation) / atom_norm
        signal_weight, normal_weight, regions.radius[row] = compute_ball(rule, max_distance, depth, cosine)
        regions.depth[row] = depth
        regions.lam_max_atom[row] = lam_max_atom
        for i in range(len(signal)):
            regions.center[row, i] = signal_weight * signal[i] - normal_weight * normal[i]
        if rule == DOME:
            for i in range(len(signal)):
                regions.normal[row, i] = normal[i]


@jit_inline
def _dot_padded_rows(left_rows: np.ndarray, i: int, right_rows: np.ndarray, j: int, n_features: int) -> float:
    even_sum = odd_sum = broadcast_as(0, load16(left_rows, 0))
    for k in range(0, n_features, FEATURE_ALIGNMENT):
        even_sum, odd_sum = (
            odd_sum,
            fma(load16(left_rows, i * n_features + k), load16(right_rows, j * n_features + k), even_sum),
        )
    return reduce_sum(even_sum + odd_sum)


@jit_function
def _screen_pairs(
    start: int,
    rows: np.ndarray,
    pairs: PairBuffers,
    n_pairs: int,
    lams: np.ndarray,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    regions: SafeRegions,
    survivor_bits: np.ndarray,
    lane_counts: np.ndarray,
) -> None:
    """Screen the listed pairs with float products, and update `survivor_bits` and `lane_counts`."""
    margin, n_features, is_dome = (
        bound_float_error(atoms, penalty),
        atoms.rows.shape[1],
        len(regions.normal) > 0,
    )
    for i in range(n_pairs):
        atom, row = (
            start + (load_scalar(pairs.pair_indices, i) >> 6),
            load_scalar(rows, load_scalar(pairs.pair_indices, i) & 63),
        )
        pairs.exact_products[np.uint64(i)] = _dot_padded_rows(
            atoms.rows, atom, regions.center, row, n_features
        )
    for i in range(n_pairs):
        atom, lane = (
            start + (load_scalar(pairs.pair_indices, i) >> 6),
            np.uint64(load_scalar(pairs.pair_indices, i) & 63),
        )
        row, inverse_norm = rows[lane], load_scalar(atoms.inverse_norms, atom)
        is_retained = not is_atom_screened(
            load_scalar(pairs.exact_products, i) * inverse_norm,
            _dot_padded_rows(atoms.rows, atom, regions.normal, row, n_features) * inverse_norm
            if is_dome
            else 0.0,
            margin,
            load_scalar(regions.radius, row),
            load_scalar(regions.depth, row),
            is_dome,
            load_scalar(penalty.ridge, atom),
            load_scalar(lams, row) * load_scalar(penalty.penalty_weights, atom),
            penalty.negation_factor,
        )
        survivor_bits[np.uint64(atom)] |= np.uint64(is_retained) << lane
        lane_counts[lane] += is_retained


@jit_inline
def _load_scaled_panel(
    operands: QuantizedOperands, rows: np.ndarray, vector_norms: np.ndarray, panel: ResidualPanel
) -> None:
    """Load vectors quantized at unit norm into `panel`, scaled to their `vector_norms` of at most 1."""
    load_panel_rows(operands, rows, panel)
    for lane in range(len(rows)):
        vector_norm = vector_norms[rows[lane]]
        panel.step[lane] *= vector_norm
        panel.error[lane] *= vector_norm
        panel.tail_norm[lane] *= vector_norm


@jit_inline
def _screen_lanes(
    start: int,
    stop: int,
    lane_start: int,
    lane_mask: Any,
    quantized_atoms: QuantizedRows,
    is_dome: bool,
    retains_undecided: bool,
    penalty: PenaltyArrays,
    panels: tuple[ResidualPanel, ResidualPanel],
    lane_buffers: np.ndarray,
    survivor_bits: np.ndarray,
    undecided_bits: np.ndarray,
) -> None:
    """Screen the atoms start..stop for the SIMD panel of regions that starts at `lane_start`."""
    (center_panel, normal_panel), negation_factor = panels, penalty.negation_factor
    lams, radii = load_panel(lane_buffers[0], lane_start), load_panel(lane_buffers[1], lane_start)
    depths, survivor_counts = load_panel(lane_buffers[2], lane_start), load_panel(lane_buffers[3], lane_start)
    center_errors, tail_norms = (
        load_panel(center_panel.error, lane_start),
        load_panel(center_panel.tail_norm, lane_start),
    )
    for atom in range(start, stop):
        offset, ridge = (atom - start) * RESIDUALS_PER_PANEL + lane_start, load_scalar(penalty.ridge, atom)
        center_product = load_panel(center_panel.correlations, offset)
        atom_norm = math.sqrt(1.0 + ridge) if ridge else 1.0
        if is_dome:
            normal_product = load_panel(normal_panel.correlations, offset)
            normal_error = bound_correlation_errors(
                load_panel(normal_panel.error, lane_start), tail_norms, quantized_atoms, atom
            )
            upper_bound = lower_bound = maximize_over_dome(
                center_product, normal_product, normal_error, radii, depths, atom_norm, negation_factor
            )
            if not retains_undecided:
                lower_bound = maximize_over_dome(
                    center_product,
                    normal_product,
                    normal_error * -1,
                    radii,
                    depths,
                    atom_norm,
                    negation_factor,
                )
        else:
            upper_bound = lower_bound = maximize_over_ball(center_product, radii, atom_norm, negation_factor)
        center_error = bound_correlation_errors(center_errors, tail_norms, quantized_atoms, atom)
        upper_bound = upper_bound + center_error
        decisive_bound = upper_bound if retains_undecided else lower_bound - center_error
        threshold = lams * load_scalar(penalty.penalty_weights, atom)
        retained_lanes = compare_greater(decisive_bound, threshold) << np.uint64(lane_start) & lane_mask
        survivor_bits[np.uint64(atom)] |= retained_lanes
        survivor_counts = select_if_greater(decisive_bound, threshold, survivor_counts + 1, survivor_counts)
        if not retains_undecided:
            possible_lanes = compare_greater(upper_bound, threshold) << np.uint64(lane_start) & lane_mask
            undecided_bits[np.uint64(atom - start)] |= possible_lanes & ~retained_lanes
    store_vector(lane_buffers[3], lane_start, survivor_counts)


@jit_kernel
def screen_panel(
    centers: QuantizedOperands,
    normals: QuantizedOperands,
    retains_undecided: bool,
    vector_norms: np.ndarray,
    rows: np.ndarray,
    lams: np.ndarray,
    atoms: AtomArrays,
    penalty: PenaltyArrays,
    regions: SafeRegions,
    survivor_bits: np.ndarray,
    n_survivors: np.ndarray,
    panels: tuple[ResidualPanel, ResidualPanel],
    pairs: PairBuffers,
    lane_buffers: np.ndarray,
) -> None:
    """Set a bit in `survivor_bits` for each atom that the safe region of each of `rows` retains.

    The number of retained atoms is written to `n_survivors`. `vector_norms` contains the norms of the centers
    and of the normals, which are quantized at unit norm. Unless `retains_undecided`, atoms within the
    quantization error bound are screened with float products, so the result equals the rule's formula.
    """
    is_dome, n_atoms = len(regions.normal) > 0, len(atoms.rows)
    # Quantized products use a larger margin than float products, so that the two tests never conflict.
    margin = 2 * bound_float_error(atoms, penalty) + (_DOME_MARGIN if is_dome else _BALL_MARGIN)
    lam, radius, depth, lane_counts = lane_buffers[0], lane_buffers[1], lane_buffers[2], lane_buffers[3]
    center_panel, normal_panel = panels
    _load_scaled_panel(centers, rows, vector_norms[0], center_panel)
    if is_dome:
        _load_scaled_panel(normals, rows, vector_norms[1], normal_panel)
    for lane in range(len(rows)):
        lam[lane] = lams[rows[lane]]
        radius[lane] = regions.radius[rows[lane]]
        depth[lane] = regions.depth[rows[lane]]
        lane_counts[lane] = n_survivors[rows[lane]] = 0
        center_panel.error[lane] += margin
        normal_panel.error[lane] += margin
    for start in range(0, n_atoms, ATOMS_PER_CHUNK):
        stop = min(start + ATOMS_PER_CHUNK, n_atoms)
        multiply_chunk(centers, start, stop, rows, center_panel)
        if is_dome:
            multiply_chunk(normals, start, stop, rows, normal_panel)
        survivor_bits[start:stop] = 0
        pairs.lane_bits[:] = 0
        for lane_start in range(0, len(rows), count_lanes(load_panel(lam, 0))):
            _screen_lanes(
                start,
                stop,
                lane_start,
                make_lane_mask(len(rows)),
                centers.atoms,
                is_dome,
                retains_undecided,
                penalty,
                panels,
                lane_buffers,
                survivor_bits,
                pairs.lane_bits,
            )
        marked_atoms = find_marked_atoms(pairs)
        prefetch_marked_rows(atoms.rows, start, marked_atoms)
        _screen_pairs(
            start,
            rows,
            pairs,
            list_pairs(pairs, marked_atoms),
            lams,
            atoms,
            penalty,
            regions,
            survivor_bits,
            lane_counts,
        )
        # Flush `lane_counts` before the float32 counts become inexact.
        if stop == n_atoms or start % (1024 * ATOMS_PER_CHUNK) == 0:
            for lane in range(len(rows)):
                n_survivors[rows[lane]] += np.int64(lane_counts[lane])
                lane_counts[lane] = 0
    for lane in range(len(rows)):
        # Always retain the λmax atom: its constraint is tight, and the products omit its ridge coordinate.
        lam_max_atom, bit = regions.lam_max_atom[rows[lane]], np.uint64(1) << np.uint64(lane)
        if lam_max_atom >= 0 and not survivor_bits[lam_max_atom] & bit:
            survivor_bits[lam_max_atom] |= bit
            n_survivors[rows[lane]] += 1
