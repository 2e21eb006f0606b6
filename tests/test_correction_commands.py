"""The commands that correct, check and roll back a saved learner."""

import json
import shutil
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from command_helpers import read_all_files, read_csv_rows, run_command, write_classes
from helpers import make_images
from PIL import Image

from steadylearn import Learner
from steadylearn.cli import learn
from steadylearn.engine.inference import Encoder


@pytest.fixture(autouse=True)
def trained_model(tmp_path, monkeypatch):
    """Create the learner `model` from the class directories `pets/cat` and `pets/dog`."""
    monkeypatch.chdir(tmp_path)
    run_command("learn", "model", write_classes("pets", {"cat": 0, "dog": 1}, 6), "--backbone", "linear")


def count_examples(path="model"):
    classes = json.loads(run_command("info", path, "--format", "json").stdout)["classes"]
    return {row["label"]: row["stored_examples"] for row in classes}


def get_feature_bytes(image):
    return Learner.load("model").encode([image]).features.numpy().tobytes()


def find_model_files_containing(content):
    return [path for path, data in read_all_files().items() if "model" in path.name and content in data]


def test_default_backbone_applies_only_without_a_backbone_or_method():
    def get_recipe(path="new", **settings):
        return learn.open_learner(Path(path), settings, "cpu").recipe

    default = get_recipe()
    assert default.model == "timm/vit_small_patch14_dinov2.lvd142m"
    assert (default.image_size, default.frozen) == ((224, 224), True)
    assert get_recipe(image_size=98).image_size == (98, 98)
    assert get_recipe(method="er-ace") == Learner("er-ace").recipe
    assert get_recipe(model="wide-cnn") == Learner().recipe
    assert get_recipe("model").model == "linear"


def test_failed_download_names_the_offline_backbone(monkeypatch):
    def create_model(name, pretrained, **options):
        if pretrained:
            raise ConnectionError("Network is unreachable")
        return SimpleNamespace(eval=lambda: lambda images: None)

    monkeypatch.setattr("timm.create_model", create_model)
    assert "--backbone wide-cnn" in run_command("learn", "new", "pets", exit_code=1).stderr
    assert not Path("new").exists()


def test_repeated_learn_changes_no_file():
    run_command("learn", "model", write_classes("more", {"fox": 2}))
    files = read_all_files()
    assert "Learned 0 examples, 4 already known" in run_command("learn", "model", "more").stdout
    assert read_all_files() == files


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("learn model more", {"cat": 6, "dog": 6, "fox": 4}),
        ("rename-class model cat Cat", {"Cat": 6, "dog": 6}),
        ("merge-classes model cat dog pet", {"pet": 12}),
        ("merge-classes model cat dog", {"dog": 12}),
    ],
)
def test_rollback_restores_the_file_once(command, expected):
    write_classes("more", {"fox": 2})
    files = read_all_files()
    run_command(*command.split())
    assert count_examples() == expected
    assert stat.S_IMODE(Path(".model.previous").stat().st_mode) == 0o600
    run_command("rollback", "model")
    assert read_all_files() == files
    assert "no previous version" in run_command("rollback", "model", exit_code=1).stderr


def test_rollback_does_not_replace_a_file_that_was_copied_over_the_learner():
    run_command("rename-class", "model", "cat", "lynx")
    run_command("learn", "other", write_classes("more", {"fox": 2}), "--backbone", "linear")
    shutil.copy("other", "model")
    run_command("rollback", "model", exit_code=1)
    assert count_examples() == {"fox": 4}


def test_commands_see_journaled_updates_and_roll_them_back_in_order():
    def learn_into_journal(color_index, label):
        learner = Learner.load("model")
        learner.learn_and_save("model", learner.encode(make_images([color_index])), [label])
        assert Path("model.journal").exists()

    learn_into_journal(2, "fox")
    run_command("rename-class", "model", "fox", "lynx")
    learn_into_journal(3, "owl")
    for expected in ({"lynx": 1, "owl": 1}, {"lynx": 1}):
        assert count_examples() == {"cat": 6, "dog": 6} | expected
        run_command("rollback", "model")
    assert count_examples() == {"cat": 6, "dog": 6, "fox": 1}

    learn_into_journal(3, "owl")
    features = get_feature_bytes(make_images([3])[0])
    assert find_model_files_containing(features) == [Path("model.journal")]
    run_command("remove-class", "model", "owl")
    assert find_model_files_containing(features) == []


