"""Parquet files with embedded images, as on the Hugging Face hub, or with paths to image files."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from steadylearn.data.archives import DirectoryTree, FileTree
from steadylearn.data.catalog import (
    BENCHMARKS,
    BUNDLED_DATASET_NAME,
    HUB_CLASS_RENAMES,
    IMAGENET100_CMC_CLASSES,
    MINI_IMAGENET_CLASSES,
)
from steadylearn.data.image_files import ImageResolver, iter_directories, iter_images
from steadylearn.data.label_columns import (
    LabeledRow,
    describe_missing_column,
    resolve_images,
    select_column,
)
from steadylearn.data.label_files import ColumnNames, format_cell
from steadylearn.data.labels import Label
from steadylearn.data.layouts.base import (
    Contents,
    DatasetSummary,
    Examples,
    ImageSpool,
    Sample,
    UserDataLayout,
    infer_dataset_shape,
)
from steadylearn.data.layouts.benchmarks import split_mini_imagenet
from steadylearn.data.layouts.class_directories import ClassDirectories
from steadylearn.data.layouts.tables import LabelFiles
from steadylearn.data.naming import UNLABELED, find_split_word, select_train_and_test, tokenize_name
from steadylearn.data.split_columns import extract_splits, is_split_flag_name
from steadylearn.errors import InputError

_HUB_LABEL_COLUMNS = ("label", "fine_label", "labels")
_MAX_SEARCH_DEPTH = 16
_READ_BUFFER_SIZE = 1 << 20

type _ShardRow = tuple["Shard", int]


class Shard:
    """One Parquet file. Its labels and images are read on first use."""

    def __init__(
        self, path: Path, resolver: ImageResolver, column_names: ColumnNames, split: str | None
    ) -> None:
        self.path, self._resolver, self._split = path, resolver, split
        try:
            self._schema = schema = pq.read_schema(path)
            self._image_column, self.has_paths = self._select_image_column(column_names)
            metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
            features = metadata.get("info", {}).get("features", {})
            self._label_column = self._select_label_column(features, column_names)
        except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
            raise InputError(f"Cannot read {path} as Parquet: {error}") from error
        self.class_names: list[Label] = features.get(self._label_column, {}).get("names", [])
        if len(set(self.class_names)) < len(self.class_names):
            self.class_names = list(range(len(self.class_names)))  # Duplicate names would merge classes.

    @cached_property
    def labels(self) -> list[Label]:
        """The label of each row, or [] for a test split without labels, which the hub stores as -1."""
        values = [None] if self._label_column is None else self._read_column(self._label_column)
        if self._split == "test" and all(
            value is None or (value == -1 and self.class_names) for value in values
        ):
            return []
        return [self._convert_label(value, row) for row, value in enumerate(values)]

    @cached_property
    def row_splits(self) -> list[str] | None:
        """The split of each row, if a column states it and the file's name does not."""
        names = [
            field.name
            for field in self._schema
            if field.name not in (self._image_column, self._label_column)
            and not (pa.types.is_nested(field.type) or field.type in (pa.binary(), pa.large_binary()))
        ]
        if self._split == "train":  # A flag such as `is_valid` can still hold out rows of train.parquet.
            names = [name for name in names if is_split_flag_name(name)]
        elif self._split is not None:
            return None
        return extract_splits(names, self._read_column, self.path, self.describe_row)

    @cached_property
    def image_files(self) -> list[Path]:
        """The files that the rows refer to, or [] if the images are embedded."""
        cells = self._read_column(self._image_column) if self.has_paths and self.labels else []
        rows = [
            LabeledRow(
                format_cell(cell.get("path") if isinstance(cell, dict) else cell),
                self.labels[index],
                self.row_splits[index] if self.row_splits else self._split,
                self.describe_row(index),
            )
            for index, cell in enumerate(cells)
        ]
        return resolve_images(rows, self._resolver, self.path.parent)

    def describe_row(self, row: int) -> str:
        return f"row {row} of {self.path}"

    def iter_images(self) -> Iterator[bytes]:
        if self.has_paths:
            yield from (image for _, image in self._resolver.tree.read_files(self.image_files))
            return
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=_READ_BUFFER_SIZE) as file:
            for batch in file.iter_batches(batch_size=32, columns=[self._image_column]):
                for cell in batch.column(0).to_pylist():
                    if not (image := cell["bytes"] if isinstance(cell, dict) else cell):
                        raise InputError(f"{self.path} has a row without image bytes.")
                    yield image

    def _read_column(self, name: str) -> list[Any]:
        try:
            with pq.ParquetFile(self.path) as file:
                return file.read([name]).column(0).to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"Cannot read {self.path} as Parquet: {error}") from error

    def _select_image_column(self, column_names: ColumnNames) -> tuple[str, bool]:
        """Return the column's name, and whether it contains paths."""
        header, embedded_columns = self._schema.names, _list_embedded_columns(self._schema)
        if len(embedded_columns) == 1 and column_names.path is None:
            name = embedded_columns[0]
        elif len(embedded_columns) > 1 and column_names.path is None:
            raise InputError(
                f"{self.path} has several image columns: {', '.join(embedded_columns)}. "
                "Select one with --path-column."
            )
        elif (index := select_column("path", header, self.path, column_names)) is not None:
            name = header[index]
        else:
            raise InputError(
                f"{self.path} needs one image column, such as a struct with `bytes`. "
                + describe_missing_column("path", header, self.path)
            )
        return name, name not in embedded_columns or self._has_only_paths(name)

    def _has_only_paths(self, column: str) -> bool:
        """Hugging Face's `datasets` stores only the paths of local files, unless asked to embed them."""
        column_type = self._schema.field(column).type
        if not pa.types.is_struct(column_type) or column_type.get_field_index("path") < 0:
            return False
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=_READ_BUFFER_SIZE) as file:
            # Reading the first row decompresses a page of images. A large column proves that there are some.
            for group in map(file.metadata.row_group, range(min(1, file.num_row_groups))):
                for chunk in map(group.column, range(group.num_columns)):
                    if chunk.path_in_schema == f"{column}.bytes" and chunk.total_uncompressed_size > 1 << 20:
                        return False
            first_batch = next(file.iter_batches(batch_size=1, columns=[column]), None)
            cell = first_batch.column(0)[0].as_py() if first_batch else None
        return bool(cell and cell["bytes"] is None and cell["path"])

    def _select_label_column(self, features: dict[str, Any], column_names: ColumnNames) -> str | None:
        """Return the column's name, or None for a test split that has no label column."""
        header = self._schema.names
        named_columns = [
            name for expected in _HUB_LABEL_COLUMNS for name in header if name.lower() == expected
        ]
        class_label_columns = [name for name in header if "names" in features.get(name, {})]
        if column_names.label is None and (named_columns or len(class_label_columns) == 1):
            return (named_columns or class_label_columns)[0]
        if self._split == "test" and not column_names.find_column_indices("label", header):
            return None
        if (index := select_column("label", header, self.path, column_names)) is None:
            raise InputError(describe_missing_column("label", header, self.path))
        return header[index]

    def _convert_label(self, value: object, row: int) -> Label:
        if isinstance(value, float) and value.is_integer():  # pandas converts integer columns to floats.
            value = int(value)
        if type(value) is int and self.class_names:
            if 0 <= value < len(self.class_names):
                return self.class_names[value]
        elif type(value) is int or type(value) is str:
            return value
        raise InputError(f"Row {row} of {self.path} has no usable label: {value!r:.60}.")


