"""Restoring a file or a directory of files, preserving axes, dtype, alpha channel and metadata."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, Self

from .. import _checks
from .._files import (
    InvalidInputsError,
    OutputPlan,
    ProgressCallback,
    get_file_signature,
    publish_file_or_save_conflict,
    resolve_path,
)
from ..io.arrays import StoredArray, array_cache_scope
from ..io.listing import iter_candidate_paths
from ..io.reading import get_suffix
from ..io.series import AXES_OPTION, Series
from ..io.writing import check_writable, write_series
from .decode import allocate_series
from .inputs import Source, find_inputs, infer_axes, warn_if_unlabeled_pages
from .outputs import check_output_directory, list_output_files, select_lossless_suffix
from .restorers import Restorer, restore_series
from .resumable import (
    ResumableJob,
    compute_fingerprint,
    get_shard_path,
    make_job_directory_name,
    read_record,
    write_record,
)

_MAX_IMAGE_ASPECT_RATIO = 16
"""The aspect ratio above which a 2-D array causes a warning, since it may be a multichannel recording."""
_logger = logging.getLogger("sparsedict")


def restore_files(
    source: Path,
    target: Path,
    restorer: Restorer,
    *,
    axes: str | None = None,
    dataset: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> int:
    """Restore the file `source`, or each file in that directory under its own name. Return the file count.

    An invalid file does not stop the job; all errors are reported at the end. Rerunning a directory job
    that was interrupted, or that found an invalid file, resumes it.
    """
    with array_cache_scope():
        inputs = find_inputs(source, dataset, axes=axes, skip_mixed_audio=False)
        if source.is_dir() and (inputs.matrices or inputs.sources[0].array):
            raise ValueError(
                f"there are no images, volumes or audio files in {source}; specify each array file separately"
            )
        if inputs.matrices:
            inputs = inputs.as_series([_infer_array_axes(inputs.matrices[0].array)])
        if source.is_dir():
            check_output_directory(target)
            sources = _exclude_output_directory(inputs.sources, source, target)
            job = ResumableJob(target, overwrite=overwrite, directory=_choose_job_directory(target))
            _DirectoryRestorationJob(job, sources, restorer).restore_all(progress)
            return len(sources)
        (input_file,) = inputs.sources
        all_series = input_file.read_all_series()
        output_path = target / input_file.name if target.is_dir() else target
        if target.is_dir() and not _is_writable_without_loss(output_path, all_series):
            output_path = next(
                iter_candidate_paths(output_path, select_lossless_suffix(input_file.name, all_series))
            )
        output_plan = OutputPlan([*input_file.files, *restorer.input_paths])
        for file_path in list_output_files(output_path):
            output_plan.reserve_path(file_path, overwrite=overwrite)
        warn_if_unlabeled_pages(input_file, all_series[0])
        try:
            _restore_file(input_file, all_series, output_path, restorer, overwrite=overwrite)
        except ValueError as error:
            raise ValueError(input_file.describe_error(error)) from error
        return 1


def _infer_array_axes(array: StoredArray) -> str:
    """Return the declared axes of `array`. By default, infer the axes as `denoise` does."""
    if array.axes:
        return array.axes
    array_shape = array.shape
    has_channels = len(array_shape) > 1 and (
        array_shape[-1] <= _checks.MAX_IMPLIED_CHANNELS or array_shape[0] == 1
    )
    axes = infer_axes(array, min(len(array_shape) - has_channels, 3), has_channels=False)
    if axes == "ZYX":
        _logger.warning(
            "reading %s as a volume; for independent images or a cube, specify %s NYX or YXC",
            array,
            AXES_OPTION,
        )
    elif axes == "YX" and max(array_shape) > _MAX_IMAGE_ASPECT_RATIO * min(array_shape):
        _logger.warning("reading %s as an image; for signals, specify %s TC, CT or NT", array, AXES_OPTION)
    return axes


def _exclude_output_directory(
    sources: list[Source], input_directory: Path, output_directory: Path
) -> list[Source]:
    """Return `sources` without the files in `output_directory`, if `input_directory` includes it."""
    resolved_input, resolved_output = resolve_path(input_directory), resolve_path(output_directory)
    if resolved_output == resolved_input:
        raise ValueError(f"the output {output_directory} is also an input; specify another directory")
    if resolved_input.is_relative_to(resolved_output):
        return sources
    remaining_sources = [
        source for source in sources if not resolve_path(source.path.parent).is_relative_to(resolved_output)
    ]
    if not remaining_sources:
        raise ValueError(f"all the files of {input_directory} are in the output directory {output_directory}")
    return remaining_sources


def _is_writable_without_loss(path: Path, all_series: list[Series]) -> bool:
    """Return whether the format that the extension of `path` selects can store `all_series`."""
    try:
        check_writable(path, all_series)
    except ValueError:
        return False
    return True


def _restore_file(
    source: Source, all_series: list[Series], output_path: Path, restorer: Restorer, *, overwrite: bool
) -> None:
    check_writable(output_path, all_series)
    with allocate_series(all_series, output_path.parent) as all_output_series:
        for series, output_series in zip(all_series, all_output_series, strict=True):
            restore_series(series.load_if_small(), output_series, restorer, str(source.path))
        write_series(output_path, all_output_series, overwrite=overwrite)


def _choose_job_directory(output_directory: Path) -> Path:
    """Return the job directory, which by default is a hidden sibling of `output_directory`.

    A subdirectory is used if `output_directory` exists and is a mount point or has an unwritable parent.
    """
    resolved_output = resolve_path(output_directory)
    needs_subdirectory = resolved_output.exists() and (
        os.path.ismount(resolved_output) or not os.access(resolved_output.parent, os.W_OK)
    )
    parent_directory = resolved_output if needs_subdirectory else resolved_output.parent
    return parent_directory / make_job_directory_name(f".{resolved_output.name}")


@dataclasses.dataclass(frozen=True)
class _OutputRecord:
    """The files that were written for one input. It is stored as the job's shard for that input.

    Attributes
    ----------
    signatures : dict
        The signature of each file by name, in the order of `list_output_files`.
    input_fingerprint : str
        The hash of the input and the settings from which the files were computed.
    """

    signatures: dict[str, list[int]]
    input_fingerprint: str

    @classmethod
    def from_json(cls, stored_record: dict[str, Any]) -> Self:
        return cls(
            stored_record.get("companions", {}) | {stored_record["name"]: stored_record["stamp"]},
            stored_record["work"],
        )

    def to_json(self) -> dict[str, Any]:
        *companion_signatures, (name, signature) = self.signatures.items()
        return {
            "name": name,
            "stamp": signature,
            "work": self.input_fingerprint,
            "companions": dict(companion_signatures),
        }

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` is one of the recorded files, unmodified."""
        return self.signatures.get(path.name) == get_file_signature(path)


