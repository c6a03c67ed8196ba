"""The `refine` option: selecting a certified or an uncertified coder, and reporting uncertified codes."""

from typing import Any

import numpy as np

from .. import _checks
from ..problems.encoding import Coder, Encoding, warn_unconverged_count
from .options import REFINEMENTS, SOLVERS
from .registry import make_coder

_SKETCH_SOLVERS = (*SOLVERS, "sketch")
"""The values of `solver` that allow a sketch. Any other value selects a solver for the unprojected atoms."""


def make_refining_coder(refine: str | None = None, **options: Any) -> Coder:
    """Return the coder that `options` select, or its `UncertifiedLassoCoder` unless `refine` is "certify"."""
    coder = make_coder(**options)
    if refine is None or _checks.check_choice(refine, "refine", REFINEMENTS) == "certify":
        return coder
    # Imported on first use, to reduce the start-up time.
    from .lasso import LassoCoder
    from .uncertified import UncertifiedLassoCoder

    if type(coder) is not LassoCoder:
        raise ValueError(
            f"refine={refine!r} applies only to the plain lasso with alpha, but the options are "
            f"{', '.join(options)}; omit refine"
        )
    if coder.solver not in _SKETCH_SOLVERS:
        raise ValueError(f"refine={refine!r} cannot be combined with solver={coder.solver!r}; omit solver")
    return UncertifiedLassoCoder(coder, refine)


def count_uncertified(gaps: np.ndarray | None) -> int:
    """Return the number of uncertified codes, which are marked by NaN in `gaps`."""
    return 0 if gaps is None else int(np.count_nonzero(np.isnan(gaps)))


def warn_missed_tolerance(encoding: Encoding) -> None:
    """Warn about the unconverged codes of `encoding`, excluding the codes that `refine` left uncertified."""
    n_signals = len(encoding.converged)
    if n_unconverged := n_signals - int(np.count_nonzero(encoding.converged)):
        warn_unconverged_count(n_unconverged - count_uncertified(encoding.gap), n_signals, stacklevel=4)
