"""Time and memory as a function of the size of the dataset, the stream, the replay memory and the sweep."""

import io
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w
import typer
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

from benchmarks.common import RoundCount, make_random_batch, measure_process, time_call, time_interleaved
from steadylearn import Learner
from steadylearn.data.sources import load_dataset
from steadylearn.evaluation.scores import compute_recency_bias, final_scores
from steadylearn.evaluation.trace import Counts, Trace, write_table
from steadylearn.experiment.config import load_config
from steadylearn.experiment.folder import RunFolder

SCALE_FACTOR = 10
CLASS_COUNT = 100
TASK_COUNT = 20
EVALUATION_COUNT = 1480
TEMPLATE_COUNT = 4
REPORT_METHODS = ["er", "rar", "er-ace", "mir", "der++", "dvc", "gsa", "er+mtd", "rar+mtd", "er+sdp"]
PREDICTORS = ["live", "ema:0.99"]


def measure_loading(
    data: Annotated[Path, typer.Option()], image_count: Annotated[int, typer.Option("--photos")] = 100_000
) -> dict:
    """Time uncached and cached loading of CIFAR-100's Parquet files in `--data`, and of generated JPEGs.

    The baselines, a Pillow loop and torchvision's ImageFolder, decode every image once.
    """
    with TemporaryDirectory() as directory:
        os.environ["STEADYLEARN_CACHE"] = str(Path(directory, "cache"))
        _write_jpegs(jpeg_directory := Path(directory, "jpegs"), image_count)
        return {
            "cifar100": _time_loading(data, _load_with_pillow),
            f"{image_count} JPEGs": _time_loading(jpeg_directory, _load_with_image_folder),
        }


def _time_loading(directory: Path, load_baseline) -> dict:
    baseline_seconds = time_call(load_baseline, directory)  # Runs first, so the page cache is cold for it.
    timings = {name: time_call(load_dataset, str(directory)) for name in ("first", "cached")}
    return {"peer": baseline_seconds} | timings


def _write_jpegs(directory: Path, image_count: int) -> None:
    encoded_images = []
    for pixels in make_random_batch(CLASS_COUNT, 16)[0]:
        Image.fromarray(pixels).resize((64, 64)).save(buffer := io.BytesIO(), "JPEG")
        encoded_images.append(buffer.getvalue())
    for label in range(CLASS_COUNT):
        (class_directory := directory / f"class-{label}").mkdir(parents=True)
        for index in range(image_count // CLASS_COUNT):
            (class_directory / f"{index}.jpg").write_bytes(encoded_images[index % CLASS_COUNT])


def _load_with_pillow(directory: Path):
    cells = (cell for path in directory.rglob("*.parquet") for cell in pq.read_table(path)["img"].to_pylist())
    return np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("RGB")) for cell in cells])


def _load_with_image_folder(directory: Path):
    return np.stack([pixels for pixels, _ in ImageFolder(directory, np.asarray)])


def measure_scaling(
    image_count: Annotated[int, typer.Option("--images")] = 50_000,
    class_count: Annotated[int, typer.Option("--classes")] = 100,
    memory_size: Annotated[int, typer.Option("--memory")] = 2000,
) -> dict:
    """Measure `steadylearn run` with ten times the stream length, the class count or the memory size.

    The images are 4 x 4 and the model is linear, so the library's overhead dominates.
    Fails if a ratio exceeds 10.
    """
    sizes = {"images": image_count, "classes": class_count, "memory": memory_size}
    baseline = _measure_run(*sizes.values())
    costs = {
        name: _measure_run(*(sizes | {name: SCALE_FACTOR * size}).values()) for name, size in sizes.items()
    }
    ratios = {name: {unit: cost[unit] / baseline[unit] for unit in baseline} for name, cost in costs.items()}
    passed = all(max(ratio.values()) <= SCALE_FACTOR for ratio in ratios.values())
    return {"usual": baseline, "times_usual": ratios, "passed": passed}


def _measure_run(image_count: int, class_count: int, memory_size: int) -> dict:
    arrays = {}
    for split, split_size in (("train", image_count), ("test", 10_000)):
        arrays |= {
            f"x_{split}": make_random_batch(split_size, 4)[0],
            f"y_{split}": np.arange(split_size) % class_count,
        }
    flags = {"model": "linear", "tasks": TASK_COUNT, "memory": memory_size, "eval-every": 10, "device": "cpu"}
    settings = {"frozen": "false", "passes": 1, "validation": 1000 / image_count}
    with TemporaryDirectory() as directory:
        np.savez(data_path := Path(directory, "data.npz"), **arrays)
        return measure_process(
            *("-m", "steadylearn", "run", "--data", data_path, "--out", Path(directory, "run")),
            *(f"--{name}={value}" for name, value in flags.items()),
            *(f"--set={name}={value}" for name, value in settings.items()),
            STEADYLEARN_CACHE=str(Path(directory, "cache")),
        )


