"""Stored files: safetensors with a JSON header, the format check, and all migrations.

Opening a safetensors file executes no code.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from steadylearn.engine.anonymous import MAX_CALIBRATION_SAMPLES
from steadylearn.engine.example_store import ExampleStore
from steadylearn.errors import ConflictError, InputError
from steadylearn.filesystem import wait_for_lock, write_atomically
from steadylearn.journal import get_journal_path, remove_journal
from steadylearn.methods import METHODS, Method, Steady, parse_method_name
from steadylearn.methods.steady import AugmentationGate
from steadylearn.networks import TIMM_PREFIX, get_timm_config
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, prefix_state

FORMAT = 2
# The exceptions that reading a corrupt file, or a file of another program, raises.
CORRUPT_FILE_ERRORS = (SafetensorError, KeyError, TypeError, ValueError)
_LEARNER_HEADER_KEY = "steadylearn"
_JOURNAL_PREFIX_BYTES = 1024  # Covers the save id at the start of a journal.

# Defaults for keys that are missing from older stored files.
SETTINGS_ADDED_AFTER_0_3: dict[str, Any] = {
    "crop_mode": "center",
    "feature_layout": "channels-first",
    "bit_depth": None,
    "train_head": True,
    "track_examples": False,
    "half_life": None,
}
FORMAT_1_DEFAULTS: dict[str, Any] = {"frozen": False, "discriminant": False} | SETTINGS_ADDED_AFTER_0_3
FORMAT_1_RUN_DEFAULTS: dict[str, Any] = {"test_then_train": False}
# By option name. An entry applies to each base method that has this option.
FORMAT_1_OPTION_DEFAULTS: dict[str, Any] = {"unit_logits": False}
_FORMAT_1_STATE_DEFAULTS = {
    "inputs/bit_depth": 16,
    "inputs/intensity_window": (),
    "inputs/example_count": 0,
    "inputs/former_shapes": (),
    "inputs/white_background": True,
    "inputs/rejects_information_loss": False,
}


def check_format(path: Path, version: object) -> None:
    """Raise `InputError` unless this release reads the format `version` of the file `path`."""
    if version not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {version}, but this release reads formats 1 to {FORMAT}. Upgrade steadylearn."
        )


def upgrade_settings(
    stored_settings: Mapping[str, Any], method: str | Method | None = None
) -> dict[str, Any]:
    """Add the settings and method options that were introduced after `stored_settings` was written.

    `method` defaults to `stored_settings["method"]`. The options of an unknown method are unchanged.
    """
    settings = FORMAT_1_DEFAULTS | dict(stored_settings)
    if isinstance(method, Method):
        option_fields = type(method.options).model_fields
    else:
        base_name = parse_method_name(method or settings.get("method", ""))[0]
        option_fields = METHODS.get(base_name, Method).Options.model_fields
    if option_defaults := {
        name: value for name, value in FORMAT_1_OPTION_DEFAULTS.items() if name in option_fields
    }:
        settings["options"] = option_defaults | settings.get("options", {})
    return settings


def upgrade_learner_settings(stored_settings: Mapping[str, Any], method: Method | None) -> dict[str, Any]:
    """Like `upgrade_settings`, but unlike a run, a learner tracks the examples that it learns from now on."""
    return upgrade_settings({"track_examples": None, **stored_settings}, method)


def upgrade_method(method: Method, stored_settings: Mapping[str, Any]) -> Method:
    """Return a copy of a user's `method` with the default options of the release of `stored_settings`."""
    method = deepcopy(method)
    if "crop_mode" not in stored_settings and stored_settings["options"].get("augment") == "mild":
        for module in method.modules():
            if isinstance(module, Steady) and "augment" not in module.options.model_fields_set:
                module.options, module.gate = module.options.model_copy(update={"augment": "mild"}), None
    return method


