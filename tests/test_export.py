import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import make_images, make_small_learner, make_tiny_backbone
from hypothesis import given
from hypothesis import strategies as st

from steadylearn import Learner
from steadylearn.data.framing import Framing
from steadylearn.data.images import fit_image
from steadylearn.errors import InputError
from steadylearn.export import format_resize_graph

CLASS_INDICES = [0, 1, 2] * 8


@pytest.mark.parametrize(
    ("method", "settings", "using", "names"),
    [
        ("er+mkd+ccl-dc", {}, None, ["=1+1", "é", "007"]),
        ("rar", {"nearest_mean": True}, "ncm", [7, -1, 2**40]),
        (
            "rar",
            {"model": make_tiny_backbone(), "frozen": True, "centre_crop": 0.8, "image_size": 8},
            None,
            [1, "one", 2],
        ),
    ],
)
def test_onnx_runtime_matches_predict_at_any_image_size(method, settings, using, names, tmp_path):
    learner = make_small_learner(method, **settings)
    learner.learn(make_images(CLASS_INDICES), [names[index] for index in CLASS_INDICES])
    learner.export(path := tmp_path / "model.onnx", using=using)
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == names
    for images in (make_images(CLASS_INDICES[:1], seed=1), make_images(CLASS_INDICES, 21, seed=2)[:, :13]):
        labels, probabilities = session.run(None, {"images": images})
        assert list(map(str, labels)) == list(map(str, learner.predict(images, using=using)))
        assert np.allclose(probabilities, learner.predict_proba(images, using=using), atol=0.01)
    assert b".py" not in path.read_bytes()
    assert not any(image.tobytes() in path.read_bytes() for image in make_images(CLASS_INDICES))


def test_vector_learner_exports_only_to_onnx_suffix(tmp_path):
    learner, vectors = make_small_learner(model="linear"), np.eye(3, dtype=np.float32)
    learner.learn(vectors, [4, 5, 6])
    learner.export(tmp_path / "model.onnx")
    labels, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"vectors": vectors})
    assert labels.tolist() == [4, 5, 6]
    with pytest.raises(InputError, match=r"end in \.onnx"):
        learner.export(tmp_path / "learner.safetensors")


def test_export_has_corrected_classes_and_novelty(tmp_path):
    labels = np.arange(80) % 4
    vectors = (4 * np.eye(4)[labels] + np.random.default_rng(0).normal(size=(80, 4))).astype(np.float32)
    learner = Learner(model="linear")
    learner.learn(vectors, labels)
    learner.remove_class(1)
    learner.merge_classes([0, 3], 9)
    learner.export(tmp_path / "model.onnx", reject=0.2)
    inputs = np.concatenate([vectors[:8] + 0.1, -3 * vectors[:2]])
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"vectors": inputs})
    _, probabilities, novelty = learner.classify(inputs)
    assert outputs[0].tolist() == learner.predict(inputs) and set(outputs[0]) == {2, 9}
    np.testing.assert_allclose(outputs[1], probabilities, atol=1e-4)
    np.testing.assert_allclose(outputs[2], novelty, rtol=1e-3, atol=1e-3)
    assert np.array_equal(outputs[3], novelty > learner.get_novelty_threshold(0.2)) and set(outputs[3]) == {
        True,
        False,
    }


@given(
    st.tuples(st.integers(6, 60), st.integers(6, 60)),
    st.sampled_from([(16, 16, 3), (12, 20, 3), (9, 9, 1)]),
    st.none()
    | st.builds(
        Framing,
        st.sampled_from([0.875, 1]),
        st.sampled_from(["bilinear", "bicubic"]),
        st.sampled_from(["center", "squash", "border"]),
        st.just((124, 116, 104)),
    ),
    st.booleans(),
)
def test_resize_graph_matches_fit_image(size, shape, framing, is_grayscale):
    text = f'<ir_version: 9, opset_import: ["": 18]> {format_resize_graph(shape, framing)}'
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    image = np.random.default_rng(0).integers(
        256, size=(*size, 1 if is_grayscale else shape[2]), dtype=np.uint8
    )
    (resized,) = session.run(None, {"images": image[None]})
    assert resized.shape == (1, *shape)
    assert np.abs(resized[0].astype(int) - fit_image(image, shape, framing)).max() <= 2
