"""The original layouts of CIFAR, Fashion-MNIST, Tiny-ImageNet, mini-ImageNet and ImageNet."""

import gzip
import math
import pickle
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import md5
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from steadylearn.data.archives import FileTree, translate_read_errors
from steadylearn.data.catalog import (
    BENCHMARKS,
    FASHION_MNIST_CLASSES,
    IMAGENET100_CMC_CLASSES,
    IMAGENET100_FIRST_RANGE,
    MINI_IMAGENET_CLASSES,
)
from steadylearn.data.labels import Label
from steadylearn.data.layouts.base import (
    Contents,
    Copy,
    LabeledFiles,
    iter_array_samples,
    list_split_files,
    read_image_files,
)
from steadylearn.errors import InputError

CIFAR_PICKLE_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
    "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
    "train": "16019d7e3df5f24257cddd939b257f8d",
    "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    "meta": "7973b15100ade9c7d40fb424638fde48",
}
FASHION_TEST_LABELS_MD5 = "15d484375f8d13e6eb1aabb0c3f46965"
MINI_IMAGENET_SPLIT_SIZES = (500, 100)
"""Training and test images per class."""

_CIFAR_IMAGE_BYTES = 3 * 32 * 32
_IDX_FILE_PATTERN = re.compile(r"((?:train|t10k)-(?:images|labels))[-.]idx[13]-ubyte(?:\.gz)?")
_IDX_PARTS = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_MINI_IMAGENET_LISTS = ("train.csv", "val.csv", "test.csv")
_WORDNET_ID_PATTERN = re.compile(r"n\d{8}")
_KAGGLE_LABEL_FILE = "LOC_val_solution.csv"


@dataclass(frozen=True)
class _CifarVariant:
    name: str
    train_files: tuple[str, ...]
    test_file: str
    class_file: str


_CIFAR10_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_CIFAR_VARIANTS = (
    _CifarVariant(
        "cifar10", tuple(f"{name}.bin" for name in _CIFAR10_BATCHES), "test_batch.bin", "batches.meta.txt"
    ),
    _CifarVariant("cifar10", _CIFAR10_BATCHES, "test_batch", "batches.meta"),
    _CifarVariant("cifar100", ("train.bin",), "test.bin", "fine_label_names.txt"),
    _CifarVariant("cifar100", ("train",), "test", "meta"),
)


