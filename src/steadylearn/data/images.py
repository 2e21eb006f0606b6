"""Converting arrays, tensors, PIL images and files to uint8 N x H x W x C arrays of one shape."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median_low
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from steadylearn.data.decoding import (
    DEFAULT_DECODING,
    DecodedImage,
    Decoding,
    EncodedImage,
    convert_mode,
    convert_to_uint8,
    decode_image,
    read_intensities,
    read_upright_size,
)
from steadylearn.data.framing import Framing, Size
from steadylearn.data.intensity import Intensities
from steadylearn.errors import InputError

__all__ = ["fit_image"]

ImageArray = NDArray[np.uint8]
ImageSource = NDArray[Any] | torch.Tensor | Image.Image | EncodedImage
Images = ImageSource | Iterable[ImageSource]
ImageSequence = Sequence[ImageSource] | NDArray[Any]
Shape = tuple[int, int, int]
"""(height, width, channels)."""

SHAPE_SAMPLE_COUNT = 16
MAX_SIDE_REDUCTION = 2

_CHANNEL_COUNTS = (1, 3, 4)
_MIN_FILES_PER_THREAD = 2


def list_images(images: Images, *, three_is_color: bool) -> ImageSequence:
    """Return one entry per image, without decoding. An array becomes uint8 or uint16 N x H x W x C.

    `three_is_color` selects whether a 3 x H x W array is one RGB image or three grayscale images.
    """
    if isinstance(images, np.ndarray | torch.Tensor):
        array = _convert_to_numpy(images)
        if array.dtype.kind in "OU":
            return list(array.ravel())
        if array.ndim not in (2, 3, 4):
            raise InputError(f"Expected images of shape N x H x W x C, got shape {array.shape}.")
        is_single_image = array.ndim == 2 or (
            array.ndim == 3 and (array.shape[2] in _CHANNEL_COUNTS or (len(array) == 3 and three_is_color))
        )
        batch = _move_channels_last(array[None] if is_single_image else array)
        return batch if batch.dtype.type is np.uint16 else convert_to_uint8(batch)
    if isinstance(images, Image.Image | str | os.PathLike | bytes) or not isinstance(images, Iterable):
        return [images]
    return list(images)


def read_image_size(image: ImageSource) -> Size:
    """Return the upright (width, height) of one image without decoding it."""
    source = validate_source(image)
    return (source.shape[1], source.shape[0]) if isinstance(source, np.ndarray) else read_upright_size(source)


def infer_image_shape(images: ImageSequence, max_side: int) -> Shape:
    """Return the median shape of the first images, or a square of `max_side` if that shape is larger."""
    sizes, is_grayscale = [], True
    for index in range(min(len(images), SHAPE_SAMPLE_COUNT)):
        source = validate_source(images[index])
        decoded_image = decode_image(source, (max_side, max_side))
        sizes.append(decoded_image.original_size)
        # A grayscale file is often followed by color files; a one-channel array is a deliberate choice.
        is_grayscale &= isinstance(source, np.ndarray) and decoded_image.image.mode == "L"
    width, height = (median_low(lengths) for lengths in zip(*sizes, strict=True))
    if max(height, width) > max_side:
        height = width = max_side
    return height, width, 1 if is_grayscale else 3


def find_largest_size(images: ImageSequence) -> Size:
    """Return the largest width and the largest height of `images`, without decoding them."""
    sizes = map(read_image_size, images[:1] if isinstance(images, np.ndarray) else images)
    widths, heights = zip(*sizes, strict=True)
    return max(widths), max(heights)


def find_enlarged_size(
    size: Size, largest_size: Size, max_side: int, max_reduction: int = MAX_SIDE_REDUCTION
) -> Size | None:
    """Return `size` enlarged to cover `largest_size`, or None if no side would grow by over `max_reduction`.

    A side is not enlarged beyond `max_side`.
    """
    width, height = (max(side, min(other, max_side)) for side, other in zip(size, largest_size, strict=True))
    return (width, height) if width > max_reduction * size[0] or height > max_reduction * size[1] else None


def iterate_intensities(images: ImageSequence, max_image_count: int) -> Iterator[tuple[int, Intensities]]:
    """Yield the index and a value sample of the 16-bit images among `max_image_count` evenly spaced ones."""
    if isinstance(images, np.ndarray) and images.dtype == np.uint8:
        return
    for index in np.linspace(0, len(images) - 1, min(len(images), max_image_count), dtype=int).tolist():
        if (intensities := read_intensities(validate_source(images[index]))) is not None:
            yield index, intensities


def stack_images(
    images: ImageSequence, shape: Shape, framing: Framing | None = None, decoding: Decoding = DEFAULT_DECODING
) -> ImageArray:
    """Decode `images` and resize them to `shape`. An array that needs no conversion is not copied."""
    if (
        framing is None
        and isinstance(images, np.ndarray)
        and images.shape[1:] == shape
        and images.dtype == np.uint8
    ):
        return images
    batch = np.empty((len(images), *shape), np.uint8)

    def fill_row(index: int) -> None:
        batch[index] = fit_image(images[index], shape, framing, decoding)

    thread_count = min(torch.get_num_threads(), len(images) // _MIN_FILES_PER_THREAD)
    # Only files are decoded in parallel: the same unloaded PIL image may be listed twice.
    if thread_count > 1 and all(isinstance(image, str | os.PathLike | bytes) for image in images):
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(fill_row, range(len(images))))
    else:
        for index in range(len(images)):
            fill_row(index)
    return batch


def fit_image(
    image: ImageSource, shape: Shape, framing: Framing | None = None, decoding: Decoding = DEFAULT_DECODING
) -> ImageArray:
    """Decode one image and resize it.

    Args:
        image: An array, a tensor, a PIL image, a path or the bytes of an image file.
        shape: The output (height, width, channels), with 1 or 3 channels.
        framing: How to resize and crop. By default the whole image is stretched bilinearly.
        decoding: How to read 16-bit and transparent images. By default this is inferred from the image.

    Returns:
        A uint8 array of shape `shape`.

    Raises:
        InputError: If `image` has an unsupported type or cannot be decoded.

    Examples:
        >>> fit_image(Image.new("RGB", (64, 48), "red"), (1, 2, 3)).tolist()
        [[[255, 0, 0], [255, 0, 0]]]
    """
    size = shape[1], shape[0]
    min_size = framing.compute_scale_size(size) if framing else size
    return resize_image(decode_image(validate_source(image), min_size, decoding), shape, framing)


def resize_image(decoded_image: DecodedImage, shape: Shape, framing: Framing | None = None) -> ImageArray:
    height, width, channel_count = shape
    image = convert_mode(decoded_image.image, "L" if channel_count == 1 else "RGB")
    if framing:
        image = framing.resize_and_crop(image, decoded_image.original_size, (width, height))
    elif image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def validate_source(image: ImageSource) -> EncodedImage | Image.Image | NDArray[Any]:
    """Check the type of one image. Arrays and tensors are returned as H x W x C arrays."""
    if isinstance(image, np.ndarray | torch.Tensor):
        if image.ndim not in (2, 3):
            raise InputError(f"Expected one image of shape H x W x C, got shape {tuple(image.shape)}.")
        return _move_channels_last(_convert_to_numpy(image)[None]).squeeze(0)
    if not isinstance(image, Image.Image | str | os.PathLike | bytes):
        raise InputError(f"An image must be an array, a tensor, a PIL image or a path, got {image!r:.60}.")
    return image


def _convert_to_numpy(array: NDArray[Any] | torch.Tensor) -> NDArray[Any]:
    if isinstance(array, np.ndarray):
        return array
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)


def _move_channels_last(batch: NDArray[Any]) -> NDArray[Any]:
    if 0 in batch.shape[1:]:
        raise InputError(f"Images of shape {batch.shape[1:]} have no pixels.")
    if batch.ndim == 3:
        return batch[..., None]
    if batch.shape[3] in _CHANNEL_COUNTS:
        return batch
    if batch.shape[1] in _CHANNEL_COUNTS:
        return batch.transpose(0, 2, 3, 1)
    raise InputError(
        f"Images need 1, 3 or 4 channels in the first or last axis, got shape {batch.shape[1:]}."
    )
