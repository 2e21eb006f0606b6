"""The papers' published results, and the test of whether a run follows the protocol of one.

published.csv holds the authors' values in percent, as printed. `CITATIONS` credits them.
"""

import csv
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from steadylearn.data.catalog import BENCHMARKS, Benchmark
from steadylearn.experiment.config import load_config, resolve_run_config
from steadylearn.methods import parse_method_name
from steadylearn.report.runs import FlatSettings, RunResults, normalize_settings
from steadylearn.report.table import CHECKPOINT_ENSEMBLE, Estimate

__all__ = ["PublishedValue", "published_values"]

CITATIONS = {
    "soutif2023": 'Soutif-Cormerais, Carta and van de Weijer, "Improving Online Continual Learning '
    'Performance and Stability with Temporal Ensembles", CoLLAs 2023',
    "michel2024": 'Michel, Wang, Xiao and Yamasaki, "Rethinking Momentum Knowledge Distillation in Online '
    'Continual Learning", ICML 2024',
    "wang2024": 'Wang, Michel, Xiao and Yamasaki, "Improving Plasticity in Online Continual Learning via '
    'Collaborative Learning", CVPR 2024',
}


@dataclass(frozen=True)
class _Variant:
    """The equivalent in this package of a row in a paper's table."""

    method_suffix: str
    predictor: str
    settings: dict[str, Any] = field(default_factory=dict)


_IMAGENET100_BY_PRESET = {"michel2024": "imagenet100-first", "wang2024": "imagenet100-cmc"}
_VARIANTS_BY_ADD_ON = {
    "none": _Variant("", "live"),
    "ema": _Variant("", "ema:0.99"),
    "naive-ensemble": _Variant("", CHECKPOINT_ENSEMBLE, {"ensemble_every": 10}),
    "mtd": _Variant("+mtd", "live"),
    "mtd+ema": _Variant("+mtd", "ema:0.99"),
    "mkd": _Variant("+mkd", "mkd"),
    "sdp": _Variant("+sdp", "live"),
    "ccl-dc": _Variant("+ccl-dc", "ccl-dc"),
    "low-quality-teacher": _Variant("+snapshot", "live"),
    "high-quality-teacher": _Variant("+snapshot", "live", {"teacher_epochs": 4}),
}
_VARIANTS_BY_TABLE = {
    "secondhand-table5-student": _Variant("+mkd", "live"),
    "secondhand-table5-student-single-view": _Variant("+mkd", "live", {"options.mkd.views": 1}),
    "secondhand-table5-teacher": _Variant("+mkd", "ema:0.99"),
    "secondhand-table6-ncm": _Variant("+mkd", "ncm"),
}
_CONTINUAL_METRICS = ("aaa", "wc_acc", "rag")
# The data is checked by name and size, any precision is accepted, and the others only add measurements.
_IGNORED_SETTINGS = {"data", "precision", "averages", "test_then_train", "drift_every", "nearest_mean"}


@dataclass(frozen=True)
class PublishedValue:
    """One cell of a paper's table.

    Attributes:
        preset: The preset of the paper.
        table: The identifier of the table or slide.
        data: The name of the data set.
        tasks: The number of tasks.
        memory: The memory size, in images.
        method: The method, with its add-on.
        predictor: The predictor that the value measures.
        metric: The name of the metric, as in summary.json.
        value: The mean and standard deviation, in percent.
        settings: The settings that differ from the preset, by dotted key.
    """

    preset: str
    table: str
    data: str
    tasks: int
    memory: int
    method: str
    predictor: str
    metric: str
    value: Estimate
    settings: dict[str, Any]


@cache
def published_values() -> tuple[PublishedValue, ...]:
    """List the published results of the three papers.

    Returns:
        One entry per table cell.

    Examples:
        >>> cell = published_values()[0]
        >>> cell.preset, cell.table, cell.method, cell.metric, str(cell.value)
        ('soutif2023', '1', 'er', 'acc', '26.2')
    """
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        return tuple(map(_parse_row, csv.DictReader(file)))


