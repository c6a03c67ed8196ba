"""PNG, JPEG, Netpbm and the other single-image formats that Pillow handles."""

import contextlib
import io
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin

from .._files import write_atomically
from .errors import InvalidContentError, PixelLimitError, check_pixel_count, ignore_warnings
from .image_suffixes import PILLOW_FORMATS_BY_SUFFIX
from .orientation import TRANSPOSING_ORIENTATIONS, apply_orientation
from .previews import remove_previews
from .series import Series
from .spacing import format_spacing, get_spacing

_ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
    "AVIF": {"quality": 95},
    "PNG": {"compress_level": 3},
}
_MAX_SIDE_LENGTHS = {"JPEG": 65500, "WEBP": 16383, "GIF": 65535, "AVIF": 32768}
_MAX_JPEG_SEGMENT_BYTES = 65504
"""The payload size of a JPEG APP1 segment, excluding the XMP namespace header."""
_DENSITY_FIELDS = {"PNG": ("m", 2**31 - 1), "BMP": ("m", 2**31 - 1), "JPEG": ("inch", 65535)}
"""The length unit and the maximum of the integer pixels-per-unit field of each format that has one."""
_SPACING_TOLERANCE = 1e-3
"""The maximum relative spacing error from rounding the pixel density to an integer."""
_PILLOW_METADATA_KEYS = ("icc_profile", "dpi", "exif", "xmp", "comment")
_PNG_XMP_KEY = "XML:com.adobe.xmp"
_PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.


def open_image(stream: Any) -> Image.Image:
    """Read the header of the image in `stream`."""
    try:
        # Pillow warns about large images, which `check_pixel_count` handles, and about corrupt EXIF.
        with ignore_warnings():
            return Image.open(stream, formats=[*dict.fromkeys(PILLOW_FORMATS_BY_SUFFIX.values()), "TIFF"])
    except Image.UnidentifiedImageError:
        raise InvalidContentError("it is not an image in a known format") from None
    except Image.DecompressionBombError:
        raise PixelLimitError from None


def decode_frames(image: Image.Image, stream: Any) -> list[Series]:
    """Return a series per frame: gray or RGB, with EXIF orientation applied, at the stored bit depth."""
    # The additional frames of a camera's JPEG are previews and depth maps.
    n_frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    check_pixel_count(image.width * image.height * n_frames)
    orientation = _read_orientation(image)
    metadata = _read_metadata(image, orientation)
    # Pillow would reduce 16-bit color to 8 bits, and rescale Netpbm's values.
    if image.format == "PPM" and image.mode in ("RGB", "I"):
        frames = [_decode_netpbm(stream, metadata)]
    elif image.format == "PNG" and n_frames == 1 and image.mode in ("RGB", "RGBA"):
        import imagecodecs

        stream.seek(0)
        frames = [imagecodecs.png_decode(stream.read())]
    else:
        frames = [_convert_frame(ImageSequence.Iterator(image)[index]) for index in range(n_frames)]
    all_series = []
    for frame in frames:
        has_alpha = frame.ndim == 3 and frame.shape[2] in (2, 4)
        samples = np.require(apply_orientation(frame, orientation), frame.dtype.newbyteorder("="), ("C", "W"))
        alpha_metadata = {"alpha_band": frame.shape[2] - 1} if has_alpha else {}
        all_series.append(Series(samples, "YXS"[: frame.ndim], metadata | alpha_metadata))
    return all_series


def _read_orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    try:
        with ignore_warnings():
            # The base class reads only the header; the PNG override would decode the pixels.
            return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt EXIF raises various exception types; the pixels remain valid.
        return 1


