"""A learner's classes, networks and stored examples, behind the operations that `Learner` exposes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steadylearn.concurrency import FairRLock
from steadylearn.data.labels import ClassIndex, Label
from steadylearn.engine import diagnostics
from steadylearn.engine.feature_head import LabelScores
from steadylearn.engine.inference import Encoder, Preprocessed
from steadylearn.engine.memory_index import MemoryIndex, hash_stored_inputs
from steadylearn.engine.models import LIVE
from steadylearn.engine.process_state import allow_concurrent_inference, use_default_modes
from steadylearn.engine.trainer import Trainer
from steadylearn.errors import InputError
from steadylearn.examples import Example, ExampleId, LabelError, LearnResult, decode_json, encode_json
from steadylearn.networks import Classifier
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, extract_state, prefix_state

DELETED = -1
"""The class row that stands for the deletion of an example."""


class NewExamples(NamedTuple):
    """The arguments of one call to `learn`. Without `track_examples`, `ids` and `hashes` are empty."""

    ids: Sequence[ExampleId]
    hashes: Sequence[str]
    labels: Tensor
    """Rows of `class_index`."""
    inputs: Tensor
    """Converted images, or their features if the model is frozen."""
    class_index: ClassIndex


class Scores(NamedTuple):
    """Logits with one column per class of `class_index`, and novelty scores if they were requested."""

    class_index: ClassIndex
    logits: Tensor
    novelty: Tensor | None = None


class PredictorParts(NamedTuple):
    """The modules of one predictor. `head`, if any, takes the mean features of `networks`, if any."""

    class_index: ClassIndex
    encoder: Classifier | None
    networks: list[Classifier]
    head: nn.Module | None


class Backend:
    """The backend of a trained network, whose stored examples are its replay memory and holdout set.

    It has no networks until the learner has read its first examples. One thread at a time may modify it,
    with signals deferred. Any thread may call the other methods.
    """

    def __init__(
        self,
        recipe: Recipe,
        class_index: ClassIndex,
        device: torch.device,
        lock: FairRLock,
        encoder: Encoder | None = None,
        trainer: Trainer | None = None,
    ) -> None:
        self.recipe = recipe
        self.class_index = class_index
        self.device = device
        self.encoder = encoder
        self.trainer = trainer
        self.lock = lock
        self._memory_index = MemoryIndex()

    @property
    def is_built(self) -> bool:
        return self.encoder is not None or self.trainer is not None

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row of `inputs`: that of an image, or of its features if the model is frozen."""
        return self.get_trainer().image_shape if self.encoder is None else (self.encoder.feature_count,)

    @property
    def has_anonymous_examples(self) -> bool:
        return self.is_built and not self.recipe.track_examples

    @property
    def version(self) -> object:
        """Two values are the same object only if the state has not changed between them."""
        return object()

    @contextmanager
    def lock_state(self) -> Iterator[None]:
        """Hold the lock that guards the trainer. A writer holds it for at most one batch."""
        # Another thread may be running the encoder.
        modes = use_default_modes() if self.encoder is None else allow_concurrent_inference(self.device)
        with self.lock, modes:
            yield

    def check_is_built(self) -> None:
        if not self.is_built:
            raise InputError("The learner has seen no images yet. Call learn first.")

    def get_trainer(self) -> Trainer:
        self.check_is_built()
        if self.trainer is None:
            raise InputError("This learner trains no network. Create it with train_head=True.")
        return self.trainer

    def encode_inputs(self, inputs: Tensor, hashes: Sequence[str] | None = None) -> Tensor:
        """Return `inputs`, or their features if the model is frozen. Only the writer may pass `hashes`."""
        return inputs if self.encoder is None else self.encoder(inputs).cpu()

    def add_examples(self, examples: NewExamples) -> tuple[LearnResult, tuple[Tensor, ...]]:
        """Add the classes and ids of `examples`, and return the indices of each batch to train on."""
        trainer, labels, relabeled_count = self.get_trainer(), examples.labels.tolist(), 0
        ids = list(examples.ids)
        with self.lock_state():
            self._set_class_index(examples.class_index)
            if self.recipe.track_examples:
                relabeled_count = self._delete_outdated_examples(examples.ids, examples.hashes, labels)
                self._memory_index.add_entries(examples.ids, examples.hashes, labels)
            batches = trainer.split_batches(examples.inputs, examples.labels)
        return LearnResult(len(labels) - relabeled_count, relabeled_count, 0, ids), batches

    def forget_examples(self, ids: Sequence[ExampleId], hashes: Sequence[str]) -> int:
        keys = [*map(self._memory_index.get_hash, ids), *hashes]
        return self._correct_examples(dict.fromkeys(keys, DELETED), self.class_index)

    def relabel_examples(self, labels_by_id: Mapping[ExampleId, int], class_index: ClassIndex) -> int:
        get_hash, stored_hashes = self._memory_index.get_hash, set(self._hash_examples())
        check_ids_exist([key for key in labels_by_id if get_hash(key) not in stored_hashes])
        return self._correct_examples({get_hash(key): row for key, row in labels_by_id.items()}, class_index)

    def rename_class(self, old: Label, new: Label) -> None:
        row = self.class_index.get_row(old)
        if self.class_index.find_row(new) not in (None, row):
            raise InputError(f"The class {new!r:.60} already exists. Merge the two classes instead.")
        self._move_classes([], row, self.class_index.replace_labels([row], new))

    def merge_classes(self, sources: Sequence[Label], target: Label) -> None:
        rows = set(map(self.class_index.get_row, sources))
        if not rows:
            raise InputError("sources must have at least one label, got [].")
        if (target_row := self.class_index.find_row(target)) is not None:
            rows.add(target_row)
            target = self.class_index.get_label(target_row)
        self._move_classes(rows - {min(rows)}, min(rows), self.class_index.replace_labels(rows, target))

    def remove_class(self, label: Label) -> int:
        row, previous_count = self.class_index.get_row(label), self.count_examples()
        self._move_classes([row], DELETED, self.class_index.replace_labels([row], None))
        return previous_count - self.count_examples()

    def find_ids(self, hashes_by_image: Sequence[Sequence[str]]) -> list[list[ExampleId]]:
        """Return the stored ids for each image's current and former hashes. Only the writer may call this."""
        index, stored_hashes = self._memory_index, self._hash_examples()
        ids_by_hash: dict[ExampleId, ExampleId] = dict(
            zip(stored_hashes, index.get_ids(stored_hashes), strict=True)
        )
        return [
            list(dict.fromkeys(ids_by_hash[key] for key in map(index.get_hash, hashes) if key in ids_by_hash))
            for hashes in hashes_by_image
        ]

    def count_examples(self) -> int:
        return len(self.list_ids())

    def list_ids(self) -> list[ExampleId]:
        return [example.id for example in self.list_examples()]

    def list_examples(self) -> list[Example]:
        with self.lock_state():
            if self.trainer is None or not self.recipe.track_examples:
                return []
            labels = map(self.class_index.get_label, self.trainer.read_stored_labels().tolist())
            labels_by_id = dict(zip(self._memory_index.get_ids(self._hash_examples()), labels, strict=True))
        return list(map(Example._make, labels_by_id.items()))

    def find_label_errors(self, predictor: str) -> list[LabelError]:
        with self.lock_state():
            if not (hashes := self._hash_examples()):
                return []
            trainer, ids = self.get_trainer(), self._memory_index.get_ids(hashes)
            chunks = trainer.iterate_stored_inputs()
            logits = torch.cat([self.compute_scores(predictor, inputs).logits for inputs in chunks])
            labels = trainer.read_stored_labels()
            scores = score_logits(logits, labels, self.class_index)
            return list_label_errors(ids, labels, scores, self.class_index)

    def compute_scores(
        self, predictor: str, inputs: Tensor | Preprocessed, *, novelty: bool = False
    ) -> Scores:
        with self.lock_state():
            if len(inputs) == 0:
                return make_empty_scores(self.class_index, self.device)
            logits = self.get_trainer().predictors.compute_logits(predictor, inputs)
            logits = select_class_columns(logits, self.class_index)
            return Scores(self.class_index, logits, -logits.amax(1) if novelty else None)

    def compute_features(self, predictor: str, inputs: Tensor | Preprocessed) -> Tensor:
        with self.lock_state():
            if len(inputs) == 0:
                return torch.empty(0, self.get_trainer().network.head.feature_count, device=self.device)
            return self.get_trainer().predictors.compute_features(predictor, inputs)

    def preprocess_inputs(self, inputs: Tensor) -> Preprocessed:
        with self.lock_state():
            return self.get_trainer().predictors.get_snapshot(LIVE).preprocess(inputs)

    def get_novelty_threshold(self, predictor: str, rate: float) -> float:
        self.check_is_built()
        raise InputError(
            "This predictor cannot score its own examples as if they were new, so it has no threshold for a "
            "reject rate. That requires the default predictor of a frozen model whose examples all have ids. "
            "Otherwise, pass held-out images of known classes to get_novelty_threshold."
        )

    def get_predictor_parts(self, predictor: str) -> PredictorParts:
        """Return the modules of `predictor`, without copying them. The caller must hold the lock."""
        networks, head = self.get_trainer().predictors.get_components(predictor)
        check_has_classes(self.class_index)
        return PredictorParts(
            self.class_index, self.encoder.network if self.encoder else None, networks, head
        )

    def measure_footprint(self) -> dict[str, int]:
        self.check_is_built()
        return diagnostics.measure_footprint(self.encoder, self.trainer, len(self.class_index))

    def state_dict(self) -> State:
        """Return all state but the classes, without copying it. The caller must hold the lock."""
        state = {} if self.encoder is None else prefix_state("encoder", self.encoder.state_dict())
        if self.trainer is not None:
            state |= self.trainer.state_dict()
            if stored_ids := self._memory_index.list_stored_ids(self.trainer):
                state["memory/ids"] = encode_json(stored_ids)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state` into a newly built backend."""
        trainer_state = {name: tensor for name, tensor in state.items() if not name.startswith("encoder/")}
        if self.encoder is not None:
            self.encoder.load_state_dict(extract_state("encoder", state))
        elif len(trainer_state) < len(state):
            raise ValueError("it has a frozen model, but frozen=False")
        if self.trainer is not None:
            self.trainer.load_state_dict(trainer_state)
        elif trainer_state:
            raise ValueError("it has a trained head, but train_head=False")
        if "memory/ids" in state:
            self._memory_index = MemoryIndex(decode_json(state["memory/ids"]))

    def _set_class_index(self, class_index: ClassIndex) -> None:
        if self.trainer is not None:
            self.trainer.activate_classes(class_index.row_count)
        self.class_index = class_index

    def _move_classes(self, sources: Collection[int], target: int, class_index: ClassIndex) -> None:
        """Move the examples of the rows `sources` to `target`, or delete them, and set the classes."""
        with self.lock_state():
            if sources and self.trainer is not None:
                self.trainer.move_classes(sources, target)
                self._memory_index.mark_stale()
            self.class_index = class_index

    def _hash_examples(self) -> list[str]:
        if not self.recipe.track_examples:
            raise InputError(
                "This learner has track_examples=False, so only whole classes can be corrected. "
                "That is the default in runs, and with memory=0 on a frozen model."
            )
        return [] if self.trainer is None else hash_stored_inputs(self.trainer)

    def _correct_examples(
        self,
        labels_by_hash: Mapping[ExampleId, int],
        class_index: ClassIndex,
        incoming_labels: Collection[int] = (),
    ) -> int:
        """Relabel or delete the stored examples with these hashes, and return how many changed.

        An emptied class is removed, unless it is in `incoming_labels` or the memory evicted examples of it.
        """
        if not (hashes := self._hash_examples()):
            return 0
        trainer = self.get_trainer()
        pairs = list(zip(hashes, trainer.read_stored_labels().tolist(), strict=True))
        changed_hashes = {key for key, label in pairs if labels_by_hash.get(key, label) != label}
        if changed_hashes:
            with self.lock_state():
                self._set_class_index(class_index)
                new_labels = [labels_by_hash.get(*pair) for pair in pairs]
                trainer.correct_stored_labels(torch.tensor(new_labels))
                remaining_labels = {*new_labels, *incoming_labels, *trainer.memory.evicted_labels}
                if empty_classes := {label for _, label in pairs} - remaining_labels:
                    self._move_classes(
                        empty_classes, DELETED, class_index.replace_labels(empty_classes, None)
                    )
                self._memory_index.mark_stale()
        return len(changed_hashes)

    def _delete_outdated_examples(
        self, ids: Sequence[ExampleId], hashes: Sequence[str], labels: list[int]
    ) -> int:
        """Delete the stored examples that the new ones supersede, and return how many had another label."""
        trainer = self.get_trainer()
        replaced_hashes, new_labels = self._memory_index.find_outdated_hashes(trainer, ids, hashes, labels)
        if not (replaced_hashes or new_labels):
            return 0
        pairs = zip(self._hash_examples(), trainer.read_stored_labels().tolist(), strict=True)
        relabeled_hashes = {key for key, label in pairs if new_labels.get(key, label) != label}
        self._correct_examples(
            dict.fromkeys(replaced_hashes | relabeled_hashes, DELETED), self.class_index, labels
        )
        return len(relabeled_hashes)


def select_class_columns(logits: Tensor, class_index: ClassIndex) -> Tensor:
    """Reduce one column per row of the head to one per class. Merged rows add their probabilities."""
    check_has_classes(class_index)
    if len(class_index) == class_index.row_count:
        return logits[:, : len(class_index)]
    columns, blocks = [], [logits]
    for rows in class_index.group_rows():
        columns.append(rows[0] if len(rows) == 1 else logits.shape[1] + len(blocks) - 1)
        if len(rows) > 1:
            blocks.append(logits[:, rows].logsumexp(1, keepdim=True))
    return torch.cat(blocks, 1)[:, columns]


def make_empty_scores(class_index: ClassIndex, device: torch.device) -> Scores:
    logits = torch.empty(0, len(class_index), dtype=torch.float32, device=device)
    return Scores(class_index, logits, logits.new_empty(0))


def score_logits(logits: Tensor, labels: Tensor, class_index: ClassIndex) -> LabelScores:
    """Compare the rows `labels` with `logits`, which have one column per class."""
    probabilities = logits.softmax(1).cpu()
    class_rows = torch.tensor([rows[0] for rows in class_index.group_rows()])
    label_probabilities = probabilities.gather(1, torch.searchsorted(class_rows, labels)[:, None])[:, 0]
    predicted_probabilities, columns = probabilities.max(1)
    return LabelScores(label_probabilities, class_rows[columns], predicted_probabilities)


def list_label_errors(
    ids: Sequence[ExampleId], labels: Tensor, scores: LabelScores, class_index: ClassIndex
) -> list[LabelError]:
    """Return the examples that are predicted as another class, least probable label first."""
    indices = (scores.predicted_labels != labels).nonzero()[:, 0]
    indices = indices[scores.label_probabilities[indices].argsort(stable=True)]
    columns = indices, labels[indices], scores.predicted_labels[indices], scores.label_probabilities[indices]
    get_label = class_index.get_label
    errors = (
        LabelError(ids[index], get_label(row), get_label(predicted_row), 1 - probability)
        for index, row, predicted_row, probability in zip(*map(Tensor.tolist, columns), strict=True)
    )
    return list({error.id: error for error in errors}.values())  # A memory may hold an example twice.


def check_has_classes(class_index: ClassIndex) -> None:
    if not len(class_index):
        raise InputError("The learner has no classes left. Call learn first.")


def check_ids_exist(unknown_ids: Sequence[ExampleId]) -> None:
    if unknown_ids:
        raise InputError(
            f"The learner stores no example with the id {unknown_ids[0]!r:.80} "
            f"({len(unknown_ids):,} unknown in all). list_examples returns the stored ids."
        )
