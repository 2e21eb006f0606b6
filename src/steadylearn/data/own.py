"""Listing a user's examples and image files without decoding them."""

from collections.abc import Iterable
from pathlib import Path

from steadylearn.data.archives import DirectoryTree
from steadylearn.data.image_files import iter_images
from steadylearn.data.layouts.base import DatasetSummary, Examples, UserDataLayout
from steadylearn.data.search import detect_dataset
from steadylearn.errors import InputError

__all__ = ["DatasetSummary", "Examples", "find_photos", "open_examples"]


def open_examples(
    path: Path, *, path_column: str | None = None, label_column: str | None = None, held_out: bool = False
) -> Examples:
    """Return the training examples at `path`, in the order of the rows or of the sorted paths.

    Args:
        path: A directory, a zip or tar archive, a label file, a Parquet file or an .npz file.
        path_column: The column with the images, if its name is not a conventional one.
        label_column: The column with the labels, if its name is not a conventional one.
        held_out: Whether to return the test split, or else the validation split, if `path` has one.

    Returns:
        A map-style data set of `(image, label)` pairs. Its `summary` describes what was found.

    Raises:
        InputError: If `path` has no labeled training images, is malformed, or can be read in several ways.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     for name in ("train/cat/1.jpg", "train/dog/2.jpg", "test/cat/3.jpg"):
        ...         Path(directory, name).parent.mkdir(parents=True)
        ...         Path(directory, name).touch()
        ...     examples = open_examples(Path(directory))
        >>> examples.labels, examples.summary.excluded_splits
        (['cat', 'dog'], ('test',))
    """
    detected = detect_dataset(path, path_column=path_column, label_column=label_column, user_data_only=True)
    assert isinstance(detected.layout, UserDataLayout)
    if held_out and len(examples := detected.layout.open_examples(held_out=True)):
        return examples
    return detected.layout.open_examples()


def find_photos(paths: Iterable[Path]) -> list[Path]:
    """Return the given files, and the images at any depth in the given directories.

    Args:
        paths: Files and directories.

    Returns:
        The files in the order of `paths`, sorted within each directory.

    Raises:
        InputError: If a path does not exist, or a directory contains no image.

    Examples:
        >>> find_photos([Path("missing.jpg")])
        Traceback (most recent call last):
        steadylearn.errors.InputError: missing.jpg does not exist.
    """
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        images = list(iter_images(DirectoryTree(path), path)) if path.is_dir() else [path]
        if not images:
            raise InputError(f"There are no images in {path}.")
        files += images
    return files
