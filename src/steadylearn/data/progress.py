"""The progress bar for downloading, decoding and learning."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TimeRemainingColumn


class ProgressBar:
    """One bar. `total`, `update`, `reset` and `close` are also the interface that pooch expects."""

    def __init__(self, progress: Progress, description: str, total: int | None) -> None:
        self.total = total
        self._progress = progress
        self._task_id = progress.add_task(description, total=total)

    def update(self, count: int = 1) -> None:
        self._progress.update(self._task_id, total=self.total or None, advance=count)

    def reset(self, description: str | None = None) -> None:
        self._progress.reset(self._task_id, description=description)

    def close(self) -> None:
        self._progress.refresh()


@contextmanager
def show_progress(
    description: str, total: int | None = None, count_column: type[ProgressColumn] = MofNCompleteColumn
) -> Iterator[ProgressBar]:
    """Show a transient bar on standard error, if that is a terminal."""
    progress = Progress(
        "{task.description}",
        BarColumn(bar_width=None),
        count_column(),
        TimeRemainingColumn(compact=True),
        console=Console(stderr=True, quiet=not sys.stderr.isatty()),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    bar = ProgressBar(progress, description, total)
    with progress:
        yield bar
