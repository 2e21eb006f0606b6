"""Data sets as Kaggle, Roboflow, fastai, Hugging Face, Label Studio and `predict` write them."""

import gzip
import json
import os
import tarfile
import zipfile
from io import BytesIO, StringIO
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import (
    add_prefix,
    assert_input_error,
    assert_pairs,
    encode_pixel,
    load_pairs,
    open_pairs,
    write_files,
)
from helpers import encode_png, write_shard
from hypothesis import given
from hypothesis import strategies as st

from steadylearn.data import search
from steadylearn.data.layouts.base import Contents, Copy, DatasetSummary, Sample
from steadylearn.data.own import open_examples
from steadylearn.data.sources import load_dataset
from steadylearn.filesystem import write_csv

TRAIN, TEST = [(1, "ash"), (2, "ash"), (3, "elm")], [(9, "elm")]
NUMERIC_TRAIN = [(1, "0"), (2, "0"), (3, "1")]


def make_class_files(directory, pairs=TRAIN):
    return {f"{directory}/{label}/{value}.png": encode_pixel(value) for value, label in pairs}


def make_flat_files(directory, pairs=TRAIN, name="{}.png"):
    return {f"{directory}/{name.format(value)}": encode_pixel(value) for value, _ in pairs}


def format_rows(header, row, pairs=TRAIN):
    return "\n".join([header, *(row.format(*pair) for pair in pairs)]).lstrip("\n") + "\n"


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def encode_workbook(**sheets):
    workbook, content = openpyxl.Workbook(), BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()


def encode_zip(files):
    content = BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def make_nested_files(outer_names, inner_names):
    return {f"{outer}/{inner}/1.png": encode_pixel(1) for outer in outer_names for inner in inner_names}


def make_files_in_classes(directory, pairs=TRAIN):
    return {f"{directory.format(label)}/{value}.png": encode_pixel(value) for value, label in pairs}


def make_split_table(column, train_value, test_value):
    table = format_rows(f"path,label,{column}", f"{{}}.png,{{}},{train_value}") + f"9.png,elm,{test_value}"
    return IMAGES_WITH_TEST | {"labels.csv": table}


def make_label_table(*labels):
    return IMAGES | {"labels.csv": format_rows("id,labels", '{},"{}"', enumerate(labels, 1))}


def make_label_studio_task(image, *annotations):
    results = (
        [{"from_name": "tree", "type": "choices", "value": {"choices": choices}}] for choices in annotations
    )
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": result} for result in results]}


IMAGES = make_flat_files("images")
IMAGES_WITH_TEST = make_flat_files("images", TRAIN + TEST)
# The test image has the name of a training image.
KAGGLE_IMAGES = make_flat_files("train_images") | {"test_images/1.png": encode_pixel(9)}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("Training Data", "Testing Data"),
        ("TrainSet", "validationset"),
        ("train2017", "val2017"),
        ("train_v2", "test_v2"),
        ("train/train", "test/test"),
        ("train/images", "valid/images"),
        ("train/train", "train/val"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("trees-train", "trees-test"),
        ("trn", "tst"),
        ("train_val", "test"),
        ("archive/trees/trees/train", "archive/trees/trees/test"),
        ("images/train", "images/test"),
    ],
)
def test_split_directories_are_not_classes(train, test, tmp_path):
    files = make_class_files(train) | make_class_files(test, TEST)
    assert_pairs(write_files(tmp_path / "trees", files), TRAIN, TEST)


@pytest.mark.parametrize(
    "names",
    [
        ("car", "train"),
        ("invalid", "valid"),
        ("fake", "valid"),
        ("test_tube", "train_station"),
        ("bullet_train", "bus"),
        ("drawings", "photos"),
    ],
)
def test_class_names_that_resemble_splits(names, tmp_path):
    pairs = list(enumerate(names))
    assert_pairs(write_files(tmp_path / "plain", make_class_files(".", pairs)), pairs)
    assert_pairs(write_files(tmp_path / "nested", make_class_files("train", pairs)), pairs)


