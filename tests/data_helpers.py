"""Miniature data sets as dictionaries from file name to content, and assertions about reading them."""

import gzip
import pickle
import struct
import tarfile
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_png, make_images

from steadylearn.data.images import fit_image
from steadylearn.data.own import open_examples
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError

CIFAR_CLASSES = ["zebra", "ant", "moth"]
CIFAR_TRAIN, CIFAR_TEST = [2, 0, 1, 1, 0], [1, 2]
TINY_CLASSES = ["n03", "n01", "n02"]


def write_files(path, files):
    """Write `files` to a directory, or to an archive if `path` has an archive suffix."""
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix in (".gz", ".tar"):
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return str(path)


def add_prefix(directory, files):
    return {f"{directory}/{name}": content for name, content in files.items()}


def encode_pixel(value):
    """Return a 1 x 1 grayscale PNG, whose value identifies the image."""
    return encode_png(np.full((1, 1), value, np.uint8))


def get_pixel_values(split):
    return split.images[:, 0, 0, 0].tolist()


def make_cifar_images(labels):
    return make_images(labels, side=32, seed=len(labels))


def make_cifar_files(class_count, pickled=False):
    def encode_batch(images, labels):
        planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        if pickled:
            return pickle.dumps({"data": planes, "labels" if class_count == 10 else "fine_labels": labels}, 2)
        coarse_label = [] if class_count == 10 else [19]
        return b"".join(
            bytes([*coarse_label, label, *row]) for label, row in zip(labels, planes, strict=True)
        )

    train, test = make_cifar_images(CIFAR_TRAIN), encode_batch(make_cifar_images(CIFAR_TEST), CIFAR_TEST)
    if class_count == 10:
        files = {
            f"data_batch_{index + 1}": encode_batch(train[index : index + 1], CIFAR_TRAIN[index : index + 1])
            for index in range(5)
        }
        files["test_batch"] = test
    else:
        files = {"train": encode_batch(train, CIFAR_TRAIN), "test": test}
    if pickled:
        file, key = ("batches.meta", "label_names") if class_count == 10 else ("meta", "fine_label_names")
        return files | {file: pickle.dumps({key: CIFAR_CLASSES}, 2)}
    names = {"batches.meta.txt" if class_count == 10 else "fine_label_names.txt": b"zebra\nant\nmoth\n\n"}
    return {f"{name}.bin": content for name, content in files.items()} | names


def make_idx_files(gzipped=True):
    files = {}
    for prefix, labels in {"train": [9, 0, 3], "t10k": [0, 9]}.items():
        pixels = bytes(range(6 * len(labels)))
        files[f"{prefix}-images-idx3-ubyte"] = struct.pack(">4I", 0x803, len(labels), 2, 3) + pixels
        files[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, len(labels)) + bytes(labels)
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()} if gzipped else files


def make_tiny_imagenet_files():
    files = {"wnids.txt": "\n".join(TINY_CLASSES).encode(), "test/images/test_0.JPEG": encode_pixel(0)}
    for wnid in TINY_CLASSES:
        files |= {
            f"train/{wnid}/images/{wnid}_{index}.JPEG": encode_pixel(10 * int(wnid[1:]) + index)
            for index in range(2)
        }
        files[f"train/{wnid}/{wnid}_boxes.txt"] = b"boxes"
    files["val/val_annotations.txt"] = b"val_0.JPEG\tn03\t0\t0\t9\t9\r\nval_1.JPEG\tn01\t0\t0\t9\t9\r\n"
    return files | {"val/images/val_0.JPEG": encode_pixel(100), "val/images/val_1.JPEG": encode_pixel(101)}


def load_pairs(source, **columns):
    """Return the (pixel value, label) pairs of the training and test splits, as a run reads them."""
    dataset = load_dataset(str(source), **columns)
    return [
        list(zip(get_pixel_values(split), [dataset.classes[label] for label in split.labels], strict=True))
        for split in (dataset.train, dataset.test)
    ]


def open_pairs(source, **columns):
    """Return the (pixel value, label) pairs that `learn` reads."""
    examples = open_examples(Path(source), **columns)
    pairs = [(fit_image(image, (1, 1, 1)).item(), label) for image, label in examples]
    assert examples.labels == [label for _, label in pairs]
    return pairs


def assert_pairs(source, train, test=(), **columns):
    assert load_pairs(source, **columns) == [train, list(test)]
    assert open_pairs(source, **columns) == train


def assert_input_error(source, message, **columns):
    for read_pairs in (load_pairs, open_pairs):
        with pytest.raises(InputError, match=message) as error_info:
            read_pairs(source, **columns)
        assert "\n" not in str(error_info.value)
