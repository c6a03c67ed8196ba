"""Validated signals together with prepared atoms: the input of every solver."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from .. import _checks
from .._arrays import as_readonly, compute_safe_reciprocal, make_aligned_zeros, make_empty_placeholder
from .._kernels.problem import ReportArrays, SignalArrays
from .._rows import compute_row_norms
from .prepared import PreparedAtoms

_NO_MASK = make_empty_placeholder(2, bool)
_EMPTY_VECTOR = make_empty_placeholder(1, np.float64)
_NO_LAMS = np.empty(0)
_MAX_FLOAT32_SCALE = 1e30
"""Scale factors in (1 / _MAX_FLOAT32_SCALE, _MAX_FLOAT32_SCALE) can be cast to float32 safely."""


@dataclasses.dataclass(slots=True, eq=False)
class Batch:
    """A matrix of signals and the prepared dictionary, with a common dtype.

    Attributes
    ----------
    rows : ndarray
        Contiguous, read-only, and zero where not observed. `norms` checks that they are finite.
    reuses_atoms : bool
        Whether the prepared atoms are cached for subsequent calls.
    observed, parents
        As in `Signals`.
    bounds : ndarray, optional
        Each signal's error or ℓ1 bound, normalized to a unit signal.
    initial_lams : ndarray, optional
        For a constrained lasso, the normalized alpha at which each signal's search starts.
    """

    atoms: PreparedAtoms
    rows: np.ndarray
    n_threads: int
    reuses_atoms: bool
    observed: np.ndarray | None = None
    parents: csr_array | None = None
    bounds: np.ndarray | None = None
    initial_lams: np.ndarray | None = None
    _norms: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | np.ndarray) -> Batch:
        observed, bounds, initial_lams, signal_norms = (
            None if field is None else as_readonly(field[indices])
            for field in (self.observed, self.bounds, self.initial_lams, self._norms)
        )
        signals, parents = (
            as_readonly(self.rows[indices]),
            None if self.parents is None else self.parents[indices],
        )
        if signal_norms is None and not np.isfinite(signals).all():
            _checks.check_finite_rows(self.rows, "X")  # reports the row's index in the whole batch
        return Batch(
            self.atoms,
            signals,
            self.n_threads,
            self.reuses_atoms,
            observed,
            parents,
            bounds,
            initial_lams,
            signal_norms,
        )

    @property
    def norms(self) -> np.ndarray:
        """The signals' norms. The first access raises ValueError if a signal is not finite."""
        if self._norms is None:
            self._norms = compute_row_norms(self.rows, self.n_threads, "X")
            self._norms.setflags(write=False)
        return self._norms

    def to_kernel_arrays(self, with_norms: bool = True) -> SignalArrays:
        """Return the signals in the kernels' format, with an empty array for each absent field."""
        return SignalArrays(
            self.rows,
            self.norms if with_norms else _EMPTY_VECTOR,
            _NO_MASK if self.observed is None else self.observed,
            _EMPTY_VECTOR if self.bounds is None else self.bounds,
        )

    def allocate_report(self) -> ReportArrays:
        n_signals = len(self.rows)
        return ReportArrays(
            np.empty(n_signals, self.atoms.dtype),
            np.empty(n_signals, bool),
            np.empty(n_signals),
            np.zeros(n_signals, np.int64),
            _NO_LAMS if self.initial_lams is None else self.initial_lams.copy(),
        )

    def compute_normalized_residuals(self, codes: csr_array | None) -> np.ndarray:
        """Return the residuals of `codes` (None for empty codes) divided by their signals' norms.

        The rows have the same padding as `atoms.rows`.
        """
        inverse_signal_norms = compute_safe_reciprocal(self.norms)[:, None]
        if codes is None:
            padded_residuals = make_aligned_zeros((len(self), self.atoms.rows.shape[1]), self.atoms.dtype)
            residuals = self.rows
        else:
            padded_residuals = self.atoms.compute_residuals(self.rows, codes)
            residuals = padded_residuals[:, : self.atoms.n_features]
            if self.observed is not None:
                residuals *= self.observed
        if (
            inverse_signal_norms.min(initial=1, where=inverse_signal_norms > 0) * _MAX_FLOAT32_SCALE > 1
            and inverse_signal_norms.max(initial=1) < _MAX_FLOAT32_SCALE
        ):
            inverse_signal_norms = inverse_signal_norms.astype(self.atoms.dtype)
        np.multiply(
            residuals,
            inverse_signal_norms,
            out=padded_residuals[:, : self.atoms.n_features],
            casting="same_kind",
        )
        return padded_residuals
