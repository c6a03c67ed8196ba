"""Writing a decoded matrix as HDF5, .npy or MATLAB."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import _checks
from .._files import StrPath, write_atomically
from ..io import matlab
from .container import check_hdf5_extension, create_file
from .datasets import append_rows

_NPY_SUFFIX = ".npy"
_MATLAB_SUFFIX = ".mat"


def check_signals_extension(path: StrPath) -> None:
    """Raise ValueError unless `write_signals` supports the extension of `path`."""
    check_hdf5_extension(path, alternative_suffixes=(_NPY_SUFFIX, _MATLAB_SUFFIX))


def write_signals(
    path: StrPath, signal_blocks: Iterator[np.ndarray], n_signals: int, *, overwrite: bool
) -> None:
    """Write `signal_blocks`, which have `n_signals` items along their first axes, as one array.

    The format is .npy or MATLAB version 5 if `path` has that extension, and otherwise HDF5. The MATLAB
    variable and the HDF5 dataset are named "signals".
    """
    if (suffix := Path(path).suffix.lower()) not in (_NPY_SUFFIX, _MATLAB_SUFFIX):
        with create_file(path, "signals", overwrite=overwrite) as file:
            for signal_block in signal_blocks:
                append_rows(file, "signals", signal_block)
        return
    initial_block = next(signal_blocks)
    dtype, shape = initial_block.dtype, (n_signals, *initial_block.shape[1:])
    signal_blocks = itertools.chain([initial_block], signal_blocks)
    if suffix == _MATLAB_SUFFIX:
        if (n_bytes := math.prod(shape) * dtype.itemsize) >= matlab.MAX_VARIABLE_BYTES:
            raise ValueError(f"{path} cannot store a variable of 2 GiB or more; specify a .h5 or .npy file")
        # The blocks, their concatenation and the column-major copy of `savemat` are in memory.
        _checks.check_available_memory(3 * n_bytes, f"writing {path}")
        matlab.write_variables(
            Path(path), {"signals": np.concatenate(list(signal_blocks))}, overwrite=overwrite
        )
        return
    with write_atomically(path, overwrite=overwrite) as temporary_path, open(temporary_path, "wb") as stream:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
        for signal_block in signal_blocks:
            stream.write(np.ascontiguousarray(signal_block, dtype).data)
