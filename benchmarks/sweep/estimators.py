"""Sweeps of the estimators against scikit-learn, or against a short script that uses SPAMS."""

import functools

import numpy as np
import scipy.sparse
import spams
from common import (
    compute_residual_norms,
    format_durations,
    make_sparse_signals,
    register_sweep,
    time_interleaved,
)
from learners import compare_classifier, compute_test_objective
from sklearn.decomposition import MiniBatchDictionaryLearning, SparseCoder

import sparsedict as sd

TIMING_OPTIONS = {"repeats": 9, "time_budget": 1}


def _compare_transforms(shape):
    (X, D, alpha), label = (
        make_sparse_signals(*shape),
        "{} features, {:,} atoms, {:,} signals of {}".format(*shape),
    )
    for name, algorithm, options in (
        ("lasso", "lasso_lars", {"transform_alpha": alpha}),
        ("OMP", "omp", {"transform_n_nonzero_coefs": shape[3]}),
    ):
        models = (
            sd.SparseCoder(D, n_threads=1, **options),
            SparseCoder(D, transform_algorithm=algorithm, **options),
        )
        times, codes = time_interleaved(
            *(lambda model=model: model.transform(X) for model in models), **TIMING_OPTIONS
        )
        quality_report = "residual " + " against ".join(
            f"{compute_residual_norms(X, D, model_codes).mean():.4f}" for model_codes in codes
        )
        yield f"`SparseCoder`, {name}: {label}", *format_durations(*times, "scikit-learn"), quality_report


@register_sweep("transformers")
def sweep_transformers(data):
    for shape in (
        (3, 2, 3000, 1),
        (64, 256, 1, 8),
        (37, 333, 1000, 6),
        (3072, 600, 100, 30),
        (20, 5000, 200, 4),
    ):
        yield from _compare_transforms(shape)
    for patch_size, n_atoms, n_signals in ((2, 6, 500), (5, 40, 3000), (24, 60, 2000)):
        X, X_test = (
            data.sample_patches("kodak", patch_size, n_signals),
            data.sample_patches("set12", patch_size, 1000),
        )
        models = (
            sd.DictionaryLearning(n_atoms, alpha=0.1, random_state=0, n_threads=1),
            MiniBatchDictionaryLearning(n_atoms, alpha=0.1, random_state=0, max_iter=5),
        )
        for method, rows in (("fit", X), ("partial_fit", X[:64])):
            times, _ = time_interleaved(
                *(functools.partial(getattr(model, method), rows) for model in models), **TIMING_OPTIONS
            )
            quality_report = " against ".join(
                f"{compute_test_objective(model.components_, X_test, 0.1):.4f}" for model in models
            )
            label = (
                f"`DictionaryLearning.{method}`: {patch_size}×{patch_size}, "
                f"{n_atoms} atoms, {len(rows):,} signals"
            )
            yield label, *format_durations(*times, "scikit-learn"), f"objective {quality_report}"


def _classify_with_spams(X_train, labels, X, alpha):
    codes = spams.lasso(X.T, D=X_train.T, lambda1=alpha, numThreads=1).tocsr()
    residuals = [
        np.linalg.norm(X - codes[labels == label].T @ X_train[labels == label], axis=1)
        for label in np.unique(labels)
    ]
    return np.unique(labels)[np.argmin(residuals, axis=0)]


def _compare_representation_classifier(name, X, y, n_train, n_test):
    order = np.random.default_rng(0).permutation(len(X))
    X, y = sd.Preprocessing(normalize=True).apply(X[order].astype(np.float32)).signals, y[order]
    X_train, labels, X_test = X[:n_train], y[:n_train], X[-n_test:]
    times, predictions = time_interleaved(
        lambda: sd.SparseRepresentationClassifier(0.02, n_threads=1).fit(X_train, labels).predict(X_test),
        lambda: _classify_with_spams(X_train, labels, X_test, 0.02),
        **TIMING_OPTIONS,
    )
    quality_report = " against ".join(
        f"{np.mean(y_predicted == y[-n_test:]):.1%}" for y_predicted in predictions
    )
    return (
        f"`SparseRepresentationClassifier`: {name}, {n_train:,} samples, {n_test:,} signals",
        *format_durations(*times),
        quality_report,
    )


@register_sweep("classifiers")
def sweep_classifiers(data):
    for name, n_train, n_test in (
        ("yaleb_32x32", 1200, 1000),
        ("yaleb_32x32", 300, 5),
        ("mnist_t10k", 100, 5000),
        ("mnist_t10k", 6000, 500),
    ):
        yield _compare_representation_classifier(name, *data.load_labeled_dataset(name), n_train, n_test)
    rng = np.random.default_rng(0)
    for n_samples, n_features, density, relative_alpha in (
        (100, 3, 1, 0.05),
        (200_000, 9, 1, 0.01),
        (77, 12_288, 1, 0.1),
        (5000, 333, 1, 0.01),
        (500, 300_000, 0.001, 0.1),
        (300_000, 2000, 0.005, 0.05),
        (4000, 9000, 0.01, 0.03),
    ):
        X = scipy.sparse.random(
            n_samples, n_features, density, "csr", random_state=rng, data_rvs=rng.standard_normal
        )
        scores = X @ (rng.standard_normal(n_features) * (np.arange(n_features) <= n_features // 20))
        y = np.where(scores + 0.5 * scores.std() * rng.standard_normal(n_samples) > 0, 1.0, -1.0)
        for loss in ("squared_hinge", "logistic"):
            label = f"{n_samples:,} × {n_features:,}, {'dense' if density == 1 else 'sparse'}"
            yield compare_classifier(label, X.toarray() if density == 1 else X, y, loss, relative_alpha)
