"""Tensors in safetensors files, read by region."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ..exceptions import FileFormatError
from ..patches.tiling import get_region_shape, make_relative_region
from .errors import translate_read_errors
from .lazy import Region, iter_windows, normalize_region

SAFETENSORS_SUFFIX = ".safetensors"
_FORMAT_NAME = "safetensors"
_DTYPE_NAMES = {"BOOL": "bool", "BF16": "float32", "F16": "float16", "F32": "float32", "F64": "float64"} | {
    f"{code}{n_bits}": f"{name}{n_bits}"
    for code, name in (("I", "int"), ("U", "uint"))
    for n_bits in (8, 16, 32, 64)
}
"""The NumPy dtype in which each safetensors dtype is read. float32 represents every bfloat16 exactly."""


def _open_file(path: Path) -> Any:
    """Return a context manager for `path`. The library validates the header against the file size."""
    import ml_dtypes  # noqa: F401  Registers the dtype name "bfloat16", which safetensors looks up.
    import safetensors

    path.open("rb").close()  # The library's OSError has no errno and no file name.
    return safetensors.safe_open(path, "numpy")


@dataclasses.dataclass(frozen=True)
class _LazyTensor:
    """The tensor `name` of `path`. Each window is mapped separately, so that no pages stay resident."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, region: Region) -> np.ndarray:
        region = normalize_region(region, self.shape)
        region_values = np.empty(get_region_shape(region), self.dtype)
        for window in iter_windows(self.shape, self.dtype.itemsize, region):
            with translate_read_errors(self.path, _FORMAT_NAME), _open_file(self.path) as file:
                region_values[make_relative_region(window, region)] = file.get_slice(self.name)[window]
        return region_values


def list_tensors(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the non-scalar tensors in `path` by name."""
    with translate_read_errors(path, _FORMAT_NAME), _open_file(path) as file:
        tensor_names = file.keys()
        return {name: shape for name in tensor_names if (shape := tuple(file.get_slice(name).get_shape()))}


def open_tensor(path: Path, name: str) -> Any:
    """Return the tensor `name` of `path` as a lazy array."""
    with translate_read_errors(path, _FORMAT_NAME), _open_file(path) as file:
        tensor = file.get_slice(name)
        shape, dtype_code = tuple(tensor.get_shape()), tensor.get_dtype()
    if dtype_code not in _DTYPE_NAMES:
        raise FileFormatError(
            f"{path}:{name} has the unsupported dtype {dtype_code}; convert it to BF16, F16 or F32"
        )
    return _LazyTensor(path, name, shape, np.dtype(_DTYPE_NAMES[dtype_code]))