class ParquetFiles(UserDataLayout):
    """A Parquet file, or all Parquet files under a directory."""

    description = "Parquet files"
    # The hub has no copy of imagenet100-first, and the other ImageNet-100 must not be accepted for it.
    compatible_names = (
        BUNDLED_DATASET_NAME,
        *(name for name, benchmark in BENCHMARKS.items() if benchmark.repository),
    )

    @classmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None:
        if tree.is_file(path):
            return cls(tree, path, column_names) if path.suffix.lower() == ".parquet" else None
        files = _list_parquet_files(tree, path)
        if files and not isinstance(tree, DirectoryTree):
            raise InputError(f"Cannot read {files[0]} inside an archive. Unpack {tree.path} first.")
        label_file = next((file for file in files if _may_contain_images(file, column_names)), None)
        if label_file is None:  # If there is nothing else, reading them reports which column they lack.
            return cls(tree, path, column_names) if files and not any(iter_images(tree, path)) else None
        if tables := LabelFiles.detect(tree, path, column_names):
            raise InputError(
                f"{path} has both {label_file} and {tables.source_files[0]}. Pass the one to read."
            )
        training_files: list[tuple[Path, Label]] = []
        with suppress(InputError):
            training_files = (
                ClassDirectories(tree, path, column_names).list_splits(train_only=True).get("train", [])
            )
        if len({label for _, label in training_files}) > 1:
            raise InputError(
                f"{path} has class directories, and {label_file.name} also lists images. Pass {label_file} "
                "to read that file, or move it elsewhere to read the directories."
            )
        return cls(tree, path, column_names)

    def files(self, name: str | None) -> list[Path]:
        shards = [shard for shards in self._open_shards(name).values() for shard in shards]
        return [*(shard.path for shard in shards), *(file for shard in shards for file in shard.image_files)]

    def summarize(self, *, train_only: bool = False) -> DatasetSummary:
        shards = self._open_shards(None, train_only=train_only)
        return self._summarize_rows(shards, _group_rows(shards), train_only=train_only)

    def open_examples(self, *, held_out: bool = False) -> Examples:
        shards = self._open_shards(None, train_only=not held_out)
        rows_by_split = _group_rows(shards)
        rows = select_train_and_test(rows_by_split)["test" if held_out else "train"]
        if not (rows or held_out):
            raise InputError(f"{self.root} has no training images.")
        spool = ImageSpool(
            lambda: ((sample.row, image) for sample, image in _iter_encoded_images(shards, {"train": rows})),
            len(rows),
        )
        has_paths = all(shard.has_paths for shard, _ in rows)
        return Examples(
            [shard.labels[row] for shard, row in rows],
            [shard.image_files[row] for shard, row in rows].__getitem__ if has_paths else spool.get_image,
            lambda index: _describe_image(*rows[index]),
            self._summarize_rows(shards, rows_by_split, train_only=not held_out),
        )

    def read(self, name: str | None) -> Contents:
        shards = self._open_shards(name)
        if not any(shard.labels for shard in shards["train"]):
            raise InputError(f"{shards['train'][0].path} has no rows.")
        hub_classes = shards["train"][0].class_names
        class_renames = _get_class_renames(name, hub_classes)
        splits = {
            split: [
                ((shard, row), class_renames.get(shard.labels[row], shard.labels[row])) for shard, row in rows
            ]
            for split, rows in select_train_and_test(_group_rows(shards)).items()
        }
        class_order = tuple(class_renames.get(label, label) for label in hub_classes)
        if name == "mini-imagenet":
            splits = split_mini_imagenet([*splits["train"], *splits["test"]], self.root)
            class_order = MINI_IMAGENET_CLASSES
        elif name == "tiny-imagenet":
            class_order = ()
        elif name == "imagenet100-cmc":
            class_order = IMAGENET100_CMC_CLASSES
            if {label for _, label in splits["train"]} != set(class_order):
                raise InputError(f"The classes in {self.root} are not those of the CMC list.")
        labels = {split: [label for _, label in pairs] for split, pairs in splits.items()}
        if name in BENCHMARKS:
            for split_shards in shards.values():
                _check_shard_count([shard.path for shard in split_shards])
            if (class_count := len(set(labels["train"]))) > BENCHMARKS[name].class_count:
                raise InputError(f"{self.root} has {class_count} classes, so it is not {name}.")
        rows = {split: [row for row, _ in pairs] for split, pairs in splits.items()}
        samples = (sample for sample, _ in _iter_encoded_images(shards, rows))
        return Contents(class_order, labels, _get_image_shape(name, shards["train"]), samples)

    @cached_property
    def files_by_split(self) -> dict[str | None, list[Path]]:
        """The files by the split that their paths name. A file that the user passed has no split."""
        if self.tree.is_file(self.root):
            return {None: [self.root]}
        files: dict[str | None, list[Path]] = {}
        for file in _list_parquet_files(self.tree, self.root):
            files.setdefault(_get_file_split(file.relative_to(self.root)), []).append(file)
        return files

    def _open_shards(self, name: str | None, *, train_only: bool = False) -> dict[str, list[Shard]]:
        """Return the "train" and "test" shards. Without training files, those that name no split are used."""
        resolver = ImageResolver(self.tree, self.root.parent if self.tree.is_file(self.root) else self.root)

        def open_split(split: str | None) -> list[Shard]:
            files = self.files_by_split.get(split, [])
            if len(directories := sorted({str(file.parent) for file in files})) > 1:
                raise InputError(
                    f"Several directories have {split or 'train'} files: {', '.join(directories)}. "
                    "Pass one of them."
                )
            return [Shard(file, resolver, self.column_names, split) for file in files]

        if not (train := open_split("train") or open_split(None)):
            raise InputError(f"{self.root} has no training file, such as train-00000-of-00001.parquet.")
        # The hub's mini-ImageNet has its 100 further images per class in `validation`.
        held_out_splits = (
            () if train_only else ("val", "test") if name == "mini-imagenet" else ("test", "val")
        )
        labeled_shards = (
            shards for shards in map(open_split, held_out_splits) if any(shard.labels for shard in shards)
        )
        return {"train": train, "test": next(labeled_shards, [])}

    def _summarize_rows(
        self, shards: dict[str, list[Shard]], rows: dict[str, list[_ShardRow]], *, train_only: bool
    ) -> DatasetSummary:
        files = [shard.path for split_shards in shards.values() for shard in split_shards]
        labeled_splits = {
            split for split, paths in self.files_by_split.items() if split and paths[0] in files
        }
        labeled_splits |= {split for split, pairs in rows.items() if pairs[0][0] in shards["train"]}
        found_splits = labeled_splits | {split for split in self.files_by_split if split}
        return self._create_summary(found_splits, labeled_splits, files, train_only=train_only)


