"""The head of a frozen learner: its formulas against brute-force references, and its invariances."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from steadylearn.engine import feature_head, kernel_ridge, stacking
from steadylearn.engine.feature_head import (
    LabeledFeatures,
    compute_recency_weights,
    fit_feature_head,
    score_labels,
)
from steadylearn.engine.fitted_heads import LeaveOneOut
from steadylearn.errors import InputError
from steadylearn.networks import MASKED_LOGIT


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_examples(row_count, class_count=4, feature_count=12, separation=1.0, seed=1):
    labels = torch.arange(row_count) % class_count
    features = separation * sample_normal(class_count, feature_count)[labels]
    features += sample_normal(row_count, feature_count, seed=seed)
    keys = torch.randperm(row_count, generator=torch.Generator().manual_seed(seed))
    return LabeledFeatures(features, labels, keys, class_count)


def compute_accuracy(head, examples):
    return float((head(examples.features).argmax(1) == examples.labels).float().mean())


@pytest.fixture(params=["all rows", "samples", "class means"])
def sample_limits(request, monkeypatch):
    """Lower the limits, so that small inputs use the code paths of many examples and many classes."""
    if request.param != "all rows":
        monkeypatch.setattr(feature_head, "_MAX_COVARIANCE_ROWS", 160)
        monkeypatch.setattr(feature_head, "_MAX_ANCHORS", 140)
        monkeypatch.setattr(feature_head, "_MAX_HELD_OUT_ROWS", 120)
        monkeypatch.setattr(feature_head, "_CHUNK_SIZE", 64)
    if request.param == "class means":
        monkeypatch.setattr(feature_head, "_MAX_RIDGE_CLASSES", 1)


def test_kernel_ridge_and_its_leave_one_out_outputs_match_explicit_fits():
    features, labels, *_ = make_examples(18)
    weights = sample_normal(18).sigmoid().double()
    embedding = kernel_ridge.Embedding(features, torch.ones(12))
    scorer, held_out = kernel_ridge.fit_kernel_ridge(embedding, features, labels, weights, held_out_count=5)

    points, counts = embedding(features).double(), labels.bincount(weights)
    assert torch.pdist(points).square().mean() == pytest.approx(kernel_ridge._KERNEL_DECAY, rel=1e-4)
    kernel = (-torch.cdist(points, points).square()).exp()
    system = kernel + torch.diag(kernel_ridge._RIDGE / weights)
    targets = nn.functional.one_hot(labels) * (counts.mean() / counts) ** kernel_ridge._RARITY_EXPONENT
    expected = kernel @ torch.linalg.solve(system, targets)
    assert torch.allclose(scorer(features).scores.double(), expected, atol=1e-5)
    for row, scores, novelty in zip(range(13, 18), *held_out, strict=True):
        mask = torch.arange(18) != row
        expected = kernel[row, mask] @ torch.linalg.solve(system[mask][:, mask], targets[mask])
        assert torch.allclose(scores.double(), expected, atol=1e-5)
        assert abs(novelty - (1 - (expected.max() + kernel[row, mask].max()) / 2)) < 1e-5


def test_weighted_leave_one_out_distances_match_explicit_fits(monkeypatch):
    monkeypatch.setattr(LeaveOneOut, "compute_mean_scales", lambda *_: 1)
    features, labels, *_ = make_examples(18)
    features, weights = features.double(), sample_normal(18).sigmoid().double()

    def compute_statistics(weights):
        memberships = nn.functional.one_hot(labels).T * weights
        means = memberships @ features / memberships.sum(1, keepdim=True)
        residuals = features - means[labels]
        return means, residuals.T * weights @ residuals + torch.eye(12)

    means, scatter = compute_statistics(weights)
    factor, counts = torch.linalg.cholesky(scatter), labels.bincount(weights)
    estimator = LeaveOneOut(factor, features, labels, means, counts, weights[:, None])
    for row, actual in enumerate(estimator.compute_squared_distances(0)):
        means, scatter = compute_statistics(weights * (torch.arange(18) != row))
        offsets = features[row] - means
        assert torch.allclose(actual, (offsets @ scatter.inverse() * offsets).sum(1))


@pytest.mark.parametrize("logit_scale", [1, 1e5])
def test_stacking_coefficients_are_a_stationary_point_of_the_posterior(logit_scale):
    labels, weights = torch.arange(60) % 5 % 3, sample_normal(60).sigmoid().double()
    logits = sample_normal(60, 3, 2).double() + nn.functional.one_hot(labels)[:, :, None]
    logits[:, :, 1] *= logit_scale
    modes = torch.tensor([3.0, 0.5]).double()
    coefficients = stacking.fit_stacking_coefficients(logits, labels, weights, modes)

    logarithms = coefficients.log().requires_grad_()
    adjusted_logits = logits @ logarithms.exp() + labels.bincount(weights).log()
    loss = weights @ nn.functional.cross_entropy(adjusted_logits, labels, reduction="none")
    prior = torch.distributions.Gamma(stacking._PRIOR_STRENGTH + 1, stacking._PRIOR_STRENGTH / modes)
    (loss - prior.log_prob(logarithms.exp()).sum()).backward()
    assert logarithms.grad.abs().max() < 1e-3


@pytest.mark.parametrize("is_weighted", [False, True])
def test_head_is_independent_of_row_order_class_numbering_and_scale(sample_limits, is_weighted):
    examples, queries = make_examples(200, separation=0.5), sample_normal(50, 12, seed=2)
    features, labels, keys, *_ = examples
    weights = compute_recency_weights(labels, torch.arange(200), 20) if is_weighted else None
    expected = fit_feature_head(examples._replace(weights=weights))
    order, indices = sample_normal(200).argsort(), torch.tensor([5, 0, 3, 2])
    for scale in (1, 1e-20, 1e20):
        reordered = LabeledFeatures(scale * features[order], indices[labels[order]], keys[order], 7)
        actual = fit_feature_head(reordered._replace(weights=weights[order] if is_weighted else None))
        logits = actual(scale * queries)
        assert (logits[:, [1, 4, 6]] == MASKED_LOGIT).all()
        assert torch.allclose(logits.softmax(1)[:, indices], expected(queries).softmax(1), atol=1e-5)
        assert torch.allclose(
            actual.compute_novelty(scale * queries), expected.compute_novelty(queries), atol=1e-5
        )
        assert actual.get_novelty_threshold(0.1) == pytest.approx(
            expected.get_novelty_threshold(0.1), abs=1e-5
        )


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.integers(0, 2), *[st.sampled_from([0.0, 1, -1, 1e-6, 1e4])] * 2), max_size=7),
    half_life=st.sampled_from([1e-4, 1, math.inf]),
)
def test_degenerate_examples_give_finite_outputs(rows, half_life):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 3)
    labels, keys = table[:, 0].long(), torch.arange(len(rows))
    examples = LabeledFeatures(
        table[:, 1:], labels, keys, 3, compute_recency_weights(labels, keys, half_life)
    )
    head, queries = fit_feature_head(examples), torch.cat([table[:, 1:], torch.zeros(1, 2)])
    assert head(queries).isfinite().all() and head.compute_novelty(queries).isfinite().all()
    assert not math.isnan(head.get_novelty_threshold(0.1))
    assert not rows or torch.isin(head(queries).argmax(1), labels).all()


def test_probabilities_and_novelty_threshold_are_calibrated(sample_limits):
    test_set, measurements = make_examples(1000, feature_count=40, separation=0.3), []
    for seed in range(2, 12):  # One fit's rejection rate has a standard error of 0.04.
        head = fit_feature_head(make_examples(200, feature_count=40, separation=0.3, seed=seed))
        confidence = head(test_set.features).softmax(1).amax(1).mean()
        is_rejected = head.compute_novelty(test_set.features) > head.get_novelty_threshold(0.2)
        measurements.append([compute_accuracy(head, test_set), confidence, is_rejected.float().mean()])
    accuracy, confidence, rejection_rate = torch.tensor(measurements).mean(0).tolist()
    assert 0.6 < accuracy < 0.9 and confidence == pytest.approx(accuracy, abs=0.03)
    assert rejection_rate == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(("class_count", "feature_count"), [(1, 30), (4, 30), (4, 2)])
def test_distant_inputs_are_novel(class_count, feature_count, sample_limits):
    head = fit_feature_head(make_examples(60, class_count, feature_count, separation=3))
    unknown = 10 * sample_normal(50, feature_count, seed=3).sign()
    assert (head.compute_novelty(unknown) > head.get_novelty_threshold(0.05)).all()


def test_novelty_threshold_needs_a_valid_rate_and_enough_held_out_examples():
    assert fit_feature_head(make_examples(4)).get_novelty_threshold(0.5) == math.inf
    head = fit_feature_head(make_examples(5))
    assert head.get_novelty_threshold(0.34) < head.get_novelty_threshold(0.33) == math.inf
    for rate in (-0.1, 1, math.nan):
        with pytest.raises(InputError, match="rate must be"):
            head.get_novelty_threshold(rate)


@pytest.mark.parametrize("first_feature_scale", [1, 1000])
def test_classes_with_equal_means_and_two_appearances_are_separated(first_feature_scale):
    def make_mirrored_examples(seed):
        examples = make_examples(400, separation=2, seed=seed)
        features = examples.features * sample_normal(400, 1, seed=seed + 10).sign()
        features[:, 0] *= first_feature_scale
        return examples._replace(features=features)

    assert compute_accuracy(fit_feature_head(make_mirrored_examples(1)), make_mirrored_examples(2)) > 0.95


def test_recency_weights_count_newer_examples_of_the_same_class():
    weights = compute_recency_weights(torch.tensor([0, 1, 0, 0]), torch.tensor([9, 1, 4, 2]), half_life=0.5)
    assert weights.tolist() == [1, 1, 1 / 4, 1 / 16]


def test_recency_weights_follow_classes_that_drift(sample_limits):
    examples, test_set = make_examples(400, separation=2), make_examples(100, separation=2, seed=2)
    labels = torch.cat([(examples.labels[:320] + 1) % 4, examples.labels[320:]])
    examples = examples._replace(labels=labels)
    weights = compute_recency_weights(labels, torch.arange(400), half_life=5)
    assert compute_accuracy(fit_feature_head(examples), test_set) < 0.3
    assert compute_accuracy(fit_feature_head(examples._replace(weights=weights)), test_set) > 0.95


def test_label_scores_are_out_of_sample():
    examples = make_examples(40, feature_count=100)
    labels = examples.labels.clone()
    labels[[0, 1, 2]] = torch.tensor([1, 2, 4])
    scores = score_labels(examples._replace(labels=labels, class_count=5))
    assert scores.predicted_labels.tolist() == [0, 1, 4, *labels[3:].tolist()]
    assert scores.label_probabilities[:2].max() < 0.2 < scores.label_probabilities[2:].min()
    assert torch.equal(scores.label_probabilities[2:], scores.predicted_probabilities[2:])
