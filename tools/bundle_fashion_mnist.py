"""Rebuild the bundled Fashion-MNIST subset from the original IDX files.

Usage: python tools/bundle_fashion_mnist.py IDX_DIRECTORY
"""

import gzip
import json
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from steadylearn.data.catalog import FASHION_MNIST_CLASSES

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src/steadylearn/data/bundled"


def encode_image_cell(image: np.ndarray) -> dict[str, bytes | None]:
    buffer = BytesIO()
    Image.fromarray(image).save(buffer, "PNG", optimize=True)
    return {"bytes": buffer.getvalue(), "path": None}


def read_idx_values(path: Path, header_size: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes())[header_size:], np.uint8)


def write_split(idx_directory: Path, prefix: str, split: str, images_per_class: int) -> None:
    """Write the first `images_per_class` images of each class as Parquet, in the Hugging Face schema."""
    images = read_idx_values(idx_directory / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_idx_values(idx_directory / f"{prefix}-labels-idx1-ubyte.gz", 8)
    indices_by_class = [np.flatnonzero(labels == label)[:images_per_class] for label in np.unique(labels)]
    indices = np.sort(np.concatenate(indices_by_class))
    features = {"image": {"_type": "Image"}, "label": {"names": FASHION_MNIST_CLASSES, "_type": "ClassLabel"}}
    schema = pa.schema(
        [("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())])), ("label", pa.int64())],
        {"huggingface": json.dumps({"info": {"features": features}})},
    )
    columns = [[encode_image_cell(image) for image in images[indices]], labels[indices].tolist()]
    table = pa.table(columns, schema=schema)
    pq.write_table(table, OUTPUT_DIRECTORY / f"{split}.parquet", compression="zstd", compression_level=19)


if __name__ == "__main__":
    write_split(Path(sys.argv[1]), "train", "train", images_per_class=800)
    write_split(Path(sys.argv[1]), "t10k", "test", images_per_class=100)
