"""Benchmarks of jobs on Dask workers, of streamed learning, and of directories of small images."""

import asyncio
import contextlib
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import skimage.data
from common import format_duration, make_sparse_signals, register_benchmark, time_call
from PIL import Image
from system import measure_process, write_signals

import sparsedict as sd

BILLION = 10**9
SIMULATED_SIGNALS_PER_SECOND = 500_000
"""The throughput of a simulated task: about that of one core with 256 atoms."""


def start_local_cluster(n_workers):
    """Return a client of a new loopback cluster whose scheduler runs in this process."""
    from distributed import Client

    return Client(
        n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=40
    )


def measure_cpu_times(client, job):
    """Run `job`. Return its wall time, the CPU times of this process and of the workers, and its result."""

    def read_cpu_times():
        return np.array([time.process_time(), sum(client.run(time.process_time).values())])

    initial_cpu_times = read_cpu_times()
    seconds, result = time_call(job)
    return seconds, *(read_cpu_times() - initial_cpu_times), result


def run_driver(address, *arguments, **options):
    """Return the wall time and CPU time of `encode_file` in a client-only process, as in the command."""
    from distributed import Client

    with Client(address) as client:
        executor, start = client.get_executor(pure=False), time.process_time()
        seconds, _ = time_call(lambda: sd.encode_file(*arguments, executor=executor, **options))
        return seconds, time.process_time() - start


@contextlib.contextmanager
def start_driver_process(client, D, alpha):
    """Yield an encoder that returns the wall time and the driver, scheduler and worker CPU times."""

    def encode_remotely(source, target, sharded):
        future = pool.submit(run_driver, client.scheduler.address, source, target, D, alpha, sharded=sharded)
        _, scheduler_cpu_time, worker_cpu_time, (seconds, driver_cpu_time) = measure_cpu_times(
            client, future.result
        )
        return seconds, driver_cpu_time, scheduler_cpu_time, worker_cpu_time

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        tempfile.TemporaryDirectory() as directory,
    ):
        np.save(Path(directory, "x.npy"), np.tile(D, (1024, 1)))
        encode_remotely(
            Path(directory, "x.npy"), Path(directory, "codes"), sharded=True
        )  # Loads the kernels in all processes.
        yield encode_remotely


@register_benchmark("driver")
def benchmark_driver_overhead(data, n_signals=8_000_000):
    """Measure the CPU time of the driver process of `encode_file`, relative to that of two workers."""
    X, D, alpha = data.load_workload("small")
    expected = sd.lasso(X, D, alpha).codes
    with (
        tempfile.TemporaryDirectory() as directory,
        start_local_cluster(2) as client,
        start_driver_process(client, D, alpha) as encode_remotely,
    ):
        write_signals(source := Path(directory, "x.h5"), X, n_signals)
        for name, sharded in (("sharded", True), ("to one file", False)):
            seconds, driver_cpu_time, scheduler_cpu_time, worker_cpu_time = encode_remotely(
                source, Path(directory, name), sharded
            )
            assert (sd.load_codes(Path(directory, name), slice(-len(X), None)) != expected).nnz == 0
            yield (
                f"`encode_file` {name}, two Dask workers, {n_signals:,} signals",
                f"{n_signals / seconds:,.0f}/s",
                "",
                "",
                f"the driver takes {driver_cpu_time / worker_cpu_time:.2%} of the workers' CPU time, "
                f"and Dask's scheduler {scheduler_cpu_time / worker_cpu_time:.1%}; identical codes",
            )


def simulate_task(context, inputs_may_have_changed, task):
    """Replace `run_task`: sleep for the expected coding time, and create an empty shard file.

    No public API simulates a task, so this function depends on the internals of the checked-out version.
    """
    from sparsedict.jobs.tasks import get_task_shard_path
    from sparsedict.storage.codes_file import CodeCounts
    from sparsedict.storage.input_table import InputEntry
    from sparsedict.storage.shards import Shard

    time.sleep(len(task) / SIMULATED_SIGNALS_PER_SECOND)
    (path := get_task_shard_path(context, task)).touch()
    entry = InputEntry("x.npy", "uint8", len(task), task.matrix.shape, first_row=task.rows.start)
    return Shard(path, CodeCounts(len(task)), [entry], "0" * 32)


