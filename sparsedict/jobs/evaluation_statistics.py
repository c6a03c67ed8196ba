"""The statistics of a dictionary's fit to signals, accumulated one block at a time."""

import dataclasses
import math

import numpy as np

from .._arrays import view_as_real
from ..coding.refinement import count_uncertified
from ..models.intercept import subtract_unrounded
from ..problems.encoding import Encoding
from .reconstruction_error import sum_squares


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate_dictionary`.

    Attributes
    ----------
    explained_variance : float
        ``1 − Σ‖x − x̂‖² / Σ‖x − x̄‖²`` in the units of the raw signals, where x̂ is the decoded signal and x̄
        is the mean signal. It is negative if the error exceeds the variance, and NaN if the variance is 0.
    mean_nonzero : float
        The mean number of non-zero coefficients per signal.
    atom_frequencies : ndarray of shape (n_atoms,)
        For each atom, the fraction of the signals in which its coefficient is non-zero.
    n_dead_atoms : int
        The number of atoms whose frequency is 0.
    nonzero_histogram : ndarray of int
        Entry k is the number of signals with k non-zero coefficients.
    n_signals, n_unconverged : int
        The numbers of signals, and of codes that missed their tolerance or bound. The uncertified
        codes of ``refine="none"`` and ``"refit"`` have no tolerance.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> print(sd.evaluate_dictionary(np.eye(3), [[2.0, 1.0, 0.0], [-2.0, -1.0, 0.0]], n_nonzero=1))
    2 signals, explained variance 0.8000, 1.0 non-zeros per signal, 2 of 3 atoms dead
    """

    explained_variance: float
    mean_nonzero: float
    atom_frequencies: np.ndarray
    n_dead_atoms: int
    nonzero_histogram: np.ndarray
    n_signals: int
    n_unconverged: int

    def __str__(self) -> str:
        return (
            f"{self.n_signals:,} signals, explained variance {self.explained_variance:.4f}, "
            f"{self.mean_nonzero:.1f} non-zeros per signal, {self.n_dead_atoms:,} of "
            f"{len(self.atom_frequencies):,} atoms dead"
        ) + (f", {self.n_unconverged:,} codes not converged" if self.n_unconverged else "")


class EvaluationAccumulator:
    """Accumulates an `Evaluation` in memory that is independent of the number of signals.

    The variance of each feature is merged across blocks by the pairwise update of Chan, Golub and LeVeque.
    The feature's first observed value is subtracted beforehand, so that an offset causes no cancellation.
    If `is_complex`, the real and the imaginary part of each feature have separate statistics.
    """

    def __init__(self, n_atoms: int, n_features: int, is_complex: bool = False) -> None:
        self._is_complex = is_complex
        n_real_features = 2 * n_features if is_complex else n_features
        self._usage_counts = np.zeros(n_atoms, np.int64)
        self._nonzero_histogram = np.zeros(n_atoms + 1, np.int64)
        self._n_unconverged = 0
        self._squared_error = 0.0
        self._squared_deviation = 0.0
        self._observed_counts = np.zeros(n_real_features)
        self._feature_offsets = np.zeros(n_real_features)
        self._shifted_means = np.zeros(n_real_features)

    def add_block(
        self, signals: np.ndarray, observed: np.ndarray | None, encoding: Encoding, reconstruction: np.ndarray
    ) -> None:
        """Add the raw `signals`, with their `observed` mask, `encoding` and `reconstruction`."""
        codes = encoding.codes
        self._usage_counts += np.bincount(codes.indices, minlength=len(self._usage_counts))
        self._nonzero_histogram += np.bincount(np.diff(codes.indptr), minlength=len(self._nonzero_histogram))
        self._n_unconverged += len(signals) - int(np.count_nonzero(encoding.converged))
        self._n_unconverged -= count_uncertified(encoding.gap)
        self._squared_error += _sum_observed_squares(subtract_unrounded(signals, reconstruction), observed)
        if self._is_complex:
            signals = view_as_real(np.ascontiguousarray(signals, np.result_type(signals, np.complex64)))
            observed = None if observed is None else observed.repeat(2, axis=1)
        self._update_variance(signals, observed)

    def make_evaluation(self) -> Evaluation:
        """Return the statistics of all added blocks. Raise ValueError if they had no signal."""
        if not (n_signals := int(self._nonzero_histogram.sum())):
            raise ValueError("X has no signals with observed values; specify at least one signal")
        unexplained_fraction = (
            self._squared_error / self._squared_deviation if self._squared_deviation else math.nan
        )
        return Evaluation(
            explained_variance=1 - unexplained_fraction,
            mean_nonzero=int(self._usage_counts.sum()) / n_signals,
            atom_frequencies=self._usage_counts / n_signals,
            n_dead_atoms=int(np.count_nonzero(self._usage_counts == 0)),
            nonzero_histogram=np.trim_zeros(self._nonzero_histogram, "b"),
            n_signals=n_signals,
            n_unconverged=self._n_unconverged,
        )

    def _update_variance(self, signals: np.ndarray, observed: np.ndarray | None) -> None:
        if observed is None:
            block_observed_counts, initial_values = np.full(signals.shape[1], len(signals)), signals[0]
        else:
            block_observed_counts = observed.sum(axis=0)
            initial_values = np.take_along_axis(signals, observed.argmax(axis=0)[None], axis=0)[0]
        is_new_feature = (self._observed_counts == 0) & (block_observed_counts > 0)
        self._feature_offsets[is_new_feature] = initial_values[is_new_feature]
        deviations = subtract_unrounded(signals, self._feature_offsets)
        block_sums = deviations.sum(axis=0, dtype=np.float64, where=True if observed is None else observed)
        block_means = block_sums / np.maximum(block_observed_counts, 1)
        deviations -= block_means
        mean_differences = block_means - self._shifted_means
        block_fractions = block_observed_counts / np.maximum(self._observed_counts + block_observed_counts, 1)
        self._squared_deviation += _sum_observed_squares(deviations, observed)
        self._squared_deviation += float(mean_differences**2 @ (self._observed_counts * block_fractions))
        self._shifted_means += mean_differences * block_fractions
        self._observed_counts += block_observed_counts


def _sum_observed_squares(differences: np.ndarray, observed: np.ndarray | None) -> float:
    return sum_squares(differences if observed is None else np.where(observed, differences, 0))
