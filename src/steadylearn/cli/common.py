"""Options and error handling that several commands share."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, echo

from steadylearn.concurrency import Terminated, raise_on_sigterm
from steadylearn.errors import InputError

if TYPE_CHECKING:
    from steadylearn.learner import Learner
    from steadylearn.versions import Update

DEVICE_HELP = "auto (a CUDA GPU if available), cpu, cuda, cuda:N or mps."

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A saved learner.")]
DeviceOption = Annotated[str, Option(help=DEVICE_HELP)]
PredictorOption = Annotated[
    str | None, Option("--using", help="The predictor, such as live. By default the learner's default.")
]
AssignmentsOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting. May be repeated.")
]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace an output file even if steadylearn did not write it.")
]
PathColumnOption = Annotated[
    str | None, Option(metavar="NAME", help="The column of image paths in a table. Detected by default.")
]
LabelColumnOption = Annotated[
    str | None, Option(metavar="NAME", help="The column of labels in a table. Detected by default.")
]


def collect_settings(assignments: list[str] | None, **options: object) -> dict[str, Any]:
    """Merge the `--set` assignments with the options that are not None, which take precedence."""
    from steadylearn.settings import parse_assignments

    explicit_options = {name: value for name, value in options.items() if value is not None}
    return parse_assignments(assignments or ()) | explicit_options


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an input, I/O or memory error without a traceback, and exit with status 1."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer exits silently when a reader such as `head` closes the pipe.
    except (InputError, OSError) as error:
        echo(f"Error: {error}", err=True)
        raise Exit(1) from None
    except MemoryError as error:
        echo(f"Error: Out of memory. Reduce image_size, memory or batch_size. {error}".rstrip(), err=True)
        raise Exit(1) from None


@contextmanager
def exit_on_signal(message: str) -> Iterator[None]:
    """Print `message` on SIGINT or SIGTERM, and exit with status 128 plus the signal number."""
    try:
        with raise_on_sigterm():
            yield
    except (KeyboardInterrupt, Terminated) as interruption:
        echo(f"Stopped. {message}", err=True)
        raise Exit(
            128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)
        ) from None


@contextmanager
def open_update(
    model_path: Path, open_learner: Callable[[Path], "Learner"] | None = None
) -> Iterator["Update"]:
    """Lock and load `model_path`, and save it if the block succeeds. Errors and signals exit the command."""
    with exit_on_error(), exit_on_signal(f"{model_path} is as it was last saved."):
        from steadylearn.filesystem import expand_user
        from steadylearn.learner import Learner
        from steadylearn.versions import update_model

        path = expand_user(model_path).resolve(strict=open_learner is None)
        path.parent.mkdir(parents=True, exist_ok=True)
        open_learner = open_learner or (lambda path: Learner.load(path, device="cpu"))
        with update_model(path, open_learner, lambda: print_wait_message(path)) as update:
            yield update


def print_wait_message(model_path: Path) -> None:
    echo(f"Waiting for another command that is updating {model_path}.", err=True)


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 class" or "1,000 examples"."""
    suffix = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"
