"""The `decode` command."""

from pathlib import Path

import click

from .options import EXISTING_PATH, make_output_option, overwrite_option
from .reporting import print_line, show_progress


@click.command()
@click.argument("codes", type=EXISTING_PATH)
@make_output_option("A directory, or a file if one file was encoded. For matrices, .npy, .mat or HDF5.")
@click.option("--maps", is_flag=True, help="For a spectral cube: write one abundance map per atom.")
@overwrite_option
def decode(codes: Path, output: Path, maps: bool, overwrite: bool) -> None:
    """Reconstruct signals, images or volumes from their codes."""
    from ..jobs.decode import decode_file

    with show_progress("decoding", "signals") as progress:
        output_paths = decode_file(codes, output, maps=maps, overwrite=overwrite, progress=progress)
    print_line(f"{output}: {len(output_paths):,} file(s) written")
