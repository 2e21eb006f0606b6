"""Streams in file order, with imbalanced classes, and without a validation set."""

from pathlib import Path

import numpy as np
import pytest
from helpers import make_images, write_shard
from run_helpers import create_experiment, invoke_cli, skip_figure_rendering, skip_figures

from steadylearn import Learner
from steadylearn.data.dataset import Dataset, Split, make_tasks
from steadylearn.errors import InputError
from steadylearn.evaluation.scores import final_scores
from steadylearn.experiment.config import load_config
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.run import run
from steadylearn.report.page import write_report

# The new classes of each quarter are: 3 and 1; none; 0, 4 (one image) and 2; none.
LABELS = [3, 3, 1, 3, 1, 3, 3, 1] * 2 + [3, 1, 0, 0, 4, 0, 2, 2] + [3, 0, 2, 1, 3, 3, 0, 2]
SMALL_SETTINGS = {"model": "small-cnn", "tasks": 4, "batch_size": 4, "replay_size": 4, "passes": 1}


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for dataset_name in ("with-test", "train-only"):
        write_shard(root / dataset_name / "train.parquet", make_images(LABELS), LABELS)
    write_shard(root / "with-test/test.parquet", make_images([0, 1, 2, 3, 3], seed=1), [0, 1, 2, 3, 3])
    return root


def make_config(data_root, dataset_name="with-test", preset=None, **flags):
    return load_config(preset, data=str(data_root / dataset_name), **(SMALL_SETTINGS | flags))


def test_stream_follows_the_file_and_a_class_belongs_to_its_first_task(data_root):
    experiment = create_experiment(make_config(data_root, stream_order="file", validation=0))
    assert np.concatenate([event.image_indices for event in experiment.events]).tolist() == list(range(32))
    assert [task.classes.tolist() for task in experiment.tasks] == [[1, 3], [], [0, 2, 4], []]


def test_validation_split_keeps_the_first_image_of_each_class_in_the_stream(data_root):
    tasks = create_experiment(make_config(data_root, stream_order="file", validation=0.75)).tasks
    stream_indices = np.concatenate([task.stream for task in tasks])
    validation_indices = np.concatenate([task.validation for task in tasks])
    assert sorted([*stream_indices, *validation_indices]) == list(range(32))
    assert len(validation_indices) == 24 and (np.diff(stream_indices) > 0).all()
    assert {LABELS.index(label) for label in LABELS} <= set(stream_indices)
    for task in tasks:
        assert {LABELS[index] for index in task.validation} <= set(task.classes)
        assert {LABELS.index(label) for label in task.classes} <= set(task.stream)


def test_only_boundary_metrics_are_null(data_root, monkeypatch):
    skip_figures(monkeypatch)
    config = make_config(data_root, stream_order="file", method="gsa", validation=0.25, test_then_train=True)
    directory = run(config)
    scores = directory.summary()["models"]["live"]
    defined_keys = {key for key, value in scores.items() if value is not None}
    assert defined_keys == {"acc", "validation_acc", "aaa", "aa", "test_then_train"}
    assert final_scores(directory.trace(), "live").items() <= scores.items()
    assert directory.task_confusion("live").shape == (4, 4)
    assert "file order" in write_report(directory).read_text("utf-8")
    assert Learner.load(directory.learner_file).trainer.boundaries.ended_task_count == 0


def test_settings_that_conflict_with_file_order_are_rejected_or_overridden(data_root):
    with pytest.raises(InputError, match="blur=5"):
        make_config(data_root, stream_order="file", blur=5)
    with pytest.raises(InputError, match="tasks=33 exceeds the 32 images"):
        create_experiment(make_config(data_root, stream_order="file", validation=0, tasks=33))
    assert make_config(data_root, stream_order="file", method="iid").stream_order == "tasks"


