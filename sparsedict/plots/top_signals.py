"""A figure of atoms next to the patches in which they have the largest coefficients."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .. import _checks
from .._files import StrPath
from ..jobs.examples import read_signals
from ..storage.models import load
from ..storage.queries import top_signals
from .atoms import draw_grid, infer_display_shape

_MAX_PANELS = 1024
"""The maximum patch count of a figure. Each patch has a matplotlib `Axes`, which adds layout time."""
_MAX_COLUMNS = 12
"""The maximum number of patches in one row, so that the figure fits the width of a screen."""


def plot_top_signals(
    codes: StrPath,
    atoms: int | Sequence[int],
    n: int = 10,
    *,
    source: StrPath | None = None,
    dataset: str | None = None,
) -> Figure:
    """Plot atoms next to the signals with their largest coefficients, labeled by row and coefficient.

    Parameters
    ----------
    codes : path
        A file or a shard directory from `encode_file`.
    atoms : int or sequence of int
        Atom indices, from 0.
    n : int, default 10
        Patches per atom, in the order of `top_signals`. Each patch is scaled to full contrast.
    source : path, optional
        The encoded file or directory. By default, patches are reconstructed from their codes.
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
    >>> sd.plots.plot_top_signals("codes.h5", [0, 7], n=5, source="wave.npy").savefig("top.png")
    """
    model = load(codes)
    atom_indices = [_checks.check_int(atom, "atoms", 0) for atom in np.ravel(atoms).tolist()]
    if not atom_indices or max(atom_indices) >= model.n_atoms:
        raise ValueError(f"atoms must be indices from 0 to {model.n_atoms - 1}, but is {atom_indices}")
    if len(atom_indices) * _checks.check_int(n, "n") > _MAX_PANELS:
        raise ValueError(
            f"{len(atom_indices):,} atom(s) with n={n:,} exceed the limit of {_MAX_PANELS:,} patches per "
            "figure; specify fewer atoms or a smaller n"
        )
    if dataset is not None and source is None:
        raise ValueError(f"dataset={dataset!r} selects an array in source; specify source")
    row_indices, coefficients = (array[atom_indices] for array in top_signals(codes, n))
    display_shape = infer_display_shape(model)
    signals = iter(
        read_signals(
            Path(codes), row_indices[row_indices >= 0], None if source is None else Path(source), dataset
        )
    )

    n_columns = min(n, _MAX_COLUMNS)
    rows_per_atom = -(-n // n_columns)
    # A volume's slices are concatenated horizontally, and need a wider cell.
    cell_width = 1.1 * (2 if len(display_shape) > 3 else 1)
    n_grid_rows = rows_per_atom * len(atom_indices)
    figure = Figure(
        figsize=(max(cell_width * (n_columns + 1), 4), 1.3 * n_grid_rows + 0.4), layout="constrained"
    )
    grid_spec = figure.add_gridspec(n_grid_rows, n_columns + 1)

    def draw_cell(grid_row: int, grid_column: int, patch: np.ndarray, title: str) -> None:
        axes = figure.add_subplot(grid_spec[grid_row, grid_column])
        draw_grid(axes, patch.reshape(1, *display_shape))
        axes.set_title(title, fontsize=8, fontweight="normal" if grid_column else "bold")

    for index, atom_index in enumerate(atom_indices):
        n_signals = np.count_nonzero(row_indices[index] >= 0)
        title = f"atom {atom_index}" + ("" if n_signals else "\nunused")
        draw_cell(rows_per_atom * index, 0, model.pixel_atoms[atom_index], title)
        for rank in range(n_signals):
            title = f"row {row_indices[index, rank]}\n{coefficients[index, rank]:+.3g}"
            draw_cell(rows_per_atom * index + rank // n_columns, 1 + rank % n_columns, next(signals), title)
    figure.suptitle("Signals with the largest coefficients" + (", reconstructed" if source is None else ""))
    return figure
