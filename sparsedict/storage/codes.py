"""Reading codes from a file or a shard directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from .._files import StrPath
from .codes_file import CodesFileReader
from .container import CODES_CONTENTS, identify_file, open_file
from .exports import is_export_format
from .shards import ShardedCodesReader

type CodesReader = CodesFileReader | ShardedCodesReader


@contextlib.contextmanager
def open_codes(path: StrPath) -> Iterator[CodesReader]:
    """Yield a reader for the codes file or shard directory at `path`."""
    with open_file(path, *CODES_CONTENTS) as file:
        if file.attrs["content"] == "codes":
            yield CodesFileReader(file)
        else:
            with contextlib.closing(ShardedCodesReader(file)) as reader:
                yield reader


def list_stored_files(path: StrPath) -> list[Path]:
    """Return the files that store the model or codes at `path`, which outputs must not overwrite."""
    if is_export_format(path) or identify_file(path)[0] != "sharded codes":
        return [Path(path)]
    with open_codes(path) as reader:
        return reader.files


def _resolve_rows(row_slice: slice | None, n_rows: int) -> tuple[slice, int]:
    """Return the smallest contiguous slice that covers `row_slice`, and the step of `row_slice`."""
    if row_slice is not None and not isinstance(row_slice, slice):
        raise TypeError(f"rows must be a slice or None, not {type(row_slice).__name__}")
    row_indices = range(n_rows)[row_slice or slice(None)]
    if not row_indices:
        return slice(0, 0), row_indices.step
    return slice(
        min(row_indices[0], row_indices[-1]), max(row_indices[0], row_indices[-1]) + 1
    ), row_indices.step


def load_codes(path: StrPath, rows: slice | None = None) -> csr_array:
    """Read all the codes in a file, or a slice of its rows.

    Parameters
    ----------
    path : path
        A file or a shard directory from `encode_file`.
    rows : slice, optional
        The rows to read; all by default.

    Returns
    -------
    csr_array of shape (n_rows, n_atoms)

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("signals.npy", 3 * np.eye(4))
    >>> _ = sd.encode_file("signals.npy", "codes.h5", np.eye(4), alpha=1.0)
    >>> sd.load_codes("codes.h5", rows=slice(1, 2)).toarray()
    array([[0., 2., 0., 0.]])
    """
    with open_codes(path) as reader:
        covering_rows, row_step = _resolve_rows(rows, reader.n_signals)
        return (
            reader.read_codes(covering_rows)
            if row_step == 1
            else reader.read_codes(covering_rows)[::row_step]
        )


def load_details(path: StrPath, rows: slice | None = None) -> dict[str, np.ndarray]:
    """Read the per-signal data that is stored with the codes, with one entry per row.

    Parameters
    ----------
    path : path
        A file or a shard directory from `encode_file`.
    rows : slice, optional
        The rows to read; all by default.

    Returns
    -------
    dict of str to ndarray
        "input" and "page" identify a signal's source file and frame, and "row" is its index in the
        frame. A patch also has a "position": its plane, then its start index on each axis. The other
        keys, where they apply, are "gap", "residual_norm", "converged", and the "mean" and "norm" that
        preprocessing removed.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("signals.npy", 3 * np.eye(4))
    >>> _ = sd.encode_file("signals.npy", "codes.h5", np.eye(4), alpha=1.0)
    >>> details = sd.load_details("codes.h5", rows=slice(2, 4))
    >>> details["input"].tolist(), details["row"].tolist()
    (['signals.npy', 'signals.npy'], [2, 3])
    """
    with open_codes(path) as reader:
        covering_rows, row_step = _resolve_rows(rows, reader.n_signals)
        details, input_entries = reader.read_columns(covering_rows), reader.read_inputs()
    row_offsets = np.cumsum([0, *(input_entry.n_signals for input_entry in input_entries)])
    row_indices = np.arange(covering_rows.start, covering_rows.stop)
    entry_indices = np.searchsorted(row_offsets, row_indices, side="right") - 1
    details["input"] = np.array([input_entry.name for input_entry in input_entries], object)[entry_indices]
    details["page"] = np.array([input_entry.page for input_entry in input_entries])[entry_indices]
    details["row"] = (
        row_indices - row_offsets[entry_indices] + np.where(entry_indices == 0, input_entries[0].first_row, 0)
    )
    details["converged"] = details["converged"].astype(bool)
    return {name: column[::row_step] for name, column in details.items()}


def load_inputs(path: StrPath) -> dict[str, np.ndarray]:
    """List the encoded inputs: one entry per image, volume, signal or matrix, in the order of the codes.

    Parameters
    ----------
    path : path
        A file or a shard directory from `encode_file`.

    Returns
    -------
    dict of str to ndarray
        "input" and "page" identify the file and the frame, as in `load_details`. The codes of an input are
        the rows from "start" up to "stop". The entries match the rows of `pool_codes`.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("a.npy", np.eye(4))
    >>> np.save("b.npy", np.ones((2, 4)))
    >>> _ = sd.encode_file(["a.npy", "b.npy"], "codes.h5", np.eye(4), alpha=0.5)
    >>> inputs = sd.load_inputs("codes.h5")
    >>> inputs["input"].tolist(), inputs["start"].tolist(), inputs["stop"].tolist()
    (['a.npy', 'b.npy'], [0, 4], [4, 6])
    """
    with open_codes(path) as reader:
        input_entries = reader.read_inputs()
    row_offsets = np.cumsum([0, *(input_entry.n_signals for input_entry in input_entries)])
    return {
        "input": np.array([input_entry.name for input_entry in input_entries], object),
        "page": np.array([input_entry.page for input_entry in input_entries]),
        "start": row_offsets[:-1],
        "stop": row_offsets[1:].copy(),
    }
