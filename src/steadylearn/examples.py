"""Example ids and content hashes, and the result types of `Learner`."""

import json
import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylearn.data.labels import Label
from steadylearn.errors import InputError

__all__ = ["Classification", "Encoded", "Example", "LabelError", "LearnResult"]

ExampleId = int | str

HASH_BYTE_COUNT = 16
_HASH_PATTERN = re.compile(f"[0-9a-f]{{{2 * HASH_BYTE_COUNT}}}")


@dataclass(frozen=True)
class Encoded:
    """The result of `Learner.encode`, which that learner accepts in place of the images. It can be sliced.

    Attributes:
        ids: The content hash of each image, which is its default id.
        features: A CPU tensor: the N x F features of a frozen model, or else the resized inputs.
    """

    ids: list[str]
    features: Tensor

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.features) or not all(map(_HASH_PATTERN.fullmatch, self.ids)):
            raise InputError("Encoded requires one content hash from Learner.encode per row of features.")

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, indices: slice) -> "Encoded":
        return Encoded(self.ids[indices], self.features[indices])


class Example(NamedTuple):
    """A stored example.

    Attributes:
        id: The id that was passed to `learn`, or else the content hash.
        label: The current label.
    """

    id: ExampleId
    label: Label


class LabelError(NamedTuple):
    """A stored example whose label is probably wrong.

    Attributes:
        id: The id of the example.
        label: Its current label.
        suggested_label: The most probable label.
        score: 1 minus the probability of `label`.
    """

    id: ExampleId
    label: Label
    suggested_label: Label
    score: float


class LearnResult(NamedTuple):
    """The effect of a call to `Learner.learn`.

    Attributes:
        added: The number of examples with a new id or new content. A trained network includes repeats.
        relabeled: The number of stored examples that had another label.
        unchanged: The number of inputs that were already stored with this label, or that the call repeats.
        ids: The id of each input, in order. It is empty with `track_examples=False`.
    """

    added: int
    relabeled: int
    unchanged: int
    ids: list[ExampleId]


class Classification(NamedTuple):
    """Predictions that all come from one state of a learner.

    Attributes:
        classes: The label of each column of `probabilities`.
        probabilities: One row per image.
        novelty_scores: One score per image. Higher is more novel.
    """

    classes: list[Label]
    probabilities: NDArray[np.float32]
    novelty_scores: NDArray[np.float32]


def hash_rows(array: NDArray[Any]) -> list[str]:
    """Return the content hash of each image or vector in `array`, in hexadecimal."""
    return [sha256(row.data).digest()[:HASH_BYTE_COUNT].hex() for row in np.ascontiguousarray(array)]


def encode_json(value: object) -> Tensor:
    """Return `value` as a uint8 tensor of JSON, for a state dictionary."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def decode_json(tensor: Tensor) -> Any:
    """The inverse of `encode_json`."""
    return json.loads(tensor.numpy(force=True).tobytes())
