"""The energies of blocks in frequency bands, and their cross-fitted averages over the flattest blocks.

The DCT coefficients of even and of odd parity are independent for any stationary Gaussian noise. Blocks are
ranked by their energy in one parity and measured in the other, so selecting flat blocks causes no bias.
"""

import functools
from typing import NamedTuple

import numpy as np

N_BANDS = 6
"""The number of frequency bands. Band 0 is dominated by gradients, so noise is not measured there."""
MIDDLE_BAND = 2
"""The index of the band in which correlated noise is strongest relative to the signal."""
ENERGY_EPSILON = 1e-20
"""The constant added to an energy, in units of the squared contrast, to prevent division by zero."""
SIGNIFICANCE = 2.5
"""The number of standard errors by which a difference must exceed zero to be significant."""

_BAND_STARTS = (0, 0.05, 0.11, 0.22, 0.37, 0.6)
"""The start of each band, as a fraction of a block's DCT coefficients in order of frequency."""
_N_WEIGHTING_BLOCKS = 500
"""The number of blocks whose median spectrum weights the bands in the ranking."""


def make_dct_basis(block_shape: tuple[int, ...]) -> np.ndarray:
    """Return the orthonormal DCT basis without its constant vector, as rows in order of frequency."""
    import scipy.fft

    axis_dct_bases = [scipy.fft.dct(np.eye(side_length), axis=0, norm="ortho") for side_length in block_shape]
    frequency_order = np.argsort(compute_squared_frequencies(block_shape), axis=None, kind="stable")
    return functools.reduce(np.kron, axis_dct_bases)[frequency_order[1:]]


def compute_squared_frequencies(shape: tuple[int, ...]) -> np.ndarray:
    """Return the squared radial frequency of each DCT coefficient, in units of the Nyquist frequency."""
    return functools.reduce(np.add.outer, [(np.arange(length) / length) ** 2 for length in shape])


def shrink_estimate(estimate: np.ndarray, margin: np.ndarray | float) -> np.ndarray:
    """Apply the non-negative garrote, which is 0 for |estimate| ≤ `margin` and asymptotically `estimate`."""
    return estimate * np.maximum(1 - np.square(margin / (abs(estimate) + ENERGY_EPSILON)), 0)


class FrequencyBands(NamedTuple):
    """The partition of a block's DCT coefficients into `N_BANDS` bands and two parities."""

    basis: np.ndarray  # (n_coefficients, n_values)
    membership: np.ndarray  # (n_coefficients, 2·N_BANDS): 1 where a coefficient is in a parity and a band
    sizes: np.ndarray  # the number of independent coefficients in each band
    squared_frequencies: np.ndarray  # the mean squared frequency of each band

    def transform_blocks(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and the DCT coefficients of `blocks`."""
        block_means = blocks @ np.full(blocks.shape[1], 1 / blocks.shape[1], np.float32)
        return block_means, (blocks - block_means[:, None]) @ self.basis.T

    def compute_energies(self, coefficients: np.ndarray) -> np.ndarray:
        """Return each parity's contribution to each band's mean square, as (n_blocks, 2, N_BANDS)."""
        band_energies = np.square(coefficients) @ self.membership
        return band_energies.reshape(-1, 2, N_BANDS) / self.membership.sum(axis=0).reshape(2, -1).sum(axis=0)

    def compute_variance(self, spectrum: np.ndarray) -> float:
        """Return the variance of noise whose mean squared coefficient in each band is `spectrum`."""
        return float(np.average(spectrum, weights=self.sizes))


@functools.cache
def make_frequency_bands(block_shape: tuple[int, ...]) -> FrequencyBands:
    """Return the frequency bands of blocks of `block_shape`."""
    basis = make_dct_basis(block_shape)
    n_coefficients = len(basis)
    is_odd = np.einsum("ij,ij->i", basis, basis[:, ::-1]) < 0
    independent_fraction = 1.0
    if len(block_shape) == 1:
        # A sine window prevents the leakage of a signal's strong low frequencies into the higher bands.
        window = np.sin(np.pi * (np.arange(block_shape[0]) + 0.5) / block_shape[0])
        basis = basis * window
        basis /= np.linalg.norm(basis - basis.mean(axis=1, keepdims=True), axis=1, keepdims=True)
        independent_fraction = np.mean(window**2) ** 2 / np.mean(window**4)
    # Each band has at least one coefficient, even in a small block.
    band_starts = np.maximum(np.rint(np.multiply(_BAND_STARTS, n_coefficients)), np.arange(N_BANDS))
    band_indices = np.searchsorted(band_starts, np.arange(n_coefficients), side="right") - 1
    coefficient_counts = np.bincount(band_indices)
    squared_frequencies = np.sort(compute_squared_frequencies(block_shape), axis=None)[1:]
    return FrequencyBands(
        basis.astype(np.float32),
        np.eye(2 * N_BANDS, dtype=np.float32)[N_BANDS * is_odd + band_indices],
        independent_fraction * coefficient_counts,
        np.bincount(band_indices, squared_frequencies) / coefficient_counts,
    )


class RankedBlocks:
    """Blocks with `energies` from `FrequencyBands.compute_energies`, in order of increasing energy.

    Blocks with equal `group_labels` are ranked and averaged separately. `independent_fraction` is the
    effective sample size per block.
    """

    def __init__(
        self,
        energies: np.ndarray,
        bands: FrequencyBands,
        independent_fraction: float,
        group_labels: np.ndarray | None = None,
        n_groups: int = 1,
    ) -> None:
        self.bands = bands
        labels = (
            np.zeros(len(energies), np.uint16) if group_labels is None else group_labels.astype(np.uint16)
        )
        self.group_sizes = np.bincount(labels, minlength=n_groups)
        self.independent_counts = np.maximum(independent_fraction * self.group_sizes, 1)
        self._group_starts = np.cumsum(self.group_sizes) - self.group_sizes
        median_spectrum = np.median(energies[:_N_WEIGHTING_BLOCKS].sum(axis=1), axis=0)
        band_weights = (np.sqrt(bands.sizes) / (median_spectrum + ENERGY_EPSILON)).astype(np.float32)
        self._cumulative_energies = np.zeros((len(energies) + 1, N_BANDS))
        for parity in range(2):
            block_order = np.argsort(energies[:, parity] @ band_weights)
            block_order = block_order[np.argsort(labels[block_order], kind="stable")]
            self._cumulative_energies[1:] += energies[:, 1 - parity].take(block_order, axis=0)
        np.cumsum(self._cumulative_energies, axis=0, out=self._cumulative_energies)

    def average_spectra(self, start_quantile: float, stop_quantile: float) -> np.ndarray:
        """Return each group's mean spectrum between two quantiles of rank, with shape (n_groups, N_BANDS)."""
        starts = self._group_starts + np.floor(start_quantile * self.group_sizes).astype(int)
        stops = self._group_starts + np.ceil(min(stop_quantile, 1) * self.group_sizes).astype(int)
        energy_sums = self._cumulative_energies[stops] - self._cumulative_energies[starts]
        return np.maximum(energy_sums / np.maximum(stops - starts, 1)[:, None], ENERGY_EPSILON)

    def compute_relative_errors(self, block_fraction: float) -> np.ndarray:
        """Return the relative standard errors of `average_spectra` over `block_fraction` of the blocks."""
        return np.sqrt(2 / np.outer(block_fraction * self.independent_counts, self.bands.sizes))
