"""Checks that results are unchanged by refactoring and by killed processes."""

import hashlib
import io
import json
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated

import numpy as np
import torch
import typer

from steadylearn import Learner
from steadylearn.cli import app
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.resume import ResumePoint
from steadylearn.filesystem import is_temporary_path
from steadylearn.methods.registry import ADD_ONS, METHODS

HASH_CASES = [*METHODS, *(f"er+{name}" for name in ADD_ONS), "rar@slim-resnet18", "steady@wide-cnn"]
SMALL_SETTINGS = {"memory": 24, "batch_size": 8, "replay_size": 8, "passes": 2, "precision": "fp32"}
RUN_SETTINGS = {
    "batch_size": 8,
    "passes": 1,
    "momentum": 0.5,
    "drift_every": 2,
    "ensemble_every": 4,
    "test_then_train": "true",
    "checkpoint_seconds": 0.001,
}
SAVE_COUNT = 12


def compare_state_hashes(baseline: Path | None = None, cases: str = ",".join(HASH_CASES)) -> dict:
    """Hash every state tensor after ten batches of each case, METHOD or METHOD@MODEL.

    `--baseline` takes an earlier output from the same machine. Fails if a tensor differs from it.
    """
    torch.set_num_threads(1)
    hashes = {case: _hash_state(_train_ten_batches(*case.split("@"))) for case in cases.split(",")}
    if baseline is None:
        return {"precision": "fp32", "hashes": hashes}
    expected_hashes = json.loads(baseline.read_text())["hashes"]
    changed_keys = {
        case: sorted({key for key, _ in actual_hashes.items() ^ expected_hashes[case].items()})
        for case, actual_hashes in hashes.items()
    }
    return {"precision": "fp32", "changed_keys": changed_keys, "passed": not any(changed_keys.values())}


def _train_ten_batches(method: str, model: str = "small-cnn") -> Learner:
    learner = Learner(method, model=model, image_size=16, device="cpu", **SMALL_SETTINGS)
    generator = np.random.default_rng(0)
    for index in range(10):
        labels = np.arange(8) % 2 + 2 * (index // 4)
        learner.learn(generator.integers(256, size=(8, 16, 16, 3), dtype=np.uint8), labels)
        if index % 4 == 3:
            learner.end_task()
    return learner


def _hash_state(learner: Learner) -> dict[str, str]:
    state = learner.state_dict()
    return {key: hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:12] for key, tensor in state.items()}


def check_kill_recovery(kill_count: Annotated[int, typer.Option("--kills")] = 50, seed: int = 0) -> dict:
    """Send SIGKILL at random times to a run, and to a process that learns and saves (Linux or macOS).

    After each kill, the files must be readable, and resuming must give the uninterrupted result.
    """
    torch.set_num_threads(1)  # A thread pool is unusable after a fork.
    generator = random.Random(seed)
    with TemporaryDirectory() as directory:
        os.environ["STEADYLEARN_CACHE"] = str(Path(directory, "cache"))
        return {
            "runs": kill_during_run(Path(directory, "runs"), kill_count, generator),
            "saves": kill_during_save(Path(directory, "saves"), kill_count, generator),
        }


