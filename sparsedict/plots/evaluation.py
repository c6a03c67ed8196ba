"""A figure of a dictionary's evaluation."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..jobs.evaluation_statistics import Evaluation


def plot_evaluation(evaluation: Evaluation) -> Figure:
    """Plot the sorted atom frequencies of `evaluation`, and its histogram of non-zeros per code.

    Parameters
    ----------
    evaluation : Evaluation
        From `evaluate_dictionary`. Its explained variance and dead atom count are in the title.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((100, 4))
    >>> sd.plots.plot_evaluation(sd.evaluate_dictionary(np.eye(4), X, alpha=0.5)).savefig("evaluation.png")
    """
    if not isinstance(evaluation, Evaluation):
        raise TypeError(
            f"evaluation must be a result of evaluate_dictionary, not {type(evaluation).__name__}"
        )
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    frequency_axes, histogram_axes = figure.subplots(1, 2)
    n_atoms = len(evaluation.atom_frequencies)
    n_used_atoms = n_atoms - evaluation.n_dead_atoms
    frequency_axes.set(
        xlabel="atom, by descending frequency",
        ylabel="fraction of signals that use the atom",
        xlim=(0, n_atoms),
        ylim=(0.5 / evaluation.n_signals, 1.5),
        yscale="log",
    )
    sorted_frequencies = np.sort(evaluation.atom_frequencies)[::-1]
    frequency_axes.stairs(sorted_frequencies[:n_used_atoms], baseline=None, linewidth=1.5)
    frequency_axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if evaluation.n_dead_atoms:
        frequency_axes.axvspan(n_used_atoms, n_atoms, color="0.85", label="dead atoms")
        frequency_axes.legend(loc="upper right")
    draw_nonzero_histogram(histogram_axes, evaluation.nonzero_histogram)
    figure.suptitle(str(evaluation))
    return figure


def draw_nonzero_histogram(axes: Axes, histogram: np.ndarray) -> None:
    """Draw `histogram`, whose entry k is the number of codes with k non-zero coefficients."""
    axes.stairs(histogram, np.arange(len(histogram) + 1) - 0.5, fill=True)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set(xlabel="non-zeros per code", ylabel="signals")
