"""Checkpoint ensembles."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_images, write_dataset, write_shard
from hypothesis import given
from hypothesis import strategies as st

from steadylearn import Learner
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError
from steadylearn.evaluation.ensemble import Checkpoints
from steadylearn.experiment.config import load_config
from steadylearn.experiment.run import run
from steadylearn.report.page import write_report

GENERATOR = np.random.default_rng(0)
CHECKPOINT_TASKS = [0, 0, 0, 1, 1, 1, 2, 2, 2]
TARGETS = GENERATOR.integers(6, size=50)
PROBABILITIES = [
    GENERATOR.dirichlet(np.ones(2 * task + 2), 50).astype(np.float16) for task in CHECKPOINT_TASKS
]
SMALL_SETTINGS = {
    "model": "small-cnn",
    "tasks": 3,
    "batch_size": 8,
    "class_order": "shuffled",
    "ensemble_every": 10,
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    for member, probabilities in enumerate(PROBABILITIES):
        np.save(directory / f"{member}.npy", probabilities.T)
    metadata = {"classes": list(range(6)), "tasks": CHECKPOINT_TASKS, "answers": TARGETS.tolist()}
    (directory / "index.json").write_text(json.dumps(metadata))
    return Checkpoints(directory)


def make_config(data_path, **overrides):
    return load_config("soutif2023", data=str(data_path), **(SMALL_SETTINGS | overrides))


@given(members=st.lists(st.integers(0, 8), min_size=1, unique=True))
def test_class_score_is_the_mean_over_members_with_that_class(checkpoints, members):
    scores = np.zeros((50, 6))
    for label in range(6):
        columns = [
            PROBABILITIES[member][:, label] for member in members if label < PROBABILITIES[member].shape[1]
        ]
        scores[:, label] = np.mean(columns, 0, np.float64) if columns else 0
    assert checkpoints.accuracy(members) == np.mean(scores.argmax(1) == TARGETS)


def test_members_come_from_the_most_recent_tasks_and_include_the_last_checkpoint(checkpoints, monkeypatch):
    all_ensembles = []

    def record_members(members):
        all_ensembles.append(list(members))
        return len(members) / 10

    monkeypatch.setattr(checkpoints, "accuracy", record_members)
    coverages = checkpoints.by_tasks_covered(members=4, draws=30)
    for task_count, expected_size in enumerate([3, 4, 4], 1):
        ensembles = all_ensembles[30 * (task_count - 1) : 30 * task_count]
        assert all(
            8 in members and len(set(members)) == len(members) == expected_size for members in ensembles
        )
        assert set().union(*ensembles) == set(range(9 - 3 * task_count, 9))
    assert [coverage.gain for coverage in coverages] == pytest.approx([0, 1 / 3, 1 / 3])


def test_run_writes_checkpoints_without_changing_training(tmp_path):
    data_path = write_dataset(tmp_path / "data")
    directory = run(make_config(data_path), tmp_path / "out")
    control_directory = run(make_config(data_path, ensemble_every=0), tmp_path / "control")
    assert directory.learner_file.read_bytes() == control_directory.learner_file.read_bytes()
    checkpoints, summary = Checkpoints(directory.checkpoints_directory), directory.summary()
    assert checkpoints.tasks.tolist() == [0, 1, 2, 2]  # After optimizer steps 12, 21, 30 and 36.
    assert checkpoints.accuracy([3]) == summary["models"]["live"]["acc"]
    assert checkpoints.accuracy(range(4)) == summary["ensemble"]["acc"]
    test_images = load_dataset(str(data_path)).test.images
    expected = Learner.load(directory.learner_file).predict_proba(test_images, using="live")
    np.testing.assert_allclose(np.load(directory.checkpoints_directory / "3.npy").T, expected, atol=1e-3)

    shutil.rmtree(directory.checkpoints_directory)
    assert "Checkpoint ensembles" in write_report(directory).read_text("utf-8")
    with pytest.raises(InputError, match="ensemble_every"):
        Checkpoints(directory.checkpoints_directory)


def test_errors_and_interrupts_leave_an_empty_directory(tmp_path, monkeypatch):
    def interrupt_last_task(progress):
        if progress.task == 3:
            raise KeyboardInterrupt

    data_path, output_directory = write_dataset(tmp_path / "data"), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        run(make_config(data_path), output_directory, interrupt_last_task)
    with pytest.raises(InputError, match="requires a test set"):
        run(make_config(write_dataset(tmp_path / "no-test", test_per_class=0)), output_directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(InputError, match="Increase ensemble_every"):
        run(make_config(data_path), output_directory)
    assert not list(output_directory.iterdir())


def test_ensemble_of_a_stream_with_one_image_per_class(tmp_path):
    write_shard(tmp_path / "train.parquet", make_images([0, 1]), [0, 1])
    write_shard(tmp_path / "test.parquet", make_images([0, 1]), [0, 1])
    summary = run(make_config(tmp_path, tasks=1, validation=0.5), tmp_path / "out").summary()
    assert (summary["batches"], summary["ensemble"]["checkpoints"], summary["ensemble"]["acc"]) == (0, 1, 0.5)
