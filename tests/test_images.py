"""Decoding, resizing and cropping single images."""

import struct
import threading
import zlib
from io import BytesIO

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw, ImageFile, JpegImagePlugin
from timm.data.transforms_factory import transforms_imagenet_eval

from steadylearn.data import images
from steadylearn.data.decoding import Decoding, ImageReadError
from steadylearn.data.framing import Framing
from steadylearn.data.images import (
    find_enlarged_size,
    find_largest_size,
    fit_image,
    infer_image_shape,
    iterate_intensities,
    read_image_size,
    stack_images,
)
from steadylearn.data.intensity import FULL_WINDOW, build_level_table, infer_intensity_window
from steadylearn.errors import InputError

ORIENTATION_TAG = 0x0112
FORMAT_1_DECODING = Decoding(bit_depth=16, background="white")


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def make_smooth_image(width, height):
    return Image.fromarray(make_noise(4, 6, 3)).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    file = BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, image_format, **options)
    return file.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


def compute_error(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int))


def build_png(width, height, bit_depth, color_type, rows, extra_chunks=()):
    header = struct.pack(">2I5B", width, height, bit_depth, color_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + pixels, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def build_16_bit_png(samples):
    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    return build_png(width, height, 16, color_type, [row.astype(">u2").tobytes() for row in samples])


def build_16_bit_rgb_tiff(samples, byte_order, compressed):
    height, width, _ = samples.shape
    pixels = samples.astype(f"{byte_order}u2").tobytes()
    pixels = zlib.compress(pixels) if compressed else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: height, 279: len(pixels)}
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(pixels))
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return header + pixels + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)


STORAGE_TRANSFORMS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied(image_format):
    upright = np.asarray(make_smooth_image(48, 32))
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(image_format, {})
    for orientation, transform in STORAGE_TRANSFORMS.items():
        encoded = encode_image(
            transform(upright).copy(), image_format, exif=make_exif(orientation), **options
        )
        assert infer_image_shape([encoded], 224) == (32, 48, 3)
        assert read_image_size(encoded) == read_image_size(Image.open(BytesIO(encoded))) == (48, 32)
        error = compute_error(fit_image(encoded, (32, 48, 3)), upright)
        assert error.max() <= (4 if image_format == "JPEG" else 0)


def test_image_size_is_read_without_decoding():
    assert read_image_size(build_png(300, 200, 8, 0, [])) == (300, 200)
    assert read_image_size(torch.zeros(3, 20, 30)) == (30, 20)


@pytest.mark.parametrize(
    ("size", "image_sizes", "expected_size"),
    [
        ((8, 8), [(16, 16)], None),
        ((42, 42), [(500, 500)], None),
        ((8, 8), [(17, 4), (4, 12)], (17, 12)),
        ((64, 8), [(8, 64)], (64, 64)),
        ((32, 32), [(640, 60)], (84, 60)),
    ],
)
def test_size_is_enlarged_per_axis_up_to_the_maximum(size, image_sizes, expected_size):
    largest_size = find_largest_size([Image.new("L", image_size) for image_size in image_sizes])
    assert find_enlarged_size(size, largest_size, 84) == expected_size


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_decoded_upright(orientation):
    upright, file = np.asarray(make_smooth_image(96, 64)), BytesIO()
    heif_file = pillow_heif.from_pillow(Image.fromarray(STORAGE_TRANSFORMS[orientation](upright).copy()))
    heif_file.save(file, quality=95, exif=make_exif(orientation).tobytes())
    assert read_image_size(file.getvalue()) == (96, 64)
    assert compute_error(fit_image(file.getvalue(), (64, 96, 3)), upright).mean() < 3
    with pytest.raises(ImageReadError):
        fit_image(file.getvalue()[:40], (64, 96, 3))


def make_palette_image():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([200, 0, 0, 0, 0, 100])
    return image


def encode_animation(image_format):
    first, second = (Image.new("RGB", (2, 1), color) for color in ("red", "blue"))
    return encode_image(first, image_format, save_all=True, append_images=[second], lossless=True)


