"""The holdout set, and the predictor "best" that it selects."""

import numpy as np
import pytest
import torch
from helpers import make_images, make_small_learner

from steadylearn.errors import InputError
from steadylearn.methods import ER


class RecordingER(ER):
    """Records every image passed to `loss`."""

    trained_images = set()  # noqa: RUF012 (shared with the learner's copy)

    def loss(self, network, plan):
        images = (255 * plan.views[0].pixels).round().byte().permute(0, 2, 3, 1)
        self.trained_images.update(image.numpy().tobytes() for image in images)
        return super().loss(network, plan)


@pytest.mark.parametrize("call_size", [1, 8, 40])
def test_only_held_out_images_are_excluded_from_training(call_size):
    labels = [0] * 20 + [1] * 16 + [2] * 3 + [3]
    images, learner = make_images(labels), make_small_learner(RecordingER(), holdout=3, passes=1)
    RecordingER.trained_images.clear()
    for start_index in range(0, 40, call_size):
        learner.learn(
            images[start_index : start_index + call_size], labels[start_index : start_index + call_size]
        )
    state = learner.state_dict()
    held_out_images = {image.numpy().tobytes() for image in state["best/images"]}
    assert state["best/labels"].bincount(minlength=4).tolist() == [3, 3, 1, 0]
    assert RecordingER.trained_images == {image.tobytes() for image in images} - held_out_images
    assert not held_out_images & {image.numpy().tobytes() for image in state["memory/fields/images"]}


def test_best_is_average_with_lowest_loss_since_last_new_class():
    learner = make_small_learner("er", holdout=2, averages=["ema:0.5"], memory=0)
    correct_labels, swapped_labels, test_images = [0, 1] * 4, [1, 0] * 4, make_images([0, 1], seed=99)
    losses, logit_history = [], []
    for seed, labels in enumerate([correct_labels] * 4 + [swapped_labels] * 4):
        learner.learn(make_images(correct_labels, seed=seed), labels)
        state = learner.state_dict()
        losses.append(
            torch.nn.functional.cross_entropy(learner.logits(state["best/images"]), state["best/labels"])
        )
        logit_history.append(learner.logits(test_images))
        assert torch.equal(learner.logits(test_images, using="best"), logit_history[np.argmin(losses)])
    assert np.argmin(losses) < len(losses) - 2

    for labels in (range(2, 10), range(10, 18)):  # The second call grows the head.
        learner.learn(make_images(labels), labels)
    assert torch.equal(learner.logits(test_images, using="best"), learner.logits(test_images))


def test_holdout_requires_average():
    with pytest.raises(InputError, match="holdout"):
        make_small_learner(holdout=1, averages=[])
