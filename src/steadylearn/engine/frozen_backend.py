"""The backend of a frozen model that stores the features of every example, and fits `lda` to them.

The head is a function of the stored examples alone, so every correction is exact.
"""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor, nn

from steadylearn.concurrency import FairRLock
from steadylearn.data.labels import ClassIndex
from steadylearn.engine.anonymous import AnonymousExamples, move_labels
from steadylearn.engine.backend import (
    DELETED,
    Backend,
    NewExamples,
    PredictorParts,
    Scores,
    check_has_classes,
    check_ids_exist,
    list_label_errors,
    make_empty_scores,
    score_logits,
    select_class_columns,
)
from steadylearn.engine.device import autocast, copy_to_device
from steadylearn.engine.example_store import ExampleStore, ExampleTable
from steadylearn.engine.feature_head import (
    FeatureHead,
    LabeledFeatures,
    LabelScores,
    compute_recency_weights,
    fit_feature_head,
    score_labels,
)
from steadylearn.engine.fitted_heads import MAX_FEATURE_COUNT
from steadylearn.engine.inference import Encoder, Preprocessed
from steadylearn.engine.memory_index import hash_stored_inputs
from steadylearn.engine.predictors import DISCRIMINANT
from steadylearn.engine.process_state import use_default_modes
from steadylearn.engine.trainer import Trainer
from steadylearn.errors import InputError
from steadylearn.examples import Example, ExampleId, LabelError, LearnResult, hash_rows
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, extract_state, prefix_state

_PREDICTION_CHUNK_SIZE = 2048
_CPU = torch.device("cpu")


class _Version:
    """The immutable examples and classes after one modification, and their lazily fitted head."""

    def __init__(
        self,
        table: ExampleTable,
        anonymous: AnonymousExamples | None,
        class_index: ClassIndex,
        half_life: float | None,
        device: torch.device,
    ) -> None:
        self.table, self.anonymous, self.class_index = table, anonymous, class_index
        self._half_life, self._device = half_life, device
        self._head: nn.Module | None = None
        self._fit_lock = FairRLock()

    def get_examples(self) -> LabeledFeatures:
        table, weights = self.table, None
        if self._half_life is not None:
            weights = compute_recency_weights(table.labels, torch.arange(len(table)), self._half_life)
        return LabeledFeatures(table.features, table.labels, table.keys, self.class_index.row_count, weights)

    def get_head(self) -> nn.Module:
        check_has_classes(self.class_index)
        if not len(self.table) and self.anonymous is None:
            raise InputError("The learner has no examples left. Call learn first.")
        with self._fit_lock:
            if self._head is None:
                with use_default_modes(), torch.no_grad(), autocast(_CPU, "fp32"):
                    if self.anonymous is None:
                        head: nn.Module = fit_feature_head(self.get_examples())
                    else:
                        head = self.anonymous.fit_head(self.table, self.class_index.row_count)
                    self._head = head.to(self._device)
            return self._head

    def score_labels(self) -> LabelScores:
        if self.anonymous is not None:
            logits = self.compute_scores(self.table.features, novelty=False).logits
            return score_logits(logits, self.table.labels, self.class_index)
        with use_default_modes(), torch.no_grad(), autocast(_CPU, "fp32"):
            return score_labels(self.get_examples())

    def compute_scores(self, features: Tensor, *, novelty: bool) -> Scores:
        if len(features) == 0:
            return make_empty_scores(self.class_index, self._device)
        head = self.get_head()
        with use_default_modes(), torch.no_grad(), autocast(self._device, "fp32"):
            chunks = copy_to_device(features, self._device).split(_PREDICTION_CHUNK_SIZE)
            logits = select_class_columns(torch.cat(list(map(head, chunks))), self.class_index)
            if not novelty:
                return Scores(self.class_index, logits)
            if isinstance(head, FeatureHead):
                return Scores(self.class_index, logits, torch.cat(list(map(head.compute_novelty, chunks))))
            return Scores(self.class_index, logits, -logits.amax(1))


