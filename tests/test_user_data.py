import csv
import pickle
import tracemalloc
import unicodedata
from io import StringIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import (
    add_prefix,
    assert_input_error,
    assert_pairs,
    encode_pixel,
    load_pairs,
    make_cifar_files,
    open_pairs,
    write_files,
)
from helpers import make_images, write_shard
from hypothesis import given, settings
from hypothesis import strategies as st

from steadylearn.data.own import find_photos, open_examples
from steadylearn.data.sources import get_source_label, load_dataset
from steadylearn.errors import InputError

SYSTEM_FILES = dict.fromkeys(
    [".DS_Store", "Thumbs.db", "desktop.ini", "__MACOSX/cat/1.png", "cat/._1.png", "cat/Thumbs.db",
     "cat/.ipynb_checkpoints/1.png", "cat/@eaDir/1.png/THUMB.jpg", "notes/README", "cat/1.png.json"],
    b"not an image",
)  # fmt: skip
CLASS_FILES = {
    "007/9.png": encode_pixel(9),
    "cat/1.PNG": encode_pixel(1),
    "cat/2020/may/2.JPG": encode_pixel(2),
    "cat/3.png": encode_pixel(3),
}
CLASS_PAIRS = [(9, "007"), (1, "cat"), (2, "cat"), (3, "cat")]


@pytest.mark.parametrize(
    ("files", "test"),
    [
        (CLASS_FILES | SYSTEM_FILES | {"counts.csv": b"class,count\ncat,3", "backup.zip": b""}, []),
        (
            add_prefix("Train", CLASS_FILES | SYSTEM_FILES)
            | {"TEST/cat/5.png": encode_pixel(5), "val/cat/6.png": encode_pixel(6)},
            [(5, "cat")],
        ),
        (add_prefix("set/training", CLASS_FILES) | {"set/Valid/cat /6.png": encode_pixel(6)}, [(6, "cat")]),
    ],
)
def test_class_directories(files, test, tmp_path):
    assert_pairs(write_files(tmp_path / "photos", files), CLASS_PAIRS, test)
    assert load_pairs(write_files(tmp_path / "photos.zip", add_prefix("photos", files))) == [
        CLASS_PAIRS,
        test,
    ]


def test_class_directories_with_symlinks_and_unusual_names(tmp_path):
    assert_pairs(
        write_files(tmp_path / "a", {"car/1": encode_pixel(1), "train/2.png": encode_pixel(2)}),
        [(1, "car"), (2, "train")],
    )
    assert_pairs(write_files(tmp_path / "b", {"train/cafe\u0301/1.png": encode_pixel(1)}), [(1, "caf\u00e9")])
    (tmp_path / "a/car/loop").symlink_to(tmp_path / "a")
    (tmp_path / "a/car/more").symlink_to(tmp_path / "b")
    assert_pairs(tmp_path / "a", [(1, "car"), (1, "car"), (2, "train")])
    assert open_pairs(
        write_files(tmp_path / "c", {"train/n01440764/1.png": encode_pixel(1), "test/2.heic": b""})
    ) == [(1, "n01440764")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (CLASS_FILES | {"cat/IMG_1.CR2": b""}, r"IMG_1\.CR2"),
        (CLASS_FILES | {"cat/0.jpg": b"junk"}, r"0\.jpg"),
        (CLASS_FILES | {"loose.jpg": encode_pixel(0)}, r"loose\.jpg has no label"),
        (
            {"train/a/1.png": encode_pixel(1), "training/A/2.png": encode_pixel(2)},
            "'a' .* 'A' .* only in letter case",
        ),
        (CLASS_FILES | add_prefix("train", CLASS_FILES), "looks like a split"),
        (add_prefix("pets", CLASS_FILES), "pets may be one class"),
        (add_prefix("test", CLASS_FILES), "no training images"),
        (CLASS_FILES | {"guesses.csv": b"path,label\ncat/3.png,dog"}, r"class directories, and guesses\.csv"),
        (
            {"images/1.png": encode_pixel(1), "labels.csv": b"id,label\n2,cat"},
            "Cannot find 1 of 1 .* 2 in row 2",
        ),
        ({"images/1.png": encode_pixel(1), "labels.xlsx": b""}, "Cannot read the workbook"),
        (
            {"1.png": encode_pixel(1), "a.csv": b"1.png,x", "b.csv": b"1.png,y"},
            r"several label files: a\.csv, b\.csv",
        ),
        ({"notes.txt": b""}, "class directories of images"),
    ],
)
def test_invalid_directory_raises(files, message, tmp_path):
    assert_input_error(write_files(tmp_path, files), message)


