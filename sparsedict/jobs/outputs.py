"""Selecting the format and listing the files of an output."""

from collections.abc import Sequence
from pathlib import Path

from ..io.arrays import ARRAY_SUFFIXES, WRITABLE_ARRAY_SUFFIXES
from ..io.envi import get_output_data_path
from ..io.image_suffixes import NETPBM_SUFFIXES
from ..io.listing import UNSUPPORTED_IMAGE_SUFFIXES
from ..io.reading import ENVI_SUFFIX, NIFTI_SUFFIXES, SERIES_SUFFIXES, TIFF_SUFFIXES, get_suffix
from ..io.series import Series
from ..io.writing import describe_data_loss

_OTHER_FILE_SUFFIXES = (
    ".csv", ".tsv", ".txt", ".json", ".pdf", ".svg", ".gz", ".zip", ".pt", ".pkl", ".img", ".dcm", ".fits",
    ".mp3", ".flac", ".ogg", ".mp4",
)  # fmt: skip
_FILE_SUFFIXES = (*SERIES_SUFFIXES, *ARRAY_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES, *_OTHER_FILE_SUFFIXES)
"""Extensions of known file formats. Other suffixes, as in "run.v2", are valid in directory names."""


def check_output_directory(output_directory: Path) -> None:
    """Raise ValueError if `output_directory` does not exist and has the extension of a file format."""
    if (suffix := get_suffix(output_directory)) in _FILE_SUFFIXES and not output_directory.is_dir():
        raise ValueError(
            f"the output {output_directory} would be a directory, not a {suffix} file; specify a directory "
            "name without that extension or, for a single input, a writable format such as .tif or .npy"
        )


def list_output_files(path: Path) -> list[Path]:
    """Return the files that writing the output `path` creates, in the order in which to publish them."""
    return [get_output_data_path(path), path] if get_suffix(path) == ENVI_SUFFIX else [path]


def select_lossless_suffix(input_name: str, all_series: Sequence[Series]) -> str:
    """Return the extension of `input_name` if its format is lossless, or else a lossless extension."""
    suffix, metadata = get_suffix(input_name), all_series[0].metadata
    if "array" in metadata:
        # MATLAB 7.3 is read as HDF5, but .mat is written as version 5.
        is_lossless = suffix in WRITABLE_ARRAY_SUFFIXES and (suffix, metadata["array"]) != (".mat", "hdf5")
        fallback_suffixes = [".nc" if metadata.get("is_netcdf") else ".h5"]
    else:
        has_custom_range = suffix in NETPBM_SUFFIXES and "maximum" in metadata
        is_lossless = has_custom_range or suffix in (
            *TIFF_SUFFIXES,
            *NIFTI_SUFFIXES,
            ENVI_SUFFIX,
            ".wav",
            ".npy",
        )
        fallback_suffixes = [".tif"] if "tiff" in metadata else [".png", ".tif"]
    candidate_suffixes = (
        [input_name[-len(suffix) :], *fallback_suffixes] if is_lossless else fallback_suffixes
    )
    return next(
        (
            candidate_suffix
            for candidate_suffix in candidate_suffixes
            if not describe_data_loss(candidate_suffix.lower(), all_series)
        ),
        ".h5",
    )