class HubParquetFiles(ParquetFiles):
    """Parquet files of which some are named as training data, possibly in a subdirectory."""

    searches_subdirectories = True

    @classmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None:
        if not isinstance(tree, DirectoryTree):
            return None
        files = [
            directory / name
            for directory in (path, path / "train")
            for name in tree.list_directory(directory).files
            if name.lower().endswith(".parquet")
        ]
        training_files = (file for file in files if _get_file_split(file.relative_to(path)) == "train")
        has_images = any(_may_contain_images(file, column_names) for file in training_files)
        return cls(tree, path, column_names) if has_images else None


def _list_parquet_files(tree: FileTree, root: Path) -> list[Path]:
    return sorted(
        directory / name
        for directory in iter_directories(tree, root, _MAX_SEARCH_DEPTH)
        for name in tree.list_directory(directory).files
        if name.lower().endswith(".parquet")
    )


def _get_file_split(relative_path: Path) -> str | None:
    """Return the last split that a word of `relative_path` names."""
    if find_split_word(relative_path.name) == "train":  # Includes `train_val.parquet`.
        return "train"
    splits = map(find_split_word, reversed(tokenize_name(relative_path.as_posix())))
    return next((split for split in splits if split and split != UNLABELED), None)


def _may_contain_images(file: Path, column_names: ColumnNames) -> bool:
    """Return False for a readable file that has neither images nor paths."""
    try:
        schema = pq.read_schema(file)
    except (pa.ArrowException, OSError):
        return True
    return bool(_list_embedded_columns(schema) or column_names.find_column_indices("path", schema.names))


