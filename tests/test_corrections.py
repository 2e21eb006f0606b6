"""Example ids, relabeling, forgetting and class changes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import encode_png, is_same_state, make_images, make_small_learner, make_tiny_backbone
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from steadylearn import Learner
from steadylearn.checkpoint import get_previous_version_path
from steadylearn.engine import frozen_backend
from steadylearn.errors import ConflictError, InputError
from steadylearn.examples import Encoded
from steadylearn.journal import get_journal_path
from steadylearn.memory import Memory


def make_vectors(labels, seed=0):
    centers = 3 * np.random.default_rng(99).normal(size=(8, 6))
    return (centers[labels] + np.random.default_rng(seed).normal(size=(len(labels), 6))).astype(np.float32)


LABELS = [0, 1, 2] * 8
VECTORS, TEST_VECTORS = make_vectors(LABELS), make_vectors([0, 1, 2, 3] * 2, seed=1)
IMAGES = make_images(LABELS)


def make_frozen_learner(**learner_settings):
    learner = Learner(model="linear", **learner_settings)
    learner.learn(VECTORS, LABELS, range(len(LABELS)))
    return learner


def assert_same_probabilities(actual, expected):
    assert set(actual.classes) == set(expected.classes)
    columns = [actual.classes.index(label) for label in expected.classes]
    np.testing.assert_allclose(
        actual.predict_proba(TEST_VECTORS)[:, columns], expected.predict_proba(TEST_VECTORS), atol=1e-4
    )


INDICES = st.lists(st.integers(0, len(VECTORS) - 1), min_size=1, max_size=10)
CLASS_NAMES = st.sampled_from([0, 1, 2, "a", "b"])
OPERATIONS = st.tuples(
    st.sampled_from(["learn", "replace", "relabel", "forget", "rename", "merge", "remove", "reload"]),
    INDICES,
    CLASS_NAMES,
    CLASS_NAMES,
)


def apply_operation(learner, examples, operation):
    """Apply `operation` to `learner`, and to `examples`: (vector, label) by id, in learning order."""
    name, ids, source, target = operation
    stored_ids = [key for key in ids if key in examples]
    class_ids = [key for key, (_, label) in examples.items() if label == source]
    new_labels, deleted_ids = {}, []
    if name in ("learn", "replace"):
        vectors = VECTORS[ids] + np.float32(name == "replace")
        learner.learn(vectors, [target] * len(ids), ids)
        for key, vector in zip(ids, vectors, strict=True):
            if key in examples and not np.array_equal(examples[key][0], vector):
                del examples[key]
            examples[key] = vector, target
    elif name == "relabel":
        learner.relabel(stored_ids, [target] * len(stored_ids))
        new_labels = dict.fromkeys(stored_ids, target)
    elif name == "forget":
        deleted_ids = set(stored_ids)
        by_content = [examples[key][0] for key in stored_ids[::2]]
        assert learner.forget(by_content, stored_ids[1::2]) == len(deleted_ids)
    elif name == "reload":
        learner.load_state_dict(learner.state_dict())
    elif class_ids and name == "remove":
        deleted_ids = class_ids
        assert learner.remove_class(source) == len(deleted_ids)
    elif class_ids:
        is_rename = name == "rename" and target not in learner.classes
        (learner.rename_class if is_rename else learner.merge_classes)(source, target)
        new_labels = dict.fromkeys(class_ids, target)
    examples |= {key: (examples[key][0], label) for key, label in new_labels.items()}
    for key in deleted_ids:
        del examples[key]


@settings(max_examples=25)
@given(st.lists(OPERATIONS, min_size=3, max_size=10), st.sampled_from([None, 4]))
def test_any_corrections_equal_a_learner_built_from_the_remaining_examples(operations, half_life):
    learner = make_frozen_learner(half_life=half_life)
    learner.predict(TEST_VECTORS)
    examples = dict(enumerate(zip(VECTORS, LABELS, strict=True)))
    for operation in operations:
        apply_operation(learner, examples, operation)
        assert learner.list_examples() == [(key, label) for key, (_, label) in examples.items()]
    if examples:
        rebuilt = Learner(model="linear", half_life=half_life)
        rebuilt.learn(list(examples.values()) if half_life else list(examples.values())[::-1])
        assert_same_probabilities(learner, rebuilt)


@pytest.mark.parametrize("train_head", [False, True])
def test_repeated_examples_change_nothing_and_are_not_encoded(train_head):
    model, encoded_counts, progress_counts = make_tiny_backbone(), [], []
    model.register_forward_hook(lambda _, inputs, output: encoded_counts.append(len(output)))
    learner = Learner(model=model, frozen=True, train_head=train_head, passes=1)
    first_result = learner.learn(IMAGES, LABELS)
    state = learner.state_dict()
    encoded_counts.clear()
    result = learner.learn(list(map(encode_png, IMAGES)), LABELS, progress=progress_counts.append)
    assert result == (0, 0, 24, first_result.ids) and sum(progress_counts) == 24
    assert is_same_state(learner.state_dict(), state)
    assert learner.learn(IMAGES[:2], [0, "new"])[:3] == (0, 1, 1) and not encoded_counts
    assert learner.list_examples()[1] == (result.ids[1], "new")


def test_content_is_found_under_any_id():
    learner = Learner(model="linear")
    default_ids = learner.learn(VECTORS[:2], [0, 1]).ids
    learner.sources[default_ids[0]] = ["0.png"]
    assert learner.learn(VECTORS[[0, 0]], [0, 0], ["first", "copy"])[:3] == (1, 0, 1)
    assert learner.sources == {"first": ["0.png"]}
    assert learner.find_examples(VECTORS[:3]) == [["first", "copy"], [default_ids[1]], []]
    assert learner.learn(VECTORS[:1], [1])[:3] == (0, 1, 0) and learner.classes == [1]
    assert learner.forget(ids=default_ids[0]) == 2 and learner.example_count == 1


@pytest.mark.parametrize("train_head", [False, True])
def test_forgotten_features_ids_and_labels_are_in_no_file(train_head, tmp_path):
    learner, path = make_frozen_learner(train_head=train_head, passes=1), tmp_path / "learner"
    learner.save(path)
    secrets = make_vectors([0, 4, 4], seed=5)
    learner.learn_and_save(path, learner.encode(secrets), [0, "secret", "secret"], ["secret id", 100, 101])
    learner.sources["secret id"] = ["secret.jpg"]
    get_previous_version_path(path).write_bytes(secrets.tobytes())
    assert secrets.tobytes() in get_journal_path(path).read_bytes()
    learner.forget(secrets[:1])
    learner.remove_class("secret")
    learner.save(path)
    assert list(tmp_path.iterdir()) == [path] and not learner.sources
    assert not any(secret in path.read_bytes() for secret in (b"secret", *map(np.ndarray.tobytes, secrets)))
    assert VECTORS[0].tobytes() in path.read_bytes()
    assert_same_probabilities(Learner.load(path), make_frozen_learner())


def test_journal_is_replayed_and_is_used_only_for_an_otherwise_saved_learner(tmp_path):
    learner, path = make_frozen_learner(), tmp_path / "learner"
    learner.save(path)
    saved_bytes, stale_learner = path.read_bytes(), Learner.load(path)
    learner.learn_and_save(path, learner.encode(TEST_VECTORS[:4]), [0, 1, 2, 3])
    learner = Learner.load(path)
    learner.learn_and_save(path, learner.encode(VECTORS[:1]), ["moved"])
    assert path.read_bytes() == saved_bytes and learner.example_count == 28
    assert is_same_state(Learner.load(path).state_dict(), learner.state_dict())
    with pytest.raises(ConflictError):
        stale_learner.save(path)
    learner.forget(ids=[5])
    learner.learn_and_save(path, learner.encode(TEST_VECTORS[4:]), [0, 1, 2, 3])
    assert not get_journal_path(path).exists() and Learner.load(path).example_count == 31


def test_equal_learners_have_equal_files_but_a_save_invalidates_the_journal(tmp_path):
    learner, path = make_frozen_learner(), tmp_path / "learner"
    learner.save(path)
    make_frozen_learner().save(tmp_path / "copy")
    assert path.read_bytes() == (tmp_path / "copy").read_bytes()
    learner.learn_and_save(path, learner.encode(TEST_VECTORS), [0] * 8)
    journal_bytes = get_journal_path(path).read_bytes()
    learner.forget(TEST_VECTORS)
    learner.save(path)
    get_journal_path(path).write_bytes(journal_bytes)  # As if the process had died before deleting it.
    assert Learner.load(path).example_count == 24


def test_learner_without_examples_rejects_predictions_and_learns_again():
    learner = make_frozen_learner()
    assert learner.forget(VECTORS) == 24 and learner.classes == []
    learner.load_state_dict(learner.state_dict())
    with pytest.raises(InputError, match="no classes left"):
        learner.predict(TEST_VECTORS)
    learner.learn(VECTORS, LABELS)
    assert_same_probabilities(deepcopy(learner), make_frozen_learner())


def test_invalid_corrections_change_nothing():
    learner = make_frozen_learner()
    state, encoded = learner.state_dict(), learner.encode(TEST_VECTORS)
    calls_by_message = {
        "2 labels but 1 ids": lambda: learner.learn([(VECTORS[0], 7), (VECTORS[1], 7)], ids=[1]),
        "id 0 is 1.5": lambda: learner.learn(VECTORS[:1], [7], [1.5]),
        "8 encoded images but 1": lambda: learner.learn(encoded, [7]),
        r"shape \(6,\)": lambda: learner.learn(Encoded(encoded.ids, encoded.features[:, :5]), [7] * 8),
        "one content hash": lambda: Encoded(["name"], encoded.features[:1]),
        "got neither": learner.forget,
        "with the id 99": lambda: learner.relabel([0, 99], [7, 7]),
        "already exists": lambda: learner.rename_class(0, 1),
        "no class '0'. Did you mean 0": lambda: learner.remove_class("0"),
        "no class 7": lambda: learner.merge_classes([0, 7], 1),
        "at least one label": lambda: learner.merge_classes([], 1),
        "less than 1": lambda: learner.get_novelty_threshold(1),
        "Unknown predictor 'live'": lambda: learner.predict(encoded, using="live"),
        "half_life=5 requires frozen": lambda: Learner(half_life=5),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(InputError, match=message):
            call()
    assert is_same_state(learner.state_dict(), state)


def test_only_explicit_training_settings_train_a_head():
    assert {name.partition("/")[0] for name in make_frozen_learner().state_dict()} == {
        *("classes", "fed_grey_arrays", "image_shape", "inputs", "encoder", "examples")
    }
    assert Learner(model="linear", seed=1, half_life=9).predictors == ["lda"]
    for learner_settings in ({"method": "er"}, {"discriminant": False}, {"nearest_mean": True}):
        assert "live" in Learner(model="linear", **learner_settings).predictors


def test_untracked_learner_stores_no_features_and_corrects_whole_classes():
    learner, expected = make_frozen_learner(memory=0, passes=1), Learner(model="linear", memory=0, passes=1)
    assert VECTORS[0].tobytes() not in b"".join(t.numpy().tobytes() for t in learner.state_dict().values())
    with pytest.raises(InputError, match="track_examples=False"):
        learner.forget(ids=[0])
    learner.merge_classes(2, 1)
    expected.learn(VECTORS, np.minimum(LABELS, 1))
    assert_same_probabilities(learner, expected)


def test_label_errors_novelty_and_evaluation():
    learner = make_frozen_learner()
    learner.relabel([3], [1])
    assert learner.find_label_errors()[0][:3] == (3, 1, 0)
    learner.relabel([3], [0])
    labels = [0, 1, 2] * 33
    known, novel = make_vectors(labels, seed=2), 3 * make_vectors([5, 6, 7])
    assert (learner.novelty_score(novel) > learner.get_novelty_threshold(0.1)).all()
    assert (learner.novelty_score(known) > learner.get_novelty_threshold(0.1, known)).sum() == 9
    accuracy = np.mean(np.equal(learner.predict(known), labels[::-1]))
    assert 0 < learner.evaluate(zip(known, labels[::-1], strict=True)).accuracy == accuracy < 1


def test_prediction_waits_neither_for_encoding_nor_for_refitting(monkeypatch):
    paused, resumed = threading.Semaphore(0), threading.Semaphore(0)

    def pause_worker(*_):
        if threading.current_thread() is not threading.main_thread():
            paused.release()
            assert resumed.acquire(timeout=30)

    model, fit_feature_head = nn.Identity(), frozen_backend.fit_feature_head
    model.register_forward_hook(pause_worker)
    monkeypatch.setattr(
        frozen_backend, "fit_feature_head", lambda data: pause_worker() or fit_feature_head(data)
    )
    learner = Learner(model=model, frozen=True)
    learner.learn(VECTORS, LABELS)
    expected, random_state = learner.predict_proba(TEST_VECTORS), torch.get_rng_state()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(learner.learn, TEST_VECTORS, ["new"] * 8)
        for _ in ("encoding", "refitting"):
            assert paused.acquire(timeout=30)
            classification = learner.classify(TEST_VECTORS)
            resumed.release()
            assert classification.classes == [0, 1, 2] and np.array_equal(classification[1], expected)
        future.result()
    assert learner.predict(TEST_VECTORS[3]) == ["new"] and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "learner_settings",
    [{"method": "der++", "holdout": 2}, {"method": "steady", "memory_policy": "reservoir"}],
)
def test_trained_network_corrects_its_memory_and_classes(learner_settings):
    learner = make_small_learner(model=make_tiny_backbone(), passes=1, **learner_settings)
    learner.learn(IMAGES, LABELS, range(24))
    learner.load_state_dict(learner.state_dict())
    expected = dict(enumerate(LABELS))
    assert dict(learner.list_examples()) == expected
    assert learner.forget(IMAGES[:1], [1]) == 2 and learner.relabel([2], ["new"]) == 1
    assert learner.learn(IMAGES[3:4], [1]).relabeled == 1
    expected = {key: label for key, label in expected.items() if key > 1} | {2: "new", 3: 1}
    assert dict(learner.list_examples()) == expected
    assert all(expected[error.id] == error.label for error in learner.find_label_errors())

    before = learner.predict_proba(IMAGES)
    learner.merge_classes([0, 2], "merged")
    assert learner.remove_class("new") == 1
    learner.load_state_dict(learner.state_dict())
    probabilities = np.stack([before[:, 0] + before[:, 2], before[:, 1]], 1)
    assert learner.classes == ["merged", 1]
    np.testing.assert_allclose(learner.predict_proba(IMAGES), probabilities / (1 - before[:, 3:]), atol=1e-4)
    assert dict(learner.list_examples()) == {key: {1: 1}.get(expected[key], "merged") for key in range(3, 24)}
    state_bytes = b"".join(tensor.contiguous().numpy().tobytes() for tensor in learner.state_dict().values())
    assert [image.tobytes() in state_bytes for image in IMAGES[:4]] == [False, False, False, True]
    learner.learn(IMAGES[:2], ["new", "merged"])
    assert learner.classes == ["merged", 1, "new"] and not learner.discarded_steps
    with pytest.raises(InputError, match="held-out images"):
        learner.get_novelty_threshold(0.1)


def test_trained_network_removes_an_emptied_class_only_if_it_stored_all_its_examples():
    learner = make_small_learner("er", model=make_tiny_backbone(), memory=6, passes=1)
    learner.remember(IMAGES[:7], ["typo", "single", *["frequent"] * 5])
    learner.learn(IMAGES[:1], ["single"])
    assert learner.classes == ["single", "frequent"]
    for example in learner.list_examples():
        learner.forget(ids=[example.id])
        learner.load_state_dict(learner.state_dict())
    assert learner.classes == ["frequent"]


def test_examples_are_found_after_the_image_size_grows():
    learner = make_small_learner("er")
    learner.remember(IMAGES[:2], [0, 1])
    examples = learner.list_examples()
    learner.remember(make_images([2], side=32), [2])
    assert learner.input_shape == (32, 32, 3)
    assert learner.find_examples(IMAGES[:3]) == [[examples[0].id], [examples[1].id], []]


@settings(max_examples=20)
@given(st.lists(st.integers(-1, 3), min_size=12, max_size=12), st.booleans())
def test_corrected_memory_respects_quotas_and_refills(new_labels, balanced):
    samples, generator = {"images": torch.arange(60.0), "labels": torch.arange(60) % 3}, torch.Generator()
    memory = Memory(12, {name: field[0] for name, field in samples.items()}, balanced=balanced)
    memory.register_classes({0, 1, 2}, 4, generator)
    memory.add_samples(samples, generator)
    expected = dict(zip(memory.read_all()["images"].tolist(), new_labels, strict=True))
    memory.correct_labels(torch.tensor(new_labels), 4, set(), generator)
    actual = dict(zip(*(field.tolist() for field in memory.read_all().values()), strict=True))
    quota = 12 // (3 + (3 in new_labels)) if balanced else 12
    assert actual.items() <= expected.items()
    assert len(actual) == len(memory) == sum(min(quota, new_labels.count(label)) for label in range(4))
    memory.add_samples({"images": torch.arange(100.0, 160), "labels": torch.arange(60) % 4}, generator)
    assert len(set(memory.read_all()["images"].tolist())) == 12
