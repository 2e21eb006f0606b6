"""The `steadylearn` command. Each command imports the library when it runs, so `--help` loads no torch."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from steadylearn.cli.checks import evaluate_learner, list_label_errors, print_info
from steadylearn.cli.corrections import (
    forget_examples,
    merge_classes,
    remove_class,
    rename_class,
    undo_update,
)
from steadylearn.cli.experiments import report_runs, reproduce_paper, run_experiment, run_sweep_file
from steadylearn.cli.learn import learn_dataset
from steadylearn.cli.outputs import export_learner, predict_images, serve_learner
from steadylearn.cli.sync import sync_directory

app = typer.Typer(
    help="Online continual learning for image classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"steadylearn {version('steadylearn')}")
        raise typer.Exit


@app.callback()
def _initialize_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    # A label or path that the output encoding lacks must not abort a command.
    if isinstance(sys.stdout, TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


app.command("run")(run_experiment)
app.command("sweep")(run_sweep_file)
app.command("reproduce")(reproduce_paper)
app.command("report")(report_runs)
app.command("learn")(learn_dataset)
app.command("predict")(predict_images)
app.command("export")(export_learner)
app.command("serve")(serve_learner)
app.command("evaluate")(evaluate_learner)
app.command("info")(print_info)
app.command("find-label-errors")(list_label_errors)
app.command("sync")(sync_directory)
app.command("forget")(forget_examples)
app.command("rename-class")(rename_class)
app.command("merge-classes")(merge_classes)
app.command("remove-class")(remove_class)
app.command("rollback")(undo_update)
