"""The group stage: iterated linear combinations of similar patches (Herbreteau and Kervrann).

Arrays are in units of the noise's standard deviation.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._kernels.restoration.ridge import combine_patches
from .._parallel import map_even_slices, raise_if_cancelled
from .dictionary_stage import choose_patch_shape
from .groups import WEIGHT_EPSILON, MatchingOptions, PatchGroups

_MATCHING_OPTIONS = {
    2: MatchingOptions((6, 6), stride=5, window_shape=(49, 48), group_size=56, spatial_weight=0.08),
    3: MatchingOptions((4, 4, 4), stride=4, window_shape=(9, 9, 16), group_size=64, spatial_weight=0.3),
}
"""The block matching options, keyed by the number of spatial axes.

Without `spatial_weight`, matching in smooth regions would select patches with similar noise.
"""
_MATCHING_INTERVAL = 2
"""The number of passes between block matching runs. The groups change little between consecutive passes."""
_INITIAL_NOISE_FRACTION = 0.7
"""The initial value of the scheduled fraction of remaining noise, which decreases linearly to zero."""
_MIN_NOISE_RATIO = 0.5
"""The minimum ratio of a group's estimated noise level to the scheduled noise fraction."""
_RIDGE_FACTORS = {1: 1.4, 2: 1.25, 3: 1.1}
"""The ridge parameter relative to the noise energy in a patch, keyed by the number of spatial axes."""
_GUIDE_RESIDUAL_FRACTIONS = {1: 0.9, 2: 0.55, 3: 0.3}
"""The fraction of the residual that is added to the matching guide, keyed by the number of spatial axes.

Matching on the estimate alone would select patches with the same estimation errors.
"""
_MAX_GUIDE_PLANES = 3
"""The number of leading principal components, which have the most detail, used for block matching."""
_UPDATE_OPERATIONS = 8
"""The number of elementwise operations per sample in `_PassArrays.apply_update`."""

_MAX_SIGNAL_PATCH_LENGTH = 64
"""The maximum patch length of the group stage for a one-dimensional signal."""
_MIN_SIGNAL_GROUP_SIZE = 48
"""The minimum number of patches in a group for a one-dimensional signal."""
_SIGNAL_STRIDE_FRACTION = 3 / 8
"""The stride between the reference patches of a signal, as a fraction of the patch length."""
_MIN_SIGNAL_STRIDE = 2
"""The minimum stride between the reference patches of a signal, in samples."""
_LONG_PATCHES_PER_WINDOW = 512
"""The search window of a signal's full-length patches, in patch lengths."""
_SHORT_PATCHES_PER_WINDOW = 128
"""The search window of a signal's half-length patches, in patch lengths."""
_MAX_SHORT_PATCH_PASSES = 2
"""The maximum number of passes with half-length patches."""
_SHORT_PATCH_WEIGHT = 0.35
"""The weight of the estimate from half-length patches in a signal's final estimate."""
_TONE_BANDWIDTH = 31
"""The number of DCT coefficients over which the residual's power is averaged."""
_TONE_POWER_THRESHOLD = 1 + 4 * (2 / _TONE_BANDWIDTH) ** 0.5
"""The power threshold for a tone: four standard deviations above the averaged power of unit white noise."""


