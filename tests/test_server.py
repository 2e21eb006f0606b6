import asyncio
import errno
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import httpx2
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import encode_png, make_images, make_small_learner
from PIL import Image
from server_helpers import load_labels, make_png_images, make_unknown_png_image, save_frozen_learner

from steadylearn import Learner
from steadylearn.errors import ConflictError, InputError
from steadylearn.journal import get_journal_path, read_journal
from steadylearn.server import serve
from steadylearn.server.app import create_app
from steadylearn.server.batching import RequestBatcher
from steadylearn.server.guards import AccessPolicy
from steadylearn.server.service import LearnerService
from steadylearn.server.uploads import MAX_IMAGES_PER_REQUEST, MAX_REQUEST_BYTES
from steadylearn.sources import Source, write_sources
from steadylearn.versions import roll_back_model, update_model

TIMEOUT_SECONDS = 30


@contextmanager
def open_client(path, **policy):
    app = create_app(LearnerService(path), AccessPolicy(**policy))
    with TestClient(app, base_url="http://localhost:8000") as client:
        yield client


@pytest.fixture
def path(tmp_path):
    return save_frozen_learner(tmp_path / "model.safetensors")


@pytest.fixture
def client(path):
    with open_client(path) as client:
        yield client


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    """A client for requests that must not modify the learner."""
    with open_client(save_frozen_learner(tmp_path_factory.mktemp("server") / "model.safetensors")) as client:
        yield client


def post_form(client, endpoint, photos=(), **fields):
    files = [("images", (f"{index}.png", photo)) for index, photo in enumerate(photos)]
    return client.post(endpoint, files=files, data=fields)


