"""The protocols of the distillation papers."""

import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import is_same_state, write_dataset
from run_helpers import create_experiment, invoke_cli, make_dataset_without_images, skip_figures

from steadylearn import Learner, metrics
from steadylearn.data.dataset import blur_tasks, make_tasks
from steadylearn.errors import InputError
from steadylearn.evaluation.scores import curves, final_scores
from steadylearn.experiment.config import load_config
from steadylearn.experiment.experiment import Experiment
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.run import run
from steadylearn.methods import ADD_ONS, METHODS
from steadylearn.report.page import write_report
from steadylearn.tensors import extract_state

SMALL_SETTINGS = {"model": "small-cnn", "tasks": 3, "memory": 30, "replay_size": 8, "precision": "fp32"}


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("data")))


def make_config(data_path, **flags):
    return load_config("michel2024", data=data_path, **(SMALL_SETTINGS | flags))


def process_first_events(experiment, event_count):
    for event in experiment.events[:event_count]:
        experiment.process_event(event)


@pytest.mark.parametrize("preset", ["soutif2023", "michel2024", "wang2024"])
@pytest.mark.parametrize(
    "data", ["cifar10", "cifar100", "tiny-imagenet", "imagenet100-first", "imagenet100-cmc"]
)
def test_every_preset_accepts_every_method(preset, data):
    dataset = make_dataset_without_images(class_count=2, train_per_class=2)
    for method in [*METHODS, *(f"{base}+{add_on}" for base in ("er", "onpro") for add_on in ADD_ONS)]:
        experiment = Experiment(load_config(preset, data=data, method=method, tasks=2), dataset)
        assert experiment.learner.recipe.method == method


def test_presets_match_the_papers():
    dataset = make_dataset_without_images()
    experiment = Experiment(load_config("wang2024", method="der+++ccl-dc"), dataset)
    assert (len(experiment.events), len(experiment.learner.classes)) == (5000, 100)
    options = experiment.learner.recipe.options
    assert (options["alpha"], options["augment"], options["ccl-dc"]["temperature"]) == (0.2, "partial", 3)
    config = load_config("michel2024", method="er-ace+mkd")
    assert (config.optimizer, config.learning_rate, config.momentum) == ("sgd", 1e-3, 0.9)
    assert config.batch_size == 10
    assert Experiment(load_config("soutif2023", method="ocm"), dataset).learner.recipe.ema_warmup == 75
    config = load_config("wang2024", data="tiny-imagenet", method="onpro+ccl-dc")
    assert (config.tasks, config.options["ccl-dc"]) == (100, {"operations": 1, "magnitude": 11, "weight": 2})


