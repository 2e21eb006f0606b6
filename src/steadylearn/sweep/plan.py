"""Reading a sweep file, naming its run directories, and validating every run before any of them starts."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from hashlib import sha256
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from steadylearn.checkpoint import FORMAT_1_OPTION_DEFAULTS, SETTINGS_ADDED_AFTER_0_3
from steadylearn.data.dataset import Dataset
from steadylearn.data.sources import get_source_label, resolve_source
from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.experiment.config import (
    REPEAT_SETTINGS,
    RunConfig,
    load_config,
    read_toml,
    resolve_method_file,
    resolve_run_config,
)
from steadylearn.experiment.experiment import Experiment, load_run_dataset
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.resume import RunIdentity, compute_dataset_checksum, inspect_run_directory
from steadylearn.filesystem import write_text_atomically
from steadylearn.settings import Settings, flatten_settings, merge_settings, nest_setting

__all__ = ["SweepFile", "read_sweep"]

_MAX_RUN_COUNT = 10_000
_MAX_LABEL_LENGTH = 140
_DIGEST_LENGTH = 8
_METADATA_FILE_NAME = "sweep.json"
_LIST_VALUED_SETTINGS = ("averages", "betas", "image_size", "mean", "std")
# The settings that select a config's defaults.
_BASE_SETTINGS = ("preset", "data", "method", "method_file")

type Grid = dict[str, list[Any]]
"""The values of each setting, by dotted key."""


class _SweepSettings(Settings):
    """The settings that apply to the whole sweep and cannot be axes."""

    description: str = ""
    device: str = "auto"
    seeds: Annotated[int, Field(ge=1)] | Annotated[list[int], Field(min_length=1)] = 1
    threads: int = Field(1, ge=1, le=1024)


_SWEEP_KEYS = (*_SweepSettings.model_fields, "grid")


@dataclass(frozen=True)
class SweepFile:
    """A parsed sweep file, as `read_sweep` and `paper_sweep` return it.

    Attributes:
        grids: The values of each setting by dotted key, for each grid. A fixed setting has one value.
        seeds: The number of seeds, or a list of seeds.
        threads: The number of CPU threads of each run.
        device: The device of the runs.
        description: A free-form note.
    """

    grids: list[Grid]
    seeds: int | list[int]
    threads: int
    device: str
    description: str

    def generate_combinations(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield a description and the nested settings of each combination of axis values."""
        seed_count = self.seeds if isinstance(self.seeds, int) else len(self.seeds)
        run_count = seed_count * sum(prod(map(len, grid.values())) for grid in self.grids)
        if run_count > _MAX_RUN_COUNT:
            raise InputError(
                f"The sweep has {run_count:,} runs, but the limit is {_MAX_RUN_COUNT:,}. Split it."
            )
        for grid in self.grids:
            described_keys = [key for key in grid if len(grid[key]) > 1 or key == "method"]
            for values in product(*grid.values()):
                settings = dict(zip(grid, values, strict=True))
                description = ", ".join(f"{key} = {settings[key]!r}" for key in described_keys)
                yield description, reduce(merge_settings, map(nest_setting, grid, values), {})


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    config: RunConfig
    path: Path
    identity: RunIdentity
    estimated_cost: int
    """The total cost of the run's events, in evaluated images."""


@dataclass(frozen=True)
class JobResult:
    """The result of a group of jobs that ran in one process."""

    jobs: list[Job]
    error_message: str | None
    worker_died: bool = False
    """If True, the failure may be unrelated to the jobs, so they are retried once."""


@dataclass(frozen=True)
class Plan:
    sweep: SweepFile
    output_directory: Path
    pending_jobs: list[Job]
    finished_run_directories: list[Path]
    unrelated_run_directories: list[Path]
    """The finished runs in `output_directory` that are not part of this sweep."""

    @property
    def run_count(self) -> int:
        return len(self.pending_jobs) + len(self.finished_run_directories)

    def write_metadata(self) -> None:
        """Record the thread count, which affects results on a CPU but is not part of a run's config."""
        self.output_directory.mkdir(parents=True, exist_ok=True)
        _check_metadata(self.output_directory, self.sweep.threads)
        metadata = json.dumps({"threads": self.sweep.threads}) + "\n"
        write_text_atomically(self.output_directory / _METADATA_FILE_NAME, metadata)


