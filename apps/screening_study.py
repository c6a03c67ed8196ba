"""Plot, for each screening rule, the fraction of screened atoms and the solve time against λ/λmax."""

import argparse
import timeit
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import skimage.data
from matplotlib.figure import Figure

import sparsedict as sd

RULES = ("none", "st1", "st2", "st3", "dome", "edpp", "gap_safe", "auto")
ALPHA_RATIOS = (0.05, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("matrices", nargs="*", help="HDF5 files (default: patches of a sample image)")
parser.add_argument("--dataset", default="X")
parser.add_argument("--signals", type=int, default=256, help="rows to encode; remaining rows are atoms")
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("-o", "--output", default="screening_study.png")
arguments = parser.parse_args()


def load_matrix(path):
    if path is None:
        return sd.Preprocessing(center=True).apply(sd.extract_patches(skimage.data.camera(), 16, 6)).signals
    with h5py.File(path) as file:
        return file[arguments.dataset][:].reshape(len(file[arguments.dataset]), -1)


paths = arguments.matrices or [None]
figure = Figure(figsize=(4.5 * len(paths) + 1, 7), layout="constrained")
for path, (rejection_axes, time_axes) in zip(
    paths, figure.subplots(2, len(paths), squeeze=False).T, strict=True
):
    rows = np.random.default_rng(0).permutation(load_matrix(path)).astype(np.float32)
    rows = sd.Preprocessing(normalize=True).apply(rows[rows.any(axis=1)]).signals
    X, D = rows[: arguments.signals], sd.Dictionary(rows[arguments.signals :])
    X = X / abs(X @ D.atoms.T).max(axis=1, keepdims=True)  # Makes λmax 1 for every signal.
    title = f"{Path(path).stem if path else '16×16 patches'}, {D.n_atoms:,} atoms"
    print(f"{title}: percent screened, and microseconds per signal, at λ/λmax = {ALPHA_RATIOS}")
    for rule in RULES:
        calls = [partial(sd.lasso, X, D, ratio, screening=rule, n_threads=1) for ratio in ALPHA_RATIOS]
        screened_percent = [100 * call().n_screened.mean() / D.n_atoms for call in calls]
        if rule not in ("none", "auto", "gap_safe"):
            # The solver retains undecided atoms, whereas `screen` evaluates a static rule exactly.
            screened_percent = [100 * np.mean(~sd.screen(X, D, ratio, rule)) for ratio in ALPHA_RATIOS]
        microseconds = [
            1e6 * min(timeit.repeat(call, number=1, repeat=arguments.repeats)) / len(X) for call in calls
        ]
        print(
            f"{rule:>9}",
            *(f"{value:4.0f}" for value in screened_percent),
            " |",
            *(f"{value:6.1f}" for value in microseconds),
        )
        style = {"none": "k--", "auto": "k-"}.get(rule, ".-")
        rejection_axes.plot(ALPHA_RATIOS, screened_percent, style, label=rule)
        time_axes.semilogy(ALPHA_RATIOS, microseconds, style)
    rejection_axes.set(title=title, ylabel="atoms discarded, %")
    time_axes.set(xlabel="λ/λmax", ylabel="µs per signal")
figure.legend(*rejection_axes.get_legend_handles_labels(), loc="outside right upper")
figure.savefig(arguments.output, dpi=80)
