"""Figures of an input next to its reconstruction."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._files import StrPath, escape_control_characters
from ..jobs.preview import read_preview, subtract_offset_as_float64
from ..models.protocol import Model
from ..storage.models import load
from .atoms import MAX_CHANNELS, draw_atoms, infer_display_shape

_MAX_OFFSET_TO_RANGE_RATIO = 1e6
"""The offset-to-range ratio above which the offset is subtracted and shown in the axis label.

At ratios of 1e13 or more, matplotlib would render the curve as a constant.
"""


def plot_input(codes: StrPath, source: StrPath, dataset: str | None = None) -> Figure:
    """Plot an input next to its reconstruction from a codes file.

    The figure shows the start of a signal, the first image of a file, the middle slice of a volume, or the
    first rows of a matrix.

    Parameters
    ----------
    codes : path
        A file or a shard directory from `encode_file`.
    source : path
        One of the encoded files.
    dataset : str, optional
        The array to read from `source`, if it contains several.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("wave.npy", np.sin(np.arange(200) / 5))
    >>> _ = sd.encode_file("wave.npy", "codes.h5", np.eye(8), n_nonzero=4)
    >>> sd.plots.plot_input("codes.h5", "wave.npy").savefig("both.png")
    """
    input_samples, reconstruction = read_preview(Path(codes), Path(source), dataset)
    title = f"Reconstruction of {escape_control_characters(Path(source).name)}"
    return _plot_comparison(load(codes), input_samples, reconstruction, title)


def plot_reconstruction(
    model: Model, original: np.ndarray, reconstruction: np.ndarray, title: str = "Reconstruction"
) -> Figure:
    """Plot a model's atoms, a signal, image or volume, and its reconstruction, in one row.

    Parameters
    ----------
    model : Dictionary, Hierarchy or Filters
        Its patch shape determines the number of spatial axes. By default the arrays are images or vectors.
    original, reconstruction : ndarray
        Arrays of the same shape, with any channels last. For a volume, the middle slice is drawn.
    title : str, optional
        The title of the reconstruction, as literal text without math formatting.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> image = np.add.outer(np.arange(16), np.arange(16))
    >>> figure = sd.plots.plot_reconstruction(sd.Dictionary(np.eye(4)), image, image // 4 * 4)
    >>> len(figure.axes)
    3
    """
    compared_images = [np.asarray(original), np.asarray(reconstruction)]
    ndim = min(len(model.preprocessing.patch_shape or (1, 1)), compared_images[0].ndim)
    if ndim == 3:
        compared_images = [array[len(array) // 2] for array in compared_images]
    original, reconstruction = (array.reshape(*array.shape[: min(ndim, 2)], -1) for array in compared_images)
    return _plot_comparison(model, original, reconstruction, title)


def _plot_comparison(
    model: Model, input_samples: np.ndarray, reconstruction: np.ndarray, title: str
) -> Figure:
    """Plot two optionally masked arrays of shape (n_samples, n_channels) or (height, width, n_channels)."""
    figure = Figure(figsize=(12, 4.3), layout="constrained")
    atom_axes, *panel_axes = figure.subplots(1, 3)
    draw_atoms(atom_axes, model.pixel_atoms, infer_display_shape(model), "learned atoms")
    draw_comparison = _draw_curves if input_samples.ndim == 2 else _draw_images
    title_suffix = ""
    if np.iscomplexobj(input_samples) or np.iscomplexobj(reconstruction):
        if input_samples.ndim == 2:
            input_samples, reconstruction = map(_split_components, (input_samples, reconstruction))
            title_suffix = "\n(real and imaginary parts)"
        else:
            input_samples, reconstruction, title_suffix = (
                abs(input_samples),
                abs(reconstruction),
                "\n(modulus)",
            )
    draw_comparison(panel_axes, input_samples, reconstruction)
    for axes, panel_title in zip(panel_axes, ("Original", title), strict=True):
        axes.set_title(panel_title + title_suffix, parse_math=False)
    return figure


def _split_components(curves: np.ndarray) -> np.ndarray:
    """Return the real and the imaginary part of each column of `curves` as adjacent columns."""
    return np.asanyarray(np.ma.stack([curves.real, curves.imag], axis=-1)).reshape(len(curves), -1)


def _compute_finite_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of the finite, unmasked `samples`. Integers stay exact."""
    finite_values = np.ma.masked_invalid(samples).compressed()
    return (finite_values.min().item(), finite_values.max().item()) if finite_values.size else (0, 1)


def _draw_curves(panel_axes: list[Axes], input_samples: np.ndarray, reconstruction: np.ndarray) -> None:
    min_value, max_value = _compute_finite_range(input_samples[:, :MAX_CHANNELS])
    offset = min_value if 0 < _MAX_OFFSET_TO_RANGE_RATIO * (max_value - min_value) < abs(min_value) else 0
    for axes, samples in zip(panel_axes, (input_samples, reconstruction), strict=True):
        axes.plot(subtract_offset_as_float64(samples[:, :MAX_CHANNELS], offset), linewidth=0.8)
        axes.set(xlabel="sample", ylabel=f"value relative to {offset}" if offset else "")
    panel_axes[1].sharey(panel_axes[0])


def _draw_images(panel_axes: list[Axes], input_samples: np.ndarray, reconstruction: np.ndarray) -> None:
    offset, _ = _compute_finite_range(input_samples)
    images = [subtract_offset_as_float64(samples, offset) for samples in (input_samples, reconstruction)]
    is_rgb = input_samples.shape[2] == 3
    if not is_rgb:
        images = [image.mean(axis=2) for image in images]
    min_value, max_value = _compute_finite_range(images[0])
    for axes, image in zip(panel_axes, images, strict=True):
        scaled_image = np.clip((image - min_value) / ((max_value - min_value) or 1), 0, 1)
        axes.imshow(np.nan_to_num(scaled_image) if is_rgb else scaled_image, cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()
