"""Timing, test data and result formatting for all benchmarks."""

import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from statistics import median
from typing import Annotated

import numpy as np
import typer

RoundCount = Annotated[int, typer.Option("--rounds")]
_GENERATOR = np.random.default_rng(0)


def make_random_batch(image_count: int, image_size: int = 32, class_count: int = 100):
    images = _GENERATOR.integers(256, size=(image_count, image_size, image_size, 3), dtype=np.uint8)
    return images, _GENERATOR.integers(class_count, size=image_count)


def time_call(function, *arguments) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def time_interleaved(functions: dict, round_count: int, warmup_count: int = 1) -> dict[str, float]:
    """Return each function's median seconds. Interleaving exposes all of them to the same machine load."""
    round_timings = [list(map(time_call, functions.values())) for _ in range(warmup_count + round_count)]
    return dict(zip(functions, map(median, zip(*round_timings[warmup_count:], strict=True)), strict=True))


def measure_process(*arguments, **environment) -> dict[str, float]:
    """Return the wall time and the peak resident memory of `python ARGUMENTS`."""
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(wait_status), command)
    return {
        "seconds": time.perf_counter() - start_time,
        "megabytes": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


def describe_environment() -> dict:
    # Imported lazily, because the GPU benchmark includes the import in its startup time.
    import torch

    from steadylearn.engine import resolve_precision

    return {
        "hardware": torch.cpu.get_capabilities()["cpu_name"],
        "version": version("steadylearn"),
        "torch": torch.__version__,
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "precision": resolve_precision("auto", torch.device("cpu")),
    }


def round_floats(result: dict) -> dict:
    """Round every float in `result` to four significant digits."""
    return json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
