"""Benchmarks of dictionary learning and sparse linear classifiers."""

import cProfile
import functools
import pstats
from pathlib import Path

import numpy as np
import scipy.sparse
import spams
from common import (
    compute_objective,
    compute_residual_norms,
    format_durations,
    format_rates,
    register_benchmark,
    time_call,
    time_interleaved,
)
from skglm import SparseLogisticRegression
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import sparsedict as sd


def compute_test_objective(atoms, X, alpha, positive=False):
    return compute_objective(X, atoms, sd.lasso(X, atoms, alpha, positive=positive).codes, alpha).mean()


def measure_time_to_objective(
    target_objective, evaluate_atoms, X_train, n_atoms, check_interval=1, **options
):
    """Return the learning time until `evaluate_atoms(atoms) <= target_objective`, or inf if not reached."""

    def run_learning(**extra_options):
        return sd.learn_dictionary(X_train, n_atoms, n_threads=1, tol=0, **options, **extra_options)

    pilot_model = run_learning(
        callback=lambda state: bool(
            state.step % check_interval == 0 and evaluate_atoms(state.atoms) <= target_objective
        )
    )
    # Stop through the callback: `max_steps` would shorten the warm-up schedule and change the iterates.
    seconds, D = time_call(
        lambda: run_learning(callback=lambda state: state.step == len(pilot_model.history["objective"]))
    )
    return seconds if evaluate_atoms(D.atoms) <= target_objective * 1.0001 else np.inf


@register_benchmark("learning")
def benchmark_learning(data):
    X_train, X_test = data.sample_patches("kodak", 8, 100_000), data.sample_patches("set12", 8, 10_000)
    peer_seconds, atoms = time_call(
        lambda: (
            spams.trainDL(
                X_train.T, K=256, lambda1=0.15, iter=1600, batchsize=512, numThreads=1, verbose=False
            ).T
        )
    )
    evaluate_atoms = functools.partial(compute_test_objective, X=X_test, alpha=0.15)
    target_objective = evaluate_atoms(atoms)
    seconds = np.median(
        [
            measure_time_to_objective(
                target_objective, evaluate_atoms, X_train, 256, 5, alpha=0.15, random_state=seed
            )
            for seed in range(3)
        ]
    )
    yield (
        "Learning 256 atoms, to SPAMS's held-out objective",
        *format_durations(seconds, peer_seconds),
        f"objective {target_objective:.4f}; median of 3 seeds",
    )


def sum_coding_time(profile):
    """Return the cumulative time in `profile` of calls from the learning package to the coding packages."""
    return sum(
        cumulative_time
        for (callee_path, *_), (*_, callers) in pstats.Stats(profile).stats.items()
        for (caller_path, *_), (*_, cumulative_time) in callers.items()
        if Path(caller_path).parent.name == "learning"
        and Path(callee_path).parent.name in ("coding", "solvers")
    )


@register_benchmark("large_learning")
def benchmark_large_dictionary_learning(data):
    X_train, profile = data.sample_patches("kodak", 16, 100_000), cProfile.Profile()
    seconds, _ = time_call(
        lambda: profile.runcall(
            sd.learn_dictionary, X_train, 8192, alpha=0.15, max_steps=12, random_state=0, n_threads=1
        )
    )
    coding_seconds = sum_coding_time(profile)
    yield (
        "Learning 8,192 atoms of 16×16, 12 steps",
        f"{seconds:.1f} s",
        "",
        "",
        f"{coding_seconds / seconds:.0%} of it is coding",
    )


