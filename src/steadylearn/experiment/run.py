"""Running experiments into output directories. Repeating a call resumes a run that was stopped."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import tomli_w
import torch

from steadylearn.concurrency import StopRequest, record_stop_signals
from steadylearn.engine import DeviceStream, resolve_device
from steadylearn.errors import InputError
from steadylearn.evaluation.ensemble import BYTES_PER_PROBABILITY, CheckpointWriter
from steadylearn.experiment.config import EXECUTION_SETTINGS, RunConfig, read_toml
from steadylearn.experiment.experiment import Event, Experiment, load_run_dataset
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.results import write_results
from steadylearn.experiment.resume import (
    DirectoryStatus,
    ResumePoint,
    RunIdentity,
    compute_dataset_checksum,
    open_resume_state,
    open_run_directory,
)
from steadylearn.filesystem import DISK_FULL_ERRNOS, write_text_atomically
from steadylearn.settings import merge_settings
from steadylearn.tensors import extract_state, prefix_state

__all__ = ["Progress", "run", "run_seeds", "run_together"]

RUNS_PER_GPU = 6
# Limits checkpoints of any size to 5% of the wall time.
_MIN_WORK_TO_CHECKPOINT_RATIO = 19
# Reading an accuracy synchronizes with the GPU, which then idles until more work is queued.
_GPU_READ_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class Progress:
    """The state of a run after one batch, as passed to `watch` and `track`.

    Attributes:
        task: The current task, counted from 1.
        tasks: The number of tasks.
        ends_task: Whether the batch was the last of its task.
        done: The completed fraction of the estimated work.
        accuracy: Each predictor's latest validation accuracy.
        test_then_train: Whether `accuracy` is the running test-then-train accuracy instead, because there
            are no validation images.
        resumed: The output directory in the first report after resuming, otherwise None.
        step: The number of stream batches trained.
        folder: The output directory, which identifies the run.
        test_accuracy: Each predictor's test accuracy if `ends_task`, otherwise empty.
    """

    task: int
    tasks: int
    ends_task: bool
    done: float
    accuracy: dict[str, float]
    test_then_train: bool = False
    resumed: Path | None = None
    step: int = 0
    folder: Path = Path()
    test_accuracy: dict[str, float] = field(default_factory=dict)


type ProgressCallback = Callable[[Progress], None]
type ReportCallback = Callable[[RunFolder], object]


def run(
    config: RunConfig,
    out: str | Path | None = None,
    watch: ProgressCallback | None = None,
    *,
    report: ReportCallback | None = None,
    track: ProgressCallback | None = None,
) -> RunFolder:
    """Run one experiment, or resume it if its output directory contains a checkpoint.

    On SIGINT or SIGTERM, it writes a checkpoint and then raises `KeyboardInterrupt` or `SystemExit`.

    Args:
        config: The configuration, from `load_config`.
        out: A new or empty directory, or this run's unfinished one. None selects a directory under runs/.
        watch: Called after every batch.
        report: Called with the output directory, to add files before the run is marked as finished.
        track: Called when there are new accuracies; on a GPU, about once per second and after each task.

    Returns:
        The output directory.

    Raises:
        InputError: If the settings or the data are invalid, or `out` is locked or contains other files.
        OSError: If a file cannot be written. The last checkpoint stays valid.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from steadylearn.experiment.config import load_config
        >>> config = load_config(method="er", model="linear", first_classes=2, tasks=1, batch_size=512)
        >>> with TemporaryDirectory() as directory:
        ...     run(config, directory).summary()["models"]["lda"]["acc"] > 0.9
        True
    """
    return run_together([config], [out], watch, report=report, track=track)[0]


def run_seeds(
    config: RunConfig,
    seed_count: int,
    out: str | Path | None = None,
    watch: ProgressCallback | None = None,
    *,
    report: ReportCallback | None = None,
    track: ProgressCallback | None = None,
) -> Iterator[RunFolder]:
    """Run consecutive seeds as the result is iterated, skipping those that have finished.

    A CUDA device runs six seeds concurrently.

    Args:
        config: The configuration, whose `seed` is the first seed.
        seed_count: The number of seeds.
        out: The parent of the output directories `seed-N`. None selects directories under runs/.
        watch: Called after every batch of one of the concurrent runs.
        report: As in `run`.
        track: As in `run`, for every seed.

    Yields:
        The output directory of each seed, in order.

    Raises:
        InputError: As in `run`.
        OSError: As in `run`.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from steadylearn.experiment.config import load_config
        >>> config = load_config(method="er", model="linear", first_classes=2, tasks=1, batch_size=512)
        >>> with TemporaryDirectory() as directory:
        ...     [result.path.name for result in run_seeds(config, 2, directory)]
        ['seed-0', 'seed-1']
    """
    configs = [config.with_seed(config.seed + offset) for offset in range(seed_count)]
    group_size = RUNS_PER_GPU if resolve_device(config.device).type == "cuda" else 1
    for group_start in range(0, seed_count, group_size):
        group_configs = configs[group_start : group_start + group_size]
        paths = [
            None if out is None else Path(out, f"seed-{seed_config.seed}") for seed_config in group_configs
        ]
        yield from run_together(group_configs, paths, watch, report=report, track=track, skip_finished=True)


def run_together(
    configs: Sequence[RunConfig],
    outs: Sequence[str | Path | None],
    watch: ProgressCallback | None = None,
    *,
    report: ReportCallback | None = None,
    track: ProgressCallback | None = None,
    skip_finished: bool = False,
) -> list[RunFolder]:
    """Interleave several runs batch by batch, which raises GPU utilization and changes no result.

    Args:
        configs: The configuration of each run.
        outs: The output directory of each run, as `out` in `run`.
        watch: Called after every batch of the first run that has batches left.
        report: As in `run`.
        track: As in `run`, for every run.
        skip_finished: Whether to accept, and not repeat, a run that has finished in its output directory.

    Returns:
        The output directories, in the order of `configs`.

    Raises:
        InputError: As in `run`.
        OSError: As in `run`.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from steadylearn.experiment.config import load_config
        >>> settings = dict(method="er", model="linear", first_classes=2, tasks=1, batch_size=512)
        >>> configs = [load_config(memory=memory, **settings) for memory in (10, 20)]
        >>> with TemporaryDirectory() as directory:
        ...     results = run_together(configs, [f"{directory}/small", f"{directory}/large"])
        ...     [result.summary()["memory"] for result in results]
        [10, 20]
    """
    directories, active_runs = [], []
    with _explain_disk_full_errors(), ExitStack() as exit_stack:
        for config, out in zip(configs, outs, strict=True):
            directory, active_run = _start_run(
                config, None if out is None else Path(out), exit_stack, skip_finished
            )
            directories.append(directory)
            if active_run is not None:
                active_runs.append(active_run)
        with record_stop_signals() as stop_request:
            _process_events(active_runs, watch, track, stop_request)
            for active_run in active_runs:
                if report is not None and stop_request.signal_number is None:
                    report(active_run.directory)
            # Read once, so that a late signal cannot finish some of the runs and checkpoint the others.
            is_stopped = stop_request.signal_number is not None
            for active_run in active_runs:
                if is_stopped:
                    active_run.save_checkpoint()
                else:
                    active_run.directory.resume_file.unlink()
    return directories


class ActiveRun:
    """An experiment in its locked output directory. All of its device work is on a dedicated CUDA stream."""

    def __init__(
        self,
        experiment: Experiment,
        identity: RunIdentity,
        directory_status: DirectoryStatus,
        exit_stack: ExitStack,
    ) -> None:
        """Restore the checkpoint in `directory_status`, if any, and register cleanup with `exit_stack`."""
        resume_point = directory_status.resume_point or ResumePoint(
            identity.settings, identity.checksums, position=0, seconds=0.0
        )
        device = experiment.learner.device
        self.directory = directory_status.directory
        self.experiment = experiment
        # A resumed run keeps its stored settings, which also record the release that started it.
        execution_settings = experiment.config.model_dump(mode="json", include=EXECUTION_SETTINGS)
        self._settings, self._checksums = resume_point.settings | execution_settings, identity.checksums
        self._stream = DeviceStream(device, high_priority=True)
        self._ensemble_writer = CheckpointWriter(
            self.directory.checkpoints_directory, experiment.learner, experiment.dataset
        )
        self._event_index = self._saved_event_index = resume_point.position
        self._elapsed_seconds = self._resumed_seconds = resume_point.seconds
        self._reporter = _ProgressReporter(experiment, self.directory.path, resume_point.position)
        self._owns_config_file = not self.directory.config_file.exists() or (
            directory_status.resume_point is not None and _is_generated_toml(self.directory.config_file)
        )

        exit_stack.callback(self._remove_files_if_no_checkpoint)
        if device.type == "cuda":
            # Queued kernels must not outlive the tensors of a stopped run.
            exit_stack.callback(torch.cuda.synchronize, device)
        if directory_status.resume_point is None:
            resume_point.write(self.directory.resume_file, {})
        elif resume_point.position:
            self._load_checkpoint()
        self._prepare_directory()

    @property
    def completed_fraction(self) -> float:
        return self._event_index / len(self.experiment.events)

    def process_next_event(
        self, start_time: float, watch: ProgressCallback | None, track: ProgressCallback | None
    ) -> None:
        event = self.experiment.events[self._event_index]
        with self._stream.enqueue_async():
            self.experiment.process_event(event)
            if event.adds_ensemble_member:
                self._ensemble_writer.write_checkpoint(event.task_index)
            self._event_index += 1
            self._elapsed_seconds = self._resumed_seconds + time.perf_counter() - start_time
            self._reporter.report_event(event, watch, track)

    def save_checkpoint(self) -> None:
        if self._event_index == self._saved_event_index:
            return
        resume_point = ResumePoint(self._settings, self._checksums, self._event_index, self._elapsed_seconds)
        with self._stream.enqueue_async():
            state = self.experiment.state_dict() | prefix_state(
                "ensemble", self._ensemble_writer.state_dict()
            )
            resume_point.write(self.directory.resume_file, state)
        self._saved_event_index = self._event_index

    def write_results(self, concurrent_run_count: int) -> None:
        if self.experiment.config.ensemble_every:
            self._ensemble_writer.write_index()
        with self._stream.enqueue_async():
            write_results(
                self.experiment,
                self.directory,
                elapsed_seconds=self._elapsed_seconds,
                concurrent_run_count=concurrent_run_count,
                checksums=self._checksums,
            )

    def _load_checkpoint(self) -> None:
        with self._stream.enqueue_async(), open_resume_state(self.directory.resume_file) as state:
            self.experiment.load_state_dict(state)
            self._ensemble_writer.load_state_dict(extract_state("ensemble", state))

    def _prepare_directory(self) -> None:
        # A run that was stopped after its last event has a stale summary, whose files will be rewritten.
        self.directory.summary_file.unlink(missing_ok=True)
        if self._owns_config_file:
            write_text_atomically(self.directory.config_file, tomli_w.dumps(self._settings))
        if self.experiment.config.ensemble_every:
            self._check_disk_space_for_ensemble()
            self.directory.checkpoints_directory.mkdir(mode=0o700, exist_ok=True)

    def _check_disk_space_for_ensemble(self) -> None:
        experiment, path = self.experiment, self.directory.path
        class_counts = list(accumulate(len(task.classes) for task in experiment.tasks))
        remaining_events = experiment.events[self._event_index :]
        row_count = sum(
            class_counts[event.task_index] for event in remaining_events if event.adds_ensemble_member
        )
        required_bytes = row_count * len(experiment.dataset.test.labels) * BYTES_PER_PROBABILITY
        free_bytes = shutil.disk_usage(path).free
        if required_bytes > free_bytes:
            hint = "Free disk space" if self._event_index else "Increase ensemble_every"
            raise InputError(
                f"ensemble_every={experiment.config.ensemble_every} requires {required_bytes / 1e9:.1f} GB, "
                f"but {path} has {free_bytes / 1e9:.1f} GB free. {hint}."
            )

    def _remove_files_if_no_checkpoint(self) -> None:
        """Clean up after a failure before the first checkpoint, so that corrected settings can be run."""
        directory = self.directory
        if self._saved_event_index or directory.trace_file.exists():
            return
        # A second SIGINT may have arrived between writing a checkpoint and updating `_saved_event_index`.
        if directory.resume_file.exists() and ResumePoint.read(directory.resume_file).position:
            return
        if self.experiment.config.ensemble_every:
            shutil.rmtree(directory.checkpoints_directory, ignore_errors=True)
        if self._owns_config_file:
            directory.config_file.unlink(missing_ok=True)
        directory.resume_file.unlink(missing_ok=True)


class _ProgressReporter:
    """Calls the progress callbacks of one run, and limits how often accuracies are read from a GPU."""

    def __init__(self, experiment: Experiment, path: Path, event_index: int) -> None:
        self._experiment = experiment
        self._path = path
        self._is_resuming = event_index > 0
        self._completed_cost = sum(event.estimated_cost for event in experiment.events[:event_index])
        self._total_cost = max(1, sum(event.estimated_cost for event in experiment.events))
        self._accuracy: dict[str, float] = {}
        self._is_test_then_train = False
        self._last_read_time = -math.inf

    def report_event(
        self, event: Event, watch: ProgressCallback | None, track: ProgressCallback | None
    ) -> None:
        self._completed_cost += event.estimated_cost
        if watch is None and track is None:
            return
        has_new_accuracy = self._update_accuracy(event)
        progress = Progress(
            task=event.task_index + 1,
            tasks=self._experiment.config.tasks,
            ends_task=event.ends_task,
            done=self._completed_cost / self._total_cost,
            accuracy=self._accuracy,
            test_then_train=self._is_test_then_train,
            resumed=self._path if self._is_resuming else None,
            step=event.step,
            folder=self._path,
            test_accuracy=self._experiment.read_accuracy("test") if event.ends_task else {},
        )
        self._is_resuming = False
        if track is not None and has_new_accuracy:
            track(progress)
        if watch is not None:
            watch(progress)

    def _update_accuracy(self, event: Event) -> bool:
        """Read the accuracy if it may have changed and a read is due. Return True if `event` produced it."""
        reports_arrivals = self._is_test_then_train or not self._accuracy
        may_have_changed = event.should_validate or (len(event.arrival_indices) > 0 and reports_arrivals)
        is_due = (
            self._experiment.learner.device.type == "cpu"
            or event.ends_task
            or time.perf_counter() > self._last_read_time + _GPU_READ_INTERVAL_SECONDS
        )
        if not (is_due and (may_have_changed or self._is_resuming)):
            return False
        validation_accuracy = self._experiment.read_accuracy("validation")
        self._accuracy = validation_accuracy or self._experiment.read_accuracy("arrivals")
        self._is_test_then_train = bool(self._accuracy and not validation_accuracy)
        self._last_read_time = time.perf_counter()
        return event.should_validate or self._is_test_then_train


def _start_run(
    config: RunConfig, path: Path | None, exit_stack: ExitStack, skip_finished: bool
) -> tuple[RunFolder, ActiveRun | None]:
    """Open the output directory until `exit_stack` closes. The run is None if it has already finished."""
    dataset = load_run_dataset(config)
    experiment = Experiment(config, dataset)
    data_checksum = compute_dataset_checksum(experiment.dataset)
    identity = RunIdentity.create(config, experiment.config, data_checksum)
    directory_status = open_run_directory(path, identity, exit_stack, skip_finished=skip_finished)
    if directory_status.is_finished:
        return directory_status.directory, None
    if directory_status.inherited_settings:
        config = RunConfig.parse(
            merge_settings(config.model_dump(exclude_unset=True), directory_status.inherited_settings)
        )
        experiment = Experiment(config, dataset)
        identity = RunIdentity.create(config, experiment.config, data_checksum)
    return directory_status.directory, ActiveRun(experiment, identity, directory_status, exit_stack)


def _process_events(
    runs: list[ActiveRun],
    watch: ProgressCallback | None,
    track: ProgressCallback | None,
    stop_request: StopRequest,
) -> None:
    """Advance the least complete run, until all runs have written their results or a stop is requested."""
    unfinished_runs = list(runs)
    watched_run = next((active_run for active_run in runs if active_run.completed_fraction < 1), None)
    checkpoint_intervals = [active_run.experiment.config.checkpoint_seconds for active_run in runs]
    checkpoint_interval = min(filter(None, checkpoint_intervals), default=math.inf)
    start_time = time.perf_counter()
    next_checkpoint_time = start_time + checkpoint_interval
    while unfinished_runs and stop_request.signal_number is None:
        current_run = min(unfinished_runs, key=lambda active_run: active_run.completed_fraction)
        if current_run.completed_fraction < 1:
            current_run.process_next_event(start_time, watch if current_run is watched_run else None, track)
        if current_run.completed_fraction == 1:
            current_run.write_results(len(runs))
            unfinished_runs.remove(current_run)
        elif (save_start_time := time.perf_counter()) >= next_checkpoint_time:
            for active_run in runs:
                active_run.save_checkpoint()
            save_end_time = time.perf_counter()
            min_interval = _MIN_WORK_TO_CHECKPOINT_RATIO * (save_end_time - save_start_time)
            next_checkpoint_time = save_end_time + max(checkpoint_interval, min_interval)


def _is_generated_toml(path: Path) -> bool:
    """Return True if `path` has no handwritten comments or formatting that rewriting it would discard."""
    with suppress(InputError):
        return tomli_w.dumps(read_toml(path)) == path.read_text(encoding="utf-8")
    return False


@contextmanager
def _explain_disk_full_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS or error.filename is None:
            raise
        raise OSError(
            error.errno,
            f"Cannot write {error.filename}: {os.strerror(error.errno)}. "
            "Free disk space, then repeat the command to resume the run.",
        ) from error
