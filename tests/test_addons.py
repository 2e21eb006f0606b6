"""Add-ons, their predictors, and the methods that use task boundaries."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner, make_tiny_backbone

from steadylearn import Learner
from steadylearn.engine.boundaries import TaskBoundaries
from steadylearn.errors import InputError
from steadylearn.memory import Batch, Replay
from steadylearn.methods import ADD_ONS, ER, METHODS, MKD, RAR, AddOn
from steadylearn.networks import to_pixels
from steadylearn.tensors import get_named_tensors

LABELS = [0, 1, 2, 3]
IMAGES = make_images(LABELS, seed=5)


def train_learner(method, **settings):
    """Train on two tasks of two batches each."""
    small_settings = {"model": make_tiny_backbone(), "passes": 1, "batch_size": 4, "replay_size": 4}
    learner = make_small_learner(method, **(small_settings | settings))
    for labels in ([0, 1] * 4, [2, 3] * 4):
        learner.end_task()
        learner.learn(make_images(labels), labels)
    return learner


def make_next_plan(trainer):
    stream = Batch.from_fields({"images": torch.from_numpy(IMAGES), "labels": torch.tensor(LABELS)})
    return trainer.method.prepare(stream, Replay(trainer.memory, 4, 1, torch.Generator()), torch.Generator())


def compute_logits(network):
    return deepcopy(network).eval()(to_pixels(torch.from_numpy(IMAGES)))[:, :4].detach()


class EmptyAddOn(AddOn):
    pass


@pytest.mark.parametrize("base", METHODS)
def test_add_on_without_terms_equals_its_base(base):
    base_state, add_on_state = (
        get_named_tensors(train_learner(method).trainer.network)
        for method in (base, EmptyAddOn(METHODS[base]()))
    )
    assert is_same_state(base_state, add_on_state)


@pytest.mark.parametrize("base", ["rar", "er-ace", "der++"])
def test_ccl_dc_with_zero_weights_equals_the_base_losses(base):
    trainer = train_learner(f"{base}+ccl-dc", options={"ccl-dc": {"weight": 0, "label_weight": 0}}).trainer
    plan, networks = make_next_plan(trainer), trainer.models.networks
    assert trainer.method.loss_per_network(networks, plan) == trainer.method.base.loss_per_network(
        networks, plan
    )


@pytest.mark.parametrize("base", ["er", "er-ace", "dvc", "ocm", "er+mkd"])
def test_peer_losses_are_symmetric_and_have_separate_gradients(base):
    trainer = train_learner(f"{base}+ccl-dc").trainer
    plan, (network, peer) = make_next_plan(trainer), trainer.models.networks
    losses = trainer.method.loss_per_network([network, peer], plan)
    assert losses == trainer.method.loss_per_network([peer, network], plan)[::-1]
    assert losses[0] != losses[1]
    assert set(torch.autograd.grad(losses[0], list(peer.parameters()), allow_unused=True)) == {None}


@pytest.mark.parametrize("method", ["er+snapshot", "ocm"])
def test_frozen_teacher_equals_the_network_at_the_last_task_boundary(method):
    learner = train_learner(method, optimizer="adamw", learning_rate=0.01, weight_decay=0.1)
    learner.end_task()
    expected = {name: tensor.clone() for name, tensor in get_named_tensors(learner.trainer.network).items()}
    learner.learn(make_images([4, 0] * 2), [4, 0] * 2)
    network_state = learner.trainer.method.kits[0]
    assert is_same_state(get_named_tensors(getattr(network_state, "old_network", network_state)), expected)


def test_mkd_predicts_with_the_mean_weights_and_the_students_statistics():
    learner = train_learner("er+mkd", model="small-cnn")
    assert learner.predictors == ["live", "mkd", "ema:0.99"] and learner.default_predictor == "mkd"
    for _ in range(2):
        learner.learn(IMAGES, LABELS)
        blended_network = deepcopy(learner.trainer.network)
        for live_weight, teacher_weight in zip(
            blended_network.parameters(), learner.trainer.averages["ema:0.99"].model.parameters(), strict=True
        ):
            live_weight.data = (live_weight + teacher_weight) / 2
        torch.testing.assert_close(learner.logits(IMAGES), compute_logits(blended_network))
    assert torch.equal(pickle.loads(pickle.dumps(learner)).logits(IMAGES), learner.logits(IMAGES))


def test_mkd_teacher_equals_student_if_alpha_is_1():
    trainer = train_learner("er+mkd", options={"mkd": {"alpha": 1}}).trainer
    assert is_same_state(
        get_named_tensors(trainer.averages["ema:0"].model), get_named_tensors(trainer.network)
    )


def test_ccl_dc_predictors_are_the_peers_and_their_ensembles():
    learner = train_learner("er+ccl-dc", model="small-cnn")
    assert learner.predictors == ["live", "ccl-dc", "ema:0.99", "peer"]
    live_logits, averaged_logits = (
        [compute_logits(student.get_model(name)) for student in learner.trainer.models.students]
        for name in ("live", "ema:0.99")
    )
    for name, expected in zip(
        learner.predictors,
        (live_logits[0], sum(live_logits) / 2, sum(averaged_logits) / 2, live_logits[1]),
        strict=True,
    ):
        torch.testing.assert_close(learner.logits(IMAGES, using=name), expected)


@pytest.mark.parametrize("method", ["er", "er+mkd", "er+ccl-dc"])
def test_nearest_mean_uses_the_features_of_the_default_predictor(method):
    learner = train_learner(method, nearest_mean=True, classes=range(5))
    for _ in range(2):
        learner.learn(IMAGES, LABELS)
        stored_samples = learner.trainer.memory.read_all()
        features = learner.features(stored_samples["images"])
        class_means = torch.stack([features[stored_samples["labels"] == label].mean(0) for label in range(4)])
        distances = (learner.features(IMAGES)[:, None] - class_means).square().sum(2)
        torch.testing.assert_close(
            learner.logits(IMAGES, using="ncm")[:, :4], -distances, atol=1e-4, rtol=1e-3
        )
    assert not learner.predict_proba(IMAGES, using="ncm")[:, 4].any()


@pytest.mark.parametrize(
    "method", ["der++", "dvc", "gsa", "ocm", "onpro", *(f"er+{name}" for name in ADD_ONS)]
)
def test_predictions_do_not_depend_on_head_capacity(method, monkeypatch):
    probabilities = []
    for capacity in (2, 32):
        monkeypatch.setattr("steadylearn.networks.INITIAL_CAPACITY", capacity)
        learner = train_learner(method, momentum=0.9, weight_decay=0.1, learning_rate=0.01)
        probabilities.append([learner.predict_proba(IMAGES, using=name) for name in learner.predictors])
    np.testing.assert_allclose(*probabilities, atol=1e-4)


def test_boundaries_are_inferred_until_one_is_marked_explicitly():
    boundaries = TaskBoundaries()

    def count_boundaries_after(batches):
        for labels in batches:
            boundaries.infer_task_end(labels, train=True)
        return boundaries.ended_task_count

    blurry_stream = ([{0}, {1}], [{0}] * 96 + [{0, 2}], [{0}], [{0, 3}], [{0, 4}])
    assert [count_boundaries_after(batches) for batches in blurry_stream] == [0, 0, 0, 1, 1]
    assert count_boundaries_after([{4}, {5, 6}]) == 2
    assert (boundaries.mark_task_end(), boundaries.mark_task_end()) == (True, False)
    assert count_boundaries_after([{7}] * 101 + [{8}]) == 3


@pytest.mark.parametrize("method", ["ocm", "gsa", "onpro"])
def test_remembered_classes_are_replayed(method):
    learner = make_small_learner(
        method, model=make_tiny_backbone(), learning_rate=0.05, passes=1, options={"augment": "none"}
    )
    learner.remember(make_images([0, 1] * 8), [0, 1] * 8)
    learner.learn(make_images([2, 4] * 120), [2, 4] * 120)
    assert learner.predict(make_images([0, 1, 2, 4], seed=3), using="live") == [0, 1, 2, 4]


def test_method_defaults_apply_to_unset_settings():
    def resolve_settings(method, **settings):
        recipe = Learner(method, **settings).recipe
        return recipe.optimizer, recipe.learning_rate, recipe.passes

    assert resolve_settings("er+ccl-dc") == ("adam", 1e-3, 3)
    assert resolve_settings("ocm+mtd", learning_rate=0.01) == ("adam", 0.01, 1)
    assert (
        resolve_settings("ocm", optimizer="sgd") == resolve_settings("ocm", momentum=0.9) == ("sgd", 0.1, 1)
    )
    learner = Learner("onpro", model="small-cnn")
    learner.remember(make_images([0], side=100), [0])
    assert learner.input_shape == (32, 32, 3)


def test_load_checks_the_options_of_add_on_objects(tmp_path):
    train_learner(MKD(ER(), alpha=0.1)).save(tmp_path / "learner")
    Learner.load(tmp_path / "learner", model=make_tiny_backbone(), method=MKD(ER(), alpha=0.1))
    for other_method in (MKD(ER()), MKD(RAR(), alpha=0.1), ER()):
        with pytest.raises(InputError, match="options"):
            Learner.load(tmp_path / "learner", model=make_tiny_backbone(), method=other_method)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("er+ccl-dc+mkd", {}, "must come before"),
        ("er+mkd", {"options": {"mkd": {"alpha": 1e-4}}}, "Set mkd.weight"),
        ("er+sdp", {"options": {"sdp": {"mean_age": 4}}}, "larger mean_age"),
        ("der+++mkd", {"options": {"mkd": {"base_weight": 0}}}, "stores logits"),
        ("ocm", {"image_size": (8, 12)}, "square"),
        ("er", {"nearest_mean": True, "memory": 0}, "memory=0"),
    ],
)
def test_incompatible_settings_are_rejected(method, settings, message):
    with pytest.raises(InputError, match=message):
        train_learner(method, **settings)