def find_published_values(run: RunResults) -> dict[tuple[str, str], Estimate]:
    """Return the published values whose protocol `run` follows, keyed by predictor and metric."""
    query = {name: run.settings[name] for name in ("preset", "method", "tasks", "memory")}
    query["data"] = run.benchmark_name
    candidate_cells = [
        cell for cell in published_values() if all(getattr(cell, name) == query[name] for name in query)
    ]
    if not candidate_cells or not _uses_complete_benchmark(run, BENCHMARKS[query["data"]]):
        return {}
    preset_config = resolve_run_config(load_config(**query))
    preset_settings = normalize_settings(preset_config.model_dump(mode="json"), run.benchmark_name)
    # A later entry replaces an earlier one, so first-hand values are sorted last.
    candidate_cells.sort(key=lambda cell: not cell.value.is_secondary_source)
    return {
        (cell.predictor, cell.metric): cell.value
        for cell in candidate_cells
        if _matches_protocol(run.settings, preset_settings | cell.settings, cell)
    }


def _uses_complete_benchmark(run: RunResults, benchmark: Benchmark) -> bool:
    """Return False for a subset that only has the name of `benchmark`."""
    if run.class_count != benchmark.class_count:
        return False
    if benchmark.split_sizes is None:
        return True
    return (
        run.summary.get("train_images", benchmark.split_sizes[0]),
        run.test_image_count,
    ) == benchmark.split_sizes


def _matches_protocol(
    actual_settings: FlatSettings, expected_settings: FlatSettings, cell: PublishedValue
) -> bool:
    """Compare the settings that can affect the value of `cell`."""
    ignored_names = set(_IGNORED_SETTINGS)
    if cell.metric not in _CONTINUAL_METRICS:
        ignored_names.add("eval_every")
    if cell.predictor != CHECKPOINT_ENSEMBLE:
        ignored_names.add("ensemble_every")
    has_add_on = len(parse_method_name(cell.method)) > 1  # An add-on's teacher can be a weight average.
    if cell.predictor in ("live", CHECKPOINT_ENSEMBLE) and not has_add_on:
        ignored_names |= {"ema_warmup", "new_rows"}
    elif actual_settings["ema_warmup"] and cell.predictor.startswith(("live", "ema:")):
        ignored_names.add("new_rows")  # An EMA with a warm-up does not use new_rows.
    compared_names = (actual_settings.keys() | expected_settings.keys()) - ignored_names
    return all(actual_settings.get(name) == expected_settings.get(name) for name in compared_names)


def _parse_row(row: dict[str, str]) -> PublishedValue:
    # Any other entry of the "addon" column names a weight average.
    average_variant = _Variant("", row["addon"].replace("ema-", "ema:"))
    variant = _VARIANTS_BY_TABLE.get(row["table"]) or _VARIANTS_BY_ADD_ON.get(row["addon"], average_variant)
    is_iid = row["method"].startswith("iid")
    return PublishedValue(
        preset=row["source"],
        table=row["table"],
        data=_IMAGENET100_BY_PRESET[row["source"]] if row["dataset"] == "imagenet100" else row["dataset"],
        # An i.i.d. row has the task count of the benchmark that it is a reference for.
        tasks=1 if is_iid else int(row["tasks"]),
        memory=int(row["memory"]),
        method=row["method"] + variant.method_suffix,
        # The paper's warm-up, with decay 0.9, is longer than a single task.
        predictor="ema:0.9" if is_iid and variant.predictor == "ema:0.99" else variant.predictor,
        metric=row["metric"],
        value=Estimate(
            mean=float(row["mean"]),
            std=float(row["std"]) if row["std"] else None,
            is_secondary_source=row["table"].startswith("secondhand"),
        ),
        settings=variant.settings,
    )
