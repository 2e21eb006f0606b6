"""Decoding one image to upright 8-bit sRGB pixels."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from threading import Lock
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageFilter, JpegImagePlugin, UnidentifiedImageError

from steadylearn.data.framing import Size
from steadylearn.data.intensity import Intensities, IntensityWindow, build_level_table, sample_intensities
from steadylearn.errors import InputError

EncodedImage = str | os.PathLike[str] | bytes

MAX_PIXELS = 250_000_000
_PIXEL_LIMIT_LOCK = Lock()

_ORIENTATION_TAG = ExifTags.Base.Orientation
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)

_MULTICHANNEL_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

_BIT_DEPTHS_BY_MAX_VALUE = {(1 << bit_depth) - 1: bit_depth for bit_depth in range(8, 17)}

_BACKGROUND_LEVELS = (255, 0, 128, 192, 64)
_MIN_EDGE_CONTRAST = 24
# A background may hide this many edge pixels, but at most this fraction of them.
_MAX_HIDDEN_EDGE_PIXELS = 2
_MAX_HIDDEN_EDGE_FRACTION = 0.1
_EDGE_ANALYSIS_SIDE = 128


class ImageReadError(InputError):
    """One image cannot be decoded. The message includes its path, if it has one."""


@dataclass(frozen=True)
class Decoding:
    """Options for images that have no single 8-bit representation."""

    bit_depth: int | None = None
    """The number of significant bits in 16-bit images. Larger values are clipped."""
    background: Literal["auto", "white"] = "auto"
    """The color behind transparent pixels. "auto" is white unless that hides part of an outline."""
    intensity_window: IntensityWindow | None = None
    """Applies if `bit_depth` is None. Without either, an image below 4096 has 12 bits and any other 16."""


DEFAULT_DECODING = Decoding()


class DecodedImage(NamedTuple):
    image: Image.Image
    """Upright, in mode L or RGB. A large JPEG is downscaled."""
    original_size: Size
    """The upright size before downscaling."""
    intensities: Intensities | None
    """A sample of the original values of a 16-bit image; None for other images."""


def decode_image(
    source: EncodedImage | Image.Image | NDArray[Any], min_size: Size, decoding: Decoding = DEFAULT_DECODING
) -> DecodedImage:
    """Decode a file, a PIL image or an H x W x C array. A PIL image is not modified.

    A JPEG file of at least four times `min_size` is decoded at a scale of at least twice `min_size`.
    """
    intensities = None
    if isinstance(source, np.ndarray):
        source, intensities = _convert_array(source, decoding), read_intensities(source)
    with _open_image(source) as (image, file):
        width, height = image.size
        samples = _read_16_bit_samples(image, file)
        if file is not None and image.format == "JPEG":
            min_width, min_height = min_size[::-1] if _swaps_axes(image) else min_size
            if width >= 4 * min_width and height >= 4 * min_height:
                image.draft(None, (2 * min_width, 2 * min_height))
            image.load()
        else:
            image.load()  # Pillow rotates a TIFF while loading it and removes its orientation tag.
            width, height = image.size
        original_size = (height, width) if _swaps_axes(image) else (width, height)
        transpose = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))
        icc_profile = image.info.get("icc_profile")
        if samples is not None or image.mode in ("I", "F"):
            array = np.asarray(image)[..., None] if samples is None else samples
            image = _convert_array(array, decoding, image.info.get("transparency"))
            intensities = read_intensities(array)
        image = _convert_to_opaque_srgb(image, icc_profile, decoding)
        # ImageOps.exif_transpose also rewrites the other EXIF tags, and fails on malformed ones.
        return DecodedImage(
            image if transpose is None else image.transpose(transpose), original_size, intensities
        )


def read_upright_size(source: EncodedImage | Image.Image) -> Size:
    """Return the size after EXIF rotation, from the header alone."""
    with _open_image(source) as (image, _):
        # Pillow already reports the upright size of a TIFF. Its PNG override of `getexif` decodes the image.
        orientation = None if image.format == "TIFF" else Image.Image.getexif(image).get(_ORIENTATION_TAG)
        return (image.height, image.width) if orientation in _AXIS_SWAPPING_ORIENTATIONS else image.size


def read_intensities(source: EncodedImage | Image.Image | NDArray[Any]) -> Intensities | None:
    """Return a sample of the values of a 16-bit image, or None (without decoding) for any other image."""
    if isinstance(source, np.ndarray):
        return sample_intensities(source) if source.dtype.type is np.uint16 else None
    with _open_image(source) as (image, file):
        samples = _read_16_bit_samples(image, file)
    return None if samples is None else sample_intensities(samples)


def convert_to_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert integers in [0, 255], or booleans or floats in [0, 1]."""
    if array.dtype == np.uint8 or array.size == 0:
        return array.astype(np.uint8, copy=False)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Pixels must be numbers, got dtype {array.dtype}.")
    is_integer = array.dtype.kind in "iu"
    min_value, max_value = array.min(), array.max()
    # The tolerance allows for the rounding errors of resized float images.
    if not (min_value >= -1e-3 and max_value <= (255 if is_integer else 1) + 1e-3):
        raise InputError(
            f"Pixels must be integers from 0 to 255, uint16, or floats from 0 to 1 (not standardized), "
            f"got {array.dtype} values from {min_value:g} to {max_value:g}."
        )
    scaled: NDArray[Any] = array if is_integer else np.rint(array * np.float32(255))
    return scaled.astype(np.uint8)