ROW_16_BIT = struct.pack(">2H", 0x0101, 0xC8C8)
MODE_CASES = {
    "gray": (encode_image(np.array([[3, 200]], np.uint8)), [3, 200]),
    "1-bit": (encode_image(np.array([[False, True]])), [0, 255]),
    "palette": (encode_image(make_palette_image()), [(200, 0, 0), (0, 0, 100)]),
    "transparent GIF": (encode_image(make_palette_image(), "GIF", transparency=1), [(200, 0, 0), (255,) * 3]),
    "palette alpha": (
        encode_image(make_palette_image(), transparency=b"\xff\x33"),
        [(200, 0, 0), (204, 204, 224)],
    ),
    "alpha": (
        encode_image(np.array([[[9, 9, 9, 0], [0, 0, 100, 51]]], np.uint8)),
        [(255,) * 3, (204, 204, 224)],
    ),
    "gray alpha": (encode_image(np.array([[[9, 0], [100, 51]]], np.uint8)), [255, 224]),
    "CMYK JPEG": (encode_image(Image.new("CMYK", (2, 1), (255, 0, 0, 55)), "JPEG"), [(0, 200, 200)] * 2),
    "CMYK TIFF": (encode_image(Image.new("CMYK", (2, 1), (0, 255, 0, 55)), "TIFF"), [(200, 0, 200)] * 2),
    "16-bit gray": (build_png(2, 1, 16, 0, [ROW_16_BIT]), [1, 200]),
    "16-bit transparent": (build_png(2, 1, 16, 0, [ROW_16_BIT], [b"tRNS\1\1"]), [255, 200]),
    "16-bit color": (build_png(2, 1, 16, 2, [ROW_16_BIT * 3]), [(1, 200, 1), (200, 1, 200)]),
    "16-bit TIFF": (encode_image(np.array([[0x0101, 0xC8C8]], np.uint16), "TIFF"), [1, 200]),
    "16-bit PGM": (b"P5 2 1 65535 " + ROW_16_BIT, [1, 200]),
    "16-bit big-endian": (Image.frombytes("I;16B", (2, 1), ROW_16_BIT), [1, 200]),
    "float TIFF": (encode_image(np.array([[0.2, 1]], np.float32), "TIFF"), [51, 255]),
    **{f"animated {name}": (encode_animation(name), [(255, 0, 0)] * 2) for name in ("GIF", "PNG", "WEBP")},
}


@pytest.mark.parametrize("case", MODE_CASES)
def test_every_mode_decodes_to_its_displayed_colors(case):
    source, colors = MODE_CASES[case]
    expected = np.broadcast_to(np.reshape(colors, (1, 2, -1)), (1, 2, 3))
    assert np.array_equal(fit_image(source, (1, 2, 3)), expected)
    assert np.array_equal(fit_image(source, (1, 2, 3), decoding=FORMAT_1_DECODING), expected)
    assert compute_error(fit_image(source, (1, 2, 1))[..., 0], expected @ [0.299, 0.587, 0.114]).max() <= 1


def add_opaque_alpha(samples, alpha=65535):
    return np.dstack([samples, np.full(samples.shape[:2], alpha, np.uint16)])


ENCODERS_16_BIT = {
    "array": lambda gray: gray,
    "big-endian array": lambda gray: gray.astype(">u2"),
    "tensor": lambda gray: torch.from_numpy(gray),
    "RGBA array": lambda gray: add_opaque_alpha(gray.repeat(3, 2)),
    "PIL image": lambda gray: Image.fromarray(gray[..., 0]),
    "gray PNG": build_16_bit_png,
    "gray alpha PNG": lambda gray: build_16_bit_png(add_opaque_alpha(gray)),
    "RGB PNG": lambda gray: build_16_bit_png(gray.repeat(3, 2)),
    "RGBA PNG": lambda gray: build_16_bit_png(add_opaque_alpha(gray.repeat(3, 2))),
    "gray TIFF": lambda gray: encode_image(gray[..., 0], "TIFF"),
    "little-endian RGB TIFF": lambda gray: build_16_bit_rgb_tiff(gray.repeat(3, 2), "<", False),
    "big-endian RGB TIFF": lambda gray: build_16_bit_rgb_tiff(gray.repeat(3, 2), ">", False),
    "compressed RGB TIFF": lambda gray: build_16_bit_rgb_tiff(gray.repeat(3, 2), ">", True),
}


