"""Jobs on two Dask workers, with the scheduler in a separate process."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from distributed import Client

import sparsedict as sd
from sparsedict.jobs.matrix_reader import MatrixReader
from sparsedict.learning.row_readers import RowReader

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    common_arguments = [
        "--scheduler-file",
        str(directory / "scheduler.json"),
        "--host",
        "127.0.0.1",
        "--no-dashboard",
    ]
    common_arguments += ["--dashboard-address", "127.0.0.1:0"]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", f"distributed.cli.dask_{role}", *common_arguments, *options],
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        for role, *options in (
            ["scheduler", "--port", "0"],
            ["worker", "--nworkers", "2", "--nthreads", "1", "--local-directory", str(directory)],
        )
    ]
    try:
        with Client(scheduler_file=common_arguments[1], set_as_default=False, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield client
            scheduler_modules = client.run_on_scheduler(lambda: list(sys.modules))
            assert not {"numba", "h5py", "sparsedict.jobs"} & set(scheduler_modules)
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def make_kill_callback(client):
    """Return a callback that kills one worker on its first call."""
    client.wait_for_workers(2, timeout=120)
    worker_pids = list(client.run(os.getpid).values())[:1]

    def kill_worker(*_):
        while worker_pids:
            os.kill(worker_pids.pop(), signal.SIGKILL)

    return kill_worker


@pytest.mark.parametrize(
    "options",
    [
        {"n_atoms": 80, "batch_size": 700, "max_steps": 18},
        {"n_atoms": 80, "method": "batch", "observed": np.arange(64) != 3},
        {"n_atoms": 80, "method": "ksvd"},
        {"n_atoms": 2100, "alpha": 0.4, "max_steps": 2},
    ],
    ids=["online", "batch", "ksvd", "many atoms"],
)
def test_distributed_learning_scatters_signals_once_and_matches_local_run(
    client, patches, monkeypatch, options
):
    scattered_values, scatter = [], client.scatter

    def record_and_scatter(values, **keywords):
        scattered_values.extend(values)
        return scatter(values, **keywords)

    monkeypatch.setattr(client, "scatter", record_and_scatter)
    X, options = 100 * patches[:3000], {"max_steps": 4, "random_state": 0} | options
    remote = sd.learn_dictionary(X, executor=client.get_executor(pure=False), **options)
    local = sd.learn_dictionary(X, n_threads=1, **options)
    # On working sets, the rounding of a code depends on the other signals that share its batch.
    np.testing.assert_allclose(remote.atoms, local.atoms, rtol=0, atol=1e-3 if remote.n_atoms > 2048 else 0)
    assert [len(value) for value in scattered_values if not isinstance(value, sd.Dictionary)] == [1500, 1500]


def test_results_are_unchanged_when_a_worker_is_killed(client, run_command, rng):
    np.save("x.npy", rng.standard_normal((6 * 65_536, 64), np.float32))
    learn_command = "learn x.npy --atoms 16 --steps 4 --samples 9000"
    run_command(f"{learn_command} -o d.h5")
    run_command(f"{learn_command} -o remote.h5 --scheduler {client.scheduler.address}")
    executor = client.get_executor(pure=False)
    sd.learn_file(
        "x.npy",
        "killed.h5",
        16,
        max_steps=4,
        n_samples=9000,
        executor=executor,
        progress=make_kill_callback(client),
    )
    for name in ("remote.h5", "killed.h5"):
        np.testing.assert_array_equal(sd.load(name).atoms, sd.load("d.h5").atoms)

    run_command("encode x.npy -d d.h5 -o local.h5")
    run_command(f"encode x.npy -d d.h5 -o remote.h5 --overwrite --scheduler {client.scheduler.address}")
    sd.encode_file(
        "x.npy", "remote", "d.h5", sharded=True, executor=executor, progress=make_kill_callback(client)
    )
    for name in ("remote", "remote.h5"):
        assert (sd.load_codes(name) != sd.load_codes("local.h5")).nnz == 0
        np.testing.assert_array_equal(sd.load_details(name)["gap"], sd.load_details("local.h5")["gap"])


def test_workers_read_streamed_rows_and_survive_a_kill(client, tmp_path, monkeypatch, rng):
    np.save(tmp_path / "x.npy", rng.standard_normal((12_000, 16), np.float32) * (np.arange(16) > 1))
    monkeypatch.chdir(tmp_path)
    init = np.eye(16, dtype=np.float32)  # The first two atoms are unused, so signals replace them.
    options = {"init": init, "alpha": 1.0, "buffer_size": 3000, "batch_size": 700, "max_steps": 14, "tol": 0}
    local = sd.learn_file("x.npy", "local.h5", **options)
    executor, kill_worker = client.get_executor(pure=False), make_kill_callback(client)

    monkeypatch.setattr(MatrixReader, "iter_blocks", None)  # The client must read no row.
    remote = sd.learn_file("x.npy", "remote.h5", executor=executor, callback=kill_worker, **options)
    assert remote.history["n_reseeded"].any()
    np.testing.assert_allclose(remote.atoms, local.atoms, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"fit_intercept": True, "project": 8, "projection_kind": "range", "batch_size": 500, "max_steps": 10},
        {"method": "batch", "max_steps": 2},
        {"patch_size": 4, "fit_intercept": True, "batch_size": 500, "max_steps": 10},
    ],
    ids=["projection", "batch", "patches"],
)
def test_client_reads_no_signals_for_initialization_or_evaluation(
    client, tmp_path, monkeypatch, rng, options
):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", rng.standard_normal((6000, 16), np.float32))
    options, states = {"n_atoms": 16, "buffer_size": 2500, "tol": 0} | options, []
    local = sd.learn_file("x.npy", "local.h5", callback=states.append, **options)
    expected_explained_variance = states[-1].explained_variance
    monkeypatch.setattr(RowReader, "read_rows", None)
    executor = client.get_executor(pure=False)
    remote = sd.learn_file("x.npy", "remote.h5", executor=executor, callback=states.append, **options)
    np.testing.assert_allclose(remote.pixel_atoms, local.pixel_atoms, atol=1e-3)
    np.testing.assert_allclose(states[-1].explained_variance, expected_explained_variance, atol=1e-3)


def test_workers_code_complex_groups_of_signals_jointly(client, tmp_path):
    rng = np.random.default_rng(0)
    signals = rng.standard_normal((12, 10)).view(complex)
    model = sd.Dictionary(rng.standard_normal((8, 10)).view(complex), n_nonzero=2)
    np.save(tmp_path / "x.npy", signals)
    executor, options = client.get_executor(pure=False), {"group_size": [5, 7]}
    sd.encode_file(tmp_path / "x.npy", tmp_path / "codes", model, sharded=True, executor=executor, **options)
    expected_codes = model.encode(signals, **options).codes.toarray()
    np.testing.assert_allclose(sd.load_codes(tmp_path / "codes").toarray(), expected_codes)
