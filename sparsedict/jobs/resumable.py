"""Resumable jobs: a locked directory that stores finished shards until the output is published."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .._files import (
    get_file_signature,
    hold_lock,
    publish_file_or_save_conflict,
    resolve_path,
    resolve_paths,
    truncate_filename,
    write_atomically,
)
from .staging import StagedOutput, is_file_manager_metadata

# These names are stored on disk. Changing any of them prevents jobs of earlier releases from resuming.
_DIRECTORY_SUFFIX = ".partial"
_SHARD_SUFFIX = ".piece"
_RECORD_SUFFIX = ".job"
_LOCK_NAME = "lock.job"
_MANIFEST_NAME = "settings.job"
_PUBLISHED_SIGNATURE_NAME = "published.job"
_SETTINGS_KEY = "settings"
_INPUT_FINGERPRINT_KEY = "inputs"
_INPUTS_MAY_CHANGE_KEY = "awaits_mending"


def _convert_to_json_value(value: Any) -> Any:
    """Return a JSON-serializable equivalent of `value`. An array is represented by its digest."""
    if isinstance(value, Path | slice):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return [array.dtype.str, array.shape, xxhash.xxh3_128_hexdigest(array.tobytes())]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise TypeError(f"a job setting must be a number, a string or an array, got {value!r}")


def compute_fingerprint(value: Any) -> str:
    """Return a hash of `value` that is the same in every process and release."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=_convert_to_json_value).encode())


def make_job_directory_name(output_name: str) -> str:
    """Return ``output_name + ".partial"``. If that exceeds the file name limit, truncate and add a hash."""
    full_name = output_name + _DIRECTORY_SUFFIX
    if truncate_filename(output_name, _DIRECTORY_SUFFIX) == full_name:
        return full_name
    return truncate_filename(output_name, f"-{compute_fingerprint(output_name)[:8]}{_DIRECTORY_SUFFIX}")


def get_shard_path(job_directory: Path, shard_name: str) -> Path:
    """Return the path of the shard `shard_name` in `job_directory`."""
    return job_directory / f"{shard_name}{_SHARD_SUFFIX}"


def read_record(path: Path) -> Any:
    """Return the JSON value stored at `path`, or None if the file does not exist."""
    return json.loads(path.read_text()) if path.exists() else None


def write_record(path: Path, record: Any) -> None:
    """Store `record` as JSON at `path`, atomically."""
    with write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_text(json.dumps(record))


def _is_disposable(path: Path) -> bool:
    return path.suffix in (_SHARD_SUFFIX, _RECORD_SUFFIX, ".tmp") or is_file_manager_metadata(path)


