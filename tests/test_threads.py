import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner, make_tiny_backbone
from torch import nn

from steadylearn import Learner

LABELS = [0, 1, 2, 3] * 40
TEST_IMAGES = make_images([0, 1, 2, 3], seed=9)


def make_trained_learner():
    learner = make_small_learner(model=nn.Sequential(make_tiny_backbone(), nn.Dropout(0.3)))
    learner.learn(make_images(LABELS[:8]), LABELS[:8])
    return learner


def test_concurrent_predictions_use_the_state_between_batches():
    def train_on_batches(learner, after_batch=lambda: None):
        for seed in range(30):
            labels = [(seed + index) % (4 + seed) for index in range(8)]
            learner.learn(make_images(labels, seed=seed), labels)
            after_batch()

    reference, learner = make_trained_learner(), make_trained_learner()
    expected_logits = [reference.logits(TEST_IMAGES)[:, :4]]
    train_on_batches(reference, lambda: expected_logits.append(reference.logits(TEST_IMAGES)[:, :4]))

    def predict_until_done():
        observed_indices = set()
        while not learn_future.done():
            logits = learner.logits(TEST_IMAGES)[:, :4]
            observed_indices.add(
                next(
                    index
                    for index, expected in enumerate(expected_logits)
                    if torch.allclose(expected, logits, atol=1e-6)
                )
            )
            assert set(learner.predict(TEST_IMAGES)) <= set(learner.classes)
        return observed_indices

    with ThreadPoolExecutor(3) as executor:
        learn_future = executor.submit(train_on_batches, learner)
        prediction_futures = [executor.submit(predict_until_done) for _ in range(2)]
        learn_future.result()
    assert all(len(future.result()) > 3 for future in prediction_futures)
    assert is_same_state(learner.state_dict(), reference.state_dict())


def test_save_runs_during_a_long_learn_call(tmp_path):
    learner, batch_counts = make_trained_learner(), set()
    with ThreadPoolExecutor(1) as executor:
        learn_future = executor.submit(learner.learn, make_images(LABELS), LABELS)
        while not learn_future.done():
            learner.save(tmp_path / "learner")
            state = Learner.load(
                tmp_path / "learner", model=nn.Sequential(make_tiny_backbone(), nn.Dropout(0.3))
            ).state_dict()
            assert state["averages/ema:0.99/clock"][0] == 3 * state["batches"]
            batch_counts.add(int(state["batches"]))
    assert batch_counts - {1, 21}


def test_two_threads_may_learn_concurrently():
    learner = make_trained_learner()
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda label: learner.learn(make_images([label] * 24), [label] * 24), range(4, 10)))
    assert sorted(learner.classes) == list(range(10))
    assert learner.state_dict()["memory/offered"][4:10].tolist() == [24] * 6


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("is_training", [True, False])
def test_signal_handler_reads_a_consistent_state(signal_number, is_training, request):
    pending_signals, states, model = [], [], make_tiny_backbone()
    model.register_forward_hook(
        lambda *_: signal.raise_signal(pending_signals.pop()) if pending_signals else None
    )
    learner = make_small_learner(model=model)
    learner.learn(make_images(LABELS[:8]), LABELS[:8])
    request.addfinalizer(
        partial(
            signal.signal,
            signal_number,
            signal.signal(signal_number, lambda *_: states.append(learner.state_dict())),
        )
    )
    pending_signals.append(signal_number)
    if is_training:
        learner.learn(TEST_IMAGES, LABELS[:4])
    else:
        learner.predict(TEST_IMAGES)
    assert is_same_state(*states, learner.state_dict())
