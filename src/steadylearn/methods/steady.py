"""The default method, with its augmentation gate and its class-mean predictor. See docs/steady.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from steadylearn.augment import Pipeline, apply_pipeline
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import Augmenting, Plan, Readout
from steadylearn.methods.losses import cross_entropy, distillation
from steadylearn.networks import MASKED_LOGIT, Classifier, GrowingHead
from steadylearn.tensors import pad_rows

__all__ = ["Steady"]

# All decay rates and time constants in this module are per optimizer step.
TEACHER = "growing:0.995"
_TEMPERATURE = 4.0
_FREQUENCY_DECAY = 0.9
# Bounds the logit adjustment of a class that is absent from recent batches.
_MIN_FREQUENCY = 1e-4
_MIN_REPLAY_SIZE = 16

# A class is augmented with probability sigmoid(_GATE_SLOPE * (_GATE_THRESHOLD - score)).
_GATE_THRESHOLD = 1.5
_GATE_SLOPE = 4.0
_GATE_TOLERANCE = 0.1
# An untrained class is confused with others. With these two, its score is below the threshold 50 steps later.
_MAX_GATE_SCORE = 2.5
_GATE_DECAY = 0.99
# Beyond this many classes, columns of the score matrix are shared, so its size is linear in the class count.
_MAX_GATE_COLUMNS = 1024

_MAX_MEAN_DECAY = 0.97
# Until `_MAX_MEAN_DECAY` applies, the running means cover about the last 1/24 of the stream.
_MEAN_WINDOW_DIVISOR = 24
_NEW_CLASS_TIME_CONSTANT = 40
# The covariance is block-diagonal, so its cost is linear in the feature count.
_MAX_BLOCK_SIZE = 512
_SHRINKAGE = 0.5
# The features are not Gaussian, so unscaled discriminant logits are overconfident.
_DISCRIMINANT_SCALE = 0.25
# Compensates for the sampling error of a mean of few images, which inflates distances to that mean.
_NEW_CLASS_BIAS = 0.75
_HEAD_WEIGHT = 0.75
_PROJECTION_WEIGHT = 0.375
_EPSILON = 1e-12


@dataclass(frozen=True)
class SteadyPlan(Plan):
    is_augmented: Tensor | None
    """The gate's decision for each image, or None if no gate applies."""
    step_fraction: float


class Steady(Augmenting):
    """Replay with logit adjustment, distillation from a weight average, and a class-mean predictor.

    Args:
        **options: Fields of `Steady.Options`.

    Raises:
        InputError: If an option is unknown or invalid.

    Examples:
        >>> Steady(weight=2).options.augment
        'adaptive'
    """

    teachers = (TEACHER,)
    own_predictor = Readout("steady", TEACHER)
    default_settings: Mapping[str, Any] = {
        "model": "wide-cnn",
        "passes": 4,
        "optimizer": "muon",
        "learning_rate": 4e-3,
        "weight_decay": 0.05,
    }

    class Options(Augmenting.Options):
        augment: Pipeline | Literal["adaptive"] = "adaptive"  # type: ignore[assignment]
        """The default applies "mild", except to classes whose augmented views resemble another class."""
        adjustment: NonNegativeFloat = 1.0
        """Coefficient of the log class frequency that is added to each logit in training."""
        weight: NonNegativeFloat = 5.5
        """Coefficient of the KL divergence from the teacher."""

    options: Options
    shares: Tensor
    """Running class frequencies of the training batches."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.shares = nn.Buffer(torch.zeros(0))
        self.gate = AugmentationGate() if self.options.augment == "adaptive" else None

    def make_kit(self, network: Classifier) -> nn.Module:
        return ClassMeans(network.head.feature_count)

    def readout(self, teacher: Classifier) -> nn.Module:
        return ClassMeansHead(teacher.head, self.kit(teacher))

    def grow(self, capacity: int) -> None:
        self.shares = pad_rows(self.shares, capacity)
        for class_means in self.kits:
            cast(ClassMeans, class_means).reserve_classes(capacity)
        if self.gate is not None:
            self.gate.reserve_classes(capacity)

    def view(self, batch: Batch, generator: torch.Generator) -> Batch:
        if self.gate is None:
            return super().view(batch, generator)
        return batch.with_pixels(apply_pipeline(batch.pixels, "mild", generator, self.options.padding))

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        replayed = _truncate_replay(replay.draw(), replay.fraction)
        original = stream.join(replayed)
        view = self.view(original, generator)
        one_hot = _to_one_hot(view.labels, len(self.shares)).float()
        frequencies = view.weights @ one_hot / view.weights.sum()
        self.shares.lerp_(frequencies, 1 - _FREQUENCY_DECAY**replay.fraction)

        is_augmented = None
        if self.gate is not None and view.pixels.ndim == 4:
            is_augmented = self.gate.sample_mask(view.labels, generator)
            view = view.with_pixels(view.pixels.where(is_augmented.view(-1, 1, 1, 1), original.pixels))
        views = tuple(self._run_teacher(network, view, replay.fraction) for network in self.probe.networks)
        return SteadyPlan(stream, replayed, views, is_augmented, replay.fraction)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        view = plan.views[network.index]
        assert isinstance(plan, SteadyPlan) and view.logits is not None
        logits = network(view.pixels)
        adjusted_logits = logits + self.options.adjustment * (self.shares + _MIN_FREQUENCY).log()
        if self.gate is not None and plan.is_augmented is not None and network.index == 0:
            weights = view.weights * plan.is_augmented
            self.gate.update_scores(adjusted_logits.detach(), view.labels, weights, plan.step_fraction)
        divergence = distillation(view.logits, logits, view, _TEMPERATURE) / _TEMPERATURE**2
        return cross_entropy(adjusted_logits, view) + self.options.weight * divergence

    def _run_teacher(self, network: Classifier, batch: Batch, step_fraction: float) -> Batch:
        """Return `batch` with the teacher's logits, and update the class means with its features."""
        features, logits = self.probe.evaluated(network, batch.pixels, TEACHER)
        self.kit(network).add_features(features, batch.labels, batch.weights, step_fraction)
        return replace(batch, logits=logits)


