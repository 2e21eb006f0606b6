"""Augmentation transforms, compared with torchvision where it has an equivalent."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms
from torchvision.transforms import functional as torchvision_functional
from torchvision.transforms.autoaugment import _apply_op

from steadylearn.augment import (
    RANDAUGMENT_OPERATIONS,
    apply_color_jitter,
    apply_pipeline,
    apply_randaugment,
    apply_randaugment_operation,
    apply_random_crop_and_flip,
    apply_random_flip,
    apply_random_resized_crop,
    apply_resized_crop,
    convert_to_grayscale,
    create_rot16_variants,
    create_view_chain,
    sample_crop_boxes,
)


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make_8_bit_images(seed, channel_count=3, height=12, width=16):
    """Return four random 8-bit images with decreasing value ranges. The last image is constant."""
    levels = torch.randint(256, (4, channel_count, height, width), generator=make_generator(seed))
    return (40 + levels * torch.linspace(0.8, 0, 4).view(-1, 1, 1, 1)).floor()


@given(st.integers(3, 6), st.integers(3, 6), st.integers(0, 2), st.sampled_from([1, 3]))
def test_crop_and_flip_produces_all_padded_crops_and_their_flips(height, width, padding, channel_count):
    image = 1 + torch.arange(channel_count * height * width).float().view(channel_count, height, width)
    padded_image = torch.nn.functional.pad(image, [padding] * 4)
    offsets = range(2 * padding + 1)
    crops = [padded_image[:, top : top + height, left : left + width] for top in offsets for left in offsets]
    expected = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    actual = apply_random_crop_and_flip(image.expand(800, -1, -1, -1), padding, make_generator())
    assert torch.equal(actual.unique(dim=0), expected.unique(dim=0))


@given(st.integers(0, 99))
def test_resized_crop_matches_torchvision(seed):
    pixels = make_8_bit_images(seed) / 255
    boxes = sample_crop_boxes(pixels, 0.2, make_generator(seed))
    crops = apply_resized_crop(pixels, *boxes)
    for image, actual, box in zip(pixels, crops, torch.cat(boxes, 1).long().tolist(), strict=True):
        assert box[0] + box[2] <= 12 and box[1] + box[3] <= 16
        torch.testing.assert_close(
            actual, torchvision_functional.resized_crop(image, *box, [12, 16], antialias=False)
        )


@pytest.mark.parametrize("min_area_fraction", [0.2, 0.6])
def test_crop_box_distribution_matches_torchvision(min_area_fraction):
    image = torch.empty(3, 32, 32)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = [
            transforms.RandomResizedCrop.get_params(image, [min_area_fraction, 1], [3 / 4, 4 / 3])
            for _ in range(3000)
        ]
    actual = torch.cat(
        sample_crop_boxes(image.expand(3000, -1, -1, -1), min_area_fraction, make_generator()), 1
    )
    for statistic in (torch.mean, torch.std):
        torch.testing.assert_close(
            statistic(actual, 0), statistic(torch.tensor(expected).float(), 0), atol=0.4, rtol=0
        )


@given(st.permutations(range(4)), st.integers(0, 99), st.sampled_from([1, 3]))
def test_color_jitter_matches_torchvision_in_any_order(order, seed, channel_count):
    pixels = make_8_bit_images(seed, channel_count) / 255
    parameters = torch.rand(4, 4, generator=make_generator(seed)) * torch.tensor([0.8, 0.8, 0.8, 0.2])
    parameters += torch.tensor([0.6, 0.6, 0.6, -0.1])
    operations = (
        torchvision_functional.adjust_brightness,
        torchvision_functional.adjust_contrast,
        torchvision_functional.adjust_saturation,
        torchvision_functional.adjust_hue,
    )
    jittered_pixels = apply_color_jitter(pixels, parameters, torch.tensor(order))
    for expected, actual, image_parameters in zip(pixels, jittered_pixels, parameters.tolist(), strict=True):
        for index in order:
            expected = operations[index](expected, image_parameters[index])
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(convert_to_grayscale(pixels), torchvision_functional.rgb_to_grayscale(pixels))


@pytest.mark.parametrize("magnitude", [0, 11, 15, 30])
@pytest.mark.parametrize("name", RANDAUGMENT_OPERATIONS)
def test_randaugment_operation_matches_torchvision(name, magnitude):
    for channel_count, is_negative in product((1, 3), (False, True)):
        levels = make_8_bit_images(0, channel_count, height=32, width=40)
        augmentation_space = transforms.RandAugment()._augmentation_space(31, (32, 40))
        assert tuple(augmentation_space) == RANDAUGMENT_OPERATIONS
        values, is_signed = augmentation_space[name]
        value = float(values[magnitude]) * (-1 if is_signed and is_negative else 1) if values.ndim else 0.0
        expected = _apply_op(levels.byte(), name, value, transforms.InterpolationMode.NEAREST, None)
        opcode = torch.tensor([2 * RANDAUGMENT_OPERATIONS.index(name) + is_negative])
        errors = (apply_randaugment_operation(levels, opcode, magnitude) - expected).abs()
        # Rounding differences can select another nearest neighbor, or change a level by 1.
        if name.startswith(("Shear", "Rotate")):
            assert (errors > 0).float().mean() < (0.11 if magnitude == 30 else 0.01)
        else:
            assert errors.max() <= 1 and errors.mean() < 0.1


@pytest.mark.parametrize(("name", "grayscale_fraction"), [("full", 0.2), ("gsa", 0.2), ("onpro", 0.25)])
def test_pipeline_samples_parameters_per_image(name, grayscale_fraction):
    pixels = (make_8_bit_images(0, height=4, width=4)[:1] / 255).expand(2000, -1, -1, -1)
    views = apply_pipeline(pixels, name, make_generator())
    assert views.min() >= 0 and views.max() <= 1
    is_grayscale = (views[:, 0] == views[:, 1]).all((1, 2))
    assert is_grayscale.float().mean() == pytest.approx(grayscale_fraction, abs=0.03)
    assert torch.equal(views[2000:], views[:2000].flip(3)) if name == "gsa" else len(views) == 2000


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 9), st.integers(0, 12))
def test_mild_pipeline_adds_no_black_border(seed, height, width, padding):
    views = apply_pipeline(torch.full((4, 3, height, width), 0.5), "mild", make_generator(seed), padding)
    assert views.shape == (4, 3, height, width) and ((views > 0.39) & (views < 0.61)).all()


def test_partial_and_randaugment_sample_parameters_per_batch():
    repeated_images = (make_8_bit_images(0)[:1] / 255).expand(50, -1, -1, -1)
    view, flipped_view = apply_pipeline(repeated_images, "partial", make_generator(), 4).unique(dim=0)
    assert torch.equal(view, flipped_view.flip(2))
    generator = make_generator()
    views = torch.cat([apply_randaugment(repeated_images, 3, 15, generator).unique(dim=0) for _ in range(5)])
    assert len(views) == len(views.unique(dim=0)) == 5


def test_rot16_variants_are_distinct_and_ordered():
    image = torch.arange(16.0).view(1, 1, 4, 4)
    variants = create_rot16_variants(image)
    assert torch.equal(variants[:1], image) and len(variants.unique(dim=0)) == 16
    assert torch.equal(variants[1, :, :, :2], torchvision_functional.rotate(image[0, :, :, :2], 180))
    assert torch.equal(variants[1, :, :, 2:], image[0, :, :, 2:])
    assert torch.equal(variants[4:8], torchvision_functional.rotate(variants[:4], 90))


def test_view_chain_computes_each_view_from_the_previous_one():
    pixels, generator = make_8_bit_images(0) / 255, make_generator()
    expected = [pixels, apply_random_flip(apply_random_resized_crop(pixels, 0.6, generator), generator)]
    expected.append(apply_randaugment(expected[1], 3, 15, generator))
    expected.append(apply_randaugment(expected[2], 3, 15, generator))
    actual = torch.stack(create_view_chain(pixels, 3, 15, make_generator()))
    assert torch.equal(actual, torch.stack(expected)) and len(actual.unique(dim=0)) == 4
