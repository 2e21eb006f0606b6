"""The files, results and command-line output of a run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import encode_png, is_same_state, make_images, write_dataset
from run_helpers import create_experiment, invoke_cli, skip_figure_rendering, skip_figures

from steadylearn import Learner
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config
from steadylearn.experiment.run import run

SMALL_SETTINGS = {"model": "small-cnn", "tasks": 3, "batch_size": 8, "replay_size": 8, "validation": 0.2}


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("data") / "<b>shapes[red]"))


def make_config(data_path, preset=None, **flags):
    return load_config(preset, data=str(data_path), **(SMALL_SETTINGS | flags))


def make_fast_config(data_path, **flags):
    return make_config(
        data_path, **({"method": "er", "model": "linear", "frozen": False, "passes": 1} | flags)
    )


def load_learner_state(directory):
    return Learner.load(directory.learner_file).state_dict()


def raise_keyboard_interrupt(progress):
    raise KeyboardInterrupt


def test_default_run_learns_and_the_average_has_higher_worst_case_accuracy(tmp_path, monkeypatch):
    skip_figures(monkeypatch)
    result = invoke_cli("run", "--eval-every", 8, "--tasks", 2, "--set", "first_classes=4")
    assert result.exit_code == 0, result.output
    (output_directory,) = (tmp_path / "runs").iterdir()
    scores = json.loads((output_directory / "summary.json").read_text())["models"]
    assert list(scores) == ["live", "steady", "ema:0.99"]
    assert scores["steady"]["acc"] > 0.6
    assert scores["steady"]["wc_acc"] > scores["live"]["wc_acc"] + 0.1
    assert load_config().eval_every == 1
    for text in (result.stdout, (output_directory / "report.html").read_text()):
        assert f"{100 * scores['steady']['wc_acc']:.1f}" in text


@pytest.mark.parametrize(
    ("preset", "method"),
    [(None, "rar"), (None, "der+++mtd"), ("soutif2023", "mir"), ("soutif2023", "iid-aug")],
)
def test_stored_config_reproduces_the_run(data_path, preset, method, monkeypatch):
    skip_figures(monkeypatch)
    flags = {"seed": 5, "class_order": "shuffled", "batch_size": 7, "first_classes": 3, "passes": 2}
    original_run = run(make_config(data_path, preset, method=method, **flags))
    assert invoke_cli("run", original_run.config_file, "--out", "repeat").exit_code == 0
    for filename in ("config.toml", "trace.parquet", "confusion.parquet", "learner.safetensors"):
        assert (original_run.path / filename).read_bytes() == Path("repeat", filename).read_bytes()


def test_eval_every_is_reported_and_does_not_change_weights(data_path, monkeypatch):
    skip_figures(monkeypatch)
    every_batch_run, every_third_run, task_end_run = (
        run(make_config(data_path, eval_every=interval, passes=1)) for interval in (1, 3, 0)
    )
    assert is_same_state(load_learner_state(every_batch_run), load_learner_state(task_end_run))
    assert every_batch_run.summary()["evaluations"] == every_batch_run.summary()["batches"]
    assert every_third_run.trace().splits["validation"].steps.tolist() == [3, 4, 6, 8, 9, 12]
    assert (task_end_run.summary()["eval_every"], task_end_run.summary()["evaluations"]) == (0, 3)
    assert "are optimistic" in invoke_cli("report", task_end_run.path).stdout
    assert "are optimistic" not in invoke_cli("report", every_batch_run.path).stdout


def test_recorded_counts_match_the_saved_learner(data_path):
    directory, dataset = (
        run(make_config(data_path, class_order="shuffled", passes=1)),
        load_dataset(data_path),
    )
    learner, class_tasks = Learner.load(directory.learner_file), directory.trace().class_tasks
    for predictor, scores in directory.summary()["models"].items():
        predicted_labels = learner.predict(dataset.test.images, using=predictor)
        predictions = [dataset.classes.index(label) for label in predicted_labels]
        assert scores["acc"] == np.mean(predictions == dataset.test.labels)
        filters = [("task", "=", 2), ("predictor", "=", predictor)]
        rows = pq.read_table(directory.confusion_file, filters=filters).to_pylist()
        class_pairs = [(row["class"], row["predicted"]) for row in rows for _ in range(row["count"])]
        assert sorted(class_pairs) == sorted(zip(dataset.test.labels, predictions, strict=True))

        true_tasks, predicted_tasks = class_tasks[dataset.test.labels], class_tasks[predictions]
        assert directory.task_confusion(predictor).tolist() == [
            np.bincount(predicted_tasks[true_tasks == task], minlength=3).tolist() for task in range(3)
        ]
        assert scores["recency_bias"] == np.mean(predicted_tasks[true_tasks < 2] == 2)
        assert directory.task_confusion(predictor, after=0).tolist() == [[8, 0, 0]]


def test_summary_has_task_fractions_for_each_average(data_path):
    task_fractions = run(make_config(data_path, averages="uniform,ema:0.9", tasks=4)).summary()["task_shares"]
    assert task_fractions["uniform"] == pytest.approx([1 / 3, 1 / 3, 1 / 6, 1 / 6])
    assert task_fractions["ema:0.9"][-1] == pytest.approx((1 - 0.9**8) / (1 - 0.9**48))


def test_validation_images_do_not_enter_the_memory(data_path):
    directory = run(make_config(data_path, "soutif2023", batch_size=5, passes=1))
    assert Learner.load(directory.learner_file).memory_sample_count == 96  # Includes the leftover images.
    assert directory.trace().splits["validation"].total[-1].sum() == 24


def test_undefined_metrics_are_null(data_path, tmp_path, monkeypatch):
    skip_figures(monkeypatch)
    assert run(make_fast_config(data_path, tasks=1)).summary()["models"]["live"]["min_acc"] is None
    train_only_path = write_dataset(tmp_path / "no-test", test_per_class=0)
    directory = run(make_fast_config(train_only_path, validation=0, eval_every=0))
    assert set(directory.summary()["models"]["live"].values()) == {None}
    assert "n/a" in invoke_cli("report", directory.path).stdout


def test_grayscale_benchmark_keeps_its_shape():
    experiment = create_experiment(make_fast_config("fashion-mnist-mini", model="small-cnn"))
    experiment.process_event(experiment.events[0])
    assert experiment.learner.input_shape == (28, 28, 1)


def test_path_column_and_label_column_select_table_columns(tmp_path):
    for index, image in enumerate(make_images([0, 1, 0, 1])):
        (tmp_path / f"{index}.png").write_bytes(encode_png(image))
    rows = "".join(f"{index}.png,{'ab'[index % 2]},{'xy'[index // 2]}\n" for index in range(4))
    (tmp_path / "table.csv").write_text("scan,grade,site\n" + rows)
    for label_column, expected_classes in (("grade", ["a", "b"]), ("site", ["x", "y"])):
        config = make_fast_config("table.csv", tasks=1, path_column="scan", label_column=label_column)
        directory = run(config)
        assert directory.trace().classes == expected_classes
        assert create_experiment(load_config(directory.config_file)).dataset.classes == expected_classes


def test_run_does_not_overwrite_another_run(data_path):
    first_run, second_run = run(make_fast_config(data_path)), run(make_fast_config(data_path))
    assert second_run.path.name == first_run.path.name + "-2"
    expected_summary = first_run.summary_file.read_bytes()
    result = invoke_cli("run", "--data", data_path, "--out", first_run.path)
    assert (result.exit_code, first_run.summary_file.read_bytes()) == (1, expected_summary)
    assert "already exists" in result.stderr


def test_run_keeps_a_handwritten_config_in_its_output_directory(data_path):
    config_text = "# Notes on this experiment.\n" + run(make_fast_config(data_path)).config_file.read_text()
    config_file = Path("out/config.toml")
    config_file.parent.mkdir()
    config_file.write_text(config_text)
    with pytest.raises(KeyboardInterrupt):
        run(load_config(config_file), "out", raise_keyboard_interrupt)
    assert list(Path("out").iterdir()) == [config_file]
    assert run(load_config(config_file), "out").is_finished
    assert config_file.read_text() == config_text


def test_partial_config_in_the_output_directory_is_not_reported_as_a_run(data_path):
    Path("out").mkdir()
    Path("out/config.toml").write_text("memory = 3\n")
    with pytest.raises(InputError, match=r"out is not empty: config\.toml is not the complete configuration"):
        run(make_fast_config(data_path), "out")


@pytest.mark.parametrize("filename", ["checkpoints/model.pt", "learner.safetensors", "report.html"])
def test_run_rejects_a_directory_with_other_files(data_path, filename):
    config = make_fast_config(data_path, ensemble_every=100)
    user_file = Path("out", filename)
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    shutil.copy(run(config).config_file, "out")
    with pytest.raises(InputError, match="not an empty directory"):
        run(config, "out")
    assert user_file.read_text() == "user data"


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_files_derived_from_images_are_private(data_path, request):
    previous_umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(previous_umask))
    modes = {}

    def record_modes(directory):
        modes.update({path.name: path.stat().st_mode & 0o777 for path in directory.path.rglob("*")})

    run(make_fast_config(data_path, ensemble_every=100, checkpoint_seconds=1e-9), report=record_modes)
    assert [modes[name] for name in ("learner.safetensors", "resume.safetensors", "0.npy")] == [0o600] * 3
    assert (modes["checkpoints"], modes["summary.json"]) == (0o700, 0o644)


def test_failure_before_the_first_checkpoint_leaves_an_empty_directory(data_path):
    with pytest.raises(KeyboardInterrupt):
        run(make_fast_config(data_path), "out", raise_keyboard_interrupt)
    assert not list(Path("out").iterdir())
    assert run(make_fast_config(data_path, memory=50), "out").summary()["batches"] == 12


def test_dataset_name_is_escaped_in_reports(data_path, monkeypatch):
    skip_figure_rendering(monkeypatch)
    directory = run(make_fast_config(data_path))
    assert "<b>shapes[red]" in invoke_cli("report", directory.path).stdout
    html = directory.report_file.read_text()
    assert "&lt;b&gt;shapes" in html and "<b>" not in html and "http" not in html


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", "soutif"], "Did you mean 'soutif2023'"),
        (["run", "--method", "ewc"], "Unknown method"),
        (["run", "--tasks", "11"], "tasks=11 exceeds the 10 classes"),
        (["run", "missing.toml"], "Cannot read the config"),
        (["report", "."], "not the directory of a finished run"),
    ],
)
def test_invalid_arguments_print_an_error_and_create_no_files(arguments, expected_message, tmp_path):
    result = invoke_cli(*arguments)
    assert result.exit_code == 1 and expected_message in result.stderr
    assert not list(tmp_path.iterdir())


def test_cli_and_metrics_do_not_import_torch():
    code = "import sys, steadylearn.cli; from steadylearn import metrics; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
