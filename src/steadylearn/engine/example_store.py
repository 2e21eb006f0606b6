"""The id, content hash, class and features of every example of a frozen learner."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylearn.examples import HASH_BYTE_COUNT, ExampleId, decode_json, encode_json
from steadylearn.tensors import State

_GROWTH_FACTOR = 1.5


@dataclass(frozen=True)
class ExampleTable:
    """An immutable view of an `ExampleStore`, in learning order. Any thread may read it without a lock."""

    labels: Tensor
    digests: Tensor
    """The content hashes, as N x `HASH_BYTE_COUNT` bytes."""
    features: Tensor
    _growing_ids: list[ExampleId]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def ids(self) -> list[ExampleId]:
        return self._growing_ids[: len(self)]

    @property
    def keys(self) -> Tensor:
        """One uniformly distributed int64 per example that depends only on its content."""
        return self.digests.view(torch.int64)[:, 0].contiguous()

    def has_same_ids(self, other: "ExampleTable") -> bool:
        return self._growing_ids is other._growing_ids and len(self) == len(other)

    def state_dict(self) -> State:
        tensors = {"labels": self.labels, "hashes": self.digests, "features": self.features}
        return tensors | {"ids": encode_json(self.ids)}


class StoreUpdate(NamedTuple):
    """What `ExampleStore.add_examples` changed. The indices refer to its arguments."""

    added_indices: list[int]
    relabeled_indices: list[int]
    outdated_rows: list[int]
    """The rows of the previous table that were relabeled or replaced."""


class ExampleStore:
    """Rows on the CPU, for one writer at a time.

    Appending uses spare capacity and any other change copies the affected column, so existing tables stay
    valid. An example without a user's id has its content hash as id.
    """

    def __init__(self, feature_count: int) -> None:
        self._ids: list[ExampleId] = []
        self._hashes: list[str] = []
        self._labels = torch.empty(0, dtype=torch.int64)
        self._digests = torch.empty(0, HASH_BYTE_COUNT, dtype=torch.uint8)
        self._features = torch.empty(0, feature_count, dtype=torch.float32)
        self._rows_by_id: dict[ExampleId, int] = {}
        self._rows_by_hash: dict[ExampleId, int] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def get_table(self) -> ExampleTable:
        count = len(self)
        return ExampleTable(self._labels[:count], self._digests[:count], self._features[:count], self._ids)

    def read_features(self, hashes: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return a mask of the `hashes` that are stored, and the features of those."""
        rows = torch.tensor([self._rows_by_hash.get(key, -1) for key in hashes], dtype=torch.int64)
        return rows >= 0, self._features[rows[rows >= 0]]

    def find_rows(
        self, ids: Iterable[ExampleId], hashes: Iterable[ExampleId] = ()
    ) -> dict[ExampleId, list[int]]:
        """Return the rows of each known id and hash. An unknown id is looked up as a content hash."""
        rows_by_key: dict[ExampleId, list[int]] = {}
        known_hashes = {key for key in hashes if key in self._rows_by_hash}
        for example_id in ids:
            if example_id in self._rows_by_id:
                rows_by_key[example_id] = [self._rows_by_id[example_id]]
            elif example_id in self._rows_by_hash:
                known_hashes.add(example_id)
        rows_by_key |= {key: [self._rows_by_hash[key]] for key in known_hashes}
        if known_hashes and len(self._rows_by_hash) < len(self):  # Some content is stored under several ids.
            for row, content_hash in enumerate(self._hashes):
                if content_hash in known_hashes and row != self._rows_by_hash[content_hash]:
                    rows_by_key[content_hash].append(row)
        return rows_by_key

    def resolve_ids(self, ids: Iterable[ExampleId]) -> list[ExampleId]:
        """Replace each content hash in `ids` by an id that the content is stored under."""
        rows = ((key, self._rows_by_id.get(key, self._rows_by_hash.get(key))) for key in ids)
        return [key if row is None else self._ids[row] for key, row in rows]

    def add_examples(
        self, ids: Sequence[ExampleId], hashes: Sequence[str], labels: Tensor, features: Tensor
    ) -> StoreUpdate:
        """Add, relabel or replace examples by id. The last occurrence of an id takes effect."""
        self._adopt_ids(ids, hashes)
        latest_indices = {example_id: index for index, example_id in enumerate(ids)}
        rows_by_id = self.find_rows(latest_indices)
        old_labels, new_labels = self._labels.numpy(), labels.tolist()
        added_indices: list[int] = []
        replaced_rows: list[int] = []
        indices_by_relabeled_row: dict[int, int] = {}
        for example_id, index in latest_indices.items():
            rows = rows_by_id.get(example_id, [])
            if not rows or self._hashes[rows[0]] != hashes[index]:
                added_indices.append(index)
                replaced_rows += rows
            else:
                indices_by_relabeled_row |= {
                    row: index for row in rows if old_labels[row] != new_labels[index]
                }

        self.set_labels(list(indices_by_relabeled_row), labels[list(indices_by_relabeled_row.values())])
        self.remove_rows(replaced_rows)
        self._append_rows(
            [ids[index] for index in added_indices],
            [hashes[index] for index in added_indices],
            labels[added_indices],
            features if len(added_indices) == len(ids) else features[added_indices],
        )
        relabeled_indices = sorted(set(indices_by_relabeled_row.values()))
        return StoreUpdate(added_indices, relabeled_indices, [*indices_by_relabeled_row, *replaced_rows])

    def set_labels(self, rows: list[int], labels: Tensor) -> None:
        if rows:
            self._labels = self._labels.clone()
            self._labels[rows] = labels

    def remove_rows(self, rows: list[int]) -> None:
        if not rows:
            return
        is_kept = torch.ones(len(self), dtype=torch.bool)
        is_kept[rows] = False
        self._reallocate_columns(is_kept.nonzero()[:, 0], len(self._labels))
        selectors = is_kept.tolist()
        self._ids, self._hashes = (
            list(compress(self._ids, selectors)),
            list(compress(self._hashes, selectors)),
        )
        self._rows_by_id, self._rows_by_hash = {}, {}
        self._index_rows(0)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state of an `ExampleTable` into an empty store."""
        ids, features = decode_json(state["ids"]), state["features"]
        shapes = [tuple(state[name].shape) for name in ("labels", "hashes", "features")]
        expected_shapes = [(len(ids),), (len(ids), HASH_BYTE_COUNT), (len(ids), self._features.shape[1])]
        if shapes != expected_shapes:
            raise ValueError(f"expected shapes {expected_shapes} for the stored examples, got {shapes}")
        hashes = state["hashes"].numpy(force=True).tobytes().hex(" ", HASH_BYTE_COUNT).split()
        self._append_rows(ids, hashes, state["labels"], features)

    def _adopt_ids(self, ids: Sequence[ExampleId], hashes: Sequence[str]) -> None:
        """Give a user's new id to content that is stored under its hash, instead of storing it twice."""
        previous_ids = self._ids
        for example_id, content_hash in zip(ids, hashes, strict=True):
            if example_id not in self._rows_by_id and content_hash in self._rows_by_id:
                if self._ids is previous_ids:
                    self._ids = previous_ids.copy()
                row = self._rows_by_id[example_id] = self._rows_by_id.pop(content_hash)
                self._ids[row] = example_id

    def _append_rows(self, ids: list[ExampleId], hashes: list[str], labels: Tensor, features: Tensor) -> None:
        start, end = len(self), len(self) + len(ids)
        if end > len(self._labels):
            self._reallocate_columns(torch.arange(start), int(_GROWTH_FACTOR * end))
        digests = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8)
        self._digests.numpy()[start:end] = digests.reshape(-1, HASH_BYTE_COUNT)
        self._labels[start:end], self._features[start:end] = labels, features
        self._ids += ids
        self._hashes += hashes
        self._index_rows(start)

    def _reallocate_columns(self, rows: Tensor, capacity: int) -> None:
        def copy_column(column: Tensor) -> Tensor:
            # NumPy requests huge pages, which avoids most page faults.
            copy = torch.from_numpy(np.empty((capacity, *column.shape[1:]), column.numpy().dtype))
            torch.index_select(column, 0, rows, out=copy[: len(rows)])
            return copy

        columns = self._labels, self._digests, self._features
        self._labels, self._digests, self._features = map(copy_column, columns)

    def _index_rows(self, start: int) -> None:
        rows = range(start, len(self))
        self._rows_by_id.update(zip(self._ids[start:], rows, strict=True))
        self._rows_by_hash.update(zip(self._hashes[start:], rows, strict=True))
