"""Correctness, speed and accuracy on a CUDA GPU. The speed targets are for an H100."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import time_call
from steadylearn.contracts import ContractSubject
from steadylearn.engine import describe_device, resolve_device
from steadylearn.experiment.config import load_config
from steadylearn.experiment.experiment import Experiment, load_run_dataset
from steadylearn.experiment.run import run, run_seeds
from steadylearn.methods.registry import ADD_ONS, METHODS
from steadylearn.report.published import published_values

TARGET_JOB_SECONDS = 20
TARGET_SPEEDUP = 30
# The allowed growth of reserved memory in the last third of a run, after the head's last growth.
MAX_MEMORY_GROWTH = 0.05
MAX_RELATIVE_ERROR = 1e-5
MAX_ACCURACY_DEVIATION = 2.5
PAPER_TASK_INDEX = 9
WARMUP_COUNT = 2
PUBLISHED_TABLES = ("3", "slides-accuracy", "secondhand-table3")
DEFAULT_ROWS = ",".join(
    [
        "michel2024/er,michel2024/er+mkd,wang2024/er,wang2024/er+ccl-dc,wang2024/steady",
        *(f"soutif2023/{method}" for method in ("rar", "er", "er-ace", "mir", "der++", "iid", "iid-aug")),
        "wang2024/er-ace,wang2024/der++",
    ]
)


def check_capture(device: str = "cuda", methods: str = "") -> dict:
    """Compare captured with eager fp32 steps, across a head growth and a reload (default: all methods)."""
    all_method_names = [*METHODS, *(f"er+{name}" for name in ADD_ONS), "der+++mkd+ccl-dc"]
    method_names = methods.split(",") if methods else all_method_names
    # Eager steps are CPU-bound, so the methods run in parallel.
    with ProcessPoolExecutor(min(8, len(method_names), os.cpu_count()), get_context("spawn")) as pool:
        results = dict(
            zip(method_names, pool.map(partial(_compare_capture, device), method_names), strict=True)
        )
    passed = all(
        result["max_relative_error"] < MAX_RELATIVE_ERROR
        and (not result["is_capturable"] or all(result["replay_counts"][1:]))
        for result in results.values()
    )
    return {"hardware": describe_device(resolve_device(device)), "methods": results, "passed": passed}


def measure_job(
    data: str = "cifar100", device: str = "cuda", batch_count: Annotated[int, typer.Option("--batches")] = 12
) -> dict:
    """Time a whole RAR run under `soutif2023`, and Avalanche on `--batches` batches of task 10.

    Task 10 has slightly fewer validation images than the stream's mean, which favors Avalanche.
    """
    from benchmarks.baselines import AvalancheJob, PlainJob

    run_config = load_config("soutif2023", data=data, device=device, capture=True)
    experiment = Experiment(run_config, load_run_dataset(run_config))
    reserved_megabytes, batch_end_times = [], []

    def record_progress(progress) -> None:
        batch_end_times.append(time.perf_counter())
        if progress.ends_task:
            reserved_megabytes.append(torch.cuda.memory_reserved() / 1e6)

    with TemporaryDirectory() as directory:
        summary = run(run_config, Path(directory, "job"), record_progress).summary()
        job_seconds = summary["seconds"] + time.perf_counter() - batch_end_times[-1]

    speedups = {}
    for name, job_class in (("avalanche", AvalancheJob), ("plain loop", PlainJob)):
        job = job_class(experiment.config, experiment.dataset, experiment.tasks[: PAPER_TASK_INDEX + 1])
        timings = [
            _time_on_device(job.train_batch) + _time_on_device(job.evaluate_validation)
            for _ in range(WARMUP_COUNT + batch_count)
        ]
        job.assert_image_counts(len(timings))
        speedups[name] = median(timings[WARMUP_COUNT:]) * summary["batches"] / job_seconds

    memory_limit = (1 + MAX_MEMORY_GROWTH) * reserved_megabytes[-len(reserved_megabytes) // 3]
    return {
        "hardware": describe_device(experiment.learner.device),
        "seconds": job_seconds,
        "batches": summary["batches"],
        "captured_batches": summary["captured_batches"],
        "reserved_megabytes_by_task": reserved_megabytes,
        "speedup_over": speedups,
        # Measured last, because the profiler adds overhead to later kernel launches.
        "step_profile": _profile_step(experiment),
        "passed": job_seconds <= TARGET_JOB_SECONDS
        and speedups["avalanche"] >= TARGET_SPEEDUP
        and reserved_megabytes[-1] <= memory_limit,
    }


def evaluate_tables(
    data: str = "cifar100",
    device: str = "cuda",
    rows: str = DEFAULT_ROWS,
    out: Path = Path("runs/gpu-tables"),
) -> dict:
    """Run each PRESET/METHOD of `rows` and compare it with the published values. A rerun resumes in `out`."""
    results = {}
    for row in rows.split(","):
        preset, method = row.split("/")
        # Only the final accuracy of the i.i.d. references is published.
        eval_every = 0 if method.startswith("iid") else None
        config = load_config(
            preset, method=method, data=data, device=device, capture=True, eval_every=eval_every
        )
        seed_count = 6 if preset == "soutif2023" else 3
        seed_scores = [
            directory.summary()["models"] for directory in run_seeds(config, seed_count, out / row)
        ]
        cells = {
            f"{entry.predictor} {entry.metric}": {
                "mean": mean(
                    100 * predictor_scores[entry.predictor][entry.metric] for predictor_scores in seed_scores
                ),
                "published": entry.value.mean,
            }
            for entry in published_values()
            if (entry.preset, entry.method, entry.data, entry.memory) == (preset, method, "cifar100", 2000)
            and entry.table in PUBLISHED_TABLES
            and entry.metric != "rag"
        }
        results[row] = {"cells": cells, "runs": seed_scores}
    cells = [cell for result in results.values() for cell in result["cells"].values()]
    passed = all(abs(cell["mean"] - cell["published"]) <= MAX_ACCURACY_DEVIATION for cell in cells)
    return {"hardware": describe_device(resolve_device(device)), "rows": results, "passed": passed}


def _compare_capture(device: str, method: str) -> dict:
    torch.set_num_threads(1)
    model = "wide-cnn" if method == "steady" else "slim-resnet18"
    options = {"candidates": 16} if method in ("mir", "dvc") else {}
    settings = {"device": device, "precision": "fp32", "memory": 24, "model": model, "options": options}
    subject = ContractSubject(method, settings)
    return asdict(subject.compare_capture()) | {"is_capturable": subject.create_learner().is_capturable}


def _time_on_device(function) -> float:
    if not torch.cuda.is_initialized():
        return time_call(function)
    torch.cuda.synchronize()
    return time_call(lambda: (function(), torch.cuda.synchronize()))


def _profile_step(experiment: Experiment) -> dict:
    """Return the wall time of one training batch, and the number and total time of its kernels."""
    batches = (experiment.read_examples(event.image_indices) for event in experiment.events)
    timings = [_time_on_device(partial(experiment.learner.learn, *next(batches))) for _ in range(10)]
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        experiment.learner.learn(*next(batches))
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    return {
        "seconds": min(timings),
        "kernel_count": len(kernels),
        "kernel_seconds": sum(kernel.device_time for kernel in kernels) / 1e6,
    }
