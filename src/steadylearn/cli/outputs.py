"""The commands that deploy a learner: `predict`, `export` and `serve`."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from steadylearn.cli.common import (
    DeviceOption,
    ModelArgument,
    OverwriteOption,
    PredictorOption,
    exit_on_error,
)
from steadylearn.cli.output_files import (
    TableFormatOption,
    TablePathOption,
    TableWriter,
    check_replaceable,
    record_output,
)
from steadylearn.errors import InputError

if TYPE_CHECKING:
    from steadylearn.examples import Classification
    from steadylearn.learner import Learner

_PREDICTION_CHUNK_SIZE = 256
_SERVER_MODULES = ("fastapi", "starlette", "uvicorn", "python_multipart")
_REJECT_HELP = "Report novel photos as unknown. RATE is the fraction of known photos that may be rejected."

RejectOption = Annotated[float | None, Option("--reject", metavar="RATE", help=_REJECT_HELP)]


def predict_images(
    model_path: ModelArgument,
    input_paths: Annotated[list[Path], Argument(metavar="IMAGES...", help="Image files or directories.")],
    output_path: TablePathOption = None,
    output_format: TableFormatOption = None,
    top_k: Annotated[
        int | None, Option(metavar="K", min=1, help="Add the K most probable classes as candidates.")
    ] = None,
    rejection_rate: RejectOption = None,
    predictor: PredictorOption = None,
    device: DeviceOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Write each image's path, label and confidence. Unreadable images are listed, with exit status 1."""
    with exit_on_error():
        from steadylearn.data.own import find_photos
        from steadylearn.filesystem import expand_user

        image_paths = find_photos(expand_user(path) for path in input_paths)
        writer = TableWriter(output_path, output_format, overwrite)
        if writer.path is not None and writer.path.parent.resolve() != Path.cwd():
            # `learn` resolves a table's relative paths against the table's directory.
            image_paths = [path.absolute() for path in image_paths]
        learner = _load_image_learner(model_path, predictor, device)
        threshold = None if rejection_rate is None else _get_threshold(learner, rejection_rate, predictor)
        candidate_count = min(top_k or 0, len(learner.classes))

        header = ["path", "label", "confidence", *([] if threshold is None else ["novelty"])]
        for rank in range(1, candidate_count + 1):
            header += [f"candidate_{rank}", f"confidence_{rank}"]
        error_messages: list[str] = []
        rows = (
            row
            for chunk in batched(image_paths, _PREDICTION_CHUNK_SIZE)
            for paths, classification in _classify_readable_images(learner, chunk, predictor, error_messages)
            for row in _build_rows(paths, classification, threshold, candidate_count)
        )
        writer.write_rows(header, rows)
        if error_messages:
            heading = (
                f"{len(error_messages):,} of {len(image_paths):,} images cannot be read and have no row."
            )
            raise InputError("\n".join([heading, *error_messages]))


def export_learner(
    model_path: ModelArgument,
    output_path: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    rejection_rate: RejectOption = None,
    predictor: PredictorOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Export a learner to ONNX, with its preprocessing and class names but no training images."""
    with exit_on_error():
        from steadylearn.filesystem import expand_user
        from steadylearn.learner import Learner

        path = expand_user(output_path)
        check_replaceable(path, overwrite)
        learner = Learner.load(model_path, device="cpu")
        if rejection_rate is not None:
            _get_threshold(learner, rejection_rate, predictor)
        learner.export(path, using=predictor, reject=rejection_rate)
        record_output(path)
        echo(f"Exported {output_path}")


def serve_learner(
    model_path: ModelArgument,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback requires a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    token: Annotated[
        str | None,
        Option(
            envvar="STEADYLEARN_TOKEN",
            help="The bearer token. Prefer the variable, which `ps` does not show.",
        ),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        Option(
            "--allow-host",
            metavar="NAME",
            help="A host name that clients use, such as a proxy's. May be repeated.",
        ),
    ] = None,
    rejection_rate: Annotated[float, Option("--reject", metavar="RATE", help=_REJECT_HELP)] = 0.05,
    device: DeviceOption = "auto",
) -> None:
    """Serve a learner over HTTP, with a page for labeling photos."""
    with exit_on_error():
        from steadylearn.filesystem import expand_user

        try:
            from steadylearn.server import serve
        except ModuleNotFoundError as error:
            if error.name not in _SERVER_MODULES:
                raise
            raise InputError(f"serve requires {error.name}. Install the extra steadylearn[serve].") from error
        serve(
            expand_user(model_path),
            host=host,
            port=port,
            token=token,
            allowed_hosts=allowed_hosts or (),
            device=device,
            reject=rejection_rate,
        )


def _load_image_learner(path: Path, predictor: str | None, device: str) -> "Learner":
    from steadylearn.learner import Learner

    learner = Learner.load(path, device=device)
    if learner.input_shape is not None and len(learner.input_shape) == 1:
        raise InputError(f"{path} was trained on vectors, so it cannot predict images.")
    learner.predict([], using=predictor)  # Rejects an unknown predictor before any row is written.
    return learner


def _get_threshold(learner: "Learner", rejection_rate: float, predictor: str | None) -> float:
    if predictor is not None and predictor.lower() != learner.default_predictor:
        raise InputError(f"--reject requires the predictor {learner.default_predictor!r}, got {predictor!r}.")
    threshold = learner.get_novelty_threshold(rejection_rate)
    if rejection_rate and threshold == math.inf:
        raise InputError(
            f"Cannot estimate a threshold for --reject {rejection_rate:g}. RATE must be at least 0.002, and "
            "requires about 1 / RATE examples in classes that have two or more."
        )
    return threshold


def _classify_readable_images(
    learner: "Learner", paths: Sequence[Path], predictor: str | None, error_messages: list[str]
) -> Iterator[tuple[Sequence[Path], "Classification"]]:
    """Yield groups of `paths` with their results, and append to `error_messages` for each unreadable one."""
    from steadylearn.data.decoding import ImageReadError

    try:
        yield paths, learner.classify(list(paths), using=predictor)
    except ImageReadError as error:
        if len(paths) == 1:
            error_messages.append(str(error))
            return
        for path in paths:
            yield from _classify_readable_images(learner, [path], predictor, error_messages)


def _build_rows(
    paths: Sequence[Path], classification: "Classification", threshold: float | None, candidate_count: int
) -> Iterator[list[object]]:
    """Yield one row per path. A rejected image has no label, so that `learn` skips its row."""
    for index, (path, probabilities) in enumerate(zip(paths, classification.probabilities, strict=True)):
        candidates = [
            (classification.classes[class_index], round(float(probabilities[class_index]), 4))
            for class_index in (-probabilities).argsort(stable=True)[: max(1, candidate_count)]
        ]
        row: list[object] = [str(path), *candidates[0]]
        if threshold is not None:
            novelty_score = float(classification.novelty_scores[index])
            row.append(round(novelty_score, 4))
            if novelty_score > threshold:
                row[1] = None
        yield row + [value for candidate in candidates[:candidate_count] for value in candidate]
