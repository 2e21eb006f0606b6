"""The layout in which label files list the images, and the search for those files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from steadylearn.data.archives import FileTree
from steadylearn.data.csv_reader import PREVIEW_ROW_COUNT
from steadylearn.data.image_files import (
    IMAGE_SUFFIX_REGEX,
    ImageResolver,
    iter_directories,
    list_image_directories,
)
from steadylearn.data.label_columns import (
    LabeledRow,
    NoLabelColumnError,
    describe_missing_column,
    extract_rows,
    find_suffix_columns,
    normalize_row_label,
    resolve_images,
)
from steadylearn.data.label_files import (
    BINARY_SUFFIXES,
    ColumnNames,
    Table,
    decompress_label_file,
    get_uncompressed_path,
    has_image_references,
    is_label_file_name,
    read_label_file,
)
from steadylearn.data.labels import Label
from steadylearn.data.layouts.base import LabeledFiles
from steadylearn.data.layouts.class_directories import ClassDirectories
from steadylearn.data.layouts.user_data import ImageFileLayout
from steadylearn.data.naming import (
    UNLABELED,
    LabelValidator,
    find_split_word,
    has_label_stem,
    is_conventional_file_name,
    match_split_names,
    normalize_column_name,
    tokenize_name,
)
from steadylearn.errors import InputError

_MAX_SEARCH_DEPTH = 3
_ANNOTATION_DIRECTORY = re.compile(r"annotations?|labels?|meta(data)?|splits?|lists?|csvs?", re.IGNORECASE)
_CLASS_LIST_WORDS = frozenset(("classes", "class", "categories", "map", "labelmap", "mapping", "names"))
_FREE_FORM_SUFFIXES = (".txt", ".json", ".xml", ".yaml", ".yml", ".lst", ".dat", "")
_IMAGE_NAME_PATTERN = re.compile(rf"(?<![\w.-])[\w.-]{{1,255}}{IMAGE_SUFFIX_REGEX}\b")
_MIN_MENTIONED_IMAGES = 10


class _LabelFile(NamedTuple):
    """A file that lists images. An error is deferred, because the file's split may not be needed."""

    path: Path
    split: str | None
    table: Table | None
    rows: list[LabeledRow]
    error: InputError | None = None

    @property
    def has_labels(self) -> bool:
        return any(row.label is not None for row in self.rows)

    @property
    def is_split_list(self) -> bool:
        return bool(self.rows) and not self.has_labels

    @property
    def is_prediction(self) -> bool:
        return self.table is not None and self.table.is_prediction

    @property
    def has_doubtful_labels(self) -> bool:
        """True if neither the name of a column nor the name of the file indicates that it has labels."""
        split_words = list(filter(find_split_word, tokenize_name(self.path.stem)))
        has_conventional_name = has_label_stem(self.path.name) or len(split_words) == 1
        is_inferred = self.table is not None and self.table.is_label_inferred
        return is_inferred and self.has_labels and not has_conventional_name


class _ListedImage(NamedTuple):
    label: Label | None
    split: str | None
    origin: str