SPLIT_CLASSES = make_class_files("train") | make_class_files("val", TEST)
PATIENT_IMAGES = make_flat_files("p01", TRAIN[:1]) | make_flat_files("p02", TRAIN[1:])
TABLE = format_rows("path,label", "{}.png,{}")
BOTH_CLASSES_TEST = [(8, "ash"), *TEST]
LAYOUT_CASES = {
    "splits named after their class": (
        make_files_in_classes("{0}/{0}_train") | make_files_in_classes("{0}/{0}_test", BOTH_CLASSES_TEST),
        TRAIN,
        BOTH_CLASSES_TEST,
    ),
    "splits inside training classes": (
        make_class_files("train") | make_files_in_classes("train/{}/val", BOTH_CLASSES_TEST),
        TRAIN,
        BOTH_CLASSES_TEST,
    ),
    "abbreviations inside one class": (
        {"ash/dev/1.png": encode_pixel(1), "ash/pred/a/2.png": encode_pixel(2), "elm/3.png": encode_pixel(3)},
        TRAIN,
        [],
    ),
    **{
        f"same subdirectories in {names[0]} and {names[1]}": (
            make_nested_files(names, ["day", "night", "pred"]),
            [(1, name) for name in names for _ in range(3)],
            [],
        )
        for names in [("ash", "elm"), ("001", "002"), ("bus_stop", "train_station")]
    },
    "roboflow unlabeled directory": (SPLIT_CLASSES | make_flat_files("train/Unlabeled", TEST), TRAIN, TEST),
    "mask directories and image metadata": (
        make_files_in_classes("{}/images")
        | make_files_in_classes("{}/lung masks")
        | {"ash.metadata.csv": "FILE NAME,FORMAT,SIZE\n1,PNG,256*256\n2,PNG,256*256"},
        TRAIN,
        [],
    ),
    "mask files": (make_class_files(".") | {"ash/1_mask.png": encode_pixel(0)}, TRAIN, []),
    "photos of masks": (
        make_class_files(".", TRAIN[::2]) | {"ash/mask/2_mask.png": encode_pixel(2)},
        TRAIN,
        [],
    ),
    "image without a suffix": (make_class_files(".", TRAIN[:2]) | {"elm/a1b2": encode_pixel(3)}, TRAIN, []),
    "source archive, features and configuration": (
        make_class_files(".")
        | {"trees.zip": encode_zip(make_class_files("trees")), "data.pkl": b"", "data.yaml": "nc: 2"},
        TRAIN,
        [],
    ),
    **{
        name: (PATIENT_IMAGES | {name: content}, TRAIN, [])
        for name, content in {
            "labels.csv.gz": gzip.compress(TABLE.encode()),
            "labels.csv.zip": encode_zip({"labels.csv": TABLE}),
            "labels.tab": TABLE.replace(",", "\t"),
            "labels": TABLE,
            "labels_for_submission.csv": TABLE,
            "train.lst": format_rows("", "{}.png {}"),
        }.items()
    },
    "table next to its zip": (
        IMAGES | {"labels.csv": TABLE, "labels.csv.zip": encode_zip({"labels.csv": TABLE})},
        TRAIN,
        [],
    ),
    "table over images and test": (
        IMAGES | make_flat_files("test", TEST) | {"labels.csv": TABLE + "test/9.png,elm"},
        TRAIN,
        TEST,
    ),
    "table over prefixed splits": (
        make_flat_files("seg_train")
        | make_flat_files("seg_test", TEST)
        | {"labels.csv": TABLE + "9.png,elm"},
        TRAIN,
        TEST,
    ),
    "redundant trainval list": (
        IMAGES_WITH_TEST | {"train.csv": TABLE, "val.csv": "9.png,elm", "trainval.csv": TABLE + "9.png,elm"},
        TRAIN,
        TEST,
    ),
    "class indices for class directories": (
        make_class_files(".") | {"all.txt": "ash/1.png 0\nash/2.png 0\nelm/3.png 1"},
        NUMERIC_TRAIN,
        [],
    ),
    "in_test": (make_split_table("in_test", 0, 1), TRAIN, TEST),
    "use_for_training": (make_split_table("use_for_training", 1, 0), TRAIN, TEST),
    "abbreviated split names": (make_split_table("subset", "trn", "tst"), TRAIN, TEST),
    "unrelated status": (make_split_table("status", "valid", ""), TRAIN + TEST, []),
    "unrelated flag": (make_split_table("invalid", 0, 1), TRAIN + TEST, []),
    "list literals": (make_label_table("['ash']", "ash", "['elm']"), TRAIN, []),
    "mixed json types": (
        IMAGES | {"labels.json": json.dumps({"1.png": 0, "2.png": "0", "3.png": 1})},
        NUMERIC_TRAIN,
        [],
    ),
    "splits inside classes": (
        {f"{label}/train/{value}.png": encode_pixel(value) for value, label in TRAIN}
        | make_flat_files("elm/test", TEST),
        TRAIN,
        TEST,
    ),
    "generic wrapper": (make_class_files("images"), TRAIN, []),
    "unlabeled test": (SPLIT_CLASSES | make_flat_files("test/test", [(7, "")]), TRAIN, TEST),
    "prediction directory": (SPLIT_CLASSES | make_flat_files("single_prediction", [(7, "")]), TRAIN, TEST),
    "unrelated files": (
        SPLIT_CLASSES
        | {
            "README.txt": "See 1.png for an example, or the paper.",
            "classes.csv": "id,label\n1,ash\n2,elm",
            "dataset-metadata.json": '{"title": "Trees", "id": "a/b"}',
            "sizes.csv": "path,width,height\ntrain/ash/1.png,1,1",
            "train/ash/1.json": '{"image": "1.png", "label": "oak"}',
            "sample_submission.csv": "id,label\n9,ash",
        },
        TRAIN,
        TEST,
    ),
    "kaggle ids": (
        KAGGLE_IMAGES
        | {"train.csv": format_rows("id_code,diagnosis", "{},{}"), "test.csv": "id_code,age\n1,50"},
        TRAIN,
        [],
    ),
    "kaggle file names": (
        KAGGLE_IMAGES
        | {"labels.csv": format_rows("id,image,breed", "7,{}.png,{}"), "test.csv": "image\n1.png"},
        TRAIN,
        [],
    ),
    "kaggle labeled test": (
        KAGGLE_IMAGES
        | {"trainLabels.csv": format_rows("id,label", "{},{}"), "testLabels.csv": "id,label\n1,elm"},
        TRAIN,
        TEST,
    ),
    "kaggle binary target": (
        IMAGES | {"train.csv": format_rows("id,has_leaves", "{}.png,{}", NUMERIC_TRAIN)},
        NUMERIC_TRAIN,
        [],
    ),
    "kaggle image parts and masks": (
        make_flat_files("ham_part_1", TRAIN[:1], "ISIC_{}.png")
        | make_flat_files("ham_part_2", TRAIN[1:], "ISIC_{}.png")
        | {"ham_metadata.csv": format_rows("lesion_id,image_id,dx,age", "L1,ISIC_{},{},5")},
        TRAIN,
        [],
    ),
    "masks with the same names": (
        IMAGES | {"masks/1.png": encode_pixel(0), "labels.csv": format_rows("filename,label", "{}.png,{}")},
        TRAIN,
        [],
    ),
    "ids without their leading zeros": (
        make_flat_files("images", name="{:03}.png") | {"labels.csv": format_rows("id,label", "{}.0,{}")},
        TRAIN,
        [],
    ),
    "absolute paths of another machine": (
        IMAGES | {"labels.csv": format_rows("path,label", "/kaggle/input/trees/images/{}.png,{}")},
        TRAIN,
        [],
    ),
    "numeric labels": (
        IMAGES | {"labels.csv": "path,label\n1.png,0.0\n2.png,0\n3.png,1.0"},
        NUMERIC_TRAIN,
        [],
    ),
    "one table for all split directories": (
        SPLIT_CLASSES | {"all.csv": format_rows("path,label", "train/{1}/{0}.png,{1}") + "val/elm/9.png,elm"},
        TRAIN,
        TEST,
    ),
    "class directories and a test table": (
        make_class_files("train") | make_flat_files("test", TEST) | {"test.csv": "file,class\n9.png,elm"},
        TRAIN,
        TEST,
    ),
    "metadata.jsonl": (
        IMAGES
        | {
            "metadata.jsonl": format_json_lines(
                {"file_name": f"images/{value}.png", "label": [label]} for value, label in TRAIN
            )
        },
        TRAIN,
        [],
    ),
    "metadata.csv in splits": (
        make_flat_files("data/train/images")
        | make_flat_files("data/test", TEST)
        | {
            "data/train/metadata.csv": format_rows("file_name,label", "images/{}.png,{}"),
            "data/test/metadata.csv": "file_name,label\n9.png,elm",
        },
        TRAIN,
        TEST,
    ),
    "roboflow one-hot": (
        make_flat_files("train", [*TRAIN, (4, "")])
        | make_flat_files("valid", TEST)
        | {
            "train/_classes.csv": "filename, Unlabeled, ash, elm\n1.png, 0, 1, 0\n"
            "2.png, 0, 1, 0\n3.png, 0, 0, 1\n4.png, 1, 0, 0",
            "valid/_classes.csv": "filename, ash, elm\n9.png, 0, 1",
        },
        TRAIN,
        TEST,
    ),
    "one-hot with reserved class names": (
        IMAGES | {"truth.csv": "image,target,train\n1,1.0,0.0\n2,1.0,0.0\n3,0.0,1.0"},
        [(1, "target"), (2, "target"), (3, "train")],
        [],
    ),
    "one-hot with numeric class names": (
        IMAGES | {"truth.csv": "id,0,1\n1,1,0\n2,1,0\n3,0,1"},
        NUMERIC_TRAIN,
        [],
    ),
    "fastai is_valid": (
        IMAGES_WITH_TEST
        | {
            "labels.csv": format_rows("name,label,is_valid", "images/{}.png,{},False")
            + "images/9.png,elm,True"
        },
        TRAIN,
        TEST,
    ),
    "is_train": (
        IMAGES_WITH_TEST | {"labels.csv": format_rows("name,label,is_train", "{},{},1") + "9,elm,0"},
        TRAIN,
        TEST,
    ),
    "split column with an unusual name": (
        IMAGES_WITH_TEST
        | {"labels.csv": format_rows("path,label,group", "{}.png,{},Training") + "9.png,elm,PublicTest"},
        TRAIN,
        TEST,
    ),
    "imagenette": (
        make_class_files("train", [(1, "n01440764")])
        | make_class_files("val", [(9, "n01440764")])
        | {
            "noisy.csv": "path,noise_0,noise_50,is_valid\n"
            "train/n01440764/1.png,n01440764,x,False\nval/n01440764/9.png,n01440764,x,True"
        },
        [(1, "n01440764")],
        [(9, "n01440764")],
    ),
    "path label lists": (
        make_flat_files("my images", TRAIN + TEST)
        | {
            "lists/train.txt": "# Trees\n" + format_rows("", "my images/{}.png  {}"),
            "lists/val.txt": "my images/9.png elm",
        },
        TRAIN,
        TEST,
    ),
    "path label split list": (
        IMAGES_WITH_TEST | {"all.txt": "1.png ash train\n3.png bullet train train\n9.png ash val"},
        [(1, "ash"), (3, "bullet train")],
        [(9, "ash")],
    ),
    "split lists for class directories": (
        make_class_files("images", TRAIN + TEST)
        | {
            "meta/train.txt": format_rows("", "{1}/{0}"),
            "meta/test.txt": "elm/9\n",
            "meta/test.json": '{"elm": ["elm/9"]}',
        },
        TRAIN,
        TEST,
    ),
    "one table with split lists": (
        make_flat_files("images", [*TRAIN, *TEST, (7, "")])
        | {"labels.csv": format_rows("id,label", "{},{}", [*TRAIN, *TEST, (7, "oak")])}
        | {"train.txt": format_rows("", "{}.png"), "val.txt": "9.png"},
        TRAIN,
        TEST,
    ),
    "one table that includes the test table": (
        IMAGES_WITH_TEST
        | {"labels.csv": format_rows("id,label", "{},{}", TRAIN + TEST), "test.csv": "id,label\n9,elm"},
        TRAIN,
        TEST,
    ),
    "one-hot from numpy": (
        IMAGES | {"truth.csv": "id,ash,elm\n1,1.0e+00,0.0e+00\n2,1,0\n3,0,1.00"},
        TRAIN,
        [],
    ),
    "test list only": (make_class_files(".", TRAIN + TEST) | {"test.txt": "elm/9.png"}, TRAIN, TEST),
    "label studio json": (
        IMAGES_WITH_TEST
        | {
            "project-1.json": json.dumps(
                [
                    make_label_studio_task("/data/upload/1/0a1b2c3d-1.png", ["ash"], ["ash"]),
                    make_label_studio_task("/data/local-files/?d=trees%2Fimages%2F2.png", ["ash"]),
                    make_label_studio_task("s3://bucket/3.png", ["elm"]),
                    make_label_studio_task("/data/upload/1/0a1b2c3d-9.png"),
                ]
            )
        },
        TRAIN,
        [],
    ),
    "label studio csv": (
        IMAGES_WITH_TEST
        | {
            "project-1.csv": format_rows(
                "annotation_id,annotator,tree,id,image,lead_time",
                "5,1,{1},9,/data/upload/1/0a1b2c3d-{0}.png,2.5",
            )
            + ",,,8,/data/upload/1/0a1b2c3d-9.png,"
        },
        TRAIN,
        [],
    ),
    "json mapping": (
        IMAGES | {"labels.json": json.dumps({f"{value}.png": label for value, label in TRAIN})},
        TRAIN,
        [],
    ),
    "coco": (
        IMAGES
        | {
            "annotations.json": json.dumps(
                {
                    "images": [{"id": value, "file_name": f"{value}.png"} for value, _ in TRAIN],
                    "categories": [{"id": 5, "name": "ash"}, {"id": 6, "name": "elm"}],
                    "annotations": [
                        {"image_id": value, "category_id": 5 + (label == "elm")} for value, label in TRAIN
                    ],
                }
            )
        },
        TRAIN,
        [],
    ),
    "workbook": (
        IMAGES
        | {
            "~$labels.xlsx": "lock",
            "labels.xlsx": encode_workbook(
                Notes=[["Name", "Date"], ["A", "B", "C"]],
                Data=[["Survey"], [], ["ID", "Class"], [1, 0], [2, 0.0], [3, 1]],
            ),
        },
        NUMERIC_TRAIN,
        [],
    ),
    "workbook with split sheets": (
        IMAGES_WITH_TEST
        | {"labels.xlsx": encode_workbook(Train=[["id", "label"], *TRAIN], Test=[["id", "label"], *TEST])},
        TRAIN,
        TEST,
    ),
}