def kill_during_run(directory: Path, kill_count: int, generator: random.Random) -> dict:
    directory.mkdir()
    arrays = {}
    for seed, (split, images_per_class) in enumerate({"train": 20, "test": 4}.items()):
        labels = np.arange(6 * images_per_class) % 6
        arrays |= {f"x_{split}": _make_images(labels, seed), f"y_{split}": labels}
    np.savez(data_path := directory / "data.npz", **arrays)
    arguments = ["run", "--data", data_path, "--model", "small-cnn", "--tasks", 3, "--device", "cpu"]
    arguments += [f"--set={key}={value}" for key, value in RUN_SETTINGS.items()]

    def complete_run(output_directory: Path) -> None:
        exit_code, output = _invoke_cli(*arguments, "--out", output_directory)
        assert exit_code == 0, output

    complete_run(directory / "warmup")
    start_time, reference_run = time.time(), RunFolder(directory / "reference")
    _run_with_timeout(partial(complete_run, reference_run.path), None)
    training_seconds, total_seconds = (
        reference_run.summary_file.stat().st_mtime - start_time,
        time.time() - start_time,
    )
    expected_files, stage_counts, interrupted_write_count = (
        _read_result_files(reference_run.path),
        Counter(),
        0,
    )
    while stage_counts.total() < kill_count:
        run = RunFolder(Path(mkdtemp(dir=directory), "run"))
        # Rendering the report takes longer than this run, so uniform sampling would mostly interrupt that.
        timeout = generator.uniform(0, training_seconds if generator.random() < 0.85 else total_seconds)
        if not _run_with_timeout(partial(complete_run, run.path), timeout):
            continue
        interrupted_write_count += any(map(is_temporary_path, run.path.rglob("*")))
        stage_counts[_get_run_stage(run)] += 1
        if run.is_finished:
            _invoke_cli(*arguments, "--out", run.path)  # Must leave the finished run unchanged.
        else:
            complete_run(run.path)
        assert _read_result_files(run.path) == expected_files, f"{run.path} differs from {reference_run.path}"
    return {"kills_by_stage": stage_counts, "interrupted_writes": interrupted_write_count}


def kill_during_save(directory: Path, kill_count: int, generator: random.Random) -> dict:
    _learn_and_save(directory / "reference")
    expected_hashes = _hash_state(Learner.load(directory / "reference", device="cpu"))
    start_time = time.time()
    _run_with_timeout(partial(_learn_and_save, directory / "timed"), None)
    total_seconds, completed_count, interrupted_write_count = time.time() - start_time, 0, 0
    while completed_count < kill_count:
        path = Path(mkdtemp(dir=directory), "learner")
        if not _run_with_timeout(partial(_learn_and_save, path), generator.uniform(0, total_seconds)):
            continue
        completed_count += 1
        interrupted_write_count += any(map(is_temporary_path, path.parent.iterdir()))
        _learn_and_save(path)
        learner = Learner.load(path, device="cpu")
        assert _hash_state(learner) == expected_hashes, f"{path} differs from the uninterrupted learner"
        learner.save(path)  # Removes the temporary files of a kill during the last save.
        assert list(path.parent.iterdir()) == [path], f"{path.parent} contains temporary files"
    return {"kills": kill_count, "interrupted_writes": interrupted_write_count}


def _make_images(labels, seed: int):
    return np.random.default_rng(seed).integers(256, size=(len(labels), 8, 8, 3), dtype=np.uint8)


def _learn_and_save(path: Path) -> None:
    if path.exists():
        learner = Learner.load(path, device="cpu")
    else:
        learner = Learner("der++", model="small-cnn", device="cpu", **SMALL_SETTINGS)
    # Each call adds one class, so the class count is the index of the next call.
    for index in range(len(learner.classes), SAVE_COUNT):
        labels = np.arange(index, index - 8, -1).clip(0)
        learner.learn(_make_images(labels, index), labels)
        learner.save(path)


def _run_with_timeout(function, timeout: float | None) -> bool:
    """Run `function` in a forked process, and return True if it was killed after `timeout` seconds."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), process.exitcode
    return process.exitcode != 0


def _invoke_cli(*arguments) -> tuple[int, str]:
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        exit_code = app(list(map(str, arguments)), standalone_mode=False)
    return exit_code or 0, output.getvalue()


def _read_result_files(directory: Path) -> dict:
    """Return the contents of a run directory, without the values that depend on timing."""
    files = {
        str(path.relative_to(directory)): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }
    files["summary.json"] = json.loads(files["summary.json"]) | {"seconds": None, "captured_batches": None}
    return files | {"report.html": "report.html" in files}


def _get_run_stage(run: RunFolder) -> str:
    """Return the stage in which `run` was killed. Raises if one of its files is unreadable."""
    if run.learner_file.exists():
        Learner.load(run.learner_file, device="cpu")
    if run.summary_file.exists():
        run.summary(), run.trace(), run.confusion()
        return "finished" if run.is_finished else "writing the report"
    if not run.resume_file.exists():
        return "starting"
    assert "is unfinished" in _invoke_cli("report", run.path)[1]
    if run.trace_file.exists():
        return "writing the results"
    return "training" if ResumePoint.read(run.resume_file).position else "before the first checkpoint"
