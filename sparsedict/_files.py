"""Path validation, file locks and atomic writes."""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import secrets
import shutil
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

type StrPath = str | os.PathLike[str]
type ProgressCallback = Callable[[int, int], object]
"""A callback that receives the completed and the total amount of work."""

MAX_NAME_BYTES = 255
"""The maximum length of a file name on common file systems, in bytes."""
_UNSUPPORTED_FSYNC_ERRNOS = (
    errno.EINVAL,
    errno.ENOTSUP,
    errno.ENOSYS,
    errno.EACCES,
    errno.EPERM,
    errno.EBADF,
)
_SCANNED_SLOT_COUNT = 8
"""The number of writer slots scanned for stale files. A target rarely has over two concurrent writers."""
_NAME_EXCERPT_LENGTH = 40
"""The maximum characters copied from an output name into a derived name (at most 160 bytes in UTF-8)."""
_BIDI_CONTROL_CHARACTERS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def check_input_paths(sources: StrPath | Iterable[StrPath]) -> list[Path]:
    """Return `sources` as a non-empty list of paths. Raise OSError if a path does not exist."""
    try:
        paths = [
            Path(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)
        ]
    except TypeError:
        raise TypeError(f"source must be a path or paths, not {type(sources).__name__}") from None
    if not paths:
        raise ValueError("source is empty; specify at least one input path")
    for path in paths:
        path.stat()
    return paths


def resolve_path(path: StrPath) -> Path:
    """Return `path` with symbolic links resolved. A symbolic link loop is not an error."""
    return Path(os.path.realpath(path))


def resolve_paths(paths: Iterable[Path]) -> list[str]:
    """Return the resolved `paths` as strings, resolving each parent directory only once."""
    resolve_directory = functools.cache(os.path.realpath)
    return [
        os.path.realpath(path)
        if os.path.islink(path)
        else os.path.join(resolve_directory(os.path.dirname(path)), path.name)
        for path in paths
    ]


def get_file_signature(path: Path) -> list[int]:
    """Return the size and mtime of `path`, or zeros if it is inaccessible.

    The OSError is suppressed here, because it is raised again when the file is read.
    """
    try:
        stat_result = path.stat()
    except OSError:
        return [0, 0]
    return [stat_result.st_size, stat_result.st_mtime_ns]


def truncate_filename(stem: str, suffix: str) -> str:
    """Return ``stem + suffix``, with `stem` truncated so that the result fits in `MAX_NAME_BYTES`."""
    while len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix


def escape_control_characters(text: object) -> str:
    """Return `text` as one line, with control characters and undecodable bytes escaped."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or character in _BIDI_CONTROL_CHARACTERS
        else character
        for character in str(text)
    )


def format_error(error: BaseException) -> str:
    """Return the message of `error`, without the errno prefix of an OSError."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


class InvalidInputsError(ValueError):
    """An error for several invalid inputs. Each argument is one line of the message."""

    def __str__(self) -> str:
        return "\n".join(map(escape_control_characters, self.args))


class OutputPlan:
    """A job's output paths, validated before writing to reject collisions with inputs and other outputs."""

    def __init__(self, input_paths: Iterable[Path]) -> None:
        self._input_identities = {_get_file_identity(path) for path in input_paths}
        self._file_paths: set[Path] = set()
        self._directory_paths: set[Path] = set()

    def __contains__(self, target: Path) -> bool:
        resolved_target = resolve_path(target)
        return resolved_target in self._file_paths or resolved_target in self._directory_paths

    def reserve_path(self, target: Path, *, overwrite: bool) -> None:
        """Reserve `target` as an output. Raise ValueError or OSError if it is not a valid output path."""
        resolved_target = resolve_path(target)
        if _get_file_identity(target) in self._input_identities:
            raise ValueError(f"the output {target} is also an input; specify another output")
        if target in self or not self._file_paths.isdisjoint(resolved_target.parents):
            raise ValueError(f"two outputs would be written to {target}")
        if len(os.fsencode(resolved_target.name)) > MAX_NAME_BYTES:
            raise ValueError(f"the name of the output {target} exceeds the limit of {MAX_NAME_BYTES} bytes")
        if resolved_target.is_dir():
            raise IsADirectoryError(f"the output {target} is a directory; specify a file name")
        if not (ancestor := next(filter(os.path.lexists, resolved_target.parents))).is_dir():
            raise NotADirectoryError(f"cannot create the output {target}: {ancestor} is not a directory")
        if resolved_target.exists() and not resolved_target.is_file():
            raise ValueError(f"the output {target} is not a regular file")
        if resolved_target.exists() and not overwrite:
            raise FileExistsError(f"{target} exists; specify --overwrite (overwrite=True) to replace it")
        self._file_paths.add(resolved_target)
        self._directory_paths.update(resolved_target.parents)


