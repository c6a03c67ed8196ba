"""Smooth interpolation of the missing values in one plane with any number of axes."""

import numpy as np

from .._parallel import raise_if_cancelled

_LOCAL_MEAN_SIGMA = 0.7
"""The sigma, in samples, of the Gaussian filter that computes local means."""
_UPSAMPLING_SIGMA = 1
"""The sigma, in samples, of the Gaussian filter that smooths an upsampled coarser level."""
_MIN_LOCAL_WEIGHT = 0.05
"""The threshold on `observed_weights` at or below which a coarser level is computed."""
_MIN_COARSE_WEIGHT = 1e-4
"""The threshold on `coarse_weights` below which a sample is marked missing at the coarser level."""
_COARSE_LEVEL_WEIGHT = 0.01
"""The weight of the coarser level, relative to the total weight of a fully observed neighborhood."""
_WEIGHT_EPSILON = 1e-20
"""The lower bound on `coarse_weights` that prevents division by zero."""

_CHEBYSHEV_STEPS = 12
"""The number of Chebyshev steps, which is sufficient for convergence in thin holes."""
_UPSAMPLED_CHEBYSHEV_STEPS = 36
"""The number of Chebyshev steps that smooth a solution upsampled from half resolution."""
_MAX_DIRECT_UNKNOWNS = {1: 20_000, 2: 60_000, 3: 6000}
"""The maximum number of unknowns in a direct solve, keyed by the number of axes.

The fill-in of the sparse LU factorization grows with the number of axes.
"""
_DIRECT_ONLY_FRACTION = 0.1
"""The fraction of `_MAX_DIRECT_UNKNOWNS` up to which all unknowns are solved by sparse LU factorization."""
_THIN_HOLE_DEPTH = 2
"""The maximum distance, in samples, from a sample of a thin hole to the nearest observed sample."""
_WIDE_HOLE_RADIUS = 6
"""The dilation radius of `direct_mask` around samples whose hole depth exceeds `_THIN_HOLE_DEPTH`."""


