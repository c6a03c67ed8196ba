"""Sweeps of the commands, including start-up, against equivalent scripts that use SPAMS and h5py."""

import tempfile
from pathlib import Path

import numpy as np
from common import compute_residual_norms, format_durations, make_sparse_signals, register_sweep
from learners import compute_test_objective
from system import measure_process, write_signals

import sparsedict as sd

ENCODE_SCRIPT = """
import sys, h5py, numpy, scipy.sparse, spams
source, atoms, target, alpha = sys.argv[1:]
X, D = h5py.File(source)["X"], numpy.load(atoms)
blocks = (X[start : start + 65536].T for start in range(0, len(X), 65536))
code_blocks = [spams.lasso(block, D=D.T, lambda1=float(alpha), numThreads=1).T for block in blocks]
codes = scipy.sparse.vstack(code_blocks)
with h5py.File(target, "w") as file:
    file.update(data=codes.data, indices=codes.indices, indptr=codes.indptr)
"""
LEARN_SCRIPT = """
import sys, h5py, numpy, spams
source, target, n_atoms = sys.argv[1:]
X = h5py.File(source)["X"][:]
D = spams.trainDL(X.T, K=int(n_atoms), lambda1=0.1, iter=1000, batchsize=512, numThreads=1, verbose=False)
numpy.save(target, D.T)
"""


def measure_command(*arguments):
    """Return the time and peak memory of `sparsedict *arguments`, after a run that compiles the kernels."""
    return [measure_process("-m", "sparsedict", *arguments) for _ in range(2)][1]


@register_sweep("commands")
def sweep_commands(data):
    with tempfile.TemporaryDirectory() as directory:
        source, atoms_path, output_path, peer_output_path = (
            Path(directory, name) for name in ("x.h5", "d.npy", "ours.h5", "theirs.h5")
        )
        shared_arguments = (source, "-o", output_path, "--threads", 1, "--overwrite")
        for shape in (
            (64, 256, 100, 8),
            (16, 41, 10**7, 2),
            (37, 333, 10**6, 6),
            (3072, 600, 30_000, 30),
            (20, 10_000, 10_000, 4),
        ):
            X, D, alpha = make_sparse_signals(*shape[:2], min(shape[2], 10_000), shape[3])
            write_signals(source, X, shape[2])
            np.save(atoms_path, D)
            seconds, peak_mb = measure_command(
                "encode", *shared_arguments, "-d", atoms_path, "--alpha", alpha
            )
            peer_seconds, peer_peak_mb = measure_process(
                "-c", ENCODE_SCRIPT, source, atoms_path, peer_output_path, alpha
            )
            residual = compute_residual_norms(X, D, sd.load_codes(output_path, slice(-len(X), None))).mean()
            label = "`encode`: {} features, {:,} atoms, {:,} signals of {}".format(*shape)
            yield (
                label,
                *format_durations(seconds, peer_seconds),
                f"{peak_mb:.0f} MB against {peer_peak_mb:.0f}; residual {residual:.4f}",
            )
        for patch_size, n_atoms in ((3, 17), (11, 200)):
            X, X_test = (
                data.sample_patches("kodak", patch_size, 100_000),
                data.sample_patches("set12", patch_size, 2000),
            )
            write_signals(source, X, len(X))
            seconds = measure_command("learn", *shared_arguments, "--atoms", n_atoms, "--alpha", 0.1)[0]
            peer_seconds = measure_process("-c", LEARN_SCRIPT, source, atoms_path, n_atoms)[0]
            quality_report = " against ".join(
                f"{compute_test_objective(D, X_test, 0.1):.4f}"
                for D in (sd.load(output_path).atoms, np.load(atoms_path))
            )
            yield (
                f"`learn`: {patch_size}×{patch_size}, {n_atoms} atoms",
                *format_durations(seconds, peer_seconds),
                f"objective {quality_report}",
            )
