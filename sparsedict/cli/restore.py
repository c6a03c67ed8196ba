"""The `denoise` and `inpaint` commands."""

from pathlib import Path
from typing import Any

import click

from .options import (
    EXISTING_FILE,
    EXISTING_PATH,
    MAX_PASSES,
    MAX_PATCH_VALUES,
    axes_option,
    dataset_option,
    make_list_parser,
    make_output_option,
    overwrite_option,
    threads_option,
)
from .reporting import print_line, show_progress


def _add_file_options(command: Any) -> Any:
    for option in (
        threads_option,
        overwrite_option,
        dataset_option,
        axes_option,
        make_output_option("The file to write, or the directory if INPUT is a directory."),
        click.argument("source", metavar="INPUT", type=EXISTING_PATH),
    ):
        command = option(command)
    return command


@click.command()
@click.option(
    "--sigma",
    metavar="S[,S...]",
    callback=make_list_parser(click.FloatRange(min=0)),
    help="Standard deviation of white noise in the file's units, for all channels or per channel; "
    "estimated by default.",
)
@click.option(
    "--passes",
    type=click.IntRange(0, MAX_PASSES),
    help=f"Passes over groups of similar patches, at most {MAX_PASSES}; 0 runs only the dictionary stage.",
)
@click.option(
    "-d",
    "--dictionary",
    type=EXISTING_FILE,
    help=f"Use these atoms, of at most {MAX_PATCH_VALUES:,} values, instead of learning from each input.",
)
@_add_file_options
def denoise(
    source: Path,
    output: Path,
    sigma: list[float] | None,
    passes: int | None,
    dictionary: Path | None,
    n_threads: int | None,
    **options: Any,
) -> None:
    """Remove noise from a signal, image or volume, or from each file in a directory.

    Prints the estimated noise level of each file, and whether the file was left unchanged.
    """
    from ..jobs.restore import restore_files
    from ..jobs.restorers import Denoiser

    denoiser = Denoiser(sigma, passes, dictionary, n_threads)
    try:
        with show_progress("denoising", "files") as progress:
            n_files = restore_files(source, output, denoiser, progress=progress, **options)
    finally:
        for file_name, report in denoiser.reports.items():
            print_line(f"{file_name}: {report.format_summary()}")
    print_line(f"{output}: {n_files:,} file(s) written")


@click.command()
@click.option(
    "--mask",
    type=EXISTING_FILE,
    required=True,
    help="An image, volume or array that is white, or non-zero, where values are missing.",
)
@_add_file_options
def inpaint(source: Path, mask: Path, output: Path, n_threads: int | None, **options: Any) -> None:
    """Fill in missing samples, scratches or overlaid text."""
    from ..jobs.restore import restore_files
    from ..jobs.restorers import Inpainter

    with show_progress("inpainting", "files") as progress:
        n_files = restore_files(source, output, Inpainter(mask, n_threads), progress=progress, **options)
    print_line(f"{output}: {n_files:,} file(s) inpainted")
