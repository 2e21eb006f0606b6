"""The distillation papers' losses and their gradients, against unvectorized float64 reference code.

Single-letter variables follow the papers' notation.
"""

import math
from collections import Counter
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from helpers import make_images, make_small_learner
from torch import nn

from steadylearn.memory import Batch, Replay
from steadylearn.methods.onpro import mix_similar_classes

CLASS_COUNT = 6


class ReferenceCase:
    """A learner in its first or second task, the plan of its next step, and float64 copies of its modules."""

    def __init__(self, method, task_count=2, **settings):
        settings = {
            "optimizer": "sgd",
            "batch_size": 3,
            "replay_size": 4,
            "passes": 1,
            "learning_rate": 0.05,
        } | settings
        self.learner = make_small_learner(method, classes=range(CLASS_COUNT), **settings)
        for task, labels in enumerate([[0, 1] * 3, [2, 3] * 9][:task_count]):
            if task:
                self.learner.end_task()
            self.learner.learn(make_images(labels), labels)
        self.trainer = trainer = self.learner.trainer
        self.method = trainer.method
        labels = [2, 3, 3] if task_count == 2 else [0, 1, 1]
        stream = Batch.from_fields(
            {"images": torch.from_numpy(make_images(labels, seed=7)), "labels": torch.tensor(labels)}
        )
        generator = torch.Generator().manual_seed(0)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.plan = self.method.prepare(
                stream, Replay(trainer.memory, trainer.recipe.replay_size, 1, generator), generator
            )
        self.networks = [copy_to_fp64(network) for network in trainer.models.networks]
        self.network = self.networks[0]
        self.network_state = copy_to_fp64(self.method.kits[0]) if self.method.kits else None

    def copy_teacher(self, name):
        return copy_to_fp64(self.trainer.averages[name].model).train()

    def assert_losses(self, *expected_losses):
        """Compare each network's loss and its gradients with those of the reference."""
        networks = self.trainer.models.networks
        losses = self.method.loss_per_network(networks, self.plan)
        assert [loss.item() for loss in losses] == pytest.approx(
            [loss.item() for loss in expected_losses], rel=1e-4
        )
        module_pairs = [
            *zip(networks, self.networks, strict=True),
            *([(self.method.kits[0], self.network_state)] if self.network_state else []),
        ]
        for module, _ in module_pairs:
            module.zero_grad()
        sum(losses).backward()
        sum(expected_losses).backward()
        for module, reference_module in module_pairs:
            for actual, expected in zip(module.parameters(), reference_module.parameters(), strict=True):
                assert (actual.grad is None) == (expected.grad is None)
                if expected.grad is not None:
                    assert (actual.grad - expected.grad).norm() <= 2e-3 * expected.grad.norm() + 1e-6


def copy_to_fp64(module):
    fp64_module = deepcopy(module).double()
    fp64_module.zero_grad()
    return fp64_module


def compute_features(network, batch):
    return network.backbone((batch.pixels.double() - network.mean) / network.std).mean((2, 3))


def apply_head(network, features):
    return (features @ network.head.weight.T + network.head.bias)[:, :CLASS_COUNT]


def compute_logits(network, batch):
    return apply_head(network, compute_features(network, batch))


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values)


def compute_negative_log_likelihood(row, label, classes=range(CLASS_COUNT)):
    return sum(row[c].exp() for c in classes).log() - row[label]


def compute_cross_entropy(logits, batch, classes=range(CLASS_COUNT)):
    return compute_mean(
        compute_negative_log_likelihood(row, label, classes)
        for row, label in zip(logits, batch.labels, strict=True)
    )


def compute_kl_divergence(teacher, student, temperature):
    rows = zip((teacher.detach() / temperature).softmax(1), (student / temperature).softmax(1), strict=True)
    return temperature**2 * compute_mean((q * (q / p).log()).sum() for q, p in rows)


def normalize_rows(rows):
    return rows / rows.norm(dim=-1, keepdim=True)


def compute_der_loss(network, plan):
    stream_view, logit_view, label_view = plan.views
    logit_error = (compute_logits(network, logit_view) - logit_view.logits[:, :CLASS_COUNT]).square().mean()
    return (
        compute_cross_entropy(compute_logits(network, stream_view), stream_view)
        + 0.1 * logit_error
        + 0.5 * compute_cross_entropy(compute_logits(network, label_view), label_view)
    )


