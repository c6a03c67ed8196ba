"""Process configuration for the commands that run jobs."""

import atexit
import contextlib
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from concurrent.futures import Executor

_CONNECT_TIMEOUT_SECONDS = 10
"""The timeout for connecting to the Dask scheduler, which far exceeds the normal connection latency."""


@contextlib.contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[Executor | None]:
    """Yield an executor for the Dask scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise click.ClickException(
            '--scheduler requires Dask; install sparsedict with its "dask" extra'
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"cannot connect to --scheduler {address!r}; specify the tcp://HOST:PORT of a running scheduler"
        ) from error
    with client:
        yield client.get_executor(pure=False)


@contextlib.contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector during imports, then exclude the imported objects from collection.

    Imported objects are never freed, but the collector would traverse them repeatedly, on import and at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
            atexit.register(gc.freeze)
        gc.enable()
