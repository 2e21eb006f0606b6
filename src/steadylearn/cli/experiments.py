"""The `run`, `sweep`, `reproduce` and `report` commands."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, echo

from steadylearn.cli.common import (
    DEVICE_HELP,
    AssignmentsOption,
    LabelColumnOption,
    OverwriteOption,
    PathColumnOption,
    collect_settings,
    exit_on_error,
    exit_on_signal,
)
from steadylearn.errors import DiscardedStepWarning

if TYPE_CHECKING:
    from steadylearn.sweep.plan import SweepFile

_RESUME_SWEEP_MESSAGE = "The same command resumes the sweep."

DeviceOption = Annotated[str | None, Option(help=DEVICE_HELP)]
TensorBoardOption = Annotated[
    bool, Option("--tensorboard", help="Write TensorBoard logs into each run directory.")
]
SeedCountOption = Annotated[
    int | None, Option("--seeds", min=1, help="The number of seeds per configuration. Overrides the file.")
]
JobCountOption = Annotated[
    int | None, Option("--jobs", min=1, help="Concurrent runs. By default one per core, or six per CUDA GPU.")
]
RayAddressOption = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT or auto.")
]
ShardOption = Annotated[str | None, Option(metavar="I/N", help="Run only shard I of N, counted from 1.")]
DryRunOption = Annotated[
    bool, Option("--dry-run", help="Validate the sweep and estimate its duration without running it.")
]


def run_experiment(
    config: Annotated[
        str | None,
        Argument(metavar="[PRESET | FILE.toml]", help="soutif2023, michel2024, wang2024, or a config file."),
    ] = None,
    data: Annotated[
        str | None,
        Option(help="A name such as cifar100, or the path of a directory, archive, table, Parquet or .npz."),
    ] = None,
    path_column: PathColumnOption = None,
    label_column: LabelColumnOption = None,
    method: Annotated[
        str | None,
        Option(
            help="steady, er, rar, er-ace, mir, der++, dvc, ocm, gsa, onpro or FILE.py:CLASS, with add-ons "
            "such as +mtd, +mkd, +sdp, +snapshot, +ccl-dc; or iid, iid-aug, finetune, offline."
        ),
    ] = None,
    tasks: Annotated[int | None, Option(help="The number of tasks; 1 gives an i.i.d. stream.")] = None,
    memory: Annotated[int | None, Option(help="The replay memory size, in images.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the split, the stream and the learner.")] = None,
    seed_count: Annotated[
        int | None,
        Option("--seeds", min=1, max=1000, help="Run this many seeds from --seed; a GPU runs six at a time."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="wide-cnn, slim-resnet18, resnet18, resnet18-imagenet, small-cnn, linear or timm/NAME."),
    ] = None,
    averages: Annotated[
        str | None, Option(help="Weight averages, such as ema:0.99,ema:0.999,uniform; or none.")
    ] = None,
    eval_every: Annotated[
        int | None, Option(help="The evaluation interval in batches; 0 evaluates only after each task.")
    ] = None,
    device: DeviceOption = None,
    precision: Annotated[str | None, Option(help="auto, bf16 or fp32.")] = None,
    assignments: AssignmentsOption = None,
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="A new, empty or unfinished run directory. By default in runs/."),
    ] = None,
    tensorboard: TensorBoardOption = False,
) -> None:
    """Train on a stream with continual evaluation. Without arguments, a short run on the bundled data."""
    from steadylearn.cli.terminal import print_summary, show_run_progress

    with exit_on_error(), warnings.catch_warnings():
        # This warning could repeat for every batch; the summary reports the total.
        warnings.simplefilter("ignore", DiscardedStepWarning)
        with exit_on_signal("The same command resumes the run."), show_run_progress() as on_progress:
            from steadylearn.experiment.config import load_config
            from steadylearn.experiment.run import run, run_seeds
            from steadylearn.experiment.tensorboard import live_curves
            from steadylearn.report.page import write_report

            settings = collect_settings(
                assignments,
                data=data,
                path_column=path_column,
                label_column=label_column,
                method=method,
                tasks=tasks,
                memory=memory,
                seed=seed,
                model=model,
                averages=averages,
                eval_every=eval_every,
                device=device,
                precision=precision,
            )
            run_config = load_config(config, **settings)
            with live_curves(tensorboard) as tracker:
                hooks: dict[str, Any] = {"report": write_report, "track": tracker}
                run_directories = (
                    list(run_seeds(run_config, seed_count, output_directory, on_progress, **hooks))
                    if seed_count
                    else [run(run_config, output_directory, on_progress, **hooks)]
                )
        for directory in run_directories:
            print_summary(directory.summary())
            # A run that was finished through the library has no report yet.
            page_path = directory.report_file if directory.report_file.exists() else write_report(directory)
            echo(f"Report: {page_path}")


def run_sweep_file(
    sweep_path: Annotated[Path, Argument(metavar="FILE.toml", help="Fixed settings and grids of settings.")],
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory for the runs and their report.")
    ],
    seed_count: SeedCountOption = None,
    job_count: JobCountOption = None,
    ray_address: RayAddressOption = None,
    shard: ShardOption = None,
    device: DeviceOption = None,
    assignments: AssignmentsOption = None,
    tensorboard: TensorBoardOption = False,
    dry_run: DryRunOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Run a grid of settings and seeds. Finished runs are skipped, and stopped runs resume."""
    with exit_on_error(), exit_on_signal(_RESUME_SWEEP_MESSAGE):
        from steadylearn.sweep.plan import read_sweep

        _run_sweep_and_report(
            read_sweep(sweep_path, **collect_settings(assignments, seeds=seed_count, device=device)),
            output_directory,
            tensorboard=tensorboard,
            dry_run=dry_run,
            overwrite=overwrite,
            jobs=job_count,
            ray=ray_address,
            shard=shard,
        )


