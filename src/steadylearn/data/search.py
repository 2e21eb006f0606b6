"""Detecting the layout of the one data set in a file, a directory or an archive."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from steadylearn.data.archives import ARCHIVE_SUFFIXES, DirectoryTree, FileTree, open_archive
from steadylearn.data.catalog import find_dataset_name
from steadylearn.data.image_files import list_image_directories
from steadylearn.data.label_files import ColumnNames
from steadylearn.data.layouts.base import Copy, DatasetSummary, UserDataLayout
from steadylearn.data.layouts.benchmarks import Cifar, IdxFiles, ImageNet, MiniImageNet, TinyImageNet
from steadylearn.data.layouts.class_directories import ClassDirectories, find_class_archive
from steadylearn.data.layouts.npz import NpzArrays
from steadylearn.data.layouts.parquet import HubParquetFiles, ParquetFiles
from steadylearn.data.layouts.tables import LabelFiles
from steadylearn.data.naming import parse_split_name
from steadylearn.errors import InputError

__all__ = ["LAYOUTS", "DetectedDataset", "detect_dataset"]

LAYOUTS: tuple[type[Copy], ...] = (
    HubParquetFiles,
    Cifar,
    IdxFiles,
    TinyImageNet,
    MiniImageNet,
    ImageNet,
    ParquetFiles,
    LabelFiles,
    NpzArrays,
    ClassDirectories,
)
"""In order of priority. Class directories come last, so that a label file is never ignored."""

_MAX_SEARCH_DEPTH = 4
_MIN_IMAGENET_CLASS_COUNT = 64  # The training split of few-shot mini-ImageNet.
_BENCHMARK_LAYOUTS = "CIFAR, Fashion-MNIST, Tiny-ImageNet, mini-ImageNet or ImageNet"
_USER_DATA_LAYOUTS = "class directories of images, a table of paths and labels, Parquet or .npz"

type _Candidate = Copy | Path
"""A data set, or an archive that has not been opened."""


class DetectedDataset:
    """The result of `detect_dataset`.

    Attributes:
        archive: The archive that contains the data set, or None.
    """

    def __init__(self, detector: "_Detector", candidate: _Candidate) -> None:
        self._detector, self._candidate = detector, candidate
        self.archive = candidate if isinstance(candidate, Path) else None

    @cached_property
    def layout(self) -> Copy:
        """The reader. An archive is listed on first access, because that decompresses a whole tar file."""
        layout = self._candidate
        layout = layout if isinstance(layout, Copy) else self._detector.search_archive(layout)
        column_names = self._detector.column_names
        if column_names != ColumnNames() and not isinstance(layout, LabelFiles | ParquetFiles):
            raise InputError(
                f"path_column={column_names.path!r} and label_column={column_names.label!r} require a "
                f"label file, but {layout.root} has only {layout.description}."
            )
        return layout

    def summarize(self) -> DatasetSummary:
        """Return the layout's description, its label files, and the splits that a run reads and excludes."""
        return self.layout.summarize()


def detect_dataset(
    path: Path,
    name: str | None = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    user_data_only: bool = False,
) -> DetectedDataset:
    """Find the data set at `path`, using the first of `LAYOUTS` that matches.

    Args:
        path: A directory, a zip or tar archive, a label file, a Parquet file or an .npz file.
        name: The benchmark to look for, which selects one if `path` contains several.
        path_column: The column with the images, if its name is not a conventional one.
        label_column: The column with the labels, if its name is not a conventional one.
        user_data_only: Whether to skip the benchmarks' original layouts.

    Returns:
        The data set, with no image decoded.

    Raises:
        InputError: If `path` contains no data set, or can be read in several ways.

    Examples:
        >>> import steadylearn.data
        >>> summary = detect_dataset(Path(steadylearn.data.__file__).parent / "bundled").summarize()
        >>> summary.layout, summary.splits, summary.excluded_splits
        ('Parquet files', ('train', 'test'), ())
    """
    path = path.absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    detector = _Detector(name, ColumnNames(path_column, label_column), user_data_only)
    return DetectedDataset(
        detector, detector.search_directory(path) if path.is_dir() else detector.match_file(path)
    )


