"""A shard directory: codes files called shards, and an index that lists them with their hashes."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash
from scipy.sparse import csr_array, vstack

from ..exceptions import FileFormatError
from ..io.errors import InvalidContentError, check_read_memory, translate_read_errors
from ..models.protocol import Model
from .codes_file import CodeCounts, CodesBlock, CodesFileReader, CodesWriter, create_codes_file
from .consistency import check_codes_shape, check_input_entries
from .container import INDEX_NAME, create_file, open_file
from .datasets import append_rows, read_attributes, read_dataset, write_attributes
from .input_table import InputEntry, append_entry, read_input_table, write_input_table
from .models import write_model

SHARD_NAME_PATTERN = re.compile(r"shard-\d+\.h5")
_SMALL_MODEL_BYTES = 1 << 21
"""The size up to which every shard stores the model. A larger model is stored only if `codes_bytes` is
at least the model size."""
_BYTES_PER_NONZERO = 8
"""The storage size of one non-zero: a float32 coefficient and an int32 atom index."""
_MAX_LISTED_SHARDS = 5
"""The maximum number of missing shards that an error message lists by name."""


def make_shard_names(n_shards: int) -> list[str]:
    """Return `n_shards` file names that sort in the order of the codes."""
    n_digits = max(5, len(str(n_shards)))
    return [f"shard-{index:0{n_digits}}.h5" for index in range(n_shards)]


@dataclasses.dataclass(frozen=True)
class Shard:
    """The summary of a shard, from which the index is written without opening the shard."""

    path: Path
    counts: CodeCounts
    inputs: list[InputEntry]
    digest: str  # Empty for a new shard that is merged instead of indexed.


def write_shard(
    path: Path,
    model: Model,
    settings: dict[str, Any],
    write_contents: Callable[[CodesWriter], None],
    *,
    persistent: bool,
) -> Shard:
    """Write the codes that `write_contents` adds to a shard at `path`.

    A shard that is not `persistent` is merged immediately, so it neither stores `model` nor is hashed.
    """
    with create_codes_file(path, model, settings | {"shard": True}, with_model=False) as writer:
        write_contents(writer)
        codes_bytes = _BYTES_PER_NONZERO * writer.counts.n_nonzero
        if persistent and model.pixel_atoms.nbytes <= max(_SMALL_MODEL_BYTES, codes_bytes):
            write_model(writer.file, model)
    return Shard(path, writer.counts, writer.inputs, _compute_file_digest(path) if persistent else "")


@contextlib.contextmanager
def open_shard(path: Path) -> Iterator[CodesFileReader]:
    """Yield a reader for the shard at `path`."""
    with open_file(path, "codes") as file:
        yield CodesFileReader(file)


def read_shard(path: Path) -> Shard:
    """Return the summary of the shard at `path`. Reading the codes verifies their checksums."""
    with open_shard(path) as reader:
        return Shard(
            path,
            CodeCounts.from_blocks(reader.iter_blocks()),
            reader.read_inputs(),
            _compute_file_digest(path),
        )


def _compute_file_digest(path: Path) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


class ShardIndex:
    """The index of `shards`, which are in the order of their codes."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self.paths: list[Path] = []
        self.counts = CodeCounts()
        self.inputs: list[InputEntry] = []
        self._columns: dict[str, list[int | bytes]] = {}
        for shard in shards:
            for entry in shard.inputs:
                append_entry(self.inputs, entry)
            self.paths.append(shard.path)
            self.counts = self.counts.merge_with(shard.counts)
            table_row: dict[str, int | bytes] = {
                "n_signals": shard.counts.n_signals,
                "n_nonzero": shard.counts.n_nonzero,
                "first_input": len(self.inputs) - len(shard.inputs),
                "n_inputs": len(shard.inputs),
                "xxh3_128": shard.digest.encode(),
            }
            for name, cell_value in table_row.items():
                self._columns.setdefault(name, []).append(cell_value)

    def write_file(self, directory: Path, model: Model, settings: dict[str, Any]) -> None:
        """Write the index to `directory`, where the shards have the names from `make_shard_names`."""
        with create_file(directory / INDEX_NAME, "sharded codes", overwrite=True) as file:
            write_model(file, model)
            write_attributes(file.create_group("settings"), settings)
            write_input_table(file.create_group("inputs"), self.inputs)
            shard_table = file.create_group("shards")
            shard_table.attrs["shape"] = (self.counts.n_signals, model.n_atoms)
            append_rows(shard_table, "name", np.array(make_shard_names(len(self.paths)), "S"), final=True)
            for name, column in self._columns.items():
                append_rows(shard_table, name, np.array(column), final=True)


