"""Listing image files, and resolving the image references in a label file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from steadylearn.data.archives import DirectoryTree, FileTree
from steadylearn.data.naming import UNLABELED, is_derived_image_name, match_split_names
from steadylearn.errors import InputError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
    ".pbm", ".pnm", ".apng", ".avif", ".dib", ".ico", ".j2k", ".jp2", ".mpo", ".pcx", ".psd", ".qoi",
    ".tga", ".heic", ".heif", ".hif",
    # These formats have no decoder. They are listed so that decoding reports them instead of skipping them.
    ".jxl", ".jxr", ".svg", ".dcm", ".exr", ".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2",
    ".raf", ".pef", ".srw",
)  # fmt: skip
IMAGE_SUFFIX_REGEX = f"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"

_NON_IMAGE_SUFFIXES = (
    ".txt", ".json", ".xml", ".xmp", ".aae", ".thm", ".csv", ".db", ".ini", ".mov", ".mp4", ".md",
    ".yaml", ".pdf",
)  # fmt: skip
_IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.DOTALL)
_SIGNATURE_LENGTH = 12
_MAX_ARCHIVE_DEPTH = 64
_MAX_INDEX_DEPTH = 6
_URL_PREFIX = re.compile(r"[a-z][a-z\d]+://|/data/(upload|local-files)/")
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"^[\da-f]{8}-")
# For each split of a row, the splits of the directories that can contain its image, best match first.
_DIRECTORY_SPLIT_PRIORITY: dict[str, tuple[str | None, ...]] = {
    "train": ("train", None, "val", "test", UNLABELED),
    "val": ("val", None, "train", "test", UNLABELED),
    "test": ("test", None, "val", UNLABELED, "train"),
    UNLABELED: (UNLABELED, "test", None, "val", "train"),
}


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def iter_direct_images(tree: FileTree, directory: Path) -> Iterator[Path]:
    """Yield the images that are direct children of `directory`, sorted."""
    names = sorted(tree.list_directory(directory).files)
    return (directory / name for name in names if _is_image(tree, directory, name))


def iter_images(tree: FileTree, directory: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images at any depth, sorted. Symbolic links are followed, except to an ancestor."""
    if isinstance(tree, DirectoryTree):
        if not os.access(directory, os.R_OK | os.X_OK):  # os.walk would return an empty listing.
            raise InputError(f"Cannot read the directory {directory}: permission denied.")
        resolved = directory.resolve()
        _ancestors = _ancestors or tuple(resolved.parents)
        if resolved in _ancestors:
            return
        _ancestors = (*_ancestors, resolved)
    listing = tree.list_directory(directory)
    for name in sorted(listing.files | listing.directories):
        if name in listing.directories:
            yield from iter_images(tree, directory / name, _ancestors)
        elif _is_image(tree, directory, name):
            yield directory / name


def list_image_directories(tree: FileTree, directory: Path) -> list[Path]:
    """Return the subdirectories that contain an image at any depth, sorted."""
    return [child for child in tree.list_subdirectories(directory) if any(iter_images(tree, child))]


def iter_directories(tree: FileTree, directory: Path, max_depth: int) -> Iterator[Path]:
    """Yield `directory` and its descendants down to `max_depth`, without following a link to an ancestor."""
    yield directory
    for child in tree.list_subdirectories(directory) if max_depth else ():
        if not (child.is_symlink() and directory.resolve().is_relative_to(child.resolve())):
            yield from iter_directories(tree, child, max_depth - 1)


def _is_image(tree: FileTree, directory: Path, name: str) -> bool:
    if has_image_suffix(name):
        return True
    if name.lower().endswith(_NON_IMAGE_SUFFIXES):
        return False
    # Downloads and database exports often have no suffix, or a wrong one.
    if not isinstance(tree, DirectoryTree):
        return directory / name in _find_members_by_signature(tree)
    if tree.is_file(directory / name):
        with suppress(OSError), (directory / name).open("rb") as file:
            return bool(_IMAGE_SIGNATURE.match(file.read(_SIGNATURE_LENGTH)))
    return False


@lru_cache(maxsize=1)
def _find_members_by_signature(archive: FileTree) -> set[Path]:
    """Return the images that have no image suffix, in one pass over `archive`."""
    files = [
        directory / name
        for directory in iter_directories(archive, archive.path, _MAX_ARCHIVE_DEPTH)
        for name in archive.list_directory(directory).files
        if not name.lower().endswith((*IMAGE_SUFFIXES, *_NON_IMAGE_SUFFIXES))
    ]
    signatures = archive.read_files(files, _SIGNATURE_LENGTH)
    return {file for file, signature in signatures if _IMAGE_SIGNATURE.match(signature)}


class SplitDirectories:
    """Finds the directories under `root` that are named after a split."""

    def __init__(self, tree: FileTree, root: Path) -> None:
        self._tree, self._root = tree, root
        self._splits_by_parent: dict[Path, dict[str, str]] = {}
        self._results: dict[Path, tuple[Path, str] | None] = {root: None}

    def find_outermost(self, directory: Path) -> tuple[Path, str] | None:
        """Return the outermost split directory that is or contains `directory`, with its split.

        Directories below it can be classes such as "train" or "valid".
        """
        if directory not in self._results:
            is_inside = directory.is_relative_to(self._root)
            self._results[directory] = (
                self.find_outermost(directory.parent) or self._match_directory(directory)
                if is_inside
                else None
            )
        return self._results[directory]

    def _match_directory(self, directory: Path) -> tuple[Path, str] | None:
        if (parent := directory.parent) not in self._splits_by_parent:
            names = self._tree.list_directory(parent).directories
            self._splits_by_parent[parent] = match_split_names(names, parent.name)
        split = self._splits_by_parent[parent].get(directory.name)
        return (directory, split) if split else None


