"""A random sample of an array's blocks, for estimating its noise and the correlation of its channels."""

import math
from typing import NamedTuple

import numpy as np

from ..patches.grid import Grid, extract_patches_at
from .offsets import select_offset, subtract_offset
from .spectrum import SIGNIFICANCE

_BLOCK_SHAPES = {1: (128,), 2: (8, 8), 3: (4, 4, 4)}
"""The shape of a block, keyed by the number of spatial axes."""
_MAX_BLOCKS = 8000
"""The maximum number of sampled blocks, which makes the estimation cost independent of the array size."""
_MAX_TOTAL_BLOCKS = 120_000
"""The maximum number of sampled blocks over all channels, which bounds the memory for many channels."""
_N_SUMMARY_BLOCKS = 500
"""The number of blocks from which quantiles are estimated, and the minimum block count per channel."""
_MIN_DISTINCT_VALUES = 4
"""The minimum number of distinct values for estimating the quartiles."""
_OUTLIER_IQR_THRESHOLD = 30
"""The outlier threshold, in interquartile ranges from the median. It excludes hot pixels and sentinels."""
_CONTRAST_QUANTILES = (0.1, 0.5, 0.9)
"""The lower, center and upper quantiles. The contrast is the upper quantile minus the lower quantile."""
_MIN_RETAINED_FRACTION = 0.1
"""The minimum fraction of the blocks that is representative of a channel after other blocks are excluded."""
_MIN_OBSERVED_FRACTION = 0.25
"""The minimum fraction of observed values in a block whose missing values are imputed."""
_N_DIFFUSION_STEPS = 8
"""The number of Jacobi iterations of the imputation, which propagate values across the side of a block."""
_MAX_EXCESS_TIE_FRACTION = 0.08
"""The fraction of equal adjacent values, in excess of ties due to quantization, that indicates padding."""
_MAX_WHITE_VARIANCE_RATIO = 1.5
"""The maximum ratio of a block's variance to half its mean squared difference. White noise gives 1."""


class ChannelSummary(NamedTuple):
    """The location, scale and resolution of one channel's values, relative to the channel's offset."""

    center: float
    contrast: float  # positive
    quantization_step: float  # the minimum difference between values, relative to `contrast`


class ChannelBlocks(NamedTuple):
    """One channel's sampled blocks, and masks of the blocks in which noise can be measured."""

    summary: ChannelSummary
    normalized_blocks: np.ndarray  # float32 rows of (value − center)/contrast, with NaN for missing values
    is_unpadded: np.ndarray  # whether a block is complete and has no constant region
    is_unclipped: np.ndarray  # whether a block is unpadded and not saturated
    padding_value: float  # the value of a ragged mask, relative to the channel's offset, or NaN


