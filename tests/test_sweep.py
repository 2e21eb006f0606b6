"""Sweep files, the scheduling of their runs, and the bundled sweeps of the papers."""

import json
import os
import shutil
import signal
import stat
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import write_dataset
from run_helpers import invoke_cli, skip_figures

from steadylearn.checkpoint import FORMAT_1_OPTION_DEFAULTS
from steadylearn.data.catalog import BENCHMARKS
from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config, resolve_run_config
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.resume import ResumePoint
from steadylearn.experiment.run import run, run_together
from steadylearn.experiment.tensorboard import live_curves
from steadylearn.methods import parse_method_name
from steadylearn.recipe import get_max_image_side
from steadylearn.report.results import Report
from steadylearn.sweep import drive
from steadylearn.sweep.drive import estimate_duration, run_sweep
from steadylearn.sweep.local_pool import LocalPool, execute_jobs
from steadylearn.sweep.papers import list_sweep_files, paper_sweep
from steadylearn.sweep.plan import JobResult, create_plan, expand_sweep, read_sweep

STORED_SWEEP = Path(__file__).parent / "stored" / "format-1-sweep"
BASE_SETTINGS = {
    "data": "data",
    "model": "linear",
    "method": "er",
    "tasks": 2,
    "batch_size": 16,
    "validation": 0.2,
}
CUSTOM_METHODS = """
import os, signal, time
from pathlib import Path
from steadylearn.methods.er import ER

class Failing(ER):
    def loss(self, *arguments):
        raise RuntimeError("test failure")

class Killed(ER):
    def loss(self, *arguments):
        print("This output must not corrupt the worker's messages.")
        assert os.path.samestat(os.fstat(0), os.stat(os.devnull)), "stdin must not be the command pipe"
        if not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(*arguments)

class Slow(ER):
    def loss(self, *arguments):
        if Path("slow").exists():
            time.sleep(0.1)
        return super().loss(*arguments)
"""

# The digests in the directory names that release 0.3.1 gives each method under the default preset.
RELEASED_DIGESTS = {
    "er": "4592db2e",
    "er-ace": "9644a8e8",
    "der++": "5e5d617e",
    "mir": "3e4ab14e",
    "rar": "ffdde0c9",
    "dvc": "8fae9cd6",
    "ocm": "97bd0ff5",
    "gsa": "c2b4aab2",
    "onpro": "f49e5edf",
    "er+mkd": "07d7a3ee",
    "er+mtd": "bf771789",
    "er+sdp": "9b107478",
    "er+snapshot": "a8a8bcb1",
    "er+ccl-dc": "009c43be",
}

# The papers' protocols. A 4 x 4 pooling window equals global pooling at 32 px.
PAPER_IMAGE_SIDES = {
    "cifar10": 32,
    "cifar100": 32,
    "tiny-imagenet": 64,
    "mini-imagenet": 84,
    "imagenet100-first": 224,
    "imagenet100-cmc": 224,
}
DEFAULT_BETAS = (0.9, 0.999)
# Each value is (optimizer, learning_rate, momentum, betas, weight_decay). The first matching key applies,
# in the order (method, data set), method, base method, None.
PAPER_OPTIMIZERS = {
    "soutif2023": {
        ("mir", "cifar10"): ("sgd", 0.05, 0, DEFAULT_BETAS, 0),
        None: ("sgd", 0.1, 0, DEFAULT_BETAS, 0),
    },
    "michel2024": {
        ("gsa", "imagenet100-first"): ("adam", 1e-4, 0, DEFAULT_BETAS, 0),
        ("gsa+mkd", "imagenet100-first"): ("adam", 1e-4, 0, DEFAULT_BETAS, 0),
        "der++": ("adam", 1e-4, 0, DEFAULT_BETAS, 0),
        "er-ace": ("sgd", 1e-3, 0.9, DEFAULT_BETAS, 0),
        "dvc": ("sgd", 0.1, 0.9, DEFAULT_BETAS, 0),
        "ocm": ("adam", 1e-3, 0, (0.9, 0.99), 1e-4),
        None: ("adam", 5e-4, 0, DEFAULT_BETAS, 0),
    },
    "wang2024": {
        "ocm+ccl-dc": ("adamw", 1e-3, 0, DEFAULT_BETAS, 0),
        "ocm": ("adamw", 1e-3, 0, (0.9, 0.99), 1e-4),
        None: ("adamw", 5e-4, 0, DEFAULT_BETAS, 1e-4),
    },
}