@contextmanager
def _open_image(source: EncodedImage | Image.Image) -> Iterator[tuple[Image.Image, IO[bytes] | None]]:
    """Yield the unloaded image and its file. Errors in the block are raised as `ImageReadError`."""
    try:
        if isinstance(source, Image.Image):
            yield _check_pixel_count(source), None
        else:
            with BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:  # noqa: PTH123
                yield _check_pixel_count(_read_header(file)), file
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt files.
        path = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "")
        if isinstance(error, UnidentifiedImageError):
            reason = "the file is corrupt or its format is not supported. Convert it to JPEG or PNG."
        elif isinstance(error, MemoryError):
            reason = "there is not enough memory to decode it. Downscale it or free some memory."
        else:
            reason = " ".join(str(error).split())
        raise ImageReadError(f"Cannot read the image{f' {path}' if path else ''}: {reason}") from error


def _read_header(file: IO[bytes]) -> Image.Image:
    signature = file.read(8)
    file.seek(0)
    if signature.startswith(b"\xff\xd8\xff"):
        # Pillow's limit rejects a 200-megapixel photo. It is global, so it is raised only for this call.
        with _PIXEL_LIMIT_LOCK:
            previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 2 * MAX_PIXELS
            try:
                return JpegImagePlugin.JpegImageFile(file)
            finally:
                Image.MAX_IMAGE_PIXELS = previous_limit
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        if not signature.endswith(b"ftyp"):
            raise
    # The plugin class is used directly: registering it would change `Image.open` for the whole process.
    from pillow_heif import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)  # type: ignore[no-untyped-call]


def _check_pixel_count(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f"it has {image.width:,} x {image.height:,} pixels; the limit is 1 to {MAX_PIXELS:,}."
        )
    return image


def _get_orientation(image: Image.Image) -> Any:
    return image.getexif().get(_ORIENTATION_TAG)


def _swaps_axes(image: Image.Image) -> bool:
    return _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS


def _read_16_bit_samples(image: Image.Image, file: IO[bytes] | None) -> NDArray[np.uint16] | None:
    """Return the H x W x C samples of a 16-bit image, or None for any other image."""
    # Pillow opens a 16-bit PGM file in its 32-bit mode I.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return np.asarray(image).astype(np.uint16)[..., None]
    if file is None or image.format not in ("PNG", "TIFF"):
        return None
    assert isinstance(image, ImageFile.ImageFile)
    arguments = image.tile[0].args
    match = _MULTICHANNEL_16_BIT_RAW_MODE.fullmatch(
        str(arguments[0] if isinstance(arguments, tuple) else arguments)
    )
    if match is None:
        return None
    # Pillow keeps only the high byte of multichannel samples. Decoding the file again with the opposite
    # byte order gives the low byte. Gray with alpha has no such raw mode, so its four bytes are read as RGBA.
    is_gray = match[1] == "LA"
    raw_mode = "RGBA" if is_gray else f"{match[1]};16{_OPPOSITE_BYTE_ORDER[match[2]]}"
    high_bytes = np.asarray(image).astype(np.uint16)
    file.seek(0)
    low_byte_image = Image.open(file)
    low_byte_image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in low_byte_image.tile
    ]
    low_bytes = np.asarray(low_byte_image)
    return high_bytes << 8 | (low_bytes[..., [1, 1, 1, 3]] if is_gray else low_bytes)


