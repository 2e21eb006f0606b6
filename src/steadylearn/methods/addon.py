"""The base classes of add-ons: methods that wrap another method."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from steadylearn.augment import Pipeline
from steadylearn.errors import InputError
from steadylearn.memory import Batch, Replay
from steadylearn.methods.base import ADAM_SETTINGS, Group, Method, Plan, augment_batch
from steadylearn.methods.er import ER
from steadylearn.networks import Classifier
from steadylearn.settings import Settings


class AddOn(Method):
    """A method that wraps another, and delegates to it every hook that a subclass does not override.

    A subclass draws its views in `add_views` and adds its terms to `super().loss`.

    Args:
        base: The method to wrap. It can be another add-on.
        **options: Values for the fields of the nested class `Own`. The validated values are in `self.own`,
            and `self.options` holds those of `base`.

    Raises:
        InputError: If an option is invalid, `base` has several networks, or `base_weight` is 0 and `base`
            stores logits.

    Examples:
        >>> class WeightPenalty(AddOn):
        ...     class Own(AddOn.Own):
        ...         weight: float = 0.1
        ...     def loss(self, network, plan):
        ...         penalty = network.head.weight.square().sum()
        ...         return super().loss(network, plan) + self.own.weight * penalty
        >>> WeightPenalty(ER(), weight=0.5).all_options()["weightpenalty"]
        {'base_weight': 1.0, 'weight': 0.5}
    """

    name: ClassVar[str]
    """The key of the add-on's options and views. By default, the class name in lower case."""
    defaults_by_base: ClassVar[Mapping[type[Method], Mapping[str, Any]]] = {}
    """Default options that apply if `base` has exactly the given class."""

    class Own(Settings):
        """The add-on's options. A subclass extends its parent's `Own`."""

        base_weight: NonNegativeFloat = 1.0
        """The weight of the wrapped method's loss."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, base: Method, **options: Any) -> None:
        super().__init__()
        if base.network_count > 1:
            raise InputError(
                f"{self.name} requires a base method with network_count=1, got {base.network_count}. "
                f"{self.name} must come before ccl-dc in the method name."
            )
        self.base = base
        self.own = self.Own.parse({**self.defaults_by_base.get(type(base), {}), **options})
        self.options = base.options
        self.capturable = self.capturable and base.capturable
        self.needs_boundaries = self.needs_boundaries or base.needs_boundaries
        self.needs_images = self.needs_images or base.needs_images
        self.stores_logits = base.stores_logits
        self.teachers = base.teachers
        self.own_predictor = base.own_predictor
        self.default_settings = {**self.default_settings, **base.default_settings}
        self.largest_side = base.largest_side
        if self.stores_logits and not self.own.base_weight:
            raise InputError(
                f"{self.name}.base_weight must be positive if the base method stores logits, got 0."
            )

    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        plan = self.base.prepare(stream, replay, generator)
        plan.added[self.name] = self.add_views(plan, generator)
        return plan

    def add_views(self, plan: Plan, generator: torch.Generator) -> list[Batch]:
        """Draw the add-on's views for one optimizer step.

        Args:
            plan: The plan of the wrapped method.
            generator: The source of all random numbers.

        Returns:
            The views, which `loss` receives as `plan.added[self.name]`. By default, none.
        """
        return []

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        if not self.own.base_weight:
            return plan.stream.weights.new_zeros(())
        return self.own.base_weight * self.base.loss(network, plan)

    def raw_groups(self, plan: Plan) -> list[Group]:
        return self.base.raw_groups(plan)

    def transform_logits(self, logits: Tensor) -> Tensor:
        return self.base.transform_logits(logits)

    def readout(self, teacher: Classifier) -> nn.Module:
        return self.base.readout(teacher)

    def grow(self, capacity: int) -> None:
        self.base.grow(capacity)

    def end_task(self, networks: Sequence[Classifier]) -> None:
        if self.base.needs_boundaries:
            self.base.end_task(networks)

    def all_options(self) -> dict[str, Any]:
        return self.base.all_options() | {self.name: self.own.model_dump(mode="json")}

    def has_options(self, options: Mapping[str, Any]) -> bool:
        base_options = {key: value for key, value in options.items() if key != self.name}
        return (
            self.name in options
            and self.own.is_equivalent_to(options[self.name])
            and self.base.has_options(base_options)
        )


class DistillationAddOn(AddOn):
    """The base class of add-ons that distill a teacher on a strongly augmented view (Michel et al., 2024)."""

    default_settings = ADAM_SETTINGS
    # These add-ons include a cross-entropy on the stream and replay batches, which is ER's entire loss.
    defaults_by_base: ClassVar[Mapping[type[Method], Mapping[str, Any]]] = {ER: {"base_weight": 0}}

    class Own(AddOn.Own):
        augment: Pipeline = "full"
        """The augmentation pipeline of the add-on's view."""

    own: Own

    def add_views(self, plan: Plan, generator: torch.Generator) -> list[Batch]:
        """Return the joined stream and replay batches twice: augmented, then unaugmented."""
        raw_batch = plan.join_batches()
        return [augment_batch(raw_batch, self.own.augment, generator)[: len(raw_batch)], raw_batch]