def find_former_defaults(stored_settings: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys whose stored value is a default of release 0.3 that has since changed."""
    if "crop_mode" in stored_settings:  # Every later release stores this key.
        return set()
    keys = set()
    if (model := stored_settings.get("model", "")).startswith(TIMM_PREFIX):
        config = get_timm_config(model)
        if config.crop_mode == "squash" and stored_settings.get("interpolation") == "bilinear":
            keys.add("interpolation")
        if config.crop_mode != "squash" and stored_settings.get("centre_crop") == min(1, config.crop_pct):
            keys.add("centre_crop")
    is_steady = parse_method_name(stored_settings.get("method", ""))[0] == "steady"
    if is_steady and stored_settings.get("options", {}).get("augment") == "mild":
        keys.add("options.augment")
    return keys


def upgrade_state(stored_state: Mapping[str, Tensor], recipe: Recipe, method: Method) -> State:
    """Convert the state of a learner to the current format, for a learner with `recipe` and `method`."""
    state = {name: torch.tensor(value) for name, value in _FORMAT_1_STATE_DEFAULTS.items()} | dict(
        stored_state
    )
    for name, module in method.named_modules():
        if isinstance(module, AugmentationGate) and "network/head.active" in state:
            # A state of release 0.3 has no scores. Zeros augment all classes, as that release did.
            gate = AugmentationGate()
            gate.reserve_classes(len(state["network/head.active"]))
            state.setdefault(f"method/{name}.scores", gate.scores)
    if not (recipe.frozen and recipe.track_examples) or "examples/ids" in state or "batches" not in state:
        return state
    # The examples of a frozen learner of format 1 have no ids. Only running sums and the memory hold them.
    is_learned = state.get("discriminant/counts", state["network/head.active"]) > 0
    examples = {"anonymous/classes": is_learned.nonzero()[:, 0]}
    if recipe.discriminant:
        stride = 1 + len(state["memory/fields/labels"]) // MAX_CALIBRATION_SAMPLES
        examples |= {
            **{
                f"anonymous/{name}": state.pop(f"discriminant/{name}")
                for name in ("counts", "sums", "products")
            },
            "anonymous/features": state["memory/fields/images"][::stride],
            "anonymous/labels": state["memory/fields/labels"][::stride],
        }
    if not recipe.train_head:
        kept_prefixes = ("classes", "fed_grey_arrays", "image_shape", "inputs/", "encoder/")
        state = {name: tensor for name, tensor in state.items() if name.startswith(kept_prefixes)}
    empty_table = ExampleStore(feature_count=state["encoder/head.weight"].shape[1]).get_table()
    return state | examples | prefix_state("examples", empty_table.state_dict())


def read_header(file: Any, key: str) -> dict[str, Any]:
    """Return the JSON header under `key` of an open safetensors `file`."""
    return dict(json.loads((file.metadata() or {})[key]))


def write_tensors(path: Path, state: State, key: str, header: dict[str, Any]) -> None:
    """Atomically write `state`, with `header` under `key`. A new file is accessible only to its owner."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    with write_atomically(path, private=True) as temporary_path:
        try:
            # Unlike `safetensors.torch.save`, this makes no copy of the tensors.
            save_file(tensors, temporary_path, {key: json.dumps(header)})
        except SafetensorError as error:
            if match := re.search(r"os error (\d+)", str(error)):  # Such as a full disk.
                raise OSError(int(match[1]), os.strerror(int(match[1])), str(temporary_path)) from error
            raise


class FileRevision(NamedTuple):
    """Identifies one version of a file. An atomic write changes at least the inode."""

    inode: int
    byte_count: int
    modified_ns: int
    journal_byte_count: int


def get_file_revision(path: Path) -> FileRevision | None:
    """Return the current revision of `path`, or None if it does not exist."""
    try:
        stat_result = path.stat()
    except FileNotFoundError:
        return None
    journal_byte_count = 0
    with suppress(FileNotFoundError):
        journal_byte_count = get_journal_path(path).stat().st_size
    return FileRevision(stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, journal_byte_count)


def get_previous_version_path(path: Path) -> Path:
    """Return the path at which the command keeps the previous version of the learner `path`."""
    real_path = Path(os.path.realpath(path))
    return real_path.with_name(f".{real_path.name}.previous")


@contextmanager
def lock_revision(path: Path, expected_revision: FileRevision | None) -> Iterator[None]:
    """Hold the save lock of `path`. Raise `ConflictError` if it exists with an unexpected revision."""
    with ExitStack() as stack:
        # On a filesystem without locks, the revision check still detects all completed writes.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(wait_for_lock(path.with_name(f".{path.name}.save.lock")))
        if expected_revision and get_file_revision(path) not in (None, expected_revision):
            raise ConflictError(
                f"{path} was modified after this learner loaded or saved it, and saving would discard "
                "that change. Load it again, save to another path, or pass overwrite=True."
            )
        yield


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a saved learner."""

    settings: dict[str, Any]
    custom_class_names: dict[str, str]
    """The class names of "model" and "method", for those that were passed as objects."""
    state: State
    save_id: str | None = None
    """Identifies the file that this was read from, for its journal. It is None in format 1."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read `path` without migrating it."""
        if path.is_dir():
            raise InputError(
                f"{path} is a directory, not a saved learner. A run directory contains learner.safetensors."
            )
        try:
            with safe_open(path, "pt") as file:
                header = read_header(file, _LEARNER_HEADER_KEY)
                check_format(path, header["format"])
                names = file.keys()
                state = {name: file.get_tensor(name) for name in names}
                return cls(header["settings"], header["own_code"], state, header.get("save_id"))
        except InputError:
            raise
        except CORRUPT_FILE_ERRORS as error:
            raise InputError(f"{path} is not a saved learner, or is corrupt ({error}).") from error

    def write(
        self, path: Path, expected_revision: FileRevision | None = None
    ) -> tuple[FileRevision | None, str]:
        """Write `path` and return its new revision and save id.

        Raise `ConflictError` if `expected_revision` is given and `path` exists with another revision.
        """
        if path.is_dir():
            raise InputError(f"{path} is a directory, but a learner is saved as one file.")
        header = {"format": FORMAT, "settings": self.settings, "own_code": self.custom_class_names}
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_revision(path, expected_revision):
            save_id = _compute_save_id(header, self.state, get_journal_path(path))
            write_tensors(path, self.state, _LEARNER_HEADER_KEY, header | {"save_id": save_id})
            # Both files may hold examples that have since been forgotten.
            remove_journal(path)
            get_previous_version_path(path).unlink(missing_ok=True)
            return get_file_revision(path), save_id


def _compute_save_id(header: dict[str, Any], state: State, journal_path: Path) -> str:
    """Return a digest of the contents, so that equal learners have equal files.

    It includes an existing journal, whose id then differs even if the process dies before deleting it.
    """
    digest = sha256(json.dumps(header, sort_keys=True).encode())
    # The content hashes and the encoder determine the features.
    for name in sorted(state.keys() - {"examples/features"}):
        digest.update(f"{name} {zlib.crc32(_view_bytes(state[name]))}".encode())
    if journal_path.is_file():
        with journal_path.open("rb") as file:
            digest.update(file.read(_JOURNAL_PREFIX_BYTES))
    return digest.hexdigest()[:32]


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
