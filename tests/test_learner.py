import signal
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import TIMM_MODEL, is_same_state, make_images, make_small_learner
from PIL import Image
from torch import nn
from torchvision.ops import Permute

from steadylearn import Learner
from steadylearn.errors import InputError
from steadylearn.methods import ER
from steadylearn.recipe import resolve_recipe

LABELS = [0, 1] * 4


def test_default_predictor_is_first_average_if_method_defines_none():
    learner = Learner("rar")
    assert (learner.recipe.method, learner.predictors) == ("rar", ["live", "ema:0.99"])
    learner.learn(make_images(LABELS), LABELS)
    assert torch.equal(
        learner.logits(make_images(LABELS)), learner.logits(make_images(LABELS), using="ema:0.99")
    )
    assert Learner("rar", averages=[]).default_predictor == "live"


def test_progress_is_called_after_each_batch():
    learner, calls = make_small_learner(batch_size=8, memory=20), []
    labels = [0, 1] * 10
    with pytest.raises(InputError, match="progress must be callable"):
        learner.learn(make_images(labels), labels, progress=True)
    learner.learn(
        make_images(labels), labels, progress=lambda count: calls.append((count, learner.memory_sample_count))
    )
    assert calls == [(8, 8), (8, 16), (4, 20)]


@pytest.mark.parametrize("method", ["er", "rar", "er-ace"])
def test_learns_new_classes_and_retains_earlier_classes(method):
    learner, names = (
        make_small_learner(method, averages="ema:0.9", learning_rate=0.02, batch_size=16),
        ["cat", 7, "7", "émeu"],
    )
    for classes in ([0, 1], [2, 3]):
        labels = np.repeat(classes, 320)
        learner.learn(make_images(labels), [names[label] for label in labels])
    test_images = make_images([0, 1, 2, 3], seed=1)
    assert learner.predict(test_images) == learner.classes == names
    probabilities = learner.predict_proba(test_images)
    assert probabilities.argmax(1).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)


def test_declared_classes_are_active_but_have_no_memory_quota():
    learner = make_small_learner(classes=[5, 1, 0], memory=8)
    learner.learn(make_images(LABELS), LABELS)
    assert learner.classes == [5, 1, 0]
    assert learner.predict_proba(make_images([0]))[0, 0] > 0
    assert learner.memory_sample_count == 8


def test_all_input_types_give_the_same_state(tmp_path):
    images = make_images(LABELS)
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    tensor = torch.from_numpy(images).permute(0, 3, 1, 2)
    argument_sets = [
        (images, LABELS),
        (images[:, ::-1].copy()[:, ::-1], np.array(LABELS)),
        (tensor, torch.tensor(LABELS)),
        (tensor / 255, list(torch.tensor(LABELS))),
        (list(tensor), iter(LABELS)),
        (map(Image.fromarray, images), LABELS),
        (paths, LABELS),
        (np.array(paths, str), LABELS),
    ]
    learners = [make_small_learner() for _ in argument_sets]
    for learner, arguments in zip(learners, argument_sets, strict=True):
        learner.learn(*arguments)
        assert is_same_state(learner.state_dict(), learners[0].state_dict())
    for image in (images[0], tensor[0], paths[0], str(paths[0]), Image.fromarray(images[0])):
        assert np.array_equal(learners[0].predict_proba(image), learners[0].predict_proba(images[:1]))
    assert learners[0].predict([]) == []