@pytest.mark.parametrize("encoder", ENCODERS_16_BIT)
def test_12_bit_values_span_the_8_bit_range(encoder):
    samples = np.array([[[0], [300], [480], [1023], [4095]]], np.uint16)
    source = ENCODERS_16_BIT[encoder](samples)
    ((_, intensities),) = iterate_intensities(
        [make_noise(2, 2, 3), encode_image(make_noise(2, 2)), source], 3
    )
    assert set(intensities) == set(samples.flat)
    windowed_pixels = fit_image(source, (1, 5, 1), decoding=Decoding(intensity_window=(0, 1024)))
    assert np.array_equal(windowed_pixels, build_level_table((0, 1024))[samples])
    assert fit_image(source, (1, 5, 1)).ravel().tolist() == [0, 18, 30, 63, 255]
    assert fit_image(source, (1, 5, 1), decoding=FORMAT_1_DECODING).ravel().tolist() == [0, 1, 1, 3, 15]


@pytest.mark.parametrize("alpha", [1023, 4095, 65535])
def test_alpha_is_opaque_at_any_bit_depth(alpha):
    source = add_opaque_alpha(np.zeros((1, 1, 3), np.uint16), alpha)
    assert fit_image(source, (1, 1, 1), decoding=Decoding(intensity_window=(0, 1024))).item() == 0


def infer_window(batch):
    return infer_intensity_window([intensities for _, intensities in iterate_intensities(batch, len(batch))])


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 256), (0, 1024), (0, 4096), (0, 16384), (7700, 7900), (65300, 65536), (0, 65536)]
)
def test_any_range_keeps_its_contrast_despite_hot_and_dead_pixels(start, stop):
    batch = np.random.default_rng(0).integers(start, stop, (4, 16, 16, 1), np.uint16)
    batch[:, 0, :2, 0] = 0, 65535
    assert len(np.unique(build_level_table(infer_window(batch))[start:stop])) >= 120


def test_expanded_8_bit_values_keep_their_levels():
    pixels = 100 + make_noise(2, 8, 8, 1) // 16
    window = infer_window(pixels * np.uint16(257))
    assert window == FULL_WINDOW and np.array_equal(
        build_level_table(window)[pixels * np.uint16(257)], pixels
    )


@given(st.integers(0, 65535), st.integers(0, 65535))
def test_values_outside_the_window_keep_their_order_and_stay_distinct(first_value, second_value):
    window = infer_window(np.array([first_value, second_value], np.uint16).reshape(1, 1, 2, 1))
    levels = build_level_table(window).astype(int)
    assert (np.diff(levels) >= 0).all() and (np.diff(levels[::1025]) > 0).all()


def test_value_above_an_explicit_bit_depth_is_clipped():
    samples = np.array([[512, 1024, 65535]], np.uint16)
    assert fit_image(samples, (1, 3, 1), decoding=Decoding(10)).ravel().tolist() == [128, 255, 255]


