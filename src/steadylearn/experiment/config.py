"""A run's configuration: its fields, merging the preset, file and flags, and resolving defaults."""

import inspect
import runpy
import sys
import tomllib
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from steadylearn.checkpoint import FORMAT_1_DEFAULTS, FORMAT_1_RUN_DEFAULTS, upgrade_settings
from steadylearn.data.catalog import BUNDLED_DATASET_NAME
from steadylearn.data.sources import identify_benchmark, resolve_source
from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.experiment.folder import RunFolder
from steadylearn.filesystem import expand_user
from steadylearn.methods import AddOn, Method, Steady, make_method, parse_method_name
from steadylearn.networks import TIMM_PREFIX
from steadylearn.recipe import Recipe, normalize_name, resolve_recipe
from steadylearn.settings import merge_settings

__all__ = ["RunConfig", "load_config", "resolve_run_config"]

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
# Baselines by name: the learner's method, and the settings that the name fixes.
BASELINES: dict[str, tuple[str, dict[str, Any]]] = {
    "iid": ("er", {"tasks": 1}),
    "iid-aug": ("rar", {"tasks": 1}),
    "finetune": ("er", {"memory": 0}),
    "offline": ("er", {"tasks": 1, "memory": 0}),
}
# A run may resume with other values of these settings.
EXECUTION_SETTINGS = {"device", "capture", "checkpoint_seconds"}
# Runs that differ only in these settings are repeats of one experiment.
REPEAT_SETTINGS = {"seed", *EXECUTION_SETTINGS}
_MODEL_SPECIFIC_SETTINGS = {"mean", "std", "pooling_window"}
_OPTIMIZER_SETTINGS = {"optimizer", "learning_rate", "momentum"}


class RunConfig(Recipe):
    """The immutable settings of a run: those of a `Learner`, plus the data, stream and evaluation.

    Create one with `load_config`. The settings reference describes each field.

    Examples:
        >>> config = load_config("soutif2023", tasks=10)
        >>> config.tasks, config.with_seed(3).seed
        (10, 3)
    """

    preset: str = "default"
    data: str = BUNDLED_DATASET_NAME
    path_column: str | None = None
    label_column: str | None = None
    method_file: str | None = None
    first_classes: int | None = Field(None, ge=1)
    declare_classes: bool = False
    tasks: int = Field(5, ge=1)
    blur: float = Field(0.0, ge=0, le=1e6)
    epochs: int = Field(1, ge=1, le=1000)
    teacher_epochs: int = Field(0, ge=0, le=1000)
    class_order: Literal["fixed", "shuffled"] = "fixed"
    stream_order: Literal["tasks", "file"] = "tasks"
    validation: float = Field(0.05, ge=0, lt=1)
    leftovers: Literal["learn", "remember"] = "learn"
    ema_warmup: NonNegativeInt | Literal["first-task"] = 0  # type: ignore[assignment]
    eval_every: int = Field(1, ge=0)
    test_then_train: bool | Literal["auto"] = "auto"
    ensemble_every: int = Field(0, ge=0)
    drift_every: int = Field(0, ge=0)
    device: str = "auto"
    capture: bool = False
    checkpoint_seconds: float = Field(60.0, ge=0)

    @property
    def is_blurry(self) -> bool:
        """Whether classes also occur outside their task, so that task boundaries are only nominal."""
        return self.blur > 0 or self.stream_order == "file"

    @property
    def learner_method(self) -> str:
        """`method`, with a baseline name such as "iid" replaced by the method that it trains with."""
        base_name, *add_on_names = parse_method_name(self.method)
        if base_name in BASELINES and not self.method_file:
            base_name, _ = BASELINES[base_name]
        return "+".join([base_name, *add_on_names])

    @property
    def dataset_key(self) -> tuple[str, str | None, str | None]:
        """The settings that determine the loaded dataset, for use as a cache key."""
        return self.data, self.path_column, self.label_column

    def with_seed(self, seed: int) -> Self:
        """Copy the configuration with another seed.

        Args:
            seed: The new seed.

        Returns:
            The copy.

        Raises:
            InputError: If `seed` is out of range.
        """
        return self.parse(self.model_dump(exclude_unset=True) | {"seed": seed})

    @model_validator(mode="before")
    @classmethod
    def _apply_baseline_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        base_name = parse_method_name(normalize_name(str(values.get("method"))))[0]
        if base_name not in BASELINES or values.get("method_file"):
            return values
        _, fixed_settings = BASELINES[base_name]
        if "tasks" in fixed_settings and values.get("stream_order") == "file":
            # A single task is i.i.d. only if it is shuffled.
            fixed_settings = fixed_settings | {"stream_order": "tasks"}
        return values | fixed_settings

    @model_validator(mode="after")
    def _validate_protocol(self) -> Self:
        if self.teacher_epochs and (parse_method_name(self.method)[1:] != ["snapshot"] or self.blur):
            raise ValueError(
                f"teacher_epochs={self.teacher_epochs} requires blur=0 and snapshot as the only add-on, "
                f"as in 'er+snapshot', got blur={self.blur} and method={self.method!r}."
            )
        if self.stream_order == "file" and (self.blur or self.teacher_epochs):
            raise ValueError(
                "stream_order='file' requires blur=0 and teacher_epochs=0, "
                f"got blur={self.blur} and teacher_epochs={self.teacher_epochs}."
            )
        if self.holdout and (self.epochs > 1 or self.teacher_epochs):
            raise ValueError(
                f"holdout={self.holdout} requires a single epoch, because another would train on the "
                f"held-out images, got epochs={self.epochs} and teacher_epochs={self.teacher_epochs}."
            )
        return self


