"""The weighted least-squares update of the filters for fixed codes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._arrays import make_aligned_zeros
from ..._kernels.convolution.atoms import sum_windows
from ..._parallel import parallel_map
from ...convolutional._layout import Activations
from ...convolutional._synthesis import TileSynthesizer, from_segments, to_segments
from ._outliers import compute_atom_scales
from ._training_crops import TrainingCrop

_CONJUGATE_GRADIENT_STEPS = 3
"""The CG step count per filter update. An approximation suffices, since the codes change in every step."""
_REDUCTION_GROUP_COUNT = 16
"""Crops are summed in a fixed number of groups, so that rounding does not depend on `n_threads`."""


class CropSums(NamedTuple):
    """The objective and its derivatives, summed over crops."""

    objective: float
    held_out_objective: float
    channel_sums: np.ndarray
    """The weighted sum of each channel of the residual, which is the negative gradient of the intercept."""
    l1_norms: np.ndarray
    """The weighted l1 norm of each filter's codes."""
    energies: np.ndarray
    """The weighted squared l2 norm of each filter's codes."""


def sum_channels(samples: np.ndarray) -> np.ndarray:
    """Return the sum of each channel of `samples`, with shape (n_channels, 1, 1, 1)."""
    return samples.sum(axis=(1, 2, 3), keepdims=True)


def compute_residual(
    synthesizer: TileSynthesizer,
    crop: TrainingCrop,
    activations: Activations,
    filter_segments: np.ndarray,
    target: np.ndarray | None,
) -> np.ndarray:
    """Return `target`, or zeros, minus the synthesis of `activations`, as a view of the buffer.

    The residual is 0 at the missing samples of `crop`.
    """
    residual = synthesizer.synthesize_window(crop.tile, activations, -1.0, filter_segments, target)
    if crop.observed_mask is not None:
        residual *= crop.observed_mask
    return residual


