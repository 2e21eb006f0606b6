"""Distillation from a frozen teacher, for the teacher-quality experiment of Michel et al. (2024)."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from steadylearn.methods.addon import DistillationAddOn
from steadylearn.methods.base import Method, Plan
from steadylearn.methods.losses import cross_entropy, distillation, mask_logits
from steadylearn.networks import Classifier
from steadylearn.tensors import copy_weights, grow_buffers, make_frozen_copy


class SnapshotTeacher(DistillationAddOn):
    """Distills a frozen copy of the network from the last task boundary, over the classes seen until then.

    New classes are excluded because the teacher's near-zero probabilities would prevent learning them.

    Args:
        base: The method to wrap.
        **options: Values for the fields of `SnapshotTeacher.Own`.

    Examples:
        >>> from steadylearn.methods import ER
        >>> SnapshotTeacher(ER(), weight=4).needs_boundaries
        True
    """

    name = "snapshot"
    needs_boundaries = True

    class Own(DistillationAddOn.Own):
        weight: NonNegativeFloat = 8.0
        """The weight of the distillation term."""
        temperature: PositiveFloat = 4.0
        """The distillation temperature."""

    own: Own
    seen: Tensor
    """The mask of the classes trained on so far."""
    old: Tensor
    """The value of `seen` at the last task boundary."""

    def __init__(self, base: Method, **options: Any) -> None:
        super().__init__(base, **options)
        self.seen = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.old = nn.Buffer(torch.zeros(0, dtype=torch.bool))

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        grow_buffers(self, capacity)

    def make_kit(self, network: Classifier) -> nn.Module:
        return make_frozen_copy(network)

    def end_task(self, networks: Sequence[Classifier]) -> None:
        super().end_task(networks)
        self.old.copy_(self.seen)
        self.set_teachers(networks)

    def set_teachers(self, networks: Sequence[Classifier]) -> None:
        """Copy the weights of `networks` into the teachers, which keep them until the next task boundary."""
        for teacher, network in zip(self.kits, networks, strict=True):
            copy_weights(teacher, network)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        view, _ = plan.added[self.name]
        loss = super().loss(network, plan)
        self.seen.index_fill_(0, view.labels, True)
        student_logits = self.transform_logits(network(view.pixels))
        loss = loss + cross_entropy(student_logits, view)
        if not self.probe.tasks_ended:
            return loss
        teacher_logits = self.transform_logits(self.probe.live(self.kit(network), view.pixels).logits)
        teacher_logits, student_logits = (
            mask_logits(teacher_logits, self.old),
            mask_logits(student_logits, self.old),
        )
        return loss + self.own.weight * distillation(
            teacher_logits, student_logits, view, self.own.temperature
        )
