"""The reduction of real or complex atoms and their groups to the real blocks of the block solver."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from .._arrays import as_readonly, make_aligned_zeros, make_empty_placeholder, round_up, view_as_real
from .._kernels import products
from .._kernels.blocks.arrays import BlockAtomArrays, BlockBasis
from .._kernels.blocks.linear_algebra import compute_gram_rows
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT, PANEL_BYTES
from .._parallel import limit_blas_threads, make_slices, parallel_map
from ..problems.group_penalty import GroupPenalty
from .prepared import PreparedAtoms

_MIN_SQ_SINGULAR_VALUE_RATIO = 1e-29
"""A rotated atom whose squared norm is below this fraction of its block's maximum is rounding error."""
_MIN_CURVATURE = 1e-100
"""The lower limit of an atom's curvature, which keeps block updates finite if a squared norm underflows."""
_GRAM_ROWS_PER_TASK = 128
"""The number of Gram rows per parallel task."""


@dataclasses.dataclass(slots=True, eq=False)
class BlockAtoms:
    """Atoms in the block solver's layout.

    A complex atom becomes a block of two orthogonal real atoms, for the real and imaginary parts of its
    coefficient. Zero atoms and duplicates are omitted. If the penalty is invariant under rotations within a
    block, the block is rotated to its principal axes, so that the solver's block update is an exact
    minimization.
    """

    arrays: BlockAtomArrays
    basis: BlockBasis
    block_groups: np.ndarray  # each block's index into the penalty's weights
    block_scales: np.ndarray  # the factor by which each block's atoms were divided
    n_omitted_atoms: int
    _arrays_with_gram: BlockAtomArrays | None = None

    def get_arrays_with_gram(self, n_threads: int) -> BlockAtomArrays:
        """Return `arrays` with the Gram matrix, whose entries equal those that the solver would compute."""
        if self._arrays_with_gram is None:
            rows, n_atoms = self.arrays.rows, len(self.arrays.rows)
            gram, atom_indices = np.empty(n_atoms * n_atoms), np.arange(n_atoms)
            parallel_map(
                lambda row_slice: compute_gram_rows(
                    rows, atom_indices, row_slice.start, row_slice.stop, gram, n_atoms
                ),
                make_slices(n_atoms, _GRAM_ROWS_PER_TASK)[::-1],
                n_threads,
            )
            self._arrays_with_gram = self.arrays._replace(gram=as_readonly(gram.reshape(n_atoms, n_atoms)))
        return self._arrays_with_gram


def get_block_atoms(atoms: PreparedAtoms, penalty: GroupPenalty) -> BlockAtoms:
    """Return the blocks of `atoms` for `penalty`. `atoms` caches the most recent result."""
    key = (
        penalty.group_indices.tobytes(),
        penalty.weights.tobytes(),
        penalty.l1 > 0,
        penalty.l2,
        penalty.positive,
    )
    cache: dict[Hashable, BlockAtoms] = atoms.get_or_build("blocks", dict)
    if (block_atoms := cache.get(key)) is None:
        with limit_blas_threads():
            block_atoms = _build_block_atoms(atoms, penalty)
        cache.clear()
        cache[key] = block_atoms
    return block_atoms


