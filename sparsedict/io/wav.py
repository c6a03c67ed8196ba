"""WAV files. `scipy.io.wavfile` decodes the samples."""

import io
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.io import wavfile

from .._files import write_atomically
from .errors import InvalidContentError, ignore_warnings
from .lazy import MappedArray, iter_windows
from .series import Series
from .spacing import get_spacing

_PLACEHOLDER_SIZES = (range(1), range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32))
"""A program that writes to a pipe cannot seek back to the header, so it declares a size of 0, or of about
2 GiB (SoX, arecord, GStreamer) or 4 GiB (ffmpeg)."""
_METADATA_CHUNK_IDS = (b"LIST", b"bext", b"iXML", b"cue ", b"smpl", b"inst")
"""The chunks with text tags, broadcast metadata, markers and loops.

Other chunks are not copied, because they may contain peak envelopes or previews.
"""
_SUPPORTED_DTYPES = ("uint8", "int16", "int32", "int64", "float32", "float64")
_PCM_FORMAT_TAG = 1
_FLOAT_FORMAT_TAG = 3
_CHUNK_HEADER_SIZE = 8
_MAX_CHUNK_SIZE = 0xFFFFFFFF
_MAX_FRAME_SIZE = 0xFFFF
_DS64_CONTENT = struct.Struct("<QQQI")
"""The RIFF size, data size, frame count and table length of an RF64 file."""
_SAMPLE_RATE_TOLERANCE = 1e-6
"""The relative tolerance for rounding the reciprocal of a float32 time step to an integer sample rate."""


class _Chunk(NamedTuple):
    chunk_id: bytes
    offset: int  # The file offset of the content, which follows the 8-byte header.
    size: int
    content: bytes  # Empty, except for the format chunks and `_METADATA_CHUNK_IDS`.


