"""The physical distance between samples on each axis, in a format-independent representation.

``Series.metadata["spacing"]`` has one entry per axis: ``[step, unit]``, or None for an uncalibrated axis. The
unit is "" if the file specifies none. A writer stores the spacing or rejects the series. The print resolution
in ``metadata["dpi"]`` is not a calibration: writers store it if the format has a field for it.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .series import Series

METERS_PER_UNIT = {
    "pm": 1e-12, "angstrom": 1e-10, "nm": 1e-9, "um": 1e-6, "mm": 1e-3, "cm": 1e-2, "inch": 0.0254,
    "ft": 0.3048, "m": 1.0, "km": 1e3,
}  # fmt: skip
SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_UNIT_ALIASES = {
    "": "pixel pixels unknown 1", "angstrom": "å angstroms", "nm": "nanometer nanometers",
    "um": "µm μm \\u00b5m micron microns micrometer micrometers", "mm": "millimeter millimeters",
    "cm": "centimeter centimeters", "inch": "in inches", "ft": "foot feet", "m": "meter meters metre metres",
    "km": "kilometer kilometers", "us": "µs μs usec microseconds", "ms": "msec milliseconds",
    "s": "sec second seconds", "min": "minute minutes", "h": "hr hour hours", "d": "day days",
    "degree": "degrees degrees_east degrees_north",
}  # fmt: skip
_CANONICAL_UNITS = {alias: unit for unit, aliases in _UNIT_ALIASES.items() for alias in aliases.split()}


class AxisStep(NamedTuple):
    """The distance between adjacent samples of one axis."""

    value: float
    unit: str

    def convert_to(self, unit: str) -> float | None:
        """Return the value in `unit`, or None if the units are incompatible."""
        for unit_factors in (METERS_PER_UNIT, SECONDS_PER_UNIT):
            if self.unit in unit_factors and unit in unit_factors:
                return self.value * (unit_factors[self.unit] / unit_factors[unit])
        return self.value if unit == self.unit else None


def make_step(value: Any, unit: str) -> list[Any] | None:
    """Return a spacing entry with a canonical unit, or None if a file's `value` is not a valid step."""
    unit = unit.partition(" since ")[0].strip()
    unit = "" if unit == "reference frame" else _CANONICAL_UNITS.get(unit.lower(), unit)
    try:
        step = abs(float(value))
    except TypeError, ValueError:
        return None
    return [step, unit] if 0 < step < math.inf and (unit or step != 1) else None


def make_spacing_metadata(axes: str, axis_steps: Mapping[str, list[Any] | None]) -> dict[str, Any]:
    """Return the metadata for `axis_steps`, which maps axis letters to results of `make_step`."""
    spacing = [axis_steps.get(letter) for letter in axes]
    return {"spacing": spacing} if any(spacing) else {}


def get_spacing(series: Series, *, include_dpi: bool = False) -> dict[str, AxisStep]:
    """Return the step of each calibrated space or time axis of `series`, by letter."""
    axis_steps = {}
    if include_dpi and series.ndim > 1 and all(dpi > 0 for dpi in series.metadata.get("dpi", [0])):
        axis_steps = {
            letter: AxisStep(25.4 / dpi, "mm")
            for letter, dpi in zip("XY", series.metadata["dpi"], strict=True)
        }
    spacing_entries = zip(series.axes, series.metadata.get("spacing", ()), strict=False)
    return axis_steps | {
        letter: AxisStep(*spacing_entry)
        for letter, spacing_entry in spacing_entries
        if spacing_entry and letter in "XYZT"
    }


def format_spacing(series: Series) -> str:
    """Return the spacing of `series` as text, such as "Y 0.5 um, X 0.5 um"; "" if it has none."""
    axis_steps = get_spacing(series).items()
    return ", ".join(f"{letter} {step.value:.6g} {step.unit}".rstrip() for letter, step in axis_steps)
