"""The command-line interface.

Each command parses its arguments, calls the library and prints the result. The library is imported inside
each command function, so that `--help` loads neither NumPy nor Numba.
"""

import click

from .. import __version__
from .decode import decode
from .demo import demo
from .encode import encode
from .evaluate import evaluate
from .info import info
from .learn import learn
from .merge import merge
from .plot import plot
from .reporting import format_warnings, translate_errors
from .restore import denoise, inpaint
from .screening import screening


@click.group(
    commands=[demo, learn, encode, evaluate, merge, decode, denoise, inpaint, info, plot, screening],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__)
@click.option("--traceback", is_flag=True, help="Show Python's traceback on an error, for a bug report.")
@click.pass_context
def main(context: click.Context, traceback: bool) -> None:
    """Sparse coding and dictionary learning, fast and certified."""
    if not traceback:
        context.with_resource(translate_errors())
    context.with_resource(format_warnings())