class ImageResolver:
    """Maps a path, file name, id or URL in a label file to an image file under `root`."""

    def __init__(self, tree: FileTree, root: Path) -> None:
        self.tree, self.root = tree, root
        self._split_directories = SplitDirectories(tree, root)

    def find_exact(self, reference: str, directory: Path) -> Path | None:
        """Return the file at `reference` relative to `directory`, for either slash or Unicode form."""
        path = reference.replace("\\", "/")
        path_variants = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
        for path_variant in dict.fromkeys(path_variants):
            file = directory / path_variant
            if not isinstance(self.tree, DirectoryTree):
                file = Path(os.path.normpath(file))  # An archive has no ".." entries.
            if self.tree.is_file(file):
                return file
        return None

    def find_candidates(
        self, reference: str, directory: Path, split: str | None = None, label: str = ""
    ) -> list[Path]:
        """Return the best matches for `reference` in a label file that is in `directory`.

        An exact path takes priority. Otherwise the file name or stem is looked up under `root`, and
        the row's `split` and `label` select among files of the same name.
        """
        if exact_file := self.find_exact(reference, directory):
            return [exact_file]
        if "/" in reference and (exact_file := self.find_exact(reference, self.root)):
            return [exact_file]
        files = self._search_index(reference)
        # Training and test images often have the same names, so one must not replace the other.
        if split == "train" and files and self._has_train_directory:
            files = [file for file in files if self.get_directory_split(file) in ("train", None)]
        if len(files) > 1:
            priority = _DIRECTORY_SPLIT_PRIORITY[split or "train"]
            ranks = [priority.index(self.get_directory_split(file)) for file in files]
            files = [file for file, rank in zip(files, ranks, strict=True) if rank == min(ranks)]
        if len(files) > 1:
            files = [file for file in files if file.is_relative_to(directory)] or files
            files = [file for file in files if file.parent.name == label] or files
            files = [file for file in files if not self._is_derived_image(file)] or files
        return files

    def get_directory_split(self, file: Path) -> str | None:
        """Return the split that the directories between `root` and `file` name."""
        match = self._split_directories.find_outermost(file.parent)
        return match[1] if match else None

    def is_held_out(self, file: Path, label: object = None) -> bool:
        """Return True if `file` is in the directory of a split that is not learned, and not of its class."""
        match = self._split_directories.find_outermost(file.parent)
        return match is not None and match[1] != "train" and match[0].name.lower() != str(label).lower()

    def contains_name(self, name: str) -> bool:
        """Return True if an image under `root` has the file name or stem `name`."""
        return _fold_name(name) in self._index

    @cached_property
    def image_files(self) -> list[Path]:
        return [
            directory / name
            for directory in iter_directories(self.tree, self.root, _MAX_INDEX_DEPTH)
            for name in sorted(self.tree.list_directory(directory).files)
            if has_image_suffix(name)
        ]

    @cached_property
    def has_names_in_several_splits(self) -> bool:
        """True if a held-out image has the name of another image, so that names do not identify images."""
        return any(len(set(map(self.is_held_out, files))) > 1 for files in self._index.values())

    @cached_property
    def _has_train_directory(self) -> bool:
        return any(self.get_directory_split(file) == "train" for file in self.image_files)

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """Images by file name, by stem, and by numeric stem without leading zeros (prefixed with "/")."""
        index: dict[str, list[Path]] = defaultdict(list)
        for file in self.image_files:
            name = _fold_name(file.name)
            stem = name.rpartition(".")[0]
            index[name].append(file)
            index[stem].append(file)
            if stem.isdigit():
                index[f"/{stem.lstrip('0')}"].append(file)
        return dict(index)

    def _search_index(self, reference: str) -> list[Path]:
        path = reference.replace("\\", "/")
        if is_url := bool(_URL_PREFIX.match(path)):
            path = unquote(path.replace("/?d=", "/").partition("?")[0])
        *directories, name = PurePosixPath(_fold_name(path)).parts or ("",)
        files = self._index.get(name, [])
        if not files and is_url:
            files = self._index.get(_LABEL_STUDIO_UPLOAD_PREFIX.sub("", name), [])
        # Spreadsheets and pandas turn the id 007 into 7 or 7.0.
        if not files and (number_match := re.fullmatch(r"0*(\d*)(?<=\d)(?:\.0+)?", name)):
            files = self._index.get(f"/{number_match[1]}", [])
        if not directories:
            return files
        # The reference may omit leading directories, or have extra ones from another machine.
        matches = []
        for file in files:
            file_directories = [_fold_name(part) for part in file.parts[len(self.root.parts) : -1]]
            if all(
                left == right for left, right in zip(directories[::-1], file_directories[::-1], strict=False)
            ):
                matches.append((min(len(directories), len(file_directories)), file))
        max_length = max((length for length, _ in matches), default=0)
        return [file for length, file in matches if length == max_length] or (files if is_url else [])

    def _is_derived_image(self, file: Path) -> bool:
        return is_derived_image_name(str(file.parent.relative_to(self.root)))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
