import numpy as np
import pytest

import sparsedict as sd
from sparsedict._kernels.jit import jit_kernel
from sparsedict._kernels.problem import OUTPUT_FULL, PAUSED
from sparsedict.solvers.driver import dispatch_coding_kernel, run_blocks
from sparsedict.solvers.prepared import PreparedAtoms

FLOAT64 = np.dtype(np.float64)


@jit_kernel
def write_signal_indices(start, stop, nnz, out, visit_counts):
    """Write a code of `i % 7` entries with the value i for each signal i, and count the visits."""
    for signal_index in range(start, stop):
        code_size = signal_index % 7
        if nnz + code_size > len(out.data):
            return signal_index, nnz, OUTPUT_FULL
        for atom_index in range(code_size):
            out.indices[nnz + atom_index], out.data[nnz + atom_index] = atom_index, signal_index
        out.indptr[signal_index + 1] = code_size
        visit_counts[signal_index] += 1
        nnz += code_size
    return stop, nnz, PAUSED


call_test_kernel = dispatch_coding_kernel(write_signal_indices)


def run_test_kernel(kernel, n_signals, n_threads, **options):
    """Check the codes of `kernel`, and return the number of calls from Python."""
    visit_counts, call_starts = np.zeros(n_signals, np.int64), []

    def call_kernel(start, stop, nnz, out, capacity):
        call_starts.append(start)
        return kernel(FLOAT64, start, stop, nnz, out, visit_counts)

    codes = run_blocks(call_kernel, n_signals, FLOAT64, n_threads, min_block_size=8, **options)
    code_sizes = np.arange(n_signals) % 7
    np.testing.assert_array_equal(visit_counts, 1)
    np.testing.assert_array_equal(codes.indptr, np.cumulative_sum(code_sizes, include_initial=True))
    np.testing.assert_array_equal(codes.data, np.repeat(np.arange(n_signals), code_sizes))
    np.testing.assert_array_equal(codes.indices, np.concatenate([np.arange(size) for size in code_sizes]))
    return len(call_starts)


@pytest.mark.parametrize("n_signals", [9, 17, 1000, 100_003])
@pytest.mark.parametrize("n_threads", [2, 5, 16])
def test_run_blocks_encodes_each_signal_once_while_buffers_grow(n_signals, n_threads):
    assert run_test_kernel(call_test_kernel, n_signals, n_threads, expected_nnz=0) >= 2


@pytest.mark.parametrize("is_slow", [False, True])
def test_run_blocks_supports_kernels_without_the_compiled_loop(is_slow):
    def call_python_kernel(dtype, *arguments):
        return write_signal_indices.py_func(*arguments)

    assert run_test_kernel(call_python_kernel, 1000, 2, is_slow=is_slow) == 8


def test_compiled_loop_encodes_several_blocks_per_python_call():
    assert run_test_kernel(call_test_kernel, 1000, 2) <= 2


@pytest.mark.parametrize("shape", [(300, 70), (1030, 32)])
def test_prepared_atoms_are_independent_of_thread_count(rng, dtype, shape, monkeypatch):
    monkeypatch.setattr("sparsedict._parallel._MIN_ELEMENTS_PER_TASK", 1)
    atoms = rng.standard_normal(shape) * rng.uniform(0.1, 10, (shape[0], 1))
    atoms[7] = 0

    def prepare_layouts(n_threads):
        prepared_atoms = PreparedAtoms(atoms, np.dtype(dtype), n_threads=n_threads)
        return [
            prepared_atoms.penalty_weights,
            prepared_atoms.weight_scale,
            *prepared_atoms.get_arrays_with_gram(n_threads),
            *prepared_atoms.get_int8_panels(n_threads),
        ]

    serial_layouts = prepare_layouts(1)
    np.testing.assert_equal(prepare_layouts(5), serial_layouts)
    gram = serial_layouts[5]
    unit_atoms = np.zeros((len(gram), shape[1]))
    unit_atoms[: len(atoms)] = atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-30)
    np.testing.assert_allclose(gram, unit_atoms @ unit_atoms.T, atol=1e-5)


def test_parallel_atom_preparation_reports_a_non_finite_atom(rng, monkeypatch):
    monkeypatch.setattr("sparsedict._parallel._MIN_ELEMENTS_PER_TASK", 1)
    atoms = rng.standard_normal((40, 8))
    atoms[33, 2] = np.nan
    with pytest.raises(ValueError, match="33"):
        sd.lasso(np.ones((1, 8)), atoms, 0.1, n_threads=4)
