"""Run one benchmark and print its result as JSON: `python -m benchmarks NAME [OPTIONS]`."""

import functools
import json
import pkgutil
import shlex
import sys

import typer

from benchmarks.common import describe_environment, round_floats

# A benchmark is a function that returns a dict. Its parameters are its options. Only its module is imported.
BENCHMARKS = {
    "paper-job": "speed:measure_paper_job",
    "training": "speed:measure_training",
    "steps": "speed:measure_steps",
    "calls": "speed:measure_calls",
    "overhead": "speed:measure_overhead",
    "kernels": "speed:measure_kernels",
    "loading": "scaling:measure_loading",
    "scaling": "scaling:measure_scaling",
    "long-stream": "scaling:measure_long_stream",
    "report-scale": "scaling:measure_report",
    "steady": "accuracy:evaluate_steady",
    "small-data": "accuracy:evaluate_small_data",
    "own-images": "accuracy:evaluate_custom_images",
    "frozen-heads": "accuracy:evaluate_frozen_heads",
    "precision": "accuracy:compare_precisions",
    "augmentation": "augmentation:compare_augmentations",
    "state-hashes": "reliability:compare_state_hashes",
    "kills": "reliability:check_kill_recovery",
    "probe": "probe:compare_with_probe",
    "corrections": "corrections:measure_corrections",
    "photos": "photos:measure_photo_throughput",
    "serving": "serving:measure_serving",
    "gpu-capture": "gpu:check_capture",
    "gpu-job": "gpu:measure_job",
    "gpu-tables": "gpu:evaluate_tables",
    "sweep-faults": "sweep_faults:check_sweep_recovery",
}


def main(arguments: list[str]) -> None:
    name, *options = arguments or ["--help"]
    if name not in BENCHMARKS:
        print(f"{__doc__}\n\nNAME is one of: {', '.join(BENCHMARKS)}. See benchmarks/README.md.")
        sys.exit(0 if name == "--help" else f"Unknown benchmark {name!r}.")
    benchmark = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")

    @functools.wraps(benchmark)
    def run_benchmark(**parameters) -> None:
        result = benchmark(**parameters)
        command = shlex.join(["python", "-m", "benchmarks", *arguments])
        print(json.dumps(round_floats({"command": command} | describe_environment() | result), indent=1))
        raise typer.Exit(0 if result.get("passed", True) else 1)

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(run_benchmark)
    app(options, prog_name=f"python -m benchmarks {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
