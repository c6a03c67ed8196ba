"""The package's warning and exception classes."""


class ConvergenceWarning(UserWarning):
    """Warning that some results did not reach their tolerance and are marked `converged=False`.

    Examples
    --------
    >>> import warnings, sparsedict as sd
    >>> with warnings.catch_warnings(action="ignore", category=sd.ConvergenceWarning):
    ...     sd.omp([1.0, 1.0], [[1.0, 0.0]], max_error=0.1).converged
    array([False])
    """


class FileFormatError(ValueError):
    """A file is corrupt, in an unsupported format, too large, or from a newer release.

    Examples
    --------
    >>> import pathlib, sparsedict as sd
    >>> _ = pathlib.Path("notes.h5").write_text("not a dictionary")
    >>> try:
    ...     sd.load("notes.h5")
    ... except sd.FileFormatError as error:
    ...     print(error)
    notes.h5 is not an HDF5 file
    """
