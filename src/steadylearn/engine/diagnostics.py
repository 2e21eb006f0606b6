"""Checks and measurements of a trainer, for the contracts and for run summaries."""

from functools import partial

import numpy as np
import torch

from steadylearn.engine.cuda_graphs import CaptureValidator
from steadylearn.engine.inference import Encoder
from steadylearn.engine.trainer import Trainer
from steadylearn.networks import Classifier, get_input_dtype


def measure_footprint(encoder: Encoder | None, trainer: Trainer | None, class_count: int) -> dict[str, int]:
    """Return the parameter count and sizes in bytes, without the head's inactive rows."""
    encoder_weights = () if encoder is None else encoder.network.backbone.parameters()
    encoder_parameter_count = sum(weight.numel() for weight in encoder_weights)
    if trainer is None:
        model_sizes = dict.fromkeys(("model", "models"), 4 * encoder_parameter_count)
        return {"parameters": encoder_parameter_count, **model_sizes, "exemplars": 0, "logits": 0}
    head = trainer.network.head
    parameter_count = sum(weight.numel() for weight in trainer.network.parameters())
    parameter_count -= (head.capacity - class_count) * (head.feature_count + 1)
    model_count = (
        len(trainer.models.networks)
        + len(trainer.models.get_averages())
        + sum(isinstance(module, Classifier) for module in trainer.method.modules())
        + (trainer.best is not None)
    )
    holdout_count = 0 if trainer.best is None else len(trainer.best.images)
    return {
        "parameters": encoder_parameter_count + parameter_count,
        "model": 4 * (encoder_parameter_count + parameter_count),
        "models": 4 * (encoder_parameter_count + parameter_count * model_count),
        "exemplars": (len(trainer.memory) + holdout_count) * trainer.memory.fields["images"][0].nbytes,
        "logits": 4 * len(trainer.memory) * class_count * trainer.method.stores_logits,
    }


def find_capture_violation(trainer: Trainer) -> str | None:
    """Train on two random batches, and return why the step cannot be captured, or None if it can."""
    previous_state = trainer.state_dict()
    validator = CaptureValidator(list(trainer.models.get_stateful_modules().values()), trainer.device)
    batch_size, shape = trainer.recipe.batch_size, trainer.image_shape
    trainer.memory.can_fill_requests()  # Caches the sample count on the host, as before a capture.
    for seed, class_count in enumerate((1, 5)):
        images = np.random.default_rng(seed).integers(256, size=(batch_size, *shape), dtype=np.uint8)
        batch = {
            "images": torch.from_numpy(images).to(trainer.device, get_input_dtype(shape)),
            "labels": torch.arange(batch_size, device=trainer.device) % class_count,
        }
        validator.trace_step(partial(trainer.train_step, batch, torch.Generator(trainer.device)))
    if validator.failure_reason is not None:
        return validator.failure_reason
    # `state_dict` allocates new tensors for these keys on each call.
    copied_prefixes = (
        "memory/fields/",
        "memory/admitted",
        "memory/evicted",
        "batches",
        "best/",
        "boundaries/",
    )
    for name, tensor in trainer.state_dict().items():
        if not name.startswith(copied_prefixes) and tensor.data_ptr() != previous_state[name].data_ptr():
            return f"a step replaced the tensor {name}, but must modify it in place"
    return None
