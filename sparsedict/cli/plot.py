"""The `plot` command."""

from pathlib import Path

import click

from .options import (
    EXISTING_PATH,
    POSITIVE_INT,
    dataset_option,
    make_list_parser,
    make_output_option,
    overwrite_option,
)
from .reporting import print_line


@click.command()
@click.argument("path", metavar="FILE", type=EXISTING_PATH)
@make_output_option("The figure to write, such as atoms.png or atoms.pdf.")
@click.option(
    "--input",
    "source",
    type=EXISTING_PATH,
    help="Plot this encoded input next to its reconstruction. With --atom, the encoded file or directory.",
)
@click.option(
    "--atom",
    "atom_indices",
    metavar="N[,N...]",
    callback=make_list_parser(click.IntRange(min=0)),
    help="Plot the atoms with these indices, from 0, next to the patches with the largest coefficients.",
)
@click.option("--top", "n_patches", type=POSITIVE_INT, help="Patches per --atom; 10 by default.")
@dataset_option
@overwrite_option
def plot(
    path: Path,
    output: Path,
    source: Path | None,
    atom_indices: list[int] | None,
    n_patches: int | None,
    dataset: str | None,
    overwrite: bool,
) -> None:
    """Plot a dictionary's atoms and learning curve, a hierarchy's tree, or statistics of codes."""
    from .._files import check_output
    from ..jobs.inputs import find_inputs
    from ..plots import plot_file, plot_input, plot_top_signals, save_figure
    from ..plots.saving import check_figure_extension
    from ..storage.codes import list_stored_files

    if dataset is not None and source is None:
        raise click.UsageError(f"--dataset {dataset!r} selects an array in --input; specify --input")
    if atom_indices is None and (n_patches is not None or (source and source.is_dir())):
        raise click.UsageError("--top and a directory as --input both require --atom; specify --atom")
    check_figure_extension(output)
    source_paths = find_inputs(source, dataset, allow_complex=True).files if source else []
    check_output(output, [*list_stored_files(path), *source_paths], overwrite=overwrite)
    if atom_indices is not None:
        figure = plot_top_signals(path, atom_indices, n_patches or 10, source=source, dataset=dataset)
    else:
        figure = plot_input(path, source, dataset) if source else plot_file(path)
    save_figure(figure, output, overwrite=overwrite)
    print_line(f"{output}: written")
