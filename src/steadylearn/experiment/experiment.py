"""One experiment in memory: a `Learner`, its stream as a list of events, and its evaluator."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from steadylearn.data.dataset import Dataset, Task, blur_tasks, make_ordered_tasks, make_tasks, repeat_tasks
from steadylearn.data.images import ImageArray
from steadylearn.data.labels import Label
from steadylearn.data.sources import load_dataset
from steadylearn.engine import resolve_device, resolve_precision
from steadylearn.errors import InputError
from steadylearn.evaluation.drift import DriftMeter
from steadylearn.evaluation.evaluator import Evaluator
from steadylearn.evaluation.trace import IntArray, Trace
from steadylearn.experiment.config import RunConfig, apply_recipe, create_learner_settings
from steadylearn.learner import Learner
from steadylearn.recipe import resolve_recipe
from steadylearn.tensors import State, extract_state, prefix_state

# The cost of training on one image, in evaluated images: it adds a backward pass and unfolded BatchNorm.
_TRAINING_COST_PER_IMAGE = 5
# The number of images that the teacher of `teacher_epochs` receives to build its network.
_TEACHER_SETUP_IMAGE_COUNT = 16


@dataclass(frozen=True)
class Event:
    """One stream batch and the evaluations around it.

    Attributes:
        task_index: The index of the current task.
        step: The number of batches trained after this event.
        image_indices: The batch, as indices into the training split.
        arrival_indices: The images that are predicted before training; later epochs have none.
        should_train: False for a short final batch that is only added to the replay memory.
        should_validate: Whether the validation set is evaluated after the batch.
        ends_task: Whether this is the task's last batch, after which the test set is evaluated.
        adds_ensemble_member: Whether a checkpoint of the ensemble is written after the batch.
        estimated_cost: The estimated work, in evaluated images. It grows with the task index.
    """

    task_index: int
    step: int
    image_indices: IntArray
    arrival_indices: IntArray
    should_train: bool
    should_validate: bool
    ends_task: bool
    adds_ensemble_member: bool
    estimated_cost: int


class RecordedCounts(NamedTuple):
    """The evaluator's counts, copied to the host."""

    trace: Trace
    confusion: pa.Table
    arrivals: pa.Table


