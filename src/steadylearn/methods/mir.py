"""Maximally interfered retrieval (Aljundi et al., 2019)."""

import torch
from torch import Tensor

from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Forward, Plan, RetrievalMethod
from steadylearn.methods.losses import compute_per_sample_cross_entropy, cross_entropy
from steadylearn.networks import Classifier, Outputs


class MIR(RetrievalMethod):
    """MIR: replays the candidates whose loss would increase most after a step on the stream batch.

    Examples:
        >>> MIR(candidates=50).options.candidates
        50
    """

    def compute_retrieval_score(self, outputs: Outputs, candidates: Batch) -> Tensor:
        return compute_per_sample_cross_entropy(outputs.logits, candidates)

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        stream_view = self.view(stream, generator)
        replay_batch = self.retrieve_batch(replay, lambda forward: _compute_view_loss(forward, stream_view))
        return Plan(stream, replay_batch, (stream_view, self.view(replay_batch, generator)))

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        return torch.stack([_compute_view_loss(network, view) for view in plan.views if view]).sum()


def _compute_view_loss(forward: Forward, view: Batch) -> Tensor:
    return cross_entropy(forward(view.pixels), view)
