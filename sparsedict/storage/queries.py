"""Streaming queries over all the codes in a file, a shard directory or a sparse array."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, sparray, spmatrix

from .. import _checks
from .._files import StrPath
from ..problems.encoding import Encoding
from .codes import open_codes

_POOLING_METHODS = ("max", "mean", "sum", "count")


def pool_codes(
    path: StrPath | Encoding | sparray | spmatrix, how: str = "max", *, group_size: ArrayLike | None = None
) -> np.ndarray:
    """Pool the codes of each input, or of each group of rows, into one feature vector. Files are streamed.

    Absolute values of the coefficients are pooled, because a patch and its negation have the same feature.

    Parameters
    ----------
    path : path, Encoding or sparse array
        A file or a shard directory from `encode_file`, or codes in memory, which count as one input.
    how : {"max", "mean", "sum", "count"}, default "max"
        For each atom: the maximum, mean or sum of its coefficients over the image's patches, or the
        number of non-zeros. With filters, the mean is over the image's pixels.
    group_size : int or sequence of int, optional
        Pool groups of consecutive rows instead of inputs, such as the tokens of each sequence: one size for
        all groups, or one size per group.

    Returns
    -------
    ndarray of shape (n_inputs, n_atoms) or (n_groups, n_atoms)
        In the codes' precision, with one row per image, volume, signal or matrix. Each page of a
        file has its own row. `load_inputs` identifies the rows.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("a.npy", [[3.0, 0.0], [-5.0, 2.0]])
    >>> np.save("b.npy", [[0.0, 4.0]])
    >>> _ = sd.encode_file(["a.npy", "b.npy"], "codes.h5", np.eye(2), alpha=1.0)
    >>> sd.pool_codes("codes.h5")
    array([[4., 1.],
           [0., 3.]])
    >>> sd.pool_codes(sd.load_codes("codes.h5"), "sum", group_size=[1, 2])
    array([[2., 0.],
           [4., 4.]])
    """
    how = _checks.check_choice(how, "how", _POOLING_METHODS)
    if not isinstance(path, str | os.PathLike):
        codes = _check_sparse_codes(path)
        n_signals, n_atoms = codes.shape
        row_counts = (
            np.array([n_signals]) if group_size is None else _check_group_sizes(group_size, n_signals)
        )
        return _pool_blocks([codes], n_atoms, codes.dtype, how, row_counts, row_counts)
    with open_codes(path) as reader:
        input_entries = reader.read_inputs()
        row_counts = mean_divisors = np.array([input_entry.n_signals for input_entry in input_entries])
        if "convolutional" in reader.settings:  # Positions with an all-zero code have no row.
            if group_size is not None:
                raise ValueError(f"group_size does not apply to the codes of filters in {path}; omit it")
            mean_divisors = np.array(
                [input_entry.totals.n_values // max(input_entry.channels, 1) for input_entry in input_entries]
            )
        elif group_size is not None:
            row_counts = mean_divisors = _check_group_sizes(group_size, reader.n_signals)
        code_blocks, dtype = (
            (codes for codes, _ in reader.iter_blocks()),
            reader.read_codes(slice(0, 0)).dtype,
        )
        return _pool_blocks(code_blocks, reader.n_atoms, dtype, how, row_counts, mean_divisors)


def _check_sparse_codes(sparse_codes: Any) -> csr_array:
    """Return the codes in `sparse_codes` as a float CSR array without duplicate entries or explicit zeros."""
    if isinstance(sparse_codes, Encoding):
        return sparse_codes.codes
    if not issparse(sparse_codes):
        raise TypeError(
            f"path must be a path, an Encoding or a SciPy sparse array, not "
            f"{type(sparse_codes).__name__}; convert dense codes with scipy.sparse.csr_array"
        )
    if sparse_codes.ndim != 2 or sparse_codes.dtype.kind not in "biufc":
        raise ValueError(
            f"the codes must be a numeric matrix, but are {sparse_codes.dtype} of shape {sparse_codes.shape}"
        )
    codes = csr_array(sparse_codes, dtype=_checks.get_working_dtype(sparse_codes.dtype), copy=True)
    codes.sum_duplicates()
    codes.eliminate_zeros()
    _checks.check_finite_values(codes.data, "the sparse array of codes")
    return codes


def _check_group_sizes(group_size: ArrayLike, n_signals: int) -> np.ndarray:
    """Return the row count of each group. Raise ValueError unless the groups partition `n_signals` rows."""
    row_counts = np.array(
        [_checks.check_int(row_count, "group_size") for row_count in np.ravel(group_size).tolist()], int
    )
    if np.ndim(group_size) == 0:
        row_counts = np.repeat(row_counts, n_signals // row_counts[0])
    if row_counts.sum() != n_signals:
        raise ValueError(
            f"group_size must partition the {n_signals:,} rows of the codes, but its groups have "
            f"{row_counts.sum():,} rows in total"
        )
    return row_counts


def _pool_blocks(
    code_blocks: Iterable[csr_array],
    n_atoms: int,
    dtype: np.dtype,
    pooling_method: str,
    row_counts: np.ndarray,
    mean_divisors: np.ndarray,
) -> np.ndarray:
    """Pool `code_blocks` in consecutive groups of `row_counts` rows. Means divide by `mean_divisors`."""
    n_groups = len(row_counts)
    _checks.check_available_memory(n_groups * n_atoms * dtype.itemsize, f"pooling {n_groups:,} inputs")
    pooled_codes = np.zeros((n_groups, n_atoms), _checks.get_real_dtype(dtype))
    row_offsets = np.cumsum([0, *row_counts])
    # A group can span several blocks, so `group_sums` accumulates across blocks, in float64.
    group_index, group_sums, start_row = 0, np.zeros(n_atoms), 0
    for codes in code_blocks:
        pooled_codes = _promote_array(pooled_codes, codes.data.real.dtype)
        stop_row = start_row + codes.shape[0]
        magnitudes = abs(codes.data)
        while group_index < n_groups and row_offsets[group_index] < stop_row:
            row_bounds = np.clip(row_offsets[group_index : group_index + 2], start_row, stop_row) - start_row
            nonzero_slice = slice(*codes.indptr[row_bounds])
            atom_indices = codes.indices[nonzero_slice]
            if pooling_method == "max":
                np.maximum.at(pooled_codes[group_index], atom_indices, magnitudes[nonzero_slice])
            else:
                group_sums += np.bincount(
                    atom_indices, None if pooling_method == "count" else magnitudes[nonzero_slice], n_atoms
                )
                pooled_codes[group_index] = group_sums / (
                    max(mean_divisors[group_index], 1) if pooling_method == "mean" else 1
                )
            if row_offsets[group_index + 1] > stop_row:
                break
            group_index += 1
            group_sums[:] = 0
        start_row = stop_row
    return pooled_codes


def _promote_array(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `array` in a dtype that also represents `dtype`. Shards can differ in precision."""
    return array.astype(np.result_type(array.dtype, dtype), copy=False)


