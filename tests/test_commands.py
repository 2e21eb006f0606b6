"""The `learn`, `predict` and `export` commands."""

import json
import re
import shlex
import threading
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from command_helpers import read_all_files, read_csv_rows, run_command, write_classes
from helpers import TIMM_MODEL, make_images
from PIL import Image
from typer.testing import CliRunner

from steadylearn import Learner
from steadylearn.cli import app, common, learn
from steadylearn.cli.datasets import match_dataset_labels
from steadylearn.data.own import open_examples
from steadylearn.data.progress import ProgressBar

SMALL_LEARNER_OPTIONS = ["--backbone", "linear", "--memory", "20"]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained_model():
    """Create the learner `model` from the class directories `pets/cat` and `pets/dog`."""
    run_command("learn", "model", write_classes("pets", {"cat": 0, "dog": 1}), *SMALL_LEARNER_OPTIONS)


def test_learn_creates_then_updates_and_predict_escapes_formulas():
    run_command("learn", "model", write_classes("./-first", {"=1+1": 0, "é;@x": 1}), *SMALL_LEARNER_OPTIONS)
    result = run_command(
        "learn", "model", write_classes("second", {"007": 2, "=1+1": 0}), *SMALL_LEARNER_OPTIONS
    )
    assert "New classes: '007'\n" in result.stdout and "3 classes, 1 of them new" in result.stdout
    run_command("predict", "model", "./-first", "second/007/0.PNG", "--out", "out.CSV")
    rows = read_csv_rows("out.CSV")
    assert [row["label"] for row in rows] == ["'=1+1"] * 4 + ["é;@x"] * 4 + ["007"]
    assert rows[0]["path"].startswith("'-first") and '"é;@x"' in Path("out.CSV").read_text("utf-8")
    lines = run_command("predict", "model", "second/=1+1", "--format", "jsonl").stdout.splitlines()
    assert json.loads(lines[0]) == {
        "path": str(Path("second/=1+1/0.PNG")),
        "label": "=1+1",
        "confidence": pytest.approx(1, abs=0.5),
    }


def test_version_option_prints_the_installed_version():
    assert run_command("--version").stdout == f"steadylearn {version('steadylearn')}\n"


def test_class_name_outside_the_output_encoding_is_escaped():
    arguments = ["learn", "model", write_classes("data", {"猫": 0}), "--dry-run"]
    result = CliRunner(charset="cp1252").invoke(app, arguments, catch_exceptions=False)
    assert r"New classes: '\u732b'" in result.stdout


def test_path_may_start_with_a_tilde():
    run_command(
        "learn", "~model", write_classes("~no-such-user", {"cat": 0, "dog": 1}), *SMALL_LEARNER_OPTIONS
    )
    assert run_command("predict", "~model", "~no-such-user/dog/0.PNG").stdout.count("dog") == 2


@pytest.mark.usefixtures("trained_model")
@pytest.mark.parametrize("model_path", ["model", "new/model"])
def test_dry_run_prints_the_plan_and_writes_nothing(model_path):
    write_classes("data/training_set", {"cat": 0, "fox": 2})
    write_classes("data/test_set", {"cat": 0})
    files = read_all_files()
    assert run_command("learn", model_path, "data", "--dry-run").stdout.splitlines() == [
        "Layout: class directories",
        "Training examples: 8",
        "Splits left out: test",
        "New classes: 'fox'" if model_path == "model" else "New classes: 'cat', 'fox'",
    ]
    assert read_all_files() == files and not Path("new").exists()


def test_column_options_select_the_columns():
    write_classes("data", {"a": 0})
    Path("table.csv").write_text("scan,label,diagnosis\ndata/a/0.PNG,x,benign\ndata/a/1.PNG,y,malignant\n")
    columns = ["--path-column", "scan", "--label-column", "diagnosis"]
    assert "table.csv" in run_command("learn", "model", "table.csv", *columns, *SMALL_LEARNER_OPTIONS).stdout
    assert Learner.load("model").classes == ["benign", "malignant"]


