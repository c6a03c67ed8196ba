"""Sampling patches from files and directories, in bounded memory."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .. import _checks
from .._arrays import is_wide_integer, subtract_before_rounding
from .._files import StrPath, check_input_paths, format_error
from .._parallel import parallel_map
from ..patches.casting import check_exact_in_float64
from ..patches.grid import Extent, Grid, check_extent, draw_corners, extract_patches_at
from .listing import find_series_files
from .reading import read_series
from .series import Frame, Series

_MAX_SAMPLED_FILES = 2000
"""The maximum number of files per sample. More files increase the read time, but not sample diversity."""
_MAX_READER_THREADS = 4
"""Each thread keeps one decoded file in memory, so the thread count bounds memory use."""
_MIN_SLAB_COUNT = 8
"""The minimum number of slabs read from a lazy series, so that the sample covers several regions."""
_MAX_SLAB_COUNT = 256
"""The maximum number of slabs read from a lazy series, which limits the number of seeks."""
TARGET_SLAB_VALUES = 1 << 21
"""The target number of values per slab, which amortizes a seek."""
_MAX_VALUES_READ = 1 << 28
"""The target number of values read from one series, which bounds the sampling time."""
MAX_MISSING_FRACTION = 0.5
"""The maximum fraction of no-data values in a training patch. A patch with more is discarded."""
_MIN_OBSERVED_FRACTION = 0.05
"""The lower bound on `observed_fraction`, which limits the oversampling factor of a slab to 20."""
_logger = logging.getLogger("sparsedict")


def sample_patches(
    sources: StrPath | Iterable[StrPath],
    size: Extent,
    n_patches: int,
    *,
    channels: int | None = None,
    random_state: _checks.RandomState = None,
    n_threads: int | None = None,
) -> np.ndarray:
    """Sample random patches from files and directories of images, volumes or audio.

    Each file contributes the same number of patches, and at most 2,000 files are sampled. A file in a
    directory that is unreadable or smaller than a patch is logged and skipped. No patch contains a no-data
    value.

    Parameters
    ----------
    sources : path or paths
        Files, and directories to search recursively.
    size : int or tuple of int
        The side of a square patch, or a length for each axis.
    n_patches : int
        The maximum number of patches.
    channels : int, optional
        By default the channel count of the files: 3 for a mix of gray and RGB, and 1 for any other mix. With
        1, each channel is sampled separately. With 3, a gray image is repeated in each channel.
    random_state : int or Generator, optional
        Seeds the selection of files and positions.
    n_threads : int, optional
        Files read concurrently, at most four. By default the number of cores.

    Returns
    -------
    ndarray of shape (n, n_features)
        Unscaled patches, flattened in C order with channels last. They are float32, or
        float64 if a file has float64 values or integers of more than 16 bits. An integer above 2**53, which
        float64 would round, raises ValueError.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.write_pages("photos/a.png", [sd.Page(np.zeros((32, 32, 3), np.uint8))])
    >>> sd.sample_patches("photos", 8, 100, random_state=0).shape
    (100, 192)
    """
    patches = sample_file_patches(
        [file.path for file in find_series_files(sources)],
        read_series,
        check_extent(size, "size"),
        _checks.check_int(n_patches, "n_patches"),
        None if channels is None else _checks.check_int(channels, "channels"),
        _checks.check_random_state(random_state),
        _checks.check_n_threads(n_threads),
        required_paths=check_input_paths(sources),
    )
    is_incomplete = np.isnan(patches.max(axis=1))
    return patches[~is_incomplete] if is_incomplete.any() else patches


def sample_file_patches(
    paths: Sequence[Path],
    read_file: Callable[[Path], list[Series]],
    patch_shape: tuple[int, ...],
    n_patches: int,
    channels: int | None,
    rng: np.random.Generator,
    n_threads: int,
    *,
    required_paths: Sequence[Path],
    remove_offsets: bool = False,
) -> np.ndarray:
    """Sample like `sample_patches`, but retain partly missing patches, with NaN for no-data values.

    An error in a file that is listed in `required_paths` is raised instead of logged. With `remove_offsets`,
    which is for callers that center the patches, the first observed sample of each 64-bit integer patch is
    subtracted from the patch before the conversion to float64.
    """
    file_indices = rng.permutation(len(paths))[: min(_MAX_SAMPLED_FILES, n_patches)]
    patches_per_file = -(-n_patches // len(file_indices))
    sampled_paths, file_rngs = [paths[index] for index in file_indices], rng.spawn(len(file_indices))

    def sample_file(file_index: int) -> list[np.ndarray]:
        path, file_rng = sampled_paths[file_index], file_rngs[file_index]
        patch_blocks = _sample_series(
            read_file(path), patch_shape, patches_per_file, channels, file_rng, str(path), remove_offsets
        )
        return list(filter(len, patch_blocks))

    patch_blocks = map_usable_files(sample_file, sampled_paths, required_paths, patch_shape, n_threads)
    # Patches keep the stored dtype until after the shuffle, which is faster for narrow types.
    patches = np.concatenate(_unify_channel_counts(patch_blocks, math.prod(patch_shape)))
    patches = patches[rng.permutation(len(patches))[:n_patches]]
    return patches.astype(np.result_type(patches.dtype, np.float32), copy=False)


def map_usable_files[Item](
    read_items: Callable[[int], list[Item]],
    paths: Sequence[Path],
    required_paths: Sequence[Path],
    patch_shape: tuple[int, ...],
    n_threads: int,
) -> list[Item]:
    """Return the concatenation of ``read_items(index)`` for each index of `paths`.

    An error in a file is logged, unless the file is in `required_paths`. Raise ValueError, which names
    `patch_shape`, if no file has an item.
    """
    required_path_set = set(required_paths)

    def read_or_skip_file(file_index: int) -> list[Item]:
        try:
            return read_items(file_index)
        except (ValueError, OSError) as error:
            if paths[file_index] in required_path_set:
                raise
            _logger.warning("skipping a file: %s", format_error(error))
            return []

    items_by_file = parallel_map(read_or_skip_file, range(len(paths)), min(n_threads, _MAX_READER_THREADS))
    if not any(items_by_file):
        raise ValueError(f"none of the files contains a patch of size {'×'.join(map(str, patch_shape))}")
    return [item for file_items in items_by_file for item in file_items]


def choose_channel_count(channel_counts: set[int], n_pixels: int) -> int:
    """Return the common value of `channel_counts`, or else 3 for gray and RGB, and 1 for any other mix."""
    if len(channel_counts) == 1 or channel_counts == {1, 3}:
        return max(channel_counts)
    if n_pixels == 1:
        raise ValueError(
            f"the files have different numbers of bands: {sorted(channel_counts)}; specify files with one "
            "band count"
        )
    return 1


def _sample_series(
    all_series: list[Series],
    patch_shape: tuple[int, ...],
    n_patches: int,
    n_channels: int | None,
    rng: np.random.Generator,
    series_name: str,
    remove_offsets: bool,
) -> Iterator[np.ndarray]:
    """Yield about `n_patches` patches of one file, in one block per slab."""
    slabs = [
        (series, plane, row_slice)
        for series in map(Series.load_if_small, all_series)
        for plane, row_slice in _select_slabs(series, patch_shape, n_channels, rng, series_name)
    ]
    patches_per_slab = -(-n_patches // len(slabs))
    for series, plane, row_slice in slabs:
        samples = plane[(row_slice,)]
        missing_mask, grid = (
            series.find_missing(samples, series_name),
            Grid(samples.shape, patch_shape, name=series_name),
        )
        if missing_mask is not None and missing_mask.all():
            continue
        observed_fraction = 1 if missing_mask is None else 1 - missing_mask.mean()
        n_candidates = int(patches_per_slab / max(observed_fraction, _MIN_OBSERVED_FRACTION))
        corners = draw_corners(grid, n_candidates, rng)
        patches = extract_patches_at(samples, patch_shape, corners)
        patch_masks = None if missing_mask is None else extract_patches_at(missing_mask, patch_shape, corners)
        if is_wide_integer(patches.dtype) and not remove_offsets:
            check_exact_in_float64(patches if patch_masks is None else patches[~patch_masks], series_name)
        elif is_wide_integer(patches.dtype):
            first_observed_indices = 0 if patch_masks is None else patch_masks.argmin(axis=1)
            patch_offsets = patches[np.arange(len(patches)), first_observed_indices]
            patches = subtract_before_rounding(patches, patch_offsets[:, None])
        if patch_masks is not None:
            patches = patches.astype(np.result_type(patches.dtype, np.float32))
            patches[patch_masks] = np.nan
            patches = patches[patch_masks.mean(axis=1) <= MAX_MISSING_FRACTION][:patches_per_slab]
        yield patches


def _select_slabs(
    series: Series,
    patch_shape: tuple[int, ...],
    n_channels: int | None,
    rng: np.random.Generator,
    series_name: str,
) -> list[tuple[Frame, slice]]:
    """Return (plane, row_slice) pairs: all rows if `series` is in memory, or else a stratified sample."""
    n_frames = series.count_frames(len(patch_shape), series_name)
    frame_shape = series.get_frame(0, len(patch_shape)).shape
    Grid(frame_shape, patch_shape, name=series_name)  # Raises ValueError if a patch exceeds the frame.
    slab_locations = [(frame_index, slice(None)) for frame_index in range(n_frames)]
    if series.supports_partial_reads:
        values_per_row = math.prod(frame_shape[1:])
        slab_height = min(max(patch_shape[0], TARGET_SLAB_VALUES // values_per_row), frame_shape[0])
        n_starts = frame_shape[0] - slab_height + 1
        max_slabs = int(
            np.clip(_MAX_VALUES_READ // (slab_height * values_per_row), _MIN_SLAB_COUNT, _MAX_SLAB_COUNT)
        )
        stratum_edges = np.linspace(
            0, n_frames * n_starts, min(max_slabs, n_frames * -(-frame_shape[0] // slab_height)) + 1
        )
        slab_offsets = rng.integers(
            stratum_edges[:-1].astype(np.int64), stratum_edges[1:].astype(np.int64)
        ).tolist()
        slab_starts = (divmod(offset, n_starts) for offset in slab_offsets)
        slab_locations = [
            (frame_index, slice(start, start + slab_height)) for frame_index, start in slab_starts
        ]
    return [
        (plane, row_slice)
        for frame_index, row_slice in slab_locations
        for plane in series.get_frame(frame_index, len(patch_shape)).split_planes(
            n_channels or frame_shape[-1], series_name
        )
    ]


def _unify_channel_counts(patch_blocks: list[np.ndarray], n_pixels: int) -> list[np.ndarray]:
    """Convert `patch_blocks` (`n_pixels` per patch) to RGB if they mix gray and RGB, else to gray."""
    channel_counts = {patch_block.shape[1] // n_pixels for patch_block in patch_blocks}
    if (channel_count := choose_channel_count(channel_counts, n_pixels)) > 1:
        return [
            patch_block.repeat(channel_count, axis=1) if patch_block.shape[1] == n_pixels else patch_block
            for patch_block in patch_blocks
        ]
    return [
        patch_block.reshape(len(patch_block), n_pixels, -1).swapaxes(1, 2).reshape(-1, n_pixels)
        for patch_block in patch_blocks
    ]