def measure_long_stream(
    call_count: Annotated[int, typer.Option("--calls")] = 50_000, round_count: RoundCount = 500
) -> dict:
    """Measure whether the cost of `learn` depends on the stream length or the memory size (Linux only).

    Fails if time or resident memory grows by more than 15%.
    """
    long_stream_learner, short_stream_learner = _create_tiny_learner(200), _create_tiny_learner(200)
    resident_megabytes = []
    for _ in range(10):
        for _ in range(call_count // 10):
            long_stream_learner.learn(*make_random_batch(1, 8, 10))
        resident_page_count = int(Path("/proc/self/statm").read_text().split()[1])
        resident_megabytes.append(resident_page_count * os.sysconf("SC_PAGE_SIZE") / 1e6)
    for _ in range(round_count):
        short_stream_learner.learn(*make_random_batch(1, 8, 10))
    ms_by_stream_length = _time_learn_calls(short_stream_learner, long_stream_learner, 1, round_count)

    learners = [_create_tiny_learner(memory_size) for memory_size in (200, 200_000)]
    for learner in learners:
        learner.remember(*make_random_batch(learner.recipe.memory, 8, 10))
    ms_by_memory_size = _time_learn_calls(*learners, 32, round_count)

    ratios = {
        "old_over_young": ms_by_stream_length[1] / ms_by_stream_length[0],
        "last_over_first_resident": resident_megabytes[-1] / resident_megabytes[0],
        "large_over_small_memory": ms_by_memory_size[1] / ms_by_memory_size[0],
    }
    result = {
        "calls": call_count,
        "resident_mb": resident_megabytes,
        "ms_by_age": ms_by_stream_length,
        "ms_by_memory": ms_by_memory_size,
    }
    return result | ratios | {"passed": max(ratios.values()) <= 1.15}


def _create_tiny_learner(memory_size: int) -> Learner:
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU())
    return Learner(model=model, memory=memory_size, passes=1, device="cpu")


def _time_learn_calls(
    first_learner: Learner, second_learner: Learner, batch_size: int, round_count: int
) -> list[float]:
    """Return the median milliseconds per call of both learners."""
    batch = make_random_batch(batch_size, 8, 10)
    functions = {"first": lambda: first_learner.learn(*batch), "second": lambda: second_learner.learn(*batch)}
    return [1000 * seconds for seconds in time_interleaved(functions, round_count).values()]


def measure_report(seed_count: Annotated[int, typer.Option("--seeds")] = 20) -> dict:
    """Measure `steadylearn report` on synthetic runs of ten methods, and on traces ten times as long."""
    result = {"runs": seed_count * len(REPORT_METHODS)}
    for name, factor in (("paper", 1), ("ten_times_as_long", SCALE_FACTOR)):
        with TemporaryDirectory() as directory:
            runs_directory = _write_runs(Path(directory), seed_count, factor * EVALUATION_COUNT)
            result[name] = measure_process("-m", "steadylearn", "report", runs_directory)
    return result


def _write_runs(directory: Path, seed_count: int, evaluation_count: int) -> Path:
    templates = [RunFolder(directory / f"template-{index}") for index in range(TEMPLATE_COUNT)]
    scores = [_write_template(template, evaluation_count, seed) for seed, template in enumerate(templates)]
    for method_index, method in enumerate(REPORT_METHODS):
        config = load_config("soutif2023", method=method).model_dump(mode="json", exclude_none=True)
        for seed in range(seed_count):
            run = RunFolder(directory / "runs" / method / f"seed-{seed}")
            template_index = (method_index + seed) % TEMPLATE_COUNT
            shutil.copytree(templates[template_index].path, run.path)
            run.config_file.write_text(tomli_w.dumps(config | {"seed": seed}))
            summary = {key: config[key] for key in ("data", "method", "tasks", "memory", "eval_every")}
            summary |= {"format": 1, "seed": seed, "discarded_steps": 0, "models": scores[template_index]}
            run.summary_file.write_text(json.dumps(summary))
    return directory / "runs"


def _write_template(run: RunFolder, evaluation_count: int, seed: int) -> dict:
    """Write a random trace and confusion table, and return each predictor's final scores."""
    run.path.mkdir()
    generator, class_tasks = (
        np.random.default_rng(seed),
        np.arange(CLASS_COUNT) // (CLASS_COUNT // TASK_COUNT),
    )
    all_steps, steps_per_task = np.arange(1, evaluation_count + 1), evaluation_count // TASK_COUNT
    task_end_steps = all_steps[steps_per_task - 1 :: steps_per_task]
    splits = {}
    for split, steps, images_per_class in (("validation", all_steps, 25), ("test", task_end_steps, 100)):
        tasks = (steps - 1) // steps_per_task
        total_counts = images_per_class * (class_tasks <= tasks[:, None])
        accuracies = 0.2 + 0.5 / (1 + abs(tasks[:, None] - class_tasks))
        accuracies = accuracies[:, None] * generator.uniform([0.5, 0.95], 1, (len(steps), 2))[..., None]
        splits[split] = Counts(
            steps, tasks, generator.binomial(total_counts[:, None], accuracies), total_counts
        )
    trace = Trace(PREDICTORS, list(range(CLASS_COUNT)), class_tasks, splits)
    trace.write(run.trace_file)

    is_nonzero = generator.random((TASK_COUNT, 2, CLASS_COUNT, CLASS_COUNT)) < 0.25
    task_indices, predictor_indices, class_indices, predicted_indices = np.nonzero(is_nonzero)
    columns = {
        "task": task_indices,
        "predictor": np.array(PREDICTORS)[predictor_indices],
        "class": class_indices,
        "predicted": predicted_indices,
    }
    confusion = pa.table(columns | {"count": generator.integers(1, 8, len(task_indices))})
    confusion = confusion.filter(
        np.maximum(class_tasks[class_indices], class_tasks[predicted_indices]) <= task_indices
    )
    write_table(confusion, run.confusion_file)
    return {
        name: final_scores(trace, name) | {"recency_bias": compute_recency_bias(confusion, trace, name)}
        for name in PREDICTORS
    }