def read_sweep(path: str | Path, /, **overrides: Any) -> SweepFile:
    r"""Read a sweep file.

    Args:
        path: The TOML file. Paths in it are relative to its directory.
        **overrides: Run settings, `seeds` or `threads`. Each replaces the file's value or axis, unless None.

    Returns:
        The parsed sweep, for `run_sweep`.

    Raises:
        InputError: If the file cannot be read, a setting is unknown, or a grid is malformed.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     path = Path(directory, "sweep.toml")
        ...     _ = path.write_text("[grid]\nmemory = [500, 2000]")
        ...     read_sweep(path, method="er").grids
        [{'memory': [500, 2000], 'method': ['er']}]
    """
    file_settings, base_directory = read_toml(Path(path)), Path(path).resolve().parent
    overrides = {key: value for key, value in overrides.items() if value is not None}
    grid_entry = file_settings.pop("grid", {})
    tables = grid_entry if isinstance(grid_entry, list) else [grid_entry]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"grid must be a [grid] table or [[grid]] tables, got {grid_entry!r}.")
    sweep_settings = _SweepSettings.parse(
        {
            key: value
            for key, value in (file_settings | overrides).items()
            if key in _SweepSettings.model_fields
        }
    )
    fixed_grid = _parse_fixed_settings(file_settings)
    override_grid = _resolve_paths(_parse_fixed_settings(overrides), Path.cwd())
    grids = []
    for table in tables:
        axes = {key: _parse_axis(key, values) for key, values in _flatten_known_settings(table).items()}
        grid = {key: values for key, values in (fixed_grid | axes).items() if key not in override_grid}
        grids.append(_resolve_paths(grid, base_directory) | override_grid)
    return SweepFile(grids, **sweep_settings.model_dump())


def expand_sweep(sweep: SweepFile) -> dict[Path, RunConfig]:
    """Return each distinct run by its relative directory. This validates settings and reads no data."""
    configs = {}
    default_settings_cache: dict[str, dict[str, Any]] = {}
    for description, settings in sweep.generate_combinations():
        with _prefix_errors(description):
            config = load_config(**settings)
            resolved_config = resolve_run_config(config)
            base_key = config.model_dump_json(include=set(_BASE_SETTINGS))
            if base_key not in default_settings_cache:
                default_settings_cache[base_key] = _resolve_default_settings(config)
            label = _format_label(config, resolved_config, default_settings_cache[base_key])
            name = f"{label}-{_compute_digest(resolved_config)}"
            seeds = (
                range(config.seed, config.seed + sweep.seeds) if isinstance(sweep.seeds, int) else sweep.seeds
            )
            for seed in seeds:
                configs[Path(name, f"seed-{seed}")] = config.with_seed(seed)
    return configs


