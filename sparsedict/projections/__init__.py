"""Linear maps that reduce the dimension of signals."""

from .base import Projection
from .draw import KINDS, orthogonal_blocks, random_projection
from .maps import MatrixProjection, TransformProjection
from .range_finder import find_range, find_smallest_range

__all__ = [
    "KINDS",
    "MatrixProjection",
    "Projection",
    "TransformProjection",
    "find_range",
    "find_smallest_range",
    "orthogonal_blocks",
    "random_projection",
]
