"""Convex functions, defined by their proximal maps.

On complex vectors, the inner product y·x is Re(yᴴx), and ‖x‖₁ is the sum of the moduli.
"""

import abc
import math
from collections.abc import Callable

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from .. import _checks

TINY = 1e-300
"""A positive lower bound for divisors and logarithm arguments."""

_INFINITE_STEP = 1e100
"""The step size at which `prox` returns a minimizer of the function.

With `step = 1 / _INFINITE_STEP`, `prox` is the projection onto the domain.
"""
_CONJUGATE_STEP_RATIO = 1e6
"""The step length in `evaluate_conjugate`, relative to the iterate.

A larger ratio causes loss of significance in `x + step * y`.
"""
_MAX_CONJUGATE_STEPS = 12
"""The number of proximal steps after which `evaluate_conjugate` reports divergence."""
_CONJUGATE_RESIDUAL_TOL = 1e-9
"""The relative distance from the conjugate's domain that `evaluate_conjugate` cannot resolve."""
_ROUNDING_TOL = 1e-13
"""The relative change below which an inner iteration has converged."""
_MAX_SUBGRADIENT_STEPS = 2000
"""The iteration limit of the proximal map of a non-separable function with an ℓ1 term."""
_MAX_NEWTON_STEPS = 60
"""The iteration limit of Newton's method in `LogisticConjugate.prox`."""


def compute_max_norm(vector: np.ndarray) -> float:
    """Return the ℓ∞ norm of `vector`, which unlike the ℓ2 norm cannot underflow or overflow."""
    return float(abs(vector).max())


def _compute_inner_product(y: np.ndarray, x: np.ndarray) -> float:
    """Return Re(yᴴx)."""
    return float(np.vdot(y, x).real)


def _clip_modulus(v: np.ndarray, max_modulus: float) -> np.ndarray:
    """Project each entry of `v` onto the interval or complex disk of radius `max_modulus`."""
    if np.iscomplexobj(v):
        return np.sign(v) * np.minimum(abs(v), max_modulus)
    return np.clip(v, -max_modulus, max_modulus)


class ConvexFunction(abc.ABC):
    """A closed convex function f, including its domain."""

    strong_convexity: float = 0.0
    separable: bool = True
    is_complex: bool = False  # whether f has complex parameters, which make the problem complex

    @abc.abstractmethod
    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        """Return the x in the domain that minimizes ``step·f(x) + ½‖x − v‖²``."""

    @abc.abstractmethod
    def value(self, x: np.ndarray) -> float:
        """Return f(x), for `x` in the domain."""

    @abc.abstractmethod
    def conjugate(self, y: np.ndarray) -> float:
        """Return the convex conjugate ``max_x y·x − f(x)``, which may be inf."""

    def evaluate_conjugate(self, y: np.ndarray, initial_x: np.ndarray, step: float) -> float:
        """Return the conjugate at `y`. `initial_x` and `step` set the scale of a numerical search."""
        return self.conjugate(y)

    def project_onto_domain(self, x: np.ndarray) -> np.ndarray:
        """Return the point of the domain that is nearest to `x`."""
        return self.prox(x, 1 / _INFINITE_STEP)

    def add_l1_penalty(self, weight: float) -> ConvexFunction:
        """Return the function ``f(x) + weight·‖x‖₁``."""
        return _L1PenalizedFunction(self, weight) if weight else self


class _NumericalConjugateFunction(ConvexFunction):
    """A function whose conjugate has no closed form, and is computed by the proximal point method."""

    def conjugate(self, y: np.ndarray) -> float:
        return self.evaluate_conjugate(y, self.prox(np.zeros_like(y), 1.0), 1.0)

    def evaluate_conjugate(self, y: np.ndarray, initial_x: np.ndarray, step: float) -> float:
        """Maximize ``y·x − f(x)`` by large proximal steps from `initial_x`. Return inf on divergence."""
        x, y_norm, max_objective = initial_x, compute_max_norm(y), -math.inf
        step = _CONJUGATE_STEP_RATIO * max(step, compute_max_norm(x) / y_norm) if y_norm else _INFINITE_STEP
        for _ in range(_MAX_CONJUGATE_STEPS):
            previous_x, x = x, self.prox(x + step * y, step)
            objective = _compute_inner_product(y, x) - self.value(x)
            # y − (x − previous_x)/step is a subgradient at x, so it is in the conjugate's domain. Test the
            # change in x as well as the objective, because a large constant term can mask the objective's
            # divergence.
            max_change = _CONJUGATE_RESIDUAL_TOL * step * y_norm + _ROUNDING_TOL * compute_max_norm(x)
            is_stationary = compute_max_norm(x - previous_x) <= max_change
            if is_stationary and objective <= max_objective + _ROUNDING_TOL * abs(objective):
                return max(objective, max_objective)
            max_objective = objective
        return math.inf