@pytest.mark.parametrize("case", LAYOUT_CASES)
def test_layout_gives_expected_examples_unpacked_and_archived(case, tmp_path):
    files, train, test = LAYOUT_CASES[case]
    assert_pairs(write_files(tmp_path / "trees", files), train, test)
    assert open_pairs(write_files(tmp_path / "trees.zip", add_prefix("trees", files))) == train


PREDICTIONS = {"test_predictions.csv": 'path,label,confidence\n"test/9.png","ash",0.5'}
ERROR_CASES = {
    **{
        f"partitions {names[0]}": (
            make_nested_files(names, ["ash", "elm"]),
            "or their subdirectories ash, elm",
        )
        for names in [
            ("imagesTr", "imagesTs"),
            ("petstrain", "petstest"),
            ("fold1", "fold2"),
            ("color", "segmented"),
        ]
    },
    "classes inside patients": (make_nested_files(["8863", "8864"], "01"), "or their subdirectories 0, 1"),
    "classes inside domains": (
        make_nested_files(["art", "cartoon"], "abcde"),
        "or their subdirectories a, b",
    ),
    "split inside train": (
        make_nested_files(["train/train", "train/val", "train/extra"], ["ash", "elm"]),
        "val may be one class, or a split",
    ),
    "copy next to the classes": (make_class_files(".") | make_class_files("trees"), "trees may be one class"),
    "images and masks in train": (
        add_prefix("train", IMAGES | make_flat_files("masks")),
        "do not look like class",
    ),
    "split inside one class": (
        make_class_files(".") | make_flat_files("ash/test", TEST),
        "test may be a split",
    ),
    "flat siblings": (
        make_flat_files("train_ticket") | make_flat_files("test_ticket"),
        "may be classes, or splits",
    ),
    "archived class": (
        make_class_files(".", TRAIN[:1]) | {"oak.zip": encode_zip({"oak/5.png": b""})},
        r"oak\.zip contains images",
    ),
    "attribute table": (
        make_class_files(".") | {"quality.csv": "path,blurry\n1.png,0\n2.png,1\n3.png,0"},
        r"quality\.csv may give their images other labels",
    ),
    "constant attribute": (
        make_class_files(".") | {"metadata.csv": format_rows("file_name,verified", "{}.png,True")},
        "may give their images other labels",
    ),
    "split flags without a header": (
        IMAGES | {"train_test_split.txt": format_rows("", "{}.png {}", NUMERIC_TRAIN)},
        "may be labels or splits",
    ),
    "split codes": (make_split_table("partition", 0, 2), "split in row 2 .* '0'"),
    "only test rows marked": (make_split_table("mode", "", "test"), "split in row 2 .* column 'mode'"),
    "unknown split value": (
        IMAGES | {"labels.csv": "id,label,type\n1,a,train\n2,a,test\n3,a,extra"},
        "split in row 4 .* 'extra'",
    ),
    "flag of two splits": (make_split_table("train_test", 1, 0), "'train_test' .* may mark a split"),
    **{
        f"test image for a missing id in {name}": (
            make_flat_files(directory, TRAIN[:2]) | make_flat_files("test", TRAIN[::2]) | {name: TABLE},
            r"Cannot find 1 of 3 .* 3\.png in row 4",
        )
        for directory, name in [("images", "train.csv"), ("train", "labels.csv")]
    },
    "image in two tables": (IMAGES | {"train.csv": TABLE, "val.csv": "3.png,elm"}, r"3\.png is listed twice"),
    "image in two split lists": (
        IMAGES | {"labels.csv": TABLE, "train.txt": format_rows("", "{}.png"), "val.txt": "3.png"},
        r"3\.png is listed twice",
    ),
    "image in two split rows": (
        IMAGES | {"labels.csv": "id,label,split\n1,a,train\n1,a,test"},
        "1 is listed twice",
    ),
    "yaml labels": (PATIENT_IMAGES | {"labels.yaml": format_rows("", "{}.png: {}")}, "Cannot read labels"),
    "matlab labels": (PATIENT_IMAGES | {"imagelabels.mat": b"MATLAB"}, "Cannot read labels"),
    "pipe-separated labels": (make_label_table("ash", "ash|oak", "elm"), "several labels per image"),
    "comma-separated labels": (make_label_table("ash", "ash, elm", "elm"), "several labels per image"),
    "array of labels": (make_label_table("['ash']", "['ash' 'elm']", "['elm']"), "2 labels in row 3"),
    "missing text label": (make_label_table("ash", "nan", "elm"), "no label in row 3"),
    "predictions next to classes": (
        SPLIT_CLASSES | make_flat_files("test", TEST) | PREDICTIONS,
        "columns that `predict` writes",
    ),
    "predictions next to a table": (
        IMAGES | make_flat_files("test", TEST) | {"train.csv": TABLE} | PREDICTIONS,
        "columns that `predict` writes",
    ),
    "flat training directory": (KAGGLE_IMAGES, "1.png has no label"),
    "only generic directories": (
        IMAGES | make_flat_files("masks"),
        "images, masks do not look like class names",
    ),
    "class or split": (
        make_class_files(".") | make_flat_files("test", TEST),
        "test, which looks like a split.*ash",
    ),
    "two data sets": (add_prefix("a", SPLIT_CLASSES) | add_prefix("b", SPLIT_CLASSES), "a may be one class"),
    "contradicting table": (
        make_class_files(".") | {"list.csv": format_rows("path,label", "{1}/{0}.png,elm")},
        r"class directories, and list\.csv gives their images other labels\. Pass",
    ),
    "unusual header": (
        make_class_files(".") | {"list.csv": format_rows("foto,art", "{}.png,oak")},
        "--label-column",
    ),
    "missing training image": (
        KAGGLE_IMAGES | {"test_images/5.png": b"", "train.csv": "id,label\n1,a\n5,a\n6,b"},
        "2 of 3 .* 5 in row 3 .* 6 in row 4",
    ),
    "image in another directory": (
        IMAGES | {"labels.csv": "path,label\nother/1.png,a"},
        "Cannot find 1 of 1",
    ),
    "ambiguous id": (
        IMAGES | {"images/1.jpg": b"", "labels.csv": "id,label\n1,a"},
        r"can be .*1\.jpg or .*1\.png",
    ),
    "multi-hot": (IMAGES | {"labels.csv": "file,a,b\n1.png,1,0\n2.png,1,1"}, "2 labels in row 3"),
    "empty one-hot row": (IMAGES | {"labels.csv": "file,a,b\n1.png,1,0\n2.png,0,0"}, "no label in row 3"),
    "space-separated labels": (
        make_flat_files("images", enumerate("abcd")) | {"labels.csv": "id,tags\n0,a\n1,b\n2,a b\n3,b a"},
        "several labels per image",
    ),
    "annotators disagree": (
        IMAGES | {"tasks.json": json.dumps([make_label_studio_task("1.png", ["a"], ["b"])])},
        "listed twice",
    ),
    "numbered image list": (IMAGES | {"images.txt": format_rows("", "{0} {0}.png")}, "no header"),
    "unsupported json": (
        make_class_files(".") | {"a.json": '{"a": {"b": ["1.png", "2.png"]}}'},
        "unsupported structure",
    ),
    "unsupported xml": (make_class_files(".") | {"a.xml": '<a b="1.png" c="2.png"/>'}, "export it as CSV"),
    "truncated json lines": (IMAGES | {"metadata.jsonl": '{"file_name": "1.png", "lab'}, "as JSON.*line 1"),
    "invalid one-hot cell": (
        IMAGES | {"labels.csv": "file,a,b\n1.png,1,0\n2.png,x,1"},
        "0 or 1 in row 3 .* 'x'",
    ),
    "flags next to an unusual label": (
        IMAGES | {"labels.csv": "file,art,a,b\n1.png,x,1,0\n2.png,x,0,1"},
        "--label-column",
    ),
    "missing numeric label": (
        IMAGES | {"labels.csv": "path,label\n1.png,1.0\n2.png,nan"},
        "no label in row 3",
    ),
    "unusual header with ids": (
        make_class_files(".") | {"list.csv": format_rows("nr,art", "{},oak")},
        "--label-column",
    ),
    "two levels of classes": (
        make_class_files("train/trees") | make_class_files("test/trees", TEST),
        "trees may be one class",
    ),
    "images next to classes": (
        make_class_files(".") | make_flat_files("images", TEST),
        "images may be a class",
    ),
    "bounding box annotations": (
        IMAGES
        | {
            "tasks.json": json.dumps(
                [{"id": 4, "data": {"image": "1.png"}, "annotations": [{"result": [{"value": {"x": 1}}]}]}]
            )
        },
        "Task 4 .* without `choices`",
    ),
    "ambiguous flag": (IMAGES | {"labels.csv": "path,label,valid\n1.png,a,True"}, "name it `is_valid`"),
}


