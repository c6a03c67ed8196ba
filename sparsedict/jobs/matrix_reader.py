"""The matrices of a job's input files, read as one matrix of signals."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from .. import _checks
from .._arrays import is_wide_integer
from ..exceptions import FileFormatError
from ..io.matrices import Matrix
from ..learning.row_readers import RowReader, count_chunk_rows


class MatrixReader(RowReader):
    """Reads the concatenation of `matrices`. Each read opens the files again, and an error names its file."""

    is_picklable = True

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        first_matrix, n_features = matrices[0], matrices[0].shape[1]
        for matrix in matrices:
            if matrix.shape[1] != n_features:
                raise ValueError(
                    f"{matrix} has {matrix.shape[1]} values per signal, but {first_matrix} has {n_features}; "
                    "specify files with the same number of features"
                )
        self.matrices = list(matrices)
        self.row_offsets = np.cumsum([0, *map(len, matrices)])
        stored_dtypes = {matrix.array.dtype for matrix in matrices}
        # An intercept is subtracted from 64-bit integers before they are rounded to floats.
        self._preserves_integers = len(stored_dtypes) == 1 and is_wide_integer(first_matrix.array.dtype)
        dtype = (
            first_matrix.array.dtype
            if self._preserves_integers
            else _checks.get_working_dtype(*stored_dtypes)
        )
        self._set_shape_and_dtype(int(self.row_offsets[-1]), n_features, dtype)
        if not first_matrix.by_column:
            with first_matrix.array.open_values() as stored_values:
                rows_per_item = len(first_matrix) // first_matrix.array.shape[0]
                self.chunk_row_count = count_chunk_rows(stored_values, rows_per_item)

    def __getstate__(self) -> dict[str, object]:
        """Return the attributes with absolute paths, since a worker may have another working directory."""
        matrices = [dataclasses.replace(matrix, array=matrix.array.to_absolute()) for matrix in self.matrices]
        return vars(self) | {"matrices": matrices}

    def iter_blocks(self, row_slices: list[slice], observed: np.ndarray | None) -> Iterator[np.ndarray]:
        for matrix_index, matrix_slices in self._split_by_matrix(row_slices).items():
            matrix = self.matrices[matrix_index]
            _check_shape_unchanged(matrix)
            matrix_mask = None if observed is None else observed[self.row_offsets[matrix_index] :]
            yield from matrix.iter_blocks(
                matrix_slices, matrix_mask, preserve_integers=self._preserves_integers
            )

    def _split_by_matrix(self, row_slices: list[slice]) -> dict[int, list[slice]]:
        """Return `row_slices` as slices of the individual matrices, keyed by the index of the matrix."""
        slices_by_matrix: dict[int, list[slice]] = {}
        for row_slice in row_slices:
            start = row_slice.start
            while start < row_slice.stop:
                matrix_index = int(np.searchsorted(self.row_offsets, start, "right")) - 1
                matrix_start, matrix_stop = self.row_offsets[matrix_index : matrix_index + 2].tolist()
                stop = min(row_slice.stop, matrix_stop)
                matrix_slice = slice(start - matrix_start, stop - matrix_start)
                slices_by_matrix.setdefault(matrix_index, []).append(matrix_slice)
                start = stop
        return slices_by_matrix


def _check_shape_unchanged(matrix: Matrix) -> None:
    """Raise FileFormatError if the shape in the file of `matrix` differs from `matrix.array.shape`."""
    with matrix.array.open_values() as stored_values:
        if (shape := tuple(stored_values.shape)) != matrix.array.shape:
            raise FileFormatError(
                f"{matrix} has shape {shape}, but had shape {matrix.array.shape} when the job started; "
                "restore the file and rerun to resume"
            )
