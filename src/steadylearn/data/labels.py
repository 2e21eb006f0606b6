"""Validating labels and mapping them to class indices."""

import copy
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Self

from steadylearn.errors import InputError

Label = int | str
Labels = Label | Iterable[Any]

MAX_CLASSES = 100_000


def read_labels(labels: Labels, kind: str = "label") -> list[Label]:
    """Convert one label or a sequence of labels (Python, NumPy or PyTorch) to a list of int and str.

    `kind` names the values in error messages.
    """
    converted = _convert_to_builtin(labels)
    is_sequence = isinstance(converted, Iterable) and not isinstance(converted, str | bytes)
    values = [_convert_to_builtin(label) for label in converted] if is_sequence else [converted]
    for index, value in enumerate(values):
        if isinstance(value, bool) or not isinstance(value, int | str):
            raise InputError(
                f"{kind.title()}s must be integers or strings, one per image, "
                f"but {kind} {index} is {value!r:.60}."
            )
    return values


class ClassIndex:
    """Maps labels to the rows of a head, in order of first appearance.

    Rows never move, because a method may keep state per row. In `row_labels`, the row of a removed class
    is None, and all rows of a merged class have its label. New examples belong to the first of them.

    Strings with the same Unicode NFC form are one class, which keeps its first spelling. The initial
    `row_labels` are not normalized, because a saved learner has one output for each spelling.
    """

    def __init__(self, row_labels: Iterable[Label | None] = ()) -> None:
        self.row_labels: list[Label | None] = []
        self._indices: dict[Label, int] = {}
        self._indices_by_normalized_label: dict[Label, int] = {}
        for label in row_labels:
            self._add_row(label)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def classes(self) -> list[Label]:
        return list(self._indices)

    @property
    def row_count(self) -> int:
        return len(self.row_labels)

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.row_labels = self.row_labels.copy()
        duplicate._indices = self._indices.copy()
        duplicate._indices_by_normalized_label = self._indices_by_normalized_label.copy()
        return duplicate

    def add_labels(self, labels: Iterable[Label]) -> list[int]:
        """Return the row of each label, adding the classes that are new."""
        return [self._add_row(label) if (row := self.find_row(label)) is None else row for label in labels]

    def find_row(self, label: Label) -> int | None:
        row = self._indices.get(label)
        return self._indices_by_normalized_label.get(normalize_label(label)) if row is None else row

    def get_row(self, label: Label) -> int:
        """Return the row of `label`, or raise `InputError` if it is not a class."""
        if (row := self.find_row(label)) is None:
            matches = get_close_matches(str(label), list(map(str, self._indices)), n=1)
            hints = [f" Did you mean {known!r}?" for known in self._indices if str(known) in matches]
            raise InputError(f"The learner has no class {label!r:.60}.{''.join(hints[:1])}")
        return row

    def get_label(self, row: int) -> Label:
        label = self.row_labels[row]
        assert label is not None
        return label

    def group_rows(self) -> list[list[int]]:
        """Return the rows of each entry of `classes`."""
        groups: dict[Label, list[int]] = {label: [] for label in self._indices}
        for row, label in enumerate(self.row_labels):
            if label is not None:
                groups[label].append(row)
        return list(groups.values())

    def replace_labels(self, rows: Iterable[int], new_label: Label | None) -> "ClassIndex":
        """Return a copy in which the classes of `rows` are one class `new_label`. None removes them."""
        old_labels = {self.row_labels[row] for row in rows}
        return ClassIndex(new_label if label in old_labels else label for label in self.row_labels)

    def _add_row(self, label: Label | None) -> int:
        if (row := self.row_count) == MAX_CLASSES:
            raise InputError(f"The label {label!r:.60} is class {row + 1:,}; the limit is {MAX_CLASSES:,}.")
        try:
            str(label).encode()
        except ValueError as error:
            raise InputError(f"A label cannot be saved as text: {error}") from error
        self.row_labels.append(label)
        if label is not None:
            self._indices.setdefault(label, row)
            self._indices_by_normalized_label.setdefault(normalize_label(label), row)
        return row


def normalize_label(label: Label) -> Label:
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
