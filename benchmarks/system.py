"""Benchmarks of thread scaling, start-up time, memory use and file jobs."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import tifffile
from common import (
    compute_gap,
    format_duration,
    format_durations,
    format_rates,
    register_benchmark,
    time_interleaved,
)
from problem_shapes import make_stain_problem

import sparsedict as sd


def measure_process(*arguments, **environment):
    """Run Python with `arguments`, and return its wall time and its peak resident memory in MB."""
    start, peak_mb = time.perf_counter(), 0
    child = psutil.Popen(
        [sys.executable, *map(str, arguments)], env=os.environ | environment, stdout=subprocess.DEVNULL
    )
    while child.poll() is None:
        peak_mb = max(peak_mb, child.memory_info().rss)
        time.sleep(0.01)
    assert child.returncode == 0
    return time.perf_counter() - start, peak_mb / 1e6


@register_benchmark("threads")
def benchmark_threads(data):
    X_train = data.sample_patches("kodak", 8, 100_000)
    small_workload, large_workload = data.load_workload("small"), data.load_workload("large")
    stain_problem = make_stain_problem(2)
    jobs = {
        "lasso, 256 atoms": lambda n_threads: sd.lasso(*small_workload, n_threads=n_threads).codes.data,
        "lasso, 16,384 atoms": lambda n_threads: sd.lasso(*large_workload, n_threads=n_threads).codes.data,
        "stains": lambda n_threads: (
            sd.lasso(*stain_problem, 0.01, positive=True, n_threads=n_threads).codes.data
        ),
        # About 60 steps are needed to reach SPAMS's objective.
        "learning 256 atoms": lambda n_threads: (
            sd.learn_dictionary(
                X_train, 256, alpha=0.15, max_steps=60, tol=0, random_state=0, n_threads=n_threads
            ).atoms
        ),
    }
    for name, job in jobs.items():
        (two_thread_seconds, one_thread_seconds), results = time_interleaved(
            lambda job=job: job(2), lambda job=job: job(1), repeats=21
        )
        yield (
            f"Two threads, {name}",
            format_duration(two_thread_seconds),
            f"one thread {format_duration(one_thread_seconds)}",
            f"{one_thread_seconds / two_thread_seconds:.2f}×",
            "identical" if np.array_equal(*results) else "DIFFERENT",
        )


@register_benchmark("startup")
def benchmark_startup(data):
    program = "import numpy as np, sparsedict as sd; x = np.eye(64, dtype='f'); sd.lasso(x[0], x, 0.1)"
    with tempfile.TemporaryDirectory() as cache_directory:
        cold_seconds, *warm_seconds = (
            measure_process("-c", program, NUMBA_CACHE_DIR=cache_directory)[0] for _ in range(4)
        )
    yield (
        "A new process codes a patch",
        f"{np.median(warm_seconds):.2f} s",
        "",
        "",
        f"{cold_seconds:.0f} s the first time, to compile",
    )
    yield "`sparsedict --help`", f"{measure_process('-m', 'sparsedict', '--help')[0]:.2f} s", "", "", ""
    X, D, alpha = data.load_workload("small")
    D = sd.Dictionary(D)
    (seconds,), _ = time_interleaved(lambda: [sd.lasso(x, D, alpha) for x in X[:1000]])
    yield "One signal on a `Dictionary` of 256 atoms", format_duration(seconds / 1000), "", "", ""


def write_signals(path, X, n_signals):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("X", (n_signals, X.shape[1]), X.dtype)
        for start in range(0, n_signals, len(X)):
            dataset[start : start + len(X)] = X


@register_benchmark("files")
def benchmark_file_encoding(data):
    compileall.compile_dir(Path(sd.__file__).parent, quiet=1)  # Matches an installed package.
    X, D, alpha = data.load_workload("small")
    (in_memory_seconds,), (expected,) = time_interleaved(
        lambda: sd.lasso(X, D, alpha, n_threads=1).codes, repeats=21
    )
    with tempfile.TemporaryDirectory() as directory:
        source, dictionary_path, target = (Path(directory, name) for name in ("x.h5", "d.h5", "c.h5"))
        sd.save(dictionary_path, sd.Dictionary(D, alpha=alpha))
        for n_signals in (500_000, 4_000_000):
            write_signals(source, X, n_signals)
            os.sync()
            seconds, peak_mb = measure_process(
                "-m", "sparsedict", "encode", source, "-d", dictionary_path, "-o", target, "--threads", 1
            )
            assert (sd.load_codes(target, slice(-len(X), None)) != expected).nnz == 0
            target.unlink()
            file_rate, in_memory_rate, _ = format_rates(
                n_signals, seconds, in_memory_seconds * n_signals / len(X), "in memory"
            )
            yield (
                f"`encode`, {n_signals:,} signals, start-up included",
                file_rate,
                in_memory_rate,
                f"{in_memory_seconds * n_signals / len(X) / seconds:.0%}",
                f"{peak_mb:.0f} MB peak; identical codes",
            )


@register_benchmark("series")
def benchmark_series_round_trip(data, scale=1.0):
    """Time encoding and decoding a signal, a volume and a spectral cube against a scikit-learn script."""
    from skimage.util import view_as_blocks
    from sklearn.decomposition import sparse_encode

    rng = np.random.default_rng(0)
    photo = data.load_images("set12")[7].astype(np.float32)
    for label, factor in (("small", 1), ("large", max(1, round(16 * scale)))):
        spectra = rng.random((12, 100), np.float32)
        cases = {
            "signal": (np.tile(photo.ravel(), factor), (64,), 1),
            "volume": (np.stack([np.roll(photo[:96, :96], z, 0) for z in range(24 * factor)]), (6, 6, 6), 1),
            "cube": (rng.dirichlet(np.ones(12), (48 * factor, 48)).astype("f") @ spectra, (1, 1), 100),
        }
        for kind, (array, patch_shape, channels) in cases.items():
            with tempfile.TemporaryDirectory() as directory:
                source, dictionary_path, codes_path, decoded_path = (
                    Path(directory, name) for name in ("x.npy", "d.h5", "c.h5", "y.npy")
                )
                np.save(source, array)
                n_atoms = 12 if kind == "cube" else 256
                D = sd.learn_file(
                    source, dictionary_path, n_atoms, patch_size=patch_shape, max_steps=20, n_threads=1
                )

                def run_sparsedict(source=source, codes_path=codes_path, decoded_path=decoded_path, D=D):
                    sd.encode_file(source, codes_path, D, n_nonzero=5, overwrite=True, n_threads=1)
                    return np.load(sd.decode_file(codes_path, decoded_path, overwrite=True)[0])

                def run_reference_script(
                    source=source, decoded_path=decoded_path, D=D, window=(*patch_shape, channels)
                ):
                    values = np.load(source)
                    tiles = view_as_blocks(values.reshape(*values.shape[: len(window) - 1], -1), window)
                    rows = tiles.reshape(-1, D.n_features)
                    mean = rows.mean(axis=1, keepdims=True) if D.preprocessing.center else 0
                    coefficients = sparse_encode(
                        rows - mean, np.array(D.atoms), algorithm="omp", n_nonzero_coefs=5
                    )
                    tiles[...] = (coefficients @ D.atoms + mean).reshape(tiles.shape)
                    np.save(decoded_path, values)
                    return values

                times, results = time_interleaved(run_sparsedict, run_reference_script, repeats=3)
            errors = [np.sqrt(np.mean((reconstruction - array) ** 2)) for reconstruction in results]
            yield (
                f"`encode` and `decode`, {label} {kind} {array.shape}, 5 atoms each",
                *format_durations(*times, "scikit-learn script"),
                f"RMS error {errors[0]:.3g} against {errors[1]:.3g}",
            )


@register_benchmark("stack")
def benchmark_stack_memory(data, depth=256):
    """Measure the peak memory of each command on a 16-bit stack of 2 GB."""
    plane = np.tile(data.load_images("set12")[7], (4, 4)).astype(np.uint16) * 16
    with tempfile.TemporaryDirectory() as directory:
        source, dictionary_path, codes_path = (
            Path(directory, name) for name in ("stack.tif", "d.h5", "c.h5")
        )
        planes = (np.roll(plane, z, axis=0) for z in range(depth))
        shape = (depth, *plane.shape)
        tifffile.imwrite(
            source, planes, shape=shape, dtype=plane.dtype, imagej=True, metadata={"axes": "ZYX"}
        )
        for subcommand, *options in (
            ("learn", source, "-o", dictionary_path),
            ("encode", source, "-d", dictionary_path, "-o", codes_path),
            ("decode", codes_path, "-o", Path(directory, "back")),
        ):
            seconds, peak_mb = measure_process("-m", "sparsedict", subcommand, *options)
            yield (
                f"`{subcommand}`, a stack of {shape}",
                format_duration(seconds),
                "",
                "",
                f"{peak_mb:.0f} MB peak",
            )


@register_benchmark("memory")
def benchmark_memory(data):
    setup = "import numpy as np, sparsedict as sd; r = np.random.default_rng(0); "
    with tempfile.TemporaryDirectory() as directory:
        image_path, result = Path(directory, "photo.tif"), Path(directory, "result.tif")
        tiles = np.tile(data.load_images("kodak")[4], (8, 12, 1))
        sd.write_pages(
            image_path, [sd.Page(np.random.default_rng(0).normal(tiles, 15).clip(0, 255).astype(np.uint8))]
        )
        seconds, peak_mb = measure_process("-m", "sparsedict", "denoise", image_path, "-o", result)
    yield (
        "`denoise`, 24 megapixels in colour, two threads",
        f"{seconds:.0f} s",
        "",
        "",
        f"{peak_mb:.0f} MB peak",
    )
    for n_atoms in (100_000, 1_000_000):
        program = (
            setup + f"D = r.standard_normal(({n_atoms}, 64), 'f'); X = r.standard_normal((512, 64), 'f'); "
        )
        overhead_mb = measure_process("-c", program + "sd.lasso(X, D, 16)")[1] - 256 * n_atoms / 1e6
        rng = np.random.default_rng(0)
        D, X = rng.standard_normal((n_atoms, 64), "f"), rng.standard_normal((512, 64), "f")
        (seconds,), (result,) = time_interleaved(lambda X=X, D=D: sd.lasso(X, D, 16, n_threads=1), repeats=2)
        quality_report = (
            f"{overhead_mb:.0f} MB beyond the atoms; "
            f"worst gap {compute_gap(X[:64], D, result.codes[:64], 16).max():.0e}"
        )
        yield (
            f"Lasso, 512 signals, {n_atoms:,} random atoms of 64",
            f"{seconds:.2f} s",
            "",
            "",
            quality_report,
        )
