"""SGD, Adam, AdamW and Muon, with state that grows with the head and steps that can be skipped."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from steadylearn.engine.device import Precision, get_dtype
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, pad_rows

# Muon's step norm is this multiple of learning_rate times the weight's radius: 1.5% at 0.004.
_MUON_RATE_MULTIPLIER = 3.75
_MUON_MOMENTUM = 0.8
_NEWTON_SCHULZ_ITERATIONS = 3
# The odd polynomial of Jordan et al. (2024), which has the steepest slope for small singular values.
_LINEAR_COEFFICIENT, _CUBIC_COEFFICIENT, _QUINTIC_COEFFICIENT = 3.4445, -4.775, 2.0315
_EPSILON = 1e-20


class Optimizer:
    """Optimizes the parameters of `modules`, whose keys are prefixes for the parameter names."""

    def __init__(self, modules: Mapping[str, nn.Module], recipe: Recipe, precision: Precision) -> None:
        self._modules = modules
        self._recipe = recipe
        self._precision = precision
        self.state: State = {}
        self.sync_parameters()

    def sync_parameters(self) -> None:
        """Bind to the modules' current parameters. New rows start with zero moments."""
        self._parameters = {
            prefix + name: parameter
            for prefix, module in self._modules.items()
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        is_adam = self._recipe.optimizer != "sgd"
        moment_names = ["momentum", "variance"] if is_adam else ["momentum"] if self._recipe.momentum else []
        modules = self._modules.values() if self._recipe.optimizer == "muon" else ()
        muon_weights = {weight for module in modules for weight in _find_muon_weights(module)}
        for name, parameter in self._parameters.items():
            if parameter in muon_weights:
                self.state.setdefault(f"momentum/{name}", torch.zeros_like(parameter))
                self.state.setdefault(f"radius/{name}", _compute_radius(parameter))
                continue
            for moment_name in moment_names:
                key = f"{moment_name}/{name}"
                if key not in self.state:
                    self.state[key] = torch.zeros_like(parameter)
                elif self.state[key].shape != parameter.shape:
                    self.state[key] = pad_rows(self.state[key], len(parameter))
            if is_adam:
                self.state.setdefault(f"steps/{name}", parameter.new_zeros(()))

    def apply_gradients(self, loss: Tensor, step_fraction: float) -> Tensor:
        """Backpropagate and apply `step_fraction` of a step, unless the loss or a gradient is not finite.

        Returns a Boolean tensor that is True if the step was applied.
        """
        for parameter in self._parameters.values():
            parameter.grad = None
        loss.backward()
        gradients = {
            name: parameter.grad for name, parameter in self._parameters.items() if parameter.grad is not None
        }
        with torch.no_grad():
            is_finite = (loss + nn.utils.get_total_norm(gradients.values(), foreach=True)).isfinite()
            for name in [name for name in gradients if f"radius/{name}" in self.state]:
                self._apply_muon(name, gradients.pop(name), step_fraction, is_finite)
            # The MPS kernels have no `found_inf` argument, so `is_finite` is read on the host.
            found_inf = None if loss.is_mps else (~is_finite).float()
            if found_inf is not None or is_finite:
                self._apply_fused(gradients, self._recipe.learning_rate * step_fraction, found_inf)
        return is_finite

    def _apply_muon(self, name: str, gradient: Tensor, step_fraction: float, is_finite: Tensor) -> None:
        """Step along the orthogonalized Nesterov momentum, then clip the weight's norm to its radius."""
        weight = self._parameters[name]
        momentum, radius = self.state[f"momentum/{name}"], self.state[f"radius/{name}"]
        relative_step = _MUON_RATE_MULTIPLIER * self._recipe.learning_rate * step_fraction
        decay = _MUON_MOMENTUM**step_fraction
        gradient = gradient.where(is_finite, momentum)
        momentum.lerp_(gradient, 1 - decay)
        # The weights are channels-last, so this permutation flattens without a copy.
        update = gradient.lerp_(momentum, decay).permute(0, 2, 3, 1)
        direction = orthogonalize_matrix(update.flatten(1), get_dtype(self._precision))
        direction = direction.float().reshape(update.shape).permute(0, 3, 1, 2)
        scale = is_finite * radius / direction.norm().clamp(min=_EPSILON)
        weight.addcmul_(direction, scale, value=-relative_step)
        weight.mul_((radius / weight.norm()).clamp(max=1).where(is_finite, 1))

    def _apply_fused(self, gradients: State, learning_rate: float, found_inf: Tensor | None) -> None:
        def get_state(state_name: str) -> list[Tensor]:
            return [self.state[f"{state_name}/{name}"] for name in gradients]

        recipe = self._recipe
        parameters: list[Tensor] = [self._parameters[name] for name in gradients]
        if recipe.optimizer != "sgd":
            adam(
                parameters,
                list(gradients.values()),
                get_state("momentum"),
                get_state("variance"),
                [],
                get_state("steps"),
                fused=True,
                found_inf=found_inf,
                lr=learning_rate,
                weight_decay=recipe.weight_decay,
                decoupled_weight_decay=recipe.optimizer != "adam",
                beta1=recipe.betas[0],
                beta2=recipe.betas[1],
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        else:
            sgd(
                parameters,
                list(gradients.values()),
                [*get_state("momentum")] if recipe.momentum else [None] * len(gradients),
                fused=True,
                found_inf=found_inf,
                lr=learning_rate,
                weight_decay=recipe.weight_decay,
                momentum=recipe.momentum,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )


def orthogonalize_matrix(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Move all but the smallest singular values toward 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T, dtype).T
    matrix = (matrix / matrix.norm().clamp(min=_EPSILON)).to(dtype)
    # Iterating on the small Gram matrix needs only two products with the wide matrix.
    gram_matrix = matrix @ matrix.T
    factor = product = _evaluate_polynomial(gram_matrix)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        gram_matrix = factor @ gram_matrix @ factor
        factor = _evaluate_polynomial(gram_matrix)
        product = factor @ product
    return product @ matrix


def _evaluate_polynomial(gram_matrix: Tensor) -> Tensor:
    polynomial_value = gram_matrix.addmm(
        gram_matrix, gram_matrix, beta=_CUBIC_COEFFICIENT, alpha=_QUINTIC_COEFFICIENT
    )
    polynomial_value.diagonal().add_(_LINEAR_COEFFICIENT)
    return polynomial_value


def _find_muon_weights(module: nn.Module) -> set[Tensor]:
    """Return the convolution weights with more than 3 input channels; the others have too low a rank."""
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return {weight for weight in weights if weight.ndim == 4 and weight.shape[1] > 3}


def _compute_radius(weight: Tensor) -> Tensor:
    """Return the norm limit: the weight's norm, but at least that of PyTorch's default initialization."""
    return torch.clamp(weight.detach().norm(), min=(len(weight) / 3) ** 0.5)
