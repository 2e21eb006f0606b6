"""Step capture, with `FakeCudaGraph` on the CPU and with real CUDA graphs if a GPU is available."""

import copy
import random

import numpy as np
import pytest
import torch
from fake_cuda_graph import FakeCudaGraph
from helpers import is_same_state, make_images, make_small_learner
from torch import nn

from steadylearn.contracts import ContractSubject
from steadylearn.engine import cuda_graphs, inference
from steadylearn.engine.inference import FoldedConv
from steadylearn.errors import DiscardedStepWarning
from steadylearn.methods import ER

# Two warmup batches, the capture, and a replay with new inputs.
BATCHES_PER_TASK = 4

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_cuda)])
def device(request, monkeypatch):
    monkeypatch.setitem(cuda_graphs.GRAPH_TYPES, "cpu", FakeCudaGraph)
    # oneDNN's packed weights are created by Python code, which a replay skips.
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    return request.param


def compare_capture(method, device, batches_per_task=BATCHES_PER_TASK, **settings):
    small_settings = {
        "precision": "fp32",
        "passes": 1,
        "memory": 24,
        "replay_size": 4,
        "averages": ["ema:0.9"],
    }
    subject = ContractSubject(method, small_settings | {"device": device} | settings)
    return subject.compare_capture(side=8, batches_per_task=batches_per_task)


def train_on_batches(learner, batch_sizes, class_count=4):
    for seed, batch_size in enumerate(batch_sizes):
        labels = [(seed + index) % class_count for index in range(batch_size)]
        learner.learn(make_images(labels, seed=seed), labels)
    return learner


def train_captured_and_eager(device, batch_sizes, method="rar", **settings):
    return [
        train_on_batches(
            make_small_learner(method, device=device, capture=capture, passes=2, **settings), batch_sizes
        )
        for capture in (True, False)
    ]


@pytest.mark.parametrize(
    "method", ["rar", "er-ace+mtd", "mir", "der++", "dvc", "er+mkd", "er+sdp", "er+snapshot", "er+ccl-dc"]
)
def test_replay_matches_eager_across_new_classes_head_growth_and_reload(method, device):
    result = compare_capture(
        method, device, **({"options": {"candidates": 8}} if method in ("mir", "dvc") else {})
    )
    assert result.max_relative_error < 1e-6
    assert min(result.replay_counts[1:]) > 0


def test_task_dependent_method_is_recaptured(device):
    result = compare_capture("ocm", device, BATCHES_PER_TASK + 1, batch_size=2, replay_size=2)
    assert result.max_relative_error < 1e-6 and min(result.replay_counts) > 0


def test_new_classes_within_head_capacity_reuse_graph(device):
    result = compare_capture("rar", device, replay_size=2, averages=["ema:0.9", "linear"])
    assert result.replay_counts[2] == BATCHES_PER_TASK and result.max_relative_error < 1e-6


def test_uncapturable_method_runs_eagerly(device):
    learner = train_on_batches(make_small_learner("gsa", device=device, capture=True), [8] * 6)
    assert learner.trainer.graphs.capture_count == 0


def test_short_batches_and_unfilled_memory_run_eagerly_between_replays(device):
    captured_learner, eager_learner = train_captured_and_eager(
        device, [3, 8, 8, 8, 8, 8, 8, 5, 8, 1, 1, 1, 1, 8, 21, 1]
    )
    assert is_same_state(captured_learner.state_dict(), eager_learner.state_dict())
    assert (
        captured_learner.trainer.graphs.capture_count == 2 and eager_learner.trainer.graphs.replay_count == 0
    )


def test_replays_draw_distinct_reproducible_random_numbers(device):
    class RandomDrawER(ER):
        def __init__(self):
            super().__init__()
            self.register_buffer("random_values", torch.zeros(2))

        def prepare(self, stream, replay, generator):
            self.random_values.copy_(
                torch.stack(
                    [
                        torch.rand((), generator=random_generator, device=self.random_values.device)
                        for random_generator in (generator, None)
                    ]
                )
            )
            return super().prepare(stream, replay, generator)

    def collect_draws(seed):
        learner = make_small_learner(RandomDrawER(), device=device, capture=True, seed=seed, memory=8)
        random_values = [
            train_on_batches(learner, [8]).trainer.method.random_values.tolist() for _ in range(10)
        ]
        assert learner.trainer.graphs.replay_count >= 4
        return np.ravel(random_values).tolist()

    assert collect_draws(0) == collect_draws(0)
    assert len({*collect_draws(0), *collect_draws(1)}) == 40


def test_average_switches_to_fp64_at_same_step(device, monkeypatch):
    monkeypatch.setattr("steadylearn.averaging._MAX_FP32_STEPS", 19)
    captured_learner, eager_learner = train_captured_and_eager(device, [8] * 18, averages=["uniform"])
    assert any("fp64" in name for name in eager_learner.state_dict())
    assert is_same_state(captured_learner.state_dict(), eager_learner.state_dict())
    assert captured_learner.trainer.graphs.capture_count == 2