class LabelFiles(ImageFileLayout):
    """A table of images and labels, or one table per split."""

    description = "images listed in a label file"

    def __init__(
        self, resolver: ImageResolver, root: Path, column_names: ColumnNames, sources: list[_LabelFile]
    ) -> None:
        super().__init__(resolver.tree, root, column_names)
        self._resolver = resolver
        self._all_sources = sources
        self._is_single_file = sources[0].path == root
        self.source_files = [source.path for source in sources]
        self.label_files = [source.path for source in sources if source.rows or source.split != "test"]
        # If one table has the labels of all splits, the other files assign its rows to splits.
        has_complete_table = any(source.split is None and source.has_labels for source in sources)
        self._split_sources = [source for source in sources if has_complete_table and source.rows]
        self._sources = [source for source in sources if not (has_complete_table and source.is_split_list)]

    @classmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None:
        if not tree.is_file(path):
            resolver = ImageResolver(tree, path)
            sources = list(_find_label_files(resolver, column_names))
            return cls(resolver, path, column_names, _select_label_files(sources, path)) if sources else None
        if not is_label_file_name(path.name):
            return None
        # A table in `annotations/` refers to images next to that directory.
        resolver = ImageResolver(tree, path.parents[bool(_ANNOTATION_DIRECTORY.fullmatch(path.parent.name))])
        table = read_label_file(
            path, decompress_label_file(path, tree.read_bytes(path)), resolver, column_names
        )
        rows = extract_rows(table, resolver, column_names)
        return cls(resolver, path, column_names, [_LabelFile(path, _get_split(path, resolver), table, rows)])

    def _scan_splits(self, *, train_only: bool) -> dict[str, LabeledFiles]:
        # Files that the user passed or selected columns of take priority over class directories.
        is_explicit = self._is_single_file or self.column_names != ColumnNames()
        directory_splits = {} if self._is_single_file else self._read_class_directories(train_only)
        splits: dict[str, LabeledFiles] = defaultdict(list)
        listed_images = self._list_images(splits, train_only=train_only and not directory_splits)
        self._apply_split_lists(listed_images)
        self._reject_split_overlap(listed_images)
        directory_labels = {file: label for pairs in directory_splits.values() for file, label in pairs}
        if not is_explicit:
            self._reject_doubtful_labels(listed_images, directory_labels)
            self._reject_conflict(listed_images, directory_labels, directory_splits.get("train", []))
        path_splits = self._infer_path_splits(listed_images, directory_splits)
        for file, (label, split, _) in listed_images.items():
            pairs = splits[split or path_splits.get(file) or "train"]
            if label is not None:
                pairs.append((file, label))
        # Class directories supply the splits that no label file covers.
        for split, pairs in directory_splits.items():
            if not splits[split]:
                splits[split] = [(file, label) for file, label in pairs if file not in listed_images]
        if not self._is_single_file:
            names = [directory.name for directory in list_image_directories(self.tree, self.root)]
            learned_splits = {self._resolver.get_directory_split(file) for file, _ in splits.get("train", [])}
            for split in set(match_split_names(names).values()) - learned_splits:
                splits.setdefault(split, [])
        return {split: [] if split == UNLABELED else pairs for split, pairs in splits.items()}

    def _list_images(self, splits: dict[str, LabeledFiles], *, train_only: bool) -> dict[Path, _ListedImage]:
        """Resolve and validate the rows of all label files. Add the splits that are skipped to `splits`."""
        listed_images: dict[Path, _ListedImage] = {}
        validator = LabelValidator()
        for source in self._sources:
            # A file that the user passed is training data, whatever its name.
            default_split = None if self._is_single_file else source.split
            is_held_out = default_split not in (None, "train")
            is_unlabeled = default_split == "test" and isinstance(source.error, NoLabelColumnError)
            if default_split and is_held_out:
                splits.setdefault(default_split, [])
                if is_unlabeled or (train_only and source.error):
                    continue
            if source.error:
                raise source.error
            assert source.table is not None
            rows = [row._replace(split=row.split or default_split) for row in source.rows]
            labeled_splits = {row.split for row in rows if row.label is not None}
            if not labeled_splits and (self._directory_labels or not is_held_out):
                labeled_splits = {row.split for row in rows}
            selected_rows = []
            for row in rows:
                # `predict --reject` leaves the label of an unknown photo empty.
                if row.label is None and (
                    source.table.is_prediction or (source.has_labels and source.table.allows_unlabeled_rows)
                ):
                    splits.setdefault(UNLABELED, [])
                elif row.split not in (None, "train") and (train_only or row.split not in labeled_splits):
                    splits.setdefault(row.split, [])
                else:
                    selected_rows.append(row)
            files = resolve_images(
                [row._replace(split=row.split or source.split) for row in selected_rows],
                self._resolver,
                source.path.parent,
                is_prediction=source.table.is_prediction,
            )
            for row, file in zip(selected_rows, files, strict=True):
                label: Label | None
                if source.has_labels:
                    label = normalize_row_label(row, source.table, validator)
                else:
                    label = self._get_directory_label(file, row, source.table)
                first_listing = listed_images.setdefault(
                    _normalize_path(file), _ListedImage(label, row.split, row.origin)
                )
                if first_listing.label != label or (
                    first_listing.split and row.split and first_listing.split != row.split
                ):
                    raise InputError(
                        f"{row.reference} is listed twice: in {first_listing.origin} and in {row.origin}, "
                        "with different labels or splits. Each image must have one class and one split."
                    )
        return listed_images

    def _apply_split_lists(self, listed_images: dict[Path, _ListedImage]) -> None:
        """Set the split of the `listed_images` that have none and occur in a file such as `val.txt`."""
        has_training_list = False
        for source in self._split_sources:
            for row in source.rows:
                if (split := row.split or source.split) is None:
                    continue
                has_training_list |= split == "train" and source.is_split_list
                candidates = self._resolver.find_candidates(row.reference, source.path.parent, split)
                for file in map(_normalize_path, candidates):
                    if (
                        file in listed_images
                        and listed_images[file].split is None
                        and not self._is_name_collision(file, split)
                    ):
                        listed_images[file] = listed_images[file]._replace(split=split)
        for file, image in listed_images.items():
            if has_training_list and image.split is None:
                listed_images[file] = image._replace(split="unlisted")

    def _reject_split_overlap(self, listed_images: dict[Path, _ListedImage]) -> None:
        """Raise if a training image also has a held-out row. Missing held-out images are not reported."""
        for source in self._all_sources:
            for row in source.rows:
                split = row.split or (None if self._is_single_file else source.split)
                if split not in ("val", "test"):
                    continue
                candidates = self._resolver.find_candidates(
                    row.reference, source.path.parent, split, str(row.label)
                )
                image = listed_images.get(_normalize_path(candidates[0])) if len(candidates) == 1 else None
                if image is None or image.split != "train":
                    continue
                exact_file = self._resolver.find_exact(row.reference, source.path.parent)
                if exact_file or not self._is_name_collision(candidates[0], split):
                    raise InputError(
                        f"{row.reference} is listed twice: as a training image, and as {split!r} in "
                        f"{row.origin}. Remove it from one split."
                    )

    def _is_name_collision(self, file: Path, split: str) -> bool:
        """Return True if a test id matched a training image. Kaggle numbers both splits separately."""
        return split == "test" and self._resolver.get_directory_split(file) == "train"

    def _read_class_directories(self, train_only: bool) -> dict[str, LabeledFiles]:
        """Return the data set that the directories alone would give, or {} if they are not classes."""
        with suppress(InputError):
            layout = ClassDirectories(self.tree, self._resolver.root, ColumnNames())
            return layout.list_splits(train_only=train_only)
        return {}

    @cached_property
    def _directory_labels(self) -> dict[Path, Label]:
        return {
            file: label for pairs in self._read_class_directories(False).values() for file, label in pairs
        }

    def _get_directory_label(self, file: Path, row: LabeledRow, table: Table) -> Label | None:
        """Return the label of an image in a split list such as `train.txt`, which has only paths."""
        label = self._directory_labels.get(_normalize_path(file))
        if label is None and row.split in (None, "train"):
            if "label" in (table.header or ()) or "" in (table.header or ()):
                raise InputError(f"There is no label in {row.origin}.")
            raise InputError(describe_missing_column("label", table.header or (), table.file))
        return label

    def _infer_path_splits(
        self, listed_images: dict[Path, _ListedImage], directory_splits: dict[str, LabeledFiles]
    ) -> dict[Path, str]:
        """Return the splits that the directories give, if one table spans training and other splits."""
        if any(source.is_prediction for source in self._sources):
            return {}
        splits_by_file = {file: split for split, pairs in directory_splits.items() for file, _ in pairs}
        splits = {}
        for file, image in listed_images.items():
            if image.split is None:
                # The directory of the class "valid" is not a split.
                is_held_out = self._resolver.is_held_out(file, image.label)
                split = splits_by_file.get(file) or (
                    self._resolver.get_directory_split(file) if is_held_out else None
                )
                splits[file] = "train" if split in (None, UNLABELED) else split
        return splits if "train" in splits.values() else {}

    def _reject_doubtful_labels(
        self, listed_images: dict[Path, _ListedImage], directory_labels: dict[Path, Label]
    ) -> None:
        """Raise if an inferred label column may be a split flag, or an attribute of images in classes."""
        source = next((source for source in self._sources if source.has_doubtful_labels), None)
        if source is None:
            return
        if "split" in source.path.stem.lower() and {str(row.label) for row in source.rows} <= {"0", "1", "2"}:
            raise InputError(
                f"The values in {source.path} may be labels or splits. Name their column `label` or "
                "`is_train` in a header row."
            )
        pairs = {
            (image.label, directory_labels[file])
            for file, image in listed_images.items()
            if file in directory_labels
        }
        is_renaming = len(dict(pairs)) == len(pairs) == len(set(dict(pairs).values()))
        if len(set(directory_labels.values())) > 1 and not is_renaming:
            raise self._create_conflict_error(source, "may give their images other labels")

    def _reject_conflict(
        self,
        listed_images: dict[Path, _ListedImage],
        directory_labels: dict[Path, Label],
        training_files: LabeledFiles,
    ) -> None:
        """Raise if the class directories are a second, different reading of the data set."""
        classes = set(directory_labels.values())
        pairs = [
            (str(image.label), directory_labels[file])
            for file, image in listed_images.items()
            if file in directory_labels
        ]
        if len(classes) < 2:
            return
        labels_match = all(label == directory_label for label, directory_label in pairs)
        # Directories that only store the images, such as one per patient, are not named like labels.
        labels_conflict = not labels_match and not classes.isdisjoint(label for label, _ in pairs)
        defines_split = labels_match and all(image.split for image in listed_images.values())
        has_training_rows = any(image.split in (None, "train") for image in listed_images.values())
        omits_images = (
            has_training_rows
            and not defines_split
            and any(file not in listed_images for file, _ in training_files)
        )
        if labels_conflict or omits_images:
            reason = (
                "gives their images other labels" if labels_conflict else "lists only some of their images"
            )
            raise self._create_conflict_error(self._sources[0], reason)

    def _create_conflict_error(self, source: _LabelFile, reason: str) -> InputError:
        advice = _describe_predictions(self._sources) or (
            f"Pass {source.path} to read that file, or move it elsewhere to read the directories."
        )
        return InputError(f"{self.root} has class directories, and {source.path.name} {reason}. {advice}")


