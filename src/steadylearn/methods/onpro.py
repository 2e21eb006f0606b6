"""Online prototype learning (Wei et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from steadylearn.augment import Pipeline
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Plan
from steadylearn.methods.losses import compute_dot_products, cross_entropy
from steadylearn.methods.ocm import ContrastiveMethod, ContrastivePlan, Projection
from steadylearn.networks import Classifier
from steadylearn.tensors import grow_buffers

_REPLAY_SAMPLES_PER_CLASS = 7
_PROTOTYPE_TEMPERATURE = 0.5
_MAX_RANDOM_MIX_FRACTION = 0.6
_MIX_BETA_CONCENTRATION = 0.4


class OnProState(nn.Module):
    """The projection head, and the class means of the last replay batch's projections."""

    means: Tensor
    known: Tensor
    """The mask of the classes in the last replay batch, whose rows of `means` are current."""

    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.projection = Projection(network)
        self.means = nn.Buffer(torch.zeros(0, self.projection.out_features))
        self.known = nn.Buffer(torch.zeros(0, dtype=torch.bool))


class OnPro(ContrastiveMethod):
    """OnPro: separates class prototypes, and applies mixup to replayed classes whose prototypes are close.

    Examples:
        >>> OnPro(mix_chance=0.6).capturable
        False
    """

    class Options(ContrastiveMethod.Options):
        augment: Pipeline = "onpro"
        similarity_scale: PositiveFloat = 1.0
        """The multiplier of the contrastive similarities after the first task."""
        random_share: float = Field(0.9, ge=0, le=1)
        """The fraction of the replay batch that is paired at random instead of by prototype distance."""
        mix_chance: float = Field(0.2, ge=0, le=1)
        """The probability of applying mixup."""

    options: Options
    needs_boundaries = True
    capturable = False  # The replay batch size and the prototype count depend on the classes.
    seen: Tensor
    """The mask of the classes that the stream has contained."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seen = nn.Buffer(torch.zeros(0, dtype=torch.bool))

    def make_kit(self, network: Classifier) -> nn.Module:
        return OnProState(network)

    def grow(self, capacity: int) -> None:
        for module in (self, *self.kits):
            grow_buffers(module, capacity)

    def end_task(self, networks: Sequence[Classifier]) -> None:
        for network in networks:
            self.kit(network).known.zero_()

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        self.seen[stream.labels] = True
        if self.probe.tasks_ended:
            replay_batch = replay.sample(min(replay.size, _REPLAY_SAMPLES_PER_CLASS * int(self.seen.sum())))
            mixed_batch = self._mix_batch(replay_batch, replay, generator)
        else:
            replay_batch, mixed_batch = replay.draw(), stream[:0]
        views = (self.view(mixed_batch or stream, generator), self.paired(replay_batch, generator))
        blocks = self.draw_blocks([stream, mixed_batch] if mixed_batch else [stream], generator)
        return ContrastivePlan(stream, mixed_batch, views, *blocks)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        assert isinstance(plan, ContrastivePlan)
        state, (view, paired_batch) = self.kit(network), plan.views
        scale = self.options.similarity_scale if plan.replay else 1
        loss, projections = self.compute_contrastive_loss(network, state.projection, plan, scale)
        unrotated_projections = projections[0].unflatten(0, (2, -1))[:, : len(plan.stream)]
        loss = loss + _compute_prototype_loss(
            _compute_class_means(unrotated_projections, plan.stream.labels)[1]
        )
        if paired_batch:
            pair_projections = state.projection(network.outputs(paired_batch.pixels).features).unflatten(
                0, (2, -1)
            )
            classes, class_means = _compute_class_means(
                pair_projections, paired_batch.labels[: len(paired_batch) // 2]
            )
            state.known.zero_()[classes] = True
            state.means[classes] = class_means.detach().mean(0)
            loss = loss + _compute_prototype_loss(class_means)
        return loss + cross_entropy(network(view.pixels), view)

    def _mix_batch(self, batch: Batch, replay: Replay, generator: torch.Generator) -> Batch:
        state, probability = self.kit(self.probe.networks[0]), self.options.mix_chance
        classes = (state.known & replay.get_stored_class_mask(len(state.known))).nonzero()[:, 0]
        if len(classes) < 2:  # For example, at the first step of a task.
            return batch
        random_count = int(self.options.random_share * len(batch))
        similar_pairs = mix_similar_classes(
            classes, state.means[classes], len(batch) - random_count, probability, replay, generator
        )
        return _mix_random_pairs(batch[:random_count], probability, generator).join(similar_pairs)


def mix_similar_classes(
    classes: Tensor,
    class_means: Tensor,
    pair_count: int,
    probability: float,
    replay: Replay,
    generator: torch.Generator,
) -> Batch:
    """Mix `pair_count` sample pairs, weighting each class pair by exp(1 / prototype distance)."""
    device = classes.device
    first_indices, second_indices = torch.triu_indices(len(classes), len(classes), 1, device=device)
    inverse_distances = 1 / (class_means[first_indices] - class_means[second_indices]).norm(dim=1).clamp(
        min=1e-6
    )
    pair_indices = torch.repeat_interleave((pair_count * inverse_distances.softmax(0)).round().long())
    # The rounded counts need not sum to `pair_count`, so random pairs are dropped or added.
    pair_indices = pair_indices[torch.randperm(len(pair_indices), generator=generator, device=device)]
    extra_pair_indices = torch.randint(len(first_indices), (pair_count,), generator=generator, device=device)
    pair_indices = torch.cat([pair_indices, extra_pair_indices])[:pair_count]

    concentration = torch.full_like(inverse_distances, _MIX_BETA_CONCENTRATION)
    mix_fractions = torch.distributions.Beta(concentration, concentration).sample()
    mix_fractions *= torch.rand(len(first_indices), generator=generator, device=device) < probability
    first_batch, second_batch = (
        replay.sample_per_label(classes[class_indices[pair_indices]])
        for class_indices in (first_indices, second_indices)
    )
    return first_batch.mix_with(second_batch, mix_fractions[pair_indices])


def _mix_random_pairs(batch: Batch, probability: float, generator: torch.Generator) -> Batch:
    """Mix images with random others. The batch and each image are selected with `probability`."""
    device = batch.labels.device
    permutation = torch.randperm(len(batch), generator=generator, device=device)
    fractions, image_draws = torch.rand(2, len(batch), generator=generator, device=device)
    is_batch_mixed = torch.rand((), generator=generator, device=device) < probability
    fractions = _MAX_RANDOM_MIX_FRACTION * fractions * (image_draws < probability) * is_batch_mixed
    return batch.mix_with(batch[permutation], fractions)


def _compute_class_means(projections: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct labels, and their means in each view of the 2 x N x D `projections`."""
    classes, class_counts = labels.unique(return_counts=True)
    # A matrix product is deterministic on a GPU, and index_add is not.
    one_hot = (classes[:, None] == labels).to(projections.dtype)
    class_sums = torch.stack([compute_dot_products(one_hot, view.T) for view in projections])
    return classes, class_sums / class_counts[:, None]


def _compute_prototype_loss(means: Tensor) -> Tensor:
    """Return the InfoNCE loss in which the positive of a class mean is the same class in the other view."""
    prototypes = nn.functional.normalize(means.flatten(0, 1))
    indices = torch.arange(len(prototypes), device=means.device)
    similarity = compute_dot_products(prototypes, prototypes) / _PROTOTYPE_TEMPERATURE
    logits = similarity.masked_fill(indices[:, None] == indices, -torch.inf)
    return nn.functional.cross_entropy(logits, indices.roll(len(indices) // 2))
