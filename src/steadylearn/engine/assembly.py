"""Building the networks and the backend that a recipe describes."""

from contextlib import nullcontext

import torch
from torch import nn

from steadylearn.engine.backend import Backend
from steadylearn.engine.device import configure_host_allocator, resolve_precision
from steadylearn.engine.frozen_backend import FrozenBackend
from steadylearn.engine.inference import Encoder
from steadylearn.engine.models import build_network
from steadylearn.engine.process_state import use_default_modes
from steadylearn.engine.trainer import Trainer
from steadylearn.methods import Method
from steadylearn.networks import BACKBONES, SkipInitialization, create_timm_model
from steadylearn.recipe import LINEAR_MODEL


@use_default_modes()
def build_backend(
    empty: Backend,
    method: Method,
    backbone: nn.Module | None,
    shape: tuple[int, ...],
    *,
    capture: bool,
    restoring: bool,
) -> Backend:
    """Return a backend with the recipe, classes and lock of `empty`, and networks for inputs of `shape`.

    `backbone` is a custom model, if any. With `restoring`, a stored state will supply the weights.
    """
    recipe, device = empty.recipe, empty.device
    if device == torch.device("cpu"):
        configure_host_allocator()
    if backbone is None and recipe.model == LINEAR_MODEL:
        backbone = nn.Flatten()
    elif backbone is None and recipe.model not in BACKBONES:
        with SkipInitialization() if restoring else nullcontext():
            backbone = create_timm_model(recipe.model, shape[:2], pretrained=not restoring)

    encoder = trainer = None
    if recipe.frozen:
        network = build_network(recipe, backbone, shape, device, 0)
        encoder = Encoder(network, resolve_precision(recipe.precision, device))
    if recipe.train_head:
        trainer = Trainer(recipe, method, backbone, encoder, shape, device, capture)
        if backbone is not None and not (restoring or recipe.frozen):
            trainer.network.validate_training_output()
    if encoder is not None and recipe.track_examples:
        return FrozenBackend(recipe, empty.class_index, device, empty.lock, encoder, trainer)
    return Backend(recipe, empty.class_index, device, empty.lock, encoder, trainer)
