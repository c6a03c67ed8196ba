"""Limits on the arguments of `denoise`, which a job can check before it reads its input."""

from .. import _checks

DEFAULT_PASSES = 6
MAX_PASSES = 100
"""The upper limit of `passes`, to which the running time is proportional."""
MAX_PATCH_VALUES = 1 << 16
"""The maximum size of a patch of `dictionary`, including channels: 256×256×1 or 16×16×256, for example.

Every overlapping patch is coded, in blocks of 4,096, which require 1 GB of memory per thread at this size.
"""


def check_pass_count(passes: int | None) -> int:
    """Return `passes`, or `DEFAULT_PASSES` for None. Raise ValueError if outside [0, `MAX_PASSES`]."""
    if passes is None:
        return DEFAULT_PASSES
    if _checks.check_int(passes, "passes", 0) > MAX_PASSES:
        raise ValueError(f"passes must be at most {MAX_PASSES}, but is {passes}")
    return int(passes)


def check_patch_value_count(n_values: int) -> None:
    """Raise ValueError if `n_values`, the size of a patch of `dictionary`, exceeds `MAX_PATCH_VALUES`."""
    if n_values > MAX_PATCH_VALUES:
        raise ValueError(
            f"dictionary has patches of {n_values:,} values, but denoising supports at most "
            f"{MAX_PATCH_VALUES:,}; specify a dictionary of smaller patches"
        )