@pytest.mark.parametrize("method", ["path", "copy", "deleted", "id", "class", "sync", "library"])
def test_forgotten_features_and_paths_are_in_no_file(method):
    run_command("rename-class", "model", "dog", "wolf")
    features, example_id = get_feature_bytes("pets/cat/0.PNG"), Learner.load("model").list_examples()[0].id
    assert len(find_model_files_containing(features)) == 2
    shutil.copy("pets/cat/0.PNG", "copy.png")
    if method in ("deleted", "sync"):
        Path("pets/cat/0.PNG").unlink()
    if method == "library":
        learner = Learner.load("model")
        learner.forget(["copy.png"])
        learner.save("model")
    else:
        commands = {"copy": "forget model copy.png", "id": f"forget model --id {example_id}"}
        commands |= {"class": "remove-class model cat", "sync": "sync model pets"}
        run_command(*commands.get(method, "forget model pets/cat/0.PNG").split())
    assert count_examples() == ({"wolf": 6} if method == "class" else {"cat": 5, "wolf": 6})
    assert find_model_files_containing(features) == find_model_files_containing(b"cat/0.PNG") == []


def test_forget_lists_what_matches_no_example():
    Image.fromarray(make_images([5])[0]).save("other.png")
    result = run_command("forget", "model", "pets/dog", "other.png", "gone.png", "--id", "7", exit_code=1)
    assert result.stderr.splitlines()[1:] == ["--id 7", "other.png", "gone.png"]
    assert count_examples() == {"cat": 6}


def test_forget_rejects_an_empty_path():
    assert "empty path" in run_command("forget", "model", "", exit_code=1).stderr


def test_repeated_forget_deletes_the_previous_version_that_a_killed_one_left():
    run_command("rename-class", "model", "dog", "wolf")
    run_command("forget", "model", "unknown.png", exit_code=1)
    previous_version = Path(".model.previous").read_bytes()
    run_command("forget", "model", "pets/cat/0.PNG")
    Path(".model.previous").write_bytes(previous_version)
    run_command("forget", "model", "pets/cat/0.PNG", exit_code=1)
    assert not Path(".model.previous").exists()


def test_evaluate_accepts_a_learner_that_tracks_no_examples():
    run_command("learn", "untracked", "pets", "--backbone", "linear", "--set", "track_examples=false")
    assert "Accuracy: 100.0%" in run_command("evaluate", "untracked", "pets").stdout


def test_reject_requires_the_default_predictor():
    run_command("learn", "trained", "pets", "--backbone", "linear", "--set", "train_head=true")
    result = run_command("predict", "trained", "pets", "--reject", "0.1", "--using", "live", exit_code=1)
    assert "requires the predictor 'lda'" in result.stderr


def test_corrections_apply_to_a_learner_of_vectors_with_integer_labels_and_ids():
    learner = Learner(model="linear")
    learner.learn(np.eye(4), [1, 1, 2, 3], ids=[10, 11, 12, 13])
    learner.save("vectors")
    run_command("forget", "vectors", "--id", "11")
    run_command("merge-classes", "vectors", "3", "2")
    assert count_examples("vectors") == {1: 1, 2: 2}


def test_sync_equals_a_new_learner_and_encodes_only_new_photos(monkeypatch):
    Path("pets/cat/0.PNG").unlink()
    Path("pets/cat/1.PNG").rename("pets/dog/moved.png")
    Path("pets/cat/2.PNG").rename("pets/cat/renamed.png")
    Image.fromarray(make_images([1], seed=9)[0]).save("pets/dog/0.PNG")
    write_classes("pets", {"fox": 2})
    files = read_all_files()
    assert "Added 5, relabeled 1, forgot 2." in run_command("sync", "model", "pets", "--dry-run").stdout
    assert read_all_files() == files

    batch_sizes, encode = [], Encoder.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            Encoder, "__call__", lambda self, images: batch_sizes.append(len(images)) or encode(self, images)
        )
        run_command("sync", "model", "pets")
        assert "Added 0, relabeled 0, forgot 0." in run_command("sync", "model", "pets").stdout
    assert sum(batch_sizes) == 5
    run_command("learn", "rebuilt", "pets", "--backbone", "linear")
    actual, expected = (
        Learner.load(path).predict_proba(make_images(range(9))) for path in ("model", "rebuilt")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)

    run_command("rollback", "model")
    assert count_examples() == {"cat": 5, "dog": 5}