def test_non_finite_replayed_step_is_discarded_and_reported(device):
    learner = train_captured_and_eager(device, [8] * 8)[0]
    initial_replay_count = learner.trainer.graphs.replay_count
    learner.trainer.network.std.zero_()
    initial_state = learner.state_dict()
    with pytest.warns(DiscardedStepWarning, match="Discarded 2"):
        train_on_batches(learner, [8])
    changed_names = {
        name for name, tensor in learner.state_dict().items() if not torch.equal(tensor, initial_state[name])
    }
    assert (
        changed_names == {"batches", "discarded", "inputs/example_count"}
        and learner.trainer.graphs.replay_count == initial_replay_count + 1
    )


def test_copied_learner_does_not_share_graphs(device):
    original_learner, eager_learner = train_captured_and_eager(device, [8] * 8)
    copied_learner = train_on_batches(copy.deepcopy(original_learner), [8] * 5)
    assert is_same_state(original_learner.state_dict(), eager_learner.state_dict())
    assert is_same_state(copied_learner.state_dict(), train_on_batches(eager_learner, [8] * 5).state_dict())


class CustomLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.call_count, self.random = function, 0, random.Random(0)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, feature_maps):
        return self.function(self, feature_maps) if self.training else feature_maps


def make_backbone(layer):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), layer)


def count_in_python(layer, feature_maps):
    layer.call_count += 1
    return feature_maps * (1 if layer.call_count < 20 else 2)


def rebind_buffer(layer, feature_maps):
    layer.total = layer.total + 0.01
    return feature_maps * layer.total


@pytest.mark.parametrize(
    "function",
    [
        count_in_python,
        rebind_buffer,
        lambda _, feature_maps: feature_maps / float(feature_maps.detach().abs().max()),
        lambda layer, feature_maps: feature_maps * (1 + (layer.random.random() < 0.1)),
    ],
)
def test_network_that_fails_validation_runs_eagerly(function, device):
    captured_learner, eager_learner = train_captured_and_eager(
        device, [8] * 14, model=make_backbone(CustomLayer(function))
    )
    assert captured_learner.trainer.graphs.replay_count == 0
    assert is_same_state(captured_learner.state_dict(), eager_learner.state_dict())


def test_custom_network_with_dropout_is_captured(device):
    captured_learner, eager_learner = train_captured_and_eager(
        device, [8] * 10, model=make_backbone(nn.Dropout(0.5))
    )
    assert captured_learner.trainer.graphs.replay_count > 0
    assert is_same_state(captured_learner.state_dict(), eager_learner.state_dict())


@requires_cuda
def test_failed_capture_falls_back_to_eager():
    def synchronize_stream(_, feature_maps):
        torch.cuda.current_stream().synchronize()
        return feature_maps

    captured_learner, eager_learner = train_captured_and_eager(
        "cuda", [8] * 10, model=make_backbone(CustomLayer(synchronize_stream))
    )
    assert captured_learner.trainer.graphs.replay_count == 0
    assert is_same_state(captured_learner.state_dict(), eager_learner.state_dict())
    torch.cuda.empty_cache()
    assert (
        torch.rand(1, device="cuda") < 1
        and train_captured_and_eager("cuda", [8] * 8)[0].trainer.graphs.replay_count > 0
    )


def test_graph_cache_is_cleared_at_limit(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 2)
    captured_learner, eager_learner = train_captured_and_eager(device, [8] * 6 + [2, 3, 8] * 7)
    assert captured_learner.trainer.graphs.capture_count > 3
    assert is_same_state(captured_learner.state_dict(), eager_learner.state_dict())


@pytest.mark.parametrize("channel_count", [1, 3])
def test_channel_and_chunk_padding_preserve_predictions(channel_count, monkeypatch):
    learner = make_small_learner(model="slim-resnet18", learning_rate=0.01, uniform_inputs=True)
    images = make_images(np.arange(150) % 4)[..., :channel_count]
    learner.learn(images[:16], np.arange(16) % 4)
    expected, observed_shapes = learner.logits(images, using="live"), set()

    monkeypatch.setattr(inference, "create_folded_conv", lambda *args, is_builtin: FoldedConv(*args, 8))
    monkeypatch.setitem(inference._CHUNK_PIXEL_COUNTS, "cpu", 64 * 2 * 8 * 8)
    snapshot = inference.Snapshot(learner.trainer.network, "fp32")
    snapshot._pads_chunks = True
    snapshot._network.backbone[0].register_forward_hook(
        lambda _, __, feature_maps: observed_shapes.add(feature_maps.shape[:2])
    )
    for image_count in (1, 8, 9, 31, 57, 64, 65, 150):
        actual = snapshot.compute_logits(torch.from_numpy(images[:image_count].copy()))[:, :4]
        torch.testing.assert_close(actual, expected[:image_count], atol=1e-5, rtol=1e-4)
    assert observed_shapes == {(8, 24), (16, 24), (32, 24), (64, 24)}
