"""One pass over a large dictionary: a working set for each residual, and a bound on all other atoms.

The pass correlates quantized atoms and residuals, and adds the worst-case quantization error. An atom's score
is that upper bound on its correlation, divided by its penalty weight. The cheapest applicable of four
methods is used for each residual:

- all atoms, in all coordinates;
- all atoms in the sketch, and in all coordinates only where the product of the two tail norms, which bounds
  the rest of the correlation, could raise the score above the threshold;
- all atoms in the sketch alone, a heuristic that selects a working set but bounds nothing;
- only the atoms that survived a static screening rule.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays import as_readonly, compute_safe_reciprocal, make_aligned_zeros, round_up
from .._kernels.integer_products import WORDS_PER_BLOCK
from .._kernels.passes.chunks import (
    ATOMS_PER_CHUNK,
    RESIDUALS_PER_PANEL,
    PairBuffers,
    QuantizedOperands,
    ResidualPanel,
)
from .._kernels.passes.preparation import AtomSample, estimate_sketch_selectivity, transfer_score_bound
from .._kernels.passes.selection import (
    ScoreParameters,
    WorkingSetArrays,
    merge_working_sets,
    select_atoms,
    select_survivors,
)
from .._kernels.problem import MAX_LAM, SurvivorBitmap
from .._kernels.simd import PANEL_BYTES
from .._parallel import make_guided_slices, make_slices, parallel_map
from .._rows import compute_row_norms
from . import planner, thresholds
from .driver import cache_per_thread
from .normalization import NormalizedLasso
from .prepared import PreparedAtoms, quantize_unit_rows
from .sketch import AtomSketch

_MIN_RELATIVE_SCORE = 0.75
"""An atom whose score is below this fraction of lam is excluded from the working set."""
_MIN_RELATIVE_SKETCHED_SCORE = 0.9
"""Replaces `_MIN_RELATIVE_SCORE` in a sketched pass, where a low threshold requires many refinements."""
_MIN_RELATIVE_SCORE_FOR_HEURISTIC = 1.05
"""The ratio of the top sampled score to lam above which a heuristic pass may be used.

A higher score implies many KKT violations, so a score bound could not certify convergence.
"""
_MIN_ATOMS_PER_SEEDED_SLOT = 128
"""The minimum n_atoms / capacity for initializing the selection threshold with the top sampled score."""
_MIN_SKETCHED_NORM = 1e-6
"""A lower bound on the norm of a sampled atom's sketch, which prevents a division by zero."""
_MIN_RANGE_BYTES = 1 << 22
"""The minimum byte size of an atom range (the parallel unit for few residuals), to amortize scheduling."""
_MIN_RANGE_ATOMS_PER_SLOT = 64
"""The minimum atoms in a range per working-set entry, which amortizes merging the ranges' selections."""
_TARGET_TASK_COUNT = 16
"""The upper bound on n_ranges * n_panels when the atoms are partitioned into ranges."""
_MAX_TASK_BYTES = 1 << 28
"""The maximum number of atom bytes read per task, which bounds the SIGINT latency."""
_ESTIMATE_BLOCK_SIZE = 384
"""The number of residuals per task when estimating the sketch's selectivity."""
_HIERARCHY_BLOCK_SIZE = 2048
"""The number of signals that are grouped by parent at a time, which fills the panels of most parents."""


