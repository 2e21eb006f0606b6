"""Labels, the data set cache and task streams."""

import json
import stat
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import encode_png, make_images, write_dataset, write_shard
from hypothesis import given
from hypothesis import strategies as st

from steadylearn.data import cache, labels
from steadylearn.data.dataset import Dataset, Split, make_tasks
from steadylearn.data.labels import ClassIndex
from steadylearn.data.layouts.base import Sample
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError

COMPOSED_LABEL, DECOMPOSED_LABEL = "caf\u00e9", "cafe\u0301"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYLEARN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_unicode_equivalent_labels_are_one_class_with_the_first_spelling():
    class_index = ClassIndex()
    assert class_index.add_labels([DECOMPOSED_LABEL, 7, COMPOSED_LABEL, "7"]) == [0, 1, 0, 2]
    assert class_index.copy().add_labels(["new", COMPOSED_LABEL]) == [3, 0]
    assert class_index.classes == [DECOMPOSED_LABEL, 7, "7"]


def test_stored_classes_are_never_merged():
    class_index = ClassIndex([DECOMPOSED_LABEL, COMPOSED_LABEL])
    assert class_index.add_labels([COMPOSED_LABEL, DECOMPOSED_LABEL]) == [1, 0]


def test_class_limit_and_unencodable_labels_are_rejected(monkeypatch):
    monkeypatch.setattr(labels, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match="class 3; the limit is 2"):
        ClassIndex().add_labels("abc")
    with pytest.raises(InputError, match="cannot be saved as text"):
        ClassIndex().add_labels(["\udc80"])


def test_bundled_dataset_loads():
    dataset = load_dataset("Fashion-MNIST-mini")
    assert dataset.train.images.shape == (8000, 28, 28, 1)
    assert np.bincount(dataset.test.labels).tolist() == [100] * 10
    assert dataset.classes[dataset.train.labels[0]] == "Ankle boot"


def test_shards_are_read_losslessly_in_order_and_decoded_once(tmp_path, monkeypatch):
    images, class_names = make_images([2, 0, 2, 0]), ["zebra", "absent", "ant"]
    write_shard(tmp_path / "data/Train-1.PARQUET", images[2:], [2, 0], class_names, "fine_label")
    write_shard(tmp_path / "data/Train-0.parquet", images[:2], [2, 0], class_names, "fine_label")
    write_shard(tmp_path / "valid/0000.parquet", images[:1], [2], class_names, "fine_label")
    (tmp_path / "data/._train-0.parquet").write_bytes(b"macOS resource fork")
    for _ in range(2):
        dataset = load_dataset(str(tmp_path))
        assert np.array_equal(dataset.train.images, images)
        assert dataset.classes == ["zebra", "ant"]
        assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([1, 0, 1, 0], [1])
        monkeypatch.setattr(cache, "_decode_in_parallel", None)


def test_modified_file_is_decoded_again(tmp_path):
    for classes in (["b", "a"], ["c", "a", "b"]):
        write_shard(tmp_path / "train.parquet", make_images([0] * len(classes)), classes)
        assert load_dataset(str(tmp_path)).classes == sorted(classes)


@pytest.mark.parametrize(
    ("corrupt_shard", "message"),
    [
        (lambda path: path.unlink(), "no training file"),
        (lambda path: path.write_text("<html>404</html>"), "Cannot read .* as Parquet"),
        (lambda path: write_shard(path, make_images([0]), [-1], ["a"]), "Row 0 .* no usable label"),
        (lambda path: write_shard(path, make_images([0]), [0], label_column="y"), "no column named `label`"),
        (
            lambda path: write_shard(
                path,
                [*make_images([0] * 20), b"corrupt"],
                range(21),
                [f"class {index}" for index in range(21)],
            ),
            "Row 20",
        ),
        (lambda path: write_shard(path, make_images([0]), [0]), "no training images"),
        (
            lambda path: write_shard(path.parent / "copy/train.parquet", make_images([0]), [0]),
            "Several directories",
        ),
    ],
)
def test_error_for_invalid_data_names_the_cause(corrupt_shard, message, tmp_path):
    corrupt_shard(write_dataset(tmp_path) / "train-00000-of-00001.parquet")
    with pytest.raises(InputError, match=message):
        load_dataset(str(tmp_path))


