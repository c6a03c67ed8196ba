"""The `screening` command."""

import functools
import math
from pathlib import Path

import click

from ..coding.options import SCREENINGS
from .options import EXISTING_PATH, MAX_ATOMS, MAX_PATCH_VALUES, POSITIVE_FLOAT, POSITIVE_INT, threads_option
from .reporting import print_line

_ATOM_IMAGES = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
_SIGNAL_IMAGES = ("camera.png", "coins.png")


@click.command()
@click.argument("images", nargs=-1, type=EXISTING_PATH)
@click.option(
    "--atoms",
    "n_atoms",
    type=click.IntRange(1, MAX_ATOMS),
    default=16_384,
    help=f"Number of atoms, which are patches of bundled images; at most {MAX_ATOMS:,}.",
)
@click.option("--signals", "n_signals", type=POSITIVE_INT, default=4000, help="Patches of IMAGES to encode.")
@click.option(
    "--patch-size",
    type=click.IntRange(2, math.isqrt(MAX_PATCH_VALUES)),
    default=16,
    help=f"The side of a patch, which has at most {MAX_PATCH_VALUES:,} values.",
)
@click.option("--alpha", type=POSITIVE_FLOAT, default=0.8, help="The l1 penalty, for patches of unit norm.")
@threads_option
def screening(
    images: tuple[Path, ...],
    n_atoms: int,
    n_signals: int,
    patch_size: int,
    alpha: float,
    n_threads: int | None,
) -> None:
    """Compare the screening rules by encoding IMAGES, or bundled images, with a large dictionary."""
    import timeit

    import numpy as np
    import skimage.data

    import sparsedict as sd

    def sample_normalized_patches(paths: list[Path], n_patches: int) -> np.ndarray:
        patches = sd.sample_patches(
            paths, patch_size, n_patches, channels=1, random_state=0, n_threads=n_threads
        )
        return sd.Preprocessing(center=True, normalize=True).apply(patches).signals

    image_directory = Path(skimage.data.data_dir)
    X = sample_normalized_patches(
        list(images) or [image_directory / name for name in _SIGNAL_IMAGES], n_signals
    )
    D = sd.Dictionary(sample_normalized_patches([image_directory / name for name in _ATOM_IMAGES], n_atoms))
    print_line(f"{len(X):,} patches of {patch_size}x{patch_size} on {D.n_atoms:,} atoms, alpha {alpha:g}")
    print_line(f"{'rule':<10}{'time':>10}{'speed-up':>10}{'screened':>10}{'max gap':>11}")
    seconds_by_rule = {}
    for rule in sorted(SCREENINGS, key=lambda name: name != "none"):
        solve_lasso = functools.partial(sd.lasso, X, D, alpha, screening=rule, n_threads=n_threads)
        encoding = solve_lasso()  # This warm-up call fills the cache of `D` for the timed calls.
        assert encoding.n_screened is not None
        assert encoding.gap is not None
        elapsed_seconds = seconds_by_rule[rule] = min(timeit.repeat(solve_lasso, number=1, repeat=3))
        print_line(
            f"{rule:<10}{1e3 * elapsed_seconds:>7.1f} ms{seconds_by_rule['none'] / elapsed_seconds:>9.1f}x"
            f"{encoding.n_screened.mean() / D.n_atoms:>10.2%}{encoding.gap.max():>11.0e}"
        )
