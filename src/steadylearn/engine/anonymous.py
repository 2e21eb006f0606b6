"""Examples without ids, of which only the running sums of a `Discriminant` remain.

They come from files of format 1, or from `track_examples=False`. Only whole classes can be corrected.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steadylearn.engine.example_store import ExampleTable
from steadylearn.engine.fitted_heads import Discriminant
from steadylearn.tensors import State, pad_rows

MAX_CALIBRATION_SAMPLES = 1024
_CHUNK_SIZE = 4096


def move_labels(labels: Tensor, sources: Collection[int], target: int) -> Tensor:
    """Return `labels` with each value of `sources` replaced by `target`."""
    return labels.masked_fill(torch.isin(labels, labels.new_tensor(list(sources))), target)


def correct_statistics(statistics: Mapping[str, Tensor], sources: Collection[int], target: int) -> None:
    """Merge the classes `sources` of a `Discriminant` state into `target`, in place.

    A negative `target` removes them. Their share of the pooled scatter matrix is unknown, so the matrix is
    only rescaled to the remaining degrees of freedom.
    """
    counts, sums, products = statistics["counts"], statistics["sums"], statistics["products"]
    rows = list(sources)

    def decompose_products() -> tuple[Tensor, Tensor]:
        """Return the part of `products` that the class means explain, and the degrees of freedom."""
        return sums.T @ (sums / counts.clamp(min=1)[:, None]), (counts - 1).clamp(min=0).sum()

    if target >= 0:
        counts[target] += counts[rows].sum()
        sums[target] += sums[rows].sum(0)
        counts[rows], sums[rows] = 0, 0
    elif counts[rows].any():
        old_explained, old_degrees = decompose_products()
        counts[rows], sums[rows] = 0, 0
        explained, degrees = decompose_products()
        products.sub_(old_explained).mul_(degrees / old_degrees.clamp(min=1)).add_(explained)


@dataclass(frozen=True)
class AnonymousExamples:
    """The immutable remains of the examples that a frozen learner had before it tracked them.

    `state` has "classes", the rows that have such examples. With `discriminant=True` it also has the state
    of a `Discriminant`, and "features" and "labels" of a sample that calibrates it.
    """

    state: State

    @property
    def classes(self) -> set[int]:
        return set(self.state["classes"].tolist())

    def move_classes(self, sources: Collection[int], target: int) -> "AnonymousExamples | None":
        """Return a copy after `correct_statistics`, or None if no example remains."""
        if self.classes.isdisjoint(sources):
            return self
        state = {name: tensor.clone() for name, tensor in self.state.items()}
        classes = move_labels(state["classes"], sources, target)
        state["classes"] = classes[classes >= 0].unique()
        if "counts" in state:
            state |= self._copy_statistics(max(target, *sources) + 1)
            correct_statistics(state, sources, target)
            labels = move_labels(state["labels"], sources, target)
            state["features"], state["labels"] = state["features"][labels >= 0], labels[labels >= 0]
        return AnonymousExamples(state) if len(state["classes"]) else None

    def fit_head(self, table: ExampleTable, class_count: int) -> nn.Module:
        """Fit a linear discriminant to these examples and those of `table`."""
        statistics = self._copy_statistics(class_count)
        capacity, feature_count = statistics["sums"].shape
        discriminant = Discriminant(feature_count, capacity, torch.device("cpu"))
        discriminant.load_state_dict(statistics)
        for features, labels in zip(
            table.features.split(_CHUNK_SIZE), table.labels.split(_CHUNK_SIZE), strict=True
        ):
            discriminant.add_samples(features, labels)
        rows = table.keys.argsort()[:MAX_CALIBRATION_SAMPLES]
        return discriminant.fit_head(
            torch.cat([self.state["features"], table.features[rows]]),
            torch.cat([self.state["labels"], table.labels[rows]]),
        )

    def _copy_statistics(self, class_count: int) -> State:
        capacity = max(class_count, len(self.state["counts"]))
        padded = {name: pad_rows(self.state[name], capacity) for name in ("counts", "sums")}
        return padded | {"products": self.state["products"].clone()}
