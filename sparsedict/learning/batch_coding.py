"""The coders that learning applies to a batch, and the metrics of their codes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from ..coding.registry import compute_penalties, make_coder
from ..models.dictionary import Dictionary
from ..problems.encoding import Encoding
from ..problems.signals import Signals
from .span_reduction import encode_in_span
from .structure import UNSTRUCTURED_CODES, CodeStructure, find_group_starts, view_as_complex

type BatchCoder = Callable[[Signals, Dictionary, int], Encoding]
"""Maps validated signals, a dictionary and a thread count to their encoding."""


class CodeMetrics(NamedTuple):
    """The terms of the objective for the codes of one batch."""

    residual_norms: np.ndarray
    total_penalty: float  # for alpha = 1
    n_nonzero: np.ndarray

    @classmethod
    def from_encoding(cls, encoding: Encoding, signals: Signals, D: Dictionary) -> Self:
        """Return the metrics of `encoding`. The options of `D` and `signals.group_labels` set the penalty."""
        codes = encoding.codes
        n_nonzero = codes.indptr[1:] - codes.indptr[:-1]
        return cls(encoding.residual_norm, _compute_total_penalty(codes, signals, D), n_nonzero)

    @property
    def mean_nonzero(self) -> float:
        return int(self.n_nonzero.sum()) / len(self.n_nonzero)

    def compute_squared_error(self) -> float:
        """Return the sum of the squared residual norms."""
        return float(np.square(self.residual_norms, dtype=np.float64).sum())

    def compute_objective(self, alpha: float) -> float:
        """Return the mean objective per signal for the penalty weight `alpha`."""
        n_signals = len(self.residual_norms)
        return 0.5 * (self.compute_squared_error() / n_signals) + alpha * self.total_penalty / n_signals

    def compute_explained_variance(self, signals: Signals) -> float:
        """Return 1 − Σ‖residual‖² / Σ‖x − mean‖² over the observed values of `signals`, or NaN for 0/0."""
        n_observed = len(signals) if signals.observed is None else np.maximum(signals.observed.sum(axis=0), 1)
        deviations = signals.rows - signals.rows.sum(axis=0) / np.asarray(n_observed, signals.rows.dtype)
        if signals.observed is not None:
            deviations *= signals.observed
        total_variance = float(np.einsum("ij,ij->i", deviations, deviations).sum(dtype=np.float64))
        return 1 - self.compute_squared_error() / total_variance if total_variance else np.nan


def make_batch_coder(
    coder_options: Mapping[str, Any], structure: CodeStructure = UNSTRUCTURED_CODES
) -> BatchCoder:
    """Return a picklable coder for the `make_coder` arguments `coder_options`, with the codes' `structure`.

    For a complex `structure`, the coder takes real views of the signals, and a complex dictionary.
    """
    if structure.atom_groups is not None:
        coder_options = {**coder_options, "groups": structure.atom_groups, "weights": structure.group_weights}
    coder: BatchCoder = (
        make_coder(**coder_options)
        if structure.group_size is None
        else functools.partial(_encode_signal_groups, coder_options)
    )
    return functools.partial(_encode_complex_signals if structure.is_complex else encode_in_span, coder)


def _encode_signal_groups(
    coder_options: Mapping[str, Any], signals: Signals, D: Dictionary, n_threads: int
) -> Encoding:
    return make_coder(**coder_options, group_size=_count_group_sizes(signals))(signals, D, n_threads)


def _encode_complex_signals(coder: BatchCoder, signals: Signals, D: Dictionary, n_threads: int) -> Encoding:
    observed_mask = None if signals.observed is None else signals.observed[:, ::2]
    complex_signals = dataclasses.replace(signals, rows=view_as_complex(signals.rows), observed=observed_mask)
    return coder(complex_signals, D, n_threads)


def _count_group_sizes(signals: Signals) -> np.ndarray | None:
    return None if signals.group_labels is None else np.diff(find_group_starts(signals.group_labels))


def _compute_total_penalty(codes: csr_array, signals: Signals, D: Dictionary) -> float:
    if signals.group_labels is None and D.groups is None:
        return float(abs(codes.data).sum())
    coder = make_coder(
        alpha=1.0, groups=D.groups, weights=D.group_weights, l1=D.l1, group_size=_count_group_sizes(signals)
    )
    return float(compute_penalties(coder, codes).sum())
