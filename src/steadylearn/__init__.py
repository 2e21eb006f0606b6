"""Online continual learning for image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadylearn import metrics
    from steadylearn.averaging import WeightAverage
    from steadylearn.learner import Learner

__all__ = ["Learner", "WeightAverage", "metrics"]

_MODULES_BY_CLASS_NAME = {"Learner": "steadylearn.learner", "WeightAverage": "steadylearn.averaging"}


def __getattr__(name: str) -> Any:
    # Imports are lazy so that `steadylearn --help` and `steadylearn.metrics` do not import PyTorch.
    if name in _MODULES_BY_CLASS_NAME:
        return getattr(import_module(_MODULES_BY_CLASS_NAME[name]), name)
    if name == "metrics":
        return import_module("steadylearn.metrics")
    raise AttributeError(f"module 'steadylearn' has no attribute {name!r}")
