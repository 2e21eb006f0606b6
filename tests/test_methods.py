"""The replay methods' losses against their formulas. In tests without a network, pixels serve as logits."""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner

from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config
from steadylearn.memory import Replay
from steadylearn.methods import ADD_ONS, ER, ERACE, METHODS, MIR, RAR, Batch, DERPlusPlus, parse_method_name


def make_logit_batch(labels):
    logits = torch.randn(len(labels), 1, 1, 6, generator=torch.Generator().manual_seed(sum(labels)))
    return Batch(logits, torch.tensor(labels), torch.ones(len(labels)))


def compute_cross_entropy(batch, classes=range(6)):
    rows = zip(batch.pixels.flatten(1).double().numpy(), batch.labels.tolist(), strict=True)
    return np.mean([np.log(np.exp(row[list(classes)]).sum()) - row[label] for row, label in rows])


REPLAY_BATCH = make_logit_batch([0, 1, 1])


def make_plan(method, labels):
    method.grow(6)
    return method.prepare(
        make_logit_batch(labels), SimpleNamespace(draw=lambda: REPLAY_BATCH), torch.Generator()
    )


def compute_loss(method, labels):
    return method.loss(lambda pixels: pixels.flatten(1), make_plan(method, labels)).item()


def test_er_loss_is_one_mean_over_stream_and_replay():
    expected = (
        2 * compute_cross_entropy(make_logit_batch([2, 3])) + 3 * compute_cross_entropy(REPLAY_BATCH)
    ) / 5
    assert compute_loss(ER(), [2, 3]) == pytest.approx(expected)


def test_rar_augments_stream_and_replay_and_keeps_the_raw_batches():
    plan = make_plan(RAR(padding=2), [2, 3])
    (view,) = plan.views
    assert view.labels.tolist() == [2, 3, 0, 1, 1]
    assert not torch.equal(view.pixels[:2], plan.stream.pixels)
    assert not torch.equal(view.pixels[2:], plan.replay.pixels)
    assert torch.equal(plan.stream.pixels, make_logit_batch([2, 3]).pixels)


@pytest.mark.parametrize(
    ("options", "softmax_classes"),
    [
        ({}, [[0, 1, 2, 3, 4, 5], [2, 3, 4, 5], [3, 4, 5], [0, 5]]),
        ({"mask": "recent", "loss_scale": 0.5}, [[0, 1], [2, 3], [2, 3, 4], [0, 5]]),
    ],
)
def test_er_ace_masks_the_stream_softmax(options, softmax_classes):
    method = ERACE(**options)
    for labels, classes in zip([[0, 1], [2, 3], [3, 4], [0, 5]], softmax_classes, strict=True):
        expected = compute_cross_entropy(make_logit_batch(labels), classes) + compute_cross_entropy(
            REPLAY_BATCH
        )
        assert compute_loss(method, labels) == pytest.approx(options.get("loss_scale", 1) * expected)


class IdentityNetwork(torch.nn.Module):
    """A network that returns its inputs as logits, with four of six classes active."""

    head = SimpleNamespace(active=torch.arange(6) < 4)

    def forward(self, pixels):
        return pixels.flatten(1).masked_fill(~self.head.active, -1e9)


@pytest.mark.parametrize("draws", [1, 2])
def test_der_matches_the_active_logits_of_one_draw_and_the_labels_of_the_other(draws):
    first_batch, second_batch = (
        replace(make_logit_batch(labels), logits=make_logit_batch([3, 3, 3]).pixels.flatten(1))
        for labels in ([0, 1, 1], [1, 1, 1])
    )
    method = DERPlusPlus(alpha=0.3, beta=0.7, draws=draws, augment="none")
    plan = method.prepare(
        make_logit_batch([2, 3]), SimpleNamespace(draw=[second_batch, first_batch].pop), torch.Generator()
    )
    logit_error = (first_batch.pixels.flatten(1) - first_batch.logits)[:, :4].double().square().mean().item()
    label_batch = second_batch if draws == 2 else first_batch
    expected = (
        compute_cross_entropy(make_logit_batch([2, 3]), range(4))
        + 0.3 * logit_error
        + 0.7 * compute_cross_entropy(label_batch, range(4))
    )
    assert method.loss(IdentityNetwork(), plan).item() == pytest.approx(expected)