@register_benchmark("sketched_learning")
def benchmark_sketched_learning(data, shapes=((64, 1, 1024), (32, 3, 1024), (16, 1, 256)), n_signals=20_000):
    for patch_size, channels, n_atoms in shapes:
        X_train, X_test = (
            data.sample_patches("kodak", patch_size, n_patches, channels, seed)
            for n_patches, seed in ((n_signals, 0), (300, 1))
        )
        run_learning = functools.partial(
            sd.learn_dictionary, X_train, n_atoms, alpha=0.05, tol=0, random_state=0, n_threads=1
        )
        target_objective = compute_test_objective(run_learning(max_steps=20).atoms, X_test, 0.05)
        for n_steps in (12, 16, 20, 24, 32):
            relative_excess = (
                compute_test_objective(run_learning(max_steps=n_steps, solver="saddle").atoms, X_test, 0.05)
                / target_objective
                - 1
            )
            if relative_excess <= 0:
                break
        times, _ = time_interleaved(
            functools.partial(run_learning, max_steps=n_steps, solver="saddle"),
            functools.partial(run_learning, max_steps=20),
        )
        yield (
            f'Learning {n_atoms:,} atoms of {patch_size}×{patch_size}×{channels}, `solver="saddle"`',
            *format_durations(*times, '20 `"exact"` steps'),
            f"held-out objective {relative_excess:+.2%} after {n_steps} steps",
        )


def make_planted_signals(n_signals, n_atoms, n_features, n_nonzero):
    """Return `(X, atoms)`, where each signal is a noisy sum of `n_nonzero` random unit-norm atoms."""
    rng, nnz = np.random.default_rng(0), n_signals * n_nonzero
    atoms = sd.Preprocessing(normalize=True).apply(rng.standard_normal((n_atoms, n_features), "f")).signals
    entries = rng.uniform(0.5, 1.5, nnz).astype("f"), rng.integers(n_atoms, size=nnz)
    codes = scipy.sparse.csr_array((*entries, np.arange(n_signals + 1) * n_nonzero), (n_signals, n_atoms))
    return codes @ atoms + 0.0135 * rng.standard_normal((n_signals, n_features), "f"), atoms


@register_benchmark("planted_atoms")
def benchmark_atom_recovery(data, shape=(50_000, 4096, 384, 20)):
    def measure_recovery(label, X, atoms, **options):
        seconds, D = time_call(
            lambda: sd.learn_dictionary(X, len(atoms), random_state=0, n_threads=1, **options)
        )
        recovered_fraction = (abs(atoms @ D.atoms.T).max(axis=1) > 0.9).mean()
        return (
            f"Planted atoms, {atoms.shape[1]} × {len(atoms):,}, {label}",
            f"{seconds:.1f} s",
            "",
            "",
            f"{recovered_fraction:.1%} recovered",
        )

    X, atoms = make_planted_signals(*shape)
    yield measure_recovery("alpha 0.5", X, atoms, alpha=0.5)
    yield measure_recovery(f"`n_nonzero={shape[3]}`", X, atoms, n_nonzero=shape[3])
    yield measure_recovery("default options", X, atoms)
    X, atoms = make_planted_signals(10_000, 96, 48, 3)
    yield measure_recovery("40% missing", X, atoms, observed=np.random.default_rng(1).random(X.shape) > 0.4)


@register_benchmark("range_hierarchy")
def benchmark_range_finder_hierarchy(data, n_leaves=32_768, n_signals=100_000):
    X_train, X = data.sample_patches("kodak", 16, n_signals), data.sample_patches("set12", 16, 4000)
    flat_dictionary = sd.Dictionary(X_train[:n_leaves], alpha=0.15)
    for n_parents, n_dims in ((512, (32, 48)), (1024, (32, 96)), (256, (32, 64))):
        tree = sd.learn_hierarchy(
            X_train,
            (n_parents, n_leaves),
            n_dims,
            (0.3, 0.15),
            0,
            max_steps=6,
            projection_kind="range",
            cumulative=True,
        )
        times, (tree_encoding, flat_encoding) = time_interleaved(
            *(functools.partial(model.encode, X, 1) for model in (tree, flat_dictionary))
        )
        residuals = (
            compute_residual_norms(X, tree.pixel_atoms, tree_encoding.codes).mean(),
            compute_residual_norms(X, flat_dictionary.atoms, flat_encoding.codes).mean(),
        )
        yield (
            f"Hierarchy on {sum(n_dims)} leading directions, 16×16, {n_parents} parents, {n_leaves:,} leaves",
            *format_rates(len(X), *times, "flat `lasso`"),
            "residual in pixels {:.3f} against {:.3f}".format(*residuals),
        )


