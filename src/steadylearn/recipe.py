"""The settings that determine what a learner computes, and the resolution of their defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator
from torch import nn

from steadylearn.averaging import NewRows, parse_scheme
from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.methods import Method, make_method
from steadylearn.networks import BACKBONES, TIMM_PREFIX, FeatureLayout, get_timm_settings
from steadylearn.settings import Settings
from steadylearn.tensors import is_frozen, unwrap_module

__all__ = ["Recipe", "resolve_recipe"]

Side = Annotated[int, Field(ge=1, le=2048)]
Decay = Annotated[float, Field(ge=0, lt=1)]

LINEAR_MODEL = "linear"
# The defaults for training from scratch would destroy pretrained weights.
_FINE_TUNING_DEFAULTS = {"optimizer": "adamw", "learning_rate": 1e-4, "weight_decay": 0, "passes": 1}
# Values of these settings do not transfer between SGD and the adaptive optimizers.
_OPTIMIZER_SPECIFIC_KEYS = ("optimizer", "learning_rate", "weight_decay")
# Setting any of these makes a learner with a frozen model train a head, by default.
_TRAINING_KEYS = {
    *("method", "options", "memory", "memory_policy", "batch_size", "replay_size", "passes"),
    *("momentum", "betas", "averages", "ema_warmup", "new_rows", "holdout", "nearest_mean"),
    *_OPTIMIZER_SPECIFIC_KEYS,
}
_MAX_IMAGE_SIDE = 224
# Most built-in backbones do not downsample in their stem, so large images cost them more.
_MAX_IMAGE_SIDE_WITHOUT_STRIDE = 84


def normalize_name(name: str) -> str:
    """Return `name` in lower case and without whitespace."""
    return "".join(name.lower().split())


class Recipe(Settings):
    """The validated, immutable settings of a learner. docs/settings.md describes each field.

    The defaults of the fields are generic; `resolve_recipe` applies those of the method and the model.

    Examples:
        >>> Recipe.parse({"method": "ER", "image_size": 32}).image_size
        (32, 32)
    """

    method: str = "steady"
    options: dict[str, Any] = Field(default_factory=dict)
    model: str = "slim-resnet18"
    frozen: bool | None = None
    pooling_window: Side | Literal["global"] = "global"
    feature_layout: FeatureLayout = "channels-first"
    seed: int = Field(0, ge=0, lt=2**63)

    memory: int = Field(2000, ge=0, le=10_000_000)
    memory_policy: Literal["class-balanced", "reservoir"] = "class-balanced"
    batch_size: int = Field(32, ge=1, le=4096)
    replay_size: int = Field(32, ge=1, le=4096)
    passes: int = Field(3, ge=1, le=100)

    optimizer: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    learning_rate: PositiveFloat = 0.1
    momentum: Decay = 0.0
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    precision: Literal["auto", "bf16", "fp32"] = "auto"

    averages: tuple[str, ...] = ("ema:0.99",)
    ema_warmup: int = Field(0, ge=0)
    new_rows: NewRows = "lifetime"
    holdout: int = Field(0, ge=0, le=1000)
    nearest_mean: bool = False
    discriminant: bool | None = None
    train_head: bool | None = None
    track_examples: bool | None = None
    half_life: float | None = Field(None, ge=1)

    image_size: tuple[Side, Side] | None = None
    centre_crop: float | None = Field(None, gt=0.1, le=1)
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    bit_depth: int | None = Field(None, ge=8, le=16)
    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None

    @field_validator("method", "model", "memory_policy", "optimizer", "precision", "new_rows", mode="before")
    @classmethod
    def _normalize_names(cls, name: object) -> object:
        return normalize_name(name) if isinstance(name, str) else name

    @field_validator("image_size", mode="before")
    @classmethod
    def _expand_square_size(cls, size: object) -> object:
        return (size, size) if isinstance(size, int) else size

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: object) -> object:
        return (value,) if isinstance(value, int | float) else value

    @field_validator("averages", mode="before")
    @classmethod
    def _split_averages(cls, names: object) -> object:
        return names.split(",") if isinstance(names, str) else names

    @field_validator("averages")
    @classmethod
    def _validate_averages(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(name for name in map(normalize_name, names) if name not in ("", "none")))
        for name in names:
            parse_scheme(name)
        return names

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, 3):
                raise ValueError(
                    f"{key}={list(values)} must have one value, or three for red, green and blue."
                )
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"momentum={self.momentum} requires optimizer='sgd', got {self.optimizer!r}.")
        if self.holdout and not self.averages:
            raise ValueError(
                f"holdout={self.holdout} requires at least one entry in averages, got []. "
                "Add 'ema:0.99' or set holdout=0."
            )
        if self.crop_mode != "center" and self.centre_crop is None:
            raise ValueError(f"crop_mode={self.crop_mode!r} requires centre_crop, such as centre_crop=1.0.")
        if self.nearest_mean and not self.memory:
            raise ValueError("nearest_mean=True computes class means from the memory, but memory=0.")
        return self


def resolve_recipe(settings: Mapping[str, Any]) -> Recipe:
    """Apply the defaults of the method and the model to `settings`.

    The result has every default and method option explicitly, so a stored copy is independent of the
    defaults of later releases. This function needs no data, device or network access.

    Args:
        settings: Fields of `Recipe`. "method" may also be a `Method`, and "model" an `nn.Module`.

    Returns:
        The recipe of `Learner(**settings)`.

    Raises:
        InputError: If a key is unknown, a value is invalid, or two settings are incompatible.

    Examples:
        >>> recipe = resolve_recipe({"method": "steady", "memory": 500})
        >>> recipe.model, recipe.optimizer
        ('wide-cnn', 'muon')
    """
    explicit = Recipe.parse({**settings, **get_custom_class_names(settings)})
    method, model = settings.get("method"), settings.get("model")
    if not isinstance(method, Method):
        method = make_method(explicit.method, explicit.options)
    elif explicit.options:
        raise InputError(
            f"options={explicit.options} cannot be combined with a Method object. "
            "Pass them to its constructor, or pass method as a name."
        )

    model_name = (
        explicit.model if "model" in settings else method.default_settings.get("model", explicit.model)
    )
    if isinstance(model, nn.Module):
        frozen = is_frozen(model) and not method.needs_images
        model_defaults = {"frozen": frozen, "feature_layout": "auto"}
    else:
        model_defaults = _get_model_defaults(model_name, explicit)
    model_defaults["discriminant"] = model_defaults["frozen"] if explicit.frozen is None else explicit.frozen

    defaults = _drop_optimizer_defaults({**method.default_settings, **model_defaults}, explicit)
    resolved = {"model": model_defaults.get("model", model_name), "options": method.all_options()}
    recipe = Recipe.parse(defaults | explicit.model_dump(exclude_unset=True, exclude_none=True) | resolved)
    if recipe.discriminant and not recipe.frozen:
        raise InputError("discriminant=True requires constant features. Set frozen=True.")
    if recipe.frozen and method.needs_images:
        raise InputError(f"method={recipe.method!r} works on images, not on features. Set frozen=False.")
    recipe = _resolve_example_tracking(recipe, explicit)
    if recipe.frozen and recipe.precision == "auto":
        # In fp32, stored features match those of any later batch, machine or export.
        return recipe.model_copy(update={"precision": "fp32"})
    return recipe


def get_custom_class_names(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the class names of "method" and "model" in `settings`, for those that are objects."""
    return {
        key: type(unwrap_module(settings[key])).__name__
        for key in ("method", "model")
        if isinstance(settings.get(key), nn.Module)
    }


