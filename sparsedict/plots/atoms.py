"""Drawing atoms as curves, images, or slices of a volume."""

import math

import numpy as np
from matplotlib.axes import Axes

from .._arrays import view_as_real
from ..models.protocol import Model
from ..patches.shapes import infer_patch_shape

MAX_IMAGE_ATOMS = 1024
"""The maximum number of image atoms that are legible in one panel."""
_MAX_CURVE_ATOMS = 100
"""The maximum number of one-dimensional atoms that are legible in one panel."""
_MAX_VOLUME_ATOMS = 128
"""The maximum number of volume atoms that are legible in one panel."""
MAX_CHANNELS = 8
"""The maximum number of channels that are legible in one atom or signal."""
_MAX_WAVEFORM_STEP_RATIO = 1.5
"""The maximum ratio of a waveform's mean squared differences across and within the rows of an image."""


def mosaic(atoms: np.ndarray, columns: int | None = None) -> np.ndarray:
    """Tile square grayscale or RGB atoms into one image.

    Parameters
    ----------
    atoms : ndarray of shape (n_atoms, n_features)
        Each atom is scaled by its maximum absolute value. The imaginary part of a complex atom is drawn
        below its real part.
    columns : int, optional
        Atoms per row. By default the mosaic is approximately square.

    Returns
    -------
    ndarray of shape (height, width, 3)
        An RGB image in 0–1, with zero at mid-gray.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> sd.plots.mosaic(np.eye(4)).shape
    (5, 5, 3)
    """
    if (patch_shape := infer_patch_shape(atoms.shape[1])) is None:
        raise ValueError(
            f"atoms has {atoms.shape[1]} features, which are not square patches of 1 or 3 channels"
        )
    images = atoms.reshape(-1, *patch_shape.size, patch_shape.n_channels)
    return _tile_images(np.hstack([images.real, images.imag]) if np.iscomplexobj(images) else images, columns)


def infer_display_shape(model: Model) -> tuple[int, ...]:
    """Return the shape in which to draw an atom of `model`, channels last. A pixel's spectrum is a curve."""
    atoms, preprocessing = model.pixel_atoms, model.preprocessing
    if preprocessing.patch_shape:
        axis_lengths = [length for length in preprocessing.patch_shape if length > 1]
        return (*axis_lengths, preprocessing.channels) if axis_lengths else (preprocessing.channels, 1)
    patch_shape = infer_patch_shape(atoms.shape[1])
    if (
        patch_shape
        and patch_shape.size[1] > 1
        and not _is_waveform(atoms[:MAX_IMAGE_ATOMS], patch_shape.size[1], patch_shape.n_channels)
    ):
        return *patch_shape.size, patch_shape.n_channels
    return atoms.shape[1], 1


def _is_waveform(atoms: np.ndarray, width: int, n_channels: int) -> bool:
    """Return whether `atoms` are smooth, with no discontinuity where image rows of `width` would wrap."""
    squared_differences = np.square(
        abs(atoms[:, n_channels:] - atoms[:, :-n_channels]), dtype=np.float64
    ).mean(axis=0)
    is_row_boundary = np.arange(len(squared_differences)) // n_channels % width == width - 1
    inter_row_variation, intra_row_variation = (
        squared_differences[is_row_boundary].mean(),
        squared_differences[~is_row_boundary].mean(),
    )
    # Atoms that are smooth in neither layout are more readable as images.
    is_smooth = intra_row_variation < np.square(abs(atoms), dtype=np.float64).mean()
    return bool(
        is_smooth
        and intra_row_variation / _MAX_WAVEFORM_STEP_RATIO
        <= inter_row_variation
        <= _MAX_WAVEFORM_STEP_RATIO * intra_row_variation
    )