def test_decoding_keeps_the_order_and_bounds_the_read_ahead(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    rows = iter(range(1000))
    samples = (Sample("train", row, encode_png(np.full((1, 1), row % 256, np.uint8)), "") for row in rows)
    decoded = cache._decode_in_parallel(samples, (1, 1, 1))
    assert [next(decoded) for _ in range(300)] == [
        ("train", row, bytes([row % 256]), None) for row in range(300)
    ]
    assert next(rows) < 600


@pytest.mark.parametrize("file_format", ["parquet", "npz"])
@pytest.mark.parametrize(("test_value", "expected"), [(4000, [1, 36, 148]), (60000, [1, 4, 234])])
def test_16_bit_images_of_all_splits_share_one_scale(file_format, test_value, expected, tmp_path):
    images = np.array([300, 1200, test_value], np.uint16).reshape(3, 1, 1).repeat(2, 1).repeat(2, 2)
    if file_format == "npz":
        np.savez(tmp_path / "data.npz", x_train=images[:2], y_train=[0, 1], x_test=images[2:], y_test=[1])
    else:
        write_shard(tmp_path / "train.parquet", images[:2], [0, 1])
        write_shard(tmp_path / "test.parquet", images[2:], [1])
    dataset = load_dataset(str(tmp_path))
    assert [*dataset.train.images[:, 0, 0, 0], *dataset.test.images[:, 0, 0, 0]] == expected


def test_insufficient_disk_space_is_reported_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(OSError, match="Set STEADYLEARN_CACHE"):
        load_dataset(str(write_dataset(tmp_path)))


def write_version_1_entry(cache_directory, cache_key):
    directory = cache_directory / sha256(json.dumps([1, cache_key]).encode()).hexdigest()[:24]
    directory.mkdir(parents=True)
    directory.chmod(0o755)
    (directory / "lock").touch()
    (directory / "classes.json").write_text('["cached"]')
    for split in ("train", "test"):
        np.save(directory / f"{split}-images.npy", np.zeros((1, 2, 2, 3), np.uint8))
        np.save(directory / f"{split}-labels.npy", np.zeros(1, np.int64))
    return directory


def test_version_1_entries_are_reused_only_for_published_data(tmp_path, cache_directory):
    write_version_1_entry(cache_directory, "uoft-cs/cifar10")
    assert cache.load_cached_dataset("uoft-cs/cifar10", pytest.fail).classes == ["cached"]
    data_directory = write_dataset(tmp_path.resolve() / "data", classes=2)
    write_version_1_entry(cache_directory, cache.stat_files(sorted(data_directory.iterdir(), reverse=True)))
    assert load_dataset(str(data_directory)).classes == ["class 0", "class 1"]


def test_new_and_existing_entries_of_local_data_are_private(tmp_path, cache_directory):
    published_entry = write_version_1_entry(cache_directory, "uoft-cs/cifar10")
    write_version_1_entry(cache_directory, ["/photos"])
    cache_directory.chmod(0o755)
    load_dataset(str(write_dataset(tmp_path / "data")))
    modes = {
        path: stat.S_IMODE(path.stat().st_mode) for path in (cache_directory, *cache_directory.iterdir())
    }
    assert (modes.pop(cache_directory), modes.pop(published_entry)) == (0o755, 0o755)
    assert list(modes.values()) == [0o700, 0o700]


def make_dataset_without_images(train_labels, test_labels):
    return Dataset(sorted(set(train_labels.tolist())), Split(None, train_labels), Split(None, test_labels))


@given(st.integers(0, 11), st.integers(1, 12), st.sampled_from([0, 0.05, 0.9]), st.booleans())
def test_tasks_partition_the_classes_and_the_images(
    extra_class_count, task_count, validation_fraction, shuffle
):
    class_count = task_count + extra_class_count
    dataset = make_dataset_without_images(np.arange(9 * class_count) % class_count, np.arange(class_count))
    tasks = make_tasks(
        dataset, task_count, validation_fraction=validation_fraction, shuffle_classes=shuffle, seed=0
    )
    assert sorted(np.concatenate([task.classes for task in tasks])) == list(range(class_count))
    indices_by_task = [np.concatenate([task.stream, task.validation]) for task in tasks]
    assert sorted(np.concatenate(indices_by_task)) == list(range(9 * class_count))
    for task, indices in zip(tasks, indices_by_task, strict=True):
        assert set(dataset.train.labels[indices]) == set(dataset.test.labels[task.test]) == set(task.classes)
        assert len(task.stream) > 0


def test_split_cifar100_has_the_published_task_sizes():
    dataset = make_dataset_without_images(np.arange(50_000) % 100, np.arange(10_000) % 100)
    seed_0_tasks, seed_1_tasks = (
        make_tasks(dataset, 20, validation_fraction=0.05, shuffle_classes=False, seed=seed) for seed in (0, 1)
    )
    assert {(len(task.stream), len(task.validation), len(task.test)) for task in seed_0_tasks} == {
        (2375, 125, 500)
    }
    assert seed_0_tasks[1].classes.tolist() == seed_1_tasks[1].classes.tolist() == [5, 6, 7, 8, 9]
    assert set(seed_0_tasks[0].validation) != set(seed_1_tasks[0].validation)
