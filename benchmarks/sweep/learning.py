"""A sweep of the median time, over several seeds, to reach the held-out objective of a short SPAMS run."""

import functools

import numpy as np
import spams
from common import compute_residual_norms, format_durations, register_sweep, time_call
from learners import compute_test_objective, measure_time_to_objective

import sparsedict as sd

# (patch_size, channels, n_atoms, n_signals, number of SPAMS batches of 512)
SHAPES = [
    (2, 1, 6, 1_000_000, 300),
    (3, 1, 17, 50_000, 300),
    (5, 3, 111, 300, 100),
    (7, 1, 2000, 50_000, 30),
    (13, 1, 333, 30_000, 50),
    (32, 3, 100, 5000, 20),
    (64, 3, 40, 3000, 10),
]


def _compare_learners(label, X_train, n_atoms, evaluate_atoms, our_options, peer_options):
    runs = []
    # SPAMS has no seed, so rolling the data varies its initialization. Long runs have low variance.
    while len(runs) < 5 and sum(peer_seconds for peer_seconds, _ in runs) < 1:
        X_rolled = np.roll(X_train, 101 * len(runs), axis=0)
        peer_seconds, atoms = time_call(
            lambda X=X_rolled: spams.trainDL(X.T, K=n_atoms, numThreads=1, verbose=False, **peer_options).T
        )
        runs.append((peer_seconds, evaluate_atoms(atoms)))
    peer_seconds, target_objective = np.median(runs, axis=0)
    seconds = np.median(
        [
            measure_time_to_objective(
                target_objective, evaluate_atoms, X_train, n_atoms, random_state=seed, **our_options
            )
            for seed in range(3)
        ]
    )
    return label, *format_durations(seconds, peer_seconds), f"objective {target_objective:.4f}"


def _compute_omp_error(atoms, X, n_nonzero):
    return np.mean(compute_residual_norms(X, atoms, sd.omp(X, atoms, n_nonzero=n_nonzero).codes) ** 2)


@register_sweep("learning")
def sweep_learning(data):
    for patch_size, channels, n_atoms, n_signals, n_batches in SHAPES:
        label = f"{patch_size}×{patch_size}×{channels}, {n_atoms:,} atoms, {n_signals:,} signals"
        X_train, X_test = (
            data.sample_patches("kodak", patch_size, n_patches, channels, seed)
            for seed, n_patches in enumerate((n_signals, 1000))
        )
        # With so few signals the atoms overfit, and the held-out objective is dominated by noise.
        X_test = X_train if n_signals < 10 * n_atoms else X_test
        alpha, n_nonzero, step_options = 0.1, min(patch_size - 1, 8), {"iter": n_batches, "batchsize": 512}
        evaluate_lasso = functools.partial(compute_test_objective, X=X_test, alpha=alpha)
        yield _compare_learners(
            f"learning: {label}",
            X_train,
            n_atoms,
            evaluate_lasso,
            {"alpha": alpha},
            step_options | {"lambda1": alpha},
        )
        yield _compare_learners(
            f"learning in float64: {label}",
            X_train.astype(float),
            n_atoms,
            evaluate_lasso,
            {"alpha": alpha},
            step_options | {"lambda1": alpha},
        )
        yield _compare_learners(
            f"learning for OMP: {label}",
            X_train,
            n_atoms,
            functools.partial(_compute_omp_error, X=X_test, n_nonzero=n_nonzero),
            {"n_nonzero": n_nonzero},
            step_options | {"lambda1": n_nonzero, "mode": 3},
        )
        yield _compare_learners(
            f"batch learning: {label}",
            X_train[:10_000],
            n_atoms,
            evaluate_lasso,
            {"alpha": alpha, "method": "batch"},
            {"lambda1": alpha, "batch": True, "iter": 5},
        )
        yield _compare_learners(
            f"non-negative learning: {label}",
            abs(X_train),
            n_atoms,
            functools.partial(compute_test_objective, X=abs(X_test), alpha=alpha, positive=True),
            {"alpha": alpha, "positive_codes": True, "positive_atoms": True},
            step_options | {"lambda1": alpha, "posAlpha": True, "posD": True},
        )
