"""The layout of a run's output directory, and reading its results."""

import json
import shlex
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from steadylearn.checkpoint import check_format
from steadylearn.errors import InputError
from steadylearn.evaluation.scores import compute_task_confusion
from steadylearn.evaluation.trace import IntArray, Trace

__all__ = ["RunFolder"]


class RunFolder:
    """The output directory of one run. Creating this object does not access the file system.

    Args:
        path: The directory.

    Attributes:
        path: The directory.
        config_file: The resolved settings, which `load_config` accepts.
        trace_file: The per-class counts of every evaluation.
        confusion_file: The confusion counts on the test set after each task.
        test_then_train_file: The counts per stream batch, with `test_then_train`.
        drift_file: The feature drift per step, with `drift_every`.
        checkpoints_directory: The probabilities of the checkpoint ensemble, with `ensemble_every`.
        tensorboard_directory: The event files of `live_curves`.
        learner_file: The final learner, for `Learner.load`.
        summary_file: The final metrics. It is written after the files that it summarizes.
        report_file: The HTML report.
        resume_file: The state of an unfinished run. It is written first and deleted last.
        lock_file: Locked by the process that is running in the directory.

    Examples:
        >>> directory = RunFolder("my-run")
        >>> directory.learner_file.name, directory.is_finished
        ('learner.safetensors', False)
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.toml"
        self.trace_file = self.path / "trace.parquet"
        self.confusion_file = self.path / "confusion.parquet"
        self.test_then_train_file = self.path / "test_then_train.parquet"
        self.drift_file = self.path / "drift.parquet"
        self.checkpoints_directory = self.path / "checkpoints"
        self.tensorboard_directory = self.path / "tensorboard"
        self.learner_file = self.path / "learner.safetensors"
        self.summary_file = self.path / "summary.json"
        self.report_file = self.path / "report.html"
        self.resume_file = self.path / "resume.safetensors"
        self.lock_file = self.path / ".lock"

    @property
    def is_finished(self) -> bool:
        """Whether the run has written all of its results."""
        return self.summary_file.exists() and not self.resume_file.exists()

    @property
    def resume_command(self) -> str:
        """The shell command that resumes the run with its stored settings."""
        return shlex.join(["steadylearn", "run", str(self.config_file), "--out", str(self.path)])

    def summary(self) -> dict[str, Any]:
        """Read `summary.json`.

        Returns:
            The run's main settings, its environment, and each predictor's metrics under "models".

        Raises:
            InputError: If the run is unfinished, or the file is missing, is corrupt or has a newer format.
        """
        has_started = self.resume_file.exists() or (self.lock_file.exists() and self.config_file.exists())
        if has_started and not self.summary_file.exists():
            raise InputError(
                f"The run in {self.path} is unfinished. If it has stopped, resume it with its original "
                f"command or with: {self.resume_command}"
            )
        try:
            summary: dict[str, Any] = json.loads(self.summary_file.read_bytes())
            format_version = summary["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is not the directory of a finished run ({error}).") from error
        check_format(self.path, format_version)
        return summary

    def trace(self) -> Trace:
        """Read `trace.parquet`.

        Returns:
            The counts of every evaluation.

        Raises:
            InputError: If the file is missing, is corrupt or has a newer format.
        """
        return Trace.read(self.trace_file)

    def confusion(self) -> pa.Table:
        """Read `confusion.parquet`.

        Returns:
            The nonzero test `count` per `task`, `predictor`, `class` and `predicted` class.

        Raises:
            InputError: If the file is missing or corrupt.
        """
        return _read_table(self.confusion_file)

    def task_confusion(self, predictor: str, after: int | None = None) -> IntArray:
        """Count the test images by true task and by the task of the predicted class.

        Args:
            predictor: The predictor's name.
            after: The index of the task at whose end the test set was evaluated. None selects the last.

        Returns:
            A matrix with a row for each true task up to `after`, and a column for each task.

        Raises:
            InputError: If `predictor` is unknown, `after` is out of range, or a file is missing or corrupt.
        """
        return compute_task_confusion(self.confusion(), self.trace(), predictor, after)

    def test_then_train(self) -> pa.Table:
        """Read `test_then_train.parquet`.

        Returns:
            `correct` and `total` per `step` and `predictor`, with each batch's `task`.

        Raises:
            InputError: If the file is corrupt, or is missing because `test_then_train` was off.
        """
        return _read_table(self.test_then_train_file)


def _read_table(path: Path) -> pa.Table:
    try:
        return pq.read_table(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is missing or corrupt ({error}).") from error
