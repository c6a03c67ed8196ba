"""The noise model of an array: a level by brightness and position, a spectrum, and a channel covariance."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from ..patches.tiling import Region

MAX_STABILIZED_VALUE = 1e5
"""The maximum distance from a channel's center, in sigmas, at which float32 can resolve the noise."""

_MAX_NEGATIVE_PHOTON_COUNT = 2.5
"""The maximum distance below the dark level, in photons, that is attributed to noise."""
_MIN_REPORTED_LEVEL_RATIO = 2
"""The ratio of the highest to the lowest variance in a level map from which the variation is reported."""


class ChannelNoise(NamedTuple):
    """Noise whose variance at a value x is sigma² + gain·(x − center).

    Values are relative to the channel's entry in `NoiseModel.offsets`.
    """

    center: float
    sigma: float
    gain: float = 0.0
    grain_fraction: float = 0.0  # the fraction of sigma² that may be the data's own grain or rounding error
    padding_value: float = math.nan  # the value that marks masked positions, if there is one

    def stabilize_variance(self, intensities: np.ndarray) -> np.ndarray:
        """Return `intensities` in float64, transformed so that `center` is 0 and the noise variance is 1."""
        with np.errstate(over="ignore", invalid="ignore"):
            z_scores = (intensities - np.float64(self.center)) / self.sigma
            if not math.isnan(self.padding_value):
                z_scores[intensities == self.padding_value] = np.nan
            if not self.gain:
                return z_scores
            # Apply the generalized Anscombe transform.
            relative_gain = self.gain / self.sigma
            square_roots = np.sqrt(np.maximum(relative_gain * z_scores + 1 + 3 / 8 * relative_gain**2, 0))
            is_outlier = z_scores < -MAX_STABILIZED_VALUE
            return np.where(is_outlier, z_scores, (square_roots - 1) * (2 / relative_gain))

    def invert_stabilization(self, stabilized_values: np.ndarray) -> np.ndarray:
        """Return the noise-free intensities whose expected stabilized values are `stabilized_values`."""
        z_scores = stabilized_values.astype(np.float64)
        if self.gain:
            # Apply Mäkitalo and Foi's closed-form approximation of the unbiased inverse, in photon counts.
            relative_gain, sqrt_three_halves = self.gain / self.sigma, math.sqrt(1.5)
            D = np.maximum(z_scores + 2 / relative_gain, sqrt_three_halves)
            photon_counts = (
                D * D / 4 - 1 / 8 + (sqrt_three_halves / 4 + (5 / 8 * sqrt_three_halves / D - 11 / 8) / D) / D
            )
            z_scores = relative_gain * photon_counts - 1 / relative_gain
        return z_scores * self.sigma + self.center

    def compute_clipping_error(self, intensities: np.ndarray) -> np.ndarray | float:
        """Return `intensities` − `dark_level` where below −`_MAX_NEGATIVE_PHOTON_COUNT`·`gain`, else 0.

        `stabilize_variance` clips these values.
        """
        if not self.gain:
            return 0.0
        dark_level = self.center - self.sigma * (self.sigma / self.gain)
        with np.errstate(over="ignore"):
            dark_subtracted_values = intensities - np.float64(dark_level)
        return np.where(
            dark_subtracted_values < -_MAX_NEGATIVE_PHOTON_COUNT * self.gain, dark_subtracted_values, 0.0
        )


@dataclasses.dataclass(frozen=True, eq=False)
class NoiseModel:
    """The noise of an array with channels last.

    Attributes
    ----------
    channels : dict
        The noise of each noisy channel, by channel index. Other channels have no noise.
    duplicates : dict
        For each key of `channels`, the indices of all channels that equal that channel.
    offsets : list
        The value that is subtracted from each channel before any rounding.
    rotation : ndarray
        The orthogonal map from the stabilized `channels` to components with independent noise.
    spectra : ndarray of shape (n_components, n_bands) or (1, n_bands)
        The noise energy of each component, or of all components, at `squared_frequencies`.
    squared_frequencies : ndarray of shape (n_bands,)
        The squared radial frequency of each band, in units of the Nyquist frequency.
    level_map : ndarray of shape (n_channels, *grid_shape) or (1, *grid_shape)
        The relative noise variance in the cells of a regular grid over the array.
    """

    channels: dict[int, ChannelNoise]
    duplicates: dict[int, list[int]]
    offsets: list[np.generic]
    rotation: np.ndarray
    spectra: np.ndarray
    squared_frequencies: np.ndarray
    level_map: np.ndarray

    @property
    def sigma(self) -> float:
        """The root mean square of the noisy channels' standard deviations, or 0 if no channel has noise."""
        sigmas = [noise.sigma for index, noise in self.channels.items() for _ in self.duplicates[index]]
        return math.hypot(*sigmas) * math.sqrt(self.level_map.mean() / (len(sigmas) or 1))

    @property
    def correlation_size(self) -> float:
        """The number of positions per independent noise sample, which is 1 for white noise."""
        return max(float(self.spectra.max()), 1)

    @property
    def properties(self) -> list[str]:
        """Descriptions of the ways in which the noise differs from uniform white noise."""
        is_present_by_description = {
            "spatially correlated": np.ptp(self.spectra, axis=1).any(),
            "shared between channels": len(self.spectra) > 1,
            "increasing with brightness": any(noise.gain for noise in self.channels.values()),
            "varying with position": self.level_map.max() > _MIN_REPORTED_LEVEL_RATIO * self.level_map.min(),
        }
        return [description for description, is_present in is_present_by_description.items() if is_present]

    def interpolate_levels(self, region: Region, spatial_shape: tuple[int, ...]) -> np.ndarray:
        """Return `level_map`, linearly interpolated at `region` of an array of `spatial_shape`.

        The result has length 1 on each axis on which `level_map` has length 1.
        """
        levels = self.level_map.astype(np.float32, copy=False)
        for axis, (span, axis_length) in enumerate(zip(region, spatial_shape, strict=True), 1):
            n_cells = levels.shape[axis]
            if n_cells == axis_length:
                levels = levels[(slice(None),) * axis + (span,)]
            elif n_cells > 1:
                positions = (np.arange(span.start, span.stop) + 0.5) * (n_cells / axis_length) - 0.5
                cell_indices, fractions = np.divmod(positions.clip(0, n_cells - 1), 1)
                lower_levels, upper_levels = (
                    levels.take(cell_indices.astype(int) + shift, axis, mode="clip") for shift in range(2)
                )
                fractions = fractions.astype(np.float32).reshape(-1, *[1] * (levels.ndim - axis - 1))
                levels = (1 - fractions) * lower_levels + fractions * upper_levels
        return levels
