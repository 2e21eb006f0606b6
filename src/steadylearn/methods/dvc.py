"""Dual view consistency, with retrieval by gradient interference (Gu et al., 2022)."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from steadylearn.augment import Pipeline
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Forward, Plan, RetrievalMethod
from steadylearn.methods.losses import cross_entropy, mask_logits
from steadylearn.networks import MASKED_LOGIT, Classifier, GrowingHead, Outputs

_HIDDEN_SIZE = 128


class JointHead(nn.Module):
    """A two-layer classifier of two views' logits. Both layers store one row per class, so they can grow."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs = GrowingHead(2 * _HIDDEN_SIZE)
        self.bias = nn.Parameter(torch.zeros(_HIDDEN_SIZE))
        self.outputs = GrowingHead(_HIDDEN_SIZE)

    def forward(self, raw_logits: Tensor, augmented_logits: Tensor) -> Tensor:
        logits = torch.cat(
            [view_logits.where(self.inputs.active, 0) for view_logits in (raw_logits, augmented_logits)], 1
        )
        hidden_features = logits @ torch.cat(self.inputs.weight.chunk(2, 1)) + self.bias
        joint_logits: Tensor = self.outputs(hidden_features.relu())
        return joint_logits


class DVC(RetrievalMethod):
    """DVC: aligns the predictions for two views, and replays the candidates whose gradient increases most.

    Examples:
        >>> DVC(unit_logits=True).transform_logits(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """

    class Options(RetrievalMethod.Options):
        augment: Pipeline = "full"
        agreement: NonNegativeFloat = 4.0
        """The weight of the L1 distance between each view's prediction and the joint head's."""
        unit_logits: bool = False
        """Scale the logits to unit L2 norm in all training terms, as Michel et al. (2024) do."""

    options: Options

    def make_kit(self, network: Classifier) -> nn.Module:
        return JointHead()

    def transform_logits(self, logits: Tensor) -> Tensor:
        if not self.options.unit_logits:
            return logits
        is_active = logits != MASKED_LOGIT
        return mask_logits(nn.functional.normalize(logits.where(is_active, 0)), is_active)

    def compute_retrieval_score(self, outputs: Outputs, candidates: Batch) -> Tensor:
        probabilities = self.transform_logits(outputs.logits).softmax(1)
        label_probabilities = probabilities.gather(1, candidates.labels[:, None])[:, 0]
        # The L1 distance from a softmax to a one-hot label is twice the probability of the other classes.
        return 2 * (1 - label_probabilities) * outputs.features.abs().sum(1)

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        paired_batch = self.paired(stream, generator)
        replay_batch = self.retrieve_batch(
            replay, lambda forward: self._compute_pair_loss(self.probe.networks[0], forward, paired_batch)
        )
        return Plan(stream, replay_batch, (paired_batch, self.paired(replay_batch, generator)))

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        losses = [
            self._compute_pair_loss(network, network, paired_batch)
            for paired_batch in plan.views
            if paired_batch
        ]
        return torch.stack(losses).sum()

    def _compute_pair_loss(self, network: Classifier, forward: Forward, paired_batch: Batch) -> Tensor:
        logits = self.transform_logits(forward(paired_batch.pixels))
        raw_probabilities, augmented_probabilities = logits.softmax(1).chunk(2)
        joint_probabilities = self.kit(network)(*logits.chunk(2)).softmax(1)
        marginals = torch.stack([raw_probabilities, augmented_probabilities, joint_probabilities]).mean(1)
        entropy = -(marginals * marginals.clamp(min=1e-12).log()).sum(1).mean()
        differences = torch.stack([raw_probabilities, augmented_probabilities]) - joint_probabilities
        distance = differences.abs().sum(2).mean() / network.head.active.sum()
        loss: Tensor = cross_entropy(logits, paired_batch) - entropy + self.options.agreement * distance
        return loss
