"""Accuracy, recall, confusions and calibration error of predictions on labeled examples."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from steadylearn.data.labels import Label, normalize_label
from steadylearn.errors import InputError

__all__ = ["Assessment", "ClassRecall", "Confusion", "Misclassification", "assess_predictions"]

_CALIBRATION_BIN_COUNT = 15
_MAX_CONFUSIONS = 10


class ClassRecall(NamedTuple):
    """The fraction of a class's `example_count` examples that were predicted correctly."""

    label: Label
    recall: float
    example_count: int


class Confusion(NamedTuple):
    """The number of examples of class `label` that were predicted as `predicted`."""

    label: Label
    predicted: Label
    example_count: int


class Misclassification(NamedTuple):
    """A wrong prediction for the example at `example_index`."""

    example_index: int
    label: Label
    predicted: Label
    confidence: float


@dataclass(frozen=True)
class Assessment:
    """The quality of predictions on labeled examples. `str` formats it as a table.

    Attributes:
        example_count: The number of examples.
        accuracy: The fraction of examples whose most probable class is their label.
        calibration_error: The expected absolute difference between confidence and accuracy, over 15
            confidence bins of equal width.
        recalls: One entry per label of the examples, lowest recall first.
        confusions: The ten most frequent confusions, most frequent first.
        unknown_labels: The labels that are not classes of the learner. Their examples count as wrong.
        misclassifications: All wrong predictions, most confident first.
    """

    example_count: int
    accuracy: float
    calibration_error: float
    recalls: list[ClassRecall]
    confusions: list[Confusion]
    unknown_labels: list[Label]
    misclassifications: list[Misclassification] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON-serializable values."""
        return vars(self) | {
            name: [row._asdict() for row in getattr(self, name)]
            for name in ("recalls", "confusions", "misclassifications")
        }

    def __str__(self) -> str:
        summary = [
            f"Examples: {self.example_count:,}",
            f"Accuracy: {self.accuracy:.1%}",
            f"Calibration error: {self.calibration_error:.1%}",
        ]
        if self.unknown_labels:
            summary.append(f"Not learned, counted as wrong: {', '.join(map(repr, self.unknown_labels))}")
        recall_rows = [(f"{recall:.1%}", f"{count:,}", repr(label)) for label, recall, count in self.recalls]
        sections = ["\n".join(summary), _format_table(("Recall", "Examples", "Class"), recall_rows)]
        if self.confusions:
            rows = [(f"{count:,}", f"{label!r} as {other!r}") for label, other, count in self.confusions]
            sections.append(_format_table(("Examples", "Confusion"), rows))
        return "\n\n".join(sections)


def assess_predictions(
    probabilities: ArrayLike, classes: Sequence[Label], labels: Sequence[Label]
) -> Assessment:
    """Compare class probabilities with the true labels.

    Args:
        probabilities: One row per example and one column per entry of `classes`.
        classes: The labels of the columns.
        labels: The true label of each example.

    Returns:
        The assessment. All rates are fractions in [0, 1].

    Raises:
        InputError: If there are no examples or classes, or the shapes do not match.

    Examples:
        >>> assessment = assess_predictions([[0.9, 0.1], [0.6, 0.4]], ["cat", "dog"], ["cat", "dog"])
        >>> assessment.accuracy, assessment.confusions
        (0.5, [Confusion(label='dog', predicted='cat', example_count=1)])
    """
    matrix = np.asarray(probabilities)
    if matrix.shape != (len(labels), len(classes)) or matrix.size == 0:
        raise InputError(
            f"An evaluation requires at least one example and class, and one label per example. Got "
            f"{len(labels)} labels, {len(classes)} classes and probabilities of shape {matrix.shape}."
        )
    spellings = {normalize_label(label): label for label in classes} | {label: label for label in classes}
    labels = [spellings.get(label, spellings.get(normalize_label(label), label)) for label in labels]
    predictions = [classes[index] for index in matrix.argmax(1)]
    confidences = matrix.max(1).astype(np.float64)
    is_correct = np.array([label == predicted for label, predicted in zip(labels, predictions, strict=True)])
    errors = [
        Misclassification(index, labels[index], predictions[index], float(confidences[index]))
        for index in np.flatnonzero(~is_correct).tolist()
    ]
    example_counts, error_counts = Counter(labels), Counter(error.label for error in errors)
    recalls = [
        ClassRecall(label, (count - error_counts[label]) / count, count)
        for label, count in example_counts.items()
    ]
    confusion_counts = Counter((error.label, error.predicted) for error in errors)
    bins = np.ceil(confidences * _CALIBRATION_BIN_COUNT).astype(int).clip(1, _CALIBRATION_BIN_COUNT)
    return Assessment(
        example_count=len(labels),
        accuracy=float(is_correct.mean()),
        calibration_error=float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(labels)),
        recalls=sorted(recalls, key=lambda row: row.recall),
        confusions=[Confusion(*pair, count) for pair, count in confusion_counts.most_common(_MAX_CONFUSIONS)],
        unknown_labels=[label for label in example_counts if label not in spellings],
        misclassifications=sorted(errors, key=lambda error: -error.confidence),
    )


def render_page(
    assessment: Assessment, title: str, photos: Iterable[tuple[Misclassification, str, Image.Image]]
) -> str:
    """Return a self-contained HTML page. Each of `photos` has an error, its origin and a thumbnail."""
    from jinja2 import Environment, PackageLoader

    environment = Environment(loader=PackageLoader("steadylearn", "."), autoescape=True)
    figures = [(error, origin, _encode_thumbnail(image)) for error, origin, image in photos]
    return environment.get_template("assessment.html").render(
        assessment=assessment, title=title, figures=figures
    )


def _encode_thumbnail(image: Image.Image) -> str:
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return b64encode(buffer.getvalue()).decode()


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Right-align all columns but the last, whose text may have any length or display width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in (header, *rows))
