"""Separation of the spectrum of a plane's flattest blocks into noise and texture.

That spectrum, the floor, is an upper bound on the noise. Two properties distinguish noise from texture: noise
is homogeneous, whereas the energy of texture varies between blocks; and the spectrum of noise is flat at low
frequencies, whereas the spectrum of texture follows a power law. Each deviation from these properties is
extrapolated to the floor and subtracted. Energies are in units of the squared value range.
"""

from typing import NamedTuple

import numpy as np

from .spectrum import ENERGY_EPSILON, MIDDLE_BAND, SIGNIFICANCE, FrequencyBands, RankedBlocks, shrink_estimate

_FLOOR_FRACTION = 0.1
"""The fraction of the blocks in the floor. The next 2·`_FLOOR_FRACTION` by rank measure its homogeneity."""
_MIN_FLOOR_BLOCKS = 30
"""The minimum number of independent blocks in the floor, which bounds its sampling error."""
_QUANTILE_STEP = 0.05
"""The quantile step of the search for a plateau of noise energy at ranks above a low-energy region."""
_MIN_JUMP_RATIO = 3
"""The minimum ratio of a plateau's energy to the energy at slightly lower ranks."""
_MIN_QUIET_RATIO = 16
"""The minimum ratio of a plateau's energy to the energy of the flattest blocks.

Uniform texture adjacent to a smooth region, such as a clear sky, has a lower ratio. White noise with a lower
ratio is modeled by the level map.
"""
_MAX_PLATEAU_HETEROGENEITY = 0.12
"""The maximum heterogeneity of a plateau. Natural textures exceed it."""
_MIN_PLATEAU_NOISE_FRACTION = 0.7
"""The minimum fraction of a plateau's energy that is classified as noise.

Repeated edges give a lower fraction.
"""
TEXTURE_SIGMA = 0.03
"""The middle-band amplitude of a floor whose texture energy is assumed to equal its heterogeneity.

Stronger floors are more often texture, so the assumed texture energy is proportional to the amplitude.
"""
_TOP_BAND_TEXTURE_RATIOS = np.array([0.15, 0.45, 1.2])
"""The texture energy in the top band, relative to the excess of each band from the middle band upward."""
_LOW_BAND_TEXTURE_RATIO = 0.33
"""The texture energy in the middle band, as a fraction of the texture energy in the band below it."""
_ROLLOFF_TEXTURE_RATIO = 2.5
"""The maximum texture energy in the middle band, relative to the decrease from that band to the next."""
_MAX_PASSBAND_RATIO = 2.6
"""The maximum ratio of low-band to middle-band noise. In an image, it corresponds to a blur of one pixel."""
_EXPLAINED_FRACTION_RANGE = 0.25, 0.5
"""The fractions of a plane's variance between which a correlated floor changes from noise to signal."""
_MAX_NOISE_FRACTIONS_BY_COLOR = (0.1, 0.25, 1.0), (1.2, 0.8, 0.5)
"""The interpolation knots that map a floor's `color_ratio` to `max_noise_fraction`.

A floor that explains a larger fraction of the total variance is classified as signal.
"""
_FRACTION_RAMP_WIDTH = 0.1
"""The increase of the variance fraction over which the floor changes from noise to signal."""


class SpectralFloor(NamedTuple):
    """The band energies of a plane's flattest blocks."""

    energies: np.ndarray
    heterogeneity: float  # the relative increase of `energies` in the next flattest blocks
    relative_errors: np.ndarray  # the relative standard errors of `energies`

    @property
    def next_energies(self) -> np.ndarray:
        """The band energies of the next flattest blocks."""
        return self.energies * (1 + self.heterogeneity)


def estimate_noise_spectrum(
    ranked_blocks: RankedBlocks, total_variance: float
) -> tuple[np.ndarray, SpectralFloor]:
    """Return the noise spectrum and the floor of `ranked_blocks`, which has one group.

    A low-energy region, such as dithered silence, is skipped if higher ranks have a plateau of noise energy.
    `total_variance` is the variance of the plane.
    """
    floor_fraction = min(max(_FLOOR_FRACTION, _MIN_FLOOR_BLOCKS / ranked_blocks.independent_counts[0]), 1 / 3)
    quiet_energies = ranked_blocks.average_spectra(0, _QUANTILE_STEP)[0]
    for start_quantile in np.arange(_FLOOR_FRACTION, 1 - 3 * floor_fraction, _QUANTILE_STEP):
        lower_stop = max(start_quantile - _FLOOR_FRACTION, _QUANTILE_STEP)
        lower_energies = ranked_blocks.average_spectra(lower_stop - _QUANTILE_STEP, lower_stop)[0]
        plateau_energies = ranked_blocks.average_spectra(start_quantile, start_quantile + floor_fraction)[0]
        if (
            compute_energy_ratio(plateau_energies, lower_energies) < _MIN_JUMP_RATIO
            or compute_energy_ratio(plateau_energies, quiet_energies) < _MIN_QUIET_RATIO
        ):
            continue
        floor = _measure_floor(ranked_blocks, start_quantile, floor_fraction)
        if floor.heterogeneity < _MAX_PLATEAU_HETEROGENEITY:
            spectrum = _fit_noise_spectrum(floor, ranked_blocks.bands, total_variance)
            if compute_energy_ratio(spectrum, floor.energies) > _MIN_PLATEAU_NOISE_FRACTION:
                return spectrum, floor
    floor = _measure_floor(ranked_blocks, 0, floor_fraction)
    return _fit_noise_spectrum(floor, ranked_blocks.bands, total_variance), floor


