"""Sweeps of outliers, offsets, noise and background, which show whether default learning degrades gradually.

The benchmark "filter_robustness" in convolution.py has the sweeps for filters, including the channel count.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from common import register_benchmark, register_sweep, time_interleaved

import sparsedict as sd


class PlantedProblem(NamedTuple):
    n_signals: int
    n_atoms: int
    n_features: int
    n_nonzero: int
    seed: int


STANDARD_PROBLEM = PlantedProblem(6000, 96, 64, 3, seed=0)
HELD_OUT_PROBLEMS = (PlantedProblem(2500, 10, 40, 2, seed=71), PlantedProblem(4000, 56, 44, 4, seed=72))
"""No constant of the learners was chosen on these shapes or seeds."""
MIN_COSINE = 0.95
"""A planted atom is recovered if a learned atom has at least this cosine with it."""
OFFSET_NORMS = (0, 0.2, 0.4, 0.6, 1, 1.5, 2, 4, 100)
SWEPT_PARAMETERS = {
    "outlier fraction": ("outlier_fraction", (0.001, 0.01, 0.05, 0.1, 0.2, 0.4), {"outlier_scale": 50}, 1),
    "outlier scale": ("outlier_scale", (1, 1.5, 2, 3, 5, 10, 200, 1e6), {"outlier_fraction": 0.05}, 1),
    "outlier scale, 20% outliers": ("outlier_scale", (1.5, 2, 3, 5), {"outlier_fraction": 0.2}, 1),
    "offset norm": ("offset_norm", OFFSET_NORMS, {}, 1),
    "offset norm, no spare atom": ("offset_norm", OFFSET_NORMS, {}, 0),
    "noise level": ("noise_std", (0, 0.03, 0.1, 0.15, 0.2), {}, 1),
    "white background": ("background_fraction", (0.1, 0.5, 0.9, 0.98), {}, 1),
    "correlated background": ("background_fraction", (0.5, 0.9, 0.98), {"background_norm": 0.1}, 4),
}
"""For each sweep: a parameter of `make_signals`, its values, other arguments, and the spare atom count."""
PARTIAL_FIT_BATCH_SIZE = 256


def make_signals(
    problem,
    positive_codes=False,
    outlier_fraction=0.0,
    outlier_scale=1.0,
    offset_norm=0.0,
    noise_std=0.01,
    background_fraction=0.0,
    background_norm=0.0,
):
    """Return `(X, atoms)` with planted atoms. `outlier_scale` is relative to the norm of a planted signal.

    The background signals are random walks over the features, with an RMS norm of about `background_norm`.
    """
    n_signals, n_atoms, n_features, n_nonzero, seed = problem
    rng, normalization = np.random.default_rng(seed), sd.Preprocessing(normalize=True)
    directions = normalization.apply(rng.standard_normal((n_atoms + 1, n_features))).signals
    atoms, offset_direction = directions[:-1], directions[-1]
    support = rng.random((n_signals, n_atoms)).argsort(axis=1) < n_nonzero
    codes = support * rng.uniform(0.5, 1.5, support.shape) * rng.choice([-1, 1], support.shape)
    X = (abs(codes) if positive_codes else codes) @ atoms
    n_outliers = round(outlier_fraction * n_signals)
    X[:n_outliers] = outlier_scale * X.std() * rng.standard_normal((n_outliers, n_features))
    n_background_signals = round(n_signals * background_fraction / (1 - background_fraction))
    random_walks = rng.standard_normal((n_background_signals, n_features)).cumsum(axis=1)
    X = np.vstack([X, random_walks * background_norm * np.sqrt(2) / n_features])
    X += offset_norm * offset_direction + noise_std * rng.standard_normal(X.shape)
    return X.astype(np.float32), atoms


def measure_recovery(problem, signal_options, n_spare_atoms, learning_options):
    """Return the fraction of the planted atoms of `problem` that `learn_dictionary` recovers."""
    X, atoms = make_signals(problem, learning_options.get("positive_codes", False), **signal_options)
    D = sd.learn_dictionary(X, len(atoms) + n_spare_atoms, random_state=0, n_threads=1, **learning_options)
    return (abs(atoms @ D.atoms.T).max(axis=1) > MIN_COSINE).mean()


def run_sweeps(problem):
    """Yield one table row per sweep and choice of sparsity, for the planted `problem`."""
    sparsity_options = {
        "default": {},
        "`alpha`": {"alpha": 0.3},
        "`n_nonzero`": {"n_nonzero": problem.n_nonzero},
        "`positive_codes`": {"positive_codes": True},
    }
    for sweep_name, (parameter, swept_values, other_arguments, n_spare_atoms) in SWEPT_PARAMETERS.items():
        for label, options in sparsity_options.items():
            recovery_rates = {
                value: measure_recovery(
                    problem, {parameter: value, **other_arguments}, n_spare_atoms, options
                )
                for value in swept_values
            }
            yield (
                f"{problem.n_atoms} planted atoms, {sweep_name}, {label}",
                f"{min(recovery_rates.values()):.0%} recovered at worst",
                "",
                "",
                ", ".join(f"{value:g}: {rate:.0%}" for value, rate in recovery_rates.items()),
            )


@register_benchmark("robustness")
def benchmark_robustness(data):
    yield from run_sweeps(STANDARD_PROBLEM)


@register_sweep("held_out_robustness")
def sweep_robustness(data):
    for problem in HELD_OUT_PROBLEMS:
        yield from run_sweeps(problem)


@register_benchmark("robustness_overhead")
def benchmark_robustness_overhead(data):
    X = make_signals(STANDARD_PROBLEM._replace(n_signals=100_000))[0]

    def run_one_step(robust):
        sd.learn_dictionary(X, 256, alpha=0.3, max_steps=1, robust=robust, random_state=0, n_threads=1)

    def run_partial_fit(robust):
        model = sd.DictionaryLearning(256, alpha=0.3, robust=robust, random_state=0, n_threads=1)
        for start in range(0, len(X), PARTIAL_FIT_BATCH_SIZE):
            model.partial_fit(X[start : start + PARTIAL_FIT_BATCH_SIZE])

    for label, run in (("Setup and one step", run_one_step), ("One pass of `partial_fit`", run_partial_fit)):
        (robust_time, unweighted_time), _ = time_interleaved(partial(run, True), partial(run, False))
        yield (
            f"{label}, {len(X):,} signals",
            f"{1000 * robust_time:.1f} ms",
            f"{1000 * unweighted_time:.1f} ms with `robust=False`",
            f"{unweighted_time / robust_time:.2f}×",
            "",
        )