def test_sync_keeps_examples_from_elsewhere():
    write_classes("pets/test", {"owl": 3}, 1)
    Path("pets/train").mkdir()
    for name in ("cat", "dog"):
        Path("pets", name).rename(f"pets/train/{name}")
    run_command("learn", "model", "pets/test")
    run_command("learn", "model", write_classes("other", {"cat": 0}, 1))  # A copy of cat/0.PNG.
    learner = Learner.load("model")
    learner.learn(make_images([2], seed=2), ["fox"])
    learner.save("model")
    write_classes("pets/train", {"fox": 2}, 1)
    run_command("sync", "model", "pets")
    for name in ("cat/0.PNG", "cat/1.PNG", "fox/0.PNG"):
        Path("pets/train", name).unlink()
    assert run_command("sync", "model", "pets").stdout.count("Kept") == 2
    Path("pets/test/owl/0.PNG").unlink()
    Path("pets/test/owl/0.PNG").mkdir()  # Opening it fails, as for a file without read permission.
    run_command("sync", "model", "pets")
    assert count_examples() == {"cat": 5, "dog": 6, "owl": 1, "fox": 1}


def test_sync_follows_a_renamed_directory_and_a_deleted_duplicate():
    Path("pets").rename("animals")
    shutil.copy("animals/cat/0.PNG", "animals/dog/copy.png")
    run_command("sync", "model", "animals")
    assert count_examples() == {"cat": 5, "dog": 7}
    for name in ("dog/copy.png", "dog/0.PNG"):
        Path("animals", name).unlink()
    run_command("sync", "model", "animals")
    assert count_examples() == {"cat": 6, "dog": 5}


def test_sync_keeps_corrections_of_renamed_files():
    run_command("rename-class", "model", "cat", "kitten")
    Path("pets/cat/0.PNG").rename("pets/cat/renamed.png")
    Path("pets/cat/1.PNG").rename("pets/cat/0.PNG")
    assert "Added 0, relabeled 0, forgot 0." in run_command("sync", "model", "pets").stdout
    Path("pets").rename("animals")
    run_command("sync", "model", "animals")
    Path("animals/cat/renamed.png").unlink()
    run_command("sync", "model", "animals")
    assert count_examples() == {"kitten": 5, "dog": 6}


def test_sync_refuses_a_broken_link_to_a_class_directory():
    write_classes("mount", {"fox": 2})
    Path("pets/fox").symlink_to(Path("mount/fox").absolute())
    run_command("sync", "model", "pets")
    shutil.rmtree("mount")
    assert "symbolic link" in run_command("sync", "model", "pets", exit_code=1).stderr
    assert count_examples()["fox"] == 4
    Path("pets/fox").unlink()
    assert "forgot 4." in run_command("sync", "model", "pets").stdout


def test_sync_requires_force_to_forget_most_examples():
    for path in sorted(Path("pets").glob("*/*"))[1:]:
        path.unlink()
    files = read_all_files()
    assert "forget 11 and relabel 0 of the 12" in run_command("sync", "model", "pets", exit_code=1).stderr
    assert read_all_files() == files
    run_command("sync", "model", "pets", "--force")
    assert count_examples() == {"cat": 1}


def test_label_errors_name_the_file_and_can_be_learned_back():
    Path("pets/cat/0.PNG").rename("pets/dog/wrong.png")
    run_command("sync", "model", "pets")
    run_command("find-label-errors", "model", "--out", "suspects.csv")
    (row,) = read_csv_rows("suspects.csv")
    assert (Path(row["path"]), row["suggested_label"]) == (Path("pets/dog/wrong.png").resolve(), "cat")
    Path("suspects.csv").write_text(
        Path("suspects.csv").read_text("utf-8").replace('"dog"', '"cat"'), "utf-8"
    )
    assert "1 relabeled" in run_command("learn", "model", "suspects.csv").stdout
    run_command("sync", "model", "pets")
    assert count_examples() == {"cat": 6, "dog": 6}


