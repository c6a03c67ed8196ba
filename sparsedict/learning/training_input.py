"""The user's signals as a training set in memory, or as a source to stream and its sample."""

from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .conditioning import apply_sample_weight
from .remote_sample import load_sample
from .row_readers import RowReader
from .signal_source import SignalSource, load_all_signals, open_signal_source
from .structure import view_as_real
from .training_set import TrainingSet


class TrainingInput(NamedTuple):
    """Validated signals. Complex signals are represented by their real views."""

    training_set: TrainingSet  # all signals or, if `source` is not None, its sample
    source: SignalSource | None
    is_complex: bool


def open_training_input(
    X: Any,
    n_atoms: int,
    *,
    observed: ArrayLike | None,
    sample_weight: ArrayLike | None,
    group_size: ArrayLike | None,
    method: str,
    buffer_size: int | None,
    seed: int,
    n_threads: int,
    executor: Executor | None,
) -> TrainingInput:
    """Validate the arguments of `learn_dictionary` that describe the signals, and load `X` or a sample."""
    source = open_signal_source(
        X,
        observed,
        sample_weight,
        n_atoms,
        method=method,
        buffer_size=buffer_size,
        seed=seed,
        group_size=group_size,
    )
    if source is not None:
        return TrainingInput(load_sample(source, n_threads, executor), source, source.is_complex)
    is_complex = isinstance(X, RowReader) and X.is_complex
    if not isinstance(X, RowReader) and not scipy.sparse.issparse(X):
        rows = _checks.check_signal_matrix(X, "X", allow_complex=True)
        X, is_complex = view_as_real(rows), np.iscomplexobj(rows)
        if is_complex and observed is not None:
            observed = np.repeat(_checks.check_mask(observed, "observed", rows.shape), 2, axis=-1)
    training_set = load_all_signals(X, observed, n_threads).assign_groups(group_size)
    return TrainingInput(apply_sample_weight(training_set, sample_weight), None, is_complex)
