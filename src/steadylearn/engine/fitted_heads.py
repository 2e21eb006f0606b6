"""Heads computed from feature statistics: nearest class mean and linear discriminant analysis."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn

from steadylearn.errors import InputError
from steadylearn.networks import MASKED_LOGIT
from steadylearn.tensors import State, copy_state, pad_rows

MAX_FEATURE_COUNT = 8192
_EPSILON = 1e-13
# The weight, in observations, of the prior that all features have the same variance.
_VARIANCE_PRIOR_COUNT = 50
# Candidate exponents for normalizing the class means to a common L2 norm. At 1, only directions matter.
_NORMALIZATION_EXPONENTS = (0, 0.5, 1)


class NearestMean(nn.Module):
    """Logits are negative squared distances to the class means. Classes without examples are masked."""

    def __init__(self, features: Tensor, labels: Tensor, capacity: int) -> None:
        super().__init__()
        # Summed on the host, because the order of a GPU's atomic additions is nondeterministic.
        sums = torch.zeros(capacity, features.shape[1]).index_add_(0, labels.cpu(), features.cpu())
        sums = sums.to(features)
        counts = labels.bincount(minlength=capacity)
        # Centering avoids cancellation error when the features have a large offset.
        self.center = nn.Buffer(sums.sum(0) / counts.sum().clamp(min=1))
        self.means = nn.Buffer(sums / counts.clamp(min=1)[:, None] - self.center)
        self.is_absent = nn.Buffer(counts == 0)

    def forward(self, features: Tensor) -> Tensor:
        features = features - self.center
        squared_norms = features.square().sum(1, keepdim=True) + self.means.square().sum(1)
        return (2 * features @ self.means.T - squared_norms).masked_fill(self.is_absent, MASKED_LOGIT)


class CenteredLinear(nn.Module):
    def __init__(self, center: Tensor, weights: Tensor, biases: Tensor) -> None:
        super().__init__()
        self.center, self.weights, self.biases = map(nn.Buffer, (center, weights, biases))

    def forward(self, features: Tensor) -> Tensor:
        return torch.addmm(self.biases, features - self.center, self.weights.T)


class Discriminant:
    """Streaming linear discriminant analysis (Hayes and Kanan, 2020) on frozen features.

    The running sums are fp64, so the result is independent of the stream order up to rounding.
    """

    def __init__(self, feature_count: int, capacity: int, device: torch.device) -> None:
        if feature_count > MAX_FEATURE_COUNT:
            raise InputError(
                f"discriminant=True supports up to {MAX_FEATURE_COUNT} features, but the model returns "
                f"{feature_count}. Set discriminant=False."
            )
        storage_device = "cpu" if device.type == "mps" else device  # MPS has no fp64.
        self._counts = torch.zeros(capacity, dtype=torch.float64, device=storage_device)
        self._sums = self._counts.new_zeros(capacity, feature_count)
        self._products = self._counts.new_zeros(feature_count, feature_count)

    def reserve_classes(self, capacity: int) -> None:
        self._counts, self._sums = pad_rows(self._counts, capacity), pad_rows(self._sums, capacity)

    def add_samples(self, features: Tensor, labels: Tensor) -> None:
        features, labels = features.to(self._sums.device).double(), labels.to(self._sums.device)
        self._counts.index_put_((labels,), self._counts.new_ones(()), accumulate=True)
        self._sums.index_put_((labels,), features, accumulate=True)
        self._products.addmm_(features.T, features)

    def fit_head(self, examples: Tensor, labels: Tensor) -> CenteredLinear:
        """Fit with uniform class priors. `examples`, a subset of the added samples, calibrate the logits."""
        is_present, feature_count = self._counts > 0, len(self._products)
        means = self._sums / self._counts.clamp(min=1)[:, None]
        center = self._sums.sum(0) / self._counts.sum().clamp(min=1)
        scatter = self._products - self._sums.T @ means
        means = (means - center) * is_present[:, None]

        degrees_of_freedom = float(self._counts.sum() - is_present.sum())
        mean_squares = self._products.diagonal() / self._counts.sum().clamp(min=1)
        add_covariance_prior(scatter, degrees_of_freedom, center, mean_squares)
        cholesky_factor = torch.linalg.cholesky(scatter)

        labels = labels.to(is_present.device)
        is_usable = self._counts[labels] > 1
        max_scale = degrees_of_freedom + feature_count
        scale = max_scale / feature_count**0.5
        if is_usable.any():
            examples = examples.to(is_present.device)[is_usable].double() - center
            estimator = LeaveOneOut(cholesky_factor, examples, labels[is_usable], means, self._counts)
            targets = (is_present.cumsum(0) - 1)[labels[is_usable]]
            candidates = []
            for exponent in _NORMALIZATION_EXPONENTS:
                logits = -estimator.compute_squared_distances(exponent)[:, is_present] / 2
                candidates.append((*_fit_logit_scale(logits, targets, max_scale), exponent))
            _, scale, exponent = min(candidates)
            means = means * estimator.compute_mean_scales(estimator.means, self._counts[:, None], exponent)
        weights = scale * torch.cholesky_solve(means.T, cholesky_factor).T
        biases = (-(weights * means).sum(1) / 2).where(is_present, MASKED_LOGIT)
        return CenteredLinear(center.float(), weights.float(), biases.float())

    def state_dict(self) -> State:
        return {"counts": self._counts, "sums": self._sums, "products": self._products}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        copy_state(self.state_dict(), state)


def add_covariance_prior(
    scatter: Tensor, degrees_of_freedom: float, center: Tensor, mean_squares: Tensor
) -> Tensor:
    """Add a diagonal prior with the weight of one observation per feature to `scatter`, in place.

    Returns the prior: the within-class variances, shrunk toward their geometric mean when samples are few.
    `center` and `mean_squares` are the first and second moments of each feature.
    """
    total_variances = mean_squares - center.square()
    is_variable = total_variances > _EPSILON * mean_squares
    total_count = degrees_of_freedom + _VARIANCE_PRIOR_COUNT
    sums_of_squares = scatter.diagonal().clamp(min=0) + _VARIANCE_PRIOR_COUNT * total_variances
    log_variances = (sums_of_squares / total_count).log()
    mean_log_variance = log_variances[is_variable].mean().nan_to_num()
    variances = mean_log_variance.lerp(log_variances, degrees_of_freedom / total_count).exp()
    variances = variances.where(is_variable, mean_log_variance.exp() + mean_squares)
    scatter.diagonal().add_(len(scatter) * variances)
    return variances


class LeaveOneOut:
    """Scores each example with its own contribution removed, by the Sherman-Morrison formula.

    In-sample scores would be overconfident. All vectors are whitened by the scatter matrix. `weights` is
    an N x 1 tensor of the examples' weights in `counts`, `means` and the scatter matrix.
    """

    def __init__(
        self,
        cholesky_factor: Tensor,
        examples: Tensor,
        labels: Tensor,
        means: Tensor,
        counts: Tensor,
        weights: Tensor | float = 1.0,
    ) -> None:
        self._examples, self.means = (
            torch.linalg.solve_triangular(cholesky_factor, rows.T, upper=False).T
            for rows in (examples, means)
        )
        self._labels, self._counts = labels[:, None], counts
        self._remaining_counts = counts[self._labels] - weights
        self._residuals = self._examples - self.means[labels]
        self._residual_scales = 1 + weights / self._remaining_counts
        inflation = weights * self._residual_scales
        leverage = inflation * self._residuals.square().sum(1, keepdim=True)
        self._gain = inflation / (1 - leverage).clamp(min=_EPSILON)
        self._noise_power = (leverage * self._gain / (weights * inflation)).mean().clamp(min=_EPSILON)
        squared_norms = self.means.square().sum(1) - self._noise_power / counts
        self._signal_power = squared_norms[counts > 0].mean().clamp(min=self._noise_power / means.shape[1])

    def compute_mean_scales(self, means: Tensor, sample_counts: Tensor, exponent: float) -> Tensor:
        """Return a factor per mean that shrinks its sampling noise, then normalizes it by `exponent`.

        Without shrinkage, a class with few samples would never be predicted.
        """
        shrinkage = torch.div(self._signal_power, self._signal_power + self._noise_power / sample_counts)
        squared_norms = (shrinkage**2 * _dot_rows(means, means)).clamp(min=_EPSILON * self._signal_power)
        return shrinkage * torch.pow(self._signal_power / squared_norms, exponent / 2)

    def compute_squared_distances(self, exponent: float) -> Tensor:
        """Return the leave-one-out Mahalanobis distances from each example to each rescaled mean."""
        examples, residuals = self._examples, self._residuals
        means = self.means * self.compute_mean_scales(self.means, self._counts[:, None], exponent)
        target_means = examples - self._residual_scales * residuals
        target_scales = self.compute_mean_scales(target_means, self._remaining_counts, exponent)
        offsets = examples - target_means * target_scales
        distances = torch.cdist(examples, means).square()
        distances = distances.scatter(1, self._labels, _dot_rows(offsets, offsets))
        projections = _dot_rows(residuals, examples) - residuals @ means.T
        projections = projections.scatter(1, self._labels, _dot_rows(residuals, offsets))
        return distances.addcmul(self._gain, projections.square())


def _dot_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _fit_logit_scale(logits: Tensor, labels: Tensor, max_scale: float) -> tuple[float, float]:
    """Return the minimum cross-entropy and its scale. Platt's label smoothing limits overconfidence."""
    scales = [max_scale * 2 ** (-index / 3) for index in range(36)]
    smoothing = 1 / (len(labels) + 2)

    @cache
    def compute_loss(index: int) -> float:
        return float(nn.functional.cross_entropy(scales[index] * logits, labels, label_smoothing=smoothing))

    # The loss is convex in the scale.
    best_index = bisect_left(
        range(len(scales) - 1), True, key=lambda index: compute_loss(index) <= compute_loss(index + 1)
    )
    return compute_loss(best_index), scales[best_index]
