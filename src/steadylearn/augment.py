"""Random augmentation of N x C x H x W pixel batches in [0, 1].

All transforms keep fixed shapes and read nothing back to the host, so a CUDA graph can capture them.
"""

import math
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn

__all__ = ["Pipeline", "apply_pipeline", "create_rot16_variants", "create_view_chain"]

Pipeline = Literal["none", "crop", "partial", "mild", "full", "gsa", "onpro"]

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
RANDAUGMENT_OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"),
    *("Brightness", "Color", "Contrast", "Sharpness"),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_MAX_MAGNITUDE = 30
_CROP_ATTEMPT_COUNT = 10


def apply_pipeline(
    pixels: Tensor, pipeline: Pipeline, generator: torch.Generator, padding: int | None = None
) -> Tensor:
    """Return one random view per image. Feature vectors are returned unchanged.

    The "gsa" pipeline returns 2N images: the N views, followed by their horizontal flips.
    """
    if pixels.ndim == 2:
        return pixels
    match pipeline:
        case "none":
            return pixels
        case "crop" | "partial":
            return apply_random_crop_and_flip(pixels, padding, generator, shared_offset=pipeline == "partial")
        case "mild":
            pixels = apply_random_crop_and_flip(pixels, padding, generator, reflect=True)
            return _apply_mild_jitter(pixels, generator)
        case "full":
            pixels = apply_random_flip(apply_random_resized_crop(pixels, 0.2, generator), generator)
            pixels = _select_random_images(_apply_random_jitter(pixels, generator), pixels, 0.8, generator)
            return _select_random_images(convert_to_grayscale(pixels), pixels, 0.2, generator)
        case "gsa":
            pixels = apply_random_resized_crop(pixels, 0.6, generator)
            pixels = _select_random_images(convert_to_grayscale(pixels), pixels, 0.2, generator)
            return torch.cat([pixels, pixels.flip(3)])
        case "onpro":
            pixels = apply_random_flip(pixels, generator)
            pixels = _select_random_images(convert_to_grayscale(pixels), pixels, 0.25, generator)
            return apply_random_resized_crop(pixels, 0.3, generator)


def create_view_chain(
    pixels: Tensor, operation_count: int, magnitude: int, generator: torch.Generator
) -> list[Tensor]:
    """Return the input and three increasingly strong views, each computed from the previous one."""
    if pixels.ndim == 2:
        return [pixels] * 4
    views = [pixels, apply_random_flip(apply_random_resized_crop(pixels, 0.6, generator), generator)]
    for _ in range(2):
        views.append(apply_randaugment(views[-1], operation_count, magnitude, generator))
    return views


def _select_random_images(
    transformed_pixels: Tensor, original_pixels: Tensor, probability: float, generator: torch.Generator
) -> Tensor:
    """Select each image from `transformed_pixels` with `probability`, else from `original_pixels`."""
    is_selected = _sample_uniform(original_pixels, 0, 1, generator)[..., None, None] < probability
    return torch.where(is_selected, transformed_pixels, original_pixels)


def _sample_uniform(
    pixels: Tensor, low: float, high: float, generator: torch.Generator, sample_count: int = 1
) -> Tensor:
    """Return N x `sample_count` uniform samples in [`low`, `high`), on the device of `pixels`."""
    samples = torch.rand(len(pixels), sample_count, generator=generator, device=pixels.device)
    return low + (high - low) * samples


# Geometric transforms


