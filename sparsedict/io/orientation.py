"""The EXIF and TIFF Orientation tag."""

import numpy as np

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
"""The values of the Orientation tag that swap height and width."""


def apply_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `samples`, of shape (height, width, ...), with the EXIF `orientation` applied."""
    if orientation in TRANSPOSING_ORIENTATIONS:
        samples = samples.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return samples[::row_step, ::column_step]
