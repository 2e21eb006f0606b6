"""A NumPy .npz file of images and labels."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from steadylearn.data.archives import DirectoryTree, FileTree, translate_read_errors
from steadylearn.data.image_files import list_image_directories
from steadylearn.data.label_files import ColumnNames
from steadylearn.data.labels import Label, read_labels
from steadylearn.data.layouts.base import (
    MAX_INFERRED_SIDE,
    SPLITS,
    Contents,
    DatasetSummary,
    Examples,
    UserDataLayout,
    iter_array_samples,
)
from steadylearn.data.naming import SPLIT_ALIASES, is_generic_name, normalize_column_name
from steadylearn.errors import InputError

_ARRAY_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "img", "data", "inputs"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}
_KEY_PATTERN = re.compile("({0})?({1})({0})?".format("|".join(SPLIT_ALIASES), "|".join(_ARRAY_ROLES)))

type _LabeledArray = tuple[NDArray[Any], list[Label]]


class NpzArrays(UserDataLayout):
    """Arrays of images and labels, for one split or several. The root is the file."""

    description = "NumPy arrays"

    @classmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None:
        if tree.is_file(path):
            return cls(tree, path, column_names) if path.suffix.lower() == ".npz" else None
        names = sorted(name for name in tree.list_directory(path).files if name.lower().endswith(".npz"))
        if not names or not isinstance(tree, DirectoryTree):
            return None
        # Next to class directories, an .npz file holds derived data such as features.
        if not all(is_generic_name(child.name) for child in list_image_directories(tree, path)):
            return None
        if len(names) > 1:
            raise InputError(f"{path} has several .npz files: {', '.join(names):.300}. Pass the one to read.")
        return cls(tree, path / names[0], column_names)

    def files(self, name: str | None) -> list[Path]:
        return [self.root]

    def summarize(self, *, train_only: bool = False) -> DatasetSummary:
        with self._open_arrays() as arrays:
            splits = list(_match_keys(arrays.files))
        return self._create_summary(splits, splits, [self.root], train_only=train_only)

    def read(self, name: str | None) -> Contents:
        from steadylearn.data.images import infer_image_shape

        splits = self._load_splits(SPLITS)
        images = {split: array for split, (array, _) in splits.items()}
        labels = {split: splits[split][1] if split in splits else [] for split in SPLITS}
        shape = infer_image_shape(images["train"], MAX_INFERRED_SIDE)
        return Contents((), labels, shape, iter_array_samples(images, self.root))

    def open_examples(self, *, held_out: bool = False) -> Examples:
        splits = self._load_splits(SPLITS if held_out else ("train",))
        images, labels = splits.get("test" if held_out else "train", (np.empty(0), []))
        return Examples(
            labels,
            lambda index: images[index],
            lambda index: f"image {index} of {self.root}",
            self.summarize(train_only=not held_out),
        )

    @contextmanager
    def _open_arrays(self) -> Iterator[NpzFile]:
        if not zipfile.is_zipfile(self.root):
            raise InputError(f"Cannot read {self.root}: the file is truncated or not an .npz file.")
        with translate_read_errors(self.root), np.load(self.root, allow_pickle=False) as arrays:
            try:
                yield arrays
            except (ValueError, MemoryError) as error:
                raise InputError(f"In {self.root}: {error}") from error

    def _load_splits(self, requested_splits: tuple[str, ...]) -> dict[str, _LabeledArray]:
        with self._open_arrays() as arrays:
            keys = _match_keys(arrays.files)
            keys.setdefault("test", keys.get("val", {}))
            splits = {split: _load_split(arrays, keys[split]) for split in requested_splits if keys[split]}
        if not splits["train"][1]:
            raise InputError(f"{self.root} has no training images.")
        return splits


def _match_keys(names: list[str]) -> dict[str, dict[str, str]]:
    """Return the array names by split, then by role ("images" or "labels")."""
    if sorted(names) == ["arr_0", "arr_1"]:  # np.savez(file, images, labels)
        return {"train": {"images": "arr_0", "labels": "arr_1"}}
    keys: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _KEY_PATTERN.fullmatch(normalize_column_name(name)):
            role, split = _ARRAY_ROLES[match[2]], SPLIT_ALIASES[match[1] or match[3] or "train"]
            if (first_name := keys.setdefault(split, {}).setdefault(role, name)) != name:
                raise InputError(f"Both `{first_name}` and `{name}` could be the {role}. Keep one of them.")
    if "train" not in keys:
        raise InputError(
            f"Expected the arrays `images` and `labels`, or `x_train` and `y_train`, got {names}."
        )
    return keys


def _load_split(arrays: NpzFile, keys: dict[str, str]) -> _LabeledArray:
    from steadylearn.data.images import list_images

    if len(keys) < 2:
        missing_role = "labels" if "images" in keys else "images"
        raise InputError(f"There are no {missing_role} for `{next(iter(keys.values()))}`.")
    images, labels = _load_array(arrays, keys["images"]), _convert_labels(_load_array(arrays, keys["labels"]))
    if images.ndim not in (3, 4) or images.dtype.kind not in "biuf":
        raise InputError(
            f"`{keys['images']}` must be numbers of shape N x H x W or N x H x W x C, "
            f"got {images.dtype} of shape {images.shape}."
        )
    if len(images) != len(labels):
        raise InputError(f"`{keys['images']}` has {len(images)} images for {len(labels)} labels.")
    # The channel axis keeps narrow grayscale images from being read as one color image.
    listed_images = list_images(images[..., None] if images.ndim == 3 else images, three_is_color=False)
    return np.asarray(listed_images), labels


def _load_array(arrays: NpzFile, key: str) -> NDArray[Any]:
    try:
        return np.asarray(arrays[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"`{key}` is pickled, and unpickling can execute code. Save it as an array of numbers or strings."
        ) from error


def _convert_labels(array: NDArray[Any]) -> list[Label]:
    if array.ndim == 2 and array.shape[1] == 1:  # Keras and MedMNIST store a column vector.
        array = array[:, 0]
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    if array.dtype.kind == "f" and np.all(np.abs(array) <= np.float64(2**53)) and np.all(array % 1 == 0):
        array = array.astype(np.int64)
    return read_labels(array)
