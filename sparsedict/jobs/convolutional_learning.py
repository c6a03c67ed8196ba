"""Learning convolutional filters from files, with periodic checkpoints."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._files import ProgressCallback
from ..io.series import AXES_OPTION, Series
from ..learning.filters.learning import DEFAULT_MAX_STEPS, learn_filters
from ..learning.filters.progress import FilterProgress
from ..models.filters import Filters
from ..patches.grid import Extent, Grid
from ..storage.filter_checkpoints import load_filter_checkpoint, save_filter_checkpoint
from .checkpointed_learning import PeriodicSaver
from .inputs import Inputs, Source, is_vector
from .precision import get_sample_dtype
from .training_sample import choose_patch_shape, resolve_array_inputs

_DEFAULT_FILTER_COUNTS_BY_NDIM = {1: 16, 2: 32, 3: 32}
_MAX_SAMPLED_FILES = 256
"""The maximum number of sampled files. Each is read once, but only crops are used for training."""
_MAX_SAMPLED_FRAMES = 256
"""The maximum number of frames in all files, which bounds the reading time of long series."""
_logger = logging.getLogger("sparsedict")


class _FrameLocation(NamedTuple):
    source: Source
    series_index: int
    frame_index: int
    band_count: int


class _LazyPlanes:
    """A random subset of the frames of `sources`, as planes that are read on access."""

    def __init__(
        self,
        sources: Sequence[Source],
        required_paths: Sequence[Path],
        filter_shape: tuple[int, ...],
        channels: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._filter_shape = filter_shape
        self._read_source = functools.lru_cache(1)(Source.read_all_series)
        frame_locations = []
        for index in np.sort(rng.permutation(len(sources))[:_MAX_SAMPLED_FILES]):
            source = sources[index]
            try:
                frame_locations += self._sample_frames(
                    source, max(_MAX_SAMPLED_FRAMES // len(sources), 1), rng
                )
            except (ValueError, OSError) as error:
                if source.path in required_paths:
                    raise
                _logger.warning("skipping a file: %s", source.describe_error(error))
        if not frame_locations:
            raise ValueError(
                f"none of the files is readable and large enough for a filter of shape {filter_shape}"
            )
        band_counts = {frame.band_count for frame in frame_locations}
        has_compatible_bands = len(band_counts) == 1 or band_counts == {1, 3}  # Gray is replicated for color.
        self.channels = channels or (max(band_counts) if has_compatible_bands else 1)
        self._planes = [
            (frame, plane_index)
            for frame in frame_locations
            for plane_index in range(frame.band_count if self.channels == 1 else 1)
        ]

    def _sample_frames(
        self, source: Source, max_frame_count: int, rng: np.random.Generator
    ) -> list[_FrameLocation]:
        frame_locations, file_name, ndim = [], str(source.path), len(self._filter_shape)
        for series_index, series in enumerate(self._read_source(source)):
            frame_count = series.count_frames(ndim, file_name)
            # Raises ValueError if a frame is smaller than a filter.
            Grid(series.get_frame(0, ndim).shape, self._filter_shape, name=file_name)
            frame_locations += [
                _FrameLocation(source, series_index, frame_index, len(series.bands))
                for frame_index in range(frame_count)
            ]
        return [
            frame_locations[index]
            for index in np.sort(rng.permutation(len(frame_locations))[:max_frame_count])
        ]

    def __len__(self) -> int:
        return len(self._planes)

    def read_plane(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the samples of plane `index` and their observed mask, or None if none is missing."""
        frame_location, plane_index = self._planes[index]
        series: Series = self._read_source(frame_location.source)[frame_location.series_index]
        frame, file_name = (
            series.get_frame(frame_location.frame_index, len(self._filter_shape)),
            str(frame_location.source.path),
        )
        samples = frame.split_planes(self.channels, file_name)[plane_index][()]
        samples = samples[..., 0] if self.channels == 1 else samples
        missing_mask = series.find_missing(samples, file_name)
        return samples.astype(
            get_sample_dtype(samples.dtype)
        ), None if missing_mask is None else ~missing_mask


class _LazySequence:
    """A sequence of `length` items, each of which is computed on access by `read_item`."""

    def __init__(self, length: int, read_item: Callable[[int], np.ndarray | None]) -> None:
        self._length, self._read_item = length, read_item

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> np.ndarray | None:
        return self._read_item(index)


def learn_filters_from_inputs(
    inputs: Inputs,
    required_paths: Sequence[Path],
    n_filters: int | None,
    patch_size: Extent | None,
    channels: int | None,
    rng: np.random.Generator,
    progress: ProgressCallback | None,
    checkpoint_path: Path,
    *,
    callback: Callable[[FilterProgress], object] | None = None,
    resume: FilterProgress | None = None,
    **options: Any,
) -> Filters:
    """Call `learn_filters` with `options`. An unusable file is skipped unless it is in `required_paths`.

    A checkpoint at `checkpoint_path` takes precedence over `resume`.
    """
    if "observed" in options:
        raise ValueError(
            "observed cannot be used for filters from files; mark missing samples as no-data values"
        )
    for matrix in inputs.matrices:
        if patch_size is None and not is_vector(matrix.array):
            raise ValueError(
                f"{matrix} has shape {matrix.array.shape} and unnamed axes; specify {AXES_OPTION}, such as "
                "YX for an image, TC for a recording or NT for independent signals"
            )
    inputs = resolve_array_inputs(inputs, patch_size, None, 0)
    filter_shape, _ = choose_patch_shape(inputs, patch_size, channels)
    planes = _LazyPlanes(inputs.sources, required_paths, filter_shape, channels, rng)
    read_plane = functools.lru_cache(1)(planes.read_plane)  # The learner reads each mask after its signal.
    signals: Any = _LazySequence(len(planes), lambda index: read_plane(index)[0])
    observed: Any = _LazySequence(len(planes), lambda index: read_plane(index)[1])
    checkpoint_saver = PeriodicSaver()

    def report_step(learner_state: FilterProgress) -> object:
        checkpoint_saver.save_if_due(lambda: save_filter_checkpoint(checkpoint_path, learner_state))
        if progress:
            progress(learner_state.step, options.get("max_steps", DEFAULT_MAX_STEPS))
        return callback(learner_state) if callback else None

    model = learn_filters(
        signals,
        n_filters or _DEFAULT_FILTER_COUNTS_BY_NDIM[len(filter_shape)],
        filter_shape if planes.channels == 1 else (*filter_shape, planes.channels),
        random_state=rng,
        observed=observed,
        callback=report_step,
        resume=load_filter_checkpoint(checkpoint_path) if checkpoint_path.exists() else resume,
        **options,
    )
    # High-pass filters never represent an offset, so float32 suffices whatever the input's dtype.
    filters = model.filters.astype(np.float32) if model.knot_spacing else model.filters
    return dataclasses.replace(model, filters=filters, channel_axis=None if planes.channels == 1 else -1)
