"""The `learn` command: create or update a saved learner from a data set."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from steadylearn.cli.common import (
    AssignmentsOption,
    DeviceOption,
    LabelColumnOption,
    PathColumnOption,
    collect_settings,
    exit_on_error,
    format_count,
    open_update,
)
from steadylearn.cli.datasets import (
    EvaluationSet,
    match_dataset_labels,
    train_learner,
)
from steadylearn.data.labels import Label
from steadylearn.errors import InputError
from steadylearn.sources import Source, add_sources, list_dataset_sources, read_sources, write_sources

if TYPE_CHECKING:
    from steadylearn.data.own import Examples
    from steadylearn.examples import ExampleId
    from steadylearn.learner import Learner

DEFAULT_BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224
_MAX_CLASSES_LISTED = 100
_MAX_CONFLICTS_LISTED = 10

UpdatedModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="The saved learner to create or update.")
]
ValidationOption = Annotated[
    Path | None,
    Option("--validate", metavar="DATA", help="Refuse the update if it lowers the accuracy on DATA."),
]
MaxDropOption = Annotated[
    float | None,
    Option(metavar="POINTS", min=0, help="The percentage points that --validate may lose. By default 0."),
]


def learn_dataset(
    model_path: UpdatedModelArgument,
    data_path: Annotated[
        Path,
        Argument(metavar="DATA", help="Class directories, a table of labels, an archive, Parquet or .npz."),
    ],
    backbone: Annotated[
        str | None,
        Option(
            help="The network of a new learner. By default a frozen DINOv2-small; wide-cnn needs no download."
        ),
    ] = None,
    method: Annotated[
        str | None, Option(help="The method of a new learner, such as er-ace. It selects its own network.")
    ] = None,
    memory: Annotated[int | None, Option(help="The replay memory size of a new learner.")] = None,
    assignments: AssignmentsOption = None,
    path_column: PathColumnOption = None,
    label_column: LabelColumnOption = None,
    validation_path: ValidationOption = None,
    max_drop: MaxDropOption = None,
    device: DeviceOption = "auto",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the layout, the excluded splits and the new classes, and stop.")
    ] = False,
) -> None:
    """Learn labeled images and save the learner. MODEL is unchanged if the command fails or is stopped."""
    with exit_on_error():
        from steadylearn.data.own import open_examples
        from steadylearn.filesystem import expand_user
        from steadylearn.recipe import Recipe

        settings = collect_settings(assignments, model=backbone, method=method, memory=memory)
        Recipe.validate_keys(settings)
        data_path = expand_user(data_path)
        examples = open_examples(data_path, path_column=path_column, label_column=label_column)
        validation_set = open_validation_set(validation_path, max_drop, path_column, label_column)
        if dry_run:
            classes = open_learner(expand_user(model_path), settings, device).classes
            _print_plan(examples, match_dataset_labels(examples, classes), classes, max_classes_listed=None)
            return

    with open_update(model_path, lambda path: open_learner(path, settings, device)) as update:
        learner = update.learner
        previous_classes, previous_sources = learner.classes, read_sources(learner)
        labels = match_dataset_labels(examples, previous_classes)
        _print_plan(examples, labels, previous_classes, max_classes_listed=_MAX_CLASSES_LISTED)
        sources = list_dataset_sources(examples, data_path)
        with suggest_offline_backbone(), validate_update(learner, validation_set, max_drop):
            result = train_learner(learner, examples, labels, range(len(examples)))
        sources = sources if learner.recipe.track_examples else []
        warn_about_conflicts(result.ids, sources)
        sources_by_id = add_sources(previous_sources, result.ids, sources)
        write_sources(learner, sources_by_id)
        update.has_changes = bool(
            result.added or result.relabeled or not learner.recipe.frozen or sources_by_id != previous_sources
        )
    counts = {"relabeled": result.relabeled, "already known": result.unchanged}
    details = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    echo(
        f"Learned {result.added:,} examples{details}. {model_path} knows {len(learner.classes):,} classes, "
        f"{len(set(learner.classes) - set(previous_classes)):,} of them new."
    )


def open_learner(path: Path, settings: Mapping[str, Any], device: str) -> "Learner":
    """Create a learner, or load one. `settings` may repeat but not change saved settings."""
    from steadylearn.learner import Learner
    from steadylearn.recipe import resolve_recipe
    from steadylearn.settings import merge_settings

    if not path.exists():
        defaults: dict[str, Any] = {}
        if settings.get("model", None if "method" in settings else DEFAULT_BACKBONE) == DEFAULT_BACKBONE:
            defaults = {"model": DEFAULT_BACKBONE, "image_size": DEFAULT_IMAGE_SIZE}
        return Learner(device=device, **defaults | dict(settings))
    learner = Learner.load(path, device=device)
    stored_settings = learner.recipe.model_dump()
    for key, value in settings.items():
        with suppress(InputError):
            if resolve_recipe(merge_settings(stored_settings, {key: value})) == learner.recipe:
                continue
        raise InputError(
            f"{path} has {key} = {stored_settings.get(key)!r}, not {value!r}. "
            "Settings apply only to a new learner."
        )
    return learner


@contextmanager
def suggest_offline_backbone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not str(error).startswith("Cannot load the weights"):
            raise
        raise OSError(
            f"{str(error).rstrip('.')}. Without network access, use `learn --backbone wide-cnn`, which "
            "trains a network from scratch."
        ) from error


def open_validation_set(
    path: Path | None, max_drop: float | None, path_column: str | None = None, label_column: str | None = None
) -> EvaluationSet | None:
    if max_drop is not None and (path is None or math.isnan(max_drop)):
        raise InputError(f"--max-drop {max_drop:g} must be a number, and requires --validate DATA.")
    if path is None:
        return None
    # The columns of the training table do not apply to validation data in another layout.
    with suppress(InputError):
        return EvaluationSet(path, path_column, label_column)
    return EvaluationSet(path, None, None)


@contextmanager
def validate_update(
    learner: "Learner", validation_set: EvaluationSet | None, max_drop: float | None
) -> Iterator[None]:
    """Raise `InputError` if the block lowers the accuracy on `validation_set` by over `max_drop` points."""
    if validation_set is None:
        yield
        return
    has_baseline = bool(learner.classes) and learner.input_shape is not None
    before = validation_set.assess_learner(learner) if has_baseline else None
    yield
    after = validation_set.assess_learner(learner)
    if len(after.unknown_labels) == len(after.recalls):
        raise InputError(
            f"No label in {validation_set.path} is a class of the learner, so nothing was saved."
        )
    if warning := validation_set.describe_overlap(learner):
        echo(warning, err=True)
    change = (
        f"{before.accuracy:.1%} before, {after.accuracy:.1%} after" if before else f"{after.accuracy:.1%}"
    )
    echo(f"Validation accuracy on {format_count(after.example_count, 'example')}: {change}")
    if before and (drop := round(100 * (before.accuracy - after.accuracy), 9)) > (max_drop or 0):
        raise InputError(
            f"The update lowers the validation accuracy by {drop:.3g} points, more than --max-drop "
            f"{max_drop or 0:g}, so nothing was saved."
        )


def warn_about_conflicts(ids: Sequence["ExampleId"], sources: Sequence[Source]) -> None:
    """Name the files that have the same pixels but different labels."""
    last_sources = dict(zip(ids, sources, strict=True))
    conflicts = [
        f"{source.origin} ({source.label!r}) and {last.origin} ({last.label!r})"
        for example_id, source in zip(ids, sources, strict=True)
        if (last := last_sources[example_id]).label != source.label
    ]
    if conflicts:
        heading = f"Warning: {format_count(len(conflicts), 'image')} with two labels. The second one applies:"
        echo("\n".join([heading, *conflicts[:_MAX_CONFLICTS_LISTED]]), err=True)


def _print_plan(
    examples: "Examples", labels: Sequence[Label], classes: Sequence[Label], *, max_classes_listed: int | None
) -> None:
    summary, existing_classes = examples.summary, set(classes)
    new_classes = [label for label in dict.fromkeys(labels) if label not in existing_classes]
    class_names = [repr(label) for label in new_classes[:max_classes_listed]]
    if len(class_names) < len(new_classes):
        class_names.append(f"and {len(new_classes) - len(class_names):,} more (--dry-run lists all)")
    echo(f"Layout: {summary.layout}")
    if summary.label_files:
        echo(f"Label files: {', '.join(map(str, summary.label_files))}")
    echo(f"Training examples: {len(labels):,}")
    echo(f"Splits left out: {', '.join(summary.excluded_splits) or 'none'}")
    echo(f"New classes: {', '.join(class_names) or 'none'}")