class InProcessPool:
    """A pool without workers, which avoids the seconds that a worker takes to start."""

    slot_count = group_size = 1

    def submit(self, jobs):
        self.jobs = jobs

    def poll(self):
        messages = []
        error = execute_jobs(self.jobs, "cpu", 1, track=messages.append)
        return [*messages, JobResult(self.jobs, error)]

    def request_stop(self): ...

    def close(self): ...


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", 4)
    Path("custom.py").write_text(CUSTOM_METHODS)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a worker, so that results are comparable.
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def use_in_process_pool(monkeypatch):
    monkeypatch.setattr(drive, "_create_pool", lambda *args, **kwargs: InProcessPool())
    skip_figures(monkeypatch)


@pytest.fixture
def ray_address(monkeypatch):
    """Start a one-node Ray cluster that contacts loopback addresses only."""
    import ray
    from ray._private import node, ray_constants

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # At the default of 15, parallel tests starve the workers.
    # Without multi-node support, Ray uses the loopback address instead of discovering an external one.
    monkeypatch.setenv(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and usage statistics disabled, the API server queries cloud metadata services.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *args, **kwargs: None)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        context = ray.init(
            "local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=100 * 2**20
        )
        assert context.address_info["node_ip_address"] in ("127.0.0.1", "::1")
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, sigterm_handler)


def write_sweep_file(text=""):
    base_text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in BASE_SETTINGS.items())
    Path("sweep.toml").write_text(base_text + text)
    return "sweep.toml"


def expand_sweep_text(text="", **overrides):
    return expand_sweep(read_sweep(write_sweep_file(text), **overrides))


def create_plan_from_text(text=""):
    return create_plan(read_sweep(write_sweep_file(text)), Path("out"))


def invoke_command(command_line):
    return invoke_cli(*command_line.split())


def read_scores(directory):
    return RunFolder(directory).summary()["models"]


def compute_expected_scores(**settings):
    return run(load_config(**BASE_SETTINGS | settings)).summary()["models"]


def stop_at_first_step(progress):
    if progress.step == 1:
        signal.raise_signal(signal.SIGINT)


def get_paper_network(preset, data, base_method):
    """Return the model and the pooling window.

    On ImageNet-100 the authors' window covers one corner of the feature map. The presets deliberately pool
    globally, as docs/reproduction.md states.
    """
    if data.startswith("imagenet100"):
        return "resnet18-imagenet", "global"
    model = "slim-resnet18" if preset == "soutif2023" else "resnet18"
    return model, "global" if PAPER_IMAGE_SIDES[data] == 32 or base_method == "onpro" else 4


def test_grids_expand_to_the_union_of_their_products():
    configs = expand_sweep_text("""seeds = 2
        averages = ["uniform", "linear"]
        [[grid]]
        memory = [10, 20]
        [[grid]]
        memory = 10
        averages = [["uniform", "linear"], []]
        [[grid]]
        method = "er+mtd"
        options.mtd.weight = [2, 5]""").values()
    averages = ("uniform", "linear")
    expected_settings = [
        (10, averages, {}),
        (20, averages, {}),
        (10, (), {}),
        *((2000, averages, {"mtd": {"weight": weight}}) for weight in (2, 5)),
    ]
    actual = [(config.memory, config.averages, config.options, config.seed) for config in configs]
    assert actual == [(*settings, seed) for settings in expected_settings for seed in (0, 1)]


def test_directory_name_depends_only_on_the_settings_of_its_run():
    (expected_path,) = expand_sweep_text()
    grid = "[grid]\nlearning_rate = [0.1, 0.05]"
    default_path, changed_path = expand_sweep_text(grid, device="cpu", checkpoint_seconds=1)
    assert default_path == expected_path
    label = changed_path.parent.name.rpartition("-")[0]
    assert label == "data-er-batch_size=16-learning_rate=0.05-model=linear-tasks=2-validation=0.2"
    assert len(expand_sweep_text(grid, learning_rate=0.2)) == 1


def test_directory_names_equal_those_of_release_0_3_1():
    """A failure means that a new setting or option has no format-1 value in checkpoint.py."""
    Path("sweep.toml").write_text(f"[grid]\nmethod = {list(RELEASED_DIGESTS)}")
    actual = [path.parent.name for path in expand_sweep(read_sweep("sweep.toml"))]
    assert actual == [f"fashion-mnist-mini-{method}-{digest}" for method, digest in RELEASED_DIGESTS.items()]


