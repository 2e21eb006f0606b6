"""One interface for listing and reading a directory, a zip archive or a tar archive.

Nothing is extracted. The path of an archive member is the archive's path followed by the member's name.
"""

import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path, PurePosixPath

from steadylearn.errors import InputError

ARCHIVE_SUFFIXES = (".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar", ".zip")

# zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
_READ_ERRORS = (
    OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
)  # fmt: skip
_ZIP_UTF8_FLAG = 0x800
_MAX_LINK_CHAIN_LENGTH = 8
_SYSTEM_DIRECTORIES = frozenset(
    {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir", "__pycache__"}
)


@dataclass
class DirectoryListing:
    """The names in one directory, without hidden files and system directories."""

    files: set[str] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)


class FileTree(ABC):
    """A read-only tree of files whose root is `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def list_directory(self, directory: Path) -> DirectoryListing:
        """Return the entries of `directory`, or an empty listing if it does not exist."""

    @abstractmethod
    def read_files(self, files: Iterable[Path], max_bytes: int = -1) -> Iterator[tuple[Path, bytes]]:
        """Yield each file with up to `max_bytes` of its content, in the order that is fastest to read."""

    def is_file(self, file: Path) -> bool:
        return file.name in self.list_directory(file.parent).files

    def list_subdirectories(self, directory: Path) -> list[Path]:
        return [directory / name for name in sorted(self.list_directory(directory).directories)]

    def read_bytes(self, file: Path) -> bytes:
        return dict(self.read_files([file]))[file]

    def read_text(self, file: Path) -> str:
        return self.read_bytes(file).decode("utf-8-sig", errors="replace")


class DirectoryTree(FileTree):
    """A directory on disk. Listings are cached for the lifetime of the object."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._listings: dict[Path, DirectoryListing] = {}

    def list_directory(self, directory: Path) -> DirectoryListing:
        if directory not in self._listings:
            _, directories, files = next(os.walk(directory), ("", [], []))
            self._listings[directory] = DirectoryListing(
                set(filter(_is_visible, files)), set(filter(_is_visible, directories))
            )
        return self._listings[directory]

    def is_file(self, file: Path) -> bool:
        return os.path.isfile(file)  # noqa: PTH113 (Path.is_file raises for a name that is too long.)

    def read_files(self, files: Iterable[Path], max_bytes: int = -1) -> Iterator[tuple[Path, bytes]]:
        for file in files:
            with translate_read_errors(file), file.open("rb") as stream:
                content = stream.read(max_bytes)
            yield file, content


class _ArchiveTree[Member](FileTree):
    @abstractmethod
    def _scan_members(self) -> Iterable[tuple[str, Member]]:
        """Return the name and header of each file, in storage order."""

    @abstractmethod
    def _read_members(self, members: list[Member], max_bytes: int) -> Iterator[bytes]: ...

    @cached_property
    def _members(self) -> dict[Path, Member]:
        members: dict[Path, Member] = {}
        with translate_read_errors(self.path):
            for name, member in self._scan_members():
                parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
                if parts and all(map(_is_visible, parts)):
                    members[self.path.joinpath(*parts)] = member
        return members

    @cached_property
    def _listings(self) -> dict[Path, DirectoryListing]:
        listings: dict[Path, DirectoryListing] = defaultdict(DirectoryListing)
        for file in self._members:
            listings[file.parent].files.add(file.name)
        for directory in list(listings):
            while self.path in directory.parents:
                listings[directory.parent].directories.add(directory.name)
                directory = directory.parent
        return listings

    def list_directory(self, directory: Path) -> DirectoryListing:
        return self._listings.get(directory, DirectoryListing())

    def read_files(self, files: Iterable[Path], max_bytes: int = -1) -> Iterator[tuple[Path, bytes]]:
        requested_files = set(files)
        if missing_files := requested_files - self._members.keys():
            raise InputError(f"{min(missing_files)} is missing.")
        # Storage order, because a backward seek restarts a compressed stream from its beginning.
        ordered_files = [file for file in self._members if file in requested_files]
        with translate_read_errors(self.path):
            contents = self._read_members([self._members[file] for file in ordered_files], max_bytes)
            yield from zip(ordered_files, contents, strict=True)