class _Detector:
    def __init__(self, name: str | None, column_names: ColumnNames, user_data_only: bool) -> None:
        self.name, self.column_names, self._user_data_only = name, column_names, user_data_only
        self._layouts = [
            layout for layout in LAYOUTS if not user_data_only or issubclass(layout, UserDataLayout)
        ]

    def match_file(self, file: Path) -> _Candidate:
        layout = self._match_layout(DirectoryTree(file.parent), file, nested=False)
        return file if layout is None else self._select_candidate([layout], file)

    def search_directory(self, directory: Path) -> _Candidate:
        tree = DirectoryTree(directory)
        all_candidates = list(self._iter_candidates(tree, directory, _MAX_SEARCH_DEPTH))
        layouts = [candidate for candidate in all_candidates if isinstance(candidate, Copy)]
        archives = [candidate for candidate in all_candidates if isinstance(candidate, Path)]
        parquet_count = sum(isinstance(layout, ParquetFiles) for layout in layouts)
        # Opening every archive would be slow, so one counts only if it is named after a benchmark that
        # is not also unpacked. Parquet files are often stored next to the archive that they were made from.
        unpacked_names = {None, *map(_infer_benchmark_name, layouts)}
        skips_archives = self._user_data_only or (self.name is None and parquet_count)
        candidates: list[_Candidate] = [
            *layouts,
            *(
                archive
                for archive in archives
                if not skips_archives and _infer_benchmark_name(archive) not in unpacked_names
            ),
        ]
        if not candidates:
            layout = self._match_layout(tree, directory, nested=False)
            if layout and not (archives and _is_incidental(layout)):
                return self._select_candidate([layout], directory)
            if not archives:
                raise self._create_not_found_error(directory)
        if self.name is not None and not any(map(self._is_compatible, candidates)):
            candidates = all_candidates
        selected_candidate = self._select_candidate(candidates or all_candidates, directory)
        if (
            isinstance(selected_candidate, ParquetFiles)
            and parquet_count == 1
            and not selected_candidate.files_by_split.keys() & {"test", "val"}
        ):
            return ParquetFiles(tree, directory, self.column_names)  # Test files may be in another branch.
        return selected_candidate

    def search_archive(self, archive: Path) -> Copy:
        tree = open_archive(archive)
        all_candidates = self._iter_candidates(tree, archive, _MAX_SEARCH_DEPTH)
        layouts = [candidate for candidate in all_candidates if isinstance(candidate, Copy)]
        if not layouts and (layout := self._match_layout(tree, archive, nested=False)):
            layouts = [layout]
        if not layouts:
            raise self._create_not_found_error(
                archive, " If it contains .npz files or other archives, unpack it."
            )
        return self._select_candidate(layouts, archive)

    def _match_layout(self, tree: FileTree, path: Path, *, nested: bool) -> Copy | None:
        """Return the first match among the layouts whose `searches_subdirectories` equals `nested`."""
        for layout_type in self._layouts:
            # A benchmark's name can only apply to layouts that can contain it.
            is_applicable = nested or self.name is None or self.name in layout_type.compatible_names
            if layout_type.searches_subdirectories == nested and is_applicable:
                layout = layout_type.detect(tree, path, self.column_names)
                # With too few classes for any ImageNet benchmark, as in Imagenette, it is user data.
                if layout and not (
                    self.name is None
                    and isinstance(layout, ImageNet)
                    and layout.class_count < _MIN_IMAGENET_CLASS_COUNT
                ):
                    return layout
        return None

    def _iter_candidates(self, tree: FileTree, directory: Path, max_depth: int) -> Iterator[_Candidate]:
        if layout := self._match_layout(tree, directory, nested=True):
            yield layout
            return
        names = sorted(tree.list_directory(directory).files)
        yield from (directory / name for name in names if name.lower().endswith(ARCHIVE_SUFFIXES))
        for child in tree.list_subdirectories(directory) if max_depth else ():
            yield from self._iter_candidates(tree, child, max_depth - 1)

    def _select_candidate[Candidate: _Candidate](self, candidates: list[Candidate], path: Path) -> Candidate:
        matches = candidates
        if self.name is not None:
            compatible_candidates = [candidate for candidate in candidates if self._is_compatible(candidate)]
            matches = [
                candidate
                for candidate in compatible_candidates
                if _infer_benchmark_name(candidate) == self.name
            ] or compatible_candidates
        if not matches:
            raise InputError(
                f"{path} does not contain {self.name}, "
                f"only {', '.join(map(_describe_candidate, candidates))}."
            )
        if len(matches) > 1:
            raise InputError(
                f"Several directories or archives in {path} contain a data set: "
                f"{', '.join(map(_describe_candidate, matches))}. Pass one of them."
            )
        return matches[0]

    def _is_compatible(self, candidate: _Candidate) -> bool:
        has_no_other_name = _infer_benchmark_name(candidate) in (self.name, None)
        if isinstance(candidate, Path):
            return has_no_other_name
        return self.name == candidate.name or (self.name in candidate.compatible_names and has_no_other_name)

    def _create_not_found_error(self, path: Path, advice: str = "") -> InputError:
        if self._user_data_only:
            return InputError(f"{path} contains no labeled images. Expected {_USER_DATA_LAYOUTS}.{advice}")
        alternatives = "" if self.name else f", and contains no {_USER_DATA_LAYOUTS}"
        return InputError(
            f"{path} has no training file, such as train-00000-of-00001.parquet, is not a copy of "
            f"{_BENCHMARK_LAYOUTS}{alternatives}.{advice}"
        )


def _is_incidental(layout: Copy) -> bool:
    """Return True for a few images that accompany an archive, such as figures."""
    if not isinstance(layout, ClassDirectories) or find_class_archive(layout.tree, layout.root):
        return False
    directories = list_image_directories(layout.tree, layout.root)
    return len(directories) < 2 and not any(parse_split_name(directory.name) for directory in directories)


def _infer_benchmark_name(candidate: _Candidate) -> str | None:
    """Return the benchmark that a candidate's content identifies, or that its path is named after."""
    if isinstance(candidate, Path):
        return find_dataset_name(candidate.name)
    if isinstance(candidate, ParquetFiles):
        parts = (candidate.tree.path.name, *candidate.root.relative_to(candidate.tree.path).parts)
        return next(filter(None, map(find_dataset_name, reversed(parts))), None)
    return candidate.name


def _describe_candidate(candidate: _Candidate) -> str:
    if isinstance(candidate, Path):
        return str(candidate)
    return f"{candidate.root} ({candidate.name})" if candidate.name else str(candidate.root)
