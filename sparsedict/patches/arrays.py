"""Extracting all patches of an in-memory array, and reassembling the array from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..projections import Projection
from .casting import check_exact_in_float64
from .grid import Extent, Grid


def extract_patches(
    array: ArrayLike, size: Extent, stride: Extent = 1, *, projection: Projection | None = None
) -> np.ndarray:
    """Extract the patches of a signal, an image or a volume, one per row.

    Patches are in C order: in an image, from left to right and then from top to bottom. If the last
    multiple of `stride` leaves samples uncovered, an additional position is aligned with the end of the axis.

    Parameters
    ----------
    array : array
        One axis per entry of `size`, and an optional trailing channel axis.
    size : int or tuple of int
        A patch's length on each axis: ``(64,)`` for a signal, ``(6, 6, 6)`` for a volume. An int means
        square patches of a 2-D image.
    stride : int or tuple of int, default 1
        The distance between patches, on all axes or on each.
    projection : Projection, optional
        Applied block by block, so that the unprojected patches are never all in memory.

    Returns
    -------
    ndarray of shape (n_patches, n_features)
        Each patch flattened in C order, channels last. Values are not rescaled. They are float32 for a
        single- or half-precision array, and otherwise float64. Complex arrays stay complex. Integers
        that float64 would round, above 2**53, raise ValueError.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.extract_patches(np.arange(5), (3,), stride=2)
    array([[0., 1., 2.],
           [2., 3., 4.]])
    >>> sd.extract_patches(np.zeros((10, 10, 10)), (6, 6, 6), stride=4).shape
    (8, 216)
    """
    samples = _checks.check_numeric_array(array, "array")
    check_exact_in_float64(samples, "array")
    grid = Grid(samples.shape, size, stride)
    dtype = _checks.get_working_dtype(samples.dtype)
    if projection is None:
        return grid.extract_patches(samples, grid.full_block, dtype)
    projected_patches = np.empty((len(grid), projection.n_dims), dtype)
    for patch_block, patch_slice in grid.iter_blocks():
        projected_patches[patch_slice] = projection.apply(grid.extract_patches(samples, patch_block, dtype))
    return projected_patches


def assemble_patches(
    patches: ArrayLike, shape: Sequence[int], size: Extent, stride: Extent = 1
) -> np.ndarray:
    """Reassemble an array by averaging overlapping patches. This inverts `extract_patches` exactly.

    Parameters
    ----------
    patches : array of shape (n_patches, n_features)
        In the order of `extract_patches`.
    shape : tuple of int
        The shape of the array, channels included.
    size, stride : int or tuple of int
        As passed to `extract_patches`.

    Returns
    -------
    ndarray of shape `shape`
        float32 for float32 or float16 patches, and otherwise float64. Complex patches stay complex.

    Examples
    --------
    >>> import sparsedict as sd
    >>> sd.assemble_patches([[0, 0], [4, 4]], shape=(3,), size=(2,))
    array([0., 2., 4.])
    """
    grid = Grid(shape, size, stride, "shape")
    patch_matrix = _checks.check_matrix(patches, "patches", allow_complex=True)
    check_exact_in_float64(patch_matrix, "patches")
    if patch_matrix.shape != (len(grid), grid.n_features):
        raise ValueError(
            f"patches must have shape {(len(grid), grid.n_features)} for this shape, size and stride, but "
            f"has {patch_matrix.shape}"
        )
    _checks.check_finite_rows(patch_matrix, "patches")
    # Average the residuals relative to one patch per sample, so that the result is exact where overlapping
    # patches have equal values.
    array, residual_sums = np.zeros((2, *grid.shape), _checks.get_working_dtype(patch_matrix.dtype))
    for patch_block, patch_slice in grid.iter_blocks():
        grid.insert_patches(
            patch_matrix[patch_slice], patch_block, array[grid.get_row_span(patch_block)], accumulate=False
        )
    for patch_block, patch_slice in grid.iter_blocks():
        residuals = grid.extract_patches(array, patch_block, array.dtype)
        np.subtract(patch_matrix[patch_slice], residuals, out=residuals)
        grid.insert_patches(residuals, patch_block, residual_sums[grid.get_row_span(patch_block)])
    return array + grid.average_overlaps(residual_sums)
