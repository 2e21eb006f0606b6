"""Data sets, iterables and vectors as inputs, and the limits on them."""

import errno
import io
import tempfile
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from steadylearn import Learner
from steadylearn.data.own import Examples
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError
from steadylearn.experiment.config import RunConfig
from steadylearn.experiment.experiment import Experiment

LABELS = [0] * 20 + [1] * 20
IMAGES = make_images(LABELS)


class WrappingDataset(Dataset):
    """Has a length, but never raises IndexError."""

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return Image.fromarray(IMAGES[index % 40]), np.int64(LABELS[index % 40])


def make_tensor_dataset():
    return TensorDataset(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS))


def learn_and_get_state(*arguments, **settings):
    learner = make_small_learner(**settings)
    learner.learn(*arguments)
    return learner.state_dict()


def make_vectors(labels, seed=0):
    centers = 3 * np.random.default_rng(9).normal(size=(64, 12))
    return (centers[labels] + np.random.default_rng(seed).normal(size=(len(labels), 12))).astype(np.float32)


@pytest.mark.parametrize(
    "make_pairs",
    [
        WrappingDataset,
        make_tensor_dataset,
        lambda: DataLoader(make_tensor_dataset(), batch_size=13),
        lambda: zip(IMAGES, LABELS, strict=True),
        lambda: [(IMAGES[0], 0), (IMAGES[1:30], LABELS[1:30]), *zip(IMAGES[30:], LABELS[30:], strict=True)],
    ],
)
def test_pairs_give_the_same_state_as_arrays(make_pairs):
    assert is_same_state(learn_and_get_state(make_pairs()), learn_and_get_state(IMAGES, LABELS))


def test_large_call_is_spooled_to_a_file_without_changing_results(monkeypatch):
    open_file = Mock(wraps=tempfile.TemporaryFile)
    monkeypatch.setattr("steadylearn.inputs._MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr("tempfile.TemporaryFile", open_file)
    assert is_same_state(learn_and_get_state(WrappingDataset()), learn_and_get_state(IMAGES, LABELS))
    open_file.assert_called_once()


def test_full_temporary_directory_is_named_in_the_error(monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

        writelines = write

    monkeypatch.setattr("steadylearn.inputs._MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr("tempfile.TemporaryFile", FullFile)
    learner = make_small_learner()
    with pytest.raises(OSError, match="TMPDIR") as raised:
        learner.learn(WrappingDataset())
    assert tempfile.gettempdir() in str(raised.value) and learner.classes == []


def test_memory_error_while_reading_is_an_input_error(monkeypatch):
    monkeypatch.setattr("steadylearn.input_spec.stack_images", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match="Out of memory"):
        make_small_learner().learn(WrappingDataset())


@pytest.mark.parametrize(
    ("last_pair", "message"),
    [
        (("missing.png", 2), "missing.png"),
        ((IMAGES[0], 1.5), "Labels must"),
        (IMAGES[0], "item 40"),
        ((IMAGES[:2], [2]), "2 images but 1"),
    ],
)
def test_invalid_last_pair_leaves_state_unchanged(last_pair, message):
    for learner in (make_small_learner(), make_small_learner(classes=[5])):
        if learner.classes:
            learner.learn(IMAGES[:8], [5] * 8)
        before = learner.state_dict()
        with pytest.raises(InputError, match=message):
            learner.learn([*zip(IMAGES, LABELS, strict=True), last_pair])
        assert is_same_state(learner.state_dict(), before)


@pytest.mark.parametrize("images", [IMAGES, "photos", 3])
def test_images_without_labels_are_rejected(images):
    with pytest.raises(InputError, match="images and labels"):
        make_small_learner().learn(images)


@settings(max_examples=10)
@given(st.lists(st.integers() | st.text(), min_size=2, max_size=5, unique=True))
def test_labels_round_trip_through_save(tmp_path_factory, labels):
    learner, inputs = Learner(model="linear", memory=10), make_vectors(list(range(len(labels))))
    learner.learn(inputs, labels)
    learner.save(path := tmp_path_factory.mktemp("labels") / "learner")
    predictions = Learner.load(path).predict(inputs)
    assert predictions == labels and list(map(type, predictions)) == list(map(type, labels))


@pytest.mark.parametrize("method", ["rar", "der++", "mir", "dvc", "gsa", "er+mkd", "er+ccl-dc"])
def test_custom_module_learns_vectors(method, tmp_path):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU())
    learner, labels = (
        make_small_learner(method, model=model, optimizer="adam", learning_rate=0.01),
        [0, 1, 2] * 30,
    )
    learner.learn(make_vectors(labels), labels)
    learner.save(tmp_path / "learner")
    loaded, test_vectors = Learner.load(tmp_path / "learner", model=model), make_vectors([0, 1, 2], seed=1)
    assert loaded.predict(test_vectors, using="live") == [0, 1, 2]
    assert loaded.predict(test_vectors[1].tolist(), using="live") == [1]
    assert loaded.predict(list(torch.from_numpy(test_vectors)), using="live") == [0, 1, 2]
    assert loaded.predict([]) == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((2, 5)), "N x 12"),
        (IMAGES[:2], "N x 12"),
        (["a.png", "b.png"], "vectors of numbers"),
        ([[0] * 12, [np.nan] * 12], "Vector 1"),
        (np.full((2, 12), 1e300), "Vector 0"),
    ],
)
def test_invalid_vectors_are_rejected(inputs, message):
    learner = Learner(model="linear")
    learner.learn(make_vectors([0])[0], 0)
    with pytest.raises(InputError, match=message):
        learner.learn(inputs, [0, 1])