@pytest.mark.parametrize("case", ERROR_CASES)
def test_ambiguous_or_malformed_layout_raises(case, tmp_path):
    files, message = ERROR_CASES[case]
    assert_input_error(write_files(tmp_path, files), message)


@pytest.mark.skipif(os.name == "nt", reason="Symbolic links require privileges")
def test_links_in_a_tar_give_the_same_examples_as_in_a_directory(tmp_path):
    directory, archive = (
        Path(write_files(tmp_path / "trees", make_class_files("."))),
        tmp_path / "trees.tar.gz",
    )

    def write_archive():
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(directory, "trees")

    (directory / "ash/4.png").hardlink_to(directory / "ash/1.png")
    (directory / "elm/5.png").symlink_to("../ash/4.png")
    (directory / "oak").symlink_to("elm")
    write_archive()
    expected = [(1, "ash"), (2, "ash"), (1, "ash"), (3, "elm"), (1, "elm"), (3, "oak"), (1, "oak")]
    assert open_pairs(archive) == open_pairs(directory) == expected
    (directory / "ash/6.png").symlink_to("../../outside.png")
    write_archive()
    assert_input_error(archive, r"6\.png is a link to outside\.png")


def test_zip_names_are_utf8_without_the_flag(tmp_path):
    content = encode_zip(make_class_files(".", [(1, "cafXX"), (2, "tea")]))
    (tmp_path / "a.zip").write_bytes(content.replace(b"cafXX", "caf\u00e9".encode()))
    assert open_pairs(tmp_path / "a.zip") == [(1, "caf\u00e9"), (2, "tea")]


