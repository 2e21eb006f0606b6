"""The networks of a learner, their weight averages, and the method's read-only access to them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from steadylearn.averaging import WeightAverage
from steadylearn.engine.boundaries import TaskBoundaries
from steadylearn.engine.cpu_kernels import select_kernels
from steadylearn.engine.device import (
    Precision,
    SeedPurpose,
    autocast,
    derive_seed,
    resolve_precision,
    seed_global_generators,
)
from steadylearn.methods import Forward, Method
from steadylearn.networks import BACKBONES, Classifier, GrowingHead, Outputs
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, copy_module, is_frozen

LIVE = "live"


def build_network(
    recipe: Recipe,
    custom_backbone: nn.Module | None,
    image_shape: tuple[int, ...],
    device: torch.device,
    index: int,
) -> Classifier:
    """Build network `index` from a copy of `custom_backbone`, or from the built-in `recipe.model`."""
    # Initialized on the CPU, so that a seed gives the same weights on every device.
    with seed_global_generators(derive_seed(recipe.seed, SeedPurpose.BACKBONE, index), device):
        if custom_backbone is None:
            backbone = BACKBONES[recipe.model](image_shape[-1])
        else:
            backbone = copy_module(custom_backbone).float().cpu()
        if device.type == "cpu":
            precision = resolve_precision(recipe.precision, device)
            select_kernels(backbone, precision, is_builtin=custom_backbone is None)
        mean, std = recipe.mean or [0.0], recipe.std or [1.0]
        window = None if recipe.pooling_window == "global" else recipe.pooling_window
        network = Classifier(backbone, image_shape, mean, std, window, feature_layout=recipe.feature_layout)
    network.index, network.is_builtin = index, custom_backbone is None
    network.train().backbone.train(not is_frozen(backbone))
    return network.to(device)


class Student:
    """A trained network and its weight averages, keyed by scheme."""

    def __init__(self, network: Classifier, schemes: Iterable[str], recipe: Recipe) -> None:
        self.network = network
        self.averages = {
            scheme: WeightAverage(network, scheme, warmup=recipe.ema_warmup, new_rows=recipe.new_rows)
            for scheme in dict.fromkeys(schemes)
        }

    def get_model(self, name: str) -> Classifier:
        return self.network if name == LIVE else cast(Classifier, self.averages[name].model)

    @torch.no_grad()
    def blend_parameters(self, coefficients: Mapping[str, float]) -> State:
        """Return the linear combination of the named models' parameters."""
        parameter_names = [name for name, _ in self.network.named_parameters()]
        (parameters, coefficient), *remaining_terms = [
            (list(self.get_model(name).parameters()), value) for name, value in coefficients.items()
        ]
        blended = torch._foreach_mul([*parameters], coefficient)
        for parameters, coefficient in remaining_terms:
            torch._foreach_add_(blended, [*parameters], alpha=coefficient)
        return dict(zip(parameter_names, blended, strict=True))


