"""How a learner converts images, and the inference of their size and intensity scale from its examples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from torch import nn

from steadylearn.data.decoding import DEFAULT_DECODING, Decoding
from steadylearn.data.framing import Framing, Size
from steadylearn.data.images import (
    MAX_SIDE_REDUCTION,
    ImageArray,
    ImageSequence,
    Shape,
    find_enlarged_size,
    find_largest_size,
    infer_image_shape,
    iterate_intensities,
    stack_images,
    validate_source,
)
from steadylearn.data.intensity import (
    IntensityWindow,
    build_level_table,
    compute_intensity_range,
    infer_intensity_window,
)
from steadylearn.data.labels import Label
from steadylearn.errors import InputError
from steadylearn.methods import Method
from steadylearn.networks import BACKBONES
from steadylearn.recipe import LINEAR_MODEL, Recipe, get_max_image_side

_MAX_LOOKAHEAD_BYTES = 256 << 20
_OBJECT_OVERHEAD_BYTES = 256
# After this many examples, a new image size would discard much of what the network has learned.
_ESTABLISHED_EXAMPLE_COUNT = 1000
# Applies if the image size is established or cannot change.
_MAX_ESTABLISHED_SIDE_REDUCTION = 3
_INTENSITY_IMAGE_COUNT = 128
_MIN_LEVEL_COUNT = 5
_MIN_SIGNAL_SPAN = 256
_MIN_CLASS_SPAN = 16
# A pixel is gray if its channels differ by at most this value, which allows for JPEG chroma noise.
_MAX_GRAY_CHANNEL_RANGE = 16


class LabeledInputs(NamedTuple):
    """A non-empty group of undecoded inputs, with one label per input."""

    inputs: ImageSequence
    labels: list[Label]


Groups = Iterator[LabeledInputs]


@dataclass(frozen=True)
class InputSpec:
    """How a learner converts its inputs. The fields from `shape` on are part of the learner's state."""

    framing: Framing | None
    image_size: tuple[int, int] | None
    max_image_side: int
    is_resizable: bool
    """Whether the trainer can be rebuilt for a larger `shape`."""
    required_channel_count: int | None
    """The number of channels that the model requires, if that is known."""
    expands_grayscale: bool
    """Whether grayscale arrays in the first call give a three-channel `shape`."""
    has_encoder: bool
    """Whether a frozen model encodes each chunk."""
    vector_error: str | None
    """The reason why the learner rejects vectors, or None if it accepts them."""
    shape: tuple[int, ...] | None = None
    """(H, W, C) or (D,). None until the first examples are read."""
    decoding: Decoding = DEFAULT_DECODING
    rejects_information_loss: bool = True
    """Whether `learn` checks that an inferred `shape` can hold the color and detail of each image."""
    learned_grayscale_arrays: bool = False
    """Whether the last examples were grayscale arrays. A 3 x H x W array is then three images."""
    example_count: int = 0
    """The number of examples that were read. Counted only if `is_resizable`."""
    former_shapes: tuple[Shape, ...] = ()
    """The values of `shape` before each enlargement."""

    @property
    def image_shape(self) -> Shape:
        assert self.shape is not None
        height, width, channel_count = self.shape
        return height, width, channel_count

    def convert_images(self, images: ImageSequence, shape: Shape | None = None) -> ImageArray:
        """Decode `images` and resize them to `shape`, by default `image_shape`."""
        decoding = self.decoding
        if not (decoding.bit_depth or decoding.intensity_window):
            decoding = replace(decoding, bit_depth=16)  # The scale of the 8-bit images that were learned.
        return stack_images(images, shape or self.image_shape, self.framing, decoding)

    def with_intensity_window(self, window: IntensityWindow | None) -> Self:
        return replace(self, decoding=replace(self.decoding, intensity_window=window))


