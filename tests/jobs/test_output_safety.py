"""Jobs replace no file without `overwrite`, and write no format under another format's extension."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sparsedict as sd
from sparsedict.jobs import restorers, tasks
from sparsedict.jobs.resumable import ResumableJob

ATOMS = np.eye(16, dtype=np.float32)
JOBS = {
    "encode": lambda target, **options: sd.encode_file("signals.npy", target, ATOMS, 1.0, **options),
    "learn": lambda target, **options: sd.learn_file("signals.npy", target, 4, max_steps=2, **options),
    "learn filters": lambda target, **options: sd.learn_file(
        "images", target, 2, convolutional=True, patch_size=4, max_steps=2, **options
    ),
    "decode": lambda target, **options: sd.decode_file("shards", target, **options),
    "merge": lambda target, **options: sd.merge_codes("shards", target, **options),
}


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    np.save("signals.npy", rng.standard_normal((100, 16), np.float32))
    Path("images").mkdir()
    for name in "ab":
        Image.fromarray(rng.integers(0, 256, (24, 24), np.uint8)).save(f"images/{name}.png")
    JOBS["encode"]("shards", sharded=True)


def make_concurrent_writer(path):
    """Return a callback that writes `path`, as another process might during a job."""

    def write_file(*_):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("concurrent writer")

    return write_file


@pytest.mark.parametrize("name", JOBS)
def test_file_created_during_job_is_not_replaced(name):
    with pytest.raises(FileExistsError, match="was not replaced"):
        JOBS[name]("out.h5", progress=make_concurrent_writer("out.h5"))
    assert Path("out.h5").read_text() == "concurrent writer"
    preserved_paths = [*Path().glob("conflict-*-out.h5"), *Path().glob("out.h5.partial/*.piece")]
    assert len(preserved_paths) == 1
    with pytest.raises(FileExistsError):
        JOBS[name]("out.h5")


@pytest.mark.parametrize("path", ["out", "out/shard-00000.h5"])
def test_sharded_encode_keeps_its_shards_when_target_appears(path, monkeypatch):
    with pytest.raises(FileExistsError, match="was not replaced"):
        JOBS["encode"]("out", sharded=True, progress=make_concurrent_writer(path))
    assert Path(path).read_text() == "concurrent writer"
    Path(path).unlink()
    monkeypatch.delattr(tasks.RowsTask, "write_codes")  # Encoding anything again would fail.
    assert JOBS["encode"]("out", sharded=True).n_signals == 100


def test_decode_does_not_replace_image_created_during_job():
    sd.encode_file("images", "codes.h5", ATOMS, 0.1)
    with pytest.raises(FileExistsError, match="was not replaced"):
        sd.decode_file("codes.h5", "out", progress=make_concurrent_writer("out/b.png"))
    assert Path("out/b.png").read_text() == "concurrent writer"


@pytest.mark.parametrize("arguments", ["images -o out", "images/a.png -o out/a.png"])
def test_denoise_does_not_replace_image_created_during_job(run_command, monkeypatch, arguments):
    def write_and_return_input(values, **options):
        make_concurrent_writer("out/a.png")()
        return values

    monkeypatch.setattr(restorers, "denoise", write_and_return_input)
    assert "was not replaced" in run_command(f"denoise {arguments}", fails=True)
    assert Path("out/a.png").read_text() == "concurrent writer"
    (preserved_path,) = Path("out").glob("conflict-*-a.png")
    np.testing.assert_array_equal(Image.open(preserved_path), Image.open("images/a.png"))


@pytest.mark.parametrize(
    ("name", "extension"),
    [
        (name, extension)
        for name in JOBS
        for extension in ("npz", "png", "mat")
        if (name, extension) != ("decode", "mat")
    ],
)
def test_hdf5_output_rejects_other_extension_before_work(name, extension):
    existing_names = sorted(os.listdir())
    with pytest.raises(ValueError, match="HDF5"):
        JOBS[name](f"out.{extension}", progress=lambda *_: pytest.fail("the job started"))
    assert sorted(os.listdir()) == existing_names


def test_only_the_same_job_may_replace_output_published_before_a_kill(monkeypatch):
    def snapshot_and_discard(job, discard_shards=ResumableJob.discard_shards):
        if job.target.exists():
            shutil.copytree(job.directory, "snapshot")
        discard_shards(job)

    with monkeypatch.context() as patch:
        patch.setattr(ResumableJob, "discard_shards", snapshot_and_discard)
        JOBS["encode"]("out.h5")
    Path("snapshot").rename("out.h5.partial")
    with pytest.raises(FileExistsError):
        sd.encode_file("signals.npy", "out.h5", ATOMS, 2.0, restart=True)
    JOBS["encode"]("out.h5")
    assert not Path("out.h5.partial").exists()


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="lists open files through /proc")
def test_job_cleans_up_where_open_files_cannot_be_deleted(monkeypatch):
    def unlink_like_windows(path, unlink=os.unlink, **options):
        if os.path.realpath(path) in map(os.path.realpath, Path("/proc/self/fd").iterdir()):
            raise PermissionError(13, "The file is open", os.fspath(path))
        unlink(path, **options)

    existing_names = set(os.listdir())
    monkeypatch.setattr(os, "unlink", unlink_like_windows)
    JOBS["encode"]("out.h5")
    JOBS["merge"]("merged.h5")
    assert set(os.listdir()) - existing_names == {"out.h5", "merged.h5"}