class TopSignals(NamedTuple):
    """The result of `top_signals`. Both arrays have the shape (n_atoms, n)."""

    rows: np.ndarray
    weights: np.ndarray


def top_signals(path: StrPath | Encoding | sparray | spmatrix, n: int = 10) -> TopSignals:
    """Find the signals with the largest coefficients for each atom. Files are streamed.

    Parameters
    ----------
    path : path, Encoding or sparse array
        A file or a shard directory from `encode_file`, or codes in memory.
    n : int, default 10
        The number of signals per atom.

    Returns
    -------
    rows : ndarray of shape (n_atoms, n)
        Row indices in descending order of absolute coefficient; ties are broken by the lower index. If fewer
        than `n` signals use an atom, the remaining entries are -1. `load_details` returns a row's source.
    weights : ndarray of shape (n_atoms, n)
        The signed or complex coefficients, and 0 where the row is -1.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("signals.npy", [[3.0, 0.0], [-5.0, 2.0], [2.0, 0.0]])
    >>> _ = sd.encode_file("signals.npy", "codes.h5", np.eye(2), alpha=1.0)
    >>> rows, weights = sd.top_signals("codes.h5", n=2)
    >>> rows.tolist(), weights.round(6).tolist()
    ([[1, 0], [1, -1]], [[-4.0, 2.0], [1.0, 0.0]])
    >>> sd.top_signals(sd.lasso(np.load("signals.npy"), np.eye(2), 1.0), n=2).rows.tolist()
    [[1, 0], [1, -1]]
    """
    n = _checks.check_int(n, "n")
    if not isinstance(path, str | os.PathLike):
        codes = _check_sparse_codes(path)
        return _select_top_signals([codes], codes.shape[1], n)
    with open_codes(path) as reader:
        return _select_top_signals((codes for codes, _ in reader.iter_blocks()), reader.n_atoms, n)


def _select_top_signals(code_blocks: Iterable[csr_array], n_atoms: int, signals_per_atom: int) -> TopSignals:
    _checks.check_available_memory(
        16 * n_atoms * signals_per_atom, f"n={signals_per_atom:,} signals for each of {n_atoms:,} atoms"
    )
    top_entries = TopSignals(
        np.full((n_atoms, signals_per_atom), -1, np.int64), np.zeros((n_atoms, signals_per_atom), np.float32)
    )
    start_row = 0
    for codes in code_blocks:
        top_entries = TopSignals(top_entries.rows, _promote_array(top_entries.weights, codes.dtype))
        # After the first blocks, few coefficients exceed the n-th largest coefficient of their atom.
        candidate_indices = np.flatnonzero(abs(codes.data) > abs(top_entries.weights[:, -1])[codes.indices])
        row_indices = start_row + np.searchsorted(codes.indptr, candidate_indices, side="right") - 1
        _merge_candidates(
            top_entries, codes.indices[candidate_indices], row_indices, codes.data[candidate_indices]
        )
        start_row += codes.shape[0]
    return top_entries


def _merge_candidates(
    top_entries: TopSignals, atom_indices: np.ndarray, row_indices: np.ndarray, coefficients: np.ndarray
) -> None:
    """Merge `coefficients` into `top_entries` in place. `row_indices` must exceed `top_entries.rows`."""
    signals_per_atom, updated_atom_indices = top_entries.rows.shape[1], np.unique(atom_indices)
    atom_indices = np.concatenate([np.repeat(updated_atom_indices, signals_per_atom), atom_indices])
    row_indices = np.concatenate([top_entries.rows[updated_atom_indices].ravel(), row_indices])
    coefficients = np.concatenate([top_entries.weights[updated_atom_indices].ravel(), coefficients])
    sort_order = np.lexsort((-abs(coefficients), atom_indices))  # The stable sort breaks ties by row index.
    selected_indices = sort_order[
        np.searchsorted(atom_indices[sort_order], updated_atom_indices)[:, None] + np.arange(signals_per_atom)
    ]
    top_entries.rows[updated_atom_indices] = row_indices[selected_indices]
    top_entries.weights[updated_atom_indices] = coefficients[selected_indices]