def make_input_spec(
    recipe: Recipe, method: Method, custom_model: nn.Module | None, *, uniform_inputs: bool
) -> InputSpec:
    """Return the spec of a learner that has not read any example."""
    channel_count = None
    if 3 in (len(recipe.mean or ()), len(recipe.std or ())):
        channel_count = 3
    elif custom_model is not None:
        first_conv = next((layer for layer in custom_model.modules() if isinstance(layer, nn.Conv2d)), None)
        if first_conv is not None and first_conv.in_channels in (1, 3):
            channel_count = first_conv.in_channels

    vector_error = None
    if method.needs_images:
        vector_error = f"method={recipe.method!r} works on images, not on vectors."
    elif custom_model is None and recipe.model != LINEAR_MODEL:
        vector_error = (
            f"model={recipe.model!r} takes images. Reshape images to N x H x W, or use "
            f"model={LINEAR_MODEL!r} or a custom module for vectors."
        )
    # A linear model's features depend on the shape, and a custom module may reject another shape.
    has_flexible_shape = custom_model is None and recipe.model in BACKBONES and not uniform_inputs
    return InputSpec(
        framing=_make_framing(recipe),
        image_size=recipe.image_size,
        max_image_side=get_max_image_side(recipe, method, custom_model=custom_model is not None),
        is_resizable=has_flexible_shape and recipe.pooling_window == "global" and not recipe.frozen,
        required_channel_count=channel_count,
        expands_grayscale=has_flexible_shape,
        has_encoder=bool(recipe.frozen),
        vector_error=vector_error,
        decoding=Decoding(recipe.bit_depth),
    )


def adapt_spec(
    first_group: LabeledInputs, other_groups: Groups, spec: InputSpec
) -> Iterator[tuple[LabeledInputs, InputSpec]]:
    """Yield each group of images in one call, with the spec that converts it. All specs have one shape."""
    spec, groups = _adapt_shape(first_group, other_groups, spec)
    if spec.decoding.bit_depth is None and spec.decoding.intensity_window:
        groups = _check_contrast(groups, spec.decoding.intensity_window)
    while group := next(groups, None):
        has_scale = spec.decoding.bit_depth or spec.decoding.intensity_window
        if not has_scale and (first := next(iterate_intensities(group.inputs, _INTENSITY_IMAGE_COUNT), None)):
            later_groups = list(_read_ahead(groups))
            images = [image for inputs, _ in (group, *later_groups) for image in inputs]
            samples = list(iterate_intensities(images, _INTENSITY_IMAGE_COUNT)) or [first]
            spec = spec.with_intensity_window(infer_intensity_window([values for _, values in samples]))
            groups = chain(later_groups, groups)
        first_image = validate_source(group.inputs[0])
        spec = replace(
            spec,
            learned_grayscale_arrays=isinstance(first_image, np.ndarray) and first_image.shape[2] == 1,
            example_count=spec.example_count + (len(group.labels) if spec.is_resizable else 0),
        )
        yield group, spec


def check_color(images: ImageSequence, spec: InputSpec) -> None:
    """Raise `InputError` if one of `images` has color and `spec` has an inferred channel count of 1."""
    height, width, channel_count = spec.image_shape
    if channel_count == 3 or spec.required_channel_count or not spec.rejects_information_loss:
        return
    if isinstance(images, np.ndarray) and images.shape[3] == 1:
        return
    if np.ptp(spec.convert_images(images, (height, width, 3)), axis=3).max() > _MAX_GRAY_CHANNEL_RANGE:
        raise InputError(
            "A color image would lose its color, because this learner inferred 1 channel from its first "
            "images. Start a new learner with three-channel images, or convert the image to grayscale if "
            "that is intended."
        )


def _make_framing(recipe: Recipe) -> Framing | None:
    if recipe.centre_crop is None:
        return None if recipe.interpolation == "bilinear" else Framing(1.0, recipe.interpolation, "squash")
    fill = np.rint(255 * np.broadcast_to(recipe.mean or 0.0, 3)).clip(0, 255).astype(int)
    return Framing(recipe.centre_crop, recipe.interpolation, recipe.crop_mode, tuple(fill.tolist()))


