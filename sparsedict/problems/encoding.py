"""The `Encoding` result type and the `Coder` protocol."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np
from scipy.sparse import csr_array, vstack

from ..exceptions import ConvergenceWarning
from .signals import Signals


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Sparse codes, with per-signal diagnostics and preprocessing values.

    Attributes
    ----------
    codes : csr_array of shape (n_signals, n_atoms)
        ``X ≈ codes @ atoms``. It is complex if X or the atoms are; all other fields are real.
    residual_norm : ndarray
        ``‖x − wD‖₂``, over the observed values.
    converged : ndarray of bool
        Whether the code met its tolerance or bound.
    gap : ndarray or None
        The relative duality gap over all atoms. Set by the lasso coders and `nnls`.
    n_screened : ndarray or None
        The number of atoms that screening discarded. Set by the lasso coders. For a static rule, it can be
        lower than the count from `screen`, because the solver retains atoms near the rule's threshold.
    alpha : ndarray or None
        The penalty weight at which the code solves the lasso. Set by `lasso_constrained`.
    mean : ndarray of shape (n_signals, n_channels), or None
        The mean that centering subtracted. Set by a model's `encode`.
    norm : ndarray or None
        The norm by which each signal was divided before coding. Set by a model's `encode`.
    sketch_size : int or None
        The number of directions, if the solver was warm-started from a sketch of the dictionary.
    solver : str or None
        The name of the solver that computed the codes. If some signals needed a fallback, the names are
        joined by "+".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> result = sd.lasso([[3.0, 0.5]], np.eye(2), alpha=1.0)
    >>> result.codes.toarray(), result.residual_norm.round(3), result.converged
    (array([[2., 0.]]), array([1.118]), array([ True]))
    """

    codes: csr_array
    residual_norm: np.ndarray
    converged: np.ndarray
    gap: np.ndarray | None = None
    n_screened: np.ndarray | None = None
    alpha: np.ndarray | None = None
    mean: np.ndarray | None = None
    norm: np.ndarray | None = None
    sketch_size: int | None = None
    solver: str | None = None

    def get_per_signal_fields(self) -> dict[str, np.ndarray]:
        """Return the fields other than `codes` that have one entry per signal."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Concatenate `blocks`, the encodings of consecutive blocks of signals."""
        if len(blocks) == 1:
            return blocks[0]
        per_signal_fields = {
            name: np.concatenate([getattr(block, name) for block in blocks])
            for name in blocks[0].get_per_signal_fields()
        }
        return cls(
            vstack([block.codes for block in blocks], format="csr"),
            sketch_size=blocks[0].sketch_size,
            solver=join_solver_names(block.solver for block in blocks) or None,
            **per_signal_fields,
        )


class Coder[Atoms = Any](Protocol):
    """The protocol of a coding method with its options, which learners and jobs accept.

    A coder does not warn about unconverged codes. The caller warns once for the whole job.
    """

    def __call__(self, X: Signals | np.ndarray, D: Atoms, n_threads: int, /) -> Encoding: ...


def join_solver_names(solver_names: Iterable[str | None]) -> str:
    """Return the distinct solver names, in order of first appearance, joined by "+"."""
    return "+".join(
        dict.fromkeys(
            name for joined_names in solver_names if joined_names for name in joined_names.split("+")
        )
    )


def warn_unconverged(converged: np.ndarray) -> None:
    """Warn if any entry of `converged` is False.

    The warning is attributed to the public function's caller.
    """
    if b"\0" in converged.tobytes():  # For a short `converged`, this is faster than a NumPy reduction.
        warn_unconverged_count(
            converged.size - int(np.count_nonzero(converged)), converged.size, stacklevel=4
        )


def warn_unconverged_count(n_unconverged: int, n_signals: int, stacklevel: int = 3) -> None:
    """Emit a `ConvergenceWarning` if `n_unconverged` is not zero."""
    if n_unconverged:
        warnings.warn(
            f"{n_unconverged} of {n_signals} codes missed their tolerance or bound, and are marked "
            "converged=False",
            ConvergenceWarning,
            stacklevel=stacklevel,
        )
