"""`WeightAverage`, and the fraction that each step contributes to it."""

import math
from copy import deepcopy

import pytest
import torch
from helpers import is_same_state
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from steadylearn import WeightAverage
from steadylearn.averaging import step_shares, task_shares
from steadylearn.errors import InputError


def average_values(values, scheme, fraction=1.0, **options):
    """Return the average of a weight that starts at 1000 and then takes `values`."""
    model = nn.Linear(1, 1, bias=False).double()
    model.weight.data.fill_(1000.0)
    average = WeightAverage(model, scheme, **options)
    for value in values:
        model.weight.data.fill_(value)
        average.update(fraction)
    return average.model.weight.item()


def make_recurrence(increment):
    return lambda step: sum(increment(index) for index in range(1, step + 1))


@pytest.mark.parametrize(
    ("scheme", "weight"),
    [
        ("ema:0.9", lambda step: 0.9**-step),
        ("uniform", lambda step: 1),
        ("linear", make_recurrence(lambda index: 1)),
        ("logarithmic", make_recurrence(math.log)),
        ("quadratic", make_recurrence(lambda index: index * index)),
        (math.sqrt, math.sqrt),
    ],
)
@given(values=st.lists(st.floats(-10, 10), min_size=2, max_size=20))
def test_average_is_weighted_mean_of_updates_without_initial_weights(scheme, weight, values):
    weights = [weight(step + 1) for step in range(len(values))]
    expected = sum(step_weight * value for step_weight, value in zip(weights, values, strict=True)) / sum(
        weights
    )
    assert average_values(values, scheme) == pytest.approx(expected, abs=1e-9)


def test_warmup_starts_from_initial_weights_with_lower_decay():
    expected = 1000.0
    for decay, value in [(0.9, 1), (0.9, 2), (0.99, 3), (0.99, 4)]:
        expected = decay * expected + (1 - decay) * value
    assert average_values([1, 2, 3, 4], "ema:0.99", warmup=2) == pytest.approx(expected)


@pytest.mark.parametrize("scheme", ["ema:0.9", "linear", "logarithmic"])
def test_four_quarter_steps_equal_one_step(scheme):
    assert average_values([1] * 4 + [5] * 4, scheme, 0.25) == pytest.approx(average_values([1, 5], scheme))
    assert average_values([1, 5], scheme, 0.0) == 1000


def test_statistics_are_averaged_and_other_buffers_copied():
    model = nn.BatchNorm1d(1)
    model.register_buffer("flag", torch.tensor(False))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    average = WeightAverage(model, "uniform")
    for value in (2, 4):
        model.running_mean.fill_(value)
        model.num_batches_tracked.fill_(value)
        model.flag.fill_(value == 4)
        average.update()
    averaged_model = average.model
    assert (averaged_model.running_mean.item(), averaged_model.num_batches_tracked.item()) == (3, 4)
    assert averaged_model.flag and averaged_model.mask.tolist() == [0, -math.inf]
    assert model.training and not averaged_model.training and not averaged_model.weight.requires_grad


@pytest.mark.parametrize("scheme", ["uniform", "ema:0.2", "ema:0.9"])
def test_buffer_that_becomes_infinite_is_copied_and_recovers(scheme):
    model = nn.Linear(1, 1)
    model.mask = nn.Buffer(torch.zeros(2))
    average = WeightAverage(model, scheme)
    for value in (-math.inf, -math.inf, 5, 5):
        model.mask[1] = value
        average.update()
        assert average.model.mask.tolist() == [0, value]


