"""The tie-breaking rule of every solver: among atoms that tie within rounding, select the lowest index.

The solvers sum in different orders and precisions, so an exact comparison would let rounding errors select
the atom, and a signal's code would depend on the solver and hence on the number of signals in the call.
"""

from .jit import jit_inline
from .simd import SimdVector, compute_maximum

_TIE_TOLERANCE_ULPS = 8
"""A bound on the typical difference between two solvers' products of unit vectors, in machine epsilons."""
_MIN_TIE_TOLERANCE = 1e-12
"""The minimum tie tolerance, which applies in float64 and covers accumulated rounding errors."""
_MIN_TIED_GAIN_RATIO = 31 / 32
"""The minimum ratio of a tied gain to the maximum gain, which applies when rounding errors dominate."""


@jit_inline
def get_tie_tolerance(epsilon: float) -> float:
    """Return the absolute tolerance for equality of unit atoms or their correlations with a unit signal."""
    return max(_TIE_TOLERANCE_ULPS * epsilon, _MIN_TIE_TOLERANCE)


@jit_inline
def compute_tie_cutoff(
    gain: SimdVector, abs_correlation: SimdVector, signal_norm: SimdVector, epsilon: float
) -> SimdVector:
    """Return the OMP gain above which an atom ties with the atom that has the maximum `gain`.

    A gain is correlation²/orthogonal_sq_norm. The cutoff allows for an error of the tie tolerance in the
    maximizing atom's correlation and orthogonal_sq_norm. The arguments are floats, or vectors with one lane
    per signal.
    """
    sensitivity = (abs_correlation * signal_norm * 2 + gain) / (abs_correlation * abs_correlation)
    return compute_maximum(
        gain - sensitivity * get_tie_tolerance(epsilon) * gain, gain * _MIN_TIED_GAIN_RATIO
    )
