"""Inpainting of one tile: a biharmonic fill, then validated updates that lower the rank of patch groups.

Planes are in units of the array's contrast.
"""

import itertools

import numpy as np

from .._kernels.restoration.ridge import shrink_patches
from .._parallel import raise_if_cancelled
from .block_sample import BlockSample
from .decorrelation import estimate_channel_rotation, transform_channels
from .groups import WEIGHT_EPSILON, MatchingOptions, PatchGroups
from .interpolation import compute_laplacian, dilate_mask, fill_biharmonic, find_wide_holes

_MATCHING_OPTIONS = {
    1: (MatchingOptions((32,), 12, (2048,), 96), MatchingOptions((16,), 6, (2048,), 96)),
    2: (MatchingOptions((6, 6), 5, (25, 32), 48), MatchingOptions((8, 8), 7, (25, 32), 48)),
    3: (MatchingOptions((4, 4, 4), 4, (7, 7, 16), 64), MatchingOptions((5, 5, 5), 5, (7, 7, 16), 64)),
}
"""The matching options of the primary and the validation update, keyed by the number of spatial axes."""
_MATCHING_INTERVAL = 3
"""The number of iterations between block matching runs. The groups change little between iterations."""
_N_ROTATION_BLOCKS = 2000
"""The number of blocks from which the channel rotation is estimated."""
_ERROR_LEVELS = np.geomspace(0.1, 0.012, 8)
"""The per-iteration shrinkage threshold. The ridge parameter is proportional to its square."""
_REFERENCE_CURVATURE = 0.125
"""The rms second difference at which `_ERROR_LEVELS` apply. The levels are proportional to the curvature.

Unscaled levels would remove low-contrast gradients in smooth regions, where the biharmonic fill is accurate.
"""
_ROUGHNESS_RANGE = 1e-8, 4
"""The clipping range of the roughness, which multiplies the squared error levels."""
_MISSING_ROUGHNESS_WEIGHT = 0.01
"""The weight of a missing sample in `roughness_maps`. The biharmonic fill underestimates the curvature."""
_STEP_SIZE = 1.3
"""The step size of the heavy-ball iteration."""
_MOMENTUM = 0.5
"""The momentum coefficient of the heavy-ball iteration."""

_MAX_HOLE_DEPTH = 8
"""The maximum distance from an observed sample in a refined hole. Deeper holes are not refined."""
_CORNER_HOLE_SIZE = 2
"""The side length of a fully missing cube at an array corner that disables refinement of that corner.

Few patches overlap a corner, and most of their samples are missing.
"""

_SCATTER_RADIUS = 3
"""The radius, in samples, by which holes are dilated to measure their coverage."""
_SCATTER_WINDOW_SIDE = 31
"""The side, in samples, of the window in which the coverage of the dilated holes is measured."""
_MIN_SCATTER_COVERAGE = 0.75
"""The fraction of the window that the dilated holes must cover to be classified as scattered."""
_MAX_SCATTERED_DEPTH = 2
"""The maximum distance, in samples, from a sample of a scattered hole to the nearest observed sample."""
_WIDE_HOLE_RADIUS = 4
"""The radius excluded from `scattered_mask` around samples of hole depth above `_MAX_SCATTERED_DEPTH`."""
_HOLDOUT_FRACTION = 1 / 64
"""The fraction of the observed pixels near scattered holes that is held out for validation."""
_HOLDOUT_WINDOW_SIDE = 129
"""The side, in pixels, of the window of the local regression on the held-out pixels."""
_ROBUST_ERROR_SCALE = 0.3
"""The error magnitude at which the influence of a held-out pixel on the regression saturates."""
_UPDATE_WEIGHT_GAIN = 1.25
"""The factor that multiplies the regression coefficient before it is clipped to [0, 1].

The regression on held-out pixels is noisy and most updates reduce the error, so the factor exceeds 1.
"""
_REGRESSION_EPSILON = 1e-14
"""The regularizer that makes the regression coefficient 1 in a window without held-out pixels."""
_SIMILARITY_SIGMA = 2
"""The sigma, in samples, of the Gaussian window in which the similarity of two updates is measured."""
_SIMILARITY_EPSILON = 1e-30
"""The constant added to `total_energy` to prevent division by zero where both updates are zero."""


