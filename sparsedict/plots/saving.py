"""Writing figures to files."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from .._files import StrPath, write_atomically

_FIGURE_EXTENSIONS = (".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")


def check_figure_extension(path: StrPath) -> str:
    """Return the format that the extension of `path` specifies. Raise ValueError if it is unsupported."""
    if (extension := Path(path).suffix.lower()) not in _FIGURE_EXTENSIONS:
        raise ValueError(f"the figure {path} must end in one of {', '.join(_FIGURE_EXTENSIONS)}")
    return extension.removeprefix(".")


def save_figure(figure: Figure, path: StrPath, *, overwrite: bool = True) -> None:
    """Write `figure` atomically, in the format that the extension of `path` specifies.

    Without `overwrite`, raise FileExistsError instead of replacing an existing file.
    """
    # Encode in memory, because Pillow does not detect a short final write to a file.
    buffer = io.BytesIO()
    figure.savefig(buffer, format=check_figure_extension(path), dpi=110)
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