def compute_ace_loss(network, plan):
    stream_view, replay_view = plan.views
    return compute_cross_entropy(
        compute_logits(network, stream_view), stream_view, [2, 3, 4, 5]
    ) + compute_cross_entropy(compute_logits(network, replay_view), replay_view)


@pytest.mark.parametrize(
    ("base", "base_loss"), [("er", lambda *_: 0), ("der++", compute_der_loss), ("er-ace", compute_ace_loss)]
)
def test_mkd_loss(base, base_loss):
    case = ReferenceCase(f"{base}+mkd")
    view, raw_batch = case.plan.added["mkd"]
    assert torch.equal(raw_batch.pixels, torch.cat([case.plan.stream.pixels, case.plan.replay.pixels]))
    assert not torch.equal(view.pixels, raw_batch.pixels)
    teacher_logits = compute_logits(case.copy_teacher("ema:0.99"), view)
    divergence = compute_kl_divergence(
        teacher_logits, compute_logits(case.network, view), 4
    ) + compute_kl_divergence(teacher_logits, compute_logits(case.network, raw_batch), 4)
    case.assert_losses(
        base_loss(case.network, case.plan)
        + compute_cross_entropy(compute_logits(case.network, view), view)
        + 5.5 / 2 * divergence
    )


def test_mkd_with_one_view_and_another_alpha():
    case = ReferenceCase("er+mkd", options={"mkd": {"views": 1, "alpha": 0.1}})
    view, _ = case.plan.added["mkd"]
    case.assert_losses(
        compute_cross_entropy(compute_logits(case.network, view), view)
        + 10
        * compute_kl_divergence(
            compute_logits(case.copy_teacher("ema:0.9"), view), compute_logits(case.network, view), 4
        )
    )


@pytest.mark.parametrize("task_count", [1, 2])
def test_snapshot_loss(task_count):
    case = ReferenceCase("er+snapshot", task_count)
    view, _ = case.plan.added["snapshot"]
    case.assert_losses(
        compute_cross_entropy(compute_logits(case.network, view), view)
        + (task_count - 1)
        * 8
        * compute_kl_divergence(
            compute_logits(case.network_state, view)[:, :2], compute_logits(case.network, view)[:, :2], 4
        )
    )


def test_sdp_loss():
    case = ReferenceCase("er+sdp")
    confidences = 0.9 * (torch.arange(101) < case.network_state.counts[:2, None])
    case.method.kits[0].recent[:2] = case.network_state.recent[:2] = confidences
    view, _ = case.plan.added["sdp"]
    a, b = 0.071713, 0.011620
    fast_teacher, slow_teacher = (case.copy_teacher(name) for name in sorted(case.method.teachers))
    assert [1 - float(name[4:]) for name in sorted(case.method.teachers)] == pytest.approx([a, b], abs=1e-6)
    for slow_weight, fast_weight in zip(slow_teacher.parameters(), fast_teacher.parameters(), strict=True):
        slow_weight.data = (a * slow_weight - b * fast_weight) / (a - b)

    confidence_history = [
        case.network_state.recent[label, : case.network_state.counts[label]].tolist() for label in range(4)
    ]
    for row, label in zip(
        compute_logits(deepcopy(case.network).eval(), view).softmax(1), view.labels, strict=True
    ):
        confidence_history[label].append(row[label].item())
    w = (compute_mean(map(compute_mean, confidence_history)) - 1 / 4) * 4 / 5
    assert w > 0.1

    features = compute_features(case.network, view)
    logits = apply_head(case.network, features)[:, :4]
    d = (features - compute_features(slow_teacher, view).detach()).square().sum(1)
    g = (logits.softmax(1) - torch.eye(4)[view.labels]) @ case.network.head.weight[:4]
    beta = (g.square().sum(1) / (4 * d + 1e-8)).sqrt().mean().detach()
    case.assert_losses((1 - w) * compute_cross_entropy(logits, view, range(4)) + w * beta * d.mean())


