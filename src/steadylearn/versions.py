"""Updating a saved learner under a lock, and undoing the last update.

The version before the last update of NAME is kept in `.NAME.previous`, without any forgotten example.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open

from steadylearn.checkpoint import get_previous_version_path, lock_revision, read_header
from steadylearn.errors import InputError
from steadylearn.examples import ExampleId
from steadylearn.filesystem import expand_user, wait_for_lock, write_atomically
from steadylearn.journal import get_journal_path, read_journal, remove_last_record
from steadylearn.learner import Learner


@dataclass
class Update:
    """A change to `learner` that `update_model` saves."""

    learner: Learner
    has_changes: bool = True
    """If False, nothing is saved, so a repeated command does not replace the previous version."""
    is_reversible: bool = True
    """If False, the previous version is deleted."""
    forgotten_ids: list[ExampleId] = field(default_factory=list)
    """The examples to omit from the previous version."""


@contextmanager
def update_model(
    path: Path, open_learner: Callable[[Path], Learner], on_wait: Callable[[], object] = lambda: None
) -> Iterator[Update]:
    """Lock `path`, yield an update of `open_learner(path)`, and save it if the block succeeds."""
    with lock_model(path, on_wait):
        yield (update := Update(open_learner(path)))
        if update.has_changes:
            save_model(
                update.learner, path, keep_previous=update.is_reversible, forgotten_ids=update.forgotten_ids
            )


@contextmanager
def lock_model(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Exclude other updates of `path`. Hold this from loading to saving, so that none is lost."""
    real_path = expand_user(path).resolve()
    with wait_for_lock(real_path.with_name(f".{real_path.name}.lock"), on_wait):
        yield


def save_model(
    learner: Learner, path: Path, *, keep_previous: bool, forgotten_ids: Sequence[ExampleId] = ()
) -> None:
    """Save `learner` while holding `lock_model`, and replace or delete the previous version.

    With `keep_previous`, the current contents of `path` without `forgotten_ids` become the previous version.
    """
    if not (keep_previous and path.exists()):
        learner.save(path)  # Saving deletes the previous version.
        return
    with write_atomically(get_previous_version_path(path), private=True) as temporary_path:
        if forgotten_ids or get_journal_path(path).exists():
            previous_learner = Learner.load(path, device="cpu")
            if forgotten_ids:
                previous_learner.forget(ids=forgotten_ids)
            previous_learner.save(temporary_path)
        else:
            shutil.copyfile(path, temporary_path)
        learner.save(path)
        # The trailer keeps a rollback from replacing an unrelated file that was copied to `path`.
        with temporary_path.open("ab") as file:
            file.write(_read_trailer(path))


def may_hold_unlisted_examples(learner: Learner, path: Path) -> bool:
    """Return True if the files of `path` can hold examples that `learner`, loaded from it, does not list.

    A replay memory evicts examples, a journal replaces them, and a killed save leaves outdated files.
    """
    is_previous_outdated = get_previous_version_path(path).exists() and not _has_previous_version(path)
    return not learner.recipe.frozen or get_journal_path(path).exists() or is_previous_outdated


def can_roll_back(path: Path) -> bool:
    """Return True if `roll_back_model` has an update to undo."""
    return _has_journal_records(path) or _has_previous_version(path)


def roll_back_model(path: Path, on_wait: Callable[[], object] = lambda: None) -> None:
    """Undo the last update of `path`: the last record of its journal, or else the last save."""
    with lock_model(path, on_wait), lock_revision(path.resolve(), None):
        if _has_journal_records(path):
            remove_last_record(path)
            return
        if not _has_previous_version(path):
            raise InputError(
                f"{path} has no previous version. One update can be undone, but not the creation of a "
                "learner, a removal of examples or a call to Learner.save."
            )
        previous_path, trailer_length = get_previous_version_path(path), len(_read_trailer(path))
        with write_atomically(path) as temporary_path:
            shutil.copyfile(previous_path, temporary_path)
            os.truncate(temporary_path, temporary_path.stat().st_size - trailer_length)
        previous_path.unlink()


def _has_journal_records(path: Path) -> bool:
    journal = read_journal(path)
    return journal is not None and bool(journal.records) and journal.save_id == _read_save_id(path)


def _has_previous_version(path: Path) -> bool:
    trailer, previous_path = _read_trailer(path), get_previous_version_path(path)
    if not previous_path.is_file():
        return False
    with previous_path.open("rb") as file:
        file.seek(max(0, previous_path.stat().st_size - len(trailer)))
        return file.read() == trailer


def _read_trailer(path: Path) -> bytes:
    return f"\nreplaced by {_read_save_id(path)}\n".encode()


def _read_save_id(path: Path) -> str | None:
    with safe_open(path, "pt") as file:
        return read_header(file, "steadylearn").get("save_id")
