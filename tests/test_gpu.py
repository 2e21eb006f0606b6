"""Tests that require a CUDA GPU."""

import numpy as np
import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner, write_dataset

from steadylearn import Learner, WeightAverage
from steadylearn.contracts import check_method
from steadylearn.engine.device import use_deterministic_convolutions
from steadylearn.experiment.config import load_config
from steadylearn.experiment.run import run, run_seeds
from steadylearn.networks import to_pixels

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


def train_learner(device="cuda", grayscale=False, **settings):
    learner = make_small_learner(device=device, capture=True, uniform_inputs=True, **settings)
    labels = list(range(4)) * 16
    learner.learn(make_images(labels, 32)[..., : 1 if grayscale else 3], labels)
    return learner


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm())


@pytest.mark.parametrize("method", ["steady", "rar", "gsa", "onpro"])
def test_contracts_hold_on_cuda(method):
    check_method(method, device="cuda", passes=1)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
@pytest.mark.parametrize(
    ("model", "grayscale"),
    [("slim-resnet18", False), ("wide-cnn", False), ("small-cnn", True), ("resnet18-imagenet", False)],
)
def test_optimized_inference_matches_unfolded_network(model, grayscale, precision, tolerance):
    learner = train_learner(model=model, grayscale=grayscale, precision=precision, learning_rate=0.01)
    network = learner.trainer.averages["ema:0.99"].model
    for seed, image_count in enumerate([1, 100, 129, 5, 400, 400, 400, 400]):
        images = make_images(np.arange(image_count) % 4, 32, seed)[..., : 1 if grayscale else 3]
        with use_deterministic_convolutions():
            expected = network(to_pixels(torch.from_numpy(images.copy()).cuda()))[:, :4]
        assert compute_relative_error(learner.logits(images), expected) < tolerance
    assert learner.trainer.predictors.graphs.replay_count > 0


@pytest.mark.parametrize(("source_device", "target_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_saved_learner_loads_on_other_device(source_device, target_device, tmp_path):
    learner, images = train_learner(source_device, model="slim-resnet18"), make_images([0, 1, 2, 3], 32, 1)
    learner.save(tmp_path / "learner")
    loaded_learner = Learner.load(tmp_path / "learner", device=target_device)
    assert compute_relative_error(loaded_learner.logits(images), learner.logits(images)) < 1e-4
    loaded_learner.learn(images, [0, 1, 2, 4])
    assert loaded_learner.classes == [0, 1, 2, 3, 4] and loaded_learner.discarded_steps == 0


def test_weight_average_matches_cpu():
    models = [torch.nn.Linear(5, 3).to(device) for device in ("cpu", "cuda")]
    averages = [WeightAverage(model, "ema:0.9") for model in models]
    for weights in torch.randn(20, 3, 5, generator=torch.Generator().manual_seed(0)):
        for model, average in zip(models, averages, strict=True):
            model.weight.data.copy_(weights)
            average.update()
    assert compute_relative_error(averages[1].model.weight, averages[0].model.weight) < 1e-6


@pytest.fixture
def config(tmp_path):
    data_path = write_dataset(tmp_path / "data", classes=20, per_class=40)
    settings = {"model": "small-cnn", "tasks": 4, "memory": 60, "batch_size": 8, "validation": 0.25}
    return load_config(data=str(data_path), device="cuda", capture=True, **settings)


def assert_same_run(first_directory, second_directory):
    for split, counts in first_directory.trace().splits.items():
        assert np.array_equal(counts.correct, second_directory.trace().splits[split].correct)
    states = (
        Learner.load(directory.learner_file).state_dict() for directory in (first_directory, second_directory)
    )
    assert is_same_state(*states)


def test_concurrent_seeds_match_sequential_eager_runs(config, tmp_path):
    for seed, directory in enumerate(run_seeds(config, 3, tmp_path / "concurrent")):
        single_run_directory = run(
            config.model_copy(update={"seed": seed, "capture": False}), tmp_path / f"sequential-{seed}"
        )
        assert_same_run(directory, single_run_directory)
        assert (
            directory.summary()["captured_batches"] > 25
            and single_run_directory.summary()["captured_batches"] == 0
        )


def test_streamed_validation_images_match_device_resident_images(config, tmp_path, monkeypatch):
    resident_run_directory = run(config, tmp_path / "resident")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    assert_same_run(resident_run_directory, run(config, tmp_path / "streamed"))
