"""A job's input files: matrices of signals, or series from which patches are extracted."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from .. import _checks
from .._files import StrPath, check_input_paths, format_error
from ..io.arrays import StoredArray, is_array_file
from ..io.listing import find_array_shards, find_series_files
from ..io.matrices import Matrix
from ..io.reading import list_input_files, read_series
from ..io.series import AXES_OPTION, Series, check_axes
from ..patches.grid import Extent, check_extent
from ..storage.container import is_model_or_codes_file

LAYOUTS = ("rows", "columns", "tokens")
DEFAULT_SPATIAL_AXES = {1: "T", 2: "YX", 3: "ZYX"}
"""The default axis letters for each number of patch axes."""
_SIGN_PROBE_ROWS = 1024
"""The number of tokens searched for a negative value; the first tokens of a batch may be zero padding."""
_logger = logging.getLogger("sparsedict")


@dataclasses.dataclass(frozen=True)
class Source:
    """A picklable reference to a file of series. It keeps no file open, so any process can read it."""

    path: Path
    name: str
    axes: str | None = None  # Overrides the axes that the file declares.
    array: StoredArray | None = None

    @property
    def files(self) -> Sequence[Path]:
        """The paths that `read_all_series` opens."""
        return self.array.files if self.array else list_input_files(self.path)

    def to_absolute(self) -> Self:
        """Return a copy with absolute paths, for a process with another working directory."""
        return dataclasses.replace(
            self, path=self.path.absolute(), array=self.array and self.array.to_absolute()
        )

    def read_all_series(self) -> list[Series]:
        """Return the series in the file."""
        if self.array:
            assert self.axes
            return [self.array.as_series(self.axes)]
        all_series = read_series(self.path)
        return (
            [series.relabel_axes(self.axes, str(self.path)) for series in all_series]
            if self.axes
            else all_series
        )

    def describe_error(self, error: BaseException) -> str:
        """Return `error` as a one-line message that names this file."""
        message = format_error(error)
        return message if self.path.name in message else f"{self.path}: {message}"


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The inputs of a job. Exactly one of `sources` and `matrices` is non-empty."""

    sources: list[Source]
    matrices: list[Matrix]

    @property
    def files(self) -> list[Path]:
        """The paths of all files of `sources` and `matrices`."""
        file_references: list[Source | StoredArray] = [
            *self.sources,
            *(matrix.array for matrix in self.matrices),
        ]
        return [path for reference in file_references for path in reference.files]

    def iter_readable_series(self) -> Iterator[tuple[Source, Series]]:
        """Yield the first series of each readable file. The job reports unreadable files later."""
        for source in self.sources:
            try:
                yield source, source.read_all_series()[0]
            except ValueError, OSError:
                continue

    def as_series(self, axes: Sequence[str]) -> Inputs:
        """Return the matrices reinterpreted as series, with one entry of `axes` each."""
        stored_arrays = [matrix.array for matrix in self.matrices]
        arrays_with_axes = zip(stored_arrays, axes, strict=True)
        return Inputs(
            [
                Source(array.path, array.path.name, axis_letters, array)
                for array, axis_letters in arrays_with_axes
            ],
            [],
        )


def find_inputs(
    source: StrPath | Iterable[StrPath],
    dataset: str | None = None,
    layout: str | None = None,
    axes: str | None = None,
    *,
    skip_mixed_audio: bool = True,
    allow_complex: bool = False,
    **patch_options: object,
) -> Inputs:
    """Return the inputs in `source`. Arrays are matrices unless `axes` is specified.

    Raise ValueError if `layout` is combined with `axes` or with any of `patch_options`, or if an array is
    complex and `allow_complex` is False.
    """
    input_paths = check_input_paths(source)
    axes = None if axes is None else check_axes(axes)
    array_paths_by_source = [_list_array_files(path) for path in input_paths]
    array_paths = list(itertools.chain.from_iterable(array_paths_by_source))
    if array_paths and not all(array_paths_by_source):
        raise ValueError(f"specify images or arrays, not both: {array_paths[0]} contains an array")
    if not array_paths:
        for option_name, option_value in {"dataset": dataset, "layout": layout}.items():
            if option_value is not None:
                raise ValueError(
                    f"{option_name} is for arrays in HDF5, netCDF, MATLAB or NumPy files, "
                    "or in safetensors, and "
                    f"{input_paths[0]} is not one; omit {option_name}={option_value!r}"
                )
        return Inputs(
            [
                Source(*file, axes)
                for file in find_series_files(input_paths, skip_mixed_audio=skip_mixed_audio)
            ],
            [],
        )
    for path in filter(is_model_or_codes_file, array_paths):
        raise ValueError(f"{path} holds a dictionary or codes, not signals")
    by_column = layout is not None and _checks.check_choice(layout, "layout", LAYOUTS) == "columns"
    for option_name, patch_option in (patch_options | {"axes": axes}).items():
        if layout is not None and patch_option is not None:
            raise ValueError(
                f"{option_name}={patch_option!r} is for patches, and layout={layout!r} "
                "is for a matrix of signals; "
                "specify only one"
            )
    matrices = [
        Matrix(StoredArray.from_file(path, dataset, allow_complex=allow_complex), by_column)
        for path in array_paths
    ]
    inputs = Inputs([], [matrix.as_tokens() for matrix in matrices] if layout == "tokens" else matrices)
    for matrix in inputs.matrices:
        if layout is not None and len(matrix.array.shape) == 1:
            raise ValueError(f"layout={layout!r} is for a matrix, but {matrix} has one axis")
    return inputs.as_series([axes] * len(array_paths)) if axes else inputs


