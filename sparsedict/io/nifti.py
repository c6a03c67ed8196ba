"""NIfTI volumes, with their axes in nibabel's order."""

import gzip
import io
import math
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from .._files import write_atomically
from ..exceptions import FileFormatError
from ..patches.casting import cast_to_dtype
from .errors import MAX_COMPRESSION_RATIO, InvalidContentError, translate_read_errors
from .lazy import ConvertedArray, MappedArray, Region, count_bytes, reverse_axes, write_raw_values
from .previews import has_embedded_image
from .sentinels import get_scaled_dtype
from .series import AXES_OPTION, Series
from .spacing import (
    METERS_PER_UNIT,
    SECONDS_PER_UNIT,
    AxisStep,
    format_spacing,
    get_spacing,
    make_spacing_metadata,
    make_step,
)

_NIFTI_AXES = "XYZTCNN"
_SPACE_UNIT_CODES = {"": 0, "m": 1, "mm": 2, "um": 3}
_TIME_UNIT_CODES = {"": 0, "s": 8, "ms": 16, "us": 24, "Hz": 32, "ppm": 40, "rad/s": 48}
_SPACE_UNIT_MASK = 0x07
_TIME_UNIT_MASK = 0x38
_MAX_NIFTI1_AXIS_LENGTH = 32767
"""NIfTI-1 stores each axis length as int16."""
_DECOMPRESSION_BLOCK_BYTES = 1 << 22


def read_nifti(path: Path) -> Series:
    """Read `path` lazily, with its scaling applied."""
    image: Any = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):
        raise InvalidContentError("it is a CIFTI matrix, not a volume")
    header: Any = image.header.copy()
    array_proxy: Any = image.dataobj
    if array_proxy.dtype.kind not in "iuf":
        raise InvalidContentError(f"its voxels are {array_proxy.dtype}, not real numbers")
    if min(array_proxy.shape, default=0) < 1:
        raise InvalidContentError(f"its header declares the shape {array_proxy.shape}")
    stored_shape = tuple(map(int, array_proxy.shape[::-1]))
    array_type = _GzipArray if path.suffix.lower() == ".gz" else MappedArray
    voxels: Any = reverse_axes(array_type(path, int(array_proxy.offset), stored_shape, array_proxy.dtype))
    slope, intercept = float(array_proxy.slope), float(array_proxy.inter)
    if (slope, intercept) != (1, 0):
        dtype = get_scaled_dtype(array_proxy.dtype, slope, intercept)
        voxels = ConvertedArray(
            voxels, dtype, lambda voxel_values: voxel_values.astype(dtype) * slope + intercept
        )
    header.set_slope_inter(slope, intercept)
    _remove_binary_extensions(header)
    header_buffer = io.BytesIO()
    header.write_to(header_buffer)
    nifti_version = 2 if isinstance(header, nibabel.Nifti2Header) else 1
    axes = _NIFTI_AXES[: len(stored_shape)]
    metadata = {"nifti": header_buffer.getvalue(), "nifti_version": nifti_version} | _read_spacing(
        header, axes
    )
    if array_proxy.dtype.kind == "f":
        metadata["nodata"] = math.nan  # Analysis packages write NaN outside their mask.
    elif (slope, intercept) != (1, 0):
        metadata["quantization"] = [
            slope,
            intercept,
            np.iinfo(array_proxy.dtype).min,
            np.iinfo(array_proxy.dtype).max,
        ]
    return Series(voxels, axes, metadata)


def _parse_stored_header(metadata: dict[str, Any]) -> Any:
    header_type = nibabel.Nifti2Header if metadata["nifti_version"] == 2 else nibabel.Nifti1Header
    return header_type.from_fileobj(io.BytesIO(metadata["nifti"]))


def derive_spacing(series: Series) -> dict[str, Any]:
    """Return the spacing metadata that the stored NIfTI header of `series` defines."""
    return _read_spacing(_parse_stored_header(series.metadata), series.axes)


def _read_spacing(header: Any, axes: str) -> dict[str, Any]:
    def get_unit(unit_codes: dict[str, int], bit_mask: int) -> str:
        return next(
            (unit for unit, code in unit_codes.items() if code == header["xyzt_units"] & bit_mask), ""
        )

    units = [get_unit(_SPACE_UNIT_CODES, _SPACE_UNIT_MASK)] * 3 + [
        get_unit(_TIME_UNIT_CODES, _TIME_UNIT_MASK)
    ]
    # The shortest decimal form of a float32 is the value that was specified: 0.1, not 0.10000000149.
    axis_steps = map(make_step, map(str, header["pixdim"][1:5]), units, strict=True)
    return make_spacing_metadata(axes, dict(zip("XYZT", axis_steps, strict=True)))


def _remove_binary_extensions(header: Any) -> None:
    """Remove non-text extensions from `header`. A binary extension, such as DICOM, may contain an image."""

    def is_printable_text(content: bytes) -> bool:
        text = content.rstrip(b"\0").decode(errors="surrogateescape")
        return "".join(text.split()).isprintable() and not has_embedded_image(content)

    header.extensions[:] = [
        extension for extension in header.extensions if is_printable_text(extension.content)
    ]


