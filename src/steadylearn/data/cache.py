"""The cache of decoded data sets, stored as .npy files that runs memory-map."""

import errno
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from itertools import batched, chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from steadylearn.data.catalog import BENCHMARKS
from steadylearn.data.dataset import Dataset, Split
from steadylearn.data.decoding import DEFAULT_DECODING, Decoding, decode_image
from steadylearn.data.intensity import Intensities, infer_intensity_window
from steadylearn.data.labels import Label
from steadylearn.data.layouts.base import SPLITS, Contents, Sample
from steadylearn.data.progress import show_progress
from steadylearn.errors import InputError
from steadylearn.filesystem import (
    expand_user,
    remove_stale_temporary_directories,
    write_atomically,
    write_text_atomically,
)

if TYPE_CHECKING:
    from steadylearn.data.images import Shape

# Part of every cache key. Increment it when the same source would decode to other pixels or labels.
_PUBLISHED_DATA_VERSION = 1
_LOCAL_DATA_VERSION = 3
_ENTRY_NAME_LENGTH = 24
_DECODE_CHUNK_SIZE = 32
_WINDOW_FILE_NAME = "intensity-window.json"


class _DecodedSample(NamedTuple):
    split: str
    row: int
    pixels: bytes
    intensities: Intensities | None


def get_cache_directory() -> Path:
    return expand_user(os.environ.get("STEADYLEARN_CACHE") or user_cache_path("steadylearn")).absolute()


