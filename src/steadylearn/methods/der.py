"""Dark experience replay with labels, DER++ (Buzzega et al., 2020)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from steadylearn.augment import Pipeline
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Augmenting, Plan
from steadylearn.methods.losses import compute_mean_squared_error, cross_entropy
from steadylearn.networks import Classifier


class DERPlusPlus(Augmenting):
    """DER++: trains replayed samples on their labels, and on the logits that were stored with them.

    Examples:
        >>> DERPlusPlus(alpha=0.2).stores_logits
        True
    """

    class Options(Augmenting.Options):
        store_first: Literal[False] = False
        """Always False: a batch has no logits before its first pass."""
        augment: Pipeline = "crop"
        augment_stream: bool = True
        """Whether the stream batch is augmented as well as the replay batches."""
        alpha: NonNegativeFloat = 0.1
        """The weight of the mean squared error from the stored logits."""
        beta: NonNegativeFloat = 0.5
        """The weight of the cross-entropy on replayed samples."""
        draws: Literal[1, 2] = 2
        """The number of replay batches per step: one for both terms, or one for each."""

    options: Options
    stores_logits = True

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        replay_batches = [replay.draw() for _ in range(self.options.draws)]
        replay_views = [self.view(batch, generator) for batch in replay_batches if batch]
        stream_view = self.view(stream, generator) if self.options.augment_stream else stream
        return Plan(stream, replay_batches[-1], (stream_view, *replay_views))

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        stream_view, *replay_views = plan.views
        plan.to_store["logits"] = stream_logits = network(stream_view.pixels)
        loss = cross_entropy(stream_logits, stream_view)
        if not replay_views:
            return loss
        replay_logits = [network(view.pixels) for view in replay_views]
        stored_logits = replay_views[0].logits
        assert stored_logits is not None
        logit_loss = compute_mean_squared_error(
            replay_logits[0], stored_logits, replay_views[0], network.head.active
        )
        label_loss = cross_entropy(replay_logits[-1], replay_views[-1])
        return loss + self.options.alpha * logit_loss + self.options.beta * label_loss