def load_config(source: str | Path | None = None, /, **flags: Any) -> RunConfig:
    """Load a preset or a TOML file, and override its settings.

    In increasing precedence: the preset; its tables for the dataset, the method and both; the file; `flags`.
    A stored `config.toml` is complete and ignores its preset, unless `flags` change the method.

    Args:
        source: A preset name or the path of a TOML file. None selects the preset "default".
        **flags: Any settings. A value of None is ignored.

    Returns:
        The configuration. `resolve_run_config` adds the defaults that depend on the method and the model.

    Raises:
        InputError: If the preset, file or data does not exist, or a setting is unknown or invalid.

    Examples:
        >>> config = load_config("soutif2023", method="er-ace", seed=1)
        >>> config.data, config.tasks, config.options["mask"]
        ('cifar100', 20, 'recent')
    """
    flags = resolve_method_file({key: value for key, value in flags.items() if value is not None}, Path.cwd())
    file_settings, file_directory, is_complete = _read_source(source)
    preset_name = str(flags.pop("preset", file_settings.pop("preset", "default"))).lower()
    if preset_name not in PRESETS:
        raise make_unknown_name_error("preset", preset_name, PRESETS)
    preset: dict[str, Any] = read_toml(PRESETS[preset_name]) | {"preset": preset_name}
    dataset_tables, method_tables = preset.pop("datasets", {}), preset.pop("methods", {})

    # The method, model and data select the preset's tables, so they are resolved first.
    config = RunConfig.parse(preset | file_settings | flags)
    if "method" in file_settings and config.method != RunConfig.parse(preset | file_settings).method:
        # These settings belong to the method that a flag replaced.
        file_settings.pop("options", None)
        file_settings.pop("method_file", None)
        is_complete = False
    data_source = resolve_source(config.data, None if "data" in flags else file_directory)
    preset_settings = {"preset": preset_name}
    if not is_complete:
        dataset_table = dataset_tables.get(identify_benchmark(data_source), {})
        preset_settings = _merge_preset_tables(config, preset, dataset_table, method_tables)
    return RunConfig.parse(
        reduce(merge_settings, [preset_settings, file_settings, flags, {"data": data_source}])
    )


def resolve_run_config(config: RunConfig) -> RunConfig:
    """Fill in the defaults of the method and the model, without loading data or using a device.

    Values that depend on the data or the hardware, such as `precision="auto"`, stay unresolved.

    Args:
        config: A configuration from `load_config`.

    Returns:
        A copy with every learner setting and method option set.

    Raises:
        InputError: If the method, its options or the model are invalid.

    Examples:
        >>> resolve_run_config(load_config(method="steady")).optimizer
        'muon'
    """
    return apply_recipe(config, resolve_recipe(create_learner_settings(config)))


def apply_recipe(config: RunConfig, recipe: Recipe) -> RunConfig:
    """Return `config` with the resolved learner settings of `recipe`."""
    # "first-task" and baseline names stay symbolic, so a stored config is valid with another task count.
    symbolic_settings = config.model_dump(include={"ema_warmup", "method"})
    return config.model_copy(update=dict(recipe) | symbolic_settings)


def create_learner_settings(config: RunConfig) -> dict[str, Any]:
    """Return the `Learner` arguments that `config` sets, except an `ema_warmup` that depends on the data."""
    settings = config.model_dump(include=set(Recipe.model_fields), exclude_unset=True)
    # A protocol limits the stored examples to `memory`, and may repeat an example.
    settings["track_examples"] = bool(config.track_examples)
    if config.ema_warmup == "first-task":
        del settings["ema_warmup"]
    if config.method_file:
        settings.pop("options", None)
        return settings | {"method": _create_method(config)}
    return settings | {"method": config.learner_method}