@pytest.mark.parametrize(("large_image_count", "expected_side"), [(8, 64), (1, 4)])
def test_leading_thumbnails_do_not_set_the_size(large_image_count, expected_side, tmp_path):
    images = [encode_png(np.zeros((side, side), np.uint8)) for side in [4] * 16 + [64] * large_image_count]
    write_files(tmp_path / "files", {f"ash/{index:02}.png": image for index, image in enumerate(images)})
    write_shard(tmp_path / "shards/train-0.parquet", images[:16], [0] * 16)
    write_shard(tmp_path / "shards/train-1.parquet", images[16:], [0] * large_image_count)
    for name in ("files", "shards"):
        assert load_dataset(str(tmp_path / name)).train.images.shape[1:3] == (expected_side, expected_side)


def test_column_arguments_select_columns(tmp_path):
    table = format_rows("foto,art,label", "{},{},x")
    write_files(tmp_path, IMAGES | {"liste.csv": table} | make_class_files("classes/train"))
    source = write_files(tmp_path / "set", IMAGES | {"liste.csv": table})
    for path in (source, f"{source}/liste.csv"):
        assert_pairs(path, TRAIN, path_column="foto", label_column="Art")
        assert_pairs(path, [(value, "x") for value, _ in TRAIN], path_column="foto")
        assert_input_error(
            path, "label_column='farbe' is not a column", path_column="foto", label_column="farbe"
        )
    assert_input_error(tmp_path / "classes", "require a label file", label_column="art")


