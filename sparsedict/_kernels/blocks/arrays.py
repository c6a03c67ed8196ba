"""The inputs and workspaces of the block solver."""

from typing import NamedTuple

import numpy as np

MULTIPLY_ADDS = 0
"""The index of the estimated number of multiply-adds in `BlockWorkspace.work_counts`."""
ROUNDS = 1
"""The index of the number of working-set rounds in `BlockWorkspace.work_counts`."""
EPOCHS = 2
"""The index of the number of coordinate descent epochs in `BlockWorkspace.work_counts`."""
NEWTON_STEPS = 3
"""The index of the number of Newton steps in `BlockWorkspace.work_counts`."""
N_WORK_COUNTS = 4
"""The length of `BlockWorkspace.work_counts`."""

ANDERSON_DEPTH = 4
"""The number of epochs of block coordinate descent between Anderson extrapolations."""


class BlockAtomArrays(NamedTuple):
    """The real, normalized atoms, sorted by block."""

    rows: np.ndarray  # float64, zero-padded
    panels: np.ndarray  # `rows` in float32, as the columns of panels
    gram: np.ndarray  # the Gram matrix of `rows`; optional
    block_starts: np.ndarray  # block b consists of the atoms block_starts[b] to block_starts[b + 1]
    curvatures: np.ndarray  # a diagonal upper bound on each block's Gram matrix plus `ridge`; at most 1
    ridge: np.ndarray  # each atom's ridge penalty
    max_block_size: int
    is_isotropic: bool  # whether all `curvatures` are 1


class BlockBasis(NamedTuple):
    """The CSR matrix that maps coefficients of `BlockAtomArrays.rows` to coefficients of the input atoms."""

    indptr: np.ndarray
    indices: np.ndarray  # for complex atoms, 2·j is the real part of coefficient j, and 2·j + 1 the imaginary
    data: np.ndarray
    input_atom_counts: np.ndarray  # the number of input atoms in each block
    columns_per_signal: int  # 2 for complex signals with real atoms, and otherwise 1
    is_complex: bool


class BlockPenaltyArrays(NamedTuple):
    """The penalty for signals of unit norm, and the solver's options."""

    thresholds: np.ndarray  # the coefficient of each block's norm
    l1_thresholds: np.ndarray  # the coefficient of each atom's ℓ1 norm, equal within a block; zero-padded
    min_threshold: float  # the minimum over the penalized blocks of the sum of both thresholds
    positive: bool
    has_l1: bool
    min_objective: float  # the lower limit of the relative gap's denominator
    tol: float
    gap_safe: bool


class BlockProblems(NamedTuple):
    """The signals and diagnostics of a sequence of problems. All arrays start at the first problem."""

    columns: np.ndarray  # the normalized signals as float64 rows, zero-padded
    column_starts: np.ndarray  # problem p consists of the rows column_starts[p] to column_starts[p + 1]
    norms: np.ndarray  # the Frobenius norm by which each problem's signals were divided
    gaps: np.ndarray
    screened_counts: np.ndarray
    sq_residual_norms: np.ndarray  # one entry per row of `columns`, in normalized units
    signal_nnz: np.ndarray  # the number of non-zero coefficients of each input signal


class Subproblem(NamedTuple):
    """The dimensions and options of a problem that is restricted to a `BlockWorkingSet`."""

    n_blocks: int
    n_atoms: int
    n_columns: int
    stride: int  # the row length of the coefficient matrices: 1, or `n_columns` padded to whole registers
    gram_stride: int
    positive: bool
    has_entry_terms: bool  # whether the penalty has an ℓ1 term or a sign constraint
    is_isotropic: bool
    is_penalty_tiny: bool  # whether the minimum threshold is below the float64 resolution of the duality gap
    initial_sq_norm: float  # the squared residual norm at `initial_coefficients`, with the ridge term
    min_objective: float
    orthogonality_tol: float  # the maximum correlation of a feasible dual point with an unpenalized atom


