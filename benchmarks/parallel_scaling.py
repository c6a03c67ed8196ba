"""Simulate the speed-up on 16 threads, and measure the speed-up on two threads.

The simulation runs the tasks of each parallel region one after another, times them, and schedules these
times on the workers. It is an upper bound, since it ignores the GIL, thread wake-ups and memory bandwidth.
The fraction of the time that holds the GIL is reported beside it: the speed-up cannot exceed its reciprocal.

Run as a script, this also prints the simulated time that is not spent in balanced parallel work, by function.
The sampling profilers require Linux.
"""

import argparse
import collections
import contextlib
import ctypes
import heapq
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numba
import numpy as np
import threadpoolctl
from common import BenchmarkData, format_duration, make_sparse_signals, register_benchmark, time_interleaved

import sparsedict as sd
from sparsedict import _parallel

N_WORKERS = 16
SAMPLING_INTERVAL = 2e-4
"""The interval of the sampling profilers, in seconds."""
PACKAGE_DIRECTORY = str(Path(sd.__file__).parent)


class Region(NamedTuple):
    """One call of `parallel_map` on several threads."""

    caller_name: str
    n_workers: int
    task_times: list[float]

    def compute_makespan(self):
        """Return the duration of the region if each task starts on the first idle worker."""
        finish_times = [0.0] * self.n_workers
        for task_time in self.task_times:
            heapq.heapreplace(finish_times, finish_times[0] + task_time)
        return max(finish_times)


class RegionRecorder:
    """Runs parallel regions serially, and records their task times. Nested regions are part of their task."""

    def __init__(self, clock):
        self.clock, self.regions, self.is_in_task = clock, [], False
        self.serial_times_by_function = collections.Counter()
        self.last_sample_time = clock()

    def run_region(self, function, items, n_threads):
        """Replace `parallel_map`."""
        if self.is_in_task or min(n_threads, len(items)) <= 1:
            return [function(item) for item in items]
        region, results = Region(find_function_name(sys._getframe(1)), n_threads, []), []
        self.regions.append(region)
        self.record_sample(None, sys._getframe(1))
        self.is_in_task = True
        for item in items:
            start_time = self.clock()
            results.append(function(item))
            region.task_times.append(self.clock() - start_time)
        self.last_sample_time, self.is_in_task = self.clock(), False
        return results

    def record_sample(self, signal_number, frame):
        """Attribute the time since the last sample to the function of `frame`, unless a task is running."""
        if not self.is_in_task:
            elapsed_time = self.clock() - self.last_sample_time
            self.serial_times_by_function[find_function_name(frame)] += elapsed_time
            self.last_sample_time = self.clock()

    def time_serial_remainder(self, workload):
        """Run `workload` for `N_WORKERS` threads, and return its time outside the tasks."""
        parallel_map = _parallel.parallel_map
        with contextlib.ExitStack() as exit_stack:
            for name, module in list(sys.modules.items()):
                if name.startswith("sparsedict.") and vars(module).get("parallel_map") is parallel_map:
                    exit_stack.enter_context(mock.patch.object(module, "parallel_map", self.run_region))
            self.last_sample_time = start_time = self.clock()
            workload(N_WORKERS)
            total_time = self.clock() - start_time
        return total_time - sum(sum(region.task_times) for region in self.regions)


def find_function_name(frame):
    """Return the innermost function on the stack of `frame` that is in the package, except `_parallel`."""
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(PACKAGE_DIRECTORY) and path != _parallel.__file__:
            return f"{Path(path).relative_to(PACKAGE_DIRECTORY)}:{frame.f_code.co_qualname}"
        frame = frame.f_back
    return "(benchmark)"


@contextlib.contextmanager
def run_interval_timer():
    """Send SIGALRM every `SAMPLING_INTERVAL` seconds, and ignore it afterwards. Usable as a decorator."""
    signal.setitimer(signal.ITIMER_REAL, SAMPLING_INTERVAL, SAMPLING_INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def simulate_workers(workload, clock, repeats):
    """Return the one-thread time, the serial remainder and the regions, as minima over `repeats` runs."""
    one_thread_times, serial_times, recorders = [], [], [RegionRecorder(clock) for _ in range(repeats)]
    for recorder in recorders:
        start_time = clock()
        workload(1)
        one_thread_times.append(clock() - start_time)
        serial_times.append(recorder.time_serial_remainder(workload))
    regions = [
        repetitions[0]._replace(task_times=np.min([region.task_times for region in repetitions], axis=0))
        for repetitions in zip(*(recorder.regions for recorder in recorders), strict=True)
    ]
    return min(one_thread_times), min(serial_times), regions


def measure_gil_fraction(workload):
    """Return the fraction of the timer signals that interrupt the simulated run while it holds the GIL.

    A Python signal handler always holds the GIL, so a compiled handler counts the samples in an eventfd.
    """
    libc, counter_descriptor = ctypes.CDLL(None), os.eventfd(1)
    has_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", libc))
    add_to_counter = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_uint64)(("eventfd_write", libc))

    @numba.cfunc("void(intc)")
    def count_sample(signal_number):
        add_to_counter(counter_descriptor, (has_gil() << 32) + 1)

    libc.signal(signal.SIGALRM, ctypes.c_void_p(count_sample.address))
    RegionRecorder(time.perf_counter).time_serial_remainder(run_interval_timer()(workload))
    n_samples_with_gil, n_samples = divmod(os.eventfd_read(counter_descriptor), 1 << 32)
    os.close(counter_descriptor)
    return n_samples_with_gil / n_samples


