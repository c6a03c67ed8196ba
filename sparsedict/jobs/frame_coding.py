"""Encoding whole frames with filters, and converting their codes to and from stored rows.

A stored row is a position at which at least one filter has a non-zero coefficient.
"""

import functools

import numpy as np
from scipy.sparse import coo_array, csr_array

from ..convolutional.encoding import ConvolutionalEncoding
from ..io.series import Series
from ..models.filters import Filters
from ..storage.codes_file import CodesWriter
from ..storage.input_table import InputTotals
from .encode_context import EncodeContext
from .inputs import Source
from .patch_coding import add_frame_entry, get_position_dtype
from .reconstruction_error import compute_error_totals
from .slabs import Slab


class FrameEncoder:
    """Encodes frames with filters and writes them in order."""

    def __init__(self, context: EncodeContext, writer: CodesWriter) -> None:
        self._context = context
        self._writer = writer

    def add_slab(self, source: Source, series: Series, slab: Slab) -> None:
        """Encode the frame that `slab` refers to."""
        context, writer = self._context, self._writer
        preprocessing, file_name = context.model.preprocessing, str(source.path)
        frame = series.get_frame(slab.frame_index, len(preprocessing.patch_shape or ()))
        row_count, plane_totals, plane_knots = 0, [], []
        for plane_index, plane in enumerate(frame.split_planes(preprocessing.channels, file_name)):
            samples = plane[()]
            missing_mask = series.find_missing(samples, file_name)
            encoding = context.encode_frame(samples, None if missing_mask is None else ~missing_mask)
            codes, stored_columns = _convert_to_stored_rows(encoding, plane_index)
            writer.add_codes(codes, stored_columns)
            row_count += codes.shape[0]
            # A grayscale channel that was replicated for color filters contributes once to the error.
            channel_slice = slice(len(set(plane.bands)))
            distinct_samples = samples[..., channel_slice]
            distinct_mask = None if missing_mask is None else missing_mask[..., channel_slice]
            reconstruction = encoding.reconstruct(context.n_threads)
            plane_totals.append(compute_error_totals(series, distinct_samples, reconstruction, distinct_mask))
            if encoding.low_frequencies is not None:
                plane_knots.append(encoding.low_frequencies)
        frame_totals = functools.reduce(InputTotals.merge_with, plane_totals)
        add_frame_entry(writer, source, series, slab, row_count, frame_totals)
        if plane_knots:
            writer.add_layer("low_frequencies", np.concatenate(plane_knots, axis=-1))
        if alpha_channel := series.get_alpha(frame):
            writer.add_layer("alpha", alpha_channel[()][..., 0])
        if "nodata" in series.metadata:
            frame_mask = series.find_missing(frame[()], file_name)
            writer.add_layer(
                "missing",
                np.zeros(frame.shape, np.uint8) if frame_mask is None else frame_mask.view(np.uint8),
            )

    def flush_batch(self) -> None:
        """Do nothing: frames are not batched."""


def _convert_to_stored_rows(
    encoding: ConvolutionalEncoding, plane_index: int
) -> tuple[csr_array, dict[str, np.ndarray]]:
    """Return the codes and columns to store for `encoding`. A row for position 0 always stores `gap`."""
    coo_codes = encoding.codes.tocoo()
    flat_positions, row_indices = np.unique(np.append(coo_codes.col, 0), return_inverse=True)
    row_count = len(flat_positions)
    codes = coo_array(
        (coo_codes.data, (row_indices[:-1], coo_codes.row)), (row_count, coo_codes.shape[0])
    ).tocsr()
    positions = np.full((row_count, len(encoding.shape)), plane_index, get_position_dtype(encoding.shape))
    positions.T[1:] = np.unravel_index(flat_positions, encoding.positions_shape[:-1])
    stored_columns = {
        "gap": np.full(row_count, encoding.gap, codes.dtype),
        "converged": np.full(row_count, encoding.converged),
        "position": positions,
    }
    return codes, stored_columns


def reconstruct_plane(
    model: Filters,
    plane_shape: tuple[int, ...],
    codes: csr_array,
    corners: np.ndarray,
    knots: np.ndarray | None,
) -> np.ndarray:
    """Reconstruct a plane of `plane_shape` from its stored `codes`, their `corners` and spline `knots`."""
    model, coo_codes = model.channels_last, codes.tocoo()
    positions_shape = tuple(np.subtract(plane_shape, model.shape)[:-1] + 1)
    flat_positions = np.ravel_multi_index(tuple(corners.T), positions_shape)[coo_codes.row]
    feature_maps = coo_array(
        (coo_codes.data, (coo_codes.col, flat_positions)), (model.n_filters, np.prod(positions_shape))
    )
    encoding = ConvolutionalEncoding(
        codes=feature_maps.tocsr(),
        gap=np.nan,
        converged=True,
        residual_norm=np.nan,
        alpha=np.nan,
        filters=model.filters,
        shape=plane_shape,
        low_frequencies=knots,
        knot_spacing=model.knot_spacing,
    )
    return encoding.reconstruct()