def refine_estimate(
    noisy_planes: np.ndarray, estimate: np.ndarray, n_passes: int, n_threads: int
) -> np.ndarray:
    """Return `estimate` refined on `noisy_planes`, which has shape (n_planes, *shape)."""
    if n_passes == 0:
        return estimate
    if noisy_planes.ndim > 2:
        return _run_passes(
            noisy_planes, estimate, _MATCHING_OPTIONS[noisy_planes.ndim - 1], n_passes, n_threads
        )
    # Long patches model slowly varying and periodic components. Short patches model steps and spikes.
    patch_length = min(choose_patch_shape(noisy_planes.shape[1:])[0], _MAX_SIGNAL_PATCH_LENGTH)
    matching_options = _make_signal_options(patch_length, _LONG_PATCHES_PER_WINDOW)
    long_patch_estimate = _run_passes(noisy_planes, estimate, matching_options, n_passes, n_threads)
    long_patch_estimate = long_patch_estimate + _extract_tones(noisy_planes - long_patch_estimate)
    matching_options = _make_signal_options(patch_length // 2, _SHORT_PATCHES_PER_WINDOW)
    short_patch_estimate = _run_passes(
        noisy_planes, long_patch_estimate, matching_options, min(n_passes, _MAX_SHORT_PATCH_PASSES), n_threads
    )
    short_patch_estimate = short_patch_estimate + _extract_tones(noisy_planes - short_patch_estimate)
    return long_patch_estimate + _SHORT_PATCH_WEIGHT * (short_patch_estimate - long_patch_estimate)


class _PassArrays(NamedTuple):
    """The flattened planes of one component in one pass, named as in `_run_passes`."""

    y: np.ndarray
    x: np.ndarray
    residual: np.ndarray
    removed_energy: np.ndarray
    update_sums: np.ndarray
    weight_sums: np.ndarray

    def apply_update(self, residual_scale: float, sample_slice: slice) -> None:
        """Add the aggregated update to `x` in `sample_slice`, and multiply `residual` by `residual_scale`."""
        y, x, residual, removed_energy, update_sums, weight_sums = (plane[sample_slice] for plane in self)
        update = update_sums / (weight_sums + WEIGHT_EPSILON)
        x += update
        residual -= update
        residual *= residual_scale
        np.square(y - x - residual, out=removed_energy)


def _run_passes(
    noisy_planes: np.ndarray,
    estimate: np.ndarray,
    matching_options: MatchingOptions,
    n_passes: int,
    n_threads: int,
) -> np.ndarray:
    """Return `estimate` after `n_passes` passes of ridge regression within groups.

    Each pass fits regression weights on the estimate x and applies them to the data z to compute the next x.
    z is initialized to `noisy_planes` and then interpolated toward x, so the noise in z decreases per pass.
    """
    patch_groups = PatchGroups(noisy_planes.shape[1:], matching_options, n_threads)
    if patch_groups.group_size == 0:
        return estimate
    ndim = noisy_planes.ndim - 1
    flat_noisy_planes = patch_groups.flatten_planes(noisy_planes)
    flat_estimates = patch_groups.flatten_planes(estimate)
    residuals = flat_noisy_planes - flat_estimates  # z − x
    removed_energies = np.zeros_like(residuals)  # (y − z)²
    noise_fraction = 1.0
    for pass_index in range(n_passes):
        if pass_index % _MATCHING_INTERVAL == 0:
            guide_planes = (
                flat_estimates[:_MAX_GUIDE_PLANES]
                + _GUIDE_RESIDUAL_FRACTIONS[ndim] * residuals[:_MAX_GUIDE_PLANES]
            )
            patch_groups.match_patches(guide_planes, pass_index // _MATCHING_INTERVAL)
        next_noise_fraction = _INITIAL_NOISE_FRACTION * (1 - (pass_index + 1) / n_passes)
        for y, x, residual, removed_energy in zip(
            flat_noisy_planes, flat_estimates, residuals, removed_energies, strict=True
        ):
            raise_if_cancelled()
            group_energies = patch_groups.average_over_groups(patch_groups.sum_over_patches(removed_energy))
            remaining_noise_levels = np.maximum(
                1 - np.sqrt(group_energies / patch_groups.n_features), _MIN_NOISE_RATIO * noise_fraction
            )
            ridge_parameters = _RIDGE_FACTORS[ndim] * patch_groups.n_features * remaining_noise_levels**2
            update_sums, weight_sums = patch_groups.accumulate_updates(
                combine_patches, ridge_parameters, x, residual
            )
            pass_arrays = _PassArrays(y, x, residual, removed_energy, update_sums, weight_sums)
            apply_update = functools.partial(pass_arrays.apply_update, next_noise_fraction / noise_fraction)
            map_even_slices(apply_update, len(x), _UPDATE_OPERATIONS, n_threads)
        noise_fraction = next_noise_fraction
    return patch_groups.unflatten_planes(flat_estimates)


def _extract_tones(residuals: np.ndarray) -> np.ndarray:
    """Return the stationary sinusoids in `residuals` by Wiener filtering.

    The frequency resolution of a patch is too low to separate these sinusoids from noise.
    """
    from scipy.fft import dct, idct
    from scipy.ndimage import uniform_filter1d

    dct_coefficients = dct(residuals, norm="ortho")
    smoothed_power = uniform_filter1d(dct_coefficients**2, _TONE_BANDWIDTH)
    return idct(
        dct_coefficients * (smoothed_power > _TONE_POWER_THRESHOLD) * (1 - 1 / np.maximum(smoothed_power, 1)),
        norm="ortho",
    )


def _make_signal_options(patch_length: int, patches_per_window: int) -> MatchingOptions:
    return MatchingOptions(
        (patch_length,),
        stride=max(int(_SIGNAL_STRIDE_FRACTION * patch_length), _MIN_SIGNAL_STRIDE),
        window_shape=(patches_per_window * patch_length,),
        group_size=max(patch_length, _MIN_SIGNAL_GROUP_SIZE),
    )
