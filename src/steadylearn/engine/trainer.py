"""The training step, and all state that a stream batch changes, as tensors on one device."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from steadylearn.engine.anonymous import correct_statistics, move_labels
from steadylearn.engine.boundaries import TaskBoundaries
from steadylearn.engine.cuda_graphs import GraphCache
from steadylearn.engine.device import (
    DeviceStream,
    SeedPurpose,
    autocast,
    copy_to_device,
    derive_seed,
    resolve_precision,
    seed_global_generators,
)
from steadylearn.engine.fitted_heads import Discriminant
from steadylearn.engine.inference import Encoder
from steadylearn.engine.models import LIVE, Models, NetworkProbe
from steadylearn.engine.optimizer import Optimizer
from steadylearn.engine.predictors import BestAverage, Predictors
from steadylearn.memory import Batch, Memory, Replay
from steadylearn.methods import Method, Plan
from steadylearn.networks import Classifier, get_input_dtype
from steadylearn.recipe import Recipe
from steadylearn.tensors import State, Stateful, copy_state, extract_state, get_named_tensors, prefix_state

_READ_CHUNK_SIZE = 1024


class Trainer:
    """Trains on uint8 N x H x W x C images of one shape, or float vectors, with class indices from 0.

    With a frozen model, the inputs are the outputs of `encoder`, and only a head is trained.
    A trainer is not thread-safe; `Learner` serializes the calls.
    """

    def __init__(
        self,
        recipe: Recipe,
        method: Method,
        backbone: nn.Module | None,
        encoder: Encoder | None,
        image_shape: tuple[int, ...],
        device: torch.device,
        capture: bool,
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.precision = resolve_precision(recipe.precision, device)
        self.encoder = encoder
        if encoder is not None:
            backbone, image_shape = nn.Identity(), (encoder.feature_count,)
            recipe = recipe.model_copy(update={"mean": None, "std": None})
        self.image_shape = image_shape
        """The input shape of the trained network: that of the images, or the encoder's output shape."""
        self.models = Models(recipe, method, backbone, image_shape, device)
        students, self.method = self.models.students, self.models.method
        self.network, self.averages = students[0].network, students[0].averages
        self.optimizer = Optimizer(self.models.get_trained_modules(), recipe, self.precision)
        self.boundaries = TaskBoundaries()
        for component in self.models.methods:
            component.probe = NetworkProbe(students, self.boundaries, recipe.learning_rate, self.precision)

        example = {
            "images": torch.empty(image_shape, dtype=get_input_dtype(image_shape), device=device),
            "labels": torch.empty((), dtype=torch.int64, device=device),
        }
        if method.stores_logits:
            example["logits"] = torch.empty(self.models.capacity, device=device)
        self.memory = Memory(recipe.memory, example, balanced=recipe.memory_policy == "class-balanced")
        self.best: BestAverage | None = None
        if recipe.holdout:
            self.best = BestAverage(students[0].get_model(recipe.averages[0]), recipe.holdout)
        self.discriminant: Discriminant | None = None
        if recipe.discriminant and not recipe.track_examples:
            self.discriminant = Discriminant(self.network.head.feature_count, self.models.capacity, device)

        custom_modules = self.models.get_custom_modules()
        # Custom code may replace a network's tensors, which a captured weight copy would not detect.
        graphs = GraphCache(DeviceStream(device), capture=capture and not custom_modules)
        self.predictors = Predictors(
            recipe, self.method, students, self.best, self.memory, self.discriminant, self.precision, graphs
        )
        # High priority keeps a step's many small kernels from queueing behind evaluation's large ones.
        self.graphs = GraphCache(
            DeviceStream(device, high_priority=True),
            capture=capture and method.capturable,
            custom_modules=custom_modules,
        )
        self._graph_cache_key: object = None
        self.discarded_step_count = torch.zeros((), dtype=torch.int64, device=device)
        self._batch_count = 0
        self._generator = torch.Generator(device)

    def activate_classes(self, class_count: int) -> None:
        """Activate the first `class_count` rows of the head, growing it if necessary."""
        if class_count != self.models.class_count:
            self._reserve_classes(class_count)
            self.models.activate_classes(class_count)
            self.predictors.mark_stale()

    def split_batches(self, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Register a call's classes, store its held-out images, and return the indices of each batch.

        A call of several batches is shuffled. Held-out images are in no batch.
        """
        indices = torch.arange(len(labels))
        if len(labels) > self.recipe.batch_size:
            generator = torch.Generator().manual_seed(self._derive_seed(SeedPurpose.SHUFFLE))
            indices = torch.randperm(len(labels), generator=generator)
        quota_generator = self._seed_generator(SeedPurpose.QUOTAS)
        self.memory.register_classes(set(labels.tolist()), self.models.capacity, quota_generator)
        if self.best is not None:
            indices = self.best.split_holdout(images, labels, indices)
        return tuple(indices.split(self.recipe.batch_size))

    def train_batch(self, images: Tensor, labels: Tensor, *, train: bool = True) -> None:
        """Learn one batch. With `train=False`, only add it to the memory."""
        with seed_global_generators(self._derive_seed(SeedPurpose.LAYERS), self.device):
            if len(labels):
                batch = self._register_batch(images, labels, train)
                if not train:
                    self._store_batch(batch)
                elif self.device.type == "cuda" or self.graphs.is_enabled:
                    self._dispatch_step(batch)
                else:
                    self.train_step(batch, self._seed_generator(SeedPurpose.STEP))
            self._batch_count += 1
            self.predictors.mark_stale()
            if self.best is not None:
                snapshot = self.predictors.get_snapshot(self.recipe.averages[0])
                self.best.update_best_weights(snapshot.compute_logits)

    def train_step(self, batch: State, generator: torch.Generator) -> None:
        """Run `recipe.passes` optimizer steps on a stream batch, and add the batch to the memory.

        Given a full batch and enough samples in the memory, every call within a task runs the same
        operations, updates state in place and reads nothing from the device, so it can be captured.
        """
        recipe = self.recipe
        fraction = len(batch["labels"]) / recipe.batch_size
        stream = Batch.from_fields(batch, 1 / fraction).duplicate_if_single()
        replay = Replay(self.memory, recipe.replay_size, recipe.passes, generator, fraction)
        undo_store = self.memory.add_samples(batch, generator) if self.method.options.store_first else None
        applied_count = self.discarded_step_count.new_zeros(())
        for pass_index in range(recipe.passes):
            is_finite, plan = self._train_pass(stream, replay, fraction, generator)
            applied_count += is_finite
            if self.method.stores_logits and pass_index == 0:
                batch = self._attach_logits(batch, plan.to_store["logits"])
        undo_store = undo_store or self.memory.add_samples(batch, generator)
        # A batch that caused a non-finite step would cause another on every replay.
        undo_store(applied_count < recipe.passes)
        self.discarded_step_count += recipe.passes - applied_count

    def end_task(self) -> None:
        if self.method.needs_boundaries and self.boundaries.mark_task_end():
            self.method.end_task(self.models.networks)

    def iterate_stored_inputs(self) -> Iterator[Tensor]:
        """Yield the inputs in the memory, then the held-out ones, in chunks."""
        for indices in torch.arange(len(self.memory), device=self.device).split(_READ_CHUNK_SIZE):
            yield self.memory.read_samples(indices)["images"]
        if self.best is not None:
            yield self.best.images

    def read_stored_labels(self) -> Tensor:
        """Return the class indices of `iterate_stored_inputs`, on the CPU."""
        holdout_labels = [] if self.best is None else [self.best.labels]
        return torch.cat([self.memory.read_labels(), *holdout_labels]).cpu()

    def correct_stored_labels(self, labels: Tensor, retired_labels: Collection[int] = ()) -> None:
        """Replace the result of `read_stored_labels`. A negative label deletes the example."""
        labels, sample_count = labels.to(self.device), len(self.memory)
        generator = self._seed_generator(SeedPurpose.QUOTAS)
        if self.best is not None:
            self.best.correct_labels(labels[sample_count:])
        self.memory.correct_labels(
            labels[:sample_count], self.models.capacity, set(retired_labels), generator
        )
        self.predictors.mark_stale()

    def move_classes(self, sources: Collection[int], target: int) -> None:
        """Move the stored examples of `sources` to `target`, or delete them if it is negative."""
        self.correct_stored_labels(move_labels(self.read_stored_labels(), sources, target), sources)
        if target >= 0 and not self.memory.evicted_labels.isdisjoint(sources):
            self.memory.evicted_labels.add(target)
        if self.discriminant is not None:
            correct_statistics(self.discriminant.state_dict(), sources, target)

    def state_dict(self) -> State:
        state = self._get_module_state() | {"batches": torch.tensor(self._batch_count)}
        for name, component in self._get_components().items():
            state |= prefix_state(name, component.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state` into a new trainer."""
        is_active = state["network/head.active"]
        self._reserve_classes(len(is_active))
        self.models.class_count = int(is_active.sum())
        self._batch_count = int(state["batches"])
        components = self._get_components()
        prefixes = tuple(f"{name}/" for name in components)
        module_state = {key: state[key] for key in state if key != "batches" and not key.startswith(prefixes)}
        copy_state(self._get_module_state(), module_state)
        for name, component in components.items():
            component.load_state_dict(extract_state(name, state))

    def _register_batch(self, images: Tensor, labels: Tensor, train: bool) -> State:
        """Update the task boundaries and the discriminant, and return the batch on the device."""
        batch = {"images": copy_to_device(images, self.device), "labels": copy_to_device(labels, self.device)}
        if self.method.needs_boundaries and self.boundaries.infer_task_end(set(labels.tolist()), train=train):
            self.method.end_task(self.models.networks)
        if self.discriminant is not None:
            self.discriminant.add_samples(batch["images"], batch["labels"])
        return batch

    def _store_batch(self, batch: State) -> None:
        if self.method.stores_logits:
            batch = self._attach_logits(batch, self.predictors.compute_logits(LIVE, batch["images"]))
        self.memory.add_samples(batch, self._seed_generator(SeedPurpose.STEP))

    def _dispatch_step(self, batch: State) -> None:
        """Run `train_step` on the training stream, as a CUDA graph once its shapes are constant."""
        averages, passes = self.models.get_averages().values(), self.recipe.passes
        # All host state that determines which operations a step runs, and on which tensors.
        graph_cache_key = (
            (self.models.capacity, len(self.memory.quotas), self.memory.max_requested_count),
            self.boundaries.ended_task_count,
            [average.revision for average in averages],
        )
        if graph_cache_key != self._graph_cache_key:
            self.graphs.clear()
            self._graph_cache_key = graph_cache_key
        can_capture = self.memory.can_fill_requests() and all(
            average.can_replay_updates(passes) for average in averages
        )
        previous_replay_count = self.graphs.replay_count
        self.graphs.run(
            "step" if can_capture else None,
            lambda generator, *fields: self.train_step(dict(zip(batch, fields, strict=True)), generator),
            *batch.values(),
            seed=self._derive_seed(SeedPurpose.STEP),
        )
        if self.graphs.replay_count > previous_replay_count:
            for average in averages:
                average.record_replayed_updates(passes)

    def _train_pass(
        self, stream: Batch, replay: Replay, fraction: float, generator: torch.Generator
    ) -> tuple[Tensor, Plan]:
        """Run one optimizer step and return whether it was finite. A non-finite step changes nothing."""
        networks = self.models.networks
        modules = self.models.get_stateful_modules().values()
        rollback = _BufferRollback(
            (buffer for module in modules for buffer in module.buffers()),
            _find_running_statistics(networks) if fraction < 1 else set(),
        )
        with autocast(self.device, "fp32"):
            plan = self.method.prepare(stream, replay, generator)
            with autocast(self.device, self.precision):
                first_loss, *other_losses = self.method.loss_per_network(networks, plan)
            is_finite = self.optimizer.apply_gradients(sum(other_losses, first_loss), fraction)
        rollback.commit_if(is_finite, fraction)
        self.models.update_averages(is_finite * fraction)
        return is_finite, plan

    def _attach_logits(self, batch: State, logits: Tensor) -> State:
        return batch | {"logits": logits.detach()[: len(batch["labels"])].where(self.network.head.active, 0)}

    def _reserve_classes(self, class_count: int) -> None:
        if class_count > self.models.capacity:
            self.predictors.clear()
            self.models.reserve_classes(class_count)
            self.optimizer.sync_parameters()
            if self.method.stores_logits:
                self.memory.pad_field("logits", self.models.capacity)
            if self.best is not None:
                self.best.model.head.reserve_classes(class_count)
            if self.discriminant is not None:
                self.discriminant.reserve_classes(self.models.capacity)

    def _get_module_state(self) -> State:
        state = {"discarded": self.discarded_step_count} | prefix_state("optimizer", self.optimizer.state)
        for name, module in self.models.get_stateful_modules().items():
            state |= prefix_state(name, get_named_tensors(module))
        return state

    def _get_components(self) -> dict[str, Stateful]:
        """Return the objects that save and load their own state, keyed by state prefix."""
        components: dict[str, Stateful | None] = {
            "memory": self.memory,
            **self.models.get_averages(),
            "best": self.best,
            "boundaries": self.boundaries if self.method.needs_boundaries else None,
            "discriminant": self.discriminant,
        }
        return {name: component for name, component in components.items() if component is not None}

    def _derive_seed(self, purpose: SeedPurpose) -> int:
        return derive_seed(self.recipe.seed, purpose, self._batch_count)

    def _seed_generator(self, purpose: SeedPurpose) -> torch.Generator:
        return self._generator.manual_seed(self._derive_seed(purpose))


class _BufferRollback:
    """Saves `buffers`, concatenated by dtype so that the kernel count is independent of their number."""

    @torch.no_grad()
    def __init__(self, buffers: Iterable[Tensor], running_statistics: Collection[Tensor]) -> None:
        self._groups: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
        for buffer in buffers:
            self._groups.setdefault((buffer.dtype, buffer in running_statistics), []).append(buffer)
        self._saved_values = [_concatenate_flat(group) for group in self._groups.values()]

    @torch.no_grad()
    def commit_if(self, condition: Tensor, fraction: float) -> None:
        """Restore the buffers unless `condition`. Running statistics keep `fraction` of their change."""
        for ((_, is_statistic), group), old in zip(self._groups.items(), self._saved_values, strict=True):
            new = _concatenate_flat(group)
            if is_statistic:
                new.lerp_(old, 1 - fraction)
            values = torch.where(condition, new, old).split([buffer.numel() for buffer in group])
            sources = [value.view_as(buffer) for value, buffer in zip(values, group, strict=True)]
            torch._foreach_copy_(group, sources)


def _concatenate_flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _find_running_statistics(networks: list[Classifier]) -> set[Tensor]:
    named_buffers = (item for network in networks for item in network.named_buffers())
    return {buffer for name, buffer in named_buffers if name.endswith(("running_mean", "running_var"))}