def upgrade_run_settings(
    stored_settings: dict[str, Any], *, load_method_file: bool = False
) -> dict[str, Any]:
    """Add the settings and method options that a stored run predates, with the values that it ran with.

    The options of a custom method are completed only with `load_method_file`, which executes that file.
    """
    run_defaults = RunConfig.parse({}).model_dump(
        mode="json", exclude_none=True, exclude=set(FORMAT_1_DEFAULTS)
    )
    settings = run_defaults | FORMAT_1_RUN_DEFAULTS | stored_settings
    method = None
    if load_method_file or "method_file" not in settings:
        # The options of a method that this release cannot construct are left as stored.
        with suppress(InputError):
            method_settings = {key: settings.get(key) for key in ("method", "method_file", "options")}
            method = _create_method(RunConfig.parse(method_settings))
    settings = upgrade_settings(settings, method)
    return settings if method is None else merge_settings({"options": method.all_options()}, settings)


def resolve_method_file(settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Split `method="FILE.py:CLASS"`, and resolve `method_file` against `base_directory`."""
    path, separator, class_name = str(settings.get("method")).rpartition(":")
    if separator:
        settings = settings | {"method": class_name, "method_file": path}
    if isinstance(method_file := settings.get("method_file"), str):
        settings = settings | {"method_file": str(base_directory / expand_user(method_file))}
    return settings


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a UTF-8 TOML file, with or without a byte order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from error


def _read_source(source: str | Path | None) -> tuple[dict[str, Any], Path | None, bool]:
    """Return the settings of `source`, its directory if it is a file, and whether a run wrote it."""
    if source is None or str(source).lower() in PRESETS:
        return {"preset": str(source or "default")}, None, False
    if Path(source).suffix.lower() != ".toml" and not Path(source).is_file():
        raise make_unknown_name_error("preset", str(source), PRESETS)
    absolute_path = Path(source).resolve()
    directory = RunFolder(absolute_path.parent)
    settings = resolve_method_file(read_toml(Path(source)), directory.path)
    if absolute_path == directory.config_file and (directory.is_finished or directory.resume_file.exists()):
        return upgrade_run_settings(settings), directory.path, True
    return settings, directory.path, False


def _merge_preset_tables(
    config: RunConfig, preset: dict[str, Any], dataset_table: dict[str, Any], method_tables: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings of `preset` that apply to the dataset, method and model of `config`."""
    if config.method_file:  # A custom class has no preset table, even with a built-in method's name.
        method_names = parse_method_name(config.method)[1:]
    else:
        method_names = [
            *parse_method_name(config.learner_method),
            config.learner_method,
            *parse_method_name(config.method),
        ]
    dataset_method_tables = dataset_table.pop("methods", {})
    method_layers = [
        tables.get(name, {})
        for tables in (method_tables, dataset_method_tables)
        for name in dict.fromkeys(method_names)
    ]
    settings: dict[str, Any] = reduce(merge_settings, [preset, dataset_table, *method_layers])

    excluded_keys: set[str] = set()
    if "steady" in method_names and settings["preset"] != "default":
        # steady defines its network and optimizer, so only a preset's stream, memory and batching apply.
        excluded_keys |= {*Steady.default_settings, *_MODEL_SPECIFIC_SETTINGS, "new_rows"} - {"passes"}
    if config.model.startswith(TIMM_PREFIX):
        excluded_keys |= _MODEL_SPECIFIC_SETTINGS
        if config.frozen is False:  # An optimizer for training from scratch would degrade pretrained weights.
            excluded_keys |= _OPTIMIZER_SETTINGS
    return {key: value for key, value in settings.items() if key not in excluded_keys}


def _create_method(config: RunConfig) -> Method:
    if config.method_file:
        return make_method(config.method, config.options, _load_method_classes(Path(config.method_file)))
    return make_method(config.learner_method, config.options)


def _load_method_classes(path: Path) -> dict[str, type[Method]]:
    """Execute `path` and return its concrete method classes by lowercase name."""
    if not path.is_file():
        raise InputError(f"method_file={str(path)!r} is not an existing file.")
    # As for a script, the file can import the modules in its directory.
    sys.path.insert(0, str(path.parent))
    try:
        namespace = runpy.run_path(str(path))
    finally:
        sys.path.remove(str(path.parent))
    return {
        key.lower(): value
        for key, value in namespace.items()
        if inspect.isclass(value)
        and issubclass(value, Method)
        and not issubclass(value, AddOn)
        and not inspect.isabstract(value)
    }
