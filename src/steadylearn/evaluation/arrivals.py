"""Test-then-train evaluation: each stream batch is predicted before the learner trains on it."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from steadylearn.evaluation.trace import IntArray, encode_names
from steadylearn.metrics import Curve, divide_or_nan
from steadylearn.tensors import State

__all__ = ["running_accuracy"]


class ArrivalCounter:
    """Counts correct test-then-train predictions per batch, in a preallocated tensor on the device."""

    def __init__(self, batch_count: int, predictors: list[str], device: torch.device) -> None:
        self._predictors = predictors
        self._correct_counts = torch.zeros(batch_count, len(predictors), dtype=torch.int64, device=device)
        self._correct_totals = self._correct_counts.sum(0)
        self._batch_records: list[tuple[int, int, int]] = []  # (step, task, image_count)
        self._image_count = 0

    def record(self, step: int, task: int, image_count: int, is_correct: Tensor | None = None) -> None:
        """Add a batch. `is_correct` has shape (predictors, images); None means that all are incorrect."""
        if is_correct is not None:
            self._correct_counts[len(self._batch_records)] = correct_counts = is_correct.sum(1)
            self._correct_totals += correct_counts
        self._batch_records.append((step, task, image_count))
        self._image_count += image_count

    def read_accuracy(self) -> dict[str, float]:
        """Return each predictor's accuracy on all recorded batches, or {} if there are none."""
        if not self._image_count:
            return {}
        predictor_counts = zip(self._predictors, self._correct_totals.tolist(), strict=True)
        return {predictor: correct_count / self._image_count for predictor, correct_count in predictor_counts}

    def to_table(self) -> pa.Table:
        """Return the contents of `test_then_train.parquet`."""
        steps, tasks, image_counts = np.array(self._batch_records, np.int64).reshape(-1, 3).T
        correct_counts = self._correct_counts[: len(steps)].numpy(force=True)
        batch_indices, predictor_indices = np.indices(correct_counts.shape).reshape(2, -1)
        return pa.table(
            {
                "step": steps[batch_indices],
                "task": tasks[batch_indices],
                "predictor": encode_names(predictor_indices, self._predictors),
                "correct": correct_counts.ravel(),
                "total": image_counts[batch_indices],
            }
        )

    def state_dict(self) -> State:
        batches = torch.tensor(self._batch_records, dtype=torch.int64)
        return {"batches": batches, "correct": self._correct_counts[: len(batches)].cpu()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._batch_records = [
            (step, task, image_count) for step, task, image_count in state["batches"].tolist()
        ]
        self._correct_counts[: len(self._batch_records)].copy_(state["correct"])
        self._correct_totals = self._correct_counts.sum(0)
        self._image_count = sum(image_count for _, _, image_count in self._batch_records)


def running_accuracy(counts: pa.Table, predictor: str, window: int | None = None) -> tuple[IntArray, Curve]:
    """Compute the test-then-train accuracy over time.

    Args:
        counts: The table from `RunFolder.test_then_train`.
        predictor: The predictor's name.
        window: The number of most recent batches to pool. None pools all batches so far.

    Returns:
        The step of each batch, and the accuracy after it.

    Examples:
        >>> counts = pa.table({"step": [1, 2], "predictor": ["live"] * 2, "correct": [1, 3], "total": [4, 4]})
        >>> steps, accuracy = running_accuracy(counts, "live")
        >>> steps.tolist(), accuracy.tolist()
        ([1, 2], [0.25, 0.5])
    """
    predictor_rows = counts.filter(pc.field("predictor") == predictor)
    cumulative_counts = np.stack(
        [predictor_rows[column].to_numpy().cumsum() for column in ("correct", "total")]
    )
    if window:
        cumulative_counts[:, window:] = cumulative_counts[:, window:] - cumulative_counts[:, :-window]
    return predictor_rows["step"].to_numpy(), divide_or_nan(cumulative_counts[0], cumulative_counts[1])
