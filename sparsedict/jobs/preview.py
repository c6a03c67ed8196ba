"""Reading a region of an input and of its reconstruction, small enough to plot."""

from pathlib import Path

import numpy as np

from .._arrays import is_wide_integer, subtract_before_rounding
from ..io.arrays import array_cache_scope
from ..io.series import Frame
from ..storage.codes import open_codes
from .decode import CodesFileDecoder
from .inputs import find_inputs
from .model_matching import orient_matrix

_MAX_SIGNAL_SAMPLES = 2000
"""The maximum length of a previewed signal. A longer curve is too dense to read in one panel."""
_MAX_MATRIX_ROWS = 4
"""The maximum number of previewed matrix rows. More curves overlap too much to compare in one panel."""


def read_preview(codes: Path, source: Path, dataset: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return a region of `source` and its reconstruction from `codes`, with no-data values masked.

    Both arrays have shape (n_samples, n_curves) for the start of a signal or the first rows of a matrix, and
    (height, width, n_channels) for the first image or the middle slice of a volume. A series keeps its dtype.
    """
    with open_codes(codes) as reader, array_cache_scope():
        decoder = CodesFileDecoder(reader)
        entry_index = _find_entry_index(decoder, source)
        input_entry = decoder.entries[entry_index]
        inputs = find_inputs(source, dataset, allow_complex=True)
        if not decoder.is_patches:
            if not inputs.matrices:
                raise ValueError(f"{source} is not a matrix, but {codes} contains the codes of a matrix")
            matrix = orient_matrix(inputs.matrices[0], decoder.model.pixel_atoms.shape[1], None)
            n_rows = min(len(matrix), input_entry.n_signals, _MAX_MATRIX_ROWS)
            decoder.next_row = decoder.row_offsets[entry_index]
            input_rows = matrix.read_rows(slice(0, n_rows), preserve_integers=True)
            return input_rows.T, decoder.decode_next_signals(n_rows).T
        if inputs.matrices and len(inputs.matrices[0].array.shape) == len(input_entry.axes):
            inputs = inputs.as_series([input_entry.axes])
        series = inputs.sources[0].read_all_series()[0] if inputs.sources else None
        if series is None or series.shape != input_entry.shape:
            raise ValueError(
                f"{source} does not match the encoded input {input_entry.name}, "
                f"which had shape {input_entry.shape}"
            )
        series = series.relabel_axes(input_entry.axes, str(source))
        frame = series.get_frame(0, len(decoder.patch_shape))
        region = _select_region(frame, series.axes)
        input_samples = frame[region]
        n_planes = len(frame.split_planes(decoder.model.preprocessing.channels, str(source)))
        reconstruction = np.concatenate(
            [_decode_region(decoder, entry_index, plane_index, region) for plane_index in range(n_planes)],
            axis=-1,
        )
        missing_mask = series.find_missing(input_samples, str(source))
        preview_shape = (
            *(length for length in input_samples.shape[:-1] if length > 1),
            input_samples.shape[-1],
        )
        input_samples, reconstruction = (
            np.ma.array(
                series.normalize_polarity(samples), mask=False if missing_mask is None else missing_mask
            ).reshape(preview_shape)
            for samples in (input_samples, reconstruction)
        )
        return input_samples, reconstruction


def subtract_offset_as_float64(samples: np.ndarray, offset: float) -> np.ndarray:
    """Return ``samples - offset`` as float64 or complex128, with NaN for masked values.

    Neither 64-bit integer `samples` nor an integer `offset` is rounded before the subtraction.
    """
    unmasked_samples = np.ma.getdata(samples)
    if (
        is_wide_integer(unmasked_samples.dtype)
        and isinstance(offset, int)
        and np.iinfo(unmasked_samples.dtype).min <= offset <= np.iinfo(unmasked_samples.dtype).max
    ):
        shifted_samples = subtract_before_rounding(unmasked_samples, np.array(offset, unmasked_samples.dtype))
    else:
        rounding_error = offset - int(float(offset)) if isinstance(offset, int) else 0
        shifted_samples = (
            unmasked_samples.astype(np.result_type(unmasked_samples, np.float64)) - offset - rounding_error
        )
    return np.where(np.ma.getmask(samples), np.nan, shifted_samples)


def _find_entry_index(decoder: CodesFileDecoder, source: Path) -> int:
    """Return the index of the first entry of the encoded file whose name best matches `source`."""
    start_indices = [series_indices[0] for series_indices in decoder.group_entries_by_file()]
    path = source.absolute().as_posix()
    matching_indices = [index for index in start_indices if path.endswith("/" + decoder.entries[index].name)]
    if not matching_indices and len(start_indices) > 1:
        raise ValueError(f"{source} is not among the inputs of {decoder.reader.path}")
    return max(matching_indices or start_indices, key=lambda index: len(decoder.entries[index].name))


def _select_region(frame: Frame, axes: str) -> tuple[slice, ...]:
    if len(frame.spatial_axes) == 1:
        return (slice(0, min(frame.shape[0], _MAX_SIGNAL_SAMPLES)),)
    return tuple(
        slice(0, length) if axes[axis] in "XY" else slice(length // 2, length // 2 + 1)
        for axis, length in zip(frame.spatial_axes, frame.shape, strict=False)
    )


def _decode_region(
    decoder: CodesFileDecoder, entry_index: int, plane_index: int, region: tuple[slice, ...]
) -> np.ndarray:
    sample_blocks = []
    for row_slice, samples in decoder.iter_plane_slabs(
        entry_index, decoder.read_header(entry_index), plane_index
    ):
        if row_slice.start >= region[0].stop:
            break
        local_rows = slice(max(0, region[0].start - row_slice.start), region[0].stop - row_slice.start)
        sample_blocks.append(samples[(local_rows, *region[1:])].copy())
    return np.concatenate(sample_blocks)
