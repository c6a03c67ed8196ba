"""Static safe screening of a batch, by quantized passes."""

from typing import NamedTuple

import numpy as np

from .._arrays import as_readonly, compute_safe_reciprocal, make_aligned_zeros
from .._kernels.passes import rules as kernels
from .._kernels.passes.chunks import RESIDUALS_PER_PANEL, QuantizedOperands
from .._kernels.problem import SurvivorBitmap
from .._kernels.safe_regions import DOME, EDPP, ST1, ST2, ST3
from .._parallel import make_slices, parallel_map
from .._rows import compute_row_norms, map_row_blocks
from . import thresholds
from .batch import Batch
from .candidates import CandidateSet
from .correlation_pass import CorrelationPass, WorkingSets, allocate_pass_workspace
from .normalization import NormalizedLasso
from .planner import select_sketch

RULE_CODES = {"st1": ST1, "st2": ST2, "st3": ST3, "dome": DOME, "edpp": EDPP}
"""The kernels' code for each static rule."""
_NO_SURVIVORS_BIT = 0
"""The bit of the bitmap's first word that is shared by all signals for which every atom is discarded."""
_ALL_SURVIVORS_BIT = 1
"""The bit of the bitmap's first word that is shared by all signals for which no atom is discarded."""
_LAM_MAX_CAPACITY = 16
"""The working-set capacity if the pass only computes λmax."""
_MAX_MASK_BLOCK_ELEMENTS = 1 << 24
"""The maximum element count of a temporary array in one block of `compute_survivor_mask`."""
_MIN_MASK_BLOCK_SIZE = 64
"""The minimum number of signals per block, which fills one word of the bitmap."""


class ScreeningResult(NamedTuple):
    candidates: CandidateSet
    survivor_counts: np.ndarray
    initial_working_sets: WorkingSets  # from the pass that found λmax