class FilterUpdate:
    """One update of `filters`: call `compute_gradient`, and then `solve_ridge_regression`.

    Each atom has a scale, whose square is its weight in the update. A held-out atom has scale 0.
    """

    def __init__(
        self,
        synthesizer: TileSynthesizer,
        crops: Sequence[TrainingCrop],
        filters: np.ndarray,
        alpha: float,
        n_threads: int,
    ) -> None:
        self._synthesizer, self._crops, self._filters = synthesizer, crops, filters
        self._alpha, self._n_threads = alpha, n_threads
        self._scaled_activations: dict[TrainingCrop, Activations] = {}
        self._crop_sums: dict[TrainingCrop, CropSums] = {}

    def compute_gradient(self, *, robust: bool, holds_out: bool) -> CropSums:
        """Compute the scales of the atoms and their correlation with the residual, and return the sums."""
        write_residual = functools.partial(self._write_residual, robust=robust, holds_out=holds_out)
        self._correlation = self._apply_adjoint(self._filters, write_residual)
        per_crop_sums = zip(*(self._crop_sums[crop] for crop in self._crops), strict=True)
        return CropSums._make(map(sum, per_crop_sums))

    def _write_residual(
        self, crop: TrainingCrop, filter_segments: np.ndarray, *, robust: bool, holds_out: bool
    ) -> Activations:
        """Write the residual of `crop` to the buffer, record its sums, and return its weighted codes."""
        layout, (activation_keys, coefficients), weights = (
            self._synthesizer.layout,
            crop.activations,
            crop.sample_weights,
        )
        residual = compute_residual(self._synthesizer, crop, crop.activations, filter_segments, crop.target)
        filter_indices, magnitudes = layout.extract_filter_indices(activation_keys), np.abs(coefficients)
        atom_scales = np.ones(len(coefficients))
        if robust:
            atom_scales = compute_atom_scales(residual, crop.window_scales, activation_keys, layout)
        held_out_objective, held_out_columns = 0.0, crop.held_out_columns
        if holds_out and held_out_columns.start < held_out_columns.stop:
            atom_centers = layout.split_keys(activation_keys)[2] + layout.filter_span[2] // 2
            held_out_mask = (atom_centers >= held_out_columns.start) & (atom_centers < held_out_columns.stop)
            atom_scales[held_out_mask] = 0
            held_out_objective = self._compute_objective(
                residual[..., held_out_columns], magnitudes[held_out_mask]
            )
        scaled_coefficients = atom_scales * coefficients
        weighted_coefficients = atom_scales * scaled_coefficients
        self._scaled_activations[crop] = Activations(activation_keys, scaled_coefficients)
        self._crop_sums[crop] = CropSums(
            self._compute_objective(residual, magnitudes),
            held_out_objective,
            sum_channels(residual if weights is None else residual * weights),
            np.bincount(filter_indices, np.abs(weighted_coefficients), layout.n_filters),
            np.bincount(filter_indices, scaled_coefficients**2, layout.n_filters),
        )
        return Activations(activation_keys, weighted_coefficients)

    def _compute_objective(self, residual: np.ndarray, coefficient_magnitudes: np.ndarray) -> float:
        return float(np.square(residual).sum()) / 2 + self._alpha * float(coefficient_magnitudes.sum())

    def _write_negated_synthesis(self, crop: TrainingCrop, filter_segments: np.ndarray) -> Activations:
        """Write the negated synthesis of the scaled activations of `crop` to the buffer.

        Return the scaled activations.
        """
        activations = self._scaled_activations[crop]
        compute_residual(self._synthesizer, crop, activations, filter_segments, None)
        return activations

    def _apply_adjoint(
        self, filters: np.ndarray, write_buffer: Callable[[TrainingCrop, np.ndarray], Activations]
    ) -> np.ndarray:
        """Return Zᵀr. `write_buffer` writes r for `filters` and a crop, and returns the codes of Z."""
        synthesizer = self._synthesizer
        filter_segments = to_segments(filters, synthesizer.array.dtype)

        n_groups = min(_REDUCTION_GROUP_COUNT, len(self._crops))
        group_sums = make_aligned_zeros((n_groups, *filter_segments.shape), filter_segments.dtype)

        def reduce_group(group_index: int) -> None:
            window_sums, buffer = group_sums[group_index], synthesizer.buffer
            for crop in self._crops[group_index::n_groups]:
                activations, geometry = (
                    write_buffer(crop, filter_segments),
                    synthesizer.get_geometry(crop.tile),
                )
                sum_windows(*activations, geometry, buffer.flat, buffer.segment_offsets, window_sums)

        parallel_map(reduce_group, range(n_groups), self._n_threads)
        return from_segments(group_sums.sum(axis=0), filters.shape)

    def solve_ridge_regression(self, crop_sums: CropSums) -> np.ndarray:
        """Return the updated filters, which are not normalized. `crop_sums` is from `compute_gradient`.

        Changing a filter's norm to ν is equivalent to scaling its codes w, at a penalty of alpha·‖w‖₁·ν.
        Since ν ≤ (ν² + 1)/2, a ridge regression majorizes the objective. It is solved approximately by
        Jacobi-preconditioned conjugate gradients.
        """
        filters, energies = self._filters, crop_sums.energies.reshape(-1, 1, 1, 1, 1)
        ridge = self._alpha * crop_sums.l1_norms.reshape(energies.shape)
        hessian_diagonal = np.where(energies > 0, energies + ridge, 1.0)
        cg_residual = self._correlation - ridge * filters
        search_direction, previous_rho = np.zeros_like(filters), np.inf
        for _ in range(_CONJUGATE_GRADIENT_STEPS):
            if (rho := (cg_residual**2 / hessian_diagonal).sum()) == 0:
                break
            search_direction = cg_residual / hessian_diagonal + rho / previous_rho * search_direction
            hessian_product = ridge * search_direction - self._apply_adjoint(
                search_direction, self._write_negated_synthesis
            )
            step_size = rho / (search_direction * hessian_product).sum()
            filters = filters + step_size * search_direction
            cg_residual, previous_rho = cg_residual - step_size * hessian_product, rho
        return filters
