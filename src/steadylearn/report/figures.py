"""Figures of one method, for one trace or as the mean and standard deviation over several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.evaluation.arrivals import running_accuracy
from steadylearn.evaluation.scores import curves
from steadylearn.evaluation.trace import IntArray, Trace
from steadylearn.metrics import divide_or_nan
from steadylearn.report.style import (
    Series,
    add_legend,
    align_y_limits,
    apply_style,
    create_panels,
    format_axes,
    get_line_style,
    plot_error_band,
    plot_task_boundaries,
)

__all__ = [
    "accuracy_on_arrival",
    "accuracy_over_time",
    "accuracy_per_task",
    "gain_by_tasks_covered",
    "stability_gap",
    "task_confusions",
    "weighting_curves",
]

STREAM_AXIS_LABEL = "Stream batches (gray lines: ends of tasks)"
# The full title of each panel, and the title for narrow panels.
_PANEL_TITLES = {
    "first": ("Accuracy on the first task", "First task"),
    "acc": ("Average accuracy on the tasks so far", "Tasks so far (Acc)"),
    "aaa": ("Average anytime accuracy (AAA)", "AAA"),
    "wc_acc": ("Worst-case accuracy (WC-ACC)", "WC-ACC"),
}


@dataclass(frozen=True)
class AccuracyHistory:
    """The curves of a trace that the figures use, at a fraction of the trace's size."""

    steps: IntArray
    tasks: IntArray
    curves: dict[str, dict[str, NDArray[np.float32]]]
    """By predictor: "acc", "aaa", "wc_acc", and accuracy on the "first", "current" and "previous" task."""
    final_task_accuracy: dict[str, NDArray[np.float64]]
    """By predictor: the final accuracy on each task, on the test set if there is one."""
    has_validation_set: bool
    has_test_set: bool
    is_blurry: bool

    @classmethod
    def from_trace(cls, trace: Trace) -> Self:
        validation_counts, has_test_set = trace.splits["validation"], bool(trace.splits["test"].total.any())
        evaluation_indices = np.arange(len(validation_counts.steps))
        curves_by_predictor, final_task_accuracy = {}, {}
        for predictor in trace.predictors:
            scores = curves(trace, predictor)
            series = {
                "first": scores.task_accuracy[:, 0],
                "current": scores.task_accuracy[evaluation_indices, validation_counts.tasks],
                "previous": scores.task_accuracy[evaluation_indices, validation_counts.tasks - 1],
                "acc": scores.acc,
                "aaa": scores.aaa,
                "wc_acc": scores.wc_acc,
            }
            curves_by_predictor[predictor] = {
                name: values.astype(np.float32) for name, values in series.items()
            }
            final_scores = curves(trace, predictor, "test") if has_test_set else scores
            final_task_accuracy[predictor] = final_scores.task_accuracy[-1:].flatten()
        return cls(
            validation_counts.steps,
            validation_counts.tasks,
            curves_by_predictor,
            final_task_accuracy,
            has_validation_set=bool(validation_counts.total.any()),
            has_test_set=has_test_set,
            is_blurry=trace.blurry,
        )

    @property
    def predictors(self) -> list[str]:
        return list(self.curves)

    @property
    def final_split(self) -> str:
        """The split that `final_task_accuracy` was measured on."""
        return "test" if self.has_test_set else "validation"

    @property
    def task_end_steps(self) -> IntArray:
        return self.steps[np.flatnonzero(np.diff(self.tasks))]

    def get_transition_series(self, predictor: str, task: int, evaluated_task: int) -> Series:
        """Return the accuracy on `evaluated_task` during the training of `task` and `task + 1`."""
        mask, series = np.isin(self.tasks, (task, task + 1)), self.curves[predictor]
        accuracy = np.where(self.tasks > evaluated_task, series["previous"], np.nan)
        return self.steps[mask], np.where(self.tasks == evaluated_task, series["current"], accuracy)[mask]


type Traces = Trace | Sequence[Trace | AccuracyHistory]
"""One trace, or one per seed."""