class _GzipArray:
    """The voxels of a .nii.gz. gzip cannot seek, so the first read decompresses to an unlinked file."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path = path
        self.shape = shape
        self.dtype = dtype.newbyteorder("=")
        self._offset = offset
        self._stored_dtype = dtype
        self._mapped_array: MappedArray | None = None
        self._lock = threading.Lock()
        if count_bytes(self) > MAX_COMPRESSION_RATIO * (file_size := path.stat().st_size):
            raise FileFormatError(
                f"{path} is truncated: its {file_size:,} bytes cannot contain the {count_bytes(self):,} "
                "bytes that its header declares"
            )

    def __getitem__(self, region: Region) -> np.ndarray:
        with self._lock:
            self._mapped_array = self._mapped_array or self._decompress_file()
        return self._mapped_array[region]

    def _decompress_file(self) -> MappedArray:
        file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by the finalizer)
        weakref.finalize(self, file.close)
        with gzip.open(self.path) as stream:
            while True:
                with translate_read_errors(self.path, "NIfTI"):
                    decompressed_bytes = stream.read(_DECOMPRESSION_BLOCK_BYTES)
                if not file.write(decompressed_bytes):
                    break
        file.flush()
        if file.tell() < self._offset + count_bytes(self):
            raise FileFormatError(f"{self.path} is truncated")
        return MappedArray(file, self._offset, self.shape, self._stored_dtype)


def _convert_spacing(series: Series) -> tuple[dict[str, float], int] | None:
    """Return pixdim by axis letter and xyzt_units, or None if NIfTI lacks a unit of the spacing."""
    axis_steps = get_spacing(series, include_dpi=True)
    pixdim, unit_code = {}, 0
    for letters, unit_codes in (("XYZ", _SPACE_UNIT_CODES), ("T", _TIME_UNIT_CODES)):
        selected_steps = {letter: axis_steps[letter] for letter in letters if letter in axis_steps}
        unit = next(iter(selected_steps.values()), AxisStep(1, "")).unit
        if unit not in unit_codes and unit in METERS_PER_UNIT:
            unit = "um" if METERS_PER_UNIT[unit] < METERS_PER_UNIT["um"] else "mm"
        elif unit not in unit_codes and unit in SECONDS_PER_UNIT:
            unit = "s"
        for letter, step in selected_steps.items():
            if unit not in unit_codes or (step_size := step.convert_to(unit)) is None:
                return None
            pixdim[letter] = step_size
        unit_code |= unit_codes[unit]
    return pixdim, unit_code


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series[0]` that a NIfTI file cannot store, or return None."""
    series = all_series[0].label_samples_as_channels()
    if "nifti" in series.metadata:
        return None
    if series.dtype == bool:
        return "booleans"
    if series.ndim == 1:
        return "a signal"
    if "alpha_band" in series.metadata:
        return "an alpha channel"
    if series.find_extra_axes("XYZTC"):
        return f"axes {series.axes}: NIfTI has only X, Y, Z, T and C, which {AXES_OPTION} can assign"
    return None if _convert_spacing(series) else f"the spacing {format_spacing(series)}"


def _make_header(series: Series) -> Any:
    """Return a header for a `series` from another format, whose axes are already in NIfTI's order."""
    requires_nifti2 = max(series.shape) > _MAX_NIFTI1_AXIS_LENGTH
    header: Any = nibabel.Nifti2Header() if requires_nifti2 else nibabel.Nifti1Header()
    header.set_data_dtype(np.float32 if series.dtype == np.float16 else series.dtype)
    header.set_data_shape(series.shape)
    spacing = _convert_spacing(series)
    assert spacing is not None
    pixdim, header["xyzt_units"] = spacing
    header.set_zooms([pixdim.get(letter, 1.0) for letter in series.axes])
    if "C" in series.axes:
        header.set_intent("vector")
    header["descrip"] = series.metadata.get("variable", "").encode()
    return header


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as NIfTI: with its original header, or else with its axes in XYZTC order."""
    (series,) = all_series
    header: Any
    if "nifti" in series.metadata:
        header = _parse_stored_header(series.metadata)
        _remove_binary_extensions(header)
        if header.get_data_shape() != series.shape:  # The setter also resets unused entries of pixdim.
            header.set_data_shape(series.shape)
        if series.metadata.get("unscaled"):
            header.set_data_dtype(series.dtype)
            header.set_slope_inter(1, 0)
    else:
        series = series.label_samples_as_channels()
        ndim = max(index for index, letter in enumerate("XYZTC") if letter in series.axes) + 1
        series = series.reorder_axes("XYZTC"[:ndim])
        header = _make_header(series)
    slope, intercept = header.get_slope_inter()
    dtype, voxels = header.get_data_dtype(), reverse_axes(series.data)
    is_scaled = (slope, intercept) not in ((1, 0), (None, None))
    unscaled_voxels = ConvertedArray(
        voxels, dtype, lambda voxel_values: cast_to_dtype((voxel_values - intercept) / slope, dtype)
    )
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        open(temporary_path, "wb") as file,
        gzip.GzipFile("", "wb", 1, file, 0) if suffix.endswith(".gz") else file as stream,
    ):
        header.write_to(stream)
        stream.write(bytes(header.get_data_offset() - stream.tell()))
        write_raw_values(stream, unscaled_voxels if is_scaled else voxels, dtype)
