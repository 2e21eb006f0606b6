"""Reservoir sampling, class quotas and replay draws."""

import math
from collections import Counter

import pytest
import torch
from helpers import is_same_state
from hypothesis import given
from hypothesis import strategies as st

from steadylearn.memory import Memory, Replay, draw_distinct_integers, resolve_swaps

EXAMPLE_SAMPLE = {"labels": torch.tensor(0), "ids": torch.tensor(0)}


def fill_memory(size, label_batches, *, balanced, seed=0):
    """Return a memory that has received these batches, with consecutive sample ids from 0."""
    memory, generator = Memory(size, EXAMPLE_SAMPLE, balanced=balanced), torch.Generator().manual_seed(seed)
    sample_count = 0
    for labels in label_batches:
        memory.register_classes(set(labels), 16, generator)
        ids = sample_count + torch.arange(len(labels))
        memory.add_samples({"labels": torch.tensor(labels), "ids": ids}, generator)
        sample_count += len(labels)
    return memory


@given(st.data(), st.integers(1, 40))
def test_resolve_swaps_equals_fisher_yates_loop(data, bound):
    targets = [data.draw(st.integers(step, bound - 1)) for step in range(data.draw(st.integers(1, bound)))]
    values = list(range(bound))
    for step, target in enumerate(targets):
        values[step], values[target] = values[target], values[step]
    assert resolve_swaps(torch.tensor(targets)).tolist() == values[: len(targets)]


def test_distinct_integers_are_uniform_over_ordered_draws():
    generator, bound = torch.Generator().manual_seed(0), torch.tensor(4)
    draw_counts = Counter(tuple(draw_distinct_integers(bound, 2, generator).tolist()) for _ in range(2400))
    assert len(draw_counts) == 12
    assert all(150 < count < 250 for count in draw_counts.values())


@given(st.integers(0, 20), st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=12), min_size=1))
def test_each_class_fills_its_quota_with_distinct_samples(size, label_batches):
    memory = fill_memory(size, label_batches, balanced=True)
    stream_labels = [label for labels in label_batches for label in labels]
    stored_samples = memory.read_all()
    labels, ids = stored_samples["labels"].tolist(), stored_samples["ids"].tolist()
    assert len(set(ids)) == len(ids)
    assert labels == [stream_labels[sample_id] for sample_id in ids]
    quota, remainder = divmod(size, len(set(stream_labels)))
    for index, label in enumerate(sorted(set(stream_labels))):
        assert labels.count(label) == min(stream_labels.count(label), quota + (index < remainder))
    assert sorted(memory.draw_samples(len(memory), torch.Generator())["ids"].tolist()) == sorted(ids)


@pytest.mark.parametrize("balanced", [False, True])
def test_every_sample_is_retained_with_equal_probability(balanced):
    label_batches = [[0] * 6, [0] * 2, [1] * 8, [0, 1] * 2]
    retained_counts = Counter()
    for seed in range(600):
        memory = fill_memory(4, label_batches, balanced=balanced, seed=seed)
        retained_counts.update(memory.read_all()["ids"].tolist())
    assert len(retained_counts) == 20
    # The expected count is 120, with a standard deviation of 10.
    assert all(85 < count < 155 for count in retained_counts.values())


@pytest.mark.parametrize("should_revert", [False, True])
def test_add_samples_can_be_reverted(should_revert):
    memory = fill_memory(6, [[0, 1, 0, 1, 0]], balanced=True)
    initial_state = {name: tensor.clone() for name, tensor in memory.state_dict().items()}
    samples = {"labels": torch.tensor([0, 1] * 5), "ids": torch.arange(50, 60)}
    revert_if = memory.add_samples(samples, torch.Generator())
    revert_if(torch.tensor(should_revert))
    assert is_same_state(initial_state, memory.state_dict()) == should_revert


@pytest.mark.parametrize(
    ("stored_count", "expected_size", "expected_distinct_count"),
    [(20, 4, 12), (12, 4, 12), (3, 3, 3), (0, 0, 0)],
)
def test_replay_batches_are_disjoint_if_enough_samples_are_stored(
    stored_count, expected_size, expected_distinct_count
):
    samples = {"images": torch.zeros(20, 1, 1, 1, dtype=torch.uint8), "labels": torch.arange(20)}
    memory = Memory(30, {name: field[0] for name, field in samples.items()}, balanced=False)
    memory.add_samples({name: field[:stored_count] for name, field in samples.items()}, torch.Generator())
    replay = Replay(memory, 4, 3, torch.Generator())
    draws = [replay.draw().labels.tolist() for _ in range(3)]
    assert [len(draw) for draw in draws] == [expected_size] * 3
    assert len({label for draw in draws for label in draw}) == expected_distinct_count


def test_write_count_is_logarithmic_in_stream_length():
    size, stream_length, write_count = 200, 10_000, 0
    for seed in range(5):
        memory, generator = Memory(size, EXAMPLE_SAMPLE, balanced=False), torch.Generator().manual_seed(seed)
        for ids in torch.arange(stream_length).split(10):
            memory.add_samples({"labels": 0 * ids, "ids": ids}, generator)
            write_count += int((memory.read_all()["ids"] >= ids[0]).sum())
    # The expected count is 981, and the mean of five streams has a standard deviation of 11.
    assert write_count / 5 == pytest.approx(size * (1 + math.log(stream_length / (size + 1))), abs=35)


def test_class_draws_cover_exactly_the_requested_classes():
    example = EXAMPLE_SAMPLE | {"images": torch.zeros(1, 1, 1)}
    memory, generator = Memory(9, example, balanced=False), torch.Generator().manual_seed(0)
    ids = torch.arange(9)
    memory.add_samples({"labels": ids % 3, "ids": ids, "images": 255.0 * ids.view(9, 1, 1, 1)}, generator)
    replay, mask = Replay(memory, 4, 1, generator), torch.tensor([True, False, True, False])
    batches = [replay.of_classes(mask, 100) for _ in range(20)]
    assert {len(batch) for batch in batches} == {6}
    assert {int(sample_id) for batch in batches for sample_id in batch.pixels} == {0, 2, 3, 5, 6, 8}
    labels = torch.tensor([2, 1] * 50)
    batch = replay.sample_per_label(labels)
    assert torch.equal(batch.labels, labels) and len(batch.pixels.unique()) == 6
    assert replay.get_stored_class_mask(4).tolist() == [True, True, True, False]
