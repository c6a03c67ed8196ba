"""The `encode` command."""

from pathlib import Path
from typing import Any

import click

from .options import (
    EXISTING_PATH,
    add_atom_matrix_options,
    add_coding_options,
    add_job_options,
    make_extent_option,
    make_output_option,
)
from .reporting import print_line, show_progress
from .runtime import connect_to_scheduler, suspend_garbage_collection


@click.command()
@click.option(
    "-d",
    "--dictionary",
    type=EXISTING_PATH,
    required=True,
    help="A file from `learn` or `save`, or a matrix of atoms.",
)
@make_output_option("The HDF5 file to write, such as codes.h5, or with --sharded the directory.")
@click.option("--sharded", is_flag=True, help="Write a directory of shards, which scales to many workers.")
@add_coding_options
@make_extent_option("--stride", "Samples between patches; by default they do not overlap.")
@add_atom_matrix_options
@add_job_options
def encode(
    inputs: tuple[Path, ...], dictionary: Path, output: Path, scheduler: str | None, **options: Any
) -> None:
    """Encode signals, images, volumes, spectral cubes, matrices, or directories of such files."""
    with suspend_garbage_collection():
        from ..jobs.encode import encode_file

    with connect_to_scheduler(scheduler) as executor, show_progress("encoding", "inputs") as progress:
        summary = encode_file(inputs, output, dictionary, executor=executor, progress=progress, **options)
    print_line(f"{output}: {summary}")