@apply_style
def accuracy_over_time(
    trace: Traces, panels: Sequence[str] = tuple(_PANEL_TITLES), columns: int = 1
) -> Figure:
    """Plot validation accuracy over the stream, with one line per predictor.

    Args:
        trace: One trace, or one per seed.
        panels: The curves to plot, from "first" (accuracy on the first task), "acc", "aaa" and "wc_acc".
        columns: The number of panels per row.

    Returns:
        A figure with one panel per entry of `panels`.

    Raises:
        InputError: If a panel name is unknown, or the trace has no validation evaluations.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder([["cat", "dog"]])
        >>> recorder.record(1, 0, ["cat", "dog"], {"live": ["cat", "cat"]})
        >>> accuracy_over_time(recorder.trace(), ["acc"]).axes[0].lines[0].get_ydata().tolist()
        [50.0]
    """
    histories = convert_to_histories(trace)
    if not histories[0].has_validation_set:
        raise InputError(f"trace has no validation images, which panels={list(panels)} requires.")
    for name in panels:
        if name not in _PANEL_TITLES:
            raise make_unknown_name_error("panel", name, _PANEL_TITLES)
    is_narrow = columns > 2
    figure, axes = create_panels(len(panels), columns, 1.8 if is_narrow else 2.3)
    for panel_index, (panel, name) in enumerate(zip(axes, panels, strict=True)):
        for style_index, predictor in enumerate(histories[0].predictors):
            seed_series = [(history.steps, history.curves[predictor][name]) for history in histories]
            plot_error_band(panel, seed_series, predictor, style_index)
        plot_task_boundaries(panel, histories[0].task_end_steps)
        full_title, short_title = _PANEL_TITLES[name]
        format_axes(
            panel,
            short_title if is_narrow else full_title,
            ylabel="" if panel_index % columns else "%",
            xlim=(0, max(1, histories[0].steps[-1])),
        )
    align_y_limits(axes)
    figure.supxlabel(STREAM_AXIS_LABEL, fontsize=9)
    return add_legend(figure)


@apply_style
def accuracy_per_task(trace: Traces) -> Figure:
    """Plot each task's accuracy at the end of the stream, with one line per predictor.

    Args:
        trace: One trace, or one per seed.

    Returns:
        A figure of test accuracy, or of validation accuracy if the trace has no test evaluations.

    Raises:
        InputError: If the traces have different predictors.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder([["cat"], ["dog"]])
        >>> recorder.record(1, 1, ["cat", "dog"], {"live": ["dog", "dog"]})
        >>> accuracy_per_task(recorder.trace()).axes[0].lines[0].get_ydata().tolist()
        [0.0, 100.0]
    """
    histories = convert_to_histories(trace)
    figure, (panel,) = create_panels(1, 1, 2.6)
    for style_index, predictor in enumerate(histories[0].predictors):
        plot_task_accuracy(panel, histories, predictor, predictor, style_index)
    title = f"Final {histories[0].final_split} accuracy on each task"
    format_axes(panel, title, xlabel="Task", ylabel="%", ylim=(0, None))
    return add_legend(figure)


