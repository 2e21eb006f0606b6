"""Size limits, and reading uploaded images. An upload's file name is used only in error messages."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from fastapi import HTTPException, UploadFile
from starlette.concurrency import run_in_threadpool

from steadylearn.data.decoding import ImageReadError, decode_image, read_upright_size
from steadylearn.errors import InputError

MAX_REQUEST_BYTES = 64 << 20
MAX_IMAGES_PER_REQUEST = 64
MAX_IMAGE_PIXELS = 64_000_000
MAX_LABEL_LENGTH = 200
MAX_ID_LENGTH = 1000
MAX_FIELDS_PER_REQUEST = 1000

# Other formats are excluded because some have unsafe decoders: Pillow runs Ghostscript for PostScript.
_FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF"
_SIGNATURE_PATTERN = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM|II\*\0|MM\0\*|\0\0..ftyp", re.S)


@asynccontextmanager
async def read_images(uploads: Sequence[UploadFile]) -> AsyncIterator[list[bytes]]:
    """Yield the contents of `uploads`. If the block fails to decode one, the error names that upload."""
    images = await run_in_threadpool(_read_and_validate_uploads, uploads)
    try:
        yield images
    except ImageReadError:
        await run_in_threadpool(_decode_uploads, uploads, images)
        raise


def _read_and_validate_uploads(uploads: Sequence[UploadFile]) -> list[bytes]:
    images = [upload.file.read() for upload in uploads]
    for index, image in enumerate(images):
        with _name_upload_in_error(uploads, index):
            if not _SIGNATURE_PATTERN.match(image):
                raise ImageReadError(f"The file is not an image in {_FORMAT_NAMES} format.")
            width, height = read_upright_size(image)
        if width * height > MAX_IMAGE_PIXELS:
            raise HTTPException(
                413,
                f"{_describe_upload(uploads, index)} has {width:,} x {height:,} pixels; "
                f"the limit is {MAX_IMAGE_PIXELS:,}.",
            )
    return images


def _decode_uploads(uploads: Sequence[UploadFile], images: Sequence[bytes]) -> None:
    for index, image in enumerate(images):
        with _name_upload_in_error(uploads, index):
            decode_image(image, (1, 1))


@contextmanager
def _name_upload_in_error(uploads: Sequence[UploadFile], index: int) -> Iterator[None]:
    try:
        yield
    except ImageReadError as error:
        raise InputError(f"{_describe_upload(uploads, index)}: {error}") from error


def _describe_upload(uploads: Sequence[UploadFile], index: int) -> str:
    return f"Image {index} ({uploads[index].filename!r:.100})"