def compare_classifier(label, X, y, loss, relative_alpha):
    alpha = relative_alpha * abs(X.T @ y).max() * (0.5 if loss == "logistic" else 2)

    def compute_classifier_objective(model):
        w = model.coef_.ravel()
        margins = y * (X @ w)
        return (
            np.logaddexp(0, -margins) if loss == "logistic" else np.maximum(1 - margins, 0) ** 2
        ).sum() + alpha * abs(w).sum()

    def make_peer_models(tol):
        shared_options = {"fit_intercept": False, "tol": tol}
        if loss != "logistic":
            return {
                "liblinear": LinearSVC(
                    penalty="l1", C=1 / alpha, max_iter=10**5, random_state=0, **shared_options
                )
            }
        return {
            "liblinear": LogisticRegression(
                l1_ratio=1, solver="liblinear", C=1 / alpha, random_state=0, **shared_options
            ),
            "skglm": SparseLogisticRegression(alpha=alpha / len(y), **shared_options),
        }

    classifier = sd.SparseLinearClassifier(loss, alpha, fit_intercept=False, n_threads=1).fit(X, y)
    results = []
    for name in make_peer_models(1):
        # Each peer uses the largest tolerance at which its objective is within 1e-6 of sparsedict's.
        for tol in 10.0 ** -np.arange(2, 10):
            if compute_classifier_objective(
                peer := make_peer_models(tol)[name].fit(X, y)
            ) <= compute_classifier_objective(classifier) * (1 + 1e-6):
                break
        (seconds, peer_seconds), _ = time_interleaved(
            lambda: classifier.fit(X, y), lambda peer=peer: peer.fit(X, y), repeats=9, time_budget=1
        )
        results.append(
            (
                peer_seconds,
                seconds,
                name,
                compute_classifier_objective(classifier) / compute_classifier_objective(peer) - 1,
            )
        )
    peer_seconds, seconds, name, relative_excess = min(results)
    return (
        f"ℓ1 {loss.replace('_', ' ')}, {label}",
        *format_durations(seconds, peer_seconds, name),
        f"objective {relative_excess:+.0e} of the peer's",
    )


@register_benchmark("classifiers")
def benchmark_classifiers(data):
    rng, (word_counts, topics) = np.random.default_rng(0), data.load_labeled_dataset("basehock")
    X_dense = rng.standard_normal((3000, 3000))
    X_sparse = scipy.sparse.random(
        20_000, 50_000, 0.002, "csr", random_state=rng, data_rvs=rng.standard_normal
    )
    problems = {
        "BASEHOCK, sparse": (
            scipy.sparse.csr_matrix(word_counts.astype(float)),
            np.where(topics == 1, 1.0, -1),
            0.01,
        ),
        "BASEHOCK, dense": (word_counts.astype(float), np.where(topics == 1, 1.0, -1), 0.01),
        "20,000 × 50,000, sparse": (
            X_sparse,
            np.sign(X_sparse[:, :1000] @ np.ones(1000) + 0.1 * rng.standard_normal(20_000)),
            0.3,
        ),
        "3,000 × 3,000, dense": (
            X_dense,
            np.sign(X_dense[:, :20].sum(axis=1) + rng.standard_normal(3000)),
            0.1,
        ),
    }
    for label, (X, y, relative_alpha) in problems.items():
        for loss in ("squared_hinge", "logistic"):
            yield compare_classifier(label, X, y, loss, relative_alpha)
