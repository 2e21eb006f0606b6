"""Saving and loading a learner: its input spec as tensors, its settings, and the files that it has used."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from steadylearn.checkpoint import (
    Checkpoint,
    FileRevision,
    get_file_revision,
    lock_revision,
    upgrade_learner_settings,
    upgrade_method,
)
from steadylearn.concurrency import FairRLock, defer_signals
from steadylearn.data.decoding import Decoding
from steadylearn.errors import InputError
from steadylearn.filesystem import expand_user
from steadylearn.input_spec import InputSpec
from steadylearn.journal import JournalRecord, append_record, read_journal
from steadylearn.methods import Method
from steadylearn.tensors import State


def get_spec_state(spec: InputSpec) -> State:
    """Return the fields of `spec` that depend on the learned examples."""
    return {
        "fed_grey_arrays": torch.tensor(spec.learned_grayscale_arrays),
        "inputs/bit_depth": torch.tensor(spec.decoding.bit_depth or 0),
        "inputs/intensity_window": torch.tensor(spec.decoding.intensity_window or (), dtype=torch.int64),
        "inputs/example_count": torch.tensor(spec.example_count),
        "inputs/former_shapes": torch.tensor(spec.former_shapes, dtype=torch.int64),
        "inputs/white_background": torch.tensor(spec.decoding.background == "white"),
        "inputs/rejects_information_loss": torch.tensor(spec.rejects_information_loss),
    } | ({} if spec.shape is None else {"image_shape": torch.tensor(spec.shape)})


def pop_spec_state(spec: InputSpec, state: State) -> InputSpec:
    """Remove the result of `get_spec_state` from `state`, and return `spec` with those values."""
    return replace(
        spec,
        decoding=Decoding(
            int(state.pop("inputs/bit_depth")) or None,
            "white" if state.pop("inputs/white_background") else "auto",
            tuple(state.pop("inputs/intensity_window").tolist()) or None,
        ),
        example_count=int(state.pop("inputs/example_count")),
        former_shapes=tuple(map(tuple, state.pop("inputs/former_shapes").tolist())),
        rejects_information_loss=bool(state.pop("inputs/rejects_information_loss")),
        learned_grayscale_arrays=bool(state.pop("fed_grey_arrays")),
        shape=tuple(state.pop("image_shape").tolist()) if state else None,
    )


class SavedLearner(NamedTuple):
    """A file, the records of its journal, and the revision of both before they were read."""

    checkpoint: Checkpoint
    records: list[JournalRecord]
    revision: FileRevision | None

    @staticmethod
    def read(path: Path) -> "SavedLearner":
        # In this order, a concurrent write loses no record and is a conflict in the next save.
        revision, journal, checkpoint = get_file_revision(path), read_journal(path), Checkpoint.read(path)
        is_current = journal is not None and journal.save_id == checkpoint.save_id
        return SavedLearner(checkpoint, journal.records if journal and is_current else [], revision)

    def get_settings(self, path: Path, model: nn.Module | None, method: Method | None) -> dict[str, Any]:
        """Return the arguments of `Learner`, including a custom `model` and `method`."""
        stored: Mapping[str, Any] = self.checkpoint.settings
        method = None if method is None else upgrade_method(method, stored)
        settings = upgrade_learner_settings(stored, method)
        for key, value in (("model", model), ("method", method)):
            if value is not None:
                settings[key] = value
            elif class_name := self.checkpoint.custom_class_names.get(key):
                raise InputError(f"{path} was created with the custom class {class_name}. Pass it as {key}=.")
        if method is not None and not method.has_options(options := settings.pop("options")):
            raise InputError(
                f"{path} was created with the options {options}, but method has {method.all_options()}."
            )
        return settings


class _FileStatus(NamedTuple):
    revision: FileRevision | None
    save_id: str | None
    state_number: int


class FileTracker:
    """What a learner last read from or wrote to each path.

    A `state_number` identifies a state of the learner; it increases when a modification starts or ends.
    """

    def __init__(self) -> None:
        self._statuses: dict[Path, _FileStatus] = {}
        self._lock = FairRLock()

    def record_load(self, path: Path, saved: SavedLearner, state_number: int) -> None:
        self._statuses[_resolve_path(path)] = _FileStatus(
            saved.revision, saved.checkpoint.save_id, state_number
        )

    def write_checkpoint(
        self, path: str | os.PathLike[str], checkpoint: Checkpoint, state_number: int, *, overwrite: bool
    ) -> None:
        real_path = _resolve_path(path)
        # A signal handler that saves would otherwise wait for the lock file that this thread holds.
        with defer_signals(), self._lock:
            status = self._statuses.get(real_path)
            if status is not None and status.state_number > state_number:
                return  # Another thread has saved a later state since `checkpoint` was created.
            revision, save_id = checkpoint.write(
                real_path, None if overwrite or status is None else status.revision
            )
            self._statuses[real_path] = _FileStatus(revision, save_id, state_number)

    def append_record(
        self,
        path: str | os.PathLike[str],
        record: JournalRecord | None,
        old_numbers: range,
        state_number: int,
    ) -> bool:
        """Journal `record`, if any, and return True if `path` holds a state numbered in `old_numbers`."""
        real_path = _resolve_path(path)
        with defer_signals(), self._lock:
            status = self._statuses.get(real_path)
            if status is None or status.save_id is None or status.state_number not in old_numbers:
                return False
            if not real_path.exists():
                return False
            with lock_revision(real_path, status.revision):
                if record is not None:
                    append_record(real_path, status.save_id, record)
                self._statuses[real_path] = _FileStatus(
                    get_file_revision(real_path), status.save_id, state_number
                )
            return True


def _resolve_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(expand_user(path)))
