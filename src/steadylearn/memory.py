"""The replay memory, and the batches that methods draw from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from steadylearn.errors import InputError
from steadylearn.networks import to_pixels
from steadylearn.tensors import State, extract_state, pad_rows, prefix_state

__all__ = ["Batch", "Memory", "Replay"]

MAX_MEMORY_BYTES = 256 << 30


@dataclass(frozen=True)
class Batch:
    """Labeled images or vectors, as a method receives them. Index it with a slice or a tensor.

    Attributes:
        pixels: N x C x H x W values in [0, 1], or N x D vectors.
        labels: The class of each sample, as a row index of the head.
        weights: The weight of each sample in a loss. It is 1, except in a short stream batch, whose weights
            sum to `batch_size` to keep the ratio of stream to replay. The engine scales the step down.
        logits: The logits stored with replayed samples, if the method sets `stores_logits`.
        mix_labels: After mixup, the label of the second image.
        mix_fractions: After mixup, the fraction of the second image.

    Examples:
        >>> batch = Batch(torch.zeros(2, 3, 8, 8), torch.tensor([4, 7]), torch.ones(2))
        >>> batch.join(batch[:1]).labels.tolist()
        [4, 7, 4]
    """

    pixels: Tensor
    labels: Tensor
    weights: Tensor
    logits: Tensor | None = None
    mix_labels: Tensor | None = None
    mix_fractions: Tensor | None = None

    @staticmethod
    def from_fields(fields: Mapping[str, Tensor], weight: float = 1.0) -> "Batch":
        """Build a batch from the memory's fields "images", "labels" and, if present, "logits"."""
        labels = fields["labels"]
        weights = torch.full(labels.shape, weight, device=labels.device)
        return Batch(to_pixels(fields["images"]), labels, weights, fields.get("logits"))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor | slice) -> "Batch":
        return Batch(**{name: tensor[indices] for name, tensor in self._get_tensors().items()})

    def join(self, other: "Batch") -> "Batch":
        """Concatenate two batches.

        Args:
            other: The batch to append.

        Returns:
            The samples of both batches. It has `logits` only if both have them.
        """
        is_mixed = self.mix_fractions is not None or other.mix_fractions is not None
        first, second = (
            (batch._fill_mix_fields() if is_mixed else batch)._get_tensors() for batch in (self, other)
        )
        return Batch(**{name: torch.cat([first[name], second[name]]) for name in first if name in second})

    def mix_with(self, other: "Batch", fractions: Tensor) -> "Batch":
        """Apply mixup: move each image toward its counterpart in `other` by its entry in `fractions`."""
        pixels = self.pixels.lerp(other.pixels, fractions.view(-1, 1, 1, 1))
        return Batch(pixels, self.labels, self.weights, mix_labels=other.labels, mix_fractions=fractions)

    def duplicate_if_single(self) -> "Batch":
        """Return a batch of one sample as two copies of half the weight, since BatchNorm requires two."""
        if len(self) != 1:
            return self
        half_weight_batch = replace(self, weights=self.weights / 2)
        return half_weight_batch.join(half_weight_batch)

    def with_pixels(self, pixels: Tensor) -> "Batch":
        """Return a copy in which only `pixels` is replaced."""
        return replace(self, pixels=pixels)

    def _get_tensors(self) -> State:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def _fill_mix_fields(self) -> "Batch":
        if self.mix_fractions is not None:
            return self
        return replace(self, mix_labels=self.labels, mix_fractions=torch.zeros_like(self.weights))


