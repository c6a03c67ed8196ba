"""The robust weights that all learners share, applied to the half-overlapping windows of canonical crops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._kernels.convolution.atoms import Triple
from ..._kernels.convolution.windows import find_window_indices
from ...convolutional._layout import ConvolutionLayout, as_triple
from ..robust import compute_robust_scales, estimate_relevance
from ._noise import NORMAL_MAD
from ._windows import compute_strided_energies, expand_window_weights, read_strided_windows

_SIGNIFICANCE_RAMP = (3, 5)
"""The range of excess energy, in units of `noise_energy_std`, over which `significance` rises to 1."""
_MIN_SIGNIFICANCE = 1e-3
"""The significance of noise. It is positive so that the median norm exists for pure noise."""
_MAX_NOISE_INFLATION = 1.15
"""The factor by which 5% of outliers inflate the noise variance.

If `quartile_estimate` is below `noise_energy` by a larger factor, the cause is masked samples.
"""
_MAX_UNTESTED_WINDOW_SIZE = 32
"""The maximum `window_size` at which `relevance_floor` is 1, which overrides the correlation test.

In a window of at most this size, any event that exceeds alpha has a high `prominence`.
"""
_RELEVANCE_FLOOR_EXPONENT = 4
"""The exponent with which `relevance_floor` decays for `window_size` > `_MAX_UNTESTED_WINDOW_SIZE`."""
_PROMINENCE_RAMP = (2, 5)
"""The range of `excess_energies / noise_energy` over which `prominence` rises from 0 to 1.

`prominence` scales a window's minimum relevance. Heavy-tailed noise rarely reaches this range.
"""
_NORM_LIMIT_RATIO = 1.3
"""The ratio of `norm_limit` to the median norm for light-tailed norms.

The norm of two overlapping events exceeds the resulting `norm_limit`.
"""
_LIGHT_TAIL_QUARTILE_RATIO = 1.35
"""The ratio of the upper quartile to the median of the window norms, for sparse events of similar norm."""
_HEAVY_TAIL_EXPONENT = 4
"""The exponent of the excess quartile ratio in `tail_factor`, which multiplies `norm_limit`.

With this exponent, `norm_limit` exceeds the norms of the windows at the edges in a photograph.
"""
_SAMPLE_LIMIT_RATIO = 2
"""The multiple of `norm_limit` above which samples are attenuated.

The multiple exceeds 1 because attenuation distorts the waveform.
"""
_RESIDUAL_LIMIT_RATIO = 1.5
"""The limit of the residual norm at an atom, as a multiple of the median over the windows with atoms."""


class OutlierThreshold(NamedTuple):
    """The window norm above which the influence of a window decreases. The default disables weighting."""

    norm_limit: float = math.inf
    """The limit of the norm that remains after subtracting `noise_energy` from the window's energy."""
    noise_energy: float = 0.0

    @property
    def max_sample_magnitude(self) -> float:
        """An upper bound of the samples after multiplication by `RobustWeights.sample_weights`."""
        return math.hypot(_SAMPLE_LIMIT_RATIO * self.norm_limit, math.sqrt(self.noise_energy))


class RobustWeights(NamedTuple):
    window_scales: np.ndarray
    """The factor of the atoms of each window in the filter update."""
    sample_weights: np.ndarray | None
    """The factors of the samples, with shape (1, z, y, x), that remove gross outliers; None if all are 1."""


