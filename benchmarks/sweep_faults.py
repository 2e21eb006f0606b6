"""Checks that parallel execution and killed processes do not change a sweep's results. Requires psutil."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil

from steadylearn.errors import InputError
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.resume import ResumePoint

SWEEP_RUN_COUNT = 9
SWEEP_TOML = """
model = "small-cnn"
first_classes = 4
tasks = 2
image_size = 8
passes = 1
eval_every = 5
device = "cpu"
checkpoint_seconds = 0.1
seeds = 3

[grid]
method = ["er", "rar", "er-ace"]
"""


def check_sweep_recovery(ray: bool = False) -> dict:
    """Check that a sweep gives the same summaries serially, in parallel and after kills.

    `--ray` repeats this on a temporary two-node Ray cluster that listens on the loopback interface only.
    """
    with TemporaryDirectory() as directory:
        root_directory = Path(directory)
        (root_directory / "sweep.toml").write_text(SWEEP_TOML)
        expected_summaries = _complete_sweep(root_directory / "serial", "--jobs", "1")
        assert (
            len({json.dumps(summary["models"]) for summary in expected_summaries.values()}) == SWEEP_RUN_COUNT
        )
        summaries = {
            "parallel": _complete_sweep(root_directory / "parallel", "--jobs", "2"),
            "parallel, killed": _interrupt_sweep(
                root_directory / "killed", _find_local_workers, "--jobs", "2"
            ),
        }
        if ray:
            with _start_ray_cluster() as address:
                summaries["ray"] = _complete_sweep(root_directory / "ray", "--ray", address)
                summaries["ray, killed"] = _interrupt_sweep(
                    root_directory / "ray-killed", _find_ray_workers, "--ray", address
                )
    equals_serial = {
        name: actual_summaries == expected_summaries for name, actual_summaries in summaries.items()
    }
    return {"equals_serial": equals_serial, "passed": all(equals_serial.values())}


def _start_sweep(output_directory: Path, *flags: str) -> subprocess.Popen:
    arguments = ["sweep", output_directory.parent / "sweep.toml", "--out", output_directory, *flags]
    command = [sys.executable, "-m", "steadylearn", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _read_summaries(output_directory: Path) -> dict[Path, bytes]:
    paths = output_directory.glob("*/*/summary.json")
    return {path: path.read_bytes() for path in paths if RunFolder(path.parent).is_finished}


def _complete_sweep(output_directory: Path, *flags: str) -> dict:
    driver = _start_sweep(output_directory, *flags)
    output = driver.communicate()[0]
    summaries = _read_summaries(output_directory)
    assert driver.returncode == 0 and len(summaries) == SWEEP_RUN_COUNT, output
    return {
        path.relative_to(output_directory): json.loads(text) | {"seconds": 0}
        for path, text in summaries.items()
    }


def _interrupt_sweep(output_directory: Path, find_workers, *flags: str) -> dict:
    """Kill a worker and then the driver, terminate a second attempt, and complete a third."""
    read_summaries = partial(_read_summaries, output_directory)
    driver = _start_sweep(output_directory, *flags)
    _wait_until(
        lambda: read_summaries() and _has_checkpoint(output_directory) and find_workers(driver), driver
    )
    find_workers(driver)[0].kill()
    finished_count = len(read_summaries())
    _wait_until(lambda: len(read_summaries()) > finished_count + 1, driver)
    child_processes = psutil.Process(driver.pid).children()
    driver.kill()
    output = driver.communicate()[0]
    assert "Will resume" in output, output
    time.sleep(0.5)
    assert not [
        child for child in child_processes if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    ]
    summaries_after_kill = read_summaries()

    driver = _start_sweep(output_directory, *flags)
    _wait_until(lambda: len(read_summaries()) > len(summaries_after_kill), driver)
    driver.terminate()
    output = driver.communicate()[0]
    assert driver.returncode == 128 + signal.SIGTERM and "Traceback" not in output, output

    summaries = _complete_sweep(output_directory, *flags)
    assert summaries_after_kill.items() <= read_summaries().items()
    return summaries


def _wait_until(condition, driver: subprocess.Popen) -> None:
    while not condition():
        assert driver.poll() is None, f"The sweep exited early: {driver.stdout.read()}"
        time.sleep(0.01)


def _has_checkpoint(output_directory: Path) -> bool:
    try:
        return any(
            ResumePoint.read(path).position for path in output_directory.glob("*/*/resume.safetensors")
        )
    except (OSError, RuntimeError, InputError):  # The run finished and deleted its checkpoint.
        return False


@contextmanager
def _start_ray_cluster():
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray.cluster_utils import Cluster

    node_settings = {
        "num_cpus": 1,
        "num_gpus": 0,
        "node_ip_address": "127.0.0.1",
        "object_store_memory": 100 * 2**20,
    }
    cluster = Cluster()
    try:
        # The API server queries cloud metadata endpoints even without the dashboard and usage statistics.
        with patch("ray._private.node.Node.start_api_server"):
            cluster.add_node(include_dashboard=False, **node_settings)
        cluster.add_node(**node_settings)
        sockets = [
            socket
            for child in psutil.Process().children(recursive=True)
            for socket in child.net_connections()
        ]
        hosts = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
        assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, hosts
        yield cluster.address
    finally:
        cluster.shutdown()


def _find_local_workers(driver: subprocess.Popen) -> list[psutil.Process]:
    return psutil.Process(driver.pid).children()


def _find_ray_workers(driver: subprocess.Popen) -> list[psutil.Process]:
    """Ray workers are descendants of this process, which started the cluster, and not of `driver`."""
    workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "ray::_run_task" in " ".join(process.cmdline()):
                workers.append(process)
    return workers
