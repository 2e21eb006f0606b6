"""Frozen and pretrained backbones, and the discriminant."""

from itertools import product

import numpy as np
import pytest
import timm
import torch
from helpers import TIMM_MODEL, is_same_state, make_images, make_small_learner, make_tiny_backbone
from PIL import Image

from steadylearn import Learner
from steadylearn.checkpoint import Checkpoint, find_former_defaults
from steadylearn.contracts import check_method
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config
from steadylearn.experiment.experiment import Experiment
from steadylearn.recipe import resolve_recipe

LABELS = [0, 1, 2, 3] * 6


def test_frozen_model_is_unchanged_and_encodes_each_image_once():
    model, batch_sizes = make_tiny_backbone(), []
    model.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    learner = make_small_learner("er+mkd", model=model, frozen=True)
    learner.learn(make_images(LABELS), LABELS)
    batch_sizes.clear()
    learner.learn(make_images(LABELS, seed=1), LABELS)
    assert sum(batch_sizes) == len(LABELS)
    assert is_same_state(learner.trainer.encoder.network.backbone.state_dict(), model.state_dict())
    assert learner.state_dict()["memory/fields/images"].shape == (40, 8)


def test_frozen_learner_passes_the_contracts():
    check_method("rar", model=make_tiny_backbone().requires_grad_(False))


def test_checkpoint_without_frozen_setting_loads_as_not_frozen(tmp_path):
    model = make_tiny_backbone().requires_grad_(False)
    learner = make_small_learner(model=model, frozen=False)
    learner.learn(make_images(LABELS), LABELS)
    learner.save(path := tmp_path / "learner")
    checkpoint = Checkpoint.read(path)
    del checkpoint.settings["frozen"], checkpoint.settings["discriminant"]
    checkpoint.write(path)
    loaded = Learner.load(path, model=model)
    assert is_same_state(loaded.state_dict(), learner.state_dict()) and loaded.predictors == [
        "live",
        "ema:0.99",
    ]


def fit_reference_discriminant(features, labels, prior=None):
    """Return the class means, class counts, inverse regularized scatter matrix, and diagonal prior."""
    counts = np.bincount(labels)
    means = np.stack([features[labels == label].mean(0) for label in range(len(counts))])
    residuals = features - means[labels]
    if prior is None:
        degrees_of_freedom = len(labels) - len(counts)
        log_variances = np.log(
            (np.square(residuals).sum(0) + 50 * features.var(0)) / (degrees_of_freedom + 50)
        )
        prior = len(log_variances) * np.exp(
            (degrees_of_freedom * log_variances + 50 * log_variances.mean()) / (degrees_of_freedom + 50)
        )
    return means, counts, np.linalg.inv(residuals.T @ residuals + np.diag(prior)), prior


def compute_distances(example, means, inverse):
    return np.einsum("cd,de,ce->c", example - means, inverse, example - means)


