"""An append-only file of the examples that were learned since a learner was last saved.

`NAME.journal` starts with the `save_id` of the file NAME that it extends. Saving changes that id, so a
journal that outlives a save is never replayed. Writers must hold the learner's save lock.
"""

import json
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylearn.errors import InputError
from steadylearn.filesystem import write_atomically

_MAGIC = b"steadylearn journal 1\n"
# Each frame starts with the length and the CRC-32 of its payload. The first payload is the `save_id`.
_FRAME_HEADER = struct.Struct("<II")
_FEATURE_DTYPE = np.dtype("<f4")


class JournalRecord(NamedTuple):
    """The examples of one call to `learn`."""

    ids: list[int | str]
    content_hashes: list[str]
    labels: list[int | str]
    features: NDArray[np.float32]


class Journal(NamedTuple):
    """The contents of a journal. `records` apply only to a saved learner with the same `save_id`."""

    save_id: str
    records: list[JournalRecord]


def get_journal_path(model_path: Path) -> Path:
    real_path = Path(os.path.realpath(model_path))
    return real_path.with_name(f"{real_path.name}.journal")


def read_journal(model_path: Path) -> Journal | None:
    """Return the journal of `model_path` without an incomplete last record, or None if there is none.

    Call this before reading `model_path`: a save in between then contains the records.
    """
    if not (payloads := _read_payloads(get_journal_path(model_path))):
        return None
    return Journal(payloads[0].decode(), [_decode_record(payload) for payload in payloads[1:]])


def append_record(model_path: Path, save_id: str, record: JournalRecord) -> None:
    """Write `record` to disk. It replaces an incomplete last record, or the journal of another `save_id`."""
    path = get_journal_path(model_path)
    payloads, frame = _read_payloads(path), _encode_frame(_encode_record(record))
    if payloads[:1] == [save_id.encode()]:
        _replace_tail(path, payloads, frame)
        return
    remove_journal(model_path)
    with write_atomically(path) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_bytes(_MAGIC + _encode_frame(save_id.encode()) + frame)
        # Loading the learner requires read access to both files. Some filesystems have no modes.
        with suppress(OSError):
            temporary_path.chmod(stat.S_IMODE(model_path.stat().st_mode) | stat.S_IWUSR)


def remove_last_record(model_path: Path) -> None:
    """Undo the last `append_record`. A journal without records is deleted."""
    path = get_journal_path(model_path)
    if len(payloads := _read_payloads(path)) > 2:
        _replace_tail(path, payloads[:-1], b"")
    else:
        remove_journal(model_path)


def remove_journal(model_path: Path) -> None:
    """Delete the journal of `model_path`, but not another program's file of the same name."""
    path = get_journal_path(model_path)
    if path.is_file():
        with path.open("rb") as file:
            is_journal = file.read(len(_MAGIC)) == _MAGIC
        if is_journal:
            path.unlink()


def _read_payloads(path: Path) -> list[bytes]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return []
    if not data.startswith(_MAGIC):
        raise InputError(f"{path} is not a journal that this release reads. Move it to another directory.")
    return list(_split_frames(path, data))


def _split_frames(path: Path, data: bytes) -> Iterator[bytes]:
    offset = len(_MAGIC)
    while (start := offset + _FRAME_HEADER.size) <= len(data):
        length, checksum = _FRAME_HEADER.unpack_from(data, offset)
        payload = data[start : start + length]
        if not payload or zlib.crc32(payload) != checksum:
            # An interrupted write leaves a partial frame, and after a power failure possibly zeros.
            if payload and data[start + length :].strip(b"\0"):
                raise InputError(
                    f"{path} is corrupt at byte {offset:,}. Truncate it to that length to keep the "
                    "records before it."
                )
            return
        yield payload
        offset = start + length


def _replace_tail(path: Path, kept_payloads: list[bytes], tail: bytes) -> None:
    with path.open("rb+") as file:
        file.seek(len(_MAGIC) + sum(_FRAME_HEADER.size + len(payload) for payload in kept_payloads))
        file.truncate()
        file.write(tail)
        file.flush()
        os.fsync(file.fileno())


def _encode_frame(payload: bytes) -> bytes:
    return _FRAME_HEADER.pack(len(payload), zlib.crc32(payload)) + payload


def _encode_record(record: JournalRecord) -> bytes:
    text = json.dumps([record.ids, record.content_hashes, record.labels])
    return text.encode() + b"\n" + record.features.astype(_FEATURE_DTYPE).tobytes()


def _decode_record(payload: bytes) -> JournalRecord:
    text, _, feature_bytes = payload.partition(b"\n")
    ids, content_hashes, labels = json.loads(text)
    features = np.frombuffer(feature_bytes, _FEATURE_DTYPE).astype(np.float32)
    return JournalRecord(ids, content_hashes, labels, features.reshape(len(ids), -1))
