"""The layout with one directory per class."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Self

from steadylearn.data.archives import ARCHIVE_SUFFIXES, DirectoryTree, FileTree, iter_member_names
from steadylearn.data.image_files import (
    SplitDirectories,
    has_image_suffix,
    iter_direct_images,
    iter_directories,
    iter_images,
    list_image_directories,
)
from steadylearn.data.label_files import ColumnNames
from steadylearn.data.layouts.base import LabeledFiles
from steadylearn.data.layouts.user_data import ImageFileLayout
from steadylearn.data.naming import (
    UNLABELED,
    LabelValidator,
    find_split_word,
    get_specific_words,
    has_definite_split_word,
    is_conventional_file_name,
    is_derived_image_name,
    is_generic_name,
    match_split_names,
    parse_split_name,
    tokenize_name,
)
from steadylearn.errors import InputError

_DERIVED = "derived"
"""The split of masks and thumbnails, which is never read."""

_NEGATED_SPLIT_PATTERN = re.compile(r"(in|no[nt]?)[\W_]*(valid|train|test)", re.IGNORECASE)
_UNLABELED_PATTERN = re.compile(r"_?unlabell?ed", re.IGNORECASE)
_MASK_STEM_PATTERN = re.compile(r"(.+)[_-](?:mask|seg|segmentation)(?:_\d+)?", re.IGNORECASE)
# Both patterns match the space-separated tokens of a directory name.
_SPLIT_FRAGMENT_PATTERN = re.compile(r"\b(train|test|val)|(train|test|val)\b|\b(tr|ts|te)\b")
_PARTITION_PATTERN = re.compile(
    r"\b(fold|shard|subset|site|part|batch|query"
    r"|augmented|gr[ae]yscale|segmented|(pre)?processed|cropped|resized)\b"
)
_CLASS_NUMBER_PATTERN = re.compile(r"(class|label|category)?[\W_]?\d{1,3}", re.IGNORECASE)
_SPLIT_NAMES_OF_CLASSES = ("train", "training", "valid", "dev")
_MIN_SHARED_CLASS_COUNT = 5
_MAX_DERIVED_DEPTH = 4


class ClassDirectories(ImageFileLayout):
    """One directory per class, with split directories above or below them, or without splits."""

    description = "class directories"

    @classmethod
    def detect(cls, tree: FileTree, path: Path, column_names: ColumnNames) -> Self | None:
        has_images = not tree.is_file(path) and any(iter_images(tree, path))
        return cls(tree, path, column_names) if has_images else None

    def _scan_splits(self, *, train_only: bool) -> dict[str, LabeledFiles]:
        splits: dict[str, LabeledFiles] = defaultdict(list)
        validator = LabelValidator()
        parents = self._find_class_parents(self.root, None)
        for split, parent in parents:
            if split == "train" and len(parents) > 1:
                self._reject_nested_classes(parent)
            if split not in (None, "train"):
                splits.setdefault(split, [])
                if train_only or split == UNLABELED or self._is_flat(parent):
                    continue
            directories = self._list_class_directories(parent)
            if split is not None and (unlabeled_directory := self._find_unlabeled_directory(directories)):
                directories.remove(unlabeled_directory)
                splits.setdefault(UNLABELED, [])
            for directory, images in self._list_class_images(directories, split).items():
                label = validator.normalize_label(directory.name, directory)
                for file, image_split in images:
                    splits[image_split].append((file, label))
        return {split: [] if split in (UNLABELED, _DERIVED) else pairs for split, pairs in splits.items()}

    def _find_class_parents(self, directory: Path, split: str | None) -> list[tuple[str | None, Path]]:
        """Return the directories whose children are classes, each with its split if it is in one."""
        children = list_image_directories(self.tree, directory)
        if split not in (None, "train") and self._has_direct_images(directory):
            return [(split, directory)]
        self._reject_direct_images(directory)
        if split in (None, "train") and (archive := find_class_archive(self.tree, directory)):
            raise InputError(
                f"{archive} contains images, and is next to the class directories. If it is a class, unpack "
                "it there. Otherwise move it elsewhere, or pass it instead."
            )
        if len(children) == 1 and self._is_wrapper(children[0], split):
            return self._find_class_parents(children[0], split)
        child_splits = self._match_split_directories(children, split)
        if len(child_splits) == len(children):
            self._reject_flat_splits(directory, children)
            return [
                pair for child in children for pair in self._find_class_parents(child, child_splits[child])
            ]
        if split is None:
            self._reject_ambiguous_classes(directory, children, child_splits)
            self._reject_partitions(directory, children)
        if split in (None, "train"):
            self._reject_inner_datasets(children, split)
        return [(split, directory)]

    def _match_split_directories(self, children: list[Path], outer_split: str | None) -> dict[Path, str]:
        """Return the children that are splits, not classes, judging by their names and their siblings."""
        splits = {child: split for child in children if (split := find_split_word(child.name))}
        # The classes "valid" and "invalid", or "train" and "no_train".
        if any(_NEGATED_SPLIT_PATTERN.fullmatch(child.name) for child in children):
            splits = {child: split for child, split in splits.items() if not self._has_direct_images(child)}
        if outer_split is not None:
            # In a split, `train/{train,val}/cat` subdivides it, but `train/{car,train}` has two classes.
            is_subdivided = outer_split == "train" and len(splits) == len(children) > 1
            return splits if is_subdivided and all(parse_split_name(child.name) for child in splits) else {}
        split_names = match_split_names(child.name for child in splits)
        is_all_nested = len(splits) == len(children) and not any(map(self._has_direct_images, children))
        matched_splits = {
            child: split
            for child, split in splits.items()
            if child.name in split_names or (is_all_nested and len(set(splits.values())) > 1)
        }
        # "train" or "valid" is a class if it is the only split name, has direct images and class siblings.
        class_directories = [
            child for child in children if child not in matched_splits and not is_generic_name(child.name)
        ]
        if (
            class_directories
            and len(matched_splits) == 1
            and next(iter(matched_splits)).name.lower() in _SPLIT_NAMES_OF_CLASSES
            and self._has_direct_images(*matched_splits)
        ):
            return {}
        return matched_splits

    def _is_wrapper(self, directory: Path, split: str | None) -> bool:
        """Return True if `directory`, an only child, is an extra level of nesting and not a class."""
        if parse_split_name(directory.name):
            return split is not None or directory.name == directory.parent.name
        if is_generic_name(directory.name):
            return True
        if self._has_direct_images(directory):
            return split is not None and directory.name == directory.parent.name
        if directory.name == directory.parent.name:
            return True
        if split is not None:
            return False
        # Archiving a directory usually makes that directory the archive's only entry.
        if directory.parent == self.tree.path and not isinstance(self.tree, DirectoryTree):
            return True
        children = list_image_directories(self.tree, directory)
        if self._match_split_directories(children, None):
            return True
        return len(children) == 1 and self._is_wrapper(children[0], None) and not self._is_flat(children[0])

    def _reject_ambiguous_classes(self, parent: Path, children: list[Path], splits: dict[Path, str]) -> None:
        """Raise if a child of `parent`, which is in no split, could be something other than a class."""
        advice = f"If they are classes, move them into {parent / 'train'}."
        if splits:
            first_split, first_class = (
                next(iter(splits)),
                next(child for child in children if child not in splits),
            )
            training_directory = next((child for child, split in splits.items() if split == "train"), None)
            raise InputError(
                f"{parent} has images both in {first_split.name}, which looks like a split, and in "
                f"{first_class.name}, which looks like a class. {advice} Otherwise "
                + (
                    f"pass {training_directory} instead."
                    if training_directory
                    else f"move {first_split.name} elsewhere."
                )
            )
        if all(is_generic_name(child.name) for child in children):
            raise InputError(
                f"{parent} has no label file, and {', '.join(child.name for child in children):.200} do not "
                f"look like class names. {advice} Otherwise add a label file, or pass one of them instead."
            )
        for child in children:
            if child.name.lower() in ("images", "imgs"):
                raise InputError(
                    f"{child} may be a class, or contain images without labels. If it is a class, move all "
                    f"classes into {parent / 'train'}. Otherwise move it elsewhere, or add a label file."
                )
            inner_splits = self._match_split_directories(list_image_directories(self.tree, child), None)
            is_container = len(children) == 1 or is_generic_name(child.name)
            has_nested_classes = any(
                has_definite_split_word(path.name) and not self._is_flat(path) for path in inner_splits
            )
            if has_nested_classes or (is_container and self._has_only_subdirectories(child)):
                raise InputError(
                    f"{child} may be one class, or contain class directories. If it contains classes, "
                    f"pass it instead. If it is one class, move all classes into {parent / 'train'}."
                )

    def _reject_flat_splits(self, parent: Path, children: list[Path]) -> None:
        """Raise for `train_ticket/*.jpg` next to `test_ticket/*.jpg`."""
        if all(get_specific_words(child.name) and self._has_direct_images(child) for child in children):
            raise InputError(
                f"In {parent}, {', '.join(child.name for child in children):.200} may be classes, or splits "
                f"whose images have no label. If they are classes, move them into {parent / 'train'}. "
                "Otherwise add class directories or a label file."
            )

    def _reject_partitions(self, parent: Path, children: list[Path]) -> None:
        """Raise for `fold1/{cat,dog}` next to `fold2/{cat,dog}`, in which either level can be the classes."""
        containers = [child for child in children if not self._has_direct_images(child)]
        name_counts = Counter(
            directory.name
            for child in containers
            for directory in list_image_directories(self.tree, child)
            if not is_generic_name(directory.name) and not find_split_word(directory.name)
        )
        shared_names = {name for name, count in name_counts.items() if count > max(1, len(children) / 2)}
        if shared_names and _are_partitions([child.name for child in containers], shared_names):
            raise InputError(
                f"In {parent}, the classes may be {', '.join(child.name for child in children):.100}, or "
                f"their subdirectories {', '.join(sorted(shared_names)):.100}. For the former, move them "
                f"into {parent / 'train'}. For the latter, pass one of the outer directories, or rename "
                "those to train, val and test."
            )

    def _reject_inner_datasets(self, children: list[Path], split: str | None) -> None:
        """Raise if one of `children` is a split or a copy of the data set, as in `train/val/{cat,dog}`."""
        names = {child.name for child in children}
        if split and "images" in names and all(map(is_generic_name, names)) and len(names) > 1:
            raise InputError(
                f"{children[0].parent} has no label file, and {', '.join(sorted(names)):.200} do not look "
                "like class names. If they are classes, rename `images`. Otherwise add a label file."
            )
        has_negated_split = any(map(_NEGATED_SPLIT_PATTERN.fullmatch, names))
        for child in children:
            inner_names = {directory.name for directory in list_image_directories(self.tree, child)}
            is_split = child.name.lower() in ("labeled", "labelled") or (
                parse_split_name(child.name) in ("val", "test") and has_definite_split_word(child.name)
            )
            has_sibling_classes = len(inner_names & names) > 1 and 2 * len(inner_names & names) > len(
                inner_names
            )
            if has_sibling_classes or (
                split and is_split and not has_negated_split and self._has_only_subdirectories(child)
            ):
                raise InputError(
                    f"{child} may be one class, or a split or copy of the data set. If it is one class, move "
                    "its images out of the subdirectories. Otherwise move it elsewhere, or pass it instead."
                )

    def _reject_nested_classes(self, parent: Path) -> None:
        """Raise for `train/animals/{cat,dog}`, in which either level can be the classes."""
        only_child, *other_children = list_image_directories(self.tree, parent)
        if not other_children and self._has_only_subdirectories(only_child):
            raise InputError(
                f"{only_child} may be one class, or contain class directories. If it contains classes, "
                "pass it instead. If it is one class, move its images out of the subdirectories."
            )

    def _list_class_directories(self, parent: Path) -> list[Path]:
        self._reject_direct_images(parent)
        return list_image_directories(self.tree, parent)

    def _find_unlabeled_directory(self, directories: list[Path]) -> Path | None:
        """Return the directory `Unlabeled` of a Roboflow split, unless `labeled` is a class too."""
        names = {f"un{directory.name.lower()}" for directory in directories}
        matches = (directory for directory in directories if _UNLABELED_PATTERN.fullmatch(directory.name))
        return next((directory for directory in matches if directory.name.lower() not in names), None)

    def _list_class_images(
        self, directories: list[Path], split: str | None
    ) -> dict[Path, list[tuple[Path, str]]]:
        """Return the images of each class with their splits, which a directory in the class can name."""
        files_by_class = {directory: list(iter_images(self.tree, directory)) for directory in directories}
        splits_by_file = self._find_inner_splits(files_by_class) if split in (None, "train") else {}
        for directory, files in files_by_class.items():
            splits_by_file |= dict.fromkeys(self._find_derived_images(directory, files), _DERIVED)
        return {
            directory: [(file, splits_by_file.get(file, split or "train")) for file in files]
            for directory, files in files_by_class.items()
        }

    def _find_inner_splits(self, files_by_class: dict[Path, list[Path]]) -> dict[Path, str]:
        """Return the split of each image in a directory such as `cat/test`, if most classes have splits."""
        matches: dict[Path, tuple[Path, str]] = {}
        class_count = 0
        for directory, files in files_by_class.items():
            if not self.tree.list_directory(directory).directories:
                continue
            find_split = SplitDirectories(self.tree, directory).find_outermost
            class_matches = {file: match for file in files if (match := find_split(file.parent))}
            class_count += any(split != UNLABELED for _, split in class_matches.values())
            matches |= class_matches
        if 2 * class_count > len(files_by_class):
            return {file: split for file, (_, split) in matches.items()}
        for directory, split in matches.values():
            if split != "train" and has_definite_split_word(directory.name):
                raise InputError(
                    f"{directory} may be a split, or a part of its class, because most classes have no "
                    "split directories. To hold it out, move it elsewhere. To learn it, rename it."
                )
        return {}

    def _find_derived_images(self, class_directory: Path, files: list[Path]) -> set[Path]:
        """Return the masks and thumbnails: `masks/` next to `images/`, and `1_mask.png` next to `1.png`."""
        derived_files = {
            file
            for directory in iter_directories(self.tree, class_directory, _MAX_DERIVED_DEPTH)
            if directory != class_directory and self._is_derived_directory(directory)
            for file in iter_images(self.tree, directory)
        }
        mask_matches = {file: match for file in files if (match := _MASK_STEM_PATTERN.fullmatch(file.stem))}
        stems = {(file.parent, file.stem) for file in files} if mask_matches else set()
        return derived_files | {
            file for file, match in mask_matches.items() if (file.parent, match[1]) in stems
        }

    def _is_derived_directory(self, directory: Path) -> bool:
        if not is_derived_image_name(directory.name):
            return False
        sibling_names = self.tree.list_directory(directory.parent).directories
        # `alice/mask` next to `alice/1.jpg` or `alice/glasses` contains photos.
        is_plural = directory.name.lower() in ("masks", "thumbnails", "thumbs", "segmentations")
        return (is_plural and self._has_direct_images(directory.parent)) or any(
            is_generic_name(name) and not is_derived_image_name(name) for name in sibling_names
        )

    def _reject_direct_images(self, directory: Path) -> None:
        if images := list(iter_direct_images(self.tree, directory)):
            raise InputError(
                f"{images[0]} has no label: it is in no class directory ({len(images):,} such images in "
                f"{directory}), and no label file lists it. Move each image into a directory named after "
                "its class and pass the parent of those, or add a table with the columns `path` and `label`."
            )

    def _has_direct_images(self, directory: Path) -> bool:
        return any(iter_direct_images(self.tree, directory))

    def _has_only_subdirectories(self, directory: Path) -> bool:
        """Return True if all images are in subdirectories that could be classes."""
        return not self._has_direct_images(directory) and not self._is_flat(directory)

    def _is_flat(self, directory: Path) -> bool:
        """Return True if `directory` has no class directories, at most generic ones such as `images`."""
        children = list_image_directories(self.tree, directory)
        return all(is_generic_name(child.name) and self._is_flat(child) for child in children)


def find_class_archive(tree: FileTree, parent: Path) -> Path | None:
    """Return an archive in `parent` that appears to contain one class which is not also unpacked."""
    listing = tree.list_directory(parent)
    for name in sorted(listing.files) if isinstance(tree, DirectoryTree) else ():
        suffix = next(filter(name.lower().endswith, ARCHIVE_SUFFIXES), None)
        if suffix is None or (stem := name[: -len(suffix)]) in listing.directories:
            continue
        if not is_conventional_file_name(stem) and not find_split_word(stem):
            with suppress(InputError):
                first_image = next(filter(has_image_suffix, iter_member_names(parent / name)), None)
                if first_image and PurePosixPath(first_image).parts[:-1] in ((), (stem,)):
                    return parent / name
    return None


def _are_partitions(outer_names: list[str], shared_names: set[str]) -> bool:
    """Return True if sibling directories that all contain `shared_names` may be parts of a data set.

    `cat/day`, `cat/night`, `dog/day` and `dog/night` have the same structure, so this compares names.
    """
    tokens = [tokenize_name(name) for name in outer_names]
    token_texts = [" ".join(words) for words in tokens]
    # One split fragment suffices for `pets_train` and `pets_final`, but not for `trainers` and `boots`.
    min_fragment_count = 1 if set(tokens[0]).intersection(*tokens) else 2
    fragment_count = sum(bool(_SPLIT_FRAGMENT_PATTERN.search(text)) for text in token_texts)
    if fragment_count >= min_fragment_count or any(map(_PARTITION_PATTERN.search, token_texts)):
        return len(shared_names) > 1
    # Names with digits are usually dates or sessions.
    word_count = sum(not re.search(r"\d", name) for name in shared_names)
    if len(set(token_texts)) == 1:  # The names differ only in a number.
        return shared_names == {"0", "1"} or (
            word_count > 1 and not _CLASS_NUMBER_PATTERN.fullmatch(outer_names[0])
        )
    return word_count >= max(_MIN_SHARED_CLASS_COUNT, len(outer_names) + 1)
