"""A run that is stopped, killed or out of disk space resumes to the results of an uninterrupted run."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import pytest
import tomli_w
import torch
from helpers import is_same_state, make_images, make_small_learner, write_dataset
from run_helpers import invoke_cli, skip_figures
from safetensors.torch import load_file

from steadylearn import Learner
from steadylearn.checkpoint import FORMAT_1_OPTION_DEFAULTS, SETTINGS_ADDED_AFTER_0_3
from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config
from steadylearn.experiment.experiment import Experiment
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.resume import ResumePoint
from steadylearn.experiment.run import ActiveRun, run, run_seeds, run_together
from steadylearn.filesystem import is_temporary_path, write_atomically, write_text_atomically
from steadylearn.methods import ADD_ONS, METHODS

pytestmark = pytest.mark.skipif(os.name == "nt", reason="POSIX signals, limits and permissions")

# Every optional evaluation is enabled, so that all of their state must be restored.
SETTINGS = {
    "model": "linear",
    "frozen": False,
    "tasks": 2,
    "batch_size": 4,
    "replay_size": 4,
    "memory": 12,
    "passes": 1,
    "drift_every": 1,
    "ensemble_every": 3,
    "test_then_train": True,
    "validation": 0.2,
}
EVENT_COUNT = 6
DEFAULT_OUTPUT_DIRECTORY = "runs/colors-steady-seed0"

SUBPROCESS_SOURCE = """
import random, sys, torch
from pathlib import Path
from benchmarks.reliability import kill_during_run, kill_during_save
from steadylearn.experiment.config import load_config
from steadylearn.experiment.run import run
from steadylearn.report.results import Report

torch.set_num_threads(1)
for directory in map(str.strip, sys.stdin):
    run(load_config(f"{directory}/config.toml"), directory)
