"""The error bounds of Zhang et al. (Theorems 1 to 7). These diagnostics require the exact solution."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .operators import check_real_dtype

_N_THEOREMS = 7
_RESTRICTED_SPARSITY_FACTOR = 16
"""The ratio of the sparsity level in the proofs' restricted error bounds to the solution's nnz."""


class TheoremBounds(NamedTuple):
    """The minimum ℓ1 weights that a theorem requires, and the resulting bounds on the ℓ2 errors.

    Attributes
    ----------
    side : {"samples", "features"}
        The side of A that the theorem's sketch reduces.
    gamma_w, gamma_dual : float
        The ℓ1 weights on w and on λ.
    primal_error, dual_error : float
        Bounds on the errors of w and of λ. A bound is inf if the theorem does not cover that variable.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> bounds = sd.saddle.theorem_bounds(1, np.eye(2), [3, 0], [0, 2], 600, 5, 4)
    >>> bounds.side, bounds.dual_error
    ('samples', inf)
    """

    side: str
    gamma_w: float
    gamma_dual: float
    primal_error: float
    dual_error: float


class _ExactSolution(NamedTuple):
    """The exact primal solution w or dual solution λ, with the constants that the theorems use."""

    vector: np.ndarray
    convexity: float  # the modulus of strong convexity of g (for w) or h (for λ)
    product_norm: float  # ‖Aᵀw‖ or ‖Aλ‖

    @property
    def sparsity(self) -> int:
        return max(int(np.count_nonzero(self.vector)), 1)

    def compute_error_bound(self, gamma: float) -> float:
        return 3 * gamma * math.sqrt(self.sparsity) / self.convexity


def theorem_bounds(
    theorem: int,
    A: ArrayLike,
    w: ArrayLike,
    dual: ArrayLike,
    sketch_size: int,
    g_convexity: float,
    h_convexity: float,
    *,
    inexactness: float = 0.0,
    smoothness: float = 0.0,
    c: float = 6.0,
    delta: float = 0.05,
) -> TheoremBounds:
    """Return the ℓ1 weights and error bounds of `theorem`.

    At practical sketch sizes the weights are so large that w = 0. The theorems assume that the rows of A (for
    "samples") or its columns (for "features") have norms of at most 1; Theorems 5 to 7 assume both.

    Parameters
    ----------
    theorem : int
        From 1 to 7. The dual error of Theorem 2 uses the primal error of Theorem 1, and the typical value of
        ‖RRᵀ − I‖ for Gaussian R. Theorems 5 and 6 use an upper bound for the restricted norm ζ.
    A : array of shape (d, n)
        The exact problem's matrix.
    w, dual : arrays
        The sparse solutions of the exact problem.
    sketch_size : int
        The rank m of the sketch.
    g_convexity, h_convexity : float
        The moduli of strong convexity.
    inexactness, smoothness : float
        ς of Theorem 4, or τ and μ of Theorem 7.
    c, delta : float
        The constant of the sketch's concentration, which is 6 for Gaussian R, and δ: the bounds
        fail with probability at most 3δ.

    Returns
    -------
    TheoremBounds
        The minimum ℓ1 weights and the ℓ2 error bounds.

    References
    ----------
    L. Zhang, T. Yang, R. Jin and Z.-H. Zhou, "Sparse Learning for Large-scale and High-dimensional Data:
    A Randomized Convex-concave Optimization Approach", ALT 2016.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> bounds = sd.saddle.theorem_bounds(1, np.eye(2), [3, 0], [0, 2], 600, 5, 4)
    >>> round(bounds.gamma_dual, 2)
    1.35
    """
    check_real_dtype(A, "A")
    matrix = _checks.check_matrix(A, "A")
    w, dual = _checks.check_real_array(w, "w"), _checks.check_real_array(dual, "dual")
    for parameter_name, array in (("A", matrix), ("w", w), ("dual", dual)):
        _checks.check_finite_values(array, parameter_name)
    if _checks.check_int(theorem, "theorem") > _N_THEOREMS:
        raise ValueError(f"theorem must be from 1 to {_N_THEOREMS}, but is {theorem}")
    if (w.shape, dual.shape) != (matrix.shape[:1], matrix.shape[1:]):
        raise ValueError(
            f"A must have shape (len(w), len(dual)), but A, w and dual have shapes {matrix.shape}, {w.shape} "
            f"and {dual.shape}"
        )
    min_sketch_size = math.ceil(4 * c * math.log(4 / delta))
    if _checks.check_int(sketch_size, "sketch_size") < min_sketch_size:
        raise ValueError(
            f"sketch_size must be at least {min_sketch_size} for {c=} and {delta=}, but is {sketch_size}"
        )
    if inexactness and theorem not in (4, 7):
        raise ValueError(
            f"inexactness={inexactness} applies only to Theorems 4 and 7, but theorem is {theorem}"
        )
    if smoothness and theorem != 7:
        raise ValueError(f"smoothness={smoothness} applies only to Theorem 7, but theorem is {theorem}")
    g_convexity = _checks.check_nonnegative_float(g_convexity, "g_convexity", positive=True)
    h_convexity = _checks.check_nonnegative_float(h_convexity, "h_convexity", positive=True)
    # R multiplies `sketched_solution`. The paper's problem (5) is its problem (4) with w and λ exchanged.
    unsketched_solution = _ExactSolution(w, g_convexity, float(np.linalg.norm(w @ matrix)))
    sketched_solution = _ExactSolution(dual, h_convexity, float(np.linalg.norm(matrix @ dual)))
    if is_exchanged := theorem in (3, 6):
        unsketched_solution, sketched_solution, matrix = sketched_solution, unsketched_solution, matrix.T

    def compute_deviation(n_products: int, entropy: float = 0.0) -> float:
        """Return the concentration bound for `n_products` inner products and the metric `entropy`."""
        return math.sqrt(c / sketch_size * (math.log(4 * n_products / delta) + entropy))

    def propagate_error(gamma: float, solution: _ExactSolution, n_products: int, zeta: float = 1.0) -> float:
        """Return the increase in the other variable's ℓ1 weight due to the error of `solution` at `gamma`."""
        log_ratio = math.log(9 * len(solution.vector) / (8 * solution.sparsity))
        entropy = _RESTRICTED_SPARSITY_FACTOR * solution.sparsity * log_ratio
        return (
            2 * solution.compute_error_bound(gamma) * (1 + 7 * zeta * compute_deviation(n_products, entropy))
        )

    (d, n), inexactness_term = matrix.shape, 2 * (1 + smoothness) * inexactness
    gamma_unsketched = (
        2 * float(np.linalg.norm(sketched_solution.vector)) * compute_deviation(d) + inexactness_term
    )
    gamma_sketched = 2 * unsketched_solution.product_norm * compute_deviation(n) + inexactness_term
    if theorem in (5, 6):
        zeta = _bound_restricted_norm(matrix, _RESTRICTED_SPARSITY_FACTOR * unsketched_solution.sparsity)
        gamma_sketched += propagate_error(gamma_unsketched, unsketched_solution, n, zeta)
        error_bounds = [math.inf, sketched_solution.compute_error_bound(gamma_sketched)]
    else:
        gamma_unsketched += propagate_error(gamma_sketched, sketched_solution, d)
        error_bounds = [unsketched_solution.compute_error_bound(gamma_unsketched), math.inf]
    if theorem == 2:
        distortion = max((1 + math.sqrt(n / sketch_size)) ** 2 - 1, 1)
        error_bounds[1] = (
            sketched_solution.compute_error_bound(gamma_sketched)
            + 2
            / sketched_solution.convexity
            * (1 + distortion)
            * float(np.linalg.norm(matrix, 2))
            * error_bounds[0]
        )
    if is_exchanged:
        return TheoremBounds("features", gamma_sketched, gamma_unsketched, *reversed(error_bounds))
    return TheoremBounds("samples", gamma_unsketched, gamma_sketched, *error_bounds)


def _bound_restricted_norm(matrix: np.ndarray, n_rows: int) -> float:
    """Return an upper bound on the spectral norm of any `n_rows` rows of `matrix`."""
    largest_squared_norms = np.sort((matrix.astype(np.float64) ** 2).sum(axis=1))[-n_rows:]
    return min(math.sqrt(largest_squared_norms.sum()), float(np.linalg.norm(matrix, 2)))
