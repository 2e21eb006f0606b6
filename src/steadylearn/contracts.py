"""The contracts that every method must satisfy, checked by training small learners on a short stream."""

import pickle
import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylearn.learner import Learner
from steadylearn.methods import Method
from steadylearn.tensors import State

__all__ = ["BrokenContractError", "check_method"]

_Images = NDArray[np.uint8]

_BATCH_SIZE = 8
_IMAGE_SIDE = 12
_DEFAULT_SETTINGS: dict[str, Any] = {
    "averages": ["ema:0.9", "linear"],
    "model": "small-cnn",
    "memory": 40,
    "batch_size": _BATCH_SIZE,
    "replay_size": 8,
    "passes": 2,
}
# The sample count and the labels of each `learn` call: partial, full and multiple batches. The 18 classes
# exceed the initial capacity of the head.
_DEFAULT_STREAM_CALLS = (
    (3, range(2)),
    (8, range(2)),
    (21, range(2, 9)),
    (1, range(1)),
    (18, range(9, 18)),
    (8, range(16, 18)),
)
# The labels of each task of `compare_capture`. The third adds classes that fit the head, and the
# fourth exceeds its capacity.
_CAPTURE_TASKS = (range(4), range(4, 8), range(8, 12), range(12, 20), range(20))
_CAPTURE_BATCHES_PER_TASK = 7
_MAX_CAPTURE_ERROR = 1e-5


class BrokenContractError(AssertionError):
    """A method violates a contract of `check_method`. The message names the violation."""


def check_method(method: str | Method, **settings: Any) -> None:
    """Check that a method is reproducible, free of side effects, bounded in memory and resumable.

    Unless the method sets `capturable = False`, it also checks that a step can be captured as a CUDA graph
    and, on a GPU, that captured steps equal uncaptured ones.

    Args:
        method: A method, or the name of a built-in one.
        **settings: Settings of `Learner` that replace those of the small test learner.

    Raises:
        BrokenContractError: At the first contract that `method` violates.

    Examples:
        >>> check_method("er", model=torch.nn.Conv2d(3, 4, 4, stride=4), passes=1, precision="fp32")
    """
    subject = ContractSubject(method, settings)
    for contract in CONTRACTS:
        contract(subject)


@dataclass(frozen=True)
class CaptureComparison:
    """The result of training one learner with CUDA graph capture and one without."""

    max_relative_error: float
    """The largest relative L2 error in any state tensor or prediction, after any batch."""
    replay_counts: list[int]
    """For each task, the number of batches that a captured graph ran."""


@dataclass(frozen=True)
class ContractSubject:
    """The method under test, the settings of its learners, and the stream that they train on."""

    method: str | Method
    settings: dict[str, Any] = field(default_factory=dict)
    stream_calls: Sequence[tuple[int, range]] = _DEFAULT_STREAM_CALLS

    @cached_property
    def reference_learner(self) -> Learner:
        """A learner trained on the whole stream. Contracts compare with it and must not modify it."""
        return self.train_on_stream(self.create_learner())

    def create_learner(self, **overrides: Any) -> Learner:
        return Learner(self.method, **(_DEFAULT_SETTINGS | self.settings | overrides))

    def make_stream(self) -> list[tuple[_Images, list[int]]]:
        """Return the images and labels of each `learn` call."""
        generator = np.random.default_rng(0)
        return [
            _make_samples(range(sample_count), classes, _IMAGE_SIDE, generator)
            for sample_count, classes in self.stream_calls
        ]

    def train_on_stream(self, learner: Learner) -> Learner:
        for images, labels in self.make_stream():
            _train_on_call(learner, images, labels)
        return learner

    def reload_learner(self, learner: Learner, *, capture: bool = False) -> Learner:
        """Save `learner` to a temporary file and load it again."""
        arguments = {"method": self.method, "model": self.settings.get("model")}
        modules: dict[str, Any] = {
            name: value for name, value in arguments.items() if not isinstance(value, str)
        }
        with TemporaryDirectory() as directory:
            path = Path(directory, "learner")
            learner.save(path)
            return Learner.load(path, device=learner.device, capture=capture, **modules)

    def compare_capture(
        self, side: int = _IMAGE_SIDE, batches_per_task: int = _CAPTURE_BATCHES_PER_TASK
    ) -> CaptureComparison:
        """Train with and without capture. The captured learner is reloaded before the last task."""
        captured_learner = self.create_learner(capture=True)
        eager_learner = self.create_learner(capture=False)
        batch_size, generator = eager_learner.recipe.batch_size, np.random.default_rng(0)
        relative_errors: list[Tensor] = []
        replay_counts = []
        for classes in _CAPTURE_TASKS:
            if classes is _CAPTURE_TASKS[-1]:
                captured_learner = self.reload_learner(captured_learner, capture=True)
            initial_replay_count = captured_learner.captured_batch_count
            for start_index in range(0, batches_per_task * batch_size, batch_size):
                images, labels = _make_samples(
                    range(start_index, start_index + batch_size), classes, side, generator
                )
                actual_state = _learn_and_read_state(captured_learner, images, labels)
                expected_state = _learn_and_read_state(eager_learner, images, labels)
                relative_errors += (
                    _compute_relative_error(actual_state[name], expected_state[name])
                    for name in actual_state | expected_state
                )
            replay_counts.append(captured_learner.captured_batch_count - initial_replay_count)
            captured_learner.end_task()
            eager_learner.end_task()
        return CaptureComparison(float(torch.stack(relative_errors).max()), replay_counts)