class Function(_NumericalConjugateFunction):
    """A user-defined g or h.

    In a complex problem, `prox` and `value` receive complex vectors. A function of a real variable then uses
    their real parts, as in ``prox=lambda v, step: np.maximum(v.real, 0)``.

    Parameters
    ----------
    prox : callable
        ``prox(v, step)`` is the x in the domain that minimizes ``step·f(x) + ½‖x − v‖²``.
    value : callable
        ``value(x)`` is f(x). It is called inside the domain only.
    strong_convexity : float
        A lower bound on the modulus of strong convexity of f. A positive value accelerates the solver.
    separable : bool
        Whether f and its domain are separable across coordinates, which reduces the cost of an ℓ1 term.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> box = sd.saddle.Function(lambda v, step: np.clip(v, -1, 1), lambda x: 0.0, separable=True)
    >>> box.prox(np.array([3.0, 0.5]), 1.0).tolist()
    [1.0, 0.5]
    """

    def __init__(
        self,
        prox: Callable[[np.ndarray, float], np.ndarray],
        value: Callable[[np.ndarray], float],
        strong_convexity: float = 0.0,
        separable: bool = False,
    ) -> None:
        for parameter_name, callback in (("prox", prox), ("value", value)):
            if not callable(callback):
                raise TypeError(f"{parameter_name} must be callable, but is {callback!r}")
        self._prox_callback, self._value_callback = prox, value
        self.strong_convexity = _checks.check_nonnegative_float(strong_convexity, "strong_convexity")
        self.separable = _checks.check_bool(separable, "separable")

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        is_complex = np.iscomplexobj(v)
        x = _checks.check_numeric_array(
            self._prox_callback(v, step), "the result of prox", allow_complex=is_complex
        )
        if x.shape != np.shape(v):
            raise ValueError(f"prox must return an array of shape {np.shape(v)}, but returned {x.shape}")
        return x.astype(np.complex128 if is_complex else np.float64, copy=False)

    def value(self, x: np.ndarray) -> float:
        return float(_checks.check_real_array(self._value_callback(x), "the result of value"))


class _L1PenalizedFunction(_NumericalConjugateFunction):
    """The function ``base_function(x) + weight·‖x‖₁``."""

    def __init__(self, base_function: ConvexFunction, weight: float) -> None:
        self.base_function, self.weight = base_function, weight
        self.strong_convexity, self.separable = base_function.strong_convexity, base_function.separable
        self.is_complex = base_function.is_complex
        self.subgradient: np.ndarray | float = 0.0  # the ℓ1 term's subgradient at the last proximal point

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        threshold = step * self.weight
        if self._has_closed_form_prox(v):
            positive_part = np.maximum(self.base_function.prox(v - threshold, step), 0)
            return positive_part + np.minimum(self.base_function.prox(v + threshold, step), 0)
        # Accelerated projected gradient ascent on u = step·subgradient, warm-started from the last call.
        u = extrapolated_u = step * self.subgradient
        for iteration in range(_MAX_SUBGRADIENT_STEPS):
            x = self.base_function.prox(v - extrapolated_u, step)
            previous_u = u
            u = _clip_modulus(extrapolated_u + x * (1 + step * self.strong_convexity), threshold)
            if abs(u - extrapolated_u).max() <= _ROUNDING_TOL * (threshold + abs(v).max()):
                break
            extrapolated_u = u + iteration / (iteration + 3) * (u - previous_u)
        self.subgradient = u / step
        return x

    def value(self, x: np.ndarray) -> float:
        return self.base_function.value(x) + self.weight * float(abs(x).sum())

    def evaluate_conjugate(self, y: np.ndarray, initial_x: np.ndarray, step: float) -> float:
        if self._has_closed_form_prox(y):
            return super().evaluate_conjugate(y, initial_x, step)
        # Any subgradient yields an upper bound, so an inexact subgradient cannot underestimate the gap.
        return self.base_function.evaluate_conjugate(y - self.subgradient, initial_x, step)

    def project_onto_domain(self, x: np.ndarray) -> np.ndarray:
        return self.base_function.project_onto_domain(x)

    def _has_closed_form_prox(self, vector: np.ndarray) -> bool:
        """Return whether the ℓ1 term's subgradient is ±`weight` at each non-zero coordinate of `vector`."""
        return self.separable and not np.iscomplexobj(vector)


def _apply_soft_threshold(v: np.ndarray, threshold: float) -> np.ndarray:
    if np.iscomplexobj(v):
        return np.sign(v) * np.maximum(abs(v) - threshold, 0)
    return v - np.clip(v, -threshold, threshold)


