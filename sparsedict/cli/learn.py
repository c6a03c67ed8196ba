"""The `learn` command."""

import math
from pathlib import Path
from typing import Any

import click

from ..coding.options import SOLVERS
from .options import (
    MAX_ATOMS,
    MAX_FILTER_COUNT,
    MAX_FILTER_SIZE,
    MAX_PATCH_VALUES,
    MAX_STEPS,
    POSITIVE_FLOAT,
    POSITIVE_INT,
    add_job_options,
    make_coding_option,
    make_extent_option,
    make_list_parser,
    make_output_option,
    make_sequence_parser,
)
from .reporting import collect_info_messages, print_line, show_progress
from .runtime import connect_to_scheduler


@click.command()
@make_output_option("The HDF5 file to write, such as dictionary.h5.")
@click.option(
    "--atoms",
    "n_atoms",
    metavar="N[,N]",
    callback=make_list_parser(POSITIVE_INT),
    help="Number of atoms; 256 by default, or 16 to 32 filters. Several values specify the levels of a "
    f"hierarchy. At most {MAX_ATOMS:,} atoms in total, or {MAX_FILTER_COUNT:,} filters.",
)
@click.option("--convolutional", is_flag=True, help="Learn shift-invariant filters instead of patch atoms.")
@make_extent_option(
    "--patch-size",
    "The side of a square patch, or one length per axis. By default 64 for a signal, 8 for an image and "
    f"6,6,6 for a volume; 1 learns a cube's spectra. At most {MAX_PATCH_VALUES:,} values per patch, "
    f"or {MAX_FILTER_SIZE:,} per filter, channels included.",
)
@click.option(
    "--grey", is_flag=True, help="Learn single-channel atoms, which encode each channel separately."
)
@click.option(
    "--alpha",
    metavar="A[,A]",
    callback=make_list_parser(POSITIVE_FLOAT),
    help="The l1 penalty; by default it is derived from the data.",
)
@click.option("--nonzero", "n_nonzero", type=POSITIVE_INT, help="Encode by OMP with this many non-zeros.")
@make_coding_option("groups")
@click.option(
    "--group-weights",
    metavar="W,W...|FILE",
    callback=make_sequence_parser(float, allow_scalar=False),
    help="With --groups, one penalty weight per group.",
)
@click.option("--l1", type=click.FloatRange(min=0), help="With --groups, an additional l1 penalty.")
@make_coding_option("group_size")
@click.option("--positive", "positive_codes", is_flag=True, help="Constrain the codes to be non-negative.")
@click.option("--positive-atoms", is_flag=True, help="Constrain the atoms to be non-negative.")
@click.option("--fit-intercept", is_flag=True, help="Subtract the mean signal, and store it in the model.")
@click.option(
    "--sample-weight",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="An array with one non-negative weight per row of the input matrices.",
)
@click.option(
    "--fixed-atoms",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A dictionary or matrix whose rows become the first atoms and never change. --atoms includes them.",
)
@click.option(
    "--no-robust", is_flag=True, help="Minimize the plain objective, in which outliers have full weight."
)
@click.option(
    "--project",
    metavar="N[,N]",
    callback=make_list_parser(POSITIVE_INT),
    help="Project signals to N dimensions.",
)
@click.option(
    "--projection-kind",
    type=click.Choice(["orthogonal", "range"]),
    help="orthogonal, the default, is random. range projects onto the signals' dominant subspace.",
)
@click.option("--method", type=click.Choice(["online", "batch", "ksvd"]), help="online by default.")
@click.option(
    "--solver", type=click.Choice(SOLVERS), help="saddle learns on a sketch, for high-dimensional signals."
)
@click.option(
    "--samples",
    "n_samples",
    type=POSITIVE_INT,
    help="Learn from a sample of this many signals. By default the rows of matrices are streamed until "
    "learning converges, and about 200,000 patches are sampled unless --epochs is specified.",
)
@click.option(
    "--epochs",
    "n_epochs",
    type=POSITIVE_INT,
    help="Minimum number of passes over all rows, or over the patches at all positions, in bounded memory.",
)
@click.option(
    "--buffer-size", type=POSITIVE_INT, help="Rows in the shuffle buffer; by default those in 128 MiB."
)
@click.option("--batch-size", type=POSITIVE_INT, help="Signals per step; by default it increases over time.")
@click.option(
    "--steps", "max_steps", type=POSITIVE_INT, help=f"Maximum number of steps, up to {MAX_STEPS:,}."
)
@click.option(
    "--tol", type=click.FloatRange(min=0), help="Stop at this relative improvement; 0 runs all steps."
)
@click.option("--seed", "random_state", type=click.IntRange(min=0), default=0, help="The random seed.")
@add_job_options
def learn(
    inputs: tuple[Path, ...], output: Path, grey: bool, no_robust: bool, scheduler: str | None, **options: Any
) -> None:
    """Learn a dictionary from signals, images, volumes, directories of them, or matrices."""
    from ..jobs.learn import learn_file

    specified_options = {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    if no_robust:
        specified_options["robust"] = False
    explained_variance = math.nan

    def record_explained_variance(learner_state: object) -> None:
        nonlocal explained_variance
        explained_variance = getattr(
            learner_state, "explained_variance", math.nan
        )  # Only the state of a dictionary learner has `explained_variance`.

    def format_status() -> str:
        return (
            "" if math.isnan(explained_variance) else f"held-out explained variance {explained_variance:.3f}"
        )

    with (
        connect_to_scheduler(scheduler) as executor,
        show_progress("learning", "steps", format_status) as progress,
        collect_info_messages() as info_messages,
    ):
        model = learn_file(
            inputs,
            output,
            channels=1 if grey else None,
            executor=executor,
            progress=progress,
            callback=record_explained_variance,
            **specified_options,
        )
    for message in info_messages:
        print_line(message)
    print_line(f"{output}: {model}")
