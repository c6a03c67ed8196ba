"""The `info` command."""

from pathlib import Path

import click

from .options import EXISTING_PATH, dataset_option
from .reporting import print_line


@click.command()
@click.argument("path", metavar="FILE", type=EXISTING_PATH)
@dataset_option
def info(path: Path, dataset: str | None) -> None:
    """Describe an input file, or describe codes or a dictionary and verify their checksums."""
    from ..jobs.describe import describe_file

    for label, description in describe_file(path, dataset).items():
        print_line(f"{label + ':':<16}{description}")
