import json
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from steadylearn import Learner

TIMM_MODEL = "timm/test_resnet.r160_in1k"


def make_images(labels, side=8, seed=0):
    """Return noisy images whose color identifies the class."""
    palette = np.random.default_rng(99).integers(30, 226, (64, 3))
    noise = np.random.default_rng(seed).integers(-25, 26, (len(labels), side, side, 3))
    return (palette[np.asarray(labels, int)][:, None, None] + noise).astype(np.uint8)


def make_small_learner(method="rar", **settings):
    small = {"model": "small-cnn", "memory": 40, "batch_size": 8, "replay_size": 8, "precision": "fp32"}
    return Learner(method, **(small | settings))


def make_tiny_backbone():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.BatchNorm2d(8), torch.nn.ReLU())


def is_same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def encode_png(image):
    encoded = BytesIO()
    Image.fromarray(image).save(encoded, "PNG")
    return encoded.getvalue()


def write_shard(path, images, labels, names=None, label_column="label"):
    cells = [
        {"bytes": image if isinstance(image, bytes) else encode_png(image), "path": "x.png"}
        for image in images
    ]
    table = pa.table({"img": cells, label_column: list(labels)})
    if names:
        features = {"img": {"_type": "Image"}, label_column: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_dataset(directory, classes=6, per_class=20, test_per_class=4):
    names = [f"class {index}" for index in range(classes)]
    for seed, (split, count) in enumerate({"train": per_class, "test": test_per_class}.items()):
        if labels := list(range(classes)) * count:
            write_shard(
                directory / f"{split}-00000-of-00001.parquet", make_images(labels, seed=seed), labels, names
            )
    return directory
