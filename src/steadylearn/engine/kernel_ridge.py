"""Kernel ridge regression on normalized features, with closed-form leave-one-out outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

# The kernel is exp(-_KERNEL_DECAY) at the mean squared distance between two examples.
_KERNEL_DECAY = 1.5
_RIDGE = 0.2
# A feature's standard deviation is limited to this multiple of the median, so that none dominates distances.
_MAX_RELATIVE_DEVIATION = 3.0
# With far fewer features than this, distances are nearly Euclidean. With far more, they are nearly angular.
_EUCLIDEAN_FEATURE_COUNT = 16
# A smaller variance of unit vectors is fp32 rounding error.
_MIN_VARIANCE = 1e-12
# The targets of a class grow with this power of its rarity, because the ridge shrinks them more.
_RARITY_EXPONENT = 0.4


class KernelOutputs(NamedTuple):
    """N x classes scores, near 1 for the class of an example and near 0 for others, and N novelty scores."""

    scores: Tensor
    novelty: Tensor


class Embedding(nn.Module):
    """Maps features to points whose Gaussian kernel is `exp(-squared distance)`, at any feature scale.

    A point is a vector's direction followed by its down-weighted log norm. The norm of a network's features
    is mostly noise, but that of a short vector is not.

    Args:
        samples: N x D features that set the scale and the bandwidth.
        variances: The D within-class variances.
    """

    def __init__(self, samples: Tensor, variances: Tensor) -> None:
        super().__init__()
        self._norm_weight = _EUCLIDEAN_FEATURE_COUNT / (_EUCLIDEAN_FEATURE_COUNT + samples.shape[1])
        scales = (_MAX_RELATIVE_DEVIATION * (variances.median() / variances).sqrt()).clamp(max=1)
        typical_norm = (samples * scales).square().sum(1).mean().sqrt()
        self.scales = nn.Buffer((scales / typical_norm.where(typical_norm > 0, 1)).float())
        points = self._normalize_features(samples)
        self.center = nn.Buffer(points.mean(0))
        variance = float((points - self.center).square().sum(1).mean())
        variance *= len(points) / max(len(points) - 1, 1)
        self._inverse_bandwidth = (_KERNEL_DECAY / (2 * variance if variance > _MIN_VARIANCE else 1)) ** 0.5

    def forward(self, features: Tensor) -> Tensor:
        points: Tensor = (self._normalize_features(features) - self.center) * self._inverse_bandwidth
        return points

    def _normalize_features(self, features: Tensor) -> Tensor:
        features = features * self.scales
        norms = (features.square().sum(1, keepdim=True) + self._norm_weight).sqrt()
        return torch.cat([features / norms, self._norm_weight**0.5 * norms.log()], 1)


class KernelScorer(nn.Module):
    """Maps features to `KernelOutputs`.

    Args:
        embedding: The map from features to points.
        anchors: The M points to which each input is compared.
        coefficients: M x classes weights of the kernel values, or None if anchor `i` stands for class `i`.
    """

    def __init__(self, embedding: Embedding, anchors: Tensor, coefficients: Tensor | None) -> None:
        super().__init__()
        self.embedding = embedding
        self.anchors = nn.Buffer(anchors)
        self.squared_norms = nn.Buffer(anchors.square().sum(1))
        self.coefficients = None if coefficients is None else nn.Buffer(coefficients)

    def forward(self, features: Tensor) -> KernelOutputs:
        kernel = _compute_kernel(self.embedding(features), self.anchors, self.squared_norms)
        return _make_outputs(kernel if self.coefficients is None else kernel @ self.coefficients, kernel)


def fit_kernel_ridge(
    embedding: Embedding, features: Tensor, labels: Tensor, weights: Tensor, held_out_count: int
) -> tuple[KernelScorer, KernelOutputs]:
    """Regress one-hot `labels` on `features`, with the squared error of each row multiplied by its weight.

    Returns:
        The scorer, and the leave-one-out outputs of the last `held_out_count` rows.
    """
    anchors = embedding(features)
    start = len(anchors) - held_out_count
    kernel = _compute_kernel(anchors, anchors, anchors.square().sum(1))
    kernel.diagonal().copy_(1 + _RIDGE / weights)
    cholesky_factor = torch.linalg.cholesky(kernel)
    targets = nn.functional.one_hot(labels).float()
    counts = weights.float() @ targets
    targets = targets * (counts.mean() / counts) ** _RARITY_EXPONENT
    coefficients = torch.cholesky_solve(targets, cholesky_factor)

    # Rasmussen and Williams (2006), equation 5.12. The last entries of the inverse's diagonal depend only on
    # the last block of the Cholesky factor.
    inverse_block = torch.linalg.solve_triangular(
        cholesky_factor[start:, start:], torch.eye(held_out_count), upper=False
    )
    scores = targets[start:] - coefficients[start:] / inverse_block.square().sum(0)[:, None]
    kernel.fill_diagonal_(0)
    return KernelScorer(embedding, anchors, coefficients), _make_outputs(scores, kernel[start:])


def fit_kernel_means(
    embedding: Embedding, means: Tensor, features: Tensor, labels: Tensor, remaining_means: Tensor
) -> tuple[KernelScorer, KernelOutputs]:
    """Score each class by the kernel value of its mean. The cost is linear in the number of classes.

    Returns:
        The scorer, and the leave-one-out outputs of `features`. Row `i` of `remaining_means` is the mean of
        class `labels[i]` without `features[i]`.
    """
    scorer = KernelScorer(embedding, embedding(means), None)
    squared_distances = (embedding(features) - embedding(remaining_means)).square().sum(1, keepdim=True)
    kernel = scorer(features).scores.scatter(1, labels[:, None], (-squared_distances).exp())
    return scorer, _make_outputs(kernel, kernel)


def _compute_kernel(points: Tensor, anchors: Tensor, squared_norms: Tensor) -> Tensor:
    exponents = torch.addmm(-squared_norms, 2 * points, anchors.T)
    # The lower limit avoids denormal numbers, which slow down the Cholesky factorization.
    return exponents.sub_(points.square().sum(1, keepdim=True)).clamp_(-30, 0).exp_()


def _make_outputs(scores: Tensor, kernel: Tensor) -> KernelOutputs:
    """Add the novelty, which is high if no class scores highly and no anchor is near."""
    return KernelOutputs(scores, 1 - (scores.amax(1) + kernel.amax(1)) / 2)