def check_output(target: Path, input_paths: Sequence[Path], *, overwrite: bool) -> None:
    """Raise an error if `target` is in `input_paths`, or if it exists and `overwrite` is False."""
    OutputPlan(input_paths).reserve_path(target, overwrite=overwrite)


def _get_file_identity(path: Path) -> object:
    """Return a key that is equal for all paths of one file, including hard links."""
    try:
        stat_result = path.stat()
    except OSError:
        return resolve_path(path)
    return stat_result.st_dev, stat_result.st_ino


def _fsync_path(path: Path, open_flags: int) -> None:
    file_descriptor = os.open(path, open_flags)
    try:
        os.fsync(file_descriptor)
    finally:
        os.close(file_descriptor)


def _fsync_directory(directory: Path) -> None:
    """Make the renames in `directory` durable, if the file system supports fsync on directories."""
    if os.name == "posix":
        try:
            _fsync_path(directory, os.O_RDONLY)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_FSYNC_ERRNOS:
                raise


def _replace_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target` durably, preserving the permissions and owner of an existing `target`."""
    # The target may not exist, and some file systems have no permissions.
    with contextlib.suppress(OSError):
        shutil.copymode(target, source)
        if os.name == "posix":
            stat_result = target.stat()
            os.chown(source, -1, stat_result.st_gid)
            os.chown(source, stat_result.st_uid, -1)
    os.replace(source, target)
    _fsync_directory(target.parent)


def _rename_exclusively(source: Path, target: Path) -> None:
    """Rename the file `source` to `target`, or raise FileExistsError if `target` exists."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        # FAT and some network file systems have no hard links. O_EXCL reserves the name instead.
        target.touch(exist_ok=False)
        try:
            os.replace(source, target)
        except OSError:
            target.unlink()
            raise
    else:
        source.unlink()


def publish_file(source: Path, target: Path, *, overwrite: bool) -> None:
    """Move the complete file `source` to `target`, atomically and durably.

    Without `overwrite`, raise FileExistsError if `target` exists, and leave both files unchanged.
    """
    if overwrite:
        _replace_durably(source, target)
    else:
        _rename_exclusively(source, target)
        _fsync_directory(target.parent)


def publish_directory(source: Path, target: Path) -> None:
    """Rename the directory `source` to `target`.

    Raise FileExistsError unless `target` is missing or empty.
    """
    try:
        with contextlib.suppress(FileNotFoundError):
            target.rmdir()  # Windows cannot rename onto an empty directory.
        os.rename(source, target)  # No platform renames a directory onto a file or a non-empty directory.
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(target)) from error
        raise
    _fsync_directory(target.parent)


def publish_file_or_save_conflict(source: Path, target: StrPath, *, overwrite: bool) -> None:
    """Call `publish_file`. On FileExistsError, save `source` under a new name and report it in the error."""
    resolved_target = resolve_path(target)
    try:
        publish_file(source, resolved_target, overwrite=overwrite)
    except FileExistsError:
        # Prepending the marker preserves compound extensions such as .nii.gz.
        conflict_filename = f"conflict-{secrets.token_hex(3)}-{resolved_target.name[-_NAME_EXCERPT_LENGTH:]}"
        preserved_path = resolved_target.with_name(conflict_filename)
        publish_file(source, preserved_path, overwrite=False)
        raise FileExistsError(
            f"{os.fspath(target)} exists and was not replaced; the result was saved as {preserved_path}. "
            "Rename it, or specify --overwrite (overwrite=True)"
        ) from None


@contextlib.contextmanager
def hold_lock(path: Path) -> Iterator[bool]:
    """Lock the file `path`, and delete it on exit. Raise BlockingIOError if it is locked already.

    Yield False if the file system does not support locks. The operating system releases the lock of a killed
    process.
    """
    import filelock  # Imported on first use, because it is slow to import and only writers need it.

    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(errno.EAGAIN, "locked by another process", os.fspath(path)) from None
    except OSError, NotImplementedError:
        pass
    try:
        yield lock.is_locked
    finally:
        # On POSIX, delete the file before releasing the lock, to avoid deleting the next holder's lock file.
        # Windows cannot delete an open file, so on Windows it is necessary and safe to delete after
        # releasing.
        try:
            path.unlink(missing_ok=True)
        except OSError:
            lock.release()
            with contextlib.suppress(OSError):
                path.unlink()
        else:
            lock.release()


@contextlib.contextmanager
def _reserve_temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused path in the directory of `target`, after deleting its stale temporary files.

    Each writer of `target` locks a numbered slot. A slot whose lock file exists but is not locked belongs to
    a killed process. The directory is listed only for a stale slot, so writing n files into it takes O(n)
    time.
    """
    directory = target.parent
    name_digest = hashlib.blake2s(os.fsencode(target.name), digest_size=4).hexdigest()

    def get_slot_prefix(slot_index: int) -> str:
        return f".{target.name[:_NAME_EXCERPT_LENGTH]}.{name_digest}.{slot_index}."

    def get_lock_path(slot_index: int) -> str:
        return os.path.join(directory, f"{get_slot_prefix(slot_index)}lock.tmp")

    for slot_index in range(_SCANNED_SLOT_COUNT):
        if os.path.exists(lock_path := get_lock_path(slot_index)):
            with contextlib.suppress(OSError), hold_lock(Path(lock_path)) as is_locked:
                for path in directory.iterdir() if is_locked else ():
                    if path.name.startswith(get_slot_prefix(slot_index)) and path != Path(lock_path):
                        path.unlink()
    with contextlib.ExitStack() as exit_stack:
        for slot_index in itertools.count():
            with contextlib.suppress(BlockingIOError):
                exit_stack.enter_context(hold_lock(Path(get_lock_path(slot_index))))
                break
        # The random token prevents name collisions between writers on a file system without locks.
        temporary_path = target.with_name(f"{get_slot_prefix(slot_index)}{secrets.token_hex(6)}.tmp")
        exit_stack.callback(temporary_path.unlink, missing_ok=True)
        yield temporary_path


@contextlib.contextmanager
def write_atomically(target: StrPath, *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path next to `target`, and publish the file written there as `target` on success.

    Without `overwrite`, an existing `target` is never replaced, even if it was created during the write; see
    `publish_file_or_save_conflict`. Stale temporary files from killed writers of `target` are deleted.
    """
    # Resolve symbolic links, so that the write replaces the link's target instead of the link.
    resolved_target = resolve_path(target)
    resolved_target.parent.mkdir(parents=True, exist_ok=True)
    with _reserve_temporary_path(resolved_target) as temporary_path:
        try:
            yield temporary_path
            _fsync_path(temporary_path, os.O_RDWR)
            publish_file_or_save_conflict(temporary_path, target, overwrite=overwrite)
        except OSError as error:
            if error.errno and (error.filename is None or str(error.filename) == str(temporary_path)):
                raise OSError(error.errno, error.strerror, os.fspath(target)) from error
            raise
