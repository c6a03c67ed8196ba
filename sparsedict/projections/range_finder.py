"""The principal directions of a set of rows, by a randomized range finder."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array

from .. import _checks
from .._arrays import as_contiguous, compute_safe_reciprocal
from .._parallel import limit_blas_threads, make_slices, parallel_map
from .._rows import compute_row_norms
from .maps import MatrixProjection

_ROWS_PER_DIRECTION = 4
"""The minimum number of sampled rows per requested direction."""
_N_HELD_OUT_ROWS = 256
"""The number of rows on which the captured energy is measured."""
_DEFAULT_SAMPLE_SIZE = 4096
_TARGET_SKETCH_ENERGY = 0.8
"""The captured energy fraction at which the default sketch size stops doubling."""
_MIN_DEFAULT_SKETCH_SIZE = 256
"""The lower bound on the initial default sketch size, unless it exceeds half of the feature count."""
_FEATURES_PER_DEFAULT_DIRECTION = 8
"""The initial default sketch size is the feature count divided by this ratio."""


def compute_default_sketch_size(n_features: int) -> int:
    """Return the initial number of directions in a sketch of vectors with `n_features` values."""
    preferred_size = max(_MIN_DEFAULT_SKETCH_SIZE, n_features // _FEATURES_PER_DEFAULT_DIRECTION)
    return max(1, min(n_features // 2, preferred_size))


def find_sketch_directions(
    X: np.ndarray, sketch_size: int | None, rng: np.random.Generator, n_threads: int
) -> tuple[MatrixProjection, float]:
    """Return `sketch_size` principal directions of `X`, and the captured energy fraction.

    If `sketch_size` is None, the default size is doubled until it captures `_TARGET_SKETCH_ENERGY`.
    """
    n_features = X.shape[1]

    def find_directions(n_dims: int) -> tuple[MatrixProjection, float]:
        if n_dims == n_features:
            return MatrixProjection("range", np.eye(n_dims, dtype=_checks.get_working_dtype(X.dtype))), 1.0
        return find_range(X, n_dims, rng, n_threads)

    candidate_sizes = [sketch_size or compute_default_sketch_size(n_features)]
    while sketch_size is None and candidate_sizes[-1] < n_features:
        candidate_sizes.append(
            2 * candidate_sizes[-1] if 4 * candidate_sizes[-1] <= n_features else n_features
        )
    return find_smallest_range(find_directions, candidate_sizes, _TARGET_SKETCH_ENERGY)


def find_smallest_range(
    find_range_for_dimension: Callable[[int], tuple[MatrixProjection, float]],
    candidate_dimensions: Sequence[int],
    target_energy: float,
    min_energy: float = 0.0,
) -> tuple[MatrixProjection, float]:
    """Return the first `(projection, energy_fraction)` with `energy_fraction` >= `target_energy`.

    Each entry of `candidate_dimensions` is twice the previous entry, so `energy_fraction` at most doubles per
    iteration. The search therefore also stops if 2·`energy_fraction` < `min_energy`, and returns the last
    result.
    """
    for n_dims in candidate_dimensions:
        projection, energy_fraction = find_range_for_dimension(n_dims)
        if energy_fraction >= target_energy or 2 * energy_fraction < min_energy:
            break
    return projection, energy_fraction


def find_range(
    X: np.ndarray,
    n_dims: int,
    rng: np.random.Generator,
    n_threads: int,
    *,
    n_rows: int = _DEFAULT_SAMPLE_SIZE,
) -> tuple[MatrixProjection, float]:
    """Return `n_dims` orthonormal principal directions of `X`, and the captured energy fraction.

    The method is the range finder of Halko, Martinsson and Tropp (2011) with one power iteration, on a sample
    of max(n_rows, 4·n_dims) rows scaled to unit norm. The directions are in order of decreasing energy. The
    energy is measured on rows outside the sample, if there are any.
    """
    row_permutation = rng.permutation(len(X))
    sampled_rows = _extract_unit_rows(
        X, np.sort(row_permutation[: max(_ROWS_PER_DIRECTION * n_dims, n_rows)])
    )
    held_out_rows = _extract_unit_rows(X, row_permutation[-_N_HELD_OUT_ROWS:])

    def multiply_in_blocks(left_matrix: np.ndarray, right_matrix: np.ndarray) -> np.ndarray:
        return np.vstack(
            parallel_map(
                lambda row_slice: left_matrix[row_slice] @ right_matrix,
                make_slices(len(left_matrix), 512),
                n_threads,
            )
        )

    with limit_blas_threads():
        basis = _compute_lu_basis(
            (_draw_count_sketch(n_dims, len(sampled_rows), rng, sampled_rows.dtype) @ sampled_rows).T
        )
        projected_rows = multiply_in_blocks(sampled_rows, basis)
        if len(projected_rows) >= n_dims:
            projected_rows = _compute_orthonormal_basis(projected_rows)
        range_sketch = multiply_in_blocks(sampled_rows.T, projected_rows)
        basis = _compute_orthonormal_basis(range_sketch)
        # The eigenvectors of the Gram matrix of `sketch_coordinates` rotate `basis` to the left singular
        # vectors of `range_sketch`.
        sketch_coordinates = (basis.T @ range_sketch).astype(np.float64)
        rotation = np.linalg.eigh(sketch_coordinates @ sketch_coordinates.T)[1][:, ::-1].astype(basis.dtype)
        directions = rotation.T @ basis.T
        total_energy = float((held_out_rows**2).sum())
        captured_energy = float(((held_out_rows @ directions.T) ** 2).sum())
    return MatrixProjection("range", directions), captured_energy / total_energy if total_energy else 1.0


def _extract_unit_rows(X: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    unit_rows = as_contiguous(X[row_indices], _checks.get_working_dtype(X.dtype))
    unit_rows *= compute_safe_reciprocal(compute_row_norms(unit_rows)).astype(unit_rows.dtype)[:, None]
    return unit_rows


def _draw_count_sketch(n_dims: int, n_rows: int, rng: np.random.Generator, dtype: np.dtype) -> csr_array:
    """Return a sparse random CountSketch matrix of shape (n_dims, n_rows).

    The matrix has one non-zero per column, so a product takes `n_dims` times fewer operations than with
    a dense Gaussian matrix.
    """
    gaussian_weights = rng.standard_normal(n_rows, dtype)
    return csr_array(
        (gaussian_weights, (rng.permutation(n_rows) % n_dims, np.arange(n_rows))), (n_dims, n_rows)
    )


def _compute_lu_basis(spanning_vectors: np.ndarray) -> np.ndarray:
    """Return a well-conditioned basis of `spanning_vectors`: the factor L of its pivoted LU."""
    import scipy.linalg

    lower_factor: np.ndarray = scipy.linalg.lu(spanning_vectors, permute_l=True, check_finite=False)[0]
    return lower_factor


def _compute_orthonormal_basis(spanning_vectors: np.ndarray) -> np.ndarray:
    """Orthonormalize `spanning_vectors` by Cholesky QR.

    LU preconditioning keeps the Gram matrix positive definite.
    """
    import scipy.linalg

    lower_factor = _compute_lu_basis(spanning_vectors).astype(np.float64, copy=False)
    cholesky_factor = np.linalg.cholesky(lower_factor.T @ lower_factor)
    inverse_cholesky_factor = scipy.linalg.solve_triangular(
        cholesky_factor, np.eye(len(cholesky_factor)), lower=True
    )
    return (lower_factor @ inverse_cholesky_factor.T).astype(spanning_vectors.dtype, copy=False)
