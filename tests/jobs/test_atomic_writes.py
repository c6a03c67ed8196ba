"""Atomic publication of files and directories."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparsedict._files import publish_directory, write_atomically

KILLED_WRITER = """
import os, sys
from sparsedict._files import write_atomically
with write_atomically(sys.argv[1], overwrite=True) as temporary_path:
    temporary_path.write_text("incomplete")
    os._exit(9)
"""


@pytest.fixture(params=["hard links", "no hard links"])
def output_path(request, tmp_path, monkeypatch):
    def reject_link(*paths):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", reject_link)
    return tmp_path / "output" / "volume.nii.gz"


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_write_preserves_both_files_when_target_appears(output_path):
    def write_with_conflict():
        with write_atomically(output_path, overwrite=False) as temporary_path:
            temporary_path.write_text("result")
            output_path.write_text("concurrent writer")

    with pytest.raises(FileExistsError, match="was not replaced") as raised:
        write_with_conflict()
    (preserved_path,) = output_path.parent.glob("conflict-*-volume.nii.gz")
    assert preserved_path.name in str(raised.value)
    expected = {output_path.name: "concurrent writer", preserved_path.name: "result"}
    assert read_directory(output_path.parent) == expected


def test_write_deletes_files_of_killed_writer_but_not_of_live_writer(output_path):
    with write_atomically(output_path, overwrite=True) as live_path:
        live_path.write_text("live")
        live_files = read_directory(output_path.parent)
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, output_path], check=False).returncode == 9
        assert "incomplete" in read_directory(output_path.parent).values()
        with write_atomically(output_path, overwrite=False) as temporary_path:
            temporary_path.write_text("rerun")
        assert read_directory(output_path.parent) == live_files | {output_path.name: "rerun"}
    assert read_directory(output_path.parent) == {output_path.name: "live"}


def test_concurrent_writers_all_succeed(tmp_path):
    def write_output(_):
        with write_atomically(tmp_path / "entry", overwrite=True) as temporary_path:
            temporary_path.write_text("content")

    with ThreadPoolExecutor(12) as executor:
        list(executor.map(write_output, range(200)))
    assert read_directory(tmp_path) == {"entry": "content"}


def test_publish_directory_replaces_only_an_empty_directory(tmp_path):
    for name in ("source", "occupied", "empty"):
        (tmp_path / name).mkdir()
    for name in ("source/shard", "occupied/notes", "file"):
        (tmp_path / name).write_text(name)
    for name in ("occupied", "file"):
        with pytest.raises(FileExistsError):
            publish_directory(tmp_path / "source", tmp_path / name)
    publish_directory(tmp_path / "source", tmp_path / "empty")
    assert read_directory(tmp_path / "empty") == {"shard": "source/shard"}
