"""The pixels, alpha channel and color profile of one page of an image file."""

from typing import NamedTuple

import numpy as np


class Page(NamedTuple):
    """An upright image at its stored bit depth.

    Parameters
    ----------
    pixels : ndarray of shape (height, width) or (height, width, bands)
        Gray, RGB, or any number of measured bands.
    alpha : ndarray of shape (height, width), optional
        The opacity, if the file has an alpha channel.
    icc_profile : bytes, optional
        The color profile.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> page = sd.Page(np.zeros((4, 6), np.uint8))
    >>> page.pixels.shape, page.alpha
    ((4, 6), None)
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    icc_profile: bytes | None = None


class PremultipliedPage(Page):
    """A page whose pixels have been multiplied by its alpha."""

    __slots__ = ()