def estimate_outlier_threshold(
    crops: Sequence[np.ndarray], layout: ConvolutionLayout, noise_std: float
) -> OutlierThreshold:
    """Return the threshold for `crops`, from the median and the upper quartile of their window norms.

    Both are estimated from the windows whose energy exceeds the noise energy, after subtracting the noise
    energy, so that they depend neither on the rate of events nor on the number of noisy channels.
    """
    filter_span = layout.filter_span
    crop_energies = [compute_strided_energies(crop, filter_span) for crop in crops]

    def read_windows(window_indices: np.ndarray) -> np.ndarray:
        windows = read_strided_windows(crops, crop_energies, window_indices, filter_span)
        return windows.reshape(len(windows), -1)

    window_energies = np.concatenate([energies.ravel() for energies in crop_energies])
    window_size = layout.n_channels * math.prod(length + length % 2 * (length > 1) for length in filter_span)
    relative_std = math.sqrt(2 / window_size)
    noise_energy = window_size * noise_std**2
    if len(positive_energies := window_energies[window_energies > 0]):
        # Outliers inflate `noise_std` by a few percent. With many channels, the resulting error in
        # `noise_energy` exceeds the energy of an event.
        quartile_ratio = 1 - NORMAL_MAD * relative_std
        quartile_estimate = np.quantile(positive_energies, 0.25, method="lower") / quartile_ratio
        noise_energy = float(np.clip(quartile_estimate, noise_energy / _MAX_NOISE_INFLATION, noise_energy))
    noise_energy_std = relative_std * noise_energy
    excess_energies = np.maximum(window_energies - noise_energy, noise_energy_std)
    excess_norms = np.sqrt(np.minimum(excess_energies, window_energies))
    n_atoms = layout.n_filters * math.prod(filter_span)  # Each shift of a filter within a window is an atom.
    relevance = np.minimum(estimate_relevance(excess_norms, read_windows, n_atoms), 1)
    if not relevance.any():
        return OutlierThreshold()
    ramp_energies = np.multiply(_SIGNIFICANCE_RAMP, noise_energy_std)
    significance = np.interp(excess_energies, ramp_energies, (_MIN_SIGNIFICANCE, 1))
    # `relevance` is low for noise bursts, but also for broadband waveforms, so a second estimate of
    # `norm_limit` includes every window with a high `prominence`. Outliers bias both estimates upward, so the
    # minimum is used.
    prominence = np.interp(excess_energies, np.multiply(_PROMINENCE_RAMP, noise_energy), (0, 1)) * (
        relevance > 0
    )
    relevance_floor = min(_MAX_UNTESTED_WINDOW_SIZE / window_size, 1) ** _RELEVANCE_FLOOR_EXPONENT
    norm_limit = min(
        _estimate_norm_limit(
            excess_norms, significance * np.maximum(relevance, min_relevance * prominence), layout.n_filters
        )
        for min_relevance in (relevance_floor, 1)
    )
    return OutlierThreshold(max(norm_limit, _NORM_LIMIT_RATIO * math.sqrt(ramp_energies[1])), noise_energy)


def _estimate_norm_limit(norms: np.ndarray, weights: np.ndarray, n_filters: int) -> float:
    """Return the median of `norms` under `weights`, times a factor that increases with the upper quartile.

    An outlier overlaps several windows, so 5% of outliers would bias any higher quantile. The factor
    increases only while a fraction 1 / `n_filters` of the windows exceeds the result. Otherwise a filter
    could fit rarer windows instead of a more frequent waveform.
    """
    median_norm, upper_quartile, max_norm_limit = np.quantile(
        norms, (0.5, 0.75, 1 - 1 / n_filters), weights=weights, method="inverted_cdf"
    )
    with np.errstate(over="ignore"):
        tail_factor = (upper_quartile / median_norm / _LIGHT_TAIL_QUARTILE_RATIO) ** _HEAVY_TAIL_EXPONENT
    min_norm_limit = _NORM_LIMIT_RATIO * median_norm
    return float(max(min_norm_limit, min(min_norm_limit * tail_factor, max_norm_limit)))


def compute_robust_weights(
    crop: np.ndarray, filter_span: Triple, threshold: OutlierThreshold
) -> RobustWeights:
    """Return the weights of the windows and the samples of `crop`."""
    excess_norms = np.sqrt(
        np.maximum(compute_strided_energies(crop, filter_span) - threshold.noise_energy, 0)
    )
    window_scales = compute_robust_scales(excess_norms, threshold.norm_limit)
    if excess_norms.max() <= (sample_limit := _SAMPLE_LIMIT_RATIO * threshold.norm_limit):
        return RobustWeights(window_scales, None)
    # Square the scales, so that an outlier quickly falls below alpha and needs no codes.
    window_weights = compute_robust_scales(excess_norms, sample_limit) ** 2
    return RobustWeights(
        window_scales, expand_window_weights(window_weights, filter_span, crop.shape[1:])[None]
    )


def compute_atom_scales(
    residual: np.ndarray, window_scales: np.ndarray, keys: np.ndarray, layout: ConvolutionLayout
) -> np.ndarray:
    """Return the product of `window_scales` and a robust scale of `residual`, at each atom of `keys`.

    The second factor is iteratively reweighted least squares. It suppresses the artifacts
    that have an ordinary norm, but that the filters cannot represent.
    """
    residual_energies = compute_strided_energies(residual, layout.filter_span)
    window_indices = np.empty_like(keys)
    find_window_indices(
        keys, layout.key_shift, layout.filter_span, as_triple(window_scales.shape), window_indices
    )
    coded_energies = residual_energies.take(np.bincount(window_indices).nonzero()[0])
    coded_energies.sort()
    median_norm = math.sqrt(coded_energies[len(coded_energies) // 2]) if len(keys) else 0.0
    return window_scales.take(window_indices) * compute_robust_scales(
        np.sqrt(residual_energies.take(window_indices)), _RESIDUAL_LIMIT_RATIO * median_norm or math.inf
    )