def test_directory_name_matches_an_integer_class():
    np.savez("data.npz", images=make_images([0, 1] * 3), labels=[7, 8] * 3)
    run_command("learn", "model", "data.npz", *SMALL_LEARNER_OPTIONS)
    run_command("learn", "model", write_classes("more", {"7": 0, "9": 2}))
    assert Learner.load("model").classes == [7, 8, "9"]


@pytest.mark.parametrize(("library_form", "directory_form"), [("NFD", "NFC"), ("NFC", "NFD"), ("NFD", "NFD")])
def test_library_and_command_agree_on_unicode_labels(library_form, directory_form):
    label = unicodedata.normalize(library_form, "café")
    learner = Learner(model="linear")
    learner.learn(make_images([0]), [label])
    learner.save("model")
    directory = write_classes("data", {unicodedata.normalize(directory_form, "café"): 0, "thé": 1})
    assert "New classes: 'thé'\n" in run_command("learn", "model", directory).stdout
    learner = Learner.load("model")
    learner.learn(make_images([1]), [unicodedata.normalize("NFD", "thé")])
    assert learner.classes == [label, "thé"]


def test_numeric_cell_matches_an_existing_class_with_a_decimal_point():
    run_command("learn", "model", write_classes("data", {"1.0": 0, "2.0": 1}), *SMALL_LEARNER_OPTIONS)
    Path("table.csv").write_text("path,label\ndata/1.0/0.PNG,1.0\ndata/2.0/0.PNG,3.0\n")
    run_command("learn", "model", "table.csv")
    assert Learner.load("model").classes == ["1.0", "2.0", "3"]


@pytest.mark.parametrize("output_path", ["labels.csv", "results/labels.csv", "results/labels.jsonl"])
@pytest.mark.parametrize(
    "classes", [["+1", "-1", "'=x"], [7, -8, 9], ["1.0", "007", "2"], [" a", "b;c", 'd"']]
)
def test_learn_reads_back_what_predict_writes(classes, output_path, monkeypatch):
    image_paths = sorted(Path(write_classes("./-new", {"=a": 0, "b": 1, "c": 2}, 1)).glob("*/*"))
    learner = Learner(model="linear")
    learner.learn(make_images([0, 1, 2] * 4), classes * 4)
    learner.save(model_path := Path("model").absolute())
    run_command("predict", "model", "./-new", "--out", output_path)
    image_paths, table_path = [path.resolve() for path in image_paths], Path(output_path).absolute()

    monkeypatch.chdir("-new")
    examples = open_examples(table_path)
    assert [examples[index][0].resolve() for index in range(3)] == image_paths
    assert match_dataset_labels(examples, classes) == classes
    run_command("learn", str(model_path), str(table_path))
    assert Learner.load(model_path).classes == classes


@pytest.mark.usefixtures("trained_model")
def test_heic_files_are_learned_and_predicted():
    Path("phone/fox").mkdir(parents=True)
    for index, image in enumerate(make_images([2] * 3, 16)):
        pillow_heif.from_pillow(Image.fromarray(image)).save(f"phone/fox/{index}.HEIC")
    run_command("learn", "model", "phone")
    assert run_command("predict", "model", "phone").stdout.count('"fox"') == 3


@pytest.mark.parametrize("bright_value", [1200, 4800])
def test_intensity_window_covers_the_whole_data_set(bright_value):
    for name, value in {"dark": 300, "light": bright_value}.items():
        Path("scans", name).mkdir(parents=True)
        for index in range(20):
            Image.new("I;16", (4, 4), value + index).save(f"scans/{name}/{index}.png")
    run_command("learn", "model", "scans", *SMALL_LEARNER_OPTIONS)
    window = Learner.load("model").state_dict()["inputs/intensity_window"]
    assert window.tolist() == pytest.approx([300, bright_value + 20], abs=2)
    run_command("predict", "model", "scans", "--out", "out.csv")
    assert [row["label"] for row in read_csv_rows("out.csv")] == ["dark"] * 20 + ["light"] * 20


