"""Running a sweep: estimating its duration, scheduling its jobs on a pool, and writing its report."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from math import ceil, prod
from pathlib import Path
from statistics import median
from typing import NamedTuple, Protocol

import torch

from steadylearn.concurrency import record_stop_signals
from steadylearn.errors import InputError
from steadylearn.experiment.config import RunConfig
from steadylearn.experiment.experiment import Experiment, load_run_dataset
from steadylearn.experiment.run import Progress, ProgressCallback
from steadylearn.filesystem import wait_for_lock
from steadylearn.report.page import write_report
from steadylearn.report.results import Report
from steadylearn.sweep.local_pool import LocalPool, count_cpu_slots
from steadylearn.sweep.plan import Job, JobResult, Plan, SweepFile, create_plan, read_sweep

__all__ = ["Outcome", "run_sweep"]

type LogCallback = Callable[[str], object]

_TOTAL_TIMING_SECONDS = 20.0
_TIMING_SECONDS_PER_WORKLOAD = 1.0
_MIN_TIMED_EVENT_COUNT = 3
_PREFILLED_REPLAY_BATCH_COUNT = 8


class Pool(Protocol):
    """Executes groups of jobs. The jobs of a group run together in one process."""

    slot_count: int
    """The maximum number of concurrent groups."""
    group_size: int
    """The maximum number of jobs in a group."""

    def submit(self, jobs: list[Job]) -> None:
        """Start a group. At least one slot must be free."""

    def poll(self) -> Iterator[Progress | JobResult]:
        """Yield the messages that arrive within a short timeout. Each group produces one `JobResult`."""

    def request_stop(self) -> None:
        """Request that all running jobs write a checkpoint and exit."""

    def close(self) -> None:
        """Terminate all workers."""


@dataclass
class Outcome:
    """The result of `run_sweep`.

    Attributes:
        finished: The directories of the finished runs, including those that an earlier call finished.
        failed: The error message of each failed run, by directory.
    """

    finished: list[Path]
    failed: dict[Path, str] = field(default_factory=dict)


class SweepReport(NamedTuple):
    report: Report
    page_path: Path
    has_corrupt_runs: bool
    """True if one of the sweep's finished runs cannot be read."""


