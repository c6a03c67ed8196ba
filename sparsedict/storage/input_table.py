"""The input table of a codes file: the row count, shape and dtype of each encoded input.

The string keys in this module are part of the file format, and are independent of the classes' field names.
"""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import h5py
import numpy as np

from ..io.errors import InvalidContentError
from ..problems.encoding import join_solver_names
from .datasets import append_rows, read_dataset

_TOTALS_COLUMNS = ("n_values", "squared_error", "squared_norm", "low", "high", "n_screened", "sketch_size")
UNKNOWN_SOLVER = "unknown"
"""The solver name of an entry in a file that has no column "solver"."""


class InputTotals(NamedTuple):
    """The coding statistics of an input. Errors are in the input's units, and exclude missing values.

    `range_min` and `range_max` are the range of the dtype for unsigned samples, else the range of the values.
    `solver` has the names of the solvers that computed the codes, joined by "+".
    """

    n_values: int = 0
    squared_error: float = 0.0
    squared_norm: float = 0.0
    range_min: float = math.inf
    range_max: float = -math.inf
    n_screened: int = 0
    sketch_size: int = 0
    solver: str = ""

    def merge_with(self, other: Self) -> InputTotals:
        """Return the combined statistics of `self` and `other`."""
        return InputTotals(
            self.n_values + other.n_values,
            self.squared_error + other.squared_error,
            self.squared_norm + other.squared_norm,
            min(self.range_min, other.range_min),
            max(self.range_max, other.range_max),
            self.n_screened + other.n_screened,
            max(self.sketch_size, other.sketch_size),
            join_solver_names((self.solver, other.solver))
            if self.solver and self.solver != other.solver
            else other.solver,
        )


@dataclasses.dataclass(frozen=True)
class InputEntry:
    """A matrix, or one frame of a series. Its signals are consecutive rows of the codes.

    Attributes
    ----------
    page, frame : int
        The frame's index in its file, and in its series.
    shape, axes
        The shape and axes of the whole series, including the alpha channel. A matrix has no axes.
    channels : int
        The channel count, excluding the alpha channel.
    first_row : int
        In a shard, the number of the input's signals that are stored in earlier shards.
    """

    name: str
    dtype: str
    n_signals: int
    shape: tuple[int, ...]
    axes: str = ""
    page: int = 0
    frame: int = 0
    channels: int = 0
    first_row: int = 0
    totals: InputTotals = dataclasses.field(default_factory=InputTotals)

    def get_axis_length(self, letter: str) -> int:
        """Return the length of the axis named `letter`, or 0 if `axes` does not contain it."""
        return self.shape[self.axes.index(letter)] if letter in self.axes else 0


def append_entry(input_entries: list[InputEntry], entry: InputEntry) -> None:
    """Append `entry` to `input_entries`, or merge it into the last entry if `entry.first_row` is non-zero."""
    if entry.first_row and input_entries:
        previous_entry = input_entries[-1]
        input_entries[-1] = dataclasses.replace(
            previous_entry,
            n_signals=previous_entry.n_signals + entry.n_signals,
            totals=previous_entry.totals.merge_with(entry.totals),
        )
    else:
        input_entries.append(entry)


def write_input_table(table_group: h5py.Group, input_entries: Sequence[InputEntry]) -> None:
    """Write one dataset to `table_group` for each column of `input_entries`."""
    ndim = max(len(entry.shape) for entry in input_entries)
    totals = [entry.totals for entry in input_entries]
    columns: dict[str, list[Any]] = {
        "name": [os.fsencode(entry.name) for entry in input_entries],
        "dtype": [os.fsencode(entry.dtype) for entry in input_entries],
        "axes": [os.fsencode(entry.axes) for entry in input_entries],
        "page": [entry.page for entry in input_entries],
        "frame": [entry.frame for entry in input_entries],
        "n_signals": [entry.n_signals for entry in input_entries],
        "channels": [entry.channels for entry in input_entries],
        "shape": [entry.shape + (0,) * (ndim - len(entry.shape)) for entry in input_entries],
        "height": [entry.get_axis_length("Y") for entry in input_entries],
        "width": [entry.get_axis_length("X") for entry in input_entries],
        "n_values": [entry_totals.n_values for entry_totals in totals],
        "squared_error": [entry_totals.squared_error for entry_totals in totals],
        "squared_norm": [entry_totals.squared_norm for entry_totals in totals],
        "low": [entry_totals.range_min for entry_totals in totals],
        "high": [entry_totals.range_max for entry_totals in totals],
        "n_screened": [entry_totals.n_screened for entry_totals in totals],
        "sketch_size": [entry_totals.sketch_size for entry_totals in totals],
        "solver": [entry_totals.solver.encode() for entry_totals in totals],
    }
    for name, column in columns.items():
        append_rows(table_group, name, np.array(column), final=True)
    if input_entries[0].first_row:
        table_group.attrs["first_row"] = input_entries[0].first_row


