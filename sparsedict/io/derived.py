"""Series that are computed from another series, such as abundance maps."""

from typing import Any

import numpy as np

from .envi import select_geometry_fields
from .series import Series
from .tiff_tags import select_geometry_tags

_RETAINED_METADATA_KEYS = (
    "dpi", "array", "variable", "declared_axes", "group_attributes", "unlimited_dimensions", "nifti",
    "nifti_version",
)  # fmt: skip


def make_derived_series(series: Series, n_channels: int, dtype: Any) -> Series:
    """Return a zero-filled series in which a last axis of `n_channels` replaces the channels of `series`.

    The result retains the georeferencing, the coordinates, the spacing and the variable name.
    """
    source_metadata = series.metadata
    retained_axes = [axis for axis in range(len(series.shape)) if axis != series.channel_axis]
    axes = "".join(series.axes[axis] for axis in retained_axes) + "C"
    metadata = {key: source_metadata[key] for key in _RETAINED_METADATA_KEYS if key in source_metadata}
    if "nodata" in source_metadata:
        metadata["nodata"] = float("nan")
    if "spacing" in source_metadata:
        metadata["spacing"] = [*(source_metadata["spacing"][axis] for axis in retained_axes), None]
    if "dimensions" in source_metadata:
        retained_dimensions = [source_metadata["dimensions"][axis] for axis in retained_axes]
        source_coordinates = source_metadata["coordinates"].items()
        metadata["dimensions"] = [*retained_dimensions, "atom"]
        metadata["coordinates"] = {
            name: coordinate
            for name, coordinate in source_coordinates
            if set(coordinate["dimensions"]) <= set(retained_dimensions)
        }
    if "nifti" in source_metadata:
        metadata["unscaled"] = True
    if "envi" in source_metadata:
        metadata["envi"] = select_geometry_fields(source_metadata["envi"])
    if "tiff" in source_metadata:
        metadata["tiff"] = select_geometry_tags(source_metadata) | {
            "write_axes": len(axes) > 3 or "spacing" in source_metadata
        }
        if axes.endswith("YXC") and n_channels > 1:
            metadata["tiff"]["page_axes"] = "YXS"
    shape = (*(series.shape[axis] for axis in retained_axes), n_channels)
    return Series(np.broadcast_to(np.zeros((), dtype), shape), axes, metadata)
