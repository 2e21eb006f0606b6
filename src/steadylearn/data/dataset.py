"""A decoded data set, and its division into the tasks of a stream."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steadylearn.data.labels import Label
from steadylearn.errors import InputError

__all__ = ["Dataset", "Split"]

Indices = NDArray[np.int64]

_BLUR_MAX_ATTEMPTS = 11


@dataclass(frozen=True)
class ImageSubset:
    """A lazy selection of images, which copies only those that are indexed."""

    source: "NDArray[np.uint8] | ImageSubset"
    indices: Indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: Indices | slice) -> NDArray[np.uint8]:
        return self.source[self.indices[key]]


@dataclass(frozen=True)
class Split:
    """The training or test part of a `Dataset`.

    Args:
        images: uint8 pixels of shape N x H x W x C, usually memory-mapped.
        labels: For each image, an index into `Dataset.classes`.
    """

    images: NDArray[np.uint8] | ImageSubset
    labels: Indices

    def select(self, indices: Indices) -> "Split":
        """Return the examples at `indices`, without copying their images."""
        return Split(ImageSubset(self.images, indices), self.labels[indices])


@dataclass(frozen=True)
class Dataset:
    """A decoded image classification data set, as `load_dataset` returns it.

    Args:
        classes: The class labels, in index order.
        train: The training split.
        test: The test split, which is empty if the data set has none.
        intensity_window: The 16-bit values that were given the most contrast, if it has 16-bit images.

    Examples:
        >>> split = Split(np.zeros((3, 8, 8, 3), np.uint8), np.array([1, 0, 1]))
        >>> dataset = Dataset(["cat", "dog"], split, split).select_first_classes(1)
        >>> dataset.classes, len(dataset.train.images)
        (['cat'], 1)
    """

    classes: list[Label]
    train: Split
    test: Split
    intensity_window: tuple[int, int] | None = None

    def select_first_classes(self, class_count: int) -> "Dataset":
        """Return the data set restricted to its first `class_count` classes."""
        if class_count > len(self.classes):
            raise InputError(f"first_classes={class_count} exceeds the data's {len(self.classes)} classes.")
        train, test = (
            split.select(np.flatnonzero(split.labels < class_count)) for split in (self.train, self.test)
        )
        return Dataset(self.classes[:class_count], train, test, self.intensity_window)


@dataclass(frozen=True)
class Task:
    classes: Indices
    stream: Indices
    """Indices into the training split, in arrival order."""
    validation: Indices
    """Indices into the training split that are held out."""
    test: Indices
    """Indices into the test split."""


def make_tasks(
    dataset: Dataset, task_count: int, *, validation_fraction: float, shuffle_classes: bool, seed: int
) -> list[Task]:
    """Return a class-incremental stream of `task_count` tasks. A single task is an i.i.d. stream."""
    class_count = len(dataset.classes)
    if task_count > class_count:
        raise InputError(
            f"tasks={task_count} exceeds the {class_count} classes. Set tasks={class_count} or less."
        )
    generator = np.random.default_rng(seed)
    class_order = generator.permutation(class_count) if shuffle_classes else np.arange(class_count)
    tasks = []
    for classes in np.array_split(class_order, task_count):
        indices = generator.permutation(np.flatnonzero(np.isin(dataset.train.labels, classes)))
        in_stream = np.arange(len(indices)) < len(indices) - round(validation_fraction * len(indices))
        # Every class keeps at least one image in the stream.
        in_stream[np.unique(dataset.train.labels[indices], return_index=True)[1]] = True
        test_indices = np.flatnonzero(np.isin(dataset.test.labels, classes))
        tasks.append(Task(classes, indices[in_stream], indices[~in_stream], test_indices))
    return tasks


def make_ordered_tasks(
    dataset: Dataset, task_count: int, *, validation_fraction: float, seed: int
) -> list[Task]:
    """Split the training images, in their stored order, into `task_count` segments of equal length.

    A class, with its validation and test images, belongs to the segment in which it first appears.
    """
    labels = dataset.train.labels
    first_indices = np.unique(labels, return_index=True)[1]
    # The first image of a class is never held out, so each class arrives at its stored position.
    candidate_indices = np.random.default_rng(seed).permutation(
        np.delete(np.arange(len(labels)), first_indices)
    )
    validation_indices = np.sort(candidate_indices[: round(validation_fraction * len(labels))])
    stream = np.delete(np.arange(len(labels)), validation_indices)
    if task_count > len(stream):
        raise InputError(f"tasks={task_count} exceeds the {len(stream)} images of the stream.")
    segments = np.array_split(stream, task_count)
    task_by_class = np.searchsorted([segment[-1] for segment in segments], first_indices)
    validation_tasks, test_tasks = (
        task_by_class[labels[validation_indices]],
        task_by_class[dataset.test.labels],
    )
    return [
        Task(
            np.flatnonzero(task_by_class == task_index),
            segment,
            validation_indices[validation_tasks == task_index],
            np.flatnonzero(test_tasks == task_index),
        )
        for task_index, segment in enumerate(segments)
    ]


def blur_tasks(tasks: list[Task], scale: float, seed: int) -> list[Task]:
    """Mix images across task boundaries (Michel et al., 2024). Each task keeps its stream length.

    Each image is drawn from the remaining stream at a half-normal offset with the given `scale`.
    """
    generator = np.random.default_rng([seed, 1])
    remaining_indices = np.concatenate([task.stream for task in tasks])[::-1].tolist()
    blurred_indices = []
    while remaining_indices:
        offsets = np.abs(generator.normal(0, scale, _BLUR_MAX_ATTEMPTS))
        offset = next((int(offset) for offset in offsets if offset < len(remaining_indices)), 0)
        blurred_indices.append(remaining_indices.pop(-1 - offset))
    streams = np.split(
        np.array(blurred_indices), np.cumsum([len(task.stream) for task in tasks[:-1]], dtype=int)
    )
    return [replace(task, stream=stream) for task, stream in zip(tasks, streams, strict=True)]


def repeat_tasks(tasks: list[Task], epochs: int, seed: int) -> list[Task]:
    """Repeat each task's stream `epochs` times, reshuffled for every epoch after the first."""
    generator = np.random.default_rng([seed, 2])
    repeated_tasks = []
    for task in tasks:
        later_epochs = [generator.permutation(task.stream) for _ in range(epochs - 1)]
        repeated_tasks.append(replace(task, stream=np.concatenate([task.stream, *later_epochs])))
    return repeated_tasks
