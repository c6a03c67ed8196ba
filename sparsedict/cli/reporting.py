"""Terminal output: results, progress bars, warnings and error messages.

`_files` and `logging` are imported inside the functions, so that `sparsedict --help` does not load them.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from .._files import ProgressCallback

_LOGGERS_WITH_HANDLERS = ("nibabel.global", "spectral")
"""Loggers of file decoders that print through their own handlers, bypassing the root logger's filter."""


def print_line(text: object, *, stderr: bool = False) -> None:
    """Print `text` as one line. Control characters, which are valid in file names, are escaped."""
    from .._files import escape_control_characters

    click.echo(escape_control_characters(text), err=stderr)


@contextlib.contextmanager
def show_progress(
    description: str, unit: str, get_status: Callable[[], str] = str
) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar, with ``get_status()`` as its suffix, on a terminal."""
    import threading

    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # The default lock starts a multiprocessing resource tracker process.
    with tqdm(desc=description, unit=f" {unit}", disable=None, leave=False) as progress_bar:

        def update_progress(n_completed: int, n_total: int) -> None:
            progress_bar.total = n_total
            progress_bar.set_postfix_str(get_status(), refresh=False)
            progress_bar.update(n_completed - progress_bar.n)

        yield update_progress


@contextlib.contextmanager
def collect_info_messages() -> Iterator[list[str]]:
    """Yield a list that receives the messages that this package logs at the INFO level."""
    import logging

    info_messages: list[str] = []
    logger = logging.getLogger("sparsedict")

    def collect_message(record: logging.LogRecord) -> bool:
        if record.levelno == logging.INFO:
            info_messages.append(record.getMessage())
        return True

    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(logger.setLevel, logger.level)
        exit_stack.callback(logger.removeFilter, collect_message)
        logger.setLevel(logging.INFO)
        logger.addFilter(collect_message)
        yield info_messages


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Convert exceptions to `click.ClickException`, which prints a short message and no traceback."""
    try:
        yield
    except click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
        raise  # Click reports these exception types itself.
    except (OSError, ValueError) as error:
        from .._files import InvalidInputsError, escape_control_characters, format_error

        if isinstance(error, InvalidInputsError):  # `str(error)` has one escaped line per input.
            raise click.ClickException(str(error)) from error
        raise click.ClickException(escape_control_characters(format_error(error))) from error
    except MemoryError as error:
        raise click.ClickException("out of memory; specify a smaller input or fewer atoms") from error
    except Exception as error:
        # h5py reports Ctrl-C inside a callback as the cause of a SystemError.
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise click.Abort from error
        raise click.ClickException(
            f"unexpected {type(error).__name__}; run `sparsedict --traceback COMMAND ...` for the details"
        ) from error


def _print_warning(message: object, *_: object) -> None:
    print_line(f"Warning: {message}", stderr=True)


@contextlib.contextmanager
def format_warnings() -> Iterator[None]:
    """Print each Python warning, and each warning that this package logs, as one escaped line.

    The log records of other libraries are dropped: file decoders log their internal exceptions.
    """
    import logging

    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print_line(record.getMessage(), stderr=True)

    handler, package_filter = StderrHandler(logging.WARNING), logging.Filter("sparsedict")
    with contextlib.ExitStack() as exit_stack, warnings.catch_warnings():
        for handler_or_logger in (handler, *map(logging.getLogger, _LOGGERS_WITH_HANDLERS)):
            handler_or_logger.addFilter(package_filter)
            exit_stack.callback(handler_or_logger.removeFilter, package_filter)
        logging.root.addHandler(handler)
        exit_stack.callback(logging.root.removeHandler, handler)
        warnings.showwarning = _print_warning  # type: ignore[assignment]
        yield
