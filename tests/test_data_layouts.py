import gzip
import pickle
from dataclasses import replace
from hashlib import md5
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from data_helpers import (
    CIFAR_CLASSES,
    CIFAR_TEST,
    CIFAR_TRAIN,
    add_prefix,
    encode_pixel,
    get_pixel_values,
    make_cifar_files,
    make_cifar_images,
    make_idx_files,
    make_tiny_imagenet_files,
    write_files,
)
from helpers import write_dataset, write_shard
from hypothesis import given, settings
from hypothesis import strategies as st

from steadylearn.data.catalog import BENCHMARKS, IMAGENET100_CMC_CLASSES, MINI_IMAGENET_CLASSES
from steadylearn.data.layouts import benchmarks
from steadylearn.data.layouts.benchmarks import CIFAR_PICKLE_MD5
from steadylearn.data.sources import get_source_label, identify_benchmark, load_dataset, resolve_source
from steadylearn.errors import InputError

IMAGENET100_FIRST_CLASSES = [f"n{1440764 + number:08}" for number in range(99)] + ["n01855672"]


@pytest.fixture
def small_split_sizes(monkeypatch):
    monkeypatch.setattr(benchmarks, "MINI_IMAGENET_SPLIT_SIZES", (2, 1))


@pytest.mark.parametrize("file_name", ["copy", "copy.tar.gz"])
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("class_count", [10, 100])
def test_cifar_variants_give_the_same_images(class_count, pickled, file_name, tmp_path, monkeypatch):
    files = make_cifar_files(class_count, pickled)
    for name in files.keys() & CIFAR_PICKLE_MD5.keys():
        monkeypatch.setitem(CIFAR_PICKLE_MD5, name, md5(files[name]).hexdigest())
    source = write_files(tmp_path / "tiny-imagenet" / file_name, add_prefix("batches", files))
    dataset = load_dataset(source)
    assert (identify_benchmark(source), dataset.classes) == (f"cifar{class_count}", CIFAR_CLASSES)
    assert isinstance(dataset.train.images, np.memmap)
    for split, labels in ((dataset.train, CIFAR_TRAIN), (dataset.test, CIFAR_TEST)):
        assert split.labels.tolist() == labels
        assert np.array_equal(split.images, make_cifar_images(labels))


def test_pickle_with_unknown_checksum_is_not_loaded(tmp_path, monkeypatch):
    source = write_files(tmp_path, make_cifar_files(100, pickled=True))
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("opened"))
    with pytest.raises(InputError, match="official checksum"):
        load_dataset(source)


@pytest.mark.parametrize("gzipped", [False, True])
def test_idx_label_checksum_identifies_fashion_mnist(gzipped, tmp_path, monkeypatch):
    source = write_files(tmp_path / "fashion-mnist", add_prefix("raw", make_idx_files(gzipped)))
    dataset = load_dataset(source)
    assert (identify_benchmark(source), dataset.classes) == (None, [0, 3, 9])
    assert np.array_equal(dataset.train.images, np.arange(18).reshape(3, 2, 3, 1))
    with pytest.raises(InputError, match="does not contain fashion-mnist"):
        load_dataset(f"fashion-mnist:{source}")
    checksum = md5(make_idx_files(gzipped=False)["t10k-labels-idx1-ubyte"]).hexdigest()
    monkeypatch.setattr(benchmarks, "FASHION_TEST_LABELS_MD5", checksum)
    source = write_files(tmp_path / "other", make_idx_files(gzipped))
    assert (identify_benchmark(source), load_dataset(source).classes) == (
        "fashion-mnist",
        ["T-shirt/top", "Dress", "Ankle boot"],
    )


