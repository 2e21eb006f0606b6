"""Momentum knowledge distillation (Michel et al., 2024)."""

import math
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from steadylearn.errors import InputError
from steadylearn.methods.addon import DistillationAddOn
from steadylearn.methods.base import Blend, Method, Plan
from steadylearn.methods.losses import cross_entropy, distillation
from steadylearn.networks import Classifier


class MKD(DistillationAddOn):
    """MKD: distills an EMA teacher on two views, and predicts with the mean of the EMA and live weights.

    Args:
        base: The method to wrap.
        **options: Values for the fields of `MKD.Own`.

    Raises:
        InputError: If an option is invalid, or `alpha` makes the default `weight` negative.

    Examples:
        >>> from steadylearn.methods import ER
        >>> MKD(ER(), alpha=0.1).teachers
        ('ema:0.9',)
    """

    name = "mkd"

    class Own(DistillationAddOn.Own):
        alpha: float = Field(0.01, ge=1e-8, le=1)
        """1 minus the teacher's decay."""
        weight: NonNegativeFloat | None = None
        """The weight of the distillation term. By default the paper's 4.5 log10(alpha) + 14.5."""
        temperature: PositiveFloat = 4.0
        """The distillation temperature."""
        views: Literal[1, 2] = 2
        """2 distills into the augmented and the raw view, 1 into the augmented view only."""

    own: Own

    def __init__(self, base: Method, **options: Any) -> None:
        super().__init__(base, **options)
        alpha, weight = self.own.alpha, self.own.weight
        self.distillation_weight = 4.5 * math.log10(alpha) + 14.5 if weight is None else weight
        if self.distillation_weight < 0:
            raise InputError(
                f"mkd.alpha={alpha} gives the negative default weight {self.distillation_weight:.3g}. "
                "Set mkd.weight."
            )
        self.teacher_scheme = f"ema:{1 - alpha:.12g}"
        self.teachers = (*self.teachers, self.teacher_scheme)
        self.own_predictor = Blend(self.name, {"live": 0.5, self.teacher_scheme: 0.5})

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        view, raw_batch = plan.added[self.name]
        loss = super().loss(network, plan)
        teacher_logits = self.transform_logits(
            self.probe.blended(network, view.pixels, {self.teacher_scheme: 1}).logits
        )
        student_logits = [
            self.transform_logits(network(batch.pixels)) for batch in (view, raw_batch)[: self.own.views]
        ]
        divergence = sum(
            distillation(teacher_logits, logits, view, self.own.temperature) for logits in student_logits
        )
        return (
            loss
            + cross_entropy(student_logits[0], view)
            + self.distillation_weight / len(student_logits) * divergence
        )
