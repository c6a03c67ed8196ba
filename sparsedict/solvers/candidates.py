"""Candidate sets: the admissible atoms of each signal, restricted by a hierarchy and/or screening."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._kernels.problem import SurvivorBitmap


class CandidateSet(NamedTuple):
    """The admissible atoms, optionally restricted to the children of `parents` and to `survivors`."""

    n_atoms: int
    parents: csr_array | None = None
    survivors: SurvivorBitmap | None = None

    def count_unscreened(self, n_signals: int) -> np.ndarray:
        """Return each signal's number of candidates before screening."""
        if self.parents is None:
            return np.full(n_signals, self.n_atoms)
        return np.diff(self.parents.indptr) * (self.n_atoms // self.parents.shape[1])

    def count_surviving_children(self) -> np.ndarray:
        """Return each signal's number of atoms that are both children of `parents` and in `survivors`."""
        assert self.parents is not None
        n_signals, n_children = self.parents.shape[0], self.n_atoms // self.parents.shape[1]
        signal_indices = np.repeat(np.arange(n_signals), np.diff(self.parents.indptr))
        child_indices = self.parents.indices[:, None] * n_children + np.arange(n_children)
        return np.bincount(
            signal_indices, self.is_survivor(signal_indices, child_indices).sum(axis=1), n_signals
        ).astype(np.int64)

    def is_survivor(self, signal_indices: np.ndarray, atom_indices: np.ndarray) -> np.ndarray:
        """Return whether atom ``atom_indices[i, j]`` survived screening for signal ``signal_indices[i]``."""
        assert self.survivors is not None
        word_indices, bit_offsets = np.divmod(self.survivors.bit_index[signal_indices, None], 64)
        return (
            self.survivors.bits[word_indices, atom_indices] >> bit_offsets.astype(np.uint64) & np.uint64(1)
        ).astype(bool)

    def unpack_survivor_mask(self) -> np.ndarray:
        """Return an array of shape (n_signals, n_atoms) that is False where an atom was screened out."""
        assert self.survivors is not None
        word_indices, bit_offsets = np.divmod(self.survivors.bit_index, 64)
        bitmap = self.survivors.bits.astype("<u8", copy=False).view(np.uint8).reshape(-1, self.n_atoms, 8)
        survivor_mask: np.ndarray = (
            bitmap[word_indices, :, bit_offsets // 8] >> (bit_offsets % 8).astype(np.uint8)[:, None] & 1
        )
        return survivor_mask.view(bool)