@pytest.mark.usefixtures("trained_model")
@pytest.mark.parametrize("model_path", ["model", "new"])
@pytest.mark.parametrize("data_path", ["pets", "pets.zip"])
def test_learn_lists_all_unreadable_images(model_path, data_path):
    for name in ("cat/00.jpg", "dog/raw.cr2", "dog/z.png"):
        Path("pets", name).write_text("not an image")
    with zipfile.ZipFile("pets.zip", "w") as archive:
        for path in Path("pets").glob("*/*"):
            archive.write(path, path.relative_to("pets"))
    files = read_all_files()
    heading, *lines = run_command("learn", model_path, data_path, exit_code=1).stderr.splitlines()
    assert heading.startswith("Error: 3 of 11 images cannot be read")
    assert [re.search(r"\w+\.(jpg|cr2|png)", line)[0] for line in lines] == ["00.jpg", "raw.cr2", "z.png"]
    assert read_all_files() == files


@pytest.mark.usefixtures("trained_model")
def test_predict_labels_readable_images_and_lists_the_others():
    for name in ("cat/00.jpg", "dog/raw.cr2"):
        Path("pets", name).write_text("not an image")
    result = run_command("predict", "model", "pets", "--out", "out.csv", exit_code=1)
    assert [row["label"] for row in read_csv_rows("out.csv")] == ["cat"] * 4 + ["dog"] * 4
    heading, first, second = result.stderr.splitlines()
    assert heading.startswith("Error: 2 of 10 images") and "00.jpg" in first and "raw.cr2" in second


@pytest.mark.usefixtures("trained_model")
@pytest.mark.parametrize(
    ("command", "output_path"),
    [
        ("predict model pets --out", "a.csv"),
        ("predict model pets --out", "a.jsonl"),
        ("export model", "a.onnx"),
    ],
)
def test_only_an_unmodified_output_is_replaced(command, output_path, monkeypatch):
    monkeypatch.setattr(Learner, "export", lambda learner, path, **_: path.write_text("graph"))
    arguments, path = [*command.split(), output_path], Path(output_path)
    path.write_text("path,label\n")
    assert "--overwrite" in run_command(*arguments, exit_code=1).stderr
    assert path.read_text() == "path,label\n"

    run_command(*arguments, "--overwrite")
    run_command(*arguments)
    path.write_bytes(edited_content := path.read_bytes() + b"edited")
    assert "--overwrite" in run_command(*arguments, exit_code=1).stderr
    assert path.read_bytes() == edited_content


@pytest.mark.usefixtures("trained_model")
def test_file_created_during_prediction_is_not_replaced(monkeypatch):
    classify = Learner.classify

    def create_file_and_predict(learner, images, using):
        Path("out.csv").write_text("notes")
        return classify(learner, images, using=using)

    monkeypatch.setattr(Learner, "classify", create_file_and_predict)
    run_command("predict", "model", "pets", "--out", "out.csv", exit_code=1)
    assert Path("out.csv").read_text() == "notes"


