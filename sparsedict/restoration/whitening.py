"""Transforms that make noise uniform and white, as the dictionary and group stages assume."""

import numpy as np

from .noise_model import NoiseModel
from .spectrum import compute_squared_frequencies

_MIN_RELATIVE_ENERGY = 0.05
"""The lowest energy, relative to the peak of a spectrum, that is whitened. It limits the sharpening."""
_MIN_COMPONENT_ENERGY = 1e-3
"""The minimum noise energy of a component, relative to the channels' noise. It bounds the whitening gain."""
_BACKGROUND_WIDTHS = {1: 255, 2: 17, 3: 7}
"""The width of the box filter that computes the background, keyed by the number of spatial axes."""


def equalize_levels(planes: np.ndarray, local_sigmas: np.ndarray) -> np.ndarray:
    """Divide the detail of `planes` by `local_sigmas`.

    The smooth background is not divided, because that would add the structure of `local_sigmas` to `planes`.
    """
    from scipy.ndimage import uniform_filter

    if (local_sigmas == 1).all():
        return planes
    filter_shape = (1, *[_BACKGROUND_WIDTHS[planes.ndim - 1]] * (planes.ndim - 1))
    background = uniform_filter(uniform_filter(planes, filter_shape), filter_shape)
    return background + (planes - background) / local_sigmas


class SpectralWhitener:
    """The filter that whitens the noise of `noise_model` in planes of `spatial_shape`, and its inverse."""

    def __init__(self, noise_model: NoiseModel, spatial_shape: tuple[int, ...], n_threads: int) -> None:
        spectra = np.maximum(noise_model.spectra, _MIN_COMPONENT_ENERGY)
        peak_energies = spectra.max(axis=1, keepdims=True)
        self.passband_sigmas = np.sqrt(peak_energies[:, 0])
        self._n_threads = n_threads
        self._is_white = bool((spectra == peak_energies).all())
        if self._is_white:
            self._amplitudes = self.passband_sigmas.astype(np.float32).reshape(-1, *[1] * len(spatial_shape))
            return
        squared_frequencies = compute_squared_frequencies(spatial_shape)
        log_amplitudes = [
            np.interp(squared_frequencies, noise_model.squared_frequencies, np.log(spectrum) / 2)
            for spectrum in np.maximum(spectra, _MIN_RELATIVE_ENERGY * peak_energies)
        ]
        self._amplitudes = np.exp(np.array(log_amplitudes, np.float32))

    def whiten_planes(self, planes: np.ndarray) -> np.ndarray:
        """Return `planes`, filtered so that their noise is white with unit variance."""
        return self._filter_planes(planes, 1 / self._amplitudes)

    def color_residuals(self, residuals: np.ndarray) -> np.ndarray:
        """Invert `whiten_planes` on `residuals`."""
        return self._filter_planes(residuals, self._amplitudes)

    def _filter_planes(self, planes: np.ndarray, frequency_response: np.ndarray) -> np.ndarray:
        from scipy.fft import dctn, idctn

        if self._is_white:
            return planes * frequency_response
        spatial_axes = tuple(range(1, planes.ndim))
        coefficients = dctn(planes, axes=spatial_axes, workers=self._n_threads) * frequency_response
        return idctn(coefficients, axes=spatial_axes, overwrite_x=True, workers=self._n_threads)
