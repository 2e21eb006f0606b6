"""The `sync` command: apply the changes in a directory to a saved learner."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option, echo

from steadylearn.cli.common import (
    DeviceOption,
    LabelColumnOption,
    PathColumnOption,
    exit_on_error,
    format_count,
    open_update,
)
from steadylearn.cli.datasets import match_dataset_labels, train_learner
from steadylearn.cli.learn import (
    MaxDropOption,
    UpdatedModelArgument,
    ValidationOption,
    open_learner,
    open_validation_set,
    suggest_offline_backbone,
    validate_update,
    warn_about_conflicts,
)
from steadylearn.errors import InputError
from steadylearn.sources import (
    Source,
    add_sources,
    get_origin,
    list_dataset_sources,
    list_deleted_sources,
    read_sources,
    replace_renamed_sources,
    write_sources,
)

if TYPE_CHECKING:
    from steadylearn.data.own import Examples
    from steadylearn.examples import ExampleId
    from steadylearn.learner import Learner

# A larger change suggests a wrong or incompletely mounted directory.
_MAX_CHANGED_FRACTION = 0.5


class _SyncResult(NamedTuple):
    added_count: int
    relabeled_count: int
    forgotten_ids: list["ExampleId"]
    previous_count: int
    """The number of examples that had been learned from the directory, or that it contains."""
    has_changes: bool


def sync_directory(
    model_path: UpdatedModelArgument,
    directory: Annotated[
        Path, Argument(metavar="DIRECTORY", help="Class directories, or images with a table of labels.")
    ],
    path_column: PathColumnOption = None,
    label_column: LabelColumnOption = None,
    validation_path: ValidationOption = None,
    max_drop: MaxDropOption = None,
    device: DeviceOption = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Count the changes without saving them.")] = False,
    force: Annotated[
        bool, Option("--force", help="Allow forgetting or relabeling most of the directory's examples.")
    ] = False,
) -> None:
    """Learn added photos, relabel moved ones and forget deleted ones. Examples from elsewhere remain."""
    with exit_on_error():
        from steadylearn.data.own import open_examples
        from steadylearn.filesystem import expand_user

        directory = expand_user(directory)
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory.")
        examples = open_examples(directory, path_column=path_column, label_column=label_column)
        if not all(isinstance(examples[index][0], Path) for index in range(len(examples))):
            raise InputError(f"sync requires one file per image, unlike {directory}. Use learn.")
        validation_set = open_validation_set(validation_path, max_drop, path_column, label_column)

    with open_update(model_path, lambda path: open_learner(path, {}, device)) as update:
        learner = update.learner
        if not learner.recipe.frozen or learner.has_anonymous_examples:
            raise InputError(
                f"sync requires a frozen learner that stores all its examples, and {model_path} does not. "
                "Use learn, or create a new learner."
            )
        with suggest_offline_backbone(), validate_update(learner, validation_set, max_drop):
            result = _apply_changes(learner, examples, directory)
            changed_count = result.relabeled_count + len(result.forgotten_ids)
            if changed_count > _MAX_CHANGED_FRACTION * result.previous_count and not (force or dry_run):
                raise InputError(
                    f"This would forget {len(result.forgotten_ids):,} and relabel {result.relabeled_count:,} "
                    f"of the {result.previous_count:,} examples from {directory}, so nothing was saved. "
                    "Check the directory, or pass --force."
                )
        update.has_changes, update.forgotten_ids = result.has_changes and not dry_run, result.forgotten_ids
        update.is_reversible = bool(result.added_count or result.relabeled_count or not result.forgotten_ids)
    echo(
        f"Added {result.added_count:,}, relabeled {result.relabeled_count:,}, "
        f"forgot {len(result.forgotten_ids):,}. "
        + (
            "Nothing was saved."
            if dry_run
            else f"{model_path} has {format_count(learner.example_count, 'example')}."
        )
    )


def _apply_changes(learner: "Learner", examples: "Examples", directory: Path) -> _SyncResult:
    """Apply only what changed since the directory was last learned, so that other corrections remain."""
    sources, stored_sources = list_dataset_sources(examples, directory), read_sources(learner)
    previous_sources = replace_renamed_sources(stored_sources, sources)
    deleted_sources = list_deleted_sources(previous_sources, set(sources), directory.resolve())
    _check_link_targets(deleted_sources)
    # If one of two copies of a photo was deleted, the label of the other one is applied again.
    unchanged_sources = {
        source
        for example_sources in previous_sources.values()
        if deleted_sources.isdisjoint(example_sources)
        for source in example_sources
    }
    indices = [index for index, source in enumerate(sources) if source not in unchanged_sources]
    result = train_learner(learner, examples, match_dataset_labels(examples, learner.classes), indices)
    changed_sources = [sources[index] for index in indices]
    warn_about_conflicts(result.ids, changed_sources)

    remaining_sources = {
        example_id: [source for source in example_sources if source not in deleted_sources]
        for example_id, example_sources in previous_sources.items()
    }
    sources_by_id = add_sources(remaining_sources, result.ids, changed_sources)
    learned_ids = previous_sources.keys() & set(result.ids)
    affected_ids = [
        example_id
        for example_id, example_sources in previous_sources.items()
        if not deleted_sources.isdisjoint(example_sources) and example_id not in learned_ids
    ]
    forgotten_ids = [example_id for example_id in affected_ids if not sources_by_id[example_id]]
    for example_id in affected_ids:
        if sources_by_id[example_id]:
            echo(
                f"Kept the deleted example {example_id}, because it was also "
                f"learned from {get_origin(sources_by_id[example_id]) or 'the library or the server'}."
            )
    if forgotten_ids:
        learner.forget(ids=forgotten_ids)
    write_sources(learner, sources_by_id)
    previous_count = len(learned_ids) + len(affected_ids) + len(unchanged_sources.intersection(sources))
    return _SyncResult(
        result.added, result.relabeled, forgotten_ids, previous_count, sources_by_id != stored_sources
    )


def _check_link_targets(deleted_sources: set[Source]) -> None:
    """Raise `InputError` if files are missing because a symbolic link to their directory is broken."""
    for parent in sorted({parent for source in deleted_sources for parent in Path(source.origin).parents}):
        if parent.is_symlink() and not parent.exists():
            raise InputError(
                f"{parent} is a symbolic link to {parent.readlink()}, which does not exist, so nothing was "
                "saved. Restore the target, or delete the link to forget its examples."
            )
