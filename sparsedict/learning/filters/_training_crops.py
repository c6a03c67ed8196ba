"""The conversion of raw crops to training crops: baseline removal, robust weights and held-out windows."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...convolutional._layout import Activations, as_triple
from ...convolutional._tile_solver import round_to_power_of_two
from ...convolutional._tiling import PositionTile
from ._baseline import get_finest_knot_spacing, select_knot_spacing, subtract_baseline
from ._crops import CenteredCrop, CropSampler, RawCrop
from ._noise import estimate_noise_std
from ._outliers import OutlierThreshold, RobustWeights, compute_robust_weights, estimate_outlier_threshold

_HELD_OUT_PERIOD = 8
"""Crops are split into slabs along x, and one slab in this many is held out."""
_MIN_FILTER_LENGTHS_PER_SLAB = 2
"""The minimum slab width in filter lengths, so that most atoms in a slab overlap no other slab."""


@dataclasses.dataclass(eq=False)
class TrainingCrop:
    """A preprocessed crop and its current codes."""

    samples: np.ndarray
    """A float64 array of shape (n_channels, z, y, x), in units of `CropPreprocessor.scale`."""
    sample_weights: np.ndarray | None
    """The robust weights by which `samples` were multiplied, 0 at missing samples; None if all are 1."""
    window_scales: np.ndarray
    """The robust scale of each half-overlapping window, from its norm before `sample_weights` applied."""
    observed_mask: np.ndarray | None
    tile: PositionTile
    held_out_columns: slice
    """The x coordinates of the held-out samples. An atom is held out if its center is in this slice."""
    activations: Activations = dataclasses.field(default_factory=Activations.make_empty)
    target: np.ndarray = dataclasses.field(init=False)
    """`samples` minus the learner's intercept."""


class CropPreprocessor:
    """The preprocessing of all crops, with parameters that are estimated from the initial `raw_crops`.

    Attributes
    ----------
    knot_spacing : tuple of int, or None
        The knot spacing of the spline that is subtracted.
    scale : float
        The unit of the training crops, a power of two for which their peak is about 1.
    noise_std : float
        The white noise level in units of `scale`.
    initial_crops : list of TrainingCrop
        The preprocessed `raw_crops`.
    """

    def __init__(
        self, sampler: CropSampler, raw_crops: Sequence[RawCrop], highpass: bool | None, robust: bool
    ) -> None:
        self._sampler, self._layout, self._n_slabs = sampler, sampler.layout, 0
        crops = [sampler.center_crop(crop) for crop in raw_crops]
        noise_std = estimate_noise_std([_mark_missing_samples(crop) for crop in crops])

        def estimate_threshold(crop_arrays: Sequence[np.ndarray]) -> OutlierThreshold:
            return (
                estimate_outlier_threshold(crop_arrays, self._layout, noise_std)
                if robust
                else OutlierThreshold()
            )

        # Thresholds are estimated before and after baseline subtraction, so that outliers do not bias the
        # baseline and the baseline does not mask outliers.
        self._centered_threshold = estimate_threshold([crop.samples for crop in crops])
        baseline_weights = [self._compute_baseline_weights(crop) for crop in crops]
        if highpass is None:
            self.knot_spacing = select_knot_spacing(crops, baseline_weights, self._layout)
        else:
            self.knot_spacing = get_finest_knot_spacing(self._layout) if highpass else None
        detail_crops = [
            subtract_baseline(crop, weights, self.knot_spacing, self._layout)
            for crop, weights in zip(crops, baseline_weights, strict=True)
        ]
        # If `select_knot_spacing` returned None, the offsets are negligible.
        is_centered = (
            highpass is None and self.knot_spacing is None and any(get_finest_knot_spacing(self._layout))
        )
        self._detail_threshold = self._centered_threshold if is_centered else estimate_threshold(detail_crops)
        peak_magnitude = max(float(np.abs(detail_samples).max()) for detail_samples in detail_crops)
        self._detail_scale = round_to_power_of_two(
            min(peak_magnitude, self._detail_threshold.max_sample_magnitude)
        )
        self.scale, self.noise_std = sampler.signal_scale * self._detail_scale, noise_std / self._detail_scale
        self.initial_crops = list(map(self._make_training_crop, crops, detail_crops, strict=True))

    def preprocess_crop(self, raw_crop: RawCrop) -> TrainingCrop:
        """Return the training crop for `raw_crop`. Its held-out slab depends on the preceding crops."""
        crop = self._sampler.center_crop(raw_crop)
        weights = self._compute_baseline_weights(crop)
        return self._make_training_crop(
            crop, subtract_baseline(crop, weights, self.knot_spacing, self._layout)
        )

    def _compute_weights(
        self, crop: CenteredCrop, samples: np.ndarray, threshold: OutlierThreshold
    ) -> RobustWeights:
        """Return the robust weights of `samples`, with `sample_weights` of 0 at the missing samples."""
        window_scales, weights = compute_robust_weights(samples, self._layout.filter_span, threshold)
        if crop.observed_mask is not None:
            weights = crop.observed_mask * (1.0 if weights is None else weights)
        return RobustWeights(window_scales, weights)

    def _compute_baseline_weights(self, crop: CenteredCrop) -> np.ndarray | None:
        return self._compute_weights(crop, crop.samples, self._centered_threshold).sample_weights

    def _make_training_crop(self, crop: CenteredCrop, detail_samples: np.ndarray) -> TrainingCrop:
        window_scales, weights = self._compute_weights(crop, detail_samples, self._detail_threshold)
        samples = np.divide(
            detail_samples if weights is None else detail_samples * weights, self._detail_scale, order="C"
        )
        observed_mask = None if crop.observed_mask is None else np.ascontiguousarray(crop.observed_mask)
        tile = PositionTile((0, 0, 0), as_triple(np.subtract(samples.shape[1:], self._layout.halo)))
        return TrainingCrop(
            samples,
            weights,
            window_scales,
            observed_mask,
            tile,
            self._select_held_out_columns(samples.shape[3]),
        )

    def _select_held_out_columns(self, crop_width: int) -> slice:
        """Return the held-out slab of the next crop, which is empty if the crop contains no such slab."""
        n_slabs = min(
            max(crop_width // (_MIN_FILTER_LENGTHS_PER_SLAB * self._layout.filter_span[2]), 1),
            _HELD_OUT_PERIOD,
        )
        slab_index = min((-self._n_slabs - 1) % _HELD_OUT_PERIOD, n_slabs)
        self._n_slabs += n_slabs
        return slice(
            crop_width * slab_index // n_slabs, min(crop_width * (slab_index + 1) // n_slabs, crop_width)
        )


def _mark_missing_samples(crop: CenteredCrop) -> np.ndarray:
    """Return the samples of `crop`, with NaN for missing samples."""
    return crop.samples if crop.observed_mask is None else np.where(crop.observed_mask, crop.samples, np.nan)