def check_seed_determines_result(subject: ContractSubject) -> None:
    reference_learner = subject.reference_learner
    same_seed_learner = subject.train_on_stream(subject.create_learner())
    _check_equal_learners(subject, reference_learner, same_seed_learner, "two runs with the same seed")
    other_seed_learner = subject.train_on_stream(
        subject.create_learner(seed=reference_learner.recipe.seed + 1)
    )
    _check_condition(
        bool(_find_differing_tensors(reference_learner, other_seed_learner, "network/")),
        "two seeds gave the same weights",
    )


def check_prediction_and_averaging_have_no_side_effects(subject: ContractSubject) -> None:
    learner = subject.create_learner()
    for images, labels in subject.make_stream():
        _train_on_call(learner, images, labels)
        for predictor in learner.predictors:
            learner.predict(images, using=predictor)
    _check_equal_learners(subject, learner, subject.reference_learner, "runs with and without predictions")
    averages = ["uniform"] if learner.recipe.holdout else []  # holdout requires an average.
    other_averages_learner = subject.train_on_stream(subject.create_learner(averages=averages))
    _check_condition(
        not _find_differing_tensors(learner, other_averages_learner, "network/"),
        "averaging changed the live weights",
    )


def check_global_random_state_is_unchanged(subject: ContractSubject) -> None:
    def read_random_state() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    initial_state = read_random_state()
    learner = subject.train_on_stream(subject.create_learner())
    subject.reload_learner(learner).predict(subject.make_stream()[0][0])
    _check_condition(read_random_state() == initial_state, "the global random state changed")


def check_inputs_are_not_modified_or_aliased(subject: ContractSubject) -> None:
    learner = subject.create_learner()
    for images, labels in subject.make_stream():
        input_images, input_labels = images.copy(), np.array(labels)
        _train_on_call(learner, input_images, input_labels)
        learner.predict(input_images)
        is_unchanged = np.array_equal(input_images, images) and input_labels.tolist() == labels
        _check_condition(is_unchanged, "learn or predict modified the caller's arrays")
        input_images[:], input_labels[:] = 0, 0
    description = "runs with and without overwriting the input arrays after each call"
    _check_equal_learners(subject, learner, subject.reference_learner, description)


def check_state_size_is_bounded(subject: ContractSubject) -> None:
    learner = deepcopy(subject.reference_learner)
    byte_counts = []
    for images, labels in subject.make_stream():
        _train_on_call(learner, images, labels)
        sample_count, capacity = learner.memory_sample_count, learner.recipe.memory
        message = f"the memory holds {sample_count} samples, which exceeds memory={capacity}"
        _check_condition(sample_count <= capacity, message)
        state = learner.state_dict()
        byte_counts.append(sum(state[name].nbytes for name in state if not name.startswith("memory/")))
    initial_byte_count, final_byte_count = byte_counts[0], byte_counts[-1]
    _check_condition(
        final_byte_count == initial_byte_count,
        f"the state grew from {initial_byte_count} to {final_byte_count} bytes without new classes",
    )


