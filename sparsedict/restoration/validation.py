"""Reference-free validation of a denoised tile, by a closed form of Stein's unbiased risk estimate (SURE).

Subtracting t times the residual r from n noisy values changes their expected squared error by
t²·‖r‖² − 2t·v·div(r), where v is the variance of the true noise. The minimum is at t = v·div(r)/‖r‖². For a
Wiener filter that assumes unit variance, div(r) = ‖r‖², and for any shrinkage div(r) ≤ n. Therefore
t = v·min(1, n/‖r‖²), which needs no second run of the denoiser.
"""

import math

import numpy as np

from .tile_sizes import filter_rows_in_parallel

_WINDOW_VALUES = 25
"""The minimum number of values, over all channels, in the window in which ‖r‖² is measured."""
_MAX_STANDARD_ERRORS = 5
"""The number of standard errors by which the mean squared residual in a window may exceed 1 by chance."""


def compute_step_sizes(
    residuals: np.ndarray,
    levels: np.ndarray,
    grain_fractions: list[float],
    correlation_size: float,
    n_threads: int,
) -> np.ndarray:
    """Return the fraction of `residuals`, from 0 to 1, that minimizes the estimated risk at each value.

    `residuals` are in units of the local noise, whose relative variance is `levels`. Each plane's
    entry in `grain_fractions` is the part of the variance at level 1 that may belong to the signal.
    `correlation_size` is the number of positions per independent noise sample.
    """
    from scipy.ndimage import uniform_filter

    n_planes, *spatial_shape = residuals.shape
    radius = math.ceil(((_WINDOW_VALUES / n_planes) ** (1 / len(spatial_shape)) - 1) / 2)
    independent_count = n_planes * (2 * radius + 1) ** len(spatial_shape) / correlation_size
    max_energy = 1 + _MAX_STANDARD_ERRORS * math.sqrt(2 / independent_count)

    def compute_step_limits(row_slice: slice) -> np.ndarray:
        energies = uniform_filter(np.square(residuals[:, row_slice]).mean(axis=0), 2 * radius + 1)
        return max_energy / np.maximum(energies, max_energy)

    step_sizes = filter_rows_in_parallel(compute_step_limits, residuals.shape[1:], radius, n_threads)
    grain_variances = np.array(grain_fractions, np.float32).reshape(-1, *[1] * len(spatial_shape))
    noise_fractions = np.maximum(levels - grain_variances, 0) / np.maximum(levels, np.finfo(np.float32).tiny)
    return step_sizes * noise_fractions
