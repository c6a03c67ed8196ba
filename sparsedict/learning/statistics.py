"""The sums over a batch from which the atoms are updated, computed on threads.

Each sum has a fixed order that depends only on the batch, so no result depends on the thread count.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays import as_readonly, make_aligned_empty, make_aligned_zeros, round_up
from .._kernels.learning import regression as regression_kernels
from .._kernels.learning import updates as kernels
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT
from .._parallel import count_tasks, make_slices, parallel_map, raise_if_cancelled
from .._rows import get_csr_arrays
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from ..solvers.prepared import PreparedAtoms
from .batch_coding import BatchCoder, CodeMetrics
from .structure import view_as_complex, view_as_real

type CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The indptr, indices and data that `get_csr_arrays` returns."""

MIN_FEATURES_FOR_DENSE_PRODUCTS = 512
"""The break-even `n_features` above which forming WᵀW is faster than sparse products."""
_DENSE_PRODUCT_SPEEDUP = 5
"""The throughput ratio of dense to sparse matrix products, per matrix entry."""
_MAX_FEATURES_PER_BLOCK = 1024
"""Keeps a block of the atoms' columns in the CPU cache."""
_MIN_FEATURES_PER_BLOCK = 32
"""The granularity of feature blocks, at which a task reads two adjacent cache lines of a float32 row."""
_MIN_NONZERO_PER_ATOM_IN_CHUNK = 32
"""The minimum non-zero count per atom in a chunk, at which summing the chunks' gradients is negligible."""
_MAX_SIGNAL_CHUNKS = 16
"""Bounds the memory of the chunks' gradients. Feature blocks provide further tasks."""
_MULTIPLICATIONS_PER_ELEMENT_COST = 4
"""The number of cached SIMD multiplications that take as long as one element of a pass over memory."""
_MULTIPLICATIONS_PER_CALL = 1 << 29
"""Bounds the duration of a kernel call, which cannot be interrupted."""


class BatchStatistics(NamedTuple):
    """Sums over the signals of one batch, with one entry per atom."""

    negative_gradient: np.ndarray  # Σ conj(w)·residual, as real views with padding
    usage: np.ndarray  # Σ |w|²
    curvature: np.ndarray  # Σ |w|·‖code‖₁, the Gershgorin bound on WᵀW for a simultaneous update


class LinearModel(NamedTuple):
    """The least-squares problem ``rows ≈ codes @ atoms`` of a batch, in real arithmetic.

    A complex product w·d is ``w.real·d + w.imag·(i·d)``, so complex atom j becomes the real views of d and
    i·d, at the indices 2j and 2j + 1.
    """

    rows: np.ndarray
    codes: csr_array
    atoms: PreparedAtoms

    @classmethod
    def from_codes(cls, codes: csr_array, signals: Signals, D: Dictionary) -> LinearModel:
        """Return the problem for `codes`. As in EM, missing values are imputed by the reconstruction."""
        rows = signals.rows
        if codes.dtype.kind == "c":
            embedded_atoms = np.stack([D.atoms, 1j * D.atoms], axis=1).reshape(2 * D.n_atoms, D.n_features)
            atoms = PreparedAtoms(view_as_real(embedded_atoms), rows.dtype)
            embedded_indices = (2 * codes.indices[:, None] + np.arange(2, dtype=np.int32)).ravel()
            embedded_arrays = view_as_real(codes.data), embedded_indices, 2 * codes.indptr
            codes = csr_array(embedded_arrays, (len(rows), atoms.n_atoms))
        else:
            atoms = D.atom_cache.get_prepared(rows.dtype)
        if signals.observed is not None:
            rows = np.where(signals.observed, rows, atoms.reconstruct_signals(codes))
        return cls(rows, codes, atoms)


def compute_batch_statistics(
    coder: BatchCoder, signals: Signals, D: Dictionary, n_threads: int
) -> tuple[BatchStatistics, CodeMetrics]:
    """Encode `signals` on `D`, and return the sums that the online update needs, with the metrics."""
    encoding = coder(signals, D, n_threads)
    is_complex = encoding.codes.dtype.kind == "c"
    usage, curvature = np.zeros((2, D.n_atoms))
    indptr, indices, coefficients = get_csr_arrays(encoding.codes)
    if is_complex:
        coefficients = as_readonly(abs(coefficients))
    negative_gradient = compute_negative_gradient(
        LinearModel.from_codes(encoding.codes, signals, D),
        n_threads,
        concurrent_task=functools.partial(kernels.add_usage, indptr, indices, coefficients, usage, curvature),
    )
    if is_complex:
        embedded_gradient = view_as_complex(negative_gradient)
        negative_gradient = view_as_real(embedded_gradient[0::2] - 1j * embedded_gradient[1::2])
    metrics = CodeMetrics.from_encoding(encoding, signals, D)
    return BatchStatistics(negative_gradient, usage, curvature), metrics


