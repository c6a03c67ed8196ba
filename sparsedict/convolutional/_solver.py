"""The convolutional lasso by block coordinate descent over tiles, stopped on the global duality gap.

Only the activations are stored between tile updates; each update recomputes the tile's residual.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._checks import FLOAT64
from .._kernels.convolution.descent import TileDescentSettings
from .._kernels.duality import compute_dual_objective
from .._parallel import parallel_map
from ._layout import Activations, ConvolutionLayout
from ._synthesis import get_exclusive_slices, read_window
from ._tile_solver import TileSolver, make_descent_settings
from ._tiling import PositionTile, PositionTiling

_MAX_SWEEPS_PER_UPDATE = 1000
"""The limit on coordinate descent sweeps per tile update, which bounds an uninterruptible kernel call."""
_MAX_STALLED_ROUNDS = 50
"""The solver stops after `max(_MAX_STALLED_ROUNDS, last_progress_round)` rounds without progress, on the
assumption that rounding error prevents convergence."""
_PROGRESS_RATIO = 0.9
"""A round makes progress if `kkt_violation < _PROGRESS_RATIO * min_violation` or nnz exceeds `max_nnz`."""


class ConvolutionalProblem(NamedTuple):
    """A validated problem. `signal`, `observed_mask` and `filters` are in canonical axis order."""

    layout: ConvolutionLayout
    signal: np.ndarray
    observed_mask: np.ndarray | None
    filters: np.ndarray
    alpha: float
    positive: bool
    peak: float
    """The maximum absolute value of the observed samples of `signal`."""
    dtype: np.dtype
    """The dtype of the codes."""


class ConvolutionalCertificate(NamedTuple):
    gap: float
    residual_norm: float


class ConvolutionalSolver:
    def __init__(self, problem: ConvolutionalProblem, n_threads: int) -> None:
        self.problem, self.layout, self.n_threads = problem, problem.layout, n_threads
        self.tiling = PositionTiling(self.layout, Activations.make_empty(problem.dtype))
        self.n_rounds = 0

    def solve_problem(self, tol: float) -> ConvolutionalCertificate:
        """Store codes with a gap of at most `tol` in `tiling.activations`; use float64 if float32 stalls."""
        problem = self.problem
        for dtype in dict.fromkeys([problem.dtype, FLOAT64]):
            self.tile_solver = TileSolver(self.layout, self.layout.max_tile_shape, dtype)
            self.tile_solver.set_problem(problem.filters, problem.alpha, problem.positive, problem.peak)
            if (certificate := self._run_rounds(tol)).gap <= tol:
                break
        return certificate

    def _run_rounds(self, tol: float) -> ConvolutionalCertificate:
        # The maximum KKT violation relative to alpha is an approximate upper bound on the gap.
        descent_settings = make_descent_settings(self.layout, tol, _MAX_SWEEPS_PER_UPDATE)
        active_tile_indices: Sequence[int] = range(len(self.tiling))
        min_violation, max_nnz, last_progress_round = math.inf, 0, self.n_rounds
        while self.n_rounds < last_progress_round + max(_MAX_STALLED_ROUNDS, last_progress_round):
            kkt_violation, updated_tiles = self._update_tiles(active_tile_indices, descent_settings)
            if not updated_tiles:
                if (certificate := self._compute_certificate()).gap <= tol:
                    return certificate
                descent_settings = descent_settings._replace(tolerance=descent_settings.tolerance / 2)
            self.n_rounds += 1
            activations = self.tiling.pop_activations()
            if kkt_violation < _PROGRESS_RATIO * min_violation or len(activations.keys) > max_nnz:
                min_violation, max_nnz = (
                    min(kkt_violation, min_violation),
                    max(len(activations.keys), max_nnz),
                )
                last_progress_round = self.n_rounds
            self.tiling = PositionTiling(self.layout, activations, self.n_rounds)
            neighbor_indices = {
                tile_index for tile in updated_tiles for tile_index in self.tiling.find_neighbors(tile)
            }
            active_tile_indices = sorted(neighbor_indices) if updated_tiles else range(len(self.tiling))
        return self._compute_certificate()

    def _update_tiles(
        self, tile_indices: Sequence[int], descent_settings: TileDescentSettings
    ) -> tuple[float, list[PositionTile]]:
        """Run descent on `tile_indices`. Return the maximum initial KKT violation and the updated tiles."""

        def update_tile(
            tile_index: int, tile: PositionTile, activations: Activations
        ) -> tuple[float, PositionTile | None]:
            window = read_window(self.problem.signal, self.problem.observed_mask, tile, self.layout)
            n_interior = len(self.tiling.activations[tile_index].keys)
            kkt_violation, new_activations = self.tile_solver.update_activations(
                window, tile, activations, n_interior, descent_settings
            )
            if new_activations is None:
                return kkt_violation, None
            self.tiling.activations[tile_index] = new_activations
            return kkt_violation, tile

        tile_results = self.tiling.map_tiles(update_tile, tile_indices, self.n_threads)
        return max(kkt_violation for kkt_violation, _ in tile_results), [
            tile for _, tile in tile_results if tile
        ]

    def _compute_certificate(self) -> ConvolutionalCertificate:
        """Return the relative duality gap and the residual norm of the current codes.

        Every term is scaled before it is multiplied or summed, so that it cannot overflow. The residual is 0
        at missing samples, so its rescaling is dual feasible for the masked problem.
        """
        tile_solver, tiling = self.tile_solver, self.tiling
        scaled_problem, alpha = tile_solver.scaled_problem, tile_solver.scaled_alpha

        def compute_tile_terms(tile_index: int) -> tuple[float, ...]:
            tile = tiling.get_tile(tile_index)
            window = read_window(self.problem.signal, self.problem.observed_mask, tile, self.layout)
            activations = tiling.gather_activations(tiling.find_neighbors(tile))
            residual, max_correlation = tile_solver.compute_residual(window, tile, activations)
            exclusive_slices = get_exclusive_slices(tile, self.layout)
            scaled_samples = window.samples
            scaled_samples *= 1 / scaled_problem.signal_scale
            coefficient_magnitudes = np.abs(tiling.activations[tile_index].coefficients, dtype=FLOAT64)
            return (
                np.square(residual[exclusive_slices]).sum(),
                (residual[exclusive_slices] * scaled_samples[exclusive_slices]).sum(),
                (coefficient_magnitudes / scaled_problem.coefficient_scale).sum(),
                max_correlation,
            )

        tile_terms = np.array(parallel_map(compute_tile_terms, range(len(tiling)), self.n_threads))
        squared_residual_norm, residual_dot_signal, l1_norm = tile_terms[:, :3].sum(axis=0)
        dual_norm = max(float(tile_terms[:, 3].max()) / alpha, 1.0)
        primal_objective = squared_residual_norm / 2 + alpha * l1_norm
        dual_objective = compute_dual_objective.py_func(squared_residual_norm, residual_dot_signal, dual_norm)  # type: ignore[attr-defined]
        gap = max(1 - max(dual_objective, 0.0) / primal_objective, 0.0) if primal_objective else 0.0
        return ConvolutionalCertificate(
            float(gap), math.sqrt(squared_residual_norm) * scaled_problem.signal_scale
        )
