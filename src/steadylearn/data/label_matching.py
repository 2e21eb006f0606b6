"""Matching labels that arrive as text to a learner's classes."""

import re
from collections.abc import Sequence

from steadylearn.data.labels import Label, normalize_label
from steadylearn.errors import InputError, make_unknown_name_error

_INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0+")


def match_labels(
    labels: Sequence[Label], classes: Sequence[Label], *, from_table: bool = False
) -> list[Label]:
    """Replace each label by the existing class that has the same text, if there is one.

    Text loses distinctions that the library keeps: the directory `7` is the integer class 7, and a table
    cell has no surrounding whitespace. A new label that differs from a class only in case is an error.
    """
    texts = {label: format_label(label) for label in dict.fromkeys(labels)}
    classes_by_text = {format_label(label): label for label in classes}
    if from_table:
        # A numeric column gives the label "1" for the cell 1.0, which an existing class may spell in full.
        for text in sorted(classes_by_text.keys() - texts.values()):
            if match := _INTEGRAL_FLOAT_PATTERN.fullmatch(text):
                classes_by_text.setdefault(match[1], classes_by_text[text])
    classes_by_casefolded_text = {text.casefold(): label for text, label in classes_by_text.items()}
    for text in texts.values():
        if text not in classes_by_text and text.casefold() in classes_by_casefolded_text:
            raise InputError(
                f"The label {text!r} differs only in letter case from the learner's class "
                f"{classes_by_casefolded_text[text.casefold()]!r}. Use that spelling, or a different name."
            )
    existing_classes = set(classes)
    return [
        label if label in existing_classes else classes_by_text.get(texts[label], label) for label in labels
    ]


def find_class(text: str, classes: Sequence[Label]) -> Label:
    """Return the class that `text` names, or raise `InputError`."""
    if (label := match_labels([text], classes)[0]) not in classes:
        raise make_unknown_name_error("class", text, map(str, classes))
    return label


def format_label(label: Label) -> str:
    return str(normalize_label(label)).strip()
