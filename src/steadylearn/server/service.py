"""A saved learner that predicts in one thread, and is updated and reloaded in another."""

import asyncio
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path

import numpy as np

from steadylearn.checkpoint import get_file_revision
from steadylearn.data.label_matching import match_labels
from steadylearn.engine.predictors import DISCRIMINANT
from steadylearn.errors import ConflictError, InputError
from steadylearn.examples import ExampleId
from steadylearn.journal import read_journal
from steadylearn.learner import Learner
from steadylearn.server.batching import RequestBatcher
from steadylearn.server.schemas import ClassSummary, LearnResponse, Prediction, RankedLabel, SuspectedError
from steadylearn.sources import get_origin, list_sources
from steadylearn.versions import lock_model, save_model

_MAX_BATCH_SIZE = 16
# Bounds the time that loading a learner spends replaying its journal.
_MAX_JOURNAL_RECORDS = 200
_WRITER_NICE_INCREMENT = 10

_logger = logging.getLogger(__name__)


class UpdateError(Exception):
    """A valid update was not applied: training diverged, or the learner's file cannot be loaded."""


class LearnerService:
    """Serves the learner in `path`. Each update is on disk before its coroutine returns.

    All coroutines must run in one event loop. `reject` is the fraction of known images to call unknown.
    """

    def __init__(self, path: Path, *, device: str = "auto", reject: float = 0.05) -> None:
        if not 0 <= reject < 1:
            raise InputError(f"reject must be at least 0 and less than 1, got {reject}.")
        self.path = path
        self.load_error: str | None = None
        """The reason why the current file is not the one that predictions use."""
        self._device = device
        self._reject = reject
        self._revision = get_file_revision(path)
        self._load_learner()
        self._batcher = RequestBatcher(self._predict_batch, _MAX_BATCH_SIZE)
        self._writer = ThreadPoolExecutor(1, "writer", initializer=_lower_thread_priority)
        self._pending_update_count = 0

    async def predict_images(self, images: list[bytes], top_k: int) -> Sequence[Prediction]:
        await self.refresh_learner()
        return await self._batcher.submit_request([(image, top_k) for image in images])

    async def list_classes(self) -> list[ClassSummary]:
        await self.refresh_learner()
        learner = self._reader
        counts = await asyncio.to_thread(lambda: Counter(label for _, label in learner.list_examples()))
        return [ClassSummary(label=str(label), example_count=counts[label]) for label in learner.classes]

    async def find_label_errors(self, max_count: int) -> list[SuspectedError]:
        await self.refresh_learner()
        learner = self._reader
        return [
            SuspectedError(
                id=str(row.id),
                label=str(row.label),
                suggested_label=str(row.suggested_label),
                score=row.score,
                file_name=Path(get_origin(list_sources(learner, row.id)) or "").name or None,
            )
            for row in (await asyncio.to_thread(learner.find_label_errors))[:max_count]
        ]

    async def find_examples(self, images: list[bytes]) -> list[list[str]]:
        await self.refresh_learner()
        # `Learner.find_examples` waits for a running update, so it uses that thread instead of another.
        matches = await asyncio.wrap_future(self._writer.submit(self._learner.find_examples, images))
        return [list(map(str, ids)) for ids in matches]

    async def learn_images(self, images: list[bytes], labels: list[str], ids: list[str]) -> LearnResponse:
        def learn(learner: Learner) -> LearnResponse:
            matched_labels, matched_ids = match_labels(labels, learner.classes), self._match_ids(ids) or None
            if learner.recipe.frozen:
                # Merging first keeps this update in the journal, where a rollback can undo it.
                self._compact_journal(_MAX_JOURNAL_RECORDS)
                result = learner.learn_and_save(self.path, images, matched_labels, matched_ids)
            else:
                previous_discarded_steps = learner.discarded_steps
                result = learner.learn(images, matched_labels, matched_ids)
                if learner.discarded_steps > previous_discarded_steps:
                    raise UpdateError("The loss was not finite, so nothing was learned.")
                save_model(learner, self.path, keep_previous=True)
            return LearnResponse.model_validate(result._asdict() | {"ids": list(map(str, result.ids))})

        return await self._submit_update(learn)

    async def relabel_examples(self, ids: list[str], labels: list[str]) -> int:
        def relabel(learner: Learner) -> int:
            if changed_count := learner.relabel(self._match_ids(ids), match_labels(labels, learner.classes)):
                save_model(learner, self.path, keep_previous=True)
            return changed_count

        return await self._submit_update(relabel)

    async def forget_examples(self, images: list[bytes], ids: list[str]) -> int:
        def forget(learner: Learner) -> int:
            removed_count = learner.forget(images or None, self._match_ids(ids) or None)
            # The previous version may hold an example that the current one lacks, so this always saves.
            save_model(learner, self.path, keep_previous=False)
            return removed_count

        return await self._submit_update(forget)

    async def refresh_learner(self) -> None:
        """Load another process's update. A pending update does that itself, so this never waits for one."""
        if not self._pending_update_count and get_file_revision(self.path) != self._revision:
            await asyncio.wrap_future(self._writer.submit(self._reload_if_modified))

    async def close(self) -> None:
        """Merge the journal into the learner's file, which is then complete by itself."""
        try:
            if read_journal(self.path) is not None:
                await self._submit_update(lambda _: self._compact_journal(1))
        finally:
            self._batcher.close()
            self._writer.shutdown()

    async def _submit_update[Result](self, update: Callable[[Learner], Result]) -> Result:
        def run_update() -> Result:
            with self._lock_current_learner():
                return update(self._learner)

        self._pending_update_count += 1
        try:
            return await asyncio.wrap_future(self._writer.submit(run_update))
        finally:
            self._pending_update_count -= 1

    @contextmanager
    def _lock_current_learner(self) -> Iterator[None]:
        with lock_model(self.path):
            self._reload_if_modified(force=self.load_error is not None)
            if self.load_error is not None:
                raise UpdateError(self.load_error)
            try:
                yield
            except Exception as error:
                # Invalid input changes nothing. After any other failure, the learner is ahead of its file.
                if isinstance(error, ConflictError) or not isinstance(error, InputError):
                    self._reload_if_modified(force=True)
                raise
            self._revision = get_file_revision(self.path)
        self._publish_learner()

    def _reload_if_modified(self, *, force: bool = False) -> None:
        revision = get_file_revision(self.path)
        if revision == self._revision and not force:
            return
        try:
            self._load_learner()
            self.load_error = None
        except (InputError, OSError) as error:
            _logger.error("Cannot reload the learner: %s", error)
            self.load_error = f"Cannot reload {self.path.name}. The server's log has the cause."
        self._revision = revision

    def _load_learner(self) -> None:
        learner = Learner.load(self.path, device=self._device)
        if learner.input_shape is None or len(learner.input_shape) != 3:
            raise InputError(f"{self.path} has not learned from images, so it cannot classify uploads.")
        # A trained network may enlarge its input shape later, so only features can be computed in advance.
        image = np.zeros((1, *learner.input_shape), np.uint8)
        self._blank_image = learner.encode(image) if learner.recipe.frozen else image
        self._integer_ids = {str(key): key for key, _ in learner.list_examples() if isinstance(key, int)}
        self._learner = learner
        self._publish_learner()

    def _publish_learner(self) -> None:
        """Set the learner that reading requests use, with its inference network and head built."""
        # Only this predictor does not share a lock with training steps.
        reader = self._learner if self._learner.default_predictor == DISCRIMINANT else deepcopy(self._learner)
        with suppress(InputError):  # There may be no examples left.
            reader.classify(self._blank_image)
        self._reader = reader

    def _match_ids(self, ids: list[str]) -> list[ExampleId]:
        """Replace the text of an integer id that the learner holds by that integer."""
        return [self._integer_ids.get(text, text) for text in ids]

    def _compact_journal(self, min_record_count: int) -> None:
        if (journal := read_journal(self.path)) is not None and len(journal.records) >= min_record_count:
            save_model(self._learner, self.path, keep_previous=False)

    def _predict_batch(self, requests: list[tuple[bytes, int]]) -> list[Prediction]:
        learner = self._reader
        if not learner.classes:
            return [Prediction(label=None, unknown=True, top=[])] * len(requests)
        classes, probabilities, novelty_scores = learner.classify([image for image, _ in requests])
        unknown_flags = (novelty_scores > self._get_novelty_threshold(learner)).tolist()
        predictions = []
        for (_, top_k), row, is_unknown in zip(requests, probabilities, unknown_flags, strict=True):
            columns = np.argsort(-row, kind="stable")[:top_k]
            top = [RankedLabel(label=str(classes[index]), probability=float(row[index])) for index in columns]
            predictions.append(Prediction(label=top[0].label, unknown=is_unknown, top=top))
        return predictions

    def _get_novelty_threshold(self, learner: Learner) -> float:
        # A trained network, or a learner of format 1, has no held-out scores to derive a threshold from.
        with suppress(InputError):
            if self._reject:
                return learner.get_novelty_threshold(self._reject)
        return math.inf


def _lower_thread_priority() -> None:
    """Give predictions the CPU first. Only Linux has a nice value per thread; OpenMP workers inherit it."""
    if sys.platform == "linux":
        os.nice(_WRITER_NICE_INCREMENT)
