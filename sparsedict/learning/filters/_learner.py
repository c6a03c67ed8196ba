"""Alternating minimization: a warm-started update of the codes, then a least-squares update of filters."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..._arrays import compute_safe_reciprocal, make_aligned_zeros
from ..._kernels.convolution.atoms import sum_windows
from ..._parallel import make_slices, parallel_map
from ...convolutional._layout import Activations, ConvolutionLayout, concatenate_activations, get_region
from ...convolutional._synthesis import TileWindow, from_segments, to_segments
from ...convolutional._tile_solver import TileSolver, make_descent_settings
from ._crops import compute_channel_medians
from ._filter_update import FilterUpdate, compute_residual, sum_channels
from ._noise import denoise_channels, shrink_singular_values
from ._outliers import compute_atom_scales
from ._seeding import select_seed_windows
from ._training_crops import TrainingCrop
from ._windows import compute_filter_norms, compute_shift_cosines, normalize_filters, select_centered_windows
from .progress import FilterIterate

_MAX_SWEEPS = 10
"""The sweeps per coding round. Approximate codes suffice, since the filters change in every step."""
_NEW_CROP_ROUNDS = 3
"""The number of coding rounds for added crops, which about matches the accuracy of warm-started codes."""
_MAX_MOMENTUM = 0.9
"""The upper bound of the Nesterov momentum, which limits overshooting."""
_MIN_RELATIVE_USAGE = 0.02
"""A filter is reseeded if the l1 norm of its codes is at most this fraction of the median over filters."""
_DUPLICATE_COSINE = 0.95
"""A filter is reseeded if a shift of it exceeds this cosine similarity with a filter of higher usage."""
_DUPLICATE_BLOCK_SIZE = 256
"""The number of filters that are tested for duplicates at once, which bounds the matrix of cosines."""


class FilterLearner:
    """The state of learning: canonical unit-norm filters, and the training crops with their codes.

    Held-out atoms are encoded like training atoms, but are constants in the filter update unless
    `trains_on_all` is True. With `fit_intercept`, each channel has an unpenalized intercept, which fits the
    offset that remains after spline subtraction if the waveforms have a non-zero mean.
    """

    alpha: float
    filters: np.ndarray
    extrapolated_filters: np.ndarray

    def __init__(
        self,
        layout: ConvolutionLayout,
        crops: Sequence[TrainingCrop],
        *,
        noise_std: float,
        positive: bool,
        robust: bool,
        fit_intercept: bool,
        dtype: np.dtype,
        n_threads: int,
    ) -> None:
        self.layout, self.noise_std, self.positive, self.dtype = layout, noise_std, positive, dtype
        self.robust, self.fit_intercept, self.n_threads = robust, fit_intercept, n_threads
        self.trains_on_all = False
        self.tile_solver = TileSolver(layout, layout.n_positions, dtype)
        self.training_objective, self.steps_since_restart = np.inf, 0
        self.intercept = np.zeros((layout.n_channels, 1, 1, 1))
        if fit_intercept:
            self.intercept = np.median(
                [compute_channel_medians(crop.samples, None) for crop in crops], axis=0
            )
        self.crops: list[TrainingCrop] = []
        self.squared_weight_sums = np.zeros_like(self.intercept)
        self.append_crops(crops)

    @property
    def n_samples(self) -> int:
        return sum(crop.samples[0].size for crop in self.crops)

    @property
    def n_nonzero(self) -> int:
        return sum(len(crop.activations.keys) for crop in self.crops)

    def append_crops(self, crops: Sequence[TrainingCrop]) -> None:
        """Add `crops` to the training sample, with empty codes."""
        for crop in crops:
            crop.target, weights = np.empty_like(crop.samples), crop.sample_weights
            self._update_target(crop)
            self.squared_weight_sums += crop.samples[0].size if weights is None else sum_channels(weights**2)
        self.crops += crops
        self.training_objective = np.inf

    def add_crops(self, crops: Sequence[TrainingCrop]) -> None:
        """Add `crops` to the training sample, and encode them."""
        self.append_crops(crops)
        self._update_codes(crops, self.extrapolated_filters, _NEW_CROP_ROUNDS)

    def initialize_filters(self, rng: np.random.Generator) -> None:
        """Sample the filters from the windows of the crops, and encode the crops."""
        self.filters = self.extrapolated_filters = self._sample_filters(
            [crop.target for crop in self.crops], self.layout.n_filters, rng
        )
        self._update_codes(self.crops, self.filters)

    def get_iterate(self) -> FilterIterate:
        """Return the current variables. Their arrays are shared, since no step modifies them in place."""
        return FilterIterate(
            self.filters,
            self.extrapolated_filters,
            self.intercept,
            self.training_objective,
            self.steps_since_restart,
            tuple(crop.activations for crop in self.crops),
        )

    def set_iterate(self, iterate: FilterIterate) -> None:
        """Restore a result of `get_iterate` for the same crops."""
        self.filters, self.extrapolated_filters = iterate.filters, iterate.extrapolated_filters
        self.intercept, self.training_objective = iterate.intercept, iterate.training_objective
        self.steps_since_restart = iterate.steps_since_restart
        for crop, activations in zip(self.crops, iterate.activations, strict=True):
            crop.activations = activations
            self._update_target(crop)

    def _update_target(self, crop: TrainingCrop) -> None:
        weights = crop.sample_weights
        np.subtract(
            crop.samples, self.intercept if weights is None else self.intercept * weights, crop.target
        )

    def _update_codes(self, crops: Sequence[TrainingCrop], filters: np.ndarray, n_rounds: int = 1) -> None:
        """Run `n_rounds` of descent on the observed samples of each of `crops`."""
        descent_settings, tile_solver = make_descent_settings(self.layout, 0.0, _MAX_SWEEPS), self.tile_solver
        tile_solver.set_problem(filters, self.alpha, self.positive, peak=1.0)

        def update_crop(crop: TrainingCrop) -> None:
            window = TileWindow(crop.target, crop.observed_mask)
            for _ in range(n_rounds):
                _, new_activations = tile_solver.update_activations(
                    window, crop.tile, crop.activations, len(crop.activations.keys), descent_settings
                )
                crop.activations = new_activations or crop.activations

        parallel_map(update_crop, crops, self.n_threads)

    def run_step(self) -> tuple[float, float]:
        """Update the codes, the filters and the intercept. Return the total and the held-out objective.

        Both objectives precede the filter update. Successive filter updates have similar directions, so they
        have Nesterov momentum, which restarts unless the training objective decreases.
        """
        self._update_codes(self.crops, self.extrapolated_filters)
        filter_update = FilterUpdate(
            self.tile_solver.working_synthesizer,
            self.crops,
            self.extrapolated_filters,
            self.alpha,
            self.n_threads,
        )
        crop_sums = filter_update.compute_gradient(robust=self.robust, holds_out=not self.trains_on_all)
        filters = filter_update.solve_ridge_regression(crop_sums)
        norms = compute_filter_norms(filters)
        self.scale_codes(norms.ravel())
        filters = filters / norms
        if self.fit_intercept:
            self.intercept = self.intercept + crop_sums.channel_sums * compute_safe_reciprocal(
                self.squared_weight_sums
            )
            for crop in self.crops:
                self._update_target(crop)
        objective = crop_sums.objective - crop_sums.held_out_objective
        self.steps_since_restart = self.steps_since_restart + 1 if objective < self.training_objective else 0
        momentum = min(self.steps_since_restart / (self.steps_since_restart + 2), _MAX_MOMENTUM)
        self.extrapolated_filters = normalize_filters(filters + momentum * (filters - self.filters))
        self.filters, self.training_objective = filters, objective
        return crop_sums.objective, crop_sums.held_out_objective

    def _gather_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the filter index and the coefficient of every activation."""
        activation_keys, coefficients = concatenate_activations([crop.activations for crop in self.crops])
        return self.layout.extract_filter_indices(activation_keys), coefficients

    def count_activations(self) -> np.ndarray:
        """Return the number of non-zero coefficients of each filter."""
        return np.bincount(self._gather_coefficients()[0], minlength=self.layout.n_filters)

    def compute_code_energies(self) -> np.ndarray:
        """Return the squared norm of each filter's codes, which is about twice its gain in the objective."""
        filter_indices, coefficients = self._gather_coefficients()
        return np.bincount(filter_indices, coefficients**2, self.layout.n_filters)

    def compute_model_filters(self) -> np.ndarray:
        """Return the filters, each with the sign for which its coefficients have a non-negative sum.

        If `robust`, each filter is also denoised as a matrix of channels by taps. The variance of its
        least-squares error is the noise variance divided by the energy of its codes.
        """
        filters = self.filters
        if self.robust and self.layout.n_channels > 1:
            error_variances = self.noise_std**2 * compute_safe_reciprocal(self.compute_code_energies())
            matrices = shrink_singular_values(
                filters.reshape(*filters.shape[:2], -1), error_variances[:, None]
            )
            filters = normalize_filters(matrices.reshape(filters.shape))
        coefficient_sums = np.bincount(*self._gather_coefficients(), self.layout.n_filters)
        return np.where(coefficient_sums.reshape(-1, 1, 1, 1, 1) < 0, -filters, filters)

    def scale_codes(self, filter_scales: np.ndarray) -> None:
        """Multiply the codes of filter k by `filter_scales[k]`."""
        for crop in self.crops:
            activation_keys, coefficients = crop.activations
            coefficients = coefficients * filter_scales[self.layout.extract_filter_indices(activation_keys)]
            nonzero_indices = slice(None) if coefficients.all() else coefficients.nonzero()[0]
            crop.activations = Activations(activation_keys[nonzero_indices], coefficients[nonzero_indices])

    def _shift_codes(self, shifts: np.ndarray) -> None:
        """Add `shifts[k]` to the positions of filter k, and remove the activations that are out of bounds."""
        for crop in self.crops:
            *coordinates, filter_indices = self.layout.split_keys(crop.activations.keys)
            positions = np.array(coordinates) + shifts[filter_indices].T
            in_bounds_mask = ((positions >= 0) & (positions < np.array(crop.tile.shape)[:, None])).all(axis=0)
            activation_keys = self.layout.make_keys(positions, filter_indices)
            crop.activations = Activations(
                activation_keys[in_bounds_mask], crop.activations.coefficients[in_bounds_mask]
            )

    def _reset_filters(self, filters: np.ndarray) -> None:
        """Replace the filters by the normalized `filters`, and restart the momentum."""
        self.filters = self.extrapolated_filters = normalize_filters(filters)
        self.training_objective, self.steps_since_restart = np.inf, 0

    def recenter_filters(self) -> None:
        """Shift filters whose waveform is off center or truncated, and shift their codes to compensate."""
        filters, shifts = select_centered_windows(self._extend_filters(), self.layout.filter_span)
        if shifts.any():
            self._shift_codes(shifts)
            self._reset_filters(filters)

    def _extend_filters(self) -> np.ndarray:
        """Return each filter, extended by half its length per side with the weighted mean residual."""
        synthesizer, span = self.tile_solver.float64_synthesizer, self.layout.filter_span
        half_span = np.array(span) // 2
        window_origins = list(itertools.product(*((0, length) if length > 1 else (0,) for length in span)))
        buffer, filter_segments = synthesizer.buffer, to_segments(self.filters, self.filters.dtype)
        window_sums = make_aligned_zeros((len(window_origins), *filter_segments.shape))
        code_energies = np.zeros(self.layout.n_filters)
        for crop in self.crops:
            residual = compute_residual(synthesizer, crop, crop.activations, filter_segments, crop.target)
            activation_keys, coefficients = crop.activations
            weighted_coefficients = coefficients
            if self.robust:
                weighted_coefficients = (
                    coefficients
                    * compute_atom_scales(residual, crop.window_scales, activation_keys, self.layout) ** 2
                )
            code_energies += np.bincount(
                self.layout.extract_filter_indices(activation_keys),
                weighted_coefficients * coefficients,
                len(code_energies),
            )
            geometry = synthesizer.get_geometry(crop.tile)
            for origin, origin_sums in zip(window_origins, window_sums, strict=True):
                buffer_offset = buffer.interior_offset + np.dot(np.subtract(origin, half_span), buffer.stride)
                sum_windows(
                    activation_keys,
                    weighted_coefficients,
                    geometry,
                    buffer.flat[buffer_offset:],
                    buffer.segment_offsets,
                    origin_sums,
                )
        waveforms = np.zeros((*self.filters.shape[:2], *(2 * length if length > 1 else 1 for length in span)))
        for origin, origin_sums in zip(window_origins, window_sums, strict=True):
            get_region(waveforms, origin, span)[...] = from_segments(origin_sums, self.filters.shape)
        waveforms *= compute_safe_reciprocal(code_energies).reshape(-1, 1, 1, 1, 1)
        get_region(waveforms, half_span, span)[...] = self.filters
        return waveforms

    def reseed_filters(self, rng: np.random.Generator) -> int:
        """Replace rarely used and duplicate filters by high-energy residual windows; return their count."""
        filter_indices, coefficients = self._gather_coefficients()
        l1_norms = np.bincount(filter_indices, abs(coefficients), self.layout.n_filters)
        is_rarely_used = l1_norms <= _MIN_RELATIVE_USAGE * np.median(l1_norms)
        reseed_mask = is_rarely_used | _find_shifted_duplicates(self.filters, l1_norms)
        if n_reseeded := int(reseed_mask.sum()):
            self.replace_filters(reseed_mask, rng)
        return n_reseeded

    def replace_filters(self, reseed_mask: np.ndarray, rng: np.random.Generator) -> None:
        """Replace the filters in `reseed_mask` by windows of the current residual, and update the codes."""
        filter_segments, filters = to_segments(self.filters, self.dtype), self.filters.copy()
        synthesizer = self.tile_solver.working_synthesizer
        residuals = [
            compute_residual(synthesizer, crop, crop.activations, filter_segments, crop.target).copy()
            for crop in self.crops
        ]
        filters[reseed_mask] = self._sample_filters(residuals, int(reseed_mask.sum()), rng)
        self.scale_codes(~reseed_mask)
        self._reset_filters(filters)
        self._update_codes(self.crops, self.filters)

    def _sample_filters(
        self, crop_arrays: Sequence[np.ndarray], n_filters: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `n_filters` windows that represent the denoised `crop_arrays`, one array per crop."""
        denoised_arrays = denoise_channels(crop_arrays, self.noise_std)
        window_scales = [crop.window_scales for crop in self.crops]
        return select_seed_windows(denoised_arrays, window_scales, self.layout.filter_span, n_filters, rng)


def _find_shifted_duplicates(filters: np.ndarray, usage: np.ndarray) -> np.ndarray:
    """Return a mask of the `filters` that nearly equal a shift of a filter with higher `usage`."""
    is_duplicate, usage_order = np.zeros(len(filters), bool), np.argsort(-usage, kind="stable")
    for ranks in make_slices(len(filters), _DUPLICATE_BLOCK_SIZE):
        cosines = compute_shift_cosines(filters[usage_order[ranks]], filters[usage_order[: ranks.stop]])
        is_duplicate[usage_order[ranks]] = np.tril(cosines, ranks.start - 1).max(axis=1) > _DUPLICATE_COSINE
    return is_duplicate
