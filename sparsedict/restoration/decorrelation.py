"""The transform of channels into components that can be restored independently."""

import numpy as np

from .interpolation import downsample_by_two
from .spectrum import make_dct_basis

_LOW_FREQUENCY_DIVISOR = 8
"""The reciprocal of the fraction of DCT coefficients used. The lowest frequencies have the highest SNR."""
_MAX_NORM_QUANTILE = 0.98
"""The quantile to which the norms of coefficient vectors are clipped, to limit the influence of outliers."""
_MIN_NORM_QUANTILE = 0.7
"""Coefficient vectors with norms below this quantile are excluded, as they are mostly isotropic noise."""
_NORM_EPSILON = 1e-30
"""The constant added to `coefficient_norms` to prevent division by zero."""
_N_SUBSPACE_RESOLUTIONS = 3
"""The number of resolutions, each half the previous one, at which components are tested for signal."""
_EDGE_MARGIN = 1.1
"""The factor on the Marchenko–Pastur edge that allows for errors in the channels' estimated noise levels."""


def estimate_channel_rotation(channel_blocks: np.ndarray, block_shape: tuple[int, ...]) -> np.ndarray:
    """Return an orthogonal matrix that maps channels to components, in order of decreasing variance.

    `channel_blocks` has shape (n_channels, n_blocks, n_values). The rows of the matrix are the principal axes
    if they reduce the ℓ1 norm of the DCT coefficients. Otherwise, as for independent channels, the matrix is
    a permutation.
    """
    n_channels = len(channel_blocks)
    channel_blocks = channel_blocks[:, np.isfinite(channel_blocks).all(axis=(0, 2))]
    if n_channels == 1 or channel_blocks.size == 0:
        return np.eye(n_channels)
    dct_basis = make_dct_basis(block_shape)
    dct_coefficients = (channel_blocks @ dct_basis[: len(dct_basis) // _LOW_FREQUENCY_DIVISOR + 1].T).reshape(
        n_channels, -1
    )
    coefficient_norms = np.linalg.norm(dct_coefficients, axis=0) + _NORM_EPSILON
    dct_coefficients *= np.minimum(1, np.quantile(coefficient_norms, _MAX_NORM_QUANTILE) / coefficient_norms)
    dct_coefficients = dct_coefficients[
        :, coefficient_norms >= np.quantile(coefficient_norms, _MIN_NORM_QUANTILE)
    ]
    covariance = dct_coefficients @ dct_coefficients.T
    principal_axes = np.linalg.eigh(covariance)[1].T[::-1]
    if abs(principal_axes @ dct_coefficients).sum() < abs(dct_coefficients).sum():
        return principal_axes
    return np.eye(n_channels)[np.argsort(-covariance.diagonal(), kind="stable")]


def find_signal_subspace(centered_planes: np.ndarray, correlation_size: float) -> np.ndarray:
    """Return the principal axes of `centered_planes` whose variance exceeds that of unit noise, as rows.

    The threshold is the edge of the Marchenko–Pastur distribution. `correlation_size` is the number of
    positions per independent noise sample. The remaining axes are tested again at lower resolutions, where
    weak but smooth components have a higher signal-to-noise ratio.
    """
    n_channels, ndim = len(centered_planes), centered_planes.ndim - 1
    remaining_axes, signal_axes = np.eye(n_channels), []
    noise_variance = 1.0
    for _ in range(_N_SUBSPACE_RESOLUTIONS):
        samples = centered_planes.reshape(n_channels, -1).astype(np.float64)
        covariance = remaining_axes @ (samples @ samples.T) @ remaining_axes.T / samples.shape[1]
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        principal_axes = eigenvectors.T @ remaining_axes
        aspect_ratio = len(remaining_axes) * correlation_size / samples.shape[1]
        is_signal = eigenvalues > _EDGE_MARGIN * noise_variance * (1 + np.sqrt(aspect_ratio)) ** 2
        signal_axes.append(principal_axes[is_signal][::-1])
        remaining_axes = principal_axes[~is_signal]
        if len(remaining_axes) == 0 or min(centered_planes.shape[1:]) < 2:
            break
        centered_planes = downsample_by_two(centered_planes, ndim)
        noise_variance *= min(correlation_size / 2**ndim, 1)
        correlation_size = max(correlation_size / 2**ndim, 1)
    return np.vstack(signal_axes)


def transform_channels(channel_transform: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Return the float32 product of `channel_transform` with the first axis of `planes`."""
    if channel_transform.shape == (1, 1):
        return planes * np.float32(channel_transform.item())
    return np.tensordot(channel_transform.astype(np.float32), planes, 1)
