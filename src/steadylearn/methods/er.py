"""Experience replay (Chaudhry et al., 2019)."""

import torch
from torch import Tensor

from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Augmenting, Plan
from steadylearn.methods.losses import cross_entropy
from steadylearn.networks import Classifier


class ER(Augmenting):
    """Experience replay: cross-entropy on the stream and replay batches, in one forward pass.

    Examples:
        >>> ER(augment="full").options.augment
        'full'
    """

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        replay_batch = replay.draw()
        return Plan(stream, replay_batch, (self.view(stream.join(replay_batch), generator),))

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        (view,) = plan.views
        return cross_entropy(network(view.pixels), view)
