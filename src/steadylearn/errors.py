"""Exceptions and warnings."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["ConflictError", "DiscardedStepWarning", "InputError"]


class InputError(ValueError):
    """A setting, image, label or file is invalid. The message names the value and the cause."""


class ConflictError(InputError):
    """Saving would overwrite a change that another writer made to the file."""


class DiscardedStepWarning(RuntimeWarning):
    """An optimizer step was discarded because its loss or gradient was not finite."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return an error that lists `known_names` and suggests the closest match to `name`."""
    choices = list(known_names)
    candidates = [choice for choice in choices if choice.startswith(name)] or choices
    matches = get_close_matches(name, candidates, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}.")