@apply_style
def accuracy_on_arrival(counts: pa.Table | Sequence[pa.Table], trace: Traces) -> Figure:
    """Plot test-then-train accuracy, cumulatively and over a window of 5% of the stream.

    Args:
        counts: The table from `RunFolder.test_then_train`, or one per seed.
        trace: The trace of the same run, which gives the predictors and the task boundaries.

    Returns:
        A figure with two panels.

    Raises:
        InputError: If the traces have different predictors.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder([["cat"]])
        >>> recorder.record(1, 0, ["cat"], {"live": ["cat"]})
        >>> counts = pa.table({"step": [1], "predictor": ["live"], "correct": [3], "total": [4]})
        >>> accuracy_on_arrival(counts, recorder.trace()).axes[0].lines[0].get_ydata().tolist()
        [75.0]
    """
    tables = [counts] if isinstance(counts, pa.Table) else counts
    history = convert_to_histories(trace)[0]
    figure, panels = create_panels(2, 1, 2.3)
    window_size = max(5, len(tables[0]) // len(history.predictors) // 20)
    windows_by_description = {"so far": None, f"on the latest {window_size} batches": window_size}
    for panel, (description, window) in zip(panels, windows_by_description.items(), strict=True):
        for style_index, predictor in enumerate(history.predictors):
            seed_series = [running_accuracy(table, predictor, window) for table in tables]
            plot_error_band(panel, seed_series, predictor, style_index)
        plot_task_boundaries(panel, history.task_end_steps)
        format_axes(
            panel, f"Test-then-train accuracy {description}", ylabel="%", ylim=(0, 101), xlim=(0, None)
        )
    panels[-1].set_xlabel(STREAM_AXIS_LABEL)
    return add_legend(figure)


@apply_style
def stability_gap(trace: Traces, task: int) -> Figure:
    """Plot validation accuracy on two consecutive tasks during the training of both.

    Args:
        trace: One trace, or one per seed.
        task: The zero-based index of the first of the two tasks.

    Returns:
        A figure with one panel per task.

    Raises:
        InputError: If `task` is negative or has no successor.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder([["cat"], ["dog"]])
        >>> recorder.record(1, 0, ["cat"], {"live": ["cat"]})
        >>> recorder.record(2, 1, ["cat", "dog"], {"live": ["dog", "dog"]})
        >>> stability_gap(recorder.trace(), task=0).axes[0].lines[0].get_ydata().tolist()
        [100.0, 0.0]
    """
    histories = convert_to_histories(trace)
    figure, panels = create_panels(2, 2, 2.6)
    for evaluated_task, panel in enumerate(panels, task):
        plot_task_transition(panel, histories, histories[0].predictors, task, evaluated_task)
        title = f"Accuracy on task {evaluated_task + 1}"
        format_axes(panel, title, xlabel="Stream batches", xlim=panels[0].get_xlim())
    panels[0].set_ylabel("%")
    align_y_limits(panels)
    return add_legend(figure)


@apply_style
def task_confusions(matrices: Mapping[str, IntArray]) -> Figure:
    """Plot task confusion matrices, with each row normalized to 100%.

    Args:
        matrices: By panel title, the test image counts by true task (rows) and predicted task (columns).

    Returns:
        A figure with one panel per matrix, and a color bar.

    Examples:
        >>> task_confusions({"live": np.array([[1, 3], [0, 4]])}).axes[0].get_title(loc="left")
        'live'
    """
    column_count = min(len(matrices), 4)
    title_line_count = 1 + max(map(len, matrices)) * column_count // 90
    row_height = 7.4 / max(2, column_count) + 0.17 * title_line_count
    figure, panels = create_panels(len(matrices), column_count, row_height)
    for panel, (title, counts) in zip(panels, matrices.items(), strict=True):
        percentages = 100 * divide_or_nan(counts, counts.sum(1, keepdims=True))
        cell_edges = [np.arange(size + 1) + 0.5 for size in reversed(percentages.shape)]
        image = panel.pcolorfast(*cell_edges, percentages, cmap="Blues", vmin=0, vmax=100)
        image.set_interpolation("none")  # type: ignore[union-attr]
        format_axes(panel, title, ylim=(len(counts) + 0.5, 0.5), box_aspect=1)
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    figure.supxlabel("Task of the predicted class", fontsize=9)
    figure.supylabel("True task", fontsize=9)
    figure.colorbar(image, ax=panels, label="% of the task's images", shrink=min(0.9, 5 / len(matrices)))
    return figure


@apply_style
def weighting_curves(fractions: Mapping[str, ArrayLike], unit: str = "Step") -> Figure:
    """Plot the contribution of each step or task to weight averages.

    Args:
        fractions: By average, the contributions from `averaging.step_shares` or `averaging.task_shares`.
        unit: The label of the horizontal axis.

    Returns:
        A figure with one line per average.

    Examples:
        >>> weighting_curves({"linear": [0.25, 0.75]}).axes[0].lines[0].get_ydata().tolist()
        [25.0, 75.0]
    """
    figure, (panel,) = create_panels(1, 1, 2.6)
    for style_index, (name, contributions) in enumerate(fractions.items(), 1):
        values = np.asarray(contributions, np.float64)
        plot_error_band(panel, [(np.arange(1, len(values) + 1), values)], name, style_index)
    format_axes(panel, "Contribution to the final average", xlabel=unit, ylabel="%", ylim=(0, None))
    return add_legend(figure)


@apply_style
def gain_by_tasks_covered(
    coverages: Sequence[Mapping[str, Any]], *other_seed_coverages: Sequence[Mapping[str, Any]]
) -> Figure:
    """Plot the accuracy and gain of checkpoint ensembles against the number of tasks that they cover.

    Args:
        coverages: `summary["ensemble"]["by_tasks_covered"]` of one run.
        *other_seed_coverages: The same list for each further seed.

    Returns:
        A figure with two panels. Error bars span the draws of a single run; bands span the seeds.

    Examples:
        >>> coverages = [{"tasks": 1, "acc": 0.25, "std": 0.01, "gain": 0.0}]
        >>> gain_by_tasks_covered(coverages).axes[0].lines[0].get_ydata().tolist()
        [25.0]
    """
    figure, (accuracy_panel, gain_panel) = create_panels(2, 2, 2.6, share_labels=False)
    task_counts = np.array([coverage["tasks"] for coverage in coverages])
    accuracy, std, gain = (
        np.array(
            [
                [coverage[key] for coverage in seed_coverages]
                for seed_coverages in (coverages, *other_seed_coverages)
            ],
            float,
        )
        for key in ("acc", "std", "gain")
    )
    plot_error_band(accuracy_panel, [(task_counts, values) for values in accuracy], "Acc", 1)
    plot_error_band(gain_panel, [(task_counts, values) for values in gain], "Gain", 1)
    if not other_seed_coverages:
        color = get_line_style(1)["color"]
        accuracy_panel.errorbar(task_counts, 100 * accuracy[0], 100 * std[0], fmt="none", color=color)
    format_axes(accuracy_panel, "Test accuracy", xlabel="Latest tasks covered", ylabel="%")
    format_axes(gain_panel, "Gain over the weakest ensemble", xlabel="Latest tasks covered", ylabel="%")
    return figure


def convert_to_histories(traces: Traces) -> list[AccuracyHistory]:
    histories = [
        AccuracyHistory.from_trace(trace) if isinstance(trace, Trace) else trace
        for trace in ([traces] if isinstance(traces, Trace) else traces)
    ]
    if len({frozenset(history.predictors) for history in histories}) != 1:
        predictors = [history.predictors for history in histories]
        raise InputError(f"Expected one or more traces with the same predictors, got {predictors}.")
    return histories


def plot_task_accuracy(
    panel: Axes, histories: Sequence[AccuracyHistory], predictor: str, label: str, style_index: int
) -> None:
    accuracies = [history.final_task_accuracy[predictor] for history in histories]
    seed_series = [(np.arange(1, len(values) + 1), values) for values in accuracies]
    plot_error_band(panel, seed_series, label, style_index)


def plot_task_transition(
    panel: Axes, histories: Sequence[AccuracyHistory], predictors: list[str], task: int, evaluated_task: int
) -> None:
    end_steps = histories[0].task_end_steps
    if not 0 <= task < len(end_steps):
        raise InputError(f"task={task} must have a successor, but the trace has tasks 0 to {len(end_steps)}.")
    for style_index, predictor in enumerate(predictors):
        seed_series = [
            history.get_transition_series(predictor, task, evaluated_task) for history in histories
        ]
        plot_error_band(panel, seed_series, predictor, style_index)
    plot_task_boundaries(panel, end_steps[task : task + 1])
