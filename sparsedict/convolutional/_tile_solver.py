"""The lasso subproblem of one tile: its residual, its correlations, and coordinate descent."""

import itertools
import math
import sys
import threading
from typing import Any

import numpy as np

from .._arrays import compute_safe_reciprocal, make_aligned_zeros
from .._kernels.convolution.atoms import Triple
from .._kernels.convolution.correlation import CorrelationMaxima, recompute_max_correlation
from .._kernels.convolution.descent import NormalizedFilters, TileDescentSettings, TileWorkingSet
from .._kernels.convolution.tile import ScaledProblem, update_tile
from .._kernels.jit import dispatch_by_dtype
from ._layout import Activations, ConvolutionLayout, as_triple
from ._synthesis import TileSynthesizer, TileWindow, to_segments
from ._tiling import PositionTile

_update_tile = dispatch_by_dtype(update_tile)
_EMPTY_MASK = np.empty((0, 0, 0, 0), bool)
_ZERO_SWEEP_SETTINGS = TileDescentSettings(math.inf, 1.0, 0, (1, 1, 1))
_MIN_SOFT_THRESHOLD = 1e-30
"""The lower bound of a scaled soft threshold, which keeps ratios to the threshold finite in float32."""
_MAX_SOFT_THRESHOLD = 1e30
"""The upper bound of a scaled soft threshold, which keeps the threshold finite in float32."""
_VIOLATION_REDUCTION_RATIO = 0.3
"""The target ratio of final to initial KKT violation in a tile update.

An exact solution is unnecessary, because later updates change the tile's subproblem.
"""
_CELLS_PER_FILTER_LENGTH_1D = 32
"""The number of candidate cells per filter length of a 1-D convolution.

The atoms in a cell are correlated, so each cell contributes only one candidate atom.
"""
_CELLS_PER_FILTER_LENGTH = 8
"""The number of candidate cells per filter length along each axis of a 2-D or 3-D convolution."""


class TileWorkspace(threading.local):
    """Thread-local work arrays and outputs of `update_tile`."""

    def __init__(self, buffer_size: int, dtype: np.dtype) -> None:
        self.maxima = CorrelationMaxima(
            make_aligned_zeros(buffer_size, dtype), make_aligned_zeros(buffer_size, dtype)
        )
        self.previous_residual = make_aligned_zeros(buffer_size, dtype)
        self.mask = make_aligned_zeros(buffer_size, dtype)
        self.capacity = 0

    def reserve_capacity(self, n_atoms: int) -> None:
        if n_atoms > self.capacity:
            self.capacity = capacity = 2 * n_atoms
            buffer_offsets, filter_indices = np.empty((2, capacity), np.int32)
            coefficients, previous_coefficients = np.zeros((2, capacity), self.previous_residual.dtype)
            self.working_set = TileWorkingSet(
                buffer_offsets, filter_indices, coefficients, previous_coefficients, self.previous_residual
            )
            self.output = Activations(np.empty(capacity, np.int64), np.empty(capacity))


def round_to_power_of_two(value: float) -> float:
    """Round `value` down to a power of two with a finite reciprocal, for exact scaling. Map 0 to 1."""
    return math.ldexp(1.0, math.frexp(max(value, sys.float_info.min))[1] - 1) if value else 1.0


