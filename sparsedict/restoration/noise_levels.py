"""The variation of the noise variance with brightness and with position."""

import math
from typing import NamedTuple

import numpy as np

from .block_sample import BlockSample
from .noise_spectrum import estimate_white_variance
from .spectrum import MIDDLE_BAND, N_BANDS, SIGNIFICANCE, FrequencyBands, RankedBlocks, shrink_estimate

N_BRIGHTNESS_BINS = 8
"""The number of equally populated brightness bins in which the variance is measured."""
_FLAT_FRACTION = 0.4
"""The fraction of the blocks of a brightness bin or a grid cell in which the variance is measured."""
_VARIANCE_TOLERANCE = 0.1
"""The relative error in a measured variance that is attributed to residual texture."""
_MIN_CELL_POSITIONS = 512
"""The minimum number of positions in a cell of the level map, which bounds the cell's sampling error."""
_MIN_CELL_BLOCKS = 24
"""The minimum mean number of sampled blocks in a cell of the level map."""
_DEVIATION_PENALTY = 1.5
"""The decrease of a cell's similarity to noise per relative deviation of its spectrum from the noise's."""
_PRIOR_WEIGHT = 0.01
"""The weight of the global level in each cell, relative to the weight of a cell that contains only noise."""
_SMOOTHING_SIGMA = 1
"""The sigma, in cells, of the Gaussian filter that interpolates levels into textured cells."""
_NOISE_WEIGHT_RANGE = 0.35, 0.55
"""The range of `mean_noise_weight` over which the exponent on `levels` rises from 0 to `_LEVEL_EXPONENT`.

`mean_noise_weight` is the mean similarity to noise of the cells with an elevated level.
"""
_LEVEL_EXPONENT = 1.15
"""The maximum exponent on `levels`. Flat-block selection and interpolation both underestimate peak levels."""
_QUIET_LEVEL = 0.25
"""The level below which a cell is increasingly treated as inside a low-noise region, not at its edge."""
_MAX_NEIGHBOR_RATIO = 3
"""The maximum ratio of a cell's level to the smoothed level. It limits the effect of a misclassified cell."""


class AffineVariance(NamedTuple):
    """The variance `center_variance` + `gain`·(x − `center`) of photon noise at the intensity x."""

    center: float
    center_variance: float
    gain: float
    min_variance: float  # the lowest measured variance, below which the model is an extrapolation

    def compute_relative_variances(self, intensities: np.ndarray) -> np.ndarray:
        """Return the variances at `intensities`, divided by `center_variance`."""
        variances = np.maximum(
            self.center_variance + self.gain * (intensities - self.center), self.min_variance / 2
        )
        return variances / self.center_variance


def label_brightness_bins(block_means: np.ndarray) -> np.ndarray:
    """Return the bin index of each of `block_means`, among `N_BRIGHTNESS_BINS` equally populated bins."""
    bin_labels = np.empty(len(block_means), int)
    bin_labels[np.argsort(block_means)] = np.arange(len(block_means)) * N_BRIGHTNESS_BINS // len(block_means)
    return bin_labels


def fit_affine_variance(
    energies: np.ndarray,
    block_means: np.ndarray,
    bands: FrequencyBands,
    independent_fraction: float,
    count_model: tuple[float, float],
    min_increase: float,
    max_grain_gain: float,
) -> AffineVariance | None:
    """Regress the top-band variance in `energies` on `block_means` by the Theil–Sen estimator.

    Return None unless the variance increases significantly, and either by more than `min_increase` or with a
    slope above `max_grain_gain`. `count_model` is the `(zero_intensity, gain)` that raw photon counts would
    have. It is preferred if it fits, since a narrow intensity range leaves the regression ill-conditioned.
    """
    if len(block_means) * independent_fraction < N_BRIGHTNESS_BINS * _MIN_CELL_BLOCKS / 2:
        return None
    bin_labels = label_brightness_bins(block_means)
    ranked_blocks = RankedBlocks(energies, bands, independent_fraction, bin_labels, N_BRIGHTNESS_BINS)
    bin_spectra = ranked_blocks.average_spectra(0, _FLAT_FRACTION)
    variances = bin_spectra[:, -1]
    intensities = np.bincount(bin_labels, block_means) / ranked_blocks.group_sizes
    is_measured = estimate_white_variance(bin_spectra) > variances / 2  # Noise dominates the top band.
    intensities, variances = intensities[is_measured], variances[is_measured]
    if len(variances) <= N_BRIGHTNESS_BINS // 2 or not (np.diff(intensities) > 0).all():
        return None
    center = float(intensities.mean())
    zero_intensity, count_gain = count_model
    count_variances = count_gain * (intensities - zero_intensity)
    count_error = np.mean(abs(count_variances / variances - 1))
    constant_error = np.mean(abs(np.median(variances) / variances - 1))
    if count_error < min(_VARIANCE_TOLERANCE, constant_error):
        return AffineVariance(center, float(count_variances.mean()), count_gain, variances.min())
    i, j = np.triu_indices(len(variances), 1)
    slopes = (variances[j] - variances[i]) / (intensities[j] - intensities[i])
    lower_slope, median_slope = np.quantile(slopes, [0.25, 0.5])
    relative_error = (
        _VARIANCE_TOLERANCE + SIGNIFICANCE * ranked_blocks.compute_relative_errors(_FLAT_FRACTION)[0, -1]
    )
    intensity_range = np.ptp(intensities)
    if median_slope < min(min_increase / intensity_range, max_grain_gain):
        return None
    margin = max(median_slope - lower_slope, relative_error * np.median(variances) / intensity_range)
    gain = float(shrink_estimate(median_slope, margin))
    center_variance = float(
        np.quantile(
            variances - gain * (intensities - center), 0.5, weights=1 / variances, method="inverted_cdf"
        )
    )
    return (
        AffineVariance(center, center_variance, gain, variances.min())
        if min(gain, center_variance) > 0
        else None
    )