def test_vectors_require_a_compatible_model_and_method():
    with pytest.raises(InputError, match="model='linear'"):
        Learner().learn(make_vectors([0, 1]), [0, 1])
    with pytest.raises(InputError, match="works on images"):
        Learner("ocm", model="linear").learn(make_vectors([0, 1]), [0, 1])


def test_oversized_memory_is_rejected_before_allocation():
    with pytest.raises(InputError, match=r"1,402\.0 GiB .*the limit is 256"):
        make_small_learner(memory=10_000_000, image_size=224).learn(IMAGES, LABELS)


def test_infinite_iterable_is_rejected(monkeypatch):
    monkeypatch.setattr("steadylearn.inputs.MAX_EXAMPLES_PER_CALL", 100)
    with pytest.raises(InputError, match="up to 100 examples"):
        make_small_learner().learn(WrappingDataset()[index] for index in range(10**9))


def test_learns_1000_classes():
    inputs = np.random.default_rng(0).normal(size=(1000, 32)).astype(np.float32)
    learner = Learner(model="linear", passes=1)
    for start in range(0, 1000, 50):
        learner.learn(inputs[start : start + 50], [f"class {row}" for row in range(start, start + 50)])
    assert learner.predict(inputs + 0.01) == [f"class {row}" for row in range(1000)]
    assert learner.predict_proba(inputs[:2], using="live").shape == (2, 1000)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_iterator_may_reuse_its_buffer(batch_size):
    def generate_pairs():
        buffer = np.empty_like(IMAGES[:batch_size] if batch_size else IMAGES[0])
        for start in range(0, 40, batch_size or 1):
            selection = slice(start, start + batch_size) if batch_size else start
            buffer[:] = IMAGES[selection]
            yield buffer, LABELS[selection]

    assert is_same_state(learn_and_get_state(generate_pairs()), learn_and_get_state(IMAGES, LABELS))


def test_frames_of_one_file_are_separate_images(tmp_path):
    first_frame, *other_frames = map(Image.fromarray, IMAGES)
    first_frame.save(tmp_path / "all.tif", save_all=True, append_images=other_frames)
    with Image.open(tmp_path / "all.tif") as frames:
        assert is_same_state(
            learn_and_get_state(ImageSequence.Iterator(frames), LABELS), learn_and_get_state(IMAGES, LABELS)
        )


