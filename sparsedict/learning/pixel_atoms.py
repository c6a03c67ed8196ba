"""Ridge regression for atoms in the original signal space, for models learned on projections."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from .._kernels.learning import regression as kernels
from .._parallel import limit_blas_threads, make_slices, parallel_map, raise_if_cancelled
from .._rows import get_csr_arrays
from .statistics import CsrArrays, multiply_transposed_codes
from .training_set import TrainingSet

SIGNALS_PER_PIXEL_ATOM = 20
"""The sample size per atom for the regression. Larger samples have a negligible effect."""
_MIN_RELATIVE_RIDGE = 1e-2
"""Minimum of `ridge / code_scale**2`, so that unused atoms equal their `prior_atoms`."""
_MAX_ATOMS_FOR_CHOLESKY = 4096
"""The maximum `n_atoms` for the Cholesky solver, at which WᵀW occupies 128 MiB."""
_CG_TOL = 1e-3
"""The relative residual at which the conjugate gradient (CG) solver stops."""
_MAX_CG_ITERATIONS = 15
"""Sparse codes make WᵀW nearly diagonal, so Jacobi-preconditioned CG needs few iterations."""
_FEATURES_PER_BLOCK = 128
"""Keeps a block of Wᵀ·X in the CPU cache."""
_SIGNALS_PER_BLOCK = 2048
"""Keeps a block of the signals X in the CPU cache."""

type _NormalEquationSolver = Callable[[np.ndarray], np.ndarray]


def fit_pixel_atoms(
    training_set: TrainingSet,
    indices: np.ndarray,
    codes: csr_array,
    prior_atoms: np.ndarray,
    ridge: float = 0.0,
) -> np.ndarray:
    """Minimize ``‖X − codes·atoms‖² + ridge·‖atoms − prior_atoms‖²`` for the signals X at `indices`."""
    if codes.nnz == 0:
        return prior_atoms
    code_scale = float(abs(codes.data).mean())
    ridge = max(ridge / code_scale / code_scale, _MIN_RELATIVE_RIDGE)
    n_atoms, dtype = len(prior_atoms), training_set.dtype
    W = (codes / code_scale).astype(dtype)
    W.sort_indices()
    signal_slices = make_slices(len(indices), _SIGNALS_PER_BLOCK)
    code_blocks = [get_csr_arrays(W[block]) for block in signal_slices]
    atoms = np.empty_like(prior_atoms, order="C")

    def fit_features(feature_slice: slice) -> None:
        signal_blocks = (training_set.read_rows(indices[block], feature_slice) for block in signal_slices)
        product_shape = (n_atoms, feature_slice.stop - feature_slice.start)
        code_signal_product = multiply_transposed_codes(
            zip(code_blocks, signal_blocks, strict=True), product_shape, dtype
        )
        atoms[:, feature_slice] = solve_normal_equations(
            code_signal_product / code_scale + ridge * prior_atoms[:, feature_slice]
        )

    with limit_blas_threads():
        if n_atoms <= _MAX_ATOMS_FOR_CHOLESKY:
            solve_normal_equations = _make_cholesky_solver(code_blocks, n_atoms, ridge, dtype)
        else:
            solve_normal_equations = _make_cg_solver(W, ridge)
        feature_slices = make_slices(training_set.n_features, _FEATURES_PER_BLOCK)
        parallel_map(fit_features, feature_slices, training_set.n_threads)
    return atoms


def _make_cholesky_solver(
    code_blocks: list[CsrArrays], n_atoms: int, ridge: float, dtype: np.dtype
) -> _NormalEquationSolver:
    """Return a solver of ``(WᵀW + ridge·I)·atoms = rhs``. Only the factorization needs float64."""
    import scipy.linalg

    code_gram = ridge * np.eye(n_atoms)
    for csr_arrays in code_blocks:
        kernels.add_code_gram(*csr_arrays, code_gram)
    # The transpose is in Fortran order, so LAPACK factors it in place.
    cholesky_factor, _ = scipy.linalg.cho_factor(
        code_gram.T, lower=True, overwrite_a=True, check_finite=False
    )
    cholesky_factor = cholesky_factor.astype(dtype)
    return lambda rhs: scipy.linalg.cho_solve((cholesky_factor, True), rhs, check_finite=False)


def _make_cg_solver(W: csr_array, ridge: float) -> _NormalEquationSolver:
    """Return a conjugate gradient solver of ``(WᵀW + ridge·I)·atoms = rhs``, which never forms WᵀW."""
    from scipy.sparse.linalg import LinearOperator, cg

    W = W.astype(np.float64)
    gram_diagonal = (W * W).sum(axis=0)[:, None] + ridge

    def solve_normal_equations(rhs: np.ndarray) -> np.ndarray:
        def make_operator(apply_matrix: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
            return LinearOperator(
                (rhs.size,) * 2,
                lambda vector: apply_matrix(vector.reshape(rhs.shape)).ravel(),
                dtype=np.float64,
            )

        solution, _ = cg(
            make_operator(lambda atoms: W.T @ (W @ atoms) + ridge * atoms),
            rhs.ravel().astype(np.float64),
            rtol=_CG_TOL,
            maxiter=_MAX_CG_ITERATIONS,
            M=make_operator(lambda atoms: atoms / gram_diagonal),
            callback=lambda _: raise_if_cancelled(),
        )
        return np.reshape(solution, rhs.shape)

    return solve_normal_equations
