"""The tasks of an encode job. Each task reads a range of the input and writes one shard."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from .. import _checks
from .._arrays import is_wide_integer
from .._files import format_error, resolve_path, resolve_paths
from ..exceptions import FileFormatError
from ..io.matrices import Matrix
from ..io.series import Series
from ..models.intercept import subtract_unrounded
from ..models.protocol import is_row_model
from ..problems.encoding import Encoding
from ..storage.codes_file import CodesWriter, get_stored_columns
from ..storage.input_table import InputEntry, InputTotals
from ..storage.shards import Shard, open_shard, read_shard, write_shard
from .encode_context import EncodeContext, TaskInputError, compute_solver_totals
from .inputs import Source
from .precision import get_sample_dtype
from .reconstruction_error import sum_squares
from .resumable import compute_fingerprint, get_shard_path
from .signal_groups import plan_aligned_slabs, split_rows
from .slabs import Slab

if TYPE_CHECKING:
    from .frame_coding import FrameEncoder
    from .patch_coding import PatchSlabEncoder

_SHARD_NAMING_VERSION = 2
"""The version that is hashed into shard names. Changing it invalidates the shards of interrupted jobs."""
_INPUT_DIGEST_KEY = "input_digest"
_FULL_PRECISION_KEY = "full_precision"
_MIN_RELIABLE_SQUARED_RESIDUAL = 1000
"""The minimum squared residual, in units of eps·‖x‖², at which the solver's rounding error is below 0.1%."""

_header_lock = threading.Lock()

type FileSignatures = tuple[tuple[int, ...], ...]


