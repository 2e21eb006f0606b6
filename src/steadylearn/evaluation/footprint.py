"""A learner's memory footprint, computed as in the continual-learning papers."""

from dataclasses import dataclass

from steadylearn.learner import Learner

__all__ = ["Footprint", "footprint"]


@dataclass(frozen=True)
class Footprint:
    """The size of a learner's state.

    Attributes:
        parameters: The parameter count of one model, excluding the head's unused rows.
        model: The bytes of one model in fp32.
        models: The bytes of all live networks, averages and teachers. A frozen backbone counts once.
        exemplars: The bytes of the images in the replay memory and the holdout set.
        logits: The bytes of the fp32 logits stored in the replay memory.
    """

    parameters: int
    model: int
    models: int
    exemplars: int
    logits: int


def footprint(learner: Learner) -> Footprint:
    """Measure the current size of a learner's models and replay memory.

    Args:
        learner: A learner that has received at least one example.

    Returns:
        The parameter count and the sizes in bytes.

    Raises:
        InputError: If `learner` has received no examples.

    Examples:
        >>> import numpy as np
        >>> learner = Learner(model="linear", device="cpu")
        >>> learner.remember(np.eye(4, dtype=np.float32), [0, 1, 0, 1])
        >>> footprint(learner).exemplars
        64
    """
    return Footprint(**learner.measure_footprint())