def attribute_lost_time(workload, clock, serial_time, regions):
    """Return `serial_time` by function, and the time that `regions` take beyond a perfectly balanced load."""
    recorder = RegionRecorder(clock)
    signal.signal(signal.SIGALRM, recorder.record_sample)
    recorder.time_serial_remainder(run_interval_timer()(workload))
    lost_times, sampled_times = collections.Counter(), recorder.serial_times_by_function
    del sampled_times["(benchmark)"]
    for name, sampled_time in sampled_times.items():
        lost_times[f"serial     {name}"] = serial_time * sampled_time / sampled_times.total()
    for region in regions:
        idle_time = region.compute_makespan() - sum(region.task_times) / N_WORKERS
        lost_times[f"imbalance  {region.caller_name}"] += idle_time
    return lost_times


def make_small_learning(data):
    X = data.sample_patches("kodak", 8, 100_000)
    return lambda n_threads: sd.learn_dictionary(X, 256, alpha=0.15, random_state=0, n_threads=n_threads)


def make_large_learning(data):
    X, _, _ = make_sparse_signals(384, 4096, 40_000, 20)
    options = {"n_nonzero": 20, "max_steps": 20, "random_state": 0}
    return lambda n_threads: sd.learn_dictionary(X, 4096, n_threads=n_threads, **options)


def make_denoising(data):
    image = next(image for image in data.load_images("set12") if image.shape == (512, 512))
    noisy_image = (image + 25 * np.random.default_rng(0).standard_normal(image.shape)).astype(np.float32)
    return lambda n_threads: sd.denoise(noisy_image, 25, random_state=0, n_threads=n_threads)


def make_lasso(workload_name):
    def make_workload(data):
        X, D, alpha = data.load_workload(workload_name)
        return lambda n_threads: sd.lasso(X, D, alpha, n_threads=n_threads)

    return make_workload


def make_small_omp(data):
    X, D, _ = data.load_workload("small")
    return lambda n_threads: sd.omp(X, D, n_nonzero=10, n_threads=n_threads)


def make_large_omp(data):
    X, D, _ = make_sparse_signals(384, 4096, 4096, 20)
    return lambda n_threads: sd.omp(X, D, n_nonzero=20, n_threads=n_threads)


WORKLOADS = {
    "learn_256": ("Learning 256 atoms of 8×8", make_small_learning),
    "learn_4096": ("Learning 4,096 atoms of 384 features, 20 steps", make_large_learning),
    "denoise": ("Denoising 512×512", make_denoising),
    "lasso_small": ("Lasso, 64 × 256", make_lasso("small")),
    "lasso_medium": ("Lasso, 256 × 1,024", make_lasso("medium")),
    "lasso_large": ("Lasso, 256 × 16,384", make_lasso("large")),
    "omp_small": ("OMP, 64 × 256", make_small_omp),
    "omp_large": ("OMP, 384 × 4,096", make_large_omp),
}
"""For each command-line name, a label and a function that returns ``workload(n_threads)`` for the data."""


def measure_scaling(label, workload, clock=time.perf_counter, repeats=3, should_time_two_threads=True):
    """Return a table row for `workload`, its simulated time, and its lost time by function."""
    workload(2)  # Compiles the kernels, and imports every module that has a parallel region.
    one_thread_time, serial_time, regions = simulate_workers(workload, clock, repeats)
    simulated_time = serial_time + sum(region.compute_makespan() for region in regions)
    report = f"{measure_gil_fraction(workload):.1%} holds the GIL"
    if should_time_two_threads:
        times, _ = time_interleaved(lambda: workload(1), lambda: workload(2), repeats=3 * repeats)
        report += f"; {times[0] / times[1]:.2f}× measured on two threads"
    row = (
        f"{label}, simulated on {N_WORKERS} threads",
        format_duration(simulated_time),
        f"one thread {format_duration(one_thread_time)}",
        f"{one_thread_time / simulated_time:.1f}×",
        report,
    )
    return row, simulated_time, attribute_lost_time(workload, clock, serial_time, regions)


@register_benchmark("parallel_scaling")
def benchmark_parallel_scaling(data):
    for label, make_workload in WORKLOADS.values():
        yield measure_scaling(label, make_workload(data))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory with kodak/ and set12/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", choices=WORKLOADS, help="the workloads to run; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="the number of simulated runs per workload")
    parser.add_argument("--functions", type=int, default=12, help="the number of functions to list")
    parser.add_argument(
        "--cpu-time", action="store_true", help="on a busy machine: use CPU time, and skip the two-thread run"
    )
    arguments = parser.parse_intermixed_args()
    data = BenchmarkData(arguments.data)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    with threadpoolctl.threadpool_limits(1):
        for name in arguments.names or WORKLOADS:
            label, make_workload = WORKLOADS[name]
            row, simulated_time, lost_times = measure_scaling(
                label, make_workload(data), clock, arguments.repeats, not arguments.cpu_time
            )
            print(" | ".join(row))
            for description, lost_time in lost_times.most_common(arguments.functions):
                print(f"  {lost_time / simulated_time:6.1%}  {description}", flush=True)


if __name__ == "__main__":
    main()