def get_rows_per_block(context: EncodeContext, matrix: Matrix) -> int:
    """Return the number of rows of `matrix` that are solved in one call: a multiple of the group size."""
    return max(1, context.block_size // matrix.shape[1] // context.group_size) * context.group_size


@dataclasses.dataclass(frozen=True)
class RowsTask:
    """A task that encodes the consecutive `rows` of `matrix`.

    `group_sizes` partitions `rows` if the job has one size per group of signals.
    """

    matrix: Matrix
    rows: slice
    group_sizes: np.ndarray | None = None

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def get_identity(self) -> list[Any]:
        """Return the values that distinguish this task's shard from the job's other shards."""
        array = self.matrix.array
        identity = [resolve_path(array.path), array.dataset, array.shape, self.matrix.by_column, self.rows]
        return identity if self.group_sizes is None else [*identity, self.group_sizes]

    def is_shard_current(self, context: EncodeContext, shard: Shard, inputs_may_have_changed: bool) -> bool:
        """Return whether `shard` was encoded from the current values of `rows`."""
        # Release 0.2.0 rounded 64-bit integers before encoding and hashing, so the digests of that release
        # differ.
        if not (inputs_may_have_changed or is_wide_integer(self.matrix.array.dtype)):
            return True
        hasher = xxhash.xxh3_128()
        for signals, _, _ in self._read_blocks(context):
            hasher.update(signals.data)
        with open_shard(shard.path) as reader:
            return bool(reader.settings.get(_INPUT_DIGEST_KEY) == hasher.hexdigest())

    def write_codes(self, context: EncodeContext, writer: CodesWriter) -> None:
        """Encode the rows into `writer`."""
        hasher, input_totals, array = xxhash.xxh3_128(), InputTotals(), self.matrix.array
        for signals, squared_norm, group_sizes in self._read_blocks(context):
            hasher.update(signals.data)
            encoding = context.encode_rows(signals, group_sizes=group_sizes)
            squared_error = _compute_squared_error(context, encoding, signals, squared_norm)
            input_totals = input_totals.merge_with(InputTotals(signals.size, squared_error, squared_norm))
            input_totals = input_totals.merge_with(compute_solver_totals(encoding))
            writer.add_codes(encoding.codes, get_stored_columns(encoding))
        input_shape = array.shape if self.matrix.by_token else (len(self.matrix), *self.matrix.signal_shape)
        input_entry = InputEntry(
            array.path.name,
            array.dtype.name,
            len(self),
            input_shape,
            first_row=self.rows.start,
            totals=input_totals,
        )
        writer.add_input(input_entry, {})
        writer.add_settings({_INPUT_DIGEST_KEY: hasher.hexdigest()})

    def _read_blocks(self, context: EncodeContext) -> Iterator[tuple[np.ndarray, float, np.ndarray | None]]:
        """Yield each block of signals, with its sum of squares and its entries of `group_sizes`."""
        start_row, rows_per_block = self.rows.start, get_rows_per_block(context, self.matrix)
        block_slices, block_group_sizes = zip(
            *split_rows(len(self), rows_per_block, self.group_sizes), strict=True
        )
        row_slices = [
            slice(start_row + block_slice.start, start_row + block_slice.stop) for block_slice in block_slices
        ]
        try:
            signal_blocks = self.matrix.iter_blocks(row_slices, preserve_integers=True, check_finite=False)
            for signals, row_slice, group_sizes in zip(
                signal_blocks, row_slices, block_group_sizes, strict=True
            ):
                squared_norm = sum_squares(
                    signals.astype(_checks.get_working_dtype(signals.dtype), copy=False)
                )
                if not math.isfinite(squared_norm):  # A finite sum proves that every value is finite.
                    self.matrix.check_finite_rows(signals, row_slice.start)
                yield signals, squared_norm, group_sizes
        except (ValueError, OSError) as error:
            raise TaskInputError(format_error(error)) from error


def _compute_squared_error(
    context: EncodeContext, encoding: Encoding, rows: np.ndarray, squared_norm: float
) -> float:
    """Return the squared error of the decoded `rows`, using `encoding.residual_norm` if that is accurate."""
    if context.has_signal_space_residuals:
        if (intercept := context.row_model.intercept) is not None:
            squared_norm += len(rows) * sum_squares(intercept)  # The solver receives rows minus intercept.
        squared_error = sum_squares(encoding.residual_norm * (1 if encoding.norm is None else encoding.norm))
        if (
            squared_error
            >= _MIN_RELIABLE_SQUARED_RESIDUAL * np.finfo(context.solver_dtype).eps * squared_norm
        ):
            return squared_error
    return sum_squares(subtract_unrounded(rows, context.decode_rows(encoding, rows.dtype)))


@dataclasses.dataclass(frozen=True)
class SeriesTask:
    """A task that encodes the files in `sources`, or only `slabs` of a single file."""

    sources: list[Source]
    signatures: list[FileSignatures]
    slabs: list[Slab] | None = None

    def __len__(self) -> int:
        return len(self.sources)

    def get_identity(self) -> list[Any]:
        """Return the values that distinguish this task's shard from the job's other shards."""
        return [
            resolve_paths(source.path for source in self.sources),
            [(source.name, source.axes) for source in self.sources],
            self.signatures,
            self.slabs,
        ]

    def is_shard_current(self, context: EncodeContext, shard: Shard, inputs_may_have_changed: bool) -> bool:
        """Return False if release 0.2.0 rounded the samples of `shard`.

        Modified input files need no check, because their signatures are hashed into the shard name.
        """
        if not _has_wide_samples(context, shard.inputs):
            return True
        with open_shard(shard.path) as reader:
            return _FULL_PRECISION_KEY in reader.settings

    def write_codes(self, context: EncodeContext, writer: CodesWriter) -> None:
        """Encode the files or slabs into `writer`."""
        error_messages = []
        encoder = _make_slab_encoder(context, writer)
        for source, signatures in zip(self.sources, self.signatures, strict=True):
            try:
                all_series = self._read_series(source, signatures)
                for slab in self.slabs or plan_aligned_slabs(context, all_series, str(source.path)):
                    encoder.add_slab(source, all_series[slab.series_index], slab)
            except ValueError as error:
                error_messages.append(source.describe_error(error))
        if error_messages:
            raise TaskInputError(*error_messages)
        encoder.flush_batch()
        if _has_wide_samples(context, writer.inputs):
            writer.add_settings({_FULL_PRECISION_KEY: True})

    def _read_series(self, source: Source, signatures: FileSignatures) -> list[Series]:
        try:
            if self.slabs:
                with _header_lock:
                    return _read_cached_headers(source, signatures)
            return [series.load_if_small() for series in source.read_all_series()]
        except OSError as error:  # A read error is an input error, unlike an error from writing the shard.
            raise ValueError(source.describe_error(error)) from error


type Task = RowsTask | SeriesTask


def _has_wide_samples(context: EncodeContext, input_entries: list[InputEntry]) -> bool:
    """Return whether any of `input_entries` has a dtype that the solver's dtype cannot represent."""
    solver_dtype = context.solver_dtype
    return any(
        get_sample_dtype(input_entry.dtype, solver_dtype) != solver_dtype for input_entry in input_entries
    )


@functools.lru_cache(maxsize=2)
def _read_cached_headers(source: Source, signatures: FileSignatures) -> list[Series]:
    """Return the series of `source`, cached across tasks. `signatures` is only part of the cache key."""
    return source.read_all_series()


@contextlib.contextmanager
def clear_header_cache_on_exit() -> Iterator[None]:
    """Clear the cache of `_read_cached_headers` on exit."""
    try:
        yield
    finally:
        _read_cached_headers.cache_clear()


def get_task_shard_path(context: EncodeContext, task: Task) -> Path:
    """Return the shard path of `task`. The file name is a hash of the settings and the task's identity."""
    shard_key = [_SHARD_NAMING_VERSION, context.settings, context.sharded, task.get_identity()]
    return get_shard_path(context.job_directory, compute_fingerprint(shard_key))


def run_task(context: EncodeContext, inputs_may_have_changed: bool, task: Task) -> Shard | list[str]:
    """Reuse or write the shard of `task`, and return it. Return error messages if the input is invalid."""
    shard_path = get_task_shard_path(context, task)
    try:
        with contextlib.suppress(FileFormatError):  # A corrupt shard is encoded again.
            if shard_path.exists():
                shard = read_shard(shard_path)
                if task.is_shard_current(context, shard, inputs_may_have_changed):
                    return shard
        write_codes = functools.partial(task.write_codes, context)
        return write_shard(
            shard_path, context.model, context.settings, write_codes, persistent=context.sharded
        )
    except TaskInputError as error:
        return [str(message) for message in error.args]


def _make_slab_encoder(context: EncodeContext, writer: CodesWriter) -> PatchSlabEncoder | FrameEncoder:
    """Return the encoder for `context.model`. Only its module is imported, to reduce the start-up time."""
    if is_row_model(context.model):
        from .patch_coding import PatchSlabEncoder

        return PatchSlabEncoder(context, writer)
    from .frame_coding import FrameEncoder

    return FrameEncoder(context, writer)