def compute_survivor_mask(rule: str, batch: Batch, problem: NormalizedLasso) -> np.ndarray:
    """Return an array of shape (n_signals, n_atoms) that is False where `rule` discards the atom."""
    batch.norms  # noqa: B018  (checks that all signals are finite)
    correlation_pass = CorrelationPass(batch.atoms, problem, select_sketch(batch), batch.n_threads)
    survivor_mask = np.empty((len(batch), batch.atoms.n_atoms), bool)
    block_size = max(_MIN_MASK_BLOCK_SIZE, _MAX_MASK_BLOCK_ELEMENTS // max(batch.atoms.atoms.shape))
    for row_slice in make_slices(len(batch), block_size):
        survivor_mask[row_slice] = apply_static_rule(
            rule, batch[row_slice], problem, correlation_pass, is_exact=True
        ).candidates.unpack_survivor_mask()
    return survivor_mask


def apply_static_rule(
    rule: str,
    batch: Batch,
    problem: NormalizedLasso,
    correlation_pass: CorrelationPass,
    capacity: int = _LAM_MAX_CAPACITY,
    *,
    is_exact: bool = False,
) -> ScreeningResult:
    """Find each signal's λmax in one pass, and test every atom against the rule's safe region in another.

    Unless `is_exact`, an atom is retained without a float product if its distance from the rule's threshold
    is within the error bound of the sketched or unsketched int8 product.
    """
    n_atoms, is_dome, lams = batch.atoms.n_atoms, rule == "dome", problem.compute_lams(batch.norms)
    working_sets = correlation_pass.select_working_sets(
        batch.compute_normalized_residuals(None), lams, capacity, is_first_pass=True, parents=batch.parents
    )
    regions = _compute_regions(rule, batch, problem, lams, working_sets)
    # The second pass is skipped for a signal if the first pass selected no atom and the radius is 0, or if
    # the radius of a symmetric ball is at least lam times the maximum penalty weight, so that no atom can be
    # discarded.
    has_no_survivors = (working_sets.selection.sizes == 0) & (regions.radius == 0)
    is_symmetric_ball = not (problem.penalty.positive or is_dome)
    has_all_survivors = (regions.radius >= lams * problem.penalty_weights.max()) & is_symmetric_ball
    bit_indices = np.where(has_no_survivors, _NO_SURVIVORS_BIT, _ALL_SURVIVORS_BIT)
    survivor_counts = np.where(has_no_survivors, 0, n_atoms)
    screened_signal_indices = np.flatnonzero(~(has_no_survivors | has_all_survivors))

    regions, lams = (
        kernels.SafeRegions(*(field[screened_signal_indices] if len(field) else field for field in regions)),
        lams[screened_signal_indices],
    )
    region_vector_norms = np.array(
        [
            compute_row_norms(regions.center),
            compute_row_norms(regions.normal) if is_dome else np.zeros(len(screened_signal_indices)),
        ]
    )
    panels = _split_into_panels(correlation_pass, regions, region_vector_norms, lams, is_exact)
    survivor_bitmap, region_survivor_counts = (
        np.empty((1 + len(panels), n_atoms), np.uint64),
        np.empty(len(screened_signal_indices), np.int64),
    )
    survivor_bitmap[0] = 1 << _ALL_SURVIVORS_BIT

    def screen_panel(panel_index: int) -> None:
        centers, normals, region_indices = panels[panel_index]
        retains_undecided = centers.is_int8 and not is_exact
        kernels.screen_panel(
            centers,
            normals,
            retains_undecided,
            region_vector_norms,
            region_indices,
            lams,
            batch.atoms.arrays,
            problem.kernel_penalty,
            regions,
            survivor_bitmap[1 + panel_index],
            region_survivor_counts,
            *allocate_pass_workspace(batch.atoms.rows.shape[1]),
        )
        bit_indices[screened_signal_indices[region_indices]] = 64 * (1 + panel_index) + np.arange(
            len(region_indices)
        )

    parallel_map(screen_panel, range(len(panels)), batch.n_threads)
    survivor_counts[screened_signal_indices] = region_survivor_counts
    candidates = CandidateSet(
        n_atoms, batch.parents, SurvivorBitmap(as_readonly(survivor_bitmap), as_readonly(bit_indices))
    )
    if batch.parents is not None:
        survivor_counts = candidates.count_surviving_children()
    return ScreeningResult(candidates, survivor_counts, working_sets)


def _compute_regions(
    rule: str, batch: Batch, problem: NormalizedLasso, lams: np.ndarray, working_sets: WorkingSets
) -> kernels.SafeRegions:
    n_signals, n_padded_features, dtype = len(batch), batch.atoms.rows.shape[1], batch.atoms.dtype
    regions = kernels.SafeRegions(
        center=np.empty((n_signals, n_padded_features), dtype),
        radius=np.empty(n_signals),
        normal=np.empty((n_signals if rule == "dome" else 0, n_padded_features), dtype),
        depth=np.empty(n_signals),
        lam_max_atom=np.empty(n_signals, np.int64),
    )

    def compute_block_regions(row_slice: slice) -> None:
        kernels.compute_safe_regions(
            RULE_CODES[rule],
            row_slice.start,
            row_slice.stop,
            batch.to_kernel_arrays(),
            lams,
            batch.atoms.arrays,
            problem.kernel_penalty,
            working_sets.selection,
            regions,
            make_aligned_zeros((2, n_padded_features)),
        )

    map_row_blocks(compute_block_regions, regions.center, batch.n_threads)
    return regions


def _split_into_panels(
    correlation_pass: CorrelationPass,
    regions: kernels.SafeRegions,
    region_vector_norms: np.ndarray,
    lams: np.ndarray,
    is_exact: bool,
) -> list[tuple[QuantizedOperands, QuantizedOperands, np.ndarray]]:
    """Return `(centers, normals, region_indices)` for each panel. Centers are sketched if that is faster."""
    if len(lams) == 0:
        return []
    inverse_norms, is_int8 = (
        compute_safe_reciprocal(region_vector_norms),
        correlation_pass.should_use_int8(lams),
    )
    centers = correlation_pass.quantize_operands(regions.center, inverse_norms[0], is_int8)
    normals = (
        correlation_pass.quantize_operands(regions.normal, inverse_norms[1], is_int8)
        if len(regions.normal)
        else centers
    )
    operand_groups = [(centers, np.arange(len(lams)))]
    if correlation_pass.sketch and len(regions.normal) == 0:
        min_scores = (lams - regions.radius) * inverse_norms[0]
        sketched_centers, _, refined_fractions = correlation_pass.sketch_operands(
            regions.center, inverse_norms[0], min_scores, is_int8, is_threshold_rising=False
        )
        # A refinement is a float product, which costs twice as much as a quantized product. No refinement is
        # needed if atoms within the error bound of the threshold are retained.
        is_sketched = (refined_fractions <= thresholds.MAX_REFINED_FRACTION / 2) | (is_int8 and not is_exact)
        operand_groups = [
            (sketched_centers, np.flatnonzero(is_sketched)),
            (centers, np.flatnonzero(~is_sketched)),
        ]
    return [
        (operands, normals, region_indices[panel_slice])
        for operands, region_indices in operand_groups
        for panel_slice in make_slices(len(region_indices), RESIDUALS_PER_PANEL)
    ]
