"""The head of a frozen learner: kernel ridge regression stacked with a linear discriminant.

The head is a function of the set of stored examples. It keeps no running statistics, so the order of the
examples and earlier additions or removals cannot affect it. A fit reads every example once, for the class
means. All other work uses class-balanced samples of bounded size, selected by the examples' keys.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steadylearn.engine.fitted_heads import CenteredLinear, LeaveOneOut, add_covariance_prior
from steadylearn.engine.kernel_ridge import Embedding, KernelScorer, fit_kernel_means, fit_kernel_ridge
from steadylearn.engine.stacking import fit_stacking_coefficients
from steadylearn.errors import InputError
from steadylearn.networks import MASKED_LOGIT

__all__ = [
    "FeatureHead",
    "LabelScores",
    "LabeledFeatures",
    "compute_recency_weights",
    "fit_feature_head",
    "score_labels",
]

_MAX_COVARIANCE_ROWS = 32768
_MAX_ANCHORS = 2048
# With more classes, too few anchors remain per class, and the class means replace them.
_MAX_RIDGE_CLASSES = 512
_MAX_HELD_OUT_ROWS = 512
# An example with a smaller weight, relative to the largest of its class, counts only in the class mean.
_MIN_WEIGHT = 1e-3
# Prior modes of the stacking coefficients. That of the discriminant is a fraction of its Bayesian scale.
_KERNEL_PRIOR = 16.0
_DISCRIMINANT_PRIOR = 0.02
_COUNT_BIAS_PRIOR = 4.0
# Limits the bias of a class with one example, which leave-one-out outputs cannot calibrate.
_COUNT_OFFSET = 5
# Exponents for normalizing the discriminant's class means to a common L2 norm. Each gives one classifier.
_NORMALIZATION_EXPONENTS = (0, 1)
_FOLD_COUNT = 10
_CHUNK_SIZE = 512


class LabeledFeatures(NamedTuple):
    """A set of examples, as CPU tensors in any row order.

    Attributes:
        features: N x D fp32 features.
        labels: N class indices below `class_count`.
        keys: N int64 hashes of the examples. Samples take the lowest keys.
        class_count: The number of logits. Classes without examples are masked.
        weights: N non-negative weights, relative to the largest in the same class. None means equal weights.
    """

    features: Tensor
    labels: Tensor
    keys: Tensor
    class_count: int
    weights: Tensor | None = None


class LabelScores(NamedTuple):
    """For each example, the predictions of a head that was fitted without it."""

    label_probabilities: Tensor
    predicted_labels: Tensor
    predicted_probabilities: Tensor


class FeatureHead(nn.Module):
    """Maps N x D features to N x classes calibrated logits. `fit_feature_head` creates it.

    Its buffers contain the normalized features of up to 2048 examples.
    """

    def __init__(
        self,
        discriminant: CenteredLinear,
        kernel: KernelScorer,
        kernel_coefficient: float,
        is_present: Tensor,
        held_out_novelty: Tensor,
    ) -> None:
        super().__init__()
        self.discriminant, self.kernel = discriminant, kernel
        self.is_absent = nn.Buffer(~is_present)
        self.columns = nn.Buffer((is_present.cumsum(0) - 1).clamp(min=0))
        self._kernel_coefficient = kernel_coefficient
        self._held_out_novelty = held_out_novelty.numpy()

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.discriminant(features) + self._kernel_coefficient * self.kernel(features).scores
        return logits.index_select(1, self.columns).masked_fill(self.is_absent, MASKED_LOGIT)

    def compute_novelty(self, features: Tensor) -> Tensor:
        """Return N scores, from about 0 for a typical example of a class to 1 far from all examples."""
        novelty: Tensor = self.kernel(features).novelty
        return novelty

    def get_novelty_threshold(self, rate: float) -> float:
        """Return the novelty that about a fraction `rate` of new examples of the known classes exceed.

        It is a quantile of the leave-one-out scores of up to 512 examples, from classes with at least two.
        With fewer than `1 / rate - 1` scores, it is infinite.

        Raises:
            InputError: If `rate` is not in [0, 1).
        """
        if not 0 <= rate < 1:
            raise InputError(f"rate must be at least 0 and less than 1, got {rate}.")
        # A new score exceeds the k-th largest of n scores with probability k / (n + 1).
        if rate * (len(self._held_out_novelty) + 1) < 1:
            return math.inf
        return float(np.quantile(self._held_out_novelty, 1 - rate, method="weibull"))


def compute_recency_weights(labels: Tensor, sequence_numbers: Tensor, half_life: float) -> Tensor:
    """Return `0.5 ** (age / half_life)`, where age is the number of newer examples of the same class."""
    ages = _rank_within_classes(labels, sequence_numbers.argsort(descending=True, stable=True))
    return 0.5 ** (ages.double() / half_life)


@torch.no_grad()
def fit_feature_head(examples: LabeledFeatures) -> FeatureHead:
    """Fit a head with equal class priors.

    Examples:
        >>> features = torch.tensor([[0.0, 1], [0, 2], [3, 0], [4, 0]])
        >>> examples = LabeledFeatures(features, torch.tensor([0, 0, 2, 2]), torch.arange(4), 3)
        >>> fit_feature_head(examples)(torch.tensor([[5.0, 0]])).argmax(1)
        tensor([2])
    """
    is_present = examples.labels.bincount(minlength=examples.class_count) > 0
    if is_present.any():
        data = _TrainingSet(examples, is_present)
    else:  # A placeholder example gives the buffers their shapes. Every logit is masked.
        index = torch.zeros(1, dtype=torch.int64)
        placeholder = LabeledFeatures(torch.zeros(1, examples.features.shape[1]), index, index, 1)
        data = _TrainingSet(placeholder, index == 0)

    discriminants = _fit_discriminants(data)
    held_out, anchors = data.held_out_rows, data.anchor_rows
    features, labels, weights = data.get_rows(held_out)
    embedding = Embedding(data.features[anchors], discriminants.variances)
    if len(data.means) <= _MAX_RIDGE_CLASSES:
        kernel, outputs = fit_kernel_ridge(embedding, *data.get_rows(anchors), len(held_out))
    else:
        shifts = (data.means[labels] - features) * (weights / (data.counts[labels] - weights))[:, None]
        remaining_means = (data.means[labels] + shifts).float()
        kernel, outputs = fit_kernel_means(embedding, data.means.float(), features, labels, remaining_means)

    # A class with few examples scores lower. A bias that falls with the count compensates for that.
    count_biases = (data.counts + _COUNT_OFFSET).rsqrt()
    count_biases -= count_biases.mean()
    logits = torch.stack([outputs.scores.double(), count_biases.expand(len(held_out), -1)], 2)
    logits = torch.cat([logits, discriminants.held_out_logits], 2)
    priors = [_KERNEL_PRIOR, _COUNT_BIAS_PRIOR, *[_DISCRIMINANT_PRIOR] * len(_NORMALIZATION_EXPONENTS)]
    coefficients = fit_stacking_coefficients(logits, labels, weights, logits.new_tensor(priors))
    biases = coefficients[1] * count_biases + discriminants.biases @ coefficients[2:]
    directions = discriminants.directions @ coefficients[2:]
    discriminant = CenteredLinear(data.center.float(), directions.float(), biases.float())
    return FeatureHead(discriminant, kernel, float(coefficients[0]), is_present, outputs.novelty)


def score_labels(examples: LabeledFeatures) -> LabelScores:
    """Predict every example by stratified 10-fold cross-validation.

    The only example of a class cannot be checked, so its own label gets probability 1.
    """
    features, labels, keys, class_count, weights = examples
    scores = LabelScores(torch.ones(len(labels)), labels.clone(), torch.ones(len(labels)))
    folds = _rank_within_classes(labels, keys.argsort(stable=True)) % _FOLD_COUNT
    folds[labels.bincount()[labels] == 1] = -1
    for fold in folds[folds >= 0].unique():
        mask = folds != fold
        fold_weights = None if weights is None else weights[mask]
        head = fit_feature_head(
            LabeledFeatures(features[mask], labels[mask], keys[mask], class_count, fold_weights)
        )
        for rows in (~mask).nonzero()[:, 0].split(_CHUNK_SIZE):
            probabilities = head(features[rows]).softmax(1)
            scores.label_probabilities[rows] = probabilities.gather(1, labels[rows, None])[:, 0]
            scores.predicted_probabilities[rows], scores.predicted_labels[rows] = probabilities.max(1)
    return scores


class _TrainingSet:
    """The examples with consecutive class indices, their fp64 class means, and the samples of their rows.

    Attributes:
        counts: The total weight of each class.
        covariance_rows: Rows of classes that have at least two examples.
        held_out_rows: The first of `covariance_rows`. Their leave-one-out outputs calibrate the head.
        anchor_rows: Rows for the kernel, which end with `held_out_rows`.
    """

    def __init__(self, examples: LabeledFeatures, is_present: Tensor) -> None:
        self.features = examples.features
        self._labels = labels = (is_present.cumsum(0) - 1)[examples.labels]
        zeros = torch.zeros(int(is_present.sum()), dtype=torch.float64)
        order = examples.keys.argsort(stable=True)
        weights = zeros.new_ones(len(labels))
        if examples.weights is not None:
            weights = examples.weights.double().clamp(min=torch.finfo(torch.float64).tiny)
            weights /= zeros.scatter_reduce(0, labels, weights, "amax")[labels]
            order = order[weights[order].argsort(descending=True, stable=True)]
        self._weights = weights

        self.counts = labels.bincount(weights)
        sums = zeros.new_zeros(len(zeros), self.features.shape[1])
        for start in range(0, len(labels), _CHUNK_SIZE):
            features, chunk_labels, chunk_weights = self.get_rows(slice(start, start + _CHUNK_SIZE))
            features = features.double()
            sums.index_add_(
                0, chunk_labels, features if examples.weights is None else features * chunk_weights[:, None]
            )
        self.means, self.center = sums / self.counts[:, None], sums.sum(0) / self.counts.sum()

        # The first example of every class, then the second of every class, and so on.
        order = order[_rank_within_classes(labels, order)[order].argsort(stable=True)]
        order = order[weights[order] >= _MIN_WEIGHT]
        self.covariance_rows = order[labels[order].bincount()[labels[order]] > 1][:_MAX_COVARIANCE_ROWS]
        self.held_out_rows = self.covariance_rows[:_MAX_HELD_OUT_ROWS]
        anchors = order[:_MAX_ANCHORS]
        self.anchor_rows = torch.cat([anchors[~torch.isin(anchors, self.held_out_rows)], self.held_out_rows])

    def get_rows(self, rows: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, labels and weights of `rows`."""
        return self.features[rows], self._labels[rows], self._weights[rows]