def run_simulated_workers(address, n_workers):
    """Run `n_workers` Dask workers with simulated tasks in this process."""
    import logging

    from distributed import Worker

    from sparsedict.jobs import tasks

    logging.disable(logging.WARNING)
    tasks.run_task = simulate_task

    async def serve_workers():
        options = {"nthreads": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        workers = await asyncio.gather(
            *(Worker(address, memory_limit=0, **options) for _ in range(n_workers))
        )
        await asyncio.gather(*(worker.finished() for worker in workers))

    asyncio.run(serve_workers())


@register_benchmark("sleepers")
def benchmark_simulated_cluster(data, n_workers=128, n_hosts=4, n_signals=BILLION):
    """Measure the driver and scheduler overhead for `n_signals` signals, with tasks that only sleep."""
    _, D, alpha = data.load_workload("small")
    with (
        tempfile.TemporaryDirectory() as directory,
        start_local_cluster(0) as client,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(n_hosts):
            arguments = (client.scheduler.address, n_workers // n_hosts)
            host = multiprocessing.get_context("spawn").Process(target=run_simulated_workers, args=arguments)
            host.start()
            stack.callback(host.join)
            stack.callback(host.kill)
        stack.callback(client.retire_workers, close_workers=False)
        client.wait_for_workers(n_workers, timeout=120)
        source, target = Path(directory, "x.npy"), Path(directory, "codes")
        # The file is sparse, and is never read.
        np.lib.format.open_memmap(source, "w+", np.uint8, (n_signals, D.shape[1]))
        with start_driver_process(client, D, alpha) as encode_remotely:
            seconds, driver_cpu_time, scheduler_cpu_time, _ = encode_remotely(source, target, sharded=True)
        assert sd.load_inputs(target)["stop"].tolist() == [n_signals]
        simulated_seconds = n_signals / SIMULATED_SIGNALS_PER_SECOND
        n_tasks = len(list(target.glob("shard-*")))
    yield (
        f"`encode_file` sharded, {n_signals:,} signals, {n_workers} simulated workers",
        format_duration(seconds),
        f"no overhead {format_duration(simulated_seconds / n_workers)}",
        f"{simulated_seconds / n_workers / seconds:.0%}",
        f"{n_tasks:,} tasks cost the driver {driver_cpu_time / simulated_seconds:.3%} of the workers' time, "
        f"and the scheduler {scheduler_cpu_time / simulated_seconds:.2%}; "
        f"at {SIMULATED_SIGNALS_PER_SECOND:,}/s each, "
        f"they support about {simulated_seconds / max(driver_cpu_time, scheduler_cpu_time):,.0f} workers",
    )


@register_benchmark("cluster_learning")
def benchmark_cluster_learning(data, n_atoms=16_000, n_features=768, n_steps=2):
    """Measure parallel efficiency: serial time over twice the two-worker time, data transfer included."""
    X, planted_atoms, alpha = make_sparse_signals(n_features, n_atoms, 9 * n_atoms // 8, 16)
    init = planted_atoms + X[:n_atoms] / 2  # Resembles partially converged atoms.
    with start_local_cluster(2) as client:
        executor = client.get_executor(pure=False)
        for method, coding_options in (
            ("online", {"alpha": alpha}),
            ("batch", {"alpha": alpha}),
            ("ksvd", {"n_nonzero": 16}),
        ):

            def run_learning(
                X=X, n_atoms=n_atoms, executor=None, options=coding_options | {"method": method}
            ):
                return sd.learn_dictionary(
                    X,
                    n_atoms,
                    init=init[:n_atoms],
                    max_steps=n_steps,
                    tol=0,
                    random_state=0,
                    n_threads=1,
                    executor=executor,
                    **options,
                )

            for warmup_executor in (executor, None):  # Loads the kernels.
                run_learning(X[:512], 4096, warmup_executor)
            seconds, driver_cpu_time, worker_cpu_time, distributed_model = measure_cpu_times(
                client, lambda: run_learning(executor=executor)
            )
            serial_seconds, local_model = time_call(run_learning)
            relative_difference = (
                distributed_model.history["objective"][-1] / local_model.history["objective"][-1] - 1
            )
            yield (
                f"Learning {n_atoms:,} atoms of {n_features}, {method}, {n_steps} steps, two Dask workers",
                format_duration(seconds),
                f"one thread {format_duration(serial_seconds)}",
                f"{serial_seconds / seconds:.2f}×",
                f"efficiency {serial_seconds / seconds / 2:.0%}; "
                f"the driver takes {driver_cpu_time / worker_cpu_time:.0%} of the "
                f"workers' CPU time; the objective differs by {abs(relative_difference):.0e}",
            )


@register_benchmark("streaming")
def benchmark_streamed_learning(data, n_signals=640_000, n_features=384, image_side=2048):
    """Measure the time and the peak memory of one epoch over a 1 GB matrix, and over an image's patches."""
    X, _, _ = make_sparse_signals(n_features, 128, min(n_signals, 20_000), 4)
    with tempfile.TemporaryDirectory() as directory:
        matrix_path, image_path = Path(directory, "x.h5"), Path(directory, "image.png")
        write_signals(matrix_path, X, n_signals)
        Image.fromarray(skimage.data.camera()).resize((image_side, image_side)).save(image_path)
        dictionary_flags = ["--atoms", 128, "--nonzero", 4, "--tol", 0]
        workloads = {
            f"{n_signals:,} rows, {method}": [matrix_path, *dictionary_flags, "--method", method]
            for method in ("online", "batch", "ksvd")
        }
        workloads[f"{n_signals:,} rows, hierarchy"] = [matrix_path, "--atoms", "8,128"]
        workloads[f"the patches of a {image_side}×{image_side} image"] = [image_path, *dictionary_flags]
        common_flags = ["--epochs", 1, "--threads", 1, "--overwrite", "-o", Path(directory, "model.h5")]
        for description, arguments in workloads.items():
            seconds, peak_mb = measure_process("-m", "sparsedict", "learn", *arguments, *common_flags)
            yield (
                f"`learn --epochs 1`, {description}, start-up included",
                format_duration(seconds),
                "",
                "",
                f"{peak_mb:.0f} MB peak",
            )


@register_benchmark("thumbnails")
def benchmark_thumbnails(data, n_images=20_000):
    photos, rng = data.load_images("kodak"), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        image_directory, dictionary_path, codes_path = (
            Path(directory, file_name) for file_name in ("thumbnails", "d.h5", "codes")
        )
        image_directory.mkdir()
        for index in range(n_images):
            y, x = rng.integers(0, 468, 2)
            Image.fromarray(photos[index % len(photos)][y : y + 32, x : x + 32]).save(
                image_directory / f"{index}.jpg"
            )
        D = sd.learn_file(sorted(image_directory.iterdir())[:500], dictionary_path, max_steps=20)
        sd.encode_file(image_directory / "0.jpg", Path(directory, "warm.h5"), D)
        seconds, peak_mb = measure_process(
            "-m",
            "sparsedict",
            "encode",
            image_directory,
            "-d",
            dictionary_path,
            "-o",
            codes_path,
            "--threads",
            1,
        )
        pooling_seconds, pooled_codes = time_call(lambda: sd.pool_codes(codes_path))
        reading_seconds, _ = time_call(
            lambda: [np.asarray(Image.open(path)) for path in image_directory.iterdir()]
        )
    assert pooled_codes.shape == (n_images, D.n_atoms)
    yield (
        f"`encode`, {n_images:,} JPEG thumbnails of 32×32, start-up included",
        f"{format_duration(seconds / n_images)} each",
        f"Pillow reads one in {format_duration(reading_seconds / n_images)}",
        "",
        f"{peak_mb:.0f} MB peak; `pool_codes` of all {format_duration(pooling_seconds)}",
    )
