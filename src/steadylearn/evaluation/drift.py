"""Feature drift: the distance by which one training batch moves the features of earlier tasks' images."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import torch

from steadylearn.data.labels import Label
from steadylearn.learner import Learner
from steadylearn.tensors import State

# Classes with fewer samples in the replay memory are excluded.
_MIN_SAMPLES_PER_CLASS = 3


class DriftMeter:
    """Records the mean L2 distance between the live network's features before and after a batch."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.steps: list[int] = []
        self.distances: list[float] = []

    @contextmanager
    def measure_drift(self, step: int, earlier_classes: Collection[Label]) -> Iterator[None]:
        """Record the drift of the stored images of `earlier_classes` over the `with` block."""
        learner = self._learner
        labels = learner.get_memory_labels()
        is_measured = torch.tensor(
            [label in earlier_classes for label in learner.classes], device=labels.device
        )
        is_measured &= labels.bincount(minlength=len(is_measured)) >= _MIN_SAMPLES_PER_CLASS
        inputs = learner.read_memory_inputs(is_measured[labels].nonzero()[:, 0])
        if not len(inputs):
            yield
            return
        # The snapshot computes in fp32, because bf16 rounding error would be measured as drift.
        snapshot = learner.create_live_snapshot()
        features_before = snapshot.compute_features(inputs)
        yield
        snapshot.is_stale = True
        features_after = snapshot.compute_features(inputs)
        self.steps.append(step)
        self.distances.append(float((features_after - features_before).norm(dim=1).mean()))

    def compute_mean(self) -> float | None:
        """Return the mean distance, or None if nothing was measured."""
        return sum(self.distances) / len(self.distances) if self.distances else None

    def to_table(self) -> pa.Table:
        """Return the contents of `drift.parquet`."""
        return pa.table(
            {"step": pa.array(self.steps, pa.int64()), "drift": pa.array(self.distances, pa.float64())}
        )

    def state_dict(self) -> State:
        return {
            "steps": torch.tensor(self.steps, dtype=torch.int64),
            "distances": torch.tensor(self.distances, dtype=torch.float64),
        }

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.steps, self.distances = state["steps"].tolist(), state["distances"].tolist()