def reproduce_paper(
    preset: Annotated[str, Argument(metavar="PRESET", help="soutif2023, michel2024 or wang2024.")],
    sweep_name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A name such as table-3. Omit it to list the names.")
    ] = None,
    seed_count: SeedCountOption = None,
    data: Annotated[
        list[str] | None,
        Option(help="Run only this data set: NAME, PATH or NAME:PATH. May be repeated."),
    ] = None,
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="By default runs/PRESET-NAME.")
    ] = None,
    job_count: JobCountOption = None,
    ray_address: RayAddressOption = None,
    shard: ShardOption = None,
    device: DeviceOption = None,
    assignments: AssignmentsOption = None,
    tensorboard: TensorBoardOption = False,
    dry_run: DryRunOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Run the sweep for a table or figure of a paper, after estimating its duration."""
    with exit_on_error(), exit_on_signal(_RESUME_SWEEP_MESSAGE):
        from steadylearn.sweep.papers import get_sweep_descriptions, paper_sweep

        if sweep_name is None:
            for name, description in get_sweep_descriptions(preset).items():
                echo(f"{name:<22}{description}")
            return
        settings = collect_settings(assignments, data=data, seeds=seed_count, device=device)
        _run_sweep_and_report(
            paper_sweep(preset, sweep_name, tell=echo, **settings),
            output_directory or Path("runs", f"{preset}-{sweep_name}".lower()),
            tensorboard=tensorboard,
            dry_run=dry_run,
            overwrite=overwrite,
            jobs=job_count,
            ray=ray_address,
            shard=shard,
            estimate=True,
        )


def _run_sweep_and_report(
    sweep: "SweepFile",
    output_directory: Path,
    *,
    tensorboard: bool,
    dry_run: bool,
    overwrite: bool,
    **sweep_options: Any,
) -> None:
    from steadylearn.cli.terminal import print_report
    from steadylearn.experiment.tensorboard import live_curves
    from steadylearn.report.page import check_page_replaceable
    from steadylearn.sweep.drive import run_sweep, write_sweep_report

    if not overwrite:
        check_page_replaceable(output_directory)  # Fail before training, which can take hours.
    with live_curves(tensorboard) as tracker:
        outcome = run_sweep(
            sweep, output_directory, dry_run=dry_run, track=tracker, tell=echo, **sweep_options
        )
    for directory, reason in outcome.failed.items():
        echo(f"Error: {directory} failed: {reason}", err=True)
    if outcome.finished and not dry_run:
        report, page_path, has_corrupt_runs = write_sweep_report(
            output_directory, outcome, overwrite=overwrite
        )
        print_report(report)
        echo(f"Report: {page_path}")
        if has_corrupt_runs:
            directories = ", ".join(str(output_directory / path) for path in report.corrupt_runs)
            echo(f"Error: Cannot read the runs {directories}. Delete them and repeat the command.", err=True)
            raise Exit(1)
    if outcome.failed:
        raise Exit(1)


def report_runs(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="A finished run, or a directory with runs at any depth.")
    ],
    overwrite: OverwriteOption = False,
) -> None:
    """Write the tables and figures of runs to DIR/report.html, and as separate files to DIR/report-files."""
    from steadylearn.cli.terminal import print_report
    from steadylearn.report.page import write_report
    from steadylearn.report.results import Report

    with exit_on_error():
        report = Report(directory)
        print_report(report)
        echo(f"Report: {write_report(report, exports=True, overwrite=overwrite)}")
