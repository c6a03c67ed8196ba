"""Isolation of each channel's own noise, by regressing the channel on the other channels.

Signal that the channels share is predicted and removed. Noise that is independent between channels remains.
"""

import numpy as np

from .spectrum import MIDDLE_BAND, N_BANDS, FrequencyBands

_MIN_SAMPLES_PER_CHANNEL = 16
"""The minimum number of independent coefficients per regressor, which limits overfitting."""
_MAX_GROUP_CHANNELS = 256
"""The maximum number of channels in one regression, whose cost is quadratic in this number."""
_MIN_GROUP_CHANNELS = 8
"""The number of channels in one regression below which a group is not split because of incomplete blocks."""
_RELATIVE_RIDGE = 1e-6
"""The ridge parameter relative to each channel's variance.

It keeps `covariance` invertible if the channels are linearly dependent.
"""
_N_UNMIXING_STEPS = 20
"""The number of multiplicative updates that separate a channel's noise from the noise of its regressors."""


def compute_regression_residuals(
    coefficients: np.ndarray, is_measurable: np.ndarray, bands: FrequencyBands, independent_fraction: float
) -> np.ndarray:
    """Return each channel's regression residual, scaled to the variance of the channel's own noise.

    `coefficients` has shape (n_channels, n_blocks, n_coefficients), with NaN in incomplete blocks.
    `is_measurable` marks each channel's unpadded blocks.
    """
    n_channels = len(coefficients)
    if n_channels == 1:
        return coefficients
    is_complete = np.isfinite(coefficients[:, :, 0])
    is_training_block = is_complete.all(axis=0) & (is_measurable.mean(axis=0) > 0.5)
    n_samples = is_training_block.sum() * independent_fraction * bands.sizes[MIDDLE_BAND:].sum()
    has_few_blocks = 2 * is_training_block.sum() < is_measurable.sum(axis=1).min()
    if n_channels > min(_MAX_GROUP_CHANNELS, n_samples / _MIN_SAMPLES_PER_CHANNEL) or (
        has_few_blocks and n_channels > _MIN_GROUP_CHANNELS
    ):
        return np.concatenate(
            [
                compute_regression_residuals(
                    coefficients[half], is_measurable[half], bands, independent_fraction
                )
                for half in (np.s_[: n_channels // 2], np.s_[n_channels // 2 :])
            ]
        )
    first_coefficient = int(bands.membership.reshape(-1, 2, N_BANDS)[..., :MIDDLE_BAND].sum())
    samples = (
        coefficients[:, is_training_block, first_coefficient:].reshape(n_channels, -1).astype(np.float64)
    )
    covariance = samples @ samples.T
    covariance += np.diag(_RELATIVE_RIDGE * covariance.diagonal() + np.finfo(np.float32).tiny)
    precision = np.linalg.inv(covariance)
    W = precision / precision.diagonal()[:, None]
    residuals = np.tensordot(W.astype(np.float32), coefficients, 1)
    # The noise variances v satisfy (W∘W)·v = `residual_variances`, up to the overfitting of the regression.
    block_variances = np.square(residuals[:, is_training_block, first_coefficient:]).mean(axis=2)
    residual_variances = np.median(block_variances, axis=1) + np.finfo(np.float32).tiny
    noise_variances = residual_variances.astype(np.float64)
    for _ in range(_N_UNMIXING_STEPS):
        noise_variances *= residual_variances / (np.square(W) @ noise_variances)
    overfitting_factor = n_samples / (n_samples - n_channels + 1)
    scales = overfitting_factor * np.sqrt(noise_variances / residual_variances)
    residuals *= scales.astype(np.float32)[:, None, None]
    return residuals