@settings(max_examples=12)
@given(
    st.permutations(list(make_tiny_imagenet_files().items())),
    st.sampled_from(["", ".zip", ".tar", ".tar.gz"]),
)
def test_tiny_imagenet_is_independent_of_container_and_member_order(files, suffix):
    system_files = {"__MACOSX/x/wnids.txt": b"", "x/train/n01/images/._n01_0.JPEG": b"resource fork"}
    with TemporaryDirectory() as directory:
        dataset = load_dataset(
            write_files(Path(directory, f"copy{suffix}"), add_prefix("./x", dict(files)) | system_files)
        )
    assert (dataset.classes, dataset.train.images.shape) == (["n01", "n02", "n03"], (6, 64, 64, 3))
    assert (get_pixel_values(dataset.train), get_pixel_values(dataset.test)) == (
        [10, 11, 20, 21, 30, 31],
        [100, 101],
    )
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 0, 1, 1, 2, 2], [2, 0])


def test_tiny_imagenet_with_val_sorted_into_class_directories(tmp_path):
    files = {
        name: content for name, content in make_tiny_imagenet_files().items() if not name.startswith("val/im")
    }
    files |= {"val/n03/val_0.JPEG": encode_pixel(100), "val/n01/images/val_1.JPEG": encode_pixel(101)}
    test = load_dataset(write_files(tmp_path, files)).test
    assert (get_pixel_values(test), test.labels.tolist()) == ([100, 101], [2, 0])


def test_gzip_stream_is_not_rewound_for_each_member(tmp_path, monkeypatch):
    extra_files = {
        f"train/n01/images/more_{image_index:02}.JPEG": encode_pixel(image_index) + bytes(20_000)
        for image_index in reversed(range(40))
    }
    source, rewinds, rewind = (
        write_files(tmp_path / "a.tar.gz", make_tiny_imagenet_files() | extra_files),
        [],
        gzip._GzipReader._rewind,
    )
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
    assert get_pixel_values(load_dataset(source).train)[:40] == list(range(40))
    assert len(rewinds) < 3


def test_archive_members_are_not_extracted(tmp_path):
    source = write_files(
        tmp_path / "a/b.tar", make_tiny_imagenet_files() | {"../out": b"", str(tmp_path / "absolute"): b""}
    )
    assert len(load_dataset(source).classes) == 3
    assert [path.name for path in tmp_path.rglob("*")] == ["a", "b.tar"]


def make_imagenet_files(classes, images_per_class=1, validation_layout="directories"):
    files, rows = {}, ["ImageId,PredictionString"]
    for rank, wnid in enumerate(classes):
        files |= {
            f"train/{wnid}/{wnid}_{image_index}.JPEG": encode_pixel(rank + image_index)
            for image_index in range(images_per_class)
        }
        if validation_layout:
            files[
                f"val/{wnid}/v{rank}.JPEG" if validation_layout == "directories" else f"val/v{rank}.JPEG"
            ] = encode_pixel(rank)
        rows.append(f"v{rank},{wnid} 1 2 3 4 {wnid} 5 6 7 8")
    if validation_layout != "kaggle":
        return files
    boxes = {f"ILSVRC/Annotations/CLS-LOC/train/{classes[0]}/box.xml": b""}
    return (
        add_prefix("ILSVRC/Data/CLS-LOC", files) | boxes | {"LOC_val_solution.csv": "\n".join(rows).encode()}
    )


@pytest.mark.parametrize(
    ("name", "classes", "validation_layout"),
    [
        ("imagenet100-first", IMAGENET100_FIRST_CLASSES, "directories"),
        ("imagenet100-cmc", list(IMAGENET100_CMC_CLASSES), "kaggle"),
    ],
)
def test_imagenet_subsets(name, classes, validation_layout, tmp_path):
    files = make_imagenet_files([*classes, "n09999999"], validation_layout=validation_layout)
    dataset = load_dataset(f"{name}:{write_files(tmp_path, files)}")
    assert (dataset.classes, dataset.train.images.shape) == (classes, (100, 224, 224, 3))
    for split in (dataset.train, dataset.test):
        assert get_pixel_values(split) == split.labels.tolist() == list(range(100))