@pytest.mark.parametrize(
    "make_source",
    [
        WrappingDataset,
        lambda: DataLoader(make_tensor_dataset(), batch_size=13),
        lambda: DataLoader(IMAGES, batch_size=2),
        lambda: TensorDataset(torch.from_numpy(IMAGES)),
        lambda: list(zip(IMAGES, LABELS, strict=True)),
        lambda: iter(IMAGES),
        lambda: [(image, label, 0) for image, label in zip(IMAGES, LABELS, strict=True)],
        lambda: DataLoader(TensorDataset(torch.from_numpy(IMAGES), *torch.tensor([LABELS] * 2)), 13),
        lambda: iter(DataLoader(make_tensor_dataset(), batch_size=13)),
        lambda: tuple(zip(IMAGES, LABELS, strict=True)),
        lambda: Examples(LABELS, IMAGES.__getitem__),
    ],
)
def test_predict_accepts_the_sources_of_learn_and_ignores_labels(make_source):
    learner = make_small_learner()
    learner.learn(IMAGES[16:24], LABELS[16:24])
    assert torch.equal(learner.logits(make_source()), learner.logits(IMAGES))


def test_ambiguous_inputs_are_rejected():
    learner, inputs = Learner(model="linear"), make_vectors([0, 1] * 6)
    table_class = type("Table", (list,), {"columns": ["label"]})
    arguments_by_message = {
        "transposes vectors": (DataLoader(list(zip(inputs.tolist(), range(12), strict=True)), 12),),
        "not a set": (inputs[:2], {"a", "b"}),
        "not a Table": (inputs[:1], table_class(["label"])),
        "by position": (table_class(inputs), range(12)),
        "12 vectors but 11": (inputs, range(11)),
        "saved as text": (inputs[:1], ["\udc80"]),
        "inside its own call": ((learner.end_task() for _ in range(1)),),
    }
    for message, arguments in arguments_by_message.items():
        with pytest.raises(InputError, match=message):
            learner.learn(*arguments)
    assert learner.classes == []


def test_vector_columns_may_have_any_scale_or_offset_or_be_constant():
    labels = [0, 1, 2] * 300
    inputs = np.c_[
        make_vectors(labels) + 1e4,
        1e4 * np.random.default_rng(1).normal(size=900),
        np.ones(900),
        np.zeros(900),
    ]
    learner = Learner(model="linear", passes=1)
    learner.learn(inputs[:800], labels[:800])
    assert learner.predict(inputs[800:]) == labels[800:]
    learner = Learner(model="linear", passes=1, nearest_mean=True)
    learner.learn(inputs[:90, :12], labels[:90])
    assert learner.predict(inputs[800:, :12], using="ncm") == labels[800:]


def test_items_with_a_task_are_described_without_pixel_values():
    with pytest.raises(InputError, match=r"tuple of 3 elements \(ndarray, int, int\).*item\[:2\]") as raised:
        make_small_learner().learn([(IMAGES[0], 0, 0)])
    assert str(IMAGES[0, 0, 0, 0]) not in str(raised.value)


def test_color_is_stored_after_a_first_call_with_grayscale_arrays():
    learner = make_small_learner()
    learner.remember(IMAGES[:1, ..., :1], ["gray"])
    learner.remember(IMAGES[:1], ["color"])
    stored = learner.read_memory_inputs(learner.get_memory_labels().argsort())
    assert np.array_equal(stored, [IMAGES[0, ..., :1].repeat(3, axis=2), IMAGES[0]])


@pytest.mark.parametrize("settings", [{"model": "linear"}, {"uniform_inputs": True}])
def test_one_channel_learner_rejects_color_but_accepts_gray_rgb(settings):
    learner = make_small_learner(**settings)
    learner.remember(IMAGES[:2, ..., :1], [0, 1])
    learner.load_state_dict(learner.state_dict())
    learner.remember([Image.new("RGB", (8, 8), (90, 92, 90))], [2])
    with pytest.raises(InputError, match="would lose its color"):
        learner.remember([Image.new("RGB", (8, 8), (200, 60, 60))], [3])
    assert learner.classes == [0, 1, 2]


@pytest.mark.parametrize("thumbnail_count", [3, 40])
def test_leading_thumbnails_do_not_set_the_image_size(thumbnail_count):
    images = [Image.new("RGB", (8, 8))] * thumbnail_count + [Image.new("RGB", (64, 48))]
    labels = [0] * thumbnail_count + [1]
    for arguments in ((images, labels), (zip(images, labels, strict=True),)):
        learner = make_small_learner(memory=200)
        learner.remember(*arguments)
        assert (learner.input_shape, learner.memory_sample_count) == ((48, 64, 3), len(images))


