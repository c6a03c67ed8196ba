"""Loading a problem's blocks and coefficients into a working set, and storing the updated coefficients."""

import numpy as np

from ..jit import INT64_ZERO, jit_function, jit_inline, jit_single_caller
from ..simd import count_lanes, load_register, load_scalar
from .arrays import (
    BlockAtomArrays,
    BlockPenaltyArrays,
    BlockWorkingSet,
    Subproblem,
)
from .linear_algebra import (
    clear_entries,
    compute_gram_rows,
    copy_entries,
    multiply_rows,
    store_scalar,
)
from .selection import (
    ResidualScale,
    scale_threshold,
)


@jit_inline
def _compute_stride(working_set: BlockWorkingSet, n_columns: int) -> int:
    """Return the row length of the coefficient matrices of a problem with `n_columns`."""
    n_lanes = count_lanes(load_register(working_set.coefficients, 0))
    return 1 if n_columns == 1 else (n_columns + n_lanes - 1) // n_lanes * n_lanes


@jit_function
def append_blocks(
    atoms: BlockAtomArrays,
    penalty: BlockPenaltyArrays,
    scale: ResidualScale,
    working_set: BlockWorkingSet,
    start: int,
    stop: int,
    residuals: np.ndarray,
    column_indices: np.ndarray,
) -> bool:
    """Initialize the blocks `start` to `stop` of `working_set` with zero coefficients and their correlations.

    Return False if their atoms exceed the capacity of `working_set`.
    """
    n_atoms = first_atom = working_set.block_starts[start]
    for position in range(start, stop):
        block = load_scalar(working_set.block_indices, position)
        atom, atom_stop = load_scalar(atoms.block_starts, block), load_scalar(atoms.block_starts, block + 1)
        if n_atoms + atom_stop - atom > len(working_set.atom_indices):
            return False
        store_scalar(
            working_set.thresholds, position, scale_threshold(load_scalar(penalty.thresholds, block), scale)
        )
        store_scalar(
            working_set.l1_thresholds,
            position,
            scale_threshold(load_scalar(penalty.l1_thresholds, atom), scale),
        )
        while atom < atom_stop:
            store_scalar(working_set.atom_indices, n_atoms, atom)
            store_scalar(working_set.curvatures, n_atoms, load_scalar(atoms.curvatures, atom))
            atom, n_atoms = atom + 1, n_atoms + 1
        store_scalar(working_set.block_starts, position + 1, n_atoms)
    stride = _compute_stride(working_set, len(residuals))
    clear_entries(working_set.coefficients, first_atom * stride, n_atoms * stride)
    clear_entries(working_set.correlations, first_atom * stride, n_atoms * stride)
    new_correlations = working_set.correlations[first_atom * stride :]
    new_atoms = working_set.atom_indices[first_atom:n_atoms]
    multiply_rows(atoms.rows, new_atoms, residuals, column_indices, new_correlations, stride)
    return True


@jit_single_caller
def load_coefficients(
    atoms: BlockAtomArrays, working_set: BlockWorkingSet, n_blocks: int, stored_coefficients: np.ndarray
) -> float:
    """Copy `stored_coefficients` to `working_set`, and add the ridge term to its correlations.

    Return the sum of ridge·coefficient².
    """
    stride, ridge_term = _compute_stride(working_set, len(stored_coefficients)), 0.0
    for column in range(len(stored_coefficients)):
        for i in range(working_set.block_starts[n_blocks]):
            coefficient, offset = stored_coefficients[column, i], np.uint64(i * stride + column)
            ridge_gradient = load_scalar(atoms.ridge, working_set.atom_indices[i]) * coefficient
            working_set.coefficients[offset] = coefficient
            working_set.correlations[offset] -= ridge_gradient
            ridge_term += ridge_gradient * coefficient
    return ridge_term


@jit_inline
def begin_subproblem(
    atoms: BlockAtomArrays,
    penalty: BlockPenaltyArrays,
    working_set: BlockWorkingSet,
    n_blocks: int,
    n_columns: int,
    initial_sq_norm: float,
    is_penalty_tiny: bool,
    orthogonality_tol: float,
) -> Subproblem:
    """Record the initial point of `working_set`, and return the subproblem on its first `n_blocks` blocks."""
    n_atoms, stride = working_set.block_starts[n_blocks], _compute_stride(working_set, n_columns)
    copy_entries(working_set.coefficients, working_set.initial_coefficients, n_atoms * stride)
    copy_entries(working_set.correlations, working_set.initial_correlations, n_atoms * stride)
    return Subproblem(
        n_blocks,
        n_atoms,
        n_columns,
        stride,
        (n_atoms + 7) // 8 * 8,
        penalty.positive,
        penalty.positive or penalty.has_l1,
        atoms.is_isotropic,
        is_penalty_tiny,
        initial_sq_norm,
        penalty.min_objective,
        orthogonality_tol,
    )


@jit_single_caller
def load_gram(atoms: BlockAtomArrays, working_set: BlockWorkingSet, subproblem: Subproblem) -> None:
    """Gather or compute the Gram matrix of `working_set`, with the ridge term on its diagonal."""
    n_atoms, gram_stride = subproblem.n_atoms, subproblem.gram_stride
    gram, atom_indices = working_set.gram, working_set.atom_indices
    if len(atoms.gram) == 0:
        compute_gram_rows(atoms.rows, atom_indices, INT64_ZERO, n_atoms, gram, gram_stride)
    for i in range(n_atoms):
        gram_row = gram[i * gram_stride : (i + 1) * gram_stride]
        source_offset = atom_indices[i] * len(atoms.gram)
        for j in range(n_atoms if len(atoms.gram) else 0):
            gram_row[j] = load_scalar(atoms.gram, source_offset + atom_indices[j])
        gram_row[i] += load_scalar(atoms.ridge, atom_indices[i])
        for j in range(n_atoms, gram_stride):
            store_scalar(gram_row, j, 0.0)


@jit_single_caller
def store_coefficients(
    working_set: BlockWorkingSet,
    subproblem: Subproblem,
    active_blocks: np.ndarray,
    stored_coefficients: np.ndarray,
) -> int:
    """Copy the non-zero blocks to `active_blocks` and `stored_coefficients`, and return their number."""
    n_active, n_atoms, stride = 0, 0, subproblem.stride
    for position in range(subproblem.n_blocks):
        start, stop = working_set.block_starts[position], working_set.block_starts[position + 1]
        is_nonzero = False
        for column in range(subproblem.n_columns):
            atom = start
            while atom < stop:
                coefficient = load_scalar(working_set.coefficients, atom * stride + column)
                stored_coefficients[column, np.uint64(n_atoms + atom - start)] = coefficient
                is_nonzero |= coefficient != 0
                atom += 1
        store_scalar(active_blocks, n_active, working_set.block_indices[position])
        n_active, n_atoms = n_active + is_nonzero, n_atoms + is_nonzero * (stop - start)
    return n_active
