"""The common style of all figures, plotting primitives, and encoding as PDF, PNG or SVG."""

from collections.abc import Callable, Sequence
from functools import wraps
from io import BytesIO
from math import ceil
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from steadylearn.evaluation.trace import IntArray

__all__ = ["encode"]

type Series = tuple[IntArray, NDArray[np.floating]]
"""The steps and the values of one seed's curve."""

_FIGURE_WIDTH_INCHES = 9
# The colorblind-safe palette of Okabe and Ito. The live model has the first color.
_COLORS = ("#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "os^Dv<>PX*h"
_DASH_PATTERNS = ("-", "--", ":")
_TICK_STEPS = (1, 2, 5, 10)
# User-supplied names are never parsed as math, even between dollar signs.
_DRAW_PARAMETERS: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
# Publishers reject Type 3 fonts, which are Matplotlib's default.
_SAVE_PARAMETERS: dict[Any, Any] = {"pdf.fonttype": 42, "svg.hashsalt": "steadylearn"}
_REPRODUCIBLE_METADATA: dict[str, dict[str, Any]] = {
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None},
}


def encode(figure: Figure, file_format: str, dpi: int = 200) -> bytes:
    """Render a figure. Unlike `Figure.savefig`, this embeds TrueType fonts and omits the date.

    Args:
        figure: A Matplotlib figure.
        file_format: "pdf", "png" or "svg".
        dpi: The resolution of raster output, in dots per inch.

    Returns:
        The contents of the file.

    Raises:
        ValueError: If Matplotlib does not support `file_format`.

    Examples:
        >>> encode(Figure(), "pdf")[:4]
        b'%PDF'
    """
    buffer = BytesIO()
    with rc_context(_SAVE_PARAMETERS):
        if layout_engine := figure.get_layout_engine():  # The layout is computed once for all formats.
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(buffer, format=file_format, dpi=dpi, metadata=_REPRODUCIBLE_METADATA.get(file_format))
    return buffer.getvalue()


