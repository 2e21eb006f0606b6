"""The base class of the layouts with one file per image: class directories and label files."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from steadylearn.data.archives import DirectoryTree, FileTree
from steadylearn.data.label_files import ColumnNames
from steadylearn.data.layouts.base import (
    Contents,
    DatasetSummary,
    Examples,
    ImageSpool,
    LabeledFiles,
    UserDataLayout,
    infer_dataset_shape,
    list_split_files,
    read_image_files,
)
from steadylearn.data.naming import (
    select_train_and_test,
)
from steadylearn.errors import InputError


class ImageFileLayout(UserDataLayout):
    """A layout whose images are separate files."""

    def __init__(self, tree: FileTree, root: Path, column_names: ColumnNames) -> None:
        super().__init__(tree, root, column_names)
        self.label_files: list[Path] = []
        self._splits_by_mode: dict[bool, dict[str, LabeledFiles]] = {}

    @abstractmethod
    def _scan_splits(self, *, train_only: bool) -> dict[str, LabeledFiles]:
        """Return the images of each split. The list is empty for a split that is unlabeled or skipped.

        With `train_only`, errors in the other splits are not reported.
        """

    def list_splits(self, *, train_only: bool) -> dict[str, LabeledFiles]:
        if train_only not in self._splits_by_mode:
            self._splits_by_mode[train_only] = self._scan_splits(train_only=train_only)
        return self._splits_by_mode[train_only]

    def summarize(self, *, train_only: bool = False) -> DatasetSummary:
        splits = self.list_splits(train_only=train_only)
        labeled_splits = [split for split, pairs in splits.items() if pairs]
        return self._create_summary(splits, labeled_splits, self.label_files, train_only=train_only)

    def files(self, name: str | None) -> list[Path]:
        images = list_split_files(select_train_and_test(self.list_splits(train_only=False)))
        return [*self.label_files, *images]

    def read(self, name: str | None) -> Contents:
        files = [file for file, _ in self._list_training_files(train_only=False)]

        def read_images(indices: Iterable[int]) -> Iterator[bytes]:
            return (image for _, image in self.tree.read_files(files[index] for index in indices))

        try:
            shape = infer_dataset_shape(len(files), read_images)
        except InputError:
            shape = (1, 1, 3)  # Decoding fails on the same file, and reports its name.
        return read_image_files(self.tree, select_train_and_test(self.list_splits(train_only=False)), shape)

    def open_examples(self, *, held_out: bool = False) -> Examples:
        if held_out:
            pairs = select_train_and_test(self.list_splits(train_only=False))["test"]
        else:
            pairs = self._list_training_files(train_only=True)
        files = [file for file, _ in pairs]

        def read_members() -> Iterator[tuple[int, bytes]]:
            indices = {file: index for index, file in enumerate(files)}
            return ((indices[file], image) for file, image in self.tree.read_files(files))

        is_on_disk = isinstance(self.tree, DirectoryTree)
        return Examples(
            [label for _, label in pairs],
            files.__getitem__ if is_on_disk else ImageSpool(read_members, len(files)).get_image,
            lambda index: str(files[index]),
            self.summarize(train_only=not held_out),
        )

    def _list_training_files(self, *, train_only: bool) -> LabeledFiles:
        splits = self.list_splits(train_only=train_only)
        if not splits.get("train"):
            raise InputError(
                f"{self.root} has no training images with labels; its splits are: {', '.join(splits)}. To "
                "learn another split, pass its directory or label file."
            )
        return splits["train"]
