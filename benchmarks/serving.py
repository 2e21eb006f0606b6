"""The server's prediction latency while it learns, and its durability under SIGKILL."""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import httpx2
import numpy as np
from PIL import Image

from steadylearn import Learner

_CLASS_COUNT = 20
_PHOTOS_PER_REQUEST = 50
_MAX_LATENCY_RATIO = 3
_SERVER_SCRIPT = "import sys; from steadylearn.server import serve; serve(sys.argv[1], port=0)"


def measure_serving(
    backbone: str = "timm/vit_small_patch14_dinov2.lvd142m",
    image_size: int = 224,
    photo_count: int = 1000,
    idle_request_count: int = 100,
    kill_count: int = 20,
) -> dict:
    """Compare p99 prediction latency during /learn with idle, then kill the server while it learns.

    One client requests single predictions, with a pause as long as the median idle latency between them.
    A count of 0 skips that part.
    """
    result = {"backbone": backbone, "image_size": image_size}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "learner.safetensors"
        learner = Learner(model=backbone, frozen=True, image_size=image_size)
        seeds = range(_CLASS_COUNT)
        learner.learn(list(map(_make_photo, seeds)), list(map(_get_label, seeds)))
        learner.save(path)
        if photo_count:
            result |= _measure_latency(path, photo_count, idle_request_count)
        if kill_count:
            result |= _kill_servers(path, kill_count, first_seed=_CLASS_COUNT + photo_count)
    passed = result.get("p99_ratio", 0) <= _MAX_LATENCY_RATIO and not result.get("lost_examples")
    return result | {"passed": passed}


def _measure_latency(path: Path, photo_count: int, idle_request_count: int) -> dict:
    photos = {seed: _make_photo(seed) for seed in range(_CLASS_COUNT, _CLASS_COUNT + photo_count)}
    query = [("images", _make_photo(0))]
    with _start_server(path) as (_, client), ThreadPoolExecutor(1) as executor:

        def time_prediction(pause_seconds: float) -> float:
            time.sleep(pause_seconds)
            start_time = time.perf_counter()
            client.post("/predict", files=query).raise_for_status()
            return time.perf_counter() - start_time

        def learn_all_photos() -> float:
            start_time = time.perf_counter()
            for seeds in itertools.batched(photos, _PHOTOS_PER_REQUEST):
                _learn_photos(client, {seed: photos[seed] for seed in seeds})
            return time.perf_counter() - start_time

        pause_seconds = float(np.median([time_prediction(0) for _ in range(5)]))
        latencies = {"idle": [time_prediction(pause_seconds) for _ in range(idle_request_count)]}
        learning = executor.submit(learn_all_photos)
        latencies["learning"] = [time_prediction(pause_seconds)]
        while not learning.done():
            latencies["learning"].append(time_prediction(pause_seconds))
        result = {"learned_photos": photo_count, "learning_seconds": learning.result()}
    for name, seconds in latencies.items():
        median_ms, p99_ms = (1000 * np.percentile(seconds, [50, 99])).tolist()
        result[name] = {"requests": len(seconds), "median_ms": median_ms, "p99_ms": p99_ms}
    return result | {"p99_ratio": result["learning"]["p99_ms"] / result["idle"]["p99_ms"]}


def _kill_servers(path: Path, kill_count: int, first_seed: int) -> dict:
    """Kill each server at a random time during a stream of /learn requests, and check the file afterward."""
    seeds, generator = itertools.count(first_seed), random.Random(0)
    acknowledged_labels, lost_ids = {}, set()

    def learn_next_photo(client: httpx2.Client) -> None:
        seed = next(seeds)
        (example_id,) = _learn_photos(client, {seed: _make_photo(seed)})
        acknowledged_labels[example_id] = _get_label(seed)

    def learn_until_killed(client: httpx2.Client) -> None:
        with suppress(httpx2.TransportError):
            while True:
                learn_next_photo(client)

    for _ in range(kill_count):
        with _start_server(path) as (process, client), ThreadPoolExecutor(1) as executor:
            learn_next_photo(client)
            learning = executor.submit(learn_until_killed, client)
            time.sleep(generator.uniform(0, 1))
            process.kill()
            learning.result()
        stored_labels = dict(Learner.load(path).list_examples())
        lost_ids |= {key for key, label in acknowledged_labels.items() if stored_labels.get(key) != label}
    return {
        "kills": kill_count,
        "acknowledged_examples": len(acknowledged_labels),
        "lost_examples": len(lost_ids),
    }


@contextmanager
def _start_server(path: Path) -> Iterator[tuple[subprocess.Popen, httpx2.Client]]:
    with subprocess.Popen([sys.executable, "-c", _SERVER_SCRIPT, path], stdout=subprocess.PIPE) as process:
        try:
            url = process.stdout.readline().decode().split()[-1]
            with httpx2.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield process, client
        finally:
            process.terminate()


def _learn_photos(client: httpx2.Client, photos_by_seed: dict[int, bytes]) -> list[str]:
    files = [("images", photo) for photo in photos_by_seed.values()]
    response = client.post("/learn", files=files, data={"labels": list(map(_get_label, photos_by_seed))})
    return response.raise_for_status().json()["ids"]


def _get_label(seed: int) -> str:
    return f"class {seed % _CLASS_COUNT}"


def _make_photo(seed: int) -> bytes:
    """Return a distinct 640 x 480 JPEG."""
    pixels = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(file := BytesIO(), "JPEG")
    return file.getvalue()