@pytest.mark.parametrize(("dataset_name", "task_count"), [("with-test", 5), ("train-only", 3)])
def test_run_with_imbalanced_classes_writes_a_report(data_root, dataset_name, task_count, monkeypatch):
    if dataset_name == "train-only":  # Its figures are a subset of those that the other case renders.
        skip_figure_rendering(monkeypatch)
    config = make_config(data_root, dataset_name, tasks=task_count, validation=0.2, drift_every=1)
    directory = run(config, report=write_report)
    scores = directory.summary()["models"]["live"]
    assert (scores["acc"] is None) == (dataset_name == "train-only")
    assert scores["aaa"] is not None
    assert 4 in Learner.load(directory.learner_file).classes
    assert "Test-then-train" not in directory.report_file.read_text("utf-8")


@pytest.mark.parametrize("flags", [{"stream_order": "file", "declare_classes": True}, {"epochs": 2}])
def test_each_image_is_predicted_once_before_training(data_root, flags):
    control_experiment = create_experiment(
        make_config(data_root, validation=0, test_then_train=False, **flags)
    )
    learner, images = control_experiment.learner, make_images(LABELS)
    seen_indices, expected_counts = set(), dict.fromkeys(learner.predictors, 0)
    for event in control_experiment.events:
        seen_classes = {LABELS[index] for index in seen_indices}
        for index in set(event.image_indices) - seen_indices:
            if LABELS[index] in seen_classes:
                for predictor in learner.predictors:
                    expected_counts[predictor] += learner.predict(images[[index]], using=predictor) == [
                        LABELS[index]
                    ]
        control_experiment.process_event(event)
        seen_indices.update(event.image_indices)
    learner.save("control.safetensors")

    directory = run(make_config(data_root, validation=0, **flags))
    predictor_scores = directory.summary()["models"]
    actual_counts = {
        predictor: 32 * scores["test_then_train"] for predictor, scores in predictor_scores.items()
    }
    assert actual_counts == expected_counts
    assert expected_counts["live"] > 0
    assert directory.learner_file.read_bytes() == Path("control.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"validation": 0}, True),
        ({"validation": 0.001}, True),
        ({"validation": 0.2}, False),
        ({"validation": 0, "eval_every": 0}, False),
        ({"preset": "michel2024"}, False),
        ({"preset": "wang2024"}, False),
    ],
)
def test_test_then_train_default_depends_on_validation_images(data_root, flags, expected):
    assert create_experiment(make_config(data_root, **flags)).config.test_then_train is expected


def test_test_then_train_is_off_in_a_stored_config_that_predates_it():
    directory = RunFolder(".")
    directory.config_file.write_text("validation = 0")
    directory.summary_file.touch()
    assert load_config(directory.config_file).test_then_train is False


def test_test_then_train_appears_in_progress_table_and_report(data_root, monkeypatch):
    skip_figure_rendering(monkeypatch)
    settings = SMALL_SETTINGS | {"validation": 0, "stream_order": "file"}
    assignments = [f"--set={key}={value}" for key, value in settings.items()]
    result = invoke_cli("run", "--data", data_root / "train-only", *assignments, "--out", "out")
    directory = RunFolder("out")
    percentage = f"{100 * directory.summary()['models']['live']['test_then_train']:.1f}"
    assert f"test-then-train: live {percentage}%" in result.stderr.splitlines()[-1]
    assert percentage in result.stdout
    html = directory.report_file.read_text("utf-8")
    assert f"<td>{percentage}</td>" in html and 'alt="Test-then-train' in html


@pytest.mark.parametrize("seed", range(5))
def test_validation_split_leaves_every_class_in_the_stream(seed):
    labels = np.array([0] * 10 + [1, 2, 3])
    split = Split(np.zeros((13, 1, 1, 1), np.uint8), labels)
    dataset = Dataset([0, 1, 2, 3], split, split)
    (task,) = make_tasks(dataset, 1, validation_fraction=0.7, shuffle_classes=False, seed=seed)
    assert set(labels[task.stream]) == {0, 1, 2, 3}
    assert sorted([*task.stream, *task.validation]) == list(range(13))