@pytest.mark.parametrize(
    ("base", "base_loss", "weight", "temperature", "softmax_classes"),
    [
        (
            "er",
            lambda network, plan: (
                0.5 * compute_cross_entropy(compute_logits(network, plan.views[0]), plan.views[0])
            ),
            2,
            4,
            [range(6)],
        ),
        ("der++", compute_der_loss, 1, 3, [range(6)]),
        ("er-ace", compute_ace_loss, 1, 4, [[2, 3, 4, 5], range(6)]),
    ],
)
def test_ccl_dc_losses(base, base_loss, weight, temperature, softmax_classes):
    case = ReferenceCase(f"{base}+ccl-dc")

    def compute_peer_loss(network, peer):
        total_loss = base_loss(network, case.plan)
        for index, classes in enumerate(softmax_classes):
            x = case.plan.added["ccl-dc"][4 * index : 4 * index + 4]
            total_loss += 0.5 * sum(
                compute_cross_entropy(compute_logits(network, view), view, classes) for view in x
            )
            total_loss += weight * compute_kl_divergence(
                compute_logits(peer, x[3]), compute_logits(network, x[3]), temperature
            )
            total_loss += weight * sum(
                compute_kl_divergence(
                    compute_logits(peer, x[k + 1]), compute_logits(network, x[k]), temperature
                )
                for k in range(3)
            )
        return total_loss

    case.assert_losses(compute_peer_loss(*case.networks), compute_peer_loss(*reversed(case.networks)))
    if base == "der++":
        expected = compute_mean(compute_logits(network, case.plan.views[0]) for network in case.networks)
        torch.testing.assert_close(case.plan.to_store["logits"][:, :CLASS_COUNT], expected.float())


def compute_dvc_loss(network, joint_head, paired_batch, transform=lambda logits: logits):
    logits = transform(compute_logits(network, paired_batch))
    raw_logits, augmented_logits = logits.chunk(2)
    weights = joint_head.inputs.weight[:CLASS_COUNT]
    hidden_features = (
        raw_logits @ weights[:, :128] + augmented_logits @ weights[:, 128:] + joint_head.bias
    ).relu()
    p, p2, q = (
        rows.softmax(1)
        for rows in (
            raw_logits,
            augmented_logits,
            (hidden_features @ joint_head.outputs.weight.T + joint_head.outputs.bias)[:, :CLASS_COUNT],
        )
    )
    entropies = [-(rows.mean(0) * rows.mean(0).log()).sum() for rows in (p, p2, q)]
    return (
        compute_cross_entropy(logits, paired_batch)
        - sum(entropies) / 3
        + 4 * (torch.cat([q, q]) - torch.cat([p, p2])).abs().mean()
    )


def test_dvc_loss_and_retrieval():
    case = ReferenceCase("dvc", options={"candidates": 40})
    updated_network, candidates = deepcopy(case.network), Batch.from_fields(case.trainer.memory.read_all())
    compute_dvc_loss(updated_network, deepcopy(case.network_state), case.plan.views[0]).backward()
    torch.optim.SGD(updated_network.parameters(), lr=0.05).step()

    def compute_gradient_norms(network):
        features = compute_features(network, candidates)
        errors = apply_head(network, features).softmax(1) - torch.eye(CLASS_COUNT)[candidates.labels]
        return errors.abs().sum(1) * features.abs().sum(1)

    norm_increases = compute_gradient_norms(updated_network) - compute_gradient_norms(case.network)
    expected_pixels = candidates.pixels[norm_increases.argsort(descending=True)[:4]]
    assert sorted(case.plan.replay.pixels.tolist()) == sorted(expected_pixels.tolist())
    assert torch.equal(case.plan.views[1].pixels[:4], case.plan.replay.pixels)
    case.assert_losses(
        sum(
            compute_dvc_loss(case.network, case.network_state, paired_batch)
            for paired_batch in case.plan.views
        )
    )


def test_dvc_with_unit_logits():
    case = ReferenceCase("dvc", options={"unit_logits": True})
    case.assert_losses(
        sum(
            compute_dvc_loss(case.network, case.network_state, paired_batch, normalize_rows)
            for paired_batch in case.plan.views
        )
    )