def test_initially_infinite_buffer_is_averaged_after_the_model_grows():
    model = nn.Sequential(nn.Linear(1, 1))
    model.minimum = nn.Buffer(torch.tensor(math.inf))
    average = WeightAverage(model, "uniform")
    model.append(nn.Linear(1, 1))
    for value in (4, 2):
        model.minimum.fill_(value)
        average.update()
    assert average.model.minimum.item() == 3


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:Please use quant_min")
@pytest.mark.parametrize("run_forward_first", [False, True])
def test_quantization_aware_model_has_averaged_weights_and_live_quantizers(run_forward_first):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    quantization.prepare_qat(model, inplace=True)
    inputs = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    if run_forward_first:
        model(inputs)
    average = WeightAverage(model, "uniform")
    for value in (1.0, 2.0, 6.0):
        model[1].weight.data.fill_(value)
        model(inputs + value)
        average.update()
    assert is_same_state(dict(average.model.named_buffers()), dict(model.named_buffers()))

    expected = deepcopy(model).eval()
    expected[1].weight.data.fill_(3)
    torch.testing.assert_close(average.model(inputs), expected(inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_model_is_averaged_in_fp32(dtype):
    model = nn.Linear(1, 1, bias=False).to(dtype)
    model.weight.data.fill_(1)
    average = WeightAverage(model, "ema:0.999", warmup=1)
    average.update()
    model.weight.data.fill_(1.125)
    for _ in range(200):
        average.update()
    expected = 1.125 - 0.125 * 0.999**200
    assert average.model(torch.ones(1, 1, dtype=dtype)).item() == pytest.approx(expected, abs=1e-4)
    assert model.weight.dtype == dtype


def test_tied_weights_are_updated_once_and_stay_tied():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].weight = model[0].weight
    average = WeightAverage(model, "uniform")
    for value in (0, 4):
        model[0].weight.data.fill_(value)
        average.update()
    assert average.model[0].weight is average.model[1].weight
    assert average.model[0].weight.item() == 2


def compile_in_place(model):
    model.compile(backend="eager")
    return model


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap_model",
    [
        compile_forward,
        nn.DataParallel,
        compile_in_place,
        lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
        lambda model: nn.Sequential(torch.compile(model, backend="eager")),
    ],
)
def test_compiled_and_wrapped_models_are_supported(wrap_model):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    average = WeightAverage(wrap_model(model), "uniform")
    for value in (2, 6):
        model[0].weight.data.fill_(value)
        average.update()
    assert average.model(torch.ones(1, 1)).item() == 4


@pytest.mark.parametrize(("new_rows", "expected"), [("lifetime", [4, 15, 100]), ("zero", [4, 7.5, 25])])
def test_new_rows_of_a_growing_head_are_averaged(new_rows, expected):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    average = WeightAverage(model, "uniform", new_rows=new_rows)
    averaged_model = average.model
    for rows in ([1.0], [3.0], [5.0, 10.0], [7.0, 20.0, 100.0]):
        if len(rows) > model[0].out_features:
            model[0] = nn.Linear(1, len(rows), bias=False)
        model[0].weight.data.copy_(torch.tensor(rows)[:, None])
        average.update()
    assert averaged_model(torch.ones(1)).tolist() == pytest.approx(expected)
    assert averaged_model[0].out_features == 3

    resumed_average = WeightAverage(model, "uniform", new_rows=new_rows)
    resumed_average.load_state_dict(deepcopy(average.state_dict()))
    average.update()
    resumed_average.update()
    assert torch.equal(resumed_average.model[0].weight, average.model[0].weight)


@pytest.mark.parametrize("scheme", ["ema", "ema:1", "ema:-0.1", "ema:nan", "ema:x", "linear:2", "mean", 0.99])
def test_invalid_scheme_is_rejected(scheme):
    with pytest.raises(InputError, match="average"):
        WeightAverage(nn.Linear(1, 1), scheme)


def test_pruned_layer_and_sparse_buffer_are_supported():
    model = prune.custom_from_mask(nn.Linear(2, 1, bias=False), "weight", torch.tensor([[1, 0]]))
    model.register_buffer("graph", torch.eye(2).to_sparse())
    average = WeightAverage(model, "uniform")
    for value in (2, 6):
        model.weight_orig.data.fill_(value)
        average.update()
    assert average.model(torch.ones(2)).item() == 4


def test_average_of_a_shrunk_tensor_is_reset():
    model = nn.Sequential(nn.Linear(1, 5))
    average = WeightAverage(model)
    average.update()
    model[0] = nn.Linear(1, 2)
    average.update()
    assert torch.equal(average.model[0].weight, model[0].weight)