class FrozenBackend(Backend):
    """Predicts with `lda` from the last published `_Version`, without the state lock.

    With `train_head`, a trainer also learns each new or relabeled example, and its memory is corrected.
    """

    encoder: Encoder

    def __init__(
        self,
        recipe: Recipe,
        class_index: ClassIndex,
        device: torch.device,
        lock: FairRLock,
        encoder: Encoder,
        trainer: Trainer | None,
    ) -> None:
        if recipe.discriminant and encoder.feature_count > MAX_FEATURE_COUNT:
            raise InputError(
                f"discriminant=True supports up to {MAX_FEATURE_COUNT} features, but the model returns "
                f"{encoder.feature_count}. Set discriminant=False."
            )
        super().__init__(recipe, class_index, device, lock, encoder, trainer)
        self._store = ExampleStore(encoder.feature_count)
        self._reader_thread_ids: set[int] = set()
        self._version = self._create_version(class_index, None)

    @property
    def has_anonymous_examples(self) -> bool:
        return self._version.anonymous is not None

    @property
    def version(self) -> object:
        return self._version if self.trainer is None else super().version

    def encode_inputs(self, inputs: Tensor, hashes: Sequence[str] | None = None) -> Tensor:
        if hashes is None:
            return super().encode_inputs(inputs)
        is_stored, stored_features = self._store.read_features(hashes)
        features = stored_features.new_empty(len(inputs), self.encoder.feature_count)
        features[is_stored] = stored_features
        if not is_stored.all():
            features[~is_stored] = super().encode_inputs(inputs[~is_stored])
        return features

    def add_examples(self, examples: NewExamples) -> tuple[LearnResult, tuple[Tensor, ...]]:
        ids, hashes, labels, features, class_index = examples
        update = self._store.add_examples(ids, hashes, labels, features)
        indices = torch.tensor(sorted(update.added_indices + update.relabeled_indices), dtype=torch.int64)
        self._publish_changes(class_index, dict.fromkeys(update.outdated_rows, DELETED))
        batches: tuple[Tensor, ...] = ()
        if self.trainer is not None and len(indices):
            with self.lock_state():
                positions = self.trainer.split_batches(features[indices], labels[indices])
            batches = tuple(indices[batch] for batch in positions)
        counts = len(update.added_indices), len(update.relabeled_indices), len(labels) - len(indices)
        return LearnResult(*counts, self._store.resolve_ids(ids)), batches

    def forget_examples(self, ids: Sequence[ExampleId], hashes: Sequence[str]) -> int:
        rows = sorted({row for rows in self._store.find_rows(ids, hashes).values() for row in rows})
        self._store.remove_rows(rows)
        self._publish_changes(self.class_index, dict.fromkeys(rows, DELETED))
        return len(rows)

    def relabel_examples(self, labels_by_id: Mapping[ExampleId, int], class_index: ClassIndex) -> int:
        rows_by_id, old_labels = self._store.find_rows(labels_by_id), self._version.table.labels.numpy()
        check_ids_exist([key for key in labels_by_id if key not in rows_by_id])
        new_labels = {row: label for key, label in labels_by_id.items() for row in rows_by_id[key]}
        changes = {row: label for row, label in new_labels.items() if label != old_labels[row]}
        self._store.set_labels(list(changes), torch.tensor(list(changes.values())))
        self._publish_changes(class_index, changes)
        return len(changes)

    def find_ids(self, hashes_by_image: Sequence[Sequence[str]]) -> list[list[ExampleId]]:
        hashes = [current_hash for current_hash, *_ in hashes_by_image]  # The image size never changes.
        rows_by_hash, ids = self._store.find_rows((), hashes), self.list_ids()
        return [[ids[row] for row in sorted(rows_by_hash.get(key, []))] for key in hashes]

    def count_examples(self) -> int:
        return len(self._version.table)

    def list_ids(self) -> list[ExampleId]:
        return self._version.table.ids

    def list_examples(self) -> list[Example]:
        version = self._version
        labels = map(version.class_index.get_label, version.table.labels.tolist())
        return list(map(Example, version.table.ids, labels))

    def find_label_errors(self, predictor: str) -> list[LabelError]:
        # A trained head must not change classes meanwhile. `lda` needs no lock.
        with nullcontext() if predictor == DISCRIMINANT else self.lock_state():
            version = self._version
            if not len(table := version.table):
                return []
            if predictor != DISCRIMINANT:
                logits = self.compute_scores(predictor, table.features).logits
                scores = score_logits(logits, table.labels, version.class_index)
            else:
                scores = version.score_labels()
        return list_label_errors(table.ids, table.labels, scores, version.class_index)

    def compute_scores(
        self, predictor: str, inputs: Tensor | Preprocessed, *, novelty: bool = False
    ) -> Scores:
        if predictor != DISCRIMINANT:
            return super().compute_scores(predictor, inputs, novelty=novelty)
        self._reader_thread_ids.add(threading.get_ident())
        return self._version.compute_scores(_get_features(inputs), novelty=novelty)

    def compute_features(self, predictor: str, inputs: Tensor | Preprocessed) -> Tensor:
        return _get_features(inputs).to(self.device, copy=True)

    def preprocess_inputs(self, inputs: Tensor) -> Preprocessed:
        return Preprocessed(inputs.to(self.device))

    def get_novelty_threshold(self, predictor: str, rate: float) -> float:
        version = self._version
        if predictor != DISCRIMINANT or version.anonymous is not None:
            return super().get_novelty_threshold(predictor, rate)
        return cast(FeatureHead, version.get_head()).get_novelty_threshold(rate)

    def get_predictor_parts(self, predictor: str) -> PredictorParts:
        if predictor != DISCRIMINANT:
            return super().get_predictor_parts(predictor)
        return PredictorParts(self.class_index, self.encoder.network, [], self._version.get_head())

    def measure_footprint(self) -> dict[str, int]:
        footprint = super().measure_footprint()
        return footprint | {"exemplars": footprint["exemplars"] + self._version.table.features.nbytes}

    def state_dict(self) -> State:
        version = self._version
        anonymous_state = {} if version.anonymous is None else version.anonymous.state
        example_state = prefix_state("examples", version.table.state_dict())
        return super().state_dict() | example_state | prefix_state("anonymous", anonymous_state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        prefixes = ("examples/", "anonymous/")
        super().load_state_dict({name: state[name] for name in state if not name.startswith(prefixes)})
        self._store.load_state_dict(extract_state("examples", state))
        anonymous_state = {
            name: tensor.to(_CPU, copy=True) for name, tensor in extract_state("anonymous", state).items()
        }
        anonymous = AnonymousExamples(anonymous_state) if anonymous_state else None
        self._version = self._create_version(self.class_index, anonymous)

    def _move_classes(self, sources: Collection[int], target: int, class_index: ClassIndex) -> None:
        labels, anonymous = self._version.table.labels, self._version.anonymous
        new_labels = move_labels(labels, sources, target)
        rows = (new_labels != labels).nonzero()[:, 0].tolist()
        if target == DELETED:
            self._store.remove_rows(rows)
        else:
            self._store.set_labels(rows, new_labels[rows])
        version = self._create_version(class_index, anonymous and anonymous.move_classes(sources, target))
        try:
            self._fit_for_readers(version)
        finally:
            with self.lock_state():
                super()._move_classes(sources, target, class_index)
                self._version = version

    def _publish_changes(self, class_index: ClassIndex, labels_by_old_row: Mapping[int, int]) -> None:
        """Publish the modified store, and remove the classes that lost their last example.

        `labels_by_old_row` has the corrections for the trainer, by row of the previous version.
        """
        old_table, anonymous, table = self._version.table, self._version.anonymous, self._store.get_table()
        old_rows = list(labels_by_old_row)
        candidates = {
            *old_table.labels[old_rows].tolist(),
            *range(self.class_index.row_count, class_index.row_count),
        }
        if not candidates and table.has_same_ids(old_table):
            return
        empty_classes: set[int] = set()
        if candidates:
            counts = table.labels.bincount(minlength=class_index.row_count).numpy()
            empty_classes = {row for row in candidates if not counts[row]}
            empty_classes -= set() if anonymous is None else anonymous.classes
        if empty_classes:
            class_index = class_index.replace_labels(empty_classes, None)
        version = self._create_version(class_index, anonymous)
        try:
            self._fit_for_readers(version)
        finally:
            with self.lock_state():
                self._set_class_index(class_index)
                if self.trainer is not None and old_rows:
                    corrections = zip(
                        hash_rows(old_table.features[old_rows].numpy()),
                        labels_by_old_row.values(),
                        strict=True,
                    )
                    _correct_memory(self.trainer, dict(corrections), empty_classes)
                self._version = version

    def _create_version(self, class_index: ClassIndex, anonymous: AnonymousExamples | None) -> _Version:
        return _Version(self._store.get_table(), anonymous, class_index, self.recipe.half_life, self.device)

    def _fit_for_readers(self, version: _Version) -> None:
        """Fit the head before it is published if other threads predict, so that they do not wait for it.

        In a single thread, the next prediction fits it, so that consecutive modifications cost one fit.
        """
        has_examples = len(version.table) or version.anonymous is not None
        if has_examples and self._reader_thread_ids - {threading.get_ident()}:
            version.get_head()


def _correct_memory(trainer: Trainer, labels_by_hash: Mapping[str, int], empty_classes: set[int]) -> None:
    """Correct the memory by the hashes of its features, which are exact copies of the stored ones."""
    pairs = zip(hash_stored_inputs(trainer), trainer.read_stored_labels().tolist(), strict=True)
    labels = torch.tensor([labels_by_hash.get(*pair) for pair in pairs], dtype=torch.int64)
    trainer.correct_stored_labels(move_labels(labels, empty_classes, DELETED), empty_classes)


def _get_features(inputs: Tensor | Preprocessed) -> Tensor:
    return inputs.inputs if isinstance(inputs, Preprocessed) else inputs