def run_sweep(
    sweep: SweepFile | str | Path,
    out: str | Path,
    *,
    jobs: int | None = None,
    ray: str | None = None,
    shard: str | None = None,
    estimate: bool = False,
    dry_run: bool = False,
    track: ProgressCallback | None = None,
    tell: LogCallback = lambda line: None,
) -> Outcome:
    """Validate a sweep, then execute or resume each of its runs that is not finished in `out`.

    Args:
        sweep: The path of a sweep file, or the result of `read_sweep` or `paper_sweep`.
        out: The output directory.
        jobs: The number of worker processes, or on CUDA the number of runs per GPU.
        ray: The address of a Ray cluster. By default the runs execute on this machine.
        shard: "I/N" selects every Nth run, starting with the Ith (counted from 1).
        estimate: Time a few batches first, and pass the estimated duration to `tell`.
        dry_run: Validate and estimate only.
        track: Called in this process with each run's new accuracies.
        tell: Called in this process with each log line.

    Returns:
        The finished and the failed runs. A failed run does not stop the others.

    Raises:
        InputError: If a setting or data set is invalid, or `out` has conflicting contents. No run starts.
        KeyboardInterrupt: On Ctrl-C, after the runs have written checkpoints. SIGTERM raises `SystemExit`.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     path = Path(directory, "sweep.toml")
        ...     _ = path.write_text("grid.memory = [10, 20]")
        ...     sweep = read_sweep(path, method="er", model="linear", first_classes=2, tasks=1, eval_every=0)
        ...     log_lines = []
        ...     outcome = run_sweep(sweep, Path(directory, "runs"), dry_run=True, tell=log_lines.append)
        >>> log_lines[0]
        'Runs: 2, of which 0 finished and 2 pending.'
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, got {jobs}.")
    plan = create_plan(sweep if isinstance(sweep, SweepFile) else read_sweep(sweep), Path(out), shard)
    if ray and (
        method_files := [job.config.method_file for job in plan.pending_jobs if job.config.method_file]
    ):
        raise InputError(
            f"method_file={method_files[0]} is not sent to Ray workers. Run locally, or use --shard."
        )
    _log_plan(plan, tell)
    if (estimate or dry_run) and plan.pending_jobs:
        if ray:
            tell("There is no time estimate with --ray, because only this machine can be timed.")
        else:
            tell(f"Estimated time on this machine: about {format_duration(estimate_duration(plan, jobs))}.")
    if dry_run or not plan.pending_jobs:
        return Outcome(plan.finished_run_directories)
    with closing(_create_pool(plan.sweep, jobs, ray, track_progress=track is not None)) as pool:
        plan.write_metadata()
        return _schedule_jobs(plan, pool, track, tell)


def write_sweep_report(output_directory: Path, outcome: Outcome, *, overwrite: bool = False) -> SweepReport:
    # Shards share the directory. The lock ensures that the last report includes the latest runs.
    with wait_for_lock(output_directory / ".report.lock"):
        report = Report(output_directory)
        page_path = write_report(report, exports=True, overwrite=overwrite)
    has_corrupt_runs = any(
        path.relative_to(output_directory) in report.corrupt_runs for path in outcome.finished
    )
    return SweepReport(report, page_path, has_corrupt_runs)


def estimate_duration(plan: Plan, concurrency: int | None = None) -> float:
    """Return the estimated seconds for the pending jobs on this machine.

    Workloads are timed from the smallest images up, within `_TOTAL_TIMING_SECONDS`. Untimed workloads
    use the median rate per pixel.
    """
    pool = LocalPool(plan.sweep.device, plan.sweep.threads, concurrency, track_progress=False)
    configs_by_workload = {_get_workload_key(job.config): job.config for job in plan.pending_jobs}
    pixel_counts = {
        workload_key: _count_image_pixels(config) for workload_key, config in configs_by_workload.items()
    }
    rates_by_workload: dict[object, float] = {}
    previous_thread_count, deadline = torch.get_num_threads(), time.perf_counter() + _TOTAL_TIMING_SECONDS
    torch.set_num_threads(plan.sweep.threads)
    try:
        for workload_key in sorted(configs_by_workload, key=pixel_counts.__getitem__):
            if not rates_by_workload or time.perf_counter() < deadline:
                config = configs_by_workload[workload_key].model_copy(update={"device": pool.device})
                rates_by_workload[workload_key] = (
                    _measure_seconds_per_cost(config) / pixel_counts[workload_key]
                )
    finally:
        torch.set_num_threads(previous_thread_count)
    median_rate, durations = median(rates_by_workload.values()), []
    for job in plan.pending_jobs:
        workload_key = _get_workload_key(job.config)
        durations.append(
            job.estimated_cost * pixel_counts[workload_key] * rates_by_workload.get(workload_key, median_rate)
        )
    parallel_count = min(pool.slot_count, count_cpu_slots(plan.sweep.threads))
    return max(sum(durations) / parallel_count, *durations)


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def _log_plan(plan: Plan, log: LogCallback) -> None:
    finished_count, pending_count = len(plan.finished_run_directories), len(plan.pending_jobs)
    log(f"Runs: {plan.run_count:,}, of which {finished_count:,} finished and {pending_count:,} pending.")
    if unrelated_paths := plan.unrelated_run_directories:
        log(
            f"Note: {plan.output_directory} also has runs that are not in this sweep "
            f"({len(unrelated_paths):,}, such as {unrelated_paths[0].relative_to(plan.output_directory)}). "
            "They are kept and reported."
        )


def _create_pool(
    sweep: SweepFile, concurrency: int | None, ray_address: str | None, *, track_progress: bool
) -> Pool:
    if not ray_address:
        return LocalPool(sweep.device, sweep.threads, concurrency, track_progress)
    from steadylearn.sweep.ray_pool import RayPool

    return RayPool(ray_address, sweep.device, sweep.threads, concurrency, track_progress)


def _schedule_jobs(plan: Plan, pool: Pool, track: ProgressCallback | None, log: LogCallback) -> Outcome:
    jobs, outcome = plan.pending_jobs, Outcome(list(plan.finished_run_directories))
    group_size = min(pool.group_size, ceil(len(jobs) / pool.slot_count))
    job_queue = deque(jobs[start : start + group_size] for start in range(0, len(jobs), group_size))
    retried_paths: set[Path] = set()

    def handle_result(job: Job, result: JobResult) -> None:
        run_name = job.path.relative_to(plan.output_directory)
        progress_prefix = f"[{len(outcome.finished) + len(outcome.failed) + 1}/{plan.run_count}]"
        if result.error_message is None:
            outcome.finished.append(job.path)
            log(f"{progress_prefix} Finished {run_name}")
        elif len(result.jobs) > 1:  # Retrying each job separately isolates the one that failed.
            job_queue.append([job])
        elif result.worker_died and job.path not in retried_paths:
            retried_paths.add(job.path)
            job_queue.append([job])
            log(f"Will resume {run_name}: {result.error_message}")
        else:
            outcome.failed[job.path] = result.error_message
            log(f"{progress_prefix} Failed {run_name}: {result.error_message}")

    running_count, is_stop_sent = 0, False
    with record_stop_signals() as stop_request:
        while running_count or (job_queue and not stop_request.signal_number):
            if stop_request.signal_number and not is_stop_sent:
                pool.request_stop()
                is_stop_sent = True
            while job_queue and running_count < pool.slot_count and not stop_request.signal_number:
                pool.submit(job_queue.popleft())
                running_count += 1
            for message in pool.poll():
                if isinstance(message, JobResult):
                    running_count -= 1
                    # A stopped job is not reported as failed.
                    if message.error_message is None or not stop_request.signal_number:
                        for job in message.jobs:
                            handle_result(job, message)
                elif track is not None:
                    track(message)
    return outcome


def _get_workload_key(config: RunConfig) -> object:
    """Return the settings that determine the time per image."""
    return (
        config.data,
        config.learner_method,
        config.model,
        config.frozen,
        config.image_size,
        config.precision,
    )


def _count_image_pixels(config: RunConfig) -> int:
    return prod(config.image_size or load_run_dataset(config).train.images[:1].shape[1:3])


def _measure_seconds_per_cost(config: RunConfig) -> float:
    """Time the first events of a run, and return the seconds per unit of `Event.estimated_cost`."""
    experiment = Experiment(config, load_run_dataset(config))
    learner = experiment.learner
    # With an empty memory, the first batches would replay fewer images than later ones.
    prefill_count = _PREFILLED_REPLAY_BATCH_COUNT * experiment.config.replay_size
    learner.remember(*experiment.read_examples(experiment.tasks[0].stream[:prefill_count]))
    durations, costs = [], []
    for event in experiment.events:
        start_time = time.perf_counter()
        experiment.process_event(event)
        if learner.device.type != "cpu":
            torch.accelerator.synchronize(learner.device)
        durations.append(time.perf_counter() - start_time)
        costs.append(event.estimated_cost)
        if len(durations) >= _MIN_TIMED_EVENT_COUNT and sum(durations[1:]) > _TIMING_SECONDS_PER_WORKLOAD:
            break
    warmup_count = len(durations) // 2
    return sum(durations[warmup_count:]) / max(1, sum(costs[warmup_count:]))