def check_save_and_load_are_exact(subject: ContractSubject) -> None:
    learner = subject.create_learner()
    for images, labels in subject.make_stream():
        learner = subject.reload_learner(learner)
        _train_on_call(learner, images, labels)
    _check_equal_learners(subject, learner, subject.reference_learner, "runs with and without reloading")


def check_step_is_capturable(subject: ContractSubject) -> None:
    """Check that a step passes capture validation, if the method declares `capturable`."""
    if subject.reference_learner.is_capturable:
        violation = subject.train_on_stream(deepcopy(subject.reference_learner)).find_capture_violation()
        _check_condition(violation is None, str(violation))


def check_capture_preserves_result(subject: ContractSubject) -> None:
    """Check that captured steps equal eager steps, for a `capturable` method on a CUDA device."""
    if subject.reference_learner.is_capturable and subject.reference_learner.device.type == "cuda":
        relative_error = subject.compare_capture().max_relative_error
        _check_condition(
            relative_error < _MAX_CAPTURE_ERROR,
            f"captured and uncaptured steps have a relative error of {relative_error:.2g}; "
            f"the limit is {_MAX_CAPTURE_ERROR}",
        )


CONTRACTS: tuple[Callable[[ContractSubject], None], ...] = (
    check_seed_determines_result,
    check_prediction_and_averaging_have_no_side_effects,
    check_global_random_state_is_unchanged,
    check_inputs_are_not_modified_or_aliased,
    check_state_size_is_bounded,
    check_save_and_load_are_exact,
    check_step_is_capturable,
    check_capture_preserves_result,
)


def _make_samples(
    indices: range, classes: range, image_side: int, generator: np.random.Generator
) -> tuple[_Images, list[int]]:
    """Return one random image per index, with labels that cycle through `classes`."""
    images = generator.integers(256, size=(len(indices), image_side, image_side, 3), dtype=np.uint8)
    return images, [classes[index % len(classes)] for index in indices]


def _train_on_call(learner: Learner, images: _Images, labels: Sequence[int] | NDArray[np.int64]) -> None:
    """Call `learn`, and end the task after a call of several batches."""
    learner.learn(images, labels)
    if len(images) > _BATCH_SIZE:
        learner.end_task()


def _learn_and_read_state(learner: Learner, images: _Images, labels: list[int]) -> State:
    """Call `learn`, and return the learner's state and each predictor's logits, on the CPU."""
    learner.learn(images, labels)
    state = {name: tensor.cpu() for name, tensor in learner.state_dict().items()}
    return state | {name: learner.logits(images, using=name).cpu() for name in learner.predictors}


def _compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    if torch.equal(actual, expected):
        return torch.zeros((), dtype=torch.float64)
    return torch.dist(actual.double(), expected.double()).div(expected.double().norm())


def _find_differing_tensors(first_learner: Learner, second_learner: Learner, prefix: str = "") -> list[str]:
    """Return the names of the state tensors under `prefix` that differ, or that only one learner has."""
    first_state, second_state = first_learner.state_dict(), second_learner.state_dict()
    common_names = first_state.keys() & second_state.keys()
    return [
        name
        for name in sorted(first_state | second_state)
        if name.startswith(prefix)
        and (name not in common_names or not torch.equal(first_state[name], second_state[name]))
    ]


def _check_equal_learners(
    subject: ContractSubject, first_learner: Learner, second_learner: Learner, description: str
) -> None:
    differing_names = _find_differing_tensors(first_learner, second_learner)
    _check_condition(not differing_names, f"{description} differ in {differing_names[:3]}")
    images = max((images for images, _ in subject.make_stream()), key=len)
    for predictor in first_learner.predictors:
        is_equal = torch.equal(
            first_learner.logits(images, using=predictor), second_learner.logits(images, using=predictor)
        )
        _check_condition(is_equal, f"{description} differ in the logits of the predictor {predictor!r}")


def _check_condition(condition: bool, message: str) -> None:
    if not condition:
        raise BrokenContractError(message)
