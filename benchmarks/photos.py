"""Photos per second of `learn` and `predict`, beside a timm encoder with a scikit-learn probe."""

import csv
import pickle
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.common import time_call
from steadylearn.cli.learn import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, learn_dataset
from steadylearn.cli.outputs import predict_images

_CLASS_COLORS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200), "gray": (130, 130, 130)}
_BATCH_SIZE = 8


def measure_photo_throughput(large_count: int = 32, small_count: int = 48) -> dict:
    """Time both commands in this process. Each time includes loading and saving, but not imports."""
    result = {}
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        _create_encoder()  # Downloads the weights before any timing.
        for kind, size, count in (
            ("12_megapixel", (4000, 3000), large_count),
            ("small", (256, 192), small_count),
        ):
            directory = Path(name, kind)
            _write_photos(directory / "photos", size, count)
            result[kind] = _compare_pipelines(directory)
    return result


def _compare_pipelines(directory: Path) -> dict:
    photos, model_path, probe_path = directory / "photos", directory / "model", directory / "probe"
    files = list(photos.glob("*/*"))
    result = {
        "photo_count": len(files),
        "megabytes_per_file": np.mean([file.stat().st_size for file in files]) / 1e6,
    }
    commands = {
        "learn": (
            lambda: learn_dataset(model_path, photos, device="cpu"),
            lambda: _fit_probe(photos, probe_path),
        ),
        "predict": (
            lambda: predict_images(model_path, [photos], directory / "steadylearn.csv", device="cpu"),
            lambda: _predict_with_probe(photos, probe_path, directory / "baseline.csv"),
        ),
    }
    for command, functions in commands.items():
        seconds, baseline_seconds = map(time_call, functions)
        result[command] = {
            "photos_per_second": len(files) / seconds,
            "baseline_photos_per_second": len(files) / baseline_seconds,
            "speedup": baseline_seconds / seconds,
        }
    for pipeline in ("steadylearn", "baseline"):
        rows = csv.DictReader((directory / f"{pipeline}.csv").read_text("utf-8-sig").splitlines())
        correct_count = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
        result[f"{pipeline}_training_accuracy"] = correct_count / len(files)
    return result


def _write_photos(directory: Path, size: tuple[int, int], count: int) -> None:
    """Write distinct JPEGs whose noise gives the file size of a phone photo."""
    generator = np.random.default_rng(0)
    noise = generator.integers(0, 16, (size[1], size[0], 1), dtype=np.uint8)
    for index in range(count):
        label = list(_CLASS_COLORS)[index % len(_CLASS_COLORS)]
        pattern = (_CLASS_COLORS[label] + generator.integers(-35, 35, (6, 8, 3))).astype(np.uint8)
        pixels = np.asarray(Image.fromarray(pattern).resize(size, Image.Resampling.NEAREST)) + noise
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / label / f"{index}.jpg", quality=90)


def _create_encoder() -> torch.nn.Module:
    name = DEFAULT_BACKBONE.removeprefix("timm/")
    return timm.create_model(name, pretrained=True, num_classes=0, img_size=DEFAULT_IMAGE_SIZE).eval()


def _encode_directory(directory: Path) -> tuple[np.ndarray, ImageFolder]:
    """Encode as timm's documentation does, with a worker process that decodes beside the encoder."""
    encoder = _create_encoder()
    config = timm.data.resolve_model_data_config(encoder) | {"input_size": (3, *2 * [DEFAULT_IMAGE_SIZE])}
    dataset = ImageFolder(directory, timm.data.create_transform(**config))
    # Forked workers do not spend the baseline's time on importing PyTorch.
    loader = DataLoader(
        dataset, _BATCH_SIZE, num_workers=torch.get_num_threads(), multiprocessing_context="fork"
    )
    with torch.inference_mode():
        return torch.cat([encoder(images) for images, _ in loader]).numpy(), dataset


def _fit_probe(directory: Path, probe_path: Path) -> None:
    features, dataset = _encode_directory(directory)
    labels = [dataset.classes[target] for target in dataset.targets]
    probe_path.write_bytes(pickle.dumps(LogisticRegression(max_iter=1000).fit(features, labels)))


def _predict_with_probe(directory: Path, probe_path: Path, output_path: Path) -> None:
    features, dataset = _encode_directory(directory)
    labels = pickle.loads(probe_path.read_bytes()).predict(features)
    with output_path.open("w", newline="") as file:
        paths = (path for path, _ in dataset.samples)
        csv.writer(file).writerows([("path", "label"), *zip(paths, labels, strict=True)])
