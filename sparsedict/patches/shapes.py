"""Inferring the shape of a patch from its number of features."""

import math
from collections.abc import Sequence
from typing import NamedTuple

GRAY_AND_RGB = (1, 3)
"""The atom channel counts that are compatible with any image.

The channels of an image are split for gray atoms, and a gray image is repeated for RGB atoms.
"""


class PatchShape(NamedTuple):
    """The length of a patch on each spatial axis, and its number of channels."""

    size: tuple[int, ...]
    n_channels: int


def infer_patch_shape(
    n_features: int,
    ndim: int = 2,
    channel_counts: Sequence[int] = GRAY_AND_RGB,
    size: tuple[int, ...] | None = None,
) -> PatchShape | None:
    """Return the patch shape with `n_features` values and the first valid `channel_counts` entry, or None.

    The patch has the specified `size`, or by default `ndim` equal sides.
    """
    for n_channels in channel_counts:
        candidate_shape = size or (round((n_features / n_channels) ** (1 / ndim)),) * ndim
        if math.prod(candidate_shape) * n_channels == n_features:
            return PatchShape(candidate_shape, n_channels)
    return None