@pytest.mark.usefixtures("trained_model")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learn model missing", "missing"),
        ("learn model capitalized", "letter case"),
        ("learn model pets --memory 30", "has memory = 20"),
        ("learn model pets --memory 30 --dry-run", "has memory = 20"),
        ("learn model pets --set memroy=3", "Did you mean 'memory'"),
        ("learn model pets --device gpu", "Unknown device"),
        ("learn model pets --set frozen=false", "has frozen = True"),
        ("learn pets/cat/0.PNG pets", "not a saved learner"),
        ("learn new pets --backbone small-cnn --set learning_rate=1e30", "learning_rate below"),
        ("predict missing pets", "missing"),
        ("predict model pets --using best", "Unknown predictor"),
        ("predict model pets --out model --format csv --overwrite", "must end in .csv"),
        ("export model model --overwrite", ".onnx"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(arguments, message):
    write_classes("capitalized", {"Cat": 0})
    files = read_all_files()
    result = run_command(*arguments.split(), exit_code=1)
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1 and message in result.stderr
    assert not result.stdout or "learning_rate" in arguments  # Only training fails after the plan is printed.
    assert read_all_files() == files


@pytest.mark.usefixtures("trained_model")
def test_memory_error_prints_no_traceback(monkeypatch):
    def fail_allocation(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(Learner, "learn", fail_allocation)
    assert run_command("learn", "model", "pets", exit_code=1).stderr.startswith("Error: Out of memory.")


def test_progress_counts_every_image_with_holdout(monkeypatch):
    counts_by_phase = {"Reading": []}
    monkeypatch.setattr(
        ProgressBar, "reset", lambda _, description: counts_by_phase.setdefault(description, [])
    )
    monkeypatch.setattr(
        ProgressBar, "update", lambda _, count=1: [*counts_by_phase.values()][-1].append(count)
    )
    directory = write_classes("data", {"cat": 0, "dog": 1}, 10)
    run_command(
        "learn", "model", directory, *SMALL_LEARNER_OPTIONS, "--set", "holdout=3", "--set", "batch_size=4"
    )
    assert {phase: sum(counts) for phase, counts in counts_by_phase.items()} == {
        "Reading": 20,
        "Learning": 20,
    }


def test_concurrent_commands_keep_both_updates(monkeypatch):
    is_waiting, save = threading.Event(), Learner.save

    def save_after_other_command_waits(learner, path):
        is_waiting.wait(5)
        save(learner, path)

    def detect_wait_message(message, err=False):
        if message.startswith("Waiting"):
            is_waiting.set()

    monkeypatch.setattr(Learner, "save", save_after_other_command_waits)
    monkeypatch.setattr(common, "echo", detect_wait_message)
    directories = [Path(write_classes(name, {name: index})) for index, name in enumerate("ab")]
    with ThreadPoolExecutor(2) as executor:
        list(
            executor.map(
                lambda directory: learn.learn_dataset(Path("model"), directory, "linear"), directories
            )
        )
    assert is_waiting.is_set() and sorted(Learner.load("model").classes) == ["a", "b"]


def test_commands_and_code_of_the_guides_run(downloaded_models, monkeypatch):
    monkeypatch.setattr(learn, "DEFAULT_BACKBONE", TIMM_MODEL)
    monkeypatch.setattr(learn, "DEFAULT_IMAGE_SIZE", 32)
    write_classes("january", {"cat": 0, "dog": 1}, 12)
    Path("january/cat/0.PNG").rename("january/cat/0.jpg")
    write_classes("new-photos", {"a": 0})
    write_classes("february", {"fox": 2})
    write_classes("march", {"dog": 1}, 13)
    write_classes("held-out", {"cat": 0})
    rows = "".join(f"february/fox/{index}.PNG;fox\n" for index in range(4))
    Path("february.csv").write_text(f"path;label\n{rows}")
    Image.fromarray(make_images([2], 30)[0]).save("photo.jpg")

    def run_page(name):
        page = (Path(__file__).parents[1] / "docs" / name).read_text("utf-8")
        commands = re.findall(r"^steadylearn (.*)", page, re.MULTILINE)
        assert len(commands) >= 4
        for command in commands:
            run_command(*shlex.split(command, comments=True))
        return page

    for code in re.findall(r"```python\n(.*?)```", run_page("your-images.md"), re.DOTALL):
        exec(code, namespace := {})
    learner = Learner.load("photos.safetensors")
    assert (learner.recipe.model, learner.recipe.frozen, learner.input_shape) == (
        TIMM_MODEL,
        True,
        (32, 32, 3),
    )
    assert len(downloaded_models) == 1
    assert namespace["labels"].tolist() == learner.predict("photo.jpg")
    assert Path("labels.csv").read_text("utf-8").count('"cat"') == 4
    run_page("corrections.md")
    assert Learner.load("photos.safetensors").classes == ["cat", "dog"]
