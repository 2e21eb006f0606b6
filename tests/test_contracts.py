"""Every built-in method satisfies the contracts, and the contracts detect methods that violate them."""

import random
from itertools import count

import pytest
import torch
from helpers import make_tiny_backbone
from torch import nn

from steadylearn import contracts
from steadylearn.contracts import CONTRACTS, BrokenContractError, ContractSubject, check_method
from steadylearn.methods import ADD_ONS, ER, METHODS, MTD

ADD_ON_METHOD_NAMES = [*(f"{base}+{add_on}" for base in METHODS for add_on in ADD_ONS), "er+mkd+ccl-dc"]
UNCAPTURABLE_NAMES = {name for name in (*METHODS, *ADD_ON_METHOD_NAMES) if name.startswith(("gsa", "onpro"))}
FAST_SETTINGS = {"model": make_tiny_backbone(), "passes": 1, "precision": "fp32", "replay_size": 4}
GLOBAL_COUNTER = count(1)
# The cases of the default stream in 4 steps: a call of several batches, a single image, a task boundary,
# a partial batch, and a full batch that grows the head. The 20 samples exceed the memory size.
SHORT_STREAM_CALLS = ((9, range(7)), (3, range(6, 9)), (8, range(9, 17)))
SHORT_STREAM_SETTINGS = {"memory": 17, "averages": ["ema:0.9"]}


def make_short_subject(method, **settings):
    return ContractSubject(method, SHORT_STREAM_SETTINGS | settings, SHORT_STREAM_CALLS)


SUBJECTS = {
    **{name: ContractSubject(name, FAST_SETTINGS) for name in METHODS},
    **{name: make_short_subject(name, **FAST_SETTINGS) for name in ADD_ON_METHOD_NAMES},
    "mir-two-passes": make_short_subject("mir+mtd", replay_size=2),
    "nearest-mean": make_short_subject("der++", nearest_mean=True, optimizer="adam", learning_rate=1e-3),
    "holdout": ContractSubject("er", {"holdout": 1, "new_rows": "zero", "passes": 1}),
    "method-object-with-add-on": make_short_subject(MTD(ER(), decay=0.5), averages=[]),
    "dvc-unit-logits": make_short_subject("dvc+mkd", **FAST_SETTINGS, options={"unit_logits": True}),
    "er-ace-recent-mask": make_short_subject(
        "er-ace", options={"mask": "recent", "store_first": True}, ema_warmup=3, momentum=0.9
    ),
    "adamw-resnet": make_short_subject(
        "rar",
        model="slim-resnet18",
        optimizer="adamw",
        learning_rate=1e-3,
        memory_policy="reservoir",
        passes=1,
    ),
    "custom-model-with-dropout": make_short_subject(
        ER(), model=nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten()), precision="fp32"
    ),
}
# check_capture_preserves_result requires CUDA. test_capture.py and test_gpu.py cover it.
CASES = [
    (subject_name, contract)
    for subject_name in SUBJECTS
    for contract in CONTRACTS
    if contract is not contracts.check_capture_preserves_result
    and not (contract is contracts.check_step_is_capturable and subject_name in UNCAPTURABLE_NAMES)
]


@pytest.mark.parametrize(("subject_name", "contract"), CASES)
def test_contract_holds(subject_name, contract):
    subject = SUBJECTS[subject_name]
    assert subject.reference_learner.is_capturable == (subject_name not in UNCAPTURABLE_NAMES)
    contract(subject)


class ScaledER(ER):
    """ER with its loss multiplied by `compute_factor(self, labels)`."""

    def __init__(self, compute_factor):
        super().__init__()
        self.compute_factor = compute_factor
        self.call_count = 0
        self.state = nn.Buffer(torch.ones(()))

    def loss(self, network, plan):
        return super().loss(network, plan) * self.compute_factor(self, plan.stream.labels)


def count_calls(method, _):
    method.call_count += 1
    return 1 / method.call_count


def rebind_buffer(method, _):
    method.state = method.state + 0
    return 1


def add_buffer(method, labels):
    method.register_buffer(f"labels{next(GLOBAL_COUNTER)}", labels.clone())
    return 1


def read_from_device(_, labels):
    return float(labels.max() >= 0)


@pytest.mark.parametrize(
    ("compute_factor", "contract", "message"),
    [
        (lambda *_: random.random(), contracts.check_seed_determines_result, "same seed"),
        (lambda *_: random.random(), contracts.check_global_random_state_is_unchanged, "global"),
        (count_calls, contracts.check_save_and_load_are_exact, "reloading"),
        (count_calls, contracts.check_step_is_capturable, "call_count"),
        (lambda *_: 1 / next(GLOBAL_COUNTER), contracts.check_step_is_capturable, "the next ran"),
        (read_from_device, contracts.check_step_is_capturable, "host"),
        (lambda _, labels: min(1, len(labels.tolist())), contracts.check_step_is_capturable, "host"),
        (lambda _, labels: labels[labels >= 0].sum() * 0 + 1, contracts.check_step_is_capturable, "host"),
        (rebind_buffer, contracts.check_step_is_capturable, "in place"),
        (add_buffer, contracts.check_state_size_is_bounded, "grew"),
    ],
)
def test_contract_detects_violation(compute_factor, contract, message):
    with pytest.raises(BrokenContractError, match=message):
        contract(make_short_subject(ScaledER(compute_factor), **FAST_SETTINGS))


def test_capture_contract_is_skipped_for_uncapturable_method():
    method = ScaledER(read_from_device)
    with pytest.raises(BrokenContractError, match="host"):
        check_method(method, **FAST_SETTINGS)
    method.capturable = False
    check_method(method, **FAST_SETTINGS)