class BlockWorkingSet(NamedTuple):
    """The blocks that one round optimizes. Matrices are flat, with the strides of the `Subproblem`."""

    block_indices: np.ndarray
    block_starts: np.ndarray  # the index of each block's first entry in `atom_indices`
    thresholds: np.ndarray
    l1_thresholds: np.ndarray  # one entry per block
    atom_indices: np.ndarray
    curvatures: np.ndarray
    gram: np.ndarray  # the Gram matrix of `atom_indices`, with the ridge term on its diagonal
    coefficients: np.ndarray
    correlations: np.ndarray  # the negative gradient of the smooth terms at `coefficients`
    initial_coefficients: np.ndarray
    initial_correlations: np.ndarray


class DescentBuffers(NamedTuple):
    """The workspace of block coordinate descent."""

    sq_row_norms: np.ndarray
    step_history: np.ndarray  # the change of the coefficients in each of the last ANDERSON_DEPTH epochs
    correlation_history: np.ndarray  # the correlations before each epoch of `step_history`
    anderson_matrix: np.ndarray
    anderson_weights: np.ndarray


class NewtonBuffers(NamedTuple):
    """The workspace of the semismooth Newton method.

    The fields from `iterate` to `radial_vectors` are flattened matrices.
    """

    iterate: np.ndarray  # the coefficients whose residual is the dual point
    correlations: np.ndarray  # the negative gradient of the smooth terms at `iterate`
    center: np.ndarray  # the center of the proximal term
    prox_point: np.ndarray
    direction: np.ndarray
    correlation_direction: np.ndarray  # the change of `correlations` per unit step along `direction`
    radial_vectors: np.ndarray  # each block of `prox_point`, scaled to the norm sqrt(tangential curvature)
    tangential_curvatures: np.ndarray  # threshold/norm for each block of `prox_point`, or −1 for a zero block
    free_atoms: np.ndarray  # the atoms with a non-zero entry of `prox_point` in one column
    free_atom_blocks: np.ndarray
    atom_vector: np.ndarray
    block_vector: np.ndarray
    factor: np.ndarray  # the Cholesky factor of one column's Newton matrix
    inverse: np.ndarray  # the inverse of one column's Newton matrix
    capacitance: np.ndarray  # the capacitance matrix of the Woodbury identity


class CandidateBuffers(NamedTuple):
    """The workspace for selecting the blocks that enter a working set."""

    atom_scores: np.ndarray  # the sum of each atom's squared, soft-thresholded correlations
    block_scores: np.ndarray  # the sum of `atom_scores` over each block, or −inf for an active block
    block_indices: np.ndarray  # the indices of the candidate blocks
    excesses: np.ndarray  # each candidate's correlation norm minus its threshold


class ProblemTile(NamedTuple):
    """The state of the problems whose residuals share one matrix product with the atoms."""

    residuals: np.ndarray  # one row per column of the problems
    unit_residuals: np.ndarray  # the unfinished problems' residuals, normalized and rounded to float32
    correlations: np.ndarray  # the products of `unit_residuals` with all atoms
    coefficients: np.ndarray  # for each column, the coefficients of the atoms of `active_blocks`
    active_blocks: np.ndarray  # one row per problem
    active_counts: np.ndarray
    sq_norms: np.ndarray  # the squared Frobenius norm of each problem's residuals
    subproblem_tols: np.ndarray  # the tolerance of each problem's last round
    stall_counts: np.ndarray  # the number of rounds whose subproblem did not converge to its tolerance
    is_finished: np.ndarray


class BlockWorkspace(NamedTuple):
    """All buffers of one thread."""

    tile: ProblemTile
    working_set: BlockWorkingSet
    candidates: CandidateBuffers
    descent: DescentBuffers
    newton: NewtonBuffers
    index_range: np.ndarray  # 0, 1, 2, …, with one entry per row of `tile.residuals`
    dense_code: np.ndarray  # all zeros between calls of `write_codes`
    work_counts: np.ndarray
