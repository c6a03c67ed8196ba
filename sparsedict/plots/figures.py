"""Figures of models, and of the statistics of codes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._arrays import view_as_real
from .._files import StrPath
from ..models.protocol import Model, SingleLevelModel
from ..storage.codes import open_codes
from ..storage.container import CODES_CONTENTS, identify_file
from ..storage.exports import is_export_format
from ..storage.models import load
from .atoms import MAX_IMAGE_ATOMS, draw_atoms, draw_grid, infer_display_shape
from .evaluation import draw_nonzero_histogram

_ATOM_LABELS = {"dictionary": "atoms", "hierarchy": "top-level atoms", "filters": "filters"}
_MAX_PARENT_ATOMS = 16
"""The maximum number of parent atoms that are legible in one panel."""
_MAX_CHILD_ATOMS = 16
"""The maximum number of child atoms that are legible in one row of a panel."""
_MAX_HISTOGRAM_SAMPLES = 1_000_000
"""The signal count above which the histogram uses a subsample, to bound the memory."""
_MIN_PLOTTED_GAP = 1e-17
"""The lower bound on plotted gaps, below the float64 epsilon, so that a zero gap has a finite logarithm."""


def plot_model(model: Model) -> Figure:
    """Plot a dictionary's atoms or a hierarchy's tree, next to any intercept and the learning curves.

    Waveforms and spectra are drawn as curves, patches as images, and volume atoms as rows of slices.

    Parameters
    ----------
    model : Dictionary, Hierarchy or Filters
        Its preprocessing determines the shape of the atoms. Without a patch size, atoms of a square size are
        drawn as images, unless they are smooth as one-dimensional waveforms.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> waves = sd.Dictionary(np.sin(np.outer([1, 2, 3], np.arange(64)) / 9))
    >>> sd.plots.plot_model(waves).savefig("atoms.png")
    """
    levels = model.level_models
    has_history = any("objective" in level.history for level in levels)
    intercept = model.intercept
    n_panels = len(levels) + (intercept is not None) + has_history
    figure = Figure(figsize=(6 * n_panels, 6), layout="constrained")
    panel_axes = figure.subplots(1, n_panels, squeeze=False)[0]
    display_shape = infer_display_shape(model)
    draw_atoms(panel_axes[0], levels[0].pixel_atoms, display_shape, _ATOM_LABELS[model.kind])
    for level_index, (parents, children) in enumerate(itertools.pairwise(levels), start=1):
        _draw_level(panel_axes[level_index], parents.pixel_atoms, children.pixel_atoms, display_shape)
        panel_axes[level_index].set_title(f"Level {level_index}: each row is a parent, then its children")
    if intercept is not None:
        draw_grid(panel_axes[len(levels)], intercept.reshape(1, *display_shape))
        components = view_as_real(intercept)
        panel_axes[len(levels)].set_title(f"Intercept, from {components.min():.4g} to {components.max():.4g}")
    if has_history:
        _draw_learning_curves(panel_axes[-1], levels)
    return figure


def plot_codes(path: StrPath) -> Figure:
    """Plot the atoms in a codes file, their usage, and the distributions of sparsity and duality gap.

    Parameters
    ----------
    path : path
        A file or a shard directory from `encode_file`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("signals.npy", 3 * np.eye(4))
    >>> _ = sd.encode_file("signals.npy", "codes.h5", np.eye(4), alpha=1.0)
    >>> sd.plots.plot_codes("codes.h5").savefig("codes.png")
    """
    model = load(path)
    usage_counts = np.zeros(model.n_atoms, np.int64)
    nnz_histogram = np.zeros(model.n_atoms + 1, np.int64)
    metric_blocks = []
    with open_codes(path) as reader:
        has_gaps = "gap" in reader.column_names and "refine" not in reader.settings
        metric_name = "gap" if has_gaps else "residual_norm"
        for codes, stored_columns in reader.iter_blocks():
            usage_counts += np.bincount(codes.indices, minlength=len(usage_counts))
            nnz_histogram += np.bincount(np.diff(codes.indptr), minlength=len(nnz_histogram))
            metric_blocks.append(
                stored_columns[metric_name][:: 1 + reader.n_signals // _MAX_HISTOGRAM_SAMPLES].copy()
            )
    figure = Figure(figsize=(11, 9), layout="constrained")
    (atom_axes, nnz_axes), (usage_axes, metric_axes) = figure.subplots(2, 2)
    usage_order = np.argsort(-usage_counts, kind="stable")
    sorted_atoms = model.pixel_atoms[usage_order[:MAX_IMAGE_ATOMS]]
    draw_atoms(atom_axes, sorted_atoms, infer_display_shape(model), "atoms, by descending usage")
    draw_nonzero_histogram(nnz_axes, np.trim_zeros(nnz_histogram, "b"))
    usage_axes.plot(usage_counts[usage_order])
    usage_axes.set(xlabel="atom, by descending usage", ylabel="signals that use it", ylim=(0, None))
    metric_values = np.concatenate(metric_blocks).astype(np.float64)
    metric_axes.hist(
        np.log10(np.maximum(metric_values, _MIN_PLOTTED_GAP)) if metric_name == "gap" else metric_values,
        bins=60,
    )
    metric_axes.set(
        xlabel="log10 of the duality gap" if metric_name == "gap" else "residual norm", ylabel="signals"
    )
    return figure


def plot_file(path: StrPath) -> Figure:
    """Return `plot_codes` for a codes file, and `plot_model` for a model file."""
    has_codes = not is_export_format(path) and identify_file(path)[0] in CODES_CONTENTS
    return plot_codes(path) if has_codes else plot_model(load(path))


def _draw_level(
    axes: Axes, parent_atoms: np.ndarray, child_atoms: np.ndarray, display_shape: tuple[int, ...]
) -> None:
    """Draw one row per parent: the parent, an empty cell, and its children."""
    parents = parent_atoms[:_MAX_PARENT_ATOMS, None]
    children = child_atoms.reshape(len(parent_atoms), -1, math.prod(display_shape))[
        :_MAX_PARENT_ATOMS, :_MAX_CHILD_ATOMS
    ]
    grid_atoms = np.concatenate([parents, np.zeros_like(parents), children], axis=1)
    draw_grid(axes, grid_atoms.reshape(-1, *display_shape), grid_atoms.shape[1])


def _draw_learning_curves(axes: Axes, levels: Sequence[SingleLevelModel]) -> None:
    for level_index, level in enumerate(levels):
        objective = level.history.get("objective", np.empty(0))
        axes.plot(np.arange(1, len(objective) + 1), objective, label=f"level {level_index}")
    axes.set(xlabel="step", ylabel="mean objective of the batch", title="Learning curve")
    if len(levels) > 1:
        axes.legend()
