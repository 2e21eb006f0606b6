"""Recording a trace from the predictions of a custom training loop."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from steadylearn.data.labels import Labels, read_labels
from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.evaluation.trace import SPLITS, Counts, IntArray, Trace

__all__ = ["TraceRecorder"]


class _Evaluation(NamedTuple):
    step: int
    task: int
    correct_counts: IntArray
    total_counts: IntArray


class TraceRecorder:
    """Converts labels and predictions into a `Trace`, the input of the metrics and figures.

    Args:
        tasks: The labels of each task, in stream order.
        blurry: Whether tasks overlap in the stream. Metrics that need task boundaries are then undefined.

    Raises:
        InputError: If `tasks` or one of its entries is empty, or a label occurs more than once.

    Examples:
        >>> recorder = TraceRecorder(tasks=[["cat", "dog"], ["owl"]])
        >>> recorder.record(1, 0, ["cat", "dog"], {"live": ["cat", "cat"]})
        >>> recorder.record(2, 1, ["cat", "dog", "owl"], {"live": ["cat", "dog", "owl"]})
        >>> recorder.trace().splits["validation"].steps.tolist()
        [1, 2]
    """

    def __init__(self, tasks: Iterable[Labels], *, blurry: bool = False) -> None:
        task_labels = [read_labels(labels) for labels in tasks]
        class_counts = [len(labels) for labels in task_labels]
        if not class_counts or not all(class_counts):
            raise InputError(f"tasks must list at least one class per task, got class counts {class_counts}.")
        self._classes = [label for labels in task_labels for label in labels]
        self._class_indices = {label: index for index, label in enumerate(self._classes)}
        for index, label in enumerate(self._classes):
            if self._class_indices[label] != index:
                raise InputError(f"tasks must list each class once, got {label!r} more than once.")
        self._class_tasks = np.repeat(np.arange(len(class_counts)), class_counts)
        self._blurry = blurry
        self._predictors: list[str] = []
        self._evaluations: dict[str, list[_Evaluation]] = {split: [] for split in SPLITS}

    def record(
        self,
        step: int,
        task: int,
        labels: Labels,
        predictions: Mapping[str, Labels],
        split: str = "validation",
    ) -> None:
        """Record one evaluation. Images of tasks after `task` are ignored.

        Args:
            step: The number of batches trained since the start of the stream.
            task: The index of the current task.
            labels: The true label of each image.
            predictions: The predicted labels by predictor name. Every call must use the same names.
            split: "validation" or "test".

        Raises:
            InputError: If `step` and `task` do not follow the previous evaluation on `split`, a label is in
                no task, or `predictions` differs from earlier calls in its keys or from `labels` in length.
        """
        self._check_order(step, task, split)
        predictors = self._resolve_predictors(predictions)
        true_labels = read_labels(labels)
        if unknown_labels := [label for label in true_labels if label not in self._class_indices]:
            raise InputError(f"labels contains {unknown_labels[0]!r}, which is in none of the tasks.")
        targets = np.array([self._class_indices[label] for label in true_labels], np.int64)
        class_count, correct_counts = len(self._classes), []
        for name in predictors:
            predicted_indices = [
                self._class_indices.get(label, -1) for label in read_labels(predictions[name])
            ]
            if len(predicted_indices) != len(targets):
                raise InputError(
                    f"predictions[{name!r}] has {len(predicted_indices)} predictions "
                    f"for {len(targets)} labels."
                )
            correct_counts.append(np.bincount(targets[targets == predicted_indices], minlength=class_count))
        total_counts, is_started = np.bincount(targets, minlength=class_count), self._class_tasks <= task
        self._predictors = predictors
        self._evaluations[split].append(
            _Evaluation(
                int(step), int(task), np.stack(correct_counts) * is_started, total_counts * is_started
            )
        )

    def trace(self) -> Trace:
        """Build a trace from the evaluations recorded so far.

        Returns:
            A trace that later calls to `record` do not change.

        Raises:
            InputError: If `record` has not been called.
        """
        if not self._predictors:
            raise InputError("The recorder has no evaluations. Call record before trace.")
        splits = {split: self._stack_counts(evaluations) for split, evaluations in self._evaluations.items()}
        return Trace(self._predictors, self._classes, self._class_tasks, splits, self._blurry)

    def _stack_counts(self, evaluations: list[_Evaluation]) -> Counts:
        correct_counts = np.array([evaluation.correct_counts for evaluation in evaluations], np.int64)
        total_counts = np.array([evaluation.total_counts for evaluation in evaluations], np.int64)
        return Counts(
            steps=np.array([evaluation.step for evaluation in evaluations], np.int64),
            tasks=np.array([evaluation.task for evaluation in evaluations], np.int64),
            # The reshapes restore the trailing axes if there are no evaluations.
            correct=correct_counts.reshape(-1, len(self._predictors), len(self._classes)),
            total=total_counts.reshape(-1, len(self._classes)),
        )

    def _resolve_predictors(self, predictions: Mapping[str, Labels]) -> list[str]:
        if not isinstance(predictions, Mapping) or not predictions:
            raise InputError(
                "predictions must be a non-empty mapping by name, such as {'live': predicted}, "
                f"got a {type(predictions).__name__}."
            )
        predictors = self._predictors or list(predictions)
        if set(predictors) != set(predictions):
            raise InputError(
                f"predictions must have the same predictors in every call: expected {predictors}, "
                f"got {list(predictions)}."
            )
        return predictors

    def _check_order(self, step: int, task: int, split: str) -> None:
        if split not in SPLITS:
            raise make_unknown_name_error("split", split, SPLITS)
        if task not in range(self._class_tasks[-1] + 1):
            raise InputError(f"task must be an index from 0 to {self._class_tasks[-1]}, got {task}.")
        if step < 0 or step % 1:
            raise InputError(f"step must be a non-negative integer count of batches, got {step}.")
        if not self._evaluations[split]:
            return
        last_evaluation = self._evaluations[split][-1]
        if (
            step < last_evaluation.step
            or task < last_evaluation.task
            or (step, task) == (last_evaluation.step, last_evaluation.task)
        ):
            raise InputError(
                f"step={step}, task={task} does not follow step={last_evaluation.step}, "
                f"task={last_evaluation.task}. Count steps from the start of the stream, and record each "
                "evaluation once."
            )
