"""Uncertified lasso codes from a sketch of the atoms: the modes ``refine="none"`` and ``refine="refit"``."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import make_slices
from .._rows import compute_row_norms
from ..problems.encoding import Encoding
from ..problems.penalties import ElasticNetPenalty
from ..problems.signals import Signals
from ..projections.range_finder import find_sketch_directions
from ..solvers.batch import Batch
from ..solvers.lasso import solve_on_sketch
from ..solvers.prepared import PreparedAtoms
from ..solvers.sketch import AtomSketch
from ._validation import check_penalty, make_batch
from .lasso import LassoCoder

SIGNALS_PER_SKETCHED_BLOCK = 2048
"""The number of signals solved at once, which bounds the memory of the sketched correlations."""


@dataclasses.dataclass(slots=True, eq=False)
class UncertifiedLassoCoder:
    """A `Coder` that solves the problem of `lasso_coder` on the default sketch of the atoms.

    The sketch depends only on the atoms, so a code is independent of the other signals in the call.
    """

    lasso_coder: LassoCoder
    refine: str

    def __call__(self, X: Signals | ArrayLike, D: ArrayLike, n_threads: int | None, /) -> Encoding:
        signals, coder = X if isinstance(X, Signals) else Signals(np.asarray(X)), self.lasso_coder
        if signals.observed is not None:
            raise ValueError(
                f"refine={self.refine!r} cannot be combined with observed, because a sketch needs every "
                "value; omit refine"
            )
        if np.iscomplexobj(signals.rows) or np.iscomplexobj(np.asarray(D)):
            raise ValueError(f"refine={self.refine!r} requires real signals and atoms; omit refine")
        batch = make_batch(signals, D, n_threads)
        atoms = batch.atoms
        penalty = check_penalty(coder.alpha, coder.l2, coder.positive, coder.weights, atoms.n_atoms)
        tol = _checks.check_tol(coder.tol, atoms.dtype)
        sketch = atoms.get_or_build("default_sketch", lambda: _build_default_sketch(atoms, batch.n_threads))
        return Encoding.concatenate(
            [
                solve_uncertified(batch[row_slice], sketch, penalty, tol, self.refine, coder.screening)
                for row_slice in make_slices(len(batch), SIGNALS_PER_SKETCHED_BLOCK) or [slice(0)]
            ]
        )


def _build_default_sketch(atoms: PreparedAtoms, n_threads: int) -> AtomSketch:
    """Return the sketch of `atoms` that ``sketch_dictionary(atoms, random_state=0)`` computes."""
    projection, _ = find_sketch_directions(atoms.atoms, None, _checks.check_random_state(0), n_threads)
    sketched_atoms = PreparedAtoms(projection.apply(atoms.atoms, n_threads=n_threads), atoms.dtype)
    return AtomSketch(projection, sketched_atoms, atoms.inverse_norms)


def solve_uncertified(
    batch: Batch,
    sketch: AtomSketch,
    penalty: ElasticNetPenalty,
    tol: float,
    refine: str,
    screening: str = "auto",
) -> Encoding:
    """Return the codes of `batch` on `sketch`, with `gap` NaN and `converged` False.

    `refine` is "none" or "refit". `screening` applies to the lasso on the sketch.
    """
    n_signals = len(batch)
    should_refit = refine == "refit" and n_signals > 0
    sketched_codes, report, _ = solve_on_sketch(batch, sketch, penalty, tol, should_refit, screening)
    codes = sketched_codes.to_scipy(batch.atoms.n_atoms)
    if not should_refit:
        report.residual_norm[:] = compute_row_norms(batch.atoms.compute_residuals(batch.rows, codes))
    return Encoding(
        codes,
        report.residual_norm,
        converged=np.zeros(n_signals, bool),
        gap=np.full(n_signals, np.nan),
        n_screened=np.zeros(n_signals, np.int64),
        sketch_size=sketch.size,
        solver="sketch",
    )