class ElasticNet(ConvexFunction):
    """The penalty ``alpha·‖w‖₁ + ½·l2·‖w‖²``. For complex w, ``‖w‖₁`` is the sum of the moduli.

    Parameters
    ----------
    alpha, l2 : float
        The non-negative weights of the two terms.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> sd.saddle.ElasticNet(1.0).prox(np.array([3.0, 0.5]), 1.0).tolist()
    [2.0, 0.0]
    """

    def __init__(self, alpha: float, l2: float = 0.0) -> None:
        self.alpha = _checks.check_nonnegative_float(alpha, "alpha")
        self.strong_convexity = _checks.check_nonnegative_float(l2, "l2")

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        return _apply_soft_threshold(v, step * self.alpha) / (1 + step * self.strong_convexity)

    def value(self, x: np.ndarray) -> float:
        return float(self.alpha * abs(x).sum() + 0.5 * self.strong_convexity * _compute_inner_product(x, x))

    def conjugate(self, y: np.ndarray) -> float:
        violation = _apply_soft_threshold(y, self.alpha)
        if self.strong_convexity:
            return _compute_inner_product(violation, violation) / (2 * self.strong_convexity)
        return np.inf if violation.any() else 0.0

    def add_l1_penalty(self, weight: float) -> ConvexFunction:
        return ElasticNet(self.alpha + weight, self.strong_convexity)


class SquaredLossConjugate(ConvexFunction):
    """The function ``½‖λ‖² − target·λ``, which as h yields the loss ``½‖target − Aᵀw‖²``.

    Parameters
    ----------
    target : array of shape (n,)
        One value for each column of A. If A or `target` is complex, the loss is ``½‖target − Aᴴw‖²``.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> sd.saddle.SquaredLossConjugate([3, 4]).conjugate(np.zeros(2))
    12.5
    """

    strong_convexity = 1.0

    def __init__(self, target: ArrayLike) -> None:
        target = _checks.check_numeric_array(target, "target")
        self.is_complex = target.dtype.kind == "c"
        self.target = target.astype(np.complex128 if self.is_complex else np.float64)
        if self.target.ndim > 1:
            raise ValueError(f"target must be a vector, but has shape {self.target.shape}")
        _checks.check_finite_values(self.target, "target")

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        if self.target.size not in (1, v.size):
            raise ValueError(f"target has {self.target.size} values, but the shape of A requires {v.size}")
        return (v + step * self.target) / (1 + step)

    def value(self, x: np.ndarray) -> float:
        return _compute_inner_product(x, 0.5 * x - self.target)

    def conjugate(self, y: np.ndarray) -> float:
        return 0.5 * float((abs(y + self.target) ** 2).sum())


class SquaredHingeConjugate(ConvexFunction):
    """The function ``Σ λ²/4 − λ`` on λ ≥ 0, which as h yields the loss ``Σ max(0, 1 − z)²`` of z = Aᵀw.

    In a complex problem, λ is real and z is the real part of Aᴴw.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> margins = np.array([2.0, 0.5])
    >>> sd.saddle.SquaredHingeConjugate().conjugate(-margins)
    0.25
    """

    strong_convexity = 0.5

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        return np.maximum(np.real(v) + step, 0) / (1 + step / 2)

    def value(self, x: np.ndarray) -> float:
        return float(self.evaluate_elementwise(x).sum())

    def evaluate_elementwise(self, x: np.ndarray) -> np.ndarray:
        """Return the term of f(x) for each coordinate of `x`."""
        return x * (x / 4 - 1)

    def conjugate(self, y: np.ndarray) -> float:
        return float((np.maximum(1 + np.real(y), 0) ** 2).sum())


class LogisticConjugate(ConvexFunction):
    """Negative entropy on 0 ≤ λ ≤ 1, which as h yields the loss ``Σ log(1 + exp(−z))``.

    z is as in `SquaredHingeConjugate`.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> round(sd.saddle.LogisticConjugate().conjugate(np.zeros(1)), 3)
    0.693
    """

    strong_convexity = 4.0

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        # Solve for `logit` by Newton's method, which converges monotonically from `logit = 0`.
        v = np.real(v)
        logit = np.zeros_like(v)
        for _ in range(_MAX_NEWTON_STEPS):
            x = scipy.special.expit(logit)
            newton_step = (v - x - step * logit) / (x * (1 - x) + step)
            logit += newton_step
            if (abs(newton_step) <= _ROUNDING_TOL * (1 + abs(logit))).all():
                break
        return scipy.special.expit(logit)

    def value(self, x: np.ndarray) -> float:
        return float(self.evaluate_elementwise(x).sum())

    def evaluate_elementwise(self, x: np.ndarray) -> np.ndarray:
        """Return the term of f(x) for each coordinate of `x`."""
        complement = np.maximum(1 - x, TINY)
        return x * np.log(x + TINY) + complement * np.log(complement)

    def conjugate(self, y: np.ndarray) -> float:
        y = np.real(y)
        return float((np.maximum(y, 0) + np.log1p(np.exp(-abs(y)))).sum())
