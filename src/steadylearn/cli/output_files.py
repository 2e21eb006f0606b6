"""Writing a command's output, without replacing a file that the command did not write."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TextIO

from typer import Option

from steadylearn.errors import InputError


class OutputFormat(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"


_FORMATS_BY_SUFFIX = {".csv": OutputFormat.CSV, ".jsonl": OutputFormat.JSONL, ".ndjson": OutputFormat.JSONL}

TablePathOption = Annotated[
    Path | None, Option("--out", help="A .csv or .jsonl file. By default standard output.")
]
TableFormatOption = Annotated[
    OutputFormat | None,
    Option("--format", case_sensitive=False, help="By default the suffix of --out, or else csv."),
]


class TableWriter:
    """Writes rows to `path` or standard output. The constructor rejects a path that cannot be replaced."""

    def __init__(self, path: Path | None, output_format: OutputFormat | None, overwrite: bool) -> None:
        from steadylearn.filesystem import expand_user

        self.path = path and expand_user(path)
        self._format, self._overwrite = output_format, overwrite
        if self.path is not None:
            self._format = _get_output_format(self.path, output_format)
            check_replaceable(self.path, overwrite)

    def write_rows(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        from steadylearn.filesystem import write_csv

        with self._open_file() as file:
            if self._format is OutputFormat.JSONL:
                file.writelines(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
            else:
                print(*header, sep=",", file=file)
                write_csv(rows, file)

    @contextmanager
    def _open_file(self) -> Iterator[TextIO]:
        if self.path is None:
            yield sys.stdout
            return
        # Spreadsheets need the byte-order mark to recognize UTF-8.
        encoding = "utf-8" if self._format is OutputFormat.JSONL else "utf-8-sig"
        with open_output(self.path, self._overwrite, encoding=encoding) as file:
            yield file


@contextmanager
def open_output(
    path: Path, overwrite: bool, *, encoding: str = "utf-8", private: bool = False
) -> Iterator[TextIO]:
    """Open a text file that atomically replaces `path` if the block succeeds."""
    from steadylearn.filesystem import write_atomically

    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path, private=private) as temporary_path:
        with temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
        check_replaceable(path, overwrite)  # The file may have been edited while the command ran.
    record_output(path)


def check_replaceable(path: Path, overwrite: bool) -> None:
    """Raise `InputError` if `path` has any content other than what a command last wrote to it."""
    if overwrite or not path.is_file() or path.stat().st_size == 0:
        return
    with suppress(OSError):
        if _get_checksum_path(path).read_bytes() == _compute_checksum(path):
            return
    raise InputError(
        f"{path} exists and is not an unmodified output of this command. "
        "Choose another path, or pass --overwrite to replace it."
    )


def record_output(path: Path) -> None:
    checksum_path = _get_checksum_path(path)
    with suppress(OSError):  # Without a writable cache, replacing the file later requires --overwrite.
        checksum_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        checksum_path.write_bytes(_compute_checksum(path))


def _get_checksum_path(path: Path) -> Path:
    """Return the cache file for the checksum of `path`, so that outputs need no marker or sidecar file."""
    from steadylearn.data.cache import get_cache_directory

    return get_cache_directory() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _get_output_format(path: Path, requested_format: OutputFormat | None) -> OutputFormat:
    """Require a known suffix, so that even `--overwrite` cannot replace an image or the learner."""
    output_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if output_format is None or requested_format not in (None, output_format):
        suffixes = f".{requested_format}" if requested_format else ".csv or .jsonl"
        raise InputError(f"--out must end in {suffixes}, got {path}.")
    return output_format