def apply_random_crop_and_flip(
    pixels: Tensor,
    padding: int | None,
    generator: torch.Generator,
    *,
    shared_offset: bool = False,
    reflect: bool = False,
) -> Tensor:
    """Pad, crop to the input size at a uniform offset, and flip horizontally with probability 0.5.

    `padding=None` is one eighth of the shorter side. The padding is zero unless `reflect` is set.
    """
    image_count, channel_count, height, width = pixels.shape
    padding = min(height, width) // 8 if padding is None else padding
    padding = min(padding, height - 1, width - 1) if reflect else padding
    device = pixels.device
    offset_shape = (2, 1 if shared_offset else image_count, 1)
    top, left = torch.randint(2 * padding + 1, offset_shape, generator=generator, device=device)
    is_flipped = torch.rand(image_count, 1, generator=generator, device=device) < 0.5

    padding_mode = "reflect" if reflect else "constant"
    padded_pixels = nn.functional.pad(pixels, [padding] * 4, padding_mode).permute(0, 2, 3, 1)
    row_indices = top + torch.arange(height, device=device)
    column_indices = left + torch.arange(width, device=device)
    column_indices = torch.where(is_flipped, column_indices.flip(1), column_indices)
    source_indices = row_indices[:, :, None] * padded_pixels.shape[2] + column_indices[:, None, :]
    source_indices = source_indices.flatten(1)[:, :, None].expand(-1, -1, channel_count)
    cropped_pixels = padded_pixels.flatten(1, 2).gather(1, source_indices)
    return cropped_pixels.view(image_count, height, width, channel_count).permute(0, 3, 1, 2)


def apply_random_flip(pixels: Tensor, generator: torch.Generator) -> Tensor:
    return _select_random_images(pixels.flip(3), pixels, 0.5, generator)


def apply_random_resized_crop(pixels: Tensor, min_area_fraction: float, generator: torch.Generator) -> Tensor:
    return apply_resized_crop(pixels, *sample_crop_boxes(pixels, min_area_fraction, generator))


