"""The general solver: accelerated Chambolle–Pock, on A or on its sketch."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from .. import _checks
from .._arrays import view_as_real
from ..exceptions import ConvergenceWarning
from ..projections import Projection
from .certificate import Certificate, compute_certificate
from .functions import ConvexFunction, compute_max_norm
from .gamma import SEARCH_TOL, SIDES, find_gamma
from .operators import ComplexifiedOperator, check_operator, make_sketch_matrix, sketch_operator

_INITIAL_DUAL_STEP = 1e12
"""The proximal step that initializes λ to the minimizer of h, which is the dual solution for w = 0."""
_MIN_CHECK_INTERVAL = 10
"""The minimum number of iterations between duality gap evaluations."""
_MAX_CHECK_INTERVAL = 200
"""The maximum number of iterations between duality gap evaluations."""
_CHECK_INTERVAL_DIVISOR = 10
"""The interval between duality gap evaluations is the iteration count divided by this value."""
_RESTART_GAP_RATIO = 0.03
"""The ratio `gap / gap_at_restart` below which the step sizes are reset.

Restarts give linear convergence near a sharp optimum.
"""
_LANCZOS_TOL = 1e-2
"""The relative tolerance of the Lanczos estimate of ‖A‖²."""
_MAX_LANCZOS_VECTORS = 10
"""The maximum number of Lanczos vectors."""
_NORM_SAFETY_FACTOR = 1.02
"""The safety factor on the Lanczos estimate of ‖A‖. The iteration may diverge if ‖A‖ is underestimated."""


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """A saddle point of the problem that was solved, which for a sketch includes its ℓ1 terms.

    Attributes
    ----------
    primal, dual : ndarray
        w and λ.
    gap : float
        |primal objective − dual objective|/|primal objective|, or inf if an iterate is infeasible. For a
        sketch, it is the gap of the sketched problem.
    objective : float
        The primal objective.
    converged : bool
        Whether `gap` is at most `tol`. If so, `primal` and `dual` satisfy all constraints of the problem.
    n_iter : int
        The number of iterations, including the iterations of the search for `gamma_w`.
    gamma_w, gamma_dual : float
        The weights of the ℓ1 terms on w and on λ.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> g, h = sd.saddle.ElasticNet(1.0), sd.saddle.SquaredLossConjugate([3.0, 0.5])
    >>> solution = sd.saddle.solve(g, h, np.eye(2), tol=1e-9)
    >>> solution.converged, round(solution.objective, 3)
    (True, 2.625)
    """

    primal: np.ndarray
    dual: np.ndarray
    gap: float
    objective: float
    converged: bool
    n_iter: int
    gamma_w: float = 0.0
    gamma_dual: float = 0.0


def solve(
    g: ConvexFunction,
    h: ConvexFunction,
    A: Any,
    *,
    sketch_size: int | None = None,
    sketch: str | Projection | None = None,
    side: str | None = None,
    gamma_w: float | None = None,
    gamma_dual: float = 0.0,
    tol: float = 1e-6,
    max_iter: int = 50_000,
    random_state: _checks.RandomState = None,
) -> Solution:
    """Solve ``max_λ min_w g(w) − h(λ) − wᵀAλ + gamma_w·‖w‖₁ − gamma_dual·‖λ‖₁``.

    If A or the target of a `SquaredLossConjugate` is complex, w and λ are complex, the coupling term is
    ``Re(wᴴAλ)``, and ``‖·‖₁`` is the sum of the moduli.

    Parameters
    ----------
    g, h : Function, or one of the built-in functions
        Convex functions of w and of λ.
    A : array, sparse matrix, LinearOperator or HDF5 dataset, of shape (len(w), len(λ))
        The coupling matrix, real or complex. The `rmatvec` of a `LinearOperator` multiplies by Aᴴ.
    sketch_size : int, optional
        Replace A by a sketch of this rank m. An iteration then costs O((d + n)·m).
    sketch : str or Projection, optional
        Rᵀ: a kind of `random_projection`, by default "gaussian", or a projection to use unscaled.
    side : {"samples", "features"}, optional
        ARRᵀ, the paper's problem (4), or by default RRᵀA, its problem (5).
    gamma_w : float, optional
        The weight of the ℓ1 term on w. The default is 0 without a sketch, and otherwise matches the sketch's
        error level.
    gamma_dual : float
        The weight of the ℓ1 term on λ.
    tol : float
        The tolerance on the relative duality gap.
    max_iter : int
        The maximum number of iterations for each value of `gamma_w`.
    random_state : int or Generator, optional
        The seed or generator of the sketch.

    Returns
    -------
    Solution
        w, λ and their duality gap.

    References
    ----------
    L. Zhang, T. Yang, R. Jin and Z.-H. Zhou, "Sparse Learning for Large-scale and High-dimensional Data:
    A Randomized Convex-concave Optimization Approach", ALT 2016.

    A. Chambolle and T. Pock, "A first-order primal-dual algorithm for convex problems with applications
    to imaging", Journal of Mathematical Imaging and Vision, 2011.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> g, h = sd.saddle.ElasticNet(1.0), sd.saddle.SquaredLossConjugate([3.0, 0.5])
    >>> solution = sd.saddle.solve(g, h, np.eye(2), tol=1e-9)
    >>> solution.primal.round(3).tolist()
    [2.0, 0.0]
    """
    for parameter_name, function in (("g", g), ("h", h)):
        if not isinstance(function, ConvexFunction):
            raise TypeError(
                f"{parameter_name} must be a sparsedict.saddle function, not {type(function).__name__}; "
                "wrap a proximal map in Function"
            )
    operator, rng = check_operator(A, "A"), _checks.check_random_state(random_state)
    tol = _checks.check_nonnegative_float(tol, "tol", positive=True)
    max_iter = _checks.check_int(max_iter, "max_iter")
    if gamma_w is not None:
        gamma_w = _checks.check_nonnegative_float(gamma_w, "gamma_w")
    h = h.add_l1_penalty(_checks.check_nonnegative_float(gamma_dual, "gamma_dual"))
    if is_sketched := sketch_size is not None or isinstance(sketch, Projection):
        side = _checks.check_choice(side or "features", "side", SIDES)
        R = make_sketch_matrix(operator.shape[side == "samples"], sketch_size, sketch or "gaussian", rng)
        operator = sketch_operator(operator, R, on_right=side == "samples")
        sketch_factors = operator.left_factor, operator.right_factor
    elif sketch is not None or side is not None:
        raise ValueError(f"sketch={sketch!r} and side={side!r} apply only to a sketch; specify sketch_size")
    if (g.is_complex or h.is_complex) and operator.dtype.kind != "c":
        operator = ComplexifiedOperator(operator)
    solver = _ChambollePock(
        h,
        operator,
        _estimate_operator_norm(operator),
        g.prox(np.zeros(operator.shape[0], operator.dtype), 1.0),
        h.prox(np.zeros(operator.shape[1], operator.dtype), _INITIAL_DUAL_STEP),
    )

    def solve_duals(gamma: np.ndarray) -> np.ndarray:
        solver.run_iterations(g.add_l1_penalty(gamma[0]), max(tol, SEARCH_TOL), max_iter)
        return solver.dual[:, None]

    if gamma_w is None and is_sketched:
        gamma_w = float(find_gamma(solve_duals, solver.dual[:, None], *sketch_factors, str(side))[0])
    gamma_w = gamma_w or 0.0
    primal, dual, gap, objective = solver.run_iterations(g.add_l1_penalty(gamma_w), tol, max_iter)
    if not (converged := gap <= tol):
        primal, dual = solver.primal, solver.dual
        warnings.warn(
            f"the duality gap is {gap:.1e} after max_iter={max_iter} iterations, above tol={tol:g}; "
            "increase max_iter or rescale the problem",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Solution(primal, dual, gap, objective, converged, solver.n_iter, gamma_w, gamma_dual)


@dataclasses.dataclass
class _ChambollePock:
    """The state of the Chambolle–Pock iteration. `primal` and `dual` are the warm start when g changes."""

    h: ConvexFunction
    A: LinearOperator
    operator_norm: float
    primal: np.ndarray
    dual: np.ndarray
    n_iter: int = 0

    def run_iterations(self, g: ConvexFunction, tol: float, max_iter: int) -> Certificate:
        """Iterate until the gap is at most `tol`, up to `max_iter` times. Return the last certificate."""
        h, A, w, dual = self.h, self.A, self.primal, self.dual
        g_convexity, h_convexity = g.strong_convexity, h.strong_convexity
        tau, sigma = initial_steps = self._choose_step_sizes(g_convexity, h_convexity)
        extrapolated_w, next_check_iteration, gap_at_restart = w, _MIN_CHECK_INTERVAL, np.inf
        for iteration in range(1, max_iter + 1):
            dual = h.prox(dual - sigma * A.rmatvec(extrapolated_w), sigma)
            if g_convexity and h_convexity:
                theta = 1 / (1 + 2 * tau * g_convexity)
            elif g_convexity:
                theta = 1 / math.sqrt(1 + 2 * g_convexity * tau)
            else:
                # With w and λ exchanged, the scheme updates the step sizes half an iteration earlier.
                theta = math.sqrt(1 + 2 * h_convexity * sigma)
            if h_convexity and not g_convexity:
                tau, sigma = tau * theta, sigma / theta
                extrapolated_w = w = g.prox(w + tau * A.matvec(dual + (dual - self.dual) / theta), tau)
            else:
                previous_w, w = w, g.prox(w + tau * A.matvec(dual), tau)
                extrapolated_w = w + theta * (w - previous_w)
                if not h_convexity:
                    tau, sigma = tau * theta, sigma / theta
            self.primal, self.dual = w, dual
            if iteration >= min(next_check_iteration, max_iter):
                certificate = compute_certificate(g, h, A, w, dual, *initial_steps)
                if certificate.gap <= tol:
                    break
                check_interval = max(_MIN_CHECK_INTERVAL, iteration // _CHECK_INTERVAL_DIVISOR)
                next_check_iteration = iteration + min(check_interval, _MAX_CHECK_INTERVAL)
                if certificate.gap < _RESTART_GAP_RATIO * gap_at_restart:
                    tau, sigma = initial_steps = self._choose_step_sizes(g_convexity, h_convexity)
                    extrapolated_w, gap_at_restart = w, certificate.gap
        self.n_iter += iteration
        return certificate

    def _choose_step_sizes(self, g_convexity: float, h_convexity: float) -> tuple[float, float]:
        """Return the initial step sizes of w and λ, whose product is 1/‖A‖²."""
        if g_convexity and h_convexity:
            step_ratio = math.sqrt(h_convexity / g_convexity)
        elif g_convexity or h_convexity:
            step_ratio = self.operator_norm / g_convexity if g_convexity else h_convexity / self.operator_norm
        else:
            iterate_norms = np.linalg.norm(self.primal), np.linalg.norm(self.dual)
            step_ratio = float(iterate_norms[0] / iterate_norms[1]) if all(iterate_norms) else 1.0
        return step_ratio / self.operator_norm, 1 / (step_ratio * self.operator_norm)


def _estimate_operator_norm(A: LinearOperator) -> float:
    """Return a slight overestimate of the largest singular value of `A`, or 1 if `A` is zero."""
    # The real embedding of a complex A has the same singular values, and a symmetric Gram operator.
    n_columns = A.shape[1] * (2 if A.dtype.kind == "c" else 1)
    initial_vector = np.random.default_rng(0).standard_normal(n_columns)
    product_norm = compute_max_norm(A.matvec(initial_vector.view(A.dtype)))
    if not math.isfinite(product_norm):
        raise ValueError("a product with A contains NaN or infinity")
    if product_norm == 0:
        return 1.0
    # ARPACK's tolerance is absolute for small eigenvalues. Scaling by a power of two is exact.
    operator_scale = math.ldexp(1.0, math.frexp(product_norm)[1])
    gram_operator = LinearOperator(
        (n_columns, n_columns),
        lambda v: view_as_real(A.rmatvec(A.matvec(v.view(A.dtype)) / operator_scale) / operator_scale),
        dtype=np.float64,
    )
    if n_columns == 1:
        eigenvalues = gram_operator.matvec(np.ones(1))
    else:
        eigenvalues = eigsh(
            gram_operator,
            1,
            v0=initial_vector,
            tol=_LANCZOS_TOL,
            ncv=min(n_columns, _MAX_LANCZOS_VECTORS),
            return_eigenvectors=False,
        )
    return _NORM_SAFETY_FACTOR * operator_scale * math.sqrt(eigenvalues[0])