def test_cache_key_includes_images_and_root(tmp_path):
    files = {"train/cat/a/1.png": encode_pixel(1), "train/cat/b/2.png": encode_pixel(2)}
    assert load_pairs(write_files(tmp_path, files))[0] == [(1, "cat"), (2, "cat")]
    assert load_pairs(tmp_path / "train/cat")[0] == [(1, "a"), (2, "b")]
    assert load_pairs(write_files(tmp_path, {"train/dog/3.png": encode_pixel(3)}))[0] == [
        (1, "cat"),
        (2, "cat"),
        (3, "dog"),
    ]
    (tmp_path / "train/cat/a/1.png").unlink()
    assert load_pairs(tmp_path)[0] == [(2, "cat"), (3, "dog")]
    write_files(tmp_path, {"list.csv": b"train/dog/3.png,x"})
    pq.write_table(pa.table({"path": ["train/dog/3.png"], "label": ["x"]}), tmp_path / "list.parquet")
    for pixel in (4, 5):
        write_files(tmp_path, {"train/dog/3.png": encode_pixel(pixel) + bytes(pixel)})
        assert (
            load_pairs(tmp_path / "list.csv")[0] == load_pairs(tmp_path / "list.parquet")[0] == [(pixel, "x")]
        )


def test_benchmark_takes_priority_over_other_images(tmp_path):
    write_files(tmp_path / "a", CLASS_FILES | add_prefix("batches", make_cifar_files(10)))
    write_files(tmp_path / "b", {"figures/1.png": encode_pixel(1)})
    write_files(tmp_path / "b/download.zip", make_cifar_files(10))
    assert (
        load_dataset(str(tmp_path / "a")).classes[0]
        == load_dataset(str(tmp_path / "b")).classes[0]
        == "zebra"
    )
    with pytest.raises(InputError, match="not a copy of"):
        load_dataset(f"cifar10:{write_files(tmp_path / 'c', CLASS_FILES)}")