def _read_metadata(image: Image.Image, orientation: int) -> dict[str, Any]:
    image_info: Any = image.info
    metadata = {key: image_info[key] for key in _PILLOW_METADATA_KEYS if image_info.get(key)}
    if "exif" not in metadata and (raw_profile := image_info.get("Raw profile type exif")):
        with contextlib.suppress(ValueError):  # ImageMagick's form: three header lines, then hexadecimal.
            metadata["exif"] = bytes.fromhex("".join(raw_profile.split("\n")[3:]))
    if image.mode == "CMYK":
        metadata.pop("icc_profile", None)
    if "dpi" in metadata:
        dpi_slice_step = -1 if orientation in TRANSPOSING_ORIENTATIONS else 1
        metadata["dpi"] = [float(dpi) for dpi in metadata["dpi"][::dpi_slice_step]]
    if image.format == "PNG":
        metadata |= {key: image_info[key] for key in ("gamma", "chromaticity", "srgb") if key in image_info}
        text_chunks = {
            key: value for key, value in image_info.items() if isinstance(value, str) and key != _PNG_XMP_KEY
        }
        if text_chunks:
            metadata["text"] = text_chunks
    return remove_previews(metadata)


def _decode_netpbm(stream: Any, metadata: dict[str, Any]) -> np.ndarray:
    """Return the samples of a Netpbm file, and add its maximum value to `metadata`."""
    import netpbmfile

    stream.seek(0)
    with netpbmfile.NetpbmFile(stream) as file:
        samples = file.asarray()
        if file.maxval < 255:
            return np.rint(samples * (255 / file.maxval)).astype(np.uint8)
        if file.maxval not in (255, 65535):
            metadata["maximum"] = int(file.maxval)
        return samples


def _convert_frame(frame: Image.Image) -> np.ndarray:
    """Return `frame` as a gray or RGB array, with an alpha channel if it has transparency."""
    if frame.mode == "F":
        return np.asarray(frame)
    if frame.mode.startswith("I"):
        samples = np.asarray(frame).astype(np.uint16)
        if (transparent_value := frame.info.get("transparency")) is None:
            return samples
        return np.dstack([samples, (samples != transparent_value) * np.uint16(65535)])
    mode = "L" if frame.mode in ("1", "L", "LA") else "RGB"
    return np.asarray(frame.convert(f"{mode}A" if frame.has_transparency_data else mode))


def describe_data_loss(all_series: Sequence[Series], suffix: str) -> str | None:
    """Describe the content of `all_series[0]` that a file with `suffix` cannot store, or return None."""
    (series,), image_format = all_series, PILLOW_FORMATS_BY_SUFFIX[suffix]
    metadata, n_bands = series.metadata, len(series.bands)
    if series.ndim == 1:
        return "a signal"
    if (n_pages := series.count_frames(2)) > 1:
        return f"{n_pages} pages"
    if series.dtype != np.uint8 and not (series.dtype == np.uint16 and image_format in ("PNG", "PPM")):
        return f"{series.dtype} pixels"
    if suffix == ".pbm":
        return "more than two gray levels"
    if n_bands not in {".pgm": (1,), ".ppm": (3,)}.get(suffix, (1, 3)):
        return f"{n_bands} band(s)"
    if metadata.get("premultiplied"):
        return "premultiplied alpha"
    if "alpha_band" in metadata and image_format not in ("PNG", "WEBP"):
        return "an alpha channel"
    if max(series.get_axis_length("Y"), series.get_axis_length("X")) > _MAX_SIDE_LENGTHS.get(
        image_format, math.inf
    ):
        return f"a side of more than {_MAX_SIDE_LENGTHS[image_format]:,} pixels"
    for key in ("exif", "xmp") if image_format == "JPEG" else ():
        if len(metadata.get(key, b"")) > _MAX_JPEG_SEGMENT_BYTES:
            return f"{len(metadata[key]):,} bytes of {key.upper()}"
    if get_spacing(series).keys() & {"X", "Y"} and not _convert_spacing_to_dpi(series, image_format):
        return f"the spacing {format_spacing(series)}"
    return None


