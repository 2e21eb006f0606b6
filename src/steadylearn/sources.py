"""Recording the file that each example came from, for `sync`, `forget` and `find-label-errors`."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from steadylearn.data.label_matching import format_label

if TYPE_CHECKING:
    from steadylearn.data.own import Examples
    from steadylearn.examples import ExampleId
    from steadylearn.learner import Learner


class Source(NamedTuple):
    """One occurrence of an example in a data set. A learner stores it as a JSON list."""

    origin: str
    """An absolute path, or a position such as a row of a Parquet file."""
    digest: str
    """A hash of the file, or "" if `origin` is not a file."""
    label: str
    dataset: str
    """The absolute path that was passed to the command."""


EXTERNAL_SOURCE = Source("", "", "", "")
"""Marks an example that the library or the server learned before a command did."""

SourcesById = dict["ExampleId", list[Source]]


def list_sources(learner: "Learner", example_id: "ExampleId") -> list[Source]:
    """Return the sources of one stored example."""
    return [Source(*json.loads(text)) for text in learner.sources.get(example_id, ())] or [EXTERNAL_SOURCE]


def read_sources(learner: "Learner") -> SourcesById:
    """Return the sources of every stored example."""
    return {example.id: list_sources(learner, example.id) for example in learner.list_examples()}


def write_sources(learner: "Learner", sources_by_id: Mapping["ExampleId", Sequence[Source]]) -> None:
    """Replace the learner's sources. Those of examples that it does not store are dropped."""
    learner.sources.clear()
    for example_id in (example.id for example in learner.list_examples()):
        if (sources := list(sources_by_id.get(example_id, ()))) not in ([], [EXTERNAL_SOURCE]):
            learner.sources[example_id] = [json.dumps(source) for source in sources]


def list_dataset_sources(examples: "Examples", data_path: Path) -> list[Source]:
    """Return the source of each example. Symbolic links inside the data set are not resolved."""
    directory = (data_path if data_path.is_dir() else data_path.parent).absolute()
    real_directory, dataset = directory.resolve(), str(data_path.resolve())

    def create_source(index: int) -> Source:
        image, label = examples[index]
        if not isinstance(image, Path):
            return Source(examples.get_origin(index), "", format_label(label), dataset)
        path = real_directory / image.relative_to(directory) if image.is_relative_to(directory) else image
        return Source(os.path.normpath(path), compute_digest(image), format_label(label), dataset)

    return [create_source(index) for index in range(len(examples))]


def add_sources(
    sources_by_id: SourcesById, ids: Sequence["ExampleId"], sources: Sequence[Source]
) -> SourcesById:
    """Return `sources_by_id` with the new `sources`, which replace those of the same row or a moved file."""

    def is_replaced(old: Source, new: Source) -> bool:
        return (old.origin, old.dataset) == (new.origin, new.dataset) or is_missing(old)

    result = dict(sources_by_id)
    for example_id, source in zip(ids, sources, strict=True):
        if source not in (old_sources := result.get(example_id, [])):
            result[example_id] = [*(old for old in old_sources if not is_replaced(old, source)), source]
    return result


def replace_renamed_sources(sources_by_id: SourcesById, current: Sequence[Source]) -> SourcesById:
    """Replace the source of each file that is in `current` under a new path, with the same label."""
    current_sources = set(current)
    known_sources = {source for sources in sources_by_id.values() for source in sources}
    new_sources: dict[tuple[str, str], list[Source]] = {}
    for source in current:
        if source.digest and source not in known_sources:
            new_sources.setdefault((source.digest, source.label), []).append(source)

    def replace_source(source: Source) -> Source:
        if source in current_sources or not (matches := new_sources.get((source.digest, source.label))):
            return source
        return matches.pop() if _is_missing_or_modified(source) else source

    return {example_id: list(map(replace_source, sources)) for example_id, sources in sources_by_id.items()}


def list_deleted_sources(
    sources_by_id: SourcesById, current: Collection[Source], directory: Path
) -> set[Source]:
    """Return the sources that `directory`, whose examples are now `current`, no longer provides.

    A file in `directory` that was learned through another data set, such as a test split, is not deleted
    while it is unchanged.
    """

    def is_deleted(source: Source) -> bool:
        if source in current:
            return False
        if source.dataset == str(directory):
            return True
        is_inside = bool(source.digest) and Path(source.origin).is_relative_to(directory)
        return is_inside and _is_missing_or_modified(source)

    return {source for sources in sources_by_id.values() for source in sources if is_deleted(source)}


def get_origin(sources: Sequence[Source]) -> str | None:
    """Return the most recent origin, preferring a file that still exists."""
    return (
        max(reversed(sources), key=lambda source: (bool(source.origin), not is_missing(source))).origin
        or None
    )


def is_missing(source: Source) -> bool:
    """Return True if the file of `source` does not exist. One that is only inaccessible is not missing."""
    try:
        Path(source.origin).stat()
    except OSError as error:
        return bool(source.digest) and isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def compute_digest(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return ""  # Decoding reports an unreadable file.


def _is_missing_or_modified(source: Source) -> bool:
    return is_missing(source) or compute_digest(Path(source.origin)) not in ("", source.digest)