class AugmentationGate(nn.Module):
    """Disables augmentation for the pairs of classes that it makes indistinguishable.

    `scores[y, c]` is a one-sided CUSUM (Page, 1954) of `p(c)^2 - _GATE_TOLERANCE * p(y)^2` over the augmented
    training views of class y. It grows if a transform maps class y to class c, and a high score disables
    augmentation for both. Squaring suppresses the diffuse errors between classes that are merely similar.
    Scores decay, so a disabled class is tested again on a few images.
    """

    scores: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.scores = nn.Buffer(torch.zeros(0, 0))

    def reserve_classes(self, capacity: int) -> None:
        row_count, column_count = self.scores.shape
        padding = (0, min(capacity, _MAX_GATE_COLUMNS) - column_count, 0, capacity - row_count)
        self.scores = nn.functional.pad(self.scores, padding)

    def sample_mask(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """Return True for each image to augment."""
        scores = self.scores.amax(1)[labels].maximum(self.scores.amax(0)[labels % _MAX_GATE_COLUMNS])
        probabilities = (_GATE_SLOPE * (_GATE_THRESHOLD - scores)).sigmoid()
        return torch.rand(len(labels), generator=generator, device=labels.device) < probabilities

    def update_scores(self, logits: Tensor, labels: Tensor, weights: Tensor, step_fraction: float) -> None:
        """Accumulate the predictions of `step_fraction` of a step. `weights` is 0 for unaugmented images."""
        one_hot = _to_one_hot(labels, len(self.scores))
        squares = logits.float().softmax(1).square()
        correct = (squares * one_hot).sum(1, keepdim=True)
        confused = (squares * ~one_hot).unflatten(1, (-1, self.scores.shape[1])).sum(1)
        # In-place operations are exempt from autocast, so the scores accumulate in fp32.
        self.scores.addmm_(
            one_hot.T * weights,
            confused - _GATE_TOLERANCE * correct,
            beta=_GATE_DECAY**step_fraction,
            alpha=step_fraction,
        ).clamp_(0, _MAX_GATE_SCORE)


class ClassMeans(nn.Module):
    """Running feature means per class, and the pooled within-class scatter matrix.

    A class that is absent from the batches keeps its last mean.
    """

    means: Tensor
    ages: Tensor
    """Optimizer steps since the first image of each class."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        block_count = math.ceil(feature_count / _MAX_BLOCK_SIZE)
        block_size = math.ceil(feature_count / block_count)
        self.means = nn.Buffer(torch.zeros(0, feature_count))
        self.counts = nn.Buffer(torch.zeros(0))
        self.ages = nn.Buffer(torch.zeros(0))
        self.scatter = nn.Buffer(torch.zeros(block_count, block_size, block_size))

    def reserve_classes(self, capacity: int) -> None:
        for name in ("means", "counts", "ages"):
            setattr(self, name, pad_rows(getattr(self, name), capacity))

    def add_features(self, features: Tensor, labels: Tensor, weights: Tensor, step_fraction: float) -> None:
        """Update the statistics with a batch that counts as `step_fraction` of a step."""
        features, weights = features.float(), weights * step_fraction
        step_count = self.ages.max() + step_fraction
        decay = (step_count / (step_count + _MEAN_WINDOW_DIVISOR)).clamp(max=_MAX_MEAN_DECAY) ** step_fraction
        class_weights = weights * _to_one_hot(labels, len(self.counts)).T.contiguous()
        self.counts.mul_(decay).add_(class_weights.sum(1))
        residual_sums = class_weights @ (features - self.means[labels])
        self.means += residual_sums / self.counts.clamp(min=_EPSILON)[:, None]
        self.ages += step_fraction * (self.counts > 0)
        residuals = self._split_blocks((features - self.means[labels]) * weights.sqrt()[:, None])
        self.scatter.mul_(decay).baddbmm_(residuals.mT, residuals)

    def compute_discriminants(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the center of the class means, a direction per class, and each mean's distance from it.

        Distances and projections on the directions are in within-class standard deviations (Mahalanobis).
        """
        is_seen = (self.ages > 0)[:, None]
        center = (self.means * is_seen).sum(0) / is_seen.sum().clamp(min=1)
        offsets = (self.means - center) * is_seen
        covariance = self.scatter / self.counts.sum().clamp(min=_EPSILON)
        diagonal = covariance.diagonal(dim1=1, dim2=2)
        variance = diagonal.mean() + 1e-4 * offsets.square().mean() + _EPSILON
        covariance *= 1 - _SHRINKAGE
        diagonal += _SHRINKAGE * variance
        solution = torch.linalg.solve_ex(covariance, self._split_blocks(offsets).mT).result
        directions = solution.flatten(0, 1).T[:, : len(center)]
        distances = (directions * offsets).sum(1).clamp(min=_EPSILON).sqrt()
        return center, directions / distances[:, None], distances

    def _split_blocks(self, vectors: Tensor) -> Tensor:
        """Reshape N x D `vectors` to block_count x N x block_size, padding with zeros."""
        block_count, block_size, _ = self.scatter.shape
        padded = nn.functional.pad(vectors, (0, block_count * block_size - vectors.shape[1]))
        return padded.view(len(vectors), block_count, block_size).transpose(0, 1)


class ClassMeansHead(nn.Module):
    """Maps features to log-probabilities, using both the trained `head` and the class means.

    A new class is scored by the means alone, because its row of `head` is not yet trained.
    """

    def __init__(self, head: GrowingHead, class_means: ClassMeans) -> None:
        super().__init__()
        self.head = head
        self.center, self.directions, self.distances = map(nn.Buffer, class_means.compute_discriminants())
        self.is_unseen = nn.Buffer(class_means.ages == 0)
        self.log_new_weight = nn.Buffer(-class_means.ages / _NEW_CLASS_TIME_CONSTANT)
        self.log_trained_weight = nn.Buffer((-self.log_new_weight.expm1()).log().clamp(min=MASKED_LOGIT))

    def forward(self, features: Tensor) -> Tensor:
        projections = (features - self.center) @ self.directions.T
        # Uses projections only: the network overfits replayed images, which inflates old classes' distances.
        combined_logits = _HEAD_WEIGHT * self.head(features) + _PROJECTION_WEIGHT * projections
        mean_logits = _DISCRIMINANT_SCALE * self.distances * (projections - self.distances / 2)
        mean_logits = mean_logits + _NEW_CLASS_BIAS * self.log_new_weight.exp()
        mean_log_probabilities = mean_logits.masked_fill(self.is_unseen, MASKED_LOGIT).log_softmax(1)
        # The probability mass that the means assign to trained classes is redistributed by `combined_logits`.
        log_trained_mass = (mean_log_probabilities + self.log_trained_weight).logsumexp(1, keepdim=True)
        return torch.logaddexp(
            mean_log_probabilities + self.log_new_weight,
            log_trained_mass + (combined_logits + self.log_trained_weight).log_softmax(1),
        )


def _to_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return a boolean N x `class_count` matrix. `functional.one_hot` reads the labels on the host."""
    return labels[:, None] == torch.arange(class_count, device=labels.device)


def _truncate_replay(replayed: Batch, step_fraction: float) -> Batch:
    """Shorten the replay batch in proportion to a short stream batch, preserving its total weight."""
    size = max(_MIN_REPLAY_SIZE, round(step_fraction * len(replayed)))
    if size >= len(replayed):
        return replayed
    return replace(replayed[:size], weights=replayed.weights[:size] * (len(replayed) / size))