def _list_embedded_columns(schema: pa.Schema) -> list[str]:
    struct_columns = [
        field.name
        for field in schema
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    ]
    return struct_columns or [
        field.name for field in schema if field.type in (pa.binary(), pa.large_binary())
    ]


def _check_shard_count(files: list[Path]) -> None:
    """Check the number of files against the total in names such as train-00000-of-00003.parquet."""
    shard_counts = {int(match[1]) for file in files if (match := re.search(r"\d-of-(\d+)", file.name))}
    if shard_counts and len(files) < max(shard_counts):
        raise InputError(f"Only {len(files)} of the {max(shard_counts)} shards of {files[0]} exist.")


def _group_rows(shards: Mapping[str, list[Shard]]) -> dict[str, list[_ShardRow]]:
    rows: dict[str, list[_ShardRow]] = {}
    for split, split_shards in shards.items():
        for shard in split_shards:
            for row in range(len(shard.labels)):
                rows.setdefault(shard.row_splits[row] if shard.row_splits else split, []).append((shard, row))
    return rows


def _get_class_renames(name: str | None, hub_classes: list[Label]) -> dict[Label, Label]:
    """Map the hub's class names to those of the benchmark's other sources, where they differ."""
    if name == "imagenet100-cmc" and len(hub_classes) == 100 and str(hub_classes[0]).startswith("bonnet"):
        # The hub has descriptions instead of WordNet ids, in the same order.
        return dict(zip(hub_classes, IMAGENET100_CMC_CLASSES, strict=True))
    return dict(HUB_CLASS_RENAMES.get(name or "", {}).items())


def _get_image_shape(name: str | None, shards: list[Shard]) -> tuple[int, int, int]:
    if name is not None:
        return BENCHMARKS["fashion-mnist" if name == BUNDLED_DATASET_NAME else name].shape

    def read_images(indices: Sequence[int]) -> Iterator[bytes]:
        images = islice((image for shard in shards for image in shard.iter_images()), indices[-1] + 1)
        return (image for index, image in enumerate(images) if index in indices)

    try:
        return infer_dataset_shape(sum(len(shard.labels) for shard in shards), read_images)
    except (InputError, OSError, pa.ArrowException) as error:
        raise InputError(f"In the first rows of {shards[0].path}: {error}") from error


def _describe_image(shard: Shard, row: int) -> str:
    return f"Row {row} of {shard.path}" + (f", {shard.image_files[row]}" if shard.has_paths else "")


def _iter_encoded_images(
    shards: Mapping[str, list[Shard]], rows: Mapping[str, list[_ShardRow]]
) -> Iterator[tuple[Sample, bytes]]:
    """Yield the images of `rows` in storage order."""
    positions = {row: (split, index) for split, pairs in rows.items() for index, row in enumerate(pairs)}
    for shard in (shard for split_shards in shards.values() for shard in split_shards):
        row = 0
        try:
            for image in shard.iter_images():
                if position := positions.get((shard, row)):
                    yield Sample(*position, image, _describe_image(shard, row)), image
                row += 1
        except (InputError, OSError, pa.ArrowException) as error:
            raise InputError(f"Row {row} of {shard.path}: {error}") from error
