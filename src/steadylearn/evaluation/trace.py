"""The per-class counts that evaluation records, and their Parquet format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from steadylearn.checkpoint import FORMAT, check_format
from steadylearn.data.labels import Label
from steadylearn.errors import InputError
from steadylearn.filesystem import write_atomically

__all__ = ["Counts", "Trace"]

SPLITS = ("validation", "test")
_METADATA_KEY = b"steadylearn"

type IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class Counts:
    """The evaluations on one split, in chronological order.

    Attributes:
        steps: The number of stream batches trained before each evaluation.
        tasks: The index of the current task at each evaluation.
        correct: Correct predictions, with shape (evaluations, predictors, classes).
        total: Evaluated images, with shape (evaluations, classes). 0 for the classes of later tasks.
    """

    steps: IntArray
    tasks: IntArray
    correct: IntArray
    total: IntArray


@dataclass(frozen=True)
class Trace:
    """The counts of all evaluations of a run. Every continual-evaluation metric is a function of them.

    Attributes:
        predictors: The predictor names, in the order of the predictor axis of `Counts.correct`.
        classes: The labels, in the order of the class axis of the counts.
        class_tasks: The task index of each class.
        splits: The counts of "validation" and of "test".
        blurry: Whether tasks overlap in the stream, so that task boundaries are only nominal.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder(tasks=[["cat", "dog"]])
        >>> recorder.record(1, 0, ["cat", "dog"], {"live": ["cat", "cat"]})
        >>> recorder.trace().splits["validation"].correct.tolist()
        [[[1, 0]]]
    """

    predictors: list[str]
    classes: list[Label]
    class_tasks: IntArray
    splits: dict[str, Counts]
    blurry: bool = False

    @property
    def task_count(self) -> int:
        """The number of tasks, including those without classes, which `stream_order="file"` can produce."""
        last_evaluated_tasks = (counts.tasks.max(initial=0) for counts in self.splits.values())
        return 1 + int(max(self.class_tasks.max(), *last_evaluated_tasks))

    def write(self, path: str | Path) -> None:
        """Write the trace atomically as Parquet, with one row per evaluation, predictor and class.

        Args:
            path: The output file. An existing file is replaced.

        Raises:
            OSError: If `path` cannot be written.
        """
        table = pa.concat_tables(self._create_split_table(split) for split in self.splits)
        header = {
            "format": FORMAT,
            "predictors": self.predictors,
            "classes": self.classes,
            "class_tasks": self.class_tasks.tolist(),
            "blurry": self.blurry,
        }
        write_table(table.replace_schema_metadata({_METADATA_KEY: json.dumps(header)}), Path(path))

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a trace from Parquet. The rows may be in any order.

        Args:
            path: A run's `trace.parquet`, or a file from `Trace.write`.

        Returns:
            The trace.

        Raises:
            InputError: If the file is missing, is corrupt, or has a newer format.
        """
        try:
            # Trace files are small, so threading overhead would exceed the speedup.
            table = pq.ParquetFile(path).read(use_threads=False)
            header = json.loads((table.schema.metadata or {})[_METADATA_KEY])
        except (pa.ArrowException, OSError, KeyError) as error:
            raise InputError(f"{path} is not a trace file, or is corrupt ({error}).") from error
        check_format(Path(path), header["format"])
        predictors, classes = header["predictors"], header["classes"]
        splits = _parse_counts(table, predictors, len(classes))
        return cls(predictors, classes, np.array(header["class_tasks"]), splits, header.get("blurry", False))

    def _create_split_table(self, split: str) -> pa.Table:
        counts = self.splits[split]
        is_started = self.class_tasks <= counts.tasks[:, None, None]
        evaluation_indices, predictor_indices, class_indices = np.nonzero(
            np.broadcast_to(is_started, counts.correct.shape)
        )
        return pa.table(
            {
                "split": encode_names(np.full(len(class_indices), SPLITS.index(split)), list(SPLITS)),
                "step": counts.steps[evaluation_indices],
                "task": counts.tasks[evaluation_indices],
                "predictor": encode_names(predictor_indices, self.predictors),
                "class": class_indices,
                "class_task": self.class_tasks[class_indices],
                "correct": counts.correct[evaluation_indices, predictor_indices, class_indices],
                "total": counts.total[evaluation_indices, class_indices],
            }
        )


def encode_names(indices: IntArray, names: list[str]) -> "pa.Array[Any]":
    """Return `names[indices]` as a dictionary-encoded column."""
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), pa.array(names))


def write_table(table: pa.Table, path: Path) -> None:
    """Write `table` atomically as compressed Parquet."""
    with write_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, compression="zstd")


def _parse_counts(table: pa.Table, predictors: list[str], class_count: int) -> dict[str, Counts]:
    split_indices = _decode_names(table, "split", list(SPLITS))
    predictor_indices = _decode_names(table, "predictor", predictors)
    # step and task are non-decreasing and one of them increases per evaluation, so their sum is a unique key.
    evaluation_keys = table["step"].to_numpy() + table["task"].to_numpy()
    splits = {}
    for split_index, split in enumerate(SPLITS):
        row_indices = np.flatnonzero(split_indices == split_index)
        # Other tools may have reordered the rows. A stable sort of sorted rows takes linear time.
        row_indices = row_indices[np.argsort(evaluation_keys[row_indices], kind="stable")]
        steps, tasks, class_indices, correct_counts, total_counts = (
            table[column].to_numpy()[row_indices] for column in ("step", "task", "class", "correct", "total")
        )
        is_first_row = np.diff(evaluation_keys[row_indices], prepend=-1) != 0
        first_rows, evaluation_indices = np.flatnonzero(is_first_row), is_first_row.cumsum() - 1
        counts = Counts(
            steps[first_rows],
            tasks[first_rows],
            np.zeros((len(first_rows), len(predictors), class_count), np.int64),
            np.zeros((len(first_rows), class_count), np.int64),
        )
        counts.correct[evaluation_indices, predictor_indices[row_indices], class_indices] = correct_counts
        counts.total[evaluation_indices, class_indices] = total_counts
        splits[split] = counts
    return splits


def _decode_names(table: pa.Table, column: str, names: list[str]) -> IntArray:
    """Return each row's index into `names`, with one lookup per distinct value of `column`."""
    encoded_column = table[column].combine_chunks().dictionary_encode()
    name_indices = np.array(
        [names.index(str(name)) for name in encoded_column.dictionary.to_pylist()], np.int64
    )
    return name_indices[np.asarray(encoded_column.indices, np.int64)]