def _build_block_atoms(atoms: PreparedAtoms, penalty: GroupPenalty) -> BlockAtoms:
    """Sort, embed, rotate and normalize `atoms`, and record the inverse mapping in a `BlockBasis`."""
    is_rotated, sqrt_l2 = not (penalty.positive or penalty.l1), np.sqrt(penalty.l2)
    has_complex_atoms = atoms.dtype.kind == "c" and bool(atoms.atoms.imag.any())
    n_parts = 1 + has_complex_atoms
    input_atoms, input_starts = _partition_atoms(atoms, penalty)
    input_counts, n_blocks = np.diff(input_starts), len(input_starts) - 1
    max_norms = np.maximum.reduceat(atoms.norms[input_atoms], input_starts[:-1])
    n_features = n_parts * atoms.n_features
    rows = make_aligned_zeros((n_parts * len(input_atoms), round_up(n_features, FEATURE_ALIGNMENT)))
    _embed_atoms(atoms.atoms[input_atoms], np.repeat(max_norms, input_counts), rows[:, :n_features])
    block_sizes, block_starts = n_parts * input_counts, n_parts * input_starts
    row_blocks = np.repeat(np.arange(n_blocks), block_sizes)

    # Row i of the basis has one entry if its block is not rotated, and otherwise one per row of its block.
    is_rotated_row = (is_rotated & (input_counts > 1))[row_blocks]
    basis_counts = np.where(is_rotated_row, block_sizes[row_blocks], 1)
    basis_indptr = np.cumulative_sum(basis_counts, include_initial=True)
    first_rows = np.where(is_rotated_row, block_starts[row_blocks], np.arange(len(rows)))
    basis_rows = np.arange(basis_indptr[-1]) + np.repeat(first_rows - basis_indptr[:-1], basis_counts)
    basis_data, curvatures = np.ones(len(basis_rows)), np.ones(len(rows))
    for block_size in np.unique(block_sizes[input_counts > 1]):
        row_indices = block_starts[:-1][block_sizes == block_size, None] + np.arange(block_size)
        block_rows = rows[row_indices]
        if is_rotated:
            rotations = np.linalg.eigh(block_rows @ block_rows.mT).eigenvectors.mT
            rows[row_indices] = block_rows = rotations @ block_rows
            basis_data[basis_indptr[row_indices][..., None] + np.arange(block_size)] = rotations
            curvatures[row_indices] = np.vecdot(block_rows, block_rows)
        else:
            curvatures[row_indices] = _compute_diagonal_majorizers(block_rows)

    spectral_norms = np.sqrt(np.maximum.reduceat(curvatures, block_starts[:-1]))
    block_scales = np.hypot(max_norms * spectral_norms, sqrt_l2)
    row_scales, ridge = (
        (max_norms / block_scales)[row_blocks],
        ((sqrt_l2 / block_scales) ** 2)[row_blocks],
    )
    rows *= row_scales[:, None]
    basis_data /= np.repeat(block_scales[row_blocks], basis_counts)
    basis_indices = n_parts * input_atoms[basis_rows // n_parts] + basis_rows % n_parts
    is_retained = ~is_rotated_row | (
        curvatures > _MIN_SQ_SINGULAR_VALUE_RATIO * spectral_norms[row_blocks] ** 2
    )
    is_isotropic = bool((input_counts == 1).all())
    curvatures = np.maximum(curvatures * row_scales**2 + ridge, _MIN_CURVATURE)
    if not is_retained.all():
        is_retained_entry = np.repeat(is_retained, basis_counts)
        basis_indices, basis_data = basis_indices[is_retained_entry], basis_data[is_retained_entry]
        basis_indptr = np.cumulative_sum(basis_counts[is_retained], include_initial=True)
        block_starts = np.cumulative_sum(is_retained, include_initial=True)[block_starts]
        rows, curvatures, ridge = rows[is_retained], curvatures[is_retained], ridge[is_retained]

    arrays = BlockAtomArrays(
        as_readonly(rows),
        _pack_float32_panels(rows, n_features),
        make_empty_placeholder(2, np.float64),
        block_starts,
        curvatures,
        ridge,
        int(np.diff(block_starts).max(initial=1)),
        is_isotropic,
    )
    is_complex = atoms.dtype.kind == "c"
    columns_per_signal = 2 if is_complex and not has_complex_atoms else 1
    basis = BlockBasis(basis_indptr, basis_indices, basis_data, input_counts, columns_per_signal, is_complex)
    block_groups = penalty.group_indices[input_atoms[input_starts[:-1]]]
    return BlockAtoms(arrays, basis, block_groups, block_scales, atoms.n_atoms - len(input_atoms))


def _partition_atoms(atoms: PreparedAtoms, penalty: GroupPenalty) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the atoms that are not omitted, sorted by group, and their blocks' boundaries.

    The penalty of an unpenalized group is separable, so each of its atoms is a block of its own.
    """
    is_retained = atoms.norms > 0
    if not penalty.l2:  # A ridge term makes the optimum unique, and duplicates then share their coefficient.
        is_retained[_find_duplicate_atoms(atoms, penalty)] = False
    retained_atoms = np.flatnonzero(is_retained)
    sorted_atoms = retained_atoms[np.argsort(penalty.group_indices[retained_atoms], kind="stable")]
    sorted_groups = penalty.group_indices[sorted_atoms]
    is_block_start = (np.diff(sorted_groups, prepend=-1) != 0) | (penalty.weights[sorted_groups] == 0)
    return sorted_atoms, np.append(np.flatnonzero(is_block_start), len(sorted_atoms))


def _find_duplicate_atoms(atoms: PreparedAtoms, penalty: GroupPenalty) -> np.ndarray:
    """Return the indices of single-atom groups whose atom equals or negates the atom of another such group.

    Among equal atoms, the atom with the lowest weight is retained, with ties broken by the lowest index.
    """
    single_atoms = np.flatnonzero(np.bincount(penalty.group_indices)[penalty.group_indices] == 1)
    if len(single_atoms) < 2:
        return single_atoms[:0]
    # Equal atoms have equal projections on any vector, so sorting by a projection makes them adjacent.
    hash_vector = np.sin(np.arange(1, atoms.n_features + 1) ** 2).astype(atoms.dtype)
    projections = np.vecdot(hash_vector, atoms.atoms)[single_atoms]
    hashes = projections.real if penalty.positive else abs(projections)
    order = np.lexsort((penalty.weights[penalty.group_indices[single_atoms]], hashes))
    tie_positions = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
    tied_atoms, preceding_atoms = single_atoms[order[tie_positions + 1]], single_atoms[order[tie_positions]]
    tied_rows, preceding_rows = atoms.atoms[tied_atoms], atoms.atoms[preceding_atoms]
    is_duplicate = (tied_rows == preceding_rows).all(axis=1)
    if not penalty.positive:
        is_duplicate |= (tied_rows == -preceding_rows).all(axis=1)
    return np.asarray(tied_atoms[is_duplicate])


def _embed_atoms(atoms: np.ndarray, divisors: np.ndarray, out: np.ndarray) -> None:
    """Write ``atoms / divisors`` to `out`. If `out` has two rows per atom d, they are d and i·d as reals."""
    if out.shape == atoms.shape:
        np.divide(atoms.real, divisors[:, None], out=out)
    else:
        np.divide(view_as_real(np.ascontiguousarray(atoms)), divisors[:, None], out=out[::2])
        out[1::2, ::2], out[1::2, 1::2] = -out[::2, 1::2], out[::2, ::2]


def _compute_diagonal_majorizers(block_rows: np.ndarray) -> np.ndarray:
    """Return, for each block, the smallest multiple of its Gram matrix's diagonal that bounds the matrix."""
    sq_norms = np.maximum(np.vecdot(block_rows, block_rows), _MIN_CURVATURE)
    unit_rows = block_rows / np.sqrt(sq_norms)[..., None]
    if unit_rows.shape[1] > unit_rows.shape[2]:
        unit_rows = unit_rows.mT
    return np.asarray(sq_norms * np.linalg.eigvalsh(unit_rows @ unit_rows.mT)[:, -1:])


def _pack_float32_panels(rows: np.ndarray, n_features: int) -> np.ndarray:
    """Return `rows` in float32, as the packed operand of `products.correlate_rows`."""
    n_lanes = PANEL_BYTES // np.dtype(np.float32).itemsize
    panels = make_aligned_zeros(
        (round_up(len(rows), ATOM_ALIGNMENT) // n_lanes, n_features, n_lanes), np.float32
    )
    products.pack_panels(as_readonly(rows), make_empty_placeholder(1, np.float64), panels)
    return as_readonly(panels)