def fill_planes(
    planes: np.ndarray, missing_mask: np.ndarray, rng: np.random.Generator, n_threads: int
) -> np.ndarray:
    """Return `planes`, of shape (n_channels, *shape), with the values in `missing_mask` filled."""
    smooth_planes = _fill_biharmonic_planes(planes, missing_mask)
    refinable_mask = np.stack([_find_refinable_samples(plane_mask) for plane_mask in missing_mask])
    if not refinable_mask.any():
        return smooth_planes
    block_sample = BlockSample(np.moveaxis(smooth_planes, 0, -1), None)
    channel_blocks = np.stack(
        [block_sample.extract_blocks(channel, _N_ROTATION_BLOCKS) for channel in range(len(planes))]
    )
    channel_rotation = estimate_channel_rotation(channel_blocks, block_sample.block_shape)
    primary_options, validation_options = _MATCHING_OPTIONS[planes.ndim - 1]
    scattered_mask = np.stack([_find_scattered_holes(plane_mask) for plane_mask in refinable_mask])
    holdout_mask = (
        np.stack([dilate_mask(plane_mask, _SCATTER_RADIUS) for plane_mask in scattered_mask]) & ~missing_mask
    )
    holdout_mask &= rng.random(planes.shape[1:], np.float32) < _HOLDOUT_FRACTION
    unobserved_mask = missing_mask | holdout_mask
    initial_planes = _fill_biharmonic_planes(planes, unobserved_mask) if holdout_mask.any() else smooth_planes
    primary_update = _compute_low_rank_update(
        initial_planes,
        unobserved_mask,
        refinable_mask | holdout_mask,
        channel_rotation,
        primary_options,
        n_threads,
    )
    filled_planes = smooth_planes.copy()
    if scattered_mask.any():
        true_update = (smooth_planes - initial_planes) * holdout_mask
        filled_planes += (
            primary_update * scattered_mask * _fit_update_weight(primary_update * holdout_mask, true_update)
        )
    if (remaining_mask := refinable_mask & ~scattered_mask).any():
        validation_update = _compute_low_rank_update(
            filled_planes, missing_mask, remaining_mask, channel_rotation, validation_options, n_threads
        )
        filled_planes += _combine_updates(primary_update * remaining_mask, validation_update)
    return filled_planes


