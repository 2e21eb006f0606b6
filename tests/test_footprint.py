"""Memory footprints."""

import numpy as np
import pytest
import torch
from helpers import make_images, make_small_learner

from steadylearn import Learner
from steadylearn.errors import InputError
from steadylearn.evaluation.footprint import footprint
from steadylearn.experiment.config import create_learner_settings, load_config


@pytest.mark.parametrize(
    ("data", "image_size", "class_count", "parameter_count", "memory_megabytes"),
    [
        ("cifar10", 32, 10, 1_094_750, 3.07),
        ("cifar100", 32, 100, 1_109_240, 6.14),
        ("mini-imagenet", 84, 100, 1_157_240, 211.68),
    ],
)
def test_sizes_match_the_paper(data, image_size, class_count, parameter_count, memory_megabytes):
    learner = Learner(**create_learner_settings(load_config("soutif2023", data=data)))
    learner.remember(np.zeros((class_count, image_size, image_size, 3), np.uint8), range(class_count))
    sizes = footprint(learner)
    assert sizes.parameters == parameter_count
    assert (sizes.model, sizes.models) == (4 * parameter_count, 8 * parameter_count)
    assert round(sizes.exemplars / class_count * learner.recipe.memory / 1e6, 2) == memory_megabytes


def test_holdout_images_and_stored_logits_are_counted():
    learner = make_small_learner("der++", holdout=1)
    learner.learn(make_images([0, 1, 2] * 4), [0, 1, 2] * 4)
    sizes = footprint(learner)
    assert (sizes.exemplars, sizes.logits, sizes.models) == (12 * 8 * 8 * 3, 9 * 3 * 4, 3 * sizes.model)


@pytest.mark.parametrize(("train_head", "head_parameter_count"), [(True, 12), (False, 0)])
def test_frozen_backbone_is_counted_once(train_head, head_parameter_count):
    learner = Learner(model=torch.nn.Linear(4, 5).requires_grad_(False), train_head=train_head)
    learner.remember(np.eye(4, dtype=np.float32), [0, 1, 0, 1])
    sizes = footprint(learner)
    assert (sizes.parameters, sizes.models) == (
        25 + head_parameter_count,
        4 * (25 + 3 * head_parameter_count),
    )


def test_pooling_window_ignores_incomplete_windows():
    learner = make_small_learner(model=torch.nn.Identity(), pooling_window=4)
    images = make_images([0, 1], 11)
    learner.learn(images, [0, 1])
    feature_maps = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    expected = feature_maps[..., :8, :8].reshape(2, 3, 2, 4, 2, 4).mean((3, 5)).flatten(1)
    torch.testing.assert_close(learner.features(images, using="live"), expected)
    with pytest.raises(InputError, match=r"pooling_window.*2 x 2"):
        make_small_learner(pooling_window=4).learn(make_images([0]), [0])