def test_invalid_models_and_arguments_are_rejected():
    patched_model = nn.Linear(1, 1)
    patched_model.forward = lambda inputs: inputs * patched_model.weight
    with pytest.raises(InputError, match="subclass"):
        WeightAverage(patched_model)
    with pytest.raises(InputError, match="run a forward pass"):
        WeightAverage(nn.LazyLinear(1))
    with pytest.raises(InputError, match="overflow"):
        average_values([1, 2], lambda step: 1e200**step)
    with pytest.raises(InputError, match="fraction"):
        average_values([1], "uniform", fraction=1000)
    with pytest.raises(InputError, match="negative"):
        average_values([1, 2], lambda step: 1.5 - step)
    with pytest.raises(InputError, match="Did you mean 'zero'"):
        average_values([1], "uniform", new_rows="zeros")


def make_average_at_step(model, scheme, steps, total_weight):
    """Return an average of the model's current weights, with the counters of `steps` updates."""
    average = WeightAverage(model, scheme)
    average.load_state_dict(
        average.state_dict() | {"clock": torch.tensor([steps, total_weight, 1], dtype=torch.float64)}
    )
    return average


STEP_COUNT = 10_000_000


@pytest.mark.parametrize(
    ("scheme", "total_weight", "expected_fraction"),
    [
        ("uniform", STEP_COUNT, 1 - STEP_COUNT / (STEP_COUNT + 200)),
        ("linear", STEP_COUNT**2 / 2, 1 - (STEP_COUNT / (STEP_COUNT + 200)) ** 2),
        ("quadratic", STEP_COUNT**4 / 12, 1 - (STEP_COUNT / (STEP_COUNT + 200)) ** 4),
        ("ema:0.9999999", 0, 1 - 0.9999999**200),
    ],
)
def test_updates_are_not_lost_to_rounding_after_ten_million_steps(scheme, total_weight, expected_fraction):
    """Each update is below half of fp32's spacing at 1, so fp32 arithmetic would discard it."""
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    average = make_average_at_step(model, scheme, STEP_COUNT, total_weight)
    model.weight.data.fill_(1.125)
    for _ in range(100):
        average.update()
    resumed_average = WeightAverage(model, scheme)
    resumed_average.load_state_dict(deepcopy(average.state_dict()))
    for _ in range(100):
        WeightAverage.update_averages([average, resumed_average], 1.0)
    assert average.model.weight.dtype == torch.float32
    assert average.model.weight.item() - 1 == pytest.approx(0.125 * expected_fraction, abs=1e-7)
    assert is_same_state(average.state_dict(), resumed_average.state_dict())


def test_fp64_average_supports_a_growing_head():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(1)
    average = make_average_at_step(model, "uniform", STEP_COUNT, STEP_COUNT)
    average.update()
    model[0] = nn.Linear(1, 2, bias=False)
    for value in (2, 4):
        model[0].weight.data.fill_(value)
        average.update()
    assert average.model(torch.ones(1)).tolist() == pytest.approx([1, 3])


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("scheme", ["ema:0.8", "uniform", "linear", "logarithmic", "quadratic", math.sqrt])
@given(
    quarter_step_counts=st.lists(st.integers(0, 24), min_size=1, max_size=4).filter(
        lambda counts: sum(counts) > 4
    )
)
def test_task_shares_match_weight_average(scheme, warmup, quarter_step_counts):
    model = nn.Linear(len(quarter_step_counts), 1, bias=False).double()
    model.weight.data.zero_()
    average = WeightAverage(model, scheme, warmup=warmup)
    for task, quarter_steps in enumerate(quarter_step_counts):
        model.weight.data.zero_()[0, task] = 1
        for _ in range(quarter_steps):
            average.update(0.25)
    fractions = task_shares(
        scheme, [quarter_steps / 4 for quarter_steps in quarter_step_counts], warmup=warmup
    )
    assert fractions.tolist() == pytest.approx(average.model.weight[0].tolist(), abs=1e-9)


def test_step_and_task_shares_match_closed_forms():
    reversed_fractions = task_shares("ema:0.99", [222] * 20, warmup=223)[::-1]
    assert (100 * reversed_fractions[:3]).round(1).tolist() == [89.3, 9.6, 1.0]
    assert task_shares("quadratic", [1e6] * 2).tolist() == pytest.approx([1 / 16, 15 / 16], abs=1e-5)
    assert step_shares("linear", 4).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4])
    with pytest.raises(InputError, match="steps in each task"):
        task_shares("uniform", [3, -1])
