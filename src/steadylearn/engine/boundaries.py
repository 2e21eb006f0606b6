"""Task boundary tracking, for the methods that need boundaries."""

from collections.abc import Mapping

import torch
from torch import Tensor

from steadylearn.tensors import State

_MIN_BLURRY_TASK_BATCHES = 100


class TaskBoundaries:
    """Infers boundaries from the labels until `mark_task_end` is first called.

    A task starts at a batch of only new classes that follows a batch without new classes, or at any new
    class at least 100 batches after the previous start (the rule of Michel et al. for blurry streams).
    """

    def __init__(self) -> None:
        self.ended_task_count = 0
        self._task_batch_count = 0
        self._is_explicit = False
        self._had_no_new_classes = False
        self._seen_labels: set[int] = set()

    def mark_task_end(self) -> bool:
        """End the current task and return True, unless it has no batches."""
        self._is_explicit = True
        has_batches = self._task_batch_count > 0
        if has_batches:
            self._start_next_task()
        return has_batches

    def infer_task_end(self, labels: set[int], *, train: bool) -> bool:
        """Record a batch's labels. Return True if a task ends before this batch."""
        new_labels = labels - self._seen_labels
        is_abrupt = self._had_no_new_classes and new_labels == labels
        is_boundary = bool(new_labels) and (is_abrupt or self._task_batch_count >= _MIN_BLURRY_TASK_BATCHES)
        is_task_end = train and is_boundary and not self._is_explicit
        if is_task_end:
            self._start_next_task()
        self._seen_labels |= new_labels
        self._had_no_new_classes = not (train and new_labels)
        self._task_batch_count += 1
        return is_task_end

    def state_dict(self) -> State:
        return {
            "ended": torch.tensor(self.ended_task_count),
            "batches": torch.tensor(self._task_batch_count),
            "told": torch.tensor(self._is_explicit),
            "settled": torch.tensor(self._had_no_new_classes),
            "met": torch.tensor(sorted(self._seen_labels), dtype=torch.int64),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.ended_task_count, self._task_batch_count = int(state["ended"]), int(state["batches"])
        self._is_explicit, self._had_no_new_classes = bool(state["told"]), bool(state["settled"])
        self._seen_labels = set(state["met"].tolist())

    def _start_next_task(self) -> None:
        self.ended_task_count += 1
        self._task_batch_count = 0
