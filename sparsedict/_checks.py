"""Validation of the arguments of public functions."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from ._resources import get_available_memory, get_default_thread_count

RandomState = int | np.random.Generator | np.random.RandomState | None
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)
COMPLEX128 = np.dtype(np.complex128)
# These tuples list concrete types first: isinstance() takes microseconds for a union or an abstract class.
_REAL_TYPES = (float, int, numbers.Real)
_INTEGER_TYPES = (int, numbers.Integral)
_BOOL_TYPES = (bool, np.bool_)
MAX_IMPLIED_CHANNELS = 4
"""A last axis of at most this length is inferred to be channels: gray with alpha, RGB or RGBA."""
_MIN_CHECKED_ALLOCATION_BYTES = 1 << 26
"""Allocations up to this size are not checked, because `get_available_memory` would dominate their cost."""


def is_bfloat16(dtype: np.dtype) -> bool:
    """Return whether `dtype` is bfloat16, or the 2-byte void dtype that NumPy and h5py store it as."""
    return dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None


def convert_bfloat16(array: np.ndarray) -> np.ndarray:
    """Return the bfloat16 `array` as float32, which is exact."""
    import ml_dtypes  # Imported on first use, because it is slow to import.

    return array.view(ml_dtypes.bfloat16).astype(np.float32)


def convert_tensor(value: Any, name: str) -> Any:
    """Return a torch tensor or a bfloat16 array as an array of a NumPy dtype, and any other `value` as is.

    bfloat16 becomes float32. Raise TypeError for a tensor that is sparse or is not on the CPU.
    """
    if isinstance(value, np.ndarray):
        return convert_bfloat16(value) if is_bfloat16(value.dtype) else value
    if not (hasattr(value, "detach") and hasattr(value, "device")):
        return value
    if (device := str(value.device)).partition(":")[0] != "cpu":
        raise TypeError(f"{name} is a tensor on the device {device!r}; specify {name}.cpu()")
    if "sparse" in str(getattr(value, "layout", "")):
        raise TypeError(f"{name} is a sparse tensor; specify {name}.to_dense()")
    tensor = value.detach()
    has_numpy_dtype = not str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8"))
    return (tensor if has_numpy_dtype else tensor.float()).numpy()


def check_real_array(value: ArrayLike, name: str) -> np.ndarray:
    """Return `value` as a dense array of booleans, integers or floats. bfloat16 becomes float32."""
    return check_numeric_array(value, name, allow_complex=False)


def check_numeric_array(value: ArrayLike, name: str, *, allow_complex: bool = True) -> np.ndarray:
    """Return `value` as `check_real_array` does, or as a complex array if `allow_complex` is True."""
    dtype_kinds = "biufc" if allow_complex else "biuf"
    if type(value) is np.ndarray and value.dtype.kind in dtype_kinds:
        return value
    if not isinstance(value, np.ndarray) and scipy.sparse.issparse(value):
        raise TypeError(f"{name} must be a dense array; call its toarray()")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values; fill them, and mark them with observed= when coding")
    value = convert_tensor(value, name)
    try:
        array = convert_tensor(np.asarray(value), name)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in dtype_kinds:
        number_kind = "real or complex" if allow_complex else "real"
        raise TypeError(f"{name} must contain {number_kind} numbers, not {array.dtype.name}")
    return np.asarray(array)


def check_matrix(value: ArrayLike, name: str, *, allow_complex: bool = False) -> np.ndarray:
    """Return `value` as a matrix. A 1-D array is reshaped to (1, n_features)."""
    if type(value) is np.ndarray and value.ndim == 2 and value.dtype.kind == "f" and value.size:
        return value
    array = check_numeric_array(value, name, allow_complex=allow_complex)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be 2-D with one item per row, but has shape {array.shape}")
    if array.shape[-1] == 0:
        raise ValueError(f"{name} has no features: its shape is {array.shape}")
    return array[None] if array.ndim == 1 else array


def check_signal_matrix(value: ArrayLike, name: str, *, allow_complex: bool = False) -> np.ndarray:
    """Return `value` as `check_matrix` does, reshaping a (batch, token, feature) array to a row per token."""
    array = check_numeric_array(value, name, allow_complex=allow_complex)
    if array.ndim == 3 and array.size:
        return array.reshape(-1, array.shape[-1])
    return check_matrix(array, name, allow_complex=allow_complex)


def get_working_dtype(*dtypes: np.dtype) -> np.dtype:
    """Return float32 if all `dtypes` have single or half precision, and float64 otherwise.

    If any of `dtypes` is complex, return the complex dtype of that precision.
    """
    is_single_precision, is_complex = True, False
    for dtype in dtypes:
        is_single_precision &= dtype.char in "efF" or is_bfloat16(dtype)
        is_complex |= dtype.kind == "c"
    if is_complex:
        return COMPLEX64 if is_single_precision else COMPLEX128
    return FLOAT32 if is_single_precision else FLOAT64


def get_real_dtype(working_dtype: np.dtype) -> np.dtype:
    """Return the real dtype with the precision of `working_dtype`, a result of `get_working_dtype`."""
    return FLOAT32 if working_dtype.char in "fF" else FLOAT64


def check_available_memory(n_bytes: float, description: str) -> None:
    """Raise ValueError if the process cannot allocate `n_bytes` for `description`."""
    if n_bytes > _MIN_CHECKED_ALLOCATION_BYTES and n_bytes > (available_bytes := get_available_memory()):
        raise ValueError(
            f"{description} needs {n_bytes / 1e9:,.1f} GB of memory, "
            f"but only {available_bytes / 1e9:,.1f} GB is free"
        )


def check_finite_rows(array: np.ndarray, name: str, first_row: int = 0) -> None:
    """Raise ValueError with the index of the first non-finite row of `array` (a matrix or its row norms)."""
    is_finite = np.isfinite(array)
    if not is_finite.all():
        row_index = first_row + np.argwhere(~is_finite)[0][0]
        raise ValueError(f"{name} contains NaN or infinity, first in row {row_index}")


def check_finite_values(array: np.ndarray, name: str) -> None:
    if array.dtype.kind in "fc" and not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity")


def check_feature_count(X: np.ndarray, atoms_shape: tuple[int, ...], name: str = "D") -> None:
    if X.shape[1] != atoms_shape[1]:
        transpose_hint = "; signals and atoms must both be rows, so one may be transposed"
        is_transposed = X.shape[0] in atoms_shape or X.shape[1] == atoms_shape[0]
        raise ValueError(
            f"X has {X.shape[1]} features but {name} has {atoms_shape[1]} "
            f"(shapes {X.shape} and {atoms_shape})" + transpose_hint * is_transposed
        )


def check_nonnegative_float(value: Any, name: str, *, positive: bool = False) -> float:
    """Return `value` as a finite, non-negative float. If `positive` is True, 0 is invalid."""
    if type(value) is not float and getattr(value, "ndim", None) == 0:  # An array or a tensor.
        value = value.item()
    if not isinstance(value, _REAL_TYPES) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0 or (positive and value == 0):
        raise ValueError(
            f"{name} must be finite and {'positive' if positive else 'non-negative'}, but is {value}"
        )
    return float(value)


def check_int(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGER_TYPES):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    return int(value)


def check_bool(value: Any, name: str) -> bool:
    if not isinstance(value, _BOOL_TYPES):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_callback(value: Any) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"callback must be callable, not {type(value).__name__}")


def is_stop_request(result: object) -> bool:
    """Return whether a callback's `result` is True. Other truthy values do not request a stop."""
    return isinstance(result, _BOOL_TYPES) and bool(result)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_nonnegative_vector(value: ArrayLike, name: str, n_items: int, item_name: str) -> np.ndarray:
    """Return `value` as a float64 vector of `n_items` finite, non-negative entries."""
    vector = check_real_array(value, name).astype(np.float64)
    if vector.shape != (n_items,):
        raise ValueError(
            f"{name} must have one value for each {item_name} ({n_items}), but has shape {vector.shape}"
        )
    if not (np.isfinite(vector) & (vector >= 0)).all():
        raise ValueError(
            f"{name} must be finite and non-negative, but ranges from {vector.min()} to {vector.max()}"
        )
    return vector