def post_json(client, endpoint, photos=(), **fields):
    response = post_form(client, endpoint, photos, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def predict_labels(client, photos):
    return [row["label"] for row in post_json(client, "/predict", photos)["predictions"]]


def get_class_counts(client):
    return {row["label"]: row["example_count"] for row in client.get("/classes").json()["classes"]}


def encode_blank_image(size, image_format):
    Image.new("1" if image_format == "PNG" else "L", size).save(file := BytesIO(), image_format)
    return file.getvalue()


def test_predictions_match_the_library(client, path):
    photos = [*make_png_images([0, 1, 2]), make_unknown_png_image()]
    rows = post_json(client, "/predict", photos, top_k=2)["predictions"]
    assert [row["label"] for row in rows[:3]] == ["ant", "bee", "7"]
    learner = Learner.load(path)
    for row, probabilities in zip(rows, learner.predict_proba(photos), strict=True):
        assert [entry["probability"] for entry in row["top"]] == pytest.approx(sorted(probabilities)[:0:-1])
    expected = learner.novelty_score(photos) > learner.get_novelty_threshold(0.05)
    assert [row["unknown"] for row in rows] == expected.tolist()
    assert expected[-1] and not expected.all()


def test_learn_is_durable_without_rewriting_the_file(path):
    original_bytes, photos = path.read_bytes(), make_png_images([3, 3, 2])
    with open_client(path) as client:
        result = post_json(client, "/learn", photos, labels=["007", " 007", "7"])
        assert result["added"] == 3
        assert post_json(client, "/learn", photos[:2], labels="007")["unchanged"] == 2
        assert predict_labels(client, make_png_images([3], seed=2)) == ["007"]
        assert path.read_bytes() == original_bytes
        labels = load_labels(path)
        assert [labels[example_id] for example_id in result["ids"]] == ["007", "007", 7]
    assert not get_journal_path(path).exists()
    assert load_labels(path) == labels


def test_long_journal_is_compacted(client, path, monkeypatch):
    monkeypatch.setattr("steadylearn.server.service._MAX_JOURNAL_RECORDS", 2)
    for photo, record_count in zip(make_png_images([3] * 3), [1, 2, 1], strict=True):
        post_json(client, "/learn", [photo], labels="cat")
        assert len(read_journal(path).records) == record_count
    assert list(load_labels(path).values()).count("cat") == 3


def test_retried_and_refused_requests_do_not_affect_the_journal_or_a_rollback(client, path):
    original_bytes, original_labels, photos = path.read_bytes(), load_labels(path), make_png_images([3])
    assert post_form(client, "/relabel", ids="absent", labels="ant").status_code == 422
    assert post_json(client, "/relabel", ids="0", labels="ant") == {"relabeled": 0}
    assert post_form(client, "/learn", [photos[0][:-40]], labels="cat").status_code == 422
    for added_count in (1, 0):
        assert post_json(client, "/learn", photos, labels="cat")["added"] == added_count
    assert path.read_bytes() == original_bytes
    roll_back_model(path)
    assert load_labels(path) == original_labels


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_journal_has_the_permissions_of_the_learner(client, path, mode):
    path.chmod(mode)
    post_json(client, "/learn", make_png_images([3]), labels="cat")
    assert get_journal_path(path).stat().st_mode == path.stat().st_mode


def test_new_id_for_a_stored_photo_is_durable(client, path):
    photos = make_png_images([3])
    post_json(client, "/learn", photos, labels="cat")
    assert post_json(client, "/learn", photos, labels="cat", ids="first")["unchanged"] == 1
    assert load_labels(path)["first"] == "cat"


def test_frozen_learner_refuses_uploads_that_would_lose_color_or_detail(tmp_path):
    learner, path = Learner(model="linear"), tmp_path / "model.safetensors"
    learner.learn(make_images([0, 1])[..., :1], ["ant", "bee"])
    learner.save(path)
    with open_client(path) as client:
        for photo, message in [
            (make_png_images([0])[0], "color"),
            (encode_blank_image((80, 80), "PNG"), "detail"),
        ]:
            response = post_form(client, "/learn", [photo], labels="cat")
            assert response.status_code == 422 and message in response.text
    assert Learner.load(path).classes == ["ant", "bee"]


def test_intensity_window_of_the_first_16_bit_uploads_is_durable(client, path):
    photos = list(map(encode_png, np.random.default_rng(0).integers(1000, 2000, (2, 8, 8), np.uint16)))
    ids = post_json(client, "/learn", photos, labels="scan")["ids"]
    learner = Learner.load(path)
    assert learner.find_examples(photos) == [[example_id] for example_id in ids]
    assert np.ptp(learner.features(photos).numpy()) > 0.2


def test_forgotten_features_are_in_no_file_and_do_not_return(client, path):
    photos = make_png_images([3, 4])
    feature_bytes = Learner.load(path).encode(photos).features[0].numpy().tobytes()
    post_json(client, "/learn", photos, labels=["cat", "dog"], ids=["first", "second"])
    journal_bytes = get_journal_path(path).read_bytes()
    assert feature_bytes in journal_bytes
    post_json(client, "/relabel", ids="second", labels="fox")  # Creates a previous version.

    assert post_json(client, "/forget", photos[:1], ids=["0", "absent"]) == {"forgotten": 2}
    assert get_class_counts(client) == {"ant": 9, "bee": 10, "7": 10, "fox": 1}
    assert [file.name for file in path.parent.iterdir() if feature_bytes in file.read_bytes()] == []
    get_journal_path(path).write_bytes(journal_bytes)  # As after a kill between saving and deleting it.
    labels = load_labels(path)
    assert "first" not in labels and labels["second"] == "fox"


def test_learner_without_classes_predicts_unknown_and_learns(client, path):
    post_json(client, "/forget", ids=list(map(str, load_labels(path))))
    (row,) = post_json(client, "/predict", make_png_images([0]))["predictions"]
    assert (row["label"], row["unknown"], row["top"]) == (None, True, [])
    assert client.get("/label-errors").json() == {"label_errors": []}
    post_json(client, "/learn", make_png_images([0]), labels="cat")
    assert predict_labels(client, make_png_images([0])) == ["cat"]


def test_server_and_commands_see_each_others_updates(client, path):
    outdated_learner = Learner.load(path)
    post_json(client, "/learn", make_png_images([3]), labels="cat")
    with pytest.raises(ConflictError):
        outdated_learner.save(path)
    with update_model(path, Learner.load) as update:
        update.learner.rename_class("cat", "dog")
    assert predict_labels(client, make_png_images([3])) == ["dog"]

    with update_model(path, Learner.load) as update:
        update.learner.remove_class("ant")
    post_json(client, "/learn", make_png_images([4]), labels="fox")
    assert set(load_labels(path).values()) == {"bee", 7, "dog", "fox"}
    roll_back_model(path)
    assert get_class_counts(client).keys() == {"bee", "7", "dog"}


def test_corrupt_file_stops_updates_but_not_predictions(client, path):
    original_bytes = path.read_bytes()
    path.write_bytes(b"corrupt")
    assert client.get("/health").status_code == 503
    assert post_form(client, "/learn", make_png_images([0]), labels="ant").status_code == 503
    assert predict_labels(client, make_png_images([0])) == ["ant"]
    path.write_bytes(original_bytes)
    assert client.get("/health").json() == {"status": "ok"}


def test_update_that_cannot_be_written_is_discarded(client, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    response = post_form(client, "/learn", make_png_images([3]), labels="cat")
    assert response.status_code == 503 and "No space" in response.text
    assert "cat" not in get_class_counts(client)


def test_trained_network_is_saved_after_each_update(tmp_path):
    path, labels, photos = tmp_path / "model.safetensors", [0, 1] * 4, make_png_images([2] * 4)
    expected = make_small_learner("er")
    expected.learn(make_images(labels), labels)
    expected.save(path)
    expected.learn(photos, ["cat"] * 4)
    with open_client(path) as client:
        ids = post_json(client, "/learn", photos, labels="cat")["ids"]
        assert Learner.load(path).predict_proba(photos) == pytest.approx(expected.predict_proba(photos))
        assert predict_labels(client, photos) == list(map(str, expected.predict(photos)))
        assert client.get("/label-errors").status_code == 200
        assert post_json(client, "/forget", ids=ids) == {"forgotten": 4}
        assert "cat" not in load_labels(path).values()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_predictions_do_not_wait_for_an_update(path, monkeypatch, is_frozen):
    if not is_frozen:
        learner = make_small_learner("er")
        learner.learn(make_images([0, 1]), ["ant", "bee"])
        learner.save(path)
    has_started, may_finish = threading.Event(), threading.Event()

    def block_update(*arguments, **options):
        has_started.set()
        assert may_finish.wait(TIMEOUT_SECONDS)

    blocked_function = "os.fsync" if is_frozen else "steadylearn.engine.trainer.Trainer.train_batch"
    with open_client(path) as client, ThreadPoolExecutor(1) as executor:
        monkeypatch.setattr(blocked_function, block_update)
        update = executor.submit(post_json, client, "/learn", make_png_images([0]), labels="ant")
        assert has_started.wait(TIMEOUT_SECONDS)
        assert len(predict_labels(client, make_png_images([0]))) == 1
        assert get_class_counts(client)
        assert not update.done()
        may_finish.set()
        update.result()


def test_concurrent_requests_are_batched_and_fail_separately():
    batches, has_started, may_finish = [], threading.Event(), threading.Event()

    def double_values(values):
        has_started.set()
        assert may_finish.wait(TIMEOUT_SECONDS)
        batches.append(values)
        if -1 in values:
            raise InputError("negative")
        return [2 * value for value in values]

    async def submit_requests():
        batcher = RequestBatcher(double_values, max_batch_size=3)
        tasks = [asyncio.create_task(batcher.submit_request([1]))]
        await asyncio.to_thread(has_started.wait)
        tasks += [asyncio.create_task(batcher.submit_request(values)) for values in ([2, 3], [4], [-1], [5])]
        await asyncio.sleep(0)
        may_finish.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    *results, error, last_result = asyncio.run(submit_requests())
    assert (results, type(error), last_result) == ([[2], [4, 6], [8]], InputError, [10])
    assert batches == [[1], [2, 3, 4], [-1, 5], [-1], [5]]


@pytest.mark.parametrize(
    ("endpoint", "photos", "fields", "status_code", "message"),
    [
        ("/predict", [], {"images": "photo.png"}, 422, "Invalid images"),
        ("/predict", [encode_blank_image((8, 8), "EPS")], {}, 422, "'0.png'.*not an image in JPEG"),
        ("/predict", [*make_png_images([0]), make_png_images([0])[0][:99]], {}, 422, "'1.png'.*truncated"),
        ("/predict", [encode_blank_image((8001, 8000), "PNG")], {}, 413, "limit is 64,000,000"),
        ("/predict", make_png_images([0]) * (MAX_IMAGES_PER_REQUEST + 1), {}, 400, "Too many files"),
        ("/learn", make_png_images([0] * 3), {"labels": ["a", "b"]}, 422, "3 examples but 2 labels"),
        ("/learn", make_png_images([0]), {"labels": "a", "ids": ["b", "c"]}, 422, "1 images but 2 ids"),
        ("/learn", make_png_images([0]), {"labels": " "}, 422, "Invalid labels"),
        ("/learn", make_png_images([0]), {"labels": "a" * 201}, 422, "200 characters"),
        ("/learn", make_png_images([0]), {"labels": "a\x1b[2J"}, 422, "Invalid labels"),
        ("/learn", make_png_images([0]), {"labels": "Ant"}, 422, "letter case"),
        ("/relabel", [], {"ids": "absent", "labels": "a"}, 422, "absent"),
        ("/forget", [], {}, 422, "requires images or ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_refused(shared_client, endpoint, photos, fields, status_code, message):
    response = post_form(shared_client, endpoint, photos, **fields)
    assert response.status_code == status_code
    assert re.search(message, response.json()["detail"])
    assert get_class_counts(shared_client) == {"ant": 10, "bee": 10, "7": 10}


def test_oversized_request_is_refused_by_its_header(shared_client):
    headers = {"Content-Length": str(MAX_REQUEST_BYTES + 1)}
    assert shared_client.post("/forget", data={"ids": "0"}, headers=headers).status_code == 413


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Host": "127.0.0.1"}, 200),
        ({"Host": "localhost.example"}, 400),
        ({"Host": "192.0.2.1"}, 400),
        ({"Origin": "http://localhost:8001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(shared_client, headers, status_code):
    assert shared_client.get("/classes", headers=headers).status_code == status_code


def test_token_protects_every_endpoint_but_health(path):
    with open_client(path, token="secret", allowed_hosts=["Photos.example"]) as client:
        for endpoint, (method,) in client.get("/openapi.json").json()["paths"].items():
            for headers in ({}, {"Authorization": "Bearer incorrect"}):
                status_code = client.request(method, endpoint, headers=headers).status_code
                assert status_code == (200 if endpoint == "/health" else 401)
        for host, status_code in {"photos.example": 200, "192.0.2.1:80": 200, "other.example": 400}.items():
            response = client.get("/classes", headers={"Authorization": "Bearer secret", "Host": host})
            assert response.status_code == status_code


@pytest.mark.parametrize(
    "policy", [{"host": "0.0.0.0"}, {"host": ""}, {"allowed_hosts": ["photos.example"]}, {"token": ""}]
)
def test_other_addresses_require_a_token(policy):
    with pytest.raises(InputError, match="token"):
        AccessPolicy(**policy)


def test_reference_lists_the_fields_without_remote_assets(shared_client):
    response = shared_client.get("/docs")
    assert all(text in response.text for text in ("/forget", "top_k", "array of file", "suggested_label"))
    assert "//" not in response.text
    assert response.headers["Content-Security-Policy"].startswith("default-src 'self'")


def test_serve_prints_its_url_and_merges_the_journal_on_exit(path, monkeypatch):
    def learn_and_interrupt(message):
        try:
            with httpx2.Client(
                base_url=message.split()[-1], timeout=TIMEOUT_SECONDS, trust_env=False
            ) as client:
                post_json(client, "/learn", make_png_images([3]), labels="cat")
        finally:
            signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as executor, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr("builtins.print", lambda text, flush: executor.submit(learn_and_interrupt, text))
        serve(path, port=0)
    assert not get_journal_path(path).exists()
    assert "cat" in Learner.load(path).classes


def test_label_errors_name_the_file_but_not_its_directory(path):
    learner = Learner.load(path)
    learner.relabel([0], ["bee"])
    write_sources(learner, {0: [Source(str(path.parent / "ant.png"), "digest", "bee", str(path.parent))]})
    learner.save(path)
    with open_client(path) as client:
        (row,) = client.get("/label-errors").json()["label_errors"]
    del row["score"]
    assert row == {"id": "0", "label": "bee", "suggested_label": "ant", "file_name": "ant.png"}


@pytest.mark.parametrize("name", ["format-1-preprocessing/cropped", "format-1-steady/learner"])
def test_format_1_learner_predicts_and_learns(tmp_path, name):
    path = Path(shutil.copy(Path(__file__).parent / "stored" / f"{name}.safetensors", tmp_path))
    photos = make_png_images([0, 1])
    with open_client(path) as client:
        assert predict_labels(client, photos) == list(map(str, Learner.load(path).predict(photos)))
        ids = [post_json(client, "/learn", [photo], labels="new")["ids"][0] for photo in photos]
        assert "new" in Learner.load(path).classes
        assert post_json(client, "/find", photos)["ids"] == [
            [example_id] if example_id in load_labels(path) else [] for example_id in ids
        ]
