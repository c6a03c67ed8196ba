import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before any controller is created)
import threadpoolctl

import sparsedict as sd
from sparsedict._parallel import limit_blas_threads, parallel_map


def encode_patches(patches):
    return sd.lasso(patches[200:3000], patches[:200], 0.2, n_threads=2).codes


def test_calls_from_several_threads(patches):
    expected = encode_patches(patches)
    with ThreadPoolExecutor(4) as pool:
        assert all((codes != expected).nnz == 0 for codes in pool.map(encode_patches, [patches] * 8))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_call_from_a_forked_worker(patches):
    expected = encode_patches(patches)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(encode_patches, [patches]).get(60) != expected).nnz == 0


@pytest.mark.parametrize("n_threads", [1, 2])
def test_interrupt_stops_a_long_call(rng, n_threads):
    X, D = rng.standard_normal((40_000, 200), np.float32), rng.standard_normal((800, 200), np.float32)
    expected = sd.lasso(X[:200], D, 20).codes
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        sd.lasso(X, D, 0.01, n_threads=n_threads)
    assert time.monotonic() - start < 10  # the whole call would take minutes
    assert (sd.lasso(X[:200], D, 20).codes != expected).nnz == 0


def test_task_exception_propagates_to_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda item: 1 / item, [3, 2, 1, 0, 5], 2)


def test_blas_limit_is_restored_by_its_last_user():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def get_thread_counts(_=None):
        return {library["num_threads"] for library in blas.info()}

    # The test processes may start with one BLAS thread, which would hide a limit that does nothing.
    with blas.limit(limits=2):
        assert get_thread_counts() == {2}
        with limit_blas_threads():
            with limit_blas_threads():
                pass
            assert get_thread_counts() == {1}
            assert parallel_map(get_thread_counts, range(4), 2) == [{1}] * 4
        assert get_thread_counts() == {2}


def test_new_process_uses_cached_kernels_and_skips_heavy_imports():
    sd.lasso(np.eye(2), np.eye(2), 0.1)
    program = (
        "import sys, sparsedict as sd; sd.lasso([[1., 0]], [[1., 0]], .1);"
        "print({'h5py', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout.strip(), result.stderr) == ("set()", "")


def test_blas_limit_is_restored_when_another_thread_exits_last():
    entered, release = threading.Event(), threading.Event()

    def hold_limit():
        with limit_blas_threads():
            entered.set()
            release.wait(30)

    with limit_blas_threads():
        pass
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    original = blas.limit(limits=2)
    with blas.limit(limits=2):
        pass
    other_thread = threading.Thread(target=hold_limit)
    with limit_blas_threads():
        other_thread.start()
        assert entered.wait(30)
    assert {library["num_threads"] for library in blas.info()} == {1}
    release.set()
    other_thread.join()
    with original:
        assert {library["num_threads"] for library in blas.info()} == {2}


@pytest.mark.parametrize(
    "encode",
    [lambda X, D: sd.lasso(X, D, 1e-3), lambda X, D: sd.omp(X, D, max_error=0)],
    ids=["lasso", "omp"],
)
def test_interrupt_stops_a_single_huge_signal(rng, encode):
    X, D = rng.standard_normal((1, 4000), np.float32), rng.standard_normal((5000, 4000), np.float32)
    # These use the same solvers, so that no compilation is interrupted.
    sd.lasso(X, D, 150)
    sd.omp(X, D, n_nonzero=2)
    threading.Timer(1.0, signal.raise_signal, [signal.SIGINT]).start()
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        encode(X, D)
    time.sleep(0.5)
    stopped = time.process_time()
    time.sleep(0.3)
    assert stopped - start < 3
    assert time.process_time() - stopped < 0.1  # no kernel keeps running in the background
