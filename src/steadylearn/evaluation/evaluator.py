"""Evaluation of every predictor of a learner on the tasks that have started."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from steadylearn.data.dataset import Dataset, Split, Task
from steadylearn.engine import Preprocessed, can_keep_on_device, copy_to_device
from steadylearn.evaluation.arrivals import ArrivalCounter
from steadylearn.evaluation.trace import Counts, IntArray, Trace, encode_names
from steadylearn.learner import Learner
from steadylearn.tensors import State, extract_state, prefix_state

_PREDICTION_CHUNK_SIZE = 2048
_CONFUSION_COLUMNS = ("task", "predictor", "class", "predicted", "count")


class SplitCounter:
    """Counts correct predictions per class on one split, in a preallocated tensor on the device."""

    def __init__(
        self,
        learner: Learner,
        labels: IntArray,
        task_indices: list[IntArray],
        evaluation_count: int,
        class_count: int,
    ) -> None:
        """`task_indices[k]` selects the images of task k from the split that has `labels`."""
        self._predictors = learner.predictors
        self._image_indices = np.concatenate(task_indices)
        self._task_ends: list[int] = np.cumsum([len(indices) for indices in task_indices]).tolist()
        self._labels = torch.from_numpy(labels[self._image_indices]).to(learner.device)
        self._correct_counts = self._labels.new_zeros(evaluation_count, len(self._predictors), class_count)
        self._evaluation_records: list[tuple[int, int]] = []  # (step, task)

    def get_image_indices(self, task: int) -> IntArray:
        """Return the indices of the images of all tasks up to and including `task`."""
        return self._image_indices[: self._task_ends[task]]

    def record(self, step: int, task: int, predictions: Tensor) -> None:
        """Add an evaluation. `predictions` has one row per predictor, for `get_image_indices(task)`."""
        labels = self._labels[: self._task_ends[task]]
        self._correct_counts[len(self._evaluation_records)].index_add_(
            1, labels, (predictions == labels).long()
        )
        self._evaluation_records.append((step, task))

    def read_accuracy(self) -> dict[str, float]:
        """Return each predictor's accuracy at the last evaluation, or {} if no image has been evaluated."""
        image_count = self._task_ends[self._evaluation_records[-1][1]] if self._evaluation_records else 0
        if not image_count:
            return {}
        predictor_counts = zip(
            self._predictors,
            self._correct_counts[len(self._evaluation_records) - 1].sum(1).tolist(),
            strict=True,
        )
        return {predictor: correct_count / image_count for predictor, correct_count in predictor_counts}

    def to_counts(self) -> Counts:
        steps, tasks = np.array(self._evaluation_records, np.int64).reshape(-1, 2).T
        labels, class_count = self._labels.numpy(force=True), self._correct_counts.shape[2]
        task_totals = np.stack(
            [np.bincount(labels[:task_end], minlength=class_count) for task_end in self._task_ends]
        )
        return Counts(steps, tasks, self._correct_counts[: len(steps)].numpy(force=True), task_totals[tasks])

    def state_dict(self) -> State:
        evaluations = torch.tensor(self._evaluation_records, dtype=torch.int64)
        return {"moments": evaluations, "correct": self._correct_counts[: len(evaluations)].cpu()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._evaluation_records = [(step, task) for step, task in state["moments"].tolist()]
        self._correct_counts[: len(self._evaluation_records)].copy_(state["correct"])


class Evaluator:
    """Records validation, test and test-then-train counts. It never modifies the learner.

    `evaluate_validation` and `evaluate_arrivals` run per batch and do not synchronize with the device.
    """

    def __init__(
        self,
        learner: Learner,
        dataset: Dataset,
        tasks: list[Task],
        *,
        validation_count: int,
        arrival_batch_count: int,
        blurry: bool,
    ) -> None:
        self._learner = learner
        self._dataset = dataset
        self._tasks = tasks
        self._blurry = blurry
        class_count = len(dataset.classes)
        self.validation_counter = SplitCounter(
            learner, dataset.train.labels, [task.validation for task in tasks], validation_count, class_count
        )
        self.test_counter = SplitCounter(
            learner, dataset.test.labels, [task.test for task in tasks], len(tasks), class_count
        )
        self.arrival_counter = ArrivalCounter(arrival_batch_count, learner.predictors, learner.device)
        self.counters: dict[str, SplitCounter | ArrivalCounter] = {
            "validation": self.validation_counter,
            "test": self.test_counter,
            "arrivals": self.arrival_counter,
        }
        self._class_indices = {label: index for index, label in enumerate(dataset.classes)}
        self._output_class_indices = torch.empty(0)  # The dataset's class index for each logit column.
        self._is_class_seen = np.zeros(class_count, bool)
        self._confusion_rows = [np.empty((0, len(_CONFUSION_COLUMNS)), np.int64)]

    def evaluate_arrivals(self, step: int, task: int, image_indices: IntArray) -> None:
        """Predict training images before the learner trains on them."""
        labels = self._dataset.train.labels[image_indices]
        is_correct = None
        if self._is_class_seen[labels].any():
            # An unseen class always counts as incorrect, even if it is declared and predicted by chance.
            targets = torch.from_numpy(np.where(self._is_class_seen[labels], labels, -1))
            predictions = self._predict_split(self._dataset.train, image_indices)
            is_correct = predictions == copy_to_device(targets, self._learner.device)
        self.arrival_counter.record(step, task, len(image_indices), is_correct)
        self._is_class_seen[labels] = True

    def evaluate_validation(self, step: int, task: int) -> None:
        """Predict the validation images of all tasks up to and including `task`."""
        image_indices = self.validation_counter.get_image_indices(task)
        if self._validation_inputs is None:
            predictions = self._predict_split(self._dataset.train, image_indices)
        else:
            predictions = self._predict_classes(self._validation_inputs[: len(image_indices)])
        self.validation_counter.record(step, task, predictions)

    def evaluate_test(self, step: int, task: int) -> None:
        """Predict the test images of all tasks up to and including `task`, and record the confusion."""
        image_indices = self.test_counter.get_image_indices(task)
        predictions = self._predict_split(self._dataset.test, image_indices)
        self.test_counter.record(step, task, predictions)

        predictor_count, class_count = len(predictions), len(self._dataset.classes)
        confusion_shape = predictor_count, class_count, class_count
        coordinates = (
            np.arange(predictor_count)[:, None],
            self._dataset.test.labels[image_indices],
            predictions.numpy(force=True),
        )
        cell_indices, cell_counts = np.unique(
            np.ravel_multi_index(coordinates, confusion_shape), return_counts=True
        )
        columns = (
            np.full(len(cell_counts), task),
            *np.unravel_index(cell_indices, confusion_shape),
            cell_counts,
        )
        self._confusion_rows.append(np.stack(columns, 1))

    def to_trace(self) -> Trace:
        class_tasks = np.empty(len(self._dataset.classes), np.int64)
        for task_index, task in enumerate(self._tasks):
            class_tasks[task.classes] = task_index
        splits = {"validation": self.validation_counter.to_counts(), "test": self.test_counter.to_counts()}
        return Trace(self._learner.predictors, self._dataset.classes, class_tasks, splits, self._blurry)

    def to_confusion_table(self) -> pa.Table:
        """Return the contents of `confusion.parquet`."""
        columns = dict(zip(_CONFUSION_COLUMNS, np.concatenate(self._confusion_rows).T, strict=True))
        return pa.table(columns | {"predictor": encode_names(columns["predictor"], self._learner.predictors)})

    def state_dict(self) -> State:
        """Return the recorded counts as CPU tensors."""
        state = {
            "confusions": torch.from_numpy(np.concatenate(self._confusion_rows)),
            "arrived": torch.tensor(self._is_class_seen),
        }
        for name, counter in self.counters.items():
            state |= prefix_state(name, counter.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._confusion_rows = [state["confusions"].numpy().copy()]
        self._is_class_seen = state["arrived"].numpy().copy()
        for name, counter in self.counters.items():
            counter.load_state_dict(extract_state(name, state))

    @cached_property
    def _validation_inputs(self) -> Preprocessed | None:
        """All validation images, preprocessed on the device, or None if they do not fit there in fp32."""
        image_indices = self.validation_counter.get_image_indices(len(self._tasks) - 1)
        byte_count = (
            len(image_indices) * math.prod(self._learner.network_input_shape) * torch.float32.itemsize
        )
        if not can_keep_on_device(self._learner.device, byte_count):
            return None
        return self._learner.preprocess(self._dataset.train.images[image_indices])

    def _predict_split(self, split: Split, image_indices: IntArray) -> Tensor:
        chunks = np.array_split(image_indices, 1 + len(image_indices) // _PREDICTION_CHUNK_SIZE)
        predictions = [
            self._predict_classes(self._learner.preprocess(split.images[chunk])) for chunk in chunks
        ]
        return torch.cat(predictions, 1)

    def _predict_classes(self, inputs: Preprocessed) -> Tensor:
        """Return the predicted dataset class indices, with shape (predictors, images)."""
        learner = self._learner
        if len(self._output_class_indices) != len(learner.classes):
            class_indices = [self._class_indices[label] for label in learner.classes]
            self._output_class_indices = torch.tensor(class_indices, device=learner.device)
        predicted_columns = [
            learner.logits(inputs, using=predictor).argmax(1) for predictor in learner.predictors
        ]
        return self._output_class_indices[torch.stack(predicted_columns)]