def draw_atoms(axes: Axes, atoms: np.ndarray, display_shape: tuple[int, ...], label: str) -> None:
    """Draw the first rows of `atoms` in `display_shape`, titled with their count and `label`."""
    max_atoms = {2: _MAX_CURVE_ATOMS, 3: MAX_IMAGE_ATOMS}.get(len(display_shape), _MAX_VOLUME_ATOMS)
    draw_grid(axes, atoms[:max_atoms].reshape(-1, *display_shape))
    label += " (real and imaginary parts)" if np.iscomplexobj(atoms) else ""
    count_text = f"{max_atoms:,} of {len(atoms):,}" if len(atoms) > max_atoms else f"{len(atoms):,}"
    axes.set_title(f"{count_text} {label}, as slices" if len(display_shape) > 3 else f"{count_text} {label}")


def draw_grid(axes: Axes, atoms: np.ndarray, n_columns: int | None = None) -> None:
    """Draw `atoms`, of shape (n_atoms, *spatial_shape, n_channels), on a grid.

    The real and imaginary parts of complex atoms are drawn as separate channels.
    """
    axes.set_axis_off()
    atoms = view_as_real(np.ascontiguousarray(atoms))
    if atoms.ndim == 3:
        _draw_curves(axes, atoms[:, :, :MAX_CHANNELS], n_columns or math.ceil(math.sqrt(len(atoms))))
        return
    if atoms.shape[-1] not in (1, 3):  # Stack non-color bands vertically.
        bands = np.moveaxis(atoms[..., :MAX_CHANNELS], -1, -3)
        atoms = bands.reshape(*bands.shape[:-3], -1, bands.shape[-1], 1)
    if atoms.ndim > 4:  # Concatenate the slices of each volume horizontally, with padding.
        volume_slices = atoms.reshape(len(atoms), -1, *atoms.shape[-3:]).astype(np.float64)
        volume_slices = np.pad(
            volume_slices, [(0, 0), (0, 0), (0, 0), (0, 1), (0, 0)], constant_values=np.nan
        )
        atoms = volume_slices.swapaxes(1, 2).reshape(
            len(atoms), volume_slices.shape[2], -1, volume_slices.shape[4]
        )
        atoms = np.pad(atoms, [(0, 0), (0, 1), (0, 2), (0, 0)], constant_values=np.nan)
    axes.imshow(_tile_images(atoms, n_columns), interpolation="nearest")


def _tile_images(images: np.ndarray, n_columns: int | None = None) -> np.ndarray:
    """Tile `images`, of shape (n, height, width, 1 or 3), into one RGB image. NaN and padding are white."""
    n_images, height, width, _ = images.shape
    n_columns = n_columns or min(n_images, math.ceil(math.sqrt(n_images * (height + 1) / (width + 1))))
    n_rows = math.ceil(n_images / n_columns)
    tiles = np.ones((n_rows * n_columns, height + 1, width + 1, 3))
    tiles[:n_images, :height, :width] = np.nan_to_num(0.5 + 0.5 * _normalize_by_peak(images), nan=1)
    tile_grid = tiles.reshape(n_rows, n_columns, height + 1, width + 1, 3).swapaxes(1, 2)
    return tile_grid.reshape(n_rows * (height + 1), -1, 3)[:-1, :-1]


def _normalize_by_peak(atoms: np.ndarray) -> np.ndarray:
    peak_magnitudes = np.nanmax(abs(atoms), axis=tuple(range(1, atoms.ndim)), keepdims=True)
    return np.asarray(atoms / np.where(peak_magnitudes > 0, peak_magnitudes, 1))


def _draw_curves(axes: Axes, atoms: np.ndarray, n_columns: int) -> None:
    """Draw each of `atoms` in one cell of a grid, with one curve per channel."""
    x = np.linspace(0, 0.85, atoms.shape[1])
    for index, atom in enumerate(_normalize_by_peak(atoms)):
        row_index, column_index = divmod(index, n_columns)
        if atom.any():
            for channel_index, channel_samples in enumerate(atom.T):
                axes.plot(
                    column_index + x,
                    0.45 * channel_samples - row_index,
                    color=f"C{channel_index}",
                    linewidth=0.8,
                )