def make_descent_settings(
    layout: ConvolutionLayout, tolerance: float, max_sweeps: int
) -> TileDescentSettings:
    if len(layout.convolution_axes) == 1:
        cell_shape = 1, 1, max(1, layout.filter_span[2] // _CELLS_PER_FILTER_LENGTH_1D)
    else:
        cell_shape = as_triple(
            max(min(filter_length, 2), filter_length // _CELLS_PER_FILTER_LENGTH)
            for filter_length in layout.filter_span
        )
    return TileDescentSettings(tolerance, _VIOLATION_REDUCTION_RATIO, max_sweeps, cell_shape)


class TileSolver:
    """A solver for tiles of up to `max_tile_shape` positions. Its work arrays are thread-local."""

    def __init__(self, layout: ConvolutionLayout, max_tile_shape: Triple, dtype: np.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        self.float64_synthesizer = TileSynthesizer(layout, max_tile_shape, layout.halo, np.dtype(np.float64))
        alias_halo = as_triple(np.where(layout.single_tile_period, layout.halo, 0))
        self.working_synthesizer = TileSynthesizer(layout, max_tile_shape, alias_halo, dtype)
        self.workspace = TileWorkspace(len(self.working_synthesizer.buffer.flat), dtype)
        self.alias_offsets, self.alias_masks = self._find_aliases()

    def _find_aliases(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `alias_offsets` and `alias_masks` fields of `NormalizedFilters`."""
        layout, synthesizer = self.layout, self.working_synthesizer
        axis_shifts = [(0, -period, period) if period else (0,) for period in layout.single_tile_period]
        alias_shifts = np.array(list(itertools.product(*axis_shifts)))[1:]
        alias_masks = np.zeros(synthesizer.array.shape[1:] if len(alias_shifts) else 0, np.uint32)
        for bit_index, shift in enumerate(alias_shifts):
            # An atom near either end of a periodic axis also overlaps the buffer at the opposite end.
            boundary_slices = (
                slice(None)
                if not axis_shift
                else slice(filter_length - 1)
                if axis_shift > 0
                else slice(1 - axis_shift - filter_length, None)
                for axis_shift, filter_length in zip(shift, layout.filter_span, strict=True)
            )
            alias_masks[tuple(boundary_slices)] |= 1 << bit_index
        return alias_shifts @ synthesizer.buffer.stride, alias_masks.ravel()

    def set_problem(self, filters: np.ndarray, alpha: float, positive: bool, peak: float) -> None:
        """Prepare canonical `filters` and `alpha` for a signal whose maximum absolute value is `peak`."""
        filters = filters.astype(np.float64)
        filter_peak = np.abs(filters).max()
        signal_scale, filter_scale = round_to_power_of_two(peak), round_to_power_of_two(filter_peak)
        coefficient_scale = signal_scale / filter_scale
        if not sys.float_info.min <= coefficient_scale < math.inf:
            raise ValueError(
                f"the codes overflow or underflow float64: signal has a peak of {peak:.3g} and filters of "
                f"{filter_peak:.3g}; rescale signal or filters"
            )
        filters /= filter_scale
        segments = to_segments(filters, filters.dtype)
        filter_norms = np.linalg.norm(segments, axis=1)
        # The duality gap must use the requested `alpha`. The upper clamp does not change the gap, because the
        # solution is zero for every `alpha` above the maximum correlation.
        self.scaled_alpha = min(
            max(alpha / signal_scale / filter_scale, sys.float_info.min), _MAX_SOFT_THRESHOLD
        )
        descent_alpha = max(self.scaled_alpha, _MIN_SOFT_THRESHOLD)
        normalized_filters = NormalizedFilters(
            to_segments(filters * compute_safe_reciprocal(filter_norms).reshape(-1, 1, 1, 1, 1), self.dtype),
            self.working_synthesizer.buffer.segment_offsets,
            filter_norms.astype(self.dtype),
            np.minimum(descent_alpha * compute_safe_reciprocal(filter_norms), _MAX_SOFT_THRESHOLD).astype(
                self.dtype
            ),
            1.0 if positive else -1.0,
            descent_alpha,
            self.alias_offsets,
            self.alias_masks,
        )
        filter_taps = filters.reshape(len(filters), -1).astype(self.dtype, order="C")
        self.scaled_problem = ScaledProblem(
            segments, filter_taps, normalized_filters, signal_scale, coefficient_scale
        )
        # The rounding error of a sum of n products is at most about n·eps/2·Σ|filter·residual|.
        eps = float(np.finfo(self.dtype).eps)
        self.correlation_error_factor = (
            (filter_taps.shape[1] + 2) * eps * np.abs(filter_taps).sum(axis=1).max()
        )

    def update_activations(
        self,
        window: TileWindow,
        tile: PositionTile,
        activations: Activations,
        n_interior: int,
        settings: TileDescentSettings,
    ) -> tuple[float, Activations | None]:
        """Return the KKT violation of `tile`, and the updated activations (None if within tolerance).

        `activations` lists the `n_interior` entries that start in `tile`, then the overlapping entries.
        """
        _, kkt_violation, nnz = self._run_kernel(window, tile, activations, n_interior, settings)
        if nnz < 0:
            return kkt_violation, None
        # Round to the output dtype here, so that the certificate applies to the returned codes.
        output_activations, dtype = self.workspace.output, activations.coefficients.dtype
        with np.errstate(over="ignore"):
            coefficients = output_activations.coefficients[:nnz].astype(dtype)
        if np.isinf(coefficients).any():
            raise ValueError(f"the codes overflow {dtype}; scale signal down or filters up")
        return kkt_violation, Activations(output_activations.keys[:nnz].copy(), coefficients)

    def compute_residual(
        self, window: TileWindow, tile: PositionTile, activations: Activations
    ) -> tuple[np.ndarray, float]:
        """Return the scaled residual of `tile` and its maximum correlation with a filter, in float64.

        If `max_correlation + error_bound <= scaled_alpha`, the correlation is not recomputed in float64.
        """
        max_correlation = self._run_kernel(window, tile, activations, 0, _ZERO_SWEEP_SETTINGS)[0]
        residual, residual_buffer = self.float64_synthesizer.get_window(tile), self.float64_synthesizer.buffer
        error_bound = self.correlation_error_factor * np.abs(residual).max()
        if self.dtype != np.float64 and max_correlation + error_bound > self.scaled_alpha:
            max_correlation = recompute_max_correlation(
                self.workspace.maxima,
                max_correlation - error_bound,
                self.working_synthesizer.get_geometry(tile),
                self.scaled_problem.segments,
                residual_buffer.segment_offsets,
                self.scaled_problem.normalized_filters.negation_factor,
                residual_buffer.flat[residual_buffer.interior_offset :],
                residual_buffer.stride,
            )
        return residual, max_correlation

    def _run_kernel(
        self,
        window: TileWindow,
        tile: PositionTile,
        activations: Activations,
        n_interior: int,
        settings: TileDescentSettings,
    ) -> Any:
        workspace, synthesizer = self.workspace, self.working_synthesizer
        workspace.reserve_capacity(n_interior + math.prod(tile.shape))
        return _update_tile(
            self.dtype,
            window.samples,
            _EMPTY_MASK if window.observed_mask is None else window.observed_mask,
            *activations.as_kernel_arguments(),
            n_interior,
            synthesizer.get_geometry(tile),
            self.scaled_problem,
            self.float64_synthesizer.buffer,
            synthesizer.buffer,
            workspace.mask,
            workspace.maxima,
            settings,
            workspace.working_set,
            *workspace.output,
        )
