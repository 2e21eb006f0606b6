"""Experience replay with asymmetric cross-entropy (Caccia et al., 2022)."""

from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Augmenting, Group, Plan
from steadylearn.methods.losses import cross_entropy
from steadylearn.networks import Classifier
from steadylearn.tensors import grow_buffers


class ERACE(Augmenting):
    """ER-ACE: the stream batch's softmax excludes old classes, so new samples do not lower their logits.

    Examples:
        >>> ERACE(mask="recent").options.loss_scale
        1.0
    """

    class Options(Augmenting.Options):
        mask: Literal["batch", "recent"] = "batch"
        """The classes in the stream batch's softmax. "batch": those in the batch and those never seen.
        "recent": those seen since the last batch that had no class in common with the mask."""
        loss_scale: PositiveFloat = 1.0
        """The multiplier of the total loss."""

    options: Options
    seen: Tensor
    """The mask of the classes that the stream has contained."""
    kept: Tensor
    """The mask of the classes in the stream batch's softmax."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seen = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.kept = nn.Buffer(torch.zeros(0, dtype=torch.bool))

    def grow(self, capacity: int) -> None:
        grow_buffers(self, capacity)

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        batch_mask = torch.zeros_like(self.seen).index_fill(0, stream.labels, True)
        self.seen |= batch_mask
        extra_mask = (
            ~self.seen if self.options.mask == "batch" else self.kept & (self.kept & batch_mask).any()
        )
        self.kept.copy_(batch_mask | extra_mask)
        replay_batch = replay.draw()
        return Plan(stream, replay_batch, (self.view(stream, generator), self.view(replay_batch, generator)))

    def raw_groups(self, plan: Plan) -> list[Group]:
        return [Group(plan.stream, self.kept), *([Group(plan.replay)] if plan.replay else [])]

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        stream_view, replay_view = plan.views
        loss = cross_entropy(network(stream_view.pixels), stream_view, self.kept)
        if replay_view:
            loss = loss + cross_entropy(network(replay_view.pixels), replay_view)
        return self.options.loss_scale * loss