def get_max_image_side(recipe: Recipe, method: Method | None = None, *, custom_model: bool = False) -> int:
    """Return the side to which larger images are downscaled if `recipe.image_size` is None.

    `method` defaults to the built-in method that `recipe` names.
    """
    if method is None:
        method = make_method(recipe.method, recipe.options)
    has_strided_stem = custom_model or recipe.model == "resnet18-imagenet"
    return method.largest_side or (_MAX_IMAGE_SIDE if has_strided_stem else _MAX_IMAGE_SIDE_WITHOUT_STRIDE)


def _resolve_example_tracking(recipe: Recipe, explicit: Recipe) -> Recipe:
    """Return `recipe` with values for `track_examples` and `train_head`."""
    track_examples, train_head = recipe.track_examples, recipe.train_head
    if track_examples is None:
        track_examples = not (recipe.frozen and recipe.memory == 0)  # memory=0 stores no features.
    fits_stored_examples = bool(recipe.discriminant and track_examples)
    if train_head is None:
        train_head = not fits_stored_examples or bool(explicit.model_fields_set & _TRAINING_KEYS)
    if not fits_stored_examples and (recipe.half_life or not train_head):
        setting = f"half_life={recipe.half_life:g}" if recipe.half_life else "train_head=False"
        raise InputError(f"{setting} requires frozen=True, discriminant=True and track_examples=True.")
    if not train_head and (recipe.nearest_mean or recipe.holdout):
        raise InputError("nearest_mean and holdout require train_head=True.")
    return recipe.model_copy(update={"track_examples": track_examples, "train_head": train_head})


def _get_model_defaults(name: str, explicit: Recipe) -> dict[str, Any]:
    if name.startswith(TIMM_PREFIX):
        defaults = get_timm_settings(name, crop=explicit.centre_crop is not None) | {"frozen": True}
        return defaults | (_FINE_TUNING_DEFAULTS if explicit.frozen is False else {})
    if name in BACKBONES:
        return {"frozen": False, "mean": (0.5,), "std": (0.25,)}
    if name == LINEAR_MODEL:
        return {"frozen": True}
    raise make_unknown_name_error("model", name, [*BACKBONES, LINEAR_MODEL, f"{TIMM_PREFIX}NAME"])


def _drop_optimizer_defaults(defaults: dict[str, Any], explicit: Recipe) -> dict[str, Any]:
    """Return `defaults` without the values that are tuned for another optimizer than the requested one."""
    if not (explicit.momentum or "optimizer" in explicit.model_fields_set):
        return defaults
    default_optimizer = defaults.get("optimizer", "sgd")
    dropped_keys: tuple[str, ...] = ()
    if (explicit.optimizer == "sgd") != (default_optimizer == "sgd"):
        dropped_keys = _OPTIMIZER_SPECIFIC_KEYS
    elif explicit.optimizer == "adam" and default_optimizer != "adam":
        dropped_keys = ("weight_decay",)  # A decoupled decay is far too strong as an L2 penalty.
    return {key: value for key, value in defaults.items() if key not in dropped_keys}
