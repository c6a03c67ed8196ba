"""Time sparsedict and peer libraries, verify their results, and print the table for docs/benchmarks.md."""

import argparse
import warnings

import accuracy
import cluster
import coders
import convolution
import learners
import parallel_scaling
import problem_shapes
import restoration
import robustness
import structured
import sweep
import system
import threadpoolctl
from common import BENCHMARKS, SWEEPS, BenchmarkData

# Importing these modules registers their benchmarks.
BENCHMARK_MODULES = (
    coders,
    problem_shapes,
    learners,
    robustness,
    convolution,
    accuracy,
    restoration,
    sweep,
    structured,
    system,
    parallel_scaling,
    cluster,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory with kodak/, set12/ and sets/; see docs/benchmarks.md")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"benchmarks to run: {', '.join(BENCHMARKS)}; with --sweep: {', '.join(SWEEPS)}",
    )
    parser.add_argument("--sweep", action="store_true", help="run the sweeps over problem shapes instead")
    arguments = parser.parse_intermixed_args()
    data = BenchmarkData(arguments.data)
    with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for pool in threadpoolctl.threadpool_info():
            print(
                "<!--",
                *(pool.get(key) for key in ("internal_api", "version", "architecture", "num_threads")),
                "-->",
            )
        print("| Workload | sparsedict | Peer | Ratio | Check |\n|---|---|---|---|---|")
        registry, rows = SWEEPS if arguments.sweep else BENCHMARKS, []
        for name in arguments.names or registry:
            for row in registry[name](data):
                print("|", " | ".join(row), "|", flush=True)
                rows.append(row)
    if arguments.sweep:
        ratios = sorted((float(row[3][:-1]), row[0]) for row in rows if row[3])
        print(f"\nOf {len(ratios)} rows with a peer, these are below 2×:\n")
        print(*(f"- {ratio}× {label}" for ratio, label in ratios if ratio < 2), sep="\n")


if __name__ == "__main__":
    main()