def _adapt_shape(
    first_group: LabeledInputs, other_groups: Groups, spec: InputSpec
) -> tuple[InputSpec, Groups]:
    """Return `spec` with the shape for one call, and all groups of that call."""
    is_first_call, max_side = spec.shape is None, spec.max_image_side
    groups: Groups = chain([first_group], other_groups)
    if is_first_call:
        height, width, channel_count = infer_image_shape(first_group.inputs, max_side)
        channel_count = spec.required_channel_count or (3 if spec.expands_grayscale else channel_count)
        spec = replace(spec, shape=(*(spec.image_size or (height, width)), channel_count))
    if spec.image_size is not None or not (is_first_call or spec.rejects_information_loss):
        return spec, groups

    height, width, channel_count = spec.image_shape
    is_established = spec.example_count >= _ESTABLISHED_EXAMPLE_COUNT
    max_reduction = _MAX_ESTABLISHED_SIDE_REDUCTION if is_established else MAX_SIDE_REDUCTION
    buffered_groups = []
    if (is_first_call or spec.is_resizable) and max_reduction * min(height, width) < max_side:
        largest_size = (0, 0)
        for group in _read_ahead(groups):
            buffered_groups.append(group)
            group_size = find_largest_size(group.inputs)
            largest_size = max(largest_size[0], group_size[0]), max(largest_size[1], group_size[1])
            if min(largest_size) >= max_side:
                break
        if size := find_enlarged_size((width, height), largest_size, max_side, max_reduction):
            former_shapes = () if is_first_call else (*spec.former_shapes, spec.image_shape)
            # Methods that rotate images require that a square shape stays square.
            width, height = (max(size), max(size)) if height == width and not is_first_call else size
            spec = replace(spec, shape=(height, width, channel_count), former_shapes=former_shapes)
    return spec, chain(buffered_groups, _check_resolution(groups, (width, height), max_side))


def _read_ahead(groups: Groups) -> Groups:
    """Yield `groups` until their inputs occupy `_MAX_LOOKAHEAD_BYTES`."""
    byte_count = 0
    while byte_count < _MAX_LOOKAHEAD_BYTES and (group := next(groups, None)):
        is_array = isinstance(group.inputs, np.ndarray)
        byte_count += sum(map(_estimate_byte_count, [group.inputs] if is_array else group.inputs))
        yield group


def _estimate_byte_count(image: object) -> int:
    if isinstance(image, Image.Image):
        return _OBJECT_OVERHEAD_BYTES + 4 * image.width * image.height
    return _OBJECT_OVERHEAD_BYTES + (len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0))


def _check_resolution(groups: Groups, size: Size, max_side: int) -> Groups:
    """Yield `groups`, and raise `InputError` for an image that is much larger than the fixed `size`."""
    max_reduction = _MAX_ESTABLISHED_SIDE_REDUCTION
    for group in groups:
        if max_reduction * min(size) < max_side:
            width, height = find_largest_size(group.inputs)
            if find_enlarged_size(size, (width, height), max_side, max_reduction):
                raise InputError(
                    f"Images of up to {height} x {width} pixels would lose most of their detail at "
                    f"{size[1]} x {size[0]}, the size that this learner inferred from its first images and "
                    "cannot change. Create a learner with an image_size, or resize the images if that is "
                    "intended."
                )
        yield group


def _check_contrast(groups: Groups, window: IntensityWindow) -> Groups:
    """Yield `groups`, then raise `InputError` if `window` maps all their 16-bit images to a few levels.

    Images of one class with a small relative range pass, because their brightness may be the signal.
    """
    levels = build_level_table(window)
    low, high, level_count, labels = len(levels), 0, 0, set()
    for group in groups:
        for index, intensities in iterate_intensities(group.inputs, _INTENSITY_IMAGE_COUNT):
            image_low, image_high = compute_intensity_range(intensities)
            low, high = min(low, image_low), max(high, image_high)
            level_count = int(levels[high] - levels[low]) + 1
            labels.add(group.labels[index])
            if level_count >= _MIN_LEVEL_COUNT:
                yield group
                yield from groups
                return
        yield group
    if high - low >= (_MIN_CLASS_SPAN if len(labels) > 1 else max(_MIN_SIGNAL_SPAN, low)):
        raise InputError(
            f"16-bit images with values from {low} to {high} would keep only {level_count} of 256 levels, "
            f"because this learner scales for values from {window[0]} to {window[1] - 1}. Start a new "
            "learner whose first call includes such images, or convert them to uint8."
        )