@pytest.mark.parametrize("exponents", [(0, 0.5, 1), (0.5, 1)])
def test_discriminant_matches_reference_formula_in_any_order(exponents, monkeypatch):
    monkeypatch.setattr("steadylearn.engine.fitted_heads._NORMALIZATION_EXPONENTS", exponents)
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(20), 2 + np.arange(20) % 5)
    residuals = generator.normal(size=(len(labels), 30)) @ generator.normal(size=(30, 30)) / 3
    features = (100 + generator.normal(size=(20, 30))[labels] + residuals).astype(np.float32)
    centered = features - features.mean(0, dtype=np.float64)
    means, counts, inverse, prior = fit_reference_discriminant(centered, labels)
    leave_one_out_fits = [
        fit_reference_discriminant(np.delete(centered, index, 0), np.delete(labels, index), prior)[:3]
        for index in range(len(labels))
    ]
    cases = list(zip(centered, labels, leave_one_out_fits, strict=True))
    noise = np.mean(
        [
            compute_distances(example, fit_means, fit_inverse)[label]
            * fit_counts[label]
            / (fit_counts[label] + 1)
            for example, label, (fit_means, fit_counts, fit_inverse) in cases
        ]
    )
    signal = np.mean(compute_distances(0, means, inverse) - noise / counts)

    def compute_scores(example, exponent, means, counts, fit_inverse):
        shrunk = means * (signal / (signal + noise / counts))[:, None]
        normalized = shrunk * (signal / compute_distances(0, shrunk, inverse))[:, None] ** (exponent / 2)
        return -compute_distances(example, normalized, fit_inverse) / 2

    def compute_loss(scale, exponent):
        logits = scale * torch.tensor(leave_one_out_scores[exponent])
        return torch.nn.functional.cross_entropy(logits, torch.tensor(labels), label_smoothing=1 / 82)

    leave_one_out_scores = {
        exponent: np.array([compute_scores(example, exponent, *fit) for example, _, fit in cases])
        for exponent in exponents
    }
    scales = (len(labels) - 20 + 30) * 2 ** (-np.arange(36) / 3)
    scale, exponent = min(product(scales, leave_one_out_scores), key=lambda choice: compute_loss(*choice))
    logits = np.array(
        [scale * compute_scores(example, exponent, means, counts, inverse) for example in centered]
    )
    expected = np.pad(torch.from_numpy(logits).softmax(1), ((0, 0), (0, 1)))

    for order in (np.arange(len(labels)), generator.permutation(len(labels))):
        learner = Learner(model="linear", classes=range(21), learning_rate=1e-6, track_examples=False)
        for indices in np.array_split(order, 9):
            learner.learn(features[indices], labels[indices])
        assert np.allclose(learner.predict_proba(features), expected, atol=1e-3)


def test_discriminant_handles_one_example_class_among_large_classes():
    generator = np.random.default_rng(0)
    centers = 0.5 * generator.normal(size=(10, 200))
    train_labels, test_labels = np.append(np.arange(900) % 9, 9), np.arange(1000) % 10
    learner = Learner(model="linear", passes=1)
    learner.learn(centers[train_labels] + generator.normal(size=(901, 200)), train_labels)
    is_correct = learner.predict(centers[test_labels] + generator.normal(size=(1000, 200))) == test_labels
    assert is_correct[test_labels == 9].mean() > 0.5 and is_correct[test_labels < 9].mean() > 0.9


def test_discriminant_separates_collinear_class_means():
    labels = np.arange(500) % 5
    features = (labels + np.random.default_rng(0).normal(0, 0.1, (3, 500))).T.astype(np.float32)
    learner = Learner(model="linear", passes=1)
    learner.learn(features[:250], labels[:250])
    assert learner.predict(features[250:]) == labels[250:].tolist()


def test_discriminant_is_calibrated():
    generator = np.random.default_rng(0)
    labels = np.arange(2100) % 10
    features = 0.25 * generator.normal(size=(10, 200))[labels] + generator.normal(size=(2100, 200))
    learner = Learner(model="linear")
    learner.learn(features[:100], labels[:100])
    probabilities = learner.predict_proba(features[100:])
    accuracy = np.mean(probabilities.argmax(1) == labels[100:])
    assert 0.4 < accuracy < 0.9 and abs(probabilities.max(1).mean() - accuracy) < 0.1


def test_discriminant_predicts_a_class_from_one_possibly_repeated_image():
    learner = make_small_learner(model=make_tiny_backbone(), frozen=True)
    for label in (0, 1, 1, 2):
        learner.learn(make_images([label]), [label])
        assert learner.predict(make_images([label], seed=1)) == [label]


def test_discriminant_requires_a_frozen_model():
    with pytest.raises(InputError, match="frozen=True"):
        Learner(discriminant=True)


