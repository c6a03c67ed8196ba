"""Converting TIFF pages with a palette, CMYK, fewer than 8 bits or a rotation to upright gray or RGB."""

from typing import Any

import numpy as np
import tifffile

from .orientation import TRANSPOSING_ORIENTATIONS, apply_orientation

_MIN_RAMP_LENGTH = 32
"""The minimum entry count of a display lookup table. A shorter color map is treated as a palette."""
_MAX_RAMP_STEP_FRACTION = 0.1
"""The largest difference between adjacent entries of a display ramp, as a fraction of its maximum."""


def is_indexed_color(page: Any) -> bool:
    """Return whether the color map of `page` defines its colors, and is not a display lookup table."""
    if page.photometric != tifffile.PHOTOMETRIC.PALETTE:
        return False
    if page.bitspersample != 8:
        return bool(page.bitspersample < 8)
    if page.parent.is_imagej or page.parent.is_ome or page.is_geotiff or page.samplesperpixel > 1:
        return bool(page.samplesperpixel > 1)
    # TIFF has no flag that distinguishes a palette from a lookup table. A lookup table is a ramp of at
    # least `_MIN_RAMP_LENGTH` entries with steps within `_MAX_RAMP_STEP_FRACTION` of its maximum.
    # Trailing black entries are padding.
    color_table = page.colormap.astype(np.int64)
    color_table = color_table[:, : np.flatnonzero(color_table.any(axis=0)).max(initial=0) + 1]
    is_ramp = (
        color_table.shape[1] >= _MIN_RAMP_LENGTH
        and abs(np.diff(color_table)).max() <= _MAX_RAMP_STEP_FRACTION * color_table.max()
    )
    is_descending_gray = (color_table == color_table[0]).all() and color_table[0, 0] > color_table[0, -1]
    return not is_ramp or bool(is_descending_gray)


def needs_conversion(page: Any) -> bool:
    """Return whether `convert_samples` changes the order or the values of the samples of `page`."""
    return bool(
        page.tags.valueof("Orientation", 1) != 1
        or page.bitspersample in (1, 2, 4)
        or page.photometric == tifffile.PHOTOMETRIC.SEPARATED
        or is_indexed_color(page)
    )


def get_converted_layout(page: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of the result of `convert_samples`, by converting a single pixel."""
    pixel_shape = [
        length if letter == "S" else 1 for letter, length in zip(page.axes, page.shape, strict=True)
    ]
    pixel = convert_samples(np.zeros(pixel_shape, page.dtype), page)
    shape_slice_step = -1 if page.tags.valueof("Orientation", 1) in TRANSPOSING_ORIENTATIONS else 1
    return (page.imagelength, page.imagewidth)[::shape_slice_step] + pixel.shape[2:], pixel.dtype


def convert_samples(samples: np.ndarray, page: Any) -> np.ndarray:
    """Return the decoded `samples` of `page` as an upright gray or RGB image with its channels last."""
    if page.axes.startswith("S"):
        samples = np.moveaxis(samples, 0, -1)
    if is_indexed_color(page):
        palette = page.colormap.T
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        palette_indices, extra_samples = np.split(np.atleast_3d(samples).astype(np.uint8), [1], axis=2)
        samples = np.dstack([palette[palette_indices[:, :, 0]], extra_samples])
    elif page.bitspersample in (1, 2, 4):
        samples = samples * np.uint8(255 // (2**page.bitspersample - 1))
    elif page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
        is_float = samples.dtype.kind == "f"
        full_scale = 1 if is_float else 2**page.bitspersample - 1
        reflectance = 1 - samples[:, :, :4] / np.float32(full_scale)
        rgb = reflectance[:, :, :3] * reflectance[:, :, 3:] * full_scale
        samples = np.dstack([(rgb if is_float else np.rint(rgb)).astype(samples.dtype), samples[:, :, 4:]])
    return apply_orientation(samples, int(page.tags.valueof("Orientation", 1)))
