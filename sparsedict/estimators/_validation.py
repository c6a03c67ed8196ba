"""Validation of arguments and data according to scikit-learn's conventions."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.utils.validation import validate_data

from .. import _checks
from .._arrays import round_up
from .._parallel import make_slices
from .._resources import get_default_thread_count
from ..learning.limits import check_step_count

FLOAT_DTYPES = (np.float64, np.float32)
"""The accepted float dtypes.

scikit-learn converts any other dtype to `FLOAT_DTYPES[0]`, so integers are never rounded to float32.
"""
_INFERENCE_DTYPES = (*FLOAT_DTYPES, np.int64, np.uint64)
"""The dtypes that are accepted without conversion for inference.

float64 cannot represent all 64-bit integers, so the model centers int64 and uint64 before conversion.
"""
_ELEMENTS_PER_BLOCK = 1 << 23
"""The element count per block, which limits the dense copy of a sparse input to 64 MiB."""
_COPIES_OF_DENSE_ATOMS = 4
"""The number of copies of the atoms in the memory estimate of `densify_atoms`.

The copies are the dense array, the preprocessed array and the dictionary's internal layouts.
"""


def resolve_thread_count(n_threads: int | None, n_jobs: int | None) -> int:
    """Return the thread count from `n_threads` or `n_jobs`, where -1 is all cores and -2 all but one."""
    if n_jobs is None:
        return _checks.check_n_threads(n_threads)
    if n_threads is not None:
        raise ValueError(f"specify n_threads or n_jobs, not both (got {n_threads=} and {n_jobs=})")
    if isinstance(n_jobs, numbers.Integral) and n_jobs < 0:
        return max(1, get_default_thread_count() + 1 + n_jobs)
    return _checks.check_int(n_jobs, "n_jobs")


def check_max_iter(max_iter: int, max_steps: int | None) -> int:
    """Return `max_iter`, validated by `check_step_count`. Raise ValueError if `max_steps` is specified."""
    if max_steps is not None:
        raise ValueError(f"specify max_iter or max_steps, not both (got {max_iter=} and {max_steps=})")
    return check_step_count(max_iter, "max_iter")


def validate_signals(estimator: Any, X: Any, dtype: tuple[type, ...] = FLOAT_DTYPES, **options: Any) -> Any:
    """Return `X` as an array or CSR matrix of one of `dtype`. Coders and learners check for NaN."""
    X = _checks.convert_tensor(X, "X")
    return validate_data(estimator, X, dtype=dtype, accept_sparse="csr", ensure_all_finite=False, **options)


def is_complex_input(X: Any) -> bool:
    """Return whether `X` is a complex array, sparse matrix or nested list."""
    dtype = np.asarray(X).dtype if isinstance(X, list | tuple) else getattr(X, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "c"


def validate_complex_signals(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Return the complex `X` as an array or CSR matrix. scikit-learn can validate only its real part."""
    signals = scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else _checks.check_numeric_array(X, "X")
    validate_signals(estimator, signals.real, reset=reset)
    return signals


def validate_inference_signals(estimator: Any, X: Any, *, allow_complex: bool = False) -> Any:
    """Validate `X` against a fitted `estimator`, skipping scikit-learn's overhead for a valid ndarray.

    A complex `X` is accepted if `allow_complex` is True.
    """
    if allow_complex and is_complex_input(X):
        return validate_complex_signals(estimator, X, reset=False)
    if (
        type(X) is np.ndarray
        and X.dtype in _INFERENCE_DTYPES
        and X.ndim == 2
        and len(X) > 0
        and X.shape[1] == getattr(estimator, "n_features_in_", X.shape[1])
        and not hasattr(estimator, "feature_names_in_")
    ):
        return X
    return validate_signals(estimator, X, _INFERENCE_DTYPES, reset=False)


def densify_atoms(X: Any) -> np.ndarray:
    """Return the training samples `X` as a dense array, for use as atoms."""
    if isinstance(X, np.ndarray):
        return X
    n_bytes = _COPIES_OF_DENSE_ATOMS * X.shape[0] * X.shape[1] * X.dtype.itemsize
    _checks.check_available_memory(n_bytes, f"a dictionary of shape {X.shape}")
    return np.asarray(X.toarray())


def iterate_dense_blocks(X: Any, group_size: ArrayLike | None = None) -> Iterator[np.ndarray]:
    """Yield `X` itself if it is dense, or dense blocks of its rows if it is a CSR matrix.

    No block splits a group of `group_size` rows. With one size per group, there is only one block.
    """
    if isinstance(X, np.ndarray):
        yield X
        return
    _checks.check_finite_values(X.data, "X")
    rows_per_block = max(1, _ELEMENTS_PER_BLOCK // X.shape[1])
    if group_size is not None:
        boundaries = _checks.check_group_size(group_size, X.shape[0])
        rows_per_block = X.shape[0] if np.ndim(group_size) else round_up(rows_per_block, int(boundaries[1]))
    for row_slice in make_slices(X.shape[0], rows_per_block):
        yield X[row_slice].toarray()