def read_wav(path: Path) -> Series:
    """Read `path` as a series with axes T or TC.

    A complete file with 8, 16, 32 or 64 bits per sample is memory-mapped.
    """
    byteorder, chunks = _list_chunks(path)
    chunks_by_id = {chunk.chunk_id: chunk for chunk in chunks}
    scipy_input, is_mappable = _prepare_scipy_input(path, byteorder, chunks_by_id)
    with ignore_warnings(wavfile.WavFileWarning):  # SciPy warns about unknown chunk IDs.
        sample_rate, samples = wavfile.read(scipy_input, mmap=is_mappable)
    if not samples.size:
        raise InvalidContentError("it contains no samples")
    if isinstance(samples, np.memmap):
        samples = MappedArray(path, samples.offset, samples.shape, samples.dtype)
    else:
        samples = np.require(samples, samples.dtype.newbyteorder("="), "W")
    ndim = len(samples.shape)
    metadata: dict[str, Any] = {
        "sample_rate": int(sample_rate),
        "spacing": [[1 / sample_rate, "s"], None][:ndim],
    }
    metadata["wav_chunks"] = b"".join(
        _encode_chunk(chunk_id, content)
        for chunk_id, _, _, content in chunks
        # Skip big-endian chunks, since outputs are little-endian, and "wavl" lists, which contain samples.
        if chunk_id in _METADATA_CHUNK_IDS and byteorder == "<" and not content.startswith(b"wavl")
    )
    if byteorder == "<":
        metadata["wav_format"] = format_content = chunks_by_id[b"fmt "].content
        n_channels, frame_size = struct.unpack_from("<2xH8xH", format_content)
        if padding_bits := 8 * (samples.dtype.itemsize - frame_size // n_channels):
            max_level = int(np.iinfo(samples.dtype).max) >> padding_bits
            metadata["quantization"] = [1 << padding_bits, 0, -max_level - 1, max_level]
    return Series(samples, "TC"[:ndim], metadata)


def _list_chunks(path: Path) -> tuple[str, list[_Chunk]]:
    """Return the byte order of `path` and its chunks, up to the first truncated chunk."""
    chunks: list[_Chunk] = []
    file_size, rf64_data_size = path.stat().st_size, None
    with open(path, "rb") as stream:
        if (magic_bytes := stream.read(12)[:4]) not in (b"RIFF", b"RIFX", b"RF64"):
            raise InvalidContentError("it has no RIFF header")
        byteorder = ">" if magic_bytes == b"RIFX" else "<"
        while len(header := stream.read(8)) == 8:
            (chunk_id, chunk_size), content_offset = struct.unpack(f"{byteorder}4sI", header), stream.tell()
            if chunk_id == b"data" and rf64_data_size is not None:
                chunk_size = rf64_data_size
            is_complete = content_offset + chunk_size <= file_size
            should_read_content = is_complete and chunk_id in (b"fmt ", b"ds64", *_METADATA_CHUNK_IDS)
            chunks.append(
                _Chunk(
                    chunk_id,
                    content_offset,
                    chunk_size,
                    stream.read(chunk_size) if should_read_content else b"",
                )
            )
            if chunk_id == b"ds64":
                (rf64_data_size,) = struct.unpack_from("<8xQ", chunks[-1].content)
            if not is_complete or (not chunk_size and chunk_id in (b"data", bytes(4))):
                break
            stream.seek(content_offset + chunk_size + chunk_size % 2)
    return byteorder, chunks


def _prepare_scipy_input(
    path: Path, byteorder: str, chunks_by_id: dict[bytes, _Chunk]
) -> tuple[Path | io.BytesIO, bool]:
    """Return the argument for `wavfile.read`, and whether it can be memory-mapped.

    SciPy does not validate the declared size of the data chunk. A placeholder size is corrected in an
    in-memory copy, and any other size that exceeds the file is reported as truncation.
    """
    n_channels, frame_size = struct.unpack_from(f"{byteorder}2xH8xH", chunks_by_id[b"fmt "].content)
    _, data_offset, declared_size, _ = chunks_by_id[b"data"]
    available_size = path.stat().st_size - data_offset
    if 0 < declared_size <= available_size:
        return path, frame_size // n_channels in (1, 2, 4, 8)
    if b"ds64" in chunks_by_id or not any(declared_size in size_range for size_range in _PLACEHOLDER_SIZES):
        raise InvalidContentError(
            f"it is truncated: it has {available_size:,} of {declared_size:,} bytes of samples"
        )
    data_size = available_size - available_size % frame_size
    buffer = io.BytesIO(path.read_bytes())
    for field_offset, field_value in ((4, data_offset + data_size - 8), (data_offset - 4, data_size)):
        buffer.seek(field_offset)
        buffer.write(struct.pack(f"{byteorder}I", field_value))
    buffer.seek(0)
    return buffer, False


def _find_sample_rate(series: Series) -> int | None:
    if "sample_rate" in series.metadata:
        return int(series.metadata["sample_rate"])
    time_step = get_spacing(series).get("T")
    sample_rate = 1 / ((time_step and time_step.convert_to("s")) or math.inf)
    is_in_range = 0 < sample_rate <= _MAX_CHUNK_SIZE
    return (
        round(sample_rate)
        if is_in_range and math.isclose(sample_rate, round(sample_rate), rel_tol=_SAMPLE_RATE_TOLERANCE)
        else None
    )


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series[0]` that a WAV file cannot store, or return None."""
    (series,) = all_series
    if _find_sample_rate(series) is None:
        return "values that have no sample rate"
    if "sample_rate" not in series.metadata and series.find_extra_axes("TC"):
        return f"axes {series.axes}"
    if (n_channels := series.get_axis_length("C")) * series.dtype.itemsize > _MAX_FRAME_SIZE:
        return f"{n_channels:,} channels"
    return None if series.dtype.name in _SUPPORTED_DTYPES else f"{series.dtype} samples"


def _encode_chunk(chunk_id: bytes, content: bytes) -> bytes:
    """Return a little-endian RIFF chunk, padded to an even size."""
    return struct.pack("<4sI", chunk_id, len(content)) + content + bytes(len(content) % 2)


def _make_format_chunk(series: Series) -> bytes:
    """Return the content of the "fmt " chunk: copied from a WAV input, or else generated."""
    if "wav_format" in series.metadata:
        return bytes(series.metadata["wav_format"])
    n_channels, sample_rate = math.prod(series.shape[1:]), _find_sample_rate(series) or 0
    format_tag = _FLOAT_FORMAT_TAG if series.dtype.kind == "f" else _PCM_FORMAT_TAG
    frame_size, bit_depth = n_channels * series.dtype.itemsize, 8 * series.dtype.itemsize
    byte_rate = min(sample_rate * frame_size, _MAX_CHUNK_SIZE)
    content = struct.pack("<HHIIHH", format_tag, n_channels, sample_rate, byte_rate, frame_size, bit_depth)
    return content if format_tag == _PCM_FORMAT_TAG else content + bytes(2)  # The extension size is 0.


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as a WAV file, or as RF64 above 4 GiB. SciPy cannot write 24-bit samples."""
    (series,) = all_series
    series = series if "sample_rate" in series.metadata else series.reorder_axes("TC")
    format_content, frame_count = _make_format_chunk(series), series.shape[0]
    format_tag, n_channels, frame_size = struct.unpack_from("<HH8xH", format_content)
    header = _encode_chunk(b"fmt ", format_content)
    if format_tag != _PCM_FORMAT_TAG:
        header += _encode_chunk(b"fact", struct.pack("<I", min(frame_count, _MAX_CHUNK_SIZE)))
    data_size = frame_count * frame_size
    trailing_chunks = bytes(data_size % 2) + series.metadata.get("wav_chunks", b"")
    riff_size = len(b"WAVE") + len(header) + _CHUNK_HEADER_SIZE + data_size + len(trailing_chunks)
    magic_bytes = b"RIFF"
    if riff_size > _MAX_CHUNK_SIZE:
        riff_size += _CHUNK_HEADER_SIZE + _DS64_CONTENT.size
        header = _encode_chunk(b"ds64", _DS64_CONTENT.pack(riff_size, data_size, frame_count, 0)) + header
        magic_bytes, riff_size, data_size = b"RF64", _MAX_CHUNK_SIZE, _MAX_CHUNK_SIZE
    with write_atomically(path, overwrite=overwrite) as temporary_path, open(temporary_path, "wb") as stream:
        stream.write(struct.pack("<4sI4s", magic_bytes, riff_size, b"WAVE") + header)
        stream.write(struct.pack("<4sI", b"data", data_size))
        for window in iter_windows(series.shape, series.dtype.itemsize):
            samples = np.ascontiguousarray(series.data[window], series.dtype.newbyteorder("<"))
            # SciPy reads a 24-bit sample into the most significant bytes of an int32.
            sample_bytes = samples.reshape(-1, 1).view(np.uint8)[:, -(frame_size // n_channels) :]
            stream.write(sample_bytes.tobytes())
        stream.write(trailing_chunks)
