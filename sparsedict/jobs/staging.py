"""Outputs that are built in a job directory and then published by one rename."""

import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from .._files import (
    check_output,
    get_file_signature,
    publish_directory,
    publish_file,
    resolve_path,
    resolve_paths,
    write_atomically,
)
from ..storage.container import INDEX_NAME
from ..storage.shards import SHARD_NAME_PATTERN, make_shard_names

_FILE_MANAGER_METADATA_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini", ".directory")


def is_file_manager_metadata(path: Path) -> bool:
    """Return whether a file manager created `path`. AppleDouble files, named "._NAME", are included."""
    return path.name in _FILE_MANAGER_METADATA_NAMES or path.name.startswith("._")


class StagedOutput(Protocol):
    """The single output of a job, which is written at `staging_path`."""

    staging_path: Path

    def check_target(self, input_paths: Sequence[Path], *, overwrite: bool) -> None:
        """Raise an error if the target is one of `input_paths` or exists without `overwrite`."""

    def get_signature(self, path: Path) -> list[int]:
        """Return a signature of the output at `path` that publishing does not change."""

    def move_to_target(self, *, overwrite: bool) -> None:
        """Move the output to the target. Raise FileExistsError if the target may not be replaced."""

    def roll_back(self) -> None:
        """Undo an incomplete publication, or delete the backup that a complete publication left."""


class StagedFile:
    """A `StagedOutput` that is one file."""

    def __init__(self, target: Path, job_directory: Path) -> None:
        self.target = target
        self.staging_path = job_directory / "result.tmp"

    def check_target(self, input_paths: Sequence[Path], *, overwrite: bool) -> None:
        check_output(self.target, input_paths, overwrite=overwrite)

    def get_signature(self, path: Path) -> list[int]:
        return get_file_signature(path)

    def move_to_target(self, *, overwrite: bool) -> None:
        publish_file(self.staging_path, resolve_path(self.target), overwrite=overwrite)

    def roll_back(self) -> None:
        """Do nothing: publishing a file is a single atomic step."""


class StagedShardDirectory:
    """A `StagedOutput` that is a directory of shards. The target must be absent, empty or sharded codes."""

    def __init__(self, target: Path, job_directory: Path) -> None:
        self.target = target
        self.staging_path = job_directory / "result"
        self._job_directory = job_directory
        self._rename_journal_path = job_directory / "gathered.job"
        self._backup_path = job_directory / "replaced"

    def check_target(self, input_paths: Sequence[Path], *, overwrite: bool) -> None:
        target, resolved_target = self.target, resolve_path(self.target)
        if not resolved_target.is_dir():
            if resolved_target.exists():
                raise NotADirectoryError(f"the output {target} is a file, but sharded codes need a directory")
            check_output(target, input_paths, overwrite=overwrite)
            return
        if os.path.ismount(resolved_target) or resolved_target == resolve_path(os.curdir):
            raise ValueError(
                f"the output {target} is a mount point or the working directory; specify a subdirectory"
            )
        if any(os.path.dirname(path) == str(resolved_target) for path in resolve_paths(input_paths)):
            raise ValueError(f"the output {target} contains an input; specify another directory")
        existing_names = {
            path.name for path in resolved_target.iterdir() if not is_file_manager_metadata(path)
        }
        existing_shard_names = set(filter(SHARD_NAME_PATTERN.fullmatch, existing_names))
        if (
            unrecognized_names := existing_names
            - existing_shard_names
            - ({INDEX_NAME} if existing_shard_names else set())
        ):
            raise FileExistsError(
                f"{target} contains {min(unrecognized_names)}, which is not a shard; specify another "
                "directory"
            )
        if existing_names and not overwrite:
            raise FileExistsError(f"{target} exists; specify --overwrite (overwrite=True) to replace it")

    def get_signature(self, path: Path) -> list[int]:
        return get_file_signature(path / INDEX_NAME)

    def collect_shards(self, shard_paths: Sequence[Path]) -> None:
        """Move `shard_paths` into `staging_path` and record the renames in a journal for `roll_back`."""
        original_names_by_final_name = dict(
            zip(make_shard_names(len(shard_paths)), (path.name for path in shard_paths), strict=True)
        )
        with write_atomically(self._rename_journal_path, overwrite=True) as temporary_path:
            temporary_path.write_text(json.dumps(original_names_by_final_name))
        self.staging_path.mkdir()
        moved_paths: dict[str, Path] = {}
        for final_name, original_name in original_names_by_final_name.items():
            final_path = self.staging_path / final_name
            if original_name in moved_paths:  # The same input was specified twice.
                shutil.copyfile(moved_paths[original_name], final_path)
            else:
                os.replace(self._job_directory / original_name, final_path)
                moved_paths[original_name] = final_path

    def move_to_target(self, *, overwrite: bool) -> None:
        resolved_target = resolve_path(self.target)
        if resolved_target.is_dir():
            self.check_target([], overwrite=overwrite)  # Files may have been added while the job ran.
            shutil.copymode(resolved_target, self.staging_path)
            if overwrite:  # A rename cannot replace a non-empty directory.
                os.replace(resolved_target, self._backup_path)
            else:
                for path in filter(is_file_manager_metadata, list(resolved_target.iterdir())):
                    path.unlink()
        publish_directory(self.staging_path, resolved_target)

    def roll_back(self) -> None:
        if self.staging_path.exists():
            if self._backup_path.exists() and not self.target.exists():
                publish_directory(self._backup_path, resolve_path(self.target))
            # In reverse order, each moved shard overwrites any incomplete duplicate of that shard.
            original_names_by_final_name = json.loads(self._rename_journal_path.read_text())
            for final_name, original_name in reversed(original_names_by_final_name.items()):
                with contextlib.suppress(FileNotFoundError):
                    os.replace(self.staging_path / final_name, self._job_directory / original_name)
            shutil.rmtree(self.staging_path)
        if self._backup_path.exists():
            shutil.rmtree(self._backup_path)
