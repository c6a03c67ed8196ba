"""The training signals of `learn_file`: rows of matrices, or patches of series."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..io.image_suffixes import PILLOW_SUFFIXES
from ..io.matrices import Matrix
from ..io.sampling import sample_file_patches
from ..io.series import AXES_OPTION, Series
from ..learning.block_order import BlockOrder, get_default_buffer_size
from ..learning.resampling import check_sample_weight
from ..learning.row_readers import RowReader
from ..learning.settings import check_learning_memory
from ..learning.signal_source import BufferLoader
from ..learning.structure import find_group_starts
from ..models.preprocessing import Preprocessing
from ..patches.grid import Extent
from .input_signals import InputSignals
from .inputs import (
    Inputs,
    check_patch_size,
    infer_axes,
    infer_min_ndim,
    infer_token_layout,
    is_vector,
    warn_if_unlabeled_pages,
)
from .patch_reader import open_patch_reader

MAX_PATCH_VALUES = 1 << 16
"""The maximum value count per patch (256×256 grayscale), which rejects a mistyped `patch_size`."""
_DEFAULT_PATCH_SHAPES_BY_NDIM = {1: (64,), 2: (8, 8), 3: (6, 6, 6)}
_MAX_PATCH_BANDS = 16
"""The band count above which an image is treated as a spectral cube and encoded per pixel."""
_MAX_INSPECTED_FILES = 16
"""The maximum number of headers read to select the default patch shape; files usually share their axes."""
_MAX_RECORDING_CHANNELS = 2
"""The maximum column count at which a matrix may be a mono or stereo recording."""
_MAX_ATOMS_FOR_NARROW_MATRIX = 16
"""The maximum `n_atoms` for a matrix of at most `_MAX_RECORDING_CHANNELS` columns and no `layout`."""
_MIN_SIGNALS_PER_ATOM = 30
"""The minimum number of signals per atom in the default sample, which prevents overfitting."""
_TYPICAL_SAMPLE_SIZE = 200_000
"""The default sample size in signals, before the limits on value count and signals per atom apply."""
_TYPICAL_SAMPLE_VALUES = 1 << 26
"""The value count (256 MiB of float32) that caps `_TYPICAL_SAMPLE_SIZE` for large `n_features`."""
_SAMPLE_COPY_COUNT = 3
"""The number of copies of the sample in memory: one each for sampling, shuffling and centering."""
_EPOCHS_HINT = "; specify --epochs (n_epochs=) to learn from all"
"""The suffix of the log message that reports the sample size, if `n_samples` is None."""
_INCOMPLETE_PATCHES_MESSAGE = "every patch has missing values, but a projection needs complete patches"
_logger = logging.getLogger("sparsedict")


def resolve_array_inputs(
    inputs: Inputs, patch_size: Extent | None, layout: str | None, n_atoms: int
) -> Inputs:
    """Return `inputs`, converted to series if `patch_size` is specified or all arrays are vectors.

    Raise ValueError for an ambiguous array shape.
    """
    stored_arrays = [matrix.array for matrix in inputs.matrices]
    if not stored_arrays or layout is not None:
        return inputs
    if patch_size is None and not all(map(is_vector, stored_arrays)):
        inputs = infer_token_layout(inputs)
        _check_rows_are_signals(inputs.matrices, n_atoms)
        return inputs
    patch_shape = (
        (1,)
        if patch_size is None
        else check_patch_size(patch_size, infer_min_ndim(stored_arrays[0], patch_size))
    )
    # A tuple `patch_size` specifies the leading axes, and single-pixel patches imply a spectral cube.
    has_channels = len(patch_shape) != 2 or max(patch_shape) == 1 or not np.isscalar(patch_size)
    axes = [infer_axes(array, len(patch_shape), has_channels=has_channels) for array in stored_arrays]
    if (
        axes[0].endswith("C")
        and stored_arrays[0].shape[-1] > _checks.MAX_IMPLIED_CHANNELS
        and max(patch_shape) > 1
    ):
        _logger.warning(
            "reading the last axis of %s as channels; if it is not, specify %s", stored_arrays[0], AXES_OPTION
        )
    return inputs.as_series(axes)


def _check_rows_are_signals(matrices: list[Matrix], n_atoms: int) -> None:
    """Raise ValueError if the shape of `matrices` suggests that their rows are not the signals."""
    matrix, row_count = matrices[0], sum(map(len, matrices))
    if matrix.by_token:
        return
    array_shape, n_features = matrix.array.shape, matrix.shape[1]
    rows_option_hint = f"--layout (layout=) rows for {len(matrix)} signals of {n_features} values"
    if len(array_shape) > 2 and row_count < n_features:
        raise ValueError(
            f"{matrix} has shape {array_shape} and unnamed axes. "
            "Specify --patch-size (patch_size=) 1,1 for a cube "
            f"of {array_shape[-1]} bands or 6,6,6 for a volume, {AXES_OPTION} for another order, "
            f"--layout (layout=) tokens for (batch, token, feature), or {rows_option_hint}"
        )
    if row_count < n_features and row_count <= n_atoms:
        raise ValueError(
            f"{matrix} has only {row_count} rows for {n_atoms} atoms, so its signals may be columns; specify "
            f"{rows_option_hint} or columns for {array_shape[-1]} signals of "
            f"{matrix.transpose().shape[1]} values, "
            f"or {AXES_OPTION} CT if its rows are the channels of one recording"
        )
    if (
        len(array_shape) == 2
        and array_shape[1] <= _MAX_RECORDING_CHANNELS
        and n_atoms > _MAX_ATOMS_FOR_NARROW_MATRIX
    ):
        raise ValueError(
            f"{matrix} has only {array_shape[1]} columns for {n_atoms} atoms; "
            f"specify {AXES_OPTION} TC if they are "
            f"the channels of one recording, or {rows_option_hint}"
        )


def choose_patch_shape(
    inputs: Inputs, patch_size: Extent | None, channels: int | None
) -> tuple[tuple[int, ...], int]:
    """Return the patch shape, by default from the axes of `inputs`, and the expected channel count."""
    # Inspect only one Pillow image: reading requires a full decode, and all such files have equal axes.
    image_sources = [source for source in inputs.sources if source.path.suffix.lower() in PILLOW_SUFFIXES]
    lazy_sources = [source for source in inputs.sources if source.path.suffix.lower() not in PILLOW_SUFFIXES]
    series_headers = list(
        itertools.islice(Inputs(lazy_sources, []).iter_readable_series(), _MAX_INSPECTED_FILES)
    )
    series_headers += itertools.islice(Inputs(image_sources, []).iter_readable_series(), 1)
    ndim = min((series.ndim for _, series in series_headers), default=2)
    band_count = channels or max((len(series.bands) for _, series in series_headers), default=1)
    if patch_size is not None:
        patch_shape = check_patch_size(patch_size, ndim)
    elif band_count > _MAX_PATCH_BANDS and ndim > 1:
        patch_shape = (1,) * ndim
    else:
        patch_shape = _get_default_patch_shape([series for _, series in series_headers], ndim)
        if series_headers:
            warn_if_unlabeled_pages(*series_headers[0])
    n_features = math.prod(patch_shape) * band_count
    if n_features > MAX_PATCH_VALUES:
        raise ValueError(
            f"patch_size {'×'.join(map(str, patch_shape))} with {band_count} channel(s) has {n_features:,} "
            f"values per patch, which exceeds the limit of {MAX_PATCH_VALUES:,}; specify a smaller one"
        )
    if n_features == 1:
        raise ValueError(
            "patch_size 1 is for the spectra of a cube, but the input has one channel; if its bands are on "
            f"another axis, name that axis C with {AXES_OPTION}"
        )
    return patch_shape, band_count


def _get_default_patch_shape(all_series: list[Series], ndim: int) -> tuple[int, ...]:
    """Return the default shape for `ndim` axes. A 3-D shape is clipped to the minimum frame shape."""
    if ndim < 3:
        return _DEFAULT_PATCH_SHAPES_BY_NDIM[ndim]
    frame_shapes = [series.get_frame(0, ndim).shape[:-1] for series in all_series]
    return tuple(np.min([_DEFAULT_PATCH_SHAPES_BY_NDIM[ndim], *frame_shapes], axis=0).tolist())


def stream_series_patches(
    inputs: Inputs,
    required_paths: Sequence[Path],
    *,
    patch_size: Extent | None,
    channels: int | None,
    observed: ArrayLike | None,
    allow_centering: bool,
    allow_missing: bool,
    n_threads: int,
) -> InputSignals:
    """Return a reader of the patches at all positions of `inputs`. See `sample_series_patches`."""
    patch_shape, _ = choose_patch_shape(inputs, patch_size, channels)
    is_patch = math.prod(patch_shape) > 1
    reader = open_patch_reader(
        inputs.sources,
        required_paths,
        patch_shape,
        channels,
        center=is_patch and allow_centering,
        allow_missing=allow_missing,
        n_threads=n_threads,
    )
    if observed is not None:
        observed_mask = _checks.check_mask(observed, "observed", (1, reader.signal_matrix_shape[1]))
        if not (allow_missing or observed_mask.all()):
            raise ValueError(_INCOMPLETE_PATCHES_MESSAGE)
        reader = dataclasses.replace(reader, observed=observed_mask)
    return InputSignals(reader, dataclasses.replace(reader.centering, normalize=is_patch))


def sample_series_patches(
    inputs: Inputs,
    required_paths: Sequence[Path],
    n_samples: int | None,
    n_atoms: int,
    rng: np.random.Generator,
    *,
    patch_size: Extent | None,
    channels: int | None,
    observed: ArrayLike | None,
    allow_centering: bool,
    allow_missing: bool,
    n_threads: int,
) -> InputSignals:
    """Sample patches of `inputs`. Unless `allow_missing`, discard patches with no-data values.

    An unusable file is skipped unless it is in `required_paths`. `observed` applies to every patch.
    """
    patch_shape, band_count = choose_patch_shape(inputs, patch_size, channels)
    pixel_count = math.prod(patch_shape)
    # If `band_count` <= 3, the sample size depends on `pixel_count` but not on `band_count`.
    sample_size = _choose_sample_size(n_samples, n_atoms, pixel_count * (band_count if band_count > 3 else 1))
    _check_sample_memory(sample_size, pixel_count * band_count, np.dtype(np.float32), n_atoms)
    sources_by_path = {source.path: source for source in inputs.sources}
    patches = sample_file_patches(
        [source.path for source in inputs.sources],
        lambda path: sources_by_path[path].read_all_series(),
        patch_shape,
        sample_size,
        channels,
        rng,
        n_threads,
        required_paths=required_paths,
        remove_offsets=pixel_count > 1 and allow_centering,
    )
    if observed is not None:
        patches[:, ~_checks.check_mask(observed, "observed", (1, patches.shape[1]))[0]] = np.nan
    is_incomplete, observed_mask = np.isnan(patches.max(axis=1)), None
    if is_incomplete.any():
        if allow_missing:
            observed_mask = ~np.isnan(patches)
        elif is_incomplete.all():
            raise ValueError(_INCOMPLETE_PATCHES_MESSAGE)
        else:
            patches = patches[~is_incomplete]
    _logger.info("sampled %s patches%s", f"{len(patches):,}", _EPOCHS_HINT if n_samples is None else "")
    is_patch = pixel_count > 1
    centering = Preprocessing(patch_shape, patches.shape[1] // pixel_count, is_patch and allow_centering)
    signals = centering.apply(patches, observed=observed_mask).signals
    scale_exponent = 0
    if centering.center and signals.dtype == np.float64:
        # `signals` is centered, so float32 is precise enough. Scaling by a power of two prevents overflow
        # and underflow, and does not affect the patches after normalization.
        scale_exponent = int(np.frexp(max(signals.max(), -signals.min()))[1])
        signals = np.ldexp(signals, -scale_exponent, out=signals).astype(np.float32)
    preprocessing = dataclasses.replace(centering, normalize=is_patch)
    return InputSignals(signals, preprocessing, observed_mask, scale_exponent=scale_exponent)


def sample_matrix_rows(
    reader: RowReader,
    n_samples: int | None,
    n_atoms: int,
    rng: np.random.Generator,
    observed: ArrayLike | None,
    sample_weight: ArrayLike | None,
    group_size: ArrayLike | None,
) -> InputSignals:
    """Return a stratified sample of the rows of `reader`, with their `observed` mask and `sample_weight`.

    With `group_size`, the sample consists of whole groups of rows.
    """
    row_count, n_features = reader.shape
    sample_size = min(_choose_sample_size(n_samples, n_atoms, n_features), row_count)
    _check_sample_memory(sample_size, n_features, reader.dtype, n_atoms)
    loader = BufferLoader.from_reader(reader, observed, group_size)
    weights = None if sample_weight is None else check_sample_weight(sample_weight, row_count)
    if sample_size == row_count:
        row_indices = np.arange(row_count)
    else:
        row_indices = BlockOrder(reader, sample_size, loader.group_boundaries).sample_rows(rng)
    if sample_size < row_count <= get_default_buffer_size(reader, n_atoms):
        # Validating all rows of a small input makes an error independent of `rng`.
        signals = reader.read_rows(np.arange(row_count), loader.observed)[row_indices]
    else:
        signals = reader.read_rows(row_indices, loader.observed)
    hint = _EPOCHS_HINT if n_samples is None and sample_size < row_count else ""
    _logger.info("sampled %s of %s rows%s", f"{len(row_indices):,}", f"{row_count:,}", hint)
    observed_mask = loader.observed
    if observed_mask is not None:
        observed_mask = np.broadcast_to(observed_mask, reader.signal_matrix_shape)[row_indices]
    if not np.isscalar(group_size) and (group_labels := loader.get_group_labels(row_indices)) is not None:
        group_size = np.diff(find_group_starts(group_labels))
    return InputSignals(
        signals, Preprocessing(), observed_mask, None if weights is None else weights[row_indices], group_size
    )


def _choose_sample_size(n_samples: int | None, n_atoms: int, n_features: int) -> int:
    if n_samples is not None:
        return _checks.check_int(n_samples, "n_samples")
    return max(
        min(_TYPICAL_SAMPLE_SIZE, _TYPICAL_SAMPLE_VALUES // n_features), _MIN_SIGNALS_PER_ATOM * n_atoms
    )


def _check_sample_memory(sample_size: int, n_features: int, dtype: np.dtype, n_atoms: int) -> None:
    check_learning_memory(n_atoms, n_features, min(sample_size, n_atoms), dtype)
    _checks.check_available_memory(
        _SAMPLE_COPY_COUNT * sample_size * n_features * dtype.itemsize,
        f"a sample of {sample_size:,} signals of {n_features:,} values, for {n_atoms:,} atoms,",
    )