@pytest.mark.parametrize("side", [8, 400])
@pytest.mark.parametrize(
    ("left_color", "right_color", "expected_background"),
    [("white", "white", 0), ("black", "black", 255), ("white", "black", 128), ("white", "red", 0)],
)
def test_background_contrasts_with_the_outline(left_color, right_color, expected_background, side):
    image, unit = Image.new("RGBA", (side, side), (255, 255, 255, 0)), side // 4
    image.paste(left_color, (unit, unit, 2 * unit, 3 * unit))
    image.paste(right_color, (2 * unit, unit, 3 * unit, 3 * unit))
    pixels = fit_image(encode_image(image), (side, side, 3))
    assert pixels[0, 0].tolist() == [expected_background] * 3
    assert tuple(pixels[unit, unit]) == image.getpixel((unit, unit))[:3]
    assert fit_image(image, (side, side, 3), decoding=FORMAT_1_DECODING)[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("side", [128, 768])
@pytest.mark.parametrize("ring_colors", [["red"], ["black"], ["black", "gray"]])
def test_small_white_shape_inside_a_large_outline_is_visible(ring_colors, side):
    image, center = Image.new("RGBA", (side, side)), side // 2
    draw = ImageDraw.Draw(image)
    for index, color in enumerate(ring_colors):
        draw.circle((center, center), center - 4 - index * side // 8, outline=color, width=side // 20)
    draw.circle((center, center), side // 40, fill="white")
    pixels = fit_image(image, (side, side, 1))[..., 0]
    assert pixels[center, center] == 255 and pixels[0, 0] < 200


def test_background_is_white_if_only_the_interior_is_white_or_nothing_is_visible():
    image = Image.new("RGBA", (16, 16))
    assert fit_image(image, (16, 16, 1)).min() == 255
    image.paste("blue", (2, 2, 14, 14))
    image.paste("white", (4, 4, 12, 12))
    assert fit_image(image, (16, 16, 1))[0, 0] == 255


def make_srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def test_color_profile_is_applied_unless_corrupt():
    srgb, pixels = make_srgb_profile(), make_noise(4, 4, 3)
    swapped_red_blue = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for profile, expected in ((srgb, pixels), (swapped_red_blue, pixels[..., ::-1]), (b"corrupt", pixels)):
        actual = fit_image(encode_image(pixels, icc_profile=profile), (4, 4, 3))
        assert compute_error(actual, expected).max() <= 1
    translucent = encode_image(make_palette_image(), transparency=b"\xff\x33", icc_profile=swapped_red_blue)
    assert compute_error(fit_image(translucent, (1, 2, 3)), [[(0, 0, 200), (224, 204, 204)]]).max() <= 1


def test_grayscale_profile_is_applied():
    linear_profile = bytearray(
        make_srgb_profile().replace(b"mntrRGB ", b"mntrGRAY").replace(b"rTRC", b"kTRC")
    )
    curve_offset = linear_profile.index(b"para")
    linear_profile[curve_offset + 8 : curve_offset + 16] = struct.pack(">2HI", 0, 0, 1 << 16)
    values = np.array([[64, 128, 200]], np.uint8)
    actual = fit_image(encode_image(values, icc_profile=bytes(linear_profile)), (1, 3, 1))[..., 0]
    assert compute_error(actual, 255 * (1.055 * (values / 255) ** (1 / 2.4) - 0.055)).max() <= 2


def build_jpeg_with_declared_size(width, height):
    encoded = encode_image(Image.new("L", (8, 8), 128), "JPEG")
    offset = encoded.index(b"\xff\xc0") + 5
    return encoded[:offset] + struct.pack(">2H", height, width) + encoded[offset + 4 :]


@pytest.mark.filterwarnings("error")
def test_pixel_limit_allows_200_megapixels():
    assert fit_image(build_jpeg_with_declared_size(16_320, 12_240), (8, 8, 1)).max() == 128
    with pytest.raises(InputError, match=r"20,000 x 12,501 pixels.*250,000,000"):
        fit_image(build_jpeg_with_declared_size(20_000, 12_501), (8, 8, 1))
    with pytest.raises(InputError, match="178956970 pixels"):
        fit_image(build_png(20_000, 10_000, 8, 0, []), (8, 8, 1))


def test_memory_error_names_the_file(tmp_path, monkeypatch):
    def fail_allocation(image):
        raise MemoryError

    Image.new("RGB", (4, 4)).save(tmp_path / "large.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", fail_allocation)
    with pytest.raises(ImageReadError, match=r"large\.png: there is not enough memory"):
        fit_image(tmp_path / "large.png", (4, 4, 3))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"])
def test_truncated_file_error_names_the_file(image_format, tmp_path):
    encoded, path = encode_image(make_noise(64, 64, 3), image_format), tmp_path / "truncated.img"
    for length in (0, 20, len(encoded) // 2):
        path.write_bytes(encoded[:length])
        with pytest.raises(ImageReadError, match=r"Cannot read the image .*truncated\.img: [^\n]+$"):
            fit_image(path, (8, 8, 3))


@pytest.mark.parametrize(
    ("size", "orientation", "is_downscaled"),
    [((160, 80), 1, True), ((159, 400), 1, False), ((80, 160), 6, True), ((160, 80), 6, False)],
)
def test_only_jpegs_of_four_times_the_output_size_are_downscaled(size, orientation, is_downscaled):
    encoded = encode_image(make_smooth_image(*size), "JPEG", exif=make_exif(orientation))
    full_size = Image.open(BytesIO(encoded)).rotate(-90 if orientation == 6 else 0, expand=True)
    expected = full_size.resize((40, 20), Image.Resampling.BILINEAR)
    error = compute_error(fit_image(encoded, (20, 40, 3)), expected)
    assert (error.any(), error.mean() < 3) == (is_downscaled, True)


def test_pil_image_argument_is_not_modified():
    image = Image.open(BytesIO(encode_image(make_smooth_image(160, 80), "JPEG", exif=make_exif(6))))
    fit_image(image, (8, 8, 3))
    assert isinstance(image, JpegImagePlugin.JpegImageFile)
    assert (image.size, image.getexif()[ORIENTATION_TAG]) == ((160, 80), 6)


def apply_timm_transform(image, output_size, framing):
    transform = transforms_imagenet_eval(
        output_size,
        framing.crop_share,
        framing.crop_mode,
        interpolation=framing.interpolation,
        mean=tuple(level / 255 for level in framing.fill),
        normalize=False,
    )
    return transform(image).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@given(
    st.tuples(st.integers(30, 90), st.integers(30, 90)),
    st.sampled_from([(32, 32), (21, 21), (24, 33)]),
    st.sampled_from([0.875, 0.95, 1]),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_framing_matches_timm(crop_mode, input_size, output_size, crop_share, interpolation):
    batch, framing = (
        make_noise(1, *input_size, 3),
        Framing(crop_share, interpolation, crop_mode, (10, 20, 30)),
    )
    expected = apply_timm_transform(Image.fromarray(batch[0]), output_size, framing)
    assert np.array_equal(stack_images(batch, (*output_size, 3), framing)[0], expected)


@pytest.mark.parametrize("framing", [Framing(0.875, "bilinear"), Framing(1, "bicubic")])
def test_framing_approximates_timm_for_narrow_images_and_large_jpegs(framing):
    narrow = make_smooth_image(900, 9)
    expected = apply_timm_transform(narrow, 32, framing)
    assert compute_error(fit_image(narrow, (32, 32, 3), framing), expected).max() <= 2
    large = encode_image(make_smooth_image(803, 601), "JPEG", exif=make_exif(6))
    expected = apply_timm_transform(Image.open(BytesIO(large)).rotate(-90, expand=True), 32, framing)
    assert 0 < compute_error(fit_image(large, (32, 32, 3), framing), expected).mean() < 3


def test_border_mode_keeps_a_one_pixel_line():
    pixels = fit_image(Image.new("L", (900, 1), 200), (3, 3, 1), Framing(1, "bilinear", "border", (7,)))
    assert pixels[:, 0, 0].tolist() == [7, 200, 7]


@pytest.mark.parametrize(
    "arguments",
    [(0, "bicubic"), (1.1, "bicubic"), (np.nan, "bicubic"), (1, "nearest"), (1, "bicubic", "top")],
)
def test_invalid_framing_is_rejected(arguments):
    with pytest.raises(InputError, match="must be"):
        Framing(*arguments)


def test_files_are_decoded_in_parallel_and_keep_their_order(monkeypatch):
    pixels, barrier, decode_image = (
        make_noise(9, 4, 4, 3),
        threading.Barrier(3, timeout=10),
        images.decode_image,
    )

    def decode_after_barrier(*arguments):
        barrier.wait()
        return decode_image(*arguments)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with pytest.raises(InputError, match=r"first\.png"):
        stack_images([*map(encode_image, pixels), "first.png", "second.png"], (4, 4, 3))
    monkeypatch.setattr(images, "decode_image", decode_after_barrier)
    assert np.array_equal(stack_images([*map(encode_image, pixels)], (4, 4, 3)), pixels)