@dataclasses.dataclass
class WorkingSets:
    """The working sets that a correlation pass selected, with the residuals that it scored.

    `selection.threshold` bounds the scores of the excluded atoms, and is inf after a heuristic pass.
    """

    residuals: np.ndarray
    inverse_norms: np.ndarray
    selection: WorkingSetArrays
    max_inverse_weight: float

    @property
    def atom_indices(self) -> np.ndarray:
        """One row of atom indices per residual, terminated by −1."""
        selected_indices = self.selection.atom_indices
        selected_indices[np.arange(len(selected_indices)), self.selection.sizes] = -1
        return as_readonly(selected_indices)

    def transfer_bounds(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return bounds on the excluded atoms' scores for `residuals`, and whether each direction changed."""
        score_bounds, has_direction_changed = np.empty(len(residuals)), np.empty(len(residuals), bool)
        transfer_score_bound(
            residuals,
            self.residuals,
            self.inverse_norms,
            self.selection.threshold,
            self.max_inverse_weight,
            float(np.finfo(residuals.dtype).eps),
            score_bounds,
            has_direction_changed,
        )
        return score_bounds, has_direction_changed


class SketchedOperands(NamedTuple):
    """Quantized sketches of residuals or region centers, with estimates from a sample of the atoms."""

    operands: QuantizedOperands
    top_scores: np.ndarray
    refined_fractions: np.ndarray  # the fraction of atoms that would need a product in all coordinates


class CorrelationPass:
    """Computes correlation passes for a fixed dictionary and penalty."""

    def __init__(
        self, atoms: PreparedAtoms, problem: NormalizedLasso, sketch: AtomSketch | None, n_threads: int
    ) -> None:
        inverse_weights = compute_safe_reciprocal(problem.penalty_weights) * (atoms.inverse_norms > 0)
        self.atoms = atoms
        self.sketch = sketch
        self.n_threads = n_threads
        self.scoring = ScoreParameters(
            inverse_weights.astype(np.float32), problem.kernel_penalty.negation_factor
        )
        self.max_inverse_weight = float(inverse_weights.max())

    def select_working_sets(
        self,
        residuals: np.ndarray,
        lams: np.ndarray,
        capacity: int,
        *,
        select_top: np.ndarray | bool = False,
        allow_heuristic: bool = False,
        is_first_pass: bool = False,
        parents: csr_array | None = None,
        survivors: SurvivorBitmap | None = None,
    ) -> WorkingSets:
        """Select, for each padded residual, fewer than `capacity` atoms whose scores are near or above lam.

        Where `select_top` is True, the top scores are selected regardless of lam. `allow_heuristic` permits a
        working set with no bound if the top sampled score exceeds `_MIN_RELATIVE_SCORE_FOR_HEURISTIC` times
        lam. `parents` restricts the candidates to the children of the parent atoms. Otherwise `survivors`
        restricts the candidates of each residual whose `bit_index` is non-negative.
        """
        inverse_norms = compute_safe_reciprocal(compute_row_norms(residuals))
        unit_lams = np.minimum(lams * inverse_norms, MAX_LAM)
        reference_scores = np.where(select_top, -MAX_LAM, unit_lams)
        is_pending = inverse_norms > 0
        selection = _allocate_selection(
            np.where(is_pending, _MIN_RELATIVE_SCORE * reference_scores, 0), capacity
        )
        is_int8 = self.should_use_int8(unit_lams, capacity)
        operands = self.quantize_operands(residuals, inverse_norms, is_int8)
        if parents is not None:
            self._select_children(operands, parents, selection)
            return WorkingSets(residuals, inverse_norms, selection, self.max_inverse_weight)
        if survivors is not None:
            has_survivors = survivors.bit_index >= 0
            self._select_survivors(operands, survivors, np.flatnonzero(is_pending & has_survivors), selection)
            is_pending &= ~has_survivors
        if self.sketch and is_pending.any():
            min_scores = _MIN_RELATIVE_SKETCHED_SCORE * reference_scores
            sketched_operands, top_scores, refined_fractions = self.sketch_operands(
                residuals, inverse_norms, min_scores, is_int8, is_threshold_rising=True
            )
            is_heuristic = (
                is_pending & (top_scores > _MIN_RELATIVE_SCORE_FOR_HEURISTIC * unit_lams) & allow_heuristic
            )
            is_bounded = is_pending & ~is_heuristic & (refined_fractions <= thresholds.MAX_REFINED_FRACTION)
            sketched_operands.residuals.tail_norm[is_heuristic] = 0
            selection.threshold[is_bounded] = min_scores[is_bounded]
            if is_first_pass and capacity <= self.atoms.n_atoms // _MIN_ATOMS_PER_SEEDED_SLOT:
                # Starting at the sample's top score avoids inserting many atoms that would be evicted.
                np.maximum(
                    selection.threshold, np.where(is_pending, top_scores, -np.inf), out=selection.threshold
                )
            self._select_from_all_atoms(sketched_operands, None, np.flatnonzero(is_heuristic), selection)
            self._select_from_all_atoms(sketched_operands, operands, np.flatnonzero(is_bounded), selection)
            selection.threshold[is_heuristic] = np.inf
            is_pending &= ~(is_heuristic | is_bounded)
        self._select_from_all_atoms(operands, None, np.flatnonzero(is_pending), selection)
        return WorkingSets(residuals, inverse_norms, selection, self.max_inverse_weight)

    def should_use_int8(self, lams: np.ndarray, capacity: int = 0) -> bool:
        return planner.should_use_int8_pass(self.atoms.n_features, lams, self.max_inverse_weight, capacity)

    def quantize_operands(
        self, query_vectors: np.ndarray, inverse_norms: np.ndarray, is_int8: bool
    ) -> QuantizedOperands:
        quantized_atoms, max_atom_norm = self.atoms.get_quantized_atoms(is_int8, self.n_threads)
        return QuantizedOperands(
            quantized_atoms,
            quantize_unit_rows(query_vectors, inverse_norms, is_int8, self.n_threads),
            is_int8,
            max_atom_norm,
        )

    def sketch_operands(
        self,
        query_vectors: np.ndarray,
        inverse_norms: np.ndarray,
        min_scores: np.ndarray,
        is_int8: bool,
        is_threshold_rising: bool,
    ) -> SketchedOperands:
        """Project and quantize `query_vectors`, and estimate the sketch selectivity at `min_scores`.

        `is_threshold_rising` means that the thresholds will rise during the pass, as the working sets fill.
        """
        sketch = self.sketch
        assert sketch is not None
        quantized_atoms, sample_indices = (
            sketch.get_quantized_atoms(is_int8, self.n_threads),
            sketch.sample_indices,
        )
        coordinates = sketch.projection.apply(query_vectors, n_threads=self.n_threads)
        quantized_sketches = sketch.quantize_coordinates(coordinates, inverse_norms, is_int8, self.n_threads)
        # `correlate_rows` normalizes `sampled_atoms`, so rescale their inverse weights and tail norms.
        sampled_atoms = sketch.sampled_atoms
        sketched_atom_norms = np.maximum(
            sampled_atoms.norms * self.atoms.inverse_norms[sample_indices], _MIN_SKETCHED_NORM
        ).astype(np.float32)
        atom_sample = AtomSample(
            self.scoring.inverse_penalty_weights[sample_indices] * sketched_atom_norms,
            quantized_atoms.tail_norm[sample_indices] / sketched_atom_norms,
            self.scoring.negation_factor,
        )
        top_scores, refined_fractions = np.empty((2, len(query_vectors)))

        def estimate_block_selectivity(row_slice: slice) -> None:
            estimate_sketch_selectivity(
                sampled_atoms.correlate_rows(coordinates[row_slice]),
                inverse_norms[row_slice],
                quantized_sketches.tail_norm[row_slice],
                min_scores[row_slice],
                is_threshold_rising,
                atom_sample,
                top_scores[row_slice],
                refined_fractions[row_slice],
            )

        parallel_map(
            estimate_block_selectivity, make_slices(len(query_vectors), _ESTIMATE_BLOCK_SIZE), self.n_threads
        )
        operands = QuantizedOperands(
            quantized_atoms, quantized_sketches, is_int8, 1 + float(quantized_atoms.error.max())
        )
        return SketchedOperands(operands, top_scores, refined_fractions)

    def _select_from_all_atoms(
        self,
        operands: QuantizedOperands,
        refinement: QuantizedOperands | None,
        row_indices: np.ndarray,
        selection: WorkingSetArrays,
    ) -> None:
        """Score all atoms for `row_indices`. `refinement` rescores pairs that may exceed their threshold."""
        if len(row_indices) == 0:
            return
        n_atoms, (n_rows, capacity) = self.atoms.n_atoms, selection.atom_indices.shape
        n_panels, n_atom_bytes = -(-len(row_indices) // RESIDUALS_PER_PANEL), operands.atoms.integers.size
        # `n_ranges` depends only on array shapes, so the working sets are independent of `n_threads`.
        n_ranges = min(
            n_atom_bytes // _MIN_RANGE_BYTES,
            n_atoms // (_MIN_RANGE_ATOMS_PER_SLOT * capacity),
            _TARGET_TASK_COUNT // n_panels,
        )
        atom_ranges = make_slices(n_atoms, -(-n_atoms // max(1, n_ranges)))
        partial_selections = selection
        if len(atom_ranges) > 1:
            partial_selections = _allocate_selection(np.tile(selection.threshold, len(atom_ranges)), capacity)

        def score_atom_range(task: tuple[int, slice]) -> None:
            range_index, panel_slice = task
            atom_boundaries = np.array([atom_ranges[range_index].start, atom_ranges[range_index].stop])
            indptr = np.array(
                [
                    panel_slice.start * RESIDUALS_PER_PANEL,
                    min(panel_slice.stop * RESIDUALS_PER_PANEL, len(row_indices)),
                ]
            )
            out = WorkingSetArrays(*(field[range_index * n_rows :] for field in partial_selections))
            self._call_kernel(operands, refinement, atom_boundaries, indptr, row_indices, out)

        panel_slices = make_guided_slices(
            n_panels, self.n_threads, 1, max(1, _MAX_TASK_BYTES // n_atom_bytes)
        )
        parallel_map(
            score_atom_range,
            [(index, block) for index in range(len(atom_ranges)) for block in panel_slices],
            self.n_threads,
        )
        if len(atom_ranges) > 1:
            merge_working_sets(partial_selections, row_indices, selection)

    def _select_children(
        self, operands: QuantizedOperands, parents: csr_array, selection: WorkingSetArrays
    ) -> None:
        """Score, for each signal, only the children of its atoms on the previous level."""
        atom_boundaries = np.arange(0, self.atoms.n_atoms + 1, self.atoms.n_atoms // parents.shape[1])

        def select_block_children(signal_slice: slice) -> None:
            signals_by_parent = parents[signal_slice].tocsc()
            row_indices = signals_by_parent.indices.astype(np.int64) + signal_slice.start
            self._call_kernel(
                operands,
                None,
                atom_boundaries,
                signals_by_parent.indptr.astype(np.int64),
                row_indices,
                selection,
            )

        parallel_map(
            select_block_children, make_slices(parents.shape[0], _HIERARCHY_BLOCK_SIZE), self.n_threads
        )

    def _call_kernel(
        self,
        operands: QuantizedOperands,
        refinement: QuantizedOperands | None,
        atom_boundaries: np.ndarray,
        indptr: np.ndarray,
        row_indices: np.ndarray,
        selection: WorkingSetArrays,
    ) -> None:
        (panel, _), pair_buffers, lane_buffers = allocate_pass_workspace(self.atoms.rows.shape[1])
        select_atoms(
            operands,
            refinement or operands,
            refinement is not None,
            self.scoring,
            atom_boundaries,
            indptr,
            row_indices,
            selection,
            panel,
            pair_buffers,
            lane_buffers[0],
        )

    def _select_survivors(
        self,
        operands: QuantizedOperands,
        survivors: SurvivorBitmap,
        row_indices: np.ndarray,
        selection: WorkingSetArrays,
    ) -> None:
        """Score, for each of `row_indices`, only the atoms that survived its static rule."""
        word_indices, bit_offsets = np.divmod(survivors.bit_index[row_indices], 64)
        row_by_bit = np.zeros((len(survivors.bits), 64), np.int64)
        row_by_bit[word_indices, bit_offsets] = row_indices
        row_masks = np.zeros(len(survivors.bits), np.uint64)
        np.bitwise_or.at(row_masks, word_indices, np.uint64(1) << bit_offsets.astype(np.uint64))

        def select_bitmap_word_survivors(word_index: int) -> None:
            _, pair_buffers, lane_buffers = allocate_pass_workspace(self.atoms.rows.shape[1])
            select_survivors(
                operands,
                self.scoring,
                survivors.bits[word_index],
                row_masks[word_index],
                row_by_bit[word_index],
                selection,
                pair_buffers,
                lane_buffers[0],
            )

        parallel_map(select_bitmap_word_survivors, np.flatnonzero(row_masks).tolist(), self.n_threads)


@cache_per_thread
def allocate_pass_workspace(
    n_features: int,
) -> tuple[tuple[ResidualPanel, ResidualPanel], PairBuffers, np.ndarray]:
    """Allocate two residual panels, buffers for (atom, residual) pairs, and rows with one value per lane."""
    n_lanes, n_simd_lanes, n_words = (
        RESIDUALS_PER_PANEL,
        PANEL_BYTES // 4,
        round_up(n_features // 2, WORDS_PER_BLOCK),
    )

    def allocate_panel() -> ResidualPanel:
        quantized_words = make_aligned_zeros((n_lanes // n_simd_lanes, n_words, n_simd_lanes), np.int32)
        quantization_steps, quantization_errors, tail_norm = make_aligned_zeros((3, n_lanes), np.float32)
        products = make_aligned_zeros((ATOMS_PER_CHUNK, n_lanes), np.float32)
        return ResidualPanel(
            quantized_words,
            make_aligned_zeros((1 + n_words // WORDS_PER_BLOCK, n_lanes), np.int32),
            quantization_steps,
            quantization_errors,
            tail_norm,
            products,
        )

    n_pairs = ATOMS_PER_CHUNK * n_lanes
    pair_buffers = PairBuffers(
        np.zeros(ATOMS_PER_CHUNK, np.uint64),
        np.zeros(n_pairs, np.int64),
        np.zeros(n_pairs, np.float32),
        np.zeros(n_pairs),
    )
    return (allocate_panel(), allocate_panel()), pair_buffers, make_aligned_zeros((4, n_lanes), np.float32)


def _allocate_selection(min_scores: np.ndarray, capacity: int) -> WorkingSetArrays:
    selection_shape = (len(min_scores), capacity)
    working_set_sizes = np.zeros(len(min_scores), np.uint32)
    return WorkingSetArrays(
        np.empty(selection_shape, np.int32),
        np.empty(selection_shape, np.float32),
        working_set_sizes,
        min_scores.astype(np.float32),
    )