@pytest.mark.parametrize("layout", ["imagenet", "lists", "hub"])
def test_mini_imagenet_has_published_class_order_and_splits(layout, tmp_path, small_split_sizes):
    sorted_classes = sorted((wnid, rank) for rank, wnid in enumerate(MINI_IMAGENET_CLASSES))
    if layout == "imagenet":
        source = write_files(
            tmp_path / "a.tar",
            make_imagenet_files(MINI_IMAGENET_CLASSES, images_per_class=4, validation_layout=None),
        )
    elif layout == "lists":
        files = {
            f"images/{wnid}{9 - image_index}.jpg": encode_pixel(rank + image_index)
            for wnid, rank in sorted_classes
            for image_index in range(3)
        }
        for split, split_classes in {
            "train": sorted_classes[:64],
            "val": sorted_classes[64:80],
            "test": sorted_classes[80:],
        }.items():
            rows = [
                f"{wnid}{9 - image_index}.jpg,{wnid}" for wnid, _ in split_classes for image_index in range(3)
            ]
            files[f"{split}.csv"] = "\r\n".join(["filename,label", *rows]).encode()
        source = write_files(tmp_path / "a.zip", files)
        assert identify_benchmark(source) == "mini-imagenet"
    else:
        source = tmp_path
        for split, offsets in {"train": [0, 1], "validation": [2], "test": [50]}.items():
            images = [
                encode_pixel(rank + image_index) for image_index in offsets for _, rank in sorted_classes
            ]
            write_shard(
                source / f"{split}.parquet",
                images,
                [*range(100)] * len(offsets),
                sorted(MINI_IMAGENET_CLASSES),
            )
    dataset = load_dataset(f"mini-imagenet:{source}")
    assert (dataset.classes[:2], dataset.test.images.shape) == (["n02110341", "n01930112"], (100, 84, 84, 3))
    assert get_pixel_values(dataset.train) == [
        rank + image_index for rank in range(100) for image_index in range(2)
    ]
    assert get_pixel_values(dataset.test) == (dataset.test.labels + 2).tolist() == list(range(2, 102))


@pytest.mark.parametrize(
    ("name", "hub_classes", "classes", "labels"),
    [
        ("cifar100", ["couch", "cra"], ["couch", "crab"], [0, 1]),
        ("fashion-mnist", ["T - shirt / top", "Trouser"], ["T-shirt/top", "Trouser"], [0, 1]),
        ("tiny-imagenet", ["n02124075", "n07646821"], ["n01855672", "n02124075"], [1, 0]),
        (
            "imagenet100-cmc",
            ["bonnet, poke bonnet", *map(str, range(99))],
            IMAGENET100_CMC_CLASSES,
            range(100),
        ),
    ],
)
def test_hub_class_names_are_mapped_to_original_names(
    name, hub_classes, classes, labels, tmp_path, monkeypatch
):
    monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], shape=(1, 1, 1)))
    write_shard(tmp_path / "train.parquet", [encode_pixel(0)] * len(labels), range(len(labels)), hub_classes)
    dataset = load_dataset(f"{name}:{tmp_path}")
    assert (dataset.classes, dataset.train.labels.tolist()) == (list(classes), list(labels))
    assert load_dataset(str(tmp_path)).classes == hub_classes


def omit_file(files, name):
    return {file_name: content for file_name, content in files.items() if file_name != name}


