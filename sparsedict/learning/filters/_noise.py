"""The noise level of canonical crops, and the quantities that depend on it."""

import math
from collections.abc import Sequence

import numpy as np

from ..._kernels.convolution.atoms import Triple
from ..._parallel import limit_blas_threads
from ._windows import compute_strided_energies

NORMAL_MAD = 0.6745
"""The median absolute deviation of the standard normal distribution."""
_NOISE_SAMPLE_SIZE = 1 << 12
"""The approximate number of second differences per channel from which the noise level is estimated."""
_RELATIVE_ALPHA = 0.2
"""The default alpha as a fraction of the RMS window norm without the noise."""
_MAX_RELATIVE_ALPHA = 0.5
"""The upper bound of alpha as a fraction of the maximum window norm, which keeps the codes non-empty."""
_NOISE_MULTIPLE = 3
"""The lower bound of alpha in standard deviations of one correlation with noise."""
_BACKGROUND_QUANTILE = 0.1
"""This quantile of the window energies estimates the energy of the stationary background."""
_MIN_WEIGHT = 1e-100
"""The constant that is added to the window weights to prevent division by zero."""
_MIN_COMPONENT_GAIN = 0.01
"""The gain of principal components below the noise edge. It is positive so that no crop becomes zero."""


def estimate_noise_std(crops: Sequence[np.ndarray]) -> float:
    """Return the RMS over channels of the white noise level of `crops`, in which missing samples are NaN."""
    stride = sum(crop[0].size for crop in crops) // _NOISE_SAMPLE_SIZE | 1
    # Second differences suppress smooth content, and multiply the variance of white noise by 6.
    second_differences = [np.diff(crop, 2).reshape(len(crop), -1)[:, ::stride] for crop in crops]
    magnitudes = np.sort(np.abs(np.hstack(second_differences)), axis=1)  # NaN sorts last.
    observed_counts = np.count_nonzero(magnitudes >= 0, axis=1)
    channel_indices = np.flatnonzero(observed_counts)
    median_magnitudes = magnitudes[channel_indices, observed_counts[channel_indices] // 2]
    return math.sqrt(np.square(median_magnitudes).sum() / max(len(channel_indices), 1) / 6) / NORMAL_MAD


def estimate_background_energy(window_energies: np.ndarray, window_weights: np.ndarray) -> float:
    """Return the energy of a window without events, as a low weighted quantile of `window_energies`."""
    return float(
        np.quantile(
            window_energies, _BACKGROUND_QUANTILE, weights=window_weights + _MIN_WEIGHT, method="inverted_cdf"
        )
    )


def estimate_alpha(
    crops: Sequence[np.ndarray],
    crop_weights: Sequence[np.ndarray | None],
    filter_span: Triple,
    noise_std: float,
) -> float:
    """Return a fraction of the RMS norm of the windows of `crops`, or a multiple of `noise_std` if greater.

    The energy of noise grows with the channel count, but its correlation with a unit-norm filter does not.
    The norm therefore excludes white noise, and includes the remaining background for one channel only.
    `crop_weights` are the factors that were applied to the samples, so missing samples do not lower the norm.
    """
    energy_blocks, coverage_blocks, n_taps = [], [], math.prod(filter_span)
    for crop, weights in zip(crops, crop_weights, strict=True):
        sample_weights = np.ones(crop[:1].shape) if weights is None else weights
        energy_blocks.append(compute_strided_energies(crop, filter_span).ravel())
        coverage_blocks.append(
            compute_strided_energies(sample_weights, filter_span).ravel() / (len(sample_weights) * n_taps)
        )
    window_energies, coverages = np.concatenate(energy_blocks), np.concatenate(coverage_blocks) + _MIN_WEIGHT
    background_energy = estimate_background_energy(window_energies / coverages, coverages)
    colored_energy = max(background_energy / len(crops[0]) - n_taps * noise_std**2, 0)
    rms_norm = math.sqrt(max(window_energies.sum() / coverages.sum() - background_energy, 0) + colored_energy)
    alpha = max(_RELATIVE_ALPHA * rms_norm, _NOISE_MULTIPLE * noise_std)
    return min(alpha, _MAX_RELATIVE_ALPHA * math.sqrt(window_energies.max()))


def denoise_channels(crops: Sequence[np.ndarray], noise_std: float) -> list[np.ndarray]:
    """Return `crops` after a Wiener filter across channels, with the Marchenko–Pastur edge as noise energy.

    With many channels a single window is mostly noise, and would be a poor initial filter.
    """
    if len(crops[0]) == 1:
        return list(crops)
    channel_samples = np.hstack([crop.reshape(len(crop), -1) for crop in crops], dtype=np.float64)
    channel_samples = shrink_singular_values(channel_samples, noise_std**2)
    denoised_crops = np.split(
        channel_samples, np.cumsum([crop[0].size for crop in crops[:-1]], dtype=int), axis=1
    )
    return [block.reshape(crop.shape) for block, crop in zip(denoised_crops, crops, strict=True)]


def shrink_singular_values(matrices: np.ndarray, noise_variances: np.ndarray | float) -> np.ndarray:
    """Return `matrices` after Wiener shrinkage of their singular values, for white `noise_variances`.

    The last two axes are those of a matrix. `noise_variances` must broadcast against the singular values.
    """
    n_rows, n_columns = matrices.shape[-2:]
    if n_rows > n_columns:  # The transposed matrices have smaller Gram matrices.
        return shrink_singular_values(matrices.mT, noise_variances).mT
    with limit_blas_threads():
        eigenvalues, eigenvectors = np.linalg.eigh(matrices @ matrices.mT)
        # Attenuated and missing samples have less noise, so `median_eigenvalues` bounds `noise_variances`.
        median_eigenvalues = np.maximum(np.median(eigenvalues, axis=-1, keepdims=True), 0)
        noise_variances = np.minimum(noise_variances, median_eigenvalues / n_columns)
        noise_edges = noise_variances * (math.sqrt(n_rows) + math.sqrt(n_columns)) ** 2
        noise_fractions = np.divide(
            noise_edges, eigenvalues, np.ones_like(eigenvalues), where=eigenvalues > noise_edges
        )
        wiener_gains = np.maximum(1 - noise_fractions, _MIN_COMPONENT_GAIN)
        return (eigenvectors * wiener_gains[..., None, :] @ eigenvectors.mT) @ matrices