class Cifar(Copy):
    """CIFAR-10 and CIFAR-100, in the binary or the Python version."""

    description = "CIFAR batches"

    def __init__(self, tree: FileTree, root: Path, variant: _CifarVariant) -> None:
        super().__init__(tree, root)
        self.name = variant.name
        self._split_files = {
            "train": [root / name for name in variant.train_files],
            "test": [root / variant.test_file],
        }
        self._class_file = root / variant.class_file
        self._is_pickled = variant.test_file in CIFAR_PICKLE_MD5
        self._has_fine_labels = variant.name == "cifar100"

    @classmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        names = tree.list_directory(directory).files
        for variant in _CIFAR_VARIANTS:
            # Two files suffice, so that a copy which lacks another file is reported as incomplete.
            if len(names & {*variant.train_files, variant.test_file, variant.class_file}) >= 2:
                return cls(tree, directory, variant)
        return None

    def files(self, name: str | None) -> list[Path]:
        return [*self._split_files["train"], *self._split_files["test"], self._class_file]

    def read(self, name: str | None) -> Contents:
        contents = dict(self.tree.read_files(self.files(name)))
        classes = self._parse_classes(contents[self._class_file])
        images, labels = {}, {}
        for split, files in self._split_files.items():
            pixels, indices = zip(
                *(self._parse_batch(file, contents.pop(file)) for file in files), strict=True
            )
            images[split] = np.concatenate(pixels).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            labels[split] = _look_up_classes(np.concatenate(indices), classes, self.root)
        return Contents(classes, labels, BENCHMARKS["cifar10"].shape, iter_array_samples(images, self.root))

    def _parse_classes(self, content: bytes) -> list[str]:
        if self._is_pickled:
            key = "fine_label_names" if self._has_fine_labels else "label_names"
            return list(_load_official_pickle(self._class_file, content)[key])
        return content.decode("utf-8-sig", errors="replace").split()

    def _parse_batch(self, file: Path, content: bytes) -> tuple[NDArray[np.uint8], NDArray[Any]]:
        if self._is_pickled:
            batch = _load_official_pickle(file, content)
            return batch["data"], np.asarray(batch["fine_labels" if self._has_fine_labels else "labels"])
        record_size = _CIFAR_IMAGE_BYTES + (2 if self._has_fine_labels else 1)
        if not content or len(content) % record_size:
            raise InputError(
                f"{file} is truncated or not a CIFAR file: its size of {len(content):,} bytes is not a "
                f"positive multiple of the record size {record_size}."
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
        return records[:, -_CIFAR_IMAGE_BYTES:], records[:, -_CIFAR_IMAGE_BYTES - 1]


def _load_official_pickle(file: Path, content: bytes) -> Any:
    if md5(content, usedforsecurity=False).hexdigest() != CIFAR_PICKLE_MD5[file.name]:
        raise InputError(
            f"{file} does not have the official checksum, and unpickling it could execute code. "
            "Download it again, or use CIFAR's binary version."
        )
    return pickle.loads(content, encoding="latin1")


class IdxFiles(Copy):
    """The four IDX files of Fashion-MNIST, gzipped or not. MNIST has the same file names."""

    description = "IDX files"

    def __init__(self, tree: FileTree, root: Path, files_by_part: dict[str, Path]) -> None:
        super().__init__(tree, root)
        self._files_by_part = files_by_part
        if file := files_by_part.get("t10k-labels"):
            with suppress(InputError):  # `read` reports a corrupt file if this copy is selected.
                labels = _decompress_gzip(file, tree.read_bytes(file))
                if md5(labels, usedforsecurity=False).hexdigest() == FASHION_TEST_LABELS_MD5:
                    self.name = "fashion-mnist"

    @classmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        matches = map(_IDX_FILE_PATTERN.fullmatch, sorted(tree.list_directory(directory).files))
        files_by_part = {match[1]: directory / match[0] for match in matches if match}
        return cls(tree, directory, files_by_part) if files_by_part else None

    def files(self, name: str | None) -> list[Path]:
        if missing_names := [part for part in _IDX_PARTS if part not in self._files_by_part]:
            raise InputError(f"{self.root} lacks the IDX files of {', '.join(missing_names)}.")
        return [self._files_by_part[part] for part in _IDX_PARTS]

    def read(self, name: str | None) -> Contents:
        contents = dict(self.tree.read_files(self.files(name)))
        images, labels = {}, {}
        for split, prefix in {"train": "train", "test": "t10k"}.items():
            image_file, label_file = (
                self._files_by_part[f"{prefix}-{kind}"] for kind in ("images", "labels")
            )
            images[split] = _parse_idx(image_file, contents[image_file], dimension_count=3)[..., None]
            indices = _parse_idx(label_file, contents[label_file], dimension_count=1).tolist()
            if len(indices) != len(images[split]):
                raise InputError(f"{label_file} has {len(indices)} labels for {len(images[split])} images.")
            labels[split] = (
                _look_up_classes(indices, FASHION_MNIST_CLASSES, label_file) if self.name else indices
            )
        _, height, width, _ = images["train"].shape
        if (test_size := images["test"].shape[1:3]) != (height, width):
            raise InputError(
                f"{self.root} has training images of size {(height, width)} "
                f"and test images of size {test_size}."
            )
        return Contents(
            FASHION_MNIST_CLASSES, labels, (height, width, 1), iter_array_samples(images, self.root)
        )


def _decompress_gzip(file: Path, content: bytes) -> bytes:
    # Check the signature, because browsers decompress a download and keep its name.
    with translate_read_errors(file):
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def _parse_idx(file: Path, content: bytes, dimension_count: int) -> NDArray[np.uint8]:
    content, header_size = _decompress_gzip(file, content), 4 + 4 * dimension_count
    shape = [int.from_bytes(content[offset : offset + 4], "big") for offset in range(4, header_size, 4)]
    if content[:4] != bytes([0, 0, 8, dimension_count]) or len(content) != header_size + math.prod(shape):
        raise InputError(f"{file} is truncated or not an IDX file.")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


class TinyImageNet(Copy):
    """Tiny-ImageNet as Stanford publishes it. `val` is the test split, because `test` has no labels."""

    description = "Tiny-ImageNet directories"
    name = "tiny-imagenet"

    @classmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        listing = tree.list_directory(directory)
        return (
            cls(tree, directory) if "wnids.txt" in listing.files and "train" in listing.directories else None
        )

    def files(self, name: str | None) -> list[Path]:
        annotations = [self._annotation_file] if self.tree.is_file(self._annotation_file) else []
        return [self.root / "wnids.txt", *annotations, *list_split_files(self._splits)]

    def read(self, name: str | None) -> Contents:
        return read_image_files(self.tree, self._splits, BENCHMARKS["tiny-imagenet"].shape, self._classes)

    @property
    def _annotation_file(self) -> Path:
        return self.root / "val/val_annotations.txt"

    @cached_property
    def _classes(self) -> list[str]:
        return sorted(set(self.tree.read_text(self.root / "wnids.txt").split()))

    @cached_property
    def _splits(self) -> dict[str, LabeledFiles]:
        train = self._list_class_images(self.root / "train")
        if missing_names := set(self._classes) - {label for _, label in train}:
            raise InputError(
                f"{self.root / 'train'} has no images of {min(missing_names)}, which wnids.txt lists."
            )
        # Many users have sorted `val` into class directories for torchvision's ImageFolder.
        test = (
            self._list_class_images(self.root / "val")
            or self._list_class_images(self.root / "val/images")
            or self._list_annotated_images()
        )
        return {"train": train, "test": sorted(test, key=lambda pair: pair[0].name)}

    def _list_class_images(self, directory: Path) -> LabeledFiles:
        return [
            (file, wordnet_id)
            for wordnet_id in self._classes
            for file in _list_image_files(self.tree, directory / wordnet_id / "images")
            or _list_image_files(self.tree, directory / wordnet_id)
        ]

    def _list_annotated_images(self) -> LabeledFiles:
        rows = map(str.split, self.tree.read_text(self._annotation_file).splitlines())
        labels = {row[0]: row[1] for row in rows if len(row) > 1}
        files = _list_image_files(self.tree, self.root / "val/images")
        if unmatched_names := labels.keys() ^ {file.name for file in files}:
            raise InputError(f"{self._annotation_file} and val/images disagree about {min(unmatched_names)}.")
        return [(file, labels[file.name]) for file in files]


def split_mini_imagenet[Image](
    images: Iterable[tuple[Image, Label]], origin: Path
) -> dict[str, list[tuple[Image, Label]]]:
    """Assign the first 500 images of each class to training and the next 100 to testing."""
    images_by_class: dict[Label, list[Image]] = {}
    for image, label in images:
        images_by_class.setdefault(label, []).append(image)
    train_count, total_count = MINI_IMAGENET_SPLIT_SIZES[0], sum(MINI_IMAGENET_SPLIT_SIZES)
    for label in MINI_IMAGENET_CLASSES:
        if (count := len(images_by_class.get(label, []))) < total_count:
            raise InputError(
                f"mini-imagenet needs {total_count} images of {label}, but {origin} has {count}."
            )
    return {
        split: [(image, label) for label in MINI_IMAGENET_CLASSES for image in images_by_class[label][rows]]
        for split, rows in {"train": slice(train_count), "test": slice(train_count, total_count)}.items()
    }


class MiniImageNet(Copy):
    """mini-ImageNet as one `images` directory with Ravi and Larochelle's three lists."""

    description = "mini-ImageNet lists"
    name = "mini-imagenet"

    def __init__(self, tree: FileTree, root: Path, rows: list[tuple[str, str]]) -> None:
        super().__init__(tree, root)
        self._rows = rows

    @classmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        listing = tree.list_directory(directory)
        if "images" not in listing.directories or not listing.files.issuperset(_MINI_IMAGENET_LISTS):
            return None
        contents = dict(tree.read_files(directory / name for name in _MINI_IMAGENET_LISTS))
        text = b"\n".join(contents[directory / name] for name in _MINI_IMAGENET_LISTS).decode(
            errors="replace"
        )
        records = ([cell.strip('\ufeff" ') for cell in line.split(",")] for line in text.splitlines())
        rows = [
            (cells[-2], cells[-1]) for cells in records if len(cells) > 1 and cells[-1] not in ("label", "")
        ]
        # Other few-shot data sets have the same layout.
        has_known_classes = rows and {label for _, label in rows} <= set(MINI_IMAGENET_CLASSES)
        return cls(tree, directory, rows) if has_known_classes else None

    def files(self, name: str | None) -> list[Path]:
        return [
            *(self.root / file for file in _MINI_IMAGENET_LISTS),
            *list_split_files(self._select_splits()),
        ]

    def read(self, name: str | None) -> Contents:
        shape = BENCHMARKS["mini-imagenet"].shape
        return read_image_files(self.tree, self._select_splits(), shape, MINI_IMAGENET_CLASSES)

    def _select_splits(self) -> dict[str, LabeledFiles]:
        directory = self.root / "images"
        existing_names = self.tree.list_directory(directory).files
        if missing_names := [name for name, _ in self._rows if name not in existing_names]:
            raise InputError(
                f"{directory} lacks {len(missing_names):,} of the listed images, such as {missing_names[0]}."
            )
        return split_mini_imagenet(((directory / name, label) for name, label in self._rows), self.root)


class ImageNet(Copy):
    """Subsets of ImageNet: `train/<wnid>/*.JPEG`, and `val` in class directories or with Kaggle's labels."""

    description = "ImageNet directories"
    compatible_names = ("imagenet100-first", "imagenet100-cmc", "mini-imagenet")

    @classmethod
    def at(cls, tree: FileTree, directory: Path, /) -> Self | None:
        has_train = "train" in tree.list_directory(directory).directories
        classes = _list_wordnet_ids(tree, directory / "train") if has_train else []
        # Kaggle's annotations have the same directories, without images.
        has_images = classes and _list_image_files(tree, directory / "train" / classes[0])
        return cls(tree, directory) if has_images else None

    @property
    def class_count(self) -> int:
        return len(_list_wordnet_ids(self.tree, self.root / "train"))

    def files(self, name: str | None) -> list[Path]:
        splits, _ = self._select_subset(self._check_benchmark_name(name))
        label_file = self._find_kaggle_label_file()
        return list_split_files(splits) + ([label_file] if label_file else [])

    def read(self, name: str | None) -> Contents:
        name = self._check_benchmark_name(name)
        splits, classes = self._select_subset(name)
        return read_image_files(self.tree, splits, BENCHMARKS[name].shape, classes)

    def _check_benchmark_name(self, name: str | None) -> str:
        if name is None:
            sources = ", ".join(f"{subset}:{self.tree.path}" for subset in self.compatible_names)
            raise InputError(
                f"{self.root} contains ImageNet classes. Select a subset: {sources}. "
                f"To read all its class directories, pass {self.root / 'train'}."
            )
        return name

    def _select_subset(self, name: str) -> tuple[dict[str, LabeledFiles], Sequence[str]]:
        """Return the splits and the class order of the benchmark `name`."""
        if name == "mini-imagenet":
            # Few-shot copies keep 36 of the classes under `val` and `test`.
            directories = (self.root / split for split in ("train", "val", "test"))
            pairs = [
                pair for path in directories for pair in self._list_class_images(path, MINI_IMAGENET_CLASSES)
            ]
            return split_mini_imagenet(pairs, self.root), MINI_IMAGENET_CLASSES
        classes = IMAGENET100_CMC_CLASSES if name == "imagenet100-cmc" else self._list_first_classes()
        splits = {
            "train": self._list_class_images(self.root / "train", classes),
            "test": self._list_validation_images(classes),
        }
        for split, pairs in splits.items():
            if missing_names := set(classes) - {label for _, label in pairs}:
                raise InputError(
                    f"{self.root} has no {'training' if split == 'train' else 'validation'} images for "
                    f"{len(missing_names)} of the classes of {name}, such as {min(missing_names)}."
                )
        return splits, classes

    def _list_first_classes(self) -> list[str]:
        """Return the first 100 classes of ImageNet-1k, which differ from the first 100 of a subset."""
        first, last = IMAGENET100_FIRST_RANGE
        classes = [
            name for name in _list_wordnet_ids(self.tree, self.root / "train") if first <= name <= last
        ]
        if len(classes) != 100:
            raise InputError(
                f"imagenet100-first is the 100 ImageNet-1k classes from {first} to {last}, "
                f"but {self.root / 'train'} has {len(classes)} in that range."
            )
        return classes

    def _list_class_images(self, directory: Path, classes: Sequence[str]) -> LabeledFiles:
        return [
            (file, label) for label in classes for file in _list_image_files(self.tree, directory / label)
        ]

    def _list_validation_images(self, classes: Sequence[str]) -> LabeledFiles:
        names = self.tree.list_directory(self.root).directories
        directory = self.root / ("validation" if "validation" in names else "val")
        if _list_wordnet_ids(self.tree, directory):
            return self._list_class_images(directory, classes)
        files, label_file = _list_image_files(self.tree, directory), self._find_kaggle_label_file()
        if not files or label_file is None:
            raise InputError(
                f"{directory} must contain ImageNet's validation images, either in class directories such "
                f"as {directory / classes[0]}, or flat with Kaggle's {_KAGGLE_LABEL_FILE} in {self.root}."
            )
        labels = dict(re.findall(r"^(\w+),(n\d{8})", self.tree.read_text(label_file), re.MULTILINE))
        if unlabeled_files := [file for file in files if file.stem not in labels]:
            raise InputError(f"{label_file} has no label for {unlabeled_files[0]}.")
        ranks: dict[Label, int] = {label: rank for rank, label in enumerate(classes)}
        pairs: LabeledFiles = [(file, labels[file.stem]) for file in files if labels[file.stem] in ranks]
        return sorted(pairs, key=lambda pair: ranks[pair[1]])

    def _find_kaggle_label_file(self) -> Path | None:
        # Kaggle stores it three directories above ILSVRC/Data/CLS-LOC.
        candidates = (directory / _KAGGLE_LABEL_FILE for directory in (self.root, *self.root.parents[:3]))
        return next(filter(self.tree.is_file, candidates), None)


def _list_wordnet_ids(tree: FileTree, directory: Path) -> list[str]:
    return sorted(filter(_WORDNET_ID_PATTERN.fullmatch, tree.list_directory(directory).directories))


def _list_image_files(tree: FileTree, directory: Path) -> list[Path]:
    names = sorted(tree.list_directory(directory).files)
    return [directory / name for name in names if name.lower().endswith((".jpeg", ".jpg", ".png"))]


def _look_up_classes(indices: Iterable[int], classes: Sequence[str], origin: Path) -> list[Label]:
    try:
        return [classes[index] for index in indices]
    except IndexError:
        raise InputError(f"{origin} has labels beyond its {len(classes)} classes.") from None