def copy_through_state(learner, **settings):
    restored = make_small_learner(**settings)
    restored.load_state_dict(learner.state_dict())
    return restored


@pytest.mark.parametrize(("method", "settings"), [("steady", {"holdout": 1}), ("der++", {}), ("ocm", {})])
def test_large_image_after_thumbnails_enlarges_the_image_size(method, settings):
    learner, photo = make_small_learner(method, passes=1, **settings), Image.new("RGB", (26, 20), "red")
    learner.learn(IMAGES[18:22], LABELS[18:22])
    previous_examples = learner.list_examples()
    learner.learn([photo], [2])
    restored = copy_through_state(learner, method=method, passes=1, **settings)
    assert restored.input_shape == (26, 26, 3) and torch.equal(restored.logits(photo), learner.logits(photo))
    assert restored.list_examples()[:2] == previous_examples[:2]
    assert set(previous_examples) < set(restored.list_examples())
    assert restored.memory_sample_count == (3 if settings else 5)
    expected = Image.fromarray(IMAGES[18]).resize((26, 26), Image.Resampling.BILINEAR)
    assert restored.forget([expected]) == 1


def test_examples_can_be_forgotten_after_two_enlargements():
    learner, images = make_small_learner(), [*IMAGES[:3], *make_images([0], side=11)]
    learner.learn(images[:1], [0], ids=["first"])
    learner.remember(images[1:], [0] * 3)
    default_id = learner.find_examples(images[1:2])[0][0]
    for side in (20, 500):
        learner.remember([Image.new("RGB", (side, side), side % 256)], [1])
    learner = copy_through_state(learner)
    assert learner.input_shape == (84, 84, 3)
    assert (learner.forget(ids=["first", default_id]), learner.forget(iter(images[2:]))) == (2, 2)
    assert [example.label for example in learner.list_examples()] == [1, 1]


def test_each_axis_is_enlarged_for_a_late_image_in_pairs():
    learner = make_small_learner()
    learner.remember(np.zeros((1, 8, 40, 3), np.uint8), [0])
    learner.remember([*zip(IMAGES, LABELS, strict=True), (np.zeros((30, 8, 3), np.uint8), 2)])
    assert learner.input_shape == (30, 40, 3)


def test_failed_call_does_not_enlarge_the_image_size():
    learner = make_small_learner()
    learner.remember(IMAGES[:2], [0, 0])
    previous_state = learner.state_dict()
    with pytest.raises(InputError, match=r"missing\.png"):
        learner.learn([*[(Image.new("RGB", (90, 90)), 1)] * 16, ("missing.png", 1)])
    assert is_same_state(learner.state_dict(), previous_state)


@pytest.mark.parametrize(
    ("settings", "example_count", "expected_side"),
    [({}, 2, 84), ({}, 8, 32), ({"image_size": 8}, 2, 8), ({"model": "linear"}, 2, 32)],
)
def test_photo_is_accepted_after_32_pixel_images(settings, example_count, expected_side, monkeypatch):
    monkeypatch.setattr("steadylearn.input_spec._ESTABLISHED_EXAMPLE_COUNT", 8)
    learner = make_small_learner(**settings)
    learner.remember(make_images([0] * example_count, side=32), [0] * example_count)
    learner = copy_through_state(learner, **settings)
    learner.remember([Image.new("RGB", (640, 480))], [1])
    assert learner.input_shape == (expected_side, expected_side, 3)


@pytest.mark.parametrize(
    "settings", [{"model": "linear"}, {"uniform_inputs": True}, {"frozen": True}, {"pooling_window": 1}]
)
def test_large_image_is_rejected_if_the_image_size_cannot_change(settings):
    learner = make_small_learner(**settings)
    learner.remember(IMAGES[:2], [0, 0])
    with pytest.raises(InputError, match=r"64 x 8 pixels .* at 8 x 8.*image_size"):
        learner.remember(np.zeros((1, 64, 8, 3), np.uint8), [1])
    assert learner.classes == [0]


