"""The `merge` command."""

from pathlib import Path

import click

from .options import EXISTING_PATH, make_output_option, overwrite_option
from .reporting import print_line, show_progress


@click.command()
@click.argument("directory", type=EXISTING_PATH)
@make_output_option("The HDF5 file to write, such as codes.h5.")
@overwrite_option
def merge(directory: Path, output: Path, overwrite: bool) -> None:
    """Merge the shards that `encode --sharded` wrote into one file."""
    from ..jobs.merge import merge_codes

    with show_progress("merging", "signals") as progress:
        summary = merge_codes(directory, output, overwrite=overwrite, progress=progress)
    print_line(f"{output}: {summary}")
