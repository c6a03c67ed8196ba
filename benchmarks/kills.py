"""Kill `learn`, `encode` and `encode --sharded` at random times, and check that results are unchanged."""

import argparse
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sparsedict as sd


def load_result_arrays(path):
    arrays = [sd.load(path).pixel_atoms]
    if path.stem != "learn":
        codes = sd.load_codes(path)
        arrays += [codes.data, codes.indices, codes.indptr, sd.load_details(path)["gap"]]
    return arrays


def run_with_interruptions(command, target, expected, run_seconds, rng):
    """Kill and restart `command` until `target` is complete, verify it, and return the number of kills."""
    n_kills = 0
    while not target.exists() or target.with_name(target.name + ".partial").exists():
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        try:
            stderr = child.communicate(timeout=rng.uniform(0.1, 1.05) * run_seconds)[1]
            assert child.returncode == 0 or "exists" in stderr, stderr
            break
        except subprocess.TimeoutExpired:
            child.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
            child.communicate()
            n_kills += 1
    assert all(map(np.array_equal, load_result_arrays(target), expected, strict=True))
    shutil.rmtree(target) if target.is_dir() else target.unlink()
    return n_kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=100, help="the minimum total number of kills")
    min_kills, rng = parser.parse_args().count, random.Random(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs would inherit SIG_IGN.
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        np.save(directory / "x.npy", np.random.default_rng(0).standard_normal((1_000_000, 32), np.float32))
        np.save(directory / "signals.npy", np.load(directory / "x.npy").reshape(400, -1)[:100])
        filters = sd.Filters(np.random.default_rng(1).standard_normal((8, 16), np.float32), alpha=10)
        sd.save(directory / "filters.h5", filters)
        for output_name, subcommand, source, options in (
            ("learn.h5", "learn", "x.npy", ["--atoms", "64", "--steps", "700", "--tol", "0"]),
            ("encode.h5", "encode", "x.npy", ["-d", directory / "d.h5"]),
            ("sharded", "encode", "x.npy", ["-d", directory / "d.h5", "--sharded"]),
            ("convolution.h5", "encode", "signals.npy", ["-d", directory / "filters.h5", "--axes", "NT"]),
        ):
            target = directory / output_name
            command = [
                sys.executable,
                "-m",
                "sparsedict",
                subcommand,
                directory / source,
                "-o",
                target,
                *options,
            ]
            for _ in range(2):  # The first run may compile kernels.
                start = time.monotonic()
                subprocess.run([*command, "--overwrite"], check=True, stdout=subprocess.DEVNULL)
            run_seconds, expected, n_kills = time.monotonic() - start, load_result_arrays(target), 0
            target.replace(directory / ("d.h5" if subcommand == "learn" else f"reference-{output_name}"))
            while n_kills < min_kills / 4:
                n_kills += run_with_interruptions(command, target, expected, run_seconds, rng)
            print(f"{target.stem}: identical after {n_kills} kills")


if __name__ == "__main__":
    main()
