"""Downloading a named data set from the first source that provides a complete copy."""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.progress import DownloadColumn

from steadylearn.data.cache import decode_dataset, get_cache_directory
from steadylearn.data.catalog import BENCHMARKS
from steadylearn.data.labels import Label
from steadylearn.data.progress import show_progress
from steadylearn.data.search import detect_dataset
from steadylearn.errors import InputError

_DOWNLOAD_CHUNK_SIZE = 1 << 16


def download_dataset(name: str, entry_directory: Path) -> list[Label]:
    """Decode the data set `name` into `entry_directory` and return its classes.

    The sources are tried in order: the local download directory, the Hugging Face Hub, the authors' server.
    """
    benchmark, download_directory = BENCHMARKS[name], get_cache_directory() / "downloads" / name
    download_directory.mkdir(parents=True, exist_ok=True)
    sources: dict[str, Callable[[], Path]] = {}
    if any(download_directory.iterdir()):
        sources["Download directory"] = lambda: download_directory
    if benchmark.repository:
        sources["Hugging Face Hub"] = partial(_download_from_hub, benchmark.repository)
    if benchmark.original_files:
        sources["Authors' server"] = partial(_download_files, benchmark.original_files, download_directory)
    failures = []
    for source_name, fetch_files in sources.items():
        try:
            return _validate_and_decode(name, fetch_files(), entry_directory)
        except InputError as error:
            failures.append(f"- {source_name}: {' '.join(str(error).split())}")
    alternatives = [" and ".join(benchmark.original_files)] if benchmark.original_files else []
    alternatives.append(f"the Parquet files of https://huggingface.co/datasets/{benchmark.repository}")
    message = (
        f"Cannot download {name}. Save {', or '.join(alternatives)}, in the directory {download_directory} "
        f"and run again, or pass an existing copy as {name}:PATH."
    )
    raise InputError("\n".join([message, *failures]))


def _validate_and_decode(name: str, path: Path, entry_directory: Path) -> list[Label]:
    """Reject an incomplete copy, because the cache entry of a named data set is never decoded again."""
    benchmark, layout = BENCHMARKS[name], detect_dataset(path, name).layout
    contents = layout.read(name)
    train_size, test_size = len(contents.labels["train"]), len(contents.labels["test"])
    if benchmark.split_sizes and (train_size, test_size) != benchmark.split_sizes:
        raise InputError(
            f"{path} has {train_size:,} training and {test_size:,} test images, "
            f"expected {benchmark.split_sizes[0]:,} and {benchmark.split_sizes[1]:,}."
        )
    if (class_count := len(set(contents.labels["train"]))) != benchmark.class_count:
        raise InputError(f"{path} has {class_count} classes, expected {benchmark.class_count}.")
    return decode_dataset(lambda: layout.read(name), entry_directory)


def _download_from_hub(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        snapshot = Path(snapshot_download(repository, repo_type="dataset", allow_patterns="*.parquet"))
    except Exception as error:  # The Hub client also propagates the exceptions of its HTTP library.
        raise InputError(str(error)) from error
    if corrupt_files := [path for path in snapshot.rglob("*.parquet") if not _has_valid_checksum(path)]:
        for path in corrupt_files:  # Otherwise the client would return them from its cache next time.
            path.resolve().unlink(missing_ok=True)
            path.unlink()
        raise InputError(f"{corrupt_files[0].name} does not match its checksum.")
    return snapshot


def _has_valid_checksum(path: Path) -> bool:
    """Compare a file with the SHA-256 in its blob name. Over HTTP, the Hub client checks only the size."""
    checksum = path.readlink().name if path.is_symlink() else ""
    if not re.fullmatch(r"[0-9a-f]{64}", checksum) or not path.exists():
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == checksum


def _download_files(checksums_by_url: dict[str, str], directory: Path) -> Path:
    """Return the downloaded file, or `directory` if there are several files."""
    import pooch

    paths = []
    for url, checksum in checksums_by_url.items():
        filename = url.rpartition("/")[2]
        with show_progress(filename, count_column=DownloadColumn) as progress_bar:
            downloader = pooch.HTTPDownloader(progressbar=progress_bar, chunk_size=_DOWNLOAD_CHUNK_SIZE)
            try:
                paths.append(
                    pooch.retrieve(url, f"md5:{checksum}", filename, directory, downloader=downloader)
                )
            except (
                OSError,
                ValueError,
            ) as error:  # requests raises OSError; a wrong checksum is a ValueError.
                raise InputError(str(error)) from error
    return Path(paths[0]) if len(paths) == 1 else directory
