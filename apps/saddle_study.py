"""Plot the recovery error of a sketched classifier, and the time and accuracy of sketched sparse codes."""

import argparse
import timeit
from functools import partial

import numpy as np
import skimage.data
from matplotlib.figure import Figure

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=2000, help="n_samples, n_features and half of n_atoms")
parser.add_argument("--patch-size", type=int, default=32)
parser.add_argument("-o", "--output", default="saddle_study.png")
arguments = parser.parse_args()

rng, n = np.random.default_rng(0), arguments.size
figure = Figure(figsize=(13, 4), layout="constrained")
primal_axes, dual_axes, code_axes = figure.subplots(1, 3)

# The first 20 features contain half of each row's energy, and all of the class information.
y, X = rng.choice([-1, 1], n), rng.standard_normal((n, n)) * np.sqrt(20 / (n - 20))
X[:, :20] = rng.standard_normal((n, 20))
X[:, :20] += (y * (1 + rng.exponential(1.5, n)) / np.sqrt(20) - X[:, :20].mean(axis=1))[:, None]
X /= np.linalg.norm(X, axis=1, keepdims=True)
alpha = 0.002 * abs(2 * y @ X).max()
g, h, A = sd.saddle.ElasticNet(alpha, alpha / 10), sd.saddle.SquaredHingeConjugate(), X.T * y
exact_solution, sketch_sizes = sd.saddle.solve(g, h, A, tol=1e-4), [n // 24, n // 12, n // 6, n // 3]
for side, label in (("samples", "problem (4), ARRᵀ"), ("features", "problem (5), RRᵀA")):
    solutions = [
        sd.saddle.solve(g, h, A, sketch_size=m, side=side, tol=1e-3, random_state=0) for m in sketch_sizes
    ]
    for axes, name in ((primal_axes, "primal"), (dual_axes, "dual")):
        reference = getattr(exact_solution, name)
        errors = [
            np.linalg.norm(getattr(solution, name) - reference) / np.linalg.norm(reference)
            for solution in solutions
        ]
        print(f"{label}, {name} error at m = {sketch_sizes}:", np.round(errors, 2))
        axes.loglog(sketch_sizes, errors, "o-", label=label)
        axes.set(title=f"Recovery of the {name} solution", xlabel="sketch size m", ylabel="relative error")
for axes in (primal_axes, dual_axes):
    axes.set_xticks([], minor=True)
    axes.set_xticks(sketch_sizes, map(str, sketch_sizes))
primal_axes.legend()


def sample_unit_patches(image, n_patches):
    patches = sd.extract_patches(np.atleast_3d(image).mean(axis=2, dtype=np.float32), arguments.patch_size, 3)
    return (
        sd.Preprocessing(center=True, normalize=True)
        .apply(patches[rng.choice(len(patches), n_patches)])
        .signals
    )


def measure_coder(encode):
    result, seconds = (
        encode(n_threads=1),
        min(timeit.repeat(partial(encode, n_threads=1), number=1, repeat=2)),
    )
    return result.residual_norm**2 / 2 + 0.05 * abs(result.codes).sum(axis=1), seconds


signals, D = (
    sample_unit_patches(skimage.data.camera(), 128),
    sd.Dictionary(sample_unit_patches(skimage.data.astronaut(), 2 * n)),
)
exact_objectives, exact_seconds = measure_coder(partial(sd.lasso, signals, D, 0.05))
sketches = [
    sd.sketch_dictionary(D, D.n_features // reduction_factor, random_state=0)
    for reduction_factor in (16, 8, 4)
]
for refine in ("none", "refit", "certify"):
    runs = [
        measure_coder(partial(sd.sketched_lasso, signals, sketch, 0.05, refine=refine)) for sketch in sketches
    ]
    relative_times, excess_percent = (
        [seconds / exact_seconds for _, seconds in runs],
        [100 * np.median(objectives / exact_objectives - 1) for objectives, _ in runs],
    )
    print(
        f"codes, {refine}: relative time {np.round(relative_times, 2)}, excess {np.round(excess_percent, 3)}%"
    )
    code_axes.plot(relative_times, excess_percent, "o-", label=f'refine="{refine}"')
code_axes.axvline(1, color="grey", linestyle=":")
code_axes.set(
    title="Codes, at three sketch sizes", xlabel="time / exact lasso's", ylabel="objective excess, %"
)
code_axes.legend()
figure.savefig(arguments.output, dpi=85)
