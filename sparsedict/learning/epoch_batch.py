"""Full-batch dictionary updates for streamed signals, from sums that are accumulated over blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from .._arrays import view_as_real
from .._parallel import raise_if_cancelled
from ..models.dictionary import Dictionary
from ..problems.encoding import Encoding
from ..problems.signals import Signals
from .batch_coding import BatchCoder, CodeMetrics
from .remote_buffers import RemoteBatch
from .statistics import compute_batch_statistics
from .workers import WorkerPool


class EpochBatch:
    """One pass over `row_count` streamed rows. `iter_blocks` yields their scaled signals in blocks.

    Per-signal results would grow with the input. The metrics, `norms` and indexing therefore refer to the
    first block, which is a random sample of the rows, and are available after `update_atoms`.
    """

    parents = None

    def __init__(
        self,
        iter_blocks: Callable[[], Iterator[Signals | RemoteBatch]],
        row_count: int,
        workers: WorkerPool | None,
        n_threads: int,
    ) -> None:
        self._iter_blocks = iter_blocks
        self._row_count = row_count
        self._workers = workers
        self._n_threads = n_threads
        self._first_block: Any = None

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, indices: np.ndarray) -> Signals:
        signals: Signals = self._first_block[indices]
        return signals

    @property
    def norms(self) -> np.ndarray:
        block = self._first_block
        return np.asarray(np.linalg.norm(block.rows, axis=1) if isinstance(block, Signals) else block.norms)

    def update_atoms(
        self, coder: BatchCoder, D: Dictionary, *, positive: bool, over_relaxation: float, n_fixed: int
    ) -> tuple[np.ndarray, np.ndarray, CodeMetrics]:
        """Return the atoms, usage and metrics of `update_atoms_sequentially` for all signals of the epoch."""
        blocks = self._iter_blocks()
        self._first_block = next(blocks)
        (negative_gradient, code_gram), metrics = self._compute_block_sums(self._first_block, coder, D)
        for block in blocks:
            (block_gradient, block_gram), _ = self._compute_block_sums(block, coder, D)
            negative_gradient += block_gradient
            code_gram += block_gram
        atoms = _run_coordinate_descent(
            D.atoms, negative_gradient, code_gram, positive, over_relaxation, n_fixed
        )
        return atoms, code_gram.diagonal().real, metrics

    def _compute_block_sums(
        self, block: Signals | RemoteBatch, coder: BatchCoder, D: Dictionary
    ) -> tuple[Any, CodeMetrics]:
        if isinstance(block, RemoteBatch):
            return block.sum_shard_results(_compute_normal_equations, coder, D)
        coder = coder if self._workers is None else self._workers.make_remote_coder(coder, None)
        return _compute_normal_equations(coder, block, D, self._n_threads)


def _compute_normal_equations(
    coder: BatchCoder, signals: Signals, D: Dictionary, n_threads: int
) -> tuple[tuple[np.ndarray, csr_array], CodeMetrics]:
    """Return ``((WᴴR, WᴴW), metrics)`` in double precision, for the codes W and residuals R of `signals`."""
    encodings: list[Encoding] = []

    def encode_and_record(signals: Signals, D: Dictionary, n_threads: int) -> Encoding:
        encodings.append(coder(signals, D, n_threads))
        return encodings[-1]

    statistics, metrics = compute_batch_statistics(encode_and_record, signals, D, n_threads)
    double_dtype = np.result_type(D.atoms, np.float64)
    W = encodings[0].codes.astype(double_dtype)
    negative_gradient = view_as_real(statistics.negative_gradient)[:, : signals.rows.shape[1]]
    return (negative_gradient.astype(np.float64).view(double_dtype), csr_array(W.conj().T @ W)), metrics


def _run_coordinate_descent(
    atoms: np.ndarray,
    negative_gradient: np.ndarray,
    code_gram: csr_array,
    positive: bool,
    over_relaxation: float,
    n_fixed: int,
) -> np.ndarray:
    """Return `atoms` after one sweep of block coordinate descent, from WᴴR and WᴴW instead of residuals.

    Each step is extended by the fraction `over_relaxation`, if the extended step still lowers the objective.
    """

    def normalize_atom(atom: np.ndarray) -> np.ndarray | None:
        atom = np.maximum(atom, 0) if positive else atom
        return atom / norm if (norm := np.linalg.norm(atom)) else None

    increments, usage = np.zeros_like(negative_gradient), code_gram.diagonal().real
    for j in range(n_fixed, len(atoms)):
        raise_if_cancelled()
        entry_slice = slice(*code_gram.indptr[j : j + 2])
        gradient_change = code_gram.data[entry_slice] @ increments[code_gram.indices[entry_slice]]
        direction = usage[j] * atoms[j] + negative_gradient[j] - gradient_change
        if (minimizer := normalize_atom(direction)) is None:
            continue
        relaxed_atom = normalize_atom(minimizer + over_relaxation * (minimizer - atoms[j]))
        if relaxed_atom is not None and np.vdot(direction, relaxed_atom - atoms[j]).real > 0:
            increments[j] = relaxed_atom - atoms[j]
        else:
            increments[j] = minimizer - atoms[j]
    return np.asarray(atoms + increments, atoms.dtype)
