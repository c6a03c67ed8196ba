"""A single codes file, written in blocks and read by row ranges."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from scipy.sparse import csr_array

from .._files import StrPath
from .._parallel import make_slices
from ..coding.refinement import count_uncertified
from ..io.errors import InvalidContentError, translate_read_errors
from ..models.protocol import Model
from ..problems.encoding import Encoding
from .consistency import check_codes_shape, check_input_entries
from .container import create_file
from .datasets import (
    BufferedAppender,
    append_rows,
    get_checked_dataset,
    read_attributes,
    read_dataset,
    write_attributes,
)
from .input_table import InputEntry, append_entry, read_input_table, write_input_table
from .metadata import MetadataReader, MetadataWriter
from .models import write_model

type CodesBlock = tuple[csr_array, dict[str, np.ndarray]]
"""The codes of consecutive signals, and the per-signal columns keyed by dataset name."""

_CSR_DATASETS = ("data", "indices", "indptr")
_LAYER_KINDS = ("alpha", "missing", "low_frequencies")
"""The arrays stored per frame besides its codes: the alpha channel, the no-data mask and spline knots."""
_MAX_BLOCK_ROWS = 1 << 17
"""The maximum row count of a block in a sequential read, which bounds the memory of its columns."""
_MAX_BLOCK_VALUES = 1 << 22
"""The approximate value count of a block, which bounds a sequential read to tens of megabytes."""


def get_stored_columns(encoding: Encoding) -> dict[str, np.ndarray]:
    """Return the per-signal arrays of `encoding` that a file stores, keyed by dataset name.

    `n_screened` is omitted, because the input table stores its sum for each input.
    """
    columns = {
        "residual_norm": encoding.residual_norm,
        "converged": encoding.converged,
        "gap": encoding.gap,
        "alpha": encoding.alpha,
        "mean": encoding.mean,
        "norm": encoding.norm,
    }
    return {name: column for name, column in columns.items() if column is not None}


class CodeCounts(NamedTuple):
    """Totals over a set of codes. `n_unconverged` includes `n_uncertified`.

    `max_gap` is None if the coder has no duality gap, or if all codes are uncertified.
    """

    n_signals: int = 0
    n_nonzero: int = 0
    n_unconverged: int = 0
    max_gap: float | None = None
    n_uncertified: int = 0

    @classmethod
    def from_block(cls, codes: csr_array, columns: dict[str, np.ndarray]) -> CodeCounts:
        """Return the totals over `codes`, whose per-signal data is `columns`."""
        n_unconverged = codes.shape[0] - int(np.count_nonzero(columns["converged"]))
        gaps = columns.get("gap")
        n_uncertified = count_uncertified(gaps) if n_unconverged else 0
        if gaps is None or 0 < n_uncertified == len(gaps):
            return cls(codes.shape[0], codes.nnz, n_unconverged, None, n_uncertified)
        return cls(codes.shape[0], codes.nnz, n_unconverged, float(np.nanmax(gaps, initial=0)), n_uncertified)

    @classmethod
    def from_blocks(cls, blocks: Iterable[CodesBlock]) -> CodeCounts:
        """Return the totals over all `blocks`."""
        return functools.reduce(cls.merge_with, (cls.from_block(*block) for block in blocks), cls())

    def merge_with(self, other: CodeCounts) -> CodeCounts:
        """Return the combined totals of `self` and `other`."""
        return CodeCounts(
            self.n_signals + other.n_signals,
            self.n_nonzero + other.n_nonzero,
            self.n_unconverged + other.n_unconverged,
            max((gap for gap in (self.max_gap, other.max_gap) if gap is not None), default=None),
            self.n_uncertified + other.n_uncertified,
        )


class CodesWriter:
    """Appends codes, and the input entries that they belong to, to an open file."""

    def __init__(self, file: h5py.File, model: Model) -> None:
        self.file = file
        self.model = model
        self.counts = CodeCounts()
        self.inputs: list[InputEntry] = []
        self._codes_group = file.create_group("codes")
        self._input_table = file.create_group("inputs")
        self._metadata_writer = MetadataWriter(self._input_table)
        self._appenders: dict[str, BufferedAppender] = {}
        self._append_rows("indptr", np.zeros(1, np.int64))

    def add_codes(self, codes: csr_array, columns: dict[str, np.ndarray]) -> None:
        """Append the rows of `codes`. Each array in `columns` has one entry per row."""
        self._append_rows("data", codes.data)
        self._append_rows("indices", codes.indices.astype(np.int32, copy=False))
        self._append_rows("indptr", codes.indptr[1:].astype(np.int64) + self.counts.n_nonzero)
        for name, column in columns.items():
            self._append_rows(name, column.view(np.uint8) if column.dtype == bool else column)
        self.counts = self.counts.merge_with(CodeCounts.from_block(codes, columns))

    def add_input(self, input_entry: InputEntry, metadata: dict[str, Any]) -> None:
        """Assign the next ``input_entry.n_signals`` rows to `input_entry`.

        `metadata` is empty except for the first entry of a series.
        """
        append_entry(self.inputs, input_entry)
        self._metadata_writer.add_metadata(len(self.inputs) - 1, metadata)

    def add_layer(self, layer_kind: str, samples: np.ndarray) -> None:
        """Append `samples` to the last entry's layer of `layer_kind`, which is one of `_LAYER_KINDS`."""
        append_rows(self._input_table, f"{layer_kind}/{len(self.inputs) - 1}", samples, compression="gzip")

    def add_settings(self, settings: dict[str, Any]) -> None:
        """Store `settings` as attributes of the group "settings"."""
        write_attributes(self.file.require_group("settings"), settings)

    def add_shard(self, shard: CodesFileReader, input_entries: list[InputEntry]) -> None:
        """Append the codes, metadata and layers of `shard`, whose input table has `input_entries`."""
        for codes, columns in shard.iter_blocks():
            self.add_codes(codes, columns)
        layer_kinds = shard.list_layer_kinds()
        for entry_index, input_entry in enumerate(input_entries):
            self.add_input(input_entry, shard.read_metadata(entry_index, input_entry))
            for kind in layer_kinds:
                for _, samples in shard.iter_layer_blocks(kind, entry_index):
                    self.add_layer(kind, samples)

    def finalize_file(self) -> None:
        """Write the buffered rows, the shape of the codes and the input table."""
        for appender in self._appenders.values():
            appender.flush_rows()
        shape = (self.counts.n_signals, self.model.n_atoms)
        self._codes_group.attrs.update(
            {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
        )
        self._metadata_writer.write_ranges(len(self.inputs))
        write_input_table(self._input_table, self.inputs)

    def _append_rows(self, name: str, new_rows: np.ndarray) -> None:
        if name not in self._appenders:
            self._appenders[name] = BufferedAppender(self._codes_group, name)
        self._appenders[name].add_rows(new_rows)


@contextlib.contextmanager
def create_codes_file(
    path: StrPath, model: Model, settings: dict[str, Any], *, with_model: bool = True, overwrite: bool = True
) -> Iterator[CodesWriter]:
    """Yield a writer for a new codes file at `path`, which stores `settings`, and `model` if `with_model`."""
    with create_file(path, "codes", overwrite=overwrite) as file:
        if with_model:
            write_model(file, model)
        writer = CodesWriter(file, model)
        writer.add_settings(settings)
        yield writer
        writer.finalize_file()


class CodesFileReader:
    """Reads an open codes file. Every method raises FileFormatError if the file is damaged."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self.path = file.filename
        self.files = [Path(self.path)]
        with translate_read_errors(self.path):
            self._codes_group = file["codes"]
            self.settings = read_attributes(file["settings"])
            self.n_signals, self.n_atoms = map(int, self._codes_group.attrs["shape"])
            dataset_lengths = {
                name: len(get_checked_dataset(self._codes_group, name)) for name in self._codes_group
            }
            self._n_nonzero = dataset_lengths["data"]
            self.column_names = [name for name in dataset_lengths if name not in _CSR_DATASETS]
            row_counts = {
                dataset_lengths["indptr"] - 1,
                *(dataset_lengths[name] for name in self.column_names),
            }
            if row_counts != {self.n_signals} or dataset_lengths["indices"] != self._n_nonzero:
                raise InvalidContentError(
                    f"the lengths of its datasets do not match {self.n_signals:,} signals"
                )
            check_codes_shape(file, self.n_atoms)

    def read_codes(self, rows: slice) -> csr_array:
        """Return the codes of the consecutive `rows`."""
        start, stop, _ = rows.indices(self.n_signals)
        with translate_read_errors(self.path):
            indptr = read_dataset(self._codes_group, "indptr", slice(start, max(start, stop) + 1))
            nonzero_slice = slice(indptr[0], indptr[-1])
            coefficients, atom_indices = (
                read_dataset(self._codes_group, name, nonzero_slice) for name in ("data", "indices")
            )
            indptr = (indptr - indptr[0]).astype(
                np.int32 if indptr[-1] - indptr[0] == len(coefficients) < 2**31 else np.int64
            )
            codes = csr_array((coefficients, atom_indices, indptr), shape=(len(indptr) - 1, self.n_atoms))
            codes.check_format()
        return codes

    def iter_blocks(self) -> Iterator[CodesBlock]:
        """Yield all codes with their columns, in blocks of bounded size."""
        rows_per_block = int(
            np.clip(_MAX_BLOCK_VALUES * self.n_signals // (self._n_nonzero + 1), 1, _MAX_BLOCK_ROWS)
        )
        for row_slice in make_slices(self.n_signals, rows_per_block):
            yield self.read_codes(row_slice), self.read_columns(row_slice)

    def read_column(self, name: str, rows: slice) -> np.ndarray | None:
        """Return `rows` of the per-signal column `name`, or None if the file has no such column."""
        with translate_read_errors(self.path):
            return read_dataset(self._codes_group, name, rows) if name in self.column_names else None

    def read_columns(self, rows: slice) -> dict[str, np.ndarray]:
        """Return `rows` of every per-signal column."""
        with translate_read_errors(self.path):
            return {name: read_dataset(self._codes_group, name, rows) for name in self.column_names}

    def read_inputs(self) -> list[InputEntry]:
        """Return the entries of the input table."""
        with translate_read_errors(self.path):
            input_entries = read_input_table(self._file, self.n_signals)
            check_input_entries(self._file, input_entries, self.n_signals)
        return input_entries

    def read_metadata(self, index: int, entry: InputEntry) -> dict[str, Any]:
        """Return the metadata of `entry`, which is at `index` in the input table."""
        with translate_read_errors(self.path):
            return self._metadata_reader.read_metadata(index, entry)

    def list_layer_kinds(self) -> list[str]:
        """Return the kinds in `_LAYER_KINDS` that at least one entry has."""
        with translate_read_errors(self.path):
            return [kind for kind, layer_group in self._layer_groups.items() if len(layer_group)]

    def get_layer_length(self, kind: str, entry_index: int) -> int:
        """Return the row count of the layer `kind` of the entry at `entry_index`, or 0 if it is absent."""
        with translate_read_errors(self.path):
            layer_group = self._layer_groups[kind]
            return (
                len(get_checked_dataset(layer_group, str(entry_index)))
                if str(entry_index) in layer_group
                else 0
            )

    def read_layer(self, kind: str, index: int, rows: slice) -> np.ndarray | None:
        """Return `rows` of the layer `kind` of the entry at `index`, or None if the layer is absent."""
        with translate_read_errors(self.path):
            layer_group = self._layer_groups[kind]
            return read_dataset(layer_group, str(index), rows) if str(index) in layer_group else None

    def iter_layer_blocks(self, kind: str, index: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield `(rows, samples)` for each block of the layer `kind` of the entry at `index`."""
        if n_rows := self.get_layer_length(kind, index):
            with translate_read_errors(self.path):
                layer_group = self._layer_groups[kind]
                for rows in make_slices(
                    n_rows, max(1, _MAX_BLOCK_VALUES * n_rows // layer_group[str(index)].size)
                ):
                    yield rows, read_dataset(layer_group, str(index), rows)

    @functools.cached_property
    def _metadata_reader(self) -> MetadataReader:
        return MetadataReader(self._file["inputs"])

    @functools.cached_property
    def _layer_groups(self) -> dict[str, Any]:
        return {kind: self._file["inputs"].get(kind, {}) for kind in _LAYER_KINDS}