def create_plan(sweep: SweepFile, output_directory: Path, shard: str | None = None) -> Plan:
    """Validate the runs against their data and their existing directories, without writing anything."""
    shard_slice, configs = _parse_shard(shard), expand_sweep(sweep)
    root_directory = RunFolder(output_directory)
    if output_directory.exists() and (not output_directory.is_dir() or root_directory.config_file.exists()):
        raise InputError(
            f"{output_directory} is a file or the directory of a single run. Choose another --out."
        )
    _check_metadata(output_directory, sweep.threads)
    configs = _reuse_existing_names(configs, output_directory)
    datasets: dict[object, Dataset] = {}
    checksums: dict[object, str] = {}
    first_jobs_by_parent: dict[Path, Job] = {}
    pending_jobs, finished_directories = [], []
    for relative_path, config in list(configs.items())[shard_slice]:
        path = output_directory / relative_path
        if path.parent not in first_jobs_by_parent:  # Validation does not depend on the seed.
            if config.dataset_key not in datasets:
                datasets[config.dataset_key] = load_run_dataset(config)
            with _prefix_errors(path.parent.name):
                experiment = Experiment(
                    config.model_copy(update={"device": "cpu"}), datasets[config.dataset_key]
                )
            if (checksum_key := (config.dataset_key, config.first_classes)) not in checksums:
                checksums[checksum_key] = compute_dataset_checksum(experiment.dataset)
            identity = RunIdentity.create(config, experiment.config, checksums[checksum_key])
            first_jobs_by_parent[path.parent] = Job(
                config, path, identity, sum(event.estimated_cost for event in experiment.events)
            )
        first_job = first_jobs_by_parent[path.parent]
        job = replace(first_job, config=config, path=path, identity=first_job.identity.with_seed(config.seed))
        if inspect_run_directory(RunFolder(path), job.identity, skip_finished=True).is_finished:
            finished_directories.append(path)
        else:
            pending_jobs.append(job)
    # Sorting by seed gives an interrupted sweep a result for as many configs as possible.
    pending_jobs.sort(key=lambda job: job.config.seed)
    unrelated_directories = sorted(
        file.parent
        for file in output_directory.rglob(root_directory.summary_file.name)
        if file != root_directory.summary_file and file.parent.relative_to(output_directory) not in configs
    )
    return Plan(sweep, output_directory, pending_jobs, finished_directories, unrelated_directories)


def _flatten_known_settings(table: dict[str, Any]) -> dict[str, Any]:
    known_names = dict.fromkeys([*RunConfig.model_fields, *_SWEEP_KEYS])
    for key in table:
        if (name := key.partition(".")[0]) not in known_names:
            raise make_unknown_name_error("setting", name, known_names)
    return flatten_settings(table)


def _parse_fixed_settings(table: dict[str, Any]) -> Grid:
    grid = {}
    for key, value in _flatten_known_settings(table).items():
        if key in _SweepSettings.model_fields:
            continue
        if isinstance(value, list) and key not in _LIST_VALUED_SETTINGS and not key.startswith("options."):
            raise InputError(f"{key} takes one value, got {value}. To run each, put it under [grid].")
        grid[key] = [value]
    return grid


def _parse_axis(key: str, values: object) -> list[Any]:
    if key in _SWEEP_KEYS:
        raise InputError(f"{key} = {values!r} applies to the whole sweep. Put it above the first grid.")
    if not isinstance(values, list):
        return [values]
    if not values:
        raise InputError(f"{key} = [] in a grid produces no runs. Give at least one value.")
    if key in _LIST_VALUED_SETTINGS and not any(isinstance(value, list) for value in values):
        separate_values = [[value] * (2 if key in ("betas", "image_size") else 1) for value in values]
        raise InputError(
            f"{key} = {values} in a grid is ambiguous. "
            f"Write {[values]} for one run, or {separate_values} for one run per value."
        )
    return values


def _resolve_paths(grid: Grid, base_directory: Path) -> Grid:
    """Make the data and method file paths in `grid` absolute."""

    def resolve_value(key: str, value: object) -> object:
        if not isinstance(value, str) or key not in ("data", "method", "method_file"):
            return value
        if key == "data":
            return resolve_source(value, base_directory)
        settings = resolve_method_file({key: value}, base_directory)
        return ":".join(settings[name] for name in ("method_file", "method") if name in settings)

    return {key: [resolve_value(key, value) for value in values] for key, values in grid.items()}


def _resolve_default_settings(config: RunConfig) -> dict[str, Any]:
    """Return the flat settings that the preset, data and method of `config` have without overrides."""
    try:
        return _flatten_config(
            resolve_run_config(load_config(**config.model_dump(include=set(_BASE_SETTINGS))))
        )
    except InputError:  # A custom method can have a required option.
        return {}