def test_new_option_changes_the_digest_only_at_a_new_value():
    assert FORMAT_1_OPTION_DEFAULTS["unit_logits"] is False
    Path("sweep.toml").write_text("method = 'dvc'\n[grid]\noptions.unit_logits = [false, true]")
    old_digest, new_digest = (path.parent.name[-8:] for path in expand_sweep(read_sweep("sweep.toml")))
    assert old_digest == RELEASED_DIGESTS["dvc"] != new_digest


def test_sweep_directory_of_release_0_3_1_is_reused():
    output_directory = shutil.copytree(STORED_SWEEP / "runs", Path("out"))
    dvc_path, er_path, steady_path = sorted(output_directory.glob("*/seed-0"))
    plan = create_plan(read_sweep(STORED_SWEEP / "sweep.toml"), output_directory)
    assert plan.finished_run_directories == [er_path, dvc_path]
    # The default augmentation of steady has changed, so its default run is a different run.
    assert [job.config.method for job in plan.pending_jobs] == ["steady"]
    assert plan.unrelated_run_directories == [steady_path] != [plan.pending_jobs[0].path]

    sweep = read_sweep(STORED_SWEEP / "sweep.toml", method="steady", options={"augment": "mild"}, seeds=2)
    plan = create_plan(sweep, output_directory)
    assert plan.finished_run_directories == [steady_path]
    assert [job.path for job in plan.pending_jobs] == [steady_path.with_name("seed-1")]


def test_new_seed_is_grouped_with_a_run_of_release_0_3_1(use_in_process_pool):
    output_directory = shutil.copytree(STORED_SWEEP / "runs", Path("out"))
    sweep = read_sweep(STORED_SWEEP / "sweep.toml", method="er", seeds=2)
    with pytest.MonkeyPatch.context() as patch:  # The stored runs used fp32, regardless of bf16 support.
        patch.setattr("steadylearn.experiment.experiment.resolve_precision", lambda *args: "fp32")
        assert len(run_sweep(sweep, output_directory).finished) == 2
    report = Report(output_directory)
    (protocol,) = report.protocols
    assert {method.label: len(method.runs) for method in protocol.methods} == {
        "dvc+mkd": 1,
        "er": 2,
        "steady": 1,
    }
    assert report.get_export_name("01-results") == "tasks2-memory16-955c4f-results"  # As 0.3.1 named it.


def test_paths_are_relative_to_the_sweep_file(tmp_path, monkeypatch):
    path = tmp_path / write_sweep_file("[grid]\nmethod = ['custom.py:Failing', 'er']")
    monkeypatch.chdir("data")
    method_files = [config.method_file for config in expand_sweep(read_sweep(path)).values()]
    assert method_files == [str(tmp_path / "custom.py"), None]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[grid]\nmemroy = [1]", "Did you mean 'memory'"),
        ("[gird]\nmemory = [1]", "Did you mean 'grid'"),
        ("[grid]\nmethod = 'er+mtd'\noptions.mtd.wieght = [1]", "Did you mean 'weight'"),
        ("[grid]\nmodel = ['linear', 'smal-cnn']", "Did you mean 'small-cnn'"),
        ("[grid]\ndata = ['data', 'absent']", "absent"),
        ("[grid]\nfirst_classes = [4, 5]", "In data-er-.*first_classes=5"),
        ("[grid]\nmemory = [5, -1]", "In method = .er., memory = -1: "),
        ("[grid]\nmemory = []", "produces no runs"),
        ("[grid]\nimage_size = [4, 8]", r"ambiguous.*\[\[4, 8\]\].*\[\[4, 4\], \[8, 8\]\]"),
        ("[grid]\nthreads = [1, 2]", "whole sweep"),
        ("memory = [1, 2]", r"under \[grid\]"),
        ("seeds = 1000000000000", "the limit is 10,000"),
        ("device = 'gpu'", "device.*'gpu'"),
    ],
)
def test_invalid_sweep_starts_no_run(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_sweep(write_sweep_file(text), "out")
    assert not Path("out").exists()


def test_shards_share_a_directory_and_finished_runs_are_skipped(use_in_process_pool):
    path = write_sweep_file("seeds = 3")
    first_shard, second_shard = (run_sweep(path, "out", shard=f"{index}/2").finished for index in (1, 2))
    assert [directory.name for directory in first_shard + second_shard] == ["seed-0", "seed-2", "seed-1"]
    assert not create_plan_from_text("seeds = 3").pending_jobs
    with pytest.raises(InputError, match="from 1 to N"):
        run_sweep(path, "out", shard="0/2")


def test_changed_sweep_neither_reuses_nor_deletes_a_result(use_in_process_pool):
    (old_path,) = run_sweep(write_sweep_file(), "out").finished
    old_summary, log_lines = RunFolder(old_path).summary(), []
    (new_path,) = run_sweep(write_sweep_file("memory = 5"), "out", tell=log_lines.append).finished
    assert RunFolder(new_path).summary()["memory"] == 5
    assert "not in this sweep" in log_lines[1] and old_path.parent.name in log_lines[1]
    with pytest.raises(InputError, match="threads = 1, not 2"):
        run_sweep(write_sweep_file("threads = 2"), "out")
    write_dataset(Path("data"), 4, 21)
    with pytest.raises(InputError, match="has changed"):
        run_sweep(write_sweep_file(), "out")
    assert RunFolder(old_path).summary() == old_summary


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sweep.json", '{"threads": 1, "notes": "user data"}'),
        ("sweep.json", "[1]"),
        ("sweep.json", "user data"),
        ("report.html", "<html>user data</html>"),
    ],
)
def test_sweep_does_not_start_if_it_would_replace_a_user_file(use_in_process_pool, name, content):
    write_sweep_file()
    Path("out").mkdir()
    (path := Path("out", name)).write_text(content)
    result = invoke_command("sweep sweep.toml --out out")
    assert result.exit_code != 0 and name in result.stderr
    assert list(Path("out").iterdir()) == [path] and path.read_text() == content