class ShardedCodesReader:
    """Reads a shard directory with the interface of `CodesFileReader`.

    A shard is opened on first use, after its hash is verified against the index.
    """

    def __init__(self, index_file: h5py.File) -> None:
        self._index_file = index_file
        self.path = index_file.filename
        with translate_read_errors(self.path):
            shard_table = index_file["shards"]
            self.settings = read_attributes(index_file["settings"])
            self.n_signals, self.n_atoms = map(int, shard_table.attrs["shape"])
            shard_names = list(map(os.fsdecode, read_dataset(shard_table, "name")))
            self._digests = list(map(os.fsdecode, read_dataset(shard_table, "xxh3_128")))
            self._n_nonzero = read_dataset(shard_table, "n_nonzero")
            self._input_starts = read_dataset(shard_table, "first_input")
            self._input_stops = self._input_starts + read_dataset(shard_table, "n_inputs")
            self._row_offsets = [0, *itertools.accumulate(read_dataset(shard_table, "n_signals").tolist())]
            column_lengths = {len(self._digests), len(self._input_stops), len(self._row_offsets) - 1}
            if (
                not shard_names
                or column_lengths != {len(shard_names)}
                or self._row_offsets[-1] != self.n_signals
            ):
                raise InvalidContentError(f"its shard table does not match {self.n_signals:,} signals")
            if not all(map(SHARD_NAME_PATTERN.fullmatch, shard_names)):
                raise InvalidContentError("its shard table lists a file that is not a shard")
            check_codes_shape(index_file, self.n_atoms)
        self._shard_paths = [Path(self.path).with_name(name) for name in shard_names]
        self.files = [Path(self.path), *self._shard_paths]
        self._verified_indices: set[int] = set()
        self._open_readers: dict[int, CodesFileReader] = {}
        self._exit_stack = contextlib.ExitStack()
        self._layer_offsets: dict[tuple[str, int], list[int]] = {}

    def close(self) -> None:
        """Close the open shard, if any."""
        self._open_readers.clear()
        self._exit_stack.close()

    @property
    def column_names(self) -> list[str]:
        return self._open_shard(0).column_names

    def iter_shards(self) -> Iterator[CodesFileReader]:
        """Yield a reader for each shard. Each reader is closed when the iterator advances."""
        self.check_shards_exist()
        return map(self._open_shard, range(len(self._shard_paths)))

    def check_shards_exist(self) -> None:
        """Raise FileFormatError if any shard is missing, so that a job fails before processing any rows."""
        if missing_names := [path.name for path in self._shard_paths if not path.exists()]:
            n_unlisted = len(missing_names) - _MAX_LISTED_SHARDS
            raise FileFormatError(
                f"{self._shard_paths[0].parent} is missing {', '.join(missing_names[:_MAX_LISTED_SHARDS])}"
                + (f" and {n_unlisted:,} more" if n_unlisted > 0 else "")
            )

    def read_codes(self, rows: slice) -> csr_array:
        shard_ranges = _split_rows(self._row_offsets, rows)
        if len(shard_ranges) > 2:
            n_nonzero = sum(int(self._n_nonzero[shard_index]) for shard_index, _ in shard_ranges[1:-1])
            # The shards' matrices and the concatenated matrix are allocated simultaneously.
            check_read_memory(2 * _BYTES_PER_NONZERO * n_nonzero, f"{self.path}: reading these codes")
        shard_codes = [
            self._open_shard(shard_index).read_codes(shard_rows) for shard_index, shard_rows in shard_ranges
        ]
        return shard_codes[0] if len(shard_codes) == 1 else vstack(shard_codes, format="csr")

    def iter_blocks(self) -> Iterator[CodesBlock]:
        for shard in self.iter_shards():
            yield from shard.iter_blocks()

    def read_column(self, name: str, rows: slice) -> np.ndarray | None:
        shard_ranges = _split_rows(self._row_offsets, rows)
        return _concatenate_optional(
            [
                self._open_shard(shard_index).read_column(name, shard_rows)
                for shard_index, shard_rows in shard_ranges
            ]
        )

    def read_columns(self, rows: slice) -> dict[str, np.ndarray]:
        shard_ranges = _split_rows(self._row_offsets, rows)
        columns_by_shard = [
            self._open_shard(shard_index).read_columns(shard_rows) for shard_index, shard_rows in shard_ranges
        ]
        return {
            name: np.concatenate([shard_columns[name] for shard_columns in columns_by_shard])
            for name in columns_by_shard[0]
        }

    def read_inputs(self) -> list[InputEntry]:
        with translate_read_errors(self.path):
            input_entries = read_input_table(self._index_file, self.n_signals)
            check_input_entries(self._index_file, input_entries, self.n_signals)
        return input_entries

    def read_metadata(self, index: int, entry: InputEntry) -> dict[str, Any]:
        shard, local_index = self._locate_entry(self._find_shards(index)[0], index)
        return shard.read_metadata(local_index, entry)

    def read_layer(self, kind: str, index: int, rows: slice) -> np.ndarray | None:
        shard_indices = self._find_shards(index)
        if (kind, index) not in self._layer_offsets:
            entry_locations = (self._locate_entry(shard_index, index) for shard_index in shard_indices)
            layer_lengths = (
                shard.get_layer_length(kind, local_index) for shard, local_index in entry_locations
            )
            self._layer_offsets = {(kind, index): [0, *itertools.accumulate(layer_lengths)]}
        layer_blocks = []
        for shard_offset, shard_rows in _split_rows(self._layer_offsets[kind, index], rows):
            shard, local_index = self._locate_entry(shard_indices[shard_offset], index)
            layer_blocks.append(shard.read_layer(kind, local_index, shard_rows))
        return _concatenate_optional(layer_blocks)

    def iter_layer_blocks(self, kind: str, index: int) -> Iterator[tuple[slice, np.ndarray]]:
        start = 0
        for shard_index in self._find_shards(index):
            shard, local_index = self._locate_entry(shard_index, index)
            for _, samples in shard.iter_layer_blocks(kind, local_index):
                yield slice(start, start + len(samples)), samples
                start += len(samples)

    def _find_shards(self, entry_index: int) -> range:
        """Return the indices of the shards that contain rows of the entry at `entry_index`."""
        shard_indices = range(
            bisect.bisect_right(self._input_stops, entry_index),
            bisect.bisect_right(self._input_starts, entry_index),
        )
        if not shard_indices:
            raise FileFormatError(f"{self.path} is damaged: no shard contains input {entry_index}")
        return shard_indices

    def _locate_entry(self, shard_index: int, entry_index: int) -> tuple[CodesFileReader, int]:
        """Return the reader of shard `shard_index`, and `entry_index` converted to its local index."""
        return self._open_shard(shard_index), entry_index - int(self._input_starts[shard_index])

    def _open_shard(self, shard_index: int) -> CodesFileReader:
        """Return the reader of shard `shard_index`, which stays open until another shard is requested."""
        if shard_index not in self._open_readers:
            self.close()
            path = self._shard_paths[shard_index]
            if shard_index not in self._verified_indices:
                if not path.exists():
                    raise FileFormatError(f"{path.parent} is missing {path.name}")
                if _compute_file_digest(path) != self._digests[shard_index]:
                    raise FileFormatError(
                        f"{path} does not match its hash in {INDEX_NAME}: it is damaged or modified"
                    )
                self._verified_indices.add(shard_index)
            reader = self._exit_stack.enter_context(open_shard(path))
            n_listed_signals = self._row_offsets[shard_index + 1] - self._row_offsets[shard_index]
            if reader.n_signals != n_listed_signals:
                raise FileFormatError(
                    f"{self.path} is damaged: it lists {n_listed_signals:,} signals for {path.name}, "
                    f"which has {reader.n_signals:,}"
                )
            self._open_readers[shard_index] = reader
        return self._open_readers[shard_index]


def _split_rows(row_offsets: list[int], row_slice: slice) -> list[tuple[int, slice]]:
    """Return ``(block_index, local_rows)`` for each block that `row_slice` overlaps; the list is never empty.

    Block i has the rows from ``row_offsets[i]`` up to ``row_offsets[i + 1]``.
    """
    start, stop, _ = row_slice.indices(row_offsets[-1])
    start_index = min(bisect.bisect_right(row_offsets, start), len(row_offsets) - 1) - 1
    return [
        (
            block_index,
            slice(max(start - row_offsets[block_index], 0), max(stop - row_offsets[block_index], 0)),
        )
        for block_index in range(start_index, max(start_index + 1, bisect.bisect_left(row_offsets, stop)))
    ]


def _concatenate_optional(blocks: list[np.ndarray | None]) -> np.ndarray | None:
    present_blocks = [block for block in blocks if block is not None]
    return np.concatenate(present_blocks) if present_blocks else None