@pytest.mark.parametrize(
    ("prefix", "files", "message"),
    [
        ("", omit_file(make_cifar_files(10), "data_batch_3.bin"), "data_batch_3.bin is missing"),
        ("", make_cifar_files(100) | {"train.bin": bytes(5000)}, "train.bin is truncated"),
        ("", make_cifar_files(100) | {"fine_label_names.txt": b"one"}, "labels beyond its 1 classes"),
        ("cifar100:", make_cifar_files(10), r"does not contain cifar100, only .*\(cifar10\)"),
        (
            "",
            omit_file(make_idx_files(), "train-labels-idx1-ubyte.gz"),
            "lacks the IDX files of train-labels",
        ),
        ("", make_idx_files() | {"train-images-idx3-ubyte.gz": b"<html>"}, "not an IDX file"),
        ("", make_idx_files() | {"train-images-idx3-ubyte.gz": gzip.compress(bytes(99))[:-9]}, "Cannot read"),
        ("", omit_file(make_tiny_imagenet_files(), "val/images/val_1.JPEG"), "disagree about val_1.JPEG"),
        ("", make_tiny_imagenet_files() | {"wnids.txt": b"n01 n04"}, "no images of n04"),
        (
            "",
            make_tiny_imagenet_files() | {"val/images/val_1.JPEG": b"junk"},
            "val_1.JPEG: Cannot read the image",
        ),
        ("", make_imagenet_files(IMAGENET100_FIRST_CLASSES), "Select a subset: imagenet100-first:"),
        ("imagenet100-first:", make_imagenet_files(IMAGENET100_CMC_CLASSES), "has 8 in that range"),
        (
            "imagenet100-first:",
            make_imagenet_files(IMAGENET100_FIRST_CLASSES, validation_layout="flat"),
            "flat with Kaggle's LOC_val_solution.csv",
        ),
        (
            "imagenet100-cmc:",
            make_imagenet_files(IMAGENET100_CMC_CLASSES[1:]),
            "no training images for 1 .* n02869837",
        ),
        (
            "mini-imagenet:",
            make_imagenet_files(MINI_IMAGENET_CLASSES[:1]),
            "needs 600 images of n02110341, but .* has 2",
        ),
        ("", {"notes.txt": b""}, "is not a copy of"),
    ],
)
def test_invalid_benchmark_copy_raises(prefix, files, message, tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYLEARN_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=message):
        load_dataset(prefix + write_files(tmp_path / "copy.zip", files))
    assert {path.name for path in (tmp_path / "cache").glob("*/*")} <= {"lock"}


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz"])
@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.5])
def test_truncated_archive_raises(suffix, kept_fraction, tmp_path):
    archive = Path(write_files(tmp_path / f"copy{suffix}", make_tiny_imagenet_files()))
    archive.write_bytes(archive.read_bytes()[: int(kept_fraction * archive.stat().st_size)])
    with pytest.raises(InputError, match=r"Cannot read .*copy"):
        load_dataset(str(archive))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_corruption_that_tarfile_ignores_raises(suffix, tmp_path):
    archive = Path(
        write_files(
            tmp_path / f"copy{suffix}",
            make_tiny_imagenet_files() | {"train/n01/images/z.JPEG": encode_pixel(0)},
        )
    )
    content = archive.read_bytes()
    truncated_between_members, wrong_checksum = (
        content.partition(b"train/n01/images/z")[0],
        content[:-8] + bytes(8),
    )
    archive.write_bytes(truncated_between_members if suffix == ".tar" else wrong_checksum)
    with pytest.raises(InputError, match=r"truncated|CRC"):
        load_dataset(str(archive))


def test_name_selects_among_several_datasets(tmp_path):
    write_files(tmp_path / "cifar-10-binary.tar.gz", make_cifar_files(10))
    write_files(tmp_path / "holiday.zip", {"notes.txt": b""})
    for _ in ("packed", "unpacked beside the archive"):
        assert (identify_benchmark(str(tmp_path)), load_dataset(str(tmp_path)).classes) == (
            "cifar10",
            CIFAR_CLASSES,
        )
        write_files(tmp_path / "cifar-10-batches-bin", make_cifar_files(10))
    write_files(tmp_path / "tiny-imagenet-200.zip", make_tiny_imagenet_files())
    write_dataset(tmp_path / "CIFAR-100/data", classes=2, per_class=1)
    with pytest.raises(InputError, match=r"CIFAR-100.data, .*batches-bin \(cifar10\)\. Pass one"):
        load_dataset(str(tmp_path))
    first_classes = [
        load_dataset(f"{name}:{tmp_path}").classes[0] for name in ("cifar10", "cifar100", "tiny-imagenet")
    ]
    assert first_classes == ["zebra", "class 0", "n01"]


