"""Atomic writes, file locks and CSV output."""

import csv
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO
from uuid import uuid4

from filelock import FileLock, Timeout

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEMPORARY_NAME_PATTERN = re.compile(r"(\.steadylearn-[0-9a-f]{32})(\.lock)?")
# Leading apostrophes match too, which makes the escape reversible.
_FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@]")


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a file name such as `~draft.jpg`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` (or its symlink target) if the block succeeds.

    An existing file keeps its permissions. With `private`, a new file is accessible only to its owner.
    """
    target_path = Path(os.path.realpath(path))
    remove_stale_temporary_directories(target_path.parent)
    try:
        with _create_temporary_directory(target_path.parent) as directory:
            yield (temporary_path := directory / target_path.name)
            with temporary_path.open("rb+") as file:
                with suppress(OSError):  # The target may not exist, and some filesystems have no modes.
                    if private:
                        temporary_path.chmod(0o600)
                    shutil.copymode(target_path, temporary_path)
                os.fsync(file.fileno())
            temporary_path.replace(target_path)
    except OSError as error:
        lacks_filename = error.errno in DISK_FULL_ERRNOS and error.filename is None
        if error.errno and (lacks_filename or _TEMPORARY_NAME_PATTERN.search(str(error.filename))):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    _sync_directory(target_path.parent)


def write_text_atomically(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def hold_lock(path: Path, timeout: float = 0) -> Iterator[None]:
    """Lock the file `path` and delete it on exit. Raise `filelock.Timeout` after `timeout` seconds.

    The operating system releases the lock of a killed process. Deleting is safe because filelock
    retries when the file that it locked has been unlinked.
    """
    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                path.unlink()


@contextmanager
def wait_for_lock(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Like `hold_lock` without a timeout. Call `on_wait` once if another process holds the lock."""
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(path))
        except Timeout:
            on_wait()
            stack.enter_context(hold_lock(path, timeout=-1))
        yield


def is_temporary_path(path: Path) -> bool:
    """Return True for a temporary directory of `write_atomically`, or its lock file."""
    return _TEMPORARY_NAME_PATTERN.fullmatch(path.name) is not None


def remove_stale_temporary_directories(parent_directory: Path) -> None:
    """Delete the temporary directories of killed writers. A running writer holds its lock."""
    matches = (
        _TEMPORARY_NAME_PATTERN.fullmatch(path.name) for path in parent_directory.glob(".steadylearn-*")
    )
    for name in {match[1] for match in matches if match}:
        with suppress(OSError, NotImplementedError), hold_lock(parent_directory / f"{name}.lock"):
            shutil.rmtree(parent_directory / name)


def write_csv(rows: Iterable[Iterable[object]], file: TextIO) -> None:
    """Write CSV whose strings a spreadsheet reads as text, never as formulas."""
    # Quoting prevents a semicolon from starting a new cell in locales that use it as the delimiter.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `write_csv` adds to text that resembles a formula."""
    return text[1:] if text.startswith("'") and _FORMULA_PATTERN.match(text) else text


@contextmanager
def open_temporary_file() -> Iterator[BinaryIO]:
    """Open a private, anonymous file. A full disk raises an `OSError` that names the directory."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS or error.filename is not None:
            raise
        directory = tempfile.gettempdir()
        message = f"The temporary directory {directory} is full. Free disk space, or change TMPDIR."
        raise OSError(error.errno, message) from error


@contextmanager
def _create_temporary_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield a locked private directory; safetensors creates its own temporary file next to its output."""
    while True:
        directory = parent_directory / f".steadylearn-{uuid4().hex}"
        lock_path = directory.with_name(f"{directory.name}.lock")
        directory.mkdir(mode=0o700)
        with ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(lock_path))
            except Timeout:
                continue  # Another writer is deleting the directory, which was not locked yet.
            except (OSError, NotImplementedError):
                # Without lock support, no other writer deletes the directory either.
                stack.callback(lock_path.unlink, missing_ok=True)
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            if directory.exists():
                yield directory
                return


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network filesystems do not support this."""
    with suppress(OSError):
        file_descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(file_descriptor)
        finally:
            os.close(file_descriptor)
