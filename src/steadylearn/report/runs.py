"""Finding the runs under a directory, and reading their results and settings in a comparable form."""

import json
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from steadylearn.checkpoint import SETTINGS_ADDED_AFTER_0_3
from steadylearn.data.catalog import BENCHMARKS, Benchmark, find_dataset_name
from steadylearn.errors import InputError
from steadylearn.evaluation.ensemble import DEFAULT_DRAW_COUNT, DEFAULT_MEMBER_COUNT
from steadylearn.evaluation.scores import compute_task_confusion, final_scores
from steadylearn.evaluation.trace import IntArray
from steadylearn.experiment.config import REPEAT_SETTINGS, RunConfig, read_toml, upgrade_run_settings
from steadylearn.experiment.folder import RunFolder
from steadylearn.recipe import get_max_image_side
from steadylearn.report.figures import AccuracyHistory
from steadylearn.report.table import (
    MethodResults,
    Summary,
    build_run_notes,
    build_tables,
    format_run_title,
    has_test_then_train,
)
from steadylearn.settings import flatten_settings

type FlatSettings = dict[str, Any]
"""Settings by dotted key, without unset ones and without `REPEAT_SETTINGS`."""

# Arrow and NumPy release the GIL, but each thread holds a whole trace in memory.
_READER_THREAD_COUNT = 2


@dataclass(frozen=True)
class RunResults:
    """The results of one finished run. The trace is not retained: hundreds would not fit in memory."""

    directory: RunFolder
    seed: int
    benchmark_name: str | None
    settings: FlatSettings
    summary: Summary
    history: AccuracyHistory
    class_count: int
    test_image_count: int
    task_confusions: dict[str, IntArray]
    test_then_train: pa.Table | None
    drift: pa.Table | None


def read_runs(root_directory: Path) -> tuple[list[RunResults], dict[Path, str]]:
    """Return the readable finished runs under `root_directory`, and each other run's exclusion reason."""
    root_run = RunFolder(root_directory)
    is_single_run = root_run.summary_file.exists() and root_run.config_file.exists()
    directories = [] if is_single_run else list(_find_run_directories(root_directory))
    if not directories:
        return [_read_run(root_run)], {}
    with ThreadPoolExecutor(_READER_THREAD_COUNT) as executor:
        results = list(executor.map(_try_read_run, directories))
    runs = [result for result in results if isinstance(result, RunResults)]
    exclusion_reasons = {
        directory.path: " ".join(result.replace(f"{root_directory}{os.sep}", "").split())
        for directory, result in zip(directories, results, strict=True)
        if isinstance(result, str)
    }
    if not runs:
        path, reason = next(iter(exclusion_reasons.items()))
        raise InputError(
            f"{root_directory} contains no readable finished run. "
            f"{path.relative_to(root_directory)}: {reason}"
        )
    return runs, exclusion_reasons


def normalize_settings(stored_settings: dict[str, Any], benchmark_name: str | None) -> FlatSettings:
    """Convert the contents of a config.toml to a form that is comparable across releases and methods."""
    settings = upgrade_run_settings(stored_settings)
    if benchmark_name in BENCHMARKS and not settings.get("method_file"):
        with suppress(InputError):  # The settings of a later release are compared as they are.
            settings["image_size"] = _normalize_image_size(
                RunConfig.parse(settings), BENCHMARKS[benchmark_name]
            )
    return {
        name: value
        for name, value in flatten_settings(settings).items()
        # Omitting later settings at their format-1 values keeps the names of exported files stable.
        if name not in REPEAT_SETTINGS and value not in (None, SETTINGS_ADDED_AFTER_0_3.get(name))
    }


def serialize_settings(settings: FlatSettings, exclude: Collection[str] = ()) -> str:
    """Return canonical JSON, for use as a dictionary key."""
    included_settings = {name: value for name, value in settings.items() if name not in exclude}
    return json.dumps(included_settings, sort_keys=True, default=str)


def _normalize_image_size(config: RunConfig, benchmark: Benchmark) -> list[int] | None:
    """Return the input size, or None if it is the size that ER has by default.

    OCM and OnPro downscale large images unless `image_size` is set. Their runs share a protocol with those
    of other methods only if the actual input sizes are equal.
    """
    method_side, default_side = (
        min(benchmark.shape[0], get_max_image_side(config.model_copy(update=overrides)))
        for overrides in ({"method": config.learner_method}, {"method": "er", "options": {}})
    )
    if method_side == default_side:
        return None if config.image_size is None else list(config.image_size)
    image_size = config.image_size or (method_side, method_side)
    return None if image_size == (default_side, default_side) else list(image_size)


def _get_benchmark_name(summary: Summary) -> str | None:
    name = summary["data"]
    benchmark_name: str | None = summary.get("benchmark")
    return benchmark_name or (name if name in BENCHMARKS else find_dataset_name(name))


def _find_run_directories(root_directory: Path) -> Iterator[RunFolder]:
    visited_paths = set()
    for path, subdirectories, _ in os.walk(root_directory, followlinks=True):
        if (real_path := os.path.realpath(path)) in visited_paths:  # Symlinks can form cycles.
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        directory = RunFolder(path)
        marker_files = (directory.config_file, directory.summary_file, directory.trace_file)
        if directory.path != root_directory and any(file.exists() for file in marker_files):
            yield directory


def _try_read_run(directory: RunFolder) -> RunResults | str:
    """Return the run's results, or the reason why they cannot be read."""
    try:
        return _read_run(directory) if directory.is_finished else "The run is unfinished."
    except InputError as error:
        return str(error)


def _read_run(directory: RunFolder) -> RunResults:
    try:
        return _parse_run_files(directory)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"The run in {directory.path} is corrupt ({cause}).") from error


def _parse_run_files(directory: RunFolder) -> RunResults:
    summary, trace = directory.summary(), directory.trace()
    stored_settings = read_toml(directory.config_file)
    # Summaries of earlier releases lack the task-level metrics and the ensemble's parameters.
    for predictor in trace.predictors:
        if "aa" not in summary["models"][predictor]:
            summary["models"][predictor] = final_scores(trace, predictor) | summary["models"][predictor]
    if summary.get("ensemble"):
        ensemble_defaults = {"members": DEFAULT_MEMBER_COUNT, "draws": DEFAULT_DRAW_COUNT}
        summary["ensemble"] = ensemble_defaults | summary["ensemble"]
    # A malformed summary raises here, which excludes this run only rather than failing the whole report.
    build_tables([MethodResults(format_run_title(summary), [summary])])
    build_run_notes(summary)
    test_image_count = int(trace.splits["test"].total[-1].sum())
    task_confusions = {}
    if test_image_count and trace.task_count > 1:
        confusion_counts = directory.confusion()
        task_confusions = {
            name: compute_task_confusion(confusion_counts, trace, name) for name in trace.predictors
        }
    benchmark_name = _get_benchmark_name(summary)
    return RunResults(
        directory=directory,
        seed=int(stored_settings["seed"]),
        benchmark_name=benchmark_name,
        settings=normalize_settings(stored_settings, benchmark_name),
        summary=summary,
        history=AccuracyHistory.from_trace(trace),
        class_count=len(trace.classes),
        test_image_count=test_image_count,
        task_confusions=task_confusions,
        test_then_train=directory.test_then_train() if has_test_then_train(summary) else None,
        drift=None if summary.get("feature_drift") is None else pq.read_table(directory.drift_file),
    )
