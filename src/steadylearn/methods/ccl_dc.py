"""Collaborative continual learning with a distillation chain (Wang et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from steadylearn.augment import create_view_chain
from steadylearn.memory import Batch
from steadylearn.methods.addon import AddOn
from steadylearn.methods.base import ADAM_SETTINGS, Blend, Group, Method, Plan
from steadylearn.methods.der import DERPlusPlus
from steadylearn.methods.er import ER
from steadylearn.methods.losses import cross_entropy, distillation
from steadylearn.methods.ocm import OCM
from steadylearn.methods.onpro import OnPro
from steadylearn.networks import Classifier

_CHAIN_LENGTH = 4
ViewIndex = Annotated[int, Field(ge=0, lt=_CHAIN_LENGTH)]


class CCLDC(AddOn):
    """CCL-DC: trains two networks, each distilled from the other's logits for a more augmented view.

    It predicts with the mean of their logits, and must be the outermost add-on.

    Args:
        base: The method to wrap.
        **options: Values for the fields of `CCLDC.Own`. The defaults are the paper's for `base`.

    Examples:
        >>> CCLDC(DERPlusPlus()).own.temperature
        3.0
    """

    name = "ccl-dc"
    network_count = 2
    default_settings = ADAM_SETTINGS
    defaults_by_base: ClassVar[Mapping[type[Method], Mapping[str, Any]]] = {
        ER: {"base_weight": 0.5, "weight": 2},
        DERPlusPlus: {"temperature": 3},
        OCM: {"label_weight": 0.25, "weight": 4},
        OnPro: {"label_weight": 0.25},
    }

    class Own(AddOn.Own):
        label_weight: NonNegativeFloat = 0.5
        """The weight of the cross-entropy on the chain's four views."""
        weight: NonNegativeFloat = 1.0
        """The weight of the distillation terms."""
        temperature: PositiveFloat = 4.0
        """The distillation temperature."""
        operations: int = Field(3, ge=0, le=20)
        """The number of RandAugment operations."""
        magnitude: int = Field(15, ge=0, le=30)
        """The RandAugment magnitude."""
        pairs: tuple[tuple[ViewIndex, ViewIndex], ...] = ((3, 3), (1, 0), (2, 1), (3, 2))
        """The (teacher view, student view) of each distillation term. 0 is raw and 3 the most augmented."""

    own: Own

    def __init__(self, base: Method, **options: Any) -> None:
        super().__init__(base, **options)
        predictor = base.own_predictor
        coefficients = predictor.coefficients if isinstance(predictor, Blend) else {"live": 1}
        self.own_predictor = Blend(self.name, coefficients)

    def add_views(self, plan: Plan, generator: torch.Generator) -> list[Batch]:
        return [
            group.batch.with_pixels(pixels)
            for group in self.raw_groups(plan)
            for pixels in create_view_chain(
                group.batch.pixels, self.own.operations, self.own.magnitude, generator
            )
        ]

    def loss_per_network(self, networks: Sequence[Classifier], plan: Plan) -> list[Tensor]:
        plans = [replace(plan, to_store={}) for _ in networks]
        losses = [self.loss(network, peer_plan) for network, peer_plan in zip(networks, plans, strict=True)]
        for field_name in plans[0].to_store:
            plan.to_store[field_name] = (plans[0].to_store[field_name] + plans[1].to_store[field_name]) / 2
        for group_index, group in enumerate(self.raw_groups(plan)):
            views = plan.added[self.name][_CHAIN_LENGTH * group_index : _CHAIN_LENGTH * (group_index + 1)]
            first_logits, second_logits = (
                [self.transform_logits(network(view.pixels)) for view in views] for network in networks
            )
            losses[0] = losses[0] + self._compute_chain_loss(first_logits, second_logits, group)
            losses[1] = losses[1] + self._compute_chain_loss(second_logits, first_logits, group)
        return losses

    def _compute_chain_loss(self, logits: list[Tensor], peer_logits: list[Tensor], group: Group) -> Tensor:
        batch = group.batch
        label_loss = torch.stack(
            [cross_entropy(view_logits, batch, group.class_mask) for view_logits in logits]
        ).sum()
        divergence = sum(
            distillation(peer_logits[teacher_index], logits[student_index], batch, self.own.temperature)
            for teacher_index, student_index in self.own.pairs
        )
        return self.own.label_weight * label_loss + self.own.weight * divergence
