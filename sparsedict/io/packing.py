"""The CF conventions for packed and missing values, which netCDF and many HDF5 files follow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..patches.casting import cast_to_dtype
from .lazy import ConvertedArray
from .sentinels import cast_sentinel, get_scaled_dtype

PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "valid_range")
"""An HDF5 dataset with any of these attributes is decoded according to the CF conventions."""


def decode_text(attribute_value: Any) -> str:
    """Return `attribute_value` as a string."""
    if isinstance(attribute_value, np.ndarray) and attribute_value.size == 1:
        attribute_value = attribute_value.item()
    return (
        attribute_value.decode(errors="replace")
        if isinstance(attribute_value, bytes)
        else str(attribute_value)
    )


class Packing:
    """The mapping ``value = stored * scale_factor + add_offset``, with NaN for missing values.

    `default_fill` is the sentinel of a variable that has no _FillValue attribute.
    """

    def __init__(
        self, stored_dtype: np.dtype, attributes: Mapping[str, Any], default_fill: float | None
    ) -> None:
        self.stored_dtype = stored_dtype.newbyteorder("=")
        self._default_fill = default_fill
        is_unsigned = stored_dtype.kind == "i" and decode_text(attributes.get("_Unsigned")).lower() == "true"
        self._raw_dtype = np.dtype(f"u{stored_dtype.itemsize}") if is_unsigned else self.stored_dtype
        attribute_arrays = {name: np.ravel(value) for name, value in attributes.items()}
        numeric_attributes = {
            name: array
            for name, array in attribute_arrays.items()
            if array.dtype.kind in "iuf" and array.size
        }
        self._scale = numeric_attributes.get("scale_factor", [1])[0]
        self._offset = numeric_attributes.get("add_offset", [0])[0]
        self.dtype = np.result_type(
            get_scaled_dtype(stored_dtype, float(self._scale), float(self._offset)), self._scale, self._offset
        )
        sentinel_candidates = [
            *numeric_attributes.get("_FillValue", np.array([])).tolist(),
            *numeric_attributes.get("missing_value", np.array([])).tolist(),
            *([] if default_fill is None or "_FillValue" in numeric_attributes else [default_fill]),
        ]
        self._sentinels = [
            value for value in map(self._cast_to_raw, sentinel_candidates) if value is not None
        ]
        self._raw_limits: list[Any] = [None, None]
        self._value_limits: list[Any] = [None, None]
        for limit_index, name in ((0, "valid_min"), (-1, "valid_max")):
            if (range_limits := numeric_attributes.get("valid_range", numeric_attributes.get(name))) is None:
                continue
            # A float limit of an integer variable is in unpacked units.
            if range_limits.dtype.kind == "f" and stored_dtype.kind != "f":
                self._value_limits[limit_index] = range_limits[limit_index]
            else:
                self._raw_limits[limit_index] = self._cast_to_raw(range_limits[limit_index].item())

    def _cast_to_raw(self, attribute_value: float) -> float | None:
        """Return `attribute_value` as a raw value, or None if the dtype cannot represent it."""
        if (stored_value := cast_sentinel(attribute_value, self.stored_dtype)) is None:
            return cast_sentinel(attribute_value, self._raw_dtype)
        return np.array(stored_value, self.stored_dtype).view(self._raw_dtype).item()

    def make_metadata(self) -> dict[str, Any]:
        """Return the series metadata that describes this packing."""
        metadata: dict[str, Any] = {
            "packing": {"dtype": self.stored_dtype.name, "default_fill": self._default_fill}
        }
        if self._raw_dtype.kind != "f" and self._scale:
            integer_range = np.iinfo(self._raw_dtype)
            range_limits = np.clip(np.array([integer_range.min, integer_range.max], float), *self._raw_limits)
            metadata["quantization"] = [float(self._scale), float(self._offset), *range_limits.tolist()]
        return metadata

    def unpack_array(self, array: Any) -> ConvertedArray:
        """Return a lazy view of the stored `array` as floats."""
        return ConvertedArray(array, self.dtype, self._unpack_values)

    def pack_array(self, array: Any) -> ConvertedArray:
        """Return a lazy view of the float `array` as stored values, clipped to the valid range."""
        return ConvertedArray(array, self.stored_dtype, self._pack_values)

    def _unpack_values(self, stored_values: np.ndarray) -> np.ndarray:
        raw_values = stored_values.astype(self._raw_dtype, copy=False)
        is_missing = np.isin(raw_values, np.array(self._sentinels, self._raw_dtype))
        unpacked_values = raw_values.astype(self.dtype)
        unpacked_values *= self._scale
        unpacked_values += self._offset
        for array, (valid_min, valid_max) in (
            (raw_values, self._raw_limits),
            (unpacked_values, self._value_limits),
        ):
            if valid_min is not None:
                is_missing |= array < valid_min
            if valid_max is not None:
                is_missing |= array > valid_max
        unpacked_values[is_missing] = np.nan
        return unpacked_values

    def _pack_values(self, unpacked_values: np.ndarray) -> np.ndarray:
        is_missing = np.isnan(unpacked_values)
        unpacked_values = np.clip(
            np.where(is_missing, self._offset, unpacked_values.astype(np.float64)), *self._value_limits
        )
        scaled_values = np.clip((unpacked_values - self._offset) / self._scale, *self._raw_limits)
        raw_values = cast_to_dtype(scaled_values, self._raw_dtype)
        if self._raw_dtype.kind == "f":
            fill_value = np.nan
        else:
            # Without a sentinel, only a value outside the valid range can have been missing.
            has_maximum = self._raw_limits[1] is not None or self._value_limits[1] is not None
            integer_range = np.iinfo(self._raw_dtype)
            fill_value = integer_range.max if has_maximum else integer_range.min
            # Shift `raw_values` that equal a sentinel by 1 towards the center of `integer_range`.
            for sentinel in sorted(self._sentinels, key=abs, reverse=True):
                raw_values[raw_values == sentinel] = sentinel - 1 if sentinel > 0 else sentinel + 1
        raw_values[is_missing] = self._sentinels[0] if self._sentinels else fill_value
        return raw_values.view(self.stored_dtype)
