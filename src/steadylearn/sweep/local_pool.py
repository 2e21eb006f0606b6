"""Execution of jobs on this machine, in one worker process per core or per GPU.

The standard library's pools are unsuitable: one killed worker breaks the whole pool, and their workers
outlive a killed driver.
"""

import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen
from threading import Thread

import torch

from steadylearn.engine import resolve_device
from steadylearn.errors import DiscardedStepWarning, InputError
from steadylearn.experiment.run import RUNS_PER_GPU, Progress, ProgressCallback, ReportCallback, run_together
from steadylearn.sweep.plan import Job, JobResult
from steadylearn.sweep.worker import STOP_COMMAND

POLL_TIMEOUT_SECONDS = 0.2


class LocalPool:
    """A `Pool` of worker processes, each started on first use."""

    def __init__(self, device: str, thread_count: int, concurrency: int | None, track_progress: bool) -> None:
        resolved_device = resolve_device(device)
        self.device = str(resolved_device) if ":" in device else resolved_device.type
        self.slot_count, self.group_size = concurrency or 1, 1
        self._gpu_ids: list[str] = []
        if resolved_device.type == "cpu":
            self.slot_count = concurrency or count_cpu_slots(thread_count)
        elif resolved_device.type == "cuda":
            self.slot_count, self.group_size = 1, concurrency or RUNS_PER_GPU
        if self.device == "cuda":
            self.slot_count = torch.cuda.device_count()
            visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
            self._gpu_ids = visible_ids.split(",") if visible_ids else list(map(str, range(self.slot_count)))
        self._thread_count, self._track_progress = thread_count, track_progress
        self._workers: dict[int, Popen[bytes]] = {}
        self._running_jobs: dict[int, list[Job]] = {}
        # Pairs of a slot index and a message. None means that the slot's worker has exited.
        self._messages: SimpleQueue[tuple[int, Progress | JobResult | None]] = SimpleQueue()

    def submit(self, jobs: list[Job]) -> None:
        slot_index = next(index for index in range(self.slot_count) if index not in self._running_jobs)
        if slot_index not in self._workers:
            self._workers[slot_index] = self._start_worker(slot_index)
        self._running_jobs[slot_index] = jobs
        # The arguments are serialized separately, so that the worker can read commands without PyTorch.
        serialized_arguments = pickle.dumps((jobs, self.device, self._thread_count, self._track_progress))
        _send_command(self._workers[slot_index], serialized_arguments)

    def poll(self) -> Iterator[Progress | JobResult]:
        try:
            slot_index, message = self._messages.get(timeout=POLL_TIMEOUT_SECONDS)
        except Empty:
            return
        if message is None:
            exit_code = _wait_for_exit(self._workers.pop(slot_index))
            if slot_index in self._running_jobs:
                yield JobResult(
                    self._running_jobs.pop(slot_index), _describe_exit_code(exit_code), worker_died=True
                )
            return
        if isinstance(message, JobResult):
            del self._running_jobs[slot_index]
        yield message

    def request_stop(self) -> None:
        for worker in self._workers.values():
            _send_command(worker, STOP_COMMAND)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.kill()
            _wait_for_exit(worker)

    def _start_worker(self, slot_index: int) -> Popen[bytes]:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path)),
            "OMP_NUM_THREADS": str(self._thread_count),
        }
        if self._gpu_ids:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpu_ids[slot_index]
        command = [sys.executable, "-P", "-m", "steadylearn.sweep.worker"]
        worker = Popen(command, stdin=PIPE, stdout=PIPE, env=environment)
        Thread(target=self._read_messages, args=(slot_index, worker), daemon=True).start()
        return worker

    def _read_messages(self, slot_index: int, worker: Popen[bytes]) -> None:
        assert worker.stdout is not None
        with worker.stdout, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._messages.put((slot_index, pickle.load(worker.stdout)))
        self._messages.put((slot_index, None))


def count_cpu_slots(thread_count: int) -> int:
    """Return the number of runs with `thread_count` threads that fit the cores available to this process."""
    return max(1, (os.process_cpu_count() or 1) // thread_count)


def execute_jobs(
    jobs: Sequence[Job],
    device: str,
    thread_count: int,
    *,
    track: ProgressCallback | None = None,
    watch: ProgressCallback | None = None,
    report: ReportCallback | None = None,
) -> str | None:
    """Run a group of jobs in this process. Return the error message, or None on success."""
    torch.set_num_threads(thread_count)
    configs = [job.config.model_copy(update={"device": device}) for job in jobs]
    paths = [job.path for job in jobs]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DiscardedStepWarning)  # summary.json records the count.
            run_together(configs, paths, watch, report=report, track=track, skip_finished=True)
    except Exception as error:
        return format_error(error)
    return None


def format_error(error: Exception) -> str:
    """Format `error` as one line. An unexpected error also gets its type and source location."""
    message = " ".join(str(error).split())
    if isinstance(error, InputError | OSError):
        return message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {message} ({frame.filename}, line {frame.lineno})"


def _send_command(worker: Popen[bytes], command: bytes) -> None:
    assert worker.stdin is not None
    with suppress(OSError):  # `poll` reports a worker that has exited.
        pickle.dump(command, worker.stdin)
        worker.stdin.flush()


def _wait_for_exit(worker: Popen[bytes]) -> int:
    assert worker.stdin is not None
    with suppress(OSError):
        worker.stdin.close()
    return worker.wait()


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:  # Only POSIX systems report signals, as negative codes.
        return f"The worker exited with status {exit_code}."
    hint = " If it ran out of memory, lower --jobs." if -exit_code == signal.SIGKILL else ""
    return f"The worker was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)}).{hint}"
