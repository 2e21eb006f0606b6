"""Parsing delimited text as spreadsheets, pandas and shell scripts write it."""

import csv
import re
from collections.abc import Callable, Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from steadylearn.data.image_files import IMAGE_SUFFIX_REGEX, has_image_suffix
from steadylearn.data.naming import match_columns, parse_split_name
from steadylearn.errors import InputError

PREVIEW_ROW_COUNT = 50
"""The number of leading rows that determine the delimiter and the header."""

_DELIMITERS = ",;\t| "
_DELIMITER_DIRECTIVE = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?=[\r\n]|$)', re.IGNORECASE)
_COMMENT_LINE = re.compile(r"(?<![^\r\n])#[ \t][^\r\n]*")
_PATH_THEN_LABEL = re.compile(rf"(.*?{IMAGE_SUFFIX_REGEX})\s+(.*)")


class Row(NamedTuple):
    """A non-empty table row."""

    number: int
    """Counted from 1, as a spreadsheet shows it."""
    cells: list[str]


def decode_text(content: bytes, file: Path) -> str:
    """Decode UTF-8 with an optional byte order mark."""
    advice = 'Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row_number = len(error.object[: error.end].splitlines())
        raise InputError(f"Row {row_number} of {file} is not UTF-8 text. {advice}") from error
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text. {advice}")
    return text


def parse_delimited_text(text: str, file: Path, is_file: Callable[[str], bool]) -> list[Row]:
    """Return the non-empty rows, with unstripped cells.

    `is_file` returns whether a cell is the path of an existing file, which is the best evidence for the
    delimiter of a table without a header.
    """
    if file.suffix.lower() == ".txt":
        text = _COMMENT_LINE.sub("", text)
    if directive := _DELIMITER_DIRECTIVE.match(text):
        text, delimiter = text[directive.end() :], directive[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(text, candidate, file, is_file))
    rows = list(_iter_rows(text, delimiter, file, is_file, strict=True))
    return _separate_split_column(rows) if delimiter == " " else rows


def _score_delimiter(
    text: str, delimiter: str, file: Path, is_file: Callable[[str], bool]
) -> tuple[int, bool, int, int]:
    """Rank a delimiter by existing files, then a header, then image suffixes, then rows that it splits."""
    preview_rows = islice(_iter_rows(text, delimiter, file, is_file, strict=False), PREVIEW_ROW_COUNT)
    rows = [[cell.strip() for cell in row.cells] for row in preview_rows if len(row.cells) > 1]
    # Spaces also occur inside cells, so ignore the rows whose first cell contains another delimiter.
    if delimiter == " ":
        rows = [cells for cells in rows if not re.search(r"[,;\t|]", cells[0])]
    return (
        sum(any(map(is_file, cells)) for cells in rows),
        any(match_columns("path", cells) and match_columns("label", cells) for cells in rows),
        sum(any(map(has_image_suffix, cells)) for cells in rows),
        len(rows),
    )


def _iter_rows(
    text: str, delimiter: str, file: Path, is_file: Callable[[str], bool], *, strict: bool
) -> Iterator[Row]:
    lines = StringIO(text, newline="")
    records: Iterator[list[str]] = (
        (_split_on_whitespace(line.strip(), is_file) for line in lines)
        if delimiter == " "
        else csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    )
    row_number = 0
    try:
        for row_number, cells in enumerate(records, 1):
            if any(cell.strip() for cell in cells):
                yield Row(row_number, cells)
    except csv.Error as error:
        if strict:
            raise InputError(
                f"Row {row_number + 1} of {file} has an unbalanced quotation mark: {error}."
            ) from error


def _split_on_whitespace(line: str, is_file: Callable[[str], bool]) -> list[str]:
    """Split a `path label` line, in which both the path and the label may contain spaces."""
    if line.startswith('"') or line.endswith('"'):
        return next(csv.reader([line], delimiter=" ", skipinitialspace=True))
    if match := _PATH_THEN_LABEL.fullmatch(line):
        path, label = match.groups()
        words = label.split()
        is_numeric = all(re.fullmatch(r"-?[\d.]+", word) for word in words)
        return [path, *words] if is_numeric else [path, label]
    return [line] if is_file(line) else line.split()


def _separate_split_column(rows: list[Row]) -> list[Row]:
    """Split `path label split` rows. All rows must agree, because "bullet train" is also a label."""
    label_parts = {row.number: row.cells[1].rsplit(maxsplit=1) for row in rows if len(row.cells) == 2}
    if not all(len(parts) == 2 and parse_split_name(parts[1]) for parts in label_parts.values()):
        return rows
    return [
        Row(number, [cells[0], *label_parts[number]] if number in label_parts else cells)
        for number, cells in rows
    ]
