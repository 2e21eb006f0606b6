"""Writing the results of a completed experiment into its output directory."""

import json
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from steadylearn.averaging import task_shares
from steadylearn.checkpoint import FORMAT
from steadylearn.data.sources import get_source_label, identify_benchmark
from steadylearn.engine import describe_device
from steadylearn.evaluation.arrivals import running_accuracy
from steadylearn.evaluation.ensemble import DEFAULT_DRAW_COUNT, DEFAULT_MEMBER_COUNT, Checkpoints
from steadylearn.evaluation.footprint import footprint
from steadylearn.evaluation.scores import compute_recency_bias, final_scores
from steadylearn.evaluation.trace import write_table
from steadylearn.experiment.experiment import Experiment, RecordedCounts
from steadylearn.experiment.folder import RunFolder
from steadylearn.filesystem import write_text_atomically
from steadylearn.metrics import get_final_value

_SUMMARIZED_SETTINGS = {
    "preset",
    "method",
    "model",
    "tasks",
    "memory",
    "seed",
    "eval_every",
    "blur",
    "stream_order",
}


def write_results(
    experiment: Experiment,
    directory: RunFolder,
    *,
    elapsed_seconds: float,
    concurrent_run_count: int,
    checksums: dict[str, str],
) -> None:
    """Write the count tables, the learner and finally `summary.json`. The ensemble's index must exist."""
    config, learner, counts = experiment.config, experiment.learner, experiment.read_counts()
    counts.trace.write(directory.trace_file)
    write_table(counts.confusion, directory.confusion_file)
    if config.test_then_train:
        write_table(counts.arrivals, directory.test_then_train_file)
    if config.drift_every:
        write_table(experiment.drift_meter.to_table(), directory.drift_file)
    # A run that was stopped after its last event has already written this file once.
    learner.save(directory.learner_file, overwrite=True)

    summary = {
        "format": FORMAT,
        "seconds": elapsed_seconds,
        "data": get_source_label(config.data),
        "benchmark": identify_benchmark(config.data),
        "train_images": len(experiment.dataset.train.labels),
        **config.model_dump(include=_SUMMARIZED_SETTINGS),
        "batches": experiment.events[-1].step,
        "evaluations": len(counts.trace.splits["validation"].steps),
        "discarded_steps": learner.discarded_steps,
        "captured_batches": learner.captured_batch_count,
        "environment": {
            "steadylearn": version("steadylearn"),
            "torch": torch.__version__,
            "device": config.device,
            "hardware": describe_device(learner.device),
            "runs_at_once": concurrent_run_count,
            "precision": config.precision,
            "threads": torch.get_num_threads(),
        },
        "models": {predictor: _compute_scores(counts, predictor) for predictor in counts.trace.predictors},
        "feature_drift": experiment.drift_meter.compute_mean(),
        "footprint": asdict(footprint(learner)),
        "task_shares": _compute_task_fractions(experiment),
        "ensemble": _summarize_ensemble(directory, config.seed) if config.ensemble_every else None,
        "checksums": checksums,
    }
    write_text_atomically(directory.summary_file, json.dumps(summary, indent=2, allow_nan=False) + "\n")


def _compute_scores(counts: RecordedCounts, predictor: str) -> dict[str, float | None]:
    _, test_then_train_accuracy = running_accuracy(counts.arrivals, predictor)
    return final_scores(counts.trace, predictor) | {
        "recency_bias": compute_recency_bias(counts.confusion, counts.trace, predictor),
        "test_then_train": get_final_value(test_then_train_accuracy),
    }


def _compute_task_fractions(experiment: Experiment) -> dict[str, list[float]]:
    """Return, for each weight average, the total coefficient of each task's optimizer steps."""
    steps_per_task = np.diff(experiment.averaged_step_counts, prepend=0)
    if not steps_per_task.any():
        return {}
    recipe = experiment.learner.recipe
    return {
        name: task_shares(name, steps_per_task, warmup=recipe.ema_warmup).tolist() for name in recipe.averages
    }


def _summarize_ensemble(directory: RunFolder, seed: int) -> dict[str, Any]:
    checkpoints = Checkpoints(directory.checkpoints_directory)
    return {
        "checkpoints": len(checkpoints),
        "members": DEFAULT_MEMBER_COUNT,
        "draws": DEFAULT_DRAW_COUNT,
        "acc": checkpoints.accuracy(range(len(checkpoints))),
        "by_tasks_covered": [asdict(coverage) for coverage in checkpoints.by_tasks_covered(seed=seed)],
    }