@pytest.mark.parametrize(
    ("first_images", "settings", "shape"),
    [
        (np.eye(24, 10, dtype=np.uint8).reshape(2, 12, 10), {}, (12, 10, 3)),
        (np.eye(24, 10, dtype=np.uint8).reshape(2, 12, 10), {"uniform_inputs": True}, (12, 10, 1)),
        ([Image.new("L", (640, 480), 100), Image.new("RGB", (300, 900))], {}, (84, 84, 3)),
        (make_images([0, 1]), {"image_size": 16}, (16, 16, 3)),
        (make_images([0, 1]), {"model": nn.Conv2d(1, 4, 3)}, (8, 8, 1)),
    ],
)
def test_first_call_sets_input_shape_and_later_images_are_resized(first_images, settings, shape):
    learner = make_small_learner(**settings)
    learner.learn(first_images, ["a", "b"])
    learner.learn(Image.new("RGB", (17, 11), "white"), "c")
    assert learner.input_shape == shape
    assert learner.predict_proba(make_images([0], side=20)).shape == (1, 3)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (make_images([0, 1]), ["new"], "2 images but 1 labels"),
        (make_images([0, 1]), ["new", 0.5], "label 1 is 0.5"),
        (make_images([0, 1]), np.eye(2, dtype=int), "one per image"),
        (make_images([0, 1]) / 50 - 2, ["new", 0], "floats from 0 to 1"),
        (np.full((1, 8, 8, 3), np.nan), ["new"], "floats from 0 to 1"),
        (np.zeros((1, 8, 8, 7), np.uint8), ["new"], "channels"),
        ([make_images([0])[0], "missing.png"], ["new", 0], "missing.png"),
        ([__file__], ["new"], "Cannot read"),
        (None, ["new"], "got None"),
    ],
)
def test_invalid_input_raises_and_leaves_state_unchanged(images, labels, message):
    learner = make_small_learner()
    for _ in range(2):
        before = learner.state_dict()
        with pytest.raises(InputError, match=message):
            learner.learn(images, labels)
        assert is_same_state(before, learner.state_dict())
        learner.learn(make_images(LABELS), LABELS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "er_ace"}, "Did you mean 'er-ace'"),
        ({"model": "resnet-18"}, "Did you mean 'resnet18'"),
        ({"memroy": 5}, "Did you mean 'memory'"),
        ({"memory": -1}, "memory = -1"),
        ({"memory": 10**9}, "less than or equal"),
        ({"averages": ["ema:2"]}, "decay"),
        ({"options": {"paddin": 1}}, "Did you mean 'padding'"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_invalid_settings_raise_at_construction(settings, message):
    with pytest.raises(InputError, match=message):
        Learner(**settings)


def test_predict_raises_before_learn_and_for_unknown_predictor():
    with pytest.raises(InputError, match="Call learn first"):
        Learner().predict(make_images([0]))
    with pytest.raises(InputError, match=r"live, steady, ema:0\.99"):
        Learner().predict(make_images([0]), using="best")


@contextmanager
def use_float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), use_float64_default]
)
def test_results_are_independent_of_global_torch_modes(mode):
    actual, expected = make_small_learner(), make_small_learner()
    with mode():
        actual.learn(make_images(LABELS), LABELS)
        probabilities = actual.predict_proba(make_images(LABELS))
    expected.learn(make_images(LABELS), LABELS)
    assert np.array_equal(probabilities, expected.predict_proba(make_images(LABELS)))
    for learner in (actual, expected):
        learner.learn(make_images(LABELS), LABELS)
    assert is_same_state(actual.state_dict(), expected.state_dict())


class ViewModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, pixels):
        return self.conv(pixels).view(len(pixels), -1)


def test_custom_model_may_use_view_and_is_not_modified():
    model = ViewModel()
    before = model.conv.weight.clone()
    learner = make_small_learner(model=model)
    learner.learn(make_images(LABELS), LABELS)
    assert torch.equal(model.conv.weight, before)
    assert not torch.equal(learner.trainer.network.backbone.conv.weight, before)
    assert len(learner.predict(make_images(LABELS))) == len(LABELS)


class SqueezeModel(nn.Sequential):
    def forward(self, pixels):
        return super().forward(pixels).mean((2, 3), keepdim=True).squeeze()


@pytest.mark.parametrize("method", ["rar", "er-ace"])
@pytest.mark.parametrize(
    "model",
    [
        "slim-resnet18",
        nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.LazyBatchNorm1d()),
        SqueezeModel(nn.Conv2d(3, 4, 3)),
    ],
)
def test_batches_of_one_image(method, model):
    learner = make_small_learner(method, model=model)
    for labels in ([0], [1], [0, 1, 2] * 3):
        learner.learn(make_images(labels), labels)
    assert learner.predict_proba(make_images([0])).sum() == pytest.approx(1)


def test_partial_batch_updates_batch_norm_proportionally():
    learner = make_small_learner("er", model=nn.BatchNorm2d(3), passes=1)
    learner.learn(np.full((2, 8, 8, 3), 255, np.uint8), [0, 1])
    assert learner.trainer.network.backbone.running_mean.tolist() == pytest.approx([0.1 * 2 / 8] * 3)


def test_module_without_trainable_parameters_is_frozen():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).requires_grad_(False)
    learner = make_small_learner(model=model)
    learner.learn(make_images(LABELS), LABELS)
    assert is_same_state(learner.trainer.encoder.network.backbone.state_dict(), model.state_dict())


