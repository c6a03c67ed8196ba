"""Interrupting and resuming encode and learn jobs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sparsedict as sd
from sparsedict.jobs import tasks

if os.name != "posix":
    pytest.skip("uses signals and resource limits", allow_module_level=True)

LEARN = "learn x.npy --atoms 48 --steps 400 --tol 0 --threads 1"
ENCODE = "encode x.npy -d d.h5 --threads 1"


@pytest.fixture
def reference_codes(run_command, rng):
    """Write eight shards of signals, a dictionary, and the codes of an uninterrupted run."""
    np.save("x.npy", rng.standard_normal((8 * 65_536, 64), np.float32))
    sd.save("d.h5", sd.Dictionary(rng.standard_normal((48, 64), np.float32), alpha=8))
    run_command(f"{ENCODE} -o expected.h5")


def start_command(command_line, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "sparsedict", *command_line.split()],
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def wait_for_shard(target="out.h5"):
    deadline = time.monotonic() + 120
    while not any(Path(f"{target}.partial").glob("*.piece")):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def interrupt_command(command_line, signal_number=signal.SIGKILL):
    process = start_command(f"{command_line} -o out.h5")
    wait_for_shard()
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0


def assert_same_codes():
    assert (sd.load_codes("out.h5") != sd.load_codes("expected.h5")).nnz == 0
    np.testing.assert_array_equal(sd.load_details("out.h5")["gap"], sd.load_details("expected.h5")["gap"])
    assert not Path("out.h5.partial").exists()


@pytest.fixture
def encoded_tasks(monkeypatch):
    """Record the tasks that this process encodes."""
    recorded_tasks = []
    for task_type in (tasks.RowsTask, tasks.SeriesTask):

        def record_and_write(task, *arguments, write=task_type.write_codes):
            recorded_tasks.append(task)
            write(task, *arguments)

        monkeypatch.setattr(task_type, "write_codes", record_and_write)
    return recorded_tasks


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_encode_resumes_and_keeps_old_output_until_complete(
    reference_codes, run_command, encoded_tasks, signal_number
):
    Path("out.h5").write_text("earlier")
    interrupt_command(f"{ENCODE} --overwrite", signal_number)
    assert Path("out.h5").read_text() == "earlier"
    run_command(f"{ENCODE} -o out.h5 --overwrite")
    assert 0 < len(encoded_tasks) < 8
    assert_same_codes()


def test_sharded_encode_resumes_and_rewrites_corrupt_shard(reference_codes, run_command, encoded_tasks):
    interrupt_command(f"{ENCODE} --sharded")
    assert not Path("out.h5").exists()
    corrupt_shard, *intact_shards = Path("out.h5.partial").glob("*.piece")
    os.truncate(corrupt_shard, 999)
    assert "sharded changed" in run_command(f"{ENCODE} -o out.h5", fails=True)
    run_command(f"{ENCODE} -o out.h5 --sharded")
    assert len(encoded_tasks) == 8 - len(intact_shards)
    assert_same_codes()


def test_resumed_learn_matches_uninterrupted_run(reference_codes, run_command):
    interrupt_command(LEARN)
    assert not Path("out.h5").exists()
    assert "tol changed" in run_command("learn x.npy --atoms 48 --steps 400 -o out.h5", fails=True)
    steps = []
    resumed = sd.learn_file(
        "x.npy", "out.h5", 48, max_steps=400, tol=0.0, progress=lambda step, _: steps.append(step)
    )
    assert steps[0] > 1
    run_command(f"{LEARN} -o other.h5")
    np.testing.assert_equal(*((D.atoms, D.history) for D in (resumed, sd.load("other.h5"))))


def test_resume_rejects_changed_settings_or_input(reference_codes, run_command):
    interrupt_command(ENCODE)
    assert "alpha changed" in run_command(f"{ENCODE} -o out.h5 --alpha 9", fails=True)
    os.utime("x.npy")
    assert "the input changed" in run_command(f"{ENCODE} -o out.h5", fails=True)
    run_command(f"{ENCODE} -o out.h5 --restart")
    assert_same_codes()


def test_lock_rejects_concurrent_job_on_same_output(reference_codes, run_command):
    process = start_command(f"{ENCODE} -o out.h5")
    wait_for_shard()
    process.send_signal(signal.SIGSTOP)
    try:
        assert "another job" in run_command(f"{ENCODE} -o out.h5 --restart", fails=True)
    finally:
        process.send_signal(signal.SIGCONT)
        process.communicate()
    assert_same_codes()


def test_encode_resumes_after_exceeding_file_size_limit(reference_codes, run_command):
    import resource

    limit = Path("expected.h5").stat().st_size // 2
    process = start_command(
        f"{ENCODE} -o out.h5", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    message = process.communicate()[1]
    assert (process.returncode, message.count("\n")) == (1, 1), message
    assert "File too large" in message
    assert not Path("out.h5").exists()
    run_command(f"{ENCODE} -o out.h5")
    assert_same_codes()


def test_encode_reports_nan_row_and_reencodes_only_changed_shards(
    reference_codes, run_command, encoded_tasks
):
    X = np.load("x.npy", mmap_mode="r+")
    original_values = X[[5, 400_000], 3]
    X[[5, 400_000], 3] = 1, np.nan
    X.flush()
    assert "first in row 400000" in run_command(f"{ENCODE} -o out.h5", fails=True)
    X[[5, 400_000], 3] = original_values
    X.flush()
    encoded_tasks.clear()
    run_command(f"{ENCODE} -o out.h5")
    assert sorted(task.rows.start for task in encoded_tasks) == [0, 6 * 65_536]
    assert_same_codes()


def test_encode_reports_unreadable_image_and_reuses_other_shards(run_command, rng, encoded_tasks):
    Path("many").mkdir()
    for index in range(80):
        Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)).save(f"many/{index}.png")
    Path("many/17.png").write_bytes(b"broken")
    sd.save("d.h5", sd.Dictionary(np.eye(16)))
    assert "17.png cannot be read as an image" in run_command("encode many -d d.h5 -o out.h5", fails=True)
    Path("many/17.png").unlink()
    encoded_tasks.clear()
    assert "316 signals" in run_command("encode many -d d.h5 -o out.h5")
    assert len(encoded_tasks) == 1
