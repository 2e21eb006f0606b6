"""Resizing and cropping that match timm's evaluation transform."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from PIL import Image

from steadylearn.errors import InputError

__all__ = ["Framing"]

Size = tuple[int, int]
"""(width, height), as in Pillow."""
CropMode = Literal["center", "squash", "border"]

_RESAMPLING_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_MAX_RESIZED_TO_OUTPUT_AREA_RATIO = 16


@dataclass(frozen=True)
class Framing:
    """A resize to `1 / crop_share` times the output size, followed by a center crop.

    Args:
        crop_share: The fraction of the resized side that the crop keeps (timm's `crop_pct`).
        interpolation: The resampling filter, `"bilinear"` or `"bicubic"`.
        crop_mode: `"center"` keeps the aspect ratio and crops the longer side. `"border"` keeps the
            aspect ratio and pads the shorter side. `"squash"` stretches the image. With `crop_share=1`,
            the last two keep the whole image.
        fill: The RGB padding color for `crop_mode="border"`. Grayscale images use its first value.

    Raises:
        InputError: If `crop_share` is outside (0, 1], or `interpolation` or `crop_mode` is unknown.

    Examples:
        >>> Framing(crop_share=0.875, interpolation="bicubic").compute_scale_size((224, 224))
        (256, 256)
    """

    crop_share: float
    interpolation: Literal["bilinear", "bicubic"]
    crop_mode: CropMode = "center"
    fill: tuple[int, ...] = (0, 0, 0)

    def __post_init__(self) -> None:
        if not 0 < self.crop_share <= 1:
            raise InputError(f"crop_share must be greater than 0 and at most 1, got {self.crop_share!r}.")
        if self.interpolation not in _RESAMPLING_FILTERS:
            raise InputError(f"interpolation must be 'bilinear' or 'bicubic', got {self.interpolation!r}.")
        if self.crop_mode not in get_args(CropMode):
            raise InputError(f"crop_mode must be 'center', 'squash' or 'border', got {self.crop_mode!r}.")

    def compute_scale_size(self, output_size: Size) -> Size:
        """Return the (width, height) that an image is fitted to before the crop to `output_size`."""
        return math.floor(output_size[0] / self.crop_share), math.floor(output_size[1] / self.crop_share)

    def resize_and_crop(self, image: Image.Image, original_size: Size, output_size: Size) -> Image.Image:
        """Resize and crop `image`, which may be a downscaled copy of an image of `original_size`."""
        width, height = self._compute_resized_size(original_size, self.compute_scale_size(output_size))
        left, top = _compute_crop_offset(width, output_size[0]), _compute_crop_offset(height, output_size[1])
        right, bottom = left + output_size[0], top + output_size[1]
        resampling = _RESAMPLING_FILTERS[self.interpolation]
        if self.crop_mode == "border":
            canvas = Image.new(image.mode, output_size, self.fill if image.mode == "RGB" else self.fill[0])
            canvas.paste(image.resize((width, height), resampling), (-left, -top))
            return canvas
        if width * height <= _MAX_RESIZED_TO_OUTPUT_AREA_RATIO * math.prod(output_size):
            return image.resize((width, height), resampling).crop((left, top, right, bottom))
        # Upscaling an image with an extreme aspect ratio could exhaust memory. Resizing only the crop
        # box gives the same result up to rounding.
        box = (
            left * image.width / width,
            top * image.height / height,
            right * image.width / width,
            bottom * image.height / height,
        )
        return image.resize(output_size, resampling, box)

    def _compute_resized_size(self, original_size: Size, scale_size: Size) -> Size:
        if self.crop_mode == "squash":
            return scale_size
        width, height = original_size
        if self.crop_mode == "center" and scale_size[0] == scale_size[1]:
            # timm uses torchvision's Resize for this case, which rounds down.
            return scale_size[0] * width // min(original_size), scale_size[0] * height // min(original_size)
        ratios = width / scale_size[0], height / scale_size[1]
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return max(1, round(width / ratio)), max(1, round(height / ratio))


def _compute_crop_offset(resized_length: int, output_length: int) -> int:
    """Return the start of a centered crop. A negative value is the amount of leading padding."""
    excess_length = resized_length - output_length
    return round(excess_length / 2) if excess_length >= 0 else -(-excess_length // 2)
