"""Immutable constraints on codes. Bounds have one entry per signal, in the units of the signals."""

import dataclasses

import numpy as np

_NORM_ROUNDING_EPSILONS = 4
"""The relative rounding error of a residual norm, in machine epsilons."""


@dataclasses.dataclass(frozen=True, eq=False)
class ErrorBound:
    """The constraint ``‖x − wD‖₂ ≤ max_error``."""

    max_error: np.ndarray

    def is_satisfied(self, residual_norms: np.ndarray, exact_fit_errors: np.ndarray) -> np.ndarray:
        """Return whether each error bound is satisfied, up to the rounding of `residual_norms`.

        A bound of 0 requests an exact fit, and is satisfied if the error is at most `exact_fit_errors`.
        """
        tolerance = _NORM_ROUNDING_EPSILONS * float(np.finfo(residual_norms.dtype).eps)
        return residual_norms <= np.where(
            self.max_error > 0, self.max_error * (1 + tolerance), exact_fit_errors
        )


@dataclasses.dataclass(frozen=True, eq=False)
class L1Bound:
    """The constraint ``Σ weights·|w| ≤ max_l1``, with the weights of the penalty."""

    max_l1: np.ndarray


@dataclasses.dataclass(frozen=True)
class NonnegativeOrthant:
    """The constraint ``w ≥ 0``, with no penalty."""


@dataclasses.dataclass(frozen=True)
class Simplex:
    """The constraints ``w ≥ 0`` and ``Σ w = 1``, with no penalty."""


type Constraint = ErrorBound | L1Bound | NonnegativeOrthant | Simplex
