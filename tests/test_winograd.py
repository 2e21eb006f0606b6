"""Winograd convolution, compared with direct convolution."""

from copy import deepcopy
from unittest.mock import Mock, patch

import pytest
import torch
from helpers import make_images
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from steadylearn import Learner
from steadylearn.engine import winograd
from steadylearn.networks import to_pixels


@pytest.fixture(autouse=True, scope="module")
def enable_winograd():
    with patch.object(winograd, "_IS_FASTER_ON_THIS_CPU", True):
        yield


def make_conv_pair(in_channels, out_channels):
    torch.manual_seed(0)
    winograd_conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    reference_conv = deepcopy(winograd_conv).double()
    winograd.convert_to_winograd(winograd_conv)
    return winograd_conv, reference_conv


def assert_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).abs().max() < 1e-4 * expected_tensor.std()


@settings(max_examples=20)
@given(
    channels=st.sampled_from([(64, 64), (65, 72), (80, 64), (32, 40)]),
    image_count=st.integers(32, 40),
    sides=st.tuples(*[st.sampled_from([3, 4, 7, 8, 11])] * 2),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_values_and_gradients_match_direct_convolution(channels, image_count, sides, layout):
    convs = make_conv_pair(*channels)
    feature_maps, gradient = (
        torch.randn(image_count, width, *sides).to(memory_format=layout) for width in channels
    )
    results = []
    for conv in convs:
        inputs = feature_maps.to(conv.weight.dtype, copy=True).requires_grad_()
        output = conv(inputs)
        results.append([output, *torch.autograd.grad(output, (inputs, conv.weight), gradient.to(output))])
    assert results[0][0].grad_fn.name() == "_WinogradFunctionBackward"
    assert_close(*results)


def test_second_order_gradients_match_direct_convolution():
    convs, feature_maps = make_conv_pair(64, 64), torch.randn(17, 64, 16, 16)
    results = []
    for conv in convs:
        sources = feature_maps.to(conv.weight.dtype, copy=True).requires_grad_(), conv.weight
        first_order_gradients = torch.autograd.grad(
            conv(sources[0]).square().sum(), sources, create_graph=True
        )
        results.append(
            torch.autograd.grad(sum(gradient.square().mean() for gradient in first_order_gradients), sources)
        )
    assert_close(*results)


@pytest.mark.parametrize(("shape", "use_bf16"), [((64, 2, 2), False), ((2, 8, 8), False), ((16, 8, 8), True)])
def test_small_maps_small_batches_and_bf16_use_direct_convolution(shape, use_bf16):
    with torch.autocast("cpu", enabled=use_bf16):
        output = make_conv_pair(64, 64)[0](torch.randn(shape[0], 64, *shape[1:]))
    assert output.grad_fn.name().startswith("ConvolutionBackward")


def test_functional_transforms_tracing_and_export_are_supported():
    (conv, _), feature_maps = make_conv_pair(64, 64), torch.randn(8, 64, 8, 8)
    output = conv(feature_maps)
    with torch.autocast("cpu"):
        expected = torch.autograd.grad(output.sum(), conv.weight)[0]
    compute_gradient = torch.func.grad(
        lambda weights: torch.func.functional_call(conv, weights, feature_maps).sum()
    )
    exported_module = torch.export.export(
        conv, (feature_maps,), dynamic_shapes=[{0: torch.export.Dim("images")}]
    ).module()
    assert_close(
        [
            compute_gradient({"weight": conv.weight})["weight"],
            torch.fx.symbolic_trace(conv)(feature_maps),
            exported_module(feature_maps[:3]),
        ],
        [expected, output, output[:3]],
    )


def test_winograd_is_disabled_for_reduced_precision_matmul():
    assert winograd.is_faster_for_input(feature_maps := torch.empty(8, 64, 8, 8))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert not winograd.is_faster_for_input(feature_maps)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("model", ["wide-cnn", "slim-resnet18"])
def test_learner_uses_winograd_and_matches_direct_convolution(model, monkeypatch):
    labels = [0, 1] * 16
    learner = Learner("er", model=model, precision="fp32", passes=1, device="cpu")
    images = make_images(labels, side=16)
    monkeypatch.setattr(winograd, "compute_convolution", spy := Mock(wraps=winograd.compute_convolution))
    learner.learn(images, labels)
    training_call_count = spy.call_count
    actual = learner.logits(images, using="live")
    assert 0 < training_call_count < spy.call_count
    monkeypatch.setattr(winograd, "is_faster_for_input", lambda _: False)
    expected = deepcopy(learner.trainer.network).eval()(to_pixels(torch.from_numpy(images)))[:, :2]
    assert (actual - expected).norm() < 1e-4 * expected.norm()
