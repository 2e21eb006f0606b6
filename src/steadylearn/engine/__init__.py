"""The internal training and inference engine. `Learner` is its public interface."""

from steadylearn.engine.device import (
    DeviceStream,
    can_keep_on_device,
    copy_to_device,
    describe_device,
    resolve_device,
    resolve_precision,
)
from steadylearn.engine.inference import Preprocessed, Snapshot
from steadylearn.engine.models import LIVE
from steadylearn.engine.predictors import get_default_predictor, list_predictors
from steadylearn.engine.trainer import Trainer

__all__ = [
    "LIVE",
    "DeviceStream",
    "Preprocessed",
    "Snapshot",
    "Trainer",
    "can_keep_on_device",
    "copy_to_device",
    "describe_device",
    "get_default_predictor",
    "list_predictors",
    "resolve_device",
    "resolve_precision",
]
