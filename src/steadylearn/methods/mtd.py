"""Mean-teacher distillation (Tarvainen and Valpola, 2017), as used by Soutif-Cormerais et al. (2023)."""

from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from steadylearn.errors import InputError
from steadylearn.methods.addon import AddOn
from steadylearn.methods.base import Method, Plan
from steadylearn.methods.sdp import SDP
from steadylearn.networks import Classifier


class MTD(AddOn):
    """MTD: adds the cross-entropy from an EMA teacher's softmax, on every image that `base` classifies.

    Args:
        base: The method to wrap. Its loss must call `network(pixels)`.
        **options: Values for the fields of `MTD.Own`.

    Raises:
        InputError: If an option is invalid, or `base` is `SDP` with `base_weight` 0.

    Examples:
        >>> from steadylearn.methods import RAR
        >>> MTD(RAR(), decay=0.9).teachers
        ('ema:0.9',)
    """

    name = "mtd"

    class Own(AddOn.Own):
        base_weight: PositiveFloat = 1.0
        weight: NonNegativeFloat = 1.0
        """The weight of the distillation term."""
        temperature: PositiveFloat = 1.0
        """The distillation temperature."""
        decay: float = Field(0.99, ge=0, lt=1)
        """The teacher's decay."""

    own: Own

    def __init__(self, base: Method, **options: Any) -> None:
        super().__init__(base, **options)
        if isinstance(base, SDP) and not base.own.base_weight:
            raise InputError(
                "mtd distills the base method's forward passes, which sdp.base_weight=0 skips. "
                "Set sdp.base_weight above 0, or put mtd first, as in 'er+mtd+sdp'."
            )
        self.teacher_scheme = f"ema:{self.own.decay}"
        self.teachers = (*self.teachers, self.teacher_scheme)

    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        forward_calls: list[tuple[Tensor, Tensor]] = []
        with network.register_forward_hook(
            lambda _, inputs, logits: forward_calls.append((inputs[0], logits))
        ):
            loss = super().loss(network, plan)
        if not forward_calls:
            raise InputError(
                f"mtd requires a base method whose loss calls network(pixels), but {type(self.base).__name__}"
                ".loss made no such call."
            )
        pixels, logits = map(torch.cat, zip(*forward_calls, strict=True))
        weights = torch.cat([plan.find_weights(inputs) for inputs, _ in forward_calls])
        teacher_logits = self.probe.evaluated(network, pixels, self.teacher_scheme).logits
        scaled_student_logits, scaled_teacher_logits = (
            self.transform_logits(unscaled_logits) / self.own.temperature
            for unscaled_logits in (logits, teacher_logits)
        )
        losses = nn.functional.cross_entropy(
            scaled_student_logits, scaled_teacher_logits.softmax(1), reduction="none"
        )
        return loss + self.own.weight * (losses * weights).sum() / weights.sum()