def read_input_table(file: h5py.File, n_signals: int) -> list[InputEntry]:
    """Return the entries of the input table in `file`, whose codes have `n_signals` rows."""
    table_group = file["inputs"]

    def read_column(name: str) -> list[Any]:
        return list(read_dataset(table_group, name).tolist())

    signal_counts = read_column("n_signals")
    if sum(signal_counts) != n_signals or min(signal_counts) < 0:
        raise InvalidContentError(f"the signal counts of its inputs do not sum to {n_signals:,}")
    if file.attrs["format_version"] == 1:
        input_shapes, axes = _read_version_1_shapes(file, signal_counts)
        frame_indices, totals = [0] * len(input_shapes), [InputTotals()] * len(input_shapes)
    else:
        input_shapes = [tuple(filter(None, padded_shape)) for padded_shape in read_column("shape")]
        axes = list(map(os.fsdecode, read_column("axes")))
        frame_indices = read_column("frame")
        totals = [
            InputTotals(
                n_values=n_values,
                squared_error=squared_error,
                squared_norm=squared_norm,
                range_min=range_min,
                range_max=range_max,
                n_screened=n_screened,
                sketch_size=sketch_size,
            )
            for n_values, squared_error, squared_norm, range_min, range_max, n_screened, sketch_size in zip(
                *map(read_column, _TOTALS_COLUMNS), strict=True
            )
        ]
    solver_names = (
        map(os.fsdecode, read_column("solver")) if "solver" in table_group else [UNKNOWN_SOLVER] * len(totals)
    )
    totals = [
        entry_totals._replace(solver=name) for entry_totals, name in zip(totals, solver_names, strict=True)
    ]
    input_names, dtype_names, page_indices, channel_counts = map(
        read_column, ("name", "dtype", "page", "channels")
    )
    first_row = int(table_group.attrs.get("first_row", 0))
    return [
        InputEntry(
            name=os.fsdecode(input_names[entry_index]),
            dtype=os.fsdecode(dtype_names[entry_index]),
            n_signals=signal_counts[entry_index],
            shape=input_shapes[entry_index],
            axes=axes[entry_index],
            page=page_indices[entry_index],
            frame=frame_indices[entry_index],
            channels=channel_counts[entry_index],
            first_row=0 if entry_index else first_row,
            totals=totals[entry_index],
        )
        for entry_index in range(len(signal_counts))
    ]


def _read_version_1_shapes(
    file: h5py.File, signal_counts: list[int]
) -> tuple[list[tuple[int, ...]], list[str]]:
    """Return the shape and the axes of each entry in a version 1 file.

    Each page is a separate series with a height, a width and a channel count, which are 0 for a matrix.
    """
    page_shapes = zip(
        *(read_dataset(file["inputs"], name).tolist() for name in ("height", "width", "channels")),
        strict=True,
    )
    input_shapes: list[tuple[int, ...]] = []
    axes = []
    for entry_index, (height, width, n_channels) in enumerate(page_shapes):
        n_bands = n_channels + (f"inputs/alpha/{entry_index}" in file)
        if height:
            input_shapes.append((height, width, n_bands) if n_bands > 1 else (height, width))
        else:
            input_shapes.append(
                (signal_counts[entry_index], *file["settings"].attrs["signal_shape"].tolist())
            )
        axes.append("YXS"[: len(input_shapes[-1])] if height else "")
    return input_shapes, axes