def _list_array_files(path: Path) -> list[Path]:
    """Return the shards in the directory `path`, or `path` itself if it is an array file."""
    if path.is_dir():
        return find_array_shards(path)
    return [path] if is_array_file(path) else []


def infer_token_layout(inputs: Inputs) -> Inputs:
    """Return `inputs` with one row per token if they are (batch, token, feature) arrays, else unchanged.

    A 3-D safetensors tensor is such an array. An array in another format must declare no axes, have fewer
    items than values per item (unlike a set of flattened images), and contain negative floats (unlike
    intensities).
    """
    if not inputs.matrices or any(len(matrix.array.shape) != 3 for matrix in inputs.matrices):
        return inputs
    matrix = inputs.matrices[0]
    if matrix.array.format != "safetensors":
        if matrix.array.dtype.kind != "f" or matrix.array.axes:
            return inputs
        has_few_items = sum(map(len, inputs.matrices)) < matrix.shape[1]
        if not has_few_items or matrix.as_tokens().read_rows(slice(_SIGN_PROBE_ROWS)).min() >= 0:
            return inputs
        _logger.warning(
            "reading %s as (batch, token, feature), with %d features; if it is not, specify --layout "
            "(layout=) rows, --patch-size (patch_size=) or %s",
            matrix,
            matrix.array.shape[-1],
            AXES_OPTION,
        )
    return Inputs([], [matrix.as_tokens() for matrix in inputs.matrices])


def is_vector(array: StoredArray) -> bool:
    """Return whether `array` is a vector, including MATLAB's 1×n and n×1."""
    return len(array.shape) == 1 or (len(array.shape) == 2 and min(array.shape) == 1)


def check_patch_size(patch_size: Extent, ndim: int) -> tuple[int, ...]:
    """Return `patch_size` as a tuple. A scalar denotes a square, unless the input's `ndim` is 1."""
    is_scalar = np.ndim(patch_size) == 0
    patch_shape = check_extent(patch_size, "patch_size", min(ndim, 2) if is_scalar else None)
    if len(patch_shape) not in DEFAULT_SPATIAL_AXES:
        raise ValueError(f"patch_size may have one, two or three axes, but is {patch_size}")
    return patch_shape


def infer_min_ndim(array: StoredArray, patch_size: Extent | None) -> int:
    """Return 1 if `array` is a vector or is narrower than a square patch of `patch_size`, else 2."""
    patch_length = patch_size if isinstance(patch_size, int | np.integer) else 0
    is_narrow = len(array.shape) == 2 and array.shape[1] < patch_length <= array.shape[0]
    return 1 if is_vector(array) or is_narrow else 2


def infer_axes(array: StoredArray, ndim: int, *, has_channels: bool) -> str:
    """Return the axes that `array` declares, or else infer them for patches with `ndim` axes.

    The patch axes come first. One additional axis is channels if `has_channels` is True, or if its length
    is at most `MAX_IMPLIED_CHANNELS`.
    """
    if declared_axes := array.axes:
        return declared_axes
    spatial_axes, array_shape = DEFAULT_SPATIAL_AXES[ndim], array.shape
    if len(array_shape) == ndim:
        return spatial_axes
    if len(array_shape) == ndim + 1 and array_shape[0] == 1:
        return "N" + spatial_axes
    if len(array_shape) == ndim + 1 and (has_channels or array_shape[-1] <= _checks.MAX_IMPLIED_CHANNELS):
        return spatial_axes + "C"
    if len(array_shape) < ndim:
        raise ValueError(f"{array} has shape {array_shape}, too few axes for patches with {ndim} axes")
    item_axes = "N" * (len(array_shape) - ndim)
    raise ValueError(
        f"{array} has shape {array_shape}, and does not declare its axes; specify {AXES_OPTION}, such as "
        f"{item_axes}{spatial_axes} for separate items, or {item_axes[1:]}{spatial_axes}C if the last is "
        "channels"
    )


def warn_if_unlabeled_pages(source: Source, series: Series) -> None:
    """Log a warning if `series` is a stack of unlabeled pages, which might be a volume."""
    if series.ndim == 2 and any(letter in "IQ" for letter in series.axes):
        _logger.warning(
            "%s does not label its pages, so they are read as separate images; specify %s ZYX for a "
            "volume, or CYX or YXC for a cube",
            source.path,
            AXES_OPTION,
        )