def test_three_grayscale_images_are_not_read_as_one_color_image():
    learner, grayscale = make_small_learner(model=nn.Conv2d(3, 4, 3)), make_images(LABELS)[..., 0]
    learner.learn(grayscale, LABELS)
    learner.load_state_dict(learner.state_dict())
    assert len(learner.predict(grayscale[:3])) == 3


class InterruptingER(ER):
    def loss(self, network, plan):
        if (plan.stream.labels == 2).any():
            signal.raise_signal(signal.SIGINT)
        return super().loss(network, plan)


def test_keyboard_interrupt_is_deferred_to_end_of_batch():
    interrupted, uninterrupted = make_small_learner(InterruptingER()), make_small_learner(ER())
    with pytest.raises(KeyboardInterrupt):
        interrupted.learn(make_images([0, 1, 2]), [0, 1, 2])
    uninterrupted.learn(make_images([0, 1, 2]), [0, 1, 2])
    assert is_same_state(interrupted.state_dict(), uninterrupted.state_dict())


def test_deep_copy_is_independent():
    learner = make_small_learner()
    learner.learn(make_images(LABELS), LABELS)
    before = learner.logits(make_images(LABELS))
    copy = deepcopy(learner)
    copy.learn(make_images(LABELS), LABELS)
    assert torch.equal(learner.logits(make_images(LABELS)), before)
    learner.learn(make_images(LABELS), LABELS)
    assert is_same_state(copy.state_dict(), learner.state_dict())


@pytest.mark.parametrize("settings", [{"method": "steady"}, {"method": "ocm+mkd"}, {"model": "linear"}])
def test_learner_is_created_and_loaded_under_float64_default(settings, tmp_path):
    def train_and_reload(path):
        learner = make_small_learner(passes=1, **settings)
        learner.learn(make_images(LABELS), LABELS)
        learner.save(path)
        return Learner.load(path).predict_proba(make_images(LABELS))

    with use_float64_default():
        actual = train_and_reload(tmp_path / "float64")
    assert np.array_equal(actual, train_and_reload(tmp_path / "float32"))


@pytest.mark.parametrize(
    "settings", [{}, {"method": "er+mkd", "optimizer": "adam"}, {"model": "linear"}, {"model": TIMM_MODEL}]
)
def test_resolve_recipe_is_idempotent_and_matches_learner(settings):
    recipe = resolve_recipe(settings)
    assert recipe == Learner(**settings).recipe == resolve_recipe(recipe.model_dump(mode="json"))


def test_incompatible_add_ons_raise_at_construction():
    with pytest.raises(InputError, match="mtd"):
        Learner("er+sdp+mtd")


@pytest.mark.parametrize(("channel_count", "width"), [(6, 8), (4, 8), (6, 12), (4, 12)])
def test_channel_axis_of_feature_maps_is_detected(channel_count, width):
    conv, images = nn.Conv2d(3, channel_count, 2, 2), make_images(LABELS, side=12)[:, :8, :width]
    with torch.no_grad():
        expected = conv(torch.tensor(images).permute(0, 3, 1, 2) / 255).mean((2, 3))
    for model in (conv, nn.Sequential(conv, Permute([0, 2, 3, 1]))):
        learner = make_small_learner(model=model, frozen=True, passes=1)
        learner.learn(images, LABELS)
        torch.testing.assert_close(learner.features(images), expected)


def test_ambiguous_channel_axis_requires_feature_layout():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 20), nn.Unflatten(1, (2, 2, 5)))
    with pytest.raises(InputError, match=r"\(2, 2, 2, 5\) is ambiguous. Set feature_layout"):
        make_small_learner(model=model).learn(make_images(LABELS), LABELS)
    for feature_layout, feature_count in (("channels-first", 2), ("channels-last", 5)):
        learner = make_small_learner(model=model, feature_layout=feature_layout)
        learner.remember(make_images(LABELS), LABELS)
        assert learner.features(make_images([0])).shape == (1, feature_count)


class AuxiliaryOutputModel(nn.Conv2d):
    def forward(self, pixels):
        feature_maps = super().forward(pixels)
        return (feature_maps, feature_maps) if self.training else feature_maps


def test_invalid_training_output_adds_no_classes():
    learner = make_small_learner(model=AuxiliaryOutputModel(3, 4, 3))
    with pytest.raises(InputError, match="got tuple in training mode"):
        learner.learn(make_images(LABELS), LABELS)
    assert (learner.classes, learner.input_shape) == ([], None)
    frozen_learner = make_small_learner(model=AuxiliaryOutputModel(3, 4, 3), frozen=True)
    frozen_learner.learn(make_images(LABELS), LABELS)
    assert frozen_learner.classes == [0, 1]
