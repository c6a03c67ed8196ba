"""Measure the crossovers between solvers on this CPU, and print them beside the planner's thresholds.

Each sweep forces two solvers on planted problems while one parameter varies. The crossover is the first value
at which the second solver is faster. A threshold far from its crossover should be changed.
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from common import make_sparse_signals, time_interleaved

import sparsedict as sd
from sparsedict.solvers import thresholds


class Sweep(NamedTuple):
    threshold: str
    values: tuple
    solvers: tuple[str, str]  # the faster solver below the threshold, and above it
    make_call: Callable  # from a value to a function of `solver`


def make_call(
    n_signals, n_atoms, n_features, *, n_steps=None, alpha=None, is_masked=False, reuses_atoms=False
):
    """Return a call of the lasso, or of OMP if `n_steps` is specified."""
    X, D, planted_alpha = make_sparse_signals(n_features, n_atoms, n_signals, min(6, max(1, n_features // 4)))
    observed = np.random.default_rng(0).random(X.shape) < 0.8 if is_masked else None
    options = {"D": sd.Dictionary(D) if reuses_atoms else D, "observed": observed, "n_threads": 1}
    if n_steps:
        return functools.partial(sd.omp, X, n_nonzero=n_steps, **options)
    return functools.partial(sd.lasso, X, alpha=alpha or planted_alpha, **options)


def make_sketchable_call(n_features, alpha):
    """Return a call of the lasso on atoms with a decaying spectrum."""
    rows = np.random.default_rng(0).standard_normal((8264, n_features), np.float32)
    rows *= np.arange(1, n_features + 1, dtype=np.float32) ** -0.6
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return functools.partial(sd.lasso, rows[:64], sd.Dictionary(rows[64:]), alpha, n_threads=1)


SWEEPS = (
    Sweep(
        "MIN_SIGNALS_SIMD_BATCH",
        (4, 8, 16, 24, 48, 96),
        ("gram", "across_signals"),
        lambda n: make_call(n, 16, 32),
    ),
    Sweep(
        "MAX_ATOMS_SIMD_BATCH",
        (8, 16, 24, 32, 48, 64, 128),
        ("across_signals", "gram"),
        lambda n: make_call(4000, n, 64),
    ),
    Sweep(
        "MAX_FEATURES_SIMD_BATCH",
        (1024, 4096, 16384, 32768),
        ("across_signals", "gram"),
        lambda n: make_call(400, 16, n),
    ),
    Sweep(
        "MAX_FEATURES_MASKED_LASSO_SIMD_BATCH",
        (64, 128, 256, 512, 2048),
        ("across_signals", "direct"),
        lambda n: make_call(1000, 24, n, is_masked=True),
    ),
    Sweep(
        "MAX_ATOMS_LOW_DIM_SIMD_BATCH",
        (32, 48, 64, 96, 128),
        ("across_signals", "gram"),
        lambda n: make_call(4000, n, 8),
    ),
    Sweep(
        "MAX_ATOMS_MASKED_OMP_SIMD_BATCH",
        (32, 64, 96, 128),
        ("across_signals", "batched"),
        lambda n: make_call(2000, n, 32, n_steps=4, is_masked=True),
    ),
    Sweep(
        "MAX_OMP_STEPS_SIMD_BATCH",
        (2, 4, 8, 12),
        ("across_signals", "gram"),
        lambda n: make_call(4000, 32, 64, n_steps=n),
    ),
    Sweep(
        "MAX_ATOM_SOLVE_RATIO_FOR_GRAM",
        (2, 4, 6, 12, 24, 48),
        ("gram", "direct"),
        lambda n: make_call(480 // n, 480, 64),
    ),
    Sweep(
        "MAX_ATOMS_CACHED_GRAM",
        (512, 1024, 2048, 4096, 8192),
        ("gram", "working_sets"),
        lambda n: make_call(2000, n, 128),
    ),
    Sweep(
        "MAX_ATOMS_DIRECT",
        (128, 256, 512, 1024, 2048, 4096),
        ("direct", "working_sets"),
        lambda n: make_call(200, n, 128, is_masked=True),
    ),
    Sweep(
        "MIN_ATOMS_INT8_GRAM",
        (128, 256, 512, 1024, 2048),
        ("gram", "gram_int8"),
        lambda n: make_call(500, n, 384, reuses_atoms=True),
    ),
    Sweep(
        "MIN_FEATURES_INT8_GRAM",
        (64, 128, 256, 512, 1024),
        ("gram", "gram_int8"),
        lambda n: make_call(500, 1024, n, alpha=0.2, reuses_atoms=True),
    ),
    Sweep(
        "MIN_LAM_INT8_GRAM",
        (0.03, 0.05, 0.07, 0.1, 0.2),
        ("gram", "gram_int8"),
        lambda alpha: make_call(500, 1024, 512, alpha=alpha, reuses_atoms=True),
    ),
    Sweep(
        "MIN_ATOMS_INT8_OMP",
        (256, 512, 1024, 2048, 4096),
        ("batched", "batched_int8"),
        lambda n: make_call(96, n, 128, n_steps=6),
    ),
    Sweep(
        "MIN_SIGNALS_INT8_OMP",
        (1, 3, 6, 12, 48),
        ("batched", "batched_int8"),
        lambda n: make_call(n, 9000, 128, n_steps=6),
    ),
    Sweep(
        "MIN_FEATURES_SKETCH_START",
        (512, 1024, 2048, 4096, 6144),
        ("working_sets", "sketch"),
        lambda n: make_sketchable_call(n, 0.05),
    ),
    Sweep(
        "MAX_LAM_SKETCH_START",
        (0.03, 0.05, 0.08, 0.12, 0.2),
        ("sketch", "working_sets"),
        lambda alpha: make_sketchable_call(4096, alpha),
    ),
)


def measure_speed_ratios(sweep):
    """Return, for each of the sweep's values, the first solver's time divided by the second's."""
    ratios = []
    for value in sweep.values:
        call = sweep.make_call(value)
        times, _ = time_interleaved(
            *(functools.partial(call, solver=name) for name in sweep.solvers), time_budget=1
        )
        ratios.append(times[0] / times[1])
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", choices=[sweep.threshold for sweep in SWEEPS], metavar="THRESHOLD"
    )
    names = parser.parse_args().names
    print("| Threshold | Value | Crossover | Solvers | Time ratio, first to second |\n|---|---|---|---|---|")
    for sweep in SWEEPS:
        if names and sweep.threshold not in names:
            continue
        with warnings.catch_warnings(action="ignore"):
            ratios = dict(zip(sweep.values, measure_speed_ratios(sweep), strict=True))
        crossover = next((value for value, ratio in ratios.items() if ratio > 1), f"above {sweep.values[-1]}")
        details = ", ".join(f"{value}: {ratio:.2f}" for value, ratio in ratios.items())
        print(
            f"| {sweep.threshold} | {getattr(thresholds, sweep.threshold)} | {crossover} | "
            f"{', '.join(sweep.solvers)} | {details} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
