"""The base class of validated settings, and functions on nested setting dictionaries."""

import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from steadylearn.errors import InputError, make_unknown_name_error


class Settings(BaseModel):
    """An immutable group of settings. `parse` reports invalid values as `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def validate_keys(cls, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in cls.model_fields:
                raise make_unknown_name_error("setting", key, cls.model_fields)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        cls.validate_keys(values)
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            first_error = error.errors()[0]
            message = first_error["msg"].removeprefix("Value error, ")
            if first_error["loc"]:
                key = str(first_error["loc"][0])
                message = f"{key} = {values[key]!r}: {message}" if key in values else f"{key} is required."
            raise InputError(message) from None

    def is_equivalent_to(self, values: Mapping[str, Any]) -> bool:
        """Return True if parsing `values` gives settings equal to these."""
        try:
            return self.parse(values) == self
        except InputError:
            return False


def merge_settings(base_settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge nested dictionaries recursively; `overrides` takes precedence."""
    merged_tables = {
        key: merge_settings(base_settings[key], value)
        for key, value in overrides.items()
        if isinstance(value, dict) and isinstance(base_settings.get(key), dict)
    }
    return base_settings | overrides | merged_tables


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested dictionaries to one dictionary with dotted keys."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        is_table = isinstance(value, dict)
        flat_settings |= flatten_settings(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat_settings


def nest_setting(dotted_key: str, value: object) -> dict[str, Any]:
    """Convert one dotted key and its value to nested dictionaries."""
    key, separator, nested_key = dotted_key.partition(".")
    return {key: nest_setting(nested_key, value) if separator else value}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE strings. A value that is not valid TOML is a string."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, value_text = map(str.strip, assignment.partition("="))
        if not (key and separator and value_text):
            raise InputError(f"Expected KEY=VALUE, as in learning_rate=0.05, but got {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {value_text}")["value"]
        except tomllib.TOMLDecodeError:
            value = value_text
        settings = merge_settings(settings, nest_setting(key, value))
    return settings