@pytest.mark.parametrize(("augment_stream", "is_augmented"), [(True, [True, True]), (False, [False, True])])
def test_der_respects_augment_stream(augment_stream, is_augmented):
    plan = make_plan(DERPlusPlus(augment_stream=augment_stream, padding=2, draws=1), [2, 3])
    pairs = zip(plan.views, (plan.stream, plan.replay), strict=True)
    assert [not torch.equal(view.pixels, raw_batch.pixels) for view, raw_batch in pairs] == is_augmented


def train_learner(method, **settings):
    learner = make_small_learner(method, **({"passes": 1} | settings))
    labels = list(range(4)) * 10
    learner.learn(make_images(labels), labels)
    return learner


def make_image_batch(labels, seed):
    return Batch.from_fields(
        {"images": torch.from_numpy(make_images(labels, seed=seed)), "labels": torch.tensor(labels)}
    )


def make_replay(trainer):
    return Replay(trainer.memory, 8, 1, torch.Generator().manual_seed(0))


def read_stored_logits(learner, images):
    stored_samples = learner.trainer.memory.read_all()
    return stored_samples["logits"][
        [(stored_samples["images"].numpy() == image).all((1, 2, 3)).argmax() for image in images]
    ]


def test_der_stores_logits_at_the_first_pass_and_never_updates_them():
    learner = train_learner("der++", memory=400, passes=3, options={"augment": "none"})
    labels = [0, 1] * 4
    images = make_images(labels, seed=1)
    expected = deepcopy(learner.trainer.network)(make_image_batch(labels, 1).pixels)[:, :4].detach()
    learner.learn(images, labels)
    learner.learn(make_images(range(4, 20)), range(4, 20))
    stored_logits = read_stored_logits(learner, images)
    torch.testing.assert_close(stored_logits[:, :4], expected)
    assert stored_logits.shape[1] == 32 and not stored_logits[:, 4:].any()

    remembered_images = make_images([5], seed=2)
    learner.remember(remembered_images, [5])
    torch.testing.assert_close(
        read_stored_logits(learner, remembered_images)[:, :20],
        learner.logits(remembered_images, using="live"),
    )


def test_mir_replays_candidates_with_the_largest_loss_increase():
    learner = train_learner(MIR(candidates=24), learning_rate=0.05)
    trainer, stream = learner.trainer, make_image_batch([3] * 8, 1)
    initial_state = learner.state_dict()
    plan = trainer.method.prepare(stream, make_replay(trainer), None)
    candidates = make_replay(trainer).sample(24)
    assert is_same_state(initial_state, learner.state_dict())

    def compute_losses(network, samples):
        return torch.nn.functional.cross_entropy(network(samples.pixels), samples.labels, reduction="none")

    initial_network, updated_network = deepcopy(trainer.network), deepcopy(trainer.network)
    updated_network.zero_grad()
    compute_losses(updated_network, stream).mean().backward()
    torch.optim.SGD(updated_network.parameters(), lr=0.05).step()
    top_indices = (
        compute_losses(updated_network, candidates) - compute_losses(initial_network, candidates)
    ).argsort(descending=True)[:8]
    assert torch.equal(plan.replay.pixels, candidates.pixels[top_indices])
    expected = (
        compute_losses(initial_network, stream).mean()
        + compute_losses(initial_network, candidates[top_indices]).mean()
    )
    torch.testing.assert_close(trainer.method.loss(trainer.network, plan), expected)


@pytest.mark.parametrize("method", ["mir", "dvc"])
def test_augmented_replay_does_not_depend_on_the_order_of_scores(method, monkeypatch):
    trainer = train_learner(method, options={"augment": "full"}).trainer
    replay_views = []
    for selected_scores in (torch.arange(1.0, 9), torch.arange(8.0, 0, -1)):
        scores = iter([torch.zeros(40), torch.cat([selected_scores, torch.zeros(32)])])
        monkeypatch.setattr(trainer.method, "compute_retrieval_score", lambda *_, scores=scores: next(scores))
        plan = trainer.method.prepare(make_image_batch([3] * 8, 1), make_replay(trainer), torch.Generator())
        replay_views.append(plan.views[1].pixels)
    assert torch.equal(*replay_views)