def _fill_biharmonic_planes(planes: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    plane_mask_pairs = zip(planes, missing_mask, strict=True)
    return np.stack(
        [
            fill_biharmonic(plane, plane_mask) if plane_mask.any() else plane
            for plane, plane_mask in plane_mask_pairs
        ]
    )


def _find_refinable_samples(missing_mask: np.ndarray) -> np.ndarray:
    """Return `missing_mask` without wide holes and corner holes, which are not refined."""
    refinable_mask = missing_mask & ~find_wide_holes(missing_mask, _MAX_HOLE_DEPTH, _MAX_HOLE_DEPTH)
    for axis_steps in itertools.product((1, -1), repeat=missing_mask.ndim):
        flip_slices = tuple(slice(None, None, axis_step) for axis_step in axis_steps)
        if missing_mask[flip_slices][(slice(_CORNER_HOLE_SIZE),) * missing_mask.ndim].all():
            refinable_mask[flip_slices][(slice(_MAX_HOLE_DEPTH),) * missing_mask.ndim] = False
    return refinable_mask


def _find_scattered_holes(missing_mask: np.ndarray) -> np.ndarray:
    """Return the mask of thin, densely scattered 2-D holes, whose update is validated on held-out pixels."""
    from scipy.ndimage import uniform_filter

    if missing_mask.ndim != 2:
        return np.zeros_like(missing_mask)
    hole_coverage = uniform_filter(
        dilate_mask(missing_mask, _SCATTER_RADIUS).astype(np.float32), _SCATTER_WINDOW_SIDE
    )
    wide_mask = find_wide_holes(missing_mask, _MAX_SCATTERED_DEPTH, _WIDE_HOLE_RADIUS)
    return missing_mask & (hole_coverage > _MIN_SCATTER_COVERAGE) & ~wide_mask


def _fit_update_weight(predicted_update: np.ndarray, true_update: np.ndarray) -> np.ndarray:
    """Return the local robust regression slope of `true_update` on `predicted_update`, in [0, 1]."""
    from scipy.ndimage import uniform_filter

    squared_norms = (predicted_update**2).sum(axis=0, dtype=np.float64)
    robust_weights = 1 / (1 + (squared_norms + (true_update**2).sum(axis=0)) / _ROBUST_ERROR_SCALE**2)
    covariance = uniform_filter(
        (predicted_update * true_update).sum(axis=0) * robust_weights, _HOLDOUT_WINDOW_SIDE
    )
    variance = uniform_filter(squared_norms * robust_weights, _HOLDOUT_WINDOW_SIDE)
    regression_coefficient = (_UPDATE_WEIGHT_GAIN * covariance + _REGRESSION_EPSILON) / (
        variance + _REGRESSION_EPSILON
    )
    return np.clip(regression_coefficient, 0, 1).astype(np.float32)


def _combine_updates(primary_update: np.ndarray, validation_update: np.ndarray) -> np.ndarray:
    """Return the mean of `primary_update` and `validation_update`, times their squared local similarity.

    The two updates use different patch sizes. Where their similarity is 0, the expected error reduction is
    zero.
    """
    from scipy.ndimage import gaussian_filter

    cross_energy = gaussian_filter(2 * (primary_update * validation_update).sum(axis=0), _SIMILARITY_SIGMA)
    total_energy = gaussian_filter((primary_update**2 + validation_update**2).sum(axis=0), _SIMILARITY_SIGMA)
    similarity = np.clip(cross_energy / (total_energy + _SIMILARITY_EPSILON), 0, 1)
    return (primary_update + validation_update) / 2 * similarity**2


def _compute_low_rank_update(
    planes: np.ndarray,
    missing_mask: np.ndarray,
    update_mask: np.ndarray,
    channel_rotation: np.ndarray,
    matching_options: MatchingOptions,
    n_threads: int,
) -> np.ndarray:
    """Return the update within `update_mask` that lowers the rank of each component's patch groups."""
    patch_groups = PatchGroups(planes.shape[1:], matching_options, n_threads)
    if patch_groups.group_size == 0:
        return np.zeros_like(planes)
    missing_fraction = missing_mask.mean(axis=0, dtype=np.float32)
    sample_weights = patch_groups.flatten_planes(1 + _MISSING_ROUGHNESS_WEIGHT - missing_fraction[None])[0]
    curvatures = patch_groups.flatten_planes(
        np.stack([compute_laplacian(component) for component in transform_channels(channel_rotation, planes)])
    )
    curvatures /= _REFERENCE_CURVATURE * len(patch_groups.shape)
    patch_weights = patch_groups.sum_over_patches(sample_weights)
    roughness_maps = [
        patch_groups.sum_over_patches(curvature**2 * sample_weights) / patch_weights
        for curvature in curvatures
    ]
    update_indicator = patch_groups.flatten_planes(update_mask)
    flat_estimates = patch_groups.flatten_planes(planes)
    velocity = np.zeros_like(flat_estimates)
    for iteration_index, error_level in enumerate(_ERROR_LEVELS):
        raise_if_cancelled()
        components = transform_channels(channel_rotation, flat_estimates)
        if iteration_index % _MATCHING_INTERVAL == 0:
            guide_planes = components[:1] / np.float32(error_level)
            patch_groups.match_patches(
                guide_planes, iteration_index // _MATCHING_INTERVAL, update_indicator.max(axis=0)
            )
            ridge_scales = [
                np.clip(patch_groups.average_over_groups(roughness), *_ROUGHNESS_RANGE)
                for roughness in roughness_maps
            ]
        for component, ridge_scale in zip(components, ridge_scales, strict=True):
            ridge_parameters = patch_groups.group_size * error_level**2 * ridge_scale
            update_sums, weight_sums = patch_groups.accumulate_updates(
                shrink_patches, ridge_parameters, component
            )
            np.divide(update_sums, weight_sums + WEIGHT_EPSILON, out=component)
        velocity = (
            _MOMENTUM * velocity
            + _STEP_SIZE * transform_channels(channel_rotation.T, components) * update_indicator
        )
        flat_estimates += velocity
    return patch_groups.unflatten_planes(flat_estimates) - planes