class _Discriminants(NamedTuple):
    """One linear discriminant per exponent, along the last axis, and the within-class `variances`."""

    directions: Tensor
    biases: Tensor
    held_out_logits: Tensor
    variances: Tensor


def _fit_discriminants(data: _TrainingSet) -> _Discriminants:
    class_count, feature_count = data.means.shape
    features, _, weights = data.get_rows(data.anchor_rows)
    mean_squares = data.center.square() + weights @ (features - data.center).square() / weights.sum()
    scatter, degrees_of_freedom = _compute_scatter(data, mean_squares.sqrt())
    variances = add_covariance_prior(scatter, degrees_of_freedom, data.center, mean_squares)
    if not len(data.held_out_rows):  # Without a within-class variance, only the kernel predicts.
        zeros = scatter.new_zeros(class_count, feature_count, len(_NORMALIZATION_EXPONENTS))
        return _Discriminants(zeros, zeros[:, 0], zeros[:, 0].expand(0, -1, -1), variances)

    features, labels, weights = data.get_rows(data.held_out_rows)
    means, scale = data.means - data.center, degrees_of_freedom + feature_count
    cholesky_factor = torch.linalg.cholesky(scatter)
    estimator = LeaveOneOut(
        cholesky_factor, features - data.center, labels, means, data.counts, weights[:, None]
    )
    directions = scale * torch.cholesky_solve(means.T, cholesky_factor).T
    counts = data.counts[:, None]
    mean_scales = torch.cat(
        [estimator.compute_mean_scales(estimator.means, counts, power) for power in _NORMALIZATION_EXPONENTS],
        1,
    )
    distances = torch.stack(list(map(estimator.compute_squared_distances, _NORMALIZATION_EXPONENTS)), 2)
    biases = -(directions * means).sum(1, keepdim=True) * mean_scales.square() / 2
    return _Discriminants(
        directions[:, :, None] * mean_scales[:, None], biases, -scale * distances / 2, variances
    )


