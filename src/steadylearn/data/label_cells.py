"""Parsing the cells of a label file: labels, numbers and booleans."""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from steadylearn.data.label_files import Table, format_cell
from steadylearn.data.labels import Label
from steadylearn.data.naming import describe_column_option
from steadylearn.errors import InputError

_BOOLEANS = {**dict.fromkeys(("1", "true", "yes"), True), **dict.fromkeys(("", "0", "false", "no"), False)}
_EXPONENT_PATTERN = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d?")
NUMBER_PATTERN = re.compile(rf"-?\d+([.,]\d+)?|{_EXPONENT_PATTERN.pattern}")
_SPREADSHEET_ERRORS = frozenset(("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"))
_MISSING_NUMBERS = frozenset(("nan", "NaN", "NA", "N/A", "<NA>", "null", "NULL", *_SPREADSHEET_ERRORS))
_PANDAS_MISSING_VALUES = frozenset(("nan", "NaN", "<NA>"))
_LIST_ITEM_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d++""")
_LIST_PATTERN = re.compile(rf"\[\s*(?:(?:{_LIST_ITEM_PATTERN.pattern})[,\s]*)*\]")


def parse_label_column(table: Table, column: list[Any], *, is_selected: bool) -> list[Label | None]:
    """Return the label in each cell, or None. With `is_selected`, a combination of labels is a class."""
    cells = [
        unwrap_label(_parse_list_literal(cell, table, is_selected=is_selected), table, index)
        for index, cell in enumerate(column)
    ]
    texts = {cell for cell in cells if isinstance(cell, str) and cell} - table.verbatim_cells
    missing_values = _SPREADSHEET_ERRORS if is_selected else _SPREADSHEET_ERRORS | _PANDAS_MISSING_VALUES
    replacements: dict[str, Label | None] = dict.fromkeys(["", *(texts & missing_values)])
    numbers = texts - _MISSING_NUMBERS
    if numbers and all(map(NUMBER_PATTERN.fullmatch, numbers)):
        replacements |= {text: _normalize_number(text) if text in numbers else None for text in texts}
    elif not is_selected and (combination := _find_label_combination(texts)):
        raise InputError(
            f"{table.file} appears to have several labels per image, such as {combination!r}. Give each "
            f"image one class, or select the column with {describe_column_option('label')} to read each "
            "combination as a class."
        )

    def parse_label(cell: Any) -> Label | None:
        if type(cell) is int or (isinstance(cell, float) and cell.is_integer()):
            return int(cell)
        return replacements.get(text := format_cell(cell), text)

    labels = [parse_label(cell) for cell in cells]
    # In JSON, 1 and "1" are one class.
    text_labels = set(labels) - table.verbatim_cells
    if any(isinstance(label, int) and str(label) in text_labels for label in text_labels):
        return [None if label is None else str(label) for label in labels]
    return labels


def _parse_list_literal(cell: Any, table: Table, *, is_selected: bool) -> Any:
    """Convert the text that pandas writes for a list or an array, such as `['cat']`, to a list."""
    if isinstance(cell, str) and _LIST_PATTERN.fullmatch(cell) and cell not in table.verbatim_cells:
        with suppress(SyntaxError, ValueError):
            items = [str(ast.literal_eval(item)) for item in _LIST_ITEM_PATTERN.findall(cell)]
            return cell if is_selected and len(items) > 1 else items
    return cell


def _find_label_combination(texts: set[str]) -> str | None:
    """Return one of `texts` that consists of other labels, such as "cat|dog"."""
    for text in sorted(texts):
        parts = [part.strip() for part in re.split(r"[|;,]", text)]
        if len(parts) > 1 and (texts.issuperset(parts) or ("|" in text and not texts.isdisjoint(parts))):
            return text
    # fastai and Kaggle separate labels by spaces. Two examples rule out a name like "orange juice".
    combined_labels = sorted(text for text in texts if " " in text and texts.issuperset(text.split()))
    return combined_labels[0] if len(combined_labels) > 1 else None


def unwrap_label(cell: Any, table: Table, row_index: int) -> Any:
    """Return the only label of a list, or None for an empty list."""
    if isinstance(cell, str) and cell.startswith('{"choices"'):  # Label Studio's CSV export.
        with suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, dict) and "choices" in cell:
        cell = cell["choices"]
    if isinstance(cell, list) and len(cell) > 1:
        raise InputError(
            f"There are {len(cell)} labels in {table.describe_row(row_index)}: {cell!r:.120}. Each image "
            "must have one class; to learn one column only, select it with "
            f"{describe_column_option('label')}."
        )
    cell = next(iter(cell), None) if isinstance(cell, list) else cell
    if isinstance(cell, dict | list):
        raise InputError(
            f"The label in {table.describe_row(row_index)} is not text or a number: {cell!r:.60}."
        )
    return cell


def parse_boolean(cell: object) -> bool | None:
    return _BOOLEANS.get(_normalize_number(format_cell(cell).lower()))


def parse_booleans(column: Sequence[Any]) -> list[bool] | None:
    """Return the column as booleans, or None if it is empty or has any other value."""
    values = []
    for cell in column:
        if (value := parse_boolean(cell)) is None:
            return None
        values.append(value)
    return values if any(map(format_cell, column)) else None


@lru_cache(maxsize=1024)
def _normalize_number(text: str) -> str:
    """Return "1" for "1.0", "1,0" and NumPy's "1.000e+00". Other numbers keep their digits."""
    text = unicodedata.normalize("NFKC", text)  # Full-width digits.
    if _EXPONENT_PATTERN.fullmatch(text):
        return format_cell(float(text))
    # Three zeros are excluded because "1,000" and "1.000" can mean one thousand.
    return re.sub(r"^(-?\d+)[.,](0{1,2}|0{4,})$", r"\1", text)