def _convert_spacing_to_dpi(series: Series, image_format: str) -> tuple[float, ...] | None:
    """Return the (X, Y) spacing of `series` as dpi, or None if `image_format` cannot represent it."""
    axis_steps = get_spacing(series)
    if image_format not in _DENSITY_FIELDS or not axis_steps.keys() >= {"X", "Y"}:
        return None
    unit, max_density = _DENSITY_FIELDS[image_format]
    for letter in "XY":
        pixel_density = 1 / (axis_steps[letter].convert_to(unit) or math.inf)
        if (
            not 0 < pixel_density <= max_density
            or abs(round(pixel_density) / pixel_density - 1) > _SPACING_TOLERANCE
        ):
            return None
    return tuple(1 / (axis_steps[letter].convert_to("inch") or math.inf) for letter in "XY")


def write_file(path: Path, all_series: Sequence[Series], suffix: str, *, overwrite: bool) -> None:
    """Write `all_series[0]` as an image in the format of `suffix`."""
    (series,), image_format = all_series, PILLOW_FORMATS_BY_SUFFIX[suffix]
    metadata = remove_previews(series.metadata)
    if dpi := _convert_spacing_to_dpi(series, image_format):
        metadata["dpi"] = dpi
    if "variable" in metadata:
        metadata["text"] = {"Title": metadata["variable"]}
    series = series.reorder_axes(
        "YX" + ("" if series.channel_axis is None else series.axes[series.channel_axis])
    )
    frame = series.get_frame(0, 2)
    samples = series.normalize_polarity(frame[()])
    if alpha_frame := series.get_alpha(frame):
        samples = np.dstack([samples, alpha_frame[()]])
    samples = np.ascontiguousarray(samples[:, :, 0] if samples.shape[2] == 1 else samples)
    # Encode in memory, because Pillow does not detect a short final write to a file.
    buffer = io.BytesIO()
    if image_format == "PPM" and samples.dtype == np.uint16:
        import netpbmfile

        magic_number: Any = "P5" if samples.ndim == 2 else "P6"
        netpbmfile.imwrite(buffer, samples, magicnumber=magic_number, maxval=series.full_scale)
    elif samples.dtype == np.uint16 and samples.ndim == 3:
        buffer.write(_encode_16_bit_color_png(samples, metadata))
    else:
        _save_with_pillow(Image.fromarray(samples), buffer, image_format, metadata)
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def _encode_16_bit_color_png(samples: np.ndarray, metadata: dict[str, Any]) -> bytes:
    import imagecodecs

    # imagecodecs writes no metadata, so insert the chunks that Pillow writes for a one-pixel image.
    template_png = io.BytesIO()
    _save_with_pillow(Image.new("L", (1, 1)), template_png, "PNG", metadata)
    metadata_chunks = template_png.getvalue()[_PNG_HEADER_BYTES : template_png.getvalue().rindex(b"IDAT") - 4]
    png_bytes = bytes(imagecodecs.png_encode(samples))
    return png_bytes[:_PNG_HEADER_BYTES] + metadata_chunks + png_bytes[_PNG_HEADER_BYTES:]


def _save_with_pillow(
    image: Image.Image, stream: io.BytesIO, image_format: str, metadata: dict[str, Any]
) -> None:
    save_options = {key: metadata[key] for key in _PILLOW_METADATA_KEYS if key in metadata}
    if image_format == "PNG":
        save_options["pnginfo"] = metadata_chunks = PngImagePlugin.PngInfo()
        for key, chunk_type in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
            if key in metadata:
                fixed_point_values = [round(value * 100_000) for value in np.ravel(metadata[key])]
                metadata_chunks.add(
                    chunk_type, struct.pack(f">{len(fixed_point_values)}I", *fixed_point_values)
                )
        if "srgb" in metadata:
            metadata_chunks.add(b"sRGB", bytes([metadata["srgb"]]))
        if "xmp" in metadata:
            metadata_chunks.add_itxt(_PNG_XMP_KEY, metadata["xmp"])
        for key, text in metadata.get("text", {}).items():
            metadata_chunks.add_text(key, text)
    image.save(stream, image_format, **save_options, **_ENCODER_OPTIONS.get(image_format, {}))
