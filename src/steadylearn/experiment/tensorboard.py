"""A `track` callback that writes accuracies to TensorBoard."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from steadylearn.errors import InputError
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.run import Progress, ProgressCallback

__all__ = ["live_curves"]


@contextmanager
def live_curves(enabled: bool = True) -> Iterator[ProgressCallback | None]:
    """Write each run's accuracies into the `tensorboard` subdirectory of its output directory.

    Args:
        enabled: If False, yield None and do not import TensorBoard.

    Yields:
        The `track` argument for `run`, `run_seeds`, `run_together` or `run_sweep`.

    Raises:
        InputError: If `enabled` is True and TensorBoard is not installed.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from steadylearn.experiment.config import load_config
        >>> from steadylearn.experiment.run import run
        >>> config = load_config(method="er", model="linear", first_classes=2, tasks=1, batch_size=512)
        >>> with TemporaryDirectory() as directory, live_curves() as track:
        ...     run(config, directory, track=track).tensorboard_directory.is_dir()
        True
    """
    if not enabled:
        yield None
        return
    with closing(_TensorBoardTracker()) as tracker:
        yield tracker.write_progress


class _TensorBoardTracker:
    """Keeps one `SummaryWriter` per unfinished run."""

    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError(
                "Live curves require TensorBoard. Install it with: pip install tensorboard"
            ) from None
        self._writer_class = SummaryWriter
        self._writers: dict[Path, SummaryWriter] = {}
        self._last_steps: dict[Path, int] = {}

    def write_progress(self, progress: Progress) -> None:
        path = progress.folder
        if path in self._writers and progress.step <= self._last_steps[path]:
            # The run restarted from its checkpoint.
            self._writers.pop(path).close()
        if path not in self._writers:
            # purge_step makes TensorBoard discard the points of an earlier attempt from this step on.
            log_directory = str(RunFolder(path).tensorboard_directory)
            self._writers[path] = self._writer_class(log_directory, purge_step=progress.step)
        writer, self._last_steps[path] = self._writers[path], progress.step
        running_split = "test-then-train" if progress.test_then_train else "validation"
        for split, accuracies in ((running_split, progress.accuracy), ("test", progress.test_accuracy)):
            for predictor, accuracy in accuracies.items():
                writer.add_scalar(f"{split}/{predictor}", accuracy, progress.step)
        writer.flush()  # Otherwise SIGKILL would lose buffered points from before the checkpoint.
        if progress.ends_task and progress.task == progress.tasks:
            self._writers.pop(path).close()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