class Models:
    """All modules with weights: the networks, their averages, and the method with its per-network kits."""

    def __init__(
        self,
        recipe: Recipe,
        method: Method,
        backbone: nn.Module | None,
        image_shape: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self._seed = recipe.seed
        self.networks = [
            build_network(recipe, backbone, image_shape, device, index)
            for index in range(method.network_count)
        ]
        schemes = [*recipe.averages, *method.teachers]
        self.students = [Student(network, schemes, recipe) for network in self.networks]
        self.method = deepcopy(method)
        self.methods = [module for module in self.method.modules() if isinstance(module, Method)]
        """The base method and each add-on around it."""
        with seed_global_generators(derive_seed(recipe.seed, SeedPurpose.KITS), device):
            for component in self.methods:
                component.kits.extend(
                    state for state in map(component.make_kit, self.networks) if state is not None
                )
        self.method.to(device).grow(self.capacity)
        self.class_count = 0

    @property
    def capacity(self) -> int:
        return self.networks[0].head.capacity

    def get_trained_modules(self) -> dict[str, nn.Module]:
        """Return the modules that the optimizer updates, keyed by parameter name prefix."""
        network_states = {
            f"{path}.kits.": module.kits
            for path, module in self.method.named_modules(prefix="method")
            if module in self.methods
        }
        return {**{_get_key_prefix(network): network for network in self.networks}, **network_states}

    def get_stateful_modules(self) -> dict[str, nn.Module]:
        """Return the modules whose tensors are saved, keyed by state prefix."""
        networks = {f"{_get_key_prefix(network)}network": network for network in self.networks}
        return {**networks, "method": self.method}

    def get_averages(self) -> dict[str, WeightAverage]:
        """Return all weight averages, keyed by state prefix."""
        return {
            f"{_get_key_prefix(student.network)}averages/{scheme}": average
            for student in self.students
            for scheme, average in student.averages.items()
        }

    def get_custom_modules(self) -> list[nn.Module]:
        """Return all modules of a step if any of them is user code, else an empty list."""
        is_builtin = all(
            type(method).__module__.startswith("steadylearn.methods.") for method in self.methods
        )
        return (
            [] if is_builtin and self.networks[0].is_builtin else list(self.get_stateful_modules().values())
        )

    def reserve_classes(self, class_count: int) -> None:
        for head in self._iterate_heads():
            head.reserve_classes(class_count)
        self.method.grow(self.capacity)

    def activate_classes(self, class_count: int) -> None:
        """Unmask the first `class_count` rows of every trainable head."""
        heads = [head for head in self._iterate_heads() if head.weight.requires_grad]
        for row in range(self.class_count, class_count):
            generator = torch.Generator().manual_seed(derive_seed(self._seed, SeedPurpose.HEAD_ROW, row))
            for head in heads:
                head.activate_row(row, generator)
        for average in self.get_averages().values():
            average.reset_rows(["head.weight", "head.bias"], slice(self.class_count, class_count))
        self.class_count = class_count

    def update_averages(self, fraction: Tensor) -> None:
        for student in self.students:
            WeightAverage.update_averages(list(student.averages.values()), fraction)

    def _iterate_heads(self) -> Iterator[GrowingHead]:
        layers = (layer for module in self.get_trained_modules().values() for layer in module.modules())
        return (layer for layer in layers if isinstance(layer, GrowingHead))


@dataclass(frozen=True)
class NetworkProbe:
    """Implements the `Probe` protocol: forward passes without gradients or side effects."""

    students: Sequence[Student]
    boundaries: TaskBoundaries
    learning_rate: float
    precision: Precision

    @property
    def networks(self) -> list[Classifier]:
        return [student.network for student in self.students]

    @property
    def tasks_ended(self) -> int:
        return self.boundaries.ended_task_count

    @torch.no_grad()
    def live(self, network: Classifier, pixels: Tensor) -> Outputs:
        return self._compute_outputs(network, pixels, {})

    def after_step(self, network: Classifier, pixels: Tensor, loss: Callable[[Forward], Tensor]) -> Outputs:
        trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        weights: list[Tensor] = list(trainable.values())
        loss_value = loss(lambda inputs: self._compute_outputs(network, inputs, {}).logits)
        gradients = torch.autograd.grad(loss_value, weights, materialize_grads=True)
        with torch.no_grad():
            updated = torch._foreach_add(weights, gradients, alpha=-self.learning_rate)
            return self._compute_outputs(network, pixels, dict(zip(trainable, updated, strict=True)))

    @torch.no_grad()
    def blended(self, network: Classifier, pixels: Tensor, coefficients: Mapping[str, float]) -> Outputs:
        weights = self.students[network.index].blend_parameters(coefficients)
        return self._compute_outputs(network, pixels, weights)

    @torch.no_grad()
    def evaluated(self, network: Classifier, pixels: Tensor, name: str) -> Outputs:
        model = self.students[network.index].get_model(name)
        training_layers = [layer for layer in model.modules() if layer.training]
        try:
            model.eval()
            with autocast(pixels.device, self.precision):
                return model.outputs(pixels)
        finally:
            for layer in training_layers:
                layer.training = True

    def _compute_outputs(self, network: Classifier, pixels: Tensor, weights: State) -> Outputs:
        # Cloned buffers keep this pass out of the BatchNorm running statistics.
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        tensors = {f"network.{name}": tensor for name, tensor in (weights | buffers).items()}
        with autocast(pixels.device, self.precision):
            outputs: Outputs = functional_call(_OutputsAdapter(network), tensors, pixels)
        return outputs


class _OutputsAdapter(nn.Module):
    """Exposes `Classifier.outputs` as `forward`, which is what `functional_call` invokes."""

    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Outputs:
        return self.network.outputs(pixels)


def _get_key_prefix(network: Classifier) -> str:
    return f"peer{network.index}/" if network.index else ""