@pytest.mark.parametrize("method", [*METHODS, *(f"er-ace+{add_on}" for add_on in ADD_ONS)])
@pytest.mark.parametrize("settings", [{"memory": 0}, {"replay_size": 1, "image_size": 4}])
def test_empty_memory_and_single_image_batches_are_supported(method, settings):
    learner = train_learner(method, **settings)
    learner.end_task()
    for label in (1, 7, 7):
        learner.learn(make_images([label]), [label])
    assert learner.discarded_steps == 0 and np.isfinite(learner.predict_proba(make_images([1]))).all()


@pytest.mark.parametrize("base", ["er", "er-ace"])
def test_mtd_adds_the_cross_entropy_from_the_teacher_on_every_view(base):
    trainer = train_learner(
        f"{base}+mtd", options={"mtd": {"weight": 0.7, "temperature": 2, "decay": 0.5}}
    ).trainer
    stream = replace(make_image_batch([0, 1], 1), weights=torch.full((2,), 4.0))
    plan = trainer.method.prepare(stream, make_replay(trainer), None)
    teacher, student = trainer.averages["ema:0.5"].model, trainer.network
    distillation_terms = [
        view.weights
        * -(
            (teacher(view.pixels)[:, :4].double() / 2).softmax(1)
            * (student(view.pixels)[:, :4].double() / 2).log_softmax(1)
        ).sum(1)
        for view in plan.views
    ]
    expected = trainer.method.base.loss(student, plan) + 0.7 * torch.cat(distillation_terms).sum() / 16
    total_loss = trainer.method.loss(student, plan)
    assert total_loss.item() == pytest.approx(expected.item())
    total_loss.backward()
    assert all(weight.grad is None for weight in teacher.parameters())


def test_mtd_with_zero_weight_equals_its_base_method():
    assert is_same_state(
        train_learner("rar+mtd", options={"mtd": {"weight": 0}}).state_dict(),
        train_learner("rar").state_dict(),
    )


@pytest.mark.parametrize(
    ("method", "options"), [("er+mtd+sdp", {}), ("er+sdp+mtd", {"sdp": {"base_weight": 1}})]
)
def test_mtd_and_sdp_combine_if_the_base_loss_is_computed(method, options):
    assert train_learner(method, options=options).discarded_steps == 0


def test_method_name_is_split_at_plus_signs():
    assert parse_method_name("der++") == ["der++"]
    assert parse_method_name("der+++mtd") == parse_method_name("der++mtd") == ["der++", "mtd"]
    assert make_small_learner("ER-ACE + MTD").recipe.method == "er-ace+mtd"


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("der", {}, r"Did you mean 'der\+\+'"),
        ("mtd", {}, r"as in 'er\+mtd'"),
        ("er+mdt", {}, "Unknown add-on"),
        ("er+mtd+mtd", {}, "twice"),
        ("er+mtd", {"mtd": 2}, "must be a table"),
        ("er+mtd", {"mtd": {"wieght": 2}}, "Did you mean 'weight'"),
        ("er+sdp+mtd", {}, r"as in 'er\+mtd\+sdp'"),
        ("der++", {"store_first": True}, "store_first"),
    ],
)
def test_invalid_name_or_option_is_rejected_at_construction(method, options, message):
    with pytest.raises(InputError, match=message):
        make_small_learner(method, options=options)


def test_missing_required_option_is_rejected():
    class MethodWithRequiredOption(ER):
        class Options(ER.Options):
            rate: float

    with pytest.raises(InputError, match="rate is required"):
        MethodWithRequiredOption()


@pytest.mark.parametrize("method", ["dvc", "dvc+mkd"])
def test_michel2024_trains_dvc_with_unit_logits_and_the_papers_sgd(method):
    config = load_config("michel2024", method=method)
    assert (config.optimizer, config.learning_rate, config.momentum) == ("sgd", 0.1, 0.9)
    assert config.options == {"unit_logits": True, "candidates": 50}
