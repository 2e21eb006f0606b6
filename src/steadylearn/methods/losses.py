"""Loss terms that several methods share."""

import torch
from torch import Tensor, nn

from steadylearn.memory import Batch
from steadylearn.networks import MASKED_LOGIT

_CONTRASTIVE_TEMPERATURE = 0.07


def cross_entropy(logits: Tensor, batch: Batch, class_mask: Tensor | None = None) -> Tensor:
    """Compute the cross-entropy, averaged with the batch's weights. Mixed images use both of their labels.

    Args:
        logits: One row per sample.
        batch: Provides the labels and the weights.
        class_mask: One boolean per column of `logits`, true for the classes in the softmax. By default all.

    Returns:
        A scalar tensor.

    Examples:
        >>> batch = Batch(torch.zeros(1, 3), torch.tensor([0]), torch.ones(1))
        >>> round(cross_entropy(torch.zeros(1, 2), batch).item(), 3)
        0.693
    """
    return compute_weighted_mean(
        compute_per_sample_cross_entropy(mask_logits(logits, class_mask), batch), batch
    )


def distillation(teacher: Tensor, student: Tensor, batch: Batch, temperature: float) -> Tensor:
    """Compute temperature^2 x KL(teacher || student) between softmaxes, averaged with the batch's weights.

    Args:
        teacher: The target logits. They receive no gradient.
        student: The logits to train.
        batch: Provides the weights.
        temperature: Divides both sets of logits.

    Returns:
        A scalar tensor.

    Examples:
        >>> batch = Batch(torch.zeros(1, 3), torch.tensor([0]), torch.ones(1))
        >>> round(distillation(torch.tensor([[2.0, 0.0]]), torch.zeros(1, 2), batch, 2.0).item(), 3)
        0.444
    """
    teacher_log_probabilities, student_log_probabilities = (
        (logits / temperature).log_softmax(1) for logits in (teacher.detach(), student)
    )
    log_ratios = teacher_log_probabilities - student_log_probabilities
    divergences = (teacher_log_probabilities.exp() * log_ratios).sum(1)
    return temperature**2 * compute_weighted_mean(divergences, batch)


def compute_per_sample_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """Return the unweighted cross-entropy of each sample."""
    losses = nn.functional.cross_entropy(logits, batch.labels, reduction="none")
    if batch.mix_labels is None or batch.mix_fractions is None:
        return losses
    mix_losses = nn.functional.cross_entropy(logits, batch.mix_labels, reduction="none")
    return losses.lerp(mix_losses, batch.mix_fractions)


def compute_mean_squared_error(logits: Tensor, targets: Tensor, batch: Batch, class_mask: Tensor) -> Tensor:
    """Return the squared error, averaged over the samples and over the classes in `class_mask`."""
    squared_errors = torch.where(class_mask, logits - targets, 0).square().sum(1)
    return compute_weighted_mean(squared_errors, batch) / class_mask.sum().clamp(min=1)


def compute_two_view_contrastive_loss(queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
    """Return OCM's loss for two concatenated views.

    The positives of a row are its other view and the other rows with its label.
    """
    is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    losses = _compute_negative_log_softmax(
        _compute_similarity(queries, keys).masked_fill(is_self, -torch.inf)
    )
    is_same_label = labels[:, None] == labels
    view_losses = torch.cat([losses.diagonal(len(labels) // 2), losses.diagonal(-len(labels) // 2)])
    return (view_losses + 2 * (losses * (is_same_label & ~is_self)).sum(1) / is_same_label.sum(1)).mean()


def compute_supervised_contrastive_loss(queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
    """Return the contrastive loss whose positives are all keys with the query's label, at any index."""
    is_same_label = labels[:, None] == labels
    losses = _compute_negative_log_softmax(_compute_similarity(queries, keys))
    return ((losses * is_same_label).sum(1) / is_same_label.sum(1)).mean()


def compute_weighted_mean(losses: Tensor, batch: Batch) -> Tensor:
    """Average one loss per sample with the batch's weights."""
    return (losses * batch.weights).sum() / batch.weights.sum()


def mask_logits(logits: Tensor, class_mask: Tensor | None) -> Tensor:
    """Exclude the classes outside `class_mask` from a softmax. None excludes no class."""
    return logits if class_mask is None else logits.masked_fill(~class_mask, MASKED_LOGIT)


def compute_dot_products(queries: Tensor, keys: Tensor) -> Tensor:
    """Return `queries @ keys.T` without autocast, since a small temperature amplifies bf16 rounding."""
    with torch.autocast(queries.device.type, enabled=False):
        return queries @ keys.T


def _compute_similarity(queries: Tensor, keys: Tensor) -> Tensor:
    return compute_dot_products(queries / _CONTRASTIVE_TEMPERATURE, keys)


def _compute_negative_log_softmax(similarity: Tensor) -> Tensor:
    return -(similarity.softmax(1) + 1e-8).log()
