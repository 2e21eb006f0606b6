"""Checkpoint ensembles. Each checkpoint is evaluated once, and only its test probabilities are stored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import torch

from steadylearn.data.dataset import Dataset
from steadylearn.engine import LIVE
from steadylearn.errors import InputError
from steadylearn.evaluation.trace import IntArray
from steadylearn.filesystem import write_atomically, write_text_atomically
from steadylearn.learner import Learner
from steadylearn.tensors import State

__all__ = ["Checkpoints", "Coverage"]

DEFAULT_MEMBER_COUNT = 20
DEFAULT_DRAW_COUNT = 10
BYTES_PER_PROBABILITY = torch.float16.itemsize
_PREDICTION_CHUNK_SIZE = 2048
_INDEX_FILENAME = "index.json"


class CheckpointWriter:
    """Writes the live network's probabilities for the whole test set, one file per checkpoint."""

    def __init__(self, directory: Path, learner: Learner, dataset: Dataset) -> None:
        self._directory = directory
        self._learner = learner
        self._dataset = dataset
        self._checkpoint_tasks: list[int] = []

    def write_checkpoint(self, task: int) -> None:
        images = self._dataset.test.images
        chunks = (
            images[start : start + _PREDICTION_CHUNK_SIZE]
            for start in range(0, len(images), _PREDICTION_CHUNK_SIZE)
        )
        probabilities = torch.cat(
            [self._learner.logits(chunk, using=LIVE).softmax(1).half() for chunk in chunks]
        )
        # Shape (classes, images), so that a checkpoint with fewer classes adds to a contiguous slice. It is
        # serialized in memory because np.save reports a full disk without an errno.
        buffer = BytesIO()
        np.save(buffer, probabilities.T.contiguous().numpy(force=True))
        path = _get_checkpoint_path(self._directory, len(self._checkpoint_tasks))
        with write_atomically(path, private=True) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        self._checkpoint_tasks.append(task)

    def write_index(self) -> None:
        """Write the classes, the task of each checkpoint, and the target row of each test image."""
        class_rows = {label: row for row, label in enumerate(self._learner.classes)}
        # A class that the learner never received gets -1, which no prediction matches.
        targets = [class_rows.get(self._dataset.classes[index], -1) for index in self._dataset.test.labels]
        metadata = {"classes": list(class_rows), "tasks": self._checkpoint_tasks, "answers": targets}
        write_text_atomically(self._directory / _INDEX_FILENAME, json.dumps(metadata))

    def state_dict(self) -> State:
        return {"tasks": torch.tensor(self._checkpoint_tasks, dtype=torch.int64)}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self._checkpoint_tasks = state["tasks"].tolist()
        for index in range(len(self._checkpoint_tasks)):
            if not (path := _get_checkpoint_path(self._directory, index)).exists():
                raise InputError(f"{path} is missing")


@dataclass(frozen=True)
class Coverage:
    """The test accuracy of random ensembles whose members come from the most recent tasks.

    Attributes:
        tasks: The number of most recent tasks from which members are drawn.
        acc: The mean accuracy of the ensembles.
        std: The standard deviation of their accuracy.
        gain: `acc` divided by the lowest `acc` of any coverage, minus 1. None if that lowest value is 0.
    """

    tasks: int
    acc: float
    std: float
    gain: float | None


class Checkpoints:
    """The stored checkpoint probabilities of a run with `ensemble_every`. `len` gives their count.

    Args:
        directory: The `checkpoints` subdirectory of a finished run.

    Attributes:
        tasks: The index of the current task at each checkpoint.

    Raises:
        InputError: If `directory` has no readable `index.json`.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     np.save(f"{directory}/0.npy", [[0.9, 0.6], [0.1, 0.4]])
        ...     index = {"classes": ["cat", "dog"], "tasks": [0], "answers": [0, 1]}
        ...     _ = Path(directory, "index.json").write_text(json.dumps(index))
        ...     Checkpoints(directory).accuracy([0])
        0.5
    """

    def __init__(self, directory: str | Path) -> None:
        self._directory = Path(directory)
        try:
            metadata = json.loads((self._directory / _INDEX_FILENAME).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(
                f"{directory} contains no checkpoints ({error}). Run with ensemble_every > 0."
            ) from error
        self.tasks: IntArray = np.array(metadata["tasks"])
        self._class_count = len(metadata["classes"])
        self._targets = torch.tensor(metadata["answers"])

    def __len__(self) -> int:
        return len(self.tasks)

    def accuracy(self, members: Sequence[int] | IntArray) -> float:
        """Compute the test accuracy of one ensemble.

        A class's score is its mean probability over the members that have an output for it.

        Args:
            members: The checkpoint indices.

        Returns:
            The fraction of test images classified correctly.

        Raises:
            InputError: If `members` is empty or has an index out of range.
        """
        if len(members) == 0 or not all(0 <= member < len(self) for member in members):
            raise InputError(
                f"members must be one or more checkpoint indices from 0 to {len(self) - 1}, got {members}."
            )
        probability_sums = torch.zeros(self._class_count, len(self._targets))
        member_counts = torch.zeros(self._class_count, 1)
        for member in members:
            probabilities = torch.from_numpy(np.load(_get_checkpoint_path(self._directory, member)))
            probability_sums[: len(probabilities)] += probabilities
            member_counts[: len(probabilities)] += 1
        predictions = (probability_sums / member_counts.clamp(min=1)).max(0).indices
        return float((predictions == self._targets).double().mean())

    def by_tasks_covered(
        self, *, members: int = DEFAULT_MEMBER_COUNT, draws: int = DEFAULT_DRAW_COUNT, seed: int = 0
    ) -> list[Coverage]:
        """Evaluate random ensembles from the most recent c tasks, for each c from 1 to the task count.

        Every ensemble includes the last checkpoint.

        Args:
            members: The maximum number of checkpoints per ensemble.
            draws: The number of ensembles per value of c.
            seed: The seed for sampling members.

        Returns:
            One `Coverage` per value of c, in increasing order.

        Raises:
            InputError: If `members` or `draws` is less than 1.
        """
        if members < 1 or draws < 1:
            raise InputError(f"members and draws must be at least 1, got members={members}, draws={draws}.")
        generator, last_index = np.random.default_rng(seed), len(self) - 1
        last_task = self.tasks[last_index]
        accuracy_statistics = {}
        for task_count in range(1, last_task + 2):
            candidate_indices = np.flatnonzero(self.tasks[:last_index] > last_task - task_count)
            accuracies = [
                self.accuracy(np.append(generator.permutation(candidate_indices)[: members - 1], last_index))
                for _ in range(draws)
            ]
            accuracy_statistics[task_count] = float(np.mean(accuracies)), float(np.std(accuracies))
        min_mean_accuracy = min(mean for mean, _ in accuracy_statistics.values())
        return [
            Coverage(task_count, mean, std, gain=mean / min_mean_accuracy - 1 if min_mean_accuracy else None)
            for task_count, (mean, std) in accuracy_statistics.items()
        ]


def _get_checkpoint_path(directory: Path, index: int) -> Path:
    return directory / f"{index}.npy"
