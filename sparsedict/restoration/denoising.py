"""Denoising: model the noise, whiten it, run the dictionary and group stages on tiles, and validate."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import limit_blas_threads, parallel_map
from ..models.dictionary import Dictionary
from ..patches.tiling import Tile
from .axes import ChannelAxis, as_channels_last, check_missing_mask
from .decorrelation import find_signal_subspace, transform_channels
from .dictionary_stage import choose_patch_shape, denoise_patches, learn_atoms
from .group_stage import refine_estimate
from .interpolation import fill_local_means
from .limits import check_pass_count
from .noise import estimate_noise_model, make_white_noise_model
from .noise_model import MAX_STABILIZED_VALUE, NoiseModel
from .offsets import add_offset, subtract_offset
from .tile_sizes import make_restoration_tiles, make_row_slices
from .user_dictionary import UserDictionary
from .validation import compute_step_sizes
from .whitening import SpectralWhitener, equalize_levels

_LEARNING_STEPS_WITHOUT_GROUPS = 20
"""The number of dictionary learning steps when `passes` is 0."""
_LEARNING_STEPS_WITH_GROUPS = 12
"""The number of dictionary learning steps when `passes` > 0. The group stage compensates for fewer steps."""
_MIN_RELATIVE_LEVEL = 1e-4
"""The lower limit of a relative noise variance, which bounds the amplification of regions without noise."""


def denoise(
    array: ArrayLike,
    sigma: ArrayLike | NoiseModel | None = None,
    *,
    channel_axis: ChannelAxis = "auto",
    passes: int | None = None,
    missing: ArrayLike | None = None,
    dictionary: ArrayLike | Dictionary | None = None,
    random_state: _checks.RandomState = 0,
    n_threads: int | None = None,
) -> np.ndarray:
    """Remove noise from a signal, an image or a volume.

    Sparse coding of all patches computes an initial estimate, which is then refined by passes of ridge
    regression within groups of similar patches.

    Parameters
    ----------
    array : array with 1 to 3 axes, and optionally one for channels
        The noisy data, of any real dtype. Each channel's offset is removed before any rounding.
    sigma : float, array of shape (n_channels,), or array of the array's shape, optional
        The standard deviation of white Gaussian noise, in the units of `array`: for all values, for each
        channel, or as a map with or without channels. By default the noise is estimated, and may be
        correlated (camera noise), grow with intensity (photon noise) or vary with position. Where noise
        cannot be distinguished from texture, the result approaches the input. With a scalar `sigma`, the last
        of 2 or 4 channels is treated as an alpha channel and returned unchanged if it has no noise.
    channel_axis : "auto", int or None, default "auto"
        "auto" selects the last axis if `array` has 3 or 4 axes and the last has at most 4 entries. None means
        that there is no channel axis. Specify the spectral axis of a cube or the time axis of a series here:
        noise is then measured and removed across that axis too.
    passes : int, optional
        The number of passes over the groups, from 0 to 100; by default 6. 0 returns the initial estimate.
    missing : bool array of the array's shape, with or without channels, optional
        True where there is no data. Masked values are arbitrary and may be NaN. They are ignored, and
        returned unchanged.
    dictionary : Dictionary or array, optional
        Atoms for the initial estimate: at most 524,288 patches of at most 65,536 values, with as many
        spatial axes as `array`. By default they are learned from `array`.
    random_state : int, Generator or None, default 0
        The seed or generator for sampling the training patches.
    n_threads : int, optional
        By default, all cores that the process may use. The result does not depend on `n_threads`.

    Returns
    -------
    ndarray
        The denoised data, with the shape and dtype of `array`. Integers are rounded, and clipped to the range
        of the dtype.

    References
    ----------
    M. Elad and M. Aharon, "Image denoising via sparse and redundant representations over learned
    dictionaries", IEEE Transactions on Image Processing, 2006.

    S. Herbreteau and C. Kervrann, "Linear combinations of patches are unreasonably effective for
    single-image denoising", IEEE Transactions on Image Processing, 2024.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> clean = np.kron(np.eye(4), np.full((16, 16), 100.0))
    >>> noisy = np.random.default_rng(0).normal(clean, 10)
    >>> bool(np.std(sd.denoise(noisy) - clean) < 3)
    True
    """
    passes = check_pass_count(passes)
    array = _checks.check_real_array(array, "array")
    channels_last_array = as_channels_last(array, channel_axis)
    user_dictionary = None if dictionary is None else UserDictionary(dictionary, channels_last_array.shape)
    rng = _checks.check_random_state(random_state)
    n_threads = _checks.check_n_threads(n_threads)
    missing_mask = check_missing_mask(array, missing, channel_axis)
    denoised_array = array.copy()
    with limit_blas_threads():
        if sigma is None:
            noise_model = estimate_noise_model(channels_last_array, missing_mask, n_threads)
        elif isinstance(sigma, NoiseModel):
            noise_model = sigma
        else:
            noise_model = make_white_noise_model(array, sigma, missing_mask, channel_axis)
        if noise_model.channels:
            denoiser = _TileDenoiser(noise_model, passes, user_dictionary, rng, n_threads)
            output_array = as_channels_last(denoised_array, channel_axis)
            for tile in make_restoration_tiles(channels_last_array.shape):
                denoiser.denoise_tile(channels_last_array, missing_mask, tile, output_array)
    return denoised_array


@dataclasses.dataclass(frozen=True)
class _TileDenoiser:
    """The dictionary stage and the group stage, with their noise model and options."""

    noise_model: NoiseModel
    passes: int
    user_dictionary: UserDictionary | None
    rng: np.random.Generator
    n_threads: int

    def denoise_tile(
        self, array: np.ndarray, missing_mask: np.ndarray | None, tile: Tile, output_array: np.ndarray
    ) -> None:
        """Write the denoised core of `tile` to `output_array`. The arrays have channels last."""
        noisy_planes = self._stabilize_channels(array[tile.padded])
        excluded_masks = ~(abs(noisy_planes) < MAX_STABILIZED_VALUE)
        if missing_mask is not None:
            excluded_masks |= np.moveaxis(missing_mask[tile.padded], -1, 0)[list(self.noise_model.channels)]
        if excluded_masks.all():
            return
        levels = self.noise_model.interpolate_levels(tile.padded, array.shape[:-1])
        local_sigmas = np.sqrt(np.maximum(levels, _MIN_RELATIVE_LEVEL))
        _impute_noisy_values(noisy_planes, excluded_masks, local_sigmas, self.rng)
        residuals = self._estimate_residuals(equalize_levels(noisy_planes, local_sigmas))
        grain_fractions = [
            channel_noise.grain_fraction for channel_noise in self.noise_model.channels.values()
        ]
        step_sizes = compute_step_sizes(
            residuals, levels, grain_fractions, self.noise_model.correlation_size, self.n_threads
        )
        residuals *= step_sizes * local_sigmas
        noisy_planes -= residuals
        core_index = (slice(None), *tile.core_in_padded)
        is_changed = ~excluded_masks & (step_sizes > 0)
        self._write_channels(
            noisy_planes[core_index], is_changed[core_index], array[tile.core], output_array[tile.core]
        )

    def _stabilize_channels(self, noisy_tile: np.ndarray) -> np.ndarray:
        """Return the noisy channels of `noisy_tile` as float32 planes with unit noise variance."""
        channels, offsets = self.noise_model.channels, self.noise_model.offsets
        stabilized_planes = np.empty((len(channels), *noisy_tile.shape[:-1]), np.float32)

        def stabilize_rows(row_slice: slice) -> None:
            for plane, (channel_index, channel_noise) in zip(
                stabilized_planes, channels.items(), strict=True
            ):
                stabilized_values = channel_noise.stabilize_variance(
                    subtract_offset(noisy_tile[row_slice, ..., channel_index], offsets[channel_index])
                )
                np.clip(stabilized_values, -MAX_STABILIZED_VALUE, MAX_STABILIZED_VALUE, out=plane[row_slice])

        parallel_map(stabilize_rows, make_row_slices(noisy_tile.shape[:-1]), self.n_threads)
        return stabilized_planes

    def _write_channels(
        self,
        stabilized_planes: np.ndarray,
        is_changed: np.ndarray,
        noisy_tile: np.ndarray,
        output_tile: np.ndarray,
    ) -> None:
        """Convert `stabilized_planes` to the units of `noisy_tile`, and write them where `is_changed`."""

        def write_rows(row_slice: slice) -> None:
            for plane_index, (channel_index, channel_noise) in enumerate(self.noise_model.channels.items()):
                offset = self.noise_model.offsets[channel_index]
                denoised_values = channel_noise.invert_stabilization(
                    stabilized_planes[plane_index, row_slice]
                )
                denoised_values += channel_noise.compute_clipping_error(
                    subtract_offset(noisy_tile[row_slice, ..., channel_index], offset)
                )
                denoised_values = add_offset(denoised_values, offset)
                for duplicate_index in self.noise_model.duplicates[channel_index]:
                    np.copyto(
                        output_tile[row_slice, ..., duplicate_index],
                        denoised_values,
                        where=is_changed[plane_index, row_slice],
                    )

        parallel_map(write_rows, make_row_slices(noisy_tile.shape[:-1]), self.n_threads)

    def _estimate_residuals(self, noisy_planes: np.ndarray) -> np.ndarray:
        """Return the estimated noise in `noisy_planes`, whose noise has unit variance everywhere."""
        rotation = self.noise_model.rotation
        if len(noisy_planes) > _checks.MAX_IMPLIED_CHANNELS and self.user_dictionary is None:
            spatial_axes = tuple(range(1, noisy_planes.ndim))
            channel_means = noisy_planes.mean(axis=spatial_axes, dtype=np.float64, keepdims=True)
            centered_planes = noisy_planes - channel_means.astype(np.float32)
            signal_axes = find_signal_subspace(centered_planes, self.noise_model.correlation_size)
            if len(signal_axes) < len(rotation):
                components = transform_channels(signal_axes, centered_planes)
                if len(components):
                    components -= self._estimate_component_residuals(components, signal_axes)
                return centered_planes - transform_channels(signal_axes.T, components)
        components = transform_channels(rotation, noisy_planes)
        return transform_channels(rotation.T, self._estimate_component_residuals(components, rotation))

    def _estimate_component_residuals(self, components: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """Return the estimated noise in `components`, which are `rotation` times the stabilized channels."""
        whitener = SpectralWhitener(self.noise_model, components.shape[1:], self.n_threads)
        noisy_planes = whitener.whiten_planes(components)
        if self.user_dictionary is None:
            estimate = self._compute_initial_estimate(noisy_planes)
        else:
            sigmas = {
                index: channel_noise.sigma for index, channel_noise in self.noise_model.channels.items()
            }
            estimate = self.user_dictionary.denoise_components(
                noisy_planes, sigmas, rotation / whitener.passband_sigmas[:, None], self.n_threads
            )
        estimate = refine_estimate(noisy_planes, estimate, self.passes, self.n_threads)
        return whitener.color_residuals(noisy_planes - estimate)

    def _compute_initial_estimate(self, noisy_planes: np.ndarray) -> np.ndarray:
        patch_shape = choose_patch_shape(noisy_planes.shape[1:])
        n_steps = _LEARNING_STEPS_WITH_GROUPS if self.passes else _LEARNING_STEPS_WITHOUT_GROUPS
        denoised_planes = np.empty_like(noisy_planes)
        for plane_index, plane in enumerate(noisy_planes):
            D = learn_atoms(plane, patch_shape, n_steps, self.rng, self.n_threads)
            denoised_planes[plane_index] = denoise_patches(plane, patch_shape, D, self.n_threads)
        return denoised_planes


def _impute_noisy_values(
    stabilized_planes: np.ndarray,
    excluded_masks: np.ndarray,
    local_sigmas: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Replace the values in `excluded_masks` by local means plus noise.

    The dictionary and group stages require noise at every sample.
    """
    sigma_planes = np.broadcast_to(local_sigmas, stabilized_planes.shape)
    for plane, excluded_mask, sigma_plane in zip(
        stabilized_planes, excluded_masks, sigma_planes, strict=True
    ):
        if excluded_mask.any():
            noise = sigma_plane[excluded_mask] * rng.standard_normal(excluded_mask.sum(), np.float32)
            plane[excluded_mask] = fill_local_means(plane, excluded_mask)[excluded_mask] + noise
