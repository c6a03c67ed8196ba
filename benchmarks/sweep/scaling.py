"""Sweeps of the increase in time and memory when one problem dimension is multiplied by ten."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from common import format_duration, make_sparse_signals, register_sweep, time_interleaved
from system import write_signals

import sparsedict as sd

from .commands import measure_command

SINGLE_THREAD = {"n_threads": 1}


def _make_coding_jobs(scaled_dimension, X, D, alpha):
    X_subset, observed = X[: len(X) // 10], np.random.default_rng(0).random(X.shape) < 0.7
    codes, sketch = sd.lasso(X, D, alpha).codes, sd.sketch_dictionary(D, 24, random_state=0)
    jobs = {
        "lasso": lambda: sd.lasso(X, D, alpha, **SINGLE_THREAD),
        "lasso, masked": lambda: sd.lasso(
            X_subset, D, alpha, observed=observed[: len(X_subset)], **SINGLE_THREAD
        ),
        "lasso_constrained": lambda: sd.lasso_constrained(X_subset, D, max_error=0.4, **SINGLE_THREAD),
        "lasso_path": lambda: sd.lasso_path(X_subset, D, [4 * alpha, 2 * alpha, alpha], **SINGLE_THREAD),
        "omp": lambda: sd.omp(X, D, n_nonzero=5, **SINGLE_THREAD),
        "nnls": lambda: sd.nnls(X_subset, D, sum_to_one=True, **SINGLE_THREAD),
        "screen": lambda: sd.screen(X, D, 0.5, "dome", **SINGLE_THREAD),
        "duality_gap": lambda: sd.duality_gap(X, D, codes, alpha, **SINGLE_THREAD),
        "sketched_lasso": lambda: sd.sketched_lasso(X_subset, sketch, alpha, **SINGLE_THREAD),
        "SparseCoder": lambda: sd.SparseCoder(
            D, transform_alpha=alpha, sparse_output=True, **SINGLE_THREAD
        ).transform(X),
        "SparseRepresentationClassifier": lambda: (
            sd.SparseRepresentationClassifier(alpha, **SINGLE_THREAD).fit(D, np.arange(len(D)) % 7).predict(X)
        ),
    }
    return {f"`{name}`, {scaled_dimension}": job for name, job in jobs.items()}


def _make_signal_count_jobs(data, scale, directory):
    X, D, alpha = make_sparse_signals(48, 200, 30_000 * scale, 5)
    encoding, pairs = sd.lasso(X, D, alpha), np.arange(len(X)).reshape(-1, 2)
    return _make_coding_jobs("signals", X, D, alpha) | {
        "`distance_bounds`, pairs": lambda: sd.distance_bounds(encoding, D, pairs)
    }


def _make_atom_count_jobs(data, scale, directory):
    X, D, alpha = make_sparse_signals(48, 10_000 * scale, 500, 5)
    return _make_coding_jobs("atoms", X, D, alpha) | {
        "`Dictionary`, atoms": lambda: sd.Dictionary(D),
        "`sketch_dictionary`, atoms": lambda: sd.sketch_dictionary(D, 24, random_state=0, **SINGLE_THREAD),
        "`mutual_coherence`, atoms (all pairs)": lambda: sd.mutual_coherence(
            D[: len(D) // 5], **SINGLE_THREAD
        ),
        "`keeps_scale_indifference`, atoms (all pairs)": lambda: sd.keeps_scale_indifference(
            D[: len(D) // 5], sd.random_projection(48, 24), 2
        ),
        "`save` and `load`, atoms": lambda: (
            sd.save(directory / "d.h5", sd.Dictionary(D)),
            sd.load(directory / "d.h5"),
        ),
    }


def _make_feature_count_jobs(data, scale, directory):
    X, D, alpha = make_sparse_signals(1200 * scale, 200, 1000, 5)
    projection = sd.random_projection(X.shape[1], 100, random_state=0)
    return _make_coding_jobs("features", X, D, alpha) | {
        "`orthogonal_blocks`, features": lambda: sd.orthogonal_blocks(X.shape[1], (40, 60), random_state=0),
        "`Projection.apply` and `adjoint`, features": lambda: projection.adjoint(
            projection.apply(X, **SINGLE_THREAD), **SINGLE_THREAD
        ),
        "`learn_dictionary`, features": lambda: sd.learn_dictionary(
            X, 50, alpha=0.05, max_steps=5, random_state=0, **SINGLE_THREAD
        ),
    }


def _make_learning_jobs(data, scale, directory):
    X, X_unscaled = data.sample_patches("kodak", 8, 20_000 * scale), data.sample_patches("kodak", 8, 20_000)
    options, hierarchy_arguments = (
        {"random_state": 0, "max_steps": 10, **SINGLE_THREAD},
        ((16, 256), (20, 40), (0.3, 0.15)),
    )
    tree, labels = (
        sd.learn_hierarchy(X_unscaled, *hierarchy_arguments, **options),
        X[:, :8].sum(axis=1) > X[:, 9],
    )
    target = sd.saddle.SquaredLossConjugate(X_unscaled[0].astype(float))
    return {
        "`learn_dictionary`, signals": lambda: sd.learn_dictionary(X, 100, **options),
        "`learn_dictionary`, atoms": lambda: sd.learn_dictionary(
            X_unscaled, 300 * scale, batch_size=3000, **options
        ),
        "`learn_dictionary`, K-SVD, signals": lambda: sd.learn_dictionary(X, 100, method="ksvd", **options),
        "`learn_dictionary`, projected, signals": lambda: sd.learn_dictionary(
            X, 100, projection=32, **options
        ),
        "`DictionaryLearning`, signals": lambda: sd.DictionaryLearning(100, **options).fit(X),
        "`learn_hierarchy`, signals": lambda: sd.learn_hierarchy(X, *hierarchy_arguments, **options),
        "`HierarchicalDictionaryLearning`, signals": lambda: sd.HierarchicalDictionaryLearning(
            (16, 256), **options
        ).fit(X),
        "`Hierarchy.encode`, signals": lambda: tree.encode(X, **SINGLE_THREAD),
        "`SparseLinearClassifier`, samples": lambda: sd.SparseLinearClassifier(
            alpha=scale * 10, **SINGLE_THREAD
        ).fit(X, labels),
        "`saddle.solve`, unknowns": lambda: sd.saddle.solve(
            sd.saddle.ElasticNet(0.1, scale), target, X[: len(X) // 20]
        ),
        "`plot_model`, atoms": lambda: sd.plots.save_figure(
            sd.plots.plot_model(sd.Dictionary(X_unscaled[: 300 * scale])), directory / "atoms.png"
        ),
        "`Preprocessing.apply`, signals": lambda: sd.Preprocessing(center=True, normalize=True).apply(X),
    }


def _make_noisy_image(data, scale):
    """Return a noisy color image of `scale` tiles, and a random mask of 10% of its pixels."""
    rng, clean = np.random.default_rng(0), np.tile(data.load_images("kodak")[1][:250], (scale, 1, 1))
    return rng.normal(clean, 15).clip(0, 255).astype(np.uint8), rng.random(clean.shape[:2]) < 0.1


def _make_image_jobs(data, scale, directory):
    (photo, mask), path = _make_noisy_image(data, scale), directory / f"{scale}.png"
    sd.write_pages(path, [sd.Page(photo)])
    patches = sd.extract_patches(photo, 5, 2)
    filters = sd.learn_filters([photo[:250]], 16, (6, 6, 3), max_steps=10, random_state=0)
    return {
        "`write_pages`, pixels": lambda: sd.write_pages(directory / "written.png", [sd.Page(photo)]),
        "`read_image`, pixels": lambda: sd.read_image(path),
        "`sample_patches`, patches": lambda: sd.sample_patches(
            path, 8, 20_000 * scale, random_state=0, **SINGLE_THREAD
        ),
        "`extract_patches`, pixels": lambda: sd.extract_patches(photo, 5, 2),
        "`assemble_patches`, pixels": lambda: sd.assemble_patches(patches, photo.shape, 5, 2),
        "`Filters.encode`, pixels": lambda: filters.encode(photo, **SINGLE_THREAD),
        "`learn_filters`, pixels": lambda: sd.learn_filters(
            [photo], 16, (6, 6, 3), random_state=0, **SINGLE_THREAD
        ),
        "`estimate_noise`, pixels": lambda: sd.estimate_noise(photo),
        "`denoise`, pixels": lambda: sd.denoise(photo, random_state=0, **SINGLE_THREAD),
        "`inpaint`, pixels": lambda: sd.inpaint(photo[:, :100, 0], mask[:, :100], **SINGLE_THREAD),
    }


def _make_file_jobs(data, scale, directory):
    (X, D, alpha), (source, codes_path, output_path) = (
        make_sparse_signals(48, 200, 10_000, 5),
        (directory / f"{name}{scale}.h5" for name in "xco"),
    )
    write_signals(source, X, 200_000 * scale)
    return {
        "`encode_file`, signals": lambda: sd.encode_file(
            source, codes_path, D, alpha, overwrite=True, **SINGLE_THREAD
        ),
        "`encode_file`, sharded, signals": lambda: sd.encode_file(
            source, directory / f"shards{scale}", D, alpha, sharded=True, overwrite=True, **SINGLE_THREAD
        ),
        "`pool_codes`, signals": lambda: sd.pool_codes(codes_path),
        "`top_signals`, signals": lambda: sd.top_signals(codes_path),
        "`load_codes`, signals": lambda: sd.load_codes(codes_path),
        "`load_details`, signals": lambda: sd.load_details(codes_path),
        "`decode_file`, signals": lambda: sd.decode_file(codes_path, output_path, overwrite=True),
        "`learn_file`, signals": lambda: sd.learn_file(
            source, output_path, 50, max_steps=10, overwrite=True, **SINGLE_THREAD
        ),
    }


def _measure_time_and_memory(job):
    (seconds,), _ = time_interleaved(job, repeats=3, time_budget=0.5)
    tracemalloc.start()
    job()
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return seconds, peak_mb


def _format_row(label, baseline_metrics, scaled_metrics):
    scaling_report = (
        f"time ×{scaled_metrics[0] / baseline_metrics[0]:.1f}; "
        f"memory ×{scaled_metrics[1] / baseline_metrics[1]:.1f}, to {scaled_metrics[1]:.0f} MB"
    )
    return (
        f"Ten times: {label}",
        f"{format_duration(baseline_metrics[0])}, then {format_duration(scaled_metrics[0])}",
        "",
        "",
        scaling_report,
    )


@register_sweep("growth")
def sweep_function_scaling(data):
    for make_jobs in (
        _make_signal_count_jobs,
        _make_atom_count_jobs,
        _make_feature_count_jobs,
        _make_learning_jobs,
        _make_image_jobs,
        _make_file_jobs,
    ):
        with tempfile.TemporaryDirectory() as directory:
            baseline_jobs, scaled_jobs = (make_jobs(data, scale, Path(directory)) for scale in (1, 10))
            for label in baseline_jobs:
                yield _format_row(
                    label,
                    _measure_time_and_memory(baseline_jobs[label]),
                    _measure_time_and_memory(scaled_jobs[label]),
                )


def _make_command_lines(data, scale, directory):
    image_path, mask_path, dictionary_path, codes_path = (
        directory / name for name in ("photo.png", "mask.png", "d.h5", "c.h5")
    )
    pixels, missing_mask = _make_noisy_image(data, scale)
    sd.write_pages(image_path, [sd.Page(pixels)])
    sd.write_pages(mask_path, [sd.Page(missing_mask.astype(np.uint8) * 255)])
    return {
        "learn": (image_path, "-o", dictionary_path, "--steps", 20),
        "encode": (image_path, "-d", dictionary_path, "-o", codes_path, "--stride", 2),
        "decode": (codes_path, "-o", directory / "decoded"),
        "info": (codes_path,),
        "plot": (codes_path, "-o", directory / "plot.png"),
        "learn --convolutional": (image_path, "-o", dictionary_path),
        "encode --sharded": (image_path, "-d", dictionary_path, "-o", directory / "shards"),
        "denoise": (image_path, "-o", directory / "clean.png"),
        "inpaint": (image_path, "--mask", mask_path, "-o", directory / "filled.png"),
    }


@register_sweep("command_growth")
def sweep_command_scaling(data):
    metrics = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            for name, arguments in _make_command_lines(data, scale, Path(directory)).items():
                metrics.setdefault(name, []).append(
                    measure_command(*name.split(), *arguments, *["--overwrite"] * (name != "info"))
                )
    for name, (baseline_metrics, scaled_metrics) in metrics.items():
        yield _format_row(f"`sparsedict {name}`, pixels", baseline_metrics, scaled_metrics)