IMAGE_PATHS = ["images/3.png", "images/a, b; c.JPG", "images/caf\u00e9.png", "images/0.png"]
LABELS = ["007", "caf\u00e9", "a, b", "x;y", '5" nail', "=1+1", "train", "NA", "label", "1.0"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    files = {
        unicodedata.normalize("NFD", name): encode_pixel(index) for index, name in enumerate(IMAGE_PATHS)
    }
    return Path(write_files(tmp_path_factory.mktemp("image_directory"), files))


@settings(max_examples=70)
@given(st.data())
def test_csv_dialects_give_the_same_examples(image_directory, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    separator, line_ending, form = (
        draw_choice(",", ";", "\t"),
        draw_choice("\n", "\r\n", "\r"),
        draw_choice("NFC", "NFD"),
    )
    slash, space, order = draw_choice("/", "\\"), draw_choice("", " "), data.draw(st.permutations(range(4)))
    labels = [draw_choice(*LABELS[:3]), *(draw_choice(*LABELS) for _ in range(3))]
    columns = [
        [
            draw_choice("path", "File Name", "IMAGE_PATH"),
            *(IMAGE_PATHS[index].replace("/", slash) for index in order),
        ],
        [
            draw_choice("label", "Class", "category"),
            *(unicodedata.normalize(form, label) for label in labels),
        ],
    ]
    if has_split := draw_choice(False, True):
        columns.append([draw_choice("split", "Set"), "train", "Training", "TEST", "train"])
    if has_header := draw_choice(True, False):
        columns += draw_choice(
            [], [["Notes", "", "two\nlines", "like 0.png", ""]], [["", "0", "1", "2", "3"]]
        )
    table = list(zip(*data.draw(st.permutations(columns)), strict=True))[0 if has_header else 1 :]
    rows = [[space + cell + space for cell in row] + [""] for row in table]
    rows.insert(draw_choice(0, 1, 3), draw_choice([], [""] * 3))
    titles = (
        [["Survey; 2024", "", ""], ["Photos, labels"], ["Photos", "labels"]] if has_header else [["Survey"]]
    )
    text = StringIO()
    text.write(draw_choice("", "\ufeff") + draw_choice("", f"sep={separator}{line_ending}"))
    writer = csv.writer(
        text, delimiter=separator, lineterminator="\r\n", quoting=draw_choice(0, csv.QUOTE_ALL)
    )
    writer.writerows([draw_choice([], *titles), *rows])
    (image_directory / "list.csv").write_bytes(text.getvalue().replace("\r\n", line_ending).encode())
    expected = list(zip(order, labels, strict=True))
    assert open_pairs(image_directory / "list.csv") == (
        expected[:2] + expected[3:] if has_split else expected
    )


def test_tables_preserve_row_order_and_splits(tmp_path):
    images = {f"images/{index}.png": encode_pixel(index) for index in range(4)}
    train, test = [(2, "b"), (0, "a"), (3, "b")], [(1, "a")]
    single_table = b"File;Class;Set\nimages/2.png;b;train\nimages/1.png;a;val\n"
    single_table += b"images/0.png;a;train\nimages/3.png;b;train"
    assert_pairs(write_files(tmp_path / "one", images | {"My list.CSV": single_table}), train, test)
    assert_pairs(tmp_path / "one/My list.CSV", train, test)
    assert get_source_label(str(tmp_path / "one/My list.CSV")) == "My list"
    split_tables = {
        "train.tsv": b"images/2.png\tb\nimages/0.png\ta\nimages/3.png\tb",
        "test.csv": b"a,images/1.png",
    }
    assert_pairs(write_files(tmp_path / "two", images | split_tables), train, test)
    assert load_pairs(write_files(tmp_path / "two.zip", add_prefix("two", images | split_tables))) == [
        train,
        test,
    ]
    consistent_table = b"cat/3.png,cat\n007/9.png,007\ncat/1.PNG,cat\ncat/2020/may/2.JPG,cat"
    assert_pairs(
        write_files(tmp_path / "both", CLASS_FILES | {"list.csv": consistent_table}),
        [CLASS_PAIRS[3], *CLASS_PAIRS[:3]],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\n1.png,caf\u00e9".encode("cp1252"), "Row 2 .*CSV UTF-8"),
        ("path,label\n1.png,a".encode("utf-16"), "CSV UTF-8"),
        ("path,label\n1.png,a".encode("utf-16-le"), "CSV UTF-8"),
        (b"", "is empty"),
        (b"path,label\n", "no rows below its header"),
        (b"Title\n\npath,label\n1.png,a\n9.png,b", r"9\.png in row 5"),
        (b"9.png;a\n1.png;b", r"9\.png in row 1"),
        (b"1.png,\n2.png,b", "no label in row 1"),
        (b"path,label\n1.png,a\n2.png", "no label in row 3"),
        (b"path,label\n,a", "no path in row 2"),
        (b"path,label\n1.png,cat\n2.png,Cat", r"'cat' \(row 2 .* 'Cat' \(row 3 .* letter case"),
        (b"path,label\n1.png,a\n./1.png,b", "twice: in row 2 .* row 3"),
        (b"path,label\n1.png,a,b", "3 cells in row 2"),
        (b'path,label\n1.png,"a\n2.png,b', "Row 2 .* quotation mark"),
        (b'path,label\n1.png,"a\n2.png,b"', "row 2 .* several lines"),
        (b"path,label,split\n1.png,a,later", "split in row 2 .* 'later'"),
        (b"path,class,category\n1.png,a,b", "'class' and 'category'"),
        (b"path,width\n1.png,640", "no column named `label`.*--label-column"),
        (b"1.png,a,b", "no header that identifies"),
        (b"path,label\n3.heic,a", r"3\.heic"),
    ],
)
def test_invalid_table_raises(content, message, tmp_path):
    write_files(
        tmp_path, {"1.png": encode_pixel(1), "2.png": encode_pixel(2), "3.heic": b"", "list.csv": content}
    )
    assert_input_error(tmp_path / "list.csv", message)


def test_parquet_files_without_split_name_are_training_data(tmp_path):
    write_shard(tmp_path / "part-0.parquet", [encode_pixel(2), encode_pixel(1)], [1, 0], ["ant", "bee"])
    write_shard(tmp_path / "part-1.parquet", [encode_pixel(3)], [1], ["ant", "bee"])
    write_shard(tmp_path / "test.parquet", [encode_pixel(4)], [0], ["ant", "bee"])
    assert_pairs(tmp_path, [(2, "bee"), (1, "ant"), (3, "bee")], [(4, "ant")])
    assert_pairs(tmp_path / "test.parquet", [(4, "ant")])


@pytest.mark.parametrize(("train", "test"), [("Training", "Testing"), ("train", "dev"), ("all", "eval")])
def test_parquet_files_accept_split_aliases(train, test, tmp_path):
    write_shard(tmp_path / f"{train}.parquet", [encode_pixel(2), encode_pixel(1)], [1, 0], ["ant", "bee"])
    write_shard(tmp_path / f"{test}.parquet", [encode_pixel(4)], [0], ["ant", "bee"])
    assert_pairs(tmp_path, [(2, "bee"), (1, "ant")], [(4, "ant")])


@pytest.mark.parametrize(
    "column",
    [
        {"File_Name": [f"images\\{index}.png" for index in (2, 1, 0)]},
        {"image": [{"bytes": None, "path": f"images/{index}.png"} for index in (2, 1, 0)]},
        {"image": [encode_pixel(index) for index in (2, 1, 0)]},
    ],
)
def test_parquet_with_paths_or_plain_bytes_and_splits(column, tmp_path):
    write_files(tmp_path, {f"images/{index}.png": encode_pixel(index) for index in range(3)})
    table = pa.table(column | {"Class": [7, 7, 5], "split": ["train", "test", "train"]})
    pq.write_table(table, tmp_path / "all.parquet")
    for source in (tmp_path, tmp_path / "all.parquet"):
        assert_pairs(source, [(2, 7), (0, 5)], [(1, 7)])


def test_parquet_reports_row_of_missing_image(tmp_path):
    pq.write_table(pa.table({"path": ["gone.png"], "label": [1]}), tmp_path / "all.parquet")
    assert_input_error(tmp_path / "all.parquet", r"gone\.png in row 0")


def test_parquet_random_access_reads_once_in_bounded_memory(tmp_path, monkeypatch):
    images = [index.to_bytes(2, "big") * 5000 for index in range(1000)]
    write_shard(tmp_path / "all.parquet", images, range(1000))
    examples = open_examples(tmp_path / "all.parquet")
    tracemalloc.start()
    last_example = examples[-1]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last_example == (images[-1], 999) and peak_bytes < 2e6
    monkeypatch.setattr(pq, "ParquetFile", None)
    assert all(
        examples[index] == (images[index], index) for index in np.random.default_rng(0).permutation(1000)
    )


IMAGES, TARGETS = np.arange(3, dtype=np.uint8).reshape(3, 1, 1), np.array([5, 2, 5])


@pytest.mark.parametrize(
    ("arrays", "test"),
    [
        ({"images": IMAGES, "labels": TARGETS, "notes": np.array([{}])}, []),
        ({"X": IMAGES[..., None] / 255, "y": TARGETS.astype(np.float16)}, []),
        ({"arr_0": IMAGES, "arr_1": TARGETS}, []),
        ({"x_train": IMAGES, "y_train": TARGETS, "x_test": IMAGES[1:2], "y_test": TARGETS[1:2]}, [(1, 2)]),
        (
            {
                "train_images": IMAGES,
                "train_labels": TARGETS[:, None],
                "valX": IMAGES[:1],
                "valY": TARGETS[:1],
            },
            [(0, 5)],
        ),
    ],
)
def test_npz_key_conventions(arrays, test, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    for source in (tmp_path, tmp_path / "a.npz"):
        assert_pairs(source, [(0, 5), (1, 2), (2, 5)], test)


def test_npz_with_channels_first_and_named_classes(tmp_path):
    images = make_images([0, 1])
    np.savez(tmp_path / "a.npz", x=images.transpose(0, 3, 1, 2), y=np.array([b"b", b"a"]))
    dataset = load_dataset(str(tmp_path / "a.npz"))
    assert (dataset.classes, dataset.train.labels.tolist()) == (["a", "b"], [1, 0])
    assert np.array_equal(dataset.train.images, images)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": TARGETS.astype(object)}, "`y` is pickled"),
        ({"x": IMAGES, "y": TARGETS[:2]}, "3 images for 2 labels"),
        ({"x": IMAGES}, "no labels for `x`"),
        ({"x": IMAGES, "images": IMAGES, "y": TARGETS}, "Both `x` and `images`"),
        ({"a": IMAGES, "b": TARGETS}, "`images` and `labels`"),
        ({"x": IMAGES[:, 0], "y": TARGETS}, "N x H x W"),
        ({"x": IMAGES * 100.0, "y": TARGETS}, "floats from 0 to 1"),
        ({"x": IMAGES, "y": np.eye(3)}, "one per image"),
        ({"x": IMAGES, "y": TARGETS / 2}, "label 0 is 2.5"),
        ({"x": IMAGES[:0], "y": TARGETS[:0]}, "no training images"),
    ],
)
def test_invalid_npz_raises(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    assert_input_error(tmp_path / "a.npz", rf"a\.npz.*{message}")


def test_unreadable_path_raises(tmp_path):
    write_files(tmp_path, {"a.npz": pickle.dumps({"x": IMAGES, "y": TARGETS}), "b.zip": b""})
    for name, message in {"a.npz": "not an .npz", "b.zip": "not an archive", "c": "does not exist"}.items():
        with pytest.raises(InputError, match=message):
            open_examples(tmp_path / name)


def test_find_photos_lists_files_and_directories(tmp_path):
    write_files(
        tmp_path, add_prefix("all", CLASS_FILES | SYSTEM_FILES) | {"odd.name": b"", "phone/1.heic": b""}
    )
    found_files = find_photos([tmp_path / "odd.name", tmp_path / "all"])
    assert found_files == [tmp_path / "odd.name", *(tmp_path / "all" / name for name in CLASS_FILES)]
    assert find_photos([tmp_path / "phone"]) == [tmp_path / "phone/1.heic"]
    for name, message in {"gone": "gone does not", "all/notes": "no images in"}.items():
        with pytest.raises(InputError, match=message):
            find_photos([tmp_path / "all", tmp_path / name])


@pytest.mark.parametrize("split", ["test", "val"])
def test_held_out_examples_replace_the_training_split_if_they_exist(split, tmp_path):
    write_files(tmp_path / "photos", {"train/a/1.png": encode_pixel(1), f"{split}/b/2.png": encode_pixel(2)})
    write_shard(tmp_path / "shards/train.parquet", [encode_pixel(1)], [0], ["a", "b"])
    write_shard(tmp_path / f"shards/{split}.parquet", [encode_pixel(2)], [1], ["a", "b"])
    training_arrays = {"x_train": IMAGES[:1], "y_train": ["a"]}
    np.savez(tmp_path / "both.npz", **training_arrays, **{f"x_{split}": IMAGES[:1], f"y_{split}": ["b"]})
    np.savez(tmp_path / "train.npz", **training_arrays)
    for name in ("photos", "shards", "both.npz"):
        assert open_examples(tmp_path / name, held_out=True).labels == ["b"]
    assert open_examples(tmp_path / "shards", held_out=True)[0][0] == encode_pixel(2)
    for name in ("photos/train", "shards/train.parquet", "train.npz"):
        assert open_examples(tmp_path / name, held_out=True).labels == ["a"]


def test_prediction_table_skips_unknown_photos_and_ignores_candidates(tmp_path):
    header = b"path,label,confidence,novelty,candidate_1,confidence_1\n"
    rows = [b'"1.png","",0.5,3.0,"train",0.5\n', b'"2.png","test",0.9,0.1,"test",0.9\n']
    files = {"all.csv": header + b"".join(rows), "none.csv": header + rows[0]}
    write_files(tmp_path, files | {"1.png": encode_pixel(1), "2.png": encode_pixel(2)})
    assert open_pairs(tmp_path / "all.csv") == [(2, "test")]
    with pytest.raises(InputError, match="no training images with labels"):
        open_examples(tmp_path / "none.csv")
