"""Online continual learning through mutual information maximization (Guo et al., 2022).

OnPro reuses its projection head, rotated views and contrastive terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from steadylearn.augment import Pipeline, create_rot16_variants
from steadylearn.errors import InputError
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import ADAM_SETTINGS, Augmenting, Plan
from steadylearn.methods.losses import (
    compute_mean_squared_error,
    compute_supervised_contrastive_loss,
    compute_two_view_contrastive_loss,
    cross_entropy,
)
from steadylearn.networks import Classifier
from steadylearn.tensors import copy_weights, grow_buffers, make_frozen_copy

_MAX_PROJECTION_SIZE = 128
_ROTATION_COUNT = 16


class Projection(nn.Linear):
    """A linear projection of a network's features, normalized to unit length."""

    def __init__(self, network: Classifier) -> None:
        height, width, _ = network.image_shape
        if height != width:
            raise InputError(
                f"ocm and onpro rotate images by 90 degrees, so they require square images, got {height} x "
                f"{width}. Set image_size to one number."
            )
        super().__init__(network.head.feature_count, min(_MAX_PROJECTION_SIZE, network.head.feature_count))

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.normalize(super().forward(input).float())


@dataclass(frozen=True)
class ContrastivePlan(Plan):
    blocks: tuple[Batch, ...]
    """For the stream batch and any replay batch: its 16 rotations, followed by an augmented view of them."""
    column_offsets: Tensor
    """For each block, a number in [0, 1) that selects the first of the feature columns to compare."""


class ContrastiveMethod(Augmenting):
    """The base class of OCM and OnPro."""

    # One forward pass holds 32 views of each image, so the defaults limit the batch and the image size.
    default_settings = MappingProxyType({**ADAM_SETTINGS, "passes": 1, "batch_size": 10})
    largest_side = 32
    needs_images = True

    def draw_blocks(
        self, batches: list[Batch], generator: torch.Generator
    ) -> tuple[tuple[Batch, ...], Tensor]:
        """Return the `blocks` and `column_offsets` of a `ContrastivePlan`."""
        blocks = tuple(self.paired(_rotate_batch(batch), generator) for batch in batches)
        return blocks, torch.rand(len(blocks), generator=generator, device=batches[0].pixels.device)

    def compute_contrastive_loss(
        self, network: Classifier, projection: Projection, plan: ContrastivePlan, scale: float
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the sum of the blocks' losses and each block's projections, from one forward pass."""
        block_sizes = [len(block) for block in plan.blocks]
        features = network.outputs(torch.cat([block.pixels for block in plan.blocks])).features
        projections = projection(features).split(block_sizes)
        unit_features = nn.functional.normalize(features.float()).split(block_sizes)
        projection_size = projection.out_features
        start_columns = (plan.column_offsets * (features.shape[1] - projection_size + 1)).long()
        column_indices = start_columns[:, None] + torch.arange(projection_size, device=start_columns.device)
        loss_functions = (compute_two_view_contrastive_loss, compute_supervised_contrastive_loss)
        losses = [
            loss_functions[index](
                scale * projections[index],
                unit_features[index][:, column_indices[index]] + projections[index],
                block.labels,
            )
            for index, block in enumerate(plan.blocks)
        ]
        return torch.stack(losses).sum(), projections


class OCMState(nn.Module):
    """The projection head, and frozen copies of it and of the network from the last task boundary."""

    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.projection = Projection(network)
        self.old_projection = make_frozen_copy(self.projection)
        self.old_network = make_frozen_copy(network)


class OCM(ContrastiveMethod):
    """OCM: learns features with contrastive losses. After the first task, only replay trains the classifier.

    Examples:
        >>> OCM().needs_boundaries
        True
    """

    class Options(ContrastiveMethod.Options):
        augment: Pipeline = "full"

    needs_boundaries = True
    seen: Tensor
    """The mask of the classes that the stream has contained."""
    old: Tensor
    """The value of `seen` at the last task boundary."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seen = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.old = nn.Buffer(torch.zeros(0, dtype=torch.bool))

    def make_kit(self, network: Classifier) -> nn.Module:
        return OCMState(network)

    def grow(self, capacity: int) -> None:
        grow_buffers(self, capacity)

    def end_task(self, networks: Sequence[Classifier]) -> None:
        self.old.copy_(self.seen)
        for network in networks:
            state = self.kit(network)
            copy_weights(state.old_network, network)
            copy_weights(state.old_projection, state.projection)

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        self.seen.index_fill_(0, stream.labels, True)
        replay_batch = replay.draw() if self.probe.tasks_ended else stream[:0]
        # The second view of the replay batch is the old network's input.
        source_batches = [replay_batch, replay_batch] if replay_batch else [stream]
        views = tuple(self.view(batch, generator) for batch in source_batches)
        blocks = self.draw_blocks([stream, replay_batch] if replay_batch else [stream], generator)
        return ContrastivePlan(stream, replay_batch, views, *blocks)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        assert isinstance(plan, ContrastivePlan)
        state, view = self.kit(network), plan.views[0]
        scale = 0.5 if plan.replay else 1
        loss, projections = self.compute_contrastive_loss(network, state.projection, plan, scale)
        logits = network(view.pixels)
        loss = loss + cross_entropy(logits, view)
        if not plan.replay:
            return loss
        rotated_batch = plan.blocks[1][: len(plan.blocks[1]) // 2]
        old_projections = state.old_projection(
            self.probe.live(state.old_network, rotated_batch.pixels).features
        )
        old_logits = self.probe.live(state.old_network, plan.views[1].pixels).logits
        new_projections = projections[1][: len(rotated_batch)]
        loss = loss + compute_supervised_contrastive_loss(
            new_projections, old_projections, rotated_batch.labels
        )
        return loss + compute_mean_squared_error(logits, old_logits, view, self.old)


def _rotate_batch(batch: Batch) -> Batch:
    """Return 16 rotations of each image, with one label per class and rotation.

    Each mixed image gets a unique class label.
    """
    labels, device = batch.labels, batch.labels.device
    if batch.mix_fractions is not None:
        labels = labels.where(batch.mix_fractions == 0, -1 - torch.arange(len(batch), device=device))
    rotation_indices = torch.arange(_ROTATION_COUNT, device=device)[:, None]
    rotated_labels = (_ROTATION_COUNT * labels + rotation_indices).flatten()
    return Batch(create_rot16_variants(batch.pixels), rotated_labels, batch.weights.repeat(_ROTATION_COUNT))
