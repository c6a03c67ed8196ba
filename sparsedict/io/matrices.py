"""A stored array, read as a matrix with one signal per row."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from .. import _checks
from .._arrays import is_wide_integer
from ..exceptions import FileFormatError
from .arrays import StoredArray
from .errors import check_read_memory, translate_read_errors
from .lazy import iter_flat_regions

MAX_FEATURES = 1 << 24
"""The maximum number of values per signal, so that one signal always fits in memory."""


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A view of `array` whose signals are indexed by the first axis or, with `by_column`, by the last axis.

    With `by_token`, the last axis is the features, and all other axes index the signals in C order, as in a
    (batch, token, feature) array.
    """

    array: StoredArray
    by_column: bool = False
    by_token: bool = False

    def __str__(self) -> str:
        return str(self.array)

    def __len__(self) -> int:
        if self.by_token:
            return math.prod(self.array.shape[:-1])
        return self.array.shape[-1 if self.by_column else 0]

    @property
    def signal_shape(self) -> tuple[int, ...]:
        if self.by_token:
            return self.array.shape[-1:]
        return self.array.shape[:-1] if self.by_column else self.array.shape[1:]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), math.prod(self.signal_shape)

    def transpose(self) -> Self:
        """Return a view of the same array with `by_column` inverted."""
        return dataclasses.replace(self, by_column=not self.by_column, by_token=False)

    def as_tokens(self) -> Self:
        """Return a view of the same array whose signals are the vectors along its last axis."""
        return dataclasses.replace(self, by_column=False, by_token=len(self.array.shape) > 2)

    def read_rows(
        self,
        rows: slice = slice(None),
        observed: np.ndarray | None = None,
        *,
        preserve_integers: bool = False,
    ) -> np.ndarray:
        """Return the consecutive signals `rows`, as described in `iter_blocks`."""
        (signals,) = self.iter_blocks(
            [slice(*rows.indices(len(self))[:2])], observed, preserve_integers=preserve_integers
        )
        return signals

    def iter_blocks(
        self,
        row_slices: Iterable[slice],
        observed: np.ndarray | None = None,
        *,
        preserve_integers: bool = False,
        check_finite: bool = True,
    ) -> Iterator[np.ndarray]:
        """Yield each of `row_slices` as native float rows; raise ValueError if a value is not finite.

        `observed` is a boolean mask of shape `self.shape`. Unobserved values are replaced by 0.
        With `preserve_integers`, 64-bit integers keep their dtype, so that the caller can subtract an offset
        before float64 rounds them. Without `check_finite`, the caller must detect non-finite values and call
        `check_finite_rows`.
        """
        n_features, array = self.shape[1], self.array
        if n_features > MAX_FEATURES:
            raise FileFormatError(
                f"{self} has {n_features:,} values per signal, more than the limit of {MAX_FEATURES:,}"
            )
        preserves_dtype = preserve_integers and is_wide_integer(array.dtype)
        dtype = array.dtype if preserves_dtype else _checks.get_working_dtype(array.dtype)
        bytes_per_row = n_features * (dtype.itemsize + array.dtype.itemsize)
        with array.open_values() as stored_values:
            for row_slice in row_slices:
                check_read_memory((row_slice.stop - row_slice.start) * bytes_per_row, str(self))
                with translate_read_errors(array.path):
                    signal_block = self._read_block(stored_values, row_slice)
                signal_block = np.ascontiguousarray(signal_block, dtype).reshape(-1, n_features)
                if observed is not None:
                    signal_block = np.where(observed[row_slice], signal_block, 0)
                if check_finite:
                    self.check_finite_rows(signal_block, row_slice.start)
                yield signal_block

    def check_finite_rows(self, signals: np.ndarray, start_row: int) -> None:
        """Raise ValueError naming the first non-finite row of `signals`, which start at `start_row`."""
        description = f"{self}, with its missing values as NaN," if self.array.has_missing else str(self)
        _checks.check_finite_rows(signals, description, start_row)

    def _read_block(self, stored_values: Any, row_slice: slice) -> np.ndarray:
        """Return the signals `row_slice` of `stored_values` in the stored dtype, along the first axis."""
        signal_region = [slice(None)] * len(self.signal_shape)
        if self.by_column:
            return np.moveaxis(stored_values[*signal_region, row_slice], -1, 0)
        if not self.by_token:
            return np.asarray(stored_values[row_slice, *signal_region])
        regions = iter_flat_regions(self.array.shape[:-1], row_slice.start, row_slice.stop)
        signal_blocks = [
            stored_values[*region, *signal_region].reshape(-1, self.shape[1]) for region in regions
        ]
        return (
            np.concatenate(signal_blocks) if signal_blocks else np.empty((0, self.shape[1]), self.array.dtype)
        )