def test_large_image_beyond_the_lookahead_is_rejected(monkeypatch):
    monkeypatch.setattr("steadylearn.input_spec._MAX_LOOKAHEAD_BYTES", 100)
    with pytest.raises(InputError, match="64 x 64 pixels"):
        make_small_learner().remember([*zip(IMAGES, LABELS, strict=True), (Image.new("RGB", (64, 64)), 2)])


def make_16_bit_images(start, stop, count=2):
    return np.random.default_rng(start).integers(start, stop, (count, 16, 16, 1), np.uint16)


def decode_with(learner, images):
    """Return the 8-bit levels that a linear learner reads."""
    return (255 * learner.features(images)).round()


@pytest.mark.parametrize(("start", "stop"), [(0, 256), (0, 1024), (7700, 7900)])
def test_first_call_sets_one_intensity_scale_that_ignores_hot_pixels(start, stop):
    learner, images = make_small_learner(model="linear"), make_16_bit_images(start, stop)
    images[0, 0, 0] = 65535
    learner.learn(images, [0, 1])
    learner = copy_through_state(learner, model="linear")
    assert len(decode_with(learner, images[1]).unique()) > 90
    values = np.array([start, (start + stop) // 2, stop, 2 * stop, 30000, 60000], np.uint16)
    levels = [decode_with(learner, np.full((16, 16), value))[0, 0] for value in values]
    assert (np.diff(levels) > 0).all()


def test_intensity_scale_covers_all_pairs_of_the_first_call():
    images = np.concatenate([make_16_bit_images(300, 320, 20), make_16_bit_images(3000, 3020, 20)])
    expected = learn_and_get_state(images, LABELS, model="linear")
    assert is_same_state(learn_and_get_state(zip(images, LABELS, strict=True), model="linear"), expected)
    assert expected["inputs/intensity_window"].tolist() == pytest.approx([300, 3020], abs=2)


def test_classes_of_any_brightness_may_follow_a_narrow_first_call():
    learner, starts = make_small_learner(model="linear"), [300, 480, 700, 5000, 50000, 55000]
    for start in starts:
        learner.learn(make_16_bit_images(start, start + 20, 4), [start] * 4)
    levels = [decode_with(learner, make_16_bit_images(start, start + 20)).mean() for start in starts]
    assert np.diff(levels).min() >= 4


def test_16_bit_copies_of_learned_8_bit_images_keep_their_levels():
    learner = make_small_learner(model="linear")
    learner.learn(IMAGES[:2], [0, 1])
    assert [decode_with(learner, np.full((8, 8), 257 * level, np.uint16)).max() for level in (15, 17)] == [
        15,
        17,
    ]


@pytest.mark.parametrize(("start", "stop", "labels"), [(0, 1024, [2, 2]), (7700, 7900, [2, 3])])
def test_images_that_the_intensity_scale_would_flatten_are_rejected_unless_bit_depth_is_set(
    start, stop, labels
):
    inferred, explicit = make_small_learner(model="linear"), make_small_learner(model="linear", bit_depth=16)
    for learner in (inferred, explicit):
        learner.learn(make_16_bit_images(0, 65536), [0, 1])
    explicit.learn(make_16_bit_images(start, stop), labels)
    with pytest.raises(InputError, match=r"would keep only [1-4] of 256 levels"):
        inferred.learn(make_16_bit_images(start, stop), labels)
    assert inferred.classes == [0, 1] and len(inferred.predict(make_16_bit_images(start, stop))) == 2


def test_learner_of_a_run_reads_16_bit_images_like_its_data_set(tmp_path):
    images = make_16_bit_images(7700, 7900, 4)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=[0, 1] * 2)
    config = RunConfig.parse({"data": str(tmp_path / "data.npz"), "model": "linear", "tasks": 1})
    experiment = Experiment(config, load_dataset(config.data))
    decoded_images, labels = experiment.read_examples(np.arange(4))
    experiment.learner.remember(decoded_images, labels)
    assert len(np.unique(decoded_images)) > 100
    assert torch.equal(experiment.learner.features(images), experiment.learner.features(decoded_images))
