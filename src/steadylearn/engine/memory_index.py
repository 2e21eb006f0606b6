"""Finding the examples in a trainer's memory and holdout set by id or content.

The training step does not know about ids. Stored inputs are hashed on demand instead.
"""

from collections.abc import Iterable, Sequence

from steadylearn.engine.trainer import Trainer
from steadylearn.examples import ExampleId, hash_rows

# The value of `_labels_by_hash` for content that was learned with several labels.
_AMBIGUOUS_LABEL = -1
_MIN_PRUNING_SIZE = 1024


def hash_stored_inputs(trainer: Trainer) -> list[str]:
    """Return the hash of each input of `trainer.iterate_stored_inputs`."""
    return [key for inputs in trainer.iterate_stored_inputs() for key in hash_rows(inputs.numpy(force=True))]


class MemoryIndex:
    """The ids and labels of recently learned content, which includes all that a trainer stores.

    Entries of evicted examples are pruned whenever the index has doubled.
    """

    def __init__(self, hashes_by_id: Iterable[tuple[ExampleId, str]] = ()) -> None:
        self._hashes_by_id = dict(hashes_by_id)
        self._labels_by_hash: dict[str, int] = {}
        self._pruning_size = 0

    def find_outdated_hashes(
        self, trainer: Trainer, ids: Sequence[ExampleId], hashes: Sequence[str], labels: Sequence[int]
    ) -> tuple[set[str], dict[str, int]]:
        """Return the content that these ids replace, and the new label of content that had another one."""
        if len(self._labels_by_hash) + len(self._hashes_by_id) >= self._pruning_size:
            self._prune_entries(trainer)
        replaced_hashes = {self._hashes_by_id[key] for key in ids if key in self._hashes_by_id} - set(hashes)
        new_labels = dict(zip(hashes, labels, strict=True))
        return replaced_hashes, {
            key: label for key, label in new_labels.items() if self._labels_by_hash.get(key, label) != label
        }

    def add_entries(self, ids: Sequence[ExampleId], hashes: Sequence[str], labels: Sequence[int]) -> None:
        for example_id, content_hash, label in zip(ids, hashes, labels, strict=True):
            if example_id != content_hash:
                self._hashes_by_id[example_id] = content_hash
            if self._labels_by_hash.setdefault(content_hash, label) != label:
                self._labels_by_hash[content_hash] = _AMBIGUOUS_LABEL

    def mark_stale(self) -> None:
        """Make the next `find_outdated_hashes` read the labels from the trainer."""
        self._pruning_size = 0

    def get_hash(self, example_id: ExampleId) -> ExampleId:
        """Return the content hash of a user's id. Any other id is its own hash."""
        return self._hashes_by_id.get(example_id, example_id)

    def get_ids(self, hashes: Sequence[str]) -> list[ExampleId]:
        ids_by_hash = {content_hash: key for key, content_hash in self._hashes_by_id.items()}
        return [ids_by_hash.get(content_hash, content_hash) for content_hash in hashes]

    def list_stored_ids(self, trainer: Trainer) -> list[tuple[ExampleId, str]]:
        """Return each user's id whose content is stored, with its hash."""
        stored_hashes = set(hash_stored_inputs(trainer)) if self._hashes_by_id else set()
        return [item for item in self._hashes_by_id.items() if item[1] in stored_hashes]

    def _prune_entries(self, trainer: Trainer) -> None:
        hashes: list[str] = hash_stored_inputs(trainer)
        self._labels_by_hash = {}
        self.add_entries(hashes, hashes, trainer.read_stored_labels().tolist())
        self._hashes_by_id = {
            key: value for key, value in self._hashes_by_id.items() if value in self._labels_by_hash
        }
        self._pruning_size = _MIN_PRUNING_SIZE + 2 * (len(self._labels_by_hash) + len(self._hashes_by_id))
