"""The default method and its components."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import make_images, make_small_learner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from steadylearn import Learner, WeightAverage
from steadylearn.averaging import step_shares
from steadylearn.engine.optimizer import Optimizer, orthogonalize_matrix
from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config, resolve_run_config
from steadylearn.methods.steady import AugmentationGate, ClassMeans
from steadylearn.networks import Whitening, to_pixels
from steadylearn.recipe import Recipe


def test_steady_is_the_default_and_has_at_most_1_2_million_parameters():
    learner = Learner(classes=range(100))
    assert (learner.recipe.method, learner.predictors) == ("steady", ["live", "steady", "ema:0.99"])
    learner.remember(make_images([0], 32), [0])
    assert sum(weight.numel() for weight in learner.trainer.network.parameters()) <= 1_200_000


@pytest.mark.parametrize(("preset", "batch_size"), [("soutif2023", 32), ("wang2024", 10), ("michel2024", 10)])
def test_presets_set_only_the_stream_and_memory_of_steady(preset, batch_size):
    config, default_recipe = resolve_run_config(load_config(preset, method="steady")), Learner().recipe
    assert (config.batch_size, config.memory) == (batch_size, 2000)
    for name in ("model", "optimizer", "learning_rate", "weight_decay", "new_rows", "std"):
        assert getattr(config, name) == getattr(default_recipe, name)
    assert load_config(preset, method="steady", model="resnet18").model == "resnet18"


def test_default_hyperparameters_apply_only_to_compatible_optimizers():
    muon, adamw, adam, sgd = (Learner(optimizer=name).recipe for name in ("muon", "adamw", "adam", "sgd"))
    assert (adam.learning_rate, adam.weight_decay) == (muon.learning_rate, 0)
    assert (adamw.learning_rate, adamw.weight_decay) == (muon.learning_rate, muon.weight_decay)
    assert (sgd.learning_rate, sgd.weight_decay) == (0.1, 0)


@pytest.mark.parametrize("image_count", [1, 6])
def test_new_class_is_predicted_after_one_call_without_forgetting(image_count):
    learner = make_small_learner("steady")
    learner.learn(make_images([0, 1, 2] * 40), [0, 1, 2] * 40)
    learner.learn(make_images([4] * image_count), [4] * image_count)
    assert learner.predict(make_images([0, 1, 2, 4] * 5, seed=1)) == [0, 1, 2, 4] * 5


@pytest.mark.parametrize("settings", [{}, {"model": "linear"}, {"nearest_mean": True}])
def test_enclosing_autocast_does_not_change_predictions(settings):
    learner, images = make_small_learner("steady", **settings), make_images([0, 1] * 4)
    learner.learn(images, [0, 1] * 4)
    reference = deepcopy(learner)
    for name in learner.predictors:
        with torch.autocast("cpu", torch.bfloat16):
            actual = learner.predict_proba(images, using=name)
        assert np.array_equal(actual, reference.predict_proba(images, using=name))


def test_probabilities_are_valid_with_one_class_and_with_empty_classes():
    learner = make_small_learner("steady", classes=["declared"])
    learner.remember(make_images([0]), ["a"])
    assert learner.predict_proba(make_images([0])).sum() == pytest.approx(1)
    learner.learn(make_images([0]), ["a"])
    assert learner.predict_proba(make_images([0, 1])).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 9, 1), (32, 32, 3)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
def test_folded_wide_cnn_matches_the_unfolded_network(shape, precision, tolerance):
    learner = Learner(precision=precision, passes=1, image_size=shape[:2], uniform_inputs=True)
    images = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    learner.learn(images, [0, 1] * 3)
    network = learner.trainer.averages["ema:0.99"].model
    expected = network.outputs(to_pixels(torch.from_numpy(images))).features
    assert (learner.features(images, using="ema:0.99") - expected).norm() < tolerance * expected.norm()


def make_confusable_batch(difference, generator, size):
    """Return images of two classes that differ only by a transform of the "mild" pipeline."""
    labels = generator.integers(2, size=size)
    images = generator.normal(120, 6, (size, 8, 8, 3))
    for image, label in zip(images, labels, strict=True):
        match difference:
            case "mirroring":
                image += np.linspace(-60, 60, 8)[:, None] * (1 - 2 * label)
            case "brightness":
                image *= 1 + 0.06 * label
            case "saturation":
                image += np.array([50, 0, -50]) * (1 + 0.1 * label)
            case "position":
                image[3 + label] += 80
    return images.astype(np.uint8), labels


@pytest.mark.parametrize("difference", ["mirroring", "brightness", "saturation", "position"])
def test_default_separates_classes_that_differ_by_an_augmentation(difference):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    learner, generator = Learner(model=model, averages=[], precision="fp32"), np.random.default_rng(0)
    learner.learn(*make_confusable_batch(difference, generator, 256))
    images, labels = make_confusable_batch(difference, generator, 200)
    assert np.mean(learner.predict(images) == labels) >= 0.97


def test_only_steady_accepts_adaptive_augmentation():
    with pytest.raises(InputError, match="augment"):
        Learner("rar", options={"augment": "adaptive"})


def measure_augmented_fractions(gate, classes):
    labels = torch.tensor(classes).repeat_interleave(1000)
    return gate.sample_mask(labels, torch.Generator().manual_seed(0)).view(-1, 1000).float().mean(1)


def update_gate(gate, label, probabilities, weight=1.0):
    """Run five steps on four images of class `label`, with predicted `probabilities` by class."""
    logits = torch.zeros(4, len(gate.scores))
    logits[:, list(probabilities)] = torch.tensor(list(probabilities.values()))
    for _ in range(5):
        gate.update_scores(logits.log(), torch.full((4,), label), torch.full((4,), weight), 1)


@pytest.mark.parametrize(("capacity", "label", "confused_label"), [(16, 1, 2), (2048, 1500, 2000)])
def test_gate_disables_only_the_confused_pair_and_enables_it_again(capacity, label, confused_label):
    gate, classes = AugmentationGate(), [label, confused_label, 0]
    gate.reserve_classes(capacity)
    update_gate(gate, label, {label: 0.5, confused_label: 0.5})
    gate.reserve_classes(2 * capacity)
    assert gate.scores.shape[1] <= 1024
    assert measure_augmented_fractions(gate, classes).tolist() == pytest.approx([0, 0, 1], abs=0.04)
    update_gate(gate, label, {label: 1.0}, weight=2.0)
    assert measure_augmented_fractions(gate, classes).min() > 0.98


def test_gate_ignores_diffuse_errors_and_unaugmented_images():
    gate = AugmentationGate()
    gate.reserve_classes(16)
    update_gate(gate, 0, {0: 0.5, 1: 0.15, 2: 0.15, 3: 0.1, 4: 0.1})
    update_gate(gate, 5, {6: 1.0}, weight=0.0)
    assert not gate.scores.any()


def test_gate_scores_decay_without_new_evidence():
    gate = AugmentationGate()
    gate.reserve_classes(16)
    update_gate(gate, 0, {1: 1.0})
    for _ in range(40):
        update_gate(gate, 2, {2: 1.0})
    assert measure_augmented_fractions(gate, [0, 1]).min() > 0.95


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_orthogonalize_applies_the_polynomial_to_the_singular_values(row_count, column_count, seed):
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.randn(row_count, column_count, dtype=torch.float64, generator=generator)
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert torch.allclose(orthogonalize_matrix(matrix, torch.float64), left * values @ right)


@pytest.mark.parametrize("step_fraction", [1, 0.25])
def test_muon_scales_updates_by_the_radius_and_skips_non_finite_steps(step_fraction):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 6, 1), nn.Conv2d(6, 12, 3))
    nn.init.zeros_(hidden_weight := network[1].weight)
    optimizer = Optimizer({"": network}, Recipe(optimizer="muon", learning_rate=0.1), "fp32")
    assert [name for name in optimizer.state if "radius" in name] == ["radius/1.weight"]
    images = torch.randn(4, 3, 5, 5)
    optimizer.apply_gradients(network(images).sum(), step_fraction)
    assert float(hidden_weight.detach().norm()) == pytest.approx(0.375 * step_fraction * 2)
    assert (hidden_weight * hidden_weight.grad).sum() < 0
    for _ in range(30):
        optimizer.apply_gradients(network(images).sum(), step_fraction)
    assert float(hidden_weight.detach().norm()) == pytest.approx(2)

    expected = [tensor.clone() for tensor in (*network.parameters(), *optimizer.state.values())]
    assert not optimizer.apply_gradients(network(images).sum() * torch.nan, step_fraction)
    assert all(map(torch.equal, expected, (*network.parameters(), *optimizer.state.values())))


def test_growing_average_covers_a_fraction_of_the_steps_and_converges_to_an_ema():
    for step_count in (100, 400):
        mean_age = step_shares("growing:0.995", step_count) @ np.arange(step_count)[::-1]
        assert mean_age == pytest.approx(step_count / 7, rel=0.05)
    assert step_shares("growing:0.9", 500) == pytest.approx(step_shares("ema:0.9", 500), abs=1e-9)
    model = nn.Linear(1, 1)
    average = WeightAverage(model, "growing:0.995")
    for step in range(30):
        nn.init.constant_(model.weight, step)
        average.update()
    assert float(average.model.weight) == pytest.approx(step_shares("growing:0.995", 30) @ np.arange(30))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_whitening_filters_are_orthonormal(channel_count):
    filters = Whitening(channel_count).filters.flatten(1)
    assert torch.allclose(filters @ filters.T, torch.eye(4 * channel_count), atol=1e-6)


@pytest.mark.parametrize("feature_count", [5, 515])
def test_class_means_match_block_diagonal_lda_with_shrinkage(feature_count):
    labels = torch.arange(60) % 3
    features = torch.randn(60, feature_count, generator=torch.Generator().manual_seed(0)) + labels[:, None]
    class_means = ClassMeans(feature_count)
    class_means.reserve_classes(4)
    class_means.add_features(features, labels, torch.ones(60), 1)
    center, directions, distances = class_means.compute_discriminants()
    actual = directions * distances[:, None]

    means = torch.stack([features[labels == label].mean(0) for label in range(3)])
    residuals, offsets = features - means[labels], means - means.mean(0)
    blocks = residuals.tensor_split(1 + feature_count // 512, 1)
    covariance = torch.block_diag(*(block.T @ block / 60 for block in blocks))
    expected = offsets @ (covariance / 2 + torch.eye(feature_count) * covariance.diag().mean() / 2).inverse()
    assert torch.allclose(distances[:3].square(), (expected * offsets).sum(1), rtol=0.01)
    assert torch.allclose(center, means.mean(0), atol=1e-5)
    assert (actual[:3] - expected).norm() < 0.01 * expected.norm() and not actual[3].any()
