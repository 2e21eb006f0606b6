"""The commands that inspect a saved learner: `evaluate`, `info` and `find-label-errors`."""

import json
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from steadylearn.cli.common import (
    DeviceOption,
    LabelColumnOption,
    ModelArgument,
    OverwriteOption,
    PathColumnOption,
    PredictorOption,
    exit_on_error,
)
from steadylearn.cli.datasets import EvaluationSet
from steadylearn.cli.output_files import (
    TableFormatOption,
    TablePathOption,
    TableWriter,
    check_replaceable,
    open_output,
)
from steadylearn.errors import InputError
from steadylearn.sources import get_origin, list_sources

if TYPE_CHECKING:
    from steadylearn.assessment import Assessment
    from steadylearn.data.own import Examples

_MAX_PAGE_PHOTOS = 200
_THUMBNAIL_SIZE = (224, 224)


class SummaryFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


SummaryFormatOption = Annotated[
    SummaryFormat, Option("--format", case_sensitive=False, help="The format of standard output.")
]


def evaluate_learner(
    model_path: ModelArgument,
    data_path: Annotated[
        Path,
        Argument(metavar="DATA", help="Labeled images. If they have a test or validation split, that one."),
    ],
    output_path: Annotated[
        Path | None, Option("--out", help="A .json file, or an .html page with the wrong photos.")
    ] = None,
    output_format: SummaryFormatOption = SummaryFormat.TABLE,
    path_column: PathColumnOption = None,
    label_column: LabelColumnOption = None,
    predictor: PredictorOption = None,
    device: DeviceOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Print the accuracy, the recall per class, the top confusions and the calibration error."""
    with exit_on_error():
        from steadylearn.filesystem import expand_user
        from steadylearn.learner import Learner

        if output_path is not None:
            output_path = expand_user(output_path)
            if output_path.suffix.lower() not in (".html", ".json"):
                raise InputError(f"--out must end in .html or .json, got {output_path}.")
            check_replaceable(output_path, overwrite)
        evaluation_set = EvaluationSet(data_path, path_column, label_column)
        learner = Learner.load(model_path, device=device)
        learner.predict([], using=predictor)  # Rejects an unknown predictor before any image is read.
        assessment = evaluation_set.assess_learner(learner, predictor)
        if warning := evaluation_set.describe_overlap(learner):
            echo(warning, err=True)
        examples = evaluation_set.examples
        if len(examples.summary.splits) > 1:
            held_out = set(examples.summary.splits) - {"train", *examples.summary.excluded_splits}
            echo(f"Evaluating the split {next(iter(held_out), 'train')}.", err=True)
        json_text = _format_json(assessment, examples)
        echo(json_text if output_format is SummaryFormat.JSON else str(assessment))
        if output_path is not None:
            is_page = output_path.suffix.lower() == ".html"
            text = (
                _render_page(assessment, examples, f"{model_path} on {data_path}") if is_page else json_text
            )
            with open_output(output_path, overwrite, private=is_page) as file:
                print(text, file=file)


def print_info(model_path: ModelArgument, output_format: SummaryFormatOption = SummaryFormat.TABLE) -> None:
    """Print a learner's backbone, its classes and their numbers of stored examples."""
    with exit_on_error():
        from steadylearn.filesystem import expand_user
        from steadylearn.learner import Learner
        from steadylearn.versions import can_roll_back

        path = expand_user(model_path)
        learner = Learner.load(path, device="cpu")
        counts = Counter(example.label for example in learner.list_examples())
        properties = {
            "backbone": learner.recipe.model,
            "frozen": learner.recipe.frozen,
            "input_shape": learner.input_shape,
            "predictor": learner.default_predictor,
            "file_bytes": path.stat().st_size,
            "can_roll_back": can_roll_back(path),
            "stored_examples": counts.total(),
        }
        if output_format is SummaryFormat.JSON:
            classes = [{"label": label, "stored_examples": counts[label]} for label in learner.classes]
            settings = learner.recipe.model_dump(mode="json")
            echo(json.dumps(properties | {"classes": classes, "settings": settings}, indent=2))
            return
        for name, value in (properties | {"classes": len(learner.classes)}).items():
            text = ("yes" if value else "no") if isinstance(value, bool) else value
            echo(f"{name.replace('_', ' ').capitalize()}: {text}")
        echo("\nExamples  Class")
        for label in learner.classes:
            echo(f"{counts[label]:8,}  {label!r}")


def list_label_errors(
    model_path: ModelArgument,
    output_path: TablePathOption = None,
    output_format: TableFormatOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write the stored examples whose label the others contradict, most suspect first."""
    with exit_on_error():
        from steadylearn.learner import Learner

        writer = TableWriter(output_path, output_format, overwrite)
        learner = Learner.load(model_path, device="cpu")
        rows = [
            (
                get_origin(list_sources(learner, error.id)),
                error.label,
                error.suggested_label,
                round(error.score, 4),
                error.id,
            )
            for error in learner.find_label_errors()
        ]
        writer.write_rows(("path", "label", "suggested_label", "score", "id"), rows)


def _format_json(assessment: "Assessment", examples: "Examples") -> str:
    result = assessment.to_dict()
    for error in result["misclassifications"]:
        error["path"] = examples.get_origin(error["example_index"])
    return json.dumps(result, indent=2)


def _render_page(assessment: "Assessment", examples: "Examples", title: str) -> str:
    from PIL import Image

    from steadylearn.assessment import render_page
    from steadylearn.data.decoding import decode_image
    from steadylearn.data.images import validate_source

    def create_thumbnail(index: int) -> Image.Image:
        image = decode_image(validate_source(examples[index][0]), _THUMBNAIL_SIZE).image
        image.thumbnail(_THUMBNAIL_SIZE)
        return image

    photos = (
        (error, examples.get_origin(error.example_index), create_thumbnail(error.example_index))
        for error in assessment.misclassifications[:_MAX_PAGE_PHOTOS]
    )
    return render_page(assessment, title, photos)