def fit_level_map(
    whitened_energies: np.ndarray,
    rolloff_ratio: float,
    block_corners: np.ndarray,
    bands: FrequencyBands,
    block_sample: BlockSample,
) -> np.ndarray:
    """Return the relative noise variance in each cell of a regular grid over the array.

    `whitened_energies` are band energies divided by the noise spectrum. A cell's level is below 1 if one band
    is significantly below 1 in the whole cell. It is above 1 if all bands of the cell's flat blocks are
    equally far above 1, which excludes texture. That test weakens as `rolloff_ratio`, the noise's middle-band
    energy divided by its top-band energy, grows, because correlated noise has a spectrum like that of
    texture.
    """
    from scipy.ndimage import gaussian_filter

    spatial_shape, block_shape = block_sample.spatial_shape, block_sample.block_shape
    max_cells = min(
        math.prod(spatial_shape) / _MIN_CELL_POSITIONS, len(block_sample.corners) / _MIN_CELL_BLOCKS
    )
    grid_shape = _choose_grid_shape(spatial_shape, max_cells)
    cell_indices = (block_corners + np.divide(block_shape, 2)) * grid_shape // spatial_shape
    cell_labels = np.ravel_multi_index(tuple(cell_indices.astype(int).T), grid_shape)
    ranked_blocks = RankedBlocks(
        whitened_energies, bands, block_sample.independent_fraction, cell_labels, math.prod(grid_shape)
    )
    # The bands between the middle band and the top band are pooled, to reduce their sampling error.
    pooling = np.zeros((N_BANDS, 2))
    pooling[MIDDLE_BAND + 1 : -1, 0] = pooling[-1, 1] = 1
    pooling /= pooling.sum(axis=0)
    pooled_errors = np.sqrt(np.square(ranked_blocks.compute_relative_errors(1)) @ np.square(pooling))
    cell_spectra = ranked_blocks.average_spectra(0, 1) @ pooling
    upper_bounds = (cell_spectra * np.exp(SIGNIFICANCE * pooled_errors + _VARIANCE_TOLERANCE)).min(axis=1)
    upper_bounds[ranked_blocks.group_sizes == 0] = np.inf

    low_levels, flat_levels = (ranked_blocks.average_spectra(0, _FLAT_FRACTION) @ pooling).T
    deviations = np.maximum(abs(low_levels - flat_levels) - pooled_errors[:, 0] * flat_levels, 0)
    deviations += max(1 - 1 / rolloff_ratio, 0) * flat_levels
    level_errors = SIGNIFICANCE * pooled_errors[:, 1] / math.sqrt(_FLAT_FRACTION) + _VARIANCE_TOLERANCE
    noise_weights = np.maximum(1 - _DEVIATION_PENALTY * deviations / flat_levels, 0) * (
        ranked_blocks.group_sizes > 0
    )
    is_elevated = flat_levels > 1 + level_errors
    # Normalized convolution fills the cells in which texture masks the noise.
    log_levels = np.log(np.maximum(flat_levels, 1))
    weighted_sums, weight_sums = (
        gaussian_filter(cell_values.reshape(grid_shape), _SMOOTHING_SIGMA).ravel()
        for cell_values in (noise_weights * log_levels, noise_weights)
    )
    neighbor_log_levels = weighted_sums / (weight_sums + _PRIOR_WEIGHT)
    log_excesses = np.clip(
        noise_weights * (log_levels - neighbor_log_levels), 0, math.log(_MAX_NEIGHBOR_RATIO)
    )
    levels = 1 + shrink_estimate(np.expm1(neighbor_log_levels + log_excesses), level_errors / 2)
    # Some textured cells resemble noise by chance, whereas spatially varying noise gives most cells in
    # `is_elevated` a white spectrum. A pseudocount of 2 textured cells limits the influence of a single cell
    # on `mean_noise_weight`.
    mean_noise_weight = noise_weights[is_elevated].sum() / (is_elevated.sum() + 2)
    levels **= np.interp(mean_noise_weight, _NOISE_WEIGHT_RANGE, (0, _LEVEL_EXPONENT))
    # A cell whose `upper_bounds` entry is below `_QUIET_LEVEL` has a separate noise level, which is at most
    # its entry in `flat_levels`.
    quiet_weights = np.maximum(1 - upper_bounds / _QUIET_LEVEL, 0)
    upper_bounds *= (np.minimum(flat_levels, upper_bounds) / np.minimum(upper_bounds, 1)) ** quiet_weights
    return np.minimum(levels, upper_bounds).reshape(grid_shape)


def _choose_grid_shape(spatial_shape: tuple[int, ...], max_cells: float) -> tuple[int, ...]:
    """Return the cell count on each axis, for at most `max_cells` nearly cubic cells."""
    cell_counts = [1] * len(spatial_shape)
    for n_split_axes, axis in zip(range(len(spatial_shape), 0, -1), np.argsort(spatial_shape), strict=True):
        cell_side = (math.prod(sorted(spatial_shape)[-n_split_axes:]) / max_cells) ** (1 / n_split_axes)
        cell_counts[axis] = max(int(spatial_shape[axis] / cell_side), 1)
        max_cells /= cell_counts[axis]
    return tuple(cell_counts)