class Memory:
    """One reservoir, or one per class if `balanced`, in storage for `size` samples that is allocated once.

    A sample has the fields of `example`, one of which is "labels". Reservoir r owns `quotas[r]` consecutive
    slots, and `slot_rows` maps slots to storage rows, so a change of quotas moves no images. Rejected samples
    are written to one extra row, which keeps shapes fixed. The cost of `add_samples` and `draw_samples`
    depends on the batch size and the class count, not on `size`.
    """

    def __init__(self, size: int, example: Mapping[str, Tensor], *, balanced: bool) -> None:
        self.size = size
        self.balanced = balanced
        self.fields = _allocate_fields(size + 1, example)
        self.slot_rows = torch.arange(size + 1, device=example["labels"].device)
        self.quotas = self.slot_rows.new_full((1,), 0 if balanced else size)
        self.seen_counts = torch.zeros_like(self.quotas)
        self.max_requested_count = 0
        """The largest argument of `count_available` so far."""
        self.evicted_labels: set[int] = set()
        """The labels that may have lost samples to a quota, as of the last `correct_labels`."""
        self._registered_labels: set[int] = set()
        # A lower bound of len(self) that is known without reading from the device.
        self._min_stored_count = 0

    def __len__(self) -> int:
        return int(self._count_per_reservoir().sum())

    def count_available(self, requested_count: int) -> int:
        """Return min(requested_count, len(self)). Reads from the device only until that many are stored."""
        self.max_requested_count = max(self.max_requested_count, requested_count)
        if self._min_stored_count < min(requested_count, self.size):
            self._min_stored_count = len(self)
        return min(requested_count, self._min_stored_count)

    def can_fill_requests(self) -> bool:
        """Return True if the memory holds at least `min(max_requested_count, size)` samples.

        Replay batch shapes are then constant, which CUDA graph capture requires.
        """
        return self.count_available(self.max_requested_count) == min(self.max_requested_count, self.size)

    def register_classes(self, labels: set[int], capacity: int, generator: torch.Generator) -> None:
        """Divide a balanced memory equally among `labels` and all earlier labels. Call between steps."""
        if not self.balanced or labels <= self._registered_labels:
            return
        self._registered_labels |= labels
        self._reserve_reservoirs(capacity)
        indices = self._list_indices()
        permutation = torch.randperm(len(indices), generator=generator, device=indices.device)
        self._assign_slots(permutation, self._find_slots(permutation)[0], self._compute_quotas())

    def correct_labels(
        self, labels: Tensor, capacity: int, retired_labels: set[int], generator: torch.Generator
    ) -> None:
        """Give sample i the label `labels[i]`, or delete it if that is negative. Call between steps.

        The other classes share the quotas of `retired_labels`. A class
        over its quota keeps a random subset, preferring samples that moved from a class that remains.
        """
        old_labels, rows = self.read_labels(), self._find_rows(self._list_indices())
        is_moved = (labels >= 0) & (labels != old_labels)
        moved_rows, sources, targets = rows[is_moved], old_labels[is_moved], labels[is_moved]
        self.fields["labels"][moved_rows] = targets
        if (logits := self.fields.get("logits")) is not None:
            # Replaying the stored logits would otherwise teach the old label.
            columns = torch.stack([sources, targets], 1)
            logits[moved_rows[:, None], columns] = logits[moved_rows[:, None], columns.flip(1)]

        if self.balanced:
            self._registered_labels = (self._registered_labels | set(targets.tolist())) - retired_labels
            self._reserve_reservoirs(capacity)
        is_preferred = is_moved & ~torch.isin(old_labels, labels.new_tensor(sorted(retired_labels)))
        order = torch.randperm(len(labels), generator=generator, device=labels.device)
        order = order[is_preferred[order].logical_not().byte().argsort(stable=True)]
        order = order[labels[order] >= 0]
        is_overfull = self.seen_counts > self.quotas
        reservoirs = labels[order] if self.balanced else torch.zeros_like(order)
        quotas = self._compute_quotas() if self.balanced else self.quotas.clone()
        self._assign_slots(order, reservoirs, quotas)
        # A reservoir holds min(seen count, quota) samples, so one with free slots restarts its count.
        counts = reservoirs.bincount(minlength=len(quotas))
        is_overfull |= counts > quotas
        self.evicted_labels.update(is_overfull.expand(capacity).nonzero()[:, 0].tolist())
        self.seen_counts.copy_(torch.where(counts < quotas, counts, self.seen_counts.maximum(quotas)))
        self.seen_counts.masked_fill_(quotas == 0, 0)

    def pad_field(self, name: str, column_count: int) -> None:
        """Append zero columns to a field of vectors, up to `column_count`. Call between steps."""
        field = self.fields[name]
        self.fields[name] = torch.nn.functional.pad(field, (0, column_count - field.shape[1]))

    def add_samples(
        self, samples: Mapping[str, Tensor], generator: torch.Generator
    ) -> Callable[[Tensor], None]:
        """Apply reservoir sampling, with the result of adding `samples` one by one.

        Returns a function that reverts the call if its argument, a boolean tensor, is true.
        """
        reservoirs = samples["labels"] if self.balanced else torch.zeros_like(samples["labels"])
        arrival_indices = self.seen_counts[reservoirs] + (reservoirs[:, None] == reservoirs).tril(-1).sum(1)
        quotas = self.quotas[reservoirs]
        offsets = torch.where(
            arrival_indices < quotas, arrival_indices, draw_integers(arrival_indices + 1, generator)
        )
        slots = torch.where(
            offsets < quotas, _compute_exclusive_cumsum(self.quotas)[reservoirs] + offsets, self.size
        )
        is_overwritten = (slots[:, None] == slots).triu(1).any(1)
        rows = self.slot_rows[slots.masked_fill(is_overwritten, self.size)]

        evicted = {name: field.index_select(0, rows) for name, field in self.fields.items()}
        for name, field in self.fields.items():
            field.index_copy_(0, rows, samples[name])
        self.seen_counts.index_add_(0, reservoirs, torch.ones_like(reservoirs))
        previous_min_stored_count = self._min_stored_count

        def revert_if(condition: Tensor) -> None:
            self._min_stored_count = previous_min_stored_count
            for name, field in self.fields.items():
                field.index_copy_(0, rows.masked_fill(~condition, self.size), evicted[name])
            self.seen_counts.index_add_(0, reservoirs, -condition.long().expand_as(reservoirs))

        return revert_if

    def draw_samples(self, count: int, generator: torch.Generator) -> State:
        """Return `count` distinct samples, drawn uniformly and in random order. Requires count <= len."""
        return self.read_samples(draw_distinct_integers(self._count_per_reservoir().sum(), count, generator))

    def read_samples(self, indices: Tensor) -> State:
        """Return a copy of the samples at `indices`, which range from 0 to len(self) - 1."""
        rows = self._find_rows(indices)
        return {name: field.index_select(0, rows) for name, field in self.fields.items()}

    def read_all(self) -> State:
        """Return a copy of all stored samples."""
        return self.read_samples(self._list_indices())

    def read_labels(self) -> Tensor:
        """Return the labels of all stored samples, in index order."""
        return self.fields["labels"][self._find_rows(self._list_indices())]

    def state_dict(self) -> State:
        labels = torch.tensor(sorted(self._registered_labels), dtype=torch.int64)
        counters = {"quotas": self.quotas, "offered": self.seen_counts, "admitted": labels}
        if self.evicted_labels:
            counters["evicted"] = torch.tensor(sorted(self.evicted_labels))
        return counters | prefix_state("fields", self.read_all())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        device = self.slot_rows.device
        if (slot_count := int(state["quotas"].sum())) > self.size:
            raise ValueError(f"the stored memory has {slot_count} slots, which exceeds memory={self.size}")
        self.quotas = state["quotas"].to(device, copy=True)
        self.seen_counts = state["offered"].to(device, copy=True)
        self._registered_labels = set(state["admitted"].tolist())
        self.evicted_labels = set(state["evicted"].tolist() if "evicted" in state else ())
        self._min_stored_count = 0
        rows, stored_fields = self._find_rows(self._list_indices()), extract_state("fields", state)
        for name, field in self.fields.items():
            field.index_copy_(0, rows, stored_fields[name].to(device))

    def _count_per_reservoir(self) -> Tensor:
        return torch.minimum(self.seen_counts, self.quotas)

    def _list_indices(self) -> Tensor:
        return torch.arange(len(self), device=self.slot_rows.device)

    def _find_rows(self, indices: Tensor) -> Tensor:
        return self.slot_rows[self._find_slots(indices)[1]]

    def _find_slots(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reservoir and the slot of each sample index."""
        counts = self._count_per_reservoir()
        reservoirs = torch.searchsorted(counts.cumsum(0), indices, right=True)
        return reservoirs, indices + _compute_exclusive_cumsum(self.quotas - counts)[reservoirs]

    def _reserve_reservoirs(self, capacity: int) -> None:
        if capacity > len(self.quotas):
            self.quotas = pad_rows(self.quotas, capacity)
            self.seen_counts = pad_rows(self.seen_counts, capacity)

    def _compute_quotas(self) -> Tensor:
        """Divide `size` equally among the registered labels. The first labels get the remainder."""
        sorted_labels = sorted(self._registered_labels)
        quota, remainder = divmod(self.size, max(1, len(sorted_labels)))
        quotas = torch.zeros_like(self.quotas)
        quotas[sorted_labels] = quota
        quotas[sorted_labels[:remainder]] += 1
        return quotas

    def _assign_slots(self, indices: Tensor, reservoirs: Tensor, quotas: Tensor) -> None:
        """Apply `quotas`, and fill `reservoirs` with the samples at `indices`, in that order."""
        reservoirs, order = reservoirs.sort(stable=True)
        slots = self._find_slots(indices[order])[1]
        offsets = torch.arange(len(slots), device=slots.device) - torch.searchsorted(reservoirs, reservoirs)
        is_kept = offsets < quotas[reservoirs]
        sources, targets = slots[is_kept], (_compute_exclusive_cumsum(quotas)[reservoirs] + offsets)[is_kept]

        all_slots = torch.ones_like(self.slot_rows, dtype=torch.bool)
        free_rows = self.slot_rows[all_slots.index_fill(0, sources, False)]
        slot_rows = torch.empty_like(self.slot_rows)
        slot_rows[targets] = self.slot_rows[sources]
        slot_rows[all_slots.index_fill(0, targets, False)] = free_rows
        # In-place updates keep a captured CUDA graph valid.
        self.slot_rows.copy_(slot_rows)
        self.quotas.copy_(quotas)
        self._min_stored_count = 0


class Replay:
    """Read access to the memory for the passes over one stream batch. `Method.prepare` receives one.

    Attributes:
        size: The learner's `replay_size`.
        fraction: The size of the stream batch divided by `batch_size`. Each pass is this fraction of a step.

    Examples:
        >>> samples = {"images": torch.rand(6, 3), "labels": torch.arange(6)}
        >>> memory = Memory(10, {name: field[0] for name, field in samples.items()}, balanced=False)
        >>> _ = memory.add_samples(samples, torch.Generator())
        >>> replay = Replay(memory, size=4, passes=1, generator=torch.Generator())
        >>> len(replay.draw()), len(replay.sample(100))
        (4, 6)
    """

    def __init__(
        self, memory: Memory, size: int, passes: int, generator: torch.Generator, fraction: float = 1.0
    ) -> None:
        self.size = size
        self.fraction = fraction
        self._memory = memory
        self._passes = passes
        self._generator = generator
        self._pending_batches: list[Batch] = []

    def draw(self) -> Batch:
        """Draw the next replay batch. Successive batches are disjoint if the memory holds enough samples.

        Returns:
            `size` samples, or all stored samples if there are fewer. The batch can be empty.
        """
        if not self._pending_batches:
            available_count = self._memory.count_available(self.size * self._passes)
            count = (
                available_count
                if available_count < self.size
                else available_count - available_count % self.size
            )
            fields = self._memory.draw_samples(count, self._generator)
            chunks = zip(*(field.split(self.size) for field in fields.values()), strict=True)
            self._pending_batches = [
                Batch.from_fields(dict(zip(fields, chunk, strict=True))) for chunk in chunks
            ]
        return self._pending_batches.pop().duplicate_if_single()

    def sample(self, count: int) -> Batch:
        """Draw distinct samples, independently of all other draws.

        Args:
            count: The number of samples.

        Returns:
            `count` samples, or all stored samples if there are fewer.
        """
        fields = self._memory.draw_samples(self._memory.count_available(count), self._generator)
        return Batch.from_fields(fields).duplicate_if_single()

    def of_classes(self, mask: Tensor, count: int) -> Batch:
        """Draw samples of some classes, with replacement. A step that calls this cannot be captured.

        Args:
            mask: One boolean per row of the head, true for the classes to draw from.
            count: The number of samples.

        Returns:
            `count` samples, or as many as are stored of these classes if that is fewer.
        """
        indices = mask[self._memory.read_labels()].nonzero()[:, 0]
        bounds = indices.new_full((min(count, len(indices)),), len(indices))
        return Batch.from_fields(self._memory.read_samples(indices[draw_integers(bounds, self._generator)]))

    def sample_per_label(self, labels: Tensor) -> Batch:
        """Draw one sample for each entry of `labels`, which must all be stored. Prevents capture."""
        sorted_labels, indices = self._memory.read_labels().sort(stable=True)
        starts, ends = (torch.searchsorted(sorted_labels, labels, right=right) for right in (False, True))
        positions = starts + draw_integers(ends - starts, self._generator)
        return Batch.from_fields(self._memory.read_samples(indices[positions]))

    def get_stored_class_mask(self, capacity: int) -> Tensor:
        """Return `capacity` booleans, true for the classes that have stored samples. Prevents capture."""
        return self._memory.read_labels().bincount(minlength=capacity) > 0


def draw_integers(bounds: Tensor, generator: torch.Generator) -> Tensor:
    """Draw one uniform integer in [0, bound) per bound, without reading `bounds` from the device."""
    return torch.randint(2**62, bounds.shape, generator=generator, device=bounds.device) % bounds


def draw_distinct_integers(bound: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return the first `count` items of a uniform permutation of range(bound). `count` sets the cost."""
    steps = torch.arange(count, device=bound.device)
    return resolve_swaps(steps + draw_integers(bound - steps, generator))


def resolve_swaps(targets: Tensor) -> Tensor:
    """Vectorize a partial Fisher-Yates shuffle in which step i swaps the indices i and targets[i]."""
    count = len(targets)
    steps = torch.arange(count, device=targets.device)

    # At step i, index i holds the value of the last swap into it. Resolve these chains by pointer jumping.
    destinations = torch.where(targets > steps, targets, count).clamp(max=count)
    last_writers = targets.new_full((count + 1,), -1).scatter_reduce(0, destinations, steps, "amax")[:count]
    values = torch.where(last_writers >= 0, last_writers, steps)
    for _ in range(count.bit_length()):
        values = values[values]

    # A step selects its target, unless an earlier step with that target swapped values[step] into it.
    sorted_targets, order = targets.sort(stable=True)
    is_repeated = (sorted_targets == sorted_targets.roll(1)) & (steps > 0)
    selected = torch.where(is_repeated, values[order.roll(1)], sorted_targets)
    return torch.empty_like(targets).scatter(0, order, selected)


def _allocate_fields(row_count: int, example: Mapping[str, Tensor]) -> State:
    byte_count = row_count * sum(tensor.nbytes for tensor in example.values())
    message_prefix = f"memory={row_count - 1} requires {byte_count / 2**30:,.1f} GiB for the replay memory"
    advice = "Lower memory or image_size."
    if byte_count > MAX_MEMORY_BYTES:
        raise InputError(f"{message_prefix}; the limit is {MAX_MEMORY_BYTES >> 30} GiB. {advice}")
    try:
        return {name: tensor.new_empty(row_count, *tensor.shape) for name, tensor in example.items()}
    except RuntimeError as error:
        raise InputError(f"{message_prefix}, which the device cannot allocate. {advice}") from error


def _compute_exclusive_cumsum(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths
