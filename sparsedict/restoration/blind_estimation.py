"""Blind estimation of a `NoiseModel` from a sample of blocks.

Each channel's independent noise is measured in its regression residual on the other channels. For at most
`MAX_IMPLIED_CHANNELS` channels, noise that is shared between channels is measured in their principal
components. A level map then scales the noise variance by position.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from .. import _checks
from .._parallel import parallel_map
from .block_sample import BlockSample, ChannelBlocks
from .camera_noise import estimate_camera_noise
from .channel_regression import compute_regression_residuals
from .decorrelation import estimate_channel_rotation
from .noise_levels import fit_affine_variance, fit_level_map
from .noise_model import MAX_STABILIZED_VALUE, ChannelNoise, NoiseModel
from .noise_spectrum import SpectralFloor, estimate_noise_spectrum
from .spectrum import (
    ENERGY_EPSILON,
    MIDDLE_BAND,
    N_BANDS,
    RankedBlocks,
    make_frequency_bands,
    shrink_estimate,
)

_N_ROTATION_BLOCKS = 12_000
"""The number of blocks, over all channels, from which the channel rotation is estimated."""
_MIN_ROTATION_BLOCKS = 200
"""The minimum number of blocks per channel for estimating the channel rotation."""
_MIN_SIGMA = 0.0005
"""The noise level, relative to the contrast, below which noise is attributed to rounding."""
_ROUNDING_SIGMA = 0.4
"""The noise level, in quantization steps, that is attributed to rounding. Exact rounding gives 0.29."""
_MIN_RANGE_STEPS = 250
"""The minimum `value_range` in quantization steps, so that a dark 8-bit image uses the full 8-bit range."""
_MAX_RANGE_CONTRASTS = 12
"""The maximum value range as a multiple of the contrast, which applies to coarsely quantized data."""
_GRAIN_SIGMA = 0.0095
"""The middle-band amplitude of a clean photograph's own grain, relative to the value range."""
_MAX_GRAIN_SIGMA = 0.019
"""The amplitude of the strongest grain of a clean photograph, relative to the value range.

Film grain is shared between channels, so noise that is shared must exceed this amplitude.
"""
_MAX_GRAIN_INCREASE = 2 * _MAX_GRAIN_SIGMA**2
"""The largest increase of the grain's variance with brightness, which photon noise must exceed."""
_MAX_GRAIN_TEXTURE_RATIO = 2
"""The maximum ratio of the grain's energy to the texture energy in the low band."""
_MAX_GRAIN_GAIN = 0.5
"""The maximum slope of the grain's variance against brightness, in quantization steps.

Raw photon counts have a slope of 1.
"""
_MAX_FLOOR_ERROR = 0.3
"""The relative difference between the floor and the photon noise model that is attributed to the floor."""
_MIN_SHARED_NOISE_RATIO = 2.5
"""The threshold for classifying noise as shared between channels.

It applies to the ratio of the first component's noise energy to the energy of the independent channel noise.
"""


class _PlaneNoise(NamedTuple):
    """The noise of a channel or a component, in units of the value range."""

    spectrum: np.ndarray
    floor: SpectralFloor
    energies: np.ndarray  # the band energies of all sampled blocks, NaN where noise cannot be measured
    relative_gain: float = 0.0  # the increase of the variance per unit intensity, divided by the variance
    center: float = 0.0  # the intensity at which `spectrum` applies


@dataclasses.dataclass(frozen=True)
class _SampledChannel:
    """The DCT coefficients of one channel's blocks, in units of `value_range`."""

    index: int
    blocks: ChannelBlocks
    value_range: float
    block_means: np.ndarray
    coefficients: np.ndarray

    @property
    def quantization_step(self) -> float:
        return self.blocks.summary.quantization_step * (self.blocks.summary.contrast / self.value_range)

    @property
    def rounding_variance(self) -> float:
        """The variance below which noise is attributed to rounding."""
        rounding_sigma = _ROUNDING_SIGMA * min(self.quantization_step, 1 / _MIN_RANGE_STEPS)
        return max(_MIN_SIGMA, rounding_sigma) ** 2


