"""Passing a user's data set to a learner, with progress bars and complete error reports."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadylearn.cli.common import format_count
from steadylearn.data.label_matching import match_labels
from steadylearn.data.labels import Label
from steadylearn.errors import DiscardedStepWarning, InputError

if TYPE_CHECKING:
    from steadylearn.assessment import Assessment
    from steadylearn.data.own import Examples
    from steadylearn.examples import Encoded, LearnResult
    from steadylearn.learner import Learner


class EvaluationSet:
    """Labeled images that are decoded and encoded once, for assessing one learner repeatedly."""

    def __init__(self, path: Path, path_column: str | None, label_column: str | None) -> None:
        from steadylearn.data.own import open_examples
        from steadylearn.filesystem import expand_user

        self.path = path
        self.examples = open_examples(
            expand_user(path), path_column=path_column, label_column=label_column, held_out=True
        )
        self._encoded: Encoded | None = None
        self._preprocessing_key: object = None

    def assess_learner(self, learner: "Learner", predictor: str | None = None) -> "Assessment":
        labels = match_dataset_labels(self.examples, learner.classes)
        return learner.evaluate(self._encode_images(learner), labels, using=predictor)

    def describe_overlap(self, learner: "Learner") -> str | None:
        """Return a warning if `learner` has learned some of the images."""
        if not learner.recipe.track_examples:
            return None
        if count := sum(map(bool, learner.find_examples(self._encode_images(learner)))):
            return f"Warning: {format_count(count, 'learned image')} in {self.path} may inflate the accuracy."
        return None

    def _encode_images(self, learner: "Learner") -> "Encoded":
        from steadylearn.data.progress import show_progress

        def iterate_pairs() -> Iterator[tuple[Any, Label]]:
            for index in range(len(self.examples)):
                yield self.examples[index]
                progress_bar.update()

        if self._encoded is None or self._preprocessing_key != learner.preprocessing_key:
            self._preprocessing_key = learner.preprocessing_key
            with (
                list_unreadable_images_on_error(self.examples),
                show_progress("Evaluating", len(self.examples)) as progress_bar,
            ):
                self._encoded = learner.encode(iterate_pairs())
        return self._encoded


def match_dataset_labels(examples: "Examples", classes: Sequence[Label]) -> list[Label]:
    return match_labels(examples.labels, classes, from_table=bool(examples.summary.label_files))


def train_learner(
    learner: "Learner", examples: "Examples", labels: Sequence[Label], indices: Sequence[int]
) -> "LearnResult":
    """Learn the `examples` at `indices`, with the entries of `labels` at those indices."""
    from steadylearn.data.progress import show_progress

    def iterate_pairs() -> Iterator[tuple[Any, Label]]:
        for index in indices:
            yield examples[index][0], labels[index]
            progress_bar.update(int(is_trained))
        if is_trained:  # The learner reads all pairs before its first step.
            progress_bar.reset("Learning")

    is_trained = bool(learner.recipe.train_head)
    previous_discarded_steps = learner.discarded_steps
    with (
        list_unreadable_images_on_error(examples),
        warnings.catch_warnings(action="ignore", category=DiscardedStepWarning),
        show_progress("Reading" if is_trained else "Learning", len(indices)) as progress_bar,
    ):
        result = learner.learn(iterate_pairs(), progress=progress_bar.update)
    if discarded_steps := learner.discarded_steps - previous_discarded_steps:
        raise InputError(
            f"The loss was not finite in {discarded_steps} steps, so nothing was saved. "
            f"Create a learner with a learning_rate below {learner.recipe.learning_rate:g}."
        )
    return result


@contextmanager
def list_unreadable_images_on_error(examples: "Examples") -> Iterator[None]:
    """Replace the error for one unreadable image by an error that lists all of them."""
    import torch

    from steadylearn.data.decoding import ImageReadError
    from steadylearn.data.images import fit_image
    from steadylearn.data.progress import show_progress

    def check_image(index: int) -> str | None:
        image = examples[index][0]
        progress_bar.update()
        try:
            fit_image(image, (1, 1, 1))
        except ImageReadError as error:
            return str(error) if isinstance(image, Path) else f"{examples.get_origin(index)}: {error}"
        return None

    try:
        yield
    except ImageReadError as error:
        thread_count = torch.get_num_threads()
        with (
            ThreadPoolExecutor(thread_count) as executor,
            show_progress("Checking", len(examples)) as progress_bar,
        ):
            results = executor.map(check_image, range(len(examples)), buffersize=2 * thread_count)
            messages = list(filter(None, results))
        if not messages:
            raise  # The read error was transient.
        heading = f"{len(messages):,} of {len(examples):,} images cannot be read, so the command stopped."
        raise InputError("\n".join([heading, *messages])) from error
