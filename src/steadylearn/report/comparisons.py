"""Figures that compare methods or EMA decays. The keys of each mapping are the legend labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from steadylearn.report.figures import (
    STREAM_AXIS_LABEL,
    Traces,
    convert_to_histories,
    plot_task_accuracy,
    plot_task_transition,
)
from steadylearn.report.style import (
    add_legend,
    align_y_limits,
    apply_style,
    create_panels,
    format_axes,
    get_line_style,
    plot_error_band,
    plot_task_boundaries,
)
from steadylearn.report.table import Estimate

__all__ = [
    "accuracy_per_task",
    "decay_comparison",
    "feature_drift",
    "gap_to_iid",
    "stability_against_plasticity",
    "stability_gaps",
]

_PREDICTOR_TITLES = ("Live model", "Default predictor")
_BAR_HEIGHT = 0.38


@apply_style
def accuracy_per_task(methods: Mapping[str, Traces]) -> Figure:
    """Plot each task's accuracy at the end of the stream, with one line per method.

    Args:
        methods: By method, one trace or one per seed.

    Returns:
        A figure with one panel for the live model and one for the default predictor.

    Raises:
        InputError: If the traces of a method have different predictors.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder([["cat"], ["dog"]])
        >>> recorder.record(1, 1, ["cat", "dog"], {"live": ["dog", "dog"]})
        >>> accuracy_per_task({"er": recorder.trace()}).axes[0].lines[0].get_ydata().tolist()
        [0.0, 100.0]
    """
    figure, panels = create_panels(2, 2, 3)
    for style_index, (label, traces) in enumerate(methods.items()):
        histories = convert_to_histories(traces)
        for panel, predictor in zip(panels, select_live_and_default(histories[0].predictors), strict=True):
            plot_task_accuracy(panel, histories, predictor, label, style_index)
    for panel, title in zip(panels, _PREDICTOR_TITLES, strict=True):
        format_axes(panel, title, xlabel="Task")
    panels[0].set_ylabel(f"Final {histories[0].final_split} accuracy, %")
    align_y_limits(panels)
    return add_legend(figure)


@apply_style
def stability_gaps(methods: Mapping[str, Traces], task: int) -> Figure:
    """Plot validation accuracy on one task during the training of that task and the next.

    Args:
        methods: By method, one trace or one per seed.
        task: The zero-based index of the task.

    Returns:
        A figure with one panel per method.

    Raises:
        InputError: If `task` is negative or has no successor.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder([["cat"], ["dog"]])
        >>> recorder.record(1, 0, ["cat"], {"live": ["cat"]})
        >>> recorder.record(2, 1, ["cat", "dog"], {"live": ["dog", "dog"]})
        >>> stability_gaps({"er": recorder.trace()}, task=0).axes[0].lines[0].get_ydata().tolist()
        [100.0, 0.0]
    """
    figure, panels = create_panels(len(methods), 4 if len(methods) > 6 else 3, 1.9)
    for panel, (label, traces) in zip(panels, methods.items(), strict=True):
        histories = convert_to_histories(traces)
        plot_task_transition(panel, histories, histories[0].predictors[:2], task, task)
        for line, title in zip(panel.lines, _PREDICTOR_TITLES, strict=False):
            line.set_label(title)
        format_axes(panel, label)
    align_y_limits(panels)
    figure.supxlabel(STREAM_AXIS_LABEL, fontsize=9)
    figure.supylabel(f"Accuracy on task {task + 1}, %", fontsize=9)
    return add_legend(figure)


@apply_style
def decay_comparison(panels: Mapping[str, Mapping[str, Mapping[float, Estimate]]]) -> Figure:
    """Plot final scores against the EMA decay λ.

    Args:
        panels: The scores by metric, method and decay. Decay 0 is the live model.

    Returns:
        A figure with one panel per metric and one line per method.

    Examples:
        >>> figure = decay_comparison({"Acc": {"er": {0: Estimate(9.9), 0.99: Estimate(14.0)}}})
        >>> [label.get_text() for label in figure.axes[0].get_xticklabels()]
        ['live', '0.99']
    """
    figure, axes = create_panels(len(panels), 3, 2.8, share_labels=False)
    decays = sorted({decay for methods in panels.values() for scores in methods.values() for decay in scores})
    for panel, (metric, methods) in zip(axes, panels.items(), strict=True):
        for style_index, (label, scores) in enumerate(methods.items(), 1):
            points = [(Estimate(decays.index(decay)), scores[decay]) for decay in sorted(scores)]
            _plot_estimates(panel, points, label, style_index)
        format_axes(panel, metric, xlabel="λ", ylabel="%")
        panel.set_xticks(range(len(decays)), [str(decay or "live") for decay in decays])
    return add_legend(figure)


@apply_style
def gap_to_iid(gaps: Mapping[str, tuple[Estimate, Estimate]]) -> Figure:
    """Plot the Acc of an i.i.d. reference minus that of each method.

    Args:
        gaps: By method, the difference for the live model and for the default predictor.

    Returns:
        A figure with two horizontal bars per method.

    Examples:
        >>> figure = gap_to_iid({"er": (Estimate(13.5), Estimate(11.8))})
        >>> [float(bar.get_width()) for bar in figure.axes[0].patches]
        [13.5, 11.8]
    """
    figure, (panel,) = create_panels(1, 1, 0.5 + 0.5 * len(gaps), share_labels=False)
    for predictor_index, title in enumerate(_PREDICTOR_TITLES):
        estimates = [pair[predictor_index] for pair in gaps.values()]
        bars = panel.barh(
            np.arange(len(gaps)) + _BAR_HEIGHT * (predictor_index - 0.5),
            [estimate.mean for estimate in estimates],
            _BAR_HEIGHT,
            xerr=[np.nan if estimate.std is None else estimate.std for estimate in estimates],
            color=get_line_style(predictor_index)["color"],
            edgecolor="white",
            hatch="" if predictor_index else "///",
            label=title,
        )
        panel.bar_label(bars, [f"{estimate.mean:.1f}" for estimate in estimates], padding=3)
    format_axes(
        panel, "", integer_x=False, xlabel="Acc of the i.i.d. reference minus the method's, in points"
    )
    panel.set_yticks(range(len(gaps)), [label.replace(", ", ",\n", 1) for label in gaps])
    panel.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


@apply_style
def feature_drift(methods: Mapping[str, Sequence[pa.Table]], task_ends: Sequence[int] = ()) -> Figure:
    """Plot the feature drift of the live network over the stream.

    Args:
        methods: By method, the table in each seed's drift.parquet.
        task_ends: The steps at which to draw task boundaries.

    Returns:
        A figure with one line per method.

    Examples:
        >>> figure = feature_drift({"er": [pa.table({"step": [1, 2], "drift": [0.5, 0.3]})]})
        >>> figure.axes[0].lines[0].get_label()
        'er (mean 0.4)'
    """
    figure, (panel,) = create_panels(1, 1, 3)
    for style_index, (label, tables) in enumerate(methods.items()):
        seed_series = [(table["step"].to_numpy(), table["drift"].to_numpy()) for table in tables]
        mean = np.mean([distances.mean() for _, distances in seed_series])
        plot_error_band(panel, seed_series, f"{label} (mean {mean:.3g})", style_index, scale=1)
    plot_task_boundaries(panel, np.array(task_ends))
    title = "Feature drift of the live network"
    format_axes(panel, title, xlabel=STREAM_AXIS_LABEL, ylabel="Distance per batch", ylim=(0, None))
    return add_legend(figure)


@apply_style
def stability_against_plasticity(methods: Mapping[str, Sequence[tuple[Estimate, Estimate]]]) -> Figure:
    """Plot backward transfer (BWT) against learning accuracy (LA).

    Args:
        methods: By method, the (LA, BWT) pairs of the live model and of the default predictor.

    Returns:
        A figure with one panel for the live model and one for the default predictor.

    Examples:
        >>> figure = stability_against_plasticity({"er": [(Estimate(60.0), Estimate(-35.0))]})
        >>> figure.axes[0].lines[0].get_xydata().tolist()
        [[60.0, -35.0]]
    """
    figure, panels = create_panels(2, 2, 3)
    for style_index, (label, points) in enumerate(methods.items()):
        for panel, point in zip(panels, (points[0], points[-1]), strict=True):
            _plot_estimates(panel, [point], label, style_index, linestyle="", markersize=7)
    bounds = Bbox.union([panel.dataLim for panel in panels]).expanded(1.1, 1.1).padded(1)
    axis_limits: dict[str, Any] = {"xlim": bounds.intervalx, "ylim": bounds.intervaly}
    for panel, title in zip(panels, _PREDICTOR_TITLES, strict=True):
        format_axes(
            panel, title, integer_x=False, xlabel="Plasticity: learning accuracy (LA), %", **axis_limits
        )
    panels[0].set_ylabel("Stability: backward transfer (BWT), points")
    return add_legend(figure)


def select_live_and_default(predictors: list[str]) -> tuple[str, str]:
    """Return the first two predictors, or the live model twice if it is the only one."""
    return predictors[0], predictors[:2][-1]


def _plot_estimates(
    panel: Axes, points: Sequence[tuple[Estimate, Estimate]], label: str, style_index: int, **overrides: Any
) -> None:
    x_means, y_means = ([point[axis].mean for point in points] for axis in (0, 1))
    x_errors, y_errors = ([point[axis].std or 0 for point in points] for axis in (0, 1))
    style = get_line_style(style_index)
    panel.plot(x_means, y_means, label=label, **style | overrides)
    if any(x_errors + y_errors):
        panel.errorbar(x_means, y_means, y_errors, x_errors, fmt="none", color=style["color"], linewidth=0.8)
