"""Resolving and loading a data source: NAME, PATH or NAME:PATH."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from steadylearn.data.archives import ARCHIVE_SUFFIXES
from steadylearn.data.catalog import BENCHMARKS, BUNDLED_DATASET_NAME, DATASET_NAMES, find_dataset_name
from steadylearn.data.label_files import LABEL_FILE_SUFFIXES
from steadylearn.data.labels import Label
from steadylearn.errors import InputError
from steadylearn.filesystem import expand_user

if TYPE_CHECKING:
    from steadylearn.data.dataset import Dataset

__all__ = ["BUNDLED_DATASET_NAME", "load_dataset"]

_DATA_FILE_SUFFIXES = (*LABEL_FILE_SUFFIXES, ".parquet", ".npz")


def load_dataset(
    source: str, *, path_column: str | None = None, label_column: str | None = None
) -> "Dataset":
    """Return a decoded data set whose images are memory-mapped from the cache.

    Args:
        source: A benchmark's name, a path, or `NAME:PATH` for a local copy of a benchmark.
        path_column: The column with the images, if its name is not a conventional one.
        label_column: The column with the labels, if its name is not a conventional one.

    Returns:
        The classes, and the training and test splits.

    Raises:
        InputError: If the data set cannot be found, downloaded or decoded, or can be read in several ways.

    Examples:
        >>> dataset = load_dataset("fashion-mnist-mini")
        >>> dataset.classes[dataset.train.labels[0]], dataset.train.images.shape
        ('Ankle boot', (8000, 28, 28, 1))
    """
    name, path = _parse_source(resolve_source(source))
    if path is not None:
        return _load_local_dataset(Path(path), name, path_column, label_column)
    if path_column is not None or label_column is not None:
        raise InputError(f"{path_column=} and {label_column=} require a path as the data, got {source!r}.")
    if name == BUNDLED_DATASET_NAME:
        return _load_local_dataset(Path(__file__).parent / "bundled", BUNDLED_DATASET_NAME, None, None)
    return _load_published_dataset(str(name))


def resolve_source(source: str, relative_to: Path | None = None) -> str:
    """Return `source` with a lowercase name and an absolute path. `./NAME` is always a path."""
    name, path_text = _parse_source(source)
    if path_text is None:
        return str(name)
    path = (relative_to or Path()) / expand_user(path_text)
    if not path_text or not path.exists():
        if name:
            raise InputError(f"data={source!r} requires an existing directory or archive after the colon.")
        raise InputError(
            f"data={source!r} is neither a directory, a file, NAME:PATH nor one of: "
            f"{', '.join(DATASET_NAMES)}."
        )
    # A symbolic link's target may lack the suffix, and be far from the images that the file lists.
    is_data_file = path.suffix.lower() in _DATA_FILE_SUFFIXES and path.is_file()
    path = path.parent.resolve() / path.name if is_data_file else path.resolve()
    return f"{name}:{path}" if name else str(path)


def identify_benchmark(source: str) -> str | None:
    """Return the benchmark of a resolved source: as stated, by content, or by its or its parent's name."""
    name, path_text = _parse_source(source)
    if name or path_text is None:
        return name

    from steadylearn.data.cache import get_cached_archive_name
    from steadylearn.data.layouts.base import UserDataLayout
    from steadylearn.data.search import detect_dataset

    path = Path(path_text)
    with suppress(InputError):  # `load_dataset` reports the error.
        detected = detect_dataset(path)
        if detected.archive:
            return get_cached_archive_name(detected.archive, lambda: detected.layout.name)
        if not isinstance(detected.layout, UserDataLayout):
            return detected.layout.name
    name = find_dataset_name(path.name) or find_dataset_name(path.parent.name)
    # mini-ImageNet's settings assume the paper's image size and splits, which require NAME:PATH.
    return None if name == "mini-imagenet" else name


def get_source_label(source: str) -> str:
    """Return a short label for a resolved source that is valid in a file name."""
    name, path_text = _parse_source(source)
    if name or path_text is None:
        return str(name)
    path = Path(path_text)
    suffix = next(filter(path.name.lower().endswith, (*ARCHIVE_SUFFIXES, *_DATA_FILE_SUFFIXES)), "")
    stem = path.name[: -len(suffix)] if suffix and not path.is_dir() else path.name
    return stem.replace(":", "-") or "data"


def _parse_source(source: str) -> tuple[str | None, str | None]:
    """Return the name and the path of `source`; one of them can be None."""
    if source.lower() in DATASET_NAMES:
        return source.lower(), None
    name, _, path = source.partition(":")
    return (name.lower(), path) if name.lower() in BENCHMARKS else (None, source)


def _load_local_dataset(
    path: Path, name: str | None, path_column: str | None, label_column: str | None
) -> "Dataset":
    from steadylearn.data.cache import decode_dataset, load_cached_dataset, stat_files
    from steadylearn.data.search import detect_dataset

    detected = detect_dataset(path, name, path_column=path_column, label_column=label_column)
    # The same files can have other labels or splits under another root.
    root = detected.archive or detected.layout.root
    files = [detected.archive] if detected.archive else detected.layout.files(name)
    cache_key = [name, str(root), path_column, label_column, stat_files(files)]
    return load_cached_dataset(
        cache_key, lambda directory: decode_dataset(lambda: detected.layout.read(name), directory)
    )


def _load_published_dataset(name: str) -> "Dataset":
    from steadylearn.data.cache import load_cached_dataset

    repository = BENCHMARKS[name].repository
    if repository is None:
        raise InputError(
            f"{name} cannot be downloaded. Add your ImageNet directory, as in {name}:~/imagenet."
        )

    def download(directory: Path) -> list[Label]:
        from steadylearn.data.download import download_dataset

        return download_dataset(name, directory)

    return load_cached_dataset(repository, download)