class Experiment:
    """Trains and evaluates the public `Learner` event by event. It writes no files.

    Every use of the evaluator is inside `learner.overlap_predictions()`, so that on a GPU the next training
    batch does not wait for the evaluation.

    Attributes:
        config: The configuration with every default resolved, for this dataset and device.
        averaged_step_counts: The number of optimizer steps in the weight averages at the end of each task.
    """

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        self.dataset = dataset.select_first_classes(config.first_classes) if config.first_classes else dataset
        if config.ensemble_every and not len(self.dataset.test.labels):
            raise InputError(
                f"ensemble_every={config.ensemble_every} requires a test set, "
                f"but data={config.data!r} has none."
            )
        self.tasks = _create_tasks(config, self.dataset)
        self.learner = self._create_learner(config, self.dataset.classes if config.declare_classes else [])
        self.learner.set_intensity_window(dataset.intensity_window)
        self.config = self._resolve_config(config)
        self.events = _create_events(self.tasks, self.config, len(self.learner.predictors))
        self.evaluator = Evaluator(
            self.learner,
            self.dataset,
            self.tasks,
            validation_count=sum(event.should_validate for event in self.events),
            arrival_batch_count=sum(len(event.arrival_indices) > 0 for event in self.events),
            blurry=config.is_blurry,
        )
        self.drift_meter = DriftMeter(self.learner)
        self.averaged_step_counts: list[float] = []

    def process_event(self, event: Event) -> None:
        """Predict the batch, train on it, and evaluate, as `event` specifies."""
        if len(event.arrival_indices):
            with self.learner.overlap_predictions():
                self.evaluator.evaluate_arrivals(event.step, event.task_index, event.arrival_indices)
        images, labels = self.read_examples(event.image_indices)
        if event.should_train:
            with self._measure_drift(event):
                self.learner.learn(images, labels, wait=event.ends_task)
        else:
            self.learner.remember(images, labels)
        if event.should_validate:
            self.evaluate_validation(event)
        if event.ends_task:
            self._end_task(event)

    def read_examples(self, image_indices: IntArray) -> tuple[ImageArray, list[Label]]:
        """Return training images and their labels, as `Learner.learn` takes them."""
        train_split = self.dataset.train
        labels = [self.dataset.classes[class_index] for class_index in train_split.labels[image_indices]]
        return train_split.images[image_indices], labels

    def evaluate_validation(self, event: Event) -> None:
        with self.learner.overlap_predictions():
            self.evaluator.evaluate_validation(event.step, event.task_index)

    def read_accuracy(self, split: Literal["validation", "test", "arrivals"]) -> dict[str, float]:
        """Return each predictor's latest accuracy, or {} if there is none. This waits for the device."""
        with self.learner.overlap_predictions():
            return self.evaluator.counters[split].read_accuracy()

    def read_counts(self) -> RecordedCounts:
        evaluator = self.evaluator
        with self.learner.overlap_predictions():
            return RecordedCounts(
                evaluator.to_trace(), evaluator.to_confusion_table(), evaluator.arrival_counter.to_table()
            )

    def state_dict(self) -> State:
        """Return all state that `process_event` has changed, as CPU tensors."""
        with self.learner.overlap_predictions():
            evaluator_state = self.evaluator.state_dict()
        return {
            **prefix_state("learner", self.learner.state_dict("cpu")),
            **prefix_state("evaluator", evaluator_state),
            **prefix_state("drift", self.drift_meter.state_dict()),
            "averaged_steps": torch.tensor(self.averaged_step_counts, dtype=torch.float64),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.learner.load_state_dict(extract_state("learner", state))
        with self.learner.overlap_predictions():
            self.evaluator.load_state_dict(extract_state("evaluator", state))
        self.drift_meter.load_state_dict(extract_state("drift", state))
        self.averaged_step_counts = state["averaged_steps"].tolist()

    def _create_learner(self, config: RunConfig, classes: list[Label]) -> Learner:
        settings = create_learner_settings(config)
        # The method may set the batching, and the model the precision.
        recipe = resolve_recipe(settings)
        settings["precision"] = resolve_precision(recipe.precision, resolve_device(config.device))
        if config.ema_warmup == "first-task":
            stream_length = sum(len(task.stream) for task in self.tasks)
            settings["ema_warmup"] = recipe.passes * stream_length // (recipe.batch_size * config.tasks) + 1
        return Learner(
            classes=classes, device=config.device, capture=config.capture, uniform_inputs=True, **settings
        )

    def _resolve_config(self, config: RunConfig) -> RunConfig:
        resolved_settings: dict[str, object] = {}
        if config.device.strip().lower() == "auto":
            resolved_settings["device"] = self.learner.device.type
        if config.test_then_train == "auto":
            has_validation_images = any(len(task.validation) for task in self.tasks)
            resolved_settings["test_then_train"] = config.eval_every > 0 and not has_validation_images
        return apply_recipe(config, self.learner.recipe).model_copy(update=resolved_settings)

    def _measure_drift(self, event: Event) -> AbstractContextManager[None]:
        drift_interval = self.config.drift_every
        if not drift_interval or event.task_index == 0 or event.step % drift_interval:
            return nullcontext()
        earlier_classes = {
            self.dataset.classes[class_index]
            for task in self.tasks[: event.task_index]
            for class_index in task.classes
        }
        return self.drift_meter.measure_drift(event.step, earlier_classes)

    def _end_task(self, event: Event) -> None:
        with self.learner.overlap_predictions():
            self.evaluator.evaluate_test(event.step, event.task_index)
        self.averaged_step_counts.append(self.learner.averaged_step_count)
        if not self.config.is_blurry:
            self.learner.end_task()
        if self.config.teacher_epochs and event.task_index == 0:
            self.learner.set_teacher(self._train_teacher())

    def _train_teacher(self) -> Learner:
        """Train a copy of the live network on the first task for `teacher_epochs` epochs, without replay."""
        teacher_config = self.config.model_copy(update={"memory": 0, "averages": (), "nearest_mean": False})
        teacher, stream = self._create_learner(teacher_config, self.learner.classes), self.tasks[0].stream
        teacher.remember(*self.read_examples(stream[:_TEACHER_SETUP_IMAGE_COUNT]))
        teacher.copy_live_weights(self.learner)
        for _ in range(self.config.teacher_epochs):
            teacher.learn(*self.read_examples(stream))
        return teacher


def load_run_dataset(config: RunConfig) -> Dataset:
    """Load the dataset of `config`, with all of its classes."""
    return load_dataset(config.data, path_column=config.path_column, label_column=config.label_column)


def _create_tasks(config: RunConfig, dataset: Dataset) -> list[Task]:
    if config.stream_order == "file":
        tasks = make_ordered_tasks(
            dataset, config.tasks, validation_fraction=config.validation, seed=config.seed
        )
    else:
        tasks = make_tasks(
            dataset,
            config.tasks,
            validation_fraction=config.validation,
            shuffle_classes=config.class_order == "shuffled",
            seed=config.seed,
        )
    tasks = repeat_tasks(tasks, config.epochs, config.seed)
    return blur_tasks(tasks, config.blur, config.seed) if config.blur else tasks


def _create_events(tasks: list[Task], config: RunConfig, predictor_count: int) -> list[Event]:
    """Split the stream into batches and schedule the evaluations. `config` must be resolved."""
    stream = np.concatenate([task.stream for task in tasks])
    is_first_arrival = np.zeros(len(stream), bool)
    if config.test_then_train is True:
        is_first_arrival[np.unique(stream, return_index=True)[1]] = True
    training_cost = _TRAINING_COST_PER_IMAGE * config.passes * (config.batch_size + config.replay_size)
    ensemble_cost = sum(len(task.test) for task in tasks)

    events = []
    step = stream_offset = validation_image_count = test_image_count = 0
    for task_index, task in enumerate(tasks):
        is_last_task = task_index == len(tasks) - 1
        validation_image_count += len(task.validation)
        test_image_count += len(task.test)
        batch_starts = range(0, len(task.stream), config.batch_size)
        full_batch_count = len(task.stream) // config.batch_size
        last_trained_index = (len(batch_starts) if config.leftovers == "learn" else full_batch_count) - 1
        for batch_index, batch_start in enumerate(batch_starts):
            image_indices = task.stream[batch_start : batch_start + config.batch_size]
            arrival_indices = image_indices[
                is_first_arrival[stream_offset : stream_offset + len(image_indices)]
            ]
            stream_offset += len(image_indices)
            should_train, ends_task = batch_index <= last_trained_index, batch_start == batch_starts[-1]
            step += should_train

            # The validation of a task's last trained batch, and the ensemble checkpoint of the run's last
            # trained batch, are deferred until the leftover images are in the memory.
            precedes_last_trained = batch_index < last_trained_index
            is_validation_due = config.eval_every > 0 and step % config.eval_every == 0
            should_validate = ends_task or (is_validation_due and precedes_last_trained)
            adds_ensemble_member = False
            if config.ensemble_every:
                is_member_due = should_train and step * config.passes % config.ensemble_every < config.passes
                adds_ensemble_member = (
                    ends_task or (is_member_due and precedes_last_trained) if is_last_task else is_member_due
                )

            evaluated_count = len(arrival_indices) + should_validate * validation_image_count
            evaluated_count += ends_task * test_image_count
            estimated_cost = (
                should_train * training_cost
                + adds_ensemble_member * ensemble_cost
                + predictor_count * evaluated_count
            )
            events.append(
                Event(
                    task_index=task_index,
                    step=step,
                    image_indices=image_indices,
                    arrival_indices=arrival_indices,
                    should_train=should_train,
                    should_validate=should_validate,
                    ends_task=ends_task,
                    adds_ensemble_member=adds_ensemble_member,
                    estimated_cost=estimated_cost,
                )
            )
    return events
