"""The noise of a camera's color images, which demosaicking, noise reduction and compression have shaped.

Such noise is shared between the channels, so a regression across channels misses it, and its spectrum
resembles the spectrum of texture. Unlike texture, it has equal energy in all regions of equal brightness. The
filter strength is proportional to that energy, so a weak floor causes only a small change. Energies are in
units of the squared value range.
"""

from typing import NamedTuple

import numpy as np

from .noise_levels import N_BRIGHTNESS_BINS, label_brightness_bins
from .noise_spectrum import TEXTURE_SIGMA, compute_energy_ratio
from .spectrum import MIDDLE_BAND, N_BANDS, FrequencyBands, RankedBlocks

_FLOOR_FRACTION = 0.2
"""The fraction of the blocks of a brightness bin that forms the floor, which is compared up to the median."""
_HETEROGENEITY_RANGE = 0.35, 0.7
"""The range of the luma floor's heterogeneity at equal brightness over which the floor becomes texture."""
_LUMA_ROLLOFF_RANGE = 5.5, 9
"""The range of middle-band / top-band luma energy over which raw noise becomes a JPEG's smoothed noise."""
_FINE_CHROMA_RANGE = 0.12, 0.3
"""The range of fine chroma energy / fine luma energy over which the demosaicking weight falls from 1 to 0."""
_RAW_CHROMA_RANGE = 0.013, 0.016
"""The range of the fine chroma amplitude over which the evidence of unsmoothed demosaicking grows."""
_RAW_ROLLOFF_RANGE = 3, 4
"""The range of middle-band / top-band luma energy over which white grain becomes interpolated noise."""
_JPEG_CHROMA_RANGE = 0.005, 0.006
"""The range of the fine chroma amplitude over which the evidence of chroma noise reduction vanishes."""
_LUMA_EXCESS_RANGE = 1, 2
"""The range of fine luma energy / (lowest-band chroma energy + grain) over which the floor becomes texture.

A sensor's noise is independent between colors, so strong luma noise implies strong coarse chroma noise.
"""
_FILTER_ENERGY_RATIO = 4
"""The ratio of the filter's variance to the floor, because a camera attenuates noise most in flat blocks."""
_FINE_BAND = MIDDLE_BAND + 1
"""The index of the band in which luma noise is measured. Lower bands contain more texture."""
_COARSE_BAND = MIDDLE_BAND - 1
"""The index of the band in which chroma noise is measured. Cameras remove chroma noise from higher bands."""


class CameraNoise(NamedTuple):
    """The noise of an image's components, assuming in-camera processing."""

    weight: float  # the evidence for that assumption, from 0 to 1
    floor_spectra: np.ndarray  # each component's floor, as the median over the brightness bins
    filter_spectra: np.ndarray  # the noise spectra that the dictionary and group stages assume


def estimate_camera_noise(
    component_energies: list[np.ndarray],
    luma_means: np.ndarray,
    bands: FrequencyBands,
    independent_fraction: float,
    grain_variance: float,
) -> CameraNoise:
    """Measure the floors of `component_energies`, with luma first, among blocks of equal `luma_means`.

    `grain_variance` is the variance per channel up to which luma noise needs no matching chroma noise.
    """
    bin_labels = label_brightness_bins(luma_means)
    ranked_components = [
        RankedBlocks(energies, bands, independent_fraction, bin_labels, N_BRIGHTNESS_BINS)
        for energies in component_energies
    ]
    bin_floors = np.array([blocks.average_spectra(0, _FLOOR_FRACTION) for blocks in ranked_components])
    floor_spectra = np.median(bin_floors, axis=1)
    luma_floor, chroma_floors = floor_spectra[0], floor_spectra[1:]

    next_luma_spectra = ranked_components[0].average_spectra(_FLOOR_FRACTION, 0.5)
    energy_ratios = list(map(compute_energy_ratio, next_luma_spectra, bin_floors[0], strict=True))
    heterogeneity = np.median(energy_ratios) - 1
    luma_sigma = np.sqrt(luma_floor[MIDDLE_BAND] / len(floor_spectra))
    max_luma_energy = chroma_floors[:, 0].mean() + len(floor_spectra) * grain_variance
    min_chroma_sigma = np.sqrt(bin_floors[1:, :, _FINE_BAND].min(axis=1).mean())
    rolloff_ratio = luma_floor[MIDDLE_BAND] / luma_floor[-1]
    fine_chroma_energy = chroma_floors[:, _FINE_BAND].mean()
    raw_weight = np.interp(np.sqrt(fine_chroma_energy), _RAW_CHROMA_RANGE, (0, 1))
    raw_weight *= np.interp(rolloff_ratio, _RAW_ROLLOFF_RANGE, (0, 1))
    raw_weight *= np.interp(fine_chroma_energy / luma_floor[_FINE_BAND], _FINE_CHROMA_RANGE, (1, 0))
    jpeg_weight = np.interp(min_chroma_sigma, _JPEG_CHROMA_RANGE, (1, 0))
    weight = (
        np.interp(heterogeneity * max(luma_sigma / TEXTURE_SIGMA, 1), _HETEROGENEITY_RANGE, (1, 0))
        * np.interp(rolloff_ratio, _LUMA_ROLLOFF_RANGE, (raw_weight, jpeg_weight))
        * np.interp(luma_floor[_FINE_BAND] / max_luma_energy, _LUMA_EXCESS_RANGE, (1, 0))
    )
    # Scenes have less detail in chroma than in luma, so chroma is denoised at least as strongly.
    noise_energies = np.maximum(np.r_[0, chroma_floors[:, _COARSE_BAND]], luma_floor[_FINE_BAND])
    # Raw noise has not been attenuated by noise reduction, so its floor needs no correction.
    energy_ratio = np.interp(rolloff_ratio, _LUMA_ROLLOFF_RANGE, (1, _FILTER_ENERGY_RATIO))
    filter_spectra = np.outer(energy_ratio * noise_energies, np.ones(N_BANDS))
    return CameraNoise(float(weight), floor_spectra, filter_spectra)
