"""Execution of jobs on a Ray cluster without a shared filesystem. Importing this module imports Ray.

A task runs in a temporary directory and sends each changed file to the driver, which holds the lock of the
persistent run directory and writes the files there.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from steadylearn.concurrency import Terminated, raise_on_sigterm
from steadylearn.errors import InputError
from steadylearn.experiment.experiment import load_run_dataset
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.resume import compute_dataset_checksum, open_run_directory
from steadylearn.experiment.run import RUNS_PER_GPU, Progress
from steadylearn.filesystem import write_atomically
from steadylearn.sweep.local_pool import POLL_TIMEOUT_SECONDS, execute_jobs, format_error
from steadylearn.sweep.plan import Job, JobResult

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise InputError("--ray requires the ray package. Install it with: pip install ray") from None

_SYNC_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class RunFile:
    """A file of a run directory, in transit between the driver and a worker."""

    run_directory: Path
    relative_path: Path
    content: bytes

    def write(self) -> None:
        path = self.run_directory / self.relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        # The learner and the resume checkpoint contain the user's images.
        with write_atomically(path, private=path.suffix == ".safetensors") as temporary_path:
            temporary_path.write_bytes(self.content)


type SendMessages = Callable[[list[RunFile | Progress]], bool]
"""Delivers messages to the driver, and returns True if the driver has requested a stop."""


class RayPool:
    """A `Pool` of Ray tasks, on the cluster's GPUs if it has any and on its CPUs otherwise."""

    def __init__(
        self, address: str, device: str, thread_count: int, concurrency: int | None, track_progress: bool
    ) -> None:
        if (device := device.strip().lower()) not in ("auto", "cpu", "cuda"):
            raise InputError(f"With --ray, device must be auto, cpu or cuda, got {device!r}.")
        self._connection = _connect_to_cluster(address)
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpu_count = 0 if device == "cpu" else sum(int(node.get("GPU", 0)) for node in node_resources)
        cpu_slot_count = sum(int(node.get("CPU", 0)) // thread_count for node in node_resources)
        if not cpu_slot_count or (device == "cuda" and not gpu_count):
            self._connection.close()
            resource = "a GPU" if cpu_slot_count else f"{thread_count} CPUs"
            raise InputError(f"No node of the Ray cluster at {address} has {resource}.")
        if gpu_count:
            self.slot_count, self.group_size = gpu_count, concurrency or RUNS_PER_GPU
        else:
            self.slot_count, self.group_size = concurrency or cpu_slot_count, 1
        self._task_arguments = "cuda" if gpu_count else "cpu", thread_count, track_progress
        self._remote_task = ray.remote(num_cpus=thread_count, num_gpus=min(gpu_count, 1), max_retries=0)(
            _run_task
        )
        # With the queue on the driver's node, the failure of another node affects only that node's runs.
        driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._message_queue = ray.remote(num_cpus=0, scheduling_strategy=driver_node)(_MessageQueue).remote()
        self._running_tasks: dict[Any, tuple[list[Job], ExitStack]] = {}
        self._rejected_results: list[JobResult] = []

    def submit(self, jobs: list[Job]) -> None:
        with ExitStack() as locks:
            try:
                for job in jobs:
                    open_run_directory(job.path, job.identity, locks, skip_finished=True)
            except InputError as error:
                self._rejected_results.append(JobResult(jobs, format_error(error)))
                return
            files = [file for job in jobs for file in read_run_files(job.path)]
            task = self._remote_task.remote(self._message_queue, jobs, files, *self._task_arguments)
            self._running_tasks[task] = jobs, locks.pop_all()

    def poll(self) -> Iterator[Progress | JobResult]:
        while self._rejected_results:
            yield self._rejected_results.pop()
        finished_tasks, _ = ray.wait(list(self._running_tasks), timeout=POLL_TIMEOUT_SECONDS)
        try:
            # Reading the queue after the wait guarantees that all files of a finished task have arrived.
            messages = ray.get(self._message_queue.pop_messages.remote())
        except ray.exceptions.RayError as error:
            raise OSError("The connection to Ray was lost. The same command resumes the sweep.") from error
        for message in messages:
            if isinstance(message, RunFile):
                message.write()
            else:
                yield message
        for task in finished_tasks:
            yield self._collect_result(task)

    def request_stop(self) -> None:
        self._message_queue.request_stop.remote()

    def close(self) -> None:
        with self._connection:
            for task, (_, locks) in self._running_tasks.items():
                with locks:
                    ray.cancel(task, force=True)

    def _collect_result(self, task: object) -> JobResult:
        jobs, locks = self._running_tasks.pop(task)
        with locks:
            try:
                error_message = ray.get(task)
            except ray.exceptions.RayError as error:
                message_lines = str(error).strip().splitlines() or [type(error).__name__]
                is_task_error = isinstance(error, ray.exceptions.RayTaskError)
                return JobResult(
                    jobs,
                    f"On Ray: {message_lines[-1 if is_task_error else 0]}",
                    worker_died=not is_task_error,
                )
            if error_message is None:
                for job in jobs:
                    RunFolder(job.path).resume_file.unlink(missing_ok=True)
        return JobResult(jobs, error_message)


class _MessageQueue:
    """The Ray actor that relays messages from the tasks to the driver, and the stop request back."""

    def __init__(self) -> None:
        self._messages: list[RunFile | Progress] = []
        self._stop_requested = False

    def push_messages(self, messages: list[RunFile | Progress]) -> bool:
        self._messages += messages
        return self._stop_requested

    def pop_messages(self) -> list[RunFile | Progress]:
        messages, self._messages = self._messages, []
        return messages

    def request_stop(self) -> None:
        self._stop_requested = True


class _DirectoryMirror:
    """Sends the progress and the changed files of a worker's runs to the driver."""

    def __init__(self, driver_directories: dict[Path, Path], send_messages: SendMessages) -> None:
        """`driver_directories` maps each of the worker's run directories to the driver's."""
        self._driver_directories, self._send_messages = driver_directories, send_messages
        self._sent_versions = {
            path: _get_file_version(path)
            for directory in driver_directories
            for path in _list_run_files(directory)
        }
        self._pending_messages: list[RunFile | Progress] = []
        self._next_sync_time = 0.0

    def record_progress(self, progress: Progress) -> None:
        directory = self._driver_directories[progress.folder]
        self._pending_messages.append(
            replace(progress, folder=directory, resumed=progress.resumed and directory)
        )

    def sync_if_due(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_sync_time:
            if self.sync_files():
                signal.raise_signal(signal.SIGTERM)  # Ray starts its processes with SIGINT blocked.
            self._next_sync_time = time.monotonic() + _SYNC_INTERVAL_SECONDS

    def sync_files(self) -> bool:
        """Send the pending progress and all changed files. Return True if a stop was requested."""
        messages, self._pending_messages = self._pending_messages, []
        stop_requested = self._send_messages(messages)
        for directory, driver_directory in self._driver_directories.items():
            for path in _list_run_files(directory):
                if self._sent_versions.get(path) != (version := _get_file_version(path)):
                    self._send_messages(
                        [RunFile(driver_directory, path.relative_to(directory), path.read_bytes())]
                    )
                    self._sent_versions[path] = version
        return stop_requested


def read_run_files(directory: Path) -> list[RunFile]:
    return [
        RunFile(directory, path.relative_to(directory), path.read_bytes())
        for path in _list_run_files(directory)
    ]


def execute_remote_jobs(
    jobs: list[Job],
    files: list[RunFile],
    device: str,
    thread_count: int,
    track_progress: bool,
    send_messages: SendMessages,
) -> str | None:
    """Run `jobs` on a worker, resuming from the driver's `files`. Return the error message or None."""
    try:
        for job in jobs:
            _check_dataset_checksum(job)
    except (InputError, OSError) as error:
        return f"On the worker: {format_error(error)}"
    with TemporaryDirectory(prefix="steadylearn-") as temporary_directory:
        local_directories = {
            job.path: Path(temporary_directory, str(index)) for index, job in enumerate(jobs)
        }
        for file in files:
            replace(file, run_directory=local_directories[file.run_directory]).write()
        mirror = _DirectoryMirror(
            {local_path: driver_path for driver_path, local_path in local_directories.items()}, send_messages
        )
        try:
            with raise_on_sigterm():
                return execute_jobs(
                    [replace(job, path=local_directories[job.path]) for job in jobs],
                    device,
                    thread_count,
                    track=mirror.record_progress if track_progress else None,
                    watch=mirror.sync_if_due,
                    report=lambda _: mirror.sync_files(),
                )
        except Terminated:
            if mirror.sync_files():
                return "The run was stopped."
            raise  # After an external SIGTERM, the worker exits and the driver retries the jobs.


def _connect_to_cluster(address: str) -> ExitStack:
    """Connect unless the process is connected already. Closing the result undoes only this call."""
    connection = ExitStack()
    if not ray.is_initialized():
        try:
            with raise_on_sigterm():  # This also restores the SIGTERM handler that Ray replaces.
                ray.init(address, log_to_driver=False, logging_level="error")
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot connect to Ray at {address}: {' '.join(str(error).split())}") from error
        connection.callback(ray.shutdown)
    return connection


def _run_task(
    message_queue: Any,
    jobs: list[Job],
    files: list[RunFile],
    device: str,
    thread_count: int,
    track_progress: bool,
) -> str | None:
    def send_messages(messages: list[RunFile | Progress]) -> bool:
        return bool(ray.get(message_queue.push_messages.remote(messages)))

    return execute_remote_jobs(jobs, files, device, thread_count, track_progress, send_messages)


def _check_dataset_checksum(job: Job) -> None:
    dataset, class_count = load_run_dataset(job.config), job.config.first_classes
    actual_checksum = compute_dataset_checksum(
        dataset.select_first_classes(class_count) if class_count else dataset
    )
    if actual_checksum != (expected_checksum := job.identity.checksums["data"]):
        raise InputError(
            f"{job.config.data} has checksum {actual_checksum}, "
            f"but the driver's copy has {expected_checksum}."
        )


def _list_run_files(directory: Path) -> list[Path]:
    """List a run's files in an order in which every prefix is a resumable run directory."""
    run_directory = RunFolder(directory)
    resume_paths = [
        run_directory.config_file,
        *sorted(run_directory.checkpoints_directory.glob("[!.]*")),
        run_directory.resume_file,
    ]
    result_paths = sorted(set(directory.glob("[!.]*")) - {*resume_paths, run_directory.summary_file})
    return [path for path in (*resume_paths, *result_paths, run_directory.summary_file) if path.is_file()]


def _get_file_version(path: Path) -> tuple[int, int, int]:
    stat_result = path.stat()
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns
