"""Resuming runs: the resume file, the identity of a run, and selecting and locking its output directory."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any, Self
from zlib import crc32

import numpy as np
from filelock import Timeout
from safetensors import safe_open
from safetensors.torch import load_file

from steadylearn.checkpoint import (
    CORRUPT_FILE_ERRORS,
    FORMAT,
    check_format,
    find_former_defaults,
    read_header,
    write_tensors,
)
from steadylearn.data.dataset import Dataset
from steadylearn.data.sources import get_source_label
from steadylearn.errors import InputError
from steadylearn.experiment.config import EXECUTION_SETTINGS, RunConfig, read_toml, upgrade_run_settings
from steadylearn.experiment.folder import RunFolder
from steadylearn.filesystem import hold_lock, is_temporary_path, remove_stale_temporary_directories
from steadylearn.settings import flatten_settings, merge_settings, nest_setting
from steadylearn.tensors import State

_DEFAULT_PARENT_DIRECTORY = Path("runs")
_HEADER_KEY = "steadylearn-run"
_CHECKSUM_CHUNK_SIZE = 256


class _DirectoryUnavailableError(InputError):
    """The directory is locked, or contains files that are not this run's."""


@dataclass(frozen=True)
class ResumePoint:
    """The JSON header of a resume file, whose tensors are the experiment's state.

    Attributes:
        settings: The resolved settings, as in `config.toml`.
        checksums: The checksums of the dataset and the method file, by setting name.
        position: The number of processed events.
        seconds: The time spent on them.
    """

    settings: dict[str, Any]
    checksums: dict[str, str]
    position: int
    seconds: float

    def write(self, path: Path, run_description: State) -> None:
        write_tensors(path, run_description, _HEADER_KEY, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> Self:
        with _translate_corrupt_file_errors(path), safe_open(path, "pt") as file:
            header = read_header(file, _HEADER_KEY)
            format_version = header.pop("format")
        check_format(path, format_version)
        with _translate_corrupt_file_errors(path):
            return cls(**header)


@dataclass(frozen=True)
class RunIdentity:
    """What a stored run must match to be the same run.

    Attributes:
        settings: The resolved settings, as in `config.toml`.
        checksums: The checksums of the dataset and the method file, by setting name.
        explicit_keys: The dotted keys that the preset, the file or a flag sets to a value other than "auto".
    """

    settings: dict[str, Any]
    checksums: dict[str, str]
    explicit_keys: frozenset[str]

    @classmethod
    def create(cls, config: RunConfig, resolved_config: RunConfig, data_checksum: str) -> Self:
        checksums = {"data": data_checksum}
        if config.method_file:
            checksums["method_file"] = f"{crc32(Path(config.method_file).read_bytes()):08x}"
        explicit_settings = flatten_settings(config.model_dump(exclude_unset=True))
        explicit_keys = frozenset(key for key, value in explicit_settings.items() if value != "auto")
        return cls(_drop_none_values(resolved_config.model_dump(mode="json")), checksums, explicit_keys)

    def with_seed(self, seed: int) -> Self:
        return replace(self, settings=self.settings | {"seed": seed})


@dataclass(frozen=True)
class DirectoryStatus:
    """What an output directory contains of a run.

    Attributes:
        directory: The output directory.
        resume_point: The header of its resume file, if the run is unfinished.
        is_finished: Whether the run has finished there.
        inherited_settings: The stored values that replace this release's or this device's defaults.
    """

    directory: RunFolder
    resume_point: ResumePoint | None = None
    is_finished: bool = False
    inherited_settings: dict[str, Any] = field(default_factory=dict)


def compute_dataset_checksum(dataset: Dataset) -> str:
    """Return a CRC-32 of the decoded contents, which does not change if a file is copied or touched."""
    checksum = crc32(json.dumps(dataset.classes).encode())
    for split in (dataset.train, dataset.test):
        checksum = crc32(split.labels.tobytes(), checksum)
        for start in range(0, len(split.labels), _CHECKSUM_CHUNK_SIZE):
            images = split.images[start : start + _CHECKSUM_CHUNK_SIZE]
            checksum = crc32(np.ascontiguousarray(images).data, checksum)
    return f"{checksum:08x}"


@contextmanager
def open_resume_state(path: Path) -> Iterator[State]:
    """Yield the tensors of a resume file. If the block rejects them, raise an error that names the file."""
    with _translate_corrupt_file_errors(path):
        yield load_file(path)


def open_run_directory(
    path: Path | None, identity: RunIdentity, stack: ExitStack, *, skip_finished: bool
) -> DirectoryStatus:
    """Create the output directory if necessary, and lock it until `stack` closes.

    If `path` is None, use the directory under runs/ that contains this run, or else the first free one.
    With `skip_finished`, a directory in which this run has finished is returned without a lock.
    """
    if path is not None:
        return _lock_directory(RunFolder(path), identity, stack, skip_finished)
    settings = identity.settings
    name = f"{get_source_label(settings['data'])}-{settings['method']}-seed{settings['seed']}"
    name_pattern = re.compile(rf"{re.escape(name)}(-\d+)?")
    existing_directories = [
        RunFolder(candidate)
        for candidate in sorted(_DEFAULT_PARENT_DIRECTORY.glob("*"))
        if name_pattern.fullmatch(candidate.name)
    ]
    for directory in sorted(existing_directories, key=lambda directory: directory.is_finished):
        with suppress(InputError, PermissionError, FileNotFoundError):
            if _contains_run(directory):
                return _lock_directory(directory, identity, stack, skip_finished)
    suffixes = ("" if number == 1 else f"-{number}" for number in count(1))
    while True:
        directory = RunFolder(_DEFAULT_PARENT_DIRECTORY / (name + next(suffixes)))
        with suppress(_DirectoryUnavailableError):
            if not _contains_run(directory):
                return _lock_directory(directory, identity, stack, skip_finished)


def inspect_run_directory(
    directory: RunFolder, identity: RunIdentity, *, skip_finished: bool
) -> DirectoryStatus:
    """Return what `directory` contains of this run, without locking it. Any other content is an error."""
    if directory.resume_file.is_file():
        resume_point = ResumePoint.read(directory.resume_file)
        inherited_settings = _match_stored_run(
            directory, identity, resume_point.settings, resume_point.checksums
        )
        return DirectoryStatus(directory, resume_point, inherited_settings=inherited_settings)
    if directory.is_finished and skip_finished:
        checksums = directory.summary().get("checksums", {})
        _match_stored_run(directory, identity, _read_stored_settings(directory), checksums)
        return DirectoryStatus(directory, is_finished=True)
    if not os.path.lexists(directory.path):
        return DirectoryStatus(directory)
    if not directory.path.is_dir():
        raise _make_not_empty_error(directory)
    paths = {path for path in directory.path.iterdir() if not is_temporary_path(path)}
    paths -= {directory.lock_file, directory.tensorboard_directory}
    if not paths:
        return DirectoryStatus(directory)
    # A killed run of release 0.3, or an interrupted copy from a remote worker, may lack the resume file.
    if identity.settings["ensemble_every"] and _contains_only_checkpoints(directory.checkpoints_directory):
        paths.discard(directory.checkpoints_directory)
    if paths != {directory.config_file}:
        raise _make_not_empty_error(directory)
    # The file may also be handwritten, so an absent setting does not imply an earlier release.
    settings = upgrade_run_settings(_read_stored_settings(directory))
    return DirectoryStatus(directory, inherited_settings=_match_stored_run(directory, identity, settings, {}))


def _lock_directory(
    directory: RunFolder, identity: RunIdentity, stack: ExitStack, skip_finished: bool
) -> DirectoryStatus:
    # Inspect before locking too, so that no lock file is created or deleted in an unrelated directory.
    status = inspect_run_directory(directory, identity, skip_finished=skip_finished)
    if status.is_finished:
        _remove_stale_lock(directory)
        return status
    directory.path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as lock_stack:
        try:
            lock_stack.enter_context(hold_lock(directory.lock_file))
        except Timeout:
            raise _DirectoryUnavailableError(
                f"Another process is running in {directory.path}. Wait for it to finish, or stop it."
            ) from None
        status = inspect_run_directory(directory, identity, skip_finished=skip_finished)
        remove_stale_temporary_directories(directory.path)
        remove_stale_temporary_directories(directory.checkpoints_directory)
        stack.push(lock_stack.pop_all())
    return status


def _match_stored_run(
    directory: RunFolder, identity: RunIdentity, settings: dict[str, Any], checksums: dict[str, str]
) -> dict[str, Any]:
    """Return the settings to inherit from the stored run, or raise if it is not the run of `identity`.

    Unless the configuration sets them, a run inherits its precision, the settings that it predates, and the
    defaults that have changed since it started.
    """
    # The stored method_file is executed only if it is the one that the user asked to run.
    has_same_method_file = settings.get("method_file") == identity.settings.get("method_file")
    stored_values = flatten_settings(upgrade_run_settings(settings, load_method_file=has_same_method_file))
    requested_values = flatten_settings(identity.settings)
    added_keys = stored_values.keys() - flatten_settings(settings).keys()
    inheritable_keys = {"precision", *added_keys, *find_former_defaults(settings)} - identity.explicit_keys
    differing_keys = [
        key
        for key in requested_values | stored_values
        if key not in EXECUTION_SETTINGS and requested_values.get(key) != stored_values.get(key)
    ]
    if conflicting_keys := [key for key in differing_keys if key not in inheritable_keys]:
        key, *other_keys = conflicting_keys
        difference = (
            f"{key} = {_format_value(stored_values.get(key))}, not {_format_value(requested_values.get(key))}"
        )
        if other_keys:
            difference += f" (also different: {', '.join(other_keys)})"
        raise _make_other_run_error(directory, difference, is_resumable=directory.resume_file.exists())
    for key, checksum in checksums.items():
        if identity.checksums.get(key) != checksum:
            difference = f"different {key} contents: {requested_values.get(key)} has changed"
            raise _make_other_run_error(directory, difference, is_resumable=False)
    return reduce(merge_settings, (nest_setting(key, stored_values.get(key)) for key in differing_keys), {})


def _contains_run(directory: RunFolder) -> bool:
    return directory.config_file.exists() or directory.resume_file.exists()


def _contains_only_checkpoints(path: Path) -> bool:
    return path.is_dir() and all(
        re.fullmatch(r"\d+\.npy|index\.json", child.name) or is_temporary_path(child)
        for child in path.iterdir()
    )


def _read_stored_settings(directory: RunFolder) -> dict[str, Any]:
    try:
        return read_toml(directory.config_file)
    except InputError:
        raise _make_not_empty_error(directory) from None


def _remove_stale_lock(directory: RunFolder) -> None:
    """Delete the lock file of a process that was killed after it deleted the resume file."""
    if directory.lock_file.exists():
        with suppress(OSError), hold_lock(directory.lock_file):
            pass


def _make_not_empty_error(directory: RunFolder) -> _DirectoryUnavailableError:
    return _DirectoryUnavailableError(
        f"{directory.path} already exists and is not an empty directory. Choose another output directory."
    )


def _make_other_run_error(
    directory: RunFolder, difference: str, *, is_resumable: bool
) -> _DirectoryUnavailableError:
    if not (directory.is_finished or directory.resume_file.exists()):
        return _DirectoryUnavailableError(
            f"{directory.path} is not empty: {directory.config_file.name} is not the complete configuration "
            "of this run. Move that file elsewhere, or choose another output directory."
        )
    run_description = "a finished" if directory.is_finished else "an unfinished"
    advice = "Choose another output directory."
    if is_resumable:
        advice += f" To resume that run with its stored settings: {directory.resume_command}"
    return _DirectoryUnavailableError(
        f"{directory.path} contains {run_description} run with {difference}. {advice}"
    )


@contextmanager
def _translate_corrupt_file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CORRUPT_FILE_ERRORS as error:
        raise InputError(f"Cannot resume from {path} ({error}). Delete its directory to restart.") from error


def _drop_none_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove None values recursively. TOML has no null, so an absent setting stands for None."""
    return {
        key: _drop_none_values(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }


def _format_value(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)
