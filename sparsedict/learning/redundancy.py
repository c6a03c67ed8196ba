"""Detection of atoms, and groups of atoms, that a near-duplicate could replace."""

import functools

import numpy as np

from .._parallel import make_slices, parallel_map
from ..models.dictionary import Dictionary
from .structure import view_as_real
from .training_set import MIN_DIVISOR
from .updates import normalize_rows
from .workers import WorkerPool

_MAX_RELATIVE_MERGE_LOSS = 0.15
"""An atom is redundant if its merge loss is below this fraction of its siblings' median."""
_DUPLICATE_SINE_SQUARED = 1e-6
"""Squared sine of the angle below which two atoms are equal within float32 rounding error."""
_ATOMS_PER_BLOCK = 128
"""Bounds the memory of each task's matrix of cosines."""


def find_redundant_atoms(
    D: Dictionary,
    usage: np.ndarray,
    n_siblings: int,
    *,
    positive: bool,
    n_threads: int,
    workers: WorkerPool | None = None,
    max_loss_fraction: float = np.inf,
    n_fixed: int = 0,
) -> np.ndarray:
    """Return a mask of the atoms that their nearest neighbor could replace at a small loss.

    Neighbors are searched within each run of `n_siblings` atoms. The merge loss is ``usage·sin²`` of the
    angle between an atom and its neighbor, and only the atom with the lower `usage` is marked. Unless it is a
    duplicate, an atom whose loss is at least `max_loss_fraction` of the total usage is never marked. The
    first `n_fixed` atoms, which may have any norm, rank above all other atoms in usage.
    """
    if n_fixed:
        D = Dictionary(_normalize_atoms(D.atoms, n_threads))
    find_neighbors = functools.partial(_find_nearest_siblings, n_siblings=n_siblings, positive=positive)
    atom_slices = make_slices(D.n_atoms, n_siblings if n_siblings < D.n_atoms else _ATOMS_PER_BLOCK)
    block_neighbors = (
        workers.map_items(find_neighbors, D, atom_slices)
        if workers
        else parallel_map(lambda atom_slice: find_neighbors(D, atom_slice), atom_slices, n_threads)
    )
    neighbor_indices, cosines = map(np.concatenate, zip(*block_neighbors, strict=True))
    is_fixed, squared_cosines = np.arange(D.n_atoms) < n_fixed, np.maximum(cosines, 0) ** 2
    return _mark_redundant(usage, is_fixed, neighbor_indices, squared_cosines, n_siblings, max_loss_fraction)


def find_redundant_groups(
    atoms: np.ndarray,
    usage: np.ndarray,
    atom_groups: np.ndarray,
    *,
    positive: bool,
    n_threads: int,
    max_loss_fraction: float = np.inf,
    n_fixed: int = 0,
) -> np.ndarray:
    """Return a mask of the atoms whose group is redundant, by the rule of `find_redundant_atoms`.

    The group lasso depends on a group's atoms A only through AᵀA. The squared cosine between two groups is
    therefore the normalized inner product of these matrices, which is cos² for groups of one atom.
    """
    _, _, group_indices, group_sizes = np.unique_all(atom_groups)
    n_groups, group_offsets = len(group_sizes), np.cumulative_sum(group_sizes, include_initial=True)
    sorted_atoms = _normalize_atoms(atoms[np.argsort(group_indices, kind="stable")], n_threads)

    def compute_group_products(group_slice: slice) -> np.ndarray:
        block_offsets = group_offsets[group_slice.start : group_slice.stop + 1]
        cosines = _compute_cosines(sorted_atoms[block_offsets[0] : block_offsets[-1]], sorted_atoms, positive)
        row_sums = np.add.reduceat(np.maximum(cosines, 0) ** 2, block_offsets[:-1] - block_offsets[0])
        return np.add.reduceat(row_sums, group_offsets[:-1], axis=1)

    group_slices = make_slices(n_groups, max(1, _ATOMS_PER_BLOCK // int(group_sizes.max())))
    squared_cosines = np.vstack(parallel_map(compute_group_products, group_slices, n_threads))
    frobenius_norms = np.sqrt(squared_cosines.diagonal())
    squared_cosines /= frobenius_norms
    squared_cosines /= frobenius_norms[:, None]
    np.fill_diagonal(squared_cosines, 0)
    is_redundant = _mark_redundant(
        np.bincount(group_indices, usage),
        np.isin(np.arange(n_groups), group_indices[:n_fixed]),
        squared_cosines.argmax(axis=1),
        squared_cosines.max(axis=1),
        n_groups,
        max_loss_fraction * len(atoms) / n_groups,
    )
    return is_redundant[group_indices]


def _mark_redundant(
    usage: np.ndarray,
    is_fixed: np.ndarray,
    neighbor_indices: np.ndarray,
    squared_cosines: np.ndarray,
    n_siblings: int,
    max_loss_fraction: float,
) -> np.ndarray:
    """Apply the rule of `find_redundant_atoms` to atoms or groups, given the nearest neighbor of each."""
    sine_squared = np.maximum(1 - squared_cosines, 0)
    merge_loss = usage * sine_squared
    usage_rank = np.argsort(np.argsort(usage, kind="stable"))
    usage_rank[is_fixed] = len(usage)
    median_loss = np.repeat(np.median(merge_loss.reshape(-1, n_siblings), axis=1), n_siblings)
    has_small_loss = (merge_loss < _MAX_RELATIVE_MERGE_LOSS * median_loss) & (
        merge_loss / max(usage.sum(), MIN_DIVISOR) < max_loss_fraction
    )
    is_duplicate = sine_squared < _DUPLICATE_SINE_SQUARED
    return (has_small_loss | is_duplicate) & (usage_rank < usage_rank[neighbor_indices])


def _find_nearest_siblings(
    D: Dictionary, atom_slice: slice, *, n_siblings: int, positive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and cosine of the nearest sibling of each atom in `atom_slice`."""
    sibling_start, row_indices = (
        atom_slice.start // n_siblings * n_siblings,
        np.arange(atom_slice.stop - atom_slice.start),
    )
    cosines = _compute_cosines(
        D.atoms[atom_slice], D.atoms[sibling_start : sibling_start + n_siblings], positive
    )
    cosines[row_indices, row_indices + atom_slice.start - sibling_start] = -1
    neighbor_indices = cosines.argmax(axis=1)
    return neighbor_indices + sibling_start, cosines[row_indices, neighbor_indices]


def _compute_cosines(block_atoms: np.ndarray, atoms: np.ndarray, positive: bool) -> np.ndarray:
    """Return the inner products of `block_atoms` with `atoms`: signed if `positive`, and otherwise moduli."""
    products = block_atoms.conj() @ atoms.T
    if positive:
        return np.asarray(products)
    return np.asarray(np.abs(products, out=None if np.iscomplexobj(products) else products))


def _normalize_atoms(atoms: np.ndarray, n_threads: int) -> np.ndarray:
    return normalize_rows(view_as_real(atoms), False, n_threads)[0].view(atoms.dtype)