@pytest.mark.parametrize("group_size", [1, 2])
def test_failed_run_does_not_stop_other_runs(use_in_process_pool, monkeypatch, group_size):
    monkeypatch.setattr(InProcessPool, "group_size", group_size)
    write_sweep_file("[grid]\nmethod = ['custom.py:Failing', 'er']")
    result = invoke_command("sweep sweep.toml --out out --tensorboard")
    assert result.exit_code == 1 and "RuntimeError: test failure" in result.stderr
    assert "report.html" in result.stdout
    (summary_path,) = Path("out").glob("*/*/summary.json")
    assert "data-er-" in str(summary_path) and list(summary_path.parent.glob("tensorboard/events*"))


def test_corrupt_finished_run_fails_the_command(use_in_process_pool):
    first_path, _ = run_sweep(write_sweep_file("seeds = 2"), "out").finished
    RunFolder(first_path).trace_file.write_bytes(b"")
    result = invoke_command("sweep sweep.toml --out out")
    assert result.exit_code == 1 and "Cannot read the runs" in result.stderr and "Left out" in result.stdout


def test_killed_worker_is_replaced_and_stopped_worker_writes_a_checkpoint(monkeypatch, request):
    # Both sweeps share one pool, because a worker takes seconds to start.
    close_pool = LocalPool.close
    monkeypatch.setattr(drive, "LocalPool", cache(LocalPool))
    monkeypatch.setattr(LocalPool, "close", lambda pool: request.addfinalizer(lambda: close_pool(pool)))
    log_lines, progress_updates = [], []
    path = write_sweep_file("[grid]\nmethod = ['custom.py:Killed', 'er']")
    outcome = run_sweep(path, "out", jobs=1, tell=log_lines.append, track=progress_updates.append)
    assert not outcome.failed and "terminated by signal 9" in log_lines[1]
    assert [read_scores(directory) for directory in outcome.finished] == [compute_expected_scores()] * 2
    assert {progress.folder for progress in progress_updates} == set(outcome.finished)

    # The stop must not depend on an external signal: on Windows, `terminate` is an alias of `kill`.
    monkeypatch.setattr("subprocess.Popen.terminate", lambda process: process.kill())
    Path("slow").touch()
    path = write_sweep_file("epochs = 10\n[grid]\nmethod = 'custom.py:Slow'")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(path, "stopped", jobs=1, track=stop_at_first_step)
    (resume_file,) = Path("stopped").glob("*/*/resume.safetensors")
    assert ResumePoint.read(resume_file).position > 0

    Path("slow").unlink()
    monkeypatch.setattr(drive, "_create_pool", lambda *args, **kwargs: InProcessPool())
    (directory,) = run_sweep(path, "stopped").finished
    assert read_scores(directory) == compute_expected_scores(epochs=10)


