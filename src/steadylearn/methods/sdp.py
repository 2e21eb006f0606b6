"""Scheduled data prior (Koh et al., 2023), as used by Michel et al. (2024)."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadylearn.errors import InputError
from steadylearn.methods.addon import DistillationAddOn
from steadylearn.methods.base import Method, Plan
from steadylearn.methods.losses import compute_weighted_mean, cross_entropy, mask_logits
from steadylearn.networks import Classifier
from steadylearn.tensors import grow_buffers

_WINDOW_SIZE = 100


class ConfidenceTracker(nn.Module):
    """Records the probability of the true class for the last `_WINDOW_SIZE` samples of each class."""

    recent: Tensor
    """One ring buffer per class. An extra column receives the writes that the same batch would overwrite."""
    counts: Tensor
    """The number of samples seen of each class."""

    def __init__(self) -> None:
        super().__init__()
        self.recent = nn.Buffer(torch.zeros(0, _WINDOW_SIZE + 1))
        self.counts = nn.Buffer(torch.zeros(0, dtype=torch.int64))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Record a batch, and return the mean confidence over the classes seen."""
        is_same_label = labels[:, None] == labels
        columns = (self.counts[labels] + is_same_label.tril(-1).sum(1)) % _WINDOW_SIZE
        columns = columns.masked_fill(is_same_label.triu(1).sum(1) >= _WINDOW_SIZE, _WINDOW_SIZE)
        self.recent[labels, columns] = logits.softmax(1).gather(1, labels[:, None])[:, 0]
        self.counts.index_add_(0, labels, torch.ones_like(labels))
        class_means = self.recent[:, :_WINDOW_SIZE].sum(1) / self.counts.clamp(1, _WINDOW_SIZE)
        return class_means.sum() / (self.counts > 0).sum()


class SDP(DistillationAddOn):
    """SDP: distills the features of a combination of two EMAs, with a confidence-dependent weight.

    Args:
        base: The method to wrap.
        **options: Values for the fields of `SDP.Own`.

    Raises:
        InputError: If an option is invalid, or no two EMAs have the given `mean_age` and `spread`.

    Examples:
        >>> from steadylearn.methods import ER
        >>> len(SDP(ER(), mean_age=200).teachers)
        2
    """

    name = "sdp"

    class Own(DistillationAddOn.Own):
        mean_age: float = Field(100.0, gt=1, le=1e7)
        """The mean age of the weights in the teacher, in steps."""
        spread: float = Field(0.75, ge=0.5, lt=1)
        """The squared coefficient of variation of that age."""

    own: Own

    def __init__(self, base: Method, **options: Any) -> None:
        super().__init__(base, **options)
        mean_age, spread = self.own.mean_age, self.own.spread
        discriminant_root, divisor = math.sqrt(2 * spread + 2 / mean_age - 1), mean_age * (1 - spread) - 1
        if divisor < 1 + discriminant_root:
            raise InputError(
                f"sdp.mean_age={mean_age:g} and sdp.spread={spread:g} give an EMA decay outside [0, 1). "
                "Set a larger mean_age or a smaller spread."
            )
        fast_rate, slow_rate = (1 + discriminant_root) / divisor, (1 - discriminant_root) / divisor
        self.teacher_coefficients = {
            f"ema:{1 - slow_rate:.10g}": fast_rate / (fast_rate - slow_rate),
            f"ema:{1 - fast_rate:.10g}": -slow_rate / (fast_rate - slow_rate),
        }
        self.teachers = (*self.teachers, *self.teacher_coefficients)

    def make_kit(self, network: Classifier) -> nn.Module:
        return ConfidenceTracker()

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        for tracker in self.kits:
            grow_buffers(tracker, capacity)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        (view, _), tracker = plan.added[self.name], self.kit(network)
        evaluation_logits = self.transform_logits(self.probe.evaluated(network, view.pixels, "live").logits)
        confidence = tracker(evaluation_logits, view.labels)
        extra_labels = view.labels if view.mix_labels is None else view.mix_labels
        class_mask = (tracker.counts > 0).index_fill(0, extra_labels, True)
        class_count = class_mask.sum()
        distillation_weight = (confidence - 1 / class_count).clamp(0, 1) * class_count / (class_count + 1)

        loss = super().loss(network, plan)
        student_outputs = network.outputs(view.pixels)
        logits = self.transform_logits(student_outputs.logits)
        teacher_outputs = self.probe.blended(network, view.pixels, self.teacher_coefficients)
        distances = (student_outputs.features.float() - teacher_outputs.features).square().sum(1)
        with torch.no_grad():
            # `scale` gives the distance the same gradient norm, in feature space, as the cross-entropy.
            head_weight = network.head.weight
            feature_gradients = (
                mask_logits(logits, class_mask).softmax(1) @ head_weight
            ).float() - head_weight[view.labels]
            scale = compute_weighted_mean(
                (feature_gradients.square().sum(1) / (4 * distances + 1e-8)).sqrt(), view
            )
        label_loss = cross_entropy(logits, view, class_mask)
        total_loss: Tensor = (
            loss
            + (1 - distillation_weight) * label_loss
            + distillation_weight * scale * compute_weighted_mean(distances, view)
        )
        return total_loss