def _flatten_config(config: RunConfig) -> dict[str, Any]:
    return flatten_settings(config.model_dump(mode="json", exclude=REPEAT_SETTINGS))


def _format_label(config: RunConfig, resolved_config: RunConfig, default_settings: dict[str, Any]) -> str:
    """Join the data, the method and the explicit settings that differ from `default_settings`."""
    parts = [get_source_label(config.data), config.method]
    for key, value in sorted(_flatten_config(resolved_config).items()):
        is_explicit = key.partition(".")[0] in config.model_fields_set
        if is_explicit and key not in _BASE_SETTINGS and value != default_settings.get(key):
            value_text = (",".join(map(str, value)) or "none") if isinstance(value, list) else value
            parts.append(f"{key.removeprefix('options.')}={value_text}")
    return re.sub(r"[^a-z0-9+=,._-]", "_", "-".join(parts).lower()).lstrip(".-")[:_MAX_LABEL_LENGTH]


def _compute_digest(resolved_config: RunConfig) -> str:
    """Hash the settings of a run, such that the digest is the same in every release.

    A setting or option that 0.3.1 lacks is hashed only if its value differs from the one that reproduces
    that release, regardless of its current default.
    """
    settings = resolved_config.model_dump(
        mode="json", exclude={*REPEAT_SETTINGS, *SETTINGS_ADDED_AFTER_0_3}, exclude_defaults=True
    )
    added_settings = resolved_config.model_dump(mode="json", include=set(SETTINGS_ADDED_AFTER_0_3))
    settings |= _omit_values(added_settings, SETTINGS_ADDED_AFTER_0_3) | {"method": resolved_config.method}
    if "options" in settings:
        settings["options"] = _omit_values(settings["options"], FORMAT_1_OPTION_DEFAULTS)
    return sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def _omit_values(settings: dict[str, Any], omitted_values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if (name, value) not in omitted_values.items()}


def _reuse_existing_names(configs: dict[Path, RunConfig], output_directory: Path) -> dict[Path, RunConfig]:
    """Use the existing directory with a run's digest, even if its label differs.

    A label lists the differences from the defaults, so it changes when a release changes a default.
    """
    planned_names = {path.parent.name for path in configs}
    existing_names = {path.parent.name for path in output_directory.glob("*/seed-*")}
    names_by_digest = {name.rpartition("-")[2]: name for name in sorted(existing_names - planned_names)}
    reused_names = {
        name: names_by_digest.get(name.rpartition("-")[2], name) for name in planned_names - existing_names
    }
    return {
        Path(reused_names.get(path.parent.name, path.parent.name), path.name): config
        for path, config in configs.items()
    }


def _parse_shard(shard: str | None) -> slice:
    if shard is None:
        return slice(None)
    shard_number, _, shard_count = shard.partition("/")
    if not (
        shard_number.isdecimal() and shard_count.isdecimal() and 1 <= int(shard_number) <= int(shard_count)
    ):
        raise InputError(f"shard must be I/N with I from 1 to N, as in 1/8, got {shard!r}.")
    return slice(int(shard_number) - 1, None, int(shard_count))


def _check_metadata(output_directory: Path, thread_count: int) -> None:
    """Raise `InputError` if sweep.json was not written by a sweep, or has another thread count."""
    path = output_directory / _METADATA_FILE_NAME
    try:
        metadata = json.loads(path.read_bytes())
    except FileNotFoundError:
        return
    except ValueError:
        metadata = None
    if not isinstance(metadata, dict) or metadata.keys() != {"threads"}:
        raise InputError(f"{path} was not written by a sweep. Move it, or choose another --out.")
    if metadata["threads"] != thread_count:
        raise InputError(
            f"{output_directory} contains runs with threads = {metadata['threads']}, not {thread_count}. "
            "Choose another --out."
        )


@contextmanager
def _prefix_errors(context: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not context:
            raise
        raise InputError(f"In {context}: {error}") from error