def check_per_signal(value: Any, name: str, n_signals: int) -> np.ndarray:
    """Return the scalar or vector `value` as one non-negative float per signal."""
    if np.isscalar(value) or np.ndim(value) == 0:
        return np.full(n_signals, check_nonnegative_float(value, name))
    return check_nonnegative_vector(value, name, n_signals, "signal")


def is_sequence(value: Any) -> bool:
    """Return whether `value` has at least one axis. Unlike `np.ndim`, accept a ragged list."""
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def check_group_size(group_size: ArrayLike, n_signals: int) -> np.ndarray:
    """Return the int64 row `offsets` of the signal groups: group g is rows `offsets[g]:offsets[g + 1]`.

    `group_size` is the common size of all groups of consecutive rows, or a vector with one size per group.
    """
    if not is_sequence(group_size):
        common_size = check_int(np.asarray(group_size).item(), "group_size")
        if n_signals % common_size:
            raise ValueError(
                f"group_size={common_size} does not divide the number of signals, {n_signals}; specify a "
                "divisor, or one size per group"
            )
        return np.arange(0, n_signals + 1, common_size, dtype=np.int64)
    group_sizes = check_integer_vector(group_size, "group_size")
    if group_sizes.min(initial=1) < 1:
        raise ValueError(f"group_size must contain sizes of at least 1, but contains {group_sizes.min()}")
    if (n_grouped_signals := group_sizes.sum(dtype=np.float64)) != n_signals:
        raise ValueError(
            f"group_size must sum to the number of signals, {n_signals}, but sums to {n_grouped_signals:.0f}"
        )
    return np.cumulative_sum(group_sizes, dtype=np.int64, include_initial=True)