def test_modified_image_invalidates_cache(tmp_path):
    assert get_pixel_values(load_dataset(write_files(tmp_path, make_tiny_imagenet_files())).test) == [
        100,
        101,
    ]
    assert get_pixel_values(
        load_dataset(write_files(tmp_path, {"val/images/val_0.JPEG": encode_pixel(7) + b" "})).test
    ) == [7, 101]


@pytest.mark.parametrize(
    ("argument", "resolved", "benchmark", "label"),
    [
        ("CIFAR10", "cifar10", "cifar10", "cifar10"),
        ("./cifar10", "{}/cifar10", "cifar10", "cifar10"),
        ("Mini-ImageNet:cifar10", "mini-imagenet:{}/cifar10", "mini-imagenet", "mini-imagenet"),
        ("~/cifar10/v1.2", "{}/cifar10/v1.2", "cifar10", "v1.2"),
        ("Tiny_ImageNet-200", "{}/Tiny_ImageNet-200", "tiny-imagenet", "Tiny_ImageNet-200"),
        ("fashion-mnist.TAR.gz", "{}/fashion-mnist.TAR.gz", "cifar100", "fashion-mnist"),
        ("cifar1000", "{}/cifar1000", None, "cifar1000"),
    ],
)
def test_source_resolution_and_labels(argument, resolved, benchmark, label, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home").resolve()
    monkeypatch.setenv("HOME", str(home))
    for directory in ("cifar10/v1.2", "Tiny_ImageNet-200", "cifar1000"):
        (home / directory).mkdir(parents=True)
    write_files(home / "fashion-mnist.TAR.gz", make_cifar_files(100))
    source = resolve_source(argument, relative_to=home)
    assert source == resolve_source(source, relative_to=home / "cifar1000") == resolved.format(home)
    assert (identify_benchmark(source), get_source_label(source)) == (benchmark, label)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "neither a directory"),
        ("cifar-10", "one of: .*cifar10"),
        ("cifar10:", "after the colon"),
        ("imagenet100-first", "imagenet100-first:~/imagenet"),
        (__file__, "not a zip or tar archive"),
    ],
)
def test_invalid_source_raises(source, message):
    with pytest.raises(InputError, match=message):
        load_dataset(source)


def test_name_rejects_other_dataset(tmp_path):
    write_dataset(tmp_path / "root/cifar100", classes=2, per_class=1)
    write_dataset(tmp_path / "many", classes=11, per_class=1)
    write_shard(tmp_path / "part/train-00000-of-00003.parquet", make_cifar_images([0]), [0])
    for directory, message in {
        "root": "does not contain",
        "many": "11 classes",
        "part": "1 of the 3",
    }.items():
        with pytest.raises(InputError, match=message):
            load_dataset(f"cifar10:{tmp_path / directory}")


def test_search_tolerates_symlinks_corrupt_files_and_backslashes(tmp_path):
    root = tmp_path / "root"
    write_files(root / "MNIST/raw", {name: content[:20] for name, content in make_idx_files().items()})
    write_files(
        root / "archive.zip", {f"cifar\\{name}": content for name, content in make_cifar_files(10).items()}
    )
    assert load_dataset(f"cifar10:{root}").classes == CIFAR_CLASSES
    (root / "cifar100").symlink_to(write_dataset(tmp_path / "elsewhere", classes=2, per_class=1))
    assert load_dataset(f"cifar100:{root}").classes == ["class 0", "class 1"]


def test_parquet_files_take_priority_over_archive(tmp_path):
    write_dataset(tmp_path / "mini-imagenet/data", classes=2, per_class=1)
    write_files(tmp_path / "mini-imagenet/cifar-10-binary.tar.gz", make_cifar_files(10))
    source = str(tmp_path / "mini-imagenet")
    assert (identify_benchmark(source), load_dataset(source).classes) == (None, ["class 0", "class 1"])
