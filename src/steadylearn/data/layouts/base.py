"""The interface that every data set layout implements."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from steadylearn.data.archives import FileTree
from steadylearn.data.label_files import ColumnNames
from steadylearn.data.labels import Label
from steadylearn.errors import InputError
from steadylearn.filesystem import open_temporary_file

__all__ = ["Contents", "Copy", "DatasetSummary", "Examples", "Sample"]

SPLITS = ("train", "test")
MAX_INFERRED_SIDE = 224
"""The size limit in pixels for a data set that is not a named benchmark."""
_SIZE_SAMPLE_COUNT = 64

type StoredImage = Path | bytes | NDArray[Any]
type LabeledFiles = list[tuple[Path, Label]]


class Sample(NamedTuple):
    """One undecoded image.

    Attributes:
        split: "train" or "test".
        row: The index within the split.
        image: A path, an encoded file or an array.
        origin: The location of the image, for error messages.
    """

    split: str
    row: int
    image: StoredImage
    origin: str


@dataclass(frozen=True)
class Contents:
    """The labels and undecoded images of a data set.

    Attributes:
        class_order: The official order of the classes. Classes that it omits follow, sorted.
        labels: The labels of the splits "train" and "test".
        shape: The height, width and channel count to decode to.
        samples: One sample per label, in any order. It is iterated once.
    """

    class_order: Sequence[Label]
    labels: dict[str, list[Label]]
    shape: tuple[int, int, int]
    samples: Iterable[Sample]


@dataclass(frozen=True)
class DatasetSummary:
    """What was found in a data set, and which parts of it are read.

    Attributes:
        layout: A description such as "class directories".
        label_files: The files that the labels come from.
        splits: All splits that were found: "train", "val", "test", "unlabeled", "derived" for masks and
            thumbnails, or "unlisted" for the images that no split list includes.
        excluded_splits: The splits that are not read.
    """

    layout: str
    label_files: tuple[Path, ...] = ()
    splits: tuple[str, ...] = ("train",)
    excluded_splits: tuple[str, ...] = ()


class Examples:
    """A map-style data set of `(image, label)` pairs whose images are not decoded.

    Args:
        labels: One label per example.
        get_image: Returns a path, an encoded file or an array for an index.
        get_origin: Returns the location of an image for an index, for error messages.
        summary: The layout and splits of the data set that the examples come from.

    Examples:
        >>> examples = Examples(["cat", "dog"], [b"first", b"second"].__getitem__)
        >>> len(examples), examples[1]
        (2, (b'second', 'dog'))
    """

    def __init__(
        self,
        labels: list[Label],
        get_image: Callable[[int], StoredImage],
        get_origin: Callable[[int], str] = "example {}".format,
        summary: DatasetSummary | None = None,
    ) -> None:
        self.labels, self.get_origin, self._get_image = labels, get_origin, get_image
        self.summary = summary or DatasetSummary("examples in memory")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[StoredImage, Label]:
        index = range(len(self))[index]
        return self._get_image(index), self.labels[index]


class Copy(ABC):
    """A copy of a data set in one layout. To add a layout, subclass this and add it to `search.LAYOUTS`.

    Args:
        tree: The directory or archive that contains the data set.
        root: The data set's root within `tree`.

    Attributes:
        description: The layout's name in summaries.
        searches_subdirectories: Whether the layout is also looked for below the path that the user gave.
        name: The benchmark that the content identifies, if any.
        compatible_names: The benchmarks that it can be read as, given `NAME:PATH`.
    """

    description: ClassVar[str] = "custom layout"
    searches_subdirectories: ClassVar[bool] = True
    name: str | None = None
    compatible_names: tuple[str, ...] = ()

    def __init__(self, tree: FileTree, root: Path) -> None:
        self.tree, self.root = tree, root

    @classmethod
    @abstractmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        """Return the copy whose root is `directory`, or None if `directory` has another layout."""

    @abstractmethod
    def files(self, name: str | None) -> list[Path]:
        """Return the files whose modification invalidates the cache entry of the benchmark `name`."""

    @abstractmethod
    def read(self, name: str | None) -> Contents:
        """Return the contents, as the benchmark `name` if the user gave one."""

    @classmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None:
        """Call `at`. Layouts with tables override this to use the `column_names` that the user selected."""
        return cls.at(tree, path)

    def summarize(self, *, train_only: bool = False) -> DatasetSummary:
        """Describe the data set. With `train_only`, all splits but "train" count as excluded."""
        return self._create_summary(SPLITS, SPLITS, train_only=train_only)

    def _create_summary(
        self,
        found_splits: Iterable[str],
        labeled_splits: Iterable[str],
        label_files: Iterable[Path] = (),
        *,
        train_only: bool,
    ) -> DatasetSummary:
        included_splits = (
            {"train"} if train_only else {"train", "test" if "test" in set(labeled_splits) else "val"}
        )
        splits = tuple(sorted(set(found_splits), key=lambda split: (split != "train", split != "val", split)))
        excluded_splits = tuple(
            split for split in splits if split not in included_splits.intersection(labeled_splits)
        )
        return DatasetSummary(self.description, tuple(label_files), splits, excluded_splits)


class UserDataLayout(Copy):
    """A layout for a user's own data, whose root can be a directory or a single file."""

    searches_subdirectories: ClassVar[bool] = False

    def __init__(self, tree: FileTree, root: Path, column_names: ColumnNames) -> None:
        super().__init__(tree, root)
        self.column_names = column_names

    @classmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        return cls.detect(tree, directory, ColumnNames())

    @classmethod
    @abstractmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None: ...

    @abstractmethod
    def open_examples(self, *, held_out: bool = False) -> Examples:
        """Return the training examples, or with `held_out` the test or validation examples, undecoded."""


