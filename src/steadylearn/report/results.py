"""The `Report` of one or many runs, and the selection of the figures that their data supports."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from math import hypot
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from steadylearn.experiment.folder import RunFolder
from steadylearn.report import comparisons, figures
from steadylearn.report.comparisons import select_live_and_default
from steadylearn.report.grouping import (
    MethodGroup,
    ProtocolGroup,
    format_method_labels,
    get_family_key,
    group_runs,
)
from steadylearn.report.published import CITATIONS
from steadylearn.report.runs import read_runs, serialize_settings
from steadylearn.report.table import (
    Estimate,
    Table,
    build_comparison_table,
    build_run_notes,
    build_tables,
    estimate_mean,
    format_run_title,
)

__all__ = ["Report"]

# An i.i.d. reference may differ in these: a single task overrides them, or they do not affect test scores.
_STREAM_SETTINGS = {"tasks", "eval_every", "stream_order", "blur", "class_order"}
_IID_METHODS = ("iid", "iid-aug", "er", "rar")
# These add measurements to a run without affecting its training.
_MEASUREMENT_SETTINGS = {"averages", "nearest_mean", "ensemble_every", "drift_every", "test_then_train"}


@dataclass(frozen=True)
class CaptionedFigure:
    name: str
    """A valid file name stem."""
    heading: str
    caption: str
    figure: Figure


class Report:
    """The tables and figures of one run, or of all runs under a directory.

    The name of each table and figure starts with the number of its protocol, as in "01-results".

    Args:
        directory: A finished run, or a directory with runs at any depth.

    Attributes:
        title: The heading of the report.
        left_out: The reason why each unfinished, corrupt or duplicate run is excluded, by relative path.

    Raises:
        InputError: If `directory` contains no readable finished run.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from steadylearn.experiment.config import load_config
        >>> from steadylearn.experiment.run import run
        >>> config = load_config(method="er", model="linear", first_classes=2, tasks=1, eval_every=0)
        >>> with TemporaryDirectory() as directory:
        ...     report = Report(run(config, directory))
        >>> report.tables()["01-results"].header[:4]
        ['Method', 'Predictor', 'Seeds', 'Acc']
    """

    def __init__(self, directory: str | Path | RunFolder) -> None:
        self.path = directory.path if isinstance(directory, RunFolder) else Path(directory)
        runs, read_errors = read_runs(self.path)
        self.protocols, originals_by_duplicate = group_runs(runs)
        exclusion_reasons = read_errors | {
            path: f"The run has the config and seed of {original_path.relative_to(self.path)}."
            for path, original_path in originals_by_duplicate.items()
        }
        self.left_out = {
            path.relative_to(self.path): exclusion_reasons[path] for path in sorted(exclusion_reasons)
        }
        self.corrupt_runs = {
            path.relative_to(self.path) for path in read_errors if RunFolder(path).is_finished
        }
        self.single_run = runs[0] if runs[0].directory.path == self.path else None
        if self.single_run:
            self.title = format_run_title(self.single_run.summary)
        else:
            run_count = len(runs) - len(originals_by_duplicate)
            self.title = f"{self.path.resolve().name}: {run_count} run{'s' if run_count > 1 else ''}"

    @property
    def notes(self) -> list[str]:
        """The citations of the published values, and warnings about the runs."""
        presets = dict.fromkeys(
            protocol.settings["preset"] for protocol in self.protocols if protocol.has_published_values
        )
        citations = [f"The published values under {name} are those of {CITATIONS[name]}." for name in presets]
        if self.single_run:
            return build_run_notes(self.single_run.summary) + citations
        return citations + [
            f"{run.directory.path.relative_to(self.path)} discarded {step_count} steps that were not finite."
            for protocol in self.protocols
            for method in protocol.methods
            for run in method.runs
            if (step_count := run.summary["discarded_steps"])
        ]

    def tables(self) -> dict[str, Table]:
        """Build all tables.

        Returns:
            The tables by name. The names end in "by-memory", "results" or "by-task".
        """
        tables = dict(self._build_memory_tables())
        for protocol_number, protocol in enumerate(self.protocols, 1):
            title = "" if self.single_run else f"{protocol_number}. {protocol.title}"
            names = (f"{protocol_number:02}-results", f"{protocol_number:02}-by-task")
            tables |= zip(names, build_tables(protocol.results, title), strict=False)
        return tables

    def figures(self) -> dict[str, Figure]:
        """Plot all figures that the runs have the data for.

        Returns:
            The Matplotlib figures by name, such as "01-per-task".
        """
        return {
            captioned_figure.name: captioned_figure.figure for _, captioned_figure in self.generate_figures()
        }

    def generate_figures(self) -> Iterator[tuple[str, CaptionedFigure]]:
        """Yield each figure with the title of its protocol, without holding all figures in memory."""
        for protocol_number, protocol in enumerate(self.protocols, 1):
            for captioned_figure in _plot_protocol(protocol, self.protocols):
                name = f"{protocol_number:02}-{captioned_figure.name}"
                yield f"{protocol_number}. {protocol.title}", replace(captioned_figure, name=name)

    def get_export_name(self, name: str) -> str:
        """Replace the protocol number in `name`, which changes as runs are added, with a stable prefix."""
        protocol_number, _, suffix = name.partition("-")
        settings = self.protocols[int(protocol_number) - 1].settings
        digest = sha256(serialize_settings(settings).encode()).hexdigest()[:6]
        return f"tasks{int(settings['tasks'])}-memory{int(settings['memory'])}-{digest}-{suffix}"

    def _build_memory_tables(self) -> Iterator[tuple[str, Table]]:
        families: dict[str, list[ProtocolGroup]] = defaultdict(list)
        for protocol in self.protocols:
            if protocol.settings["memory"]:  # A run with memory=0 is a baseline and has no column.
                families[get_family_key(protocol.settings)].append(protocol)
        for family in families.values():
            if len(family) > 1:
                columns = {
                    f"Memory {protocol.settings['memory']}": protocol.results
                    for protocol in sorted(family, key=lambda protocol: protocol.settings["memory"])
                }
                title = family[0].title.replace(f", memory {family[0].settings['memory']},", ",")
                protocol_number = self.protocols.index(family[0]) + 1
                yield f"{protocol_number:02}-by-memory", build_comparison_table(columns, title)


def _plot_protocol(
    protocol: ProtocolGroup, all_protocols: Sequence[ProtocolGroup]
) -> Iterator[CaptionedFigure]:
    methods = protocol.methods
    if len(methods) == 1:
        yield from _plot_method(methods[0], column_count=1)
    else:
        for method_number, method in enumerate(methods, 1):
            slug = re.sub(r"[^a-z0-9+]+", "-", method.settings["method"].lower())[:40]
            for captioned_figure in _plot_method(
                method, column_count=2 if len(method.results.predictors) > 3 else 4
            ):
                heading = f"{captioned_figure.heading}: {method.label}"
                name = f"{captioned_figure.name}-{method_number}-{slug}"
                yield replace(captioned_figure, name=name, heading=heading)
    if protocol.settings["tasks"] > 1:
        yield from _plot_task_results(methods)
        yield from _plot_trade_off(methods)
        yield from _plot_iid_gaps(protocol, all_protocols)
        yield from _plot_weightings(methods)
    yield from _plot_decays(methods)
    yield from _plot_feature_drift(methods)


def _plot_method(method: MethodGroup, column_count: int) -> Iterator[CaptionedFigure]:
    histories, summaries = method.histories, method.results.summaries
    if histories[0].has_validation_set and len(histories[0].steps) > 1:
        caption = "First-task, average, anytime and worst-case validation accuracy over the stream."
        figure = figures.accuracy_over_time(histories, columns=column_count)
        yield CaptionedFigure("over-time", "Over time", caption, figure)
    if counts := [run.test_then_train for run in method.runs if run.test_then_train is not None]:
        caption = "Test-then-train accuracy of each predictor over the stream."
        yield CaptionedFigure(
            "on-arrival", "On arrival", caption, figures.accuracy_on_arrival(counts, histories)
        )
    if ensemble := summaries[0].get("ensemble"):
        caption = (
            f"Each point is the mean of {ensemble['draws']} ensembles of up to {ensemble['members']} "
            "checkpoints from the latest tasks, including the last checkpoint."
        )
        figure = figures.gain_by_tasks_covered(
            *(summary["ensemble"]["by_tasks_covered"] for summary in summaries)
        )
        yield CaptionedFigure("tasks-covered", "Checkpoint ensembles", caption, figure)


def _plot_task_results(methods: Sequence[MethodGroup]) -> Iterator[CaptionedFigure]:
    histories = {method.label: method.histories for method in methods}
    is_single_method = len(methods) == 1
    history, task_count = methods[0].runs[0].history, methods[0].runs[0].summary["tasks"]
    if history.has_validation_set and task_count < len(history.steps) and not history.is_blurry:
        task_index = min(1, task_count - 2)
        if is_single_method:
            figure = figures.stability_gap(methods[0].histories, task_index)
        else:
            figure = comparisons.stability_gaps(histories, task_index)
        caption = (
            f"Validation accuracy around the transition from task {task_index + 1} to task {task_index + 2}."
        )
        yield CaptionedFigure("stability-gap", "Stability gap", caption, figure)
    if history.has_validation_set or history.has_test_set:
        if is_single_method:
            figure = figures.accuracy_per_task(methods[0].histories)
        else:
            figure = comparisons.accuracy_per_task(histories)
        caption = "Each task's accuracy at the end of the stream."
        yield CaptionedFigure("per-task", "Accuracy per task", caption, figure)
    matrices = {}
    for method in methods:
        predictors = list(method.runs[0].task_confusions)
        for predictor in predictors if is_single_method else predictors[:2]:
            title = predictor if is_single_method else f"{method.label}: {predictor}"
            matrices[title] = np.sum([run.task_confusions[predictor] for run in method.runs], axis=0)
    if matrices:
        caption = "On the test set, at the end. A dark last column indicates a bias toward the latest task."
        yield CaptionedFigure("task-confusion", "Task confusion", caption, figures.task_confusions(matrices))


def _plot_trade_off(methods: Sequence[MethodGroup]) -> Iterator[CaptionedFigure]:
    points_by_label = {}
    for method in methods:
        scores = [
            (method.results.estimate_score(predictor, "la"), method.results.estimate_score(predictor, "bwt"))
            for predictor in select_live_and_default(method.results.predictors)
        ]
        if points := [(la, bwt) for la, bwt in scores if la and bwt]:
            points_by_label[method.label] = points
    if len(points_by_label) > 1:
        figure = comparisons.stability_against_plasticity(points_by_label)
        yield CaptionedFigure(
            "trade-off", "Stability against plasticity", "Higher is better on both axes.", figure
        )


def _plot_iid_gaps(
    protocol: ProtocolGroup, all_protocols: Sequence[ProtocolGroup]
) -> Iterator[CaptionedFigure]:
    protocol_key = serialize_settings(protocol.settings, _STREAM_SETTINGS)
    references = [
        method.results
        for other_protocol in all_protocols
        if other_protocol.settings["tasks"] == 1
        and serialize_settings(other_protocol.settings, _STREAM_SETTINGS) == protocol_key
        for method in other_protocol.methods
        if method.settings["method"] in _IID_METHODS
    ]
    for reference_number, reference in enumerate(references, 1):
        reference_predictors = select_live_and_default(reference.predictors)
        gaps = {}
        for results in protocol.results:
            predictor_pairs = zip(
                reference_predictors, select_live_and_default(results.predictors), strict=True
            )
            live_gap, default_gap = (
                _subtract_estimates(
                    reference.estimate_score(reference_predictor), results.estimate_score(predictor)
                )
                for reference_predictor, predictor in predictor_pairs
            )
            if live_gap and default_gap:
                gaps[results.label] = live_gap, default_gap
        if gaps:
            heading = f"Gap to i.i.d. training ({reference.label})"
            caption = f"Against the reference's {' and '.join(reference_predictors)}. Lower is better."
            yield CaptionedFigure(
                f"gap-to-iid-{reference_number}", heading, caption, comparisons.gap_to_iid(gaps)
            )


def _subtract_estimates(minuend: Estimate | None, subtrahend: Estimate | None) -> Estimate | None:
    if minuend is None or subtrahend is None:
        return None
    std = None if minuend.std is None or subtrahend.std is None else hypot(minuend.std, subtrahend.std)
    return Estimate(minuend.mean - subtrahend.mean, std)


def _plot_weightings(methods: Sequence[MethodGroup]) -> Iterator[CaptionedFigure]:
    """Plot each distinct curve once. Methods with equal step counts have equal curves."""
    fractions: dict[str, list[float]] = {}
    for method in methods:
        for average, values in (method.runs[0].summary.get("task_shares") or {}).items():
            if fractions.setdefault(average, values) != values and values not in fractions.values():
                fractions[f"{average} of {method.label}"] = values
    if fractions:
        caption = "The contribution of each task to each weight average."
        figure = figures.weighting_curves(fractions, "Task")
        yield CaptionedFigure("weighting", "Task weights in the averages", caption, figure)


def _plot_decays(methods: Sequence[MethodGroup]) -> Iterator[CaptionedFigure]:
    """Compare EMA decays, which can belong to one run or to separate runs with the same training."""
    runs_by_training = defaultdict(list)
    for method in methods:
        runs_by_training[serialize_settings(method.settings, _MEASUREMENT_SETTINGS)].extend(method.runs)
    labels = format_method_labels(list(map(json.loads, runs_by_training)))
    panels: dict[str, dict[str, dict[float, Estimate]]] = defaultdict(dict)
    for label, runs in zip(labels, runs_by_training.values(), strict=True):
        for metric, title in {"acc": "Acc", "aaa": "AAA", "wc_acc": "WC-ACC"}.items():
            seed_scores_by_decay: dict[float, dict[int, float | None]] = defaultdict(dict)
            for run in runs:
                for predictor, scores in run.summary["models"].items():
                    if predictor == "live" or predictor.startswith("ema:"):
                        decay = float(predictor.partition(":")[2] or 0)
                        seed_scores_by_decay[decay].setdefault(run.seed, scores[metric])
            estimates = {
                decay: estimate
                for decay, seed_scores in seed_scores_by_decay.items()
                if (estimate := estimate_mean(seed_scores.values()))
            }
            if len(estimates) > 2:
                panels[title][label] = estimates
    if panels:
        caption = "The final scores of each EMA, by its decay λ."
        yield CaptionedFigure("decays", "EMA decay", caption, comparisons.decay_comparison(panels))


def _plot_feature_drift(methods: Sequence[MethodGroup]) -> Iterator[CaptionedFigure]:
    tables_by_label = {
        method.label: tables
        for method in methods
        if (tables := [run.drift for run in method.runs if run.drift is not None])
    }
    if tables_by_label:
        figure = comparisons.feature_drift(
            tables_by_label, methods[0].runs[0].history.task_end_steps.tolist()
        )
        caption = "The distance by which one batch moves the features of earlier tasks' stored images."
        yield CaptionedFigure("feature-drift", "Feature drift", caption, figure)