class ResumableJob:
    """The on-disk state of a job that writes `target`.

    Each unit of finished work is a shard: a file in `directory` that is written atomically. It stores codes,
    a learner's checkpoint, or the record of a restored file. A job with one output calls `stage_output`,
    writes the output and calls `publish_output`. A job with several outputs calls `lock_target`, and
    publishes each output.

    Attributes
    ----------
    inputs_may_have_changed : bool
        Whether the previous run failed on invalid input, which may have been modified. Each shard must be
        verified against its input before it is reused.
    """

    def __init__(self, target: Path, *, overwrite: bool, directory: Path | None = None) -> None:
        resolved_target = resolve_path(target)
        self.target = target
        self.overwrite = overwrite
        self.directory = directory or resolved_target.parent / make_job_directory_name(resolved_target.name)
        self.inputs_may_have_changed = False
        self._input_paths: Sequence[Path] = ()
        self._input_setting_names: Sequence[str] = ()
        self._manifest: dict[str, Any] = {}

    def has_shards(self) -> bool:
        return any(self.directory.glob(f"[!.]*{_SHARD_SUFFIX}"))

    def discard_shards(self) -> None:
        self._delete_files(f"*{_SHARD_SUFFIX}")

    @contextlib.contextmanager
    def lock_target(self) -> Iterator[None]:
        """Lock `target` against concurrent jobs. On exit, delete `directory` unless it contains shards.

        On a file system without locks the job runs unlocked; its shards and outputs are still atomic.
        """
        is_job_directory = any(self.directory.glob(f"*{_RECORD_SUFFIX}"))
        if not is_job_directory and not all(map(_is_disposable, self.directory.glob("*"))):
            raise FileExistsError(
                f"cannot use {self.directory} for target={self.target}: it is not empty and contains no job "
                "manifest; remove it or specify another target"
            )
        self.directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(self._remove_directory_if_empty)  # Runs after the lock file is deleted.
            try:
                exit_stack.enter_context(hold_lock(self.directory / _LOCK_NAME))
            except BlockingIOError:
                raise OSError(f"another job is writing {self.target}") from None
            self._delete_temporary_files()
            exit_stack.callback(self._delete_obsolete_files)
            yield

    @contextlib.contextmanager
    def stage_output(
        self,
        staged_output: StagedOutput,
        settings: Mapping[str, Any],
        input_paths: Sequence[Path],
        *,
        restart: bool,
        protected_paths: Sequence[Path] = (),
        input_setting_names: Sequence[str] = (),
    ) -> Iterator[None]:
        """Validate and lock the target of `staged_output`, and reuse existing shards unless `restart`.

        Raise ValueError if the previous run had different `settings` or input files, or if the target is in
        `input_paths` or `protected_paths`. The settings in `input_setting_names` describe the input files,
        and may change whenever the input files may change.
        """
        self._input_paths, self._input_setting_names = input_paths, input_setting_names
        self._manifest = {
            _SETTINGS_KEY: json.loads(json.dumps(settings, default=_convert_to_json_value)),
            _INPUT_FINGERPRINT_KEY: self._compute_input_fingerprint(),
        }
        staged_output.check_target(
            [*input_paths, *protected_paths], overwrite=self._is_target_replaceable(staged_output)
        )
        with self.lock_target():
            staged_output.roll_back()
            # Another job may have published the target between the first `check_target` and `lock_target`.
            staged_output.check_target([], overwrite=self._is_target_replaceable(staged_output))
            if restart or not ((self.directory / _MANIFEST_NAME).exists() and self.has_shards()):
                self.discard_shards()
            else:
                self._check_resumable()
            self._write_manifest(inputs_may_change=self.inputs_may_have_changed)
            try:
                yield
            finally:
                staged_output.roll_back()

    def allow_input_changes(self) -> None:
        """Record in the manifest that the next run may resume with modified input files."""
        self._write_manifest(inputs_may_change=True)

    @contextlib.contextmanager
    def allow_input_changes_on_error(self) -> Iterator[None]:
        """On ValueError or OSError, record that an interrupted run may resume with modified input files."""
        try:
            yield
        except ValueError, OSError:
            with contextlib.suppress(OSError):  # A lock or write error must not mask the input error.
                if (manifest_path := self.directory / _MANIFEST_NAME).exists():
                    with hold_lock(self.directory / _LOCK_NAME):
                        write_record(
                            manifest_path, read_record(manifest_path) | {_INPUTS_MAY_CHANGE_KEY: True}
                        )
            raise

    def publish_output(self, staged_output: StagedOutput) -> None:
        """Move the complete `staged_output` to the target, and discard the shards."""
        if self._compute_input_fingerprint() != self._manifest[_INPUT_FINGERPRINT_KEY]:
            raise ValueError(f"the input changed while {self.target} was being written")
        overwrite = self._is_target_replaceable(staged_output)
        write_record(
            self.directory / _PUBLISHED_SIGNATURE_NAME,
            staged_output.get_signature(staged_output.staging_path),
        )
        if (
            staged_output.staging_path.is_file() and not self.has_shards()
        ):  # The staged file is the only copy.
            publish_file_or_save_conflict(staged_output.staging_path, self.target, overwrite=overwrite)
            return
        try:
            staged_output.move_to_target(overwrite=overwrite)
        except FileExistsError as error:
            overwrite_hint = "" if overwrite else " or specify --overwrite (overwrite=True)"
            raise FileExistsError(
                f"{self.target} changed while the job ran and was not replaced. The finished work is in "
                f"{self.directory}; move {self.target}{overwrite_hint}, and rerun"
            ) from error
        self.discard_shards()

    def _is_target_replaceable(self, staged_output: StagedOutput) -> bool:
        """Return whether `overwrite` is set, or the target was published by a killed run of this job."""
        if self.overwrite:
            return True
        signature = read_record(self.directory / _PUBLISHED_SIGNATURE_NAME)
        if signature is None or signature != staged_output.get_signature(self.target):
            return False
        manifest = read_record(self.directory / _MANIFEST_NAME)
        return manifest is not None and not self._find_changed_settings(manifest, compare_inputs=True)

    def _find_changed_settings(self, stored_manifest: dict[str, Any], *, compare_inputs: bool) -> list[str]:
        """Return the names of the settings that differ from `stored_manifest`. A missing setting is None."""
        stored_settings, current_settings = stored_manifest[_SETTINGS_KEY], self._manifest[_SETTINGS_KEY]
        changed_names = [
            name
            for name in stored_settings | current_settings
            if stored_settings.get(name) != current_settings.get(name)
        ]
        if not compare_inputs:
            return [name for name in changed_names if name not in self._input_setting_names]
        is_same_input = stored_manifest[_INPUT_FINGERPRINT_KEY] == self._manifest[_INPUT_FINGERPRINT_KEY]
        return changed_names if is_same_input else ["the input", *changed_names]

    def _check_resumable(self) -> None:
        stored_manifest = read_record(self.directory / _MANIFEST_NAME)
        self.inputs_may_have_changed = stored_manifest.get(_INPUTS_MAY_CHANGE_KEY, False)
        if changed_names := self._find_changed_settings(
            stored_manifest, compare_inputs=not self.inputs_may_have_changed
        ):
            raise ValueError(
                f"{self.target} has an unfinished job, and {', '.join(changed_names)} changed since it "
                "started; rerun it with the original arguments to resume, or specify --restart "
                f"(restart=True) to discard {self.directory}"
            )

    def _write_manifest(self, *, inputs_may_change: bool) -> None:
        manifest = self._manifest | {_INPUTS_MAY_CHANGE_KEY: inputs_may_change}
        write_record(self.directory / _MANIFEST_NAME, manifest)

    def _compute_input_fingerprint(self) -> str:
        input_paths = self._input_paths
        return compute_fingerprint(
            list(zip(resolve_paths(input_paths), map(get_file_signature, input_paths), strict=True))
        )

    def _delete_files(self, glob_pattern: str) -> None:
        for path in self.directory.glob(glob_pattern):
            path.unlink(missing_ok=True)

    def _delete_temporary_files(self) -> None:
        self._delete_files("*.tmp")
        self._delete_files("*.tmp.*")  # A staged output may end in the extension of its format.

    def _delete_obsolete_files(self) -> None:
        """Delete the temporary files and, if no shard remains, the job's record files."""
        with contextlib.suppress(OSError):
            self._delete_temporary_files()
            if not self.has_shards():
                for path in list(self.directory.iterdir()):
                    if _is_disposable(path) and path.name != _LOCK_NAME:
                        path.unlink()

    def _remove_directory_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.directory.rmdir()