def apply_style[**Parameters](plot: Callable[Parameters, Figure]) -> Callable[Parameters, Figure]:
    """Decorate `plot` so that it runs with the report's Matplotlib parameters."""

    @wraps(plot)
    def plot_with_style(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Figure:
        with rc_context(_DRAW_PARAMETERS):
            return plot(*args, **kwargs)

    return plot_with_style


def create_panels(
    panel_count: int, column_count: int, row_height_inches: float, *, share_labels: bool = True
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of panels. With `share_labels`, only outer panels have tick labels."""
    column_count = min(column_count, panel_count)
    row_count = ceil(panel_count / column_count)
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, 0.7 + row_count * row_height_inches), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    panels = [figure.add_subplot(grid[index]) for index in range(panel_count)]
    if share_labels:  # Matplotlib's sharex and sharey take time quadratic in panel_count.
        for index, panel in enumerate(panels):
            panel.tick_params(
                labelleft=index % column_count == 0, labelbottom=index + column_count >= panel_count
            )
    return figure, panels


def get_line_style(style_index: int) -> dict[str, Any]:
    """Return `plot` keywords such that no two lines differ in color alone."""
    return {
        "color": _COLORS[style_index % len(_COLORS)],
        "marker": _MARKERS[style_index % len(_MARKERS)],
        "linestyle": _DASH_PATTERNS[style_index // len(_COLORS) % len(_DASH_PATTERNS)],
        "markersize": 4,
    }


def plot_error_band(
    panel: Axes, seed_series: Sequence[Series], label: str, style_index: int, scale: float = 100
) -> None:
    """Plot the mean over seeds as a line, with a band of one standard deviation on either side."""
    steps, mean, std = _compute_mean_and_std(seed_series)
    indices = select_extrema_indices(mean, round(700 * panel.get_position().width))
    steps, mean, std = steps[indices], scale * mean[indices], scale * std[indices]
    style = get_line_style(style_index)
    marker_interval = 1 if len(steps) <= 30 else len(steps) // 6
    # Each line has a different offset, so that markers do not overlap.
    marker_offset = marker_interval * (2 * style_index + 1) // 7 % marker_interval
    line_width = 1.4 if style_index else 0.9
    panel.plot(
        steps, mean, label=label, linewidth=line_width, markevery=(marker_offset, marker_interval), **style
    )
    if len(seed_series) > 1:
        panel.fill_between(steps, mean - std, mean + std, color=style["color"], alpha=0.22, linewidth=0)


def select_extrema_indices(values: NDArray[np.floating], bin_count: int) -> IntArray:
    """Downsample a curve to its endpoints and each bin's minimum and maximum, which preserves spikes."""
    if len(values) <= 2 * bin_count:
        return np.arange(len(values))
    bin_size = ceil(len(values) / bin_count)
    bins = np.pad(values, (0, -len(values) % bin_size), "edge").reshape(-1, bin_size)
    bin_starts = np.arange(len(bins)) * bin_size
    minimum_indices = bin_starts + np.nan_to_num(bins, nan=np.inf).argmin(1)
    maximum_indices = bin_starts + np.nan_to_num(bins, nan=-np.inf).argmax(1)
    return np.unique(np.concatenate([[0, len(values) - 1], minimum_indices, maximum_indices]))


def plot_task_boundaries(panel: Axes, steps: IntArray) -> None:
    panel.vlines(steps, 0, 1, transform=panel.get_xaxis_transform(), color="0.88", linewidth=0.7, zorder=0)


def format_axes(panel: Axes, title: str, *, integer_x: bool = True, **properties: Any) -> None:
    """Set the title, spines and ticks of `panel`. `properties` are passed to `Axes.set`."""
    width = panel.get_position().width
    # With an explicit y, Matplotlib does not measure the whole panel at every draw.
    panel.set_title(fill(title, round(125 * width)), loc="left", fontsize=10, y=1)
    panel.set(**properties)
    panel.spines[["top", "right"]].set_visible(False)
    panel.yaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
    if integer_x:
        panel.xaxis.set_major_locator(MaxNLocator(4 if width < 0.3 else 8, integer=True, steps=_TICK_STEPS))


def align_y_limits(panels: Sequence[Axes]) -> None:
    """Give all `panels` the same percentage range, starting at 0."""
    upper_limit = min(101, max(panel.get_ylim()[1] for panel in panels))
    for panel in panels:
        panel.set_ylim(0, max(upper_limit, 1))


def add_legend(figure: Figure) -> Figure:
    """Add one legend for the lines of all panels, and return `figure`."""
    # Matplotlib's automatic legend drops every label that starts with an underscore.
    lines = {str(line.get_label()): line for panel in figure.axes for line in panel.lines}
    lines = {label: line for label, line in lines.items() if not label.startswith(("_child", "_nolegend"))}
    labels = [fill(label, 120) for label in lines]
    column_count = max(1, min(6, 130 // (max(map(len, labels), default=0) + 9)))
    figure.legend(list(lines.values()), labels, loc="outside upper right", ncols=column_count, frameon=False)
    figure.set_figheight(figure.get_figheight() + 0.19 * ((len(labels) - 1) // column_count))
    return figure


def _compute_mean_and_std(
    seed_series: Sequence[Series],
) -> tuple[IntArray, NDArray[np.float64], NDArray[np.float64]]:
    """Interpolate at the first seed's steps, which vary by seed if classes are unbalanced and shuffled."""
    steps = seed_series[0][0]
    values = np.array(
        [
            seed_values if np.array_equal(seed_steps, steps) else np.interp(steps, seed_steps, seed_values)
            for seed_steps, seed_values in seed_series
        ],
        np.float64,
    )
    return steps, values.mean(0), values.std(0, ddof=1) if len(seed_series) > 1 else np.zeros(len(steps))
