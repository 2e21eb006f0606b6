"""The commands that correct a saved learner, and `rollback`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from steadylearn.cli.common import ModelArgument, exit_on_error, format_count, open_update, print_wait_message
from steadylearn.data.label_matching import find_class, format_label, match_labels
from steadylearn.data.labels import Label
from steadylearn.errors import InputError
from steadylearn.sources import SourcesById, read_sources

if TYPE_CHECKING:
    from steadylearn.examples import ExampleId
    from steadylearn.learner import Learner


def forget_examples(
    model_path: ModelArgument,
    path_texts: Annotated[
        list[str] | None,
        Argument(metavar="[IMAGES]...", help="Image files or directories, even if they have been deleted."),
    ] = None,
    id_texts: Annotated[
        list[str] | None, Option("--id", metavar="ID", help="The id of an example. May be repeated.")
    ] = None,
) -> None:
    """Remove examples permanently. Those that the learner does not store are listed, with exit status 1."""
    with open_update(model_path) as update:
        from steadylearn.filesystem import expand_user
        from steadylearn.versions import may_hold_unlisted_examples

        if "" in (path_texts or ()):  # As a path, an unset shell variable would be the working directory.
            raise InputError("IMAGES must not contain an empty path.")
        if not (path_texts or id_texts):
            raise InputError("forget requires IMAGES or --id.")
        learner, sources_by_id = update.learner, read_sources(update.learner)
        ids_by_text = {str(example_id): example_id for example_id in sources_by_id}
        matches = {
            f"--id {text}": [ids_by_text[text]] if text in ids_by_text else [] for text in id_texts or ()
        }
        matches |= _match_paths(learner, [expand_user(path) for path in path_texts or ()], sources_by_id)
        forgotten_count = learner.forget(
            ids=list(dict.fromkeys(id_ for ids in matches.values() for id_ in ids))
        )
        update.has_changes = forgotten_count > 0 or may_hold_unlisted_examples(
            learner, expand_user(model_path)
        )
        update.is_reversible = False
    echo(f"Forgot {format_count(forgotten_count, 'example')}.")
    _warn_about_trained_weights(learner)
    with exit_on_error():
        if unmatched := [name for name, ids in matches.items() if not ids]:
            raise InputError("\n".join([f"{model_path} stores no example for:", *unmatched]))


def rename_class(
    model_path: ModelArgument,
    old_name: Annotated[str, Argument(metavar="OLD", help="A class of the learner.")],
    new_name: Annotated[str, Argument(metavar="NEW", help="A name that no other class has.")],
) -> None:
    """Rename a class."""
    with open_update(model_path) as update:
        classes = update.learner.classes
        old_label = find_class(old_name, classes)
        other_classes = [label for label in classes if label != old_label]
        if (new_label := _parse_target(new_name, other_classes)) in other_classes:
            raise InputError(f"The class {new_label!r} exists. Use merge-classes to combine the two.")
        update.learner.rename_class(old_label, new_label)
    echo(f"Renamed {old_label!r} to {new_label!r}.")


def merge_classes(
    model_path: ModelArgument,
    source_names: Annotated[list[str], Argument(metavar="SOURCES...", help="Classes of the learner.")],
    target_name: Annotated[str, Argument(metavar="TARGET", help="An existing or new class.")],
) -> None:
    """Move the examples of the classes SOURCES to the class TARGET."""
    with open_update(model_path) as update:
        classes = update.learner.classes
        source_labels = [find_class(name, classes) for name in source_names]
        target_label = _parse_target(target_name, classes)
        update.learner.merge_classes(source_labels, target_label)
    echo(f"Merged {', '.join(map(repr, source_labels))} into {target_label!r}.")


def remove_class(
    model_path: ModelArgument,
    name: Annotated[str, Argument(metavar="CLASS", help="A class of the learner.")],
) -> None:
    """Remove a class and its examples permanently."""
    with open_update(model_path) as update:
        label = find_class(name, update.learner.classes)
        removed_count = update.learner.remove_class(label)
        update.is_reversible = False
    echo(f"Removed {label!r} and its {format_count(removed_count, 'stored example')}.")
    _warn_about_trained_weights(update.learner)


def undo_update(model_path: ModelArgument) -> None:
    """Undo the last update. Forgotten examples are not restored."""
    with exit_on_error():
        from steadylearn.checkpoint import Checkpoint
        from steadylearn.filesystem import expand_user
        from steadylearn.versions import roll_back_model

        path = expand_user(model_path)
        Checkpoint.read(path)  # Rejects a file that is not a learner.
        roll_back_model(path, lambda: print_wait_message(path))
    echo(f"Undid the last update of {model_path}.")


def _parse_target(name: str, classes: list[Label]) -> Label:
    if not (text := format_label(name)):
        raise InputError(f"A class name must not be empty, got {name!r}.")
    return match_labels([text], classes)[0]


def _match_paths(
    learner: "Learner", paths: list[Path], sources_by_id: SourcesById
) -> dict[str, list["ExampleId"]]:
    """Return the ids that each file or directory matches, by its recorded origin or by its pixels."""
    from steadylearn.data.own import find_photos

    ids_by_origin: dict[Path, list[ExampleId]] = {}
    for example_id, sources in sources_by_id.items():
        for origin in (Path(source.origin) for source in sources if source.origin):
            for path in (origin, *origin.parents):
                ids_by_origin.setdefault(path, []).append(example_id)

    def match_origin(path: Path) -> list["ExampleId"]:
        spellings = (
            path.resolve(),
            path.parent.resolve() / path.name,
            Path(os.path.normpath(path.absolute())),
        )
        return [example_id for spelling in spellings for example_id in ids_by_origin.get(spelling, ())]

    matches = {str(path): match_origin(path) for path in paths}
    files = []
    for path in paths:
        try:
            files += find_photos([path])
        except InputError:
            if path.exists() and not matches[str(path)]:
                raise
    for file, ids in zip(files, learner.find_examples(files), strict=True):
        matches[str(file)] = match_origin(file) + ids
    return {name: ids for name, ids in matches.items() if ids or not Path(name).is_dir()}


def _warn_about_trained_weights(learner: "Learner") -> None:
    if not learner.recipe.frozen:
        echo("Warning: a trained network cannot unlearn. Its weights still reflect those images.", err=True)