class ImageSpool:
    """Random access to encoded images that can only be read sequentially.

    The first access copies all images to an anonymous temporary file. Otherwise each access would
    decompress a Parquet row group, or a tar archive from its beginning.
    """

    def __init__(self, read_images: Callable[[], Iterable[tuple[int, bytes]]], image_count: int) -> None:
        self._read_images, self._lock = read_images, Lock()
        self._extents = np.zeros((image_count, 2), np.int64)
        self._mapping: mmap.mmap | None = None

    def get_image(self, index: int) -> bytes:
        with self._lock:
            if self._mapping is None:
                self._mapping = self._write_images()
        start, end = self._extents[index].tolist()
        return self._mapping[start:end]

    def _write_images(self) -> mmap.mmap:
        with open_temporary_file() as file:
            offset = file.write(b"\0")  # An empty file cannot be mapped.
            for index, image in self._read_images():
                self._extents[index] = offset, (offset := offset + file.write(image))
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def infer_dataset_shape(
    image_count: int, read_images: Callable[[Sequence[int]], Iterable[bytes]]
) -> tuple[int, int, int]:
    """Return the median shape of the first images, enlarged if they are thumbnails compared with the others.

    `read_images` returns the training images at the given ascending indices, in any order.
    """
    from steadylearn.data import images

    first_images = list(read_images(range(min(image_count, images.SHAPE_SAMPLE_COUNT))))
    height, width, channel_count = images.infer_image_shape(first_images, MAX_INFERRED_SIDE)
    if images.find_enlarged_size((width, height), (MAX_INFERRED_SIDE, MAX_INFERRED_SIDE), MAX_INFERRED_SIDE):
        indices = range(0, image_count, math.ceil(image_count / _SIZE_SAMPLE_COUNT))
        with suppress(InputError):  # Decoding reports an unreadable image by name.
            sizes = sorted(map(images.read_image_size, read_images(indices)), key=math.prod)
            upper_quartile = sizes[3 * len(sizes) // 4]
            enlarged_size = images.find_enlarged_size((width, height), upper_quartile, MAX_INFERRED_SIDE)
            width, height = enlarged_size or (width, height)
    return height, width, channel_count


def list_split_files(splits: Mapping[str, LabeledFiles]) -> list[Path]:
    return [file for pairs in splits.values() for file, _ in pairs]


def read_image_files(
    tree: FileTree,
    splits: Mapping[str, LabeledFiles],
    shape: tuple[int, int, int],
    class_order: Sequence[Label] = (),
) -> Contents:
    """Return the contents of a data set that has one file per image."""
    positions: dict[Path, tuple[str, int]] = {}
    for split, pairs in splits.items():
        for row, (file, _) in enumerate(pairs):
            if positions.setdefault(file, (split, row)) != (split, row):
                raise InputError(f"{file} is listed twice.")
    labels = {split: [label for _, label in pairs] for split, pairs in splits.items()}
    samples = (Sample(*positions[file], image, str(file)) for file, image in tree.read_files(positions))
    return Contents(class_order, labels, shape, samples)


def iter_array_samples(images: Mapping[str, NDArray[Any]], origin: Path) -> Iterator[Sample]:
    for split, array in images.items():
        for row, image in enumerate(array):
            yield Sample(split, row, image, str(origin))
