"""Gradient self-adaptation (Guo et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadylearn.augment import Pipeline
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import ADAM_SETTINGS, Augmenting, Plan
from steadylearn.methods.losses import (
    compute_per_sample_cross_entropy,
    compute_weighted_mean,
    cross_entropy,
    mask_logits,
)
from steadylearn.networks import Classifier
from steadylearn.tensors import grow_buffers

# The number of steps at the start of each task in which all class weights are 1.
_UNWEIGHTED_STEP_COUNT = 5


class GradientAccumulator(nn.Module):
    """Sums the magnitudes of the cross-entropy gradient of each class's logit."""

    up: Tensor
    """The sum over the samples of each class, whose gradient increases its logit."""
    down: Tensor
    """The sum over the samples of other classes, whose gradient decreases the logit."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Buffer(torch.zeros(0))
        self.down = nn.Buffer(torch.zeros(0))

    @torch.no_grad()
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Accumulate a batch, and return the loss weight of each class."""
        probabilities, one_hot = logits.softmax(1), nn.functional.one_hot(labels, logits.shape[1])
        self.up += (one_hot * (1 - probabilities)).sum(0)
        self.down += ((1 - one_hot) * probabilities).sum(0)
        return 2 * torch.sigmoid(self.up / self.down.clamp(min=1e-12) - 1)


class GSA(Augmenting):
    """GSA: a within-task cross-entropy, and a cross-task one that weights classes by gradient imbalance.

    Examples:
        >>> GSA(same_task=10).needs_boundaries
        True
    """

    class Options(Augmenting.Options):
        augment: Pipeline = "gsa"
        same_task: int = Field(22, ge=0, le=4096)
        """The number of replayed samples of the current task in the within-task batch."""
        fewest_new: int = Field(1, ge=0, le=4096)
        """The minimum number of current-task samples in the cross-task batch. The papers use 0."""

    options: Options
    default_settings = ADAM_SETTINGS
    needs_boundaries = True
    capturable = False  # The batch sizes depend on the class counts.
    seen: Tensor
    """The mask of the classes that the stream or the memory has contained."""
    old: Tensor
    """The mask of the classes of earlier tasks."""
    current: Tensor
    """The mask of the classes of the current task."""
    task_steps: Tensor
    """The number of steps since the last task boundary."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seen = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.old = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.current = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.task_steps = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def make_kit(self, network: Classifier) -> nn.Module:
        return GradientAccumulator()

    def grow(self, capacity: int) -> None:
        for module in (self, *self.kits):
            grow_buffers(module, capacity)

    def end_task(self, networks: Sequence[Classifier]) -> None:
        self.old.copy_(self.seen)
        self.task_steps.zero_()

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        self.task_steps += 1
        self.seen[stream.labels] = True
        # Classes that only `Learner.remember` added count as old.
        self.old |= replay.get_stored_class_mask(len(self.old)) & ~self.seen
        self.seen |= self.old
        # An old class counts as current while it is in the stream batch.
        self.current.copy_((self.seen & ~self.old).index_fill(0, stream.labels, True))
        current_fraction = int(self.current.sum()) / int(self.seen.sum())
        within_task_batch = stream.join(replay.of_classes(self.current, self.options.same_task))
        other_task_batch = replay.of_classes(~self.current, int(replay.size * (1 - current_fraction)))
        current_count = max(int(replay.size * current_fraction), self.options.fewest_new)
        cross_task_batch = other_task_batch.join(within_task_batch[:current_count]).duplicate_if_single()
        replay_batch = replay.draw()  # Only add-ons train on this batch.
        views = (self.view(cross_task_batch, generator), self.view(within_task_batch, generator))
        return Plan(stream, replay_batch, views)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        cross_task_batch, within_task_batch = plan.views
        loss = cross_entropy(network(within_task_batch.pixels), within_task_batch, self.current)
        if not cross_task_batch:
            return loss
        logits = mask_logits(network(cross_task_batch.pixels), self.seen)
        class_weights = self.kit(network)(logits, cross_task_batch.labels)
        class_weights = class_weights.where(self.task_steps > _UNWEIGHTED_STEP_COUNT, 1)
        sample_weights = class_weights[cross_task_batch.labels]
        losses = sample_weights * compute_per_sample_cross_entropy(logits, cross_task_batch)
        return loss + 2 * compute_weighted_mean(losses, cross_task_batch)
