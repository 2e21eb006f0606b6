"""The cost of correcting a frozen learner, beside that of refitting a logistic probe."""

import json
import pickle
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.common import measure_process, time_call
from steadylearn import Learner

CHANGE_COUNT = 100
MIN_SPEEDUP = 20
_ROUND_COUNT = 3
_CHUNK_SIZE = 10_000


def make_vectors(example_count: int, class_count: int, feature_count: int, seed: int):
    """Return correlated features with a power-law spectrum and overlapping classes, and their labels."""
    generator = np.random.default_rng(0)
    rotation = np.linalg.qr(generator.normal(size=(feature_count, feature_count)))[0]
    mixing_matrix = (rotation / np.arange(1, feature_count + 1)[:, None] ** 0.5).astype(np.float32)
    class_means = 4 / feature_count**0.5 * generator.standard_normal((class_count, feature_count), np.float32)
    generator = np.random.default_rng([1, seed])
    labels = generator.integers(class_count, size=example_count)
    noise = generator.standard_normal((example_count, feature_count), np.float32)
    return (class_means[labels] + noise) @ mixing_matrix, labels


def iterate_chunks(example_count: int, class_count: int, feature_count: int):
    for start in range(0, example_count, _CHUNK_SIZE):
        ids = range(start, min(start + _CHUNK_SIZE, example_count))
        yield *make_vectors(len(ids), class_count, feature_count, seed=100 + start), ids


def build_learner(example_count: int, class_count: int, feature_count: int) -> tuple[Learner, float]:
    """Return a learner, and the seconds that its calls to `learn` took."""
    learner = Learner(model="linear", device="cpu")
    chunks = iterate_chunks(example_count, class_count, feature_count)
    return learner, sum(time_call(learner.learn, *chunk) for chunk in chunks)


def time_corrections(learner: Learner, feature_count: int, path: Path, round_count: int) -> dict[str, float]:
    """Return the median seconds of each correction, including the refit of the head and `save`."""
    class_count = len(learner.classes)

    def apply_correction(correct, *arguments) -> None:
        correct(*arguments)
        learner.predict(np.zeros(feature_count))  # Refits the head.
        learner.save(path)

    rounds = []
    stored_ids = np.random.default_rng(0).choice(
        learner.example_count, (round_count, CHANGE_COUNT), replace=False
    )
    for index in range(round_count):
        vectors, labels = make_vectors(CHANGE_COUNT, class_count, feature_count, seed=1 + index)
        ids = stored_ids[index].tolist()
        calls = {
            "add": (learner.learn, vectors, labels),
            "relabel": (learner.relabel, ids, labels),
            "forget": (learner.forget, None, ids),
        }
        rounds.append({name: time_call(apply_correction, *call) for name, call in calls.items()})
    return {name: median(seconds[name] for seconds in rounds) for name in rounds[0]}


def measure_scale(example_count: int, class_count: int, feature_count: int) -> dict[str, float]:
    """Return the time and peak memory of a process that builds a learner and applies each correction."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "learner")
        process = measure_process(
            "-m", "benchmarks.corrections", example_count, class_count, feature_count, path
        )
        return json.loads(path.with_suffix(".json").read_text()) | {
            "examples": example_count,
            "classes": class_count,
            "peak_megabytes": process["megabytes"],
            "file_megabytes": path.stat().st_size / 1e6,
        }


def measure_corrections(
    examples: int = 100_000, classes: int = 100, features: int = 384, scale: int = 10
) -> dict:
    """Add, relabel and forget 100 stored vectors, each with refit and save, beside refitting a probe.

    Fails unless each is 20 times faster than fitting and pickling scikit-learn's default LogisticRegression.
    Also measures a learner with SCALE times the examples and classes; 0 skips that.
    """
    learner, _ = build_learner(examples, classes, features)
    vectors, labels, _ = map(np.concatenate, zip(*iterate_chunks(examples, classes, features), strict=True))
    test_vectors, test_labels = make_vectors(2000, classes, features, seed=0)
    probe = LogisticRegression()
    with TemporaryDirectory() as directory:
        seconds = time_corrections(learner, features, Path(directory, "learner"), _ROUND_COUNT)
        probe_seconds = time_call(
            lambda: Path(directory, "probe").write_bytes(pickle.dumps(probe.fit(vectors, labels)))
        )
    speedups = {name: probe_seconds / value for name, value in seconds.items()}
    result = {
        "seconds": seconds | {"probe": probe_seconds},
        "speedups": speedups,
        "probe_iterations": int(probe.n_iter_[0]),
        "accuracy": {
            "steadylearn": learner.evaluate(test_vectors, test_labels).accuracy,
            "probe": float(probe.score(test_vectors, test_labels)),
        },
        "passed": min(speedups.values()) >= MIN_SPEEDUP,
    }
    factors = (1, scale) if scale else ()
    return result | {"scaling": [measure_scale(n * examples, n * classes, features) for n in factors]}


def _run_scale_process(example_count: int, class_count: int, feature_count: int, path: Path) -> None:
    learner, build_seconds = build_learner(example_count, class_count, feature_count)
    seconds = {"build": build_seconds} | time_corrections(learner, feature_count, path, 1)
    path.with_suffix(".json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    _run_scale_process(*map(int, sys.argv[1:4]), Path(sys.argv[4]))