def load_cached_dataset(cache_key: object, fill_entry: Callable[[Path], list[Label]]) -> Dataset:
    """Open the entry for the JSON value `cache_key`. On a miss, one process fills it while others wait.

    The key of a published data set is its Hub repository. Any other entry is private to the user.
    """
    restrict_cache_permissions()
    directory = _get_entry_directory(cache_key)
    classes_path = directory / "classes.json"  # Written last, so it marks a complete entry.
    if not classes_path.exists():
        directory.mkdir(0o777 if _is_published(cache_key) else 0o700, parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            if not classes_path.exists():
                remove_stale_temporary_directories(directory)
                write_text_atomically(classes_path, json.dumps(fill_entry(directory)))
    train, test = (
        Split(
            np.load(directory / f"{split}-images.npy", mmap_mode="r"),
            np.load(directory / f"{split}-labels.npy"),
        )
        for split in SPLITS
    )
    window_path = directory / _WINDOW_FILE_NAME
    window = tuple(json.loads(window_path.read_bytes())) if window_path.exists() else None
    return Dataset(json.loads(classes_path.read_bytes()), train, test, window)


def restrict_cache_permissions() -> None:
    """Set mode 0700 on the existing entries of local data, which older releases created world-readable.

    The cache directory itself keeps its mode, because `STEADYLEARN_CACHE` may name a shared directory.
    """
    published_entries = {_get_entry_directory(benchmark.repository) for benchmark in BENCHMARKS.values()}
    for directory in set(get_cache_directory().glob("[0-9a-f]" * _ENTRY_NAME_LENGTH)) - published_entries:
        with suppress(OSError):  # The entry may belong to another user, or be on a read-only filesystem.
            if (directory / "lock").exists() and directory.stat().st_mode & 0o077:
                directory.chmod(0o700)


def get_cached_archive_name(archive: Path, identify_dataset: Callable[[], str | None]) -> str | None:
    """Return the data set name of `archive`, cached because listing a compressed tar reads all of it."""
    name_path = _get_entry_directory(stat_files([archive])).with_suffix(".name")
    if not name_path.exists():
        name = identify_dataset()
        name_path.parent.mkdir(parents=True, exist_ok=True)
        write_text_atomically(name_path, name or "")
    return name_path.read_text("utf-8") or None


def stat_files(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Return the path, size and modification time of each file, for use in a cache key."""
    signatures = []
    for path in paths:
        try:
            stat_result = path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        signatures.append((str(path), stat_result.st_size, stat_result.st_mtime_ns))
    return signatures


def _is_published(cache_key: object) -> bool:
    return any(cache_key == benchmark.repository for benchmark in BENCHMARKS.values())


def _get_entry_directory(cache_key: object) -> Path:
    version = _PUBLISHED_DATA_VERSION if _is_published(cache_key) else _LOCAL_DATA_VERSION
    digest = sha256(json.dumps([version, cache_key]).encode()).hexdigest()
    return get_cache_directory() / digest[:_ENTRY_NAME_LENGTH]


def decode_dataset(read_contents: Callable[[], Contents], directory: Path) -> list[Label]:
    """Write the images and labels of each split into `directory`, or nothing on error. Return the classes."""
    contents = read_contents()
    classes = _order_classes(contents)
    class_indices = {label: index for index, label in enumerate(classes)}
    image_count, bytes_per_image = sum(map(len, contents.labels.values())), math.prod(contents.shape)
    _check_free_space(directory, image_count * bytes_per_image)
    with ExitStack() as stack:
        files, data_offsets = {}, {}
        for split in SPLITS:
            labels = np.array([class_indices[label] for label in contents.labels[split]], np.int64)
            np.save(stack.enter_context(write_atomically(directory / f"{split}-labels.npy")), labels)
            images_path = stack.enter_context(write_atomically(directory / f"{split}-images.npy"))
            files[split] = stack.enter_context(images_path.open("wb+"))
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), *contents.shape)}
            np.lib.format.write_array_header_1_0(files[split], header)
            data_offsets[split] = files[split].tell()

        def write_images(samples: Iterable[Sample], decoding: Decoding) -> list[Intensities]:
            image_intensities = []
            with show_progress("Decoding", image_count) as progress_bar:
                for split, row, pixels, intensities in _decode_in_parallel(samples, contents.shape, decoding):
                    files[split].seek(data_offsets[split] + row * bytes_per_image)
                    files[split].write(pixels)
                    if intensities is not None:
                        image_intensities.append(intensities)
                    progress_bar.update()
            return image_intensities

        # All 16-bit images share one window, which is known only after a first pass.
        if image_intensities := write_images(contents.samples, DEFAULT_DECODING):
            window = infer_intensity_window(image_intensities)
            write_images(read_contents().samples, Decoding(intensity_window=window))
            write_text_atomically(directory / _WINDOW_FILE_NAME, json.dumps(window))
    return classes


def _order_classes(contents: Contents) -> list[Label]:
    """Return the classes in the layout's official order, followed by the others in sorted order."""
    train_classes = set(contents.labels["train"])
    if not train_classes:
        test_count = len(contents.labels["test"])
        raise InputError(f"The data set has no training images, and {test_count:,} test images.")
    if test_only_classes := set(contents.labels["test"]) - train_classes:
        raise InputError(
            f"The class {min(test_only_classes, key=str)!r} has test images but no training images."
        )
    ordered_classes = [label for label in dict.fromkeys(contents.class_order) if label in train_classes]
    return ordered_classes + sorted(
        train_classes.difference(ordered_classes), key=lambda label: (type(label) is str, label)
    )


def _check_free_space(directory: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise OSError(
            errno.ENOSPC,
            f"The decoded images need {required_bytes / 1e9:.1f} GB, but {directory.parent} has "
            f"{free_bytes / 1e9:.1f} GB free. Set STEADYLEARN_CACHE to a directory on a larger disk.",
        )


def _decode_in_parallel(
    samples: Iterable[Sample], shape: "Shape", decoding: Decoding = DEFAULT_DECODING
) -> Iterator[_DecodedSample]:
    """Decode `samples` in order, holding at most two chunks per thread in memory."""
    import torch

    thread_count = torch.get_num_threads()
    groups = batched(batched(samples, _DECODE_CHUNK_SIZE), thread_count)
    with ThreadPoolExecutor(thread_count) as executor:
        results = (
            executor.map(partial(_decode_chunk, shape=shape, decoding=decoding), group) for group in groups
        )
        # `pairwise` submits the next group before this one is consumed. `map(buffersize=)` needs Python 3.14.
        for decoded_chunks, _ in pairwise(chain(results, [iter(())])):
            yield from chain.from_iterable(decoded_chunks)


def _decode_chunk(chunk: Iterable[Sample], shape: "Shape", decoding: Decoding) -> list[_DecodedSample]:
    from steadylearn.data.images import resize_image, validate_source

    decoded_samples = []
    for split, row, source, origin in chunk:
        if isinstance(source, np.ndarray) and source.shape == shape and source.dtype == np.uint8:
            decoded_samples.append(_DecodedSample(split, row, source.tobytes(), None))
            continue
        try:
            decoded = decode_image(validate_source(source), (shape[1], shape[0]), decoding)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error
        pixels = resize_image(decoded, shape).tobytes()
        decoded_samples.append(_DecodedSample(split, row, pixels, decoded.intensities))
    return decoded_samples
