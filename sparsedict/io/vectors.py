"""Reading the vector of an option, such as group labels or weights, from a file."""

from pathlib import Path

import numpy as np

from .arrays import StoredArray, array_cache_scope, is_array_file
from .lazy import load_array


def read_vector(path: Path, item_type: type) -> list[int | float]:
    """Return the numbers in the array file or text file `path` as `item_type`, which is int or float.

    A text file has one number per line. MATLAB's row and column vectors of integer-valued floats are
    accepted.
    """
    if is_array_file(path):
        with array_cache_scope():
            numbers = load_array(StoredArray.from_file(path))
    else:
        try:
            numbers = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
        except ValueError as error:
            raise ValueError(f"{path} must contain one number per line: {error}") from error
    if numbers.size != max(numbers.shape):
        raise ValueError(f"{path} must contain a vector, but contains an array of shape {numbers.shape}")
    if item_type is int and (is_invalid := ~np.isfinite(numbers) | (np.trunc(numbers) != numbers)).any():
        raise ValueError(f"{path} must contain integers, but contains {numbers[is_invalid][0]}")
    return list(map(item_type, numbers.ravel().tolist()))