def estimate_blind_model(
    block_sample: BlockSample,
    duplicates: dict[int, list[int]],
    has_independent_channels: bool,
    n_threads: int,
) -> NoiseModel:
    """Estimate the noise of the channels in `duplicates`, which is described in `NoiseModel`."""
    ndim = len(block_sample.block_shape)
    has_few_channels = block_sample.n_channels <= _checks.MAX_IMPLIED_CHANNELS
    may_share_noise = has_few_channels and ndim <= 2 and not has_independent_channels
    estimator = _BlindEstimator(block_sample, duplicates, may_share_noise and ndim == 2, n_threads)
    channels = list(filter(None, parallel_map(estimator.sample_channel, list(duplicates), n_threads)))
    if not channels:
        return estimator.empty_model
    channel_noises = estimator.fit_channels(channels)
    may_share_noise &= len(channels) > 1
    if may_share_noise and (shared_model := estimator.fit_shared_model(channels, channel_noises)):
        return shared_model
    return estimator.make_independent_model(channels, channel_noises)


def estimate_stabilized_rotation(block_sample: BlockSample, channels: dict[int, ChannelNoise]) -> np.ndarray:
    """Return the rotation of the stabilized `channels` to their principal components."""
    if len(channels) <= 1:
        return np.eye(len(channels))
    n_blocks = max(_MIN_ROTATION_BLOCKS, _N_ROTATION_BLOCKS // len(channels))
    stabilized_blocks = np.stack(
        [
            noise.stabilize_variance(block_sample.extract_blocks(index, n_blocks))
            for index, noise in channels.items()
        ]
    )
    is_in_range = (abs(stabilized_blocks) < MAX_STABILIZED_VALUE).all(axis=(0, 2))
    return estimate_channel_rotation(stabilized_blocks[:, is_in_range], block_sample.block_shape)


class _BlindEstimator:
    """The steps of `estimate_blind_model`."""

    def __init__(
        self, block_sample: BlockSample, duplicates: dict[int, list[int]], is_photograph: bool, n_threads: int
    ) -> None:
        self._is_photograph = is_photograph
        self._block_sample = block_sample
        self._bands = make_frequency_bands(block_sample.block_shape)
        self._n_threads = n_threads
        self.empty_model = NoiseModel(
            channels={},
            duplicates=duplicates,
            offsets=block_sample.offsets,
            rotation=np.eye(0),
            spectra=np.ones((1, N_BANDS)),
            squared_frequencies=self._bands.squared_frequencies,
            level_map=np.ones((1,) * (len(block_sample.block_shape) + 1)),
        )

    def sample_channel(self, channel_index: int) -> _SampledChannel | None:
        """Return the DCT coefficients of `channel_index`, or None if it has only rounding error."""
        if (blocks := self._block_sample.normalize_channel(channel_index)) is None:
            return None
        range_contrasts = min(
            max(_MIN_RANGE_STEPS * blocks.summary.quantization_step, 1), _MAX_RANGE_CONTRASTS
        )
        with np.errstate(over="ignore", invalid="ignore"):
            block_means, coefficients = self._bands.transform_blocks(
                blocks.normalized_blocks / range_contrasts
            )
        value_range = range_contrasts * blocks.summary.contrast
        channel = _SampledChannel(channel_index, blocks, value_range, block_means, coefficients)
        middle_energies = self._bands.compute_energies(coefficients[blocks.is_unclipped])[:, :, MIDDLE_BAND]
        upper_quartile = np.quantile(middle_energies.sum(axis=1), 0.75)
        return channel if upper_quartile > channel.rounding_variance else None

    def fit_channels(self, channels: list[_SampledChannel]) -> list[_PlaneNoise]:
        """Return the noise of each of `channels` that is independent of the other channels."""
        residuals = compute_regression_residuals(
            np.stack([channel.coefficients for channel in channels]),
            np.stack([channel.blocks.is_unpadded for channel in channels]),
            self._bands,
            self._block_sample.independent_fraction,
        )
        return parallel_map(
            lambda pair: self._fit_channel(*pair),
            list(zip(channels, residuals, strict=True)),
            self._n_threads,
        )

    def make_independent_model(
        self, channels: list[_SampledChannel], channel_noises: list[_PlaneNoise]
    ) -> NoiseModel:
        """Return the model of independent noise in `channels`, with a common spectral shape."""
        noisy_pairs = [pair for pair in zip(channels, channel_noises, strict=True) if pair[1].spectrum.all()]
        if not noisy_pairs:
            return self.empty_model
        spectra = np.array([noise.spectrum for _, noise in noisy_pairs])
        spectral_shape = np.median(spectra / spectra[:, MIDDLE_BAND, None], axis=0)
        spectral_shape /= self._bands.compute_variance(spectral_shape)
        variances = np.exp(np.log(spectra / spectral_shape)[:, 1:].mean(axis=1))
        level_map = self._fit_level_map(
            [noise for _, noise in noisy_pairs], np.outer(variances, spectral_shape)
        )
        model_channels = {}
        for (channel, noise), variance in zip(noisy_pairs, variances, strict=True):
            grain_fraction = max(
                channel.rounding_variance / variance,
                _estimate_grain_fraction(noise) if self._is_photograph else 0,
            )
            if grain_fraction < level_map.max():
                sigma = math.sqrt(variance) * channel.value_range
                gain = noise.relative_gain * variance * channel.value_range
                center = channel.blocks.summary.center + noise.center * channel.value_range
                model_channels[channel.index] = ChannelNoise(
                    center, sigma, gain, grain_fraction, channel.blocks.padding_value
                )
        return dataclasses.replace(
            self.empty_model,
            channels=model_channels,
            rotation=estimate_stabilized_rotation(self._block_sample, model_channels),
            spectra=spectral_shape[None],
            level_map=level_map,
        )

    def fit_shared_model(
        self, channels: list[_SampledChannel], channel_noises: list[_PlaneNoise]
    ) -> NoiseModel | None:
        """Return the model with one spectrum per component, or None if `channels` share no noise."""
        value_range = max(channel.value_range for channel in channels)
        channel_scales = np.array([channel.value_range / value_range for channel in channels], np.float32)
        unit_channels = {
            channel.index: ChannelNoise(
                channel.blocks.summary.center, value_range, padding_value=channel.blocks.padding_value
            )
            for channel in channels
        }
        rotation = estimate_stabilized_rotation(self._block_sample, unit_channels)
        is_measurable = np.mean([channel.blocks.is_unclipped for channel in channels], axis=0) > 0.5
        transform = (rotation * channel_scales).astype(np.float32)
        components = np.tensordot(transform, np.stack([channel.coefficients for channel in channels]), 1)
        is_measurable &= np.isfinite(components[0, :, 0])
        if not is_measurable.any() or np.count_nonzero(rotation[0]) == 1:
            return None
        component_means = transform @ np.stack([channel.block_means for channel in channels])
        component_noises = parallel_map(
            lambda pair: self._fit_plane(self._bands.compute_energies(pair[0]), pair[1], is_measurable),
            list(zip(components, component_means, strict=True)),
            self._n_threads,
        )
        spectra = np.array([noise.spectrum for noise in component_noises])
        measured_spectra, camera_weight = spectra.copy(), 0.0
        if self._is_photograph and len(channels) > 2:
            camera_weight, camera_spectra, filter_spectra = estimate_camera_noise(
                [noise.energies[is_measurable] for noise in component_noises],
                component_means[0, is_measurable],
                self._bands,
                self._block_sample.independent_fraction,
                _GRAIN_SIGMA**2,
            )
            measured_spectra += camera_weight * (camera_spectra - spectra)
            spectra += camera_weight * (filter_spectra - spectra)
        measured_spectra[:, 0] = np.minimum(measured_spectra[:, 0], measured_spectra[:, 1])
        own_energies = np.square(transform[0]) @ [noise.spectrum[MIDDLE_BAND] for noise in channel_noises]
        if spectra[0, MIDDLE_BAND] <= _MIN_SHARED_NOISE_RATIO * own_energies:
            return None
        variance = self._bands.compute_variance(measured_spectra.mean(axis=0))
        grain_fraction = max(channel.rounding_variance for channel in channels) / variance
        if self._is_photograph:
            # Grain is equal in all channels, so its energy adds up in the first component.
            luma_grain_fraction = len(channels) * _MAX_GRAIN_SIGMA**2 / spectra[0, MIDDLE_BAND]
            grain_fraction = max(grain_fraction, (1 - camera_weight) * luma_grain_fraction)
        if (1 - grain_fraction) * spectra[0, MIDDLE_BAND] <= _MIN_SHARED_NOISE_RATIO * own_energies:
            return None
        sigma = math.sqrt(variance) * value_range
        return dataclasses.replace(
            self.empty_model,
            channels={
                index: noise._replace(sigma=sigma, grain_fraction=grain_fraction)
                for index, noise in unit_channels.items()
            },
            rotation=rotation,
            spectra=spectra / variance,
        )

    def _fit_channel(self, channel: _SampledChannel, residual_coefficients: np.ndarray) -> _PlaneNoise:
        energies = self._bands.compute_energies(residual_coefficients)
        is_complete = np.isfinite(energies[:, 0, 0])
        is_unpadded = channel.blocks.is_unpadded & is_complete
        center = channel.blocks.summary.center + float(self._block_sample.offsets[channel.index].item())
        # Blocks that contain the channel's minimum value are included, because low photon counts contain
        # zeros.
        affine_variance = fit_affine_variance(
            energies[is_unpadded],
            channel.block_means[is_unpadded],
            self._bands,
            self._block_sample.independent_fraction,
            (-center / channel.value_range, channel.quantization_step),
            _MAX_GRAIN_INCREASE if self._is_photograph else channel.rounding_variance,
            _MAX_GRAIN_GAIN * max(channel.quantization_step, 1 / _MIN_RANGE_STEPS),
        )
        if affine_variance is None:
            return self._fit_plane(energies, channel.block_means, channel.blocks.is_unclipped & is_complete)
        energies /= affine_variance.compute_relative_variances(channel.block_means)[:, None, None]
        plane_noise = self._fit_plane(energies, channel.block_means, is_unpadded)
        # The regression uses more blocks than the floor, so `center_variance` is preferred unless its
        # relative difference from `white_variance` exceeds `_MAX_FLOOR_ERROR`.
        white_variance, center_variance = plane_noise.spectrum[-1], affine_variance.center_variance
        disagreement = shrink_estimate(white_variance - center_variance, _MAX_FLOOR_ERROR * center_variance)
        spectrum = plane_noise.spectrum * (center_variance + disagreement) / (white_variance + ENERGY_EPSILON)
        return plane_noise._replace(
            spectrum=spectrum,
            center=affine_variance.center,
            relative_gain=affine_variance.gain / affine_variance.center_variance,
        )

    def _fit_plane(
        self, energies: np.ndarray, block_means: np.ndarray, is_measurable: np.ndarray
    ) -> _PlaneNoise:
        if not is_measurable.any():
            return _PlaneNoise(
                np.zeros(N_BANDS), SpectralFloor(np.zeros(N_BANDS), 0.0, np.zeros(N_BANDS)), energies
            )
        measurable_energies = energies[is_measurable]
        ranked_blocks = RankedBlocks(
            measurable_energies, self._bands, self._block_sample.independent_fraction
        )
        total_variance = self._bands.compute_variance(ranked_blocks.average_spectra(0, 1)[0])
        total_variance += float(block_means[is_measurable].var())
        spectrum, floor = estimate_noise_spectrum(ranked_blocks, total_variance)
        return _PlaneNoise(spectrum, floor, np.where(is_measurable[:, None, None], energies, np.nan))

    def _fit_level_map(self, plane_noises: list[_PlaneNoise], spectra: np.ndarray) -> np.ndarray:
        """Return the level map that all planes share. `spectra` has the noise spectrum of each plane."""
        whitened_energies = np.stack([noise.energies for noise in plane_noises])
        whitened_energies /= spectra[:, None, None].astype(np.float32)
        plane_counts = np.isfinite(whitened_energies[:, :, 0, 0]).sum(axis=0)
        is_measured = plane_counts > 0
        mean_energies = (
            np.nansum(whitened_energies, axis=0)[is_measured] / plane_counts[is_measured, None, None]
        )
        corners = self._block_sample.corners[is_measured]
        rolloff_ratio = spectra[0, MIDDLE_BAND] / spectra[0, -1]
        return fit_level_map(mean_energies, rolloff_ratio, corners, self._bands, self._block_sample)[None]


def _estimate_grain_fraction(noise: _PlaneNoise) -> float:
    """Return the fraction of `noise` that may be the grain of a photograph.

    Grain is accompanied by low-frequency texture, so a perfectly white floor is assumed to have no grain.
    Photon noise is white, so only the correlated part of noise that grows with brightness may be grain.
    """
    texture_energy = max(noise.floor.next_energies[MIDDLE_BAND - 1] - noise.floor.energies[-1], 0)
    grain_energy = min(_GRAIN_SIGMA**2, _MAX_GRAIN_TEXTURE_RATIO * texture_energy)
    if noise.relative_gain:
        grain_energy = min(grain_energy, max(noise.spectrum[MIDDLE_BAND] - noise.spectrum[-1], 0))
    return float(grain_energy / noise.spectrum[MIDDLE_BAND])
