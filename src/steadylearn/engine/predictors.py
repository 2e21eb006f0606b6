"""Named predictors: the ways to compute logits from a learner's networks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from steadylearn.engine.anonymous import MAX_CALIBRATION_SAMPLES
from steadylearn.engine.cuda_graphs import GraphCache
from steadylearn.engine.device import Precision, autocast
from steadylearn.engine.fitted_heads import Discriminant, NearestMean
from steadylearn.engine.inference import Preprocessed, Snapshot
from steadylearn.engine.models import LIVE, Student
from steadylearn.memory import Memory
from steadylearn.methods import Blend, Method, Readout
from steadylearn.networks import Classifier, get_input_dtype
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, copy_module, copy_state, copy_weights, get_named_tensors, prefix_state

PEER = "peer"
BEST = "best"
NEAREST_MEAN = "ncm"
DISCRIMINANT = "lda"


def list_predictors(recipe: Recipe, method: Method) -> list[str]:
    """Return the predictor names: "live", then the default if it is different, then the others."""
    if recipe.train_head is False:
        return [DISCRIMINANT]
    optional = {PEER: method.network_count > 1, BEST: recipe.holdout, NEAREST_MEAN: recipe.nearest_mean}
    return [
        LIVE,
        *([DISCRIMINANT] if recipe.discriminant else []),
        *([method.own_predictor.name] if method.own_predictor else []),
        *recipe.averages,
        *(name for name, is_enabled in optional.items() if is_enabled),
    ]


def get_default_predictor(recipe: Recipe, method: Method) -> str:
    return DISCRIMINANT if recipe.discriminant else _get_default_network(recipe, method)


def _get_default_network(recipe: Recipe, method: Method) -> str:
    return method.own_predictor.name if method.own_predictor else next(iter(recipe.averages), LIVE)


class BestAverage:
    """Keeps the weights of `source` with the lowest holdout loss since the holdout set last changed."""

    def __init__(self, source: Classifier, holdout_per_class: int) -> None:
        self.model = copy_module(source)
        self.images = source.mean.new_empty(0, *source.image_shape, dtype=get_input_dtype(source.image_shape))
        self.labels = source.mean.new_empty(0, dtype=torch.int64)
        self._source = source
        self._holdout_per_class = holdout_per_class
        self._seen_counts: Counter[int] = Counter()
        self._lowest_loss = math.inf

    def split_holdout(self, images: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        """Hold out every second image of each class, up to the limit, and return the other `indices`."""
        is_held_out = torch.zeros(len(indices), dtype=torch.bool)
        for position, label in enumerate(labels[indices].tolist()):
            if self._seen_counts[label] < 2 * self._holdout_per_class:
                self._seen_counts[label] += 1
                is_held_out[position] = self._seen_counts[label] % 2 == 0
                self._lowest_loss = math.inf
        if is_held_out.any():
            self.images = torch.cat([self.images, images[indices[is_held_out]].to(self.images.device)])
            self.labels = torch.cat([self.labels, labels[indices[is_held_out]].to(self.images.device)])
        return indices[~is_held_out]

    def correct_labels(self, labels: Tensor) -> None:
        """Give held-out image i the label `labels[i]`, or delete it if that is negative."""
        if not torch.equal(labels, self.labels):
            self.images, self.labels, self._lowest_loss = (
                self.images[labels >= 0],
                labels[labels >= 0],
                math.inf,
            )

    def update_best_weights(self, compute_logits: Callable[[Tensor], Tensor]) -> None:
        loss = math.inf
        if len(self.images):
            loss = float(nn.functional.cross_entropy(compute_logits(self.images), self.labels))
        if not loss > self._lowest_loss:
            self._lowest_loss = loss
            copy_weights(self.model, self._source)

    def state_dict(self) -> State:
        return {
            "images": self.images,
            "labels": self.labels,
            "arrivals": torch.tensor(sorted(self._seen_counts.items()), dtype=torch.int64),
            "lowest_loss": torch.tensor(self._lowest_loss, dtype=torch.float64),
            **prefix_state("model", get_named_tensors(self.model)),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        model_state = prefix_state("model", get_named_tensors(self.model))
        copy_state(model_state, {name: state[name] for name in model_state})
        self.images = state["images"].to(self.images.device, copy=True)
        self.labels = state["labels"].to(self.images.device, copy=True)
        self._seen_counts = Counter(dict(state["arrivals"].tolist()))
        self._lowest_loss = float(state["lowest_loss"])


class Predictors:
    """Caches snapshots and fitted heads. With two networks, an average predicts the mean of both outputs."""

    def __init__(
        self,
        recipe: Recipe,
        method: Method,
        students: Sequence[Student],
        best: BestAverage | None,
        memory: Memory,
        discriminant: Discriminant | None,
        precision: Precision,
        graphs: GraphCache,
    ) -> None:
        self.graphs = graphs
        self._names = list_predictors(recipe, method)
        self._method = method
        predictor = method.own_predictor
        self._blend = predictor if isinstance(predictor, Blend) else None
        # Maps each predictor with a fitted head to the model whose features it uses.
        self._feature_sources = dict.fromkeys(
            (NEAREST_MEAN, DISCRIMINANT), _get_default_network(recipe, method)
        )
        if isinstance(predictor, Readout):
            self._feature_sources = dict.fromkeys((*self._feature_sources, predictor.name), predictor.teacher)
        self._students = students
        self._best = best
        self._memory = memory
        self._discriminant = discriminant
        self._precision = precision
        self.clear()

    def __getstate__(self) -> dict[str, object]:
        # oneDNN's packed weights cannot be copied or pickled. Snapshots are rebuilt on demand.
        return self.__dict__ | {"_snapshots": {}}

    def clear(self) -> None:
        self.graphs.clear()
        self._snapshots: dict[tuple[str, int], Snapshot] = {}
        self._fitted_heads: dict[str, nn.Module] = {}

    def mark_stale(self) -> None:
        self._fitted_heads = {}
        for snapshot in self._snapshots.values():
            snapshot.is_stale = True

    @contextmanager
    def overlap_inference(self) -> Iterator[None]:
        """Enqueue the block's GPU work on the inference stream, so that later training does not wait."""
        stream = self.graphs.stream
        # Fitted heads read state that training modifies, so they must run in order.
        if stream.device.type != "cuda" or any(name in self._feature_sources for name in self._names):
            yield
            return
        for name in self._names:
            for snapshot in self._get_snapshots(name):
                snapshot.refresh_weights()
        with stream.enqueue_async():
            yield

    def compute_logits(self, name: str, images: Tensor | Preprocessed) -> Tensor:
        if name in self._feature_sources:
            features = self.compute_features(name, images)
            with autocast(features.device, "fp32"):  # Overrides a caller's autocast block.
                logits: Tensor = self._get_fitted_head(name)(features)
            return logits
        return _average_outputs([snapshot.compute_logits(images) for snapshot in self._get_snapshots(name)])

    def compute_features(self, name: str, images: Tensor | Preprocessed) -> Tensor:
        return _average_outputs([snapshot.compute_features(images) for snapshot in self._get_snapshots(name)])

    def get_components(self, name: str) -> tuple[list[Classifier], nn.Module | None]:
        """Return a predictor's unfolded networks, and the fitted head for their mean features, if any."""
        snapshots = self._get_snapshots(name)
        for snapshot in snapshots:
            snapshot.refresh_weights()
        head = self._get_fitted_head(name) if name in self._feature_sources else None
        return [snapshot.source for snapshot in snapshots], head

    def get_snapshot(self, name: str, network_index: int = 0) -> Snapshot:
        if (name, network_index) not in self._snapshots:
            self._snapshots[name, network_index] = self._create_snapshot(name, self._students[network_index])
        return self._snapshots[name, network_index]

    def _get_snapshots(self, name: str) -> list[Snapshot]:
        name = self._feature_sources.get(name, name)
        if name == PEER:
            return [self.get_snapshot(LIVE, 1)]
        network_count = 1 if name in (LIVE, BEST) else len(self._students)
        return [self.get_snapshot(name, index) for index in range(network_count)]

    def _create_snapshot(self, name: str, student: Student) -> Snapshot:
        if self._best is not None and name == BEST:
            return Snapshot(self._best.model, self._precision, self.graphs)
        if self._blend is not None and name == self._blend.name:
            blended = copy_module(student.network)
            update_source = partial(_load_blended_weights, blended, student, self._blend.coefficients)
            return Snapshot(blended, self._precision, self.graphs, update_source)
        return Snapshot(student.get_model(name), self._precision, self.graphs)

    def _get_fitted_head(self, name: str) -> nn.Module:
        if name not in self._fitted_heads:
            self._fitted_heads[name] = self._fit_head(name)
        return self._fitted_heads[name]

    def _fit_head(self, name: str) -> nn.Module:
        head = self._students[0].network.head
        device = head.weight.device
        if self._discriminant is not None and name == DISCRIMINANT:
            sample_count = len(self._memory)
            stride = 1 + sample_count // MAX_CALIBRATION_SAMPLES
            samples = self._memory.read_samples(torch.arange(0, sample_count, stride, device=device))
            return self._discriminant.fit_head(samples["images"], samples["labels"]).to(device)
        if name == NEAREST_MEAN:
            samples = self._memory.read_all()
            has_samples = len(samples["labels"]) > 0
            features = self.compute_features(name, samples["images"]) if has_samples else head.weight[:0]
            return NearestMean(features.detach(), samples["labels"], head.capacity)
        return self._method.readout(self._get_snapshots(name)[0].source)


def _average_outputs(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)


def _load_blended_weights(target: Classifier, student: Student, coefficients: Mapping[str, float]) -> None:
    source = get_named_tensors(student.network) | student.blend_parameters(coefficients)
    copy_state(get_named_tensors(target), source)