def compute_negative_gradient(
    model: LinearModel, n_threads: int, concurrent_task: Callable[[], None] | None = None
) -> np.ndarray:
    """Return ``codes.T @ (rows − codes @ atoms)`` for `model`, padded like its atoms.

    `concurrent_task` runs in the same parallel region, which saves waking the threads again.
    """
    n_signals, n_features = model.rows.shape
    has_dense_codes = _DENSE_PRODUCT_SPEEDUP * model.codes.nnz >= n_signals * model.atoms.n_atoms
    n_threads = count_tasks(model.codes.nnz * n_features // _MULTIPLICATIONS_PER_ELEMENT_COST, n_threads)
    if n_features >= MIN_FEATURES_FOR_DENSE_PRODUCTS and has_dense_codes:
        tasks, chunk_gradients = _make_dense_gradient_tasks(model)
    else:
        tasks, chunk_gradients = _make_sparse_gradient_tasks(model, n_threads)
    parallel_map(lambda task: task(), [concurrent_task, *tasks] if concurrent_task else tasks, n_threads)
    return np.asarray(chunk_gradients[0] if len(chunk_gradients) == 1 else chunk_gradients.sum(axis=0))


def multiply_transposed_codes(
    blocks: Iterator[tuple[CsrArrays, np.ndarray]], product_shape: tuple[int, int], dtype: np.dtype
) -> np.ndarray:
    """Return Wᵀ·X, summed over `blocks` of codes W and signals X. The first block must be the largest."""
    n_atoms, n_features = product_shape
    product = make_aligned_zeros((n_atoms, round_up(n_features, FEATURE_ALIGNMENT)), dtype)
    padded_rows = None
    for csr_arrays, rows in blocks:
        raise_if_cancelled()
        if padded_rows is None:
            padded_rows = make_aligned_zeros((len(rows), product.shape[1]), dtype)
        padded_rows[: len(rows), :n_features] = rows
        regression_kernels.add_transposed_product(*csr_arrays, as_readonly(padded_rows), product)
    return product[:, :n_features]


def iterate_interruptible_blocks(item_slice: slice, n_multiplications: int) -> Iterator[slice]:
    """Yield blocks of `item_slice`, which costs `n_multiplications` in total, polling for cancellation."""
    start, stop = item_slice.start, item_slice.stop
    block_size = 1 + _MULTIPLICATIONS_PER_CALL * (stop - start) // (1 + n_multiplications)
    for block_start in range(start, stop, block_size):
        raise_if_cancelled()
        yield slice(block_start, min(block_start + block_size, stop))


def _make_dense_gradient_tasks(model: LinearModel) -> tuple[list[Callable[[], None]], np.ndarray]:
    """Return tasks that compute the negative gradient by dense products, and their output of one chunk."""
    rows, W, atoms = model.rows, model.codes.toarray(), model.atoms
    code_gram, out = W.T @ W, make_aligned_zeros((1, *atoms.rows.shape), atoms.dtype)

    def multiply_block(feature_slice: slice) -> None:
        raise_if_cancelled()
        out[0, :, feature_slice] = W.T @ rows[:, feature_slice] - code_gram @ atoms.rows[:, feature_slice]

    feature_slices = make_slices(atoms.n_features, _MAX_FEATURES_PER_BLOCK)
    return [functools.partial(multiply_block, feature_slice) for feature_slice in feature_slices], out


def _make_sparse_gradient_tasks(
    model: LinearModel, n_threads: int
) -> tuple[list[Callable[[], None]], np.ndarray]:
    """Return one task per chunk of signals and block of features, and the chunks' negative gradients.

    The chunks determine the order of summation, so only the feature blocks depend on `n_threads`.
    """
    rows, atoms = as_readonly(model.rows), model.atoms
    indptr, indices, coefficients = get_csr_arrays(model.codes)
    n_chunks = min(
        len(coefficients) // (_MIN_NONZERO_PER_ATOM_IN_CHUNK * atoms.n_atoms),
        _MAX_SIGNAL_CHUNKS * ATOM_ALIGNMENT // max(atoms.n_features, ATOM_ALIGNMENT),
        count_tasks(len(coefficients) * atoms.n_features // _MULTIPLICATIONS_PER_ELEMENT_COST, len(rows)),
    )
    chunks = make_slices(len(rows), -(-len(rows) // max(n_chunks, 1)))
    out = make_aligned_empty((len(chunks), *atoms.rows.shape), atoms.dtype)

    def accumulate_block(chunk: slice, feature_slice: slice, chunk_gradient: np.ndarray) -> None:
        tail_buffer = np.zeros(ATOM_ALIGNMENT, atoms.dtype)
        n_multiplications = len(coefficients) // len(chunks) * (feature_slice.stop - feature_slice.start)
        for block in iterate_interruptible_blocks(chunk, n_multiplications):
            kernels.add_negative_gradient(
                indptr[block.start : block.stop + 1],
                indices,
                coefficients,
                rows[block],
                atoms.rows,
                feature_slice.start,
                feature_slice.stop,
                block.start == chunk.start,
                tail_buffer,
                chunk_gradient,
            )

    n_feature_blocks = -(-n_threads // len(chunks))
    block_width = round_up(-(-atoms.n_features // n_feature_blocks), _MIN_FEATURES_PER_BLOCK)
    return [
        functools.partial(accumulate_block, chunk, feature_slice, chunk_gradient)
        for chunk, chunk_gradient in zip(chunks, out, strict=True)
        for feature_slice in make_slices(atoms.n_features, min(block_width, _MAX_FEATURES_PER_BLOCK))
    ], out