def test_validation_refuses_a_drop_beyond_the_limit():
    write_classes("swapped", {"cat": 1, "dog": 0}, 6)
    files, arguments = read_all_files(), ["learn", "model", "swapped", "--validate", "pets", "--max-drop"]
    assert "by 100 points" in run_command(*arguments, "99", exit_code=1).stderr
    assert read_all_files() == files
    assert "100.0% before, 0.0% after" in run_command(*arguments, "100").stdout


def test_validation_follows_an_enlarged_image_size():
    run_command("learn", "network", "pets", "--backbone", "small-cnn", "--method", "er", "--memory", "4")
    Path("large/cat").mkdir(parents=True)
    Image.fromarray(make_images([0], 20)[0]).save("large/cat/0.png")
    run_command("learn", "network", "large", "--validate", "pets", "--max-drop", "100")
    assert Learner.load("network").input_shape == (20, 20, 3)
    assert "requires a frozen learner" in run_command("sync", "network", "pets", exit_code=1).stderr


def test_evaluate_reads_the_test_split_and_writes_a_private_page():
    write_classes("data/train", {"cat": 0})
    write_classes("data/test", {"cat": 0, "dog": 0, "a&b": 1}, 1)
    result = run_command("evaluate", "model", "data", "--format", "json", "--out", "page.html")
    assessment = json.loads(result.stdout)
    assert (assessment["accuracy"], assessment["unknown_labels"]) == (1 / 3, ["a&b"])
    assert {Path(error["path"]).parent.name for error in assessment["misclassifications"]} == {"dog", "a&b"}
    assert "3 learned images" in result.stderr
    page = Path("page.html").read_text("utf-8")
    assert page.count("data:image/jpeg") == 2 and "a&b" not in page
    assert stat.S_IMODE(Path("page.html").stat().st_mode) == 0o600


@pytest.mark.parametrize("output_path", ["out.csv", "out.jsonl"])
def test_rejected_photo_has_candidates_but_is_not_learned(output_path):
    run_command("learn", "model", write_classes("more", {"cat": 0, "dog": 1}, 20))
    Path("new").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (8, 8, 3), np.uint8) * 255).save("new/0.png")
    Image.fromarray(make_images([1] * 50).mean(0).astype(np.uint8)).save("new/1.png")
    run_command("predict", "model", "new", "--top-k", "5", "--reject", "0.1", "--out", output_path)
    lines = Path(output_path).read_text("utf-8").splitlines()
    unknown, known = read_csv_rows(output_path) if output_path == "out.csv" else map(json.loads, lines)
    assert not unknown["label"] and {unknown["candidate_1"], unknown["candidate_2"]} == {"cat", "dog"}
    assert known["label"] == known["candidate_1"] == "dog" and "candidate_3" not in known
    run_command("learn", "model", output_path)
    assert count_examples() == {"cat": 20, "dog": 21}


def test_serve_passes_its_options_and_the_token_variable(monkeypatch):
    calls = []
    server = SimpleNamespace(serve=lambda path, **options: calls.append(options))
    monkeypatch.setitem(sys.modules, "steadylearn.server", server)
    monkeypatch.setenv("STEADYLEARN_TOKEN", "secret")
    run_command("serve", "model", "--port", "0")
    assert calls[0].items() >= {"host": "127.0.0.1", "port": 0, "token": "secret"}.items()


def test_invalid_input_prints_one_line_and_changes_no_file():
    Path("empty").mkdir()
    write_classes("unrelated", {"owl": 3})
    files = read_all_files()
    for arguments, message in {
        "sync model empty": "no labeled images",
        "sync model missing": "not a directory",
        "forget model": "IMAGES or --id",
        "remove-class missing/model cat": "missing",
        "remove-class model cta": "Did you mean 'cat'",
        "rename-class model cat dog": "merge-classes",
        "merge-classes model cat Dog": "letter case",
        "rollback pets/cat/0.PNG": "not a saved learner",
        "learn model pets --max-drop 1": "requires --validate",
        "learn model pets --validate unrelated": "No label in unrelated",
        "evaluate model pets --out model --overwrite": ".html or .json",
        "predict model pets --reject 5": "rate",
    }.items():
        error = run_command(*arguments.split(), exit_code=1).stderr
        assert error.startswith("Error: ") and error.count("\n") == 1 and message in error
    assert read_all_files() == files
