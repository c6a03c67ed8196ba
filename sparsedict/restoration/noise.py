"""Construction of an array's noise model, from the array itself or from a specified `sigma`."""

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import limit_blas_threads
from .axes import ChannelAxis, as_channels_last, broadcast_to_channels, check_missing_mask
from .blind_estimation import estimate_blind_model, estimate_stabilized_rotation
from .block_sample import BlockSample
from .noise_model import ChannelNoise, NoiseModel

_MAX_ALPHA_NOISE_RATIO = 0.1
"""The last of 2 or 4 channels is an alpha channel if its noise is below this fraction of `sigma`."""


def estimate_noise(
    array: ArrayLike, *, channel_axis: ChannelAxis = "auto", missing: ArrayLike | None = None
) -> float:
    """Estimate the standard deviation of the noise in a signal, an image or a volume.

    The noise is measured in the blocks of lowest variance, which excludes edges, texture, clipping and
    padding.

    Parameters
    ----------
    array : array with 1 to 3 axes, and optionally one for channels
        The noisy data, of any real dtype.
    channel_axis, missing
        As in `denoise`.

    Returns
    -------
    float
        The root mean square of the noisy channels' standard deviations, in the units of `array`, or 0 if no
        channel has noise. Photon noise is measured at the mean intensity.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> noisy = np.random.default_rng(0).normal(100, 5, (200, 200))
    >>> round(sd.estimate_noise(noisy))
    5
    """
    array = _checks.check_real_array(array, "array")
    channels_last_array = as_channels_last(array, channel_axis)
    return estimate_noise_model(channels_last_array, check_missing_mask(array, missing, channel_axis)).sigma


def estimate_noise_model(
    array: np.ndarray,
    missing_mask: np.ndarray | None,
    n_threads: int = 1,
    *,
    has_independent_channels: bool = False,
) -> NoiseModel:
    """Estimate the noise of `array`, whose last axis is the channel axis.

    `has_independent_channels` declares that the channels share no noise, as for the frames of a time series.
    """
    with limit_blas_threads():
        block_sample = BlockSample(array, missing_mask)
        duplicates = _group_equal_channels(array, missing_mask, block_sample, np.ones(array.shape[-1]))
        return estimate_blind_model(block_sample, duplicates, has_independent_channels, n_threads)


def make_white_noise_model(
    array: np.ndarray, sigma: ArrayLike, missing_mask: np.ndarray | None, channel_axis: ChannelAxis
) -> NoiseModel:
    """Return the model of white noise with the `sigma` argument of `denoise`."""
    channels_last_array = as_channels_last(array, channel_axis)
    block_sample = BlockSample(channels_last_array, missing_mask)
    n_channels = block_sample.n_channels
    level_map = np.ones((1,) * channels_last_array.ndim)
    if np.ndim(sigma) == 0:
        sigmas = np.full(n_channels, _checks.check_nonnegative_float(sigma, "sigma"))
        if n_channels in (2, 4) and sigmas[-1] > 0:
            alpha_mask = None if missing_mask is None else missing_mask[..., -1:]
            alpha_model = estimate_noise_model(channels_last_array[..., -1:], alpha_mask)
            sigmas[-1] *= alpha_model.sigma >= _MAX_ALPHA_NOISE_RATIO * sigmas[-1]
    elif np.ndim(sigma) == 1 and (np.size(sigma) == n_channels or channels_last_array.ndim > 2):
        sigmas = _checks.check_nonnegative_vector(sigma, "sigma", n_channels, "channel")
    else:
        sigmas, level_map = _split_sigma_map(sigma, array, channel_axis)
    duplicates = _group_equal_channels(channels_last_array, missing_mask, block_sample, sigmas)
    channels = {
        index: ChannelNoise(block_sample.estimate_center(index), sigmas[index]) for index in duplicates
    }
    return NoiseModel(
        channels,
        duplicates,
        block_sample.offsets,
        estimate_stabilized_rotation(block_sample, channels),
        spectra=np.ones((1, 1)),
        squared_frequencies=np.zeros(1),
        level_map=level_map[list(channels)] if len(level_map) > 1 and channels else level_map,
    )


def _split_sigma_map(
    sigma: ArrayLike, array: np.ndarray, channel_axis: ChannelAxis
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean of the map `sigma`, and the relative variances with channels first."""
    sigma_map = _checks.check_real_array(sigma, "sigma")
    _checks.check_finite_values(sigma_map, "sigma")
    if sigma_map.size and sigma_map.min() < 0:
        raise ValueError(f"sigma must be non-negative, but its minimum is {sigma_map.min()}")
    sigma_planes = np.moveaxis(broadcast_to_channels(sigma_map, "sigma", array, channel_axis), -1, 0)
    n_channels = len(sigma_planes)
    if sigma_map.ndim < array.ndim:
        sigma_planes = sigma_planes[:1]
    mean_sigmas = sigma_planes.mean(axis=tuple(range(1, sigma_planes.ndim)), dtype=np.float64, keepdims=True)
    level_map = np.square(sigma_planes / np.where(mean_sigmas > 0, mean_sigmas, 1), dtype=np.float32)
    return np.resize(mean_sigmas, n_channels), level_map


def _group_equal_channels(
    array: np.ndarray, missing_mask: np.ndarray | None, block_sample: BlockSample, sigmas: np.ndarray
) -> dict[int, list[int]]:
    """Map each distinct channel to the indices of identical channels (grayscale stored as RGB).

    Constant channels, and channels whose entry in `sigmas` is 0, are omitted.
    """
    corner_values = array[tuple(block_sample.corners.T)].astype(np.float64)
    duplicates: dict[int, list[int]] = {}
    candidates_by_key: dict[tuple[float, bytes], list[int]] = {}
    for channel_index in np.flatnonzero(sigmas).tolist():
        plane, sampled_values = array[..., channel_index], corner_values[:, channel_index]
        if sampled_values.min() == sampled_values.max() and plane.min() == plane.max():
            continue
        candidate_indices = candidates_by_key.setdefault(
            (sigmas[channel_index], sampled_values.tobytes()), []
        )
        for candidate_index in candidate_indices:
            if np.array_equal(array[..., candidate_index], plane, equal_nan=True) and (
                missing_mask is None
                or np.array_equal(missing_mask[..., candidate_index], missing_mask[..., channel_index])
            ):
                duplicates[candidate_index].append(channel_index)
                break
        else:
            candidate_indices.append(channel_index)
            duplicates[channel_index] = [channel_index]
    return duplicates