def _describe_predictions(sources: list[_LabelFile]) -> str | None:
    """Return the advice for a conflict that a file written by `predict` causes."""
    file = next((source.path for source in sources if source.is_prediction), None)
    if file is None:
        return None
    return (
        f"{file} has the columns that `predict` writes. Move it out of the data set, or pass it to learn "
        "the labels in it after you have reviewed them."
    )


def _normalize_path(file: Path) -> Path:
    """Remove ".." components, unless one follows a symbolic link."""
    if ".." not in file.parts:
        return file
    normalized_path = Path(os.path.normpath(file))
    return normalized_path if normalized_path.resolve() == file.resolve() else file


def _get_split(file: Path, resolver: ImageResolver) -> str | None:
    """Return the split that the name of a label file, or else its directory, states."""
    names = (file.stem, *reversed(file.parent.relative_to(resolver.root).parts))
    return next((split for split in map(find_split_word, names) if split and split != UNLABELED), None)


def _find_label_files(resolver: ImageResolver, column_names: ColumnNames) -> Iterator[_LabelFile]:
    """Yield the files under the resolver's root that assign labels or splits to images."""
    tree = resolver.tree
    candidates = []
    for directory in iter_directories(tree, resolver.root, _MAX_SEARCH_DEPTH):
        listing = tree.list_directory(directory)
        for name in filter(is_label_file_name, listing.files):
            file = get_uncompressed_path(directory / name)
            is_unpacked = file.name != name and (
                file.name in listing.files or file.name in listing.directories
            )
            is_submission = "submission" in name.lower() and not has_label_stem(name)
            # A file that is named after an image is a per-image sidecar.
            is_sidecar = not is_conventional_file_name(file.stem) and resolver.contains_name(file.stem)
            if not (is_unpacked or is_submission or is_sidecar):
                candidates.append(directory / name)
    contents = dict(
        tree.read_files(file for file in candidates if file.suffix.lower() not in BINARY_SUFFIXES)
    )
    for file in sorted(candidates):
        split, content = _get_split(file, resolver), contents.pop(file, b"")
        try:
            content = decompress_label_file(file, content)
            table = read_label_file(file, content, resolver, column_names)
        except InputError as error:
            if _is_malformed_label_file(file, content, resolver):
                yield _LabelFile(file, split, None, [], error)
            continue
        if _is_label_table(table, resolver, column_names):
            try:
                rows = extract_rows(table, resolver, column_names)
            except InputError as error:
                yield _LabelFile(file, split, table, [], error)
            else:
                if split or any(row.label is not None or row.split for row in rows):
                    yield _LabelFile(file, split, table, rows)
        elif file.suffix.lower() == ".json" and _is_malformed_label_file(file, content, resolver):
            message = (
                f"{file} lists images in an unsupported structure. Convert it to a table with the columns "
                "`path` and `label`, or move it elsewhere."
            )
            yield _LabelFile(file, split, None, [], InputError(message))


