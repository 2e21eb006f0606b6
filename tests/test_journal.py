import os

import numpy as np
import pytest

from steadylearn.errors import InputError
from steadylearn.journal import (
    JournalRecord,
    append_record,
    get_journal_path,
    read_journal,
    remove_journal,
    remove_last_record,
)


def make_record(index):
    return JournalRecord([index], [f"hash {index}"], ["two\nlines"], np.full((1, 3), index, np.float32))


def read_ids(path):
    return [record.ids[0] for record in read_journal(path).records]


@pytest.fixture
def path(tmp_path):
    for index in (1, 2):
        append_record(tmp_path / "model", "first save", make_record(index))
    return tmp_path / "model"


def test_records_round_trip_in_a_private_file(path):
    save_id, (_, record) = read_journal(path)
    assert (save_id, *record[:3]) == ("first save", *make_record(2)[:3])
    np.testing.assert_array_equal(record.features, make_record(2).features)
    assert os.name != "posix" or get_journal_path(path).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("padding", [b"", bytes(200)], ids=["truncated", "zero-filled"])
def test_incomplete_last_record_is_ignored_and_replaced(path, padding):
    journal_path = get_journal_path(path)
    complete_size = journal_path.stat().st_size
    append_record(path, "first save", make_record(3))
    data = journal_path.read_bytes()
    for size in range(complete_size, len(data)):
        journal_path.write_bytes(data[:size] + padding)
        assert read_ids(path) == [1, 2]
    append_record(path, "first save", make_record(4))
    assert read_ids(path) == [1, 2, 4]


def test_corrupt_earlier_record_is_an_error(path):
    journal_path = get_journal_path(path)
    journal_path.write_bytes(journal_path.read_bytes().replace(b"hash 1", b"hash 9"))
    with pytest.raises(InputError, match="corrupt at byte"):
        read_journal(path)


def test_journal_of_an_earlier_save_is_replaced(path):
    append_record(path, "second save", make_record(3))
    assert (read_journal(path).save_id, read_ids(path)) == ("second save", [3])


def test_records_are_removed_in_reverse_order(path):
    remove_last_record(path)
    assert read_ids(path) == [1]
    remove_last_record(path)
    assert not get_journal_path(path).exists()


def test_unrelated_file_is_not_modified(path):
    get_journal_path(path).write_text("notes")
    remove_journal(path)
    with pytest.raises(InputError, match="not a journal"):
        append_record(path, "first save", make_record(3))
    assert get_journal_path(path).read_text() == "notes"