def test_stopped_sweep_prints_one_line(use_in_process_pool, monkeypatch):
    def request_stop(pool):
        pool.poll = lambda: [JobResult(pool.jobs, "stopped")]

    monkeypatch.setattr(InProcessPool, "poll", lambda pool: signal.raise_signal(signal.SIGTERM) or ())
    monkeypatch.setattr(InProcessPool, "request_stop", request_stop)
    write_sweep_file("seeds = 2")
    result = invoke_command("sweep sweep.toml --out out")
    assert (result.exit_code, result.stderr) == (143, "Stopped. The same command resumes the sweep.\n")


def test_ray_pool_resumes_matches_local_results_and_stops(ray_address, monkeypatch):
    from steadylearn.sweep import ray_pool

    # The sweeps share one pool, because each of its processes takes seconds to start.
    monkeypatch.setattr(ray_pool, "RayPool", cache(ray_pool.RayPool))
    path = write_sweep_file("seeds = 2")
    with pytest.raises(InputError, match="has 2 CPUs"):
        run_sweep(read_sweep(path, threads=2), "out", ray=ray_address)

    first_job, _ = create_plan_from_text("seeds = 2").pending_jobs
    with pytest.raises(KeyboardInterrupt):
        run(first_job.config, first_job.path, stop_at_first_step)
    progress_updates = []
    outcome = run_sweep(path, "out", ray=ray_address, track=progress_updates.append)
    assert not outcome.failed and not create_plan_from_text("seeds = 2").pending_jobs
    assert [read_scores(directory) for directory in outcome.finished] == [
        compute_expected_scores(seed=seed) for seed in (0, 1)
    ]
    steps = [
        [update.step for update in progress_updates if update.folder == path] for path in outcome.finished
    ]
    assert steps == [[2, 3, 4], [1, 2, 3, 4]]

    with pytest.raises(KeyboardInterrupt):  # This run is much longer than a stop request takes to arrive.
        run_sweep(read_sweep(path, epochs=1000), "stopped", ray=ray_address, track=stop_at_first_step)
    (resume_file,) = Path("stopped").glob("*/*/resume.safetensors")
    assert 0 < ResumePoint.read(resume_file).position < 4000


def test_remote_run_mirrors_its_directory_and_resumes_from_it():
    from steadylearn.sweep.ray_pool import RunFile, execute_remote_jobs, read_run_files

    (job,) = create_plan_from_text("ensemble_every = 3").pending_jobs
    directory, steps = RunFolder(job.path), []

    def execute_job(job, *, request_stop):
        def receive_messages(messages):
            for message in messages:
                if isinstance(message, RunFile):
                    message.write()
                else:
                    steps.append(message.step)
            return request_stop

        return execute_remote_jobs([job], read_run_files(job.path), "cpu", 1, True, receive_messages)

    assert execute_job(job, request_stop=True) == "The run was stopped."
    assert ResumePoint.read(directory.resume_file).position == 1
    assert execute_job(job, request_stop=False) is None and steps == [1, 2, 3, 4]
    assert directory.summary() | {"seconds": 0} == run(job.config, "local").summary() | {"seconds": 0}
    if os.name == "posix":
        for path in (directory.resume_file, directory.learner_file):
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
    job = replace(job, identity=replace(job.identity, checksums={"data": "00000000"}))
    assert "the driver's copy has 00000000" in execute_job(job, request_stop=False)


def test_method_file_is_rejected_before_connecting_to_ray(use_in_process_pool):
    with pytest.raises(InputError, match="not sent to Ray workers"):
        run_sweep(write_sweep_file("[grid]\nmethod = 'custom.py:Failing'"), "out", ray="auto")


