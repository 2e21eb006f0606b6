"""Terminal output of runs and reports: the progress bar and the result tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from steadylearn.report import table

if TYPE_CHECKING:
    from steadylearn.experiment.run import Progress as RunProgress
    from steadylearn.report.results import Report

_MAX_ACCURACIES_SHOWN = 2
_MAX_TABLE_WIDTH = 1000


@contextmanager
def show_run_progress() -> Iterator[Callable[["RunProgress"], None]]:
    """Yield a callback that draws a progress bar on a terminal, and otherwise logs one line per task."""
    console = Console(stderr=True, markup=False, highlight=False)
    progress_bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("left  {task.fields[accuracy]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    task_id = progress_bar.add_task("", total=1, accuracy="")

    def update_progress(progress: "RunProgress") -> None:
        description = f"task {progress.task}/{progress.tasks}"
        accuracies = list(progress.accuracy.items())[:_MAX_ACCURACIES_SHOWN]
        accuracy_text = "  ".join(f"{name} {value:.1%}" for name, value in accuracies)
        if progress.test_then_train:
            accuracy_text = f"test-then-train: {accuracy_text}"
        if progress.resumed:
            console.print(f"Resumed {progress.resumed} at {progress.done:.0%}.", soft_wrap=True, emoji=False)
        progress_bar.update(task_id, description=description, completed=progress.done, accuracy=accuracy_text)
        progress_bar.start()  # Started late, because downloading and decoding show their own bars.
        if not console.is_terminal and progress.ends_task:
            console.print(f"{description}  {progress.done:.0%} done  {accuracy_text}")

    try:
        yield update_progress
    finally:
        if progress_bar.live.is_started:
            progress_bar.stop()


def print_summary(summary: dict[str, Any]) -> None:
    console = _create_plain_console()
    console.print(f"{table.format_run_title(summary)}, {summary['seconds']:.0f} s")
    for result_table in table.build_tables([table.MethodResults(summary["method"], [summary])], brief=True):
        _print_table(console, result_table)
    for note in table.build_run_notes(summary):
        console.print(note)


def print_report(report: "Report") -> None:
    console = _create_plain_console()
    console.print(report.title)
    for result_table in report.tables().values():
        _print_table(console, result_table)
    for note in report.notes:
        console.print(note)
    for path, reason in report.left_out.items():
        console.print(f"Left out {path}: {reason}", soft_wrap=True)


def _create_plain_console() -> Console:
    """Return a console that prints user-provided names literally."""
    return Console(markup=False, highlight=False, emoji=False)


def _print_table(console: Console, result_table: table.Table) -> None:
    if result_table.title:
        console.print(f"\n{result_table.title}", soft_wrap=True)
    columns = (
        Column(
            name,
            justify="left" if index < result_table.label_column_count else "right",
            max_width=40,
            overflow="fold",
        )
        for index, name in enumerate(result_table.header)
    )
    rich_table = Table(*columns)
    for row in result_table.format_rows():
        rich_table.add_row(*row)
    # A fixed width keeps a narrow terminal from truncating digits.
    options = console.options.update_width(_MAX_TABLE_WIDTH)
    rich_table.width = console.measure(rich_table, options=options).maximum
    console.print(rich_table, crop=False)
    console.print(result_table.note)
