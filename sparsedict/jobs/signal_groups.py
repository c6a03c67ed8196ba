"""Splitting matrices and planes of patches without splitting a group of jointly coded signals."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import round_up
from .._parallel import make_slices
from ..io.matrices import Matrix
from ..io.series import Series
from .encode_context import EncodeContext
from .inputs import Inputs
from .slabs import Slab, plan_slabs


def split_rows(
    n_rows: int, max_rows: int, group_sizes: np.ndarray | None
) -> Iterator[tuple[slice, np.ndarray | None]]:
    """Yield slices that partition `n_rows` rows, each with its entries of `group_sizes`.

    A slice has at most `max_rows` rows, unless it consists of one larger group.
    """
    if group_sizes is None:
        yield from zip(make_slices(n_rows, max_rows), itertools.repeat(None), strict=False)
        return
    group_boundaries, start_group = np.cumulative_sum(group_sizes, include_initial=True), 0
    while start_group < len(group_sizes):
        max_stop_row = group_boundaries[start_group] + max_rows
        stop_group = max(
            start_group + 1, int(np.searchsorted(group_boundaries, max_stop_row, side="right")) - 1
        )
        yield (
            slice(*group_boundaries[[start_group, stop_group]].tolist()),
            group_sizes[start_group:stop_group],
        )
        start_group = stop_group


def check_matrix_group_size(matrices: Sequence[Matrix], group_size: int) -> None:
    """Raise ValueError unless `group_size` divides the signal count of each of `matrices`."""
    for matrix in matrices:
        check_signal_count(len(matrix), group_size, f"the number of signals in {matrix}")


def check_signal_count(n_signals: int, group_size: int, count_description: str) -> None:
    """Raise ValueError unless `group_size` divides `n_signals`, which `count_description` describes."""
    if n_signals % group_size:
        raise ValueError(
            f"group_size={group_size} does not divide {count_description}, {n_signals:,}; specify a divisor"
        )


def split_group_sizes(group_sizes: ArrayLike, inputs: Inputs) -> list[np.ndarray]:
    """Return the entries of `group_sizes` for each matrix of `inputs`. A group must be within one matrix."""
    if not inputs.matrices:
        raise ValueError("group_size must be one integer for patches or pixels, not one size per group")
    row_offsets = np.cumsum([0, *map(len, inputs.matrices)])
    group_boundaries = _checks.check_group_size(group_sizes, int(row_offsets[-1]))
    group_offsets = np.searchsorted(group_boundaries, row_offsets)
    for matrix, stop_row, stop_group in zip(inputs.matrices, row_offsets[1:], group_offsets[1:], strict=True):
        if group_boundaries[stop_group] != stop_row:
            raise ValueError(
                f"group {stop_group - 1} of group_size continues past the last signal of {matrix}; specify "
                "sizes whose groups are each within one file"
            )
    return np.split(np.diff(group_boundaries), group_offsets[1:-1])


def compute_layer_alignment(patches_per_layer: int, group_size: int) -> int:
    """Return the smallest number of grid layers whose patch count is a multiple of `group_size`."""
    return group_size // math.gcd(group_size, patches_per_layer)


def plan_aligned_slabs(context: EncodeContext, all_series: list[Series], file_name: str) -> Iterator[Slab]:
    """Yield the slabs of `plan_slabs`, with their bounds rounded up to the boundaries of signal groups."""
    if context.group_size == 1:
        yield from plan_slabs(context, all_series, file_name)
        return
    n_features = context.model.pixel_atoms.shape[1]
    for slab in plan_slabs(context, all_series, file_name):
        values_per_layer = slab.n_values // (slab.stop - slab.start)
        alignment = compute_layer_alignment(values_per_layer // n_features, context.group_size)
        start, stop = round_up(slab.start, alignment), round_up(slab.stop, alignment)
        if start < stop:
            yield slab._replace(start=start, stop=stop, n_values=(stop - start) * values_per_layer)
