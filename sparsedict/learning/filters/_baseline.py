"""The low-frequency baseline of a crop, and the selection of its knot spacing by penalized likelihood."""

import math
from collections.abc import Sequence

import numpy as np

from ..._checks import FLOAT64
from ...convolutional._layout import ConvolutionLayout
from ...convolutional._low_frequencies import evaluate_spline, fit_baseline_knots, impute_samples
from ._crops import CenteredCrop
from ._windows import compute_strided_energies

_SPACING_RATIO = 4
"""The ratio between successive candidate knot spacings."""
_FINEST_PENALTY_1D = 1.5
"""The penalty of the finest 1-D spline. It is high because low frequencies are often part of a waveform."""
_FINEST_PENALTY_IMAGES = 0.2
"""The penalty of the finest spline with several axes."""
_SPLINE_PENALTY = 0.02
"""The penalty of any spline, which exceeds the gain from fitting noise."""
_ENERGY_FLOOR_FRACTION = 0.01
"""The fraction of the mean energy that is added to each window, so that zero windows do not dominate."""
_SELECTION_SAMPLE_COUNT = 1 << 15
"""The number of samples per channel that suffices to select the spacing. Further crops are skipped."""
_MIN_ENERGY = np.finfo(np.float64).tiny
"""Prevents the logarithm of zero."""


def get_finest_knot_spacing(layout: ConvolutionLayout) -> tuple[int, ...]:
    """Return half the filter length, at least 2, for convolution axes with several taps, and otherwise 0."""
    return tuple(
        max(span // 2, 2) if axis in layout.convolution_axes and span > 1 else 0
        for axis, span in enumerate(layout.filter_shape)
    )


def subtract_baseline(
    crop: CenteredCrop,
    sample_weights: np.ndarray | None,
    knot_spacing: tuple[int, ...] | None,
    layout: ConvolutionLayout,
) -> np.ndarray:
    """Return the uncentered `crop` minus its spline, if `knot_spacing` is set. Missing samples are 0.

    The spline is fitted with `sample_weights`, which are 0 at missing samples.
    """
    if knot_spacing is None:
        detail_samples = crop.samples + crop.offsets
    else:
        spacing = (0, *layout.select_convolution_axes(knot_spacing, 0))
        knots = fit_baseline_knots(crop.samples, sample_weights, spacing, (1, *layout.filter_span), FLOAT64)
        detail_samples = crop.samples - evaluate_spline(knots, spacing, crop.samples.shape)
    return detail_samples if crop.observed_mask is None else detail_samples * crop.observed_mask


def select_knot_spacing(
    crops: Sequence[CenteredCrop], crop_weights: Sequence[np.ndarray | None], layout: ConvolutionLayout
) -> tuple[int, ...] | None:
    """Return the knot spacing, or None for no spline, that minimizes the penalized mean log window energy.

    The mean log energy corresponds to the likelihood of a Gaussian scale mixture, which is dominated neither
    by events nor by outliers. The penalty is proportional to the knot density. For a constant offset, the
    selected spline is therefore too coarse to distort a waveform. A fine spline is selected only for strong
    low frequencies, as in a photograph.
    """
    finest_spacing = get_finest_knot_spacing(layout)
    if not (n_axes := np.count_nonzero(finest_spacing)):
        return None
    finest_penalty = _FINEST_PENALTY_IMAGES if n_axes > 1 else _FINEST_PENALTY_1D
    max_ratio = max(
        n / axis_spacing
        for n, axis_spacing in zip(layout.signal_shape, finest_spacing, strict=True)
        if axis_spacing
    )
    penalties_by_spacing: dict[tuple[int, ...] | None, float] = {None: 0.0}
    for level in range(int(math.log(max_ratio, _SPACING_RATIO)) + 1):
        spacing_ratio = _SPACING_RATIO**level
        spacing = tuple(axis_spacing * spacing_ratio for axis_spacing in finest_spacing)
        penalties_by_spacing[spacing] = _SPLINE_PENALTY + finest_penalty / spacing_ratio**n_axes

    crop_stride = max(sum(crop.samples[0].size for crop in crops) // _SELECTION_SAMPLE_COUNT, 1)
    crops, crop_weights = crops[::crop_stride], crop_weights[::crop_stride]
    # Impute the missing samples once, so that no candidate spacing needs a weighted fit.
    imputation_spacing = (0, *layout.select_convolution_axes(finest_spacing, 0))
    imputed_crops = [
        crop._replace(samples=impute_samples(crop.samples, sample_weights, imputation_spacing, FLOAT64))
        for crop, sample_weights in zip(crops, crop_weights, strict=True)
    ]

    def compute_energies(knot_spacing: tuple[int, ...] | None) -> np.ndarray:
        crop_energies = []
        for crop, sample_weights in zip(imputed_crops, crop_weights, strict=True):
            detail_samples = subtract_baseline(crop, None, knot_spacing, layout)
            weighted_detail = detail_samples if sample_weights is None else detail_samples * sample_weights
            crop_energies.append(compute_strided_energies(weighted_detail, layout.filter_span).ravel())
        return np.concatenate(crop_energies)

    energies_by_spacing = {spacing: compute_energies(spacing) for spacing in penalties_by_spacing}
    energy_floor = _ENERGY_FLOOR_FRACTION * energies_by_spacing[finest_spacing].mean() + _MIN_ENERGY
    return min(
        penalties_by_spacing,
        key=lambda spacing: (
            np.log(energies_by_spacing[spacing] + energy_floor).mean() + penalties_by_spacing[spacing]
        ),
    )