def test_mkd_on_dvc_uses_unit_logits_in_all_terms():
    case = ReferenceCase("dvc+mkd", options={"unit_logits": True})
    view, raw_batch = case.plan.added["mkd"]
    joint_head = copy_to_fp64(case.method.base.kits[0])
    base_loss = sum(
        compute_dvc_loss(case.network, joint_head, paired_batch, normalize_rows)
        for paired_batch in case.plan.views
    )
    teacher_logits = normalize_rows(compute_logits(case.copy_teacher("ema:0.99"), view))
    view_logits, raw_logits = (
        normalize_rows(compute_logits(case.network, view)),
        normalize_rows(compute_logits(case.network, raw_batch)),
    )
    divergence = compute_kl_divergence(teacher_logits, view_logits, 4) + compute_kl_divergence(
        teacher_logits, raw_logits, 4
    )
    case.assert_losses(base_loss + compute_cross_entropy(view_logits, view) + 5.5 / 2 * divergence)


@pytest.mark.parametrize("is_early_step", [True, False])
def test_gsa_loss(is_early_step):
    case = ReferenceCase("gsa", replay_size=8, options={"same_task": 5})
    if is_early_step:
        case.method.task_steps.fill_(5)
    cross_task_view, within_task_view = case.plan.views
    assert (len(within_task_view), set(within_task_view.labels.tolist())) == (2 * (3 + 5), {2, 3})
    assert (cross_task_view.labels[:8] >= 2).tolist() == [False] * 4 + [True] * 4

    logits = compute_logits(case.network, cross_task_view)[:, :4]
    positive_sums, negative_sums = case.network_state.up.tolist(), case.network_state.down.tolist()
    for row, label in zip(logits.softmax(1).tolist(), cross_task_view.labels.tolist(), strict=True):
        for c in range(4):
            positive_sums[c] += (1 - row[c]) * (c == label)
            negative_sums[c] += row[c] * (c != label)
    w = [
        1 if is_early_step else 2 / (1 + math.exp(1 - positive_sums[c] / negative_sums[c])) for c in range(4)
    ]
    weighted_loss = compute_mean(
        w[label] * compute_negative_log_likelihood(row, label, range(4))
        for row, label in zip(logits, cross_task_view.labels, strict=True)
    )
    case.assert_losses(
        2 * weighted_loss
        + compute_cross_entropy(compute_logits(case.network, within_task_view), within_task_view, [2, 3])
    )


def compute_two_view_loss(s, labels):
    terms = []
    for i, row in enumerate(s):
        is_other_row = torch.arange(len(s)) != i
        losses = -((row / 0.07).exp() / (row[is_other_row] / 0.07).exp().sum() + 1e-8).log()
        is_same_label = labels == labels[i]
        terms.append(
            losses[(i + len(s) // 2) % len(s)]
            + 2 / is_same_label.sum() * losses[is_same_label & is_other_row].sum()
        )
    return compute_mean(terms)


def compute_supervised_loss(s, labels):
    return compute_mean(
        -((row / 0.07).softmax(0) + 1e-8).log()[labels == labels[i]].mean() for i, row in enumerate(s)
    )


def project_features(layer, features):
    return normalize_rows(nn.functional.linear(features, layer.weight, layer.bias))


def compute_contrastive_loss(case, scale):
    """Return the sum of the blocks' losses, and each block's projections."""
    blocks = case.plan.blocks
    features = compute_features(case.network, blocks[0].join(blocks[1]) if len(blocks) == 2 else blocks[0])
    total_loss, projections = 0, []
    for loss_function, block, block_features, offset in zip(
        (compute_two_view_loss, compute_supervised_loss),
        blocks,
        features.split([len(block) for block in blocks]),
        case.plan.column_offsets,
        strict=False,
    ):
        u, start_column = (
            project_features(case.network_state.projection, block_features),
            int(offset * (160 - 128 + 1)),
        )
        total_loss += loss_function(
            scale * (u @ normalize_rows(block_features)[:, start_column : start_column + 128].T + u @ u.T),
            block.labels,
        )
        projections.append(u)
    return total_loss, projections


def make_wide_backbone():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 160, 4, 4, bias=False), nn.BatchNorm2d(160), nn.Tanh())


