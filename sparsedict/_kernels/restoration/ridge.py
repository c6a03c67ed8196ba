"""Ridge regression of each patch on its group, and aggregation of the results.

Arrays have the layout that the `runs` module describes, and are in units of the noise's standard deviation.
"""

from typing import NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_kernel
from ..simd import FEATURE_ALIGNMENT, broadcast_as, fma, load16, load_scalar, reduce_sum, store_vector
from .matrices import invert_gram, multiply_matrices
from .runs import add_patch, read_patch

_MIN_RELATIVE_RIDGE = 2e-6
"""The minimum ridge relative to the Gram matrix's trace, below which inversion in float32 is unstable."""
_WRITE_STRIDE = 4
"""The index stride between consecutively added patches, which avoids store-forwarding stalls on overlaps."""


class RidgeWorkspace(NamedTuple):
    """Buffers for a group of k patches of n padded values, named as in `combine_patches`."""

    X: np.ndarray  # (k, n)
    R: np.ndarray  # (k, n)
    P: np.ndarray  # (k, n)
    inverse_gram: np.ndarray  # (n, n)
    cross_product: np.ndarray  # (n, n)
    mean: np.ndarray  # (n,)
    patch_weights: np.ndarray  # (k,)


@jit_kernel
def combine_patches(
    pilot: np.ndarray,
    residual: np.ndarray,
    ridge_parameters: np.ndarray,
    groups: np.ndarray,
    runs: np.ndarray,
    workspace: RidgeWorkspace,
    origin: int,
    update_sums: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Estimate each patch as a combination of its group's noisy patches, with weights fitted on `pilot`.

    Let X be the centered patches of `pilot`, R the centered patches of `residual` (noisy − pilot), d the
    group's ridge parameter and P = X(XᵀX + dI)⁻¹. The estimate PXᵀ(X + R) + mean differs from the pilot by
    P(XᵀR − dI) + mean(R). This update is added to `update_sums`, weighted by the inverse of its noise gain,
    and the weight is added to `weight_sums` at the patch's corner. Element 0 of both accumulators corresponds
    to the offset `origin`.
    """
    X, R, P, inverse_gram, cross_product, mean, patch_weights = workspace
    k, n = X.shape
    for group_index in range(len(groups)):
        group = groups[group_index]
        ridge, ridge_ratio = _invert_group_gram(pilot, group, runs, ridge_parameters[group_index], workspace)
        multiply_matrices(X, n, 1, inverse_gram, P)
        for i in range(k):
            # The squared norm of row i of PXᵀ is p·x − d·p·p.
            noise_gain = broadcast_as(0, load16(P, 0))
            for j in range(i * n, (i + 1) * n, FEATURE_ALIGNMENT):
                noise_gain = fma(load16(P, j), load16(X, j) - load16(P, j) * ridge, noise_gain)
            patch_weights[i] = 1 / (max(reduce_sum(noise_gain), 0) + 1 / k)
        _gather_patches(residual, group, runs, R)
        _center_group(R, mean)
        multiply_matrices(X, 1, n, R, cross_product)
        for j in range(n):
            cross_product[j, j] -= ridge
        multiply_matrices(P, n, 1, cross_product, X)
        for i in range(k):
            for j in range(0, n, FEATURE_ALIGNMENT):
                # If the ridge was increased for stability, only `ridge_ratio` of the noise is removed.
                update = (
                    load16(X, i * n + j) * ridge_ratio
                    + load16(R, i * n + j) * (1 - ridge_ratio)
                    + load16(mean, j)
                )
                store_vector(X, i * n + j, update * load_scalar(patch_weights, i))
        _scatter_patches(X, patch_weights, group, runs, origin, update_sums, weight_sums)


@jit_kernel
def shrink_patches(
    estimate: np.ndarray,
    ridge_parameters: np.ndarray,
    groups: np.ndarray,
    runs: np.ndarray,
    workspace: RidgeWorkspace,
    origin: int,
    update_sums: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Add −X(XᵀX + dI)⁻¹ to `update_sums`, for each group's centered patches X of `estimate` and ridge d.

    This term is the negative gradient of ½·log det(XᵀX + dI), a smooth surrogate for the rank. `weight_sums`
    accumulates the mean diagonal of the inverse, so that update_sums/weight_sums is a Jacobi step.
    """
    X, _, P, inverse_gram, _, _, patch_weights = workspace
    n = X.shape[1]
    n_values = runs[:, 1].sum()
    for group_index in range(len(groups)):
        _invert_group_gram(estimate, groups[group_index], runs, ridge_parameters[group_index], workspace)
        curvature = 0.0
        for j in range(n_values):
            curvature += inverse_gram[j, j]
        patch_weights[:] = curvature / n_values
        for j in range(0, n * n, FEATURE_ALIGNMENT):
            store_vector(inverse_gram, j, load16(inverse_gram, j) * -1)
        multiply_matrices(X, n, 1, inverse_gram, P)
        _scatter_patches(P, patch_weights, groups[group_index], runs, origin, update_sums, weight_sums)


@jit_function
def _invert_group_gram(
    pilot: np.ndarray, group: np.ndarray, runs: np.ndarray, requested_ridge: float, workspace: RidgeWorkspace
) -> tuple[np.float32, np.float32]:
    """Write X and (XᵀX + dI)⁻¹ to `workspace`. Return the ridge d, and `requested_ridge`/d."""
    X, inverse_gram = workspace.X, workspace.inverse_gram
    _gather_patches(pilot, group, runs, X)
    _center_group(X, workspace.mean)
    multiply_matrices(X, 1, X.shape[1], X, inverse_gram)
    trace = 0.0
    for j in range(len(inverse_gram)):
        trace += inverse_gram[j, j]
    ridge = max(requested_ridge, _MIN_RELATIVE_RIDGE * trace)
    invert_gram(inverse_gram, ridge, trace, workspace.mean)
    return np.float32(ridge), np.float32(requested_ridge / ridge)


@jit_function
def _gather_patches(array: np.ndarray, group: np.ndarray, runs: np.ndarray, patches: np.ndarray) -> None:
    for i in range(len(group)):
        read_patch(array, group[i], runs, patches, i)


@jit_inline
def _center_group(patches: np.ndarray, mean: np.ndarray) -> None:
    k, n = patches.shape
    for j in range(0, n, FEATURE_ALIGNMENT):
        even_sum = odd_sum = broadcast_as(0, load16(mean, 0))
        for i in range(0, k, 2):
            even_sum, odd_sum = (
                even_sum + load16(patches, i * n + j),
                odd_sum + load16(patches, (i + 1) * n + j),
            )
        mean_vector = (even_sum + odd_sum) * (1 / k)
        store_vector(mean, j, mean_vector)
        for i in range(k):
            store_vector(patches, i * n + j, load16(patches, i * n + j) - mean_vector)


@jit_function
def _scatter_patches(
    patches: np.ndarray,
    patch_weights: np.ndarray,
    group: np.ndarray,
    runs: np.ndarray,
    origin: int,
    update_sums: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    for phase in range(_WRITE_STRIDE):
        for i in range(phase, len(group), _WRITE_STRIDE):
            weight_sums[group[i] - origin] += patch_weights[i]
            add_patch(update_sums, group[i] - origin, runs, patches, i)
