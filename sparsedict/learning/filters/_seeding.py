"""The selection of windows as initial filters, by greedy k-medoids with a shift-invariant similarity."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # scipy.ndimage is slow to import, and is loaded on first use.

from ..._kernels.convolution.atoms import Triple
from ...convolutional._layout import as_triple
from ._noise import estimate_background_energy
from ._windows import (
    compute_filter_norms,
    compute_shift_cosines,
    compute_strided_energies,
    count_compared_shifts,
    normalize_filters,
    read_strided_windows,
    select_centered_windows,
)

_MAX_CANDIDATES = 128
"""The maximum candidate count, which samples a waveform with 10% of the events several times."""
_MAX_SIMILARITY_PRODUCTS = 1 << 30
"""The multiply-add budget of the similarity matrix, which reduces the candidate count for large filters."""
_CANDIDATES_PER_MEDOID = 4
"""The minimum mean cluster size, since smaller clusters are not statistically significant.

Filters beyond `n_medoids` are initialized from random windows.
"""
_JITTER_NORM = 0.05
"""The norm of the noise that separates windows sampled twice, and makes a zero window normalizable."""
_MIN_DIVISOR = 1e-300
"""Prevents division by zero."""


def select_seed_windows(
    crops: Sequence[np.ndarray],
    window_scales: Sequence[np.ndarray],
    filter_span: Triple,
    n_filters: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `n_filters` centered unit-norm windows of `crops` that represent the most frequent waveforms.

    `window_scales` contains the robust scales of each crop's windows. Candidates have equal weights
    regardless of their norms, so neither outliers nor superpositions of waveforms become medoids.
    """
    crop_energies = [compute_strided_energies(crop, filter_span) for crop in crops]
    products_per_pair = count_compared_shifts(filter_span) * len(crops[0]) * math.prod(filter_span)
    n_candidates = min(math.isqrt(_MAX_SIMILARITY_PRODUCTS // products_per_pair), _MAX_CANDIDATES)
    n_medoids = min(n_filters, n_candidates // _CANDIDATES_PER_MEDOID)
    probabilities = _compute_sampling_probabilities(crop_energies, window_scales)
    window_indices = rng.choice(len(probabilities), n_candidates + n_filters - n_medoids, p=probabilities)
    margins = as_triple(length // 2 for length in filter_span)
    padded_windows = read_strided_windows(crops, crop_energies, window_indices, filter_span, margins)
    windows, _ = select_centered_windows(padded_windows, filter_span)
    windows /= np.maximum(compute_filter_norms(windows), _MIN_DIVISOR)
    medoid_indices = _select_medoids(windows[:n_candidates], window_indices[:n_candidates], n_medoids)
    seed_windows = windows[[*medoid_indices, *range(n_candidates, len(windows))]]
    jitter = _JITTER_NORM * normalize_filters(rng.standard_normal(seed_windows.shape))
    return normalize_filters(seed_windows + jitter)


def _compute_sampling_probabilities(
    crop_energies: Sequence[np.ndarray], window_scales: Sequence[np.ndarray]
) -> np.ndarray:
    """Return probabilities that increase with a window's energy up to that of a typical event.

    The typical energy is the energy-weighted median. Centering can shift a window onto its neighbors, so its
    robust weight is the minimum over these neighbors.
    """
    energies = np.concatenate([window_energies.ravel() for window_energies in crop_energies])
    neighborhood_scales = [scipy.ndimage.minimum_filter(scales, 3).ravel() for scales in window_scales]
    robust_weights = np.concatenate(neighborhood_scales) ** 2
    excess_energies = np.maximum(energies - estimate_background_energy(energies, robust_weights), 0)
    typical_energy = np.quantile(
        excess_energies, 0.5, weights=excess_energies * robust_weights + _MIN_DIVISOR, method="inverted_cdf"
    )
    # Squaring suppresses the numerous windows that contain only noise or the edge of a waveform.
    sampling_weights = (np.minimum(excess_energies, typical_energy) * robust_weights) ** 2 + _MIN_DIVISOR
    return sampling_weights / sampling_weights.sum()


def _select_medoids(candidates: np.ndarray, window_indices: np.ndarray, n_medoids: int) -> list[int]:
    """Return indices of `candidates`, each with the highest similarity to the candidates not yet covered.

    Noise lowers all cosines of a cluster, so coverage is relative to the medoid's nearest neighbor.
    Candidates with equal `window_indices` are not neighbors, since a window that was sampled twice does not
    indicate a recurring waveform.
    """
    squared_cosines = compute_shift_cosines(candidates, candidates) ** 2
    neighbor_squared_cosines = np.where(window_indices[:, None] == window_indices, 0, squared_cosines)
    # Squaring again makes a mixture of two waveforms score less than either waveform.
    similarities = neighbor_squared_cosines**2
    uncovered_fractions, medoid_indices = np.ones(len(candidates)), list[int]()
    for _ in range(n_medoids):
        coverage_gains = uncovered_fractions * (similarities * uncovered_fractions).sum(axis=1)
        coverage_gains[medoid_indices] = -1
        medoid_indices.append(medoid_index := int(coverage_gains.argmax()))
        max_squared_cosine = neighbor_squared_cosines[medoid_index].max() + _MIN_DIVISOR
        uncovered_fractions *= np.maximum(1 - squared_cosines[medoid_index] / max_squared_cosine, 0)
    return medoid_indices