class _ZipTree(_ArchiveTree[zipfile.ZipInfo]):
    def _scan_members(self) -> Iterable[tuple[str, zipfile.ZipInfo]]:
        with zipfile.ZipFile(self.path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        return [(_decode_zip_name(member), member) for member in members]

    def _read_members(self, members: list[zipfile.ZipInfo], max_bytes: int) -> Iterator[bytes]:
        with zipfile.ZipFile(self.path) as archive:
            for member in members:
                with archive.open(member) as stream:
                    yield stream.read(max_bytes)


class _TarTree(_ArchiveTree[tarfile.TarInfo]):
    def _scan_members(self) -> Iterable[tuple[str, tarfile.TarInfo]]:
        with tarfile.open(self.path) as archive:
            members = archive.getmembers()
            # tarfile treats a truncated or corrupt header as the end, and stops before gzip's checksum.
            stream = archive.fileobj
            assert stream is not None
            padding = stream.read(tarfile.BLOCKSIZE)
            if not padding or any(padding):
                raise EOFError("the archive is truncated or corrupt")
            while stream.read(1 << 20):
                pass
        return sorted(_resolve_tar_links(members, self.path).items(), key=lambda item: item[1].offset)

    def _read_members(self, members: list[tarfile.TarInfo], max_bytes: int) -> Iterator[bytes]:
        with tarfile.open(self.path) as archive:
            for member, duplicates in groupby(members):  # Links share the member of their target.
                stream = archive.extractfile(member)
                assert stream is not None
                content = stream.read(max_bytes)
                yield from (content for _ in duplicates)


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Return the member's name. macOS and Linux tools write UTF-8 without setting the flag for it."""
    with suppress(UnicodeError):
        if not member.flag_bits & _ZIP_UTF8_FLAG:
            return member.filename.encode("cp437").decode("utf-8")
    return member.filename


def _resolve_tar_links(members: list[tarfile.TarInfo], archive: Path) -> dict[str, tarfile.TarInfo]:
    """Return the regular member for each file name, including the names that links provide."""
    files = {posixpath.normpath(member.name): member for member in members if member.isfile()}
    directory_names = {posixpath.normpath(member.name) for member in members if member.isdir()}
    link_targets = {
        posixpath.normpath(member.name): posixpath.normpath(
            posixpath.join(posixpath.dirname(member.name) if member.issym() else "", member.linkname)
        )
        for member in members
        if member.issym() or member.islnk()
    }
    for _ in range(_MAX_LINK_CHAIN_LENGTH):
        link_targets = {name: link_targets.get(target, target) for name, target in link_targets.items()}
    files |= {name: files[target] for name, target in link_targets.items() if target in files}
    stored_files = files.copy()
    for name, target in link_targets.items():
        if name in stored_files or PurePosixPath(name).is_relative_to(target):
            continue
        linked_files = {
            name + file_name.removeprefix(target): member
            for file_name, member in stored_files.items()
            if file_name.startswith(f"{target}/")
        }
        if not linked_files and target not in directory_names and _is_visible_path(name):
            raise InputError(
                f"{archive / name} is a link to {target}, which is not in the archive. Create the archive "
                "with `tar --dereference`, or unpack it."
            )
        files |= linked_files
    return files


def iter_member_names(archive: Path) -> Iterator[str]:
    """Yield the names of the visible files in `archive`. A tar archive is read only as far as necessary."""
    with translate_read_errors(archive):
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                yield from filter(_is_visible_path, (member.name for member in tar if member.isfile()))
        else:
            with zipfile.ZipFile(archive) as zip_file:
                yield from filter(_is_visible_path, map(_decode_zip_name, zip_file.infolist()))


def open_archive(path: Path) -> FileTree:
    """Open a zip or tar archive, which is identified by its content."""
    with translate_read_errors(path):
        if tarfile.is_tarfile(path):
            return _TarTree(path)
        if zipfile.is_zipfile(path):
            return _ZipTree(path)
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        raise InputError(f"Cannot read {path}: the file is truncated or not an archive. Download it again.")
    raise InputError(
        f"{path} is not a zip or tar archive, a label file, a Parquet file or an .npz file. "
        "If it is part of a data set, pass its directory."
    )


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and decompression errors to an `InputError` that names `path`."""
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _is_visible_path(path: str) -> bool:
    return all(map(_is_visible, PurePosixPath(path).parts))


def _is_visible(name: str) -> bool:
    # Microsoft Office creates "~$NAME" as a lock file while NAME is open.
    return not name.startswith((".", "~$")) and name not in _SYSTEM_DIRECTORIES