@pytest.mark.parametrize(
    ("preset", "main_table", "expected_run_count"),
    [("soutif2023", "table-3", 14), ("michel2024", "accuracy", 156), ("wang2024", "accuracy", 108)],
)
def test_shipped_sweeps_follow_the_paper_protocols(preset, main_table, expected_run_count, monkeypatch):
    monkeypatch.setattr("steadylearn.sweep.plan.load_run_dataset", None)
    listing = invoke_command(f"reproduce {preset}").stdout
    configs_by_name = {
        name: expand_sweep(read_sweep(path, seeds=1)) for name, path in list_sweep_files(preset).items()
    }
    assert all(name in listing for name in configs_by_name)
    assert len(configs_by_name[main_table]) == expected_run_count
    distinct_configs = {
        path: config for configs in configs_by_name.values() for path, config in configs.items()
    }
    optimizers = PAPER_OPTIMIZERS[preset]
    for path, unresolved_config in distinct_configs.items():
        config = resolve_run_config(unresolved_config)
        base_method = parse_method_name(config.method)[0]
        max_side = get_max_image_side(config.model_copy(update={"method": config.learner_method}))
        default_side = min(BENCHMARKS[config.data].shape[0], max_side)
        keys = ((config.method, config.data), config.method, base_method, None)
        assert {
            "preset": config.preset,
            "image_size": config.image_size or (default_side, default_side),
            "network": (config.model, config.pooling_window),
            "optimizer": (
                config.optimizer,
                config.learning_rate,
                config.momentum,
                config.betas,
                config.weight_decay,
            ),
        } == {
            "preset": preset,
            "image_size": (PAPER_IMAGE_SIDES[config.data],) * 2,
            "network": get_paper_network(preset, config.data, base_method),
            "optimizer": next(optimizers[key] for key in keys if key in optimizers),
        }, path


def test_data_argument_selects_among_the_data_sets_of_a_table():
    log_lines = []

    def select_data(*data):
        sweep = paper_sweep("michel2024", "backward-transfer", data, log_lines.append, seeds=1)
        return {
            (Path(settings["data"]).name, settings["memory"]) for _, settings in sweep.generate_combinations()
        }

    assert select_data() == {("cifar100", 5000)} and "imagenet100-first:PATH" in log_lines.pop()
    assert select_data("imagenet100-first:data") == {("data", 10000)}
    assert "Left out: cifar100" in log_lines.pop()
    assert select_data("data") == {("data", 5000)} and "not the paper's data" in log_lines[0]
    with pytest.raises(InputError, match="Pass only one"):
        select_data("cifar100", "data")


def test_dry_run_counts_runs_estimates_time_and_writes_nothing():
    result = invoke_command(
        "reproduce soutif2023 table-2 --data data --set tasks=2 --set model=linear --set method=er --dry-run"
    )
    assert result.exit_code == 0 and "Runs: 6," in result.stdout and "Estimated time" in result.stdout
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("seconds_per_batch", "text", "batch_count"), [(0.01, "", 4), (0.02, "seeds = 3\nepochs = 2", 24)]
)
def test_estimate_is_proportional_to_batch_time_and_batch_count(
    monkeypatch, seconds_per_batch, text, batch_count
):
    monkeypatch.setattr(drive.time, "perf_counter", count(0, seconds_per_batch).__next__)
    actual = estimate_duration(create_plan_from_text(text), concurrency=1)
    assert actual == pytest.approx(batch_count * seconds_per_batch, rel=0.1)


def test_track_callback_receives_each_evaluation_of_each_run_once():
    progress_updates, config = [], load_config(**BASE_SETTINGS | {"batch_size": 8, "eval_every": 3})
    for directory in run_together([config, config.with_seed(1)], ["a", "b"], track=progress_updates.append):
        run_updates = [progress for progress in progress_updates if progress.folder == directory.path]
        recorded_steps = directory.trace().splits["validation"].steps.tolist()
        assert [progress.step for progress in run_updates] == recorded_steps == [3, 4, 6, 8]
        assert run_updates[-1].test_accuracy["live"] == pytest.approx(
            read_scores(directory.path)["live"]["acc"]
        )


def test_resumed_run_logs_each_tensorboard_step_once():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def run_until_step(stop_step=None):
        def stop_if_due(progress):
            if progress.step == stop_step:
                signal.raise_signal(signal.SIGINT)

        with live_curves() as track:
            run(load_config(**BASE_SETTINGS), "run", stop_if_due, track=track)

    with pytest.raises(KeyboardInterrupt):
        run_until_step(1)
    shutil.copy("run/resume.safetensors", "checkpoint")
    with pytest.raises(KeyboardInterrupt):
        run_until_step(3)
    shutil.copy("checkpoint", "run/resume.safetensors")  # After a kill, the checkpoint is older than the log.
    run_until_step()
    events = EventAccumulator("run/tensorboard", tensor_size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in events.Tensors("validation/live")] == [1, 2, 3, 4]