def fill_local_means(plane: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    """Fill `missing_mask` by normalized convolution, recursing to half resolution for wide holes."""
    from scipy.ndimage import gaussian_filter

    if missing_mask.all():
        return np.zeros_like(plane)
    weighted_sums = gaussian_filter(np.where(missing_mask, 0, plane), _LOCAL_MEAN_SIGMA)
    observed_weights = gaussian_filter((~missing_mask).astype(np.float32), _LOCAL_MEAN_SIGMA)
    if (observed_weights > _MIN_LOCAL_WEIGHT).all() or max(plane.shape) <= 2:
        return np.where(missing_mask, weighted_sums / observed_weights, plane)
    decimation_slices = (slice(None, None, 2),) * plane.ndim
    coarse_weights = observed_weights[decimation_slices]
    coarse_plane = fill_local_means(
        weighted_sums[decimation_slices] / np.maximum(coarse_weights, _WEIGHT_EPSILON),
        coarse_weights < _MIN_COARSE_WEIGHT,
    )
    upsampled_plane = coarse_plane[np.ix_(*(np.arange(axis_length) // 2 for axis_length in plane.shape))]
    weighted_sums += _COARSE_LEVEL_WEIGHT * gaussian_filter(upsampled_plane, _UPSAMPLING_SIGMA)
    return np.where(missing_mask, weighted_sums / (observed_weights + _COARSE_LEVEL_WEIGHT), plane)


def fill_biharmonic(plane: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    """Fill `missing_mask` with the values that minimize the squared Laplacian of `plane`.

    If the unknown count exceeds `_DIRECT_ONLY_FRACTION` of `max_unknowns`, thin holes are solved iteratively.
    The remaining unknowns are solved directly, at half resolution if their count exceeds `max_unknowns`.
    """
    from scipy.ndimage import zoom

    filled_plane = _run_chebyshev_iteration(
        fill_local_means(plane, missing_mask), missing_mask, _CHEBYSHEV_STEPS
    )
    max_unknowns = _MAX_DIRECT_UNKNOWNS[plane.ndim]
    direct_mask = missing_mask
    if missing_mask.sum() > _DIRECT_ONLY_FRACTION * max_unknowns:
        direct_mask = missing_mask & find_wide_holes(missing_mask, _THIN_HOLE_DEPTH, _WIDE_HOLE_RADIUS)
    if not direct_mask.any():
        return filled_plane
    if direct_mask.sum() <= max_unknowns or min(plane.shape) < 2:
        return _run_chebyshev_iteration(
            _solve_sparse_system(filled_plane, direct_mask), missing_mask, _CHEBYSHEV_STEPS
        )
    coarse_mask = downsample_by_two(missing_mask.astype(np.float32), plane.ndim) == 1
    coarse_plane = fill_biharmonic(downsample_by_two(filled_plane, plane.ndim), coarse_mask)
    upsampled_plane = zoom(coarse_plane, 2, order=1, mode="nearest", grid_mode=True)
    upsampled_plane = np.pad(upsampled_plane, [(0, axis_length % 2) for axis_length in plane.shape], "edge")
    initial_plane = np.where(dilate_mask(~missing_mask, 1), filled_plane, upsampled_plane)
    return _run_chebyshev_iteration(initial_plane, missing_mask, _UPSAMPLED_CHEBYSHEV_STEPS)


def find_wide_holes(missing_mask: np.ndarray, min_hole_depth: int, radius: int) -> np.ndarray:
    """Dilate by `radius` the mask of samples farther than `min_hole_depth` from any observed sample."""
    return dilate_mask(~dilate_mask(~missing_mask, min_hole_depth), radius)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the binary dilation of `mask` by a cube with sides of 2·radius + 1.

    The result equals that of `scipy.ndimage.maximum_filter`, which converts each line to float64. Inpainting
    dilates whole tiles about ten times per channel, so this function uses vectorized boolean operations.
    """
    dilated_mask = mask.copy()
    for axis in range(mask.ndim if mask.any() else 0):
        axis_first_view = np.moveaxis(dilated_mask, axis, 0)
        for _ in range(radius):
            axis_first_view[1:] |= axis_first_view[:-1]
            axis_first_view[:-1] |= axis_first_view[1:]
    return dilated_mask


def compute_laplacian(plane: np.ndarray) -> np.ndarray:
    """Return the discrete Laplacian of `plane`, with reflecting boundaries.

    The result equals that of `scipy.ndimage.laplace`, which converts each line to float64. This function is
    the inner loop of the Chebyshev iteration, so it uses vectorized operations in the dtype of `plane`.
    """
    laplacian = np.zeros_like(plane)
    for axis in range(plane.ndim):
        axis_first_view = np.moveaxis(laplacian, axis, 0)
        forward_differences = np.moveaxis(np.diff(plane, axis=axis), axis, 0)
        axis_first_view[:-1] += forward_differences
        axis_first_view[1:] -= forward_differences
    return laplacian


def downsample_by_two(array: np.ndarray, n_axes: int) -> np.ndarray:
    """Average pairs of samples along each of the last `n_axes` axes of `array`."""
    for axis in range(-n_axes, 0):
        even_indices = np.arange(0, array.shape[axis] - 1, 2)
        array = (array.take(even_indices, axis) + array.take(even_indices + 1, axis)) / 2
    return array


def _solve_sparse_system(plane: np.ndarray, unknown_mask: np.ndarray) -> np.ndarray:
    """Solve Δ²x = 0 for the values in `unknown_mask`, by sparse LU factorization."""
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import splu

    unknown_coordinates = np.array(np.nonzero(unknown_mask))
    unknown_indices = np.flatnonzero(unknown_mask)
    neighbor_indices = [
        np.ravel_multi_index(tuple(unknown_coordinates + neighbor_shift[:, None]), plane.shape, mode="clip")
        for neighbor_shift in (*np.eye(plane.ndim, dtype=int), *-np.eye(plane.ndim, dtype=int))
    ]
    n_unknowns, n_neighbors = len(unknown_indices), len(neighbor_indices)
    # L consists of the columns of the Laplacian matrix that correspond to the unknowns.
    row_indices = np.concatenate(neighbor_indices + [unknown_indices] * n_neighbors)
    column_indices = np.tile(np.arange(n_unknowns), 2 * n_neighbors)
    stencil_weights = np.repeat([1.0, -1.0], n_neighbors * n_unknowns)
    L = csc_array((stencil_weights, (row_indices, column_indices)), shape=(plane.size, n_unknowns))
    lu_factorization = splu(
        (L.T @ L).tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    solved_plane = plane.copy()
    solved_plane[unknown_mask] -= lu_factorization.solve(
        L.T @ compute_laplacian(plane.astype(np.float64)).ravel()
    )
    return solved_plane


def _run_chebyshev_iteration(plane: np.ndarray, missing_mask: np.ndarray, n_steps: int) -> np.ndarray:
    """Run `n_steps` Chebyshev steps on Δ²x = 0 in `missing_mask`.

    Unlike conjugate gradients, the method has no global inner products, so an outlier has only a local
    effect.
    """
    max_eigenvalue = (4 * plane.ndim) ** 2
    min_eigenvalue = max_eigenvalue * (2 / n_steps) ** 2
    eigenvalue_center, eigenvalue_radius = (
        (max_eigenvalue + min_eigenvalue) / 2,
        (max_eigenvalue - min_eigenvalue) / 2,
    )
    missing_indicator = missing_mask.astype(np.float32)
    chebyshev_update = (
        compute_laplacian(compute_laplacian(plane)) * missing_indicator * (-1 / eigenvalue_center)
    )
    plane = plane + chebyshev_update
    rho = eigenvalue_radius / eigenvalue_center
    for _ in range(n_steps - 1):
        raise_if_cancelled()
        next_rho = 1 / (2 * eigenvalue_center / eigenvalue_radius - rho)
        chebyshev_update *= next_rho * rho
        chebyshev_update -= (
            compute_laplacian(compute_laplacian(plane))
            * missing_indicator
            * (2 * next_rho / eigenvalue_radius)
        )
        plane += chebyshev_update
        rho = next_rho
    return plane
