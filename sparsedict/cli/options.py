"""Parameter types and options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..coding.options import OPTIONS

EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
POSITIVE_INT = click.IntRange(min=1)
POSITIVE_FLOAT = click.FloatRange(min=0, min_open=True)

# These limits are duplicated for the help text, because the modules that enforce them import NumPy, which
# `--help` must not load. A test asserts that the duplicates are equal.
MAX_ATOMS = 524_288
MAX_FILTER_COUNT = 16_384
MAX_FILTER_SIZE = 1_048_576
MAX_PASSES = 100
MAX_PATCH_VALUES = 65_536
MAX_STEPS = 1_000_000

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
threads_option = click.option(
    "--threads", "n_threads", type=POSITIVE_INT, help="Number of threads; all available cores by default."
)
dataset_option = click.option(
    "--dataset", metavar="NAME", help="The array to read from a file that contains several."
)
axes_option = click.option(
    "--axes",
    metavar="LETTERS",
    help="The input's axes, if its file does not specify them, such as ZYX, YXC or TC: Z, Y, X for "
    "space, T for time, C for channels, N for separate items.",
)


def make_list_parser(item_type: click.ParamType) -> Callable[..., list[Any] | None]:
    """Return an option callback that parses "1,2" as a list of `item_type`."""

    def parse_list(context: click.Context, option: click.Parameter, text: str | None) -> list[Any] | None:
        if text is None:
            return None
        return [
            item_type.convert(item_text, option, context) for item_text in text.removesuffix(",").split(",")
        ]

    return parse_list


def make_extent_option(flag: str, help_text: str) -> Any:
    """Return an option whose value is an int or, if it contains a comma, a tuple with one int per axis."""

    def parse_extent(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        axis_lengths = make_list_parser(POSITIVE_INT)(context, option, text)
        return axis_lengths and (tuple(axis_lengths) if "," in str(text) else axis_lengths[0])

    return click.option(flag, metavar="N[,N...]", callback=parse_extent, help=help_text)


def make_output_option(help_text: str, default: str | None = None) -> Any:
    """Return the --output option, which is required unless it has a `default`."""
    option_kwargs: dict[str, Any] = {"required": True} if default is None else {"default": default}
    return click.option("-o", "--output", type=click.Path(path_type=Path), help=help_text, **option_kwargs)


def make_sequence_parser(item_type: type, *, allow_scalar: bool) -> Callable[..., Any]:
    """Return an option callback that parses "1,2", or the path of a vector, as a list of `item_type`.

    With `allow_scalar`, a single number without a comma is returned as a scalar.
    """
    parse_list = make_list_parser(click.types.convert_type(item_type))

    def parse_sequence(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        if re.fullmatch(r"[-+\d.,eE\s]*", text):
            numbers = parse_list(context, option, text)
            return numbers[0] if numbers and allow_scalar and "," not in text else numbers
        from ..io.vectors import read_vector

        return read_vector(EXISTING_FILE.convert(text, option, context), item_type)

    return parse_sequence


def make_coding_option(name: str) -> Any:
    """Return the flag of the coding option `name`."""
    option = next(option for option in OPTIONS if option.name == name)
    option_kwargs: dict[str, Any] = {"help": option.help}
    if isinstance(option.type, tuple):
        option_kwargs["type"] = click.Choice(option.type)
    elif option.is_sequence or name == "group_size":
        option_kwargs |= {
            "metavar": "N,N...|FILE" if option.is_sequence else "N[,N...]|FILE",
            "callback": make_sequence_parser(option.type, allow_scalar=not option.is_sequence),
            "help": f"{option.help} FILE is .npy, .mat, or text with one number per line.",
        }
    elif option.type is bool:
        option_kwargs |= {"is_flag": True, "default": option.default}
    else:
        option_kwargs["type"] = option.type
    return click.option(option.flag, name, **option_kwargs)


def add_coding_options(command: Any) -> Any:
    """Add a flag to `command` for each coding option."""
    for option in reversed(OPTIONS):
        command = make_coding_option(option.name)(command)
    return command


def add_job_options(command: Any) -> Any:
    """Add the input and execution options of `learn` and `encode` to `command`."""
    for option in (
        click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
        threads_option,
        click.option("--restart", is_flag=True, help="Discard an interrupted run instead of resuming it."),
        overwrite_option,
    ):
        command = option(command)
    return add_input_options(command)


def add_atom_matrix_options(command: Any) -> Any:
    """Add the options that describe a dictionary that is a plain matrix of atoms to `command`."""
    for option in (
        click.option(
            "--dictionary-dataset",
            metavar="NAME",
            help="The matrix of atoms, if its file contains several arrays.",
        ),
        make_extent_option("--patch-size", "The patch size of a matrix of atoms, if it is ambiguous."),
    ):
        command = option(command)
    return command


def add_input_options(command: Any) -> Any:
    """Add the INPUT argument, and the options that select its signals, to `command`."""
    for option in (
        click.option(
            "--layout",
            type=click.Choice(["rows", "columns", "tokens"]),
            help="Whether the signals of an array are its rows, its columns, or the tokens of a "
            "(batch, token, feature) array.",
        ),
        dataset_option,
        axes_option,
        click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=EXISTING_PATH),
    ):
        command = option(command)
    return command
