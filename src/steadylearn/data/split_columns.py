"""Finding the column of a table that assigns its rows to splits."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steadylearn.data.label_cells import parse_booleans
from steadylearn.data.label_files import format_cell
from steadylearn.data.naming import (
    SPLIT_ALIASES,
    UNLABELED,
    match_columns,
    normalize_column_name,
    parse_split_name,
)
from steadylearn.errors import InputError

_SPLIT_WORD = "|".join(SPLIT_ALIASES)
_FLAG_PATTERN = re.compile(
    rf"(?!invalid)(?P<prefix>is|(?:is|used?)?(?:in|for))?(?P<word>{_SPLIT_WORD})"
    r"(?:image|img|set|split|data|flag|only)?"
)
# Flags such as `train_test` and `not_train`, whose meaning of True is not conventional.
_AMBIGUOUS_FLAG_PATTERN = re.compile(
    rf"(is)?({_SPLIT_WORD})(or|vs)?({_SPLIT_WORD})(split|flag)?|(is)?(not?|non)(in|for)?(train(ing)?|test)"
)
_UNRELATED_SPLIT_COLUMNS = ("dataset", "phase")
_MAX_SPLIT_VALUE_COUNT = 10


def is_split_flag_name(name: str) -> bool:
    """Return True for a column name such as `is_valid` or `use_for_training`."""
    match = _FLAG_PATTERN.fullmatch(normalize_column_name(name))
    return bool(match and match["prefix"])


def extract_splits(
    header: Sequence[str],
    read_column: Callable[[str], Sequence[Any]],
    file: Path,
    describe_row: Callable[[int], str],
) -> list[str] | None:
    """Return each row's split from a column of split names or of booleans, or None if there is neither.

    `header` must not include the image and label columns.
    """
    split_column_names = [header[index] for index in match_columns("split", header)]
    for name in dict.fromkeys([*split_column_names, *header]):
        cells = [format_cell(cell) for cell in read_column(name)]
        if _is_split_column(name, set(cells), has_split_name=name in split_column_names):
            splits = [parse_split_name(cell) for cell in cells]
            if None in splits:
                index = splits.index(None)
                raise InputError(
                    f"The split in {describe_row(index)} is {cells[index]!r:.60}, expected train, test or "
                    f"val. If the column {name!r} does not assign splits, remove it."
                )
            return [split for split in splits if split]
    return _extract_flag_splits(header, read_column, file)


def _is_split_column(name: str, values: set[str], *, has_split_name: bool) -> bool:
    """Return True if the column assigns splits, even if some of its `values` are not split names."""
    if not has_split_name and len(values) > _MAX_SPLIT_VALUE_COUNT:
        return False
    splits = set(map(parse_split_name, values))
    if has_split_name:
        # `set` or `usage` can be unrelated to splits, but two or three values can be codes such as 0, 1, 2.
        normalized_name = normalize_column_name(name)
        has_codes = len(values) in (2, 3) and normalized_name not in _UNRELATED_SPLIT_COLUMNS
        return any(splits) or has_codes or normalized_name == "split"
    if "train" in splits:
        return None not in splits or bool(splits - {"train", UNLABELED, None})
    # Only the held-out rows are marked. A `status` column can have the value "valid".
    marks = {value for value in values if value and value.lower() != "valid"}
    return (
        len(values) > 1 and bool(marks) and all(parse_split_name(mark) in ("val", "test") for mark in marks)
    )


def _extract_flag_splits(
    header: Sequence[str], read_column: Callable[[str], Sequence[Any]], file: Path
) -> list[str] | None:
    flags_by_split: dict[str, list[bool]] = {}
    for name in header:
        normalized_name = normalize_column_name(name)
        match = _FLAG_PATTERN.fullmatch(normalized_name)
        if not (match or _AMBIGUOUS_FLAG_PATTERN.fullmatch(normalized_name)):
            continue
        flags = parse_booleans(read_column(name))
        if flags is None and not is_split_flag_name(name):
            continue
        if flags is None or match is None or re.fullmatch(r"valid(image|img|data|flag)?", normalized_name):
            raise InputError(
                f"The column {name!r} of {file} may mark a split. If it does, name it "
                f"`is_{match['word'] if match else 'train'}` and use the values True and False. "
                "Otherwise rename it."
            )
        flags_by_split[SPLIT_ALIASES[match["word"]]] = flags
    if not flags_by_split:
        return None
    default_split = "test" if "train" in flags_by_split else "train"
    splits = sorted(flags_by_split, key=lambda split: split == "train")  # Held-out flags take priority.
    rows = zip(*(flags_by_split[split] for split in splits), strict=True)
    return [splits[row.index(True)] if any(row) else default_split for row in rows]