def sample_crop_boxes(
    pixels: Tensor, min_area_fraction: float, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """Return top, left, height and width, each N x 1.

    Each box is the first of `_CROP_ATTEMPT_COUNT` samples that fits in the image, or else the whole image.
    """
    height, width = pixels.shape[2:]
    areas = height * width * _sample_uniform(pixels, min_area_fraction, 1, generator, _CROP_ATTEMPT_COUNT)
    log_ratios = _sample_uniform(pixels, math.log(3 / 4), math.log(4 / 3), generator, _CROP_ATTEMPT_COUNT)
    aspect_ratios = log_ratios.exp()
    heights, widths = (areas / aspect_ratios).sqrt().round(), (areas * aspect_ratios).sqrt().round()
    is_valid = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
    attempt_index = is_valid.byte().argmax(1, keepdim=True)
    heights = heights.where(is_valid, height).gather(1, attempt_index)
    widths = widths.where(is_valid, width).gather(1, attempt_index)
    y_fraction, x_fraction = _sample_uniform(pixels, 0, 1, generator, 2).split(1, 1)
    top, left = (y_fraction * (height - heights + 1)).floor(), (x_fraction * (width - widths + 1)).floor()
    return top, left, heights, widths


def apply_resized_crop(pixels: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Resize each image's box to the input size with bilinear interpolation."""

    def compute_coordinates(start: Tensor, length: Tensor, size: int) -> Tensor:
        centers = (torch.arange(size, device=pixels.device) + 0.5) * length / size
        return 2 * (start + centers.clamp(min=0.5).minimum(length - 0.5)) / size - 1

    y_coordinates = compute_coordinates(top, height, pixels.shape[2])
    x_coordinates = compute_coordinates(left, width, pixels.shape[3])
    grid = torch.stack(torch.broadcast_tensors(x_coordinates[:, None, :], y_coordinates[:, :, None]), 3)
    return nn.functional.grid_sample(pixels, grid, align_corners=False)


def create_rot16_variants(pixels: Tensor) -> Tensor:
    """Concatenate 16 variants of a batch of square images, starting with the input.

    Neither half, the left half, both halves or the right half is rotated by 180 degrees. Each of these four
    images is then rotated by 0, 90, 180 and 270 degrees.
    """
    left_half, right_half = pixels.tensor_split(2, 3)
    half_pairs = [
        (left_half, right_half),
        (left_half.flip(2, 3), right_half),
        (left_half.flip(2, 3), right_half.flip(2, 3)),
        (left_half, right_half.flip(2, 3)),
    ]
    variants = torch.cat([torch.cat(pair, 3) for pair in half_pairs])
    return torch.cat([variants.rot90(rotation_count, (2, 3)) for rotation_count in range(4)])


# Color transforms. Only brightness and contrast affect single-channel images.


def convert_to_grayscale(pixels: Tensor) -> Tensor:
    """Return the luma, as N x 1 x H x W."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.chunk(3, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def apply_color_jitter(pixels: Tensor, parameters: Tensor, order: Tensor) -> Tensor:
    """Apply N x 4 `parameters` (brightness, contrast and saturation factors, hue shift) in `order`.

    `order` is a device tensor, so the host cannot branch on it. The three blends therefore run both before
    and after the hue shift, with a factor of 1 in the position that `order` does not select.
    """
    operations = order[(order == HUE).byte().argsort(stable=True)[:3]]
    is_before_hue = torch.arange(3, device=pixels.device) < (order == HUE).byte().argmax()
    factors = parameters[:, operations]
    pixels = _apply_blends(pixels, operations, factors.where(is_before_hue, 1))
    return _apply_blends(_shift_hue(pixels, parameters[:, HUE]), operations, factors.where(~is_before_hue, 1))


def _apply_random_jitter(pixels: Tensor, generator: torch.Generator) -> Tensor:
    factors = _sample_uniform(pixels, 0.6, 1.4, generator, 3)
    hue_shifts = _sample_uniform(pixels, -0.1, 0.1, generator)
    order = torch.rand(4, generator=generator, device=pixels.device).argsort()
    return apply_color_jitter(pixels, torch.cat([factors, hue_shifts], 1), order)


def _apply_mild_jitter(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Scale brightness, contrast and saturation by 0.8 to 1.2. Hue often defines a class and is preserved."""
    operations = torch.arange(HUE, device=pixels.device)
    return _apply_blends(pixels, operations, _sample_uniform(pixels, 0.8, 1.2, generator, len(operations)))


def _apply_blends(pixels: Tensor, operations: Tensor, factors: Tensor) -> Tensor:
    """Blend with black (brightness), the mean luma (contrast) or the luma (saturation), in sequence."""
    for operation, factor in zip(operations, factors.T, strict=True):
        luma = convert_to_grayscale(pixels)
        baseline = luma * (operation == SATURATION) + luma.mean((2, 3), keepdim=True) * (
            operation == CONTRAST
        )
        pixels = (baseline + factor.view(-1, 1, 1, 1) * (pixels - baseline)).clamp(0, 1)
    return pixels


def _shift_hue(pixels: Tensor, shifts: Tensor) -> Tensor:
    """Rotate each image's hue by its entry of `shifts`, where 1 is 360 degrees."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.chunk(3, 1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    scaled_hue = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sector = scaled_hue / chroma.clamp(min=1e-12) + 6 * shifts.view(-1, 1, 1, 1)
    phase = (sector + torch.arange(5, 0, -2, device=pixels.device).view(3, 1, 1)) % 6
    return value - chroma * phase.minimum(4 - phase).clamp(0, 1)


# RandAugment (Cubuk et al., 2020)


def apply_randaugment(
    pixels: Tensor, operation_count: int, magnitude: int, generator: torch.Generator
) -> Tensor:
    """Apply `operation_count` random operations to 8-bit levels. The whole batch gets the same operations."""
    opcode_count = 2 * len(RANDAUGMENT_OPERATIONS)
    opcodes = torch.randint(opcode_count, (operation_count, 1), generator=generator, device=pixels.device)
    levels = (255 * pixels).round()
    for opcode in opcodes:
        levels = apply_randaugment_operation(levels, opcode, magnitude)
    return levels / 255


def apply_randaugment_operation(levels: Tensor, opcode: Tensor, magnitude: int) -> Tensor:
    """Apply operation `opcode // 2` of `RANDAUGMENT_OPERATIONS`. An odd `opcode` negates the magnitude.

    `opcode` is a one-element device tensor, so the host cannot branch on it. Each operation belongs to one of
    three stages (warp, blend, lookup table). All stages run, and those not selected are the identity.
    """
    strength = magnitude / _MAX_MAGNITUDE
    is_selected = {name: opcode // 2 == index for index, name in enumerate(RANDAUGMENT_OPERATIONS)}
    source_indices = _build_warp_indices(*levels.shape[2:], strength, levels.device)[opcode][0]
    padded_levels = nn.functional.pad(levels.flatten(2), (0, 1))
    warped_levels = padded_levels.index_select(2, source_indices).view(levels.shape)
    gain = 0.9 * strength * (1 - 2 * (opcode % 2))
    blended_levels = _blend_levels(warped_levels, is_selected, gain).flatten(2).long()
    lookup_tables = _build_lookup_tables(blended_levels, is_selected, strength)
    return lookup_tables.gather(2, blended_levels).view(levels.shape).float()


@cache  # Unbounded, because captured CUDA graphs keep reading these tensors.
def _build_warp_indices(height: int, width: int, strength: float, device: torch.device) -> Tensor:
    """Return the source pixel index for each opcode and output pixel. Index `height * width` is black."""
    y, x = torch.meshgrid(torch.arange(height).double(), torch.arange(width).double(), indexing="ij")
    dy, dx = y - (height - 1) / 2, x - (width - 1) / 2
    source_indices = []
    for name in RANDAUGMENT_OPERATIONS:
        for signed_strength in (strength, -strength):
            angle = math.radians(30 * signed_strength)
            cos, sin = math.cos(angle), math.sin(angle)
            row, column = {
                "ShearX": (y, x + 0.3 * signed_strength * (y + 0.5)),
                "ShearY": (y + 0.3 * signed_strength * (x + 0.5), x),
                "TranslateX": (y, x - int(150 / 331 * width * signed_strength)),
                "TranslateY": (y - int(150 / 331 * height * signed_strength), x),
                "Rotate": (y - dy + cos * dy + sin * dx, x - dx + cos * dx - sin * dy),
            }.get(name, (y, x))
            row, column = row.round(), column.round()
            is_in_bounds = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            source_indices.append((row * width + column).where(is_in_bounds, height * width).flatten())
    return torch.stack(source_indices).to(device, torch.int64)


def _blend_levels(levels: Tensor, is_selected: dict[str, Tensor], gain: Tensor) -> Tensor:
    """Scale the difference from the selected operation's baseline image by `1 + gain`."""
    luma = convert_to_grayscale(levels).floor()
    blurred_levels = levels.clone()
    if min(levels.shape[2:]) > 2:
        column_sums = levels[:, :, :-2] + levels[:, :, 1:-1] + levels[:, :, 2:]
        window_sums = column_sums[..., :-2] + column_sums[..., 1:-1] + column_sums[..., 2:]
        blurred_levels[..., 1:-1, 1:-1] = ((window_sums + 4 * levels[..., 1:-1, 1:-1]) / 13).round()
    baseline = is_selected["Color"] * luma + is_selected["Contrast"] * luma.mean((2, 3), keepdim=True)
    baseline = baseline + is_selected["Sharpness"] * blurred_levels
    is_blend = (
        is_selected["Brightness"] | is_selected["Color"] | is_selected["Contrast"] | is_selected["Sharpness"]
    )
    return (levels + gain * is_blend * (levels - baseline)).clamp(0, 255)


def _build_lookup_tables(levels: Tensor, is_selected: dict[str, Tensor], strength: float) -> Tensor:
    """Return the N x C x 256 lookup tables of the selected operation for N x C x (H * W) `levels`."""
    identity_table = torch.arange(256, device=levels.device)
    min_levels, max_levels = levels.amin(2, keepdim=True), levels.amax(2, keepdim=True)
    histogram = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, torch.ones_like(levels))
    pixels_per_level = (levels.shape[2] - histogram.gather(2, max_levels)) // 255
    dropped_bit_count = round(4 * strength)
    lower_level_counts = histogram.cumsum(2) - histogram
    equalization_table = (lower_level_counts + pixels_per_level // 2) // pixels_per_level.clamp(min=1)
    tables = {
        "Posterize": identity_table >> dropped_bit_count << dropped_bit_count,
        "Solarize": identity_table.where(identity_table < 255 * (1 - strength), 255 - identity_table),
        "AutoContrast": identity_table.where(
            max_levels == min_levels,
            255 * (identity_table - min_levels) // (max_levels - min_levels).clamp(min=1),
        ),
        "Equalize": identity_table.where(pixels_per_level == 0, equalization_table),
    }
    selected_table = identity_table.expand_as(histogram)
    for name, table in tables.items():
        selected_table = table.where(is_selected[name], selected_table)
    return selected_table.clamp(0, 255)