@pytest.mark.parametrize(
    ("settings", "transform_settings"),
    [
        ({}, {"crop_mode": "squash", "crop_pct": 1.0}),
        ({"centre_crop": None}, {"crop_mode": "squash", "crop_pct": 1.0}),
        ({"centre_crop": 0.95}, {}),
        ({"centre_crop": 0.9, "crop_mode": "border"}, {"crop_mode": "border", "crop_pct": 0.9}),
    ],
)
def test_timm_model_matches_timm_transform_and_is_downloaded_once(
    settings, transform_settings, downloaded_models, tmp_path
):
    photos = [Image.fromarray(image).resize((90, 70)) for image in make_images(LABELS[:4])]
    learner = Learner(model=TIMM_MODEL.partition(".")[0].upper(), **settings)
    learner.learn(photos, LABELS[:4])
    learner.save(tmp_path / "learner")
    features = Learner.load(tmp_path / "learner").features(photos)
    assert len(downloaded_models) == 1 and learner.recipe.model == TIMM_MODEL

    model = timm.create_model(downloaded_models[0], True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(transform_settings, model=model))
    assert torch.allclose(features, model(torch.stack(list(map(transform, photos)))), atol=1e-5)


def test_timm_model_can_be_fine_tuned(downloaded_models):
    learner = Learner(model=TIMM_MODEL, frozen=False, image_size=32, batch_size=8)
    learner.learn(make_images(LABELS), LABELS)
    initial_weight = timm.create_model(downloaded_models[0], True, num_classes=0).conv1[0].weight
    assert 0 < (learner.trainer.network.backbone.conv1[0].weight - initial_weight).abs().max() < 1e-3
    assert learner.default_predictor == "steady"


def test_unknown_or_unavailable_timm_model_is_named_in_the_error(monkeypatch):
    with pytest.raises(InputError, match=r"Did you mean 'resnet18\.a1_in1k'"):
        Learner(model="timm/resnet18.a1_in1")
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: 1 / 0)
    learner = Learner(model=TIMM_MODEL)
    with pytest.raises(OSError, match=f"weights of {TIMM_MODEL}"):
        learner.learn(make_images([0]), [0])
    assert learner.classes == []


def test_preset_does_not_override_timm_settings():
    frozen, fine_tuned = (
        Experiment(
            load_config(
                "soutif2023", data="fashion-mnist-mini", tasks=2, model=TIMM_MODEL, frozen=frozen_setting
            ),
            load_dataset("fashion-mnist-mini"),
        ).config
        for frozen_setting in (None, False)
    )
    assert frozen.mean == fine_tuned.mean == Learner(model=TIMM_MODEL).recipe.mean
    assert (frozen.precision, fine_tuned.optimizer, fine_tuned.learning_rate) == ("fp32", "adamw", 1e-4)


def test_module_is_not_frozen_if_the_method_needs_images():
    assert not Learner("ocm+mkd", model=make_tiny_backbone().requires_grad_(False)).recipe.frozen


def test_timm_crop_mode_applies_only_with_centre_crop():
    model = "timm/convnext_large_mlp.clip_laion2b_soup_ft_in12k_in1k_384"
    assert timm.get_pretrained_cfg(model.removeprefix("timm/")).crop_mode == "squash"
    default, cropped = resolve_recipe({"model": model}), resolve_recipe({"model": model, "centre_crop": 0.9})
    assert (default.centre_crop, default.interpolation) == (None, "bicubic")
    assert (cropped.centre_crop, cropped.crop_mode) == (0.9, "squash")


def test_vision_transformer_accepts_another_image_size(downloaded_models, tmp_path):
    learner = Learner(model="timm/test_vit3.r160_in1k", image_size=(32, 48), passes=1, memory=8)
    learner.learn(make_images(LABELS[:4]), LABELS[:4])
    learner.save(tmp_path / "learner")
    assert learner.trainer.encoder.network.backbone.patch_embed.grid_size == (2, 3)
    assert Learner.load(tmp_path / "learner").predict(make_images(LABELS[:4])) == LABELS[:4]
    assert len(downloaded_models) == 1


def test_former_defaults_are_found_only_in_settings_of_release_0_3():
    stored = {"method": "steady", "options": {"augment": "mild"}, "model": TIMM_MODEL, "centre_crop": 0.95}
    assert find_former_defaults(stored) == {"centre_crop", "options.augment"}
    assert find_former_defaults(stored | {"method": "rar", "centre_crop": 0.5}) == set()
    assert find_former_defaults(stored | {"crop_mode": "center"}) == set()
