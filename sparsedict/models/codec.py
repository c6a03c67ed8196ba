"""Conversion between raw signals and a model's preprocessed signals and codes."""

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from ..problems.encoding import Encoding
from ..problems.signals import Signals
from ..solvers.prepared import PreparedAtoms
from .intercept import subtract_intercept
from .protocol import RowModel


def preprocess_signals(
    model: RowModel,
    X: ArrayLike,
    observed: ArrayLike | None,
    n_threads: int | None,
    solver_dtype: np.dtype | None = None,
) -> tuple[Signals, np.ndarray | None, np.ndarray | None]:
    """Validate `X`, subtract the intercept of `model` and preprocess. Return `(signals, mean, norm)`.

    If `solver_dtype` is specified, the signals are rounded to it last; `mean` and `norm` are not rounded.
    """
    signals, preprocessing = _checks.check_signal_matrix(X, "X", allow_complex=True), model.preprocessing
    if observed is not None and np.ndim(observed) == 3:
        observed = _checks.check_mask(observed, "observed", np.shape(X)).reshape(signals.shape)
    _checks.check_feature_count(signals, model.pixel_atoms.shape, "the model")
    observed_mask = None if observed is None else _checks.check_mask(observed, "observed", signals.shape)
    signals, mean, norm = subtract_intercept(signals, model.intercept), None, None
    if preprocessing.center or preprocessing.normalize or preprocessing.projection:
        with np.errstate(invalid="ignore"):  # The coder raises an error that names any non-finite row.
            signals, mean, norm = preprocessing.apply(
                signals, _checks.check_n_threads(n_threads), observed=observed_mask
            )
    if solver_dtype is not None and np.iscomplexobj(signals):
        solver_dtype = _checks.get_working_dtype(solver_dtype, _checks.COMPLEX64)
    return (
        Signals(signals if solver_dtype is None else signals.astype(solver_dtype, copy=False), observed_mask),
        mean,
        norm,
    )


class Decoder:
    """Reconstructs raw signals from a model's codes."""

    def __init__(self, model: RowModel) -> None:
        self._pixel_atoms = model.pixel_atoms
        self._preprocessing = model.preprocessing
        self._intercept = model.intercept
        self._prepared_by_dtype: dict[np.dtype, PreparedAtoms] = {}

    def decode(self, encoding: Encoding) -> np.ndarray:
        """Return the reconstructed signals of `encoding`, with their means, norms and intercept restored."""
        if not isinstance(encoding, Encoding):
            raise TypeError(f"encoding must be an Encoding from encode, not {type(encoding).__name__}")
        n_atoms = len(self._pixel_atoms)
        if encoding.codes.shape[1] != n_atoms:
            raise ValueError(
                f"the codes have {encoding.codes.shape[1]} columns but there are {n_atoms} atoms"
            )
        preprocessing = self._preprocessing
        if (preprocessing.center and encoding.mean is None) or (
            preprocessing.normalize and encoding.norm is None
        ):
            raise ValueError(
                "encoding lacks the means or norms of its signals; create it with the model's encode"
            )
        dtype = _checks.get_working_dtype(encoding.codes.dtype, self._pixel_atoms.dtype)
        if encoding.mean is not None and np.iscomplexobj(encoding.mean):
            dtype = _checks.get_working_dtype(dtype, _checks.COMPLEX64)
        if dtype not in self._prepared_by_dtype:
            self._prepared_by_dtype[dtype] = PreparedAtoms(self._pixel_atoms, dtype, borrow=True)
        codes = scipy.sparse.csr_array(encoding.codes, dtype=dtype)
        codes.check_format()  # The kernel does not check the bounds of the indices.
        signals = np.ascontiguousarray(self._prepared_by_dtype[dtype].reconstruct_signals(codes))
        signals = preprocessing.restore(signals, encoding.mean, encoding.norm)
        if self._intercept is not None:
            signals += self._intercept
        return signals
