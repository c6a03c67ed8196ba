"""The `evaluate` command."""

from pathlib import Path
from typing import Any

import click

from .options import (
    EXISTING_PATH,
    add_atom_matrix_options,
    add_coding_options,
    add_input_options,
    overwrite_option,
    threads_option,
)
from .reporting import print_line, show_progress


@click.command()
@click.argument("dictionary", type=EXISTING_PATH)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Also plot the atom frequencies and the non-zeros to this figure, such as evaluation.png.",
)
@add_coding_options
@add_atom_matrix_options
@add_input_options
@overwrite_option
@threads_option
def evaluate(
    dictionary: Path, inputs: tuple[Path, ...], output: Path | None, overwrite: bool, **options: Any
) -> None:
    """Print the explained variance, sparsity and atom usage of a dictionary on INPUT."""
    import numpy as np

    from .._files import check_output
    from ..jobs.evaluate import evaluate_dictionary
    from ..jobs.inputs import find_inputs

    if output:
        from ..plots import plot_evaluation, save_figure
        from ..plots.saving import check_figure_extension

        check_figure_extension(output)
        input_files = find_inputs(inputs, options["dataset"], allow_complex=True).files
        check_output(output, [dictionary, *input_files], overwrite=overwrite)
    elif overwrite:
        raise click.UsageError("--overwrite applies to the figure; specify --output")
    with show_progress("evaluating", "inputs") as progress:
        evaluation = evaluate_dictionary(dictionary, inputs, progress=progress, **options)
    frequencies = evaluation.atom_frequencies
    print_line(f"signals:               {evaluation.n_signals:,}")
    print_line(f"explained variance:    {evaluation.explained_variance:.4f}")
    print_line(f"non-zeros per signal:  {evaluation.mean_nonzero:.1f}")
    print_line(f"atom frequency:        median {np.median(frequencies):.3g}, maximum {frequencies.max():.3g}")
    print_line(f"dead atoms:            {evaluation.n_dead_atoms:,} of {len(frequencies):,}")
    if output:
        save_figure(plot_evaluation(evaluation), output, overwrite=overwrite)
        print_line(f"written:               {output}")
