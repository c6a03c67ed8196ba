import numpy as np
import pytest

from sparsedict._kernels.restoration import ridge
from sparsedict.restoration.groups import MatchingOptions, PatchGroups

CASES = [
    ((300,), MatchingOptions((20,), 7, (50,), 12)),
    ((30, 41), MatchingOptions((6, 6), 5, (9, 21), 16, spatial_weight=2)),
    ((9, 10, 11), MatchingOptions((4, 4, 4), 3, (3, 3, 16), 24, spatial_weight=5)),
]


def make_matched_groups(rng, shape, options):
    groups = PatchGroups(shape, options, 2)
    planes = groups.flatten_planes(rng.normal(0, 3, (2, *shape)))
    groups.match_patches(planes, 1)
    return groups, planes


@pytest.mark.parametrize(("shape", "options"), CASES)
def test_groups_contain_nearest_patches_in_window(rng, shape, options):
    groups, planes = make_matched_groups(rng, shape, options)
    window = np.array(groups.window_shape)
    for group in groups.corners:
        start = np.clip(np.unravel_index(group[0], shape) - window // 2, 0, groups.grid_shape - window)
        corners = np.ravel_multi_index(np.indices(window).reshape(len(shape), -1) + start[:, None], shape)
        patches = planes[:, corners[:, None] + groups.sample_offsets]
        distances = ((patches - planes[:, None, group[0] + groups.sample_offsets]) ** 2).sum(axis=(0, 2))
        displacements = np.transpose(np.unravel_index(corners, shape)) - np.unravel_index(group[0], shape)
        distances += ((options.spatial_weight * displacements) ** 2).sum(axis=1)
        is_member = np.isin(corners, group)
        assert is_member.sum() == options.group_size
        assert distances[is_member].max() <= 1.002 * distances[~is_member].min()


@pytest.mark.parametrize(("shape", "options"), CASES)
def test_ridge_kernels_match_numpy_reference(rng, shape, options):
    groups, (pilot, residual) = make_matched_groups(rng, shape, options)
    expected_combination, expected_shrinkage = np.zeros((2, 2, groups.padded_size))
    for group in groups.corners:
        sample_indices = group[:, None] + groups.sample_offsets
        X = pilot[sample_indices] - pilot[sample_indices].mean(axis=0, dtype=float)
        inverse = np.linalg.inv(X.T @ X + 40 * np.eye(X.shape[1]))
        mixing = X @ inverse @ X.T + 1 / len(X)
        weights = 1 / (mixing**2).sum(axis=1, keepdims=True)
        np.add.at(
            expected_combination[0],
            sample_indices,
            weights * (mixing @ (pilot + residual)[sample_indices] - pilot[sample_indices]),
        )
        np.add.at(expected_combination[1], sample_indices, weights)
        np.add.at(expected_shrinkage[0], sample_indices, -X @ inverse)
        np.add.at(expected_shrinkage[1], sample_indices, inverse.diagonal().mean())
    actual = groups.accumulate_updates(ridge.combine_patches, 40.0, pilot, residual)
    np.testing.assert_allclose(actual, expected_combination, rtol=1e-3, atol=5e-3)
    np.testing.assert_allclose(
        groups.accumulate_updates(ridge.shrink_patches, 40.0, pilot), expected_shrinkage, atol=1e-4
    )