def check_integer_vector(value: ArrayLike, name: str) -> np.ndarray:
    """Return `value` as a 1-D array of an integer dtype."""
    vector = check_real_array(value, name)
    if vector.ndim != 1:
        raise ValueError(f"{name} must be a 1-D sequence of integers, but has shape {vector.shape}")
    if vector.dtype.kind not in "iu" and vector.size:
        raise TypeError(f"{name} must contain integers, not {vector.dtype.name}")
    return vector if vector.size else vector.astype(np.int64)


def check_mask(value: ArrayLike, name: str, expected_shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask `value` as a boolean array of `expected_shape`.

    The entries of `value` must be booleans, 0 or 1. The mask of one signal is broadcast to all signals.
    """
    mask = check_real_array(value, name)
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise ValueError(f"{name} must contain only True and False")
    if mask.shape not in (expected_shape, expected_shape[1:], (1, *expected_shape[1:])):
        raise ValueError(f"{name} must have shape {expected_shape}, but has {mask.shape}")
    return np.ascontiguousarray(np.broadcast_to(mask, expected_shape), bool)


def check_channel_axis(value: int | str | None, array_shape: tuple[int, ...]) -> int | None:
    """Return the channel axis `value` as a non-negative index, or None.

    "auto" selects the last of 3 or 4 axes if its length is at most `MAX_IMPLIED_CHANNELS`.
    """
    if value is None:
        return None
    if isinstance(value, str):
        check_choice(value, "channel_axis", ["auto"])
        return (
            len(array_shape) - 1
            if len(array_shape) in (3, 4) and array_shape[-1] <= MAX_IMPLIED_CHANNELS
            else None
        )
    if (axis := check_int(value, "channel_axis", -len(array_shape))) >= len(array_shape):
        raise ValueError(f"channel_axis is {axis}, but the array has {len(array_shape)} axes")
    return axis % len(array_shape)


def check_n_threads(n_threads: int | None) -> int:
    return get_default_thread_count() if n_threads is None else check_int(n_threads, "n_threads")


def check_tol(tol: float | None, dtype: np.dtype) -> float:
    if tol is None:
        return 1e-4 if dtype.char in "fF" else 1e-8
    return check_nonnegative_float(tol, "tol", positive=True)


def check_random_state(random_state: RandomState) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    # The second seed word keeps this stream independent of user data drawn from default_rng(seed).
    return np.random.default_rng([check_int(random_state, "random_state", 0), 0x5D1C7])