def _compute_scatter(data: _TrainingSet, magnitudes: Tensor) -> tuple[Tensor, float]:
    """Return the within-class scatter matrix of `data.covariance_rows` and its degrees of freedom.

    The sum is fp64. Each chunk's product is fp32, for speed, so features are divided by their `magnitudes`.
    """
    scatter, degrees_of_freedom = magnitudes.new_zeros(len(magnitudes), len(magnitudes)), 0.0
    means, units = data.means.float(), magnitudes.where(magnitudes > 0, 1).float()
    for rows in data.covariance_rows.split(_CHUNK_SIZE):
        features, labels, weights = data.get_rows(rows)
        residuals = (features - means[labels]).div_(units).mul_(weights.sqrt().float()[:, None])
        scatter += residuals.T @ residuals
        degrees_of_freedom += float(weights @ (1 - weights / data.counts[labels]))
    return scatter.mul_(units).mul_(units[:, None]), degrees_of_freedom


def _rank_within_classes(labels: Tensor, order: Tensor) -> Tensor:
    """Return, for each row, the number of rows of its class that precede it in the permutation `order`."""
    sorted_labels, permutation = labels[order].sort(stable=True)
    counts = labels.bincount()
    ranks = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[sorted_labels]
    return torch.empty_like(ranks).scatter_(0, order[permutation], ranks)
