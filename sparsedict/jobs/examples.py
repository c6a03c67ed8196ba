"""Reading the patches or signals that correspond to rows of the codes, for plots."""

import math
from pathlib import Path

import numpy as np

from ..io.arrays import array_cache_scope
from ..models.intercept import subtract_intercept
from ..storage.codes import open_codes
from ..storage.input_table import InputEntry
from .decode import CodesFileDecoder
from .inputs import Inputs, find_inputs
from .model_matching import orient_matrix
from .preview import subtract_offset_as_float64


def read_signals(
    codes: Path, row_indices: np.ndarray, source: Path | None = None, dataset: str | None = None
) -> np.ndarray:
    """Return the signal at each of `row_indices`: read from `source`, or else decoded from `codes`.

    The model's intercept is subtracted, the signals are centered if the model centers, and no-data values
    are NaN.
    """
    with open_codes(codes) as reader, array_cache_scope():
        decoder = CodesFileDecoder(reader)
        preprocessing = decoder.model.preprocessing
        intercept = decoder.model.intercept
        inputs = None if source is None else find_inputs(source, dataset, allow_complex=True)
        n_features = decoder.model.pixel_atoms.shape[1]
        dtype = np.result_type(reader.settings["dtype"], np.float64)
        signals = np.empty((len(row_indices), n_features), dtype)
        for index in np.argsort(row_indices):  # In ascending row order, each shard is opened only once.
            decoder.next_row = row_index = int(row_indices[index])
            signal = (
                decoder.decode_next_signals(1)[0]
                if inputs is None
                else _read_input_signal(decoder, inputs, row_index)
            )
            if np.iscomplexobj(signal) and dtype.kind != "c":
                raise ValueError(f"{source} is complex, but {codes} contains the codes of real signals")
            signal = np.ma.array(
                subtract_intercept(np.ma.getdata(signal), intercept), mask=np.ma.getmask(signal)
            )
            signals[index] = (
                _center_signal(signal, preprocessing.channels)
                if preprocessing.center
                else subtract_offset_as_float64(signal, 0)
            )
    return signals


def _center_signal(signal: np.ndarray, n_channels: int) -> np.ndarray:
    """Subtract each channel's mean from `signal`, before rounding `signal` to float64."""
    observed_values = np.ma.masked_invalid(signal).compressed()
    samples = subtract_offset_as_float64(
        signal, observed_values[0].item() if observed_values.size else 0
    ).reshape(-1, n_channels)
    return np.ma.filled(samples - np.ma.masked_invalid(samples).mean(axis=0), np.nan).ravel()


def _read_input_signal(decoder: CodesFileDecoder, inputs: Inputs, row_index: int) -> np.ndarray:
    """Return the signal in `inputs` that was encoded as row `row_index`, with its no-data values masked."""
    entry_index = int(np.searchsorted(decoder.row_offsets, row_index, side="right")) - 1
    input_entry = decoder.entries[entry_index]
    if (
        inputs.matrices
        and decoder.is_patches
        and len(inputs.matrices[0].array.shape) == len(input_entry.axes)
    ):
        inputs = inputs.as_series([input_entry.axes])
    input_paths = [source.path for source in inputs.sources] or [
        matrix.array.path for matrix in inputs.matrices
    ]
    path_index = _find_path_index(
        input_entry, input_paths, is_only_file=decoder.entries[0].name == decoder.entries[-1].name
    )
    mismatch_error = ValueError(
        f"{input_paths[path_index]} does not match the encoded input {input_entry.name}, "
        f"which had shape {input_entry.shape}"
    )
    if bool(inputs.sources) != decoder.is_patches:
        raise mismatch_error
    if inputs.matrices:
        matrix = orient_matrix(inputs.matrices[path_index], decoder.model.pixel_atoms.shape[1], None)
        if math.prod(matrix.shape) != math.prod(input_entry.shape):
            raise mismatch_error
        matrix_row_index = row_index - decoder.row_offsets[entry_index] + input_entry.first_row
        return np.asarray(
            matrix.read_rows(slice(matrix_row_index, matrix_row_index + 1), preserve_integers=True)[0]
        )

    file_name, all_series = str(input_paths[path_index]), inputs.sources[path_index].read_all_series()
    preceding_entries = decoder.entries[entry_index - input_entry.page : entry_index - input_entry.frame]
    series_index = sum(preceding_entry.frame == 0 for preceding_entry in preceding_entries)
    if series_index >= len(all_series) or all_series[series_index].shape != input_entry.shape:
        raise mismatch_error
    series = all_series[series_index].relabel_axes(input_entry.axes, file_name)
    plane_index, *patch_origin = decoder.reader.read_columns(slice(row_index, row_index + 1))["position"][
        0
    ].tolist()
    planes = series.get_frame(input_entry.frame, len(decoder.patch_shape)).split_planes(
        decoder.model.preprocessing.channels, file_name
    )
    patch_region = tuple(
        slice(start, start + length) for start, length in zip(patch_origin, decoder.patch_shape, strict=True)
    )
    patch = planes[plane_index][patch_region]
    missing_mask = series.find_missing(patch, file_name)
    return np.ma.array(patch, mask=False if missing_mask is None else missing_mask).ravel()


def _find_path_index(input_entry: InputEntry, input_paths: list[Path], *, is_only_file: bool) -> int:
    """Return the index in `input_paths` of the file whose path ends in the relative `input_entry.name`."""
    matching_indices = [
        index
        for index, path in enumerate(input_paths)
        if f"/{path.as_posix()}".endswith(f"/{input_entry.name}")
    ]
    if not matching_indices and not (is_only_file and len(input_paths) == 1):
        raise ValueError(
            f"{input_entry.name} was encoded, but is not in the input; specify the directory that contains it"
        )
    return min(matching_indices or [0], key=lambda index: len(input_paths[index].parts))