def _is_label_table(table: Table, resolver: ImageResolver, column_names: ColumnNames) -> bool:
    if suffix_columns := find_suffix_columns(table):
        # A sentence in a README can look like a `path label` row.
        is_prose = table.file.suffix.lower() == ".txt" and not is_conventional_file_name(table.file.stem)
        references = table.columns[suffix_columns[0]][:PREVIEW_ROW_COUNT]
        return not is_prose or any(resolver.find_candidates(cell, table.file.parent) for cell in references)
    header = table.header or ()
    labels = [table.columns[index] for index in column_names.find_column_indices("label", header)]
    has_repeated_labels = any(len(set(map(str, column))) < len(column) for column in labels)
    # In a list of classes, the ids 0, 1 and so on can equal the stems of images by coincidence.
    if not _CLASS_LIST_WORDS.isdisjoint(tokenize_name(table.file.stem)) and not has_repeated_labels:
        return False
    if has_image_references(table, resolver, column_names):
        return True
    # Reading it reports that its images are missing.
    has_columns = bool(labels and column_names.find_column_indices("path", header))
    return (
        has_columns
        and is_conventional_file_name(table.file.stem)
        and (has_repeated_labels or len(labels[0]) == 1)
    )


def _is_malformed_label_file(file: Path, content: bytes, resolver: ImageResolver) -> bool:
    """Return True if a file that could not be parsed appears to be meant as a label file."""
    if file.suffix.lower() in BINARY_SUFFIXES:
        return True
    file = get_uncompressed_path(file)
    # Dropping the zero bytes makes the file names in UTF-16 text visible.
    names = set(_IMAGE_NAME_PATTERN.findall(content.replace(b"\0", b"").decode("ascii", errors="replace")))
    if file.suffix.lower() not in _FREE_FORM_SUFFIXES:
        return bool(names) or is_conventional_file_name(file.stem)
    # A README or a configuration file may mention a few images.
    mention_count = sum(map(resolver.contains_name, names))
    is_label_studio = b'"annotations"' in content and b'"result"' in content
    return (
        is_label_studio
        or mention_count >= _MIN_MENTIONED_IMAGES
        or 2 * mention_count > len(resolver.image_files)
    )


