"""Approximate OMP codes for learning large dictionaries of high-dimensional signals, such as embeddings.

In high dimensions, the noise of the gradient limits learning, so progress depends on the number of signals
encoded more than on the accuracy of their codes. The largest coefficients contribute most of the gradient.
"""

from ..coding.omp import OmpCoder
from ..models.dictionary import Dictionary
from ..problems.encoding import Encoding
from ..problems.signals import Signals
from ..solvers.thresholds import MIN_ATOMS_SINGLE_PASS

MAX_WARM_UP_SIGNALS_PER_ATOM = 128
"""After this many signals per atom, the atoms start to overfit the sparser codes of the warm-up."""
MIN_AGE_PER_ATOM = 16
"""The minimum atom age for reseeding, in signals per atom. An atom's usage is low until it converges."""
_MIN_FEATURES = 256
"""Below this `n_features`, dictionary coherence makes approximate support selection inaccurate."""
_WARM_UP_NONZERO_DIVISOR = 4
"""Ratio of `n_nonzero` to the warm-up non-zero count. Denser codes converge slower in wall time."""
_MIN_WARM_UP_NONZERO = 8
"""The minimum non-zero count in the warm-up.

Sparser codes omit rare atoms and save little time, since the correlation pass dominates the cost.
"""


def should_approximate_codes(n_atoms: int, n_features: int) -> bool:
    """Return whether approximate OMP codes speed up online learning of a dictionary of this shape."""
    return n_atoms >= MIN_ATOMS_SINGLE_PASS and n_features >= _MIN_FEATURES


def compute_warm_up_nonzero(n_nonzero: int) -> int:
    """Return the number of non-zeros per code in the warm-up for a final sparsity of `n_nonzero`."""
    return min(max(n_nonzero // _WARM_UP_NONZERO_DIVISOR, _MIN_WARM_UP_NONZERO), n_nonzero)


def encode_approximately(
    signals: Signals,
    D: Dictionary,
    n_threads: int,
    *,
    n_nonzero: int,
    positive: bool = False,
    n_passes: int | None = None,
) -> Encoding:
    """Encode `signals` by multipass OMP, or by exact OMP if they have missing values or parent codes."""
    if signals.observed is not None or signals.parents is not None:
        return OmpCoder(n_nonzero, positive=positive)(signals, D, n_threads)
    coder = OmpCoder(n_nonzero, positive=positive, method="multipass", n_passes=n_passes)
    return coder(signals, D, n_threads)