Report.generate_figures = lambda _: ()
kill_during_run(Path("killed"), 3, random.Random(0))
kill_during_save(Path("saves"), 2, random.Random(0))
"""


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def use_reports_without_figures(monkeypatch):
    skip_figures(monkeypatch)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("data") / "colors", classes=4, per_class=7))


@pytest.fixture(scope="module")
def expected_results(data_path, tmp_path_factory):
    return read_results(run(make_config(data_path), tmp_path_factory.mktemp("uninterrupted")).path)


def make_config(data_path, **flags):
    return load_config(data=data_path, **(SETTINGS | flags))


def invoke_run_command(data_path, *arguments):
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    return invoke_cli("run", "--data", data_path, *assignments, *arguments)


def read_files(directory):
    paths = Path(directory).rglob("*")
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in paths}


def read_results(directory):
    """Return the files of a run that must not depend on interruptions."""
    files = read_files(directory)
    files["summary.json"] = json.loads(files["summary.json"]) | {"seconds": None}
    return {name: content for name, content in files.items() if name not in ("config.toml", "report.html")}


@contextmanager
def record_events(signal_event_number=None, signal_number=signal.SIGINT):
    """Yield the list of processed events. Raise a signal before event `signal_event_number` (from 1)."""
    process_event, events = Experiment.process_event, []

    def record_and_process_event(experiment, event):
        events.append(event)
        if len(events) == signal_event_number:
            signal.raise_signal(signal_number)
        process_event(experiment, event)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Experiment, "process_event", record_and_process_event)
        yield events


def run_until_interrupted(config, output_directory="out", event_count=4):
    with record_events(signal_event_number=event_count), pytest.raises(KeyboardInterrupt):
        run(config, output_directory)
    return RunFolder(output_directory or DEFAULT_OUTPUT_DIRECTORY)


def downgrade_to_release_0_3(directory):
    """Remove the settings and options that release 0.3 did not store from an unfinished run."""
    resume_point = ResumePoint.read(directory.resume_file)
    settings = {
        key: value for key, value in resume_point.settings.items() if key not in SETTINGS_ADDED_AFTER_0_3
    }
    options = {
        key: value for key, value in settings["options"].items() if key not in FORMAT_1_OPTION_DEFAULTS
    }
    settings["options"] = options
    replace(resume_point, settings=settings).write(directory.resume_file, load_file(directory.resume_file))
    directory.config_file.write_text(tomli_w.dumps(settings))


@contextmanager
def limit_file_size(max_bytes):
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_every_method_resumes_in_a_new_process_and_sigkill_corrupts_nothing(data_path, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    process_next_event = ActiveRun.process_next_event

    def process_and_copy_mid_task(active_run, *arguments):
        process_next_event(active_run, *arguments)
        if active_run.completed_fraction == 4 / EVENT_COUNT:
            active_run.save_checkpoint()
            shutil.copytree(active_run.directory.path, method)

    monkeypatch.setattr(ActiveRun, "process_next_event", process_and_copy_mid_task)
    methods = ["+".join(filter(None, names)) for names in zip_longest(METHODS, ADD_ONS)]
    python_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment, results_by_method = os.environ | {"PYTHONPATH": os.pathsep.join(python_paths)}, {}
    with subprocess.Popen(
        [sys.executable, "-c", SUBPROCESS_SOURCE], stdin=subprocess.PIPE, env=environment, text=True
    ) as process:
        for method in methods:
            config = make_config(
                data_path,
                method=method,
                model="small-cnn",
                optimizer="adam",
                learning_rate=0.01,
                replay_size=2,
            )
            results_by_method[method] = read_results(run(config).path)
            print(method, file=process.stdin, flush=True)
    assert process.returncode == 0
    assert [method for method in methods if read_results(method) != results_by_method[method]] == []


@pytest.mark.parametrize(
    ("signal_number", "exit_code", "signal_event_number", "output_directory"),
    [(signal.SIGINT, 130, 5, None), (signal.SIGTERM, 143, 1, "out"), (signal.SIGINT, 130, EVENT_COUNT, None)],
)
def test_signal_stops_the_command_and_repeating_it_resumes(
    data_path, expected_results, signal_number, exit_code, signal_event_number, output_directory
):
    directory, arguments = (
        RunFolder(output_directory or DEFAULT_OUTPUT_DIRECTORY),
        ["--out", output_directory] if output_directory else [],
    )
    previous_handler = signal.getsignal(signal_number)
    with record_events(signal_event_number, signal_number):
        result = invoke_run_command(data_path, *arguments)
    assert (result.exit_code, signal.getsignal(signal_number)) == (exit_code, previous_handler)
    assert result.stderr.splitlines()[-1] == "Stopped. The same command resumes the run."
    resume_point = ResumePoint.read(directory.resume_file)
    if signal_event_number < EVENT_COUNT:
        assert "is unfinished" in invoke_cli("report", directory.path).stderr
    with record_events() as events:
        result = invoke_run_command(data_path, *arguments)
    assert (result.exit_code, resume_point.position, len(events)) == (
        0,
        signal_event_number,
        EVENT_COUNT - signal_event_number,
    )
    assert read_results(directory.path) == expected_results and directory.report_file.exists()
    assert directory.summary()["seconds"] >= resume_point.seconds > 0
    assert ("Resumed" in result.stderr) == (signal_event_number < EVENT_COUNT)


def test_directory_copied_during_any_write_resumes(data_path, expected_results, monkeypatch):
    copied_directories, replace_path = [], Path.replace
    pending_names = ["config.toml", *["resume.safetensors"] * 2, "1.npy", "summary.json", "report.html"]

    def copy_and_replace(temporary_path, target):
        if target.name in pending_names:
            pending_names.remove(target.name)
            copied_directories.append(shutil.copytree("out", f"copy{len(copied_directories)}"))
        return replace_path(temporary_path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        assert (
            invoke_run_command(data_path, "--out", "out", "--set", "checkpoint_seconds=1e-9").exit_code == 0
        )
    assert not pending_names
    for copied_directory in copied_directories:
        assert read_results(run(make_config(data_path), copied_directory).path) == expected_results


def test_directory_without_its_resume_file_restarts(data_path, expected_results):
    run_until_interrupted(make_config(data_path)).resume_file.unlink()
    assert read_results(run(make_config(data_path), "out").path) == expected_results


@pytest.mark.parametrize(
    ("save_seconds", "checkpoint_seconds", "expected_times"),
    [(0, 60, [80, 160]), (5, 60, [80, 205]), (0, 0, [])],
)
def test_slow_checkpoints_are_written_less_often(
    data_path, monkeypatch, save_seconds, checkpoint_seconds, expected_times
):
    current_time, save_times = 0.0, []

    def advance_clock(seconds):
        nonlocal current_time
        current_time += seconds

    def record_save(active_run):
        save_times.append(current_time)
        advance_clock(save_seconds)

    monkeypatch.setattr(time, "perf_counter", lambda: current_time)
    monkeypatch.setattr(ActiveRun, "save_checkpoint", record_save)
    run(make_config(data_path, checkpoint_seconds=checkpoint_seconds), watch=lambda _: advance_clock(40))
    assert save_times == expected_times


def test_run_with_other_settings_or_data_is_not_modified(data_path):
    data_copy = str(shutil.copytree(data_path, "colors"))
    directory = run_until_interrupted(make_config(data_copy), output_directory=None)
    expected_files = read_files(directory.path)
    for flags, expected_message in (
        ({"memory": 13}, "memory = 12, not 13"),
        ({"memory": None}, "memory = 12, not 2000"),
        ({"options": {"padding": 1}}, r"options\.padding = unset, not 1"),
    ):
        with pytest.raises(InputError, match=expected_message):
            run(make_config(data_copy, **flags), directory.path)
    assert run(make_config(data_copy, memory=13)).path.name == "colors-steady-seed0-2"
    write_dataset(Path(data_copy), classes=4, per_class=8)
    with pytest.raises(InputError, match=r"different data contents: .* has changed"):
        run(make_config(data_copy), directory.path)
    assert read_files(directory.path) == expected_files


def test_run_with_an_edited_method_file_is_not_resumed(data_path):
    method_file = Path("custom.py")
    method_file.write_text("from steadylearn.methods import ER\nclass Custom(ER): pass")
    run_until_interrupted(make_config(data_path, method="custom.py:Custom"))
    method_file.write_text("from steadylearn.methods import ER\nclass Custom(ER): edited = True")
    with pytest.raises(InputError, match="different method_file contents"):
        run(make_config(data_path, method="custom.py:Custom"), "out")


@pytest.mark.parametrize(
    ("method", "stored_options"),
    [("steady", {"augment": "mild"}), ("dvc+mtd", {}), ("custom.py:Custom", {})],
)
def test_run_of_release_0_3_resumes_with_the_defaults_of_that_release(data_path, method, stored_options):
    Path("custom.py").write_text("from steadylearn.methods import DVC\nclass Custom(DVC): pass")
    stored_config = make_config(data_path, method=method, model="small-cnn", options=stored_options)
    downgrade_to_release_0_3(run_until_interrupted(stored_config, event_count=2))
    config = make_config(data_path, method=method, model="small-cnn")
    directory = run_until_interrupted(config, event_count=2)
    assert ResumePoint.read(directory.resume_file).position == 4
    stored_config_copy = RunFolder(shutil.copytree("out", "copy"))

    expected = read_results(run(stored_config, "uninterrupted").path)
    assert read_results(run(config, "out").path) == expected
    assert read_results(run(load_config(stored_config_copy.config_file), "copy").path) == expected
    with record_events() as events:
        run_together([config], ["out"], skip_finished=True)
    assert not events


def test_explicit_value_of_a_new_option_does_not_resume_a_run_that_predates_it(data_path):
    downgrade_to_release_0_3(run_until_interrupted(make_config(data_path, method="dvc"), event_count=1))
    with pytest.raises(
        InputError, match=r"unit_logits = false, not true.*steadylearn run out/config\.toml --out out"
    ):
        run(make_config(data_path, method="dvc", options={"unit_logits": True}), "out")


def test_run_keeps_its_precision_on_other_hardware(data_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    run_until_interrupted(make_config(data_path))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    with pytest.raises(InputError, match='precision = "fp32", not "bf16"'):
        run(make_config(data_path, precision="bf16"), "out")
    directory = run(make_config(data_path, capture=False, device="CPU", checkpoint_seconds=5), "out")
    assert Learner.load(directory.learner_file).recipe.precision == "fp32"
    assert load_config(directory.config_file).checkpoint_seconds == 5


def test_error_names_a_corrupt_resume_file(data_path):
    resume_file = run_until_interrupted(make_config(data_path)).resume_file
    resume_file.write_bytes(resume_file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"Cannot resume from out/resume\.safetensors"):
        run(make_config(data_path), "out")


@pytest.mark.parametrize("output_directory", ["out", None])
def test_finished_seeds_are_skipped(data_path, output_directory):
    with record_events(signal_event_number=8), pytest.raises(KeyboardInterrupt):
        list(run_seeds(make_config(data_path), 2, output_directory))
    with record_events() as events:
        directories = list(run_seeds(make_config(data_path), 2, output_directory))
    assert len(events) == 4 and [directory.summary()["seed"] for directory in directories] == [0, 1]
    if output_directory:
        with pytest.raises(InputError, match="a finished run with memory = 12"):
            list(run_seeds(make_config(data_path, memory=5), 2, output_directory))


def test_interleaved_runs_all_resume(data_path, expected_results):
    configs, paths = [make_config(data_path), make_config(data_path, seed=1)], ["first", "second"]
    with record_events(7, signal.SIGTERM), pytest.raises(SystemExit, match="143"):
        run_together(configs, paths)
    with record_events() as events:
        run_together(configs, paths)
    assert len(events) == 5
    assert read_results("first") | {"summary.json": None} == expected_results | {"summary.json": None}


def test_second_run_cannot_open_a_locked_directory(data_path, expected_results):
    def start_second_run(progress):
        with pytest.raises(InputError, match="Another process is running"):
            run(make_config(data_path), "out")

    assert read_results(run(make_config(data_path), "out", start_second_run).path) == expected_results


@pytest.mark.parametrize("max_bytes", [50, 5000])
def test_full_disk_prints_an_error_and_keeps_the_checkpoint(data_path, expected_results, max_bytes):
    resume_file = run_until_interrupted(make_config(data_path)).resume_file
    expected_checkpoint = resume_file.read_bytes()
    with limit_file_size(max_bytes):
        result = invoke_run_command(data_path, "--out", "out", "--set", "checkpoint_seconds=1e-9")
    assert result.exit_code == 1 and "Cannot write out/" in result.stderr.splitlines()[-1]
    assert resume_file.read_bytes() == expected_checkpoint
    assert read_results(run(make_config(data_path), "out").path) == expected_results


def test_full_disk_keeps_the_saved_learner(tmp_path):
    learner = make_small_learner()
    learner.learn(make_images([0, 1]), [0, 1])
    learner.save("learner")
    expected_state = learner.state_dict()
    learner.learn(make_images([2]), [2])
    with limit_file_size(1000), pytest.raises(OSError, match="learner'") as error_info:
        learner.save("learner")
    assert error_info.value.errno == errno.EFBIG and list(tmp_path.iterdir()) == [tmp_path / "learner"]
    assert is_same_state(Learner.load("learner").state_dict(), expected_state)


def test_atomic_write_keeps_symlinks_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o440)
    link.symlink_to("target")
    write_text_atomically(link, "new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o440)


def test_atomic_write_removes_only_stale_temporary_directories(tmp_path):
    (tmp_path / "active").mkdir()
    with write_atomically(tmp_path / "active/first") as temporary_path:
        temporary_path.write_text("first")
        stale_directory = shutil.copytree(tmp_path / "active", tmp_path / "stale")
        assert any(map(is_temporary_path, stale_directory.iterdir()))
        for directory_name in ("active", "stale"):
            write_text_atomically(tmp_path / directory_name / "second", "second")
    assert read_files("active") == {"first": b"first", "second": b"second"}
    assert read_files("stale") == {"second": b"second"}