def _measure_floor(
    ranked_blocks: RankedBlocks, start_quantile: float, floor_fraction: float
) -> SpectralFloor:
    """Return the floor that consists of `floor_fraction` of `ranked_blocks`, from `start_quantile` upward."""
    stop_quantile = start_quantile + floor_fraction
    floor_energies = ranked_blocks.average_spectra(start_quantile, stop_quantile)[0]
    next_energies = ranked_blocks.average_spectra(stop_quantile, stop_quantile + 2 * floor_fraction)[0]
    relative_errors = ranked_blocks.compute_relative_errors(floor_fraction)[0]
    differences = next_energies - floor_energies
    growth = np.maximum(shrink_estimate(differences, SIGNIFICANCE * relative_errors * floor_energies), 0)
    heterogeneity = max(compute_energy_ratio(next_energies, floor_energies) - 1, 0)
    # The insignificant part of `differences` is sampling error. It is reduced by averaging over the blocks of
    # both `floor_energies` and `next_energies`.
    return SpectralFloor(
        floor_energies + 2 / 3 * (differences - growth), heterogeneity, relative_errors / np.sqrt(3)
    )


def compute_energy_ratio(numerator_spectrum: np.ndarray, denominator_spectrum: np.ndarray) -> float:
    """Return the ratio of two spectra, from the middle band up to but excluding the top band."""
    return float(numerator_spectrum[MIDDLE_BAND:-1].sum() / denominator_spectrum[MIDDLE_BAND:-1].sum())


def estimate_white_variance(spectra: np.ndarray) -> np.ndarray:
    """Return the top-band energy of `spectra` minus the texture that is extrapolated from the lower bands."""
    excess_energies = np.maximum(spectra[..., MIDDLE_BAND:-1] - spectra[..., -1:], 0)
    texture_energy = (_TOP_BAND_TEXTURE_RATIOS * excess_energies).min(axis=-1)
    texture_fraction = texture_energy / spectra[..., -1]
    # The quadratic term is the uncertainty of the extrapolation, which matters where texture dominates.
    return spectra[..., -1] * np.maximum(1 - texture_fraction - texture_fraction**2, 0)


def _fit_noise_spectrum(floor: SpectralFloor, bands: FrequencyBands, total_variance: float) -> np.ndarray:
    """Return the band energies of the noise in `floor`. `total_variance` is the variance of the plane."""
    margins = SIGNIFICANCE * floor.relative_errors * floor.energies
    # A spectrum that increases with frequency indicates a periodic pattern.
    upper_bounds = np.minimum.accumulate((floor.energies + margins)[1:])
    upper_bounds = np.minimum(floor.energies, np.r_[np.inf, upper_bounds])
    heterogeneity = floor.heterogeneity * np.sqrt(floor.energies[MIDDLE_BAND]) / TEXTURE_SIGMA
    white_variance = min(float(estimate_white_variance(floor.energies)), upper_bounds[-1])

    colored_energies = np.maximum(shrink_estimate(upper_bounds - white_variance, margins + margins[-1]), 0)
    # The logarithm of a blur's spectrum is at most linear in the squared frequency.
    rolloff_ratio = colored_energies[MIDDLE_BAND] / (colored_energies[MIDDLE_BAND + 1] + ENERGY_EPSILON)
    frequency_offsets = bands.squared_frequencies - bands.squared_frequencies[MIDDLE_BAND]
    exponents = -frequency_offsets[:MIDDLE_BAND] / max(
        frequency_offsets[MIDDLE_BAND + 1], -frequency_offsets[1]
    )
    rolloff_ratio = np.clip(rolloff_ratio, 1, _MAX_PASSBAND_RATIO ** (1 / exponents[-1]))
    passband_energies = colored_energies[MIDDLE_BAND] * rolloff_ratio**exponents
    extrapolated_energy = min(
        _LOW_BAND_TEXTURE_RATIO * (colored_energies[MIDDLE_BAND - 1] - passband_energies[-1]),
        _ROLLOFF_TEXTURE_RATIO * (colored_energies[MIDDLE_BAND] - colored_energies[MIDDLE_BAND + 1]),
    )
    texture_energy = heterogeneity * floor.energies[MIDDLE_BAND] + max(extrapolated_energy, 0)
    noise_fraction = max(1 - texture_energy / (colored_energies[MIDDLE_BAND] + ENERGY_EPSILON), 0)
    colored_energies[:MIDDLE_BAND] = np.minimum(colored_energies[:MIDDLE_BAND], passband_energies)
    # A correlated process that explains most of `total_variance` is the signal itself.
    explained_fraction = bands.compute_variance(colored_energies) / total_variance
    noise_fraction *= np.interp(explained_fraction, _EXPLAINED_FRACTION_RANGE, (1, 0))
    spectrum = white_variance + noise_fraction * colored_energies
    return spectrum * (1 - _estimate_signal_weight(floor, bands, total_variance))


def _estimate_signal_weight(floor: SpectralFloor, bands: FrequencyBands, total_variance: float) -> float:
    """Return the evidence, from 0 to 1, that `floor` is not white and explains most of `total_variance`.

    Such a floor, as in dense text or stationary texture, is the signal itself.
    """
    # Clipping to the median excludes narrowband signals, such as tones.
    broadband_energies = np.minimum(floor.energies, np.median(floor.energies[1:]))
    explained_fraction = bands.compute_variance(broadband_energies) / total_variance
    color_ratio = broadband_energies[MIDDLE_BAND:-1].mean() / broadband_energies[-1] - 1
    max_noise_fraction = np.interp(color_ratio - floor.relative_errors[-1], *_MAX_NOISE_FRACTIONS_BY_COLOR)
    return float(np.clip((explained_fraction - max_noise_fraction) / _FRACTION_RAMP_WIDTH, 0, 1))