@pytest.mark.parametrize("task_count", [1, 2])
def test_ocm_loss(task_count):
    case = ReferenceCase("ocm", task_count, model=make_wide_backbone())
    plan, view = case.plan, case.plan.views[0]
    assert [len(block) for block in plan.blocks] == [32 * 3, 32 * 4][:task_count]
    assert len(plan.blocks[0].labels.unique()) == 16 * 2
    assert torch.equal(view.labels, (plan.stream if task_count == 1 else plan.replay).labels)
    total_loss, projections = compute_contrastive_loss(case, 1 if task_count == 1 else 0.5)
    total_loss += compute_cross_entropy(compute_logits(case.network, view), view)
    if task_count == 2:
        rotated_batch = plan.blocks[1][:64]
        old_projections = project_features(
            case.network_state.old_projection, compute_features(case.network_state.old_network, rotated_batch)
        )
        total_loss += compute_supervised_loss(projections[1][:64] @ old_projections.T, rotated_batch.labels)
        total_loss += (
            (
                compute_logits(case.network, view)
                - compute_logits(case.network_state.old_network, plan.views[1])
            )[:, :2]
            .square()
            .mean()
        )
    case.assert_losses(total_loss)


def compute_prototype_loss(first_view, second_view, labels):
    classes = labels.unique()
    vectors = [
        normalize_rows(view[labels == label].mean(0))
        for view in (first_view, second_view)
        for label in classes
    ]
    terms = []
    for i, vector in enumerate(vectors):
        scores = [(vector @ other_vector / 0.5).exp() for other_vector in vectors]
        terms.append(-(scores[(i + len(classes)) % len(vectors)] / (sum(scores) - scores[i])).log())
    return compute_mean(terms)


@pytest.mark.parametrize("task_count", [1, 2])
def test_onpro_loss(task_count):
    options = {"similarity_scale": 0.5, "random_share": 0.5, "mix_chance": 1}
    case = ReferenceCase("onpro", task_count, model=make_wide_backbone(), replay_size=6, options=options)
    plan, (view, paired_batch) = case.plan, case.plan.views
    total_loss, projections = compute_contrastive_loss(case, 1 if task_count == 1 else 0.5)
    total_loss += compute_prototype_loss(projections[0][:3], projections[0][48:51], plan.stream.labels)
    total_loss += compute_prototype_loss(
        *project_features(case.network_state.projection, compute_features(case.network, paired_batch)).chunk(
            2
        ),
        paired_batch.labels[:6],
    )
    if task_count == 1:
        total_loss += compute_cross_entropy(compute_logits(case.network, view), view)
    else:
        assert (view.mix_fractions > 0).all() and (view.mix_fractions[:3] < 0.6).all()
        assert (view.labels != view.mix_labels)[3:].all()
        assert len(plan.blocks[1].labels.unique()) == 16 * 6
        rows = zip(
            compute_logits(case.network, view), view.labels, view.mix_labels, view.mix_fractions, strict=True
        )
        total_loss += compute_mean(
            (1 - mix_fraction) * compute_negative_log_likelihood(row, label)
            + mix_fraction * compute_negative_log_likelihood(row, mix_label)
            for row, label, mix_label, mix_fraction in rows
        )
    case.assert_losses(total_loss)


def test_onpro_mixes_the_classes_whose_means_are_close():
    replay = SimpleNamespace(
        sample_per_label=lambda labels: Batch(
            torch.zeros(len(labels), 1, 1, 1), labels, torch.ones(len(labels))
        )
    )
    means = torch.tensor([[0.0], [0.5], [2.0]])
    mixed_batch = mix_similar_classes(torch.tensor([3, 5, 8]), means, 100, 0, replay, torch.Generator())
    pair_counts = Counter(zip(mixed_batch.labels.tolist(), mixed_batch.mix_labels.tolist(), strict=True))
    weights = {(3, 5): math.exp(2), (3, 8): math.exp(1 / 2), (5, 8): math.exp(1 / 1.5)}
    assert pair_counts == {
        pair: round(100 * weight / sum(weights.values())) for pair, weight in weights.items()
    }
    assert not mixed_batch.mix_fractions.any()
