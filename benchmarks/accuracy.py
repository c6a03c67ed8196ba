"""Benchmarks of classification accuracy and of support recovery."""

import numpy as np
import spams
from common import register_benchmark
from sklearn.model_selection import train_test_split
from sklearn.svm import LinearSVC

import sparsedict as sd


@register_benchmark("faces")
def benchmark_face_recognition(data):
    X, y = data.load_labeled_dataset("yaleb_32x32")
    scores = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        train_indices = np.concatenate(
            [rng.permutation(np.flatnonzero(y == person))[:32] for person in np.unique(y)]
        )
        test_indices = np.setdiff1d(np.arange(len(y)), train_indices)
        models = (
            sd.SparseRepresentationClassifier().fit(X[rows], y[rows])
            for rows in (train_indices, np.tile(train_indices, 2))
        )
        scores.append([model.score(X[test_indices], y[test_indices]) for model in models])
    yield (
        "Yale B, 32 faces per person, mean of 5 splits",
        f"{np.mean(scores, axis=0)[0]:.1%}",
        "",
        "",
        f"{np.mean(scores, axis=0)[1]:.1%} with each face enrolled twice",
    )


@register_benchmark("digits")
def benchmark_digit_classification(data):
    X, y = data.load_labeled_dataset("mnist_t10k")
    X = sd.Preprocessing(normalize=True).apply(X.astype(np.float32)).signals
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)

    def format_accuracy(encode):
        return f"{LinearSVC().fit(encode(X_train), y_train).score(encode(X_test), y_test):.1%}"

    flat_dictionary, tree = (
        sd.learn_dictionary(X_train, 1024, alpha=0.11, random_state=0, max_steps=100),
        sd.learn_hierarchy(X_train, random_state=0),
    )
    peer_atoms = spams.trainDL(X_train.T, K=1024, lambda1=0.11, iter=100, batchsize=512, verbose=False).T
    flat_scores = [
        format_accuracy(lambda rows, D=D: sd.lasso(rows, D, 0.11).codes)
        for D in (flat_dictionary, peer_atoms)
    ]
    yield (
        "MNIST, 8,000 to train, 1,024 atoms and an SVM",
        flat_scores[0],
        f"SPAMS {flat_scores[1]}",
        "",
        f"pixels {format_accuracy(lambda rows: rows)}",
    )
    yield (
        "The same, hierarchy of (64, 2,048)",
        format_accuracy(lambda rows: tree.encode(rows).codes),
        "",
        "",
        "",
    )


@register_benchmark("planted")
def benchmark_classifier_recovery(data):
    sketch_sizes, errors, recovered_counts = (256, 512, 1024, 2048), [], []
    for seed in range(5):
        rng, n = np.random.default_rng(seed), 6000
        y, X = rng.choice([-1, 1], n), rng.standard_normal((n, n)) * np.sqrt(20 / (n - 20))
        X[:, :20] = rng.standard_normal((n, 20))
        X[:, :20] += (y * (1 + rng.exponential(1.5, n)) / np.sqrt(20) - X[:, :20].mean(axis=1))[:, None]
        X /= np.linalg.norm(X, axis=1, keepdims=True)
        alpha = 0.002 * abs(2 * y @ X).max()
        exact_coefficients, *sketched_coefficients = (
            sd.SparseLinearClassifier(
                alpha=alpha,
                l2=alpha / 10,
                fit_intercept=False,
                sketch_size=m,
                refine="none",
                random_state=seed,
            )
            .fit(X, y)
            .coef_[0]
            for m in (None, *sketch_sizes)
        )
        errors.append(
            [
                np.linalg.norm(w - exact_coefficients) / np.linalg.norm(exact_coefficients)
                for w in sketched_coefficients
            ]
        )
        recovered_counts.append([np.count_nonzero(w[:20]) for w in sketched_coefficients])
    yield (
        f"Planted classifier from a raw sketch, m = {sketch_sizes}",
        "error " + ", ".join(f"{error:.2f}" for error in np.mean(errors, axis=0)),
        "",
        "",
        f"at worst {np.min(recovered_counts, axis=0).tolist()} of 20 features recovered",
    )