def test_summary_names_label_files_and_excluded_splits(tmp_path):
    table = format_rows("id,label,is_valid", "{},{},0", TRAIN[:2]) + "3,ash,1"
    write_files(tmp_path, KAGGLE_IMAGES | {"train.csv": table})
    layout, files, splits = (
        "images listed in a label file",
        (tmp_path / "train.csv",),
        ("train", "val", "test"),
    )
    assert open_examples(tmp_path).summary == DatasetSummary(layout, files, splits, ("val", "test"))
    assert search.detect_dataset(tmp_path).summarize() == DatasetSummary(layout, files, splits, ("test",))


def test_tar_members_are_read_in_any_order(tmp_path):
    archive = write_files(tmp_path / "trees.tar.gz", dict(reversed(SPLIT_CLASSES.items())))
    assert open_pairs(archive) == TRAIN
    assert open_examples(Path(archive)).get_origin(2) == f"{archive}/train/elm/3.png"


def test_parquet_with_float_labels_flags_and_unlabeled_test(tmp_path):
    columns = {"foto": ["1", "2", "9"], "art": [0.0, 1.0, 1.0], "is_valid": [False, False, True]}
    write_files(tmp_path / "paths", IMAGES_WITH_TEST)
    pq.write_table(pa.table(columns), tmp_path / "paths/train.parquet")
    assert_pairs(tmp_path / "paths", [(1, 0), (2, 1)], [(9, 1)], path_column="foto", label_column="art")
    for split, (value, label) in {"train": (1, 0), "validation": (2, 0), "test": (3, -1)}.items():
        write_shard(tmp_path / f"hub/{split}.parquet", [encode_pixel(value)], [label], ["ash"])
    assert_pairs(tmp_path / "hub", [(1, "ash")], [(2, "ash")])
    assert search.detect_dataset(tmp_path / "hub").summarize().excluded_splits == ("test",)