def test_blurry_stream_overlaps_as_published():
    dataset = make_dataset_without_images()
    disjoint_tasks = make_tasks(dataset, 10, validation_fraction=0, shuffle_classes=False, seed=0)
    stream = np.concatenate([task.stream for task in blur_tasks(disjoint_tasks, 500, 0)])
    assert np.array_equal(np.sort(stream), np.arange(50_000))
    image_tasks = dataset.train.labels[stream] // 10
    assert np.mean(image_tasks != np.arange(50_000) // 5000) == pytest.approx(0.1, abs=0.01)
    task_offsets = [np.flatnonzero(image_tasks == task) - 5000 * task for task in range(1, 9)]
    assert 1100 < -np.mean([offsets[0] for offsets in task_offsets]) < 1700
    assert 3000 < np.mean([offsets[-1] - 5000 for offsets in task_offsets]) < 4800


def test_boundary_metrics_are_null_on_a_blurry_stream(data_path, monkeypatch):
    skip_figures(monkeypatch)
    directory = run(make_config(data_path, method="gsa", blur=20, validation=0.2, eval_every=1))
    scores = directory.summary()["models"]["live"]
    null_keys = {key for key, value in scores.items() if value is None}
    assert null_keys == {"min_acc", "wc_acc", "rag", "la", "fm", "rf", "bwt", "test_then_train"}
    assert final_scores(directory.trace(), "live").items() <= scores.items()
    assert "blurry" in write_report(directory).read_text("utf-8")
    assert Learner.load(directory.learner_file).trainer.boundaries.ended_task_count == 0


def test_summary_has_accuracy_matrix_metrics_for_each_predictor(data_path):
    flags = {"nearest_mean": True, "replay_size": 2, "first_classes": 3, "batch_size": 4}
    directory = run(make_config(data_path, method="ocm+ccl-dc", **flags))
    predictor_scores, trace = directory.summary()["models"], directory.trace()
    assert list(predictor_scores) == ["live", "ccl-dc", "ema:0.99", "peer", "ncm"]
    assert trace.classes == ["class 0", "class 1", "class 2"]
    assert Learner.load(directory.learner_file).trainer.boundaries.ended_task_count == 3
    for predictor, scores in predictor_scores.items():
        assert scores["fm"] == metrics.forgetting(curves(trace, predictor, "test").task_accuracy)
        assert scores["aa"] == pytest.approx(scores["la"] + scores["bwt"] * 2 / 3)


def test_drift_is_the_feature_distance_of_stored_images_of_earlier_tasks(data_path):
    experiment = create_experiment(make_config(data_path, drift_every=2, class_order="fixed"))
    process_first_events(experiment, 5)
    learner = experiment.learner
    images = learner.read_memory_inputs((learner.get_memory_labels() < 2).nonzero()[:, 0])
    features_before = learner.features(images, using="live")
    experiment.process_event(experiment.events[5])
    expected = (learner.features(images, using="live") - features_before).norm(dim=1).mean()
    assert experiment.drift_meter.steps == [6]
    assert experiment.drift_meter.distances == [pytest.approx(float(expected))]


def test_measuring_drift_does_not_change_training(data_path):
    measured_run, control_run = run(make_config(data_path, drift_every=2)), run(make_config(data_path))
    assert measured_run.learner_file.read_bytes() == control_run.learner_file.read_bytes()
    distances = pq.read_table(measured_run.drift_file)["drift"].to_numpy()
    assert measured_run.summary()["feature_drift"] == pytest.approx(distances.mean())
    assert control_run.summary()["feature_drift"] is None


@pytest.mark.parametrize(
    ("method", "epochs", "task_count", "batch_count"), [("finetune", 1, 3, 12), ("offline", 3, 1, 36)]
)
def test_finetune_and_offline_baselines(data_path, method, epochs, task_count, batch_count):
    summary = run(make_config(data_path, method=method, batch_size=10, epochs=epochs)).summary()
    assert (summary["memory"], summary["tasks"], summary["batches"]) == (0, task_count, batch_count)


def test_teacher_epochs_train_the_teacher_but_not_the_student(data_path):
    teacher_losses, states = [], []
    for teacher_epochs in (0, 20):
        experiment = create_experiment(
            make_config(data_path, method="er+snapshot", teacher_epochs=teacher_epochs)
        )
        process_first_events(experiment, 4)
        images, labels = experiment.read_examples(experiment.tasks[0].stream)
        teacher = experiment.learner.trainer.method.kits[0]
        logits = teacher(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
        targets = torch.tensor([experiment.learner.classes.index(label) for label in labels])
        teacher_losses.append(torch.nn.functional.cross_entropy(logits, targets))
        states.append(experiment.learner.state_dict())
    assert teacher_losses[1] < teacher_losses[0] / 2
    for prefix in ("network", "memory"):
        control_state, actual_state = (extract_state(prefix, state) for state in states)
        assert actual_state and is_same_state(actual_state, control_state)
    with pytest.raises(InputError, match="snapshot"):
        make_config(data_path, teacher_epochs=1)


@pytest.mark.parametrize("add_on", ["mkd", "ccl-dc"])
def test_documented_custom_method_runs_from_the_cli(data_path, add_on, monkeypatch):
    skip_figures(monkeypatch)
    markdown = (Path(__file__).parents[1] / "docs/add-a-method.md").read_text("utf-8")
    source = re.search(r"```python\n(.*?)```", markdown, re.DOTALL)[1]
    assert len(source.splitlines()) < 40
    Path("Prior Replay.py").write_text(source)
    result = invoke_cli(
        *("run", "--data", data_path, "--model", "small-cnn", "--tasks", 3, "--out", "original"),
        *(
            "--method",
            f"Prior Replay.py:PriorReplay+{add_on}",
            "--set",
            "options.rate=0.2",
            "--set",
            "passes=1",
        ),
    )
    assert result.exit_code == 0, result.output
    original_run, repeated_run = RunFolder("original"), RunFolder("repeat")
    assert list(original_run.summary()["models"])[1] == add_on
    assert invoke_cli("run", original_run.config_file, "--out", repeated_run.path).exit_code == 0
    assert original_run.learner_file.read_bytes() == repeated_run.learner_file.read_bytes()


def test_custom_method_imports_sibling_modules_and_is_not_a_baseline(data_path):
    Path("sibling_module.py").write_text("from steadylearn.methods import ER as Base")
    Path("custom.py").write_text("from sibling_module import Base\nclass Offline(Base): pass")
    config = create_experiment(make_config(data_path, method="custom.py:Offline")).config
    assert (config.tasks, config.memory, config.epochs) == (3, 30, 1)


@pytest.mark.parametrize(
    ("method", "expected_message"),
    [("custom.py:Prior", "Did you mean 'priorreplay'"), ("missing.py:Prior", "is not an existing file")],
)
def test_unknown_custom_method_is_rejected(data_path, method, expected_message):
    Path("custom.py").write_text("from steadylearn.methods import ER\nclass PriorReplay(ER): pass")
    assert expected_message in invoke_cli("run", "--data", data_path, "--method", method).stderr