class BlockSample:
    """Blocks at fixed random positions of `array`, whose last axis is the channel axis.

    `offsets[channel_index]` is subtracted from the extracted blocks. `independent_fraction` is the effective
    sample size per block, which is below 1 because blocks overlap.
    """

    def __init__(self, array: np.ndarray, missing_mask: np.ndarray | None) -> None:
        self.spatial_shape, self.n_channels = array.shape[:-1], array.shape[-1]
        self.block_shape = tuple(map(min, _BLOCK_SHAPES[array.ndim - 1], self.spatial_shape, strict=True))
        self._array = array
        self._missing_mask = missing_mask
        grid = Grid(array.shape, self.block_shape)
        n_blocks = min(_MAX_BLOCKS, max(_MAX_TOTAL_BLOCKS // self.n_channels, _N_SUMMARY_BLOCKS), len(grid))
        block_indices = np.random.default_rng(0).choice(len(grid), n_blocks, replace=False)
        self.corners = np.column_stack(np.unravel_index(block_indices, grid.counts))
        coverage = n_blocks * math.prod(self.block_shape) / math.prod(self.spatial_shape)
        self.independent_fraction = 1 / (1 + coverage)
        corner_index = tuple(self.corners.T)
        corner_values = array[corner_index]
        is_observed = (
            np.ones_like(corner_values, bool) if missing_mask is None else ~missing_mask[corner_index]
        )
        self.offsets = [
            select_offset(corner_values[is_observed[:, channel], channel])
            for channel in range(self.n_channels)
        ]

    def extract_blocks(self, channel_index: int, max_blocks: int = _MAX_BLOCKS) -> np.ndarray:
        """Return the blocks of `channel_index` as float64 rows, with NaN for missing values and outliers."""
        block_corners = self.corners[:max_blocks]
        channel_blocks = extract_patches_at(self._array[..., channel_index], self.block_shape, block_corners)
        channel_blocks = subtract_offset(channel_blocks, self.offsets[channel_index])
        channel_blocks = channel_blocks.astype(np.float64, copy=False)
        if self._missing_mask is not None:
            channel_blocks[
                extract_patches_at(self._missing_mask[..., channel_index], self.block_shape, block_corners)
            ] = np.nan
        # The quartiles use `distinct_values`, so a no-data sentinel is classified as an outlier even if it is
        # the majority of the values.
        quartile_blocks = channel_blocks[:_N_SUMMARY_BLOCKS]
        distinct_values = np.unique(quartile_blocks[np.isfinite(quartile_blocks)])
        if (n_distinct := len(distinct_values)) >= _MIN_DISTINCT_VALUES:
            lower_quartile, median, upper_quartile = distinct_values[np.arange(1, 4) * (n_distinct - 1) // 4]
            with np.errstate(over="ignore"):
                max_deviation = _OUTLIER_IQR_THRESHOLD * (upper_quartile - lower_quartile)
                is_outlier = (channel_blocks < median - max_deviation) | (
                    channel_blocks > median + max_deviation
                )
            channel_blocks[is_outlier] = np.nan
        return channel_blocks

    def estimate_center(self, channel_index: int) -> float:
        """Return a median of `channel_index` that ignores constant blocks, unless all blocks are constant."""
        for max_blocks in (_N_SUMMARY_BLOCKS, _MAX_BLOCKS):
            channel_blocks = self.extract_blocks(channel_index, max_blocks)
            if summary := _summarize_blocks(channel_blocks):
                return summary.center
        observed_values = channel_blocks[~np.isnan(channel_blocks)]
        return float(np.quantile(observed_values, 0.5, method="lower")) if observed_values.size else 0.0

    def normalize_channel(self, channel_index: int) -> ChannelBlocks | None:
        """Return the normalized blocks of `channel_index`, or None if it is constant or synthetic graphics.

        Graphics and text have constant or saturated regions in all of their blocks.
        """
        channel_blocks = self.extract_blocks(channel_index)
        padding_value = _find_padding_value(channel_blocks[:_N_SUMMARY_BLOCKS])
        padded_pixels = self._array[tuple(self.corners[channel_blocks[:, 0] == padding_value].T)]
        if (padded_pixels[1:] != padded_pixels[:-1]).any(axis=1).sum() > len(padded_pixels) / 2:
            padding_value = math.nan  # A mask overwrites all channels, whereas clipping affects one channel.
        channel_blocks[channel_blocks == padding_value] = np.nan
        if (summary := _summarize_blocks(channel_blocks)) is None:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            channel_blocks -= summary.center
            channel_blocks /= summary.contrast
            blocks = channel_blocks.astype(np.float32)
            differences = np.diff(blocks, axis=1)
            rms_differences = np.sqrt(np.einsum("ij,ij->i", differences, differences) / differences.shape[1])
        if np.mean(np.isfinite(rms_differences)) < _MIN_RETAINED_FRACTION:
            blocks = _impute_missing_values(blocks, self.block_shape)
            rms_differences = np.sqrt(2) * blocks.std(axis=1)
        is_nonconstant = (rms_differences > 0) & np.isfinite(rms_differences)
        # Rounding makes two noisy values equal with a probability below quantization_step/rms_difference.
        excess_tie_fractions = (differences == 0).mean(axis=1, dtype=np.float32) - _MAX_EXCESS_TIE_FRACTION
        is_unpadded = is_nonconstant & (excess_tie_fractions * rms_differences < summary.quantization_step)
        # Low photon counts also have mostly equal values, but are uncorrelated, unlike synthetic graphics.
        tied_indices = np.flatnonzero(is_unpadded & (excess_tie_fractions > 0.5))
        is_unpadded[tied_indices] = (
            2 * blocks[tied_indices].var(axis=1)
            < _MAX_WHITE_VARIANCE_RATIO * rms_differences[tied_indices] ** 2
        )
        if not is_unpadded.any():
            return None
        is_extreme = (blocks == np.nanmin(blocks)) | (blocks == np.nanmax(blocks))
        is_unclipped = is_unpadded & (is_extreme.sum(axis=1, dtype=np.uint8) <= 1)
        min_block_count = _MIN_RETAINED_FRACTION * is_nonconstant.sum()
        if is_unclipped.sum() < min_block_count <= is_unpadded.sum() - is_unclipped.sum():
            is_unclipped = is_unpadded  # The noise itself reaches the extremes, as in low photon counts.
        if not is_unclipped.any():
            return None
        return ChannelBlocks(summary, blocks, is_unpadded, is_unclipped, padding_value)


def _find_padding_value(blocks: np.ndarray) -> float:
    """Return the value with which a ragged mask has overwritten parts of most `blocks`, or NaN.

    The candidate is the value that most often equals its neighbor. It is padding if the data are
    discontinuous at its boundary. The background of text, saturation and zero counts are approached
    gradually, so they are signal.
    """
    left_values, right_values = blocks[:, :-1], blocks[:, 1:]
    tied_values, tie_counts = np.unique(left_values[left_values == right_values], return_counts=True)
    if len(tied_values) == 0:
        return math.nan
    candidate_value = float(tied_values[tie_counts.argmax()])
    is_candidate = blocks == candidate_value
    has_candidate, has_data = is_candidate.any(axis=1), ~is_candidate.all(axis=1)
    if 2 * np.count_nonzero(has_candidate & has_data) <= has_data.sum():
        return math.nan
    with np.errstate(over="ignore", invalid="ignore"):
        differences = abs(right_values - left_values)
    is_observed = np.isfinite(differences)
    boundary_differences = differences[is_observed & (is_candidate[:, :-1] != is_candidate[:, 1:])]
    interior_differences = differences[is_observed & ~(is_candidate[:, :-1] | is_candidate[:, 1:])]
    if min(len(boundary_differences), len(interior_differences)) < len(blocks):
        return math.nan
    is_discontinuous = np.median(boundary_differences) / SIGNIFICANCE > np.median(interior_differences) > 0
    return candidate_value if is_discontinuous else math.nan


def _summarize_blocks(blocks: np.ndarray) -> ChannelSummary | None:
    """Return the summary of the non-constant `blocks`, or None if all blocks are constant or missing."""
    for candidate_blocks in (blocks[:_N_SUMMARY_BLOCKS], blocks):
        is_nonconstant = np.fmax.reduce(candidate_blocks, axis=1) > np.fmin.reduce(candidate_blocks, axis=1)
        if is_nonconstant.mean() > _MIN_RETAINED_FRACTION:
            break
    summary_blocks = candidate_blocks[is_nonconstant][:_N_SUMMARY_BLOCKS]
    sorted_values = np.sort(summary_blocks[~np.isnan(summary_blocks)])
    if len(sorted_values) == 0:
        return None
    lower_value, center, upper_value = sorted_values[
        np.multiply(_CONTRAST_QUANTILES, len(sorted_values)).astype(int)
    ]
    with np.errstate(over="ignore", invalid="ignore"):
        contrast = upper_value - lower_value or sorted_values[-1] - sorted_values[0]
        value_gaps = np.diff(sorted_values)
        return ChannelSummary(
            float(center), float(contrast), float(value_gaps[value_gaps > 0].min() / contrast)
        )


def _impute_missing_values(blocks: np.ndarray, block_shape: tuple[int, ...]) -> np.ndarray:
    """Fill each NaN in `blocks` by diffusion within its block, if enough values of the block are observed.

    A smooth fill cannot make texture resemble white noise. Because the fill contains almost no noise, each
    block's deviations from its mean are scaled up to restore the noise energy.
    """
    from scipy.ndimage import uniform_filter

    is_observed = np.isfinite(blocks)
    observed_fractions = is_observed.mean(axis=1, keepdims=True, dtype=np.float32)
    observed_fractions[observed_fractions < _MIN_OBSERVED_FRACTION] = np.nan
    block_means = np.where(is_observed, blocks, 0).mean(axis=1, keepdims=True) / observed_fractions
    deviations = np.where(is_observed, blocks - block_means, 0)
    for _ in range(_N_DIFFUSION_STEPS):
        local_means = uniform_filter(deviations.reshape(-1, *block_shape), (1, *[3] * len(block_shape)))
        np.copyto(deviations, local_means.reshape(blocks.shape), where=~is_observed)
    return block_means + deviations / np.sqrt(observed_fractions)
