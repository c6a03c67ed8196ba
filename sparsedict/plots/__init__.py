"""Figures of dictionaries, hierarchies and codes. No other package imports matplotlib."""

from .atoms import mosaic
from .evaluation import plot_evaluation
from .figures import plot_codes, plot_file, plot_model
from .reconstruction import plot_input, plot_reconstruction
from .saving import save_figure
from .top_signals import plot_top_signals

__all__ = [
    "mosaic",
    "plot_codes",
    "plot_evaluation",
    "plot_file",
    "plot_input",
    "plot_model",
    "plot_reconstruction",
    "plot_top_signals",
    "save_figure",
]
