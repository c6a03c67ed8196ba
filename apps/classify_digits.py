"""Plot accuracy against encoding time for flat and hierarchical dictionaries, with a linear SVM."""

import argparse
import timeit
from functools import partial

import h5py
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import LinearSVC

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("digits", nargs="?", help="HDF5 from datasets/mnist.py (default: scikit-learn's)")
parser.add_argument("-o", "--output", default="classify_digits.png")
arguments = parser.parse_args()

if arguments.digits:
    with h5py.File(arguments.digits) as file:
        X, y = file["X"][:].reshape(len(file["X"]), -1), file["y"][:]
    atom_counts, tree_sizes = (256, 1024, 2048, 4096), ((32, 512), (64, 2048), (64, 4096))
    wide_tree_sizes, range_finder_dims = ((256, 4096), (512, 4096), (1024, 8192)), (40, 8)
else:
    X, y = load_digits(return_X_y=True)
    atom_counts, tree_sizes = (64, 256), ((16, 128), (16, 512))
    wide_tree_sizes, range_finder_dims = ((32, 256), (64, 512)), (16, 8)
X = sd.Preprocessing(normalize=True).apply(X.astype(np.float32)).signals
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)

projection_dims = [X.shape[1] * mnist_dims // 784 for mnist_dims in (200, 500)]
make_flat_model = partial(sd.DictionaryLearning, alpha=0.11, max_steps=40)
make_tree_model = partial(sd.HierarchicalDictionaryLearning, n_dims=projection_dims, max_steps=30)
model_families = {
    "flat": [make_flat_model(n_atoms) for n_atoms in atom_counts],
    "flat, range finder": [
        make_flat_model(n_atoms, projection=sum(range_finder_dims), projection_kind="range", alpha=0.25)
        for n_atoms in atom_counts
    ],
    "tree": [make_tree_model(n_atoms) for n_atoms in tree_sizes],
    "tree, low top alpha": [make_tree_model(n_atoms, alphas=(0.08, 0.11)) for n_atoms in tree_sizes],
    "tree, range finder": [
        make_tree_model(
            n_atoms, n_dims=range_finder_dims, alphas=(0.25, 0.2), projection_kind="range", cumulative=True
        )
        for n_atoms in wide_tree_sizes
    ],
}
figure = Figure(figsize=(8, 5), layout="constrained")
axes = figure.subplots()
for name, models in model_families.items():
    points = []
    for model in models:
        codes = model.set_params(sparse_output=True, random_state=0).fit_transform(X_train)
        accuracy = 100 * LinearSVC().fit(codes, y_train).score(model.transform(X_test), y_test)
        encode_test_set = partial(model.set_params(n_threads=1).transform, X_test)
        points.append((1e6 * min(timeit.repeat(encode_test_set, number=1, repeat=3)) / len(X_test), accuracy))
        print(f"{name}, {model.n_components}: {accuracy:.1f}% at {points[-1][0]:.1f} µs per digit")
        axes.annotate(np.max(model.n_components), points[-1], fontsize=8)
    axes.semilogx(*zip(*points, strict=True), "o-", label=name)
axes.set(xlabel="encoding time, µs per digit", ylabel="accuracy, %")
axes.legend()
figure.savefig(arguments.output, dpi=90)
