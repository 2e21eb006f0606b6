"""Files written by earlier releases must load completely. Never regenerate tests/stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_images, make_tiny_backbone
from torch import nn
from torchvision.ops import Permute

from steadylearn import Learner, metrics
from steadylearn.checkpoint import Checkpoint
from steadylearn.evaluation.ensemble import Checkpoints
from steadylearn.evaluation.scores import final_scores
from steadylearn.experiment.config import load_config
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.run import run
from steadylearn.methods import Steady
from steadylearn.report.page import write_report

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.fixture(params=["format-1", "format-1-ensemble"])
def run_directory(request, tmp_path):
    return RunFolder(shutil.copytree(STORED_DIRECTORY / request.param, tmp_path / "run"))


def test_run_learner_reproduces_predictions_and_continues_learning(run_directory):
    learner = Learner.load(run_directory.learner_file)
    expected = dict(np.load(run_directory.path / "expected.npz"))
    images = expected["images"]
    np.testing.assert_allclose(learner.predict_proba(images), expected["default"], atol=1e-4)
    np.testing.assert_allclose(learner.predict_proba(images, using="live"), expected["live"], atol=1e-4)
    assert learner.memory_sample_count == 12
    learner.learn(images, ["new"] * len(images))
    assert sorted(learner.classes) == [*(f"class {index}" for index in range(6)), "new"]


def test_run_directory_opens(run_directory):
    for predictor, scores in run_directory.summary()["models"].items():
        derived = final_scores(run_directory.trace(), predictor)
        derived["recency_bias"] = metrics.recency_bias(run_directory.task_confusion(predictor))
        assert {key: derived[key] for key in scores} == pytest.approx(scores)
    assert f"{run_directory.summary()['method']} on colours" in write_report(run_directory).read_text("utf-8")
    config = load_config(run_directory.config_file, data="fashion-mnist-mini")
    assert config.model_dump(include={"momentum", "holdout", "averages"}) == Learner.load(
        run_directory.learner_file
    ).recipe.model_dump(include={"momentum", "holdout", "averages"})


def test_stored_checkpoints_reproduce_ensemble_accuracy():
    run_directory = RunFolder(STORED_DIRECTORY / "format-1-ensemble")
    checkpoints = Checkpoints(run_directory.checkpoints_directory)
    assert checkpoints.accuracy(range(len(checkpoints))) == run_directory.summary()["ensemble"]["acc"]


@pytest.mark.parametrize("method", ["dvc+mtd", "gsa+sdp", "ocm+mkd+ccl-dc", "onpro+snapshot"])
def test_method_state_loads(method):
    learner = Learner.load(
        STORED_DIRECTORY / f"format-1-methods/{method}.safetensors", model=make_tiny_backbone()
    )
    expected = dict(np.load(STORED_DIRECTORY / "format-1-methods/expected.npz"))
    actual = [learner.predict_proba(expected["images"], using=name) for name in learner.predictors]
    np.testing.assert_allclose(actual, expected[method], atol=1e-4)
    learner.learn(expected["images"], range(6))
    assert learner.classes == list(range(6))


def test_frozen_learner_reproduces_predictions_and_continues_learning():
    learner = Learner.load(
        STORED_DIRECTORY / "format-1-frozen/learner.safetensors", model=make_tiny_backbone()
    )
    expected = dict(np.load(STORED_DIRECTORY / "format-1-frozen/expected.npz"))
    images = expected["images"]
    np.testing.assert_allclose(learner.features(images), expected["features"], atol=1e-4)
    np.testing.assert_allclose(learner.predict_proba(images, using="live"), expected["live"], atol=1e-4)
    np.testing.assert_allclose(learner.predict_proba(images), expected["default"], atol=1e-2)
    learner.learn(images, [3, 3, 3])
    assert learner.classes == [0, 1, 2, 3] and learner.memory_sample_count == 12


@pytest.mark.parametrize("method", [None, Steady()])
def test_steady_learner_reproduces_predictions_and_continues_learning(method):
    learner = Learner.load(STORED_DIRECTORY / "format-1-steady/learner.safetensors", method=method)
    assert learner.recipe.options["augment"] == "mild"
    expected = dict(np.load(STORED_DIRECTORY / "format-1-steady/expected.npz"))
    images = expected.pop("images")
    for name, logits in expected.items():
        np.testing.assert_allclose(learner.logits(images, using=name).cpu(), logits, rtol=1e-3, atol=1e-3)
    learner.learn(images, [3, 3, 3])
    assert learner.classes == [0, 1, 2, 3] and not learner.discarded_steps


def test_default_network_has_the_stored_tensor_shapes():
    learner = Learner()
    learner.remember(np.zeros((3, 8, 8, 3), np.uint8), [0, 1, 2])
    shapes = {
        name: [*tensor.shape] for name, tensor in learner.state_dict().items() if name.startswith("network/")
    }
    assert shapes == json.loads((STORED_DIRECTORY / "format-1-steady/wide-cnn-shapes.json").read_bytes())


def test_unfinished_run_resumes_and_matches_uninterrupted_run(tmp_path):
    run_directory = RunFolder(shutil.copytree(STORED_DIRECTORY / "format-1-unfinished", tmp_path / "run"))
    config, progress = load_config(run_directory.config_file), []
    resumed = run(config, run_directory.path, progress.append)
    uninterrupted = run(config, tmp_path / "uninterrupted")
    assert progress[0].task == 2
    for predictor, scores in uninterrupted.summary()["models"].items():
        assert resumed.summary()["models"][predictor] == pytest.approx(scores, abs=0.02)


@pytest.mark.parametrize("name", ["grayscale", "cropped", "channels-last"])
def test_learner_keeps_its_preprocessing(name):
    directory = STORED_DIRECTORY / "format-1-preprocessing"
    model = nn.Sequential(nn.Conv2d(3, 6, 2, 2), Permute([0, 2, 3, 1])) if name == "channels-last" else None
    learner = Learner.load(directory / f"{name}.safetensors", model=model)
    learner.load_state_dict(learner.state_dict())
    expected = dict(np.load(directory / "expected.npz"))
    for kind in ("color", "uint16", "transparent"):
        np.testing.assert_allclose(learner.features(expected[kind]), expected[f"{name}/{kind}"], atol=1e-5)
    learner.learn(expected["color"], [3, 3, 3])
    assert learner.classes == [0, 1, 2, 3]


def test_format_1_frozen_learner_corrects_new_examples_and_older_classes():
    path = STORED_DIRECTORY / "format-1-frozen/learner.safetensors"
    learner, images = Learner.load(path, model=make_tiny_backbone()), make_images([0, 1, 2, 5])
    expected = learner.predict_proba(images)
    learner.learn(images, [0, 1, 1, "new"])
    learner.load_state_dict(learner.state_dict())
    assert learner.has_anonymous_examples and learner.example_count == 4
    assert learner.predict(images[3:]) == ["new"]
    assert learner.forget(images) == 4 and learner.classes == [0, 1, 2]
    np.testing.assert_allclose(learner.predict_proba(images), expected, atol=1e-4)
    learner.merge_classes([0], "merged")
    learner.remove_class(1)
    assert learner.predict(images[[0, 2]]) == ["merged", 2]
    for label in learner.classes:
        learner.remove_class(label)
    assert not learner.has_anonymous_examples
    assert not any(name.startswith("anonymous/") for name in learner.state_dict())


@pytest.mark.parametrize("name", ["format-1-steady", "format-1-frozen"])
def test_format_1_state_dict_loads_with_the_current_defaults(name):
    path = STORED_DIRECTORY / name / "learner.safetensors"
    checkpoint, images = Checkpoint.read(path), np.load(path.with_name("expected.npz"))["images"]
    model = {"model": make_tiny_backbone()} if checkpoint.settings["frozen"] else {}
    learner = Learner(**model, frozen=True) if model else Learner(**checkpoint.settings | {"options": {}})
    learner.load_state_dict(checkpoint.state)
    np.testing.assert_allclose(learner.logits(images), Learner.load(path, **model).logits(images), atol=1e-4)


@pytest.mark.parametrize("name", ["frozen", "trained"])
def test_format_2_learner_keeps_its_examples_and_corrections(name):
    directory = STORED_DIRECTORY / "format-2"
    learner = Learner.load(directory / f"{name}.safetensors", model=make_tiny_backbone())
    expected, examples = dict(np.load(directory / "expected.npz")), learner.list_examples()
    assert learner.classes == ["merged", 1, 2] and learner.sources == {examples[0].id: ["a.png"]}
    assert np.array_equal(np.array(examples, str), expected[f"{name}/examples"])
    if name == "trained":
        np.testing.assert_allclose(
            learner.predict_proba(expected["images"]), expected["trained/probabilities"], atol=1e-4
        )
    else:
        photos = make_images([0, 1, 2, 3, 4] * 4)
        rebuilt = Learner(model=make_tiny_backbone(), frozen=True, half_life=50)
        rebuilt.learn([(photos[int(key.removeprefix("photo "))], label) for key, label in examples[:-1]])
        rebuilt.learn(make_images([1], seed=2), [1], [examples[-1].id])  # This one is in the journal.
        actual = learner.predict_proba(expected["images"])[
            :, list(map(learner.classes.index, rebuilt.classes))
        ]
        np.testing.assert_allclose(actual, rebuilt.predict_proba(expected["images"]), atol=1e-3)
