"""The per-thread buffers of the block solver."""

import numpy as np

from .. import _checks
from .._arrays import make_aligned_zeros, round_up
from .._kernels.blocks import arrays as layouts
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT
from .driver import cache_per_thread

_REGISTER_LANES = 8
"""The maximum number of float64 lanes in a register, to which the kernel pads coefficient rows."""
_N_COEFFICIENT_MATRICES = 13 + 2 * layouts.ANDERSON_DEPTH
"""The number of buffers in a workspace that have the size of a coefficient matrix."""


@cache_per_thread
def get_block_workspace(
    capacity: int, n_atoms: int, n_padded_features: int, max_columns: int, tile_columns: int, code_length: int
) -> layouts.BlockWorkspace:
    """Return the buffers for working sets of up to `capacity` atoms."""
    capacity, n_padded_atoms = round_up(max(capacity, 1), _REGISTER_LANES), round_up(n_atoms, ATOM_ALIGNMENT)
    n_entries = (
        capacity * (1 if max_columns == 1 else round_up(max_columns, _REGISTER_LANES)) + _REGISTER_LANES
    )
    n_square_matrices = 2 if max_columns == 1 else 4
    _checks.check_available_memory(
        8 * (n_square_matrices * capacity**2 + _N_COEFFICIENT_MATRICES * n_entries),
        f"a working set of {capacity} atoms for {max_columns} signals",
    )
    woodbury_size = 0 if max_columns == 1 else capacity**2
    history_shape = (layouts.ANDERSON_DEPTH, n_entries)

    def allocate_matrices(*names: str) -> dict[str, np.ndarray]:
        """Return one flat coefficient matrix for each of `names`."""
        return dict(zip(names, make_aligned_zeros((len(names), n_entries)), strict=True))

    tile = layouts.ProblemTile(
        residuals=make_aligned_zeros((tile_columns, n_padded_features)),
        unit_residuals=make_aligned_zeros((tile_columns, n_padded_features), np.float32),
        correlations=make_aligned_zeros((tile_columns, n_padded_atoms), np.float32),
        coefficients=np.zeros((tile_columns, capacity)),
        active_blocks=np.zeros((tile_columns, capacity), np.int64),
        active_counts=np.zeros(tile_columns, np.int64),
        sq_norms=np.zeros(tile_columns),
        subproblem_tols=np.zeros(tile_columns),
        stall_counts=np.zeros(tile_columns, np.int64),
        is_finished=np.zeros(tile_columns, bool),
    )
    working_set = layouts.BlockWorkingSet(
        block_indices=np.zeros(capacity, np.int64),
        block_starts=np.zeros(capacity + 1, np.int64),
        thresholds=np.zeros(capacity),
        l1_thresholds=np.zeros(capacity),
        atom_indices=np.zeros(capacity, np.int64),
        curvatures=np.zeros(capacity),
        gram=make_aligned_zeros(capacity**2),
        **allocate_matrices("coefficients", "correlations", "initial_coefficients", "initial_correlations"),
    )
    candidates = layouts.CandidateBuffers(
        atom_scores=make_aligned_zeros(n_padded_atoms),
        block_scores=np.zeros(n_atoms),
        block_indices=np.zeros(n_atoms, np.int64),
        excesses=np.zeros(n_atoms),
    )
    descent = layouts.DescentBuffers(
        sq_row_norms=np.zeros(capacity),
        step_history=make_aligned_zeros(history_shape),
        correlation_history=make_aligned_zeros(history_shape),
        anderson_matrix=np.zeros(layouts.ANDERSON_DEPTH**2),
        anderson_weights=np.zeros(layouts.ANDERSON_DEPTH),
    )
    newton = layouts.NewtonBuffers(
        **allocate_matrices("iterate", "correlations", "center", "prox_point"),
        **allocate_matrices("direction", "correlation_direction", "radial_vectors"),
        tangential_curvatures=np.zeros(capacity),
        free_atoms=np.zeros(capacity, np.int64),
        free_atom_blocks=np.zeros(capacity, np.int64),
        atom_vector=np.zeros(capacity),
        block_vector=np.zeros(capacity),
        factor=np.zeros(capacity**2),
        inverse=np.zeros(woodbury_size),
        capacitance=np.zeros(woodbury_size),
    )
    return layouts.BlockWorkspace(
        tile,
        working_set,
        candidates,
        descent,
        newton,
        index_range=np.arange(max_columns),
        dense_code=np.zeros(round_up(code_length, FEATURE_ALIGNMENT)),
        work_counts=np.zeros(layouts.N_WORK_COUNTS, np.int64),
    )