class _DirectoryRestorationJob:
    """A directory job that stages and records each output in `job.directory`, and then publishes the output.

    A file that still matches its record was written by this job, so it may be skipped or replaced.
    """

    def __init__(self, job: ResumableJob, sources: list[Source], restorer: Restorer) -> None:
        self._job = job
        self._sources = sources
        self._restorer = restorer
        self._has_logged_axes = False
        self._plan = OutputPlan(
            [*(path for source in sources for path in source.files), *restorer.input_paths]
        )
        for source in sources:
            self._reserve_output(job.target / source.name, source)

    def restore_all(self, progress: ProgressCallback | None) -> None:
        error_messages = []
        with self._job.lock_target():
            for completed_count, source in enumerate(self._sources):
                if progress:
                    progress(completed_count, len(self._sources))
                if not self._is_finished(source) and (error_message := self._restore_source(source)):
                    error_messages.append(error_message)
            if error_messages:
                if restored_file_count := len(self._sources) - len(error_messages):
                    error_messages.append(
                        f"The outputs of the other {restored_file_count:,} file(s) were written; fix or "
                        "remove the listed files, and rerun."
                    )
                raise InvalidInputsError(*error_messages)
            self._job.discard_shards()

    def _restore_source(self, source: Source) -> str | None:
        """Write the output for `source`. Return an error message if the input or output path is invalid."""
        try:
            all_series = source.read_all_series()
        except (ValueError, OSError) as error:
            return source.describe_error(error)
        if not self._has_logged_axes:
            warn_if_unlabeled_pages(source, all_series[0])
            self._has_logged_axes = True
        output_path = self._job.target / source.name
        try:
            if not _is_writable_without_loss(output_path, all_series):
                candidate_paths = iter_candidate_paths(
                    output_path, select_lossless_suffix(source.name, all_series)
                )
                output_path = next(
                    candidate_path for candidate_path in candidate_paths if candidate_path not in self._plan
                )
                self._reserve_output(output_path, source)
            staging_path = self._job.directory / f"result.tmp{get_suffix(output_path)}"
            _restore_file(source, all_series, staging_path, self._restorer, overwrite=True)
            self._publish_output(source, staging_path, output_path)
        except (ValueError, FileExistsError, IsADirectoryError) as error:
            return source.describe_error(error)
        return None

    def _publish_output(self, source: Source, staging_path: Path, output_path: Path) -> None:
        staged_files = dict(zip(list_output_files(output_path), list_output_files(staging_path), strict=True))
        is_replaceable_by_path = {path: self._is_replaceable(path, source) for path in staged_files}
        signatures = {
            path.name: get_file_signature(staged_path) for path, staged_path in staged_files.items()
        }
        output_record = _OutputRecord(signatures, self._compute_input_fingerprint(source))
        write_record(self._get_record_path(source), output_record.to_json())
        for path, staged_path in staged_files.items():
            resolve_path(path).parent.mkdir(parents=True, exist_ok=True)
            publish_file_or_save_conflict(staged_path, path, overwrite=is_replaceable_by_path[path])

    def _reserve_output(self, output_path: Path, source: Source) -> None:
        for path in list_output_files(output_path):
            self._plan.reserve_path(path, overwrite=self._is_replaceable(path, source))

    def _is_replaceable(self, path: Path, source: Source) -> bool:
        return self._job.overwrite or bool(
            (output_record := self._read_record(source)) and output_record.matches_file(path)
        )

    def _is_finished(self, source: Source) -> bool:
        output_record, directory = self._read_record(source), (self._job.target / source.name).parent
        return (
            output_record is not None
            and output_record.input_fingerprint == self._compute_input_fingerprint(source)
            and all(output_record.matches_file(directory / name) for name in output_record.signatures)
        )

    def _compute_input_fingerprint(self, source: Source) -> str:
        signatures = map(get_file_signature, source.files)
        return compute_fingerprint(
            [self._restorer.settings, source.axes, resolve_path(source.path), *signatures]
        )

    def _get_record_path(self, source: Source) -> Path:
        return get_shard_path(self._job.directory, compute_fingerprint(source.name))

    def _read_record(self, source: Source) -> _OutputRecord | None:
        stored_record = read_record(self._get_record_path(source))
        return None if stored_record is None else _OutputRecord.from_json(stored_record)
