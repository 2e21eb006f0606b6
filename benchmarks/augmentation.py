"""Synthetic tasks whose classes differ only by a transform that the "mild" pipeline applies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import mean

import numpy as np
import torch
from torch import nn

from steadylearn import Learner

IMAGE_SIZE = 16
TEST_IMAGE_COUNT = 1000
MAX_ACCURACY_GAP = 0.03
GLYPH = np.array([[1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1]])


def make_blocks(generator, image_count: int, std: float) -> np.ndarray:
    """Return zero-mean images of 4 x 4 constant blocks."""
    block_shape = (1, IMAGE_SIZE // 4, IMAGE_SIZE // 4, 1)
    return np.kron(generator.normal(0, std, (image_count, 4, 4, 3)), np.ones(block_shape))


def make_backgrounds(generator, image_count: int, std: float = 25) -> np.ndarray:
    blocks = make_blocks(generator, image_count, std)
    return 110 + blocks + generator.normal(0, 8, blocks.shape)


def make_mirrored_images(generator, labels) -> np.ndarray:
    """Draw the letter b (label 0) or d (label 1) at a random position."""
    images = make_backgrounds(generator, len(labels), 10)
    for image, label in zip(images, labels, strict=True):
        top, left = generator.integers(2, 9, 2)
        image[top : top + 5, left : left + 4] += 70 * (GLYPH[:, ::-1] if label else GLYPH)[..., None]
    return images


def make_exposure_images(generator, labels) -> np.ndarray:
    """Increase the brightness by 8% per label."""
    images = make_backgrounds(generator, len(labels))
    images += generator.normal(120, 1.5, (len(labels), 1, 1, 1)) - images.mean((1, 2, 3), keepdims=True)
    return images * (0.92 + 0.08 * labels)[:, None, None, None]


def make_saturation_images(generator, labels) -> np.ndarray:
    """Increase the saturation by 12% per label."""
    images = make_backgrounds(generator, len(labels), 4) + np.array([50, 0, -50])
    luma = images.mean(3, keepdims=True)
    return luma + (images - luma) * (0.88 + 0.12 * labels)[:, None, None, None]


def make_position_images(generator, labels) -> np.ndarray:
    """Move a square right by one pixel per label."""
    images = make_backgrounds(generator, len(labels), 10) + np.array([30, -30, 0])
    for image, label in zip(images, labels, strict=True):
        top = generator.integers(4, 9)
        image[top : top + 3, 5 + label : 8 + label] += 70
    return images


def make_ordinary_images(generator, labels) -> np.ndarray:
    """Add one fixed random pattern per label."""
    return make_backgrounds(generator, len(labels)) + make_blocks(np.random.default_rng(5), 4, 30)[labels]


def make_mixed_images(generator, labels) -> np.ndarray:
    """Labels 0 to 3 are ordinary. 4 and 5 differ by mirroring, 6 and 7 by exposure, 8 and 9 by position."""
    images = np.zeros((len(labels), IMAGE_SIZE, IMAGE_SIZE, 3))
    factories = {
        range(4): make_ordinary_images,
        range(4, 6): make_mirrored_images,
        range(6, 8): make_exposure_images,
        range(8, 10): make_position_images,
    }
    for classes, make_images in factories.items():
        if (mask := np.isin(labels, classes)).any():
            images[mask] = make_images(generator, labels[mask] - classes.start)
    return images


@dataclass(frozen=True)
class Case:
    make_images: Callable
    phases: list[tuple[Iterable[int], int]]
    """The classes and the batch count of each part of the stream."""

    def sample_batch(self, generator, classes, batch_size: int):
        labels = generator.choice(sorted(classes), batch_size)
        return self.make_images(generator, labels).clip(0, 255).astype(np.uint8), labels


CASES = {
    "mirroring": Case(make_mirrored_images, [(range(2), 15)]),
    "exposure": Case(make_exposure_images, [(range(3), 15)]),
    "saturation": Case(make_saturation_images, [(range(3), 15)]),
    "position": Case(make_position_images, [(range(3), 15)]),
    "mixed": Case(make_mixed_images, [(range(10), 40)]),
    "late": Case(make_mixed_images, [([0, 1, 2, 3, 4, 6, 8], 25), ([5, 7, 9], 15)]),
}


def build_custom_module(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers = []
    for input_count, output_count in ((3, 16), (16, 32)):
        layers += [nn.Conv2d(input_count, output_count, 3, 2, 1), nn.BatchNorm2d(output_count), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


def measure_accuracy(case: Case, model: str, options: dict, seed: int) -> float:
    learner = Learner(
        model=build_custom_module(seed) if model == "custom" else model, seed=seed, options=options
    )
    generator = np.random.default_rng(seed)
    for classes, batch_count in case.phases:
        for _ in range(batch_count):
            learner.learn(*case.sample_batch(generator, classes, 32))
    images, labels = case.sample_batch(generator, learner.classes, TEST_IMAGE_COUNT)
    return float(np.mean(learner.predict(images) == labels))


def compare_augmentations(
    cases: str = ",".join(CASES), model: str = "wide-cnn", seed_count: int = 3, baselines: str = "none,mild"
) -> dict:
    """Compare steady's default augmentation with fixed pipelines, on classes that a transform can confuse.

    `--model custom` uses a user-defined module. Fails if the default is over 3 points below "none".
    """
    options_by_name = {"default": {}} | {name: {"augment": name} for name in ("none", *baselines.split(","))}
    accuracies = {
        case: {
            name: mean(
                measure_accuracy(CASES[case], model, method_options, seed) for seed in range(seed_count)
            )
            for name, method_options in options_by_name.items()
        }
        for case in cases.split(",")
    }
    passed = all(row["default"] >= row["none"] - MAX_ACCURACY_GAP for row in accuracies.values())
    return {"model": model, "seed_count": seed_count, "cases": accuracies, "passed": passed}