PREDICTED_PATHS = ["=train/1.png", "test/a, b.png", "train/'+3.png"]
PREDICTED_LABELS = [
    "+1",
    "-1",
    "'+1",
    "1.0",
    "1",
    "007",
    "a",
    "A",
    " a",
    "a b",
    'say "a"',
    "x;y",
    "label",
    "a\nb",
]


@pytest.fixture(scope="module")
def prediction_directory(tmp_path_factory):
    return Path(write_files(tmp_path_factory.mktemp("predictions"), dict.fromkeys(PREDICTED_PATHS, b"")))


@given(
    st.lists(st.sampled_from(PREDICTED_LABELS), min_size=3, max_size=3), st.sampled_from([".csv", ".jsonl"])
)
def test_predictions_read_back_as_the_same_paths_and_labels(prediction_directory, labels, suffix):
    header, text = ["path", "label", "confidence", "test", "valid"], StringIO()
    rows = [[path, label, 1.0, 1.0, 0.0] for path, label in zip(PREDICTED_PATHS, labels, strict=True)]
    if suffix == ".csv":
        text.write("\ufeff" + ",".join(header) + "\n")
        write_csv(rows, text)
    else:
        text.write(format_json_lines(dict(zip(header, row, strict=True)) for row in rows))
    write_files(prediction_directory, {f"predictions{suffix}": text.getvalue()})
    examples = open_examples(prediction_directory / f"predictions{suffix}")
    assert list(examples) == [(prediction_directory / path, label) for path, label, *_ in rows]


def test_redirected_predictions_are_relative_to_working_directory(tmp_path, monkeypatch):
    write_files(tmp_path, IMAGES | {"output/a.csv": 'path,label,confidence\n"images/1.png","ash",0.5'})
    monkeypatch.chdir(tmp_path)
    assert open_pairs("output/a.csv") == [(1, "ash")]


def test_custom_layout_is_detected(tmp_path, monkeypatch):
    class MarkerLayout(Copy):
        @classmethod
        def at(cls, tree, directory):
            return cls(tree, directory) if tree.is_file(directory / "marker") else None

        def files(self, name):
            return [self.root / "marker"]

        def read(self, name):
            samples = [Sample("train", 0, encode_pixel(5), "marker")]
            return Contents((), {"train": ["ash"], "test": []}, (1, 1, 1), samples)

    monkeypatch.setattr(search, "LAYOUTS", (*search.LAYOUTS, MarkerLayout))
    assert load_pairs(write_files(tmp_path, {"nested/marker": b""})) == [[(5, "ash")], []]
