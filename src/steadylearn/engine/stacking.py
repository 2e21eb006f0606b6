"""Calibrated linear combination of several classifiers' logits (Wolpert, 1992)."""

import torch
from torch import Tensor

# The gamma prior of a coefficient has a relative standard deviation of about _PRIOR_STRENGTH ** -0.5.
_PRIOR_STRENGTH = 4.0
_MAX_ITERATIONS = 100
_MAX_STEP_HALVINGS = 40
_LOSS_TOLERANCE = 1e-10


def fit_stacking_coefficients(logits: Tensor, labels: Tensor, weights: Tensor, prior_modes: Tensor) -> Tensor:
    """Return the positive coefficients that minimize the cross-entropy of `logits @ coefficients`.

    The result assumes equal class priors. Each coefficient has a gamma prior. The loss is strictly convex, so
    the result is a continuous function of the arguments, which the best candidate of a grid would not be.

    Args:
        logits: N x classes x K out-of-sample logits of K classifiers, in fp64. N may be 0.
        labels: The N class indices.
        weights: The N weights of the rows in the loss.
        prior_modes: The K coefficients that result without data.
    """
    # Logit adjustment (Menon et al., 2021): the offsets absorb the class frequencies of these rows.
    classes, columns = labels.unique(return_inverse=True)
    offsets = columns.bincount(weights).log()
    margins = (logits[:, classes] - logits[torch.arange(len(labels)), labels][:, None]) * prior_modes

    def compute_loss(factors: Tensor) -> float:
        prior_loss = _PRIOR_STRENGTH * (factors - factors.log()).sum()
        return float(weights @ (margins @ factors + offsets).logsumexp(1) + prior_loss)

    factors = torch.ones_like(prior_modes)
    loss = compute_loss(factors)
    for _ in range(_MAX_ITERATIONS):  # Newton's method with a backtracking line search.
        probabilities = (margins @ factors + offsets).softmax(1)[:, :, None]
        expectations = (probabilities * margins).sum(1)
        gradient = weights @ expectations + _PRIOR_STRENGTH * (1 - 1 / factors)
        deviations = (margins - expectations[:, None]) * (weights[:, None, None] * probabilities).sqrt()
        deviations = deviations.flatten(0, 1) * factors
        # In units of the current factors, the Hessian of the prior is a multiple of the identity.
        hessian = deviations.T @ deviations + _PRIOR_STRENGTH * torch.eye(len(factors))
        step = -factors * (torch.linalg.pinv(hessian, hermitian=True) @ (factors * gradient))
        if -(gradient @ step) < _LOSS_TOLERANCE:
            break
        step /= max(1.0, float((-step / factors).max()) / 0.9)  # Keeps the factors positive.
        for _ in range(_MAX_STEP_HALVINGS):
            if (new_loss := compute_loss(factors + step)) < loss:
                factors, loss = factors + step, new_loss
                break
            step /= 2
        else:
            break
    return factors * prior_modes