def _convert_array(array: NDArray[Any], decoding: Decoding, transparent_color: Any = None) -> Image.Image:
    """Return an H x W x C array as an 8-bit image."""
    pixels = _reduce_to_8_bits(array, decoding) if array.dtype.type is np.uint16 else convert_to_uint8(array)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if transparent_color is not None:
        image.putalpha(Image.fromarray((array != transparent_color).any(axis=2)))
    return image


def _reduce_to_8_bits(samples: NDArray[np.uint16], decoding: Decoding) -> NDArray[np.uint8]:
    if decoding.bit_depth is None and decoding.intensity_window is not None:
        pixels = build_level_table(decoding.intensity_window)[samples]
    else:
        bit_depth = decoding.bit_depth or (12 if samples[..., :3].max() < 1 << 12 else 16)
        pixels = (samples >> (bit_depth - 8)).clip(max=255).astype(np.uint8)
    if samples.shape[2] == 4 and decoding.bit_depth != 16:
        # Alpha usually spans all 16 bits, whatever the depth of the color channels.
        alpha_bit_depth = _BIT_DEPTHS_BY_MAX_VALUE.get(int(samples[..., 3].max()), 16)
        pixels[..., 3] = samples[..., 3] >> (alpha_bit_depth - 8)
    return pixels


def _convert_to_opaque_srgb(image: Image.Image, icc_profile: bytes | None, decoding: Decoding) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    alpha = None
    if image.has_transparency_data:
        image = convert_mode(image, "RGBA")
        alpha = image.getchannel("A")
    if icc_profile:
        image = _apply_icc_profile(image if image.mode == "CMYK" else image.convert(mode), icc_profile)
    if alpha is None:
        return image if image.mode in ("L", "RGB") else image.convert(mode)
    is_opaque = alpha.getextrema() == (255, 255)
    level = 255 if is_opaque or decoding.background == "white" else _select_background_level(image, alpha)
    canvas = Image.new("RGB", image.size, (level, level, level))
    canvas.paste(image, mask=alpha)
    return canvas


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Like `Image.convert`, without the copy if `image` already has `mode`."""
    return image if image.mode == mode else image.convert(mode)


def _apply_icc_profile(image: Image.Image, icc_profile: bytes) -> Image.Image:
    from PIL import ImageCms

    # Image viewers also ignore a corrupt profile or a profile for another color mode.
    with suppress(ImageCms.PyCMSError):
        srgb_profile = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, BytesIO(icc_profile), srgb_profile, outputMode="RGB") or image
    return image


def _select_background_level(image: Image.Image, alpha: Image.Image) -> int:
    """Return the first of `_BACKGROUND_LEVELS` that hides the fewest pixels next to transparency."""
    luminance = Image.merge("LA", (image.convert("L"), alpha))
    luminance.thumbnail((_EDGE_ANALYSIS_SIDE, _EDGE_ANALYSIS_SIDE), Image.Resampling.BOX, reducing_gap=None)
    levels, opacity = np.moveaxis(np.asarray(luminance, np.int32), 2, 0)
    is_edge = np.asarray(luminance.getchannel("A").filter(ImageFilter.MinFilter(3))) < 255
    levels, opacity = levels[is_edge], opacity[is_edge]
    tolerance = min(255 * _MAX_HIDDEN_EDGE_PIXELS, _MAX_HIDDEN_EDGE_FRACTION * opacity.sum())
    return min(
        _BACKGROUND_LEVELS,
        key=lambda level: max(tolerance, opacity[np.abs(levels - level) < _MIN_EDGE_CONTRAST].sum()),
    )