def _select_label_files(sources: list[_LabelFile], root: Path) -> list[_LabelFile]:
    """Return the files that together form one data set, or raise if there are alternatives."""
    if any(source.split == "train" and source.has_labels for source in sources):
        # Tables with further data about the images, such as bounding boxes.
        sources = [
            source
            for source in sources
            if source.split in ("val", "test") or not isinstance(source.error, NoLabelColumnError)
        ]
    # FGVC-Aircraft and Pascal VOC have a redundant `trainval` list next to `train` and `val`.
    separate_sources = [
        source for source in sources if "trainval" not in normalize_column_name(source.path.stem)
    ]
    if {"train", "val"} <= {source.split for source in separate_sources}:
        sources = separate_sources
    tables = [source for source in sources if not source.is_split_list]
    unsplit_tables = [source for source in tables if source.split is None]
    # Hugging Face's ImageFolder allows a `metadata.csv` in each directory.
    is_one_per_directory = len({source.path.name for source in unsplit_tables}) == 1
    if unsplit_tables and (not is_one_per_directory or any(source.split == "train" for source in tables)):
        names = ", ".join(str(source.path.relative_to(root)) for source in sources)
        advice = _describe_predictions(sources) or "Pass the one to read."
        raise InputError(f"{root} has several label files: {names:.300}. {advice}")
    return sources
