"""Networks, CPU kernels, the optimizer, and the rollback of non-finite steps."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from steadylearn.engine import resolve_precision
from steadylearn.engine.cpu_kernels import PackedBatchNorm
from steadylearn.engine.optimizer import Optimizer
from steadylearn.errors import DiscardedStepWarning
from steadylearn.networks import BACKBONES, Classifier, to_pixels
from steadylearn.recipe import Recipe

LABELS = [0, 1, 2, 3] * 6


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [("slim-resnet18", 1_109_240), ("resnet18", 11_220_132), ("resnet18-imagenet", 11_227_812)],
)
def test_parameter_counts_with_100_classes(name, expected_count):
    network = Classifier(BACKBONES[name](3), (32, 32, 3), [0.0], [1.0])
    backbone_parameter_count = sum(weight.numel() for weight in network.backbone.parameters())
    assert backbone_parameter_count + 100 * (network.head.weight.shape[1] + 1) == expected_count


@pytest.mark.parametrize("use_onednn", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_folded_inference_matches_unfolded_network(precision, tolerance, use_onednn, monkeypatch):
    if not use_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    learner = make_small_learner(model="slim-resnet18", precision=precision, learning_rate=0.01)
    images = make_images(LABELS, side=8)
    for _ in range(2):  # The second iteration refreshes stale snapshots.
        learner.learn(images, LABELS)
        trainer = learner.trainer
        for name, network in {
            "live": trainer.network,
            "ema:0.99": trainer.averages["ema:0.99"].model,
        }.items():
            expected = deepcopy(network).eval()(to_pixels(torch.from_numpy(images)))[:, :4]
            assert (learner.logits(images, using=name) - expected).norm() < tolerance * expected.norm()
    assert torch.equal(learner.logits(learner.preprocess(images)), learner.logits(images))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@given(st.integers(1, 6), st.integers(1, 40), st.sampled_from([3, 4, 8]))
def test_packed_batch_norm_matches_batch_norm(dtype, tolerance, image_count, channel_count, side):
    generator = torch.Generator().manual_seed(0)
    feature_maps, gradient = (
        3 * torch.randn(2, image_count, channel_count, side, side, generator=generator) + 1
    ).to(dtype)
    results = []
    for norm, input_dtype in (
        (PackedBatchNorm(channel_count), dtype),
        (nn.BatchNorm2d(channel_count), torch.float32),
    ):
        norm.weight.data = torch.linspace(0.5, 2, channel_count)
        inputs = feature_maps.to(input_dtype, memory_format=torch.channels_last, copy=True).requires_grad_()
        output = norm(inputs).mul_(2)
        output.backward(gradient.to(input_dtype))
        results.append([output, inputs.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()])
    for actual, expected in zip(*results, strict=True):
        assert (actual.float() - expected).norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize(
    ("settings", "make_reference"),
    [
        ({}, lambda weights: torch.optim.SGD(weights, 0.1)),
        ({"momentum": 0.9, "weight_decay": 0.1}, lambda weights: torch.optim.SGD(weights, 0.1, 0.9, 0, 0.1)),
        ({"optimizer": "adamw"}, lambda weights: torch.optim.AdamW(weights, 0.1, weight_decay=0)),
        (
            {"optimizer": "adam", "weight_decay": 0.1, "betas": (0.8, 0.9)},
            lambda weights: torch.optim.Adam(weights, 0.1, (0.8, 0.9), weight_decay=0.1),
        ),
    ],
)
def test_optimizer_matches_pytorch_and_skips_non_finite_step(settings, make_reference):
    torch.manual_seed(0)
    actual_conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    expected_conv = deepcopy(actual_conv)
    optimizer, reference_optimizer = (
        Optimizer({"": actual_conv}, Recipe(**settings), "fp32"),
        make_reference(expected_conv.parameters()),
    )
    for inputs in torch.randn(3, 2, 3, 5, 5):
        loss_with_nan_gradients = (actual_conv(inputs) * 0).sqrt().sum()  # The loss itself is finite.
        assert not optimizer.apply_gradients(loss_with_nan_gradients, 1.0)
        assert optimizer.apply_gradients(actual_conv(inputs).square().mean(), 1.0)
        reference_optimizer.zero_grad()
        expected_conv(inputs).square().mean().backward()
        reference_optimizer.step()
    torch.testing.assert_close(actual_conv.weight, expected_conv.weight)


@pytest.mark.parametrize("method", ["rar", "er-ace"])
@pytest.mark.parametrize("settings", [{"momentum": 0.9}, {"optimizer": "adamw", "learning_rate": 1e-3}])
def test_head_growth_matches_preallocated_rows(method, settings, monkeypatch):
    """Growth must preserve the optimizer state and the averages, and masked rows must have no effect."""
    probabilities = []
    for capacity in (2, 32):
        monkeypatch.setattr("steadylearn.networks.INITIAL_CAPACITY", capacity)
        backbone = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.Tanh())
        learner = make_small_learner(method, model=backbone, **settings)
        for labels in ([0, 1] * 4, [2, 3, 4, 2] * 2, list(range(5, 13))):
            learner.learn(make_images(labels), labels)
        probabilities.append(
            [learner.predict_proba(make_images(LABELS), using=name) for name in learner.predictors]
        )
    np.testing.assert_allclose(*probabilities, atol=1e-4)


class NonFiniteOnZeros(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

    def forward(self, pixels):
        return self.layers(pixels / (pixels.sum((1, 2, 3), keepdim=True) > 0))


@pytest.mark.parametrize("method", ["er", "er-ace", "mir+sdp", "dvc+ccl-dc"])
@pytest.mark.parametrize("store_first", [False, True])
def test_non_finite_step_is_rolled_back_and_reported(method, store_first):
    learner = make_small_learner(
        method, model=NonFiniteOnZeros(), optimizer="adamw", options={"store_first": store_first}
    )
    learner.learn(make_images(LABELS), LABELS)
    initial_state = learner.state_dict()
    with pytest.warns(DiscardedStepWarning, match="Discarded 3"):
        learner.learn(np.zeros((8, 8, 8, 3), np.uint8), [0] * 8)
    final_state = learner.state_dict()
    for counter in ("discarded", "batches"):
        assert final_state.pop(counter) > initial_state.pop(counter)
    assert is_same_state(initial_state, final_state)
    learner.learn(make_images(LABELS), LABELS)
    assert learner.discarded_steps == 3


def test_single_image_steps_sum_to_one_batch_step():
    weight_changes = []
    backbone = nn.Sequential(nn.Flatten(), nn.LazyLinear(8))
    for call_size in (8, 1):
        learner = make_small_learner(
            "er", model=backbone, memory=1, replay_size=1, learning_rate=1e-4, passes=1
        )
        learner.remember(make_images([0] * 500 + [1]), [0] * 500 + [1])
        initial_weight = learner.state_dict()["network/head.weight"]
        for images in np.split(make_images([1] * 8), 8 // call_size):
            learner.learn(images, [1] * call_size)
        weight_changes.append(learner.state_dict()["network/head.weight"] - initial_weight)
        assert learner.state_dict()["averages/ema:0.99/clock"][0] == 1
    assert (weight_changes[0] - weight_changes[1]).norm() < 0.02 * weight_changes[0].norm()


@pytest.mark.parametrize(
    ("capabilities", "expected"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")]
)
def test_auto_precision_selects_bf16_only_with_hardware_support(capabilities, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert resolve_precision("auto", torch.device("cpu")) == expected
    assert resolve_precision("fp32", torch.device("cpu")) == "fp32"


@pytest.mark.parametrize("kernel_size", [3, 7])
def test_bf16_gradient_of_strided_convolution_on_single_column(kernel_size):
    torch.manual_seed(0)
    conv = nn.Conv2d(32, 64, kernel_size, 2, kernel_size // 2)
    learner = make_small_learner(model=nn.Sequential(nn.Conv2d(3, 32, 1), conv), precision="bf16")
    learner.remember(make_images([0]), [0])
    padded_conv, feature_maps = learner.trainer.network.backbone[1], torch.randn(16, 32, 5, 1)
    (expected,) = torch.autograd.grad(conv(feature_maps).square().sum(), conv.weight)
    for _ in range(8):
        for power in range(6, 20):  # The oneDNN bug reads uninitialized memory.
            torch.full((2**power,), torch.nan)
        with torch.autocast("cpu"):
            output = padded_conv(feature_maps)
        (actual,) = torch.autograd.grad(output.float().square().sum(), padded_conv.weight)
        assert (actual - expected).abs().max() < 0.02 * expected.abs().max()
